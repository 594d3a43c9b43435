"""Counts, variances, ends, quantiles and running sums, held to the reference and to pandas."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from quick import rest

import keyfold as kf
import reference
from comparison import host
from keyfold import backends
from support import NUMPY, array, draw, draw_index

STATISTICS = ("count", "var", "std", "first", "last", "median", "quantile")
NAN, INF = np.nan, np.inf


def options_for(names):
    return {"ddof": 1} | ({"q": 0.3} if "quantile" in names else {})


def with_nans(rng, values):
    return np.where(rng.random(values.shape) < 0.1, NAN, values).astype(values.dtype)


@pytest.mark.parametrize(
    ("shape", "nan"),
    [((60,), "omit"), ((60, 3), "propagate"), *rest(((60,), "propagate"), ((60, 3), "omit"))],
)
def test_every_statistic(backend, rng, shape, nan):
    src, index = with_nans(rng, draw(rng, shape)), draw_index(rng, 60, 14)
    backend.check(kf.aggregate, src, index, STATISTICS, size=15, nan=nan, ignore_index=2, ddof=1, q=0.3)


@pytest.mark.parametrize("dtype", ["int8", *rest("bool", "uint64", "bfloat16", "float64")])
def test_other_types(backend, rng, dtype):
    src = draw(rng, 30, dtype) >> 40 if dtype == "uint64" else draw(rng, 30, dtype)
    backend.check(
        kf.aggregate, src, draw_index(rng, 30, 6), ("count", "std", "last", "median", "max"), fill=1
    )


@pytest.mark.parametrize("reduce", ["count", "var", "first", "quantile", *rest("std", "last", "median")])
def test_of_gathered_and_weighted_terms(backend, rng, reduce):
    src, gather = with_nans(rng, draw(rng, (2, 9, 3))), rng.integers(-1, 9, 30)
    options = {"dim": 1, "size": 6, "gather": gather, "invalid": "skip", "nan": "omit"} | options_for(
        [reduce]
    )
    backend.check(kf.aggregate, src, draw_index(rng, 30, 6), reduce, weights=draw(rng, 30), **options)


@pytest.mark.parametrize(("entries", "size", "width"), [(0, 3, 2), *rest((0, 0, 2), (3, 3, 0), (3, 900, 2))])
def test_empty_and_sparse(backend, entries, size, width):
    src, index = np.ones((entries, width), np.float32), np.arange(entries)
    backend.check(kf.aggregate, src, index, STATISTICS, size=size, q=1)
    backend.check(kf.cumsum, src, index, size=size)


@pytest.mark.parametrize("make", [kf.group_by, *rest(kf.group, kf.segments)])
def test_by_groups(backend, rng, make):
    src, offsets = draw(rng, 20), np.array([2, 5, 6, 18])
    index = reference.index_of_segments(offsets, 20)
    groups = {
        kf.group: lambda: backend.run(make, index, invalid="skip"),
        kf.group_by: lambda: backend.run(make, np.where(index < 0, NAN, index)),
        kf.segments: lambda: backend.run(make, offsets),
    }[make]()
    expected = reference.aggregate(src, index, STATISTICS, size=5, ddof=1, q=0.3)
    for _ in range(3):
        reference.check(backend.run(kf.aggregate, src, groups, STATISTICS, size=5, ddof=1, q=0.3), expected)
        reference.check(backend.run(kf.cumsum, src, groups), reference.cumsum(src, index))


@pytest.mark.parametrize("reduce", [*STATISTICS, ("count", "mean"), "cumsum"])
def test_a_bad_index_is_named(backend, reduce):
    src, index = backend.put((array([1, 2, 3]), np.array([0, 7, 1])))
    with pytest.raises(IndexError, match=r"index\[1\] = 7 is out of range for size 2"):
        if reduce == "cumsum":
            kf.cumsum(src, index, size=2)
        kf.aggregate(src, index, reduce, size=2, **options_for([reduce]))


def test_the_ends_tell_their_positions(backend):
    src, index = array([[NAN, 1], [2, 3], [4, NAN]]), np.array([1, 1, 1])
    for reduce in ("first", "last"):
        backend.check(kf.aggregate, src, index, reduce, return_arg=True)
        backend.check(kf.aggregate, src, index, reduce, return_arg=True, nan="omit")


@pytest.mark.parametrize("width", [1, *rest(3)])
def test_a_variance_is_stable(backend, rng, width):
    index, shape = draw_index(rng, 900, 3), (900, width) if width > 1 else 900
    for offset in (1e9, -1e15):
        backend.check(kf.aggregate, offset + rng.normal(size=shape), index, "std", ddof=1)
    spiked = rng.normal(size=shape)
    spiked[:5] = 1e9
    backend.check(kf.aggregate, spiked, index, "std", ddof=1)
    assert not backend.run(kf.aggregate, np.full(shape, 0.1), index, "std", ddof=1).any()


@pytest.mark.parametrize("scale", [1e20, 1e38, 1e-25])
def test_the_square_stays_in_range(backend, scale):
    result = backend.run(kf.aggregate, array([1, 2, 3]) * np.float32(scale), [0, 0, 0], "std", ddof=1)
    assert result.item() == pytest.approx(scale, rel=1e-6, abs=0)


def test_special_values(backend):
    src = array([INF, 1, INF, INF, -INF, INF, 3e38, -3e38, 5, 1, 2, INF])
    index = np.array([0, 0, 1, 1, 2, 2, 3, 3, 4, 5, 5, 5])
    var, median = map(host, backend.run(kf.aggregate, src, index, ("var", "median"), ddof=1, size=7))
    np.testing.assert_equal(var, [NAN, NAN, NAN, INF, NAN, NAN, NAN])
    np.testing.assert_equal(median, [INF, INF, NAN, 0, 5, 2, NAN])
    ends = np.array([-1.7e308, 1.7e308])
    assert backend.run(kf.aggregate, ends, [0, 0], "quantile", q=0.75).item() == pytest.approx(0.85e308)


def test_a_shared_pass_does_not_overflow_on_the_way():
    count, total, mean = kf.aggregate([1e308, 1e308, -1e308], [0, 0, 0], ("count", "sum", "mean"))
    assert (count.item(), total.item(), mean.item()) == (3, 1e308, 1e308 / 3)


def test_a_tuple_keeps_each_promise(backend):
    src, index = array([1e30, 1, -1e30]), [0, 0, 0]
    results = backend.run(kf.aggregate, src, index, ("count", "sum", "min"), exact=True, size=2, fill=NAN)
    np.testing.assert_equal(list(map(host, results)), [[3, 0], [1, NAN], array([-1e30, NAN])])
    (only,) = backend.run(kf.aggregate, src, index, ["count"])
    assert only.tolist() == [3]
    assert backend.run(kf.aggregate, src, index, "count", size=2, fill=-1).tolist() == [3, -1]


def test_one_pass_serves_several():
    names = ("count", "sum", "prod", "mean", "min", "max", "logsumexp", "var", "std", "first", "last")
    src, index = np.linspace(0.5, 1.5, 40), np.arange(40) % 3
    assert len(kf.explain(kf.aggregate, src, index, names).plan.spec.statistics) == len(names)
    NUMPY.check(kf.aggregate, src.astype(">f8")[::-1], index, names, size=4)
    NUMPY.check(kf.aggregate, np.full(40, 2**63 - 1), index, ("mean", "min", "count"), dtype=np.int64)


@pytest.mark.parametrize("reduce", ["count", "first", "last"])
def test_counts_and_ends_of_single_numbers_have_a_kernel(rng, reduce):
    src, index = with_nans(rng, draw(rng, 80))[::-2], draw_index(rng, 40, 9)
    assert kf.explain(kf.aggregate, src, index, reduce).plan.strategy == "summary"
    NUMPY.check(kf.aggregate, src, index, reduce, nan="omit", size=11, fill=-2, dtype=np.float64)


@pytest.mark.parametrize("size", [1, 50, 3000, 30_000, 200_000])
def test_long_columns_have_the_same_bits_on_any_threads(rng, set_threads, size):
    src, index = with_nans(rng, rng.normal(size=300_000)), draw_index(rng, 300_000, size)
    index[1000:1100] = index[0]
    names, results = ("count", "mean", "std", "median", "first", "last"), []
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append(
            [*kf.aggregate(src, index, names, ddof=1, nan="omit"), kf.cumsum(src, index, nan="omit")]
        )
    assert len({b"".join(each.tobytes() for each in result) for result in results}) == 1
    expected = pd.Series(src).groupby(index).agg(names)
    np.testing.assert_allclose(np.array(results[0][:-1]).T[expected.index], expected, 1e-9, 1e-12)
    np.testing.assert_allclose(results[0][-1], pd.Series(src).fillna(0).groupby(index).cumsum(), 1e-9, 1e-9)


@pytest.mark.parametrize("pattern", ["ascending", "descending", "organ pipe", "equal", "two values"])
def test_no_order_makes_selection_quadratic(pattern):
    ramp = np.arange(1_000_001.0)
    src = {"descending": ramp[::-1], "organ pipe": np.minimum(ramp, ramp[::-1]), "equal": ramp * 0}
    src = (src | {"two values": ramp % 2}).get(pattern, ramp)
    for q in (0, 0.5, 0.5000005, 1):
        assert kf.aggregate(src, kf.segments([0, len(src)]), "quantile", q=q) == np.quantile(src, q)


@given(st.lists(st.integers(-4, 4), min_size=1, max_size=70), st.floats(0, 1))
def test_a_quantile_is_numpys(values, q):
    src = np.array(values) / 3
    assert kf.aggregate(src, np.zeros(len(src), int), "quantile", q=q) == pytest.approx(np.quantile(src, q))


@given(st.data())
def test_a_table_as_in_pandas(data):
    entries = data.draw(st.integers(1, 40))

    def column(values, dtype):
        return pd.Series(
            data.draw(st.lists(st.none() | values, min_size=entries, max_size=entries)), dtype=dtype
        )

    table = pd.DataFrame(
        {
            "city": column(st.sampled_from(["Oslo", "Lima"]), "str"),
            "shop": column(st.sampled_from([-7, 2**60]), "Int64"),
            "amount": column(st.integers(-99, 99), data.draw(st.sampled_from(["Int64", "float64"]))),
        }
    )
    names = ("count", "sum", "mean", "var", "std", "median", "min", "max", "first", "last")
    groups, by_pandas = kf.group_by(table.city, table.shop), table.groupby(["city", "shop"]).amount
    results, expected = kf.aggregate(table.amount, groups, names, ddof=1, nan="omit"), by_pandas.agg(names)
    assert list(zip(*groups.keys, strict=True)) == list(expected.index)
    for name, result in zip(names, results, strict=True):
        empty = NAN if result.dtype.kind == "f" else 0
        np.testing.assert_allclose(result, expected[name].to_numpy(float, na_value=empty), atol=1e-12)
    sums = by_pandas.cumsum()
    assert kf.cumsum(table.amount, groups, nan="omit")[sums.notna()].tolist() == sums.dropna().tolist()


@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", (2, 700, 21)), ("int8", (1, 700, 1)), ("complex128", (1, 30, 3))]
)
def test_running_sums(backend, rng, dtype, shape):
    backend.check(kf.cumsum, draw(rng, shape, dtype), draw_index(rng, shape[1], 9), dim=1, ignore_index=1)


@pytest.mark.parametrize("size", [7, 200_000])
def test_running_sums_of_single_numbers_keep_their_order(rng, size):
    src, index = rng.normal(size=(2, 20_003)), rng.integers(0, 7, 20_003, np.int32) * (size // 7)
    index[::29], src[0, 9000] = -1, NAN
    expected = np.zeros(src.shape)
    for key in range(0, 7 * (size // 7), size // 7):
        expected[:, index == key] = src[:, index == key].cumsum(1)
    for step in (1, -1):
        values, keys = (each[..., ::step].copy()[..., ::step] for each in (src, index))
        found = kf.cumsum(values, keys, size=size, dim=1, ignore_index=-1)
        np.testing.assert_array_equal(found, expected)
    index[::29], index[100] = 0, size
    with pytest.raises(IndexError, match=r"index\[100\]"):
        kf.cumsum(src, index, size=size, dim=1)


def test_running_sums_are_wide_and_keep_to_their_group(backend):
    ones = backend.run(kf.cumsum, np.ones(5000, np.float16), np.zeros(5000, int))
    assert ones[-1].item() == 5000
    src, index = array([1e30, NAN, 1, INF, 2, 4]), np.array([0, 1, 2, 1, 2, 1])
    backend.check(kf.cumsum, src, index)
    backend.check(kf.cumsum, src, index, nan="omit")
    assert backend.run(kf.cumsum, array([1, 2, 4]), [2**40, 0, 2**40], size=2**41).tolist() == [1, 2, 5]


@pytest.mark.parametrize("weights", [None, (4, 5), (2, 1, 5, 3)])
def test_an_index_of_several_axes(backend, rng, weights):
    src, labels = draw(rng, (2, 4, 5, 3)), draw_index(rng, (5, 4), 6).T
    weights = flat = weights and draw(rng, weights)
    if flat is not None:
        flat = flat.ravel() if flat.ndim == 2 else np.broadcast_to(flat, src.shape).reshape(2, 20, 3)
    expected = reference.aggregate(
        src.reshape(2, 20, 3), labels.ravel(), ("sum", "first"), dim=1, weights=flat
    )
    for _ in range(3):
        reference.check(
            backend.run(kf.aggregate, src, labels, ("sum", "first"), dim=1, weights=weights), expected
        )
    assert backend.run(kf.aggregate, 1, labels).tolist() == np.bincount(labels.ravel()).tolist()
    labels[2, 3] = 9
    with pytest.raises(IndexError, match=r"index\[2, 3\] = 9"):
        backend.run(kf.aggregate, src, labels, dim=1, size=6)
    with pytest.raises(ValueError, match=r"which is \(2, 4, 5, 3\); got shape \(4, 5\)"):
        backend.run(kf.aggregate, src, labels)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reduce": ()}, ValueError, "at least one"),
        ({"reduce": ("sum", "mode")}, ValueError, "got 'mode'"),
        ({"reduce": "lower"}, ValueError, "got 'lower'"),
        ({"reduce": "quantile"}, ValueError, "go together"),
        ({"reduce": "median", "q": 0.9}, ValueError, "go together"),
        ({"reduce": "quantile", "q": 90}, ValueError, "between 0 and 1"),
        ({"reduce": "quantile", "q": NAN}, ValueError, "between 0 and 1"),
        ({"reduce": "quantile", "q": [0.1, 0.9]}, TypeError, "q must be a number"),
        ({"reduce": "var", "ddof": -1}, ValueError, "ddof must not be negative"),
        ({"reduce": "var", "exact": True}, ValueError, "cannot be exact"),
        ({"reduce": "median", "dtype": int}, TypeError, "needs a floating dtype"),
        ({"reduce": "std", "weights": [1j, 1j]}, TypeError, "not defined for complex"),
        ({"reduce": "first", "dtype": np.int8}, TypeError, "would be cut"),
        ({"reduce": ("min", "max"), "return_arg": True}, ValueError, "return_arg needs"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        kf.aggregate(np.array([1, 2]), [0, 0], **options)


def test_only_aggregate_has_statistics():
    with pytest.raises(ValueError, match="got 'var'"):
        kf.index_reduce(np.zeros(2), 0, [0], [1.0], "var")


def test_their_plans_are_explained():
    src, groups = np.ones(9), kf.segments([0, 9])
    with backends.force("cpu"):
        assert kf.explain(kf.aggregate, src, groups, "median").plan.strategy == "selection"
        assert kf.explain(kf.cumsum, src, groups).plan.strategy == "cumsum"
