"""Files appear whole or not at all."""

import filecmp
import io
import itertools
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from common.core.errors import UserError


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


def set_aside(path: Path, label: str = "1") -> Path:
    """Rename a.txt to a.<label>.txt or, if that holds something else, to a.2.txt and so on."""
    for suffix in itertools.chain([label], itertools.count(2)):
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
