"""What `training.compile` gains on the demos, on a CPU, and how long Inductor takes from an empty cache.

It needs a C++ compiler.

python -m tests.benchmarks.compile [srt] [nerf] [vae] [prior]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from common.core.device import cores
from tests.benchmarks.gpu import ON_ONE_BATCH
from tests.jobs import ROOT, SCRIPTS, Job

for name in sys.argv[1:] or SCRIPTS:
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(name, Path(scratch, "run"), config=ROOT / f"configs/{name}_demo.yaml").altered(ON_ONE_BATCH)
        environment = {"OMP_NUM_THREADS": str(cores()), "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor"}
        words = ["training.num_workers=0", "training.speed_test_steps=40", "--speed_test"]
        steps, seconds = [], []
        for compiled in (False, True):
            began = time.perf_counter()
            printed = job.run(*words, f"training.compile={compiled}", env=environment, timeout=1800).stdout
            seconds.append(time.perf_counter() - began)
            steps.append(json.loads(printed.splitlines()[-1])["ms_per_step"])
        print(
            f"{name}: {steps[0]:.1f} ms, compiled {steps[1]:.1f} ms: {steps[0] / steps[1]:.2f} times as fast. "
            f"The command took {seconds[1] - seconds[0]:.0f} s longer.",
            flush=True,
        )
