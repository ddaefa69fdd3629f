"""Seconds and memory for frames of a capture's video, by their number of inputs.

python -m tests.benchmarks.capture_frames CHECKPOINT CAPTURE [--zoom 2]
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import train_cascade
from common.core.device import tune_cpu
from common.data.posed_capture import PosedCapture
from common.formats.images import read_rgb
from common.formats.posed_photos import read_capture
from tests.wall_captures import video_shots


def enlarged(photo, zoom):
    image = Image.fromarray(read_rgb(photo.source)).resize([zoom * side for side in photo.camera.size[::-1]])
    return photo._replace(source=np.array(image), camera=photo.camera.resized(image.size[::-1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("capture", type=Path)
    parser.add_argument("--zoom", type=int, default=1, help="enlarge the photos by this factor")
    parser.add_argument("--frames", type=int, default=4, help="how many to time for each number of inputs")
    args = parser.parse_args()
    tune_cpu()
    model = train_cascade.load_model(args.checkpoint)
    read = read_capture(args.capture)
    read.photos = [enlarged(photo, args.zoom) for photo in read.photos]
    capture = PosedCapture("capture", read, max_side=10**6, hold_out_every=8)
    shots = video_shots(capture, 120)
    for count in sorted({len(shot.inputs) for shot in shots}):
        alike, seconds = [shot for shot in shots if len(shot.inputs) == count], []
        for shot in alike[: args.frames]:
            began = time.perf_counter()
            height, width, _ = train_cascade.render_shot(model, capture, shot).shape
            seconds.append(time.perf_counter() - began)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
        print(f"{width}x{height}, {count} inputs ({len(alike)} frames): {np.median(seconds):.2f} s, peak {peak:.2f} GB")


if __name__ == "__main__":
    main()
