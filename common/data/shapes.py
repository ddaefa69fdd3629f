"""A data set of point clouds or of meshes, from a folder or built in, in fixed splits."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from itertools import compress, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.core import ranks
from common.core.errors import UserError, reading, require, some_of
from common.core.files import data_folder, find_files, npy_bytes
from common.core.history import History, Item, mark
from common.core.loader import SPLITS, random_for, random_subset, read_or_replace, split_named, split_of
from common.data import demo_shapes, fitting
from common.data.cache import Made, Prepared, Recipe, digest_of, digest_of_code, fill_cache, load_array, prepare
from common.data.fitting import fit_mesh, place_cubes, sample_nodes
from common.formats import clouds, gltf, meshes, obj, ply, polygons, primx
from common.formats.assets import Assets
from common.formats.primx import IN_PLACE, map_primitives, read_cubes
from common.geometry import outlines, primitives, surfaces, voxels
from common.geometry.primitives import Primitives

MESH_POINTS = 15_000  # as many as PointFlow's files have
MESH_READERS = meshes, gltf, obj, ply, polygons, surfaces  # an edit to one renews what is cached
OUTLYING = 10  # times as far from the middle as three quarters of the clouds reach
PLAIN_SPLIT_FOLDER = "train(ing)?|val(id|idation)?|test(ing)?"  # all that runs without marks know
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


def _absent() -> Any:
    raise TypeError("this kind of shape has no such array")


class Shape(NamedTuple):
    """A point cloud or a mesh. Its arrays are read on demand."""

    name: str
    identity: str  # the same wherever the file lies
    category: str
    points: Callable[[], np.ndarray] = _absent  # [points, 3]
    source: Path | None = None  # the user's file, beside which its caption, picture or embedding lies
    assets: str = ""  # changes whenever its prompts do, or the files that a mesh names
    embedding: Callable[..., np.ndarray] = _absent  # that of a prompt takes a generator, to choose among several
    prompt: Callable[[], Any] | None = None  # its first sentence or picture
    marks: tuple[int, ...] = ()  # of its file and of its geometry
    aliases: tuple[int, ...] = ()
    outline: tuple[float, ...] = ()  # starts with its centre and its radius, in the file's coordinates

    # Of a mesh:
    fit: Callable[[], tuple[Primitives, list[float]]] = _absent  # in half precision, with the way back to the source
    size: int = 0  # in primitives
    file: Path | None = None  # of the fit
    content: str = ""  # changes whenever the primitives do
    tokens: Callable[[], np.ndarray] = _absent  # [primitives, channels], from a VAE
    grid: Callable[[], np.ndarray] | None = None  # coarse signed distances

    def read_cubes(self, numbers: np.ndarray) -> Primitives:
        if self.file:
            return read_cubes(self.file, numbers.tolist())
        return Primitives(*(part.index_select(0, torch.from_numpy(numbers)) for part in self.fit()[0]))


# ---- Folders, splits and categories ----------------------------------------------------------------------------------


def _is_our_output(path: Path, root: Path, has: Callable[[Path], bool]) -> bool:
    """Samples, exports and checkpoints, which lie among the data if --outdir does."""
    folder = path.parent
    if re.fullmatch(r"(samples|interpolation)(\.\d+)?", folder.name) and folder != root:
        is_named_so = re.fullmatch(r"samples\.npy|sample_\d+\.(ply|glb)", path.name)
        signs = folder / "samples.png", folder / "samples.npy", folder.parent / ".lock"
        return bool(is_named_so) and any(map(has, signs))
    if re.fullmatch(r"export(\.\d+)?", folder.name) and folder != root:
        return bool(re.fullmatch(r"\d+_.*_(fitted|reconstructed)\.glb", path.name))
    return bool(re.fullmatch(r"model(_[\w.]+)?\.pt|time\.npy", path.name)) and has(folder / ".lock")


def find_data(root: Path, suffixes: Collection[str]) -> list[Path]:
    """`find_files`, without what the scripts themselves have written."""
    found = find_files(root, suffixes)
    has = cache(Path.exists)
    data = [path for path in found if not _is_our_output(path, root, has)]
    if len(data) < len(found):
        ranks.say(f"{len(found) - len(data):,} files in {root} are a run's own output, and so are left out")
    return data


def check_splits(splits: Mapping[str, Sized], noun: str, path: str | None, needed: str | None) -> None:
    """Print the splits' sizes, and refuse a folder that is too small to train on ("train") or to score that split."""
    sizes = {split: len(items) for split, items in splits.items()}
    counts = ", ".join(f"{size:,} {split}" for split, size in sizes.items())
    ranks.say(f"data: {counts} {noun}")
    too_few = f"{path} has too few {noun} to split ({counts}); about 50 are safe"
    if needed:
        require(sizes["train"] and sizes[needed], too_few)
    if needed == "train":
        require(sum(sizes.values()) >= 3, too_few)
    if not all(sizes.values()):
        ranks.warn(too_few)


def folder_labels(name: Path, only_plain: bool = False) -> tuple[str, str]:
    """The category and the split that a file's folders name, or empty strings."""
    named = [(folder, split_named(folder)) for folder in name.parent.parts]
    if only_plain:
        named = [(folder, split if re.fullmatch(PLAIN_SPLIT_FOLDER, folder.lower()) else "") for folder, split in named]
    splits = [split for _, split in named if split]
    categories = [folder for folder, split in named if not split]
    return categories[0] if categories else "", splits[-1] if splits else ""


def chosen_categories(wanted: Sequence[str], known: set[str]) -> set[str]:
    names = {name: name if name in known else SYNSETS.get(name, name) for name in wanted}
    for name, folder in names.items():
        if folder not in known:
            nearest = ", ".join(difflib.get_close_matches(name, known - {""}, n=20, cutoff=0)) or "none"
            raise UserError(f"data.categories has {name}, which the data lacks; it has {nearest}")
    return set(names.values()) or known


def of_categories(shapes: Mapping[str, Sequence[Shape]], wanted: Sequence[str]) -> dict[str, list[Shape]]:
    chosen = chosen_categories(wanted, {shape.category for part in shapes.values() for shape in part})
    return {split: [shape for shape in part if shape.category in chosen] for split, part in shapes.items()}


def _of_file(root: Path, source: Path, prepared: Prepared, history: History) -> Shape:
    name = source.relative_to(root)
    category, _ = folder_labels(name, history.ignores_lists)
    return Shape(
        str(name),
        prepared.digest,
        category,
        source=source,
        embedding=partial(clouds.embedding_beside, source),
        marks=tuple(map(mark, [prepared.digest, *outlines.cells(prepared.outline)])),
        outline=tuple(prepared.outline),
    )


def _divided(shapes: list[Shape], history: History, obeys_folders: bool = True) -> dict[str, list[Shape]]:
    """Folders that name a split are obeyed.

    A hash of the content places the other files, and takes a tenth of the train folders for each split without one.
    """
    listed = [folder_labels(Path(shape.name), history.ignores_lists)[1] if obeys_folders else "" for shape in shapes]
    named = set(listed)
    stems = Counter(Path(shape.name).stem for shape in shapes)
    found: dict[str, list[Shape]] = {split: [] for split in SPLITS}
    for shape, split in zip(shapes, listed, strict=True):
        stem = Path(shape.name).stem
        shape = shape._replace(aliases=(mark(stem),) if stems[stem] == 1 else ())  # checkpoints without marks hold it
        drawn = split_of(shape.identity)
        is_listed = bool(split) and (split != "train" or drawn in named)
        item = Item(shape.name, shape.marks, split if is_listed else drawn, is_listed)
        found[history.split_of(item)].append(shape)
    return found


# ---- Sets of point clouds --------------------------------------------------------------------------------------------


@lru_cache(maxsize=4096)
def _built_in_points(split: str, index: int) -> np.ndarray:
    parts = demo_shapes.demo_shape(split, index)[1]
    return demo_shapes.shape_surface(parts, 2048, random_for("surface", split, index)).astype(np.float32)


def built_in_embedding(name: str) -> np.ndarray:
    """A stand-in for an image model's features: a vector for the family, plus noise of the shape's own."""
    return random_for("family", name.split("/")[0]).normal(size=16) + random_for("own", name).normal(0, 0.5, 16)


def built_in_clouds(count: int) -> dict[str, list[Shape]]:
    """`count` shapes for training, and a few more to hold out."""

    def shape(split: str, index: int, name: str) -> Shape:
        points = partial(_built_in_points, split, index)
        embedding = partial(built_in_embedding, name)
        return Shape(name, name, name.split("/")[0], points, embedding=embedding, marks=(mark(name),))

    names = {split: enumerate(demo_shapes.shape_names(split, count)) for split in SPLITS}
    return {split: [shape(split, index, name) for index, name in names[split]] for split in SPLITS}


def _convert(cache: Path, source: Path, assets: Assets) -> Made:
    with reading(source):
        geometry = clouds.read_geometry(source, assets)
        points = clouds.as_cloud(geometry, MESH_POINTS)
    outline = outlines.outline_of_points(points) if geometry.ndim == 2 else outlines.outline_of_mesh(geometry)
    if source.suffix.lower() == ".npy":
        return Made(source, len(points), outline)
    content = npy_bytes(points)
    file = cache / f"{digest_of(points.tobytes())}.npy"
    is_there = file.is_file() and file.read_bytes() == content
    return Made(file, len(points), outline, None if is_there else content)


def _mapped(file: str) -> np.ndarray:
    with reading(file):
        return clouds.map_npy(Path(file))


def folder_clouds(
    path: str | None, cache_dir: str, categories: Sequence[str], history: History | None = None
) -> dict[str, list[Shape]]:
    """Each split of a folder, in an order that does not depend on the files' names."""
    history = history or History()
    root = data_folder(path, "PointFlow's ShapeNetCore.v2.PC15k, or any folder of point clouds or meshes").resolve()
    sources = ranks.on_first_rank(partial(find_data, root, clouds.SUFFIXES))
    sources = [source for source in sources if not source.name.endswith(clouds.EMBEDDING)]
    require(sources, f"{root} holds no point clouds or meshes ({' '.join(clouds.SUFFIXES)})")
    category = {source: folder_labels(source.relative_to(root), history.ignores_lists)[0] for source in sources}
    chosen = chosen_categories(categories, set(category.values()))
    cache = Path(cache_dir).expanduser().resolve()
    settings = f"points {MESH_POINTS} {digest_of_code(*MESH_READERS, clouds, outlines)}"
    recipe = Recipe(cache, settings, partial(_convert, cache))
    ready = prepare(recipe, root, [source for source in sources if category[source] in chosen])
    shapes = [
        _of_file(root, source, prepared, history)._replace(points=partial(_mapped, prepared.file))
        for source, prepared in sorted(ready.items(), key=lambda item: item[1])
    ]
    return _divided(shapes, history)


def check_units(splits: Mapping[str, Sequence[Shape]], history: History) -> None:
    """Refuse clouds that are far larger, smaller or farther out than most. A run keeps those that it has trained on."""
    shapes = [shape for part in splits.values() for shape in part]
    centres, radii = np.split(np.array([shape.outline[:4] for shape in shapes]), [3], 1)
    radius = radii[:, 0]
    reach = np.hypot(np.linalg.norm(centres - np.median(centres, 0), axis=1), radius)
    is_odd = reach > (OUTLYING * np.quantile(reach, 0.75, method="lower") or np.inf)
    is_odd |= radius < np.quantile(radius, 0.25, method="higher") / OUTLYING
    names = [shape.name for shape in compress(shapes, is_odd) if not history.has_trained(shape)]
    advice = "mend or remove it if it has stray points or other units, or set data.rescale=true"
    problem = f"over {OUTLYING} times as large, as small or as far out as most shapes"
    require(not names, f"{some_of(names)}: {problem}; {advice}")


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


def rescaled(cloud: Shape) -> Shape:
    """The cloud centred, with a longest side of 1."""
    return cloud._replace(points=_Rescaled(cloud.points))


def draw_points(cloud: Shape, size: int, rng: np.random.Generator, all_points: bool = False) -> Tensor:
    """[pieces, size, 3] in random order: one piece, or enough for `all_points`. Points repeat only if needed."""
    load = cloud.points
    points = load.load_stored() if isinstance(load, _Rescaled) else load()
    count = math.ceil(len(points) / size) * size if all_points else size
    points = points[np.resize(rng.choice(len(points), min(count, len(points)), replace=False), count)]
    if isinstance(load, _Rescaled):  # only now, as they are few
        points = load.rescale(points)
    return torch.from_numpy(points.astype(np.float32)).view(-1, size, 3)


def fixed_points(clouds: Sequence[Shape], size: int, device: torch.device, indices: Sequence[int]) -> Tensor:
    """[B, size, 3]: the same points of these clouds at every call, and in every run."""
    points = [draw_points(clouds[i], size, random_for("fixed", clouds[i].identity)) for i in indices]
    return torch.cat(points).to(device)


def _moments(cloud: Shape) -> np.ndarray:
    """[2, 3]: its mean and its variance."""
    points = cloud.points().astype(float)
    return np.stack([points.mean(0), points.var(0)])


def measure_points(clouds: Sequence[Shape]) -> tuple[Tensor, Tensor]:
    """The points' mean [3], and one standard deviation for all axes. Each cloud counts the same. All ranks call."""
    moments = np.zeros((len(clouds), 2, 3))
    shares = ranks.gather([_moments(cloud) for cloud in ranks.progress(ranks.my_share(clouds), "measuring")])
    for rank, share in enumerate(shares):
        moments[rank :: len(shares)] = np.reshape(share, (-1, 2, 3))
    means, variances = moments[:, 0].copy(), moments[:, 1].copy()
    for cloud, mean, variance in zip(clouds, means, variances, strict=True):
        is_coarse = 0 < 1e5 * math.sqrt(variance.max()) < np.abs(mean).max()  # two digits are left
        require(not is_coarse, f"{cloud.name} is too far from the origin for single precision; set data.rescale=true")
    deviation = math.sqrt((variances.mean(0) + means.var(0)).mean())
    require(deviation > 0, "all points of the training shapes are the same")
    return torch.tensor(means.mean(0)), torch.tensor(deviation)


# ---- Meshes' fits: a file in PrimX's layout for each mesh, named by a hash of the mesh's files ----------------------

# An edit to the fitting code gives new fits by itself. To keep the old ones, set FIT_CODE to `fitting_code()`.
FIT_VERSION = 2
FIT_CODE = "bf0d135c98c4e2291ce00e1509614dc4"  # the code that makes the fits of this version


def fitting_code() -> str:
    return digest_of_code(*MESH_READERS, voxels, primitives, fitting)


def _fit_file(cache: Path, count: int, version: str, source: Path, assets: meshes.Assets) -> Made:
    if source.suffix.lower() == ".pt":
        centres = primx.read_primitives(source)[0].srt[:, 1:].double().numpy()
        return Made(source, len(centres), outlines.outline_of_points(centres))
    with reading(source):
        mesh = meshes.read_mesh(source, assets)
        settings = " ".join([digest_of(source.read_bytes()), str(count), version, *["anew"] * assets.is_read_anew])
    file = cache / f"{digest_of(settings.encode(), *assets.values())}.pt"
    outline = outlines.outline_of_mesh(mesh.triangles)
    with suppress(UserError):  # it is not there, or damaged
        return Made(file, len(primx.read_primitives(file)[0].srt), outline)
    try:
        return Made(file, count, outline, primx.encode_primitives(*fitting.fit_mesh(mesh, count)))
    except UserError as error:
        raise UserError(f"{source}: {error}") from error
    except Exception as error:  # no fault of the file's, so it keeps its traceback
        raise RuntimeError(f"the fitting code failed on {source}") from error


def fitting_recipe(cache: Path, count: int) -> Recipe:
    code = fitting_code()
    version = str(FIT_VERSION) if code == FIT_CODE else f"{FIT_VERSION} {code}"
    settings = f"primitives {count} {version} {code} {digest_of_code(outlines)}"
    return Recipe(cache, settings, partial(_fit_file, cache, count, version))


def fit_folder(root: Path, cache: Path, count: int) -> dict[str, Prepared]:
    """The fit of each mesh below `root`, by its name there. PrimX's own files are their own fits."""
    sources = ranks.on_first_rank(partial(find_data, root, (*meshes.SUFFIXES, ".pt")))
    require(sources, f"{root} holds no meshes ({' '.join(meshes.SUFFIXES)}) and no fitted primitives (.pt)")
    fits = prepare(fitting_recipe(cache, count), root, sources)
    lacking = [(source, fit.absent) for source, fit in fits.items() if fit.absent]
    for source, absent in lacking[:10]:
        ranks.warn(f"{source}: {', '.join(absent)} not found or not readable; plain colours stand in")
    if lacking[10:]:
        ranks.warn(f"{len(lacking[10:]):,} more meshes lack a texture or material")
    return {str(source.relative_to(root)): fit for source, fit in fits.items()}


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


# ---- Sets of meshes --------------------------------------------------------------------------------------------------


class Shapes(list[Shape]):
    """The shapes of one split. Their cubes are numbered shape by shape."""

    def __init__(self, shapes: list[Shape]) -> None:
        super().__init__(shapes)
        self.starts = np.cumsum([0] + [shape.size for shape in shapes])
        self.cubes = int(self.starts[-1])

    def _read_from(self, numbers: np.ndarray, owner: int) -> Primitives:
        return self[owner].read_cubes(numbers % self[owner].size)  # a stand-in may be smaller

    def read_cubes(self, numbers: np.ndarray) -> Primitives:
        owners = np.searchsorted(self.starts, numbers, side="right") - 1
        parts = []
        for first, last in pairwise([0, *np.flatnonzero(np.diff(owners)) + 1, len(numbers)]):
            owner = int(owners[first])
            read = partial(self._read_from, numbers[first:last] - self.starts[owner])
            parts.append(read_or_replace(read, owner, len(self)))
        return Primitives(*map(torch.cat, zip(*parts, strict=True)))


@lru_cache(maxsize=512)
def _built_in_fit(split: str, index: int, count: int) -> tuple[Primitives, list[float]]:
    _, parts = demo_shapes.demo_shape(split, index)
    srt = place_cubes(demo_shapes.shape_surface(parts, 16 * count, random_for("fit")), count)
    values = sample_nodes(srt, partial(demo_shapes.shape_field, parts)).values
    return Primitives(srt.half(), values.half()), IN_PLACE


def built_in_meshes(shapes: int, count: int) -> dict[str, Shapes]:
    """`shapes` for training and a few more to hold out, of `count` primitives each."""

    def with_fit(shape: Shape, split: str, index: int) -> Shape:
        parts = np.concatenate([np.hstack(part) for part in demo_shapes.demo_shape(split, index)[1]])
        fit = partial(_built_in_fit, split, index, count)
        return shape._replace(fit=fit, size=count, content=f"{count} {parts.tolist()}")

    clouds = built_in_clouds(shapes)
    return {split: Shapes([with_fit(shape, split, i) for i, shape in enumerate(clouds[split])]) for split in SPLITS}


def folder_meshes(path: str | None, cache_dir: str, count: int, history: History | None = None) -> dict[str, Shapes]:
    """Each split of a folder, in an order that does not depend on the files' names. Meshes are fitted first."""
    history = history or History()
    root = data_folder(path, "any folder of meshes, such as Google Scanned Objects or Objaverse").resolve()
    fits = fit_folder(root, Path(cache_dir).expanduser().resolve(), count)
    shapes = []
    for name, fit in sorted(fits.items(), key=lambda item: item[1]):
        file = Path(fit.file)
        shape = _of_file(root, root / name, fit, history)._replace(
            fit=partial(map_primitives, file),
            size=fit.size,
            file=file,
            content=f"{fit.digest} {file.name}",
            assets=fit.assets,
        )
        shapes.append(shape)
    return {split: Shapes(part) for split, part in _divided(shapes, history, not history.ignores_lists).items()}


def with_encodings(
    shapes: dict[str, list[Shape]], cache_dir: str, encoders: Mapping[str, tuple[str, Callable[[Primitives], Tensor]]]
) -> dict[str, list[Shape]]:
    """The meshes, with more fields. For each, `encoders` has a name in the cache and its maker. All ranks call."""
    root = Path(cache_dir).expanduser().resolve() / "latents"
    makers = {}

    def make(encode: Callable[[Primitives], Tensor], shape: Shape) -> np.ndarray:
        return encode(shape.fit()[0]).cpu().numpy()

    def encoded(shape: Shape) -> Shape:
        fields: dict[str, Any] = {}
        for field, (folder, encode) in encoders.items():
            file = root / folder / f"{digest_of(shape.content.encode())}.npy"
            makers[file] = partial(make, encode, shape)
            fields[field] = partial(load_array, file)
        return shape._replace(**fields)

    shapes = {split: [encoded(shape) for shape in part] for split, part in shapes.items()}
    fill_cache(makers, "latents")
    return shapes


def measure_tokens(shapes: list[Shape], most: int = 1000) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation, over at most `most` shapes."""
    tokens = torch.cat([torch.from_numpy(shape.tokens()) for shape in random_subset(shapes, most)])
    return tokens.mean(0), tokens.std(0, correction=0).clamp(min=1e-6)
