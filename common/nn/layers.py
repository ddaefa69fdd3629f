"""Faster stand-ins for some of torch's layers. They have the same weights, and in fp32 the same results."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.core.device import constant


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


# ---- Block-diagonal matrices: one block that a view's tokens share, then 2x2 turns of their own ----------------------


def along_diagonal(blocks: list[Tensor]) -> Tensor:
    """torch.block_diag for batches of square blocks."""
    ends = list(accumulate(block.shape[-1] for block in blocks))
    rows = [F.pad(block, (end - block.shape[-1], ends[-1] - end)) for block, end in zip(blocks, ends, strict=True)]
    return torch.cat(rows, -2)


@constant
def _quarter_turns(first: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The matrix [size, size] that takes each pair of channels (a, b) from `first` on to (-b, a)."""
    matrix = torch.zeros(size, size, dtype=dtype, device=device)
    for side in (1, -1):
        matrix.diagonal(side)[first::2].fill_(-side)
    return matrix


@constant
def _turn_basis(pairs: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The pairs' cosines and then their sines, times this, are the flattened matrix that turns a row."""
    own_block = torch.eye(pairs, dtype=dtype, device=device).repeat_interleave(2, 1).diag_embed()
    return torch.cat([own_block, own_block @ _quarter_turns(0, 2 * pairs, dtype, device).T]).flatten(1)


def _over_whole_heads(x: Tensor, matrices: list[Tensor], cos: Tensor, sin: Tensor) -> Tensor:
    """Nothing is split or joined, which suits a CPU and a compiler. A turn is cos x + sin (x turned a quarter)."""
    first, *rest = matrices
    posed = first.shape[-1]  # channels that the view's matrix takes; the rest turn
    size = x.shape[-1]
    rows = x.flatten(0, 1).flatten(1, 2)  # [B V, N heads, d]
    result = rows @ (F.pad(first, (0, size - posed) * 2) + _quarter_turns(posed, size, x.dtype, x.device).T)
    for matrix in rest:
        result.baddbmm_(rows, F.pad(matrix, (0, size - posed) * 2))
    cos, sin = (part.repeat_interleave(2, -1) for part in (cos, sin))
    result = result.view(x.shape)
    result[..., posed:].mul_(sin).addcmul_(x[..., posed:], cos)
    return result


def _in_two_parts(x: Tensor, matrices: list[Tensor], cos: Tensor, sin: Tensor) -> Tensor:
    """Each kind of channel is written straight to its place, which moves the least memory."""
    first, *rest = matrices
    posed = first.shape[-1]
    rows = x.flatten(0, 1).flatten(1, 2)  # [B V, N heads, d]
    result = rows.new_empty(rows.shape)
    torch.bmm(rows[..., :posed], first, out=result[..., :posed])
    for matrix in rest:
        result[..., :posed].baddbmm_(rows[..., :posed], matrix)

    if (
        cos.shape[:2] == (1, 1) and len(rows) > 1
    ):  # views turn alike: one product, with a matrix for each token and head
        for_heads = [part[0, 0].expand(-1, x.shape[3], -1) for part in (cos, sin)]
        basis = _turn_basis(cos.shape[-1], x.dtype, x.device)
        turns = torch.cat(for_heads, -1).to(x.dtype).flatten(0, 1) @ basis
        turns = turns.unflatten(1, (len(basis), len(basis)))
        torch.bmm(rows[..., posed:].transpose(0, 1), turns, out=result[..., posed:].transpose(0, 1))
    else:
        pairs, turned = (each.view(x.shape)[..., posed:].unflatten(-1, (cos.shape[-1], 2)) for each in (rows, result))
        torch.mul(pairs[..., :1], torch.stack([cos, sin], -1), out=turned)
        turned.addcmul_(pairs[..., 1:], torch.stack([-sin, cos], -1))
    return result.view(x.shape)


def _multiply(x: Tensor, matrix: Tensor, cos: Tensor, sin: Tensor, may_round: bool = False) -> Tensor:
    matrix = matrix.flatten(0, 1).mT
    rounded = matrix.to(x.dtype)
    matrices = [rounded]  # whose sum multiplies
    is_half = x.element_size() < 4
    if is_half and not may_round:  # that would move the cameras, so what rounding loses goes in first
        matrices.insert(0, (matrix - rounded).to(x.dtype))
    multiply = _in_two_parts if is_half and not torch.compiler.is_compiling() else _over_whole_heads
    with torch.autocast(x.device.type, enabled=False):
        return multiply(x, matrices, cos, sin)


class _Transform(torch.autograd.Function):
    """Attention keeps its own inputs and output. This keeps one of those, where autograd would keep a copy."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, matrix: Tensor, cos: Tensor, sin: Tensor, inverse: Tensor | None, learned: int
    ) -> Tensor:
        result = _multiply(x, matrix, cos, sin)
        context.save_for_backward(x if inverse is None else result, matrix, cos, sin, inverse)
        context.learned = learned
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kept, matrix, cos, sin, inverse = context.saved_tensors
        size = context.learned
        of_matrix = None
        if context.needs_input_grad[1]:
            of_matrix = (gradient.flatten(2, 3)[..., :size].mT @ kept.flatten(2, 3)[..., :size]).to(matrix.dtype)
            if inverse is not None:
                of_matrix = of_matrix @ inverse[..., :size, :size].mT
            if size < matrix.shape[-1]:
                of_matrix = F.pad(of_matrix, (0, matrix.shape[-1] - size) * 2)
        of_x = _multiply(gradient, matrix.mT, cos, -sin, may_round=True)  # as autocast rounds each layer's weights
        return of_x, of_matrix, None, None, None, None


def transform(
    x: Tensor,
    matrix: Tensor,
    cos: Tensor,
    sin: Tensor,
    inverse: Tensor | None = None,
    learned_channels: int | None = None,
) -> Tensor:
    """Multiply the first channels of x [B, V, N, heads, d] by their view's matrix, and turn the rest in pairs.

    Given the matrix's `inverse`, the backward pass needs the result in place of x. The angles get no gradient, nor do
    the matrix's blocks past its first `learned_channels`, if that is given.
    """
    learned = matrix.shape[-1] if learned_channels is None else learned_channels
    return _Transform.apply(x, matrix, cos, sin, inverse, learned)
