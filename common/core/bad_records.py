"""Records that turn out to be unreadable in mid-run. Each that is skipped is named, and only so many may be."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from tqdm import tqdm

from common.core.errors import UserError, printable, require
from common.core.loader import prefetch
from common.core.order import random_for

T = TypeVar("T")
STAND_INS = 20  # that are tried; if all of them fail too, the data is gone
FREE_DELETIONS = 10  # more look like an accident


class Fault(NamedTuple):
    record: int
    cause: str
    is_deleted: bool  # from a folder that is still there


class Patched(NamedTuple):
    batch: Any
    faults: list[Fault]  # of the records that others stand in for


_faults: ContextVar[list[Fault] | None] = ContextVar("faults", default=None)


def _fault(record: int, error: UserError) -> Fault:
    root: BaseException = error
    while root.__cause__:
        root = root.__cause__
    missing = root.filename if isinstance(root, FileNotFoundError) else None
    return Fault(record, str(error), is_deleted=missing is not None and Path(missing).parent.is_dir())


def read_or_replace(read: Callable[[int], T], record: int, count: int) -> T:
    """`read(record)`. If that fails within `with_stand_ins`, another of the `count` records is read in its place."""
    try:
        return read(record)
    except UserError as error:
        faults = _faults.get()
        if faults is None:
            raise
        for other in random_for("stand-in", record).integers(count, size=STAND_INS).tolist():
            with suppress(UserError):
                result = read(other)
                faults.append(_fault(record, error))
                return result
        raise


def with_stand_ins(make_batch: Callable[[int], Any], it: int) -> Patched:
    faults: list[Fault] = []
    before = _faults.set(faults)
    try:
        return Patched(make_batch(it), faults)
    finally:
        _faults.reset(before)


class Allowance:
    """For up to `limit` different records. Deleting a file is how a user leaves it out, so a few such are free."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.damaged: set[int] = set()
        self.deleted: set[int] = set()
        self.named: set[str] = set()

    def admit(self, fault: Fault, quiet: bool = False) -> None:
        (self.deleted if fault.is_deleted else self.damaged).add(fault.record)
        count = len(self.damaged) + max(len(self.deleted) - FREE_DELETIONS, 0)
        advice = f"To skip such records, raise training.max_bad_records from {self.limit}"
        require(count <= self.limit, f"{fault.cause}. {advice}")
        if fault.cause not in self.named and not quiet:
            self.named.add(fault.cause)
            tqdm.write(f"warning: skipping {printable(fault.cause)}", file=sys.stderr)


def _read_or_fault(read: Callable[[int], T], record: int) -> T | Fault:
    try:
        return read(record)
    except UserError as error:
        return _fault(record, error)


def readable(read: Callable[[int], T], records: Sequence[int], limit: int, workers: int = 0) -> Iterator[T]:
    """`read(record)` for each record, on the CPU, without those that an `Allowance` of `limit` skips."""
    allowance = Allowance(limit)
    outcomes: Iterator[Any] = prefetch(partial(_read_or_fault, read), records, workers, torch.device("cpu"))
    for outcome in outcomes:
        if isinstance(outcome, Fault):
            allowance.admit(outcome)
        else:
            yield outcome
