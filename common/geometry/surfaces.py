"""Painted triangles, and points on them."""

from typing import NamedTuple

import numpy as np


class Mesh(NamedTuple):
    triangles: np.ndarray  # [F, 3, 3], with the scene's transforms applied
    factors: np.ndarray  # [F, 3, 5]: at each corner, the material's factors times the vertex's colour
    uv: np.ndarray  # [F, 3, 2]
    textures: list[tuple[range, slice, np.ndarray]]  # faces, the factors that it multiplies, and a uint8 image


def areas(triangles: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.cross(*(triangles[:, 1:] - triangles[:, :1]).swapaxes(0, 1)), axis=1) / 2


def sample_surface(triangles: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Points [count, 3] spread evenly by area, and their faces."""
    sizes = areas(triangles)
    faces = rng.choice(len(sizes), count, p=sizes / sizes.sum())
    return np.einsum("pc,pcx->px", rng.dirichlet(np.ones(3), count), triangles[faces]), faces


def paint(mesh: Mesh, faces: np.ndarray, barycentric: np.ndarray) -> np.ndarray:
    """Colour, roughness and metallic [P, 5] at points on `faces`. Textures are bilinear, and repeat."""
    values, uv = (np.einsum("pc,pcx->px", barycentric, corners[faces]) for corners in (mesh.factors, mesh.uv))
    order = np.argsort(faces)
    for textured, channels, image in mesh.textures:
        here = order[slice(*np.searchsorted(faces, [textured.start, textured.stop], sorter=order))]
        height, width = image.shape[:2]
        y, down = np.divmod((1 - uv[here, 1:]) * height - 0.5, 1)
        x, right = np.divmod(uv[here, :1] * width - 0.5, 1)
        rows = [(y[:, 0] + i).astype(int) % height for i in (0, 1)]
        columns = [(x[:, 0] + i).astype(int) % width for i in (0, 1)]
        top, bottom = (image[row, columns[0]] * (1 - right) + image[row, columns[1]] * right for row in rows)
        values[here, channels] *= (top * (1 - down) + bottom * down) / 255
    return values
