"""Launches the kernels that read by an index."""

import triton.language as tl

from keyfold.backends.triton.ascend.kernels.take import dot_pairs
from keyfold.backends.triton.ascend.launch.reducers import summation_for, whole_target
from keyfold.backends.triton.ascend.launch.tiling import Ascend, Footprint, Schedule, is_strided, room
from keyfold.backends.triton.ascend.tuning import GRAIN
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.kernels.take import Products, take_rows
from keyfold.backends.triton.kernels.views import Block, Extents
from keyfold.backends.triton.launch.index import check_for, indices_for, source_for
from keyfold.backends.triton.launch.reducers import target_for
from keyfold.backends.triton.launch.views import ceil_div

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
