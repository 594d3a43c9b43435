"""An in-place call that is stopped has written nothing, or everything."""

import itertools

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from keyfold import backends
from keyfold.backends.cpu import plan, scatter
from keyfold.backends.cpu.launch import blocked, job, segmented, sort, table
from keyfold.backends.cpu.runtime import pool
from keyfold.backends.triton import backend as triton_backend
from keyfold.backends.triton.runtime import launcher as triton_launch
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


def _spare_axis(width, index=INDEX, xp=np, **device):
    """No two of the three axes beside the index merge."""
    target = xp.zeros((3, 3, 4, width + 1), dtype=xp.float32, **device)[:, :2, :3, :width]
    src = xp.ones((len(INDEX), 2, 3, width), dtype=xp.float32, **device)
    return target, lambda: kf.index_add_(target, 0, index, src)


CALLS = {
    "long runs": _long_runs,
    "blocks of columns": _blocks_of_columns,
    "slices by runs": lambda: _spare_axis(32),
    "slices by tables": lambda: _spare_axis(2),
    "slices by segments": lambda: _spare_axis(32, kf.segments([0, 3, 203, 1703])),
}


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(plan, "LAST_CACHE_BYTES", 20_000)
    scatter._routes.cache_clear()
    yield
    scatter._routes.cache_clear()


def _is_complete(target):
    return all((row == count).all() for row, count in zip(target, np.bincount(INDEX).tolist(), strict=True))


def _raising(function, error, countdown):
    def replacement(*args):
        if next(countdown) == 0:
            raise error
        return function(*args)

    return replacement


@pytest.mark.parametrize("name", CALLS)
def test_whichever_compilation_or_allocation_fails(name, monkeypatch):
    places = [(job, "compiled"), *((each, "scratch") for each in (blocked, segmented, sort, table))]
    for failures in itertools.count():
        (target, call), countdown = CALLS[name](), itertools.count(failures, -1)
        scatter._routes.cache_clear()
        with monkeypatch.context() as patch:
            for module, function in places:
                patch.setattr(module, function, _raising(getattr(module, function), MemoryError, countdown))
            try:
                call()
                break
            except MemoryError:
                assert not target.any()
    assert failures and _is_complete(target)


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_after_any_launch(name, monkeypatch):
    runner, countdown = pool.runner, itertools.count(1)

    def interrupted(count):
        return lambda job: (runner(count)(job), _raising(int, KeyboardInterrupt, countdown)())

    monkeypatch.setattr(pool, "runner", interrupted)
    for launches in itertools.count():
        (target, call), countdown = CALLS[name](), itertools.count(launches, -1)
        try:
            call()
            break
        except KeyboardInterrupt:
            assert not target.any() or _is_complete(target)
    assert launches > 1 and _is_complete(target)


@pytest.mark.parametrize("place", TRITON, ids=str)
@pytest.mark.parametrize("invalid", ["raise", "skip"])
@pytest.mark.parametrize("lanes", [(0, 0), (slice(2), slice(2))], ids=["rows", "slices"])
def test_triton_compiles_and_allocates_before_it_writes(place, invalid, lanes, monkeypatch):
    target = torch.zeros(3, 3, 3, 33, device=place.device)[:, *lanes, :32]
    src, calls = torch.ones(len(INDEX), *target.shape[1:], device=place.device), []

    def before_any_write(function):
        return lambda *args, **options: (calls.append(bool(target.any())), function(*args, **options))[1]

    for owner, name in ((triton_launch, "_compiled"), (triton_launch, "_interpreted"), (torch, "empty")):
        monkeypatch.setattr(owner, name, before_any_write(getattr(owner, name)))
    triton_backend._plan_scatter.cache_clear()
    with backends.force(place.kernels, "sort"):
        kf.index_add_(target, 0, INDEX, src, invalid=invalid)
    assert calls and not any(calls) and _is_complete(target)


def test_rows_of_the_target_are_not_checked_at_ignored_entries(backend):
    target = backend.put(np.float32([[1], [2], [4], [8]]))
    kf.scatter_add_with_sorted_(target, target, [-1, 0, 1], [99, 3, 0], ignore_index=-1)
    reference.check(np.float32(target.tolist()), np.float32([[9], [3], [4], [8]]))
    with pytest.raises(IndexError, match=r"pos\[1\] = 77"):
        kf.scatter_add_with_sorted_(target, target, [-1, 0, 1], [99, 77, 0], ignore_index=-1)
