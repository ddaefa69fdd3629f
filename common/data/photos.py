"""Photos kept as bytes in one array, and the rays of any of their pixels, made on request."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from common.core.errors import reading, require
from common.formats.capture import Photo
from common.formats.images import decode_image, open_image
from common.geometry.lenses import distort, undistort


class Views:
    """The cameras of some photos, at 1 / `downscale` of their size. Pixels are numbered through all of them."""

    def __init__(self, photos: list[Photo], downscale: float = 1) -> None:
        self.photos, self.has_alpha = photos, any(map(_has_alpha, photos))
        self.sizes = np.maximum(np.floor(np.array([photo.size for photo in photos]) / downscale + 0.5), 1).astype(int)
        self.starts = np.r_[0, self.sizes.prod(1).cumsum()]
        self.poses = np.array([photo.camera_to_world for photo in photos])
        self.pinholes = np.array([photo.pinhole for photo in photos]) * np.tile(self.sizes, 2)
        self.distortions = np.array([photo.distortion for photo in photos])

    def __len__(self) -> int:
        return len(self.photos)

    def pixels_of(self, view: int) -> np.ndarray:
        return np.arange(self.starts[view], self.starts[view + 1])

    def marks(self) -> list[str]:
        """What tells these views from others on a resume: names and positions, but no paths."""
        return [
            f"{Path(photo.name).stem} {photo.camera_to_world[:, 3].astype(np.float32).tolist()}"
            for photo in self.photos
        ]

    def rays(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Origins and unit directions [N, 3] through the centres of pixels [N], in float64."""
        view = np.searchsorted(self.starts, pixels, side="right") - 1
        row, column = np.divmod(pixels - self.starts[view], self.sizes[view, 0])
        fx, fy, cx, cy = self.pinholes[view].T
        x, y = (column + 0.5 - cx) / fx, (row + 0.5 - cy) / fy
        if self.distortions.any():
            x, y = undistort(x, y, np.ascontiguousarray(self.distortions[view].T))
        poses, in_camera = self.poses[view], np.stack([x, y, np.ones_like(x)], -1) / np.sqrt(x * x + y * y + 1)[:, None]
        return poses[:, :, 3], np.einsum("nij,nj->ni", poses[:, :, :3], in_camera)


class Photos(Views):
    """Views with their colours: 3 bytes a pixel, one more if any has transparency, and one more if any has a mask."""

    def __init__(self, photos: list[Photo], downscale: float = 1) -> None:
        super().__init__(photos, downscale)
        self.bytes = np.empty((self.starts[-1], 4 if self.has_alpha else 3), np.uint8)
        self.usable = np.ones(self.starts[-1], bool) if any(photo.mask for photo in photos) else None
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._load, range(len(photos))))

    def _load(self, view: int) -> None:
        photo, size, part = self.photos[view], tuple(self.sizes[view]), slice(*self.starts[view : view + 2])
        with reading(photo.name if isinstance(photo.source, np.ndarray) else photo.source):
            image = (
                Image.fromarray(photo.source) if isinstance(photo.source, np.ndarray) else decode_image(photo.source)
            )
            whole = image.width % size[0] == image.height % size[1] == 0  # else a box filter would shift pixels
            image = image.resize(size, Image.Resampling.BOX if whole else Image.Resampling.BICUBIC)  # premultiplies
            self.bytes[part] = np.asarray(image.convert("RGBA"[: self.bytes.shape[1]])).reshape(-1, self.bytes.shape[1])
            fx, fy, cx, cy = photo.pinhole
            seen = (np.array([0, 0, 1, 1]) - cx) / fx, (np.array([0, 1, 0, 1]) - cy) / fy
            x, y = undistort(*seen, photo.distortion)
            undone = np.allclose(distort(x, y, photo.distortion), seen) and (x * seen[0] + y * seen[1]).min() >= 0
            require(undone, "its lens distortion cannot be undone at the corners; undistort the photos first")
        if photo.mask and self.usable is not None:
            with reading(photo.mask):
                mask = np.asarray(decode_image(photo.mask))[..., :3].max(-1)
                same_shape = abs(mask.shape[1] * size[1] / mask.shape[0] - size[0]) <= 2 + 0.01 * size[0]
                require(same_shape, f"it is {mask.shape[1]}x{mask.shape[0]}, which does not fit {photo.name}")
                black = Image.fromarray((mask <= mask.max() // 2).astype(np.float32))  # 0/1 masks and JPEGs too
                self.usable[part] = np.asarray(black.resize(size, Image.Resampling.BOX)).flatten() == 0

    def colours(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Premultiplied colours [N, 3], alphas [N, 1], and 0 where masked or else 1 [N, 1], in float32."""
        values, ones = self.bytes[pixels].astype(np.float32) / 255, np.ones((len(pixels), 1), np.float32)
        alpha = values[:, 3:] if values.shape[1] == 4 else ones
        return values[:, :3] * alpha, alpha, ones if self.usable is None else ones * self.usable[pixels, None]


def _has_alpha(photo: Photo) -> bool:
    if isinstance(photo.source, np.ndarray):
        return photo.source.shape[-1] == 4
    with reading(photo.source), open_image(photo.source) as image:
        return image.has_transparency_data
