"""Faster stand-ins for some of torch's layers. They have the same weights, and in fp32 the same results."""

from typing import Any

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


class LayerNorm(nn.LayerNorm):
    """Keeps its input's precision, and rounds its weights to that, as autocast does a linear layer's.

    Its kernel works in fp32 anyway, so autocast's fp32 copies would only be traffic.
    """

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class RMSNorm(nn.RMSNorm):
    """The same. With a gain in another precision than its input, torch's own would also give up its fused kernel."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), torch.finfo(torch.float32).eps)


class _Projections(torch.autograd.Function):
    """The products add up their input's gradient, where autograd would take a pass for each sum."""

    @staticmethod
    def forward(context: Any, rows: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        context.save_for_backward(rows, *weights)
        return tuple(rows @ weight.T for weight in weights)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        rows, *weights = context.saved_tensors
        of_rows = gradients[0] @ weights[0]
        for gradient, weight in zip(gradients[1:], weights[1:], strict=True):
            of_rows.addmm_(gradient, weight)
        return of_rows, *(gradient.T @ rows for gradient in gradients)


def project(x: Tensor, *weights: Tensor) -> list[Tensor]:
    """`F.linear(x, weight)` for each weight. Unlike the parts of one wide product, each result is contiguous."""
    dtype = working_dtype(x)
    results = _Projections.apply(x.flatten(0, -2).to(dtype), *(weight.to(dtype) for weight in weights))
    return [result.unflatten(0, x.shape[:-1]) for result in results]


def working_dtype(x: Tensor) -> torch.dtype:
    """That in which autocast, if it is on, would multiply x."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
