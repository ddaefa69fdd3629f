"""Train a Scene Representation Transformer: novel views of unseen scenes from a few posed images.

    python train_srt.py                                       the demo: built-in scenes, two minutes on 2 cores
    torchrun train_srt.py configs/msn.yaml /data/msn --wandb  the published model on MultiShapeNet
    python train_srt.py CONFIG DATA --eval-only --test --full-scale
    python train_srt.py configs/srt_captures_cpu.yaml CAPTURES                        train on real photos with poses
    python train_srt.py configs/srt_captures_cpu.yaml CAPTURE --checkpoint FILE --render   film one that it never saw

`model.model_type` chooses among three transformers, for data sets of small scenes:

    srt   improved SRT (Sajjadi et al. 2022, "Object Scene Representation Transformer", appendix A.4)
    tsrt  SRT with geometric transform attention (Miyato et al. 2024, "GTA")
    fast  tsrt's attention with a query per patch and normalised q and k (Jin et al. 2025, "LVSM"), and with
          the intrinsics inside the pose block (Li et al. 2025, "Cameras as Relative Positional Encoding"). With
          `sweep_depths`, its queries copy colours from the inputs (Suhail et al. 2022, "Patch-Based Neural Rendering")

srt and tsrt compute what the GTA repository's code does, and load its configs and checkpoints. Two things differ:
every target view gets the same number of sampled pixels, and evaluation uses fixed views, not random ones.

The fourth model, `cascade`, is for `data.dataset: captures`. It sweeps planes through the target's frustum (Xu et al.
2024, "MuRF"), looks again where the surface probably is (Lin et al. 2022, "ENeRF"), and blends the inputs' colours
there (Hedman et al. 2018, "Deep Blending"). It is convolutional, so it trains on crops and renders any size.

Shapes: B scenes, V views, H x W pixels, N tokens or queries a view, S pixels a query, C channels, d channels a head,
h x w pixels of a target's window, D planes, K candidate depths.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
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
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from common.core import ranks, signals
from common.core.checkpoint import check_format, load_state, load_weights, read_torch_file
from common.core.config import CONFIGS, load_config, split_overrides
from common.core.cpu import tune_cpu
from common.core.errors import UserError, printable, require, run_main
from common.core.files import file_name
from common.core.loader import micro_batches, prefetch, take, to_device, until_stopped
from common.core.order import item_at, random_for, seed_from
from common.core.schema import Count, Fraction, Free, Positive, Weight, Whole, convert
from common.data.capture_sets import Captures, find_captures
from common.data.demo_scenes import demo_scenes
from common.data.frustums import Frustum, cut_frustum, stack_frustums
from common.data.occluders import add_occluder
from common.data.posed_capture import PosedCapture, Shot
from common.evaluation import metrics, pictures
from common.evaluation.films import save_film
from common.formats import gta, re10k
from common.formats.datasets import read_dataset
from common.formats.scenes import Scenes
from common.geometry import camera_paths, cameras, patches
from common.geometry.cameras import Cameras
from common.geometry.warping import normalised
from common.methods import cost_volume, plane_sweep
from common.methods.cost_volume import NOISE, Sweep, blur, double, halve, log_scale, ramp
from common.nn.block_diagonal import along_diagonal, transform
from common.nn.layers import Dropout, RMSNorm
from common.nn.muon import Muon
from common.nn.unet import UNet
from common.training.log import Log, describe_model, format_scores, json_row, progress
from common.training.run import Run
from common.training.run_folder import run_folder
from common.training.speed import report_speed

STRIDE = 16  # pixels between the cascade's coarsest features; its windows start and end at multiples of this
REACH = 176  # no pixel of the cascade's output depends on rays farther away than this

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Literal["msn", "nmr", "clevrtr", "re10k", "demo", "captures"] = "msn"
    path: Free[str | None] = None
    num_input_views: Free[Count] = 5
    num_target_views: Free[Count] = 5
    num_points: Free[Count] = 2560  # target pixels a scene, shared equally among its target views
    downsample: Free[Whole] = 0  # inputs keep every 2^downsample-th row and column
    image_size: tuple[Count, Count] = (128, 128)  # height and width of demo and re10k images; others keep their own
    demo_scenes: Count = 1000
    kubric_basis: bool = True  # clevrtr: false reverses the cameras' x and y axes, as most of GTA's weights expect
    frame_gap: Free[tuple[Count, Count]] = (25, 45)  # re10k: least and most frames from first input to last
    eval_index: Free[str | None] = None  # re10k: pixelSplat's file of evaluation frames
    max_side: Free[Count] = 512  # captures: larger photos are reduced to this
    hold_out_every: Free[Whole] = 8  # captures: these photos, from the first by name, are targets and never inputs
    crop_size: Free[Count] = 64  # captures: side of a training target
    occluders: Free[Fraction] = 0.3  # captures: the share of training crops that get cut-outs placed before them
    film_frames: Free[Whole] = 120  # captures: --render's film, at 30 frames a second; 0 leaves it out
    colmap_path: Free[str | None] = None  # captures: the sparse model, if a folder holds several; relative to it


@dataclass
class ModelArgs:
    dim: Count = 768  # of the scene's tokens
    heads: Count = 8
    encoder_blocks: Count = 5
    decoder_blocks: Count = 2
    dropout: Fraction = 0.01
    triv: Whole = 0  # tsrt, fast: a head's channels that no transform touches,
    se3: Whole = 48  # those that the camera's pose transforms, in blocks of 4,
    so3: Whole = 24  # its rotation, in blocks of 3 + 5,
    so2: Whole = 24  # and the place in the image, in blocks of 2 + 2
    conv_dim: Count = 768  # srt, tsrt: width of the last convolution
    conv_blocks: Count = 3  # srt, tsrt: each halves the image
    query_dim: Count = 180  # srt, tsrt
    render_dim: Count = 1536  # srt, tsrt: width of the MLP that ends in a colour
    pos_start_octave: int = -5  # srt: lowest octave in the code of a ray's origin
    patch_size: Count = 8  # fast: side of an input token and of a query
    camera_distance: Positive = 10.0  # fast: roughly how far the cameras are from what they see
    sweep_depths: Whole = 0  # fast: how many depths a plane sweep tries along each target ray; 0 turns it off
    sweep_range: tuple[Positive, Positive] = (0.55, 1.7)  # fast: the nearest and the farthest, in camera distances
    channels: Count = 16  # cascade: of its networks' finest levels
    planes: Free[Count] = 40  # cascade: disparities of the first sweep
    candidates: Count = 6  # cascade: disparities of the second, which each pixel has for itself


@dataclass
class ModelConfig:
    model_type: Literal["srt", "tsrt", "fast", "cascade"] = "tsrt"
    args: ModelArgs = field(default_factory=ModelArgs)

    @property
    def query_size(self) -> int:
        return self.args.patch_size if self.model_type == "fast" else 1


@dataclass
class TrainingConfig:
    batch_size: Count = 64  # over all ranks
    micro_batch_size: Count | None = None  # scenes in one forward pass of one rank; gradients are accumulated
    max_it: Count = 1_000_000
    lr: Positive = 1e-4
    lr_warmup: Whole = 2500
    decay_it: Count = 4_000_000
    decay_rate: Positive = 0.16
    noadamW: bool = False  # Adam without weight decay
    muon: bool = False  # Muon for the hidden layers' matrices
    grad_clip: Weight = 0.0  # largest gradient norm; 0 turns it off
    mixed_prec: bool = True
    compile: bool = False
    num_workers: Whole = 4
    print_every: Whole = 100
    validate_every: Whole = 10_000
    visualize_every: Whole = 10_000
    checkpoint_every: Whole = 1000
    backup_every: Whole = 25_000
    keep_backups: Whole = 0  # 0 keeps all
    speed_test_steps: Count = 100
    model_selection_metric: Literal["psnr", "mse", "ssim"] = "psnr"
    model_selection_mode: Literal["maximize", "minimize"] = "maximize"


@dataclass
class Config:
    seed: Whole = 0
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)

    def __post_init__(self) -> None:
        data, args, training = self.data, self.model.args, self.training
        require(args.dim % args.heads == 0, "model.args.dim must be a multiple of model.args.heads")
        require(args.conv_dim >= 8, "model.args.conv_dim must be at least 8")
        is_cascade = self.model.model_type == "cascade"
        pairing = "data.dataset=captures and model.model_type=cascade go together, as in configs/srt_captures_cpu.yaml"
        require(is_cascade == (data.dataset == "captures"), pairing)
        if is_cascade:
            require(data.num_input_views >= 2, "data.num_input_views must be at least 2, for inputs to be compared")
            require(data.crop_size % STRIDE == 0, f"data.crop_size must be a multiple of {STRIDE}")
            require(data.hold_out_every != 1, "data.hold_out_every=1 would leave no photo as an input")
            require(args.planes >= 2, "model.args.planes must be at least 2")
        if self.model.model_type in ("tsrt", "fast"):
            head, blocks = args.dim // args.heads, args.triv + args.se3 + args.so3 + args.so2
            require(blocks == head, f"model.args.triv + se3 + so3 + so2 is {blocks}, but dim / heads is {head}")
            for name, size in (("se3", 4), ("so3", 8), ("so2", 4)):
                require(getattr(args, name) % size == 0, f"model.args.{name} must be a multiple of {size}")
        least = data.num_target_views * self.model.query_size**2
        require(data.num_points >= least, f"data.num_points must be at least {least}: one query for each target view")
        require(data.frame_gap[0] <= data.frame_gap[1], "data.frame_gap must be [least, most]")
        require(args.sweep_range[0] < args.sweep_range[1], "model.args.sweep_range must be [nearest, farthest]")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        mode = "minimize" if training.model_selection_metric == "mse" else "maximize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------


class Views(NamedTuple):
    """One scene, divided into what the model sees and what it must predict."""

    name: str
    images: Tensor  # [V, H, W, 3] uint8
    inputs: Cameras  # [V]
    target_images: Tensor
    targets: Cameras


class Batch(NamedTuple):
    images: Tensor  # [B, V, H, W, 3] uint8
    inputs: Cameras  # [B, V]
    targets: Cameras  # [B, V]
    corners: Tensor  # [B, V, N, 2]: the first pixel of each query
    colours: Tensor  # [B, V, N, S, 3] uint8


def open_scenes(data: DataConfig, split: str, needed: bool = True) -> Scenes:
    if data.dataset == "demo":
        require(data.path is None, f"data.dataset is demo, which reads no files, yet the data path is {data.path}")
        return demo_scenes(split, data.demo_scenes, data.num_input_views + data.num_target_views, data.image_size)
    scenes = read_dataset(data.dataset, data.path, split, data.image_size, data.kubric_basis, data.eval_index)
    require(len(scenes) or not needed, f"{data.path} has no {split} scenes")
    return scenes


def pick_views(scenes: Scenes, data: DataConfig, index: int, rng: np.random.Generator | None = None) -> Views:
    """Random views of a scene for training; without `rng`, the fixed ones for evaluation."""
    scene, inputs, targets = scenes.read(index), data.num_input_views, data.num_target_views
    count = len(scene.world_to_camera)
    order = list(scene.eval_views or range(count)) if rng is None else rng.permutation(count).tolist()
    if data.dataset == "re10k":
        if scene.eval_views is None:
            order = re10k.pick_frames(count, inputs, targets, data.frame_gap, rng)
        scene = re10k.with_unit_baseline(scene, order[0], order[:inputs][-1])
    wanted = f"data.num_input_views + data.num_target_views is {inputs + targets}"
    require(inputs + targets <= len(order), f"scene {scene.name} has {len(order)} views, but {wanted}")
    seen = cameras.subsample(*scene.load(order[:inputs]), step=2**data.downsample)
    return Views(scene.name, *seen, *scene.load(order[inputs : inputs + targets]))


def sample_queries(views: Views, num_points: int, size: int, rng: np.random.Generator) -> Batch:
    """Different squares of size x size pixels from each target view. The result has no B yet."""
    count, height, width, _ = views.target_images.shape
    require(min(height, width) >= size, f"scene {views.name} has images smaller than model.args.patch_size")
    queries = patches.sample(views.target_images, num_points // (count * size**2), size, rng)
    return Batch(views.images, views.inputs, views.targets, *queries)


def make_batch(scenes: Scenes | Captures, config: Config, slots: range, it: int) -> "Batch | Crops":
    """One rank's part of batch `it`. Each scene depends only on the seed and its place in the stream."""
    if isinstance(scenes, Captures):
        return make_crops(scenes, config, slots, it)
    examples, sizes = [], {}
    for slot in slots:
        position = it * config.training.batch_size + slot
        rng = random_for(config.seed, "train", position)
        views = pick_views(scenes, config.data, item_at(position, config.seed, scenes.file_sizes), rng)
        examples.append(sample_queries(views, config.data.num_points, config.model.query_size, rng))
        sizes[views.images.shape, views.target_images.shape] = views.name
    require(len(sizes) == 1, f"the images of scenes {' and '.join(sizes.values())} differ in size")
    return default_collate(examples)


# ---- Data: captures --------------------------------------------------------------------------------------------------

CROPS_AN_EPOCH = 8  # of each capture. They are drawn close together, so that a large set opens few captures at once.


class Crops(NamedTuple):
    frustum: Frustum
    truth: Tensor  # [B, h, w, 4] uint8, with 0 in the last channel where the photo is masked


def open_data(data: DataConfig, split: str, needed: bool = True, whole_folder: bool = False) -> Scenes | Captures:
    """A split of any data set. With `whole_folder`, a flat folder of captures is not split."""
    if data.dataset != "captures":
        return open_scenes(data, split, needed)
    folders, is_one_capture = find_captures(data.path, split, whole_folder)
    hold_out_every = data.hold_out_every
    if split == "train" and not is_one_capture:  # other captures are held out whole
        hold_out_every = 0
    elif split != "train" and not hold_out_every and not needed:
        folders = []
    require(folders or not needed, f"{data.path} has no {split} captures")
    return Captures(folders, data.max_side, hold_out_every, data.colmap_path, is_one_capture, split == "train")


def sample_crop(capture: PosedCapture, data: DataConfig, rng: np.random.Generator) -> Crops:
    """A random square of a random photo, with some of its nearest others as inputs. The result has no B yet."""
    number = rng.choice(capture.pool)
    camera, photo = capture.view(number)
    others = capture.by_nearness(camera)
    others = others[others != number]
    count = data.num_input_views
    inputs = rng.permutation(others[: count + rng.integers(3)])[:count]
    presence = (np.arange(count) < len(inputs)).astype(float)  # too few photos are repeated, with no effect
    if len(inputs) > 2 and rng.random() < 0.1:  # as in a film
        presence[0] = rng.random()
    shot = Shot(camera, np.resize(inputs, count), presence, capture.disparities(camera, np.array([number])))

    size = data.crop_size
    last = np.maximum(np.array(camera.size) - size, 0)
    top, left = rng.integers(-size // 4, last + size // 4 + 1).clip(0, last)  # borders are hard, so they come often
    frustum = cut_frustum(capture, shot, range(top, top + size), range(left, left + size))
    square = photo[top : top + size, left : left + size]
    missing = size - np.array(square.shape[:2])  # of a tiny photo; zeros count as masked
    truth = torch.from_numpy(np.pad(square, ((0, missing[0]), (0, missing[1]), (0, 0))))
    if rng.random() < data.occluders:
        for place in np.sort(rng.uniform(0.5, 1, rng.integers(1, 3))):
            frustum, truth = add_occluder(frustum, truth, capture.view(rng.choice(inputs)).image, place, rng)
    return augment(Crops(frustum, truth), rng)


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


def make_crops(captures: Captures, config: Config, slots: range, it: int) -> Crops:
    """One rank's part of batch `it`. Each crop depends only on the seed and its place in the stream."""
    crops = []
    for slot in slots:
        position = it * config.training.batch_size + slot
        rng = random_for(config.seed, "train", position)
        drawn = item_at(position, config.seed, (CROPS_AN_EPOCH,) * len(captures)) // CROPS_AN_EPOCH
        for index in (drawn, *rng.integers(len(captures), size=200).tolist()):  # others stand in for a faulty one
            with captures.skipping_faults(index):
                crops.append(sample_crop(captures.open(index), config.data, rng))
                captures.check_poses(index)
                break
        else:
            raise UserError("hardly any of the photos to train on can be used")
    return Crops(stack_frustums([crop.frustum for crop in crops]), torch.stack([crop.truth for crop in crops]))


# ---- Model: the transformers -----------------------------------------------------------------------------------------


class Transforms(NamedTuple):
    """Each token's block-diagonal matrix D (GTA, eq. 4): blocks of its view, then 2x2 turns of its own."""

    matrix: Tensor  # [B, V, d - so2, d - so2]: the triv, se3 and so3 blocks of D
    inverse: Tensor  # those of D^-1
    cos: Tensor  # [B, V, N, 1, so2 / 2]: of the angles by which D^-1 turns
    sin: Tensor


def make_transforms(args: ModelArgs, views: Cameras, pixels: Tensor, with_intrinsics: bool = False) -> Transforms:
    """The transforms of tokens that stand at `pixels` [..., N, 2]."""
    pose = cameras.projection(views) if with_intrinsics else views.world_to_camera
    harmonics = [*cameras.rotate_harmonics(views.world_to_camera[..., :3, :3])] * (args.so3 // 8)
    one, empty = pose[..., 3:, 3:], pose[..., :0, :0]  # the blocks of a triv channel, and of a head that only turns
    blocks = [*[one] * args.triv, *[pose] * (args.se3 // 4), *harmonics]
    inverses = [*[one] * args.triv, *[torch.linalg.inv_ex(pose).inverse] * (args.se3 // 4), *(x.mT for x in harmonics)]
    matrix, inverse = (along_diagonal([empty, *each]).float() for each in (blocks, inverses))
    frequencies = cameras.frequencies(2 - args.so2 // 4, args.so2 // 4, pose.device)  # up to one turn across the image
    angles = (frequencies[:, None] * (pixels / views.size[:, :, None])[..., None, :]).flatten(-2)[..., None, :]
    return Transforms(matrix, inverse, angles.cos(), angles.sin())


def mlp(widths: list[int], activation: Callable[[], nn.Module]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        linear = nn.Linear(fan_in, fan_out)
        nn.init.xavier_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
        layers += [linear, activation()]
    return nn.Sequential(*layers[:-1])


class Block(nn.Module):
    """Pre-norm attention and MLP on x [B, V, N, C]. With transforms, token i reads token j through D_i D_j^-1."""

    is_translation: Tensor

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        args, fast = config.args, config.model_type == "fast"
        self.heads = args.heads
        self.norm = nn.LayerNorm(width)
        self.to_q = nn.Linear(width, args.dim, bias=False)
        self.to_kv = nn.Linear(args.dim, 2 * args.dim, bias=False)
        self.to_out = nn.Linear(args.dim, width)
        self.q_norm, self.k_norm = (RMSNorm(args.dim // args.heads) if fast else nn.Identity() for _ in "qk")
        self.dropout = Dropout(args.dropout)
        widen, gelu, narrow = mlp([width, 2 * args.dim, width], nn.GELU)
        self.mlp = nn.Sequential(nn.LayerNorm(width), widen, gelu, self.dropout, narrow)
        for linear in (self.to_q, self.to_kv, self.to_out):
            std = linear.in_features**-0.5
            nn.init.trunc_normal_(linear.weight, std=std, a=-2 * std, b=2 * std)
        nn.init.zeros_(self.to_out.bias)
        if fast:  # each block starts as the identity
            nn.init.zeros_(self.to_out.weight)
            nn.init.zeros_(narrow.get_parameter("weight"))

        self.translation_scale = None
        if config.model_type != "srt" and args.se3:
            self.translation_scale = nn.Parameter(torch.tensor([1.0 if fast else 0.01]))
            in_pose = cameras.rigid(torch.zeros(3, 3), torch.ones(3)).triu(1)  # ones where a pose has its translation
            in_matrix = F.pad(torch.block_diag(*[in_pose] * (args.se3 // 4)), (args.triv, args.so3) * 2)
            self.register_buffer("is_translation", in_matrix.bool(), persistent=False)

    def scaled(self, at: Transforms) -> tuple[Tensor, Tensor]:
        """The views' blocks of D and of D^-1, with this layer's own unit of length."""
        if self.translation_scale is None:
            return at.matrix, at.inverse
        factors = torch.where(self.is_translation, self.translation_scale, 1)
        return factors * at.matrix, factors * at.inverse

    def keys_and_values(self, tokens: Tensor, at: Transforms | None) -> tuple[Tensor, Tensor]:
        k, v = self.to_kv(tokens).unflatten(-1, (2, self.heads, -1)).unbind(-3)  # [B, V, N, heads, d]
        k = self.k_norm(k)
        if at is not None:
            matrix, inverse = self.scaled(at)
            k, v = (transform(x, inverse, at.cos, at.sin, matrix) for x in (k, v))  # D^-1 k, D^-1 v
        return k.flatten(1, 2).transpose(1, 2), v.flatten(1, 2).transpose(1, 2)  # [B, heads, V N, d]

    def forward(self, x: Tensor, at: Transforms | None, memory: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Attend to the keys and values in `memory`, or else among all views of x."""
        normed = self.norm(x)
        k, v = memory or self.keys_and_values(normed, at)
        q = self.q_norm(self.to_q(normed).unflatten(-1, (self.heads, -1)))  # [B, V, N, heads, d]
        if at is not None:
            matrix, inverse = self.scaled(at)
            q = transform(q, matrix.mT, at.cos, at.sin, inverse.mT)  # D^T q
        out = F.scaled_dot_product_attention(q.flatten(1, 2).transpose(1, 2), k, v).transpose(1, 2).reshape(q.shape)
        if at is not None:
            out = transform(out, matrix, at.cos, -at.sin)  # D out
        x = x + self.dropout(self.to_out(out.flatten(-2)))
        # The backward pass redoes the GELU and its dropout, but no product, which saves keeping the widest tensors.
        return x + self.dropout(checkpoint(self.mlp[2:], self.mlp[:2](x), use_reentrant=False))


def ray_code(args: ModelArgs, views: Cameras, pixels: Tensor) -> Tensor:
    """SRT's 180 numbers for the ray of each pixel [..., N, 2]: 15 octaves of its origin, then of its direction."""
    direction = cameras.octaves(cameras.ray_directions(views, pixels), first=0, count=15)
    origin = cameras.octaves(cameras.positions(views), first=args.pos_start_octave, count=15)
    return torch.cat([origin[:, :, None].expand_as(direction), direction], -1)


class PixelEncoder(nn.Module):
    """The published encoder: convolutions down to a token per 8x8 pixels, then attention over all views."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args, self.geometric = config.args, config.model_type == "tsrt"
        self.convs = nn.Sequential()
        channels, width = 3 if self.geometric else 3 + 180, self.args.conv_dim // 8
        for _ in range(self.args.conv_blocks):
            self.convs.extend([nn.Conv2d(channels, width, 3, 1, 1, bias=False), nn.ReLU(inplace=True)])
            self.convs.extend([nn.Conv2d(width, 2 * width, 3, 2, 1, bias=False), nn.ReLU(inplace=True)])
            channels = width = 2 * width
        self.to_tokens = nn.Linear(channels, self.args.dim)  # the paper's 1x1 convolution
        self.blocks = nn.ModuleList(Block(config, self.args.dim) for _ in range(self.args.encoder_blocks))

    def forward(self, images: Tensor, views: Cameras) -> tuple[Tensor, Transforms | None]:
        B, V, H, W, _ = images.shape
        stride, at = 2**self.args.conv_blocks, None
        if self.geometric:
            at = make_transforms(self.args, views, cameras.shared_grid(H, W, stride, images.device) + stride // 2)
        else:
            rays = ray_code(self.args, views, cameras.shared_grid(H, W, 1, images.device))
            images = torch.cat([images, rays.view(B, V, H, W, -1)], -1)
        features = self.convs(images.flatten(0, 1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # channels stay last
        x = self.to_tokens(features.reshape(B, V, -1, features.shape[-1])).float()  # [B, V, N, C]
        for block in self.blocks:
            x = block(x, at)
        return x, at


class PixelDecoder(nn.Module):
    """The published decoder: a query per pixel reads the scene, and an MLP turns it into a colour."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args, self.geometric = config.args, config.model_type == "tsrt"
        if self.geometric:
            self.query = nn.Parameter(torch.randn(self.args.query_dim))
        else:
            self.query_mlp = mlp([180, 360, self.args.query_dim], nn.ReLU)
        self.blocks = nn.ModuleList(Block(config, self.args.query_dim) for _ in range(self.args.decoder_blocks))
        widths = [self.args.query_dim, *[self.args.render_dim] * 4, 3]
        self.render_mlp = mlp(widths, partial(nn.LeakyReLU, inplace=True))

    def forward(self, scene: "Encoding", views: Cameras, pixels: Tensor) -> Tensor:
        if self.geometric:
            x, at = self.query.expand(*pixels.shape[:3], -1), make_transforms(self.args, views, pixels)
        else:
            x, at = self.query_mlp(ray_code(self.args, views, pixels)).float(), None
        for block, memory in zip(self.blocks, scene.memory, strict=True):
            x = block(x, at, memory)
        colours = self.render_mlp(x.flatten(0, 2))  # flat, or each in-place activation would copy its gradient
        return colours.float().sigmoid().view(*x.shape[:3], 1, 3)


def locate_patches(args: ModelArgs, views: Cameras, corners: Tensor) -> tuple[Tensor, Transforms]:
    """The Plucker coordinates [B, V, N, 6] of each patch's middle ray, and the patches' transforms."""
    views, middles = cameras.in_units_of(views, args.camera_distance), corners + (args.patch_size - 1) / 2
    return cameras.plucker(views, middles).float(), make_transforms(args, views, middles, with_intrinsics=True)


class PatchEncoder(nn.Module):
    """The fast encoder: a token is a linear function of a patch's colours, less the scene's mean, and of its ray."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args = args = config.args
        self.from_colours, self.from_ray = nn.Linear(3 * args.patch_size**2, args.dim), nn.Linear(6, args.dim)
        self.blocks = nn.ModuleList(Block(config, args.dim) for _ in range(args.encoder_blocks))
        self.norm = nn.LayerNorm(args.dim)

    def forward(self, images: Tensor, views: Cameras) -> tuple[Tensor, Transforms]:
        size, (H, W) = self.args.patch_size, images.shape[2:4]
        colours = patches.cut(4 * (images - images.mean((1, 2, 3), keepdim=True)), size)
        rays, at = locate_patches(self.args, views, cameras.shared_grid(H, W, size, images.device))
        x = (self.from_colours(colours) + self.from_ray(rays)).float()
        for block in self.blocks:
            x = block(x, at)
        return self.norm(x), at


class PatchDecoder(nn.Module):
    """The fast decoder: a query per patch, which starts from its ray and ends in all of the patch's colours."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args = args = config.args
        self.from_ray = nn.Linear(6, args.dim)
        self.blocks = nn.ModuleList(Block(config, args.dim) for _ in range(args.decoder_blocks))
        self.to_colours = nn.Sequential(nn.LayerNorm(args.dim), nn.Linear(args.dim, 3 * args.patch_size**2))

    def forward(self, scene: "Encoding", views: Cameras, corners: Tensor) -> Tensor:
        rays, at = locate_patches(self.args, views, corners)
        x = self.from_ray(rays).float()
        for block, memory in zip(self.blocks, scene.memory, strict=True):
            x = block(x, at, memory)
        return scene.images.mean((1, 2, 3), keepdim=True) + self.to_colours(x).float().unflatten(-1, (-1, 3)) / 8


class SweepDecoder(nn.Module):
    """The fast decoder with a plane sweep. A query chooses each pixel's depth, and corrects the colour seen there."""

    def __init__(self, config: ModelConfig, width: int = 16) -> None:
        super().__init__()
        self.args = args = config.args
        D, S = args.sweep_depths, args.patch_size**2
        self.depths = nn.Buffer(torch.tensor(np.geomspace(*args.sweep_range, D)).float(), persistent=False)
        self.lift, self.match = nn.Linear(plane_sweep.FEATURES, width), nn.Linear(width, width, bias=False)
        self.from_ray, self.from_sweep = nn.Linear(6, args.dim), nn.Linear(D * width, args.dim)
        self.blocks = nn.ModuleList(Block(config, args.dim) for _ in range(args.decoder_blocks))
        self.to_depths, self.to_logit = nn.Linear(args.dim, D * width), nn.Linear(width, 1, bias=False)
        self.mlp = mlp([args.dim + S * plane_sweep.FEATURES, 4 * args.dim, S * (plane_sweep.WEIGHTINGS + 3)], nn.GELU)
        nn.init.zeros_(self.mlp[-1].get_parameter("weight"))

    def forward(self, scene: "Encoding", views: Cameras, corners: Tensor) -> Tensor:
        args, mean = self.args, scene.images.mean((1, 2, 3), keepdim=True)
        depths, size = args.camera_distance * self.depths, args.patch_size
        seen = plane_sweep.sweep(4 * (scene.images - mean), scene.inputs, views, corners, size, depths)
        lifted = self.lift(seen).relu()  # [B, V, N, S, depths, width]
        rays, at = locate_patches(args, views, corners)
        x = (self.from_ray(rays) + self.from_sweep(lifted.sum(3).flatten(-2) / size**2)).float()
        for block, memory in zip(self.blocks, scene.memory, strict=True):
            x = block(x, at, memory)
        x = F.layer_norm(x, [args.dim])
        hidden = self.match(lifted) + self.to_depths(x).unflatten(-1, (1, len(depths), -1))
        chosen = ((4 * self.to_logit(hidden.relu())).mT.softmax(-1) @ seen)[..., 0, :]  # [B, V, N, S, features]
        out = self.mlp(torch.cat([x, chosen.flatten(-2)], -1)).float().unflatten(-1, (size**2, -1))
        colours = chosen[..., : 3 * plane_sweep.WEIGHTINGS].unflatten(-1, (-1, 3))
        return mean + (out[..., 3:, None].softmax(-2) * colours).sum(-2) / 4 + out[..., :3] / 8


class Encoding(NamedTuple):
    memory: list[tuple[Tensor, Tensor]]  # each decoder block's keys and values
    reference: Tensor  # [B, 1, 4, 4]: the first input camera, to which all poses are relative
    images: Tensor  # [B, V, H, W, 3]
    inputs: Cameras


class SRT(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.query_size, fast = config.query_size, config.model_type == "fast"
        self.encoder = PatchEncoder(config) if fast else PixelEncoder(config)
        fast_decoder = SweepDecoder if config.args.sweep_depths else PatchDecoder
        self.decoder: Any = fast_decoder(config) if fast else PixelDecoder(config)

    def encode(self, images: Tensor, inputs: Cameras) -> Encoding:
        images, reference = images / 255, inputs.world_to_camera[:, :1]
        inputs = cameras.relative_to(inputs, reference)
        tokens, at = self.encoder(images, inputs)
        return Encoding([block.keys_and_values(tokens, at) for block in self.decoder.blocks], reference, images, inputs)

    def decode(self, scene: Encoding, targets: Cameras, corners: Tensor) -> Tensor:
        """The colours [B, V, N, S, 3] of the queries at `corners` [B, V, N, 2]."""
        return self.decoder(scene, cameras.relative_to(targets, scene.reference), corners)

    def forward(self, batch: Batch) -> Tensor:
        return self.decode(self.encode(batch.images, batch.inputs), batch.targets, batch.corners)


# ---- Model: the cascade ----------------------------------------------------------------------------------------------


class Rendering(NamedTuple):
    image: Tensor  # [B, 3, h, w]
    log_probability: Tensor  # [B, D, h / 2, w / 2]: that the surface lies on each plane
    swept: Tensor  # [B, V, 3, D, h / 2, w / 2]: the inputs' colours on the planes,
    trust: Tensor  # [B, V, D, h / 2, w / 2]: and how far each counts


class DepthNetwork(nn.Module):
    """A cost volume's features [B, C, D, h / 2, w / 2] to a logit for each disparity of each pixel, [B, D, h, w]."""

    def __init__(self, features: int, widths: list[int], stride: tuple[int, int, int], cost_gain: float) -> None:
        super().__init__()
        self.cost_gain = cost_gain
        self.lift = nn.Linear(features, widths[0])
        self.unet = UNet(widths, stride)
        self.to_logits = nn.Linear(widths[0], 4)  # one for each pixel of a cell
        self.to_logits.weight.data *= 0.1  # so that it starts as a plain sweep, which trusts the cost

    def forward(self, features: Tensor) -> Tensor:
        features = features.movedim(1, -1)  # channels stay last in memory
        hidden = self.unet(self.lift(features).relu().movedim(-1, 1)).movedim(1, -1)
        logits = 4 * self.to_logits(hidden).float() - self.cost_gain * features[..., cost_volume.COST, None]
        return F.pixel_shuffle(logits.movedim(-1, 2), 2)[:, :, 0]


class InputNetwork(nn.Module):
    """Judges each input at each candidate, beside the others, as IBRNet does (Wang et al. 2021)."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.lift = nn.Linear(features, width)
        self.from_own = nn.Linear(width, width)
        self.from_all = nn.Linear(width, width, bias=False)
        self.to_logit = nn.Linear(width, 1, bias=False)

    def forward(self, features: list[Tensor], shares: Tensor) -> tuple[Tensor, Tensor]:
        """Better `shares` [B, V, K, h / 2, w / 2], and a summary [B, C, K, h / 2, w / 2] of features of that shape."""
        shares = shares[..., None]
        hidden = self.lift(torch.stack(features, -1)).relu_()
        hidden = (self.from_own(hidden) + self.from_all((shares * hidden).sum(1, keepdim=True))).relu_()
        shares = (2 * self.to_logit(hidden).float() + shares.log()).softmax(1)
        return shares[..., 0], (shares * hidden).sum(1).movedim(-1, 1)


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
        mean = (prior * colours).sum(1, keepdim=True)
        centred = 3 * mean - 1.5  # this and the other gains bring each feature to about 1
        deviation = colours - mean
        distance = log_scale(deviation.square().sum(2, keepdim=True))
        views = torch.cat([8 * deviation, distance, 2 * prior, centred.expand_as(colours), view_clues], 2)
        hidden = self.from_view(views.flatten(0, 1).contiguous(memory_format=torch.channels_last)).relu_()
        hidden = hidden.movedim(1, -1).unflatten(0, colours.shape[:2])  # [B, V, h, w, C]

        pooled = (hidden * prior.movedim(2, -1)).sum(1)
        summary = torch.cat([pooled, centred[:, 0].movedim(1, -1), pixel_clues.movedim(1, -1)], -1)
        context = self.context(summary.movedim(-1, 1)).movedim(1, -1)
        hidden = (self.mix(hidden) + context[:, None]).relu_()
        weights = (3 * self.to_logit(hidden).float() + log_prior.movedim(2, -1)).softmax(1)  # [B, V, h, w, 1]
        blend = (weights.movedim(-1, 2) * colours).sum(1)

        detail = 8 * (blend - blur(blur(blend)))  # which interpolation and averaging have weakened
        summary = torch.cat([(weights * hidden).sum(1), detail.movedim(1, -1)], -1)
        return blend + self.correct(summary.movedim(-1, 1)).float() / 4


class Candidates(NamedTuple):
    """What the first sweep hands to the second. Each tensor ends in h / 2 and w / 2."""

    disparity: Tensor  # [B, K, ...]
    log_prior: Tensor  # [B, K, ...]
    surface: Tensor  # [B, 1, ...]: the expected disparity
    offset: Tensor  # [B, K, ...]: from that surface, in pixels of parallax, compressed by asinh
    roughness: Tensor  # [B, K, ...]: the same, from a smoothed surface
    speed: Tensor  # [B, V, 1, ...]: each input's parallax, in pixels for each unit of disparity
    past_solid: Tensor  # [B, V, K, ...]: whether each input sees it, if the surface is a solid's front,
    past_sheet: Tensor  # and if it is a thin sheet


class Cascade(nn.Module):
    """Sweep planes at half size, test each pixel's likely depths at full size, then blend what the inputs show."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        width = args.channels
        coarse_features = cost_volume.width(weightings=2) + 1  # and the plane's place
        input_features = cost_volume.INPUT_FEATURES + 2  # and the two visibilities
        fine_features = cost_volume.width(weightings=3) + 3 + width  # and three of `Candidates`, and a summary
        self.coarse = DepthNetwork(coarse_features, [width, 2 * width, 3 * width], (2, 2, 2), cost_gain=4)
        self.inputs = InputNetwork(input_features, width)
        self.fine = DepthNetwork(fine_features, [width, 2 * width], (1, 2, 2), cost_gain=1)
        self.blender = Blender(width, view_clues=4, pixel_clues=5)  # as listed in `blend`

    def forward(self, crops: Crops) -> Rendering:
        return self.render(crops.frustum)

    def render(self, frustum: Frustum) -> Rendering:
        images = frustum.images.movedim(-1, 2) / 255
        projections = normalised(frustum.projections, *images.shape[-2:])
        evenly, by_closeness = cost_volume.weightings(frustum.positions, frustum.presence)

        places = ramp(self.args.planes, 0, 1, images.device)[:, None, None]  # from far to near
        first = cost_volume.sweep(halve(images), projections, halve(frustum.rays), disparity_at(places, frustum))
        features = cost_volume.describe(first, [evenly, by_closeness])
        features = torch.cat([features, (2 * places - 1).expand_as(features[:, :1])], 1)
        log_probability = self.coarse(features).log_softmax(1)

        candidates = self.propose(log_probability.detach(), frustum)
        second = cost_volume.sweep(images, projections, frustum.rays, double(candidates.disparity))
        probability, shares = self.weigh(second, candidates, frustum)
        image = self.blend(second, probability, shares, candidates, frustum)
        return Rendering(image, log_probability, first.colours, (first.seen + 0.01) * evenly)

    def propose(self, log_probability: Tensor, frustum: Frustum) -> Candidates:
        """Quantiles of sqrt(p), so that a second surface gets some too. A prior of p / sqrt(p) then restores p."""
        planes = disparity_at(ramp(self.args.planes, 0, 1, frustum.far.device)[:, None, None], frustum)
        surface = (log_probability.exp() * planes).sum(1, keepdim=True)
        places = cost_volume.quantiles((log_probability / 2).softmax(1), self.args.candidates)
        disparity = disparity_at(places, frustum)
        log_prior = cost_volume.interpolate(log_probability, places) / 2

        _, by_closeness = cost_volume.weightings(frustum.positions, frustum.presence)
        motion = cost_volume.parallax(surface, halve(frustum.rays), frustum.positions, frustum.focal)
        speed = motion.norm(dim=2, keepdim=True)
        usual_speed = (by_closeness * speed).sum(1)
        offset = ((disparity - surface) * usual_speed).asinh()
        roughness = ((disparity - blur(surface)) * usual_speed).asinh()
        past_solid, past_sheet = cost_volume.visibility(surface, disparity, motion)
        return Candidates(disparity, log_prior, surface, offset, roughness, speed, past_solid, past_sheet)

    def weigh(self, swept: Sweep, candidates: Candidates, frustum: Frustum) -> tuple[Tensor, Tensor]:
        """Each candidate's probability [B, K, h, w], and each input's share [B, V, K, h, w] of its colour."""
        evenly, by_closeness = cost_volume.weightings(frustum.positions, frustum.presence)
        # An input that seems hidden keeps a little weight, as the first surface may be wrong.
        by_visibility = by_closeness * (0.03 + candidates.past_solid) * (0.3 + 0.7 * candidates.past_sheet)
        guess = F.normalize((halve(swept.seen) + 1e-3) * by_visibility, p=1, dim=1)
        about_inputs = [*cost_volume.describe_inputs(swept, guess), candidates.past_solid, candidates.past_sheet]
        shares, summary = self.inputs(about_inputs, guess)

        costs = cost_volume.describe(swept, [evenly, by_closeness, by_visibility])
        prior = candidates.log_prior.clamp(min=-5) / 1.5 + 1  # on a scale of about -2 to 1
        about_candidates = torch.stack([prior, candidates.offset, candidates.roughness], 1)
        logits = self.fine(torch.cat([costs, about_candidates, summary], 1))
        return (logits + double(candidates.log_prior)).softmax(1), double(shares)

    def blend(
        self, swept: Sweep, probability: Tensor, shares: Tensor, candidates: Candidates, frustum: Frustum
    ) -> Tensor:
        """Make each input's picture of the target, and hand those to the blender with clues to how good they are."""
        evenly, by_closeness = cost_volume.weightings(frustum.positions, frustum.presence)
        far = frustum.far.view(-1, 1, 1, 1)
        joint = shares * probability[:, None] + 1e-9  # [B, V, K, h, w]: of an input and a candidate
        total = joint.sum(2, keepdim=True)
        colours = (swept.colours * (joint / total)[:, :, None]).sum(3)

        sight = torch.stack([swept.seen, double(candidates.past_solid), double(candidates.past_sheet)], 2)
        seen, visible = (sight * probability[:, None, None]).sum(3).split([1, 2], 2)
        sweep_length = double(candidates.speed) * (1 - far[:, None])  # in pixels
        view_clues = torch.cat([seen, visible, (sweep_length / 16).asinh()], 2)
        offset = double(candidates.offset)
        pixel_clues = [
            (probability * offset).sum(1, keepdim=True),  # how far the second sweep moved the surface,
            ((probability * offset**2).sum(1, keepdim=True) + 0.1).log(),  # and how unsure it is
            (seen * by_closeness).sum(1),
            cost_volume.coverage(seen * evenly),
            double((candidates.surface - far) / (1 - far)),
        ]
        # The shares already shun what an input does not see; a weak power of `seen` softens the seams at its edges.
        log_prior = total.log() + 0.3 * (seen + 1e-3).log() + frustum.presence.log()[..., None, None, None]
        return self.blender(colours, log_prior, view_clues, torch.cat(pixel_clues, 1))


def disparity_at(places: Tensor, frustum: Frustum) -> Tensor:
    """Disparities [B, D, h, w] at places from 0 (far) to 1 (near)."""
    far = frustum.far.view(-1, 1, 1, 1)
    return far + (1 - far) * places


# ---- Loss and optimizer ----------------------------------------------------------------------------------------------


def make_model(config: ModelConfig) -> SRT | Cascade:
    return Cascade(config.args) if config.model_type == "cascade" else SRT(config)


def cascade_loss(rendering: Rendering, crops: Crops) -> dict[str, Tensor]:
    """The logarithm of each crop's error, as in a mean of PSNRs, and a term that teaches the first sweep."""
    truth, usable = (crops.truth.movedim(-1, 1) / 255).split([3, 1], 1)
    mse = ((rendering.image - truth).square() * usable).mean((1, 2, 3)) / usable.mean((1, 2, 3)).clamp(min=1e-3)

    # The truth supervises depth: surprise = -log sum_d p(d) L(d), with L(d) = (the inputs' mean of 1 / error)^2.
    # L is high if any input shows the true colours on plane d, and flat where the truth has no texture.
    errors = (rendering.swept - halve(truth)[:, None, :, None]).square().sum(2)  # [B, V, D, h / 2, w / 2]
    errors = (errors + blur(errors)) / 2 + NOISE
    log_likelihood = 2 * ((rendering.trust / errors).sum(1) / rendering.trust.sum(1)).log()
    log_likelihood = log_likelihood - log_likelihood.amax(1, keepdim=True)
    surprise = -((rendering.log_probability + log_likelihood).logsumexp(1, keepdim=True) * halve(usable)).mean()
    depth_weight = 0.3  # only this term reaches the first sweep, so it matters little
    return {"loss": (mse + NOISE).log().mean() + depth_weight * surprise, "mse": mse.mean(), "depth_loss": surprise}


def compute_loss(predicted: Any, batch: Batch | Crops, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the batch. "loss" is minimised, and every entry is logged."""
    if isinstance(batch, Crops):
        return cascade_loss(predicted, batch)
    return {"loss": F.mse_loss(predicted, batch.colours / 255)}


def hidden_matrices(model: SRT | Cascade) -> list[Tensor]:
    if isinstance(model, Cascade):  # all but the layers that read or write a few numbers
        weights = [weight for weight in model.parameters() if weight.ndim > 1]
        return [weight for weight in weights if min(len(weight), weight[0].numel()) >= 16]
    weights = [weight for name, weight in model.named_parameters() if ".blocks." in name or ".mlp." in name]
    return [weight for weight in weights if weight.ndim == 2]


def make_optimizer(model: SRT | Cascade, training: TrainingConfig) -> Optimizer:
    decay = 0.0 if training.noadamW else 0.01
    if training.muon:
        return Muon(model.parameters(), hidden_matrices(model), weight_decay=decay, betas=(0.9, 0.95))
    return torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    old_card = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if old_card else torch.bfloat16, enabled)


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------


@torch.no_grad()
def render(model: SRT, views: Views, targets: Cameras, config: Config, chunk: int = 8192) -> Tensor:
    """Whole images [V, H, W, 3] from `targets`. The scene is encoded once, and decoded `chunk` pixels at a time."""
    (height, width), size, device = targets.size[0].tolist(), model.query_size, views.images.device
    parts, images = cameras.pixel_grid(height, width, size, device).split(max(chunk // size**2, 1)), []
    with autocast(config.training, device):
        scene = model.eval().encode(views.images[None], take(views.inputs, None))
        for view in range(len(targets.size)):
            target = take(targets, (None, slice(view, view + 1)))
            colours = torch.cat([model.decode(scene, target, part[None, None])[0, 0] for part in parts])
            images.append(patches.join(colours, height, width, size))
    return torch.stack(images).clamp(0, 1)


@torch.no_grad()
def evaluate(
    model: Any,
    scenes: Scenes | Captures,
    config: Config,
    device: torch.device,
    max_eval: int | None,
    full_scale: bool,
    verbose: bool = False,
) -> dict[str, float]:
    """Means over all target images. Scenes go through one at a time, so a score cannot depend on the ranks."""
    if isinstance(scenes, Captures):
        return evaluate_captures(model, scenes, config, max_eval, verbose)
    indices, rows, workers = ranks.my_share(scenes.chosen(max_eval)), [], config.training.num_workers
    for views in until_stopped(prefetch(partial(pick_views, scenes, config.data), indices, workers, device)):
        if full_scale:
            predicted, truth = render(model, views, views.targets, config), views.target_images / 255
        else:
            on_cpu, rng = views._replace(target_images=views.target_images.cpu()), random_for("eval", views.name)
            batch = to_device(take(sample_queries(on_cpu, config.data.num_points, model.query_size, rng), None), device)
            with autocast(config.training, device):
                predicted, truth = model.eval()(batch)[0].clamp(0, 1), batch.colours[0] / 255
        rows.append(metrics.image_scores(predicted, truth, (views.images / 255).mean((0, 1, 2)), with_ssim=full_scale))
    return ranks.mean_across_ranks(rows)


def visualize(
    model: Any, scenes: Scenes | Captures, config: Config, device: torch.device, max_eval: int | None
) -> Image | None:
    """A row for each of a few scenes: its inputs, then truth beside prediction for two targets."""
    if isinstance(scenes, Captures):
        return visualize_captures(model, scenes, config, max_eval)
    rows = []
    indices = scenes.chosen(min(max_eval or 4, 4)) if ranks.rank() == 0 else []
    for views in until_stopped(prefetch(partial(pick_views, scenes, config.data), indices, 0, device)):
        rows.append([(f"input {i + 1}", image) for i, image in enumerate(views.images)])
        predictions = render(model, views, take(views.targets, slice(2)), config)
        for truth, predicted in zip(views.target_images, predictions, strict=False):
            score = metrics.psnr((predicted - truth / 255).square().mean())
            rows[-1] += [("truth", truth), (f"predicted {score:.1f} dB", predicted)]
    return pictures.grid(rows) if rows and not signals.received else None


def export_renders(
    model: Any, scenes: Scenes | Captures, config: Config, device: torch.device, count: int | None, folder: Path
) -> None:
    """An animation for each of `count` scenes, or of four: an orbit or, for a video, the way between the inputs."""
    if isinstance(scenes, Captures):
        export_films(model, scenes, config, count, folder)
        return
    for number, index in ranks.my_share(list(enumerate(scenes.chosen(count or 4)))):
        views = pick_views(scenes, config.data, index)
        poses = torch.cat([views.inputs.world_to_camera, views.targets.world_to_camera])
        ends, is_video = poses[[0, max(len(views.images) - 1, 1)]], config.data.dataset == "re10k"
        path = camera_paths.there_and_back(ends[0], ends[1], 36) if is_video else camera_paths.orbit(poses, 36)
        targets = take(views.targets, [0] * len(path))._replace(world_to_camera=path)
        frames = render(model, to_device(views, device), to_device(targets, device), config)
        inputs = [(f"input {i + 1}", image) for i, image in enumerate(views.images)]
        file = folder / f"{number}_{file_name(views.name)}.gif"
        pictures.save_animation(file, [pictures.grid([[*inputs, ("predicted", frame)]]) for frame in frames])
        print(f"wrote {file}", flush=True)


# ---- Evaluation, pictures and export: captures -----------------------------------------------------------------------


def load_model(path: Path | str, device: torch.device | str = "cpu") -> Any:
    """The model in a checkpoint of this script."""
    stored = read_torch_file(Path(path))
    check_format(stored, Path(path))
    model = make_model(convert(ModelConfig, stored["config"]["model"], "model"))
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
def render_shot(model: Cascade, capture: PosedCapture, shot: Shot, tile: int = 768) -> Tensor:
    """A whole image [H, W, 3]. It is made in tiles, which bound the memory and change nothing."""
    require(tile % STRIDE == 0 and tile > 2 * REACH, f"a tile must be a multiple of {STRIDE}, and above {2 * REACH}")
    device = next(model.parameters()).device
    height, width = shot.camera.size
    strips = []
    for rows, kept_rows in spans(height, tile):
        tiles = []
        for columns, kept_columns in spans(width, tile):
            frustum = to_device(take(cut_frustum(capture, shot, rows, columns), None), device)
            tiles.append(model.eval().render(frustum).image[0, :, kept_rows, kept_columns])
        strips.append(torch.cat(tiles, 2))
    return torch.cat(strips, 1).movedim(0, -1).clamp(0, 1)


def predict_photo(model: Cascade, capture: PosedCapture, number: int, config: Config) -> tuple[Tensor, list[int]]:
    """A photo as the model makes it from the nearest others, on the CPU, and those others."""
    camera = capture.cameras[number]
    shot = capture.shot(camera, config.data.num_input_views, without=number)
    with autocast(config.training, next(model.parameters()).device):
        return render_shot(model, capture, shot).cpu(), shot.inputs.tolist()


def score_photo(model: Cascade, capture: PosedCapture, number: int, config: Config) -> dict[str, float]:
    predicted, inputs = predict_photo(model, capture, number, config)
    images = [torch.from_numpy(capture.view(index).image) / 255 for index in (number, *inputs)]
    truth, usable = images[0].split([3, 1], -1)
    guesses = {
        "psnr_nearest": pictures.resized(images[1][..., :3], truth.shape[:2]),
        "psnr_mean_colour": torch.stack([image[..., :3].mean((0, 1)) for image in images[1:]]).mean(0),
    }
    return metrics.masked_scores(predicted, truth, usable, guesses)


def evaluate_captures(
    model: Cascade, captures: Captures, config: Config, max_eval: int | None, verbose: bool = False
) -> dict[str, float]:
    """The mean over captures of the mean over each one's held-out photos, whole."""
    require(not captures or captures.hold_out_every, "data.hold_out_every is 0, so there is no photo to score")
    rows = []
    for index, capture, targets in until_stopped(captures.for_this_rank(max_eval)):
        views = []
        for number in until_stopped(progress(targets, captures.name(index), shown=verbose)):
            with captures.skipping_faults(index):
                views.append(score_photo(model, capture, number, config))
        mean = ranks.mean_of(views)
        rows += views if captures.is_one_capture else [mean]
        if verbose and mean and not captures.is_one_capture:
            print(f"{printable(captures.name(index))}  {format_scores(mean)}", flush=True)
    return ranks.mean_across_ranks(rows)


def visualize_captures(model: Cascade, captures: Captures, config: Config, max_eval: int | None) -> Image | None:
    """A row for each of a few captures: the nearest input, the truth and the prediction."""
    rows = []
    indices = captures.chosen(min(max_eval or 4, 4)) if ranks.rank() == 0 else []
    for index in until_stopped(iter(indices)):
        with captures.skipping_faults(index):
            capture = captures.open(index)
            targets = capture.pool if captures.is_training or not len(capture.held_out) else capture.held_out
            number = targets[len(targets) // 2]
            predicted, inputs = predict_photo(model, capture, number, config)
            nearest, truth = (torch.from_numpy(capture.view(n).image[..., :3]) for n in (inputs[0], number))
            score = metrics.psnr((predicted - truth / 255).square().mean())
            rows.append([("nearest input", nearest), ("truth", truth), (f"predicted {score:.1f} dB", predicted)])
    return pictures.grid(rows) if rows and not signals.received else None


def export_films(model: Cascade, captures: Captures, config: Config, max_eval: int | None, folder: Path) -> None:
    """For each capture, its held-out views and a film along a path among its cameras."""
    data = config.data
    written = 0
    for index, capture, targets in captures.for_this_rank(max_eval):
        place = folder / captures.export_name(index)
        for number in progress(targets, f"{captures.name(index)}: views"):
            with captures.skipping_faults(index):
                predicted, _ = predict_photo(model, capture, number, config)
                name = f"{number:04d}_{file_name(Path(capture.photos[number].name).stem)}.png"
                pictures.save_picture(place / name, pictures.to_pillow(predicted))
                written += 1
        if captures.is_one_capture and ranks.rank() > 0:
            continue
        if data.film_frames:
            with captures.skipping_faults(index), autocast(config.training, next(model.parameters()).device):
                shots = capture.film(data.film_frames, data.num_input_views)
                frames = (
                    render_shot(model, capture, shot) for shot in progress(shots, f"{captures.name(index)}: film")
                )
                save_film(place / "film.mp4", frames, shots[0].camera.size)
                written += 1
        if place.exists():
            print(f"wrote {printable(str(place))}", flush=True)
    require(ranks.any_rank(written > 0), "nothing could be rendered")


# ---- Training --------------------------------------------------------------------------------------------------------


def parse_args() -> argparse.Namespace:
    usage = "%(prog)s [CONFIG [DATAPATH]] [flags] [section.key=value ...]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add("config", nargs="?", type=Path, default=CONFIGS / "srt_demo.yaml", help="a YAML file (default: the demo's)")
    add("datapath", nargs="?", help="the data's folder; overrides data.path")
    add("--outdir", type=Path, metavar="DIR", help="the run folder (default: runs/<config name>)")
    add("--seed", type=int, metavar="N", help="override the config's seed, and add seedN/ to the run folder")
    add("--exit-after", type=int, metavar="N", help="end the run once N updates in all are done, in place of max_it")
    add("--evalnow", action="store_true", help="evaluate at start-up, then train")
    add("--visnow", action="store_true", help="draw at start-up, then train")
    add("--test", action="store_true", help="evaluate on the test split, which never selects model_best.pt")
    add("--max-eval", type=int, metavar="N", help="evaluate at most N items")
    add("--full-scale", action="store_true", help="evaluate whole items instead of samples of them")
    add("--eval-only", action="store_true", help="evaluate, print the scores as JSON and exit")
    add("--checkpoint", type=Path, metavar="FILE", help="weights to evaluate, export or start a new run from")
    add("--print-model", action="store_true", help="list the modules and the parameters' shapes")
    add("--wandb", action="store_true", help="mirror config, scalars and pictures to wandb")
    add("--rtpt", metavar="INITIALS", help="show time left and best score in the process title")
    add("--speed_test", type=int, nargs="?", const=1, metavar="N", help="time steps with the batch divided by N")
    add("--render", action="store_true", help="write films of scenes, and exit")
    overrides, rest = split_overrides(sys.argv[1:])
    args = parser.parse_intermixed_args(rest, argparse.Namespace(overrides=overrides))
    for flag, least in (("--seed", 0), ("--exit-after", 0), ("--max-eval", 1), ("--speed_test", 1)):
        value = getattr(args, flag[2:].replace("-", "_"))
        require(value is None or value >= least, f"{flag} must be at least {least}")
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
    if "RANK" in os.environ:  # gloo carries flags and scores, which then need not wait for the GPU
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    return device


def wrap_model(model: nn.Module, training: TrainingConfig, device: torch.device) -> Any:
    """The model as training calls it. Evaluation and checkpoints use the bare one."""
    if ranks.world_size() > 1:
        model = DistributedDataParallel(model, broadcast_buffers=False)
        if device.type == "cpu":
            model.register_comm_hook(None, ranks.mean_in_rank_order)
    return torch.compile(model) if training.compile else model


def train_step(
    model: Any, optimizer: Optimizer, scaler: GradScaler, config: Config, batch: Any, it: int, mark: Callable
) -> dict[str, float] | None:
    """One update. Returns the losses, or None if all ranks skipped it because one met a non-finite value."""
    training, weights = config.training, list(model.parameters())
    torch.manual_seed(seed_from(config.seed, "dropout", it, ranks.rank()))
    model.train()
    totals: dict[str, Tensor] = {}
    parts = micro_batches(batch, training.micro_batch_size)
    for number, (part, share) in enumerate(parts, 1):
        with model.no_sync() if ranks.world_size() > 1 and number < len(parts) else nullcontext():
            with autocast(training, weights[0].device):
                output = model(part)
            mark("forward")
            losses = compute_loss(output, part, training)
            mark("loss")
            scaler.scale(losses["loss"] * share).backward()
            mark("backward")
        totals = {key: totals.get(key, 0) + loss.detach() * share for key, loss in losses.items()}

    scaler.unscale_(optimizer)
    totals["grad_norm"] = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
    values = dict(zip(totals, torch.stack(list(totals.values())).tolist(), strict=True))  # the step's one host sync
    finite = not ranks.any_rank(not all(map(math.isfinite, values.values())))
    if finite:
        if training.grad_clip:
            nn.utils.clip_grads_with_norm_(weights, training.grad_clip, totals["grad_norm"])
        for group in optimizer.param_groups:
            group["lr"] = get_lr(it, training) * group.get("lr_factor", 1)
        scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    mark("update")
    return values if finite else None


def speed_test(step: Callable, batches: Iterator, training: TrainingConfig, device: torch.device, folder: Path) -> None:
    """Time each phase of a step: with CUDA events on a GPU, which do not stall it, and else with the wall clock."""
    marks: list[tuple[str, Any]] = []

    def mark(phase: str) -> None:
        if device.type == "cuda":
            marks.append((phase, torch.cuda.Event(enable_timing=True)))
            marks[-1][1].record()
        else:
            marks.append((phase, time.perf_counter()))

    warm_up, starts = min(10, 1 + training.speed_test_steps // 4), []
    mark("start")
    for it in range(warm_up + training.speed_test_steps):
        starts.append(len(marks) - 1)
        batch = next(batches)
        mark("data")
        step(batch, it, mark)
    if device.type == "cuda":
        torch.cuda.synchronize()
    elapsed = torch.cuda.Event.elapsed_time if device.type == "cuda" else lambda start, end: (end - start) * 1e3
    laps = [(phase, elapsed(start, end)) for (_, start), (phase, end) in pairwise(marks)]
    steps = [laps[first:last] for first, last in pairwise([*starts[warm_up:], len(laps)])]
    report_speed(steps, training.batch_size, device, folder)


def due(it: int, every: int) -> bool:
    return every > 0 and it > 0 and it % every == 0


def use_checkpoint(model: Any, config: Config, args: argparse.Namespace, device: torch.device, folder: Path) -> None:
    """--render and --eval-only."""
    split = "test" if args.test else "val"
    held_out = open_data(config.data, split, whole_folder=args.checkpoint is not None)
    stored = load_weights(model, args.checkpoint or folder / "model.pt", config, gta.translate_checkpoint)
    if isinstance(held_out, Captures):
        if held_out.is_one_capture:
            held_out.check_some()
        held_out.warn_of_trained(stored["data_files"], args.max_eval)
    if args.render:
        export_renders(model, held_out, config, device, args.max_eval, folder / "render")
    if args.eval_only:
        scores = evaluate(model, held_out, config, device, args.max_eval, args.full_scale, verbose=True)
        require(scores, "nothing could be scored")
        ranks.say(json_row(stored["it"], stored["t"], split, scores))


def check_data(train_set: Scenes | Captures, held_out: Scenes | Captures, config: Config, full_scale: bool) -> None:
    """Unusable data should fail now, not at the first evaluation."""
    for scenes in filter(len, (train_set, held_out)):
        if isinstance(scenes, Captures):
            scenes.check_some()
        else:
            pick_views(scenes, config.data, 0)
    if isinstance(train_set, Captures):  # they have no distance to set, and are always scored whole
        return
    if config.model.model_type == "fast" and config.data.dataset != "re10k":  # a video's cameras do not converge
        camera_paths.check_distance(train_set.read(0).world_to_camera, config.model.args.camera_distance)
    require(full_scale or config.training.model_selection_metric != "ssim", "selecting by ssim needs --full-scale")


def main() -> None:
    args = parse_args()
    config = load_config(Config, args.config, args.overrides, args.datapath, args.seed, gta.translate_config)
    training = config.training
    split = "test" if args.test else "val"
    folder = run_folder(args.config, args.outdir, None if args.checkpoint and args.render else args.seed)
    device = init_ddp()
    torch.manual_seed(seed_from(config.seed, "weights"))
    model = make_model(config.model).to(device)
    describe_model(model, args.print_model)
    if args.eval_only or args.render:
        use_checkpoint(model, config, args, device, folder)
        return

    if args.speed_test:
        training.batch_size = max(training.batch_size // args.speed_test // ranks.world_size(), 1) * ranks.world_size()
    train_set = open_data(config.data, "train")
    batch_at = partial(make_batch, train_set, config, ranks.my_slots(training.batch_size))
    optimizer = make_optimizer(model, training)
    scaler = GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)
    if args.speed_test:
        step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
        speed_test(step, prefetch(batch_at, range(10**9), training.num_workers, device), training, device, folder)
        return

    held_out = open_data(config.data, split, needed=False)  # a download may not have reached it yet
    ranks.say(f"data: {len(train_set):,} train and {len(held_out):,} {split} scenes")
    check_data(train_set, held_out, config, args.full_scale)
    epoch_size = len(train_set) * (CROPS_AN_EPOCH if isinstance(train_set, Captures) else 1)

    run = Run(folder, Path(__file__).stem, config, train_set.files, model=model, optimizer=optimizer, scaler=scaler)
    if args.checkpoint and not run.resumed:
        load_weights(model, args.checkpoint, config, gta.translate_checkpoint)
    start, end = run.it, max(run.it, training.max_it if args.exit_after is None else args.exit_after)
    log = Log(run, end)
    if start == end and log.has_scores(split) and log.has_pictures() and not (args.evalnow or args.visnow):
        ranks.say(f"{folder} has finished; raise training.max_it to go on, or add --eval-only")
        return
    step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
    batches = prefetch(batch_at, range(start, end), training.num_workers, device)
    log.begin(args.wandb, args.rtpt)
    signals.catch_stop_signals()

    for it in range(start, end + 1):  # the first pass trains nothing: it does what a stopped job left undone
        first, last = it == start, it == end
        if not first:
            began = time.perf_counter()
            batch = next(batches)
            loaded = time.perf_counter()
            losses = step(batch, run.it, mark=lambda phase: None)
            run.count_step(time.perf_counter() - began, skipped=losses is None)
            log.step(losses, data_time=loaded - began, compute_time=time.perf_counter() - loaded)
        stop = signals.stop_requested()
        validate = (last or due(it, training.validate_every)) and not log.has_scores(split)
        draw = (last or due(it, training.visualize_every)) and not log.has_pictures()
        validate, draw = validate or (first and args.evalnow), draw or (first and args.visnow)
        backup = due(it, training.backup_every)

        if last or due(it, training.print_every):
            log.training(epoch=it * training.batch_size / epoch_size, lr=get_lr(max(it - 1, 0), training))
        if stop or validate or draw or backup or due(it, training.checkpoint_every):
            run.save(backup, final=stop or last)  # first, so that a death during the evaluation loses nothing
        if validate and not stop:
            scores = evaluate(model, held_out, config, device, args.max_eval, args.full_scale)
            if not (stop := signals.stop_requested()):
                run.save_if_best(scores if split == "val" else {}, args.max_eval)
                log.scores(split, scores)
        if draw and not stop:
            log.picture(split, visualize(model, held_out, config, device, args.max_eval))
            log.picture("train", visualize(model, train_set, config, device, args.max_eval))
        if stop or ((validate or draw) and signals.stop_requested()):
            break
    log.close()


if __name__ == "__main__":
    run_main(main)
