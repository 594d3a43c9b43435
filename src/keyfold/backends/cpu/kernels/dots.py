"""Dot products of rows of the job's `weights` and `src`, whose batch is the heads."""

from typing import Any

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.memory import Span, converted, store
from keyfold.backends.cpu.codegen.primitives import call, line_prefetcher, rarely, words_at
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.emitter import Emitter, state_primitive
from keyfold.backends.cpu.kernels.index import read_keys, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, Job
from keyfold.backends.cpu.kernels.reducers import State
from keyfold.backends.cpu.kernels.states import add_term, identity, short_identity
from keyfold.backends.cpu.kernels.tasks import new_block, new_cursor
from keyfold.core.dtypes import BOOL

_prefetch_vector = line_prefetcher("src_bytes")


def dot_rows(job: Job, task: int, worker: int) -> int:
    variant = job.variant
    cursor = new_cursor()
    start, stop = slice_bounds(job, task)
    cursor.batch, cursor.keys, gathered = 0, new_block(), new_block()
    keys, rows = words_at(cursor.keys), words_at(gathered)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        cursor.first, cursor.rows = first, count
        if read_keys(job, cursor) == BAD:
            return 0
        if variant.gathers:
            call(job.gather.kernel, job.gather, cursor, gathered)
        for i in range(count):
            key, row = keys[i], rows[i] if variant.gathers else first + i
            later = min(i + job.split.rows_ahead, count - 1)
            coming = keys[later], rows[later] if variant.gathers else first + later
            for head in range(job.batch if variant.batched else 1):
                if rarely(key | row < 0):
                    _write_total(job, head, first + i, short_identity(job))
                elif rarely(
                    _write_total(job, head, first + i, _dot(job, head, key, row, coming, short_identity(job)))
                ):
                    _write_total(job, head, first + i, _dot(job, head, key, row, coming, identity(job)))
    return 0


@inline
def _dot(job: Job, head: int, key: int, row: int, coming: tuple[int, int], state: Any) -> Any:
    left, right, column = job.weights, job.src, 0
    next_key, next_row = coming
    while True:
        _prefetch_vector(job, left.address + head * left.batch + next_key * left.entry + column * left.column)
        _prefetch_vector(
            job, right.address + head * right.batch + next_row * right.entry + column * right.column
        )
        state = add_term(job, head, key, row, column, job.width - column, state)
        column += job.variant.lanes
        if not job.variant.wide or column >= job.width:
            return state


@state_primitive("truth")
def _write_total(emit: Emitter, head: Vector, entry: Vector, state: State) -> Vector:
    """Add up the lanes and store that. Gives whether it may have overflowed single precision."""
    while (half := state[0].lanes // 2) > 1:
        state = [plane.section(0, half) + plane.section(half, half) for plane in state]
    if half:
        state = [even + odd for even, odd in (plane.halves() for plane in state)]
    out = emit.variant.out
    assert out
    span = Span(emit.field("out.address").value, emit.offset("out", head, entry, head.alike(0)).value)
    store(emit.builder, out, span, converted([plane + 0.0 for plane in state], out.dtype))
    return ~state[0].is_finite() if emit.variant.single else Vector.constant(emit.builder, False, BOOL, 1)
