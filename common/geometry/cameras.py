"""Pinhole cameras in OpenCV's convention: x right, y down, z forward, pixel centres at +0.5.

Cameras are float64, which neither autocast nor TF32 touches. Pixels are (row, column).
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.core.device import constant


class Cameras(NamedTuple):
    world_to_camera: Tensor  # [..., 4, 4]
    intrinsics: Tensor  # [..., 3, 3], in pixels
    size: Tensor  # [..., 2], height and width


def rigid(rotation: Tensor, translation: Tensor) -> Tensor:
    """The 4x4 matrix of x -> rotation x + translation."""
    matrix = F.pad(torch.cat([rotation, translation[..., None]], -1), (0, 0, 0, 1))
    matrix[..., 3, 3].fill_(1)
    return matrix


def invert(pose: Tensor) -> Tensor:
    """The inverse of a rigid 4x4 matrix."""
    return rigid(pose[..., :3, :3].mT, -(pose[..., :3, :3].mT @ pose[..., :3, 3:])[..., 0])


def positions(cameras: Cameras) -> Tensor:
    return invert(cameras.world_to_camera)[..., :3, 3]


def relative_to(cameras: Cameras, world_to_reference: Tensor) -> Cameras:
    """The same cameras in the frame of a reference camera."""
    return cameras._replace(world_to_camera=cameras.world_to_camera @ invert(world_to_reference))


def in_units_of(cameras: Cameras, length: float) -> Cameras:
    pose = cameras.world_to_camera
    return cameras._replace(world_to_camera=rigid(pose[..., :3, :3], pose[..., :3, 3] / length))


def ray_directions(cameras: Cameras, pixels: Tensor) -> Tensor:
    """Unit directions [..., P, 3] through the centres of pixels [..., P, 2]."""
    focal = cameras.intrinsics.diagonal(0, -2, -1)[..., None, :2]
    centre = cameras.intrinsics[..., None, :2, 2]
    in_camera = F.pad((pixels.flip(-1) + 0.5 - centre) / focal, (0, 1), value=1)
    return F.normalize(in_camera @ cameras.world_to_camera[..., :3, :3], dim=-1)


def project(cameras: Cameras, points: Tensor) -> tuple[Tensor, Tensor]:
    """The pixels [..., P, 2] whose rays hit points [..., P, 3], and the points' depths [..., P]."""
    in_camera = points @ cameras.world_to_camera[..., :3, :3].mT + cameras.world_to_camera[..., None, :3, 3]
    on_image = in_camera @ cameras.intrinsics.mT
    return (on_image[..., :2] / on_image[..., 2:]).flip(-1) - 0.5, in_camera[..., 2]


def projection(cameras: Cameras) -> Tensor:
    """The 4x4 matrices from the world to (x z, y z, z, 1), where the image spans x and y from -1/2 to 1/2."""
    to_image = cameras.intrinsics / F.pad(cameras.size.flip(-1), (0, 1), value=1)[..., None]
    to_image[..., :2, 2] -= 0.5
    return rigid(to_image, torch.zeros_like(to_image[..., 0])) @ cameras.world_to_camera


def plucker(cameras: Cameras, pixels: Tensor) -> Tensor:
    """The direction and moment [..., P, 6] of the rays through pixels [..., P, 2]."""
    directions = ray_directions(cameras, pixels)
    return torch.cat([directions, torch.linalg.cross(positions(cameras)[..., None, :], directions)], -1)


@constant
def frequencies(first: int, count: int, device: torch.device) -> Tensor:
    """pi 2^k, with k counting from `first`."""
    return math.pi * 2.0 ** torch.arange(first, first + count, device=device)


def octaves(x: Tensor, first: int, count: int) -> Tensor:
    """The sines, then the cosines, of pi 2^k x for each coordinate of x, with k counting from `first`."""
    angles = (x.float()[..., None] * frequencies(first, count, x.device)).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def pixel_grid(height: int, width: int, step: int = 1, device: torch.device | None = None) -> Tensor:
    """Every `step`th row and column, as [P, 2] in reading order."""
    rows = torch.arange(0, height, step, device=device)
    columns = torch.arange(0, width, step, device=device)
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1).flatten(0, 1)


shared_grid = constant(pixel_grid)


def subsample(images: Tensor, cameras: Cameras, step: int) -> tuple[Tensor, Cameras]:
    """Keep every `step`th row and column of [V, H, W, C] images, from step // 2 on. Those pixels keep their rays."""
    if step == 1:
        return images, cameras
    images = images[:, step // 2 :: step, step // 2 :: step]
    intrinsics = cameras.intrinsics.clone()
    intrinsics[:, :2, 2] += step / 2 - step // 2 - 0.5
    intrinsics[:, :2] /= step
    return images, Cameras(cameras.world_to_camera, intrinsics, torch.tensor(images.shape[1:3]).repeat(len(images), 1))


def look_at(position: Tensor, target: Tensor, up: Tensor) -> Tensor:
    """World-to-camera matrices of upright cameras at `position` [..., 3]."""
    forward = F.normalize(target - position, dim=-1)
    right = F.normalize(torch.linalg.cross(forward, up.expand_as(forward)), dim=-1)
    return invert(rigid(torch.stack([right, torch.linalg.cross(forward, right), forward], -1), position))


@constant
def _quadratic_forms(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The harmonics of degree 2 as flattened symmetric matrices [5, 9]. They are orthonormal."""
    x, y, z = torch.eye(3, dtype=dtype, device=device)
    products = (x, x), (y, y), (z, z), (x, y), (y, z), (x, z)
    xx, yy, zz, xy, yz, xz = ((a.outer(b) + b.outer(a)).flatten() / math.sqrt(2) for a, b in products)
    return torch.stack([xy, yz, (2 * zz - xx - yy) / (2 * math.sqrt(3)), xz, (xx - yy) / 2])


def rotate_harmonics(rotation: Tensor) -> tuple[Tensor, Tensor]:
    """The 3x3 and 5x5 matrices D with harmonics(rotation x) = D harmonics(x), for degrees 1 and 2.

    The harmonics are (y, z, x) and (xy, yz, (2zz - xx - yy) / (2 sqrt 3), xz, (xx - yy) / 2).
    """
    forms = _quadratic_forms(rotation.dtype, rotation.device)
    on_both_sides = (rotation[..., :, None, :, None] * rotation[..., None, :, None, :]).flatten(-2).flatten(-3, -2)
    return rotation.roll((-1, -1), (-2, -1)), forms @ on_both_sides @ forms.mT
