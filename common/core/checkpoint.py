"""Checkpoint files: one dict that plain `torch.load` opens."""

import io
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from common.core.config import differences
from common.core.errors import UserError, first_line, reading, require
from common.core.ranks import warn

FORMAT_VERSION = 1

# Other projects keep their best score as a numpy scalar, pickled under numpy 1's name or numpy 2's.
_SCALAR: Any = np.float64(0).__reduce__()[0]
_NUMPY_SCALARS = [_SCALAR, (_SCALAR, "numpy.core.multiarray.scalar"), np.dtype]
_NUMPY_SCALARS += [type(np.dtype(kind)) for kind in ("float32", "float64", "int64")]


def serialise(value: Any) -> memoryview:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getbuffer()


def load_safely(file: Any, **options: Any) -> Any:
    with torch.serialization.safe_globals(_NUMPY_SCALARS):
        return torch.load(file, weights_only=True, **options)


def read_torch_file(path: Path) -> Any:
    """Load tensors and plain values onto the CPU. No code in the file is run."""
    with reading(path), open(path, "rb") as file:  # opened once: a running job may replace it at any moment
        try:
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch itself checks no CRC
                raise ValueError("a checksum does not match")
            file.seek(0)
            return load_safely(file, map_location="cpu")
        except Exception as error:
            cause = (
                "it is not a file of tensors and plain values" if "Weights only" in str(error) else first_line(error)
            )
            raise UserError(f"damaged, or not a checkpoint ({cause.split('. ')[0]})") from error


def check_format(checkpoint: Any, path: Path) -> None:
    known = isinstance(checkpoint, dict) and isinstance(checkpoint.get("format_version"), int)
    require(known, f"{path} is not a checkpoint of these scripts")
    version = checkpoint["format_version"]
    require(
        version <= FORMAT_VERSION,
        f"{path} has format_version {version}, and this code reads up to {FORMAT_VERSION}; update the code",
    )


def peek(path: Path) -> dict[str, Any]:
    """A checkpoint's config and weights, or nothing. What is wrong with the file is told when it is loaded."""
    with suppress(UserError):
        check_format(checkpoint := read_torch_file(path), path)
        return {"config": checkpoint["config"], "model": checkpoint["model"]}
    return {}


def load_state(model: nn.Module, state: dict[str, torch.Tensor], path: Path) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise UserError(f"{path} does not fit this model: {cause}") from error


def load_weights(
    model: nn.Module,
    path: Path,
    config: Any,
    translate: Callable[[Any], dict | None] = lambda _: None,
    spare: tuple[str, tuple[str, ...]] | None = None,
) -> dict[str, Any]:
    """Give `model` the weights in a file, and return the checkpoint.

    `translate` returns the state dict in another project's checkpoint, or None if it does not know the file.
    `spare` is a section of the config that may differ, and how the names start of the weights that are then left alone.
    """
    require(
        path.exists(), f"{path} does not exist; name the run folder with --outdir, or the weights with --checkpoint"
    )
    checkpoint = read_torch_file(path)
    if (state := translate(checkpoint)) is not None:
        checkpoint = {"model": state, "it": int(checkpoint.get("it", 0)), "t": float(checkpoint.get("t", 0))}
    else:
        check_format(checkpoint, path)
        changes = differences(checkpoint["config"], config, ("model.",))
        spared = [changes.pop(key) for key in list(changes) if spare and key.startswith(spare[0])]
        changed = [text for key, text in changes.items() if not key.endswith(".dropout")]
        problem = f"{path} holds another model, from {checkpoint['script']}.py: {'; '.join(changed[:3])}"
        require(not changed, f"{problem}; repeat that run's overrides, or pass its config.yaml as CONFIG")
        if spare and spared:
            warn(f"{spared[0]}, so that part starts afresh, and the rest comes from {path}")
            own = {name: weight for name, weight in model.state_dict().items() if name.startswith(spare[1])}
            checkpoint["model"] = own | {k: v for k, v in checkpoint["model"].items() if not k.startswith(spare[1])}
        if changed := list(differences(checkpoint["config"], config, ("data.",)).values()):
            warn(f"{path} was trained on other data: {'; '.join(changed[:3])}")
    load_state(model, checkpoint["model"], path)
    return checkpoint
