"""Image files as uint8 arrays, in their stored orientation: poses refer to the stored pixels, whatever EXIF says."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from common.core.errors import require

MAX_PIXELS = 256_000_000
Image.MAX_IMAGE_PIXELS = None  # ours is checked instead, with a message that names it


def open_image(source: Path | bytes) -> Image.Image:
    """Read the header only."""
    image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
    require(
        image.width * image.height <= MAX_PIXELS,
        f"{image.width}x{image.height} is past the limit of {MAX_PIXELS:,} pixels for an image",
    )
    return image


def decode_image(source: Path | bytes) -> Image.Image:
    return as_rgb(open_image(source))


def as_rgb(image: Image.Image) -> Image.Image:
    """An RGB image, or RGBA if the file has transparency."""
    image.load()
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def read_rgb(source: Path | bytes) -> np.ndarray:
    """[H, W, 3], with any transparency laid on white."""
    image = decode_image(source)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return np.asarray(image)
