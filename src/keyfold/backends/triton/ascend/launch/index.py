"""Launches what checks, joins and sorts indices."""

from dataclasses import replace

import triton.language as tl

from keyfold.backends.triton.ascend.kernels.index import scan_keys
from keyfold.backends.triton.ascend.launch.tiling import (
    Ascend,
    Footprint,
    Schedule,
    index_operands,
    is_strided,
    room,
)
from keyfold.backends.triton.ascend.tuning import GRAIN
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.kernels.index import Check, KeyStore
from keyfold.backends.triton.kernels.sort import Runs, SortedKeys, check_order, find_offsets
from keyfold.backends.triton.kernels.views import Extents, View
from keyfold.backends.triton.launch.index import UNCHECKED, alarm, check_for, indices_for, source_for
from keyfold.backends.triton.launch.sort import sort_keys
from keyfold.backends.triton.launch.views import ceil_div
from keyfold.backends.triton.runtime.recipe import Buffer, Constant
from keyfold.core.dtypes import FLOAT32, INT64, position_type

_SCANNED = 16 * GRAIN  # at most; the scalar loop sets the pace, so more would only idle the other cores
_SEARCHES = Footprint(16, 112)
_SEARCHED = 2 * GRAIN  # at once; each is a chain of scattered loads


def record_keys(recipe: Schedule, chip: Ascend, job: Job, check: Check, out: KeyStore | None = None) -> None:
    """One pass over the indices, which checks them, writes their joint keys, or does both."""
    if out is None and check == UNCHECKED:
        return
    read = index_operands(job)
    moved = sum(each.dtype.itemsize for each in read) + 8 * (out is not None)
    each = Footprint(moved, moved).spread(is_strided("entry", *read))
    entries = min(each.most(room(chip)), _SCANNED)
    extents, ascends = Extents(job.own_batch, job.entries, job.own_width), job.ascends and not job.drops
    args = indices_for(job), source_for(job).gather, out, check, extents, ascends, tl.constexpr(entries)
    units = job.lanes * ceil_div(job.entries, entries)
    recipe.start(scan_keys, units, args, ("entry",), f"{entries} entries", each.of(entries), check)


def record_check(recipe: Schedule, chip: Ascend, job: Job) -> None:
    """A check alone may read an index along any axis, and takes the longest."""
    if len(job.indices) == 1 and 0 < job.entries < max(job.own_batch, job.own_width) and job.gather is None:
        index, by_batch = job.indices[0], job.own_batch > job.own_width
        old = index.operand
        if by_batch:
            turned = old._replace(batch=old.entry, entry=old.batch)
            job = replace(job, batch=job.entries, entries=job.batch)
        else:
            turned = old._replace(column=old.entry, entry=old.column)
            job = replace(job, width=job.entries, entries=job.width)
        job = replace(job, indices=(index._replace(operand=turned),))
    record_keys(recipe, chip, job, check_for(job))


def record_sort(recipe: Schedule, chip: Ascend, job: Job) -> tuple[SortedKeys, Buffer]:
    """Check and sort each lane. Gives the keys, with `size` for a dropped entry, and their order."""
    # The vector cores sort only floating keys; integers go to the chip's much slower control CPU.
    dtype = FLOAT32 if job.size <= 1 << FLOAT32.digits else position_type(job.size)
    keys, in_order, order = (recipe.scratch(each, job.lanes * job.entries) for each in (dtype, dtype, INT64))
    by_lane = View(keys, Constant(job.own_width * job.entries), Constant(1), Constant(job.entries), False)
    store = KeyStore(by_lane, job.size)
    record_keys(recipe, chip, job, check_for(job), store)
    if job.lanes * job.entries:
        recipe.call(sort_keys, keys, in_order, order, job.lanes, chip.longest_sort)
    found = SortedKeys(in_order, Constant(1), 0)
    if job.ascends and job.drops:
        check = alarm(job.waits)
        args = _runs(job, order, order), found, check, tl.constexpr(_SEARCHED)
        units = ceil_div(job.entries, _SEARCHED)
        recipe.start(check_order, units, args, (), f"{_SEARCHED} entries", _SEARCHES.of(_SEARCHED), check)
    return found, order


def record_offsets(recipe: Schedule, job: Job, keys: SortedKeys, offsets: Buffer) -> None:
    args = _runs(job, offsets, None), keys, tl.constexpr(_SEARCHED)
    units = ceil_div(job.size + 1, _SEARCHED)
    recipe.start(find_offsets, units, args, (), f"{_SEARCHED} offsets", _SEARCHES.of(_SEARCHED))


def _runs(job: Job, offsets: Buffer, order: Buffer | None) -> Runs:
    return Runs(offsets, order, 1, job.size, job.entries, job.size, job.size)
