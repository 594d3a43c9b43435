"""Reduces entries in the order in which they come, without sorting.

A task reads a block of keys, stages it (maps each key to a slot) and adds each term to its slot. A slot
is in a dense private table, in a table behind a hash map, or directly in the output.
"""

from typing import NamedTuple

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.primitives import call, clamp, pick, prefetch, within, words_at
from keyfold.backends.cpu.kernels.hashing import clear_map, number_of
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, SPARE_ROWS, Job, Tile
from keyfold.backends.cpu.kernels.keys import LINE, ROWS_AHEAD, read_keys, slice_bounds
from keyfold.backends.cpu.kernels.states import (
    add_term,
    clear,
    identity,
    load_state,
    merge,
    store_state,
    write_at,
)
from keyfold.backends.cpu.kernels.tasks import new_block, new_tile, note_highest, place_tile

NO_SLOT = -(2**63)
NO_KEY = BAD  # never staged, so it can stand for "no hot key"


class Staging(NamedTuple):
    elementwise: bool
    filters: bool
    hashes: bool
    direct: bool


def reduce_stream(job: Job, task: int, worker: int) -> int:
    folding, tables, tile = job.variant, job.tables, new_tile()
    start, stop = slice_bounds(job, place_tile(job, tile, task))
    # The tables of several slices are kept, to be merged by `finish_slices`.
    table = tile.table = tables.address + (task if job.split.slices > 1 else worker) * tables.bytes
    tile.keys, tile.picked, tile.hot, tile.used = new_block(), new_block(), NO_KEY, 0
    gathered = new_block()
    slots, picked, rows = words_at(tile.keys), words_at(tile.picked), words_at(gathered)
    batch, left, columns = tile.batch, tile.column, tile.columns
    spreads = not (folding.wide or folding.hashes or folding.direct)
    if folding.hashes:
        clear_map(table + tables.hash_offset, tables.hash_bits)
    if not folding.direct:
        clear(job, table, tables.capacity)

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
        if spreads and tile.rows == BLOCK and tile.hot != slots[0] == slots[BLOCK // 3] == slots[BLOCK - 1]:
            _gather_hot(job, tile)
            tile.hot = slots[0]
        for staged in range(call(job.stage, job, tile)):
            i = picked[staged] if folding.filters else staged
            row = clamp(rows[i], job.rows - 1) if folding.gathers else first + i
            for c in range(0, columns if folding.wide else 1, folding.lanes):
                slot = slots[staged * columns + c] if folding.elementwise else slots[staged]
                if folding.direct:
                    if slot != NO_SLOT:
                        state = add_term(job, batch, first + i, row, left + c, columns - c, identity(job))
                        write_at(
                            job,
                            slot if folding.elementwise else slot + c * job.out.column,
                            columns - c,
                            1,
                            state,
                        )
                else:
                    slot += 0 if folding.elementwise else c
                    state = add_term(
                        job, batch, first + i, row, left + c, columns - c, load_state(job, table, slot)
                    )
                    store_state(job, table, slot, state)

    if spreads:
        _gather_hot(job, tile)
    if highest > job.status.highest:
        note_highest(job.status, highest)
    if job.split.slices == 1 and not folding.direct:
        tile.first, tile.copies = 0, 1
        call(job.finish, job, tile)
    return 0


@inline
def _gather_hot(job: Job, tile: Tile) -> None:
    """Move what the spare rows hold to the hot key's own row."""
    if tile.hot != NO_KEY:
        home = clamp(tile.hot - tile.low, tile.owned) * job.tables.pitch
        state = load_state(job, tile.table, home)
        for spare in range(tile.owned + 1, tile.owned + 1 + SPARE_ROWS):
            state = merge(job, state, load_state(job, tile.table, spare * job.tables.pitch))
            store_state(job, tile.table, spare * job.tables.pitch, identity(job))
        store_state(job, tile.table, home, state)


def stage(job: Job, tile: Tile) -> int:
    """Turn the block's keys into slots, and return how many rows of it remain. The variant is a `Staging`.

    A table's row `owned` (behind a hash map, row 0) takes the entries that are not wanted, which spares a
    branch. Direct slots, and the names in a hash map, are offsets into the output.
    """
    staging, pitch = job.variant, job.tables.pitch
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
        if staging.elementwise and 0 < job.src.column <= 16:
            ahead = tile.batch * job.src.batch + (tile.first + line + ROWS_AHEAD) * job.src.entry
            for offset in range(
                tile.column * job.src.column, (tile.column + length) * job.src.column + LINE - 1, LINE
            ):
                prefetch(job.src.address + ahead + offset)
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
                slots[i] = (number + 1) * pitch
        tile.used = used
    return rows
