"""MP4 files, written a frame at a time."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np
from torch import Tensor

from common.core.files import writing_atomically
from common.evaluation.pictures import to_pillow

FRAMES_A_SECOND = 30


def save_film(path: Path, frames: Iterable[Tensor], size: tuple[int, int], rate: float = FRAMES_A_SECOND) -> None:
    """H.264 as every player takes it. Frames are [H, W, 3], of that `size`. An odd side repeats its last pixels."""
    import av

    height, width = size
    with writing_atomically(path) as file, av.open(file, "w", format="mp4") as film:
        stream = film.add_stream("libx264", rate=Fraction(rate).limit_denominator(1001), options={"crf": "17"})
        stream.height = height + height % 2
        stream.width = width + width % 2
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            pixels = np.pad(np.asarray(to_pillow(frame)), ((0, height % 2), (0, width % 2), (0, 0)), "edge")
            film.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        film.mux(stream.encode())
