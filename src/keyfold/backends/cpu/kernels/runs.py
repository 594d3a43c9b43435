"""Reduces runs of entries with one key, in registers, and writes each output row once.

A task takes what starts in its slice of the sorted positions. A run is cut, from its own start, into pieces
and those into chunks of FLOAT32_TERMS, so that its bits depend neither on the slices nor on its neighbours.
A run of one chunk is written at once. Chunks are merged in a table; each piece of a longer run has its own.
"""

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.primitives import call, clamp, integer_reader, prefetch, within, words_at
from keyfold.backends.cpu.kernels.jobs import Job, Tile
from keyfold.backends.cpu.kernels.keys import LINE
from keyfold.backends.cpu.kernels.states import (
    add_term,
    identity,
    load_state,
    merge,
    short_identity,
    store_state,
    write,
)
from keyfold.backends.cpu.kernels.tasks import new_tile, place_tile
from keyfold.reductions import FLOAT32_TERMS

_order = integer_reader("order")
_gather = integer_reader("gather")


def reduce_runs(job: Job, task: int, worker: int) -> int:
    folding, runs, tile = job.variant, job.runs, new_tile()
    low = place_tile(job, tile, task) * job.split.slice_length
    high = low + job.split.slice_length
    left, right = tile.column, tile.column + tile.columns
    batches = range(tile.batch, min(tile.batch + job.split.batches, job.batch))
    in_place = job.out.address == job.base.address

    for run in range(max(_first_run_from(job, low) - 1, 0), runs.count):
        start, stop, key = _run(job, run)
        if start >= high:
            break
        length = stop - start
        if not within(key, job.size) or (length == 0 and (in_place or start < low)):
            continue
        first = start if start >= low else low + (start - low) % runs.piece_length
        end = stop if stop <= high else min(stop, high + (start - high) % runs.piece_length)
        while first < end or length == 0:
            last = min(first + FLOAT32_TERMS, stop)
            table, opens = 0, False
            if length > FLOAT32_TERMS:
                table, opens = (
                    _table_of(job, start, length, first, worker),
                    (first - start) % runs.piece_length == 0,
                )
            for batch in batches:
                for c in range(left, right if folding.wide else left + 1, folding.lanes):
                    if not table:
                        _prefetch_output(job, batch, key, c)
                    state = short_identity(job)
                    for position in range(first, last):
                        _prefetch_term(job, batch, position, c)
                        entry = _entry(job, position)
                        state = add_term(job, batch, entry, _row(job, entry), c, right - c, state)
                    if table:
                        slot = batch * job.tables.pitch + c
                        earlier = identity(job) if opens else load_state(job, table, slot)
                        store_state(job, table, slot, merge(job, earlier, state))
                    else:
                        write(job, batch, key, c, right - c, length, state)
            if length == 0:
                break
            first = last
        if length > runs.piece_length:
            job.status.long_runs = 1
        elif length > FLOAT32_TERMS and start >= low:
            _finish_run(job, tile, start, length, key, worker)
    return 0


def finish_long_runs(job: Job, task: int, worker: int) -> int:
    """Merge the pieces of the long runs that start in a task's slice."""
    tile = new_tile()
    low = place_tile(job, tile, task) * job.split.slice_length
    for run in range(_first_run_from(job, low), job.runs.count):
        start, stop, key = _run(job, run)
        if start >= low + job.split.slice_length:
            break
        if stop - start > job.runs.piece_length and within(key, job.size):
            _finish_run(job, tile, start, stop - start, key, worker)
    return 0


@inline
def _first_run_from(job: Job, position: int) -> int:
    starts, low, high = words_at(job.runs.starts), 0, job.runs.count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if starts[middle] < position else (low, middle)
    return low


@inline
def _run(job: Job, run: int) -> tuple[int, int, int]:
    starts = words_at(job.runs.starts)
    stop = clamp(starts[run + 1], job.runs.positions)
    return clamp(starts[run], stop), stop, words_at(job.runs.outputs)[run] if job.runs.outputs else run


@inline
def _table_of(job: Job, start: int, length: int, position: int, worker: int) -> int:
    """The table for the piece at `position`: one of its own, or if the run is one piece, the thread's."""
    piece_length = job.runs.piece_length
    if length > piece_length:
        # Two tables for each piece's length of positions keep the pieces of different runs apart.
        number = 2 * (start // piece_length) + (position - start) // piece_length
    else:
        number = 2 * (job.runs.positions // piece_length + 1) + worker
    return job.tables.address + number * job.tables.bytes


@inline
def _finish_run(job: Job, tile: Tile, start: int, length: int, key: int, worker: int) -> None:
    row = new_tile()
    row.column, row.columns, row.low, row.owned, row.hits = tile.column, tile.columns, key, 1, length
    row.table, row.copies = _table_of(job, start, length, start, worker), -(-length // job.runs.piece_length)
    for batch in range(tile.batch, min(tile.batch + job.split.batches, job.batch)):
        row.batch, row.first = batch, batch * job.tables.pitch + tile.column
        call(job.finish, job, row)


@inline
def _entry(job: Job, position: int) -> int:
    if not job.variant.ordered:
        return position
    return clamp(_order(job, job.runs.order, position * job.variant.order_bytes), job.entries - 1)


@inline
def _row(job: Job, entry: int) -> int:
    if not job.variant.gathers:
        return entry
    return clamp(_gather(job, job.gather.values.address, entry * job.gather.values.entry), job.rows - 1)


@inline
def _prefetch_term(job: Job, batch: int, position: int, column: int) -> None:
    """Ask for the same columns of a later row, and for what will be needed to find the row after that."""
    folding, runs = job.variant, job.runs
    row = _row(job, _entry(job, min(position + runs.lookahead, runs.positions - 1)))
    address = job.src.address + batch * job.src.batch + row * job.src.entry + column * job.src.column
    for offset in range(0, folding.src_bytes, LINE):
        prefetch(address + offset)
    prefetch(address + max(folding.src_bytes - 1, 0))  # rows seldom start on a line
    if folding.ordered and (folding.gathers or folding.weighted):
        entry = _entry(job, min(position + 3 * runs.lookahead, runs.positions - 1))
        if folding.gathers:
            prefetch(job.gather.values.address + entry * job.gather.values.entry)
        if folding.weighted:
            prefetch(job.weights.address + batch * job.weights.batch + entry * job.weights.entry)


@inline
def _prefetch_output(job: Job, batch: int, key: int, column: int) -> None:
    address = job.base.address + batch * job.base.batch + key * job.base.entry + column * job.base.column
    for offset in range(0, job.variant.out_bytes, LINE):
        prefetch(address + offset)
