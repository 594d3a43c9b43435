"""The life of a task's private table, which both kernels that take entries in their own order share.

A dense table has a row for each key that the task owns, then one for unwanted entries, then SPARE_ROWS.
Additions to one slot wait for each other, so the terms of a stint's hot key go to the spare rows in turn.
At the stint's end those are merged with each other, and then into the key's row.
"""

from typing import Any

from keyfold.backends.cpu.codegen.jit import inline, rolled, shared
from keyfold.backends.cpu.codegen.primitives import call, pick
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, SPARE_ROWS, Cursor, Job
from keyfold.backends.cpu.kernels.states import clear, identity, load_state, merge, store_state
from keyfold.backends.cpu.kernels.tasks import note_highest

NO_KEY = BAD  # no table ever sees it
VOTERS_APART = (BLOCK - 1) // 3


@shared
def open_table(job: Job, cursor: Cursor, task: int, worker: int) -> None:
    # The tables of several slices are kept, to be merged by `finish_slices`.
    cursor.table = job.tables.address + (task if job.split.slices > 1 else worker) * job.tables.bytes
    cursor.hot, cursor.used = NO_KEY, 0
    if job.tables.clear:
        call(job.tables.clear, job, cursor.table)


@shared
def elected(a: int, b: int, c: int, d: int) -> int:
    """The hot key, by the keys that lie VOTERS_APART in a stint's first block, if that is whole."""
    key = pick((a == b) | (a == c) | (a == d), a, pick((b == c) | (b == d), b, pick(c == d, c, NO_KEY)))
    return pick(key < 0, NO_KEY, key)


@shared
def end_stint(job: Job, cursor: Cursor) -> None:
    if cursor.hot != NO_KEY:
        call(job.tables.merge_rows, job, cursor.table, cursor.hot, cursor.owned + 1)
    cursor.hot = NO_KEY


@shared
def close_table(job: Job, cursor: Cursor, highest: int) -> None:
    if highest > job.status.highest:
        note_highest(job.status, highest)
    end_stint(job, cursor)
    if job.split.slices == 1 and job.finish:
        cursor.first, cursor.copies = 0, 1
        call(job.finish, job, cursor)


@rolled
def clear_table(job: Job, table: int) -> int:
    clear(job, table, job.tables.capacity)
    return 0


@rolled
def merge_rows(job: Job, table: int, home: int, first: int) -> int:
    """Move SPARE_ROWS rows, from `first` on, into the row `home`."""
    merge_into_row(job, table, home, emptied(job, table, first))
    return 0


@inline
def emptied(job: Job, table: int, first: int) -> Any:
    """What SPARE_ROWS rows held together."""
    state = identity(job)
    for row in range(first, first + SPARE_ROWS):
        state = merge(job, state, load_state(job, table, row * job.tables.pitch))
        store_state(job, table, row * job.tables.pitch, identity(job))
    return state


@inline
def merge_into_row(job: Job, table: int, row: int, state: Any) -> None:
    slot = row * job.tables.pitch
    store_state(job, table, slot, merge(job, load_state(job, table, slot), state))
