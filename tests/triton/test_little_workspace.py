"""Where the workspace cannot hold all at once, work goes in parts, and the bits stay the same."""

import numpy as np
import pytest

import compiled
import keyfold as kf
import reference
from compiled import HERE, WILD, check, on, small, steps_of
from support import draw, draw_index

pytestmark = compiled.only

LITTLE = {"free_workspace": 8192}


def _same_bits(strategy, step, function, *args, **options):
    """`step` is taken more than once only when there is little room."""
    with on(strategy):
        assert steps_of(function, *args, **options).count(step) <= 1
        expected = check(function, *args, **options)
    with on(strategy, **LITTLE):
        assert steps_of(function, *args, **options).count(step) > 1
        assert check(function, *args, **options) == expected


@pytest.mark.parametrize(("dtype", "width"), [("float16", 1), ("float32", 3)])
def test_a_table_takes_a_range_of_keys_at_a_time(rng, dtype, width):
    old, src = draw(rng, (3001, width), dtype), draw(rng, (1000, width), dtype)
    index = np.append(draw_index(rng, 998, 3001), [0, 3000]).astype("int32")
    _same_bits("atomic", "finish_cells", kf.index_reduce_, old, 0, index, src, "mean")
    index[500] = 3001
    target = HERE.put(old)
    with on("atomic", **LITTLE), pytest.raises(IndexError, match=r"index\[500\]"):
        HERE.run(kf.index_reduce_, target, 0, index, src, "mean")
    reference.check(target, old)


@pytest.mark.parametrize("size", [7, 256, 3000])
def test_a_sort_takes_a_slice_of_entries_at_a_time(rng, size):
    src, index = draw(rng, 5003), np.append(draw_index(rng, 5003 - len(WILD), size), WILD)
    rng.shuffle(index)
    _same_bits("sort", "place_slice", kf.aggregate, src, index, size=size, invalid="skip")
    with on("sort", **LITTLE), pytest.raises(IndexError):
        HERE.run(kf.aggregate, src, index, size=size)


def test_slices_keep_the_positions_of_their_entries(rng):
    src, index, gather = small(rng, 40), draw_index(rng, 5003, 300), rng.integers(-1, 41, 5003)
    options = {"size": 300, "gather": gather, "return_arg": True, "invalid": "skip"}
    _same_bits("sort", "place_slice", kf.aggregate, src, index, "amax", **options)


@pytest.mark.parametrize(("shape", "dim"), [((5, 700), 1), ((3, 301, 4), 1)])
def test_slices_of_many_fibers(rng, shape, dim):
    old, src = draw(rng, (*shape[:dim], 13, *shape[dim + 1 :])), draw(rng, shape, "float32", "prod")
    index = draw_index(rng, shape, 15) - 1
    _same_bits("sort", "place_slice", kf.scatter_reduce_, old, dim, index, src, "prod", invalid="skip")


@pytest.mark.parametrize(("size", "facts"), [(0, {}), (300, {}), (300, {"has_shared": False})])
def test_a_group_by_slices(rng, size, facts):
    index = (draw_index(rng, 50_003, 302) - 1).astype("int16")
    with on(longest_sort=20_000, **LITTLE, **facts):
        assert steps_of(kf.group, index, size, invalid="skip").count("place_slice") > 2
        groups = HERE.run(kf.group, index, size, invalid="skip")
    expected = reference.group(index, size, invalid="skip")
    reference.check((groups.sorted_index, groups.pos, groups.offsets), expected)


def test_more_entries_than_pytorch_sorts(rng):
    src, index = draw(rng, 5003), draw_index(rng, 5003, 7)
    with on("sort", longest_sort=2000):
        assert steps_of(kf.aggregate, src, index, size=7).count("place_slice") == 6
        check(kf.aggregate, src, index, size=7)


def test_slices_check_a_sorted_index_with_dropped_entries(rng):
    old, src, index = draw(rng, 41), draw(rng, 5003), np.sort(draw_index(rng, 5003, 41))
    index[rng.integers(0, 4000, 500)] = -1
    _same_bits(None, "place_slice", kf.scatter_add_with_sorted_, old, src, index, ignore_index=-1)
    index[-1] = 0
    with on(**LITTLE), pytest.raises(ValueError, match="not sorted"):
        HERE.run(kf.scatter_add_with_sorted_, old, src, index, ignore_index=-1)


@pytest.mark.parametrize(("shape", "dim"), [((3, 200), 0), ((70, 3, 3), 1)])
def test_gathered_rows_take_some_columns_at_a_time(rng, shape, dim):
    index, gather = draw_index(rng, 600, 2), rng.integers(0, 3, 600)
    src = draw(rng, shape)
    with on(piece=8):
        groups = HERE.run(kf.group, index, 2)
        expected = HERE.run(kf.aggregate, src, groups, gather=gather, dim=dim)
    reference.check(expected, reference.aggregate(src, index, gather=gather, dim=dim, size=2))
    with on(piece=8, **LITTLE):
        assert steps_of(kf.aggregate, src, groups, gather=gather, dim=dim).count("reduce_runs") > 1
        assert HERE.run(kf.aggregate, src, groups, gather=gather, dim=dim).equal(expected)
