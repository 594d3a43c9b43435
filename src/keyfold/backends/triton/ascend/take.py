# mypy: allow-untyped-defs
"""The problems that read by an index: rows, and dot products of rows."""

import triton.language as tl

from keyfold.backends.triton.ascend.schedule import (
    GRAIN,
    Ascend,
    Footprint,
    Schedule,
    is_strided,
    room,
)
from keyfold.backends.triton.ascend.totals import (
    add,
    merge_entries,
    new_total,
    state_of,
    summation_for,
    whole_target,
    write,
)
from keyfold.backends.triton.combine import as_term, lift, multiply, target_for
from keyfold.backends.triton.jit import kernel
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.keys import check_for, indices_for, read_index, read_key, report, source_for
from keyfold.backends.triton.take import Products, take_rows
from keyfold.backends.triton.views import Block, Extents, ceil_div, first_unit, load

_DEPTH = 2 * GRAIN  # of a tile of products
_PRODUCTS = Footprint(16, 128)


def record_take(recipe: Schedule, chip: Ascend, job: Job) -> None:
    """The source must have a row 0, which stands in for those that are dropped."""
    columns = 1 if job.own_width > 1 or job.width == 1 else 32 if job.width <= 32 else 2 * GRAIN
    strided = columns == 1 or is_strided("column", job.src, job.out)
    each = Footprint(8 + 2 * job.out.dtype.itemsize, 96).spread(strided)
    block = Block(1, max(each.most(room(chip)) // columns, 1), columns)
    check, extents = check_for(job), Extents(job.batch, job.entries, job.width)
    recipe.start(
        take_rows,
        job.batch * ceil_div(job.entries, block.entries) * ceil_div(job.width, columns),
        (target_for(job, False).out, source_for(job).src, indices_for(job), check, extents, False, block),
        ("entry", "column") if columns > 1 else ("entry",),
        f"{block.entries} x {columns} (entries x columns)",
        each.of(block.entries * columns),
        check,
    )


def record_dots(recipe: Schedule, chip: Ascend, job: Job) -> None:
    rule, check = summation_for(job, chip), check_for(job)
    shape = Products(job.entries * job.batch, job.batch, job.width)
    args = (
        whole_target(job, rule),
        source_for(job),
        indices_for(job),
        shape,
        check,
        rule,
        tl.constexpr(_DEPTH),
    )
    recipe.start(dot_pairs, shape.pairs, args, ("column",), f"{_DEPTH} columns", _PRODUCTS.of(_DEPTH), check)


@kernel
def dot_pairs(target, source, indices, shape, check, RULE: tl.constexpr, DEPTH: tl.constexpr):
    for pair in range(first_unit(), shape.pairs, tl.num_programs(0)):
        j, head = pair // shape.heads, pair % shape.heads
        left, kept, bad = read_key(indices, source.gather, head, j, j * 0, j >= 0)
        report(check, tl.full((1,), bad, tl.int1))
        right = j
        if source.gather is not None:
            right, inside, ignored = read_index(source.gather, head, j, j * 0, j >= 0)
            kept &= inside & ~ignored
        steps = tl.arange(0, DEPTH)[:, None]
        total = new_total(steps, RULE)
        for done in range(0, tl.where(kept, shape.depth, 0), DEPTH):
            d = done + steps
            x = as_term(load(source.src, head, left.to(tl.int64), d, d < shape.depth), RULE)
            y = as_term(load(source.weights, head, right.to(tl.int64), d, d < shape.depth), RULE)
            total = add(total, lift(multiply(x, y), d, d < shape.depth, RULE), RULE)
        state = merge_entries(state_of(total, RULE), DEPTH, RULE)
        place = j + tl.arange(0, 1)[:, None]
        write(target, head, place, j * 0, state, kept.to(tl.int64), place <= j, RULE)
