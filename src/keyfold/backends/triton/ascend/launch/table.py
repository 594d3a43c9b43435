"""Fits tables to the on-chip buffer, and launches them."""

import triton.language as tl

from keyfold.backends.triton.ascend.kernels.reducers import Summation
from keyfold.backends.triton.ascend.kernels.table import Slices, Window, fill_tables, merge_tables
from keyfold.backends.triton.ascend.launch.index import record_check
from keyfold.backends.triton.ascend.launch.reducers import output_footprint, summation_for, whole_target
from keyfold.backends.triton.ascend.launch.tiling import (
    Ascend,
    Footprint,
    Schedule,
    index_operands,
    is_strided,
    room,
    together,
)
from keyfold.backends.triton.ascend.tuning import (
    BLOCK_BYTES,
    FEW_BINS,
    FEW_ENTRIES,
    GRAIN,
    PARTS,
    SHORT_FIBER,
)
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.launch.index import UNCHECKED, check_for, indices_for, source_for
from keyfold.backends.triton.launch.views import ceil_div


def table_rule(job: Job, chip: Ascend) -> Summation:
    """A table counts its hits only if the outputs cannot be finished without them."""
    rule = summation_for(job, chip)
    from_zero = job.base is None and job.fill == (0, 0) and job.reduce == "sum"
    neutral_is_harmless = from_zero or (rule.include_self and not (rule.paired and rule.kind == "prod"))
    counts = rule.divides or not (neutral_is_harmless or rule.kind == "last")
    return summation_for(job, chip, counts)


def _footprints(job: Job, rule: Summation, private: bool) -> tuple[Footprint, int]:
    """Of an element of the tile, and the bytes of a cell of the table."""
    indices = index_operands(job)
    loaded = sum(each.dtype.itemsize for each in (*indices, job.src, job.weights) if each)
    strided = is_strided("entry", job.out, job.base, job.src, job.weights, *indices)
    tile = together(Footprint(loaded, 16), output_footprint(job, rule)).spread(strided)
    # The compiler keeps a cleared table beside the one that it fills, which it may spread too.
    filled = BLOCK_BYTES * (len(rule.dtypes) + rule.carries) if strided else rule.total_bytes
    return tile, rule.total_bytes + filled * (1 + private)  # a private one is stored, so it is doubled


def window_for(job: Job, chip: Ascend, rule: Summation, private: bool) -> Window:
    """The tile takes a third of the buffer, and the table the rest."""
    if max(job.entries, job.size) <= SHORT_FIBER:
        return Window(GRAIN, SHORT_FIBER)
    tile, cell = _footprints(job, rule, private)
    entries = tile.most(room(chip) // 3)
    steps = max((room(chip) - tile.of(entries)) // cell // entries, 1)
    return Window(entries, entries * (min(steps, ceil_div(FEW_BINS, entries)) if private else steps))


def slices_for(job: Job, private: bool) -> Slices:
    lanes = job.batch * job.width
    length = max(ceil_div(job.entries, max(PARTS // lanes, 1)), FEW_ENTRIES // 2) if private else job.entries
    return Slices(lanes, job.width, job.entries, job.size, ceil_div(job.entries, length), length)


def record_tables(recipe: Schedule, chip: Ascend, job: Job, private: bool) -> None:
    rule, check = table_rule(job, chip), check_for(job)
    target = whole_target(job, rule)
    window, slices = window_for(job, chip, rule, private), slices_for(job, private)
    tile, cell = _footprints(job, rule, private)
    cells = slices.lanes * slices.count * job.size
    partials = tuple(recipe.scratch(dtype, cells) for dtype in rule.dtypes) if private else None
    if job.in_place and job.waits and not private:
        record_check(recipe, chip, job)
        recipe.await_check()
        check = UNCHECKED
    args = None if private else target, partials, source_for(job), indices_for(job), slices, check
    recipe.start(
        fill_tables,
        slices.lanes * slices.count * ceil_div(job.size, window.bins),
        (*args, rule, window),
        ("entry",),
        f"{window.entries} entries, a table of {window.bins} x {rule.total_bytes} B",
        tile.of(window.entries) + window.bins * cell,
        check,
    )
    if private:
        if job.in_place:
            recipe.await_check()
        recipe.start(
            merge_tables,
            slices.lanes * ceil_div(job.size, GRAIN),
            (target, partials, slices, rule, tl.constexpr(GRAIN)),
            ("entry",),
            f"{GRAIN} bins of {slices.count} tables",
            tile.of(2 * GRAIN),
        )
