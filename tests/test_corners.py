"""Rare combinations of layouts and options."""

import mmap
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import keyfold as kf
from keyfold.prepared.calls import forget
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
    forget()  # preparing a second call would take memory of its own
    tracemalloc.start()
    kf.scatter_add_with_sorted_(target, target, [0, 1], [5, 6])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    with pytest.raises(IndexError, match=r"pos\[1\] = -6"):
        kf.scatter_add_with_sorted_(target, target, [0, 1], [5, -6])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("call", [kf.bincount, lambda index: kf.aggregate(np.ones(2), index, "mean")])
def test_a_nearly_empty_result_takes_little_memory(call):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    index = np.array([1, 2**25])
    for _ in range(3):  # the last is prepared
        call(index)
    before, result = resident(), call(index)
    assert resident() - before < result.nbytes // 8
    assert np.flatnonzero(result).tolist() == index.tolist()


@pytest.mark.parametrize("fill", [0, -0.0, 7])
@pytest.mark.parametrize(("reduce", "width"), [("sum", 1), ("amax", 3), ("prod", 40)])
def test_a_nearly_empty_result_has_its_fill(backend, rng, fill, reduce, width):
    backend.check(kf.aggregate, draw(rng, (3, width)), [5, 4999, 5], reduce, size=5000, fill=fill)
