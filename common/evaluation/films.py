"""MP4 files, written a frame at a time."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from common.core.files import writing_atomically
from common.evaluation.pictures import to_pillow

FRAMES_A_SECOND = 30


def save_film(path: Path, frames: Iterable[Tensor], size: tuple[int, int]) -> None:
    """H.264 as every player takes it. Frames are [H, W, 3], and `size` is their height and width, both even."""
    import av

    with writing_atomically(path) as file, av.open(file, "w", format="mp4") as film:
        stream = film.add_stream("libx264", rate=FRAMES_A_SECOND, options={"crf": "17"})
        stream.height, stream.width = size
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            film.mux(stream.encode(av.VideoFrame.from_image(to_pillow(frame))))
        film.mux(stream.encode())
