"""Reads a column of keys. Strings, categories and other labels become codes, by NumPy or by Arrow."""

import functools
import importlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from keyfold.arrays import foreign, missing
from keyfold.core.dtypes import number_type

_THREAD_ENTRIES = 1 << 16  # which take Arrow far longer than a thread takes to start
_VIEW_BYTES = 12  # of a string that lies within its view


class Keys(NamedTuple):
    values: Any  # numbers or times; or the codes of `labels`, where a negative one is missing
    gaps: ndarray | None = None
    labels: Any = None  # in the order of the groups
    is_numbered: bool = False  # every label occurs


class Means(NamedTuple):
    """What the back end lends."""

    threads: int
    # Of int64 columns and their gaps: each entry's number, and each number's value in each column.
    number: Callable[[list[ndarray], ndarray | None], tuple[ndarray, list[ndarray]]]


def read(value: Any, name: str, means: Means) -> Keys:
    if foreign.is_of(value, "xarray", "DataArray", "Variable"):
        value = value.data
    if foreign.is_pandas_column(value):
        pandas, column = sys.modules["pandas"], getattr(value, "array", value)
        if isinstance(column.dtype, pandas.CategoricalDtype):
            return Keys(column.codes, None, _categories(column.categories))
        if isinstance(column.dtype, pandas.ArrowDtype | pandas.StringDtype):
            value = column.__arrow_array__()
        elif isinstance(column.dtype, pandas.PeriodDtype | pandas.IntervalDtype):
            codes, labels = column.factorize()
            order = labels.argsort()
            return Keys(np.append(order.argsort(), -1)[codes], None, np.asarray(labels[order]))
        elif isinstance(value.dtype, np.dtype):
            value = np.asarray(value)
    elif foreign.is_of(value, "polars", "Series") and not _is_plain_polars(value.dtype):
        polars, _ = sys.modules["polars"], _arrow(name)
        if value.dtype == polars.Object:  # which Arrow would get as addresses
            value = _from_items(value.to_list())
        else:
            value = value.to_arrow(compat_level=polars.CompatLevel.newest())
    elif isinstance(value, list | tuple):
        value = _from_items(value)
    is_single = isinstance(value, str | bytes) or not (
        hasattr(value, "__getitem__") or hasattr(value, "__array__")
    )
    shape = getattr(value, "shape", () if is_single else (0,))
    if len(shape) != 1:  # it is refused for that, whatever it holds
        return Keys(np.broadcast_to(0, shape))
    if isinstance(value, ndarray) and value.dtype.kind in "OSUT":
        return _from_numpy(value, name, means)
    if foreign.is_of(value, "pyarrow", "Array", "ChunkedArray") and not _is_plain_arrow(value.type):
        return _from_arrow(value, name, means)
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


def _arrow(name: str) -> Any:
    try:
        importlib.import_module("pyarrow.compute")
    except ImportError as error:
        raise ImportError(f"{name} can only be read through Arrow; install keyfold[arrow]") from error
    return sys.modules["pyarrow"]


def _from_items(items: Any) -> ndarray:
    """NumPy alone would turn a number beside a string into a string, and round an integer beside a NaN."""
    kinds = set(map(type, items))
    if kinds == {str}:
        return np.array(items, np.dtypes.StringDType())
    if len(kinds) == 1 and isinstance(items[0], np.generic):
        return np.array(items)
    if all(issubclass(kind, int | float | complex | np.number) for kind in kinds):
        array = np.array(items)
        if kinds == {float} or array.dtype.kind != "f" or not (abs(array) >= 2**53).any():
            return array
    return np.fromiter(items, object, len(items))


def _from_numpy(array: ndarray, name: str, means: Means) -> Keys:
    gaps = np.ma.getmaskarray(array) if isinstance(array, np.ma.MaskedArray) else None
    array = np.asarray(array)
    if array.dtype.kind != "O" and not hasattr(array.dtype, "na_object"):
        labels, codes = np.unique(array, return_inverse=True)
        return Keys(codes, gaps, labels)
    arrow = _arrow(name)
    try:
        column = _from_objects(array.astype(object, copy=False), gaps)
    except (arrow.ArrowException, OverflowError, TypeError) as error:
        raise TypeError(f"{name} must hold values of one type that has an order: {error}") from None
    return read(column, name, means)


def _from_objects(items: ndarray, gaps: ndarray | None) -> Any:
    """In the type that Arrow infers, unless that would make one key of two."""
    arrow = sys.modules["pyarrow"]
    convert = functools.partial(arrow.array, items, mask=gaps, from_pandas=True)
    try:
        column = convert()
    except OverflowError:
        return convert(type=arrow.uint64())
    if arrow.types.is_binary(column.type) and any(isinstance(each, str) for each in items):
        raise TypeError("it has both strings and bytes")
    if arrow.types.is_timestamp(column.type) and any(getattr(each, "nanosecond", 0) > 0 for each in items):
        return convert(type=arrow.timestamp("ns", column.type.tz))
    if arrow.types.is_duration(column.type) and any(getattr(each, "nanoseconds", 0) > 0 for each in items):
        return convert(type=arrow.duration("ns"))
    return column


def _from_arrow(column: Any, name: str, means: Means) -> Keys:
    """Each piece gets a dictionary of its own, whose labels are then ranked among those of all."""
    arrow = _arrow(name)
    if arrow.types.is_run_end_encoded(column.type):
        return read(foreign.decoded(column), name, means)
    is_coded = came_coded = arrow.types.is_dictionary(column.type)
    kind = column.type.value_type if is_coded else column.type
    if (
        arrow.types.is_nested(kind)
        or arrow.types.is_interval(kind)
        or isinstance(kind, arrow.BaseExtensionType)
    ):
        raise TypeError(f"{name} has type {kind}, which has no order; pass its parts as keys of their own")
    column = column if isinstance(column, arrow.ChunkedArray) else arrow.chunked_array([column])
    if (
        str(kind).removeprefix("large_").removesuffix("_view") == "string"
        and not is_coded
        and _are_many_and_short(column)
    ):
        column, is_coded = arrow.chunked_array([_coded_by_views(column, means)]), True
    threads = max(min(means.threads, len(column) // _THREAD_ENTRIES), 1)
    length = -(-len(column) // threads) or 1
    starts = range(0, len(column) or 1, length)

    def encoded(start: int) -> Any:
        piece = column[start : start + length]
        return (piece if is_coded else piece.dictionary_encode()).chunks

    with ThreadPoolExecutor(threads, "keyfold") as pool:
        each = pool.map if threads > 1 else map
        chunks = [chunk for piece in each(encoded, starts) for chunk in piece]
        labels, ranks = _ranked(chunks, kind, is_coded and column.type.ordered, name)
        codes = np.empty(len(column), number_type(len(labels)).name)

        def recode(chunk: Any, ranks: ndarray, stop: int) -> None:
            indices = chunk.indices.cast("int64").fill_null(-1) if chunk.indices.null_count else chunk.indices
            ranks.astype(codes.dtype, copy=False).take(
                indices, out=codes[stop - len(chunk) : stop], mode="wrap"
            )

        list(each(recode, chunks, ranks, np.cumsum([len(chunk) for chunk in chunks], dtype=np.int64)))
    return Keys(codes, None, labels, not came_coded)


def _are_many_and_short(strings: Any) -> bool:
    """By a sample: whether they fit in their views, and Arrow's table of them would outgrow the cache."""
    if len(strings) < _THREAD_ENTRIES:
        return False
    arrow, starts = sys.modules["pyarrow"], range(0, len(strings), len(strings) // 16)
    sample = arrow.chunked_array(
        [each for at in starts for each in strings[at : at + 256].cast("large_string").chunks]
    )
    longest = arrow.compute.max(arrow.compute.binary_length(sample)).as_py() or 0
    return longest <= _VIEW_BYTES and len(sample.unique()) > 0.75 * len(sample)


def _coded_by_views(strings: Any, means: Means) -> Any:
    """Arrow's view of a string is two words, which are numbered faster than Arrow hashes many strings.

    Equal views are equal strings. A long string, which lies outside its view, is merely listed again.
    """
    arrow = sys.modules["pyarrow"]
    views = strings.cast("string_view")
    views = views.chunk(0) if views.num_chunks == 1 else views.combine_chunks()
    _, records, *outside = views.buffers()
    words = np.frombuffer(records, np.int64, 2 * len(views), 16 * views.offset).reshape(-1, 2)
    gaps = np.asarray(views.is_null()) if views.null_count else None
    numbers, found = means.number(list(words.T), gaps)
    distinct = [None, arrow.py_buffer(np.stack(found, 1).ravel()), *outside]
    dictionary = arrow.Array.from_buffers(views.type, len(found[0]), distinct)
    return arrow.DictionaryArray.from_arrays(arrow.array(numbers, mask=gaps), dictionary, safe=False)


def _ranked(chunks: list[Any], kind: Any, is_ordered: bool, name: str) -> tuple[ndarray, list[ndarray]]:
    """The labels in order; and for each chunk the rank of each label of its dictionary, and then -1."""
    arrow = sys.modules["pyarrow"]
    compute, owners, dictionaries = arrow.compute, [], []
    # Arrow sorts no views.
    kind = {"string_view": arrow.large_string(), "binary_view": arrow.large_binary()}.get(str(kind), kind)
    for place, chunk in enumerate(chunks):
        if not (place and chunk.dictionary.equals(chunks[place - 1].dictionary)):
            dictionaries.append(chunk.dictionary.cast(kind))
        owners.append(len(dictionaries) - 1)
    pooled = arrow.chunked_array(dictionaries, kind)
    if arrow.types.is_floating(kind):
        pooled = compute.add(pooled, arrow.scalar(0, kind))  # there is one zero
    coded = pooled.combine_chunks().dictionary_encode()
    known = coded.dictionary
    order = np.arange(len(known)) if is_ordered else compute.sort_indices(known).to_numpy()
    order = order[~np.asarray(known.is_null(nan_is_null=True))[order]]
    rank = np.full(len(known) + 1, -1)
    rank[order] = np.arange(len(order))
    pooled_ranks = rank[coded.indices.fill_null(-1)]
    stops = np.cumsum([len(each) for each in dictionaries], dtype=np.int64)
    ranks = [np.append(each, -1) for each in np.split(pooled_ranks, stops)]
    return known.take(order).to_numpy(zero_copy_only=False), [ranks[owner] for owner in owners]
