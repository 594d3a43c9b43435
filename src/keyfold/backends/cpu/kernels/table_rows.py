"""Reduces entries in the order in which they come, without sorting.

A task reads a block of keys, stages it (maps each key to a slot) and adds each term to its slot. A slot
is in a dense private table, in a table behind a hash map, or directly in the output.
"""

from typing import NamedTuple

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.primitives import call, clamp, pick, prefetch, within, words_at
from keyfold.backends.cpu.kernels.hashing import clear_map, number_of
from keyfold.backends.cpu.kernels.index import prefetch_bytes, read_keys, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, SPARE_ROWS, Job, Tile
from keyfold.backends.cpu.kernels.states import (
    add_term,
    load_state,
    prefetch_slot,
    short_identity,
    store_state,
    write_at,
)
from keyfold.backends.cpu.kernels.table import close_table, follow_hot_key, open_table
from keyfold.backends.cpu.kernels.tasks import new_block, new_tile, place_tile

NO_SLOT = -(2**63)
SLOTS_AHEAD = 16
ROWS_AHEAD = 32


class Staging(NamedTuple):
    elementwise: bool
    filters: bool
    hashes: bool
    direct: bool


def reduce_stream(job: Job, task: int, worker: int) -> int:
    folding = job.variant
    index, tile = job.reader.values, new_tile()
    start, stop = slice_bounds(job, place_tile(job, tile, task))
    open_table(job, tile, task, worker)
    tile.keys, tile.picked, gathered = new_block(), new_block(), new_block()
    slots, picked, rows = words_at(tile.keys), words_at(tile.picked), words_at(gathered)
    table, batch, left, columns = tile.table, tile.batch, tile.column, tile.columns
    corner, right = (
        job.src.address + batch * job.src.batch,
        left + (columns if folding.wide else folding.lanes),
    )
    if folding.hashes:
        clear_map(table + job.tables.hash_offset, job.tables.hash_bits)

    highest = -1
    step = BLOCK // columns if folding.elementwise else BLOCK
    for first in range(start, stop, step):
        tile.first, tile.rows = first, min(step, stop - first)
        seen = read_keys(job, tile)
        if seen == BAD:
            return 0
        highest = max(highest, seen)
        if folding.gathers:
            call(job.gather.kernel, job.gather, tile, gathered)
        if folding.spreads and tile.rows == BLOCK:
            follow_hot_key(job, tile, slots[0], slots[BLOCK // 2], slots[BLOCK - 1])
        count = call(job.stage, job, tile)
        if folding.looks_ahead and folding.lanes == 1:  # the lines of a whole block fit the first cache
            for staged in range(count * columns if folding.elementwise else count):
                _prefetch_slot(job, table, slots[staged], 0)
        for staged in range(count):
            i = picked[staged] if folding.filters else staged
            entry, later = first + i, min(staged + SLOTS_AHEAD, count - 1)
            row = clamp(rows[i], job.rows - 1) if folding.gathers else entry
            if folding.lanes > 1:  # otherwise the loop is too short to hide the cost of asking
                coming = picked[later] if folding.filters else later if folding.gathers else i + ROWS_AHEAD
                coming = rows[coming] if folding.gathers else first + coming
                prefetch_bytes(
                    corner + coming * job.src.entry, left, right, folding.src_bytes // folding.lanes
                )
                prefetch(index.address + batch * index.batch + (entry + BLOCK) * index.entry)
            for c in range(0, columns if folding.wide else 1, folding.lanes):
                slot, along = (slots[staged * columns + c], 0) if folding.elementwise else (slots[staged], c)
                if folding.looks_ahead and folding.lanes > 1:
                    _prefetch_slot(job, table, slots[later], along)
                if not folding.direct:
                    state = load_state(job, table, slot + along)
                    state = add_term(job, batch, entry, row, left + c, columns - c, state)
                    store_state(job, table, slot + along, state)
                elif slot != NO_SLOT:
                    state = add_term(job, batch, entry, row, left + c, columns - c, short_identity(job))
                    write_at(job, slot + along * job.out.column, columns - c, 1, state)
    close_table(job, tile, highest)
    return 0


@inline
def _prefetch_slot(job: Job, table: int, slot: int, along: int) -> None:
    if job.variant.direct:
        prefetch(job.out.address + slot + along * job.out.column)
    else:
        prefetch_slot(job, table, slot + along)


def stage(job: Job, tile: Tile) -> int:
    """Turn the block's keys into slots, and return how many rows of it remain. The variant is a `Staging`.

    Direct slots, and the names in a hash map, are offsets into the output. Behind a map, row 0 takes the
    entries that are not wanted.
    """
    staging = job.variant
    pitch = job.tables.pitch
    slots, picked = words_at(tile.keys), words_at(tile.picked)
    low, owned, hot, rows = tile.low, tile.owned, tile.hot, tile.rows
    if staging.filters:
        kept = 0
        for i in range(rows):
            key = slots[i]
            slots[kept], picked[kept] = key, i
            kept += within(key - low, owned)
        rows = kept
    lines, length = (rows, tile.columns) if staging.elementwise else (1, rows)
    corner = tile.batch * job.out.batch + tile.column * job.out.column
    for line in range(lines):
        keys = words_at(tile.keys + 8 * line * length)
        for i in range(length):
            key, column = keys[i], i if staging.elementwise else 0
            if staging.direct or staging.hashes:
                keys[i] = pick(key < 0, NO_SLOT, corner + key * job.out.entry + column * job.out.column)
            elif staging.elementwise:
                keys[i] = clamp(key, owned) * pitch + column
            else:
                spare = owned + 1 + ((picked[i] if staging.filters else i) & SPARE_ROWS - 1)
                keys[i] = pick(key == hot, spare, clamp(key - low, owned)) * pitch
    if staging.hashes:
        used, names = tile.used, tile.table + job.tables.hash_offset
        for i in range(lines * length):
            if slots[i] == NO_SLOT:
                slots[i] = 0
            else:
                number = number_of(names, job.tables.hash_bits, slots[i], used)
                used = max(used, number + 1)
                prefetch(job.out.address + slots[i])
                slots[i] = (number + 1) * pitch
        tile.used = used
    return rows
