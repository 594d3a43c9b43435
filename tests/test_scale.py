"""More than 2**31 elements, in lazily zeroed or broadcast memory, and the memory that a call may take."""

import mmap
import tracemalloc

import numpy as np
import pytest
import torch

import keyfold as kf
from keyfold.prepared.calls import forget
from support import NUMPY, array, draw, draw_index

HUGE = 2**31 + 2**20
KIB = 1024


def _lazy_zeros(place, count, dtype):
    if place.device not in (None, "cpu"):
        return torch.zeros(count, dtype=getattr(torch, dtype), device=place.device)
    zeros = np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)
    return torch.from_numpy(zeros) if place.device else zeros


def _peak_bytes(call):
    """What NumPy, Numba and PyTorch allocate on the host in a first call whose kernels are compiled."""
    forget()
    call()
    forget()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak + max((event.cpu_memory_usage for event in profile.events()), default=0)


def test_the_measure_sees_both_libraries():
    assert _peak_bytes(lambda: np.empty(KIB * KIB, np.uint8)) >= KIB * KIB
    assert _peak_bytes(lambda: torch.empty(KIB * KIB, dtype=torch.uint8)) >= KIB * KIB


def test_a_huge_target(backend):
    target = _lazy_zeros(backend, HUGE, "int8")
    index = np.array([HUGE - 1, 5, HUGE - 1])
    backend.run(kf.index_add_, target, 0, index, array([1, 2, 4], "int8"))
    assert backend.run(kf.take, target, index).tolist() == [5, 2, 5]
    backend.run(kf.at, target, np.array([-2], np.int32), 3)
    assert target[-3:].tolist() == [0, 3, 5]


def test_a_small_index_into_a_huge_target(forced):
    target = _lazy_zeros(forced, 2**32 + 2**21, "int8").reshape(2049 * 2, 2**20)[:, :16]
    rows = np.array([4097, 1, 4097, 2048], np.int16)
    forced.run(kf.index_add_, target, 0, rows, 1)
    forced.run(kf.scatter_add_, target, 0, np.repeat(rows[:, None], 16, 1), 1)
    assert [target[row].tolist() for row in (1, 2048, 4097)] == [[2] * 16, [2] * 16, [4] * 16]
    assert forced.run(kf.aggregate, target, [0] * 4, gather=rows).tolist() == [[12] * 16]
    forced.run(kf.scatter_add_, target, 1, np.full((4098, 1), 3, np.int16), 1)
    assert target[4097, 2:5].tolist() == [4, 5, 4]


def test_a_huge_number_of_entries():
    keys = _lazy_zeros(NUMPY, 2 * HUGE, "uint8")
    keys[-1] = 2
    assert kf.bincount(keys).tolist() == [2 * HUGE - 1, 0, 1]  # more than a 32-bit count holds
    keys = keys[HUGE:]
    assert kf.index_add(array([0, 0, 0]), 0, keys, 1).tolist() == pytest.approx([HUGE, 0, 1], rel=1e-5)


@pytest.mark.parametrize(
    ("reduce", "include_self"),
    [("sum", True), ("prod", False), ("mean", True), ("mean", False), ("amax", False)],
)
def test_an_update_in_place_takes_memory_for_the_updates_only(backend, rng, reduce, include_self):
    target = _lazy_zeros(backend, 2**28, "float32")
    index, src = backend.put((draw_index(rng, 64, 2**22), draw(rng, (64, 16))))

    def update():
        kf.scatter_reduce_(target.reshape(64, -1), 1, index[:, None], src, reduce, include_self=include_self)
        kf.index_reduce_(target.reshape(-1, 16), 0, index, src, reduce, include_self=include_self)

    assert _peak_bytes(update) < 2**24 // 8  # less than a bit for each row


def test_at_on_a_view_takes_memory_for_the_updates_only(rng):
    view = _lazy_zeros(NUMPY, 2**28, "float32").reshape(2**14, 2**14)[1:, 1:]
    indices = tuple(rng.integers(0, 2**13, (2, 64)))
    assert _peak_bytes(lambda: kf.at(view, indices, 1)) < 256 * KIB


def test_nothing_of_the_size_of_the_terms_is_built(rng):
    entries, width = 20_000, 256
    index, gather, weights = draw_index(rng, entries, 50), draw_index(rng, entries, 50), draw(rng, entries)
    nodes, src = draw(rng, (50, width)), np.ones((entries, width), np.float32)
    limit = entries * width // 2
    assert _peak_bytes(lambda: kf.aggregate(nodes, index, gather=gather, weights=weights)) < limit
    assert (
        _peak_bytes(lambda: kf.scatter_add(nodes, 0, np.broadcast_to(index[:, None], src.shape), src)) < limit
    )
    assert _peak_bytes(lambda: kf.index_add(nodes, 0, index, 1)) < limit


def test_a_joint_table_builds_no_key(rng):
    truth, guess = rng.integers(0, 20, (2, 4, 1024, 1024), np.uint8)
    assert (
        _peak_bytes(lambda: kf.bincount((truth, guess), length=(20, 20), ignore_index=255)) < truth.size // 4
    )
