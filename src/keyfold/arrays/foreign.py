"""The one rule for what is not a plain NumPy array: it is read faithfully, or it is a `TypeError`.

`np.asarray` alone would drop masks and units, and round integers that stand beside a null or a float.
No library is imported here: a value of its types can exist only once it has been.
"""

import array
import importlib
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy import ndarray

_NUMBERS = (int, float, complex, np.generic)
_FLAT = (str, bytes, bytearray, memoryview, range, array.array)  # sequences that can hold no array


class HasGaps(TypeError):
    """An array has null or masked entries."""


def is_of(value: Any, module: str, *classes: str) -> bool:
    return isinstance(value, tuple([getattr(sys.modules.get(module), each, ()) for each in classes]))


def is_pandas_column(value: Any) -> bool:
    return is_of(value, "pandas", "Series", "Index") or is_of(
        value, "pandas.api.extensions", "ExtensionArray"
    )


def read(value: Any, name: str) -> ndarray:
    """`value` as a plain array, which shares its memory if it can."""
    if type(value) in (list, tuple) and (numbers := _read_python_numbers(value)) is not None:
        return numbers
    plain = unwrap(value, name)
    try:
        numbers = np.asarray(plain)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its rows differ in length") from error
    if numbers.dtype.kind in "OSUT":
        raise TypeError(
            f"{name} must hold numbers of a machine type, got {type(value).__name__}; "
            "labels can only be keys of group_by"
        )
    return numbers


def unwrap(value: Any, name: str) -> Any:
    """`value` as numbers, plain arrays and lists of them, from which `np.asarray` can drop nothing."""
    kind = type(value)
    if kind is ndarray or isinstance(value, _NUMBERS):
        return value
    if kind in (list, tuple):
        if all(issubclass(each, _NUMBERS) for each in set(map(type, value))):
            return value
        return [unwrap(item, f"{name}[{place}]") for place, item in enumerate(value)]
    for module, classes, reader in _READERS:
        if is_of(value, module, *classes):
            return reader(value, name)
    if hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None:
        raise TypeError(f"{name} is a lazy array, which this call does not support; compute it first")
    if getattr(kind, "__array_ufunc__", ndarray.__array_ufunc__) is not ndarray.__array_ufunc__:
        raise own_arithmetic(value, name, "its magnitude in the unit that you mean")
    if isinstance(value, np.ma.MaskedArray):
        _refuse_missing(np.ma.is_masked(value), name, "masked", "filled() or compressed()")
        return unwrap(value.data, name)
    if isinstance(value, ndarray):
        return np.asarray(value)
    if hasattr(kind, "__array__"):
        return unwrap(np.asanyarray(value), name)  # which keeps the class of what `__array__` gives
    return (
        unwrap(list(value), name) if isinstance(value, Sequence) and not isinstance(value, _FLAT) else value
    )


def own_arithmetic(value: Any, name: str, example: str) -> TypeError:
    return TypeError(
        f"{name} is a {type(value).__name__}, whose own arithmetic, and any unit or mask, would be ignored; "
        f"pass its plain numbers, such as {example}"
    )


@np.errstate(all="ignore")
def _read_python_numbers(items: Sequence[Any]) -> ndarray | None:
    """Nested lists of ints and floats, in no more time than `np.asarray` takes without checking them.

    Any other item would give the sum its own type, and knowing the type saves NumPy a pass.
    """
    first = type(items[0]) if items else None
    if first in (list, tuple) and set(map(type, items)) == {first} and len(set(map(len, items))) == 1:
        flat = _read_python_numbers(list(chain.from_iterable(items)))
        return None if flat is None else flat.reshape(len(items), -1, *flat.shape[1:])
    try:
        kind = type(sum(items)) if first in (int, float) else None
        return np.fromiter(items, kind, len(items)) if kind in (int, float) else None
    except Exception:  # whatever an item's addition raises, or an integer beyond int64
        return None


def _refuse_missing(missing: Any, name: str, what: str, remedy: str) -> None:
    if missing:
        raise HasGaps(
            f"{name} has {what} entries, which would be misread; use its {remedy} first, "
            "or if it holds keys, group_by"
        )


def _from_tensor(value: Any, name: str) -> ndarray:
    from keyfold.arrays.tensor_states import is_traced, plain, to_host

    tensor = plain(value, name)
    if is_traced([tensor.resolve_conj().resolve_neg()]):
        raise TypeError(f"{name} is a tensor that needs gradients, but the result is a NumPy array")
    return to_host(tensor)


def _from_pandas(value: Any, name: str) -> ndarray:
    dtype, pandas = value.dtype, sys.modules["pandas"]
    if isinstance(dtype, np.dtype):
        return np.asarray(value)
    column = getattr(value, "array", value)
    if not type(dtype).__module__.startswith("pandas"):  # another package's, such as pint's
        raise own_arithmetic(column, name, "a column of a NumPy type")
    if isinstance(dtype, pandas.ArrowDtype):
        return _from_arrow(column.__arrow_array__(), name, "fillna() or dropna()")
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return np.asarray(column.tz_convert(None))
    if dtype.kind not in "fcmM" or dtype.na_value is pandas.NA:  # elsewhere NaN is a value like any other
        _refuse_missing(column.isna().any(), name, "null", "fillna() or dropna()")
    if isinstance(dtype, pandas.CategoricalDtype):
        return _from_pandas(column.categories, name)[column.codes]
    if isinstance(dtype, pandas.SparseDtype):
        return np.asarray(column, dtype.subtype)
    return np.asarray(column)


def _from_polars(value: Any, name: str) -> ndarray:
    dtype, polars = value.dtype, sys.modules["polars"]
    _refuse_missing(value.null_count(), name, "null", "fill_null() or drop_nulls()")
    if dtype == polars.Struct:
        return from_columns(value.struct.unnest().get_columns(), name)
    if dtype == polars.Array:
        flat = _from_polars(value.arr.explode(), name)
        return flat.reshape(len(value), dtype.size, *flat.shape[1:])
    if str(dtype).endswith("Int128"):
        raise TypeError(f"{name} has type {dtype}, which NumPy lacks; cast it to 64 bits first")
    return np.asarray(value)


def _from_arrow(value: Any, name: str, remedy: str = "fill_null() or drop_null()") -> ndarray:
    arrow = sys.modules["pyarrow"]
    if isinstance(value, arrow.Scalar):
        return _from_arrow(arrow.repeat(value, 1), name, remedy).reshape(())
    if isinstance(value.type, arrow.BaseExtensionType):
        raise own_arithmetic(value, name, "its storage")
    value = decoded(value)
    _refuse_missing(value.null_count, name, "null", remedy)
    return np.asarray(value)


def decoded(column: Any) -> Any:
    """An Arrow column without the encodings that keep nulls out of its count."""
    types = sys.modules["pyarrow"].types
    if types.is_run_end_encoded(column.type):
        return decoded(importlib.import_module("pyarrow.compute").run_end_decode(column))
    return column.cast(column.type.value_type) if types.is_dictionary(column.type) else column


def from_columns(columns: Sequence[Any], name: str) -> ndarray:
    """A table in its columns' common type, which must hold each of their values."""
    names = [f"column {place} of {name}" for place in range(len(columns))]
    arrays = list(map(read, columns, names))
    if not arrays or any(each.ndim != 1 or each.dtype.kind not in "biufc" for each in arrays):
        raise TypeError(f"{name} must have columns of plain numbers; select them first")
    table = np.array(arrays)
    for given, stored, column in zip(arrays, table, names, strict=True):
        if given.dtype.kind in "iu" and table.dtype.kind in "fc":
            with np.errstate(invalid="ignore"):
                rounded = (stored.real.astype(given.dtype) != given) | (
                    stored.real >= np.float64(np.iinfo(given.dtype).max + 1)  # where the cast may saturate
                )
            if rounded.any():
                raise TypeError(f"{column} would be rounded to {table.dtype}; pass the columns one by one")
    return table.T


def _from_pandas_frame(value: Any, name: str) -> ndarray:
    first, *others = set(value.dtypes) or [None]
    if isinstance(first, np.dtype) and not others:
        return value.to_numpy()  # often a view
    return from_columns([column for _, column in value.items()], name)


_READERS: tuple[tuple[str, tuple[str, ...], Callable[[Any, str], Any]], ...] = (
    ("torch", ("Tensor",), _from_tensor),
    ("pandas", ("Series", "Index"), _from_pandas),
    ("pandas", ("DataFrame",), _from_pandas_frame),
    ("pandas.api.extensions", ("ExtensionArray",), _from_pandas),
    ("xarray", ("DataArray", "Variable"), lambda value, name: unwrap(value.data, name)),
    ("polars", ("Series",), _from_polars),
    ("polars", ("DataFrame",), lambda value, name: from_columns(value.get_columns(), name)),
    ("pyarrow", ("Array", "ChunkedArray", "Scalar"), _from_arrow),
    ("pyarrow", ("Table", "RecordBatch"), lambda value, name: from_columns(value.columns, name)),
)
