"""Bounded, warped spaces, in which an even grid is about as fine as a capture's pixels everywhere.

box      an object on transparency: space itself
frustum  a forward-facing capture: (x / z, y / z, -1 / z) in front of the average camera
ball     any other: all of space, drawn in to radius arctan |x| around what the cameras look at
"""

import math
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.core.errors import require
from common.core.ranks import warn
from common.data.photos import Photos, Views
from common.data.posed_capture import PosedCapture
from common.formats.capture import Capture
from common.geometry import camera_paths, cameras

KINDS = ("box", "frustum", "ball")


class Space(nn.Module):
    """Points are [3, ...] here: arithmetic on whole rows is several times faster than on triples."""

    frame: Tensor  # [4, 4], float64: from the world to local coordinates, in which the scene's size is about 1
    bounds: Tensor  # [2, 3]: of the warped space

    def __init__(self, kind: str, frame: Tensor, bounds: Tensor, near: float, pixel: float) -> None:
        super().__init__()
        self.kind = kind
        self.near = near  # the least local distance from a camera
        self.pixel = pixel  # a pixel's warped width
        self.side = (bounds[1] - bounds[0]).prod().item() ** (1 / 3)  # of a cube as large as the warped space
        self.register_buffer("frame", frame.double())
        self.register_buffer("bounds", bounds.float())

    def get_extra_state(self) -> Tensor:
        return torch.tensor([KINDS.index(self.kind), self.near, self.pixel, self.side], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.kind = KINDS[int(state[0])]
        self.near, self.pixel, self.side = state[1:].tolist()

    def unit(self) -> float:
        """One local unit of length, in the world's."""
        return 1 / self.frame[0, :3].norm().item()

    def extra_repr(self) -> str:
        unit = self.unit()
        centre = ", ".join(f"{round(x / unit, 4) * unit + 0:.4g}" for x in self.frame.inverse()[:3, 3].tolist())
        reach = f"half side {unit:.4g}" if self.kind == "box" else f"from {self.near * unit:.4g} to infinity"
        return f"{self.kind} at ({centre}), {reach}"

    def localise(self, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """World rays [R, 3] in float64 as local ones [3, R] in float32."""
        origins = self.frame[:3, :3] @ origins.T + self.frame[:3, 3:]
        directions = self.frame[:3, :3] @ directions.T
        return origins.float(), (directions * (directions * directions).sum(0).rsqrt()).float()

    def warp(self, x: Tensor) -> Tensor:
        if self.kind == "frustum":
            return torch.cat([x[:2], -torch.ones_like(x[:1])]) / x[2]
        if self.kind == "ball":
            radius = (x * x).sum(0).sqrt().clamp(min=1e-6)
            return x * (radius.atan() / radius)
        return x

    def unwarp(self, x: Tensor) -> Tensor:
        if self.kind == "frustum":
            return torch.cat([x[:2], torch.ones_like(x[:1])]) / (-x[2]).clamp(min=1e-4)
        if self.kind == "ball":
            radius = (x * x).sum(0).sqrt().clamp(min=1e-6)
            return x * (radius.clamp(max=math.pi / 2 - 1e-4).tan() / radius)
        return x

    def trace(self, origins: Tensor, directions: Tensor, step: float, box: Tensor) -> Tensor:
        """Warped points [3, R, K], at most `step` apart, along local rays for as long as they may be in `box`.

        A ray that needs fewer than K points repeats its last.
        """
        if self.kind == "ball":  # equal angles, seen from a point beside the ray, are nearly equal warped lengths
            closest = -(origins * directions).sum(0)
            miss = (origins + closest * directions).square().sum(0).sqrt()
            arm = (1 + miss**2).sqrt()
            first = ((self.near - closest) / arm).atan()
            last = torch.full_like(arm, math.pi / 2 - 1e-3)
            top_speed = (1 + (miss * math.pi / 2) ** 2).sqrt() / arm  # warped length per angle, from 1 to pi / 2
            angles = _steps(first, last, step / top_speed)
            distances = closest[:, None] + arm[:, None] * angles.tan()
            return self.warp(origins[..., None] + directions[..., None] * distances)
        first = torch.full_like(origins[0], self.near)
        if self.kind == "frustum":  # rays stay straight, and run from the near plane to their vanishing point
            directions = torch.cat([directions[:2], directions[2:].clamp(min=1e-3)])
            origins = self.warp(origins + directions * ((self.near - origins[2]) / directions[2]).clamp(min=0))
            directions = F.normalize(F.pad(directions[:2] / directions[2], (0, 0, 0, 1)) - origins, dim=0)
            first = torch.zeros_like(first)
        walls = (box[..., None] - origins) / torch.where(directions == 0, 1e-12, directions)  # [2, 3, R]
        enter = walls.amin(0).amax(0).maximum(first)
        leave = walls.amax(0).amin(0)
        distances = _steps(enter, leave, torch.full_like(first, step))
        return torch.addcmul(origins[..., None], directions[..., None], distances)


def _steps(first: Tensor, last: Tensor, step: Tensor) -> Tensor:
    counts = torch.arange(max(int(((last - first) / step).max()), 0) + 2, device=first.device)
    return torch.addcmul(first[:, None], step[:, None], counts).minimum(last[:, None])


# ---- Fitting a space. It follows from cameras and depths, so moving, turning or scaling a scene changes nothing ------

FORWARD_FACING = math.cos(math.radians(30))  # no camera turns further than this from the mean
LEAST_TO_JUDGE = 6  # cameras, for one to count as a stray


def world_to_camera(views: Views) -> Tensor:
    poses = torch.from_numpy(views.poses)
    return cameras.invert(cameras.rigid(poses[..., :3], poses[..., 3]))


def _beyond_the_rest(values: np.ndarray) -> np.ndarray:
    """Which are over twice as large as all but the largest tenth, or lie past such a gap in the largest quarter."""
    ranked = np.sort(values)
    limit = 2 * ranked[-1 - max(len(values) // 10, 1)]
    top = ranked[-1 - len(values) // 4 :]
    return values > 2 * top[:-1][top[1:] > 2 * top[:-1]].min(initial=limit / 2)


def strays(views: Views) -> np.ndarray:
    """Which cameras stand far from all the others or, if those face one way, face another. COLMAP often leaves one."""
    if len(views) < LEAST_TO_JUDGE:
        return np.zeros(len(views), bool)
    position, forward = views.poses[:, :, 3], views.poses[:, :, 2]
    distance = np.linalg.norm(position - np.median(position, 0), axis=1)
    ahead = forward.mean(0)
    cosine = (forward @ ahead / (np.linalg.norm(ahead) + 1e-12)).clip(-1, 1)
    is_turned = _beyond_the_rest(np.arccos(cosine)) & (cosine < FORWARD_FACING)
    is_far = _beyond_the_rest(distance)
    return is_turned | (is_far & (distance[~is_far].max() > 0))  # else only they give any depth


def warn_of_strays(views: Views) -> None:
    names = ", ".join(photo.name for photo in compress(views.photos, strays(views)))
    if names:
        problem = f"the cameras of {names} are far from the others, or face away, so the space is fitted without them"
        warn(f"{problem}; if their poses are wrong, remove these photos")


def without_strays(views: Views) -> Views:
    is_stray = strays(views)
    if not is_stray.any():
        return views
    first = views.photos[0].width_height
    return Views(list(compress(views.photos, ~is_stray)), downscale=first[0] / views.widths_heights[0, 0])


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


def scene_points(photos: Photos, stored: np.ndarray | None) -> np.ndarray | None:
    """For `fit_space`: the files' points or, if the files tell no depths, points that the photos share."""
    if len(photos) < 2 or photos.has_alpha or _depths(photos, stored) is not None:
        return stored
    return PosedCapture("the capture", Capture(without_strays(photos).photos)).matched_points()


def _frame(axes: Tensor, centre: Tensor, unit: float) -> Tensor:
    return cameras.rigid(axes / unit, -axes @ centre / unit)


def _frustum(views: Views, frame: Tensor, near: float, pixel: float) -> Space | None:
    """The frustum that holds all that the views see beyond `near`, unless they reach too far aside or ahead."""
    space = Space("frustum", frame, torch.zeros(2, 3), near, pixel)
    widths = views.widths_heights[:, 0]
    firsts, lasts = views.starts[:-1], views.starts[1:] - 1
    corners = views.rays(np.concatenate([firsts, firsts + widths - 1, lasts - widths + 1, lasts]))
    origins, directions = space.localise(*map(torch.from_numpy, corners))
    if directions[2].min() < 0.3 or origins[2].max() > near / 2:
        return None
    reached = torch.cat([origins + directions * (z - origins[2]) / directions[2] for z in (near, 1e6)], 1)
    return Space("frustum", frame, torch.stack(space.warp(reached).aminmax(dim=1)), near, pixel)


def fit_space(photos: Photos, points: np.ndarray | None) -> Space:
    views = without_strays(photos)
    poses = world_to_camera(views)
    depths = _depths(views, points)
    focal = float(np.median(views.pinholes[:, :2]))
    position = cameras.invert(poses)[:, :3, 3]
    forward = poses[:, 2, :3]
    middle = position.mean(0)
    spread = (position - middle).norm(dim=1).max().item()
    require(spread > 1e-12 * middle.norm(), "all cameras stand in one place, so the photos hold no depth")

    focus = camera_paths.focus_point(poses)
    distance = ((focus - position) * forward).sum(1).median().item()  # to the subject
    converge = 0.3 * spread < distance < 20 * spread
    if not converge:  # they look outwards, or all the same way
        focus = middle
        distance = 4 * spread if depths is None else float(np.median(depths[:, 1]))

    # Each near bound is a little short of the nearest known depth, or else a guess from the cameras.
    up = camera_paths.up_direction(poses)
    ahead = F.normalize(forward.mean(0), dim=0)
    if (forward @ ahead).min() > FORWARD_FACING:
        near = min(distance / 2, 3 * spread) if depths is None else 0.8 * depths[:, 0].min()
        frame = _frame(cameras.look_at(middle, middle + ahead, up)[:3, :3], middle, spread)
        frustum = _frustum(views, frame, near / spread, 1 / focal)
        if frustum:
            return frustum

    level = F.normalize(torch.linalg.cross(poses[0, 0, :3], up), dim=0)
    axes = torch.stack([level, torch.linalg.cross(up, level), up])
    cube = torch.tensor([[-1.0] * 3, [1.0] * 3])
    is_cut_out = photos.has_alpha and (photos.bytes[::101, 3] == 0).mean() > 0.05  # by a sample of the pixels
    if converge and is_cut_out:
        half_view = float(np.median((views.widths_heights / 2 / views.pinholes[:, :2]).max(1)))  # as a tangent
        unit = 1.15 * distance * half_view  # a little more than the photos show
        return Space("box", _frame(axes, focus, unit), cube, distance / 10 / unit, distance / focal / unit)
    near = distance / 4 if depths is None else 0.7 * depths[:, 0].min()
    unit = distance / 2
    return Space("ball", _frame(axes, focus, unit), cube * math.pi / 2, near / unit, distance / focal / unit)


def film_views(views: Views, space: Space, downscale: float, frames: int = 48) -> Views:
    """Cameras, at most 640 pixels wide, on a spiral if the capture is forward-facing and else on an orbit."""
    views = without_strays(views)
    poses = world_to_camera(views)
    if space.kind == "frustum":
        path = camera_paths.spiral(poses, 2 * space.near * space.unit(), frames)
    else:
        typical = (poses[:, 2, :3] @ camera_paths.up_direction(poses)).median(0).indices  # in its tilt
        path = camera_paths.orbit(poses.roll(-int(typical), 0), frames, stay_among_them=True)
    lens = views.photos[0]._replace(distortion=np.zeros(6))
    stops = [lens._replace(camera_to_world=pose[:3]) for pose in cameras.invert(path).numpy()]
    return Views(stops, max(downscale, max(lens.width_height) / 640))
