"""Chooses a strategy for a job on a chip, and writes down its launches. Nothing here needs a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from keyfold.backends import Inapplicable
from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.kernels.index import KeyStore
from keyfold.backends.triton.kernels.reducers import Rule
from keyfold.backends.triton.kernels.sort import Runs
from keyfold.backends.triton.kernels.table_encoding import Tally
from keyfold.backends.triton.launch import pairwise, segmented, sort, table, take
from keyfold.backends.triton.launch.index import UNCHECKED, check_for, record_keys
from keyfold.backends.triton.launch.reducers import rule_for
from keyfold.backends.triton.launch.table import tally_for
from keyfold.backends.triton.launch.views import view
from keyfold.backends.triton.runtime.recipe import Buffer, Recipe, Slot
from keyfold.backends.triton.tuning import MOST_ENTRIES, NOMINAL_BYTES, RANK_ENTRIES, SHORT_FIBER, SMALL_TABLE
from keyfold.core.dtypes import INT64, DType

STRATEGIES = ("direct", "owned", "private", "atomic", "rank", "sort")


@dataclass(frozen=True)
class Plan:
    strategy: str
    reasons: tuple[str, ...]
    recipe: Recipe = field(compare=False, repr=False)

    def __str__(self) -> str:
        steps = ", ".join(map(str, self.recipe.steps)) or "no launch"
        return f"{self.strategy}: {steps}; {self.recipe.workspace} bytes of workspace"


def plan_scatter(job: Job, chip: Chip, forced: str | None = None) -> Plan:
    """The plan of a `Scatter` or a `Histogram`."""
    recipe, rule = Recipe(chip.most_programs), rule_for(job, chip)
    tally = tally_for(job, rule) if chip.has_atomics and chip.has_float64 else None
    strategy, reason = as_forced(settled(job) or _choose(job, chip, tally, forced), forced)
    if tally and strategy in _TABLES:
        _TABLES[strategy](recipe, chip, job, rule_for(job, chip, counts=True), tally)
        return Plan(strategy, (reason, f"terms are kept as integers: {tally.encoding}"), recipe)
    _FOLDS[strategy](recipe, chip, job, rule)
    return Plan(strategy, (reason,), recipe)


def settled(job: Job) -> tuple[str, str] | None:
    """The strategy and its reason, where the problem leaves no choice."""
    if not job.outputs or not job.entries:
        return "empty", "there is nothing to combine"
    if job.groups:
        return "grouped", "the index is a Groups, so it is neither checked nor sorted"
    if job.ascends and job.drops:
        return "sort", "dropped entries may lie anywhere in the sorted index"
    if job.ascends:
        return "sorted", "the index ascends, so one pass checks it and its runs are found by search"
    return None


def as_forced(choice: tuple[str, str], forced: str | None) -> tuple[str, str]:
    if forced and choice[0] != forced:
        raise Inapplicable(forced)
    return choice


def _choose(job: Job, chip: Chip, tally: Tally | None, forced: str | None) -> tuple[str, str]:
    """The first strategy that is valid and expected to win.

    Whether to go direct, by a table or by runs fixes the bits, so that looks at the job alone. The tables all
    give the same bits, and so do the two sorts, so the chip may choose among them.
    """
    few = job.entries <= 8 or job.lanes == 1 or sort.is_sparse(job)
    tabled = tally is not None and _table_wins(job, tally)
    # A table has a cell for each output, which an update of a few of them must not pay for.
    tabulates = tally is not None and (tabled or job.outputs <= SMALL_TABLE)
    owned = tally and tabulates and table.owned_block(chip, job, tally)
    pairs = job.lanes * max(job.entries, 128) ** 2
    ranks = job.entries <= RANK_ENTRIES and job.size < (1 << 31) - 2 and pairs <= 16 * chip.rank_pairs
    options = {
        "direct": (
            job.entries <= MOST_ENTRIES,
            few,
            f"with {job.entries} entries in a lane, each finds the others of its output by itself",
        ),
        "owned": (
            owned,
            tabled and (job.entries <= SHORT_FIBER or job.batch * job.width >= chip.cores // 2),
            "a program takes whole lanes and keeps their table to itself, so one launch does everything",
        ),
        "private": (
            tally and job.outputs * tally.cell_bytes <= chip.table_bytes,
            tabled and job.terms >= 4 * job.outputs,
            "each program fills a table of its own, and they are merged once",
        ),
        "atomic": (tabulates, tabled, "the terms go straight into one table in device memory"),
        "rank": (
            ranks,
            pairs <= chip.rank_pairs,
            "the index is short, so one launch checks it and ranks its entries",
        ),
        "sort": (True, True, "the keys are sorted in their narrowest type, and each run is folded once"),
    }
    return first_choice(options, forced)


def first_choice(options: Mapping[str, tuple[object, object, str]], forced: str | None) -> tuple[str, str]:
    """Each option tells whether it is valid, whether it is expected to win, and why."""
    if forced and forced in options and options[forced][0]:
        return forced, "it was forced"
    return next((name, reason) for name, (valid, wins, reason) in options.items() if valid and wins)


def _table_wins(job: Job, tally: Tally) -> bool:
    """Each term pays for an atomic, and each entry for a sort. So wide rows are sorted, unless few."""
    if job.outputs > max(4 * job.terms, 0 if job.in_place else SMALL_TABLE):
        return False
    small = (
        job.entries <= SHORT_FIBER and job.terms <= 1 << 21 and job.size * tally.cell_bytes <= NOMINAL_BYTES
    )
    return small or job.batch * job.width <= 4 * job.lanes


def _record_empty(recipe: Recipe, chip: Chip, job: Job, rule: Rule) -> None:
    if job.ascends and job.drops and job.size:
        sort.record_sort(recipe, chip, job)
    else:
        record_keys(recipe, chip, job, check_for(job))
    if job.outputs and not job.in_place:
        segmented.record_start(recipe, job)


def _record_grouped(recipe: Recipe, chip: Chip, job: Job) -> Runs:
    record_keys(recipe, chip, job, check_for(job))
    return sort.given_runs(job)


def _folded(find_runs: Callable[[Recipe, Chip, Job], Runs]) -> Callable[[Recipe, Chip, Job, Rule], None]:
    return lambda recipe, chip, job, rule: segmented.record_fold(
        recipe, chip, job, rule, find_runs(recipe, chip, job)
    )


_FOLDS: dict[str, Callable[[Recipe, Chip, Job, Rule], None]] = {
    "empty": _record_empty,
    "direct": pairwise.record_direct,
    "grouped": _folded(_record_grouped),
    "sorted": _folded(sort.record_presorted),
    "rank": _folded(sort.record_rank),
    "sort": _folded(sort.record_sort),
}


_TABLES = {"owned": table.record_owned, "private": table.record_private, "atomic": table.record_atomic}


def guess_bins(chip: Chip, dtype: DType, batch: int, entries: int) -> int:
    """The most bins that can be counted while an index is read for its length, at no extra cost; or 0."""
    if batch != 1 or not SHORT_FIBER < entries < 1 << 31 or not (chip.has_atomics and chip.has_float64):
        return 0
    return min(1 << dtype.digits, chip.table_bytes // 4, entries // 4)


def plan_take(job: Job, chip: Chip) -> Plan:
    recipe = Recipe(chip.most_programs)
    take.record_take(recipe, chip, job)
    return Plan("take", ("one launch checks the index and copies the rows",), recipe)


def plan_dots(job: Job, chip: Chip) -> Plan:
    recipe = Recipe(chip.most_programs)
    take.record_dots(recipe, chip, job)
    return Plan("dots", ("one launch checks the indices and multiplies the rows",), recipe)


def plan_ravel(job: Job, chip: Chip) -> Plan:
    recipe = Recipe(chip.most_programs)
    record_keys(recipe, chip, job, check_for(job), KeyStore(view(Slot.OUT, job.out, 1, 1), -1))
    return Plan("ravel", ("one launch checks the indices and joins them",), recipe)


def plan_group(job: Job, chip: Chip) -> Plan:
    """The keys go to `Slot.OUT`, and the rest of the `Groups` to `Slot.OFFSETS` and `Slot.ORDER`."""
    recipe = Recipe(chip.most_programs)
    runs = sort.record_sort(recipe, chip, job, Buffer(Slot.OFFSETS, INT64))
    recipe.call(torch.Tensor.copy_, Buffer(Slot.ORDER, job.out.dtype), runs.order)
    record_keys(recipe, chip, job, UNCHECKED, KeyStore(view(Slot.OUT, job.out, 1, 1), -1))
    return Plan("sort", ("the keys are sorted in their narrowest type",), recipe)
