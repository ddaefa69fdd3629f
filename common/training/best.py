"""A run's best checkpoints. Scores are compared only if they were measured alike, so each way has a best of its own."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from common.core.checkpoint import read_torch_file
from common.core.config import flatten, is_scored, leaves
from common.core.errors import UserError
from common.core.order import seed_from

MAIN = "model_best.pt"
IDEALS = {"1nna": 0.5}  # scores that are best at a value, and not at an extreme


class Result(NamedTuple):
    scores: dict[str, float]  # with "max_eval", the limit on the items
    settings: dict[str, Any]  # all else that the scores depend on, as far as it is known


def scored_keys(config: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Of the `values` of a config like this one, those that may change on a resume and that scores depend on."""
    flat = flatten(values)
    return {key: flat.get(key, default) for key, hint, default in leaves(type(config)) if is_scored(hint)}


def read_results(folder: Path, config: Any) -> dict[str, Result]:
    """By file name. No tensor is loaded."""
    results = {}
    for path in sorted(folder.glob("model_best*.pt")):
        if path.name != MAIN and not _is_our_name(path.name):  # a user's copy
            continue
        try:
            stored = read_torch_file(path, device="meta")
        except UserError as error:
            raise UserError(f"{error}; delete it to go on without this best model") from error
        released = {"full_scale": "--full-scale" in stored.get("command", ())}  # all that the first release kept
        settings = scored_keys(config, stored.get("config", {})) | stored.get("scoring", released)
        results[path.name] = Result(stored.get("scores", {}), settings)
    return results


def _is_our_name(name: str) -> bool:
    tag = name.removeprefix("model_best_").removesuffix(".pt")
    return len(tag) == 8 and set(tag) <= set("0123456789abcdef")


def side_name(result: Result) -> str:
    """The file of a best that is not model_best.pt."""
    way = json.dumps([result.settings, sorted(result.scores), result.scores.get("max_eval")], default=str)
    return f"model_best_{seed_from(way) % 16**8:08x}.pt"


@dataclasses.dataclass
class Contest:
    """Between a new result and earlier ones."""

    new: Result
    metric: str
    mode: str

    def _items(self, result: Result) -> float:
        available = (self.new.settings | result.settings).get("items", math.inf)
        return min(result.scores.get("max_eval", 0), available)

    def differences(self, old: Result) -> list[str]:
        """What keeps the two from being compared."""
        found = [key for key, value in self.new.settings.items() if old.settings.get(key, value) != value]
        if self._items(old) != self._items(self.new):
            found.append("max_eval")
        if self.metric not in old.scores:
            found.append(self.metric)
        return found

    def beats(self, old: Result) -> bool:
        ours, theirs = self.new.scores[self.metric], old.scores[self.metric]
        if self.metric in IDEALS:
            return abs(ours - IDEALS[self.metric]) < abs(theirs - IDEALS[self.metric])
        return ours > theirs if self.mode == "maximize" else ours < theirs

    def outranks(self, old: Result) -> bool:
        """Whether the new way of scoring should select model_best.pt: it has more items, or another metric."""
        differs_only_in_items = set(self.differences(old)) <= {"max_eval", "items", "held_out"}
        has_more_items = differs_only_in_items and self._items(self.new) > self._items(old)
        return has_more_items or self.metric not in old.scores
