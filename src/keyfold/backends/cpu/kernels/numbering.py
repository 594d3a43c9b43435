"""Numbers the distinct keys of a table in ascending order.

The columns of a key are bit fields of one unsigned *joint* key, the first column highest. Few bits are marked
in a bitmap, and a key's number is the count of marks before its own. Many go to a hash table that all threads
share; its names are then sorted. Either way each entry first gets a *place*, which then becomes its number.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from keyfold.backends.cpu.codegen.jit import inline, primitive, shared
from keyfold.backends.cpu.codegen.memory import Access, Span, load
from keyfold.backends.cpu.codegen.primitives import (
    atomic,
    bit_count,
    call,
    clamp,
    integer_reader,
    integer_writer,
    pick,
    prefetch,
    rarely,
    record_at,
    sibling,
    words_at,
)
from keyfold.backends.cpu.codegen.records import WORD, offset_of
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.index import LINE, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BLOCK, DROPPED, HIGHEST, LOWEST, Job, Status
from keyfold.backends.cpu.kernels.tasks import new_block
from keyfold.core.dtypes import INT64, UINT8

_EMPTY = 0  # in the hash table. The key that is 0 has a slot of its own, behind all others.
_MOST_PROBES = 128  # which a table takes once it is about 60% full
_PROBES_AHEAD = 32
_BUCKET = 4  # slots that are compared at once


class Ordering(NamedTuple):
    """How a column's values become int64 of the same order."""

    values: Access  # of an integer type, which for floats holds their bits
    magnitude: int = 0  # of floats: the bits beside the sign
    flip: int = 0  # the sign bit, for uint64

    @property
    def step(self) -> int:
        return self.values.dtype.itemsize * (self.values.step == "unit")


@dataclass(slots=True)
class Field:
    """A column, and where its value less `low` lies in the joint key."""

    variant: ClassVar[Ordering]
    kernel: int = 0
    address: int = 0
    stride: int = 0
    low: int = 0
    shift: int = 0
    mask: int = -1
    keeps: int = 0  # the bits of the joint key that earlier columns have written


class Places(NamedTuple):
    place: Access
    number: Access
    drops: bool = False
    is_crowded: bool = False  # most keys are marked already when they are met
    flag: Access = Access(UINT8)

    @property
    def place_bytes(self) -> int:
        return self.place.dtype.itemsize

    @property
    def number_bytes(self) -> int:
        return self.number.dtype.itemsize


@dataclass(slots=True)
class Numbering(Job):
    fields: int = 0  # the address of the first, and how many there are
    field_count: int = 0
    missing: int = 0  # a byte for each entry
    places: int = 0
    numbers: int = 0
    names: int = 0  # the distinct joint keys
    ranks: int = 0  # the number of each slot; or for each word of a bitmap, the word and the marks before it
    seed: int = 0


_value, _put_value = integer_reader("values"), integer_writer("values")
_place, _put_place = integer_reader("place"), integer_writer("place")
_number, _put_number = integer_reader("number"), integer_writer("number")
_flag, _field_at = integer_reader("flag"), record_at(Field)
_reserve = atomic("add", offset_of(Status, "highest"))


@primitive(types.int64)
def shift_down(builder: Any, given: Any, word: Any, count: Any) -> Any:
    return builder.lshr(word, count)


@primitive(types.int64)
def _find(builder: Any, given: Any, address: Any, name: Any) -> Any:
    """Where a bucket has the name, or else its length. A branch for each slot would be mispredicted."""
    (held,) = load(builder, Access(INT64), Span(address, WORD(0), _BUCKET))
    matches = builder.bitcast(
        held.equals(Vector(builder, name, INT64).repeated(_BUCKET)).value, ir.IntType(_BUCKET)
    )
    return builder.zext(builder.cttz(matches, cgutils.false_bit), WORD)


@primitive(types.int64)
def _fill_if_empty(builder: Any, given: Any, address: Any, name: Any) -> Any:
    """Atomically. Gives what the word holds afterwards."""
    outcome = builder.cmpxchg(builder.inttoptr(address, WORD.as_pointer()), WORD(_EMPTY), name, "monotonic")
    return builder.select(builder.extract_value(outcome, 1), name, builder.extract_value(outcome, 0))


def read_field(field: Field, first: int, rows: int, into: int) -> int:
    ordering, keys = field.variant, words_at(into)
    step = ordering.step or field.stride
    start = field.address + first * step
    for i in range(rows):
        value = _value(field, start, i * step) ^ ordering.flip
        if ordering.magnitude:  # which also makes one key of the two zeros
            value = pick(value < 0, -(value & ordering.magnitude), value)
        keys[i] = keys[i] & field.keeps | (value - field.low & field.mask) << field.shift
    for offset in range(BLOCK * ordering.step, 2 * BLOCK * ordering.step, LINE):
        prefetch(start + offset)
    return 0


def write_field(job: Numbering, task: int, worker: int) -> int:
    """The inverse of `read_field`, from the names to the one field's column. The variant is an `Ordering`."""
    ordering, field, names = job.variant, _field_at(job.fields), words_at(job.names)
    start, stop = slice_bounds(job, task)
    for i in range(start, stop):
        value = (shift_down(names[i], field.shift) & field.mask) + field.low
        if ordering.magnitude:
            value = pick(value < 0, -value | ~ordering.magnitude, value)
        _put_value(job, field.address, i * ordering.step, value ^ ordering.flip)
    return 0


@shared
def _read_block(job: Numbering, first: int, rows: int, into: int) -> None:
    for number in range(job.field_count):
        field = sibling(_field_at(job.fields), number)
        call(field.kernel, field, first, rows, into)


@inline
def is_missing(job: Any, entry: int) -> bool:
    if job.variant.drops:
        return _flag(job, job.missing, entry) != 0
    return entry != entry


def find_range(job: Numbering, task: int, worker: int) -> int:
    """Write a slice's least and greatest key to `job.out`."""
    block, least, greatest = new_block(), HIGHEST, LOWEST
    keys = words_at(block)
    start, stop = slice_bounds(job, task)
    for first in range(start, stop, BLOCK):
        rows = min(BLOCK, stop - first)
        _read_block(job, first, rows, block)
        for i in range(rows):
            is_dropped = is_missing(job, first + i)
            least = min(least, pick(is_dropped, HIGHEST, keys[i]))
            greatest = max(greatest, pick(is_dropped, LOWEST, keys[i]))
    ends = words_at(job.out.address + 16 * task)
    ends[0], ends[1] = least, greatest
    return 0


def clear_words(job: Numbering, task: int, worker: int) -> int:
    words = words_at(job.tables.address)
    start, stop = slice_bounds(job, task)
    for i in range(start, stop):
        words[i] = _EMPTY
    return 0


def mark_keys(job: Numbering, task: int, worker: int) -> int:
    """In the thread's own bitmap, until it has all `job.size`. An entry's place is its joint key."""
    variant, block, found = job.variant, new_block(), job.tables.capacity
    keys, marks = words_at(block), words_at(job.tables.address + worker * job.tables.bytes)
    start, stop = slice_bounds(job, task)
    for first in range(start, stop, BLOCK):
        rows = min(BLOCK, stop - first)
        _read_block(job, first, rows, block)
        for i in range(rows):
            place = pick(is_missing(job, first + i), DROPPED, keys[i])
            _put_place(job, job.places + first * variant.place_bytes, i * variant.place_bytes, place)
        for i in range(0 if variant.is_crowded and marks[found] == job.size else rows):
            word, bit = keys[i] >> 6, pick(is_missing(job, first + i), 0, 1 << (keys[i] & 63))
            if not variant.is_crowded:
                marks[word] |= bit
            elif rarely(bit & ~marks[word] != 0):
                marks[word] |= bit
                marks[found] += 1
    return 0


def count_marks(job: Numbering, task: int, worker: int) -> int:
    """Merge `job.batch` bitmaps into the ranks."""
    ranks, count = words_at(job.ranks), 0
    for word in range(job.tables.capacity):
        marks = 0
        for copy in range(job.batch):
            marks |= words_at(job.tables.address + copy * job.tables.bytes)[word]
        ranks[2 * word], ranks[2 * word + 1] = marks, count
        count += bit_count(marks)
    ranks[-2], ranks[-1] = 0, DROPPED
    job.status.highest = count - 1
    return 0


def list_marks(job: Numbering, task: int, worker: int) -> int:
    ranks, names = words_at(job.ranks), words_at(job.names)
    start, stop = slice_bounds(job, task)
    for word in range(start, stop):
        marks, number = ranks[2 * word], ranks[2 * word + 1]
        while marks:
            names[number] = 64 * word + bit_count(~marks & marks - 1)
            marks &= marks - 1
            number += 1
    return 0


@shared
def _home(job: Numbering, name: int) -> int:
    # Two rounds, so that no regular pattern of keys piles up; and a seed, so that no chosen one does.
    mixed = (name ^ job.seed) * -0x61C8864680B583EB
    mixed = (mixed ^ shift_down(mixed, 32)) * 0x2545F4914F6CDD1D
    return shift_down(mixed, 64 - job.tables.hash_bits) & -_BUCKET


@shared
def _slot_of(job: Numbering, name: int, slot: int) -> int:
    """From its home on. A new name gets one; in a table that is too full, the job is bad."""
    slots = words_at(job.tables.address)
    if name == _EMPTY:
        if slots[job.tables.capacity] == _EMPTY:
            slots[job.tables.capacity] = 1
        return job.tables.capacity
    for _ in range(_MOST_PROBES):
        held = slots[slot]
        if held == _EMPTY:
            held = _fill_if_empty(job.tables.address + 8 * slot, name)
        if held == name:
            return slot
        slot = slot + 1 & job.tables.capacity - 1
    job.status.bad = 1
    return slot


def hash_keys(job: Numbering, task: int, worker: int) -> int:
    """An entry's place is the slot of its joint key."""
    variant, block = job.variant, new_block()
    keys, homes, step = words_at(block), words_at(new_block()), variant.place_bytes
    start, stop = slice_bounds(job, task)
    for first in range(start, stop, BLOCK):
        rows, places = min(BLOCK, stop - first), job.places + first * step
        _read_block(job, first, rows, block)
        for i in range(rows):
            homes[i] = _home(job, keys[i])
        for i in range(0 if variant.is_crowded else min(_PROBES_AHEAD, rows)):
            prefetch(job.tables.address + 8 * homes[i])
        for i in range(rows):
            if not variant.is_crowded:
                prefetch(job.tables.address + 8 * homes[i + _PROBES_AHEAD & BLOCK - 1])
            place, home = DROPPED, homes[i]
            if not is_missing(job, first + i):
                place = home + _find(job.tables.address + 8 * home, keys[i])
                if rarely(place == home + _BUCKET or keys[i] == _EMPTY):
                    place = _slot_of(job, keys[i], home)
            _put_place(job, places, i * step, place)
        if job.status.bad:
            break
    return 0


def list_names(job: Numbering, task: int, worker: int) -> int:
    """Of some slots, in no order."""
    slots, names, found = words_at(job.tables.address), words_at(job.names), words_at(new_block())
    start, stop = slice_bounds(job, task)
    for first in range(start, stop, BLOCK):
        count = 0
        for slot in range(first, min(first + BLOCK, stop)):
            found[count] = pick(slot == job.tables.capacity, _EMPTY, slots[slot])
            count += slots[slot] != _EMPTY
        at = _reserve(job.status, count) + 1
        for i in range(count):
            names[at + i] = found[i]
    return 0


def rank_names(job: Numbering, task: int, worker: int) -> int:
    """Once they are sorted."""
    names, step = words_at(job.names), job.variant.number_bytes
    start, stop = slice_bounds(job, task)
    for number in range(start, stop):
        ahead = _home(job, names[min(number + _PROBES_AHEAD, stop - 1)])
        prefetch(job.tables.address + 8 * ahead)
        prefetch(job.ranks + step * ahead)
        _put_number(job, job.ranks, step * _slot_of(job, names[number], _home(job, names[number])), number)
    return 0


def number_marks(job: Numbering, task: int, worker: int) -> int:
    """The numbers may lie where the places do."""
    variant, ranks = job.variant, words_at(job.ranks)
    start, stop = slice_bounds(job, task)
    for entry in range(start, stop):
        place = _place(job, job.places, entry * variant.place_bytes)
        word = place >> 6 << 1
        number = ranks[word + 1] + bit_count(ranks[word] & (1 << (place & 63)) - 1)
        _put_number(job, job.numbers, entry * variant.number_bytes, number)
    return 0


def look_up(job: Numbering, task: int, worker: int) -> int:
    """As `number_marks`, where the ranks are a list. A place outside it gets the last, at `job.size`."""
    variant = job.variant
    start, stop = slice_bounds(job, task)
    for entry in range(start, stop):
        place = clamp(_place(job, job.places, entry * variant.place_bytes), job.size)
        number = _number(job, job.ranks, place * variant.number_bytes)
        _put_number(job, job.numbers, entry * variant.number_bytes, number)
    return 0
