"""The report of `--speed_test`, and the trace of `--profile`. The script does the timing."""

import json
import math
import resource
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils import benchmark, flop_counter

from common.core.device import cores, ranks_on_node
from common.core.files import npy_bytes, write_atomically
from common.core.ranks import gather, rank, say, world_size

Step = list[tuple[str, float]]  # its phases, each with its milliseconds
RunStep = Callable[[Callable[[str], None]], None]  # makes one step, and tells its argument of each phase that ends
DATA_LIMIT = 0.1  # the share of the time that may go to waiting for data, without a word
TRACED_STEPS = 3


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


# ---- Waiting for the other ranks -------------------------------------------------------------------------------------


@contextmanager
def marking_gradients(model: nn.Module, end_phase: Callable[[str], None]) -> Iterator[None]:
    """On several ranks, end a phase at each gradient. What follows the last of them is the wait for the others'."""
    with ExitStack() as hooks:
        for weight in model.parameters() if world_size() > 1 else ():
            if weight.requires_grad:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(lambda _: end_phase("gradient")))
        yield


def _by_phase(step: Step) -> dict[str, float]:
    """Where gradients are marked, they make up the backward pass, and the rest of that call is spent waiting."""
    names = {"gradient": "backward", "backward": "waiting"} if "gradient" in dict(step) else {}
    totals: dict[str, float] = {}
    for phase, ms in step:
        name = names.get(phase, phase)
        totals[name] = totals.get(name, 0) + ms
    return totals


# ---- Arithmetic ------------------------------------------------------------------------------------------------------


def _uncounted_operators() -> dict[Any, Callable]:
    """torch's counter lacks attention on a CPU, and products that add in place. It passes shapes."""
    aten = torch.ops.aten
    attention = aten._scaled_dot_product_flash_attention_for_cpu
    attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward

    def added_product(total: torch.Size, first: torch.Size, *_: Any, **__: Any) -> int:
        return 2 * math.prod(total) * first[-1]

    return {
        aten.addmm_: added_product,
        aten.baddbmm_: added_product,
        attention: lambda *shapes, **_: flop_counter.sdpa_flop_count(*shapes[:3]),
        attention_backward: lambda *shapes, **_: flop_counter.sdpa_backward_flop_count(*shapes[:4]),
    }


def count_flops(run_step: RunStep) -> int:
    """Those of products, convolutions and attention, in one uncompiled step of this rank."""
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=_uncounted_operators())
    with torch.compiler.set_stance("force_eager"), counter, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*global hooks")  # the counter's own, around a compiled model
        run_step(lambda phase: None)
    return counter.get_total_flops()


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second, in the median of some large products."""
    side = 8192 if device.type == "cuda" else 1536
    x = torch.randn(side, side, device=device, dtype=dtype)
    timer = benchmark.Timer("x @ x", globals={"x": x}, num_threads=torch.get_num_threads())
    return 2 * side**3 / timer.blocked_autorange(min_run_time=0.5).median


# ---- The trace -------------------------------------------------------------------------------------------------------


def _run_in_ranges(run_step: RunStep, phases: Sequence[str]) -> None:
    """A range needs its name when it begins, so `phases` are those of an earlier step."""
    upcoming = iter(phases)
    with ExitStack() as current:

        def next_range(_: str) -> None:
            current.close()
            if phase := next(upcoming, None):
                current.enter_context(torch.profiler.record_function(phase))

        next_range("")
        run_step(next_range)


def write_trace(run_step: RunStep, earlier: Step, device: torch.device, folder: Path) -> None:
    """Save trace.json, of a few of rank 0's steps, and print their costliest operators. All ranks call."""
    phases = [phase for phase, _ in earlier if phase != "gradient"]
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        for _ in range(TRACED_STEPS):
            _run_in_ranges(run_step, phases)
        if device.type == "cuda":
            torch.cuda.synchronize()
    if rank() > 0:
        return
    folder.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(folder / "trace.json"))

    own_time = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    on_host = [event for event in profiler.key_averages() if event.device_type == torch.autograd.DeviceType.CPU]
    operators = [(getattr(event, own_time), event.count, event.key) for event in on_host if event.key not in phases]
    total = sum(microseconds for microseconds, _, _ in operators) or 1
    say(f"wrote {folder / 'trace.json'}, for ui.perfetto.dev. The costliest operators of a step, by their own time:")
    for microseconds, calls, name in sorted(operators, reverse=True)[:10]:
        ms = microseconds / 1e3 / TRACED_STEPS
        say(f"{ms:10.2f} ms {microseconds / total:4.0%} {calls // TRACED_STEPS:5} x {name[:80]}")


# ---- The report ------------------------------------------------------------------------------------------------------


class Context(NamedTuple):
    """What the report needs, to say more than the times."""

    run_step: RunStep
    dtype: torch.dtype  # of training's products
    workers: int
    profile: bool


def _say_if_data_limits(steps: list[dict[str, float]], workers: int) -> None:
    """By the mean, as workers deliver in bursts, and by the rank that waits longest."""
    share = max(gather(sum(step["data"] for step in steps) / sum(sum(step.values()) for step in steps)))
    if share > DATA_LIMIT:
        each = max(cores() // ranks_on_node(), 1)
        advice = f"raise training.num_workers from {workers}"
        if workers >= each:
            advice = f"a rank has only {each} of the job's cores, so ask for more, with training.num_workers to match"
        say(f"The data is the limit: over all steps, a rank waits for it {share:.0%} of the time; {advice}.")


def report_speed(steps: list[Step], batch_size: int, device: torch.device, folder: Path, context: Context) -> None:
    """Print the phases' tree and a JSON line, and save time.npy. All ranks call."""
    by_phase = [_by_phase(step) for step in steps]
    phases = {phase: np.median([step[phase] for step in by_phase if phase in step]) for phase in by_phase[0]}
    totals = np.array([sum(step.values()) for step in by_phase])
    p10, median, p90 = np.percentile(totals, [10, 50, 90])
    figures = {"ms_per_step": median, "p10": p10, "p90": p90, "items_per_s": batch_size / median * 1e3}
    figures["peak_memory_mb"] = peak_memory_mb(device)  # before anything below raises it

    say(f"step        {median:10.2f} ms   median of {len(steps)} steps, batch {batch_size}")
    for number, (phase, ms) in enumerate(phases.items(), 1):
        say(f"{'`-' if number == len(phases) else '|-'} {phase:9}{ms:10.2f} ms {ms / median:5.0%}")
    if rank() == 0:
        write_atomically(folder / "time.npy", npy_bytes(totals))
    if "waiting" in phases:
        waits = gather(phases["waiting"])
        figures["waiting_ms"] = np.mean(waits)
        say(f"Ranks wait for the others' gradients from {min(waits):.2f} to {max(waits):.2f} ms a step.")

    # These come last, as an uncompiled step may run out of memory.
    _say_if_data_limits(by_phase, context.workers)
    if context.profile:
        write_trace(context.run_step, steps[-1], device, folder)
    gflop = count_flops(context.run_step) / 1e9
    rate = matrix_rate(device, context.dtype) / 1e9
    share = gflop / median * 1e3 / rate
    figures |= {"gflop_per_step": gflop, "matrix_gflop_per_s": rate, "share_of_matrix_rate": share}
    say(f"A rank's step is {gflop:,.4g} GFLOP: {share:.1%} of this device's matrix rate of {rate:,.0f} GFLOP/s.")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    say(json.dumps({key: float(f"{value:.7g}") for key, value in figures.items()} | {"device": name}))
