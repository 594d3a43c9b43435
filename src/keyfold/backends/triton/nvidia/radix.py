# mypy: allow-untyped-defs, disable-error-code="assignment, var-annotated"
"""A stable sort of 32-bit keys, by digits from the lowest. It looks only at the bits that keys can have.

A pass counts the digits of each tile, sums those counts along the tiles, and moves the tiles' entries.
Every tensor has one element for each thread, so that element `i` is lane `i % 32` of warp `i // 32`.
A program takes one tile: around a loop, the compiler would keep more addresses than there are registers.
"""

from typing import NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import read_key, report
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.views import first_unit, tiles
from keyfold.backends.triton.nvidia import shared
from keyfold.backends.triton.runtime.recipe import Buffer

DIGIT_BITS = tl.constexpr(9)
DIGITS = tl.constexpr(1 << DIGIT_BITS.value)  # and the threads of a program
SUMMED = tl.constexpr(8)  # digits whose counts one program sums: a sector of each tile's
_WARPS = tl.constexpr(DIGITS.value // 32)
_TURNS = _WARPS  # entries of a thread; a tile then has as many as its warps have counts
TILE = tl.constexpr(_TURNS.value * DIGITS.value)
_SUMMED_TILES = tl.constexpr(512)

# On chip, by their distance from the end: a word for each digit; then a tile's keys; then each warp's count
# of each digit, and in their place later the tile's positions.
BY_DIGIT = tl.constexpr(shared.SPARE_BYTES + 4 * DIGITS.value)
_KEYS = tl.constexpr(BY_DIGIT.value + 4 * TILE.value)
BY_WARP = tl.constexpr(_KEYS.value + 4 * TILE.value)

# `match.any` does the same, but takes as long as the warp has different digits.
_ALIKE = tl.constexpr(
    "{ .reg .pred set; .reg .b32 bit, votes; mov.b32 $0, -1; "
    + "".join(
        f"and.b32 bit, $1, {1 << bit}; setp.ne.b32 set, bit, 0; vote.sync.ballot.b32 votes, set, -1; "
        "@!set not.b32 votes, votes; and.b32 $0, $0, votes; "
        for bit in range(DIGIT_BITS.value)
    )
    + "}"
)


class Pass(NamedTuple):
    keys: Buffer
    counts: Buffer  # of each digit in each tile, and later in the tiles before it; then the totals
    entries: int
    shift: int
    mask: int


@device_function
def _digit(step, key):
    return (key >> step.shift.to(tl.int32)) & step.mask.to(tl.int32)


@device_function
def _place_in_tile(TURN: tl.constexpr):
    """A warp has neighbouring entries, 32 in each turn."""
    thread = tl.arange(0, DIGITS)
    return thread // 32 * (32 * _TURNS) + thread % 32 + 32 * TURN


@device_function
def _length(step, tile):
    return tl.minimum(step.entries - tile * TILE, TILE).to(tl.int32)


@device_function
def _load_tile(start, length):
    """What lies beyond its end is -1, which sorts last."""
    place, values = _meet_in_warp(_place_in_tile(0)), ()
    for turn in tl.static_range(_TURNS):
        values += (tl.load(start + place + 32 * turn, length - place > 32 * turn, other=-1),)
    return values


@kernel
def count_digits(step, indices, gather, first, dropped, check):
    """With `indices`, it makes the keys, of the entries from `first` on."""
    thread, tile = tl.arange(0, DIGITS), first_unit()
    shared.declare(DIGITS)
    shared.put(BY_DIGIT, thread, thread * 0, thread >= 0)
    keys, bad = (), thread < 0
    for turn in tl.static_range(_TURNS):
        place = _place_in_tile(turn)
        j, mask = tile * TILE + place, place < _length(step, tile)
        if indices is None:
            key = tl.load(step.keys + j, mask)
        else:
            key, kept, found = read_key(indices, gather, j * 0, first + j, j * 0, mask)
            key, bad = tl.where(kept, key.to(tl.int32), dropped.to(tl.int32)), bad | found
        keys += ((j, key, mask),)
    tl.debug_barrier()
    for turn in tl.static_range(_TURNS):
        j, key, mask = keys[turn]
        shared.add(BY_DIGIT, _digit(step, key), tl.full((DIGITS,), 1, tl.int32), mask)
        if indices is not None:
            tl.store(step.keys + j, key, mask)
    report(check, bad)
    tl.debug_barrier()
    tl.store(step.counts + tile * DIGITS + thread, shared.get(BY_DIGIT, thread, thread * 0, thread >= 0))


@kernel
def sum_counts(counts, length):
    """Of `length` tiles."""
    unit = first_unit()
    while unit < DIGITS // SUMMED:
        column = counts + unit * SUMMED + tl.arange(0, SUMMED)
        total, done = tl.full((SUMMED,), 0, tl.int32), unit * 0
        while done < length:
            tile = done + tl.arange(0, _SUMMED_TILES)[:, None]
            found = tl.load(column + tile * DIGITS, tile < length, other=0)
            tl.store(column + tile * DIGITS, total + tl.cumsum(found, 0) - found, tile < length)
            total += tl.sum(found, 0)
            done += _SUMMED_TILES
        tl.store(column + length * DIGITS, total)
        unit += tl.num_programs(0)


@device_function
def _count_bits(x):
    return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1)


@device_function
def _meet_in_warp(x):
    """Gives `x`, which the compiler then keeps in place of all that it is made of."""
    return tl.inline_asm_elementwise("bar.warp.sync -1; mov.b32 $0, $1;", "=r,r", [x], tl.int32, False, 1)


@device_function
def _rank_in_warp(digit):
    """Counts one turn of a warp, and gives in two halves each digit's slot and its number so far."""
    thread = tl.arange(0, DIGITS)
    alike = tl.inline_asm_elementwise(_ALIKE, "=&r,r", [digit], tl.int32, False, 1)
    before = _count_bits(alike & ~(-1 << thread % 32))
    slot = thread // 32 * DIGITS + digit
    earlier = shared.get(BY_WARP, slot, digit, thread >= 0)
    _meet_in_warp(digit)
    shared.put(BY_WARP, slot, earlier + _count_bits(alike), before == 0)
    return _meet_in_warp(slot * 0x10000 + earlier + before)


@device_function
def _place_digits(start):
    """Turns each warp's counts into places in the sorted tile, and notes the way from there to `start`."""
    thread, counts = tl.arange(0, DIGITS), ()
    total = thread * 0
    for warp in tl.static_range(_WARPS):
        counts += (total,)
        total += shared.get(BY_WARP, warp * DIGITS + thread, thread, thread >= 0)
    place = tl.cumsum(total) - total
    for warp in tl.static_range(_WARPS):
        shared.put(BY_WARP, warp * DIGITS + thread, place + counts[warp], thread >= 0)
    shared.put(BY_DIGIT, thread, start - place, thread >= 0)


@kernel
def move_entries(step, positions, to_keys, to_positions):
    """A tile is sorted on chip, so that the entries of each digit leave side by side."""
    thread, tile = tl.arange(0, DIGITS), first_unit()
    every = thread >= 0
    length, ranks, places = _length(step, tile), (), ()
    keys = _load_tile(step.keys + tile * TILE, length)
    totals = tl.load(step.counts + tiles(step.entries, TILE) * DIGITS + thread)
    start = tl.load(step.counts + tile * DIGITS + thread) + tl.cumsum(totals) - totals
    for warp in tl.static_range(_WARPS):
        shared.put(BY_WARP, warp * DIGITS + thread, thread * 0, every)
    tl.debug_barrier()
    for turn in tl.static_range(_TURNS):
        ranks += (_rank_in_warp(_digit(step, keys[turn])),)
    tl.debug_barrier()
    _place_digits(start)
    tl.debug_barrier()
    for turn in tl.static_range(_TURNS):
        places += (shared.get(BY_WARP, ranks[turn] >> 16, thread, every) + (ranks[turn] & 0xFFFF),)
        shared.put(_KEYS, places[turn], keys[turn], every)
    if positions is not None:
        entries = _load_tile(positions + tile * TILE, length)
    tl.debug_barrier()
    for turn in tl.static_range(_TURNS):
        entry = (tile * TILE).to(tl.int32) + _place_in_tile(turn) if positions is None else entries[turn]
        shared.put(BY_WARP, places[turn], entry, every)
    tl.debug_barrier()
    for turn in tl.static_range(_TURNS):
        place = turn * DIGITS + thread
        key = shared.get(_KEYS, place, thread, every)
        to = place + shared.get(BY_DIGIT, _digit(step, key), thread, every)
        tl.store(to_keys + to, key, place < length)
        tl.store(to_positions + to, shared.get(BY_WARP, place, thread, every), place < length)
