"""Has Arrow turn a column of strings, categories or other labels into codes that ascend as they do."""

import importlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from keyfold.core.dtypes import number_type

_THREAD_ENTRIES = 1 << 16  # which take Arrow far longer than a thread takes to start
_VIEW_BYTES = 12  # of a string that lies within its view


class Means(NamedTuple):
    """What the back end lends."""

    threads: int
    # Of int64 columns and their gaps: each entry's number, and each number's value in each column.
    number: Callable[[list[ndarray], ndarray | None], tuple[ndarray, list[ndarray]]]


def require(name: str) -> Any:
    try:
        importlib.import_module("pyarrow.compute")
    except ImportError as error:
        raise ImportError(f"{name} can only be read through Arrow; install keyfold[arrow]") from error
    return sys.modules["pyarrow"]


def coded(column: Any, name: str, means: Means) -> tuple[ndarray, ndarray]:
    """The code of each entry, -1 for a null; and the label of each code."""
    arrow = require(name)
    try:
        return _coded(column, name, means)
    except (arrow.ArrowInvalid, arrow.ArrowNotImplementedError) as error:
        raise TypeError(
            f"{name} has type {column.type}, which cannot be a key; cast it first ({error})"
        ) from None


def _coded(column: Any, name: str, means: Means) -> tuple[ndarray, ndarray]:
    """Each piece gets a dictionary of its own, whose labels are then ranked among those of all."""
    arrow = sys.modules["pyarrow"]
    is_coded = arrow.types.is_dictionary(column.type)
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
    return codes, labels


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
    if is_ordered and any((np.diff(each[each >= 0]) < 0).any() for each in ranks):
        raise ValueError(f"the chunks of {name} order their categories differently; give them one dictionary")
    return known.take(order).to_numpy(zero_copy_only=False), [ranks[owner] for owner in owners]
