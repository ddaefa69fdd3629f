"""Fit primitives to a surface: place the cubes, sample a field at their nodes, then refine near the surface."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from common.core.loader import random_for
from common.geometry.primitives import CHANNELS, LONGEST_SIDE, NODES, PrimitiveField, Primitives, node_positions
from common.geometry.surfaces import Mesh, MeshDistance, areas


def place_cubes(surface: np.ndarray, count: int) -> Tensor:
    """[count, 4]: centres at farthest-point samples, each half as wide as the RMS distance to its 3 nearest."""
    points = np.ascontiguousarray(surface.T, np.float32)
    chosen = [0]
    gaps = np.full(len(surface), np.inf, np.float32)
    while len(chosen) < count:
        np.minimum(gaps, np.square(points - points[:, chosen[-1], None]).sum(0), out=gaps)
        chosen.append(int(gaps.argmax()))
    centres = torch.from_numpy(surface[chosen]).double()
    distances = (torch.cdist(part, centres) for part in centres.split(512))  # a part at a time, to bound the memory
    nearest = torch.cat([part.topk(4, largest=False).values[:, 1:] for part in distances])  # the first is itself
    return torch.cat([nearest.square().mean(1, keepdim=True).sqrt(), centres], 1).half().float()  # as files store it


def _channels_first(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).float().view(-1, NODES, NODES, NODES, CHANNELS).movedim(-1, 1).contiguous()


def sample_nodes(srt: Tensor, field: Callable[[np.ndarray], np.ndarray]) -> Primitives:
    """`field` turns points [P, 3] into values [P, CHANNELS]."""
    return Primitives(srt, _channels_first(field(node_positions(srt).view(-1, 3).numpy())))


def refine(primitives: Primitives, points: Tensor, truth: np.ndarray, spacing: float, steps: int = 12) -> Primitives:
    """Move each node by the mean error of the points that read it. Large errors are clipped, as in an L1 fit."""
    from scipy.sparse import csr_array

    field = PrimitiveField(primitives)
    point, nodes, shares = field.shares(points)
    starts = np.append(0, 8 * point.bincount(minlength=len(points)).cumsum(0).numpy())
    blend = csr_array((shares.numpy().ravel(), nodes.numpy().ravel(), starts), (len(points), len(field.nodes)))
    rate = 1 / (blend.sum(0)[:, None] + 0.3)  # a node that few points read moves little
    limit = np.array([spacing / 4] + [0.1] * (CHANNELS - 1), np.float32)  # of an error in distance, and in paint
    values = field.nodes.numpy().copy()
    for _ in range(steps):
        values += rate * (blend.T @ (truth - blend @ values).clip(-limit, limit))
        values[:, 1:] = values[:, 1:].clip(0, 1)
    return Primitives(primitives.srt, _channels_first(values))


def fit_mesh(mesh: Mesh, count: int) -> tuple[Primitives, list[float]]:
    """A mesh's primitives, and their placement (scale, x, y, z): their point p is the mesh's scale p + (x, y, z)."""
    rng = random_for("fit")
    corners = mesh.triangles[areas(mesh.triangles) > 0]
    low, high = corners.min((0, 1)), corners.max((0, 1))
    scale = (high - low).max() / LONGEST_SIDE
    centre = (low + high) / 2
    distance = MeshDistance(mesh._replace(triangles=(mesh.triangles - centre) / scale))
    surface = distance.visible_points(32 * count, rng)  # enough for the cubes to spread evenly
    srt = place_cubes(surface, count)
    spacing = 2 * srt[:, 0].median().item() / (NODES - 1)
    distance.thicken(0.8 * spacing)  # anything thinner would fall between the nodes
    near = rng.normal(surface.repeat(3, 0), spacing / 2).astype(np.float32)
    primitives = refine(sample_nodes(srt, distance), torch.from_numpy(near), distance(near).astype(np.float32), spacing)
    return primitives, [float(scale), *centre.tolist()]
