"""The gaps in a picture, filled from their surroundings."""

import torch.nn.functional as F
from torch import Tensor


def fill_gaps(image: Tensor, last_resort: float = 0.5) -> Tensor:
    """Premultiplied colours and their opacity [B, 4, H, W] as opaque colours [B, 3, H, W].

    The image is laid over a smaller copy of itself that was filled likewise (Gortler et al. 1996, "pull-push").
    """
    colour, opacity = image.split([3, 1], 1)
    size = image.shape[2:]
    if max(size) == 1:
        return (colour / opacity).where(opacity > 0, last_resort)
    smaller = fill_gaps(F.avg_pool2d(image, 2, ceil_mode=True), last_resort)
    return colour + (1 - opacity) * F.interpolate(smaller, size, mode="bilinear")
