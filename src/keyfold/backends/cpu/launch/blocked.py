"""Reduces gathered rows a block of columns at a time.

Each row of the source is read many times, in no order. A block of its columns, copied side by side, stays in
the last cache where the whole source would not. Columns are independent, so no bit changes.
"""

from dataclasses import replace

from keyfold.backends import writes
from keyfold.backends.cpu.launch.copy import Copy
from keyfold.backends.cpu.launch.job import flat, scratch
from keyfold.backends.cpu.launch.output import Arrays, Spec
from keyfold.backends.cpu.launch.segmented import RunReduction
from keyfold.backends.cpu.launch.sort import Found
from keyfold.backends.cpu.launch.take import reordering
from keyfold.backends.cpu.plan import Plan
from keyfold.core.dtypes import DType
from keyfold.core.layout import Operand


class BlockedReduction:
    def __init__(self, spec: Spec, plan: Plan, order: DType | None, visits_all: bool) -> None:
        form, threads, block = spec.form, plan.schedule.threads, plan.schedule.block_width
        assert spec.gather
        self._form, self._block_bytes = form, form.rows * block * form.src.dtype.itemsize
        gather, weights = spec.gather[0], form.weights
        # Every block walks the rows and weights, so they are put in the runs' order once.
        self._reorderings = {}
        if order and not spec.gather_is_sorted:
            self._reorderings["gather"] = reordering(gather, order, form.entries, threads), gather.dtype
            gather = flat(gather.dtype)
        if order and weights:
            self._reorderings["weights"] = reordering(weights, order, form.entries, threads), weights.dtype
            weights = flat(weights.dtype)
        itemsize = form.src.dtype.itemsize
        packed = Operand(form.src.dtype, 0, block * itemsize, itemsize, False, 0, 0)
        self._steps = {}
        for width in {block, form.width % block} - {0}:
            narrow = replace(form, width=width, src=packed, weights=weights)
            narrow_plan = replace(plan, schedule=replace(plan.schedule, tile_width=width))
            narrow_spec = spec._replace(form=narrow, gather=(gather, spec.gather[1]))
            pack = Copy(packed, form.src, 1, form.rows, width, threads)
            self._steps[width] = pack, RunReduction(narrow_spec, narrow_plan, None, visits_all)
        self._block, self._in_place = block, spec.request.in_place

    def __call__(self, found: Found, gather: int, arrays: Arrays) -> None:
        if self._in_place:
            return writes.together(lambda: self._reduce(found, gather, arrays))
        self._reduce(found, gather, arrays)

    def _reduce(self, found: Found, gather: int, arrays: Arrays) -> None:
        form, (src, weights, out, base, _), order = self._form, arrays, found[3]
        per_entry, owners = {"gather": gather, "weights": weights}, {}
        for name, (reorder, dtype) in self._reorderings.items():
            owners[name], address = scratch(form.entries * dtype.itemsize)
            reorder(order, per_entry[name], address)
            per_entry[name] = address
        owners["block"], packed = scratch(self._block_bytes)
        found = (*found[:4], (found, owners))
        for column in range(0, form.width, self._block):
            pack, reduce = self._steps[min(self._block, form.width - column)]
            pack(packed, src + column * form.src.column)
            old = base + column * (form.base.column if form.base else 0)
            reduce(
                found,
                per_entry["gather"],
                (packed, per_entry["weights"], out + column * form.out.column, old, 0),
            )
