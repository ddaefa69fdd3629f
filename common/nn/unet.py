"""A small residual U-Net. It has no normalisation, so an output depends only on its surroundings."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn


class UNet(nn.Module):
    """[B, widths[0], ...] to the same shape, with a level for each width. `stride` has one number for each axis."""

    def __init__(self, widths: Sequence[int], stride: tuple[int, ...]) -> None:
        super().__init__()
        conv: Callable[..., nn.Module] = nn.Conv3d if len(stride) == 3 else nn.Conv2d
        levels = list(pairwise(widths))
        self.on_way_down = nn.ModuleList(conv(width, width, 3, padding=1) for width in widths)
        self.downs = nn.ModuleList(conv(fine, coarse, 3, stride, padding=1) for fine, coarse in levels)
        self.ups = nn.ModuleList(conv(coarse, fine, 1) for fine, coarse in levels)
        self.on_way_up = nn.ModuleList(conv(fine, fine, 3, padding=1) for fine, _ in levels)

    def forward(self, x: Tensor, level: int = 0) -> Tensor:
        x = x + self.on_way_down[level](x).relu_()
        if level == len(self.downs):
            return x
        coarse = self.forward(self.downs[level](x).relu_(), level + 1)
        x = x + F.interpolate(self.ups[level](coarse), x.shape[2:])
        return x + self.on_way_up[level](x.relu())
