# mypy: allow-untyped-defs
"""Reduces runs of equal keys, as CANN's ScatterAddWithSorted does: each row is written once, with no atomics.

The positions of a fiber are cut into chunks, whose length follows from the shape alone. A run belongs to the
chunk in which it begins. What a chunk holds of an earlier chunk's run, its head, is reduced by a first launch
and left in the workspace; the second launch adds a run's heads to it in order.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from keyfold.backends.triton.ascend.kernels.reducers import (
    add,
    add_partials,
    merge_entries,
    new_total,
    state_of,
    store_partial,
    write,
)
from keyfold.backends.triton.ascend.kernels.vectors import span
from keyfold.backends.triton.kernels.index import read_key, read_states
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.lanes import place_fiber
from keyfold.backends.triton.kernels.reducers import merge, neutral
from keyfold.backends.triton.kernels.sort import first_above, read_sorted
from keyfold.backends.triton.kernels.views import first_unit, tiles


@dataclass(frozen=True)
class Tile:
    entries: int
    columns: int

    def __str__(self) -> str:
        return f"{self.entries} x {self.columns} (entries x columns)"


class Chunks(NamedTuple):
    fibers: int
    entries: int
    size: int
    count: int  # type: ignore[assignment]
    length: int
    groups: int | None  # their number, if the runs are given by the offsets of a `Groups` and not by keys


@device_function
def _count_units(fibers, parts, TILE: tl.constexpr):
    return parts * fibers.copies * tiles(fibers.width, TILE.columns)


@device_function
def _locate(unit, fibers, parts, TILE: tl.constexpr):
    """The fiber, the part of it, the copy and the columns."""
    across = tiles(fibers.width, TILE.columns)
    if TILE.entries == 1:
        column = span(unit % across * TILE.columns, TILE.columns)
    else:
        column = unit % across * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    part = unit // across // fibers.copies
    return part // parts, part % parts, unit // across % fibers.copies, column


@device_function
def _head_address(fibers, chunks, fiber, chunk, copy, column):
    return ((fiber * (chunks.count - 1) + chunk - 1) * fibers.copies + copy) * fibers.width + column


@device_function
def _find_run(keys, chunks, fiber, position):
    """The key at a position, and where its run ends: further on in the fiber, whatever the keys are."""
    if chunks.groups is not None:
        following = first_above(keys, position * 0, chunks.groups + 1, position, True)
        end = read_sorted(keys, tl.minimum(following, chunks.groups), True)
        key = tl.where(following > chunks.groups, -1, following - 1)
        end = tl.where(following > chunks.groups, chunks.entries, end)
    else:
        start, left = fiber * chunks.entries + position, chunks.entries - position
        key = read_sorted(keys, start, True)
        reach = left * 0 + 1  # doubled while it stays in the run, so that a short run costs few loads
        while (reach < left) & (read_sorted(keys, start + tl.minimum(reach, left - 1), True) == key):
            reach *= 2
        passed = reach // 2 + 1
        end = first_above(keys, start + passed, tl.minimum(reach, left) - passed, key, True)
        end -= fiber * chunks.entries
    return key, tl.minimum(tl.maximum(end, position + 1), chunks.entries)


@device_function
def _reduce(
    source, order, chunks, fiber, b, c, wanted, start, stop, REDUCER: tl.constexpr, TILE: tl.constexpr
):
    """The total of the positions from `start` up to `stop`."""
    steps = 0 if TILE.entries == 1 else tl.arange(0, TILE.entries)[:, None]
    total = new_total(c + steps, REDUCER)
    for done in range(start, stop, TILE.entries):
        j = done + steps
        live = j < stop
        if order is not None:
            j = tl.load(order + (fiber * chunks.entries + j), live, other=0).to(tl.int64)
            j = tl.minimum(tl.maximum(j, 0), chunks.entries - 1)
        total = add(total, read_states(source, b, j, c, live, wanted, REDUCER), REDUCER)
    if TILE.entries > 1:
        total = add(
            new_total(c, REDUCER), merge_entries(state_of(total, REDUCER), TILE.entries, REDUCER), REDUCER
        )
    return total


@kernel
def reduce_heads(source, fibers, keys, order, chunks, heads, REDUCER: tl.constexpr, TILE: tl.constexpr):
    units = _count_units(fibers, chunks.fibers * (chunks.count - 1), TILE)
    for unit in range(first_unit(), units, tl.num_programs(0)):
        fiber, earlier, copy, column = _locate(unit, fibers, chunks.count - 1, TILE)
        first = (earlier + 1) * chunks.length
        key, end = _find_run(keys, chunks, fiber, first - 1)
        if (end > first) & (key >= 0) & (key < chunks.size):
            b, c = place_fiber(fibers, fiber, copy, column)
            stop, wanted = tl.minimum(end, first + chunks.length), column < fibers.width
            total = _reduce(source, order, chunks, fiber, b, c, wanted, first, stop, REDUCER, TILE)
            at = _head_address(fibers, chunks, fiber, earlier + 1, copy, column)
            store_partial(heads, at, state_of(total, REDUCER), wanted)


@kernel
def reduce_chunks(
    source, fibers, keys, order, chunks, heads, target, REDUCER: tl.constexpr, TILE: tl.constexpr
):
    for unit in range(
        first_unit(), _count_units(fibers, chunks.fibers * chunks.count, TILE), tl.num_programs(0)
    ):
        fiber, chunk, copy, column = _locate(unit, fibers, chunks.count, TILE)
        b, c = place_fiber(fibers, fiber, copy, column)
        first, wanted = chunk * chunks.length, column < fibers.width
        last = tl.minimum(first + chunks.length, chunks.entries)
        start = tl.maximum(first - 1, 0)  # the run that holds the position before is an earlier chunk's
        while start < last:
            key, end = _find_run(keys, chunks, fiber, start)
            if (start >= first) & (key >= 0) & (key < chunks.size):
                if REDUCER.kind == "last" and not REDUCER.counts:
                    total = _reduce(source, order, chunks, fiber, b, c, wanted, end - 1, end, REDUCER, TILE)
                else:
                    stop = tl.minimum(end, last)
                    total = _reduce(source, order, chunks, fiber, b, c, wanted, start, stop, REDUCER, TILE)
                if heads is not None:
                    at = _head_address(fibers, chunks, fiber, chunk + 1, copy, column)
                    later = (end - 1) // chunks.length - chunk
                    total = add_partials(
                        total, heads, at, fibers.copies * fibers.width, later, wanted, REDUCER
                    )
                write(target, b, key, c, state_of(total, REDUCER), end - start, wanted, REDUCER)
            start = end


@kernel
def reduce_pairwise(
    source, fibers, indices, own_fibers, entries, target, REDUCER: tl.constexpr, TILE: tl.constexpr
):
    """With no sort: the first entry with a key collects all that have it."""
    for unit in range(first_unit(), _count_units(fibers, own_fibers * entries, TILE), tl.num_programs(0)):
        fiber, mine, copy, column = _locate(unit, fibers, entries, TILE)
        own_b, own_c = place_fiber(fibers, fiber, 0, 0)
        key, leads, _ = read_key(indices, None, own_b, mine, own_c, mine >= 0)
        for j in range(mine):
            other, kept, _ = read_key(indices, None, own_b, j, own_c, j >= 0)
            leads &= ~kept | (other != key)
        if leads:
            b, c = place_fiber(fibers, fiber, copy, column)
            wanted = column < fibers.width
            state, terms = neutral(wanted, REDUCER), mine * 0
            for j in range(mine, entries):
                other, kept, _ = read_key(indices, None, own_b, j, own_c, j >= 0)
                if kept & (other == key):
                    state = merge(state, read_states(source, b, j, c, j >= 0, wanted, REDUCER), REDUCER)
                    terms += 1
            write(target, b, key.to(tl.int64), c, state, terms, wanted, REDUCER)
