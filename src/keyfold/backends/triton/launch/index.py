"""Describes indices and terms to kernels, and launches those that only read indices."""

from typing import Any

import triton.language as tl

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.index import (
    Check,
    IndexView,
    KeyStore,
    Source,
    find_bounds,
    read_keys,
)
from keyfold.backends.triton.launch.views import cover, view
from keyfold.backends.triton.runtime.recipe import Buffer, Constant, Recipe, Slot
from keyfold.core.dtypes import INT32, INT64
from keyfold.core.spec import IndexSpec, Spec

UNCHECKED = Check(None, False)
_START = Constant(0)


def index_view(slot: int, index: IndexSpec, batch: int = 0, width: int = 0) -> IndexView:
    dtype, values = index.operand.dtype, view(slot, index.operand, batch, width)
    narrow, wrap = dtype.itemsize <= 4 and index.size < 1 << 31, index.wrap and dtype.kind == "i"
    return IndexView(
        values, index.size, index.ignore_bits, index.ignore is not None, wrap, index.strict, narrow
    )


def indices_for(spec: Spec) -> tuple[Any, ...]:
    """An `IndexView` for each axis of the key, and then their number."""
    axes = [index_view(Slot.INDEX + n, index, spec.batch, spec.width) for n, index in enumerate(spec.indices)]
    return (*axes, tl.constexpr(len(axes)))


def source_for(spec: Spec) -> Source:
    return Source(
        spec.src and view(Slot.SRC, spec.src, spec.batch, spec.width),
        spec.weights and view(Slot.WEIGHTS, spec.weights, spec.batch, spec.width),
        spec.gather and index_view(Slot.GATHER, spec.gather),
        spec.weights is not None and not spec.weights.column,
    )


def check_for(spec: Spec) -> Check:
    """The check of the indices and `gather`."""
    strict = any(index and index.strict for index in (*spec.indices, spec.gather))
    return alarm(spec.waits) if strict else UNCHECKED


def alarm(waits: bool) -> Check:
    return Check(Buffer(Slot.FLAG, INT32), False) if waits else Check(None, True)


def record_keys(
    recipe: Recipe, chip: Chip, spec: Spec, check: Check, out: KeyStore | None = None, first: Any = _START
) -> None:
    """One pass over the indices, which checks them, writes their joint keys, or does both."""
    if out is None and check == UNCHECKED:
        return
    extents, block, units = cover(chip, spec.own_batch, spec.entries, spec.own_width)
    ascends = spec.ascends and not spec.drops
    args = indices_for(spec), source_for(spec).gather, out, check, first, extents, ascends, block
    recipe.launch(read_keys, units, *args, check=check)


def record_bounds(recipe: Recipe, chip: Chip, spec: Spec) -> None:
    """Each program writes its least and greatest value to `Slot.OUT`."""
    extents, block, units = cover(chip, spec.batch, spec.entries, 1, 4 * chip.block)
    args = indices_for(spec)[0], Buffer(Slot.OUT, INT64), extents, block
    recipe.launch(find_bounds, min(units, 4 * chip.cores), *args)
