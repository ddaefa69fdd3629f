"""Write one small capture in each format, from the formats' own conventions.

Every photo is black, but for a dot where MARK is seen.
"""

import json
import math

import numpy as np

from common.data.posed_capture import PosedCapture
from common.formats.capture import Capture
from tests.scene_files import MARK, dot, pose, seen_at

WIDTH, HEIGHT, FOCAL = 60, 40, 70.0


def write_photo(path, view, width=WIDTH, height=HEIGHT, lens=None):
    """The photo of camera `view`. `lens` maps normalised coordinates to pixels of a WIDTH x HEIGHT image."""
    x, y = (lens or (lambda x, y: (FOCAL * x + WIDTH / 2, FOCAL * y + HEIGHT / 2)))(*seen_at(pose(view)))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(dot(x * width / WIDTH, y * height / HEIGHT, width, height))
    return path


def camera_to_world(view):
    return np.linalg.inv(np.r_[pose(view), [[0, 0, 0, 1]]])


def frame(view):
    right, down, forward, position = camera_to_world(view).T
    return {"file_path": f"images/{view:02d}.png", "transform_matrix": np.c_[right, -down, -forward, position].tolist()}


def write_transforms(root, views=9, edit=lambda top: None, lens=None, name="transforms.json", **keys):
    for view in range(views):
        write_photo(root / f"images/{view:02d}.png", view, lens=lens)
    top = {
        "fl_x": FOCAL,
        "w": float(WIDTH),
        "h": float(HEIGHT),
        "frames": [frame(view) for view in range(views)],
    } | keys
    edit(top)
    (root / name).write_text(json.dumps(top))
    return root


def quaternion(rotation):
    """(w, x, y, z) from the axis and the angle."""
    axis = (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]]
    angle = np.arctan2(np.linalg.norm(axis), np.trace(rotation) - 1)
    return np.r_[np.cos(angle / 2), np.sin(angle / 2) * axis / np.linalg.norm(axis)]


def write_colmap(root, views=9, place="sparse/0", camera=f"PINHOLE {WIDTH} {HEIGHT} {FOCAL} {FOCAL} 30 20", lens=None):
    """A text model with gaps in its ids, and a camera for each photo."""
    (root / place).mkdir(parents=True)
    images = []
    for view in reversed(range(views)):
        write_photo(root / f"images/{view:02d}.png", view, lens=lens)
        numbers = " ".join(map(str, [*quaternion(pose(view)[:, :3]), *pose(view)[:, 3]]))
        images.append(f"{3 * view + 5} {numbers} {2 * view + 7} {view:02d}.png\n\n")
    (root / place / "cameras.txt").write_text("".join(f"{2 * view + 7} {camera}\n" for view in range(views)))
    (root / place / "images.txt").write_text("".join(images))
    (root / place / "points3D.txt").write_text(f"4 {MARK[0]} {MARK[1]} {MARK[2]} 255 255 255 0.1\n")
    return root


def write_llff(root, views=9, reduced=1):
    rows = []
    for view in range(views):
        write_photo(root / ("images" if reduced == 1 else f"images_{reduced}") / f"image{view:03d}.png", view)
        right, down, forward, position = camera_to_world(view)[:3].T
        full_size = reduced * np.array([HEIGHT, WIDTH, FOCAL])
        rows.append(np.r_[np.c_[down, right, -forward, position, full_size].flatten(), 3, 8])
    np.save(root / "poses_bounds.npy", rows)
    return root


def opened(photos, downscale=1):
    """As train_nerf.py opens them, with every photo decoded."""
    capture = PosedCapture("", Capture(photos), max_side=math.inf, downscale=downscale)
    assert len(capture.pixels)
    return capture


def moved(photo, pose):
    return photo._replace(camera=photo.camera._replace(camera_to_world=pose))


def all_rays(camera):
    return camera.world_rays(np.arange(math.prod(camera.size)))
