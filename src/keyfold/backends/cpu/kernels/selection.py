"""Quantiles, by selection within runs. A run's terms are copied as int64 of the same order."""

import math
from dataclasses import dataclass
from typing import Any

from numba import types

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.jit import inline, primitive, shared
from keyfold.backends.cpu.codegen.memory import Access, Span, converted, load, store
from keyfold.backends.cpu.codegen.primitives import clamp, integer_reader, pick, prefetch, within, words_at
from keyfold.backends.cpu.codegen.records import WORD, read_field
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.jobs import HIGHEST, LOWEST, Job
from keyfold.core import quantiles
from keyfold.core.dtypes import FLOAT64, INT64

_SHORT = 10  # terms, which take less to sort than to partition
_ROWS_AHEAD = 32
_INFINITY = 0x7FF << 52

_entry_at = integer_reader("order")


@dataclass(slots=True)
class Selection(Job):
    q: int = 0  # the address of a float64
    seed: int = 0


def _flipped(bits: Vector) -> Vector:
    """Between the bits of floats and integers of the same order, either way."""
    return bits ^ (bits >> 63 & HIGHEST)


@primitive(types.int64)
def _term(builder: Any, given: Any, job: Any, address: Any) -> Any:
    variant = given[0].variant
    (value,) = converted(load(builder, variant.src, Span(address, WORD(0))), variant.term)
    return (_flipped(convert(value, FLOAT64).bits()) if variant.term.inexact else convert(value, INT64)).value


def _position(builder: Any, job: Any, count: Any) -> Vector:
    (q,) = load(builder, Access(FLOAT64), Span(read_field(builder, Selection, job, "q"), WORD(0)))
    return convert(Vector(builder, count, INT64) - 1, FLOAT64) * q


@primitive(types.int64)
def _rank(builder: Any, given: Any, job: Any, count: Any) -> Any:
    return convert(_position(builder, job, count), INT64).value


@primitive(types.none)
def _write(builder: Any, given: Any, job: Any, address: Any, count: Any, lower: Any, upper: Any) -> None:
    """A negative count stands for terms with a NaN."""
    variant, position = given[0].variant, _position(builder, job, count)
    pair = [Vector(builder, each, INT64) for each in (lower, upper)]
    pair = [_flipped(each).view(FLOAT64) for each in pair] if variant.term.inexact else pair
    fraction, terms = position - convert(convert(position, INT64), FLOAT64), Vector(builder, count, INT64)
    result = quantiles.RULES[variant.reduce](Vector.choose, *pair, fraction)
    if variant.term.inexact:
        result = ((terms < 0) | result.is_nan()).choose(math.nan, result)
    (fill,) = load(builder, variant.out, Span(read_field(builder, Job, job, "base.address"), WORD(0)))
    result = terms.equals(0).choose(fill, convert(result, variant.out.dtype))
    store(builder, variant.out, Span(address, WORD(0)), [result])


@primitive(types.boolean)
def _is_nan(builder: Any, given: Any, job: Any, term: Any) -> Any:
    key = Vector(builder, term, INT64)
    return ((key > _INFINITY) | (key < ~_INFINITY) if given[0].variant.term.inexact else key < LOWEST).value


@shared
def _partition(terms: Any, low: int, high: int, pivot: int, with_equal: bool) -> int:
    """Move the lesser terms to the front, with no branch that depends on them; gives where they end."""
    for i in range(low, high):
        term = terms[i]
        terms[i], terms[low] = terms[low], term
        low += (term < pivot) | with_equal & (term == pivot)
    return low


@shared
def _select(terms: Any, count: int, rank: int, chance: int) -> tuple[int, int]:
    """The term of a rank, and the next. Pivots are drawn by chance, so no order of the terms is slow."""
    low, high, above = 0, count, HIGHEST
    while high - low > _SHORT:
        chance = chance * 0x5851F42D4C957F2D + 0x14057B7EF767814F
        third = (high - low) // 3
        at = low + ((chance >> 40 & 0xFFFF) * third >> 16)
        a, b, c = terms[at], terms[at + third], terms[at + 2 * third]
        pivot = max(min(a, b), min(max(a, b), c))
        middle = _partition(terms, low, high, pivot, False)
        if middle == low:  # the pivot is the least, and there may be many like it
            middle = _partition(terms, low, high, pivot, True)
            if rank < middle:
                for i in range(middle, high):
                    above = min(above, terms[i])
                return pivot, pick(rank + 1 < middle, pivot, above)
        is_below = rank < middle
        low, high, above = (
            pick(is_below, low, middle),
            pick(is_below, middle, high),
            pick(is_below, pivot, above),
        )
    for i in range(low + 1, high):
        carried = terms[i]
        for j in range(low, i):
            terms[j], carried = min(terms[j], carried), max(terms[j], carried)
        terms[i] = carried
    return terms[rank], pick(rank + 1 < high, terms[min(rank + 1, high - 1)], above)


@inline
def _row(job: Selection, position: int) -> int:
    if job.variant.ordered:
        position = _entry_at(job, job.runs.order, clamp(position, job.entries - 1) * job.variant.order_bytes)
    return clamp(position, job.entries - 1) * job.src.entry


@shared
def _first_run(job: Selection, number: int) -> int:
    """Of a slice: the runs are dealt out by their positions."""
    starts, low, high = words_at(job.runs.starts), 0, job.runs.count
    while low < high:
        middle = (low + high) // 2
        is_before = starts[middle] < number * job.split.slice_length
        low, high = pick(is_before, middle + 1, low), pick(is_before, high, middle)
    return pick(number == 0, 0, pick(number == job.split.slices, job.size, low))


def select_in_runs(job: Selection, task: int, worker: int) -> int:
    split, starts = job.split, words_at(job.runs.starts)
    terms = words_at(job.tables.address + worker * job.tables.bytes)
    group, number = divmod(task, split.slices)
    batch, tile = divmod(group, split.tiles)
    left = tile * split.tile_width
    for key in range(_first_run(job, number), _first_run(job, number + 1)):
        start = starts[min(key, job.runs.count)]
        length = clamp(starts[min(key + 1, job.runs.count)] - start, job.tables.capacity)
        for column in range(left, min(left + split.tile_width, job.width)):
            src, count = job.src.address + batch * job.src.batch + column * job.src.column, 0
            for position in range(start, start + length):
                if column == left:
                    prefetch(src + _row(job, position + _ROWS_AHEAD))
                terms[count] = _term(job, src + _row(job, position))
                count += not _is_nan(job, terms[count])
            lower = upper = 0
            if not job.variant.omits_nan and count < length:
                count = -1
            elif within(count - 1, length):
                lower, upper = _select(terms, count, clamp(_rank(job, count), count - 1), job.seed + key)
            out = job.out.address + batch * job.out.batch + key * job.out.entry + column * job.out.column
            _write(job, out, count, lower, upper)
    return 0
