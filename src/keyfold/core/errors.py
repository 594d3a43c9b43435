"""Turns a back end's bare report of bad data into an error that names the value and its position."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keyfold.arrays import library, unbroadcast
from keyfold.core.problem import MAX_BINS, Extent, Histogram, Index, Problem, indices_of, keys_of
from keyfold.groups import Groups

# No memory holds a result of more rows, so a larger index is a mistake, such as a hash used as a key.
MAX_SIZE = 1 << 48
_FOR_IDS = "; if these are ids, use group_by"


class BadData(Exception):
    """Raised by a back end that has met a bad index, before it writes to any array of the caller's."""


class Fault(NamedTuple):
    """A bad value of an index. The error that tells of it has it as `fault`."""

    kind: type[Exception]
    wording: str  # with a place for "index[2, 0] = 9"
    name: str
    position: tuple[int, ...]
    value: int

    def error(self) -> Exception:
        place = ", ".join(map(str, self.position)) or "()"
        error = self.kind(self.wording.format(f"{self.name}[{place}] = {self.value}"))
        error.fault = self  # type: ignore[attr-defined]
        return error


def diagnose(problem: Problem) -> Exception:
    """The error for the first bad value. Kernels only raise a flag, to stay fast; this may be slow."""
    indices = indices_of(problem)
    hosted = [library(keys).to_host(unbroadcast(keys)) for keys in map(keys_of, indices)]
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
            for bad, kind, wording in _rules(problem, index, values, suspects):
                if bad.any():
                    position = np.unravel_index(bad.argmax(), bad.shape)
                    value = np.broadcast_to(values, bad.shape)[position]
                    if len(position) != len(index.shape):  # the operator flattened it
                        position = np.unravel_index(position[0], index.shape)
                    return Fault(kind, wording, index.name, tuple(map(int, position)), int(value)).error()
    return RuntimeError("an index was changed while keyfold was reading it")


def _rules(
    problem: Problem, index: Index, values: np.ndarray, checked: np.ndarray
) -> Iterator[tuple[Any, ...]]:
    """Each rule: which values break it, and the kind and the wording of the error."""
    counts, strict = isinstance(problem, Histogram), index.invalid != "skip"
    outside = f"{{}} is out of range for {'length' if counts else 'size'} {index.size}"
    negative = strict & checked & (values < (-index.size if index.wrap else 0))
    if counts:
        yield negative, ValueError, "{} is negative, and bincount counts only non-negative values"
    if isinstance(problem, Extent):
        yield negative, IndexError, "{} is out of range: it is negative"
        yield checked & (values >= MAX_SIZE), ValueError, "{} would need more than 2**48 groups" + _FOR_IDS
    elif isinstance(problem, Histogram) and problem.grows:
        yield checked & (values >= MAX_BINS), ValueError, "{} would need more than 2**32 bins" + _FOR_IDS
    else:
        yield negative, IndexError, outside
        yield strict & checked & (values >= index.size), IndexError, outside
    if index.ascends:
        kept = np.flatnonzero((values >= 0) & (values < index.size) & (values != index.ignore))
        falls = np.zeros(values.shape, bool)
        falls[kept[1:]] = values[kept[1:]] < values[kept[:-1]]
        yield falls, ValueError, index.name + " is not sorted: {} follows a larger value"
