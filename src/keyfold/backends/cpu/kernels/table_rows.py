"""Reduces entries in the order in which they come, without sorting.

A task reads a block of keys, stages it (maps each key to a slot) and adds each term to its slot. A slot
is in a dense private table, in a table behind a hash map, or directly in the output.
"""

from typing import NamedTuple

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.primitives import call, clamp, pick, prefetch, stack_words, words_at
from keyfold.backends.cpu.kernels.hashing import clear_map, number_of
from keyfold.backends.cpu.kernels.index import prefetch_bytes, read_keys, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, SPARE_ROWS, Cursor, Job
from keyfold.backends.cpu.kernels.owners import GROUP
from keyfold.backends.cpu.kernels.states import (
    add_term,
    add_to_slot,
    prefetch_slot,
    short_identity,
    write_at,
)
from keyfold.backends.cpu.kernels.table import close_table, follow_hot_key, open_table
from keyfold.backends.cpu.kernels.tasks import new_block, new_cursor, place_cursor

NO_SLOT = -(2**63)
SLOTS_AHEAD = 16
ROWS_AHEAD = 32
_new_places = stack_words(BLOCK + GROUP)


class Staging(NamedTuple):
    elementwise: bool
    filters: bool
    hashes: bool
    direct: bool


def reduce_rows(job: Job, task: int, worker: int) -> int:
    variant = job.variant
    index, cursor = job.reader.values, new_cursor()
    start, stop = slice_bounds(job, place_cursor(job, cursor, task))
    open_table(job, cursor, task, worker)
    cursor.keys, cursor.picked, gathered = new_block(), _new_places(), new_block()
    slots, picked, rows = words_at(cursor.keys), words_at(cursor.picked), words_at(gathered)
    table, batch, left, columns = cursor.table, cursor.batch, cursor.column, cursor.columns
    corner, right = (
        job.src.address + batch * job.src.batch,
        left + (columns if variant.wide else variant.lanes),
    )
    if variant.hashes:
        clear_map(table + job.tables.hash_offset, job.tables.hash_bits)

    highest = -1
    step = BLOCK // columns if variant.elementwise else BLOCK
    for first in range(start, stop, step):
        cursor.first, cursor.rows = first, min(step, stop - first)
        if variant.gathers:
            call(job.gather.kernel, job.gather, cursor, gathered)
        is_whole = cursor.rows == BLOCK
        if variant.filters:
            if variant.has_spares and is_whole:
                voters = call(job.key_at, job, cursor, 0), call(job.key_at, job, cursor, BLOCK // 2)
                follow_hot_key(job, cursor, *voters, call(job.key_at, job, cursor, BLOCK - 1))
            cursor.rows = call(job.pick, job, cursor)
        else:
            seen = read_keys(job, cursor)
            if seen == BAD:
                return 0
            highest = max(highest, seen)
            if variant.has_spares and is_whole:
                follow_hot_key(job, cursor, slots[0], slots[BLOCK // 2], slots[BLOCK - 1])
        count = cursor.rows
        call(job.stage, job, cursor)
        if variant.looks_ahead and variant.lanes == 1:  # the lines of a whole block fit the first cache
            for staged in range(count * columns if variant.elementwise else count):
                _prefetch_slot(job, table, slots[staged], 0)
        for staged in range(count):
            i = picked[staged] if variant.filters else staged
            entry, later = first + i, min(staged + SLOTS_AHEAD, count - 1)
            row = clamp(rows[i], job.rows - 1) if variant.gathers else entry
            if variant.lanes > 1:  # otherwise the loop is too short to hide the cost of asking
                coming = picked[later] if variant.filters else later if variant.gathers else i + ROWS_AHEAD
                coming = rows[coming] if variant.gathers else first + coming
                prefetch_bytes(
                    corner + coming * job.src.entry, left, right, variant.src_bytes // variant.lanes
                )
                if not variant.filters:
                    prefetch(index.address + batch * index.batch + (entry + BLOCK) * index.entry)
            for c in range(0, columns if variant.wide else 1, variant.lanes):
                slot, along = (slots[staged * columns + c], 0) if variant.elementwise else (slots[staged], c)
                if variant.looks_ahead and variant.lanes > 1:
                    _prefetch_slot(job, table, slots[later], along)
                if not variant.direct:
                    add_to_slot(job, table, slot + along, batch, entry, row, left + c, columns - c)
                elif slot != NO_SLOT:
                    state = add_term(job, batch, entry, row, left + c, columns - c, short_identity(job))
                    write_at(job, slot + along * job.out.column, columns - c, 1, state)
    close_table(job, cursor, highest)
    return 0


@inline
def _prefetch_slot(job: Job, table: int, slot: int, along: int) -> None:
    if job.variant.direct:
        prefetch(job.out.address + slot + along * job.out.column)
    else:
        prefetch_slot(job, table, slot + along)


def stage(job: Job, cursor: Cursor) -> int:
    """Turn the block's keys into slots. The variant is a `Staging`.

    Direct slots, and the names in a hash map, are offsets into the output. Behind a map, row 0 takes the
    entries that are not wanted.
    """
    staging = job.variant
    pitch = job.tables.pitch
    slots, picked = words_at(cursor.keys), words_at(cursor.picked)
    low, owned, hot, rows = cursor.low, cursor.owned, cursor.hot, cursor.rows
    lines, length = (rows, cursor.columns) if staging.elementwise else (1, rows)
    corner = cursor.batch * job.out.batch + cursor.column * job.out.column
    for line in range(lines):
        keys = words_at(cursor.keys + 8 * line * length)
        for i in range(length):
            key, column = keys[i], i if staging.elementwise else 0
            if staging.direct or staging.hashes:
                keys[i] = pick(key < 0, NO_SLOT, corner + key * job.out.entry + column * job.out.column)
            elif staging.elementwise:
                keys[i] = clamp(key, owned) * pitch + column
            else:
                spare = owned + 1 + ((picked[i] if staging.filters else i) & SPARE_ROWS - 1)
                keys[i] = pick(key == hot, spare, clamp(key - low, owned))
    if not (staging.direct or staging.hashes or staging.elementwise) and pitch != 1:
        for i in range(rows):  # apart, since a vector of such products takes as long as all the rest
            slots[i] *= pitch
    if staging.hashes:
        used, names = cursor.used, cursor.table + job.tables.hash_offset
        for i in range(lines * length):
            if slots[i] == NO_SLOT:
                slots[i] = 0
            else:
                number = number_of(names, job.tables.hash_bits, slots[i], used)
                used = max(used, number + 1)
                prefetch(job.out.address + slots[i])
                slots[i] = (number + 1) * pitch
        cursor.used = used
    return 0
