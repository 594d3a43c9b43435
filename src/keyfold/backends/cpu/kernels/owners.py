"""Lets several tasks share one slice of entries, each owning a range of keys. That keeps each key's order.

One job first checks the keys and deals each stint's entries to their owners, in their order. A hot key
would leave one owner all the work, so its terms are reduced here instead. The record of a stint holds:

- that key, or NO_KEY; a 0; and where each owner's cards end
- the state of the hot key's terms
- a *card* for each entry: the low bits of its key, and then its place in the stint
"""

from typing import NamedTuple

from keyfold.backends.cpu.codegen.jit import inline, shared
from keyfold.backends.cpu.codegen.memory import Access, store
from keyfold.backends.cpu.codegen.primitives import (
    call,
    clamp,
    integer_reader,
    integer_writer,
    pick,
    prefetch,
    stack_words,
    within,
    words_at,
)
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.emitter import Emitter, state_primitive
from keyfold.backends.cpu.kernels.index import prefetch_bytes, read_keys, slice_bounds
from keyfold.backends.cpu.kernels.jobs import (
    BAD,
    BLOCK,
    DROPPED,
    SPARE_ROWS,
    STINT,
    STINT_BITS,
    Cursor,
    Job,
    Strided,
)
from keyfold.backends.cpu.kernels.states import add_to_slot, store_apart
from keyfold.backends.cpu.kernels.table import NO_KEY, VOTERS_APART, elected, emptied
from keyfold.backends.cpu.kernels.tasks import new_cursor, note_highest

STINTS_PER_TASK = 16
GROUP = 8  # entries for each prefetch
FEW_OWNERS = 3  # whose counters would wait for each other longer than a pass for each takes
MOST_RANGES, FACTOR_BITS = 1024, 22  # among so few ranges of keys, multiplying by the factor divides exactly
HEAD_WORDS = 3  # of a record, beside one for each owner
ENDS = 16  # the byte of a record at which those start
new_stint = stack_words(STINT)
_get, _put, _card = integer_reader("cards"), integer_writer("cards"), integer_reader("keys")


class Dealing(NamedTuple):
    cards: Access  # unsigned

    @property
    def step(self) -> int:
        return self.cards.dtype.itemsize

    @property
    def key_mask(self) -> int:
        return (1 << 8 * self.step - STINT_BITS) - 1


@shared
def record_of(job: Job, batch: int, number: int) -> int:
    """That of the first stint of a slice."""
    batch = batch if job.deal.batches > 1 else 0
    return job.deal.address + (batch * job.split.slices + number) * job.deal.stints * job.deal.bytes


def deal_entries(job: Job, task: int, worker: int) -> int:
    """The variant is a `Dealing`."""
    cursor, keys, owners, highest = new_cursor(), new_stint(), new_stint(), -1
    line, part = divmod(task, (job.deal.stints - 1) // STINTS_PER_TASK + 1)
    cursor.batch, number = divmod(line, job.split.slices)
    cursor.table = job.tables.address + worker * job.tables.bytes
    start, stop = slice_bounds(job, number)
    record = record_of(job, cursor.batch, number) + part * STINTS_PER_TASK * job.deal.bytes
    start += part * STINTS_PER_TASK * STINT
    if job.stage:
        call(job.tables.clear, job, cursor.table)
    for first in range(start, min(start + STINTS_PER_TASK * STINT, stop), STINT):
        rows = min(STINT, stop - first)
        for at in range(0, rows, BLOCK):
            cursor.first, cursor.rows, cursor.keys = first + at, min(BLOCK, rows - at), keys + 8 * at
            seen = read_keys(job, cursor)
            if seen == BAD:
                return 0
            highest = max(highest, seen)
        cursor.first, cursor.rows, cursor.keys, cursor.hot = first, rows, keys, NO_KEY
        if job.stage and rows >= BLOCK:
            cursor.hot = vote(keys)
        if cursor.hot != NO_KEY:
            call(job.stage, job, cursor, record + job.deal.state)
        _deal(job, cursor, owners, record)
        record += job.deal.bytes
    note_highest(job.status, highest)
    return 0


@shared
def vote(address: int) -> int:
    keys = words_at(address)
    return elected(keys[0], keys[VOTERS_APART], keys[2 * VOTERS_APART], keys[3 * VOTERS_APART])


@inline
def _deal(job: Job, cursor: Cursor, room: int, record: int) -> None:
    cards, count, hot = words_at(cursor.keys), cursor.rows, cursor.hot
    words_at(record)[0], words_at(record)[1] = hot, 0
    for i in range(count):
        cards[i] = cards[i] << STINT_BITS | i
    if hot != NO_KEY:  # then few are left
        kept = 0
        for i in range(count):
            cards[kept] = card = cards[i]
            kept += card >> STINT_BITS != hot
        count = kept
    for i in range(count, count + GROUP - 1 & -GROUP):
        cards[i] = DROPPED
    if job.split.owners <= FEW_OWNERS:
        _pick_for_each(job, cursor, record, count)
    else:
        _sort(job, cursor, room, record, count)


@inline
def _pick_for_each(job: Job, cursor: Cursor, record: int, count: int) -> None:
    cards, share, place = words_at(cursor.keys), job.split.owned_keys << STINT_BITS, 0
    coming, to = _next_stint(job.reader.values, cursor), record + job.deal.cards
    for owner in range(job.split.owners):
        for group in range(0, count, GROUP):
            prefetch(coming + (owner * count + group >> 1) * job.reader.values.entry)
            prefetch(to + job.deal.bytes + place * job.variant.step)
            for turn in range(GROUP):
                card = cards[group + turn]
                _put(job, to, place * job.variant.step, card)
                place += within(card - owner * share, share)
        words_at(record + ENDS)[owner] = place


@inline
def _sort(job: Job, cursor: Cursor, room: int, record: int, count: int) -> None:
    cards, owners, ends, total = words_at(cursor.keys), words_at(room), words_at(record + ENDS), 0
    coming, to = _next_stint(job.reader.values, cursor), record + job.deal.cards
    for i in range(count + GROUP - 1 & -GROUP):  # one owner more takes the dropped entries
        owner = (cards[i] >> job.deal.shift + STINT_BITS) * job.deal.factor >> FACTOR_BITS
        owners[i] = clamp(owner, job.split.owners)
    for owner in range(job.split.owners + 1):
        ends[owner] = 0
    for group in range(0, count, GROUP):
        prefetch(to + group * job.variant.step)
        for turn in range(GROUP):
            ends[owners[group + turn]] += 1
    for owner in range(job.split.owners + 1):
        ends[owner], total = total, total + ends[owner]
    for group in range(0, count, GROUP):
        prefetch(coming + group * job.reader.values.entry)
        for turn in range(GROUP):
            place = ends[owners[group + turn]]
            ends[owners[group + turn]] = place + 1
            _put(job, to, place * job.variant.step, cards[group + turn])
    if job.deal.copy:
        call(job.deal.copy, job, cursor, to, ends[job.split.owners - 1])


@shared
def _next_stint(array: Strided, cursor: Cursor) -> int:
    return array.address + cursor.batch * array.batch + (cursor.first + STINT) * array.entry


def copy_terms(job: Job, cursor: Cursor, cards: int, count: int) -> int:
    """To `job.out`, in the order of the cards. Each owner would otherwise read every line of narrow terms."""
    batch, first, coming = cursor.batch, cursor.first, _next_stint(job.src, cursor)
    for i in range(count):
        prefetch(coming + i * job.src.entry)
        _copy(job, batch, first + i, first + (_card(job, cards, i * job.variant.key_bytes) & STINT - 1))
    return 0


@state_primitive()
def _copy(emit: Emitter, batch: Vector, entry: Vector, row: Vector) -> None:
    assert emit.variant.out
    terms = emit.read("src", batch, row, row.alike(0), emit.field("width"))
    span = emit.span("out", emit.offset("out", batch, entry, row.alike(0)), row)
    store(emit.builder, emit.variant.out, span._replace(active=None), terms)


def reduce_hot_key(job: Job, cursor: Cursor, into: int) -> int:
    """In a table with no keys of its own, whose first row takes the other terms."""
    keys, gathered, coming = words_at(cursor.keys), new_stint(), _next_stint(job.reader.values, cursor)
    table, batch, first, hot = cursor.table, cursor.batch, cursor.first, cursor.hot
    if job.variant.gathers:
        call(job.gather.kernel, job.gather, cursor, gathered)
    for group in range(0, cursor.rows, SPARE_ROWS):
        prefetch(coming + group * job.reader.values.entry)
        prefetch(_next_stint(job.src, cursor) + group * job.src.entry)
        for turn in range(SPARE_ROWS):
            i = min(group + turn, cursor.rows - 1)
            row = clamp(words_at(gathered)[i], job.rows - 1) if job.variant.gathers else first + i
            slot = pick((keys[i] == hot) & (i == group + turn), 1 + turn, 0) * job.variant.lanes
            add_to_slot(job, table, slot, batch, first + i, row, 0, job.width)
    store_apart(job, into, emptied(job, table, 1))
    return 0


def pick_owned(job: Job, cursor: Cursor, record: int, later: int) -> int:
    """Note the keys and places of a stint's entries that the task owns, and give how many there are.

    Its share is too small for the processor to foresee, so it asks for that of one of the `later` stints.
    """
    step, low, apart = job.variant.step, cursor.low, job.deal.bytes
    keys, picked = words_at(cursor.keys), words_at(cursor.picked)
    prefetch(record + 6 * apart)
    prefetch(record + 6 * apart + ENDS + 8 * cursor.owner)
    ahead = min(2, later)
    start, stop = _bounds(cursor, record + ahead * apart)
    prefetch_bytes(record + ahead * apart + job.deal.cards, start, stop, step)
    if job.deal.copy:
        terms = _next_stint(job.src, cursor) + (ahead - 1) * STINT * job.src.entry
        prefetch_bytes(terms, start, stop, job.src.entry)
    start, stop = _bounds(cursor, record)
    for i in range(stop - start):
        card = _get(job, record + job.deal.cards, (start + i) * step)
        keys[i] = low + ((card >> STINT_BITS) - low & job.variant.key_mask)
        picked[i] = start + i if job.deal.copy else card & STINT - 1
    return stop - start


@shared
def _bounds(cursor: Cursor, record: int) -> tuple[int, int]:
    ends = words_at(record + ENDS)
    return ends[cursor.owner - 1], ends[cursor.owner]
