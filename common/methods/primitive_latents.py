"""Meshes as a generator sees them: a trained VAE's token for each primitive, cached, and points on the surface."""

import json
import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.core import ranks
from common.core.checkpoint import check_format, load_state, read_torch_file
from common.core.config import convert, flatten
from common.core.errors import UserError, reading, require
from common.core.loader import random_for, random_subset
from common.data.cloud_sets import Cloud, built_in_embedding, chosen_categories, folder_labels
from common.data.prepared import digest_of, fill_cache, load_array
from common.data.primitive_fitting import fit_mesh
from common.data.primitive_sets import Shape, built_in_shapes, folder_shapes
from common.evaluation.meshing import export_glb, extract_surface
from common.formats import meshes, primx
from common.formats.clouds import embedding_beside
from common.geometry.primitives import Primitives
from common.geometry.surfaces import sample_surface


class StoredVAE(NamedTuple):
    config: dict[str, Any]  # the keys that shape it
    weights: dict[str, Tensor]
    script: str | None  # that trained it; None for the priors' own copy, which was checked when they took it
    probe: dict[str, Tensor]  # what that script made of fixed cubes, if it said


def find_vae(path: Path, earlier: dict[str, Any]) -> StoredVAE:
    """The copy in an `earlier` checkpoint of the priors, or else the VAE in the checkpoint at `path`."""
    kept = flatten(earlier.get("config", {})).get("model.primitives.vae")
    if kept:
        ranks.say(f"the priors' checkpoint holds their VAE, so {path} is not read")
        weights = {name: weight for name, weight in earlier["model"].items() if name.startswith("vae.")}
        weights = {name.removeprefix("vae.network."): weight for name, weight in weights.items()}
        return StoredVAE(json.loads(kept), weights, None, {})
    require(path.is_file(), f"model.vae_checkpoint is {path}, which is no file; train_vae.py writes one")
    checkpoint = read_torch_file(path)
    check_format(checkpoint, path)
    data = checkpoint["config"]["data"]
    keys = ("num_prims", "incl_srt")
    require(data.keys() >= set(keys), f"model.vae_checkpoint is {path}, which train_vae.py did not write")
    config = {"data": {key: data[key] for key in keys}, "model": checkpoint["config"]["model"]}
    probe = {key: value for key, value in checkpoint.items() if key.startswith("probe_")}
    return StoredVAE(config, checkpoint["model"], checkpoint["script"], probe)


def rebuild_vae(stored: StoredVAE, script: ModuleType, path: Path) -> tuple[Any, Any]:
    """The VAE and its config, by the classes of `script`: train_vae.py or a copy, which must compute the same."""
    try:
        config = convert(script.Config, stored.config)
        vae = script.VAE(config)
        load_state(vae, stored.weights, path)
        if stored.probe:
            for key, ours in script.probe(vae, config.data.incl_srt).items():
                theirs = stored.probe[key]
                is_same = ours.shape == theirs.shape and (ours - theirs).norm() <= 1e-3 * theirs.norm()
                require(is_same, "its results differ")
    except UserError as error:
        author = f"{stored.script}.py" if stored.script not in (None, script.__name__) else "another version of it"
        problem = f"{script.__name__}.py does not build the VAE in {path}, which comes from {author} ({error})"
        raise UserError(f"{problem}; in PrimitiveVAE, import the script that trained it as train_vae") from error
    if stored.script not in (None, script.__name__):
        verdict = "they compute the same" if stored.probe else "if its model differs, import it in PrimitiveVAE"
        ranks.warn(f"{path} comes from {stored.script}.py, and {script.__name__}.py builds it here; {verdict}")
    return vae.eval().requires_grad_(False), config


def resolution_for(primitives: Primitives) -> int:
    """Marching cubes' cells along the longest side. They are about as fine as the primitives' own nodes."""
    return round(6 * math.sqrt(len(primitives.srt)))


def surface_points(primitives: Primitives, count: int) -> np.ndarray:
    """[count, 3], spread evenly over the surface. If there is none, the cubes' centres stand in for it."""
    if ranks.signals_received:  # the result will be discarded, and samples that were cut short are the slowest to mesh
        return np.zeros((count, 3), np.float32)
    vertices, faces, _ = extract_surface(primitives, resolution_for(primitives))
    if not len(faces):
        return np.resize(primitives.srt[:, 1:].float().cpu().numpy(), (count, 3))
    return sample_surface(vertices[faces], count, random_for("surface"))[0].astype(np.float32)


@lru_cache(maxsize=2048)
def _fitted_surface(shape: Shape, count: int) -> np.ndarray:
    return surface_points(shape.load()[0], count)


def _fitted(shape: Shape) -> Primitives:
    return shape.load()[0]


def encoded_shapes(
    data: Any, size: int, encode: Callable[[Primitives], Tensor], state: dict[str, Tensor]
) -> dict[str, list[Cloud]]:
    """The shapes that a config's `data` section names, as `size` tokens each. All ranks call.

    The cache is keyed by a shape's primitives, and by the `state` of the network in `encode`.
    """
    root = data.path
    is_demo = data.dataset == "demo"
    shapes = built_in_shapes(data.demo_shapes, size) if is_demo else folder_shapes(root, data.cache_dir, size)
    weights = digest_of(*(weight.cpu().numpy().tobytes() for weight in state.values()))
    cache = Path(data.cache_dir).expanduser().resolve() / "latents" / weights
    makers = {}
    labels = {shape.name: folder_labels(Path(shape.name))[0] for part in shapes.values() for shape in part}
    if any(folder_labels(Path(name))[1] for name in labels):
        ranks.warn("folders named train, val or test do not count here: meshes are split by a hash, as for their VAE")
    chosen = chosen_categories(data.categories, set(labels.values()))

    def as_cloud(shape: Shape) -> Cloud:
        require(shape.size == size, f"{shape.name} has {shape.size} primitives, and the VAE's data.num_prims is {size}")
        file = cache / f"{digest_of(shape.content.encode())}.npy"
        makers[file] = lambda: encode(_fitted(shape)).cpu().numpy()
        source = Path(root).expanduser() / shape.name if root else None
        embedding = partial(embedding_beside, source) if source else partial(built_in_embedding, shape.name)
        surface = partial(_fitted_surface, shape, data.num_points)
        cloud = Cloud(shape.name, shape.identity, labels[shape.name], surface, embedding, partial(load_array, file))
        fitted = partial(_fitted, shape)
        return cloud._replace(assets=shape.assets, source=source, primitives=fitted, content=shape.content)

    found = {split: [as_cloud(x) for x in part if labels[x.name] in chosen] for split, part in shapes.items()}
    fill_cache(makers, "latents")
    return found


def measure_tokens(clouds: list[Cloud], most: int = 1000) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation, over at most `most` shapes."""
    tokens = torch.cat([torch.from_numpy(cloud.tokens()) for cloud in random_subset(clouds, most)])
    return tokens.mean(0), tokens.std(0, correction=0).clamp(min=1e-6)


def fit_file(path: Path, count: int) -> Primitives:
    """A mesh's primitives, as the cache would hold them, or those in one of PrimX's files."""
    if path.suffix.lower() == ".pt":
        primitives, _ = primx.read_primitives(path)
        require(len(primitives.srt) == count, f"{path} has {len(primitives.srt)} primitives, and the VAE {count}")
        return primitives
    with reading(path):
        require(path.suffix.lower() in meshes.SUFFIXES, f"it is not a mesh ({' '.join(meshes.SUFFIXES)})")
        mesh = meshes.read_mesh(path, assets := meshes.Assets(path))
    if assets.absent:
        ranks.warn(f"{path}: {', '.join(assets.absent)} not found or not readable; plain colours stand in")
    return Primitives(*(part.half() for part in fit_mesh(mesh, count)[0]))


def write_meshes(folder: Path, shapes: Iterable[Primitives], grid: int = 0, **asset: Any) -> None:
    """A GLB for each shape, in place of earlier ones, which stay if this fails. `asset` is for `export_glb`."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".meshing", dir=folder) as waiting:
        for i, primitives in enumerate(shapes):
            resolution = grid or max(resolution_for(primitives), 128)
            if not export_glb(Path(waiting, f"sample_{i:04d}.glb"), primitives, resolution=resolution, **asset):
                ranks.warn(f"sample {i} has no surface, so it has no GLB file")
        for earlier in folder.glob("sample_*.glb"):
            if earlier.stem.removeprefix("sample_").isdecimal():
                earlier.unlink()
        for file in sorted(Path(waiting).iterdir()):
            file.replace(folder / file.name)
