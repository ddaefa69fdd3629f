"""Train a VAE over volumetric primitives of textured meshes (Chen et al. 2024, "3DTopia-XL").

    python train_vae.py                                       the demo: built-in shapes, two minutes on 2 cores
    python train_vae.py configs/vae_cpu.yaml MESHES           a laptop: fit the meshes, then train for 20 minutes
    python train_vae.py configs/vae.yaml MESHES --prepare     only fit them
    torchrun train_vae.py configs/vae.yaml MESHES --wandb     the published model
    python train_vae.py CONFIG MESHES --export

A mesh becomes cubes of 8^3 nodes, each with signed distance, colour, roughness and metallic
(common/geometry/primitives.py).
The VAE sees one cube's values, a patch, at a time. `model.model_type` chooses between two networks:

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

from common.core import ranks, signals
from common.core.checkpoint import load_weights
from common.core.config import CONFIGS, load_config, split_overrides
from common.core.cpu import tune_cpu
from common.core.errors import require, run_main
from common.core.files import file_name
from common.core.loader import micro_batches, prefetch, to_device, until_stopped
from common.core.order import evenly_spaced, random_for, seed_from, spread_items
from common.core.schema import Count, Fraction, Free, Positive, Weight, Whole
from common.data.primitive_sets import Shape, Shapes, built_in_shapes, folder_shapes
from common.evaluation import metrics, pictures
from common.evaluation.primitive_meshing import export_glb
from common.evaluation.primitive_pictures import render
from common.formats import primx
from common.geometry.primitives import CHANNELS, NODES, Primitives
from common.training.log import Log, describe_model, json_row
from common.training.run import Run
from common.training.run_folder import run_folder
from common.training.speed import report_speed

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Literal["meshes", "demo"] = "meshes"
    path: Free[str | None] = None
    cache_dir: Free[str] = "runs/cache"  # for the fits; runs may share it
    num_prims: Count = 2048  # cubes fitted to a mesh; PrimX's own files keep their number
    incl_srt: bool = False  # four more channels, which hold the cube's half-width and centre
    patches_per_mesh: Free[Count] = 8  # that a batch takes from one mesh in a row
    augment: Free[bool] = False  # turn and mirror training patches, shuffle their colours and vary their materials
    eval_patches: Free[Count] = 512  # that evaluation takes from each mesh, unless --full-scale
    demo_shapes: Count = 64


@dataclass
class ModelConfig:
    model_type: Literal["conv", "mlp"] = "conv"
    latent_channels: Count = 1  # the latent has 4^3 numbers in each
    blocks: Count = 2  # conv: at each resolution; mlp: in the encoder, and in the decoder
    widths: tuple[Count, Count] = (32, 256)  # conv: on 8^3 nodes and on 4^3
    heads: Count = 8  # conv
    mlp_width: Count = 256  # mlp
    frequencies: Count = 64  # mlp: how many of a channel's 512 it reads and writes
    stencils: Count = 4  # mlp: sharp-edged fields of paint in a patch


@dataclass
class TrainingConfig:
    batch_size: Count = 2048  # patches, over all ranks
    micro_batch_size: Count | None = None  # patches in one forward pass of one rank; gradients are accumulated
    max_it: Count = 1_000_000
    lr: Positive = 1e-4
    lr_warmup: Whole = 0
    decay_it: Count = 1_000_000
    decay_rate: Positive = 1.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)  # Adam's
    error: Literal["l1", "mse"] = "l1"  # of distance, colour and material
    distance_weight: Weight = 1.0
    colour_weight: Weight = 1.0
    material_weight: Weight = 1.0
    srt_weight: Weight = 1.0  # with data.incl_srt
    kl_weight: Weight = 5e-4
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
    picture_size: Count = 256
    speed_test_steps: Count = 100
    model_selection_metric: Literal["psnr", "mse"] = "psnr"
    model_selection_mode: Literal["maximize", "minimize"] = "maximize"


@dataclass
class Config:
    seed: Whole = 0
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)

    def __post_init__(self) -> None:
        model, training = self.model, self.training
        require(4 <= self.data.num_prims <= 16_384, "data.num_prims must be from 4 to 16,384")
        require(all(w <= 32 or w % 32 == 0 for w in model.widths), "model.widths above 32 must be multiples of 32")
        require(model.widths[1] % model.heads == 0, "the second of model.widths must be a multiple of model.heads")
        require(model.frequencies <= NODES**3, f"model.frequencies must be at most {NODES**3}")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        mode = "minimize" if training.model_selection_metric == "mse" else "maximize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------

PARTS = {"srt": slice(0, -6), "distance": slice(-6, -5), "colour": slice(-5, -2), "material": slice(-2, None)}
PAINTS = 5  # the last channels: colour and material
LATENT_SIDE = NODES // 2


class Batch(NamedTuple):
    patches: Tensor  # [B, C, 8, 8, 8], normalised
    noise: Tensor  # [B, Z, 4, 4, 4]


def normalise(primitives: Primitives, incl_srt: bool) -> Tensor:
    """Patches [B, C, 8, 8, 8] with values of about -1 to 1. With `incl_srt`, four constant channels come first."""
    srt, values = primitives.srt.float(), primitives.values.to(torch.float32, copy=True)
    values[:, :1].mul_(5)
    values[:, 1:].mul_(2).sub_(1)
    if not incl_srt:
        return values
    srt = torch.cat([(srt[:, :1] - 0.05) * 10, srt[:, 1:]], 1)
    return torch.cat([srt[:, :, None, None, None].expand(-1, -1, NODES, NODES, NODES), values], 1)


def denormalise(patches: Tensor, srt: Tensor) -> Primitives:
    """The inverse. The cubes stand at `srt`, unless the patches have channels that say where."""
    if patches.shape[1] > CHANNELS:
        srt = patches[:, PARTS["srt"]].mean((2, 3, 4))
        srt = torch.cat([srt[:, :1] / 10 + 0.05, srt[:, 1:]], 1)
    return Primitives(srt.float(), torch.cat([patches[:, PARTS["distance"]] / 5, (patches[:, -PAINTS:] + 1) / 2], 1))


def open_shapes(data: DataConfig) -> dict[str, Shapes]:
    if data.dataset == "demo":
        require(data.path is None, f"data.dataset is demo, which reads no files, yet the data path is {data.path}")
        return built_in_shapes(data.demo_shapes, data.num_prims)
    return folder_shapes(data.path, data.cache_dir, data.num_prims)


def augment(cubes: Primitives, rng: np.random.Generator) -> Primitives:
    """Apply one of a cube's 48 symmetries about the origin, and shuffle red, green and blue."""
    axes, mirrored, channels = rng.permutation(3), rng.random(3) < 0.5, [0, *(1 + rng.permutation(3)), 4, 5]  # z, y, x
    nodes = torch.arange(NODES**3).view([NODES] * 3).permute(*axes).flip(np.flatnonzero(mirrored).tolist())
    sources = torch.tensor(channels)[:, None] * NODES**3 + nodes.flatten()
    values = cubes.values.flatten(1).gather(1, sources.flatten().expand(len(cubes.srt), -1))
    centres = cubes.srt[:, 3 - axes] * torch.from_numpy(1 - 2 * mirrored)
    return Primitives(torch.cat([cubes.srt[:, :1], centres.flip(1)], 1), values.view(cubes.values.shape))


def vary_materials(values: Tensor, draws: Tensor) -> None:
    """Give a quarter of the patches a random roughness and metallic that follow their brightness, in place.

    A small folder has few materials, and a network that has seen no others decodes them badly. `draws` is [B, 5].
    """
    chosen = draws[:, 0] < 0.25
    level, slope = draws[chosen, 1:, None, None, None].chunk(2, 1)
    brightness = values[chosen, 1:4].float().mean(1, keepdim=True)
    pattern = (2 * slope - 1) * (brightness - brightness.mean((2, 3, 4), keepdim=True))
    values[chosen, 4:] = (1.5 * level - 0.25 + pattern).clamp(0, 1).to(values.dtype)


def make_batch(shapes: Shapes, config: Config, slots: range, it: int) -> Batch:
    """One rank's part of batch `it`. The stream holds every patch once an epoch, in runs from one mesh."""
    data, rng = config.data, random_for(config.seed, "train", it)
    runs_an_epoch = -(-shapes.cubes // data.patches_per_mesh)
    runs, places = np.divmod(it * config.training.batch_size + np.array(slots), data.patches_per_mesh)
    starts = spread_items(int(runs[0]), int(runs[-1] - runs[0]) + 1, config.seed, runs_an_epoch) * data.patches_per_mesh
    cubes = shapes.read_cubes((starts[runs - runs[0]] + places) % shapes.cubes)
    noise = rng.standard_normal(
        (config.training.batch_size, config.model.latent_channels, *[LATENT_SIDE] * 3), np.float32
    )
    if data.augment:
        cubes = augment(cubes, rng)
        vary_materials(cubes.values, torch.from_numpy(rng.random((config.training.batch_size, 5), np.float32)[slots]))
    return Batch(normalise(cubes, data.incl_srt), torch.from_numpy(noise[slots]))


# ---- Model -----------------------------------------------------------------------------------------------------------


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
        return (self.convs(x) + self.shortcut(x)) * math.sqrt(0.5)


class Attention(nn.Module):
    """Among the nodes of one patch."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, group_norm(width)
        self.to_qkv, self.to_out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.to_qkv(self.norm(x).flatten(2).mT).unflatten(2, (3, self.heads, -1))  # [B, 4^3, 3, heads, d]
        out = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        return (x + self.to_out(out).mT.reshape(x.shape)) * math.sqrt(0.5)


def conv_networks(config: ModelConfig, channels: int) -> tuple[nn.Module, nn.Module]:
    """The published encoder and decoder."""
    (fine, coarse), latent = config.widths, config.latent_channels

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
        nn.Conv3d(2 * latent, 2 * latent, 1),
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


class Waves(nn.Module):
    """For each channel, a basis [K, 8^3] that starts as the K slowest cosines and learns at a tenth of the rate."""

    def __init__(self, channels: int, count: int) -> None:
        super().__init__()
        orders = torch.cartesian_prod(*[torch.arange(NODES)] * 3)  # [8^3, 3]: of the waves, and also of the nodes
        slowest = orders[orders.square().sum(1).argsort(stable=True)[:count]]
        cosines = torch.cos(math.pi / NODES * slowest[:, None] * (orders + 0.5)).prod(2)
        self.basis = nn.Parameter(10 * F.normalize(cosines, dim=1).repeat(channels, 1, 1))

    def analyse(self, fields: Tensor) -> Tensor:
        return torch.einsum("bcn,ckn->bck", fields, self.basis) / 10

    def synthesise(self, amplitudes: Tensor) -> Tensor:
        return torch.einsum("bck,ckn->bcn", amplitudes / 10, self.basis)


def amplitude_sizes(channels: int, count: int) -> Tensor:
    """[C, K], roughly: a channel's mean is large, and distances are small."""
    sizes = torch.ones(channels, count)
    sizes[:, 0] *= 8
    sizes[PARTS["distance"]] /= 4
    return sizes


def zeroed(layer: nn.Linear) -> nn.Linear:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


class Gated(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), zeroed(nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, 1)
        return x + self.down(F.silu(gate) * value)


def gated_mlp(config: ModelConfig, fan_in: int, fan_out: int) -> nn.Sequential:
    blocks = [Gated(config.mlp_width) for _ in range(config.blocks)]
    return nn.Sequential(nn.Linear(fan_in, config.mlp_width), *blocks, nn.Linear(config.mlp_width, fan_out))


class WaveEncoder(nn.Module):
    sizes: Tensor

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.waves = Waves(channels, config.frequencies)
        self.mlp = gated_mlp(config, channels * config.frequencies, 2 * config.latent_channels * LATENT_SIDE**3)
        self.register_buffer("sizes", amplitude_sizes(channels, config.frequencies), persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        mean, log_variance = self.mlp((self.waves.analyse(patches.flatten(2)) / self.sizes).flatten(1)).chunk(2, 1)
        return torch.cat([mean, log_variance - 6], 1).unflatten(1, (-1, *[LATENT_SIDE] * 3))  # little noise at first


class WaveDecoder(nn.Module):
    """Slow waves alone would blur a texture's edges, so stencils, which are waves through a tanh, add paint."""

    sizes: Tensor

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        count, stencils = config.frequencies, config.stencils
        self.waves, self.stencils = Waves(channels, count), Waves(stencils, count)
        self.splits = [channels * count, stencils * count, stencils * PAINTS]
        self.mlp = gated_mlp(config, config.latent_channels * LATENT_SIDE**3, sum(self.splits))
        self.register_buffer("sizes", amplitude_sizes(channels, count), persistent=False)
        for weight in self.mlp[-1].parameters():
            nn.init.zeros_(weight[: self.splits[0]])

    def forward(self, latents: Tensor) -> Tensor:
        amplitudes, outlines, paints = self.mlp(latents.flatten(1)).split(self.splits, 1)
        smooth = self.waves.synthesise(amplitudes.unflatten(1, self.sizes.shape) * self.sizes)
        stencils = self.stencils.synthesise(2 * outlines.unflatten(1, (-1, self.sizes.shape[1]))).tanh()
        paints = F.pad(paints.unflatten(1, (PAINTS, -1)) / 2, (0, 0, len(self.sizes) - PAINTS, 0))  # [B, C, stencils]
        return (smooth + paints @ stencils).unflatten(2, [NODES] * 3)


def mlp_networks(config: ModelConfig, channels: int) -> tuple[nn.Module, nn.Module]:
    return WaveEncoder(config, channels), WaveDecoder(config, channels)


class Output(NamedTuple):
    patches: Tensor  # [B, C, 8, 8, 8]
    mean: Tensor  # [B, Z, 4, 4, 4], of the posterior
    log_variance: Tensor


class VAE(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        networks = conv_networks if config.model.model_type == "conv" else mlp_networks
        self.encoder, self.decoder = networks(config.model, CHANNELS + 4 * config.data.incl_srt)

    def encode(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and log-variance."""
        mean, log_variance = self.encoder(patches).float().chunk(2, 1)
        return mean, log_variance.clamp(-30, 20)

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(latents).float()

    def forward(self, batch: Batch) -> Output:
        mean, log_variance = self.encode(batch.patches)
        return Output(self.decode(mean + (log_variance / 2).exp() * batch.noise), mean, log_variance)


def kl_from_standard_normal(mean: Tensor, log_variance: Tensor) -> Tensor:
    return (mean.square() + log_variance.exp() - 1 - log_variance) / 2


def compute_loss(output: Output, batch: Batch, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the batch. "loss" is minimised, and every entry is logged."""
    difference = output.patches - batch.patches
    errors = (difference.abs() if training.error == "l1" else difference.square()).mean((2, 3, 4)).mean(0)  # [C]
    losses = {name: errors[part].mean() for name, part in PARTS.items() if len(errors[part])}
    losses["kl"] = kl_from_standard_normal(output.mean, output.log_variance).mean()
    weighted = [getattr(training, f"{name}_weight") * loss for name, loss in losses.items()]
    return {"loss": torch.stack(weighted).sum()} | losses


def make_optimizer(model: VAE, training: TrainingConfig) -> Optimizer:
    return torch.optim.Adam(model.parameters(), betas=training.betas, fused=True)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    old_card = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if old_card else torch.bfloat16, enabled)


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------


@torch.no_grad()
def reconstruct(model: VAE, patches: Tensor, training: TrainingConfig, chunk: int = 256) -> Tensor:
    """Decode the posterior's mean."""
    with autocast(training, patches.device):
        return torch.cat([model.eval().decode(model.encode(part)[0]) for part in patches.split(chunk)])


def rebuild(model: VAE, shape: Shape, config: Config, device: torch.device) -> dict[str, Primitives]:
    fitted = to_device(shape.load()[0], device)
    patches = reconstruct(model, normalise(fitted, config.data.incl_srt), config.training)
    return {"fitted": fitted, "reconstructed": denormalise(patches, fitted.srt)}


class PCA(NamedTuple):
    mean: Tensor  # [C 8^3]
    axes: Tensor  # [C 8^3, Z 4^3]


def fit_pca(shapes: Shapes, config: Config, count: int = 16_384) -> PCA:
    """The best linear code with as many numbers as the latent, for `count` patches spread over the training set."""
    cubes = shapes.read_cubes(np.array(evenly_spaced(shapes.cubes, count)))
    patches, size = normalise(cubes, config.data.incl_srt).flatten(1), config.model.latent_channels * LATENT_SIDE**3
    mean = patches.mean(0)
    patches -= mean
    axes = torch.randn(len(mean), 2 * size, generator=torch.Generator().manual_seed(0))
    for _ in range(8):  # subspace iteration, with axes to spare
        axes = torch.linalg.qr(patches.T @ (patches @ axes)).Q
    return PCA(mean, axes @ torch.linalg.svd(patches @ axes, full_matrices=False).Vh[:size].T)


def read_patches(shapes: Shapes, data: DataConfig, limit: int | None, index: int) -> Tensor:
    chosen = np.array(evenly_spaced(shapes[index].size, limit))
    return normalise(shapes.read_cubes(shapes.starts[index] + chosen), data.incl_srt)


def evaluate(
    model: VAE, shapes: Shapes, pca: PCA, config: Config, device: torch.device, max_eval: int | None, full_scale: bool
) -> dict[str, float]:
    """Squared errors of the normalised channels, as means over meshes, and their PSNRs for a range of 2."""
    read = partial(read_patches, shapes, config.data, None if full_scale else config.data.eval_patches)
    indices, rows, (mean, axes) = ranks.my_share(evenly_spaced(len(shapes), max_eval)), [], to_device(pca, device)
    for patches in until_stopped(prefetch(read, indices, config.training.num_workers, device)):
        errors, centred = (reconstruct(model, patches, config.training) - patches).square(), patches.flatten(1) - mean
        row = {"mse": errors.mean(), "mse_pca": (centred @ axes @ axes.T - centred).square().mean()}
        row |= {f"mse_{name}": errors[:, part].mean() for name, part in PARTS.items() if errors[:, part].numel()}
        rows.append({key: value.item() for key, value in row.items()})
    scores = ranks.mean_across_ranks(rows)
    if not scores:
        return {}
    psnr, psnr_pca = metrics.psnr(torch.tensor([scores["mse"], scores["mse_pca"]]) / 4).tolist()
    return {"psnr": psnr, "psnr_pca": psnr_pca} | scores


def visualize(model: VAE, shapes: Shapes, config: Config, device: torch.device, max_eval: int | None) -> Image | None:
    """A row for each of a few meshes: fitted beside reconstructed, as colour, normals and boxes."""
    rows = []
    for index in until_stopped(iter(range(min(max_eval or 4, 4, len(shapes)) if ranks.rank() == 0 else 0))):
        views = {
            name: render(cubes, config.training.picture_size)._asdict()
            for name, cubes in rebuild(model, shapes[index], config, device).items()
        }
        rows.append([(f"{name} {kind}", views[name][kind]) for kind in views["fitted"] for name in views])
    return pictures.grid(rows) if rows and not signals.received else None


def export_meshes(model: VAE, shapes: Shapes, config: Config, device: torch.device, count: int, folder: Path) -> None:
    """Two GLB files for each of a few meshes, in the source's own position and scale."""
    for number, shape in ranks.my_share(list(enumerate(shapes[:count]))):
        for name, primitives in rebuild(model, shape, config, device).items():
            file = folder / f"{number}_{file_name(shape.name)}_{name}.glb"
            written = export_glb(file, primitives, shape.load()[1])
            print(f"wrote {file}" if written else f"no {file}: these primitives have no surface", flush=True)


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
    add("--full-scale", action="store_true", help="evaluate whole items instead of samples of them")
    add("--eval-only", action="store_true", help="evaluate, print the scores as JSON and exit")
    add("--checkpoint", type=Path, metavar="FILE", help="weights to evaluate, export or start a new run from")
    add("--print-model", action="store_true", help="list the modules and the parameters' shapes")
    add("--wandb", action="store_true", help="mirror config, scalars and pictures to wandb")
    add("--rtpt", metavar="INITIALS", help="show time left and best score in the process title")
    add("--speed_test", type=int, nargs="?", const=1, metavar="N", help="time steps with the batch divided by N")
    add("--export", action="store_true", help="write a few meshes, fitted and reconstructed, as GLB files and exit")
    add("--prepare", action="store_true", help="fit the meshes that data.cache_dir lacks and exit")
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
    folder = run_folder(args.config, args.outdir, None if args.checkpoint and args.export else args.seed)
    device = init_ddp()
    torch.manual_seed(seed_from(config.seed, "weights"))
    model = VAE(config).to(device)
    describe_model(model, args.print_model)
    translate = partial(primx.translate_checkpoint, names=list(model.state_dict()))
    if args.eval_only or args.export:
        stored = load_weights(model, args.checkpoint or folder / "model.pt", config, translate)

    shapes = open_shapes(config.data)
    train_set, held_out = shapes["train"], shapes[split]
    counts = ", ".join(f"{len(part):,} {name}" for name, part in shapes.items())
    ranks.say(f"data: {counts} meshes")
    too_few = f"{config.data.path} has too few meshes to split ({counts}); about 50 are safe"
    enough = train_set and (held_out if args.eval_only else sum(map(len, shapes.values())) >= 3)
    require(enough or args.prepare or args.export, too_few)
    if not all(shapes.values()):
        ranks.warn(too_few)
    if args.export:
        if not held_out:
            ranks.warn(f"there is no {split} mesh, so others are exported")
        chosen = held_out or Shapes([shape for part in shapes.values() for shape in part])
        export_meshes(model, chosen, config, device, args.max_eval or 4, folder / "export")
    if args.eval_only:
        pca = ranks.on_first_rank(partial(fit_pca, train_set, config))
        scores = evaluate(model, held_out, pca, config, device, args.max_eval, args.full_scale)
        ranks.say(json_row(stored["it"], stored["t"], split, scores))
    if args.prepare or args.export or args.eval_only:
        return

    if args.speed_test:
        training.batch_size = max(training.batch_size // args.speed_test // ranks.world_size(), 1) * ranks.world_size()
    batch_at = partial(make_batch, train_set, config, ranks.my_slots(training.batch_size))
    optimizer = make_optimizer(model, training)
    scaler = GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)
    if args.speed_test:
        step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
        speed_test(step, prefetch(batch_at, range(10**9), training.num_workers, device), training, device, folder)
        return

    marks = [shape.mark for shape in train_set]
    run = Run(folder, Path(__file__).stem, config, marks, model=model, optimizer=optimizer, scaler=scaler)
    if args.checkpoint and not run.resumed:
        load_weights(model, args.checkpoint, config, translate)
    start, end = run.it, max(run.it, training.max_it if args.exit_after is None else args.exit_after)
    log = Log(run, end)
    if start == end and log.has_scores(split) and log.has_pictures() and not (args.evalnow or args.visnow):
        ranks.say(f"{folder} has finished; raise training.max_it to go on, or add --eval-only")
        return
    pca = ranks.on_first_rank(partial(fit_pca, train_set, config))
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
            log.training(epoch=it * training.batch_size / train_set.cubes, lr=get_lr(max(it - 1, 0), training))
        if stop or validate or draw or backup or due(it, training.checkpoint_every):
            run.save(backup, final=stop or last)  # first, so that a death during the evaluation loses nothing
        if validate and not stop:
            scores = evaluate(model, held_out, pca, config, device, args.max_eval, args.full_scale)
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
