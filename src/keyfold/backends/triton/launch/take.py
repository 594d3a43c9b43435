"""Launches the kernels that read by an index."""

from dataclasses import replace

import triton.language as tl

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.formulas import as_device_function
from keyfold.backends.triton.kernels.lanes import Tile
from keyfold.backends.triton.kernels.spread import spread_rows
from keyfold.backends.triton.kernels.take import Products, dot_rows, take_rows
from keyfold.backends.triton.launch.index import check_for, indices_for, record_keys, source_for
from keyfold.backends.triton.launch.reducers import reducer_for, target_for
from keyfold.backends.triton.launch.views import cover_rows, view
from keyfold.backends.triton.runtime.recipe import Recipe, Slot, extent
from keyfold.backends.triton.tuning import DOT_ELEMENTS, DOT_STEPS
from keyfold.core.softmax import FORMULAS
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div, greatest, least, power_of_two


def record_take(recipe: Recipe, chip: Chip, spec: Spec) -> None:
    check = check_for(spec)
    if not spec.terms:
        return record_keys(recipe, chip, spec, check)
    extents, block, units = cover_rows(chip, spec)
    args = target_for(spec, False).out, source_for(spec).src, indices_for(spec), check, extents
    recipe.launch(take_rows, units, *args, spec.own_width > 1, block, check=check)


def record_spread(recipe: Recipe, chip: Chip, spec: Spec) -> None:
    """The index has been checked."""
    extents, block, units = cover_rows(chip, spec)
    operands = {Slot.OUT: spec.out, Slot.SRC: spec.src, Slot.WEIGHTS: spec.weights, Slot.BASE: spec.base}
    arrays = [each and view(slot, each, spec.batch, spec.width) for slot, each in operands.items()]
    compute, dropped = FORMULAS[spec.formula]
    formula = as_device_function(compute), tl.constexpr(float(dropped))
    recipe.launch(
        spread_rows, units, *arrays, indices_for(spec), extents, *formula, spec.own_width > 1, block
    )


def record_dots(recipe: Recipe, chip: Chip, spec: Spec) -> None:
    """`spec.src` is the left array and `spec.weights` the right one. Heads are batches; `out` is narrow."""
    check, reducer = check_for(spec), reducer_for(replace(spec, gather=None), chip)  # nothing needs a count
    pairs = spec.entries * spec.batch
    if not pairs:
        return record_keys(recipe, chip, spec, check)
    depth = power_of_two(spec.width)
    if chip.fits_tiles:
        terms = min(depth, 4 * chip.threads)
        tile = Tile(min(max(chip.block // 2 // terms, 1), power_of_two(pairs)), terms=terms)
    else:
        terms = least(depth, greatest(depth // DOT_STEPS, 8), 128)
        tile = Tile(greatest(least(DOT_ELEMENTS // terms, chip.threads), 1), terms=terms)
    shape = Products(pairs, spec.batch, extent(spec.width))
    args = target_for(spec, True), source_for(spec), indices_for(spec), shape, check, reducer, tile
    recipe.launch(dot_rows, ceil_div(pairs, tile.lanes), *args, warps=1, check=check)
