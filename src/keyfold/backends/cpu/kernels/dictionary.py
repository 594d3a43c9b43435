"""Gives each distinct record of a few words a code, in the order of their first appearance.

A record is opaque. One thread owns a dictionary: the records by code, and a hash table of their codes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from keyfold.backends.cpu.codegen.jit import inline, primitive
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.codegen.primitives import (
    integer_reader,
    integer_writer,
    pick,
    prefetch,
    rarely,
    trailing_zeros,
    words_at,
)
from keyfold.backends.cpu.codegen.records import WORD
from keyfold.backends.cpu.kernels.jobs import BLOCK, DROPPED, Job
from keyfold.backends.cpu.kernels.numbering import is_missing, shift_down
from keyfold.backends.cpu.kernels.tasks import new_block
from keyfold.core.dtypes import INT32, UINT8

FREE = -1  # a slot with no code
_NEAR_RECORDS = 1 << 13  # which stay in the second cache, with their slots
_SLOTS_AHEAD = 48
_GOLDEN = -0x61C8864680B583EB


class Coding(NamedTuple):
    is_pair: bool = False  # a record has two words; otherwise the job's width, which is even
    drops: bool = False
    code: Access = Access(INT32)
    flag: Access = Access(UINT8)


@dataclass(slots=True)
class Lookup(Job):
    """`size` records are known."""

    records: int = 0
    missing: int = 0  # a byte for each entry
    codes: int = 0
    known: int = 0  # the records by code, after one that stands for FREE
    seed: int = 0


_code, _put_code = integer_reader("code"), integer_writer("code")


@primitive(types.int64)
def _folded_product(builder: Any, given: Any, a: Any, b: Any) -> Any:
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(a, wide), builder.zext(b, wide))
    return builder.trunc(builder.xor(product, builder.lshr(product, wide(64))), WORD)


@inline
def _home(job: Lookup, record: int, width: int) -> int:
    words, mixed = words_at(record), job.seed
    for i in range(0, width, 2):
        mixed = _folded_product(words[i] ^ mixed, words[i + 1] ^ job.seed * _GOLDEN)
    return shift_down(mixed * _GOLDEN, 64 - job.tables.hash_bits)


@inline
def _following(job: Lookup, slot: int) -> int:
    return slot + 1 & (1 << job.tables.hash_bits) - 1


@inline
def _differs(job: Lookup, record: int, width: int, code: int) -> bool:
    words, known, changes = words_at(record), words_at(job.known + 8 * width * code), code >> 63
    for i in range(width):
        changes |= words[i] ^ known[i]
    return changes != 0


@inline
def _is_stray(job: Lookup, entry: int, width: int, home: int) -> bool:
    """Write the code that is at the record's home, and give whether that is wrong."""
    code, is_dropped = _code(job, job.tables.address, 4 * home), is_missing(job, entry)
    _put_code(job, job.codes, 4 * entry, pick(is_dropped, DROPPED, code))
    return _differs(job, job.records + 8 * width * entry, width, code) & (not is_dropped)


@inline
def _settle(job: Lookup, entry: int, width: int, slot: int, count: int) -> int:
    """Write the code that is found from `slot` on, or a new one. Gives the count of records afterwards."""
    while _is_stray(job, entry, width, slot):
        if _code(job, job.tables.address, 4 * slot) == FREE:
            for word in range(width):
                words_at(job.known)[width * count + word] = words_at(job.records)[width * entry + word]
            _put_code(job, job.tables.address, 4 * slot, count)
            _put_code(job, job.codes, 4 * entry, count)
            return count + 1
        slot = _following(job, slot)
    return count


@inline
def _prefetch_record(job: Lookup, width: int, slot: int) -> None:
    prefetch(job.known + 8 * width * _code(job, job.tables.address, 4 * slot))


def encode(job: Lookup, task: int, worker: int) -> int:
    """Stops early once `job.tables.capacity` records are known. Leaves in `job.out` how far both got."""
    width, first, count = 2 if job.variant.is_pair else job.width, 0, job.size
    homes, step = words_at(new_block()), 8 * width
    while first < job.entries and count < job.tables.capacity:
        rows = min(BLOCK - _SLOTS_AHEAD, min(job.entries - first, job.tables.capacity - count))
        if count <= _NEAR_RECORDS:
            for entry in range(first, first + rows):
                prefetch(job.records + step * (entry + BLOCK))
                home = _home(job, job.records + step * entry, width)
                if rarely(_is_stray(job, entry, width, home)):
                    count = _settle(job, entry, width, home, count)
        else:
            for i in range(rows + _SLOTS_AHEAD):
                homes[i] = _home(job, job.records + step * min(first + i, job.entries - 1), width)
            for start in range(0, rows, 64):
                strays = 0  # they wait, since a branch for each would be mispredicted
                for i in range(start, min(start + 64, rows)):
                    prefetch(job.records + step * (first + i + BLOCK))
                    prefetch(job.tables.address + 4 * homes[i + _SLOTS_AHEAD])
                    _prefetch_record(job, width, homes[i + _SLOTS_AHEAD // 2])
                    strays |= pick(_is_stray(job, first + i, width, homes[i]), 1, 0) << (i & 63)
                left = strays
                while left:
                    _prefetch_record(job, width, _following(job, homes[start + trailing_zeros(left)]))
                    left &= left - 1
                while strays:
                    i = start + trailing_zeros(strays)
                    count = _settle(job, first + i, width, homes[i], count)
                    strays &= strays - 1
        first += rows
    reached = words_at(job.out.address)
    reached[0], reached[1] = first, count
    return 0
