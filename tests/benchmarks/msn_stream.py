"""Start-up time on a million MultiShapeNet records, and the reading rate of one core.

    python -m tests.benchmarks.msn_stream

Needs 1.5 GB of temporary space.
"""

import json
import shutil
import tempfile
import time
from pathlib import Path

import torch

import train_srt
from common.core.config import CONFIGS, load_config
from tests.jobs import FIXTURES, Job, finish, wait_for
from tests.scene_files import write_msn


def million_records(root):
    write_msn(root, train=(1000,), size=8)
    shard = next(root.glob("*train*"))
    for number in range(1024):
        shutil.copy(shard, root / f"kubric_frames-train.tfrecord-{number:05d}-of-01024")
    shard.unlink()
    info = json.loads((root / "dataset_info.json").read_text())
    info["splits"][0]["shardLengths"] *= 1024
    (root / "dataset_info.json").write_text(json.dumps(info))
    return root


def seconds_to_first_step(job, data, it):
    began, log = time.perf_counter(), job.folder / "metrics.jsonl"
    process = job.start(
        data, "data.dataset=msn", "training.batch_size=64", "training.num_workers=2", "--exit-after", it + 3
    )
    wait_for(lambda: log.exists() and f'"it": {it + 1},' in log.read_text(), process)
    seconds = time.perf_counter() - began
    assert finish(process).returncode == 0
    return seconds


with tempfile.TemporaryDirectory() as scratch:
    data, job = million_records(Path(scratch, "data")), Job("srt", Path(scratch, "run"))
    print(f"first step of a new run:      {seconds_to_first_step(job, data, 0):.1f} s")
    torch.save(job.checkpoint() | {"it": 1_000_000}, job.folder / "model.pt")
    print(f"first step after it 1,000,000: {seconds_to_first_step(job, data, 1_000_000):.1f} s")

torch.set_num_threads(1)
for version in ("msn", "msn_hard"):
    config = load_config(train_srt.Config, CONFIGS / "msn.yaml", datapath=str(FIXTURES / "msn_tfds" / version))
    scenes, began = train_srt.open_scenes(config.data, "train"), time.perf_counter()
    for it in range(16):
        train_srt.make_batch(scenes, config, range(64), it)
    print(
        f"{version}: {16 * 64 / (time.perf_counter() - began):.0f} scenes a second into batches, ten 128x128 views each"
    )
