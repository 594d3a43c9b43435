"""Launches the reduction of runs."""

from dataclasses import replace

import torch

from keyfold.arrays import tensors
from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.lanes import Fibers, Tile
from keyfold.backends.triton.kernels.reducers import Reducer
from keyfold.backends.triton.kernels.segmented import (
    reduce_pieces,
    reduce_runs,
)
from keyfold.backends.triton.kernels.sort import Runs
from keyfold.backends.triton.launch.index import source_for
from keyfold.backends.triton.launch.reducers import target_for
from keyfold.backends.triton.launch.sort import is_sparse
from keyfold.backends.triton.launch.workspace import stretches, workspace_limit
from keyfold.backends.triton.runtime.recipe import Buffer, Recipe, Slot, count, divisor_of, extent
from keyfold.backends.triton.tuning import (
    LEAST_BLOCK,
    LEAST_PROGRAMS,
    MOST_REPEATS,
    PIECES_UNROLL,
    PROGRAM_TERMS,
    RUN_REGISTERS,
    STATE_BYTES,
    UNROLL,
)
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
    vector = 1
    if spec.src and _is_dense(spec):
        # Vectors of several widths would have several layouts, and each term would change between them.
        most = max(chip.load_bytes // max(*_column_bytes(reducer), spec.src.column), 1)
        vector = min(most, divisor_of(width), divisor_of(spec.src.entry // spec.src.column))
    return Tile(chip.threads, vector, terms_at_once, min(unroll, terms), piece_bits)


def _terms_tile(spec: Spec, chip: Chip, reducer: Reducer, runs: int, width: int, terms: int) -> Tile:
    """Repeats share the work of finding a term, and put more bytes in flight."""
    tile = tile_for(spec, chip, reducer, runs, width, terms, UNROLL)
    if chip.fits_tiles or not _is_dense(spec):
        return tile
    columns = least(STATE_BYTES // sum(_column_bytes(reducer)), width, MOST_REPEATS * tile.columns)
    return replace(tile, repeats=power_below(columns // tile.columns))


def _is_dense(spec: Spec) -> bool:
    return spec.src is not None and spec.src.column == spec.src.dtype.itemsize


def _column_bytes(reducer: Reducer) -> list[int]:
    """Of the parts of a state that each column has."""
    parts = reducer.dtypes[:-1] if reducer.counts and not reducer.omit_nan else reducer.dtypes
    return [each.itemsize for each in parts]


def _resources(spec: Spec, reducer: Reducer, tile: Tile) -> dict[str, int]:
    """Any kernel but the plainest would spill under the limit."""
    is_plain = _column_bytes(reducer) == [4] and not (spec.weights and spec.weights.column)
    return {"warps": 1, "registers": RUN_REGISTERS * (is_plain and tile.columns > 1 < tile.repeats)}


def tile_count(tile: Tile, runs: int, copies: int, width: int) -> int:
    return ceil_div(runs * copies * ceil_div(width, tile.repeats * tile.columns), tile.lanes)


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
            shape_of_tile = spec, chip, reducer, slots, width, chip.piece
            tile = tile_for(*shape_of_tile, PIECES_UNROLL) if level else _terms_tile(*shape_of_tile)
            args = source, runs, fibers, pieces, level + 1, sum(levels[:level]), level == 0, reducer, tile
            options = _resources(spec, reducer, tile) | {"least_run": chip.piece ** (level + 1)}
            recipe.launch(reduce_pieces, tile_count(tile, slots, *shape), *args, **options)
        if not (writes_all or number):
            record_start(recipe, spec)
        tile = _terms_tile(spec, chip, reducer, units, width, 1 if only_last else chip.piece)
        last = target, source, runs, fibers, pieces, searches, reducer, tile
        programs = _programs(chip, tile_count(tile, units, *shape), units, spec.fibers * spec.entries)
        recipe.launch(reduce_runs, programs, *last, **_resources(spec, reducer, tile))


def _programs(chip: Chip, tiles: int, runs: int, entries: int) -> int:
    """Where runs are short or empty, starting a program for each tile would take longer than its work."""
    tiles_each = greatest(PROGRAM_TERMS * runs // (entries + runs), 1)
    return least(tiles, greatest(tiles // tiles_each, LEAST_PROGRAMS * chip.cores))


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
