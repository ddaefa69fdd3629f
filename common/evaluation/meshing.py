"""Primitives become a mesh, by marching cubes, and then an asset: few triangles, with a UV atlas and textures."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

from common.core import ranks
from common.core.errors import require
from common.core.loader import random_for
from common.formats.meshes import IN_PLACE, write_glb, write_textured_glb
from common.geometry.primitives import PrimitiveField, Primitives
from common.geometry.surfaces import COLOUR, areas, components, sample_surface, without_specks
from common.geometry.voxels import dilate

STRIDE = 4  # fine voxels along a coarse one
SPECK = 0.002  # of the largest part's faces


def _zero_crossing(primitives: Primitives, resolution: int) -> tuple[PrimitiveField, np.ndarray, np.ndarray]:
    """Their field, and its vertices and faces. It is read on a coarse grid, then finely where the surface may be."""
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
        return field, np.zeros((0, 3)), np.zeros((0, 3), int)
    padded = F.pad(volume, (1,) * 6, value=-step).numpy()
    vertices, faces, _, _ = marching_cubes(padded, 0, gradient_direction="ascent", allow_degenerate=False)
    points = field.low + (torch.from_numpy(vertices.copy()) - 1) * step
    return field, points.double().numpy(), faces


def _paint(field: PrimitiveField, points: np.ndarray) -> np.ndarray:
    return field(torch.from_numpy(points).float())[:, 1:].clamp(0, 1).numpy()


def extract_surface(primitives: Primitives, resolution: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Vertices [V, 3], faces [F, 3] and colours [V, 3]; none if the field has no inside."""
    field, vertices, faces = _zero_crossing(primitives, resolution)
    return vertices, faces, _paint(field, vertices)[:, COLOUR] if len(faces) else np.zeros((0, 3))


def resolution_for(primitives: Primitives) -> int:
    """Marching cubes' cells along the longest side. They are about as fine as the primitives' own nodes."""
    return round(6 * math.sqrt(len(primitives.srt)))


def surface_points(primitives: Primitives, count: int) -> np.ndarray:
    """[count, 3], spread evenly over the surface. If there is none, they are the cubes' centres."""
    if ranks.signals_received:  # the result will be discarded, and samples that were cut short are the slowest to mesh
        return np.zeros((count, 3), np.float32)
    vertices, faces, _ = extract_surface(primitives, resolution_for(primitives))
    if not len(faces):
        return np.resize(primitives.srt[:, 1:].float().cpu().numpy(), (count, 3))
    return sample_surface(vertices[faces], count, random_for("surface"))[0].astype(np.float32)


def is_one_piece(primitives: Primitives) -> bool:
    """Whether the surface hangs together, bar the specks that an export drops, and no cube has lost its part of it."""
    field, vertices, faces = _zero_crossing(primitives, resolution_for(primitives))
    if not len(faces):
        return False
    kept, faces = without_specks(len(vertices), faces, SPECK)
    parts = components(faces[:, :2], faces[:, 1:], len(kept))
    _, cubes, _, _ = field.pairs(torch.from_numpy(vertices[kept]).float())
    return parts.max() == 0 and len(cubes.unique()) == len(field.srt)


def check_export(max_faces: int, texture_size: int, grid: int) -> None:
    """The keys of a config's `data` section that shape an exported mesh."""
    require(max_faces >= 100, "data.max_faces must be at least 100")
    require(texture_size == 0 or 64 <= texture_size <= 8192, "data.texture_size must be 0, or 64 to 8192")
    require(grid == 0 or 16 <= grid <= 1024, "data.grid must be from 16 to 1024")


def export_glb(
    path: Path,
    primitives: Primitives,
    placement: Sequence[float] = (1, 0, 0, 0),
    resolution: int = 320,
    max_faces: int = sys.maxsize,
    texture_size: int = 0,
) -> bool:
    """Write the surface, if any, scaled and moved by `placement`. A `texture_size` of 0 gives vertex colours."""
    field, vertices, faces = _zero_crossing(primitives, resolution)
    if not len(faces):
        return False
    kept, faces = without_specks(len(vertices), faces, SPECK)
    vertices, faces = decimated(vertices[kept], faces, max_faces)
    scale, *shift = placement
    placed = vertices * scale + shift
    write_asset(path, placed, faces, lambda points: _paint(field, (points - shift) / scale), texture_size, vertices)
    return True


def write_meshes(folder: Path, shapes: Iterable[Primitives], grid: int = 0, **asset: Any) -> None:
    """A GLB for each shape. `asset` is for `export_glb`."""
    for i, primitives in enumerate(shapes):
        resolution = grid or max(resolution_for(primitives), 128)
        if not export_glb(folder / f"sample_{i:04d}.glb", primitives, resolution=resolution, **asset):
            ranks.warn(f"sample {i} has no surface, and so no GLB file; train the VAE, then the priors, for longer")


# ---- Decimating, unwrapping and baking -------------------------------------------------------------------------------

PADDING = 4  # texels between the atlas's charts
CHART_FACES = 300  # of the mean area, at most, in a chart; the time to grow one rises with its square


def decimated(vertices: np.ndarray, faces: np.ndarray, max_faces: int) -> tuple[np.ndarray, np.ndarray]:
    """By quadric errors. The library's thresholds are absolute, so the shape's size should be about 1."""
    from fast_simplification import simplify

    for haste in (5, 7, 9):  # a gentle pass is the most accurate, but it stalls above a small budget
        if len(faces) > max_faces:
            vertices, faces = simplify(vertices, faces, target_count=max_faces, agg=haste)
    require(0 < len(faces) <= max_faces, f"this shape cannot be cut down to {max_faces:,} faces; raise data.max_faces")
    return vertices, faces


def _unwrap(vertices: np.ndarray, faces: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut the surface into charts. Gives the old number of each new vertex, the new faces, and UVs from 0 to 1."""
    import xatlas

    packing = xatlas.PackOptions()
    packing.resolution = size
    packing.padding = PADDING // 2
    enlarged = vertices * 100  # xatlas drops faces whose area is under a fixed epsilon
    cutting = xatlas.ChartOptions()
    cutting.max_chart_area = CHART_FACES * areas(enlarged[faces]).mean()
    atlas = xatlas.Atlas()
    atlas.add_mesh(enlarged, faces)
    atlas.generate(cutting, packing)
    old, faces, uv = atlas[0]
    margin = 2 / size  # textures repeat, so a chart at one edge would blend with the other
    return old, faces, margin + uv * (1 - 2 * margin)


def _bake(triangles: np.ndarray, uv: np.ndarray, size: int, field: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """An image [size, size, C] of a field on triangles [F, 3, 3] with UVs [F, 3, 2], whose v points up.

    A texel outside the charts repeats the nearest one inside, so no filter or mipmap draws a seam.
    """
    from scipy.ndimage import distance_transform_edt

    corners = np.stack([uv[..., 0], 1 - uv[..., 1]], -1).astype(float) * size  # in texels
    canvas = Image.new("I", (size, size), -1)
    pen = ImageDraw.Draw(canvas)
    for face, outline in enumerate(corners.reshape(-1, 6).tolist()):
        pen.polygon(outline, fill=face)
    owners = np.asarray(canvas)
    rows, columns = np.nonzero(owners >= 0)
    faces = owners[rows, columns]

    to_shares = np.linalg.pinv((corners[:, 1:] - corners[:, :1]).swapaxes(1, 2), rcond=1e-3)  # [F, 2, 2]
    shares = np.einsum("pij,pj->pi", to_shares[faces], np.c_[columns, rows] + 0.5 - corners[faces, 0])
    edges = triangles[:, 1:] - triangles[:, :1]
    values = field(triangles[faces, 0] + np.einsum("pi,pix->px", shares, edges[faces]))

    image = np.zeros((size, size, values.shape[1]), values.dtype)
    image[rows, columns] = values
    return image[tuple(distance_transform_edt(owners < 0, return_distances=False, return_indices=True))]


def write_asset(
    path: Path,
    vertices: np.ndarray,
    faces: np.ndarray,
    paint: Callable[[np.ndarray], np.ndarray],
    texture_size: int,
    unit_vertices: np.ndarray,
    node: np.ndarray = IN_PLACE,
) -> None:
    """A GLB. `paint` gives the colour and material [N, 5] of points. Texels are even among the `unit_vertices`."""
    normals = np.zeros_like(vertices)
    a, b, c = vertices[faces.T]
    np.add.at(normals, faces, np.cross(b - a, c - a)[:, None])  # by area, so that a flat side stays flat
    normals[~normals.any(1)] = 0, 1, 0  # glTF wants a unit vector even where there is no area
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    if texture_size:
        old, faces, uv = _unwrap(unit_vertices, faces, texture_size)
        texture = _bake(vertices[old][faces], uv[faces], texture_size, paint)
        write_textured_glb(path, vertices[old], faces, normals[old], uv, texture, node)
    else:
        write_glb(path, vertices, faces, paint(vertices)[:, COLOUR], normals, node)
