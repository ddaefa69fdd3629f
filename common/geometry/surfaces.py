"""Painted triangles, and points on them."""

from typing import NamedTuple

import numpy as np

from common.core.colours import linear_to_srgb, srgb_to_linear

COLOUR = slice(0, 3)  # of the five channels of paint
MATERIAL = slice(3, 5)
PLAIN = (0.6, 0.6, 0.6, 1.0, 0.0)  # sRGB, roughness and metallic where a file gives none


class Mesh(NamedTuple):
    triangles: np.ndarray  # [F, 3, 3], with the scene's transforms applied
    factors: np.ndarray  # [F, 3, 5]: at each corner, the material's factors times the vertex's colour
    uv: np.ndarray  # [F, 3, 2]; or [F, 3, 4], if colour and material each have their own
    textures: list[tuple[range, slice, np.ndarray]]  # faces, the factors that it multiplies, and a uint8 image
    is_linear: bool = False  # the factors' colours, as in glTF. Those of textures are always sRGB


def joined(parts: list[Mesh]) -> Mesh:
    width = max(part.uv.shape[-1] for part in parts)
    uv = np.concatenate([np.tile(part.uv, width // part.uv.shape[-1]) for part in parts], dtype=np.float32)
    textures = []
    start = 0
    for part in parts:
        textures += [(range(start + f.start, start + f.stop), channels, image) for f, channels, image in part.textures]
        start += len(part.triangles)
    triangles = np.concatenate([part.triangles for part in parts])
    return Mesh(triangles, np.concatenate([part.factors for part in parts]), uv, textures, parts[0].is_linear)


def areas(triangles: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.cross(*(triangles[:, 1:] - triangles[:, :1]).swapaxes(0, 1)), axis=1) / 2


def sample_surface(triangles: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Points [count, 3] spread evenly by area, and their faces."""
    sizes = areas(triangles)
    faces = rng.choice(len(sizes), count, p=sizes / sizes.sum())
    return np.einsum("pc,pcx->px", rng.dirichlet(np.ones(3), count), triangles[faces]), faces


def paint(mesh: Mesh, faces: np.ndarray, barycentric: np.ndarray) -> np.ndarray:
    """sRGB colour, roughness and metallic [P, 5] at points on `faces`. Textures are bilinear, and repeat."""
    values, uv = (np.einsum("pc,pcx->px", barycentric, corners[faces]) for corners in (mesh.factors, mesh.uv))
    order = np.argsort(faces)
    for textured, channels, image in mesh.textures:
        here = order[slice(*np.searchsorted(faces, [textured.start, textured.stop], sorter=order))]
        height, width = image.shape[:2]
        u, v = np.hsplit(uv[here, :2] if channels == COLOUR else uv[here, -2:], 2)
        y, down = np.divmod((1 - v) * height - 0.5, 1)
        x, right = np.divmod(u * width - 0.5, 1)
        rows = [(y[:, 0] + i).astype(int) % height for i in (0, 1)]
        columns = [(x[:, 0] + i).astype(int) % width for i in (0, 1)]
        top, bottom = (image[row, columns[0]] * (1 - right) + image[row, columns[1]] * right for row in rows)
        texels = (top * (1 - down) + bottom * down) / 255
        values[here, channels] *= srgb_to_linear(texels) if mesh.is_linear and channels == COLOUR else texels
    if mesh.is_linear:
        values[:, COLOUR] = linear_to_srgb(values[:, COLOUR])
    return values
