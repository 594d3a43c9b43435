"""Several statistics of single numbers in one pass.

A key's slot holds the states of all of them side by side, a word for each plane, so a term costs one miss.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import types

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.jit import inline, primitive, shared
from keyfold.backends.cpu.codegen.machine import LINE
from keyfold.backends.cpu.codegen.memory import Access, Number, Span, converted, load, store
from keyfold.backends.cpu.codegen.primitives import (
    clamp,
    integer_reader,
    pick,
    prefetch,
    rarely,
    within,
    words_at,
)
from keyfold.backends.cpu.codegen.records import WORD, read_field
from keyfold.backends.cpu.codegen.vector import Vector, shuffle
from keyfold.backends.cpu.kernels.index import key_of, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, Job
from keyfold.backends.cpu.kernels.reducers import Extreme, Reducer, State, Sum, Variance, reducer_for
from keyfold.backends.cpu.kernels.tasks import new_block, new_cursor, place_cursor
from keyfold.core.dtypes import FLOAT64, INT64, integer_like
from keyfold.core.reductions import REDUCTIONS, accumulator_type
from keyfold.core.spec import Statistic

QUAD = 4  # terms that are added at a time
SPARE_SLOTS = 1 + QUAD
_SLOTS_AHEAD, _TERMS_AHEAD = 24, 512

_value = integer_reader("keys")


class Summarising(NamedTuple):
    src: Access
    statistics: tuple[Statistic, ...]
    ddof: int = 0
    omits_nan: bool = False
    keys: Access | None = None
    replicas: int = 1  # slots for each key
    looks_ahead: bool = False  # slots are prefetched
    picks: bool = False  # a task picks out the entries of its keys

    @property
    def src_bytes(self) -> int:
        return self.src.dtype.itemsize * (self.src.step == "unit")

    @property
    def key_bytes(self) -> int:
        return self.keys.dtype.itemsize if self.keys and self.keys.step == "unit" else 0

    @property
    def slot_bytes(self) -> int:
        return _slot_of(self).bytes


@dataclass(slots=True)
class Summary(Job):
    outputs: int = 0  # the address of each statistic's array, and its fill


class _End(Extreme):
    """`first` or `last`. It keeps only the winner's position; the term is read when the result is written."""

    def __init__(self, reduce: str) -> None:
        super().__init__(INT64, greatest=REDUCTIONS[reduce].by_position == "amax")

    def lift(self, term: Number, position: Vector) -> State:
        return [position]


class _Slot:
    """Statistics that merge alike share a state. The first state, or its first plane, is the count."""

    def __init__(self, variant: Summarising) -> None:
        self.states: dict[Any, tuple[Reducer, Any]] = {}  # with the type of its terms
        self.finishers: list[tuple[Any, Reducer] | None] = []
        for each in variant.statistics:
            if REDUCTIONS[each.reduce].counts:
                self.finishers.append(None)
                continue
            wide, is_end = accumulator_type(each.reduce, each.term), REDUCTIONS[each.reduce].by_position
            reducer = _End(each.reduce) if is_end else reducer_for(each.reduce, wide, False, variant.ddof)
            name = REDUCTIONS[each.reduce].merge, each.term, *reducer.planes
            self.states.setdefault(name, (reducer, each.term))
            self.finishers.append((name, reducer))
        counting = [name for name, (reducer, _) in self.states.items() if isinstance(reducer, Variance)]
        first = {counting[0]: self.states[counting[0]]} if counting else {"count": (Sum(INT64), None)}
        self.states = first | self.states
        self.planes = [plane for reducer, _ in self.states.values() for plane in reducer.planes]
        # In a small table, a pair of words that straddled two cache lines would be slow to read back.
        self.words = len(self.planes) + (len(self.planes) % 2 and len(self.planes) > 1 and not variant.picks)
        self.bytes = 8 * self.words

    def load(self, builder: Any, addresses: Sequence[Any]) -> dict[Any, State]:
        """With a lane for each slot."""
        words = [
            word
            for piece in self._pieces()
            for word in _columns([_piece(builder, each, *piece) for each in addresses])
        ]
        planes = iter(
            word.view(plane) if plane.inexact else convert(word, plane)
            for word, plane in zip(words, self.planes, strict=False)
        )
        return {name: [next(planes) for _ in reducer.planes] for name, (reducer, _) in self.states.items()}

    def store(self, builder: Any, addresses: Sequence[Any], states: list[State]) -> None:
        words = [
            plane.bits() if plane.dtype.inexact else convert(plane, INT64)
            for state in states
            for plane in state
        ]
        words += words[-1:]  # for a spare one
        for start, count in self._pieces():
            for address, row in zip(addresses, _rows(words[start : start + count]), strict=True):
                store(builder, Access(INT64), Span(address, WORD(8 * start), count), [row])

    def _pieces(self) -> list[tuple[int, int]]:
        """Words move two at a time: where each piece starts, and its words."""
        return [(start, min(self.words - start, 2)) for start in range(0, self.words, 2)]

    def merge_into(self, builder: Any, addresses: Sequence[Any], later: dict[Any, State]) -> None:
        held = self.load(builder, addresses)
        merged = [reducer.merge(held[name], later[name]) for name, (reducer, _) in self.states.items()]
        self.store(builder, addresses, merged)


def _piece(builder: Any, address: Any, start: int, count: int) -> Vector:
    return load(builder, Access(INT64), Span(address, WORD(8 * start), count))[0]


def _columns(rows: Sequence[Vector]) -> Sequence[Vector]:
    """A piece of each slot, as a vector for each word. No shuffle here crosses the halves of a register."""
    if rows[0].lanes == 1:
        return [Vector.of(rows)]
    if len(rows) == 1:
        return rows[0].halves()
    even, odd = (Vector.joined(rows[start::2], QUAD) for start in (0, 1))
    return _unpacked(even, odd)


def _unpacked(a: Vector, b: Vector) -> list[Vector]:
    return [a.holding(shuffle(a.builder, a.value, b.value, picks)) for picks in ([0, 4, 2, 6], [1, 5, 3, 7])]


def _rows(columns: Sequence[Vector]) -> list[Vector]:
    """The inverse of `_columns`."""
    first = columns[0]
    if first.lanes == 1:
        return [Vector.of(columns)]
    if len(columns) == 1:
        return [first.holding(first.builder.extract_element(first.value, WORD(lane))) for lane in range(QUAD)]
    return [half.section(start, 2) for start in (0, 2) for half in _unpacked(*columns)]


_slot_of = functools.cache(_Slot)


@primitive(types.none)
def _clear(builder: Any, given: Any, job: Any, address: Any) -> None:
    slot = _slot_of(given[0].variant)
    pairs = [zip(reducer.identity, reducer.planes, strict=True) for reducer, _ in slot.states.values()]
    slot.store(builder, [address], [[Vector.constant(builder, *pair, 1) for pair in each] for each in pairs])


def _terms(builder: Any, variant: Summarising, job: Any, entry: Any, lanes: int = 1) -> Number:
    """Those from `entry` on."""
    src, stride = (read_field(builder, Job, job, f"src.{name}") for name in ("address", "entry"))
    stride = WORD(variant.src_bytes) if variant.src_bytes else stride
    return load(builder, variant.src, Span(src, builder.mul(entry, stride), lanes, stride))


@primitive(types.none)
def _add(builder: Any, given: Any, job: Any, spare: Any, entry: Any, *addresses: Any) -> None:
    """The terms from `entry` on, each to a slot of its own. An omitted NaN goes to the `spare` slot."""
    variant, lanes = given[0].variant, len(addresses)
    slot, one = _slot_of(variant), Vector.constant(builder, 1, INT64, lanes)
    steps = Vector.of([Vector.constant(builder, lane, INT64, 1) for lane in range(lanes)])
    positions = Vector(builder, entry, INT64).repeated(lanes) + steps
    value = _terms(builder, variant, job, entry, lanes)
    if variant.omits_nan:
        is_nan = _rows([convert(value[0], FLOAT64).is_nan()])
        addresses = tuple(
            builder.select(each.value, spare, at) for each, at in zip(is_nan, addresses, strict=True)
        )
    lifted = {
        name: reducer.lift(converted(value, term) if term else [one], positions)
        for name, (reducer, term) in slot.states.items()
    }
    slot.merge_into(builder, addresses, lifted)


@primitive(types.none)
def _merge(builder: Any, given: Any, job: Any, address: Any, later: Any) -> None:
    slot = _slot_of(given[0].variant)
    slot.merge_into(builder, [address], slot.load(builder, [later]))


@primitive(types.none)
def _write(builder: Any, given: Any, job: Any, address: Any, key: Any) -> None:
    variant, slot = given[0].variant, _slot_of(given[0].variant)
    states = slot.load(builder, [address])
    count, outputs = (
        convert(next(iter(states.values()))[0], INT64),
        read_field(builder, Summary, job, "outputs"),
    )
    for place, (each, finisher) in enumerate(zip(variant.statistics, slot.finishers, strict=True)):
        out, fill = (load(builder, Access(INT64), Span(outputs, WORD(16 * place + at)))[0] for at in (0, 8))
        result = count
        if finisher:
            (result,) = finisher[1].finish(states[finisher[0]], count)
            if isinstance(finisher[1], _End):  # there is an entry 0, for a key that has none
                position = count.equals(0).choose(0, result).value
                (result,) = converted(_terms(builder, variant, job, position), each.term)
            if finisher[1].rounds and each.term.inexact:  # one NaN, and a sum that starts from +0
                result = result.is_nan().choose(
                    math.nan, result + 0.0 if REDUCTIONS[each.reduce].is_linear else result
                )
        bits = count.equals(0).choose(convert(fill, integer_like(each.out)), convert(result, each.out).bits())
        store(builder, Access(bits.dtype), Span(out.value, builder.mul(key, WORD(each.out.itemsize))), [bits])


@shared
def plain_keys(job: Job) -> int:
    """Values below this are keys as they stand."""
    return pick(job.reader.ignores != 0, clamp(job.reader.ignore, job.size), job.size)


@inline
def _value_at(job: Job, entry: int) -> int:
    values = job.reader.values
    return _value(job, values.address, entry * (job.variant.key_bytes or values.entry))


@inline
def _prefetch_slot(job: Summary, slot: int) -> None:
    prefetch(slot)
    if LINE % job.variant.slot_bytes:
        prefetch(slot + job.variant.slot_bytes - 8)


@inline
def key_at(job: Job, entry: int) -> int:
    """From the job's one index. The size stands for an entry that has no key."""
    value = _value_at(job, entry)
    if rarely(not within(value, plain_keys(job))):
        value = key_of(job.reader, value)
        if value == BAD:
            job.status.bad = 1
        return clamp(value, job.size)
    return value


def add_terms(job: Summary, task: int, worker: int) -> int:
    """Fill the table of a slice and a range of keys. Behind its slots are some for unwanted terms."""
    cursor, step, pitch = new_cursor(), job.variant.slot_bytes, job.tables.pitch
    start, stop = slice_bounds(job, place_cursor(job, cursor, task))
    table = job.tables.address + task * job.tables.bytes
    spare = table + cursor.owned * pitch * step
    for slot in range(cursor.owned * pitch + SPARE_SLOTS):
        _clear(job, table + slot * step)
    if job.variant.picks:
        _add_owned(job, table, spare, start, stop, cursor.low, cursor.owned)
    else:
        _add_all(job, table, spare, start, stop)
    return 0


@inline
def _add_all(job: Summary, table: int, spare: int, start: int, stop: int) -> None:
    """Four terms at a time. Where a key has four slots, its terms take them in turn, and never meet."""
    variant, entry = job.variant, start
    step, turn = variant.slot_bytes * variant.replicas, variant.slot_bytes * (variant.replicas > 1)
    while entry < stop:
        while entry + QUAD <= stop:
            prefetch(job.src.address + (entry + _TERMS_AHEAD) * variant.src_bytes)
            prefetch(job.reader.values.address + (entry + _TERMS_AHEAD) * variant.key_bytes)
            if variant.looks_ahead:
                ahead = min(entry + _SLOTS_AHEAD, stop - QUAD)
                for lane in range(QUAD):
                    _prefetch_slot(job, table + _value_at(job, ahead + lane) * step)
            a, b = table + key_at(job, entry) * step, table + key_at(job, entry + 1) * step + turn
            c = table + key_at(job, entry + 2) * step + 2 * turn
            d = table + key_at(job, entry + 3) * step + 3 * turn
            if not turn and rarely((a == b) | (a == c) | (a == d) | (b == c) | (b == d) | (c == d)):
                break
            _add(job, spare, entry, a, b, c, d)
            entry += QUAD
        end = entry
        while not turn and end < stop and key_at(job, end) == key_at(job, entry):
            end += 1
        if 0 < job.runs.piece_length <= end - entry:
            entry = _add_run(job, table + key_at(job, entry) * step, spare, entry, end)
        end = min(max(end, entry + QUAD), stop)
        for each in range(entry, end):
            _add(job, spare, each, table + key_at(job, each) * step)
        entry = end


@inline
def _add_run(job: Summary, slot: int, spare: int, entry: int, stop: int) -> int:
    """Terms of one key would wait for each other, so they go by spare slots. Gives the first one left."""
    step = job.variant.slot_bytes
    while entry + QUAD <= stop:
        prefetch(job.src.address + (entry + _TERMS_AHEAD) * job.variant.src_bytes)
        _add(job, spare, entry, spare + step, spare + 2 * step, spare + 3 * step, spare + 4 * step)
        entry += QUAD
    for turn in range(1, QUAD + 1):
        _merge(job, slot, spare + turn * step)
        _clear(job, spare + turn * step)
    return entry


@inline
def _add_owned(job: Summary, table: int, spare: int, start: int, stop: int, low: int, owned: int) -> None:
    step, keys, picked = job.variant.slot_bytes, words_at(new_block()), words_at(new_block())
    for first in range(start, stop, BLOCK):
        count = 0
        for entry in range(first, min(first + BLOCK, stop)):
            key = key_at(job, entry) - low
            keys[count], picked[count] = key, entry
            count += within(key, owned)
        for i in range(-_SLOTS_AHEAD, count):
            if i + _SLOTS_AHEAD < count:
                _prefetch_slot(job, table + keys[i + _SLOTS_AHEAD] * step)
            if i >= 0:
                prefetch(job.src.address + (picked[i] + _TERMS_AHEAD) * job.src.entry)
                _add(job, spare, picked[i], table + keys[i] * step)


def write_results(job: Summary, task: int, worker: int) -> int:
    """Merge the slots of `job.rows` keys of one owner, in order, and finish them."""
    split, step, pitch = job.split, job.variant.slot_bytes, job.tables.pitch
    owner, part = divmod(task, -(-split.owned_keys // job.rows))
    low, table = owner * split.owned_keys, job.tables.address + owner * split.slices * job.tables.bytes
    start, stop = part * job.rows, min((part + 1) * job.rows, min(split.owned_keys, job.size - low))
    for copy in range(1, split.slices * pitch):
        other = copy // pitch * job.tables.bytes + (copy & pitch - 1) * step
        for key in range(start, stop):
            _merge(job, table + key * pitch * step, table + key * pitch * step + other)
    for key in range(start, stop):
        _write(job, table + key * pitch * step, low + key)
    return 0
