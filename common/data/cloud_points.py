"""Taking points from clouds of any size."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from common.core.errors import require
from common.core.order import random_for
from common.data.cloud_sets import Cloud


def _load_rescaled(load: Callable[[], np.ndarray]) -> np.ndarray:
    points = load().astype(float)
    low, high = points.min(0), points.max(0)
    return (points - (low + high) / 2) / ((high - low).max() or 1)


def rescaled(cloud: Cloud) -> Cloud:
    """The cloud centred, with a longest side of 1."""
    return cloud._replace(load=partial(_load_rescaled, cloud.load))


def draw_points(cloud: Cloud, size: int, rng: np.random.Generator, whole: bool = False) -> Tensor:
    """[pieces, size, 3] in random order: one piece, or enough for the `whole` cloud. Points repeat only if needed."""
    points = cloud.load()
    count = -(-len(points) // size) * size if whole else size
    chosen = np.resize(rng.choice(len(points), min(count, len(points)), replace=False), count)
    return torch.from_numpy(points[chosen].astype(np.float32)).view(-1, size, 3)


def fixed_points(clouds: Sequence[Cloud], size: int, device: torch.device, indices: Sequence[int]) -> Tensor:
    """[B, size, 3]: the same points of these clouds at every call, and in every run."""
    return torch.cat([draw_points(clouds[i], size, random_for("fixed", clouds[i].mark)) for i in indices]).to(device)


def measure(clouds: Sequence[Cloud]) -> tuple[Tensor, Tensor]:
    """The mean [3] of the clouds' points, and one standard deviation for all axes. Every cloud counts the same."""
    every = (cloud.load().astype(float) for cloud in clouds)
    means, variances = map(np.array, zip(*((points.mean(0), points.var(0)) for points in every), strict=True))
    for index in np.flatnonzero(np.abs(means).max(1) * variances.any(1) > 1e5 * np.sqrt(variances.max(1))).tolist():
        require(False, f"{clouds[index].name} is too far from the origin for single precision; set data.rescale=true")
    deviation = math.sqrt((variances.mean(0) + means.var(0)).mean())
    require(deviation > 0, "all points of the training shapes are the same")
    return torch.tensor(means.mean(0)), torch.tensor(deviation)
