"""Memory and time for saving and resuming a large checkpoint, on one rank and on two.

python -m tests.benchmarks.resume
"""

import tempfile
from pathlib import Path

from tests.jobs import Job

MEASURE = """
import resource
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
def Run(folder, *arguments, real=Run, **options):
    before = peak()
    run = real(folder, *arguments, **options)
    if not run.resumed:
        return run
    size = (folder / "model.pt").stat().st_size
    grown = (peak() - before) / size
    run.it += 1
    began = time.perf_counter()
    run.save()
    seconds = time.perf_counter() - began
    print(f"rank {ranks.rank()}: {size / 1e9:.2f} GB; resuming took {grown:.2f} times that, saving {seconds:.1f} s")
    os._exit(0)
"""
LARGE = ("model.args.render_dim=4096", "training.batch_size=2", "data.num_points=2", "--max-eval", 1)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        job = Job("srt", Path(folder) / "run").altered(MEASURE)
        job.run(*LARGE, "--exit-after", 1)
        for ranks in (0, 2):
            lines = job.run(*LARGE, ranks=ranks).stdout.splitlines()
            print(f"on {ranks or 1}:", *(line for line in lines if line.startswith("rank")), sep="\n  ")
