"""The pixels of posed photos: decoding them with their masks and depths, and a table from which to draw rays."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from common.core.device import memory, ranks_on_node
from common.core.errors import UserError, reading, require
from common.core.loader import evenly_spaced
from common.core.ranks import warn
from common.formats.capture import Photo, reading_photo
from common.formats.images import decode_image, has_shape_of, in_srgb, is_masked, open_image, read_mask
from common.geometry.cameras import Camera, distort, undistort

MEMORY_SHARE = 0.8  # of the job's, that a table of all pixels may take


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
    same_shape = has_shape_of((mask_width, mask_height), (width, height))
    require(same_shape, f"it is {mask_width}x{mask_height}, which does not fit {photo.name}")
    is_ignored = is_masked(mask, photo.mask_is_inverted)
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
        resized = _resized(photo.source, width, height)
        image = np.array((in_srgb(resized) if photo.to_srgb else resized).convert("RGBA"))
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
            mask = Image.fromarray(is_masked(read_mask(photo.mask), photo.mask_is_inverted))
        shares.append(np.asarray(mask.resize((side, side), Image.Resampling.NEAREST)))
    hidden = np.array(shares).reshape(-1, side, side)
    on_borders = np.concatenate([hidden[:, [0, -1]], hidden.swapaxes(1, 2)[:, [0, -1]]])
    if not masked or hidden.mean() < 0.25 or on_borders.mean() < 0.5:
        return "ignore"
    problem = "the masks may be an object's silhouettes, or may hide what is not to be trusted"
    is_clear = on_borders.mean() > 0.6 and len(masked) == len(photos)
    require(is_clear, f"{problem}; choose data.masks=silhouette or data.masks=ignore")
    return "silhouette"


def as_configured(photos: list[Photo], masks: str = "auto", to_srgb: bool = True) -> list[Photo]:
    """Under the keys data.masks and data.to_srgb."""
    are_silhouettes = (kind_of_masks(photos) if masks == "auto" else masks) == "silhouette"
    bare = [photo.name for photo in photos if are_silhouettes and not photo.mask]
    require(not bare, f"data.masks is silhouette, but {len(bare)} photos have no mask, such as {''.join(bare[:1])}")
    return [photo._replace(mask_is_silhouette=are_silhouettes, to_srgb=to_srgb) for photo in photos]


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

    def owners(self, pixels: np.ndarray) -> np.ndarray:
        """The numbers of their photos."""
        return np.searchsorted(self.starts, pixels, side="right") - 1

    def locate(self, pixels: np.ndarray) -> tuple[Camera, np.ndarray]:
        """Their cameras, as one whose fields have a first axis of N, and their numbers [N] within their photos."""
        owners = self.owners(pixels)
        return Camera._make(values[owners] for values in self._stacked), pixels - self.starts[owners]

    def rays(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Origins and unit directions [N, 3], in float64."""
        cameras, numbers = self.locate(pixels)
        return cameras.world_rays(numbers)

    def colours(self, pixels: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Premultiplied colours [N, 3], alphas [N, 1], and 0 where masked or else 1 [N, 1], in float32."""
        values = self.bytes[pixels].astype(np.float32) / 255
        ones = np.ones((len(values), 1), np.float32)
        alpha = values[:, 3:] if self.has_alpha else ones
        usable = ones if self.usable is None else ones * self.usable[pixels, None]
        return values[:, :3] * alpha, alpha, usable
