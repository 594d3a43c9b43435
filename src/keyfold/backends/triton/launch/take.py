"""Launches the kernels that read by an index."""

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.segmented import Tile
from keyfold.backends.triton.kernels.take import Products, dot_rows, take_rows
from keyfold.backends.triton.launch.index import check_for, indices_for, record_keys, source_for
from keyfold.backends.triton.launch.reducers import reducer_for, target_for
from keyfold.backends.triton.launch.views import cover
from keyfold.backends.triton.runtime.recipe import Recipe, extent
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div, power_of_two


def record_take(recipe: Recipe, chip: Chip, spec: Spec) -> None:
    check = check_for(spec)
    if not spec.terms:
        return record_keys(recipe, chip, spec, check)
    extents, block, units = cover(chip, spec.batch, spec.entries, spec.width)
    args = target_for(spec, False).out, source_for(spec).src, indices_for(spec), check, extents
    recipe.launch(take_rows, units, *args, spec.own_width > 1, block, check=check)


def record_dots(recipe: Recipe, chip: Chip, spec: Spec) -> None:
    """`spec.src` is the left array and `spec.weights` the right one. Heads are batches; `out` is narrow."""
    check, reducer = check_for(spec), reducer_for(spec, chip)
    pairs = spec.entries * spec.batch
    if not pairs:
        return record_keys(recipe, chip, spec, check)
    terms = min(power_of_two(spec.width), 4 * chip.threads)
    rows = max(chip.block // 2 // terms, 1)
    tile = Tile(min(rows, power_of_two(pairs)) if chip.fits_tiles else rows, terms=terms)
    shape = Products(pairs, spec.batch, extent(spec.width))
    args = target_for(spec, True), source_for(spec), indices_for(spec), shape, check, reducer, tile
    recipe.launch(dot_rows, ceil_div(pairs, tile.lanes), *args, warps=1, check=check)
