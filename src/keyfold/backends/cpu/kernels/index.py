"""Turns indices of any type and stride into blocks of checked int64 keys."""

from keyfold.backends.cpu.codegen.jit import inline, rolled, shared
from keyfold.backends.cpu.codegen.machine import LINE
from keyfold.backends.cpu.codegen.primitives import (
    call,
    clamp,
    integer_reader,
    pick,
    prefetch,
    sibling,
    within,
    words_at,
)
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, DROPPED, Cursor, Job, Reader
from keyfold.backends.cpu.kernels.tasks import new_block, new_cursor, note_highest, place_cursor

_TOO_HIGH = 1 << 60  # for any result

read_value = integer_reader("values")


@shared
def key_of(reader: Reader, value: int) -> int:
    """The rules of `Index`."""
    key = value + (value >> 63 & reader.wrap)
    key = pick(within(key, reader.size), key, reader.outside)
    return pick((value == reader.ignore) & (reader.ignores != 0), DROPPED, key)


@shared
def prefetch_bytes(address: int, start: int, stop: int, itemsize: int) -> None:
    """Ask for the items from `start` up to `stop` of a contiguous array. An `itemsize` of 0 asks for none."""
    if itemsize:
        for offset in range(0, (stop - start) * itemsize, LINE):
            prefetch(address + start * itemsize + offset)
        prefetch(address + stop * itemsize - 1)  # rows seldom start on a line


@rolled
def read_index(reader: Reader, cursor: Cursor, into: int) -> int:
    """Write the keys of a block, row by row. Returns BAD if any is bad, or else the highest if it looked."""
    reading = reader.variant
    values = reader.values
    start = values.address + cursor.batch * values.batch + cursor.first * values.entry
    if reading.elementwise:
        start += cursor.column * values.column
        lines, length, step = cursor.rows, cursor.columns, values.column
    else:
        lines, length, step = 1, cursor.rows, values.entry
    if reading.dense:
        step = reading.itemsize
    if reader.takes_values and _are_keys(reader, start, lines, length, step, into):
        return 0
    lowest = highest = DROPPED
    for line in range(lines):
        keys, address = words_at(into + 8 * line * length), start + line * values.entry
        for i in range(length):
            key = key_of(reader, read_value(reader, address, i * step))
            if reading.joins:
                earlier = keys[i]
                neither = pick(within(earlier, key), key, earlier)  # DROPPED, else BAD
                key = pick(earlier | key < 0, neither, earlier * reader.radix + key * reader.weight)
            keys[i] = key
            lowest, highest = min(lowest, key), max(highest, key)
    return BAD if lowest == BAD else highest


@inline
def _are_keys(reader: Reader, start: int, lines: int, length: int, step: int, into: int) -> bool:
    """Take the values as they stand if all are in range, which is far less work than the rules."""
    outside, made = 0, new_block() if reader.variant.joins else into
    for line in range(lines):
        earlier, keys = words_at(into + 8 * line * length), words_at(made + 8 * line * length)
        for i in range(length):
            value = read_value(reader, start + line * reader.values.entry, i * step)
            outside += not within(value, reader.size)
            if reader.variant.joins:
                outside += earlier[i] < 0
                value = earlier[i] * reader.radix + (value & -reader.weight)
            keys[i] = value
    if reader.variant.joins and not outside:
        for i in range(lines * length):
            words_at(into)[i] = words_at(made)[i]
    return not outside


@shared
def read_keys(job: Job, cursor: Cursor) -> int:
    """Fill `cursor.keys` from all of the job's indices. Returns the highest key, or BAD, which it reports."""
    highest = DROPPED
    for number in range(job.readers):
        reader = sibling(job.reader, number)
        highest = call(reader.kernel, reader, cursor, cursor.keys)
    if highest == BAD:
        job.status.bad = 1
    return highest


@shared
def slice_bounds(job: Job, number: int) -> tuple[int, int]:
    start = number * job.split.slice_length
    return start, min(start + job.split.slice_length, job.entries)


def check_keys(job: Job, task: int, worker: int) -> int:
    """Only look for bad keys; or, given `job.out`, also keep the keys there."""
    cursor = new_cursor()
    start, stop = slice_bounds(job, place_cursor(job, cursor, task))
    cursor.keys = new_block()
    step = BLOCK // cursor.columns
    for first in range(start, stop, step):
        cursor.first, cursor.rows = first, min(step, stop - first)
        if job.out.address:
            cursor.keys = job.out.address + 8 * first
        if read_keys(job, cursor) == BAD:
            break
    return 0


@rolled
def find_highest(job: Job, task: int, worker: int) -> int:
    """Note the greatest value of a slice that is not ignored, and whether a negative one is bad."""
    cursor, reader = new_cursor(), job.reader
    start, stop = slice_bounds(job, place_cursor(job, cursor, task))
    step = job.variant.itemsize if job.variant.dense else reader.values.entry
    address = reader.values.address + cursor.batch * reader.values.batch + start * step
    lowest, highest = 0, -1
    for i in range(stop - start):
        value = read_value(job, address, i * step)
        ignored = (value == reader.ignore) & (reader.ignores != 0)
        value = clamp(value, _TOO_HIGH) if job.variant.is_huge else value
        lowest, highest = min(lowest, pick(ignored, 0, value)), max(highest, pick(ignored, -1, value))
    note_highest(job.status, min(highest, _TOO_HIGH))
    if lowest < 0 and reader.outside == BAD:
        job.status.bad = 1
    return 0
