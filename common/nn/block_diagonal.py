"""Multiply tokens by block-diagonal matrices: one block that a view's tokens share, then 2x2 turns of their own."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.core.constants import constant


def along_diagonal(blocks: list[Tensor]) -> Tensor:
    """torch.block_diag for batches of square blocks."""
    ends = list(accumulate(block.shape[-1] for block in blocks))
    rows = [F.pad(block, (end - block.shape[-1], ends[-1] - end)) for block, end in zip(blocks, ends, strict=True)]
    return torch.cat(rows, -2)


@constant
def _quarter_turns(first: int, size: int, device: torch.device) -> Tensor:
    """The matrix [size, size] that takes each pair of channels (a, b) from `first` on to (-b, a)."""
    matrix = torch.zeros(size, size, device=device)
    for side in (1, -1):
        matrix.diagonal(side)[first::2].fill_(-side)
    return matrix


def _multiply(x: Tensor, matrix: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """One product over whole heads, so nothing is split, cast or joined. A turn is cos x + sin (x turned a quarter)."""
    posed = matrix.shape[-1]  # channels that the view's matrix takes; the rest turn
    size = x.shape[-1]
    rows = x.flatten(0, 1).flatten(1, 2)  # [B V, N heads, d]
    matrix = (F.pad(matrix, (0, size - posed) * 2) + _quarter_turns(posed, size, x.device)).flatten(0, 1).mT
    with torch.autocast(x.device.type, enabled=False):
        rounded = matrix.to(x.dtype)
        if rounded.dtype == matrix.dtype:
            result = rows @ matrix
        else:  # half precision would round the poses, so what it loses goes in first
            result = (rows @ (matrix - rounded).to(x.dtype)).baddbmm_(rows, rounded)
    cos, sin = (part.repeat_interleave(2, -1) for part in (cos, sin))
    result = result.view(x.shape)
    result[..., posed:].mul_(sin).addcmul_(x[..., posed:], cos)
    return result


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
        size = matrix.shape[-1]
        of_matrix = None
        if context.needs_input_grad[1]:
            of_matrix = (gradient.flatten(2, 3)[..., :size].mT @ kept.flatten(2, 3)[..., :size]).to(matrix.dtype)
            of_matrix = of_matrix if inverse is None else of_matrix @ inverse.mT
        return _multiply(gradient, matrix.mT, cos, -sin), of_matrix, None, None, None


def transform(x: Tensor, matrix: Tensor, cos: Tensor, sin: Tensor, inverse: Tensor | None = None) -> Tensor:
    """Multiply the first channels of x [B, V, N, heads, d] by their view's matrix, and turn the rest in pairs.

    Given the matrix's `inverse`, the backward pass needs the result in place of x. The angles get no gradient.
    """
    return _Transform.apply(x, matrix, cos, sin, inverse)
