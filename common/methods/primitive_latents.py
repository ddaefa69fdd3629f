"""Meshes as a generator sees them: a token for each primitive, encoded once and cached, and points on the surface."""

import io
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common.core import ranks, signals
from common.core.errors import reading, require
from common.core.files import write_atomically
from common.core.order import random_for, random_subset
from common.data.cloud_sets import Cloud, built_in_embedding, chosen_categories, folder_labels
from common.data.prepared import ROUND, digest_of
from common.data.primitive_sets import Shape, built_in_shapes, folder_shapes
from common.evaluation.primitive_meshing import export_glb, extract_surface
from common.formats.clouds import embedding_beside
from common.formats.meshes import sample_surface
from common.geometry.primitives import Primitives


def resolution_for(primitives: Primitives) -> int:
    """Marching cubes' cells along the longest side. They are about as fine as the primitives' own nodes."""
    return round(6 * math.sqrt(len(primitives.srt)))


def surface_points(primitives: Primitives, count: int) -> np.ndarray:
    """[count, 3], spread evenly over the surface. If there is none, the cubes' centres stand in for it."""
    if signals.received:  # the result will be discarded, and samples that were cut short are the slowest to mesh
        return np.zeros((count, 3), np.float32)
    vertices, faces, _ = extract_surface(primitives, resolution_for(primitives))
    if not len(faces):
        return np.resize(primitives.srt[:, 1:].float().cpu().numpy(), (count, 3))
    return sample_surface(vertices[faces], count, random_for("surface"))[0].astype(np.float32)


@lru_cache(maxsize=2048)
def _fitted_surface(shape: Shape, count: int) -> np.ndarray:
    return surface_points(shape.load()[0], count)


def _tokens(file: Path) -> np.ndarray:
    with reading(file):
        return np.load(file)


def _is_whole(file: Path) -> bool:
    with suppress(OSError, ValueError, EOFError):
        return np.lib.format.open_memmap(file, mode="r").ndim == 2
    return False


def _fill_cache(files: dict[Path, Shape], encode: Callable[[Primitives], Tensor]) -> None:
    todo = ranks.on_first_rank(lambda: [file for file in files if not _is_whole(file)])
    for start in tqdm(range(0, len(todo), ROUND), "encoding", disable=ranks.rank() > 0 or not todo or None):
        for file in ranks.my_share(todo[start : start + ROUND]):
            np.save(content := io.BytesIO(), encode(files[file].load()[0]).cpu().numpy())
            write_atomically(file, content.getbuffer())
        ranks.gather(None)  # none may read a file before it is written
    ranks.say(f"latents: {len(todo):,} encoded, {len(files) - len(todo):,} ready")


def encoded_shapes(
    data: Any, size: int, encode: Callable[[Primitives], Tensor], state: dict[str, Tensor]
) -> dict[str, list[Cloud]]:
    """The shapes that a config's `data` section names, as `size` tokens each. All ranks call.

    The cache is keyed by a shape's primitives, and by the `state` of the network in `encode`.
    """
    root, is_demo = data.path, data.dataset == "demo"
    shapes = built_in_shapes(data.demo_shapes, size) if is_demo else folder_shapes(root, data.cache_dir, size)
    weights = digest_of(*(weight.cpu().numpy().tobytes() for weight in state.values()))
    cache, files = Path(data.cache_dir).expanduser().resolve() / "latents" / weights, {}
    labels = {shape.name: folder_labels(Path(shape.name))[0] for part in shapes.values() for shape in part}
    if any(folder_labels(Path(name))[1] for name in labels):
        ranks.warn("folders named train, val or test do not count here: meshes are split by a hash, as for their VAE")
    chosen = chosen_categories(data.categories, set(labels.values()))

    def as_cloud(shape: Shape) -> Cloud:
        require(shape.size == size, f"{shape.name} has {shape.size} primitives, and the VAE's data.num_prims is {size}")
        files[file := cache / f"{digest_of(shape.content.encode())}.npy"] = shape
        beside = partial(embedding_beside, Path(root or "").expanduser() / shape.name)
        embedding = beside if root else partial(built_in_embedding, shape.name)
        surface = partial(_fitted_surface, shape, data.num_points)
        return Cloud(shape.name, shape.mark, labels[shape.name], surface, embedding, partial(_tokens, file))

    found = {split: [as_cloud(x) for x in part if labels[x.name] in chosen] for split, part in shapes.items()}
    _fill_cache(files, encode)
    return found


def measure_tokens(clouds: list[Cloud], most: int = 1000) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation, over at most `most` shapes."""
    tokens = torch.cat([torch.from_numpy(cloud.tokens()) for cloud in random_subset(clouds, most)])
    return tokens.mean(0), tokens.std(0, correction=0).clamp(min=1e-6)


def write_meshes(folder: Path, shapes: Iterable[Primitives]) -> None:
    """A GLB for each shape, in place of earlier ones."""
    for earlier in folder.glob("sample_*.glb"):
        if earlier.stem.removeprefix("sample_").isdecimal():
            earlier.unlink()
    for i, primitives in enumerate(shapes):
        if not export_glb(folder / f"sample_{i:04d}.glb", primitives, resolution=max(resolution_for(primitives), 128)):
            ranks.warn(f"sample {i} has no surface, so it has no GLB file")
