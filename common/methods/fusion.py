"""Depth maps become one coloured mesh, through a truncated signed distance (Curless and Levoy 1996).

The voxels are even in the field's warped space, so they are about as large as the photos' pixels everywhere. Only
those near some view's surface are visited. Points are local here, and [3, N].
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.core.errors import require
from common.core.loader import evenly_spaced
from common.core.ranks import progress
from common.data.photos import Views
from common.geometry.surfaces import without_specks
from common.geometry.voxels import dilate, flat_index
from common.methods.spaces import Space, without_strays

MOST_VIEWS = 100
LONGEST_SIDE = 800  # pixels, of a depth map
MOST_VOXELS = 400**3
TRUNCATION = 4  # voxels
LEAST_VIEWS = 2  # that must see a voxel
SPECK = 0.01  # a part with under this share of the largest part's faces is a floater
FARTHEST = {"box": math.inf, "ball": 5, "frustum": 20}  # local units from the middle, or near bounds ahead
EMPTY = "the field has no surface that two views agree on; train it for longer, or check the poses"


class DepthMap(NamedTuple):
    colour: Tensor  # [H, W, 3]
    depth: Tensor  # [H, W]: along the camera's axis, in the world's units; 0 where there is nothing


class Surface(NamedTuple):
    vertices: np.ndarray  # [V, 3], in the world
    faces: np.ndarray  # [F, 3]
    colours: np.ndarray  # [V, 3], sRGB from 0 to 1


def views_to_fuse(views: Views) -> Views:
    """Some of the photos' cameras, as plain pinholes."""
    cameras = without_strays(views).cameras_only()
    chosen = [cameras[view]._replace(distortion=np.zeros(6)) for view in evenly_spaced(len(cameras), MOST_VIEWS)]
    stored_side = max(views.photos[0].width_height)
    return Views(chosen, stored_side / min(views.widths_heights[0].max(), LONGEST_SIDE))


class Volume(NamedTuple):
    space: Space
    corner: Tensor  # [3, 1], warped
    width: float
    shape: list[int]

    def to_local(self, places: Tensor) -> Tensor:
        return self.space.unwarp(self.corner + self.width * places)

    def to_places(self, points: Tensor) -> Tensor:
        return (self.space.warp(points) - self.corner) / self.width


def _surface_points(views: Views, maps: Sequence[DepthMap], space: Space) -> Iterator[Tensor]:
    """Of each view, warped, without those that are too far to be placed."""
    for view, (_, depth) in enumerate(maps):
        origins, directions = map(torch.from_numpy, views.rays(views.pixels_of(view)))
        distances = depth.flatten() / (directions @ torch.from_numpy(views.poses[view, :, 2])) / space.unit()
        origins, directions = space.localise(origins, directions)
        points = origins + directions * distances.float()
        reach = points[2] / space.near if space.kind == "frustum" else points.square().sum(0).sqrt()
        yield space.warp(points[:, (distances > 0) & (reach < FARTHEST[space.kind])])


def _voxels_near(points: Tensor, space: Space, width: float) -> tuple[Volume, Tensor]:
    """A volume around warped points, and which of its voxels lie near one."""
    low, high = points.aminmax(dim=1)
    width = max(width, ((high - low).prod().item() / MOST_VOXELS) ** (1 / 3))
    shape = (((high - low) / width).long() + 8).tolist()
    volume = Volume(space, low[:, None] - 3 * width, width, shape)
    is_near = torch.zeros(shape, dtype=torch.uint8)
    is_near.view(-1)[flat_index(((points - volume.corner) / width).round().long(), shape)] = 1
    return volume, dilate(dilate(is_near))


def _sightings(
    places: Tensor, volume: Volume, views: Views, maps: Sequence[DepthMap]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each view: the numbers of the places that it shows, their pixels, and the voxels from them to its surface."""
    space = volume.space
    points = volume.to_local(places)
    for view in progress(range(len(views)), "fusing"):
        pose = space.frame[:3, :3] @ torch.from_numpy(views.poses[view])
        origin = (pose[:, 3:] + space.frame[:3, 3:]).float()
        x, y, z = (pose[:, :3].T * space.unit()).float() @ (points - origin)
        fx, fy, cx, cy = views.pinholes[view]
        width, height = views.widths_heights[view].tolist()
        column, row = fx * x / z + cx, fy * y / z + cy
        shown = ((z > space.near / 2) & (column >= 0) & (column < width) & (row >= 0) & (row < height)).nonzero()[:, 0]
        pixels = row[shown].long() * width + column[shown].long()

        ratio = maps[view].depth.flatten()[pixels] / space.unit() / z[shown]
        on_surface = volume.to_places(origin + (points[:, shown] - origin) * ratio)
        ahead = (on_surface - places[:, shown]).square().sum(0).sqrt() * (ratio - 1).sign()
        yield shown, pixels, torch.where(ratio > 0, ahead, math.inf)


def _zero_crossing(
    volume: Volume, is_near: Tensor, views: Views, maps: Sequence[DepthMap]
) -> tuple[Tensor, np.ndarray]:
    """Vertices [3, V], in voxels, and faces."""
    from skimage.measure import marching_cubes

    places = is_near.nonzero().T
    totals, counts = torch.zeros(2, places.shape[1])
    for shown, _, ahead in _sightings(places.float(), volume, views, maps):
        is_visible = ahead > -TRUNCATION
        totals[shown] += ahead.clamp(-TRUNCATION, TRUNCATION) * is_visible
        counts[shown] += is_visible

    distances = torch.ones(volume.shape)
    distances[tuple(places)] = totals / counts.clamp(min=1)
    is_known = torch.zeros(volume.shape, dtype=torch.bool)
    is_known[tuple(places)] = counts >= LEAST_VIEWS
    for axis in range(3):  # scikit-image marches the cube whose last corner is in the mask
        is_known &= is_known.roll(1, axis)
    require((is_known & (distances < 0)).any() and (is_known & (distances > 0)).any(), EMPTY)
    vertices, faces, _, _ = marching_cubes(distances.numpy(), 0, mask=is_known.numpy(), allow_degenerate=False)
    return torch.from_numpy(vertices.T.copy()), faces


def _colours(places: Tensor, volume: Volume, views: Views, maps: Sequence[DepthMap]) -> Tensor:
    """Means [V, 3] over the views whose surface is there."""
    totals = torch.zeros(places.shape[1], 4)
    for (colour, _), (shown, pixels, ahead) in zip(maps, _sightings(places, volume, views, maps), strict=True):
        weight = 1 / (1 + ahead**4)
        totals[shown] += weight[:, None] * F.pad(colour.flatten(0, 1)[pixels], (0, 1), value=1)
    return totals[:, :3] / totals[:, 3:].clamp(min=1e-20)


def fuse(views: Views, maps: Sequence[DepthMap], space: Space, width: float, max_faces: int) -> Surface:
    """Voxels are `width` wide in the warped space, or as much wider as keeps to `max_faces`. All is on the CPU."""
    points = torch.cat(list(_surface_points(views, maps, space)), 1)
    require(points.numel(), EMPTY)
    while True:
        volume, is_near = _voxels_near(points, space, width)
        places, faces = _zero_crossing(volume, is_near, views, maps)
        kept, faces = without_specks(places.shape[1], faces, SPECK)
        if len(faces) <= max_faces:
            break
        width = 1.02 * volume.width * math.sqrt(len(faces) / max_faces)
    places = places[:, kept]
    to_world = space.frame.inverse()[:3]
    vertices = to_world[:, :3] @ volume.to_local(places).double() + to_world[:, 3:]
    return Surface(vertices.T.numpy(), faces, _colours(places, volume, views, maps).numpy())
