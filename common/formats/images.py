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
    """A photo, as by `as_rgb`. One whose values suggest another range than its type's is refused."""
    image = open_image(source)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        low, high, white = values.min(), values.max(), _white(values)
        has_fewer_bits = white > 1 and 0 < high < 2**12
        fits = -0.01 * white <= low and high <= 1.01 * white and not has_fewer_bits
        require(fits, f"its values run from {low:g} to {high:g}, but its type's white is {white}; save it with 8 bits")
    return as_rgb(image)


def _white(deep_grey: np.ndarray) -> int:
    return 1 if deep_grey.dtype.kind == "f" else 65_535


def read_mask(source: Path) -> np.ndarray:
    """Levels [H, W] in the file's own range: its alpha if any of it is transparent, and else its brightest channel."""
    image = open_image(source)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    values = np.asarray(as_rgb(image))
    alpha = values[..., 3:]
    return alpha[..., 0] if alpha.size and alpha.min() < 128 else values[..., :3].max(-1)


def as_rgb(image: Image.Image) -> Image.Image:
    """An RGB image, or RGBA if the file has transparency."""
    image.load()
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these
        values = np.nan_to_num(np.asarray(image))
        image = Image.fromarray((values * (255 / _white(values))).round().clip(0, 255).astype(np.uint8))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def on_white(image: Image.Image) -> Image.Image:
    if image.mode == "RGBA":
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return image


def read_rgb(source: Path | bytes) -> np.ndarray:
    """[H, W, 3], with any transparency laid on white."""
    return np.asarray(on_white(decode_image(source)))
