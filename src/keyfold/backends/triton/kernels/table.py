# mypy: allow-untyped-defs
"""The kernels that fill tables and read them back. `launch.table` says how they are put together."""

import triton.language as tl

from keyfold.backends.triton.kernels.index import report
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.reducers import finish
from keyfold.backends.triton.kernels.table_encoding import (
    read_state,
)
from keyfold.backends.triton.kernels.table_memory import clear_cache, flush, flush_cache, start
from keyfold.backends.triton.kernels.table_sweep import (
    BAD,
    OUTLIER,
    add_tile,
    cell_of,
    locate_fibers,
    place_in_tile,
    read_tile_keys,
    sample_bands,
    sweep_tiles,
    within,
)
from keyfold.backends.triton.kernels.views import (
    count_units,
    first_unit,
    locate,
    tiles,
    units_across,
)

_CACHE_TILES = tl.constexpr(16)  # after which a cache is emptied, since other words may be hot by then


@device_function
def _count_tiles(entries, length, BLOCK: tl.constexpr):
    return tiles(length, BLOCK.entries) * units_across(entries.extents, BLOCK)


@device_function
def _sweep_common(table, entries, lowest, SWEEP: tl.constexpr):
    BLOCK: tl.constexpr = SWEEP.block
    PEAKS: tl.constexpr = SWEEP.cached == "peaks"
    SUMS: tl.constexpr = SWEEP.cached == "sums"
    length = entries.extents.entries
    unit, found = first_unit(), tl.full((), 0, tl.uint32)
    while unit < _count_tiles(entries, length, BLOCK):
        if PEAKS:
            clear_cache(table.peaks)
        if SUMS:
            clear_cache(table.sums)
        tl.debug_barrier()
        following = unit + _CACHE_TILES * tl.num_programs(0).to(tl.int64)
        last = tl.minimum(following, _count_tiles(entries, length, BLOCK))
        found = tl.maximum(found, sweep_tiles(table, entries, unit, last, 0, length, lowest, False, SWEEP))
        tl.debug_barrier()
        if PEAKS:
            flush_cache(table.peaks, False)
        if SUMS:
            flush_cache(table.sums, True)
        tl.debug_barrier()  # in case the compiler has other threads clear the lines
        unit = following
    return found


@device_function
def _sweep_private(table, common, entries, lowest, SWEEP: tl.constexpr):
    BLOCK: tl.constexpr = SWEEP.block
    BULK: tl.constexpr = SWEEP.bulk
    if SWEEP.encoding.peaks:
        start(table.peaks, common.peaks, not SWEEP.peaks, SWEEP.words)
    if SWEEP.sums:
        start(table.sums, common.sums, False, SWEEP.words)
    tl.debug_barrier()
    # A mask that may change within 16 bytes would split their load. So whole tiles go first, with none.
    rest, length, found = entries.size * 0, entries.extents.entries, tl.full((), 0, tl.uint32)
    if SWEEP.bulk is not None:
        rest = length // SWEEP.bulk.entries * SWEEP.bulk.entries
        last = _count_tiles(entries, rest, BULK)
        found = sweep_tiles(table, entries, first_unit(), last, 0, rest, lowest, True, SWEEP)
    last = _count_tiles(entries, length - rest, BLOCK)
    found = tl.maximum(
        found, sweep_tiles(table, entries, first_unit(), last, rest, length, lowest, False, SWEEP)
    )
    tl.debug_barrier()
    if SWEEP.peaks:
        flush(table.peaks, common.peaks, SWEEP.words, False)
    if SWEEP.sums:
        flush(table.sums, common.sums, SWEEP.words, True)
    return found


@kernel
def fill_table(table, common, entries, check, extent, SWEEP: tl.constexpr):
    """Sweep into `table`, which is either `common` or the program's own."""
    lowest, has_work = 0, True
    if SWEEP.encoding.bands:
        if SWEEP.peaks:
            lowest = sample_bands(common, entries, SWEEP)
            tl.store(common.placing, lowest, tl.program_id(0) == 0)
        else:
            lowest, has_work = tl.load(common.placing), tl.load(common.placing + 1) != 0
    if has_work:
        if SWEEP.words:
            found = _sweep_private(table, common, entries, lowest, SWEEP)
        else:
            found = _sweep_common(table, entries, lowest, SWEEP)
        if SWEEP.measures:
            tl.atomic_max(extent, found, sem="relaxed")
        if SWEEP.encoding.bands and SWEEP.peaks:
            tl.store(common.placing + 1, 1, found != 0)
        report(check, found[None] == BAD)


@kernel
def finish_cells(
    target,
    table,
    source,
    first_key,
    extents,
    REDUCER: tl.constexpr,
    ENCODING: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    lowest = tl.load(table.placing) if ENCODING.bands else 0
    unit = first_unit()
    while unit < count_units(extents, BLOCK):
        b, row, c, rows, columns = locate(unit, extents, BLOCK)
        cell = cell_of(b, row, c, extents.entries, extents.width, STRIP)
        state = read_state(table, cell, lowest, source, b, c, rows & columns, REDUCER, ENCODING)
        finish(target, b, first_key + row, c, state, None, rows & columns, REDUCER)
        unit += tl.num_programs(0)


@device_function
def _sweep_fibers(table, entries, b, j, c, origin, lowest, SWEEP: tl.constexpr):
    """Gives the greatest of `OUTLIER` and `BAD` that it found."""
    found = tl.full(j.shape, 0, tl.int32)
    done = entries.size * 0
    while done < entries.extents.entries:
        rows = (b < entries.extents.batch) & within(j, entries.extents.entries - done)
        key, kept, bad = read_tile_keys(entries, b, done + j, c, rows)
        cell = origin + key * SWEEP.block.columns
        outliers = add_tile(table, entries, b, done + j, c, rows, cell, kept, lowest, SWEEP)
        found = tl.maximum(found, tl.where(bad, BAD, tl.where(outliers, OUTLIER, 0)))
        done += SWEEP.block.entries
    tl.debug_barrier()
    return found


@kernel
def fill_own_tables(target, table, entries, check, FIRST: tl.constexpr, SECOND: tl.constexpr):
    REDUCER: tl.constexpr = FIRST.reducer
    ENCODING: tl.constexpr = FIRST.encoding
    BLOCK: tl.constexpr = FIRST.block
    lowest = sample_bands(table, entries, FIRST) if ENCODING.bands else 0
    unit = first_unit()
    while unit < units_across(entries.extents, BLOCK):
        first_batch, first_column = locate_fibers(unit, entries.extents, BLOCK)
        b, j, c = place_in_tile(BLOCK, True)
        origin = b * entries.size * BLOCK.columns + c
        b, c = first_batch + b, first_column + c
        if ENCODING.peaks:
            start(table.peaks, None, False, FIRST.words)
        if ENCODING.planes:
            start(table.sums, None, False, FIRST.words)
        tl.debug_barrier()
        found = _sweep_fibers(table, entries, b, j, c, origin, lowest, FIRST)
        report(check, found == BAD)
        if SECOND is not None:  # noqa: SIM102
            if tl.max(found) > 0 if ENCODING.bands else True:
                _sweep_fibers(table, entries, b, j, c, origin, lowest, SECOND)
        done = entries.size * 0
        while done < entries.size:
            row = done + j
            mask = (b < entries.extents.batch) & within(j, entries.size - done) & (c < entries.extents.width)
            cell = origin + row * BLOCK.columns
            state = read_state(table, cell, lowest, entries.source, b, c, mask, REDUCER, ENCODING)
            finish(target, b, row, c, state, None, mask, REDUCER)
            done += BLOCK.entries
        tl.debug_barrier()  # the table is cleared next
        unit += tl.num_programs(0)
