"""Rare combinations of layouts and options."""

import tracemalloc

import numpy as np
import pytest

import keyfold as kf
from support import draw


def test_an_index_is_checked_beside_empty_lanes_that_do_not_merge(backend):
    empty = backend.put(np.zeros((4, 5, 5, 5), "f4"))[:, :0, :2, :2]
    with pytest.raises(IndexError, match=r"index\[1\] = 99"):
        kf.take(empty, [0, 99])
    with pytest.raises(IndexError, match=r"index\[1\] = 99"):
        kf.index_add_(empty, 0, [0, 99], empty[:2])


def test_counts_into_a_complex_type(backend):
    backend.check(kf.bincount, np.arange(256) % 3, dtype=np.dtype("complex64"))


@pytest.mark.parametrize(("pos", "invalid"), [([1, 0, 5], "raise"), ([1, -1, 0], "skip")])
def test_rows_gathered_from_the_target_itself(backend, rng, pos, invalid):
    target = backend.put(draw(rng, (9, 4)))
    expected = kf.scatter_add_with_sorted(target, target, [0, 1, 1], pos, invalid=invalid)
    assert (kf.scatter_add_with_sorted_(target, target, [0, 1, 1], pos, invalid=invalid) == expected).all()


def test_rows_gathered_from_the_target_do_not_copy_it():
    target = np.zeros((200_000, 32), "f4")
    kf.scatter_add_with_sorted_(target, target, [0, 1], [5, 6])
    tracemalloc.start()
    kf.scatter_add_with_sorted_(target, target, [0, 1], [5, 6])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    with pytest.raises(IndexError, match=r"pos\[1\] = -6"):
        kf.scatter_add_with_sorted_(target, target, [0, 1], [5, -6])
