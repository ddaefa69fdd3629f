"""The store of one capture's photos: their cameras, their pixels, and for any camera the photos to render it from."""

import copy
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from cachetools import LRUCache, cachedmethod
from PIL import Image

from common.core.device import memory, ranks_on_node
from common.core.errors import UserError, reading, require
from common.core.history import Item, file_marks, mark
from common.core.loader import evenly_spaced
from common.core.ranks import warn
from common.data.depth_ranges import LEAST_POINTS, disparity_range, match_points
from common.formats.capture import Capture, Photo, reading_photo
from common.formats.images import decode_image, open_image, read_mask
from common.formats.posed_photos import read_capture
from common.geometry import camera_paths
from common.geometry.cameras import Camera, distort, poses_of, undistort
from common.geometry.warping import View, as_pinhole, resampled

CACHED_BYTES = 2**30  # of decoded photos, in each process
MEMORY_SHARE = 0.8  # of the job's, that a table of all pixels may take
MOST_POINTS = 50_000  # of a sparse model
AGREEING_SHARE = 0.2  # of a photo's textured patches are found in its neighbours, at least, if the poses are right
LEAST_PARALLAX = 0.03  # radians; about six of the matcher's steps
FADE_FRAMES = 9
MASKED = 128, 128, 128, 0


# ---- Decoding --------------------------------------------------------------------------------------------------------


def _resized(source: Path | np.ndarray, width: int, height: int) -> Image.Image:
    image = Image.fromarray(source) if isinstance(source, np.ndarray) else decode_image(source)
    divides = image.width % width == image.height % height == 0  # else a box filter would shift pixels
    return image.resize((width, height), Image.Resampling.BOX if divides else Image.Resampling.BICUBIC)  # premultiplies


def _check_lens(camera: Camera) -> None:
    fx, fy, cx, cy = camera.relative_pinhole
    corners = (np.array([0, 0, 1, 1]) - cx) / fx, (np.array([0, 1, 0, 1]) - cy) / fy
    x, y = undistort(*corners, camera.distortion)
    is_undone = np.allclose(distort(x, y, camera.distortion), corners)
    is_folded = (x * corners[0] + y * corners[1]).min() < 0  # over the centre
    require(
        is_undone and not is_folded, "its lens distortion cannot be undone at the corners; undistort the photos first"
    )


def _masked_share(path: Path, photo: Photo, width: int, height: int) -> np.ndarray:
    """[height, width]: how much of each pixel a photo's mask hides."""
    mask = read_mask(path)
    mask_height, mask_width = mask.shape
    same_shape = abs(mask_width * height / mask_height - width) <= 2 + 0.01 * width
    require(same_shape, f"it is {mask_width}x{mask_height}, which does not fit {photo.name}")
    is_ignored = mask > 0 if photo.mask_is_inverted else mask <= mask.max() / 2  # 0/1 masks and JPEGs too
    if is_ignored.all():
        warn(f"{path} masks all of {photo.name}")
    return np.asarray(Image.fromarray(is_ignored.astype(np.float32)).resize((width, height), Image.Resampling.BOX))


def _has_alpha(photo: Photo) -> bool:
    if photo.mask_is_silhouette:
        return True
    if isinstance(photo.source, np.ndarray):
        return photo.source.shape[-1] == 4
    with reading(photo.source), open_image(photo.source) as image:
        return image.has_transparency_data


def decode_photo(photo: Photo, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """RGBA bytes [H, W, 4] at this size, and which pixels [H, W] no mask hides."""
    height, width = size
    source = photo.name if isinstance(photo.source, np.ndarray) else photo.source
    with reading_photo(source):
        image = np.array(_resized(photo.source, width, height).convert("RGBA"))
    with reading(source):
        _check_lens(photo.camera)
    usable = np.ones(size, bool)
    if photo.mask:
        with reading(photo.mask):
            masked = _masked_share(photo.mask, photo, width, height)
        if photo.mask_is_silhouette:
            image[..., 3] = (image[..., 3] * (1 - masked)).round()
        else:
            usable = masked == 0
    return image, usable


def read_depths(photo: Photo, camera: Camera) -> np.ndarray:
    """[H, W] at the camera's size, along its rays. A blend of two depths is none, so the nearest pixel is taken."""
    if not photo.depth:
        return np.zeros(camera.size, np.float32)
    with reading(photo.depth):
        stored = np.load(photo.depth).squeeze() if photo.depth.suffix == ".npy" else np.asarray(open_image(photo.depth))
        require(stored.ndim == 2, f"it holds {list(stored.shape)}, and not one depth for each pixel")
        depths = np.nan_to_num(stored * (1 if stored.dtype.kind == "f" else photo.depth_unit), posinf=0).clip(0)
    resized = Image.fromarray(depths.astype(np.float32)).resize(camera.size[::-1], Image.Resampling.NEAREST)
    x, y = camera.rays_at(*np.indices(camera.size))
    return (resized * np.sqrt(1 + x**2 + y**2)).astype(np.float32)


def kind_of_masks(photos: list[Photo], most: int = 12, side: int = 64) -> Literal["ignore", "silhouette"]:
    """An object's silhouettes hide most of the borders, and over a quarter of all. What is unclear is an error."""
    masked = [photo for photo in photos if photo.mask]
    shares = []
    for photo in (masked[number] for number in evenly_spaced(len(masked), most)):
        assert photo.mask
        with reading(photo.mask):
            share = _masked_share(photo.mask, photo, *photo.camera.size[::-1])
        shares.append(np.asarray(Image.fromarray(share).resize((side, side), Image.Resampling.NEAREST)))
    hidden = np.array(shares).reshape(-1, side, side)
    on_borders = np.concatenate([hidden[:, [0, -1]], hidden.swapaxes(1, 2)[:, [0, -1]]])
    if not masked or hidden.mean() < 0.25 or on_borders.mean() < 0.5:
        return "ignore"
    problem = "the masks may be an object's silhouettes, or may hide what is not to be trusted"
    is_clear = on_borders.mean() > 0.6 and len(masked) == len(photos)
    require(is_clear, f"{problem}; choose data.masks=silhouette or data.masks=ignore")
    return "silhouette"


def with_silhouettes(photos: list[Photo]) -> list[Photo]:
    bare = [photo.name for photo in photos if not photo.mask]
    require(not bare, f"data.masks is silhouette, but {len(bare)} photos have no mask, such as {''.join(bare[:1])}")
    return [photo._replace(mask_is_silhouette=True) for photo in photos]


class PixelTable:
    """All pixels of some photos in one array, from which to draw rays. They are numbered through all the photos.

    A pixel takes 3 bytes, one more if any photo has transparency, and one more if any has a mask.
    """

    def __init__(self, photos: list[Photo], cameras: list[Camera]) -> None:
        self.photos = photos
        self.cameras = cameras
        self._stacked = [np.array(values) for values in zip(*cameras, strict=True)]  # each field, for all photos
        self.starts = np.cumsum([0, *(math.prod(camera.size) for camera in cameras)])
        self.has_alpha = any(map(_has_alpha, photos))
        channels = 4 if self.has_alpha else 3
        has_masks = any(photo.mask and not photo.mask_is_silhouette for photo in photos)
        needed = len(self) * (channels + has_masks)
        problem = f"{len(photos):,} photos take {needed / 1e9:.1f} GB on each rank, which is too much"
        advice = f"{problem}; raise data.downscale"
        require(needed * ranks_on_node() < MEMORY_SHARE * memory(), advice)
        try:
            self.bytes = np.empty((len(self), channels), np.uint8)
            self.usable = np.ones(len(self), bool) if has_masks else None
        except MemoryError as error:  # under ulimit
            raise UserError(advice) from error

        def load(number: int) -> None:
            image, usable = decode_photo(photos[number], cameras[number].size)
            self.bytes[self.of(number)] = image.reshape(-1, 4)[:, :channels]
            if self.usable is not None:
                self.usable[self.of(number)] = usable.flatten()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(load, range(len(photos))))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def of(self, number: int) -> slice:
        """The pixels of one photo."""
        return slice(self.starts[number], self.starts[number + 1])

    @cached_property
    def depths(self) -> np.ndarray:
        """How far each pixel's ray goes, by the photos' depth files, or else 0. That is 4 more bytes a pixel."""
        return np.concatenate([depths.ravel() for depths in map(read_depths, self.photos, self.cameras)])

    def rays(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Origins and unit directions [N, 3], in float64."""
        owners = np.searchsorted(self.starts, pixels, side="right") - 1
        return Camera._make(values[owners] for values in self._stacked).world_rays(pixels - self.starts[owners])

    def colours(self, pixels: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Premultiplied colours [N, 3], alphas [N, 1], and 0 where masked or else 1 [N, 1], in float32."""
        values = self.bytes[pixels].astype(np.float32) / 255
        ones = np.ones((len(values), 1), np.float32)
        alpha = values[:, 3:] if self.has_alpha else ones
        usable = ones if self.usable is None else ones * self.usable[pixels, None]
        return values[:, :3] * alpha, alpha, usable


# ---- A capture -------------------------------------------------------------------------------------------------------


def listed_splits(capture: Capture) -> dict[str, set[str]]:
    """The names in each split, if the files hold any photo out."""
    names = {photo.name for photo in capture.photos}
    listed = {split: members & names for split, members in capture.splits.items()}
    val, test = listed.get("val", set()), listed.get("test", set())
    train = listed.get("train", names - val - test)
    if not val and not test:
        val = names - train
    return {"train": train, "val": val, "test": test} if val or test else {}


def with_stand_in_split(splits: dict[str, list[Item]]) -> dict[str, list[Item]]:
    """Of val and test, each stands in for the other if that is empty."""
    return splits | {"val": splits["val"] or splits["test"], "test": splits["test"] or splits["val"]}


def photo_marks(photos: list[Photo]) -> list[int]:
    """Blank frames are alike without being one photo, so they go by their names."""
    marks = file_marks(Path(photo.source) for photo in photos if isinstance(photo.source, Path))
    marks = marks or [mark(photo.name, "built in") for photo in photos]
    counts = Counter(marks)
    for number, photo in enumerate(photos):
        if counts[marks[number]] > 1 and not np.ptp(decode_photo(photo, (16, 16))[0], axis=(0, 1)).any():
            marks[number] = mark(photo.name, str(marks[number]))
    return marks


def photo_cache() -> LRUCache:
    """For tuples of arrays. Several captures may share one."""
    return LRUCache(CACHED_BYTES, _size_in_bytes)


def _size_in_bytes(value: tuple) -> int:
    return 1024 + sum(part.nbytes for part in value if isinstance(part, np.ndarray))


def _cached(method: Callable) -> Any:
    return cachedmethod(lambda self: self.cache, lambda self, number: (self.name, method.__name__, number))(method)


def _cached_by_pool(method: Callable) -> Any:
    return cachedmethod(lambda self: self.cache, lambda self, n: (self.name, hash(self.pool.tobytes()), n))(method)


class Shot(NamedTuple):
    """A camera to render, and what to render it from."""

    camera: Camera
    inputs: np.ndarray  # [V]: numbers of photos
    presence: np.ndarray  # [V]: 1, or less while an input fades in or out
    disparities: np.ndarray  # [2]: the inverse depths of the farthest and the nearest surface


class PosedCapture:
    """Photos are numbered by name, and decoded on demand. Only those in `pool` are ever inputs or judge depths.

    The files' own splits are obeyed. Without any, one photo in `hold_out_every` is held out, as val and test alike. A
    stray camera's photo is in no split.
    """

    def __init__(
        self,
        name: str,
        capture: Capture,
        max_side: float = 512,
        hold_out_every: int = 0,
        downscale: float = 1,
        cache: LRUCache | None = None,
        split: str = "val",
        size: tuple[int, int] | None = None,
    ) -> None:
        """With a `size`, all photos are undistorted, cropped and resized to it, whatever `max_side` says."""
        self.name = name
        self.photos = capture.photos
        self.cameras = [photo.camera.reduced(downscale, max_side) for photo in self.photos]
        self.size = size
        if size:
            self.cameras = [photo.camera.cropped_to(size) for photo in self.photos]
        self.poses = poses_of(self.cameras)
        self.orientation = capture.orientation
        self.is_stray = camera_paths.strays(self.poses)
        self._listed = listed_splits(capture)
        self._missing_tests = len(capture.splits.get("test", set()).intersection(capture.skipped))
        names = [photo.name for photo in self.photos]
        held_out = set(names[::hold_out_every] if hold_out_every and len(names) > 2 else ())  # two must remain
        self.splits = self._listed or {"train": set(names) - held_out, "val": held_out, "test": set()}
        self.held_out = self.numbers_in(split)
        self.pool = np.setdiff1d(self.numbers_in("train"), self.held_out)
        points = np.zeros((0, 3)) if capture.points is None else capture.points
        points = points[np.isfinite(points).all(1)]
        self.sparse_points = points[evenly_spaced(len(points), MOST_POINTS)]
        self.has_doubts = False  # whether a photo has failed to match its neighbours
        self.cache = photo_cache() if cache is None else cache

    @classmethod
    def read(
        cls, folder: Path | str, max_side: int = 512, hold_out_every: int = 0, colmap_path: str | None = None
    ) -> "PosedCapture":
        files = read_capture(Path(folder).expanduser(), colmap_path=colmap_path, quiet=True)
        return cls(str(folder), files, max_side, hold_out_every).checked()

    def checked(self) -> "PosedCapture":
        count = len(self.pool)
        require(count >= 2, f"{self.name} has too few photos: {count} that are not held out; it needs 2")
        return self

    def name_strays(self) -> None:
        names = ", ".join(photo.name for photo in compress(self.photos, self.is_stray))
        if names:
            warn(f"{self.name}: left out, as their cameras are far from the others or face away: {names}", True)

    def numbers_in(self, split: str) -> np.ndarray:
        """Of val and test, each stands in for the other if that is empty."""
        names = self.splits[split] or (self.splits["val"] | self.splits["test"] if split != "train" else set())
        return self.numbers_of(names)

    def numbers_of(self, names: Collection[str]) -> np.ndarray:
        return np.flatnonzero(np.array([photo.name in names for photo in self.photos]) & ~self.is_stray)

    def items(self) -> list[Item]:
        """Each photo, once for each split that it is in. If it is saved again, its name and position still tell it."""
        marks = photo_marks(self.photos)
        identities = self.identities()
        items = []
        for split, names in self.splits.items():
            for number in self.numbers_of(names):
                name, identity = self.photos[number].name, identities[number]
                own = marks[number], mark(str(Path(name).parent), identity)
                items.append(Item(name, own, split, is_listed=bool(self._listed), aliases=(mark(identity),)))
        return items

    def check_whole(self, split: str, limit: int | None) -> None:
        """Refuse to score a part of a listed test split, unless `limit` asks for no more."""
        there = len(self.splits["test"]) if self._listed else 0
        if split == "test" and self._missing_tests and (limit is None or limit > there):
            advice = f"fetch the rest, or score a part with --max-eval {there} or less" if there else "fetch them"
            raise UserError(f"{self.name} has only {there} of {there + self._missing_tests} test photos; {advice}")

    def using(self, pool: Collection[str], held_out: Collection[str] = ()) -> "PosedCapture":
        """The same photos, with those of these names as its `pool` and `held_out`."""
        other = copy.copy(self)
        other.pool, other.held_out = self.numbers_of(pool), self.numbers_of(held_out)
        for found_in_pool in ("spacing", "depth"):
            vars(other).pop(found_in_pool, None)
        return other

    def with_all_photos(self) -> "PosedCapture":
        return self.using({photo.name for photo in self.photos})

    def __len__(self) -> int:
        return len(self.photos)

    @_cached
    def view(self, number: int) -> View:
        """A photo as its camera in `cameras` sees it, laid on white."""
        photo, camera = self.photos[number], self.cameras[number]
        decoded = photo.camera.reduced(max(photo.camera.pinhole[0] / camera.pinhole[0], 1)) if self.size else camera
        image, usable = decode_photo(photo, decoded.size)
        if image[..., 3].min() < 255:
            colours, alpha = np.split(image.astype(np.float32) / 255, [3], -1)
            image[..., :3] = (255 * (colours * alpha + 1 - alpha)).round()
        image[..., 3] = 255
        image[~usable] = MASKED  # so that no trace of what is masked can reach a picture
        if self.size:
            image = resampled(View(decoded, image), camera, outside="border").image
            image[image[..., 3] < 255] = MASKED
        return View(camera, image)

    @_cached
    def pinhole(self, number: int) -> View:
        """A photo as an input."""
        return as_pinhole(self.view(number))

    @cached_property
    def pixels(self) -> PixelTable:
        """All photos at once."""
        return PixelTable(self.photos, self.cameras)

    def identities(self) -> list[str]:
        """What tells these photos from others on a resume: names and positions, but no paths."""
        positions = self.poses[:, :, 3].astype(np.float32).tolist()
        return [f"{Path(photo.name).stem} {position}" for photo, position in zip(self.photos, positions, strict=True)]

    def contents(self) -> dict[str, list[str]]:
        """Two hashes of each photo's camera: with its files, and with its pixels.

        The first outlasts another decoder, and the second a file that was saved again without loss.
        """
        found = {}
        table = self.pixels
        for number, (identity, photo) in enumerate(zip(self.identities(), self.photos, strict=True)):
            camera = photo.camera
            values = np.r_[camera.camera_to_world[:, :3].flatten(), camera.relative_pinhole, camera.distortion]
            by_files = hashlib.sha256((values.round(5) + 0).tobytes())
            by_pixels = by_files.copy()
            for path in (photo.source, photo.mask):
                by_files.update(path.read_bytes() if isinstance(path, Path) else b"")
            by_pixels.update(table.bytes[table.of(number)].data)
            if photo.mask and table.usable is not None:
                by_pixels.update(table.usable[table.of(number)].tobytes())
            found[identity] = [by_files.hexdigest(), by_pixels.hexdigest()]
        return found

    @cached_property
    def spacing(self) -> float:
        return camera_paths.spacing(self.poses[self.pool])

    def by_nearness(self, camera: Camera, among: np.ndarray | None = None) -> np.ndarray:
        """The photos of the pool, or of `among`, from the nearest to the farthest."""
        among = self.pool if among is None else among
        apart = camera_paths.separation(self.poses[among], camera.camera_to_world, self.spacing, camera.field_of_view)
        return among[np.argsort(apart, kind="stable")]

    @_cached_by_pool
    def _match(self, number: int) -> tuple[np.ndarray, int]:
        """Points that a photo shares with its neighbours, and how many were tried.

        Near-duplicates show no depth, so go on to ever farther neighbours until the nearest points shift enough.
        """
        camera = self.cameras[number]
        others = self.by_nearness(camera)
        baselines = np.linalg.norm(camera.from_world(self.poses[others, :, 3]), axis=1)
        shortest = 0.1 * self.spacing
        found: tuple[np.ndarray, int] = np.zeros((0, 3)), 0
        while len(chosen := np.flatnonzero((baselines / shortest).round(5) > 1)[:3]):
            points, tried = match_points(self.pinhole(number), [self.pinhole(other) for other in others[chosen]])
            if len(points) < LEAST_POINTS <= len(found[0]):  # too far
                break
            found = points, tried
            baseline = np.median(baselines[chosen])
            nearest = np.quantile(camera.from_world(points)[:, 2], 0.1) if len(points) else np.inf
            if baseline / nearest > LEAST_PARALLAX:
                break
            shortest = 4 * baseline
        self.has_doubts |= not _agrees(*found)
        return found

    def photos_agree(self) -> bool:
        """Whether most of a few photos are found again in their neighbours, at some depths."""
        probes = self.pool[evenly_spaced(len(self.pool), 5)]
        agreeing = 0
        for number in probes:
            agreeing += _agrees(*self._match(number))
            if 2 * agreeing >= len(probes):
                return True
        return False

    def matched_points(self, most_photos: int = 10) -> np.ndarray:
        """Points [N, 3] on the scene's surfaces, from those of a few photos that agree with their neighbours."""
        matches = map(self._match, self.pool[evenly_spaced(len(self.pool), most_photos)])
        return np.concatenate([np.zeros((0, 3)), *(points for points, tried in matches if _agrees(points, tried))])

    def _points_at_bounds(self, number: int) -> np.ndarray:
        camera, bounds = self.cameras[number], self.photos[number].bounds
        rows, columns = np.meshgrid(*(np.linspace(0.25, 0.75, 4) * side for side in camera.size))
        rays = camera.rays_at(rows.flatten(), columns.flatten())
        return np.concatenate([np.zeros((0, 3)), *(camera.to_world(rays, np.full(16, z)) for z in bounds or ())])

    def disparities(self, camera: Camera, witnesses: np.ndarray) -> np.ndarray:
        """The range for `camera`: by the sparse points, or else by some photos' bounds, or else by their pixels."""
        found = disparity_range(self.sparse_points, camera)
        if found is None:
            found = disparity_range(np.concatenate([self._points_at_bounds(number) for number in witnesses]), camera)
        if found is None:
            found = disparity_range(np.concatenate([self._match(number)[0] for number in witnesses]), camera)
        if found is None:  # nothing to go by: from infinity to where neighbours still share most of their view
            found = np.array([0, camera.field_of_view / 2 / self.spacing])
        return found

    def shot(self, camera: Camera, count: int = 4, without: int | None = None) -> Shot:
        """Any camera, with its `count` nearest photos other than number `without`."""
        inputs = self.by_nearness(camera, self.pool[self.pool != without])[:count]
        inputs = np.resize(inputs, max(len(inputs), 2))  # a lone input is compared with itself
        return Shot(camera, inputs, np.ones(len(inputs)), self.disparities(camera, inputs))

    @cached_property
    def depth(self) -> float:
        """About how far the scene is from the cameras."""
        probes = self.pool[evenly_spaced(len(self.pool), 5)]
        return float(1 / np.median([self.disparities(self.cameras[number], number[None]).mean() for number in probes]))

    def shots_along(self, cameras: list[Camera], count: int = 4) -> list[Shot]:
        """For a video's frames. Inputs fade in and out, and the range changes gradually."""
        stops = self.pool[camera_paths.thin_out(self.poses[self.pool], self.depth, least=2 * count)]
        chosen = [self.by_nearness(camera, stops)[:count] for camera in cameras]
        ranges = _over_time(np.array([self.disparities(*pair) for pair in zip(cameras, chosen, strict=True)]))
        shares = _over_time(np.array([np.isin(stops, inputs) for inputs in chosen], float))  # [frames, stops]
        shots = []
        for camera, share, disparities in zip(cameras, shares, ranges, strict=True):
            strongest, presence = _strongest(share, most=count + 2)
            shots.append(Shot(camera, stops[strongest], presence, disparities))
        return shots


def _agrees(points: np.ndarray, tried: int) -> bool:
    return len(points) > AGREEING_SHARE * tried


def _strongest(shares: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of the largest shares, at least two, and a presence that nears 0 before one drops out."""
    order = np.argsort(-shares, kind="stable")
    kept = order[: np.clip(np.count_nonzero(shares), 2, most)]
    floor = 0.99 * shares[order[most:]].max(initial=0)  # not quite all of it, or a tie would leave nothing
    return kept, (shares[kept] - floor) / (shares.max() - floor)


def _over_time(values: np.ndarray) -> np.ndarray:
    """The running mean of values [frames, N]."""
    padded = np.pad(values, ((FADE_FRAMES // 2,) * 2, (0, 0)), "edge")
    return np.lib.stride_tricks.sliding_window_view(padded, FADE_FRAMES, axis=0).mean(-1)
