"""What every reader of many scenes returns. To add a format, write a function that returns `Scenes`."""

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.core.errors import UserError, reading, require
from common.core.loader import evenly_spaced
from common.geometry.cameras import Cameras

IDENTITY = np.eye(3)


class Scene(NamedTuple):
    name: str
    image: Callable[[int], np.ndarray]  # view -> [H, W, 3] uint8; only the views in use are decoded
    world_to_camera: np.ndarray  # [V, 4, 4] or [V, 3, 4]
    intrinsics: np.ndarray  # [V, 3, 3], or [3, 3] for all views, in pixels
    eval_views: Sequence[int] | None = None  # inputs, then targets; by default the stored order
    extras: Callable[[int], dict[str, np.ndarray]] | None = None  # view -> more arrays [H, W, ...], such as depths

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

    def __len__(self) -> int:
        return sum(self.file_sizes)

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

    def chosen(self, limit: int | None) -> Sequence[int]:
        """The scenes to evaluate or draw, if there may be only `limit`."""
        order = self.published_order
        return evenly_spaced(len(self), limit) if order is None else order[:limit].tolist()


def locate(index: int, file_sizes: Sequence[int]) -> tuple[int, int]:
    """The file that holds a scene, and its place in that file."""
    ends = np.cumsum(file_sizes)
    file = int(np.searchsorted(ends, index, side="right"))
    return file, index - int(ends[file]) + file_sizes[file]
