"""Launches the reduction of runs."""

import torch

from keyfold.arrays import tensors
from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.kernels.reducers import Rule
from keyfold.backends.triton.kernels.segmented import (
    Lanes,
    Tile,
    fold_pieces,
    fold_runs,
)
from keyfold.backends.triton.kernels.sort import Runs
from keyfold.backends.triton.launch.index import source_for
from keyfold.backends.triton.launch.reducers import target_for
from keyfold.backends.triton.launch.sort import is_sparse
from keyfold.backends.triton.launch.views import ceil_div, power_of_two
from keyfold.backends.triton.runtime.recipe import Buffer, Recipe, Slot, count, extent
from keyfold.core.dtypes import BY_NAME


def lanes_for(job: Job) -> Lanes:
    return Lanes(count(job.batch // job.own_batch), extent(job.width // job.own_width), count(job.own_width))


def tile_for(job: Job, chip: Chip, rule: Rule, runs: int, most_terms: int) -> Tile:
    """One warp's tile. A thread has one load of each term in flight, as wide as the row allows."""
    width = job.width // job.own_width
    vector = 1
    if job.src and job.src.column == job.src.dtype.itemsize:
        by_column = rule.dtypes[:-1] if rule.counts and not rule.omit_nan else rule.dtypes
        state_bytes = power_of_two(sum(dtype.itemsize for dtype in by_column))
        # The states of all unrolled terms must fit in registers.
        vector = max(min(chip.load_bytes // job.src.column, 2 * chip.load_bytes // state_bytes), 1)
    room = chip.threads * (vector if width > chip.threads else min(vector, width & -width))
    columns = min(power_of_two(width), room)
    rows = min(room // columns, power_of_two(runs)) if chip.fits_tiles else room // columns
    terms = min(chip.terms, most_terms, power_of_two(job.entries) if chip.fits_tiles else most_terms)
    return Tile(rows, columns, terms, min(chip.unroll, most_terms // terms), chip.piece.bit_length() - 1)


def tile_count(job: Job, tile: Tile, runs: int) -> int:
    across = job.batch // job.own_batch * ceil_div(job.width // job.own_width, tile.columns)
    return ceil_div(runs, tile.runs) * across


def record_start(recipe: Recipe, job: Job) -> None:
    """Give a new array its old values or its fill, before a kernel that writes only what is touched."""
    if job.in_place:
        recipe.await_check()
    elif job.base:
        recipe.call(torch.Tensor.copy_, Buffer(Slot.OUT, job.out.dtype), Buffer(Slot.BASE, job.out.dtype))
    else:
        recipe.call(fill_bits, Buffer(Slot.OUT, job.out.dtype), *job.fill)


def fill_bits(out: torch.Tensor, real: int, imaginary: int) -> None:
    parts = torch.view_as_real(out).unbind(-1) if out.is_complex() else (out,)
    for part, bits in zip(parts, (real, imaginary), strict=False):
        part.view(tensors.NATIVE[BY_NAME[f"int{8 * part.itemsize}"]]).fill_(bits)


def record_fold(recipe: Recipe, chip: Chip, job: Job, rule: Rule, runs: Runs) -> None:
    searches = job.groups is not None and is_sparse(job)
    units = job.entries if searches else job.lanes * runs.slots
    source, lanes = source_for(job), lanes_for(job)
    only_last = rule.kind == "last" and not rule.counts
    levels: list[int] = []
    while not only_last and chip.piece ** (len(levels) + 1) <= job.entries:
        levels.append(job.lanes * job.entries // chip.piece ** (len(levels) + 1))
    # Kept even when empty, so that short and long indices share their compiled kernels.
    length = sum(levels) * (job.batch * job.width // job.lanes)
    pieces = None if only_last else tuple(recipe.scratch(dtype, length) for dtype in rule.dtypes)
    for level, slots in enumerate(levels):
        tile = tile_for(job, chip, rule, slots, chip.piece)
        args = source, runs, lanes, pieces, level + 1, sum(levels[:level]), level == 0, rule, tile
        recipe.launch(fold_pieces, tile_count(job, tile, slots), *args, warps=1)
    writes_all = not (job.in_place or searches or runs.sparse)
    if not writes_all:
        record_start(recipe, job)
    tile = tile_for(job, chip, rule, units, 1 if only_last else chip.piece)
    target = target_for(job, writes_all)
    recipe.launch(
        fold_runs,
        tile_count(job, tile, units),
        target,
        source,
        runs,
        lanes,
        pieces,
        searches,
        rule,
        tile,
        warps=1,
    )
