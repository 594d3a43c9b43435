"""Turns a back end's bare report of bad data into an error that names the value and its position."""

import numpy as np

from keyfold.arrays import library, unbroadcast
from keyfold.core.problem import MAX_BINS, Extent, Histogram, Index, Problem, indices_of
from keyfold.groups import Groups

# No memory holds a result of more rows, so a larger index is a mistake, such as a hash used as a key.
MAX_SIZE = 1 << 48


class BadData(Exception):
    """Raised by a back end that has met a bad index, before it writes to any array of the caller's."""


def diagnose(problem: Problem) -> Exception:
    """The error for the first bad value. Kernels only raise a flag, to stay fast; this may be slow."""
    indices = indices_of(problem)
    hosted = [library(index.array).to_host(unbroadcast(index.array)) for index in indices]
    hosted = [values.view(np.uint8) if values.dtype == bool else values for values in hosted]
    checked = np.ones((), bool)
    for index, values in zip(indices, hosted, strict=True):
        if index.ignore is not None:
            checked = checked & (values != index.ignore)
    grouped = checked
    for index, values in zip(indices, hosted, strict=True):
        if isinstance(index.values, Groups):
            grouped = grouped & (values >= 0)
    for suspects in (grouped, checked):  # padding beside an entry in no group is the last to be blamed
        for index, values in zip(indices, hosted, strict=True):
            if error := _range_error(problem, index, values, suspects) or _order_error(index, values):
                return error
    return RuntimeError("an index was changed while keyfold was reading it")


def _range_error(problem: Problem, index: Index, values: np.ndarray, checked: np.ndarray) -> Exception | None:
    counts = isinstance(problem, Histogram)
    grows = isinstance(problem, Histogram) and problem.grows
    strict = index.invalid != "skip"
    if strict and (found := _first(index, values, checked & (values < (-index.size if index.wrap else 0)))):
        if counts:
            return ValueError(f"{found} is negative, and bincount counts only non-negative values")
        if isinstance(problem, Extent):
            return IndexError(f"{found} is out of range: it is negative")
        return IndexError(f"{found} is out of range for size {index.size}")
    if grows and (found := _first(index, values, checked & (values >= MAX_BINS))):
        return ValueError(f"{found} would need more than 2**32 bins")
    if isinstance(problem, Extent) and (found := _first(index, values, checked & (values >= MAX_SIZE))):
        return ValueError(f"{found} would need more than 2**48 groups")
    bounded = strict and not grows and not isinstance(problem, Extent)
    if bounded and (found := _first(index, values, checked & (values >= index.size))):
        return IndexError(f"{found} is out of range for {'length' if counts else 'size'} {index.size}")
    return None


def _order_error(index: Index, values: np.ndarray) -> Exception | None:
    if not index.ascends:
        return None
    kept = np.flatnonzero(index.keeps(values))
    falls = np.zeros(values.shape, bool)
    falls[kept[1:]] = values[kept[1:]] < values[kept[:-1]]
    found = _first(index, values, falls)
    return ValueError(f"{index.name} is not sorted: {found} follows a larger value") if found else None


def _first(index: Index, values: np.ndarray, bad: np.ndarray) -> str | None:
    """Such as "index[2, 0] = 9", for the first bad value."""
    if not bad.any():
        return None
    position = np.unravel_index(bad.argmax(), bad.shape)
    value = np.broadcast_to(values, bad.shape)[position]
    if len(position) != len(index.shape):  # the operator flattened it
        position = np.unravel_index(position[0], index.shape)
    return f"{index.name}[{', '.join(map(str, position)) or '()'}] = {value}"
