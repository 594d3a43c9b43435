"""Running sums: each term is added to its key's slot, which is then written in the term's place."""

import math

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.memory import Access, Number, Span, converted, load, store
from keyfold.backends.cpu.codegen.primitives import prefetch, rarely
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.emitter import Emitter, state_primitive
from keyfold.backends.cpu.kernels.jobs import Job
from keyfold.backends.cpu.kernels.states import clear, prefetch_slot
from keyfold.backends.cpu.kernels.summary import key_at, plain_keys
from keyfold.backends.cpu.kernels.tasks import new_cursor, place_cursor
from keyfold.core.dtypes import INT64

_ROWS_AHEAD, _SLOTS_AHEAD, _TERMS_AHEAD = 16, 32, 256
_LINE = 8  # single numbers that are checked, finished and written together


def _added(emit: Emitter, table: Vector, slot: Vector, src: Span) -> Number:
    """The slot's sum, once the term is in it."""
    builder, variant, places = emit.builder, emit.variant, emit.slots(table, slot)
    assert variant.src
    term = converted(load(builder, variant.src, src), variant.term)
    sums = emit.reducer.merge([load(builder, *place)[0] for place in places], emit.reducer.lift(term, slot))
    for place, plane in zip(places, sums, strict=True):
        store(builder, *place, [plane])
    return sums


def _write(emit: Emitter, out: Span, sums: Number) -> None:
    assert emit.variant.out
    if emit.variant.term.inexact:  # which of two NaNs survives an addition is up to the compiler
        sums = [part.is_nan().choose(math.nan, part) for part in sums]
    store(emit.builder, emit.variant.out, out, converted(sums, emit.variant.out.dtype))


@state_primitive()
def _add(emit: Emitter, table: Vector, slot: Vector, src: Vector, out: Vector, active: Vector) -> None:
    """`src` and `out` are offsets in bytes."""
    _write(emit, emit.span("out", out, active), _added(emit, table, slot, emit.span("src", src, active)))


def _line(emit: Emitter, array: str, access: Access | None, offset: Vector, first: Vector) -> list[Span]:
    """The place of each entry of the line that starts at `first`."""
    assert access
    address, stride = emit.field(f"{array}.address"), emit.field(f"{array}.entry")
    stride = stride.alike(access.dtype.itemsize) if access.step == "unit" else stride
    start = offset + first * stride
    return [Span(address.value, (start + stride * i).value, 1, stride.value) for i in range(_LINE)]


def _key_line(emit: Emitter, first: Vector) -> list[Span]:
    return _line(emit, "reader.values", emit.variant.keys, first.alike(0), first)


def _keys(emit: Emitter, span: Span) -> Vector:
    assert emit.variant.keys
    return convert(load(emit.builder, emit.variant.keys, span)[0], INT64)


@state_primitive("truth")
def _is_plain_line(emit: Emitter, first: Vector, limit: Vector) -> Vector:
    keys = _keys(emit, _key_line(emit, first)[0]._replace(lanes=_LINE))
    return ~((keys | limit.repeated(_LINE) - 1 - keys) < 0).anywhere(_LINE)


@state_primitive()
def _add_line(emit: Emitter, table: Vector, first: Vector, src: Vector, out: Vector) -> None:
    """`src` and `out` are the offsets of entry 0."""
    pairs = zip(_key_line(emit, first), _line(emit, "src", emit.variant.src, src, first), strict=True)
    sums = [_added(emit, table, _keys(emit, key), term) for key, term in pairs]
    whole = _line(emit, "out", emit.variant.out, out, first)[0]._replace(lanes=_LINE)
    _write(emit, whole, [Vector.of(part) for part in zip(*sums, strict=True)])


@state_primitive()
def _prefetch_slots(emit: Emitter, table: Vector, first: Vector) -> None:
    for key in _key_line(emit, first):
        for _, slot in emit.slots(table, _keys(emit, key)):
            prefetch(emit.builder, (), emit.builder.add(slot.address, slot.offset))


@state_primitive()
def _write_zeros(emit: Emitter, out: Vector, active: Vector) -> None:
    assert emit.variant.out
    zeros = converted([emit.constant(0, emit.planes[0])], emit.variant.out.dtype)
    store(emit.builder, emit.variant.out, emit.span("out", out, active), zeros)


def sum_along(job: Job, task: int, worker: int) -> int:
    """A tile of columns. To sum from the end, the launch turns the arrays around."""
    variant, cursor = job.variant, new_cursor()
    place_cursor(job, cursor, task)
    table, columns = job.tables.address + worker * job.tables.bytes, cursor.columns
    pitch = job.tables.pitch if variant.wide else variant.lanes
    src = cursor.batch * job.src.batch + cursor.column * job.src.column
    out = cursor.batch * job.out.batch + cursor.column * job.out.column
    clear(job, table, job.tables.capacity)
    for entry in range(job.entries):
        if variant.looks_ahead:
            prefetch(job.src.address + src + _ROWS_AHEAD * job.src.entry)
            ahead = key_at(job, min(entry + _ROWS_AHEAD, job.entries - 1)) * pitch
            for c in range(0, columns if variant.wide else 1, variant.lanes):
                prefetch_slot(job, table, ahead + c)
        key = key_at(job, entry)
        for c in range(0, columns if variant.wide else 1, variant.lanes):
            if rarely(key == job.size):
                _write_zeros(job, out + c * job.out.column, columns - c)
            else:
                _add(
                    job,
                    table,
                    key * pitch + c,
                    src + c * job.src.column,
                    out + c * job.out.column,
                    columns - c,
                )
        src, out = src + job.src.entry, out + job.out.entry
    return 0


def sum_numbers(job: Job, task: int, worker: int) -> int:
    """One fiber. The variant's steps are those between entries."""
    table, keys, limit = job.tables.address + worker * job.tables.bytes, job.reader.values, plain_keys(job)
    src, out = task * job.src.batch, task * job.out.batch
    clear(job, table, job.tables.capacity)
    for first in range(0, job.entries, _LINE):
        prefetch(job.src.address + src + (first + _TERMS_AHEAD) * job.src.entry)
        prefetch(job.out.address + out + (first + _TERMS_AHEAD) * job.out.entry)
        prefetch(keys.address + (first + _TERMS_AHEAD) * keys.entry)
        if job.variant.looks_ahead and first + _SLOTS_AHEAD + _LINE <= job.entries:
            _prefetch_slots(job, table, first + _SLOTS_AHEAD)
        if rarely(first + _LINE > job.entries or not _is_plain_line(job, first, limit)):
            for entry in range(first, min(first + _LINE, job.entries)):
                key = key_at(job, entry)
                if key == job.size:
                    _write_zeros(job, out + entry * job.out.entry, 1)
                else:
                    _add(job, table, key, src + entry * job.src.entry, out + entry * job.out.entry, 1)
        else:
            _add_line(job, table, first, src, out)
    return 0
