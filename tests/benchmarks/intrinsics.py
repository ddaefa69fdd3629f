"""Score a run of train_srt.py on test views that are each cropped and zoomed in their own way.

    python -m tests.benchmarks.intrinsics CONFIG DATA [flags]

The first score has the views' true intrinsics. The second keeps those of the whole images, to show what they are worth.
"""

import sys
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import train_srt


def zoomed(images, views, rng, truthful):
    intrinsics, side, crops = views.intrinsics.clone(), images.shape[1], []
    for image, matrix in zip(images, intrinsics, strict=True):
        size = int(rng.integers(side * 11 // 16, side + 1))
        row, column = rng.integers(0, side + 1 - size, 2)
        crop = image[row : row + size, column : column + size].permute(2, 0, 1)[None].float()
        crops.append(F.interpolate(crop, side, mode="bilinear")[0].permute(1, 2, 0).round().byte())
        matrix[:2, 2] -= torch.tensor([column, row])
        matrix[:2] *= side / size
    return torch.stack(crops), views._replace(intrinsics=intrinsics) if truthful else views


def pick_views(scenes, data, index, truthful, pick=train_srt.pick_views):
    views, rng = pick(scenes, data, index), np.random.default_rng(index)
    inputs = zoomed(views.images, views.inputs, rng, truthful)
    return train_srt.Views(views.name, *inputs, *zoomed(views.target_images, views.targets, rng, truthful))


if __name__ == "__main__":
    sys.argv += ["--eval-only", "--test", "--full-scale", "training.num_workers=0"]
    for truthful in (True, False):
        train_srt.pick_views = partial(pick_views, truthful=truthful)
        train_srt.main()
