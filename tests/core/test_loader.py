"""Loader workers ignore SIGTERM, so every way out of a loop must end them."""

import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from common.core import device
from common.core.errors import UserError
from common.core.loader import prefetch


def fail_at_three(kind):
    def make(index):
        if index == 3:
            raise kind("three")
        return index

    return make


@pytest.mark.parametrize("kind", [UserError, ZeroDivisionError])
def test_a_failure_ends_the_workers_while_its_traceback_lives(kind):
    with pytest.raises(kind, match="three") as caught:
        list(prefetch(fail_at_three(kind), range(99), 2, torch.device("cpu")))
    assert caught.tb and not multiprocessing.active_children()


def test_leaving_early_ends_the_workers():
    items = prefetch(int, range(99), 2, torch.device("cpu"))
    assert next(items) == 0 and multiprocessing.active_children()
    del items
    assert not multiprocessing.active_children()


def test_the_workers_end_before_the_last_item_is_used():
    items = prefetch(int, range(5), 2, torch.device("cpu"))
    assert [next(items) for _ in range(5)] == [0, 1, 2, 3, 4] and not multiprocessing.active_children()


@pytest.mark.parametrize("cores, ranks, workers", [(1, 1, 1), (2, 1, 1), (16, 2, 7), (8, 8, 1), (96, 1, 12)])
def test_workers_default_to_a_ranks_spare_cores(monkeypatch, cores, ranks, workers):
    monkeypatch.setattr(device, "cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert device.spare_cores() == workers


def test_another_thread_may_end_an_abandoned_loop():
    handler = signal.getsignal(signal.SIGCHLD)
    items = prefetch(int, range(3), 0, torch.device("cpu"))
    assert next(items) == 0
    with ThreadPoolExecutor(1) as pool:
        pool.submit(items.close).result()
    signal.signal(signal.SIGCHLD, handler)
    assert list(items) == []
