"""Launches the reduction of a few entries, which compares them all."""

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.pairwise import reduce_pairwise
from keyfold.backends.triton.kernels.reducers import Reducer
from keyfold.backends.triton.launch.index import UNCHECKED, check_for, indices_for, record_keys, source_for
from keyfold.backends.triton.launch.reducers import target_for
from keyfold.backends.triton.launch.segmented import fibers_for, record_start, tile_count, tile_for
from keyfold.backends.triton.runtime.recipe import Recipe
from keyfold.core.spec import Spec


def record_pairwise(recipe: Recipe, chip: Chip, spec: Spec, reducer: Reducer) -> None:
    check = check_for(spec)
    if spec.in_place and spec.waits:
        record_keys(recipe, chip, spec, check)
        check = UNCHECKED
    record_start(recipe, spec)
    visits, width = spec.fibers * spec.entries, spec.width // spec.own_width
    tile = tile_for(spec, chip, reducer, visits, width, 16, 1)
    args = (
        target_for(spec, False),
        source_for(spec),
        indices_for(spec),
        fibers_for(spec),
        spec.entries,
        visits,
    )
    units = tile_count(tile, visits, spec.batch // spec.own_batch, width)
    recipe.launch(reduce_pairwise, units, *args, check, reducer, tile, warps=1, check=check)
