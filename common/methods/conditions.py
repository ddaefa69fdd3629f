"""What a generator can be told to make: a class, voxels, an embedding, a text or an image. Each becomes a vector."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.core.errors import reading, require
from common.core.ranks import warn
from common.data.cloud_sets import MESH_POINTS, SYNSETS, Cloud, rescaled, usual_clouds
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
            grid = np.lib.format.open_memmap(path, mode="r") if path.suffix.lower() == ".npy" else None
            if grid is not None and grid.ndim == 3:
                wanted = [self.side] * 3
                require(list(grid.shape) == wanted, f"its grid is {list(grid.shape)}, and the model's is {wanted}")
                require(np.isin(grid, (0, 1)).all() and grid.any(), "a grid holds only 0 and 1, and at least one 1")
                return np.array(grid, np.float32).ravel()
            require(path.suffix.lower() in clouds.SUFFIXES, "it is neither a voxel grid, a cloud nor a mesh")
            cloud = Cloud(text, "", "", partial(clouds.read_cloud, path, MESH_POINTS))
            cloud = rescaled(cloud) if self.rescale else cloud
            points = (cloud.load().astype(float) - self.box[:3]) / self.box[3]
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
        return self.scaled(cloud.embedding(), f"the embedding of {cloud.name}")

    def read(self, text: str) -> np.ndarray:
        return self.scaled(clouds.read_embedding(Path(text).expanduser()), text)

    def scaled(self, vector: np.ndarray, name: str) -> np.ndarray:
        require(len(vector) == self.size, f"{name} has {len(vector)} numbers, and the model takes {self.size}")
        return (vector / self.scale).astype(np.float32)

    def show(self, vector: Tensor) -> dict[str, Tensor]:
        return {"embedding": heat_map(vector[None, :, None] - vector.min() + 1)}


EMBEDDED = ("embedding", "text", "image")  # the last two through an encoder
Conditions = ByClass | ByVoxels | ByEmbedding


# ---- A run's condition: its settings, and `--condition` --------------------------------------------------------------


def _find_classes(shapes: Sequence[Cloud]) -> tuple[str, ...]:
    for cloud in shapes:
        require(cloud.category, f"{cloud.name} has no class; put each class's shapes in a folder of its name")
    return tuple(sorted({cloud.category for cloud in shapes}))


def _find_box(shapes: Sequence[Cloud]) -> tuple[float, ...]:
    """The centre and half-width of a cube around the shapes, bar the outermost hundredth on each side."""
    every = (cloud.load() for cloud in usual_clouds(shapes))
    boxes = np.array([(points.min(0), points.max(0)) for points in every])  # [shapes, 2, 3]
    low = np.quantile(boxes[:, 0], 0.01, axis=0)
    high = np.quantile(boxes[:, 1], 0.99, axis=0)
    return *((low + high) / 2).tolist(), float((high - low).max() / 2) or 1.0


def _find_embedding(shapes: Sequence[Cloud]) -> tuple[int, float]:
    """The size that all the embeddings have, and their root mean square."""
    unscaled = ByEmbedding(len(shapes[0].embedding()), 1)
    mean_square = np.mean([np.square(unscaled.of(cloud), dtype=float).mean() for cloud in shapes])
    require(mean_square > 0, "all the embeddings are zero")
    return unscaled.size, float(mean_square**0.5)


def _find(kind: str, shapes: Sequence[Cloud]) -> dict[str, Any]:
    if kind in EMBEDDED:
        size, scale = _find_embedding(shapes)
        # An encoder's unit vectors stay so, like a class's. Hundreds of larger numbers soon silence the first layer.
        return {"embedding_size": size, "embedding_scale": scale if kind == "embedding" else 1.0}
    return {"classes": _find_classes(shapes)} if kind == "class" else {"voxel_box": _find_box(shapes)}


def complete(config: Any, earlier: dict[str, Any], shapes: Sequence[Cloud], is_new: bool = False) -> None:
    """Fill in the keys of a config section that are not set: from a checkpoint's section, or else from the data.

    A new run leaves a checkpoint's aside if they cannot describe its data.
    """
    found = _find(config.condition, shapes) if shapes and config.condition != "none" else {}
    same_size = earlier.get("embedding_size") == found.get("embedding_size", 0)
    fits = same_size and set(found.get("classes", ())) <= set(earlier.get("classes", ()))
    if earlier.get("condition") != config.condition or (is_new and not fits):
        earlier = {}
    for key in ("classes", "voxel_box", "embedding_size", "embedding_scale"):
        setattr(config, key, getattr(config, key) or earlier.get(key) or found.get(key, getattr(config, key)))
    unknown = ", ".join(name for name in found.get("classes", ()) if name not in config.classes)
    advice = "leave it out with data.categories, or start a run with another --outdir"
    require(not unknown, f"the data has the class {unknown}, which is not in model.prior.classes; {advice}")
    for name in config.classes:
        if name not in found.get("classes", config.classes):
            warn(f"the data has no shape of the class {name}")


def kind_of(config: Any) -> Conditions | None:
    kinds: dict[str, Conditions] = {
        "class": ByClass(config.classes),
        "voxels": ByVoxels(config.voxels, config.voxel_box),
        **dict.fromkeys(EMBEDDED, ByEmbedding(config.embedding_size, config.embedding_scale)),
    }
    return kinds.get(config.condition)


def read_condition(
    kind: Conditions | None,
    text: str | None,
    guidance: float,
    trained: dict[str, Any],
    encoded: np.ndarray | None = None,
) -> Tensor | None:
    """`--condition` as a batch of one, [1, size + 1], for a model that was `trained` with this config.

    `encoded` is what an encoder has made of it, if the model has one.
    """
    require(kind or text is None, "--condition needs a model that was trained with model.prior.condition")
    if kind and (text is None or guidance != 1):
        needs = "give --condition, and leave model.sampler.guidance at 1"
        require(trained["training"]["condition_drop"], f"this model trained with training.condition_drop=0, so {needs}")
    if isinstance(kind, ByVoxels):
        kind = kind._replace(rescale=trained["data"]["rescale"])
    if not kind or text is None:
        return None
    vector = kind.scaled(encoded, text) if isinstance(kind, ByEmbedding) and encoded is not None else kind.read(text)
    return torch.from_numpy(np.append(vector, 1)).float()[None]
