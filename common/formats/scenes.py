"""What every reader of many scenes returns. To add a format, write a function that returns `Scenes`."""

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.core.errors import UserError, reading, require
from common.core.history import History, Item, file_marks, mark
from common.core.loader import evenly_spaced
from common.core.ranks import warn
from common.geometry.cameras import Cameras

IDENTITY = np.eye(3)


class Scene(NamedTuple):
    name: str
    image: Callable[[int], np.ndarray]  # view -> [H, W, 3] uint8; only the views in use are decoded
    world_to_camera: np.ndarray  # [V, 4, 4] or [V, 3, 4]
    intrinsics: np.ndarray  # [V, 3, 3], or [3, 3] for all views, in pixels
    eval_views: Sequence[int] | None = None  # inputs, then targets; by default the stored order
    extras: Callable[[int], dict[str, np.ndarray]] | None = None  # view -> more arrays [H, W, ...], such as depths
    capture: Any = None  # the PosedCapture, if these are photos,
    number: int = 0  # and its number in the split

    def cameras(self, views: Sequence[int], size: Sequence[int]) -> Cameras:
        views = list(views)
        poses = np.zeros((len(views), 4, 4))
        poses[:, :3] = self.world_to_camera[views, :3]
        poses[:, 3, 3] = 1
        intrinsics = np.empty((len(self.world_to_camera), 3, 3))
        intrinsics[:] = self.intrinsics
        intrinsics = intrinsics[views]
        require(math.isfinite(poses.sum() + intrinsics.sum()), "a camera is not finite")
        require(intrinsics.diagonal(0, 1, 2)[:, :2].all(), "a focal length is zero")
        rotations = poses[:, :3, :3]
        is_rigid = np.abs(rotations @ rotations.swapaxes(1, 2) - IDENTITY).max() <= 1e-2
        require(is_rigid and np.linalg.det(rotations).min() > 0, "a pose is scaled or mirrored")
        return Cameras(*map(torch.from_numpy, (poses, intrinsics, np.array([size] * len(views)))))

    def load(self, views: Sequence[int]) -> tuple[Tensor, Cameras]:
        """Images [V, H, W, 3] and checked cameras of some views."""
        with reading(f"scene {self.name}"):
            images = [self.image(view) for view in views]
            require(all(x.dtype == np.uint8 and x.shape[2:] == (3,) for x in images), "images must be [H, W, 3] uint8")
            require(len({image.shape for image in images}) == 1, "its images differ in size")
            return torch.from_numpy(np.stack(images)), self.cameras(views, images[0].shape[:2])

    def load_extras(self, views: Sequence[int], size: Sequence[int]) -> dict[str, Tensor]:
        """Each extra array of some views, as [V, H, W, ...]. Its height and width must be the images' `size`."""
        if self.extras is None:
            return {}
        with reading(f"scene {self.name}"):
            by_view = [self.extras(view) for view in views]
            stacked = {name: np.stack([arrays[name] for arrays in by_view]) for name in by_view[0]}
            for name, array in stacked.items():
                problem = f"its {name} is {list(array.shape[1:])}, which does not fit its images of {list(size)}"
                require(array.shape[1:3] == tuple(size), problem)
            return {name: torch.from_numpy(array) for name, array in stacked.items()}


@dataclass
class Scenes:
    """One split of a data set."""

    read: Callable[[int], Scene]  # runs in loader workers, so it should pickle: a partial, not a lambda
    file_sizes: tuple[int, ...]  # scenes in each file, in order; (count,) if they do not share files
    files: list[str]  # tells this data from other data on a resume; no absolute paths
    published_order: np.ndarray | None = None  # if papers score the first N scenes of some order
    items: Sequence[Item] = ()  # what they are known by: one for each file, or else for each scene
    missing: str = ""  # what the split lists, but is not on disk
    divided_from: "Scenes | None" = None  # if a rule of ours took them from these

    def __len__(self) -> int:
        return sum(self.file_sizes)

    def count(self) -> int:
        """How many different ones there are."""
        return len(self)

    def contents(self, count: int = 8) -> dict[str, list[str]]:
        """Hashes of the first view of a few scenes, by which a resume tells other data under the same names."""
        found = {}
        for index in evenly_spaced(len(self), 0 if self.files == ["demo"] else count):  # tracing varies with the CPU
            with suppress(UserError):  # it is named where it is used
                scene = self.read(index)
                image, camera = scene.load([0])
                arrays = image, camera.world_to_camera.half(), camera.intrinsics.half()  # rounding errors do not count
                found[scene.name] = [hashlib.sha256(b"".join(x.numpy().tobytes() for x in arrays)).hexdigest()]
        return found

    def _owners(self) -> np.ndarray:
        """The number of each scene's item."""
        if len(self.items) == len(self.file_sizes):
            return np.repeat(np.arange(len(self.items)), self.file_sizes)
        return np.arange(len(self)) % len(self.items)

    def only(self, items: Sequence[Item]) -> "Scenes":
        if len(items) == len(self.items):
            return self
        wanted = set(items)
        is_kept = np.array([item in wanted for item in self.items])
        kept = np.flatnonzero(is_kept[self._owners()])
        has_files = len(self.items) == len(self.file_sizes)
        sizes = tuple(compress(self.file_sizes, is_kept)) if has_files else (len(kept),)
        order = self.published_order
        if order is not None:
            order = np.searchsorted(kept, order[np.isin(order, kept)])
        read = partial(_read_among, self.read, kept)
        return replace(self, read=read, file_sizes=sizes, published_order=order, items=items, divided_from=None)

    def in_split(self, split: str, history: History) -> "Scenes":
        """As the run began with them."""
        scenes = self.divided_from or self
        return scenes.only(history.divide(scenes.items)[split])

    def to_score(self, history: History, limit: int | None) -> "Scenes":
        """Without those that were trained on. A part of a split is refused, unless `limit` asks for no more."""
        counts = np.bincount(self._owners(), minlength=len(self.items)).tolist() if self.items else []
        scenes = self.only(history.unseen(self.items, "scenes", counts))
        if self.missing and len(scenes) and (limit is None or limit > len(scenes)):
            raise UserError(f"{self.missing}; fetch the rest, or score a part with --max-eval {len(scenes)} or less")
        return scenes

    def chosen(self, limit: int | None) -> Sequence[int]:
        """The scenes to evaluate or draw, if there may be only `limit`."""
        order = self.published_order
        return evenly_spaced(len(self), limit) if order is None else order[:limit].tolist()


def _read_among(read: Callable[[int], Scene], numbers: np.ndarray, index: int) -> Scene:
    return read(int(numbers[index]))


def items_of(paths: Sequence[Path], split: str) -> list[Item]:
    """Scenes, or files of them, that are known by these files. If all are alike, their names must tell them apart."""
    marks = file_marks(paths)
    if len(set(marks)) == 1 < len(marks):
        marks = [mark(*path.parts[-3:], str(marks[0])) for path in paths]
    return [Item(str(path), (each,), split) for path, each in zip(paths, marks, strict=True)]


def note_missing(text: str, split: str) -> str:
    """Training goes on with what there is, and `Scenes.to_score` does not."""
    if split == "train":
        warn(f"{text}; going on with those")
    return text


def locate(index: int, file_sizes: Sequence[int]) -> tuple[int, int]:
    """The file that holds a scene, and its place in that file."""
    ends = np.cumsum(file_sizes)
    file = int(np.searchsorted(ends, index, side="right"))
    return file, index - int(ends[file]) + file_sizes[file]
