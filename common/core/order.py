"""Randomness as a function of the seed and of progress, so that a checkpoint needs no generator state."""

import hashlib
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

OPEN_FILES = 16


def seed_from(*keys: int | str) -> int:
    """Mix the keys into 64 bits. Every key also reaches the low 32, which are all that torch uses on a CPU."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, keys)).encode(), digest_size=8).digest(), "little")


def random_for(*keys: int | str) -> np.random.Generator:
    return np.random.default_rng(seed_from(*keys))


def item_at(position: int, seed: int, file_sizes: tuple[int, ...]) -> int:
    """The item at `position` of an endless stream that holds every item once an epoch.

    Items are numbered file by file, and `file_sizes` counts them. An epoch shuffles the files, takes
    them 16 at a time and shuffles those files' items together, so that few files are in use at once.
    Pass `(count,)` for a plain shuffle.
    """
    epoch, place = divmod(position, sum(file_sizes))
    groups, starts = _file_groups(seed, epoch, file_sizes)
    group = int(np.searchsorted(starts, place, side="right")) - 1
    return int(_shuffled(seed, epoch, groups[group])[place - starts[group]])


@lru_cache(maxsize=4)
def _file_groups(seed: int, epoch: int, file_sizes: tuple[int, ...]) -> tuple[list[tuple[range, ...]], np.ndarray]:
    ends = np.cumsum(file_sizes)
    order = random_for(seed, "files", epoch).permutation(len(file_sizes))
    files = [range(ends[i] - file_sizes[i], ends[i]) for i in order]
    groups = [tuple(files[i : i + OPEN_FILES]) for i in range(0, len(files), OPEN_FILES)]
    return groups, np.cumsum([0] + [sum(map(len, group)) for group in groups])


@lru_cache(maxsize=4)
def _shuffled(seed: int, epoch: int, files: Sequence[range]) -> np.ndarray:
    items = np.concatenate([np.arange(file.start, file.stop) for file in files])
    return random_for(seed, "items", epoch, files[0].start).permutation(items)


def spread_items(first: int, count: int, seed: int, total: int) -> np.ndarray:
    """Items `first` to `first + count` of another stream that holds each of `total` items once an epoch.

    It steps through them by about 0.618 of their number, so it needs no memory, and any stretch is spread evenly.
    """
    parts = []
    while count:
        epoch, place = divmod(first, total)
        taken = min(count, total - place)
        rng = random_for(seed, "spread", epoch)
        stride = int(total * rng.uniform(0.61, 0.625))
        while math.gcd(stride, total) != 1:
            stride += 1
        start = (int(rng.integers(total)) + place * stride) % total
        parts.append((start + np.arange(taken) * stride) % total)
        first += taken
        count -= taken
    return np.concatenate(parts)


def evenly_spaced(count: int, limit: int | None) -> list[int]:
    """At most `limit` of `count` indices, starting with the first."""
    taken = count if limit is None else min(count, limit)
    return [i * count // taken for i in range(taken)]


def random_subset(items: list, limit: int | None) -> list:
    """At most `limit` items, in order, and always the same. Even spacing could keep hitting one category."""
    return [items[i] for i in sorted(random_for("subset").permutation(len(items))[:limit])]
