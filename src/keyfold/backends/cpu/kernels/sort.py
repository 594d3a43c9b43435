"""Finds the runs of an index by a stable counting sort.

Each slice counts its keys in a table of its own, the counts become the positions at which each slice
starts each key, and each slice places its entries. Among many keys, threads would then write to the same
cache lines. So there the entries are sorted by the keys' high bits, into buckets, and one task sorts each
bucket in its own cache. The variant is a `Sorting`.
"""

from typing import NamedTuple

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.machine import LINE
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
    buckets: bool = False  # the runs are buckets, and their order is of pairs of a key and an entry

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
    for key in range(_digits(job)):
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
            _advance(job, counts, _digit(job, keys[i]))
    if job.variant.sparse:
        job.status.highest = used - 1
    if job.split.slices == 1:  # there is nobody to wait for
        call(job.stage, job, task, worker)
        call(job.finish, job, task, worker)
    return 0


@inline
def _digit(job: Job, key: int) -> int:
    """Dropped entries count as one more key, so they end up behind all others."""
    return clamp(key, job.runs.count) >> (job.runs.shift if job.variant.buckets else 0)


@inline
def _digits(job: Job) -> int:
    return _digit(job, DROPPED) + 1


def sum_counts(job: Job, task: int, worker: int) -> int:
    _sum_counts(job, job.runs.starts, _digits(job), job.tables.address, job.split.slices, 0)
    return 0


@inline
def _sum_counts(job: Job, starts: int, keys: int, table: int, tables: int, position: int) -> None:
    for key in range(keys):
        words_at(starts)[key] = position
        for number in range(tables):
            counts = table + number * job.tables.bytes
            count = _get(job, counts, key * job.variant.step)
            _put(job, counts, key * job.variant.step, position)
            position += count


def place_entries(job: Job, task: int, worker: int) -> int:
    step, cursors = job.variant.step, job.tables.address + task * job.tables.bytes
    start, stop = slice_bounds(job, task)
    for entry in range(start, stop):
        key = _get(job, job.out.address, entry * step)
        position = _advance(job, cursors, _digit(job, key))
        if job.variant.buckets:
            prefetch(job.runs.order + 2 * position * step + LINE)
            _put(
                job,
                job.runs.order,
                2 * position * step,
                clamp(key, job.runs.count) & (1 << job.runs.shift) - 1,
            )
            _put(job, job.runs.order, (2 * position + 1) * step, entry)
        else:
            _put(job, job.runs.order, position * step, entry)
    return 0


@inline
def _advance(job: Job, counts: int, key: int) -> int:
    count = _get(job, counts, key * job.variant.step)
    _put(job, counts, key * job.variant.step, count + 1)
    return count


def sort_bucket(job: Job, task: int, worker: int) -> int:
    """The pairs are at `job.src`, and where each bucket starts at `job.arg`."""
    step, counts, pairs = job.variant.step, job.tables.address + worker * job.tables.bytes, job.src.address
    start, stop, low = words_at(job.arg)[task], job.entries, task << job.runs.shift
    if task + 1 < _digits(job):
        stop = words_at(job.arg)[task + 1]
    keys = min(1 << job.runs.shift, job.runs.count + 1 - low)
    for key in range(keys):
        _put(job, counts, key * step, 0)
    for pair in range(start, stop):
        prefetch(job.runs.order + pair * step)
        _advance(job, counts, _get(job, pairs, 2 * pair * step))
    _sum_counts(job, job.runs.starts + 8 * low, keys, counts, 1, start)
    for pair in range(start, stop):
        position = _advance(job, counts, _get(job, pairs, 2 * pair * step))
        _put(job, job.runs.order, position * step, _get(job, pairs, (2 * pair + 1) * step))
    return 0
