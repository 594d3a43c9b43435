"""Launches the kernels that read by an index."""

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.kernels.segmented import Tile
from keyfold.backends.triton.kernels.take import Products, dot_rows, take_rows
from keyfold.backends.triton.launch.index import check_for, indices_for, record_keys, source_for
from keyfold.backends.triton.launch.reducers import rule_for, target_for
from keyfold.backends.triton.launch.views import ceil_div, cover, power_of_two
from keyfold.backends.triton.runtime.recipe import Recipe, extent


def record_take(recipe: Recipe, chip: Chip, job: Job) -> None:
    check = check_for(job)
    if not job.terms:
        return record_keys(recipe, chip, job, check)
    extents, block, units = cover(chip, job.batch, job.entries, job.width)
    args = target_for(job, False).out, source_for(job).src, indices_for(job), check, extents
    recipe.launch(take_rows, units, *args, job.own_width > 1, block, check=check)


def record_dots(recipe: Recipe, chip: Chip, job: Job) -> None:
    """`job.src` is the left array and `job.weights` the right one. Heads are batches; `out` has no width."""
    check, rule = check_for(job), rule_for(job, chip)
    pairs = job.entries * job.batch
    if not pairs:
        return record_keys(recipe, chip, job, check)
    terms = min(power_of_two(job.width), 4 * chip.threads)
    rows = max(chip.block // 2 // terms, 1)
    tile = Tile(min(rows, power_of_two(pairs)) if chip.fits_tiles else rows, 1, terms)
    shape = Products(pairs, job.batch, extent(job.width))
    args = target_for(job, True), source_for(job), indices_for(job), shape, check, rule, tile
    recipe.launch(dot_rows, ceil_div(pairs, tile.runs), *args, warps=1, check=check)
