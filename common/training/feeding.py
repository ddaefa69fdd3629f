"""A run's batches. If any rank cannot get its part of one, the run is saved before the job ends."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from common.core import ranks
from common.core.bad_records import Allowance, Fault, with_stand_ins
from common.core.errors import UserError, first_line
from common.core.loader import prefetch
from common.training.run import Run


def _as_users_error(error: Exception) -> Exception:
    """A bug stays what it is, and keeps its traceback."""
    if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid"):
        return UserError(f"{first_line(error).rstrip('. ')}; if memory ran out, lower training.num_workers")
    return UserError(f"the data cannot be read: {error}") if isinstance(error, OSError) else error


def feed(
    run: Run, make_batch: Callable[[int], Any], end: int, device: torch.device, max_bad_records: int = 0
) -> Iterator[Any]:
    """`make_batch(it)` for each update that the run has yet to make. All ranks take each batch together."""
    start = run.it
    allowance = Allowance(max_bad_records)
    loaded = prefetch(partial(with_stand_ins, make_batch), range(start, end), run.config.training.num_workers, device)
    for _ in range(start, end):
        batch = failure = None
        faults: list[Fault] = []
        try:
            batch, faults = next(loaded)
        except Exception as error:
            failure = _as_users_error(error)
        if not ranks.any_rank(bool(failure or faults)):
            yield batch
            continue

        reports = ranks.gather((failure and first_line(failure, most=1000), faults))
        causes = [cause for cause, _ in reports if cause]
        faults = [fault for _, some in reports for fault in some]
        try:
            if causes:
                raise failure or UserError(f"another rank has no batch: {causes[0]}")
            for fault in faults:
                allowance.admit(fault, quiet=ranks.rank() > 0)
        except Exception:
            if run.it > start:
                run.save(final=True)
                ranks.say(f"{run.folder} is saved at it {run.it}; once the fault is mended, the same command resumes")
            raise
        run.skipped_records += len(faults)
        yield batch
