"""Dropout that costs a CPU little when the rate is low."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """torch's own draws a number for each element there, on one thread, and keeps a mask of floats.

    This one draws the gaps between the dropped elements, which are geometric, and keeps only their places.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and 0 < self.p <= 0.1 and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        expected = self.p * x.numel()
        gaps = torch.empty(int(expected + 8 * expected**0.5) + 32, dtype=torch.int64).geometric_(self.p)
        places = gaps.cumsum(0) - 1
        return (x.flatten() / (1 - self.p)).index_fill_(0, places[places < x.numel()], 0).view(x.shape)
