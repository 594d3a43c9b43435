# mypy: allow-untyped-defs, disable-error-code="assignment, var-annotated"
"""Reduces runs into outputs, with no atomics: each output is written once, by the program that owns its run.

A run's length, written in base `piece`, says how it is reduced. Each whole `piece` terms from its start make
a piece of level 1, each `piece` of those make one of level 2, and so on; the run is then the pieces that are
left over at each level, and its last terms. No loop is longer than `piece`, however skewed the index is, and
the order of a run's additions depends on nothing but its length.

A term meets at most 24 additions at each level: 7 in its stretch of 8, 16 between stretches and one to join
the level. That keeps the accuracy promise in float32 for six levels, or 2**42 terms.

Pieces of one level are disjoint and equally long, so `start // length` gives each a slot of its own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import locate_terms, read_located
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.reducers import finish, merge, merge_last_axis, neutral, only_where
from keyfold.backends.triton.kernels.sort import SortedKeys, first_above, read_sorted
from keyfold.backends.triton.kernels.views import first_unit, tiles
from keyfold.backends.triton.runtime.recipe import Constant


class Fibers(NamedTuple):
    """The batches and columns that share one index, and the number of columns that have their own."""

    copies: Any
    width: Any
    own_width: Any
    first_copy: Any = Constant(0)  # of those that this launch takes
    first_column: Any = Constant(0)


_STRETCH = tl.constexpr(8)


@dataclass(frozen=True)
class Tile:
    """Lanes that each take some columns of one run. A row has as many as it needs, so hardly any is idle.

    On a GPU a lane is a thread, which reads its run's positions itself and keeps its states in registers; or
    it is a whole warp, for rows that cannot be read in vectors. Only `terms` and `piece_bits` fix the bits.
    """

    lanes: int
    columns: int = 1
    terms: int = 1  # along a third axis; merging along it would send a GPU's terms through shared memory
    unroll: int = 1  # loads in flight
    piece_bits: int = 0

    @property
    def halvings(self) -> int:
        return self.terms.bit_length() - 1


@device_function
def count_tiles(runs, fibers, TILE: tl.constexpr):
    return tiles(runs * fibers.copies * tiles(fibers.width, TILE.columns), TILE.lanes)


@device_function
def locate_tile(unit, fibers, TILE: tl.constexpr):
    """The run and the copy of each lane along the first axis, and its columns along the second."""
    across = tiles(fibers.width, TILE.columns)
    lane = unit * TILE.lanes + tl.arange(0, TILE.lanes)[:, None, None]
    column = lane % across * TILE.columns + tl.arange(0, TILE.columns)[None, :, None]
    return lane // across // fibers.copies, lane // across % fibers.copies, column


@device_function
def place_fiber(fibers, fiber, copy, column):
    """The batches and columns in the caller's arrays."""
    b, c = fiber // fibers.own_width + fibers.first_copy, fiber % fibers.own_width + fibers.first_column
    return b + copy, c + column


@device_function
def _read_run(runs, run, mask):
    """The fiber, the output, the first position and the length of runs. Bad offsets do no harm."""
    fiber = tl.where(runs.fibers > 1, run // runs.slots, 0)
    row = run - fiber * runs.slots
    total = runs.entries * runs.fibers
    known = mask & (run < runs.known)
    start = tl.minimum(tl.maximum(tl.load(runs.offsets + run, known, other=0), 0), total)
    end = tl.minimum(tl.load(runs.offsets + run + 1, known, other=0), total)
    if runs.sparse:
        row = read_sorted(runs.keys, run, mask)
    mask &= (row >= 0) & (row < runs.size)
    return fiber, row, start, tl.where(mask & (end > start), tl.minimum(end - start, runs.entries), 0), mask


@device_function
def _find_run(runs, position, mask):
    """The run that holds each position, if any does."""
    if runs.keys is not None and not runs.sparse:
        fiber = tl.where(runs.fibers > 1, position // runs.entries, 0)
        run = fiber * runs.slots + tl.minimum(
            tl.maximum(read_sorted(runs.keys, position, mask), 0), runs.size
        )
    else:
        run = first_above(SortedKeys(runs.offsets + 1, 1, 0), position * 0, runs.known, position, mask)
    return run


@device_function
def _empty_runs(runs, wanted, REDUCER: tl.constexpr):
    """Unless NaN terms are omitted, all columns have the same count, and one register holds it."""
    state = neutral(runs & wanted, REDUCER)
    if REDUCER.counts and not REDUCER.omit_nan:
        state = state[:-1] + (neutral(runs, REDUCER)[-1],)  # noqa: RUF005
    return state


@device_function
def _read_terms(source, runs, b, c, start, done, length, wanted, REDUCER: tl.constexpr, TILE: tl.constexpr):
    """In three rounds, so that all loads of a round are in flight together."""
    entries, lives, located, states = (), (), (), ()
    for turn in tl.static_range(tl.constexpr(TILE.unroll)):
        step = done + turn * TILE.terms + tl.arange(0, TILE.terms)[None, None, :]
        j, live = start + step, step < length
        if runs.order is not None:
            j = tl.load(runs.order + j, live, other=0).to(tl.int64)
            live &= j.to(tl.uint64) < runs.entries.to(tl.uint64)
        entries += (j,)
        lives += (live,)
    for turn in tl.static_range(len(entries)):
        located += (locate_terms(source, b, entries[turn], lives[turn]),)
    for turn in tl.static_range(len(entries)):
        row, weight, live = located[turn]
        states += (read_located(source, b, entries[turn], c, row, weight, live, wanted, REDUCER),)
    return states


@device_function
def _piece_address(fibers, slot, copy, column):
    return (slot * fibers.copies + copy) * fibers.width + column


@device_function
def _read_pieces(
    pieces, fibers, copy, column, first, done, length, wanted, REDUCER: tl.constexpr, TILE: tl.constexpr
):
    states = ()
    for turn in tl.static_range(tl.constexpr(TILE.unroll)):
        step = done + turn * TILE.terms + tl.arange(0, TILE.terms)[None, None, :]
        live, piece = step < length, ()
        for part in tl.static_range(len(pieces)):
            if REDUCER.counts and not REDUCER.omit_nan and part == len(pieces) - 1:  # as in `_empty_runs`
                at, mask = _piece_address(fibers, first + step, copy, 0), live
            else:
                at, mask = _piece_address(fibers, first + step, copy, column), live & wanted
            piece += (tl.load(pieces[part] + at, mask),)
        states += (only_where(live, piece, REDUCER),)
    return states


@device_function
def _reduce(
    READ: tl.constexpr, data, layout, b, c, start, length, wanted, REDUCER: tl.constexpr, TILE: tl.constexpr
):
    """Merge `length` terms or pieces from `start` on. The next four arguments are for `READ`."""
    state = _empty_runs(length > 0, wanted, REDUCER)
    length = length.to(tl.int32)
    longest = tl.max(length)
    done = 0
    while done < longest:
        stretch = _empty_runs(length > 0, wanted, REDUCER)
        stop = tl.minimum(done + _STRETCH, longest)
        while done < stop:
            states = READ(data, layout, b, c, start, done, length, wanted, REDUCER, TILE)
            for turn in tl.static_range(len(states)):
                stretch = merge(stretch, merge_last_axis(states[turn], TILE.halvings, REDUCER), REDUCER)
            done += TILE.terms * TILE.unroll
        state = merge(state, stretch, REDUCER)
    return state


@kernel
def reduce_pieces(
    source,
    runs,
    fibers,
    pieces,
    level,
    level_start,
    LOWEST: tl.constexpr,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
):
    """Fill the slots of one level, which begin at `level_start`."""
    bits = level * TILE.piece_bits
    total = runs.entries * runs.fibers
    unit = first_unit()
    while unit < count_tiles(total >> bits, fibers, TILE):
        slot, copy, column = locate_tile(unit, fibers, TILE)
        # A piece that starts in a slot's span reaches at least to the span's last position.
        reach = ((slot + 1) << bits) - 1
        mask = reach < total
        fiber, _, start, length, _ = _read_run(runs, _find_run(runs, reach, mask), mask)
        skipped = (reach - start) >> bits
        whole = (skipped >= 0) & (skipped < length >> bits)
        start += skipped << bits
        length = whole.to(tl.int32) << TILE.piece_bits
        wanted = column < fibers.width
        if LOWEST:
            b, c = place_fiber(fibers, fiber, copy, column)
            state = _reduce(_read_terms, source, runs, b, c, start, length, wanted, REDUCER, TILE)
        else:
            below = bits - TILE.piece_bits
            first = level_start - (total >> below) + (start >> below)
            state = _reduce(_read_pieces, pieces, fibers, copy, column, first, length, wanted, REDUCER, TILE)
        at = _piece_address(fibers, level_start + slot, copy, column)
        for part in tl.static_range(len(REDUCER.types)):
            tl.store(pieces[part] + at, state[part], whole & wanted)
        unit += tl.num_programs(0)


@kernel
def reduce_runs(
    target, source, runs, fibers, pieces, SEARCHES: tl.constexpr, REDUCER: tl.constexpr, TILE: tl.constexpr
):
    """With `SEARCHES`, visit the positions and take the runs that start there; else visit the runs."""
    PIECE: tl.constexpr = 1 << TILE.piece_bits
    visits = runs.entries if SEARCHES else runs.slots * runs.fibers
    unit = first_unit()
    while unit < count_tiles(visits, fibers, TILE):
        visit, copy, column = locate_tile(unit, fibers, TILE)
        mask = visit < visits
        fiber, row, start, length, mask = _read_run(
            runs, _find_run(runs, visit, mask) if SEARCHES else visit, mask
        )
        if SEARCHES:
            length = tl.where(start == visit, length, 0)
        b, c = place_fiber(fibers, fiber, copy, column)
        wanted = column < fibers.width
        left = tl.minimum(length, 1) if pieces is None else length & (PIECE - 1)
        state = _reduce(_read_terms, source, runs, b, c, start + length - left, left, wanted, REDUCER, TILE)
        if pieces is not None:
            longest = tl.max(length)
            level_start, bits = longest * 0, longest * 0 + TILE.piece_bits
            while (longest >> bits) > 0:
                left = (length >> bits) & (PIECE - 1)
                first = level_start + (start >> bits) + (length >> bits) - left
                level = _reduce(
                    _read_pieces, pieces, fibers, copy, column, first, left, wanted, REDUCER, TILE
                )
                state = merge(level, state, REDUCER)
                level_start += (runs.entries * runs.fibers) >> bits
                bits += TILE.piece_bits
        finish(target, b, row, c, state, length, mask & wanted, REDUCER)
        unit += tl.num_programs(0)
