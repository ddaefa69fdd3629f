"""The report of `--speed_test`. The script does the timing."""

import json
import resource
import sys
from pathlib import Path

import numpy as np
import torch

from common.core.files import npy_bytes, write_atomically
from common.core.ranks import rank, say


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def report_speed(steps: list[list[tuple[str, float]]], batch_size: int, device: torch.device, folder: Path) -> None:
    """Print the phases' tree and a JSON line, and save time.npy. A step is a list of (phase, milliseconds)."""
    totals = np.array([sum(ms for _, ms in step) for step in steps])
    p10, median, p90 = np.percentile(totals, [10, 50, 90])
    say(f"step        {median:10.2f} ms   median of {len(steps)} steps, batch {batch_size}")
    phases = list(dict(steps[0]))
    for phase in phases:
        ms = np.median([sum(ms for name, ms in step if name == phase) for step in steps])
        say(f"{'`-' if phase == phases[-1] else '|-'} {phase:9}{ms:10.2f} ms {ms / median:5.0%}")
    if rank() == 0:
        write_atomically(folder / "time.npy", npy_bytes(totals))
    figures = {"ms_per_step": median, "p10": p10, "p90": p90, "items_per_s": batch_size / median * 1e3}
    figures["peak_memory_mb"] = peak_memory_mb(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    say(json.dumps({key: round(float(value), 3) for key, value in figures.items()} | {"device": name}))
