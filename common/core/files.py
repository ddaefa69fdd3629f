"""Files and exports appear whole or not at all, and replace no other export."""

import filecmp
import io
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from common.core import ranks
from common.core.errors import UserError, printable, require

SHOWN_FILES = 8  # of an export, videos first


class WriteError(UserError):
    """Tells a full or read-only disk from a fault in the data."""


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, then rename, so that a kill or a full disk leaves the old file as it was."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        kept = "; the previous one is intact" if os.path.isfile(path) else ""
        raise WriteError(f"could not write {path}: {error.strerror}{kept}") from error


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with writing_atomically(path) as file:
        file.write(content)


def set_aside(path: Path, label: str = "") -> Path:
    """Rename a.txt to a.1.txt, a.2.txt and so on, past those with other content; or to a.label.txt, a.label.2.txt."""
    for number in itertools.count(1):
        suffix = f"{label}.{number}".removesuffix(".1") if label else number
        kept = path.with_stem(f"{path.stem}.{suffix}")
        if not kept.exists() or filecmp.cmp(kept, path, shallow=False):
            break
    return path.replace(kept)


@contextmanager
def exporting(place: Path, names: Collection[str] | None = None) -> Iterator[Path]:
    """A hidden folder to write into, which becomes `place` if all goes well. All ranks call.

    An export that only repeats or adds files joins those that are there. Else they move to place.1, place.2 and so on.
    In a folder of the user's, `names` are those that an export may have; only they are set aside.
    """
    place = place.resolve() if place.is_symlink() else place  # which may lead to another disk
    waiting = place.absolute().parent / f".{place.absolute().name}.{ranks.on_first_rank(uuid.uuid4).hex[:8]}.partial"
    if names and place.is_dir():  # its parent may be another disk, or not ours to write in
        waiting = place / waiting.name
    try:
        yield waiting
        ranks.gather(None)
        ranks.on_first_rank(lambda: _put_in_place(waiting, place, names))
    finally:
        shutil.rmtree(waiting, ignore_errors=True)


def _put_in_place(waiting: Path, place: Path, names: Collection[str] | None) -> None:
    targets = {file: place / file.relative_to(waiting) for file in waiting.rglob("*") if file.is_file()}
    if not targets:
        return
    differs = any(old.exists() and not filecmp.cmp(new, old, shallow=False) for new, old in targets.items())
    earlier = [place / name for name in names or () if (place / name).exists()]
    is_shared = names and place.is_dir() and set(place.iterdir()) - {*earlier, waiting}
    if differs or set(earlier) - set(targets.values()):
        home = place.resolve()
        parent = home if is_shared else home.parent
        kept = next(path for n in itertools.count(1) if not (path := parent / f"{home.name}.{n}").exists())
        if names:
            kept.mkdir()
            for file in earlier:
                shutil.move(file, kept)
        else:
            place.rename(kept)
        ranks.say(printable(f"what stood in {place} is now in {kept}"))
    if not place.exists():
        waiting.rename(place)
    else:
        for new, old in targets.items():
            old.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(new, old)
    for file in sorted(targets.values(), key=lambda file: (file.suffix != ".mp4", file))[:SHOWN_FILES]:
        ranks.say(printable(f"wrote {file}"))
    if len(targets) > SHOWN_FILES:
        ranks.say(printable(f"and {len(targets) - SHOWN_FILES:,} more files in {place}"))


def npz_bytes(**arrays: Any) -> memoryview:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getbuffer()


def npy_bytes(array: np.ndarray) -> memoryview:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getbuffer()


def file_name(text: str) -> str:
    """A name from a data set, made safe to use as one part of a path."""
    return re.sub(r"[^\w-]+", "_", text)[-60:]


def data_folder(path: str | None, source: str) -> Path:
    """The folder that DATAPATH names. `source` says where such data can be had."""
    root = Path(path or "").expanduser()
    problem = f"{root} is not a folder" if path else "no data path was given"
    advice = "name the data's folder after CONFIG, or leave out both for the demo"
    require(path and root.is_dir(), f"{problem}; {advice}. Data can come from {source}")
    return root


def _raise(error: OSError) -> None:
    raise error


def find_files(root: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """The files in a tree of folders, sorted. Links are followed, and hidden names are left out."""
    found = []
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True, onerror=_raise):
        seen.add(os.path.realpath(folder))
        shown = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in shown if os.path.realpath(os.path.join(folder, name)) not in seen]
        found += [Path(folder, name) for name in names if name[0] != "."]
    return sorted(path for path in found if suffixes is None or path.suffix.lower() in suffixes)
