"""A data set of primitives: fitted meshes, PrimX's own files or built-in shapes, split by shape."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from common.core import ranks
from common.core.errors import UserError, reading, require
from common.core.loader import SPLITS, random_for, read_or_replace, split_of
from common.data import demo_shapes, primitive_fitting
from common.data.prepared import Prepared, Recipe, data_folder, digest_of, digest_of_code, find_data, prepare
from common.data.primitive_fitting import place_cubes, sample_nodes
from common.formats import gltf, meshes, primx
from common.formats.primx import IN_PLACE, map_primitives, read_cubes
from common.geometry import primitives, surfaces, voxels
from common.geometry.primitives import Primitives

# ---- Fits: a file in PrimX's layout for each mesh, named by a hash of the mesh's files and the settings --------------

# An edit to the fitting code gives new fits by itself. To keep the old ones, set FIT_CODE to `fitting_code()`.
FIT_VERSION = 2
FIT_CODE = "1b91b4946aa4060dc6fd467a3971cc1a"  # the code that makes the fits of this version


def fitting_code() -> str:
    return digest_of_code(meshes, gltf, surfaces, voxels, primitives, primitive_fitting)


def _fit_file(
    cache: Path, count: int, version: str, source: Path, assets: meshes.Assets
) -> tuple[Path, int, memoryview | None]:
    if source.suffix.lower() == ".pt":
        return source, len(primx.read_primitives(source)[0].srt), None
    with reading(source):
        mesh = meshes.read_mesh(source, assets)
        settings = " ".join([digest_of(source.read_bytes()), str(count), version])
    file = cache / f"{digest_of(settings.encode(), *assets.values())}.pt"
    with suppress(UserError):  # it is not there, or damaged
        return file, len(primx.read_primitives(file)[0].srt), None
    try:
        return file, count, primx.encode_primitives(*primitive_fitting.fit_mesh(mesh, count))
    except UserError as error:
        raise UserError(f"{source}: {error}") from error
    except Exception as error:  # no fault of the file's, so it keeps its traceback
        raise RuntimeError(f"the fitting code failed on {source}") from error


def fitting(cache: Path, count: int) -> Recipe:
    code = fitting_code()
    version = str(FIT_VERSION) if code == FIT_CODE else f"{FIT_VERSION} {code}"
    return Recipe(cache, f"primitives {count} {version} {code}", partial(_fit_file, cache, count, version))


def fit_folder(root: Path, cache: Path, count: int) -> dict[str, Prepared]:
    """The fit of each mesh below `root`, by its name there. PrimX's own files are their own fits."""
    sources = ranks.on_first_rank(partial(find_data, root, (*meshes.SUFFIXES, ".pt")))
    require(sources, f"{root} holds no meshes ({' '.join(meshes.SUFFIXES)}) and no fitted primitives (.pt)")
    fits = prepare(fitting(cache, count), root, sources)
    lacking = [(source, fit.absent) for source, fit in fits.items() if fit.absent]
    for source, absent in lacking[:10]:
        ranks.warn(f"{source}: {', '.join(absent)} not found or not readable; plain colours stand in")
    if lacking[10:]:
        ranks.warn(f"{len(lacking[10:]):,} more meshes lack a texture or material")
    return {str(source.relative_to(root)): fit for source, fit in fits.items()}


# ---- Sets ------------------------------------------------------------------------------------------------------------


class Shape(NamedTuple):
    name: str
    identity: str  # the same wherever the file lies
    size: int  # in primitives
    load: Callable[[], tuple[Primitives, list[float]]]  # in half precision, with the scale and shift back to the source
    content: str = ""  # changes whenever the primitives do
    file: Path | None = None  # of the fit, if there is one
    assets: str = ""  # changes whenever the files that the mesh names do

    def read_cubes(self, numbers: np.ndarray) -> Primitives:
        if self.file:
            return read_cubes(self.file, numbers.tolist())
        return Primitives(*(part.index_select(0, torch.from_numpy(numbers)) for part in self.load()[0]))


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
def _built_in(split: str, index: int, count: int) -> tuple[Primitives, list[float]]:
    _, parts = demo_shapes.demo_shape(split, index)
    srt = place_cubes(demo_shapes.shape_surface(parts, 16 * count, random_for("fit")), count)
    values = sample_nodes(srt, partial(demo_shapes.shape_field, parts)).values
    return Primitives(srt.half(), values.half()), IN_PLACE


def built_in_shapes(shapes: int, count: int) -> dict[str, Shapes]:
    """`shapes` for training and a few more to hold out, of `count` primitives each."""

    def shape(split: str, index: int, name: str) -> Shape:
        parts = np.concatenate([np.hstack(part) for part in demo_shapes.demo_shape(split, index)[1]])
        return Shape(name, name, count, partial(_built_in, split, index, count), f"{count} {parts.tolist()}")

    names = {split: enumerate(demo_shapes.shape_names(split, shapes)) for split in SPLITS}
    return {split: Shapes([shape(split, index, name) for index, name in names[split]]) for split in SPLITS}


def folder_shapes(path: str | None, cache_dir: str, count: int) -> dict[str, Shapes]:
    """Each split of a folder, in an order that does not depend on the files' names. Meshes are fitted first."""
    root = data_folder(path, "Any folder of meshes will do, such as Google Scanned Objects or Objaverse")
    fits = fit_folder(root, Path(cache_dir).expanduser().resolve(), count)
    found: dict[str, list[Shape]] = {split: [] for split in SPLITS}
    for name, fit in sorted(fits.items(), key=lambda item: item[1]):
        file = Path(fit.file)
        content = f"{fit.digest} {file.name}"
        shape = Shape(name, fit.digest, fit.size, partial(map_primitives, file), content, file, fit.assets)
        found[split_of(fit.digest)].append(shape)
    return {split: Shapes(shapes) for split, shapes in found.items()}
