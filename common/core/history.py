"""What weights have trained on, and what their run holds out. It keeps a held-out score held out.

An item is known by marks: hashes of its content, which do not depend on its name or place. Two items are the same if
they share any mark.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from common.core.checkpoint import as_checkpoint, load_safely
from common.core.config import or_included
from common.core.errors import printable, require
from common.core.loader import SPLITS, seed_from
from common.core.ranks import on_first_rank, say

SAMPLED_BYTES = 2**16  # of a file, for its mark


def mark(*texts: str) -> int:
    return seed_from(*texts) >> 1  # to fit an int64


def file_mark(path: Path) -> int:
    """Of its length and its middle. A file that cannot be read is known by its name, and fails where it is used."""
    with suppress(OSError), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(max(size - SAMPLED_BYTES, 0) // 2)
        if size:
            return mark(str(size), file.read(SAMPLED_BYTES).hex())
    return mark(str(path))


def file_marks(paths: Iterable[Path]) -> list[int]:
    with ThreadPoolExecutor(16) as pool:  # a network disk takes long to open a file
        return list(pool.map(file_mark, paths))


class Item(NamedTuple):
    name: str
    marks: tuple[int, ...]
    split: str
    is_listed: bool = True  # whether the user's folders or lists give that split, and not a rule of ours
    aliases: tuple[int, ...] = ()  # other marks by which weights may know it; they are never recorded


class Marked(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def marks(self) -> tuple[int, ...]: ...
    @property
    def aliases(self) -> tuple[int, ...]: ...


M = TypeVar("M", bound=Marked)


def _is_among(item: Marked, marks: set[int]) -> bool:
    return not marks.isdisjoint(item.marks + item.aliases)


def _as_tensor(marks: set[int]) -> torch.Tensor:
    return torch.tensor(sorted(marks), dtype=torch.int64)


def _data_keys(path: Path) -> dict[str, Any]:
    """Without reading the weights. What is wrong with the file is told when they are loaded."""
    with suppress(Exception):
        checkpoint = as_checkpoint(load_safely(path, map_location="cpu", mmap=True), path)
        return {key: value for key, value in checkpoint.items() if key.startswith("data_") or key == "config"}
    return {}


class History:
    """Of a checkpoint, or empty. `is_own` says that it is of the run in this job's folder."""

    def __init__(self, checkpoint: Mapping[str, Any] = {}, is_own: bool = False) -> None:
        def stored(*keys: str) -> set[int]:
            return {number for key in keys if key in checkpoint for number in checkpoint[key].tolist()}

        self.checkpoint = checkpoint
        self.is_own = is_own
        self.splits = {split: stored(f"data_{split}") for split in SPLITS}
        self.trained = stored("data_trained")
        self.left_out = 0  # of the items to score
        self.recognised = 0  # of the training items, by the run itself

        # Runs that began without marks recorded their training files by hashes and names, and keep their own rules.
        self.lacks_marks = "data_files" in checkpoint and "data_trained" not in checkpoint
        self.began_without_marks = checkpoint.get("data_began_without_marks", self.lacks_marks)
        if self.lacks_marks:
            self.splits["train"] = stored("data_files", "data_earlier")
            self.trained = stored("data_files", "data_earlier", "data_names")

    @classmethod
    def read(cls, folder: Path, checkpoint: Path | None, trains: bool) -> "History":
        """Of the weights that a job will load: those of `checkpoint`, unless the run in `folder` resumes."""

        def read_keys() -> tuple[dict[str, Any], bool]:
            if checkpoint is None or (trains and (folder / "model.pt").exists()):
                return _data_keys(folder / "model.pt"), True
            return _data_keys(or_included(checkpoint)), False

        return cls(*on_first_rank(read_keys))

    @property
    def ignores_lists(self) -> bool:
        """Whether this run began on our own splits of meshes and of a capture's photos, whatever their files said."""
        return self.is_own and self.began_without_marks

    def split_of(self, item: Item) -> str:
        """Where an item belongs. A run keeps the splits that it began with, though files come and go."""
        earlier = [split for split in SPLITS if _is_among(item, self.splits[split])]
        if not earlier or item.split in earlier:
            return item.split
        if earlier[0] == "train":
            return "train" if self.is_own and not item.is_listed else item.split
        may_move = not item.is_listed or (self.is_own and item.split == "train")
        return earlier[0] if may_move else item.split

    def divide(self, items: Iterable[Item]) -> dict[str, list[Item]]:
        splits: dict[str, list[Item]] = {split: [] for split in SPLITS}
        for item in items:
            splits[self.split_of(item)].append(item)
        return splits

    def record(self, splits: Mapping[str, Sequence[Marked]]) -> None:
        """Note that training goes on with these splits."""
        if not self.is_own:
            self.splits = {split: set() for split in SPLITS}
        held_out = (self.splits["val"] | self.splits["test"]) - self.splits["train"]
        for item in splits["train"]:
            advice = "to train on it, give this run's model.pt as --checkpoint, with another --outdir"
            require(not _is_among(item, held_out), f"this run holds out a part of {item.name}; {advice}")
        self.recognised = sum(_is_among(item, self.splits["train"]) for item in splits["train"])
        for split, items in splits.items():
            self.splits[split].update(*(item.marks for item in items))
        self.trained |= self.splits["train"]

    def has_trained(self, item: Marked) -> bool:
        return _is_among(item, self.trained)

    def unseen(self, items: Sequence[M], noun: str, counts: Sequence[int] | None = None) -> list[M]:
        """The held-out items that may be scored. `counts` is for those that stand for several."""
        are_trained = list(map(self.has_trained, items))
        self.left_out = sum(compress(counts or [1] * len(items), are_trained))
        names = [item.name for item in compress(items, are_trained)]
        some = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
        if names:
            problem = f"all {self.left_out:,} held-out {noun} are among those that these weights train on ({some})"
            require(not all(are_trained), f"{problem}, so none can be scored; hold out others")
            say(printable(f"{self.left_out:,} held-out {noun} are left out, as copies of training data: {some}"))
        return [item for item, is_trained in zip(items, are_trained, strict=True) if not is_trained]

    def state(self) -> dict[str, Any]:
        """Its keys of a checkpoint."""
        marks = {f"data_{name}": _as_tensor(each) for name, each in (self.splits | {"trained": self.trained}).items()}
        return marks | {"data_began_without_marks": self.ignores_lists, "data_left_out": self.left_out}
