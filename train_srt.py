"""Train a Scene Representation Transformer: novel views of unseen scenes from a few posed images.

    python train_srt.py                                       the demo: built-in scenes, two minutes on 2 cores
    torchrun train_srt.py configs/msn.yaml /data/msn --wandb  the published model on MultiShapeNet
    python train_srt.py configs/srt_photos_cpu.yaml CAPTURES  real photos, on a laptop
    python train_srt.py CONFIG DATA --eval-only --test --lpips

`model.model_type` chooses among three transformers. For one of your own, `Model` says all that it must do.

    srt   improved SRT (Sajjadi et al. 2022, "Object Scene Representation Transformer", appendix A.4)
    tsrt  SRT with geometric transform attention (Miyato et al. 2024, "GTA")
    fast  tsrt's attention with a query per patch and normalised q and k (Jin et al. 2025, "LVSM"), and with
          the intrinsics inside the pose block (Li et al. 2025, "Cameras as Relative Positional Encoding"). With
          `sweep_depths`, its queries copy colours from the inputs (Suhail et al. 2022, "Patch-Based Neural Rendering")

srt and tsrt compute what the GTA repository's code does, and load its configs and checkpoints. Two things differ:
every target view gets the same number of sampled pixels, and evaluation uses fixed views, not random ones.

Shapes: B scenes, V views, H x W pixels, N tokens or queries a view, S pixels a query, C channels, d channels a head,
D depths of a plane sweep.
"""

import argparse
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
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
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from common.core import migrations, ranks
from common.core.checkpoint import load_weights
from common.core.config import (
    CONFIGS,
    Count,
    Fraction,
    Free,
    Positive,
    Unscored,
    Weight,
    Whole,
    describe_config,
    list_keys,
    load_config,
    split_overrides,
)
from common.core.device import check_gpu, spare_cores, tune_cpu
from common.core.errors import require, run_main
from common.core.files import data_folder, exporting, file_name
from common.core.history import History
from common.core.loader import (
    item_at,
    micro_batches,
    prefetch,
    random_for,
    read_or_replace,
    readable,
    seed_from,
    take,
    to_device,
    until_stopped,
)
from common.core.ranks import progress
from common.data.capture_scenes import CaptureScenes
from common.data.capture_sets import Reading, find_captures
from common.data.demo_scenes import demo_scenes
from common.evaluation import metrics, pictures
from common.evaluation.metrics import LEAST_SIDE, VGG, load_lpips
from common.evaluation.scorecard import Evaluation, Scorecard, keep
from common.formats import clevr_tr, gta, msn, nmr, re10k
from common.formats.scenes import Scene, Scenes
from common.geometry import camera_paths, cameras
from common.geometry.cameras import Cameras
from common.nn.layers import Dropout, LayerNorm, RMSNorm, along_diagonal, project, transform, working_dtype
from common.nn.optimizers import Muon
from common.training import speed
from common.training.log import Log, describe_model, json_row
from common.training.provenance import fingerprint_held_out
from common.training.run import Run, feed, run_folder

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Literal["msn", "nmr", "clevrtr", "re10k", "captures", "demo"] = "msn"  # the format; demo is built in
    path: Free[str | None] = None  # the data's folder; DATAPATH overrides it
    num_input_views: Free[Count] = 5  # that the model sees
    num_target_views: Free[Count] = 5  # that it must predict
    num_points: Free[Count] = 2560  # target pixels a scene, shared equally among its target views
    downsample: Free[Whole] = 0  # inputs keep every 2^downsample-th row and column
    image_size: tuple[Count, Count] = (128, 128)  # height and width, for captures, re10k and demo
    demo_scenes: Count = 1000  # demo: how many to train on
    extras: Unscored[tuple[Literal["depth", "instances"], ...]] = ()  # msn: of the targets, for `Batch.extras`
    kubric_basis: bool = True  # clevrtr: false reverses the cameras' x and y axes, as most of GTA's weights expect
    hold_out_every: Free[Count] = 8  # captures: these photos, from the first by name, are scored, and never inputs
    every_input: Free[bool] = False  # nmr: evaluate with each view of an object as the input, and not just one
    frame_gap: Free[tuple[Count, Count]] = (25, 45)  # re10k: least and most frames from first input to last
    eval_index: Free[str | None] = None  # re10k: pixelSplat's file of evaluation frames


@dataclass
class ModelArgs:
    dim: Count = 768  # of the scene's tokens
    heads: Count = 8  # of attention
    encoder_blocks: Count = 5
    decoder_blocks: Count = 2
    dropout: Fraction = 0.01
    triv: Whole = 0  # tsrt, fast: a head's channels that no transform touches
    se3: Whole = 48  # tsrt, fast: its channels that the camera's pose transforms, in blocks of 4
    so3: Whole = 24  # tsrt, fast: those that the camera's rotation transforms, in blocks of 3 + 5
    so2: Whole = 24  # tsrt, fast: those that the place in the image turns, in blocks of 2 + 2
    conv_dim: Count = 768  # srt, tsrt: width of the last convolution, if conv_blocks is 3
    conv_blocks: Count = 3  # srt, tsrt: each halves the image
    query_dim: Count = 180  # srt, tsrt: width of a pixel's query
    render_dim: Count = 1536  # srt, tsrt: width of the MLP that ends in a colour
    pos_start_octave: int = -5  # srt: lowest octave in the code of a ray's origin
    patch_size: Count = 8  # fast: side of an input token and of a query
    camera_distance: Positive = 10.0  # fast: roughly how far the cameras are from what they see
    sweep_depths: Whole = 0  # fast: how many depths a plane sweep tries along each target ray; 0 turns it off
    sweep_spacing: Literal["log", "disparity"] = "log"  # fast: in which they are even
    sweep_range: tuple[Positive, Positive] = (0.55, 1.7)  # fast: the nearest and the farthest, in camera distances


@dataclass
class ModelConfig:
    model_type: Literal["srt", "tsrt", "fast"] = "tsrt"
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
    noadamW: bool = False  # Adam without weight decay
    muon: bool = False  # Muon for the hidden layers' matrices
    perceptual_weight: Weight = 0.0  # of LPIPS in the loss; a target view's pixels are then drawn as one square
    vgg: str = VGG  # for that and for --lpips: a name on the Hugging Face hub, or a folder with its model.safetensors
    grad_clip: Weight = 0.0  # largest gradient norm; 0 turns it off
    mixed_prec: bool = True  # bf16 on a GPU, or fp16 if it lacks that; nothing on a CPU
    compile: bool = False  # torch.compile the model for training
    num_workers: Whole = field(default_factory=spare_cores)  # loader processes of each rank
    max_bad_records: Whole = 0  # damaged records that one job may skip; others stand in for them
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

    def __post_init__(self) -> None:
        data = self.data
        args = self.model.args
        training = self.training
        require(args.dim % args.heads == 0, "model.args.dim must be a multiple of model.args.heads")
        require(data.downsample <= 16, "data.downsample must be at most 16: it is the power of 2 that divides a side")
        require(args.conv_dim >= 8, "model.args.conv_dim must be at least 8")
        if self.model.model_type in ("tsrt", "fast"):
            head = args.dim // args.heads
            blocks = args.triv + args.se3 + args.so3 + args.so2
            require(blocks == head, f"model.args.triv + se3 + so3 + so2 is {blocks}, but dim / heads is {head}")
            for name, size in (("se3", 4), ("so3", 8), ("so2", 4)):
                require(getattr(args, name) % size == 0, f"model.args.{name} must be a multiple of {size}")
        require(data.dataset == "nmr" or not data.every_input, "data.every_input is for data.dataset=nmr")
        require(data.dataset == "msn" or not data.extras, "data.extras is for data.dataset=msn")
        require(data.hold_out_every > 1, "data.hold_out_every=1 would leave no photo as an input")
        require(data.frame_gap[0] <= data.frame_gap[1], "data.frame_gap must be [least, most]")
        require(args.sweep_range[0] < args.sweep_range[1], "model.args.sweep_range must be [nearest, farthest]")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        mode = "minimize" if training.model_selection_metric in ("mse", "lpips") else "maximize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data: square patches, in reading order. A patch's corner is its first pixel, as (row, column) -------------------


def cut_patches(images: Tensor, size: int) -> Tensor:
    """All patches [..., N, C size size] of images [..., H, W, C], padded with zeros below and to the right."""
    height, width, _ = images.shape[-3:]
    images = F.pad(images, (0, 0, 0, -width % size, 0, -height % size))
    return images.unfold(-3, size, size).unfold(-3, size, size).flatten(-3).flatten(-3, -2)


def join_patches(patches: Tensor, height: int, width: int, size: int) -> Tensor:
    """The image [H, W, C] of all its patches [N, size size, C]."""
    patches = patches.view(-(-height // size), -1, size, size, patches.shape[-1])
    return patches.transpose(1, 2).flatten(0, 1).flatten(1, 2)[:height, :width]


def sample_patches(images: Tensor, count: int, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """The corners [V, N, 2] and pixels [V, N, size size, C] of up to `count` different patches of each image.

    The last row and column of patches are moved to lie inside the image.
    """
    views, height, width, _ = images.shape
    rows, columns = -(-height // size), -(-width // size)
    cells = np.stack([rng.choice(rows * columns, min(count, rows * columns), replace=False) for _ in range(views)])
    corners = np.minimum(np.stack(np.divmod(cells, columns), -1) * size, [height - size, width - size])
    return torch.from_numpy(corners), gather_patches(images, torch.from_numpy(corners), size)


def sample_square(images: Tensor, side: int, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """As `sample_patches`, but an image's patches lie side by side, in a square of up to `side` pixels."""
    views, height, width, _ = images.shape
    across = min(side, height, width) // size
    cells = -(-np.array([height, width]) // size)
    first = rng.integers(1 - across, cells, (views, 1, 2))  # aimed past the borders, which else would be rare
    first = (first * size).clip(0, [height - across * size, width - across * size])
    corners = torch.from_numpy(first + size * np.indices((across, across)).reshape(2, -1).T)
    return corners, gather_patches(images, corners, size)


def join_squares(patches: Tensor) -> Tensor:
    """Those squares' patches [..., N, size size, C] as images [squares, side, side, C]."""
    count, area, channels = patches.shape[-3:]
    across, size = math.isqrt(count), math.isqrt(area)
    patches = patches.reshape(-1, across, across, size, size, channels)
    return patches.transpose(2, 3).flatten(1, 2).flatten(2, 3)


def gather_patches(images: Tensor, corners: Tensor, size: int) -> Tensor:
    """The pixels [V, N, size size, ...] of the patches at `corners` [V, N, 2] of images [V, H, W, ...], on a CPU.

    Past an image's edge its last pixels repeat.
    """
    rows, columns = corners.numpy().transpose(2, 0, 1)[..., None] + np.indices((size, size)).reshape(2, 1, 1, -1)
    views = np.arange(len(images))[:, None, None]
    numbers = np.ravel_multi_index((views, rows, columns), images.shape[:3], "clip")  # faster than three indices
    return torch.from_numpy(images.numpy().reshape(-1, *images.shape[3:]).take(numbers, 0))


# ---- Data: scenes and batches ----------------------------------------------------------------------------------------


class Views(NamedTuple):
    """One scene, divided into what the model sees and what it must predict."""

    name: str
    images: Tensor  # [V, H, W, 3] uint8
    inputs: Cameras  # [V]
    target_images: Tensor
    targets: Cameras
    target_extras: dict[str, Tensor] = {}  # [V, H, W, ...] each: whatever else the scene has, such as depths
    places: Sequence[tuple[int, int]] = ()  # of each target: the scene's number in its split, and the view's
    labels: Sequence[str | int] = ()  # of each target: its photo's name, or its number


class Batch(NamedTuple):
    images: Tensor  # [B, V, H, W, 3] uint8
    inputs: Cameras  # [B, V]
    targets: Cameras  # [B, V]
    corners: Tensor  # [B, V, N, 2]: the first pixel of each query, as (row, column)
    colours: Tensor  # [B, V, N, S, 3] uint8: the truth, which only a loss may read
    extras: dict[str, Tensor] = {}  # [B, V, N, S, ...] each: more of it, at the same pixels


class Needs(NamedTuple):
    """What a model asks of its batches."""

    patch_size: int = 1  # a query is a square of S = patch_size^2 pixels
    whole_targets: bool = False  # all of a target's queries, in reading order, as they attend to each other


def open_scenes(data: DataConfig, split: str, needed: bool = True) -> Scenes:
    """One split, which may be empty unless it is `needed`. A new format is one more branch here."""
    if data.dataset == "demo":
        require(data.path is None, f"data.dataset is demo, which reads no files, yet the data path is {data.path}")
        return demo_scenes(split, data.demo_scenes, data.num_input_views + data.num_target_views, data.image_size)
    if data.dataset == "msn":
        scenes = msn.read_msn(data_folder(data.path, msn.SOURCE), split, data.extras)
    elif data.dataset == "nmr":
        scenes = nmr.read_nmr(data_folder(data.path, nmr.SOURCE), split)
    elif data.dataset == "clevrtr":
        scenes = clevr_tr.read_clevr_tr(data_folder(data.path, clevr_tr.SOURCE), split, data.kubric_basis)
    else:
        index = Path(data.eval_index).expanduser() if data.eval_index else None
        root = data_folder(data.path, re10k.SOURCE)
        scenes = re10k.read_re10k(root, split, data.image_size, index, data.num_input_views)
    require(len(scenes) or not needed, f"{data.path} has no {split} scenes")
    return nmr.with_every_input(scenes) if data.every_input and split != "train" else scenes


def open_splits(data: DataConfig, history: History, *splits: str, all_in: str | None = None) -> dict[str, Scenes]:
    """At least these, as the run began with them. The first must not be empty.

    `all_in` takes all of a flat folder of captures.
    """
    if data.dataset != "captures":
        return {split: open_scenes(data, split, needed=split == splits[0]).in_split(split, history) for split in splits}
    how = Reading(max(data.image_size), data.hold_out_every, size=data.image_size)
    captures = find_captures(data.path, how, history, all_in)
    require(captures[splits[0]].items, f"{data.path} has no {splits[0]} captures")
    return {split: CaptureScenes(part) for split, part in captures.items()}


def load_views(scene: Scene, data: DataConfig, number: int, order: Sequence[int]) -> Views:
    """The first of these views are the inputs, and the others the targets. `number` is the scene's."""
    images, inputs = scene.load(order[: data.num_input_views])
    images, inputs = cameras.subsample(images, inputs, step=2**data.downsample)
    require(images.numel(), f"data.downsample={data.downsample} leaves no pixel of the images of scene {scene.name}")
    target_views = [int(view) for view in order[data.num_input_views :]]
    target_images, targets = scene.load(target_views)
    target_extras = scene.load_extras(target_views, target_images.shape[1:3])
    places = [(number, view) for view in target_views]
    return Views(scene.name, images, inputs, target_images, targets, target_extras, places, target_views)


def pick_photos(scene: Scene, data: DataConfig, target: int, rng: np.random.Generator | None = None) -> Views:
    """A photo of a capture, with its nearest others as inputs. With `rng`, more targets, and not quite the nearest.

    Lengths are scaled so that the middle of the inputs' range of disparities is 1.
    """
    capture = scene.capture
    camera = capture.cameras[target]
    others = capture.by_nearness(camera, capture.pool[capture.pool != target])
    count = data.num_input_views
    if rng is not None:
        count += data.num_target_views - 1
        others = rng.permutation(others[: count + rng.integers(3)])
    others = np.resize(others, count)  # if photos run short, they repeat
    inputs, more_targets = np.split(others, [data.num_input_views])
    disparity = capture.disparities(camera, inputs).mean()
    scaled = scene._replace(world_to_camera=scene.world_to_camera * [1, 1, 1, disparity])
    views = load_views(scaled, data, scene.number, [*inputs, target, *more_targets])
    return views._replace(labels=[capture.photos[view].name for view in views.labels])


def pick_views(scenes: Scenes, data: DataConfig, index: int, rng: np.random.Generator | None = None) -> Views:
    """Random views of a scene for training; without `rng`, the fixed ones for evaluation."""
    scene = scenes.read(index)
    if scene.capture and rng:
        return pick_photos(scene, data, rng.choice(scene.capture.pool), rng)
    count = len(scene.world_to_camera)
    num_inputs = data.num_input_views
    num_views = num_inputs + data.num_target_views
    order = list(scene.eval_views or range(count)) if rng is None else rng.permutation(count).tolist()
    if data.dataset == "re10k":  # a video, in which the targets lie between the inputs
        if scene.eval_views is None:
            order = re10k.pick_frames(count, num_inputs, data.num_target_views, data.frame_gap, rng)
        num_views = len(order)  # an evaluation index has its own number of targets
        scene = re10k.with_unit_baseline(scene, order[0], order[:num_inputs][-1])
    wanted = f"data.num_input_views + data.num_target_views is {num_views}"
    require(num_views <= len(order), f"scene {scene.name} has {len(order)} views, but {wanted}")
    return load_views(scene, data, index, order[:num_views])


def fixed_cases(scenes: Scenes, data: DataConfig, index: int) -> list[Views]:
    """What to score of a scene. Each held-out photo of a capture has inputs of its own."""
    if data.dataset != "captures":
        return [pick_views(scenes, data, index)]
    scene = scenes.read(index)
    require(scene.eval_views, f"{scene.name} has too few photos to hold one out")
    return [pick_photos(scene, data, target) for target in scene.eval_views or ()]


def fixed_views(scenes: Scenes, indices: Sequence[int], config: Config, workers: int = 0) -> Iterator[list[Views]]:
    """Those of some scenes, without the scenes that the run may skip."""
    return readable(partial(fixed_cases, scenes, config.data), indices, config.training.max_bad_records, workers)


def sample_queries(
    views: Views, num_points: int, needs: Needs, rng: np.random.Generator, together: bool = False
) -> Batch:
    """Different patches from each target view: all, or some scattered, or some `together`. There is no B yet."""
    count, height, width, _ = views.target_images.shape
    size = needs.patch_size
    require(min(height, width) >= size, f"scene {views.name} has images smaller than model.args.patch_size")
    if needs.whole_targets:
        require(height == width or not together, "training.perceptual_weight needs whole targets to be square")
        corners = cameras.pixel_grid(height, width, size).expand(count, -1, -1)
        colours = gather_patches(views.target_images, corners, size)
    elif together:
        corners, colours = sample_square(views.target_images, math.isqrt(num_points // count), size, rng)
    else:
        corners, colours = sample_patches(views.target_images, max(num_points // (count * size**2), 1), size, rng)
    extras = {name: gather_patches(values, corners, size) for name, values in views.target_extras.items()}
    return Batch(views.images, views.inputs, views.targets, corners, colours, extras)


def check_points(config: Config, needs: Needs) -> None:
    points = config.data.num_points
    least = 0 if needs.whole_targets else config.data.num_target_views * needs.patch_size**2
    require(points >= least, f"data.num_points must be at least {least}: one query for each target view")
    if config.training.perceptual_weight:
        least *= math.ceil(LEAST_SIDE / needs.patch_size) ** 2
        require(points >= least, f"training.perceptual_weight needs data.num_points of at least {least}")


def make_batch(scenes: Scenes, needs: Needs, config: Config, slots: range, it: int) -> Batch:
    """One rank's part of batch `it`. Each scene depends only on the seed and its place in the stream."""
    examples = []
    together = config.training.perceptual_weight > 0
    sizes = {}  # a scene's name for each size of images
    for slot in slots:
        position = it * config.training.batch_size + slot
        rng = random_for(config.seed, "train", position)
        index = item_at(position, config.seed, scenes.file_sizes)
        views = read_or_replace(partial(pick_views, scenes, config.data, rng=rng), index, len(scenes))
        examples.append(sample_queries(views, config.data.num_points, needs, rng, together))
        sizes[views.images.shape, views.target_images.shape] = views.name
    require(len(sizes) == 1, f"the images of scenes {' and '.join(sizes.values())} differ in size")
    return default_collate(examples)


# ---- Model: what the rest of the script asks of one ------------------------------------------------------------------


class Model(nn.Module):
    """Nothing else in this script reaches into a model. For one of your own, derive from this and name it in `main`."""

    needs = Needs()

    def forward(self, batch: Batch) -> Tensor:
        """The colours [B, V, N, S, 3] of the queries at `batch.corners`, from 0 to 1.

        It may read the batch's `images` and the cameras of its `inputs` and `targets`. More channels may follow the
        colours, for a loss or a score of your own. A picture is one call with all of a target's queries, in reading
        order; its last patches may reach past the image.
        """
        raise NotImplementedError

    def hidden_matrices(self) -> list[Tensor]:
        """The weights that Muon takes, under training.muon."""
        return [weight for weight in self.parameters() if weight.ndim == 2 and min(weight.shape) >= 16]


# ---- Model: attention ------------------------------------------------------------------------------------------------


class Transforms(NamedTuple):
    """Each token's block-diagonal matrix T (GTA, eq. 4): blocks of its view, then 2x2 turns of its own."""

    matrix: Tensor  # [B, V, d - so2, d - so2]: the triv, se3 and so3 blocks of T
    inverse: Tensor  # those of T^-1
    cos: Tensor  # [B or 1, V or 1, N, 1, so2 / 2]: of the angles by which T^-1 turns
    sin: Tensor


class LayerTransforms(NamedTuple):
    """The same in one layer's unit of length."""

    matrix: Tensor
    inverse: Tensor
    cos: Tensor
    sin: Tensor
    learned_channels: int | None  # how many of the matrices' first ones need a gradient; None for all


def of_one_size(views: Cameras) -> Cameras:
    """For images that share a tensor. Their tokens then share their angles too, which makes the turns much cheaper."""
    return views._replace(size=views.size[:1, :1])


def make_transforms(args: ModelArgs, views: Cameras, pixels: Tensor, with_intrinsics: bool = False) -> Transforms:
    """The transforms of tokens that stand at `pixels` [..., N, 2]."""
    pose = cameras.projection(views) if with_intrinsics else views.world_to_camera
    empty = pose[..., :0, :0]  # so that there is a block even if all channels only turn
    triv = [pose[..., 3:, 3:]] * args.triv  # each a 1x1 identity
    se3 = [pose] * (args.se3 // 4)
    se3_inverse = [torch.linalg.inv_ex(pose).inverse] * (args.se3 // 4)
    so3 = [*cameras.rotate_harmonics(views.world_to_camera[..., :3, :3])] * (args.so3 // 8)
    so3_inverse = [block.mT for block in so3]
    matrix = along_diagonal([empty, *triv, *se3, *so3]).float()
    inverse = along_diagonal([empty, *triv, *se3_inverse, *so3_inverse]).float()

    octaves = args.so2 // 4  # each turns one pair of channels by the row, and one by the column
    frequencies = cameras.frequencies(2 - octaves, octaves, pose.device)  # up to one turn across the image
    places = pixels / views.size[:, :, None]  # from 0 to 1
    angles = (frequencies[:, None] * places[..., None, :]).flatten(-2)[..., None, :]
    return Transforms(matrix, inverse, angles.cos(), angles.sin())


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

    is_translation: Tensor

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        args = config.args
        fast = config.model_type == "fast"
        self.heads = args.heads
        self.norm = LayerNorm(width)
        self.to_q = nn.Linear(width, args.dim, bias=False)
        self.to_kv = nn.Linear(args.dim, 2 * args.dim, bias=False)
        self.to_out = nn.Linear(args.dim, width)
        self.q_norm = RMSNorm(args.dim // args.heads) if fast else nn.Identity()
        self.k_norm = RMSNorm(args.dim // args.heads) if fast else nn.Identity()
        self.dropout = Dropout(args.dropout)
        widen, gelu, narrow = mlp([width, 2 * args.dim, width], nn.GELU)
        self.mlp = nn.Sequential(LayerNorm(width), widen, gelu, self.dropout, narrow)
        for linear in (self.to_q, self.to_kv, self.to_out):
            std = linear.in_features**-0.5
            nn.init.trunc_normal_(linear.weight, std=std, a=-2 * std, b=2 * std)
        nn.init.zeros_(self.to_out.bias)
        if fast:  # each block starts as the identity
            nn.init.zeros_(self.to_out.weight)
            nn.init.zeros_(narrow.get_parameter("weight"))

        self.scaled_channels = args.triv + args.se3  # the translations lie among these
        self.translation_scale = None
        if config.model_type != "srt" and args.se3:
            first_scale = 1.0 if fast else 0.01  # fast's poses are already in camera distances; the other is GTA's
            self.translation_scale = nn.Parameter(torch.tensor([first_scale]))
            in_pose = cameras.rigid(torch.zeros(3, 3), torch.ones(3)).triu(1)  # ones where a pose has its translation
            in_poses = torch.block_diag(*[in_pose] * (args.se3 // 4))
            in_matrix = F.pad(in_poses, (args.triv, args.so3, args.triv, args.so3))
            self.register_buffer("is_translation", in_matrix.bool(), persistent=False)

    def scaled(self, at: Transforms) -> tuple[Tensor, Tensor]:
        """The views' blocks of T and of T^-1, with this layer's own unit of length."""
        if self.translation_scale is None:
            return at.matrix, at.inverse
        factors = torch.where(self.is_translation, self.translation_scale, 1)
        return factors * at.matrix, factors * at.inverse

    def keys_and_values(self, tokens: Tensor, at: Transforms | None) -> tuple[Tensor, Tensor]:
        """Of the scene's tokens, for a decoder's block to read."""
        k, v = project(tokens, *self.to_kv.weight.chunk(2))
        return self.ready_to_read(k, v, self.in_own_unit(at))

    def in_own_unit(self, at: Transforms | None) -> LayerTransforms | None:
        if at is None:
            return None
        learned = None if at.matrix.requires_grad else self.scaled_channels
        return LayerTransforms(*self.scaled(at), at.cos, at.sin, learned)

    def ready_to_read(self, k: Tensor, v: Tensor, at: LayerTransforms | None) -> tuple[Tensor, Tensor]:
        k, v = (x.unflatten(-1, (self.heads, -1)) for x in (k, v))  # [B, V, N, heads, d]
        k = self.k_norm(k)
        if at is not None:  # the second matrix undoes the first, so that the input need not be kept
            k = transform(k, at.inverse, at.cos, at.sin, at.matrix, at.learned_channels)  # T^-1 k
            v = transform(v, at.inverse, at.cos, at.sin, at.matrix, at.learned_channels)  # T^-1 v
        return heads_first(k), heads_first(v)

    def forward(self, x: Tensor, at: Transforms | None, memory: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Attend to the keys and values in `memory`, or else among all views of x."""
        own = self.in_own_unit(at)
        if memory is None:
            q, k, v = project(self.norm(x), self.to_q.weight, *self.to_kv.weight.chunk(2))
            k, v = self.ready_to_read(k, v, own)
        else:
            q = self.to_q(self.norm(x))
            k, v = memory
        q = self.q_norm(q.unflatten(-1, (self.heads, -1)))  # [B, V, N, heads, d]
        if own is not None:  # T's transpose times q; it turns as T^-1 does
            q = transform(q, own.matrix.mT, own.cos, own.sin, own.inverse.mT, own.learned_channels)
        out = F.scaled_dot_product_attention(heads_first(q), k, v)
        out = out.transpose(1, 2).reshape(q.shape)
        if own is not None:
            out = transform(out, own.matrix, own.cos, -own.sin, learned_channels=own.learned_channels)  # T out
        x = x + self.dropout(self.to_out(out.flatten(-2)))

        # In fp32 memory is scarcer than time, so the backward pass redoes the GELU and its dropout, which saves keeping
        # the widest tensors. It then has all that it needs, and stops before the last product.
        widened = self.mlp[:2](x)
        narrow: Callable = self.mlp[2:]
        if widened.dtype == torch.float32:
            narrow = partial(checkpoint, narrow, use_reentrant=False)
        return x + self.dropout(narrow(widened))


class Encoding(NamedTuple):
    """What the encoder hands to the decoder."""

    memory: list[tuple[Tensor, Tensor]]  # each decoder block's keys and values
    reference: Tensor  # [B, 1, 4, 4]: the first input camera, to which all poses are relative
    images: Tensor  # [B, V, H, W, 3]
    inputs: Cameras


# ---- Model: the published networks, srt and tsrt ---------------------------------------------------------------------


RAY_OCTAVES = 15
RAY_CODE = 2 * 6 * RAY_OCTAVES  # a sine and a cosine, for three numbers of an origin and three of a direction


def ray_code(args: ModelArgs, views: Cameras, pixels: Tensor) -> Tensor:
    """SRT's code [..., N, RAY_CODE] for the ray of each pixel [..., N, 2]: its origin's, then its direction's."""
    direction = cameras.octaves(cameras.ray_directions(views, pixels), first=0, count=RAY_OCTAVES)
    origin = cameras.octaves(cameras.positions(views), first=args.pos_start_octave, count=RAY_OCTAVES)
    return torch.cat([origin[:, :, None].expand_as(direction), direction], -1)


class PixelEncoder(nn.Module):
    """The published encoder: convolutions down to a token per 8x8 pixels, then attention over all views."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args = config.args
        self.geometric = config.model_type == "tsrt"  # then cameras enter through the attention, and not as ray codes
        self.convs = nn.Sequential()
        channels = 3 if self.geometric else 3 + RAY_CODE
        width = self.args.conv_dim // 8  # which three blocks double to conv_dim
        for _ in range(self.args.conv_blocks):
            self.convs.extend([nn.Conv2d(channels, width, 3, 1, 1, bias=False), nn.ReLU(inplace=True)])
            self.convs.extend([nn.Conv2d(width, 2 * width, 3, 2, 1, bias=False), nn.ReLU(inplace=True)])
            channels = width = 2 * width
        self.to_tokens = nn.Linear(channels, self.args.dim)  # the paper's 1x1 convolution
        self.blocks = nn.ModuleList(Block(config, self.args.dim) for _ in range(self.args.encoder_blocks))

    def forward(self, images: Tensor, views: Cameras) -> tuple[Tensor, Transforms | None]:
        B, V, H, W, _ = images.shape
        if self.geometric:
            stride = 2**self.args.conv_blocks
            middles = cameras.shared_grid(H, W, stride, images.device) + stride // 2
            at = make_transforms(self.args, of_one_size(views), middles)
        else:
            rays = ray_code(self.args, views, cameras.shared_grid(H, W, 1, images.device))
            images = torch.cat([images, rays.view(B, V, H, W, -1)], -1)
            at = None
        features = self.convs(images.flatten(0, 1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # channels stay last
        x = self.to_tokens(features.reshape(B, V, -1, features.shape[-1]))  # [B, V, N, C]
        for block in self.blocks:
            x = block(x, at)
        return x, at


class PixelDecoder(nn.Module):
    """The published decoder: a query per pixel reads the scene, and an MLP turns it into a colour."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args = config.args
        self.geometric = config.model_type == "tsrt"
        if self.geometric:  # all pixels start from one query, and differ only in their transforms
            self.query = nn.Parameter(torch.randn(self.args.query_dim))
        else:
            self.query_mlp = mlp([RAY_CODE, 2 * RAY_CODE, self.args.query_dim], nn.ReLU)
        self.blocks = nn.ModuleList(Block(config, self.args.query_dim) for _ in range(self.args.decoder_blocks))
        widths = [self.args.query_dim, *[self.args.render_dim] * 4, 3]
        self.render_mlp = mlp(widths, partial(nn.LeakyReLU, inplace=True))

    def forward(self, scene: Encoding, views: Cameras, pixels: Tensor) -> Tensor:
        if self.geometric:
            x = self.query.expand(*pixels.shape[:3], -1)
            at = make_transforms(self.args, views, pixels)
        else:
            x = self.query_mlp(ray_code(self.args, views, pixels)).float()
            at = None
        for block, memory in zip(self.blocks, scene.memory, strict=True):
            x = block(x, at, memory)
        colours = self.render_mlp(x.flatten(0, 2))  # flat, or each in-place activation would copy its gradient
        return colours.float().sigmoid().view(*x.shape[:3], 1, 3)


# ---- Model: the fast network -----------------------------------------------------------------------------------------


COLOUR_GAIN = 4  # brings a colour's difference from the scene's mean to about 1
OUTPUT_DIVISOR = 8  # keeps the colours that an untrained layer adds small
LOGIT_GAIN = 4  # lets the choice of a depth sharpen in few steps


def locate_patches(args: ModelArgs, views: Cameras, corners: Tensor) -> tuple[Tensor, Transforms]:
    """The Plucker coordinates [B, V, N, 6] of each patch's middle ray, and the patches' transforms."""
    views = cameras.in_units_of(views, args.camera_distance)
    middles = corners + (args.patch_size - 1) / 2
    rays = cameras.plucker(views, middles).float()
    return rays, make_transforms(args, views, middles, with_intrinsics=True)


class PatchEncoder(nn.Module):
    """The fast encoder: a token is a linear function of a patch's colours, less the scene's mean, and of its ray."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args = args = config.args
        self.from_colours = nn.Linear(3 * args.patch_size**2, args.dim)
        self.from_ray = nn.Linear(6, args.dim)
        self.blocks = nn.ModuleList(Block(config, args.dim) for _ in range(args.encoder_blocks))
        self.norm = LayerNorm(args.dim)

    def forward(self, images: Tensor, views: Cameras) -> tuple[Tensor, Transforms]:
        H, W = images.shape[2:4]
        size = self.args.patch_size
        mean = images.mean((1, 2, 3), keepdim=True)
        colours = cut_patches(COLOUR_GAIN * (images - mean), size)  # [B, V, N, 3 S]
        rays, at = locate_patches(self.args, of_one_size(views), cameras.shared_grid(H, W, size, images.device))
        x = self.from_colours(colours) + self.from_ray(rays)
        for block in self.blocks:
            x = block(x, at)
        return self.norm(x), at


class PatchDecoder(nn.Module):
    """The fast decoder: a query per patch, which starts from its ray and ends in all of the patch's colours."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.args = args = config.args
        self.from_ray = nn.Linear(6, args.dim)
        self.blocks = nn.ModuleList(Block(config, args.dim) for _ in range(args.decoder_blocks))
        self.to_colours = nn.Sequential(nn.LayerNorm(args.dim), nn.Linear(args.dim, 3 * args.patch_size**2))

    def forward(self, scene: Encoding, views: Cameras, corners: Tensor) -> Tensor:
        rays, at = locate_patches(self.args, views, corners)
        x = self.from_ray(rays).float()
        for block, memory in zip(self.blocks, scene.memory, strict=True):
            x = block(x, at, memory)
        mean = scene.images.mean((1, 2, 3), keepdim=True)
        difference = self.to_colours(x).float().unflatten(-1, (-1, 3))  # [B, V, N, S, 3]
        return mean + difference / OUTPUT_DIVISOR


# ---- Model: the fast network's plane sweep ---------------------------------------------------------------------------

# What the inputs show at trial depths along the target's rays (Collins 1996, "A space-sweep approach"). At a surface's
# true depth they agree. Each trial point is summed up under three weightings of the inputs, from equal to strongly in
# favour of those that look along the ray, as these are the least likely to be occluded.

WEIGHTINGS = 3
FEATURES = 5 * WEIGHTINGS + 2
OUTSIDE = 2  # a coordinate beyond any image, which spans -1 to 1
FLOOR = 0.01  # keeps a logarithm finite
UNSEEN = 10  # stands for the square of a colour that is not seen


def look_up(images: Tensor, views: Cameras, origins: Tensor, directions: Tensor, depths: Tensor) -> Tensor:
    """Images [B, V, H, W, C] at depths [D] along rays [B, P, 3], as [B, V, C, P, D]. What a view cannot see is 0.

    In memory V comes first.
    """
    B, V = images.shape[:2]
    x, y, z = cameras.projection(views).transpose(0, 1).unbind(-2)[:3]
    to_grid = torch.stack([2 * x + OUTSIDE * z, 2 * y + OUTSIDE * z, z], -2)  # [V, B, 3, 4]
    start = (to_grid @ F.pad(origins, (0, 1), value=1).mT).float()
    stride = (to_grid[..., :3] @ directions.mT).float()
    points = torch.addcmul(start[..., None], stride[..., None], depths).flatten(0, 1)  # [V B, 3, P, D]
    in_front = points[:, 2:].clamp(min=1e-20)  # a point behind a camera then lands far away, or at -OUTSIDE
    grid = torch.addcdiv(torch.full([], -OUTSIDE, device=points.device), points[:, :2], in_front)
    seen = F.grid_sample(images.transpose(0, 1).flatten(0, 1).movedim(-1, 1), grid.movedim(1, -1), align_corners=False)
    return seen.unflatten(0, (V, B)).transpose(0, 1)


def view_weights(views: Cameras, origins: Tensor, directions: Tensor, depth: Tensor) -> Tensor:
    """[B, Q, WEIGHTINGS, V]: in proportion to the powers 0, -2 and -6 of the angle between a view and a ray."""
    sight = F.normalize((origins + depth * directions)[:, :, None] - cameras.positions(views)[:, None], dim=-1)
    closeness = -(1.001 - (sight * directions[:, :, None]).sum(-1)).log().float()
    return torch.stack([power * closeness for power in (0, 1, 3)], -2).softmax(-1)


def _squared_length(colours: Tensor, dim: int, in_one_pass: bool) -> Tensor:
    """One pass suits a GPU, and takes a CPU ten times as long."""
    if in_one_pass:
        return torch.linalg.vector_norm(colours, dim=dim).square_()
    red, green, blue = colours.unbind(dim)
    return red.square().addcmul_(green, green).addcmul_(blue, blue)


def _store(out: Tensor, operator: Callable, *arguments: Any, **options: Any) -> None:
    """Compute and cast in one pass. The compiler does so by itself, and fails on `out=` with a view."""
    if torch.compiler.is_compiling():
        out.copy_(operator(*arguments, **options))
    else:
        operator(*arguments, **options, out=out)


def _less_twice(values: Tensor, colours: Tensor, others: Tensor) -> Tensor:
    """Take twice the dot products of colours [..., 3, Q, points] from `values`, in place."""
    for channel, other in zip(colours.unbind(-3), others.unbind(-3), strict=True):
        values.addcmul_(channel, other, value=-2)
    return values


def _summarise(seen: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Features [FEATURES, B, Q, points] of what the inputs show, [inputs, B, 4, Q, points], with 1 as its last channel.

    These tensors are large, so each line is one pass, and no layout is changed.
    """
    is_mixed = dtype != seen.dtype  # as only on a GPU
    colours, is_seen = seen.split([3, 1], 2)
    squares = _squared_length(colours, 2, is_mixed)

    # TF32 rounds a product's operands, and a variance is a small difference. So products get only what departs from a
    # usual colour u: of a colour c, c - u, and of its square, |c|^2 - 2 u.(c - u) - |u|^2.
    usual, count = seen.sum(0).split([3, 1], 1)
    usual /= count.add_(1e-3)  # [B, 3, Q, points]
    usual_square = _squared_length(usual, 1, is_mixed)
    colours.addcmul_(is_seen, usual, value=-1)
    departures = _less_twice(torch.addcmul(squares, is_seen[:, :, 0], usual_square, value=-1), colours, usual)
    totals = (weights[:, None] @ seen.movedim(0, -2)).permute(3, 1, 0, 2, 4)  # [weightings, 4, B, Q, points]
    total_squares = (weights @ departures.movedim(0, -2)).movedim(2, 0)  # [weightings, B, Q, points]
    _less_twice(total_squares.addcmul_(totals[:, 3], usual_square), totals[:, :3].transpose(1, 2), -usual)
    totals[:, :3].addcmul_(totals[:, 3:], usual.transpose(0, 1))

    features = seen.new_empty(FEATURES, *squares.shape[1:], dtype=dtype)
    means, *logarithms, share = features.split([3 * WEIGHTINGS, WEIGHTINGS, WEIGHTINGS, 1, 1])
    share.copy_(totals[0, 3])  # before the next line changes it
    coverage = totals[:, 3].add_(1e-3)
    _store(means.unflatten(0, (-1, 3)), torch.div, totals[:, :3], coverage[:, None])
    scatter = torch.addcdiv(total_squares, _squared_length(totals[:, :3], 1, is_mixed), coverage, value=-1)

    # These three have FLOOR added. The last overwrites `squares`.
    floor = torch.full([], FLOOR, device=seen.device)
    mean_squares = torch.addcdiv(floor, total_squares, coverage)
    variances = torch.addcdiv(floor, scatter.relu_(), coverage)
    least = squares.sub_(seen[:, :, 3], alpha=UNSEEN).amin(0, keepdim=True).add_(UNSEEN + FLOOR)
    for values, logarithm in zip((variances, mean_squares, least), logarithms, strict=True):
        _store(logarithm, torch.add, 1, values.log_(), alpha=0.5)  # 1 + log(values) / 2: about -1 to 2
    return features


@torch.no_grad()
def sweep(colours: Tensor, inputs: Cameras, targets: Cameras, corners: Tensor, size: int, depths: Tensor) -> Tensor:
    """Features [B, V, N, S, D, FEATURES] of depths [D] at the S pixels of each patch with `corners` [B, V, N, 2].

    `colours` [B, V, H, W, 3] should be centred on 0. The features are each weighting's mean colour, then the logarithms
    of their variances and mean squares, the least square of any input, which is small if one sees a plain background,
    and the share of the inputs that see the point. They are worked out without autocast, and stored in its precision.
    """
    pixels = corners[..., None, :] + cameras.shared_grid(size, size, 1, corners.device)
    B, V, N, S, _ = pixels.shape
    dtype = working_dtype(colours)
    with torch.autocast(colours.device.type, enabled=False):
        directions = cameras.ray_directions(targets, pixels.flatten(2, 3)).view(B, V * N, S, 3)
        origins = cameras.positions(targets).repeat_interleave(N, 1)
        weights = view_weights(inputs, origins, F.normalize(directions.mean(2), dim=-1), depths.median())
        rays = origins.repeat_interleave(S, 1), directions.flatten(1, 2)
        seen = look_up(F.pad(colours, (0, 1), value=1), inputs, *rays, depths)
        features = _summarise(seen.transpose(0, 1).view(-1, B, 4, V * N, S * len(depths)), weights, dtype)
    return features.view(FEATURES, B, V, N, S, -1).movedim(0, -1)  # elementwise work is fastest with features first


class SweepDecoder(nn.Module):
    """The fast decoder with a plane sweep. A query chooses each pixel's depth, and corrects the colour seen there.

    The sweep looks up the inputs at D depths along each pixel's ray. Its features start with their mean colour under
    each of a few sets of weights over the inputs, the weightings; the others say how well the inputs agree.
    """

    def __init__(self, config: ModelConfig, width: int = 16) -> None:
        super().__init__()
        self.args = args = config.args
        D = args.sweep_depths
        S = args.patch_size**2
        near, far = args.sweep_range
        depths = np.geomspace(near, far, D) if args.sweep_spacing == "log" else 1 / np.linspace(1 / near, 1 / far, D)
        self.depths = nn.Buffer(torch.tensor(depths).float(), persistent=False)
        self.lift = nn.Linear(FEATURES, width)
        self.match = nn.Linear(width, width, bias=False)
        self.from_ray = nn.Linear(6, args.dim)
        self.from_sweep = nn.Linear(D * width, args.dim)
        self.blocks = nn.ModuleList(Block(config, args.dim) for _ in range(args.decoder_blocks))
        self.to_depths = nn.Linear(args.dim, D * width)
        self.to_logit = nn.Linear(width, 1, bias=False)
        outputs = 3 + WEIGHTINGS  # for a pixel: a correction, and a logit for each weighting
        self.mlp = mlp([args.dim + S * FEATURES, 4 * args.dim, S * outputs], nn.GELU)
        nn.init.zeros_(self.mlp[-1].get_parameter("weight"))

    def forward(self, scene: Encoding, views: Cameras, corners: Tensor) -> Tensor:
        size = self.args.patch_size
        depths = self.args.camera_distance * self.depths  # [D]
        mean = scene.images.mean((1, 2, 3), keepdim=True)
        centred = COLOUR_GAIN * (scene.images - mean)
        seen = sweep(centred, scene.inputs, views, corners, size, depths)  # [B, V, N, S, D, features]
        lifted = self.lift(seen.flatten(0, -2)).relu()  # flat, or adding the bias would take a pass of its own
        lifted = lifted.view(*seen.shape[:-1], -1)  # [B, V, N, S, D, width]

        # A query starts from its ray and from what its patch shows at each depth, then reads the scene.
        rays, at = locate_patches(self.args, views, corners)
        patch_mean = lifted.sum(3).flatten(-2) / size**2  # [B, V, N, D width]
        x = (self.from_ray(rays) + self.from_sweep(patch_mean)).float()
        for block, memory in zip(self.blocks, scene.memory, strict=True):
            x = block(x, at, memory)
        x = F.layer_norm(x, [self.args.dim])

        # Each pixel weighs the depths, by its own evidence and by the query's.
        from_query = self.to_depths(x).unflatten(-1, (1, len(depths), -1))  # [B, V, N, 1, D, width]
        hidden = (self.match(lifted) + from_query).relu()
        probability = (LOGIT_GAIN * self.to_logit(hidden)).mT.softmax(-1)  # [B, V, N, S, 1, D]
        surface = (probability @ seen)[..., 0, :]  # [B, V, N, S, features]

        # It blends the weightings' colours at that surface, and corrects the result.
        out = self.mlp(torch.cat([x, surface.flatten(-2)], -1)).float().unflatten(-1, (size**2, -1))
        correction = out[..., :3] / OUTPUT_DIVISOR
        shares = out[..., 3:, None].softmax(-2)  # [B, V, N, S, weightings, 1]
        colours = surface[..., : 3 * WEIGHTINGS].unflatten(-1, (-1, 3))
        blend = mean + (shares * colours).sum(-2) / COLOUR_GAIN
        return blend + correction


# ---- Model: the whole ------------------------------------------------------------------------------------------------


QUERY_PIXELS = 8192  # that the decoder takes at a time, outside training


class SRT(Model):
    """Any of the three transformers."""

    encoder: nn.Module
    decoder: Any

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.model_type == "fast":
            self.needs = Needs(config.args.patch_size)
            self.encoder = PatchEncoder(config)
            self.decoder = SweepDecoder(config) if config.args.sweep_depths else PatchDecoder(config)
        else:
            self.encoder = PixelEncoder(config)
            self.decoder = PixelDecoder(config)

    def encode(self, images: Tensor, inputs: Cameras) -> Encoding:
        images = images / 255
        reference = inputs.world_to_camera[:, :1]
        inputs = cameras.relative_to(inputs, reference)
        tokens, at = self.encoder(images, inputs)
        memory = [block.keys_and_values(tokens, at) for block in self.decoder.blocks]  # once for all queries
        return Encoding(memory, reference, images, inputs)

    def forward(self, batch: Batch) -> Tensor:
        scene = self.encode(batch.images, batch.inputs)
        targets = cameras.relative_to(batch.targets, scene.reference)
        if self.training:
            return self.decoder(scene, targets, batch.corners)
        at_once = max(QUERY_PIXELS // (batch.corners.shape[1] * self.needs.patch_size**2), 1)
        parts = batch.corners.split(at_once, 2)  # which changes nothing, as no query reads another
        return torch.cat([self.decoder(scene, targets, corners) for corners in parts], 2)

    def hidden_matrices(self) -> list[Tensor]:
        """They go by their shape and their module's class, never by their name."""
        parts: list[nn.Module] = [module for module in self.modules() if isinstance(module, Block)]
        if isinstance(self.decoder, SweepDecoder):
            parts.append(self.decoder.mlp)
        return [weight for part in parts for weight in part.parameters() if weight.ndim == 2]


# ---- Loss and optimizer ----------------------------------------------------------------------------------------------


def perceptual_loss(predicted: Tensor, batch: Batch, training: TrainingConfig) -> Tensor:
    """The mean LPIPS of the squares that the patches form."""
    images = join_squares(predicted[..., :3])
    truth = join_squares(batch.colours / 255)
    with autocast(training, truth.device):
        return load_lpips(training.vgg, truth.device)(images, truth).mean()


def reconstruction_loss(predicted: Tensor, batch: Batch) -> dict[str, Tensor]:
    return {"loss": F.mse_loss(predicted, batch.colours / 255)}


def compute_loss(predicted: Tensor, batch: Batch, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the batch. "loss" is minimised, and every entry is logged."""
    if "usable" in batch.extras:  # what a photo's mask hides counts as right
        colours = predicted[..., :3].where(batch.extras["usable"][..., None], batch.colours / 255)
        predicted = torch.cat([colours, predicted[..., 3:]], -1)
    losses = reconstruction_loss(predicted, batch)
    if training.perceptual_weight:
        losses["perceptual"] = perceptual_loss(predicted, batch, training)
        losses["loss"] = losses["loss"] + training.perceptual_weight * losses["perceptual"]
    return losses


def make_optimizer(model: Model, training: TrainingConfig) -> Optimizer:
    decay = 0.0 if training.noadamW else 0.01
    if training.muon:
        return Muon(model.parameters(), model.hidden_matrices(), weight_decay=decay, betas=(0.9, 0.95))
    return torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    lacks_bf16 = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if lacks_bf16 else torch.bfloat16, enabled)


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------


@torch.no_grad()
def predict(model: Model, views: Views, targets: Cameras, corners: Tensor, config: Config) -> Tensor:
    """[V, N, S, C] at the `corners` [V, N, 2] of some targets. The model gets as many at a time as it trained on."""
    device = views.images.device
    parts = []
    for some in torch.arange(len(corners)).split(config.data.num_target_views):
        batch = Batch(views.images, views.inputs, take(targets, some), corners[some], colours=torch.zeros(0))
        with autocast(config.training, device):
            parts.append(model.eval()(take(to_device(batch, device), None))[0].float())
    predicted = torch.cat(parts)
    predicted[..., :3].clamp_(0, 1)
    return predicted


def render(model: Model, views: Views, targets: Cameras, config: Config) -> Tensor:
    """Full images [V, H, W, C] from `targets`. Their first three channels are the colours."""
    height, width = targets.size[0].tolist()
    size = model.needs.patch_size
    corners = cameras.pixel_grid(height, width, size).expand(len(targets.size), -1, -1)
    patches = predict(model, views, targets, corners, config)
    return torch.stack([join_patches(each, height, width, size) for each in patches])


class Scoring(NamedTuple):
    max_eval: int | None = None
    full_scale: bool = False
    patch_size: int = 1  # without `full_scale`, of the scattered squares that are scored


def score_target(
    predicted: Tensor, truth: dict[str, Tensor], guesses: dict[str, Tensor], scoring: Scoring, card: Scorecard
) -> dict[str, float]:
    """One target's scores. Whatever is added here is logged, kept and tabulated.

    `predicted` is [H, W, C], or [N, S, C] without --full-scale. `truth` has "colours" and the extras, of those pixels.
    """
    colours = truth["colours"]
    usable = truth["usable"][..., None].float()
    scores = metrics.masked_scores(predicted[..., :3], colours, usable, guesses, scoring.full_scale, card.lpips)
    return scores


def score_views(
    model: Model, views: Views, config: Config, scoring: Scoring, card: Scorecard
) -> list[dict[str, float]]:
    """Of each target: on all its pixels, or on a fixed sample that is the same for every model."""
    device = next(model.parameters()).device
    on_device = to_device(views, device)
    truth = {"usable": torch.ones(views.target_images.shape[:3], dtype=torch.bool)} | views.target_extras
    truth["colours"] = views.target_images / 255
    if config.data.dataset == "captures" and not config.data.downsample:
        truth["nearest"] = views.images[:1] / 255
    if scoring.full_scale:
        predicted = render(model, on_device, on_device.targets, config)
    else:
        size = scoring.patch_size
        corners = sample_queries(views, config.data.num_points, Needs(size), random_for("eval", views.name)).corners
        truth = {name: gather_patches(values, corners, size) for name, values in truth.items()}
        if model.needs == Needs(size):
            predicted = predict(model, on_device, on_device.targets, corners, config)
        else:
            predicted = gather_patches(render(model, on_device, on_device.targets, config).cpu(), corners, size)

    truth, predicted = to_device(truth, device), predicted.to(device)
    guesses = {"psnr_mean_colour": (on_device.images / 255).mean((0, 1, 2))}
    if "nearest" in truth:
        guesses["psnr_nearest"] = truth.pop("nearest")[0]
    rows = [score_target(image, take(truth, i), guesses, scoring, card) for i, image in enumerate(predicted)]
    pooled = metrics.psnr(torch.tensor(ranks.mean_of(rows).get("mse", math.nan))).item()
    rows = [row and row | {"psnr_pooled": pooled} for row in rows]  # one that is all masked has no scores
    shown = [images * truth["usable"][..., None] for images in (predicted[..., :3], truth["colours"])]
    for i, (place, label) in enumerate(zip(views.places, views.labels, strict=True)):
        card.add(place, rows[i], shown[0][i], shown[1][i], scene=views.name, view=label)
    return rows


def evaluate(
    model: Model, scenes: Scenes, config: Config, scoring: Scoring, card: Scorecard | None = None
) -> dict[str, float]:
    """The mean over scenes of the mean over their targets. They go one at a time, so the ranks change no score."""
    card = card or Scorecard()
    indices = ranks.my_share(scenes.chosen(scoring.max_eval))
    loaded = progress(fixed_views(scenes, indices, config, config.training.num_workers), "evaluating", len(indices))
    means = []
    for cases in until_stopped(loaded):
        rows = [row for views in cases for row in score_views(model, views, config, scoring, card)]
        means.append(ranks.mean_of(rows))
    return ranks.mean_across_ranks(means)


def labelled_inputs(views: Views) -> list[tuple[str, Tensor]]:
    return [(f"input {number}", image) for number, image in enumerate(views.images, 1)]


def visualize(model: Model, scenes: Scenes, config: Config, device: torch.device, max_eval: int | None) -> Image | None:
    """A row for each of up to four scenes: its inputs, then truth beside prediction for two targets."""
    if ranks.rank() > 0:
        return None
    rows = []
    for cases in until_stopped(fixed_views(scenes, scenes.chosen(min(max_eval or 4, 4)), config)):
        views = to_device(cases[len(cases) // 2], device)
        predictions = render(model, views, views.targets, config)[:2, ..., :3]
        row = labelled_inputs(views)
        for truth, predicted in zip(views.target_images[:2], predictions, strict=True):
            score = metrics.psnr((predicted - truth / 255).square().mean())
            row += [("truth", truth), (f"predicted {score:.1f} dB", predicted)]
        rows.append(row)
    return pictures.grid(rows) if rows and not ranks.signals_received else None


def animation_cameras(views: Views, is_video: bool, frames: int = 36) -> Cameras:
    """An orbit or, for a video, the way from the first input to the last and back."""
    poses = cameras.to_poses(torch.cat([views.inputs.world_to_camera, views.targets.world_to_camera]))
    last = max(len(views.images) - 1, 1)  # a lone input goes to the first target
    path = camera_paths.there_and_back(poses[0], poses[last], frames) if is_video else camera_paths.orbit(poses, frames)
    return take(views.targets, [0] * frames)._replace(world_to_camera=cameras.from_poses(path))


def export_renders(
    model: Model, scenes: Scenes, config: Config, device: torch.device, count: int | None, folder: Path
) -> None:
    """An animation for each of `count` scenes, or of four."""
    for number, index in progress(ranks.my_share(list(enumerate(scenes.chosen(count or 4)))), "rendering"):
        cases = next(fixed_views(scenes, [index], config), None)
        if cases is None:
            continue
        views = cases[len(cases) // 2]
        targets = animation_cameras(views, is_video=config.data.dataset in ("re10k", "captures"))
        frames = render(model, to_device(views, device), to_device(targets, device), config)[..., :3]
        sheets = [pictures.grid([[*labelled_inputs(views), ("predicted", frame)]]) for frame in frames]
        pictures.save_animation(folder / f"{number}_{file_name(views.name)}.gif", sheets)


# ---- Training --------------------------------------------------------------------------------------------------------


def parse_args() -> argparse.Namespace:
    usage = "%(prog)s [CONFIG [DATAPATH]] [flags] [section.key=value ...]"
    about = __doc__.splitlines()[0]
    parser = argparse.ArgumentParser(usage=usage, description=about, epilog=list_keys(Config), allow_abbrev=False)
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
    add("--partial", action="store_true", help="load the weights of --checkpoint that fit, and list the rest")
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
    if args.profile and args.speed_test is None:
        args.speed_test = 1
    for flag, least in (("--seed", 0), ("--exit-after", 0), ("--max-eval", 1), ("--speed_test", 1)):
        value = getattr(args, flag[2:].replace("-", "_"))
        require(value is None or value >= least, f"{flag} must be at least {least}")
    require(args.checkpoint or not args.partial, "--partial needs --checkpoint FILE")
    require(args.eval_only or not args.save_images, "--save-images needs --eval-only")
    args.full_scale |= args.lpips or args.save_images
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


def scoring_of(args: argparse.Namespace, model: Model, history: History) -> Scoring:
    """A run that began on squares of its own patches' size goes on with them."""
    return Scoring(args.max_eval, args.full_scale, model.needs.patch_size if history.ignores_lists else 1)


def protocol(data: DataConfig, scoring: Scoring) -> dict[str, Any]:
    """What must be equal, besides the data, for two models' scores to be compared."""
    of_dataset = {"demo": ["image_size"], "re10k": ["image_size", "frame_gap"], "nmr": ["every_input"]}
    keys = ["num_input_views", "num_target_views", "downsample", *of_dataset.get(data.dataset, [])]
    rules: dict[str, Any] = {"full_scale": scoring.full_scale, "max_eval": scoring.max_eval}
    if data.dataset == "captures":  # as train_cascade.py's
        keys = ["num_input_views", "downsample", "image_size", "hold_out_every"]
        rules["data.eval_border"] = 0.0
    if not scoring.full_scale:
        keys.append("num_points")
        rules["scored_patch_size"] = scoring.patch_size
    return rules | {f"data.{key}": getattr(data, key) for key in keys}


def use_checkpoint(model: Model, config: Config, args: argparse.Namespace, device: torch.device, folder: Path) -> None:
    """--render and --eval-only."""
    split = "test" if args.test else "val"
    lpips = load_lpips(config.training.vgg, device) if args.lpips else None
    history = History.read(folder, args.checkpoint, trains=False)
    held_out = open_splits(config.data, history, split, all_in=split if args.checkpoint else None)[split]
    path = args.checkpoint or folder / "model.pt"
    stored = load_weights(model, path, config, gta.translate_checkpoint, partial=args.partial)
    if args.render:
        with exporting(folder / "render") as place:
            export_renders(model, held_out, config, device, args.max_eval, place)
    if args.eval_only:
        held_out = held_out.to_score(history, args.max_eval)
        card = Scorecard(lpips, folder if args.save_images else None)
        scoring = scoring_of(args, model, history)
        scores = evaluate(model, held_out, config, scoring, card)
        require(scores, "nothing could be scored")
        data = fingerprint_held_out(held_out.files, held_out.contents())
        rules = protocol(config.data, scoring)
        about = Evaluation(Path(__file__).stem, config, path, stored, split, data, rules, history.left_out)
        keep(card, scores, about, folder)
        ranks.say(json_row(stored["it"], stored["t"], split, scores))


def check_distance(views: Views, expected: float) -> None:
    """Warn if cameras that surround a subject are much nearer to it, or farther, than the config says."""
    poses = cameras.to_poses(torch.cat([views.inputs.world_to_camera, views.targets.world_to_camera]))
    distance = camera_paths.distance_to(camera_paths.focus_point(poses), poses)
    if distance > 0 and not 2 / 3 < distance / expected < 3 / 2:
        found = f"the first scene's cameras stand {distance:.2g} away"
        ranks.warn(f"model.args.camera_distance is {expected:g}, but {found}")


def check_data(train_set: Scenes, held_out: Scenes, config: Config) -> None:
    """Unusable data should fail now, not at the first evaluation."""
    cases: Any = None
    for scenes in filter(len, (held_out, train_set)):
        cases = next(fixed_views(scenes, range(min(len(scenes), 16)), config), None)
        require(cases, f"none of the first scenes in {config.data.path} can be read")
    if config.model.model_type == "fast" and config.data.dataset not in ("re10k", "captures"):  # those are scaled
        check_distance(cases[0], config.model.args.camera_distance)


def translate_config(values: dict[str, Any]) -> dict[str, Any]:
    """Our keys, for a config of GTA's or a stored one."""
    return gta.translate_config(migrations.transformer_config(values))


def main() -> None:
    args = parse_args()
    config = load_config(Config, args.config, args.overrides, args.datapath, args.seed, translate_config)
    if args.print_config:
        print(describe_config(config))
        return
    training = config.training
    split = "test" if args.test else "val"
    omit_seed_folder = args.checkpoint and args.render  # seedN/ is for a run, and this only exports given weights
    needs_run = (args.eval_only or args.render) and not args.checkpoint
    folder = run_folder(args.config, args.outdir, None if omit_seed_folder else args.seed, needs_run)
    device = init_ddp()
    torch.manual_seed(seed_from(config.seed, "weights"))
    model = SRT(config.model).to(device)
    describe_model(model, args.print_model)
    if args.eval_only or args.render:
        use_checkpoint(model, config, args, device, folder)
        return

    require(args.full_scale or training.model_selection_metric != "ssim", "selecting by ssim needs --full-scale")
    require(args.lpips or training.model_selection_metric != "lpips", "selecting by lpips needs --lpips")
    if args.lpips or training.perceptual_weight:
        load_lpips(training.vgg, device)  # so that a failed download shows now
    history = History() if args.speed_test else History.read(folder, args.checkpoint, trains=True)
    check_points(config, model.needs)
    wanted = ["train"] if args.speed_test else ["train", split]  # a download may not have reached the second yet
    splits = open_splits(config.data, history, *wanted)
    train_set = splits["train"]
    if args.speed_test:
        for_each_rank = max(training.batch_size // args.speed_test // ranks.world_size(), 1)
        training.batch_size = for_each_rank * ranks.world_size()
    batch_at = partial(make_batch, train_set, model.needs, config, ranks.my_slots(training.batch_size))
    optimizer = make_optimizer(model, training)
    scaler = GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)
    if args.speed_test:
        step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
        batches = prefetch(batch_at, range(sys.maxsize), training.num_workers, device)
        speed_test(step, batches, training, device, folder, model, args.profile)
        return

    history.record({name: scenes.items for name, scenes in splits.items()})
    held_out = splits[split].to_score(history, args.max_eval)
    ranks.say(f"data: {train_set.count():,} train and {held_out.count():,} {split} scenes")
    check_data(train_set, held_out, config)

    # If the folder holds a run, this restores its model, optimizer and scaler.
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "scaler": scaler}
    contents = train_set.contents()
    run = Run(folder, Path(__file__).stem, config, history, train_set.files, data_contents=contents, **parts)
    run.score_on(held_out.files, len(held_out), held_out.contents(), full_scale=args.full_scale)
    if run.starts_from(args.checkpoint):
        load_weights(model, args.checkpoint, config, gta.translate_checkpoint, partial=args.partial)
    start = run.it
    end = run.last_step(args.exit_after)
    log = Log(run, end)
    has_finished = start == end and log.has_scores(split) and log.has_pictures()
    if has_finished and not (args.evalnow or args.visnow):
        run.check_finished()
        ranks.say(f"{folder} has finished; raise training.max_it or --exit-after to go on, or add --eval-only")
        return
    step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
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
        validate = (last or due(it, training.validate_every)) and not log.has_scores(split)
        validate |= args.evalnow and it == start
        draw = (last or due(it, training.visualize_every)) and not log.has_pictures()
        draw |= args.visnow and it == start
        backup = due(it, training.backup_every)
        stop = ranks.stop_requested()

        if last or due(it, training.print_every):
            log.training(epoch=it * training.batch_size / len(train_set), lr=get_lr(max(it - 1, 0), training))
        if stop or last or validate or draw or backup or due(it, training.checkpoint_every):
            run.save(backup, final=stop or last)  # first, so that a death during the evaluation loses nothing
        if validate and not stop:
            card = Scorecard(load_lpips(training.vgg, device) if args.lpips else None)
            scores = evaluate(model, held_out, config, scoring_of(args, model, history), card)
            stop = ranks.stop_requested()  # then the evaluation was cut short, and the resume does it
            if not stop:
                run.save_if_best(scores if split == "val" else {}, args.max_eval)
                log.scores(split, scores)
        if draw and not stop:
            log.picture(split, visualize(model, held_out, config, device, args.max_eval))
            log.picture("train", visualize(model, train_set, config, device, args.max_eval))
            stop = ranks.stop_requested()
        if stop:
            break
    log.close()


if __name__ == "__main__":
    run_main(main)
