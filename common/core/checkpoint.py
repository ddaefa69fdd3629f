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
from common.core.errors import UserError, first_line, printable, reading, require
from common.core.ranks import say, warn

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
            cause = first_line(error).split(". ")[0]
            if "Weights only" in str(error):
                cause = "it is not a file of tensors and plain values"
            raise UserError(f"damaged, or not a checkpoint ({cause})") from error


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
        checkpoint = read_torch_file(path)
        check_format(checkpoint, path)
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
    advice = "name the run folder with --outdir, or the weights with --checkpoint"
    require(path.exists(), f"{path} does not exist; {advice}")
    checkpoint = read_torch_file(path)
    foreign_state = translate(checkpoint)
    if foreign_state is not None:
        checkpoint = {"model": foreign_state, "it": int(checkpoint.get("it", 0)), "t": float(checkpoint.get("t", 0))}
    else:
        check_format(checkpoint, path)
        if not partial:
            checkpoint["model"] = _weights_of_same_model(checkpoint, model, config, path, spare)
        other_data = list(differences(checkpoint["config"], config, ("data.",)).values())
        if other_data:
            warn(f"{path} was trained on other data: {'; '.join(other_data[:3])}")
    if partial:
        load_what_fits(model, checkpoint["model"], path)
    else:
        load_state(model, checkpoint["model"], path, advice="--partial loads what fits")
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
