"""An in-place call that is stopped has written nothing, or everything."""

import itertools
import signal

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from keyfold import backends
from keyfold.backends.cpu import plan_reduction
from keyfold.backends.cpu.launch import job
from keyfold.backends.triton.runtime import launcher
from keyfold.prepared.calls import forget
from keyfold.prepared.recording import Effects
from support import TRITON

# A short run, a long one, and one of several pieces.
INDEX = np.repeat([0, 1, 2], [3, 200, 1500])


def _long_runs():
    target = np.zeros((3, 32), np.float32)
    return target, lambda: kf.index_add_(target, 0, INDEX, np.ones((len(INDEX), 32), np.float32))


def _blocks_of_columns():
    target, src, pos = np.zeros((3, 80), np.float32), np.ones((100, 80), np.float32), np.zeros_like(INDEX)
    assert kf.explain(kf.scatter_add_with_sorted_, target, src, INDEX, pos).plan.schedule.block_width
    return target, lambda: kf.scatter_add_with_sorted_(target, src, INDEX, pos)


def _spare_axis(width, index=INDEX):
    """No two of the three axes beside the index merge."""
    target = np.zeros((3, 3, 4, width + 1), np.float32)[:, :2, :3, :width]
    return target, lambda: kf.index_add_(target, 0, index, np.ones((len(INDEX), 2, 3, width), np.float32))


CALLS = {
    "long runs": _long_runs,
    "blocks of columns": _blocks_of_columns,
    "slices by runs": lambda: _spare_axis(32),
    "slices by tables": lambda: _spare_axis(2),
    "slices by segments": lambda: _spare_axis(32, kf.segments([0, 3, 203, 1703])),
}


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(plan_reduction, "LAST_CACHE_BYTES", 20_000)


def _is_complete(target):
    return all((row == count).all() for row, count in zip(target, np.bincount(INDEX).tolist(), strict=True))


def _failing(function, error, countdown):
    def replacement(*args, **options):
        result = function(*args, **options)
        if next(countdown) == 0:
            raise error
        return result

    return replacement


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("owner", "function", "error"),
    [(job, "compiled", MemoryError), (Effects, "memory", MemoryError), (Effects, "call", KeyboardInterrupt)],
)
def test_whichever_compilation_allocation_or_launch_fails(name, owner, function, error, monkeypatch):
    for failures in itertools.count():
        target, call = CALLS[name]()
        forget()
        with monkeypatch.context() as patch:
            patch.setattr(
                owner, function, _failing(getattr(owner, function), error, itertools.count(failures, -1))
            )
            try:
                call()
                break
            except error:
                assert not target.any() or (error is KeyboardInterrupt and _is_complete(target))
    assert failures and _is_complete(target)


def test_ctrl_c_in_a_prepared_call_marks_what_it_wrote():
    target, index, src = (
        torch.zeros(4),
        torch.zeros(1, dtype=torch.int64).expand(2**27),
        torch.ones(1).expand(2**27),
    )
    for _ in range(3):
        kf.index_add_(target, 0, index, src)
    version, previous = target._version, signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.005)
            kf.index_add_(target, 0, index, src)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert target[0] == 3 * 2**27 or (target[0] == 4 * 2**27 and target._version > version)


@pytest.mark.parametrize("place", TRITON, ids=str)
@pytest.mark.parametrize("invalid", ["raise", "skip"])
@pytest.mark.parametrize("fibers", [(0, 0), (slice(2), slice(2))], ids=["rows", "slices"])
def test_triton_compiles_and_allocates_before_it_writes(place, invalid, fibers, monkeypatch):
    target = torch.zeros(3, 3, 3, 33, device=place.device)[:, *fibers, :32]
    src, calls = torch.ones(len(INDEX), *target.shape[1:], device=place.device), []

    def before_any_write(function):
        return lambda *args, **options: (calls.append(bool(target.any())), function(*args, **options))[1]

    for owner, name in ((launcher, "loaded"), (launcher, "_interpreted"), (torch, "empty")):
        monkeypatch.setattr(owner, name, before_any_write(getattr(owner, name)))
    with backends.force(place.kernels, "sort"):
        kf.index_add_(target, 0, INDEX, src, invalid=invalid)
    assert calls and not any(calls) and _is_complete(target)


def test_rows_of_the_target_are_not_checked_at_ignored_entries(backend):
    target = backend.put(np.float32([[1], [2], [4], [8]]))
    kf.scatter_add_with_sorted_(target, target, [-1, 0, 1], [99, 3, 0], ignore_index=-1)
    reference.check(np.float32(target.tolist()), np.float32([[9], [3], [4], [8]]))
    with pytest.raises(IndexError, match=r"pos\[1\] = 77"):
        kf.scatter_add_with_sorted_(target, target, [-1, 0, 1], [99, 77, 0], ignore_index=-1)
