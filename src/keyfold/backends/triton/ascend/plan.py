"""Chooses a path for a spec on an Ascend chip. It stands in for the portable `plan`, and needs no device.

Whether to go pairwise, by tables or by runs fixes the order of additions, so that looks at the spec alone.
"""

from dataclasses import dataclass, field

import torch

from keyfold.backends.triton import plan as portable
from keyfold.backends.triton.ascend.launch import index, segmented, table, take
from keyfold.backends.triton.ascend.launch.reducers import summation_for
from keyfold.backends.triton.ascend.launch.tiling import Ascend, TiledRecipe
from keyfold.backends.triton.ascend.tuning import (
    FEW_BINS,
    FEW_ENTRIES,
    MOST_PAIRWISE,
    MOST_WINDOWS,
    NOMINAL_WINDOW,
    PARTS,
    WIDE_ROW,
)
from keyfold.backends.triton.kernels.index import KeyStore
from keyfold.backends.triton.kernels.sort import SortedKeys
from keyfold.backends.triton.launch.index import UNCHECKED, check_for, indices_for
from keyfold.backends.triton.launch.reducers import refuse_float64
from keyfold.backends.triton.launch.segmented import record_start
from keyfold.backends.triton.launch.sort import given_runs, is_sparse
from keyfold.backends.triton.launch.views import view
from keyfold.backends.triton.runtime.recipe import Buffer, Constant, Slot
from keyfold.core.dtypes import INT64
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div


@dataclass(frozen=True)
class Plan(portable.Plan):
    recipe: TiledRecipe = field(compare=False, repr=False)
    chip: Ascend = field(repr=False)

    def __str__(self) -> str:
        chip, tilings = self.chip, iter(self.recipe.tilings)
        lines = [f"{self.strategy}, on {chip.name} ({chip.cores} vector cores)"]
        for step in self.recipe.steps:
            if not hasattr(step, "kernel"):
                lines.append(f"  {step}: by PyTorch")
                continue
            each = next(tilings)
            use = f"at most {ceil_div(each.buffer_bytes, 1024)} of {chip.buffer_bytes // 1024} KiB"
            lines.append(f"  {each.kernel}: cores {each.programs}; tile {each.tile}; buffer {use}")
        return "\n".join([*lines, f"  workspace: {self.recipe.workspace} bytes"])


def _begin(spec: Spec, chip: Ascend) -> TiledRecipe:
    """An empty recipe, if the chip has the spec's types."""
    inputs = [spec.src, spec.weights, *(index and index.operand for index in (*spec.indices, spec.gather))]
    dtypes = [operand.dtype for operand in inputs if operand]
    refuse_float64(
        chip, *dtypes, *[spec.out.dtype] * (spec.out.dtype.kind == "c" or spec.kind != "histogram")
    )
    for dtype in (*dtypes, spec.out.dtype):
        if dtype.kind == "u" and dtype.itemsize > 1 and not chip.has_wide_unsigned:
            raise TypeError(f"{chip.name} has no arithmetic for {dtype}; convert the data to a signed type")
    return TiledRecipe(chip.most_programs, buffer_bytes=chip.buffer_bytes)


def plan_scatter(spec: Spec, chip: Ascend, forced: str | None = None) -> Plan:
    """The plan of a `Scatter` or a `Histogram`."""
    recipe = _begin(spec, chip)
    strategy, reason = portable.as_forced(_settled(spec) or _choose(spec, forced), forced)
    reasons = [reason]
    if strategy == "empty":
        _record_empty(recipe, chip, spec)
    elif strategy == "pairwise":
        index.record_check(recipe, chip, spec)
        segmented.record_pairwise(recipe, chip, spec)
    elif strategy in ("single", "private"):
        reducer = table.table_reducer(spec, chip)
        table.record_tables(recipe, chip, spec, strategy == "private")
        if strategy == "single" and spec.size > table.window_for(spec, chip, reducer, False).bins:
            strategy = "windows"
            reasons = ["the outputs exceed the buffer, so each core owns a window of them and writes it"]
        reasons.append("the table counts its hits" if reducer.counts else "the mode needs no hit counts")
    else:
        reasons.append(_record_runs(recipe, chip, spec, strategy))
    if summation_for(spec, chip).widens:
        reasons.append("the chip has no float64, so the result is built from its bits")
    return Plan(strategy, tuple(reasons), recipe, spec, chip)


def _settled(spec: Spec) -> tuple[str, str] | None:
    if spec.gather and not spec.gather.size:
        return "empty", "there is no row to gather"
    return portable.settled(spec)


def _choose(spec: Spec, forced: str | None) -> tuple[str, str]:
    """The first path that is valid and expected to win."""
    fibers = spec.batch * spec.width
    # A table has a cell for each output, which an update of a few of them must not pay for.
    dense = (
        spec.kind == "histogram" or not is_sparse(spec) or (not spec.in_place and spec.size <= NOMINAL_WINDOW)
    )
    windows = ceil_div(spec.size, NOMINAL_WINDOW)
    narrow = spec.gather is None and segmented.row_bytes(spec) < WIDE_ROW
    tabled = dense and narrow and windows <= max(MOST_WINDOWS // fibers, 2)
    few_bins = spec.gather is None and spec.size <= FEW_BINS
    options = {
        "pairwise": (
            spec.entries <= MOST_PAIRWISE and spec.kind != "histogram",
            spec.entries <= 8 or not tabled,
            "a fiber has few entries, so each finds the others of its output by itself",
        ),
        "private": (
            few_bins,
            tabled and spec.entries > FEW_ENTRIES and 2 * fibers <= PARTS,
            "many entries meet few outputs, so slices fill private tables, which are merged once, in order",
        ),
        "single": (
            tabled or few_bins,
            tabled,
            f"{'the input is small' if few_bins else 'the outputs are many'}, so one core takes a fiber "
            "into its on-chip table, with no workspace and no merge",
        ),
        "sort": (True, True, "the keys are sorted, and each run is reduced once"),
    }
    return portable.first_choice(options, forced)


def _record_empty(recipe: TiledRecipe, chip: Ascend, spec: Spec) -> None:
    if spec.ascends and spec.drops and spec.size:
        index.record_sort(recipe, chip, spec)
    else:
        index.record_check(recipe, chip, spec)
    if spec.outputs and not spec.in_place:
        record_start(recipe, spec)


def _record_runs(recipe: TiledRecipe, chip: Ascend, spec: Spec, strategy: str) -> str:
    """Gives the reason for the shape of the tile."""
    order: Buffer | None = None
    if strategy == "sort":
        keys, order = index.record_sort(recipe, chip, spec)
    elif strategy == "sorted":
        index.record_keys(recipe, chip, spec, check_for(spec))
        values = indices_for(spec)[0].array
        keys = SortedKeys(values.data, values.entry, 0)
    else:
        index.record_check(recipe, chip, spec)
        runs = given_runs(spec)
        keys, order = SortedKeys(runs.offsets, Constant(1), 0), runs.order
    size = segmented.row_bytes(spec)
    scattered = strategy == "sort" and is_sparse(spec)
    segmented.record_segmented(recipe, chip, spec, keys, order, size < WIDE_ROW and not scattered)
    if size >= WIDE_ROW:
        return f"a row has {size} bytes, so vectors lie along it"
    if scattered:
        return "the outputs outnumber the entries, so runs are short and go entry by entry"
    return f"a row has only {size} bytes, so vectors lie across entries"


def plan_take(spec: Spec, chip: Ascend) -> Plan:
    recipe = _begin(spec, chip)
    if spec.terms and spec.size:
        take.record_take(recipe, chip, spec)
    else:
        index.record_check(recipe, chip, spec)
        record_start(recipe, spec)
    return Plan("take", ("one launch checks the index and copies the rows",), recipe, spec, chip)


def plan_dots(spec: Spec, chip: Ascend) -> Plan:
    recipe = _begin(spec, chip)
    if spec.entries * spec.batch:
        take.record_dots(recipe, chip, spec)
    else:
        index.record_check(recipe, chip, spec)
    return Plan("dots", ("one launch checks the indices and multiplies the rows",), recipe, spec, chip)


def plan_ravel(spec: Spec, chip: Ascend) -> Plan:
    recipe = _begin(spec, chip)
    index.record_keys(recipe, chip, spec, check_for(spec), KeyStore(view(Slot.OUT, spec.out, 1, 1), -1))
    return Plan("ravel", ("one launch checks the indices and joins them",), recipe, spec, chip)


def plan_group(spec: Spec, chip: Ascend) -> Plan:
    """The keys go to `Slot.OUT`, and the rest of the `Groups` to `Slot.OFFSETS` and `Slot.ORDER`."""
    recipe = _begin(spec, chip)
    keys, order = index.record_sort(recipe, chip, spec)
    index.record_offsets(recipe, spec, keys, Buffer(Slot.OFFSETS, INT64))
    recipe.call(torch.Tensor.copy_, Buffer(Slot.ORDER, spec.out.dtype), order)
    index.record_keys(recipe, chip, spec, UNCHECKED, KeyStore(view(Slot.OUT, spec.out, 1, 1), -1))
    return Plan("sort", ("the keys are sorted, and their runs found by search",), recipe, spec, chip)
