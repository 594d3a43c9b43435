"""Null and masked values are left out and the others keep their type; NaT is the NaN of times."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from quick import rest

import keyfold as kf
from comparison import host
from support import draw, draw_index

BIG, NAN = 2**53 + 1, np.nan
INDEX = [0, 0, 1, 2, 2]
HOLDERS = {
    "masked": lambda values: np.ma.masked_equal([-9 if each is None else each for each in values], -9),
    "pandas": pd.array,
    "pandas arrow": lambda values: pd.Series(pa.array(values), dtype=pd.ArrowDtype(pa.array(values).type)),
    "categorical": lambda values: pd.Series(pd.array(values)).astype("category"),
    "polars": pl.Series,
    "arrow": pa.array,
    "arrow chunks": lambda values: pa.chunked_array([pa.array(values)[:2], pa.array(values)[2:]]),
    "arrow dictionary": lambda values: pa.array(values).dictionary_encode("encode"),
    "arrow runs": lambda values: pa.RunEndEncodedArray.from_arrays(range(1, len(values) + 1), values),
}


@pytest.mark.parametrize("put", [np.array, torch.tensor])
@pytest.mark.parametrize("kind", HOLDERS)
def test_a_null_is_left_out(kind, put):
    column, index = HOLDERS[kind]([None, BIG, None, 3, 4]), put(INDEX)
    names = ("count", "sum", "max", "first", "median")
    *exact, median = map(host, kf.aggregate(column, index, names, size=3))
    assert [each.tolist() for each in exact] == [[1, 0, 2], [BIG, 0, 7], [BIG, 0, 4], [BIG, 0, 3]]
    np.testing.assert_equal(median[1:], [NAN, 3.5])
    assert kf.cumsum(column, index).tolist() == [0, BIG, 0, 3, 7]
    assert kf.aggregate(put([1] * 5), index, ("count", "sum"), weights=column)[1].tolist() == [BIG, 0, 7]
    assert kf.aggregate(column, index[2:], "count", gather=[1, 2, 3]).tolist() == [0, 1, 1]
    assert kf.aggregate(column, index, "max", return_arg=True)[1].tolist() == [1, -1, 4]
    assert kf.aggregate(HOLDERS[kind]([None, True, None, False, True]), index, "sum").tolist() == [1, 0, 1]
    with pytest.raises(IndexError, match=r"index\[3\] = 2"):
        kf.aggregate(column, index, size=2)


@pytest.mark.parametrize("kind", ["masked", "polars", "arrow"])
def test_nan_beside_a_null_is_still_a_value(kind):
    column = HOLDERS[kind]([NAN, 1.0, None, None, 4.0])
    np.testing.assert_equal(kf.aggregate(column, INDEX, "mean"), [NAN, NAN, 4])
    np.testing.assert_equal(kf.aggregate(column, INDEX, "mean", nan="omit", fill=-1), [1, -1, 4])


@pytest.mark.parametrize(
    "column",
    [pd.array([None] * 2, "Int8"), pl.Series([None] * 2), pl.Series([None] * 2, dtype=pl.Int8), pa.nulls(2)],
)
def test_only_nulls(column):
    assert kf.aggregate(column, [0, 1], "count").tolist() == [0, 0]


@pytest.mark.parametrize(
    "table", [lambda columns: pd.DataFrame(columns, dtype="Int64"), pl.DataFrame, pa.table]
)
def test_each_column_of_a_table_has_its_own_gaps(table):
    count, total = kf.aggregate(table({"a": [BIG, None], "b": [1, 2]}), [0, 0], ("count", "sum"))
    assert (count.tolist(), total.tolist()) == ([[1, 2]], [[BIG, 3]])


@pytest.mark.parametrize("extra", ["gather", *rest("plain", "weights", "exact", "label image")])
def test_masked_rows_are_as_omitted_nans(rng, extra):
    src, gaps, index = draw(rng, (2, 12, 3), "float64"), rng.random((2, 12, 3)) < 0.3, draw_index(rng, 12, 5)
    names = ("count", "mean", "max", "last", "median") + ("std",) * (extra != "exact")
    options = {"weights": {"weights": draw(rng, 12)}, "gather": {"gather": rng.integers(0, 12, 12)}}
    options = (options | {"exact": {"exact": True}}).get(extra, {}) | {"dim": 1}
    index = draw_index(rng, (12, 3), 5) if extra == "label image" else index
    expected = kf.aggregate(np.where(gaps, NAN, src), index, names, nan="omit", **options)
    results = kf.aggregate(np.ma.array(src, mask=gaps), index, names, **options)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-12, strict=True)


@pytest.mark.parametrize("size", [2, 99])
@pytest.mark.parametrize("reduce", ["mean", *rest("count", "min", "var", "first")])
def test_an_accumulator_leaves_gaps_out(reduce, size):
    rows = np.ma.masked_equal([[1.0, 2], [4, 3], [0, 5], [0, 7], [9, 6]], 0)
    index, total = np.array([0, 0, 0, 1, 0]), kf.Accumulator(size, reduce)
    for batch in (slice(2), slice(2, 4), slice(4, 5)):
        total.add(rows[batch], index[batch])
    np.testing.assert_allclose(total.result(), kf.aggregate(rows, index, reduce, size=size), 1e-12)


def test_weights_with_gradients_beside_nulls():
    weights = torch.ones(3, requires_grad=True)
    kf.aggregate(pd.array([2, None, 5], "Float32"), torch.tensor([0, 0, 0]), weights=weights).backward()
    assert weights.grad.tolist() == [2, 0, 5]


@pytest.mark.parametrize("unit", ["M8[ns]", "M8[s]", "m8[us]"])
def test_times_as_in_pandas(rng, unit):
    counts = 1_700_000_000 * 10 ** (9 * (unit == "M8[ns]")) + rng.integers(0, 999, 60)
    times, index = counts.astype(unit), draw_index(rng, 60, 9)
    times[rng.random(60) < 0.1] = "NaT"
    names = ("min", "max", "first", "last", "mean", "median", "std", "count")
    *omitted, count = kf.aggregate(times, index, names, nan="omit", ddof=1)
    *propagated, _ = kf.aggregate(times, index, names, ddof=1)
    start = times[~np.isnat(times)].min()  # pandas goes through float64, which cannot hold nanoseconds
    offsets = pd.Series(np.where(np.isnat(times), NAN, (times - start).astype(int))).groupby(index)
    expected = offsets.agg(names).reindex(range(len(count)))
    has_nat = np.bincount(index, np.isnat(times)) > 0
    assert count.tolist() == expected["count"].fillna(0).tolist()
    for name, result, other in zip(names, omitted, propagated, strict=False):
        wanted = (np.round if name == "std" else np.floor)(expected[name].to_numpy()).astype("m" + unit[1:])
        np.testing.assert_array_equal(result, wanted if name == "std" else start + wanted, strict=True)
        if name not in ("first", "last"):
            assert np.isnat(other[has_nat]).all()
            np.testing.assert_array_equal(other[~has_nat], result[~has_nat])


def test_durations_add_up():
    waits = np.array([1, "NaT", 2, 4, 8], ">m8[h]")
    assert kf.aggregate(waits, INDEX, size=4).astype(str).tolist() == [
        "NaT",
        "2 hours",
        "12 hours",
        "0 hours",
    ]
    assert kf.cumsum(waits, [0, 0, 0, 1, 1]).view(int).tolist() == [1, -(2**63), -(2**63), 4, 12]
    assert kf.cumsum(waits, [0, 0, 0, 1, 1], nan="omit").astype("m8[m]").view(int)[2] == 180
    longest, where = kf.aggregate(waits, INDEX, "max", size=4, fill=np.timedelta64(1, "D"), return_arg=True)
    assert (longest.view(int)[1:].tolist(), where.tolist()) == ([2, 8, 24], [1, 2, 4, -1])


def test_months_and_fills():
    months = np.array(["2020-01", "2021-01"], "M8[M]")
    assert str(kf.aggregate(months, [0, 0], "std")[0]) == "6 months"
    assert kf.aggregate(months, [0, 0], "count", size=2, fill=-1).tolist() == [2, -1]
    for fill, shown in ((pd.NaT, "NaT"), (pd.Timestamp("1999-02"), "1999-02"), (date(1999, 2, 1), "1999-02")):
        count, latest = kf.aggregate(months, [0, 0], ("count", "max"), size=2, fill=fill)
        assert (count[1], str(latest[1])) == (0, shown)


def test_a_gap_hides_no_bad_index():
    holed = np.ma.array([1.0, 2, 4], mask=[0, 0, 1])
    with pytest.raises(IndexError, match=r"index\[2\] = 9"):
        kf.aggregate(holed, [0, 0, 9], size=2)
    with pytest.raises(IndexError, match=r"gather\[2\] = 9"):
        kf.aggregate(holed.data, [0, 0, 1], gather=[0, 1, 9], weights=holed)


def test_times_far_apart():
    ends = np.array([-(2**63) + 2, 2**63 - 2]).view("M8[ns]")
    results = kf.aggregate(ends, [0, 0], ("mean", "median", "quantile"), q=1)
    assert [each.view(int).item() for each in results] == [0, pytest.approx(0, abs=2), 2**63 - 2]


@pytest.mark.parametrize("hold", [pd.Series, pl.Series, pa.array])
def test_times_in_columns(hold):
    times = pd.DatetimeIndex(["2024-01-01 01:00:00.000000001", None, "2024-01-01 02:00"], tz="Europe/Oslo")
    (earliest,) = kf.aggregate(hold(times), [0, 0, 0], "min", nan="omit")
    assert str(earliest) == "2024-01-01T00:00:00.000000001"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda days: kf.aggregate(days, [0]), "'sum' is not defined for datetime64"),
        (lambda days: kf.aggregate(days - days, [0], "var"), "'var' is not defined for timedelta64"),
        (lambda days: kf.aggregate(days, [0], "mean", weights=[2]), "no weights"),
        (lambda days: kf.aggregate(days, [0], "min", fill=0), "fill = 0 is not a value of datetime64"),
        (lambda days: kf.aggregate(days, [0], "min", fill=np.datetime64("2024-01-01T12")), "is not a value"),
        (lambda days: kf.cumsum(days, [0]), "not defined for datetime64"),
        (lambda days: kf.Accumulator(1, "min").add(days, [0]), "datetime64"),
    ],
)
def test_what_times_refuse(call, message):
    with pytest.raises(TypeError, match=message):
        call(np.array(["2024-01-01"], "M8[D]"))
