"""Launches the reduction of runs."""

import torch

from keyfold.arrays import tensors
from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.reducers import Reducer
from keyfold.backends.triton.kernels.segmented import (
    Fibers,
    Tile,
    reduce_pieces,
    reduce_runs,
)
from keyfold.backends.triton.kernels.sort import Runs
from keyfold.backends.triton.launch.index import source_for
from keyfold.backends.triton.launch.reducers import target_for
from keyfold.backends.triton.launch.sort import is_sparse
from keyfold.backends.triton.runtime.recipe import Buffer, Recipe, Slot, count, extent
from keyfold.core.dtypes import BY_NAME
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div, power_of_two


def fibers_for(spec: Spec) -> Fibers:
    return Fibers(
        count(spec.batch // spec.own_batch), extent(spec.width // spec.own_width), count(spec.own_width)
    )


def tile_for(spec: Spec, chip: Chip, reducer: Reducer, runs: int, most_terms: int) -> Tile:
    """One warp's tile. A thread has one load of each term in flight, as wide as the row allows."""
    width = spec.width // spec.own_width
    vector = 1
    if spec.src and spec.src.column == spec.src.dtype.itemsize:
        by_column = reducer.dtypes[:-1] if reducer.counts and not reducer.omit_nan else reducer.dtypes
        state_bytes = power_of_two(sum(dtype.itemsize for dtype in by_column))
        # The states of all unrolled terms must fit in registers.
        vector = max(min(chip.load_bytes // spec.src.column, 2 * chip.load_bytes // state_bytes), 1)
    room = chip.threads * (vector if width > chip.threads else min(vector, width & -width))
    columns = min(power_of_two(width), room)
    rows = min(room // columns, power_of_two(runs)) if chip.fits_tiles else room // columns
    terms = min(chip.terms, most_terms, power_of_two(spec.entries) if chip.fits_tiles else most_terms)
    return Tile(rows, columns, terms, min(chip.unroll, most_terms // terms), chip.piece.bit_length() - 1)


def tile_count(spec: Spec, tile: Tile, runs: int) -> int:
    across = spec.batch // spec.own_batch * ceil_div(spec.width // spec.own_width, tile.columns)
    return ceil_div(runs, tile.runs) * across


def record_start(recipe: Recipe, spec: Spec) -> None:
    """Give a new array its old values or its fill, before a kernel that writes only what is touched."""
    if spec.in_place:
        recipe.await_check()
    elif spec.base:
        recipe.call(torch.Tensor.copy_, Buffer(Slot.OUT, spec.out.dtype), Buffer(Slot.BASE, spec.out.dtype))
    else:
        recipe.call(fill_bits, Buffer(Slot.OUT, spec.out.dtype), *spec.fill)


def fill_bits(out: torch.Tensor, real: int, imaginary: int) -> None:
    parts = torch.view_as_real(out).unbind(-1) if out.is_complex() else (out,)
    for part, bits in zip(parts, (real, imaginary), strict=False):
        part.view(tensors.NATIVE[BY_NAME[f"int{8 * part.itemsize}"]]).fill_(bits)


def record_segmented(recipe: Recipe, chip: Chip, spec: Spec, reducer: Reducer, runs: Runs) -> None:
    searches = spec.groups is not None and is_sparse(spec)
    units = spec.entries if searches else spec.fibers * runs.slots
    source, fibers = source_for(spec), fibers_for(spec)
    only_last = reducer.kind == "last" and not reducer.counts
    levels: list[int] = []
    while not only_last and chip.piece ** (len(levels) + 1) <= spec.entries:
        levels.append(spec.fibers * spec.entries // chip.piece ** (len(levels) + 1))
    # Kept even when empty, so that short and long indices share their compiled kernels.
    length = sum(levels) * (spec.batch * spec.width // spec.fibers)
    pieces = None if only_last else tuple(recipe.scratch(dtype, length) for dtype in reducer.dtypes)
    for level, slots in enumerate(levels):
        tile = tile_for(spec, chip, reducer, slots, chip.piece)
        args = source, runs, fibers, pieces, level + 1, sum(levels[:level]), level == 0, reducer, tile
        recipe.launch(reduce_pieces, tile_count(spec, tile, slots), *args, warps=1)
    writes_all = not (spec.in_place or searches or runs.sparse)
    if not writes_all:
        record_start(recipe, spec)
    tile = tile_for(spec, chip, reducer, units, 1 if only_last else chip.piece)
    target = target_for(spec, writes_all)
    recipe.launch(
        reduce_runs,
        tile_count(spec, tile, units),
        target,
        source,
        runs,
        fibers,
        pieces,
        searches,
        reducer,
        tile,
        warps=1,
    )
