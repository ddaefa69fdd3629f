"""Scores of images with values in [0, 1]."""

import torch
from torch import Tensor

from common.evaluation.lpips import LPIPS


def psnr(mse: Tensor) -> Tensor:
    """Decibels from a mean squared error; a perfect match scores 100, so that means stay finite."""
    return -10 * mse.clamp(min=1e-10).log10()


def ssim(a: Tensor, b: Tensor, usable: Tensor | None = None) -> Tensor:
    """Structural similarity (Wang et al. 2004) of each pair of [N, H, W, C] images, in an 11x11 Gaussian window.

    `usable` [N, H, W, 1] is 0 at pixels to ignore: a window is then cut to its other pixels, and counts by their share.
    """
    counted = (torch.ones_like(a[..., :1]) if usable is None else usable).double().movedim(-1, 1)
    a, b = a.double().movedim(-1, 1), b.double().movedim(-1, 1)  # variances are small differences of large terms
    size = min(11, *a.shape[-2:])
    window = torch.softmax(-((torch.arange(size).to(a) - (size - 1) / 2) ** 2) / (2 * 1.5**2), 0).tolist()

    def blur(x: Tensor) -> Tensor:
        for dim in (-2, -1):
            length = x.shape[dim] - size + 1
            total = torch.zeros_like(x.narrow(dim, 0, length))
            for start, weight in enumerate(window):
                total.add_(x.narrow(dim, start, length), alpha=weight)
            x = total
        return x

    share = blur(counted)

    def local_mean(x: Tensor) -> Tensor:
        return blur(x * counted) / share.clamp(min=1e-12)

    mean_a, mean_b = local_mean(a), local_mean(b)
    squares = local_mean(a * a + b * b)
    product = local_mean(a * b)
    luminance = (2 * mean_a * mean_b + 0.01**2) / (mean_a**2 + mean_b**2 + 0.01**2)
    structure = (2 * (product - mean_a * mean_b) + 0.03**2) / (squares - mean_a**2 - mean_b**2 + 0.03**2)
    return (luminance * structure * share).mean((1, 2, 3)) / share.mean((1, 2, 3))


def scores_by_image(
    predicted: Tensor, truth: Tensor, mean_colour: Tensor, with_ssim: bool, lpips: LPIPS | None = None
) -> list[dict[str, float]]:
    """The scores of each of a scene's images [N, H, W, C], beside that of guessing `mean_colour` everywhere.

    `psnr_pooled` is the same for all: that of the error pooled over the scene, which is never above the mean `psnr`.
    """
    mse, guess_mse = ((images - truth).square().mean((1, 2, 3)) for images in (predicted, mean_colour))
    scores = {"psnr": psnr(mse), "mse": mse, "psnr_mean_colour": psnr(guess_mse)}
    scores["psnr_pooled"] = psnr(mse.mean()).expand_as(mse)
    if with_ssim:
        scores["ssim"] = ssim(predicted, truth)
    if lpips:
        scores["lpips"] = lpips(predicted, truth)
    table = torch.stack([values.double() for values in scores.values()], 1).tolist()
    return [dict(zip(scores, row, strict=True)) for row in table]


def masked_scores(
    predicted: Tensor,
    truth: Tensor,
    usable: Tensor,
    guesses: dict[str, Tensor],
    with_ssim: bool = True,
    lpips: LPIPS | None = None,
) -> dict[str, float]:
    """Scores of one [H, W, 3] image where `usable` [H, W, 1] is 1, and the PSNR of each guess.

    Without SSIM and LPIPS, the pixels may be in any shape.
    """

    def error(image: Tensor) -> Tensor:
        return ((image - truth).square() * usable).mean() / usable.mean()

    if not usable.any():  # nothing to score
        return {}
    scores = {"psnr": psnr(error(predicted)), "mse": error(predicted)}
    if with_ssim:
        scores["ssim"] = ssim(predicted[None], truth[None], usable[None])
    if lpips:
        scores["lpips"] = lpips(*(image[None].to(lpips.heads[0].device) for image in (predicted, truth, usable)))
    scores |= {name: psnr(error(guess)) for name, guess in guesses.items()}
    return {name: score.item() for name, score in scores.items()}


def without_border(image: Tensor, share: float) -> Tensor:
    """An image [H, W, C] less that share of its height and of its width on every side, rounded down."""
    height, width, _ = image.shape
    rows, columns = int(share * height + 1e-6), int(share * width + 1e-6)
    return image[rows : height - rows, columns : width - columns]
