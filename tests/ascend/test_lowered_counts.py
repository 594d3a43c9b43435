"""Bincount's three paths."""

from fractions import Fraction

import numpy as np
import pytest

import keyfold as kf
import reference
from support import array, draw, draw_index


def _path(npu, *args, **kwargs):
    return npu.run(kf.explain, kf.bincount, *args, **kwargs).plan.strategy


@pytest.mark.parametrize(
    ("entries", "bins", "path"),
    [(4096, 2048, "single"), (4097, 2048, "private"), (4097, 2049, "single"), (3000, 70_000, "windows")],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_paths(npu, rng, entries, bins, path, weighted):
    keys, weights = draw_index(rng, entries, bins, "int32"), draw(rng, entries) if weighted else None
    assert _path(npu, keys, weights, length=bins) == path
    npu.check(kf.bincount, keys, weights, length=bins)


@pytest.mark.parametrize("weighted", [False, True])
def test_bins_on_either_side_of_the_buffer(npu, rng, weighted):
    keys, weights = np.zeros(500, np.int32), draw(rng, 500) if weighted else None
    plan = npu.run(kf.explain, kf.bincount, keys, weights, length=3000).plan
    most = plan.recipe.steps[0].args[-1].bins
    for bins, path in ((most, "single"), (most + 1, "windows")):
        keys = np.r_[draw_index(rng, 498, bins), bins - 2, bins - 1].astype(np.int32)
        assert _path(npu, keys, weights, length=bins) == path
        npu.check(kf.bincount, keys, weights, length=bins)


def test_more_bins_than_windows_are_worth(npu, rng):
    keys = draw_index(rng, 300, 2**21, "int32")
    assert _path(npu, keys, length=2**21) == "sort"
    npu.check(kf.bincount, keys, draw(rng, 300, "float16"), length=2**21)


def test_the_length_is_found(npu, rng):
    npu.check(kf.bincount, draw_index(rng, 3000, 500))
    npu.check(kf.bincount, np.zeros(0, np.int64), minlength=3)
    with pytest.raises(ValueError, match=r"input\[2\] = -1 is negative"):
        npu.run(kf.bincount, np.array([0, 5, -1]))


@pytest.mark.parametrize(("entries", "bins"), [(4096, 2048), (4097, 2048), (3000, 70_000)])
def test_bad_values_are_found_in_the_counting_pass(npu, rng, entries, bins):
    keys = draw_index(rng, entries, bins, "int32")
    steps = npu.run(kf.explain, kf.bincount, keys, length=bins).plan.recipe.steps
    assert steps[0].kernel.__name__ == "fill_tables"
    for bad, error in ((-1, ValueError), (bins, IndexError)):
        keys[-1] = bad
        with pytest.raises(error, match=rf"input\[{entries - 1}\] = {bad} "):
            npu.run(kf.bincount, keys, length=bins)


def test_joint_batched_table(npu, rng):
    truth, guess = draw_index(rng, (3, 500), 6, "uint8"), draw_index(rng, (3, 500), 4, "uint8")
    truth[rng.random(truth.shape) < 0.1] = 255
    guess[truth == 255] = 200
    npu.check(kf.bincount, (truth, guess), length=(6, 4), dim=1, ignore_index=255)


@pytest.mark.parametrize("bins", [2048, 2049])
def test_float32_keeps_the_promise_for_long_sums(npu, bins):
    """Summed plainly, every small term would be lost beside the first."""
    weights = np.r_[1, np.full(20_000, 2.0**-25), 1e30, 1e-30, np.inf, 1, np.inf, -np.inf].astype(np.float32)
    keys = np.r_[np.zeros(20_001), 1, 2, 3, 3, 4, 4].astype(np.int32)
    npu.check(kf.bincount, keys, weights, length=bins)


def _exact_doubles(keys, weights, bins):
    return np.array([float(Fraction(sum(weights[keys == k].tolist()))) for k in range(bins)])


@pytest.mark.parametrize(("dtype", "entries"), [("int32", 3000), ("int64", 3000), ("int64", 5000)])
def test_integer_weights_are_summed_exactly_and_rounded_once(npu, rng, dtype, entries):
    keys = np.r_[rng.integers(10, 1000, entries - 100), np.zeros(100)].astype(np.int32)
    weights = draw(rng, entries, dtype) >> rng.integers(0, np.iinfo(dtype).bits, entries).astype(dtype)
    weights[-100:] = np.iinfo(dtype).min
    if dtype == "int64":  # ties, near ties, a carry into the exponent, and a sum that cancels
        keys[:11] = 1, 2, 3, 4, 5, 5, 5, 6, 6, 7, 7
        weights[:9] = (
            2**53 + 1,
            2**53 + 3,
            -(2**54) - 3,
            2**63 - 1,
            2**63 - 1,
            2**63 - 1,
            2051,
            2**62,
            -(2**62),
        )
        weights[9:11] = 2**62 + 1, -(2**62)
    reference.check(npu.run(kf.bincount, keys, weights, length=1000), _exact_doubles(keys, weights, 1000))


def test_a_float64_result_has_the_bits_of_the_float32_sum(npu):
    weights = array([1.5, -2, 1e-45, -1e-39, 1.2e-38, 3e38, np.inf, -np.inf, np.nan, -0.0, 0])
    keys = np.arange(11, dtype=np.int32)
    result = npu.run(kf.bincount, keys, weights, length=12, dtype=np.dtype("float64"))
    reference.check(result, np.r_[weights.astype(np.float64) + 0.0, 0])
    reference.check(
        npu.run(kf.bincount, keys[:0], weights[:0], length=2, dtype=np.dtype("float64")), np.zeros(2)
    )
