"""Codes a column of labels a piece to a thread, each with a dictionary of its own, and then joins those."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from keyfold.core.dtypes import number_type

THREAD_ENTRIES = 1 << 16  # which take far longer to code than a thread takes to start
BATCH_BYTES = 4 << 20  # of records, which are coded while they are still in a cache


class Means(NamedTuple):
    """What the back end lends."""

    threads: int
    dictionary: Callable[[int], Any]  # a new one, for records of so many words
    look_up: Callable[[ndarray, ndarray, ndarray], None]  # codes in ranks, into a third array


class Chunk(NamedTuple):
    codes: ndarray  # -1 for a gap
    labels: Any  # in the column's own library; some may be equal


def between(cuts: Sequence[Any], function: Callable[[Any, Any], Any]) -> list[Any]:
    """The function of each two neighbouring cuts, on a thread for each."""
    with ThreadPoolExecutor(len(cuts) - 1, "keyfold") as pool:
        try:
            results = (pool.map if len(cuts) > 2 else map)(function, cuts, cuts[1:])
        except RuntimeError:  # a pool takes no work once the main thread has ended
            results = map(function, cuts, cuts[1:])
        return list(results)


def coded(
    entries: int,
    means: Means,
    encode: Callable[[int, int], list[Chunk]],
    rank: Callable[[list[Any]], tuple[ndarray, list[ndarray]]],
) -> tuple[ndarray, ndarray]:
    """The code of each entry, -1 for a gap; and the label of each code.

    `encode` gives the chunks from one entry up to another. From their labels, `rank` gives the distinct ones
    in order, and for each chunk the place of its own among them, and then -1.
    """
    threads = max(min(means.threads, entries // THREAD_ENTRIES), 1)
    cuts = [entries * place // threads for place in range(threads + 1)]
    chunks = [chunk for piece in between(cuts, encode) for chunk in piece]
    labels, ranks = rank([chunk.labels for chunk in chunks])
    codes, start = np.empty(entries, number_type(len(labels)).name), 0
    for chunk, own in zip(chunks, ranks, strict=True):
        means.look_up(chunk.codes, own, codes[start:])
        start += len(chunk.codes)
    return codes, labels


def split_ranks(ranks: ndarray, dictionaries: list[Any], labels: int) -> list[ndarray]:
    """Those of dictionaries that were laid end to end, as `coded` takes them."""
    stops = np.cumsum([len(each) for each in dictionaries], dtype=np.int64)
    dtype = number_type(labels).name
    return [np.concatenate([each, [-1]], dtype=dtype) for each in np.split(ranks, stops)[:-1]]
