"""Reads an array that may have null or masked entries, for the calls that leave those out."""

import sys
from typing import Any

import numpy as np
from numpy import ndarray

from keyfold.arrays import foreign


def read(value: Any, name: str) -> tuple[ndarray, ndarray | None]:
    """The values in their own type, with any value in a gap; and where the gaps are, if there is one."""
    try:
        return foreign.read(value, name), None
    except foreign.HasGaps:
        filled, gaps = _filled(value)
        return foreign.read(filled, name), gaps


def _filled(value: Any) -> tuple[Any, Any]:
    """A gap gets a value that the column has anyway, so that the type stays. Anything unknown is left be."""
    if isinstance(value, np.ma.MaskedArray):
        return value.data, np.ma.getmaskarray(value)
    if foreign.is_of(value, "xarray", "DataArray", "Variable"):
        return _filled(value.data)
    if foreign.is_of(value, "pandas", "DataFrame"):
        return _filled_table([column for _, column in value.items()])
    if foreign.is_of(value, "polars", "DataFrame"):
        return _filled_table(value.get_columns())
    if foreign.is_of(value, "pyarrow", "Table", "RecordBatch"):
        return _filled_table(value.columns)
    if foreign.is_pandas_column(value):
        column = getattr(value, "array", value)
        if isinstance(column.dtype, sys.modules["pandas"].ArrowDtype):
            return _filled(column.__arrow_array__())
        return _filled_column(column, np.asarray(column.isna()), column.fillna)
    if foreign.is_of(value, "polars", "Series") and not value.dtype.is_nested():
        value = value.cast(float) if value.dtype == sys.modules["polars"].Null else value
        # A value that has been through Python would cut a column of nanoseconds.
        return _filled_column(value, value.is_null().to_numpy(), lambda _: value.fill_null(strategy="min"))
    if foreign.is_of(value, "pyarrow", "Array", "ChunkedArray"):
        value = foreign.decoded(value)
        value = value.cast("float64") if value.type == "null" else value
        return _filled_column(value, np.asarray(value.is_null()), value.fill_null)
    if hasattr(type(value), "__array__") and isinstance(masked := np.asanyarray(value), np.ma.MaskedArray):
        return _filled(masked)
    return value, None


def _filled_column(column: Any, gaps: ndarray, fill: Any) -> tuple[Any, ndarray]:
    if gaps.all():
        return np.zeros(len(gaps), foreign.read(column[:0], "a column").dtype), gaps
    return fill(column[int(gaps.argmin())]) if gaps.any() else column, gaps


def _filled_table(columns: list[Any]) -> tuple[Any, ndarray]:
    parts = [read(column, f"column {place}") for place, column in enumerate(columns)]
    gaps = [np.zeros(len(values), bool) if each is None else each for values, each in parts]
    return foreign.from_columns([values for values, _ in parts], "the table"), np.array(gaps).T
