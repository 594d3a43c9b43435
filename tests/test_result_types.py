"""A default result holds what it is made of, and no term is narrowed before it is compared."""

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from comparison import host
from support import INTEGERS, array


def _one_group(backend, src, reduce="sum", **options):
    return host(backend.run(kf.aggregate, src, np.zeros(len(src), int), reduce, **options))


@pytest.mark.parametrize(
    ("src", "reduce", "weights", "right"),
    [
        (array([4000] * 100, "uint16"), "sum", None, 400_000),
        (array([True] * 3, "bool"), "sum", None, 3),
        (array([100] * 3, "int8"), "prod", None, 10**6),
        (array([100_000], "int32"), "sum", array([100_000], "int64"), 10**10),
        (array([1, 1], "int8"), "amax", [200, 100], 200),
        (array([100, 2], "int8"), "amax", array([100, 3], "int8"), 10_000),
        (array([200, 2], "uint8"), "amin", [-1, 1], -200),
        (array([2**63, 1], "uint64"), "sum", [1, 2], 2**63 + 2),
        (array([1, 3], "int32"), "sum", [0.5, 0.25], 1.25),
        (array([100_000], "int32"), "sum", array([2], "float16"), 200_000),
        (array([1], "float16"), "sum", array([1e6], "float32"), 1e6),
        (array([1], "float32"), "mean", array([1e300], "float64"), 1e300),
        (array([2], "float32"), "sum", [1j], 2j),
    ],
)
def test_results_that_the_source_cannot_hold(backend, src, reduce, weights, right):
    assert _one_group(backend, src, reduce, weights=weights).tolist() == [right]


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS])
def test_sums_and_products_widen_as_the_library_does(dtype):
    for src in (np.ones(2, dtype), torch.ones(2, dtype=getattr(torch, dtype))):
        wide = src.dtype if dtype == "uint64" else src.sum().dtype
        assert kf.aggregate(src[:0], [], size=0).dtype == wide
        assert kf.aggregate(src[:0], [], "prod", size=0).dtype == wide


@pytest.mark.parametrize(
    ("src", "weights", "for_numpy", "for_torch"),
    [
        ("float32", 0.5, "float32", "float32"),
        ("float16", 3, "float16", "float16"),
        ("int64", 0.5, "float64", "float32"),
        ("int64", "float32", "float64", "float32"),
        ("int8", "float16", "float16", "float16"),
        ("bfloat16", "float16", "float32", "float32"),
        ("float64", "complex64", "complex128", "complex128"),
        ("uint8", "uint8", "uint64", "int64"),
    ],
)
def test_the_type_of_a_weighted_result(backend, src, weights, for_numpy, for_torch):
    weights = array([], weights) if isinstance(weights, str) else weights
    result = _one_group(backend, array([], src), weights=weights)
    assert result.dtype.name == (for_torch if backend.device else for_numpy)


def test_factors_that_no_type_holds(backend):
    src, weights = array([3], "uint64"), array([-1], "int64")
    with pytest.raises(TypeError, match="no type holds both src of type uint64 and weights of type int64"):
        _one_group(backend, src, weights=weights)
    assert _one_group(backend, src, weights=weights, dtype="int64").tolist() == [-3]


def test_a_given_type_and_a_target_keep_theirs(backend):
    src = array([200, 100], "uint8")
    reference.check(_one_group(backend, src, dtype="uint8"), array([44], "uint8"))
    reference.check(backend.run(kf.index_add, src[:1] * 0, 0, [0, 0], src), array([44], "uint8"))


@pytest.mark.parametrize(
    ("old", "values", "reduce", "right"),
    [
        (array([9], "int32"), array([7, 3_000_000_000], "int64"), "amin", 7),
        (array([0], "int8"), array([5, -200], "int16"), "amax", 5),
        (array([9], "uint8"), array([7, 2**63], "uint64"), "amin", 7),
        (array([9], "int64"), array([7, 2**63 + 1], "uint64"), "amin", 7),
        (array([0], "int8"), array([300, -270], "int64"), "mean", 10),
    ],
)
def test_wider_values_are_compared_and_averaged_whole(forced, old, values, reduce, right):
    target = forced.put(old)
    forced.run(kf.at, target, [0, 0], values, reduce)
    reference.check(target, np.full_like(old, right))


def test_a_narrow_result_is_that_of_the_whole_terms(forced):
    options = {"weights": array([100, 3], "int8"), "dtype": "int8"}
    assert _one_group(forced, array([2, 2], "int8"), "amin", **options).tolist() == [6]
    assert _one_group(forced, array([2, 2], "int8"), "mean", **options).tolist() == [103]


@pytest.mark.parametrize(
    ("reduce", "right"),
    [("mean", np.nan), ("amin", np.nan), ("amax", np.nan), ("sum", 0), ("prod", 1), ("logsumexp", -np.inf)],
)
def test_a_group_of_only_omitted_terms(backend, reduce, right):
    src = array([np.nan, np.nan])
    np.testing.assert_array_equal(_one_group(backend, src, reduce, nan="omit", size=2), [right, right])
    assert _one_group(backend, src, reduce, nan="omit", fill=7).tolist() == [7]
