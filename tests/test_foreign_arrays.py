"""Another library's array is read faithfully or refused: no mask, null or unit is dropped."""

import collections
import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr

import keyfold as kf

UNITS = pint.UnitRegistry()
BIG = 2**53 + 1  # the first integer that float64 rounds
PAIRS = [0, 0, 1, 1]
HOLED = np.ma.masked_equal([1, -999, 3, 4], -999)


class Variable:
    """Like netCDF4's, it gives a masked array only when it is read."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class Metres(np.ndarray):
    """Like astropy's quantities, a subclass with arithmetic of its own."""

    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


class MetresTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


class MetresType(pd.Int64Dtype):
    name = "metres"


COLUMNS = {
    "xarray": xr.DataArray,
    "xarray variable": lambda values: xr.Variable("x", values),
    "xarray of nullable": lambda values: xr.DataArray(pd.array(values, "Int64")),
    "pandas": pd.Series,
    "pandas index": pd.Index,
    "pandas array": lambda values: pd.Series(values).array,
    "pandas nullable": lambda values: pd.Series(values, dtype="Int64"),
    "pandas arrow": lambda values: pd.Series(values, dtype="int64[pyarrow]"),
    "pandas sparse": lambda values: pd.arrays.SparseArray(values, fill_value=np.nan, dtype="int64"),
    "categorical": lambda values: pd.Series(values, dtype="Int64").astype("category"),
    "polars": pl.Series,
    "arrow": pa.array,
    "arrow chunks": lambda values: pa.chunked_array([values[:1], values[1:]]),
    "arrow dictionary": lambda values: pa.DictionaryArray.from_arrays(range(len(values)), values),
    "arrow runs": lambda values: pa.RunEndEncodedArray.from_arrays(range(1, len(values) + 1), values),
    "nothing masked": lambda values: np.ma.array(values, mask=False),
    "nothing masked, when read": lambda values: Variable(np.ma.array(values, mask=False)),
    "deque": collections.deque,
}
NULLABLE = [name for name in COLUMNS if name.startswith(("arrow", "polars", "categ")) or "nullable" in name]
TABLES = {
    "pandas": lambda columns: pd.DataFrame({name: pd.array(each) for name, each in columns.items()}),
    "polars": pl.DataFrame,
    "polars struct": lambda columns: pl.DataFrame(columns).to_struct(),
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
}


@pytest.mark.parametrize("put", [np.array, torch.tensor])
@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_is_read_exactly(kind, put):
    column, values = COLUMNS[kind], [BIG, 1, 3, 4]
    for result in (
        kf.aggregate(column(values), put(PAIRS)),
        kf.aggregate(put(values), column(PAIRS)),
        kf.aggregate(put([1] * 4), PAIRS, weights=column(values)),
        kf.index_add_(put([0, 0]), 0, column(PAIRS), column(values)),
    ):
        assert type(result) is type(put(0)) or kind == "nothing masked"  # as `src`, that picks NumPy
        assert result.tolist() == [BIG + 1, 7]


@pytest.mark.parametrize("first", [BIG, 0.5])
@pytest.mark.parametrize("kind", [*NULLABLE, "pandas arrow"])
def test_a_null_that_cannot_be_left_out_is_refused(kind, first):
    column = COLUMNS[kind]([BIG, None])
    if first != BIG:
        column = [COLUMNS[kind]([1, 2]), column]  # rows of a list
    with pytest.raises(TypeError, match=r"input(\[1\])? has null entries.* fill"):
        kf.take(column, [0, 0])


@pytest.mark.parametrize(
    "column",
    [pd.Series([1, np.nan]), pd.Series([1, np.nan]).array, pl.Series([1.0, np.nan]), pa.array([1, np.nan])],
)
def test_nan_is_a_value(column):
    assert np.isnan(kf.aggregate(column, [0, 0])).all()


@pytest.mark.parametrize("kind", TABLES)
def test_tables(kind):
    def total(**columns):
        return kf.aggregate(TABLES[kind](columns), [0, 0]).tolist()

    assert total(a=[BIG, 0], b=[1, 2]) == [[BIG, 3]]
    assert total(a=[2**60, 0], b=[0.5, 2.0]) == [[2**60, 2.5]]
    for big in (BIG, 2**63 - 1):
        with pytest.raises(TypeError, match="column 0 of src would be rounded to float64"):
            total(a=[big, 0], b=[0.5, 2.0])
    with pytest.raises(TypeError, match="column 1 of input has null entries"):
        kf.take(TABLES[kind]({"a": [1, 2], "b": [0.5, None]}), [0])
    with pytest.raises(TypeError, match="column 1 of src must hold numbers"):
        total(a=[1, 2], b=["x", "y"])


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow"])
def test_a_tuple_of_columns_is_a_joint_table(kind):
    table = TABLES[kind]({"a": [0, 1, 1], "b": [1, 0, 0]})
    assert kf.bincount((table["a"], table["b"]), length=(2, 2)).tolist() == [[0, 1], [2, 0]]
    with pytest.raises(ValueError, match="needs a tuple length"):
        kf.bincount((table["a"], table["b"]))
    assert kf.bincount(kf.segments([0, 2]), table["a"]).tolist() == [1]


def test_a_frame_of_numpy_columns():
    assert kf.aggregate(pd.DataFrame({"a": [BIG, 0], "b": [1, 2]}), [0, 0]).tolist() == [[BIG, 3]]
    with pytest.raises(TypeError, match="would be rounded"):
        kf.aggregate(pd.DataFrame({"a": [BIG, 0], "b": np.uint64([1, 2])}), [0, 0])


def test_rows_in_a_polars_column():
    rows = pl.Series([[BIG, 1], [0, 2], [3, None]], dtype=pl.Array(pl.Int64, 2))
    assert kf.aggregate(rows[:2], [0, 0]).tolist() == [[BIG, 3]]
    with pytest.raises(TypeError, match="null entries"):
        kf.aggregate(rows, [0, 0, 0])


REFUSED = {
    "masked": (HOLED, "masked entries"),
    "masked rows": ([HOLED[:1], HOLED[1:2], HOLED[2:3], HOLED[3:]], r"\[1\] has masked entries"),
    "masked rows in a deque": (collections.deque(HOLED[:, None]), "masked entries"),
    "masked item": ([1, np.ma.masked, 3, 4], "masked entries"),
    "masked item in a row": ([[1.0], [np.ma.masked], [3.0], [4.0]], "masked entries"),
    "masked when read": (Variable(HOLED), "masked entries"),
    "quantity": (np.ones(4) * UNITS.km, "Quantity.* magnitude"),
    "quantity in a list": ([1, 2 * UNITS.percent, 3, 4], "Quantity"),
    "quantity in xarray": (xr.DataArray(np.ones(4) * UNITS.km), "Quantity"),
    "subclass": (np.ones(4).view(Metres), "Metres"),
    "subclass rows": ([np.ones(1).view(Metres)] * 4, "Metres"),
    "subclass under a mask": (np.ma.array(np.ones(4).view(Metres)), "Metres"),
    "subclass when read": (Variable(np.ones(4).view(Metres)), "Metres"),
    "tensor subclass": (torch.ones(4).as_subclass(MetresTensor), "MetresTensor.* as_subclass"),
    "labels": (pd.Categorical(list("abab")), "group_by"),
    "128 bits": (pl.Series([1] * 4, dtype=pl.Int128), "cast it"),
    "arrow extension": (pa.array(pd.period_range("2020", periods=4).array), "its storage"),
    "lazy xarray": (xr.DataArray(da.ones(4)), "lazy array"),
    "dataset": (xr.Dataset({"a": ("x", PAIRS)}), "Dataset"),
}


@pytest.mark.parametrize("put", [np.array, torch.tensor])
@pytest.mark.parametrize("kind", REFUSED)
def test_what_would_be_dropped_is_refused(kind, put):
    value, message = REFUSED[kind]
    for call in (
        lambda: (kf.take if kind in ("masked", "masked when read") else kf.aggregate)(value, put(PAIRS)),
        lambda: kf.aggregate(put(PAIRS), value),
        lambda: kf.bincount(put(PAIRS), value),
    ):
        with pytest.raises(TypeError, match=message):
            call()


def test_a_column_type_of_another_package_is_refused():
    class Column(pd.arrays.IntegerArray):
        dtype = MetresType()

    with pytest.raises(TypeError, match="own arithmetic"):
        kf.aggregate(pd.Series(Column(np.arange(4), np.zeros(4, bool)), copy=False), PAIRS)


def test_a_compiled_call_drops_no_mask():
    total = torch.compile(lambda index, src: kf.aggregate(src, index, size=2), backend="eager")
    for value in (Variable(HOLED), pd.array([1, None, 3, 4])):
        assert total(torch.tensor(PAIRS), value).tolist() == [1, 7]


@pytest.mark.parametrize(
    "values",
    [[1, 2.5], [1, True], [True, False], [2**63, 2**63], [0, *np.uint8([200, 200])], [[(1, 2)], [(3, 4.5)]]],
)
@pytest.mark.filterwarnings("error")
def test_a_list_has_the_type_that_numpy_gives_it(values):
    result, expected = kf.take(values, range(len(values))), np.array(values)
    assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize(
    "make",
    [
        lambda zeros: zeros.view(Metres),
        lambda zeros: zeros * UNITS.m,
        lambda zeros: torch.from_numpy(zeros).as_subclass(MetresTensor),
        xr.DataArray,
        pd.Series,
        pl.Series,
        Variable,
    ],
)
def test_a_target_that_is_refused(make):
    zeros = np.zeros(2)
    for write in (lambda x: kf.at(x, [0, 0], 1), lambda x: kf.bincount([0], out=x)):
        with pytest.raises(TypeError):
            write(make(zeros))
    assert not zeros.any()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_harmless_subclasses_are_read_and_written(tmp_path):
    class Labelled(torch.Tensor):
        pass

    for target in (
        np.memmap(tmp_path / "zeros", np.float64, "w+", shape=(2, 1)),
        np.matrix(np.zeros((2, 1))),
        np.zeros((2, 1), [("tag", "i1"), ("value", "f8")]).view(np.recarray).value,
        torch.zeros(2, 1, dtype=torch.float64).as_subclass(Labelled),
        torch.nn.Parameter(torch.zeros(2, 1, dtype=torch.float64), requires_grad=False),
    ):
        assert kf.index_add_(target, 0, PAIRS, [[1], [2], [3], [4]]) is target
        assert kf.aggregate(target, [0, 0]).tolist() == [[10]]


def test_no_other_library_is_imported():
    code = (
        "import collections, sys, keyfold.arrays.ndarrays as lib; lib.adopt(collections.deque([[1]]), 'x');"
        "assert not {'pandas', 'polars', 'pyarrow', 'xarray', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_masked_option_is_refused():
    with pytest.raises(TypeError, match="masked"):
        kf.aggregate([1.0], [1], fill=np.ma.array(5.0, mask=True))
