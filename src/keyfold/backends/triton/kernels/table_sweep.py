# mypy: allow-untyped-defs
"""A pass over the entries, which writes them into a table a tile at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import Source, read_index, read_key, read_states
from keyfold.backends.triton.kernels.jit import device_function
from keyfold.backends.triton.kernels.reducers import Reducer
from keyfold.backends.triton.kernels.table_encoding import (
    Encoding,
    place_bands,
    write_bands,
    write_hits,
    write_peaks,
    write_sums,
)
from keyfold.backends.triton.kernels.views import (
    Block,
    Extents,
    tiles,
    units_across,
)

TOO_FAR = tl.constexpr(1 << 31)  # the extent of an index with a negative or a huge value
OUTLIER, BAD = tl.constexpr(1), tl.constexpr(2)  # what else a sweep finds; the greater is kept
_SAMPLE = tl.constexpr(256)  # terms that place the bands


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
    strip: int = 0  # see `cell_of`
    is_cached: bool = False  # the common words that it writes have a cache

    @property
    def cached(self) -> str | None:
        """The words of the table that have it. Beside sums, peaks are only those of rare outliers."""
        return ("sums" if self.sums else "peaks") if self.is_cached else None

    @property
    def counts(self) -> bool:
        """Whether this is the sweep that counts each output's terms."""
        return self.peaks if self.encoding.bands else self.sums


@device_function
def read_tile_keys(entries, b, j, c, rows):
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
def cell_of(b, key, c, size, width, STRIP: tl.constexpr):
    """A table is laid out as the result, or in strips of so many columns, one after another.

    A strip is swept at once. Spread over all of a large table, its cells would miss the TLB.
    """
    if STRIP:
        first = c // STRIP * STRIP
        cell = first * size + key.to(tl.int64) * tl.minimum(width - first, STRIP) + c % STRIP
    else:
        cell = key.to(tl.int64) * width + c
    return b * size * width + cell


@device_function
def place_in_tile(BLOCK: tl.constexpr, IS_SCALAR: tl.constexpr):
    """The batch, entry and column of each element of a tile, along one axis, so that one layout serves all.

    With `IS_SCALAR` neighbouring threads have neighbouring elements, whose atomics then go out together.
    """
    at = tl.arange(0, BLOCK.elements)
    at = (tl.max_contiguous(at, 1) if IS_SCALAR else at)[None, :, None]
    none = tl.full((1, 1, 1), 0, tl.int32)
    b = at // (BLOCK.entries * BLOCK.columns) if BLOCK.batches > 1 else none
    j = at // BLOCK.columns if BLOCK.columns > 1 else at
    c = at % BLOCK.columns if BLOCK.columns > 1 else none
    return b, j % BLOCK.entries if BLOCK.batches > 1 else j, c


@device_function
def within(place, length):
    """For places in a tile. In 32 bits, they take half the registers."""
    return place < tl.minimum(length, 1 << 30).to(tl.int32)


@device_function
def locate_fibers(unit, extents, BLOCK: tl.constexpr):
    """The first batch and column of a tile."""
    across = tiles(extents.width, BLOCK.columns)
    return unit // across % tiles(extents.batch, BLOCK.batches) * BLOCK.batches, unit % across * BLOCK.columns


@device_function
def sample_bands(table, entries, SWEEP: tl.constexpr):
    """The lowest exponent of the bands. Every program finds the same, whatever dropped terms hold."""
    REDUCER: tl.constexpr = SWEEP.reducer
    ENCODING: tl.constexpr = SWEEP.encoding
    turn = tl.arange(0, _SAMPLE)[None, :, None].to(tl.int64)
    b, c = turn * 7919 % entries.extents.batch, turn * 7907 % entries.extents.width
    j = turn * entries.extents.entries // _SAMPLE
    _, kept, _ = read_key(entries.indices, None, b, j, c if entries.by_element else j * 0, turn >= 0)
    return place_bands(table, read_states(entries.source, b, j, c, kept, kept, REDUCER)[0], ENCODING)


@device_function
def add_tile(table, entries, b, j, c, rows, cell, kept, lowest, SWEEP: tl.constexpr):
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
def sweep_tiles(table, entries, unit, last, begin, stop, lowest, WHOLE: tl.constexpr, SWEEP: tl.constexpr):
    """Take this program's tiles before `last`, of the entries from `begin` to `stop`. `WHOLE` ones are full.

    Gives the greatest extent, or else the greatest of `OUTLIER` and `BAD` that it found.
    """
    BLOCK: tl.constexpr = SWEEP.bulk if WHOLE else SWEEP.block
    VECTOR: tl.constexpr = min(SWEEP.vector, BLOCK.entries) if WHOLE else 1
    LOADS: tl.constexpr = BLOCK.elements // VECTOR
    found = tl.full((LOADS,), 0, tl.uint32)
    along = tiles(stop - begin, BLOCK.entries)
    while unit < last:
        # Tiles that are taken at the same time share their fibers, whose cells so stay in the cache.
        fibers = tl.where(units_across(entries.extents, BLOCK) > 1, unit // along, 0)
        first_batch, first_column = locate_fibers(fibers, entries.extents, BLOCK)
        b, j, c = place_in_tile(BLOCK, VECTOR == 1)
        first = begin + (unit - fibers * along) * BLOCK.entries
        rows = within(b, entries.extents.batch - first_batch) & (
            tl.full(j.shape, 1, tl.int1) if WHOLE else within(j, tl.minimum(stop - first, BLOCK.entries))
        )
        b, j, c = first_batch + b, first + j, first_column + c
        key, kept, bad = read_tile_keys(entries, b, j, c, rows)
        cell = cell_of(b, key, c, entries.size, entries.extents.width, SWEEP.strip)
        outliers = add_tile(table, entries, b, j, c, rows, cell, kept, lowest, SWEEP)
        if SWEEP.measures:
            seen = _extent(entries.indices[0], b, j, rows)
        else:
            seen = tl.where(bad, BAD, tl.where(outliers, OUTLIER, 0)).to(tl.uint32)
        # A thread keeps one word for each of its loads. Merging those here would take a barrier.
        found = tl.maximum(found, tl.max(tl.reshape(seen, (LOADS, VECTOR)), 1))
        unit += tl.num_programs(0)
    return tl.max(found)
