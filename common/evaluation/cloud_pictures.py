"""Points as small lit balls, seen from above and to one side. Near ones are yellow and far ones dark blue."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from common.evaluation.pictures import grid, heat_map, resized

TOWARDS_EYE = (0.83, 0.36, 0.42)  # with y up
LIGHT = (-0.35, 0.5, 0.79)  # in the picture's axes


def draw_cloud(points: Tensor, size: int, up: str = "y", towards_eye: Sequence[float] = TOWARDS_EYE) -> Tensor:
    """An image [size, size, 3] on white. The view is parallel, and fitted to the points [P, 3]."""
    points = points[points.isfinite().all(1)].float().cpu().roll({"x": 1, "y": 0, "z": -1}[up], 1)
    image = torch.ones(size * size, 3)
    if len(points):
        forward = F.normalize(torch.tensor(towards_eye), dim=0)
        right = F.normalize(torch.linalg.cross(torch.tensor([0.0, 1, 0]), forward), dim=0)
        seen = points @ torch.stack([right, torch.linalg.cross(forward, right), forward], 1)
        seen -= (seen.amin(0) + seen.amax(0)) / 2
        seen *= 0.45 * size / seen[:, :2].abs().max().clamp(min=1e-20)  # in pixels
        radius = max(size * min(0.4 / len(points) ** 0.5, 0.04), 1.0)
        steps = torch.arange(-int(radius) - 1, int(radius) + 2)
        pixels = seen[:, None, :2].round() + torch.cartesian_prod(steps, steps)  # [P, near, 2]
        offsets = (pixels - seen[:, None, :2]) / radius
        normals = torch.cat([offsets, (1 - offsets.square().sum(2, keepdim=True)).sqrt()], 2)
        covered = normals[..., 2].isfinite() & (pixels.abs() < size // 2).all(2)
        colours = heat_map(seen[:, 2:] - seen[:, 2].min() + 1)[:, None]
        colours = (colours * (0.45 + 0.55 * (normals @ torch.tensor(LIGHT)).relu()[..., None]))[covered]
        heights = (seen[:, 2:] + radius * normals[..., 2])[covered]
        x, y = pixels[covered].long().T
        places = (size // 2 - y) * size + size // 2 + x
        front = torch.full((size * size,), -torch.inf).scatter_reduce(0, places, heights, "amax")[places] == heights
        image[places[front]] = colours[front]
    return image.view(size, size, 3)


def _tile(content: Tensor, size: int, up: str) -> Tensor:
    if content.ndim == 2:
        return draw_cloud(content, size, up)
    if len(content) > size:
        return resized(content.cpu(), (size, size))
    return F.interpolate(content.cpu().permute(2, 0, 1)[None], (size, size))[0].permute(1, 2, 0)


def sheet(groups: Sequence[dict[str, Tensor]], size: int, up: str, columns: int = 8) -> Image:
    """Labelled clouds [P, 3] or images [H, W, 3], with each group's side by side."""
    tiles = [(label, _tile(content, size, up)) for group in groups for label, content in group.items()]
    across = columns - columns % len(groups[0])
    return grid([tiles[i : i + across] for i in range(0, len(tiles), across)])
