"""SIGTERM, SIGINT and SIGUSR1 ask a run to stop; the script decides when."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from common.core.ranks import any_rank

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
received: set[int] = set()  # on this rank, or heard of from another


def catch_stop_signals() -> None:
    """A second Ctrl-C leaves at once. Launchers repeat signals, so one that comes soon, or under torchrun, does not."""
    interrupted = math.inf

    def note(number: int, _: object) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and "RANK" not in os.environ:
            if time.monotonic() > interrupted + 2:
                raise KeyboardInterrupt
            if not received and os.isatty(2):
                os.write(2, b"\nstopping once this step is saved; a later Ctrl-C leaves without saving\n")
            interrupted = min(interrupted, time.monotonic())
        received.add(number)

    for number in STOP_SIGNALS:
        signal.signal(number, note)


def stop_requested() -> bool:
    """Whether any rank had been signalled when it asked. All ranks must ask together, and get one answer."""
    stop = any_rank(bool(received))
    if stop:
        received.add(signal.SIGTERM)
    return stop


@contextmanager
def children_ignore_stop_signals() -> Iterator[None]:
    """Processes started in this block never see a stop signal.

    torchrun and Slurm signal every process of a job, and a loader worker's death would end the script
    before it has saved. A signal mask, unlike a handler, is inherited and survives torch's worker set-up.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
