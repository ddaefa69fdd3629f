"""A data set of primitives: fitted meshes, PrimX's own files or built-in shapes, split by shape."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from common.core.order import random_for
from common.data import demo_shapes
from common.data.prepared import data_folder
from common.data.primitive_cache import fit_folder
from common.data.primitive_fitting import place_cubes, sample_nodes
from common.data.splits import SPLITS, split_of
from common.formats.primx import IN_PLACE, map_primitives, read_cubes
from common.geometry.primitives import Primitives


class Shape(NamedTuple):
    name: str
    mark: str  # the same wherever the file lies
    size: int  # in primitives
    load: Callable[[], tuple[Primitives, list[float]]]  # in half precision, with the scale and shift back to the source
    content: str = ""  # changes whenever the primitives do
    file: Path | None = None  # of the fit, if there is one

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

    def read_cubes(self, numbers: np.ndarray) -> Primitives:
        owners, parts = np.searchsorted(self.starts, numbers, side="right") - 1, []
        for first, last in pairwise([0, *np.flatnonzero(np.diff(owners)) + 1, len(numbers)]):
            parts.append(self[owners[first]].read_cubes(numbers[first:last] - self.starts[owners[first]]))
        return Primitives(*map(torch.cat, zip(*parts, strict=True)))


@lru_cache(maxsize=512)
def _built_in(split: str, index: int, count: int) -> tuple[Primitives, list[float]]:
    _, parts = demo_shapes.demo_shape(split, index)
    srt = place_cubes(demo_shapes.shape_surface(parts, 16 * count, random_for("fit")), count)
    return Primitives(srt.half(), sample_nodes(srt, partial(demo_shapes.shape_field, parts)).values.half()), IN_PLACE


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
        shape = Shape(name, fit.digest, fit.size, partial(map_primitives, file), f"{fit.digest} {file.name}", file)
        found[split_of(fit.digest)].append(shape)
    return {split: Shapes(shapes) for split, shapes in found.items()}
