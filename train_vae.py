"""Train a VAE over volumetric primitives of textured meshes (Chen et al. 2024, "3DTopia-XL").

    python train_vae.py                                       the demo: built-in shapes, two minutes on 2 cores
    python train_vae.py configs/vae_cpu.yaml MESHES           a laptop: fit the meshes, then train for 20 minutes
    python train_vae.py configs/vae.yaml MESHES --prepare     only fit them
    torchrun train_vae.py configs/vae.yaml MESHES --wandb     the published model
    python train_vae.py CONFIG MESHES --export

A mesh becomes cubes, the primitives, whose 8^3 nodes each hold signed distance, colour, roughness and metallic. A
cube's `srt` is its half-width and centre, by the paper's name. The VAE sees one cube's values, a patch, at a time.
`model.model_type` chooses between two networks:

    conv  the published one, whose weights it loads
    mlp   gated MLPs on each channel's lowest spatial frequencies, at under a hundredth of the time

Departures from the paper: a batch is patches of many meshes. Fitting keeps the cubes where they were placed and
refines only their values, gives sheets and thin walls a thickness, and puts no cube on buried faces.

Shapes: B patches, C channels, K spatial frequencies, Z latent channels on a grid of 4^3.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise, permutations, product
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

from common.core import ranks
from common.core.config import CONFIGS, Count, Fraction, Positive, Weight, Whole, split_overrides
from common.core.device import check_gpu, spare_cores, tune_cpu
from common.core.errors import require, run_main
from common.core.files import exporting, file_name
from common.core.loader import evenly_spaced, micro_batches, prefetch, random_for, seed_from, spread_items, to_device
from common.data.shapes import Cubes, Shape, built_in_meshes, folder_meshes, pick, read_cubes
from common.evaluation import metrics, pictures
from common.evaluation.meshing import check_export, export_glb
from common.evaluation.scorecard import Row
from common.evaluation.shape_pictures import render_primitives
from common.geometry.primitives import CHANNELS, NODES, Primitives
from common.training.run import Run
from common.training.settings import load_config
from common.training.speed import report_speed

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Literal["meshes", "demo"] = "meshes"  # demo is built in
    path: str | None = None  # the data's folder; DATAPATH overrides it
    cache_dir: str = "runs/cache"  # for the fits; runs may share it
    num_prims: Count = 2048  # cubes fitted to a mesh; PrimX's own files keep their number
    incl_srt: bool = False  # four more channels, which hold the cube's half-width and centre
    patches_per_mesh: Count = 8  # that a batch takes from one mesh in a row
    augment: bool = False  # turn and mirror training patches, shuffle their colours and vary their materials
    eval_patches: Count = 512  # that evaluation takes from each mesh, unless --full-scale
    demo_shapes: Count = 64  # demo: how many to train on
    max_faces: Count = 20_000  # of an exported mesh
    texture_size: Whole = 1024  # its textures' side; 0 gives it vertex colours instead
    grid: Count = 256  # marching cubes' cells along its longest side


@dataclass
class ModelConfig:
    model_type: Literal["conv", "mlp"] = "conv"
    latent_channels: Count = 1  # the latent has 4^3 numbers in each
    blocks: Count = 2  # conv: at each resolution; mlp: in the encoder, and in the decoder
    widths: tuple[Count, Count] = (32, 256)  # conv: on 8^3 nodes and on 4^3
    heads: Count = 8  # conv: of attention
    mlp_width: Count = 256  # mlp: of its hidden layers
    frequencies: Count = 64  # mlp: how many of a channel's 512 it reads and writes
    stencils: Count = 4  # mlp: sharp-edged fields of paint in a patch


@dataclass
class TrainingConfig:
    batch_size: Count = 2048  # patches, over all ranks
    micro_batch_size: Count | None = None  # patches in one forward pass of one rank; gradients are accumulated
    max_it: Count = 1_000_000  # updates in all
    lr: Positive = 1e-4  # the peak rate
    lr_warmup: Whole = 0  # updates over which the rate rises from 0
    decay_it: Count = 1_000_000  # the rate then falls by the factor decay_rate in every so many updates
    decay_rate: Positive = 1.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)  # Adam's
    error: Literal["l1", "mse"] = "l1"  # of distance, colour and material
    distance_weight: Weight = 1.0  # this and the next four weigh the terms of the loss
    colour_weight: Weight = 1.0
    material_weight: Weight = 1.0
    srt_weight: Weight = 1.0  # with data.incl_srt
    kl_weight: Weight = 5e-4
    grad_clip: Weight = 0.0  # largest gradient norm; 0 turns it off
    mixed_prec: bool = True  # bf16 on a GPU, or fp16 if it lacks that; nothing on a CPU
    compile: bool = False  # torch.compile the model for training
    num_workers: Whole = field(default_factory=spare_cores)  # loader processes of each rank
    max_bad_records: Whole = 0  # damaged training records that one job may replace by the next
    print_every: Whole = 100  # updates between log lines; for this and the next four, 0 means not periodically
    validate_every: Whole = 10_000
    visualize_every: Whole = 10_000
    checkpoint_every: Whole = 1000  # model.pt
    backup_every: Whole = 25_000  # model_<it>.pt
    keep_backups: Whole = 0  # 0 keeps all
    picture_size: Count = 256  # in pixels
    speed_test_steps: Count = 100  # that --speed_test times
    model_selection_metric: Literal["psnr", "mse"] = "psnr"  # the score that selects model_best.pt
    model_selection_mode: Literal["maximize", "minimize"] = "maximize"


@dataclass
class Config:
    seed: Whole = 0  # of the weights, the data's order and all noise
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)

    may_change: ClassVar = (  # on a resume, as all of `training` may
        *("data.path", "data.cache_dir", "data.patches_per_mesh", "data.augment", "data.eval_patches"),
        *("data.max_faces", "data.texture_size", "data.grid"),
    )

    def __post_init__(self) -> None:
        check_export(self.data.max_faces, self.data.texture_size, self.data.grid)
        model = self.model
        training = self.training
        require(4 <= self.data.num_prims <= 16_384, "data.num_prims must be from 4 to 16,384")
        require(all(w <= 32 or w % 32 == 0 for w in model.widths), "model.widths above 32 must be multiples of 32")
        require(model.widths[1] % model.heads == 0, "the second of model.widths must be a multiple of model.heads")
        require(model.frequencies <= NODES**3, f"model.frequencies must be at most {NODES**3}")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        mode = "minimize" if training.model_selection_metric == "mse" else "maximize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------

# A patch's channels. They count from the end, as only data.incl_srt puts any before the distance.
PARTS = {"srt": slice(0, -6), "distance": slice(-6, -5), "colour": slice(-5, -2), "material": slice(-2, None)}
PAINTS = 5  # the last channels: colour and material
LATENT_SIDE = NODES // 2

DISTANCE_GAIN = 5  # these three are 3DTopia-XL's, whose weights expect them
WIDTH_GAIN = 10
USUAL_HALF_WIDTH = 0.05


class Batch(NamedTuple):
    patches: Tensor  # [B, C, 8, 8, 8], normalised
    noise: Tensor  # [B, Z, 4, 4, 4], to draw from the posterior


def normalise(primitives: Primitives, incl_srt: bool) -> Tensor:
    """Patches [B, C, 8, 8, 8] with values of about -1 to 1. With `incl_srt`, four constant channels come first."""
    distance, paint = primitives.values.float().split([1, PAINTS], 1)
    channels = [DISTANCE_GAIN * distance, 2 * paint - 1]
    if incl_srt:
        half_width, centre = primitives.srt.float().split([1, 3], 1)
        srt = torch.cat([(half_width - USUAL_HALF_WIDTH) * WIDTH_GAIN, centre], 1)
        channels.insert(0, srt[:, :, None, None, None].expand(-1, -1, NODES, NODES, NODES))
    return torch.cat(channels, 1)


def denormalise(patches: Tensor, srt: Tensor) -> Primitives:
    """The inverse. The cubes stand at `srt`, unless the patches have channels that say where."""
    if patches.shape[1] > CHANNELS:
        half_width, centre = patches[:, PARTS["srt"]].mean((2, 3, 4)).split([1, 3], 1)
        srt = torch.cat([half_width / WIDTH_GAIN + USUAL_HALF_WIDTH, centre], 1)
    distance = patches[:, PARTS["distance"]] / DISTANCE_GAIN
    paint = (patches[:, -PAINTS:] + 1) / 2
    return Primitives(srt.float(), torch.cat([distance, paint], 1))


def open_shapes(data: DataConfig) -> list[Shape]:
    if data.dataset == "demo":
        require(data.path is None, f"data.dataset is demo, which reads no files, yet the data path is {data.path}")
        return built_in_meshes(data.demo_shapes, data.num_prims)
    return folder_meshes(data.path, data.cache_dir, data.num_prims)


ORDERS = torch.tensor(list(permutations(range(3))))  # [6, 3]: of the axes, or of red, green and blue
SIGNS = torch.tensor(list(product((1, -1), repeat=3)))  # [8, 3]


def turn(cubes: Primitives, order: Tensor, mirror: Tensor) -> Primitives:
    """Give each cube one of the 48 symmetries about the origin. `order` and `mirror` [B] index ORDERS and SIGNS."""
    nodes = torch.arange(NODES**3).view(NODES, NODES, NODES)
    mirrored_axes = [(signs < 0).nonzero().flatten().tolist() for signs in SIGNS]
    turned = torch.stack([nodes.permute(axes).flip(flips) for axes in ORDERS.tolist() for flips in mirrored_axes])
    sources = turned.view(len(ORDERS), len(SIGNS), 1, -1)[order, mirror]  # [B, 1, 8^3]: whose values each node takes
    values = cubes.values.flatten(2).gather(2, sources.expand(-1, CHANNELS, -1))

    half_widths, centres = cubes.srt.split([1, 3], 1)
    centres_zyx = centres.flip(1).gather(1, ORDERS[order]) * SIGNS[mirror]  # as the nodes' axes are stored
    return Primitives(torch.cat([half_widths, centres_zyx.flip(1)], 1), values.view(cubes.values.shape))


def repaint(values: Tensor, colour_order: Tensor, draws: Tensor) -> Tensor:
    """Shuffle red, green and blue, and give a quarter of the patches a random material that follows their brightness.

    A small folder has few materials, and a network that has seen no others decodes them badly. `draws` [B, 5] are
    uniform: whether a patch is chosen, then a level and a slope for roughness and for metallic.
    """
    distance, colour, material = values.split([1, 3, 2], 1)
    colour = colour[torch.arange(len(colour))[:, None], ORDERS[colour_order]]

    chosen = draws[:, 0] < 0.25
    level, slope = draws[chosen, 1:, None, None, None].chunk(2, 1)
    level = 1.5 * level - 0.25  # a third are clamped to 0 or 1, as many real materials are
    slope = 2 * slope - 1
    brightness = colour[chosen].float().mean(1, keepdim=True)
    pattern = slope * (brightness - brightness.mean((2, 3, 4), keepdim=True))
    material = material.index_put((chosen,), (level + pattern).clamp(0, 1).to(values.dtype))
    return torch.cat([distance, colour, material], 1)


def cube_numbers(count: int, config: Config, positions: range) -> np.ndarray:
    """Which of `count` cubes stand at these places of a stream that holds each once an epoch.

    The stream shuffles groups of cubes that are stored side by side, as those are read together. The last wraps round.
    """
    size = config.data.patches_per_mesh
    groups, places = np.divmod(positions, size)
    first, last = int(groups[0]), int(groups[-1])
    shuffled = spread_items(first, last - first + 1, config.seed, total=math.ceil(count / size))
    return (shuffled[groups - first] * size + places) % count


def make_batch(train_set: Cubes, config: Config, positions: range) -> Batch:
    """One rank's part of a batch. Random numbers are drawn for all of it, so that they do not depend on the ranks."""
    B = config.training.batch_size
    it, first = divmod(positions.start, B)
    mine = slice(first, first + len(positions))
    rng = random_for(config.seed, "train", it)
    noise = rng.standard_normal((B, config.model.latent_channels, LATENT_SIDE, LATENT_SIDE, LATENT_SIDE), np.float32)
    cubes = train_set.read(cube_numbers(len(train_set), config, positions))
    if config.data.augment:
        choices = rng.integers([len(ORDERS), len(SIGNS), len(ORDERS)], size=(B, 3))
        order, mirror, colour_order = torch.from_numpy(choices[mine]).T
        draws = torch.from_numpy(rng.random((B, 5), np.float32)[mine])
        srt, values = turn(cubes, order, mirror)
        cubes = Primitives(srt, repaint(values, colour_order, draws))
    return Batch(normalise(cubes, config.data.incl_srt), torch.from_numpy(noise[mine]))


# ---- Model: the published network, conv ------------------------------------------------------------------------------

SKIP_SCALE = math.sqrt(0.5)  # keeps the variance of a sum of two


def group_norm(width: int) -> nn.Module:
    return nn.GroupNorm(min(32, width), width)


def norm_act_conv(fan_in: int, fan_out: int, conv: Callable[..., nn.Module] = nn.Conv3d) -> list[nn.Module]:
    return [group_norm(fan_in), nn.SiLU(), conv(fan_in, fan_out, 3, padding=1)]


class Residual(nn.Module):
    def __init__(self, fan_in: int, width: int) -> None:
        super().__init__()
        self.convs = nn.Sequential(*norm_act_conv(fan_in, width), *norm_act_conv(width, width))
        self.shortcut = nn.Identity() if fan_in == width else nn.Conv3d(fan_in, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return (self.convs(x) + self.shortcut(x)) * SKIP_SCALE


class Attention(nn.Module):
    """Among the nodes of one patch."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = group_norm(width)
        self.to_qkv = nn.Linear(width, 3 * width, bias=False)
        self.to_out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).mT  # [B, 4^3, C]
        q, k, v = self.to_qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # [B, heads, 4^3, d]
        out = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return (x + self.to_out(out).mT.reshape(x.shape)) * SKIP_SCALE


def conv_networks(config: ModelConfig, channels: int) -> tuple[nn.Module, nn.Module]:
    """The published encoder and decoder."""
    fine, coarse = config.widths
    latent = config.latent_channels

    def blocks(fan_in: int, width: int) -> list[nn.Module]:
        return [Residual(width if i else fan_in, width) for i in range(config.blocks)]

    def middle() -> list[nn.Module]:
        return [Residual(coarse, coarse), Attention(coarse, config.heads), Residual(coarse, coarse)]

    encoder = nn.Sequential(
        nn.Conv3d(channels, fine, 3, padding=1),
        *blocks(fine, fine),
        nn.Conv3d(fine, fine, 3, stride=2, padding=1),  # to 4^3
        *blocks(fine, coarse),
        *middle(),
        *norm_act_conv(coarse, 2 * latent),
        nn.Conv3d(2 * latent, 2 * latent, 1),  # the posterior's mean and log-variance
    )
    decoder = nn.Sequential(
        nn.Conv3d(latent, latent, 1),
        nn.Conv3d(latent, coarse, 3, padding=1),
        *middle(),
        *blocks(coarse, coarse),
        nn.ConvTranspose3d(coarse, coarse, 2, stride=2),  # to 8^3
        *blocks(coarse, fine),
        *norm_act_conv(fine, channels, nn.ConvTranspose3d),
    )
    return encoder, decoder


# ---- Model: the fast network, mlp ------------------------------------------------------------------------------------

BASIS_SCALE = 10  # a basis is stored this many times too large, so that Adam moves it that much more slowly
LOG_VARIANCE_SHIFT = 6  # the posterior starts with little noise
STENCIL_SHARPNESS = 2  # these two only set how the stencils start: sharp and faint
STENCIL_STRENGTH = 0.5


class Waves(nn.Module):
    """For each channel, a basis [K, 8^3] that starts as the K slowest cosines of a 3D DCT, and learns slowly."""

    def __init__(self, channels: int, count: int) -> None:
        super().__init__()
        orders = torch.cartesian_prod(*[torch.arange(NODES)] * 3)  # [8^3, 3]: of the waves, and also of the nodes
        slowest = orders[orders.square().sum(1).argsort(stable=True)[:count]]
        cosines = torch.cos(math.pi / NODES * slowest[:, None] * (orders + 0.5)).prod(2)
        self.basis = nn.Parameter(BASIS_SCALE * F.normalize(cosines, dim=1).repeat(channels, 1, 1))

    def analyse(self, fields: Tensor) -> Tensor:
        """Values [B, C, 8^3] to amplitudes [B, C, K]."""
        return torch.einsum("bcn,ckn->bck", fields, self.basis) / BASIS_SCALE

    def synthesise(self, amplitudes: Tensor) -> Tensor:
        """Amplitudes [B, C, K] to values [B, C, 8^3]."""
        return torch.einsum("bck,ckn->bcn", amplitudes / BASIS_SCALE, self.basis)


def amplitude_sizes(channels: int, count: int) -> Tensor:
    """The rough sizes [C, K] of a patch's amplitudes: a channel's mean is large, and distances are small."""
    sizes = torch.ones(channels, count)
    sizes[:, 0] *= 8
    sizes[PARTS["distance"]] /= 4
    return sizes


def zeroed(layer: nn.Linear) -> nn.Linear:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


class Gated(nn.Module):
    """A residual SwiGLU block, which starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 2 * width)
        self.down = zeroed(nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, 1)
        return x + self.down(F.silu(gate) * value)


def gated_mlp(config: ModelConfig, fan_in: int, fan_out: int) -> nn.Sequential:
    blocks = [Gated(config.mlp_width) for _ in range(config.blocks)]
    return nn.Sequential(nn.Linear(fan_in, config.mlp_width), *blocks, nn.Linear(config.mlp_width, fan_out))


class WaveEncoder(nn.Module):
    """A patch's amplitudes, through an MLP, to the posterior's mean and log-variance [B, 2 Z, 4, 4, 4]."""

    sizes: Tensor

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.waves = Waves(channels, config.frequencies)
        self.mlp = gated_mlp(config, channels * config.frequencies, 2 * config.latent_channels * LATENT_SIDE**3)
        self.register_buffer("sizes", amplitude_sizes(channels, config.frequencies), persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        amplitudes = self.waves.analyse(patches.flatten(2)) / self.sizes
        mean, log_variance = self.mlp(amplitudes.flatten(1)).chunk(2, 1)
        posterior = torch.cat([mean, log_variance - LOG_VARIANCE_SHIFT], 1)
        return posterior.unflatten(1, (-1, LATENT_SIDE, LATENT_SIDE, LATENT_SIDE))


class WaveDecoder(nn.Module):
    """A latent, through an MLP, to amplitudes and so to a patch.

    Slow waves alone would blur a texture's edges. So the MLP also draws a few stencils, which are waves through a tanh
    and have sharp edges, and says how much of each goes into each channel of paint.
    """

    sizes: Tensor

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        count = config.frequencies
        self.waves = Waves(channels, count)
        self.stencils = Waves(config.stencils, count)
        self.splits = [channels * count, config.stencils * count, config.stencils * PAINTS]  # as in `forward`
        self.mlp = gated_mlp(config, config.latent_channels * LATENT_SIDE**3, sum(self.splits))
        self.register_buffer("sizes", amplitude_sizes(channels, count), persistent=False)
        for weight in self.mlp[-1].parameters():  # the amplitudes start at 0
            nn.init.zeros_(weight[: self.splits[0]])

    def forward(self, latents: Tensor) -> Tensor:
        C, K = self.sizes.shape
        amplitudes, outlines, mix = self.mlp(latents.flatten(1)).split(self.splits, 1)
        smooth = self.waves.synthesise(amplitudes.unflatten(1, (C, K)) * self.sizes)  # [B, C, 8^3]
        outlines = STENCIL_SHARPNESS * outlines.unflatten(1, (-1, K))
        stencils = self.stencils.synthesise(outlines).tanh()  # [B, stencils, 8^3]
        mix = STENCIL_STRENGTH * mix.unflatten(1, (PAINTS, -1))
        mix = F.pad(mix, (0, 0, C - PAINTS, 0))  # [B, C, stencils]: none goes into srt or distance
        return (smooth + mix @ stencils).unflatten(2, (NODES, NODES, NODES))


# ---- The VAE, its loss and its optimizer -----------------------------------------------------------------------------


class Output(NamedTuple):
    patches: Tensor  # [B, C, 8, 8, 8]
    mean: Tensor  # [B, Z, 4, 4, 4], of the posterior
    log_variance: Tensor


class VAE(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        channels = 4 + CHANNELS if config.data.incl_srt else CHANNELS
        if config.model.model_type == "conv":
            self.encoder, self.decoder = conv_networks(config.model, channels)
        else:
            self.encoder = WaveEncoder(config.model, channels)
            self.decoder = WaveDecoder(config.model, channels)

    def encode(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and log-variance."""
        mean, log_variance = self.encoder(patches).float().chunk(2, 1)
        return mean, log_variance.clamp(-30, 20)  # as published; its exponential stays finite

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(latents).float()

    def forward(self, batch: Batch) -> Output:
        mean, log_variance = self.encode(batch.patches)
        latents = mean + (log_variance / 2).exp() * batch.noise
        return Output(self.decode(latents), mean, log_variance)


def kl_from_standard_normal(mean: Tensor, log_variance: Tensor) -> Tensor:
    return (mean.square() + log_variance.exp() - 1 - log_variance) / 2


def compute_loss(output: Output, batch: Batch, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the batch. "loss" is minimised, and every entry is logged."""
    difference = output.patches - batch.patches
    errors = difference.abs() if training.error == "l1" else difference.square()
    errors = errors.mean((2, 3, 4)).mean(0)  # [C]
    losses = {name: errors[part].mean() for name, part in PARTS.items() if len(errors[part])}
    losses["kl"] = kl_from_standard_normal(output.mean, output.log_variance).mean()
    weights = {
        "srt": training.srt_weight,
        "distance": training.distance_weight,
        "colour": training.colour_weight,
        "material": training.material_weight,
        "kl": training.kl_weight,
    }
    total = torch.stack([weights[name] * loss for name, loss in losses.items()]).sum()
    return {"loss": total} | losses


def make_optimizer(model: VAE, training: TrainingConfig) -> Optimizer:
    return torch.optim.Adam(model.parameters(), betas=training.betas, fused=True)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    lacks_bf16 = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if lacks_bf16 else torch.bfloat16, enabled)


def make_scaler(training: TrainingConfig, device: torch.device) -> GradScaler:
    return GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------


@torch.no_grad()
def reconstruct(model: VAE, patches: Tensor, training: TrainingConfig, chunk: int = 256) -> Tensor:
    """Decode the posterior's mean, `chunk` patches at a time."""
    model.eval()
    with autocast(training, patches.device):
        means = [model.encode(part)[0] for part in patches.split(chunk)]
        return torch.cat([model.decode(mean) for mean in means])


def rebuild(model: VAE, shape: Shape, config: Config) -> dict[str, Primitives]:
    """A mesh's primitives as they were fitted, and after the VAE."""
    fitted, _ = shape.fit()
    fitted = to_device(fitted, next(model.parameters()).device)
    patches = reconstruct(model, normalise(fitted, config.data.incl_srt), config.training)
    return {"fitted": fitted, "reconstructed": denormalise(patches, fitted.srt)}


class PCA(NamedTuple):
    mean: Tensor  # [C 8^3]
    axes: Tensor  # [C 8^3, Z 4^3]


@cache
def fit_pca(train_set: Cubes, incl_srt: bool, size: int) -> PCA:
    """The baseline: the best linear code of `size` numbers, for patches spread over the training set."""
    cubes = train_set.read(np.array(evenly_spaced(len(train_set), 16_384)))
    patches = normalise(cubes, incl_srt).flatten(1)
    mean = patches.mean(0)
    torch.manual_seed(0)
    _, _, axes = torch.svd_lowrank(patches - mean, q=2 * size, niter=8)  # spare axes make the strongest exact
    return PCA(mean, axes[:, :size].contiguous())


def score_patches(model: VAE, patches: Tensor, pca: PCA | None, training: TrainingConfig) -> dict[str, float]:
    """Mean squared errors: the VAE's, in all channels and in each part of them, and the PCA's."""
    errors = (reconstruct(model, patches, training) - patches).square()
    scores = {"mse": errors.mean()}
    scores |= {f"mse_{name}": errors[:, part].mean() for name, part in PARTS.items() if errors[:, part].numel()}
    if pca:
        centred = patches.flatten(1) - pca.mean
        scores["mse_pca"] = (centred @ pca.axes @ pca.axes.T - centred).square().mean()
    return {name: score.item() for name, score in scores.items()}


def psnrs(errors: dict[str, float]) -> dict[str, float]:
    squared_range = 2**2  # values run from -1 to 1
    names = {"psnr": "mse", "psnr_pca": "mse_pca"}
    chosen = {name: errors[mse] for name, mse in names.items() if mse in errors}
    return {name: metrics.psnr(torch.tensor(error / squared_range)).item() for name, error in chosen.items()}


def read_patches(shapes: list[Shape], incl_srt: bool, limit: int | None, index: int) -> Tensor:
    """At most `limit` patches of a mesh, and always the same."""
    shape = shapes[index]
    return normalise(read_cubes(shape, np.array(evenly_spaced(shape.size, limit))), incl_srt)


def evaluate(model: VAE, shapes: list[Shape], train_set: Cubes, config: Config, run: Run) -> Iterator[Row]:
    """A row for each mesh, and one for the set, whose PSNR is that of the meshes' mean error."""
    data = config.data
    training = config.training
    device = next(model.parameters()).device
    pca = None
    if shapes and train_set:
        size = config.model.latent_channels * LATENT_SIDE**3
        pca = to_device(ranks.on_first_rank(partial(fit_pca, train_set, data.incl_srt, size)), device)

    indices = ranks.my_share(evenly_spaced(len(shapes), run.max_eval))
    read = partial(read_patches, shapes, data.incl_srt, None if run.args.full_scale else data.eval_patches)
    loaded = prefetch(read, indices, training.num_workers, device)
    all_errors = []
    for index in ranks.until_stopped(ranks.progress(indices, "evaluating")):
        errors = score_patches(model, next(loaded), pca, training)
        all_errors.append(errors)
        row = Row((index,), {"shape": shapes[index].name}, psnrs(errors) | errors)
        if run.args.save_images:
            versions = rebuild(model, shapes[index], config).values()
            truth, prediction = (render_primitives(cubes, training.picture_size).colour for cubes in versions)
            row = row._replace(prediction=prediction, truth=truth)
        yield row
    yield Row((), {}, psnrs(ranks.mean_across_ranks(all_errors)))


def visualize(model: VAE, shapes: list[Shape], config: Config) -> Image | None:
    """A row for each of up to four meshes: fitted beside reconstructed, as colour, normals and boxes."""
    size = config.training.picture_size
    rows = []
    for shape in ranks.until_stopped(shapes[:4]):
        drawn = {name: render_primitives(cubes, size) for name, cubes in rebuild(model, shape, config).items()}
        kinds = ("colour", "normals", "boxes")
        rows.append([(f"{name} {kind}", getattr(drawn[name], kind)) for kind in kinds for name in drawn])
    return pictures.grid(rows) if rows else None


def export_meshes(model: VAE, shapes: list[Shape], config: Config, folder: Path) -> None:
    """Two GLB files for each mesh, in the source's own position and scale."""
    data = config.data
    require(shapes, f"{data.path} has no mesh to export in this split")
    for number, shape in ranks.progress(ranks.my_share(list(enumerate(shapes))), "meshing"):
        _, placement = shape.fit()
        for name, primitives in rebuild(model, shape, config).items():
            file = folder / f"{number}_{file_name(shape.name)}_{name}.glb"
            if not export_glb(file, primitives, placement, data.grid, data.max_faces, data.texture_size):
                print(f"no {file.name}: these primitives have no surface", flush=True)


# ---- Training --------------------------------------------------------------------------------------------------------


def parse_args() -> argparse.Namespace:
    usage = "%(prog)s [CONFIG [DATAPATH]] [flags] [section.key=value ...]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add("config", nargs="?", type=Path, default=CONFIGS / "vae_demo.yaml", help="a YAML file (default: the demo's)")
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
    add("--save-images", action="store_true", help="with --eval-only, keep plain PNGs of the meshes")
    add("--export", action="store_true", help="write a few meshes, fitted and reconstructed, as GLB files and exit")
    add("--prepare", action="store_true", help="fit the meshes that data.cache_dir lacks and exit")
    overrides, rest = split_overrides(sys.argv[1:], parser)
    args = parser.parse_intermixed_args(rest, argparse.Namespace(overrides=overrides))
    args.exports = args.export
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
    if args.prepare:
        for shape in open_shapes(config.data):
            if shape.item.fault:
                ranks.warn(shape.item.fault)
        return

    run = Run(args, config)
    shapes = open_shapes(config.data)
    train_items, held_out_items = run.split([shape.item for shape in shapes])
    train_set = Cubes(pick(shapes, train_items))
    held_out = pick(shapes, held_out_items)

    torch.manual_seed(seed_from(config.seed, "weights"))
    model = VAE(config).to(device)
    optimizer = make_optimizer(model, training)
    scaler = make_scaler(training, device)
    run.load(model=model, optimizer=optimizer, scaler=scaler)  # resumes, or loads --checkpoint

    if args.export:
        chosen = held_out or train_set.shapes
        with exporting(run.folder / "export") as folder:
            export_meshes(model, chosen[: args.max_eval or 4], config, folder)
    if args.eval_only:
        run.report(evaluate(model, held_out, train_set, config, run))
    if not run.trains:
        return

    step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
    batches = run.batches(partial(make_batch, train_set, config), device)
    if args.speed_test:
        speed_test(step, batches, training, device, run)
        return

    def validate() -> None:
        run.log_scores(evaluate(model, held_out, train_set, config, run))  # which keeps model_best.pt

    def draw() -> None:
        run.log_picture(run.scored_split, partial(visualize, model, held_out, config))
        run.log_picture("train", partial(visualize, model, train_set.shapes, config))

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
