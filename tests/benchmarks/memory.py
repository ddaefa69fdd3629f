"""Each script's peak memory on its tiny config: with N steps, with 10 N, and with ten times the data.

python -m tests.benchmarks.memory [SCRIPT ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from common.formats import primx
from common.geometry.primitives import Primitives
from tests.capture_files import write_transforms
from tests.jobs import SCRIPTS, Job
from tests.scene_files import write_msn

STEPS, ITEMS = 100, 40
REPORT = """
import atexit
from common.training.speed import peak_memory_mb
atexit.register(lambda: print(peak_memory_mb(torch.device("cpu"))))
"""


def write_data(name, root, count):
    """Real files of a real size, except for the photos, which a radiance field keeps in memory by design."""
    if name == "srt":
        return write_msn(root, train=[25] * count, views=10, size=128), "data.dataset=msn", "training.batch_size=2"
    if name == "nerf":
        return write_transforms(root, count), "data.format=transforms"
    root.mkdir()
    for i in range(count):
        if name == "vae":
            cubes = Primitives(torch.rand(2048, 4) / 10 + 0.01, torch.rand(2048, 6, 1, 1, 1).expand(-1, -1, 8, 8, 8))
            (root / f"{i}.pt").write_bytes(primx.encode_primitives(cubes, primx.IN_PLACE))
        else:
            np.save(root / f"{i}.npy", torch.randn(15_000, 3).numpy())
    return root, "data.dataset=" + {"vae": "meshes", "prior": "shapes"}[name]


def peak(name, steps, count):
    with tempfile.TemporaryDirectory() as folder:
        words = [*write_data(name, Path(folder, "data"), count), f"training.max_it={steps}", "--max-eval", 1]
        words += [f"training.{key}_every={STEPS}" for key in ("validate", "visualize", "checkpoint")]
        return float(Job(name, Path(folder, "run")).altered(REPORT).run(*words).stdout.splitlines()[-1])


if __name__ == "__main__":
    for name in sys.argv[1:] or SCRIPTS:
        for steps, count in ((STEPS, ITEMS), (10 * STEPS, ITEMS), (STEPS, 10 * ITEMS)):
            print(f"{name}: {steps} steps, {count} files: {peak(name, steps, count):.0f} MB", flush=True)
