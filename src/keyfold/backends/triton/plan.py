"""Chooses a strategy for a job on a chip, and writes down its launches. Nothing here needs a device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from keyfold.backends.triton import elements, rows, sort, take
from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.combine import Rule, rule_for
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.keys import UNCHECKED, KeyStore, check_for, record_keys
from keyfold.backends.triton.recipe import Buffer, Recipe, Slot
from keyfold.backends.triton.views import view
from keyfold.dtypes import INT64

STRATEGIES = ("direct", "rank", "sort")

_RANK_ENTRIES = 1 << 14  # a rank must fit in 15 bits
_RANK_PAIRS = 1 << 28  # comparisons that take about as long as the launches of a sort


@dataclass(frozen=True)
class Plan:
    strategy: str
    reasons: tuple[str, ...]
    recipe: Recipe

    def __str__(self) -> str:
        steps = ", ".join(map(str, self.recipe.steps)) or "no launch"
        return f"{self.strategy}: {steps}; {self.recipe.workspace} bytes of workspace"


def plan_scatter(job: Job, chip: Chip, forced: str | None = None) -> Plan:
    """The plan of a `Scatter` or a `Histogram`."""
    if chip.own_plan and (plan := chip.own_plan(job, chip, forced)):
        return plan
    recipe, rule = Recipe(chip.most_programs), rule_for(job, chip)
    strategy, reason = _choose(job, chip, rule, forced)
    _RECORDERS[strategy](recipe, chip, job, rule)
    return Plan(strategy, (reason,), recipe)


def _choose(job: Job, chip: Chip, rule: Rule, forced: str | None) -> tuple[str, str]:
    if not job.outputs or not job.entries:
        return "empty", "there is nothing to combine"
    if job.groups:
        return "grouped", "the index is a Groups, so it is neither checked nor sorted"
    if job.ascends and not job.drops:
        return "sorted", "the index ascends, so one pass checks it and its runs are found by search"
    if job.ascends:
        return "sort", "dropped entries may lie anywhere in the sorted index"
    short = job.entries <= _RANK_ENTRIES and job.size < (1 << 31) - 2
    # Each strategy: whether it is valid, whether it is expected to win, and why.
    options = {
        "direct": (
            job.entries <= elements.MOST_ENTRIES,
            job.entries <= 8 or job.lanes == 1 or sort.is_sparse(job),
            f"with {job.entries} entries in a lane, each finds the others of its output by itself",
        ),
        "rank": (
            short,
            job.lanes * max(job.entries, 512) * job.entries <= _RANK_PAIRS,
            "the index is short, so one launch checks it and ranks its entries",
        ),
        "sort": (True, True, "the keys are sorted in their narrowest type, and each run is folded once"),
    }
    if forced in options and options[forced][0]:
        return forced, "it was forced"
    return next((name, reason) for name, (valid, wins, reason) in options.items() if valid and wins)


def _record_empty(recipe: Recipe, chip: Chip, job: Job, rule: Rule) -> None:
    if job.ascends and job.drops and job.size:
        sort.record_sort(recipe, chip, job)
    else:
        record_keys(recipe, chip, job, check_for(job))
    if job.outputs and not job.in_place:
        rows.record_start(recipe, job)


def _record_grouped(recipe: Recipe, chip: Chip, job: Job) -> sort.Runs:
    record_keys(recipe, chip, job, check_for(job))
    return sort.given_runs(job)


def _folded(find_runs: Callable[[Recipe, Chip, Job], sort.Runs]) -> Callable[[Recipe, Chip, Job, Rule], None]:
    return lambda recipe, chip, job, rule: rows.record_fold(
        recipe, chip, job, rule, find_runs(recipe, chip, job)
    )


_RECORDERS: dict[str, Callable[[Recipe, Chip, Job, Rule], None]] = {
    "empty": _record_empty,
    "direct": elements.record_direct,
    "grouped": _folded(_record_grouped),
    "sorted": _folded(sort.record_presorted),
    "rank": _folded(sort.record_rank),
    "sort": _folded(sort.record_sort),
}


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
