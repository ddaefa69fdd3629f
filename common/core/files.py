"""Files appear whole or not at all."""

import os
import re
import uuid
from pathlib import Path

from common.core.errors import UserError


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write beside `path`, sync, then rename, so that a kill or a full disk leaves the old file as it was."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        kept = "; the previous one is intact" if os.path.isfile(path) else ""
        raise UserError(f"could not write {path}: {error.strerror}{kept}") from error


def file_name(text: str) -> str:
    """A name from a data set, made safe to use as one part of a path."""
    return re.sub(r"[^\w-]+", "_", text)[-60:]
