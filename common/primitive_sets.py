"""A data set of primitives: fitted meshes, PrimX's own files or built-in shapes, split by shape."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from common import demo_shapes
from common.formats.primx import IN_PLACE, map_primitives
from common.order import random_for
from common.prepared import data_folder
from common.primitive_cache import fit_folder
from common.primitive_fitting import place_cubes, sample_nodes
from common.primitives import Primitives
from common.splits import SPLITS, split_of


class Shape(NamedTuple):
    name: str
    mark: str  # the same wherever the file lies
    size: int  # in primitives
    load: Callable[[], tuple[Primitives, list[float]]]  # in half precision, with the scale and shift back to the source
    content: str = ""  # changes whenever the primitives do


class Shapes(list[Shape]):
    """The shapes of one split. Their cubes are numbered shape by shape."""

    def __init__(self, shapes: list[Shape]) -> None:
        super().__init__(shapes)
        self.starts = np.cumsum([0] + [shape.size for shape in shapes])
        self.cubes = int(self.starts[-1])

    def read_cubes(self, numbers: np.ndarray) -> Primitives:
        owners, parts = np.searchsorted(self.starts, numbers, side="right") - 1, []
        for run in np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(owners)) + 1):
            index = torch.from_numpy(numbers[run] - self.starts[owners[run[0]]])
            parts.append([part.index_select(0, index) for part in self[owners[run[0]]].load()[0]])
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
        content = f"{fit.digest} {Path(fit.file).name}"
        found[split_of(fit.digest)].append(
            Shape(name, fit.digest, fit.size, partial(map_primitives, Path(fit.file)), content)
        )
    return {split: Shapes(shapes) for split, shapes in found.items()}
