"""One capture as a source of inputs: for any camera, the nearest photos and the depths between which to look."""

from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.core.cache import Cache
from common.core.errors import require
from common.core.loader import evenly_spaced
from common.data.depth_ranges import LEAST_POINTS, disparity_range, match_points
from common.data.photos import Photos
from common.data.posed_views import Camera, View, as_pinhole
from common.formats.capture import Capture, Photo
from common.formats.posed_photos import read_capture
from common.geometry import neighbours, tours

CACHED_BYTES = 2**30  # of decoded photos, in each process
MOST_POINTS = 50_000  # of a sparse model
AGREEING_SHARE = 0.2  # of a photo's textured patches are found in its neighbours, at least, if the poses are right
LEAST_PARALLAX = 0.03  # radians; about six of the matcher's steps
FADE_FRAMES = 9


class Shot(NamedTuple):
    """A camera to render, and what to render it from."""

    camera: Camera
    inputs: np.ndarray  # [V]: numbers of photos
    presence: np.ndarray  # [V]: 1, or less while an input fades in or out
    disparities: np.ndarray  # [2]: the inverse depths of the farthest and the nearest surface


class PosedCapture:
    """Photos are numbered by name, and decoded on demand. Only those in `pool` are ever inputs or judge depths."""

    def __init__(
        self, name: str, capture: Capture, max_side: int = 512, hold_out_every: int = 0, cache: Cache | None = None
    ) -> None:
        self.name = name
        self.photos = capture.photos
        self.max_side = max_side
        self.cameras = [self._camera(photo) for photo in self.photos]
        self.poses = np.array([photo.camera_to_world for photo in self.photos])
        numbers = np.arange(len(self.photos))
        self.held_out = numbers[::hold_out_every] if hold_out_every else numbers[:0]
        self.pool = np.setdiff1d(numbers, self.held_out)
        require(len(self.pool) >= 2, f"{name} has too few photos: {len(self.pool)} that are not held out; it needs 2")
        points = np.zeros((0, 3)) if capture.points is None else capture.points
        points = points[np.isfinite(points).all(1)]
        self.sparse_points = points[evenly_spaced(len(points), MOST_POINTS)]
        self.has_doubts = False  # whether a photo has failed to match its neighbours
        self._cache = cache or Cache(CACHED_BYTES)

    @classmethod
    def read(cls, folder: Path | str, max_side: int = 512, hold_out_every: int = 0) -> "PosedCapture":
        return cls(str(folder), read_capture(Path(folder).expanduser(), quiet=True), max_side, hold_out_every)

    def _downscale(self, photo: Photo) -> float:
        return max(max(photo.width_height) / self.max_side, 1)

    def _camera(self, photo: Photo) -> Camera:
        width, height = (max(int(side / self._downscale(photo) + 0.5), 1) for side in photo.width_height)
        pinhole = photo.pinhole * (width, height, width, height)
        return Camera(photo.camera_to_world, (height, width), pinhole, photo.distortion)

    def _decode(self, number: int) -> View:
        photo = self.photos[number]
        decoded = Photos([photo], self._downscale(photo))
        image = np.full((len(decoded.bytes), 4), 255, np.uint8)
        image[:, :3] = decoded.bytes[:, :3]
        if decoded.has_alpha:
            colours, alpha, _ = decoded.colours(decoded.pixels_of(0))
            image[:, :3] = (255 * (colours + 1 - alpha)).round()  # on white
        if decoded.usable is not None:
            image[:, 3] *= decoded.usable
            image[~decoded.usable, :3] = 128  # so that no trace of what is masked can reach a picture
        return View(self.cameras[number], image.reshape(*self.cameras[number].size, 4))

    def view(self, number: int) -> View:
        """A photo as it was taken, but no larger than `max_side`."""
        return self._cache.get((self.name, "view", number), partial(self._decode, number), _size_of_view)

    def pinhole(self, number: int) -> View:
        """A photo as an input."""
        return self._cache.get((self.name, "pinhole", number), lambda: as_pinhole(self.view(number)), _size_of_view)

    @cached_property
    def spacing(self) -> float:
        return neighbours.spacing(self.poses[self.pool])

    def by_nearness(self, camera: Camera, among: np.ndarray | None = None) -> np.ndarray:
        """The photos of the pool, or of `among`, from the nearest to the farthest."""
        among = self.pool if among is None else among
        apart = neighbours.separation(self.poses[among], camera.camera_to_world, self.spacing, camera.field_of_view)
        return among[np.argsort(apart, kind="stable")]

    def _match(self, number: int) -> tuple[np.ndarray, int]:
        """Points that a photo shares with its neighbours, and how many were tried."""
        search = partial(self._match_with_parallax, number)
        return self._cache.get((self.name, "match", number), search, lambda found: found[0].nbytes + 1024)

    def _match_with_parallax(self, number: int) -> tuple[np.ndarray, int]:
        """Near-duplicates show no depth, so go on to ever farther neighbours until the nearest points shift enough."""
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

    def film(self, frames: int, count: int = 4) -> list[Shot]:
        """A smooth path among the cameras, on which inputs fade in and out and the range changes gradually."""
        probes = self.pool[evenly_spaced(len(self.pool), 5)]
        depth = 1 / np.median([self.disparities(self.cameras[number], number[None]).mean() for number in probes])
        stops = self.pool[tours.thin_out(self.poses[self.pool], depth, least=2 * count)]
        path = tours.tour(self.poses[stops], depth, frames)

        lens = self.cameras[self.by_nearness(self.cameras[stops[0]]._replace(camera_to_world=path[frames // 2]))[0]]
        height, width = (max(side // 2 * 2, 2) for side in lens.size)  # video needs even sides
        pinhole = np.r_[lens.pinhole[:2], width / 2, height / 2]
        cameras = [Camera(pose, (height, width), pinhole) for pose in path]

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


def _size_of_view(view: View) -> int:
    return view.image.nbytes


def _over_time(values: np.ndarray) -> np.ndarray:
    """The running mean of values [frames, N]."""
    padded = np.pad(values, ((FADE_FRAMES // 2,) * 2, (0, 0)), "edge")
    return np.lib.stride_tricks.sliding_window_view(padded, FADE_FRAMES, axis=0).mean(-1)
