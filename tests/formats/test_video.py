from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from scipy import ndimage

from common.core.errors import UserError
from common.evaluation.videos import recording
from common.formats.video import read_video, shift_between

WALL = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(96, 400, 3)), (4, 4, 0))
WALL = (128 + 45 * WALL / WALL.std()).clip(0, 255).astype(np.uint8)


def write_video(path, frames, rotation=0):
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", rate=30, options={"crf": "12"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.set_display_rotation(rotation)
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        video.mux(stream.encode())
    return path


def test_a_shift_is_measured_in_pixels_whatever_the_exposure():
    grey = WALL[..., 0].astype(float)
    assert shift_between(grey[:, :96], 0.5 * grey[:, 2:98] + 9) == pytest.approx(2, rel=0.15)
    assert shift_between(grey, 0.5 * grey + 9) < 0.2


def test_sharp_frames_are_kept_and_a_pause_adds_none(tmp_path):
    places = [*range(60), *[60] * 40, *range(61, 120)]
    frames = [WALL[:, place : place + 128] for place in places]
    frames = [frame if i % 3 == 0 else ndimage.uniform_filter1d(frame, 7, axis=1) for i, frame in enumerate(frames)]
    path = write_video(tmp_path / "walk.mp4", frames)
    numbers = [number for number, _ in read_video(path, most=100)]
    assert 12 <= len(numbers) <= 30 and all(number % 3 == 0 for number in numbers[:-1])
    assert np.diff([places[number] for number in numbers]).min() >= 3
    assert len(list(read_video(path, most=5))) == 5


@pytest.mark.parametrize("quarters", range(4))
def test_a_phones_rotation_is_obeyed(tmp_path, quarters):
    upright = WALL[:, :128]
    path = write_video(tmp_path / "turned.mp4", [np.rot90(upright, -quarters)], rotation=90 * quarters)
    ((_, frame),) = read_video(path, most=5)
    assert np.abs(np.asarray(frame) - upright.astype(int)).mean() < 6


def test_a_file_that_is_no_video_is_named(tmp_path):
    (tmp_path / "cut.mp4").write_bytes(write_video(tmp_path / "whole.mp4", [WALL]).read_bytes()[:300])
    with pytest.raises(UserError, match=r"cut\.mp4"):
        list(read_video(tmp_path / "cut.mp4", most=5))


GREEN = 40, 200, 40
GREEN_709 = 149, 74, 64  # as Y, Cb and Cr


def test_our_videos_are_bt709_and_say_so(tmp_path):
    with recording(tmp_path / "a.mp4", (16, 16)) as add:
        add(torch.tensor(GREEN).byte().expand(16, 16, 3))
    with av.open(tmp_path / "a.mp4") as video:
        frame = next(video.decode(video=0))
    assert frame.colorspace == 1 and [bytes(plane)[0] for plane in frame.planes] == pytest.approx(GREEN_709, abs=1.5)
    ((_, image),) = read_video(tmp_path / "a.mp4", 1)
    assert image.getpixel((8, 8)) == pytest.approx(GREEN, abs=3)


def test_untagged_hd_is_bt709_and_pixels_are_made_square(tmp_path):
    with av.open(tmp_path / "hd.mp4", "w") as video:
        stream = video.add_stream("libx264", rate=30)
        stream.codec_context.height, stream.codec_context.width = 1080, 1440
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        frame = av.VideoFrame(1440, 1080, "yuv420p")
        for plane, level in zip(frame.planes, GREEN_709, strict=True):
            plane.update(bytes([level]) * plane.buffer_size)
        video.mux(stream.encode(frame))
        video.mux(stream.encode())
    ((_, image),) = read_video(tmp_path / "hd.mp4", 1)
    assert image.size == (1920, 1080) and image.getpixel((99, 99)) == pytest.approx(GREEN, abs=3)
