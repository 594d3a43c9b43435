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
from keyfold.backends.triton.launch.workspace import stretches, workspace_limit
from keyfold.backends.triton.runtime.recipe import Buffer, Recipe, Slot, count, divisor_of, extent
from keyfold.backends.triton.tuning import LEAST_BLOCK, MOST_REPEATS, UNROLL
from keyfold.core.dtypes import BY_NAME
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div, greatest, least, power_below, power_of_two


def fibers_for(spec: Spec) -> Fibers:
    return Fibers(
        count(spec.batch // spec.own_batch), extent(spec.width // spec.own_width), count(spec.own_width)
    )


def tile_for(
    spec: Spec, chip: Chip, reducer: Reducer, runs: int, width: int, terms: int, unroll: int
) -> Tile:
    """`runs` runs of `width` columns, of which a lane loads `terms` at once or has `unroll` in flight."""
    piece_bits, terms_at_once = chip.piece.bit_length() - 1, min(chip.terms, terms)
    if chip.fits_tiles:
        columns = min(power_of_two(width), chip.threads)
        lanes = min(chip.threads // columns, power_of_two(runs * ceil_div(width, columns)))
        return Tile(lanes, columns, min(terms_at_once, power_of_two(spec.entries)), 1, piece_bits)
    most = vector = 1
    if spec.src and spec.src.column == spec.src.dtype.itemsize:
        by_column = reducer.dtypes[:-1] if reducer.counts and not reducer.omit_nan else reducer.dtypes
        # Vectors of several widths would have several layouts, and each term would change between them.
        widest = max(each.itemsize for each in (*by_column, spec.src.dtype))
        most = max(chip.load_bytes // widest, 1)
        vector = min(most, divisor_of(width), divisor_of(spec.src.entry // spec.src.column))
    if vector == 1 < most and width > chip.threads:
        columns = min(power_of_two(width), MOST_REPEATS * chip.threads)
        return Tile(1, columns, terms_at_once, min(unroll, terms), piece_bits)
    return Tile(chip.threads, vector, terms_at_once, min(unroll, terms), piece_bits)


def tile_count(tile: Tile, runs: int, copies: int, width: int) -> int:
    return ceil_div(runs * copies * ceil_div(width, tile.columns), tile.lanes)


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
    only_last = reducer.kind == "last" and not reducer.counts
    levels: list[int] = []
    while not only_last and chip.piece ** (len(levels) + 1) <= spec.entries:
        levels.append(spec.fibers * spec.entries // chip.piece ** (len(levels) + 1))
    room = workspace_limit(chip, spec) - recipe.workspace - recipe.borrowed
    parts = _parts(spec, room // (greatest(sum(levels), 1) * sum(each.itemsize for each in reducer.dtypes)))
    # Kept even when empty, so that short and long indices share their compiled kernels.
    length = sum(levels) * parts[0][1] * parts[0][2]
    pieces = None if only_last else tuple(recipe.scratch(dtype, length) for dtype in reducer.dtypes)
    writes_all = not (spec.in_place or searches or runs.sparse)
    source, target = source_for(spec), target_for(spec, writes_all)
    width = parts[0][2]  # a narrower last part keeps the tile
    for number, (fibers, *shape) in enumerate(parts):
        for level, slots in enumerate(levels):
            tile = tile_for(spec, chip, reducer, slots, width, chip.piece, 2 * UNROLL if level else UNROLL)
            args = source, runs, fibers, pieces, level + 1, sum(levels[:level]), level == 0, reducer, tile
            least_run = chip.piece ** (level + 1)
            recipe.launch(reduce_pieces, tile_count(tile, slots, *shape), *args, warps=1, least_run=least_run)
        if not (writes_all or number):
            record_start(recipe, spec)
        tile = tile_for(spec, chip, reducer, units, width, 1 if only_last else chip.piece, UNROLL)
        last = target, source, runs, fibers, pieces, searches, reducer, tile
        recipe.launch(reduce_runs, tile_count(tile, units, *shape), *last, warps=1)


def _parts(spec: Spec, most: int) -> list[tuple[Fibers, int, int]]:
    """The batches and columns that share an index, `most` at a time, with the number of each.

    Only terms that are gathered or broadcast can have more pieces than the workspace holds.
    """
    whole, copies, width = fibers_for(spec), spec.batch // spec.own_batch, spec.width // spec.own_width
    most = greatest(most, LEAST_BLOCK)
    if copies * width <= most:
        return [(whole, copies, width)]
    columns = least(width, power_below(most))
    return [
        (Fibers(count(n), extent(m), whole.own_width, first_copy, extent(first_column)), n, m)
        for first_copy, n in stretches(copies, most // columns)
        for first_column, m in stretches(width, columns)
    ]
