"""Finding a folder's files, and splits that stay as they are when files are added."""

import os
from collections.abc import Collection
from pathlib import Path

from common.core.order import seed_from

SPLITS = ("train", "val", "test")


def find_files(root: Path, suffixes: Collection[str]) -> list[Path]:
    """The files in a tree of folders, sorted. Links are followed, and hidden names are left out."""
    found, seen = [], set()
    for folder, folders, names in os.walk(root, followlinks=True, onerror=_raise):
        seen.add(os.path.realpath(folder))
        shown = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in shown if os.path.realpath(os.path.join(folder, name)) not in seen]
        found += [Path(folder, name) for name in names if name[0] != "." and Path(name).suffix.lower() in suffixes]
    return sorted(found)


def _raise(error: OSError) -> None:
    raise error


def split_of(digest: str) -> str:
    """train, val or test, with odds of 8:1:1, from a hash of an item's content. Copies of an item stay together."""
    return {8: "val", 9: "test"}.get(seed_from("split", digest) % 10, "train")
