"""Where a set of cameras looks, and paths of new cameras to film it from. Poses are world-to-camera, float64."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.core.ranks import warn
from common.geometry.cameras import invert, look_at, rigid


def focus_point(poses: Tensor) -> Tensor:
    """The point nearest to all optical axes, in the least-squares sense."""
    position = invert(poses)[:, :3, 3]
    forward = poses[:, 2, :3]
    across = torch.eye(3).to(poses) - forward[:, :, None] * forward[:, None, :]  # projects along each axis
    offset = (across @ (position - position.mean(0))[..., None]).sum(0)
    return position.mean(0) + (torch.linalg.pinv(across.sum(0), rtol=1e-6) @ offset)[:, 0]


def check_distance(world_to_camera: np.ndarray, expected: float) -> None:
    """Warn if cameras that surround a subject are much nearer to it, or farther, than a config says."""
    poses = torch.as_tensor(world_to_camera, dtype=torch.float64)
    distance = (poses[:, 2, :3] @ focus_point(poses) + poses[:, 2, 3]).median().item()
    if distance > 0 and not 2 / 3 < distance / expected < 3 / 2:
        warn(f"model.args.camera_distance is {expected:g}, but the first scene's cameras stand {distance:.2g} away")


def up_direction(poses: Tensor) -> Tensor:
    """Photographers keep the horizon level, so up is the direction most nearly square to every x axis."""
    right = poses[:, 0, :3]
    up = F.normalize(-poses[:, 1, :3].mean(0), dim=0)
    spread = right.T @ right / len(poses) + 0.02 * (torch.eye(3).to(up) - up.outer(up))  # parallel cameras: their own
    direction = torch.linalg.eigh(spread).eigenvectors[:, 0]
    return direction if direction @ up >= 0 else -direction


def _turn(axis: Tensor, angles: Tensor) -> Tensor:
    cross = torch.linalg.cross(torch.eye(3).to(axis), axis.expand(3, 3))
    return torch.linalg.matrix_exp(angles[:, None, None] * cross)


def orbit(poses: Tensor, frames: int, stay_among_them: bool = False) -> Tensor:
    """The first camera, carried once around the vertical through the point that the cameras look at.

    With `stay_among_them`, it swings to and fro instead if the cameras leave over a quarter of the circle empty.
    """
    centre = focus_point(poses)
    up = up_direction(poses)
    angles = _circle(frames)
    offsets = invert(poses)[:, :3, 3] - centre
    offsets = offsets - (offsets @ up)[:, None] * up
    bearings = torch.atan2(torch.linalg.cross(offsets[:1], offsets) @ up, offsets @ offsets[0]).sort().values
    gap, before = bearings.diff(append=bearings[:1] + 2 * math.pi).max(0)
    if stay_among_them and gap > math.pi / 2:
        angles = bearings[before] - (2 * math.pi - gap) * (1 - angles.cos()) / 2
    rotation = _turn(up, angles)
    return poses[0] @ rigid(rotation, centre - rotation @ centre)


def spiral(poses: Tensor, depth: float, frames: int) -> Tensor:
    """A loop among forward-facing cameras that keeps looking at a point `depth` ahead of their middle."""
    position = invert(poses)[:, :3, 3]
    up = up_direction(poses)
    middle = position.mean(0)
    target = middle + depth * F.normalize(poses[:, 2, :3].mean(0), dim=0)
    axes = look_at(middle, target, up)[:3, :3]
    radii = ((position - middle) @ axes.T).abs().quantile(0.7, dim=0)
    angles = _circle(frames)
    loop = torch.stack([angles.cos(), angles.sin(), (2 * angles).sin()], -1)
    return look_at(middle + (loop * radii) @ axes, target, up)


def _circle(frames: int) -> Tensor:
    return torch.arange(frames, dtype=torch.float64) * 2 * math.pi / frames


def there_and_back(first: Tensor, last: Tensor, frames: int) -> Tensor:
    """From one camera to another and home again, easing at both ends."""
    share = (1 - _circle(frames).cos()) / 2
    blend = torch.lerp(invert(first), invert(last), share[:, None, None])
    u, _, vh = torch.linalg.svd(blend[:, :3, :3])  # the rotation nearest to the blend
    return invert(rigid(u @ vh, blend[:, :3, 3]))
