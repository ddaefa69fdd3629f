"""Cameras to film from: nerfstudio's camera_path.json, or the frames of a transforms.json in their order."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.core.errors import reading, require
from common.formats.capture import Photo, make_camera
from common.formats.transforms_json import read_camera

MAX_BYTES = 256 * 2**20


class CameraPath(NamedTuple):
    cameras: list[Photo]
    frames_a_second: float | None


def read_path(file: Path, width_height: tuple[int, int]) -> CameraPath:
    """`width_height` is for a transforms.json that states no size."""
    with reading(file):
        require(file.stat().st_size <= MAX_BYTES, f"it is past the limit of {MAX_BYTES:,} bytes")
        top = json.loads(file.read_bytes())
        is_known = isinstance(top, dict) and ("camera_path" in top or "frames" in top)
        require(is_known, "it has neither nerfstudio's camera_path nor the frames of a transforms.json")
        cameras = []
        for number, frame in enumerate(top.get("camera_path", top.get("frames"))):
            with reading(f"frame {number}"):
                stated = _viewers_camera(frame, top) if "camera_path" in top else read_camera(frame, top, width_height)
                cameras.append(make_camera(str(number), *stated))
        require(cameras, "it lists no cameras")
        rate = top.get("fps")
        require(rate is None or 0 < float(rate) <= 1000, "its fps must be between 0 and 1000")
        return CameraPath(cameras, rate and float(rate))


def _viewers_camera(frame: dict[str, Any], top: dict[str, Any]) -> tuple:
    kind = top.get("camera_type", "perspective")
    require(kind.lower() == "perspective", f"{kind} cameras are not supported")
    width, height = float(top["render_width"]), float(top["render_height"])
    require(0 < float(frame["fov"]) < 180, "its fov must be between 0 and 180 degrees")
    focal = height / 2 / math.tan(math.radians(float(frame["fov"])) / 2)  # the angle is the vertical one
    pose = np.array(frame["camera_to_world"], float).reshape(-1, 4)[:3] * [1, -1, -1, 1]  # from OpenGL's axes
    return pose, (width, height), [focal, focal, width / 2, height / 2]


def out_of_viewer(poses: np.ndarray, photo_poses: np.ndarray) -> np.ndarray:
    """Poses [N, 3, 4] from the frame of nerfstudio's viewer, in that of the capture that has `photo_poses`.

    By default nerfstudio centres the cameras, turns their mean up to z, and scales their largest coordinate to 1.
    """
    from scipy.spatial.transform import Rotation

    middle = photo_poses[:, :, 3].mean(0)
    up = -photo_poses[:, :, 1].mean(0)
    turn = Rotation.align_vectors([0, 0, 1], up)[0].as_matrix()
    unit = np.abs((photo_poses[:, :, 3] - middle) @ turn.T).max()
    moved = turn.T @ poses
    moved[:, :, 3] = moved[:, :, 3] * unit + middle
    return moved
