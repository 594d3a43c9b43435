"""Faults that other scatter libraries have had, each with its right value."""

import numpy as np
import pytest

import keyfold as kf
import reference
from support import array, draw, draw_index


@pytest.mark.parametrize(
    ("dtype", "terms", "reduce", "right"),
    [
        ("bfloat16", [1] * 5000, "sum", 4992),
        ("bfloat16", [0] * 2500 + [1] * 2500, "mean", 0.5),
        ("float16", [6e4, 6e4], "mean", 6e4),
        ("int8", [100, 100], "mean", 100),
        ("uint8", [1] * 256, "mean", 1),
    ],
    ids=["bfloat16 sum", "bfloat16 mean", "float16 mean", "int8 mean", "uint8 mean"],
)
def test_narrow_types_accumulate_wide(forced, dtype, terms, reduce, right):
    old, index, src = np.zeros(1, dtype), np.zeros(len(terms), int), array(terms, dtype)
    result = forced.run(kf.index_reduce, old, 0, index, src, reduce, include_self=reduce == "sum")
    reference.check(result, np.full_like(old, right))


def test_float32_ones_do_not_stall(forced):
    # The interpreter cannot afford 2**25 terms, so it starts where a plain accumulator would stall.
    start, count = (2**24, 4096) if forced.interpreted else (0, 2**25)
    index, ones = np.broadcast_to(0, count), np.broadcast_to(np.float32(1), count)
    assert forced.run(kf.index_add, array([start]), 0, index, ones).tolist() == [start + count]


def test_the_largest_int64_is_too_many_bins(forced):
    with pytest.raises(ValueError, match=r"input\[0\] = 9223372036854775807 .* 2\*\*32 bins"):
        forced.run(kf.bincount, np.array([2**63 - 1]))


def test_offsets_of_shape_0_by_2(backend):
    with pytest.raises(ValueError, match=r"offsets must be 1-D and not empty, got shape \(0, 2\)"):
        backend.run(kf.segments, np.zeros((0, 2), int))


def test_integer_weights_are_exact(forced):
    result = forced.run(kf.bincount, np.array([0]), np.array([2**53 + 1]), dtype=np.dtype("int64"))
    assert result.tolist() == [2**53 + 1]


@pytest.mark.parametrize("function", [kf.index_add_, kf.scatter_add_])
def test_a_failed_call_writes_nothing(forced, function):
    target = forced.put(array([1, 2, 3]))
    with pytest.raises(IndexError, match=r"index\[1\] = 9 is out of range for size 3"):
        forced.run(function, target, 0, np.array([0, 9, 1]), array([1, 1, 1]))
    assert target.tolist() == [1, 2, 3]


def test_an_expanded_int32_index(forced, rng):
    index = np.broadcast_to(draw_index(rng, (40, 1), 5, "int32"), (40, 16))
    forced.check(kf.scatter_add, draw(rng, (5, 16)), 0, index, draw(rng, (40, 16)))


def test_src_is_a_strided_view_of_the_target(forced):
    target = forced.put(array([1, 2, 3, 4, 5, 6]))
    forced.run(kf.index_add_, target, 0, np.array([2, 4, 0]), target[::2])
    assert target.tolist() == [6, 2, 4, 4, 8, 6]


def test_an_empty_segment(forced):
    groups = forced.run(kf.segments, np.array([0, 1, 1, 3]))
    assert forced.run(kf.aggregate, array([1, 2, 4]), groups).tolist() == [1, 0, 6]


@pytest.mark.parametrize("weighted", [False, True])
def test_bins_around_each_on_chip_limit(forced, rng, weighted):
    # A table fits in a power of two of bytes, or in a GPU's 48, 99, 163 or 227 KiB, at 4 or 8 bytes a bin.
    limits = [2**power for power in range(5, 21)] + [
        k * each for k in (48, 99, 163, 227) for each in (128, 256)
    ]
    for limit in [256, 2048, 12288] if forced.interpreted else limits:
        for bins in (limit - 1, limit, limit + 1):
            keys = np.append(rng.integers(0, bins, 500 if forced.interpreted else 5000), [0, bins - 1])
            weights = rng.integers(1, 9, len(keys)).astype(np.float32) if weighted else None
            result = forced.run(kf.bincount, keys, weights, length=bins)
            assert np.array_equal(reference.host(result), np.bincount(keys, weights))


def test_a_dirty_workspace_changes_no_bit(forced, rng):
    old, index, src = draw(rng, (9, 16)), draw_index(rng, 600, 9), draw(rng, (600, 16))

    def results(index, src):
        rows = forced.run(kf.index_add_, old, 0, index, src)
        means = forced.run(
            kf.index_reduce, old[:, 0].copy(), 0, index, src[:, 0].copy(), "mean", include_self=False
        )
        return rows, means, forced.run(kf.bincount, index, src[:, 0].copy()), forced.run(kf.bincount, index)

    first = results(index, src)
    results(8 - index, np.full_like(src, np.nan))
    with pytest.raises(IndexError):
        results(np.append(index[1:], 9), src)
    reference.check(results(index, src), first)


def test_a_scalar_src_on_the_last_axis(forced, rng):
    forced.check(kf.scatter_add, draw(rng, (3, 5)), -1, draw_index(rng, (3, 64), 5), 2.5)


def test_an_index_with_all_strides_0(forced, rng):
    forced.check(kf.scatter_add, draw(rng, (3, 16)), 0, np.broadcast_to(2, (40, 16)), draw(rng, (40, 16)))


def test_one_index_only(forced, rng):
    forced.check(kf.index_add_, draw(rng, (3, 16)), 0, np.array([2]), draw(rng, (1, 16)))
    forced.check(kf.scatter_add_with_sorted, draw(rng, 3), draw(rng, 1), np.array([2]))
    forced.check(kf.bincount, np.array([2]))
