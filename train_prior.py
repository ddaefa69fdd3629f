"""Train latent diffusion models of point clouds (Zeng et al. 2022, "LION") or of textured meshes.

    python train_prior.py                                       the demo: built-in shapes, two minutes on 2 cores
    python train_prior.py configs/prior_cpu.yaml SHAPES         a laptop: 256 points
    torchrun train_prior.py configs/prior.yaml SHAPES --wandb   2048 points, on GPUs
    python train_prior.py CONFIG --sample 100
    python train_prior.py CONFIG model.prior.condition=class --sample 8 --condition chair
    python train_prior.py configs/prior_meshes_cpu.yaml MESHES  meshes, after train_vae.py's vae_meshes_cpu.yaml
    python train_prior.py configs/prior_text_demo.yaml --sample 4 --condition "a red chair"
    python train_prior.py CONFIG --interpolate A.ply B.ply

A hierarchical VAE gives a cloud one global latent, and each point a latent point. It trains for `training.vae_steps`.
Then one prior learns the global latents, and another the latent points, given the global one.

With `model.vae_checkpoint`, the priors make textured meshes on train_vae.py's latents instead (Chen et al. 2024,
"3DTopia-XL"). A mesh is then a set of primitives: small cubes that hold signed distance and paint. That paper denoises
each cube's place (position and size) together with its latent, which at small sizes leaves gaps between the cubes.
Here the first prior makes the principal components of a coarse grid of signed distances. The cubes are placed on its
surface, and the second prior makes their latents (as in Xiang et al. 2024, "TRELLIS"). In the code, the places stand
where the global latent would, and the latents where the latent points would.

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

Shapes: B clouds, P points, N tokens, C channels, W width; G, K, E numbers in a global latent, a condition and its code;
S cells along a coarse grid's side.
"""

import argparse
import copy
import itertools
import json
import math
import os
import string
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import cache, lru_cache, partial
from itertools import pairwise
from pathlib import Path
from types import ModuleType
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
from torch.optim.swa_utils import get_ema_multi_avg_fn

from common.core import ranks
from common.core.checkpoint import load_state, load_weights, peek, read_checkpoint, read_on_first_rank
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
    flatten,
    list_keys,
    load_config,
    split_overrides,
)
from common.core.device import check_gpu, constant, spare_cores, tune_cpu
from common.core.errors import UserError, reading, require, run_main
from common.core.files import exporting, npz_bytes, write_atomically
from common.core.history import History
from common.core.loader import (
    evenly_spaced,
    item_at,
    micro_batches,
    prefetch,
    random_for,
    random_subset,
    read_or_replace,
    seed_from,
    to_device,
    until_stopped,
)
from common.core.ranks import progress
from common.data.cache import digest_of
from common.data.conditions import (
    EMBEDDED,
    ByClass,
    ByEmbedding,
    ByVoxels,
    Conditions,
    Prompt,
    Renders,
    check_prompts,
    clean_caption,
    condition_keys,
    leave_out,
    read_picture,
    with_embeddings,
)
from common.data.fitting import place_cubes
from common.data.shapes import (
    MESH_POINTS,
    Shape,
    built_in_clouds,
    built_in_meshes,
    check_splits,
    check_units,
    draw_points,
    fit_file,
    folder_clouds,
    folder_meshes,
    measure_points,
    measure_tokens,
    of_categories,
    rescaled,
    with_encodings,
)
from common.evaluation import pictures
from common.evaluation.cloud_metrics import SampleScorer, chamfer
from common.evaluation.meshing import check_export, is_one_piece, surface_points, write_meshes
from common.evaluation.scorecard import Evaluation, Scorecard, keep
from common.evaluation.shape_pictures import draw_cloud, draw_prompt, render_colour, render_primitives, sheet
from common.formats.clouds import read_cloud, write_samples
from common.geometry.primitives import PrimitiveField, Primitives
from common.nn.optimizers import Adamax, Muon
from common.training import speed
from common.training.log import Log, describe_model, json_row
from common.training.provenance import fingerprint_held_out, shape_contents
from common.training.run import Run, feed, run_folder

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Literal["shapes", "demo"] = "shapes"  # demo is built in
    path: Free[str | None] = None  # the data's folder; DATAPATH overrides it
    cache_dir: Free[str] = "runs/cache"  # for clouds that are not .npy files; runs may share it
    categories: tuple[str, ...] = ()  # folders' names, or ShapeNet's for them; none means all
    num_points: Free[Count] = 2048  # drawn afresh from a cloud at each use
    rescale: bool = False  # centre each shape and make its longest side 1, for files of unrelated sizes
    up: Unscored[Literal["x", "y", "z"]] = "y"  # in pictures
    eval_shapes: Free[Count] = 1000  # that evaluation takes at most, unless --full-scale
    eval_in_box: Free[bool] = False  # centre each sample and real shape and make its longest side 1, to score samples
    demo_shapes: Count = 512  # demo: how many to train on
    renders: Free[Count] = 4  # image: of each shape that has no picture beside it, from random sides
    leave_out: tuple[str, ...] = ()  # phrases; shapes with one in their caption are not trained on
    max_faces: Unscored[Count] = 20_000  # of a sampled mesh
    texture_size: Unscored[Whole] = 1024  # its textures' side; 0 gives it vertex colours instead
    grid: Unscored[Whole] = 0  # marching cubes' cells along its longest side; 0 follows the number of primitives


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
    global_width: Count = 512  # of the first prior: over global latents, or over a mesh's coarse grid
    global_blocks: Count = 8
    width: Count = 384  # of the latent points' prior
    blocks: Count = 12
    condition: Literal["none", "class", "voxels", "embedding", "text", "image"] = "none"  # of each shape
    encoder: Free[str | None] = None  # text, image: on the Hugging Face hub, or a folder; by default MiniLM or DINOv2
    code_size: Count = 64  # into which a condition is read
    voxels: Count = 16  # along the grid's side
    classes: tuple[str, ...] = ()  # this key and the next three are found in the data, unless they are set
    voxel_box: tuple[float, float, float, Positive] | None = None  # the grid's centre, and half its width
    embedding_size: Whole = 0
    embedding_scale: Weight = 0.0
    encoder_digest: Free[str | None] = None  # of the encoder's weights; a run notes it, to notice another


@dataclass
class PrimitivesConfig:
    """A new run copies the first three from `model.vae_checkpoint`."""

    count: Whole = 0  # primitives of a shape
    latent_size: Whole = 0  # numbers in a primitive's latent
    vae: str | None = None  # its config, as JSON
    grid: Whole = 0  # cells along the coarse grid's side; a new run takes 32, or 64 for over 512 primitives, unless set
    patch: Whole = 0  # cells along the side of the part of it that is one token; 0 is all, which suits few shapes
    components: Count = 96  # principal components of a token, which the first prior makes


@dataclass
class SamplerConfig:
    method: Free[Literal["ancestral", "ddim", "ode"]] = "ode"
    ancestral_steps: Free[Count] = 1000  # ancestral
    steps: Free[Count] = 100  # ddim
    spacing: Free[Literal["uniform", "quadratic"]] = "quadratic"  # ddim; quadratic steps crowd at low noise
    kappa: Free[Weight] = 1.0  # ddim: 0 adds no noise on the way, and 1 as much as the ancestral sampler
    tolerance: Free[Positive] = 1e-3  # ode
    temperature: Free[Weight] = 1.0  # scales all the noise that a sampler draws
    guidance: Free[Weight] = 1.0  # classifier-free: 0 ignores the condition, and above 1 exaggerates it
    global_guidance: Free[Weight | None] = None  # the first prior's, if it differs
    batch_size: Unscored[Count] = 32  # samples in one pass of one rank
    between: Unscored[Count] = 6  # shapes between the two ends of --interpolate

    @property
    def of_first_prior(self) -> "SamplerConfig":
        return self if self.global_guidance is None else replace(self, guidance=self.global_guidance)

    @property
    def is_guided(self) -> bool:
        return self.guidance != 1 or self.of_first_prior.guidance != 1


@dataclass
class ModelConfig:
    head_width: Count = 32  # channels of an attention head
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
    global_draws: Count = 8  # of time and noise for each global latent, or whole grid, whose prior is cheap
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
    max_bad_records: Whole = 0  # damaged records that one job may skip; others stand in for them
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

    def __post_init__(self) -> None:
        check_export(self.data.max_faces, self.data.texture_size, self.data.grid)
        model = self.model
        training = self.training
        if model.vae_checkpoint:
            widths = {"prior.global_width": model.prior.global_width}  # of networks with heads
            for key in ("vae_steps", "joint_vae_lr"):
                require(not getattr(training, key), f"training.{key} must be 0, as model.vae_checkpoint brings the VAE")
            require(model.prior.condition != "voxels", "model.prior.condition=voxels is for point clouds only")
        else:
            widths = {"vae.global_width": model.vae.global_width, "vae.width": model.vae.width}
        for key, width in (widths | {"prior.width": model.prior.width}).items():
            require(width % model.head_width == 0, f"model.{key} must be a multiple of model.head_width")
        if self.data.dataset == "demo":
            path = self.data.path
            require(not path, f"data.dataset is demo, which reads no files, yet the data path is {path}")
        can_guide = training.condition_drop or not model.sampler.is_guided
        require(can_guide, "model.sampler.guidance must be 1 if training.condition_drop is 0")
        require(model.prior.voxels <= 64, "model.prior.voxels must be at most 64")
        require(model.primitives.grid <= 128, "model.primitives.grid must be at most 128")
        require(model.sampler.kappa <= 1, "model.sampler.kappa must be at most 1")
        for key in ("decay_rate", "vae_decay_rate"):
            require(getattr(training, key) <= 1, f"training.{key} must be at most 1")
        mode = "maximize" if training.model_selection_metric == "cov" else "minimize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------


class Latents(NamedTuple):
    """A value for each level of the hierarchy: latents, or their noise, times or errors."""

    global_latent: Tensor  # [B, 1, G]; for primitives, their positions and sizes [B, P, 4]
    points: Tensor  # [B, P, C]: the latent points; for primitives, their latents


class Batch(NamedTuple):
    points: Tensor  # [B, P, 3], in the data's coordinates; or primitives' tokens [B, P, 4 + C]
    posterior_noise: Latents  # to draw from the VAE's posteriors; for meshes, to disturb the second prior's input
    noise: Latents  # for the priors; a cloud's global one is [B, draws, G]
    angles: Latents  # the priors' times: [B, draws, 1] and [B, 1, 1]
    it: int  # for the KL's ramp
    condition: Tensor | None = None  # [B, K + 1]: K numbers and a 1, or all 0 where the condition is dropped
    grid: Tensor | None = None  # [B, S, S, S]: meshes' coarse grids


class Layout(NamedTuple):
    """What making a batch needs to know of the model."""

    draw_tokens: Callable[..., Tensor]  # [1, P, C] of a shape and an `rng`; with `all_points`, as many as it takes
    global_shape: tuple[int, int]  # the tokens and channels that each prior makes for one shape
    points_shape: tuple[int, int]
    global_draws: int  # of time and noise, for each global latent


def stored_tokens(shape: Shape, rng: np.random.Generator, all_points: bool = False) -> Tensor:
    return torch.from_numpy(shape.tokens())[None]


def open_shapes(data: DataConfig, history: History | None = None) -> dict[str, list[Shape]]:
    """The train, val and test split, as point clouds."""
    history = history or History()
    if data.dataset == "demo":
        shapes = of_categories(built_in_clouds(data.demo_shapes), data.categories)
    else:
        shapes = folder_clouds(data.path, data.cache_dir, data.categories, history)
        if not data.rescale:
            check_units(shapes, history)
    if data.rescale:
        shapes = {split: [rescaled(cloud) for cloud in clouds] for split, clouds in shapes.items()}
    return shapes


def open_meshes(
    data: DataConfig, vae: "PrimitiveVAE", side: int, history: History | None = None
) -> dict[str, list[Shape]]:
    """The same for meshes. Each has the VAE's tokens and a coarse grid to train on, and surface points to score by."""
    count = vae.description.count
    if data.dataset == "demo":
        shapes = of_categories(built_in_meshes(data.demo_shapes, count), data.categories)
    else:
        shapes = of_categories(folder_meshes(data.path, data.cache_dir, count, history), data.categories)
    every_shape = [shape for part in shapes.values() for shape in part]
    for shape in every_shape:
        problem = f"{shape.name} has {shape.size} primitives, and the VAE's data.num_prims is {count}"
        require(shape.size == count, problem)
    network = digest_of(*(weight.cpu().numpy().tobytes() for weight in vae.state_dict().values()))
    encoders: dict[str, tuple[str, Callable]] = {"tokens": (network, vae.encode)}
    if side:
        encoders["grid"] = f"grid_{side}_{BAND}", partial(coarse_grid, side=side)
    shapes = with_encodings(shapes, data.cache_dir, encoders)
    return {
        split: [shape._replace(points=partial(fitted_surface, shape, data.num_points)) for shape in part]
        for split, part in shapes.items()
    }


@lru_cache(maxsize=2048)
def fitted_surface(shape: Shape, count: int) -> np.ndarray:
    return surface_points(shape.fit()[0], count)


def kind_of(prior: PriorConfig) -> Conditions | None:
    kinds: dict[str, Conditions] = {
        "class": ByClass(prior.classes),
        "voxels": ByVoxels(prior.voxels, prior.voxel_box or (0, 0, 0, 1)),
        **dict.fromkeys(EMBEDDED, ByEmbedding(prior.embedding_size, prior.embedding_scale)),
    }
    return kinds.get(prior.condition)


def conditions_of(shapes: Sequence[Shape], config: Config) -> Tensor | None:
    """The shapes' own conditions [B, K + 1], if the model takes any."""
    kind = kind_of(config.model.prior)
    if not kind or not shapes:
        return None
    vectors = np.stack([kind.of(shape) for shape in shapes])
    return F.pad(torch.from_numpy(vectors), (0, 1), value=1)


def grid_of(shape: Shape) -> Tensor | None:
    return torch.from_numpy(shape.grid())[None] if shape.grid else None


def normal(rngs: Sequence[np.random.Generator], *shape: int) -> Tensor:
    """Noise [B, *shape], each item's from its own generator."""
    return torch.from_numpy(np.stack([rng.standard_normal(shape, np.float32) for rng in rngs]))


def draw_angles(rngs: Sequence[np.random.Generator], count: int, log_noise: tuple[float, float]) -> Tensor:
    """Times [B, count, 1] at which log(noise / signal) is normal. That ratio is the angle's tangent."""
    mean, deviation = log_noise
    return (mean + deviation * normal(rngs, count, 1)).exp().atan()


def add_noise(
    points: Tensor, layout: Layout, training: TrainingConfig, rngs: Sequence[np.random.Generator], it: int
) -> Batch:
    """A batch of the points with all the random numbers that a step needs, so that the model draws none."""
    _, global_shape, points_shape, draws = layout
    global_tokens, global_channels = global_shape
    posterior_noise = Latents(normal(rngs, *global_shape), normal(rngs, *points_shape))
    noise = Latents(normal(rngs, draws * global_tokens, global_channels), normal(rngs, *points_shape))
    global_angles = draw_angles(rngs, draws, training.global_log_noise)
    points_angles = draw_angles(rngs, 1, training.points_log_noise)
    return Batch(points, posterior_noise, noise, Latents(global_angles, points_angles), it)


def make_batch(shapes: Sequence[Shape], layout: Layout, config: Config, slots: range, it: int) -> Batch:
    """One rank's part of batch `it`. Each shape depends only on the seed and its place in the stream."""

    def read(index: int, rng: np.random.Generator) -> tuple[Tensor, Any, Any]:
        shape = shapes[index]
        if shape.prompt:  # it may have several
            shape = shape._replace(embedding=partial(shape.embedding, rng))
        return layout.draw_tokens(shape, rng=rng), conditions_of([shape], config), grid_of(shape)

    rngs = [random_for(config.seed, "train", it, slot) for slot in slots]
    examples = []
    for slot, rng in zip(slots, rngs, strict=True):
        index = item_at(it * config.training.batch_size + slot, config.seed, (len(shapes),))
        examples.append(read_or_replace(partial(read, rng=rng), index, len(shapes)))
    points, conditions, grids = zip(*examples, strict=True)
    batch = add_noise(torch.cat(points), layout, config.training, rngs, it)
    if grids[0] is not None:
        batch = batch._replace(grid=torch.cat(grids))
    if config.model.prior.condition == "none":
        return batch
    is_kept = torch.tensor([rng.random() >= config.training.condition_drop for rng in rngs])
    return batch._replace(condition=torch.cat(conditions) * is_kept[:, None])


# ---- Data: coarse grids ----------------------------------------------------------------------------------------------

BAND = 2  # cells from the surface, at which a grid's distances are cut off
PROBES = 4  # points along a cube's side, at which the second prior reads the grid
SWELLING = 0.4  # cells by which a grid's surface is sought outside the shape, as thin parts pass between its values
THICKENING = 0.16  # cells added to a sampled grid's distances, as both priors and the VAE wear thin parts down


@constant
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

    most_values = 2**28  # of the grids from which the components are found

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

    def fit(self, shapes: list[Shape]) -> None:
        some = random_subset(shapes, self.most_values // self.side**3)
        patches = torch.cat([self.patches(torch.from_numpy(shape.grid())[None])[0] for shape in some if shape.grid])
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


# ---- Data: prompts ---------------------------------------------------------------------------------------------------

RENDER_SIDE = 112  # pixels
ELEVATIONS = (0.1, 0.7)  # radians, between which renders look down
ENCODERS = {"text": "sentence-transformers/all-MiniLM-L6-v2", "image": "facebook/dinov2-small"}
LONGEST_TEXT = 512  # tokens, if the model states no limit


class Encoder:
    """A frozen model, from the Hugging Face hub or a folder, that turns sentences or pictures into vectors.

    `kind` is text or image. Of a model that reads both, such as CLIP or SigLIP, only that tower is run. The vectors are
    cached under `digest`, so a copy that computes them otherwise should add to that.
    """

    def __init__(self, kind: str, name: str | None, device: torch.device) -> None:
        try:
            import transformers
        except ModuleNotFoundError as error:
            problem = f"model.prior.condition={kind} needs transformers"
            raise UserError(f"{problem}; run: pip install transformers") from error
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.kind = kind
        self.name = name or ENCODERS[kind]
        source = str(Path(self.name).expanduser())
        reader: Any = transformers.AutoTokenizer if kind == "text" else transformers.AutoImageProcessor
        try:
            model, found = transformers.AutoModel.from_pretrained(
                source, trust_remote_code=False, output_loading_info=True
            )
            self.model = model.get_encoder() if model.config.is_encoder_decoder else model
            self.tower = getattr(self.model, f"get_{kind}_features", None)
            fits = self.tower or self.model.main_input_name == {"text": "input_ids", "image": "pixel_values"}[kind]
            require(fits, f"model.prior.encoder is {self.name}, which reads no {kind}")
            self.reader = reader.from_pretrained(source, trust_remote_code=False)
        except ImportError as error:  # such as SigLIP's tokenizer, without sentencepiece
            raise UserError(f"cannot load {self.name}: {str(error).strip().split('. ')[0]}") from error
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            problem = f"cannot load the {kind} encoder {self.name} ({cause})"
            raise UserError(f"{problem}; model.prior.encoder names a model on the hub, or a folder") from error
        absent = sorted(found["missing_keys"])  # which would be random, and others at each start
        needed = [key for key in absent if not key.startswith("pooler.")]
        require(not needed, f"the encoder {self.name} lacks weights, such as {', '.join(needed[:2])}")
        if absent:  # as in a classifier's checkpoint
            self.model.pooler = None
        self.model.float().eval()
        self.digest = digest_of(*(digest_of(x.numpy().tobytes()).encode() for x in self.model.state_dict().values()))
        self.model.to(device)

    def knows(self, text: str) -> bool:
        """Whether anything but punctuation is left of a text without its unknown tokens."""
        left = self.reader.decode(self.reader.encode(text), skip_special_tokens=True)
        return bool(left.strip(string.punctuation + string.whitespace))

    def _inputs(self, prompts: Sequence[str | Image]) -> Any:
        if self.kind == "image":
            return self.reader(images=list(prompts), return_tensors="pt")
        places = getattr(self.model.config.get_text_config(), "max_position_embeddings", LONGEST_TEXT)
        longest = min(self.reader.model_max_length, places, LONGEST_TEXT)
        padding = "max_length" if self.tower else "longest"  # SigLIP reads its last place
        return self.reader(list(prompts), padding=padding, truncation=True, max_length=longest, return_tensors="pt")

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str | Image]) -> np.ndarray:
        """Unit vectors [N, E]: a tower's output, the mean of a sentence's tokens, or a picture's pooled features."""
        inputs = self._inputs(prompts).to(self.model.device)
        output = (self.tower or self.model)(**inputs)
        if self.kind == "text" and not self.tower:
            vectors = (output.last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        elif output.get("pooler_output") is None:
            vectors = output.last_hidden_state[:, 0]  # the class token
        else:
            vectors = output.pooler_output.flatten(1)
        return F.normalize(vectors, dim=1).cpu().numpy()


def open_encoder(prior: PriorConfig, earlier: dict[str, Any], device: torch.device) -> Encoder:
    """The one that the config names, or else that of an `earlier` model.prior section, whose weights it must have."""
    encoder = Encoder(prior.condition, prior.encoder or earlier.get("encoder"), device)
    is_same = earlier.get("encoder_digest") in (None, encoder.digest)
    problem = f"model.prior.encoder is {encoder.name}, whose weights are not those that this run trained with"
    require(is_same, f"{problem}; for another encoder, start from a checkpoint that has none")
    return encoder


def random_side(shape: Shape, view: int) -> tuple[tuple[float, float, float], np.random.Generator]:
    """The direction towards a render's eye, and its generator. They depend on the shape and on `view` alone."""
    rng = random_for("render", shape.identity, view)
    azimuth = rng.uniform(0, 2 * math.pi)
    elevation = rng.uniform(*ELEVATIONS)
    across = math.cos(elevation)
    return (math.cos(azimuth) * across, math.sin(elevation), math.sin(azimuth) * across), rng


def render_cloud(shape: Shape, view: int, up: str) -> Image:
    towards, rng = random_side(shape, view)
    return pictures.to_pillow(draw_cloud(draw_points(shape, 2048, rng)[0], 2 * RENDER_SIDE, up, towards))


def render_mesh(shape: Shape, view: int, up: str) -> Image:
    towards, _ = random_side(shape, view)
    return pictures.to_pillow(render_colour(shape.fit()[0], RENDER_SIDE, towards, up))


# ---- Networks --------------------------------------------------------------------------------------------------------


def zeroed(layer: nn.Module) -> nn.Module:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def waves(values: Tensor, frequencies: Tensor) -> Tensor:
    """Fourier features: a sine and a cosine of each value at each frequency."""
    phases = (values[..., None] * frequencies).flatten(-2)
    return torch.cat([phases.sin(), phases.cos()], -1)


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


def mlp(fan_in: int, hidden: int, fan_out: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(fan_in, hidden), nn.SiLU(), nn.Linear(hidden, fan_out))


class Network(nn.Module):
    """Tokens [B, N, fan_in] to [B, N, fan_out], given a context [B, 1 or N, context_size].

    With a `config` it is a transformer over a set of points, whose first three channels are their positions. Without
    one it is a residual MLP, and each token stands alone. A `context_size` of 0 means no context.
    """

    frequencies: Tensor

    def __init__(
        self, fan_in: int, fan_out: int, width: int, blocks: int, context_size: int, config: ModelConfig | None
    ) -> None:
        super().__init__()
        octaves = config.octaves if config else 0
        self.register_buffer("frequencies", 2.0 ** torch.arange(octaves), persistent=False)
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


# ---- The VAEs --------------------------------------------------------------------------------------------------------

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


class StoredVAE(NamedTuple):
    path: Path
    config: dict[str, Any]  # the keys that shape it
    weights: dict[str, Tensor]
    script: str | None  # that trained it; None for the priors' own copy, which was checked when they took it
    probe: dict[str, Tensor]  # what that script made of fixed cubes, if it said
    trained: set[int] = set()  # the marks of what it was trained on


def find_vae(path: Path, earlier: dict[str, Any], trains: bool) -> StoredVAE:
    """The VAE in the checkpoint at `path`, or the copy of it in an `earlier` checkpoint of the priors."""
    settings = flatten(earlier.get("config", {}))
    if not settings.get("model.primitives.vae"):
        return read_vae(path)
    weights = {name: weight for name, weight in earlier["model"].items() if name.startswith("vae.")}
    weights = {name.removeprefix("vae.network."): weight for name, weight in weights.items()}
    first_path = Path(settings["model.vae_checkpoint"]).expanduser()
    named = peek(path).get("model", {})
    is_same = named.keys() == weights.keys() and all(named[name].equal(weights[name]) for name in named)
    problem = f"model.vae_checkpoint is {path}, but these priors were trained on another VAE, from {first_path}"
    advice = "name that, or train new ones with another --outdir"
    require(is_same or path == first_path or not (trains or path.exists()), f"{problem}; {advice}")
    trained = read_vae(path).trained if is_same else set()
    ranks.say(f"the priors' checkpoint holds their VAE, from {first_path}")
    if named and not is_same:
        ranks.say(f"{path} now holds other weights; to use those, train new priors with another --outdir")
    return StoredVAE(path, json.loads(settings["model.primitives.vae"]), weights, None, {}, trained)


def read_vae(path: Path) -> StoredVAE:
    require(path.is_file(), f"model.vae_checkpoint is {path}, which is no file; train_vae.py writes one")
    checkpoint = read_checkpoint(path)
    data = checkpoint["config"]["data"]
    keys = ("num_prims", "incl_srt")
    require(data.keys() >= set(keys), f"model.vae_checkpoint is {path}, which train_vae.py did not write")
    require(checkpoint["it"] or checkpoint.get("origin"), f"model.vae_checkpoint is {path}, which has not trained yet")
    config = {"data": {key: data[key] for key in keys}, "model": checkpoint["config"]["model"]}
    probe = {key: value for key, value in checkpoint.items() if key.startswith("probe_")}
    return StoredVAE(path, config, checkpoint["model"], checkpoint["script"], probe, History(checkpoint).trained)


def rebuild_vae(stored: StoredVAE, script: ModuleType) -> tuple[Any, Any]:
    """The VAE and its config, by the classes of `script`: train_vae.py or a copy, which must compute the same."""
    path = stored.path
    try:
        config = convert(script.Config, stored.config)
        vae = script.VAE(config)
        load_state(vae, stored.weights, path)
        if stored.probe:
            for key, ours in script.probe(vae, config.data.incl_srt).items():
                theirs = stored.probe[key]
                is_same = ours.shape == theirs.shape and (ours - theirs).norm() <= 1e-3 * theirs.norm()
                require(is_same, "its results differ")
    except UserError as error:
        author = f"{stored.script}.py" if stored.script not in (None, script.__name__) else "another version of it"
        problem = f"{script.__name__}.py does not build the VAE in {path}, which comes from {author} ({error})"
        raise UserError(f"{problem}; in PrimitiveVAE, import the script that trained it as train_vae") from error
    if stored.script not in (None, script.__name__):
        verdict = "they compute the same" if stored.probe else "if its model differs, import it in PrimitiveVAE"
        ranks.warn(f"{path} comes from {stored.script}.py, and {script.__name__}.py builds it here; {verdict}")
    return vae.eval().requires_grad_(False), config


class PrimitiveVAE(nn.Module):
    """train_vae.py's VAE, between primitives and tokens [P, C]: a cube's centre, its half-width, then its latent."""

    chunk = 256  # patches in one pass

    def __init__(self, stored: StoredVAE) -> None:
        super().__init__()
        import train_vae  # for a VAE from a changed copy of that script: import train_mine as train_vae

        self.network, vae_config = rebuild_vae(stored, train_vae)
        self.to_patches = partial(train_vae.normalise, incl_srt=vae_config.data.incl_srt)
        self.from_patches = train_vae.denormalise
        side = train_vae.LATENT_SIDE
        self.grid = (vae_config.model.latent_channels, side, side, side)  # the shape of one latent
        self.description = PrimitivesConfig(vae_config.data.num_prims, math.prod(self.grid), json.dumps(stored.config))

    def encode(self, primitives: Primitives) -> Tensor:
        primitives = to_device(primitives, next(self.parameters()).device)
        means = [self.network.encode(patches)[0] for patches in self.to_patches(primitives).split(self.chunk)]
        places = primitives.srt.roll(-1, 1)  # `srt` has the half-width first, and the networks want the position there
        return torch.cat([places, torch.cat(means).flatten(1)], 1)

    def decode(self, tokens: Tensor) -> Primitives:
        srt = tokens[:, :4].roll(1, 1)
        latents = tokens[:, 4:].unflatten(1, self.grid)
        patches = torch.cat([self.network.decode(part) for part in latents.split(self.chunk)])
        return self.from_patches(patches, srt)._replace(srt=srt)


# ---- The priors ------------------------------------------------------------------------------------------------------

VOXEL_FEATURES = 16  # at each cell of a voxel condition
POOLED_SIDE = 4  # to which that grid is pooled, for its code
TIME_FREQUENCIES = 16
LEAST_ANGLE = 0.02  # keeps the logarithm of a time finite


class ConditionFeatures(NamedTuple):
    """A condition as the priors read it."""

    code: Tensor  # [B, 1, E]; without conditions, E is 0
    near: Callable[[Tensor], Tensor] | None = None  # voxels: latent positions [B, P, 3] to the features there


class Conditioner(nn.Module):
    """Reads a condition into a code. A voxel grid also gives features that each latent point reads where it stands."""

    def __init__(self, prior: PriorConfig) -> None:
        super().__init__()
        self.kind = kind_of(prior)
        self.code_size = prior.code_size if self.kind else 0
        self.local_size = VOXEL_FEATURES if isinstance(self.kind, ByVoxels) else 0
        if not self.kind:
            return
        summary_size = self.kind.size
        if isinstance(self.kind, ByVoxels):
            hidden = VOXEL_FEATURES // 2
            first = nn.Conv3d(1, hidden, 3, padding=1)
            second = nn.Conv3d(hidden, VOXEL_FEATURES, 3, padding=1)
            self.convs = nn.Sequential(first, nn.SiLU(), second)
            self.box = nn.Buffer(torch.tensor(self.kind.box), persistent=False)
            summary_size = POOLED_SIDE**3 * VOXEL_FEATURES
        self.to_code = mlp(summary_size + 1, 2 * self.code_size, self.code_size)

    def forward(
        self, condition: Tensor | None, like: Tensor, denormalise: Callable[[Tensor], Tensor]
    ) -> ConditionFeatures:
        """`like` gives the batch's size and device. `denormalise` takes latent positions to the grid's coordinates."""
        if condition is None:
            return ConditionFeatures(like.new_zeros(len(like), 1, 0))
        if not isinstance(self.kind, ByVoxels):
            return ConditionFeatures(self.to_code(condition)[:, None])
        side = self.kind.side
        cells, is_given = condition.split([side**3, 1], 1)
        grid = self.convs(cells.reshape(-1, 1, side, side, side)).float()

        def near(positions: Tensor) -> Tensor:
            centre, half_width = self.box[:3], self.box[3]
            places = ((denormalise(positions) - centre) / half_width).flip(2)  # grid_sample takes z, y, x
            return F.grid_sample(grid, places[:, None, None], align_corners=False)[:, :, 0, 0].mT

        pooled = F.adaptive_avg_pool3d(F.silu(grid), POOLED_SIDE).flatten(1)
        return ConditionFeatures(self.to_code(torch.cat([pooled, is_given], 1))[:, None], near)


class Denoiser(nn.Module):
    """Predicts the velocity of noisy tokens [B, N, C] at `angles` [B, 1 or N, 1].

    It may be given a `condition` [B, 1, condition_size] for all tokens, and what is `known` [B, N, known_size] of each,
    which starts with its position. `config` is as for `Network`.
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
        self.register_buffer("frequencies", torch.logspace(-2, 3, TIME_FREQUENCIES, base=2), persistent=False)
        context_size = 2 * TIME_FREQUENCIES + condition_size
        self.network = Network(known_size + channels, channels, width, blocks, context_size, config)
        zeroed(self.network.out)

    def forward(
        self, noisy: Tensor, angles: Tensor, condition: Tensor | None = None, known: Tensor | None = None
    ) -> Tensor:
        context = waves((angles + LEAST_ANGLE).log(), self.frequencies)
        if condition is not None:
            context = torch.cat([context, condition.expand(-1, angles.shape[1], -1)], 2)
        tokens = noisy if known is None else torch.cat([known, noisy], 2)
        return self.network(tokens, context)


def diffuse(clean: Tensor, noise: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """A latent turns from clean at angle 0 to pure noise at pi/2. Returns where it is, and its velocity there."""
    noisy = angles.cos() * clean + angles.sin() * noise
    velocity = angles.cos() * noise - angles.sin() * clean
    return noisy, velocity


class Priors(nn.Module):
    """The first denoises the global latent. The second denoises the latent points, given the global latent."""

    second: Callable[..., Tensor]  # as `first`, with the global latent too

    def __init__(self, conditioner: Conditioner, first: Denoiser, second: Denoiser) -> None:
        super().__init__()
        self.conditioner = conditioner
        self.whole = first  # these two are their names in checkpoints
        self.points = second

    def first(self, noisy: Tensor, angles: Tensor, features: ConditionFeatures) -> Tensor:
        return self.whole(noisy, angles, features.code)

    def forward(self, latents: Latents, batch: Batch, features: ConditionFeatures, global_latent: Tensor) -> Latents:
        """The errors of both predicted velocities. The second prior is given `global_latent`."""
        angles = batch.angles
        # A cloud's one global latent is broadcast over its several draws of time and noise.
        noisy, velocity = diffuse(latents.global_latent, batch.noise.global_latent, angles.global_latent)
        global_error = self.first(noisy, angles.global_latent, features) - velocity
        noisy, velocity = diffuse(latents.points, batch.noise.points, angles.points)
        points_error = self.second(noisy, angles.points, features, global_latent) - velocity
        return Latents(global_error, points_error)


class CloudPriors(Priors):
    """The first is an MLP, and the second takes the global latent as part of its condition."""

    def __init__(self, config: ModelConfig) -> None:
        prior = config.prior
        conditioner = Conditioner(prior)
        code_size = conditioner.code_size
        global_size = config.vae.global_size
        channels = 3 + config.vae.point_features
        known_size = 3 + VOXEL_FEATURES if conditioner.local_size else 0
        first = Denoiser(global_size, prior.global_width, prior.global_blocks, code_size, config=None)
        second = Denoiser(channels, prior.width, prior.blocks, global_size + code_size, config, known_size)
        super().__init__(conditioner, first, second)

    def second(self, noisy: Tensor, angles: Tensor, features: ConditionFeatures, global_latent: Tensor) -> Tensor:
        positions = noisy[..., :3]
        known = torch.cat([positions, features.near(positions)], 2) if features.near else None
        return self.points(noisy, angles, torch.cat([global_latent, features.code], 2), known)


class PlacePriors(Priors):
    """Both attend among the primitives, and the second knows the place of each."""

    def __init__(self, config: ModelConfig) -> None:
        prior = config.prior
        conditioner = Conditioner(prior)
        code_size = conditioner.code_size
        first = Denoiser(4, prior.global_width, prior.global_blocks, code_size, config)
        second = Denoiser(config.primitives.latent_size, prior.width, prior.blocks, code_size, config, known_size=4)
        super().__init__(conditioner, first, second)

    def second(self, noisy: Tensor, angles: Tensor, features: ConditionFeatures, global_latent: Tensor) -> Tensor:
        return self.points(noisy, angles, features.code, known=global_latent)


class GridPriors(Priors):
    """The first makes a coarse grid's tokens. The second knows each primitive's place, and the grid's values there."""

    def __init__(self, config: ModelConfig) -> None:
        prior = config.prior
        primitives = config.primitives
        conditioner = Conditioner(prior)
        code_size = conditioner.code_size
        centres = lattice(primitives.grid // (primitives.patch or primitives.grid))
        attention = config if len(centres) > 1 else None
        first = Denoiser(primitives.components, prior.global_width, prior.global_blocks, code_size, attention, 3)
        second = Denoiser(primitives.latent_size, prior.width, prior.blocks, code_size, config, 4 + PROBES**3)
        super().__init__(conditioner, first, second)
        self.centres = nn.Buffer(centres, persistent=False)  # of the patches

    def first(self, noisy: Tensor, angles: Tensor, features: ConditionFeatures) -> Tensor:
        return self.whole(noisy, angles, features.code, known=self.centres.expand(*noisy.shape[:2], 3))

    def second(self, noisy: Tensor, angles: Tensor, features: ConditionFeatures, global_latent: Tensor) -> Tensor:
        return self.points(noisy, angles, features.code, known=global_latent)


# ---- The model, its loss and its optimizer ---------------------------------------------------------------------------

PLACE_NOISE = 0.03  # on the places that the second prior trains with, as sampled ones will be no more exact
GRID_NOISE = 0.1  # the same on its coarse grids' tokens


def _unit(matrix: Tensor) -> Tensor:
    return matrix / matrix.norm().clamp(min=1e-30)


def weight_penalty(network: nn.Module) -> Tensor:
    """The sum of the linear layers' largest singular values, and of the norms' largest gains.

    It keeps a network's Lipschitz constant small (Vahdat and Kautz 2020, "NVAE").
    """
    terms = [norm.weight.abs().max() for norm in network.modules() if isinstance(norm, nn.LayerNorm)]
    for weight in (layer.weight for layer in network.modules() if isinstance(layer, nn.Linear)):
        with torch.autocast(weight.device.type, enabled=False):
            gram = _unit(weight.detach().T @ weight.detach())
            for _ in range(8):  # 256 power iterations, with no state to keep
                gram = _unit(gram @ gram)
            terms.append((weight @ gram).norm())
    return torch.stack(terms).sum()


class Output(NamedTuple):
    """A part that was not run leaves its fields None."""

    points: Tensor  # [B, P, 3], normalised, as are the next two
    decoded: Tensor | None
    outline: Tensor | None
    posteriors: list[Posterior]
    errors: Latents | None  # of the priors
    penalty: Tensor | None = None


class Samples(NamedTuple):
    clouds: Tensor  # [B, P, 3], in the data's coordinates
    global_latent: Tensor  # this and the next are their `Latents`
    points: Tensor
    evaluations: Tensor  # [B], of both priors together


class LatentDiffusion(nn.Module):
    """A VAE, its priors and their moving average. The kinds below hold all that differs for clouds and meshes."""

    layout: Layout
    reported_channels: slice  # of the latent points, whose moments a sampler's report gives
    most_compared: int | None  # training shapes, to which samples are compared
    measure: Callable[[list[Shape]], tuple[Tensor, Tensor]]  # their mean and standard deviation
    run: Callable[..., Output]  # encode a batch; with `decode`, decode it again; with `priors`, find their errors
    decode: Callable[..., Tensor]  # latents, or their first `count`, to clouds [B, P, 3] in the data's coordinates
    encode_file: Callable[..., Latents]  # the means of its latents, as a batch of one
    positions: Callable[..., Tensor]  # [..., P, 3], of the tokens of some latents
    reordered: Callable[..., Latents]  # latents with their tokens in another order
    draw_real: Callable[..., dict[str, Tensor]]  # an `Output` as labelled tiles for `sheet`: clouds, or an image
    draw_sample: Callable[..., Tensor]  # one such tile
    write: Callable[..., None]  # samples, into a folder

    def __init__(self, config: Config, vae: Any, priors: Priors, shift: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.vae = vae
        self.priors = priors
        self.average = copy.deepcopy(self.priors).requires_grad_(False)  # evaluation and sampling use this one
        self.shift = nn.Buffer(shift)  # the training set's mean,
        self.scale = nn.Buffer(scale)  # and its standard deviation
        self.learners: list[nn.Module] = [self.vae]  # the parts that this stage trains; `begin_stage` sets them
        self.has_priors = True  # false for weights whose priors have not trained yet
        self.penalised = config.training.penalty_weight > 0

    def fit_normalisation(self, shapes: list[Shape]) -> None:
        mean, deviation = self.measure(shapes)
        self.shift.copy_(mean)
        self.scale.copy_(deviation)

    def fit_code(self, shapes: list[Shape]) -> None:
        """Find what must suit a new run's own shapes, even if it starts from other weights."""

    def normalise(self, points: Tensor) -> Tensor:
        return (points - self.shift) / self.scale

    def denormalise(self, points: Tensor) -> Tensor:
        return points * self.scale + self.shift

    def errors(self, priors: Priors, latents: Latents, batch: Batch, global_latent: Tensor) -> Latents:
        features = priors.conditioner(batch.condition, global_latent, self.denormalise)
        return priors(latents, batch, features, global_latent)

    def first_of(self, latents: Latents) -> Tensor:
        """What the first prior would have made for these latents."""
        return latents.global_latent

    def global_latent(self, made: Tensor, near: Tensor | None = None) -> Tensor:
        """That of what the first prior `made`. Tokens that could come in any order take that of the ones `near`."""
        return made

    def given(self, made: Tensor, global_latent: Tensor) -> Tensor:
        """What the second prior is told."""
        return global_latent

    def scores_of(self, *parts: Tensor) -> dict[str, float]:
        """What can be told of one shape by itself: of its `Output`'s points, or its two latents."""
        return {}

    def forward(self, batch: Batch) -> Output:
        """Run only the parts that learn."""
        priors = self.priors if self.priors in self.learners else None
        output = self.run(batch, decode=self.vae in self.learners, priors=priors)
        if self.penalised:
            penalties = [weight_penalty(part) for part in self.learners]
            output = output._replace(penalty=torch.stack(penalties).sum())
        return output


class LION(LatentDiffusion):
    """For point clouds."""

    def __init__(self, config: Config) -> None:
        vae = config.model.vae
        super().__init__(config, VAE(config.model), CloudPriors(config.model), torch.zeros(3), torch.ones(()))
        count = config.data.num_points
        shapes = (1, vae.global_size), (count, 3 + vae.point_features)
        self.layout = Layout(partial(draw_points, size=count), *shapes, config.training.global_draws)
        self.reported_channels = slice(3)  # the positions
        self.most_compared = None
        self.measure = measure_points

    def run(self, batch: Batch, decode: bool, priors: Priors | None) -> Output:
        points = self.normalise(batch.points)
        latents, posteriors = self.vae.encode(points, batch.posterior_noise)
        decoded = self.vae.decode(latents) if decode else None
        outline = self.vae.draw_outline(latents.global_latent) if decode else None
        latents = Latents(latents.global_latent.detach(), latents.points.detach())  # the priors do not train the VAE
        errors = self.errors(priors, latents, batch, latents.global_latent) if priors else None
        return Output(points, decoded, outline, posteriors, errors)

    def decode(self, latents: Latents, count: int | None = None) -> Tensor:
        return self.denormalise(self.vae.decode(latents))[:count]

    def encode_file(self, path: Path, data: DataConfig) -> Latents:
        with reading(path):
            stored = read_cloud(path, MESH_POINTS)
        shape = Shape(str(path), "", "", lambda: stored)
        points = draw_points(rescaled(shape) if data.rescale else shape, data.num_points, random_for("encode"))
        no_noise = self.scale.new_zeros(())
        latents, _ = self.vae.encode(self.normalise(points.to(no_noise.device)), Latents(no_noise, no_noise))
        return latents

    def positions(self, latents: Latents | Samples) -> Tensor:
        return latents.points[..., :3]

    def reordered(self, latents: Latents, order: Tensor) -> Latents:
        return latents._replace(points=latents.points[:, order])

    def draw_real(self, output: Any, size: int) -> dict[str, Tensor]:
        return {"input": output.points[0], "reconstructed": output.decoded[0], "outline": output.outline[0]}

    def draw_sample(self, samples: Samples, number: int, size: int) -> Tensor:
        return samples.clouds[number]

    def write(self, samples: Samples, data: DataConfig, folder: Path) -> None:
        """A cloud's points are in random order."""
        write_samples(folder, samples.clouds.numpy())


class PrimitiveDiffusion(LatentDiffusion):
    """For textured meshes. Their VAE never trains here, so a batch comes already encoded.

    Its first prior makes the primitives' places, as in stored runs without `model.primitives.grid`.
    """

    def __init__(self, config: Config, vae: PrimitiveVAE, priors: Callable[..., Priors] = PlacePriors) -> None:
        count = vae.description.count
        latent_size = vae.description.latent_size
        channels = 4 + latent_size
        super().__init__(config, vae, priors(config.model), torch.zeros(channels), torch.ones(channels))
        self.layout = Layout(stored_tokens, (count, 4), (count, latent_size), global_draws=1)
        self.reported_channels = slice(None)
        self.most_compared = config.data.eval_shapes  # a mesh's surface takes a while to find
        self.measure = measure_tokens
        self.num_points = config.data.num_points

    def run(self, batch: Batch, decode: bool, priors: Priors | None) -> Output:
        tokens = self.normalise(batch.points)
        latents = Latents(tokens[..., :4], tokens[..., 4:])
        jitter = batch.posterior_noise.global_latent
        places = latents.global_latent + PLACE_NOISE * jitter
        errors = self.errors(priors, latents, batch, places) if priors else None
        return Output(tokens, decoded=None, outline=None, posteriors=[], errors=errors)

    def primitives(self, *parts: Tensor) -> Primitives:
        """Decode one shape's normalised tokens [P, C], or its places and latents."""
        tokens = torch.cat(parts, 1).to(self.scale.device)
        return self.vae.decode(self.denormalise(tokens))

    def decode(self, latents: Latents, count: int | None = None) -> Tensor:
        """Points on each shape's surface, which is how meshes are scored."""
        with torch.autocast(self.scale.device.type, enabled=False):
            shapes = map(self.primitives, latents.global_latent[:count], latents.points[:count])
            return torch.from_numpy(np.stack([surface_points(shape, self.num_points) for shape in shapes]))

    def scores_of(self, *parts: Tensor) -> dict[str, float]:
        return {"one_piece": float(is_one_piece(self.primitives(*parts)))}

    def encode_file(self, path: Path, data: DataConfig) -> Latents:
        primitives = fit_file(path, self.vae.description.count)
        tokens = self.normalise(self.vae.encode(primitives))[None]
        return Latents(tokens[..., :4], tokens[..., 4:])

    def positions(self, latents: Latents | Samples) -> Tensor:
        return latents.global_latent[..., :3]

    def reordered(self, latents: Latents, order: Tensor) -> Latents:
        return Latents(latents.global_latent[:, order], latents.points[:, order])

    def draw_real(self, output: Output, size: int) -> dict[str, Tensor]:
        return {"reconstructed": render_primitives(self.primitives(output.points[0]), size).colour}

    def draw_sample(self, samples: Samples, number: int, size: int) -> Tensor:
        return render_primitives(self.primitives(samples.global_latent[number], samples.points[number]), size).colour

    def write(self, samples: Samples, data: DataConfig, folder: Path) -> None:
        shapes = progress(map(self.primitives, samples.global_latent, samples.points), "meshing", len(samples.points))
        write_meshes(folder, shapes, data.grid, max_faces=data.max_faces, texture_size=data.texture_size)


class GridDiffusion(PrimitiveDiffusion):
    """Its first prior makes a coarse grid, on whose surface the primitives are then placed."""

    def __init__(self, config: Config, vae: PrimitiveVAE) -> None:
        super().__init__(config, vae, GridPriors)
        self.code = GridCode(config.model.primitives)
        tokens = self.code.across**3
        draws = config.training.global_draws if tokens == 1 else 1
        self.layout = self.layout._replace(global_shape=(tokens, len(self.code.axes)), global_draws=draws)

    def fit_code(self, shapes: list[Shape]) -> None:
        self.code.fit(shapes)

    def grids(self, made: Tensor) -> Tensor:
        return self.code.decode(made) + THICKENING / BAND

    def probed(self, grids: Tensor, places: Tensor) -> Tensor:
        """The places, then the grids' values in their cubes, from -2 to 2."""
        probes = probe(grids, places * self.scale[:4] + self.shift[:4])
        return torch.cat([places, 2 * (probes - 1)], 2)

    def given(self, made: Tensor, global_latent: Tensor) -> Tensor:
        return self.probed(self.grids(made), global_latent)

    def run(self, batch: Batch, decode: bool, priors: Priors | None) -> Output:
        tokens = self.normalise(batch.points)
        errors = None
        if priors and batch.grid is not None:
            latents = Latents(self.code.encode(batch.grid), tokens[..., 4:])
            disturbed = self.code.decode(latents.global_latent + GRID_NOISE * batch.posterior_noise.global_latent)
            errors = self.errors(priors, latents, batch, self.probed(disturbed, tokens[..., :4]))
        return Output(tokens, decoded=None, outline=None, posteriors=[], errors=errors)

    def first_of(self, latents: Latents) -> Tensor:
        shapes = map(self.primitives, *latents)
        return self.code.encode(torch.stack([coarse_grid(shape, self.code.side) for shape in shapes]))

    def global_latent(self, made: Tensor, near: Tensor | None = None) -> Tensor:
        places = torch.stack([places_on(grid, self.vae.description.count) for grid in self.grids(made)])
        places = (places - self.shift[:4]) / self.scale[:4]
        for shape, its_near in zip(places, [] if near is None else near, strict=False):
            shape[:] = shape[paired(its_near[:, :3], shape[:, :3])]
        return places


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
    """The weights that Muon and weight decay take: the matrices inside residual blocks. Names play no part."""
    inners = [module.inner for module in part.modules() if isinstance(module, Residual)]
    return [weight for inner in inners for weight in inner.parameters() if weight.ndim == 2]


def make_optimizer(model: LatentDiffusion, training: TrainingConfig) -> Optimizer:
    """Four groups: the VAE's other weights and its hidden matrices, then the priors'."""
    groups: list[dict[str, Any]] = []
    for part in (model.vae, model.priors):
        matrices = hidden_matrices(part)
        taken = set(matrices)
        others = [weight for weight in part.parameters() if weight not in taken]
        # The name lets a resume notice another optimizer.
        groups.append({"params": others, "weight_decay": 0.0, "name": training.optimizer})
        groups.append({"params": matrices, "weight_decay": training.weight_decay, "name": training.optimizer})
    if training.optimizer == "muon":
        return Muon.from_groups(others=groups[::2], matrices=groups[1::2], betas=training.betas)
    if training.optimizer == "adamax":
        return Adamax(groups, betas=training.betas)
    return torch.optim.AdamW(groups, betas=training.betas, fused=True)


def stage_of(it: int, training: TrainingConfig) -> int:
    """The stage of the update that follows `it` finished ones."""
    return 1 if it < training.vae_steps else 2


def stage_reached(it: int, vae_steps: int) -> int:
    """The stage of the last of `it` finished updates, or of the first if there is none."""
    return 1 if max(it, 1) <= vae_steps else 2


def begin_stage(model: LatentDiffusion, optimizer: Optimizer, training: TrainingConfig, stage: int) -> None:
    """Choose the parts that learn, and how fast. Wrap the model after this: DDP waits for exactly their gradients."""
    if stage == 1:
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


def update_average(model: LatentDiffusion, training: TrainingConfig, it: int) -> None:
    """Until the decay reaches `ema_decay`, the average spans about the last tenth of stage two."""
    done = it - training.vae_steps
    update = get_ema_multi_avg_fn(decay=min(training.ema_decay, done / (done + 10)))
    update(list(model.average.parameters()), list(model.priors.parameters()), done)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    lacks_bf16 = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if lacks_bf16 else torch.bfloat16, enabled)


# ---- Sampling --------------------------------------------------------------------------------------------------------

NO_PRIORS = "these weights hold only a VAE; train past training.vae_steps before you sample"
Velocity = Callable[[Tensor, Tensor], Tensor]  # of noisy tokens [B, N, C] at angles [B, 1, 1]


SHORTEST_STEP = 1e-4  # it is always taken, so that no tolerance and no rounding can stall the solver


def solve_to_zero(slope: Velocity, x: Tensor, start: float, tolerance: float) -> tuple[Tensor, Tensor]:
    """Follow dx/dt = slope(x, t) from t = `start` down to 0, for x [B, N, C] and t [B, 1, 1].

    The method is Bogacki and Shampine's (1989), and each item of the batch takes steps of its own.
    Returns x there, and the evaluations [B] that each item needed.
    """
    t = x.new_full((len(x), 1, 1), start)
    step = t / 16  # a guess, which the error soon corrects
    first = slope(x, t)
    evaluations = torch.ones_like(t)
    while (t > 0).any():
        step = step.minimum(t)
        second = slope(x - step / 2 * first, t - step / 2)
        third = slope(x - 3 / 4 * step * second, t - 3 / 4 * step)
        after = x - step * (2 * first + 3 * second + 4 * third) / 9
        last = slope(after, t - step)
        error = step * (-5 * first + 6 * second + 8 * third - 9 * last) / 72 / (tolerance * (1 + after.abs()))
        error = error.square().mean((1, 2), keepdim=True).sqrt().nan_to_num(0, 0)
        evaluations += 3 * (t > 0)
        taken = ((error <= 1) | (step <= SHORTEST_STEP)) & (t > 0)
        x = after.where(taken, x)
        t = (t - step).where(taken, t)
        first = last.where(taken, first)
        growth = 0.9 * error ** (-1 / 3)  # the error is of third order; aim a little below the tolerance
        step = (step * growth.clamp(0.2, 4)).clamp(min=SHORTEST_STEP)
    return x, evaluations.flatten()


def ddim(velocity: Velocity, noise: Callable[[], Tensor], steps: int, power: int, kappa: float) -> Tensor:
    """Song et al. 2021, eq. 12 and 16. With kappa 1 each step draws from the posterior, as Ho et al. 2020 do."""
    x = noise()
    angles = [math.pi / 2 * (i / steps) ** power for i in range(steps, -1, -1)]
    for now, then in pairwise(angles):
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


def guidance_terms(
    model: LatentDiffusion, sampler: SamplerConfig, conditions: Tensor | None
) -> list[tuple[float, ConditionFeatures]]:
    """Classifier-free guidance (Ho and Salimans 2022, eq. 6) sums predictions with these weights and conditions."""
    conditioner = model.average.conditioner
    like = model.scale.new_zeros(sampler.batch_size)
    dropped = like.new_zeros(sampler.batch_size, conditioner.kind.size + 1) if conditioner.kind else None
    terms = [(1.0, dropped)]
    if conditions is not None:
        terms = [(sampler.guidance, conditions.to(like.device)), (1 - sampler.guidance, dropped)]
    return [(weight, conditioner(condition, like, model.denormalise)) for weight, condition in terms if weight]


def guided(prior: Callable, terms: list[tuple[float, ConditionFeatures]], *given: Tensor) -> Velocity:
    def velocity(x: Tensor, angles: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        if ranks.signals_received:  # the result will be discarded, so let the sampler run out at no cost
            return total
        for weight, features in terms:
            total += weight * prior(x, angles, features, *given)
        return total

    return velocity


@torch.no_grad()
def sample_batch(model: LatentDiffusion, config: Config, first: int, end: int, conditions: Tensor | None) -> Samples:
    """Samples `first` onwards. Each has its own generator, and a batch is always full, so none depends on another.

    They take turns at the `conditions` [N, K + 1]. Only those before sample `end` are decoded.
    """
    model.eval()
    sampler = config.model.sampler
    priors = model.average
    device = model.scale.device
    numbers = torch.arange(first, first + sampler.batch_size)
    rngs = [random_for(config.seed, "sample", number) for number in numbers.tolist()]
    if conditions is not None:
        conditions = conditions[numbers % len(conditions)]

    def sample_from(prior: Callable, sampler: SamplerConfig, shape: tuple, *given: Tensor) -> tuple[Tensor, Tensor]:
        terms = guidance_terms(model, sampler, conditions)
        made, steps = run_sampler(guided(prior, terms, *given), lambda: normal(rngs, *shape).to(device), sampler)
        return made, steps * len(terms)

    with autocast(config.training, device):
        made, global_evaluations = sample_from(priors.first, sampler.of_first_prior, model.layout.global_shape)
        global_latent = model.global_latent(made)
        given = model.given(made, global_latent)
        points, points_evaluations = sample_from(priors.second, sampler, model.layout.points_shape, given)
        clouds = model.decode(Latents(global_latent, points), count=end - first)
    return Samples(clouds, global_latent, points, global_evaluations + points_evaluations)


def generate(
    model: LatentDiffusion, config: Config, count: int, conditions: Tensor | None = None
) -> tuple[Samples, dict[str, float]] | None:
    """The first `count` samples, on the CPU, and the sampler's report; None if the job must stop. All ranks call."""
    require(model.has_priors, NO_PRIORS)
    began = time.perf_counter()
    firsts = range(0, count, config.model.sampler.batch_size)
    mine = {}
    for first in until_stopped(progress(ranks.my_share(firsts), "sampling batches")):
        mine[first] = to_device(sample_batch(model, config, first, count, conditions), torch.device("cpu"))
    if ranks.stop_requested():
        return None

    by_first = {first: batch for part in ranks.gather(mine) for first, batch in part.items()}
    batches = [by_first[first] for first in firsts]
    samples = Samples(*(torch.cat(parts)[:count] for parts in zip(*batches, strict=True)))
    report = {"evaluations": samples.evaluations.mean().item(), "sample_time": time.perf_counter() - began}
    points = samples.points[..., model.reported_channels]
    for name, latents in (("global", samples.global_latent), ("points", points)):
        report[f"{name}_mean"] = latents.mean().item()
        report[f"{name}_variance"] = latents.var(correction=0).item()
    return samples, report


@torch.no_grad()
def encode_file(model: LatentDiffusion, config: Config, path: Path | str) -> Latents:
    """The means of a cloud's or a mesh's latents, as a batch of one."""
    return model.encode_file(Path(path).expanduser(), config.data)


def paired(first: Tensor, last: Tensor) -> Tensor:
    """The order of points `last` [P, 3] in which their squared distances to `first` sum to the least."""
    from scipy.optimize import linear_sum_assignment

    _, order = linear_sum_assignment(torch.cdist(first, last).square().cpu().numpy())
    return torch.from_numpy(order).to(last.device)


def slerp(first: Tensor, last: Tensor, shares: Tensor) -> Tensor:
    """[len(shares), ...] along a great circle. A straight line would pass through noise that is too weak."""
    cosine = torch.cosine_similarity(first.flatten(), last.flatten(), dim=0)
    angle = cosine.clamp(-0.9999, 0.9999).acos()
    shares = shares.view(-1, *[1] * first.ndim)
    return (((1 - shares) * angle).sin() * first + (shares * angle).sin() * last) / angle.sin()


@torch.no_grad()
def interpolate(
    model: LatentDiffusion, config: Config, first: Latents, last: Latents, condition: Tensor | None = None
) -> Samples:
    """Two shapes and those between. Each prior's flow takes both to noise, which is blended and flows back."""
    require(model.has_priors, NO_PRIORS)
    model.eval()
    sampler = config.model.sampler
    priors = model.average
    shares = torch.linspace(0, 1, sampler.between + 2, device=model.scale.device)[1:-1]

    def velocity_of(prior: Callable, sampler: SamplerConfig, count: int, *given: Tensor) -> Velocity:
        conditions = None if condition is None else condition.expand(count, -1)
        return guided(prior, guidance_terms(model, replace(sampler, batch_size=count), conditions), *given)

    def blend(prior: Callable, sampler: SamplerConfig, ends: Tensor, *given: Tensor) -> Tensor:
        velocity = velocity_of(prior, sampler, 2, *(part[[0, -1]] for part in given))
        noise, _ = solve_to_zero(lambda x, t: -velocity(x, math.pi / 2 - t), ends, math.pi / 2, sampler.tolerance)
        velocity = velocity_of(prior, sampler, len(shares), *(part[1:-1] for part in given))
        between, _ = solve_to_zero(velocity, slerp(noise[0], noise[1], shares), math.pi / 2, sampler.tolerance)
        return torch.cat([ends[:1], between, ends[1:]])

    # Tokens have no order, so blend each with a near one.
    last = model.reordered(last, paired(model.positions(first)[0], model.positions(last)[0]))
    ends = Latents(*map(torch.cat, zip(first, last, strict=True)))
    made = blend(priors.first, sampler.of_first_prior, model.first_of(ends))
    on_the_line = first.global_latent.lerp(last.global_latent, shares[:, None, None])
    global_latent = torch.cat([first.global_latent, model.global_latent(made[1:-1], on_the_line), last.global_latent])
    points = blend(priors.second, sampler, ends.points, model.given(made, global_latent))
    samples = Samples(model.decode(Latents(global_latent, points)), global_latent, points, torch.zeros(len(points)))
    return to_device(samples, torch.device("cpu"))


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------


@torch.no_grad()
def reconstruct(
    model: LatentDiffusion, shape: Shape, config: Config, stage: int, all_points: bool = False
) -> Iterator[tuple[Batch, Any]]:
    """A batch and its `Output` for each piece of a shape, with fixed noise and the KL ramp at its end."""
    model.eval()
    device = model.scale.device
    rng = random_for("fixed", shape.identity)
    for piece in model.layout.draw_tokens(shape, rng=rng, all_points=all_points).split(1):
        batch = add_noise(piece, model.layout, config.training, [rng], it=config.training.kl_ramp_steps)
        batch = to_device(batch._replace(condition=conditions_of([shape], config), grid=grid_of(shape)), device)
        with autocast(config.training, device):
            output = model.run(batch, decode=True, priors=model.average if stage == 2 else None)
        yield batch, output


@torch.no_grad()
def score_shape(model: LatentDiffusion, shape: Shape, config: Config, stage: int, full_scale: bool) -> dict[str, float]:
    """The losses, always with the VAE's, and the reconstruction's Chamfer distance in the data's coordinates."""
    rows = []
    for batch, output in until_stopped(reconstruct(model, shape, config, stage, full_scale)):
        row = {}
        if output.decoded is not None:
            row["chamfer"] = chamfer(batch.points[0], model.denormalise(output.decoded))  # against a set of one
        row |= compute_loss(output, batch, config.training)
        own = model.scores_of(output.points[0])
        rows.append({key: value.item() for key, value in row.items()} | {f"{key}_real": own[key] for key in own})
    return ranks.mean_of(rows)


@torch.no_grad()
def evaluate(
    model: LatentDiffusion,
    held_out: list[Shape],
    scorer: Callable[[], SampleScorer],
    config: Config,
    stage: int,
    full_scale: bool,
    card: Scorecard | None = None,
) -> dict[str, float]:
    """Reconstruction and, in stage two, the scores of as many samples as there are held-out shapes.

    `card` gets each shape's part in the former. The latter belong to the whole set.
    """
    card = card or Scorecard()
    rows = []
    for index in until_stopped(progress(ranks.my_share(range(len(held_out))), "evaluating")):
        rows.append(score_shape(model, held_out[index], config, stage, full_scale))
        card.add((index,), rows[-1], shape=held_out[index].name)
    losses = ranks.mean_across_ranks(rows)
    if stage == 1 or not held_out:
        return losses
    conditions = conditions_of(held_out, config)
    generated = generate(model, config, len(held_out) * config.training.eval_draws, conditions)
    if generated is None:
        return losses
    samples, report = generated
    draws = samples.clouds.split(len(held_out))
    scores = ranks.mean_of([scorer().score(draw, conditioned=conditions is not None) for draw in draws])
    mine = until_stopped(iter(ranks.my_share(range(len(samples.points)))))
    scores |= ranks.mean_across_ranks([model.scores_of(samples.global_latent[i], samples.points[i]) for i in mine])
    return scores | scorer().real | losses | report


def visualize(model: LatentDiffusion, shapes: list[Shape], config: Config, max_eval: int | None) -> Image | None:
    """Up to eight real shapes, as the VAE reconstructs them."""
    if ranks.rank() > 0 or not shapes or ranks.signals_received:
        return None
    groups = []
    for shape in shapes[: min(max_eval or 8, 8)]:
        _, output = next(reconstruct(model, shape, config, stage=1))
        groups.append(model.draw_real(output, config.training.picture_size))
    return sheet(groups, config.training.picture_size, config.data.up)


def draw_condition(kind: Conditions, vector: Tensor) -> dict[str, Tensor]:
    if isinstance(kind, ByClass):
        return {f"class {kind.names[int(vector.argmax())]}": torch.ones(1, 1, 3)}
    if isinstance(kind, ByVoxels):
        return {"voxels": vector.view([kind.side] * 3).nonzero().float()}
    return {"embedding": pictures.heat_map(vector[None, :, None] - vector.min() + 1)}


def draw_samples(
    model: LatentDiffusion,
    samples: Samples,
    conditions: Tensor | None,
    config: Config,
    latents: bool,
    asked: Sequence[Prompt] = (),
) -> Image:
    """Up to 64 samples, each beside the prompt that `asked` for it, its condition, or its `latents`' positions."""
    kind = model.priors.conditioner.kind
    size = config.training.picture_size
    groups = []
    for i in range(min(len(samples.clouds), 64)):
        group = {f"sample {i}": model.draw_sample(samples, i, size)}
        if asked:
            group = {"prompt": draw_prompt(asked[i % len(asked)])} | group
        elif kind and conditions is not None:
            group = draw_condition(kind, conditions[i % len(conditions), :-1]) | group
        elif latents:
            group["latent points"] = model.positions(samples)[i]
        groups.append(group)
    return sheet(groups, size, config.data.up)


def visualize_samples(
    model: LatentDiffusion, shapes: list[Shape], config: Config, max_eval: int | None
) -> Image | None:
    """Up to 16 samples, to the conditions of `shapes`."""
    count = min(max_eval or 16, 16)
    conditions = conditions_of(shapes[:count], config)
    generated = generate(model, config, count, conditions)
    if generated is None or ranks.rank() > 0:
        return None
    samples, _ = generated
    asked = [shape.prompt() for shape in shapes[:count] if shape.prompt]
    return draw_samples(model, samples, conditions, config, latents=True, asked=asked)


def write_shapes(
    model: LatentDiffusion, samples: Samples, data: DataConfig, folder: Path, sheets: Mapping[str, Image] = {}
) -> None:
    """As clouds or as meshes, with their latents, and `sheets` under their file names. All ranks call."""
    with exporting(folder) as place:
        if ranks.rank() == 0:
            model.write(samples, data, place)
            latents = npz_bytes(global_latent=samples.global_latent.numpy(), points=samples.points.numpy())
            write_atomically(place / "latents.npz", latents)
            for name, picture in sheets.items():
                pictures.save_picture(place / name, picture)


def export_samples(
    model: LatentDiffusion,
    config: Config,
    count: int,
    folder: Path,
    conditions: Tensor | None = None,
    asked: Sequence[Prompt] = (),
) -> None:
    """Write new shapes, with a sheet of pictures."""
    generated = generate(model, config, count, conditions)
    if generated is None:
        sys.exit(1)
    samples, report = generated
    is_finite = all(part.isfinite().all() for part in samples)
    require(is_finite, "some samples are not finite; lower model.sampler.temperature")
    picture = draw_samples(model, samples, conditions, config, latents=False, asked=asked)
    write_shapes(model, samples, config.data, folder, {"samples.png": picture})
    ranks.say(json.dumps(report))


def export_interpolation(
    model: LatentDiffusion, config: Config, files: Sequence[Path], folder: Path, condition: Tensor | None
) -> None:
    first, last = (encode_file(model, config, file) for file in files)
    samples = interpolate(model, config, first, last, condition)
    picture = draw_samples(model, samples, None, config, latents=False)
    write_shapes(model, samples, config.data, folder, {"strip.png": picture})


# ---- Training --------------------------------------------------------------------------------------------------------


def parse_args() -> argparse.Namespace:
    usage = "%(prog)s [CONFIG [DATAPATH]] [flags] [section.key=value ...]"
    about = __doc__.splitlines()[0]
    parser = argparse.ArgumentParser(usage=usage, description=about, epilog=list_keys(Config), allow_abbrev=False)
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
    add("--partial", action="store_true", help="load the weights of --checkpoint that fit, and list the rest")
    add("--print-config", action="store_true", help="print every config key with its value and meaning, and exit")
    add("--print-model", action="store_true", help="list the modules and the parameters' shapes")
    add("--wandb", action="store_true", help="mirror config, scalars and pictures to wandb")
    add("--rtpt", metavar="INITIALS", help="show time left and best score in the process title")
    add("--speed_test", type=int, nargs="?", const=1, metavar="N", help="time steps with the batch divided by N")
    add("--profile", action="store_true", help="as --speed_test, with a trace and the costliest operators")
    add("--sample", type=int, metavar="N", help="write N new shapes into samples/ and exit")
    add("--condition", metavar="X", help="what to make: a class, voxels, a shape, an embedding, a text or an image")
    add("--interpolate", type=Path, nargs=2, metavar=("A", "B"), help="write the shapes between two files and exit")
    overrides, rest = split_overrides(sys.argv[1:], parser)
    args = parser.parse_intermixed_args(rest, argparse.Namespace(overrides=overrides))
    if args.profile and args.speed_test is None:
        args.speed_test = 1
    for flag, least in (("--seed", 0), ("--exit-after", 0), ("--max-eval", 1), ("--speed_test", 1)):
        value = getattr(args, flag[2:].replace("-", "_"))
        require(value is None or value >= least, f"{flag} must be at least {least}")
    require(args.checkpoint or not args.partial, "--partial needs --checkpoint FILE")
    require(args.sample is None or args.sample >= 1, "--sample must be at least 1")
    require(args.condition is None or args.sample or args.interpolate, "--condition needs --sample N")
    if args.condition and args.datapath and not Path(args.datapath).expanduser().is_dir():
        raise UserError(f"{args.datapath} is no folder of data; a --condition of several words needs quotes")
    return args


def get_lr(it: int, training: TrainingConfig) -> float:
    """The rate of the update that follows `it` finished ones. Each stage has a linear warm-up, then a decay."""

    def schedule(done: int, warmup: int, decay_it: int, decay_rate: float, cosine_steps: int, lr: float) -> float:
        if done < warmup:
            return lr * done / warmup
        if cosine_steps:
            left = (1 + math.cos(math.pi * min((done - warmup) / cosine_steps, 1))) / 2
            return lr * (training.lr_floor + (1 - training.lr_floor) * left)
        return lr * decay_rate ** ((done - warmup) / decay_it)

    if stage_of(it, training) == 1:
        decay = training.vae_decay_it, training.vae_decay_rate, training.vae_cosine_steps
        return schedule(it, training.vae_lr_warmup, *decay, training.vae_lr)
    decay = training.decay_it, training.decay_rate, training.cosine_steps
    return schedule(it - training.vae_steps, training.lr_warmup, *decay, training.lr)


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


def stage_step(
    model: LatentDiffusion, optimizer: Optimizer, scaler: GradScaler, config: Config, stage: int
) -> Callable:
    """`train_step` as a function of (batch, it, end_phase), set up for one stage."""
    begin_stage(model, optimizer, config.training, stage)
    wrapped = wrap_model(model, config.training, model.scale.device)

    def step(batch: Batch, it: int, end_phase: Callable) -> dict[str, float] | None:
        losses = train_step(wrapped, optimizer, scaler, config, batch, it, end_phase)
        if losses and stage == 2:
            update_average(model, config.training, it)
            end_phase("update")
        return losses

    return step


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


class Built(NamedTuple):
    model: LatentDiffusion
    config: Config  # with what the data, the VAE and the encoder have added to `model`
    shapes: dict[str, list[Shape]]  # of each split


def build(
    config: Config, earlier: dict[str, Any], device: torch.device, history: History | None, trains: bool
) -> Built:
    """Choose between clouds and meshes, and make the model.

    Some of `config.model`, such as the classes, is found in the data. An `earlier` checkpoint has that too, so sampling
    needs no data. It is read only if there is a `history` to split it by.
    """
    data = config.data
    primitives = config.model.primitives
    is_new = trains and not (history and history.is_own and earlier)
    make_model: Callable[[Config], LatentDiffusion]
    if config.model.vae_checkpoint:
        stored = find_vae(Path(config.model.vae_checkpoint).expanduser(), earlier, trains)
        vae = PrimitiveVAE(stored).to(device)
        if history:
            history.trained |= stored.trained
        side = primitives.grid or grid_side(vae.description.count, earlier.get("config", {}))
        with_grid = replace(vae.description, grid=side, patch=primitives.patch, components=primitives.components)
        primitives = with_grid if side else vae.description
        make_model = partial(GridDiffusion if side else PrimitiveDiffusion, vae=vae)
        read_shapes = partial(open_meshes, data, vae, side)
        render = render_mesh
    else:
        make_model = LION
        read_shapes = partial(open_shapes, data)
        render = render_cloud
    prior = config.model.prior
    shapes = read_shapes(history) if history else {}
    if prior.condition in ("text", "image"):
        ranks.on_first_rank(partial(check_prompts, itertools.chain(*shapes.values()), prior.condition))
    if shapes:
        shapes = leave_out(shapes, data.leave_out, is_new)

    earlier_prior = same_condition(prior, earlier.get("config", {}))
    if shapes and prior.condition in ("text", "image"):
        encoder = open_encoder(prior, earlier_prior, device)
        folder = Path(data.cache_dir).expanduser().resolve() / "prompts" / encoder.digest
        renders = Renders(partial(render, up=data.up), data.renders, f"{data.up} {RENDER_SIDE} {ELEVATIONS}")
        shapes = with_embeddings(shapes, prior.condition, encoder, folder, renders)
        prior = replace(prior, encoder=encoder.name, encoder_digest=encoder.digest)
    every_shape = [shape for part in shapes.values() for shape in part]
    prior = replace(prior, **condition_keys(asdict(prior), earlier_prior, every_shape, is_new))

    config = replace(config, model=replace(config.model, primitives=primitives, prior=prior))
    torch.manual_seed(seed_from(config.seed, "weights"))
    return Built(make_model(config).to(device), config, shapes)


def grid_side(count: int, stored_config: dict[str, Any]) -> int:
    """That of a checkpoint's coarse grid, which is 0 if it has none, or else one that suits `count` primitives."""
    if stored_config:
        return flatten(stored_config).get("model.primitives.grid", 0)
    return 32 if count <= 512 else 64


def same_condition(prior: PriorConfig, stored_config: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's model.prior section, if it has this kind of condition."""
    section = stored_config.get("model", {}).get("prior", {})
    return section if section.get("condition") == prior.condition else {}


def load_run(folder: Path | str, device: torch.device | str = "cpu") -> tuple[LatentDiffusion, Config]:
    """For programs: the model in a run folder's model.pt, and its config."""
    path = Path(folder, "model.pt")
    config = load_config(Config, Path(folder, "config.yaml"))
    model, config, _ = build(config, peek(path), torch.device(device), history=None, trains=False)
    stored = load_weights(model, path, config)
    model.has_priors = stored["it"] > config.training.vae_steps
    return model.eval().requires_grad_(False), config


def read_prompt(
    model: LatentDiffusion, config: Config, text: str | None, trained_with: dict[str, Any] | None = None
) -> tuple[Tensor | None, list[Prompt]]:
    """--condition as a batch of one [1, K + 1] and, if it is a sentence or a picture, as itself."""
    prior = config.model.prior
    trained_with = trained_with or asdict(config)
    kind = model.priors.conditioner.kind
    require(kind or text is None, "--condition needs a model that was trained with model.prior.condition")
    if kind and (text is None or config.model.sampler.is_guided):
        problem = "this model trained with training.condition_drop=0"
        advice = "give --condition, and leave model.sampler.guidance at 1"
        require(trained_with["training"]["condition_drop"], f"{problem}, so {advice}")
    if not kind or text is None:
        return None, []

    asked: list[Prompt] = []
    if isinstance(kind, ByEmbedding) and prior.condition != "embedding":
        is_file = prior.condition == "text" and Path(text).suffix and os.path.isfile(text)
        require(not is_file, f"--condition {text} is a file, but this model takes a sentence")
        asked = [clean_caption(text) if prior.condition == "text" else read_picture(Path(text))]
        encoder = open_encoder(prior, same_condition(prior, trained_with), model.scale.device)
        require(prior.condition != "text" or encoder.knows(text), f"{encoder.name} knows no word of --condition {text}")
        vector = kind.scaled(encoder(asked)[0], text)
    elif isinstance(kind, ByVoxels):
        vector = kind._replace(rescale=trained_with["data"]["rescale"]).read(text)
    else:
        vector = kind.read(text)
    return torch.from_numpy(np.append(vector, 1)).float()[None], asked


def prepare_scoring(
    model: LatentDiffusion, train_set: list[Shape], held_out: list[Shape], config: Config, args: argparse.Namespace
) -> tuple[list[Shape], Callable[[], SampleScorer]]:
    """The held-out shapes to score, and a function that gives their scorer. That is slow to make, so it waits."""
    limit = args.max_eval or (None if args.full_scale else config.data.eval_shapes)
    scored = [held_out[index] for index in evenly_spaced(len(held_out), limit)]
    train_set = random_subset(train_set, model.most_compared)
    device = model.scale.device
    make = partial(SampleScorer, train_set, scored, config.data.num_points, config.training.distances, device)
    return scored, cache(partial(make, in_box=config.data.eval_in_box))


def score_settings(config: Config, args: argparse.Namespace) -> dict[str, Any]:
    """What the scores that select model_best.pt depend on, besides the Free keys."""
    training = config.training
    loss_weights = training.global_kl_weight, training.points_kl_weight, training.outline_weight
    noise = config.seed, training.eval_draws, training.points_log_noise
    return {"full_scale": args.full_scale, "loss_weights": loss_weights, "noise": noise}


def protocol(config: Config, args: argparse.Namespace) -> dict[str, Any]:
    """What must be equal, besides the data, for two models' scores to be compared."""
    keys = ["num_points", "rescale", "eval_in_box"]
    flags = {"full_scale": args.full_scale, "max_eval": args.max_eval}
    draws = {"training.eval_draws": config.training.eval_draws}
    return flags | draws | {f"data.{key}": getattr(config.data, key) for key in keys}


def use_checkpoint(built: Built, history: History, args: argparse.Namespace, folder: Path) -> None:
    """--sample, --interpolate and --eval-only."""
    model, config, shapes = built
    path = args.checkpoint or folder / "model.pt"
    stored = load_weights(model, path, config, partial=args.partial)
    trained_with = stored["config"]
    stage = stage_reached(stored["it"], trained_with["training"]["vae_steps"])
    points = trained_with["data"]["num_points"]
    if points != config.data.num_points:
        ranks.warn(f"{path} was trained on {points} points, and data.num_points is {config.data.num_points}")
    ends = args.interpolate
    if args.sample or ends:
        model.has_priors = stored["it"] > trained_with["training"]["vae_steps"]
        condition, asked = read_prompt(model, config, args.condition, trained_with)
        if args.sample:
            export_samples(model, config, args.sample, folder / "samples", condition, asked)
        if ends:
            export_interpolation(model, config, ends, folder / "interpolation", condition)
    if args.eval_only:
        split = "test" if args.test else "val"
        check_splits(shapes, "shapes", config.data.path, needed=split)
        held_out = history.unseen(shapes[split], "shapes")
        scored, scorer = prepare_scoring(model, shapes["train"], held_out, config, args)
        card = Scorecard()
        scores = evaluate(model, scored, scorer, config, stage, args.full_scale, card)
        data = fingerprint_held_out([shape.identity for shape in held_out])
        rules = protocol(config, args)
        about = Evaluation(Path(__file__).stem, config, path, stored, split, data, rules, history.left_out)
        keep(card, scores, about, folder)
        ranks.say(json_row(stored["it"], stored["t"], split, scores))


def begin_or_resume(run: Run, model: LatentDiffusion, train_set: list[Shape], args: argparse.Namespace) -> None:
    """Give a new run its first weights or its normalisation, and keep a resumed one from changing its past."""
    training = run.config.training
    starts_from_weights = run.starts_from(args.checkpoint)
    has_vae = run.resumed or run.config.model.vae_checkpoint or training.vae_steps or training.joint_vae_lr
    if run.resumed:
        before = run.config_before["training"]["vae_steps"]
        problem = f"{run.folder} is at it {run.it}, so training.vae_steps must stay {before}"
        require(min(before, run.it) == min(training.vae_steps, run.it), f"{problem}; or use --checkpoint and --outdir")
    elif starts_from_weights:
        config_prefix = "model.prior."  # if such keys differ from the checkpoint's,
        weight_prefixes = ("priors.", "average.")  # these weights start afresh
        spare = config_prefix, weight_prefixes
        stored = load_weights(model, args.checkpoint, run.config, spare=spare, partial=args.partial)
        has_vae = has_vae or stored["it"] or stored.get("origin")
    else:
        model.fit_normalisation(train_set)
    if not run.resumed:
        model.fit_code(train_set)
    require(has_vae, "training.vae_steps is 0, so the VAE would stay untrained; bring a trained one with --checkpoint")


def follow_stage(run: Run, stage: int) -> None:
    """Tell the run which score selects model_best.pt in this stage, and which rate to blame if it diverges next.

    Stage two's first evaluation takes that name, and stage one's best becomes model_best.1.pt.
    """
    training = run.config.training
    run.metric = training.vae_selection_metric if stage == 1 else training.model_selection_metric
    run.mode = "minimize" if stage == 1 else training.model_selection_mode
    run.lr_key = "vae_lr" if stage_of(run.it, training) == 1 else "lr"


def main() -> None:
    args = parse_args()
    config = load_config(Config, args.config, args.overrides, args.datapath, args.seed)
    if args.print_config:
        print(describe_config(config))
        return
    training = config.training
    split = "test" if args.test else "val"
    exports = args.sample or args.interpolate
    omit_seed_folder = args.checkpoint and exports  # seedN/ is for a run, and this only exports given weights
    needs_run = (args.eval_only or exports) and not args.checkpoint
    folder = run_folder(args.config, args.outdir, None if omit_seed_folder else args.seed, needs_run)
    device = init_ddp()
    trains = not (args.eval_only or exports)
    resumes = trains and (folder / "model.pt").exists()
    path = args.checkpoint if args.checkpoint and not resumes else folder / "model.pt"
    earlier = {} if args.speed_test else read_on_first_rank(partial(peek, path))
    history = History() if args.speed_test else History.read(folder, args.checkpoint, trains)
    built = build(config, earlier, device, history if trains or args.eval_only else None, trains)
    model, config, shapes = built
    describe_model(model, args.print_model)
    if not trains:
        use_checkpoint(built, history, args, folder)
        return

    check_splits(shapes, "shapes", config.data.path, needed="train")
    train_set = shapes["train"]
    if args.speed_test:
        for_each_rank = max(training.batch_size // args.speed_test // ranks.world_size(), 1)
        training.batch_size = for_each_rank * ranks.world_size()
    batch_at = partial(make_batch, train_set, model.layout, config, ranks.my_slots(training.batch_size))
    optimizer = make_optimizer(model, training)
    scaler = GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)
    if args.speed_test:
        model.fit_normalisation(train_set[:100])  # a rough one will do
        step = stage_step(model, optimizer, scaler, config, stage_of(0, training))  # the priors' if vae_steps is 0
        batches = prefetch(batch_at, range(sys.maxsize), training.num_workers, device)
        speed_test(step, batches, training, device, folder, model, args.profile)
        return

    history.record(shapes)
    held_out = history.unseen(shapes[split], "shapes")

    # If the folder holds a run, this restores its model, optimizer and scaler.
    files = [shape.identity for shape in train_set]
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "scaler": scaler}
    run = Run(folder, Path(__file__).stem, config, history, files, data_contents=shape_contents(train_set), **parts)
    begin_or_resume(run, model, train_set, args)
    scored, scorer = prepare_scoring(model, train_set, held_out, config, args)
    run.score_on([shape.identity for shape in held_out], len(held_out), **score_settings(config, args))
    start = run.it
    end = run.last_step(args.exit_after)
    log = Log(run, end)
    has_finished = start == end and log.has_scores(split) and log.has_pictures()
    if has_finished and not (args.evalnow or args.visnow):
        run.check_finished()
        ranks.say(f"{folder} has finished; raise training.max_it or --exit-after to go on, or add --eval-only")
        return
    step = stage_step(model, optimizer, scaler, config, stage_of(start, training))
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
        vae_is_done = it == training.vae_steps > 0
        stage = stage_reached(it, training.vae_steps)
        follow_stage(run, stage)
        validate = (last or vae_is_done or due(it, training.validate_every)) and not log.has_scores(split)
        validate |= args.evalnow and it == start
        draw = (last or vae_is_done or due(it, training.visualize_every)) and not log.has_pictures()
        draw |= args.visnow and it == start
        backup = due(it, training.backup_every)
        stop = ranks.stop_requested()

        if last or vae_is_done or due(it, training.print_every):
            log.training(epoch=it * training.batch_size / len(train_set), lr=get_lr(max(it - 1, 0), training))
        if stop or last or validate or draw or backup or due(it, training.checkpoint_every):
            run.save(backup, final=stop or last)  # first, so that a death during the evaluation loses nothing
        if validate and not stop:
            scores = evaluate(model, scored, scorer, config, stage, args.full_scale)
            stop = ranks.stop_requested()  # then the evaluation was cut short, and the resume does it
            if not stop:
                run.save_if_best(scores if split == "val" else {}, args.max_eval)
                log.scores(split, scores)
        if draw and not stop:
            if stage == 2:
                log.picture("samples", visualize_samples(model, scored, config, args.max_eval))
            log.picture(split, visualize(model, held_out, config, args.max_eval))
            log.picture("train", visualize(model, train_set, config, args.max_eval))
            stop = ranks.stop_requested()
        if stop:
            break
        if vae_is_done and it > start:
            step = stage_step(model, optimizer, scaler, config, stage=2)
    log.close()


if __name__ == "__main__":
    run_main(main)
