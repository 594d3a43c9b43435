"""Chooses a path for a job on an Ascend chip. It stands in for the portable `plan`, and needs no device.

Whether to go direct, by tables or by runs fixes the order of additions, so that looks at the job alone.
"""

from dataclasses import dataclass, field

import torch

from keyfold.backends.triton import plan as portable
from keyfold.backends.triton.ascend.launch import index, segmented, table, take
from keyfold.backends.triton.ascend.launch.reducers import summation_for
from keyfold.backends.triton.ascend.launch.tiling import Ascend, Schedule
from keyfold.backends.triton.ascend.tuning import (
    FEW_BINS,
    FEW_ENTRIES,
    MOST_PAIRWISE,
    MOST_WINDOWS,
    NOMINAL_WINDOW,
    PARTS,
    WIDE_ROW,
)
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.kernels.index import KeyStore
from keyfold.backends.triton.kernels.sort import SortedKeys
from keyfold.backends.triton.launch.index import UNCHECKED, check_for, indices_for
from keyfold.backends.triton.launch.reducers import refuse_float64
from keyfold.backends.triton.launch.segmented import record_start
from keyfold.backends.triton.launch.sort import given_runs, is_sparse
from keyfold.backends.triton.launch.views import ceil_div, view
from keyfold.backends.triton.runtime.recipe import Buffer, Constant, Slot
from keyfold.core.dtypes import INT64


@dataclass(frozen=True)
class Plan(portable.Plan):
    recipe: Schedule = field(compare=False, repr=False)
    chip: Ascend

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


def _begin(job: Job, chip: Ascend) -> Schedule:
    """An empty recipe, if the chip has the job's types."""
    inputs = [job.src, job.weights, *(index and index.operand for index in (*job.indices, job.gather))]
    dtypes = [operand.dtype for operand in inputs if operand]
    refuse_float64(chip, *dtypes, *[job.out.dtype] * (job.out.dtype.kind == "c" or not job.histogram))
    for dtype in (*dtypes, job.out.dtype):
        if dtype.kind == "u" and dtype.itemsize > 1 and not chip.has_wide_unsigned:
            raise TypeError(f"{chip.name} has no arithmetic for {dtype}; convert the data to a signed type")
    return Schedule(chip.most_programs, buffer_bytes=chip.buffer_bytes)


def plan_scatter(job: Job, chip: Ascend, forced: str | None = None) -> Plan:
    """The plan of a `Scatter` or a `Histogram`."""
    recipe = _begin(job, chip)
    strategy, reason = portable.as_forced(_settled(job) or _choose(job, forced), forced)
    reasons = [reason]
    if strategy == "empty":
        _record_empty(recipe, chip, job)
    elif strategy == "direct":
        index.record_check(recipe, chip, job)
        segmented.record_direct(recipe, chip, job)
    elif strategy in ("single", "private"):
        rule = table.table_rule(job, chip)
        table.record_tables(recipe, chip, job, strategy == "private")
        if strategy == "single" and job.size > table.window_for(job, chip, rule, False).bins:
            strategy = "windows"
            reasons = ["the outputs exceed the buffer, so each core owns a window of them and writes it"]
        reasons.append("the table counts its hits" if rule.counts else "the mode needs no hit counts")
    else:
        reasons.append(_record_runs(recipe, chip, job, strategy))
    if summation_for(job, chip).widens:
        reasons.append("the chip has no float64, so the result is built from its bits")
    return Plan(strategy, tuple(reasons), recipe, chip)


def _settled(job: Job) -> tuple[str, str] | None:
    if job.gather and not job.gather.rules.size:
        return "empty", "there is no row to gather"
    return portable.settled(job)


def _choose(job: Job, forced: str | None) -> tuple[str, str]:
    """The first path that is valid and expected to win."""
    lanes = job.batch * job.width
    # A table has a cell for each output, which an update of a few of them must not pay for.
    dense = job.histogram or not is_sparse(job) or (not job.in_place and job.size <= NOMINAL_WINDOW)
    windows = ceil_div(job.size, NOMINAL_WINDOW)
    narrow = job.gather is None and segmented.row_bytes(job) < WIDE_ROW
    tabled = dense and narrow and windows <= max(MOST_WINDOWS // lanes, 2)
    few_bins = job.gather is None and job.size <= FEW_BINS
    options = {
        "direct": (
            job.entries <= MOST_PAIRWISE and not job.histogram,
            job.entries <= 8 or not tabled,
            "a lane has few entries, so each finds the others of its output by itself",
        ),
        "private": (
            few_bins,
            tabled and job.entries > FEW_ENTRIES and 2 * lanes <= PARTS,
            "many entries meet few outputs, so slices fill private tables, which are merged once, in order",
        ),
        "single": (
            tabled or few_bins,
            tabled,
            f"{'the input is small' if few_bins else 'the outputs are many'}, so one core takes a whole lane "
            "into its on-chip table, with no workspace and no merge",
        ),
        "sort": (True, True, "the keys are sorted, and each run is folded once"),
    }
    return portable.first_choice(options, forced)


def _record_empty(recipe: Schedule, chip: Ascend, job: Job) -> None:
    if job.ascends and job.drops and job.size:
        index.record_sort(recipe, chip, job)
    else:
        index.record_check(recipe, chip, job)
    if job.outputs and not job.in_place:
        record_start(recipe, job)


def _record_runs(recipe: Schedule, chip: Ascend, job: Job, strategy: str) -> str:
    """Gives the reason for the shape of the tile."""
    order: Buffer | None = None
    if strategy == "sort":
        keys, order = index.record_sort(recipe, chip, job)
    elif strategy == "sorted":
        index.record_keys(recipe, chip, job, check_for(job))
        values = indices_for(job)[0].array
        keys = SortedKeys(values.data, values.entry, 0)
    else:
        index.record_check(recipe, chip, job)
        runs = given_runs(job)
        keys, order = SortedKeys(runs.offsets, Constant(1), 0), runs.order
    size = segmented.row_bytes(job)
    scattered = strategy == "sort" and is_sparse(job)
    segmented.record_fold(recipe, chip, job, keys, order, size < WIDE_ROW and not scattered)
    if size >= WIDE_ROW:
        return f"a row has {size} bytes, so vectors lie along it"
    if scattered:
        return "the outputs outnumber the entries, so runs are short and go entry by entry"
    return f"a row has only {size} bytes, so vectors lie across entries"


def plan_take(job: Job, chip: Ascend) -> Plan:
    recipe = _begin(job, chip)
    if job.terms and job.size:
        take.record_take(recipe, chip, job)
    else:
        index.record_check(recipe, chip, job)
        record_start(recipe, job)
    return Plan("take", ("one launch checks the index and copies the rows",), recipe, chip)


def plan_dots(job: Job, chip: Ascend) -> Plan:
    recipe = _begin(job, chip)
    if job.entries * job.batch:
        take.record_dots(recipe, chip, job)
    else:
        index.record_check(recipe, chip, job)
    return Plan("dots", ("one launch checks the indices and multiplies the rows",), recipe, chip)


def plan_ravel(job: Job, chip: Ascend) -> Plan:
    recipe = _begin(job, chip)
    index.record_keys(recipe, chip, job, check_for(job), KeyStore(view(Slot.OUT, job.out, 1, 1), -1))
    return Plan("ravel", ("one launch checks the indices and joins them",), recipe, chip)


def plan_group(job: Job, chip: Ascend) -> Plan:
    """The keys go to `Slot.OUT`, and the rest of the `Groups` to `Slot.OFFSETS` and `Slot.ORDER`."""
    recipe = _begin(job, chip)
    keys, order = index.record_sort(recipe, chip, job)
    index.record_offsets(recipe, job, keys, Buffer(Slot.OFFSETS, INT64))
    recipe.call(torch.Tensor.copy_, Buffer(Slot.ORDER, job.out.dtype), order)
    index.record_keys(recipe, chip, job, UNCHECKED, KeyStore(view(Slot.OUT, job.out, 1, 1), -1))
    return Plan("sort", ("the keys are sorted, and their runs found by search",), recipe, chip)
