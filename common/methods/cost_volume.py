"""Fixed evidence for a network that looks for surfaces: how well warped inputs agree, and what hides them.

Everything is a weighted mean over inputs or pairs of them, so their order and number are free, and one of weight 0
has no effect. Shapes: B scenes, V inputs, D disparities, h x w pixels. A cell is 2x2 of the sweep's pixels.
"""

from itertools import combinations
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.core.device import constant
from common.geometry.warping import warp

NOISE = 2e-4  # the squared colour distance below which photos cannot be told apart
STEPS_ASIDE = (2, 4, 6, 9, 13, 18, 24, 32)  # pixels, at which occluders are looked for
COST = 2  # the feature that is the first weighting's usual cost, free of exposure
INPUT_FEATURES = 9  # that `describe_inputs` gives


def halve(x: Tensor) -> Tensor:
    """Means of the 2x2 cells of [..., h, w]. On a CPU this is several times as fast as avg_pool2d."""
    x = x[..., ::2, :] + x[..., 1::2, :]
    return (x[..., ::2] + x[..., 1::2]) / 4


def double(x: Tensor) -> Tensor:
    """Each value of [..., h, w], repeated over a cell."""
    return x.repeat_interleave(2, -1).repeat_interleave(2, -2)


def blur(x: Tensor) -> Tensor:
    """Means of the 3x3 windows of [..., h, w]."""
    padded = F.pad(x.flatten(0, -3), (1, 1, 1, 1), mode="replicate")
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return ((rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9).view(x.shape)


def log_scale(squares: Tensor) -> Tensor:
    """Squared colour distances on a scale of about -2 to 2."""
    return 0.4 * (squares + NOISE / 2).log() + 2


def _by_cell(x: Tensor) -> Tensor:
    """[B, D, h, w] as [B, 4, D, h / 2, w / 2]."""
    return F.pixel_unshuffle(x[:, :, None], 2).transpose(1, 2)


@constant
def ramp(count: int, first: float, last: float, device: torch.device) -> Tensor:
    return torch.linspace(first, last, count, device=device)


def weightings(positions: Tensor, presence: Tensor) -> tuple[Tensor, Tensor]:
    """Weights [B, V, 1, 1, 1] that add up to 1: even ones, and ones that fall with the square of the distance."""
    distances = positions.norm(dim=-1)
    usual = (distances * presence).sum(1, keepdim=True) / presence.sum(1, keepdim=True)
    closeness = presence / (distances / (usual + 1e-12) + 0.1) ** 2
    evenly, by_closeness = (F.normalize(x, p=1, dim=1)[..., None, None, None] for x in (presence, closeness))
    return evenly, by_closeness


class Sweep(NamedTuple):
    colours: Tensor  # [B, V, 3, D, h, w]
    seen: Tensor  # [B, V, D, h, w]: 0 outside an input, or where it is masked
    costs: Tensor  # [B, pairs of inputs, 3, D, h / 2, w / 2]


def _pairs(count: int) -> list[tuple[int, int]]:
    return list(combinations(range(count), 2))


@torch.no_grad()
def sweep(images: Tensor, projections: Tensor, rays: Tensor, disparities: Tensor) -> Sweep:
    """Warp the inputs, and find each pair's squared distance: in a cell, in 3x3 cells, and there about its mean.

    The last ignores a difference in exposure.
    """
    warped = warp(images, projections, rays, disparities)
    colours = warped[:, :, :3]
    pairs = _pairs(colours.shape[1])
    smooth = blur(halve(colours))
    in_cell = torch.stack([halve((colours[:, i] - colours[:, j]).square_().sum(1)) for i, j in pairs], 1)
    offset = torch.stack([(smooth[:, i] - smooth[:, j]).square_().sum(1) for i, j in pairs], 1)
    in_window = blur(in_cell)
    costs = torch.stack([in_cell, in_window, (in_window - offset).relu_()], 2).add_(NOISE)
    return Sweep(colours, warped[:, :, 3], costs)


def _summaries(logarithms: Tensor, inverse_squares: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The usual cost along axis 1, and nearly the least, which an occluded input does not spoil. Both are log-scaled.

    A cost of exp(-4) joins in with a weight of 1e-4, so that what no two inputs see gets a middling one.
    """
    total = weights.sum(1) + 1e-4
    usual = ((weights * logarithms).sum(1) - 4 * 1e-4) / total
    least = -(((weights * inverse_squares).sum(1) + 0.3) / total).log() / 2  # 0.3 is 1e-4 / exp(-4)^2
    return 0.4 * usual + 2, 0.4 * least + 2


def coverage(shares: Tensor) -> Tensor:
    """1 where inputs with a quarter of the weight see a point, and 0 where none does. `shares` is [B, V, ...]."""
    return (4 * shares.sum(1)).clamp(max=1)


def width(weightings: int) -> int:
    """How many features `describe` gives.

    For each weighting: three usual costs, three least, and the weights of the inputs and pairs that see a point.
    Then the mean colour (3), each pixel's variance (4) and detail (4), the texture and the coverage.
    """
    return 8 * weightings + 13


@torch.no_grad()
def describe(swept: Sweep, weightings: list[Tensor]) -> Tensor:
    """Features [B, C, D, h / 2, w / 2], under weightings of the inputs that broadcast to [B, V, D, h / 2, w / 2]."""
    colours, seen, costs = swept
    pairs = _pairs(colours.shape[1])
    logarithms = costs.log()
    inverse_squares = costs.reciprocal().square_()
    cell_seen = halve(seen)
    features: list[Tensor] = []
    for weighting in weightings:
        weights = cell_seen * weighting
        pair_weights = torch.stack([weights[:, i] * weights[:, j] for i, j in pairs], 1)[:, :, None]
        features += _summaries(logarithms, inverse_squares, pair_weights)
        features += [weights.sum(1, keepdim=True), (pair_weights.sum(1) + 1e-4).sqrt()]

    last = weightings[-1]
    shares = ((seen + 1e-3) * (double(last) if last.shape[-1] > 1 else last))[:, :, None]
    shares = shares / shares.sum(1, keepdim=True)
    mean = (shares * colours).sum(1)  # [B, 3, D, h, w]: the picture, were the surface at this disparity
    variance = (shares * (colours - mean[:, None]).square_()).sum((1, 2))
    grey = mean.mean(1)
    local_grey = blur(halve(grey))
    texture = (blur(halve(grey**2)) - local_grey**2).relu()
    features += [
        3 * halve(mean) - 1.5,
        _by_cell(log_scale(variance)),
        8 * (_by_cell(grey) - local_grey[:, None]),
        log_scale(texture)[:, None],
        coverage(cell_seen * weightings[0])[:, None],
    ]
    return torch.cat(features, 1)


@torch.no_grad()
def describe_inputs(swept: Sweep, shares: Tensor) -> list[Tensor]:
    """Features [B, V, D, h / 2, w / 2] of how each input fits the others, who count by `shares` of that shape."""
    colours, seen, costs = swept
    count = colours.shape[1]
    pairs = _pairs(count)
    rows = []
    for view in range(count):
        own = [(number, i + j - view) for number, (i, j) in enumerate(pairs) if view in (i, j)]
        in_window = torch.stack([costs[:, number, 1] for number, _ in own], 1)
        weights = torch.stack([shares[:, other] for _, other in own], 1)
        rows.append(torch.stack(_summaries(in_window.log(), in_window.reciprocal().square_(), weights)))
    usual, least = torch.stack(rows, 2)
    deviation = colours - (double(shares)[:, :, None] * colours).sum(1, keepdim=True)
    tint = (6 * halve(deviation)).unbind(2)
    distance = halve(deviation.square_().sum(2))
    return [usual, least, log_scale(distance), log_scale(blur(distance)), halve(seen), 2 * shares, *tint]


@torch.no_grad()
def quantiles(probabilities: Tensor, count: int) -> Tensor:
    """Places [B, count, h, w], from 0 to 1 along D, that share probabilities [B, D, h, w] evenly."""
    bins = probabilities.shape[1]
    probabilities = probabilities.movedim(1, -1).contiguous()
    cumulative = probabilities.cumsum(-1)
    levels = ramp(count, 0.5 / count, 1 - 0.5 / count, probabilities.device).expand(*cumulative.shape[:-1], count)
    index = torch.searchsorted(cumulative, levels.contiguous()).clamp(max=bins - 1)
    short_of_end = (cumulative.gather(-1, index) - levels) / probabilities.gather(-1, index)
    places = (index + 0.5 - short_of_end) / (bins - 1)  # a bin's middle is at a whole number
    return places.clamp(0, 1).movedim(-1, 1)


def interpolate(values: Tensor, places: Tensor) -> Tensor:
    """Values [B, D, h, w] at places [B, K, h, w], from 0 to 1 along D."""
    last = values.shape[1] - 1
    before = (places * last).long().clamp(max=last - 1)
    return torch.lerp(values.gather(1, before), values.gather(1, before + 1), places * last - before)


def parallax(disparity: Tensor, rays: Tensor, positions: Tensor, focal: Tensor) -> Tensor:
    """Which way and how fast [B, V, 2, h, w] the line from a surface to each input crosses the target's image.

    The unit is pixels for each unit of disparity gained. `disparity` [B, 1, h, w] is the surface's.
    """
    sideways, ahead = positions[..., None, None].split([2, 1], 2)
    depth_ratio = (1 - ahead * disparity[:, None]).clamp(min=0.2)  # the input's over the target's
    return focal.view(-1, 1, 1, 1, 1) * (sideways - ahead * rays[:, None]) / depth_ratio


@torch.no_grad()
def visibility(surface: Tensor, candidates: Tensor, motion: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each input sees points at disparities [B, D, h, w], given a surface [B, 1, h, w] and its `parallax`.

    All are given by cells. Both answers are [B, V, D, h, w], from 0 (hidden) to 1: the first takes the surface for a
    solid's front, as horizon mapping does (Max 1988), and the second for a thin sheet that a line may pass behind.
    """
    height, width = surface.shape[2:]
    speed = motion.norm(dim=2, keepdim=True) + 1e-6
    across, down = (motion / speed).split(1, 2)  # [B, V, 1, h, w]
    columns = ramp(width, 1 / width - 1, 1 - 1 / width, surface.device)
    rows = ramp(height, 1 / height - 1, 1 - 1 / height, surface.device)[:, None]
    own = candidates[:, None] * speed
    horizon = torch.full_like(speed, -torch.inf)
    clearance = torch.full_like(own, 2.0)
    for step in STEPS_ASIDE:
        grid = torch.stack([columns + across * step / width, rows + down * step / height], -1)
        there = F.grid_sample(surface, grid.flatten(1, 3), padding_mode="border", align_corners=False)
        grazing = there.view(speed.shape) * speed - step  # a line from this disparity, in pixels, touches it there
        horizon = torch.maximum(horizon, grazing)
        clearance = torch.minimum(clearance, (own - grazing).abs_() / (1 + step / 5))
    return (own - horizon).sigmoid(), clearance / 2
