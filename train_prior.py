"""Train a hierarchical VAE over point clouds, then diffusion priors over its latents (Zeng et al. 2022, "LION").

    python train_prior.py                                       the demo: built-in shapes, two minutes on 2 cores
    python train_prior.py configs/prior_cpu.yaml SHAPES         a laptop: both stages in 30 minutes
    torchrun train_prior.py configs/prior.yaml SHAPES --wandb   2048 points, on GPUs
    python train_prior.py CONFIG --sample 100

The VAE gives a cloud one global latent, and each of its points a latent point. It trains for `training.vae_steps`.
Then one prior learns the global latents, and another the latent points, given the global one.

Departures from the paper:
- The networks are set transformers, in place of point-voxel convolutions.
- Time is a continuous angle, which is the cosine schedule, and the priors predict velocity, in place of 1000 steps of
  a linear schedule and noise. Training times are log-normal in the noise level, in place of uniform.
- The global latent must also draw the cloud's outline alone. Else the latent points carry everything, and it is noise.
- The global latent's mean lies on a sphere, so its numbers have unit variance however small its KL weight.
- Each KL is a mean over its own numbers and has its own weight, which does not depend on the batch size.
- The priors' moving average has a ramp. The optimizer may be Muon.
- A VAE that trains on beside the priors keeps its own loss, and gets no gradient from them.
- The temperature scales the noise that a sampler adds on its way, as well as the noise that it starts from.

Shapes: B clouds, P points, N tokens, C channels, G numbers in a global latent, W a network's width.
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

from common import pictures, ranks, signals
from common.adamax import Adamax
from common.checkpoint import load_weights
from common.cloud_judge import Judge
from common.cloud_metrics import chamfer
from common.cloud_pictures import sheet
from common.cloud_points import draw_points, measure, rescaled
from common.cloud_sets import Cloud, built_in_clouds, folder_clouds
from common.config import CONFIGS, load_config, split_overrides
from common.cpu import tune_cpu
from common.errors import require, run_main
from common.formats.clouds import write_samples
from common.loader import micro_batches, prefetch, to_device, until_stopped
from common.log import Log, describe_model, json_row
from common.muon import Muon
from common.ode import solve_to_zero
from common.order import evenly_spaced, item_at, random_for, seed_from
from common.penalty import weight_penalty
from common.run import Run
from common.run_folder import run_folder
from common.schema import Count, Fraction, Free, Positive, Weight, Whole
from common.speed import report_speed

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
    global_width: Count = 512
    global_blocks: Count = 8
    width: Count = 384  # of the latent points' prior
    blocks: Count = 12


@dataclass
class SamplerConfig:
    method: Free[Literal["ancestral", "ddim", "ode"]] = "ode"
    ancestral_steps: Free[Count] = 1000
    steps: Free[Count] = 100  # ddim
    spacing: Free[Literal["uniform", "quadratic"]] = "quadratic"  # ddim; quadratic steps crowd at low noise
    kappa: Free[Weight] = 1.0  # ddim: 0 adds no noise on the way, and 1 as much as the ancestral sampler
    tolerance: Free[Positive] = 1e-3  # ode
    temperature: Free[Weight] = 1.0
    batch_size: Free[Count] = 32  # samples in one pass of one rank


@dataclass
class ModelConfig:
    head_width: Count = 32
    octaves: Whole = 5  # of the Fourier features of a position
    vae: VAEConfig = field(default_factory=VAEConfig)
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
        for key, width in (widths | {"prior.width": model.prior.width}).items():
            require(width % model.head_width == 0, f"model.{key} must be a multiple of model.head_width")
        require(model.sampler.kappa <= 1, "model.sampler.kappa must be at most 1")
        for key in ("decay_rate", "vae_decay_rate"):
            require(getattr(training, key) <= 1, f"training.{key} must be at most 1")
        mode = "maximize" if training.model_selection_metric == "cov" else "minimize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------


class Latents(NamedTuple):
    whole: Tensor  # [B, 1, G], the global latent
    points: Tensor  # [B, P, C]


class Batch(NamedTuple):
    points: Tensor  # [B, P, 3], in the data's coordinates
    posterior_noise: Latents
    noise: Latents  # for the priors; the global one is [B, draws, G]
    angles: Latents  # the priors' times: [B, draws, 1] and [B, 1, 1]
    it: int


def open_shapes(data: DataConfig) -> dict[str, list[Cloud]]:
    if data.dataset == "demo":
        require(data.path is None, f"data.dataset is demo, which reads no files, yet the data path is {data.path}")
        shapes = built_in_clouds(data.demo_shapes, data.categories)
    else:
        shapes = folder_clouds(data.path, data.cache_dir, data.categories)
    return {split: list(map(rescaled, clouds)) for split, clouds in shapes.items()} if data.rescale else shapes


def normal(rngs: Sequence[np.random.Generator], *shape: int) -> Tensor:
    """Noise [B, *shape], each item's from its own generator."""
    return torch.from_numpy(np.stack([rng.standard_normal(shape, np.float32) for rng in rngs]))


def add_noise(points: Tensor, config: Config, rngs: Sequence[np.random.Generator], it: int) -> Batch:
    vae, training, draws = config.model.vae, config.training, config.training.global_draws
    posterior_noise, noise = (
        Latents(normal(rngs, count, vae.global_size), normal(rngs, points.shape[1], 3 + vae.point_features))
        for count in (1, draws)
    )
    angles = (
        (mean + deviation * normal(rngs, count, 1)).exp().atan()
        for count, (mean, deviation) in ((draws, training.global_log_noise), (1, training.points_log_noise))
    )
    return Batch(points, posterior_noise, noise, Latents(*angles), it)


def make_batch(clouds: Sequence[Cloud], config: Config, slots: range, it: int) -> Batch:
    """One rank's part of batch `it`."""
    items = [item_at(it * config.training.batch_size + slot, config.seed, (len(clouds),)) for slot in slots]
    rngs = [random_for(config.seed, "train", it, slot) for slot in slots]
    points = [draw_points(clouds[item], config.data.num_points, rng) for item, rng in zip(items, rngs, strict=True)]
    return add_noise(torch.cat(points), config, rngs, it)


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


class Denoiser(nn.Module):
    """Predicts the velocity of noisy tokens [B, N, C] at `angles` [B, 1 or N, 1], given a condition [B, 1, G]."""

    frequencies: Tensor

    def __init__(self, channels: int, width: int, blocks: int, condition_size: int, config: ModelConfig | None) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(-2, 3, 16, base=2), persistent=False)
        self.network = Network(channels, channels, width, blocks, 32 + condition_size, config)
        zeroed(self.network.out)

    def forward(self, noisy: Tensor, angles: Tensor, condition: Tensor | None = None) -> Tensor:
        context = waves((angles + 0.02).log(), self.frequencies)
        return self.network(noisy, context if condition is None else torch.cat([context, condition], 2))


class Priors(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        vae, prior = config.vae, config.prior
        self.whole = Denoiser(vae.global_size, prior.global_width, prior.global_blocks, 0, None)
        self.points = Denoiser(3 + vae.point_features, prior.width, prior.blocks, vae.global_size, config)

    def forward(self, latents: Latents, batch: Batch) -> Latents:
        """The errors of both predictions."""
        whole, points = map(diffuse, latents, batch.noise, batch.angles)
        return Latents(
            self.whole(whole[0], batch.angles.whole) - whole[1],
            self.points(points[0], batch.angles.points, latents.whole) - points[1],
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


class LION(nn.Module):
    shift: Tensor
    scale: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.vae, self.priors = VAE(config.model), Priors(config.model)
        self.average = copy.deepcopy(self.priors).requires_grad_(False)  # evaluation and sampling use this one
        self.register_buffer("shift", torch.zeros(3))  # the training set's mean and standard deviation
        self.register_buffer("scale", torch.ones(()))
        self.learners: list[nn.Module] = [self.vae]
        self.penalised = config.training.penalty_weight > 0

    def normalise(self, points: Tensor) -> Tensor:
        return (points - self.shift) / self.scale

    def denormalise(self, points: Tensor) -> Tensor:
        return points * self.scale + self.shift

    def run(self, batch: Batch, decode: bool, priors: Priors | None) -> Output:
        points = self.normalise(batch.points)
        latents, posteriors = self.vae.encode(points, batch.posterior_noise)
        decoded, outline = (self.vae.decode(latents), self.vae.draw_outline(latents.whole)) if decode else (None, None)
        errors = priors(Latents(*(x.detach() for x in latents)), batch) if priors else None
        return Output(points, decoded, outline, posteriors, errors)

    def forward(self, batch: Batch) -> Output:
        output = self.run(batch, self.vae in self.learners, self.priors if self.priors in self.learners else None)
        if self.penalised:
            return output._replace(penalty=torch.stack([weight_penalty(part) for part in self.learners]).sum())
        return output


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


def make_optimizer(model: LION, training: TrainingConfig) -> Optimizer:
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


def begin_stage(model: LION, optimizer: Optimizer, training: TrainingConfig, stage: int) -> None:
    """Choose the parts that learn. Wrap the model after this: DDP waits for exactly their gradients."""
    factors = {model.vae: 1 if stage == 1 else training.joint_vae_lr / training.lr, model.priors: stage - 1}
    model.learners = [part for part, factor in factors.items() if factor]
    for part, factor in factors.items():
        part.requires_grad_(factor > 0)
        own = set(part.parameters())
        for group in (group for group in optimizer.param_groups if group["params"][0] in own):
            group["lr_factor"] = factor


@torch.no_grad()
def update_average(model: LION, training: TrainingConfig, it: int) -> None:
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
def sample_batch(model: LION, config: Config, first: int) -> Samples:
    """Samples `first` onwards. Each has its own generator, and a batch is always full, so none depends on another."""
    vae, sampler, device = config.model.vae, config.model.sampler, model.scale.device
    rngs = [random_for(config.seed, "sample", first + i) for i in range(sampler.batch_size)]

    def run(prior: Denoiser, shape: tuple[int, int], condition: Tensor | None) -> tuple[Tensor, Tensor]:
        def velocity(x: Tensor, angles: Tensor) -> Tensor:
            return torch.zeros_like(x) if signals.received else prior(x, angles, condition)

        return run_sampler(velocity, lambda: normal(rngs, *shape).to(device), sampler)

    with autocast(config.training, device):
        whole, few = run(model.average.whole, (1, vae.global_size), None)
        points, more = run(model.average.points, (config.data.num_points, 3 + vae.point_features), whole)
        return Samples(model.denormalise(model.vae.decode(Latents(whole, points))), whole, points, few + more)


def generate(model: LION, config: Config, count: int) -> tuple[Samples, dict[str, float]] | None:
    """The first `count` samples, on the CPU, and the sampler's report; None if the job must stop. All ranks call."""
    began, firsts = time.perf_counter(), range(0, count, config.model.sampler.batch_size)
    mine = {i: [x.cpu() for x in sample_batch(model, config, i)] for i in until_stopped(iter(ranks.my_share(firsts)))}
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
def reconstruct(model: LION, cloud: Cloud, config: Config, stage: int, whole: bool = False) -> Iterator[tuple]:
    """A batch and its output for each piece of a cloud, with fixed noise and the KL ramp at its end."""
    rng = random_for("fixed", cloud.mark)
    for piece in draw_points(cloud, config.data.num_points, rng, whole).split(1):
        batch = to_device(add_noise(piece, config, [rng], config.training.kl_ramp_steps), model.scale.device)
        with autocast(config.training, model.scale.device):
            output = model.run(batch, decode=True, priors=model.average if stage == 2 else None)
        yield batch, output


def score_cloud(model: LION, cloud: Cloud, config: Config, stage: int, full_scale: bool) -> dict[str, float]:
    """The losses, and the reconstruction's Chamfer distance in the data's coordinates."""
    rows = []
    for batch, output in until_stopped(reconstruct(model, cloud, config, stage, full_scale)):
        row = {"chamfer": chamfer(batch.points[0], model.denormalise(output.decoded))}
        rows.append({key: x.item() for key, x in (row | compute_loss(output, batch, config.training)).items()})
    return mean_of(rows)


def mean_of(rows: list[dict[str, float]]) -> dict[str, float]:
    return {key: fmean(row[key] for row in rows) for key in rows[0]} if rows else {}


def evaluate(
    model: LION, held_out: list[Cloud], judge: Callable[[], Judge], config: Config, stage: int, full_scale: bool
) -> dict[str, float]:
    """Reconstruction and, in stage two, the scores of as many samples as there are held-out shapes."""
    mine = until_stopped(iter(ranks.my_share(held_out)))
    scores = ranks.mean_across_ranks([score_cloud(model, cloud, config, stage, full_scale) for cloud in mine])
    if stage == 1 or not held_out or not (drawn := generate(model, config, len(held_out) * config.training.eval_draws)):
        return scores
    samples, report = drawn
    draws = [judge().score(clouds) for clouds in samples.clouds.split(len(held_out))]
    return mean_of(draws) | judge().real | scores | report


def visualize(model: LION, clouds: list[Cloud], config: Config, max_eval: int | None) -> Image | None:
    if ranks.rank() > 0 or not clouds or signals.received:
        return None
    outputs = [next(reconstruct(model, cloud, config, stage=1))[1] for cloud in clouds[: min(max_eval or 8, 8)]]
    groups = [{"input": x.points[0], "reconstructed": x.decoded[0], "outline": x.outline[0]} for x in outputs]
    return sheet(groups, config.training.picture_size, config.data.up)


def visualize_samples(model: LION, config: Config, max_eval: int | None) -> Image | None:
    if not (drawn := generate(model, config, min(max_eval or 16, 16))) or ranks.rank() > 0:
        return None
    pairs = enumerate(zip(drawn[0].clouds, drawn[0].points[..., :3], strict=True))
    groups = [{f"sample {i}": cloud, "latent points": latent} for i, (cloud, latent) in pairs]
    return sheet(groups, config.training.picture_size, config.data.up)


def export_samples(model: LION, config: Config, count: int, folder: Path) -> None:
    """The networks treat all points alike, and each starts from its own noise, so their order is random."""
    samples, report = generate(model, config, count) or sys.exit(1)
    require(samples.clouds.isfinite().all(), "some samples are not finite; lower model.sampler.temperature")
    if ranks.rank() == 0:
        write_samples(folder, samples.clouds.numpy())
        groups = [{f"sample {i}": cloud} for i, cloud in enumerate(samples.clouds[:64])]
        pictures.save_picture(folder / "samples.png", sheet(groups, config.training.picture_size, config.data.up))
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
    overrides, rest = split_overrides(sys.argv[1:])
    args = parser.parse_intermixed_args(rest, argparse.Namespace(overrides=overrides))
    for flag, least in (("--seed", 0), ("--exit-after", 0), ("--max-eval", 1), ("--speed_test", 1)):
        value = getattr(args, flag[2:].replace("-", "_"))
        require(value is None or value >= least, f"{flag} must be at least {least}")
    require(args.sample is None or args.sample >= 1, "--sample must be at least 1")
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


def stage_step(model: LION, optimizer: Optimizer, scaler: GradScaler, config: Config, stage: int) -> Callable:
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


def main() -> None:
    args = parse_args()
    config = load_config(Config, args.config, args.overrides, args.datapath, args.seed)
    training, split = config.training, "test" if args.test else "val"
    folder = run_folder(args.config, args.outdir, None if args.checkpoint and args.sample else args.seed)
    device = init_ddp()
    torch.manual_seed(seed_from(config.seed, "weights"))
    model = LION(config).to(device)
    describe_model(model, args.print_model)
    if args.eval_only or args.sample:
        path = args.checkpoint or folder / "model.pt"
        stored = load_weights(model, path, config)
        stage = stage_of(max(stored["it"] - 1, 0), TrainingConfig(vae_steps=stored["config"]["training"]["vae_steps"]))
        if (points := stored["config"]["data"]["num_points"]) != config.data.num_points:
            ranks.warn(f"{path} was trained on {points} points, and data.num_points is {config.data.num_points}")
    if args.sample:
        require(stage == 2, f"{path} holds only a VAE; train past training.vae_steps before you sample")
        export_samples(model, config, args.sample, folder / "samples")
        if not args.eval_only:
            return

    shapes = open_shapes(config.data)
    train_set, held_out = shapes["train"], shapes[split]
    counts = ", ".join(f"{len(part):,} {name}" for name, part in shapes.items())
    ranks.say(f"data: {counts} shapes")
    too_few = f"{config.data.path} has too few shapes to split ({counts}); about 50 are safe"
    require(train_set and (held_out if args.eval_only else sum(map(len, shapes.values())) >= 3), too_few)
    if not all(shapes.values()):
        ranks.warn(too_few)
    limit = args.max_eval or (None if args.full_scale else config.data.eval_shapes)
    scored = [held_out[i] for i in evenly_spaced(len(held_out), limit)]
    judge = cache(partial(Judge, train_set, scored, config.data.num_points, training.distances, device))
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
        model.shift[:], model.scale[()] = measure(train_set[:100])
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
        model.shift[:], model.scale[()] = ranks.on_first_rank(partial(measure, train_set))
        if not training.vae_steps and not training.joint_vae_lr:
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
            log.picture("samples", visualize_samples(model, config, args.max_eval) if stage == 2 else None)
            log.picture(split, visualize(model, held_out, config, args.max_eval))
            log.picture("train", visualize(model, train_set, config, args.max_eval))
        if stop or ((validate or draw) and signals.stop_requested()):
            break
        if join and not first:
            step = stage_step(model, optimizer, scaler, config, stage=2)
    log.close()


if __name__ == "__main__":
    run_main(main)
