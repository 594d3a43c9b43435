"""Reduces single numbers by one index, in a single loop. It gives the bits of `reduce_stream`.

So little is done for each entry that staging would take as long again, and would keep memory idle meanwhile.
The loop runs along a line: a row of a tile, or with one column a block of entries. The plan sets the column
strides to suit.
"""

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.primitives import integer_reader, pick, prefetch, rarely, within
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, SPARE_ROWS, Job, Tile
from keyfold.backends.cpu.kernels.keys import key_of, slice_bounds
from keyfold.backends.cpu.kernels.states import (
    add_term,
    load_state,
    merge,
    prefetch_slot,
    short_identity,
    store_state,
    write,
)
from keyfold.backends.cpu.kernels.table import NO_KEY, close_table, follow_hot_key, open_table
from keyfold.backends.cpu.kernels.tasks import new_tile, place_tile

_value = integer_reader("keys")
STREAM_AHEAD = 512  # entries
OUTPUTS_AHEAD, SLOTS_AHEAD = 32, 192


def reduce_scalars(job: Job, task: int, worker: int) -> int:
    folding = job.variant
    index, tile = job.reader.values, new_tile()
    start, stop = slice_bounds(job, place_tile(job, tile, task))
    open_table(job, tile, task, worker)
    corner = index.address + tile.batch * index.batch
    # Values below this are keys as they stand. It rises with the highest key, which so costs nothing to find.
    limit = job.status.highest + 1
    for first in range(start, stop, 1 if folding.elementwise else BLOCK):
        if folding.elementwise:
            entry, left, right = first, tile.column, tile.column + tile.columns
        else:
            entry, left, right = 0, first, min(first + BLOCK, stop)
        line = corner + entry * index.entry
        if folding.spreads and right - left == BLOCK:
            voters = _key(job, line, left), _key(job, line, left + BLOCK // 2), _key(job, line, right - 1)
            follow_hot_key(job, tile, *voters)
        # Twice, so that the usual loop is compiled without the test for a hot key.
        if folding.spreads and tile.hot != NO_KEY:
            limit = _add_line(job, tile, line, entry, left, right, limit, True)
        else:
            limit = _add_line(job, tile, line, entry, left, right, limit, False)
        if job.status.bad:
            return 0
    if folding.replicates:
        _merge_replicas(job, tile.table)
    close_table(job, tile, limit - 1)
    return 0


@inline
def _read(job: Job, line: int, column: int) -> int:
    return _value(job, line, column * (job.variant.index_bytes or job.reader.values.column))


@inline
def _key(job: Job, line: int, column: int) -> int:
    return key_of(job.reader, _read(job, line, column), job.variant.wraps, job.variant.ignores)


@inline
def _add_line(
    job: Job, tile: Tile, line: int, entry: int, left: int, right: int, limit: int, is_hot: bool
) -> int:
    folding = job.variant
    src = job.src.address + tile.batch * job.src.batch + entry * job.src.entry
    src_ahead, index_ahead = src + STREAM_AHEAD * folding.src_bytes, line + STREAM_AHEAD * folding.index_bytes
    if folding.elementwise:
        rows = job.split.rows_ahead
        src_ahead, index_ahead = src + rows * job.src.entry, line + rows * job.reader.values.entry
    base_ahead = job.base.address + (tile.batch + folding.direct) * job.base.batch
    place = tile.table, tile.batch, entry, left, tile.hot if is_hot else NO_KEY, tile.owned + 1
    for group in range(left, right, SPARE_ROWS):
        # A late index makes the processor guess, often wrongly, that an addition needs no earlier one.
        prefetch(index_ahead + group * folding.index_bytes)
        if folding.src_bytes:
            prefetch(src_ahead + group * folding.src_bytes)
        if folding.revisits:
            prefetch(base_ahead + min(group, job.size) * job.base.entry)
        # The processor overlaps so short a loop's misses by itself, unless they are few and go to memory.
        if folding.looks_ahead and (folding.direct or is_hot):
            _prefetch_slots(job, tile, line, group, right if folding.elementwise else job.entries)
        done = 0
        if group + SPARE_ROWS <= right:
            for turn in range(SPARE_ROWS):
                key = _read(job, line, group + turn)
                if rarely(not within(key, limit)):
                    break
                _add(job, place, key, group + turn, turn, is_hot)
                done += 1
        if rarely(done < SPARE_ROWS):
            for turn in range(done, min(SPARE_ROWS, right - group)):
                key = _key(job, line, group + turn)
                if key >= 0:
                    limit = max(limit, key + 1)
                    _add(job, place, key, group + turn, turn, is_hot)
                elif key == BAD:
                    job.status.bad = 1
    return limit


@inline
def _prefetch_slots(job: Job, tile: Tile, line: int, group: int, stop: int) -> None:
    folding = job.variant
    first = group + (OUTPUTS_AHEAD if folding.direct else SLOTS_AHEAD)
    if first + SPARE_ROWS <= stop:
        for turn in range(SPARE_ROWS):
            key, column = _read(job, line, first + turn), first + turn if folding.elementwise else 0
            if folding.direct:
                prefetch(
                    job.out.address
                    + tile.batch * job.out.batch
                    + key * job.out.entry
                    + column * job.out.column
                )
            else:
                prefetch_slot(job, tile.table, key)


@inline
def _add(job: Job, place: tuple[int, ...], key: int, column: int, turn: int, is_hot: bool) -> None:
    folding = job.variant
    table, batch, entry, left, hot, spares = place
    if folding.direct:
        state = add_term(job, batch, entry, entry, column, 1, short_identity(job))
        write(job, batch, key, column if folding.elementwise else 0, 1, 1, state)
    else:
        if folding.elementwise:
            slot = key * job.tables.pitch + column - left
        elif folding.replicates:
            slot = key * SPARE_ROWS + turn
        else:
            slot = pick(key == hot, spares + turn, key) if is_hot else key
        store_state(
            job, table, slot, add_term(job, batch, entry, entry, column, 1, load_state(job, table, slot))
        )


@inline
def _merge_replicas(job: Job, table: int) -> None:
    for key in range(job.size):
        state = load_state(job, table, key * SPARE_ROWS)
        for turn in range(1, SPARE_ROWS):
            state = merge(job, state, load_state(job, table, key * SPARE_ROWS + turn))
        store_state(job, table, key, state)
