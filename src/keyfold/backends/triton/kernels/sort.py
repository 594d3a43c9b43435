# mypy: allow-untyped-defs
"""Turns indices into runs: the entries of each output, side by side and in their own order.

Each fiber (each 1-D index of the problem) has `slots` runs. Run `r` is the positions from `offsets[r]` up to
`offsets[r + 1]`, and position `p` is the entry `order[p]`.

- Dense runs: slot `k` is output `k`. After one sort of whole fibers, one more slot holds the dropped entries.
- Sparse runs, for a target much larger than the index: there is a slot for each position. It holds the run
  that starts there, if any, whose output is that position's key.
"""

from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import report
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.views import first_unit, tiles
from keyfold.backends.triton.runtime.recipe import Buffer


class SortedKeys(NamedTuple):
    data: Buffer
    stride: Any
    bias: int


class Runs(NamedTuple):
    offsets: Buffer
    order: Buffer | None  # None if the entries are in order
    fibers: Any
    slots: int
    entries: int
    size: int
    known: int  # the number of runs that `offsets` has; any later one is empty
    keys: SortedKeys | None = None  # those of the positions, if they are at hand
    sparse: bool = False


class Slice(NamedTuple):
    """The entries from `first` on of every fiber, sorted."""

    keys: SortedKeys
    positions: Buffer  # from `first`
    first: int
    entries: int
    is_placed: bool


@device_function
def read_sorted(keys, position, mask):
    return tl.load(keys.data + position * keys.stride, mask, other=0).to(tl.int64) + keys.bias


@device_function
def first_above(keys, start, length, limit, mask):
    """The first of `length` positions from `start` whose key is above `limit`, or else the one after them."""
    while length > 0:
        probe = start + length // 2
        start = tl.where(read_sorted(keys, probe, mask) <= limit, start + (length - length // 2), start)
        length //= 2
    return start


@kernel
def find_offsets(runs, keys, BLOCK: tl.constexpr):
    unit = first_unit()
    while unit < tiles(runs.known + 1, BLOCK):
        run = unit * BLOCK + tl.arange(0, BLOCK)
        mask = run <= runs.known
        # Each offset is where the run before it ends.
        follows = mask & (run > 0)
        fiber = tl.where(follows, run - 1, 0) // tl.maximum(runs.slots, 1)
        limit = run - 1 - fiber * runs.slots
        if runs.sparse:
            limit = read_sorted(keys, run - 1, follows)
        end = first_above(keys, fiber * runs.entries, runs.entries, limit, follows)
        tl.store(runs.offsets + run, tl.where(follows, end, 0), mask)
        unit += tl.num_programs(0)


@kernel
def check_order(runs, keys, check, BLOCK: tl.constexpr):
    unit = first_unit()
    while unit < tiles(runs.entries, BLOCK):
        position = unit * BLOCK + tl.arange(0, BLOCK)
        mask = (position > 0) & (position < runs.entries)
        if keys is None:
            mask &= position < tl.load(runs.offsets + runs.size)
        else:
            mask &= read_sorted(keys, position, mask) < runs.size
        report(
            check, mask & (tl.load(runs.order + position, mask) < tl.load(runs.order + position - 1, mask))
        )
        unit += tl.num_programs(0)


@kernel
def place_slice(runs, part, BLOCK: tl.constexpr):
    """Put a slice's entries before the offsets of their runs; or, once placed, move those offsets back."""
    total = part.entries * runs.fibers
    unit = first_unit()
    while unit < tiles(total, BLOCK):
        position = unit * BLOCK + tl.arange(0, BLOCK)
        fiber = tl.where(runs.fibers > 1, position // part.entries, 0)
        key = read_sorted(part.keys, position, position < total)
        mask = (position < total) & (key < runs.size)
        if part.is_placed:  # the first entry of each key does it
            follows = mask & (position > fiber * part.entries)
            mask &= ~follows | (read_sorted(part.keys, position - 1, follows) != key)
        offset = runs.offsets + (fiber * runs.slots + key)
        end = first_above(part.keys, fiber * part.entries, part.entries, key, mask)
        place = tl.load(offset, mask, other=0) - (end - position)
        mask &= place >= 0  # even if the index has changed since it was counted
        if part.is_placed:
            tl.store(offset, place, mask)
        else:
            tl.store(runs.order + place, part.first + tl.load(part.positions + position, mask), mask)
        unit += tl.num_programs(0)
