"""Launches what finds the runs of an index."""

from dataclasses import replace

import torch
import triton.language as tl

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.index import KeyStore
from keyfold.backends.triton.kernels.sort import (
    Runs,
    Slice,
    SortedKeys,
    check_order,
    find_offsets,
    place_slice,
)
from keyfold.backends.triton.kernels.views import View
from keyfold.backends.triton.launch import radix
from keyfold.backends.triton.launch.index import alarm, check_for, indices_for, record_keys
from keyfold.backends.triton.launch.reducers import reducer_for
from keyfold.backends.triton.launch.table import record_counts
from keyfold.backends.triton.launch.workspace import nominal_limit, stretches, workspace_limit
from keyfold.backends.triton.runtime.recipe import Buffer, Constant, Recipe, Slot, count, extent
from keyfold.backends.triton.tuning import LEAST_BLOCK, MOST_SLICES, SPARSE_RATIO
from keyfold.core.dtypes import INT16, INT32, INT64, UINT8, DType, position_type
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div, greatest, least, power_of_two

_Memory = radix.Memory | list[Buffer]  # for PyTorch's sort: the keys, the sorted keys and their positions


def is_sparse(spec: Spec) -> bool:
    return spec.size > SPARSE_RATIO * spec.entries


def key_type(greatest_key: int) -> tuple[DType, int]:
    """The narrowest type for the keys, and their bias. A radix sort makes one pass a byte."""
    if greatest_key < 1 << 8:
        return UINT8, 0
    return (INT16, 1 << 15) if greatest_key < 1 << 16 else (position_type(greatest_key), 0)


def given_runs(spec: Spec) -> Runs:
    assert spec.groups is not None
    order = Buffer(Slot.ORDER, spec.groups.order) if spec.groups.order else None
    offsets = Buffer(Slot.OFFSETS, INT64)
    return Runs(offsets, order, Constant(1), spec.size, spec.entries, spec.size, spec.groups.count)


def record_presorted(recipe: Recipe, chip: Chip, spec: Spec) -> Runs:
    """The runs of an index that ascends and drops nothing."""
    record_keys(recipe, chip, spec, check_for(spec))
    values = indices_for(spec)[0].array
    sparse = is_sparse(spec) or spec.size > greatest(
        _room(chip, spec) // _offset_type(spec).itemsize, spec.entries
    )
    return _record_offsets(recipe, chip, spec, None, SortedKeys(values.data, values.entry, 0), sparse)


def record_sort(recipe: Recipe, chip: Chip, spec: Spec) -> Runs:
    """Check and sort each fiber. For a "group", the runs are in `Slot.OFFSETS` and `Slot.ORDER`."""
    length = slice_length(chip, spec)
    if length < spec.entries:
        runs, keys = _record_by_slices(recipe, chip, spec, length), None
    else:
        dropped = _dropped_key(spec)
        memory = _sort_memory(recipe, chip, spec, dropped, length)
        keys, order = _record_sorted_keys(recipe, chip, spec, memory, dropped, Constant(0))
        runs = _record_offsets(recipe, chip, spec, order, keys, is_sparse(spec) and spec.kind != "group")
        if spec.kind == "group" and order.slot != Slot.ORDER:
            recipe.call(torch.Tensor.copy_, Buffer(Slot.ORDER, spec.out.dtype), order)
    if spec.ascends and spec.drops:  # the kept entries ascend if a stable sort leaves them in their order
        check, block = alarm(spec.waits), _fitted(chip, chip.block, spec.entries)
        args = runs, keys, check, tl.constexpr(block)
        recipe.launch(check_order, ceil_div(spec.entries, block), *args, check=check)
    return runs


def slice_length(chip: Chip, spec: Spec) -> int:
    """The entries of a fiber that are sorted at once: all, unless that takes too much memory."""
    if _whole_bytes(chip, spec) <= _room(chip, spec) and spec.entries <= chip.longest_sort:
        return spec.entries
    most = (_room(chip, spec) - _placed_bytes(spec)) // _entry_bytes(chip, spec, spec.size)
    most = least(greatest(most, ceil_div(spec.entries, MOST_SLICES), 1), chip.longest_sort)
    if spec.entries <= chip.longest_sort and _whole_bytes(chip, spec) <= _sliced_bytes(chip, spec, most):
        return spec.entries
    slices = greatest(ceil_div(spec.entries, most), 2)
    return ceil_div(spec.entries, slices)


def is_large(chip: Chip, spec: Spec, even_by_slices: bool) -> bool:
    """Whether a sort is likely to exceed the workspace, whatever the chip, strides and index's type are."""
    each = _library_bytes(spec, spec.size)
    taken = spec.entries * (each + 4 * spec.fibers)
    if even_by_slices:
        placed = spec.fibers * (spec.entries + spec.size) * _offset_type(spec).itemsize
        taken = least(taken, placed + spec.entries * each // MOST_SLICES)
    return taken + _least_pieces(chip, spec) > nominal_limit(chip, spec)


def _least_pieces(chip: Chip, spec: Spec) -> int:
    """The bytes of the pieces of long runs, for one block of columns."""
    if spec.kind == "group":
        return 0
    state = sum(dtype.itemsize for dtype in reducer_for(spec, chip).dtypes)
    columns = least(spec.batch * spec.width, LEAST_BLOCK * spec.fibers)
    return spec.entries * columns * state // (chip.piece - 1)


def _room(chip: Chip, spec: Spec) -> int:
    return workspace_limit(chip, spec) - _least_pieces(chip, spec)


def _dropped_key(spec: Spec) -> int:
    return spec.size if spec.drops else max(spec.size - 1, 0)  # a bad entry may go anywhere in range


def _offset_type(spec: Spec) -> DType:
    return position_type(spec.fibers * spec.entries)


def _borrowed_bytes(spec: Spec, key: DType) -> int:
    """For each key, `torch.sort` allocates a position, a second buffer of both, and among fibers a tag."""
    return key.itemsize + (16 if spec.fibers == 1 else 24)


def _entry_bytes(chip: Chip, spec: Spec, greatest_key: int) -> int:
    """Of sorting one entry in every fiber."""
    return radix.ENTRY_BYTES if radix.serves(chip, spec) else _library_bytes(spec, greatest_key)


def _library_bytes(spec: Spec, greatest_key: int) -> int:
    key, _ = key_type(greatest_key)
    return spec.fibers * (2 * key.itemsize + 8 + _borrowed_bytes(spec, key))


def _whole_bytes(chip: Chip, spec: Spec) -> int:
    slots = 0 if spec.kind == "group" else spec.entries if is_sparse(spec) else spec.size + 1
    offsets = spec.fibers * slots * _offset_type(spec).itemsize
    lent = radix.PAIR_BYTES if _own_arrays(spec) and radix.serves(chip, spec) else 0
    return spec.entries * (_entry_bytes(chip, spec, _dropped_key(spec)) - lent) + offsets


def _placed_bytes(spec: Spec) -> int:
    return (
        0 if spec.kind == "group" else spec.fibers * (spec.entries + spec.size) * _offset_type(spec).itemsize
    )


def _sliced_bytes(chip: Chip, spec: Spec, length: int) -> int:
    return _placed_bytes(spec) + length * _entry_bytes(chip, spec, spec.size)


def _own_arrays(spec: Spec) -> tuple[Buffer, Buffer] | None:
    """The keys and the order of a new `Groups`, if the radix sort can end in them."""
    is_narrow = spec.kind == "group" and spec.out.dtype is INT32
    return (Buffer(Slot.OUT, INT32), Buffer(Slot.ORDER, INT32)) if is_narrow else None


def _sort_memory(recipe: Recipe, chip: Chip, spec: Spec, greatest_key: int, length: int) -> _Memory:
    if radix.serves(chip, spec):
        return radix.memory_for(recipe, length, _own_arrays(spec) if length == spec.entries else None)
    key, _ = key_type(greatest_key)
    return [recipe.scratch(each, spec.fibers * length) for each in (key, key, INT64)]


def _record_sorted_keys(
    recipe: Recipe, chip: Chip, spec: Spec, memory: _Memory, dropped: int, first: int | Constant
) -> tuple[SortedKeys, Buffer]:
    """Of each fiber, from the entry `first` on."""
    if isinstance(memory, radix.Memory):
        radix.record_passes(recipe, spec, memory, dropped, first)
        return SortedKeys(memory.sorted[0], Constant(1), 0), memory.sorted[1]
    (dtype, bias), total = key_type(dropped), spec.fibers * spec.entries
    keys, in_order, order = (replace(each, length=total) for each in memory)
    batch = spec.own_width * spec.entries if spec.own_batch > 1 else 0
    column = spec.entries if spec.own_width > 1 else 0
    store = KeyStore(View(keys, extent(batch), Constant(1), extent(column), False), dropped, Constant(bias))
    record_keys(recipe, chip, spec, check_for(spec), store, first)
    if total:
        recipe.call(
            sort_keys, keys, in_order, order, spec.fibers, borrows=total * _borrowed_bytes(spec, dtype)
        )
    return SortedKeys(in_order, Constant(1), bias), order


def sort_keys(keys: torch.Tensor, in_order: torch.Tensor, order: torch.Tensor, fibers: int) -> None:
    if fibers > 1:
        keys, in_order, order = (each.view(fibers, -1) for each in (keys, in_order, order))
    torch.sort(keys, stable=True, out=(in_order, order))


def _record_offsets(
    recipe: Recipe, chip: Chip, spec: Spec, order: Buffer | None, keys: SortedKeys, sparse: bool
) -> Runs:
    """A `Groups` has no slot for the dropped entries."""
    slots = spec.size if spec.kind == "group" else spec.entries if sparse else spec.size + 1
    runs = _new_runs(recipe, spec, slots, order)._replace(keys=keys, sparse=sparse)
    block = _fitted(chip, chip.block // 8, runs.known + 1)
    recipe.launch(find_offsets, ceil_div(runs.known + 1, block), runs, keys, tl.constexpr(block))
    return runs


def _new_runs(recipe: Recipe, spec: Spec, slots: int, order: Buffer | None) -> Runs:
    known = spec.fibers * slots
    offsets = (
        Buffer(Slot.OFFSETS, INT64, 0, known + 1)
        if spec.kind == "group"
        else recipe.scratch(_offset_type(spec), known + 1)
    )
    return Runs(offsets, order, count(spec.fibers), slots, spec.entries, spec.size, known)


def _record_by_slices(recipe: Recipe, chip: Chip, spec: Spec, length: int) -> Runs:
    """A counting sort. Each offset starts at the end of its run, which the slices fill backwards."""
    order = (
        Buffer(Slot.ORDER, spec.out.dtype)
        if spec.kind == "group"
        else recipe.scratch(_offset_type(spec), spec.fibers * spec.entries)
    )
    runs, memory = (
        _new_runs(recipe, spec, spec.size, order),
        _sort_memory(recipe, chip, spec, spec.size, length),
    )
    record_counts(recipe, chip, spec, runs.offsets)
    recipe.call(torch.Tensor.cumsum_, runs.offsets, 0)
    block = _fitted(chip, chip.block // 8, spec.fibers * length)
    for first, entries in reversed(list(stretches(spec.entries, length))):
        found = _record_sorted_keys(recipe, chip, replace(spec, entries=entries), memory, spec.size, first)
        for is_placed in False, True:
            args = runs, Slice(*found, first, entries, is_placed), tl.constexpr(block)
            recipe.launch(place_slice, ceil_div(spec.fibers * entries, block), *args)
    return runs


def _fitted(chip: Chip, block: int, length: int) -> int:
    return min(block, power_of_two(length)) if chip.fits_tiles else block
