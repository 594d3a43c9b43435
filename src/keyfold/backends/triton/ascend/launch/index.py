"""Launches what checks, joins and sorts indices."""

from dataclasses import replace

import torch
import triton.language as tl

from keyfold.backends.triton.ascend.kernels.index import scan_keys
from keyfold.backends.triton.ascend.launch.tiling import (
    Ascend,
    Footprint,
    TiledRecipe,
    index_operands,
    is_strided,
    room,
)
from keyfold.backends.triton.ascend.tuning import GRAIN
from keyfold.backends.triton.kernels.index import Check, KeyStore
from keyfold.backends.triton.kernels.sort import Runs, SortedKeys, check_order, find_offsets
from keyfold.backends.triton.kernels.views import Extents, View
from keyfold.backends.triton.launch import sort
from keyfold.backends.triton.launch.index import UNCHECKED, alarm, check_for, indices_for, source_for
from keyfold.backends.triton.runtime.recipe import Buffer, Constant
from keyfold.core.dtypes import FLOAT32, INT64, position_type
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div

_SCANNED = 16 * GRAIN  # at most; the scalar loop sets the pace, so more would only idle the other cores
_SEARCHES = Footprint(16, 112)
_SEARCHED = 2 * GRAIN  # at once; each is a chain of scattered loads


def record_keys(
    recipe: TiledRecipe, chip: Ascend, spec: Spec, check: Check, out: KeyStore | None = None
) -> None:
    """One pass over the indices, which checks them, writes their joint keys, or does both."""
    if out is None and check == UNCHECKED:
        return
    read = index_operands(spec)
    moved = sum(each.dtype.itemsize for each in read) + 8 * (out is not None)
    each = Footprint(moved, moved).spread(is_strided("entry", *read))
    entries = min(each.most(room(chip)), _SCANNED)
    extents, ascends = Extents(spec.own_batch, spec.entries, spec.own_width), spec.ascends and not spec.drops
    args = indices_for(spec), source_for(spec).gather, out, check, extents, ascends, tl.constexpr(entries)
    units = spec.fibers * ceil_div(spec.entries, entries)
    recipe.start(scan_keys, units, args, ("entry",), f"{entries} entries", each.of(entries), check)


def record_check(recipe: TiledRecipe, chip: Ascend, spec: Spec) -> None:
    """A check alone may read an index along any axis, and takes the longest."""
    if (
        len(spec.indices) == 1
        and 0 < spec.entries < max(spec.own_batch, spec.own_width)
        and spec.gather is None
    ):
        index, by_batch = spec.indices[0], spec.own_batch > spec.own_width
        old = index.operand
        if by_batch:
            turned = old._replace(batch=old.entry, entry=old.batch)
            spec = replace(spec, batch=spec.entries, entries=spec.batch)
        else:
            turned = old._replace(column=old.entry, entry=old.column)
            spec = replace(spec, width=spec.entries, entries=spec.width)
        spec = replace(spec, indices=(index._replace(operand=turned),))
    record_keys(recipe, chip, spec, check_for(spec))


def record_sort(recipe: TiledRecipe, chip: Ascend, spec: Spec) -> tuple[SortedKeys, Buffer]:
    """Check and sort each fiber. Gives the keys, with `size` for a dropped entry, and their order."""
    # The vector cores sort only floating keys; integers go to the chip's much slower control CPU.
    dtype = FLOAT32 if spec.size <= 1 << FLOAT32.digits else position_type(spec.size)
    keys, in_order, order = (
        recipe.scratch(each, spec.fibers * spec.entries) for each in (dtype, dtype, INT64)
    )
    by_fiber = View(keys, Constant(spec.own_width * spec.entries), Constant(1), Constant(spec.entries), False)
    store = KeyStore(by_fiber, spec.size)
    record_keys(recipe, chip, spec, check_for(spec), store)
    if spec.fibers * spec.entries:
        recipe.call(sort_keys, keys, in_order, order, spec.fibers, chip.longest_sort)
    found = SortedKeys(in_order, Constant(1), 0)
    if spec.ascends and spec.drops:
        check = alarm(spec.waits)
        args = _runs(spec, order, order), found, check, tl.constexpr(_SEARCHED)
        units = ceil_div(spec.entries, _SEARCHED)
        recipe.start(check_order, units, args, (), f"{_SEARCHED} entries", _SEARCHES.of(_SEARCHED), check)
    return found, order


def sort_keys(
    keys: torch.Tensor, in_order: torch.Tensor, order: torch.Tensor, fibers: int, most: int
) -> None:
    """Fibers of more than `most` keys are sorted in chunks, and those merged."""
    if len(keys) <= most * fibers:
        return sort.sort_keys(keys, in_order, order, fibers)
    keys, in_order, order = (each.view(fibers, -1) for each in (keys, in_order, order))
    chunks = [chunk.contiguous().sort(stable=True) for chunk in keys.split(most, 1)]
    for number, (values, positions) in enumerate(chunks):
        places = torch.arange(values.shape[1], device=keys.device).repeat(fibers, 1)
        for other, (others, _) in enumerate(chunks):
            if other != number:  # equal keys of an earlier chunk come first
                places += torch.searchsorted(others, values, right=other < number)
        in_order.scatter_(1, places, values)
        order.scatter_(1, places, positions + number * most)


def record_offsets(recipe: TiledRecipe, spec: Spec, keys: SortedKeys, offsets: Buffer) -> None:
    args = _runs(spec, offsets, None), keys, tl.constexpr(_SEARCHED)
    units = ceil_div(spec.size + 1, _SEARCHED)
    recipe.start(find_offsets, units, args, (), f"{_SEARCHED} offsets", _SEARCHES.of(_SEARCHED))


def _runs(spec: Spec, offsets: Buffer, order: Buffer | None) -> Runs:
    return Runs(offsets, order, 1, spec.size, spec.entries, spec.size, spec.size)
