"""Running sums: each term is added to its key's slot, which is then written in the term's place."""

from keyfold.backends.cpu.codegen.primitives import clamp, prefetch, words_at
from keyfold.backends.cpu.kernels.index import read_keys
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, Job
from keyfold.backends.cpu.kernels.states import add_term, clear, load_state, prefetch_slot, store_state, write
from keyfold.backends.cpu.kernels.tasks import new_block, new_cursor, place_cursor

_SLOTS_AHEAD = 16


def sum_along(job: Job, task: int, worker: int) -> int:
    """A tile of columns. To sum from the end, the launch turns the arrays around."""
    variant, cursor, pitch = job.variant, new_cursor(), job.tables.pitch
    place_cursor(job, cursor, task)
    batch, left, columns = cursor.batch, cursor.column, cursor.columns
    cursor.keys, table = new_block(), job.tables.address + worker * job.tables.bytes
    keys = words_at(cursor.keys)
    clear(job, table, job.tables.capacity)
    for first in range(0, job.entries, BLOCK):
        rows = min(BLOCK, job.entries - first)
        cursor.first, cursor.rows = first, rows
        if read_keys(job, cursor) == BAD:
            break
        for i in range(rows):
            entry, slot = first + i, clamp(keys[i], job.size) * pitch
            if job.split.looks_ahead:
                prefetch(
                    job.src.address
                    + batch * job.src.batch
                    + (entry + _SLOTS_AHEAD) * job.src.entry
                    + left * job.src.column
                )
                for c in range(0, columns if variant.wide else 1, variant.lanes):
                    prefetch_slot(job, table, keys[min(i + _SLOTS_AHEAD, rows - 1)] * pitch + c)
            for c in range(0, columns if variant.wide else 1, variant.lanes):
                state = add_term(
                    job, batch, entry, entry, left + c, columns - c, load_state(job, table, slot + c)
                )
                store_state(job, table, slot + c, state)
                write(job, batch, entry, left + c, columns - c, keys[i] + 1, state)
    return 0
