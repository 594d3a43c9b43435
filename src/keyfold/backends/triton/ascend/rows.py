# mypy: allow-untyped-defs
"""Folds runs of equal keys, as CANN's ScatterAddWithSorted does: each row is written once, with no atomics.

The positions of a lane are cut into chunks, whose length follows from the shape alone. A run belongs to the
chunk in which it begins. What a chunk holds of an earlier chunk's run, its head, is folded by a first launch
and left in the workspace; the second launch adds a run's heads to it in order.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from keyfold.backends.triton.ascend.schedule import (
    GRAIN,
    PARTS,
    Ascend,
    Footprint,
    Schedule,
    is_strided,
    room,
    span,
    together,
)
from keyfold.backends.triton.ascend.totals import (
    Summation,
    add,
    add_partials,
    merge_entries,
    new_total,
    output_footprint,
    state_of,
    store_partial,
    summation_for,
    whole_target,
    write,
)
from keyfold.backends.triton.combine import merge, neutral
from keyfold.backends.triton.jit import device_function, kernel
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.keys import indices_for, read_key, read_states, source_for
from keyfold.backends.triton.recipe import Buffer
from keyfold.backends.triton.rows import lanes_for, place_lane, record_start
from keyfold.backends.triton.sort import SortedKeys, first_above, read_sorted
from keyfold.backends.triton.views import ceil_div, first_unit, tiles

WIDE_ROW = 128  # bytes, from which a vector lies along the row
MOST_DIRECT = 64  # entries; the work is quadratic in them

_ENTRIES_ACROSS = 16  # in a tile of narrow rows
_LEAST_STEPS = 32  # in a chunk


@dataclass(frozen=True)
class Tile:
    entries: int
    columns: int

    def __str__(self) -> str:
        return f"{self.entries} x {self.columns} (entries x columns)"


class Chunks(NamedTuple):
    lanes: int
    entries: int
    size: int
    count: int  # type: ignore[assignment]
    length: int
    groups: int | None  # their number, if the runs are given by the offsets of a `Groups` and not by keys


def row_bytes(job: Job) -> int:
    return job.width // job.own_width * (job.src or job.out).dtype.itemsize


def _footprint(job: Job, rule: Summation, across: bool) -> Footprint:
    loaded = [each.dtype.itemsize for each in (job.src, job.weights) if each]
    terms = Footprint(sum(loaded), 16 * len(loaded) + 3 * rule.state_bytes + 24 * across)
    totals = Footprint(rule.state_bytes, 2 * rule.total_bytes)
    strided = is_strided("column", job.out, job.base, job.src, job.weights) and job.width > job.own_width
    return together(terms, output_footprint(job, rule), totals).spread(strided)


def _tile_for(job: Job, chip: Ascend, rule: Summation, across: bool) -> Tile:
    """There are a few widths of tile, so that a new width of row seldom compiles anything."""
    width, entries = job.width // job.own_width, _ENTRIES_ACROSS if across else 1
    most = _footprint(job, rule, across).most(room(chip)) // entries
    widths = (1, 8, 32) if across else (1, min(4 * GRAIN, most), most)
    fitting = [columns for columns in widths if columns <= max(most, 8)]
    return Tile(entries, next((columns for columns in fitting if columns >= width), fitting[-1]))


def _start(
    recipe: Schedule,
    launched: object,
    job: Job,
    parts: int,
    args: tuple[object, ...],
    rule: Summation,
    tile: Tile,
) -> None:
    """Launch over `parts` of each lane, and the tiles of the rows that share them."""
    copies = job.batch // job.own_batch * ceil_div(job.width // job.own_width, tile.columns)
    along = ("entry",) * (tile.entries > 1) + ("column",) * (tile.columns > 1)
    elements = tile.entries * max(tile.columns, 8)  # a tile's rows are padded to 32 bytes
    size = _footprint(job, rule, tile.entries > 1).of(elements)
    args = (source_for(job), lanes_for(job), *args, rule, tile)
    recipe.start(launched, job.lanes * parts * copies, args, along, str(tile), size)


def record_fold(
    recipe: Schedule, chip: Ascend, job: Job, keys: SortedKeys, order: Buffer | None, across: bool
) -> None:
    """`keys` are sorted keys, or the offsets of a `Groups`. With `across`, vectors span several entries."""
    rule = summation_for(job, chip)
    only_last = rule.kind == "last" and not rule.counts
    tile = _tile_for(job, chip, rule, across and not only_last)
    parts = max(PARTS // (job.batch * job.own_width), 1)
    length = max(ceil_div(job.entries, parts), _LEAST_STEPS * tile.entries)
    count = ceil_div(job.entries, length)
    chunks = Chunks(job.lanes, job.entries, job.size, count, length, job.groups and job.groups.count)
    heads = None
    if count > 1 and not only_last:
        heads = tuple(recipe.scratch(dtype, (count - 1) * job.batch * job.width) for dtype in rule.dtypes)
        _start(recipe, fold_heads, job, count - 1, (keys, order, chunks, heads), rule, tile)
    record_start(recipe, job)
    _start(recipe, fold_chunks, job, count, (keys, order, chunks, heads, whole_target(job, rule)), rule, tile)


def record_direct(recipe: Schedule, chip: Ascend, job: Job) -> None:
    """The index must have been checked."""
    rule = summation_for(job, chip)
    record_start(recipe, job)
    args = indices_for(job), job.lanes, job.entries, whole_target(job, rule)
    _start(recipe, fold_entries, job, job.entries, args, rule, _tile_for(job, chip, rule, False))


@device_function
def _count_units(lanes, parts, TILE: tl.constexpr):
    return parts * lanes.copies * tiles(lanes.width, TILE.columns)


@device_function
def _locate(unit, lanes, parts, TILE: tl.constexpr):
    """The lane, the part of it, the copy and the columns."""
    across = tiles(lanes.width, TILE.columns)
    if TILE.entries == 1:
        column = span(unit % across * TILE.columns, TILE.columns)
    else:
        column = unit % across * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    part = unit // across // lanes.copies
    return part // parts, part % parts, unit // across % lanes.copies, column


@device_function
def _head_address(lanes, chunks, lane, chunk, copy, column):
    return ((lane * (chunks.count - 1) + chunk - 1) * lanes.copies + copy) * lanes.width + column


@device_function
def _find_run(keys, chunks, lane, position):
    """The key at a position, and where its run ends: further on in the lane, whatever the keys are."""
    if chunks.groups is not None:
        following = first_above(keys, position * 0, chunks.groups + 1, position, True)
        end = read_sorted(keys, tl.minimum(following, chunks.groups), True)
        key = tl.where(following > chunks.groups, -1, following - 1)
        end = tl.where(following > chunks.groups, chunks.entries, end)
    else:
        start, left = lane * chunks.entries + position, chunks.entries - position
        key = read_sorted(keys, start, True)
        reach = left * 0 + 1  # doubled while it stays in the run, so that a short run costs few loads
        while (reach < left) & (read_sorted(keys, start + tl.minimum(reach, left - 1), True) == key):
            reach *= 2
        passed = reach // 2 + 1
        end = first_above(keys, start + passed, tl.minimum(reach, left) - passed, key, True)
        end -= lane * chunks.entries
    return key, tl.minimum(tl.maximum(end, position + 1), chunks.entries)


@device_function
def _fold(source, order, chunks, lane, b, c, wanted, start, stop, RULE: tl.constexpr, TILE: tl.constexpr):
    """The total of the positions from `start` up to `stop`."""
    steps = 0 if TILE.entries == 1 else tl.arange(0, TILE.entries)[:, None]
    total = new_total(c + steps, RULE)
    for done in range(start, stop, TILE.entries):
        j = done + steps
        live = j < stop
        if order is not None:
            j = tl.load(order + (lane * chunks.entries + j), live, other=0).to(tl.int64)
            j = tl.minimum(tl.maximum(j, 0), chunks.entries - 1)
        total = add(total, read_states(source, b, j, c, live, wanted, RULE), RULE)
    if TILE.entries > 1:
        total = add(new_total(c, RULE), merge_entries(state_of(total, RULE), TILE.entries, RULE), RULE)
    return total


@kernel
def fold_heads(source, lanes, keys, order, chunks, heads, RULE: tl.constexpr, TILE: tl.constexpr):
    units = _count_units(lanes, chunks.lanes * (chunks.count - 1), TILE)
    for unit in range(first_unit(), units, tl.num_programs(0)):
        lane, earlier, copy, column = _locate(unit, lanes, chunks.count - 1, TILE)
        first = (earlier + 1) * chunks.length
        key, end = _find_run(keys, chunks, lane, first - 1)
        if (end > first) & (key >= 0) & (key < chunks.size):
            b, c = place_lane(lanes, lane, copy, column)
            stop, wanted = tl.minimum(end, first + chunks.length), column < lanes.width
            total = _fold(source, order, chunks, lane, b, c, wanted, first, stop, RULE, TILE)
            at = _head_address(lanes, chunks, lane, earlier + 1, copy, column)
            store_partial(heads, at, state_of(total, RULE), wanted)


@kernel
def fold_chunks(source, lanes, keys, order, chunks, heads, target, RULE: tl.constexpr, TILE: tl.constexpr):
    for unit in range(
        first_unit(), _count_units(lanes, chunks.lanes * chunks.count, TILE), tl.num_programs(0)
    ):
        lane, chunk, copy, column = _locate(unit, lanes, chunks.count, TILE)
        b, c = place_lane(lanes, lane, copy, column)
        first, wanted = chunk * chunks.length, column < lanes.width
        last = tl.minimum(first + chunks.length, chunks.entries)
        start = tl.maximum(first - 1, 0)  # the run that holds the position before is an earlier chunk's
        while start < last:
            key, end = _find_run(keys, chunks, lane, start)
            if (start >= first) & (key >= 0) & (key < chunks.size):
                if RULE.kind == "last" and not RULE.counts:
                    total = _fold(source, order, chunks, lane, b, c, wanted, end - 1, end, RULE, TILE)
                else:
                    stop = tl.minimum(end, last)
                    total = _fold(source, order, chunks, lane, b, c, wanted, start, stop, RULE, TILE)
                if heads is not None:
                    at = _head_address(lanes, chunks, lane, chunk + 1, copy, column)
                    later = (end - 1) // chunks.length - chunk
                    total = add_partials(total, heads, at, lanes.copies * lanes.width, later, wanted, RULE)
                write(target, b, key, c, state_of(total, RULE), end - start, wanted, RULE)
            start = end


@kernel
def fold_entries(source, lanes, indices, own_lanes, entries, target, RULE: tl.constexpr, TILE: tl.constexpr):
    """With no sort: the first entry with a key collects all that have it."""
    for unit in range(first_unit(), _count_units(lanes, own_lanes * entries, TILE), tl.num_programs(0)):
        lane, mine, copy, column = _locate(unit, lanes, entries, TILE)
        own_b, own_c = place_lane(lanes, lane, 0, 0)
        key, leads, _ = read_key(indices, None, own_b, mine, own_c, mine >= 0)
        for j in range(mine):
            other, kept, _ = read_key(indices, None, own_b, j, own_c, j >= 0)
            leads &= ~kept | (other != key)
        if leads:
            b, c = place_lane(lanes, lane, copy, column)
            wanted = column < lanes.width
            state, terms = neutral(wanted, RULE), mine * 0
            for j in range(mine, entries):
                other, kept, _ = read_key(indices, None, own_b, j, own_c, j >= 0)
                if kept & (other == key):
                    state = merge(state, read_states(source, b, j, c, j >= 0, wanted, RULE), RULE)
                    terms += 1
            write(target, b, key.to(tl.int64), c, state, terms, wanted, RULE)
