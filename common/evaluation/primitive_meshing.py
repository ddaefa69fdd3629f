"""Turn primitives back into a mesh, by marching cubes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from common.formats.meshes import write_glb
from common.geometry.primitives import PrimitiveField, Primitives
from common.geometry.voxels import dilate

STRIDE = 4  # fine voxels along a coarse one


def extract_surface(primitives: Primitives, resolution: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Vertices [V, 3], faces [F, 3] and colours [V, 3]; none if the field has no inside.

    The field is read on a coarse grid, then on the fine one wherever the surface may be.
    """
    from skimage.measure import marching_cubes

    field = PrimitiveField(Primitives(*(part.cpu() for part in primitives)))
    step = (field.high - field.low).max().item() / resolution
    shape = ((field.high - field.low) / (STRIDE * step)).ceil().long() + 1
    grid = torch.ones(shape.tolist()).nonzero()
    coarse = field(field.low + grid * STRIDE * step)[:, 0].view(shape.tolist())
    near = (coarse.abs() < STRIDE * step) | (dilate(coarse > 0) & dilate(coarse <= 0))
    size = ((shape - 1) * STRIDE + 1).tolist()
    volume = F.interpolate(coarse[None, None], size, mode="trilinear", align_corners=True)[0, 0]
    is_near = F.interpolate(near[None, None].byte(), size, mode="nearest-exact")[0, 0].bool()
    volume[is_near] = torch.cat([field(field.low + part * step)[:, 0] for part in is_near.nonzero().split(2**18)])
    if not (volume > 0).any():
        return np.zeros((0, 3)), np.zeros((0, 3), int), np.zeros((0, 3))
    padded = F.pad(volume, (1,) * 6, value=-step).numpy()
    vertices, faces, _, _ = marching_cubes(padded, 0, gradient_direction="ascent", allow_degenerate=False)
    points = field.low + (torch.from_numpy(vertices.copy()) - 1) * step
    return points.double().numpy(), faces, field(points)[:, 1:4].clamp(0, 1).numpy()


def export_glb(
    path: Path, primitives: Primitives, placement: Sequence[float] = (1, 0, 0, 0), resolution: int = 320
) -> bool:
    """Write the surface, scaled and moved by `placement`, unless there is none."""
    vertices, faces, colours = extract_surface(primitives, resolution)
    if len(faces):
        write_glb(path, vertices * placement[0] + placement[1:], faces, colours)
    return bool(len(faces))
