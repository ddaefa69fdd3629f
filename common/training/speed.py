"""The report of `--speed_test`, and the trace of `--profile`. The script does the timing."""

import json
import resource
import sys
import warnings
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch.utils import flop_counter

from common.core.files import npy_bytes, write_atomically
from common.core.ranks import rank, say

Step = list[tuple[str, float]]  # its phases, each with its milliseconds
TRACED_STEPS = 3


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def count_flops(run_step: Callable[[], object]) -> int:
    """Those of products, convolutions and attention, in one uncompiled step of this rank."""
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # which torch's counter lacks
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    on_cpu = {
        forward: lambda *shapes, **_: flop_counter.sdpa_flop_count(*shapes[:3]),
        backward: lambda *shapes, **_: flop_counter.sdpa_backward_flop_count(*shapes[:4]),
    }
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=on_cpu)
    with torch.compiler.set_stance("force_eager"), counter, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*global hooks")  # the counter's own, around a compiled model
        run_step()
    return counter.get_total_flops()


def write_trace(run_step: Callable[[], object], device: torch.device, folder: Path) -> None:
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        for _ in range(TRACED_STEPS):
            run_step()
    if rank() == 0:
        profiler.export_chrome_trace(str(folder / "trace.json"))
        own_time = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
        say(profiler.key_averages().table(sort_by=own_time, row_limit=10))
        say(f"wrote {folder / 'trace.json'}, of {TRACED_STEPS} steps, for ui.perfetto.dev")


def report_speed(
    steps: list[Step],
    run_step: Callable[[], object],
    batch_size: int,
    device: torch.device,
    folder: Path,
    profile: bool,
) -> dict:
    """Print the phases' tree, then the figures as a JSON line, and save time.npy. All ranks call."""
    phases: dict[str, np.ndarray] = {phase: np.zeros(len(steps)) for phase, _ in steps[0]}
    for number, step in enumerate(steps):
        for phase, milliseconds in step:
            phases[phase][number] += milliseconds
    totals = np.sum(list(phases.values()), 0)
    p10, median, p90 = np.percentile(totals, [10, 50, 90])
    figures = {"ms_per_step": median, "p10": p10, "p90": p90, "items_per_s": batch_size / median * 1e3}
    figures["peak_memory_mb"] = peak_memory_mb(device)

    say(f"step        {median:10.2f} ms   median of {len(steps)} steps, batch {batch_size}")
    for number, (phase, times) in enumerate(phases.items(), 1):
        branch = "`-" if number == len(phases) else "|-"
        say(f"{branch} {phase:9}{times.mean():10.2f} ms {times.sum() / totals.sum():5.0%}")  # data comes in bursts
    if rank() == 0:
        write_atomically(folder / "time.npy", npy_bytes(totals))

    if profile:
        write_trace(run_step, device, folder)
    figures["gflop_per_step"] = count_flops(run_step) / 1e9  # last, as an uncompiled step may run out of memory
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    line = {key: float(f"{value:.7g}") for key, value in figures.items()} | {"device": name}
    say(json.dumps(line))
    return line


def report_stages(starts: Iterable[int], end: int, time_stage: Callable[[int], dict]) -> None:
    """For a run whose steps change after each of `starts` updates: time each stage, and add them up as `run_time`."""
    seconds = 0.0
    for start, stop in pairwise(sorted({0, end, *(it for it in starts if it < end)})):
        say(f"updates {start + 1:,} to {stop:,}")
        figures = time_stage(start)
        seconds += (stop - start) * figures["ms_per_step"] / 1e3
    say(f"all {end:,} updates take about {seconds / 60:,.1f} minutes")
    say(json.dumps(figures | {"run_time": round(seconds, 3)}))
