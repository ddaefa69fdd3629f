"""A dense surface becomes an asset: few triangles, with normals, a UV atlas and a field's values in textures."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw

from common.core.errors import require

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


def _area_vectors(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    first, second, third = vertices[faces.T]
    return np.cross(second - first, third - first) / 2


def vertex_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Weighted by area, so that a flat side stays flat up to its bevelled edge."""
    sums = np.zeros_like(vertices)
    np.add.at(sums, faces, _area_vectors(vertices, faces)[:, None])
    sums[~sums.any(1)] = 0, 1, 0  # glTF wants a unit vector even where there is no area
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def unwrap(vertices: np.ndarray, faces: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut the surface into charts. Gives the old number of each new vertex, the new faces, and UVs from 0 to 1."""
    import xatlas

    packing = xatlas.PackOptions()
    packing.resolution = size
    packing.padding = PADDING // 2
    enlarged = vertices * 100  # xatlas drops faces whose area is under a fixed epsilon
    cutting = xatlas.ChartOptions()
    cutting.max_chart_area = CHART_FACES * np.linalg.norm(_area_vectors(enlarged, faces), axis=1).mean()
    atlas = xatlas.Atlas()
    atlas.add_mesh(enlarged, faces)
    atlas.generate(cutting, packing)
    old, faces, uv = atlas[0]
    margin = 2 / size  # textures repeat, so a chart at one edge would blend with the other
    return old, faces, margin + uv * (1 - 2 * margin)


def bake(triangles: np.ndarray, uv: np.ndarray, size: int, field: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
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
