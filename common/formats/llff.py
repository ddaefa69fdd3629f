"""LLFF's poses_bounds.npy: a row for each photo, in the order of their sorted names."""

from pathlib import Path

import numpy as np

from common.core.errors import UserError, reading, require
from common.formats.capture import PLACEHOLDER, Capture, in_listed_order, largest, list_photos, make_photo


def read_llff(root: Path) -> Capture:
    with reading(root / "poses_bounds.npy"):
        rows = np.load(root / "poses_bounds.npy").astype(float)
        require(rows.shape[1:] == (17,), f"its shape is {rows.shape}, not N x 17")
        folder = largest(root, "images")
        if folder is None:
            raise UserError("there is no images/ or images_N/ beside it")
        files = list_photos(folder)
        paths = in_listed_order(files, len(rows))
        if paths is None:
            raise UserError(f"it has {len(rows)} poses, but {folder} has {len(files)} photos; {PLACEHOLDER}")
        photos = []
        skipped = []
        for number, (path, row) in enumerate(zip(paths, rows, strict=True), 1):
            if path is None:
                skipped.append(f"that of row {number}")
                continue
            down, right, back, position, (height, width, focal) = row[:15].reshape(3, 5).T
            require(0 < row[15] <= row[16], f"the bounds of {path.name} are not 0 < near <= far")
            pose = np.c_[right, down, -back, position]
            pinhole = (focal, focal, width / 2, height / 2)
            photos.append(make_photo(path.name, path, pose, (width, height), pinhole)._replace(bounds=tuple(row[15:])))
    return Capture(photos, skipped)
