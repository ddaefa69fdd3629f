"""Scores of images, against brute force."""

import numpy as np
import pytest
import torch

from common.evaluation import metrics


def test_ssim_against_a_window_by_window_sum():
    a = torch.rand(1, 13, 12, 1).double()
    b = (a + 0.2 * torch.randn_like(a)).clamp(0, 1)
    bell = np.exp(-((np.arange(11) - 5) ** 2) / (2 * 1.5**2))
    weights, values = np.outer(bell, bell).flatten() / bell.sum() ** 2, []
    for row, column in np.ndindex(3, 2):
        x, y = (image[0, row : row + 11, column : column + 11].flatten().numpy() for image in (a, b))
        (xx, xy), (_, yy) = np.cov(x, y, aweights=weights, bias=True)
        mx, my = weights @ x, weights @ y
        values.append((2 * mx * my + 1e-4) * (2 * xy + 9e-4) / (mx**2 + my**2 + 1e-4) / (xx + yy + 9e-4))
    assert metrics.ssim(a, b).item() == pytest.approx(np.mean(values))
    assert metrics.ssim(a, a).item() == pytest.approx(1)
