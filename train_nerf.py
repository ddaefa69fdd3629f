"""Train a radiance field: a folder of posed photos becomes one scene that can be seen from anywhere.

    python train_nerf.py                                 the demo: a built-in scene, two minutes on 2 cores
    python train_nerf.py configs/nerf_cpu.yaml SCENE     as COLMAP, nerfstudio, instant-ngp, Blender or LLFF left it
    python train_nerf.py CONFIG SCENE --eval-only --test --full-scale
    python train_nerf.py CONFIG SCENE --render

The volume rendering is NeRF's (Mildenhall et al. 2020). In place of its network there is a sparse grid, which is pruned
and refined as it trains (Fridovich-Keil et al. 2022, "Plenoxels"), and holds a density, a diffuse colour and features.
One small MLP a ray turns the blended features into the specular colour (Hedman et al. 2021, "SNeRG"). The grid spans a
warped space that is fitted to the capture, so the same code serves objects, rooms and forward-facing photos.
Beside the squared error and the Cauchy penalties, the loss has terms for distortion, nearness and the grid's slopes.

Shapes: R rays, K knots a ray, S samples of all rays packed in order, M cells, V vertices, C channels, H x W pixels.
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
from common.data.demo_scenes import demo_capture
from common.data.photos import Photos, Views
from common.evaluation import metrics, pictures
from common.formats import posed_photos
from common.geometry.voxels import CORNERS, dilate, flat_index, pick, trilinear
from common.methods.space_fitting import film_views, fit_space
from common.methods.spaces import Space
from common.training.log import Log, describe_model, json_row
from common.training.run import Run
from common.training.run_folder import run_folder, warn_of_other_data
from common.training.speed import report_speed

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    format: Free[Literal["auto", "transforms", "colmap", "llff", "demo"]] = "auto"
    path: Free[str | None] = None
    colmap_path: Free[str | None] = None  # the sparse model, if the folder holds several; relative to the folder
    downscale: Positive = 1.0  # divides the size of the largest images present
    num_points: Free[Count] = 8192  # pixels a view in an evaluation without --full-scale
    demo_views: Count = 64
    demo_size: Count = 128


@dataclass
class ModelConfig:
    cell_pixels: Positive = 0.8  # how many pixels wide the finest cells are, at the subject's distance,
    resolution: Count = 384  # unless the whole space would then have more than resolution^3 of them
    first_resolution: Count = 24
    levels: Count = 5  # grids from the first to the finest
    max_cells: Count = 1_000_000  # a grid stays coarser rather than keep more
    features: Whole = 8
    hidden: Count = 64  # width of the specular MLP
    samples_per_cell: Free[Positive] = 1.0
    min_weight: Free[Fraction] = 1e-3  # a sample that adds less to its pixel is dropped


@dataclass
class TrainingConfig:
    batch_size: Count = 4096  # rays, over all ranks
    micro_batch_size: Count | None = None  # rays in one forward pass of one rank; gradients are accumulated
    max_it: Count = 4500
    lr: Positive = 0.1  # of the grid
    mlp_lr_factor: Positive = 0.03  # the MLP's rate over the grid's
    lr_warmup: Whole = 10
    decay_it: Count = 4500
    decay_rate: Positive = 0.1
    refine_at: tuple[Count, ...] = (150, 320, 600, 1100, 2000)  # steps that prune and, if they can, go a level finer
    survey_rays: Count = 1_000_000  # that decide which cells the finest grid keeps; fewer for coarser ones
    keep_weight: Fraction = 0.02  # a cell stays if a sample in it, or in a neighbour, adds this much to some pixel
    density_regularization_weight: Weight = 0.0
    density_regularization_scale: Positive = 1.0
    specular_regularization_weight: Weight = 0.02
    specular_regularization_scale: Positive = 1.0
    distortion_weight: Weight = 1e-4  # gathers each ray's weight in one place
    nearness_weight: Weight = 4e-3  # keeps what the photos leave open from settling just in front of the cameras
    density_slope_weight: Weight = 3e-4  # smooths the grid where rays end
    colour_slope_weight: Weight = 3e-5
    grad_clip: Weight = 0.0  # largest gradient norm; 0 turns it off
    mixed_prec: bool = True
    compile: bool = False
    num_workers: Whole = 0
    print_every: Whole = 100
    validate_every: Whole = 1000
    visualize_every: Whole = 1000
    checkpoint_every: Whole = 1000
    backup_every: Whole = 0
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
        training = self.training
        require(self.data.downscale >= 1, "data.downscale must be at least 1")
        require(self.model.resolution <= 1200, "model.resolution must be at most 1200")
        require(all(a < b for a, b in pairwise(training.refine_at)), "training.refine_at must increase")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        mode = "minimize" if training.model_selection_metric == "mse" else "maximize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------


class Rays(NamedTuple):
    origins: Tensor  # [R, 3], float64, in the world
    directions: Tensor
    offsets: Tensor  # [R]: where in each step the samples fall, from 0 to 1


class Batch(NamedTuple):
    rays: Rays
    backgrounds: Tensor  # [R, 3]: a random colour behind each ray, which teaches the field what is solid
    colours: Tensor  # [R, 3]: the photo's, on that background
    usable: Tensor  # [R, 1]: 0 under a mask


def open_photos(data: DataConfig, split: str) -> tuple[Photos, Photos, Space]:
    """The training photos, the held-out ones of `split`, and the space that fits the former."""
    if data.format == "demo":
        require(data.path is None, f"data.format is demo, which reads no files, yet the data path is {data.path}")
        capture = demo_capture(data.demo_views, data.demo_size)
    else:
        root = Path(data.path or "").expanduser()
        problem = f"{root} is not a folder" if data.path else "no data path was given"
        require(data.path and root.is_dir(), f"{problem}; name a scene's folder after CONFIG: {posed_photos.SOURCE}")
        capture = posed_photos.read_capture(root, data.format, data.colmap_path)
    splits = posed_photos.split_photos(capture)
    train_set, held_out = Photos(splits["train"], data.downscale), Photos(splits[split], data.downscale)
    space = fit_space(train_set, capture.points)
    sizes = ", ".join(f"{width}x{height}" for width, height in np.unique(train_set.sizes, axis=0)[:4])
    ranks.say("views: " + ", ".join(f"{len(photos)} {name}" for name, photos in splits.items()) + f"; size {sizes}")
    ranks.say(f"bounds: {space.extra_repr()}")
    return train_set, held_out, space


def rays_of(views: Views, pixels: np.ndarray, offsets: np.ndarray | None = None) -> Rays:
    offsets = np.full(len(pixels), 0.5, np.float32) if offsets is None else offsets
    return Rays(*map(torch.from_numpy, (*views.rays(pixels), offsets)))


def make_batch(photos: Photos, config: Config, slots: range, it: int) -> Batch:
    """One rank's part of batch `it`. Each ray depends only on the seed and its place in the stream."""
    size = config.training.batch_size
    pixels = spread_items(it * size + slots.start, len(slots), config.seed, len(photos.bytes))
    noise = random_for(config.seed, "train", it).random((size, 4), np.float32)[slots.start : slots.stop]
    colours, alphas, usable = photos.colours(pixels)
    arrays = noise[:, 1:], colours + (1 - alphas) * noise[:, 1:], usable
    return Batch(rays_of(photos, pixels, noise[:, 0]), *map(torch.from_numpy, arrays))


# ---- Model -----------------------------------------------------------------------------------------------------------

CHORD = 4  # empty space is skipped in stretches of this many cells
MARGIN = CHORD // 2 + 1  # empty cells on each side of the grid, to which points outside it are clamped
NEAR, FAR = -1, -2  # in place of a cell's number: within half a chord of a cell, or not
DENSITY_GAIN = 3  # the density's logarithm moves this much faster than the colours
FIRST_DENSITY = 0.37  # per unit of warped length: a thin fog


class Interpolate(torch.autograd.Function):
    """Rows of a table [V, C], mixed by `shares` [S, 8]. embedding_bag's own backward is several times slower."""

    @staticmethod
    def forward(context: Any, table: Tensor, vertices: Tensor, shares: Tensor) -> Tensor:
        context.save_for_backward(vertices, shares)
        context.rows = len(table)
        return F.embedding_bag(vertices, table.detach(), per_sample_weights=shares, mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        vertices, shares = context.saved_tensors
        vertices, order = vertices.flatten().sort(stable=True)  # the transpose: a bag of samples for each vertex
        starts = torch._convert_indices_from_coo_to_csr(vertices, context.rows)[:-1]
        shares = shares.flatten().index_select(0, order)
        total = F.embedding_bag(order >> 3, gradient.contiguous(), starts, per_sample_weights=shares, mode="sum")
        return total, None, None


def sum_by_ray(values: Tensor, ray: Tensor, rays: int) -> Tensor:
    """Packed values [S] or [S, C] as totals [R] or [R, C]."""
    index = ray[:, None].expand_as(values) if values.ndim > 1 else ray
    return values.new_zeros(rays, *values.shape[1:]).scatter_add(0, index, values)


def sum_in_front(values: Tensor, ray: Tensor, rays: int) -> Tensor:
    """For each packed sample, the sum of `values` over the samples before it on its ray."""
    values = values.double()  # one running sum serves all rays, so it grows large
    totals = sum_by_ray(values, ray, rays)
    return (values.cumsum(0) - values - (totals.cumsum(0) - totals).index_select(0, ray)).float()


def blending_weights(energy: Tensor, ray: Tensor, rays: int) -> Tensor:
    """What each sample adds to its pixel: the light that reaches it, times its alpha (NeRF, eq. 3)."""
    return torch.exp(-sum_in_front(energy, ray, rays)) * -torch.expm1(-energy)


class Samples(NamedTuple):
    ray: Tensor  # [S], ascending
    cell: Tensor  # [S]
    points: Tensor  # [3, S], in cells
    steps: Tensor  # [S]: the length that each stands for, in cells


class Cells(NamedTuple):
    """The cells that may hold something, with the tables that find them."""

    coordinates: Tensor  # [M, 3]
    corners: Tensor  # [M, 8]: the numbers of their vertices
    lookup: Tensor  # [X, Y, Z]: a cell's number, NEAR or FAR

    def find(self, points: Tensor) -> Tensor:
        """The lookup's entries at points [3, ...], in cells."""
        shape = self.lookup.shape
        index = flat_index([x.clamp(0, size - 1).int() for x, size in zip(points, shape, strict=True)], shape)
        return self.lookup.flatten().index_select(0, index.flatten()).view(index.shape)


def index_cells(coordinates: Tensor) -> Cells:
    cells, shape = coordinates.int(), (coordinates.amax(0) + 1 + MARGIN).tolist()
    near = cells.new_zeros(shape, dtype=torch.int8)
    near[cells.unbind(1)] = 1
    for _ in range(CHORD // 2):
        near = dilate(near)
    lookup = near.add_(FAR).int()
    lookup[cells.unbind(1)] = torch.arange(len(cells)).to(cells)
    vertices = flat_index(cells.T, shape)[:, None] + flat_index(CORNERS.T.to(cells), shape)
    return Cells(cells, vertices.unique(return_inverse=True)[1].int(), lookup)


class Grid(nn.Module):
    """A table of values at the vertices of some cells. Everywhere else is empty."""

    coordinates: Tensor  # [M, 3]
    placement: Tensor  # [4]: the warped position of cell (0, 0, 0), and a cell's width

    def __init__(self, bounds: Tensor, width: float, channels: int) -> None:
        super().__init__()
        everywhere = bounds.new_ones(((bounds[1] - bounds[0]) / width - 1e-3).ceil().int().tolist()).nonzero()
        placement = F.pad(bounds[0] - MARGIN * width, (0, 1), value=width)
        self.table = nn.Parameter(bounds.new_zeros(self.lay_out(everywhere + MARGIN, placement), channels))
        self.register_load_state_dict_pre_hook(Grid.make_room)

    def lay_out(self, coordinates: Tensor, placement: Tensor) -> int:
        """Take these cells, and count their vertices."""
        self.register_buffer("coordinates", coordinates.int())  # NCCL takes no int16
        self.register_buffer("placement", placement)
        self.cells, self.width = index_cells(coordinates), placement[3].item()
        self.box = placement[:3] + self.width * torch.stack([coordinates.amin(0), coordinates.amax(0) + 1])
        return int(self.cells.corners.max()) + 1

    def make_room(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Take the shape of a checkpoint's grid, so that it can be loaded."""
        if prefix + "coordinates" in state:
            rows = self.lay_out(*(state[prefix + key].to(self.table.device) for key in ("coordinates", "placement")))
            self.table.data = self.table.new_zeros(rows, self.table.shape[1])

    def sample(self, knots: Tensor, offsets: Tensor, per_chord: int) -> Samples:
        """Evenly spaced samples on the chords between warped knots [3, R, K], where they fall in a cell."""
        knots, K = (knots - self.placement[:3, None, None]) / self.width, knots.shape[-1]
        ray, knot = (self.cells.find(knots[..., :-1].lerp(knots[..., 1:], 0.5)) >= NEAR).nonzero().unbind(1)
        start, end = (pick(knots.flatten(1), ray * K + knot + i) for i in (0, 1))  # [3, chords]
        step = (end - start) / per_chord
        length = (step * step).sum(0).sqrt()
        along = torch.arange(per_chord, device=knots.device)[:, None] + pick(offsets, ray)
        points = torch.addcmul(start[:, None], step[:, None], along)  # [3, per_chord, chords]
        cell = self.cells.find(points)
        chord, place = ((cell >= 0) & (length > 0)).T.nonzero().unbind(1)
        kept = place * len(ray) + chord
        return Samples(pick(ray, chord), pick(cell.flatten(), kept), pick(points.flatten(1), kept), pick(length, chord))

    def stencil(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """The rows of the table [S, 8] that each sample mixes, and their shares [S, 8]."""
        return self.cells.corners.index_select(0, samples.cell), trilinear(samples.points.frac())

    def rebuild(self, cells: Tensor, factor: float) -> Callable[[Tensor], Tensor]:
        """Change to those of `cells`, `factor` times finer, that lie in the grid. Returns a mover of old tables."""
        old, parents = self.cells, self.cells.find((cells.T + 0.5) / factor)
        cells, parents = cells[parents >= 0], parents[parents >= 0]
        shift, width = cells.amin(0) - MARGIN, self.width / factor
        rows = self.lay_out(cells - shift, F.pad(self.placement[:3] + shift * width, (0, 1), value=width))
        corners = torch.arange(8 * len(cells), device=cells.device)
        owner = corners.new_zeros(rows).scatter_reduce_(0, self.cells.corners.flatten().long(), corners, "amax")
        points = (cells[owner // 8] + CORNERS.to(cells)[owner % 8]) / factor  # the new vertices, in old cells
        around = old.find(points.T)
        around = torch.where(around >= 0, around, parents[owner // 8])  # just outside the old grid: its nearest value
        shares = trilinear((points - old.coordinates[around]).clamp(0, 1).T)
        return partial(F.embedding_bag, old.corners[around], per_sample_weights=shares, mode="sum")


class Rendered(NamedTuple):
    diffuse: Tensor  # [R, 3], premultiplied by the opacity
    specular: Tensor  # [R, 3], likewise
    opacity: Tensor  # [R, 1]
    nearness: Tensor  # [R, 1]: the near bound over the distance at which the ray ends
    samples: Samples  # those that count
    energy: Tensor  # [S]: density times step
    weights: Tensor  # [S]
    slopes: Tensor  # [C]: summed squares of the table's change along three edges of the cell where each ray ends

    def on(self, background: Tensor | float) -> Tensor:
        return self.diffuse + self.specular + (1 - self.opacity) * background


class Field(nn.Module):
    """The grid's channels are the density's logarithm, then the logits of the diffuse colour and of the features."""

    edges: Tensor

    def __init__(self, config: ModelConfig, space: Space) -> None:
        super().__init__()
        self.config, self.space = config, space
        first = space.side / config.first_resolution
        self.grid = Grid(space.bounds, first, 4 + config.features)
        layers = [nn.Linear(a, b) for a, b in pairwise([3 + config.features + 15, config.hidden, config.hidden, 3])]
        self.specular = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).to(space.bounds.device)
        nn.init.zeros_(layers[2].weight)
        nn.init.zeros_(layers[2].bias)
        self.register_buffer("edges", (torch.eye(8)[[4, 2, 1]] - torch.eye(8)[0]).to(space.bounds), persistent=False)

    def coarseness(self, width: float | None = None) -> float:
        """How many times wider than the finest the cells are."""
        finest = max(self.config.cell_pixels * self.space.pixel, self.space.side / self.config.resolution)
        return max((width or self.grid.width) / finest, 1)

    def energy(self, raw_density: Tensor, samples: Samples) -> Tensor:
        log_energy = DENSITY_GAIN * raw_density + (samples.steps * (FIRST_DENSITY * self.grid.width)).log()
        return (log_energy - (log_energy.detach() - 4).relu()).exp()  # capped, with the gradient still open

    @torch.no_grad()
    def visible_samples(self, rays: Rays) -> tuple[Samples, Tensor]:
        """The samples that add to their pixels, with their weights. Most lie in thin air or behind a surface."""
        origins, directions = self.space.localise(rays.origins, rays.directions)
        knots = self.space.trace(origins, directions, CHORD * self.grid.width, self.grid.box)
        samples = self.grid.sample(knots, rays.offsets, math.ceil(CHORD * self.config.samples_per_cell))
        raw_density = Interpolate.apply(self.grid.table[:, :1].contiguous(), *self.grid.stencil(samples))[:, 0]
        weights = blending_weights(self.energy(raw_density, samples), samples.ray, len(rays.offsets))
        kept = (weights >= self.config.min_weight).nonzero()[:, 0]
        return Samples(*(pick(values, kept) for values in samples)), pick(weights, kept)

    def render(self, rays: Rays) -> Rendered:
        (samples, weights), R = self.visible_samples(rays), len(rays.offsets)
        to_go = pick(rays.offsets, samples.ray) - sum_in_front(weights, samples.ray, R)
        ends = ((to_go >= 0) & (to_go < weights)).nonzero()[:, 0]  # one sample a ray, drawn by its weight
        vertices, shares = self.grid.stencil(samples)  # differences are mixtures too, so one pass gives both
        vertices = torch.cat([vertices, vertices.index_select(0, ends).repeat_interleave(3, 0)])
        shares = torch.cat([shares, self.edges.repeat(len(ends), 1)])
        values, slopes = Interpolate.apply(self.grid.table, vertices, shares).split([len(weights), 3 * len(ends)])

        energy = self.energy(values[:, 0], samples)
        weights = blending_weights(energy, samples.ray, R)
        blended = sum_by_ray(weights[:, None] * values.sigmoid(), samples.ray, R)[:, 1:]
        opacity = sum_by_ray(weights, samples.ray, R)[:, None]
        middle = torch.stack([sum_by_ray(weights * x, samples.ray, R) for x in samples.points]) / (opacity.T + 1e-6)

        origins, directions = self.space.localise(rays.origins, rays.directions)
        offsets = self.space.unwarp(self.grid.placement[:3, None] + self.grid.width * middle) - origins
        nearness = (offsets / self.space.near).square().sum(0).clamp(min=0.5).rsqrt()[:, None]
        angles = torch.cat([2 * directions, 4 * directions]).T
        specular = self.specular(torch.cat([4 * blended - 2 * opacity, directions.T, angles.sin(), angles.cos()], 1))
        slopes = slopes.square().sum(0) * self.coarseness()  # geometry is settled on the coarse grids: smooth them more
        return Rendered(blended[:, :3], opacity * specular.float(), opacity, nearness, samples, energy, weights, slopes)

    def forward(self, batch: Batch) -> Rendered:
        return self.render(batch.rays)


def cauchy(x: Tensor, scale: float) -> Tensor:
    return torch.log1p(scale * x**2 / 2)


def distortion(weights: Tensor, points: Tensor, ray: Tensor, rays: int) -> Tensor:
    """The sum over rays and their pairs of samples of w_i w_j |s_i - s_j| (Mip-NeRF 360), gap by gap."""
    gaps, before = points.diff(prepend=points[:, :1]).square().sum(0).sqrt(), sum_in_front(weights, ray, rays)
    total = sum_by_ray(weights, ray, rays).index_select(0, ray)
    return 2 * (gaps * before * (total - before)).sum()  # nothing lies before a ray's first sample


def compute_loss(rendered: Rendered, batch: Batch, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the rays. "loss" is minimised, and every entry is logged."""
    rays, samples = len(batch.colours), rendered.samples
    losses = {"mse": (batch.usable * (rendered.on(batch.backgrounds) - batch.colours) ** 2).mean()}
    if weight := training.density_regularization_weight:
        losses["density_penalty"] = weight * cauchy(rendered.energy, training.density_regularization_scale).sum() / rays
    if weight := training.specular_regularization_weight:
        losses["specular_penalty"] = weight * cauchy(rendered.specular, training.specular_regularization_scale).mean()
    if weight := training.distortion_weight:
        losses["distortion"] = weight * distortion(rendered.weights, samples.points, samples.ray, rays) / rays
    if weight := training.nearness_weight:
        losses["nearness"] = weight * (rendered.opacity.detach() * rendered.nearness**4).mean()
    losses["density_slope"] = training.density_slope_weight * rendered.slopes[0] / rays
    losses["colour_slope"] = training.colour_slope_weight * rendered.slopes[1:].sum() / rays
    return {"loss": torch.stack(list(losses.values())).sum()} | losses


def make_optimizer(model: Field, training: TrainingConfig) -> Optimizer:
    groups: list[dict[str, Any]] = [{"params": [model.grid.table]}]
    groups += [{"params": model.specular.parameters(), "lr_factor": training.mlp_lr_factor}]
    return torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)


@torch.no_grad()
def survey(model: Field, photos: Photos, training: TrainingConfig, factor: float, it: int) -> Tensor:
    """A volume, `factor` times finer than the grid, that is 1 where samples matter to some photo."""
    device = model.grid.table.device
    shape = [math.ceil(factor * size) for size in model.grid.cells.lookup.shape]
    seen = torch.zeros(shape, dtype=torch.uint8, device=device)
    count = min(math.ceil(training.survey_rays * min(factor / model.coarseness(), 1) ** 1.5), len(photos.bytes))
    for first in ranks.my_share(range(0, count, 8192)):
        pixels = np.sort(spread_items(first, min(8192, count - first), it, len(photos.bytes)))
        offsets = random_for("survey", it, first).random(len(pixels), np.float32)
        samples, weights = model.visible_samples(to_device(rays_of(photos, pixels, offsets), device))
        seen.view(-1)[flat_index((factor * samples.points[:, weights >= training.keep_weight]).long(), shape)] = 1
        if signals.received:
            break
    if ranks.world_size() > 1:
        dist.all_reduce(seen, dist.ReduceOp.MAX)
    return seen


def refine(model: Field, optimizer: Optimizer, photos: Photos, config: Config, it: int) -> bool:
    """Drop the cells that no photo sees, and make the others a level finer, as far as model.max_cells allows.

    A survey can outlast the seconds that a stopped job has, so a stop signal ends it: then nothing has changed,
    and the result is False.
    """
    grid, first = model.grid, model.space.side / config.model.first_resolution
    wanted = min(model.coarseness(), model.coarseness(first) ** (1 / max(config.model.levels - 1, 1)))
    wanted = wanted if wanted > 1.1 else 1  # a small change is not worth the blur of resampling
    seen = dilate(survey(model, photos, config.training, wanted, it))
    if signals.stop_requested():
        return False
    require(seen.any(), f"the field is empty at it {it}; refine later (training.refine_at), or check the poses")
    factor = wanted * min(config.model.max_cells / int(seen.count_nonzero()), 1) ** (1 / 3)
    factor = factor if factor > 1.1 else 1
    for axis, size in enumerate(grid.cells.lookup.shape):
        middles = torch.arange(int(factor * size), device=seen.device) + 0.5
        seen = seen.index_select(axis, (middles * wanted / factor).long())

    move, state = grid.rebuild(seen.nonzero().int(), factor), optimizer.state.pop(grid.table, {})
    grid.table = optimizer.param_groups[0]["params"][0] = nn.Parameter(move(grid.table.detach()))
    if state:  # the old second moments are too large for finer cells, which makes a gentle warm-up
        moments = {"exp_avg": torch.zeros_like(grid.table), "exp_avg_sq": move(state["exp_avg_sq"])}
        optimizer.state[grid.table] = state | moments
    shape = "x".join(str(size - 2 * MARGIN) for size in grid.cells.lookup.shape)
    ranks.say(f"it {it}  grid {shape}, of which {len(grid.coordinates):,} cells are kept")
    return True


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    old_card = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if old_card else torch.bfloat16, enabled)


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------


class Pixels(NamedTuple):
    colour: Tensor  # [..., 3]
    diffuse: Tensor
    specular: Tensor
    nearness: Tensor  # [..., 1]; 0 where there is nothing


@torch.no_grad()
def render_pixels(model: Field, views: Views, pixels: np.ndarray, config: Config, chunk: int = 8192) -> Pixels:
    """Photos with transparency stand on white. Otherwise, what no photo saw is grey."""
    device, background, parts = model.grid.table.device, 1.0 if views.has_alpha else 0.5, []
    for first in range(0, len(pixels), chunk):
        with autocast(config.training, device):
            out = model.eval().render(to_device(rays_of(views, pixels[first : first + chunk]), device))
        colour = out.on(background)
        parts.append((colour.clamp(0, 1), colour - out.specular, out.specular, out.nearness * (out.opacity > 0.5)))
    return Pixels(*map(torch.cat, zip(*parts, strict=True)))


def render_view(model: Field, views: Views, view: int, config: Config) -> Pixels:
    width, height = views.sizes[view]
    return Pixels(*(x.view(height, width, -1) for x in render_pixels(model, views, views.pixels_of(view), config)))


def truth_on_white(photos: Photos, pixels: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    colours, alphas, usable = (torch.from_numpy(values).to(device) for values in photos.colours(pixels))
    return colours + 1 - alphas, usable


def evaluate(
    model: Field, photos: Photos, mean_colour: Tensor, config: Config, max_eval: int | None, full_scale: bool
) -> dict[str, float]:
    """Means over the views, without their masked pixels."""
    rows = []
    for view in until_stopped(iter(ranks.my_share(evenly_spaced(len(photos), max_eval)))):
        pixels, (width, height) = photos.pixels_of(view), photos.sizes[view]
        if not full_scale:
            pixels = np.sort(random_for("eval", view).permutation(pixels)[: config.data.num_points])
        predicted = render_pixels(model, photos, pixels, config).colour
        truth, usable = truth_on_white(photos, pixels, predicted.device)
        if usable.any():
            mse, guess_mse = ((usable * (x - truth) ** 2).mean() / usable.mean() for x in (predicted, mean_colour))
            scores = {"psnr": metrics.psnr(mse), "mse": mse, "psnr_mean_colour": metrics.psnr(guess_mse)}
            if full_scale:
                scores["ssim"] = metrics.ssim(*(x.view(1, height, width, -1) for x in (predicted, truth, usable)))
            rows.append({key: value.item() for key, value in scores.items()})
    return ranks.mean_across_ranks(rows)


def visualize(model: Field, photos: Photos, config: Config, max_eval: int | None) -> Image | None:
    """A row for each of a few views. Depth runs from near (bright) to far; no specular colour is mid-grey."""
    rows = []
    for view in until_stopped(iter(evenly_spaced(len(photos), min(max_eval or 2, 2)) if ranks.rank() == 0 else [])):
        out = render_view(model, photos, view, config)
        truth, usable = truth_on_white(photos, photos.pixels_of(view), out.colour.device)
        depth, specular = pictures.heat_map(out.nearness), out.specular + 0.5
        rows.append([("truth", (truth * usable).view_as(out.colour)), ("render", out.colour), ("depth", depth)])
        rows[-1] += [("diffuse", out.diffuse), ("specular", specular)]
    return pictures.grid(rows) if rows and not signals.received else None


def export_renders(
    model: Field, train_set: Photos, photos: Photos, config: Config, limit: int | None, folder: Path
) -> None:
    """The test views, and a film of colour beside depth: an orbit, or a spiral if the photos face one way."""
    for view in ranks.my_share(evenly_spaced(len(photos), limit)):
        image = pictures.to_pillow(render_view(model, photos, view, config).colour)
        pictures.save_picture(folder / f"{view:03d}_{file_name(Path(photos.photos[view].name).stem)}.png", image)
    film = film_views(train_set, model.space, config.data.downscale)
    if ranks.rank() == 0:
        frames = [render_view(model, film, view, config) for view in range(len(film))]
        depths = pictures.heat_map(torch.stack([frame.nearness for frame in frames]))
        rows = [[("render", frame.colour), ("depth", depth)] for frame, depth in zip(frames, depths, strict=True)]
        pictures.save_animation(folder / "path.gif", [pictures.grid([row]) for row in rows])
    ranks.say(f"wrote the test views and path.gif to {folder}")


# ---- Training --------------------------------------------------------------------------------------------------------


def parse_args() -> argparse.Namespace:
    usage = "%(prog)s [CONFIG [DATAPATH]] [flags] [section.key=value ...]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add("config", nargs="?", type=Path, default=CONFIGS / "nerf_demo.yaml", help="a YAML file (default: the demo's)")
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
    add("--render", action="store_true", help="write the test views and an animation, and exit")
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
    training, split = config.training, "test" if args.test or args.render else "val"
    folder = run_folder(args.config, args.outdir, None if args.checkpoint and args.render else args.seed)
    device = init_ddp()
    train_set, held_out, space = open_photos(config.data, split)
    colours, usable = truth_on_white(train_set, spread_items(0, 2**18, 0, len(train_set.bytes)), device)
    mean_colour = (colours * usable).sum(0) / usable.sum()
    torch.manual_seed(seed_from(config.seed, "weights"))
    model = Field(config.model, space.to(device))
    describe_model(model, args.print_model)

    if args.eval_only or args.render:
        stored = load_weights(model, args.checkpoint or folder / "model.pt", config)
        warn_of_other_data(stored["data_files"], train_set.marks(), held_out.marks())
        if args.render:
            export_renders(model, train_set, held_out, config, args.max_eval, folder / "render")
        if args.eval_only:
            scores = evaluate(model, held_out, mean_colour, config, args.max_eval, args.full_scale)
            ranks.say(json_row(stored["it"], stored["t"], split, scores))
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

    require(args.full_scale or training.model_selection_metric != "ssim", "selecting by ssim needs --full-scale")

    run = Run(folder, Path(__file__).stem, config, train_set.marks(), model=model, optimizer=optimizer, scaler=scaler)
    if args.checkpoint and not run.resumed:
        run.trained_on = load_weights(model, args.checkpoint, config)["data_files"]
    warn_of_other_data(run.trained_on, train_set.marks(), held_out.marks())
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
            if run.it in training.refine_at:
                if not refine(model, optimizer, train_set, config, run.it):
                    run.save(final=True)
                    break
                step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
            losses = step(batch, run.it, mark=lambda phase: None)
            run.count_step(time.perf_counter() - began, skipped=losses is None)
            log.step(losses, data_time=loaded - began, compute_time=time.perf_counter() - loaded)
        stop = signals.stop_requested()
        validate = (last or due(it, training.validate_every)) and not log.has_scores(split)
        draw = (last or due(it, training.visualize_every)) and not log.has_pictures()
        validate, draw = validate or (first and args.evalnow), draw or (first and args.visnow)
        backup = due(it, training.backup_every)

        if last or due(it, training.print_every):
            log.training(epoch=it * training.batch_size / len(train_set.bytes), lr=get_lr(max(it - 1, 0), training))
        if stop or validate or draw or backup or due(it, training.checkpoint_every):
            run.save(backup, final=stop or last)  # first, so that a death during the evaluation loses nothing
        if validate and not stop:
            scores = evaluate(model, held_out, mean_colour, config, args.max_eval, args.full_scale)
            if not (stop := signals.stop_requested()):
                run.save_if_best(scores if split == "val" else {}, args.max_eval)
                log.scores(split, scores)
        if draw and not stop:
            log.picture(split, visualize(model, held_out, config, args.max_eval))
            log.picture("train", visualize(model, train_set, config, args.max_eval))
        if stop or ((validate or draw) and signals.stop_requested()):
            break
    log.close()


if __name__ == "__main__":
    run_main(main)
