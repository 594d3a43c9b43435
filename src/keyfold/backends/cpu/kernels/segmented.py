"""Reduces runs of entries with one key, in registers, and writes each output row once.

A task takes what starts in its slice of the sorted positions. A short run, of at most FLOAT32_TERMS terms, is
summed in registers. A long run is cut from its own start into pieces, and those into chunks of that
length, so its bits depend neither on the slices nor on its neighbours. A piece's chunks are merged in a table
of wide states, and a run's tables in order. Wide rows of float32 are summed in that precision, and a chunk
that is then not finite is summed again in float64. So is an exact sum's chunk, with its error, if the
processor says that a plain sum of it was rounded.
"""

from typing import Any

from keyfold.backends.cpu.codegen.flags import clear_flags
from keyfold.backends.cpu.codegen.jit import inline, rolled, shared
from keyfold.backends.cpu.codegen.machine import LINE
from keyfold.backends.cpu.codegen.primitives import (
    call,
    clamp,
    integer_reader,
    line_prefetcher,
    prefetch,
    rarely,
    within,
    words_at,
)
from keyfold.backends.cpu.kernels.finish import prefetch_output
from keyfold.backends.cpu.kernels.jobs import Cursor, Job
from keyfold.backends.cpu.kernels.states import (
    add_term,
    finite_or,
    identity,
    merge_into,
    needs_redo,
    short_identity,
    widened,
    write,
)
from keyfold.backends.cpu.kernels.tasks import new_cursor, note_highest, place_cursor
from keyfold.core.reductions import FLOAT32_TERMS

_order = integer_reader("order")
_gather = integer_reader("gather")
_prefetch_even_lines, _prefetch_odd_lines = (line_prefetcher("src_bytes", first, 2) for first in (0, 1))
OUTPUTS_AHEAD = 8
ASKS_NOTHING, ASKS_CACHE, ASKS_MEMORY = range(3)  # where later rows are prefetched from


@rolled
def reduce_runs(job: Job, task: int, worker: int) -> int:
    variant = job.variant
    cursor = new_cursor()
    low = place_cursor(job, cursor, task) * job.split.slice_length
    strips = range(cursor.column, cursor.column + cursor.columns) if variant.wide else range(1)
    heads = (
        range(cursor.batch, min(cursor.batch + job.split.batches, job.batch)) if variant.wide else range(1)
    )
    run, last = _first_run_from(job, low), _first_run_from(job, low + job.split.slice_length)
    starts, cursor.first = words_at(job.runs.starts), low
    if job.runs.long and run:  # which may reach into this slice
        call(job.runs.long, job, cursor, run - 1, worker)
    stop = clamp(starts[run], job.runs.positions)
    while run < last:
        start, stop = stop, clamp(starts[run + 1], job.runs.positions)
        key = words_at(job.runs.outputs)[run] if variant.lists_keys else run
        if rarely(not within(stop - start - 1, FLOAT32_TERMS)):
            if stop > start:
                if job.runs.long:
                    call(job.runs.long, job, cursor, run, worker)
            elif job.out.address != job.base.address:
                for head in heads:
                    for strip in strips:
                        left, right = _edge(job, strip), _edge(job, strip + 1)
                        write(job, head, key, left, right - left, 0, short_identity(job))
        else:
            coming = _coming_key(job, run) if variant.wide or variant.lists_keys else key + OUTPUTS_AHEAD
            for head in heads:
                for strip in strips:
                    left, right = (
                        (_edge(job, strip), _edge(job, strip + 1)) if variant.wide else (0, job.runs.strip)
                    )
                    prefetch_output(job, head, coming, left)
                    state = _short_chunk(job, head, start, stop, left, right)
                    if rarely(needs_redo(job, state)):
                        if _redo(job, head, start, stop, left, right, key, 0, 0):
                            continue
                        return 0
                    write(job, head, key, left, right - left, max(stop - start, 1), state)
        run += 1
    return 0


@rolled
def reduce_long_run(job: Job, cursor: Cursor, run: int, worker: int) -> int:
    """Those of its pieces that start in the task's slice, if it is long."""
    piece_length, low, high = job.runs.piece_length, cursor.first, cursor.first + job.split.slice_length
    start, stop, key = _run(job, run)
    if stop - start <= FLOAT32_TERMS:
        return 0
    piece = start if start >= low else low + (start - low) % piece_length
    while piece < min(stop, high):
        table = _table_of(job, start, stop - start, piece, worker)
        for first in range(piece, min(piece + piece_length, stop), FLOAT32_TERMS):
            last, opens = min(first + FLOAT32_TERMS, stop), 1 if first == piece else 0
            for head in range(cursor.batch, min(cursor.batch + job.split.batches, job.batch)):
                for strip in range(cursor.column, cursor.column + cursor.columns):
                    left, right = _edge(job, strip), _edge(job, strip + 1)
                    state = _short_chunk(job, head, first, last, left, right)
                    if rarely(needs_redo(job, state)):
                        _redo(job, head, first, last, left, right, key, table, opens)
                        continue
                    merge_into(job, table, head * job.tables.pitch + left, right - left, opens, state)
        piece += piece_length
    if stop - start <= piece_length and start >= low:
        _finish_run(job, cursor, start, stop - start, key, worker)
    return 0


def merge_pieces(job: Job, task: int, worker: int) -> int:
    cursor = new_cursor()
    low = place_cursor(job, cursor, task) * job.split.slice_length
    run, end = _first_run_from(job, low), _first_run_from(job, low + job.split.slice_length)
    while run < end:
        run = _next_long_run(job, run, end - 1, job.runs.piece_length) + 1
        start, stop, key = _run(job, run - 1)
        if stop - start > job.runs.piece_length:
            _finish_run(job, cursor, start, stop - start, key, worker)
    return 0


@rolled
def redo_chunk(
    job: Job, batch: int, start: int, stop: int, left: int, right: int, key: int, table: int, opens: int
) -> int:
    """What the first two kernels do with a chunk. It goes to the `table`, if there is one."""
    short = _short_chunk(job, batch, start, stop, left, right)
    if job.variant.is_flagged and not needs_redo(job, short):
        state = widened(job, short)
    else:
        state = _chunk(job, batch, start, stop, left, right, identity(job))
    if job.variant.single:
        state = finite_or(job, short, state)
    if table:
        merge_into(job, table, batch * job.tables.pitch + left, right - left, opens, state)
    else:
        write(job, batch, key, left, right - left, stop - start, state)
    return 1


@inline
def _redo(
    job: Job, batch: int, start: int, stop: int, left: int, right: int, key: int, table: int, opens: int
) -> int:
    if job.stage:
        return call(job.stage, job, batch, start, stop, left, right, key, table, opens)
    job.status.needs_redo = 1
    return 0


@shared
def _edge(job: Job, strip: int) -> int:
    return strip * job.runs.strip + min(strip, job.runs.wider_strips)


@inline
def _short_chunk(job: Job, batch: int, start: int, stop: int, left: int, right: int) -> Any:
    if job.variant.is_flagged:
        clear_flags()
    return _chunk(job, batch, start, stop, left, right, short_identity(job))


@inline
def _chunk(job: Job, batch: int, start: int, stop: int, column: int, right: int, state: Any) -> Any:
    """Add the terms at one position or more."""
    # A loop for each, since so little work would feel one more test.
    if job.variant.looks_ahead and stop < job.runs.asks_until:
        if job.variant.gathers and not job.runs.asks_for_all:
            return _add_all(job, batch, start, stop, column, right, state, ASKS_CACHE)
        return _add_all(job, batch, start, stop, column, right, state, ASKS_MEMORY)
    return _add_all(job, batch, start, stop, column, right, state, ASKS_NOTHING)


@inline
def _add_all(
    job: Job, batch: int, start: int, stop: int, column: int, right: int, state: Any, asks: int
) -> Any:
    while True:
        if asks != ASKS_NOTHING:
            _prefetch_term(job, batch, start, column, right, asks)
        state = _add(job, batch, start, column, right, state)
        start += 1
        if start == stop:
            return state


@inline
def _add(job: Job, batch: int, position: int, column: int, right: int, state: Any) -> Any:
    entry = _entry(job, position)
    # `gather` has been copied into the order of the runs.
    row = clamp(_gathered(job, position), job.rows - 1) if job.variant.gathers else entry
    return add_term(job, batch, entry, row, column, right - column, state)


@inline
def _coming_key(job: Job, run: int) -> int:
    """An output that will soon be written, where the processor could not guess it."""
    last, starts = job.runs.count - 1, words_at(job.runs.starts)
    if job.variant.lists_keys:
        return words_at(job.runs.outputs)[min(run + (1 if job.variant.wide else OUTPUTS_AHEAD), last)]
    coming = run + 1
    while coming < min(last, run + 64) and starts[coming] == starts[coming + 1]:
        coming += 1
    return coming


@shared
def _first_run_from(job: Job, position: int) -> int:
    starts, low, high = words_at(job.runs.starts), 0, job.runs.count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if starts[middle] < position else (low, middle)
    return low


@shared
def _next_long_run(job: Job, run: int, last: int, short: int) -> int:
    starts = words_at(job.runs.starts)
    while run < last and starts[run + 1] - starts[run] <= short:
        run += 1
    return run


@shared
def _run(job: Job, run: int) -> tuple[int, int, int]:
    starts = words_at(job.runs.starts)
    stop = clamp(starts[run + 1], job.runs.positions)
    return clamp(starts[run], stop), stop, words_at(job.runs.outputs)[run] if job.runs.outputs else run


@shared
def _table_of(job: Job, start: int, length: int, position: int, worker: int) -> int:
    """The table for the piece at `position`: one of its own, or if the run is one piece, the thread's."""
    piece_length = job.runs.piece_length
    if length > piece_length:
        # Two tables for each piece's length of positions keep the pieces of different runs apart.
        number = 2 * (start // piece_length) + (position - start) // piece_length
    else:
        number = 2 * (job.runs.positions // piece_length + 1) + worker
    return job.tables.address + number * job.tables.bytes


@shared
def _finish_run(job: Job, cursor: Cursor, start: int, length: int, key: int, worker: int) -> None:
    row = new_cursor()
    left, right = _edge(job, cursor.column), _edge(job, cursor.column + cursor.columns)
    row.column, row.columns, row.low, row.owned, row.hits = left, right - left, key, 1, length
    row.table, row.copies = _table_of(job, start, length, start, worker), -(-length // job.runs.piece_length)
    for batch in range(cursor.batch, min(cursor.batch + job.split.batches, job.batch)):
        row.batch, row.first = batch, batch * job.tables.pitch + left
        call(job.finish, job, row)


@inline
def _entry(job: Job, position: int) -> int:
    if not job.variant.ordered:
        return position
    return clamp(_order(job, job.runs.order, position * job.variant.order_bytes), job.entries - 1)


@inline
def _gathered(job: Job, position: int) -> int:
    return _gather(
        job, job.gather.values.address, position * (job.variant.gather_bytes or job.gather.values.entry)
    )


@inline
def _prefetch_term(job: Job, batch: int, position: int, column: int, right: int, asks: int) -> None:
    """Ask for the same columns of a later row, and for the weight of the row after that."""
    variant = job.variant
    runs = job.runs
    later = position + runs.lookahead
    row = _gathered(job, later) if variant.gathers else _entry(job, later)
    address = job.src.address + batch * job.src.batch + row * job.src.entry + column * job.src.column
    _prefetch_even_lines(job, address)
    if asks == ASKS_MEMORY or not variant.src_bytes:
        _prefetch_odd_lines(job, address)
        # Asking twice for a line takes as long as asking for another.
        straddles = (job.src.address | job.src.entry) & LINE - 1
        if not variant.src_bytes or ((variant.ordered or variant.gathers) and straddles):
            prefetch(address + (right - column - 1) * job.src.column)
    if variant.ordered and variant.weighted and (asks == ASKS_MEMORY or variant.weights_bytes > 0):
        entry = _order(job, runs.order, (later + runs.lookahead) * variant.order_bytes)
        prefetch(job.weights.address + batch * job.weights.batch + entry * job.weights.entry)


def find_longest_run(job: Job, task: int, worker: int) -> int:
    starts, share, longest = words_at(job.runs.starts), job.runs.count // job.status.tasks + 1, 0
    for run in range(task * share, min(task * share + share, job.runs.count)):
        longest = max(
            longest, clamp(starts[run + 1], job.runs.positions) - clamp(starts[run], job.runs.positions)
        )
    note_highest(job.status, longest)
    return 0
