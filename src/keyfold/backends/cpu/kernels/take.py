"""The kernels that reduce nothing by key: copies, rows by index, and dot products of pairs of rows."""

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.memory import Span, converted, store
from keyfold.backends.cpu.codegen.primitives import call, prefetch, rarely, words_at
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.index import LINE, read_keys, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, Job
from keyfold.backends.cpu.kernels.reducers import State
from keyfold.backends.cpu.kernels.states import Emitter, add_term, identity, state_primitive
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


def dot_rows(job: Job, task: int, worker: int) -> int:
    """The left rows are the job's `weights`, the right rows its `src`, and the heads its batch."""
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
        else:
            for i in range(count):
                rows[i] = first + i
        for i in range(count):
            later = min(i + AHEAD, count - 1)
            left, right = (
                job.weights.address + keys[later] * job.weights.entry,
                job.src.address + rows[later] * job.src.entry,
            )
            for head in range(job.batch):
                state = identity(job)
                for c in range(0, job.width if keys[i] | rows[i] >= 0 else 0, variant.lanes):
                    for offset in range(0, variant.src_bytes, LINE):
                        prefetch(left + head * job.weights.batch + c * job.weights.column + offset)
                        prefetch(right + head * job.src.batch + c * job.src.column + offset)
                    state = add_term(job, head, keys[i], rows[i], c, job.width - c, state)
                _write_total(job, head, first + i, state)
    return 0


@state_primitive()
def _copy(emit: Emitter, batch: Vector, entry: Vector, row: Vector, column: Vector, active: Vector) -> None:
    emit.put(batch, entry, column, active, emit.read("src", batch, row, column, active))


@state_primitive()
def _write_zeros(emit: Emitter, batch: Vector, entry: Vector, column: Vector, active: Vector) -> None:
    emit.put(batch, entry, column, active, emit.identity())


@state_primitive()
def _write_total(emit: Emitter, head: Vector, entry: Vector, state: State) -> None:
    while state[0].lanes > 1:
        state = [even + odd for even, odd in (plane.halves() for plane in state)]
    out = emit.variant.out
    assert out
    span = Span(emit.field("out.address").value, emit.offset("out", head, entry, head.alike(0)).value)
    store(emit.builder, out, span, converted([plane + 0.0 for plane in state], out.dtype))
