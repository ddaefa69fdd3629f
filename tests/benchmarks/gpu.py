"""Check and time the CUDA path on built-in data, in parts of a few minutes each.

    python -m tests.benchmarks.gpu tests               each model beside the CPU, in fp32 and bf16
    python -m tests.benchmarks.gpu demos [NAME ...]    under torchrun: train, stop, resume, then evaluate on the CPU
    python -m tests.benchmarks.gpu speed [NAME ...]    the paper-sized configs, with and without training.compile
    python -m tests.benchmarks.gpu profile NAME        the costliest operators of one of them

With `--tiny` it takes the tests' configs, which a CPU can run.
"""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils.benchmark import Timer

from tests.jobs import FIXTURES, FOREVER, ROOT, SCRIPTS, Job, finish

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
COUNT = """
import json, warnings
from torch.utils.flop_counter import FlopCounterMode
def train_step(*arguments, step=train_step):
    if arguments[5] != 1:  # the second step, which is still part of the warm-up
        return step(*arguments)
    with FlopCounterMode(display=False) as counter, warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        torch.cuda.is_available() and torch.cuda.set_sync_debug_mode("warn")
        losses = step(*arguments)
        torch.cuda.is_available() and torch.cuda.set_sync_debug_mode("default")
    syncs = sum("synchronizing" in str(warning.message) for warning in heard)
    print(json.dumps({"gflop": counter.get_total_flops() / 1e9, "syncs": syncs}))
    return losses
"""
PROFILE = """
def speed_test(step, batches, *_):
    for it in range(4):
        with torch.profiler.profile() as profile:
            step(next(batches), it, lambda phase: None)
    where = "device" if torch.cuda.is_available() else "cpu"
    print(profile.key_averages().table(sort_by=f"self_{where}_time_total", row_limit=25))
"""


def matrix_rate():
    """GFLOP/s, in the precision that training uses."""
    side, dtype = (8192, torch.bfloat16) if DEVICE == "cuda" else (2048, torch.float32)
    x = torch.randn(side, side, device=DEVICE, dtype=dtype)
    timer = Timer("x @ x", globals={"x": x}, num_threads=torch.get_num_threads())
    return 2 * side**3 / timer.blocked_autorange(min_run_time=1).median / 1e9


def demo(name, folder, tiny):
    job = Job(name, folder / "run", config=None if tiny else ROOT / f"configs/{name}_demo.yaml")
    process = job.start(*FOREVER, "training.print_every=1", ranks=1, env=CARDS)
    job.wait_until_training(process)
    process.send_signal(signal.SIGTERM)
    finish(process)
    stopped = job.checkpoint()["it"]
    assert f"at it {stopped}" in job.run("--exit-after", stopped + (10 if tiny else 400), ranks=1, env=CARDS).stdout
    there, here = job.rows("val")[-1], job.scores()
    key = "loss" if name == "prior" else "psnr"
    assert math.isclose(there[key], here[key], rel_tol=0.03) and any((job.folder / "vis").iterdir()), (there, here)
    print(f"{name}: stopped at it {stopped}; {key} is {there[key]:.4g} on {DEVICE} and {here[key]:.4g} on the CPU")


def sized(name, folder, tiny):
    script, config, words = PAPER_SIZED[name]
    if tiny:
        return Job(script, folder / "run"), ["--speed_test", 1]
    if name == "prior_primitives":  # a step's cost depends on the VAE's sizes alone
        checkpoint = torch.load(FIXTURES / "format_1/vae/model.pt", weights_only=True)
        checkpoint["config"]["data"]["num_prims"] = 2048
        torch.save(checkpoint, folder / "vae.pt")
    job = Job(script, folder / "run", config=ROOT / f"configs/{config}.yaml")
    return job, [*words, "training.speed_test_steps=20", "--speed_test", 1]


def output_of(job, words):
    result = finish(job.start(*words, env=CARDS), timeout=900)
    return result.stdout if result.returncode == 0 else json.dumps({"failed": result.stderr.splitlines()[-1]})


def speed(name, folder, tiny):
    (job, words), rate, figures = sized(name, folder, tiny), matrix_rate(), {}
    for each, compiled in ((job.altered(COUNT), False), (job, True)):
        for line in output_of(each, [*words, f"training.compile={compiled}"]).splitlines():
            figures |= json.loads(line) if line.startswith("{") else {}
        if "failed" not in figures:
            figures["share"] = round(figures["gflop"] / figures["ms_per_step"] * 1e3 / rate, 3)
        print(name, json.dumps({"compile": compiled, "matrix_rate": round(rate)} | figures), flush=True)
        figures = {key: figures[key] for key in figures.keys() & {"gflop", "failed"}}


def profile(name, folder, tiny):
    job, words = sized(name, folder, tiny)
    print(output_of(job.altered(PROFILE), words))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["tests", "demos", "speed", "profile"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    if args.part == "tests":
        sys.exit(pytest.main(["-m", "cuda", str(ROOT / "tests")]))
    for name in args.names or (SCRIPTS if args.part == "demos" else PAPER_SIZED):
        with tempfile.TemporaryDirectory() as folder:
            {"demos": demo, "speed": speed, "profile": profile}[args.part](name, Path(folder), args.tiny)
