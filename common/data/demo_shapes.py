"""Built-in shapes: families of coloured furniture, made from a seed out of boxes and cones. y is up."""

import colorsys
from typing import NamedTuple

import numpy as np

from common.core.loader import random_for
from common.geometry.primitives import LONGEST_SIDE

FAMILIES = ("chair", "table", "lamp", "sofa")
SIDES = (-1, 1)
TRIMS = {"chair": "legs", "table": "legs", "lamp": "stand", "sofa": "arms"}
HUES = {"red": 0, "orange": 30, "yellow": 58, "green": 115, "cyan": 180, "blue": 225, "purple": 280, "pink": 325}


class Part(NamedTuple):
    centre: np.ndarray
    half_size: np.ndarray  # a cone's is (radius at the bottom, half its height, radius at the top)
    paint: np.ndarray  # red, green, blue, roughness, metallic
    is_cone: bool = False


def _block(x: float, bottom: float, top: float, z: float, half_x: float, half_z: float, paint: np.ndarray) -> Part:
    return Part(np.array([x, (bottom + top) / 2, z]), np.array([half_x, (top - bottom) / 2, half_z]), paint)


def _cone(x: float, bottom: float, top: float, z: float, below: float, above: float, paint: np.ndarray) -> Part:
    return _block(x, bottom, top, z, below, above, paint)._replace(is_cone=True)


def _paint(rng: np.random.Generator, metallic: float) -> np.ndarray:
    colour = colorsys.hsv_to_rgb(*rng.uniform([0, 0.4, 0.5], [1, 0.9, 1]))
    return np.array([*colour, rng.uniform(0.3, 1), metallic])


def _furniture(family: str, rng: np.random.Generator) -> list[Part]:
    """All sizes are chosen by eye."""
    between = rng.uniform
    is_modern = rng.random() < 0.5  # metal trim, a table on one foot, a chair with a full back
    main = _paint(rng, metallic=0)
    trim = _paint(rng, metallic=is_modern)
    leg = between(0.05, 0.075)
    if family == "lamp":
        rim = between(0.85, 1.3)
        shade = between(0.35, 0.55)
        foot = _cone(0, 0, between(0.1, 0.25), 0, between(0.28, 0.42), between(0.12, 0.28), trim)
        pole = _cone(0, 0.05, rim + 0.05, 0, leg, leg, trim)
        return [foot, pole, _cone(0, rim, 1.8, 0, shade, shade * between(0.35, 0.9), main)]
    if family == "sofa":
        depth = between(0.35, 0.5)
        seat = between(0.3, 0.42)
        arm = between(0.5, 0.7)
        thick = between(0.08, 0.14)
        arms = [_block(side * (0.9 - thick), 0, arm, 0, thick, depth, trim) for side in SIDES]
        back = _block(0, 0.05, between(0.75, 1), thick - depth + 0.01, 0.89 - thick, thick, main)
        return [*arms, back, _block(0, 0.04, seat, 0.03, 0.9 - thick, depth, main)]
    if family == "table" and is_modern:
        height = between(0.9, 1.4)
        radius = between(0.7, 0.9)
        foot = _cone(0, 0, between(0.1, 0.25), 0, between(0.35, 0.5), 0.15, trim)
        pole = _cone(0, 0.05, height - leg, 0, 1.5 * leg, 1.5 * leg, trim)
        return [foot, pole, _cone(0, height - 2 * leg, height, 0, radius, radius, main)]

    if family == "chair":
        width, depth, height = between([0.4, 0.38, 0.65], [0.55, 0.5, 0.95])
    else:
        width, depth, height = between([0.75, 0.45, 0.7], [0.9, 0.7, 1.2])
    inset = 1.3 * leg
    feet = [(x * (width - inset), z * (depth - inset)) for x in SIDES for z in SIDES]
    parts = [_block(x, 0, height - leg, z, leg, leg, trim) for x, z in feet]
    parts.append(_block(0, height - 2 * leg, height, 0, width, depth, main))
    if family == "chair" and is_modern:
        parts.append(_block(0, height - leg, 1.8, leg - depth, width, leg, main))
    elif family == "chair":
        parts += [_block(x * (width - inset), height - leg, 1.7, inset - depth, leg, leg, trim) for x in SIDES]
        parts.append(_block(0, between(1.25, 1.5), 1.8, inset - depth, width, inset, main))
    return parts


def shape_names(split: str, training_shapes: int) -> list[str]:
    """A held-out split has an eighth as many shapes, and at least one of each family."""
    count = training_shapes if split == "train" else max(training_shapes // 8, len(FAMILIES))
    return [f"{FAMILIES[index % len(FAMILIES)]}/{split}_{index}" for index in range(count)]


def _reach(part: Part) -> np.ndarray:
    """Half the sides of a part's bounding box."""
    below, half_height, above = part.half_size
    radius = max(below, above)
    return np.array([radius, half_height, radius]) if part.is_cone else part.half_size


def demo_shape(split: str, index: int) -> tuple[str, list[Part]]:
    """A shape's family and parts. The families take turns, and each shape is centred and of the usual size."""
    family = FAMILIES[index % len(FAMILIES)]
    parts = _furniture(family, random_for("demo shape", split, index))
    reach = np.array([_reach(part) for part in parts])
    centres = np.array([part.centre for part in parts])
    low, high = (centres - reach).min(0), (centres + reach).max(0)
    scale = LONGEST_SIDE / (high - low).max()
    middle = (low + high) / 2
    placed = [part._replace(centre=(part.centre - middle) * scale, half_size=part.half_size * scale) for part in parts]
    return family, placed


def colour_name(colour: np.ndarray) -> str:
    """By the nearest of HUES, which are in degrees."""
    hue = 360 * colorsys.rgb_to_hsv(*colour[:3])[0]
    return min(HUES, key=lambda name: abs((HUES[name] - hue + 180) % 360 - 180))


def captions(name: str) -> list[str]:
    """Several ways to ask for the shape of this name. Its last part has the main colour, and its first the trim's."""
    split, index = name.split("/")[1].split("_")
    family, parts = demo_shape(split, int(index))
    main = colour_name(parts[-1].paint)
    trim = f"{colour_name(parts[0].paint)} {TRIMS[family]}"
    article = "an" if main == "orange" else "a"
    plain = f"{article} {main} {family}"
    return [plain, f"{main} {family}", f"a {family} in {main}", f"a {family} that is {main}", f"{plain} with {trim}"]


def _distance(part: Part, points: np.ndarray) -> np.ndarray:
    """Positive inside; exact for a box, and nearly so for a cone."""
    offsets = (points - part.centre).T
    if part.is_cone:
        below, half_height, above = part.half_size
        slope = (above - below) / (2 * half_height)
        sideways = np.hypot(offsets[0], offsets[2]) - (above + below) / 2 - slope * offsets[1]
        beyond = np.stack([sideways / np.hypot(1, slope), np.abs(offsets[1]) - half_height])
    else:
        beyond = np.abs(offsets) - part.half_size[:, None]
    return -np.sqrt(np.square(beyond.clip(min=0)).sum(0)) - beyond.max(0).clip(max=0)


def shape_field(parts: list[Part], points: np.ndarray) -> np.ndarray:
    """Signed distance and paint [P, 6]."""
    distances = np.stack([_distance(part, points) for part in parts])
    return np.column_stack([distances.max(0), np.array([part.paint for part in parts])[distances.argmax(0)]])


def shape_surface(parts: list[Part], count: int, rng: np.random.Generator) -> np.ndarray:
    """Points [count, 3] spread evenly over the outside, in random order."""
    found: list[np.ndarray] = []
    while sum(len(points) for points in found) < count:
        for part in parts:
            points = part.centre + _part_surface(part, count / 2, rng)
            found.append(points[np.max([_distance(other, points) for other in parts], 0) < 1e-6])
    return rng.permutation(np.concatenate(found))[:count]


def _part_surface(part: Part, density: float, rng: np.random.Generator) -> np.ndarray:
    if not part.is_cone:
        sides = 8 * part.half_size.prod() / part.half_size  # the area of each pair of faces
        axis = np.repeat(np.arange(3), rng.poisson(density * sides))
        points = rng.uniform(-1, 1, (len(axis), 3))
        return np.where(axis[:, None] == np.arange(3), np.sign(points), points) * part.half_size
    below, half_height, above = part.half_size
    outline = np.array([[0, -half_height], [below, -half_height], [above, half_height], [0, half_height]])
    lengths = np.linalg.norm(np.diff(outline, axis=0), axis=1)
    widest = max(below, above)
    edge = np.repeat(np.arange(3), rng.poisson(density * 2 * np.pi * widest * lengths))
    radius, y = (outline[edge] + rng.random((len(edge), 1)) * np.diff(outline, axis=0)[edge]).T
    angle = rng.uniform(0, 2 * np.pi, len(edge))
    kept = rng.random(len(edge)) * widest < radius  # a ring's share is in proportion to its radius
    return np.column_stack([radius * np.cos(angle), y, radius * np.sin(angle)])[kept]
