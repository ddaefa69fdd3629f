"""Train a latent diffusion model of point clouds (Zeng et al. 2022, "LION").

    python train_prior.py                                       the demo: built-in shapes, two minutes on 2 cores
    python train_prior.py configs/prior_cpu.yaml SHAPES         a laptop: 256 points
    torchrun train_prior.py configs/prior.yaml SHAPES --wandb   2048 points, on GPUs
    python train_prior.py CONFIG --sample 100
    python train_prior.py CONFIG model.prior.condition=class --sample 8 --condition chair

A hierarchical VAE gives a cloud one global latent, and each point a latent point. It trains for `training.vae_steps`.
Then the first prior learns the global latents, and the second the latent points, given the global one.

Departures from LION:
- The networks are set transformers, in place of point-voxel convolutions.
- Time is a continuous angle, which is the cosine schedule, and the priors predict velocity, in place of 1000 steps of
  a linear schedule and noise. Training times are log-normal in the noise level, in place of uniform.
- The global latent must also draw the cloud's outline alone. Else the latent points carry everything, and it is noise.
- The global latent's mean lies on a sphere, so its mean square is 1, and its KL acts only on the deviation.
- Each KL is a mean over its own numbers and has its own weight, which does not depend on the batch size.
- The priors' moving average has a ramp. The optimizer may be Muon.
- A VAE that trains on beside the priors keeps its own loss, and gets no gradient from them.
- The temperature scales the noise that a sampler adds on its way, as well as the noise that it starts from.

Shapes: B clouds, P points, N tokens, C channels, W width; G, K, E numbers in a global latent, a condition and its code.
"""

import argparse
import copy
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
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
from torch.optim.swa_utils import get_ema_multi_avg_fn

from common.core import ranks
from common.core.config import CONFIGS, Count, Fraction, Positive, Weight, Whole, split_overrides
from common.core.device import check_gpu, spare_cores, tune_cpu
from common.core.errors import require, run_main
from common.core.loader import item_at, micro_batches, random_for, read_or_next, seed_from, to_device
from common.data.conditions import Conditions, Prompt, condition_size, read_condition
from common.data.shapes import (
    Shape,
    built_in_clouds,
    check_units,
    draw_points,
    folder_clouds,
    measure_points,
    of_categories,
    read_shape,
)
from common.evaluation.cloud_metrics import chamfer
from common.evaluation.sampling import Samples, Velocity, export, in_batches, solve_to_zero
from common.evaluation.scorecard import Row
from common.evaluation.shape_pictures import sheet
from common.formats.clouds import write_samples
from common.training.checkpoint import load_state, read_checkpoint
from common.training.optimizers import Adamax, Muon
from common.training.penalty import weight_penalty
from common.training.run import Run
from common.training.settings import load_config, read_config
from common.training.shape_sets import ShapeSets
from common.training.speed import report_speed, report_stages

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Literal["shapes", "demo"] = "shapes"  # demo is built in
    path: str | None = None  # the data's folder; DATAPATH overrides it
    cache_dir: str = "runs/cache"  # for clouds that are not .npy files, and for prompts; runs may share it
    categories: tuple[str, ...] = ()  # folders' names, or ShapeNet's for them; none means all
    num_points: Count = 2048  # drawn afresh from a cloud at each use
    rescale: bool = False  # centre each shape and make its longest side 1, for files of unrelated sizes
    up: Literal["x", "y", "z"] = "y"  # in pictures
    eval_shapes: Count = 1000  # that evaluation takes at most, unless --full-scale
    eval_in_box: bool = False  # centre each sample and real shape and make its longest side 1, to score samples
    demo_shapes: Count = 512  # demo: how many to train on
    renders: Count = 4  # image: of each shape that has no picture beside it, from random sides
    leave_out: tuple[str, ...] = ()  # phrases; shapes with one in their caption are not trained on


@dataclass
class VAEConfig:
    global_size: Count = 128  # numbers in the global latent
    point_features: Whole = 1  # of a latent point, after its position
    global_width: Count = 256  # of the global latent's encoder
    global_blocks: Count = 4
    width: Count = 128  # of the latent points' encoder, and of the decoder
    blocks: Count = 4
    outline_points: Count = 512  # that the global latent must draw alone


@dataclass
class PriorConfig:
    global_width: Count = 512  # of the first prior, over global latents
    global_blocks: Count = 8
    width: Count = 384  # of the second, over latent points
    blocks: Count = 12
    condition: Literal["none", "class", "voxels", "embedding", "text", "image"] = "none"  # of each shape
    encoder: str | None = None  # text, image: on the Hugging Face hub, or a folder; by default MiniLM or DINOv2
    code_size: Count = 64  # into which a condition is read
    voxels: Count = 16  # along the grid's side
    classes: tuple[str, ...] = ()  # this key and the next three are found in the data, unless they are set
    voxel_box: tuple[float, float, float, Positive] | None = None  # the grid's centre, and half its width
    embedding_size: Whole = 0
    embedding_scale: Weight = 0.0  # by which an embedding is divided
    encoder_digest: str | None = None  # a hash of the encoder's weights; a run notes it, to refuse another


@dataclass
class SamplerConfig:
    method: Literal["ancestral", "ddim", "ode"] = "ode"
    ancestral_steps: Count = 1000  # ancestral
    steps: Count = 100  # ddim
    spacing: Literal["uniform", "quadratic"] = "quadratic"  # ddim; quadratic steps crowd at low noise
    kappa: Weight = 1.0  # ddim: 0 adds no noise on the way, and 1 as much as the ancestral sampler
    tolerance: Positive = 1e-3  # ode
    temperature: Weight = 1.0  # scales all the noise that a sampler draws
    guidance: Weight = 1.0  # classifier-free: 0 ignores the condition, and above 1 exaggerates it
    global_guidance: Weight | None = None  # the first prior's, if it differs
    batch_size: Count = 32  # samples in one pass of one rank

    @property
    def is_guided(self) -> bool:
        return self.guidance != 1 or self.global_guidance not in (None, 1)


@dataclass
class ModelConfig:
    head_width: Count = 32  # channels of an attention head
    octaves: Whole = 5  # of the Fourier features of a position
    vae: VAEConfig = field(default_factory=VAEConfig)
    prior: PriorConfig = field(default_factory=PriorConfig)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)


@dataclass
class TrainingConfig:
    batch_size: Count = 128  # clouds, over all ranks
    micro_batch_size: Count | None = None  # clouds in one forward pass of one rank; gradients are accumulated
    max_it: Count = 500_000  # updates of both stages together
    optimizer: Literal["adam", "adamax", "muon"] = "adam"  # muon takes the hidden matrices, and leaves the rest to Adam
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    weight_decay: Weight = 0.0  # of hidden matrices
    penalty_weight: Weight = 0.0  # of each layer's largest singular value and each norm's largest gain
    grad_clip: Weight = 1.0  # largest gradient norm; 0 turns it off

    vae_steps: Whole = 100_000  # updates of stage one, which trains the VAE
    vae_lr: Positive = 5e-4  # this and the next four are stage one's lr, lr_warmup and so on
    vae_lr_warmup: Whole = 1000
    vae_decay_it: Count = 100_000
    vae_decay_rate: Positive = 0.1
    vae_cosine_steps: Whole = 0
    global_kl_weight: Weight = 0.01  # of the global latent's KL, as a mean over its numbers
    points_kl_weight: Weight = 0.005  # of the latent points'
    kl_ramp_steps: Whole = 50_000  # over which both weights rise from 0
    outline_weight: Weight = 1.0  # of the distance between the global latent's outline and the cloud
    vae_selection_metric: Literal["loss", "chamfer", "l1"] = "loss"  # selects model_best.pt in stage one

    lr: Positive = 2e-4  # the peak rate of stage two, whose updates count from its own start
    lr_warmup: Whole = 1000  # updates over which the rate rises from 0
    decay_it: Count = 400_000  # the rate then falls by the factor decay_rate in every so many updates
    decay_rate: Positive = 0.1
    cosine_steps: Whole = 0  # above 0, a cosine of this length replaces the exponential decay
    lr_floor: Fraction = 0.0  # where either stage's cosine ends, as a share of its rate
    joint_vae_lr: Weight = 0.0  # above 0, the VAE trains on, at this peak rate
    ema_decay: Fraction = 0.9999  # of the priors' moving average, which samples
    global_draws: Count = 8  # of time and noise for each global latent, whose prior is cheap
    global_log_noise: tuple[float, Positive] = (0.0, 1.2)  # mean and deviation of log(noise / signal)
    points_log_noise: tuple[float, Positive] = (-1.2, 1.3)  # the same for the latent points
    condition_drop: Fraction = 0.1  # the share of shapes that train without their condition
    distances: tuple[Literal["emd", "emd_sq"], ...] = ()  # for more scores beside Chamfer's
    eval_draws: Count = 1  # of samples, whose scores are averaged
    model_selection_metric: Literal["1nna", "mmd", "cov", "points_denoising"] = "1nna"  # selects it in stage two
    model_selection_mode: Literal["maximize", "minimize"] = "minimize"

    mixed_prec: bool = True  # bf16 on a GPU, or fp16 if it lacks that; nothing on a CPU
    compile: bool = False  # torch.compile the model for training
    num_workers: Whole = field(default_factory=spare_cores)  # loader processes of each rank
    max_bad_records: Whole = 0  # damaged training records that one job may replace by the next
    print_every: Whole = 100  # updates between log lines; for this and the next four, 0 means not periodically
    validate_every: Whole = 25_000
    visualize_every: Whole = 25_000
    checkpoint_every: Whole = 1000  # model.pt
    backup_every: Whole = 25_000  # model_<it>.pt
    keep_backups: Whole = 0  # 0 keeps all
    picture_size: Count = 192  # in pixels
    speed_test_steps: Count = 100  # that --speed_test times


@dataclass
class Config:
    seed: Whole = 0  # of the weights, the data's order and all noise
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)

    may_change: ClassVar = (  # on a resume, as all of `training` may
        *("data.path", "data.cache_dir", "data.num_points", "data.up", "data.eval_shapes", "data.eval_in_box"),
        *("data.renders", "model.prior.encoder", "model.sampler."),
    )

    def __post_init__(self) -> None:
        data = self.data
        model = self.model
        training = self.training
        require(data.dataset != "demo" or not data.path, f"data.dataset is demo, yet the data path is {data.path}")
        widths = {"vae.global_width": model.vae.global_width, "vae.width": model.vae.width}
        widths["prior.width"] = model.prior.width
        for key, width in widths.items():
            require(width % model.head_width == 0, f"model.{key} must be a multiple of model.head_width")
        require(model.prior.voxels <= 64, "model.prior.voxels must be at most 64")
        require(model.sampler.kappa <= 1, "model.sampler.kappa must be at most 1")
        can_guide = training.condition_drop or not model.sampler.is_guided
        require(can_guide, "model.sampler.guidance must be 1 if training.condition_drop is 0")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        require(training.vae_decay_rate <= 1, "training.vae_decay_rate must be at most 1")
        mode = "maximize" if training.model_selection_metric == "cov" else "minimize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------


class Latents(NamedTuple):
    """A value for each level of the hierarchy: latents, or their noise, times or errors."""

    global_latent: Tensor  # [B, 1, G]
    points: Tensor  # [B, P, C]


class Batch(NamedTuple):
    """It holds all the random numbers of a step, so that the model draws none."""

    points: Tensor  # [B, P, 3], in the data's coordinates
    condition: Tensor  # [B, K], and zeros where it is dropped
    posterior_noise: Latents  # to draw from the VAE's posteriors
    noise: Latents  # for the priors; the global one is [B, draws, G]
    angles: Latents  # the priors' times: [B, draws, 1] and [B, 1, 1]
    it: int  # for the KL's ramp


def open_shapes(data: DataConfig) -> list[Shape]:
    """The clouds of all splits."""
    if data.dataset == "demo":
        shapes = of_categories(built_in_clouds(data.demo_shapes), data.categories)
    else:
        shapes = folder_clouds(data.path, data.cache_dir, data.categories)
    return [shape._replace(rescale=data.rescale) for shape in shapes]


def latent_sizes(config: Config, draws: int = 1) -> list[tuple[int, int]]:
    """The tokens and channels of a cloud's global latent, taken `draws` times, and of its latent points."""
    vae = config.model.vae
    return [(draws, vae.global_size), (config.data.num_points, 3 + vae.point_features)]


def normal(rngs: Sequence[np.random.Generator], size: tuple[int, int]) -> Tensor:
    """Noise [B, *size], each item's from its own generator."""
    return torch.from_numpy(np.stack([rng.standard_normal(size, np.float32) for rng in rngs]))


def draw_angles(rngs: Sequence[np.random.Generator], count: int, log_noise: tuple[float, float]) -> Tensor:
    """Times [B, count, 1] at which log(noise / signal) is normal. That ratio is the angle's tangent."""
    mean, deviation = log_noise
    return (mean + deviation * normal(rngs, (count, 1))).exp().atan()


def add_noise(points: Tensor, condition: Tensor, config: Config, rngs: Sequence[np.random.Generator], it: int) -> Batch:
    training = config.training
    posterior_noise = Latents(*(normal(rngs, size) for size in latent_sizes(config)))
    noise = Latents(*(normal(rngs, size) for size in latent_sizes(config, training.global_draws)))
    global_angles = draw_angles(rngs, training.global_draws, training.global_log_noise)
    points_angles = draw_angles(rngs, 1, training.points_log_noise)
    return Batch(points, condition, posterior_noise, noise, Latents(global_angles, points_angles), it)


def make_batch(shapes: Sequence[Shape], conditions: Conditions, config: Config, positions: range) -> Batch:
    """Each cloud and its noise depend only on the seed and its position in the endless stream."""
    training = config.training

    def read(rng: np.random.Generator, index: int) -> tuple[Tensor, Tensor]:
        return draw_points(shapes[index], config.data.num_points, rng), conditions.of([shapes[index]], rng)

    rngs = [random_for(config.seed, "train", *divmod(position, training.batch_size)) for position in positions]
    examples = []
    for position, rng in zip(positions, rngs, strict=True):
        index = item_at(position, config.seed, (len(shapes),))
        examples.append(read_or_next(partial(read, rng), index, len(shapes)))
    points, condition = map(torch.cat, zip(*examples, strict=True))
    batch = add_noise(points, condition, config, rngs, it=positions.start // training.batch_size)
    is_kept = torch.tensor([rng.random() >= training.condition_drop for rng in rngs])
    return batch._replace(condition=condition * is_kept[:, None])


# ---- Networks --------------------------------------------------------------------------------------------------------


def zeroed(layer: nn.Module) -> nn.Module:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def waves(values: Tensor, frequencies: Tensor) -> Tensor:
    """Fourier features: a sine and a cosine of each value at each frequency."""
    phases = (values[..., None] * frequencies).flatten(-2)
    return torch.cat([phases.sin(), phases.cos()], -1)


def mlp(fan_in: int, hidden: int, fan_out: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(fan_in, hidden), nn.SiLU(), nn.Linear(hidden, fan_out))


class Attention(nn.Module):
    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.to_qkv = nn.Linear(width, 3 * width)
        self.to_out = zeroed(nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.to_qkv(x).unflatten(2, (3, -1, self.head_width)).unbind(2)  # each [B, N, heads, d]
        out = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in qkv))
        return self.to_out(out.transpose(1, 2).flatten(2))


class Residual(nn.Module):
    """Adds `inner` of the normalised tokens, which a context [B, 1 or N, W] scales and shifts."""

    def __init__(self, width: int, inner: nn.Module, has_context: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.inner = inner
        self.modulation = zeroed(nn.Linear(width, 2 * width)) if has_context else None

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        normed = self.norm(x)
        if self.modulation:
            scale, shift = self.modulation(context).chunk(2, 2)
            normed = torch.addcmul(shift, normed, 1 + scale)
        return x + self.inner(normed)


class Network(nn.Module):
    """Tokens [B, N, fan_in] to [B, N, fan_out], given a context [B, 1 or N, context_size], unless that size is 0.

    With a `config` it is a transformer over a set of points, whose first three channels are their positions. Without
    one it is a residual MLP, and each token stands alone.
    """

    def __init__(
        self, fan_in: int, fan_out: int, width: int, blocks: int, context_size: int, config: ModelConfig | None
    ) -> None:
        super().__init__()
        octaves = config.octaves if config else 0
        self.frequencies = nn.Buffer(2.0 ** torch.arange(octaves), persistent=False)
        self.embed = nn.Linear(fan_in + 2 * 3 * octaves, width)  # with the position's Fourier features
        self.context = nn.Sequential(*mlp(context_size, 2 * width, width), nn.SiLU()) if context_size else None
        self.layers = nn.ModuleList()
        for _ in range(blocks):
            inners: list[nn.Module] = [Attention(width, config.head_width)] if config else []
            feed_forward = mlp(width, 2 * width, width)
            zeroed(feed_forward[-1])  # so that each block starts as the identity
            self.layers.extend(Residual(width, inner, context_size > 0) for inner in (*inners, feed_forward))
        self.out = nn.Linear(width, fan_out)

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        x = self.embed(torch.cat([tokens, waves(tokens[..., :3], self.frequencies)], 2)).float()
        context = self.context(context) if self.context else None
        for layer in self.layers:
            x = layer(x, context)
        with torch.autocast(x.device.type, enabled=False):  # half precision would put the output's positions on a grid
            return self.out(x)


# ---- The VAE ---------------------------------------------------------------------------------------------------------

SKIP_WEIGHT = 0.01  # LION's: a network's output counts this much beside the points that bypass it
GLOBAL_LOG_DEVIATION = -2  # where the posteriors start
POINTS_LOG_DEVIATION = -6


class Posterior(NamedTuple):
    mean: Tensor
    log_deviation: Tensor

    def draw(self, noise: Tensor) -> Tensor:
        return self.mean + self.log_deviation.exp() * noise

    def kl(self) -> Tensor:
        """From the standard normal, for each number."""
        return (self.mean.square() + (2 * self.log_deviation).exp() - 1) / 2 - self.log_deviation


class VAE(nn.Module):
    """The latent points start as the cloud itself, with very little noise, and the decoder as the identity."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        vae = config.vae
        channels = 3 + vae.point_features  # of a latent point
        features = 2 * vae.global_width  # of each point, which are then pooled in two ways
        pooled = 2 * features
        self.global_encoder = Network(3, features, vae.global_width, vae.global_blocks, context_size=0, config=config)
        self.global_head = nn.Sequential(nn.LayerNorm(pooled), *mlp(pooled, pooled, 2 * vae.global_size))
        self.points_encoder = Network(3, 2 * channels, vae.width, vae.blocks, vae.global_size, config)
        self.decoder = Network(channels, 3, vae.width, vae.blocks, vae.global_size, config)
        self.outline = Network(vae.global_size, 3 * vae.outline_points, pooled, blocks=1, context_size=0, config=None)

    def encode(self, points: Tensor, noise: Latents) -> tuple[Latents, list[Posterior]]:
        """Latents of normalised points, and the two posteriors that they were drawn from."""
        features = self.global_encoder(points)
        pooled = torch.cat([features.amax(1), features.mean(1)], 1)
        mean, log_deviation = self.global_head(pooled).float().chunk(2, 1)
        mean = F.normalize(mean, dim=1) * math.sqrt(mean.shape[1])  # the scale that the prior's noise is made for
        global_posterior = Posterior(mean[:, None], log_deviation[:, None] + GLOBAL_LOG_DEVIATION)
        global_latent = global_posterior.draw(noise.global_latent)

        change, log_deviation = self.points_encoder(points, global_latent).chunk(2, 2)
        bypass = F.pad(points, (0, change.shape[2] - 3))  # with features of 0
        points_posterior = Posterior(bypass + SKIP_WEIGHT * change, log_deviation + POINTS_LOG_DEVIATION)
        latent_points = points_posterior.draw(noise.points)
        return Latents(global_latent, latent_points), [global_posterior, points_posterior]

    def decode(self, latents: Latents) -> Tensor:
        return latents.points[..., :3] + SKIP_WEIGHT * self.decoder(latents.points, latents.global_latent)

    def draw_outline(self, global_latent: Tensor) -> Tensor:
        """A rough cloud from the global latent alone. It serves only the loss, which makes that latent informative."""
        return self.outline(global_latent).view(len(global_latent), -1, 3)


# ---- The priors ------------------------------------------------------------------------------------------------------

VOXEL_FEATURES = 16  # at each cell of a voxel condition
POOLED_SIDE = 4  # to which that grid is pooled, for its code
TIME_FREQUENCIES = 16
LEAST_ANGLE = 0.02  # keeps the logarithm of a time finite


class Features(NamedTuple):
    """A condition as the priors read it."""

    code: Tensor  # [B, 1, E]; without conditions, E is 0
    near: Callable[[Tensor], Tensor] | None = None  # voxels: from latent positions [B, P, 3] to the features there


class Conditioner(nn.Module):
    """Reads a condition into a code. A voxel grid also gives features that each latent point reads where it stands."""

    def __init__(self, prior: PriorConfig) -> None:
        super().__init__()
        size = condition_size(prior)
        self.code_size = prior.code_size if size else 0
        self.side = prior.voxels if prior.condition == "voxels" else 0
        if self.side:
            first = nn.Conv3d(1, VOXEL_FEATURES // 2, 3, padding=1)
            second = nn.Conv3d(VOXEL_FEATURES // 2, VOXEL_FEATURES, 3, padding=1)
            self.convs = nn.Sequential(first, nn.SiLU(), second)
            self.box = nn.Buffer(torch.tensor(prior.voxel_box), persistent=False)
            size = POOLED_SIDE**3 * VOXEL_FEATURES + 1
        self.to_code = mlp(size, 2 * self.code_size, self.code_size) if size else nn.Identity()

    def forward(self, condition: Tensor, denormalise: Callable[[Tensor], Tensor]) -> Features:
        """`denormalise` takes latent positions to the data's coordinates."""
        if not self.side:
            return Features(self.to_code(condition)[:, None])
        cells, is_given = condition.split([self.side**3, 1], 1)
        grid = self.convs(cells.reshape(-1, 1, self.side, self.side, self.side)).float()

        def near(positions: Tensor) -> Tensor:
            centre, half_width = self.box.split([3, 1])
            places = ((denormalise(positions) - centre) / half_width).flip(2)  # grid_sample takes z, y, x
            return F.grid_sample(grid, places[:, None, None], align_corners=False)[:, :, 0, 0].mT

        pooled = F.adaptive_avg_pool3d(F.silu(grid), POOLED_SIDE).flatten(1)
        return Features(self.to_code(torch.cat([pooled, is_given], 1))[:, None], near)


class Denoiser(nn.Module):
    """Predicts the velocity of noisy tokens [B, N, C] at `angles` [B, 1 or N, 1].

    It is given a `code` [B, 1, code_size] for all tokens, and perhaps what is `known` [B, N, known_size] of each, which
    starts with its position. `config` is as for `Network`.
    """

    def __init__(
        self, channels: int, width: int, blocks: int, code_size: int, config: ModelConfig | None, known_size: int = 0
    ) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.logspace(-2, 3, TIME_FREQUENCIES, base=2), persistent=False)
        context_size = 2 * TIME_FREQUENCIES + code_size
        self.network = Network(known_size + channels, channels, width, blocks, context_size, config)
        zeroed(self.network.out)

    def forward(self, noisy: Tensor, angles: Tensor, code: Tensor, known: Tensor | None = None) -> Tensor:
        times = waves((angles + LEAST_ANGLE).log(), self.frequencies)
        context = torch.cat([times, code.expand(-1, angles.shape[1], -1)], 2)
        tokens = noisy if known is None else torch.cat([known, noisy], 2)
        return self.network(tokens, context)


def diffuse(clean: Tensor, noise: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """A latent turns from clean at angle 0 to pure noise at pi/2. Returns where it is, and its velocity there."""
    noisy = angles.cos() * clean + angles.sin() * noise
    velocity = angles.cos() * noise - angles.sin() * clean
    return noisy, velocity


class Priors(nn.Module):
    """The first is an MLP over the global latent. The second is a transformer over the latent points, given that."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        prior = config.prior
        global_size = config.vae.global_size
        channels = 3 + config.vae.point_features
        self.conditioner = Conditioner(prior)
        code_size = self.conditioner.code_size
        known_size = 3 + VOXEL_FEATURES if prior.condition == "voxels" else 0
        self.whole = Denoiser(global_size, prior.global_width, prior.global_blocks, code_size, config=None)
        self.points = Denoiser(channels, prior.width, prior.blocks, global_size + code_size, config, known_size)

    def first(self, noisy: Tensor, angles: Tensor, features: Features) -> Tensor:
        return self.whole(noisy, angles, features.code)

    def second(self, noisy: Tensor, angles: Tensor, features: Features, global_latent: Tensor) -> Tensor:
        positions = noisy[..., :3]
        known = torch.cat([positions, features.near(positions)], 2) if features.near else None
        return self.points(noisy, angles, torch.cat([global_latent, features.code], 2), known)

    def forward(self, latents: Latents, batch: Batch, features: Features) -> Latents:
        """The errors of both predicted velocities. The one global latent is broadcast over its draws of noise."""
        angles = batch.angles
        noisy, velocity = diffuse(latents.global_latent, batch.noise.global_latent, angles.global_latent)
        global_error = self.first(noisy, angles.global_latent, features) - velocity
        noisy, velocity = diffuse(latents.points, batch.noise.points, angles.points)
        points_error = self.second(noisy, angles.points, features, latents.global_latent) - velocity
        return Latents(global_error, points_error)


# ---- The model, its loss and its optimizer ---------------------------------------------------------------------------


class Output(NamedTuple):
    """A part that was not run leaves its fields None."""

    points: Tensor  # [B, P, 3], normalised, as are the next two
    decoded: Tensor | None
    outline: Tensor | None
    posteriors: list[Posterior]
    errors: Latents | None  # of the priors
    penalty: Tensor | None = None


class LION(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.vae = VAE(config.model)
        self.priors = Priors(config.model)
        self.average = copy.deepcopy(self.priors).requires_grad_(False)  # evaluation and sampling use this one
        self.shift = nn.Buffer(torch.zeros(3))  # the training set's mean,
        self.scale = nn.Buffer(torch.ones(()))  # and its standard deviation
        self.learners: list[nn.Module] = [self.vae]  # the parts that this stage trains; `begin_stage` sets them
        self.penalised = config.training.penalty_weight > 0

    def fit(self, shapes: Sequence[Shape]) -> None:
        mean, deviation = measure_points(shapes)
        self.shift.copy_(mean)
        self.scale.copy_(deviation)

    def normalise(self, points: Tensor) -> Tensor:
        return (points - self.shift) / self.scale

    def denormalise(self, points: Tensor) -> Tensor:
        return points * self.scale + self.shift

    def decode(self, latents: Latents) -> Tensor:
        """Clouds [B, P, 3] in the data's coordinates."""
        return self.denormalise(self.vae.decode(latents))

    def run(self, batch: Batch, decode: bool, priors: Priors | None) -> Output:
        """Encode a batch. With `decode`, decode it again, and with `priors`, find their errors."""
        points = self.normalise(batch.points)
        latents, posteriors = self.vae.encode(points, batch.posterior_noise)
        decoded = self.vae.decode(latents) if decode else None
        outline = self.vae.draw_outline(latents.global_latent) if decode else None
        errors = None
        if priors:
            fixed = Latents(latents.global_latent.detach(), latents.points.detach())  # they do not train the VAE
            errors = priors(fixed, batch, priors.conditioner(batch.condition, self.denormalise))
        return Output(points, decoded, outline, posteriors, errors)

    def forward(self, batch: Batch) -> Output:
        """Run only the parts that learn."""
        priors = self.priors if self.priors in self.learners else None
        output = self.run(batch, decode=self.vae in self.learners, priors=priors)
        if self.penalised:
            penalties = [weight_penalty(part) for part in self.learners]
            output = output._replace(penalty=torch.stack(penalties).sum())
        return output


def outline_error(outline: Tensor, points: Tensor) -> Tensor:
    """The mean distance to the nearest point, summed over both directions."""
    with torch.no_grad():
        distances = torch.cdist(outline, points)

    def mean_distance(sources: Tensor, targets: Tensor, nearest: Tensor) -> Tensor:
        return (sources - targets.gather(1, nearest[..., None].expand(-1, -1, 3))).norm(dim=2).mean()

    return mean_distance(outline, points, distances.argmin(2)) + mean_distance(points, outline, distances.argmin(1))


def compute_loss(output: Output, batch: Batch, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the batch. "loss" is minimised, and every entry is logged."""
    terms: dict[str, tuple[float, Tensor]] = {}  # each with its weight
    if output.decoded is not None and output.outline is not None:
        ramp = batch.it / training.kl_ramp_steps if batch.it < training.kl_ramp_steps else 1
        global_posterior, points_posterior = output.posteriors
        terms["l1"] = 1, (output.decoded - output.points).abs().mean()
        terms["outline"] = training.outline_weight, outline_error(output.outline, output.points)
        terms["global_kl"] = ramp * training.global_kl_weight, global_posterior.kl().mean()
        terms["points_kl"] = ramp * training.points_kl_weight, points_posterior.kl().mean()
    if output.errors is not None:
        terms["global_denoising"] = 1, output.errors.global_latent.square().mean()
        terms["points_denoising"] = 1, output.errors.points.square().mean()
    if output.penalty is not None:
        terms["penalty"] = training.penalty_weight, output.penalty
    loss = torch.stack([weight * term for weight, term in terms.values()]).sum()
    return {"loss": loss} | {name: term for name, (_, term) in terms.items()}


def hidden_matrices(part: nn.Module) -> list[Tensor]:
    """The weights that Muon and weight decay take: the matrices inside residual blocks."""
    inners = [module.inner for module in part.modules() if isinstance(module, Residual)]
    return [weight for inner in inners for weight in inner.parameters() if weight.ndim == 2]


def make_optimizer(model: LION, training: TrainingConfig) -> Optimizer:
    """Four groups: the VAE's other weights and its hidden matrices, then the priors'."""
    groups: list[dict[str, Any]] = []
    for part in (model.vae, model.priors):
        matrices = hidden_matrices(part)
        taken = set(matrices)
        others = [weight for weight in part.parameters() if weight not in taken]
        groups.append({"params": others, "weight_decay": 0.0})
        groups.append({"params": matrices, "weight_decay": training.weight_decay})
    if training.optimizer == "muon":
        return Muon.from_groups(others=groups[::2], matrices=groups[1::2], betas=training.betas)
    if training.optimizer == "adamax":
        return Adamax(groups, betas=training.betas)
    return torch.optim.AdamW(groups, betas=training.betas, fused=True)


def begin_stage(model: LION, optimizer: Optimizer, training: TrainingConfig, it: int) -> None:
    """Choose the parts that learn after `it` updates, and how fast. DDP must wrap the model anew after this."""
    if it < training.vae_steps:
        lr_factors = {model.vae: 1.0, model.priors: 0.0}
    else:
        lr_factors = {model.vae: training.joint_vae_lr / training.lr, model.priors: 1.0}
    model.learners = [part for part, factor in lr_factors.items() if factor]
    for part, factor in lr_factors.items():
        part.requires_grad_(factor > 0)
        own = set(part.parameters())
        for group in optimizer.param_groups:
            if own.issuperset(group["params"]):
                group["lr_factor"] = factor


def update_average(model: LION, training: TrainingConfig, it: int) -> None:
    """Until the decay reaches `ema_decay`, the average spans about the last tenth of stage two."""
    done = max(it - training.vae_steps, 0)  # --speed_test counts from 0 in each stage
    update = get_ema_multi_avg_fn(decay=min(training.ema_decay, done / (done + 10)))
    update(list(model.average.parameters()), list(model.priors.parameters()), done)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    lacks_bf16 = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if lacks_bf16 else torch.bfloat16, enabled)


def make_scaler(training: TrainingConfig, device: torch.device) -> GradScaler:
    return GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)


# ---- Sampling --------------------------------------------------------------------------------------------------------


def ddim(velocity: Velocity, noise: Callable[[], Tensor], steps: int, power: int, kappa: float) -> Tensor:
    """Song et al. 2021, eq. 12 and 16. With kappa 1 each step draws from the posterior, as Ho et al. 2020 do."""
    x = noise()
    angles = [math.pi / 2 * (i / steps) ** power for i in range(steps, -1, -1)]
    for now, then in ranks.until_stopped(pairwise(angles)):
        v = velocity(x, x.new_full((len(x), 1, 1), now))
        clean = math.cos(now) * x - math.sin(now) * v  # these two invert `diffuse`
        old_noise = math.sin(now) * x + math.cos(now) * v
        renewed = kappa**2 * (1 - (math.tan(then) / math.tan(now)) ** 2)  # the share of the noise's variance
        new_noise = math.sqrt(1 - renewed) * old_noise
        if kappa:
            new_noise = new_noise + math.sqrt(renewed) * noise()
        x = math.cos(then) * clean + math.sin(then) * new_noise
    return x


def run_sampler(velocity: Velocity, unit_noise: Callable[[], Tensor], sampler: SamplerConfig) -> tuple[Tensor, Tensor]:
    """Clean tokens [B, N, C], and the network evaluations [B] that each item took."""

    def noise() -> Tensor:
        return sampler.temperature * unit_noise()

    if sampler.method == "ode":  # the probability flow is the predicted velocity itself
        return solve_to_zero(velocity, noise(), math.pi / 2, sampler.tolerance)
    if sampler.method == "ancestral":
        steps = sampler.ancestral_steps
        x = ddim(velocity, noise, steps, power=1, kappa=1)
    else:
        steps = sampler.steps
        x = ddim(velocity, noise, steps, power=2 if sampler.spacing == "quadratic" else 1, kappa=sampler.kappa)
    return x, x.new_full((len(x),), steps)


def guided(model: LION, prior: Callable[..., Tensor], conditions: Tensor, guidance: float) -> tuple[Velocity, int]:
    """Classifier-free guidance (Ho and Salimans 2022, eq. 6), and how many predictions it sums."""
    guidance = guidance if conditions.any() else 1
    weighted = [(guidance, conditions), (1 - guidance, torch.zeros_like(conditions))]
    terms = [(weight, model.average.conditioner(each, model.denormalise)) for weight, each in weighted if weight]

    def velocity(x: Tensor, angles: Tensor) -> Tensor:
        return torch.stack([weight * prior(x, angles, features) for weight, features in terms]).sum(0)

    return velocity, len(terms)


@torch.no_grad()
def sample_batch(model: LION, config: Config, conditions: Tensor, numbers: range) -> Samples:
    """The samples of these numbers, which take turns at the `conditions` [N, K]."""
    model.eval()
    sampler = config.model.sampler
    device = model.scale.device
    whole_batch = range(numbers.start, numbers.start + sampler.batch_size)  # so that no rounding depends on the count
    rngs = [random_for(config.seed, "sample", number) for number in whole_batch]
    conditions = conditions[[number % len(conditions) for number in whole_batch]].to(device)

    def sample(prior: Callable[..., Tensor], size: tuple[int, int], guidance: float) -> tuple[Tensor, Tensor]:
        velocity, cost = guided(model, prior, conditions, guidance)
        clean, steps = run_sampler(velocity, lambda: normal(rngs, size).to(device), sampler)
        return clean, cost * steps

    global_size, points_size = latent_sizes(config)
    global_guidance = sampler.guidance if sampler.global_guidance is None else sampler.global_guidance
    with autocast(config.training, device):
        global_latent, first_cost = sample(model.average.first, global_size, global_guidance)
        second = partial(model.average.second, global_latent=global_latent)
        points, second_cost = sample(second, points_size, sampler.guidance)
        clouds = model.decode(Latents(global_latent, points))
    return Samples(clouds, global_latent, points, first_cost + second_cost)


def draw_samples(
    model: LION, config: Config, count: int, conditions: Tensor, shared: bool = True
) -> tuple[Samples, dict]:
    """With the sampler's report, in which the latent points' moments are those of their positions."""
    sample = partial(sample_batch, model, config, conditions)
    return in_batches(sample, count, config.model.sampler.batch_size, shared, channels=slice(3))


# ---- Evaluation and pictures -----------------------------------------------------------------------------------------


@torch.no_grad()
def reconstruct(
    model: LION, shape: Shape, conditions: Conditions, config: Config, with_priors: bool, all_points: bool
) -> Iterator[tuple[Batch, Any]]:
    """A batch and its `Output` for a piece of a shape, or for enough pieces to hold all its points."""
    model.eval()
    device = model.scale.device
    rng = random_for("fixed", shape.digest)
    for piece in ranks.until_stopped(draw_points(shape, config.data.num_points, rng, all_points).split(1)):
        batch = add_noise(piece, conditions.of([shape]), config, [rng], it=config.training.kl_ramp_steps)
        batch = to_device(batch, device)
        with autocast(config.training, device):
            output = model.run(batch, decode=True, priors=model.average if with_priors else None)
        yield batch, output


def evaluate(model: LION, sets: ShapeSets, config: Config, with_priors: bool, full_scale: bool) -> Iterator[Row]:
    """Each held-out shape's losses and the Chamfer distance of its reconstruction, and then the samples' scores."""
    for index in ranks.until_stopped(ranks.progress(ranks.my_share(range(len(sets.held_out))), "evaluating")):
        shape = sets.held_out[index]
        pieces = []
        for batch, output in reconstruct(model, shape, sets.conditions, config, with_priors, full_scale):
            scores = {"chamfer": chamfer(batch.points[0], model.denormalise(output.decoded))}
            scores |= compute_loss(output, batch, config.training)
            pieces.append({name: score.item() for name, score in scores.items()})
        yield Row((index,), {"shape": shape.name}, ranks.mean_of(pieces))
    if with_priors and sets.held_out:
        yield sets.score_samples(partial(draw_samples, model, config))


def visualize(model: LION, shapes: Sequence[Shape], conditions: Conditions, config: Config) -> Image | None:
    """Up to eight real shapes, as the VAE reconstructs them."""
    groups = []
    for shape in shapes[:8]:
        for _, output in reconstruct(model, shape, conditions, config, with_priors=False, all_points=False):
            groups.append({"input": output.points[0], "reconstructed": output.decoded[0], "outline": output.outline[0]})
    return sheet(groups, config.training.picture_size, config.data.up)


def contact_sheet(samples: Samples, prompts: Sequence[Prompt], config: Config) -> Image | None:
    """Up to 64 samples, each beside the prompt that it was given, or else beside its latent points."""
    groups = []
    for number, cloud in enumerate(samples.clouds[:64]):
        latent_points = {} if prompts else {"latent points": samples.points[number, :, :3]}
        groups.append({f"sample {number}": cloud} | latent_points)
    return sheet(groups, config.training.picture_size, config.data.up, prompts)


# ---- Using a trained model, with --sample or from Python -------------------------------------------------------------


def load_run(folder: Path | str, device: torch.device | str = "cpu") -> tuple[LION, Config]:
    """The model in a run folder's model.pt, and its config."""
    config = read_config(Config, Path(folder, "config.yaml"))
    model = LION(config)
    path = Path(folder, "model.pt")
    load_state(model, read_checkpoint(path)["model"], path)
    return model.to(device).eval().requires_grad_(False), config


@torch.no_grad()
def encode_file(model: LION, config: Config, path: Path | str) -> Latents:
    """The means of the latents of a cloud or of a mesh's surface, as a batch of one."""
    shape = read_shape(Path(path).expanduser())._replace(rescale=config.data.rescale)
    points = draw_points(shape, config.data.num_points, random_for("encode")).to(model.scale.device)
    no_noise = points.new_zeros(())
    latents, _ = model.vae.encode(model.normalise(points), Latents(no_noise, no_noise))
    return latents


def read_prompt(model: LION, config: Config, text: str | None) -> tuple[Tensor, list[Prompt]]:
    """What --condition takes, as a condition [1, K] and as a contact sheet shows it."""
    condition, prompts = read_condition(text, config, trained_with=asdict(config))
    return condition.to(model.scale.device), prompts


def generate(model: LION, config: Config, count: int, conditions: Tensor | None = None) -> tuple[Samples, dict]:
    """The first `count` samples, on the CPU, and the sampler's report. All ranks call."""
    has_trained = model.average.points.network.out.weight.any()  # it starts at zero
    require(has_trained, "these weights hold only a VAE; train past training.vae_steps before you sample")
    return draw_samples(model, config, count, read_prompt(model, config, None)[0] if conditions is None else conditions)


def write_shapes(model: LION, samples: Samples, data: DataConfig, folder: Path, picture: Image | None = None) -> None:
    """A PLY file for each sample, with its points in random order. All ranks call."""
    export(folder, samples, lambda place: write_samples(place, samples.clouds.numpy()), picture)


def export_samples(model: LION, config: Config, run: Run) -> None:
    condition, prompts = read_condition(run.args.condition, config, trained_with=run.stored["config"])
    samples, report = generate(model, config, run.args.sample, condition)
    write_shapes(model, samples, config.data, run.folder / "samples", contact_sheet(samples, prompts, config))
    ranks.say(json.dumps(report))


# ---- Training --------------------------------------------------------------------------------------------------------


def parse_args() -> argparse.Namespace:
    usage = "%(prog)s [CONFIG [DATAPATH]] [flags] [section.key=value ...]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add("config", nargs="?", type=Path, default=CONFIGS / "prior_demo.yaml", help="a YAML file (default: the demo's)")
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
    add("--sample", type=int, metavar="N", help="write N new shapes into samples/ and exit")
    add("--condition", metavar="X", help="with --sample, what to make; model.prior.condition says of which kind")
    overrides, rest = split_overrides(sys.argv[1:], parser)
    args = parser.parse_intermixed_args(rest, argparse.Namespace(overrides=overrides))
    args.exports = args.sample
    require(args.sample is None or args.sample >= 1, "--sample must be at least 1")
    require(args.condition is None or args.sample, "--condition needs --sample N")
    is_unquoted = args.condition and args.datapath and not os.path.isdir(args.datapath)
    require(not is_unquoted, f"{args.datapath} is no folder of data; a --condition of several words needs quotes")
    args.evalnow |= args.exit_after == 0
    if args.profile and args.speed_test is None:
        args.speed_test = 1
    return args


def get_lr(it: int, training: TrainingConfig) -> float:
    """The rate of the update that follows `it` finished ones. Each stage has a linear warm-up, then a decay."""

    def schedule(done: int, lr: float, warmup: int, decay_it: int, decay_rate: float, cosine_steps: int) -> float:
        if done < warmup:
            return lr * done / warmup
        if cosine_steps:
            left = (1 + math.cos(math.pi * min((done - warmup) / cosine_steps, 1))) / 2
            return lr * (training.lr_floor + (1 - training.lr_floor) * left)
        return lr * decay_rate ** ((done - warmup) / decay_it)

    if it < training.vae_steps:
        decay = training.vae_decay_it, training.vae_decay_rate, training.vae_cosine_steps
        return schedule(it, training.vae_lr, training.vae_lr_warmup, *decay)
    decay = training.decay_it, training.decay_rate, training.cosine_steps
    return schedule(it - training.vae_steps, training.lr, training.lr_warmup, *decay)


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


def stage_step(model: LION, optimizer: Optimizer, scaler: GradScaler, config: Config, start: int) -> Callable:
    """`train_step` as a function of (batch, it), for the stage that follows `start` updates."""
    training = config.training
    begin_stage(model, optimizer, training, start)
    wrapped = wrap_model(model, training, model.scale.device)

    def step(batch: Batch, it: int, end_phase: Callable[[str], None] = lambda phase: None) -> dict[str, float] | None:
        losses = train_step(wrapped, optimizer, scaler, config, batch, it, end_phase)
        if losses and start >= training.vae_steps:
            update_average(model, training, it)
            end_phase("update")
        return losses

    return step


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


def check_stages(training: TrainingConfig, run: Run) -> None:
    """A resumed run cannot change its past, and a new one needs a VAE."""
    if run.resumed:
        before = run.stored["config"]["training"]["vae_steps"]
        problem = f"{run.folder} is at it {run.it}, so training.vae_steps must stay {before}"
        require(min(before, run.it) == min(training.vae_steps, run.it), f"{problem}; or use --checkpoint and --outdir")
    elif run.trains and not run.args.speed_test:
        has_vae = training.vae_steps or training.joint_vae_lr or run.stored.get("it") or run.stored.get("started_from")
        require(has_vae, "training.vae_steps is 0, so the VAE would stay untrained; bring one with --checkpoint")


def main() -> None:
    args = parse_args()
    config = load_config(Config, args)
    training = config.training
    device = init_ddp()
    run = Run(args, config)
    check_stages(training, run)
    is_new = run.trains and not run.resumed
    sets = ShapeSets(run, partial(open_shapes, config.data), device)
    if not config.data.rescale:
        check_units(sets.train + sets.held_out if is_new else sets.held_out)

    torch.manual_seed(seed_from(config.seed, "weights"))
    model = LION(config).to(device)
    if is_new:
        model.fit(sets.train)  # the weights of --checkpoint bring their own normalisation, which replaces this
    optimizer = make_optimizer(model, training)
    scaler = make_scaler(training, device)
    run.load(model=model, optimizer=optimizer, scaler=scaler, afresh={"model.prior.": ("priors.", "average.")})

    def has_priors() -> bool:
        vae_steps = training.vae_steps if run.trains else run.stored["config"]["training"]["vae_steps"]
        return max(run.it, 1) > vae_steps

    if args.sample:
        export_samples(model, config, run)
    if args.eval_only:
        run.report(evaluate(model, sets, config, has_priors(), args.full_scale))
    if not run.trains:
        return

    def time_stage(start: int) -> dict:
        return speed_test(step_after(start), batches, training, device, run)

    step_after = partial(stage_step, model, optimizer, scaler, config)
    batches = run.batches(partial(make_batch, sets.train, sets.conditions, config), device)
    if args.speed_test:
        report_stages([training.vae_steps], training.max_it, time_stage)
        return
    step = step_after(run.it)

    def validate() -> None:
        """Stage two's first evaluation takes the name model_best.pt, and stage one's best becomes model_best.1.pt."""
        run.metric = training.model_selection_metric if has_priors() else training.vae_selection_metric
        run.mode = training.model_selection_mode if has_priors() else "minimize"
        run.log_scores(evaluate(model, sets, config, has_priors(), args.full_scale))

    def draw() -> None:
        if has_priors():
            sample = partial(draw_samples, model, config)
            run.log_picture("samples", lambda: contact_sheet(*sets.samples_to_show(sample), config))
        run.log_picture(run.scored_split, partial(visualize, model, sets.held_out, sets.conditions, config))
        run.log_picture("train", partial(visualize, model, sets.train, sets.conditions, config))

    with run:
        if args.evalnow:
            validate()
        if args.visnow:
            draw()
        for it in range(run.it + 1, run.end + 1):
            run.count(step(next(batches), it - 1))
            last = it in (run.end, training.vae_steps)  # of the run, or of stage one

            if last or due(it, training.print_every):
                run.log(lr=get_lr(it - 1, training), epoch=it * training.batch_size / len(sets.train))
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
            if it == training.vae_steps:
                step = step_after(it)


if __name__ == "__main__":
    run_main(main)
