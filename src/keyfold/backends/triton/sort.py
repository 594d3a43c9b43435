# mypy: allow-untyped-defs
"""Turns indices into runs: the entries of each output, side by side and in their own order.

Each lane (each 1-D index of the problem) has `slots` runs. Run `r` is the positions from `offsets[r]` up to
`offsets[r + 1]`, and position `p` is the entry `order[p]`.

- Dense runs: slot `k` is output `k`, and one more slot holds the dropped entries.
- Sparse runs, for a target much larger than the index: there is a slot for each position. It holds the run
  that starts there, if any, whose output is that position's key.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.jit import device_function, kernel
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.keys import (
    KeyStore,
    alarm,
    check_for,
    indices_for,
    read_key,
    record_keys,
    report,
    source_for,
)
from keyfold.backends.triton.recipe import Buffer, Constant, Recipe, Slot, count, extent
from keyfold.backends.triton.views import View, ceil_div, first_unit, power_of_two, tiles
from keyfold.dtypes import INT16, INT32, INT64, UINT8, DType, position_type

_SPARSE_RATIO = 2  # outputs for each entry, beyond which runs are sparse


class SortedKeys(NamedTuple):
    data: Buffer
    stride: Any
    bias: int


class Runs(NamedTuple):
    offsets: Buffer
    order: Buffer | None  # None if the entries are in order
    lanes: Any
    slots: int
    entries: int
    size: int
    known: int  # the number of runs that `offsets` has; any later one is empty
    keys: SortedKeys | None = None  # only for sparse runs
    sparse: bool = False


def is_sparse(job: Job) -> bool:
    return job.size > _SPARSE_RATIO * job.entries


def key_type(greatest: int) -> tuple[DType, int]:
    """The narrowest type for keys up to `greatest`, and their bias. A radix sort makes one pass a byte."""
    if greatest < 1 << 8:
        return UINT8, 0
    return (INT16, 1 << 15) if greatest < 1 << 16 else (position_type(greatest), 0)


def given_runs(job: Job) -> Runs:
    assert job.groups is not None
    order = Buffer(Slot.ORDER, job.groups.order) if job.groups.order else None
    offsets = Buffer(Slot.OFFSETS, INT64)
    return Runs(offsets, order, Constant(1), job.size, job.entries, job.size, job.groups.count)


def _new_runs(
    recipe: Recipe, job: Job, order: Buffer | None, keys: SortedKeys | None, offsets: Buffer | None
) -> Runs:
    """Given `offsets`, the runs are those of a `Groups`, which has no slot for the dropped entries."""
    slots = job.size if offsets else job.entries if keys else job.size + 1
    offsets = offsets or recipe.scratch(INT64, job.lanes * slots + 1)
    known = job.lanes * slots
    return Runs(offsets, order, count(job.lanes), slots, job.entries, job.size, known, keys, keys is not None)


def record_presorted(recipe: Recipe, chip: Chip, job: Job) -> Runs:
    """The runs of an index that ascends and drops nothing."""
    record_keys(recipe, chip, job, check_for(job))
    values = indices_for(job)[0].array
    return _record_offsets(recipe, chip, job, None, SortedKeys(values.data, values.entry, 0), None)


def record_sort(recipe: Recipe, chip: Chip, job: Job, offsets: Buffer | None = None) -> Runs:
    """Write the keys in the narrowest type, and let PyTorch's radix sort order each lane."""
    dropped = job.size if job.drops else max(job.size - 1, 0)  # a bad entry may go anywhere in range
    dtype, bias = key_type(dropped)
    total = job.lanes * job.entries
    keys, in_order, order = (recipe.scratch(each, total) for each in (dtype, dtype, INT64))
    batch = job.own_width * job.entries if job.own_batch > 1 else 0
    column = job.entries if job.own_width > 1 else 0
    store = KeyStore(View(keys, extent(batch), Constant(1), extent(column), False), dropped, Constant(bias))
    record_keys(recipe, chip, job, check_for(job), store)
    if total:
        recipe.call(sort_keys, keys, in_order, order, job.lanes, chip.longest_sort)
    runs = _record_offsets(recipe, chip, job, order, SortedKeys(in_order, Constant(1), bias), offsets)
    _record_order_check(recipe, chip, job, runs, SortedKeys(in_order, Constant(1), bias))
    return runs


def sort_keys(keys: torch.Tensor, in_order: torch.Tensor, order: torch.Tensor, lanes: int, most: int) -> None:
    keys, in_order, order = (each.view(lanes, -1) for each in (keys, in_order, order))
    if keys.shape[1] <= most:
        torch.sort(keys, stable=True, out=(in_order, order))
        return
    chunks = [chunk.contiguous().sort(stable=True) for chunk in keys.split(most, 1)]
    for number, (values, positions) in enumerate(chunks):
        places = torch.arange(values.shape[1], device=keys.device).repeat(lanes, 1)
        for other, (others, _) in enumerate(chunks):
            if other != number:  # equal keys of an earlier chunk come first
                places += torch.searchsorted(others, values, right=other < number)
        in_order.scatter_(1, places, values)
        order.scatter_(1, places, positions + number * most)


def _record_offsets(
    recipe: Recipe, chip: Chip, job: Job, order: Buffer | None, keys: SortedKeys, offsets: Buffer | None
) -> Runs:
    runs = _new_runs(recipe, job, order, keys if is_sparse(job) and not offsets else None, offsets)
    block = _fitted(chip, chip.block // 8, runs.known + 1)
    recipe.launch(find_offsets, ceil_div(runs.known + 1, block), runs, keys, tl.constexpr(block))
    return runs


def _record_order_check(recipe: Recipe, chip: Chip, job: Job, runs: Runs, keys: SortedKeys) -> None:
    """The kept entries of an index ascend if a stable sort leaves them in their order."""
    if job.ascends and job.drops:
        check, block = alarm(job.waits), _fitted(chip, chip.block, job.entries)
        recipe.launch(
            check_order, ceil_div(job.entries, block), runs, keys, check, tl.constexpr(block), check=check
        )


def _fitted(chip: Chip, block: int, length: int) -> int:
    return min(block, power_of_two(length)) if chip.fits_tiles else block


@dataclass(frozen=True)
class Pairs:
    """A tile of comparisons."""

    mine: int
    others: int


def record_rank(recipe: Recipe, chip: Chip, job: Job) -> Runs:
    """One launch that checks and sorts a short index, by counting the entries that come before each."""
    total = job.lanes * job.entries
    keys = SortedKeys(recipe.scratch(INT32, total), Constant(1), 0) if is_sparse(job) else None
    runs = _new_runs(recipe, job, recipe.scratch(INT32, total), keys, None)
    others = _fitted(chip, chip.block // 2, job.entries)
    pairs = Pairs(_fitted(chip, 8 * chip.block // others, max(job.entries, runs.slots)), others)
    units = job.lanes * ceil_div(max(job.entries, runs.slots), pairs.mine)
    check = check_for(job)
    args = indices_for(job), source_for(job).gather, runs, count(job.own_width), check, pairs
    recipe.launch(rank_entries, units, *args, check=check)
    return runs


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
        lane = tl.where(follows, run - 1, 0) // tl.maximum(runs.slots, 1)
        limit = run - 1 - lane * runs.slots
        if runs.sparse:
            limit = read_sorted(keys, run - 1, follows)
        end = first_above(keys, lane * runs.entries, runs.entries, limit, follows)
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
    per_lane = tiles(tl.maximum(runs.entries, runs.slots), PAIRS.mine)
    unit = first_unit()
    while unit < per_lane * runs.lanes:
        lane = unit // per_lane
        b, c = lane // own_width, lane % own_width
        mine = (unit % per_lane * PAIRS.mine).to(tl.int32) + tl.arange(0, PAIRS.mine)[:, None]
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
        position, end = lane * runs.entries + (total & 0xFFFF), lane * runs.entries + (total >> 16)
        tl.store(runs.order + position, mine, mine < runs.entries)
        if not runs.sparse:
            tl.store(runs.offsets + lane * runs.slots + mine + 1, end, mine < runs.slots)
        else:
            tl.store(runs.keys.data + position, key, mine < runs.entries)
            tl.store(runs.offsets + position + 1, end, mine < runs.entries)
        tl.store(runs.offsets, 0, unit == 0)
        unit += tl.num_programs(0)
