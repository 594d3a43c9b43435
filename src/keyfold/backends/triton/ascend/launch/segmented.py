"""Launches the reduction of runs, and that of a few entries."""

from keyfold.backends.triton.ascend.kernels.reducers import Summation
from keyfold.backends.triton.ascend.kernels.segmented import (
    Chunks,
    Tile,
    reduce_chunks,
    reduce_heads,
    reduce_pairwise,
)
from keyfold.backends.triton.ascend.launch.reducers import output_footprint, summation_for, whole_target
from keyfold.backends.triton.ascend.launch.tiling import (
    Ascend,
    Footprint,
    TiledRecipe,
    is_strided,
    room,
    together,
)
from keyfold.backends.triton.ascend.tuning import ENTRIES_ACROSS, GRAIN, LEAST_STEPS, PARTS
from keyfold.backends.triton.kernels.sort import SortedKeys
from keyfold.backends.triton.launch.index import indices_for, source_for
from keyfold.backends.triton.launch.segmented import fibers_for, record_start
from keyfold.backends.triton.runtime.recipe import Buffer
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div


def row_bytes(spec: Spec) -> int:
    return spec.width // spec.own_width * (spec.src or spec.out).dtype.itemsize


def _footprint(spec: Spec, reducer: Summation, across: bool) -> Footprint:
    loaded = [each.dtype.itemsize for each in (spec.src, spec.weights) if each]
    terms = Footprint(sum(loaded), 16 * len(loaded) + 3 * reducer.state_bytes + 24 * across)
    totals = Footprint(reducer.state_bytes, 2 * reducer.total_bytes)
    strided = (
        is_strided("column", spec.out, spec.base, spec.src, spec.weights) and spec.width > spec.own_width
    )
    return together(terms, output_footprint(spec, reducer), totals).spread(strided)


def _tile_for(spec: Spec, chip: Ascend, reducer: Summation, across: bool) -> Tile:
    """There are a few widths of tile, so that a new width of row seldom compiles anything."""
    width, entries = spec.width // spec.own_width, ENTRIES_ACROSS if across else 1
    most = _footprint(spec, reducer, across).most(room(chip)) // entries
    widths = (1, 8, 32) if across else (1, min(4 * GRAIN, most), most)
    fitting = [columns for columns in widths if columns <= max(most, 8)]
    return Tile(entries, next((columns for columns in fitting if columns >= width), fitting[-1]))


def _start(
    recipe: TiledRecipe,
    launched: object,
    spec: Spec,
    parts: int,
    args: tuple[object, ...],
    reducer: Summation,
    tile: Tile,
) -> None:
    """Launch over `parts` of each fiber, and the tiles of the rows that share them."""
    copies = spec.batch // spec.own_batch * ceil_div(spec.width // spec.own_width, tile.columns)
    along = ("entry",) * (tile.entries > 1) + ("column",) * (tile.columns > 1)
    elements = tile.entries * max(tile.columns, 8)  # a tile's rows are padded to 32 bytes
    size = _footprint(spec, reducer, tile.entries > 1).of(elements)
    args = (source_for(spec), fibers_for(spec), *args, reducer, tile)
    recipe.start(launched, spec.fibers * parts * copies, args, along, str(tile), size)


def record_segmented(
    recipe: TiledRecipe, chip: Ascend, spec: Spec, keys: SortedKeys, order: Buffer | None, across: bool
) -> None:
    """`keys` are sorted keys, or the offsets of a `Groups`. With `across`, vectors span several entries."""
    reducer = summation_for(spec, chip)
    only_last = reducer.kind == "last" and not reducer.counts
    tile = _tile_for(spec, chip, reducer, across and not only_last)
    parts = max(PARTS // (spec.batch * spec.own_width), 1)
    length = max(ceil_div(spec.entries, parts), LEAST_STEPS * tile.entries)
    count = ceil_div(spec.entries, length)
    chunks = Chunks(spec.fibers, spec.entries, spec.size, count, length, spec.groups and spec.groups.count)
    heads = None
    if count > 1 and not only_last:
        heads = tuple(
            recipe.scratch(dtype, (count - 1) * spec.batch * spec.width) for dtype in reducer.dtypes
        )
        _start(recipe, reduce_heads, spec, count - 1, (keys, order, chunks, heads), reducer, tile)
    record_start(recipe, spec)
    _start(
        recipe,
        reduce_chunks,
        spec,
        count,
        (keys, order, chunks, heads, whole_target(spec, reducer)),
        reducer,
        tile,
    )


def record_pairwise(recipe: TiledRecipe, chip: Ascend, spec: Spec) -> None:
    """The index must have been checked."""
    reducer = summation_for(spec, chip)
    record_start(recipe, spec)
    args = indices_for(spec), spec.fibers, spec.entries, whole_target(spec, reducer)
    _start(recipe, reduce_pairwise, spec, spec.entries, args, reducer, _tile_for(spec, chip, reducer, False))
