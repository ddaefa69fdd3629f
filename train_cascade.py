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
y x x cells of S = 4 pixels.
"""

import argparse
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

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

from common.core import migrations, ranks
from common.core.checkpoint import load_state, load_weights, read_checkpoint
from common.core.config import (
    CONFIGS,
    Count,
    Fraction,
    Free,
    Positive,
    Unscored,
    Weight,
    Whole,
    convert,
    describe_config,
    list_keys,
    load_config,
    or_included,
    split_overrides,
)
from common.core.device import check_gpu, constant, spare_cores, tune_cpu
from common.core.errors import printable, reading, require, run_main
from common.core.files import exporting, file_name
from common.core.history import History
from common.core.loader import (
    Allowance,
    evenly_spaced,
    item_at,
    micro_batches,
    prefetch,
    random_for,
    read_or_replace,
    seed_from,
    take,
    to_device,
    until_stopped,
)
from common.core.ranks import progress
from common.data.capture_sets import Captures, Reading, demo_captures, find_captures
from common.data.posed_capture import PosedCapture, Shot
from common.evaluation import fusion, metrics, pictures, videos
from common.evaluation.meshing import check_export
from common.evaluation.metrics import VGG, load_lpips
from common.evaluation.scorecard import Evaluation, Scorecard, keep
from common.geometry.cameras import Camera
from common.geometry.warping import View, normalised, pad_to, warp
from common.nn.optimizers import Muon
from common.training import speed
from common.training.log import Log, describe_model, format_scores, json_row
from common.training.provenance import fingerprint_held_out
from common.training.run import Run, feed, run_folder

STRIDE = 16  # pixels between the coarsest features; windows start and end at multiples of this
REACH = 176  # no pixel of the output depends on rays farther away than this

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Unscored[Literal["captures", "demo"]] = "captures"  # demo is procedural scenes, which need no files
    path: Free[str | None] = None  # a capture, or a folder of them; DATAPATH overrides it
    colmap_path: Free[str | None] = None  # the sparse model, if a capture holds several; relative to it
    num_input_views: Free[Count] = 4  # the nearest photos, from which a view is made
    max_side: Free[Count] = 512  # larger photos are reduced to this
    image_size: Free[tuple[Count, Count] | None] = None  # or undistorted and cropped to this, as train_srt.py's are
    hold_out_every: Free[Whole] = 8  # these photos, from the first by name, are targets and never inputs
    eval_border: Free[Fraction] = 0.0  # this share of the height and width, on every side, is not scored
    crop_size: Unscored[Count] = 64  # side of a training target
    crops_per_capture: Unscored[Count] = 8  # in an epoch; drawn close together, so that few captures are open at once
    occluders: Unscored[Fraction] = 0.3  # the share of training crops that get cut-outs placed before them
    demo_captures: Free[Count] = 100  # demo: how many to train on
    demo_width: Free[Count] = 256  # demo: of their photos
    film_frames: Unscored[Whole] = 120  # of --render's video, at 30 a second; 0 leaves it out
    film_size: Unscored[tuple[Count, Count] | None] = None  # height and width, in place of the photos' or the path's
    path_frame: Unscored[Literal["auto", "capture", "viewer"]] = "auto"  # of --path; auto is viewer for nerfstudio's
    max_faces: Unscored[Count] = 50_000  # of --export's mesh
    texture_size: Unscored[Whole] = 1024  # its texture's side; 0 gives it vertex colours instead
    surroundings: Unscored[bool] = False  # keep them in the mesh of an orbit, and not only its subject


@dataclass
class ModelArgs:
    channels: Count = 16  # of the networks' finest levels
    planes: Free[Count] = 32  # disparities of the first sweep
    candidates: Free[Count] = 4  # disparities of the second sweep, which each pixel has for itself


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
    noadamW: bool = False  # Adam without weight decay
    muon: bool = True  # Muon for the hidden layers' matrices
    perceptual_weight: Weight = 0.0  # of LPIPS in the loss
    vgg: str = VGG  # for that and for --lpips: a name on the Hugging Face hub, or a folder with its model.safetensors
    grad_clip: Weight = 1.0  # largest gradient norm; 0 turns it off
    mixed_prec: bool = True  # bf16 on a GPU, or fp16 if it lacks that; nothing on a CPU
    compile: bool = False  # torch.compile the model for training
    num_workers: Whole = field(default_factory=spare_cores)  # loader processes of each rank
    max_bad_records: Whole = 1000  # captures with faults that one job may skip; others stand in for them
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

    def __post_init__(self) -> None:
        data = self.data
        training = self.training
        require(data.num_input_views >= 2, "data.num_input_views must be at least 2, for inputs to be compared")
        require(data.crop_size % STRIDE == 0, f"data.crop_size must be a multiple of {STRIDE}")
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


class Crops(NamedTuple):
    frustum: Frustum
    truth: Tensor  # [B, h, w, 4] uint8, with 0 in the last channel where the photo is masked


def cut_frustum(capture: PosedCapture, shot: Shot, rows: range, columns: range) -> Frustum:
    """The frustum of some of a shot's pixels. It has no B yet."""
    target = shot.camera
    far, near = shot.disparities
    height, width = target.size
    inside = np.minimum(rows, height - 1)[:, None], np.minimum(columns, width - 1)  # past the image, rays repeat
    rays = _floats(target.rays_at(*inside))
    views = [_seen_part(capture.pinhole(number), target, rays, shot.disparities) for number in shot.inputs]
    canvas = np.max([view.camera.size for view in views], 0)
    canvas += canvas % 2
    return Frustum(
        images=torch.from_numpy(np.stack([pad_to(view.image, canvas) for view in views])),
        projections=_floats([view.camera.projection_from(target, unit=1 / near) for view in views]),
        positions=_floats(target.from_world(capture.poses[shot.inputs, :, 3]) * near),
        presence=_floats(shot.presence),
        rays=rays,
        focal=_floats(target.pinhole[:2].mean()),
        far=_floats(far / near),
    )


def _floats(values: object) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


def _seen_part(pinhole: View, target: Camera, rays: Tensor, disparities: np.ndarray) -> View:
    """The part of a pinhole view that the target's rays [2, h, w] meet between two disparities."""
    camera = pinhole.camera
    left, top = rays.amin((1, 2)).tolist()
    right, bottom = rays.amax((1, 2)).tolist()
    corners = np.array([[x, y, 1, d] for x in (left, right) for y in (top, bottom) for d in disparities])
    x, y, z = camera.projection_from(target, unit=1) @ corners.T
    if z.min() <= 0:  # part of the frustum lies behind this camera
        return pinhole
    pixels = np.stack([y / z, x / z], 1)
    size = np.array(camera.size)
    # The margin is for interpolation, and even corners keep the 2x2 blocks of a halved image.
    first = np.clip(pixels.min(0) - 4, 0, size - 4).astype(int) // 2 * 2
    last = np.clip(pixels.max(0) + 6, first + 4, size + 1).astype(int) // 2 * 2
    image = pinhole.image[first[0] : last[0], first[1] : last[1]]
    return View(camera._replace(size=image.shape[:2], pinhole=camera.pinhole - np.r_[0, 0, first[::-1]]), image)


def stack_frustums(frustums: Sequence[Frustum]) -> Frustum:
    """A batch, with all images padded. The largest is too, so that all look alike past their edges at half size."""
    canvas = np.max([frustum.images.shape[1:3] for frustum in frustums], 0) + 2
    padded = [frustum._replace(images=torch.from_numpy(pad_to(frustum.images.numpy(), canvas))) for frustum in frustums]
    return default_collate(padded)


# ---- Data: augmentation ----------------------------------------------------------------------------------------------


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

    Few captures have much foliage or railing. `place` is its disparity, from 0 (far) to 1 (near).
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


def augment(crop: Crops, rng: np.random.Generator) -> Crops:
    """Shuffle the colour channels, and mirror the target in any of the eight ways that keep a square."""
    frustum, truth = crop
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
    frustum = frustum._replace(
        images=frustum.images[..., channels],
        projections=frustum.projections @ mirror.T,
        positions=frustum.positions @ mirror[:3, :3].T,
        rays=torch.einsum("ij,jhw->ihw", mirror[:2, :2], rays),
    )
    return Crops(frustum, truth[..., channels])


# ---- Data: batches ---------------------------------------------------------------------------------------------------


def open_captures(data: DataConfig, history: History | None = None, all_in: str | None = None) -> dict[str, Captures]:
    """The train, val and test split. `all_in` is one that takes all of a flat folder of captures."""
    history = history or History()
    if data.dataset == "demo":
        require(data.path is None, f"data.dataset is demo, which reads no files, yet the data path is {data.path}")
        return demo_captures(data.demo_captures, Reading(data.demo_width, data.hold_out_every, size=data.image_size))
    how = Reading(data.max_side, data.hold_out_every, data.colmap_path, history.ignores_lists, data.image_size)
    return find_captures(data.path, how, history, all_in)


def sample_crop(capture: PosedCapture, data: DataConfig, rng: np.random.Generator) -> Crops:
    """A random square of a random photo, with some of its nearest others as inputs. The result has no B yet."""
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
    frustum = cut_frustum(capture, shot, range(top, top + size), range(left, left + size))
    square = photo[top : top + size, left : left + size]
    missing = size - np.array(square.shape[:2])  # of a tiny photo; zeros count as masked
    truth = torch.from_numpy(np.pad(square, ((0, missing[0]), (0, missing[1]), (0, 0))))
    if rng.random() < data.occluders:
        for place in np.sort(rng.uniform(0.5, 1, rng.integers(1, 3))):  # one or two, in the nearer half of the range
            texture = capture.view(rng.choice(inputs)).image
            frustum, truth = add_occluder(frustum, truth, texture, place, rng)
    return augment(Crops(frustum, truth), rng)


def make_batch(captures: Captures, config: Config, slots: range, it: int) -> Crops:
    """One rank's part of batch `it`. Each crop depends only on the seed and its place in the stream."""

    def read(index: int, rng: np.random.Generator) -> Crops:
        crop = sample_crop(captures.open(index), config.data, rng)
        captures.check_poses(index)  # which only warns
        return crop

    crops = []
    each = config.data.crops_per_capture
    for slot in slots:
        position = it * config.training.batch_size + slot
        rng = random_for(config.seed, "train", position)
        rng.integers(len(captures), size=200)  # skipped: stored runs' crops come after these numbers
        index = item_at(position, config.seed, (each,) * len(captures)) // each
        crops.append(read_or_replace(partial(read, rng=rng), index, len(captures)))
    frustums, truths = zip(*crops, strict=True)
    return Crops(stack_frustums(frustums), torch.stack(truths))


# ---- Model: how views are compared -----------------------------------------------------------------------------------

# These are fixed features, from which the networks find surfaces: how well the warped inputs agree, and what hides
# them. All are weighted means over inputs or pairs of them, so the inputs' order and number are free, and one of weight
# 0 has no effect.
#
# A sweep's pixels are grouped into cells of 2x2, on a grid of y x x, and the networks see a cell at a time. The S = 4
# pixels of a cell have an axis of their own, of length 1 for what they share. Passes over these tensors take most of a
# frame's time, which is why so much is done in place.

NOISE = 2e-4  # the squared colour distance below which photos cannot be told apart
STEPS_ASIDE = (2, 4, 6, 9, 13, 18, 24, 32)  # pixels, at which occluders are looked for
COSTS = 3  # that `compare` gives
WINDOW_COST = 1  # the one by which each input is judged
TRUSTED_COST = 2  # the one that a depth network trusts from the start, as it is free of exposure


def to_cells(x: Tensor) -> Tensor:
    """[..., 2 y, 2 x] as [..., S, y, x]."""
    return F.pixel_unshuffle(x.unsqueeze(-3).contiguous(), 2)


def from_cells(x: Tensor) -> Tensor:
    """[..., S, y, x] as [..., 2 y, 2 x]."""
    *others, _, height, width = x.shape
    return F.pixel_shuffle(x.reshape(-1, 4, height, width), 2).view(*others, 2 * height, 2 * width)


def cell_mean(x: Tensor) -> Tensor:
    return x.mean(-3, keepdim=True)


def halve(x: Tensor) -> Tensor:
    """Means of the 2x2 blocks of [..., h, w]. On a CPU this is several times as fast as avg_pool2d."""
    x = x[..., ::2, :] + x[..., 1::2, :]
    return (x[..., ::2] + x[..., 1::2]) / 4


def blur(x: Tensor) -> Tensor:
    """Means of the 3x3 windows of [..., h, w]."""
    padded = F.pad(x.flatten(0, -3), (1, 1, 1, 1), mode="replicate")
    rows = (padded[:, :-2] + padded[:, 1:-1]).add_(padded[:, 2:])
    return (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:]).div_(9).view(x.shape)


def sum_of_products(values: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total.addcmul_(value, weight)
    return total


def weighted_sum(values: Tensor, weights: Tensor, dim: int = 1) -> Tensor:
    """`(values * weights).sum(dim)` without the large product. Both have the whole of that axis."""
    return sum_of_products(values.unbind(dim), weights.unbind(dim))


def squared_length(colours: Tensor, dim: int) -> Tensor:
    return weighted_sum(colours, colours, dim)


def log_scale(squares: Tensor) -> Tensor:
    """Squared colour distances on a scale of about -2 to 2."""
    return (squares + NOISE / 2).log_().mul_(0.4).add_(2)


@constant
def ramp(count: int, first: float, last: float, device: torch.device) -> Tensor:
    return torch.linspace(first, last, count, device=device)


def weightings(frustum: Frustum) -> tuple[Tensor, Tensor]:
    """Weights [B, V, 1, 1, 1, 1] that add up to 1: even ones, and ones that fall with the square of the distance."""
    presence = frustum.presence
    distances = frustum.positions.norm(dim=-1)
    usual = (distances * presence).sum(1, keepdim=True) / presence.sum(1, keepdim=True)
    closeness = presence / (distances / (usual + 1e-12) + 0.1) ** 2
    evenly, by_closeness = (F.normalize(x, p=1, dim=1)[..., None, None, None, None] for x in (presence, closeness))
    return evenly, by_closeness


class Sweep(NamedTuple):
    """What the inputs show at some disparities."""

    colours: Tensor  # [B, V, 3, D, S, y, x]
    seen: Tensor  # [B, V, D, S, y, x]: 0 outside an input, or where it is masked
    cell_seen: Tensor  # [B, V, D, 1, y, x]
    log_costs: Tensor  # [B, pairs of inputs, COSTS, D, 1, y, x]
    inverse_squares: Tensor  # of the costs


def pairs_of(count: int) -> list[tuple[int, int]]:
    return list(combinations(range(count), 2))


def compare(colours: Tensor) -> Tensor:
    """Costs [B, pairs, COSTS, D, 1, y, x] of each pair of the inputs' colours [B, V, 3, D, S, y, x], in both sweeps.

    They are squared distances: in a cell, in 3x3 cells, and there about their means, which ignores a difference in
    exposure. Others should have that scale: NOISE for a perfect match, and up to about 1. Append them, and raise COSTS.
    The variance in `describe`, the distance in `describe_inputs` and the loss's `surprise` take their own squares.
    """
    pairs = pairs_of(colours.shape[1])
    smooth = blur(cell_mean(colours))
    in_cell = torch.stack([cell_mean(squared_length(colours[:, i] - colours[:, j], 1)) for i, j in pairs], 1)
    offset = torch.stack([squared_length(smooth[:, i] - smooth[:, j], 1) for i, j in pairs], 1)
    in_window = blur(in_cell)
    return torch.stack([in_cell, in_window, (in_window - offset).relu_()], 2).add_(NOISE)


@torch.no_grad()
def sweep(images: Tensor, projections: Tensor, rays: Tensor, disparities: Tensor) -> Sweep:
    """Warp the inputs [B, V, 4, H, W] along rays [B, 2, S, y, x] to disparities [B, D, 1, y, x], and compare them."""
    warped = warp(images, projections, rays[:, :, None], disparities)
    colours, seen = warped[:, :, :3], warped[:, :, 3]
    costs = compare(colours)
    return Sweep(colours, seen, cell_mean(seen), costs.log(), costs.pow(-2))


def summarise(log_costs: Tensor, inverse_squares: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The usual cost along axis 1, and nearly the least, which an occluded input does not spoil. Both are log-scaled.

    A cost of exp(-4) joins in with a weight of 1e-4, so that what no two inputs see gets a middling one.
    """
    total = weights.sum(1).add_(1e-4)
    usual = weighted_sum(log_costs, weights).sub_(4 * 1e-4).div_(total)
    least = weighted_sum(inverse_squares, weights).add_(0.3).div_(total).log_()  # 0.3 is 1e-4 / exp(-4)^2
    return usual.mul_(0.4).add_(2), least.mul_(-0.4 / 2).add_(2)


def coverage(shares: Tensor) -> Tensor:
    """1 where inputs with a quarter of the weight see a point, and 0 where none does. `shares` is [B, V, ...]."""
    return (4 * shares.sum(1)).clamp(max=1)


def feature_count(weightings: int) -> int:
    """How many features `describe` gives, which the networks must be told.

    For each weighting: the usual costs, the least, and the weights of the inputs and pairs that see a point.
    Then the mean colour (3), each pixel's variance (4) and detail (4), the texture and the coverage.
    """
    return (2 * COSTS + 2) * weightings + 13


@torch.no_grad()
def describe(swept: Sweep, weightings: list[Tensor]) -> list[Tensor]:
    """Features [B, C, D, 1, y, x], under weightings of the inputs that broadcast to [B, V, D, 1, y, x]."""
    pairs = pairs_of(swept.seen.shape[1])
    features: list[Tensor] = []
    for weighting in weightings:
        weights = swept.cell_seen * weighting
        pair_weights = torch.stack([weights[:, i] * weights[:, j] for i, j in pairs], 1)[:, :, None]
        features += summarise(swept.log_costs, swept.inverse_squares, pair_weights)
        features += [weights.sum(1, keepdim=True), (pair_weights.sum(1) + 1e-4).sqrt()]

    shares = (swept.seen + 1e-3).mul_(weightings[-1])
    shares /= shares.sum(1, keepdim=True)
    mean = weighted_sum(swept.colours, shares[:, :, None])  # [B, 3, D, S, y, x]: the picture, were the surface here
    variance = weighted_sum(squared_length(swept.colours, 2), shares).sub_(squared_length(mean, 1))
    grey = mean.mean(1, keepdim=True)
    local_grey = blur(cell_mean(grey))
    texture = (blur(cell_mean(grey**2)) - local_grey**2).relu()
    return [
        *features,
        3 * cell_mean(mean) - 1.5,
        log_scale(variance)[:, None].transpose(1, 3),  # a cell's pixels become channels
        (grey - local_grey).mul_(8).transpose(1, 3),
        log_scale(texture),
        coverage(swept.cell_seen * weightings[0])[:, None],
    ]


INPUT_FEATURES = 9  # that `describe_inputs` gives


@torch.no_grad()
def describe_inputs(swept: Sweep, shares: Tensor) -> list[Tensor]:
    """Features [B, V, D, 1, y, x] of how each input fits the others, who count by `shares` of that shape."""
    count = shares.shape[1]
    rows = []
    for view in range(count):
        own = [(number, i + j - view) for number, (i, j) in enumerate(pairs_of(count)) if view in (i, j)]
        log_costs = torch.stack([swept.log_costs[:, number, WINDOW_COST] for number, _ in own], 1)
        inverse_squares = torch.stack([swept.inverse_squares[:, number, WINDOW_COST] for number, _ in own], 1)
        weights = torch.stack([shares[:, other] for _, other in own], 1)
        rows.append(summarise(log_costs, inverse_squares, weights))
    usual, least = (torch.stack(column, 1) for column in zip(*rows, strict=True))
    deviation = swept.colours - weighted_sum(swept.colours, shares[:, :, None])[:, None]
    tint = cell_mean(deviation).mul_(6).unbind(2)
    distance = cell_mean(squared_length(deviation, 2))
    return [usual, least, log_scale(distance), log_scale(blur(distance)), swept.cell_seen, 2 * shares, *tint]


@torch.no_grad()
def quantiles(probabilities: Tensor, count: int) -> Tensor:
    """Places [B, count, ...], from 0 to 1 along D, that share probabilities [B, D, ...] evenly."""
    bins = probabilities.shape[1]
    probabilities = probabilities.movedim(1, -1).contiguous()
    cumulative = probabilities.cumsum(-1)
    levels = ramp(count, 0.5 / count, 1 - 0.5 / count, probabilities.device).expand(*cumulative.shape[:-1], count)
    index = torch.searchsorted(cumulative, levels.contiguous()).clamp(max=bins - 1)
    short_of_end = (cumulative.gather(-1, index) - levels) / probabilities.gather(-1, index)
    places = (index + 0.5 - short_of_end) / (bins - 1)  # a bin's middle is at a whole number
    return places.clamp(0, 1).movedim(-1, 1).contiguous()


def interpolate(values: Tensor, places: Tensor) -> Tensor:
    """Values [B, D, ...] at places [B, K, ...], from 0 to 1 along D."""
    last = values.shape[1] - 1
    before = (places * last).long().clamp(max=last - 1)
    return torch.lerp(values.gather(1, before), values.gather(1, before + 1), places * last - before)


def parallax(disparity: Tensor, rays: Tensor, positions: Tensor, focal: Tensor) -> Tensor:
    """Which way and how fast [B, V, 2, y, x] the line from a surface to each input crosses the target's image.

    The unit is pixels for each unit of disparity gained. `disparity` [B, 1, y, x] is the surface's.
    """
    sideways, ahead = positions[..., None, None].split([2, 1], 2)
    depth_ratio = (1 - ahead * disparity[:, None]).clamp(min=0.2)  # the input's over the target's
    return focal.view(-1, 1, 1, 1, 1) * (sideways - ahead * rays[:, None]) / depth_ratio


@torch.no_grad()
def visibility(surface: Tensor, candidates: Tensor, motion: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each input sees points at disparities [B, K, y, x], given a surface [B, 1, y, x] and its `parallax`.

    Both answers are [B, V, K, y, x], from 0 (hidden) to 1: the first takes the surface for a solid's front, as horizon
    mapping does (Max 1988), and the second for a thin sheet that a line may pass behind.
    """
    height, width = surface.shape[2:]
    speed = squared_length(motion, 2).sqrt()[:, :, None] + 1e-6
    across, down = (motion / speed).split(1, 2)  # [B, V, 1, y, x]
    columns = ramp(width, 1 / width - 1, 1 - 1 / width, surface.device)
    rows = ramp(height, 1 / height - 1, 1 - 1 / height, surface.device)[:, None]
    surfaces = surface[:, None].expand_as(speed).flatten(0, 1)
    own = candidates[:, None] * speed
    horizon = torch.full_like(speed, -torch.inf)
    clearance = torch.full_like(own, 2.0)
    for step in STEPS_ASIDE:
        grid = torch.cat([columns.add(across, alpha=step / width), rows.add(down, alpha=step / height)], 2)
        there = F.grid_sample(surfaces, grid.flatten(0, 1).movedim(1, -1), padding_mode="border", align_corners=False)
        grazing = there.view(speed.shape).mul_(speed).sub_(step)  # a line from this disparity, in pixels, touches it
        horizon.clamp_(min=grazing)
        clearance.clamp_(max=(own - grazing).abs_().div_(1 + step / 5))
    return own.sub_(horizon).sigmoid_(), clearance.div_(2)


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
        x = x + self.on_way_down[level](x).relu_()
        if level == len(self.downs):
            return x
        coarse = self.forward(self.downs[level](x).relu_(), level + 1)
        x = F.interpolate(self.ups[level](coarse), x.shape[2:]).add_(x)
        return self.on_way_up[level](x.relu()).add_(x)


PLANES_AT_ONCE = 7  # in a rendering
LOGIT_GAIN = 4  # lets the choice of a depth sharpen in few steps


def mix_channels(layer: nn.Linear, x: Tensor) -> Tensor:
    """A linear layer on the channels of x [B, C, N]. A plain product would first copy them to the last axis."""
    mixed = torch.bmm(layer.weight.expand(len(x), -1, -1), x)
    return mixed if layer.bias is None else mixed.add_(layer.bias[:, None])


class DepthNetwork(nn.Module):
    """A cost volume's features to a logit for each disparity of each pixel, [B, D, S, y, x]."""

    def __init__(self, features: int, widths: list[int], stride: tuple[int, int, int], cost_gain: float) -> None:
        super().__init__()
        self.cost_gain = cost_gain
        self.lift = nn.Linear(features, widths[0])
        self.unet = UNet(widths, stride)
        self.to_logits = nn.Linear(widths[0], 4)  # one for each pixel of a cell
        self.to_logits.weight.data *= 0.1  # so that it starts as a plain sweep, which trusts the cost

    def forward(self, parts: Iterable[list[Tensor]]) -> Tensor:
        """Each part has the features [B, C, few, 1, y, x] of a few of the disparities."""
        lifted, costs = [], []
        for part in parts:
            features = torch.cat(part, 1)
            B, _, few, _, y, x = features.shape
            rows = torch.baddbmm(self.lift.bias, features.flatten(2).mT, self.lift.weight.T.expand(B, -1, -1))
            lifted.append(rows.relu_().view(B, few, y, x, -1).movedim(1, 3))
            costs.append(self.cost_gain * features[:, TRUSTED_COST])  # how much the inputs disagree

        # Channels are last in memory. Disparities are the last axis, as a CPU convolves a lone volume ten times more
        # slowly if its first axis is short.
        hidden = self.unet(torch.cat(lifted, 3).contiguous().movedim(-1, 1)).movedim(1, -1)  # [B, y, x, D, C]
        logits = self.to_logits(hidden).float().permute(0, 3, 4, 1, 2).contiguous()
        return LOGIT_GAIN * logits - torch.cat(costs, 1)


class InputNetwork(nn.Module):
    """Weighs each input at each candidate, beside the others, as IBRNet does (Wang et al. 2021)."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.lift = nn.Linear(features, width)
        self.from_own = nn.Linear(width, width)
        self.from_all = nn.Linear(width, width, bias=False)
        self.to_logit = nn.Linear(width, 1, bias=False)

    def forward(self, features: list[Tensor], shares: Tensor) -> tuple[Tensor, Tensor]:
        """Better `shares` [B, V, K, 1, y, x], and a summary [B, C, K, 1, y, x] of features of that shape."""
        shape = shares.shape
        guess = shares.flatten(2)[:, :, None]  # [B, V, 1, N]
        by_input = zip(*(feature.flatten(2).unbind(1) for feature in features), strict=True)
        hidden = [mix_channels(self.lift, torch.stack(own, 1)).relu_() for own in by_input]  # each [B, C, N]
        consensus = mix_channels(self.from_all, sum_of_products(hidden, guess.unbind(1)))
        hidden = [mix_channels(self.from_own, own).add_(consensus).relu_() for own in hidden]
        logits = torch.stack([mix_channels(self.to_logit, own) for own in hidden], 1)
        better = (2 * logits.float() + guess.log()).softmax(1)
        return better.view(shape), sum_of_products(hidden, better.unbind(1)).unflatten(2, shape[2:])


def as_image(features: list[Tensor]) -> Tensor:
    """Features [B, C, S, y, x] as one image [B, C, h, w]. Its channels are last in memory, for convolutions."""
    cells = torch.cat(features, 1).contiguous(memory_format=torch.channels_last_3d)
    B, C, _, y, x = cells.shape
    pixels = cells.view(B, C, 2, 2, y, x).permute(0, 4, 2, 5, 3, 1)  # `from_cells` would take over twice as long
    return pixels.reshape(B, 2 * y, 2 * x, C).movedim(-1, 1)


def at_each_pixel(layer: nn.Linear, image: Tensor) -> Tensor:
    return layer(image.movedim(1, -1)).movedim(-1, 1)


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
        """An image [B, 3, h, w] from `colours` [B, V, 3, S, y, x].

        `log_prior` is [B, V, 1, S, y, x], `view_clues` [B, V, C, S, y, x] and `pixel_clues` [B, C, S, y, x].
        """
        prior = log_prior.softmax(1)
        mean = weighted_sum(colours, prior)
        centred = 3 * mean - 1.5  # this and the other gains bring each feature to about 1
        hidden = []  # for each input, [B, C, h, w]
        for own, share, clues in zip(colours.unbind(1), prior.unbind(1), view_clues.unbind(1), strict=True):
            deviation = own - mean
            distance = 0.4 * (squared_length(deviation, 1)[:, None] + NOISE / 2).log() + 2
            hidden.append(self.from_view(as_image([8 * deviation, distance, 2 * share, centred, clues])).relu_())

        pooled = sum_of_products(hidden, from_cells(prior).unbind(1))
        context = self.context(torch.cat([pooled, as_image([centred, pixel_clues])], 1))
        context = context.contiguous(memory_format=torch.channels_last)
        for view in range(len(hidden)):  # one by one, to free each as it is replaced
            hidden[view] = (at_each_pixel(self.mix, hidden[view]) + context).relu_()
        logits = torch.stack([at_each_pixel(self.to_logit, own) for own in hidden], 1)
        weights = (3 * logits.float() + from_cells(log_prior)).softmax(1).unbind(1)  # each [B, 1, h, w]
        blend = sum_of_products(from_cells(colours).unbind(1), weights)

        detail = 8 * (blend - blur(blur(blend)))  # which interpolation and averaging have weakened
        detail = detail.contiguous(memory_format=torch.channels_last)
        return blend + self.correct(torch.cat([sum_of_products(hidden, weights), detail], 1)).float() / 4


# ---- Model: the cascade ----------------------------------------------------------------------------------------------


class Candidates(NamedTuple):
    """What the first sweep hands to the second, for each of its cells. Each tensor ends in [1, y, x]."""

    disparity: Tensor  # [B, 1, K, ...]
    log_prior: Tensor  # [B, 1, K, ...]
    offset: Tensor  # [B, 1, K, ...]: from the expected surface, in pixels of parallax, compressed by asinh
    roughness: Tensor  # [B, 1, K, ...]: the same, from a smoothed surface
    past_solid: Tensor  # [B, V, K, ...]: whether each input sees the candidate, if the surface is a solid's front,
    past_sheet: Tensor  # and if it is a thin sheet


class Proposal(NamedTuple):
    candidates: Candidates
    surface: Tensor  # [B, 1, 1, y, x]: the expected disparity
    speed: Tensor  # [B, V, 1, 1, y, x]: each input's parallax, in pixels for each unit of disparity


class Rendering(NamedTuple):
    image: Tensor  # [B, 3, h, w]
    disparity: Tensor  # [B, h, w], in the frustum's unit
    log_probability: Tensor  # [B, D, S, h / 4, w / 4]: that the surface lies on each plane of the first sweep
    planes: Sweep | None = None  # that sweep, for the loss


def disparity_at(places: Tensor, frustum: Frustum) -> Tensor:
    """Disparities [B, D, y, x] at places from 0 (far) to 1 (near). A frustum's unit of length is its nearest depth."""
    far = frustum.far.view(-1, 1, 1, 1)
    return far + (1 - far) * places


def sweeper(frustum: Frustum, at_half_size: bool = False) -> Callable[[Tensor], Sweep]:
    """`sweep`, as a function of the disparities alone."""
    images = frustum.images.movedim(-1, 2).contiguous() / 255
    projections = normalised(frustum.projections, *images.shape[-2:])  # so they hold at any resolution
    rays = frustum.rays
    if at_half_size:
        images, rays = halve(images), halve(rays)
    return partial(sweep, images, projections, to_cells(rays))


def describe_planes(swept: Sweep, places: Tensor, frustum: Frustum) -> list[Tensor]:
    features = describe(swept, list(weightings(frustum)))
    return [*features, (2 * places[:, None] - 1).expand_as(features[-1])]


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

    def places(self, frustum: Frustum) -> Tensor:
        """Of the first sweep's planes, [D, 1, 1]."""
        return ramp(self.args.planes, 0, 1, frustum.far.device)[:, None, None]

    def forward(self, crops: Crops) -> Rendering:
        frustum = crops.frustum
        places = self.places(frustum)
        planes = sweeper(frustum, at_half_size=True)(disparity_at(places, frustum)[:, :, None])
        log_probability = self.coarse([describe_planes(planes, places, frustum)]).log_softmax(1)
        image, disparity = self.finish(log_probability.detach(), frustum, at_once=self.args.candidates)
        return Rendering(image, disparity, log_probability, planes)

    def render(self, frustum: Frustum) -> Rendering:
        """The same, a few disparities at a time. That takes less memory, and so less time too."""
        sweep_at = sweeper(frustum, at_half_size=True)
        parts = (
            describe_planes(sweep_at(disparity_at(places, frustum)[:, :, None]), places, frustum)
            for places in self.places(frustum).split(PLANES_AT_ONCE)
        )
        log_probability = self.coarse(parts).log_softmax(1)
        return Rendering(*self.finish(log_probability, frustum, at_once=1), log_probability)

    def finish(self, log_probability: Tensor, frustum: Frustum, at_once: int) -> tuple[Tensor, Tensor]:
        """The image and its disparities, by a second sweep at full size through each pixel's likely disparities."""
        proposal = self.propose(from_cells(log_probability), frustum)
        candidates = proposal.candidates
        sweep_at = sweeper(frustum)
        found = []

        def examine(first: int) -> list[Tensor]:
            few = Candidates(*(values[:, :, first : first + at_once] for values in candidates))
            swept = sweep_at(few.disparity[:, 0])
            features, shares = self.weigh_inputs(swept, few, frustum)
            found.append((swept.colours, swept.seen, shares))
            return features

        logits = self.fine(map(examine, range(0, self.args.candidates, at_once)))
        probability = (logits + candidates.log_prior[:, 0]).softmax(1)  # [B, K, S, y, x]
        colours, seen, shares = (torch.cat(parts, -4) for parts in zip(*found, strict=True))
        found.clear()
        image = self.blend(colours, seen, shares, probability, proposal, frustum)
        sharper = (2 * probability.detach().log()).softmax(1)  # so that few points hang between two surfaces
        return image, from_cells(weighted_sum(candidates.disparity[:, 0], sharper))

    def propose(self, log_probability: Tensor, frustum: Frustum) -> Proposal:
        """K disparities for each cell, from the first sweep's distribution p [B, D, y, x] over the planes.

        They stand at quantiles of sqrt(p), so that a second surface gets some too. A prior of sqrt(p) then restores p.
        """
        planes = disparity_at(self.places(frustum), frustum)
        surface = (log_probability.exp() * planes).sum(1, keepdim=True)
        log_sqrt_p = log_probability / 2
        places = quantiles(log_sqrt_p.softmax(1), self.args.candidates)
        disparity = disparity_at(places, frustum)
        log_prior = interpolate(log_sqrt_p, places)

        _, by_closeness = weightings(frustum)
        motion = parallax(surface, halve(frustum.rays), frustum.positions, frustum.focal)
        speed = squared_length(motion, 2).sqrt()[:, :, None]
        usual_speed = weighted_sum(speed, by_closeness[..., 0])
        offset = ((disparity - surface) * usual_speed).asinh()
        roughness = ((disparity - blur(surface)) * usual_speed).asinh()
        for_all_inputs = [values[:, None] for values in (disparity, log_prior, offset, roughness)]
        candidates = [values.unsqueeze(-3) for values in (*for_all_inputs, *visibility(surface, disparity, motion))]
        return Proposal(Candidates(*candidates), surface.unsqueeze(-3), speed.unsqueeze(-3))

    def weigh_inputs(self, swept: Sweep, candidates: Candidates, frustum: Frustum) -> tuple[list[Tensor], Tensor]:
        """The candidates' features, and each input's share [B, V, K, 1, y, x] of their colours."""
        evenly, by_closeness = weightings(frustum)
        # An input that seems hidden keeps a little weight, as the first surface may be wrong.
        by_visibility = by_closeness * (0.03 + candidates.past_solid) * (0.3 + 0.7 * candidates.past_sheet)
        guess = (swept.cell_seen + 1e-3) * by_visibility
        guess /= guess.sum(1, keepdim=True)
        about_inputs = [*describe_inputs(swept, guess), candidates.past_solid, candidates.past_sheet]
        shares, summary = self.inputs(about_inputs, guess)

        features = describe(swept, [evenly, by_closeness, by_visibility])
        prior = candidates.log_prior.clamp(min=-5) / 1.5 + 1  # on a scale of about -2 to 1
        return [*features, prior, candidates.offset, candidates.roughness, summary], shares

    def blend(
        self, colours: Tensor, seen: Tensor, shares: Tensor, probability: Tensor, proposal: Proposal, frustum: Frustum
    ) -> Tensor:
        """Make each input's picture of the target, and hand those to the blender with clues to how good they are."""
        candidates = proposal.candidates
        evenly, by_closeness = weightings(frustum)
        far = frustum.far.view(-1, 1, 1, 1, 1)
        joint = (shares * probability[:, None]).add_(1e-9)  # [B, V, K, S, y, x]: of an input and a candidate
        total = joint.sum(2, keepdim=True)
        colours = weighted_sum(colours, joint[:, :, None], 3) / total

        def expected(values: Tensor) -> Tensor:
            return weighted_sum(values, probability[:, None], 2)[:, :, None]

        seen = expected(seen)
        sweep_length = proposal.speed * (1 - far[:, None])  # in pixels
        visible = expected(candidates.past_solid), expected(candidates.past_sheet)
        view_clues = torch.cat([seen, *visible, (sweep_length / 16).asinh().expand_as(seen)], 2)
        pixel_clues = [
            expected(candidates.offset)[:, 0],  # how far the second sweep moved the surface,
            (expected(candidates.offset**2)[:, 0] + 0.1).log(),  # and how unsure it is
            weighted_sum(seen, by_closeness),
            coverage(seen * evenly),
            ((proposal.surface - far) / (1 - far)).expand_as(seen[:, 0]),
        ]
        # The shares already shun what an input does not see; a weak power of `seen` softens the seams at its edges.
        log_presence = frustum.presence.log().view_as(evenly)
        log_prior = total.log() + 0.3 * (seen + 1e-3).log() + log_presence
        return self.blender(colours, log_prior, view_clues, torch.cat(pixel_clues, 1))


# ---- Loss and optimizer ----------------------------------------------------------------------------------------------


def surprise(log_probability: Tensor, planes: Sweep, trust: Tensor, truth: Tensor) -> Tensor:
    """How a photo [B, 3, h, w] teaches depth: -log sum_d p(d) L(d), for each pixel [B, 1, h / 2, w / 2].

    L(d) = (the inputs' mean of 1 / error)^2 is high if any input shows the true colours on plane d, and is flat where
    the photo has no texture. `trust` [B, V, D, S, y, x] says how far each input counts.
    """
    errors = from_cells(squared_length(planes.colours - to_cells(halve(truth))[:, None, :, None], 2))
    errors = to_cells((errors + blur(errors)) / 2 + NOISE)
    log_likelihood = 2 * ((trust / errors).sum(1) / trust.sum(1)).log()
    log_likelihood = log_likelihood - log_likelihood.amax(1, keepdim=True)
    return -from_cells((log_probability + log_likelihood).logsumexp(1, keepdim=True))


def compute_loss(rendering: Rendering, crops: Crops, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the batch. "loss" is minimised, and every entry is logged.

    It is the logarithm of each crop's error, as in a mean of PSNRs, and a term that teaches the first sweep.
    """
    truth, usable = (crops.truth.movedim(-1, 1) / 255).split([3, 1], 1)
    share = usable.mean((1, 2, 3)).clamp(min=1e-3)
    mse = ((rendering.image - truth).square() * usable).mean((1, 2, 3)) / share
    floor = 2e-3  # about a photo's error, so that crops that are much easier do not count for much more
    assert rendering.planes is not None
    evenly, _ = weightings(crops.frustum)
    trust = (rendering.planes.seen + 0.01) * evenly  # never quite 0, as `surprise` divides by its sum
    depth_loss = (surprise(rendering.log_probability, rendering.planes, trust, truth) * halve(usable)).mean()
    depth_weight = 0.3  # any value would do: the first sweep has no other gradient, and the optimizer rescales it
    loss = (mse + floor).log().mean() + depth_weight * depth_loss
    losses = {"loss": loss, "mse": mse.mean(), "depth_loss": depth_loss}
    if training.perceptual_weight:
        images = (image.movedim(1, -1) for image in (rendering.image, truth, usable))
        with autocast(training, truth.device):
            losses["perceptual"] = load_lpips(training.vgg, truth.device)(*images).mean()
        losses["loss"] = loss + training.perceptual_weight * losses["perceptual"]
    return losses


def hidden_matrices(model: Cascade) -> list[Tensor]:
    """The weights that Muon takes: all but those of layers that read or write a few numbers."""
    weights: list[Tensor] = [weight for weight in model.parameters() if weight.ndim > 1]
    return [weight for weight in weights if min(len(weight), weight[0].numel()) >= 16]


def make_optimizer(model: Cascade, training: TrainingConfig) -> Optimizer:
    decay = 0.0 if training.noadamW else 0.01
    if training.muon:
        return Muon(model.parameters(), hidden_matrices(model), weight_decay=decay, betas=(0.9, 0.95))
    return torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    lacks_bf16 = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if lacks_bf16 else torch.bfloat16, enabled)


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------


VOXEL_PIXELS = 2  # how many pixels wide a mesh's voxels are


def load_model(path: Path | str, device: torch.device | str = "cpu") -> Cascade:
    """For programs: the model in a checkpoint of this script."""
    stored = read_checkpoint(or_included(Path(path)))
    with reading(path):
        model = Cascade(convert(ModelConfig, stored["config"]["model"], "model").args)
    load_state(model, stored["model"], Path(path))
    return model.to(device).eval()


def spans(length: int, longest: int) -> list[tuple[range, slice]]:
    """Windows of at most `longest` pixels along a side, and the part of each that is far enough from a cut to keep."""
    end = length + -length % STRIDE
    found = []
    done = 0
    while done < length:
        start = max(done - REACH, 0)
        stop = min(start + longest, end)
        keep_to = length if stop == end else stop - REACH
        found.append((range(start, stop), slice(done - start, keep_to - start)))
        done = keep_to
    return found


@torch.no_grad()
def render_with_depth(model: Cascade, capture: PosedCapture, shot: Shot, tile: int = 1152) -> tuple[Tensor, Tensor]:
    """An image [H, W, 3], and depths [H, W] along the camera's axis in the capture's units, which are 0 for infinity.

    A large image is made in tiles, which bound the memory and change nothing.
    """
    require(tile % STRIDE == 0 and tile > 2 * REACH, f"a tile must be a multiple of {STRIDE}, and above {2 * REACH}")
    device = next(model.parameters()).device
    height, width = shot.camera.size
    strips = []
    for rows, kept_rows in spans(height, tile):
        tiles = []
        for columns, kept_columns in spans(width, tile):
            frustum = to_device(take(cut_frustum(capture, shot, rows, columns), None), device)
            rendering = model.eval().render(frustum)
            tiles.append(torch.cat([rendering.image[0], rendering.disparity])[:, kept_rows, kept_columns])
        strips.append(torch.cat(tiles, 2))
    image, disparity = torch.cat(strips, 1).movedim(0, -1).split([3, 1], -1)
    _, nearest = shot.disparities
    depth = torch.where(disparity > 1e-3, 1 / (nearest * disparity), 0)
    return image.clamp(0, 1), depth[..., 0]


def render_shot(model: Cascade, capture: PosedCapture, shot: Shot) -> Tensor:
    """The image alone."""
    image, _ = render_with_depth(model, capture, shot)
    return image


class Prediction(NamedTuple):
    image: Tensor  # [H, W, 3], on the CPU
    depth: Tensor  # [H, W]
    inputs: list[int]


def predict(model: Cascade, capture: PosedCapture, shot: Shot, config: Config) -> Prediction:
    with autocast(config.training, next(model.parameters()).device):
        image, depth = render_with_depth(model, capture, shot)
    return Prediction(image.cpu(), depth.cpu(), shot.inputs.tolist())


def predict_photo(model: Cascade, capture: PosedCapture, number: int, config: Config) -> Prediction:
    """A photo as the model makes it from the nearest others."""
    shot = capture.shot(capture.cameras[number], config.data.num_input_views, without=number)
    return predict(model, capture, shot, config)


def score_photo(
    model: Cascade, capture: PosedCapture, number: int, config: Config, card: Scorecard | None = None, index: int = 0
) -> dict[str, float]:
    """The scores of one photo, which `card` gets too. `index` is the capture's number in its split."""
    card = card or Scorecard()
    predicted, _, inputs = predict_photo(model, capture, number, config)
    photo, *others = (torch.from_numpy(capture.view(each).image) / 255 for each in (number, *inputs))
    nearest = pictures.resized(others[0][..., :3], photo.shape[:2])
    mean_colour = torch.stack([image[..., :3].mean((0, 1)) for image in others]).mean(0)

    border = config.data.eval_border
    predicted, photo, nearest = (metrics.without_border(x, border) for x in (predicted, photo, nearest))
    truth, usable = photo.split([3, 1], -1)
    guesses = {"psnr_nearest": nearest, "psnr_mean_colour": mean_colour}
    scores = metrics.masked_scores(predicted, truth, usable, guesses, lpips=card.lpips)
    names = {"scene": Path(capture.name).absolute().name, "view": capture.photos[number].name}
    card.add((index, number), scores, predicted * usable, truth * usable, **names)
    return scores


def evaluate(
    model: Cascade,
    captures: Captures,
    config: Config,
    max_eval: int | None,
    verbose: bool = False,
    card: Scorecard | None = None,
) -> dict[str, float]:
    """The mean over captures of the mean over each one's held-out photos, on all their pixels."""
    allowance = Allowance(config.training.max_bad_records)
    rows = []
    for index, capture, targets in until_stopped(captures.for_this_rank(max_eval, allowance)):
        views = []
        for number in until_stopped(progress(targets, captures.name(index))):
            with allowance.skipping(index):
                views.append(score_photo(model, capture, number, config, card, index))
        mean = ranks.mean_of(views)
        rows += views if captures.is_one_capture else [mean]
        if verbose and mean and not captures.is_one_capture:
            print(f"{printable(captures.name(index))}  {format_scores(mean)}", flush=True)
    return ranks.mean_across_ranks(rows)


def visualize(model: Cascade, captures: Captures, config: Config, max_eval: int | None) -> Image | None:
    """A row for each of up to four captures: the nearest input, the truth and the prediction."""
    if ranks.rank() > 0:
        return None
    allowance = Allowance(config.training.max_bad_records)
    rows = []
    for index in until_stopped(iter(captures.chosen(min(max_eval or 4, 4)))):
        with allowance.skipping(index):
            capture = captures.open(index)
            targets = capture.pool if captures.is_training or not len(capture.held_out) else capture.held_out
            number = targets[len(targets) // 2]
            predicted, _, inputs = predict_photo(model, capture, number, config)
            nearest = torch.from_numpy(capture.view(inputs[0]).image[..., :3])
            truth, usable = (torch.from_numpy(capture.view(number).image) / 255).split([3, 1], -1)
            score = metrics.masked_scores(predicted, truth, usable, {}, with_ssim=False).get("psnr", math.nan)
            rows.append([("nearest input", nearest), ("truth", truth), (f"predicted {score:.1f} dB", predicted)])
    return pictures.grid(rows) if rows and not ranks.signals_received else None


def export_views(model: Cascade, capture: PosedCapture, numbers: Sequence[int], config: Config, folder: Path) -> None:
    """Held-out photos as the model makes them, with their depths."""
    allowance = Allowance(config.training.max_bad_records)
    for number in progress(numbers, "views"):
        with allowance.skipping(number):
            image, depth, _ = predict_photo(model, capture, number, config)
            name = file_name(Path(capture.photos[number].name).stem)
            pictures.save_view(folder / f"{number:04d}_{name}.png", image, depth)


def export_video(model: Cascade, capture: PosedCapture, config: Config, path: Path | None, folder: Path) -> None:
    """Along the cameras in the file `path`, or else among all the photos."""
    data = config.data
    if path:
        stored = [photo.camera for photo in capture.photos]
        video = videos.video_from_file(path, stored, capture.orientation, data.film_size, data.path_frame)
    else:
        cameras = [capture.cameras[number] for number in capture.pool]
        video = videos.video_among(cameras, capture.depth, data.film_frames, data.film_size)
    shots = capture.shots_along(video.cameras, data.num_input_views)
    frames = (predict(model, capture, shot, config).image for shot in progress(shots, "video"))
    file = folder / video.file_name(with_size=data.film_size is not None)
    videos.save_video(file, frames, video.cameras[0].size, video.frames_a_second)


def export_surface(model: Cascade, capture: PosedCapture, config: Config, folder: Path) -> None:
    """The depths at the photos' cameras, fused, in the capture's own coordinates."""
    maps = []
    for number, camera in progress(fusion.cameras_to_fuse(capture.cameras).items(), "depth maps"):
        shot = capture.shot(camera, config.data.num_input_views, without=number)
        image, depth, _ = predict(model, capture, shot, config)
        maps.append(fusion.DepthMap(camera, image, depth))
    space = fusion.Contraction(maps)
    data = config.data
    surface = fusion.fuse(maps, space, VOXEL_PIXELS * space.pixel, whole=data.surroundings)
    fusion.write_surface(folder, surface, capture.poses[capture.pool], data.max_faces, data.texture_size)


def export(model: Cascade, captures: Captures, config: Config, args: argparse.Namespace, folder: Path) -> None:
    """--render and --export. Only the views hold photos out: a video and a mesh score nothing, so they use all."""
    allowance = Allowance(config.training.max_bad_records)
    is_done = False
    with exporting(folder / "render") as renders, exporting(folder / "export") as surfaces:
        for index in ranks.my_share(captures.chosen(args.max_eval)):
            with nullcontext() if captures.is_one_capture else allowance.skipping(index):
                capture = captures.open(index)
                whole = capture.with_all_photos()
                captures.check_poses(index)
                name = captures.export_name(index)
                if args.render and config.data.film_frames:
                    export_video(model, whole, config, args.path, renders / name)
                if args.export:
                    export_surface(model, whole, config, surfaces / name)
                if args.render:
                    limit = args.max_eval if captures.is_one_capture else None
                    numbers = capture.held_out[evenly_spaced(len(capture.held_out), limit)].tolist()
                    export_views(model, capture, numbers, config, renders / name)
                is_done = True
        require(ranks.any_rank(is_done), "nothing could be exported")


# ---- Training --------------------------------------------------------------------------------------------------------


def parse_args() -> argparse.Namespace:
    usage = "%(prog)s [CONFIG [DATAPATH]] [flags] [section.key=value ...]"
    about = __doc__.splitlines()[0]
    parser = argparse.ArgumentParser(usage=usage, description=about, epilog=list_keys(Config), allow_abbrev=False)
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
    add("--partial", action="store_true", help="load the weights of --checkpoint that fit, and list the rest")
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
    if args.profile and args.speed_test is None:
        args.speed_test = 1
    for flag, least in (("--seed", 0), ("--exit-after", 0), ("--max-eval", 1), ("--speed_test", 1)):
        value = getattr(args, flag[2:].replace("-", "_"))
        require(value is None or value >= least, f"{flag} must be at least {least}")
    require(args.checkpoint or not args.partial, "--partial needs --checkpoint FILE")
    require(args.eval_only or not args.save_images, "--save-images needs --eval-only")
    args.full_scale |= args.lpips or args.save_images
    args.render |= args.path is not None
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
    model: Any, optimizer: Optimizer, scaler: GradScaler, config: Config, batch: Any, it: int, end_phase: Callable
) -> dict[str, float] | None:
    """One update. Returns the losses, or None if all ranks skipped it because one met a non-finite value.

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


def speed_test(
    step: Callable,
    batches: Iterator,
    training: TrainingConfig,
    device: torch.device,
    folder: Path,
    model: nn.Module,
    profile: bool,
) -> None:
    """Time each phase of a step: with CUDA events on a GPU, which do not stall it, and else with the wall clock."""
    on_gpu = device.type == "cuda"
    steps: list[list[tuple[str, Any]]] = []  # in each, the phases and the moments at which they ended
    its = itertools.count()

    def note_moment(phase: str) -> None:
        moment: Any = time.perf_counter()
        if on_gpu:
            moment = torch.cuda.Event(enable_timing=True)
            moment.record()
        steps[-1].append((phase, moment))

    def milliseconds(start: Any, end: Any) -> float:
        return start.elapsed_time(end) if on_gpu else (end - start) * 1e3

    def run_step(end_phase: Callable) -> None:
        batch = next(batches)
        end_phase("data")
        step(batch, next(its), end_phase)

    warm_up = min(10, 1 + training.speed_test_steps // 4)
    with speed.marking_gradients(model, note_moment):
        for _ in range(warm_up + training.speed_test_steps):
            steps.append([])
            note_moment("start")
            run_step(note_moment)
    if on_gpu:
        torch.cuda.synchronize()
    timed = [[(phase, milliseconds(start, end)) for (_, start), (phase, end) in pairwise(ends)] for ends in steps]
    dtype = autocast(training, device).fast_dtype if on_gpu and training.mixed_prec else torch.float32
    context = speed.Context(run_step, dtype, training.num_workers, profile)
    speed.report_speed(timed[warm_up:], training.batch_size, device, folder, context)


def due(it: int, every: int) -> bool:
    """Whether a periodic duty falls on `it`. A period of 0 turns it off."""
    return every > 0 and it > 0 and it % every == 0


def protocol(data: DataConfig, args: argparse.Namespace) -> dict[str, Any]:
    """What must be equal, besides the data, for two models' scores to be compared. Whole images are always scored."""
    keys = ["num_input_views", "max_side", "image_size", "hold_out_every", "eval_border"]
    return {"full_scale": True, "max_eval": args.max_eval} | {f"data.{key}": getattr(data, key) for key in keys}


def use_checkpoint(
    model: Cascade, config: Config, args: argparse.Namespace, device: torch.device, folder: Path
) -> None:
    """The exports and --eval-only."""
    split = "test" if args.test else "val"
    path = args.checkpoint or folder / "model.pt"
    stored = load_weights(model, path, config, partial=args.partial)
    history = History.read(folder, args.checkpoint, trains=False)
    all_in = split if args.checkpoint else None  # weights from elsewhere are for all of a flat folder
    held_out = open_captures(config.data, history, all_in)[split]
    require(held_out, f"{config.data.path} has no {split} captures")
    if args.render or args.export:
        export(model, held_out, config, args, folder)
    if args.eval_only:
        held_out = held_out.to_score(history, args.max_eval)
        held_out.check_some(Allowance(config.training.max_bad_records))
        lpips = load_lpips(config.training.vgg, device) if args.lpips else None
        card = Scorecard(lpips, folder if args.save_images else None)
        scores = evaluate(model, held_out, config, args.max_eval, verbose=True, card=card)
        cause = "" if config.data.hold_out_every else ", as data.hold_out_every is 0"
        require(scores, f"no photo could be scored{cause}")
        data = fingerprint_held_out(held_out.files, held_out.contents())
        rules = protocol(config.data, args)
        about = Evaluation(Path(__file__).stem, config, path, stored, split, data, rules, history.left_out)
        keep(card, scores, about, folder)
        ranks.say(json_row(stored["it"], stored["t"], split, scores))


def main() -> None:
    args = parse_args()
    config = load_config(Config, args.config, args.overrides, args.datapath, args.seed, migrations.cascade_config)
    if args.print_config:
        print(describe_config(config))
        return
    training = config.training
    split = "test" if args.test else "val"
    exports = args.render or args.export
    omit_seed_folder = args.checkpoint and exports  # seedN/ is for a run, and this only exports given weights
    needs_run = (args.eval_only or exports) and not args.checkpoint
    folder = run_folder(args.config, args.outdir, None if omit_seed_folder else args.seed, needs_run)
    device = init_ddp()
    torch.manual_seed(seed_from(config.seed, "weights"))
    model = Cascade(config.model.args).to(device)
    describe_model(model, args.print_model)
    if args.eval_only or exports:
        use_checkpoint(model, config, args, device, folder)
        return

    require(args.lpips or training.model_selection_metric != "lpips", "selecting by lpips needs --lpips")
    if args.lpips or training.perceptual_weight:
        load_lpips(training.vgg, device)  # so that a failed download shows now
    history = History() if args.speed_test else History.read(folder, args.checkpoint, trains=True)
    splits = open_captures(config.data, history)
    train_set = splits["train"]
    require(train_set, f"{config.data.path} has no train captures")
    if args.speed_test:
        for_each_rank = max(training.batch_size // args.speed_test // ranks.world_size(), 1)
        training.batch_size = for_each_rank * ranks.world_size()
    batch_at = partial(make_batch, train_set, config, ranks.my_slots(training.batch_size))
    optimizer = make_optimizer(model, training)
    scaler = GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)
    if args.speed_test:
        step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
        batches = prefetch(batch_at, range(sys.maxsize), training.num_workers, device)
        speed_test(step, batches, training, device, folder, model, args.profile)
        return

    history.record({name: captures.items for name, captures in splits.items()})
    held_out = splits[split].to_score(history, args.max_eval)  # a download may not have reached it yet
    ranks.say(f"data: {len(train_set):,} train and {len(held_out):,} {split} captures")
    for captures in (held_out, train_set):
        captures.check_some(Allowance(training.max_bad_records))
    epoch_size = len(train_set) * config.data.crops_per_capture

    # If the folder holds a run, this restores its model, optimizer and scaler.
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "scaler": scaler}
    contents = train_set.contents()
    run = Run(folder, Path(__file__).stem, config, history, train_set.files, data_contents=contents, **parts)
    run.score_on(held_out.files, len(held_out.items), held_out.contents(), full_scale=True)
    if run.starts_from(args.checkpoint):
        load_weights(model, args.checkpoint, config, partial=args.partial)
    start = run.it
    end = run.last_step(args.exit_after)
    log = Log(run, end)
    has_finished = start == end and log.has_scores(split) and log.has_pictures()
    if has_finished and not (args.evalnow or args.visnow):
        run.check_finished()
        ranks.say(f"{folder} has finished; raise training.max_it or --exit-after to go on, or add --eval-only")
        return
    step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
    batches = feed(run, batch_at, end, device, training.max_bad_records)  # if the data fails, this saves and raises
    log.begin(args.wandb, args.rtpt)
    ranks.catch_stop_signals()

    # `it` counts finished updates. The first pass makes none: it only does the duties that a stopped job left undone.
    for it in range(start, end + 1):
        if it > start:
            began = time.perf_counter()
            batch = next(batches)
            loaded = time.perf_counter()
            losses = step(batch, it - 1, lambda phase: None)
            run.count_step(time.perf_counter() - began, skipped=losses is None)
            log.step(losses, data_time=loaded - began, compute_time=time.perf_counter() - loaded)

        # `has_scores` and `has_pictures` say whether an earlier job has done that duty for this very `it`.
        last = it == end
        validate = (last or due(it, training.validate_every)) and not log.has_scores(split)
        validate |= args.evalnow and it == start
        draw = (last or due(it, training.visualize_every)) and not log.has_pictures()
        draw |= args.visnow and it == start
        backup = due(it, training.backup_every)
        stop = ranks.stop_requested()

        if last or due(it, training.print_every):
            log.training(epoch=it * training.batch_size / epoch_size, lr=get_lr(max(it - 1, 0), training))
        if stop or last or validate or draw or backup or due(it, training.checkpoint_every):
            run.save(backup, final=stop or last)  # first, so that a death during the evaluation loses nothing
        if validate and not stop:
            card = Scorecard(load_lpips(training.vgg, device) if args.lpips else None)
            scores = evaluate(model, held_out, config, args.max_eval, card=card)
            stop = ranks.stop_requested()  # then the evaluation was cut short, and the resume does it
            if not stop:
                run.save_if_best(scores if split == "val" else {}, args.max_eval)
                log.scores(split, scores)
        if draw and not stop:
            log.picture(split, visualize(model, held_out, config, args.max_eval))
            log.picture("train", visualize(model, train_set, config, args.max_eval))
            stop = ranks.stop_requested()
        if stop:
            break
    log.close()


if __name__ == "__main__":
    run_main(main)
