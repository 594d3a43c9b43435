# mypy: allow-untyped-defs
"""Turns indices into runs: the entries of each output, side by side and in their own order.

Each fiber (each 1-D index of the problem) has `slots` runs. Run `r` is the positions from `offsets[r]` up to
`offsets[r + 1]`, and position `p` is the entry `order[p]`.

- Dense runs: slot `k` is output `k`, and one more slot holds the dropped entries.
- Sparse runs, for a target much larger than the index: there is a slot for each position. It holds the run
  that starts there, if any, whose output is that position's key.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import read_key, report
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
    keys: SortedKeys | None = None  # only for sparse runs
    sparse: bool = False


@dataclass(frozen=True)
class Pairs:
    """A tile of comparisons."""

    mine: int
    others: int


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
        mask &= read_sorted(keys, position, mask) < runs.size
        report(
            check, mask & (tl.load(runs.order + position, mask) < tl.load(runs.order + position - 1, mask))
        )
        unit += tl.num_programs(0)


@device_function
def _read_small_key(indices, gather, runs, b, j, c):
    """A dropped entry has the key `size`, and one past the end a greater one."""
    exists = j < runs.entries
    key, kept, bad = read_key(indices, gather, b, j.to(tl.int64), c, exists)
    return tl.where(kept, key.to(tl.int32), runs.size.to(tl.int32) + (~exists).to(tl.int32)), bad


@kernel
def rank_entries(indices, gather, runs, own_width, check, PAIRS: tl.constexpr):
    per_fiber = tiles(tl.maximum(runs.entries, runs.slots), PAIRS.mine)
    unit = first_unit()
    while unit < per_fiber * runs.fibers:
        fiber = unit // per_fiber
        b, c = fiber // own_width, fiber % own_width
        mine = (unit % per_fiber * PAIRS.mine).to(tl.int32) + tl.arange(0, PAIRS.mine)[:, None]
        key, bad = _read_small_key(indices, gather, runs, b, mine, c)
        report(check, bad)
        limit = key if runs.sparse else mine
        # The rank is counted in the low half of a word, and the end of the run in the high half.
        counts = tl.full((PAIRS.mine, PAIRS.others), 0, tl.int32)
        start = 0
        while start < runs.entries:
            others = start + tl.arange(0, PAIRS.others)[None, :]
            other, _ = _read_small_key(indices, None, runs, b, others, c)
            counts += (other < key + (others < mine).to(tl.int32)).to(tl.int32)
            counts += (other <= limit).to(tl.int32) << 16
            start += PAIRS.others
        total = tl.sum(counts, 1, keep_dims=True)
        position, end = fiber * runs.entries + (total & 0xFFFF), fiber * runs.entries + (total >> 16)
        tl.store(runs.order + position, mine, mine < runs.entries)
        if not runs.sparse:
            tl.store(runs.offsets + fiber * runs.slots + mine + 1, end, mine < runs.slots)
        else:
            tl.store(runs.keys.data + position, key, mine < runs.entries)
            tl.store(runs.offsets + position + 1, end, mine < runs.entries)
        tl.store(runs.offsets, 0, unit == 0)
        unit += tl.num_programs(0)
