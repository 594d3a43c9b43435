"""Solves a `Histogram`, as a sum of weights or of ones into a fresh table."""

import functools
import math
from array import array
from collections.abc import Sequence
from typing import Any

from keyfold.arrays import Array, Library
from keyfold.backends import announce, forced_strategy
from keyfold.backends.cpu.launch.index import bounds
from keyfold.backends.cpu.launch.job import Rules, on_first_use, operand_of, prefer_huge_pages, rules_of
from keyfold.backends.cpu.launch.output import Spec
from keyfold.backends.cpu.launch.table import Stream
from keyfold.backends.cpu.plan import Request, plan_reduction
from keyfold.backends.cpu.runtime.threads import choose_threads
from keyfold.backends.cpu.tuning import DIRECT_RATIO, GUESS_FROM, SAMPLE
from keyfold.core.dtypes import INT64, UINT32, DType
from keyfold.core.errors import BadData
from keyfold.core.layout import Form, Operand
from keyfold.core.problem import MAX_BINS, Histogram, Index
from keyfold.core.reductions import term_type

_ZERO = array("q", [0, 0])  # of any type


def histogram(lib: Library, problem: Histogram) -> Array:
    if not problem.grows:
        return _count(lib, problem, problem.inputs)[0]
    index = problem.inputs[0]
    if index.array.shape[-1] >= GUESS_FROM and (table := _count_by_guess(lib, problem)) is not None:
        return table
    low, high = bounds(lib, index)
    if high >= MAX_BINS or (low < 0 and index.invalid != "skip"):
        raise BadData
    return _count(lib, problem, [_sized(index, high + 1, "skip")])[0]


def _count_by_guess(lib: Library, problem: Histogram) -> Array | None:
    """Count into the length that a sample suggests, so that the same pass finds the largest value."""
    index = problem.inputs[0]
    entries = index.array.shape[-1]
    low, high = bounds(lib, index, every=entries // SAMPLE | 1)
    # While the table stays in a near cache, room for a long tail costs nothing.
    guess = max(high + high // 32, min(4 * high, 1 << 17), 255)
    coarse = guess.bit_length() - 4  # a few lengths only, so that plans are found again
    guess = min((guess >> coarse) + 1 << coarse, 1 << lib.dtype_of(index.values).digits)
    if low < 0 or guess > min(entries, MAX_BINS):
        return None
    try:
        table, highest = _count(lib, problem, [_sized(index, guess, "raise")], high)
    except BadData:  # the guess was too small, or a value is negative
        return None
    table = table[..., : max(highest + 1, index.size)]
    return table if table.ndim == 1 and 8 * highest > 7 * guess else lib.copy(table)


def _sized(index: Index, length: int, invalid: str) -> Index:
    return Index(index.values, max(length, index.size), index.name, index.shape, invalid, index.ignore)


def _count(
    lib: Library, problem: Histogram, inputs: Sequence[Index], seen: int | None = None
) -> tuple[Array, int]:
    weights = problem.weights
    counter = _counter(
        lib,
        tuple([(lib.layout(index.values), rules_of(index)) for index in inputs]),
        None if weights is None else lib.layout(weights),
        problem.dtype,
        choose_threads(lib),
        forced_strategy.get(),
    )
    announce("cpu", counter.plan)
    out = lib.empty(inputs[0].values, counter.shape, problem.dtype)
    prefer_huge_pages(lib, out, counter.out_bytes)
    indices = [lib.address(index.values) for index in inputs]
    arrays = (0 if weights is None else lib.address(weights), 0, lib.address(out), _ZERO.buffer_info()[0], 0)
    return out, counter.stream(indices, arrays, seen)


class _Counter:
    def __init__(
        self,
        lib: Library,
        inputs: Any,
        weights: Any,
        dtype: DType,
        threads: int,
        forced: str | None,
    ) -> None:
        indices = tuple((operand_of(lib, layout), Rules(*rules)) for layout, rules in inputs)
        shape, bins = inputs[0][0][1], math.prod(rules.size for _, rules in indices)
        batch, entries = (1, *shape)[-2:]
        self.shape, self.out_bytes = (*shape[:-1], bins), batch * bins * dtype.itemsize
        out = Operand(dtype, bins * dtype.itemsize, dtype.itemsize, 0, False, 0, self.out_bytes)
        src = indices[0][0] if weights is None else operand_of(lib, weights)
        # The planner asks only whether the index differs between rows, which it does if any input does.
        index = max((operand for operand, _ in indices), key=lambda operand: abs(operand.batch))
        form = Form(batch, entries, 1, bins, entries, out, src, index, None, None, None, None, False)
        if weights is not None or dtype.kind == "c":
            term = term_type("sum", dtype, src.dtype)
        else:  # narrow counters halve a table; wide ones can be the output itself
            term = UINT32 if DIRECT_RATIO * bins <= entries < 1 << 32 and forced != "direct" else INT64
        request = Request("sum", term, includes_self=True, is_histogram=True)
        self.plan = plan_reduction(form, request, threads, forced)
        self._spec = Spec(form, request, indices, counts=weights is None)

    @on_first_use
    def stream(self) -> Stream:
        return Stream(self._spec, self.plan)


_counter = functools.lru_cache(maxsize=1024)(_Counter)
