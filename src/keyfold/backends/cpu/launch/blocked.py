"""Reduces gathered rows a block of columns at a time.

Each row of the source is read many times, in no order. A block of its columns, copied side by side, stays in
the last cache where the whole source would not. Columns are independent, so no bit changes.
"""

from dataclasses import replace

from keyfold.backends.cpu.launch.job import Run
from keyfold.backends.cpu.launch.output import addresses_of
from keyfold.backends.cpu.launch.segmented import reduce_at
from keyfold.backends.cpu.launch.sort import Found
from keyfold.backends.cpu.launch.take import copy, reorder
from keyfold.backends.cpu.plan import Plan
from keyfold.core.spec import Buffers, Operand, flat


def reduce(call: Run, plan: Plan, buffers: Buffers, found: Found) -> None:
    spec, block, at = plan.spec, plan.schedule.block_width, addresses_of(call, plan.spec, buffers)
    src, gather, weights = spec.src, spec.gather, spec.weights
    assert src and gather

    def in_order(values: Operand, address: int) -> int:
        assert found.order
        ordered = call.scratch(spec.entries * values.dtype.itemsize)
        reorder(call, values, address, found.order, found.runs.order, spec.entries, ordered)
        return ordered

    if found.order:  # every block walks the rows and weights, so they are put in the runs' order once
        at = at._replace(gather=found.sorted_rows or in_order(gather.operand, at.gather))
        at = at._replace(weights=in_order(weights, at.weights) if weights else 0)
        gather, weights = gather._replace(operand=flat(gather.operand.dtype)), weights and flat(weights.dtype)
    packed = Operand(src.dtype, 0, block * src.dtype.itemsize, src.dtype.itemsize)
    address = call.scratch(spec.rows * packed.entry)
    for column in range(0, spec.width, block):
        width = min(block, spec.width - column)
        copy(call, packed, address, src, at.src + column * src.column, (1, spec.rows, width))
        narrow = replace(spec, width=width, src=packed, weights=weights, gather=gather)
        out, base = (
            at.out + column * spec.out.column,
            at.base + column * (spec.base.column if spec.base else 0),
        )
        part = replace(plan, spec=narrow, schedule=replace(plan.schedule, tile_width=width))
        reduce_at(
            call, part, at._replace(src=address, out=out, base=base), Found(found.runs, None, found.are_all)
        )
