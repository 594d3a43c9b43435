# mypy: allow-untyped-defs
"""Joins each group's row to those of its entries, by a formula of `core.softmax`."""

import triton.language as tl

from keyfold.backends.triton.kernels.formulas import evaluate
from keyfold.backends.triton.kernels.index import read_row
from keyfold.backends.triton.kernels.jit import kernel
from keyfold.backends.triton.kernels.views import count_units, first_unit, load, locate, store


@kernel
def spread_rows(
    out,
    by_group,
    first,
    second,
    indices,
    extents,
    FORMULA: tl.constexpr,
    DROPPED: tl.constexpr,
    BY_ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    unit = first_unit()
    while unit < count_units(extents, BLOCK):
        b, j, c, rows, columns = locate(unit, extents, BLOCK)
        mask = rows & columns
        row, kept, _ = read_row(indices, b, j, c, rows, columns, BY_ELEMENT)
        values = load(by_group, b, row, c, kept & columns) + load(first, b, j, c, mask)
        if second is not None:
            values += load(second, b, j, c, mask)
        value = evaluate(FORMULA, values)
        store(out, b, j, c, (tl.where(kept, value, DROPPED),), mask)
        unit += tl.num_programs(0)
