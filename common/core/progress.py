"""Progress of long loops. A loop that ends soon shows nothing."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from tqdm import tqdm

from common.core.errors import printable
from common.core.ranks import rank

T = TypeVar("T")
SECONDS_A_LINE = 10  # in a log file


def progress(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """The items, with a bar on a terminal, or else plain lines. Only rank 0 speaks, of its own share."""
    title = printable(title)
    total = len(items) if isinstance(items, Sized) else total
    if rank() > 0 or not total:
        yield from items
    elif sys.stderr.isatty():
        yield from tqdm(items, title, total, leave=False, dynamic_ncols=True, delay=1)
    else:
        began = said = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            now = time.monotonic()
            if now >= said + SECONDS_A_LINE:
                said = now
                left = (now - began) / done * (total - done)
                print(f"{title}  {done}/{total}  {tqdm.format_interval(left)} left", flush=True)
