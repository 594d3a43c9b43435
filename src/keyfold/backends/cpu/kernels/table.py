"""The life of a task's private table, which both kernels that take entries in their own order share.

A dense table has a row for each key that the task owns, then one for unwanted entries, then SPARE_ROWS.
Additions to one slot wait for each other, so while one key is hot, its terms go to the spare rows in turn.
"""

from keyfold.backends.cpu.codegen.jit import rolled, shared
from keyfold.backends.cpu.codegen.primitives import call, clamp
from keyfold.backends.cpu.kernels.jobs import BAD, SPARE_ROWS, Cursor, Job
from keyfold.backends.cpu.kernels.states import clear, identity, load_state, merge, store_state
from keyfold.backends.cpu.kernels.tasks import note_highest

NO_KEY = BAD  # no table ever sees it


@shared
def open_table(job: Job, cursor: Cursor, task: int, worker: int) -> None:
    # The tables of several slices are kept, to be merged by `finish_slices`.
    cursor.table = job.tables.address + (task if job.split.slices > 1 else worker) * job.tables.bytes
    cursor.hot, cursor.used = NO_KEY, 0
    if job.tables.clear:
        call(job.tables.clear, job, cursor.table)


@shared
def follow_hot_key(job: Job, cursor: Cursor, first: int, middle: int, last: int) -> None:
    """Let three keys of a block elect a hot key, or end the term of one that none of them is."""
    if first == middle == last:
        elected = first
    else:
        elected = (
            cursor.hot if (first == cursor.hot) | (middle == cursor.hot) | (last == cursor.hot) else NO_KEY
        )
    if elected != cursor.hot and cursor.hot != NO_KEY:
        home = clamp(cursor.hot - cursor.low, cursor.owned)
        call(job.tables.merge_rows, job, cursor.table, home, home, cursor.owned + 1, SPARE_ROWS)
    cursor.hot = elected


@shared
def close_table(job: Job, cursor: Cursor, highest: int) -> None:
    if highest > job.status.highest:
        note_highest(job.status, highest)
    follow_hot_key(job, cursor, NO_KEY, NO_KEY, NO_KEY)
    if job.split.slices == 1 and job.finish:
        cursor.first, cursor.copies = 0, 1
        call(job.finish, job, cursor)


@rolled
def clear_table(job: Job, table: int) -> int:
    clear(job, table, job.tables.capacity)
    return 0


@rolled
def merge_rows(job: Job, table: int, home: int, earliest: int, first: int, count: int) -> int:
    """Row `home` becomes row `earliest` merged with `count` rows from `first` on, which are emptied."""
    pitch = job.tables.pitch
    state = load_state(job, table, earliest * pitch)
    for row in range(first, first + count):
        state = merge(job, state, load_state(job, table, row * pitch))
        store_state(job, table, row * pitch, identity(job))
    store_state(job, table, home * pitch, state)
    return 0
