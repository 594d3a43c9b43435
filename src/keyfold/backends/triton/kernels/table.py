# mypy: allow-untyped-defs
"""The kernels that fill tables and read them back. `launch.table` says how they are put together."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import Source, read_index, read_key, read_states, report
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.reducers import Reducer, finish
from keyfold.backends.triton.kernels.table_encoding import (
    Encoding,
    place_bands,
    read_state,
    write_bands,
    write_hits,
    write_peaks,
    write_sums,
)
from keyfold.backends.triton.kernels.table_memory import clear_cache, flush, flush_cache, start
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
_OUTLIER, _BAD = tl.constexpr(1), tl.constexpr(2)  # what else a sweep finds; the greater is kept
_SAMPLE = tl.constexpr(256)  # terms that place the bands
_CACHE_TILES = tl.constexpr(16)  # after which a cache is emptied, since other words may be hot by then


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
    vector: int = 1  # elements that share a copy of a word: those of a thread's widest load, or of a row
    bulk: Block | None = None
    measures: bool = False  # find the extent of the index instead of checking it
    by_fiber: bool = False  # the cells of a fiber lie side by side
    is_cached: bool = False  # the common words that it writes have a cache

    @property
    def counts(self) -> bool:
        """Whether this is the sweep that counts each output's terms."""
        return self.peaks if self.encoding.bands else self.sums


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
def _spread(BLOCK: tl.constexpr, IS_SCALAR: tl.constexpr):
    """The batch, entry and column of each element of a tile, along one axis, so that one layout serves all.

    With `IS_SCALAR` neighbouring threads have neighbouring elements, whose atomics then go out together.
    """
    at = tl.arange(0, BLOCK.batches * BLOCK.entries * BLOCK.columns)
    at = (tl.max_contiguous(at, 1) if IS_SCALAR else at)[None, :, None]
    none = tl.full((1, 1, 1), 0, tl.int32)
    b = at // (BLOCK.entries * BLOCK.columns) if BLOCK.batches > 1 else none
    j = at // BLOCK.columns if BLOCK.columns > 1 else at
    c = at % BLOCK.columns if BLOCK.columns > 1 else none
    return b, j % BLOCK.entries if BLOCK.batches > 1 else j, c


@device_function
def _within(place, length):
    """For places in a tile. In 32 bits, they take half the registers."""
    return place < tl.minimum(length, 1 << 30).to(tl.int32)


@device_function
def _locate_fibers(unit, extents, BLOCK: tl.constexpr):
    """The first batch and column of a tile."""
    across = tiles(extents.width, BLOCK.columns)
    return unit // across % tiles(extents.batch, BLOCK.batches) * BLOCK.batches, unit % across * BLOCK.columns


@device_function
def _sample(table, entries, SWEEP: tl.constexpr):
    """The lowest exponent of the bands. Every program finds the same, whatever dropped terms hold."""
    REDUCER: tl.constexpr = SWEEP.reducer
    ENCODING: tl.constexpr = SWEEP.encoding
    turn = tl.arange(0, _SAMPLE)[None, :, None].to(tl.int64)
    b, c = turn * 7919 % entries.extents.batch, turn * 7907 % entries.extents.width
    j = turn * entries.extents.entries // _SAMPLE
    _, kept, _ = read_key(entries.indices, None, b, j, c if entries.by_element else j * 0, turn >= 0)
    return place_bands(table, read_states(entries.source, b, j, c, kept, kept, REDUCER)[0], ENCODING)


@device_function
def _add_tile(table, entries, b, j, c, rows, cell, kept, lowest, SWEEP: tl.constexpr):
    """Gives the terms that are outliers."""
    REDUCER: tl.constexpr = SWEEP.reducer
    ENCODING: tl.constexpr = SWEEP.encoding
    cell = cell.to(tl.int32 if table.narrow else tl.int64)
    copy = tl.arange(0, j.shape[1])[None, :, None] // SWEEP.vector  # the thread, as loads are laid out
    # Terms are loaded whatever their key is, so that they need not wait for it.
    state = read_states(entries.source, b, j, c, rows, c < entries.extents.width, REDUCER)
    live = kept & (state[-1] != 0)
    if SWEEP.counts:
        write_hits(table, cell, copy, state, live, ENCODING)
    if ENCODING.bands:
        live = write_bands(table, cell, copy, state[0], live, lowest, SWEEP.peaks, ENCODING)
    if SWEEP.peaks:
        write_peaks(table, cell, copy, state, live, REDUCER, ENCODING)
    if not (SWEEP.peaks and ENCODING.is_fixed):
        write_sums(table, cell, copy, state, live, ENCODING)
    return live if ENCODING.bands else live & False


@device_function
def _extent(index, b, j, rows):
    """Each value plus one, up to `TOO_FAR`; 0 where there is none."""
    place, _, ignored = read_index(index, b, j, j * 0, rows)
    fits = (place >= 0) & (place < TOO_FAR - 1)
    return tl.where(rows & ~ignored, tl.where(fits, place.to(tl.uint32) + 1, TOO_FAR), 0)


@device_function
def _sweep_tiles(table, entries, unit, last, begin, stop, lowest, WHOLE: tl.constexpr, SWEEP: tl.constexpr):
    """Take this program's tiles before `last`, of the entries from `begin` to `stop`. `WHOLE` ones are full.

    Gives the greatest extent, or else the greatest of `_OUTLIER` and `_BAD` that it found.
    """
    BLOCK: tl.constexpr = SWEEP.bulk if WHOLE else SWEEP.block
    VECTOR: tl.constexpr = min(SWEEP.vector, BLOCK.entries) if WHOLE else 1
    LOADS: tl.constexpr = BLOCK.batches * BLOCK.entries * BLOCK.columns // VECTOR
    found = tl.full((LOADS,), 0, tl.uint32)
    step = entries.size * 0 + entries.extents.width
    along = tiles(stop - begin, BLOCK.entries)
    while unit < last:
        # Tiles that are taken at the same time share their fibers, whose cells so stay in the cache.
        fibers = tl.where(units_across(entries.extents, BLOCK) > 1, unit // along, 0)
        first_batch, first_column = _locate_fibers(fibers, entries.extents, BLOCK)
        b, j, c = _spread(BLOCK, VECTOR == 1)
        first = begin + (unit - fibers * along) * BLOCK.entries
        rows = _within(b, entries.extents.batch - first_batch) & (
            tl.full(j.shape, 1, tl.int1) if WHOLE else _within(j, stop - first)
        )
        b, j, c = first_batch + b, first + j, first_column + c
        key, kept, bad = _read_keys(entries, b, j, c, rows)
        cell = b * entries.size * step + (c * entries.size + key if SWEEP.by_fiber else c + key * step)
        outliers = _add_tile(table, entries, b, j, c, rows, cell, kept, lowest, SWEEP)
        if SWEEP.measures:
            seen = _extent(entries.indices[0], b, j, rows)
        else:
            seen = tl.where(bad, _BAD, tl.where(outliers, _OUTLIER, 0)).to(tl.uint32)
        # A thread keeps one word for each of its loads. Merging those here would take a barrier.
        found = tl.maximum(found, tl.max(tl.reshape(seen, (LOADS, VECTOR)), 1))
        unit += tl.num_programs(0)
    return tl.max(found)


@device_function
def _count_tiles(entries, length, BLOCK: tl.constexpr):
    return tiles(length, BLOCK.entries) * units_across(entries.extents, BLOCK)


@device_function
def _sweep_common(table, entries, lowest, SWEEP: tl.constexpr):
    BLOCK: tl.constexpr = SWEEP.block
    PEAKS: tl.constexpr = SWEEP.peaks and SWEEP.is_cached and not SWEEP.sums
    SUMS: tl.constexpr = SWEEP.sums and SWEEP.is_cached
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
        found = tl.maximum(found, _sweep_tiles(table, entries, unit, last, 0, length, lowest, False, SWEEP))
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
        found = _sweep_tiles(table, entries, first_unit(), last, 0, rest, lowest, True, SWEEP)
    last = _count_tiles(entries, length - rest, BLOCK)
    found = tl.maximum(
        found, _sweep_tiles(table, entries, first_unit(), last, rest, length, lowest, False, SWEEP)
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
            lowest = _sample(common, entries, SWEEP)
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
        report(check, found[None] == _BAD)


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
    lowest = tl.load(table.placing) if ENCODING.bands else 0
    unit = first_unit()
    while unit < count_units(extents, BLOCK):
        b, row, c, rows, columns = locate(unit, extents, BLOCK)
        cell = (b * extents.entries + row) * extents.width + c
        state = read_state(table, cell, lowest, source, b, c, rows & columns, REDUCER, ENCODING)
        finish(target, b, first_key + row, c, state, None, rows & columns, REDUCER)
        unit += tl.num_programs(0)


@device_function
def _sweep_fibers(table, entries, b, j, c, origin, lowest, SWEEP: tl.constexpr):
    """Gives the greatest of `_OUTLIER` and `_BAD` that it found."""
    found = tl.full(j.shape, 0, tl.int32)
    done = entries.size * 0
    while done < entries.extents.entries:
        rows = (b < entries.extents.batch) & _within(j, entries.extents.entries - done)
        key, kept, bad = _read_keys(entries, b, done + j, c, rows)
        cell = origin + key * SWEEP.block.columns
        outliers = _add_tile(table, entries, b, done + j, c, rows, cell, kept, lowest, SWEEP)
        found = tl.maximum(found, tl.where(bad, _BAD, tl.where(outliers, _OUTLIER, 0)))
        done += SWEEP.block.entries
    tl.debug_barrier()
    return found


@kernel
def fill_own_tables(target, table, entries, check, FIRST: tl.constexpr, SECOND: tl.constexpr):
    REDUCER: tl.constexpr = FIRST.reducer
    ENCODING: tl.constexpr = FIRST.encoding
    BLOCK: tl.constexpr = FIRST.block
    lowest = _sample(table, entries, FIRST) if ENCODING.bands else 0
    unit = first_unit()
    while unit < units_across(entries.extents, BLOCK):
        first_batch, first_column = _locate_fibers(unit, entries.extents, BLOCK)
        b, j, c = _spread(BLOCK, True)
        origin = b * entries.size * BLOCK.columns + c
        b, c = first_batch + b, first_column + c
        if ENCODING.peaks:
            start(table.peaks, None, False, FIRST.words)
        if ENCODING.planes:
            start(table.sums, None, False, FIRST.words)
        tl.debug_barrier()
        found = _sweep_fibers(table, entries, b, j, c, origin, lowest, FIRST)
        report(check, found == _BAD)
        if SECOND is not None:  # noqa: SIM102
            if tl.max(found) > 0 if ENCODING.bands else True:
                _sweep_fibers(table, entries, b, j, c, origin, lowest, SECOND)
        done = entries.size * 0
        while done < entries.size:
            row = done + j
            mask = (b < entries.extents.batch) & _within(j, entries.size - done) & (c < entries.extents.width)
            cell = origin + row * BLOCK.columns
            state = read_state(table, cell, lowest, entries.source, b, c, mask, REDUCER, ENCODING)
            finish(target, b, row, c, state, None, mask, REDUCER)
            done += BLOCK.entries
        tl.debug_barrier()  # the table is cleared next
        unit += tl.num_programs(0)
