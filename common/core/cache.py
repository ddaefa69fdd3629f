"""Results that are dear to make and too many to keep."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Cache:
    """Keeps the values that were used last, while their sizes add up to at most `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T], size_of: Callable[[T], int]) -> T:
        if key not in self._entries:
            value = make()
            self._entries[key] = value, size_of(value)
            self.total += size_of(value)
        self._entries.move_to_end(key)
        value, _ = self._entries[key]
        while self.total > self.limit:
            _, (_, size) = self._entries.popitem(last=False)
            self.total -= size
        return value
