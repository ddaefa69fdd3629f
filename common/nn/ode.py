"""An adaptive ODE solver (Bogacki and Shampine 1989) in which each item of a batch takes steps of its own."""

from collections.abc import Callable

import torch
from torch import Tensor

SHORTEST_STEP = 1e-4  # it is always taken, so that no tolerance and no rounding can stall the solver


def solve_to_zero(
    slope: Callable[[Tensor, Tensor], Tensor], x: Tensor, start: float, tolerance: float
) -> tuple[Tensor, Tensor]:
    """Follow dx/dt = slope(x, t) from t = `start` down to 0, for x [B, N, C] and t [B, 1, 1].

    Returns x there, and the evaluations [B] that each item needed.
    """
    t = x.new_full((len(x), 1, 1), start)
    step = t / 16  # a guess, which the error soon corrects
    first = slope(x, t)
    evaluations = torch.ones_like(t)
    while (t > 0).any():
        step = step.minimum(t)
        second = slope(x - step / 2 * first, t - step / 2)
        third = slope(x - 3 / 4 * step * second, t - 3 / 4 * step)
        after = x - step * (2 * first + 3 * second + 4 * third) / 9
        last = slope(after, t - step)
        error = step * (-5 * first + 6 * second + 8 * third - 9 * last) / 72 / (tolerance * (1 + after.abs()))
        error = error.square().mean((1, 2), keepdim=True).sqrt().nan_to_num(0, 0)
        evaluations += 3 * (t > 0)
        taken = ((error <= 1) | (step <= SHORTEST_STEP)) & (t > 0)
        x = after.where(taken, x)
        t = (t - step).where(taken, t)
        first = last.where(taken, first)
        growth = (0.9 * error ** (-1 / 3)).clamp(
            0.2, 4
        )  # the error is of third order; aim a little below the tolerance
        step = (step * growth).clamp(min=SHORTEST_STEP)
    return x, evaluations.flatten()
