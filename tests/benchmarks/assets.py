"""Fit meshes, export them at the scripts' defaults, and compare the files' paint with their sources'.

python -m tests.benchmarks.assets OUT MESH ...
"""

import sys
import time
from pathlib import Path

import numpy as np

from common.core.device import tune_cpu
from common.data.cache import prepare
from common.evaluation.meshing import export_glb
from common.formats import meshes, primx
from common.geometry.surfaces import MeshDistance, sample_surface
from train_vae import DataConfig


def main(out, *sources):
    tune_cpu()
    data = DataConfig()
    print("export_s MB red green blue roughness metallic name")
    for source in sources:
        fit = prepare(fitting(out / "cache", 2048), source.parent, [source])[source]
        primitives, placement = primx.read_primitives(Path(fit.file))
        target = out / f"{source.parent.name}.glb"
        began = time.perf_counter()
        export_glb(target, primitives, placement, data.grid, data.max_faces, data.texture_size)
        seconds = time.perf_counter() - began

        truth = MeshDistance(meshes.read_mesh(source))
        points = sample_surface(truth.triangles, 20_000, np.random.default_rng(0))[0]
        errors = np.abs(MeshDistance(meshes.read_mesh(target))(points) - truth(points))[:, 1:].mean(0)
        figures = " ".join(f"{error:.3f}" for error in errors)
        print(f"{seconds:.1f} {target.stat().st_size / 1e6:.1f} {figures} {target.name}", flush=True)


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
