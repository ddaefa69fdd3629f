"""Between two sets of tokens: which belong together, and the way from one draw of noise to another."""

import torch
from torch import Tensor


def paired(first: Tensor, last: Tensor) -> Tensor:
    """The order of points `last` [P, 3] in which their squared distances to `first` sum to the least."""
    from scipy.optimize import linear_sum_assignment

    _, order = linear_sum_assignment(torch.cdist(first, last).square().cpu().numpy())
    return torch.from_numpy(order).to(last.device)


def slerp(first: Tensor, last: Tensor, shares: Tensor) -> Tensor:
    """[len(shares), ...] along a great circle. A straight line would pass through noise that is too weak."""
    cosine = torch.cosine_similarity(first.flatten(), last.flatten(), dim=0)
    angle = cosine.clamp(-0.9999, 0.9999).acos()
    shares = shares.view(-1, *[1] * first.ndim)
    return (((1 - shares) * angle).sin() * first + (shares * angle).sin() * last) / angle.sin()
