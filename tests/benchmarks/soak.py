"""Kill each script 25 times at random moments, then compare its run with an unbroken one, bit for bit.

python -m tests.benchmarks.soak [SCRIPT ...]
"""

import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.jobs import SCRIPTS, Job, assert_same_run, finish, wait_for

KILLS = 25
WORDS = ("training.checkpoint_every=1", "training.backup_every=5", "training.keep_backups=2", "training.num_workers=1")


def soak(name, folder):
    job, unbroken, rng, reached = Job(name, folder / "run"), Job(name, folder / "unbroken"), random.Random(0), []
    began = folder / "run/config.yaml"  # written just before the first step
    for kill in range(KILLS):
        before = began.stat().st_mtime_ns if began.exists() else 0
        process = job.start(*WORDS, "training.max_it=1e9", start_new_session=True)
        if kill % 5 < 4:
            wait_for(lambda before=before: began.exists() and began.stat().st_mtime_ns != before, process)
        time.sleep(rng.uniform(0, 0.5 if kill % 5 < 4 else 3))
        os.killpg(process.pid, signal.SIGKILL)
        assert finish(process).returncode == -9
        reached.append(job.checkpoint()["it"] if (job.folder / "model.pt").exists() else 0)
    for each in (job, unbroken):
        each.run(*WORDS, f"training.max_it={reached[-1] + 3}")
    assert_same_run(job, unbroken)
    print(f"{name}: the same bits, log and pictures after kills at steps {reached}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or SCRIPTS:
        with tempfile.TemporaryDirectory() as folder:
            soak(name, Path(folder))
