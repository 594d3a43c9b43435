"""Launches what finds the runs of an index."""

import torch
import triton.language as tl

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.index import KeyStore
from keyfold.backends.triton.kernels.sort import (
    Pairs,
    Runs,
    SortedKeys,
    check_order,
    find_offsets,
    rank_entries,
)
from keyfold.backends.triton.kernels.views import View
from keyfold.backends.triton.launch.index import alarm, check_for, indices_for, record_keys, source_for
from keyfold.backends.triton.runtime.recipe import Buffer, Constant, Recipe, Slot, count, extent
from keyfold.backends.triton.tuning import SPARSE_RATIO
from keyfold.core.dtypes import INT16, INT32, INT64, UINT8, DType, position_type
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div, power_of_two


def is_sparse(spec: Spec) -> bool:
    return spec.size > SPARSE_RATIO * spec.entries


def key_type(greatest: int) -> tuple[DType, int]:
    """The narrowest type for keys up to `greatest`, and their bias. A radix sort makes one pass a byte."""
    if greatest < 1 << 8:
        return UINT8, 0
    return (INT16, 1 << 15) if greatest < 1 << 16 else (position_type(greatest), 0)


def given_runs(spec: Spec) -> Runs:
    assert spec.groups is not None
    order = Buffer(Slot.ORDER, spec.groups.order) if spec.groups.order else None
    offsets = Buffer(Slot.OFFSETS, INT64)
    return Runs(offsets, order, Constant(1), spec.size, spec.entries, spec.size, spec.groups.count)


def _new_runs(
    recipe: Recipe, spec: Spec, order: Buffer | None, keys: SortedKeys | None, offsets: Buffer | None
) -> Runs:
    """Given `offsets`, the runs are those of a `Groups`, which has no slot for the dropped entries."""
    slots = spec.size if offsets else spec.entries if keys else spec.size + 1
    offsets = offsets or recipe.scratch(INT64, spec.fibers * slots + 1)
    known = spec.fibers * slots
    return Runs(
        offsets, order, count(spec.fibers), slots, spec.entries, spec.size, known, keys, keys is not None
    )


def record_presorted(recipe: Recipe, chip: Chip, spec: Spec) -> Runs:
    """The runs of an index that ascends and drops nothing."""
    record_keys(recipe, chip, spec, check_for(spec))
    values = indices_for(spec)[0].array
    return _record_offsets(recipe, chip, spec, None, SortedKeys(values.data, values.entry, 0), None)


def record_sort(recipe: Recipe, chip: Chip, spec: Spec, offsets: Buffer | None = None) -> Runs:
    """Write the keys in the narrowest type, and let PyTorch's radix sort order each fiber."""
    dropped = spec.size if spec.drops else max(spec.size - 1, 0)  # a bad entry may go anywhere in range
    dtype, bias = key_type(dropped)
    total = spec.fibers * spec.entries
    keys, in_order, order = (recipe.scratch(each, total) for each in (dtype, dtype, INT64))
    batch = spec.own_width * spec.entries if spec.own_batch > 1 else 0
    column = spec.entries if spec.own_width > 1 else 0
    store = KeyStore(View(keys, extent(batch), Constant(1), extent(column), False), dropped, Constant(bias))
    record_keys(recipe, chip, spec, check_for(spec), store)
    if total:
        recipe.call(sort_keys, keys, in_order, order, spec.fibers, chip.longest_sort)
    runs = _record_offsets(recipe, chip, spec, order, SortedKeys(in_order, Constant(1), bias), offsets)
    _record_order_check(recipe, chip, spec, runs, SortedKeys(in_order, Constant(1), bias))
    return runs


def sort_keys(
    keys: torch.Tensor, in_order: torch.Tensor, order: torch.Tensor, fibers: int, most: int
) -> None:
    keys, in_order, order = (each.view(fibers, -1) for each in (keys, in_order, order))
    if keys.shape[1] <= most:
        torch.sort(keys, stable=True, out=(in_order, order))
        return
    chunks = [chunk.contiguous().sort(stable=True) for chunk in keys.split(most, 1)]
    for number, (values, positions) in enumerate(chunks):
        places = torch.arange(values.shape[1], device=keys.device).repeat(fibers, 1)
        for other, (others, _) in enumerate(chunks):
            if other != number:  # equal keys of an earlier chunk come first
                places += torch.searchsorted(others, values, right=other < number)
        in_order.scatter_(1, places, values)
        order.scatter_(1, places, positions + number * most)


def _record_offsets(
    recipe: Recipe, chip: Chip, spec: Spec, order: Buffer | None, keys: SortedKeys, offsets: Buffer | None
) -> Runs:
    runs = _new_runs(recipe, spec, order, keys if is_sparse(spec) and not offsets else None, offsets)
    block = _fitted(chip, chip.block // 8, runs.known + 1)
    recipe.launch(find_offsets, ceil_div(runs.known + 1, block), runs, keys, tl.constexpr(block))
    return runs


def _record_order_check(recipe: Recipe, chip: Chip, spec: Spec, runs: Runs, keys: SortedKeys) -> None:
    """The kept entries of an index ascend if a stable sort leaves them in their order."""
    if spec.ascends and spec.drops:
        check, block = alarm(spec.waits), _fitted(chip, chip.block, spec.entries)
        recipe.launch(
            check_order, ceil_div(spec.entries, block), runs, keys, check, tl.constexpr(block), check=check
        )


def _fitted(chip: Chip, block: int, length: int) -> int:
    return min(block, power_of_two(length)) if chip.fits_tiles else block


def record_rank(recipe: Recipe, chip: Chip, spec: Spec) -> Runs:
    """One launch that checks and sorts a short index, by counting the entries that come before each."""
    total = spec.fibers * spec.entries
    keys = SortedKeys(recipe.scratch(INT32, total), Constant(1), 0) if is_sparse(spec) else None
    runs = _new_runs(recipe, spec, recipe.scratch(INT32, total), keys, None)
    others = _fitted(chip, chip.block // 2, spec.entries)
    pairs = Pairs(_fitted(chip, 8 * chip.block // others, max(spec.entries, runs.slots)), others)
    units = spec.fibers * ceil_div(max(spec.entries, runs.slots), pairs.mine)
    check = check_for(spec)
    args = indices_for(spec), source_for(spec).gather, runs, count(spec.own_width), check, pairs
    recipe.launch(rank_entries, units, *args, check=check)
    return runs
