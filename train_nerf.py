"""Train a radiance field: a folder of posed photos becomes one scene that can be seen from anywhere.

    python train_nerf.py                                 the demo: a built-in scene, two minutes on 2 cores
    python train_nerf.py configs/nerf_cpu.yaml SCENE     a folder from COLMAP, nerfstudio, instant-ngp, Blender or LLFF
    python train_nerf.py CONFIG SCENE --eval-only --test --lpips
    python train_nerf.py CONFIG SCENE --render --export  test views with depths, a video, a mesh and a point cloud

For photos without poses, or a video, run `python -m common.poses PHOTOS_OR_VIDEO SCENE` first.

The volume rendering is NeRF's (Mildenhall et al. 2020). In place of its network there is a sparse grid, which is pruned
and refined as it trains (Fridovich-Keil et al. 2022, "Plenoxels"), and holds a density, a diffuse colour and features.
A small MLP, run once per ray, turns the blended features into the specular colour (Hedman et al. 2021, "SNeRG"). The
grid spans a warped space that is fitted to the capture, so one code serves objects, rooms and forward-facing views.
Beside the squared error and the Cauchy penalties, the loss has terms for distortion, nearness and total variation.

In the warped space a ray is a curve. It is cut at *knots* into straight *chords*, and only the chords near occupied
cells get samples. Their number varies, so an update waits for a GPU several times.

There are four frames: the world; local, which is centred on the scene and makes its size about 1; warped; and cells.

Shapes: R rays, K knots a ray, S samples of all rays packed in order, M cells, V vertices, C channels, H x W pixels.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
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

from common.core import ranks
from common.core.config import CONFIGS, Count, Fraction, Positive, Weight, Whole, look_up, split_overrides
from common.core.device import check_gpu, release_memory, tune_cpu
from common.core.errors import require, run_main
from common.core.files import data_folder, exporting, file_name
from common.core.loader import evenly_spaced, micro_batches, random_for, seed_from, spread_items, to_device
from common.data.demo_scenes import demo_capture
from common.data.pixels import PixelTable, as_configured, kind_of_masks
from common.data.posed_capture import PosedCapture
from common.evaluation import fusion, pictures, videos
from common.evaluation.meshing import check_export
from common.evaluation.metrics import LPIPS, VGG, load_lpips, masked_scores
from common.evaluation.scorecard import Row
from common.formats.posed_photos import SOURCE, read_capture
from common.geometry import camera_paths
from common.geometry.cameras import Camera, poses_of, rigid
from common.geometry.voxels import CORNERS, dilate, flat_index, trilinear
from common.training.rig import Rig
from common.training.run import Run
from common.training.settings import load_config
from common.training.speed import report_speed, report_stages

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    format: Literal["auto", "transforms", "colmap", "llff", "demo"] = "auto"  # auto: what the folder holds
    path: str | None = None  # the data's folder; DATAPATH overrides it
    colmap_path: str | None = None  # the sparse model, if the folder holds several; relative to the folder
    downscale: Positive | None = None  # divides the photos' size; by default, to about what model.resolution can show
    hold_out_every: Whole = 8  # these photos are scored, unless the files list the splits; 0 trains on all
    masks: Literal["auto", "ignore", "silhouette"] = "auto"  # what a mask hides is unknown, or is empty background
    to_srgb: bool = True  # false ignores the photos' colour profiles
    extras: tuple[Literal["depth"], ...] = ()  # [depth] gives `Batch.extras` the photos' depth files
    num_points: Count = 8192  # pixels a view in an evaluation without --full-scale
    fill_unseen: bool = False  # what no photo saw takes the colours around it in a view, in place of grey
    demo_views: Count = 64  # demo: how many photos
    demo_size: Count = 128  # demo: their side in pixels
    film_frames: Whole = 120  # of --render's own path, at 30 a second; 0 leaves any video out
    film_path: Literal["auto", "orbit", "spiral", "tour"] = "auto"  # auto stays where there are photos
    film_size: tuple[Count, Count] | None = None  # height and width, in place of the photos' or the path's
    path_frame: Literal["auto", "capture", "viewer"] = "auto"  # of --path; auto is viewer for nerfstudio's
    max_faces: Count = 50_000  # of --export's mesh
    texture_size: Whole = 1024  # its texture's side; 0 gives it vertex colours instead
    surroundings: bool = False  # keep them in the mesh of an orbit, and not only its subject


@dataclass
class ModelConfig:
    cell_pixels: Positive = 0.8  # how many pixels wide the finest cells are, at the subject's distance
    resolution: Count = 384  # but the space is never cut into more than resolution^3 cells
    first_resolution: Count = 24  # cells a side in the first grid
    levels: Count = 5  # grids from the first to the finest
    max_cells: Count = 1_000_000  # a grid stays coarser rather than keep more
    features: Whole = 8  # channels of the grid that only the specular MLP reads
    hidden: Count = 64  # width of the specular MLP
    samples_per_cell: Positive = 1.0  # along a ray
    min_weight: Fraction = 1e-3  # a sample that adds less to its pixel is dropped


@dataclass
class TrainingConfig:
    batch_size: Count = 4096  # rays, over all ranks
    micro_batch_size: Count | None = None  # rays in one forward pass of one rank; gradients are accumulated
    max_it: Count = 4500  # updates in all
    stretch: Positive = 1.0  # multiplies max_it and every other number of updates in the schedule
    lr: Positive = 0.1  # the grid's peak rate
    mlp_lr_factor: Positive = 0.03  # the MLP's rate over the grid's
    exposure_lr_factor: Weight = 0.03  # the same for each photo's three gains; 0 leaves them out
    warp_lr_factor: Weight = 0.0  # and for its warp, in pixels; try 0.06 with cells about a pixel wide
    lr_warmup: Whole = 10  # updates over which the rate rises from 0
    decay_it: Count = 4500  # the rate then falls by the factor decay_rate in every so many updates
    decay_rate: Positive = 0.1
    refine_at: tuple[Count, ...] = (150, 320, 600, 1100, 2000)  # steps that prune and, if they can, go a level finer
    survey_rays: Count = 1_000_000  # that decide which cells the finest grid keeps; fewer for coarser ones
    keep_weight: Fraction = 0.02  # a cell stays if a sample in it, or in a neighbour, adds this much to some pixel
    diffuse_steps: Whole = 0  # first updates without the specular colour, which would excuse wrong geometry
    robust_steps: Whole = 0  # first updates in which small errors count by their size, and so faint texture too
    density_regularization_weight: Weight = 0.0  # of a Cauchy penalty on each sample's optical depth
    density_regularization_scale: Positive = 1.0  # the larger, the sooner that penalty flattens
    specular_regularization_weight: Weight = 0.02  # of the same on each ray's specular colour
    specular_regularization_scale: Positive = 1.0
    distortion_weight: Weight = 1e-4  # gathers each ray's weight in one place; in cells, so finer grids feel it more
    nearness_weight: Weight = 4e-3  # keeps what the photos leave open from settling just in front of the cameras
    recession_weight: Weight = 0.0  # the same at all depths; 5e-4 helps plain floors, but may cost a small, near object
    density_slope_weight: Weight = 3e-4  # total variation of the density, where samples count; a quarter in a box
    colour_slope_weight: Weight = 3e-5  # the same for the colour and features
    grad_clip: Weight = 0.0  # largest gradient norm; 0 turns it off
    mixed_prec: bool = True  # bf16 on a GPU, or fp16 if it lacks that; nothing on a CPU
    compile: bool = False  # torch.compile the work on whole rays, for training
    num_workers: Whole = 0  # loader processes of each rank
    print_every: Whole = 100  # updates between log lines; for this and the next four, 0 means not periodically
    validate_every: Whole = 1000
    visualize_every: Whole = 1000
    checkpoint_every: Whole = 1000  # model.pt
    backup_every: Whole = 0  # model_<it>.pt
    keep_backups: Whole = 0  # 0 keeps all
    speed_test_steps: Count = 100  # that --speed_test times
    vgg: str = VGG  # for --lpips: a name on the Hugging Face hub, or a folder with its model.safetensors
    model_selection_metric: Literal["psnr", "mse", "ssim", "lpips"] = "psnr"  # the score that selects model_best.pt
    model_selection_mode: Literal["maximize", "minimize"] = "maximize"

    def __post_init__(self) -> None:
        """The stretch goes into the other keys, so a run's config.yaml shows the schedule as it is."""
        for key in ("max_it", "lr_warmup", "decay_it", "diffuse_steps", "robust_steps"):
            setattr(self, key, math.ceil(self.stretch * getattr(self, key)))
        self.refine_at = tuple(math.ceil(self.stretch * it) for it in self.refine_at)
        self.stretch = 1.0


@dataclass
class Config:
    seed: Whole = 0  # of the weights, the data's order and all noise
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)

    may_change: ClassVar = (  # on a resume, as all of `training` may
        *("data.format", "data.path", "data.colmap_path", "data.extras", "data.num_points", "data.fill_unseen"),
        *("data.film_frames", "data.film_path", "data.film_size", "data.path_frame", "data.max_faces"),
        *("data.texture_size", "data.surroundings", "model.max_cells", "model.samples_per_cell", "model.min_weight"),
    )

    def __post_init__(self) -> None:
        training = self.training
        require((self.data.downscale or 1) >= 1, "data.downscale must be at least 1")
        check_export(self.data.max_faces, self.data.texture_size, grid=0)
        require(self.model.resolution <= 1200, "model.resolution must be at most 1200")
        require(all(a < b for a, b in pairwise(training.refine_at)), "training.refine_at must increase")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        mode = "minimize" if training.model_selection_metric in ("mse", "lpips") else "maximize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------

PIXELS_A_CELL = 2.5  # photos with more, along their longer side, are reduced by a whole factor,
LEAST_SIDE = 512  # if that side is longer than this
EDGE_PIXELS = 4  # the background this near to an object is trained on in full
BACKGROUND_STRIDE = 11  # of the rest, one pixel in so many is


class Rays(NamedTuple):
    origins: Tensor  # [R, 3], float64, in the world
    directions: Tensor
    offsets: Tensor  # [R]: where in each step the samples fall, from 0 to 1


class Spots(NamedTuple):
    """Where rays stand in their photos, and what changes for each pixel that they move along x or y."""

    photos: Tensor  # [R]: their numbers
    places: Tensor  # [R, 2]: x and y, from -1 to 1
    turns: Tensor  # [R, 2, 3]: the change of the direction
    slopes: Tensor  # [R, 2, 3]: that of the colour


class Batch(NamedTuple):
    rays: Rays
    backgrounds: Tensor  # [R, 3]: a random colour behind each ray, which teaches the field what is solid
    colours: Tensor  # [R, 3]: the photo's, on that background
    usable: Tensor  # [R, 1]: 0 under a mask
    spots: Spots | None = None  # for the photos' exposures and warps
    it: int = sys.maxsize  # the loss differs in the first updates
    extras: dict[str, Tensor] = {}  # [R] each, for a copy's own loss: depth, along the ray, and has_depth


def open_photos(data: DataConfig, resolution: float = math.inf) -> PosedCapture:
    """Those of all splits. This also settles data.masks and data.downscale, if they are left open."""
    if data.format == "demo":
        require(data.path is None, f"data.format is demo, which reads no files, yet the data path is {data.path}")
        files = demo_capture(data.demo_views, data.demo_size)
    else:
        files = read_capture(data_folder(data.path, SOURCE), data.format, data.colmap_path)
    if data.masks == "auto":
        data.masks = kind_of_masks(files.photos)
    if data.masks == "silhouette":
        ranks.say("the masks are taken for an object's silhouettes")
    if data.downscale is None:
        side = np.median([max(photo.camera.size) for photo in files.photos])
        data.downscale = float(math.ceil(side / max(PIXELS_A_CELL * resolution, LEAST_SIDE)) or 1)
        if data.downscale > 1:
            ranks.say(f"data.downscale={data.downscale:g} reduces the photos to what model.resolution can show")
    files.photos = as_configured(files.photos, data.masks, data.to_srgb)
    return PosedCapture(data.path or "demo", files, math.inf, data.hold_out_every, data.downscale)


def read_photos_as_before(data: DataConfig, run: Run) -> None:
    """A field keeps the size, the colours and the kind of masks that it began with."""
    began_with = {} if run.args.partial and not run.resumed else look_up(run.stored, "config.data", {})
    data.downscale = data.downscale or began_with.get("downscale")
    data.to_srgb &= began_with.get("to_srgb", True)
    if data.masks == "auto":
        data.masks = began_with.get("masks", "auto")


def open_scene(config: Config, run: Run) -> tuple[PosedCapture, PosedCapture, PosedCapture, Rig]:
    """The photos to train on, those to score, those that --render shows, and the cameras of all."""
    data = config.data
    photos = open_photos(data, config.model.resolution)
    train, to_score = run.split(photos.items)
    require(len(train) >= 2, f"{photos.name} has too few photos: {len(train)} to train on; it needs 2")
    train_set, held_out = photos.take(train, to_score)
    _, test_set = photos.take(train, run.divided["test"])

    table = train_set.pixels
    require(table.usable is None or table.usable.any(), "the masks leave no pixel to train on")
    require(not data.extras or table.depths.any(), "data.extras asks for depth, but no photo has a depth_file_path")
    rig = Rig.of(photos, train_set)
    rig.check_scene(run)
    return train_set, held_out, test_set, rig


def make_rays(origins: np.ndarray, directions: np.ndarray, offsets: np.ndarray | None = None) -> Rays:
    if offsets is None:
        offsets = np.full(len(origins), 0.5, np.float32)
    return Rays(torch.from_numpy(origins), torch.from_numpy(directions), torch.from_numpy(offsets))


@lru_cache(maxsize=1)
def pixels_to_train_on(table: PixelTable) -> np.ndarray | None:
    """Most pixels of a cut-out object's photos are transparent, and teach nothing once space is empty. None is all."""
    if not table.has_alpha:
        return None
    chosen = []
    for number, camera in enumerate(table.cameras):
        alpha = torch.from_numpy(table.bytes[table.of(number), 3]).view(camera.size)
        for _ in range(EDGE_PIXELS):
            alpha = dilate(alpha)
        is_chosen = alpha.flatten().numpy() > 0
        is_chosen[number % BACKGROUND_STRIDE :: BACKGROUND_STRIDE] = True
        chosen.append((table.starts[number] + is_chosen.nonzero()[0]).astype(np.min_scalar_type(len(table))))
    return np.concatenate(chosen)


def epoch_size(table: PixelTable) -> int:
    chosen = pixels_to_train_on(table)
    return len(table if chosen is None else chosen)


def draw_pixels(table: PixelTable, first: int, count: int, seed: int) -> np.ndarray:
    """A stretch of a stream that holds each pixel to train on once an epoch."""
    chosen = pixels_to_train_on(table)
    numbers = spread_items(first, count, seed, epoch_size(table))
    return numbers if chosen is None else chosen[numbers].astype(int)


def colours_on(table: PixelTable, pixels: np.ndarray, backgrounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The photos' colours [R, 3] on these backgrounds, and 0 where they are masked or else 1 [R, 1]."""
    colours, alphas, usable = table.colours(pixels)
    return colours + (1 - alphas) * backgrounds, usable


def find_spots(table: PixelTable, pixels: np.ndarray, backgrounds: np.ndarray) -> Spots:
    cameras, numbers = table.locate(pixels)
    heights, widths = np.transpose(cameras.size)
    rows, columns = np.divmod(numbers, widths)
    places = np.stack([(2 * columns + 1) / widths - 1, (2 * rows + 1) / heights - 1], 1)
    turns = cameras.camera_to_world[..., :2].swapaxes(1, 2) / cameras.pinhole[:, :2, None]

    slopes = []  # central differences, which are 0 at a photo's edge and beside a mask
    for stride, place, side in ((1, columns, widths), (widths, rows, heights)):
        step = stride * ((place > 0) & (place < side - 1))
        before, usable_before = colours_on(table, pixels - step, backgrounds)
        after, usable_after = colours_on(table, pixels + step, backgrounds)
        slopes.append(usable_before * usable_after * (after - before) / 2)
    floats = (torch.from_numpy(values).float() for values in (places, turns, np.stack(slopes, 1)))
    return Spots(torch.from_numpy(table.owners(pixels)), *floats)


def make_batch(table: PixelTable, config: Config, positions: range) -> Batch:
    """One rank's part of a batch. Each ray depends only on the seed and its position in the stream."""
    size = config.training.batch_size
    it, first = divmod(positions.start, size)
    pixels = draw_pixels(table, positions.start, len(positions), config.seed)
    noise = random_for(config.seed, "train", it).random((size, 4), np.float32)[first : first + len(positions)]
    rays = make_rays(*table.rays(pixels), offsets=noise[:, 0])
    backgrounds = noise[:, 1:]
    colours, usable = map(torch.from_numpy, colours_on(table, pixels, backgrounds))
    spots = find_spots(table, pixels, backgrounds)
    extras = {}
    if config.data.extras:
        depth = torch.from_numpy(table.depths[pixels])
        extras = {"depth": depth, "has_depth": depth > 0}
    return Batch(rays, torch.from_numpy(backgrounds), colours, usable, spots, it, extras)


# ---- Model: the space, and its contraction ---------------------------------------------------------------------------

KINDS = ("box", "ndc", "contracted")  # checkpoints hold their numbers
OUTER_RADIUS = math.pi / 2  # to which `warp` contracts infinity
CUBE = torch.tensor([[-1.0] * 3, [1.0] * 3])


def length(x: Tensor) -> Tensor:
    """Of vectors [3, ...]."""
    return x.square().sum(0).sqrt()


def steps_between(first: Tensor, last: Tensor, step: Tensor) -> Tensor:
    """From [R] to [R] in steps of [R], as [R, K]. A row that needs fewer than K values repeats its last."""
    most = int(((last - first) / step).max().relu())
    counts = torch.arange(most + 2, device=first.device)
    return (first[:, None] + step[:, None] * counts).minimum(last[:, None])


class Space(nn.Module):
    """A bounded, warped space, in which an even grid is about as fine as a capture's pixels everywhere.

    box         an object on transparency: space itself
    ndc         a forward-facing capture: (x / z, y / z, -1 / z) in front of the average camera
    contracted  any other: all of space, contracted to radius arctan |x| around what the cameras look at

    `warp` is the contraction. For another, change `unwarp`, OUTER_RADIUS and the `top_speed` in `trace` too, and keep a
    slope of 1 at the centre. Points are [3, ...]: arithmetic on whole rows is several times faster than on triples.
    """

    def __init__(self, kind: str, frame: Tensor, bounds: Tensor, near: float, pixel: float) -> None:
        super().__init__()
        self.kind = kind
        self.frame: Tensor = nn.Buffer(frame.double())  # [4, 4]: from the world to local coordinates
        self.bounds: Tensor = nn.Buffer(bounds.float().clone())  # [2, 3]: of the warped space
        self.near = near  # the least local distance from a camera
        self.pixel = pixel  # a pixel's warped width
        self.side = (bounds[1] - bounds[0]).prod().item() ** (1 / 3)  # of a cube as large as the warped space

    def get_extra_state(self) -> Tensor:
        return torch.tensor([KINDS.index(self.kind), self.near, self.pixel, self.side], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.kind = KINDS[int(state[0])]
        self.near, self.pixel, self.side = state[1:].tolist()

    def unit(self) -> Tensor:
        """One local unit of length, in the world's."""
        return 1 / self.frame[0, :3].norm().float()

    def to_local(self, points: Tensor) -> Tensor:
        """The world's points [N, 3] as local ones [3, N]."""
        return (self.frame[:3, :3] @ points.T + self.frame[:3, 3:]).float()

    def localise(self, rays: Rays) -> tuple[Tensor, Tensor]:
        """Origins and unit directions [3, R], in float32, which is precise enough there."""
        directions = self.frame[:3, :3] @ rays.directions.T
        return self.to_local(rays.origins), (directions / length(directions)).float()

    def warp(self, x: Tensor) -> Tensor:
        if self.kind == "ndc":
            return torch.cat([x[:2], -torch.ones_like(x[:1])]) / x[2]
        if self.kind == "contracted":
            radius = length(x).clamp(min=1e-6)
            return x * (radius.atan() / radius)
        return x

    def unwarp(self, x: Tensor) -> Tensor:
        if self.kind == "ndc":
            return torch.cat([x[:2], torch.ones_like(x[:1])]) / (-x[2]).clamp(min=1e-4)
        if self.kind == "contracted":
            radius = length(x).clamp(min=1e-6)
            return x * (radius.clamp(max=OUTER_RADIUS - 1e-4).tan() / radius)
        return x

    def to_horizon(self, x: Tensor) -> Tensor:
        """How far warped points [3, N] are from the warped image of infinity, which a box does not hold."""
        if self.kind == "ndc":
            return (-x[2]).relu()
        if self.kind == "contracted":
            return (OUTER_RADIUS - length(x)).relu()
        return torch.full_like(x[0], math.inf)

    def is_near_enough(self, x: Tensor) -> Tensor:
        """Which local points [3, N] belong in an exported mesh. The depths of farther ones are too rough."""
        if self.kind == "ndc":
            return x[2] < 20 * self.near
        return length(x) < (5 if self.kind == "contracted" else math.inf)

    def trace(self, origins: Tensor, directions: Tensor, step: float, box: Tensor) -> Tensor:
        """Warped knots [3, R, K], at most `step` apart, along local rays for as long as they may be in `box` [2, 3]."""
        if self.kind == "contracted":  # equal angles from a point beside the ray are nearly equal warped lengths
            closest = -(origins * directions).sum(0)
            miss = length(origins + closest * directions)
            arm = (1 + miss**2).sqrt()
            first = ((self.near - closest) / arm).atan()
            last = torch.full_like(arm, math.pi / 2 - 1e-3)
            # The most warped length per angle, which arctan reaches at infinity. If it is too low, cells are missed:
            # `length(trace(...).diff())` must stay below `step`.
            top_speed = (1 + (miss * OUTER_RADIUS) ** 2).sqrt() / arm
            distances = closest[:, None] + arm[:, None] * steps_between(first, last, step / top_speed).tan()
            return self.warp(origins[..., None] + directions[..., None] * distances)

        near = self.near
        if self.kind == "ndc":  # rays stay straight, and run from the near plane to their vanishing point
            directions = torch.cat([directions[:2], directions[2:].clamp(min=1e-3)])
            to_near_plane = ((self.near - origins[2]) / directions[2]).relu()
            origins = self.warp(origins + directions * to_near_plane)
            vanishing_points = F.pad(directions[:2] / directions[2], (0, 0, 0, 1))
            directions = F.normalize(vanishing_points - origins, dim=0)
            near = 0
        to_walls = (box[..., None] - origins) / torch.where(directions == 0, 1e-12, directions)  # [2, 3, R]
        enter = to_walls.amin(0).amax(0).clamp(min=near)
        leave = to_walls.amax(0).amin(0)
        return origins[..., None] + directions[..., None] * steps_between(enter, leave, torch.full_like(enter, step))


def is_cut_out(capture: PosedCapture) -> bool:
    """Whether it shows an object on transparency, by a sample of its pixels."""
    return capture.pixels.has_alpha and (capture.pixels.bytes[::101, 3] == 0).mean() > 0.05


def depths_of(points: np.ndarray, cameras: list[Camera]) -> list:
    """The nearest and a typical depth in each view that sees enough of these points [N, 3]."""
    points = points[evenly_spaced(len(points), 20_000)]
    seen = [camera.project(points)[2] for camera in cameras]
    return [np.percentile(depths, [1, 50]) for depths in seen if len(depths) >= 20]


@lru_cache(maxsize=1)
def known_points(capture: PosedCapture) -> np.ndarray:
    """Points [N, 3] on the scene's surfaces: the files', or else those on which a few photos agree."""
    are_in_view = len(depths_of(capture.sparse_points, capture.cameras)) > 0
    if are_in_view or is_cut_out(capture):
        return capture.sparse_points
    return PosedCapture(capture.name, capture.files).matched_points()  # whatever data.downscale is


def known_depths(capture: PosedCapture) -> np.ndarray:
    """The nearest and a typical depth [N, 2] of the views for which bounds, or else known points, tell them."""
    found = [(photo.bounds[0], math.sqrt(math.prod(photo.bounds))) for photo in capture.photos if photo.bounds]
    return np.array(found or depths_of(known_points(capture), capture.cameras))


def local_frame(axes: np.ndarray, centre: np.ndarray, unit: float) -> Tensor:
    """`axes` are rows."""
    return rigid(torch.tensor(axes / unit), torch.tensor(-axes @ centre / unit))


def ndc_space(cameras: list[Camera], frame: Tensor, near: float, pixel: float) -> Space | None:
    """The NDC space that holds all that the cameras see beyond `near`, unless they reach too far aside or ahead."""
    unbounded = Space("ndc", frame, CUBE, near, pixel)
    corners = []
    for camera in cameras:
        height, width = camera.size
        corners.append(camera.world_rays(np.array([0, width - 1, (height - 1) * width, height * width - 1])))
    origins, directions = unbounded.localise(make_rays(*np.concatenate(corners, 1)))
    if directions[2].min() < 0.3 or origins[2].max() > near / 2:
        return None
    reached = torch.cat([origins + directions * (z - origins[2]) / directions[2] for z in (near, 1e6)], 1)
    return Space("ndc", frame, torch.stack(unbounded.warp(reached).aminmax(dim=1)), near, pixel)


def fit_space(capture: PosedCapture) -> Space:
    """It follows from cameras and depths, so moving, turning or scaling a scene changes nothing."""
    cameras, poses = capture.cameras, capture.poses
    middle = poses[:, :, 3].mean(0)
    spread = np.linalg.norm(poses[:, :, 3] - middle, axis=1).max().item()
    require(spread > 1e-12 * np.linalg.norm(middle), "all cameras stand in one place, so the photos hold no depth")
    focal = float(np.median([camera.pinhole[:2] for camera in cameras]))
    depths = known_depths(capture)

    focus = camera_paths.focus_point(poses)
    distance = camera_paths.distance_to(focus, poses)
    converge = 0.3 * spread < distance < 20 * spread
    if not converge:  # they look outwards, or all the same way
        focus = middle
        distance = float(np.median(depths[:, 1])) if len(depths) else 4 * spread

    # Each near bound is a little short of the nearest known depth, or else a guess from the cameras.
    if camera_paths.are_forward_facing(poses):
        near = 0.8 * depths[:, 0].min() if len(depths) else min(distance / 2, 3 * spread)
        average = camera_paths.average_pose(poses)
        ndc = ndc_space(cameras, local_frame(average[:, :3].T, middle, spread), near / spread, 1 / focal)
        if ndc:
            return ndc

    up = camera_paths.up_direction(poses)
    level = np.cross(poses[0, :, 0], up)
    level /= np.linalg.norm(level)
    axes = np.stack([level, np.cross(up, level), up])
    if converge and is_cut_out(capture):
        half_view = float(np.median([math.tan(camera.field_of_view / 2) for camera in cameras]))
        unit = 1.15 * distance * half_view  # a little more than the photos show
        return Space("box", local_frame(axes, focus, unit), CUBE, distance / 10 / unit, distance / focal / unit)
    near = 0.7 * depths[:, 0].min() if len(depths) else distance / 4
    unit = distance / 2
    frame = local_frame(axes, focus, unit)
    return Space("contracted", frame, OUTER_RADIUS * CUBE, near / unit, distance / focal / unit)


# ---- Model: the grid -------------------------------------------------------------------------------------------------

CHORD = 4  # a chord's length in cells; empty space is skipped a chord at a time
MARGIN = CHORD // 2 + 1  # empty cells on each side of the grid, to which points outside it are clamped
NEAR = -1  # in place of a cell's number: empty, but within half a chord of a cell
FAR = -2  # empty, and farther


class Interpolate(torch.autograd.Function):
    """Rows of a table [V, C], mixed by `shares` [S, 8]. With embedding_bag's own backward a step takes 60% longer."""

    @staticmethod
    def forward(context: Any, table: Tensor, vertices: Tensor, shares: Tensor) -> Tensor:
        context.save_for_backward(vertices, shares)
        context.rows = len(table)
        return F.embedding_bag(vertices, table.detach(), per_sample_weights=shares, mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """The transpose: each vertex sums a bag of the samples that read it."""
        vertices, shares = context.saved_tensors
        vertices, order = vertices.flatten().sort(stable=True)
        counts = order.new_zeros(context.rows).index_add_(0, vertices, torch.ones_like(order))
        starts = counts.cumsum(0) - counts
        samples = order >> 3  # each has 8 entries
        shares = shares.flatten().index_select(0, order)
        total = F.embedding_bag(samples, gradient.contiguous(), starts, per_sample_weights=shares, mode="sum")
        return total, None, None


def sum_by_ray(values: Tensor, ray: Tensor, rays: int) -> Tensor:
    """Packed values [S] or [S, C] as totals [R] or [R, C]. `ray` [S] numbers each sample's ray, and `rays` is R."""
    return values.new_zeros(rays, *values.shape[1:]).index_add(0, ray, values)


def sum_in_front(values: Tensor, ray: Tensor, rays: int) -> Tensor:
    """For each packed sample, the sum of `values` over the samples before it on its ray."""
    values = values.double()  # one running sum serves all rays, so it grows large
    totals = sum_by_ray(values, ray, rays)
    before_sample = values.cumsum(0) - values
    before_ray = totals.cumsum(0) - totals
    return (before_sample - before_ray.index_select(0, ray)).float()  # the backward of x[ray] is not deterministic


def blending_weights(optical_depth: Tensor, ray: Tensor, rays: int) -> Tensor:
    """What each sample adds to its pixel: the light that reaches it, times its alpha (NeRF, eq. 3)."""
    return torch.exp(-sum_in_front(optical_depth, ray, rays)) * -torch.expm1(-optical_depth)


class Samples(NamedTuple):
    ray: Tensor  # [S], ascending
    cell: Tensor  # [S]
    points: Tensor  # [3, S], in cells
    steps: Tensor  # [S]: the length that each stands for, in cells


class Cells:
    """The cells [M, 3] that may hold something, with the tables that find them. Neighbours share their vertices."""

    def __init__(self, coordinates: Tensor) -> None:
        self.coordinates = coordinates
        shape = (coordinates.amax(0) + 1 + MARGIN).tolist()
        is_near = coordinates.new_zeros(shape, dtype=torch.int8)
        is_near[coordinates.unbind(1)] = 1
        for _ in range(CHORD // 2):
            is_near = dilate(is_near)
        self.lookup = (FAR + is_near).int()  # [X, Y, Z]: a cell's number, NEAR or FAR
        self.lookup[coordinates.unbind(1)] = torch.arange(len(coordinates)).to(coordinates)

        places = flat_index(coordinates.T, shape)[:, None] + flat_index(CORNERS.T.to(coordinates), shape)
        is_vertex = torch.zeros_like(is_near).flatten()  # `places.unique` would take several times the memory
        for corner in places.T:
            is_vertex[corner] = 1
        vertices = is_vertex.nonzero()[:, 0].int()
        self.corners = torch.searchsorted(vertices, places, out_int32=True)  # [M, 8]: each cell's vertices, by number
        self.vertex_count = len(vertices)

    def find(self, points: Tensor) -> Tensor:
        """The lookup's entries at points [3, ...], in cells."""
        shape = self.lookup.shape
        index = flat_index([x.clamp(0, size - 1).int() for x, size in zip(points, shape, strict=True)], shape)
        return self.lookup.flatten().index_select(0, index.flatten()).view(index.shape)


class Grid(nn.Module):
    """Where to sample: the cells that may hold something. A subclass says what is there, in `forward`."""

    def __init__(self, bounds: Tensor, width: float, channels: int) -> None:
        """It starts with every cell between the warped corners `bounds` [2, 3]."""
        super().__init__()
        self.channels = channels
        shape = ((bounds[1] - bounds[0]) / width - 1e-3).ceil().int().tolist()  # rounding must not add a layer
        everywhere = bounds.new_ones(shape).nonzero()
        self.lay_out(everywhere + MARGIN, F.pad(bounds[0] - MARGIN * width, (0, 1), value=width))
        self.register_load_state_dict_pre_hook(type(self).make_room)

    def forward(self, samples: Samples) -> Tensor:
        """[S, channels]: a raw density, then the logits of the diffuse colour and of the features. 0 is thin fog."""
        raise NotImplementedError

    def raw_density(self, samples: Samples) -> Tensor:
        """[S]. It is asked for far more samples than count in the end, so a shortcut pays."""
        return self(samples)[:, 0]

    def with_variation(self, samples: Samples, drawn: Tensor) -> tuple[Tensor, Tensor]:
        """`forward`, and how much each channel [channels] varies at the `drawn` samples, for the loss to smooth."""
        values = self(samples)
        return values, values.new_zeros(self.channels)

    def fill(self, raw_density_at: Callable[[Tensor], Tensor]) -> None:
        """Start from a raw density [N] at warped points [3, N], if this kind of grid can."""

    def tables(self) -> dict[str, nn.Parameter]:
        """The weights that have a row for each vertex. They learn at training.lr, and follow a refinement."""
        return dict(self.named_parameters(recurse=False))

    def warped(self, samples: Samples) -> Tensor:
        """Their points [3, S] in the warped space."""
        return self.placement[:3, None] + self.width * samples.points

    def lay_out(self, coordinates: Tensor, placement: Tensor) -> None:
        self.coordinates: Tensor = nn.Buffer(coordinates.int())  # [M, 3]
        self.placement: Tensor = nn.Buffer(placement)  # [4]: the warped position of cell (0, 0, 0), and a cell's width
        self.cells = Cells(self.coordinates)
        self.width = placement[3].item()
        extent = torch.stack([coordinates.amin(0), coordinates.amax(0) + 1])
        self.box = placement[:3] + self.width * extent  # [2, 3], in the warped space

    def make_room(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Take the shape of a checkpoint's grid, so that it can be loaded."""
        if prefix + "coordinates" in state:
            device = self.placement.device
            self.lay_out(state[prefix + "coordinates"].to(device), state[prefix + "placement"].to(device))
            for table in self.tables().values():
                table.data = table.new_zeros(self.cells.vertex_count, table.shape[1])

    def sample(self, knots: Tensor, offsets: Tensor, per_chord: int) -> Samples:
        """Evenly spaced samples on the chords between warped knots [3, R, K], where they fall in a cell."""
        knots = (knots - self.placement[:3, None, None]) / self.width  # in cells

        # Only a chord whose middle is in or near a cell can touch one.
        middles = knots[..., :-1].lerp(knots[..., 1:], 0.5)
        ray, knot = (self.cells.find(middles) >= NEAR).nonzero().unbind(1)  # [chords]
        start = knots[:, ray, knot]  # [3, chords]
        step = (knots[:, ray, knot + 1] - start) / per_chord
        steps = length(step)

        along = torch.arange(per_chord, device=knots.device)[:, None] + offsets[ray]
        points = start[:, None] + step[:, None] * along  # [3, per_chord, chords]
        cell = self.cells.find(points)
        is_kept = (cell >= 0) & (steps > 0)  # a ray that has ended repeats its last knot
        chord, place = is_kept.T.nonzero().unbind(1)  # in order along each ray
        kept = place * len(ray) + chord
        return Samples(ray[chord], cell.take(kept), points.flatten(1).index_select(1, kept), steps[chord])

    @torch.no_grad()
    def rebuild(self, cells: Tensor, factor: float) -> None:
        """Change to those of `cells` [M, 3], `factor` times finer, that lie in the present ones."""
        old = self.cells
        parents = old.find((cells.T + 0.5) / factor)
        cells = cells[parents >= 0]
        parents = parents[parents >= 0]
        shift = cells.amin(0) - MARGIN
        width = self.width / factor
        self.lay_out(cells - shift, F.pad(self.placement[:3] + shift * width, (0, 1), value=width))

        # Each new vertex takes its place and its parent from any one of the cells that it is a corner of.
        points = self.placement.new_zeros(self.cells.vertex_count, 3)  # in old cells
        parent = parents.new_zeros(self.cells.vertex_count)
        for corner in reversed(range(8)):
            vertices = self.cells.corners[:, corner]
            points[vertices] = (cells + CORNERS[corner].to(cells)) / factor
            parent[vertices] = parents

        around = old.find(points.T)
        around = torch.where(around >= 0, around, parent)  # just outside the old grid: its nearest value
        shares = trilinear((points - old.coordinates[around]).clamp(0, 1).T)
        for name, table in self.tables().items():
            setattr(self, name, nn.Parameter(Interpolate.apply(table, old.corners[around], shares)))


class Voxels(Grid):
    """What is there: a table of values at the cells' vertices, which are interpolated."""

    def __init__(self, bounds: Tensor, width: float, channels: int) -> None:
        super().__init__(bounds, width, channels)
        self.table = nn.Parameter(bounds.new_zeros(self.cells.vertex_count, channels))
        corner = torch.eye(8).to(bounds)  # corner 4 x + 2 y + z
        self.edges = corner[[4, 2, 1]] - corner[0]  # [3, 8]: the shares that give the change along x, y and z

    @torch.no_grad()
    def fill(self, raw_density_at: Callable[[Tensor], Tensor]) -> None:
        points = self.table.new_zeros(len(self.table), 3)
        for vertices, corner in zip(self.cells.corners.T, CORNERS.to(self.coordinates), strict=True):
            points[vertices] = self.placement[:3] + self.width * (self.coordinates + corner)
        self.table[:, 0] = raw_density_at(points.T)

    def stencil(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """The rows of the table [S, 8] that each sample mixes, and their shares [S, 8]."""
        return self.cells.corners.index_select(0, samples.cell), trilinear(samples.points.frac())

    def forward(self, samples: Samples) -> Tensor:
        return Interpolate.apply(self.table, *self.stencil(samples))

    def raw_density(self, samples: Samples) -> Tensor:
        return Interpolate.apply(self.table[:, :1].contiguous(), *self.stencil(samples))[:, 0]

    def with_variation(self, samples: Samples, drawn: Tensor) -> tuple[Tensor, Tensor]:
        """The total variation is the summed squares of the change along three edges of each drawn sample's cell.

        A change is a mixture of corners too, so one pass over the table gives both. A second costs a tenth of a step.
        """
        vertices, shares = self.stencil(samples)
        vertices = torch.cat([vertices, vertices[drawn].repeat_interleave(3, 0)])
        shares = torch.cat([shares, self.edges.repeat(len(drawn), 1)])
        values, changes = Interpolate.apply(self.table, vertices, shares).split([len(samples.ray), 3 * len(drawn)])
        return values, changes.square().sum(0)


# ---- Model: what each training photo learns of itself ----------------------------------------------------------------

WARP_ORDERS = 4  # a warp is a cubic in x times a cubic in y
LEAST_WARP = 0.15  # pixels; a smaller amplitude is taken for noise, so that exact poses stay exact
WARP_CELL = 5  # warps learn once a cell is at most this many pixels wide; before that, renders are too blurred
WARP_DECAY = 0.3  # keeps the scene from drifting off with all its photos
MOST_SHARED = 0.2  # warps end if they follow their neighbours' more than this


class PerPhoto(nn.Module):
    """Each of its weights has a row for each training photo."""

    def __init__(self, poses: np.ndarray) -> None:
        super().__init__()
        self.poses: Tensor = nn.Buffer(torch.tensor(poses))  # [photos, 3, 4]
        self.register_load_state_dict_pre_hook(type(self).match_photos)

    def match_photos(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Photos may come and go, so each takes the rows of a checkpoint's photo with its pose, if there is one."""
        poses = self.poses.cpu()
        stored = state.get(prefix + "poses", poses[:0])
        if len(stored) and torch.equal(stored, poses):
            return
        is_same = torch.cdist(poses.flatten(1), stored.flatten(1), p=math.inf) < 1e-6
        for name, weight in self.named_parameters():
            rows = state.get(prefix + name, weight[:0].detach().cpu())
            state[prefix + name] = F.normalize(is_same.float(), p=1) @ rows
        state[prefix + "poses"] = poses

    def of_neighbours(self, rows: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
        """The mean [N, C] of the `rows` of the photos near other poses [N, 3, 4], and how far rows follow such means.

        That is the slope, by least squares, of each photo's row against its neighbours': 0 if rows are random.
        """
        photos = len(self.poses)
        poses = torch.cat([self.poses, poses])
        spread, middle = torch.std_mean(self.poses[..., 3], 0)
        positions = (poses[..., 3] - middle) / spread.norm()
        places = torch.cat([positions, poses[..., 2]], 1)  # with the directions of view
        distances = torch.cdist(places, places) + 1e-4
        distances.fill_diagonal_(math.inf)  # no photo is its own neighbour
        weights = F.normalize(distances[:, :photos] ** -4, p=1).float()  # [photos + N, photos]

        rows = rows - rows.mean(0)
        means = weights @ rows
        predicted = means[:photos]
        return means[photos:], (predicted * rows).sum() / (predicted.square().sum() + 1e-12)


class Exposures(PerPhoto):
    """Three gains for each photo, whose logarithms have a mean of 0. No other view learns any."""

    def __init__(self, poses: np.ndarray) -> None:
        super().__init__(poses)
        self.log_gains = nn.Parameter(torch.zeros(len(poses), 3))

    def forward(self, photos: Tensor) -> Tensor:
        return (self.log_gains - self.log_gains.mean(0)).index_select(0, photos).exp()

    def expected_at(self, pose: Tensor) -> Tensor:
        """The gains [3] of the photos near a pose [3, 4], as far as photos' gains follow their neighbours'.

        They do where a camera meters what it faces. Where they are random, a new view gets the mean exposure.
        """
        if len(self.poses) < 3:
            return self.log_gains.new_ones(3)
        log_gains, slope = self.of_neighbours(self.log_gains, pose[None])
        return (slope.clamp(0, 1) * log_gains[0]).exp()


class Warps(PerPhoto):
    """A smooth shift of each photo's pixels, for what poses miss: a rolling shutter, a stabilised lens, small errors.

    The shifts have a mean of 0 over the photos, and no other view gets any.
    """

    def __init__(self, poses: np.ndarray) -> None:
        super().__init__(poses)
        self.amplitudes = nn.Parameter(torch.zeros(len(poses), 2 * WARP_ORDERS**2))  # of Chebyshev polynomials
        self.are_on: Tensor = nn.Buffer(torch.tensor(True))

    def match_photos(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        super().match_photos(state, prefix)
        has_learned = state[prefix + "amplitudes"].any()  # not from another scene's photos
        state[prefix + "are_on"] = state.get(prefix + "are_on", self.are_on.cpu()) | ~has_learned

    def end_if_shared(self) -> None:
        """A new view among such neighbours needs their warp, but gets none. So the scene had better bend to fit."""
        if len(self.poses) < 3 or not self.are_on:
            return
        _, shared = self.of_neighbours(self.amplitudes, self.poses[:0])
        if shared > MOST_SHARED:
            self.are_on.fill_(False)
            ranks.say("the photos' warps end, as neighbours share them")

    def forward(self, spots: Spots) -> Tensor:
        """[R, 2], in pixels."""
        orders = torch.arange(WARP_ORDERS, device=spots.places.device)
        x, y = torch.cos(orders * spots.places.acos()[..., None]).unbind(1)  # each [R, orders]
        polynomials = (x[:, :, None] * y[:, None]).flatten(1)
        centred = self.amplitudes - self.amplitudes.mean(0)
        significant = centred - centred.detach().clamp(-LEAST_WARP, LEAST_WARP)  # the others still learn
        amplitudes = (self.are_on * significant).index_select(0, spots.photos).unflatten(1, (2, -1))
        return (amplitudes * polynomials[:, None]).sum(2)


# ---- Model: the field ------------------------------------------------------------------------------------------------

DENSITY_GAIN = 3  # the density's logarithm moves this much faster than the colours
FIRST_DENSITY = 0.37  # per unit of warped length: a thin fog
HORIZON = 0.2  # scales the first fog there; at 1, what only one photo sees settles at the horizon
MOST_KNOWN = 2000  # points around which the fog thickens
WITNESSES = 3  # that must be near a place, as a lone point may be a false match
MAX_LOG_DEPTH = 4  # of a sample's optical depth; it is opaque long before this
DIRECTION_CODE = 15  # a direction, and its sines and cosines at two frequencies
CUT_OUT_SMOOTHING = 0.25  # an object's outlines hold its shape, so it needs less than a scene
NO_POSES = np.zeros((0, 3, 4))


def to_witnesses(points: Tensor, known: Tensor) -> Tensor:
    """The radius [N] around each of `points` [3, N] that holds WITNESSES of the `known` ones [3, P]."""
    distances = torch.cdist(points.T, known.T, compute_mode="donot_use_mm_for_euclid_dist")  # TF32 is too rough
    return distances.topk(WITNESSES, largest=False).values[:, -1]


class Marched(NamedTuple):
    """Weighted sums over each ray's samples, then the last four of `Rendered`."""

    blended: Tensor  # [R, 3 + features]: of the diffuse colour and the features
    opacity: Tensor  # [R, 1]
    moments: Tensor  # [3, R]: of the points, in cells
    samples: Samples
    optical_depth: Tensor
    weights: Tensor
    variation: Tensor


class Rendered(NamedTuple):
    diffuse: Tensor  # [R, 3], premultiplied by the opacity
    specular: Tensor  # [R, 3], likewise
    opacity: Tensor  # [R, 1]
    nearness: Tensor  # [R, 1]: the near bound over the distance at which the ray ends
    depth: Tensor  # [R]: that distance, along the ray and in the capture's units, with gradients
    samples: Samples  # those that count
    optical_depth: Tensor  # [S]: density times step
    weights: Tensor  # [S]
    variation: Tensor  # [C]: see `Grid.with_variation`

    def times(self, gains: Tensor) -> "Rendered":
        return self._replace(diffuse=gains * self.diffuse, specular=gains * self.specular)

    def on(self, background: Tensor | float) -> Tensor:
        return self.diffuse + self.specular + (1 - self.opacity) * background


class Field(nn.Module):
    """Volume rendering of a grid, whose density is FIRST_DENSITY exp(DENSITY_GAIN raw).

    The field is built on its space's device, and must stay there.
    """

    def __init__(self, config: ModelConfig, space: Space, poses: np.ndarray = NO_POSES) -> None:
        """`poses` are the training photos'."""
        super().__init__()
        self.config = config
        self.space = space
        self.device = space.bounds.device
        channels = 1 + 3 + config.features
        self.grid = Voxels(space.bounds, space.side / config.first_resolution, channels)
        self.start_around(np.zeros((0, 3)))
        first = nn.Linear(3 + config.features + DIRECTION_CODE, config.hidden)
        second = nn.Linear(config.hidden, config.hidden)
        last = nn.Linear(config.hidden, 3)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.specular = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)
        self.exposures = Exposures(poses)
        self.warps = Warps(poses)
        self.to(self.device)

    def start_around(self, known: np.ndarray) -> None:
        """Lay the first fog, given some of the world's points [P, 3] that lie on surfaces."""
        some = torch.tensor(known[evenly_spaced(len(known), MOST_KNOWN)])
        local = self.space.to_local(some.to(self.space.frame))
        self.grid.fill(partial(self.first_raw_density, self.space.warp(local)))

    def first_raw_density(self, known: Tensor, points: Tensor) -> Tensor:
        """A thin fog at warped points [3, N], which thickens around the `known` ones [3, P] and at the horizon.

        In an even fog, Adam thickens every cell alike until the rays are opaque. The nearest cells then hide the
        others, and surfaces form too near. In a much thinner fog, a small, near object is pruned before it forms.
        """
        width = self.grid.width
        per_cell = HORIZON / (self.space.to_horizon(points) / width + 0.5) ** 2
        if known.shape[1] >= WITNESSES:
            cells_away = torch.cat([to_witnesses(some, known) for some in points.split(4096, 1)]) / width
            per_cell += torch.exp(-(cells_away**2))
        return (1 + per_cell / width / FIRST_DENSITY).log() / DENSITY_GAIN

    def coarseness(self, width: float | None = None) -> float:
        """How many times wider than the finest the grid's cells are, or cells of `width`."""
        finest = max(self.config.cell_pixels * self.space.pixel, self.space.side / self.config.resolution)
        return max((width or self.grid.width) / finest, 1)

    def optical_depth(self, raw_density: Tensor, samples: Samples) -> Tensor:
        at_first = samples.steps * (FIRST_DENSITY * self.grid.width)  # steps are in cells
        log_depth = DENSITY_GAIN * raw_density + at_first.log()
        excess = (log_depth.detach() - MAX_LOG_DEPTH).relu()  # unlike a clamp, this leaves the gradient open
        return (log_depth - excess).exp()

    @torch.no_grad()
    def visible_samples(self, rays: Rays) -> tuple[Samples, Tensor]:
        """The samples that add to their pixels, with their weights. Most lie in thin air or behind a surface."""
        knots = self.space.trace(*self.space.localise(rays), CHORD * self.grid.width, self.grid.box)
        samples = self.grid.sample(knots, rays.offsets, per_chord=math.ceil(CHORD * self.config.samples_per_cell))
        optical_depth = self.optical_depth(self.grid.raw_density(samples).float(), samples)
        weights = blending_weights(optical_depth, samples.ray, len(rays.offsets))
        kept = (weights >= self.config.min_weight).nonzero()[:, 0]
        return Samples(*(values.index_select(-1, kept) for values in samples)), weights[kept]

    @torch.compiler.disable  # the number of samples changes with each batch
    def march(self, rays: Rays) -> Marched:
        R = len(rays.offsets)
        samples, weights = self.visible_samples(rays)

        # The grid is smoothed at up to one sample a ray, drawn by weight: where the running weight passes the offset.
        to_go = rays.offsets[samples.ray] - sum_in_front(weights, samples.ray, R)
        drawn = ((to_go >= 0) & (to_go < weights)).nonzero()[:, 0]
        values, variation = (each.float() for each in self.grid.with_variation(samples, drawn))
        variation = variation * self.coarseness()  # geometry is settled on coarse grids: smooth them more
        if self.space.kind == "box":
            variation = CUT_OUT_SMOOTHING * variation

        optical_depth = self.optical_depth(values[:, 0], samples)
        weights = blending_weights(optical_depth, samples.ray, R)  # again, now with gradients
        blended = sum_by_ray(weights[:, None] * values.sigmoid(), samples.ray, R)[:, 1:]
        opacity = sum_by_ray(weights, samples.ray, R)[:, None]
        moments = torch.stack([sum_by_ray(weights * x, samples.ray, R) for x in samples.points])
        return Marched(blended, opacity, moments, samples, optical_depth, weights, variation)

    def shade(self, rays: Rays, blended: Tensor, opacity: Tensor, moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each ray's specular colour, nearness and depth. These shapes are fixed, so `training.compile` takes this."""
        origins, directions = self.space.localise(rays)
        corner, width = self.grid.placement[:, None].split([3, 1])
        in_cells = moments / (opacity.T + 1e-6)  # a ray ends at the weighted mean of its samples
        end = self.space.unwarp(corner + width * in_cells)  # [3, R]
        squared_distance = ((end - origins) / self.space.near).square().sum(0)
        nearness = squared_distance.clamp(min=0.5).rsqrt()  # only an empty ray can end much too near
        depth = self.space.near / nearness * self.space.unit()

        angles = torch.cat([2 * directions, 4 * directions]).T
        centred = 4 * blended - 2 * opacity  # from -2 to 2
        specular = self.specular(torch.cat([centred, directions.T, angles.sin(), angles.cos()], 1)).float()
        return opacity * specular, nearness[:, None], depth

    @torch.compiler.disable(recursive=False)
    def render(self, rays: Rays) -> Rendered:
        blended, opacity, moments, *of_samples = self.march(rays)
        specular, nearness, depth = self.shade(rays, blended, opacity, moments)
        return Rendered(blended[:, :3], specular, opacity, nearness, depth, *of_samples)

    @torch.compiler.disable
    def move(self, rays: Rays, spots: Spots) -> tuple[Rays, Tensor]:
        """The rays under their photos' warps, and zeros [R, 3] to add to their colours, which give those a gradient.

        The sampler has no gradient for a ray. But a render changes across the picture as its photo does, so the
        photo's slopes stand in for it (Baker and Matthews 2004, "Lucas-Kanade 20 Years On").
        """
        shifts = self.warps(spots)[..., None]
        directions = F.normalize(rays.directions + (shifts.detach() * spots.turns).sum(1))
        is_sharp = self.grid.width <= WARP_CELL * self.space.pixel
        learns = is_sharp and self.space.kind != "box"  # at a cut-out's outline, the slopes mislead
        zeros = learns * ((shifts - shifts.detach()) * spots.slopes).sum(1)
        return rays._replace(directions=directions), zeros

    @torch.compiler.disable
    def expose(self, out: Rendered, zeros: Tensor, spots: Spots) -> Rendered:
        out = out.times(self.exposures(spots.photos))
        return out._replace(diffuse=out.diffuse + zeros)

    @torch.compiler.disable(recursive=False)
    def forward(self, batch: Batch) -> Rendered:
        """As the training photos show it."""
        if not (batch.spots and len(self.warps.poses)):
            return self.render(batch.rays)
        rays, zeros = self.move(batch.rays, batch.spots)
        return self.expose(self.render(rays), zeros, batch.spots)

    def median_depths(self, rays: Rays, out: Rendered) -> Tensor:
        """How far each ray [R] goes until half its light is spent, or else 0. A loss needs `out.depth` instead."""
        R = len(rays.offsets)
        before = sum_in_front(out.weights, out.samples.ray, R)
        is_median = (before < 0.5) & (before + out.weights >= 0.5)
        ray = out.samples.ray[is_median]
        points = self.space.unwarp(self.grid.warped(out.samples)[:, is_median])
        origins, directions = self.space.localise(rays)
        depths = points.new_zeros(R)
        depths[ray] = ((points - origins[:, ray]) * directions[:, ray]).sum(0)
        return depths * self.space.unit()


# ---- Loss and optimizer ----------------------------------------------------------------------------------------------

EPSILON = 3e-10  # Adam's: below most vertices' gradients, but it slows those that are barely seen
LEAST_ERROR = 0.005  # about a level of 255, below which the robust error is squared too
USUAL_ERROR = 0.03  # above which it is squared again
ROBUST_WEIGHT = 1 / 3  # the first errors are large, and would drown the penalties that keep surfaces back


def robust(squared_errors: Tensor) -> Tensor:
    """The reverse Huber loss of each ray's errors [R, 3]: small ones count by their size, so that faint texture does.

    Large ones stay squared. By their size alone, a coarse cell would side with the many rays that pass a thin part,
    and be pruned.
    """
    squares = squared_errors.mean(1, keepdim=True) + LEAST_ERROR**2
    return torch.where(squares < USUAL_ERROR**2, 2 * USUAL_ERROR * squares.sqrt(), squares + USUAL_ERROR**2)


def cauchy(x: Tensor, scale: float) -> Tensor:
    return torch.log1p(scale * x**2 / 2)


def distortion(weights: Tensor, points: Tensor, ray: Tensor, rays: int) -> Tensor:
    """The sum over rays and their pairs of samples of w_i w_j |s_i - s_j| (Mip-NeRF 360).

    Each gap between neighbours counts for every pair that spans it: the weight before it times the weight after it.
    """
    gaps = length(points.diff(prepend=points[:, :1]))
    before = sum_in_front(weights, ray, rays)  # 0 at a ray's first sample, so gaps between rays do not count
    total = sum_by_ray(weights, ray, rays).index_select(0, ray)
    return 2 * (gaps * before * (total - before)).sum()


def compute_loss(rendered: Rendered, batch: Batch, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the rays. "loss" is minimised, and every entry is logged."""
    rays = len(batch.colours)
    if batch.it < training.diffuse_steps:
        rendered = rendered._replace(specular=0 * rendered.specular)  # DDP still waits for the MLP's gradients
    errors = (rendered.on(batch.backgrounds) - batch.colours) ** 2
    mse = (batch.usable * errors).mean()
    losses = {"mse": mse}
    if batch.it < training.robust_steps:
        losses = {"robust": ROBUST_WEIGHT * (batch.usable * robust(errors)).mean()}
    if training.density_regularization_weight:
        penalty = cauchy(rendered.optical_depth, training.density_regularization_scale).sum()
        losses["density_penalty"] = training.density_regularization_weight * penalty / rays
    if training.specular_regularization_weight:
        penalty = cauchy(rendered.specular, training.specular_regularization_scale).mean()
        losses["specular_penalty"] = training.specular_regularization_weight * penalty
    if training.distortion_weight:
        penalty = distortion(rendered.weights, rendered.samples.points, rendered.samples.ray, rays)
        losses["distortion"] = training.distortion_weight * penalty / rays
    if training.nearness_weight:
        penalty = (rendered.opacity.detach() * rendered.nearness**4).mean()  # so steep that it spares the subject
        losses["nearness"] = training.nearness_weight * penalty
    if training.recession_weight:
        losses["recession"] = training.recession_weight * (rendered.opacity.detach() * rendered.nearness).mean()
    losses["density_slope"] = training.density_slope_weight * rendered.variation[0] / rays
    losses["colour_slope"] = training.colour_slope_weight * rendered.variation[1:].sum() / rays
    return {"loss": torch.stack(list(losses.values())).sum(), "mse": mse} | losses


def make_optimizer(model: Field, training: TrainingConfig) -> Optimizer:
    """Four groups: the grid's tables, every other weight of the field, the photos' gains and their warps."""
    tables = list(model.grid.tables().values())
    gains = list(model.exposures.parameters())
    warps = list(model.warps.parameters())
    others = [weight for weight in model.parameters() if weight not in {*tables, *gains, *warps}]
    groups: list[dict] = [
        {"params": tables},
        {"params": others, "lr_factor": training.mlp_lr_factor},
        {"params": gains, "lr_factor": training.exposure_lr_factor},
        {"params": warps, "lr_factor": training.warp_lr_factor, "weight_decay": WARP_DECAY},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=EPSILON, weight_decay=0, fused=True)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    lacks_bf16 = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if lacks_bf16 else torch.bfloat16, enabled)


def make_scaler(training: TrainingConfig, device: torch.device) -> GradScaler:
    return GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)


# ---- Pruning and refining the grid -----------------------------------------------------------------------------------

CHUNK = 8192  # rays in one pass without gradients
LEAST_FACTOR = 1.1  # a smaller refinement is not worth the blur of resampling
MORE_MARGIN = 3  # cells that a coarse grid may keep around those that matter, beyond the usual one


@torch.no_grad()
def survey(model: Field, table: PixelTable, training: TrainingConfig, factor: float, it: int) -> Tensor:
    """A volume, `factor` times finer than the grid, that is 1 where samples matter to some photo."""
    device = model.device
    shape = [math.ceil(factor * size) for size in model.grid.cells.lookup.shape]
    seen = torch.zeros(shape, dtype=torch.uint8, device=device)
    fineness = min(factor / model.coarseness(), 1)  # of the volume, relative to the finest grid
    count = min(math.ceil(training.survey_rays * fineness**1.5), epoch_size(table))  # the power is empirical
    for first in ranks.until_stopped(ranks.my_share(range(0, count, CHUNK))):
        pixels = np.sort(draw_pixels(table, first, min(CHUNK, count - first), seed=it))
        offsets = random_for("survey", it, first).random(len(pixels), np.float32)
        samples, weights = model.visible_samples(to_device(make_rays(*table.rays(pixels), offsets), device))
        # A thin part is only a faint haze in a coarse grid, so let each ray be as opaque as its photo says.
        alphas = torch.from_numpy(table.colours(pixels)[1][:, 0]).to(device)
        weights = weights * (alphas / sum_by_ray(weights, samples.ray, len(pixels)))[samples.ray]
        points = factor * samples.points[:, weights >= training.keep_weight]
        seen.view(-1)[flat_index(points.long(), shape)] = 1
    if ranks.world_size() > 1:
        dist.all_reduce(seen, dist.ReduceOp.MAX)
    return seen


def refine(model: Field, optimizer: Optimizer, table: PixelTable, config: Config, it: int) -> bool:
    """Drop the cells that no photo sees, and make the others a level finer, as far as model.max_cells allows.

    The photos' warps may end here too. A survey can outlast the seconds that a stopped job has, so a stop signal
    ends it: then nothing has changed, and the result is False.
    """
    grid = model.grid
    first_width = model.space.side / config.model.first_resolution
    one_level = model.coarseness(first_width) ** (1 / max(config.model.levels - 1, 1))
    wanted = min(model.coarseness(), one_level)
    if wanted <= LEAST_FACTOR:
        wanted = 1
    seen = dilate(survey(model, table, config.training, wanted, it))
    if ranks.stop_requested():
        return False
    require(seen.any(), f"the field is empty at it {it}; refine later (training.refine_at), or check the poses")

    # A coarse grid's surfaces are often cells away from the true ones, so keep a wide margin while that is cheap.
    for _ in range(MORE_MARGIN):
        if model.coarseness() > LEAST_FACTOR * wanted and seen.count_nonzero() < config.model.max_cells / 3:
            seen = dilate(seen)

    # If that would keep too many cells, go less fine, and resample the survey to match.
    affordable = min(config.model.max_cells / int(seen.count_nonzero()), 1)
    factor = wanted * affordable ** (1 / 3)
    if factor <= LEAST_FACTOR:
        factor = 1
    for axis, size in enumerate(grid.cells.lookup.shape):
        middles = torch.arange(int(factor * size), device=seen.device) + 0.5
        seen = seen.index_select(axis, (middles * wanted / factor).long())

    model.warps.end_if_shared()
    for old in grid.tables().values():  # Adam starts afresh: a coarse grid's larger gradients would freeze the new one
        optimizer.state.pop(old, None)
    release_memory()
    grid.rebuild(seen.nonzero().int(), factor)
    release_memory()
    optimizer.param_groups[0]["params"] = list(grid.tables().values())
    shape = "x".join(str(size - 2 * MARGIN) for size in grid.cells.lookup.shape)
    ranks.say(f"it {it}  grid {shape}, of which {len(grid.coordinates):,} cells are kept")
    return True


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------

THUMBNAIL = 64  # rays along each side of a view, from which its gaps are filled


class Pixels(NamedTuple):
    colour: Tensor  # [..., 3]
    diffuse: Tensor
    specular: Tensor
    nearness: Tensor  # [..., 1]; 0 where there is nothing
    depth: Tensor  # [..., 1]: along the camera's axis, in the world's units; likewise


def fill_gaps(image: Tensor, last_resort: float = 0.5) -> Tensor:
    """Premultiplied colours and their opacity [B, 4, H, W] as opaque colours [B, 3, H, W].

    The image is laid over a smaller copy of itself that was filled likewise (Gortler et al. 1996, "pull-push").
    """
    colour, opacity = image.split([3, 1], 1)
    size = image.shape[2:]
    if max(size) == 1:
        return (colour / opacity).where(opacity > 0, last_resort)
    smaller = fill_gaps(F.avg_pool2d(image, 2, ceil_mode=True), last_resort)
    return colour + (1 - opacity) * F.interpolate(smaller, size, mode="bilinear")


def backdrop(model: Field, camera: Camera, on_white: bool, config: Config) -> Tensor:
    """What stands behind a view's pixels [H W, 3]: white for photos with transparency, or grey, or its gaps filled."""
    height, width = camera.size
    if on_white or not config.data.fill_unseen:
        return torch.tensor(1.0 if on_white else 0.5, device=model.device).expand(height * width, 3)
    middles = (np.arange(THUMBNAIL) + 0.5) / THUMBNAIL
    lattice = (height * middles).astype(int)[:, None] * width + (width * middles).astype(int)
    out = model.render(to_device(make_rays(*camera.world_rays(lattice.flatten())), model.device))
    thumbnail = torch.cat([out.on(0), out.opacity], 1).T.reshape(1, 4, THUMBNAIL, THUMBNAIL)
    return F.interpolate(fill_gaps(thumbnail), camera.size, mode="bilinear").view(3, -1).T


@torch.no_grad()
def render_pixels(model: Field, camera: Camera, pixels: np.ndarray, on_white: bool, config: Config) -> Pixels:
    """Some pixels [R] of a view, which are numbered row by row."""
    model.eval()
    pose = torch.from_numpy(camera.camera_to_world).to(model.device)
    axis = pose[:, 2]
    gains = model.exposures.expected_at(pose)
    behind = backdrop(model, camera, on_white, config)
    parts = []
    for some in np.split(pixels, range(CHUNK, len(pixels), CHUNK)):
        rays = to_device(make_rays(*camera.world_rays(some)), model.device)
        with autocast(config.training, model.device):
            out = model.render(rays).times(gains)
        colour = out.on(behind[some])
        nearness = out.nearness * (out.opacity > 0.5)
        depth = model.median_depths(rays, out) * (rays.directions @ axis).float()
        parts.append(Pixels(colour.clamp(0, 1), colour - out.specular, out.specular, nearness, depth[:, None]))
    return Pixels(*(torch.cat(values) for values in zip(*parts, strict=True)))


def render_view(model: Field, camera: Camera, on_white: bool, config: Config) -> Pixels:
    """All of them, as images [H, W, C] on the CPU."""
    flat = render_pixels(model, camera, np.arange(math.prod(camera.size)), on_white, config)
    return Pixels(*(values.view(*camera.size, -1).cpu() for values in flat))


def truth_on_white(table: PixelTable, pixels: np.ndarray | slice, device: torch.device) -> tuple[Tensor, Tensor]:
    """The photos' colours [R, 3], and 0 where they are masked or else 1 [R, 1]."""
    colours, alphas, usable = (torch.from_numpy(values).to(device) for values in table.colours(pixels))
    return colours + 1 - alphas, usable


def evaluate(
    model: Field, photos: PosedCapture, train_set: PosedCapture, config: Config, run: Run, lpips: LPIPS | None
) -> Iterator[Row]:
    """A row for each view: on all its pixels or on a fixed sample, without those that are masked."""
    from_all_over = spread_items(first=0, count=2**18, seed=0, total=len(train_set.pixels))
    colours, usable = truth_on_white(train_set.pixels, from_all_over, model.device)
    guesses = {"mean_colour": (colours * usable).sum(0) / usable.sum()}  # which any field should beat

    full_scale = run.args.full_scale
    views = ranks.my_share(evenly_spaced(len(photos), run.max_eval))
    for view in ranks.until_stopped(ranks.progress(views, "evaluating")):
        camera, table = photos.cameras[view], photos.pixels
        pixels = np.arange(math.prod(camera.size))
        if not full_scale:
            pixels = np.sort(random_for("eval", view).permutation(pixels)[: config.data.num_points])
        predicted = render_pixels(model, camera, pixels, table.has_alpha, config).colour
        truth, usable = truth_on_white(table, table.starts[view] + pixels, model.device)
        if full_scale:
            predicted, truth, usable = (values.view(*camera.size, -1) for values in (predicted, truth, usable))
        scores = masked_scores(predicted, truth, usable, guesses, with_ssim=full_scale, lpips=lpips)
        yield Row((view,), {"view": photos.photos[view].name}, scores, predicted * usable, truth * usable)


def visualize(model: Field, photos: PosedCapture, config: Config) -> Image | None:
    """A row for each of up to two views. Depth runs from near (bright) to far; no specular colour is mid-grey."""
    rows = []
    for view in ranks.until_stopped(evenly_spaced(len(photos), 2)):
        out = render_view(model, photos.cameras[view], photos.pixels.has_alpha, config)
        truth, usable = truth_on_white(photos.pixels, photos.pixels.of(view), out.colour.device)
        row = {
            "truth": (truth * usable).view_as(out.colour),
            "render": out.colour,
            "depth": pictures.heat_map(out.nearness),
            "diffuse": out.diffuse,
            "specular": out.specular + 0.5,
        }
        rows.append(list(row.items()))
    return pictures.grid(rows) if rows else None


def export_views(model: Field, photos: PosedCapture, config: Config, limit: int | None, folder: Path) -> None:
    for view in ranks.progress(ranks.my_share(evenly_spaced(len(photos), limit)), "test views"):
        out = render_view(model, photos.cameras[view], photos.pixels.has_alpha, config)
        name = file_name(Path(photos.photos[view].name).stem)
        pictures.save_view(folder / f"{view:03d}_{name}.png", out.colour, out.depth[..., 0])


def export_video(model: Field, rig: Rig, config: Config, path: Path | None, folder: Path) -> None:
    """Along the cameras in the file `path`, or else among the photos."""
    data = config.data
    space = model.space
    if path:
        video = videos.video_from_file(path, rig.train + rig.others, rig.orientation, data.film_size, data.path_frame)
    else:
        depth = 2 * space.unit().item() * (space.near if space.kind == "ndc" else 1)
        cameras = [camera.reduced(data.downscale or 1) for camera in rig.upright_cameras()]
        video = videos.video_among(cameras, depth, data.film_frames, data.film_size, data.film_path)

    def render(frame: int) -> tuple[Tensor, Tensor]:
        out = render_view(model, video.cameras[frame], rig.has_alpha, config)
        return out.colour, out.depth[..., 0]

    videos.save_video(folder / video.file_name(), video, render)


def export_surface(model: Field, rig: Rig, config: Config, folder: Path) -> None:
    """What the training views show, fused, in the capture's own coordinates."""
    data = config.data
    cameras = fusion.cameras_to_fuse([camera.reduced(data.downscale or 1) for camera in rig.train])
    maps = []
    for camera in ranks.progress(cameras.values(), "depth maps"):
        out = render_view(model, camera, rig.has_alpha, config)
        maps.append(fusion.DepthMap(camera, out.colour, out.depth[..., 0]))
    surface = fusion.fuse(maps, deepcopy(model.space).cpu(), model.grid.width, whole=data.surroundings)
    fusion.write_surface(folder, surface, poses_of(rig.upright_cameras()), data.max_faces, data.texture_size)


def export(model: Field, rig: Rig, test_set: PosedCapture | None, config: Config, run: Run) -> None:
    """--render and --export. Only the test views need photos."""
    if run.args.render:
        with exporting(run.folder / "render") as folder:
            if config.data.film_frames and ranks.rank() == 0:
                export_video(model, rig, config, run.args.path, folder)
            if test_set:
                export_views(model, test_set, config, run.max_eval, folder)
    if run.args.export:
        with exporting(run.folder / "export") as folder:
            ranks.on_first_rank(partial(export_surface, model, rig, config, folder))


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
    add("--render", action="store_true", help="write the test views with their depths, and a video, and exit")
    add("--path", type=Path, metavar="FILE", help="--render along nerfstudio's camera_path.json, or a transforms.json")
    add("--export", action="store_true", help="write a textured mesh and point cloud, and exit")
    overrides, rest = split_overrides(sys.argv[1:], parser)
    args = parser.parse_intermixed_args(rest, argparse.Namespace(overrides=overrides))
    args.render |= args.path is not None
    args.exports = args.render or args.export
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
    read_photos_as_before(config.data, run)
    photos_are_here = config.data.format == "demo" or os.path.isdir(os.path.expanduser(config.data.path or ""))
    if args.exports and not (photos_are_here or args.datapath or args.eval_only):
        model = Field(config.model, Space("box", torch.eye(4), CUBE, near=1, pixel=1).to(device))
        run.load(model=model)  # and with it the real space
        require(run.stored["cameras"], f"{run.path} holds no cameras; name its scene's folder after CONFIG")
        ranks.say("the photos are not here, so this exports from the checkpoint alone")
        export(model, Rig.from_state(run.stored["cameras"]), None, config, run)
        return

    train_set, held_out, test_set, rig = open_scene(config, run)
    lpips = load_lpips(training.vgg, device) if args.lpips else None

    torch.manual_seed(seed_from(config.seed, "weights"))
    model = Field(config.model, fit_space(train_set).to(device), train_set.poses)
    if not run.stored:
        model.start_around(known_points(train_set))
    optimizer = make_optimizer(model, training)
    scaler = make_scaler(training, device)
    run.load(model=model, optimizer=optimizer, scaler=scaler, cameras=rig)  # resumes, or loads --checkpoint
    height, width = train_set.cameras[0].size
    ranks.say(f"size {width}x{height}; space: {model.space.kind}, from {model.space.near * model.space.unit():.4g} on")

    export(model, rig, test_set, config, run)
    if args.eval_only:
        run.report(evaluate(model, held_out, train_set, config, run, lpips))
    if not run.trains:
        return

    def new_step() -> Callable:
        """A refined grid's table is a new parameter, which DDP must be told of."""
        return partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)

    def time_grid(start: int) -> dict:
        if start:
            refine(model, optimizer, train_set.pixels, config, start)  # by what the timed steps have learned
        return speed_test(new_step(), batches, training, device, run)

    epoch = epoch_size(train_set.pixels)  # here, so that the loader's workers inherit its pixels
    batches = run.batches(partial(make_batch, train_set.pixels, config), device)
    if args.speed_test:
        report_stages(training.refine_at, training.max_it, time_grid)
        return
    step = new_step()

    def validate() -> None:
        run.log_scores(evaluate(model, held_out, train_set, config, run, lpips))  # which keeps model_best.pt

    def draw() -> None:
        run.log_picture(run.scored_split, partial(visualize, model, held_out, config))
        run.log_picture("train", partial(visualize, model, train_set, config))

    with run:
        if args.evalnow:
            validate()
        if args.visnow:
            draw()
        for it in range(run.it + 1, run.end + 1):
            batch = next(batches)
            if it - 1 in training.refine_at:
                if not refine(model, optimizer, train_set.pixels, config, it - 1):  # a stop signal came
                    break
                step = new_step()
            run.count(step(batch, it - 1))
            last = it == run.end

            if last or due(it, training.print_every):
                run.log(lr=get_lr(it - 1, training), epoch=it * training.batch_size / epoch)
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
