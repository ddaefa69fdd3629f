"""What a generator can be told to make: a class, a coarse voxel grid or an embedding. Each becomes a flat vector."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.core.errors import reading, require
from common.core.ranks import warn
from common.data.cloud_points import rescaled
from common.data.cloud_sets import MESH_POINTS, SYNSETS, Cloud
from common.evaluation.pictures import heat_map
from common.formats import clouds


class ByClass(NamedTuple):
    names: Sequence[str]

    @property
    def size(self) -> int:
        return len(self.names)

    def of(self, cloud: Cloud) -> np.ndarray:
        return self.read(cloud.category)

    def read(self, text: str) -> np.ndarray:
        name = text if text in self.names else SYNSETS.get(text, text)
        require(name in self.names, f"the model has no class {text}; its classes are {', '.join(self.names)}")
        return np.array([name == known for known in self.names], np.float32)

    def show(self, vector: Tensor) -> dict[str, Tensor]:
        return {f"class {self.names[int(vector.argmax())]}": torch.ones(1, 1, 3)}


class ByVoxels(NamedTuple):
    """Cells [x, y, z] are 1 where the surface passes through them."""

    side: int
    box: Sequence[float]  # the grid's centre and half its width, in the data's coordinates
    rescale: bool = False  # whether a file must first be brought into those, as the training shapes were

    @property
    def size(self) -> int:
        return self.side**3

    def of(self, cloud: Cloud) -> np.ndarray:
        return self._cells((cloud.load() - self.box[:3]) / self.box[3])

    def _cells(self, points: np.ndarray) -> np.ndarray:
        grid = np.zeros([self.side] * 3, np.float32)
        grid[tuple(((points.T + 1) * (self.side / 2)).astype(int).clip(0, self.side - 1))] = 1
        return grid.ravel()

    def read(self, text: str) -> np.ndarray:
        path = Path(text).expanduser()
        with reading(path):
            if path.suffix.lower() == ".npy" and (grid := np.lib.format.open_memmap(path, mode="r")).ndim == 3:
                wanted = [self.side] * 3
                require(list(grid.shape) == wanted, f"its grid is {list(grid.shape)}, and the model's is {wanted}")
                require(np.isin(grid, (0, 1)).all() and grid.any(), "a grid holds only 0 and 1, and at least one 1")
                return np.array(grid, np.float32).ravel()
            require(path.suffix.lower() in clouds.SUFFIXES, "it is neither a voxel grid, a cloud nor a mesh")
            cloud = Cloud(text, "", "", partial(clouds.read_cloud, path, MESH_POINTS))
            points = ((rescaled(cloud) if self.rescale else cloud).load().astype(float) - self.box[:3]) / self.box[3]
        low, high = points.min(0), points.max(0)
        if np.abs(points).max() > 1.25 or (high - low).max() < 0.5:
            warn(f"{path} is not in the training shapes' coordinates, so it is centred and scaled to fill the grid")
            points = (2 * points - low - high) / ((high - low).max() or 1)
        return self._cells(points)

    def show(self, vector: Tensor) -> dict[str, Tensor]:
        return {"voxels": vector.view([self.side] * 3).nonzero().float()}


class ByEmbedding(NamedTuple):
    size: int
    scale: float  # the root mean square of the data's

    def of(self, cloud: Cloud) -> np.ndarray:
        return self._checked(cloud.embedding(), f"the embedding of {cloud.name}")

    def read(self, text: str) -> np.ndarray:
        return self._checked(clouds.read_embedding(Path(text).expanduser()), text)

    def _checked(self, vector: np.ndarray, name: str) -> np.ndarray:
        require(len(vector) == self.size, f"{name} has {len(vector)} numbers, and the model takes {self.size}")
        return (vector / self.scale).astype(np.float32)

    def show(self, vector: Tensor) -> dict[str, Tensor]:
        return {"embedding": heat_map(vector[None, :, None] - vector.min() + 1)}


Conditions = ByClass | ByVoxels | ByEmbedding
