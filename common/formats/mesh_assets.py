"""The files that a mesh names: materials, textures and buffers."""

from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from PIL import Image, UnidentifiedImageError

from common.core.errors import require

MAX_BYTES = 2**31


def _is_broken_image(path: Path) -> bool:
    """Such as the pointer that Git LFS leaves. trimesh would drop it in silence."""
    if path.suffix.lower() not in Image.registered_extensions():
        return False
    with suppress(UnidentifiedImageError, Image.DecompressionBombError), Image.open(path):
        return False
    return True


class Assets(dict[str, bytes]):
    """Finds the files that a mesh names, for trimesh, and notes what it was asked for."""

    def __init__(self, path: Path) -> None:
        self.folders, self.tried = [path.parent], [path]
        self.absent: list[str] = []

    def get(self, name: str) -> bytes:  # type: ignore[override]
        written = name.strip().replace("\\", "/")
        names = [written, unquote(written), Path(written).name, *written.split()[-1:]]  # the last: after MTL options
        for path in dict.fromkeys(folder / name for name in names for folder in self.folders):
            self.tried.append(path)
            if path.is_file() and not _is_broken_image(path):
                require(path.stat().st_size <= MAX_BYTES, f"{name} is past the limit of {MAX_BYTES:,} bytes")
                self.folders.append(path.parent)
                return self.setdefault(name, path.read_bytes().removeprefix(BOM_UTF8))
        self.absent.append(name)
        raise FileNotFoundError(None, f"{name} is missing")

    __getitem__ = get
