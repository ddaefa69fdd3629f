"""Choose and place the warped space for a capture, and a path to film it from.

Everything follows from the cameras and from depths, so moving, turning or scaling a scene changes nothing.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.core.errors import require
from common.data.photos import Photos, Views
from common.geometry import camera_paths, cameras
from common.methods.spaces import Space

FORWARD_FACING = math.cos(math.radians(30))  # no camera turns further than this from the mean


def world_to_camera(views: Views) -> Tensor:
    poses = torch.from_numpy(views.poses)
    return cameras.invert(cameras.rigid(poses[..., :3], poses[..., 3]))


def _depths(views: Views, points: np.ndarray | None) -> np.ndarray | None:
    """The nearest and a typical depth [V, 2] of what the cameras see, if the files tell."""
    found = [(photo.bounds[0], math.sqrt(math.prod(photo.bounds))) for photo in views.photos if photo.bounds]
    if points is not None and not found:
        points = points[:: len(points) // 20_000 + 1]
        for photo in views.photos:
            x, y, z = ((points - photo.camera_to_world[:, 3]) @ photo.camera_to_world[:, :3]).T
            seen = z[(np.abs(x * photo.pinhole[0]) < z / 2) & (np.abs(y * photo.pinhole[1]) < z / 2)]
            if len(seen) >= 20:
                found.append((float(np.percentile(seen, 1)), float(np.median(seen))))
    return np.array(found) if found else None


def _frame(axes: Tensor, centre: Tensor, unit: float) -> Tensor:
    return cameras.rigid(axes / unit, -axes @ centre / unit)


def _frustum(views: Views, frame: Tensor, near: float, pixel: float) -> Space | None:
    """The frustum that holds all that the views see beyond `near`, unless they reach too far aside or ahead."""
    space, (widths, _) = Space("frustum", frame, torch.zeros(2, 3), near, pixel), views.sizes.T
    firsts, lasts = views.starts[:-1], views.starts[1:] - 1
    corners = views.rays(np.concatenate([firsts, firsts + widths - 1, lasts - widths + 1, lasts]))
    origins, directions = space.localise(*map(torch.from_numpy, corners))
    if directions[2].min() < 0.3 or origins[2].max() > near / 2:
        return None
    reached = torch.cat([origins + directions * (z - origins[2]) / directions[2] for z in (near, 1e6)], 1)
    return Space("frustum", frame, torch.stack(space.warp(reached).aminmax(dim=1)), near, pixel)


def fit_space(photos: Photos, points: np.ndarray | None) -> Space:
    poses, depths = world_to_camera(photos), _depths(photos, points)
    position, forward = cameras.invert(poses)[:, :3, 3], poses[:, 2, :3]
    middle, focus, ahead = position.mean(0), camera_paths.focus_point(poses), F.normalize(forward.mean(0), dim=0)
    spread, focal = (position - middle).norm(dim=1).max().item(), float(np.median(photos.pinholes[:, :2]))
    require(spread > 1e-12 * middle.norm(), "all cameras stand in one place, so the photos hold no depth")
    distance = ((focus - position) * forward).sum(1).median().item()
    converge = 0.3 * spread < distance < 20 * spread
    if not converge:  # they look outwards, or all the same way
        focus, distance = middle, 4 * spread if depths is None else float(np.median(depths[:, 1]))

    up = camera_paths.up_direction(poses)
    if (forward @ ahead).min() > FORWARD_FACING:
        near = min(distance / 2, 3 * spread) if depths is None else 0.8 * depths[:, 0].min()
        frame = _frame(cameras.look_at(middle, middle + ahead, up)[:3, :3], middle, spread)
        if frustum := _frustum(photos, frame, near / spread, 1 / focal):
            return frustum
    level = F.normalize(torch.linalg.cross(poses[0, 0, :3], up), dim=0)
    axes = torch.stack([level, torch.linalg.cross(up, level), up])
    cube, near = torch.tensor([[-1.0] * 3, [1.0] * 3]), distance / 4 if depths is None else 0.7 * depths[:, 0].min()
    if converge and photos.has_alpha and (photos.bytes[::101, 3] == 0).mean() > 0.05:
        unit = 1.15 * distance * float(np.median((photos.sizes / 2 / photos.pinholes[:, :2]).max(1)))
        return Space("box", _frame(axes, focus, unit), cube, distance / 10 / unit, distance / focal / unit)
    unit = distance / 2
    return Space("ball", _frame(axes, focus, unit), cube * math.pi / 2, near / unit, distance / focal / unit)


def film_views(views: Views, space: Space, downscale: float, frames: int = 48) -> Views:
    """Cameras, at most 640 pixels wide, on a spiral if the capture is forward-facing and else on an orbit."""
    poses = world_to_camera(views)
    if space.kind == "frustum":
        path = camera_paths.spiral(poses, 2 * space.near * space.unit(), frames)
    else:
        typical = (poses[:, 2, :3] @ camera_paths.up_direction(poses)).median(0).indices  # in its tilt
        path = camera_paths.orbit(poses.roll(-int(typical), 0), frames, stay_among_them=True)
    lens = views.photos[0]._replace(distortion=np.zeros(6))
    stops = [lens._replace(camera_to_world=pose[:3]) for pose in cameras.invert(path).numpy()]
    return Views(stops, max(downscale, max(lens.size) / 640))
