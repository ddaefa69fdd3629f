"""Multiply tokens by block-diagonal matrices: one block that a view's tokens share, then 2x2 turns of their own."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def along_diagonal(blocks: list[Tensor]) -> Tensor:
    """torch.block_diag for batches of square blocks."""
    ends = list(accumulate(block.shape[-1] for block in blocks))
    rows = [F.pad(block, (end - block.shape[-1], ends[-1] - end)) for block, end in zip(blocks, ends, strict=True)]
    return torch.cat(rows, -2)


def _multiply(x: Tensor, matrix: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    posed, turned = x.split([matrix.shape[-1], 2 * cos.shape[-1]], -1)
    with torch.autocast(x.device.type, enabled=False):  # bf16 would round the poses
        posed = (posed.flatten(2, 3).to(matrix.dtype) @ matrix.mT).view(posed.shape)
    a, b = turned.unflatten(-1, (cos.shape[-1], 2)).unbind(-1)
    turned = torch.stack([torch.addcmul(a * cos, b, -sin), torch.addcmul(b * cos, a, sin)], -1).flatten(-2)
    return torch.cat([posed.to(x.dtype), turned.to(x.dtype)], -1)


class _Transform(torch.autograd.Function):
    """Attention keeps its own inputs and output. This keeps one of those, where autograd would keep a copy."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Tensor, cos: Tensor, sin: Tensor, inverse: Tensor | None) -> Tensor:
        result = _multiply(x, matrix, cos, sin)
        context.save_for_backward(x if inverse is None else result, matrix, cos, sin, inverse)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kept, matrix, cos, sin, inverse = context.saved_tensors
        of_matrix, size = None, matrix.shape[-1]
        if context.needs_input_grad[1]:
            of_matrix = (gradient.flatten(2, 3)[..., :size].mT @ kept.flatten(2, 3)[..., :size]).to(matrix.dtype)
            of_matrix = of_matrix if inverse is None else of_matrix @ inverse.mT
        return _multiply(gradient, matrix.mT, cos, -sin), of_matrix, None, None, None


def transform(x: Tensor, matrix: Tensor, cos: Tensor, sin: Tensor, inverse: Tensor | None = None) -> Tensor:
    """Multiply the first channels of x [B, V, N, heads, d] by their view's matrix, and turn the rest in pairs.

    Given the matrix's `inverse`, the backward pass needs the result in place of x. The angles get no gradient.
    """
    return _Transform.apply(x, matrix, cos, sin, inverse)
