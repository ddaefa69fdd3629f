"""Train a latent diffusion model of textured meshes, over the latents of train_vae.py (Chen et al. 2024, "3DTopia-XL").

    python train_vae.py && python train_mesh_prior.py                      the demo: built-in shapes, on 2 cores
    python train_mesh_prior.py configs/mesh_prior_cpu.yaml MESHES          a laptop, after vae_meshes_cpu.yaml
    torchrun train_mesh_prior.py configs/mesh_prior.yaml MESHES --wandb    GPUs, after vae.yaml
    python train_mesh_prior.py CONFIG --sample 16
    python train_mesh_prior.py configs/mesh_prior_text_demo.yaml --sample 4 --condition "a red chair"

A mesh is a set of primitives: small cubes that hold signed distance and paint. Each is one token: its place (position
and size), then its latent in the frozen VAE. The first prior makes the principal components of a coarse grid of signed
distances. The cubes are placed on that grid's surface, and the second prior makes their latents (as in Xiang et al.
2024, "TRELLIS"). Keys and scores call the two priors `global` and `points`, as train_prior.py does.

Departures from 3DTopia-XL:
- It denoises the places too, which at small sizes leaves gaps between the cubes. With `model.first_prior=places`, the
  first prior makes them, and there is no grid.
- Places and latents have a prior each, in place of one for both.
- Time is a continuous angle, which is the cosine schedule. Training times are log-normal in the noise level.
- A condition is one vector, which scales and shifts the norms, in place of tokens to attend to.

Shapes: B meshes, P primitives, N tokens, C channels, W width; K, E numbers in a condition and its code; S cells along
a coarse grid's side.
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
from functools import lru_cache, partial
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

import train_vae  # for a VAE from a changed copy of that script: import train_mine as train_vae
from common.core import ranks
from common.core.config import CONFIGS, Count, Fraction, Positive, Weight, Whole, look_up, split_overrides, validate
from common.core.device import check_gpu, spare_cores, tune_cpu
from common.core.errors import require, run_main
from common.core.loader import item_at, micro_batches, random_for, random_subset, read_or_next, seed_from, to_device
from common.data.conditions import Prompt, condition_size, read_condition
from common.data.fitting import place_cubes
from common.data.shapes import Shape, built_in_meshes, fit_file, folder_meshes, of_categories
from common.evaluation.meshing import check_export, is_one_piece, surface_points, write_meshes
from common.evaluation.sampling import Samples, Velocity, export, in_batches, solve_to_zero
from common.evaluation.scorecard import Row
from common.evaluation.shape_pictures import render_colour, sheet
from common.geometry.primitives import PrimitiveField, Primitives
from common.training.checkpoint import load_state, read_checkpoint
from common.training.frozen_vae import StoredVAE, cached, copy_in, find_vae
from common.training.optimizers import Adamax, Muon
from common.training.penalty import weight_penalty
from common.training.run import Run
from common.training.settings import load_config, read_config
from common.training.shape_sets import ShapeSets
from common.training.speed import report_speed

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Literal["shapes", "demo"] = "shapes"  # demo is built in
    path: str | None = None  # the data's folder; DATAPATH overrides it
    cache_dir: str = "runs/cache"  # for fits, latents and prompts; runs may share it
    categories: tuple[str, ...] = ()  # folders' names, or ShapeNet's for them; none means all
    num_points: Count = 2048  # on each surface, for the scores
    up: Literal["x", "y", "z"] = "y"  # in pictures
    eval_shapes: Count = 1000  # held-out shapes that are scored, unless --full-scale; and training shapes, for novelty
    eval_in_box: bool = False  # centre each sample and real shape and make its longest side 1, to score samples
    demo_shapes: Count = 512  # demo: how many to train on
    renders: Count = 4  # image: of each shape that has no picture beside it, from random sides
    leave_out: tuple[str, ...] = ()  # phrases; shapes with one in their caption are not trained on
    max_faces: Count = 20_000  # of a sampled mesh
    texture_size: Whole = 1024  # its textures' side; 0 gives it vertex colours instead
    grid: Whole = 0  # marching cubes' cells along its longest side; 0 follows the number of primitives


@dataclass
class PrimitivesConfig:
    vae: str | None = None  # the VAE's config, as JSON; a new run copies it from model.vae_checkpoint
    grid: Whole = 0  # cells along the coarse grid's side; a new run takes 32, or 64 for over 512 primitives, unless set
    patch: Whole = 0  # cells along the side of the part of it that is one token; 0 is all, which suits few shapes
    components: Count = 96  # principal components of a token, which the first prior makes


@dataclass
class PriorConfig:
    global_width: Count = 512  # of the first prior
    global_blocks: Count = 8
    width: Count = 384  # of the second, over the primitives' latents
    blocks: Count = 12
    condition: Literal["none", "class", "embedding", "text", "image"] = "none"  # of each shape
    encoder: str | None = None  # text, image: on the Hugging Face hub, or a folder; by default MiniLM or DINOv2
    code_size: Count = 64  # into which a condition is read
    classes: tuple[str, ...] = ()  # this key and the next two are found in the data, unless they are set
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
    vae_checkpoint: str = "runs/vae/model.pt"  # which train_vae.py wrote
    first_prior: Literal["grid", "places"] = "grid"  # what it makes: a coarse grid, or the primitives' places
    head_width: Count = 32  # channels of an attention head
    octaves: Whole = 5  # of the Fourier features of a position
    primitives: PrimitivesConfig = field(default_factory=PrimitivesConfig)
    prior: PriorConfig = field(default_factory=PriorConfig)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)


@dataclass
class TrainingConfig:
    batch_size: Count = 128  # meshes, over all ranks
    micro_batch_size: Count | None = None  # meshes in one forward pass of one rank; gradients are accumulated
    max_it: Count = 500_000  # updates in all
    lr: Positive = 2e-4  # the peak rate
    lr_warmup: Whole = 1000  # updates over which the rate rises from 0
    decay_it: Count = 400_000  # the rate then falls by the factor decay_rate in every so many updates
    decay_rate: Positive = 0.1
    cosine_steps: Whole = 0  # above 0, a cosine of this length replaces the exponential decay
    lr_floor: Fraction = 0.0  # where the cosine ends, as a share of the rate
    optimizer: Literal["adam", "adamax", "muon"] = "adam"  # muon takes the hidden matrices, and leaves the rest to Adam
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    weight_decay: Weight = 0.0  # of hidden matrices
    penalty_weight: Weight = 0.0  # of each layer's largest singular value and each norm's largest gain
    grad_clip: Weight = 1.0  # largest gradient norm; 0 turns it off
    ema_decay: Fraction = 0.9999  # of the priors' moving average, which samples
    global_draws: Count = 8  # of time and noise for a grid that is one token, whose prior is cheap
    global_log_noise: tuple[float, Positive] = (0.0, 1.2)  # the first prior's mean and deviation of log(noise / signal)
    points_log_noise: tuple[float, Positive] = (-1.2, 1.3)  # the second's
    condition_drop: Fraction = 0.1  # the share of shapes that train without their condition
    distances: tuple[Literal["emd", "emd_sq"], ...] = ()  # for more scores beside Chamfer's
    eval_draws: Count = 1  # of samples, whose scores are averaged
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
    model_selection_metric: Literal["1nna", "mmd", "cov", "points_denoising"] = "1nna"  # selects model_best.pt
    model_selection_mode: Literal["maximize", "minimize"] = "minimize"


@dataclass
class Config:
    seed: Whole = 0  # of the weights, the data's order and all noise
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)

    may_change: ClassVar = (  # on a resume, as all of `training` may
        *("data.path", "data.cache_dir", "data.num_points", "data.up", "data.eval_shapes", "data.eval_in_box"),
        *("data.renders", "data.max_faces", "data.texture_size", "data.grid"),
        *("model.vae_checkpoint", "model.prior.encoder", "model.sampler."),
    )

    def __post_init__(self) -> None:
        data = self.data
        model = self.model
        training = self.training
        require(data.dataset != "demo" or not data.path, f"data.dataset is demo, yet the data path is {data.path}")
        check_export(data.max_faces, data.texture_size, data.grid)
        for key, width in {"global_width": model.prior.global_width, "width": model.prior.width}.items():
            require(width % model.head_width == 0, f"model.prior.{key} must be a multiple of model.head_width")
        require(model.primitives.grid <= 128, "model.primitives.grid must be at most 128")
        require(model.sampler.kappa <= 1, "model.sampler.kappa must be at most 1")
        can_guide = training.condition_drop or not model.sampler.is_guided
        require(can_guide, "model.sampler.guidance must be 1 if training.condition_drop is 0")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        mode = "maximize" if training.model_selection_metric == "cov" else "minimize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data: the VAE's tokens ------------------------------------------------------------------------------------------


class PrimitiveVAE(nn.Module):
    """train_vae.py's VAE, between primitives and tokens [P, 4 + C]: a cube's centre, half-width and latent."""

    chunk = 256  # primitives in one pass

    def __init__(self, stored: StoredVAE) -> None:
        super().__init__()
        config = validate(train_vae.Config, json.loads(stored.settings))
        self.network = train_vae.VAE(config).requires_grad_(False)
        load_state(self.network, stored.weights, stored.path)
        self.digest = stored.digest
        self.count = config.data.num_prims
        self.incl_srt = config.data.incl_srt
        self.latent_shape = (config.model.latent_channels, *[train_vae.LATENT_SIDE] * 3)
        self.latent_size = math.prod(self.latent_shape)

    def encode(self, primitives: Primitives) -> Tensor:
        primitives = to_device(primitives, next(self.parameters()).device)
        patches = train_vae.normalise(primitives, self.incl_srt)
        means = [self.network.encode(part)[0] for part in patches.split(self.chunk)]
        places = primitives.srt.roll(-1, 1)  # `srt` has the half-width first, and the networks want the position there
        return torch.cat([places, torch.cat(means).flatten(1)], 1)

    def decode(self, tokens: Tensor) -> Primitives:
        srt = tokens[:, :4].roll(1, 1)
        latents = tokens[:, 4:].unflatten(1, self.latent_shape)
        patches = torch.cat([self.network.decode(part) for part in latents.split(self.chunk)])
        return train_vae.denormalise(patches, srt)._replace(srt=srt)


# ---- Data: coarse grids ----------------------------------------------------------------------------------------------

BAND = 2  # cells from the surface, at which a grid's distances are cut off
PROBES = 4  # points along a cube's side, at which the second prior reads the grid
SWELLING = 0.4  # cells by which a grid's surface is sought outside the shape, as thin parts pass between its values
THICKENING = 0.16  # cells added to a sampled grid's distances, as both priors and the VAE wear thin parts down


def lattice(side: int, device: torch.device | None = None) -> Tensor:
    """The centres [side^3, 3] of a grid's cells, from -1 to 1. x changes fastest, as grid_sample expects."""
    steps = (2 * torch.arange(side, device=device) + 1) / side - 1
    return torch.cartesian_prod(steps, steps, steps).flip(1)


def coarse_grid(primitives: Primitives, side: int) -> Tensor:
    """Truncated signed distances [S, S, S]: 0 far outside, 1 on the surface and 2 deep inside."""
    distances = PrimitiveField(primitives)(lattice(side, primitives.srt.device))[:, 0]
    in_bands = distances * side / 2 / BAND
    return 1 + in_bands.clamp(-1, 1).view(side, side, side)


class GridCode(nn.Module):
    """Between coarse grids [B, S, S, S] and tokens [B, N, components]: the principal components of N patches.

    A blend of smooth shapes is smooth, so even a small prior over these makes flat sides and straight legs.
    """

    def __init__(self, config: PrimitivesConfig) -> None:
        super().__init__()
        self.side = config.grid
        self.patch = config.patch or config.grid
        require(self.side % self.patch == 0, f"model.primitives.patch must divide the grid's side, {self.side}")
        self.across = self.side // self.patch
        self.mean = nn.Buffer(torch.zeros(self.patch**3))
        self.axes = nn.Buffer(torch.zeros(config.components, self.patch**3))  # orthonormal, or 0
        self.units = nn.Buffer(torch.ones(config.components))  # in which each is measured

    def patches(self, grids: Tensor) -> Tensor:
        """[B, N, patch^3], in the order of a lattice."""
        split = grids.view(-1, *[self.across, self.patch] * 3)
        return split.permute(0, 1, 3, 5, 2, 4, 6).reshape(len(grids), self.across**3, -1)

    def fit(self, grids: Tensor) -> None:
        patches = self.patches(grids).flatten(0, 1)
        count = min(len(self.axes), *patches.shape)
        torch.manual_seed(0)  # the method is randomised, and the same shapes must give the same axes
        _, lengths, axes = torch.pca_lowrank(patches, count, niter=4)
        deviations = lengths / math.sqrt(len(patches))
        axes *= deviations > deviations.mean() / 100  # few shapes span few axes, and a new one is huge on the others
        units = (deviations * deviations.mean()).sqrt()  # half way to whitening, so that large parts still count most
        self.mean.copy_(patches.mean(0))
        self.axes.copy_(F.pad(axes, (0, len(self.axes) - count)).T)
        self.units.copy_(F.pad(units, (0, len(self.axes) - count)).clamp(min=1e-3))

    def encode(self, grids: Tensor) -> Tensor:
        with torch.autocast(grids.device.type, enabled=False):
            return (self.patches(grids) - self.mean) @ self.axes.T / self.units

    def decode(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            patches = (tokens * self.units) @ self.axes + self.mean
        split = patches.view(-1, *[self.across] * 3, *[self.patch] * 3)
        return split.permute(0, 1, 4, 2, 5, 3, 6).reshape(-1, *[self.side] * 3)


def places_on(grid: Tensor, count: int) -> Tensor:
    """Cubes [count, 4] that cover a grid's surface, placed as a mesh's are: their centres, then their half-widths."""
    from skimage.measure import marching_cubes

    values = np.pad(grid.nan_to_num().cpu().numpy(), 1)
    values.flat[values.argmax()] = max(values.max(), 1)  # an untrained prior's grid may be empty
    vertices, _, outwards, _ = marching_cubes(values, level=1 - SWELLING / BAND)
    in_cells = vertices - SWELLING * outwards - 0.5  # the padding adds 1, and a cell's centre is at a half
    surface = 2 * in_cells[:, ::-1] / len(grid) - 1
    return place_cubes(surface, count).roll(-1, 1).to(grid.device)


def probe(grids: Tensor, places: Tensor) -> Tensor:
    """The values [B, P, PROBES^3] of grids within the cubes at `places` [B, P, 4]."""
    centres, half_widths = places[:, :, None].split([3, 1], 3)
    points = centres + half_widths * lattice(PROBES, places.device)
    return F.grid_sample(grids[:, None], points[:, None], align_corners=False)[:, 0, 0]


# ---- Data: batches ---------------------------------------------------------------------------------------------------

Sizes = tuple[tuple[int, int], tuple[int, int]]  # the tokens and channels that each prior makes for one mesh


class Latents(NamedTuple):
    """A value for each prior: what it makes, or its noise, times or errors. A mesh's own are its places and latents."""

    global_latent: Tensor  # a grid's tokens [B, N, components], or places [B, P, 4]
    points: Tensor  # [B, P, C]


class Batch(NamedTuple):
    """It holds all the random numbers of a step, so that the model draws none."""

    tokens: Tensor  # [B, P, 4 + C]
    condition: Tensor  # [B, K], and zeros where it is dropped
    grid: Any  # [B, S, S, S], or None if the first prior makes places
    jitter: Tensor  # on what the first prior makes, before the second is told of it
    noise: Latents  # the first prior's has several draws, if its grid is one token
    angles: Latents  # the times: [B, draws, 1] and [B, 1, 1]


def open_shapes(data: DataConfig, num_prims: int) -> list[Shape]:
    """The meshes of all splits, with points on their fitted surfaces to score by."""
    if data.dataset == "demo":
        shapes = of_categories(built_in_meshes(data.demo_shapes, num_prims), data.categories)
    else:
        shapes = folder_meshes(data.path, data.cache_dir, num_prims, data.categories)
    for shape in shapes:
        problem = f"{shape.name} has {shape.size} primitives, and the VAE's data.num_prims is {num_prims}"
        require(shape.item.fault or shape.size == num_prims, problem)
    return [shape._replace(load_points=partial(fitted_surface, shape, data.num_points)) for shape in shapes]


@lru_cache(maxsize=2048)
def fitted_surface(shape: Shape, count: int) -> np.ndarray:
    return surface_points(shape.fit()[0], count)


class Encoded:
    """Reads the meshes' tokens and coarse grids, which are cached. If you change either, give it a new name here."""

    def __init__(self, sets: ShapeSets, vae: PrimitiveVAE, config: Config) -> None:
        shapes = sets.train + sets.held_out
        folder = config.data.cache_dir
        side = config.model.primitives.grid
        self.tokens = cached(vae.encode, shapes, folder, vae.digest)
        self.grid = cached(partial(coarse_grid, side=side), shapes, folder, f"grid_{side}_{BAND}") if side else None
        self.conditions = sets.conditions

    def read(self, shape: Shape, rng: np.random.Generator | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.tokens(shape), self.conditions.of([shape], rng)[0], self.grid(shape) if self.grid else None


def normal(rngs: Sequence[np.random.Generator], size: tuple[int, int]) -> Tensor:
    """Noise [B, *size], each item's from its own generator."""
    return torch.from_numpy(np.stack([rng.standard_normal(size, np.float32) for rng in rngs]))


def draw_angles(rngs: Sequence[np.random.Generator], count: int, log_noise: tuple[float, float]) -> Tensor:
    """Times [B, count, 1] at which log(noise / signal) is normal. That ratio is the angle's tangent."""
    mean, deviation = log_noise
    return (mean + deviation * normal(rngs, (count, 1))).exp().atan()


def add_noise(
    examples: Sequence[tuple], sizes: Sizes, training: TrainingConfig, rngs: Sequence[np.random.Generator]
) -> Batch:
    """A batch of what `Encoded.read` gave."""
    tokens, conditions, grids = zip(*examples, strict=True)
    grid = None if grids[0] is None else torch.stack(grids)
    (count, channels), points_size = sizes
    draws = training.global_draws if count == 1 else 1
    jitter, _ = (normal(rngs, size) for size in sizes)  # only the first prior's result is disturbed
    noise = Latents(normal(rngs, (draws * count, channels)), normal(rngs, points_size))
    global_angles = draw_angles(rngs, draws, training.global_log_noise)
    points_angles = draw_angles(rngs, 1, training.points_log_noise)
    angles = Latents(global_angles, points_angles)
    return Batch(torch.stack(tokens), torch.stack(conditions), grid, jitter, noise, angles)


def make_batch(shapes: Sequence[Shape], encoded: Encoded, sizes: Sizes, config: Config, positions: range) -> Batch:
    """Each mesh and its noise depend only on the seed and its position in the endless stream."""
    training = config.training

    def read(rng: np.random.Generator, index: int) -> tuple:
        return encoded.read(shapes[index], rng)

    rngs = [random_for(config.seed, "train", *divmod(position, training.batch_size)) for position in positions]
    examples = []
    for position, rng in zip(positions, rngs, strict=True):
        index = item_at(position, config.seed, (len(shapes),))
        examples.append(read_or_next(partial(read, rng), index, len(shapes)))
    batch = add_noise(examples, sizes, training, rngs)
    is_kept = torch.tensor([rng.random() >= training.condition_drop for rng in rngs])
    return batch._replace(condition=batch.condition * is_kept[:, None])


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

    def __init__(self, width: int, inner: nn.Module) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.inner = inner
        self.modulation = zeroed(nn.Linear(width, 2 * width))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.modulation(context).chunk(2, 2)
        return x + self.inner(torch.addcmul(shift, self.norm(x), 1 + scale))


class Network(nn.Module):
    """Tokens [B, N, fan_in] to [B, N, fan_out], given a context [B, 1 or N, context_size].

    With a `config` it is a transformer over a set of tokens, whose first three channels are their positions. Without
    one it is a residual MLP, and each token stands alone.
    """

    def __init__(
        self, fan_in: int, fan_out: int, width: int, blocks: int, context_size: int, config: ModelConfig | None
    ) -> None:
        super().__init__()
        octaves = config.octaves if config else 0
        self.frequencies = nn.Buffer(2.0 ** torch.arange(octaves), persistent=False)
        self.embed = nn.Linear(fan_in + 2 * 3 * octaves, width)  # with the position's Fourier features
        self.context = nn.Sequential(*mlp(context_size, 2 * width, width), nn.SiLU())
        self.layers = nn.ModuleList()
        for _ in range(blocks):
            inners: list[nn.Module] = [Attention(width, config.head_width)] if config else []
            feed_forward = mlp(width, 2 * width, width)
            zeroed(feed_forward[-1])  # so that each block starts as the identity
            self.layers.extend(Residual(width, inner) for inner in (*inners, feed_forward))
        self.out = nn.Linear(width, fan_out)

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        x = self.embed(torch.cat([tokens, waves(tokens[..., :3], self.frequencies)], 2)).float()
        context = self.context(context)
        for layer in self.layers:
            x = layer(x, context)
        with torch.autocast(x.device.type, enabled=False):  # half precision would put the output's positions on a grid
            return self.out(x)


# ---- The priors ------------------------------------------------------------------------------------------------------

TIME_FREQUENCIES = 16
LEAST_ANGLE = 0.02  # keeps the logarithm of a time finite


class Conditioner(nn.Module):
    """Reads conditions [B, K] into codes [B, 1, E]. Without conditions, K and E are 0."""

    def __init__(self, prior: PriorConfig) -> None:
        super().__init__()
        size = condition_size(prior)
        self.code_size = prior.code_size if size else 0
        self.to_code = mlp(size, 2 * self.code_size, self.code_size) if size else nn.Identity()

    def forward(self, condition: Tensor) -> Tensor:
        return self.to_code(condition)[:, None]


class Denoiser(nn.Module):
    """Predicts the velocity of noisy tokens [B, N, C] at `angles` [B, 1 or N, 1].

    It is given a `code` [B, 1, code_size] for all tokens, and what is `known` [B, N, known_size] of each, which starts
    with its position. `config` is as for `Network`.
    """

    def __init__(
        self, channels: int, width: int, blocks: int, code_size: int, config: ModelConfig | None, known_size: int
    ) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.logspace(-2, 3, TIME_FREQUENCIES, base=2), persistent=False)
        context_size = 2 * TIME_FREQUENCIES + code_size
        self.network = Network(known_size + channels, channels, width, blocks, context_size, config)
        zeroed(self.network.out)

    def forward(self, noisy: Tensor, angles: Tensor, code: Tensor, known: Tensor) -> Tensor:
        times = waves((angles + LEAST_ANGLE).log(), self.frequencies)
        context = torch.cat([times, code.expand(-1, angles.shape[1], -1)], 2)
        return self.network(torch.cat([known, noisy], 2), context)


def diffuse(clean: Tensor, noise: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """A latent turns from clean at angle 0 to pure noise at pi/2. Returns where it is, and its velocity there."""
    noisy = angles.cos() * clean + angles.sin() * noise
    velocity = angles.cos() * noise - angles.sin() * clean
    return noisy, velocity


class Priors(nn.Module):
    """The first makes a grid's tokens, or places. The second knows each cube's place, and the grid's values there."""

    def __init__(self, config: ModelConfig, sizes: Sizes, grid_code: GridCode | None) -> None:
        super().__init__()
        prior = config.prior
        (count, channels), (_, latent_size) = sizes
        self.conditioner = Conditioner(prior)
        code_size = self.conditioner.code_size
        centres = lattice(grid_code.across) if grid_code else torch.zeros(count, 0)  # of the grid's patches
        self.centres = nn.Buffer(centres, persistent=False)
        attention = config if count > 1 else None
        self.whole = Denoiser(channels, prior.global_width, prior.global_blocks, code_size, attention, centres.shape[1])
        known_size = 4 + PROBES**3 if grid_code else 4
        self.points = Denoiser(latent_size, prior.width, prior.blocks, code_size, config, known_size)

    def first(self, noisy: Tensor, angles: Tensor, code: Tensor) -> Tensor:
        return self.whole(noisy, angles, code, known=self.centres.expand(*noisy.shape[:2], -1))

    def forward(self, clean: Latents, known: Tensor, batch: Batch) -> Latents:
        """The errors of both predicted velocities. A grid of one token is broadcast over its draws of noise."""
        angles = batch.angles
        code = self.conditioner(batch.condition)
        noisy, velocity = diffuse(clean.global_latent, batch.noise.global_latent, angles.global_latent)
        global_error = self.first(noisy, angles.global_latent, code) - velocity
        noisy, velocity = diffuse(clean.points, batch.noise.points, angles.points)
        points_error = self.points(noisy, angles.points, code, known) - velocity
        return Latents(global_error, points_error)


# ---- The model, its loss and its optimizer ---------------------------------------------------------------------------

GRID_NOISE = 0.1  # on the grid's tokens that the second prior trains with, as sampled ones will be no more exact
PLACE_NOISE = 0.03  # the same on places, if the first prior makes those


class Output(NamedTuple):
    errors: Latents
    penalty: Tensor | None = None


class MeshPrior(nn.Module):
    """The frozen VAE, the grids' code, the priors and their moving average. Tokens are normalised throughout."""

    def __init__(self, config: Config, vae: PrimitiveVAE) -> None:
        super().__init__()
        self.vae = vae
        self.code = GridCode(config.model.primitives) if config.model.first_prior == "grid" else None
        first_size = (self.code.across**3, len(self.code.axes)) if self.code else (vae.count, 4)
        self.sizes = first_size, (vae.count, vae.latent_size)
        self.priors = Priors(config.model, self.sizes, self.code)
        self.average = copy.deepcopy(self.priors).requires_grad_(False)  # evaluation and sampling use this one
        self.shift = nn.Buffer(torch.zeros(4 + vae.latent_size))  # each channel's mean in the training set,
        self.scale = nn.Buffer(torch.ones(4 + vae.latent_size))  # and its standard deviation
        self.penalised = config.training.penalty_weight > 0
        self.num_points = config.data.num_points

    def fit(self, shapes: list[Shape], encoded: Encoded) -> None:
        """The normalisation and the grids' principal components, from a part of a large training set."""
        tokens = torch.cat([encoded.tokens(shape) for shape in random_subset(shapes, 1000)])
        self.shift.copy_(tokens.mean(0))
        self.scale.copy_(tokens.std(0, correction=0).clamp(min=1e-6))
        if self.code and encoded.grid:
            some = random_subset(shapes, 2**28 // self.code.side**3)  # a gigabyte
            self.code.fit(torch.stack([encoded.grid(shape) for shape in some]))

    def normalise(self, tokens: Tensor) -> Latents:
        tokens = (tokens - self.shift) / self.scale
        return Latents(tokens[..., :4], tokens[..., 4:])

    def primitives(self, places: Tensor, latents: Tensor) -> Primitives:
        """Decode one mesh."""
        tokens = torch.cat([places, latents], 1).to(self.scale.device)
        return self.vae.decode(tokens * self.scale + self.shift)

    def decode(self, latents: Latents) -> Tensor:
        """Points [B, num_points, 3] on each mesh's surface, by which meshes are scored."""
        clouds = [surface_points(mesh, self.num_points) for mesh in map(self.primitives, *latents)]
        return torch.from_numpy(np.stack(clouds))

    def probed(self, grids: Tensor, places: Tensor) -> Tensor:
        """What the second prior knows: the places, then the grids' values in their cubes, from -2 to 2."""
        values = probe(grids, places * self.scale[:4] + self.shift[:4])
        return torch.cat([places, 2 * (values - 1)], 2)

    def arrange(self, made: Tensor) -> tuple[Tensor, Tensor]:
        """From what the first prior has made, the places [B, P, 4] and what the second prior knows."""
        if not self.code:
            return made, made
        grids = self.code.decode(made) + THICKENING / BAND
        places = torch.stack([places_on(grid, self.vae.count) for grid in grids])
        places = (places - self.shift[:4]) / self.scale[:4]
        return places, self.probed(grids, places)

    def errors(self, priors: Priors, batch: Batch) -> Latents:
        places, latents = self.normalise(batch.tokens)
        if not self.code:
            return priors(Latents(places, latents), places + PLACE_NOISE * batch.jitter, batch)
        components = self.code.encode(batch.grid)
        known = self.probed(self.code.decode(components + GRID_NOISE * batch.jitter), places)
        return priors(Latents(components, latents), known, batch)

    def forward(self, batch: Batch) -> Output:
        return Output(self.errors(self.priors, batch), weight_penalty(self.priors) if self.penalised else None)


def compute_loss(output: Output, batch: Batch, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the batch. "loss" is minimised, and every entry is logged."""
    terms = {
        "global_denoising": output.errors.global_latent.square().mean(),
        "points_denoising": output.errors.points.square().mean(),
    }
    loss = terms["global_denoising"] + terms["points_denoising"]
    if output.penalty is not None:
        terms["penalty"] = output.penalty
        loss = loss + training.penalty_weight * output.penalty
    return {"loss": loss} | terms


def make_optimizer(model: MeshPrior, training: TrainingConfig) -> Optimizer:
    """Muon and weight decay take the matrices inside residual blocks."""
    inners = [module.inner for module in model.priors.modules() if isinstance(module, Residual)]
    matrices = [weight for inner in inners for weight in inner.parameters() if weight.ndim == 2]
    taken = set(matrices)
    others = [weight for weight in model.priors.parameters() if weight not in taken]
    groups = [{"params": others, "weight_decay": 0.0}, {"params": matrices, "weight_decay": training.weight_decay}]
    if training.optimizer == "muon":
        return Muon.from_groups(others=groups[:1], matrices=groups[1:], betas=training.betas)
    if training.optimizer == "adamax":
        return Adamax(groups, betas=training.betas)
    return torch.optim.AdamW(groups, betas=training.betas, fused=True)


def update_average(model: MeshPrior, training: TrainingConfig, it: int) -> None:
    """Until the decay reaches `ema_decay`, the average spans about the last tenth of the run."""
    update = get_ema_multi_avg_fn(decay=min(training.ema_decay, it / (it + 10)))
    update(list(model.average.parameters()), list(model.priors.parameters()), it)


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


def guided(model: MeshPrior, prior: Callable[..., Tensor], conditions: Tensor, guidance: float) -> tuple[Velocity, int]:
    """Classifier-free guidance (Ho and Salimans 2022, eq. 6), and how many predictions it sums."""
    guidance = guidance if conditions.any() else 1
    weighted = [(guidance, conditions), (1 - guidance, torch.zeros_like(conditions))]
    terms = [(weight, model.average.conditioner(each)) for weight, each in weighted if weight]

    def velocity(x: Tensor, angles: Tensor) -> Tensor:
        return torch.stack([weight * prior(x, angles, code) for weight, code in terms]).sum(0)

    return velocity, len(terms)


@torch.no_grad()
def sample_batch(model: MeshPrior, config: Config, conditions: Tensor, numbers: range) -> Samples:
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

    global_size, points_size = model.sizes
    global_guidance = sampler.guidance if sampler.global_guidance is None else sampler.global_guidance
    with autocast(config.training, device):
        made, first_cost = sample(model.average.first, global_size, global_guidance)
        places, known = model.arrange(made)
        latents, second_cost = sample(partial(model.average.points, known=known), points_size, sampler.guidance)
    clouds = model.decode(Latents(places[: len(numbers)], latents[: len(numbers)]))
    return Samples(clouds, places, latents, first_cost + second_cost)


def draw_samples(
    model: MeshPrior, config: Config, count: int, conditions: Tensor, shared: bool = True
) -> tuple[Samples, dict]:
    """With the sampler's report."""
    return in_batches(partial(sample_batch, model, config, conditions), count, config.model.sampler.batch_size, shared)


# ---- Evaluation and pictures -----------------------------------------------------------------------------------------


@torch.no_grad()
def evaluate(model: MeshPrior, sets: ShapeSets, encoded: Encoded, config: Config) -> Iterator[Row]:
    """Each held-out mesh's losses with fixed noise, and then the samples' scores."""
    model.eval()
    training = config.training
    device = model.scale.device
    for index in ranks.until_stopped(ranks.progress(ranks.my_share(range(len(sets.held_out))), "evaluating")):
        shape = sets.held_out[index]
        batch = add_noise([encoded.read(shape)], model.sizes, training, [random_for("fixed", shape.digest)])
        batch = to_device(batch, device)
        with autocast(training, device):
            output = Output(model.errors(model.average, batch))
        scores = {name: loss.item() for name, loss in compute_loss(output, batch, training).items()}
        scores["one_piece_real"] = float(is_one_piece(model.vae.decode(batch.tokens[0])))
        yield Row((index,), {"shape": shape.name}, scores)

    def score_sample(places: Tensor, latents: Tensor) -> dict[str, float]:
        return {"one_piece": float(is_one_piece(model.primitives(places, latents)))}

    if sets.held_out:
        yield sets.score_samples(partial(draw_samples, model, config), score_sample)


def visualize(model: MeshPrior, shapes: Sequence[Shape], encoded: Encoded, config: Config) -> Image | None:
    """Up to eight real meshes, as the VAE reconstructs them."""
    size = config.training.picture_size
    meshes = (model.vae.decode(encoded.tokens(shape).to(model.scale.device)) for shape in shapes[:8])
    groups = [{"reconstructed": render_colour(mesh, size, config.data.up)} for mesh in ranks.until_stopped(meshes)]
    return sheet(groups, size, config.data.up)


def contact_sheet(model: MeshPrior, samples: Samples, prompts: Sequence[Prompt], config: Config) -> Image | None:
    """Up to 64 samples, each beside the prompt that it was given, if any."""
    size = config.training.picture_size
    meshes = ranks.until_stopped(map(model.primitives, samples.global_latent[:64], samples.points[:64]))
    groups = [{f"sample {number}": render_colour(mesh, size, config.data.up)} for number, mesh in enumerate(meshes)]
    return sheet(groups, size, config.data.up, prompts)


# ---- Using a trained model, with --sample or from Python -------------------------------------------------------------


def load_run(folder: Path | str, device: torch.device | str = "cpu") -> tuple[MeshPrior, Config]:
    """The model in a run folder's model.pt, and its config."""
    config = read_config(Config, Path(folder, "config.yaml"))
    path = Path(folder, "model.pt")
    stored = read_checkpoint(path)
    model = MeshPrior(config, PrimitiveVAE(copy_in(stored, path)))
    load_state(model, stored["model"], path)
    return model.to(device).eval().requires_grad_(False), config


def encode_file(model: MeshPrior, config: Config, path: Path | str) -> Latents:
    """The places and latents of a mesh, as a batch of one."""
    return model.normalise(model.vae.encode(fit_file(Path(path).expanduser(), model.vae.count))[None])


def read_prompt(model: MeshPrior, config: Config, text: str | None) -> tuple[Tensor, list[Prompt]]:
    """What --condition takes, as a condition [1, K] and as a contact sheet shows it."""
    condition, prompts = read_condition(text, config, trained_with=asdict(config))
    return condition.to(model.scale.device), prompts


def generate(model: MeshPrior, config: Config, count: int, conditions: Tensor | None = None) -> tuple[Samples, dict]:
    """The first `count` samples, on the CPU, and the sampler's report. All ranks call."""
    has_trained = model.average.points.network.out.weight.any()  # it starts at zero
    require(has_trained, "these weights hold only a VAE; train the priors before you sample")
    return draw_samples(model, config, count, read_prompt(model, config, None)[0] if conditions is None else conditions)


def write_shapes(
    model: MeshPrior, samples: Samples, data: DataConfig, folder: Path, picture: Image | None = None
) -> None:
    """A GLB file for each sample. All ranks call."""

    def write(place: Path) -> None:
        meshes = map(model.primitives, samples.global_latent, samples.points)
        meshing = ranks.progress(meshes, "meshing", len(samples.points))
        write_meshes(place, meshing, data.grid, max_faces=data.max_faces, texture_size=data.texture_size)

    export(folder, samples, write, picture)


def export_samples(model: MeshPrior, config: Config, run: Run) -> None:
    condition, prompts = read_condition(run.args.condition, config, trained_with=run.stored["config"])
    samples, report = generate(model, config, run.args.sample, condition)
    write_shapes(model, samples, config.data, run.folder / "samples", contact_sheet(model, samples, prompts, config))
    ranks.say(json.dumps(report))


# ---- Training --------------------------------------------------------------------------------------------------------


def parse_args() -> argparse.Namespace:
    usage = "%(prog)s [CONFIG [DATAPATH]] [flags] [section.key=value ...]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add(
        "config",
        nargs="?",
        type=Path,
        default=CONFIGS / "mesh_prior_demo.yaml",
        help="a YAML file (default: the demo's)",
    )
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
    """The rate of the update that follows `it` finished ones: a linear warm-up, then a cosine or exponential decay."""
    if it < training.lr_warmup:
        return training.lr * it / training.lr_warmup
    if training.cosine_steps:
        left = (1 + math.cos(math.pi * min((it - training.lr_warmup) / training.cosine_steps, 1))) / 2
        return training.lr * (training.lr_floor + (1 - training.lr_floor) * left)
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


def choose_grid(config: ModelConfig, num_prims: int, stored: dict[str, Any]) -> None:
    """Its side is that of the config, or of the checkpoint, or one that suits the number of primitives."""
    primitives = config.primitives
    side = primitives.grid or look_up(stored, "config.model.primitives.grid") or (32 if num_prims <= 512 else 64)
    primitives.grid = side if config.first_prior == "grid" else 0


def main() -> None:
    args = parse_args()
    config = load_config(Config, args)
    training = config.training
    device = init_ddp()
    run = Run(args, config)
    vae = PrimitiveVAE(find_vae(run, train_vae.__name__)).to(device)
    choose_grid(config.model, vae.count, run.stored)
    sets = ShapeSets(run, partial(open_shapes, config.data, vae.count), device, most_compared=config.data.eval_shapes)
    encoded = Encoded(sets, vae, config)

    torch.manual_seed(seed_from(config.seed, "weights"))
    model = MeshPrior(config, vae).to(device)
    if run.trains and not run.resumed:
        model.fit(sets.train, encoded)  # the priors of --checkpoint bring their own, which replace these
    optimizer = make_optimizer(model, training)
    scaler = make_scaler(training, device)
    afresh = {"model.prior.": ("priors.", "average.", "code.", "shift", "scale")}
    run.load(model=model, optimizer=optimizer, scaler=scaler, afresh=afresh)  # resumes, or loads --checkpoint

    if args.sample:
        export_samples(model, config, run)
    if args.eval_only:
        run.report(evaluate(model, sets, encoded, config))
    if not run.trains:
        return

    wrapped = wrap_model(model, training, device)

    def step(batch: Batch, it: int, end_phase: Callable[[str], None] = lambda phase: None) -> dict[str, float] | None:
        losses = train_step(wrapped, optimizer, scaler, config, batch, it, end_phase)
        if losses:
            update_average(model, training, it)
            end_phase("update")
        return losses

    batches = run.batches(partial(make_batch, sets.train, encoded, model.sizes, config), device)
    if args.speed_test:
        speed_test(step, batches, training, device, run)
        return

    def validate() -> None:
        run.log_scores(evaluate(model, sets, encoded, config))  # which keeps model_best.pt

    def draw() -> None:
        sample = partial(draw_samples, model, config)
        run.log_picture("samples", lambda: contact_sheet(model, *sets.samples_to_show(sample), config))
        run.log_picture(run.scored_split, partial(visualize, model, sets.held_out, encoded, config))
        run.log_picture("train", partial(visualize, model, sets.train, encoded, config))

    with run:
        if args.evalnow:
            validate()
        if args.visnow:
            draw()
        for it in range(run.it + 1, run.end + 1):
            run.count(step(next(batches), it - 1))
            last = it == run.end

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


if __name__ == "__main__":
    run_main(main)
