"""Scores of generated clouds against a data set, beside those of its own training shapes."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from common.core.order import random_for
from common.data.cloud_points import fixed_points
from common.data.cloud_sets import Cloud
from common.evaluation.cloud_metrics import DISTANCES, between, mean_nearest, set_scores, within


class Judge:
    """Compares clouds of `size` points, by Chamfer distance and by any `more` of DISTANCES. All ranks call.

    What does not depend on the samples is worked out once.
    """

    def __init__(
        self, train_set: list[Cloud], held_out: list[Cloud], size: int, more: Sequence[str], device: torch.device
    ) -> None:
        self.read_train, self.train_size = partial(fixed_points, train_set, size, device), len(train_set)
        self.references = fixed_points(held_out, size, device, range(len(held_out)))
        self.categories = np.array([cloud.category for cloud in held_out])
        self.distances = {"": DISTANCES["cd"]} | {f"_{name}": DISTANCES[name] for name in more}
        self.among = {suffix: within(distance, self.references) for suffix, distance in self.distances.items()}
        self.gap = mean_nearest(self.references, self.read_train, self.train_size)
        order = random_for("real").permutation(len(train_set))  # even spacing could keep hitting one category
        real = self.read_train(np.resize(order, len(held_out)).tolist())
        self.real = {f"{key}_real": value for key, value in self._compare(real).items()}

    def _compare(self, clouds: Tensor) -> dict[str, float]:
        scores: dict[str, float] = {}
        for suffix, distance in self.distances.items():
            matrices = self.among[suffix], between(distance, self.references, clouds), within(distance, clouds)
            scores |= {key + suffix: value for key, value in set_scores(*matrices).items()}
        return scores

    def score(self, samples: Tensor, conditioned: bool = False) -> dict[str, float]:
        samples = samples.to(self.references.device)
        gap = mean_nearest(samples, self.read_train, self.train_size)
        scores = self._compare(samples) | {"novelty": gap / self.gap if self.gap else math.nan}
        return scores | self._obedience(samples) if conditioned else scores

    def _obedience(self, samples: Tensor) -> dict[str, float]:
        """For samples made to the references' conditions, in order."""
        distances = between(DISTANCES["cd"], self.references, samples).cpu()
        same_class = self.categories[distances.argmin(0).numpy()] == self.categories
        return {"chamfer_to_source": distances.diagonal().mean().item(), "same_class": float(same_class.mean())}
