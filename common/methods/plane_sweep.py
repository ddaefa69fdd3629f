"""What some posed images show at trial depths along other cameras' rays (Collins 1996, "A space-sweep approach").

At a surface's true depth the images agree. Each trial point is summed up under three weightings of the images, from
equal to strongly in favour of those that look along the ray, as these are the least likely to be occluded.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.geometry import cameras
from common.geometry.cameras import Cameras
from common.nn.layers import working_dtype

WEIGHTINGS = 3
FEATURES = 5 * WEIGHTINGS + 2
OUTSIDE = 2  # a coordinate beyond any image, which spans -1 to 1
FLOOR = 0.01  # keeps a logarithm finite
UNSEEN = 10  # stands for the square of a colour that is not seen


def look_up(images: Tensor, views: Cameras, origins: Tensor, directions: Tensor, depths: Tensor) -> Tensor:
    """Images [B, V, H, W, C] at depths [D] along rays [B, P, 3], as [B, V, C, P, D]. What a view cannot see is 0.

    In memory V comes first.
    """
    B, V = images.shape[:2]
    x, y, z = cameras.projection(views).transpose(0, 1).unbind(-2)[:3]
    to_grid = torch.stack([2 * x + OUTSIDE * z, 2 * y + OUTSIDE * z, z], -2)  # [V, B, 3, 4]
    start = (to_grid @ F.pad(origins, (0, 1), value=1).mT).float()
    stride = (to_grid[..., :3] @ directions.mT).float()
    points = torch.addcmul(start[..., None], stride[..., None], depths).flatten(0, 1)  # [V B, 3, P, D]
    in_front = points[:, 2:].clamp(min=1e-20)  # a point behind a camera then lands far away, or at -OUTSIDE
    grid = torch.addcdiv(torch.full([], -OUTSIDE, device=points.device), points[:, :2], in_front)
    seen = F.grid_sample(images.transpose(0, 1).flatten(0, 1).movedim(-1, 1), grid.movedim(1, -1), align_corners=False)
    return seen.unflatten(0, (V, B)).transpose(0, 1)


def view_weights(views: Cameras, origins: Tensor, directions: Tensor, depth: Tensor) -> Tensor:
    """[B, Q, WEIGHTINGS, V]: in proportion to the powers 0, -2 and -6 of the angle between a view and a ray."""
    sight = F.normalize((origins + depth * directions)[:, :, None] - cameras.positions(views)[:, None], dim=-1)
    closeness = -(1.001 - (sight * directions[:, :, None]).sum(-1)).log().float()
    return torch.stack([power * closeness for power in (0, 1, 3)], -2).softmax(-1)


def _squared_length(colours: Tensor, dim: int, in_one_pass: bool) -> Tensor:
    """One pass suits a GPU, and takes a CPU ten times as long."""
    if in_one_pass:
        return torch.linalg.vector_norm(colours, dim=dim).square_()
    red, green, blue = colours.unbind(dim)
    return red.square().addcmul_(green, green).addcmul_(blue, blue)


def _store(out: Tensor, operator: Callable, *arguments: Any, **options: Any) -> None:
    """Compute and cast in one pass. The compiler does so by itself, and fails on `out=` with a view."""
    if torch.compiler.is_compiling():
        out.copy_(operator(*arguments, **options))
    else:
        operator(*arguments, **options, out=out)


def _summarise(seen: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Features [FEATURES, B, Q, points] of what the inputs show, [inputs, B, 4, Q, points], with 1 as its last channel.

    These tensors are large, so each line is one pass, and no layout is changed.
    """
    is_mixed = dtype != seen.dtype  # as only on a GPU
    squares = _squared_length(seen[:, :, :3], 2, is_mixed)
    totals = (weights[:, None] @ seen.movedim(0, -2)).permute(3, 1, 0, 2, 4)  # [weightings, 4, B, Q, points]
    total_squares = (weights @ squares.movedim(0, -2)).movedim(2, 0)  # [weightings, B, Q, points]

    features = seen.new_empty(FEATURES, *squares.shape[1:], dtype=dtype)
    means, *logarithms, share = features.split([3 * WEIGHTINGS, WEIGHTINGS, WEIGHTINGS, 1, 1])
    share.copy_(totals[0, 3])  # before the next line changes it
    coverage = totals[:, 3].add_(1e-3)
    _store(means.unflatten(0, (-1, 3)), torch.div, totals[:, :3], coverage[:, None])
    scatter = torch.addcdiv(total_squares, _squared_length(totals[:, :3], 1, is_mixed), coverage, value=-1)

    # These three have FLOOR added. The last overwrites `squares`.
    floor = torch.full([], FLOOR, device=seen.device)
    mean_squares = torch.addcdiv(floor, total_squares, coverage)
    variances = torch.addcdiv(floor, scatter.relu_(), coverage)
    least = squares.sub_(seen[:, :, 3], alpha=UNSEEN).amin(0, keepdim=True).add_(UNSEEN + FLOOR)
    for values, logarithm in zip((variances, mean_squares, least), logarithms, strict=True):
        _store(logarithm, torch.add, 1, values.log_(), alpha=0.5)  # 1 + log(values) / 2: about -1 to 2
    return features


@torch.no_grad()
def sweep(colours: Tensor, inputs: Cameras, targets: Cameras, corners: Tensor, size: int, depths: Tensor) -> Tensor:
    """Features [B, V, N, S, D, FEATURES] of depths [D] at the S pixels of each patch with `corners` [B, V, N, 2].

    `colours` [B, V, H, W, 3] should be centred on 0. The features are each weighting's mean colour, then the logarithms
    of their variances and mean squares, the least square of any input, which is small if one sees a plain background,
    and the share of the inputs that see the point. They are worked out without autocast, and stored in its precision.
    """
    pixels = corners[..., None, :] + cameras.shared_grid(size, size, 1, corners.device)
    B, V, N, S, _ = pixels.shape
    dtype = working_dtype(colours)
    with torch.autocast(colours.device.type, enabled=False):
        directions = cameras.ray_directions(targets, pixels.flatten(2, 3)).view(B, V * N, S, 3)
        origins = cameras.positions(targets).repeat_interleave(N, 1)
        weights = view_weights(inputs, origins, F.normalize(directions.mean(2), dim=-1), depths.median())
        rays = origins.repeat_interleave(S, 1), directions.flatten(1, 2)
        seen = look_up(F.pad(colours, (0, 1), value=1), inputs, *rays, depths)
        features = _summarise(seen.transpose(0, 1).view(-1, B, 4, V * N, S * len(depths)), weights, dtype)
    return features.view(FEATURES, B, V, N, S, -1).movedim(0, -1)  # elementwise work is fastest with features first
