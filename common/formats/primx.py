"""3DTopia-XL's files: fitted primitives ("PrimX"), and the weights of its VAE."""

import os
import re
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from common.core.checkpoint import FORMAT_VERSION, load_safely, read_torch_file, serialise
from common.core.errors import reading, require
from common.geometry.primitives import CHANNELS, NODES, Primitives

IN_PLACE = [1.0, 0.0, 0.0, 0.0]


def _unpack(content: Any) -> tuple[Primitives, list[float]]:
    state = content.get("model_state_dict", {}) if isinstance(content, dict) else {}
    require({"srt_param", "feat_param"} <= set(state), "it holds no model_state_dict with srt_param and feat_param")
    srt, values, size = state["srt_param"].detach(), state["feat_param"].detach(), CHANNELS * NODES**3
    shapes = f"srt_param is {list(srt.shape)} and feat_param {list(values.shape)}"
    require(
        len(srt) and srt.shape[1:] == (4,) and values.shape == (len(srt), size), f"{shapes}, not [N, 4] and [N, {size}]"
    )
    return Primitives(srt, values.unflatten(1, (CHANNELS, NODES, NODES, NODES))), content.get("placement", IN_PLACE)


def read_primitives(path: Path) -> tuple[Primitives, list[float]]:
    """The whole file, checked: its primitives, and the scale and shift that take them to the source mesh."""
    content = read_torch_file(path)
    with reading(path):
        primitives, placement = _unpack(content)
        require(all(part.isfinite().all() for part in primitives), "some of its values are not finite")
        require((primitives.srt[:, 0] > 0).any(), "no cube has a positive half-width")
    return primitives, placement


def map_primitives(path: Path) -> tuple[Primitives, list[float]]:
    """The same for a file that has been checked before. Only the cubes that are used get read."""
    with reading(path):
        return _unpack(load_safely(path, map_location="cpu", mmap=zipfile.is_zipfile(path)))


@lru_cache(maxsize=4096)
def _layout(path: Path, stamp: tuple) -> list[tuple[int, int, torch.Tensor]] | None:
    """For srt and for the values: the first cube's place in the file, a cube's bytes, and an empty tensor like them."""
    layout = []
    for like in _unpack(load_safely(path, map_location="meta"))[0]:
        start = getattr(like.untyped_storage(), "_checkpoint_offset", None)
        if start is None or not like.is_contiguous():  # an old file, an old torch, or a transposed tensor
            return None
        layout.append((start + like.storage_offset() * like.itemsize, like[0].nbytes, like))
    return layout


def read_cubes(path: Path, numbers: list[int]) -> Primitives:
    """Some cubes of a checked file. Mapping it each time is slow, and mappings that are kept fill the memory."""
    with reading(path), path.open("rb", buffering=0) as file:
        status, parts = os.fstat(file.fileno()), []
        if not (layout := _layout(path, (status.st_size, status.st_mtime_ns))):
            return Primitives(*(part[numbers] for part in map_primitives(path)[0]))
        for start, size, like in layout:
            content = bytearray().join([os.pread(file.fileno(), size, start + size * number) for number in numbers])
            parts.append(torch.frombuffer(content, dtype=like.dtype).view(len(numbers), *like.shape[1:]))
        return Primitives(*parts)


def encode_primitives(primitives: Primitives, placement: list[float]) -> memoryview:
    state = {"srt_param": primitives.srt.half(), "feat_param": primitives.values.flatten(1).half()}
    return serialise({"model_state_dict": state, "placement": placement, "format_version": FORMAT_VERSION})


def translate_checkpoint(checkpoint: Any, names: list[str]) -> dict | None:
    """The original VAE's weights under our `names`, or None for another kind of file.

    Both networks have the same layers, so the weights correspond in the order in which they are used.
    """
    if not isinstance(checkpoint, dict) or not isinstance(state := checkpoint.get("model_state_dict"), dict):
        return None
    stages = [
        "conv_in",
        "down_blocks",
        "mid_block.nets.0",
        "mid_block.attns",
        "mid_block",
        "up_blocks",
        "norm_out",
        "conv_out",
    ]
    layers = ["norm1", "conv1", "norm2", "conv2", "shortcut", "norm", "qkv", "proj"]

    def place(key: str) -> tuple:
        key = key.removeprefix("module.")
        part = next((i for i, name in enumerate(("enc", "quant", "post", "dec")) if key.startswith(name)), 0)
        stage = next((i for i, name in enumerate(stages) if name in key), 0)
        block = [int(number) for number in re.findall(r"\.(\d+)", key)] + [99]  # resampling follows its blocks
        layer = next((i for i, name in enumerate(layers) if f".{name}." in key), 0)
        return part, stage, block, layer, key.endswith("bias")

    if len(state) != len(names):
        return state  # which then fails to load, and is named
    return dict(zip(names, (state[key] for key in sorted(state, key=place)), strict=True))
