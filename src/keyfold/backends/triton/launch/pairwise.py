"""Launches the reduction of a few entries, which compares them all."""

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.kernels.pairwise import fold_direct
from keyfold.backends.triton.kernels.reducers import Rule
from keyfold.backends.triton.launch.index import UNCHECKED, check_for, indices_for, record_keys, source_for
from keyfold.backends.triton.launch.reducers import target_for
from keyfold.backends.triton.launch.segmented import lanes_for, record_start, tile_count, tile_for
from keyfold.backends.triton.runtime.recipe import Recipe


def record_direct(recipe: Recipe, chip: Chip, job: Job, rule: Rule) -> None:
    check = check_for(job)
    if job.in_place and job.waits:
        record_keys(recipe, chip, job, check)
        check = UNCHECKED
    record_start(recipe, job)
    visits = job.lanes * job.entries
    tile = tile_for(job, chip, rule, visits, min(chip.terms, 16))
    args = target_for(job, False), source_for(job), indices_for(job), lanes_for(job), job.entries, visits
    recipe.launch(fold_direct, tile_count(job, tile, visits), *args, check, rule, tile, warps=1, check=check)
