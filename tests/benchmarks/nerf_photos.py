"""Step time and memory with 40 photos and with 400, and the time to render a view of a trained run.

python -m tests.benchmarks.nerf_photos [RUN_FOLDER]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import train_nerf
from common.core.checkpoint import load_weights
from common.core.config import CONFIGS, load_config
from common.data.demo_scenes import demo_capture
from tests.jobs import Job

SIZE = 512


def write_scene(root, copies):
    """The demo's 40 views, each listed `copies` times under different names."""
    root.mkdir()
    frames = []
    for photo in demo_capture(40, 64).photos:
        Image.fromarray(photo.source).resize((SIZE, SIZE)).save(root / f"{photo.name}.jpg")
        for copy in range(copies):
            (root / f"{photo.name}_{copy}.jpg").hardlink_to(root / f"{photo.name}.jpg")
            matrix = (photo.camera_to_world * [1, -1, -1, 1]).tolist()
            frames.append({"file_path": f"{photo.name}_{copy}.jpg", "transform_matrix": matrix, "fl_x": 1.2 * SIZE})
    (root / "transforms.json").write_text(json.dumps({"frames": frames}))
    return root


if len(sys.argv) > 1:
    train_nerf.init_ddp()
    config = load_config(train_nerf.Config, Path(sys.argv[1], "config.yaml"))
    _, photos, space = train_nerf.open_photos(config.data, "test")
    model, seconds = train_nerf.Field(config.model, space), []
    load_weights(model, Path(sys.argv[1], "model.pt"), config)
    for view in range(len(photos)):
        began = time.perf_counter()
        train_nerf.render_view(model, photos, view, config)
        seconds.append(time.perf_counter() - began)
    print(f"{np.median(seconds):.2f} s a view, {max(seconds):.2f} s at most")
else:
    with tempfile.TemporaryDirectory() as scratch:
        job = Job("nerf", Path(scratch, "run"), config=CONFIGS / "nerf_cpu.yaml")
        scenes = {copies: write_scene(Path(scratch, str(copies)), copies) for copies in (1, 10)}
        for copies in (1, 10, 1, 10):
            result = job.run(scenes[copies], "--speed_test", "training.speed_test_steps=40")
            figures, megabytes = json.loads(result.stdout.splitlines()[-1]), 40 * copies * SIZE**2 * 3 / 2**20
            print(f"{40 * copies} photos, {megabytes:.0f} MB: {figures['ms_per_step']:.0f} ms a step,", end=" ")
            print(f"{figures['peak_memory_mb']:.0f} MB at the peak")
