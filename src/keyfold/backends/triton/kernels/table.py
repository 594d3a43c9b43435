# mypy: allow-untyped-defs
"""The kernels that fill tables and read them back. `launch.table` says how they are put together."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import Source, read_index, read_key, read_states, report
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.reducers import Reducer, finish
from keyfold.backends.triton.kernels.table_encoding import Encoding, read_state, write_peaks, write_sums
from keyfold.backends.triton.kernels.table_memory import flush, start
from keyfold.backends.triton.kernels.views import (
    Block,
    Extents,
    count_units,
    first_unit,
    locate,
    tiles,
    units_across,
)

TOO_FAR = tl.constexpr(1 << 31)  # the extent of an index with a negative or a huge value


class Entries(NamedTuple):
    source: Source
    indices: tuple[Any, ...]
    extents: Extents
    size: int  # the keys that the table has cells for
    first_key: int | None  # unless it has them for all
    by_element: bool


@dataclass(frozen=True)
class Sweep:
    """One pass over the entries."""

    reducer: Reducer
    encoding: Encoding
    peaks: bool
    sums: bool
    block: Block
    words: int  # cleared or flushed at a time; 0 with no table of the program's own
    vector: int = 1  # entries in a thread's widest load of the index
    bulk: Block | None = None
    measures: bool = False  # find the extent of the index instead of checking it
    by_fiber: bool = False  # the cells of a fiber lie side by side


@device_function
def _read_keys(entries, b, j, c, rows):
    columns = c < entries.extents.width
    if entries.by_element:
        key, kept, bad = read_key(entries.indices, entries.source.gather, b, j, c, rows & columns)
    else:
        key, kept, bad = read_key(entries.indices, entries.source.gather, b, j, j * 0, rows)
    if entries.first_key is not None:
        key -= entries.first_key.to(key.dtype)
        kept &= (key >= 0) & (key < entries.size)
    return key, kept & columns, bad & columns


@device_function
def _add_tile(table, entries, b, j, c, rows, cell, kept, SWEEP: tl.constexpr):
    REDUCER: tl.constexpr = SWEEP.reducer
    ENCODING: tl.constexpr = SWEEP.encoding
    cell = cell.to(tl.int32 if table.narrow else tl.int64)
    copy = tl.arange(0, j.shape[1])[None, :, None] // SWEEP.vector  # the thread, as loads are laid out
    # Terms are loaded whatever their key is, so that they need not wait for it.
    state = read_states(entries.source, b, j, c, rows, c < entries.extents.width, REDUCER)
    live = kept & (state[-1] != 0)
    if SWEEP.peaks:
        write_peaks(table, cell, copy, state, live, REDUCER, ENCODING)
    if SWEEP.sums:
        write_sums(table, cell, copy, state, live, ENCODING)


@device_function
def _extent(index, b, j, rows):
    """Each value plus one, up to `TOO_FAR`; 0 where there is none."""
    place, _, ignored = read_index(index, b, j, j * 0, rows)
    fits = (place >= 0) & (place < TOO_FAR - 1)
    return tl.where(rows & ~ignored, tl.where(fits, place.to(tl.uint32) + 1, TOO_FAR), 0)


@device_function
def _sweep_tiles(table, entries, begin, stop, WHOLE: tl.constexpr, SWEEP: tl.constexpr):
    """Take this program's share of the entries from `begin` to `stop`, which with `WHOLE` fill their tiles.

    Gives the greatest extent, or else whether any entry is bad.
    """
    BLOCK: tl.constexpr = SWEEP.bulk if WHOLE else SWEEP.block
    VECTOR: tl.constexpr = min(SWEEP.vector, BLOCK.entries) if WHOLE else 1
    LOADS: tl.constexpr = BLOCK.batches * BLOCK.entries * BLOCK.columns // VECTOR
    found = tl.full((LOADS,), 0, tl.uint32)
    step = entries.size * 0 + entries.extents.width
    unit = first_unit()
    while unit < tiles(stop - begin, BLOCK.entries) * units_across(entries.extents, BLOCK):
        b, j, c, _, _ = locate(unit, entries.extents, BLOCK)
        j += begin
        rows = (b < entries.extents.batch) & (tl.full(j.shape, 1, tl.int1) if WHOLE else j < stop)
        key, kept, bad = _read_keys(entries, b, j, c, rows)
        seen = _extent(entries.indices[0], b, j, rows) if SWEEP.measures else bad.to(tl.uint32)
        # A thread keeps one word for each of its loads. Merging those here would take a barrier.
        found = tl.maximum(found, tl.max(tl.reshape(seen, (LOADS, VECTOR)), 1))
        cell = b * entries.size * step + (c * entries.size + key if SWEEP.by_fiber else c + key * step)
        _add_tile(table, entries, b, j, c, rows, cell, kept, SWEEP)
        unit += tl.num_programs(0)
    return tl.max(found)


@kernel
def fill_table(table, common, entries, check, extent, SWEEP: tl.constexpr):
    """Sweep into `table`, which is either `common` or the program's own."""
    if SWEEP.words:
        if SWEEP.encoding.peaks:
            start(table.peaks, common.peaks, not SWEEP.peaks, SWEEP.words)
        if SWEEP.sums:
            start(table.sums, common.sums, False, SWEEP.words)
        tl.debug_barrier()
    # A mask that may change within 16 bytes would split their load. So whole tiles go first, with none.
    rest, found = entries.size * 0, tl.full((), 0, tl.uint32)
    if SWEEP.bulk is not None:
        rest = entries.extents.entries // SWEEP.bulk.entries * SWEEP.bulk.entries
        found = _sweep_tiles(table, entries, 0, rest, True, SWEEP)
    found = tl.maximum(found, _sweep_tiles(table, entries, rest, entries.extents.entries, False, SWEEP))
    if SWEEP.measures:
        tl.atomic_max(extent, found, sem="relaxed")
    report(check, found[None] != 0)
    if SWEEP.words:
        tl.debug_barrier()
        if SWEEP.peaks:
            flush(table.peaks, common.peaks, SWEEP.words, False)
        if SWEEP.sums:
            flush(table.sums, common.sums, SWEEP.words, True)


@kernel
def finish_cells(
    target,
    table,
    source,
    first_key,
    extents,
    REDUCER: tl.constexpr,
    ENCODING: tl.constexpr,
    BLOCK: tl.constexpr,
):
    unit = first_unit()
    while unit < count_units(extents, BLOCK):
        b, row, c, rows, columns = locate(unit, extents, BLOCK)
        cell = (b * extents.entries + row) * extents.width + c
        state = read_state(table, cell, source, b, c, rows & columns, REDUCER, ENCODING)
        finish(target, b, first_key + row, c, state, None, rows & columns, REDUCER)
        unit += tl.num_programs(0)


@device_function
def _sweep_fibers(table, entries, b, c, origin, SWEEP: tl.constexpr):
    BLOCK: tl.constexpr = SWEEP.block
    faults = tl.full((BLOCK.batches, BLOCK.entries, BLOCK.columns), 0, tl.int1)
    done = entries.size * 0
    while done < entries.extents.entries:
        j = done + tl.arange(0, BLOCK.entries)[None, :, None]
        rows = (b < entries.extents.batch) & (j < entries.extents.entries)
        key, kept, bad = _read_keys(entries, b, j, c, rows)
        _add_tile(table, entries, b, j, c, rows, origin + key * BLOCK.columns, kept, SWEEP)
        faults |= bad
        done += BLOCK.entries
    tl.debug_barrier()
    return faults


@kernel
def fill_own_tables(target, table, entries, check, FIRST: tl.constexpr, SECOND: tl.constexpr):
    REDUCER: tl.constexpr = FIRST.reducer
    ENCODING: tl.constexpr = FIRST.encoding
    BLOCK: tl.constexpr = FIRST.block
    unit = first_unit()
    while unit < units_across(entries.extents, BLOCK):
        b, _, c, _, columns = locate(unit, entries.extents, BLOCK)
        origin = b % BLOCK.batches * entries.size * BLOCK.columns + c % BLOCK.columns
        if ENCODING.peaks:
            start(table.peaks, None, False, FIRST.words)
        if ENCODING.planes:
            start(table.sums, None, False, FIRST.words)
        tl.debug_barrier()
        report(check, _sweep_fibers(table, entries, b, c, origin, FIRST))
        if SECOND is not None:
            _sweep_fibers(table, entries, b, c, origin, SECOND)
        done = entries.size * 0
        while done < entries.size:
            row = done + tl.arange(0, BLOCK.entries)[None, :, None]
            mask = (b < entries.extents.batch) & (row < entries.size) & columns
            state = read_state(
                table, origin + row * BLOCK.columns, entries.source, b, c, mask, REDUCER, ENCODING
            )
            finish(target, b, row, c, state, None, mask, REDUCER)
            done += BLOCK.entries
        tl.debug_barrier()  # the table is cleared next
        unit += tl.num_programs(0)
