"""By default, on the CPU: an output depends on its own terms, and nothing overflows on the way to it."""

import dask.array as da
import numpy as np
import pytest
import torch
from rationals import assert_same

import keyfold as kf
from keyfold.backends.cpu.codegen.machine import IS_X86
from keyfold.compat.torch_scatter import scatter_mean
from support import array, draw


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [1, 3, 16, 17, 128])
@pytest.mark.parametrize(("reduce", "weighted"), [("sum", False), ("mean", True)])
def test_other_groups_and_the_kind_of_index_change_no_bit(rng, dtype, width, reduce, weighted):
    def first(entries, index, **options):
        factors = weights[:entries] if weighted else None
        return kf.aggregate(src[:entries], index, reduce, weights=factors, **options)[:1]

    src, weights = draw(rng, (20_000, width), dtype), draw(rng, 20_000)
    for count in (1, 5, 100, 1000):
        index = np.concatenate([np.zeros(count, int), rng.integers(1, 50, len(src) - count)])
        alone = first(count, index[:count])
        assert_same(first(len(src), index), alone)
        assert_same(first(count, index[:count], size=20_000), alone)
        assert_same(first(len(src), kf.group(index)), alone)
        assert_same(first(len(src), kf.segments(np.array([0, count, len(src)]))), alone)


@pytest.mark.parametrize("size", [1, 6, 100])
def test_a_product_does_not_overflow(size):
    src, index = np.array([1e200, 1e200, 1e-200]), np.zeros(3, int)
    assert kf.aggregate(src, index, "prod", size=size)[0] == pytest.approx(1e200)
    assert kf.index_reduce_(np.ones(size), 0, index, src, "prod")[0] == pytest.approx(1e200)
    chunked = kf.aggregate(da.from_array(src, 2), index, "prod", size=size)
    assert chunked.compute(scheduler="sync")[0] == pytest.approx(1e200)


@pytest.mark.parametrize("width", [1, 16, 17, 200])
@pytest.mark.parametrize("count", [2, 100, 3000])
def test_a_mean_or_sum_does_not_overflow(width, count):
    big, plain = np.full((count, width), 2e38, "float32"), np.zeros(count, int)
    for index in (plain, kf.segments(np.array([0, count]))):
        np.testing.assert_allclose(kf.aggregate(big, index, "mean"), big[:1], rtol=1e-6)
        np.testing.assert_allclose(
            kf.index_reduce_(big[:1].copy(), 0, index, big, "mean"), big[:1], rtol=1e-6
        )
        signs = array(np.repeat([1, -1], count // 2))
        assert not kf.aggregate(big, index, weights=signs).any()
        weights = array([2e19] + [0] * (count - 1))
        found = kf.aggregate(big / 1e19, index, "mean", weights=weights)
        np.testing.assert_allclose(found, np.full((1, width), 4e38 / count), rtol=1e-6)
    np.testing.assert_allclose(kf.index_reduce(big[:1], 0, plain[:1], big[:1], "mean"), big[:1], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_nan_changes_no_other_column(rng, dtype):
    src, index = draw(rng, (4000, 40), dtype), rng.integers(0, 400, 4000).clip(None, 300)
    clean = kf.aggregate(src, index, "mean")
    src[:, 7] = np.nan
    clean[:, 7] = np.nan
    assert_same(kf.aggregate(src, index, "mean"), clean)


def test_one_group_is_summed_as_the_first_of_two(rng):
    src, index = draw(rng, (100, 4, 8)).transpose(1, 0, 2), np.zeros(100, int)
    assert_same(*(kf.aggregate(src, index, dim=1, size=size)[:, 0] for size in (1, 2)))


def test_the_stand_ins_mean_into_a_target_does_not_overflow():
    src = torch.full((2,), 3e38)
    assert scatter_mean(src, torch.zeros(2, dtype=int), out=torch.zeros(1)) == src[0]


@pytest.mark.skipif(not IS_X86, reason="only there is the processor asked about overflow")
@pytest.mark.parametrize("count", [4, 200_000])
def test_a_float64_sum_does_not_overflow(count):
    src, index = np.repeat([1e308, -1e308], [count // 2 + 1, count // 2]), np.zeros(count + 1, int)
    for _ in range(3):
        kf.aggregate(src * 0, index)
        assert kf.aggregate(src, index)[0] == kf.bincount(index, src)[0] == 1e308
    rows = np.stack([src, abs(src), src * np.inf], 1)
    assert_same(kf.aggregate(rows, index), np.array([[1e308, np.inf, np.nan]]))
    assert kf.index_reduce(abs(src[:1]), 0, index, abs(src), "mean") == 1e308
    assert kf.aggregate(src * 1j, kf.group(index)) == 1e308j
