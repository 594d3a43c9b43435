"""Running sums: each term is added to its key's slot, which is then written in the term's place."""

import math

from keyfold.backends.cpu.codegen.memory import converted, load, store
from keyfold.backends.cpu.codegen.primitives import prefetch, rarely
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.jobs import Job
from keyfold.backends.cpu.kernels.states import Emitter, clear, prefetch_slot, state_primitive
from keyfold.backends.cpu.kernels.summary import key_at
from keyfold.backends.cpu.kernels.tasks import new_cursor, place_cursor

_ROWS_AHEAD = 16


@state_primitive()
def _add(emit: Emitter, table: Vector, slot: Vector, src: Vector, out: Vector, active: Vector) -> None:
    """`src` and `out` are offsets in bytes."""
    builder, variant, places = emit.builder, emit.variant, emit.slots(table, slot)
    assert variant.src and variant.out
    term = converted(load(builder, variant.src, emit.span("src", src, active)), variant.term)
    sums = emit.reducer.merge([load(builder, *place)[0] for place in places], emit.reducer.lift(term, slot))
    for place, plane in zip(places, sums, strict=True):
        store(builder, *place, [plane])
    if variant.term.inexact:  # which of two NaNs survives an addition is up to the compiler
        sums = [part.is_nan().choose(math.nan, part) for part in sums]
    store(builder, variant.out, emit.span("out", out, active), converted(sums, variant.out.dtype))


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
