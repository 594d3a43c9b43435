"""Every strategy of every back end, on each kind of problem."""

import numpy as np
import pytest

import keyfold as kf
import reference
from support import draw, draw_index

SHORT = 64  # some strategies are valid for no more entries than this
# Each reduction meets both values of include_self, and each class of type several reductions.
MODES = [
    ("sum", True, "float32"),
    ("sum", False, "bfloat16"),
    ("mean", True, "float64"),
    ("mean", False, "int64"),
    ("prod", True, "complex64"),
    ("amax", False, "float32"),
    ("amin", True, "int8"),
]


@pytest.mark.parametrize(("reduce", "include_self", "dtype"), MODES)
def test_elements(forced, rng, reduce, include_self, dtype):
    old, src = draw(rng, (3, 11), dtype, reduce), draw(rng, (3, 450), dtype, reduce)
    index = draw_index(rng, src.shape, 11)
    forced.check(kf.scatter_reduce, old, 1, index, src, reduce, include_self=include_self)
    forced.check(kf.scatter_reduce_, old, 1, index[:, :SHORT], src, reduce, include_self=include_self)


@pytest.mark.parametrize(("reduce", "include_self", "dtype"), MODES)
def test_rows(forced, rng, reduce, include_self, dtype):
    old, src = draw(rng, (11, 37), dtype, reduce), draw(rng, (450, 37), dtype, reduce)
    index = draw_index(rng, 450, 11)
    forced.check(kf.index_reduce_, old, 0, index, src, reduce, include_self=include_self)
    forced.check(kf.index_reduce, old, 0, index[:SHORT], src[:SHORT], reduce, include_self=include_self)


@pytest.mark.parametrize("width", [1, 16, 300])
def test_widths(forced, rng, width):
    forced.check(kf.index_add, draw(rng, (9, width)), 0, draw_index(rng, 200, 9), draw(rng, (200, width)))


def test_last_write_wins(forced, rng):
    old, src = draw(rng, (11, 5)), draw(rng, (300, 5))
    forced.check(kf.scatter_, old, 0, draw_index(rng, src.shape, 11), src)
    forced.check(kf.scatter, old, 0, np.broadcast_to(draw_index(rng, (300, 1), 11), src.shape), src)


def test_few_updates_of_a_large_target(forced, rng):
    old, src, index = draw(rng, (3, 2000)), draw(rng, (3, 6)), draw_index(rng, (3, 6), 2000)
    forced.check(kf.scatter_add_, old, 1, index, src)
    forced.check(kf.scatter_reduce_, old, 1, index, src, "amax", include_self=False)


def test_sorted_index(forced, rng):
    old, value, index = draw(rng, (11, 37)), draw(rng, (450, 37)), np.sort(draw_index(rng, 450, 11))
    forced.check(kf.scatter_add_with_sorted, old, value, index)
    forced.check(kf.scatter_add_with_sorted_, old, value, index, rng.permutation(450))


def test_groups_and_segments(forced, rng):
    src, index, offsets = draw(rng, (450, 37)), draw_index(rng, 450, 11), np.array([2, 2, 9, 400, 401, 440])
    groups = forced.run(kf.group, index, 11)
    reference.check((groups.sorted_index, groups.pos, groups.offsets), reference.group(index, 11))
    reference.check(forced.run(kf.aggregate, src, groups), reference.aggregate(src, index, size=11))
    expected = reference.aggregate(src, reference.index_of_segments(offsets, 450))
    reference.check(forced.run(kf.aggregate, src, forced.run(kf.segments, offsets)), expected)


@pytest.mark.parametrize("reduce", ["mean", "amax", "logsumexp"])
def test_fused_messages(forced, rng, reduce):
    src, weights = draw(rng, (20, 5)), draw(rng, 300)
    src[3, 1:3] = np.nan
    index, gather = draw_index(rng, 300, 12) - 1, rng.integers(-1, 21, 300)
    options = {"size": 10, "fill": 7, "nan": "omit", "return_arg": reduce == "amax", "invalid": "skip"}
    forced.check(kf.aggregate, src, index, reduce, gather=gather, weights=weights, **options)


@pytest.mark.parametrize("bins", [7, 3000])
def test_counts(forced, rng, bins):
    keys = draw_index(rng, 5000, bins)
    forced.check(kf.bincount, keys)
    forced.check(kf.bincount, keys, draw(rng, 5000), length=bins)


def test_joint_batched_counts(forced, rng):
    truth, guess = draw_index(rng, (3, 500), 6, "uint8"), draw_index(rng, (3, 500), 4, "uint8")
    truth[rng.random(truth.shape) < 0.1] = 255
    forced.check(kf.bincount, (truth, guess), length=(6, 4), dim=1, ignore_index=255)


def test_take(forced, rng):
    forced.check(kf.take, draw(rng, (11, 37)), rng.integers(-1, 11, 100), ignore_index=-1)


@pytest.mark.parametrize("bad", [-1, 11])
def test_a_bad_index_leaves_the_target_alone(forced, rng, bad):
    old, src, index = draw(rng, (11, 37)), draw(rng, (450, 37)), draw_index(rng, 450, 11)
    index[-1] = bad
    target = forced.put(old)
    with pytest.raises(IndexError, match=rf"index\[449\] = {bad} "):
        forced.run(kf.index_add_, target, 0, index, src)
    with pytest.raises(IndexError, match=rf"index\[449, 0\] = {bad} "):
        forced.run(kf.scatter_add_, target, 0, np.repeat(index[:, None], 37, 1), src)
    reference.check(target, old)
    forced.check(kf.index_add_, old, 0, index, src, invalid="skip")
