"""Make batches ahead of time in worker processes. A batch is a tensor, or a named tuple or dict of batches."""

import atexit
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from common.core import signals
from common.core.cpu import cores
from common.core.errors import UserError

T = TypeVar("T")
_unfinished: weakref.WeakSet[Generator] = weakref.WeakSet()


@atexit.register
def _end_workers() -> None:
    """They are deaf to the SIGTERM with which Python would end them."""
    for generator in list(_unfinished):
        generator.close()


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return function(batch)
    if hasattr(batch, "_fields"):
        return type(batch)(*(map_tensors(function, field) for field in batch))
    if isinstance(batch, dict):
        return {name: map_tensors(function, value) for name, value in batch.items()}
    return batch


def to_device(batch: T, device: torch.device) -> T:
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), batch)


def take(batch: T, index: Any) -> T:
    """Index every tensor of a batch alike."""
    return map_tensors(lambda tensor: tensor[index], batch)


def micro_batches(batch: T, size: int | None) -> list[tuple[T, float]]:
    """Parts of at most `size` items, each with its share of the batch."""
    first: Any = batch
    while not isinstance(first, Tensor):
        first = first[0]
    count = len(first)
    size = size or count
    return [(take(batch, slice(i, i + size)), min(size, count - i) / count) for i in range(0, count, size)]


class _Calls(Dataset):
    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __getitem__(self, index: int) -> Any:
        try:
            return self.make(index)
        except UserError as error:
            return error  # raised here, it would reach the user wrapped in the worker's traceback


@contextmanager
def _deaths_unannounced() -> Iterator[None]:
    """torch raises wherever the program is when a worker dies, even in mid-update. Unannounced, the next fetch does."""
    if threading.current_thread() is not threading.main_thread():  # then torch has no handler either
        yield
        return
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():  # any thread may collect an abandoned loop
            signal.signal(signal.SIGCHLD, handler)


def _unchanged(item: T) -> T:
    return item


def prefetch(make: Callable[[int], T], indices: Sequence[int], workers: int, device: torch.device) -> Iterator[T]:
    """Yield `make(i)` for each index, in order, on `device`. With no workers it runs in this process."""

    def items() -> Generator[T, None, None]:
        loader = DataLoader(
            _Calls(make),
            sampler=indices,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=min(workers, len(indices) - 1, cores()) if indices else 0,
            pin_memory=device.type == "cuda",
        )
        with signals.children_ignore_stop_signals():
            iterator = iter(loader)
        try:
            for number in range(1, len(indices) + 1):
                item = next(iterator)
                if number == len(indices):  # the workers' memory is free for whatever follows the last item
                    next(iterator, None)
                if isinstance(item, UserError):
                    raise item
                with _deaths_unannounced():
                    yield to_device(item, device)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # torch's frames hold the iterator too
            raise
        finally:
            del iterator  # which ends its workers

    generator = items()
    _unfinished.add(generator)
    return generator


def until_stopped(items: Iterator[T]) -> Iterator[T]:
    """Cut a long loop short when a stop signal arrives. The caller must then discard its result."""
    for item in items:
        if signals.received:
            return
        yield item
