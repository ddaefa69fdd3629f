"""Train a hierarchical VAE over point clouds, then diffusion priors over its latents (Zeng et al. 2022, "LION").

    python train_prior.py                                       the demo: built-in shapes, two minutes on 2 cores
    python train_prior.py configs/prior_cpu.yaml SHAPES         a laptop: both stages in about 30 minutes
    torchrun train_prior.py configs/prior.yaml SHAPES --wandb   2048 points, on GPUs
    python train_prior.py CONFIG --sample 100
    python train_prior.py CONFIG model.prior.condition=class --sample 8 --condition chair
    python train_prior.py configs/prior_primitives_demo.yaml model.vae_checkpoint=runs/vae_demo/model.pt

The VAE gives a cloud one global latent, and each of its points a latent point. It trains for `training.vae_steps`.
Then one prior learns the global latents, and another the latent points, given the global one.

With `model.vae_checkpoint`, the priors make textured meshes on train_vae.py's latents instead (Chen et al. 2024,
"3DTopia-XL"). A token is then a primitive: its position and size, which the first prior makes, and its latent, which
the second makes. That paper denoises them at once.

Departures from LION:
- The networks are set transformers, in place of point-voxel convolutions.
- Time is a continuous angle, which is the cosine schedule, and the priors predict velocity, in place of 1000 steps of
  a linear schedule and noise. Training times are log-normal in the noise level, in place of uniform.
- The global latent must also draw the cloud's outline alone. Else the latent points carry everything, and it is noise.
- The global latent's mean lies on a sphere, so its numbers have unit variance however small its KL weight.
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
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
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

from common.core import ranks, signals
from common.core.checkpoint import check_format, load_state, load_weights, peek, read_torch_file
from common.core.config import CONFIGS, load_config, split_overrides
from common.core.cpu import tune_cpu
from common.core.errors import require, run_main
from common.core.loader import micro_batches, prefetch, to_device, until_stopped
from common.core.order import evenly_spaced, item_at, random_for, random_subset, seed_from
from common.core.schema import Count, Fraction, Free, Positive, Weight, Whole, convert
from common.data.cloud_points import draw_points, measure, rescaled
from common.data.cloud_sets import Cloud, built_in_clouds, folder_clouds
from common.evaluation import pictures, primitive_pictures
from common.evaluation.cloud_judge import Judge
from common.evaluation.cloud_metrics import chamfer
from common.evaluation.cloud_pictures import sheet
from common.formats.clouds import write_samples
from common.geometry.primitives import Primitives
from common.methods import condition_config, conditions, primitive_latents
from common.methods.penalty import weight_penalty
from common.nn.adamax import Adamax
from common.nn.muon import Muon
from common.nn.ode import solve_to_zero
from common.training.log import Log, describe_model, json_row
from common.training.run import Run
from common.training.run_folder import run_folder
from common.training.speed import report_speed

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Literal["shapes", "demo"] = "shapes"
    path: Free[str | None] = None
    cache_dir: Free[str] = "runs/cache"  # for clouds that are not .npy files; runs may share it
    categories: tuple[str, ...] = ()  # folders' names, or ShapeNet's for them; none means all
    num_points: Free[Count] = 2048  # drawn afresh from a cloud at each use
    rescale: bool = False  # centre each shape and make its longest side 1, for files of unrelated sizes
    up: Free[Literal["x", "y", "z"]] = "y"  # in pictures
    eval_shapes: Free[Count] = 1000  # that evaluation takes at most, unless --full-scale
    demo_shapes: Count = 512


@dataclass
class VAEConfig:
    global_size: Count = 128
    point_features: Whole = 1  # of a latent point, after its position
    global_width: Count = 256  # of the global latent's encoder
    global_blocks: Count = 4
    width: Count = 128  # of the latent points' encoder, and of the decoder
    blocks: Count = 4
    outline_points: Count = 512


@dataclass
class PriorConfig:
    global_width: Count = 512  # with primitives, of the prior over their places
    global_blocks: Count = 8
    width: Count = 384  # of the latent points' prior
    blocks: Count = 12
    condition: Literal["none", "class", "voxels", "embedding"] = "none"
    code_size: Count = 64  # into which a condition is read
    voxels: Count = 16  # along the grid's side
    classes: tuple[str, ...] = ()  # this key and the next three are found in the data, unless they are set
    voxel_box: tuple[float, float, float, Positive] | None = None  # the grid's centre, and half its width
    embedding_size: Whole = 0
    embedding_scale: Weight = 0.0


@dataclass
class PrimitivesConfig:
    """A new run copies these from `model.vae_checkpoint`."""

    count: Whole = 0
    latent_size: Whole = 0
    vae: str | None = None  # its config, as JSON


@dataclass
class SamplerConfig:
    method: Free[Literal["ancestral", "ddim", "ode"]] = "ode"
    ancestral_steps: Free[Count] = 1000
    steps: Free[Count] = 100  # ddim
    spacing: Free[Literal["uniform", "quadratic"]] = "quadratic"  # ddim; quadratic steps crowd at low noise
    kappa: Free[Weight] = 1.0  # ddim: 0 adds no noise on the way, and 1 as much as the ancestral sampler
    tolerance: Free[Positive] = 1e-3  # ode
    temperature: Free[Weight] = 1.0
    guidance: Free[Weight] = 1.0  # classifier-free: 0 ignores the condition, and above 1 exaggerates it
    batch_size: Free[Count] = 32  # samples in one pass of one rank


@dataclass
class ModelConfig:
    head_width: Count = 32
    octaves: Whole = 5  # of the Fourier features of a position
    vae: VAEConfig = field(default_factory=VAEConfig)
    vae_checkpoint: Free[str | None] = None  # a model.pt of train_vae.py, which takes the place of `vae`
    primitives: PrimitivesConfig = field(default_factory=PrimitivesConfig)
    prior: PriorConfig = field(default_factory=PriorConfig)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)


@dataclass
class TrainingConfig:
    batch_size: Count = 128  # clouds, over all ranks
    micro_batch_size: Count | None = None  # clouds in one forward pass of one rank; gradients are accumulated
    max_it: Count = 500_000  # of both stages together
    optimizer: Literal["adam", "adamax", "muon"] = "adam"
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    weight_decay: Weight = 0.0  # of hidden matrices
    penalty_weight: Weight = 0.0  # of each layer's largest singular value and each norm's largest gain
    grad_clip: Weight = 1.0  # largest gradient norm; 0 turns it off

    vae_steps: Whole = 100_000  # stage one
    vae_lr: Positive = 5e-4
    vae_lr_warmup: Whole = 1000
    vae_decay_it: Count = 100_000
    vae_decay_rate: Positive = 0.1
    vae_cosine_steps: Whole = 0
    global_kl_weight: Weight = 0.01
    points_kl_weight: Weight = 0.005
    kl_ramp_steps: Whole = 50_000  # over which both weights rise from 0
    outline_weight: Weight = 1.0
    vae_selection_metric: Literal["loss", "chamfer", "l1"] = "loss"

    lr: Positive = 2e-4  # stage two, whose steps count from the join
    lr_warmup: Whole = 1000
    decay_it: Count = 400_000
    decay_rate: Positive = 0.1
    cosine_steps: Whole = 0  # above 0, a cosine of this length replaces the exponential decay
    lr_floor: Fraction = 0.0  # where either stage's cosine ends, as a share of its rate
    joint_vae_lr: Weight = 0.0  # above 0, the VAE trains on, at this peak rate
    ema_decay: Fraction = 0.9999
    global_draws: Count = 8  # of time and noise for each global latent, whose prior is cheap
    global_log_noise: tuple[float, Positive] = (0.0, 1.2)  # mean and deviation of log(noise / signal)
    points_log_noise: tuple[float, Positive] = (-1.2, 1.3)
    condition_drop: Fraction = 0.1  # the share of shapes that train without their condition
    distances: tuple[Literal["emd", "emd_sq"], ...] = ()  # for more scores beside Chamfer's
    eval_draws: Count = 1  # of samples, whose scores are averaged
    model_selection_metric: Literal["1nna", "mmd", "cov", "points_denoising"] = "1nna"
    model_selection_mode: Literal["maximize", "minimize"] = "minimize"

    mixed_prec: bool = True
    compile: bool = False
    num_workers: Whole = 4
    print_every: Whole = 100
    validate_every: Whole = 25_000
    visualize_every: Whole = 25_000
    checkpoint_every: Whole = 1000
    backup_every: Whole = 25_000
    keep_backups: Whole = 0  # 0 keeps all
    picture_size: Count = 192
    speed_test_steps: Count = 100


@dataclass
class Config:
    seed: Whole = 0
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)

    def __post_init__(self) -> None:
        model, training = self.model, self.training
        widths = {"vae.global_width": model.vae.global_width, "vae.width": model.vae.width}
        widths = {"prior.global_width": model.prior.global_width} if model.vae_checkpoint else widths
        for key, width in (widths | {"prior.width": model.prior.width}).items():
            require(width % model.head_width == 0, f"model.{key} must be a multiple of model.head_width")
        if model.vae_checkpoint:
            for key in ("vae_steps", "joint_vae_lr"):
                require(not getattr(training, key), f"training.{key} must be 0, as model.vae_checkpoint brings the VAE")
            require(model.prior.condition != "voxels", "model.prior.condition=voxels is for point clouds only")
        is_idle = self.data.dataset == "demo" and self.data.path
        require(not is_idle, f"data.dataset is demo, which reads no files, yet the data path is {self.data.path}")
        can_guide = training.condition_drop or model.sampler.guidance == 1
        require(can_guide, "model.sampler.guidance must be 1 if training.condition_drop is 0")
        require(model.prior.voxels <= 64, "model.prior.voxels must be at most 64")
        require(model.sampler.kappa <= 1, "model.sampler.kappa must be at most 1")
        for key in ("decay_rate", "vae_decay_rate"):
            require(getattr(training, key) <= 1, f"training.{key} must be at most 1")
        mode = "maximize" if training.model_selection_metric == "cov" else "minimize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------


class Latents(NamedTuple):
    whole: Tensor  # [B, 1, G], the global latent; or [B, P, 4], the primitives' positions and sizes
    points: Tensor  # [B, P, C]


class Batch(NamedTuple):
    points: Tensor  # [B, P, 3], in the data's coordinates; or primitives' tokens [B, P, 4 + C]
    posterior_noise: Latents
    noise: Latents  # for the priors; the global one is [B, draws, G]
    angles: Latents  # the priors' times: [B, draws, 1] and [B, 1, 1]
    it: int
    condition: Tensor | None = None  # [B, K + 1]; the last number is 1, or else all are 0 and say nothing


def open_shapes(data: DataConfig) -> dict[str, list[Cloud]]:
    if data.dataset == "demo":
        shapes = built_in_clouds(data.demo_shapes, data.categories)
    else:
        shapes = folder_clouds(data.path, data.cache_dir, data.categories)
    return {split: list(map(rescaled, clouds)) for split, clouds in shapes.items()} if data.rescale else shapes


def open_meshes(config: Config, vae: "PrimitiveVAE") -> dict[str, list[Cloud]]:
    count = config.model.primitives.count
    return primitive_latents.encoded_shapes(config.data, count, vae.encode, vae.state_dict())


def conditions_of(clouds: Sequence[Cloud], config: Config) -> Tensor | None:
    kind = condition_config.kind_of(config.model.prior)
    return F.pad(torch.from_numpy(np.stack([*map(kind.of, clouds)])), (0, 1), value=1) if kind and clouds else None


def draw_tokens(cloud: Cloud, config: Config, rng: np.random.Generator, whole: bool = False) -> Tensor:
    if config.model.vae_checkpoint:
        return torch.from_numpy(cloud.tokens())[None]
    return draw_points(cloud, config.data.num_points, rng, whole)


def latent_shapes(config: Config) -> tuple[tuple[int, int], tuple[int, int]]:
    vae, primitives = config.model.vae, config.model.primitives
    if config.model.vae_checkpoint:
        return (primitives.count, 4), (primitives.count, primitives.latent_size)
    return (1, vae.global_size), (config.data.num_points, 3 + vae.point_features)


def normal(rngs: Sequence[np.random.Generator], *shape: int) -> Tensor:
    """Noise [B, *shape], each item's from its own generator."""
    return torch.from_numpy(np.stack([rng.standard_normal(shape, np.float32) for rng in rngs]))


def add_noise(points: Tensor, config: Config, rngs: Sequence[np.random.Generator], it: int) -> Batch:
    training, (whole, each) = config.training, latent_shapes(config)
    draws = 1 if config.model.vae_checkpoint else training.global_draws
    posterior_noise, noise = (Latents(normal(rngs, n * whole[0], whole[1]), normal(rngs, *each)) for n in (1, draws))
    angles = (
        (mean + deviation * normal(rngs, count, 1)).exp().atan()
        for count, (mean, deviation) in ((draws, training.global_log_noise), (1, training.points_log_noise))
    )
    return Batch(points, posterior_noise, noise, Latents(*angles), it)


def make_batch(clouds: Sequence[Cloud], config: Config, slots: range, it: int) -> Batch:
    """One rank's part of batch `it`."""
    items = [item_at(it * config.training.batch_size + slot, config.seed, (len(clouds),)) for slot in slots]
    rngs = [random_for(config.seed, "train", it, slot) for slot in slots]
    points = [draw_tokens(clouds[item], config, rng) for item, rng in zip(items, rngs, strict=True)]
    batch = add_noise(torch.cat(points), config, rngs, it)
    if (condition := conditions_of([clouds[item] for item in items], config)) is not None:
        condition *= torch.tensor([[rng.random() >= config.training.condition_drop] for rng in rngs])
    return batch._replace(condition=condition)


# ---- Networks --------------------------------------------------------------------------------------------------------


def zeroed(layer: nn.Module) -> nn.Module:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def waves(values: Tensor, frequencies: Tensor) -> Tensor:
    phases = (values[..., None] * frequencies).flatten(-2)
    return torch.cat([phases.sin(), phases.cos()], -1)


class Attention(nn.Module):
    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.to_qkv, self.to_out = nn.Linear(width, 3 * width), zeroed(nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.to_qkv(x).unflatten(2, (3, -1, self.head_width)).unbind(2)  # each [B, N, heads, d]
        out = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in qkv))
        return self.to_out(out.transpose(1, 2).flatten(2))


class Residual(nn.Module):
    """Adds `inner` of the normalised tokens, which a context [B, 1 or N, W] scales and shifts."""

    def __init__(self, width: int, inner: nn.Module, has_context: bool) -> None:
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(width), inner
        self.modulation = zeroed(nn.Linear(width, 2 * width)) if has_context else None

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        normed = self.norm(x)
        if self.modulation:
            scale, shift = self.modulation(context).chunk(2, 2)
            normed = torch.addcmul(shift, normed, 1 + scale)
        return x + self.inner(normed)


def mlp(fan_in: int, hidden: int, fan_out: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(fan_in, hidden), nn.SiLU(), nn.Linear(hidden, fan_out))


class Network(nn.Module):
    """Tokens [B, N, fan_in] to [B, N, fan_out], given a context [B, 1 or N, context_size].

    With a `config` the tokens are a set of points, with their positions first. Without one, each stands alone.
    """

    frequencies: Tensor

    def __init__(
        self, fan_in: int, fan_out: int, width: int, blocks: int, context_size: int, config: ModelConfig | None
    ) -> None:
        super().__init__()
        self.register_buffer("frequencies", 2.0 ** torch.arange(config.octaves if config else 0), persistent=False)
        self.embed = nn.Linear(fan_in + 6 * len(self.frequencies), width)
        self.context = nn.Sequential(*mlp(context_size, 2 * width, width), nn.SiLU()) if context_size else None
        self.layers = nn.ModuleList()
        for _ in range(blocks):
            inners = [Attention(width, config.head_width)] if config else []
            feed_forward = mlp(width, 2 * width, width)
            zeroed(feed_forward[-1])
            self.layers.extend(Residual(width, inner, context_size > 0) for inner in (*inners, feed_forward))
        self.out = nn.Linear(width, fan_out)

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        x = self.embed(torch.cat([tokens, waves(tokens[..., :3], self.frequencies)], 2)).float()
        context = self.context(context) if self.context else None
        for layer in self.layers:
            x = layer(x, context)
        with torch.autocast(x.device.type, enabled=False):  # half precision is too coarse for positions
            return self.out(x)


# ---- The VAE, the priors and their losses ----------------------------------------------------------------------------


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
        vae, channels, wide = config.vae, 3 + config.vae.point_features, 4 * config.vae.global_width
        self.global_encoder = Network(3, 2 * vae.global_width, vae.global_width, vae.global_blocks, 0, config)
        self.global_head = nn.Sequential(nn.LayerNorm(wide), *mlp(wide, wide, 2 * vae.global_size))
        self.points_encoder = Network(3, 2 * channels, vae.width, vae.blocks, vae.global_size, config)
        self.decoder = Network(channels, 3, vae.width, vae.blocks, vae.global_size, config)
        self.outline = Network(vae.global_size, 3 * vae.outline_points, wide, 1, 0, None)

    def encode(self, points: Tensor, noise: Latents) -> tuple[Latents, list[Posterior]]:
        """Latents of normalised points, and the posteriors that they were drawn from."""
        features = self.global_encoder(points)
        mean, log_deviation = self.global_head(torch.cat([features.amax(1), features.mean(1)], 1)).float().chunk(2, 1)
        mean = F.normalize(mean, dim=1) * math.sqrt(mean.shape[1])  # the scale that the prior's noise is made for
        first = Posterior(mean[:, None], log_deviation[:, None] - 2)
        whole = first.draw(noise.whole)
        change, log_deviation = self.points_encoder(points, whole).chunk(2, 2)
        second = Posterior(F.pad(points, (0, change.shape[2] - 3)) + 0.01 * change, log_deviation - 6)
        return Latents(whole, second.draw(noise.points)), [first, second]

    def decode(self, latents: Latents) -> Tensor:
        return latents.points[..., :3] + 0.01 * self.decoder(latents.points, latents.whole)

    def draw_outline(self, whole: Tensor) -> Tensor:
        return self.outline(whole).view(len(whole), -1, 3)


class PrimitiveVAE(nn.Module):
    """train_vae.py's VAE, between primitives and tokens [P, C]: a cube's centre, its half-width, then its latent."""

    def __init__(self, config: ModelConfig, earlier: dict[str, Any]) -> None:
        """Takes the copy in an `earlier` checkpoint of this script, or else `model.vae_checkpoint`'s."""
        super().__init__()
        import train_vae

        path = Path(config.vae_checkpoint or "").expanduser()
        if kept := earlier.get("config", {}).get("model", {}).get("primitives", {}).get("vae"):
            ranks.say(f"the priors' checkpoint holds their VAE, so {path} is not read")
            stored = json.loads(kept)
            weights = {k.removeprefix("vae.network."): v for k, v in earlier["model"].items() if k.startswith("vae.")}
        else:
            require(path.is_file(), f"model.vae_checkpoint is {path}, which is no file; train_vae.py writes one")
            check_format(checkpoint := read_torch_file(path), path)
            stored, weights = checkpoint["config"], checkpoint["model"]
            require("num_prims" in stored["data"], f"model.vae_checkpoint is {path}, which train_vae.py did not write")
        stored = {"data": {key: stored["data"][key] for key in ("num_prims", "incl_srt")}, "model": stored["model"]}
        theirs = convert(train_vae.Config, stored)
        self.network, self.grid = train_vae.VAE(theirs), (-1, *[train_vae.LATENT_SIDE] * 3)
        self.to_patches = partial(train_vae.normalise, incl_srt=theirs.data.incl_srt)
        self.from_patches = train_vae.denormalise
        load_state(self.network.requires_grad_(False), weights, path)
        latent_size = theirs.model.latent_channels * train_vae.LATENT_SIDE**3
        config.primitives = PrimitivesConfig(theirs.data.num_prims, latent_size, json.dumps(stored))

    def encode(self, primitives: Primitives) -> Tensor:
        primitives = to_device(primitives, next(self.parameters()).device)
        latents = torch.cat([self.network.encode(part)[0] for part in self.to_patches(primitives).split(256)])
        return torch.cat([primitives.srt.roll(-1, 1), latents.flatten(1)], 1)

    def decode(self, tokens: Tensor) -> Primitives:
        patches = torch.cat([self.network.decode(part.unflatten(1, self.grid)) for part in tokens[:, 4:].split(256)])
        srt = tokens[:, :4].roll(1, 1)
        return self.from_patches(patches, srt)._replace(srt=srt)


class Hint(NamedTuple):
    """A condition as the priors read it."""

    code: Tensor  # [B, 1, E]; without conditions, E is 0
    near: Callable[[Tensor], Tensor] | None = None  # voxels: latent positions [B, P, 3] to the features there


class Conditioner(nn.Module):
    def __init__(self, prior: PriorConfig) -> None:
        super().__init__()
        self.kind, self.local_size = condition_config.kind_of(prior), 16 * (prior.condition == "voxels")
        self.code_size = prior.code_size if self.kind else 0
        if self.local_size:
            self.convs = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.SiLU(), nn.Conv3d(8, 16, 3, padding=1))
            self.box = nn.Buffer(torch.tensor(prior.voxel_box or (0, 0, 0, 1)), persistent=False)
        if self.kind:
            self.to_code = mlp((4**3 * self.local_size or self.kind.size) + 1, 2 * self.code_size, self.code_size)

    def forward(self, condition: Tensor | None, like: Tensor, denormalise: Callable[[Tensor], Tensor]) -> Hint:
        if condition is None:
            return Hint(like.new_zeros(len(like), 1, 0))
        if not isinstance(self.kind, conditions.ByVoxels):
            return Hint(self.to_code(condition)[:, None])
        grid = self.convs(condition[:, :-1].reshape(-1, 1, *[self.kind.side] * 3)).float()

        def near(positions: Tensor) -> Tensor:
            places = ((denormalise(positions) - self.box[:3]) / self.box[3]).flip(2)  # grid_sample takes z, y, x
            return F.grid_sample(grid, places[:, None, None], align_corners=False)[:, :, 0, 0].mT

        pooled = torch.cat([F.adaptive_avg_pool3d(F.silu(grid), 4).flatten(1), condition[:, -1:]], 1)
        return Hint(self.to_code(pooled)[:, None], near)


class Denoiser(nn.Module):
    """Predicts the velocity of noisy tokens [B, N, C] at `angles` [B, 1 or N, 1], given a condition [B, 1, G].

    What is `known` [B, N, known_size] of each token starts with its position.
    """

    frequencies: Tensor

    def __init__(
        self,
        channels: int,
        width: int,
        blocks: int,
        condition_size: int,
        config: ModelConfig | None,
        known_size: int = 0,
    ) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(-2, 3, 16, base=2), persistent=False)
        self.network = Network(known_size + channels, channels, width, blocks, 32 + condition_size, config)
        zeroed(self.network.out)

    def forward(
        self, noisy: Tensor, angles: Tensor, condition: Tensor | None = None, known: Tensor | None = None
    ) -> Tensor:
        context = waves((angles + 0.02).log(), self.frequencies)
        if condition is not None:
            context = torch.cat([context, condition.expand(-1, angles.shape[1], -1)], 2)
        return self.network(noisy if known is None else torch.cat([known, noisy], 2), context)


class Priors(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        vae, prior, self.of_primitives = config.vae, config.prior, bool(config.vae_checkpoint)
        self.conditioner = Conditioner(prior)
        code, local = self.conditioner.code_size, self.conditioner.local_size
        if self.of_primitives:
            self.whole = Denoiser(4, prior.global_width, prior.global_blocks, code, config)
            self.points = Denoiser(config.primitives.latent_size, prior.width, prior.blocks, code, config, 4)
        else:
            self.whole = Denoiser(vae.global_size, prior.global_width, prior.global_blocks, code, None)
            channels, known = 3 + vae.point_features, local and 3 + local
            self.points = Denoiser(channels, prior.width, prior.blocks, vae.global_size + code, config, known)

    def first(self, noisy: Tensor, angles: Tensor, hint: Hint) -> Tensor:
        return self.whole(noisy, angles, hint.code)

    def second(self, noisy: Tensor, angles: Tensor, hint: Hint, whole: Tensor) -> Tensor:
        if self.of_primitives:
            return self.points(noisy, angles, hint.code, whole)
        known = torch.cat([noisy[..., :3], hint.near(noisy[..., :3])], 2) if hint.near else None
        return self.points(noisy, angles, torch.cat([whole, hint.code], 2), known)

    def forward(self, latents: Latents, batch: Batch, hint: Hint, whole: Tensor) -> Latents:
        """The errors of both predictions. The second is given `whole`."""
        first, second = map(diffuse, latents, batch.noise, batch.angles)
        return Latents(
            self.first(first[0], batch.angles.whole, hint) - first[1],
            self.second(second[0], batch.angles.points, hint, whole) - second[1],
        )


def diffuse(clean: Tensor, noise: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """A latent turns from clean at angle 0 to pure noise at pi/2. Returns where it is, and its velocity there."""
    return angles.cos() * clean + angles.sin() * noise, angles.cos() * noise - angles.sin() * clean


class Output(NamedTuple):
    """A part that was not run leaves its fields None."""

    points: Tensor  # [B, P, 3], normalised, as are the next two
    decoded: Tensor | None
    outline: Tensor | None
    posteriors: list[Posterior]
    errors: Latents | None  # of the priors
    penalty: Tensor | None = None


class LatentDiffusion(nn.Module):
    """A VAE, its priors and their moving average. `run` and `decode` are each kind of shape's own."""

    run: Callable[..., Output]
    decode: Callable[[Latents], Tensor]  # to clouds [B, points, 3] in the data's coordinates

    def __init__(self, config: Config, vae: Any, shift: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.vae, self.priors = vae, Priors(config.model)
        self.average = copy.deepcopy(self.priors).requires_grad_(False)  # evaluation and sampling use this one
        self.shift, self.scale = nn.Buffer(shift), nn.Buffer(scale)  # the training set's mean and standard deviation
        self.learners: list[nn.Module] = [self.vae]
        self.penalised = config.training.penalty_weight > 0

    def normalise(self, points: Tensor) -> Tensor:
        return (points - self.shift) / self.scale

    def denormalise(self, points: Tensor) -> Tensor:
        return points * self.scale + self.shift

    def errors(self, priors: Priors, latents: Latents, batch: Batch, whole: Tensor) -> Latents:
        return priors(latents, batch, priors.conditioner(batch.condition, whole, self.denormalise), whole)

    def forward(self, batch: Batch) -> Output:
        output = self.run(batch, self.vae in self.learners, self.priors if self.priors in self.learners else None)
        if self.penalised:
            return output._replace(penalty=torch.stack([weight_penalty(part) for part in self.learners]).sum())
        return output


class LION(LatentDiffusion):
    def __init__(self, config: Config) -> None:
        super().__init__(config, VAE(config.model), torch.zeros(3), torch.ones(()))

    def run(self, batch: Batch, decode: bool, priors: Priors | None) -> Output:
        points = self.normalise(batch.points)
        latents, posteriors = self.vae.encode(points, batch.posterior_noise)
        decoded, outline = (self.vae.decode(latents), self.vae.draw_outline(latents.whole)) if decode else (None, None)
        latents = Latents(*(x.detach() for x in latents))
        errors = self.errors(priors, latents, batch, latents.whole) if priors else None
        return Output(points, decoded, outline, posteriors, errors)

    def decode(self, latents: Latents) -> Tensor:
        return self.denormalise(self.vae.decode(latents))


class PrimitiveDiffusion(LatentDiffusion):
    def __init__(self, config: Config, vae: PrimitiveVAE) -> None:
        channels, self.num_points = 4 + config.model.primitives.latent_size, config.data.num_points
        super().__init__(config, vae, torch.zeros(channels), torch.ones(channels))

    def run(self, batch: Batch, decode: bool, priors: Priors | None) -> Output:
        tokens = self.normalise(batch.points)
        latents = Latents(tokens[..., :4], tokens[..., 4:])
        places = latents.whole + 0.03 * batch.posterior_noise.whole  # the first prior's will be no more exact
        return Output(tokens, None, None, [], self.errors(priors, latents, batch, places) if priors else None)

    def primitives(self, *parts: Tensor) -> Primitives:
        """Of one shape's normalised tokens [P, C], or of their parts."""
        return self.vae.decode(self.denormalise(torch.cat(parts, 1).to(self.scale.device)))

    def decode(self, latents: Latents) -> Tensor:
        shapes = map(self.primitives, *latents)
        with torch.autocast(self.scale.device.type, enabled=False):
            return torch.from_numpy(np.stack([primitive_latents.surface_points(x, self.num_points) for x in shapes]))


def outline_error(outline: Tensor, points: Tensor) -> Tensor:
    """The mean distance to the nearest point, summed over both directions."""
    with torch.no_grad():
        distances = torch.cdist(outline, points)
    ways = ((outline, points, distances.argmin(2)), (points, outline, distances.argmin(1)))
    errors = [(a - b.gather(1, nearest[..., None].expand(-1, -1, 3))).norm(dim=2).mean() for a, b, nearest in ways]
    return errors[0] + errors[1]


def compute_loss(output: Output, batch: Batch, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the batch. "loss" is minimised, and every entry is logged."""
    terms: dict[str, tuple[float, Tensor]] = {}  # each with its weight
    if output.decoded is not None and output.outline is not None:
        ramp = batch.it / training.kl_ramp_steps if batch.it < training.kl_ramp_steps else 1
        terms["l1"] = 1, (output.decoded - output.points).abs().mean()
        terms["outline"] = training.outline_weight, outline_error(output.outline, output.points)
        terms["global_kl"] = ramp * training.global_kl_weight, output.posteriors[0].kl().mean()
        terms["points_kl"] = ramp * training.points_kl_weight, output.posteriors[1].kl().mean()
    if output.errors is not None:
        terms["global_denoising"] = 1, output.errors.whole.square().mean()
        terms["points_denoising"] = 1, output.errors.points.square().mean()
    if output.penalty is not None:
        terms["penalty"] = training.penalty_weight, output.penalty
    loss = torch.stack([weight * term for weight, term in terms.values()]).sum()
    return {"loss": loss} | {name: term for name, (_, term) in terms.items()}


def make_optimizer(model: LatentDiffusion, training: TrainingConfig) -> Optimizer:
    """Four groups: the VAE's other weights and its hidden matrices, then the priors'."""
    groups: list[dict[str, Any]] = []
    for part in (model.vae, model.priors):
        hidden = {name: ".inner." in name and weight.ndim == 2 for name, weight in part.named_parameters()}
        for kind in (False, True):
            weights = [weight for name, weight in part.named_parameters() if hidden[name] == kind]
            groups.append({"params": weights, "weight_decay": kind * training.weight_decay, "name": training.optimizer})
    if training.optimizer == "muon":
        return Muon.from_groups(groups[::2], groups[1::2], betas=training.betas)
    if training.optimizer == "adamax":
        return Adamax(groups, betas=training.betas)
    return torch.optim.AdamW(groups, betas=training.betas, fused=True)


def stage_of(it: int, training: TrainingConfig) -> int:
    """The stage of the update that follows `it` finished ones."""
    return 1 if it < training.vae_steps else 2


def begin_stage(model: LatentDiffusion, optimizer: Optimizer, training: TrainingConfig, stage: int) -> None:
    """Choose the parts that learn. Wrap the model after this: DDP waits for exactly their gradients."""
    factors = {model.vae: 1 if stage == 1 else training.joint_vae_lr / training.lr, model.priors: stage - 1}
    model.learners = [part for part, factor in factors.items() if factor]
    for part, factor in factors.items():
        part.requires_grad_(factor > 0)
        own = set(part.parameters())
        for group in (group for group in optimizer.param_groups if own.issuperset(group["params"])):
            group["lr_factor"] = factor


@torch.no_grad()
def update_average(model: LatentDiffusion, training: TrainingConfig, it: int) -> None:
    """Until the decay reaches `ema_decay`, the average spans about the last tenth of stage two."""
    done = it - training.vae_steps
    decay = min(training.ema_decay, done / (done + 10))
    torch._foreach_lerp_(list(model.average.parameters()), list(model.priors.parameters()), 1 - decay)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    old_card = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if old_card else torch.bfloat16, enabled)


# ---- Sampling --------------------------------------------------------------------------------------------------------

Velocity = Callable[[Tensor, Tensor], Tensor]  # of noisy tokens [B, N, C] at angles [B, 1, 1]


def ddim(velocity: Velocity, noise: Callable[[], Tensor], steps: int, power: int, kappa: float) -> Tensor:
    """Song et al. 2021, eq. 12 and 16. With kappa 1 each step draws from the posterior, as Ho et al. 2020 do."""
    x = noise()
    for now, then in pairwise(math.pi / 2 * (i / steps) ** power for i in range(steps, -1, -1)):
        v = velocity(x, x.new_full((len(x), 1, 1), now))
        clean, old_noise = math.cos(now) * x - math.sin(now) * v, math.sin(now) * x + math.cos(now) * v
        renewed = kappa**2 * (1 - (math.tan(then) / math.tan(now)) ** 2)  # the share of the noise's variance
        new_noise = math.sqrt(1 - renewed) * old_noise + (math.sqrt(renewed) * noise() if kappa else 0)
        x = math.cos(then) * clean + math.sin(then) * new_noise
    return x


def run_sampler(velocity: Velocity, unit_noise: Callable[[], Tensor], sampler: SamplerConfig) -> tuple[Tensor, Tensor]:
    """Clean tokens [B, N, C], and the network evaluations [B] that each item took."""

    def noise() -> Tensor:
        return sampler.temperature * unit_noise()

    if sampler.method == "ode":  # the probability flow is the predicted velocity itself
        return solve_to_zero(velocity, noise(), math.pi / 2, sampler.tolerance)
    steps, power, kappa = sampler.steps, 1 + (sampler.spacing == "quadratic"), sampler.kappa
    if sampler.method == "ancestral":
        steps, power, kappa = sampler.ancestral_steps, 1, 1
    x = ddim(velocity, noise, steps, power, kappa)
    return x, x.new_full((len(x),), steps)


class Samples(NamedTuple):
    clouds: Tensor  # [B, P, 3], in the data's coordinates
    whole: Tensor
    points: Tensor
    evaluations: Tensor  # [B], of both priors together


@torch.no_grad()
def sample_batch(model: LatentDiffusion, config: Config, first: int, end: int, wishes: Tensor | None) -> Samples:
    """Samples `first` onwards. Each has its own generator, and a batch is always full, so none depends on another.

    They take turns at the conditions in `wishes` [N, K + 1]. Meshing is slow, so it stops before sample `end`.
    """
    sampler, priors, device = config.model.sampler, model.average, model.scale.device
    numbers, kind = torch.arange(first, first + sampler.batch_size), priors.conditioner.kind
    rngs = [random_for(config.seed, "sample", i) for i in numbers.tolist()]
    nothing = torch.zeros(len(rngs), kind.size + 1, device=device) if kind else None
    weighted = [(1.0, nothing)]  # Ho and Salimans 2022, eq. 6
    if wishes is not None:
        weighted = [(sampler.guidance, wishes[numbers % len(wishes)].to(device)), (1 - sampler.guidance, nothing)]

    def run(prior: Callable, shape: tuple[int, int], *given: Tensor) -> tuple[Tensor, Tensor]:
        def velocity(x: Tensor, angles: Tensor) -> Tensor:
            terms = (weight * prior(x, angles, hint, *given) for weight, hint in hints if not signals.received)
            return sum(terms, torch.zeros_like(x))

        return run_sampler(velocity, lambda: normal(rngs, *shape).to(device), sampler)

    with autocast(config.training, device):
        like, (whole_shape, points_shape) = model.scale.new_zeros(len(rngs)), latent_shapes(config)
        hints = [(weight, priors.conditioner(wish, like, model.denormalise)) for weight, wish in weighted if weight]
        whole, few = run(priors.first, whole_shape)
        points, more = run(priors.second, points_shape, whole)
        used = slice(end - first if priors.of_primitives else None)
        return Samples(model.decode(Latents(whole[used], points[used])), whole, points, (few + more) * len(hints))


def generate(
    model: LatentDiffusion, config: Config, count: int, wishes: Tensor | None = None
) -> tuple[Samples, dict[str, float]] | None:
    """The first `count` samples, on the CPU, and the sampler's report; None if the job must stop. All ranks call."""
    began, firsts = time.perf_counter(), range(0, count, config.model.sampler.batch_size)
    share = until_stopped(iter(ranks.my_share(firsts)))
    mine = {first: [x.cpu() for x in sample_batch(model, config, first, count, wishes)] for first in share}
    if signals.stop_requested():
        return None
    batches = {first: batch for part in ranks.gather(mine) for first, batch in part.items()}
    samples = Samples(*(torch.cat(parts)[:count] for parts in zip(*map(batches.get, firsts), strict=True)))
    report = {"evaluations": samples.evaluations.mean().item(), "sample_time": time.perf_counter() - began}
    for name, latents in (("global", samples.whole), ("points", samples.points[..., :3])):
        report |= {f"{name}_mean": latents.mean().item(), f"{name}_variance": latents.var(correction=0).item()}
    return samples, report


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------


@torch.no_grad()
def reconstruct(
    model: LatentDiffusion, cloud: Cloud, config: Config, stage: int, whole: bool = False
) -> Iterator[tuple]:
    """A batch and its output for each piece of a cloud, with fixed noise and the KL ramp at its end."""
    rng = random_for("fixed", cloud.mark)
    for piece in draw_tokens(cloud, config, rng, whole).split(1):
        batch = add_noise(piece, config, [rng], config.training.kl_ramp_steps)
        batch = to_device(batch._replace(condition=conditions_of([cloud], config)), model.scale.device)
        with autocast(config.training, model.scale.device):
            output = model.run(batch, decode=True, priors=model.average if stage == 2 else None)
        yield batch, output


def score_cloud(model: LatentDiffusion, cloud: Cloud, config: Config, stage: int, full_scale: bool) -> dict[str, float]:
    """The losses, and the reconstruction's Chamfer distance in the data's coordinates."""
    rows = []
    for batch, output in until_stopped(reconstruct(model, cloud, config, stage, full_scale)):
        row = {"chamfer": chamfer(batch.points[0], model.denormalise(output.decoded))} if output.posteriors else {}
        rows.append({key: x.item() for key, x in (row | compute_loss(output, batch, config.training)).items()})
    return mean_of(rows)


def mean_of(rows: list[dict[str, float]]) -> dict[str, float]:
    return {key: fmean(row[key] for row in rows) for key in rows[0]} if rows else {}


def evaluate(
    model: LatentDiffusion,
    held_out: list[Cloud],
    judge: Callable[[], Judge],
    config: Config,
    stage: int,
    full_scale: bool,
) -> dict[str, float]:
    """Reconstruction and, in stage two, the scores of as many samples as there are held-out shapes."""
    mine = until_stopped(iter(ranks.my_share(held_out)))
    scores = ranks.mean_across_ranks([score_cloud(model, cloud, config, stage, full_scale) for cloud in mine])
    wishes, count = conditions_of(held_out, config), len(held_out) * config.training.eval_draws
    if stage == 1 or not held_out or not (drawn := generate(model, config, count, wishes)):
        return scores
    samples, report = drawn
    draws = [judge().score(clouds, wishes is not None) for clouds in samples.clouds.split(len(held_out))]
    return mean_of(draws) | judge().real | scores | report


def visualize(model: LatentDiffusion, clouds: list[Cloud], config: Config, max_eval: int | None) -> Image | None:
    if ranks.rank() > 0 or not clouds or signals.received:
        return None
    outputs = [next(reconstruct(model, cloud, config, stage=1))[1] for cloud in clouds[: min(max_eval or 8, 8)]]
    return sheet([draw_real(model, output, config) for output in outputs], config.training.picture_size, config.data.up)


def draw_real(model: LatentDiffusion, output: Any, config: Config) -> dict[str, Tensor]:
    if isinstance(model, PrimitiveDiffusion):
        primitives = model.primitives(output.points[0])
        return {"reconstructed": primitive_pictures.render(primitives, config.training.picture_size).colour}
    return {"input": output.points[0], "reconstructed": output.decoded[0], "outline": output.outline[0]}


def draw_samples(
    model: LatentDiffusion, samples: Samples, wishes: Tensor | None, config: Config, latents: bool
) -> Image:
    """Each sample beside its condition or, if it has none, perhaps beside its latent points."""
    groups, kind, size = [], model.priors.conditioner.kind, config.training.picture_size
    for i, (shape, whole, points) in enumerate(zip(samples.clouds[:64], samples.whole, samples.points, strict=False)):
        if isinstance(model, PrimitiveDiffusion):
            shape, points = primitive_pictures.render(model.primitives(whole, points), size).colour, whole
        if kind and wishes is not None:
            groups.append(kind.show(wishes[i % len(wishes), :-1]) | {f"sample {i}": shape})
        else:
            groups.append({f"sample {i}": shape} | ({"latent points": points[:, :3]} if latents else {}))
    return sheet(groups, size, config.data.up)


def visualize_samples(
    model: LatentDiffusion, clouds: list[Cloud], config: Config, max_eval: int | None
) -> Image | None:
    wishes = conditions_of(clouds[:16], config)
    if not (drawn := generate(model, config, min(max_eval or 16, 16), wishes)) or ranks.rank() > 0:
        return None
    return draw_samples(model, drawn[0], wishes, config, latents=True)


def export_samples(
    model: LatentDiffusion, config: Config, count: int, folder: Path, wishes: Tensor | None = None
) -> None:
    """The networks treat all points alike, and each starts from its own noise, so their order is random."""
    samples, report = generate(model, config, count, wishes) or sys.exit(1)
    is_finite = all(part.isfinite().all() for part in samples)
    require(is_finite, "some samples are not finite; lower model.sampler.temperature")
    if ranks.rank() == 0:
        if isinstance(model, PrimitiveDiffusion):
            primitive_latents.write_meshes(folder, map(model.primitives, samples.whole, samples.points))
        else:
            write_samples(folder, samples.clouds.numpy())
        pictures.save_picture(folder / "samples.png", draw_samples(model, samples, wishes, config, latents=False))
    ranks.say(f"wrote {count:,} samples to {folder}\n{json.dumps(report)}")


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
    add("--full-scale", action="store_true", help="evaluate whole items instead of samples of them")
    add("--eval-only", action="store_true", help="evaluate, print the scores as JSON and exit")
    add("--checkpoint", type=Path, metavar="FILE", help="weights to evaluate, export or start a new run from")
    add("--print-model", action="store_true", help="list the modules and the parameters' shapes")
    add("--wandb", action="store_true", help="mirror config, scalars and pictures to wandb")
    add("--rtpt", metavar="INITIALS", help="show time left and best score in the process title")
    add("--speed_test", type=int, nargs="?", const=1, metavar="N", help="time steps with the batch divided by N")
    add("--sample", type=int, metavar="N", help="write N new shapes into samples/ and exit")
    add("--condition", metavar="X", help="what to sample: a class, a voxel grid or a shape, or an embedding's .npy")
    overrides, rest = split_overrides(sys.argv[1:])
    args = parser.parse_intermixed_args(rest, argparse.Namespace(overrides=overrides))
    for flag, least in (("--seed", 0), ("--exit-after", 0), ("--max-eval", 1), ("--speed_test", 1)):
        value = getattr(args, flag[2:].replace("-", "_"))
        require(value is None or value >= least, f"{flag} must be at least {least}")
    require(args.sample is None or args.sample >= 1, "--sample must be at least 1")
    require(args.condition is None or args.sample, "--condition needs --sample N")
    return args


def get_lr(it: int, training: TrainingConfig) -> float:
    """The rate of the update that follows `it` finished ones. Each stage has a linear warm-up, then a decay."""
    keys = ("lr", "lr_warmup", "decay_it", "decay_rate", "cosine_steps")
    prefix, it = ("vae_", it) if stage_of(it, training) == 1 else ("", it - training.vae_steps)
    lr, warmup, decay_it, decay_rate, cosine_steps = (getattr(training, prefix + key) for key in keys)
    if it < warmup:
        return lr * it / warmup
    if cosine_steps:
        left = (1 + math.cos(math.pi * min((it - warmup) / cosine_steps, 1))) / 2
        return lr * (training.lr_floor + (1 - training.lr_floor) * left)
    return lr * decay_rate ** ((it - warmup) / decay_it)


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
    model: Any, optimizer: Optimizer, scaler: GradScaler, config: Config, batch: Batch, it: int, mark: Callable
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


def stage_step(
    model: LatentDiffusion, optimizer: Optimizer, scaler: GradScaler, config: Config, stage: int
) -> Callable:
    """`train_step` as a function of (batch, it, mark), set up for one stage."""
    begin_stage(model, optimizer, config.training, stage)
    wrapped = wrap_model(model, config.training, model.scale.device)

    def step(batch: Batch, it: int, mark: Callable) -> dict[str, float] | None:
        losses = train_step(wrapped, optimizer, scaler, config, batch, it, mark)
        if losses and stage == 2:
            update_average(model, config.training, it)
            mark("update")
        return losses

    return step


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


def build(config: Config, args: argparse.Namespace, folder: Path, device: torch.device) -> tuple[LatentDiffusion, dict]:
    """The model and the data. What shapes the model is taken from a run's checkpoint, so sampling needs no data."""
    is_new = not (args.eval_only or args.sample or (folder / "model.pt").exists())
    path = args.checkpoint if args.checkpoint and (is_new or args.eval_only or args.sample) else folder / "model.pt"
    prior, earlier, shapes = config.model.prior, {}, {}
    if (config.model.vae_checkpoint or prior.condition != "none") and not args.speed_test:
        earlier = ranks.on_first_rank(partial(peek, path))
    vae = PrimitiveVAE(config.model, earlier).to(device) if config.model.vae_checkpoint else None
    if args.eval_only or not args.sample:
        shapes = open_meshes(config, vae) if vae else open_shapes(config.data)
    known = earlier["config"]["model"].get("prior", {}) if earlier else {}
    condition_config.complete(prior, known, [cloud for part in shapes.values() for cloud in part], is_new)
    torch.manual_seed(seed_from(config.seed, "weights"))
    return (PrimitiveDiffusion(config, vae) if vae else LION(config)).to(device), shapes


def main() -> None:
    args = parse_args()
    config = load_config(Config, args.config, args.overrides, args.datapath, args.seed)
    training, split = config.training, "test" if args.test else "val"
    folder = run_folder(args.config, args.outdir, None if args.checkpoint and args.sample else args.seed)
    device = init_ddp()
    model, shapes = build(config, args, folder, device)
    statistics = primitive_latents.measure_tokens if config.model.vae_checkpoint else measure
    describe_model(model, args.print_model)
    if args.eval_only or args.sample:
        path = args.checkpoint or folder / "model.pt"
        stored = load_weights(model, path, config)
        stage = stage_of(max(stored["it"] - 1, 0), TrainingConfig(vae_steps=stored["config"]["training"]["vae_steps"]))
        if (points := stored["config"]["data"]["num_points"]) != config.data.num_points:
            ranks.warn(f"{path} was trained on {points} points, and data.num_points is {config.data.num_points}")
    if args.sample:
        require(stage == 2, f"{path} holds only a VAE; train past training.vae_steps before you sample")
        kind, guidance = model.priors.conditioner.kind, config.model.sampler.guidance
        wishes = condition_config.read_wish(kind, args.condition, guidance, stored["config"])
        export_samples(model, config, args.sample, folder / "samples", wishes)
        if not args.eval_only:
            return

    train_set, held_out = shapes["train"], shapes[split]
    counts = ", ".join(f"{len(part):,} {name}" for name, part in shapes.items())
    ranks.say(f"data: {counts} shapes")
    too_few = f"{config.data.path} has too few shapes to split ({counts}); about 50 are safe"
    require(train_set and (held_out if args.eval_only else sum(map(len, shapes.values())) >= 3), too_few)
    if not all(shapes.values()):
        ranks.warn(too_few)
    limit = args.max_eval or (None if args.full_scale else config.data.eval_shapes)
    scored = [held_out[i] for i in evenly_spaced(len(held_out), limit)]
    most = config.data.eval_shapes if config.model.vae_checkpoint else None  # a mesh's surface takes a while to find
    judge = cache(
        partial(Judge, random_subset(train_set, most), scored, config.data.num_points, training.distances, device)
    )
    if args.eval_only:
        scores = evaluate(model, scored, judge, config, stage, args.full_scale)
        ranks.say(json_row(stored["it"], stored["t"], split, scores))
        return

    if args.speed_test:
        training.batch_size = max(training.batch_size // args.speed_test // ranks.world_size(), 1) * ranks.world_size()
    batch_at = partial(make_batch, train_set, config, ranks.my_slots(training.batch_size))
    optimizer = make_optimizer(model, training)
    scaler = GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)
    if args.speed_test:  # of the first stage, which is stage two if training.vae_steps is 0
        model.shift[:], model.scale[...] = statistics(train_set[:100])
        step = stage_step(model, optimizer, scaler, config, stage_of(0, training))
        speed_test(step, prefetch(batch_at, range(10**9), training.num_workers, device), training, device, folder)
        return

    marks = [cloud.mark for cloud in train_set]
    run = Run(folder, Path(__file__).stem, config, marks, model=model, optimizer=optimizer, scaler=scaler)
    join_before = run.config_before["training"]["vae_steps"]
    moved = (
        f"{folder} is at it {run.it}, so training.vae_steps must stay {join_before}; or use --checkpoint and --outdir"
    )
    require(min(join_before, run.it) == min(training.vae_steps, run.it), moved)
    if args.checkpoint and not run.resumed:
        load_weights(model, args.checkpoint, config, spare=("model.prior.", ("priors.", "average.")))
    elif not run.resumed:
        model.shift[:], model.scale[...] = ranks.on_first_rank(partial(statistics, train_set))
        if not (training.vae_steps or training.joint_vae_lr or config.model.vae_checkpoint):
            ranks.warn("training.vae_steps is 0 and no --checkpoint brings a VAE, so the VAE stays untrained")
    start, end = run.it, max(run.it, training.max_it if args.exit_after is None else args.exit_after)
    log = Log(run, end)
    if start == end and log.has_scores(split) and log.has_pictures() and not (args.evalnow or args.visnow):
        ranks.say(f"{folder} has finished; raise training.max_it to go on, or add --eval-only")
        return
    step = stage_step(model, optimizer, scaler, config, stage_of(start, training))
    batches = prefetch(batch_at, range(start, end), training.num_workers, device)
    log.begin(args.wandb, args.rtpt)
    signals.catch_stop_signals()

    for it in range(start, end + 1):  # the first pass trains nothing: it does what a stopped job left undone
        first, last, join = it == start, it == end, it == training.vae_steps > 0
        if not first:
            began = time.perf_counter()
            batch = next(batches)
            loaded = time.perf_counter()
            losses = step(batch, run.it, mark=lambda phase: None)
            run.count_step(time.perf_counter() - began, skipped=losses is None)
            log.step(losses, data_time=loaded - began, compute_time=time.perf_counter() - loaded)
        stop, stage = signals.stop_requested(), stage_of(max(it - 1, 0), training)
        validate = (last or join or due(it, training.validate_every)) and not log.has_scores(split)
        draw = (last or join or due(it, training.visualize_every)) and not log.has_pictures()
        validate, draw = validate or (first and args.evalnow), draw or (first and args.visnow)
        backup = due(it, training.backup_every)
        run.metric = training.vae_selection_metric if stage == 1 else training.model_selection_metric
        run.mode = "minimize" if stage == 1 else training.model_selection_mode
        run.lr_key = "vae_lr" if it < training.vae_steps else "lr"

        if last or join or due(it, training.print_every):
            log.training(epoch=it * training.batch_size / len(train_set), lr=get_lr(max(it - 1, 0), training))
        if stop or validate or draw or backup or due(it, training.checkpoint_every):
            run.save(backup, final=stop or last)  # first, so that a death during the evaluation loses nothing
        if validate and not stop:
            scores = evaluate(model, scored, judge, config, stage, args.full_scale)
            if not (stop := signals.stop_requested()):
                run.save_if_best(scores if split == "val" else {}, args.max_eval)
                log.scores(split, scores)
        if draw and not stop:
            log.picture("samples", visualize_samples(model, scored, config, args.max_eval) if stage == 2 else None)
            log.picture(split, visualize(model, held_out, config, args.max_eval))
            log.picture("train", visualize(model, train_set, config, args.max_eval))
        if stop or ((validate or draw) and signals.stop_requested()):
            break
        if join and not first:
            step = stage_step(model, optimizer, scaler, config, stage=2)
    log.close()


if __name__ == "__main__":
    run_main(main)
