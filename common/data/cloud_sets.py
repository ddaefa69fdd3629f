"""A data set of point clouds: a folder of files or the built-in shapes, in fixed splits."""

import difflib
import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.core import ranks
from common.core.errors import UserError, reading, require
from common.core.files import npy_bytes
from common.core.loader import SPLITS, random_for, split_of
from common.data import demo_shapes
from common.data.prepared import Recipe, data_folder, digest_of, digest_of_code, find_data, prepare
from common.formats import clouds, gltf, meshes
from common.formats.assets import Assets
from common.geometry import surfaces
from common.geometry.primitives import Primitives

MESH_POINTS = 15_000  # as many as PointFlow's files have
OUTLYING = 10  # times as far from the middle as three quarters of the clouds reach
SPLIT_FOLDERS = {split: split for split in SPLITS}
SPLIT_FOLDERS |= {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
SYNSETS = {  # of the ShapeNet categories that papers use
    "airplane": "02691156",
    "bench": "02828884",
    "bottle": "02876657",
    "cabinet": "02933112",
    "car": "02958343",
    "chair": "03001627",
    "lamp": "03636649",
    "monitor": "03211117",
    "mug": "03797390",
    "rifle": "04090263",
    "sofa": "04256520",
    "speaker": "03691459",
    "table": "04379243",
    "telephone": "04401088",
    "vessel": "04530566",
}


def _nothing() -> np.ndarray:
    return np.zeros(0, np.float32)


class Cloud(NamedTuple):
    name: str
    identity: str  # the same wherever the file lies
    category: str
    load: Callable[[], np.ndarray]  # [points, 3]
    embedding: Callable[..., np.ndarray] = _nothing  # that of a prompt takes a generator, to choose among several
    tokens: Callable[[], np.ndarray] = _nothing  # [primitives, channels], for a mesh that a VAE has encoded
    assets: str = ""  # for such a mesh: changes whenever the files that it names do, or a shape's prompts
    source: Path | None = None  # the user's file, beside which its caption or picture lies
    primitives: Callable[[], Primitives] | None = None  # of such a mesh,
    content: str = ""  # and what changes whenever they do
    prompt: Callable[[], Any] | None = None  # its first sentence or picture


def chosen_categories(wanted: Sequence[str], known: set[str]) -> set[str]:
    names = {name: name if name in known else SYNSETS.get(name, name) for name in wanted}
    for name, folder in names.items():
        if folder not in known:
            nearest = ", ".join(difflib.get_close_matches(name, known - {""}, n=20, cutoff=0)) or "none"
            raise UserError(f"data.categories has {name}, which the data lacks; it has {nearest}")
    return set(names.values()) or known


@lru_cache(maxsize=4096)
def _built_in(split: str, index: int) -> np.ndarray:
    parts = demo_shapes.demo_shape(split, index)[1]
    return demo_shapes.shape_surface(parts, 2048, random_for("surface", split, index)).astype(np.float32)


def built_in_embedding(name: str) -> np.ndarray:
    """A stand-in for an image model's features: a vector for the family, plus noise of the shape's own."""
    return random_for("family", name.split("/")[0]).normal(size=16) + random_for("own", name).normal(0, 0.5, 16)


def built_in_clouds(count: int, categories: Sequence[str]) -> dict[str, list[Cloud]]:
    """`count` shapes for training and a few more to hold out, less those of other categories."""
    families = chosen_categories(categories, set(demo_shapes.FAMILIES))
    found = {}
    for split in SPLITS:
        names = enumerate(demo_shapes.shape_names(split, count))
        every = [
            Cloud(name, name, name.split("/")[0], partial(_built_in, split, index), partial(built_in_embedding, name))
            for index, name in names
        ]
        found[split] = [cloud for cloud in every if cloud.category in families]
    return found


def _convert(cache: Path, source: Path, assets: Assets) -> tuple[Path, int, memoryview | None]:
    with reading(source):
        points = clouds.read_cloud(source, MESH_POINTS, assets)
    if source.suffix.lower() == ".npy":
        return source, len(points), None
    content = npy_bytes(points)
    file = cache / f"{digest_of(points.tobytes())}.npy"
    is_there = file.is_file() and file.read_bytes() == content
    return file, len(points), None if is_there else content


def _mapped(file: str) -> np.ndarray:
    with reading(file):
        return clouds.map_npy(Path(file))


def folder_labels(name: Path) -> tuple[str, str]:
    """The category and the split that a file's folders name, or empty strings."""
    folders = name.parent.parts
    splits = [SPLIT_FOLDERS[folder.lower()] for folder in folders if folder.lower() in SPLIT_FOLDERS]
    categories = [folder for folder in folders if folder.lower() not in SPLIT_FOLDERS]
    return categories[0] if categories else "", splits[-1] if splits else ""


def folder_clouds(path: str | None, cache_dir: str, categories: Sequence[str]) -> dict[str, list[Cloud]]:
    """Each split of a folder, in an order that does not depend on the files' names.

    Folders named train, val and test are obeyed. A hash of the content places the other files, and takes a tenth
    of the train folders for each split that has no folder.
    """
    root = data_folder(path, "PointFlow's ShapeNetCore.v2.PC15k will do, or any folder of point clouds or meshes")
    sources = ranks.on_first_rank(partial(find_data, root, clouds.SUFFIXES))
    sources = [source for source in sources if not source.name.endswith(clouds.EMBEDDING)]
    require(sources, f"{root} holds no point clouds or meshes ({' '.join(clouds.SUFFIXES)})")
    labels = {source: folder_labels(source.relative_to(root)) for source in sources}
    chosen = chosen_categories(categories, {category for category, _ in labels.values()})
    labels = {source: label for source, label in labels.items() if label[0] in chosen}
    named = {split for _, split in labels.values()}
    cache = Path(cache_dir).expanduser().resolve()
    settings = f"points {MESH_POINTS} {digest_of_code(clouds, meshes, gltf, surfaces)}"
    ready = prepare(Recipe(cache, settings, partial(_convert, cache)), root, list(labels))
    found: dict[str, list[Cloud]] = {split: [] for split in SPLITS}
    for source, (digest, file, *_) in sorted(ready.items(), key=lambda item: item[1]):
        category, split = labels[source]
        drawn = split_of(digest)
        if not split or (split == "train" and drawn not in named):
            split = drawn
        readers = partial(_mapped, file), partial(clouds.embedding_beside, source)
        found[split].append(Cloud(str(source.relative_to(root)), digest, category, *readers, source=source))
    return found


# ---- Taking points from clouds of any size ---------------------------------------------------------------------------


class _Rescaled:
    """Loads a cloud centred, with a longest side of 1. Its box is measured once in each process."""

    def __init__(self, load_stored: Callable[[], np.ndarray]) -> None:
        self.load_stored = load_stored

    @cached_property
    def _box(self) -> tuple[np.ndarray, float]:
        points = self.load_stored()
        low, high = points.min(0).astype(float), points.max(0).astype(float)
        return (low + high) / 2, (high - low).max() or 1

    def rescale(self, points: np.ndarray) -> np.ndarray:
        centre, side = self._box
        return (points.astype(float) - centre) / side

    def __call__(self) -> np.ndarray:
        return self.rescale(self.load_stored())


def rescaled(cloud: Cloud) -> Cloud:
    """The cloud centred, with a longest side of 1."""
    return cloud._replace(load=_Rescaled(cloud.load))


def draw_points(cloud: Cloud, size: int, rng: np.random.Generator, all_points: bool = False) -> Tensor:
    """[pieces, size, 3] in random order: one piece, or enough for `all_points`. Points repeat only if needed."""
    load = cloud.load
    points = load.load_stored() if isinstance(load, _Rescaled) else load()
    count = math.ceil(len(points) / size) * size if all_points else size
    points = points[np.resize(rng.choice(len(points), min(count, len(points)), replace=False), count)]
    if isinstance(load, _Rescaled):  # only now, as they are few
        points = load.rescale(points)
    return torch.from_numpy(points.astype(np.float32)).view(-1, size, 3)


def fixed_points(clouds: Sequence[Cloud], size: int, device: torch.device, indices: Sequence[int]) -> Tensor:
    """[B, size, 3]: the same points of these clouds at every call, and in every run."""
    points = [draw_points(clouds[i], size, random_for("fixed", clouds[i].identity)) for i in indices]
    return torch.cat(points).to(device)


def _moments(clouds: Sequence[Cloud]) -> tuple[np.ndarray, np.ndarray]:
    """Each cloud's mean and variance, [clouds, 3]."""
    means = np.zeros((len(clouds), 3))
    variances = np.zeros((len(clouds), 3))
    for index, cloud in enumerate(clouds):
        points = cloud.load().astype(float)
        means[index] = points.mean(0)
        variances[index] = points.var(0)
    return means, variances


def _are_usual(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Which clouds do not reach far beyond most, as one in another unit or with a stray point does."""
    reach = np.sqrt((np.square(means - np.median(means, 0)) + variances).sum(1))
    return reach <= (OUTLYING * np.quantile(reach, 0.75, method="lower") or np.inf)


def usual_clouds(clouds: Sequence[Cloud]) -> list[Cloud]:
    return list(compress(clouds, _are_usual(*_moments(clouds))))


def measure(clouds: Sequence[Cloud]) -> tuple[Tensor, Tensor]:
    """The mean [3] of the usual clouds' points, and one standard deviation for all axes. Each cloud counts the same."""
    means, variances = _moments(clouds)
    is_usual = _are_usual(means, variances)
    outliers = [cloud.name for cloud in compress(clouds, ~is_usual)]
    if outliers:
        names = ", ".join(outliers[:10]) + (f" and {len(outliers) - 10:,} more" if outliers[10:] else "")
        problem = (
            f"{names}: over {OUTLYING} times as large or as far out as most shapes, so left out of the normalisation"
        )
        ranks.warn(f"{problem}. Look for stray points, or for other units set data.rescale=true")
    means, variances = means[is_usual], variances[is_usual]
    for cloud, mean, variance in zip(compress(clouds, is_usual), means, variances, strict=True):
        is_coarse = 0 < 1e5 * math.sqrt(variance.max()) < np.abs(mean).max()  # two digits are left
        require(not is_coarse, f"{cloud.name} is too far from the origin for single precision; set data.rescale=true")
    deviation = math.sqrt((variances.mean(0) + means.var(0)).mean())
    require(deviation > 0, "all points of the training shapes are the same")
    return torch.tensor(means.mean(0)), torch.tensor(deviation)
