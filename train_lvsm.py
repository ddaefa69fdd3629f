"""Train a patch transformer: novel views of unseen scenes from a few posed images, in minutes on a CPU.

    python train_lvsm.py                                        the demo: built-in scenes, two minutes on 2 cores
    python train_lvsm.py configs/lvsm_cpu.yaml model.camera_encoding=gta --outdir runs/gta
    python train_lvsm.py configs/lvsm_photos_cpu.yaml CAPTURES  real photos, on a laptop
    python train_lvsm.py CONFIG DATA --eval-only --test --lpips

`model.model_type` chooses the network. Both have a token for each patch, with its Plucker rays, and normalise q and k.

    lvsm  one transformer over the inputs and a whole target (Jin et al. 2025, "LVSM", decoder-only). Unlike the
          paper's, its blocks have biases and start as the identity
    fast  ours: an encoder, and queries that only read it. With `sweep_depths`, they copy colours from the inputs
          (Suhail et al. 2022, "Generalizable Patch-Based Neural Rendering")

`model.camera_encoding` chooses how cameras also enter attention; see `CameraEncoding`.

Shapes: B scenes, V views, H x W pixels, N tokens or queries a view, S pixels a query, C channels, d channels a head,
D depths of a plane sweep.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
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
from common.core.config import CONFIGS, Count, Fraction, Positive, Weight, Whole, split_overrides
from common.core.device import check_gpu, spare_cores, tune_cpu
from common.core.errors import require, run_main
from common.core.files import exporting, file_name
from common.core.loader import item_at, micro_batches, random_for, read_or_next, seed_from, take, to_device
from common.data.scene_sets import Views, animation_cameras, random_views, read_scene_set, views_to_show
from common.evaluation import pictures
from common.evaluation.metrics import LEAST_SIDE, LPIPS, VGG, load_lpips
from common.evaluation.scorecard import Row
from common.evaluation.views import batches_to_score, colour_scores, labelled, rows_of, scored_corners, truths_of
from common.formats.scenes import Scenes
from common.geometry import cameras
from common.geometry.cameras import Cameras
from common.geometry.patches import (
    cut_patches,
    gather_patches,
    join_patches,
    join_squares,
    scattered_corners,
    square_corners,
)
from common.training.optimizers import Muon
from common.training.run import Run
from common.training.settings import load_config
from common.training.speed import report_speed

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Literal["msn", "nmr", "clevrtr", "re10k", "captures", "demo"] = "msn"  # the format; demo is built in
    path: str | None = None  # the data's folder; DATAPATH overrides it
    num_input_views: Count = 5  # that the model sees
    min_input_views: Count | None = None  # each batch of training then has from this many to num_input_views
    num_target_views: Count = 5  # that it must predict
    first_target: Whole | None = None  # in an evaluation; by default the targets are a scene's last views
    num_points: Count = 2560  # target pixels a scene, shared equally among its targets; lvsm trains on all
    eval_patch: Count = 1  # side of the squares that are scored without --full-scale
    downsample: Whole = 0  # inputs keep every 2^downsample-th row and column
    image_size: tuple[Count, Count] = (128, 128)  # height and width, for captures, re10k and demo
    zoom: tuple[Positive, Positive] = (1.0, 1.0)  # each training view is enlarged by a factor between these
    eval_zoom: tuple[Positive, Positive] = (1.0, 1.0)  # and each scored view, always by the same one
    demo_scenes: Count = 1000  # demo: how many to train on
    demo_zoom: Weight = 0.0  # demo: each view's focal length is multiplied by between exp(-this) and exp(this)
    extras: tuple[Literal["depth", "instances"], ...] = ()  # msn: of the targets, for `Batch.extras`
    kubric_basis: bool = True  # clevrtr: false reverses the cameras' x and y axes, as most of GTA's weights expect
    hold_out_every: Count = 8  # captures: these photos, from the first by name, are scored, and never inputs
    masks: Literal["auto", "ignore", "silhouette"] = "auto"  # captures: a mask hides what is unknown, or background
    to_srgb: bool = True  # captures: false ignores the photos' colour profiles
    every_input: bool = False  # nmr: evaluate with each view of an object as the input, and not just one
    frame_gap: tuple[Count, Count] = (25, 45)  # re10k: least and most frames from first input to last
    eval_index: str | None = None  # re10k: pixelSplat's file of evaluation frames
    cache_dir: str = "runs/cache"  # for indices of shards, chunks and captures; runs may share it


@dataclass
class ModelArgs:
    dim: Count = 768  # of the scene's tokens
    heads: Count = 8  # of attention
    encoder_blocks: Count = 5  # fast
    decoder_blocks: Count = 2  # lvsm has only these
    mlp_ratio: Count = 2  # of a block's MLP's width to dim
    dropout: Fraction = 0.01
    triv: Whole = 0  # a head's channels that no transform touches
    se3: Whole = 48  # its channels that the camera's pose transforms, in blocks of 4
    so3: Whole = 24  # those that the camera's rotation transforms, in blocks of 3 + 5
    so2: Whole = 24  # those that the place in the image turns, in blocks of 2 + 2
    patch_size: Count = 8  # side of an input token and of a query
    camera_distance: Positive = 10.0  # roughly how far the cameras are from what they see
    sweep_depths: Whole = 0  # fast: how many depths a plane sweep tries along each target ray; 0 turns it off
    sweep_spacing: Literal["log", "disparity"] = "log"  # in which they are even
    sweep_range: tuple[Positive, Positive] = (0.55, 1.7)  # the nearest and the farthest, in camera distances


@dataclass
class ModelConfig:
    model_type: Literal["fast", "lvsm"] = "fast"
    camera_encoding: Literal["plucker", "gta", "prope"] = "prope"
    camray: bool = False  # beside an encoding in attention, a token's rays are in its own camera's frame
    args: ModelArgs = field(default_factory=ModelArgs)


@dataclass
class TrainingConfig:
    batch_size: Count = 64  # scenes, over all ranks
    micro_batch_size: Count | None = None  # scenes in one forward pass of one rank; gradients are accumulated
    max_it: Count = 1_000_000  # updates in all
    lr: Positive = 1e-4  # the peak rate
    lr_warmup: Whole = 2500  # updates over which the rate rises from 0
    decay_it: Count = 4_000_000  # the rate then falls by the factor decay_rate in every so many updates
    decay_rate: Positive = 0.16
    noadamW: bool = False  # no weight decay
    muon: bool = False  # Muon for the blocks' matrices
    perceptual_weight: Weight = 0.0  # of LPIPS in the loss; a target view's pixels are then drawn as one square
    vgg: str = VGG  # for that and for --lpips: a name on the Hugging Face hub, or a folder with its weights
    grad_clip: Weight = 0.0  # largest gradient norm; 0 turns it off
    mixed_prec: bool = True  # bf16 on a GPU, or fp16 if it lacks that; nothing on a CPU
    compile: bool = False  # torch.compile the model for training
    num_workers: Whole = field(default_factory=spare_cores)  # loader processes of each rank
    max_bad_records: Whole = 0  # damaged training records that one job may replace by the next
    max_eval: Count | None = None  # scenes that a validation scores; --test takes all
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

    may_change: ClassVar = (  # on a resume, as all of `training` may
        *("data.path", "data.num_input_views", "data.num_target_views", "data.first_target", "data.num_points"),
        *("data.downsample", "data.extras", "data.hold_out_every", "data.every_input", "data.frame_gap"),
        *("data.eval_index", "data.cache_dir", "data.zoom", "data.eval_zoom", "data.masks", "data.to_srgb"),
        *("data.eval_patch", "data.min_input_views"),
    )

    def __post_init__(self) -> None:
        args = self.model.args
        training = self.training
        require(args.dim % args.heads == 0, "model.args.dim must be a multiple of model.args.heads")
        head = args.dim // args.heads
        blocks = args.triv + args.se3 + args.so3 + args.so2
        require(blocks == head, f"model.args.triv + se3 + so3 + so2 is {blocks}, but dim / heads is {head}")
        for name, size in (("se3", 4), ("so3", 8), ("so2", 4)):
            require(getattr(args, name) % size == 0, f"model.args.{name} must be a multiple of {size}")
        require(args.sweep_range[0] < args.sweep_range[1], "model.args.sweep_range must be [nearest, farthest]")
        if self.model.model_type == "lvsm":
            require(not args.sweep_depths, "model.args.sweep_depths is for model.model_type=fast")
            require(not self.data.downsample, "lvsm needs inputs of the targets' size, so data.downsample must be 0")
        across = math.ceil(LEAST_SIDE / args.patch_size) if training.perceptual_weight else 1
        least = self.data.num_target_views * (across * args.patch_size) ** 2
        require(self.data.num_points >= least, f"data.num_points must be at least {least} for these targets and loss")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        mode = "minimize" if training.model_selection_metric in ("mse", "lpips") else "maximize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------


class Batch(NamedTuple):
    images: Tensor  # [B, V, H, W, 3] uint8
    inputs: Cameras  # [B, V]
    targets: Cameras  # [B, V]
    corners: Tensor  # [B, V, N, 2]: the first pixel of each query, as (row, column)
    colours: Tensor  # [B, V, N, S, 3] uint8: the truth, which only a loss may read
    extras: dict[str, Tensor] = {}  # [B, V, N, S, ...] each: more of it, at the same pixels


def open_scenes(data: DataConfig, run: Run) -> tuple[Scenes, Scenes]:
    """Those to train on, and those to score. Weights from elsewhere are scored on all of a flat folder of captures."""
    scenes = read_scene_set(data, all_in=run.scored_split if run.args.checkpoint and not run.trains else None)
    return scenes.take(*run.split(scenes.items))


def at_patches(views: Views, corners: Tensor, size: int) -> Batch:
    """A scene with the truth at some patches [V, N, 2] of its targets. There is no B yet."""
    colours = gather_patches(views.target_images, corners, size)
    extras = {name: gather_patches(values, corners, size) for name, values in views.target_extras.items()}
    return Batch(views.images, views.inputs, views.targets, corners, colours, extras)


def make_batch(scenes: Scenes, config: Config, positions: range) -> Batch:
    """Each scene depends only on the seed and its position in the stream."""
    data = config.data
    if data.min_input_views and data.min_input_views < data.num_input_views:  # all ranks draw the same number
        rng = random_for(config.seed, "inputs", positions.start // config.training.batch_size)
        data = replace(data, num_input_views=int(rng.integers(data.min_input_views, data.num_input_views + 1)))
    size = config.model.args.patch_size
    count = data.num_points // data.num_target_views
    examples = []
    sizes = {}  # a scene's name for each size of images
    for position in positions:
        rng = random_for(config.seed, "train", position)
        index = item_at(position, config.seed, scenes.file_sizes)
        views = read_or_next(partial(random_views, scenes, data, rng), index, len(scenes))
        targets, height, width, _ = views.target_images.shape
        require(min(height, width) >= size, f"scene {views.name} is smaller than a patch")
        if config.model.model_type == "lvsm":  # whose queries attend to each other
            require(height == width or not config.training.perceptual_weight, "lvsm's LPIPS needs square images")
            corners = cameras.pixel_grid(height, width, size).expand(targets, -1, -1)
        elif config.training.perceptual_weight:
            corners = square_corners(views.target_images, math.isqrt(count), rng, size)
        else:
            corners = scattered_corners(views.target_images, count // size**2, rng, size)
        examples.append(at_patches(views, corners, size))
        sizes[views.target_images.shape] = views.name
    require(len(sizes) == 1, f"the images of scenes {' and '.join(sizes.values())} differ in size")
    return default_collate(examples)


# ---- Model: cameras in attention -------------------------------------------------------------------------------------


CAMRAY_GAIN = 4  # brings the differences among a view's rays to about 1


class Transforms(NamedTuple):
    """Each token's block-diagonal matrix T (GTA, eq. 4): blocks of its view, then 2x2 turns of its own."""

    matrix: Tensor  # [B, V, d - so2, d - so2]: the triv, se3 and so3 blocks of T
    inverse: Tensor  # those of T^-1
    cos: Tensor  # [B, V, N, 1, so2 / 2]: of the angles by which T^-1 turns
    sin: Tensor


def make_transforms(args: ModelArgs, pose: Tensor, views: Cameras, pixels: Tensor) -> Transforms:
    """With a 4x4 matrix `pose` [B, V, 4, 4] in the se3 blocks, for tokens that stand at `pixels` [B, V, N, 2]."""
    triv = [pose[..., 3:, 3:]] * args.triv  # each a 1x1 identity
    se3 = [pose] * (args.se3 // 4)
    se3_inverse = [torch.linalg.inv_ex(pose).inverse] * (args.se3 // 4)
    so3 = [*cameras.rotate_harmonics(views.world_to_camera[..., :3, :3])] * (args.so3 // 8)
    so3_inverse = [block.mT for block in so3]
    empty = pose[..., :0, :0]  # so that there is a block even if all channels only turn
    matrix = cameras.block_diagonal([empty, *triv, *se3, *so3])
    inverse = cameras.block_diagonal([empty, *triv, *se3_inverse, *so3_inverse])

    octaves = args.so2 // 4  # each turns one pair of channels by the row, and one by the column
    frequencies = 2 * math.pi * 2.0 ** torch.arange(1 - octaves, 1, device=pose.device)  # up to a turn an image
    places = pixels / views.size[:, :, None]  # [B, V, N, 2], from 0 to 1
    angles = (frequencies[:, None] * places[..., None, :]).flatten(-2)  # [B, V, N, so2 / 2]
    angles = angles[..., None, :]  # the same for all heads
    return Transforms(matrix.float(), inverse.float(), angles.cos(), angles.sin())


class CameraEncoding(nn.Module):
    """The transforms of tokens that stand at `pixels` [B, V, N, 2]. For a new encoding, add a name and a branch."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.name = config.camera_encoding
        self.camray = config.camray and self.name != "plucker"
        self.args = config.args

    def rays(self, views: Cameras, pixels: Tensor) -> Tensor:
        """What a token itself is told of its pixels [B, V, N, 2]: Plucker coordinates [B, V, N, 6]."""
        if not self.camray:
            return cameras.plucker(views, pixels).float()
        in_own_frame = cameras.relative_to(views, views.world_to_camera)  # so no token depends on the world's frame
        return CAMRAY_GAIN * cameras.plucker(in_own_frame, pixels).float()

    def forward(self, views: Cameras, pixels: Tensor) -> Transforms | None:
        if self.name == "plucker":  # only the rays in the tokens (Jin et al. 2025, "LVSM")
            return None
        if self.name == "gta":  # relative poses (Miyato et al. 2024, "GTA")
            return make_transforms(self.args, views.world_to_camera, views, pixels)
        if self.name == "prope":  # and the intrinsics (Li et al. 2025, "Cameras as Relative Positional Encoding")
            return make_transforms(self.args, cameras.projection(views), views, pixels)
        raise NotImplementedError(f"CameraEncoding.forward has no branch for {self.name}")


def transform(x: Tensor, matrix: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Multiply the first channels of x [B, V, N, heads, d] by their view's matrix, and turn the rest in pairs."""
    posed, turning = x.split([matrix.shape[-1], 2 * cos.shape[-1]], -1)
    posed = torch.einsum("bvnhj,bvij->bvnhi", posed, matrix)
    cos, sin = cos.to(posed.dtype), sin.to(posed.dtype)  # under autocast, as the matrix was
    a, b = turning.unflatten(-1, (cos.shape[-1], 2)).unbind(-1)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
    return torch.cat([posed, turned], -1)


def mlp(fan_in: int, width: int, fan_out: int) -> tuple[nn.Linear, nn.GELU, nn.Linear]:
    """The layers of one whose output starts at 0."""
    widen, narrow = nn.Linear(fan_in, width), nn.Linear(width, fan_out)
    nn.init.xavier_uniform_(widen.weight)
    for tensor in (widen.bias, narrow.weight, narrow.bias):
        nn.init.zeros_(tensor)
    return widen, nn.GELU(), narrow


def heads_first(x: Tensor) -> Tensor:
    """[B, V, N, heads, d] as [B, heads, V N, d]: the tokens of all views attend together."""
    return x.flatten(1, 2).transpose(1, 2)


class Block(nn.Module):
    """Pre-norm attention and MLP on x [B, V, N, C]. It starts as the identity.

    Given the transforms `at` the tokens' places, token i reads token j through T_i T_j^-1.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        args = config.args
        self.heads = args.heads
        self.norm = nn.LayerNorm(args.dim)
        self.to_q = nn.Linear(args.dim, args.dim, bias=False)
        self.to_kv = nn.Linear(args.dim, 2 * args.dim, bias=False)
        self.to_out = nn.Linear(args.dim, args.dim)
        self.q_norm = nn.RMSNorm(args.dim // args.heads, eps=2**-23)
        self.k_norm = nn.RMSNorm(args.dim // args.heads, eps=2**-23)
        self.dropout = nn.Dropout(args.dropout)
        widen, gelu, narrow = mlp(args.dim, args.mlp_ratio * args.dim, args.dim)
        self.mlp = nn.Sequential(nn.LayerNorm(args.dim), widen, gelu, self.dropout, narrow)
        std = args.dim**-0.5
        for linear in (self.to_q, self.to_kv):
            nn.init.trunc_normal_(linear.weight, std=std, a=-2 * std, b=2 * std)
        nn.init.zeros_(self.to_out.weight)
        nn.init.zeros_(self.to_out.bias)

        self.translation_scale = None
        if args.se3 and config.camera_encoding != "plucker":  # each layer learns its own unit of length
            self.translation_scale = nn.Parameter(torch.ones(1))
            posed = args.triv + args.se3 + args.so3
            is_translation = torch.zeros(posed, posed, dtype=torch.bool)
            for first in range(args.triv, args.triv + args.se3, 4):
                is_translation[first : first + 3, first + 3] = True
            self.is_translation = nn.Buffer(is_translation, persistent=False)

    def in_own_unit(self, at: Transforms) -> Transforms:
        if self.translation_scale is None:
            return at
        factors = torch.where(self.is_translation, self.translation_scale, 1)
        return at._replace(matrix=factors * at.matrix, inverse=factors * at.inverse)

    def keys_and_values(self, tokens: Tensor, at: Transforms | None) -> tuple[Tensor, Tensor]:
        k, v = self.to_kv(tokens).unflatten(-1, (2, self.heads, -1)).unbind(-3)  # each [B, V, N, heads, d]
        k = self.k_norm(k.float())
        if at is not None:
            at = self.in_own_unit(at)
            k = transform(k, at.inverse, at.cos, at.sin)  # T^-1 k
            v = transform(v, at.inverse, at.cos, at.sin)  # T^-1 v
        return heads_first(k), heads_first(v)

    def forward(self, x: Tensor, at: Transforms | None, memory: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Attend to the keys and values in `memory`, or else among all views of x."""
        normed = self.norm(x)
        k, v = memory or self.keys_and_values(normed, at)
        q = self.q_norm(self.to_q(normed).unflatten(-1, (self.heads, -1)).float())  # [B, V, N, heads, d]
        if at is not None:
            at = self.in_own_unit(at)
            q = transform(q, at.matrix.mT, at.cos, at.sin)  # T's transpose times q; it turns as T^-1 does
        out = F.scaled_dot_product_attention(heads_first(q), k, v)
        out = out.transpose(1, 2).reshape(q.shape)
        if at is not None:
            out = transform(out, at.matrix, at.cos, -at.sin)  # T out
        x = x + self.dropout(self.to_out(out.flatten(-2)))
        return x + self.dropout(self.mlp(x))


class Patches(NamedTuple):
    """Where some tokens or queries stand."""

    views: Cameras  # [B, V]: in the first input's frame, and in camera distances
    corners: Tensor  # [B, V, N, 2]
    rays: Tensor  # [B, V, N, 6]: the Plucker coordinates of their middles
    at: Transforms | None


def locate(encoding: CameraEncoding, batch: Batch, views: Cameras, corners: Tensor | None = None) -> Patches:
    """The patches at `corners` of a batch's inputs or targets, or else all of the inputs'."""
    B, V, H, W, _ = batch.images.shape
    size = encoding.args.patch_size
    if corners is None:
        corners = cameras.pixel_grid(H, W, size, batch.images.device).expand(B, V, -1, -1)
    views = cameras.relative_to(views, batch.inputs.world_to_camera[:, :1])
    views = cameras.in_units_of(views, encoding.args.camera_distance)
    middles = corners + (size - 1) / 2
    return Patches(views, corners, encoding.rays(views, middles), encoding(views, middles))


# ---- Model: the decoder-only LVSM ------------------------------------------------------------------------------------


def with_each_target(inputs: Tensor, targets: Tensor) -> Tensor:
    """[B, inputs, ...] and [B, V, ...] as [B V, inputs + 1, ...]: a sequence of views for each target."""
    return torch.cat([inputs.repeat_interleave(targets.shape[1], 0), targets.flatten(0, 1)[:, None]], 1)


class LVSM(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args = args = config.args
        S = args.patch_size**2
        self.camera_encoding = CameraEncoding(config)
        self.from_input = nn.Linear(9 * S, args.dim)
        self.from_target = nn.Linear(6 * S, args.dim)
        self.blocks = nn.ModuleList(Block(config) for _ in range(args.decoder_blocks))
        self.to_colours = nn.Sequential(nn.LayerNorm(args.dim), nn.Linear(args.dim, 3 * S))

    def all_rays(self, patches: Patches) -> Tensor:
        """The Plucker coordinates [B, V, N, 6 S] of every pixel."""
        size = self.args.patch_size
        pixels = patches.corners[..., None, :] + cameras.pixel_grid(size, size, 1, patches.corners.device)
        return self.camera_encoding.rays(patches.views, pixels.flatten(2, 3)).view(*pixels.shape[:3], -1)

    def forward(self, batch: Batch) -> Tensor:
        """The colours [B, V, N, S, 3] of whole targets."""
        inputs = locate(self.camera_encoding, batch, batch.inputs)
        targets = locate(self.camera_encoding, batch, batch.targets, batch.corners)
        colours = cut_patches(batch.images / 127.5 - 1, self.args.patch_size)
        tokens = self.from_input(torch.cat([colours, self.all_rays(inputs)], -1))
        queries = self.from_target(self.all_rays(targets))

        x = with_each_target(tokens, queries).float()  # [B V, inputs + 1, N, C]
        at = inputs.at and targets.at and Transforms(*map(with_each_target, inputs.at, targets.at))
        for block in self.blocks:
            x = block(x, at)
        return self.to_colours(x[:, -1]).float().sigmoid().view(*queries.shape[:3], -1, 3)


# ---- Model: the fast network's encoder and decoder -------------------------------------------------------------------

COLOUR_GAIN = 4  # brings a colour's difference from the scene's mean to about 1
OUTPUT_DIVISOR = 8  # keeps the colours that an untrained layer adds small


class Encoding(NamedTuple):
    """What the encoder hands to the decoder."""

    memories: list[tuple[Tensor, Tensor]]  # each decoder block's keys and values
    mean: Tensor  # [B, 1, 1, 1, 3]: of the inputs' colours
    colours: Tensor  # [B, V, H, W, 3]: their difference from it, times COLOUR_GAIN
    inputs: Cameras


class Encoder(nn.Module):
    """A token is a linear function of a patch's colours and of its ray. The tokens of all views attend together."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args = args = config.args
        self.from_colours = nn.Linear(3 * args.patch_size**2, args.dim)
        self.from_ray = nn.Linear(6, args.dim)
        self.blocks = nn.ModuleList(Block(config) for _ in range(args.encoder_blocks))
        self.norm = nn.LayerNorm(args.dim)

    def forward(self, colours: Tensor, patches: Patches) -> Tensor:
        x = self.from_colours(cut_patches(colours, self.args.patch_size)).float() + self.from_ray(patches.rays)
        for block in self.blocks:
            x = block(x, patches.at)
        return self.norm(x)  # [B, V, N, C]


class Decoder(nn.Module):
    """A query for each patch starts from its ray, reads the scene, and ends in all of the patch's colours."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        args = config.args
        self.from_ray = nn.Linear(6, args.dim)
        self.blocks = nn.ModuleList(Block(config) for _ in range(args.decoder_blocks))
        self.to_colours = nn.Sequential(nn.LayerNorm(args.dim), nn.Linear(args.dim, 3 * args.patch_size**2))

    def forward(self, scene: Encoding, patches: Patches) -> Tensor:
        x = self.from_ray(patches.rays).float()
        for block, memory in zip(self.blocks, scene.memories, strict=True):
            x = block(x, patches.at, memory)
        difference = self.to_colours(x).float().unflatten(-1, (-1, 3))  # [B, V, N, S, 3]
        return scene.mean + difference / OUTPUT_DIVISOR


# ---- Model: a decoder with a plane sweep. Only `sweep_depths` uses this section --------------------------------------

# What the inputs show at trial depths along the target's rays (Collins 1996, "A space-sweep approach"). At a surface's
# true depth they agree. Each trial point is summed up under three weightings of the inputs, from equal to strongly in
# favour of those that look along the ray, as these are the least likely to be occluded.

WEIGHTINGS = 3
FEATURES = 5 * WEIGHTINGS + 2
OUTSIDE = 2  # a coordinate beyond any image, which spans -1 to 1
UNSEEN = 10  # stands for the square of a colour that is not seen
LOGIT_GAIN = 4  # lets the choice of a depth sharpen in few steps


def look_up(images: Tensor, views: Cameras, origins: Tensor, directions: Tensor, depths: Tensor) -> Tensor:
    """Images [B, V, H, W, C] at depths [D] along rays [B, P, 3], as [B, V, C, P, D]. What a view cannot see is 0."""
    x, y, z, _ = cameras.projection(views).unbind(-2)
    to_grid = torch.stack([2 * x + OUTSIDE * z, 2 * y + OUTSIDE * z, z], -2)  # [B, V, 3, 4]
    start = (to_grid @ F.pad(origins, (0, 1), value=1)[:, None].mT).float()  # [B, V, 3, P]
    stride = (to_grid[..., :3] @ directions[:, None].mT).float()
    points = torch.addcmul(start[..., None], stride[..., None], depths).flatten(0, 1)  # [B V, 3, P, D]
    grid = points[:, :2] / points[:, 2:].clamp(min=1e-20) - OUTSIDE  # a point behind a camera lands outside
    seen = F.grid_sample(images.flatten(0, 1).movedim(-1, 1), grid.movedim(1, -1), align_corners=False)
    return seen.unflatten(0, images.shape[:2])


def view_weights(views: Cameras, origins: Tensor, directions: Tensor, depth: Tensor) -> Tensor:
    """[B, Q, WEIGHTINGS, V]: in proportion to the powers 0, -2 and -6 of the angle between a view and a ray."""
    sight = F.normalize((origins + depth * directions)[:, :, None] - cameras.positions(views)[:, None], dim=-1)
    closeness = -(1.001 - (sight * directions[:, :, None]).sum(-1)).log().float()
    return torch.stack([power * closeness for power in (0, 1, 3)], -2).softmax(-1)


def summarise(seen: Tensor, weights: Tensor) -> Tensor:
    """Features [FEATURES, B, Q, points] of what the inputs show, [B, V, 4, Q, points], with 1 as its last channel.

    They are each weighting's mean colour, then the logarithms of their variances and mean squares, the least square of
    any input, which is small if one sees a plain background, and the share of the inputs that see the point.
    """
    red, green, blue, is_seen = seen.unbind(2)  # each [B, V, Q, points]
    squares = red * red + green * green + blue * blue

    def total(values: Tensor) -> Tensor:
        exact = torch.float64 if values.is_cuda else values.dtype  # TF32 would round a variance away
        return (
            (weights.to(exact) @ values.transpose(1, 2).to(exact)).float().movedim(2, 0)
        )  # [weightings, B, Q, points]

    shares = total(is_seen)
    coverage = shares + 1e-3
    r, g, b, mean_squares = (total(values) / coverage for values in (red, green, blue, squares))
    variances = (mean_squares - r * r - g * g - b * b).relu()
    least = (squares + UNSEEN * (1 - is_seen)).amin(1)
    logarithms = 1 + (torch.cat([variances, mean_squares, least[None]]) + 0.01).log() / 2  # about -1 to 2
    return torch.cat([torch.stack([r, g, b], 1).flatten(0, 1), logarithms, shares[:1]])


def sweep(colours: Tensor, inputs: Cameras, targets: Cameras, corners: Tensor, size: int, depths: Tensor) -> Tensor:
    """Features [B, V, N, S, D, FEATURES] of depths [D] at the S pixels of each patch with `corners` [B, V, N, 2]."""
    pixels = corners[..., None, :] + cameras.pixel_grid(size, size, 1, corners.device)
    B, V, N, S, _ = pixels.shape
    with torch.autocast(colours.device.type, enabled=False):
        directions = cameras.ray_directions(targets, pixels.flatten(2, 3)).view(B, V * N, S, 3)
        origins = cameras.positions(targets).repeat_interleave(N, 1)  # [B, V N, 3]
        weights = view_weights(inputs, origins, F.normalize(directions.mean(2), dim=-1), depths.median())
        rays = origins.repeat_interleave(S, 1), directions.flatten(1, 2)
        seen = look_up(F.pad(colours, (0, 1), value=1), inputs, *rays, depths)
        features = summarise(seen.view(B, -1, 4, V * N, S * len(depths)), weights)
    return features.view(FEATURES, B, V, N, S, -1).movedim(0, -1)


class SweepDecoder(nn.Module):
    """A query chooses each pixel's depth, and corrects the colour that the inputs show there."""

    def __init__(self, config: ModelConfig, width: int = 16) -> None:
        super().__init__()
        self.args = args = config.args
        D = args.sweep_depths
        S = args.patch_size**2
        near, far = args.sweep_range
        depths = np.geomspace(near, far, D) if args.sweep_spacing == "log" else 1 / np.linspace(1 / near, 1 / far, D)
        self.depths = nn.Buffer(torch.tensor(depths).float(), persistent=False)
        self.lift = nn.Linear(FEATURES, width)
        self.match = nn.Linear(width, width, bias=False)
        self.from_ray = nn.Linear(6, args.dim)
        self.from_sweep = nn.Linear(D * width, args.dim)
        self.blocks = nn.ModuleList(Block(config) for _ in range(args.decoder_blocks))
        self.to_depths = nn.Linear(args.dim, D * width)
        self.to_logit = nn.Linear(width, 1, bias=False)
        outputs = 3 + WEIGHTINGS  # for a pixel: a correction, and a logit for each weighting
        self.mlp = nn.Sequential(*mlp(args.dim + S * FEATURES, 4 * args.dim, S * outputs))

    def forward(self, scene: Encoding, patches: Patches) -> Tensor:
        size = self.args.patch_size
        seen = sweep(scene.colours, scene.inputs, patches.views, patches.corners, size, self.depths)
        lifted = self.lift(seen.flatten(0, -2)).relu()  # flat, or adding the bias would take a pass of its own
        lifted = lifted.view(*seen.shape[:-1], -1)  # [B, V, N, S, D, width]

        # A query starts from its ray and from what its patch shows at each depth, then reads the scene.
        patch_mean = lifted.sum(3).flatten(-2) / size**2  # [B, V, N, D width]
        x = (self.from_ray(patches.rays) + self.from_sweep(patch_mean)).float()
        for block, memory in zip(self.blocks, scene.memories, strict=True):
            x = block(x, patches.at, memory)
        x = F.layer_norm(x, [self.args.dim])

        # Each pixel weighs the depths, by its own evidence and by the query's.
        from_query = self.to_depths(x).unflatten(-1, (1, len(self.depths), -1))  # [B, V, N, 1, D, width]
        hidden = (self.match(lifted) + from_query).relu()
        probability = (LOGIT_GAIN * self.to_logit(hidden)).mT.softmax(-1)  # [B, V, N, S, 1, D]
        surface = (probability @ seen)[..., 0, :]  # [B, V, N, S, features]

        # It blends the weightings' colours at that surface, and corrects the result.
        out = self.mlp(torch.cat([x, surface.flatten(-2)], -1)).float().unflatten(-1, (size**2, -1))
        correction = out[..., :3] / OUTPUT_DIVISOR
        shares = out[..., 3:, None].softmax(-2)  # [B, V, N, S, weightings, 1]
        colours = surface[..., : 3 * WEIGHTINGS].unflatten(-1, (-1, 3))
        blend = scene.mean + (shares * colours).sum(-2) / COLOUR_GAIN
        return blend + correction


# ---- Model: the fast network -----------------------------------------------------------------------------------------

PIXELS_AT_ONCE = 8192  # outside training


class Fast(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args = config.args
        self.camera_encoding = CameraEncoding(config)
        self.encoder = Encoder(config)
        self.decoder: Any = SweepDecoder(config) if config.args.sweep_depths else Decoder(config)

    def forward(self, batch: Batch) -> Tensor:
        """The colours [B, V, N, S, 3] of the patches at `batch.corners`. More channels may follow the colours."""
        images = batch.images / 255
        mean = images.mean((1, 2, 3), keepdim=True)
        colours = COLOUR_GAIN * (images - mean)
        inputs = locate(self.camera_encoding, batch, batch.inputs)
        tokens = self.encoder(colours, inputs)
        memories = [block.keys_and_values(tokens, inputs.at) for block in self.decoder.blocks]  # once for all queries
        scene = Encoding(memories, mean, colours, inputs.views)

        B, V, N, _ = batch.corners.shape
        at_once = N if self.training else max(PIXELS_AT_ONCE // (B * V * self.args.patch_size**2), 1)
        parts = []
        for corners in batch.corners.split(at_once, 2):  # no query reads another
            parts.append(self.decoder(scene, locate(self.camera_encoding, batch, batch.targets, corners)))
        return torch.cat(parts, 2)


def make_model(config: ModelConfig) -> nn.Module:
    return LVSM(config) if config.model_type == "lvsm" else Fast(config)


# ---- Loss and optimizer ----------------------------------------------------------------------------------------------


def compute_loss(predicted: Tensor, batch: Batch, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the batch. "loss" is minimised, and every entry is logged."""
    colours = predicted[..., :3]
    truth = batch.colours / 255
    if "usable" in batch.extras:  # what a photo's mask hides counts as right
        colours = colours.where(batch.extras["usable"][..., None], truth)
    losses = {"loss": F.mse_loss(colours, truth)}
    if training.perceptual_weight:
        lpips = load_lpips(training.vgg, truth.device)
        with autocast(training, truth.device):
            losses["perceptual"] = lpips(join_squares(colours), join_squares(truth)).mean()
        losses["loss"] = losses["loss"] + training.perceptual_weight * losses["perceptual"]
    return losses


def make_optimizer(model: nn.Module, training: TrainingConfig) -> Optimizer:
    decay = 0.0 if training.noadamW else 0.01
    if training.muon:
        hidden = [part for name, part in model.named_modules() if isinstance(part, Block) or name == "decoder.mlp"]
        matrices = [weight for part in hidden for weight in part.parameters() if weight.ndim == 2]
        return Muon(model.parameters(), matrices, weight_decay=decay, betas=(0.9, 0.95))
    return torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    lacks_bf16 = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if lacks_bf16 else torch.bfloat16, enabled)


def make_scaler(training: TrainingConfig, device: torch.device) -> GradScaler:
    return GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------


@torch.no_grad()
def render(model: nn.Module, group: list[Views], config: Config) -> Tensor:
    """Whole images [B, V, H, W, C] of the targets of some scenes, on the CPU."""
    size = config.model.args.patch_size
    height, width = group[0].targets.size[0].tolist()
    corners = cameras.pixel_grid(height, width, size).expand(len(group[0].targets.size), -1, -1)
    examples = [Batch(views.images, views.inputs, views.targets, corners, torch.zeros(0)) for views in group]
    device = next(model.parameters()).device
    with autocast(config.training, device):
        patches = model.eval()(to_device(default_collate(examples), device))
    return join_patches(patches.cpu(), height, width, size)


def score_target(predicted: Tensor, truth: dict[str, Tensor], lpips: LPIPS | None) -> dict[str, float]:
    """One target's scores. Whatever is added here is logged, kept and tabulated.

    `predicted` is [H, W, C], or [pixels, C] without --full-scale. `truth` has their "colours" and extras.
    """
    scores = colour_scores(predicted, truth, lpips)
    return scores


def evaluate(model: nn.Module, scenes: Scenes, config: Config, run: Run, lpips: LPIPS | None) -> Iterator[Row]:
    """A row for each target: on all its pixels, or on a fixed sample that is the same for every model."""
    data = config.data
    for group in batches_to_score(scenes, data, run.max_eval, config.training.num_workers):
        for views, predicted in zip(group, render(model, group, config), strict=True):
            corners = None
            if not run.args.full_scale:
                corners = scored_corners(views, data.num_points, data.eval_patch)
                predicted = gather_patches(predicted, corners, data.eval_patch).flatten(1, 2)
            truth = truths_of(views, corners, data.eval_patch)
            scores = [score_target(*target, lpips) for target in zip(predicted, truth, strict=True)]
            yield from rows_of(views, scores, predicted, truth)


def visualize(model: nn.Module, scenes: Scenes, config: Config) -> Image | None:
    """A row for each of up to four scenes: its inputs, then truth beside prediction for two targets."""
    rows = []
    for index in ranks.until_stopped(ranks.progress(scenes.chosen(4), "drawing")):
        views = views_to_show(scenes, config.data, index)
        (predictions,) = render(model, [views._replace(targets=take(views.targets, slice(2)))], config)
        rows.append(labelled(views, predictions[..., :3]))
    return pictures.grid(rows) if rows else None


def export_renders(model: nn.Module, scenes: Scenes, config: Config, count: int, folder: Path) -> None:
    """An animation for each of `count` scenes."""
    require(len(scenes), f"{config.data.path} has no held-out scenes to render")
    for number, index in ranks.progress(ranks.my_share(list(enumerate(scenes.chosen(count)))), "rendering"):
        views = views_to_show(scenes, config.data, index)
        (frames,) = render(model, [views._replace(targets=animation_cameras(views, config.data))], config)
        sheets = [pictures.grid([[*labelled(views), ("predicted", frame[..., :3])]]) for frame in frames]
        pictures.save_animation(folder / f"{number}_{file_name(views.name)}.gif", sheets)


# ---- Training --------------------------------------------------------------------------------------------------------


def parse_args() -> argparse.Namespace:
    usage = "%(prog)s [CONFIG [DATAPATH]] [flags] [section.key=value ...]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add("config", nargs="?", type=Path, default=CONFIGS / "lvsm_demo.yaml", help="a YAML file (default: the demo's)")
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
    add("--render", action="store_true", help="write animations of scenes, and exit")
    overrides, rest = split_overrides(sys.argv[1:], parser)
    args = parser.parse_intermixed_args(rest, argparse.Namespace(overrides=overrides))
    args.exports = args.render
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
    config = load_config(Config, args)
    training = config.training
    device = init_ddp()
    run = Run(args, config)
    train_set, held_out = open_scenes(config.data, run)
    lpips = load_lpips(training.vgg, device) if args.lpips else None

    torch.manual_seed(seed_from(config.seed, "weights"))
    model = make_model(config.model).to(device)
    optimizer = make_optimizer(model, training)
    scaler = make_scaler(training, device)
    run.load(model=model, optimizer=optimizer, scaler=scaler)  # resumes, or loads --checkpoint

    if args.render:
        with exporting(run.folder / "render") as folder:
            export_renders(model, held_out, config, args.max_eval or 4, folder)
    if args.eval_only:
        run.report(evaluate(model, held_out, config, run, lpips))
    if not run.trains:
        return

    step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
    batches = run.batches(partial(make_batch, train_set, config), device)
    if args.speed_test:
        speed_test(step, batches, training, device, run)
        return

    def validate() -> None:
        run.log_scores(evaluate(model, held_out, config, run, lpips))  # which keeps model_best.pt

    def draw() -> None:
        run.log_picture(run.scored_split, partial(visualize, model, held_out, config))
        run.log_picture("train", partial(visualize, model, train_set, config))

    with run:
        if args.evalnow:
            validate()
        if args.visnow:
            draw()
        for it in range(run.it + 1, run.end + 1):
            run.count(step(next(batches), it - 1))
            last = it == run.end

            if last or due(it, training.print_every):
                run.log(lr=get_lr(it - 1, training), epoch=it * training.batch_size / len(train_set))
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
