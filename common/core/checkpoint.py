"""Checkpoint files: one dict that plain `torch.load` opens."""

import copy
import io
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from common.core.config import differences, or_included
from common.core.errors import UserError, first_line, printable, reading, require
from common.core.files import writing_atomically
from common.core.migrations import upgraded
from common.core.ranks import on_first_rank, rank, say, warn, world_size

FORMAT_VERSION = 1

# Other projects keep their best score as a numpy scalar, pickled under numpy 1's name or numpy 2's.
_SCALAR: Any = np.float64(0).__reduce__()[0]
_NUMPY_SCALARS = [_SCALAR, (_SCALAR, "numpy.core.multiarray.scalar"), np.dtype]
_NUMPY_SCALARS += [type(np.dtype(kind)) for kind in ("float32", "float64", "int64")]


def serialise(value: Any) -> memoryview:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getbuffer()


def _map_nested(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        mapped = copy.copy(value)  # a state dict has attributes too
        mapped.update({key: _map_nested(function, item) for key, item in value.items()})
        return mapped
    if type(value) in (list, tuple):
        return type(value)(_map_nested(function, item) for item in value)
    return value


def write_torch_file(path: Path, value: Any) -> None:
    """With all tensors on the CPU, so that any machine opens it. It goes straight to the disk, without a copy."""
    on_cpu = _map_nested(torch.Tensor.cpu, value)
    with writing_atomically(path) as file:
        try:
            torch.save(on_cpu, file)
        except RuntimeError as error:  # after a failed write, torch fails again as it closes the archive
            raise error.__context__ or error from None


def read_on_first_rank(read: Callable[[], Any]) -> Any:
    """`on_first_rank` for a checkpoint. Its tensors travel one by one, as a pickle would take several copies."""
    if world_size() == 1:
        return read()
    content = None

    def read_outline() -> Any:
        nonlocal content
        content = read()
        return _map_nested(lambda tensor: torch.empty_like(tensor, device="meta"), content)

    def pass_on(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.contiguous() if rank() == 0 else torch.empty(tensor.shape, dtype=tensor.dtype)
        if tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), src=0)
        return tensor

    outline = on_first_rank(read_outline)
    return _map_nested(pass_on, content if rank() == 0 else outline)


def load_safely(file: Any, **options: Any) -> Any:
    with torch.serialization.safe_globals(_NUMPY_SCALARS):
        return torch.load(file, weights_only=True, **options)


def read_torch_file(path: Path, device: str = "cpu") -> Any:
    """Load tensors and plain values. No code in the file is run."""
    with reading(path), open(path, "rb") as file:  # opened once: a running job may replace it at any moment
        try:
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch itself checks no CRC
                raise ValueError("a checksum does not match")
            file.seek(0)
            return load_safely(file, map_location=device)
        except Exception as error:
            cause = first_line(error).split(". ")[0]
            if "Weights only" in str(error):
                cause = "it is not a file of tensors and plain values"
            raise UserError(f"damaged, or not a checkpoint ({cause})") from error


def as_checkpoint(checkpoint: Any, path: Path) -> dict[str, Any]:
    """What a file of ours holds, in today's form."""
    known = isinstance(checkpoint, dict) and isinstance(checkpoint.get("format_version"), int)
    require(known, f"{path} is not a checkpoint of these scripts")
    version = checkpoint["format_version"]
    require(
        version <= FORMAT_VERSION,
        f"{path} has format_version {version}, and this code reads up to {FORMAT_VERSION}; update the code",
    )
    return upgraded(checkpoint)


def read_checkpoint(path: Path) -> dict[str, Any]:
    return as_checkpoint(read_torch_file(path), path)


def peek(path: Path) -> dict[str, Any]:
    """A checkpoint's config and weights, or nothing. What is wrong with the file is told when it is loaded."""
    with suppress(UserError):
        checkpoint = read_checkpoint(path)
        return {"config": checkpoint["config"], "model": checkpoint["model"]}
    return {}


def load_state(model: nn.Module, state: dict[str, torch.Tensor], path: Path, advice: str = "") -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200].rstrip(".")
        raise UserError(f"{path} does not fit this model: {cause}{advice and '; '}{advice}") from error


def load_what_fits(model: nn.Module, state: dict[str, torch.Tensor], path: Path) -> None:
    """Load the tensors that have the same name and shape in the model, and list the others."""
    with suppress(RuntimeError):  # torch loads all the rest before it complains of shapes
        model.load_state_dict(state, strict=False)
    own = model.state_dict()  # only now, as a model may take its shapes from what it loads
    shared = [name for name in own if name in state]
    reshaped = [name for name in shared if own[name].shape != state[name].shape]
    loaded = len(shared) - len(reshaped)
    require(loaded, f"nothing in {path} fits this model")
    say(f"loaded {loaded} of the model's {len(own)} tensors from {printable(str(path))}")
    others = {
        "not in the checkpoint, so they start afresh": [name for name in own if name not in state],
        "of another shape there, so they start afresh": reshaped,
        "not in this model, so they are left out": [name for name in state if name not in own],
    }
    for reason, names in others.items():
        if names:
            warn(f"{reason}: {', '.join(names)}")


def load_weights(
    model: nn.Module,
    path: Path,
    config: Any,
    translate: Callable[[Any], dict | None] = lambda _: None,
    spare: tuple[str, tuple[str, ...]] | None = None,
    partial: bool = False,
) -> dict[str, Any]:
    """Give `model` the weights in a file, or with `partial` those that fit, and return the checkpoint.

    `translate` returns the state dict in another project's checkpoint, or None if it does not know the file.
    `spare` is a section of the config that may differ, and how the names start of the weights that are then left alone.
    """
    path = or_included(path)
    advice = "name the run folder with --outdir, or the weights with --checkpoint"
    require(path.exists(), f"{path} does not exist; {advice}")
    checkpoint = read_torch_file(path)
    foreign_state = translate(checkpoint)
    if foreign_state is not None:
        checkpoint = {"model": foreign_state, "it": int(checkpoint.get("it", 0)), "t": float(checkpoint.get("t", 0))}
    else:
        checkpoint = as_checkpoint(checkpoint, path)
        if not partial:
            checkpoint["model"] = _weights_of_same_model(checkpoint, model, config, path, spare)
        other_data = list(differences(checkpoint["config"], config, ("data.",)).values())
        if other_data:
            warn(f"{path} was trained on other data: {'; '.join(other_data[:3])}")
    if partial:
        load_what_fits(model, checkpoint["model"], path)
    else:
        author = f"it comes from {checkpoint['script']}.py, and " if "script" in checkpoint else ""
        load_state(model, checkpoint["model"], path, advice=f"{author}--partial loads what fits")
    return checkpoint


def _weights_of_same_model(
    checkpoint: dict[str, Any], model: nn.Module, config: Any, path: Path, spare: tuple[str, tuple[str, ...]] | None
) -> dict[str, torch.Tensor]:
    """Refuse a checkpoint whose `model` section differs, unless only dropout or the spare section does."""
    changes = differences(checkpoint["config"], config, ("model.",))
    spare_section, spare_names = spare or ((), ())
    spared = [text for key, text in changes.items() if key.startswith(spare_section)]
    refused = [text for key, text in changes.items() if text not in spared and not key.endswith(".dropout")]
    problem = f"{path} holds another model, from {checkpoint['script']}.py: {'; '.join(refused[:3])}"
    advice = "repeat that run's overrides, pass its config.yaml as CONFIG, or add --partial to load what fits"
    require(not refused, f"{problem}; {advice}")
    if not spared:
        return checkpoint["model"]
    warn(f"{spared[0]}, so that part starts afresh, and the rest comes from {path}")
    fresh = {name: weight for name, weight in model.state_dict().items() if name.startswith(spare_names)}
    kept = {name: weight for name, weight in checkpoint["model"].items() if not name.startswith(spare_names)}
    return fresh | kept
