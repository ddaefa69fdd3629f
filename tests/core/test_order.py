"""The order of the data."""

import numpy as np
import pytest

from common.core.loader import evenly_spaced, item_at, random_for, spread_items


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_holds_every_item_once(seed):
    rng = random_for(seed)
    sizes = (30, *rng.integers(0, 9, rng.integers(0, 50)).tolist())
    count = sum(sizes)
    epochs = [[item_at(epoch * count + i, seed, sizes) for i in range(count)] for epoch in (0, 1, 10**9)]
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]


def test_the_stream_keeps_to_sixteen_files_at_a_time():
    assert len({item_at(position, 0, (10,) * 100) // 10 for position in range(160, 320)}) == 16


def test_evenly_spaced():
    assert [evenly_spaced(10, 4), evenly_spaced(2, 4), evenly_spaced(0, None)] == [[0, 2, 5, 7], [0, 1], []]


@pytest.mark.parametrize("seed", range(10))
def test_any_ranks_together_see_each_item_once_an_epoch(seed):
    rng = np.random.default_rng(seed)
    sizes, each = tuple(rng.integers(1, 9, rng.integers(1, 40)).tolist()), int(rng.integers(1, 9))
    total, starts = sum(sizes), range(0, 3 * sum(sizes), each)  # of each rank's part of each batch, in turn
    shuffled = [item_at(start + slot, seed, sizes) for start in starts for slot in range(each)]
    spread = np.concatenate([spread_items(start, each, seed, total) for start in starts])
    for stream in (shuffled, spread):
        assert (np.sort(np.reshape(stream[: 3 * total], (3, total))) == np.arange(total)).all()
