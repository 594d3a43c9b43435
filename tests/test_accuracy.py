"""The accuracy promise, on the inputs that break plain accumulation."""

import numpy as np
import pytest

import keyfold as kf
import reference
from support import array, draw_index


def _many(place):
    return 3000 if place.interpreted else 300_000


@pytest.mark.parametrize("width", [1, 16])
def test_small_terms_after_a_large_one(forced, width):
    # Each is under half a unit in the last place of the first, so a float32 accumulator would lose them all.
    src = np.full((_many(forced) // 4, width), 0.99 * 2.0**-24, np.float32)
    src[0] = 1
    index = np.zeros(len(src), int)
    forced.check(kf.index_add, np.zeros((2, width), np.float32), 0, index, src)
    forced.check(kf.index_add_, np.ones((2, width), np.float32), 0, index[1:], src[1:])
    forced.check(kf.bincount, index, src[:, 0].copy(), dtype=np.float32)


def test_each_output_has_its_own_scale(forced, rng):
    index = draw_index(rng, _many(forced), 7)
    scales = np.array([1e-30, 1e30, 1, 1, 1e-38, 1e-42, 1e15])
    src = (rng.random(len(index)) * scales[index]).astype(np.float32)
    forced.check(kf.scatter_add, np.zeros(7, np.float32), 0, index, src)
    forced.check(kf.bincount, index, src, dtype=np.float32)


@pytest.mark.parametrize(("dtype", "span"), [("float32", 30), ("float64", 300)])
def test_terms_of_every_size_in_one_output(forced, rng, dtype, span):
    index = draw_index(rng, 3000, 500)
    src = (rng.normal(size=3000) * 10.0 ** rng.uniform(-span, span, 3000)).astype(dtype)
    forced.check(kf.scatter_add, np.zeros(500, dtype), 0, index, src)


def test_a_sum_near_the_largest_number(forced):
    forced.check(kf.scatter_add, array([1e38, 0]), 0, [0, 0, 1, 1], array([1e38, 1e38, 1.7e38, -1.6e38]))


@pytest.mark.parametrize(("dtype", "base"), [("bfloat16", 256), ("float16", 2048)])
def test_half_precision_rounds_once_to_nearest_even(backend, dtype, base):
    src = array([[1, 1, 0.5, 0.5, -0.25], [0, 2, 0.75, 0.25, 0]], dtype)
    result = backend.run(kf.index_add, array([[base] * 5], dtype), 0, [0, 0], src)
    reference.check(result, array([[base, base + 4, base + 2, base, base]], dtype))


def test_half_precision_may_pass_its_range_on_the_way(backend):
    result = backend.run(
        kf.scatter_add, array([6e4], "float16"), 0, [0] * 3, array([6e4, -6e4, -3e4], "float16")
    )
    assert result.tolist() == [3e4]


def test_an_integer_mean_floors_and_never_overflows(forced, rng):
    stamps = 1_800_000_000 * 10**9 + rng.integers(0, 10**15, 1000)
    src = np.concatenate([stamps, -stamps, [-3, 0]])
    index = np.repeat([0, 1, 2], [1000, 1000, 2])
    result = forced.run(kf.scatter_reduce, np.zeros(3, np.int64), 0, index, src, "mean", include_self=False)
    total = sum(stamps.tolist())
    assert result.tolist() == [total // 1000, -total // 1000, -2]


def test_float32_gates_on_bfloat16_round_once(backend):
    gates = array([1 + 2**-9] * 3 + [-3])  # each of the first three would round to 1
    result = backend.run(
        kf.aggregate, array([1, 1, 1, 1], "bfloat16"), [0] * 4, weights=gates, dtype="bfloat16"
    )
    reference.check(result, array([3 * 2**-9], "bfloat16"))


def test_a_float64_result_is_summed_in_float64(backend):
    result = backend.run(kf.aggregate, array([2**30, 1, -(2**30)]), [0, 0, 0], dtype=np.dtype("float64"))
    reference.check(result, array([1], "float64"))
    assert backend.run(kf.bincount, np.zeros(2, int), array([2**30, 1]), dtype=np.float64).tolist() == [
        2**30 + 1
    ]
