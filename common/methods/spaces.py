"""Bounded, warped spaces, in which an even grid is about as fine as a capture's pixels everywhere.

box      an object on transparency: space itself
frustum  a forward-facing capture: (x / z, y / z, -1 / z) in front of the average camera
ball     any other: all of space, drawn in to radius arctan |x| around what the cameras look at
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

KINDS = ("box", "frustum", "ball")


class Space(nn.Module):
    """Points are [3, ...] here: arithmetic on whole rows is several times faster than on triples."""

    frame: Tensor  # [4, 4], float64: from the world to local coordinates, in which the scene's size is about 1
    bounds: Tensor  # [2, 3]: of the warped space

    def __init__(self, kind: str, frame: Tensor, bounds: Tensor, near: float, pixel: float) -> None:
        super().__init__()
        self.kind, self.near, self.pixel = kind, near, pixel  # the least local distance; a pixel's warped width
        self.side = (bounds[1] - bounds[0]).prod().item() ** (1 / 3)  # of a cube as large as the warped space
        self.register_buffer("frame", frame.double())
        self.register_buffer("bounds", bounds.float())

    def get_extra_state(self) -> Tensor:
        return torch.tensor([KINDS.index(self.kind), self.near, self.pixel, self.side], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.kind, (self.near, self.pixel, self.side) = KINDS[int(state[0])], state[1:].tolist()

    def unit(self) -> float:
        """One local unit of length, in the world's."""
        return 1 / self.frame[0, :3].norm().item()

    def extra_repr(self) -> str:
        unit = self.unit()
        centre = ", ".join(f"{round(x / unit, 4) * unit + 0:.4g}" for x in self.frame.inverse()[:3, 3].tolist())
        reach = f"half side {unit:.4g}" if self.kind == "box" else f"from {self.near * unit:.4g} to infinity"
        return f"{self.kind} at ({centre}), {reach}"

    def localise(self, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """World rays [R, 3] in float64 as local ones [3, R] in float32."""
        origins = self.frame[:3, :3] @ origins.T + self.frame[:3, 3:]
        directions = self.frame[:3, :3] @ directions.T
        return origins.float(), (directions * (directions * directions).sum(0).rsqrt()).float()

    def warp(self, x: Tensor) -> Tensor:
        if self.kind == "frustum":
            return torch.cat([x[:2], -torch.ones_like(x[:1])]) / x[2]
        if self.kind == "ball":
            radius = (x * x).sum(0).sqrt().clamp(min=1e-6)
            return x * (radius.atan() / radius)
        return x

    def unwarp(self, x: Tensor) -> Tensor:
        if self.kind == "frustum":
            return torch.cat([x[:2], torch.ones_like(x[:1])]) / (-x[2]).clamp(min=1e-4)
        if self.kind == "ball":
            radius = (x * x).sum(0).sqrt().clamp(min=1e-6)
            return x * (radius.clamp(max=math.pi / 2 - 1e-4).tan() / radius)
        return x

    def trace(self, origins: Tensor, directions: Tensor, step: float, box: Tensor) -> Tensor:
        """Warped points [3, R, K], at most `step` apart, along local rays for as long as they may be in `box`.

        A ray that needs fewer than K points repeats its last.
        """
        if self.kind == "ball":  # equal angles, seen from a point beside the ray, are nearly equal warped lengths
            closest = -(origins * directions).sum(0)
            miss = (origins + closest * directions).square().sum(0).sqrt()
            arm = (1 + miss**2).sqrt()
            first, last = ((self.near - closest) / arm).atan(), torch.full_like(arm, math.pi / 2 - 1e-3)
            top_speed = (1 + (miss * math.pi / 2) ** 2).sqrt() / arm  # warped length per angle, from 1 to pi / 2
            angles = _steps(first, last, step / top_speed)
            return self.warp(
                origins[..., None] + directions[..., None] * (closest[:, None] + arm[:, None] * angles.tan())
            )
        first = torch.full_like(origins[0], self.near)
        if self.kind == "frustum":  # rays stay straight, and run from the near plane to their vanishing point
            directions = torch.cat([directions[:2], directions[2:].clamp(min=1e-3)])
            origins = self.warp(origins + directions * ((self.near - origins[2]) / directions[2]).clamp(min=0))
            directions = F.normalize(F.pad(directions[:2] / directions[2], (0, 0, 0, 1)) - origins, dim=0)
            first = torch.zeros_like(first)
        walls = (box[..., None] - origins) / torch.where(directions == 0, 1e-12, directions)  # [2, 3, R]
        distances = _steps(walls.amin(0).amax(0).maximum(first), walls.amax(0).amin(0), torch.full_like(first, step))
        return torch.addcmul(origins[..., None], directions[..., None], distances)


def _steps(first: Tensor, last: Tensor, step: Tensor) -> Tensor:
    counts = torch.arange(max(int(((last - first) / step).max()), 0) + 2, device=first.device)
    return torch.addcmul(first[:, None], step[:, None], counts).minimum(last[:, None])
