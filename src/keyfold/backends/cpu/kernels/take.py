"""Copies rows, in their own order or by an index."""

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.machine import LINE
from keyfold.backends.cpu.codegen.primitives import prefetch, rarely, words_at
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.emitter import Emitter, state_primitive
from keyfold.backends.cpu.kernels.index import read_keys, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, Job
from keyfold.backends.cpu.kernels.tasks import new_block, new_cursor, place_cursor

AHEAD = 16  # rows


def copy_rows(job: Job, task: int, worker: int) -> int:
    cursor = new_cursor()
    start, stop = slice_bounds(job, place_cursor(job, cursor, task))
    batch, left, right = cursor.batch, cursor.column, cursor.column + cursor.columns
    for row in range(start, stop):
        for c in range(left, right, job.variant.lanes):
            _copy(job, batch, row, row, c, right - c)
    return 0


def take_rows(job: Job, task: int, worker: int) -> int:
    variant = job.variant
    cursor = new_cursor()
    start, stop = slice_bounds(job, place_cursor(job, cursor, task))
    cursor.keys = new_block()
    keys, batch, left, columns = words_at(cursor.keys), cursor.batch, cursor.column, cursor.columns
    corner = job.src.address + batch * job.src.batch + left * job.src.column
    step = BLOCK // columns if variant.elementwise else BLOCK
    for first in range(start, stop, step):
        rows = min(step, stop - first)
        cursor.first, cursor.rows = first, rows
        if read_keys(job, cursor) == BAD:
            return 0
        if not variant.wide and variant.src_bytes <= LINE and job.split.looks_ahead:
            for i in range(rows):  # the lines of a whole block fit the first cache
                prefetch(corner + keys[i] * job.src.entry)
                if variant.src_bytes > 8:  # rows seldom start on a line
                    prefetch(corner + keys[i] * job.src.entry + variant.src_bytes - 1)
        for i in range(rows):
            if not variant.wide:
                if variant.src_bytes > LINE and job.split.looks_ahead:
                    _prefetch_row(job, corner + keys[min(i + AHEAD, rows - 1)] * job.src.entry)
                _take(job, batch, first + i, keys[i], left)
                continue
            for c in range(0, columns, variant.lanes):
                if not variant.elementwise and job.split.looks_ahead:
                    _prefetch_row(
                        job, corner + keys[min(i + AHEAD, rows - 1)] * job.src.entry + c * job.src.column
                    )
                key = keys[i * columns + c] if variant.elementwise else keys[i]
                # The last vector overlaps the one before.
                _take(job, batch, first + i, key, min(left + c, job.width - variant.lanes))
    return 0


@inline
def _take(job: Job, batch: int, entry: int, key: int, column: int) -> None:
    if rarely(key < 0):
        _write_zeros(job, batch, entry, column, job.variant.lanes)
    else:
        _copy(job, batch, entry, key, column, job.variant.lanes)


@inline
def _prefetch_row(job: Job, address: int) -> None:
    for offset in range(0, job.variant.src_bytes + 1, LINE):
        prefetch(address + offset)


@state_primitive()
def _copy(emit: Emitter, batch: Vector, entry: Vector, row: Vector, column: Vector, active: Vector) -> None:
    emit.put(batch, entry, column, active, emit.read("src", batch, row, column, active))


@state_primitive()
def _write_zeros(emit: Emitter, batch: Vector, entry: Vector, column: Vector, active: Vector) -> None:
    emit.put(batch, entry, column, active, emit.identity())
