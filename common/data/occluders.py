"""Cut-outs placed before a scene, in its inputs and its target alike. Few captures have much foliage or railing."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.data.frustums import Frustum


def _outline(side: int, rng: np.random.Generator) -> Tensor:
    """The opacity [1, side, side] of blobs or of thin lines: the high parts or the zeros of smooth noise."""
    knots = int(rng.integers(5, 16))
    octaves = [torch.from_numpy(rng.standard_normal((1, 1, n * knots, n * knots), np.float32)) / n for n in (1, 3)]
    coarse, fine = (F.interpolate(octave, (side, side), mode="bicubic")[0] for octave in octaves)
    noise = coarse + fine
    pixels_a_unit = side / knots / 1.5  # about the inverse of the noise's slope
    if rng.random() < 0.6:
        inside = (noise - rng.uniform(0.3, 1.2)) * pixels_a_unit
    else:
        inside = rng.uniform(1, 4) - abs(noise) * pixels_a_unit
    return (0.8 * inside + 0.5).clamp(0, 1)


def _painted(images: Tensor, cut_out: Tensor, places: Tensor) -> Tensor:
    """Images [N, H, W, 4] under the cut-out [4, side, side], which spans `places` [N, H, W, 2] from -1 to 1."""
    layer = F.grid_sample(cut_out.expand(len(images), -1, -1, -1), places, "bilinear", "reflection", False)
    colour, opacity = layer.movedim(1, -1).split([3, 1], -1)
    return torch.cat([torch.lerp(images[..., :3].float(), colour, opacity).round().byte(), images[..., 3:]], -1)


def add_occluder(
    frustum: Frustum, truth: Tensor, photo: np.ndarray, place: float, rng: np.random.Generator
) -> tuple[Frustum, Tensor]:
    """A frustum without B, and its truth [h, w, 4], behind a slanted cut-out from `photo`.

    `place` is where it stands in the range of disparities, from 0 (far) to 1 (near).
    """
    span = 3 * len(truth)  # target pixels, before the pattern repeats
    side = min(span, *photo.shape[:2])
    top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
    texture = torch.from_numpy(photo[top : top + side, left : left + side, :3]).movedim(-1, 0)
    cut_out = torch.cat([texture, _outline(side, rng)])

    middle = frustum.rays.mean((1, 2))
    scale = 2 * frustum.focal / span
    slant = torch.from_numpy(rng.normal(0, 0.05, 2)).float() * (1 - frustum.far) * scale
    disparity = frustum.far + (1 - frustum.far) * place
    plane = torch.cat([slant, (disparity - slant @ middle)[None]])  # a ray (x, y, 1) meets it at disparity plane . ray
    to_inputs = frustum.projections[..., :3] + frustum.projections[..., 3:] * plane
    to_target, singular = torch.linalg.inv_ex(to_inputs)
    if singular.any():  # an input stands in the plane
        return frustum, truth

    rows, columns = torch.from_numpy(np.indices(frustum.images.shape[1:3], np.float32)) + 0.5
    rays = torch.stack([columns, rows, torch.ones_like(rows)], -1) @ to_target.mT[:, None]  # [V, H, W, 3]
    images = _painted(frustum.images, cut_out, (rays[..., :2] / rays[..., 2:].clamp(min=1e-3) - middle) * scale)
    truth = _painted(truth[None], cut_out, (frustum.rays.movedim(0, -1)[None] - middle) * scale)[0]
    return frustum._replace(images=images), truth
