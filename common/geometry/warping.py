"""What pinhole images show along another camera's rays, at given disparities (inverse depths).

That camera is the target, and its frame is the world. A ray is the (x, y) at which it crosses z = 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def normalised(projections: Tensor, height: int, width: int) -> Tensor:
    """Matrices [..., 3, 4] that end in an image's pixels, made to span it from -1 to 1, whatever its resolution."""
    x, y, z = projections.unbind(-2)
    return torch.stack([x * (2 / width) - z, y * (2 / height) - z, z], -2)


def warp(images: Tensor, projections: Tensor, rays: Tensor, disparities: Tensor) -> Tensor:
    """Images [B, V, C, H, W] at disparities [B, D, h, w] along rays [B, 2, h, w], as [B, V, C, D, h, w].

    `projections` [B, V, 3, 4] are normalised. A point outside an image, or behind its camera, gets a value from its
    edge. No matrix product is used, so neither autocast nor TF32 costs any precision.
    """
    B, V, C = images.shape[:3]
    columns = projections[..., None, None, None]  # [B, V, 3, 4, 1, 1, 1]
    ray_x, ray_y = rays[:, None, None, None].unbind(4)  # [B, 1, 1, 1, h, w]
    at_infinity = columns[:, :, :, 0] * ray_x + columns[:, :, :, 1] * ray_y + columns[:, :, :, 2]
    points = torch.addcmul(at_infinity, columns[:, :, :, 3], disparities[:, None, None])  # [B, V, 3, D, h, w]
    grid = points[:, :, :2] / points[:, :, 2:].clamp(min=1e-9)
    grid = grid.flatten(0, 1).flatten(2, 3).movedim(1, -1)
    seen = F.grid_sample(images.flatten(0, 1), grid, padding_mode="border", align_corners=False)
    return seen.view(B, V, C, *points.shape[3:])
