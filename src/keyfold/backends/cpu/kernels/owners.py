"""Lets several tasks share one slice of entries, each owning a range of keys. That keeps each key's order.

Every owner has to look at every key. So one job first writes the keys out, checked and narrow, and an owner
then picks out its own, a vector at a time. The variant is a `Narrow`.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.jit import primitive
from keyfold.backends.cpu.codegen.machine import LINE
from keyfold.backends.cpu.codegen.memory import Access, Span, load
from keyfold.backends.cpu.codegen.primitives import (
    bit_count,
    integer_reader,
    integer_writer,
    prefetch,
    trailing_zeros,
    words_at,
)
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.index import read_keys, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, Cursor, Job
from keyfold.backends.cpu.kernels.tasks import new_block, new_cursor, note_highest, place_cursor
from keyfold.core.dtypes import INT64, UINT32, UINT64

LANES = 64  # the keys need room for so many more behind them
GROUP = 12
_get, _put = integer_reader("keys"), integer_writer("keys")


class Narrow(NamedTuple):
    keys: Access

    @property
    def step(self) -> int:
        return self.keys.dtype.itemsize


def write_keys(job: Job, task: int, worker: int) -> int:
    cursor, step = new_cursor(), job.variant.step
    start, stop = slice_bounds(job, place_cursor(job, cursor, task))
    cursor.keys = new_block()
    keys, line, highest = words_at(cursor.keys), job.keys.address + cursor.batch * job.keys.batch, -1
    for first in range(start, stop, BLOCK):
        rows = min(BLOCK, stop - first)
        cursor.first, cursor.rows = first, rows
        seen = read_keys(job, cursor)
        if seen == BAD:
            return 0
        highest = max(highest, seen)
        for i in range(rows):
            _put(job, line + first * step, i * step, keys[i])
    note_highest(job.status, highest)
    return 0


def key_at(job: Job, cursor: Cursor, place: int) -> int:
    """Of the block in hand."""
    line = job.keys.address + cursor.batch * job.keys.batch
    return _get(job, line, (cursor.first + place) * job.variant.step)


def pick_owned(job: Job, cursor: Cursor) -> int:
    """Note the keys and places of the block's entries that the task owns, and return how many there are."""
    step, rows, count = job.variant.step, cursor.rows, 0
    block = job.keys.address + cursor.batch * job.keys.batch + cursor.first * step
    keys, picked = words_at(cursor.keys), words_at(cursor.picked)
    for first in range(0, rows, LANES):
        for offset in range(0, LANES * step, LINE):
            prefetch(block + (2 * BLOCK + first) * step + offset)
        owned = _owned(job, block + first * step, cursor.low, cursor.owned)
        owned &= -1 if rows - first >= LANES else (1 << rows - first) - 1
        at, count = count, count + bit_count(owned)
        while True:  # in groups, past the end if need be, so that the loop's end can be predicted
            for turn in range(GROUP):
                picked[at + turn] = first + trailing_zeros(owned)
                owned &= owned - 1
            at += GROUP
            if not owned:
                break
    for i in range(count):
        keys[i] = _get(job, block, picked[i] * step)
    return count


@primitive(types.int64)
def _owned(builder: Any, given: Any, job: Any, address: Any, low: Any, count: Any) -> Any:
    """A bit for each of the next keys that is one of `count` from `low` on."""
    unsigned = UINT32 if given[0].variant.step == 4 else UINT64
    (keys,) = load(builder, Access(unsigned), Span(address, address.type(0), LANES))
    low, count = (convert(Vector(builder, each, INT64), unsigned).repeated(LANES) for each in (low, count))
    return builder.bitcast((keys - low < count).value, ir.IntType(LANES))
