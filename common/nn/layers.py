"""Faster stand-ins for two of torch's layers. They compute the same, and have the same weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """On a CPU, torch's own draws a number for each element, on one thread, and keeps a mask of floats.

    This one draws the gaps between the dropped elements, which are geometric, and keeps only their places.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and 0 < self.p <= 0.1 and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        expected = self.p * x.numel()
        enough = int(expected + 8 * expected**0.5) + 32  # eight standard deviations to spare
        gaps = torch.empty(enough, dtype=torch.int64).geometric_(self.p)
        places = gaps.cumsum(0) - 1
        return (x.flatten() / (1 - self.p)).index_fill_(0, places[places < x.numel()], 0).view(x.shape)


class RMSNorm(nn.RMSNorm):
    """Under autocast, torch's own has its gain in another precision than its input, and gives up its fused kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), torch.finfo(torch.float32).eps)
