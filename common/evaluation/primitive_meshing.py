"""Turn primitives back into a mesh, by marching cubes."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from common.core.errors import require
from common.evaluation import baking
from common.formats.meshes import write_glb, write_textured_glb
from common.geometry.primitives import PrimitiveField, Primitives
from common.geometry.specks import without_specks
from common.geometry.surfaces import COLOUR
from common.geometry.voxels import dilate

STRIDE = 4  # fine voxels along a coarse one
SPECK = 0.002  # of the largest part's faces


def _zero_crossing(field: PrimitiveField, resolution: int) -> tuple[np.ndarray, np.ndarray]:
    """The field is read on a coarse grid, then on the fine one wherever the surface may be."""
    from skimage.measure import marching_cubes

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
        return np.zeros((0, 3)), np.zeros((0, 3), int)
    padded = F.pad(volume, (1,) * 6, value=-step).numpy()
    vertices, faces, _, _ = marching_cubes(padded, 0, gradient_direction="ascent", allow_degenerate=False)
    points = field.low + (torch.from_numpy(vertices.copy()) - 1) * step
    return points.double().numpy(), faces


def _paint(field: PrimitiveField, points: np.ndarray) -> np.ndarray:
    return field(torch.from_numpy(points).float())[:, 1:].clamp(0, 1).numpy()


def extract_surface(primitives: Primitives, resolution: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Vertices [V, 3], faces [F, 3] and colours [V, 3]; none if the field has no inside."""
    field = PrimitiveField(Primitives(*(part.cpu() for part in primitives)))
    vertices, faces = _zero_crossing(field, resolution)
    return vertices, faces, _paint(field, vertices)[:, COLOUR] if len(faces) else np.zeros((0, 3))


def check_export(data: Any) -> None:
    """The keys of a config's `data` section that shape an exported mesh."""
    require(data.max_faces >= 100, "data.max_faces must be at least 100")
    require(data.texture_size == 0 or 64 <= data.texture_size <= 8192, "data.texture_size must be 0, or 64 to 8192")
    require(data.grid == 0 or 16 <= data.grid <= 1024, "data.grid must be from 16 to 1024")


def export_glb(
    path: Path,
    primitives: Primitives,
    placement: Sequence[float] = (1, 0, 0, 0),
    resolution: int = 320,
    max_faces: int = sys.maxsize,
    texture_size: int = 0,
) -> bool:
    """Write the surface, if any, scaled and moved by `placement`. A `texture_size` of 0 gives vertex colours."""
    field = PrimitiveField(Primitives(*(part.cpu() for part in primitives)))
    vertices, faces = _zero_crossing(field, resolution)
    if not len(faces):
        return False
    kept, faces = without_specks(len(vertices), faces, SPECK)
    vertices, faces = baking.decimated(vertices[kept], faces, max_faces)
    normals = baking.vertex_normals(vertices, faces)
    placed = vertices * placement[0] + placement[1:]
    if not texture_size:
        write_glb(path, placed, faces, _paint(field, vertices)[:, COLOUR], normals)
        return True
    old, faces, uv = baking.unwrap(vertices, faces, texture_size)
    texture = baking.bake(vertices[old][faces], uv[faces], texture_size, partial(_paint, field))
    write_textured_glb(path, placed[old], faces, normals[old], uv, texture)
    return True
