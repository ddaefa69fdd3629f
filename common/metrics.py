"""Scores of images with values in [0, 1]."""

import torch
from torch import Tensor


def psnr(mse: Tensor) -> Tensor:
    """Decibels from a mean squared error; a perfect match scores 100, so that means stay finite."""
    return -10 * mse.clamp(min=1e-10).log10()


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """Structural similarity (Wang et al. 2004) of each pair of [N, H, W, C] images, in an 11x11 Gaussian window."""
    a, b = a.double().movedim(-1, 1), b.double().movedim(-1, 1)  # variances are small differences of large terms
    size = min(11, *a.shape[-2:])
    window = torch.softmax(-((torch.arange(size).to(a) - (size - 1) / 2) ** 2) / (2 * 1.5**2), 0).tolist()

    def local_mean(x: Tensor) -> Tensor:
        for dim in (-2, -1):
            length = x.shape[dim] - size + 1
            total = torch.zeros_like(x.narrow(dim, 0, length))
            for start, weight in enumerate(window):
                total.add_(x.narrow(dim, start, length), alpha=weight)
            x = total
        return x

    mean_a, mean_b = local_mean(a), local_mean(b)
    variances = local_mean(a * a + b * b) - mean_a**2 - mean_b**2
    covariance = local_mean(a * b) - mean_a * mean_b
    luminance = (2 * mean_a * mean_b + 0.01**2) / (mean_a**2 + mean_b**2 + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean((1, 2, 3))
