"""Fits tables to the on-chip buffer, and launches them."""

import triton.language as tl

from keyfold.backends.triton.ascend.kernels.reducers import Summation
from keyfold.backends.triton.ascend.kernels.table import Slices, Window, fill_tables, merge_tables
from keyfold.backends.triton.ascend.launch.index import record_check
from keyfold.backends.triton.ascend.launch.reducers import output_footprint, summation_for, whole_target
from keyfold.backends.triton.ascend.launch.tiling import (
    Ascend,
    Footprint,
    TiledRecipe,
    index_operands,
    is_strided,
    room,
    together,
)
from keyfold.backends.triton.ascend.tuning import (
    BLOCK_BYTES,
    FEW_BINS,
    FEW_ENTRIES,
    GRAIN,
    PARTS,
    SHORT_FIBER,
)
from keyfold.backends.triton.launch.index import UNCHECKED, check_for, indices_for, source_for
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div


def table_reducer(spec: Spec, chip: Ascend) -> Summation:
    """A table counts its hits only if the outputs cannot be finished without them."""
    reducer = summation_for(spec, chip)
    from_zero = spec.base is None and spec.fill == (0, 0) and spec.reduce == "sum"
    neutral_is_harmless = from_zero or (
        reducer.include_self and not (reducer.paired and reducer.kind == "prod")
    )
    counts = reducer.divides or not (neutral_is_harmless or reducer.kind == "last")
    return summation_for(spec, chip, counts)


def _footprints(spec: Spec, reducer: Summation, private: bool) -> tuple[Footprint, int]:
    """Of an element of the tile, and the bytes of a cell of the table."""
    indices = index_operands(spec)
    loaded = sum(each.dtype.itemsize for each in (*indices, spec.src, spec.weights) if each)
    strided = is_strided("entry", spec.out, spec.base, spec.src, spec.weights, *indices)
    tile = together(Footprint(loaded, 16), output_footprint(spec, reducer)).spread(strided)
    # The compiler keeps a cleared table beside the one that it fills, which it may spread too.
    filled = BLOCK_BYTES * (len(reducer.dtypes) + reducer.carries) if strided else reducer.total_bytes
    return tile, reducer.total_bytes + filled * (1 + private)  # a private one is stored, so it is doubled


def window_for(spec: Spec, chip: Ascend, reducer: Summation, private: bool) -> Window:
    """The tile takes a third of the buffer, and the table the rest."""
    if max(spec.entries, spec.size) <= SHORT_FIBER:
        return Window(GRAIN, SHORT_FIBER)
    tile, cell = _footprints(spec, reducer, private)
    entries = tile.most(room(chip) // 3)
    steps = max((room(chip) - tile.of(entries)) // cell // entries, 1)
    return Window(entries, entries * (min(steps, ceil_div(FEW_BINS, entries)) if private else steps))


def slices_for(spec: Spec, private: bool) -> Slices:
    fibers = spec.batch * spec.width
    length = (
        max(ceil_div(spec.entries, max(PARTS // fibers, 1)), FEW_ENTRIES // 2) if private else spec.entries
    )
    return Slices(fibers, spec.width, spec.entries, spec.size, ceil_div(spec.entries, length), length)


def record_tables(recipe: TiledRecipe, chip: Ascend, spec: Spec, private: bool) -> None:
    reducer, check = table_reducer(spec, chip), check_for(spec)
    target = whole_target(spec, reducer)
    window, slices = window_for(spec, chip, reducer, private), slices_for(spec, private)
    tile, cell = _footprints(spec, reducer, private)
    cells = slices.fibers * slices.count * spec.size
    partials = tuple(recipe.scratch(dtype, cells) for dtype in reducer.dtypes) if private else None
    if spec.in_place and spec.waits and not private:
        record_check(recipe, chip, spec)
        recipe.await_check()
        check = UNCHECKED
    args = None if private else target, partials, source_for(spec), indices_for(spec), slices, check
    recipe.start(
        fill_tables,
        slices.fibers * slices.count * ceil_div(spec.size, window.bins),
        (*args, reducer, window),
        ("entry",),
        f"{window.entries} entries, a table of {window.bins} x {reducer.total_bytes} B",
        tile.of(window.entries) + window.bins * cell,
        check,
    )
    if private:
        if spec.in_place:
            recipe.await_check()
        recipe.start(
            merge_tables,
            slices.fibers * ceil_div(spec.size, GRAIN),
            (target, partials, slices, reducer, tl.constexpr(GRAIN)),
            ("entry",),
            f"{GRAIN} bins of {slices.count} tables",
            tile.of(2 * GRAIN),
        )
