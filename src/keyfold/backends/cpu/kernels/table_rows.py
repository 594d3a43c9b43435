"""Reduces entries in the order in which they come, without sorting.

A task reads a block of keys, stages it (maps each key to a slot) and adds each term to its slot. A slot
is in a dense private table, in a table behind a hash map, or directly in the output.
"""

from typing import NamedTuple

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.primitives import call, clamp, pick, prefetch, within, words_at
from keyfold.backends.cpu.kernels.hashing import clear_map, number_of
from keyfold.backends.cpu.kernels.index import prefetch_bytes, read_keys, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, SPARE_ROWS, STINT, STINT_BITS, Cursor, Job
from keyfold.backends.cpu.kernels.owners import new_stint, record_of, vote
from keyfold.backends.cpu.kernels.states import (
    add_term,
    add_to_slot,
    load_apart,
    prefetch_slot,
    short_identity,
    write_at,
)
from keyfold.backends.cpu.kernels.table import NO_KEY, close_table, end_stint, merge_into_row, open_table
from keyfold.backends.cpu.kernels.tasks import new_cursor, place_cursor

NO_SLOT = -(2**63)
SLOTS_AHEAD, SCALARS_AHEAD = 16, 128
ROWS_AHEAD = 32


class Staging(NamedTuple):
    elementwise: bool
    dealt: bool
    hashes: bool
    direct: bool


def reduce_rows(job: Job, task: int, worker: int) -> int:
    variant = job.variant
    index, cursor = job.reader.values, new_cursor()
    number = place_cursor(job, cursor, task)
    (start, stop), record = slice_bounds(job, number), record_of(job, cursor.batch, number)
    open_table(job, cursor, task, worker)
    cursor.keys, cursor.picked, gathered = new_stint(), new_stint(), new_stint()
    slots, picked, rows = words_at(cursor.keys), words_at(cursor.picked), words_at(gathered)
    table, batch, left, columns = cursor.table, cursor.batch, cursor.column, cursor.columns
    corner, right = (
        job.src.address + batch * job.src.batch,
        left + (columns if variant.wide else variant.lanes),
    )
    if variant.hashes:
        clear_map(table + job.tables.hash_offset, job.tables.hash_bits)

    highest = -1
    step = BLOCK // columns if variant.elementwise else STINT if variant.dealt else BLOCK
    for first in range(start, stop, step):
        cursor.first, cursor.rows = first, min(step, stop - first)
        if variant.gathers:
            call(job.gather.kernel, job.gather, cursor, gathered)
        if variant.dealt:
            cursor.rows = call(job.deal.pick, job, cursor, record, stop - first - 1 >> STINT_BITS)
        else:
            seen = read_keys(job, cursor)
            if seen == BAD:
                return 0
            highest = max(highest, seen)
            if variant.has_spares and not first - start & STINT - 1:
                end_stint(job, cursor)
                cursor.hot = vote(cursor.keys) if cursor.rows == BLOCK else NO_KEY
        count = cursor.rows
        call(job.stage, job, cursor)
        if variant.looks_ahead and variant.lanes == 1:
            for staged in range(count * columns if variant.elementwise else min(count, SCALARS_AHEAD)):
                _prefetch_slot(job, table, slots[staged], 0)
        for staged in range(count):
            i = picked[staged] if variant.dealt else staged
            entry, later = (
                first + i,
                min(staged + (SLOTS_AHEAD if variant.lanes > 1 else SCALARS_AHEAD), count - 1),
            )
            row = clamp(rows[i], job.rows - 1) if variant.gathers else entry
            if variant.lanes > 1:  # otherwise the loop is too short to hide the cost of asking
                coming = picked[later] if variant.dealt else later if variant.gathers else i + ROWS_AHEAD
                coming = rows[coming] if variant.gathers else first + coming
                prefetch_bytes(
                    corner + coming * job.src.entry, left, right, variant.src_bytes // variant.lanes
                )
                if not variant.dealt:
                    prefetch(index.address + batch * index.batch + (entry + BLOCK) * index.entry)
            for c in range(0, columns if variant.wide else 1, variant.lanes):
                slot, along = (slots[staged * columns + c], 0) if variant.elementwise else (slots[staged], c)
                if variant.looks_ahead and not variant.elementwise:
                    _prefetch_slot(job, table, slots[later], along)
                if not variant.direct:
                    add_to_slot(job, table, slot + along, batch, entry, row, left + c, columns - c)
                elif slot != NO_SLOT:
                    state = add_term(job, batch, entry, row, left + c, columns - c, short_identity(job))
                    write_at(job, slot + along * job.out.column, columns - c, 1, state)
        if variant.dealt:
            hot = words_at(record)[0] - cursor.low
            if variant.has_spares and within(hot, cursor.owned):
                merge_into_row(job, table, hot, load_apart(job, record + job.deal.state))
            record += job.deal.bytes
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
    slots = words_at(cursor.keys)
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
            elif staging.dealt:
                keys[i] = key - low
            else:
                keys[i] = pick(key == hot, owned + 1 + (i & SPARE_ROWS - 1), clamp(key, owned))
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
