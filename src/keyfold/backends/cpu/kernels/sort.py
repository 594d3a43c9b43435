"""Finds the runs of an index by a stable counting sort.

It is three jobs. Each slice counts its keys in a table of its own, the counts become the positions at
which each slice starts each key, and each slice places its entries. The variant is a `Sorting`.
"""

from typing import NamedTuple

from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.codegen.primitives import (
    call,
    clamp,
    integer_reader,
    integer_writer,
    prefetch,
    words_at,
)
from keyfold.backends.cpu.kernels.hashing import clear_map, number_of
from keyfold.backends.cpu.kernels.index import read_keys, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, DROPPED, Job
from keyfold.backends.cpu.kernels.tasks import new_block, new_cursor

_get = integer_reader("position")
_put = integer_writer("position")


class Sorting(NamedTuple):
    position: Access  # of keys, counts and the order alike
    sparse: bool = False  # the runs are only those that occur, and `runs.outputs` lists their keys

    @property
    def step(self) -> int:
        return self.position.dtype.itemsize


def count_keys(job: Job, task: int, worker: int) -> int:
    """Keep a slice's keys in `job.out`, and count them. If sparse, the one slice renumbers them."""
    cursor, step = new_cursor(), job.variant.step
    cursor.batch, cursor.keys = 0, new_block()
    keys, counts, used = words_at(cursor.keys), job.tables.address + task * job.tables.bytes, 0
    names = job.runs.outputs - (8 << job.tables.hash_bits)
    if job.variant.sparse:
        clear_map(names, job.tables.hash_bits)
    for key in range(job.runs.count + 1):
        _put(job, counts, key * step, 0)
    start, stop = slice_bounds(job, task)
    for first in range(start, stop, BLOCK):
        rows = min(BLOCK, stop - first)
        cursor.first, cursor.rows = first, rows
        if read_keys(job, cursor) == BAD:
            return 0
        if job.variant.sparse:
            for i in range(rows):
                if keys[i] != DROPPED:
                    keys[i] = number_of(names, job.tables.hash_bits, keys[i], used)
                    used = max(used, keys[i] + 1)
        for i in range(rows):
            _put(job, job.out.address + first * step, i * step, keys[i])
        for i in range(rows):
            prefetch(job.reader.values.address + (first + BLOCK + i) * job.reader.values.entry)
            place = clamp(keys[i], job.runs.count) * step
            _put(job, counts, place, _get(job, counts, place) + 1)
    if job.variant.sparse:
        job.status.highest = used - 1
    if job.split.slices == 1:  # there is nobody to wait for
        call(job.stage, job, task, worker)
        call(job.finish, job, task, worker)
    return 0


def sum_counts(job: Job, task: int, worker: int) -> int:
    """Dropped entries count as one more key, so they end up behind all others."""
    starts, position = words_at(job.runs.starts), 0
    for key in range(job.runs.count + 1):
        starts[key] = position
        for number in range(job.split.slices):
            counts = job.tables.address + number * job.tables.bytes
            count = _get(job, counts, key * job.variant.step)
            _put(job, counts, key * job.variant.step, position)
            position += count
    return 0


def place_entries(job: Job, task: int, worker: int) -> int:
    step, cursors = job.variant.step, job.tables.address + task * job.tables.bytes
    start, stop = slice_bounds(job, task)
    for entry in range(start, stop):
        place = clamp(_get(job, job.out.address, entry * step), job.runs.count) * step
        position = _get(job, cursors, place)
        _put(job, cursors, place, position + 1)
        _put(job, job.runs.order, position * step, entry)
    return 0
