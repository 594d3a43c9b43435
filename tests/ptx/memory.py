"""Loads, stores and atomics. Each is held to the bounds of its array and to earlier accesses of its bytes."""

import math
import mmap
from typing import NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from ptx.arithmetic import combine, extend
from ptx.steps import (
    ALIGNMENT,
    ATOM,
    BITS,
    BOUNDS,
    EXTRA,
    FENCED,
    GLOBAL,
    KIND,
    LANE_RACE,
    LOAD,
    MODE,
    OP,
    RACE,
    READABLE,
    SAME_WRITE,
    SHARED_START,
    STORE,
    WORD,
    WRITABLE,
    A,
    B,
    C,
    D,
    jit,
)

LOW, HIGH, RIGHTS, RECORDS = range(4)  # of a region of global memory
DATA, SHARED_RECORDS, LENGTH, FENCE = range(4)  # of `on_chip`, a block's shared memory
# `clock` holds: the time, its value when the block began and at its last barrier, the block, the state of the
# random numbers, and the time of each warp's last barrier.
NOW, BLOCK_BEGAN, LAST_BARRIER, BLOCK, RANDOM, WARPS = range(6)
RECORDS_BYTES = 24  # for each byte
_MAP_NORESERVE = 0x4000  # Linux's; Python names it only from 3.13


class Array(NamedTuple):
    """Elements of global memory that a launch may touch."""

    address: int
    shape: tuple
    strides: tuple  # in bytes
    itemsize: int
    writable: bool

    @property
    def end(self):
        reach = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return self.address + reach + self.itemsize


def map_regions(arrays):
    """The regions, and the pages that they name. Arrays that overlap share one, and gaps have no rights."""
    groups, rows, kept = [], [], []
    for array in sorted(each for each in arrays if math.prod(each.shape)):
        if not groups or array.address >= max(each.end for each in groups[-1]):
            groups.append([])
        groups[-1].append(array)
    for group in groups:
        low, high = group[0].address, max(each.end for each in group)
        # Pages are taken only when touched, so a view may span more than there is memory.
        pages = mmap.mmap(-1, (RECORDS_BYTES + 1) * (high - low), mmap.MAP_PRIVATE | _MAP_NORESERVE)
        pages = np.frombuffer(pages, np.uint8)
        rights = pages[RECORDS_BYTES * (high - low) :]
        for address, shape, strides, itemsize, writable in sorted(group, key=lambda each: each.writable):
            shape = [length if stride else 1 for length, stride in zip(shape, strides, strict=True)]
            view = np.ndarray((*shape, itemsize), np.uint8, rights, address - low, (*strides, 1))
            view[...] = READABLE | WRITABLE * writable
        rows.append((low, high, rights.ctypes.data, pages.ctypes.data))
        kept.append(pages)
    return np.array(rows, np.int64).reshape(-1, 4), kept


@intrinsic
def peek(typing, address, bits):
    def build(context, builder, signature, args):
        pointer = builder.inttoptr(args[0], ir.IntType(bits.literal_value).as_pointer())
        return builder.zext(builder.load(pointer), ir.IntType(64))

    return (numba.int64(numba.int64, bits), build) if isinstance(bits, numba.types.Literal) else None


@intrinsic
def poke(typing, address, bits, value):
    def build(context, builder, signature, args):
        type = ir.IntType(bits.literal_value)
        builder.store(builder.trunc(args[2], type), builder.inttoptr(args[0], type.as_pointer()))

    return (
        (numba.void(numba.int64, bits, numba.int64), build) if isinstance(bits, numba.types.Literal) else None
    )


@jit
def note(notes, pc, kind, other, address, clock, thread):
    if not notes[pc, kind, 0]:
        notes[pc, kind, 1], notes[pc, kind, 2] = other, address
        notes[pc, kind, 3], notes[pc, kind, 4] = clock[BLOCK], thread
    notes[pc, kind, 0] += 1


@jit
def _distance(record, clock, thread, on_chip):
    """0 if the recorded accesses happen before this thread's; else 1 for its warp, 2 its block, 3 another.

    A record is the time, the step, the thread, and the greatest distance between those that it stands for.
    """
    time, spread, other = record >> 32, record & 3, record >> 2 & 1023
    if time < clock[BLOCK_BEGAN]:
        return 0 if on_chip or not time else 3
    if time < clock[LAST_BARRIER]:
        return 0
    if spread == 2 or other >> 5 != thread >> 5:
        return 2
    return 0 if time < clock[WARPS + (thread >> 5)] or (other == thread and not spread) else 1


@jit
def _watch(shadow, size, op, same, pc, thread, address, on_chip, clock, notes):
    """Each byte has a record of its reads, of its writes and of its atomics."""
    mine, last, last_record = op - LOAD, (-1, -1, -1), 0
    for byte in range(shadow, shadow + RECORDS_BYTES * size, RECORDS_BYTES):
        records = peek(byte, 64), peek(byte + 8, 64), peek(byte + 16, 64)
        if records != last:
            last, last_record = records, clock[NOW] << 32 | pc << 12 | thread << 2
            for theirs in range(3):
                distance = _distance(records[theirs], clock, thread, on_chip)
                if distance and (theirs != mine or op == STORE):
                    kind = SAME_WRITE if same and theirs == mine else LANE_RACE if distance == 1 else RACE
                    note(notes, pc, kind, records[theirs] >> 12 & 0xFFFFF, address, clock, thread)
                if distance and theirs == mine:
                    last_record = records[theirs] if distance == 3 else records[theirs] & ~3 | distance
        poke(byte + 8 * mine, 64, last_record)


@jit
def access(step, r, pc, thread, regions, on_chip, clock, notes):
    """False if the launch must end."""
    op, bits, kind, space, size = step[OP], step[BITS], step[KIND], step[MODE], step[BITS] >> 3
    address, alignment = r[step[A]] + r[step[C]], size if op == ATOM else step[EXTRA]
    host = shadow = 0
    if space == GLOBAL:
        for n in range(len(regions)):
            at = address - regions[n, LOW]
            if regions[n, LOW] <= address <= regions[n, HIGH] - size:
                rights = READABLE if op == LOAD else WRITABLE
                for byte in range(size):
                    rights &= peek(regions[n, RIGHTS] + at + byte, 8)
                host, shadow = address if rights else 0, regions[n, RECORDS] + RECORDS_BYTES * at
    else:
        address &= WORD
        at = address - SHARED_START
        low, high = (on_chip[FENCE], on_chip[LENGTH]) if space == FENCED else (0, on_chip[FENCE])
        if low <= at <= high - size:
            host, shadow = on_chip[DATA] + at, on_chip[SHARED_RECORDS] + RECORDS_BYTES * at
    # A negative alignment is that of a matrix's row.
    if not host or (address & alignment - 1 if alignment > 0 else r[step[A]] & -alignment - 1):
        note(notes, pc, ALIGNMENT if host else BOUNDS, pc, address, clock, thread)
        return False
    if size >= 4:
        old = peek(host, 64) if size == 8 else peek(host, 32)
    else:
        old = peek(host, 16) if size == 2 else peek(host, 8)
    old, new = extend(old, bits, kind), extend(r[step[B]], bits, kind)
    _watch(shadow, size, op, old == new, pc, thread, address, space != GLOBAL, clock, notes)
    if op != LOAD:
        new = combine(step[EXTRA], old, new, kind) if op == ATOM else new
        for byte in range(size):
            poke(host + byte, 8, new >> 8 * byte)
    r[step[D]] = old
    return True
