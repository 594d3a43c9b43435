"""The right answer of a workload, from a plain loop in float64, and the verdict on a result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from keyfold.bench.inputs import OLD_VALUE
from keyfold.core.dtypes import BY_NAME, FLOAT64
from keyfold.core.reductions import REDUCTIONS

_SAMPLED_ELEMENTS = 1 << 20
_BLOCK_ELEMENTS = 1 << 17
_PROMISE = 1e-5
_GROSS_ERROR = 0.05  # of the terms' magnitudes
_STEPS = ("sum", "prod", "amin", "amax", "replace")


@dataclass(frozen=True)
class Expected:
    """`result[where]` must lie within `tolerance` of `value`."""

    shape: tuple[int, ...]
    where: Any
    value: np.ndarray
    tolerance: Any
    magnitude: Any

    def verdict(self, result: np.ndarray) -> str:
        """One of "ok", "inaccurate" (outside keyfold's promise) and "wrong"."""
        if result.shape != self.shape:
            return "wrong"
        error = np.abs(result[self.where].astype(np.float64) - self.value)
        if (error <= self.tolerance).all():
            return "ok"
        return "inaccurate" if (error <= self.tolerance + _GROSS_ERROR * self.magnitude).all() else "wrong"


def close_to(value: np.ndarray, share: float, magnitude: Any) -> Expected:
    return Expected(value.shape, ..., value, share * magnitude, magnitude)


def scattered(
    keys: np.ndarray,
    terms: Callable[[np.ndarray], np.ndarray],
    shape: tuple[int, ...],
    dtype: str,
    reduce: str = "sum",
    *,
    dim: int | None = 0,
    start: str = "fresh",
) -> Expected:
    """The result of reducing `terms(j)` into place `keys[j]` along `dim`, or of the flattened result.

    `start` is "fresh", "with self" or "without self". A large result is sampled: whole rows, evenly
    spaced, the most crowded among them.
    """
    row = () if dim is None else shape[:dim] + shape[dim + 1 :]
    size, width = math.prod(shape) if dim is None else shape[dim], math.prod(row)
    step = min(size, size * width // _SAMPLED_ELEMENTS | 1)
    common, counts = np.unique(keys[:: keys.size // 4096 + 1], return_counts=True)
    picks = np.arange(int(common[counts.argmax()]) % step, size, step)

    facts = REDUCTIONS[reduce]
    with_self = start == "with self"
    value = np.full((picks.size, width), OLD_VALUE if with_self else facts.identity, np.float64)
    magnitude = np.full(value.shape, OLD_VALUE * with_self, np.float64)
    hits = np.full((picks.size, 1), with_self, np.int64)
    entries, slots = _sampled(keys.astype(np.int64, copy=False), picks[0], step)
    block = _BLOCK_ELEMENTS // width + 1
    for first in range(0, entries.size, block):
        rows = np.ascontiguousarray(terms(entries[first : first + block]), np.float64).reshape(-1, width)
        _fold(value, magnitude, hits, slots[first : first + block], rows, _STEPS.index(facts.merge))
    if facts.divides:
        value, magnitude = value / np.maximum(hits, 1), magnitude / np.maximum(hits, 1)
    value[hits[:, 0] == 0] = facts.fill if start == "fresh" else OLD_VALUE
    if reduce == "prod":
        magnitude = np.abs(value)

    result = BY_NAME[dtype]
    if facts.selects or not result.inexact:
        magnitude = tolerance = np.zeros(value.shape)
    else:
        share = (hits + 1) * 2.0**-52 if result is FLOAT64 else _PROMISE
        tolerance = share * magnitude + np.abs(value) * 2.0**-result.digits
        tolerance += 2.0**-25 * (dtype == "float16")  # its subnormal numbers are within reach
    where = np.unravel_index(picks, shape) if dim is None else (slice(None),) * dim + (picks,)
    parts = [np.moveaxis(each.reshape(-1, *row), 0, dim or 0) for each in (value, tolerance, magnitude)]
    return Expected(shape, where, *parts)


@numba.njit(cache=True)
def _sampled(keys: np.ndarray, first: int, step: int) -> tuple[np.ndarray, np.ndarray]:
    entries, slots, count = np.empty_like(keys), np.empty_like(keys), 0
    for entry, key in enumerate(keys):
        if key % step == first:
            entries[count], slots[count] = entry, key // step
            count += 1
    return entries[:count], slots[:count]


@numba.njit(cache=True)
def _fold(
    value: np.ndarray, magnitude: np.ndarray, hits: np.ndarray, slots: np.ndarray, rows: np.ndarray, step: int
) -> None:
    for entry, slot in enumerate(slots):
        hits[slot, 0] += 1
        for column in range(rows.shape[1]):
            old, term = value[slot, column], rows[entry, column]
            magnitude[slot, column] += abs(term)
            if step == 0:
                term += old
            elif step == 1:
                term *= old
            elif step < 4:
                term = min(old, term) if step == 2 else max(old, term)
            value[slot, column] = term
