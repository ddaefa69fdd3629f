"""Files appear whole or not at all."""

import filecmp
import io
import itertools
import os
import re
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from common.core.errors import UserError, require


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


def find_files(root: Path, suffixes: Collection[str]) -> list[Path]:
    """The files in a tree of folders, sorted. Links are followed, and hidden names are left out."""
    found = []
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True, onerror=_raise):
        seen.add(os.path.realpath(folder))
        shown = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in shown if os.path.realpath(os.path.join(folder, name)) not in seen]
        found += [Path(folder, name) for name in names if name[0] != "." and Path(name).suffix.lower() in suffixes]
    return sorted(found)
