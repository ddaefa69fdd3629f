"""A camera with its lens, a photo with its camera, and the same photo through a pinhole."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.geometry.lenses import distort, undistort

RIM = 2  # pixels: one whole pixel of a halved image


class Camera(NamedTuple):
    camera_to_world: np.ndarray  # [3, 4], OpenCV's axes: x right, y down, z forward
    size: tuple[int, int]  # height and width
    pinhole: np.ndarray  # fx, fy, cx, cy, in pixels
    distortion: np.ndarray = np.zeros(6)  # k1, k2, k3, k4, p1, p2

    def rays_at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where the rays through the centres of these pixels cross z = 1, as [2, ...]: x, then y."""
        fx, fy, cx, cy = self.pinhole
        x, y = np.broadcast_arrays((columns + 0.5 - cx) / fx, (rows + 0.5 - cy) / fy)
        return np.stack(undistort(x, y, self.distortion) if self.distortion.any() else (x, y))

    def rays(self, rows: range, columns: range) -> Tensor:
        """The rays [2, h, w] of a window. Where it reaches past the image, the last ray repeats."""
        height, width = self.size
        rays = self.rays_at(np.minimum(rows, height - 1)[:, None], np.minimum(columns, width - 1))
        return torch.from_numpy(rays).float()

    def to_world(self, rays: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """The points [N, 3] at depths [N] along rays [2, N]."""
        in_camera = np.stack([*rays, np.ones_like(depths)], 1) * depths[:, None]
        return in_camera @ self.camera_to_world[:, :3].T + self.camera_to_world[:, 3]

    def from_world(self, points: np.ndarray) -> np.ndarray:
        return (points - self.camera_to_world[:, 3]) @ self.camera_to_world[:, :3]

    @property
    def field_of_view(self) -> float:
        """In radians, along the longer side."""
        return 2 * np.arctan(np.max(self.size[::-1] / self.pinhole[:2]) / 2)


class View(NamedTuple):
    camera: Camera
    image: np.ndarray  # [H, W, 4] uint8: colour, then 255 where the pixel may be used and 0 elsewhere


def as_pinhole(view: View) -> View:
    """The view without distortion, inside a rim of unusable pixels that repeat its edge's colours."""
    camera, image = _undistorted(view) if view.camera.distortion.any() else view
    image = np.pad(image, ((RIM, RIM), (RIM, RIM), (0, 0)), "edge")
    image[..., 3] = np.pad(image[RIM:-RIM, RIM:-RIM, 3], RIM)
    return View(Camera(camera.camera_to_world, image.shape[:2], camera.pinhole + np.r_[0, 0, RIM, RIM]), image)


def _undistorted(view: View) -> View:
    """The same focal length, on a canvas that holds the whole photo."""
    camera = view.camera
    height, width = camera.size
    focal, centre = np.split(camera.pinhole, 2)
    outline = camera.rays_at(np.linspace(0, height - 1, 9)[:, None], np.linspace(0, width - 1, 9)).reshape(2, -1)
    first = np.floor(outline.min(1) * focal + centre)
    last = np.ceil(outline.max(1) * focal + centre)
    canvas_width, canvas_height = (last - first).astype(int).tolist()
    canvas = Camera(camera.camera_to_world, (canvas_height, canvas_width), np.r_[focal, centre - first])

    rays = canvas.rays(range(canvas_height), range(canvas_width)).numpy()
    pixels = np.stack(distort(rays[0], rays[1], camera.distortion.astype(np.float32)), -1) * focal + centre
    grid = torch.from_numpy(2 * pixels / (width, height) - 1).float()
    # Interpolating a Lanczos enlargement blurs less than interpolating the photo.
    enlarged = Image.fromarray(view.image[..., :3]).resize((2 * width, 2 * height), Image.Resampling.LANCZOS)
    colours = _sample(np.array(enlarged), grid, "bicubic", "border")
    usable = _sample(view.image[..., 3:], grid, "bilinear", "zeros")
    return View(canvas, np.concatenate([colours, usable], -1))


def _sample(image: np.ndarray, grid: Tensor, mode: str, padding: str) -> np.ndarray:
    values = torch.from_numpy(image).float().movedim(-1, 0)
    values = F.grid_sample(values[None], grid[None], mode, padding, align_corners=False)[0]
    return values.round().clamp(0, 255).byte().movedim(0, -1).numpy()


def pad_to(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Grow images [..., H, W, C] below and to the right, by repeating their edges."""
    *others, height, width, _ = image.shape
    return np.pad(image, [(0, 0)] * len(others) + [(0, size[0] - height), (0, size[1] - width), (0, 0)], "edge")


def projection(pinhole: Camera, target: Camera, unit: float) -> np.ndarray:
    """The [3, 4] matrix from the target's frame, with lengths in units of `unit`, to (x z, y z, z) in pixels."""
    fx, fy, cx, cy = pinhole.pinhole
    rotation = pinhole.camera_to_world[:, :3].T @ target.camera_to_world[:, :3]
    translation = pinhole.from_world(target.camera_to_world[:, 3]) / unit
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]) @ np.c_[rotation, translation]
