"""Train a Scene Representation Transformer: novel views of unseen scenes from a few posed images.

    python train_srt.py                                       the demo: built-in scenes, three minutes on 2 cores
    torchrun train_srt.py configs/msn.yaml /data/msn --wandb  the published model on MultiShapeNet
    python train_srt.py CONFIG DATA --eval-only --test --lpips

`model.model_type` chooses between two published networks:

    srt   improved SRT (Sajjadi et al. 2022, "Object Scene Representation Transformer", appendix A.4)
    tsrt  SRT with geometric transform attention (Miyato et al. 2024, "GTA")

They compute what the GTA repository's code does, and load its configs and checkpoints. Three things differ: every
target view gets the same number of sampled pixels; evaluation uses fixed views, not random ones; and `initialise` draws
weights that learn sooner, unless `training.original_init` is set.

Shapes: B scenes, V views, H x W pixels, N tokens or queries a view, C channels, d channels a head.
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
from typing import Any, ClassVar, Literal, NamedTuple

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
from common.geometry.patches import gather_patches, join_squares, scattered_corners, square_corners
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
    num_target_views: Count = 5  # that it must predict
    first_target: Whole | None = None  # in an evaluation; by default the targets are a scene's last views
    num_points: Count = 2560  # target pixels a scene, shared equally among its target views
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
    encoder_blocks: Count = 5
    decoder_blocks: Count = 2
    dropout: Fraction = 0.01
    triv: Whole = 0  # tsrt: a head's channels that no transform touches
    se3: Whole = 48  # tsrt: its channels that the camera's pose transforms, in blocks of 4
    so3: Whole = 24  # tsrt: those that the camera's rotation transforms, in blocks of 3 + 5
    so2: Whole = 24  # tsrt: those that the place in the image turns, in blocks of 2 + 2
    conv_dim: Count = 768  # width of the last convolution, if conv_blocks is 3
    conv_blocks: Count = 3  # each halves the image
    query_dim: Count = 180  # width of a pixel's query
    render_dim: Count = 1536  # width of the MLP that ends in a colour
    pos_start_octave: int = -5  # srt: lowest octave in the code of a ray's origin


@dataclass
class ModelConfig:
    model_type: Literal["srt", "tsrt"] = "tsrt"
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
    original_init: bool = False  # start from the initial weights of GTA's code, and not from those of `initialise`
    noadamW: bool = False  # no weight decay
    muon: bool = False  # Muon for the blocks' matrices
    perceptual_weight: Weight = 0.0  # of LPIPS in the loss; a target view's pixels are then drawn as one square
    vgg: str = VGG  # for that and for --lpips: a name on the Hugging Face hub, or a folder with its weights
    grad_clip: Weight = 0.0  # largest gradient norm; 0 turns it off
    mixed_prec: bool = True  # bf16 on a GPU, or fp16 if it lacks that; nothing on a CPU
    cpu_bf16: bool = False  # train in bf16 on a CPU that has instructions for it; it still scores in fp32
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
    )

    def __post_init__(self) -> None:
        args = self.model.args
        training = self.training
        require(args.dim % args.heads == 0, "model.args.dim must be a multiple of model.args.heads")
        require(args.conv_dim >= 8, "model.args.conv_dim must be at least 8")
        if self.model.model_type == "tsrt":
            head = args.dim // args.heads
            blocks = args.triv + args.se3 + args.so3 + args.so2
            require(blocks == head, f"model.args.triv + se3 + so3 + so2 is {blocks}, but dim / heads is {head}")
            for name, size in (("se3", 4), ("so3", 8), ("so2", 4)):
                require(getattr(args, name) % size == 0, f"model.args.{name} must be a multiple of {size}")
        least = self.data.num_target_views * (LEAST_SIDE**2 if training.perceptual_weight else 1)
        require(self.data.num_points >= least, f"data.num_points must be at least {least} for these targets and loss")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        mode = "minimize" if training.model_selection_metric in ("mse", "lpips") else "maximize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------


class Batch(NamedTuple):
    images: Tensor  # [B, V, H, W, 3] uint8
    inputs: Cameras  # [B, V]
    targets: Cameras  # [B, V]
    pixels: Tensor  # [B, V, N, 2]: the queries, as (row, column)
    colours: Tensor  # [B, V, N, 3] uint8: the truth, which only a loss may read
    extras: dict[str, Tensor] = {}  # [B, V, N, ...] each: more of it, at the same pixels


def open_scenes(data: DataConfig, run: Run) -> tuple[Scenes, Scenes]:
    """Those to train on, and those to score. Weights from elsewhere are scored on all of a flat folder of captures."""
    scenes = read_scene_set(data, all_in=run.scored_split if run.args.checkpoint and not run.trains else None)
    return scenes.take(*run.split(scenes.items))


def at_pixels(views: Views, pixels: Tensor) -> Batch:
    """A scene with the truth at some pixels [V, N, 2] of its targets. There is no B yet."""
    colours = gather_patches(views.target_images, pixels)[:, :, 0]
    extras = {name: gather_patches(values, pixels)[:, :, 0] for name, values in views.target_extras.items()}
    return Batch(views.images, views.inputs, views.targets, pixels, colours, extras)


def make_batch(scenes: Scenes, config: Config, positions: range) -> Batch:
    """Each scene depends only on the seed and its position in the stream."""
    data = config.data
    count = data.num_points // data.num_target_views
    examples = []
    sizes = {}  # a scene's name for each size of images
    for position in positions:
        rng = random_for(config.seed, "train", position)
        index = item_at(position, config.seed, scenes.file_sizes)
        views = read_or_next(partial(random_views, scenes, data, rng), index, len(scenes))
        if config.training.perceptual_weight:
            pixels = square_corners(views.target_images, math.isqrt(count), rng)
        else:
            pixels = scattered_corners(views.target_images, count, rng)
        examples.append(at_pixels(views, pixels))
        sizes[views.target_images.shape] = views.name
    require(len(sizes) == 1, f"the images of scenes {' and '.join(sizes.values())} differ in size")
    return default_collate(examples)


# ---- Model: geometric transform attention ----------------------------------------------------------------------------


class Transforms(NamedTuple):
    """Each token's block-diagonal matrix T (GTA, eq. 4): blocks of its view, then 2x2 turns of its own."""

    matrix: Tensor  # [B, V, d - so2, d - so2]: the triv, se3 and so3 blocks of T
    inverse: Tensor  # those of T^-1
    cos: Tensor  # [B, V, N, 1, so2 / 2]: of the angles by which T^-1 turns
    sin: Tensor


def make_transforms(args: ModelArgs, views: Cameras, pixels: Tensor) -> Transforms:
    """The transforms of tokens that stand at `pixels` [B, V, N, 2].

    The encoder and the decoder must use the same function, with the same weights if it learns.
    """
    pose = views.world_to_camera
    triv = [pose[..., 3:, 3:]] * args.triv  # each a 1x1 identity
    se3 = [pose] * (args.se3 // 4)
    se3_inverse = [torch.linalg.inv_ex(pose).inverse] * (args.se3 // 4)
    so3 = [*cameras.rotate_harmonics(pose[..., :3, :3])] * (args.so3 // 8)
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


def transform(x: Tensor, matrix: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Multiply the first channels of x [B, V, N, heads, d] by their view's matrix, and turn the rest in pairs."""
    posed, turning = x.split([matrix.shape[-1], 2 * cos.shape[-1]], -1)
    posed = torch.einsum("bvnhj,bvij->bvnhi", posed, matrix)
    cos, sin = cos.to(posed.dtype), sin.to(posed.dtype)  # under autocast, as the matrix was
    a, b = turning.unflatten(-1, (cos.shape[-1], 2)).unbind(-1)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
    return torch.cat([posed, turned], -1)


def mlp(widths: list[int], activation: Callable[[], nn.Module]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        linear = nn.Linear(fan_in, fan_out)
        nn.init.xavier_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
        layers += [linear, activation()]
    return nn.Sequential(*layers[:-1])


def heads_first(x: Tensor) -> Tensor:
    """[B, V, N, heads, d] as [B, heads, V N, d]: the tokens of all views attend together."""
    return x.flatten(1, 2).transpose(1, 2)


class Block(nn.Module):
    """Pre-norm attention and MLP on x [B, V, N, C].

    Given the transforms `at` the tokens' places, token i reads token j through T_i T_j^-1. srt has none.
    """

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        args = config.args
        self.heads = args.heads
        self.norm = nn.LayerNorm(width)
        self.to_q = nn.Linear(width, args.dim, bias=False)
        self.to_kv = nn.Linear(args.dim, 2 * args.dim, bias=False)
        self.to_out = nn.Linear(args.dim, width)
        self.dropout = nn.Dropout(args.dropout)
        widen, gelu, narrow = mlp([width, 2 * args.dim, width], nn.GELU)
        self.mlp = nn.Sequential(nn.LayerNorm(width), widen, gelu, self.dropout, narrow)
        for linear in (self.to_q, self.to_kv, self.to_out):
            std = linear.in_features**-0.5
            nn.init.trunc_normal_(linear.weight, std=std, a=-2 * std, b=2 * std)
        nn.init.zeros_(self.to_out.bias)

        self.translation_scale = None
        if config.model_type == "tsrt" and args.se3:  # each layer learns its own unit of length
            self.translation_scale = nn.Parameter(torch.tensor([0.01]))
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
        if at is not None:
            at = self.in_own_unit(at)
            k = transform(k, at.inverse, at.cos, at.sin)  # T^-1 k
            v = transform(v, at.inverse, at.cos, at.sin)  # T^-1 v
        return heads_first(k), heads_first(v)

    def forward(self, x: Tensor, at: Transforms | None, memory: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Attend to the keys and values in `memory`, or else among all views of x."""
        normed = self.norm(x)
        k, v = memory or self.keys_and_values(normed, at)
        q = self.to_q(normed).unflatten(-1, (self.heads, -1))  # [B, V, N, heads, d]
        if at is not None:
            at = self.in_own_unit(at)
            q = transform(q, at.matrix.mT, at.cos, at.sin)  # T's transpose times q; it turns as T^-1 does
        out = F.scaled_dot_product_attention(heads_first(q), k, v)
        out = out.transpose(1, 2).reshape(q.shape)
        if at is not None:
            out = transform(out, at.matrix, at.cos, -at.sin)  # T out
        x = x + self.dropout(self.to_out(out.flatten(-2)))
        return x + self.dropout(self.mlp(x))


# ---- Model: encoder and decoder --------------------------------------------------------------------------------------

RAY_OCTAVES = 15
RAY_CODE = 2 * 6 * RAY_OCTAVES  # a sine and a cosine, for three numbers of an origin and three of a direction
QUERIES_AT_ONCE = 8192  # of a scene, outside training


def ray_code(args: ModelArgs, views: Cameras, pixels: Tensor) -> Tensor:
    """SRT's code [B, V, N, RAY_CODE] for the ray of each pixel: its origin's, then its direction's."""
    direction = cameras.octaves(cameras.ray_directions(views, pixels), first=0, count=RAY_OCTAVES)
    origin = cameras.octaves(cameras.positions(views), first=args.pos_start_octave, count=RAY_OCTAVES)
    return torch.cat([origin[:, :, None].expand_as(direction), direction], -1)


class Encoder(nn.Module):
    """Convolutions down to a token for each 8x8 pixels, with three blocks, then attention over all views."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args = args = config.args
        self.is_geometric = config.model_type == "tsrt"  # then cameras enter through attention, and not as ray codes
        self.convs = nn.Sequential()
        channels = 3 if self.is_geometric else 3 + RAY_CODE
        width = args.conv_dim // 8  # which three blocks double to conv_dim
        for _ in range(args.conv_blocks):
            self.convs.extend([nn.Conv2d(channels, width, 3, 1, 1, bias=False), nn.ReLU(inplace=True)])
            self.convs.extend([nn.Conv2d(width, 2 * width, 3, 2, 1, bias=False), nn.ReLU(inplace=True)])
            channels = width = 2 * width
        self.to_tokens = nn.Linear(channels, args.dim)  # the paper's 1x1 convolution
        self.blocks: Any = nn.ModuleList(Block(config, args.dim) for _ in range(args.encoder_blocks))

    def forward(self, images: Tensor, views: Cameras) -> tuple[Tensor, Transforms | None]:
        B, V, H, W, _ = images.shape
        if self.is_geometric:
            stride = 2**self.args.conv_blocks
            middles = cameras.pixel_grid(H, W, stride, images.device) + stride // 2
            at = make_transforms(self.args, views, middles.expand(B, V, -1, -1))
        else:
            rays = ray_code(self.args, views, cameras.pixel_grid(H, W, 1, images.device))
            images = torch.cat([images, rays.view(B, V, H, W, -1)], -1)
            at = None
        features = self.convs(images.flatten(0, 1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # channels stay last
        x = self.to_tokens(features.reshape(B, V, -1, features.shape[-1]))  # [B, V, N, C]
        for block in self.blocks:
            x = block(x, at)
        return x, at


class Decoder(nn.Module):
    """A query for each pixel reads the scene, and an MLP turns it into a colour."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args = args = config.args
        self.is_geometric = config.model_type == "tsrt"
        if self.is_geometric:  # all pixels start from one query, and differ only in their transforms
            self.query = nn.Parameter(torch.randn(args.query_dim))
        else:
            self.query_mlp = mlp([RAY_CODE, 2 * RAY_CODE, args.query_dim], nn.ReLU)
        self.blocks: Any = nn.ModuleList(Block(config, args.query_dim) for _ in range(args.decoder_blocks))
        self.render_mlp = mlp([args.query_dim, *[args.render_dim] * 4, 3], nn.LeakyReLU)

    def forward(self, memories: list[tuple[Tensor, Tensor]], views: Cameras, pixels: Tensor) -> Tensor:
        if self.is_geometric:
            x = self.query.expand(*pixels.shape[:3], -1)
            at = make_transforms(self.args, views, pixels)
        else:
            x = self.query_mlp(ray_code(self.args, views, pixels)).float()
            at = None
        for block, memory in zip(self.blocks, memories, strict=True):
            x = block(x, at, memory)
        return self.render_mlp(x).float().sigmoid()


class SRT(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.cpu_bf16 = False  # in training
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)

    def forward(self, batch: Batch) -> Tensor:
        with torch.autocast("cpu") if self.cpu_bf16 and self.training else nullcontext():
            return self.colours(batch)

    def colours(self, batch: Batch) -> Tensor:
        """The colours [B, V, N, 3] of `batch.pixels`. All poses are taken relative to the first input's."""
        reference = batch.inputs.world_to_camera[:, :1]
        inputs = cameras.relative_to(batch.inputs, reference)
        targets = cameras.relative_to(batch.targets, reference)
        tokens, at = self.encoder(batch.images / 255, inputs)
        memories = [block.keys_and_values(tokens, at) for block in self.decoder.blocks]  # once for all queries
        if self.training:
            return self.decoder(memories, targets, batch.pixels)
        parts = batch.pixels.split(max(QUERIES_AT_ONCE // batch.pixels.shape[1], 1), 2)  # no query reads another
        return torch.cat([self.decoder(memories, targets, pixels) for pixels in parts], 2)


@torch.no_grad()
def initialise(model: SRT) -> None:
    """Other initial weights for the same network, with which the images reach the decoder from the first step.

    With the original's, each convolution shrinks the signal, and a token is mostly its bias and the blocks' noise.
    """
    encoder = model.encoder
    convs = [layer for layer in encoder.convs if isinstance(layer, nn.Conv2d)]
    for conv in convs:
        nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
        conv.weight -= conv.weight.mean((1, 2, 3), keepdim=True)  # so that it ignores the mean of its positive inputs
    colour_share = 3 / convs[0].in_channels  # srt's other inputs are ray codes, which would drown them
    convs[0].weight[:, :3] *= 3 / math.sqrt(colour_share)  # and colours vary by much less than 1
    if not encoder.is_geometric:  # the ray code's high octaves are noise until its low ones are understood
        fade = (0.5 ** torch.arange(RAY_OCTAVES)).repeat(RAY_CODE // RAY_OCTAVES).to(convs[0].weight)
        fade /= fade.square().mean().sqrt()
        convs[0].weight[:, 3:] *= fade[:, None, None]
        model.get_parameter("decoder.query_mlp.0.weight").mul_(fade)
    nn.init.kaiming_normal_(encoder.to_tokens.weight, nonlinearity="linear")
    nn.init.zeros_(encoder.to_tokens.bias)
    for block in encoder.blocks:  # each starts as the identity
        nn.init.zeros_(block.to_out.weight)
        nn.init.zeros_(block.mlp[-1].weight)
    for name, weight in model.named_parameters():
        if name.endswith("translation_scale"):  # cameras stand about 10 from their subject
            nn.init.constant_(weight, 0.1)
        if name == "decoder.query":  # so that what a pixel reads outweighs it
            weight.mul_(0.1)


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
        squares = [join_squares(pixels[..., None, :]) for pixels in (colours, truth)]
        with autocast(training, truth.device):
            losses["perceptual"] = lpips(*squares).mean()
        losses["loss"] = losses["loss"] + training.perceptual_weight * losses["perceptual"]
    return losses


def make_optimizer(model: nn.Module, training: TrainingConfig) -> Optimizer:
    decay = 0.0 if training.noadamW else 0.01
    if training.muon:
        blocks = [module for module in model.modules() if isinstance(module, Block)]
        matrices = [weight for block in blocks for weight in block.parameters() if weight.ndim == 2]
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
def predict(model: nn.Module, batch: Batch, training: TrainingConfig) -> Tensor:
    """The model's output for a batch, from the CPU and back."""
    device = next(model.parameters()).device
    with autocast(training, device):
        return model.eval()(to_device(batch, device)).cpu()


def render(model: nn.Module, views: Views, targets: Cameras, training: TrainingConfig) -> Tensor:
    """Whole images [V, H, W, C] from `targets`."""
    height, width = targets.size[0].tolist()
    pixels = cameras.pixel_grid(height, width).expand(len(targets.size), -1, -1)
    batch = Batch(views.images, views.inputs, targets, pixels, colours=torch.zeros(0))
    (colours,) = predict(model, default_collate([batch]), training)
    return colours.unflatten(1, (height, width))


def score_target(predicted: Tensor, truth: dict[str, Tensor], lpips: LPIPS | None) -> dict[str, float]:
    """One target's scores. Whatever is added here is logged, kept and tabulated.

    `predicted` is [H, W, C], or [pixels, C] without --full-scale. `truth` has their "colours" and extras.
    """
    scores = colour_scores(predicted, truth, lpips)
    return scores


def evaluate(model: nn.Module, scenes: Scenes, config: Config, run: Run, lpips: LPIPS | None) -> Iterator[Row]:
    """A row for each target: on all its pixels, or on a fixed sample that is the same for every model."""
    training = config.training
    for group in batches_to_score(scenes, config.data, run.max_eval, training.num_workers):
        if run.args.full_scale:
            outputs = [render(model, views, views.targets, training) for views in group]
            truths = [truths_of(views, None) for views in group]
        else:
            examples = [at_pixels(views, scored_corners(views, config.data.num_points)) for views in group]
            outputs = list(predict(model, default_collate(examples), training))
            truths = [truths_of(views, example.pixels) for views, example in zip(group, examples, strict=True)]
        for views, predicted, truth in zip(group, outputs, truths, strict=True):
            scores = [score_target(*target, lpips) for target in zip(predicted, truth, strict=True)]
            yield from rows_of(views, scores, predicted, truth)


def visualize(model: nn.Module, scenes: Scenes, config: Config) -> Image | None:
    """A row for each of up to four scenes: its inputs, then truth beside prediction for two targets."""
    rows = []
    for index in ranks.until_stopped(ranks.progress(scenes.chosen(4), "drawing")):
        views = views_to_show(scenes, config.data, index)
        predictions = render(model, views, take(views.targets, slice(2)), config.training)
        rows.append(labelled(views, predictions[..., :3]))
    return pictures.grid(rows) if rows else None


def export_renders(model: nn.Module, scenes: Scenes, config: Config, count: int, folder: Path) -> None:
    """An animation for each of `count` scenes."""
    require(len(scenes), f"{config.data.path} has no held-out scenes to render")
    for number, index in ranks.progress(ranks.my_share(list(enumerate(scenes.chosen(count)))), "rendering"):
        views = views_to_show(scenes, config.data, index)
        frames = render(model, views, animation_cameras(views, config.data), config.training)
        sheets = [pictures.grid([[*labelled(views), ("predicted", frame[..., :3])]]) for frame in frames]
        pictures.save_animation(folder / f"{number}_{file_name(views.name)}.gif", sheets)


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
    model = SRT(config.model).to(device)
    model.cpu_bf16 = training.cpu_bf16 and device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    if not training.original_init:
        initialise(model)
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
