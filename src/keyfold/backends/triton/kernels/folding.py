# mypy: allow-untyped-defs, disable-error-code="assignment, var-annotated"
"""The loop in which each lane merges its terms or pieces. It has a state for each of its repeats."""

from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import locate_terms, read_located
from keyfold.backends.triton.kernels.jit import device_function
from keyfold.backends.triton.kernels.reducers import merge, merge_last_axis, neutral, only_where

_STRETCH = tl.constexpr(8)


class Lanes(NamedTuple):
    b: Any  # the batch in the caller's arrays
    c: Any  # the column there from which `columns` count
    copy: Any
    columns: Any  # of each repeat


@device_function
def empty_runs(runs, columns, REDUCER: tl.constexpr):
    """For each repeat. Unless NaN terms are omitted, its columns have one count, which one register holds."""
    states = ()
    for repeat in tl.static_range(len(columns)):
        state = neutral(runs + columns[repeat], REDUCER)
        if REDUCER.counts and not REDUCER.omit_nan:
            state = state[:-1] + (neutral(runs, REDUCER)[-1],)  # noqa: RUF005
        states += (state,)
    return states


@device_function
def merge_repeats(x, y, REDUCER: tl.constexpr):
    states = ()
    for repeat in tl.static_range(len(x)):
        states += (merge(x[repeat], y[repeat], REDUCER),)
    return states


@device_function
def _step(done, TURN: tl.constexpr, TILE: tl.constexpr):
    return done + TURN * TILE.terms + tl.arange(0, TILE.terms)[None, None, :]


@device_function
def _read_order(runs, start, done, length, TILE: tl.constexpr):
    """The entries of one round."""
    entries = ()
    for turn in tl.static_range(tl.constexpr(TILE.unroll)):
        step = _step(done, turn, TILE)
        if runs.order is None:
            entries += (start + step,)
        else:
            entries += (tl.load(runs.order + (start + step), step < length, other=0),)
    return entries


@device_function
def _locate_round(source, runs, b, entries, done, length, TILE: tl.constexpr):
    located = ()
    for turn in tl.static_range(len(entries)):
        j, live = entries[turn], _step(done, turn, TILE) < length
        if runs.order is not None:
            live &= (j >= 0) & (j < runs.entries.to(j.dtype))
        row, weight, live = locate_terms(source, b, j, live)
        located += ((j, row, weight, live),)
    return located


@device_function
def _read_terms(
    source, runs, fibers, lanes, start, done, length, ahead, REDUCER: tl.constexpr, TILE: tl.constexpr
):
    """A term waits for its row of `gather`, and that for its entry. So these are read rounds `ahead`."""
    ROUND: tl.constexpr = TILE.terms * TILE.unroll
    b, c, _, columns = lanes
    located, entries = ahead
    ahead = (
        _locate_round(source, runs, b, entries, done + ROUND, length, TILE),
        _read_order(runs, start, done + 2 * ROUND, length, TILE),
    )
    turns = ()
    for turn in tl.static_range(len(located)):
        j, row, weight, live = located[turn]
        j, row, states = j.to(tl.int64), row.to(tl.int64), ()
        for repeat in tl.static_range(len(columns)):
            wanted = columns[repeat] < fibers.width
            state = read_located(source, b, j, c + columns[repeat], row, weight, live, wanted, REDUCER)
            states += (merge_last_axis(state, TILE.halvings, REDUCER),)
        turns += (states,)
    return turns, ahead


@device_function
def piece_address(fibers, slot, copy, column):
    return (slot * fibers.copies + copy) * fibers.width + column


@device_function
def _read_piece(pieces, fibers, slot, copy, column, live, REDUCER: tl.constexpr):
    piece = ()
    for part in tl.static_range(len(pieces)):
        if REDUCER.counts and not REDUCER.omit_nan and part == len(pieces) - 1:  # as in `empty_runs`
            at, mask = piece_address(fibers, slot, copy, 0), live
        else:
            at, mask = piece_address(fibers, slot, copy, column), live & (column < fibers.width)
        piece += (tl.load(pieces[part] + at, mask),)
    return only_where(live, piece, REDUCER)


@device_function
def _read_pieces(
    pieces, runs, fibers, lanes, first, done, length, ahead, REDUCER: tl.constexpr, TILE: tl.constexpr
):
    _, _, copy, columns = lanes
    turns = ()
    for turn in tl.static_range(tl.constexpr(TILE.piece_unroll)):
        step, states = _step(done, turn, TILE), ()
        for repeat in tl.static_range(len(columns)):
            piece = _read_piece(pieces, fibers, first + step, copy, columns[repeat], step < length, REDUCER)
            states += (merge_last_axis(piece, TILE.halvings, REDUCER),)
        turns += (states,)
    return turns, ahead


@device_function
def _fold(
    READ: tl.constexpr,
    data,
    runs,
    fibers,
    lanes,
    start,
    length,
    ahead,
    REDUCER: tl.constexpr,
    TILE: tl.constexpr,
):
    """Merge `length` terms or pieces from `start` on. `READ` gives a round of them, and the next `ahead`."""
    states = empty_runs(length, lanes.columns, REDUCER)
    longest = tl.max(length)
    done = 0
    while done < longest:
        stretch = empty_runs(length, lanes.columns, REDUCER)
        stop = tl.minimum(done + _STRETCH, longest)
        while done < stop:
            turns, ahead = READ(data, runs, fibers, lanes, start, done, length, ahead, REDUCER, TILE)
            for turn in tl.static_range(len(turns)):
                stretch = merge_repeats(stretch, turns[turn], REDUCER)
            done += TILE.terms * len(turns)
        states = merge_repeats(states, stretch, REDUCER)
    return states


@device_function
def fold_terms(source, runs, fibers, lanes, start, length, REDUCER: tl.constexpr, TILE: tl.constexpr):
    length = length.to(tl.int32)
    located = _locate_round(source, runs, lanes.b, _read_order(runs, start, 0, length, TILE), 0, length, TILE)
    ahead = located, _read_order(runs, start, TILE.terms * TILE.unroll, length, TILE)
    return _fold(_read_terms, source, runs, fibers, lanes, start, length, ahead, REDUCER, TILE)


@device_function
def fold_pieces(pieces, runs, fibers, lanes, first, length, REDUCER: tl.constexpr, TILE: tl.constexpr):
    return _fold(_read_pieces, pieces, runs, fibers, lanes, first, length.to(tl.int32), first, REDUCER, TILE)
