"""A data set of captures. They are opened on demand, so that memory does not grow with their number."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import torch
from cachetools import LRUCache, cachedmethod

from common.core.errors import UserError, require
from common.core.files import data_folder, file_name, find_files
from common.core.loader import OPEN_FILES, SPLITS, Allowance, evenly_spaced, seed_from, split_of
from common.core.ranks import my_share, warn
from common.data.demo_captures import procedural_capture
from common.data.posed_capture import PosedCapture, photo_cache
from common.formats.capture import SUFFIXES, largest
from common.formats.posed_photos import SOURCE, is_capture

CHECKED_AT_START = 64  # captures; the others are checked when they are first drawn
OPEN_PHOTOS = 50_000  # the cameras of this many photos stay in memory


class Captures:
    """One split. `is_one_capture` says that all splits are this capture, and differ only in their photos."""

    def __init__(
        self,
        folders: list[Path],
        max_side: int,
        hold_out_every: int,
        colmap_path: str | None = None,
        is_one_capture: bool = False,
        is_training: bool = False,
    ) -> None:
        self.folders = folders
        self.max_side = max_side
        self.hold_out_every = hold_out_every
        self.colmap_path = colmap_path
        self.is_one_capture = is_one_capture
        self.is_training = is_training
        self.files = list(map(self._identity, folders))  # tells this data from other data on a resume
        self._opened: LRUCache = LRUCache(OPEN_PHOTOS, _size_of_capture)
        self._pixels = photo_cache()
        self._checked: set[int] = set()

    def __len__(self) -> int:
        return len(self.folders)

    def _identity(self, folder: Path) -> str:
        """A hash of the start of one photo, which stays the same when a capture is moved, renamed or posed again."""
        with suppress(OSError, IndexError):
            photos = find_files(largest(folder, "images") or folder, SUFFIXES)
            return hashlib.sha256(
                _start_of(photos[1])
            ).hexdigest()  # the first is held out, and should matter to no run
        return folder.absolute().name

    def chosen(self, limit: int | None) -> Sequence[int]:
        """The captures to evaluate or film, if there may be only `limit`."""
        return evenly_spaced(len(self), limit)

    def for_this_rank(self, limit: int | None, allowance: Allowance) -> Iterator[tuple[int, PosedCapture, list[int]]]:
        """Usable captures with their held-out photos. Ranks and `limit` count captures, or the photos of a lone one."""
        for index in [0] if self.is_one_capture and self else my_share(self.chosen(limit)):
            with allowance.skipping(index):
                capture = self.open(index)
                self.check_poses(index)
                targets = capture.held_out.tolist()
                if self.is_one_capture:
                    targets = [targets[place] for place in my_share(evenly_spaced(len(targets), limit))]
                yield index, capture, targets

    def count_items(self) -> int:
        """As `for_this_rank` counts them."""
        return len(self.open(0).held_out) if self.is_one_capture and self else len(self)

    def contents(self, count: int = 8) -> dict[str, list[str]]:
        """Hashes of the cameras and the starts of some photos of a few captures. No photo is decoded."""
        found = {}
        for index in evenly_spaced(len(self), count):
            with suppress(UserError, OSError):  # it is named where it is used
                capture = self.open(index)
                numbers = capture.pool if self.is_training or not len(capture.held_out) else capture.held_out
                digest = hashlib.sha256()
                for photo in (capture.photos[numbers[place]] for place in evenly_spaced(len(numbers), count)):
                    camera = photo.camera
                    values = np.r_[camera.camera_to_world.flatten(), camera.relative_pinhole, camera.distortion]
                    digest.update(values.astype(np.float32).tobytes() + _start_of(Path(str(photo.source))))
                found[self.files[index]] = [digest.hexdigest()]
        return found

    def name(self, index: int) -> str:
        return self.folders[index].absolute().name

    def export_name(self, index: int) -> str:
        """Tells apart captures of one name, and one capture at two sizes."""
        return f"{file_name(self.name(index))}_{file_name(self.files[index])[:6]}_{self.max_side}px"

    def _read(self, folder: Path) -> PosedCapture:
        try:
            return PosedCapture.read(folder, self.max_side, self.hold_out_every, self.colmap_path, self._pixels)
        except OSError as error:
            raise UserError(f"{folder}: {error}") from error

    @cachedmethod(lambda self: self._opened)
    def open(self, index: int) -> PosedCapture:
        return self._read(self.folders[index])

    def check_poses(self, index: int) -> None:
        """Warn, once, if a capture's photos agree at no depth. A large training set checks only those in doubt."""
        capture = self.open(index)
        can_wait = self.is_training and len(self) > CHECKED_AT_START and not capture.has_doubts
        if index in self._checked or can_wait:
            return
        self._checked.add(index)
        with suppress(UserError):  # a damaged photo fails where it is needed, in every process alike
            if not capture.photos_agree():
                warn(f"the photos of {capture.name} agree at no depth; its poses may be wrong", on_any_rank=True)

    def check_some(self, allowance: Allowance) -> None:
        """Read the poses of the first captures, so that most faults are named at start-up. No photo is decoded."""
        usable = []
        for index in range(min(len(self), CHECKED_AT_START)):
            with nullcontext() if self.is_one_capture else allowance.skipping(index):
                usable.append(self.open(index).name)
        require(usable or not self.is_training, f"none of the {len(self)} captures to train on can be used")

    def warn_of_trained(self, trained_on: torch.Tensor, limit: int | None) -> None:
        """Name the chosen captures that are among a checkpoint's `data_files`."""
        known = set(trained_on.tolist())
        names = [self.name(index) for index in self.chosen(limit) if seed_from(self.files[index]) >> 1 in known]
        if names:
            warn(f"these weights were trained on {len(names)} of the captures, so scores flatter: {', '.join(names)}")


class DemoCaptures(Captures):
    """Procedural ones, which are made from their names when they are opened."""

    def __init__(self, split: str, count: int, width: int, hold_out_every: int) -> None:
        """`count` for training, or else 8."""
        names = [Path(f"{split}_{index}") for index in range(count if split == "train" else 8)]
        super().__init__(names, width, hold_out_every, is_training=split == "train")
        self._opened = LRUCache(2 * OPEN_FILES)

    def _identity(self, folder: Path) -> str:
        return folder.name

    def _read(self, folder: Path) -> PosedCapture:
        capture = procedural_capture(folder.name, self.max_side)
        return PosedCapture(folder.name, capture, self.max_side, self.hold_out_every)

    def contents(self, count: int = 8) -> dict[str, list[str]]:
        """None, as tracing varies with the CPU."""
        return {}

    def check_poses(self, index: int) -> None:
        """They are right, however plain a scene may be."""

    def check_some(self, allowance: Allowance) -> None:
        """There is no file to be at fault."""


def _size_of_capture(capture: PosedCapture) -> int:
    return len(capture.photos) + len(capture.sparse_points) // 40  # a camera takes the memory of 40 points


def _start_of(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(2**17)


def _subfolders(folder: Path) -> list[Path]:
    shown = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(path for path in shown if path.is_dir() or (path.is_symlink() and not path.exists()))


def _split_by_name(folders: list[Path]) -> dict[str, list[Path]]:
    """8:1:1 by a hash, so that adding a capture moves no other, except to keep train and val from being empty."""
    splits = {split: [folder for folder in folders if split_of(folder.name) == split] for split in SPLITS}
    for split in ("train", "val"):
        fullest = max(splits["test"], splits["val"], splits["train"], key=len)
        if not splits[split]:
            donor = fullest if len(fullest) > 1 else splits["test"]
            splits[split].append(min(donor, key=lambda folder: seed_from(folder.name)))
            donor.remove(splits[split][0])
    return splits


def find_captures(path: str | None, split: str, take_all: bool = False) -> tuple[list[Path], bool]:
    """The folders of a split's captures, and whether all splits are one capture.

    With `take_all`, a flat folder of captures is not split.
    """
    root = data_folder(path, SOURCE)
    subfolders = _subfolders(root)
    if is_capture(root) or not subfolders:
        return [root], True
    named_splits = [folder for folder in subfolders if folder.name in SPLITS]
    if len(named_splits) > 1 or not all(map(is_capture, named_splits)):  # else a scene may be called "train"
        folder = root / split
        if not folder.is_dir():
            return [], False
        return [folder] if is_capture(folder) else _subfolders(folder), False

    folders = [folder for folder in subfolders if folder.is_dir() and is_capture(folder)]
    if not folders:
        return [root], True  # for the reader to say what it lacks
    strays = sorted(set(subfolders) - set(folders))
    if strays and (split == "train" or take_all):
        warn(f"skipping folders that hold no capture: {', '.join(folder.name for folder in strays)}")
    if len(folders) == 1:
        return folders, True
    return folders if take_all else _split_by_name(folders)[split], False
