"""A window of a target camera with the parts of its inputs that it can see, free of the capture's unit and frame."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from common.data.posed_capture import PosedCapture, Shot
from common.data.posed_views import Camera, View, pad_to, projection


class Frustum(NamedTuple):
    """The frame is the target camera's, and the nearest depth is 1, so disparities run from `far` to 1."""

    images: Tensor  # [B, V, H, W, 4] uint8: pinhole views, with 255 in the last channel where they may be used
    projections: Tensor  # [B, V, 3, 4]: to their pixels
    positions: Tensor  # [B, V, 3]: of their cameras
    presence: Tensor  # [B, V]: an input with 0 has no effect
    rays: Tensor  # [B, 2, h, w]: where each target pixel's ray crosses z = 1
    focal: Tensor  # [B]: the target's, in pixels
    far: Tensor  # [B]


def cut_frustum(capture: PosedCapture, shot: Shot, rows: range, columns: range) -> Frustum:
    """The frustum of some of a shot's pixels. It has no B yet."""
    target = shot.camera
    far, near = shot.disparities
    rays = target.rays(rows, columns)
    views = [_seen_part(capture.pinhole(number), target, rays, shot.disparities) for number in shot.inputs]
    canvas = np.max([view.camera.size for view in views], 0)
    canvas += canvas % 2
    return Frustum(
        images=torch.from_numpy(np.stack([pad_to(view.image, canvas) for view in views])),
        projections=_floats([projection(view.camera, target, unit=1 / near) for view in views]),
        positions=_floats(target.from_world(capture.poses[shot.inputs, :, 3]) * near),
        presence=_floats(shot.presence),
        rays=rays,
        focal=_floats(target.pinhole[:2].mean()),
        far=_floats(far / near),
    )


def _floats(values: object) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


def _seen_part(pinhole: View, target: Camera, rays: Tensor, disparities: np.ndarray) -> View:
    """The part of a pinhole view that the target's rays [2, h, w] meet between two disparities."""
    camera = pinhole.camera
    left, top = rays.amin((1, 2)).tolist()
    right, bottom = rays.amax((1, 2)).tolist()
    corners = np.array([[x, y, 1, d] for x in (left, right) for y in (top, bottom) for d in disparities])
    x, y, z = projection(camera, target, unit=1) @ corners.T
    if z.min() <= 0:  # part of the frustum lies behind this camera
        return pinhole
    pixels = np.stack([y / z, x / z], 1)
    size = np.array(camera.size)
    # The margin is for interpolation, and even corners keep the 2x2 blocks of a halved image.
    first = np.clip(pixels.min(0) - 4, 0, size - 4).astype(int) // 2 * 2
    last = np.clip(pixels.max(0) + 6, first + 4, size + 1).astype(int) // 2 * 2
    image = pinhole.image[first[0] : last[0], first[1] : last[1]]
    return View(camera._replace(size=image.shape[:2], pinhole=camera.pinhole - np.r_[0, 0, first[::-1]]), image)


def stack_frustums(frustums: list[Frustum]) -> Frustum:
    """A batch, with all images padded to the largest."""
    canvas = np.max([frustum.images.shape[1:3] for frustum in frustums], 0)
    padded = [frustum._replace(images=torch.from_numpy(pad_to(frustum.images.numpy(), canvas))) for frustum in frustums]
    return default_collate(padded)
