"""Reads a column of keys. Strings, categories and other labels become codes, by NumPy, Arrow or Python."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from keyfold.arrays import arrow_labels, foreign, missing, pieces
from keyfold.arrays.pieces import Chunk, Means
from keyfold.core.dtypes import number_type


class Keys(NamedTuple):
    values: Any  # numbers or times; or the codes of `labels`, where -1 is missing
    gaps: ndarray | None = None
    labels: Any = None  # in the order of the groups
    is_numbered: bool = False  # every label occurs, and there are no other gaps


def read(value: Any, name: str, means: Means) -> Keys:
    if foreign.is_of(value, "xarray", "DataArray", "Variable"):
        value = value.data
    if foreign.is_pandas_column(value):
        pandas = sys.modules["pandas"]
        column = value if isinstance(value.dtype, np.dtype) else getattr(value, "array", value)
        if isinstance(column.dtype, pandas.CategoricalDtype):
            return Keys(column.codes, None, _categories(column.categories))
        if getattr(column.dtype, "storage", None) == "pyarrow":
            value = column.__arrow_array__()
        elif isinstance(
            column.dtype, np.dtype | pandas.StringDtype | pandas.PeriodDtype | pandas.IntervalDtype
        ):
            value = np.asarray(column)
    elif foreign.is_of(value, "polars", "Series") and not _is_plain_polars(value.dtype):
        if value.dtype == sys.modules["polars"].Object:  # which Arrow would get as addresses
            return _from_objects(value.to_list(), name)
        arrow_labels.require(name)
        value = value.to_arrow(compat_level=sys.modules["polars"].CompatLevel.newest())
    elif isinstance(value, list | tuple):
        if (numbers := _as_numbers(value)) is None:
            return _from_objects(value, name)
        value = numbers
    if foreign.is_of(value, "pyarrow", "Array", "ChunkedArray"):
        return _from_arrow(value, name, means)
    is_column = hasattr(value, "__array__") or (
        isinstance(value, Sequence) and not isinstance(value, str | bytes)
    )
    if len(shape := getattr(value, "shape", (0,) * is_column)) != 1:  # it is refused, whatever it holds
        return Keys(np.broadcast_to(0, shape))
    if isinstance(value, ndarray) and value.dtype.kind in "OT":  # NumPy's sort of "T" stops at a NUL
        return _from_objects(value.tolist(), name)
    if isinstance(value, ndarray) and value.dtype.kind in "SU":
        return _from_fixed_width(value, means)
    return Keys(*missing.read(value, name))


def _categories(categories: Any) -> ndarray:
    return np.asarray(categories.tz_convert(None) if getattr(categories, "tz", None) else categories)


def _is_plain_polars(dtype: Any) -> bool:
    polars = sys.modules["polars"]
    return (
        dtype.is_integer()
        or dtype.is_float()
        or dtype in (polars.Boolean, polars.Date, polars.Datetime, polars.Duration)
    )


def _is_plain_arrow(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return types.is_primitive(kind) and not (types.is_time(kind) or types.is_interval(kind))


def _from_arrow(column: Any, name: str, means: Means) -> Keys:
    types = sys.modules["pyarrow"].types
    column = foreign.decoded(column) if types.is_run_end_encoded(column.type) else column
    if _is_plain_arrow(column.type):
        return Keys(*missing.read(column, name))
    codes, labels = arrow_labels.coded(column, name, means)
    return Keys(codes, None, labels, not types.is_dictionary(column.type))


def _from_fixed_width(strings: ndarray, means: Means) -> Keys:
    """Equal items are found as records, so that NumPy has only the distinct ones to sort."""
    gaps = np.ma.getmaskarray(strings).copy() if np.ma.is_masked(strings) else None
    strings, words = np.asarray(strings), 2 * max(-(-strings.itemsize // 16), 1)
    record = np.dtype((strings.dtype.type, words * (8 if strings.dtype.kind == "S" else 2)))
    length = -(-pieces.BATCH_BYTES // record.itemsize)

    def encode(start: int, stop: int) -> list[Chunk]:
        dictionary, codes = means.dictionary(words), np.empty(stop - start, np.int32)
        for at in range(start, stop, length):
            records = np.ascontiguousarray(strings[at : min(at + length, stop)], record).view(np.int64)
            dictionary.encode(
                records.reshape(-1, words), gaps if gaps is None else gaps[at:], codes[at - start :]
            )
        return [Chunk(codes, dictionary.records.view(record).ravel())]

    def rank(dictionaries: list[ndarray]) -> tuple[ndarray, list[ndarray]]:
        labels, ranks = np.unique(np.concatenate(dictionaries), return_inverse=True)
        return labels.astype(strings.dtype), pieces.split_ranks(ranks, dictionaries, len(labels))

    codes, labels = pieces.coded(len(strings), means, encode, rank)
    return Keys(codes, None, labels, True)


def _as_numbers(items: Sequence[Any]) -> ndarray | None:
    """Unless NumPy would change one, as it rounds a large integer that stands beside a float."""
    kinds = set(map(type, items))
    if kinds == {np.datetime64} or kinds == {np.timedelta64}:
        return np.array(items)
    if np.timedelta64 in kinds or not all(
        issubclass(kind, int | float | complex | np.number | np.bool_) for kind in kinds
    ):
        return None
    array = np.array(items)
    may_be_rounded = kinds != {float} and array.dtype.kind == "f" and (abs(array) >= 2**53).any()
    return None if may_be_rounded else array


def _from_objects(items: Sequence[Any], name: str) -> Keys:
    """By Python's own equality and order, which no conversion can blur."""
    null = getattr(sys.modules.get("pandas"), "NA", None)
    try:
        codes = dict.fromkeys(items, -1)
        labels = sorted(each for each in codes if each is not None and each is not null and each == each)
        if not all(earlier < later for earlier, later in itertools.pairwise(labels)):
            raise TypeError("some are neither equal, less nor greater")
    except TypeError as error:
        raise TypeError(f"{name} must hold values of one type that has an order: {error}") from None
    codes.update(zip(labels, itertools.count()))
    numbers = np.fromiter(map(codes.__getitem__, items), number_type(len(labels)).name, len(items))
    return Keys(numbers, None, np.fromiter(labels, object, len(labels)), True)
