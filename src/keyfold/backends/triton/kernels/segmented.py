# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Folds runs into outputs, with no atomics: each output is written once, by the program that owns its run.

A run's length, written in base `piece`, says how it is folded. Each whole `piece` terms from its start make a
piece of level 1, each `piece` of those make one of level 2, and so on; the run is then the pieces that are
left over at each level, and its last terms. No loop is longer than `piece`, however skewed the index is, and
the order of a run's additions depends on nothing but its length.

A term meets at most 24 additions at each level: 7 in its step, 16 between steps and one to join the level.
That keeps the accuracy promise in float32 for six levels, or 2**42 terms.

Pieces of one level are disjoint and equally long, so `start // length` gives each a slot of its own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import read_states
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.reducers import finish, merge, merge_last_axis, neutral, only_where
from keyfold.backends.triton.kernels.sort import SortedKeys, first_above, read_sorted
from keyfold.backends.triton.kernels.views import first_unit, tiles


class Lanes(NamedTuple):
    """The batches and columns that share one index, and the number of columns that have their own."""

    copies: Any
    width: Any
    own_width: Any


@dataclass(frozen=True)
class Tile:
    """Several runs side by side, over some of their columns, a few terms at a time.

    Terms lie along a third axis, or are unrolled. A GPU unrolls: a thread then keeps its columns in its own
    registers, whereas merging along an axis would send every term through shared memory.
    """

    runs: int
    columns: int
    terms: int
    unroll: int = 1
    piece_bits: int = 0

    @property
    def halvings(self) -> int:
        return self.terms.bit_length() - 1

    @property
    def step(self) -> int:
        return self.terms * self.unroll


@device_function
def count_tiles(runs, lanes, TILE: tl.constexpr):
    return tiles(runs, TILE.runs) * lanes.copies * tiles(lanes.width, TILE.columns)


@device_function
def locate_tile(unit, lanes, TILE: tl.constexpr):
    """The runs along the first axis, one copy, and the columns along the second axis."""
    column = unit % tiles(lanes.width, TILE.columns) * TILE.columns
    rest = unit // tiles(lanes.width, TILE.columns)
    run = rest // lanes.copies * TILE.runs + tl.arange(0, TILE.runs)[:, None, None]
    return run, rest % lanes.copies, column + tl.arange(0, TILE.columns)[None, :, None]


@device_function
def place_lane(lanes, lane, copy, column):
    """The batches and columns in the caller's arrays."""
    return lane // lanes.own_width + copy, lane % lanes.own_width + column


@device_function
def _read_run(runs, run, mask):
    """The lane, the output, the first position and the length of runs. Bad offsets do no harm."""
    lane = tl.where(runs.lanes > 1, run // runs.slots, 0)
    row = run - lane * runs.slots
    total = runs.entries * runs.lanes
    known = mask & (run < runs.known)
    start = tl.minimum(tl.maximum(tl.load(runs.offsets + run, known, other=0), 0), total)
    end = tl.minimum(tl.load(runs.offsets + run + 1, known, other=0), total)
    if runs.sparse:
        row = read_sorted(runs.keys, run, mask)
    mask &= (row >= 0) & (row < runs.size)
    return lane, row, start, tl.where(mask & (end > start), tl.minimum(end - start, runs.entries), 0), mask


@device_function
def _find_run(runs, position, mask):
    """The run that holds each position, if any does."""
    ends = SortedKeys(runs.offsets + 1, 1, 0)
    return first_above(ends, position * 0, runs.known, position, mask)


@device_function
def _empty_runs(runs, wanted, RULE: tl.constexpr):
    """Unless NaN terms are omitted, all columns have the same count, and one register holds it."""
    state = neutral(runs & wanted, RULE)
    if RULE.counts and not RULE.omit_nan:
        state = state[:-1] + (neutral(runs, RULE)[-1],)  # noqa: RUF005
    return state


@device_function
def _merge_step(states, RULE: tl.constexpr, TILE: tl.constexpr):
    state = states[0]
    for turn in tl.static_range(1, len(states)):
        state = merge(state, states[turn], RULE)
    return merge_last_axis(state, TILE.halvings, RULE)


@device_function
def _fold_terms(source, runs, b, c, start, length, wanted, RULE: tl.constexpr, TILE: tl.constexpr):
    state = _empty_runs(length > 0, wanted, RULE)
    longest = tl.max(length.to(tl.int32))
    done = 0
    while done < longest:
        # In three rounds, so that all loads of a round are in flight together.
        entries, lives, states = (), (), ()
        for turn in tl.static_range(tl.constexpr(TILE.unroll)):
            step = done + turn * TILE.terms + tl.arange(0, TILE.terms)[None, None, :]
            live = step < length.to(tl.int32)
            j = start + step
            if runs.order is not None:
                j = tl.load(runs.order + j, live, other=0).to(tl.int64)
                live &= j.to(tl.uint64) < runs.entries.to(tl.uint64)
            entries += (j,)
            lives += (live,)
        for turn in tl.static_range(len(entries)):
            states += (read_states(source, b, entries[turn], c, lives[turn], wanted, RULE),)
        state = merge(state, _merge_step(states, RULE, TILE), RULE)
        done += TILE.step
    return state


@device_function
def _piece_address(lanes, slot, copy, column):
    return (slot * lanes.copies + copy) * lanes.width + column


@device_function
def _fold_level(pieces, lanes, copy, column, first, length, RULE: tl.constexpr, TILE: tl.constexpr):
    """Merge `length` pieces from the slot `first`."""
    wanted = column < lanes.width
    state = _empty_runs(length > 0, wanted, RULE)
    longest = tl.max(length.to(tl.int32))
    done = 0
    while done < longest:
        states = ()
        for turn in tl.static_range(tl.constexpr(TILE.unroll)):
            step = done + turn * TILE.terms + tl.arange(0, TILE.terms)[None, None, :]
            live, piece = step < length.to(tl.int32), ()
            for part in tl.static_range(len(pieces)):
                if state[part].shape[1] < TILE.columns:  # the same in all columns
                    at, mask = _piece_address(lanes, first + step, copy, 0), live
                else:
                    at, mask = _piece_address(lanes, first + step, copy, column), live & wanted
                piece += (tl.load(pieces[part] + at, mask),)
            states += (only_where(live, piece, RULE),)
        state = merge(state, _merge_step(states, RULE, TILE), RULE)
        done += TILE.step
    return state


@kernel
def fold_pieces(
    source,
    runs,
    lanes,
    pieces,
    level,
    level_start,
    LOWEST: tl.constexpr,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Fill the slots of one level, which begin at `level_start`."""
    bits = level * TILE.piece_bits
    total = runs.entries * runs.lanes
    unit = first_unit()
    while unit < count_tiles(total >> bits, lanes, TILE):
        slot, copy, column = locate_tile(unit, lanes, TILE)
        # A piece that starts in a slot's span reaches at least to the span's last position.
        reach = ((slot + 1) << bits) - 1
        mask = reach < total
        lane, _, start, length, _ = _read_run(runs, _find_run(runs, reach, mask), mask)
        skipped = (reach - start) >> bits
        whole = (skipped >= 0) & (skipped < length >> bits)
        start += skipped << bits
        length = whole.to(tl.int32) << TILE.piece_bits
        wanted = column < lanes.width
        if LOWEST:
            b, c = place_lane(lanes, lane, copy, column)
            state = _fold_terms(source, runs, b, c, start, length, wanted, RULE, TILE)
        else:
            below = bits - TILE.piece_bits
            first = level_start - (total >> below) + (start >> below)
            state = _fold_level(pieces, lanes, copy, column, first, length, RULE, TILE)
        at = _piece_address(lanes, level_start + slot, copy, column)
        for part in tl.static_range(len(RULE.types)):
            tl.store(pieces[part] + at, state[part], whole & wanted)
        unit += tl.num_programs(0)


@kernel
def fold_runs(
    target, source, runs, lanes, pieces, SEARCHES: tl.constexpr, RULE: tl.constexpr, TILE: tl.constexpr
):
    """With `SEARCHES`, visit the positions and take the runs that start there; else visit the runs."""
    PIECE: tl.constexpr = 1 << TILE.piece_bits
    visits = runs.entries if SEARCHES else runs.slots * runs.lanes
    unit = first_unit()
    while unit < count_tiles(visits, lanes, TILE):
        visit, copy, column = locate_tile(unit, lanes, TILE)
        mask = visit < visits
        lane, row, start, length, mask = _read_run(
            runs, _find_run(runs, visit, mask) if SEARCHES else visit, mask
        )
        if SEARCHES:
            length = tl.where(start == visit, length, 0)
        b, c = place_lane(lanes, lane, copy, column)
        wanted = column < lanes.width
        left = tl.minimum(length, 1) if pieces is None else length & (PIECE - 1)
        state = _fold_terms(source, runs, b, c, start + length - left, left, wanted, RULE, TILE)
        if pieces is not None:
            longest = tl.max(length)
            level_start, bits = longest * 0, longest * 0 + TILE.piece_bits
            while (longest >> bits) > 0:
                left = (length >> bits) & (PIECE - 1)
                first = level_start + (start >> bits) + (length >> bits) - left
                state = merge(_fold_level(pieces, lanes, copy, column, first, left, RULE, TILE), state, RULE)
                level_start += (runs.entries * runs.lanes) >> bits
                bits += TILE.piece_bits
        finish(target, b, row, c, state, length, mask & wanted, RULE)
        unit += tl.num_programs(0)
