"""The files that a mesh names: materials, textures and buffers."""

from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import Image, UnidentifiedImageError

from common.core.errors import require
from common.formats.images import MAX_PIXELS, as_rgb

MAX_BYTES = 2**31
ALL_MATERIALS = "*.mtl"  # the name under which several material files are kept as one


def _is_broken_image(path: Path) -> bool:
    """Such as the pointer that Git LFS leaves. trimesh would drop it in silence."""
    if path.suffix.lower() not in Image.registered_extensions():
        return False
    with suppress(UnidentifiedImageError, Image.DecompressionBombError), Image.open(path):
        return False
    return True


class Assets(dict[str, bytes]):
    """Finds the files that a mesh names, and notes what it was asked for."""

    def __init__(self, path: Path) -> None:
        self.folders = [path.parent]
        self.tried = [path]
        self.absent: list[str] = []
        self._decoded: dict[int, tuple[Image.Image, np.ndarray]] = {}

    def get(self, name: str) -> bytes:  # type: ignore[override]
        if name == ALL_MATERIALS:
            return super().__getitem__(name)
        written = name.strip().replace("\\", "/")
        names = [written, unquote(written), Path(written).name, *written.split()[-1:]]  # the last: after MTL options
        for path in dict.fromkeys(folder / name for name in names for folder in self.folders):
            self.tried.append(path)
            if path.is_file() and not _is_broken_image(path):
                require(path.stat().st_size <= MAX_BYTES, f"{name} is past the limit of {MAX_BYTES:,} bytes")
                self.folders.append(path.parent)
                content = path.read_bytes()
                return self.setdefault(
                    name, content if path.suffix.lower() == ".bin" else content.removeprefix(BOM_UTF8)
                )
        self.absent.append(name)
        raise FileNotFoundError(None, f"{name} is missing")

    __getitem__ = get

    def pixels(self, image: Image.Image) -> np.ndarray:
        """A texture as [H, W, 3] uint8, decoded once however many materials use it."""
        if id(image) not in self._decoded:
            require(image.width * image.height <= MAX_PIXELS, f"a texture is past the limit of {MAX_PIXELS:,} pixels")
            self._decoded[id(image)] = image, np.asarray(as_rgb(image))[..., :3]
        return self._decoded[id(image)][1]
