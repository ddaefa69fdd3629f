"""How near the mesh of the built-in scene lies to its true surfaces, in pixels at the subject's distance.

python train_nerf.py && python train_nerf.py --export data.surroundings=true
python -m tests.benchmarks.nerf_mesh runs/nerf_demo/export/mesh.glb
"""

import sys

import numpy as np
import point_cloud_utils as pcu
import trimesh

from common.core.loader import random_for
from common.data.demo_scenes import _hit, demo_capture, make_world
from tests.capture_files import all_rays

WORLD = make_world(random_for("demo world", "capture", 0))
DISTANCE, FOCAL = 10, 1.2  # the latter in pictures' sides


def distances_to_truth(points):
    signed = [points[:, 2]]
    for solid in WORLD.solids:
        offsets = points - solid.centre
        if solid.axes is None:
            signed.append(np.linalg.norm(offsets, axis=1) - solid.half_size[0])
        else:
            beyond = np.abs(offsets @ solid.axes) - solid.half_size
            signed.append(np.linalg.norm(beyond.clip(0), axis=1) + beyond.max(1).clip(None, 0))
    return np.abs(np.min(signed, 0))


def shown_points(views=64):
    """Where the photos' rays end."""
    origins, directions = np.concatenate([all_rays(photo.camera) for photo in demo_capture(views, 24).photos], 1)
    to_floor = origins[:, 2] / np.maximum(-directions[:, 2], 1e-3)
    lengths = np.min([to_floor, *(_hit(solid, origins.T, directions.T) for solid in WORLD.solids)], 0)
    return origins + lengths[:, None] * directions


def measure(mesh, side, views=64):
    pixel = DISTANCE / (FOCAL * side)
    shown = shown_points(views)
    gaps = pcu.closest_points_on_mesh(shown, np.array(mesh.vertices), np.array(mesh.faces))[0] / pixel
    by_area, _ = trimesh.sample.sample_surface(mesh, 100_000, seed=0)
    return {
        "median of the vertices": np.median(distances_to_truth(mesh.vertices)) / pixel,
        "median by area": np.median(distances_to_truth(by_area)) / pixel,
        **{f"shown points within {count}": np.mean(gaps < count) for count in (1, 2, 4)},
    }


if __name__ == "__main__":
    (stored,) = trimesh.load_scene(sys.argv[1], process=False).geometry.values()  # without its node's transform
    for name, value in measure(stored, side=128).items():
        print(f"{name}: {value:.3f}")
