"""Solves a `Histogram`, as a sum of weights or of ones into a fresh table."""

import functools
import math
from typing import Any

from keyfold.arrays import Array, Library
from keyfold.backends import announce, forced_strategy
from keyfold.backends.cpu.indexing import bounds
from keyfold.backends.cpu.launch import Rules, operand_of, prefer_huge_pages
from keyfold.backends.cpu.plan import Request, plan_reduction
from keyfold.backends.cpu.reduction import Spec
from keyfold.backends.cpu.streaming import Stream
from keyfold.backends.cpu.threads import get_num_threads
from keyfold.dtypes import INT64, UINT32, DType
from keyfold.faults import BadData
from keyfold.form import Form, Operand
from keyfold.problem import MAX_BINS, Histogram
from keyfold.reductions import term_type

_SAMPLE = 1024
# From this many entries on, a second pass over the input costs more than a sample and a few spare bins.
_GUESS_FROM = 1 << 17


def histogram(lib: Library, problem: Histogram) -> Array:
    first = problem.inputs[0]
    if not problem.grows:
        return _count(lib, problem, tuple([index.size for index in problem.inputs]), first.invalid == "skip")[
            0
        ]
    if first.values.shape[1] >= _GUESS_FROM and (guess := _guess_length(lib, problem)):
        try:
            table, highest = _count(lib, problem, (guess,), False)
        except BadData:
            pass  # the guess was too small, or a value is negative: the full scan tells which
        else:
            length = max(highest + 1, first.size)
            return table[:, :length] if len(table) == 1 else lib.copy(table[:, :length])
    low, high = bounds(lib, first)
    if high >= MAX_BINS or (low < 0 and first.invalid != "skip"):
        raise BadData
    return _count(lib, problem, (max(high + 1, first.size),), True)[0]


def _guess_length(lib: Library, problem: Histogram) -> int | None:
    """A length that a sample suggests is enough, so that one pass can both count and find the largest value."""
    index = problem.inputs[0]
    entries = index.values.shape[1]
    low, high = bounds(lib, index, every=entries // _SAMPLE | 1)
    dtype = lib.dtype_of(index.values)
    guess = max(high + high // 32, 255)
    coarse = guess.bit_length() - 4  # a few lengths only, so that plans are found again
    guess = max(min((guess >> coarse) + 1 << coarse, 1 << dtype.digits), index.size)
    return guess if low >= 0 and guess <= min(entries, MAX_BINS) else None


def _count(lib: Library, problem: Histogram, sizes: tuple[int, ...], skips: bool) -> tuple[Array, int]:
    inputs, weights = problem.inputs, problem.weights
    counter = _counter(
        lib,
        tuple([(lib.layout(index.values), index.ignore) for index in inputs]),
        None if weights is None else lib.layout(weights),
        sizes,
        skips,
        problem.dtype,
        get_num_threads(),
        forced_strategy.get(),
    )
    announce("cpu", counter.plan)
    out = lib.empty(inputs[0].values, counter.shape, problem.dtype)
    prefer_huge_pages(lib, out, counter.out_bytes)
    indices = [lib.address(index.values) for index in inputs]
    return out, counter.stream(lib, indices, 0 if weights is None else lib.address(weights), 0, out, None, 0)


class _Counter:
    def __init__(
        self,
        lib: Library,
        inputs: Any,
        weights: Any,
        sizes: tuple[int, ...],
        skips: bool,
        dtype: DType,
        threads: int,
        forced: str | None,
    ) -> None:
        (batch, entries), bins = inputs[0][0][1], math.prod(sizes)
        self.shape, self.out_bytes = (batch, bins), batch * bins * dtype.itemsize
        indices = tuple(
            (operand_of(lib, layout), Rules(size, skips, ignore))
            for (layout, ignore), size in zip(inputs, sizes, strict=True)
        )
        out = Operand(dtype, bins * dtype.itemsize, dtype.itemsize, 0, False, 0, self.out_bytes)
        src = indices[0][0] if weights is None else operand_of(lib, weights)
        # The planner asks only whether the index differs between rows, which it does if any input does.
        index = max((operand for operand, _ in indices), key=lambda operand: abs(operand.batch))
        form = Form(batch, entries, 1, bins, entries, out, src, index, None, None, None, None, False)
        if weights is not None:
            term = term_type("sum", dtype, src.dtype)
        else:  # narrow counters halve a table; wide ones let a table that is large anyway be the output itself
            term = UINT32 if bins <= entries < 1 << 32 and forced != "direct" else INT64
        request = Request("sum", term, includes_self=True)
        self.plan = plan_reduction(form, request, threads, None if forced == "runs" else forced)
        self._spec = Spec(form, request, indices, fill=0, counts=weights is None)

    @functools.cached_property
    def stream(self) -> Stream:
        return Stream(self._spec, self.plan)


_counter = functools.lru_cache(maxsize=1024)(_Counter)
