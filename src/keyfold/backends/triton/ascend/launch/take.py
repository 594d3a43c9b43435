"""Launches the kernels that read by an index."""

import triton.language as tl

from keyfold.backends.triton.ascend.kernels.take import dot_pairs
from keyfold.backends.triton.ascend.launch.reducers import summation_for, whole_target
from keyfold.backends.triton.ascend.launch.tiling import Ascend, Footprint, TiledRecipe, is_strided, room
from keyfold.backends.triton.ascend.tuning import GRAIN
from keyfold.backends.triton.kernels.take import Products, take_rows
from keyfold.backends.triton.kernels.views import Block, Extents
from keyfold.backends.triton.launch.index import check_for, indices_for, source_for
from keyfold.backends.triton.launch.reducers import target_for
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div

_DEPTH = 2 * GRAIN  # of a tile of products
_PRODUCTS = Footprint(16, 128)


def record_take(recipe: TiledRecipe, chip: Ascend, spec: Spec) -> None:
    """The source must have a row 0, which stands in for those that are dropped."""
    columns = 1 if spec.own_width > 1 or spec.width == 1 else 32 if spec.width <= 32 else 2 * GRAIN
    strided = columns == 1 or is_strided("column", spec.src, spec.out)
    each = Footprint(8 + 2 * spec.out.dtype.itemsize, 96).spread(strided)
    block = Block(1, max(each.most(room(chip)) // columns, 1), columns)
    check, extents = check_for(spec), Extents(spec.batch, spec.entries, spec.width)
    arrays = target_for(spec, False).out, source_for(spec).src, indices_for(spec)
    recipe.start(
        take_rows,
        spec.batch * ceil_div(spec.entries, block.entries) * ceil_div(spec.width, columns),
        (*arrays, check, extents, spec.own_width > 1, block),
        ("entry", "column") if columns > 1 else ("entry",),
        f"{block.entries} x {columns} (entries x columns)",
        each.of(block.entries * columns),
        check,
    )


def record_dots(recipe: TiledRecipe, chip: Ascend, spec: Spec) -> None:
    reducer, check = summation_for(spec, chip), check_for(spec)
    shape = Products(spec.entries * spec.batch, spec.batch, spec.width)
    args = (
        whole_target(spec, reducer),
        source_for(spec),
        indices_for(spec),
        shape,
        check,
        reducer,
        tl.constexpr(_DEPTH),
    )
    recipe.start(dot_pairs, shape.pairs, args, ("column",), f"{_DEPTH} columns", _PRODUCTS.of(_DEPTH), check)
