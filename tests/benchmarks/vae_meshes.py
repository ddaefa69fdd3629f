"""Fit each mesh of a folder alone, and measure the time, the exported fit's distance from it, and a picture's cost.

python -m tests.benchmarks.vae_meshes MESHES EMPTY_CACHE [PRIMITIVES [GRID]]
"""

import sys
import time
from pathlib import Path

import numpy as np
import point_cloud_utils as pcu
import torch
import trimesh

from common.core.device import tune_cpu
from common.core.files import find_files
from common.data.cache import prepare
from common.data.shapes import fitting_recipe
from common.evaluation.meshing import extract_surface
from common.evaluation.shape_pictures import render_primitives
from common.formats import meshes, primx
from common.geometry.surfaces import MeshDistance, sample_surface
from common.training.speed import peak_memory_mb


def soup(triangles):
    return triangles.reshape(-1, 3), np.arange(3 * len(triangles)).reshape(-1, 3)


def mean_distance(points, triangles):
    return pcu.closest_points_on_mesh(np.ascontiguousarray(points), *soup(triangles))[0].mean()


def main(root, cache, count=2048, grid=320):
    root, cache = Path(root).resolve(), Path(cache).resolve()
    tune_cpu()
    rng, seconds, fits = np.random.default_rng(0), {}, {}
    for source in find_files(root, meshes.SUFFIXES):
        began = time.perf_counter()
        fits |= prepare(fitting_recipe(cache, int(count)), root, [source])
        seconds[source] = time.perf_counter() - began

    drawing = {}
    for source, fit in fits.items():
        primitives, began = primx.read_primitives(Path(fit.file))[0], time.perf_counter()
        render_primitives(primitives, 256)
        drawing[source] = time.perf_counter() - began
    print(f"peak memory so far, fits included: {peak_memory_mb(torch.device('cpu')):.0f} MB")

    print("fit_s render_s closed source_to_fit visible_to_fit fit_to_source name")
    for source, fit in fits.items():
        (primitives, placement), mesh = primx.read_primitives(Path(fit.file)), meshes.read_mesh(source)
        truth = (mesh.triangles - placement[1:]) / placement[0]
        closed, distances = trimesh.Trimesh(*soup(truth)).is_watertight, [np.nan] * 3
        if closed:
            vertices, faces, _ = extract_surface(primitives, int(grid))
            on_truth, on_fit = (sample_surface(x, 20_000, rng)[0] for x in (truth, vertices[faces]))
            visible = MeshDistance(mesh._replace(triangles=truth)).visible_points(20_000, rng)
            distances = [mean_distance(x, vertices[faces]) for x in (on_truth, visible)]
            distances.append(mean_distance(on_fit, truth))
        figures = " ".join(f"{distance:.4f}" for distance in distances)
        print(f"{seconds[source]:.1f} {drawing[source]:.2f} {closed} {figures} {source.relative_to(root)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
