"""Reduces gathered rows a block of columns at a time.

Each row of the source is read many times, in no order. A block of its columns, copied side by side, stays in
the last cache where the whole source would not. Columns are independent, so no bit changes.
"""

from dataclasses import replace

from keyfold.backends.cpu.launch import segmented
from keyfold.backends.cpu.launch.job import Run
from keyfold.backends.cpu.launch.output import Addresses
from keyfold.backends.cpu.launch.sort import Found
from keyfold.backends.cpu.launch.take import copy
from keyfold.backends.cpu.plan import Plan
from keyfold.core.spec import Operand


def reduce_at(call: Run, plan: Plan, at: Addresses, found: Found) -> None:
    spec, block, src = plan.spec, plan.schedule.block_width, plan.spec.src
    assert src
    packed = Operand(src.dtype, 0, block * src.dtype.itemsize, src.dtype.itemsize)
    address = call.scratch(spec.rows * packed.entry)
    for column in range(0, spec.width, block):
        width = min(block, spec.width - column)
        copy(call, packed, address, src, at.src + column * src.column, (1, spec.rows, width))
        narrow = replace(spec, width=width, src=packed)
        out, base = (
            at.out + column * spec.out.column,
            at.base + column * (spec.base.column if spec.base else 0),
        )
        part = replace(plan, spec=narrow, schedule=replace(plan.schedule, tile_width=width))
        segmented.reduce_at(call, part, at._replace(src=address, out=out, base=base), found)
