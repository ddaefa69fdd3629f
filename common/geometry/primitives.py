"""Volumetric primitives (Chen et al. 2024, "3DTopia-XL"): overlapping cubes whose 8^3 nodes blend into one field.

Shapes: N cubes, P points, M pairs of a point and a cube that holds it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.geometry.voxels import CORNERS, flat_index, trilinear

NODES = 8  # along a cube's edge, corners included
CHANNELS = 6  # signed distance (positive inside), red, green, blue, roughness, metallic
LONGEST_SIDE = 1.8  # of a shape's bounding box, which is centred
CELLS = 64  # along the grid that lists the cubes near each point


class Primitives(NamedTuple):
    srt: Tensor  # [N, 4]: half-width, x, y, z
    values: Tensor  # [N, CHANNELS, z, y, x]


def node_positions(srt: Tensor) -> Tensor:
    """[N, z, y, x, 3]"""
    steps = torch.linspace(-1, 1, NODES, device=srt.device)
    offsets = torch.cartesian_prod(steps, steps, steps).flip(-1)
    return (srt[:, None, 1:] + srt[:, None, :1] * offsets).view(-1, NODES, NODES, NODES, 3)


def _runs(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these lengths laid end to end: each element's run, and its place in that run."""
    run = torch.repeat_interleave(lengths)
    return run, torch.arange(len(run), device=run.device) - (lengths.cumsum(0) - lengths)[run]


class PrimitiveField:
    """Looks up the field of some primitives at points [P, 3]."""

    def __init__(self, primitives: Primitives) -> None:
        srt = primitives.srt.float().nan_to_num().clamp(-100, 100)  # a network may have made them
        self.srt = srt = torch.cat([srt[:, :1].clamp(min=1e-3), srt[:, 1:]], 1)
        self.nodes = primitives.values.float().nan_to_num().flatten(2).mT.reshape(-1, CHANNELS)  # [N 8^3, CHANNELS]
        low, high = srt[:, 1:] - srt[:, :1], srt[:, 1:] + srt[:, :1]
        self.low, self.high = low.amin(0), high.amax(0)
        self.cell_size = max((self.high - self.low).max().item() / CELLS, srt[:, 0].mean().item() / 2)
        first = self._cell(low)
        spans = self._cell(high) - first + 1
        cube, place = _runs(spans.prod(1))
        _, rows, columns = spans[cube].T
        cells = first[cube].T + torch.stack([place // (rows * columns), place // columns % rows, place % columns])
        cells, order = flat_index(cells, [CELLS] * 3).sort(stable=True)
        self.listed = cube[order]  # cell by cell, the cubes that reach into it
        self.counts = cells.bincount(minlength=CELLS**3)
        self.starts = self.counts.cumsum(0) - self.counts

    def _cell(self, points: Tensor) -> Tensor:
        return ((points - self.low) / self.cell_size).long().clamp(0, CELLS - 1)

    def pairs(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each pair's point (sorted) and cube [M], the point within [-1, 1]^3 there, and the weight 1 - Linf."""
        cells = flat_index(self._cell(points).T, [CELLS] * 3)
        point, place = _runs(self.counts[cells])
        cube = self.listed[self.starts[cells][point] + place]
        srt = self.srt.index_select(0, cube)
        local = (points.index_select(0, point) - srt[:, 1:]) / srt[:, :1]
        weight = 1 - local.abs().amax(1)
        inside = (weight > 0).nonzero()[:, 0]
        return point[inside], cube[inside], local[inside], weight[inside]

    def shares(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The field is linear in the nodes. Returns the points [M], the nodes [M, 8] they read, and their shares."""
        point, cube, local, weight = self.pairs(points)
        place = (local.flip(1).T + 1) * ((NODES - 1) / 2)
        lower = place.floor().clamp(max=NODES - 2)
        first = cube * NODES**3 + flat_index(lower.long(), [NODES] * 3)
        weight = weight / points.new_zeros(len(points)).index_add_(0, point, weight)[point]
        nodes = first[:, None] + flat_index(CORNERS.T, [NODES] * 3).to(first)
        return point, nodes, trilinear(place - lower) * weight[:, None]

    def blend(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The values [P, CHANNELS], which are 0 outside all cubes, and whether each point is in a cube."""
        point, nodes, shares = self.shares(points)
        samples = F.embedding_bag(nodes, self.nodes, mode="sum", per_sample_weights=shares)
        values = points.new_zeros(len(points), CHANNELS).index_add_(0, point, samples)
        return values, point.bincount(minlength=len(points)) > 0

    def extend(self, points: Tensor) -> Tensor:
        """For points outside all cubes: the nearest cube's nearest node, with the way there added to its distance."""
        centres = self.srt[:, 1:].double()
        cube = torch.cat([torch.cdist(part.double(), centres).min(1).indices for part in points.split(1024)])
        half_width = self.srt[cube, :1]
        offset = points - self.srt[cube, 1:]
        node = ((offset / half_width + 1) * ((NODES - 1) / 2)).round().clamp(0, NODES - 1)
        values = self.nodes[cube * NODES**3 + flat_index(node.long().flip(1).T, [NODES] * 3)]
        values[:, 0] += values[:, 0].sign() * (offset - (node * (2 / (NODES - 1)) - 1) * half_width).norm(dim=1)
        return values

    def __call__(self, points: Tensor, chunk: int = 2**15) -> Tensor:
        """The values [P, CHANNELS] anywhere."""
        values, covered = map(torch.cat, zip(*map(self.blend, points.split(chunk)), strict=True))
        values[~covered] = self.extend(points[~covered])
        return values

    def normals(self, points: Tensor) -> Tensor:
        """Outward unit normals [P, 3], by central differences over a fraction of the nodes' spacing."""
        steps = torch.eye(3, device=points.device) * self.srt[:, 0].median() / 12
        behind, ahead = (self((points[:, None] + side * steps).view(-1, 3))[:, 0].view(-1, 3) for side in (-1, 1))
        return F.normalize(behind - ahead, dim=1)
