"""The frames of a video that are worth having as photos: sharp ones, with some motion between them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.core.errors import reading, require
from common.core.ranks import progress

GLANCE = 32  # pixels a side of the pictures that tell motion
DETAIL = 480  # pixels a side of those that tell sharpness
LEAST_SHIFT = 1.0  # between kept frames, in a glance's pixels: 3% of the picture
UNTAGGED = 2  # these five are FFmpeg's numbers
HDR_CURVES = 16, 18  # PQ and HLG
WIDE_PRIMARIES = 9, 11, 12  # BT.2020, and the two P3
SRGB_CURVE = 13
SRGB_PRIMARIES = 1


def _frames(path: Path, title: str) -> Iterator[tuple[Any, float]]:
    """Each with its pixels' width over their height."""
    import av

    with reading(path), open(path, "rb") as file, av.open(file, "r") as video:
        require(video.streams.video, "it holds no video")
        stream = video.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        for frame in progress(video.decode(stream), title, stream.frames):
            yield frame, float(stream.sample_aspect_ratio or 1)


def _grey(frame: Any, side: int) -> np.ndarray:
    return frame.to_ndarray(width=side, height=side, format="gray", interpolation="AREA").astype(np.float32)


def sharpness(grey: np.ndarray) -> float:
    """The mean square of the Laplacian."""
    laplacian = np.diff(grey, 2, axis=0)[:, 1:-1] + np.diff(grey, 2, axis=1)[1:-1]
    return float(np.mean(laplacian**2))


def shift_between(first: np.ndarray, second: np.ndarray) -> float:
    """Roughly how many pixels things have moved: the change over the slope. A change of exposure does not count."""
    first, second = ((grey - grey.mean()) / (grey.std() + 1) for grey in (first, second))
    slope = (np.abs(np.diff(first, axis=0)).mean() + np.abs(np.diff(first, axis=1)).mean()) / 2
    return float(np.abs(first - second).mean() / (slope + 1e-3))


def choose_frames(glances: Sequence[np.ndarray], sharpnesses: Sequence[float], most: int) -> list[int]:
    """Each time, the sharpest of the frames that have moved between one and two least shifts from the last choice."""

    def first_moved(anchor: int, start: int) -> int:
        later = range(start, len(glances))
        return next((i for i in later if shift_between(glances[anchor], glances[i]) >= LEAST_SHIFT), len(glances))

    chosen = []
    start = 0
    while start < len(glances):
        candidates = range(start, first_moved(start, start + 1))
        chosen.append(max(candidates, key=sharpnesses.__getitem__))
        start = first_moved(chosen[-1], candidates.stop)
    groups = np.array_split(chosen, min(most, len(chosen)))
    return [int(max(group, key=sharpnesses.__getitem__)) for group in groups]


def _as_played(frame: Any, aspect: float) -> Image.Image:
    """Upright and in sRGB, with square pixels. Players take HD for BT.709 if its colours are not tagged."""
    is_hd = frame.width >= 1280 or frame.height > 576
    colours: dict[str, Any] = {"src_colorspace": "ITU709"} if is_hd and frame.colorspace == UNTAGGED else {}
    if frame.color_trc in HDR_CURVES or frame.color_primaries in WIDE_PRIMARIES:
        colours |= {"dst_color_trc": SRGB_CURVE, "dst_color_primaries": SRGB_PRIMARIES}
    image = frame.to_image(**colours)
    image = image.resize((round(image.width * aspect), image.height), Image.Resampling.LANCZOS)
    return image.rotate(frame.rotation, expand=True)


def read_video(path: Path, most: int) -> Iterator[tuple[int, Image.Image]]:
    """At most so many frames with their numbers, upright. It is decoded twice, so that they need not be held."""
    glances = []
    sharpnesses = []
    for frame, _ in _frames(path, "looking at frames"):
        glances.append(_grey(frame, GLANCE))
        sharpnesses.append(sharpness(_grey(frame, DETAIL)))
    require(glances, f"{path} has no frames")
    chosen = set(choose_frames(glances, sharpnesses, most))
    print(f"keeping {len(chosen)} of {len(glances)} frames", flush=True)
    for number, (frame, aspect) in enumerate(_frames(path, "taking frames")):
        if number in chosen:
            yield number, _as_played(frame, aspect)
