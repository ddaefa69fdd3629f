"""The VAE under a generator of meshes: which one a job must use, and the cache of what it encodes."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.core import ranks
from common.core.errors import require
from common.data.cache import digest_of, fill_cache, load_array
from common.data.shapes import Shape
from common.geometry.primitives import Primitives
from common.training.checkpoint import read_checkpoint
from common.training.run import Run

PREFIX = "vae.network."  # of the VAE's weights in a generator's checkpoint


class StoredVAE(NamedTuple):
    settings: str  # the keys of its config that shape it, as JSON
    weights: dict[str, Tensor]
    path: Path

    @property
    def digest(self) -> str:
        return digest_of(*(weight.numpy().tobytes() for weight in self.weights.values()))


def copy_in(checkpoint: dict[str, Any], path: Path) -> StoredVAE:
    """The VAE on which the priors in this checkpoint were trained."""
    weights = {name.removeprefix(PREFIX): x for name, x in checkpoint["model"].items() if name.startswith(PREFIX)}
    return StoredVAE(checkpoint["config"]["model"]["primitives"]["vae"], weights, path)


def _read_new(run: Run, path: Path, script: str) -> StoredVAE:
    named = f"model.vae_checkpoint is {path}"
    require(path.is_file(), f"{named}, which is no file; train_vae.py writes one")
    checkpoint = read_checkpoint(path)
    problem = f"{named}, which comes from {checkpoint['script']}.py and not from {script}.py"
    advice = f"if that is your copy of train_vae.py, import it as train_vae in {run.script.name}"
    require(checkpoint["script"] == script, f"{problem}; {advice}")
    require(checkpoint["it"] or checkpoint["started_from"], f"{named}, which has not trained yet")
    run.splits.inherit(checkpoint)
    config = checkpoint["config"]
    settings = {"data": {key: config["data"][key] for key in ("num_prims", "incl_srt")}, "model": config["model"]}
    return StoredVAE(json.dumps(settings), checkpoint["model"], path)


def _keep_own(run: Run, path: Path) -> StoredVAE:
    own = copy_in(run.stored, run.path)
    first = Path(run.stored["config"]["model"]["vae_checkpoint"]).expanduser()
    named = read_checkpoint(path) if path.is_file() else {"model": {}}
    weights = named["model"]
    if weights.keys() == own.weights.keys() and all(weights[name].equal(own.weights[name]) for name in weights):
        run.splits.inherit(named)
        return own
    problem = f"model.vae_checkpoint is {path}, but these priors were trained on another VAE, from {first}"
    advice = "name that, or train new ones with another --outdir"
    require(path == first or not (run.trains or path.exists()), f"{problem}; {advice}")
    ranks.say(f"{path} does not hold the VAE of these priors now, so they use their own copy of it")
    ranks.say("for priors on another VAE, start a run with another --outdir")
    return own


def find_vae(run: Run, script: str) -> StoredVAE:
    """That of `model.vae_checkpoint`, which `script` must have trained. Stored priors keep their own copy.

    What it was trained on counts as trained on by the run, so call this before the data is split.
    """
    model = run.config.model
    path = Path(model.vae_checkpoint).expanduser()
    has_copy = any(name.startswith(PREFIX) for name in run.stored.get("model", ()))
    vae = _keep_own(run, path) if has_copy else _read_new(run, path, script)
    model.primitives.vae = vae.settings
    return vae


def _file_of(folder: Path, shape: Shape) -> Path:
    return folder / f"{digest_of(shape.fit_key.encode())}.npy"


def _load(folder: Path, shape: Shape) -> Tensor:
    return torch.from_numpy(load_array(_file_of(folder, shape)))


def cached(
    encode: Callable[[Primitives], Tensor], shapes: Sequence[Shape], cache_dir: str, name: str
) -> Callable[[Shape], Tensor]:
    """Encode each mesh once, and return a reader of the results. `name` changes whenever they do. All ranks call."""

    def make(shape: Shape) -> Any:
        return encode(shape.fit()[0]).cpu().numpy()

    folder = Path(cache_dir).expanduser().resolve() / "latents" / name
    if shapes:
        fill_cache({_file_of(folder, shape): partial(make, shape) for shape in shapes}, "latents")
    return partial(_load, folder)
