"""Check and time the CUDA path. It needs no files, and what matters most comes first.

    python -m tests.benchmarks.gpu [PART [NAME ...]] [--tiny] [--out DIR]

    command     configs/msn.yaml under torchrun, with workers and offline wandb: train, stop, resume, evaluate, draw
    profile     --speed_test --profile of msn, from shards, without and with training.compile
    curve       four minutes of msn from each set of initial weights, with a plot and pictures; --out keeps them
    tests       each model beside the CPU, in fp32 and bf16
    demos       each script under torchrun: train, stop, resume, evaluate, draw
    speed       --speed_test of the other paper-sized configs, on one repeated batch, without and with training.compile
    encodings   the table of camera encodings, for a larger model

With no PART it runs all, in that order. `--tiny` takes the tests' configs, which a CPU can run.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import torch

from common.core.device import cores
from common.data.demo_scenes import make_scene
from tests.jobs import ENVIRONMENT, FIXTURES, FOREVER, MODES, ROOT, SCRIPTS, Job, finish, wait_for
from tests.scene_files import write_shard
from tests.wall_captures import wall_cameras, write_capture

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CARD = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
CARD |= {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(cores()))}
CARD |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
PATIENCE = 600  # seconds

SCENES = ["data.dataset=demo", "data.demo_scenes=64"]
SHAPES = ["data.dataset=demo", "data.demo_shapes=64"]
MESHES = ["data.dataset=demo", "data.demo_shapes=8"]
PAPER_SIZED = {  # name: the tests' config for its script, and the words that it needs without files
    "msn": ("srt", ["shards", "data.dataset=msn"]),
    "lvsm_msn": ("lvsm", ["shards", "data.dataset=msn"]),
    "lvsm_re10k": ("lvsm", [*SCENES, "training.perceptual_weight=0"]),
    "msn_srt": ("srt", SCENES),
    "clevr_tr": ("srt", [*SCENES, "data.image_size=[240,320]"]),
    "nmr": ("srt", [*SCENES, "data.image_size=[64,64]"]),
    "re10k": ("srt", SCENES),
    "cascade": ("cascade", ["captures"]),
    "nerf": ("nerf", ["data.format=demo"]),
    "vae": ("vae", MESHES),
    "prior": ("prior", SHAPES),
    "prior_stage_2": ("prior", [*SHAPES, "training.vae_steps=0"]),
    "mesh_prior": ("mesh_prior", [*MESHES, "model.vae_checkpoint=vae.pt"]),
}

# A card cannot hold two NCCL ranks, so one rank goes through DDP.
WITH_DDP = """
def wrap_model(model, *_):
    return DistributedDataParallel(model, **ranks.KEEP_BUFFERS)
"""
# Drawing built-in data takes longer than a GPU's step.
ON_ONE_BATCH = """
def speed_test(step, batches, *rest, real=speed_test):
    from itertools import repeat
    from tests.benchmarks.gpu import say_host_syncs
    batch = next(batches)
    say_host_syncs(partial(step, batch, 0, lambda phase: None))
    return real(step, repeat(batch), *rest)
"""


def say_host_syncs(step):
    step()  # autotuning waits for the card, and takes what memory is free
    if DEVICE == "cuda":
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            step()
            torch.cuda.set_sync_debug_mode("default")
        print(f"host syncs in a step: {sum('called a synchronizing' in str(each.message) for each in heard)}")
        torch.cuda.reset_peak_memory_stats()


# ---- Data ------------------------------------------------------------------------------------------------------------


def write_scenes(path, split, side, indices):
    write_shard(path, [make_scene(split, 10, (side, side), index) for index in indices])


def write_shards(folder, tiny):
    """Built-in scenes as MultiShapeNet."""
    side, length = (16, 2) if tiny else (128, 32)
    shards = [
        (folder / f"kubric_frames-{split}.tfrecord-{number:05d}-of-{count:05d}", split, side, indices)
        for split, count in (("train", 2 if tiny else 192), ("val", 1), ("test", 1))
        for number, indices in enumerate(np.arange(count * length).reshape(count, -1).tolist())
    ]
    folder.mkdir()
    with Pool(cores()) as pool:
        pool.starmap(write_scenes, shards)


def write_captures(folder, tiny):
    for seed, name in enumerate(["train/a", "train/b", "train/c", "val/d"]):
        write_capture(folder / name, wall_cameras(size=(48, 64) if tiny else (384, 512)), seed)


def write_vae(path, tiny):
    """A step's cost depends on the VAE's sizes alone."""
    checkpoint = torch.load(FIXTURES / "format_1/vae/model.pt", weights_only=True)
    checkpoint["config"]["data"]["num_prims"] = 2048
    torch.save(checkpoint, path)


def paper_sized(name, folder, tiny):
    """The job and its words. Files that they name are written beside its folder, once."""
    kind, words = PAPER_SIZED[name]
    if tiny and words[0] not in ("shards", "captures"):
        words = [word for word in words if word.startswith("training.")]
    writers = {"shards": write_shards, "captures": write_captures, "vae.pt": write_vae}
    for file in writers.keys() & {word.split("=")[-1] for word in words}:
        if not (folder.parent / file).exists():
            writers[file](folder.parent / file, tiny)
    config = None if tiny else ROOT / f"configs/{name.removesuffix('_stage_2')}.yaml"
    return Job(kind, folder, config=config), words


# ---- The parts -------------------------------------------------------------------------------------------------------


def stop_by_signal(job, process):
    process.send_signal(signal.SIGTERM)
    finish(process, PATIENCE)
    return job.checkpoint()["it"]


def start_quietly(job, *words):
    """Its output goes to a file, as a full pipe would hold it up."""
    with open(job.folder.with_suffix(".log"), "w") as log:
        return job.start(*FOREVER, "training.print_every=1", *words, ranks=1, env=CARD, stdout=log)


def has_logged(job, steps):
    log = job.folder / "metrics.jsonl"
    return log.exists() and log.read_text().count('"train"') >= steps


def losses_at_both_ends(job):
    losses = [row["loss"] for row in job.rows("train") if "loss" in row]
    tenth = max(len(losses) // 10, 1)
    return np.mean(losses[:tenth]), np.mean(losses[-tenth:])


def stop_and_resume(job, words, steps, more_steps):
    """Returns the last validation scores."""
    process = start_quietly(job, *words)
    wait_for(partial(has_logged, job, steps), process, PATIENCE)
    stopped = stop_by_signal(job, process)
    ending = ["training.print_every=1", "--exit-after", stopped + more_steps]
    resumed = job.altered(WITH_DDP).run(*words, *ending, ranks=1, env=CARD, timeout=PATIENCE)
    assert f"at it {stopped}" in resumed.stdout and any((job.folder / "vis").iterdir())
    assert all(tensor.is_cpu for tensor in job.checkpoint()["model"].values())
    first, last = losses_at_both_ends(job)
    print(f"stopped at it {stopped} and resumed; the loss went from {first:.4g} to {last:.4g}", flush=True)
    return job.rows("val")[-1]


def command(name, folder, tiny):
    job, words = paper_sized(name, folder, tiny)
    words = [*words, "--wandb", "--max-eval", 16, "training.lr_warmup=50", *tiny * ["training.num_workers=1"]]
    scores = stop_and_resume(job, words, 200, 20)
    steps = job.rows("train")[20:200]
    data, compute = (np.mean([row[key] for row in steps]) * 1e3 for key in ("data_time", "compute_time"))
    print(f"a step waits {data:.1f} ms for data and computes for {compute:.1f} ms; psnr is {scores['psnr']:.2f}")
    first, last = losses_at_both_ends(job)
    assert last < first


def tests(name, folder, tiny):
    import pytest

    files = [str(path) for path in ROOT.glob("tests/*/test_*.py") if "mark.cuda" in path.read_text()]
    assert pytest.main(["-q", "-m", "cuda", *files]) == 0  # other files import libraries that a card's machine may lack


def time_both_ways(job, words, steps):
    for compiled in (False, True):
        print(f"training.compile={compiled}", flush=True)
        timing = [f"training.compile={compiled}", f"training.speed_test_steps={steps}", "--speed_test"]
        began = time.perf_counter()
        assert job.start(*words, *timing, env=CARD, stdout=None, stderr=None).wait() == 0
        print(f"that took {time.perf_counter() - began:.0f} s", flush=True)
        if (trace := job.folder / "trace.json").exists():
            trace.rename(job.folder / f"trace_{'compiled' if compiled else 'eager'}.json")


def profile(name, folder, tiny):
    job, words = paper_sized(name, folder, tiny)
    time_both_ways(job, [*words, "--profile"], 40)


def demo(name, folder, tiny):
    has_demo = not tiny and name in SCRIPTS and name != "mesh_prior"  # whose demo needs a trained VAE
    job = Job(name, folder, config=ROOT / f"configs/{name}_demo.yaml" if has_demo else None)
    there = stop_and_resume(job, [], 3, 10 if tiny else 200)
    here = job.scores(timeout=PATIENCE)
    key = "loss" if "prior" in name else "psnr"
    print(f"{key} is {there[key]:.4g} on {DEVICE} and {here[key]:.4g} on the CPU")
    assert math.isclose(there[key], here[key], rel_tol=0.03)


def speed(name, folder, tiny):
    job, words = paper_sized(name, folder, tiny)
    time_both_ways(job.altered(ON_ONE_BATCH), [*words, "training.num_workers=0"], 12)


def compare(runs, out, *words):
    command = [sys.executable, "-m", "common.compare", *runs, "--out", out, *words]
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True)


def curve(name, folder, tiny):
    runs = [folder.with_name(f"{folder.name}_{start}") for start in ("original", "ours")]
    for run, is_original in zip(runs, (True, False), strict=True):
        job, words = paper_sized(name, run, tiny)
        words = [*words, "--max-eval", 16, "training.validate_every=200", "training.lr_warmup=200"]
        words.append(f"training.original_init={is_original}")
        process = start_quietly(job, *words)
        wait_for(partial(has_logged, job, 1), process, PATIENCE)
        time.sleep(1 if tiny else 4 * 60)
        stopped = stop_by_signal(job, process)
        ending = ["--exit-after", stopped + 1, "training.compile=false"]  # the end is scored and drawn
        job.run(*words, *ending, env=CARD, timeout=PATIENCE)
    compare(runs, folder)


def encodings(name, folder, tiny):
    larger = ["model.args.dim=256", "model.args.heads=8", "model.args.encoder_blocks=4", "model.args.decoder_blocks=4"]
    larger += ["training.batch_size=64", "training.lr=2e-3", f"training.num_workers={cores() - 1}"]
    steps = 2 if tiny else 2500
    words = [*([] if tiny else larger), f"training.max_it={steps}", f"training.decay_it={steps}", "--full-scale"]
    folder.mkdir()
    runs = [folder / encoding for encoding in ("plucker", "gta", "prope")]
    for run in runs:
        job = Job("lvsm", run, config=None if tiny else ROOT / f"configs/{name}.yaml")
        job.run(*words, f"model.camera_encoding={run.name}", env=CARD, timeout=PATIENCE)
    compare(runs, folder, "--baseline", "plucker")


PARTS = {
    "command": (command, ["msn"]),
    "profile": (profile, ["msn"]),
    "curve": (curve, ["msn"]),
    "tests": (tests, ["cuda"]),
    "demos": (demo, SCRIPTS + MODES),
    "speed": (speed, [name for name in PAPER_SIZED if name != "msn"]),
    "encodings": (encodings, ["lvsm_cpu"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=PARTS)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", type=Path, help="a folder in which to keep the runs and traces")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.out or Path(scratch)).resolve()
        root.mkdir(parents=True, exist_ok=True)
        for part in [args.part] if args.part else PARTS:
            function, names = PARTS[part]
            for name in args.names or names:
                print(f"== {part} {name}, on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}")
                function(name, root / f"{part}_{name}", args.tiny)


if __name__ == "__main__":
    main()
