"""A data set of captures. They are opened on demand, so that memory does not grow with their number."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cachedmethod

from common.core import ranks
from common.core.errors import UserError, require
from common.core.files import data_folder, file_name, find_files
from common.core.history import History, Item, file_marks, mark
from common.core.loader import OPEN_FILES, SPLITS, Allowance, evenly_spaced, seed_from, split_named, split_of
from common.data.demo_captures import procedural_capture
from common.data.posed_capture import PosedCapture, photo_cache, photo_marks, with_stand_in_split
from common.formats.capture import SUFFIXES, is_photo, largest
from common.formats.posed_photos import SOURCE, is_capture, own_folder, read_capture

CHECKED_AT_START = 64  # captures; the others are checked when they are first drawn
OPEN_PHOTOS = 50_000  # the cameras of this many photos stay in memory
MARKED_PHOTOS = 50_000  # of a larger set, each capture is known by a share of so many,
LEAST_MARKED = 8  # but by no fewer than this


class Reading(NamedTuple):
    """How the captures of a set are read."""

    max_side: int
    hold_out_every: int
    colmap_path: str | None = None
    ignores_lists: bool = False  # of a capture's own splits
    size: tuple[int, int] | None = None  # to which all photos are cropped

    def read(self, folder: Path, split: str, cache: LRUCache | None = None) -> PosedCapture:
        try:
            files = read_capture(folder, colmap_path=self.colmap_path, quiet=True)
        except OSError as error:
            raise UserError(f"{folder}: {error}") from error
        if self.ignores_lists:
            files.splits = {}
        capture = PosedCapture(str(folder), files, self.max_side, self.hold_out_every, 1, cache, split, self.size)
        capture.name_strays()
        return capture.checked()


class Captures:
    """One split of a set of captures. `items` are what a `History` knows it by."""

    is_one_capture = False

    def __init__(self, items: list[Item], split: str, reading: Reading) -> None:
        self.items = items
        self.split = split
        self.is_training = split == "train"
        self.reading = reading._replace(hold_out_every=0) if self.is_training else reading  # others serve to validate
        self.folders = [Path(item.name) for item in items]
        self._opened: LRUCache = LRUCache(OPEN_PHOTOS, _size_of_capture)
        self._pixels = photo_cache()
        self._checked: set[int] = set()

    def __len__(self) -> int:
        return len(self.folders)

    @cached_property
    def files(self) -> list[str]:
        """What tells this data from other data, in a comparison of scores and on a resume."""
        return [_identity(folder) for folder in self.folders]

    def to_score(self, history: History, limit: int | None) -> "Captures":
        """Without what was trained on, or held out as another split."""
        items = history.divide(self.items)[self.split]
        return type(self)(history.unseen(items, "captures"), self.split, self.reading)

    def chosen(self, limit: int | None) -> Sequence[int]:
        """The captures to evaluate or render, if there may be only `limit`."""
        return evenly_spaced(len(self), limit)

    def for_this_rank(self, limit: int | None, allowance: Allowance) -> Iterator[tuple[int, PosedCapture, list[int]]]:
        """Usable captures with their held-out photos. Ranks and `limit` count captures."""
        for index in ranks.my_share(self.chosen(limit)):
            with allowance.skipping(index):
                capture = self.open(index)
                self.check_poses(index)
                yield index, capture, capture.held_out.tolist()

    def _probes(self, count: int = 8) -> Iterator[tuple[int, PosedCapture]]:
        for index in evenly_spaced(len(self), count):
            with suppress(UserError):  # it is named where it is used
                yield index, self.open(index)

    def contents(self) -> dict[str, list[str]]:
        """Hashes of photos with their cameras, for a few captures. No photo is decoded."""
        if not self.is_training:
            return {self.files[index]: [_digest(capture, capture.held_out)] for index, capture in self._probes()}
        found: dict[str, list[str]] = {}  # one for each photo, so that a resume can do without some
        for index, capture in self._probes():
            owner = "" if self.is_one_capture else self.files[index]
            identities = capture.identities()
            found |= {f"{owner} {identities[number]}": [_digest(capture, number[None])] for number in capture.pool}
        return found

    def name(self, index: int) -> str:
        return self.folders[index].absolute().name

    def export_name(self, index: int) -> str:
        """Tells apart captures of one name, and one capture at two sizes."""
        side = max(self.reading.size) if self.reading.size else self.reading.max_side
        return f"{file_name(self.name(index))}_{file_name(self.files[index])[:6]}_{side}px"

    @cachedmethod(lambda self: self._opened)
    def open(self, index: int) -> PosedCapture:
        return self._read(index)

    def _read(self, index: int) -> PosedCapture:
        return self.reading.read(self.folders[index], "val" if self.is_training else self.split, self._pixels)

    def check_poses(self, index: int) -> None:
        """Warn, once, if a capture's photos agree at no depth. A large training set checks only those in doubt."""
        capture = self.open(index)
        can_wait = self.is_training and len(self) > CHECKED_AT_START and not capture.has_doubts
        if index in self._checked or can_wait:
            return
        self._checked.add(index)
        with suppress(UserError):  # a damaged photo fails where it is needed, in every process alike
            if not capture.photos_agree():
                ranks.warn(f"the photos of {capture.name} agree at no depth; its poses may be wrong", on_any_rank=True)

    def check_some(self, allowance: Allowance) -> None:
        """Read the poses of the first captures, so that most faults are named at start-up. No photo is decoded."""
        usable = []
        for index in range(min(len(self), CHECKED_AT_START)):
            with allowance.skipping(index):
                usable.append(self.open(index).name)
        require(usable or not self.is_training, f"none of the {len(self)} captures to train on can be used")


class OneCapture(Captures):
    """All splits are this capture, and differ only in their photos, which are the `items`."""

    is_one_capture = True

    def __init__(self, capture: PosedCapture, items: list[Item], split: str, reading: Reading) -> None:
        super().__init__(items, split, reading)
        self.folders = [Path(capture.name)]
        self.capture = capture

    def _read(self, index: int) -> PosedCapture:
        return self.capture

    def to_score(self, history: History, limit: int | None) -> Captures:
        self.capture.check_whole(self.split, limit)
        items = history.unseen(self.items, "photos")
        inputs = {self.capture.photos[number].name for number in self.capture.pool}
        return OneCapture(self.capture.using(inputs, {item.name for item in items}), items, self.split, self.reading)

    def for_this_rank(self, limit: int | None, allowance: Allowance) -> Iterator[tuple[int, PosedCapture, list[int]]]:
        """Ranks and `limit` count photos."""
        self.check_poses(0)
        targets = self.capture.held_out
        yield 0, self.capture, [int(targets[place]) for place in ranks.my_share(evenly_spaced(len(targets), limit))]


class DemoCaptures(Captures):
    """Procedural ones, which are made from their names when they are opened."""

    def __init__(self, items: list[Item], split: str, reading: Reading) -> None:
        super().__init__(items, split, reading)
        self.files = [item.name for item in items]
        self._opened = LRUCache(2 * OPEN_FILES)

    def _read(self, index: int) -> PosedCapture:
        name, width = self.items[index].name, self.reading.max_side
        return PosedCapture(
            name, procedural_capture(name, width), width, self.reading.hold_out_every, size=self.reading.size
        )

    def _probes(self, count: int = 8) -> Iterator[tuple[int, PosedCapture]]:
        """None, as tracing varies with the CPU."""
        return iter(())

    def check_poses(self, index: int) -> None:
        """They are right, however plain a scene may be."""

    def check_some(self, allowance: Allowance) -> None:
        """There is no file to be at fault."""


def demo_captures(count: int, reading: Reading) -> dict[str, Captures]:
    """`count` for training, and 8 in each other split."""
    splits: dict[str, Captures] = {}
    for split in SPLITS:
        names = [f"{split}_{index}" for index in range(count if split == "train" else 8)]
        splits[split] = DemoCaptures([Item(name, (mark(name),), split) for name in names], split, reading)
    return splits


def _size_of_capture(capture: PosedCapture) -> int:
    return len(capture.photos) + len(capture.sparse_points) // 40  # a camera takes the memory of 40 points


# ---- What a capture is known by --------------------------------------------------------------------------------------


def _start_of(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(2**17)


def _pictures_in(folder: Path) -> list[Path]:
    with suppress(OSError):
        folder = own_folder(folder)
        return find_files(largest(folder, "images") or folder, SUFFIXES)
    return []


def _identities(pictures: list[Path]) -> list[str]:
    """Hashes of the starts of some pictures."""
    with suppress(OSError):
        return [hashlib.sha256(_start_of(path)).hexdigest() for path in pictures]
    return []


def _identity(folder: Path) -> str:
    """Of its second picture. The first is held out, and should matter to no run."""
    return next(iter(_identities(_pictures_in(folder)[1:2])), folder.absolute().name)


def _digest(capture: PosedCapture, numbers: np.ndarray) -> str:
    digest = hashlib.sha256()
    for photo in (capture.photos[numbers[place]] for place in evenly_spaced(len(numbers), 8)):
        camera = photo.camera
        values = np.r_[camera.camera_to_world.flatten(), camera.relative_pinhole, camera.distortion]
        digest.update(values.astype(np.float32).tobytes() + _start_of(Path(str(photo.source))))
    return digest.hexdigest()


def _as_item(folder: Path, most: int, split: str = "train", is_listed: bool = True) -> Item:
    """Known by up to `most` of its photos. A hash of their names chooses those, so that others may come and go.

    Its marks differ from the photos' own, which stand for a run on this capture alone.
    """
    pictures = _pictures_in(folder)
    photos = [path for path in pictures if is_photo(path.relative_to(folder))] or pictures
    if not photos:  # its poses may name photos that lie elsewhere
        with suppress(UserError, OSError):
            photos = [Path(str(photo.source)) for photo in read_capture(folder, quiet=True).photos]
    of_photos = file_marks(sorted(photos, key=lambda path: seed_from(path.stem))[:most])
    marks = tuple(mark("capture", str(each)) for each in of_photos)
    aliases = *of_photos, *map(mark, _identities(pictures[:4]))  # checkpoints without marks hold the second's
    return Item(str(folder), marks, split, is_listed, aliases)


def _recall_photos(capture: PosedCapture, history: History) -> None:
    """If weights have trained on a whole capture, or recorded no more than that, tell `history` of its photos."""
    marks = np.array(photo_marks(capture.photos))
    whole = _as_item(Path(capture.name), len(capture))
    data = history.checkpoint.get("config", {}).get("data", {})
    is_at_its_path = history.lacks_marks and Path(data["path"] or "").resolve() == Path(capture.name).resolve()
    as_a_whole = whole._replace(aliases=tuple(set(whole.aliases) - set(marks.tolist())))
    if not history.has_trained(as_a_whole) and not is_at_its_path:  # the one photo that it recorded may be gone
        return
    is_held_out = np.zeros(len(capture), bool)
    if history.lacks_marks and (every := data.get("hold_out_every")):
        is_held_out[::every] = True
        recorded = history.checkpoint["data_contents"].flatten().tolist()
        is_held_out &= mark(_digest(capture, np.flatnonzero(~is_held_out))) in recorded  # else it trained on all
    history.trained -= set(whole.aliases)
    history.trained |= set(marks[~is_held_out].tolist())
    if is_held_out.any():
        history.splits["train"] -= set(whole.aliases)
        history.splits["train"] |= set(marks[~is_held_out].tolist())
        history.splits["val"] |= set(marks[is_held_out].tolist())


# ---- Finding and splitting them --------------------------------------------------------------------------------------


def _subfolders(folder: Path) -> list[Path]:
    shown = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(path for path in shown if path.is_dir() or (path.is_symlink() and not path.exists()))


def _captures_within(folder: Path, levels: int = 3) -> list[Path]:
    """The folder if it is a capture, and else those below it, as in DL3DV's batches."""
    if not folder.is_dir() or not levels:
        return []
    if is_capture(folder):
        return [folder]
    return [capture for inner in _subfolders(folder) for capture in _captures_within(inner, levels - 1)]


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


def _split_one(folder: Path, reading: Reading, history: History) -> dict[str, Captures]:
    capture = reading.read(folder, "val")
    _recall_photos(capture, history)
    items = with_stand_in_split(history.divide(capture.items()))
    names = {split: {item.name for item in part} for split, part in items.items()}
    held_out: dict[str, set[str]] = names | {"train": set()}
    return {
        split: OneCapture(capture.using(names["train"], held_out[split]).checked(), items[split], split, reading)
        for split in SPLITS
    }


def _split_many(
    folders: dict[str, list[Path]], are_listed: bool, reading: Reading, history: History
) -> dict[str, Captures]:
    most = max(MARKED_PHOTOS // max(sum(map(len, folders.values())), 1), LEAST_MARKED)

    def find_items() -> list[Item]:
        return [_as_item(folder, most, split, are_listed) for split, part in folders.items() for folder in part]

    items = history.divide(sorted(ranks.on_first_rank(find_items), key=lambda item: Path(item.name)))
    return {split: Captures(part, split, reading) for split, part in items.items()}


def find_captures(
    path: str | None, reading: Reading, history: History, all_in: str | None = None
) -> dict[str, Captures]:
    """Each split. `all_in` is one that takes all of a flat folder of captures. All ranks call."""
    root = data_folder(path, SOURCE)
    subfolders = _subfolders(root)
    if is_capture(root) or not subfolders:
        return _split_one(root, reading, history)
    named = [folder for folder in subfolders if split_named(folder.name)]
    if len(named) > 1 or not all(map(is_capture, named)):  # else a scene may be called "train"
        listed: dict[str, list[Path]] = {split: [] for split in SPLITS}
        for folder in named:
            for inner in [folder] if is_capture(folder) else _subfolders(folder):
                listed[split_named(folder.name)] += _captures_within(inner) or [inner]  # which is named when it fails
        return _split_many(listed, True, reading, history)

    within = {folder: _captures_within(folder) for folder in subfolders}
    folders = [capture for captures in within.values() for capture in captures]
    others = [folder for folder, captures in within.items() if not captures]
    if folders and others:
        ranks.warn(f"skipping folders that hold no capture: {', '.join(folder.name for folder in others)}")
    if len(folders) < 2:
        return _split_one(folders[0] if folders else root, reading, history)  # the reader says what the root lacks
    if all_in:
        return _split_many({all_in: folders}, False, reading, History())
    return _split_many(_split_by_name(folders), False, reading, history)
