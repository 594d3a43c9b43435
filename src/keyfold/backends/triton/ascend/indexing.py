# mypy: allow-untyped-defs
"""Checks, joins and sorts indices.

910B has no vector comparison of integers, and its compiler makes a scalar loop of each. So a tile of an index
is copied to the buffer, and one scalar loop does all that there is to do with it.
"""

from dataclasses import replace

import triton.language as tl

from keyfold.backends.triton.ascend.schedule import (
    GRAIN,
    Ascend,
    Footprint,
    Schedule,
    elements_at,
    index_operands,
    is_strided,
    room,
    with_element,
)
from keyfold.backends.triton.jit import device_function, kernel
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.keys import (
    UNCHECKED,
    Check,
    KeyStore,
    alarm,
    check_for,
    decode_index,
    indices_for,
    read_key,
    report,
    source_for,
)
from keyfold.backends.triton.recipe import Buffer, Constant
from keyfold.backends.triton.sort import Runs, SortedKeys, check_order, find_offsets, sort_keys
from keyfold.backends.triton.views import Extents, View, address, ceil_div, first_unit, load, tiles
from keyfold.dtypes import FLOAT32, INT64, position_type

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


@device_function
def load_indices(indices, b, j, c, mask):
    values = ()
    for axis in tl.static_range(indices[-1]):
        values += load(indices[axis].array, b, j, c, mask)
    return values


@device_function
def join_key(indices, values):
    """Of one entry: its joint key, whether it is kept, whether it is bad, and whether it is ignored."""
    key, kept, ignored = decode_index(indices[0], values[0])
    bad = ~kept & indices[0].strict
    for axis in tl.static_range(1, indices[-1]):
        place, inside, ignores = decode_index(indices[axis], values[axis])
        key = key.to(tl.int64) * indices[axis].size + place
        kept &= inside
        ignored |= ignores
        bad |= ~inside & indices[axis].strict
    return key.to(tl.int64), kept & ~ignored, bad & ~ignored, ignored


@kernel
def scan_keys(indices, gather, out, check, extents, ASCENDS: tl.constexpr, STEP: tl.constexpr):
    """What the portable `read_keys` does."""
    across = tiles(extents.entries, STEP)
    for unit in range(first_unit(), extents.batch * extents.width * across, tl.num_programs(0)):
        b, c, start = unit // across // extents.width, unit // across % extents.width, unit % across * STEP
        j, faults, before = start + tl.arange(0, STEP), 0, start * 0
        mask = j < extents.entries
        values = load_indices(indices, b, j, c, mask)
        if gather is not None:
            rows = load(gather.array, b * 0, j, c * 0, mask)
        if ASCENDS:
            before = read_key(indices, None, b, tl.maximum(start - 1, 0), c, start >= 0)[0].to(tl.int64)
        if out is not None:
            keys = tl.full((STEP,), 0, out.keys.data.dtype.element_ty)
        for entry in range(tl.minimum(extents.entries - start, STEP).to(tl.int32)):
            key, kept, bad, ignored = before, start >= 0, start < 0, start < 0  # beside a `Groups`
            if indices[-1] > 0:
                key, kept, bad, ignored = join_key(indices, elements_at(values, entry))
            if gather is not None:
                _, inside, ignores = decode_index(gather, elements_at(rows, entry)[0])
                bad = (bad | (~inside & ~ignored & gather.strict)) & ~ignores
            if ASCENDS:
                bad |= key < before
                before = key
            faults |= bad.to(tl.int32)
            if out is not None:
                keys = with_element(keys, entry, tl.where(kept, key, out.dropped).to(keys.dtype))
        report(check, tl.full((1,), faults, tl.int32) != 0)
        if out is not None:
            tl.store(address(out.keys, b, j, c), keys, mask)
