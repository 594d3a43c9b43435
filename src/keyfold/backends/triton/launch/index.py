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
from keyfold.backends.triton.runtime.recipe import Buffer, Recipe, Slot
from keyfold.backends.triton.spec import IndexSpec, Spec
from keyfold.core.dtypes import INT32, INT64

UNCHECKED = Check(None, False)


def index_view(slot: int, index: IndexSpec, batch: int = 0, width: int = 0) -> IndexView:
    rules, dtype = index.rules, index.operand.dtype
    ignore = ((rules.ignore or 0) + (1 << 63)) % (1 << 64) - (1 << 63)  # the same bits, as int64
    narrow = dtype.itemsize <= 4 and rules.size < 1 << 31
    values = view(slot, index.operand, batch, width)
    wrap = rules.wrap and dtype.kind == "i"
    return IndexView(values, rules.size, ignore, rules.ignore is not None, wrap, rules.strict, narrow)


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
    strict = any(index and index.rules.strict for index in (*spec.indices, spec.gather))
    return alarm(spec.waits) if strict else UNCHECKED


def alarm(waits: bool) -> Check:
    return Check(Buffer(Slot.FLAG, INT32), False) if waits else Check(None, True)


def record_keys(recipe: Recipe, chip: Chip, spec: Spec, check: Check, out: KeyStore | None = None) -> None:
    """One pass over the indices, which checks them, writes their joint keys, or does both."""
    if out is None and check == UNCHECKED:
        return
    extents, block, units = cover(chip, spec.own_batch, spec.entries, spec.own_width)
    ascends = spec.ascends and not spec.drops
    args = indices_for(spec), source_for(spec).gather, out, check, extents, ascends, block
    recipe.launch(read_keys, units, *args, check=check)


def record_bounds(recipe: Recipe, chip: Chip, index: IndexSpec, batch: int, entries: int) -> int:
    """Each program writes its least and greatest value to `Slot.OUT`. Gives the number of programs."""
    extents, block, units = cover(chip, batch, entries, 1, 4 * chip.block)
    programs = min(units, 4 * chip.cores, recipe.most_programs)
    recipe.launch(
        find_bounds,
        programs,
        index_view(Slot.INDEX, index, batch, 1),
        Buffer(Slot.OUT, INT64),
        extents,
        block,
    )
    return programs
