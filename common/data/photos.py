"""Photos kept as bytes in one array, and the rays of any of their pixels, made on request."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from common.core.device import memory, ranks_on_node
from common.core.errors import UserError, reading, require
from common.core.ranks import warn
from common.formats.capture import NO_PIXELS, Photo, reading_photo
from common.formats.images import decode_image, open_image, read_mask
from common.geometry.lenses import distort, undistort

MEMORY_SHARE = 0.8  # of the job's, that photos may take


class Views:
    """The cameras of some photos, at 1 / `downscale` of their size. Pixels are numbered through all of them."""

    def __init__(self, photos: list[Photo], downscale: float = 1) -> None:
        self.photos = photos
        self.has_alpha = any(map(_has_alpha, photos))
        stored = np.array([photo.width_height for photo in photos])
        self.widths_heights = np.maximum(np.floor(stored / downscale + 0.5), 1).astype(int)  # [V, 2]
        self.starts = np.r_[0, self.widths_heights.prod(1).cumsum()]
        self.pixel_count = int(self.starts[-1])
        self.poses = np.array([photo.camera_to_world for photo in photos])
        self.pinholes = np.array([photo.pinhole for photo in photos]) * np.tile(self.widths_heights, 2)
        self.distortions = np.array([photo.distortion for photo in photos])

    def __len__(self) -> int:
        return len(self.photos)

    def pixels_of(self, view: int) -> np.ndarray:
        return np.arange(self.starts[view], self.starts[view + 1])

    def view_of(self, pixels: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, pixels, side="right") - 1

    def lattice(self, view: int, side: int) -> np.ndarray:
        """Pixels [side^2] at the middles of a view's equal parts, row by row."""
        width, height = self.widths_heights[view]
        middles = (np.arange(side) + 0.5) / side
        rows = (height * middles).astype(int)
        columns = (width * middles).astype(int)
        return (self.starts[view] + rows[:, None] * width + columns).flatten()

    def identities(self) -> list[str]:
        """What tells these views from others on a resume: names and positions, but no paths."""
        positions = self.poses[:, :, 3].astype(np.float32).tolist()
        return [f"{Path(photo.name).stem} {position}" for photo, position in zip(self.photos, positions, strict=True)]

    def cameras_only(self) -> list[Photo]:
        return [photo._replace(source=NO_PIXELS, mask=None, mask_is_silhouette=False) for photo in self.photos]

    def state(self) -> dict[str, Any]:
        """For a checkpoint, which can then be filmed and exported without the photos."""
        return {
            "poses": torch.from_numpy(self.poses),
            "widths_heights": torch.tensor([photo.width_height for photo in self.photos]),
            "pinholes": torch.from_numpy(np.array([photo.pinhole for photo in self.photos])),
            "distortions": torch.from_numpy(self.distortions),
            "has_alpha": self.has_alpha,
        }

    @staticmethod
    def from_state(state: dict[str, Any], downscale: float) -> "Views":
        rows = zip(*(state[key].numpy() for key in ("poses", "widths_heights", "pinholes", "distortions")), strict=True)
        views = Views([Photo(str(number), NO_PIXELS, *row) for number, row in enumerate(rows)], downscale)
        views.has_alpha = state["has_alpha"]
        return views

    def rays(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Origins and unit directions [N, 3] through the centres of pixels [N], in float64."""
        view = self.view_of(pixels)
        row, column = np.divmod(pixels - self.starts[view], self.widths_heights[view, 0])
        fx, fy, cx, cy = self.pinholes[view].T
        x, y = (column + 0.5 - cx) / fx, (row + 0.5 - cy) / fy
        if self.distortions.any():
            x, y = undistort(x, y, np.ascontiguousarray(self.distortions[view].T))
        in_camera = np.stack([x, y, np.ones_like(x)], -1) / np.sqrt(x * x + y * y + 1)[:, None]
        poses = self.poses[view]
        return poses[:, :, 3], np.einsum("nij,nj->ni", poses[:, :, :3], in_camera)


class Photos(Views):
    """Views with their colours: 3 bytes a pixel, one more if any has transparency, and one more if any has a mask."""

    def __init__(self, photos: list[Photo], downscale: float = 1) -> None:
        super().__init__(photos, downscale)
        channels = 4 if self.has_alpha else 3
        has_masks = any(photo.mask and not photo.mask_is_silhouette for photo in photos)
        needed = self.pixel_count * (channels + has_masks)
        advice = (
            f"{len(photos):,} photos take {needed / 1e9:.1f} GB on each rank, which is too much; raise data.downscale"
        )
        require(needed * ranks_on_node() < MEMORY_SHARE * memory(), advice)
        try:
            self.bytes = np.empty((self.pixel_count, channels), np.uint8)
            self.usable = np.ones(self.pixel_count, bool) if has_masks else None
        except MemoryError as error:  # under ulimit
            raise UserError(advice) from error
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._load, range(len(photos))))

    def _load(self, view: int) -> None:
        photo = self.photos[view]
        width, height = self.widths_heights[view]
        channels = self.bytes.shape[1]
        part = slice(self.starts[view], self.starts[view + 1])
        source = photo.name if isinstance(photo.source, np.ndarray) else photo.source
        with reading_photo(source):
            image = _resized(photo.source, width, height).convert("RGBA"[:channels])
            self.bytes[part] = np.asarray(image).reshape(-1, channels)
        with reading(source):
            _check_lens(photo)
        if photo.mask:
            with reading(photo.mask):
                masked = _masked_share(photo.mask, photo, width, height).flatten()
            if photo.mask_is_silhouette:
                self.bytes[part, 3] = (self.bytes[part, 3] * (1 - masked)).round()
            elif self.usable is not None:
                self.usable[part] = masked == 0

    def masks_look_like_silhouettes(self) -> bool:
        """Whether each photo has one, and they hide most of the borders and over a quarter of all."""
        if self.usable is None or not all(photo.mask for photo in self.photos):
            return False
        borders = []
        for usable, (width, _) in zip(np.split(self.usable, self.starts[1:-1]), self.widths_heights, strict=True):
            rows = usable.reshape(-1, width)
            borders += [rows[0], rows[-1], rows[:, 0], rows[:, -1]]
        return bool(np.concatenate(borders).mean() < 0.4 and self.usable.mean() < 0.75)

    def contents(self) -> dict[str, list[str]]:
        """Two hashes of each view's camera: with its files, and with its pixels.

        The first outlasts another decoder, and the second a file that was saved again without loss.
        """
        found = {}
        for view, (identity, photo) in enumerate(zip(self.identities(), self.photos, strict=True)):
            part = slice(self.starts[view], self.starts[view + 1])
            camera = np.r_[photo.camera_to_world[:, :3].flatten(), photo.pinhole, photo.distortion].round(5) + 0
            by_files = hashlib.sha256(camera.tobytes())
            by_pixels = by_files.copy()
            for path in (photo.source, photo.mask):
                by_files.update(path.read_bytes() if isinstance(path, Path) else b"")
            by_pixels.update(self.bytes[part].data)
            by_pixels.update(b"" if self.usable is None or photo.mask is None else self.usable[part].tobytes())
            found[identity] = [by_files.hexdigest(), by_pixels.hexdigest()]
        return found

    def colours(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Premultiplied colours [N, 3], alphas [N, 1], and 0 where masked or else 1 [N, 1], in float32."""
        values = self.bytes[pixels].astype(np.float32) / 255
        ones = np.ones((len(pixels), 1), np.float32)
        alpha = values[:, 3:] if values.shape[1] == 4 else ones
        usable = ones if self.usable is None else ones * self.usable[pixels, None]
        return values[:, :3] * alpha, alpha, usable


def _resized(source: Path | np.ndarray, width: int, height: int) -> Image.Image:
    image = Image.fromarray(source) if isinstance(source, np.ndarray) else decode_image(source)
    divides = image.width % width == image.height % height == 0  # else a box filter would shift pixels
    return image.resize((width, height), Image.Resampling.BOX if divides else Image.Resampling.BICUBIC)  # premultiplies


def _check_lens(photo: Photo) -> None:
    fx, fy, cx, cy = photo.pinhole
    corners = (np.array([0, 0, 1, 1]) - cx) / fx, (np.array([0, 1, 0, 1]) - cy) / fy
    x, y = undistort(*corners, photo.distortion)
    is_undone = np.allclose(distort(x, y, photo.distortion), corners)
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
