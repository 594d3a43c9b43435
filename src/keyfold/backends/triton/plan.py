"""Chooses a strategy for a spec on a chip, and writes down its launches. Nothing here needs a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from keyfold.backends import Inapplicable
from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.index import KeyStore
from keyfold.backends.triton.kernels.reducers import Reducer
from keyfold.backends.triton.kernels.sort import Runs
from keyfold.backends.triton.kernels.table_encoding import Encoding
from keyfold.backends.triton.launch import pairwise, segmented, sort, table, take
from keyfold.backends.triton.launch.index import UNCHECKED, check_for, record_bounds, record_keys
from keyfold.backends.triton.launch.reducers import reducer_for
from keyfold.backends.triton.launch.table import encoding_for
from keyfold.backends.triton.launch.views import view
from keyfold.backends.triton.runtime.recipe import Recipe, Slot
from keyfold.backends.triton.tuning import (
    FEW_TERMS,
    MID_TERMS,
    MOST_ENTRIES,
    NOMINAL_BYTES,
    SHORT_FIBER,
    SMALL_TABLE,
)
from keyfold.core.spec import Spec

STRATEGIES = ("pairwise", "owned", "private", "atomic", "sort")


@dataclass(frozen=True)
class Plan:
    strategy: str
    reasons: tuple[str, ...]
    recipe: Recipe = field(compare=False, repr=False)
    spec: Spec = field(compare=False, repr=False)
    chip: Chip = field(repr=False)

    def __str__(self) -> str:
        steps = ", ".join(map(str, self.recipe.steps)) or "no launch"
        workspace = self.recipe.workspace + self.recipe.borrowed
        return f"{self.strategy}: {steps}; {workspace} bytes of workspace"


def plan_scatter(spec: Spec, chip: Chip, forced: str | None = None) -> Plan:
    """The plan of a `Scatter` or a `Histogram`."""
    recipe, reducer = Recipe(chip.most_programs), reducer_for(spec, chip)
    encoding = encoding_for(chip, spec, reducer) if chip.has_atomics and chip.has_float64 else None
    strategy, reason = as_forced(settled(spec) or _choose(spec, chip, encoding, forced), forced)
    if encoding and strategy in _TABLES:
        _TABLES[strategy](recipe, chip, spec, reducer_for(spec, chip, counts=True), encoding)
        return Plan(strategy, (reason, f"terms are kept as integers: {encoding.name}"), recipe, spec, chip)
    _BY_RUNS[strategy](recipe, chip, spec, reducer)
    return Plan(strategy, (reason,), recipe, spec, chip)


def settled(spec: Spec) -> tuple[str, str] | None:
    """The strategy and its reason, where the problem leaves no choice."""
    if not spec.outputs or not spec.entries:
        return "empty", "there is nothing to combine"
    if spec.groups:
        return "grouped", "the index is a Groups, so it is neither checked nor sorted"
    if spec.ascends and spec.drops:
        return "sort", "dropped entries may lie anywhere in the sorted index"
    if spec.ascends:
        return "sorted", "the index ascends, so one pass checks it and its runs are found by search"
    return None


def as_forced(choice: tuple[str, str], forced: str | None) -> tuple[str, str]:
    if forced and choice[0] != forced:
        raise Inapplicable(forced)
    return choice


def _choose(spec: Spec, chip: Chip, encoding: Encoding | None, forced: str | None) -> tuple[str, str]:
    """The first strategy that is valid and expected to win.

    Whether to go pairwise, by a table or by runs fixes the bits, so that looks at the spec alone. The tables
    all give the same bits, so the chip may choose among them.
    """
    few = spec.entries <= 8 or spec.fibers == 1 or sort.is_sparse(spec)
    tabled = encoding is not None and (
        _table_wins(spec, encoding) or sort.is_large(chip, spec, even_by_slices=True)
    )
    # A table has a cell for each output, which an update of a few of them must not pay for.
    tabulates = encoding is not None and (tabled or spec.outputs <= SMALL_TABLE)
    owned = encoding and tabulates and table.owned_block(chip, spec, encoding)
    options = {
        "pairwise": (
            spec.entries <= MOST_ENTRIES,
            few or (not tabled and sort.is_large(chip, spec, even_by_slices=False)),
            f"with {spec.entries} entries in a fiber, each finds the others of its output by itself",
        ),
        "owned": (
            owned,
            tabled and _owning_wins(spec, chip),
            "a program takes whole fibers and keeps their table to itself, so one launch does everything",
        ),
        "private": (
            encoding and table.fits_on_chip(chip, spec, encoding),
            tabled and spec.terms >= 4 * spec.outputs,
            "each program fills a table of its own, and they are merged once",
        ),
        "atomic": (tabulates, tabled, "the terms go straight into one table in device memory"),
        "sort": (True, True, "the keys are sorted in their narrowest type, and each run is reduced once"),
    }
    return first_choice(options, forced)


def first_choice(options: Mapping[str, tuple[object, object, str]], forced: str | None) -> tuple[str, str]:
    """Each option tells whether it is valid, whether it is expected to win, and why."""
    if forced and forced in options and options[forced][0]:
        return forced, "it was forced"
    return next((name, reason) for name, (valid, wins, reason) in options.items() if valid and wins)


def _table_wins(spec: Spec, encoding: Encoding) -> bool:
    """Each term pays for an atomic, and each entry for a sort. So wide rows are sorted, unless few."""
    if spec.outputs > max(4 * spec.terms, 0 if spec.in_place else SMALL_TABLE):
        return False
    small = (
        spec.entries <= SHORT_FIBER
        and spec.terms <= FEW_TERMS
        and spec.size * encoding.cell_bytes <= NOMINAL_BYTES
    )
    return small or spec.terms <= MID_TERMS or spec.batch * spec.width <= 4 * spec.fibers


def _owning_wins(spec: Spec, chip: Chip) -> bool:
    """One launch is worth more than idle cores, but only in a small call."""
    if spec.entries <= SHORT_FIBER and spec.terms <= FEW_TERMS:
        return True
    return spec.batch * spec.width >= chip.cores // 2


def _record_empty(recipe: Recipe, chip: Chip, spec: Spec, reducer: Reducer) -> None:
    if spec.ascends and spec.drops and spec.size:
        sort.record_sort(recipe, chip, spec)
    else:
        record_keys(recipe, chip, spec, check_for(spec))
    if spec.outputs and not spec.in_place:
        segmented.record_start(recipe, spec)


def _record_grouped(recipe: Recipe, chip: Chip, spec: Spec) -> Runs:
    record_keys(recipe, chip, spec, check_for(spec))
    return sort.given_runs(spec)


def _segmented(
    find_runs: Callable[[Recipe, Chip, Spec], Runs],
) -> Callable[[Recipe, Chip, Spec, Reducer], None]:
    return lambda recipe, chip, spec, reducer: segmented.record_segmented(
        recipe, chip, spec, reducer, find_runs(recipe, chip, spec)
    )


_BY_RUNS: dict[str, Callable[[Recipe, Chip, Spec, Reducer], None]] = {
    "empty": _record_empty,
    "pairwise": pairwise.record_pairwise,
    "grouped": _segmented(_record_grouped),
    "sorted": _segmented(sort.record_presorted),
    "sort": _segmented(sort.record_sort),
}


_TABLES = {"owned": table.record_owned, "private": table.record_private, "atomic": table.record_atomic}


def plan_extent(spec: Spec, chip: Chip) -> Plan:
    recipe = Recipe(chip.most_programs)
    record_bounds(recipe, chip, spec)
    return Plan("extent", ("one launch reads the index",), recipe, spec, chip)


def plan_take(spec: Spec, chip: Chip) -> Plan:
    recipe = Recipe(chip.most_programs)
    take.record_take(recipe, chip, spec)
    return Plan("take", ("one launch checks the index and copies the rows",), recipe, spec, chip)


def plan_spread(spec: Spec, chip: Chip) -> Plan:
    recipe = Recipe(chip.most_programs)
    take.record_spread(recipe, chip, spec)
    return Plan("spread", ("one launch joins each group's row to those of its entries",), recipe, spec, chip)


def plan_dots(spec: Spec, chip: Chip) -> Plan:
    recipe = Recipe(chip.most_programs)
    take.record_dots(recipe, chip, spec)
    return Plan("dots", ("one launch checks the indices and multiplies the rows",), recipe, spec, chip)


def plan_ravel(spec: Spec, chip: Chip) -> Plan:
    recipe = Recipe(chip.most_programs)
    record_keys(recipe, chip, spec, check_for(spec), KeyStore(view(Slot.OUT, spec.out, 1, 1), -1))
    return Plan("ravel", ("one launch checks the indices and joins them",), recipe, spec, chip)


def plan_group(spec: Spec, chip: Chip) -> Plan:
    """The keys go to `Slot.OUT`, and the rest of the `Groups` to `Slot.OFFSETS` and `Slot.ORDER`."""
    recipe = Recipe(chip.most_programs)
    sort.record_sort(recipe, chip, spec)
    record_keys(recipe, chip, spec, UNCHECKED, KeyStore(view(Slot.OUT, spec.out, 1, 1), -1))
    return Plan("sort", ("the keys are sorted in their narrowest type",), recipe, spec, chip)
