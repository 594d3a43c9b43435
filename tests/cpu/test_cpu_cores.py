"""The ways in which many threads share a table or a sort, and how many there are by default."""

import copy

import numpy as np
import pytest

import keyfold as kf
import reference
from keyfold import backends
from keyfold.backends.cpu.plan import plan_sort
from keyfold.backends.cpu.runtime.threads import quota
from keyfold.core import settings
from keyfold.core.settings import MAX_THREADS
from support import NUMPY, draw, draw_index

COUNT, SIZE = 150_001, 70_001


def _uneven(rng, count, size):
    """A hot key for a while, then another, then none; and some entries to drop."""
    index = draw_index(rng, count, size)
    for start, hot in ((0, size - 1), (count // 3, 3)):
        part = index[start : start + count // 3]
        part[rng.random(len(part)) < 0.9] = hot
    index[::97] = -1
    return index


SHARED = {
    "scalars": lambda x, i: (kf.aggregate, (x[:, 0], i), {"size": SIZE}),
    "rows": lambda x, i: (kf.aggregate, (x, i, "mean"), {"size": SIZE}),
    "gathered": lambda x, i: (kf.aggregate, (x, i), {"size": SIZE, "gather": i[::-1], "weights": x[:, 1]}),
    "first maxima": lambda x, i: (kf.aggregate, (x.round(), i, "amax"), {"size": SIZE, "return_arg": True}),
    "replace": lambda x, i: (kf.scatter_, (x[:SIZE, 0], 0, i, x[:, 1]), {}),
    "few columns": lambda x, i: (kf.scatter_add_, (x[:SIZE, :2], 0, np.stack([i, i[::-1]], 1), x), {}),
    "sparse": lambda x, i: (kf.aggregate, (x[:, 0].astype("f4"), i * 40), {"size": SIZE * 40}),
    "heads": lambda x, i: (kf.aggregate, (x.T.copy()[:2], i), {"size": SIZE, "dim": 1}),
    "swapped": lambda x, i: (kf.aggregate, (x.astype(">f8")[:, ::2], i), {"size": SIZE}),
    "variance": lambda x, i: (kf.aggregate, (x[:, :2], i, "var"), {"size": SIZE, "nan": "omit"}),
    "joint": lambda x, i: (kf.bincount, ((i % 300, i // 300), x[:, 0]), {"length": (300, 234)}),
}


@pytest.mark.parametrize("name", SHARED)
def test_owners_of_keys_keep_the_order_of_one_thread(rng, set_threads, name):
    function, args, options = SHARED[name](draw(rng, (COUNT, 3), "float64"), _uneven(rng, COUNT, SIZE))
    set_threads(1)
    first = NUMPY.check(function, *args, **options, invalid="skip")
    for threads in (3, 16):
        set_threads(threads)
        with settings.changed(insists=True):
            for _ in range(3):  # the last is prepared
                found = function(*copy.deepcopy(args), **options, invalid="skip")
                assert np.array_equal(reference.bits(found), reference.bits(first))
    assert kf.explain(function, *args, **options, invalid="skip").plan.schedule.owners > 1


def test_owners_of_rows_in_several_tiles(rng, set_threads):
    src, index = draw(rng, (9000, 20), "float64"), _uneven(rng, 9000, 40_000)
    results = []
    for threads in (1, 16):
        set_threads(threads)
        with backends.force("cpu", "table"):
            results.append(NUMPY.check(kf.aggregate, src, index, size=40_000, invalid="skip"))
            schedule = kf.explain(kf.aggregate, src, index, size=40_000).plan.schedule
    assert schedule.owners > 1 and schedule.tile_width < 20
    reference.check(*results)


def test_owners_of_millions_of_keys_each(rng, set_threads):
    size = 2**24 + 3
    src, index = draw(rng, 2**20 + 9, "float64"), np.append(draw_index(rng, 2**20 + 7, size), [0, size - 1])
    set_threads(3)
    assert 1 < kf.explain(kf.aggregate, src, index).plan.schedule.owners < 8
    with settings.changed(insists=True):
        for _ in range(3):  # the last is prepared
            assert np.array_equal(kf.aggregate(src, index), np.bincount(index, src))


def test_owners_write_nothing_before_an_error(rng, set_threads):
    target, index = np.zeros(SIZE), draw_index(rng, COUNT, SIZE)
    index[-1] = SIZE
    set_threads(16)
    with pytest.raises(IndexError, match=rf"index\[{COUNT - 1}\]"):
        kf.scatter_(target, 0, index, np.ones(COUNT))
    assert not target.any()


def test_owners_find_the_length_of_a_count(rng, set_threads):
    index, weights = draw_index(rng, 2**19, 200_000), draw(rng, 2**19, "float64")
    index[1] = 205_000  # which the sample misses
    set_threads(16)
    NUMPY.check(kf.bincount, index, weights)


@pytest.mark.parametrize("size", [2**16 - 1, 2**16, 3_000_001])
def test_a_sort_through_buckets(rng, set_threads, size):
    index = _uneven(rng, 2**19 + 5, size)
    set_threads(5)
    assert plan_sort(len(index), size, 5)[1]
    kept = np.flatnonzero(index >= 0)
    for _ in range(3):  # the last is prepared
        groups = kf.group(index, size, invalid="skip")
        assert np.array_equal(groups.pos, kept[np.argsort(index[kept], stable=True)])
        assert np.array_equal(np.diff(groups.offsets), np.bincount(index[kept], minlength=size))


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, MAX_THREADS),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, MAX_THREADS),
        ({"cpu.max": "max 100000\n", "jobs/cpu.max": "200000 100000\n"}, 2),
        ({}, MAX_THREADS),
    ],
)
def test_a_containers_quota(tmp_path, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {
        "proc/self/cgroup": "0::/jobs/one\n"
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert quota(tmp_path) == cores
