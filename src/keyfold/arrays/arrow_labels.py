"""Has Arrow turn a column of strings, categories or other labels into codes that ascend as they do."""

import importlib
import sys
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from keyfold.arrays import pieces
from keyfold.arrays.pieces import Chunk, Means

_VIEW_WORDS = 2
_FIRST_BATCH = 1 << 10  # of strings, so that little is lost if they turn out to be long
_THREAD_LABELS = 1 << 13  # which take far longer to sort than a thread takes to start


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
    plain = str(kind).removeprefix("large_").removesuffix("_view")
    has_views = plain in ("string", "binary") and len(column) >= pieces.THREAD_ENTRIES

    def encode(start: int, stop: int) -> list[Chunk]:
        piece = column[start:stop]
        if is_coded:
            return list(map(_chunk, piece.chunks))
        short = _by_views(piece, arrow.type_for_alias(f"{plain}_view"), means) if has_views else []
        rest = piece[sum(len(each.codes) for each in short) :]
        return short + list(map(_chunk, rest.dictionary_encode().chunks))

    rank = partial(_ranked, kind, is_coded and column.type.ordered, name, means.threads)
    return pieces.coded(len(column), means, encode, rank)


def _chunk(coded: Any) -> Chunk:
    indices = coded.indices
    if indices.null_count:
        indices = indices.cast("int32" if indices.type == "int32" else "int64").fill_null(-1)
    return Chunk(indices.to_numpy(), coded.dictionary)


def _by_views(strings: Any, view_type: Any, means: Means) -> list[Chunk]:
    """The leading batches that Arrow can hold as views alone, which are records of a fixed width.

    Those are coded several times faster than strings. Which labels are equal, and their order, is still
    left to Arrow.
    """
    arrow, dictionary = sys.modules["pyarrow"], means.dictionary(_VIEW_WORDS)
    codes, done = np.empty(len(strings), np.int32), 0
    length = pieces.BATCH_BYTES // (8 * _VIEW_WORDS)
    while done < len(strings):
        batch = strings[done : done + (length if done else _FIRST_BATCH)]
        # These cannot fit, and might be too many bytes to join. Views join without their strings.
        if batch.type != view_type and batch.nbytes > 2 * pieces.BATCH_BYTES:
            break
        views = arrow.concat_arrays(batch.chunks).cast(view_type)  # the cast of a slice costs its offset too
        _, records, *outside = views.buffers()
        if any(outside):
            break
        words = np.frombuffer(records, np.int64).reshape(-1, _VIEW_WORDS)[: len(views)]
        dictionary.encode(words, np.asarray(views.is_null()) if views.null_count else None, codes[done:])
        done += len(views)
    found = dictionary.records
    labels = arrow.Array.from_buffers(view_type, len(found), [None, arrow.py_buffer(found.ravel())])
    return [Chunk(codes[:done], labels)]


def _ranked(
    kind: Any, is_ordered: bool, name: str, threads: int, chunks: list[Any]
) -> tuple[ndarray, list[ndarray]]:
    """As `pieces.coded` takes it, from each chunk's labels."""
    arrow = sys.modules["pyarrow"]
    compute, owners, dictionaries = arrow.compute, [], []
    # Arrow sorts no views.
    kind = {"string_view": arrow.large_string(), "binary_view": arrow.large_binary()}.get(str(kind), kind)
    for place, chunk in enumerate(chunks):
        if not (place and chunk.equals(chunks[place - 1])):
            dictionaries.append(chunk.cast(kind))
        owners.append(len(dictionaries) - 1)
    pooled = arrow.chunked_array(dictionaries, kind).combine_chunks()
    if arrow.types.is_floating(kind):
        pooled = compute.add(pooled, arrow.scalar(0, kind))  # there is one zero
    places = np.flatnonzero(~np.asarray(pooled.is_null(nan_is_null=True)))
    present, pooled_ranks = pooled.take(places), np.full(len(pooled), -1)
    labels: list[Any] = []
    threads = 1 if is_ordered else max(min(threads, len(present) // _THREAD_LABELS), 1)
    bounds = _bounds(present, threads)
    for inside, own, found in pieces.between(bounds, partial(_ranked_between, present, is_ordered)):
        pooled_ranks[places[inside]] = own + sum(len(part) for part in labels)
        labels.append(found)
    ranks = pieces.split_ranks(pooled_ranks, dictionaries, sum(len(part) for part in labels))
    if is_ordered and any((np.diff(each[each >= 0]) < 0).any() for each in ranks):
        raise ValueError(f"the chunks of {name} order their categories differently; give them one dictionary")
    return arrow.concat_arrays(labels).to_numpy(zero_copy_only=False), [ranks[owner] for owner in owners]


def _bounds(labels: Any, parts: int) -> list[Any]:
    """Of ranges that have about as many labels each. None is no bound."""
    if parts == 1:
        return [None, None]
    sample = labels.take(np.linspace(0, len(labels) - 1, 256 * parts, dtype=np.int64)).sort()
    return [None, *(sample[256 * part] for part in range(1, parts)), None]


def _ranked_between(labels: Any, is_ordered: bool, low: Any, high: Any) -> tuple[ndarray, ndarray, Any]:
    """Which labels are from `low` up to `high`, their ranks there, and the distinct ones in order."""
    compute, inside = sys.modules["pyarrow"].compute, np.ones(len(labels), bool)
    for bound, compare in ((low, compute.greater_equal), (high, compute.less)):
        if bound is not None:
            inside &= np.asarray(compare(labels, bound))
    coded = labels.filter(inside).dictionary_encode()
    known = coded.dictionary
    order = np.arange(len(known)) if is_ordered else compute.sort_indices(known).to_numpy()
    ranks = np.empty(len(known), np.int64)
    ranks[order] = np.arange(len(known))
    return inside, ranks[coded.indices], known.take(order)
