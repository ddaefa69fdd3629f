"""Procedural captures, ray-traced from a seed. They look like nothing real, but are photographed as real things are.

Every surface is a piece of a quadric with a texture, and perhaps a cut-out. A scene is seen along +z from near the
origin, with y down, and its subject is 1 away.
"""

import io
import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFilter

from common.core.loader import random_for
from common.formats.capture import Capture, Photo
from common.geometry.camera_paths import looking_at
from common.geometry.cameras import Camera

VIEWS = 6
SIDE = 256  # of a texture or a cut-out
PATTERNS = 400  # of each, which all scenes share
SOFTENING = 6  # a texture has a copy that is so many times coarser, for where it would alias


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _turn(angles: ArrayLike) -> np.ndarray:
    """The matrix of a rotation vector."""
    return torch.linalg.matrix_exp(torch.tensor(np.cross(np.eye(3), np.array(angles)))).numpy()


def _rotation(rng: Generator, spread: float) -> np.ndarray:
    """By a normal angle about each axis."""
    return _turn(rng.normal(0, spread, 3))


def _spin(rng: Generator) -> np.ndarray:
    """By any angle about z."""
    return _turn([0, 0, rng.uniform(0, 2 * math.pi)])


# ---- Textures and cut-outs -------------------------------------------------------------------------------------------


def _noise(rng: Generator, slope: float, stretch: float = 1) -> np.ndarray:
    """[SIDE, SIDE], of variance 1, whose amplitudes fall with this power of the frequency."""
    frequency = np.hypot(stretch * np.fft.fftfreq(SIDE)[:, None], np.fft.rfftfreq(SIDE))
    noise = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((SIDE, SIDE))) / (frequency + 2 / SIDE) ** slope)
    return (noise - noise.mean()) / noise.std()


def _shade(rng: Generator, tint: float) -> tuple[int, ...]:
    return tuple((128 + rng.normal(0, 45) + rng.normal(0, tint, 3)).clip(0, 255).astype(int))


def _dead_leaves(rng: Generator, pen: ImageDraw.ImageDraw, tint: float) -> None:
    """Shapes of all sizes on top of each other, which have the statistics of photos (Lee et al. 2001)."""
    smallest = log_uniform(rng, 2, 12)
    squareness = rng.choice([0, 0.5, 1])
    for _ in range(int(log_uniform(rng, 0.1, 1.5) * 20_000 / smallest**2)):
        half = smallest * rng.uniform(1e-3, 1) ** -0.5 * np.exp(rng.normal(0, 0.5, 2))
        middle = rng.uniform(0, 2 * SIDE, 2)
        draw = pen.rectangle if rng.random() < squareness else pen.ellipse
        draw([*(middle - half), *(middle + half)], _shade(rng, tint))


def _tiles(rng: Generator, pen: ImageDraw.ImageDraw, tint: float) -> None:
    """Bricks, planks or windows. They repeat, so they match at several depths."""
    width, height = log_uniform(rng, 12, 200), log_uniform(rng, 10, 80)
    joint = rng.uniform(0.05, 0.4) * min(width, height, 24)
    stagger = rng.choice([0, 0.5])
    usual = np.array(_shade(rng, tint))
    variety = rng.uniform(0, 0.7)
    for row, column in product(range(int(2 * SIDE / height) + 1), range(-1, int(2 * SIDE / width) + 1)):
        left, top = (column + stagger * (row % 2)) * width, row * height
        colour = usual + variety * (np.array(_shade(rng, tint)) - usual)
        pen.rectangle([left, top, left + width - joint, top + height - joint], tuple(colour.astype(int)))


def _print(rng: Generator, pen: ImageDraw.ImageDraw, tint: float) -> None:
    """Lines of text among plain panels."""
    for _ in range(rng.integers(4, 25)):
        corner = rng.uniform(-50, 2 * SIDE, 2)
        if rng.random() < 0.4:
            pen.rectangle([*corner, *(corner + rng.uniform(5, 200, 2))], _shade(rng, 2 * tint))
            continue
        lines = ["".join(rng.choice(list("etaoinshrdlu  HM"), rng.integers(5, 30))) for _ in range(rng.integers(1, 9))]
        pen.text(tuple(corner), "\n".join(lines), _shade(rng, tint), font_size=int(log_uniform(rng, 9, 40)))


def _strokes(rng: Generator, pen: ImageDraw.ImageDraw, tint: float) -> None:
    """Grass, fur or scratches."""
    length = log_uniform(rng, 8, 150)
    heading, spread = rng.uniform(0, math.pi), rng.uniform(0, 1.5)
    for _ in range(int(log_uniform(rng, 2000, 30_000) / length)):
        start, angle = rng.uniform(0, 2 * SIDE, 2), rng.normal(heading, spread)
        end = start + length * np.array([math.cos(angle), math.sin(angle)])
        pen.line([*start, *end], _shade(rng, tint), int(rng.integers(1, 6)))


@lru_cache(PATTERNS)
def _texture(number: int) -> torch.Tensor:
    """[6, SIDE, SIDE]: the logarithm of a factor on a surface's colour, then its softened copy."""
    rng = random_for("texture", number)
    tint = log_uniform(rng, 2, 22)
    canvas = Image.new("RGB", (2 * SIDE, 2 * SIDE), _shade(rng, tint))
    painters = [_dead_leaves, _dead_leaves, _dead_leaves, _tiles, _tiles, _print, _strokes]
    for choice in rng.integers(len(painters), size=rng.choice([0, 1, 1, 1, 2])):
        painters[choice](rng, ImageDraw.Draw(canvas), tint)
    pattern = np.asarray(canvas.reduce(2)).transpose(2, 0, 1) / 90
    grain = _noise(rng, rng.uniform(0.3, 1.6), stretch=rng.choice([1, 1, 6]))
    stains = np.stack([_noise(rng, 1.8) for _ in range(3)])
    pattern = pattern + log_uniform(rng, 0.02, 0.3) * grain + 0.001 * tint * stains
    sharp = torch.tensor(pattern - pattern.mean((1, 2), keepdims=True)).float()
    soft = F.interpolate(F.avg_pool2d(sharp[None], SOFTENING), SIDE, mode="bilinear")[0]
    return torch.cat([sharp, soft])


@lru_cache(PATTERNS)
def _cut_out(number: int) -> torch.Tensor:
    """[1, SIDE, SIDE], positive where a sheet is there: a ragged patch, foliage, twigs or a railing."""
    rng = random_for("cut-out", number)
    y, x = np.indices((SIDE, SIDE)) / (SIDE / 2) - 1
    rim = 1 - np.hypot(x, y)
    kind = number % 5
    if kind <= 1:
        inside = rim - 0.3 + log_uniform(rng, 0.04, 0.2) * _noise(rng, rng.uniform(1.8, 3))
    elif kind == 2:
        inside = _noise(rng, rng.uniform(1.2, 2), rng.choice([1, 3])) + np.minimum(5 * rim - 2, rng.uniform(-1, 0.3))
    elif kind == 3:
        inside = np.minimum(rng.uniform(0.04, 0.2) - np.abs(_noise(rng, rng.uniform(2.5, 3.5))), rim)
    else:
        across, along = log_uniform(rng, 8, 50), log_uniform(rng, 3, 20)
        inside = np.maximum(np.cos(across * x), np.cos(along * y)) - rng.uniform(0.5, 0.95)
    return torch.tensor(inside[None]).float()


def _look_up(image: torch.Tensor, places: np.ndarray) -> np.ndarray:
    """Values [C, N] at places [2, N]. The image spans -1 to 1, and is mirrored beyond."""
    grid = torch.from_numpy(places.astype(np.float32)).T[None, None]
    return F.grid_sample(image[None], grid, padding_mode="reflection", align_corners=False)[0, :, 0].numpy()


# ---- Scenes ----------------------------------------------------------------------------------------------------------


class Material(NamedTuple):
    colour: np.ndarray  # [3]
    texture: int
    contrast: float
    texel: float  # its width, as an angle from the origin
    gloss: float  # how much of its surroundings it mirrors


class Surface(NamedTuple):
    """The points p of the cube from -1 to 1 with squares . p^2 = z for a sheet, and = 1 for a solid."""

    centre: np.ndarray
    axes: np.ndarray  # [3, 3]: of the cube, as columns
    squares: tuple[float, ...]
    material: Material
    is_sheet: bool = True
    cut_out: int | None = None


class Palette(NamedTuple):
    """What a scene's materials have in common."""

    tint: np.ndarray
    saturation: float
    plainness: float  # the share of materials that have hardly any texture
    pixel: float  # as an angle


def _material(rng: Generator, palette: Palette) -> Material:
    colour = log_uniform(rng, 0.13, 0.9) * np.exp(palette.tint + rng.normal(0, palette.saturation * rng.random(), 3))
    contrast = log_uniform(rng, 0.02, 0.25) if rng.random() < palette.plainness else rng.uniform(0.3, 1.3)
    gloss = log_uniform(rng, 0.02, 0.3) * (rng.random() < 0.4)
    return Material(colour, int(rng.integers(PATTERNS)), contrast, palette.pixel * log_uniform(rng, 0.5, 1.8), gloss)


def _box(centre: np.ndarray, axes: np.ndarray, material: Material) -> list[Surface]:
    faces = [np.roll(axes, turn, 1) for turn in range(3)]
    return [Surface(centre + side * face[:, 2], face, (0, 0, 0), material) for face in faces for side in (-1, 1)]


def _thing(rng: Generator, centre: np.ndarray, size: float, upright: np.ndarray, palette: Palette) -> list[Surface]:
    """A cluster of one kind of part: boxes, lumps, rods, leaves or cut-outs."""
    kind = rng.choice(["boxes", "lumps", "rods", "leaves", "cut-outs"], p=[0.25, 0.2, 0.13, 0.12, 0.3])
    material = _material(rng, palette)
    surfaces = []
    for _ in range(rng.integers(8, 25) if kind == "leaves" else rng.integers(1, 5)):
        place = centre + rng.normal(0, 0.6 * size, 3)
        sides = size * np.exp(rng.normal(-0.5, 0.5, 3))
        own = material._replace(colour=material.colour * math.exp(rng.normal(0, 0.2)))
        bend = (*rng.normal(0, 0.4, 2), 0)
        if kind == "boxes":
            surfaces += _box(place, upright * sides * rng.choice([1, 1, 0.15], 3), own)
        elif kind == "lumps":
            surfaces.append(Surface(place, _rotation(rng, 2) * sides, (1, 1, 1), own, is_sheet=False))
        elif kind == "rods":
            radius = palette.pixel * centre[2] * log_uniform(rng, 0.5, 7)
            axes = upright @ _rotation(rng, rng.choice([0, 1])) * [radius, 3 * sides[1], radius]
            surfaces.append(Surface(place, axes, (1, 0, 1), own, is_sheet=False))
        elif kind == "leaves":
            outline = 5 * int(rng.integers(PATTERNS // 5))
            surfaces.append(Surface(place, _rotation(rng, 0.7) * sides * [0.7, 0.3, 0.2], bend, own, cut_out=outline))
        else:
            axes = _rotation(rng, 0.4) @ _spin(rng) * sides * [2.2, 2.2, 0.5]
            surfaces.append(Surface(place, axes, bend, own, cut_out=int(rng.integers(PATTERNS))))
    return surfaces


def _wall(turn: np.ndarray, distance: float, material: Material) -> Surface:
    """It crosses the z axis at `distance`, and has no end."""
    return Surface(np.array([0, 0, distance]), turn * [50 * distance, 50 * distance, 1], (0, 0, 0), material)


def _disparity(wall: Surface, direction: np.ndarray) -> float:
    normal = wall.axes[:, 2]
    return normal @ direction / (normal @ wall.centre)


def _scene(rng: Generator, focal: float, half_view: float, far: float) -> list[Surface]:
    """A room whose back wall is about `far` away, with things from there to a little before the subject."""
    tint = rng.normal(0, 0.08, 3)
    palette = Palette(tint, saturation=rng.uniform(0.03, 0.4), plainness=rng.uniform(0, 0.6), pixel=1 / focal)
    upright = _rotation(rng, rng.choice([0.25, 0.45]))
    backdrop = _material(rng, palette)
    if far > 4 and rng.random() < 0.3:  # a bright sky
        backdrop = backdrop._replace(colour=rng.uniform(1, 1.5) * np.exp(tint), contrast=0.03)
    walls = [_wall(upright, far, backdrop)]
    for _ in range(rng.integers(3)):  # a floor, or a side wall
        lean = _turn([rng.uniform(0.6, 1.3), 0, 0])
        walls.append(_wall(_spin(rng) @ lean, 1 + log_uniform(rng, 0.1, far), _material(rng, palette)))

    things = []
    if rng.random() < 0.4:  # a large subject
        things += _thing(rng, np.array([0, 0, 1.15]), rng.uniform(0.4, 0.7) * half_view, upright, palette)
    usual_size = log_uniform(rng, 0.12, 0.35) * half_view
    for _ in range(int(log_uniform(rng, 3, 28))):
        direction = np.r_[rng.uniform(-1.15, 1.15, 2) * half_view * [1, 0.8], 1]
        behind = max(0.02, *(_disparity(wall, direction) for wall in walls))
        is_on_wall = rng.random() < 0.5
        disparity = behind if is_on_wall else rng.uniform(behind, max(behind, 1.2))
        size = usual_size * math.exp(rng.normal(0, 0.45)) / disparity
        things += _thing(rng, direction / disparity, size, upright, palette)
    return sorted(walls + things, key=lambda surface: surface.centre[2])  # near ones first, so little is drawn twice


# ---- Ray tracing -----------------------------------------------------------------------------------------------------

CUBE = np.array(list(product((-1, 1), repeat=3)))


class Light(NamedTuple):
    direction: np.ndarray
    strength: float
    waves: np.ndarray  # [3, 3]: of soft shadows, through space
    surroundings: int  # the texture that glossy things mirror


def _span(lines: np.ndarray, values: np.ndarray) -> slice:
    """Those of the rising, slightly bent lines [count, length] that reach in among the values."""
    samples = lines[:, [0, lines.shape[1] // 2, -1]]
    first = np.searchsorted(samples.max(1), values.min())
    last = np.searchsorted(samples.min(1), values.max())
    return slice(first, last)


def _window(surface: Surface, camera: Camera, rays: np.ndarray) -> tuple[slice, slice]:
    """The rows and columns whose rays [2, H, W] may meet a surface."""
    height = 1 if not surface.is_sheet else min(np.abs(surface.squares).sum(), 1)
    x, y, z = camera.from_world(surface.centre + CUBE * [1, 1, height] @ surface.axes.T).T
    if z.min() <= 0:
        return slice(None), slice(None)
    return _span(rays[1], y / z), _span(rays[0].T, x / z)


def _colours(surface: Surface, light: Light, points: np.ndarray, eye: np.ndarray, sample: float) -> np.ndarray:
    """[3, N], at points [3, N] of the surface's cube. `sample` is the angle between neighbouring rays."""
    material = surface.material
    axes = surface.axes.astype(np.float32)
    offsets = axes @ points
    world = offsets + surface.centre[:, None].astype(np.float32)
    sight = world - eye[:, None]
    distance = np.sqrt(np.square(sight).sum(0))
    sight /= distance
    normal = 2 * np.array(surface.squares, np.float32)[:, None] * points
    normal[2] -= surface.is_sheet
    normal = np.linalg.inv(axes).T @ normal
    normal /= np.sqrt(np.square(normal).sum(0)) + 1e-12
    facing = -(normal * sight).sum(0)
    normal *= np.sign(facing)
    facing = np.abs(facing)

    texel = material.texel * max(surface.centre[2], 0.5)
    x, y, z = np.linalg.norm(axes, axis=0)[:, None] * points / np.float32(texel * SIDE / 2)
    shift = 7 * material.colour[:2, None]  # any number of its own
    sharp, soft = _look_up(_texture(material.texture), np.stack([x + 0.6 * z, y + 0.4 * z]) + shift).reshape(2, 3, -1)
    footprint = distance * np.float32(sample / texel) / np.sqrt(facing + 0.01)  # in texels
    pattern = soft + (sharp - soft) / (1 + (footprint / 2.5) ** 4)

    lit = 1 + light.strength * (light.direction @ normal) + 0.12 * np.sin(light.waves @ world + 1).sum(0)
    colours = material.colour.astype(np.float32)[:, None] * np.exp(material.contrast * pattern) * lit.clip(0.1)
    if material.gloss:
        mirrored = sight + 2 * facing * normal
        seen = _look_up(_texture(light.surroundings)[3:], mirrored[:2])
        highlight = np.exp(25 * (light.direction @ mirrored - 1))
        colours += material.gloss * (0.5 * np.exp(2 * seen) + 3 * highlight - colours)
    return colours


def trace(surfaces: list[Surface], light: Light, camera: Camera, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Colours [3, H, W] and depths [H, W] along a camera's rays [2, H, W]."""
    eye = camera.camera_to_world[:, 3].astype(np.float32)
    in_camera = np.concatenate([rays, np.ones_like(rays[:1])])
    colours = np.ones_like(in_camera)
    depths = np.full_like(rays[0], 1e4)
    for surface in surfaces:
        rows, columns = _window(surface, camera, rays)
        depth = depths[rows, columns]
        if not depth.size:
            continue
        to_cube = np.linalg.inv(surface.axes)
        start = (to_cube @ (eye - surface.centre))[:, None].astype(np.float32)
        ways = (to_cube @ camera.camera_to_world[:, :3]).astype(np.float32) @ in_camera[:, rows, columns].reshape(3, -1)

        # The quadric is met where a t^2 + 2 b t + c = 0.
        squares = np.array(surface.squares, np.float32)
        a = squares @ ways**2
        b = (squares * start[:, 0] - np.array([0, 0, surface.is_sheet / 2], np.float32)) @ ways
        c = squares @ start[:, 0] ** 2 - (start[2, 0] if surface.is_sheet else 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            q = -b - np.copysign(np.sqrt(b * b - a * c), b)
            roots = (c / q, q / a) if squares.any() else (c / q,)
        for t in roots:
            hits = np.flatnonzero((t > 0.05) & (t < depth.ravel()))
            points = start + t[hits] * ways.take(hits, 1)
            is_there = (np.abs(points) <= 1).all(0)
            if surface.cut_out is not None and is_there.any():
                is_there[is_there] = _look_up(_cut_out(surface.cut_out), points[:2, is_there])[0] > 0
            if is_there.any():
                hits = hits[is_there]
                row, column = np.divmod(hits, depth.shape[1])
                depth[row, column] = t[hits]
                shaded = _colours(surface, light, points.compress(is_there, 1), eye, 1 / camera.pinhole[0])
                colours[:, rows, columns][:, row, column] = shaded
    return colours, depths


# ---- Photographing ---------------------------------------------------------------------------------------------------


def _poses(rng: Generator, step: float) -> np.ndarray:
    """Cameras about `step` apart: on a walk around the subject, or held here and there before it."""
    if rng.random() < 0.5:
        along = np.cumsum(np.exp(rng.normal(-0.4, 0.4, VIEWS)))
        places = np.c_[along - along.mean(), np.zeros((VIEWS, 2))] + rng.normal(0, rng.uniform(0.02, 0.3), (VIEWS, 3))
    else:
        grid = np.array(list(product((-1, 0, 1), (-0.5, 0.5), (0,))))
        places = grid + rng.normal(0, 0.2, (VIEWS, 3))
    places[:, 2] += rng.normal(0, rng.choice([0.05, 0.2, 0.6]), VIEWS)
    places = step * places @ _spin(rng).T
    aim = np.array([0, 0, rng.choice([1.1, 1.4, 2.5])])
    places[:, 2] += np.square(places[:, :2]).sum(1) / (2 * aim[2])
    poses = looking_at(places, aim, np.array([0, -1.0, 0]))
    unsteadiness = log_uniform(rng, 0.003, 0.04)
    return np.array([np.c_[pose[:, :3] @ _rotation(rng, unsteadiness), pose[:, 3]] for pose in poses])


class Flaws(NamedTuple):
    """Of a capture's photos."""

    exposure: float  # the deviation of its logarithm
    vignette: float
    shake: float  # this and the next two are in pixels
    softness: float
    pose_error: float
    grain: float
    quality: int  # JPEG's


def _flaws(rng: Generator) -> Flaws:
    return Flaws(
        exposure=log_uniform(rng, 0.003, 0.06),
        vignette=rng.uniform(0, 0.15),
        shake=rng.uniform(0.5, 2.5) * (rng.random() < 0.2),
        softness=rng.uniform(0, 0.8) * (rng.random() < 0.4),
        pose_error=log_uniform(rng, 0.03, 0.4),
        grain=log_uniform(rng, 0.001, 0.01),
        quality=int(rng.integers(88, 101)),
    )


def _develop(rng: Generator, colours: np.ndarray, flaws: Flaws) -> np.ndarray:
    """Traced colours [3, 2 H, 2 W] as a photo [H, W, 3]."""
    y, x = (np.linspace(-1, 1, length, dtype=np.float32) for length in colours.shape[1:])
    gain = np.exp(flaws.exposure * (rng.normal() + 0.25 * rng.normal(size=(3, 1, 1)))).astype(np.float32)
    colours = colours * gain * (1 - flaws.vignette * (x**2 + y[:, None] ** 2) / 2)
    if flaws.shake:
        smear = rng.normal(0, flaws.shake, 2)
        shifts = np.linspace(-smear, smear, 5).round().astype(int)
        colours = np.mean([np.roll(colours, shift, (1, 2)) for shift in shifts], 0)
    image = Image.fromarray((255 * colours.clip(0, 1) + 0.5).astype(np.uint8).transpose(1, 2, 0))
    image = image.filter(ImageFilter.GaussianBlur(2 * flaws.softness * rng.uniform(0.7, 1.3)))
    image = image.resize((image.width // 2, image.height // 2), Image.Resampling.LANCZOS)
    grainy = np.asarray(image) + rng.normal(0, 255 * flaws.grain, (image.height, image.width, 1))
    file = io.BytesIO()
    Image.fromarray(grainy.round().clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=flaws.quality)
    return np.asarray(Image.open(file))


def procedural_capture(name: str, width: int = 256) -> Capture:
    """The capture that this name seeds. Its photos are 3/4 as high as wide."""
    rng = random_for("capture", name)
    size = width * 3 // 4, width
    focal = width * log_uniform(rng, 1, 2.4)
    far = 1 + log_uniform(rng, 0.3, 10)
    surfaces = _scene(rng, focal, width / 2 / focal, far)
    sun = _rotation(rng, 0.8) @ [0, 0, -1]
    strength = rng.uniform(0.15, 0.6)
    waves = rng.normal(0, 5, (3, 3))
    light = Light(sun.astype(np.float32), strength, waves.astype(np.float32), int(rng.integers(PATTERNS)))
    flaws = _flaws(rng)

    parallax = width * log_uniform(rng, 0.035, 0.5)  # in pixels, between neighbours, from the nearest to the farthest
    step = min(parallax / focal / (1.25 - 1 / far), 0.4)
    pinhole = np.array([focal, focal, size[1] / 2, size[0] / 2])
    distortion = np.r_[rng.normal(0, 0.08) * (rng.random() < 0.4), np.zeros(5)]
    lens = Camera(np.eye(4)[:3], size, pinhole, distortion)
    fine = lens.resized((2 * size[0], 2 * size[1]))
    rays = fine.rays_at(*np.indices(fine.size)).astype(np.float32)

    poses = _poses(rng, step)
    traced = [trace(surfaces, light, fine._replace(camera_to_world=pose), rays) for pose in poses]
    exposure = rng.uniform(0.55, 1.1) / np.quantile([colours[:, ::8, ::8] for colours, _ in traced], 0.97).item()
    photos = []
    points = []
    for number, (pose, (colours, depths)) in enumerate(zip(poses, traced, strict=True)):
        told = np.c_[pose[:, :3] @ _rotation(rng, flaws.pose_error / focal), pose[:, 3]]
        camera = lens._replace(camera_to_world=told)
        photos.append(Photo(f"{number}", _develop(rng, exposure * colours, flaws), camera))
        rows, columns = rng.integers(fine.size, size=(25, 2)).T
        points.append(camera.to_world(rays[:, rows, columns], depths[rows, columns]))
    return Capture(photos, points=np.concatenate(points) if rng.random() < 0.6 else None)
