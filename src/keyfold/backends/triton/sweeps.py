"""The kernels that fill tables and read them back. `tables` says how they are put together."""

from dataclasses import dataclass

import triton.language as tl

from keyfold.backends.triton.combine import finish
from keyfold.backends.triton.jit import device_function, kernel
from keyfold.backends.triton.keys import (
    read_key,
    read_states,
    report,
)
from keyfold.backends.triton.tally import read_state, write_peaks, write_sums
from keyfold.backends.triton.views import (
    count_units,
    first_unit,
    locate,
    tiles,
    units_across,
)
from keyfold.backends.triton.words import flush, start


@dataclass(frozen=True)
class Sweep:
    """One pass over the entries."""

    peaks: bool
    sums: bool
    by_element: bool
    vector: int  # entries in a thread's widest load of the index
    words: int  # cleared or flushed at a time; 0 with no table of the program's own


@device_function
def _tally_tile(
    table, source, indices, tile, origin, step, RULE: tl.constexpr, TALLY: tl.constexpr, SWEEP: tl.constexpr
):
    """Write the terms of a tile into the cells `origin + key * step`, and give which entries are bad."""
    b, j, c, rows, columns = tile
    if SWEEP.by_element:
        key, kept, bad = read_key(indices, source.gather, b, j, c, rows & columns)
    else:
        key, kept, bad = read_key(indices, source.gather, b, j, j * 0, rows)
    INDEX: tl.constexpr = tl.int32 if table.narrow else tl.int64
    cell = origin.to(INDEX) + key.to(INDEX) * step
    copy = tl.arange(0, j.shape[1])[None, :, None] // SWEEP.vector  # the thread, as loads are laid out
    state = read_states(
        source, b, j, c, rows, columns, RULE
    )  # not masked by the key, so as not to wait for it
    live = kept & (state[-1] != 0)
    if SWEEP.peaks:
        write_peaks(table, cell, copy, state, live, RULE, TALLY)
    if SWEEP.sums:
        write_sums(table, cell, copy, state, live, TALLY)
    return bad & columns


@device_function
def _start(
    table, common, HAS_PEAKS: tl.constexpr, SUMS: tl.constexpr, TALLY: tl.constexpr, WORDS: tl.constexpr
):
    """Ready a program's own table. With `HAS_PEAKS`, an earlier sweep has left them in the common one."""
    if TALLY.peaks:
        start(table.peaks, common.peaks, HAS_PEAKS, WORDS)
    if SUMS:
        start(table.sums, common.sums, False, WORDS)
    tl.debug_barrier()


@device_function
def _sweep_tiles(
    table,
    source,
    indices,
    extents,
    size,
    check,
    begin,
    stop,
    WHOLE: tl.constexpr,
    RULE: tl.constexpr,
    TALLY: tl.constexpr,
    SWEEP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """This program's share of the entries from `begin` to `stop`, which with `WHOLE` fill their tiles."""
    VECTOR: tl.constexpr = min(SWEEP.vector, BLOCK.entries) if WHOLE else 1
    GROUPS: tl.constexpr = BLOCK.batches * BLOCK.entries * BLOCK.columns // VECTOR
    faults = tl.full((GROUPS,), 0, tl.int1)
    step = (size * 0 + extents.width).to(tl.int32 if table.narrow else tl.int64)
    unit = first_unit()
    while unit < tiles(stop - begin, BLOCK.entries) * units_across(extents, BLOCK):
        b, j, c, _, columns = locate(unit, extents, BLOCK)
        j += begin
        rows = (b < extents.batch) & (tl.full(j.shape, 1, tl.int1) if WHOLE else j < stop)
        origin = b * size * extents.width + c
        bad = _tally_tile(table, source, indices, (b, j, c, rows, columns), origin, step, RULE, TALLY, SWEEP)
        # A thread keeps one flag for each load. Reporting them here would take a barrier.
        faults |= tl.max(tl.reshape(bad, (GROUPS, VECTOR)).to(tl.int32), 1) != 0
        unit += tl.num_programs(0)
    report(check, faults)


@kernel
def tally_entries(
    table,
    common,
    source,
    indices,
    extents,
    size,
    check,
    RULE: tl.constexpr,
    TALLY: tl.constexpr,
    SWEEP: tl.constexpr,
    BULK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A mask that may change within 16 bytes would split their load. So tiles of `BULK`, if any, take as many
    entries as they can with no mask, and tiles of `BLOCK` take the rest."""
    if SWEEP.words:
        _start(table, common, not SWEEP.peaks, SWEEP.sums, TALLY, SWEEP.words)
    rest = size * 0
    if BULK is not None:
        rest = extents.entries // BULK.entries * BULK.entries
        _sweep_tiles(table, source, indices, extents, size, check, 0, rest, True, RULE, TALLY, SWEEP, BULK)
    _sweep_tiles(
        table, source, indices, extents, size, check, rest, extents.entries, False, RULE, TALLY, SWEEP, BLOCK
    )
    if SWEEP.words:
        tl.debug_barrier()
        if SWEEP.peaks:
            flush(table.peaks, common.peaks, SWEEP.words, False)
        if SWEEP.sums:
            flush(table.sums, common.sums, SWEEP.words, True)


@kernel
def finish_cells(
    target, table, source, extents, RULE: tl.constexpr, TALLY: tl.constexpr, BLOCK: tl.constexpr
):
    unit = first_unit()
    while unit < count_units(extents, BLOCK):
        b, row, c, rows, columns = locate(unit, extents, BLOCK)
        cell = (b * extents.entries + row) * extents.width + c
        state = read_state(table, cell, source, b, c, rows & columns, RULE, TALLY)
        finish(target, b, row, c, state, None, rows & columns, RULE)
        unit += tl.num_programs(0)


@device_function
def _sweep_lanes(
    table,
    source,
    indices,
    extents,
    b,
    c,
    origin,
    RULE: tl.constexpr,
    TALLY: tl.constexpr,
    SWEEP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    faults = tl.full((BLOCK.batches, BLOCK.entries, BLOCK.columns), 0, tl.int1)
    done = extents.entries * 0
    while done < extents.entries:
        j = done + tl.arange(0, BLOCK.entries)[None, :, None]
        tile = b, j, c, (b < extents.batch) & (j < extents.entries), c < extents.width
        faults |= _tally_tile(table, source, indices, tile, origin, BLOCK.columns, RULE, TALLY, SWEEP)
        done += BLOCK.entries
    tl.debug_barrier()
    return faults


@kernel
def tally_lanes(
    target,
    table,
    source,
    indices,
    extents,
    size,
    check,
    RULE: tl.constexpr,
    TALLY: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    BLOCK: tl.constexpr,
):
    unit = first_unit()
    while unit < units_across(extents, BLOCK):
        b, _, c, _, columns = locate(unit, extents, BLOCK)
        origin = b % BLOCK.batches * size * BLOCK.columns + c % BLOCK.columns
        _start(table, table, False, TALLY.planes > 0, TALLY, FIRST.words)
        report(check, _sweep_lanes(table, source, indices, extents, b, c, origin, RULE, TALLY, FIRST, BLOCK))
        if SECOND is not None:
            _sweep_lanes(table, source, indices, extents, b, c, origin, RULE, TALLY, SECOND, BLOCK)
        done = size * 0
        while done < size:
            row = done + tl.arange(0, BLOCK.entries)[None, :, None]
            mask = (b < extents.batch) & (row < size) & columns
            state = read_state(table, origin + row * BLOCK.columns, source, b, c, mask, RULE, TALLY)
            finish(target, b, row, c, state, None, mask, RULE)
            done += BLOCK.entries
        tl.debug_barrier()  # the table is cleared next
        unit += tl.num_programs(0)
