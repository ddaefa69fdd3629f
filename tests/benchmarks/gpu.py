"""Check and time the CUDA path on built-in data, in parts of a few minutes each.

    python -m tests.benchmarks.gpu tests               each model beside the CPU, in fp32 and bf16
    python -m tests.benchmarks.gpu demos [NAME ...]    under torchrun: train, stop, resume, then evaluate on the CPU
    python -m tests.benchmarks.gpu speed [NAME ...]    the paper-sized configs, with and without training.compile
    python -m tests.benchmarks.gpu profile NAME        the costliest operators of one of them

With `--tiny` it takes the tests' configs, which a CPU can run.
"""

import argparse
import io
import json
import math
import os
import signal
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from itertools import repeat
from pathlib import Path

import pytest
import torch
from torch.utils.benchmark import Timer
from torch.utils.flop_counter import FlopCounterMode

from tests.jobs import FIXTURES, FOREVER, MODES, ROOT, SCRIPTS, Job, finish

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CARDS = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"), "OMP_NUM_THREADS": str(os.cpu_count())}
SCENES, SHAPES = ["data.dataset=demo", "data.demo_scenes=64"], ["data.dataset=demo", "data.demo_shapes=8"]
PAPER_SIZED = {  # name: script, config, overrides
    "msn": ("srt", "msn", SCENES),
    "msn_srt": ("srt", "msn_srt", SCENES),
    "msn_fast": ("srt", "msn_fast", SCENES),
    "clevr_tr": ("srt", "clevr_tr", [*SCENES, "data.image_size=[240,320]"]),
    "nmr": ("srt", "nmr", [*SCENES, "data.image_size=[64,64]"]),
    "re10k": ("srt", "re10k", SCENES),
    "nerf": ("nerf", "nerf", ["data.format=demo"]),
    "vae": ("vae", "vae", SHAPES),
    "prior_stage_1": ("prior", "prior", SHAPES),
    "prior_stage_2": ("prior", "prior", [*SHAPES, "training.vae_steps=0"]),
    "prior_primitives": ("prior_primitives", "prior_primitives", [*SHAPES, "model.vae_checkpoint=vae.pt"]),
}
# A card cannot hold two NCCL ranks, so one rank goes through DDP.
WITH_DDP = """
def wrap_model(model, *_):
    return DistributedDataParallel(model, broadcast_buffers=False)
"""
MEASURE = """
def speed_test(step, batches, *rest, timed=speed_test):
    from tests.benchmarks import gpu
    gpu.{}(step, next(batches), lambda batches: timed(step, batches, *rest))
"""


def matrix_rate():
    """GFLOP/s, in the precision that training uses."""
    side, dtype = (8192, torch.bfloat16) if DEVICE == "cuda" else (2048, torch.float32)
    x = torch.randn(side, side, device=DEVICE, dtype=dtype)
    timer = Timer("x @ x", globals={"x": x}, num_threads=torch.get_num_threads())
    return 2 * side**3 / timer.blocked_autorange(min_run_time=0.5).median / 1e9


def demo(name, folder, tiny):
    job = Job(name, folder / "run", config=None if tiny or name in MODES else ROOT / f"configs/{name}_demo.yaml")
    process = job.start(*FOREVER, "training.print_every=1", ranks=1, env=CARDS)
    job.wait_until_training(process)
    process.send_signal(signal.SIGTERM)
    finish(process)
    stopped = job.checkpoint()["it"]
    resumed = job.altered(WITH_DDP).run("--exit-after", stopped + (10 if tiny else 200), ranks=1, env=CARDS)
    assert f"at it {stopped}" in resumed.stdout
    there, here = job.rows("val")[-1], job.scores()
    key = "loss" if name.startswith("prior") else "psnr"
    assert math.isclose(there[key], here[key], rel_tol=0.03) and any((job.folder / "vis").iterdir()), (there, here)
    print(f"{name}: stopped at it {stopped}; {key} is {there[key]:.4g} on {DEVICE} and {here[key]:.4g} on the CPU")


def sized(name, folder, tiny):
    script, config, words = PAPER_SIZED[name]
    timing = ["training.num_workers=0", "training.compile=true", "training.speed_test_steps=8", "--speed_test"]
    if tiny:
        return Job(script, folder / "run"), timing
    if name == "prior_primitives":  # a step's cost depends on the VAE's sizes alone
        checkpoint = torch.load(FIXTURES / "format_1/vae/model.pt", weights_only=True)
        checkpoint["config"]["data"]["num_prims"] = 2048
        torch.save(checkpoint, folder / "vae.pt")
    return Job(script, folder / "run", config=ROOT / f"configs/{config}.yaml"), [*words, *timing]


def unmarked(phase):
    pass


def host_syncs(step, batch):
    if DEVICE == "cpu":
        return None
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step(batch, 1, unmarked)
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in heard)


def speed(step, batch, timed):
    """One batch is repeated, as drawing built-in data takes longer than a GPU's step."""
    rate = matrix_rate()
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
        step(batch, 0, unmarked)
    for stance in ("force_eager", "default"):
        with torch.compiler.set_stance(stance), redirect_stdout(io.StringIO()) as report:
            step(batch, 0, unmarked)
            if DEVICE == "cuda":
                torch.cuda.reset_peak_memory_stats()  # autotuning takes what is free
            timed(repeat(batch))
            figures = json.loads(report.getvalue().splitlines()[-1]) | {"syncs": host_syncs(step, batch)}
        gflop = counter.get_total_flops() / 1e9
        figures |= {"gflop": round(gflop), "matrix_rate": round(rate)}
        figures["share"] = round(gflop / figures["ms_per_step"] * 1e3 / rate, 3)
        print(json.dumps({"compile": stance == "default"} | figures), flush=True)


def profile(step, batch, timed):
    for stance in ("force_eager", "default"):
        with torch.compiler.set_stance(stance):
            step(batch, 0, unmarked)
            with torch.profiler.profile() as profiler:
                step(batch, 1, unmarked)
        where = "device" if DEVICE == "cuda" else "cpu"
        print(profiler.key_averages().table(sort_by=f"self_{where}_time_total", row_limit=40), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["tests", "demos", "speed", "profile"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    if args.part == "tests":
        sys.exit(pytest.main(["-m", "cuda", str(ROOT / "tests")]))
    for name in args.names or (SCRIPTS + MODES if args.part == "demos" else PAPER_SIZED):
        with tempfile.TemporaryDirectory() as folder:
            if args.part == "demos":
                demo(name, Path(folder), args.tiny)
            else:
                print(name, flush=True)
                job, words = sized(name, Path(folder), args.tiny)
                if job.altered(MEASURE.format(args.part)).start(*words, env=CARDS, stdout=None, stderr=None).wait():
                    sys.exit(f"{name} failed")
