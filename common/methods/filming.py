"""The cameras of a radiance field's film."""

from pathlib import Path

import numpy as np

from common.core.errors import require
from common.core.ranks import warn
from common.data.photos import Views
from common.evaluation.films import FRAMES_A_SECOND
from common.formats.capture import Photo
from common.formats.transforms_json import out_of_viewer, read_path
from common.geometry import tours
from common.methods.spaces import Space, film_views, without_strays

STRAYING = 2  # a spiral or an orbit may leave the photos by so many of the usual gaps between them
LONGEST_SIDE = 8192  # pixels; players stop there
LOOKS_AT = np.cos(np.radians(20))


def _gaps(poses: np.ndarray, others: np.ndarray, depth: float, rank: int = 0) -> np.ndarray:
    """From each pose to the nearest of the others, or to the next nearest."""
    return np.array([np.sort(tours.angles(others, pose, depth))[rank] for pose in poses])


def _framing_the_subject(poses: np.ndarray, space: Space) -> np.ndarray:
    """If most cameras look at the space's middle, leave out the nearer half, which may cut the subject off."""
    to_middle = space.frame.inverse()[:3, 3].cpu().numpy() - poses[:, :, 3]
    distances = np.linalg.norm(to_middle, axis=1)
    cosines = (to_middle * poses[:, :, 2]).sum(1) / (distances + 1e-12)
    frames_it = distances > 0.98 * np.median(distances)
    return poses[frames_it] if np.median(cosines) > LOOKS_AT and frames_it.sum() >= 4 else poses


def _automatic_poses(views: Views, space: Space, frames: int) -> np.ndarray:
    """A spiral or an orbit if there are photos all along it, and else a tour from photo to photo."""
    depth = 2 * space.unit() * (space.near if space.kind == "frustum" else 1)  # about that of the subject
    poses = without_strays(views).poses
    poses = poses[tours.thin_out(poses, depth, least=2)]
    regular = film_views(views, space, 1, frames).poses
    is_seen = _gaps(regular, poses, depth).max() <= STRAYING * np.median(_gaps(poses, poses, depth, rank=1))
    return regular if is_seen else tours.tour(_framing_the_subject(poses, space), depth, frames)


def with_size(camera: Photo, height: int, width: int) -> Photo:
    """The same view from top to bottom, with more or less at the sides."""
    fx, fy, cx, cy = camera.pinhole
    narrowing = camera.width_height[0] / camera.width_height[1] * height / width
    pinhole = np.array([fx * narrowing, fy, 0.5 + (cx - 0.5) * narrowing, cy])
    distortion = camera.distortion * (narrowing > 0.99)  # it does not hold beyond the photo's corners
    return camera._replace(width_height=(width, height), pinhole=pinhole, distortion=distortion)


def _film(cameras: list[Photo], size: tuple[int, int], has_alpha: bool) -> Views:
    require(max(size) <= LONGEST_SIDE, f"a film may be {LONGEST_SIDE} pixels a side; set data.film_size")
    film = Views([with_size(camera, *size) for camera in cameras])
    film.has_alpha = has_alpha
    return film


def automatic_film(views: Views, space: Space, frames: int, size: tuple[int, int] | None) -> Views:
    """With the first photo's lens, and its size unless one is given."""
    lens = views.cameras_only()[0]._replace(distortion=np.zeros(6))
    cameras = [lens._replace(camera_to_world=pose) for pose in _automatic_poses(views, space, frames)]
    width, height = views.widths_heights[0].tolist()
    return _film(cameras, size or (height, width), views.has_alpha)


def film_from_file(
    file: Path, views: Views, all_poses: np.ndarray, size: tuple[int, int] | None, is_in_viewer: bool
) -> tuple[Views, float]:
    """The cameras, and their frames a second. `all_poses` are the capture's, with the held-out ones."""
    cameras, rate = read_path(file, views.photos[0].width_height)
    poses = np.array([camera.camera_to_world for camera in cameras])
    moved = out_of_viewer(poses, all_poses)
    spread = float(np.ptp(all_poses[:, :, 3], axis=0).max())
    if is_in_viewer:
        cameras = [camera._replace(camera_to_world=pose) for camera, pose in zip(cameras, moved, strict=True)]
    elif 2 * _gaps(moved, all_poses, spread).mean() < _gaps(poses, all_poses, spread).mean():
        warn(f"{file} fits the photos better in the frame of nerfstudio's viewer; for that, add data.path_frame=viewer")
    width, height = cameras[0].width_height
    return _film(cameras, size or (height, width), views.has_alpha), rate or FRAMES_A_SECOND
