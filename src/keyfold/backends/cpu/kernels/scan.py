"""Finds the runs of an index that already ascends, in one pass. The variant is a `Reading`."""

from typing import Any

from llvmlite import ir
from numba import types

from keyfold.backends.cpu.codegen.jit import primitive
from keyfold.backends.cpu.codegen.machine import LINE
from keyfold.backends.cpu.codegen.memory import Span, load
from keyfold.backends.cpu.codegen.primitives import (
    integer_reader,
    prefetch,
    rarely,
    trailing_zeros,
    within,
    words_at,
)
from keyfold.backends.cpu.codegen.records import WORD
from keyfold.backends.cpu.kernels.index import slice_bounds
from keyfold.backends.cpu.kernels.jobs import Job

_LANES = 64
_AHEAD = 1024  # entries
_value = integer_reader("values")


@primitive(types.int64)
def _changes(builder: Any, given: Any, job: Any, address: Any, stride: Any, count: Any) -> Any:
    """A bit for each of the next `count` values, up to 64, that is not the same as the one before it."""
    now, before = (
        load(builder, given[0].variant.values, Span(address, offset, _LANES, stride, count))[0]
        for offset in (WORD(0), builder.neg(stride))
    )
    return builder.bitcast(now.differs(before).value, ir.IntType(_LANES))


def scan_sorted(job: Job, task: int, worker: int) -> int:
    """Note where each run starts. Reports as bad an index that falls, or that has a value out of range.

    Given `runs.outputs` there is one slice, and only keys that occur get a run.
    """
    starts, outputs, index = words_at(job.runs.starts), words_at(job.runs.outputs), job.reader.values
    stride = job.variant.itemsize if job.variant.dense else index.entry
    start, stop = slice_bounds(job, task)
    first = max(start, 1)
    previous, used = _value(job, index.address, (first - 1) * stride), 1
    if not within(previous, job.reader.size):
        job.status.bad = 1
        return 0
    if job.runs.outputs:
        starts[0], outputs[0] = 0, previous
    elif start == 0:
        for key in range(previous + 1):
            starts[key] = 0
    for block in range(first, stop, _LANES):
        for offset in range(0, _LANES * job.variant.itemsize, LINE):
            prefetch(index.address + (block + _AHEAD) * stride + offset)
        changes = _changes(job, index.address + block * stride, stride, stop - block)
        while changes:
            entry = block + trailing_zeros(changes)
            changes &= changes - 1
            key = _value(job, index.address, entry * stride)
            if rarely(not previous < key < job.reader.size):
                job.status.bad = 1
                return 0
            if job.runs.outputs:
                starts[used], outputs[used] = entry, key
                used += 1
            else:
                starts[key] = entry
                for empty in range(previous + 1, key):
                    starts[empty] = entry
            previous = key
    if job.runs.outputs:
        starts[used], job.status.highest = job.entries, used - 1
    elif stop == job.entries:
        for key in range(previous + 1, job.runs.count + 1):
            starts[key] = job.entries
    return 0
