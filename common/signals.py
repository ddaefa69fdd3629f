"""SIGTERM, SIGINT and SIGUSR1 ask a run to stop; the script decides when."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from common.ranks import any_rank

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
received: set[int] = set()  # on this rank, or heard of from another


def catch_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: received.add(number))


def stop_requested() -> bool:
    """Whether any rank has been signalled. All ranks must ask together."""
    if any_rank(bool(received)):
        received.add(signal.SIGTERM)
    return bool(received)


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
