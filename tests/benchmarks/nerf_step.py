"""Where a step's time goes on a trained field, and how many samples a ray has. --speed_test sees only the first grid.

OMP_NUM_THREADS=1 python -m tests.benchmarks.nerf_step RUN_FOLDER
"""

import sys
import time
from collections import Counter
from pathlib import Path

import torch

import train_nerf as nerf
from common.core.checkpoint import load_weights
from common.core.config import load_config
from common.core.device import tune_cpu

STEPS = 30
seconds = Counter()
counts = Counter()


def watch(owner, name, count=None):
    function = getattr(owner, name)

    def timed(*args, **kwargs):
        began = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[f"  of forward: {name}"] += time.perf_counter() - began
        if count:
            counts[name] += count(result)
        return result

    setattr(owner, name, timed)


def main(folder):
    tune_cpu()
    config = load_config(nerf.Config, folder / "config.yaml", [], None, None)
    photos, _, space = nerf.open_photos(config.data, "val")
    model = nerf.Field(config.model, space)
    last = load_weights(model, folder / "model.pt", config)["it"]
    optimizer = nerf.make_optimizer(model, config.training)
    scaler = torch.amp.GradScaler(enabled=False)
    watch(model.space, "trace", lambda knots: knots[0].numel())
    watch(model.grid, "sample", lambda samples: len(samples.ray))
    watch(model, "visible_samples", lambda result: len(result[1]))
    watch(model, "read_grid")
    watch(model, "shade")
    moments = []

    def end_phase(phase):
        moments.append(time.perf_counter())
        seconds[phase] += moments[-1] - moments[-2]

    for step in range(-5, STEPS):
        if step == 0:
            seconds.clear()
            counts.clear()
        moments.append(time.perf_counter())
        batch = nerf.make_batch(photos, config, range(config.training.batch_size), last + step)
        end_phase("data")
        nerf.train_step(model, optimizer, scaler, config, batch, last + step, end_phase)

    print(f"{len(model.grid.coordinates):,} cells, {model.coarseness():.2f} times as wide as the finest")
    for name, total in seconds.items():
        print(f"{name}: {1000 * total / STEPS:.1f} ms")
    for name, total in counts.items():
        print(f"points a ray after {name}: {total / STEPS / config.training.batch_size:.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
