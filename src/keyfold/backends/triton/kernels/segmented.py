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

import triton.language as tl

from keyfold.backends.triton.kernels.folding import (
    Lanes,
    empty_runs,
    fold_pieces,
    fold_terms,
    merge_repeats,
    piece_address,
)
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.lanes import count_tiles, locate_tile, place_fiber
from keyfold.backends.triton.kernels.reducers import read_old, write_outputs
from keyfold.backends.triton.kernels.sort import SortedKeys, first_above, read_sorted
from keyfold.backends.triton.kernels.views import first_unit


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
        slot, copy, columns = locate_tile(unit, fibers, TILE)
        # A piece that starts in a slot's span reaches at least to the span's last position.
        reach = ((slot + 1) << bits) - 1
        mask = reach < total
        fiber, _, start, length, _ = _read_run(runs, _find_run(runs, reach, mask), mask)
        skipped = (reach - start) >> bits
        whole = (skipped >= 0) & (skipped < length >> bits)
        start += skipped << bits
        length = whole.to(tl.int32) << TILE.piece_bits
        b, c = place_fiber(fibers, fiber, copy, 0)
        lanes = Lanes(b, c, copy, columns)
        if LOWEST:
            states = fold_terms(source, runs, fibers, lanes, start, length, REDUCER, TILE)
        else:
            below = bits - TILE.piece_bits
            first = level_start - (total >> below) + (start >> below)
            states = fold_pieces(pieces, runs, fibers, lanes, first, length, REDUCER, TILE)
        for repeat in tl.static_range(len(columns)):
            at = piece_address(fibers, level_start + slot, copy, columns[repeat])
            for part in tl.static_range(len(REDUCER.types)):
                tl.store(pieces[part] + at, states[repeat][part], whole & (columns[repeat] < fibers.width))
        unit += tl.num_programs(0)


@device_function
def _reduce_run(
    source, runs, fibers, pieces, lanes, start, length, REDUCER: tl.constexpr, TILE: tl.constexpr
):
    """Its last terms, and the pieces that are left over at each level."""
    PIECE: tl.constexpr = 1 << TILE.piece_bits
    left = tl.minimum(length, 1) if pieces is None else length & (PIECE - 1)
    states = fold_terms(source, runs, fibers, lanes, start + length - left, left, REDUCER, TILE)
    if pieces is not None:
        longest = tl.max(length)
        level_start, bits = longest * 0, longest * 0 + TILE.piece_bits
        while (longest >> bits) > 0:
            left = (length >> bits) & (PIECE - 1)
            first = level_start + (start >> bits) + (length >> bits) - left
            level = fold_pieces(pieces, runs, fibers, lanes, first, left, REDUCER, TILE)
            states = merge_repeats(level, states, REDUCER)
            level_start += (runs.entries * runs.fibers) >> bits
            bits += TILE.piece_bits
    return states


@device_function
def _finish_repeats(target, fibers, lanes, row, states, length, mask, REDUCER: tl.constexpr):
    """All old values are read first: a load cannot pass a store that may be to the same place."""
    b, c, _, columns = lanes
    olds = ()
    for repeat in tl.static_range(len(columns)):
        wanted = mask & (columns[repeat] < fibers.width)
        olds += (read_old(target, b, row, c + columns[repeat], states[repeat], length, wanted, REDUCER),)
    for repeat in tl.static_range(len(columns)):
        wanted = mask & (columns[repeat] < fibers.width)
        write_outputs(
            target, b, row, c + columns[repeat], states[repeat], length, olds[repeat], wanted, REDUCER
        )


@kernel
def reduce_runs(
    target, source, runs, fibers, pieces, SEARCHES: tl.constexpr, REDUCER: tl.constexpr, TILE: tl.constexpr
):
    """With `SEARCHES`, visit the positions and take the runs that start there; else visit the runs."""
    visits = runs.entries if SEARCHES else runs.slots * runs.fibers
    unit = first_unit()
    while unit < count_tiles(visits, fibers, TILE):
        visit, copy, columns = locate_tile(unit, fibers, TILE)
        mask = visit < visits
        fiber, row, start, length, mask = _read_run(
            runs, _find_run(runs, visit, mask) if SEARCHES else visit, mask
        )
        if SEARCHES:
            length = tl.where(start == visit, length, 0)
        b, c = place_fiber(fibers, fiber, copy, 0)
        lanes = Lanes(b, c, copy, columns)
        if tl.max((length > 0).to(tl.int32)) > 0:
            states = _reduce_run(source, runs, fibers, pieces, lanes, start, length, REDUCER, TILE)
            _finish_repeats(target, fibers, lanes, row, states, length, mask, REDUCER)
        elif target.writes_all:  # the compiler leaves little of this but the stores
            none = tl.full(length.shape, 0, tl.int32)
            _finish_repeats(
                target, fibers, lanes, row, empty_runs(none, columns, REDUCER), none, mask, REDUCER
            )
        unit += tl.num_programs(0)
