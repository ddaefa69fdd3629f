"""Train a Scene Representation Transformer: novel views of unseen scenes from a few posed images.

    python train_srt.py                                       the demo: built-in scenes, two minutes on 2 cores
    torchrun train_srt.py configs/msn.yaml /data/msn --wandb  the published model on MultiShapeNet
    python train_srt.py CONFIG DATA --eval-only --test --lpips
    python train_srt.py configs/srt_captures_cpu.yaml CAPTURES                        train on real photos with poses
    python train_srt.py configs/srt_captures_cpu.yaml CAPTURE --checkpoint FILE --render   film one that it never saw

`model.model_type` chooses among three transformers, for data sets of small scenes:

    srt   improved SRT (Sajjadi et al. 2022, "Object Scene Representation Transformer", appendix A.4)
    tsrt  SRT with geometric transform attention (Miyato et al. 2024, "GTA")
    fast  tsrt's attention with a query per patch and normalised q and k (Jin et al. 2025, "LVSM"), and with
          the intrinsics inside the pose block (Li et al. 2025, "Cameras as Relative Positional Encoding"). With
          `sweep_depths`, its queries copy colours from the inputs (Suhail et al. 2022, "Patch-Based Neural Rendering")

srt and tsrt compute what the GTA repository's code does, and load its configs and checkpoints. Two things differ:
every target view gets the same number of sampled pixels, and evaluation uses fixed views, not random ones.

The fourth model, `cascade`, is for `data.dataset: captures`. It sweeps planes through the target's frustum (Xu et al.
2024, "MuRF"), looks again where the surface probably is (Lin et al. 2022, "ENeRF"), and blends the inputs' colours
there (Hedman et al. 2018, "Deep Blending"). It is convolutional, so it trains on crops and renders any size.

Shapes: B scenes, V views, H x W pixels, N tokens or queries a view, S pixels a query, C channels, d channels a head,
h x w pixels of a target's window, D planes, K candidate depths.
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

from common.core import ranks
from common.core.checkpoint import check_format, load_state, load_weights, read_torch_file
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
    list_keys,
    load_config,
    split_overrides,
)
from common.core.device import spare_cores, tune_cpu
from common.core.errors import UserError, printable, require, run_main
from common.core.files import file_name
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
from common.data.capture_sets import Captures, find_captures
from common.data.demo_scenes import demo_scenes
from common.data.frustums import Frustum, cut_frustum, stack_frustums
from common.data.occluders import add_occluder
from common.data.posed_capture import PosedCapture, Shot
from common.evaluation import metrics, pictures
from common.evaluation.films import save_film
from common.evaluation.metrics import LEAST_SIDE, VGG, load_lpips
from common.evaluation.scorecard import Evaluation, Scorecard, keep
from common.formats import gta, nmr, re10k
from common.formats.datasets import read_dataset
from common.formats.scenes import Scenes
from common.geometry import camera_paths, cameras, patches
from common.geometry.cameras import Cameras
from common.geometry.warping import normalised
from common.methods import cost_volume, plane_sweep
from common.methods.cost_volume import NOISE, Sweep, blur, double, halve, log_scale, ramp
from common.nn.layers import Dropout, LayerNorm, RMSNorm, along_diagonal, project, transform
from common.nn.optimizers import Muon
from common.nn.unet import UNet
from common.training import speed
from common.training.log import Log, describe_model, format_scores, json_row
from common.training.provenance import fingerprint_held_out
from common.training.run import Run, feed, run_folder

STRIDE = 16  # pixels between the cascade's coarsest features; its windows start and end at multiples of this
REACH = 176  # no pixel of the cascade's output depends on rays farther away than this

# ---- Config ----------------------------------------------------------------------------------------------------------


@dataclass
class DataConfig:
    dataset: Literal["msn", "nmr", "clevrtr", "re10k", "demo", "captures"] = "msn"  # the format; demo is built in
    path: Free[str | None] = None  # the data's folder; DATAPATH overrides it
    num_input_views: Free[Count] = 5  # that the model sees
    num_target_views: Free[Count] = 5  # that it must predict
    num_points: Free[Count] = 2560  # target pixels a scene, shared equally among its target views
    downsample: Free[Whole] = 0  # inputs keep every 2^downsample-th row and column
    image_size: tuple[Count, Count] = (128, 128)  # height and width of demo and re10k images; others keep their own
    demo_scenes: Count = 1000  # demo: how many to train on
    kubric_basis: bool = True  # clevrtr: false reverses the cameras' x and y axes, as most of GTA's weights expect
    every_input: Free[bool] = False  # nmr: evaluate with each view of an object as the input, and not just one
    frame_gap: Free[tuple[Count, Count]] = (25, 45)  # re10k: least and most frames from first input to last
    eval_index: Free[str | None] = None  # re10k: pixelSplat's file of evaluation frames
    max_side: Free[Count] = 512  # captures: larger photos are reduced to this
    hold_out_every: Free[Whole] = 8  # captures: these photos, from the first by name, are targets and never inputs
    eval_border: Free[Fraction] = 0.0  # captures: this share of the height and width, on every side, is not scored
    crop_size: Unscored[Count] = 64  # captures: side of a training target
    occluders: Unscored[Fraction] = 0.3  # captures: the share of training crops that get cut-outs placed before them
    film_frames: Unscored[Whole] = 120  # captures: --render's film, at 30 frames a second; 0 leaves it out
    colmap_path: Free[str | None] = None  # captures: the sparse model, if a folder holds several; relative to it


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
    sweep_range: tuple[Positive, Positive] = (0.55, 1.7)  # fast: the nearest and the farthest, in camera distances
    channels: Count = 16  # cascade: of its networks' finest levels
    planes: Free[Count] = 40  # cascade: disparities of the first sweep
    candidates: Count = 6  # cascade: disparities of the second sweep, which each pixel has for itself


@dataclass
class ModelConfig:
    model_type: Literal["srt", "tsrt", "fast", "cascade"] = "tsrt"
    args: ModelArgs = field(default_factory=ModelArgs)

    @property
    def query_size(self) -> int:
        """The side of the square of pixels that one query predicts."""
        return self.args.patch_size if self.model_type == "fast" else 1


@dataclass
class TrainingConfig:
    batch_size: Count = 64  # scenes or crops, over all ranks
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
        is_cascade = self.model.model_type == "cascade"
        pairing = "data.dataset=captures and model.model_type=cascade go together, as in configs/srt_captures_cpu.yaml"
        require(is_cascade == (data.dataset == "captures"), pairing)
        if is_cascade:
            require(data.num_input_views >= 2, "data.num_input_views must be at least 2, for inputs to be compared")
            require(data.crop_size % STRIDE == 0, f"data.crop_size must be a multiple of {STRIDE}")
            require(data.hold_out_every != 1, "data.hold_out_every=1 would leave no photo as an input")
            require(args.planes >= 2, "model.args.planes must be at least 2")
        if self.model.model_type in ("tsrt", "fast"):
            head = args.dim // args.heads
            blocks = args.triv + args.se3 + args.so3 + args.so2
            require(blocks == head, f"model.args.triv + se3 + so3 + so2 is {blocks}, but dim / heads is {head}")
            for name, size in (("se3", 4), ("so3", 8), ("so2", 4)):
                require(getattr(args, name) % size == 0, f"model.args.{name} must be a multiple of {size}")
        least = data.num_target_views * self.model.query_size**2
        require(data.num_points >= least, f"data.num_points must be at least {least}: one query for each target view")
        if training.perceptual_weight and not is_cascade:
            least *= math.ceil(LEAST_SIDE / self.model.query_size) ** 2
            require(data.num_points >= least, f"training.perceptual_weight needs data.num_points of at least {least}")
        require(data.dataset == "nmr" or not data.every_input, "data.every_input is for data.dataset=nmr")
        require(is_cascade or not data.eval_border, "data.eval_border is for data.dataset=captures")
        require(data.eval_border < 0.5, "data.eval_border must be below 0.5")
        require(data.frame_gap[0] <= data.frame_gap[1], "data.frame_gap must be [least, most]")
        require(args.sweep_range[0] < args.sweep_range[1], "model.args.sweep_range must be [nearest, farthest]")
        require(training.decay_rate <= 1, "training.decay_rate must be at most 1")
        mode = "minimize" if training.model_selection_metric in ("mse", "lpips") else "maximize"
        require(training.model_selection_mode == mode, f"training.model_selection_mode must be {mode} for this metric")


# ---- Data ------------------------------------------------------------------------------------------------------------


class Views(NamedTuple):
    """One scene, divided into what the model sees and what it must predict."""

    name: str
    images: Tensor  # [V, H, W, 3] uint8
    inputs: Cameras  # [V]
    target_images: Tensor
    targets: Cameras
    target_extras: dict[str, Tensor] = {}  # [V, H, W, ...] each: whatever else the scene has, such as depths
    places: Sequence[tuple[int, int]] = ()  # of each target: the scene's number in its split, and the view's


class Batch(NamedTuple):
    images: Tensor  # [B, V, H, W, 3] uint8
    inputs: Cameras  # [B, V]
    targets: Cameras  # [B, V]
    corners: Tensor  # [B, V, N, 2]: the first pixel of each query
    colours: Tensor  # [B, V, N, S, 3] uint8
    extras: dict[str, Tensor] = {}  # [B, V, N, S, ...] each, at the same pixels, for a copy's own loss


def open_scenes(data: DataConfig, split: str, needed: bool = True) -> Scenes:
    """One split, which may be empty unless it is `needed`. A new format is one more branch here."""
    if data.dataset == "demo":
        require(data.path is None, f"data.dataset is demo, which reads no files, yet the data path is {data.path}")
        return demo_scenes(split, data.demo_scenes, data.num_input_views + data.num_target_views, data.image_size)
    options = data.image_size, data.kubric_basis, data.eval_index, data.num_input_views
    scenes = read_dataset(data.dataset, data.path, split, *options)
    require(len(scenes) or not needed, f"{data.path} has no {split} scenes")
    return nmr.with_every_input(scenes) if data.every_input and split != "train" else scenes


def pick_views(scenes: Scenes, data: DataConfig, index: int, rng: np.random.Generator | None = None) -> Views:
    """Random views of a scene for training; without `rng`, the fixed ones for evaluation."""
    scene = scenes.read(index)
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

    images, inputs = scene.load(order[:num_inputs])
    images, inputs = cameras.subsample(images, inputs, step=2**data.downsample)
    require(images.numel(), f"data.downsample={data.downsample} leaves no pixel of the images of scene {scene.name}")
    target_views = order[num_inputs:num_views]
    target_images, targets = scene.load(target_views)
    target_extras = scene.load_extras(target_views, target_images.shape[1:3])
    places = [(index, int(view)) for view in target_views]
    return Views(scene.name, images, inputs, target_images, targets, target_extras, places)


def fixed_views(scenes: Scenes, indices: Sequence[int], config: Config, workers: int = 0) -> Iterator[Views]:
    """The evaluation views of some scenes, without those that the run may skip."""
    return readable(partial(pick_views, scenes, config.data), indices, config.training.max_bad_records, workers)


def sample_queries(views: Views, num_points: int, size: int, rng: np.random.Generator, together: bool = False) -> Batch:
    """Different patches of size x size pixels from each target view, scattered or `together`. There is no B yet."""
    count, height, width, _ = views.target_images.shape
    require(min(height, width) >= size, f"scene {views.name} has images smaller than model.args.patch_size")
    if together:
        corners, colours = patches.sample_square(views.target_images, math.isqrt(num_points // count), size, rng)
    else:
        corners, colours = patches.sample(views.target_images, max(num_points // (count * size**2), 1), size, rng)
    extras = {name: patches.gather(values, corners, size) for name, values in views.target_extras.items()}
    return Batch(views.images, views.inputs, views.targets, corners, colours, extras)


def make_batch(scenes: Scenes | Captures, config: Config, slots: range, it: int) -> "Batch | Crops":
    """One rank's part of batch `it`. Each scene depends only on the seed and its place in the stream."""
    if isinstance(scenes, Captures):
        return make_crops(scenes, config, slots, it)
    examples = []
    together = config.training.perceptual_weight > 0
    sizes = {}  # a scene's name for each size of images
    for slot in slots:
        position = it * config.training.batch_size + slot
        rng = random_for(config.seed, "train", position)
        index = item_at(position, config.seed, scenes.file_sizes)
        views = read_or_replace(partial(pick_views, scenes, config.data, rng=rng), index, len(scenes))
        examples.append(sample_queries(views, config.data.num_points, config.model.query_size, rng, together))
        sizes[views.images.shape, views.target_images.shape] = views.name
    require(len(sizes) == 1, f"the images of scenes {' and '.join(sizes.values())} differ in size")
    return default_collate(examples)


# ---- Data: captures --------------------------------------------------------------------------------------------------

CROPS_AN_EPOCH = 8  # of each capture. They are drawn close together, so that a large set opens few captures at once.


class Crops(NamedTuple):
    frustum: Frustum
    truth: Tensor  # [B, h, w, 4] uint8, with 0 in the last channel where the photo is masked


def open_data(data: DataConfig, split: str, needed: bool = True, take_all: bool = False) -> Scenes | Captures:
    """A split of any data set. With `take_all`, a flat folder of captures is not split."""
    if data.dataset != "captures":
        return open_scenes(data, split, needed)
    folders, is_one_capture = find_captures(data.path, split, take_all)
    hold_out_every = data.hold_out_every
    if split == "train" and not is_one_capture:  # other captures serve for validation
        hold_out_every = 0
    elif split != "train" and not hold_out_every and not needed:
        folders = []
    require(folders or not needed, f"{data.path} has no {split} captures")
    return Captures(folders, data.max_side, hold_out_every, data.colmap_path, is_one_capture, split == "train")


def sample_crop(capture: PosedCapture, data: DataConfig, rng: np.random.Generator) -> Crops:
    """A random square of a random photo, with some of its nearest others as inputs. The result has no B yet."""
    number = rng.choice(capture.pool)
    camera, photo = capture.view(number)
    others = capture.by_nearness(camera)
    others = others[others != number]
    count = data.num_input_views
    inputs = rng.permutation(others[: count + rng.integers(3)])[:count]  # now and then not quite the nearest
    presence = (np.arange(count) < len(inputs)).astype(float)  # if photos run short, repeats get presence 0
    if len(inputs) > 2 and rng.random() < 0.1:  # an input that is fading in or out, as in a film
        presence[0] = rng.random()
    shot = Shot(camera, np.resize(inputs, count), presence, capture.disparities(camera, np.array([number])))

    size = data.crop_size
    last = np.maximum(np.array(camera.size) - size, 0)
    corner = rng.integers(-size // 4, last + size // 4 + 1)  # borders are hard, so aim past them,
    top, left = corner.clip(0, last)  # and crops land on them often
    frustum = cut_frustum(capture, shot, range(top, top + size), range(left, left + size))
    square = photo[top : top + size, left : left + size]
    missing = size - np.array(square.shape[:2])  # of a tiny photo; zeros count as masked
    truth = torch.from_numpy(np.pad(square, ((0, missing[0]), (0, missing[1]), (0, 0))))
    if rng.random() < data.occluders:
        for place in np.sort(rng.uniform(0.5, 1, rng.integers(1, 3))):  # one or two, in the nearer half of the range
            texture = capture.view(rng.choice(inputs)).image
            frustum, truth = add_occluder(frustum, truth, texture, place, rng)
    return augment(Crops(frustum, truth), rng)


def augment(crop: Crops, rng: np.random.Generator) -> Crops:
    """Shuffle the colour channels, and mirror the target in any of the eight ways that keep a square."""
    frustum, truth = crop
    rays = frustum.rays
    mirror = torch.eye(4)  # of the target's frame
    for axis in (0, 1):  # x, then y
        if rng.random() < 0.5:
            rays = rays.flip(2 - axis)
            truth = truth.flip(1 - axis)
            mirror[axis] *= -1
    if rng.random() < 0.5:
        rays = rays.mT
        truth = truth.transpose(0, 1)
        mirror = mirror[[1, 0, 2, 3]]
    channels = [*rng.permutation(3).tolist(), 3]
    frustum = frustum._replace(
        images=frustum.images[..., channels],
        projections=frustum.projections @ mirror.T,
        positions=frustum.positions @ mirror[:3, :3].T,
        rays=torch.einsum("ij,jhw->ihw", mirror[:2, :2], rays),
    )
    return Crops(frustum, truth[..., channels])


def make_crops(captures: Captures, config: Config, slots: range, it: int) -> Crops:
    """One rank's part of batch `it`. Each crop depends only on the seed and its place in the stream."""
    crops = []
    for slot in slots:
        position = it * config.training.batch_size + slot
        rng = random_for(config.seed, "train", position)
        drawn = item_at(position, config.seed, (CROPS_AN_EPOCH,) * len(captures)) // CROPS_AN_EPOCH
        stand_ins = rng.integers(len(captures), size=200).tolist()  # in case it is faulty
        for index in (drawn, *stand_ins):
            with captures.skipping_faults(index):
                crops.append(sample_crop(captures.open(index), config.data, rng))
                captures.check_poses(index)  # which only warns
                break
        else:
            raise UserError("hardly any of the photos to train on can be used")
    return Crops(stack_frustums([crop.frustum for crop in crops]), torch.stack([crop.truth for crop in crops]))


# ---- Model: the transformers -----------------------------------------------------------------------------------------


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
        colours = patches.cut(COLOUR_GAIN * (images - mean), size)  # [B, V, N, 3 S]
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
        self.depths = nn.Buffer(torch.tensor(np.geomspace(*args.sweep_range, D)).float(), persistent=False)
        self.lift = nn.Linear(plane_sweep.FEATURES, width)
        self.match = nn.Linear(width, width, bias=False)
        self.from_ray = nn.Linear(6, args.dim)
        self.from_sweep = nn.Linear(D * width, args.dim)
        self.blocks = nn.ModuleList(Block(config, args.dim) for _ in range(args.decoder_blocks))
        self.to_depths = nn.Linear(args.dim, D * width)
        self.to_logit = nn.Linear(width, 1, bias=False)
        outputs = 3 + plane_sweep.WEIGHTINGS  # for a pixel: a correction, and a logit for each weighting
        self.mlp = mlp([args.dim + S * plane_sweep.FEATURES, 4 * args.dim, S * outputs], nn.GELU)
        nn.init.zeros_(self.mlp[-1].get_parameter("weight"))

    def forward(self, scene: Encoding, views: Cameras, corners: Tensor) -> Tensor:
        size = self.args.patch_size
        depths = self.args.camera_distance * self.depths  # [D]
        mean = scene.images.mean((1, 2, 3), keepdim=True)
        centred = COLOUR_GAIN * (scene.images - mean)
        seen = plane_sweep.sweep(centred, scene.inputs, views, corners, size, depths)  # [B, V, N, S, D, features]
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
        colours = surface[..., : 3 * plane_sweep.WEIGHTINGS].unflatten(-1, (-1, 3))
        blend = mean + (shares * colours).sum(-2) / COLOUR_GAIN
        return blend + correction


class SRT(nn.Module):
    """Any of the three transformers."""

    encoder: nn.Module
    decoder: Any

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.query_size = config.query_size
        if config.model_type == "fast":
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

    def decode(self, scene: Encoding, targets: Cameras, corners: Tensor) -> Tensor:
        """The colours [B, V, N, S, 3] of the queries at `corners` [B, V, N, 2].

        A copy may add channels for its own loss; scores and pictures ignore them.
        """
        return self.decoder(scene, cameras.relative_to(targets, scene.reference), corners)

    def forward(self, batch: Batch) -> Tensor:
        scene = self.encode(batch.images, batch.inputs)
        return self.decode(scene, batch.targets, batch.corners)


# ---- Model: the cascade ----------------------------------------------------------------------------------------------


class Planes(NamedTuple):
    """What the first sweep sees."""

    features: Tensor  # [B, C, D, h / 4, w / 4]: mostly, how well the inputs agree
    colours: Tensor  # [B, V, 3, D, h / 2, w / 2]: the inputs' on the planes,
    trust: Tensor  # [B, V, D, h / 2, w / 2]: and how far each counts


class Rendering(NamedTuple):
    image: Tensor  # [B, 3, h, w]
    log_probability: Tensor  # [B, D, h / 2, w / 2]: that the surface lies on each plane
    planes: Planes


def ready_to_warp(frustum: Frustum) -> tuple[Tensor, Tensor]:
    """The inputs as floats [B, V, 4, H, W], and projections [B, V, 3, 4] that hold for them at any resolution."""
    images = frustum.images.movedim(-1, 2) / 255
    return images, normalised(frustum.projections, *images.shape[-2:])


def disparity_at(places: Tensor, frustum: Frustum) -> Tensor:
    """Disparities [B, D, h, w] at places from 0 (far) to 1 (near). A frustum's unit of length is its nearest depth."""
    far = frustum.far.view(-1, 1, 1, 1)
    return far + (1 - far) * places


def sweep_planes(frustum: Frustum, places: Tensor) -> Planes:
    """Warp the inputs, at half size, onto planes at `places` [D, 1, 1] from 0 (far) to 1 (near)."""
    images, projections = ready_to_warp(frustum)
    evenly, by_closeness = cost_volume.weightings(frustum.positions, frustum.presence)
    swept = cost_volume.sweep(halve(images), projections, halve(frustum.rays), disparity_at(places, frustum))
    features = cost_volume.describe(swept, [evenly, by_closeness])
    features = torch.cat([features, (2 * places - 1).expand_as(features[:, :1])], 1)
    trust = (swept.seen + 0.01) * evenly  # never quite 0, as the loss divides by its sum
    return Planes(features, swept.colours, trust)


class DepthNetwork(nn.Module):
    """A cost volume's features [B, C, D, h / 2, w / 2] to a logit for each disparity of each pixel, [B, D, h, w].

    Here h x w are a sweep's own pixels, which for the first are half the target's.
    """

    def __init__(self, features: int, widths: list[int], stride: tuple[int, int, int], cost_gain: float) -> None:
        super().__init__()
        self.cost_gain = cost_gain
        self.lift = nn.Linear(features, widths[0])
        self.unet = UNet(widths, stride)
        self.to_logits = nn.Linear(widths[0], 4)  # one for each pixel of a cell
        self.to_logits.weight.data *= 0.1  # so that it starts as a plain sweep, which trusts the cost

    def forward(self, features: Tensor) -> Tensor:
        # Channels are last in memory. Disparities are the last axis, as a CPU convolves a lone volume ten times more
        # slowly if its first axis is short.
        features = features.permute(0, 3, 4, 2, 1)  # [B, h / 2, w / 2, D, C]
        hidden = self.unet(self.lift(features).relu().movedim(-1, 1)).movedim(1, -1)
        cost = features[..., cost_volume.COST, None]  # how much the inputs disagree
        logits = LOGIT_GAIN * self.to_logits(hidden).float() - self.cost_gain * cost  # [B, h / 2, w / 2, D, 4]
        return F.pixel_shuffle(logits.permute(0, 3, 4, 1, 2), 2)[:, :, 0]


class InputNetwork(nn.Module):
    """Weighs each input at each candidate, beside the others, as IBRNet does (Wang et al. 2021)."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.lift = nn.Linear(features, width)
        self.from_own = nn.Linear(width, width)
        self.from_all = nn.Linear(width, width, bias=False)
        self.to_logit = nn.Linear(width, 1, bias=False)

    def forward(self, features: list[Tensor], shares: Tensor) -> tuple[Tensor, Tensor]:
        """Better `shares` [B, V, K, h / 2, w / 2], and a summary [B, C, K, h / 2, w / 2] of features of that shape."""
        shares = shares[..., None]
        hidden = self.lift(torch.stack(features, -1)).relu_()
        consensus = (shares * hidden).sum(1, keepdim=True)
        hidden = (self.from_own(hidden) + self.from_all(consensus)).relu_()
        shares = (2 * self.to_logit(hidden).float() + shares.log()).softmax(1)
        return shares[..., 0], (shares * hidden).sum(1).movedim(-1, 1)


class Blender(nn.Module):
    """Weighs the inputs' pictures of the target against each other, pixel by pixel, and corrects the result."""

    def __init__(self, width: int, view_clues: int, pixel_clues: int) -> None:
        super().__init__()
        self.from_view = nn.Conv2d(8 + view_clues, width, 3, padding=1)  # 8 come from the colours and the prior
        self.context = nn.Sequential(
            nn.Conv2d(width + 3 + pixel_clues, 2 * width, 2, stride=2),
            nn.ReLU(),
            UNet([2 * width, 3 * width, 4 * width], (2, 2)),
            nn.Conv2d(2 * width, 4 * width, 1),
            nn.PixelShuffle(2),
        )
        self.mix = nn.Linear(width, width)
        self.to_logit = nn.Linear(width, 1)
        to_colour = nn.Conv2d(width, 3, 3, padding=1, bias=False)
        to_colour.weight.data *= 0.05
        self.correct = nn.Sequential(nn.Conv2d(width + 3, width, 3, padding=1), nn.ReLU(), to_colour)

    def forward(self, colours: Tensor, log_prior: Tensor, view_clues: Tensor, pixel_clues: Tensor) -> Tensor:
        """An image [B, 3, h, w] from `colours` [B, V, 3, h, w].

        `log_prior` is [B, V, 1, h, w], `view_clues` [B, V, C, h, w] and `pixel_clues` [B, C, h, w].
        """
        prior = log_prior.softmax(1)
        mean = (prior * colours).sum(1, keepdim=True)
        centred = 3 * mean - 1.5  # this and the other gains bring each feature to about 1
        deviation = colours - mean
        distance = log_scale(deviation.square().sum(2, keepdim=True))
        views = torch.cat([8 * deviation, distance, 2 * prior, centred.expand_as(colours), view_clues], 2)
        hidden = self.from_view(views.flatten(0, 1).contiguous(memory_format=torch.channels_last)).relu_()
        hidden = hidden.movedim(1, -1).unflatten(0, colours.shape[:2])  # [B, V, h, w, C]

        pooled = (hidden * prior.movedim(2, -1)).sum(1)
        summary = torch.cat([pooled, centred[:, 0].movedim(1, -1), pixel_clues.movedim(1, -1)], -1)
        context = self.context(summary.movedim(-1, 1)).movedim(1, -1)
        hidden = (self.mix(hidden) + context[:, None]).relu_()
        weights = (3 * self.to_logit(hidden).float() + log_prior.movedim(2, -1)).softmax(1)  # [B, V, h, w, 1]
        blend = (weights.movedim(-1, 2) * colours).sum(1)

        detail = 8 * (blend - blur(blur(blend)))  # which interpolation and averaging have weakened
        summary = torch.cat([(weights * hidden).sum(1), detail.movedim(1, -1)], -1)
        return blend + self.correct(summary.movedim(-1, 1)).float() / 4


class Candidates(NamedTuple):
    """What the first sweep hands to the second. Each tensor ends in h / 2 and w / 2."""

    disparity: Tensor  # [B, K, ...]
    log_prior: Tensor  # [B, K, ...]
    surface: Tensor  # [B, 1, ...]: the expected disparity
    offset: Tensor  # [B, K, ...]: from that surface, in pixels of parallax, compressed by asinh
    roughness: Tensor  # [B, K, ...]: the same, from a smoothed surface
    speed: Tensor  # [B, V, 1, ...]: each input's parallax, in pixels for each unit of disparity
    past_solid: Tensor  # [B, V, K, ...]: whether each input sees the candidate, if the surface is a solid's front,
    past_sheet: Tensor  # and if it is a thin sheet


class Cascade(nn.Module):
    """Sweep planes at half size, test each pixel's likely depths at full size, then blend what the inputs show."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        width = args.channels
        # A weighting is a set of weights over the inputs. Both sweeps are summed up evenly and by the inputs' closeness
        # to the target, and the second also by their visibility.
        coarse_features = cost_volume.width(weightings=2) + 1  # and the plane's place
        input_features = cost_volume.INPUT_FEATURES + 2  # and the two visibilities
        fine_features = cost_volume.width(weightings=3) + 3 + width  # and three of `Candidates`, and a summary
        self.coarse = DepthNetwork(coarse_features, [width, 2 * width, 3 * width], (2, 2, 2), cost_gain=4)
        self.inputs = InputNetwork(input_features, width)
        self.fine = DepthNetwork(fine_features, [width, 2 * width], (2, 2, 1), cost_gain=1)
        self.blender = Blender(width, view_clues=4, pixel_clues=5)  # as listed in `blend`

    def places(self, frustum: Frustum) -> Tensor:
        """Of the first sweep's planes, [D, 1, 1]."""
        return ramp(self.args.planes, 0, 1, frustum.far.device)[:, None, None]

    def forward(self, crops: Crops) -> Rendering:
        planes = sweep_planes(crops.frustum, self.places(crops.frustum))
        log_probability = self.coarse(planes.features).log_softmax(1)
        return Rendering(self.finish(log_probability.detach(), crops.frustum), log_probability, planes)

    def render(self, frustum: Frustum) -> Tensor:
        """The same image in less memory, as it sweeps a few planes at a time and keeps only their features."""
        features = [sweep_planes(frustum, few).features for few in self.places(frustum).split(4)]
        return self.finish(self.coarse(torch.cat(features, 2)).log_softmax(1), frustum)

    def finish(self, log_probability: Tensor, frustum: Frustum) -> Tensor:
        """The image [B, 3, h, w], by a second sweep at full size through each pixel's likely disparities."""
        images, projections = ready_to_warp(frustum)
        candidates = self.propose(log_probability, frustum)
        swept = cost_volume.sweep(images, projections, frustum.rays, double(candidates.disparity))
        probability, shares = self.weigh(swept, candidates, frustum)
        return self.blend(swept, probability, shares, candidates, frustum)

    def propose(self, log_probability: Tensor, frustum: Frustum) -> Candidates:
        """K disparities for each pixel, from the first sweep's distribution p over the planes.

        They stand at quantiles of sqrt(p), so that a second surface gets some too. A prior of sqrt(p) then restores p.
        """
        planes = disparity_at(self.places(frustum), frustum)
        surface = (log_probability.exp() * planes).sum(1, keepdim=True)
        log_sqrt_p = log_probability / 2
        places = cost_volume.quantiles(log_sqrt_p.softmax(1), self.args.candidates)
        disparity = disparity_at(places, frustum)
        log_prior = cost_volume.interpolate(log_sqrt_p, places)

        _, by_closeness = cost_volume.weightings(frustum.positions, frustum.presence)
        motion = cost_volume.parallax(surface, halve(frustum.rays), frustum.positions, frustum.focal)
        speed = motion.norm(dim=2, keepdim=True)
        usual_speed = (by_closeness * speed).sum(1)
        offset = ((disparity - surface) * usual_speed).asinh()
        roughness = ((disparity - blur(surface)) * usual_speed).asinh()
        past_solid, past_sheet = cost_volume.visibility(surface, disparity, motion)
        return Candidates(disparity, log_prior, surface, offset, roughness, speed, past_solid, past_sheet)

    def weigh(self, swept: Sweep, candidates: Candidates, frustum: Frustum) -> tuple[Tensor, Tensor]:
        """Each candidate's probability [B, K, h, w], and each input's share [B, V, K, h, w] of its colour."""
        evenly, by_closeness = cost_volume.weightings(frustum.positions, frustum.presence)
        # An input that seems hidden keeps a little weight, as the first surface may be wrong.
        by_visibility = by_closeness * (0.03 + candidates.past_solid) * (0.3 + 0.7 * candidates.past_sheet)
        guess = F.normalize((halve(swept.seen) + 1e-3) * by_visibility, p=1, dim=1)
        about_inputs = [*cost_volume.describe_inputs(swept, guess), candidates.past_solid, candidates.past_sheet]
        shares, summary = self.inputs(about_inputs, guess)

        costs = cost_volume.describe(swept, [evenly, by_closeness, by_visibility])
        prior = candidates.log_prior.clamp(min=-5) / 1.5 + 1  # on a scale of about -2 to 1
        about_candidates = torch.stack([prior, candidates.offset, candidates.roughness], 1)
        logits = self.fine(torch.cat([costs, about_candidates, summary], 1))
        return (logits + double(candidates.log_prior)).softmax(1), double(shares)

    def blend(
        self, swept: Sweep, probability: Tensor, shares: Tensor, candidates: Candidates, frustum: Frustum
    ) -> Tensor:
        """Make each input's picture of the target, and hand those to the blender with clues to how good they are."""
        evenly, by_closeness = cost_volume.weightings(frustum.positions, frustum.presence)
        far = frustum.far.view(-1, 1, 1, 1)
        joint = shares * probability[:, None] + 1e-9  # [B, V, K, h, w]: of an input and a candidate
        total = joint.sum(2, keepdim=True)
        colours = (swept.colours * (joint / total)[:, :, None]).sum(3)

        sight = torch.stack([swept.seen, double(candidates.past_solid), double(candidates.past_sheet)], 2)
        seen, visible = (sight * probability[:, None, None]).sum(3).split([1, 2], 2)
        sweep_length = double(candidates.speed) * (1 - far[:, None])  # in pixels
        view_clues = torch.cat([seen, visible, (sweep_length / 16).asinh()], 2)
        offset = double(candidates.offset)
        pixel_clues = [
            (probability * offset).sum(1, keepdim=True),  # how far the second sweep moved the surface,
            ((probability * offset**2).sum(1, keepdim=True) + 0.1).log(),  # and how unsure it is
            (seen * by_closeness).sum(1),
            cost_volume.coverage(seen * evenly),
            double((candidates.surface - far) / (1 - far)),
        ]
        # The shares already shun what an input does not see; a weak power of `seen` softens the seams at its edges.
        log_prior = total.log() + 0.3 * (seen + 1e-3).log() + frustum.presence.log()[..., None, None, None]
        return self.blender(colours, log_prior, view_clues, torch.cat(pixel_clues, 1))


# ---- Loss and optimizer ----------------------------------------------------------------------------------------------


def make_model(config: ModelConfig) -> SRT | Cascade:
    return Cascade(config.args) if config.model_type == "cascade" else SRT(config)


def surprise(log_probability: Tensor, planes: Planes, truth: Tensor) -> Tensor:
    """How a photo [B, 3, h, w] teaches depth: -log sum_d p(d) L(d), for each pixel [B, 1, h / 2, w / 2].

    L(d) = (the inputs' mean of 1 / error)^2 is high if any input shows the true colours on plane d, and is flat where
    the photo has no texture.
    """
    errors = (planes.colours - halve(truth)[:, None, :, None]).square().sum(2)  # [B, V, D, h / 2, w / 2]
    errors = (errors + blur(errors)) / 2 + NOISE
    log_likelihood = 2 * ((planes.trust / errors).sum(1) / planes.trust.sum(1)).log()
    log_likelihood = log_likelihood - log_likelihood.amax(1, keepdim=True)
    return -(log_probability + log_likelihood).logsumexp(1, keepdim=True)


def cascade_loss(rendering: Rendering, crops: Crops) -> dict[str, Tensor]:
    """The logarithm of each crop's error, as in a mean of PSNRs, and a term that teaches the first sweep."""
    truth, usable = (crops.truth.movedim(-1, 1) / 255).split([3, 1], 1)
    share = usable.mean((1, 2, 3)).clamp(min=1e-3)
    mse = ((rendering.image - truth).square() * usable).mean((1, 2, 3)) / share
    floor = 2e-3  # about a photo's error, so that crops that are much easier do not count for much more
    depth_loss = (surprise(rendering.log_probability, rendering.planes, truth) * halve(usable)).mean()
    depth_weight = 0.3  # any value would do: the first sweep has no other gradient, and the optimizer rescales it
    loss = (mse + floor).log().mean() + depth_weight * depth_loss
    return {"loss": loss, "mse": mse.mean(), "depth_loss": depth_loss}


def perceptual_loss(predicted: Any, batch: Batch | Crops, training: TrainingConfig) -> Tensor:
    """The mean LPIPS of the crops, or of the squares that a transformer's patches form."""
    if isinstance(batch, Crops):
        images = predicted.image.movedim(1, -1)
        truth, usable = (batch.truth / 255).split([3, 1], -1)
    else:
        images = patches.join_squares(predicted[..., :3])
        truth = patches.join_squares(batch.colours / 255)
        usable = None
    with autocast(training, truth.device):
        return load_lpips(training.vgg, truth.device)(images, truth, usable).mean()


def reconstruction_loss(predicted: Any, batch: Batch | Crops) -> dict[str, Tensor]:
    if isinstance(batch, Crops):
        return cascade_loss(predicted, batch)
    return {"loss": F.mse_loss(predicted, batch.colours / 255)}


def compute_loss(predicted: Any, batch: Batch | Crops, training: TrainingConfig) -> dict[str, Tensor]:
    """Means over the batch. "loss" is minimised, and every entry is logged."""
    losses = reconstruction_loss(predicted, batch)
    if training.perceptual_weight:
        losses["perceptual"] = perceptual_loss(predicted, batch, training)
        losses["loss"] = losses["loss"] + training.perceptual_weight * losses["perceptual"]
    return losses


def hidden_matrices(model: SRT | Cascade) -> list[Tensor]:
    """The weights that Muon takes. They go by their shape or their module's class, never by their name."""
    if isinstance(model, Cascade):  # all but the layers that read or write a few numbers
        weights: list[Tensor] = [weight for weight in model.parameters() if weight.ndim > 1]
        return [weight for weight in weights if min(len(weight), weight[0].numel()) >= 16]
    parts: list[nn.Module] = [module for module in model.modules() if isinstance(module, Block)]
    if isinstance(model.decoder, SweepDecoder):
        parts.append(model.decoder.mlp)
    return [weight for part in parts for weight in part.parameters() if weight.ndim == 2]


def make_optimizer(model: SRT | Cascade, training: TrainingConfig) -> Optimizer:
    decay = 0.0 if training.noadamW else 0.01
    if training.muon:
        return Muon(model.parameters(), hidden_matrices(model), weight_decay=decay, betas=(0.9, 0.95))
    return torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)


def autocast(training: TrainingConfig, device: torch.device) -> torch.autocast:
    enabled = training.mixed_prec and device.type == "cuda"
    lacks_bf16 = enabled and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.float16 if lacks_bf16 else torch.bfloat16, enabled)


# ---- Evaluation, pictures and export ---------------------------------------------------------------------------------


@torch.no_grad()
def render(model: SRT, views: Views, targets: Cameras, config: Config, chunk: int = 8192) -> Tensor:
    """Full images [V, H, W, 3] from `targets`. The scene is encoded once, and decoded `chunk` pixels at a time."""
    height, width = targets.size[0].tolist()
    size = model.query_size
    device = views.images.device
    parts = cameras.pixel_grid(height, width, size, device).split(max(chunk // size**2, 1))
    images = []
    with autocast(config.training, device):
        scene = model.eval().encode(views.images[None], take(views.inputs, None))
        for view in range(len(targets.size)):
            target = take(targets, (None, slice(view, view + 1)))  # with B and V of 1
            colours = torch.cat([model.decode(scene, target, part[None, None])[0, 0] for part in parts])
            images.append(patches.join(colours, height, width, size))
    return torch.stack(images)[..., :3].clamp(0, 1)


@torch.no_grad()
def score_scene(
    model: SRT, views: Views, config: Config, device: torch.device, full_scale: bool, card: Scorecard | None = None
) -> dict[str, float]:
    """Means over a scene's target images: on all their pixels, or on a fixed sample. `card` gets each one's scores."""
    card = card or Scorecard()
    if full_scale:
        on_device = to_device(views, device)
        predicted = render(model, on_device, on_device.targets, config)
        truth = on_device.target_images / 255
    else:
        example = sample_queries(views, config.data.num_points, model.query_size, random_for("eval", views.name))
        batch = to_device(take(example, None), device)
        with autocast(config.training, device):
            predicted = model.eval()(batch)[0, ..., :3].clamp(0, 1)
        truth = batch.colours[0] / 255
    mean_colour = (views.images.to(device) / 255).mean((0, 1, 2))
    rows = metrics.scores_by_image(predicted, truth, mean_colour, with_ssim=full_scale, lpips=card.lpips)
    for target, place in enumerate(views.places):
        card.add(place, rows[target], predicted[target], truth[target], scene=views.name, view=place[1])
    return ranks.mean_of(rows)


def evaluate(
    model: Any,
    scenes: Scenes | Captures,
    config: Config,
    device: torch.device,
    max_eval: int | None,
    full_scale: bool,
    verbose: bool = False,
    card: Scorecard | None = None,
) -> dict[str, float]:
    """Means over all target images. Scenes go through one at a time, so a score cannot depend on the ranks."""
    if isinstance(scenes, Captures):
        return evaluate_captures(model, scenes, config, max_eval, verbose, card)
    indices = ranks.my_share(scenes.chosen(max_eval))
    loaded = progress(fixed_views(scenes, indices, config, config.training.num_workers), "evaluating", len(indices))
    rows = [score_scene(model, views, config, device, full_scale, card) for views in until_stopped(loaded)]
    return ranks.mean_across_ranks(rows)


def labelled_inputs(views: Views) -> list[tuple[str, Tensor]]:
    return [(f"input {number}", image) for number, image in enumerate(views.images, 1)]


def visualize(
    model: Any, scenes: Scenes | Captures, config: Config, device: torch.device, max_eval: int | None
) -> Image | None:
    """A row for each of up to four scenes: its inputs, then truth beside prediction for two targets."""
    if ranks.rank() > 0:
        return None
    if isinstance(scenes, Captures):
        return visualize_captures(model, scenes, config, max_eval)
    rows = []
    for views in until_stopped(fixed_views(scenes, scenes.chosen(min(max_eval or 4, 4)), config)):
        views = to_device(views, device)
        predictions = render(model, views, take(views.targets, slice(2)), config)
        row = labelled_inputs(views)
        for truth, predicted in zip(views.target_images[:2], predictions, strict=True):
            score = metrics.psnr((predicted - truth / 255).square().mean())
            row += [("truth", truth), (f"predicted {score:.1f} dB", predicted)]
        rows.append(row)
    return pictures.grid(rows) if rows and not ranks.signals_received else None


def animation_cameras(views: Views, is_video: bool, frames: int = 36) -> Cameras:
    """An orbit or, for a video, the way from the first input to the last and back."""
    poses = torch.cat([views.inputs.world_to_camera, views.targets.world_to_camera])
    last = max(len(views.images) - 1, 1)  # a lone input goes to the first target
    path = camera_paths.there_and_back(poses[0], poses[last], frames) if is_video else camera_paths.orbit(poses, frames)
    return take(views.targets, [0] * frames)._replace(world_to_camera=path)


def export_renders(
    model: Any, scenes: Scenes | Captures, config: Config, device: torch.device, count: int | None, folder: Path
) -> None:
    """An animation for each of `count` scenes, or of four."""
    if isinstance(scenes, Captures):
        export_films(model, scenes, config, count, folder)
        return
    for number, index in progress(ranks.my_share(list(enumerate(scenes.chosen(count or 4)))), "rendering"):
        views = next(fixed_views(scenes, [index], config), None)
        if views is None:
            continue
        targets = animation_cameras(views, is_video=config.data.dataset == "re10k")
        frames = render(model, to_device(views, device), to_device(targets, device), config)
        sheets = [pictures.grid([[*labelled_inputs(views), ("predicted", frame)]]) for frame in frames]
        file = pictures.beside_other_sizes(folder / f"{number}_{file_name(views.name)}.gif", sheets[0])
        pictures.save_animation(file, sheets)
        print(f"wrote {file}", flush=True)


# ---- Evaluation, pictures and export: captures -----------------------------------------------------------------------


def load_model(path: Path | str, device: torch.device | str = "cpu") -> Any:
    """The model in a checkpoint of this script."""
    stored = read_torch_file(Path(path))
    check_format(stored, Path(path))
    model = make_model(convert(ModelConfig, stored["config"]["model"], "model"))
    load_state(model, stored["model"], Path(path))
    return model.to(device).eval()


def spans(length: int, longest: int) -> list[tuple[range, slice]]:
    """Windows of at most `longest` pixels along a side, and the part of each that is far enough from a cut to keep."""
    end = length + -length % STRIDE
    found = []
    done = 0
    while done < length:
        start = max(done - REACH, 0)
        stop = min(start + longest, end)
        keep_to = length if stop == end else stop - REACH
        found.append((range(start, stop), slice(done - start, keep_to - start)))
        done = keep_to
    return found


@torch.no_grad()
def render_shot(model: Cascade, capture: PosedCapture, shot: Shot, tile: int = 576) -> Tensor:
    """A full image [H, W, 3]. It is made in tiles, which bound the memory and change nothing."""
    require(tile % STRIDE == 0 and tile > 2 * REACH, f"a tile must be a multiple of {STRIDE}, and above {2 * REACH}")
    device = next(model.parameters()).device
    height, width = shot.camera.size
    strips = []
    for rows, kept_rows in spans(height, tile):
        tiles = []
        for columns, kept_columns in spans(width, tile):
            frustum = to_device(take(cut_frustum(capture, shot, rows, columns), None), device)
            tiles.append(model.eval().render(frustum)[0, :, kept_rows, kept_columns])
        strips.append(torch.cat(tiles, 2))
    return torch.cat(strips, 1).movedim(0, -1).clamp(0, 1)


def predict_photo(model: Cascade, capture: PosedCapture, number: int, config: Config) -> tuple[Tensor, list[int]]:
    """A photo as the model makes it from the nearest others, on the CPU, and those others."""
    camera = capture.cameras[number]
    shot = capture.shot(camera, config.data.num_input_views, without=number)
    with autocast(config.training, next(model.parameters()).device):
        return render_shot(model, capture, shot).cpu(), shot.inputs.tolist()


def score_photo(
    model: Cascade, capture: PosedCapture, number: int, config: Config, card: Scorecard | None = None, index: int = 0
) -> dict[str, float]:
    """The scores of one photo, which `card` gets too. `index` is the capture's number in its split."""
    card = card or Scorecard()
    predicted, inputs = predict_photo(model, capture, number, config)
    photo, *others = (torch.from_numpy(capture.view(each).image) / 255 for each in (number, *inputs))
    nearest = pictures.resized(others[0][..., :3], photo.shape[:2])
    mean_colour = torch.stack([image[..., :3].mean((0, 1)) for image in others]).mean(0)

    predicted, photo, nearest = (
        metrics.without_border(x, config.data.eval_border) for x in (predicted, photo, nearest)
    )
    truth, usable = photo.split([3, 1], -1)
    guesses = {"psnr_nearest": nearest, "psnr_mean_colour": mean_colour}
    scores = metrics.masked_scores(predicted, truth, usable, guesses, lpips=card.lpips)
    names = {"scene": Path(capture.name).absolute().name, "view": capture.photos[number].name}
    card.add((index, number), scores, predicted * usable, truth * usable, **names)
    return scores


def evaluate_captures(
    model: Cascade,
    captures: Captures,
    config: Config,
    max_eval: int | None,
    verbose: bool = False,
    card: Scorecard | None = None,
) -> dict[str, float]:
    """The mean over captures of the mean over each one's held-out photos, on all their pixels."""
    require(not captures or captures.hold_out_every, "data.hold_out_every is 0, so there is no photo to score")
    rows = []
    for index, capture, targets in until_stopped(captures.for_this_rank(max_eval)):
        views = []
        for number in until_stopped(progress(targets, captures.name(index))):
            with captures.skipping_faults(index):
                views.append(score_photo(model, capture, number, config, card, index))
        mean = ranks.mean_of(views)
        rows += views if captures.is_one_capture else [mean]
        if verbose and mean and not captures.is_one_capture:
            print(f"{printable(captures.name(index))}  {format_scores(mean)}", flush=True)
    return ranks.mean_across_ranks(rows)


def visualize_captures(model: Cascade, captures: Captures, config: Config, max_eval: int | None) -> Image | None:
    """A row for each of up to four captures: the nearest input, the truth and the prediction."""
    rows = []
    for index in until_stopped(iter(captures.chosen(min(max_eval or 4, 4)))):
        with captures.skipping_faults(index):
            capture = captures.open(index)
            targets = capture.pool if captures.is_training or not len(capture.held_out) else capture.held_out
            number = targets[len(targets) // 2]
            predicted, inputs = predict_photo(model, capture, number, config)
            nearest = torch.from_numpy(capture.view(inputs[0]).image[..., :3])
            truth, usable = (torch.from_numpy(capture.view(number).image) / 255).split([3, 1], -1)
            score = metrics.masked_scores(predicted, truth, usable, {}, with_ssim=False).get("psnr", math.nan)
            rows.append([("nearest input", nearest), ("truth", truth), (f"predicted {score:.1f} dB", predicted)])
    return pictures.grid(rows) if rows and not ranks.signals_received else None


def export_films(model: Cascade, captures: Captures, config: Config, max_eval: int | None, folder: Path) -> None:
    """For each capture, its held-out views and a film along a path among its cameras."""
    data = config.data
    written = 0
    for index, capture, targets in captures.for_this_rank(max_eval):
        place = folder / captures.export_name(index)
        for number in progress(targets, f"{captures.name(index)}: views"):
            with captures.skipping_faults(index):
                predicted, _ = predict_photo(model, capture, number, config)
                name = f"{number:04d}_{file_name(Path(capture.photos[number].name).stem)}.png"
                pictures.save_picture(place / name, pictures.to_pillow(predicted))
                written += 1
        if captures.is_one_capture and ranks.rank() > 0:
            continue
        if data.film_frames:
            with captures.skipping_faults(index), autocast(config.training, next(model.parameters()).device):
                shots = capture.film(data.film_frames, data.num_input_views)
                title = f"{captures.name(index)}: film"
                frames = (render_shot(model, capture, shot) for shot in progress(shots, title))
                save_film(place / f"film_{len(shots)}_frames.mp4", frames, shots[0].camera.size)
                written += 1
        if place.exists():
            print(f"wrote {printable(str(place))}", flush=True)
    require(ranks.any_rank(written > 0), "nothing could be rendered")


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
    add("--render", action="store_true", help="write films of scenes, and exit")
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


def protocol(data: DataConfig, args: argparse.Namespace) -> dict[str, Any]:
    """What must be equal, besides the data, for two models' scores to be compared."""
    if data.dataset == "captures":
        keys = ["num_input_views", "max_side", "hold_out_every", "eval_border"]
    else:
        keys = ["num_input_views", "num_target_views", "downsample"]
        keys += {"demo": ["image_size"], "re10k": ["image_size", "frame_gap"], "nmr": ["every_input"]}.get(
            data.dataset, []
        )
        keys += [] if args.full_scale else ["num_points"]
    full_scale = args.full_scale or data.dataset == "captures"
    return {"full_scale": full_scale, "max_eval": args.max_eval} | {f"data.{key}": getattr(data, key) for key in keys}


def use_checkpoint(model: Any, config: Config, args: argparse.Namespace, device: torch.device, folder: Path) -> None:
    """--render and --eval-only."""
    split = "test" if args.test else "val"
    lpips = load_lpips(config.training.vgg, device) if args.lpips else None
    take_all = args.checkpoint is not None  # weights from elsewhere have no split of their own in a flat folder
    held_out = open_data(config.data, split, take_all=take_all)
    path = args.checkpoint or folder / "model.pt"
    stored = load_weights(model, path, config, gta.translate_checkpoint, partial=args.partial)
    if isinstance(held_out, Captures):
        if held_out.is_one_capture:
            held_out.check_some()
        held_out.warn_of_trained(stored["data_files"], args.max_eval)
    if args.render:
        export_renders(model, held_out, config, device, args.max_eval, folder / "render")
    if args.eval_only:
        card = Scorecard(lpips, folder if args.save_images else None)
        scores = evaluate(model, held_out, config, device, args.max_eval, args.full_scale, verbose=True, card=card)
        require(scores, "nothing could be scored")
        data = fingerprint_held_out(held_out.files, held_out.contents())
        about = Evaluation(Path(__file__).stem, config, path, stored, split, data, protocol(config.data, args))
        keep(card, scores, about, folder)
        ranks.say(json_row(stored["it"], stored["t"], split, scores))


def count_items(held_out: Scenes | Captures) -> int:
    """Of those that --max-eval counts."""
    return held_out.count_items() if isinstance(held_out, Captures) else len(held_out)


def check_data(train_set: Scenes | Captures, held_out: Scenes | Captures, config: Config, full_scale: bool) -> None:
    """Unusable data should fail now, not at the first evaluation."""
    views: Any = None
    for scenes in filter(len, (held_out, train_set)):
        if isinstance(scenes, Captures):
            scenes.check_some()
        else:
            first_few = fixed_views(scenes, range(min(len(scenes), 16)), config)
            views = next(first_few, None)
            require(views, f"none of the first scenes in {config.data.path} can be read")
    if isinstance(train_set, Captures):  # they have no distance to set, and are always scored on all pixels
        return
    if config.model.model_type == "fast" and config.data.dataset != "re10k":  # a video's cameras do not converge
        poses = torch.cat([views.inputs.world_to_camera, views.targets.world_to_camera])
        camera_paths.check_distance(poses.numpy(), config.model.args.camera_distance)
    require(full_scale or config.training.model_selection_metric != "ssim", "selecting by ssim needs --full-scale")


def main() -> None:
    args = parse_args()
    config = load_config(Config, args.config, args.overrides, args.datapath, args.seed, gta.translate_config)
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
    model = make_model(config.model).to(device)
    describe_model(model, args.print_model)
    if args.eval_only or args.render:
        use_checkpoint(model, config, args, device, folder)
        return

    require(args.lpips or training.model_selection_metric != "lpips", "selecting by lpips needs --lpips")
    if args.lpips or training.perceptual_weight:
        load_lpips(training.vgg, device)  # so that a failed download shows now
    train_set = open_data(config.data, "train")
    if args.speed_test:
        for_each_rank = max(training.batch_size // args.speed_test // ranks.world_size(), 1)
        training.batch_size = for_each_rank * ranks.world_size()
    batch_at = partial(make_batch, train_set, config, ranks.my_slots(training.batch_size))
    optimizer = make_optimizer(model, training)
    scaler = GradScaler(device.type, enabled=autocast(training, device).fast_dtype == torch.float16)
    if args.speed_test:
        step = partial(train_step, wrap_model(model, training, device), optimizer, scaler, config)
        batches = prefetch(batch_at, range(sys.maxsize), training.num_workers, device)
        speed_test(step, batches, training, device, folder, model, args.profile)
        return

    held_out = open_data(config.data, split, needed=False)  # a download may not have reached it yet
    ranks.say(f"data: {len(train_set):,} train and {len(held_out):,} {split} scenes")
    check_data(train_set, held_out, config, args.full_scale)
    epoch_size = len(train_set) * (CROPS_AN_EPOCH if isinstance(train_set, Captures) else 1)

    # If the folder holds a run, this restores its model, optimizer and scaler.
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "scaler": scaler}
    run = Run(folder, Path(__file__).stem, config, train_set.files, data_contents=train_set.contents(), **parts)
    full_scale = args.full_scale or isinstance(held_out, Captures)
    run.score_on(held_out.files, count_items(held_out), held_out.contents(), full_scale=full_scale)
    if args.checkpoint and not run.resumed:
        load_weights(model, args.checkpoint, config, gta.translate_checkpoint, partial=args.partial)
    start = run.it
    end = max(start, training.max_it if args.exit_after is None else args.exit_after)
    log = Log(run, end)
    has_finished = start == end and log.has_scores(split) and log.has_pictures()
    if has_finished and not (args.evalnow or args.visnow):
        run.check_last_steps()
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
            log.training(epoch=it * training.batch_size / epoch_size, lr=get_lr(max(it - 1, 0), training))
        if stop or last or validate or draw or backup or due(it, training.checkpoint_every):
            run.save(backup, final=stop or last)  # first, so that a death during the evaluation loses nothing
        if validate and not stop:
            card = Scorecard(load_lpips(training.vgg, device) if args.lpips else None)
            scores = evaluate(model, held_out, config, device, args.max_eval, args.full_scale, card=card)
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
