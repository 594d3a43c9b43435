"""Scatter-reduce with an index for each element."""

import numpy as np
import pytest

import keyfold as kf
import reference
from support import array, draw, draw_index


def _path(npu, function, *args, **kwargs):
    return npu.run(kf.explain, function, *args, **kwargs).plan.strategy


@pytest.mark.parametrize(
    ("reduce", "include_self", "dtype", "dim"),
    [
        ("sum", True, "float32", 1),
        ("sum", False, "uint8", 0),
        ("sum", True, "complex64", 1),
        ("sum", True, "bool", 1),
        ("mean", False, "bfloat16", 0),
        ("mean", True, "int8", 1),
        ("prod", True, "int64", 1),
        ("amax", True, "float16", 1),
        ("amin", False, "int16", 1),
    ],
)
def test_tables(npu, rng, reduce, include_self, dtype, dim):
    old, src = draw(rng, (3, 300), dtype, reduce), draw(rng, (3, 900), dtype, reduce)
    args = old, draw_index(rng, src.shape, 300), src
    old, index, src = args if dim else (each.T.copy() for each in args)
    assert _path(npu, kf.scatter_reduce, old, dim, index, src, reduce) == "single"
    npu.check(kf.scatter_reduce, old, dim, index, src, reduce, include_self=include_self)


def test_a_long_lane_in_place(npu, rng):
    old, src, index = draw(rng, (2, 50)), draw(rng, (2, 5000)), draw_index(rng, (2, 5000), 50)
    old[:, 3], src[0, 9] = np.nan, np.nan
    assert _path(npu, kf.scatter_reduce_, old, 1, index, src, "amax") == "private"
    npu.check(kf.scatter_reduce_, old, 1, index, src, "amax", include_self=False)


def test_the_last_write_wins(npu, rng):
    old, src = draw(rng, (11, 5), "int8"), draw(rng, (100, 5), "int8")
    npu.check(kf.scatter_, old, 0, draw_index(rng, src.shape, 11), src)
    npu.check(kf.scatter_, draw(rng, (5, 11), "bfloat16"), 1, draw_index(rng, (5, 100), 11), 3)


@pytest.mark.parametrize(
    ("reduce", "include_self", "dtype"),
    [
        ("sum", True, "float32"),
        ("mean", False, "float16"),
        ("amax", False, "bfloat16"),
        ("prod", True, "int32"),
    ],
)
def test_a_sparse_update(npu, rng, reduce, include_self, dtype):
    old, src = draw(rng, (100, 2000), dtype, reduce), draw(rng, (100, 3), dtype, reduce)
    index = draw_index(rng, src.shape, 2000)
    assert _path(npu, kf.scatter_reduce_, old, 1, index, src, reduce) == "pairwise"
    npu.check(kf.scatter_reduce_, old, 1, index, src, reduce, include_self=include_self)


def test_a_longer_sparse_update(npu, rng):
    old, src, index = draw(rng, (3, 5000)), draw(rng, (3, 200)), draw_index(rng, (3, 200), 5000)
    assert _path(npu, kf.scatter_add_, old, 1, index, src) == "sort"
    npu.check(kf.scatter_add_, old, 1, index, src)


def test_a_table_of_logsumexp_keeps_the_promise(npu):
    src = np.r_[np.linspace(0, 0.5, 4000), -np.inf, np.inf, 1, np.inf, np.nan, 1e30, 1e30].astype(np.float32)
    index = np.r_[np.zeros(4000), 1, 2, 2, 2, 3, 4, 4].astype(np.int64)
    npu.check(kf.aggregate, src, index, "logsumexp", size=6)


def test_a_table_of_winners(npu, rng):
    src, index = draw(rng, 200, "int32") % 5, draw_index(rng, 200, 11)
    npu.check(kf.aggregate, src, index, "amin", size=11, return_arg=True)


def test_at(npu, rng):
    indices = rng.integers(-5, 5, 100), rng.integers(-7, 7, 100)
    npu.check(kf.at, draw(rng, (5, 7)), indices, draw(rng, 100))


@pytest.mark.parametrize(("entries", "size"), [(3, 2000), (900, 300), (5000, 50), (200, 5000)])
def test_a_bad_index_leaves_the_target_alone(npu, rng, entries, size):
    old, src, index = draw(rng, (4, size)), draw(rng, (4, entries)), draw_index(rng, (4, entries), size)
    npu.check(kf.scatter_add_, old, 1, index, src)
    target = npu.put(old)
    for bad in (-1, size, 2**40):
        index[-1, -1] = bad
        with pytest.raises(IndexError, match=rf"index\[3, {entries - 1}\] = {bad} "):
            npu.run(kf.scatter_add_, target, 1, index, src)
        reference.check(target, old)


def test_an_empty_index(npu, rng):
    npu.check(kf.scatter_add, draw(rng, (4, 5)), 0, np.zeros((0, 5), np.int64), draw(rng, (0, 5)))
    npu.check(kf.scatter_add, draw(rng, (4, 5)), 0, np.zeros((3, 0), np.int64), draw(rng, (3, 0)))


def test_short_lanes_of_bytes(npu, rng):
    npu.check(
        kf.scatter_add,
        draw(rng, (3, 20), "int8"),
        1,
        draw_index(rng, (3, 30), 20),
        draw(rng, (3, 30), "int8"),
    )


def test_one_output(npu, rng):
    npu.check(kf.scatter_add, draw(rng, (3, 1)), 1, np.zeros((3, 900), np.int64), draw(rng, (3, 900)))


def test_wide_unsigned_types(npu, chip):
    args = array([1, 2**32 - 1], "uint32"), 0, np.array([0, 1, 1]), array([2**31, 5, 2**31], "uint32"), "amax"
    if chip.has_wide_unsigned:
        npu.check(kf.scatter_reduce, *args)
    else:
        with pytest.raises(TypeError, match="no arithmetic for uint32"):
            npu.run(kf.scatter_reduce, *args)
