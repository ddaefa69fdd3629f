"""What doubling the batch, the target pixels or the primitives does to a step's time and to peak memory.

python -m tests.benchmarks.scaling
"""

import json
import os
import tempfile
from pathlib import Path

import torch

from tests.jobs import FIXTURES, ROOT, Job

CASES = [  # script, config, what is doubled, from what
    ("srt", "srt_demo", "training.batch_size", 4),
    ("srt", "srt_demo", "data.num_points", 2048),
    ("nerf", "nerf_demo", "training.batch_size", 2048),
    ("vae", "vae_demo", "training.batch_size", 256),
    ("vae", "vae_demo", "data.num_prims", 128),
    ("prior", "prior_demo", "training.batch_size", 8),
    ("prior", "prior_primitives_demo", "training.batch_size", 8),
    ("prior", "prior_primitives_demo", "primitives", 128),
]
FEW = {"srt": ["data.demo_scenes=8"], "nerf": [], "vae": ["data.demo_shapes=8"], "prior": ["data.demo_shapes=8"]}


def measure(script, config, key, value, folder):
    words = [f"{key}={value}"] * (key != "primitives")
    if "primitives" in config:
        checkpoint = torch.load(FIXTURES / "format_1/vae/model.pt", weights_only=True)
        checkpoint["config"]["data"]["num_prims"] = value if key == "primitives" else 128
        torch.save(checkpoint, folder / "vae.pt")
        words.append("model.vae_checkpoint=vae.pt")
    job = Job(script, folder / "run", config=ROOT / f"configs/{config}.yaml")
    words += [*FEW[script], "training.speed_test_steps=40", "--speed_test"]
    return json.loads(job.run(*words, env={"OMP_NUM_THREADS": str(os.cpu_count())}).stdout.splitlines()[-1])


if __name__ == "__main__":
    for script, config, key, value in CASES:
        with tempfile.TemporaryDirectory() as folder:
            once, twice = (measure(script, config, key, times * value, Path(folder)) for times in (1, 2))
        time, memory = (twice[figure] / once[figure] for figure in ("ms_per_step", "peak_memory_mb"))
        print(f"{config}: {key} from {value} to {2 * value}: time x{time:.2f}, memory x{memory:.2f}", flush=True)
