"""A video's cameras, along a path among the photos or from a file, and its MP4 file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.core.errors import require
from common.core.files import file_name, writing_atomically
from common.core.ranks import progress
from common.evaluation.pictures import heat_map, to_pillow
from common.formats.transforms_json import out_of_viewer, read_path
from common.geometry import camera_paths
from common.geometry.cameras import Camera, poses_of

FRAMES_A_SECOND = 30
CROP = 1.1  # a video among the photos is enlarged so much, as few of them show what lies at its edges
LONGEST_SIDE = 8192  # pixels; players stop there
BT709 = LIMITED_RANGE = 1  # FFmpeg's numbers for them


class Video(NamedTuple):
    stem: str
    cameras: list[Camera]
    frames_a_second: float

    def file_name(self, with_size: bool = True) -> str:
        height, width = self.cameras[0].size
        size = f"_{width}x{height}" if with_size else ""
        return f"{self.stem}_{len(self.cameras)}_frames{size}.mp4"


def _with_size(camera: Camera, size: tuple[int, int]) -> Camera:
    """The same view from top to bottom, with more or less at the sides."""
    height, width = size
    zoom = height / camera.size[0]
    fx, fy, cx, cy = zoom * camera.pinhole
    full_width = zoom * camera.size[1]
    pinhole = np.array([fx, fy, cx + (width - full_width) / 2, cy])
    distortion = camera.distortion * (0.99 * width < full_width)  # it does not hold beyond the photo's corners
    return Camera(camera.camera_to_world, size, pinhole, distortion)


def _video(stem: str, cameras: list[Camera], size: tuple[int, int] | None, rate: float | None = None) -> Video:
    height, width = size or cameras[0].size
    require(max(height, width) <= LONGEST_SIDE, f"a video may be {LONGEST_SIDE} pixels a side; set data.film_size")
    return Video(stem, [_with_size(camera, (height, width)) for camera in cameras], rate or FRAMES_A_SECOND)


def video_among(
    cameras: list[Camera], depth: float, frames: int, size: tuple[int, int] | None = None, kind: str = "auto"
) -> Video:
    """With the lens of a camera of the commonest size, and that size unless one is given. `depth` is the subject's."""
    usual = mode(camera.size for camera in cameras)
    lens = next(camera for camera in cameras if camera.size == usual).without_distortion()
    path = camera_paths.video_path(poses_of(cameras), depth, frames, lens.field_of_view, kind)
    lens = lens._replace(pinhole=lens.pinhole * [CROP, CROP, 1, 1])
    return _video("film", [lens._replace(camera_to_world=pose) for pose in path], size)


def video_from_file(
    file: Path, stored: list[Camera], orientation: str, size: tuple[int, int] | None, frame: str
) -> Video:
    """`stored` are the cameras of all the capture's photos, at the size of their files. `frame` is data.path_frame."""
    cameras, rate, is_nerfstudios = read_path(file, stored[0].size)
    if frame == "viewer" or (frame == "auto" and is_nerfstudios):
        poses = out_of_viewer(poses_of(cameras), poses_of(stored), orientation)
        cameras = [camera._replace(camera_to_world=pose) for camera, pose in zip(cameras, poses, strict=True)]
    return _video(file_name(file.stem), cameras, size, rate)


@contextmanager
def recording(path: Path, size: tuple[int, int], rate: float = FRAMES_A_SECOND) -> Iterator[Callable[[Tensor], None]]:
    """H.264 as every player takes it. Add frames [H, W, 3] of that `size`. An odd side repeats its last pixels."""
    import av

    height, width = size
    with writing_atomically(path) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=Fraction(rate).limit_denominator(1001), options={"crf": "17"})
        codec = stream.codec_context
        codec.height = height + height % 2
        codec.width = width + width % 2
        codec.pix_fmt = "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = LIMITED_RANGE

        def add(frame: Tensor) -> None:
            pixels = np.pad(np.asarray(to_pillow(frame)), ((0, height % 2), (0, width % 2), (0, 0)), "edge")
            picture = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            picture = picture.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
            container.mux(stream.encode(picture))

        yield add
        container.mux(stream.encode())


def save_video(path: Path, video: Video, render: Callable[[int], tuple[Tensor, Tensor]]) -> None:
    """With a video of its depths beside it. `render` gives a frame's colours and its depths [H, W], with 0 for none."""
    form = video.cameras[0].size, video.frames_a_second
    with recording(path, *form) as add_colours, recording(path.with_name(f"depth_{path.name}"), *form) as add_depths:
        known = torch.zeros(0)
        for frame in progress(range(len(video.cameras)), "video"):
            colours, depths = render(frame)
            disparities = torch.where(depths > 0, 1 / depths, 0)[..., None]
            known = known if known.any() else disparities  # one frame sets the scale, so that it does not flicker
            add_colours(colours)
            add_depths(heat_map(disparities, known))
