"""Train a cascade of cost volumes: novel views of any posed capture, from its nearest photos, with no fitting.

    python train_cascade.py                                         the demo: procedural scenes, two minutes on 2 cores
    python train_cascade.py configs/cascade_cpu.yaml CAPTURE --checkpoint configs/cascade.pt --render --export
    torchrun train_cascade.py configs/cascade_cpu.yaml CAPTURES     train on photos with poses
    python train_cascade.py CONFIG CAPTURES --eval-only --lpips

It sweeps planes through the target's frustum (Xu et al. 2024, "MuRF"), looks again where the surface probably is (Lin
et al. 2022, "ENeRF"), and blends the inputs' colours there (Hedman et al. 2018, "Deep Blending"). Unlike those, it
compares the photos' own colours, and learns no image features. It is convolutional, so it trains on crops and renders
any size. A disparity is an inverse depth.

Shapes: B crops, V inputs of H x W pixels, h x w pixels of a target's window, D planes, K candidate depths, C channels;
y x x cells of 2x2 pixels.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import default_collate

from common.core import ranks
from common.core.config import CONFIGS, Count, Fraction, Positive, Weight, Whole, split_overrides, validate
from common.core.device import check_gpu, spare_cores, tune_cpu
from common.core.errors import require, run_main
from common.core.files import exporting, file_name
from common.core.loader import evenly_spaced, item_at, micro_batches, random_for, read_or_next, seed_from, to_device
from common.data.capture_sets import Captures, Reading, demo_captures, find_captures
from common.data.posed_capture import PosedCapture, Shot
from common.evaluation import fusion, metrics, pictures, videos
from common.evaluation.meshing import check_export
from common.evaluation.metrics import LPIPS, VGG, load_lpips
from common.evaluation.scorecard import Row
from common.geometry.cameras import poses_of
from common.geometry.warping import normalised, pad_to, seen_part, warp
from common.training.checkpoint import load_state, read_checkpoint
from common.training.optimizers import Muon
from common.training.run import Run
from common.training.settings import load_config
from common.training.speed import report_speed

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Literal["captures", "demo"] = "captures"  # demo is procedural scenes, which need no files
    path: str | None = None  # a capture, or a folder of them; DATAPATH overrides it
    colmap_path: str | None = None  # the sparse model, if a capture holds several; relative to it
    cache_dir: str = "runs/cache"  # for the hashes, cameras and matched points of a set's captures; runs may share it
    num_input_views: Count = 4  # the nearest photos, from which a view is made
    max_side: Count = 512  # larger photos are reduced to this
    image_size: tuple[Count, Count] | None = None  # or undistorted and cropped to this, as train_srt.py's are
    hold_out_every: Whole = 8  # these photos, from the first by name, are targets and never inputs
    obey_lists: bool = True  # false holds those out even where a capture's files list its splits
    masks: Literal["auto", "ignore", "silhouette"] = "auto"  # what a mask hides is unknown, or is empty background
    to_srgb: bool = True  # false ignores the photos' colour profiles
    eval_border: Fraction = 0.0  # this share of the height and width, on every side, is not scored
    crop_size: Count = 64  # side of a training target
    crops_per_capture: Count = 8  # in an epoch; drawn close together, so that few captures are open at once
    occluders: Fraction = 0.3  # the share of training crops that get cut-outs placed before them
    demo_captures: Count = 100  # demo: how many to train on
    demo_width: Count = 256  # demo: of their photos
    film_frames: Whole = 120  # of --render's video, at 30 a second; 0 leaves it out
    film_path: Literal["auto", "orbit", "spiral", "tour"] = "auto"  # auto stays where there are photos
    film_size: tuple[Count, Count] | None = None  # height and width, in place of the photos' or the path's
    path_frame: Literal["auto", "capture", "viewer"] = "auto"  # of --path; auto is viewer for nerfstudio's
    max_faces: Count = 50_000  # of --export's mesh
    texture_size: Whole = 1024  # its texture's side; 0 gives it vertex colours instead
    surroundings: bool = False  # keep them in the mesh of an orbit, and not only its subject


@dataclass
class ModelArgs:
    channels: Count = 16  # of the networks' finest levels
    planes: Count = 32  # disparities of the first sweep
    candidates: Count = 4  # disparities of the second sweep, which each pixel has for itself
    plane_spacing: Weight = 2.0  # pixels of parallax; a rendered view gets more of both to keep to it, unless it is 0


@dataclass
class ModelConfig:
    args: ModelArgs = field(default_factory=ModelArgs)


@dataclass
class TrainingConfig:
    batch_size: Count = 4  # crops, over all ranks
    micro_batch_size: Count | None = None  # crops in one forward pass of one rank; gradients are accumulated
    max_it: Count = 5800  # updates in all
    lr: Positive = 3e-3  # the peak rate
    lr_warmup: Whole = 20  # updates over which the rate rises from 0
    decay_it: Count = 5800  # the rate then falls by the factor decay_rate in every so many updates
    decay_rate: Positive = 0.03
    noadamW: bool = False  # no weight decay
    muon: bool = True  # Muon for the hidden layers' matrices
    perceptual_weight: Weight = 0.0  # of LPIPS in the loss
    vgg: str = VGG  # for that and for --lpips: a name on the Hugging Face hub, or a folder with its weights
    grad_clip: Weight = 1.0  # largest gradient norm; 0 turns it off
    mixed_prec: bool = True  # bf16 on a GPU, or fp16 if it lacks that; nothing on a CPU
    compile: bool = False  # torch.compile the model for training
    num_workers: Whole = field(default_factory=spare_cores)  # loader processes of each rank
    max_bad_records: Whole = 1000  # damaged training captures that one job may replace by the next
    print_every: Whole = 100  # updates between log lines; for this and the next four, 0 means not periodically
    validate_every: Whole = 10_000
    visualize_every: Whole = 10_000
    checkpoint_every: Whole = 1000  # model.pt
    backup_every: Whole = 25_000  # model_<it>.pt
    keep_backups: Whole = 0  # 0 keeps all
    speed_test_steps: Count = 100  # that --speed_test times
    model_selection_metric: Literal["psnr", "mse", "ssim", "lpips"] = "psnr"  # the score that selects model_best.pt
    model_selection_mode: Literal["maximize", "minimize"] = "maximize"


@dataclass
class Config:
    seed: Whole = 0  # of the weights, the data's order and all noise
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)

    # On a resume, as all of `training` may.
    may_change: ClassVar = ("data.", "model.args.planes", "model.args.candidates", "model.args.plane_spacing")

    def __post_init__(self) -> None:
        data = self.data
        training = self.training
        require(data.num_input_views >= 2, "data.num_input_views must be at least 2, for inputs to be compared")
        require(data.crop_size % 4 == 0, "data.crop_size must be a multiple of 4")
        require(data.hold_out_every != 1, "data.hold_out_every=1 would leave no photo as an input")
        check_export(data.max_faces, data.texture_size, grid=0)
        require(data.demo_width >= 16, "data.demo_width must be at least 16")
        require(data.eval_border < 0.5, "data.eval_border must be below 0.5")
        require(self.model.args.planes >= 2, "model.args.planes must be at least 2")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        mode = "minimize" if training.model_selection_metric in ("mse", "lpips") else "maximize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data: a window of a target, with the parts of its inputs that it can see ----------------------------------------


class Frustum(NamedTuple):
    """The frame is the target camera's, and the nearest depth is 1, so disparities run from `far` to 1."""

    images: Tensor  # [B, V, H, W, 4] uint8: pinhole views, with 255 in the last channel where they may be used
    projections: Tensor  # [B, V, 3, 4]: to their pixels
    positions: Tensor  # [B, V, 3]: of their cameras
    presence: Tensor  # [B, V]: an input with 0 has no effect
    rays: Tensor  # [B, 2, h, w]: where each target pixel's ray crosses z = 1
    focal: Tensor  # [B]: the target's, in pixels
    far: Tensor  # [B]
    truth: Tensor = torch.zeros(0)  # in training, [B, h, w, 4] uint8, with 0 in the last channel where it is masked


def floats(values: object) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


def cut_frustum(capture: PosedCapture, shot: Shot, rows: range, columns: range) -> Frustum:
    """The frustum of some of a shot's pixels. It has no B yet."""
    target = shot.camera
    far, near = shot.disparities
    height, width = target.size
    inside = np.minimum(rows, height - 1)[:, None], np.minimum(columns, width - 1)  # past the image, rays repeat
    rays = target.rays_at(*inside)
    views = [seen_part(capture.pinhole(number), target, rays, shot.disparities) for number in shot.inputs]
    canvas = np.max([view.camera.size for view in views], 0)
    canvas += canvas % 2
    return Frustum(
        images=torch.from_numpy(np.stack([pad_to(view.image, canvas) for view in views])),
        projections=floats([view.camera.projection_from(target, unit=1 / near) for view in views]),
        positions=floats(target.from_world(capture.poses[shot.inputs, :, 3]) * near),
        presence=floats(shot.presence),
        rays=floats(rays),
        focal=floats(target.pinhole[:2].mean()),
        far=floats(far / near),
    )


def stack_frustums(frustums: Sequence[Frustum]) -> Frustum:
    """A batch, with all images padded. The largest is too, so that all look alike past their edges at half size."""
    canvas = np.max([frustum.images.shape[1:3] for frustum in frustums], 0) + 2
    padded = [frustum._replace(images=torch.from_numpy(pad_to(frustum.images.numpy(), canvas))) for frustum in frustums]
    return default_collate(padded)


# ---- Data: augmentation ----------------------------------------------------------------------------------------------


def random_outline(side: int, rng: np.random.Generator) -> Tensor:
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


def painted(images: Tensor, cut_out: Tensor, places: Tensor) -> Tensor:
    """Images [N, H, W, 4] under the cut-out [4, side, side], which spans `places` [N, H, W, 2] from -1 to 1."""
    layer = F.grid_sample(cut_out.expand(len(images), -1, -1, -1), places, "bilinear", "reflection", False)
    colour, opacity = layer.movedim(1, -1).split([3, 1], -1)
    return torch.cat([torch.lerp(images[..., :3].float(), colour, opacity).round().byte(), images[..., 3:]], -1)


def add_occluder(frustum: Frustum, photo: np.ndarray, place: float, rng: np.random.Generator) -> Frustum:
    """A frustum without B, behind a slanted cut-out from `photo`, as few captures have much foliage or railing.

    `place` is the cut-out's disparity, from 0 (far) to 1 (near).
    """
    span = 3 * len(frustum.truth)  # target pixels, before the pattern repeats
    side = min(span, *photo.shape[:2])
    top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
    texture = torch.from_numpy(photo[top : top + side, left : left + side, :3]).movedim(-1, 0)
    cut_out = torch.cat([texture, random_outline(side, rng)])

    middle = frustum.rays.mean((1, 2))
    scale = 2 * frustum.focal / span
    slant = torch.from_numpy(rng.normal(0, 0.05, 2)).float() * (1 - frustum.far) * scale
    disparity = frustum.far + (1 - frustum.far) * place
    plane = torch.cat([slant, (disparity - slant @ middle)[None]])  # a ray (x, y, 1) meets it at disparity plane . ray
    to_inputs = frustum.projections[..., :3] + frustum.projections[..., 3:] * plane
    to_target, singular = torch.linalg.inv_ex(to_inputs)
    if singular.any():  # an input stands in the plane
        return frustum

    rows, columns = torch.from_numpy(np.indices(frustum.images.shape[1:3], np.float32)) + 0.5
    rays = torch.stack([columns, rows, torch.ones_like(rows)], -1) @ to_target.mT[:, None]  # [V, H, W, 3]
    images = painted(frustum.images, cut_out, (rays[..., :2] / rays[..., 2:].clamp(min=1e-3) - middle) * scale)
    truth = painted(frustum.truth[None], cut_out, (frustum.rays.movedim(0, -1)[None] - middle) * scale)[0]
    return frustum._replace(images=images, truth=truth)


def augment(frustum: Frustum, rng: np.random.Generator) -> Frustum:
    """Shuffle the colour channels, and mirror the target in any of the eight ways that keep a square."""
    truth = frustum.truth
    rays = frustum.rays
    mirror = torch.eye(4)  # of the target's frame
    for axis in (0, 1):  # x, then y
        if rng.random() < 0.5:
            rays = rays.flip(2 - axis)
            truth = truth.flip(1 - axis)
            mirror[axis] *= -1
    if rng.random() < 0.5:
        rays = rays.mT
        truth = truth.transpose(0, 1)
        mirror = mirror[[1, 0, 2, 3]]
    channels = [*rng.permutation(3).tolist(), 3]
    return frustum._replace(
        images=frustum.images[..., channels],
        projections=frustum.projections @ mirror.T,
        positions=frustum.positions @ mirror[:3, :3].T,
        rays=torch.einsum("ij,jhw->ihw", mirror[:2, :2], rays),
        truth=truth[..., channels],
    )


# ---- Data: batches ---------------------------------------------------------------------------------------------------


def open_captures(data: DataConfig, run: Run) -> tuple[Captures, Captures]:
    """Those to train on, and those to score. Weights from elsewhere are scored on all of a flat folder of captures."""
    if data.dataset == "demo":
        require(data.path is None, f"data.dataset is demo, which reads no files, yet the data path is {data.path}")
        how = Reading(data.demo_width, data.hold_out_every, size=data.image_size)
        captures = demo_captures(data.demo_captures, how)
    else:
        cache = Path(data.cache_dir).expanduser()
        how = Reading(data.max_side, data.hold_out_every, data.colmap_path, data.image_size, data.obey_lists, cache)
        how = how._replace(masks=data.masks, to_srgb=data.to_srgb)
        all_in = run.scored_split if run.args.checkpoint and not run.trains else None
        captures = find_captures(data.path, how, all_in)
    return captures.take(*run.split(captures.items))


def sample_crop(captures: Captures, data: DataConfig, rng: np.random.Generator, index: int) -> Frustum:
    """A random square of one of a capture's photos, with some of its nearest others as inputs. It has no B yet."""
    capture = captures.open(index)
    number = rng.choice(capture.pool)
    camera, photo = capture.view(number)
    others = capture.by_nearness(camera)
    others = others[others != number]
    count = data.num_input_views
    inputs = rng.permutation(others[: count + rng.integers(3)])[:count]  # now and then not quite the nearest
    presence = (np.arange(count) < len(inputs)).astype(float)  # if photos run short, repeats get presence 0
    if len(inputs) > 2 and rng.random() < 0.1:  # an input that is fading in or out, as in a video
        presence[0] = rng.random()
    shot = Shot(camera, np.resize(inputs, count), presence, capture.disparities(camera, np.array([number])))

    size = data.crop_size
    last = np.maximum(np.array(camera.size) - size, 0)
    corner = rng.integers(-size // 4, last + size // 4 + 1)  # borders are hard, so aim past them,
    top, left = corner.clip(0, last)  # and crops land on them often
    square = photo[top : top + size, left : left + size]
    missing = size - np.array(square.shape[:2])  # of a tiny photo; zeros count as masked
    truth = torch.from_numpy(np.pad(square, ((0, missing[0]), (0, missing[1]), (0, 0))))
    frustum = cut_frustum(capture, shot, range(top, top + size), range(left, left + size))._replace(truth=truth)

    if rng.random() < data.occluders:
        for place in np.sort(rng.uniform(0.5, 1, rng.integers(1, 3))):  # one or two, in the nearer half of the range
            texture = capture.view(rng.choice(inputs)).image
            frustum = add_occluder(frustum, texture, place, rng)
    return augment(frustum, rng)


def make_batch(captures: Captures, config: Config, positions: range) -> Frustum:
    """Each crop depends only on the seed and its position in the stream."""
    each = config.data.crops_per_capture
    crops = []
    for position in positions:
        rng = random_for(config.seed, "train", position)
        index = item_at(position, config.seed, (each,) * len(captures)) // each
        crops.append(read_or_next(partial(sample_crop, captures, config.data, rng), index, len(captures)))
    return stack_frustums(crops)


# ---- Model: how views are compared -----------------------------------------------------------------------------------

# These are fixed features, from which the networks find surfaces: how well the warped inputs agree, and what hides
# them. All are weighted means over inputs or pairs of them, so the inputs' order and number are free, and one of weight
# 0 has no effect. The networks see a sweep's h x w pixels in cells of 2x2, on a grid of y x x.

NOISE = 2e-4  # the squared colour distance below which photos cannot be told apart
STEPS_ASIDE = (2, 4, 6, 9, 13, 18, 24, 32)  # pixels, at which occluders are looked for
COSTS = 3  # that `Cascade.compare` gives
WINDOW_COST = 1  # the one by which each input is judged
TRUSTED_COST = 2  # the one that a depth network trusts from the start, as it is free of exposure


def halve(x: Tensor) -> Tensor:
    """Means of the 2x2 blocks of [..., h, w]. On a CPU, avg_pool2d would add about a tenth to a frame."""
    x = x[..., ::2, :] + x[..., 1::2, :]
    return (x[..., ::2] + x[..., 1::2]) / 4


def double(x: Tensor) -> Tensor:
    """Each value of [..., y, x] as a 2x2 block."""
    return F.interpolate(x.flatten(0, -3)[:, None], scale_factor=2)[:, 0].unflatten(0, x.shape[:-2])


def blur(x: Tensor) -> Tensor:
    """Means of the 3x3 windows of [..., h, w]. Here too, avg_pool2d would add a tenth to a frame."""
    padded = F.pad(x.flatten(0, -3), (1, 1, 1, 1), mode="replicate")
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    windows = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    return windows.view(x.shape) / 9


def weighted_sum(values: Tensor, weights: Tensor, dim: int = 1) -> Tensor:
    """`(values * weights).sum(dim)`, of tensors that both have the whole of that axis. Gradients pass as usual.

    Adding in place avoids the large product, which would add a tenth to a frame on a CPU.
    """
    (value, weight), *others = zip(values.unbind(dim), weights.unbind(dim), strict=True)
    total = value * weight
    for value, weight in others:
        total.addcmul_(value, weight)
    return total


def squared_length(colours: Tensor, dim: int) -> Tensor:
    return weighted_sum(colours, colours, dim)


def log_scale(squares: Tensor) -> Tensor:
    """Squared colour distances on a scale of about -2 to 2."""
    return 0.4 * (squares + NOISE / 2).log() + 2


def pairs_of(count: int) -> list[tuple[int, int]]:
    return list(combinations(range(count), 2))


def weightings(frustum: Frustum) -> tuple[Tensor, Tensor]:
    """Weights [B, V, 1, 1, 1] that add up to 1: even ones, and ones that fall with the square of the distance."""
    presence = frustum.presence
    distances = frustum.positions.norm(dim=-1)
    usual = (distances * presence).sum(1, keepdim=True) / presence.sum(1, keepdim=True)
    closeness = presence / (distances / (usual + 1e-12) + 0.1) ** 2
    evenly, by_closeness = (F.normalize(x, p=1, dim=1)[..., None, None, None] for x in (presence, closeness))
    return evenly, by_closeness


class Sweep(NamedTuple):
    """What the inputs show at some disparities."""

    colours: Tensor  # [B, V, 3, D, h, w]
    seen: Tensor  # [B, V, D, h, w]: 0 outside an input, or where it is masked
    cell_seen: Tensor  # [B, V, D, y, x]
    log_costs: Tensor  # [B, pairs of inputs, COSTS, D, y, x]
    inverse_squares: Tensor  # of the costs


def summarise(log_costs: Tensor, inverse_squares: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The usual cost along axis 1, and nearly the least, which an occluded input does not spoil. Both are log-scaled.

    A cost of exp(-4) joins in with a weight of 1e-4, so that what no two inputs see gets a middling one.
    """
    total = weights.sum(1) + 1e-4
    usual = (weighted_sum(log_costs, weights) - 4e-4) / total
    inverse_square = (weighted_sum(inverse_squares, weights) + 0.3) / total  # 0.3 is 1e-4 / exp(-4)^2
    return 0.4 * usual + 2, -0.2 * inverse_square.log() + 2


def coverage(shares: Tensor) -> Tensor:
    """1 where inputs with a quarter of the weight see a point, and 0 where none does. `shares` is [B, V, ...]."""
    return (4 * shares.sum(1, keepdim=True)).clamp(max=1)


def feature_count(weightings: int) -> int:
    """How many features `describe` gives.

    For each weighting: the usual costs, the least, and the weights of the inputs and pairs that see a point.
    Then the mean colour (3), each pixel's variance (4) and detail (4), the texture and the coverage.
    """
    return (2 * COSTS + 2) * weightings + 13


def pixels_as_channels(x: Tensor) -> Tensor:
    """[B, D, h, w] as [B, 4, D, y, x]."""
    return F.pixel_unshuffle(x[:, :, None], 2).transpose(1, 2)


def describe(swept: Sweep, weightings: Sequence[Tensor]) -> list[Tensor]:
    """Features [B, C, D, y, x], under weightings of the inputs that broadcast to [B, V, D, y, x].

    The costs must come first, as a depth network finds TRUSTED_COST by its number.
    """
    pairs = pairs_of(swept.seen.shape[1])
    features: list[Tensor] = []
    for weighting in weightings:
        weights = swept.cell_seen * weighting
        pair_weights = torch.stack([weights[:, i] * weights[:, j] for i, j in pairs], 1)[:, :, None]
        features += summarise(swept.log_costs, swept.inverse_squares, pair_weights)
        features += [weights.sum(1, keepdim=True), (pair_weights.sum(1) + 1e-4).sqrt()]

    shares = (swept.seen + 1e-3) * double(weightings[-1].expand_as(swept.cell_seen))
    shares = shares / shares.sum(1, keepdim=True)
    mean = weighted_sum(swept.colours, shares[:, :, None])  # [B, 3, D, h, w]: the picture, were the surface here
    variance = weighted_sum(squared_length(swept.colours, 2), shares) - squared_length(mean, 1)
    grey = mean.mean(1)
    local_grey = blur(halve(grey))
    texture = (blur(halve(grey**2)) - local_grey**2).relu()
    return [
        *features,
        3 * halve(mean) - 1.5,
        pixels_as_channels(log_scale(variance)),
        8 * (pixels_as_channels(grey) - local_grey[:, None]),
        log_scale(texture)[:, None],
        coverage(swept.cell_seen * weightings[0]),
    ]


INPUT_FEATURES = 9  # that `describe_inputs` gives


def describe_inputs(swept: Sweep, shares: Tensor) -> list[Tensor]:
    """Features [B, V, D, y, x] of how each input fits the others, who count by `shares` of that shape."""
    count = shares.shape[1]
    rows = []
    for view in range(count):
        own = [number for number, pair in enumerate(pairs_of(count)) if view in pair]
        log_costs = torch.stack([swept.log_costs[:, number, WINDOW_COST] for number in own], 1)
        inverse_squares = torch.stack([swept.inverse_squares[:, number, WINDOW_COST] for number in own], 1)
        weights = torch.stack([shares[:, other] for other in range(count) if other != view], 1)
        rows.append(summarise(log_costs, inverse_squares, weights))
    usual, least = (torch.stack(column, 1) for column in zip(*rows, strict=True))
    deviation = swept.colours - weighted_sum(swept.colours, double(shares)[:, :, None])[:, None]
    tint = 6 * halve(deviation)
    distance = halve(squared_length(deviation, 2))
    return [usual, least, log_scale(distance), log_scale(blur(distance)), swept.cell_seen, 2 * shares, *tint.unbind(2)]


def quantiles(probabilities: Tensor, count: int) -> Tensor:
    """Places [B, count, ...], from 0 to 1 along D, that share probabilities [B, D, ...] evenly."""
    bins = probabilities.shape[1]
    probabilities = probabilities.movedim(1, -1).contiguous()
    cumulative = probabilities.cumsum(-1)
    levels = (torch.arange(count, device=probabilities.device) + 0.5) / count
    levels = levels.repeat(*cumulative.shape[:-1], 1)
    index = torch.searchsorted(cumulative, levels).clamp(max=bins - 1)
    short_of_end = (cumulative.gather(-1, index) - levels) / probabilities.gather(-1, index)
    places = (index + 0.5 - short_of_end) / (bins - 1)  # a bin's middle is at a whole number
    return places.clamp(0, 1).movedim(-1, 1).contiguous()


def interpolate(values: Tensor, places: Tensor) -> Tensor:
    """Values [B, D, ...] at places [B, K, ...], from 0 to 1 along D."""
    last = values.shape[1] - 1
    before = (places * last).long().clamp(0, last - 1)  # a NaN too must give a valid index
    return torch.lerp(values.gather(1, before), values.gather(1, before + 1), places * last - before)


def parallax(disparity: Tensor, rays: Tensor, positions: Tensor, focal: Tensor) -> tuple[Tensor, Tensor]:
    """Which way [B, V, 2, y, x] and how fast [B, V, 1, y, x] the line from a surface to each input crosses the image.

    The speed is in pixels for each unit of disparity gained. `disparity` [B, 1, y, x] is the surface's.
    """
    sideways, ahead = positions[..., None, None].split([2, 1], 2)
    depth_ratio = (1 - ahead * disparity[:, None]).clamp(min=0.2)  # the input's over the target's
    motion = focal.view(-1, 1, 1, 1, 1) * (sideways - ahead * rays[:, None]) / depth_ratio
    speed = (motion.square().sum(2, keepdim=True) + 1e-12).sqrt()
    return motion / speed, speed


def visibility(surface: Tensor, candidates: Tensor, direction: Tensor, speed: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each input sees points at disparities [B, K, y, x], given a surface [B, 1, y, x] and its `parallax`.

    Both answers are [B, V, K, y, x], from 0 (hidden) to 1: the first takes the surface for a solid's front, as horizon
    mapping does (Max 1988), and the second for a thin sheet that a line may pass behind.
    """
    height, width = surface.shape[2:]
    across, down = direction.unbind(2)  # [B, V, y, x]
    columns = 2 * torch.arange(width, device=surface.device) + 1.0  # the cells' middles, in pixels
    rows = 2 * torch.arange(height, device=surface.device)[:, None] + 1.0
    own = candidates[:, None] * speed
    horizon = torch.full_like(speed, -torch.inf)
    clearance = torch.ones_like(own)
    for step in STEPS_ASIDE:
        grid = torch.stack([(columns + step * across) / width - 1, (rows + step * down) / height - 1], -1)
        there = F.grid_sample(surface, grid.flatten(1, 2), padding_mode="border", align_corners=False)
        grazing = there.view(speed.shape) * speed - step  # a line from this disparity, in pixels, touches it
        horizon = horizon.maximum(grazing)
        clearance = clearance.minimum((own - grazing).abs() / (2 + 0.4 * step))
    return (own - horizon).sigmoid(), clearance


# ---- Model: the networks ---------------------------------------------------------------------------------------------


class UNet(nn.Module):
    """[B, widths[0], ...] to the same shape, with a level for each width. `stride` has one number for each axis.

    It has no normalisation, so an output depends only on its surroundings.
    """

    def __init__(self, widths: Sequence[int], stride: tuple[int, ...]) -> None:
        super().__init__()
        conv: Callable[..., nn.Module] = nn.Conv3d if len(stride) == 3 else nn.Conv2d
        levels = list(pairwise(widths))
        self.on_way_down = nn.ModuleList(conv(width, width, 3, padding=1) for width in widths)
        self.downs = nn.ModuleList(conv(fine, coarse, 3, stride, padding=1) for fine, coarse in levels)
        self.ups = nn.ModuleList(conv(coarse, fine, 1) for fine, coarse in levels)
        self.on_way_up = nn.ModuleList(conv(fine, fine, 3, padding=1) for fine, _ in levels)

    def forward(self, x: Tensor, level: int = 0) -> Tensor:
        x = x + self.on_way_down[level](x).relu()
        if level == len(self.downs):
            return x
        coarse = self.forward(self.downs[level](x).relu(), level + 1)
        x = x + F.interpolate(self.ups[level](coarse), x.shape[2:])
        return x + self.on_way_up[level](x.relu())

    def scale(self) -> int:
        """How many positions along the first axis make one of the coarsest level."""
        return 2 ** len(self.downs)

    def reach(self) -> int:
        """How many positions away, along that axis, an input can still affect an output."""
        reach = self.scale() - 1  # by the upsampling
        for blocks in (self.on_way_down, self.downs, self.ups, self.on_way_up):
            for level, block in enumerate(blocks):
                convs = [layer for layer in block.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)]
                reach += 2**level * sum(conv.kernel_size[0] // 2 * conv.dilation[0] for conv in convs)
        return reach


LOGIT_GAIN = 4  # lets the choice of a depth sharpen in few steps


class DepthNetwork(nn.Module):
    """A cost volume's features [B, C, D, y, x] to a logit for each disparity of each pixel, [B, D, h, w]."""

    def __init__(self, features: int, widths: list[int], stride: tuple[int, int, int], cost_gain: float) -> None:
        super().__init__()
        self.cost_gain = cost_gain
        self.lift = nn.Linear(features, widths[0])
        self.unet = UNet(widths, stride)
        self.to_logits = nn.Linear(widths[0], 4)  # one for each pixel of a cell
        self.to_logits.weight.data *= 0.1  # so that it starts as a plain sweep, which trusts the cost

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.lift(features.movedim(1, -1)).relu()  # [B, D, y, x, C]
        # Disparities go last, as a CPU convolves a lone volume ten times more slowly if its first axis is short.
        hidden = self.unet(hidden.movedim(1, 3).contiguous().movedim(-1, 1))  # [B, C, y, x, D]
        logits = self.to_logits(hidden.movedim(1, -1)).float().permute(0, 3, 4, 1, 2)  # [B, D, 4, y, x]
        logits = LOGIT_GAIN * logits - self.cost_gain * features[:, TRUSTED_COST, :, None]
        return F.pixel_shuffle(logits.contiguous(), 2).squeeze(2)


class InputNetwork(nn.Module):
    """Weighs each input at each candidate, beside the others, as IBRNet does (Wang et al. 2021)."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.lift = nn.Linear(features, width)
        self.from_own = nn.Linear(width, width)
        self.from_all = nn.Linear(width, width, bias=False)
        self.to_logit = nn.Linear(width, 1, bias=False)

    def forward(self, features: list[Tensor], shares: Tensor) -> tuple[Tensor, Tensor]:
        """Better `shares` [B, V, K, y, x], and a summary [B, C, K, y, x] of features of that shape."""
        hidden = self.lift(torch.stack(features).movedim(0, -1)).relu()  # [B, V, K, y, x, C]
        consensus = self.from_all(weighted_sum(hidden, shares[..., None]))
        hidden = (self.from_own(hidden) + consensus[:, None]).relu()
        logits = self.to_logit(hidden).float().squeeze(-1)
        better = (2 * logits + shares.clamp(min=1e-30).log()).softmax(1)  # log(0) would make gradients NaN
        return better, weighted_sum(hidden, better[..., None]).movedim(-1, 1)


def join(images: list[Tensor]) -> Tensor:
    """Images [B, C, h, w] as one. Its channels are last in memory, which saves a tenth of a frame on a CPU."""
    return torch.cat([image.movedim(1, -1) for image in images], -1).movedim(-1, 1)


class Blender(nn.Module):
    """Weighs the inputs' pictures of the target against each other, pixel by pixel, and corrects the result."""

    def __init__(self, width: int, view_clues: int, pixel_clues: int) -> None:
        super().__init__()
        self.from_view = nn.Conv2d(8 + view_clues, width, 3, padding=1)  # 8 come from the colours and the prior
        self.context = nn.Sequential(
            nn.Conv2d(width + 3 + pixel_clues, 2 * width, 2, stride=2),
            nn.ReLU(),
            UNet([2 * width, 3 * width, 4 * width], (2, 2)),
            nn.Conv2d(2 * width, 4 * width, 1),
            nn.PixelShuffle(2),
        )
        self.mix = nn.Linear(width, width)
        self.to_logit = nn.Linear(width, 1)
        to_colour = nn.Conv2d(width, 3, 3, padding=1, bias=False)
        to_colour.weight.data *= 0.05
        self.correct = nn.Sequential(nn.Conv2d(width + 3, width, 3, padding=1), nn.ReLU(), to_colour)

    def forward(self, colours: Tensor, log_prior: Tensor, view_clues: Tensor, pixel_clues: Tensor) -> Tensor:
        """An image [B, 3, h, w] from `colours` [B, V, 3, h, w].

        `log_prior` is [B, V, 1, h, w], `view_clues` [B, V, C, h, w] and `pixel_clues` [B, C, h, w].
        """
        prior = log_prior.softmax(1)
        mean = weighted_sum(colours, prior)
        centred = 3 * mean - 1.5  # this and the other gains bring each feature to about 1
        deviation = colours - mean[:, None]
        distance = log_scale(squared_length(deviation, 2))[:, :, None]
        features = [8 * deviation, distance, 2 * prior, centred[:, None].expand_as(colours), view_clues]
        hidden = self.from_view(join([x.flatten(0, 1) for x in features])).relu()
        hidden = hidden.unflatten(0, colours.shape[:2])  # [B, V, C, h, w]

        context = self.context(join([weighted_sum(hidden, prior), centred, pixel_clues]))
        hidden = (self.mix(hidden.movedim(2, -1)) + context.movedim(1, -1)[:, None]).relu()  # [B, V, h, w, C]
        logits = self.to_logit(hidden).float().movedim(-1, 2)
        weights = (3 * logits + log_prior).softmax(1)
        blend = weighted_sum(colours, weights)

        detail = 8 * (blend - blur(blur(blend)))  # which interpolation and averaging have weakened
        return blend + self.correct(join([weighted_sum(hidden.movedim(-1, 2), weights), detail])).float() / 4


# ---- Model: the cascade ----------------------------------------------------------------------------------------------


class Candidates(NamedTuple):
    """What the first sweep hands to the second, for each of its cells."""

    disparity: Tensor  # [B, K, y, x]
    log_prior: Tensor  # [B, K, y, x]
    offset: Tensor  # [B, K, y, x]: from the expected surface, in pixels of parallax, compressed by asinh
    roughness: Tensor  # [B, K, y, x]: the same, from a smoothed surface
    past_solid: Tensor  # [B, V, K, y, x]: whether each input sees the candidate, if the surface is a solid's front,
    past_sheet: Tensor  # and if it is a thin sheet
    surface: Tensor  # [B, 1, y, x]: the expected disparity
    speed: Tensor  # [B, V, 1, y, x]: each input's parallax, in pixels for each unit of disparity


class Rendering(NamedTuple):
    image: Tensor  # [B, 3, h, w]
    disparity: Tensor  # [B, h, w], in the frustum's unit
    log_probability: Tensor  # [B, D, h / 2, w / 2]: that the surface lies on each plane of the first sweep


def round_up(number: int, step: int) -> int:
    return number + -number % step


def disparity_at(places: Tensor, frustum: Frustum) -> Tensor:
    """Disparities [B, D, y, x] at places from 0 (far) to 1 (near). A frustum's unit of length is its nearest depth."""
    far = frustum.far.view(-1, 1, 1, 1)
    return far + (1 - far) * places


def plane_places(count: int, device: torch.device) -> Tensor:
    """Of the first sweep's planes, [D, 1, 1]."""
    return torch.linspace(0, 1, count, device=device)[:, None, None]


def warp_inputs(frustum: Frustum, disparities: Tensor, at_half_size: bool = False) -> tuple[Tensor, Tensor]:
    """The inputs' colours [B, V, 3, D, h, w] at disparities [B, D, h, w], and where they are seen [B, V, D, h, w]."""
    images = frustum.images.movedim(-1, 2).contiguous() / 255
    projections = normalised(frustum.projections, *images.shape[-2:])  # so they hold at any resolution
    rays = frustum.rays
    if at_half_size:
        images = halve(images)
        rays = halve(rays)
    warped = warp(images, projections, rays[:, :, None], disparities)
    return warped[:, :, :3], warped[:, :, 3]


class Cascade(nn.Module):
    """Sweep planes at half size, test each pixel's likely depths at full size, then blend what the inputs show."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        width = args.channels
        # A weighting is a set of weights over the inputs. Both sweeps are summed up evenly and by the inputs' closeness
        # to the target, and the second also by their visibility.
        coarse_features = feature_count(weightings=2) + 1  # and the plane's place
        input_features = INPUT_FEATURES + 2  # and the two visibilities
        fine_features = feature_count(weightings=3) + 3 + width  # and three of `Candidates`, and a summary
        self.coarse = DepthNetwork(coarse_features, [width, 2 * width, 3 * width], (2, 2, 2), cost_gain=4)
        self.inputs = InputNetwork(input_features, width)
        self.fine = DepthNetwork(fine_features, [width, 2 * width], (2, 2, 1), cost_gain=1)
        self.blender = Blender(width, view_clues=4, pixel_clues=5)  # as listed in `blend`

    def forward(self, frustum: Frustum, growth: float = 1) -> Rendering:
        """`growth` multiplies the numbers of planes and of candidates."""
        places = plane_places(round(growth * self.args.planes), frustum.far.device)
        log_probability = self.coarse(self.describe_planes(places, frustum)).log_softmax(1)  # [B, D, h / 2, w / 2]

        count = round(growth * self.args.candidates)
        candidates = self.propose(log_probability.detach(), places, frustum, count)  # that sweep has a loss of its own
        disparities = double(candidates.disparity)  # [B, K, h, w]
        swept = self.sweep(frustum, disparities)
        features, shares = self.weigh_inputs(swept, candidates, frustum)
        logits = self.fine(features) + double(candidates.log_prior)

        image = self.blend(swept, shares, logits.softmax(1), candidates, frustum)
        sharper = (2 * logits).softmax(1)  # so that few points hang between two surfaces
        return Rendering(image, weighted_sum(disparities, sharper), log_probability)

    def sweep(self, frustum: Frustum, disparities: Tensor, at_half_size: bool = False) -> Sweep:
        """Warp the inputs to some disparities, and compare them there."""
        colours, seen = warp_inputs(frustum, disparities, at_half_size)
        costs = self.compare(colours).float().relu() + NOISE
        return Sweep(colours, seen, halve(seen), costs.log(), costs**-2)

    def compare(self, colours: Tensor) -> Tensor:
        """The matching costs [B, pairs, COSTS, D, y, x] of each pair of inputs' colours [B, V, 3, D, h, w].

        They are squared distances: in a cell, in 3x3 cells, and there about their means, which ignores a difference in
        exposure. Both sweeps use them, and both losses train any layer that is used here. Others should have the same
        scale, from 0 for a perfect match to about 1, and is cut off below 0. Append them, and raise COSTS. Of the
        included weights, --partial then loads all but the two layers that read the costs.
        """
        pairs = pairs_of(colours.shape[1])
        smooth = blur(halve(colours))
        in_cell = torch.stack([halve(squared_length(colours[:, i] - colours[:, j], 1)) for i, j in pairs], 1)
        offset = torch.stack([squared_length(smooth[:, i] - smooth[:, j], 1) for i, j in pairs], 1)
        in_window = blur(in_cell)
        return torch.stack([in_cell, in_window, in_window - offset], 2)

    def describe_planes(self, places: Tensor, frustum: Frustum) -> Tensor:
        """The first cost volume's features, [B, C, D, y, x]."""
        swept = self.sweep(frustum, disparity_at(places, frustum), at_half_size=True)
        features = describe(swept, weightings(frustum))
        return torch.cat([*features, (2 * places - 1).expand_as(features[-1])], 1)

    def propose(self, log_probability: Tensor, planes: Tensor, frustum: Frustum, count: int) -> Candidates:
        """K disparities for each cell, from the first sweep's distribution p [B, D, y, x] over the planes.

        They stand at quantiles of sqrt(p), so that a second surface gets some too. A prior of sqrt(p) then restores p.
        """
        surface = (log_probability.exp() * disparity_at(planes, frustum)).sum(1, keepdim=True)
        log_sqrt_p = log_probability / 2
        places = quantiles(log_sqrt_p.softmax(1), count)
        disparity = disparity_at(places, frustum)
        log_prior = interpolate(log_sqrt_p, places)

        _, by_closeness = weightings(frustum)
        direction, speed = parallax(surface, halve(frustum.rays), frustum.positions, frustum.focal)
        usual_speed = weighted_sum(speed, by_closeness)
        offset = ((disparity - surface) * usual_speed).asinh()
        roughness = ((disparity - blur(surface)) * usual_speed).asinh()
        past_solid, past_sheet = visibility(surface, disparity, direction, speed)
        return Candidates(disparity, log_prior, offset, roughness, past_solid, past_sheet, surface, speed)

    def weigh_inputs(self, swept: Sweep, candidates: Candidates, frustum: Frustum) -> tuple[Tensor, Tensor]:
        """The candidates' features, and each input's share [B, V, K, y, x] of their colours."""
        evenly, by_closeness = weightings(frustum)
        # An input that seems hidden keeps a little weight, as the first surface may be wrong.
        by_visibility = by_closeness * (0.03 + candidates.past_solid) * (0.3 + 0.7 * candidates.past_sheet)
        guess = (swept.cell_seen + 1e-3) * by_visibility
        guess = guess / guess.sum(1, keepdim=True)
        about_inputs = [*describe_inputs(swept, guess), candidates.past_solid, candidates.past_sheet]
        shares, summary = self.inputs(about_inputs, guess)

        features = describe(swept, [evenly, by_closeness, by_visibility])
        prior = candidates.log_prior.clamp(min=-5) / 1.5 + 1  # on a scale of about -2 to 1
        about_candidates = torch.stack([prior, candidates.offset, candidates.roughness], 1)
        return torch.cat([*features, about_candidates, summary], 1), shares

    def blend(
        self, swept: Sweep, shares: Tensor, probability: Tensor, candidates: Candidates, frustum: Frustum
    ) -> Tensor:
        """Make each input's picture of the target, and hand those to the blender with clues to how good they are."""
        evenly, by_closeness = weightings(frustum)
        far = frustum.far.view(-1, 1, 1, 1)
        joint = double(shares) * probability[:, None] + 1e-9  # [B, V, K, h, w]: of an input and a candidate
        total = joint.sum(2, keepdim=True)
        colours = weighted_sum(swept.colours, joint[:, :, None], 3) / total

        def expected(values: Tensor) -> Tensor:
            return weighted_sum(values, probability[:, None], 2)[:, :, None]

        seen = expected(swept.seen)
        sweep_length = candidates.speed * (1 - far[:, None])  # in pixels
        view_clues = [
            seen,
            expected(double(candidates.past_solid)),
            expected(double(candidates.past_sheet)),
            double((sweep_length / 16).asinh()),
        ]
        offset = double(candidates.offset)
        pixel_clues = [
            weighted_sum(offset, probability)[:, None],  # how far the second sweep moved the surface,
            (weighted_sum(offset**2, probability)[:, None] + 0.1).log(),  # and how unsure it is
            weighted_sum(seen, by_closeness),
            coverage(seen * evenly)[:, 0],
            double((candidates.surface - far) / (1 - far)),
        ]
        # The shares already shun what an input does not see; a weak power of `seen` softens the seams at its edges.
        log_presence = frustum.presence.log().view_as(evenly)
        log_prior = total.log() + 0.3 * (seen + 1e-3).log() + log_presence
        return self.blender(colours, log_prior, torch.cat(view_clues, 2), torch.cat(pixel_clues, 1))

    def footprint(self) -> tuple[int, int]:
        """For tiles: the pixels between the coarsest features, and how far away a ray can still affect a pixel."""
        unets = [(self.coarse.unet, 4), (self.fine.unet, 2)]  # each with the pixels between its finest features
        unets += [(layer, 2) for layer in self.blender.modules() if isinstance(layer, UNet)]
        stride = max(pixels * unet.scale() for unet, pixels in unets)
        reach = sum(pixels * unet.reach() for unet, pixels in unets)
        reach += max(STEPS_ASIDE) + 32  # the blurs and the lone convolutions need about half of those 32
        return stride, round_up(reach, stride)


# ---- Loss and optimizer ----------------------------------------------------------------------------------------------


def surprise(log_probability: Tensor, frustum: Frustum, truth: Tensor) -> Tensor:
    """How a photo [B, 3, h, w] teaches depth: -log sum_d p(d) L(d), for each pixel [B, 1, h / 2, w / 2].

    L(d) = (the inputs' mean of 1 / error)^2 is high if any input shows the true colours on plane d, and is flat where
    the photo has no texture.
    """
    places = plane_places(log_probability.shape[1], truth.device)
    colours, seen = warp_inputs(frustum, disparity_at(places, frustum), at_half_size=True)
    evenly, _ = weightings(frustum)
    trust = (seen + 0.01) * evenly  # never quite 0, as its sum divides
    errors = squared_length(colours - halve(truth)[:, None, :, None], 2)
    errors = (errors + blur(errors)) / 2 + NOISE
    log_likelihood = 2 * ((trust / errors).sum(1) / trust.sum(1)).log()
    log_likelihood = log_likelihood - log_likelihood.amax(1, keepdim=True)
    return -(log_probability + log_likelihood).logsumexp(1, keepdim=True)


def compute_loss(rendering: Rendering, frustum: Frustum, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the batch. "loss" is minimised, and every entry is logged.

    It is the logarithm of each crop's error, as in a mean of PSNRs, and a term that teaches the first sweep.
    """
    truth, usable = (frustum.truth.movedim(-1, 1) / 255).split([3, 1], 1)
    share = usable.mean((1, 2, 3)).clamp(min=1e-3)
    mse = ((rendering.image - truth).square() * usable).mean((1, 2, 3)) / share
    floor = 2e-3  # about a photo's error, so that crops that are much easier do not count for much more
    depth_loss = (surprise(rendering.log_probability, frustum, truth) * halve(usable)).mean()
    depth_weight = 0.3  # this matters only to layers that both sweeps share, as the optimizer rescales gradients
    loss = (mse + floor).log().mean() + depth_weight * depth_loss
    losses = {"loss": loss, "mse": mse.mean(), "depth_loss": depth_loss}
    if training.perceptual_weight:
        images = (image.movedim(1, -1) for image in (rendering.image, truth, usable))
        with autocast(training, truth.device):
            losses["perceptual"] = load_lpips(training.vgg, truth.device)(*images).mean()
        losses["loss"] = loss + training.perceptual_weight * losses["perceptual"]
    return losses


def make_optimizer(model: Cascade, training: TrainingConfig) -> Optimizer:
    decay = 0.0 if training.noadamW else 0.01
    if training.muon:  # it takes all weights but those of layers that read or write a few numbers
        weights = [weight for weight in model.parameters() if weight.ndim > 1]
        matrices = [weight for weight in weights if min(len(weight), weight[0].numel()) >= 16]
        return Muon(model.parameters(), matrices, weight_decay=decay, betas=(0.9, 0.95))
    return torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    lacks_bf16 = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if lacks_bf16 else torch.bfloat16, enabled)


def make_scaler(training: TrainingConfig, device: torch.device) -> GradScaler:
    return GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------


def load_model(path: Path | str, device: torch.device | str = "cpu") -> Cascade:
    """For programs: the model in a checkpoint of this script."""
    stored = read_checkpoint(Path(path))
    model = Cascade(validate(ModelConfig, stored["config"]["model"]).args)
    load_state(model, stored["model"], Path(path))
    return model.to(device).eval()


def spans(length: int, longest: int, stride: int, reach: int) -> list[tuple[range, slice]]:
    """Windows of about `longest` pixels along a side, and the part of each that is far enough from a cut to keep."""
    longest = round_up(max(longest, 3 * reach), stride)
    end = round_up(length, stride)
    found = []
    done = 0
    while done < length:
        start = max(done - reach, 0)
        stop = min(start + longest, end)
        keep_to = length if stop == end else stop - reach
        found.append((range(start, stop), slice(done - start, keep_to - start)))
        done = keep_to
    return found


MOST_GROWTH = 3  # of the planes and the candidates, which bounds a frame's time


def growth_for(args: ModelArgs, capture: PosedCapture, shot: Shot) -> float:
    """The factor on the planes that brings them model.args.plane_spacing apart, in the usual input."""
    if not args.plane_spacing:
        return 1
    baselines = np.linalg.norm(shot.camera.from_world(capture.poses[shot.inputs, :, 3]), axis=1)
    baseline = np.average(baselines, weights=shot.presence)
    sweep_length = shot.camera.pinhole[:2].mean() * baseline * np.ptp(shot.disparities)  # in pixels
    return float(np.clip(sweep_length / args.plane_spacing / args.planes, 1, MOST_GROWTH))


@torch.no_grad()
def render_with_depth(model: Cascade, capture: PosedCapture, shot: Shot, tile: int = 1152) -> tuple[Tensor, Tensor]:
    """An image [H, W, 3], and depths [H, W] along the camera's axis in the capture's units, which are 0 for infinity.

    A large image is made in tiles, which bound the memory and change nothing.
    """
    device = next(model.parameters()).device
    height, width = shot.camera.size
    stride, reach = model.footprint()
    growth = growth_for(model.args, capture, shot)
    tile = int(tile / math.sqrt(growth))
    strips = []
    for rows, kept_rows in spans(height, tile, stride, reach):
        tiles = []
        for columns, kept_columns in spans(width, tile, stride, reach):
            frustum = default_collate([cut_frustum(capture, shot, rows, columns)])
            rendering = model.eval()(to_device(frustum, device), growth)
            tiles.append(torch.cat([rendering.image[0], rendering.disparity])[:, kept_rows, kept_columns])
        strips.append(torch.cat(tiles, 2))
    image, disparity = torch.cat(strips, 1).movedim(0, -1).split([3, 1], -1)
    _, nearest = shot.disparities
    depth = torch.where(disparity > 1e-3, 1 / (nearest * disparity), 0)
    return image.clamp(0, 1), depth[..., 0]


def render_shot(model: Cascade, capture: PosedCapture, shot: Shot) -> Tensor:
    """For programs: the image alone."""
    image, _ = render_with_depth(model, capture, shot)
    return image


def predict(model: Cascade, capture: PosedCapture, shot: Shot, config: Config) -> tuple[Tensor, Tensor]:
    """The image and its depths, at the precision of training, and on the CPU."""
    with autocast(config.training, next(model.parameters()).device):
        image, depth = render_with_depth(model, capture, shot)
    return image.cpu(), depth.cpu()


def shot_of(capture: PosedCapture, number: int, config: Config) -> Shot:
    """A photo's camera, with the nearest other photos as inputs."""
    return capture.shot(capture.cameras[number], config.data.num_input_views, without=number)


def photo_of(capture: PosedCapture, number: int) -> Tensor:
    """[H, W, 4], from 0 to 1. The last channel is 0 where it is masked."""
    return torch.from_numpy(capture.view(number).image) / 255


def score_photo(
    model: Cascade, capture: PosedCapture, number: int, config: Config, lpips: LPIPS | None = None
) -> tuple[dict[str, float], Tensor, Tensor]:
    """One photo's scores, with the prediction and the truth that they compare. Whatever is added here is logged."""
    shot = shot_of(capture, number, config)
    predicted, _ = predict(model, capture, shot, config)
    photo = photo_of(capture, number)
    inputs = [photo_of(capture, other)[..., :3] for other in shot.inputs]
    nearest = pictures.resized(inputs[0], photo.shape[:2])
    mean_colour = torch.stack([image.mean((0, 1)) for image in inputs]).mean(0)

    border = config.data.eval_border
    predicted, photo, nearest = (metrics.without_border(x, border) for x in (predicted, photo, nearest))
    truth, usable = photo.split([3, 1], -1)
    guesses = {"nearest": nearest, "mean_colour": mean_colour}
    scores = metrics.masked_scores(predicted, truth, usable, guesses, lpips=lpips)
    return scores, predicted * usable, truth * usable


def evaluate(
    model: Cascade, captures: Captures, config: Config, limit: int | None, lpips: LPIPS | None
) -> Iterator[Row]:
    """A row for each held-out photo, on all its pixels. `limit` counts captures, or the photos of a lone one."""
    count = len(ranks.my_share(evenly_spaced(len(captures), limit)))
    for index, capture, targets in ranks.until_stopped(ranks.progress(captures.for_this_rank(limit), "scoring", count)):
        scene = captures.name(index)
        for number in ranks.until_stopped(ranks.progress(targets, scene)):
            names = {"scene": scene, "view": capture.photos[number].name}
            yield Row((index, number), names, *score_photo(model, capture, number, config, lpips))


def visualize(model: Cascade, captures: Captures, config: Config) -> Image | None:
    """A row for each of up to four captures: the nearest input, the truth and the prediction."""

    def row(index: int) -> list[tuple[str, Tensor]]:
        capture = captures.open(index)
        targets = capture.held_out if len(capture.held_out) else capture.pool
        number = targets[len(targets) // 2]
        scores, predicted, truth = score_photo(model, capture, number, config)
        nearest = photo_of(capture, shot_of(capture, number, config).inputs[0])[..., :3]
        label = f"predicted {scores.get('psnr', math.nan):.1f} dB"
        return [("nearest input", nearest), ("truth", truth), (label, predicted)]

    chosen = evenly_spaced(len(captures), 4) if captures.items else []
    rows = [read_or_next(row, index, len(captures)) for index in ranks.until_stopped(chosen)]
    return pictures.grid(rows) if rows else None


def export_video(model: Cascade, capture: PosedCapture, config: Config, path: Path | None, folder: Path) -> None:
    """Along the cameras in the file `path`, or else among the photos."""
    data = config.data
    if path:
        stored = [photo.camera for photo in capture.files.photos]
        video = videos.video_from_file(path, stored, capture.orientation, data.film_size, data.path_frame)
    else:
        cameras = capture.upright_cameras()
        video = videos.video_among(cameras, capture.depth, data.film_frames, data.film_size, data.film_path)
    shots = capture.shots_along(video.cameras, data.num_input_views)
    file = folder / video.file_name(with_size=data.film_size is not None)
    videos.save_video(file, video, lambda frame: predict(model, capture, shots[frame], config))


def export_views(model: Cascade, capture: PosedCapture, config: Config, limit: int | None, folder: Path) -> None:
    """At most `limit` held-out photos as the model makes them, with their depths."""
    for place in ranks.progress(evenly_spaced(len(capture.held_out), limit), "views"):
        number = capture.held_out[place]
        image, depth = predict(model, capture, shot_of(capture, number, config), config)
        name = file_name(Path(capture.photos[number].name).stem)
        pictures.save_view(folder / f"{number:04d}_{name}.png", image, depth)


def export_surface(model: Cascade, capture: PosedCapture, config: Config, folder: Path) -> None:
    """The depths at the photos' cameras, fused, in the capture's own coordinates."""
    data = config.data
    maps = []
    for number, camera in ranks.progress(fusion.cameras_to_fuse(capture.cameras).items(), "depth maps"):
        shot = capture.shot(camera, data.num_input_views, without=number)
        maps.append(fusion.DepthMap(camera, *predict(model, capture, shot, config)))
    space = fusion.Contraction(maps)
    surface = fusion.fuse(maps, space, width=2 * space.pixel, whole=data.surroundings)
    fusion.write_surface(folder, surface, poses_of(capture.upright_cameras()), data.max_faces, data.texture_size)


def export(model: Cascade, captures: Captures, config: Config, run: Run) -> None:
    """--render and --export. Only the views hold photos out: a video and a mesh score nothing, so they use all."""
    args = run.args
    require(len(captures), f"{config.data.path} has no {run.scored_split} captures")
    mine = ranks.my_share(evenly_spaced(len(captures), args.max_eval))
    if args.render:
        with exporting(run.folder / "render") as renders:
            for index in mine:
                capture = captures.open(index)
                folder = renders / captures.export_name(index)
                if config.data.film_frames:
                    export_video(model, capture.with_all_photos(), config, args.path, folder)
                export_views(model, capture, config, args.max_eval if captures.is_one_capture else None, folder)
    if args.export:
        with exporting(run.folder / "export") as surfaces:
            for index in mine:
                capture = captures.open(index).with_all_photos()
                export_surface(model, capture, config, surfaces / captures.export_name(index))


# ---- Training --------------------------------------------------------------------------------------------------------


def parse_args() -> argparse.Namespace:
    usage = "%(prog)s [CONFIG [DATAPATH]] [flags] [section.key=value ...]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add("config", nargs="?", type=Path, default=CONFIGS / "cascade_demo.yaml", help="a YAML file (default: the demo's)")
    add("datapath", nargs="?", help="the data's folder; overrides data.path")
    add("--outdir", type=Path, metavar="DIR", help="the run folder (default: runs/<config name>)")
    add("--seed", type=int, metavar="N", help="override the config's seed, and add seedN/ to the run folder")
    add("--exit-after", type=int, metavar="N", help="end the run once N updates in all are done, in place of max_it")
    add("--evalnow", action="store_true", help="evaluate at start-up, then train")
    add("--visnow", action="store_true", help="draw at start-up, then train")
    add("--test", action="store_true", help="evaluate on the test split, which never selects model_best.pt")
    add("--max-eval", type=int, metavar="N", help="evaluate at most N items")
    add("--full-scale", action="store_true", help="evaluate all of each item instead of a sample")
    add("--eval-only", action="store_true", help="evaluate, print the scores as JSON and exit")
    add("--checkpoint", type=Path, metavar="FILE", help="weights to evaluate, export or start a new run from")
    add("--partial", action="store_true", help="start from the weights of --checkpoint that fit, and list the rest")
    add("--print-config", action="store_true", help="print every config key with its value and meaning, and exit")
    add("--print-model", action="store_true", help="list the modules and the parameters' shapes")
    add("--wandb", action="store_true", help="mirror config, scalars and pictures to wandb")
    add("--rtpt", metavar="INITIALS", help="show time left and best score in the process title")
    add("--speed_test", type=int, nargs="?", const=1, metavar="N", help="time steps with the batch divided by N")
    add("--profile", action="store_true", help="as --speed_test, with a trace and the costliest operators")
    add("--lpips", action="store_true", help="add LPIPS to the scores; implies --full-scale")
    add("--save-images", action="store_true", help="with --eval-only, keep plain PNGs; implies --full-scale")
    add("--render", action="store_true", help="write a video, and held-out views with their depths, and exit")
    add("--path", type=Path, metavar="FILE", help="--render along nerfstudio's camera_path.json, or a transforms.json")
    add("--export", action="store_true", help="write a textured mesh and point cloud, and exit")
    overrides, rest = split_overrides(sys.argv[1:], parser)
    args = parser.parse_intermixed_args(rest, argparse.Namespace(overrides=overrides))
    args.render |= args.path is not None
    args.exports = args.render or args.export
    args.full_scale |= args.lpips or args.save_images
    args.evalnow |= args.exit_after == 0
    if args.profile and args.speed_test is None:
        args.speed_test = 1
    return args


def get_lr(it: int, training: TrainingConfig) -> float:
    """The rate of the update that follows `it` finished ones: a linear warm-up, then an exponential decay."""
    if it < training.lr_warmup:
        return training.lr * it / training.lr_warmup
    return training.lr * training.decay_rate ** ((it - training.lr_warmup) / training.decay_it)


def init_ddp() -> torch.device:
    """Join the other ranks if torchrun started us, and return this rank's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        require(device.index < torch.cuda.device_count(), "there are more ranks than GPUs; lower --nproc-per-node")
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
    else:
        tune_cpu()
    check_gpu(device)
    if "RANK" in os.environ:  # gloo carries flags and scores, which then need not wait for the GPU
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    return device


def wrap_model(model: nn.Module, training: TrainingConfig, device: torch.device) -> Any:
    """The model as training calls it. Evaluation and checkpoints use the bare one."""
    if ranks.world_size() > 1:
        model = DistributedDataParallel(model, **ranks.KEEP_BUFFERS)
        if device.type == "cpu":  # so that a resumed run gives the same bits
            model.register_comm_hook(None, ranks.mean_in_rank_order)
    return torch.compile(model) if training.compile else model


def train_step(
    model: Any,
    optimizer: Optimizer,
    scaler: GradScaler,
    config: Config,
    batch: Any,
    it: int,
    end_phase: Callable[[str], None] = lambda phase: None,
) -> dict[str, float] | None:
    """The update that follows `it` finished ones. Returns the losses, or None if a rank met a non-finite value.

    `end_phase` hears the name of each phase as it ends, so that `speed_test` can time it.
    """
    training = config.training
    weights = list(model.parameters())
    torch.manual_seed(seed_from(config.seed, "dropout", it, ranks.rank()))  # in case the model draws random numbers
    model.train()

    totals: dict[str, Tensor] = {}
    parts = micro_batches(batch, training.micro_batch_size)
    for number, (part, share) in enumerate(parts, 1):
        only_accumulate = ranks.world_size() > 1 and number < len(parts)  # ranks exchange gradients after the last
        with model.no_sync() if only_accumulate else nullcontext():
            with autocast(training, weights[0].device):
                output = model(part)
            end_phase("forward")
            losses = compute_loss(output, part, training)
            end_phase("loss")
            scaler.scale(losses["loss"] * share).backward()
            end_phase("backward")
        totals = {key: totals.get(key, 0) + loss.detach() * share for key, loss in losses.items()}

    scaler.unscale_(optimizer)
    totals["grad_norm"] = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
    values = torch.stack(list(totals.values())).tolist()  # all in one transfer, as each makes the host wait for a GPU
    skip = ranks.any_rank(not all(map(math.isfinite, values)))
    if not skip:
        if training.grad_clip:
            nn.utils.clip_grads_with_norm_(weights, training.grad_clip, totals["grad_norm"])
        for group in optimizer.param_groups:
            group["lr"] = get_lr(it, training) * group.get("lr_factor", 1)  # a group may ask for one
        scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    end_phase("update")
    return None if skip else dict(zip(totals, values, strict=True))


def speed_test(step: Callable, batches: Iterator, training: TrainingConfig, device: torch.device, run: Run) -> dict:
    """Time each phase of a step: with CUDA events on a GPU, which do not stall it, and else with the wall clock."""
    on_gpu = device.type == "cuda"
    steps: list[list[tuple[str, Any]]] = []  # in each, the phases and the moments at which they ended

    def end_phase(phase: str) -> None:
        moment: Any = time.perf_counter()
        if on_gpu:
            moment = torch.cuda.Event(enable_timing=True)
            moment.record()
        steps[-1].append((phase, moment))

    def milliseconds(start: Any, end: Any) -> float:
        return start.elapsed_time(end) if on_gpu else (end - start) * 1e3

    warm_up = min(10, 1 + training.speed_test_steps // 4)
    for it in range(warm_up + training.speed_test_steps):
        steps.append([])
        end_phase("start")
        batch = next(batches)
        end_phase("data")
        step(batch, it, end_phase)
    if on_gpu:
        torch.cuda.synchronize()
    timed = [[(phase, milliseconds(start, end)) for (_, start), (phase, end) in pairwise(ends)] for ends in steps]
    last_step = partial(step, batch, it)
    return report_speed(timed[warm_up:], last_step, training.batch_size, device, run.folder, run.args.profile)


def due(it: int, every: int) -> bool:
    """Whether a periodic duty falls on `it`. A period of 0 turns it off."""
    return every > 0 and it % every == 0


def main() -> None:
    args = parse_args()
    args.full_scale = True  # whole photos are always scored
    config = load_config(Config, args)
    training = config.training
    device = init_ddp()
    run = Run(args, config)
    train_set, held_out = open_captures(config.data, run)
    lpips = load_lpips(training.vgg, device) if args.lpips else None

    torch.manual_seed(seed_from(config.seed, "weights"))
    model = Cascade(config.model.args).to(device)
    optimizer = make_optimizer(model, training)
    scaler = make_scaler(training, device)
    run.load(model=model, optimizer=optimizer, scaler=scaler)  # resumes, or loads --checkpoint

    if args.exports:
        export(model, held_out, config, run)
    if args.eval_only:
        run.report(evaluate(model, held_out, config, run.max_eval, lpips))
    if not run.trains:
        return

    step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
    batches = run.batches(partial(make_batch, train_set, config), device)
    if args.speed_test:
        speed_test(step, batches, training, device, run)
        return

    def validate() -> None:
        run.log_scores(evaluate(model, held_out, config, run.max_eval, lpips))  # which keeps model_best.pt

    def draw() -> None:
        run.log_picture(run.scored_split, partial(visualize, model, held_out, config))
        run.log_picture("train", partial(visualize, model, train_set, config))

    epoch_size = len(train_set) * config.data.crops_per_capture
    with run:
        if args.evalnow:
            validate()
        if args.visnow:
            draw()
        for it in range(run.it + 1, run.end + 1):
            run.count(step(next(batches), it - 1))
            last = it == run.end

            if last or due(it, training.print_every):
                run.log(lr=get_lr(it - 1, training), epoch=it * training.batch_size / epoch_size)
            if due(it, training.backup_every):
                run.save_backup()
            if last or due(it, training.checkpoint_every):
                run.save()
            if last or due(it, training.validate_every):
                validate()
            if last or due(it, training.visualize_every):
                draw()
            if ranks.stop_requested():  # leaving the block saves the run
                break


if __name__ == "__main__":
    run_main(main)
