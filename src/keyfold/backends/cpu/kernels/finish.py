"""Merges tables of states, in order, and writes the results."""

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.primitives import call, line_prefetcher, prefetch, words_at
from keyfold.backends.cpu.kernels.jobs import Cursor, Job
from keyfold.backends.cpu.kernels.states import load_state, merge, write, write_at
from keyfold.backends.cpu.kernels.tasks import new_cursor, place_cursor

_prefetch_base = line_prefetcher("out_bytes")
ROWS_AHEAD = 16
SLOTS_PER_TASK = 1 << 13  # of `finish_slices`: enough to stream, and few enough to share out


@inline
def prefetch_output(job: Job, batch: int, key: int, column: int) -> None:
    address = job.base.address + batch * job.base.batch + key * job.base.entry + column * job.base.column
    _prefetch_base(job, address)
    if job.variant.out_bytes:
        prefetch(address + job.variant.out_bytes - 1)


def finish_table(job: Job, cursor: Cursor) -> int:
    """Write the tile's keys from its `copies` tables, in which they start at slot `first`.

    With one column the vectors run along the keys; the plan then sets the column strides to suit.
    """
    variant = job.variant
    tables = job.tables
    table, first, copies, hits = cursor.table, cursor.first, cursor.copies, cursor.hits
    batch, low, left = cursor.batch, cursor.low, cursor.column
    if variant.hashes:
        names = words_at(table + tables.hash_offset + (8 << tables.hash_bits))
        columns = 1 if variant.elementwise else cursor.columns
        for number in range(cursor.used):
            for c in range(0, columns, variant.lanes):
                state = load_state(job, table, (number + 1) * tables.pitch + c)
                write_at(job, names[number] + c * job.out.column, columns - c, hits, state)
        return 0
    rows, columns = (cursor.owned, cursor.columns) if variant.wide else (1, cursor.owned)
    for row in range(rows):
        for c in range(0, columns, variant.lanes):
            if variant.wide:  # rows of a tile lie apart
                prefetch_output(job, batch, low + row + ROWS_AHEAD, left + c)
            slot = first + row * tables.pitch + c
            state = load_state(job, table, slot)
            for copy in range(1, copies):
                state = merge(job, state, load_state(job, table + copy * tables.bytes, slot))
            write(job, batch, low + row, left + c, columns - c, hits, state)
    return 0


def finish_slices(job: Job, task: int, worker: int) -> int:
    """Finish a share of the keys, once every slice has filled its table."""
    cursor, share = new_cursor(), max(SLOTS_PER_TASK // job.tables.pitch, 1)
    group, part = divmod(task, -(-job.split.owned_keys // share))
    place_cursor(job, cursor, group * job.split.slices)
    cursor.table, cursor.copies = (
        job.tables.address + group * job.split.slices * job.tables.bytes,
        job.split.slices,
    )
    cursor.first = part * share * job.tables.pitch
    cursor.low += part * share
    cursor.owned = min(share, cursor.owned - part * share)
    return call(job.finish, job, cursor)
