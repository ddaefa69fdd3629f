"""The condition of a run: its settings, from the config, the data and earlier checkpoints, and `--condition`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.core.errors import require
from common.core.ranks import warn
from common.data.cloud_sets import Cloud
from common.methods.conditions import ByClass, ByEmbedding, ByVoxels, Conditions


def _find_classes(shapes: Sequence[Cloud]) -> tuple[str, ...]:
    for cloud in shapes:
        require(cloud.category, f"{cloud.name} has no class; put each class's shapes in a folder of its name")
    return tuple(sorted({cloud.category for cloud in shapes}))


def _find_box(shapes: Sequence[Cloud]) -> tuple[float, ...]:
    """The centre and half-width of a cube around the shapes, bar the outermost hundredth on each side."""
    lows, highs = zip(*((points.min(0), points.max(0)) for points in (cloud.load() for cloud in shapes)), strict=True)
    low, high = np.quantile(lows, 0.01, axis=0), np.quantile(highs, 0.99, axis=0)
    return *((low + high) / 2).tolist(), float((high - low).max() / 2) or 1.0


def _find_embedding(shapes: Sequence[Cloud]) -> tuple[int, float]:
    """The size that all the embeddings have, and their root mean square."""
    unscaled = ByEmbedding(len(shapes[0].embedding()), 1)
    mean_square = np.mean([np.square(unscaled.of(cloud), dtype=float).mean() for cloud in shapes])
    require(mean_square > 0, "all the embeddings are zero")
    return unscaled.size, float(mean_square**0.5)


def _find(kind: str, shapes: Sequence[Cloud]) -> dict[str, Any]:
    if kind == "embedding":
        return dict(zip(("embedding_size", "embedding_scale"), _find_embedding(shapes), strict=True))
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
    for name in (name for name in config.classes if name not in found.get("classes", config.classes)):
        warn(f"the data has no shape of the class {name}")


def kind_of(config: Any) -> Conditions | None:
    kinds: dict[str, Conditions] = {
        "class": ByClass(config.classes),
        "voxels": ByVoxels(config.voxels, config.voxel_box),
        "embedding": ByEmbedding(config.embedding_size, config.embedding_scale),
    }
    return kinds.get(config.condition)


def read_wish(kind: Conditions | None, text: str | None, guidance: float, trained: dict[str, Any]) -> Tensor | None:
    """`--condition` as a batch of one, [1, size + 1], for a model that was `trained` with this config."""
    require(kind or text is None, "--condition needs a model that was trained with model.prior.condition")
    if kind and (text is None or guidance != 1):
        needs = "give --condition, and leave model.sampler.guidance at 1"
        require(trained["training"]["condition_drop"], f"this model trained with training.condition_drop=0, so {needs}")
    if isinstance(kind, ByVoxels):
        kind = kind._replace(rescale=trained["data"]["rescale"])
    return None if not kind or text is None else torch.from_numpy(np.append(kind.read(text), 1)).float()[None]
