"""What every reader of one scene's posed photos returns, and the chores that they share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from common.core.errors import UserError, reading, require
from common.core.released import keep_released_names
from common.formats.images import open_image

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
NOT_A_PHOTO = re.compile(r"(^|[_.-])(depth|normal|disp|mask)s?([_.\d-]|$)", re.IGNORECASE)


class Photo(NamedTuple):
    name: str
    source: Path | np.ndarray  # a file, or its [H, W, 3 or 4] bytes
    camera_to_world: np.ndarray  # [3, 4], OpenCV's axes
    width_height: tuple[int, int]  # of the stored pixels
    pinhole: np.ndarray  # fx, fy, cx, cy, divided by width or height
    distortion: np.ndarray  # k1, k2, k3, k4, p1, p2
    mask: Path | None = None
    bounds: tuple[float, float] | None = None  # the nearest and farthest depth of what it shows


@dataclass
class Capture:
    photos: list[Photo]
    skipped: list[str] = field(default_factory=list)  # listed, but not on disk
    splits: dict[str, set[str]] = field(default_factory=dict)  # the names in each split that the files define
    points: np.ndarray | None = None  # [N, 3] on the scene's surfaces


def make_photo(
    name: str,
    path: Path,
    camera_to_world: np.ndarray,
    stated_width_height: Sequence[float],
    pinhole: Sequence[float],
    distortion: Sequence[float] = (0, 0, 0, 0, 0, 0),
) -> Photo:
    """Check a camera, whose `pinhole` is in pixels of an image of the stated size, against its file."""
    with reading(path):
        width, height = stored_width_height(path)
        stated_width, stated_height = stated_width_height
        require(np.isfinite([*stated_width_height, *pinhole, *distortion]).all(), "its intrinsics are not finite")
        require(min(*stated_width_height, *pinhole[:2]) > 0, "its camera's size and focal length must be positive")
        rounding = 1 + height / width + 0.005 * height  # of a reduced copy's sides
        require(
            abs(width * stated_height / stated_width - height) <= rounding,
            f"it is {width}x{height}, but its camera is {stated_width:g}x{stated_height:g}; was it turned or cut?",
        )
        require(np.isfinite(camera_to_world).all(), "its pose is not finite")
        u, scales, vh = np.linalg.svd(camera_to_world[:3, :3])
        require(scales[2] > 0.98 * scales[0], "its pose is not a rotation: it is stretched or sheared")
        require(np.linalg.det(u @ vh) > 0, "its pose is mirrored")
    pose = np.c_[u @ vh, camera_to_world[:3, 3]]
    relative_pinhole = np.divide(pinhole, np.tile(stated_width_height, 2))
    return Photo(name, path, pose, (width, height), relative_pinhole, np.array(distortion, float))


def stored_width_height(path: Path) -> tuple[int, int]:
    with open_image(path) as image:
        return image.size


def reduction(folder: Path) -> int:
    """4 for images_4, and 1 for any folder not named so."""
    match = re.fullmatch(r"(images|masks)_(\d+)", folder.name)
    return int(match[2]) if match else 1


def list_photos(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and path.name[0] != ".")
    return [path for path in files if not NOT_A_PHOTO.search(path.stem)] or files


def largest(root: Path, name: str) -> Path | None:
    """Of images/, images_2/, images_4/ and so on, the first that holds any pictures."""
    folders = [path for path in root.glob(f"{name}*/") if path.is_dir() and (path.name == name or reduction(path) > 1)]
    return next((path for path in sorted(folders, key=reduction) if any(map(_is_picture, path.rglob("*")))), None)


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.name[0] != "."


def candidates(root: Path, listed: str, folder: Path | None) -> list[Path]:
    """Where a listed file may be, given the `folder` that stands in for images/ or masks/."""
    path = PurePosixPath(listed.replace("\\", "/"))
    foreign = re.match(r"/|\.\./|[A-Za-z]:", str(path))  # written elsewhere: any tail of it may be in this folder
    tails = [path.parts[i:] for i in range(bool(foreign), len(path.parts) if foreign else 1)]
    places = [root.joinpath(*tail) for tail in tails]
    places.insert(len(places) if path.is_absolute() else 0, root / path)  # a copied folder uses its own photos
    if folder:
        stem = folder.name.split("_")[0]
        places += [folder.joinpath(*tail[1:] if tail[0] == stem else tail) for tail in tails if tail]
    return list(dict.fromkeys(places))


def find_file(places: list[Path]) -> Path | None:
    """The first that exists, as it is or with another picture suffix."""
    for place in places:
        stems = [str(place), str(place.with_suffix(""))] if place.suffix.lower() in SUFFIXES else [str(place)]
        names = [stem + ending for stem in stems for suffix in SUFFIXES for ending in (suffix, suffix.upper())]
        for path in (place, *map(Path, names)):
            if path.is_file():
                return path
    return None


def find_photos(root: Path, listed: list[str], needed: bool = True) -> dict[str, Path]:
    """The file of each listed photo that exists. If they are `needed`, some must."""
    require(listed or not needed, "it lists no photos")
    folder = largest(root, "images")
    found = {name: path for name in listed if (path := find_file(candidates(root, name, folder)))}
    if found or not needed:
        return found
    if folder and reduction(folder) > 1:  # LLFF renames its reduced copies, and keeps their order
        files = list_photos(folder)
        problem = f"{len(listed)} cameras, but {len(files)} differently named photos in {folder}"
        require(len(files) == len(listed), problem)
        return dict(zip(sorted(listed), files, strict=True))
    tried = ", ".join(map(str, candidates(root, listed[0], folder)))
    raise UserError(f"none of its {len(listed)} photos exists; for {listed[0]}, tried {tried}, with any picture suffix")


stored_size = stored_width_height
keep_released_names(globals(), width_height="size", stated_width_height="stated_size")
