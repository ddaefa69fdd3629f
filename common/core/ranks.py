"""Who does what among the ranks, and sums across them. Everything here also works in a single process.

Values travel as CPU tensors, so none of this waits for a GPU.
"""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from common.core.errors import UserError, printable, require

T = TypeVar("T")

# DDP's option not to send the buffers at each step. It has a new name in torch 2.13, which warns of the old one.
_IS_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
KEEP_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _IS_RENAMED else "broadcast_buffers": False}


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def say(text: str) -> None:
    """Print once for all ranks, above the progress bar if there is one."""
    if rank() == 0:
        tqdm.write(text)
        sys.stdout.flush()


def warn(text: str) -> None:
    if rank() == 0:
        tqdm.write(f"warning: {printable(text)}", file=sys.stderr)


def my_slots(batch_size: int) -> range:
    """This rank's places in the global batch."""
    size, rest = divmod(batch_size, world_size())
    require(not rest, f"training.batch_size is {batch_size}, which does not divide among {world_size()} ranks")
    return range(rank() * size, (rank() + 1) * size)


def my_share(items: Sequence[T]) -> Sequence[T]:
    """This rank's part of the items. Nothing is padded, so each item is seen exactly once."""
    return items[rank() :: world_size()]


def any_rank(flag: bool) -> bool:
    count = torch.tensor(int(flag))
    if world_size() > 1:
        dist.all_reduce(count)
    return bool(count)


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def mean_across_ranks(rows: list[dict[str, float]]) -> dict[str, float]:
    """Each key's mean over all ranks' rows. The sum is exact, so it does not matter who holds which row."""
    return mean_of([row for part in gather(rows) for row in part])


def mean_of(rows: list[dict[str, float]]) -> dict[str, float]:
    columns: dict[str, list[float]] = {}
    for row in rows:
        for key, value in row.items():
            columns.setdefault(key, []).append(value)
    return {key: math.fsum(values) / len(values) for key, values in columns.items()}


def mean_in_rank_order(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A DDP hook for bitwise resumes on a CPU.

    DDP regroups gradients after its first step, and gloo's order of summation depends on a value's place in its group.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(world_size())]
    arrived = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()
    return arrived.then(lambda _: sum(parts[1:], parts[0]) / len(parts))


def on_first_rank(work: Callable[[], T]) -> T:
    """Do `work` on rank 0 while the others wait, then give all of them its result, or its UserError."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except UserError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]
