"""The `Backend` for the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

from keyfold.backends.cpu import plan_reduction, plan_statistics
from keyfold.backends.cpu.launch import blocked, dots, index, segmented, sort, statistics, table, take
from keyfold.backends.cpu.launch.job import Run
from keyfold.backends.cpu.launch.output import addresses_of
from keyfold.backends.cpu.plan import Plan, guess_length
from keyfold.backends.cpu.plan import plan as plan_pass
from keyfold.core.dtypes import FLOAT64
from keyfold.core.errors import BadData
from keyfold.core.reductions import REDUCTIONS
from keyfold.core.spec import Buffers, Spec

__all__ = ["NAME", "guess_length", "has_shortcuts", "plan", "run"]

NAME = "cpu"
HAS_STATISTICS = KEEPS_EXPONENTS = KEEPS_PAIRS = REHEARSES = True


def has_shortcuts(device: Any) -> bool:
    return True


def plan(spec: Spec) -> Plan:
    if REDUCTIONS[spec.reduce].ranks:
        return plan_statistics.selection(spec)
    return _PLANNERS.get(spec.kind, plan_pass)(spec)


def run(plan: Plan, buffers: Sequence[Buffers]) -> Any:
    spec, result, overflowed = plan.spec, None, False
    if spec.exact and spec.in_place and _is_unsure(plan, buffers):
        return True
    call = Run(spec.device, spec.in_place, is_whole=len(buffers) == 1)
    is_sum = spec.kind in ("scatter", "histogram") and REDUCTIONS[spec.reduce].is_linear
    may_overflow = is_sum and spec.term.real is FLOAT64 and not spec.exact  # nothing wider holds them
    for each in buffers:
        result = _LAUNCHERS[spec.kind](call, plan, each)
        if not spec.in_place:
            overflowed |= may_overflow and any(call.status(job, "overflowed") for job in call.launched)
            call.owners.clear()
            call.launched.clear()
    call.write_all()
    return (None if spec.measures else True) if overflowed else result


def _is_unsure(plan: Plan, buffers: Sequence[Buffers]) -> bool:
    """Sum without writing, since an output that is not proved needs its old value again."""
    call = Run(plan.spec.device, rehearses=True)
    for each in buffers:
        _scatter(call, plan, each)
        call.owners.clear()
    return bool(buffers and call.word(buffers[0].lib.address(buffers[0].arg)))


def _scatter(call: Run, plan: Plan, buffers: Buffers) -> None:
    spec = plan.spec
    if plan.strategy == "selection":
        return statistics.select(call, plan, buffers)
    found = sort.known_runs(call, plan, buffers)
    if spec.ascends and not found:
        index.check_order(spec, buffers)
    if plan.strategy != "runs":
        table.reduce(call, plan, buffers)
        return None
    at, found = addresses_of(call, spec, buffers), found or sort.sorted_runs(call, plan, buffers)
    if spec.gather and found.order:
        plan, at, found = segmented.in_order(call, plan, at, found)
    return (blocked if plan.schedule.block_width else segmented).reduce_at(call, plan, at, found)


def _histogram(call: Run, plan: Plan, buffers: Buffers) -> int | None:
    try:
        return table.reduce(call, plan, buffers)
    except BadData:
        if plan.spec.measures:  # the guess was too small, or a value is negative
            return None
        raise


_PLANNERS = {
    "scatter": plan_reduction.reduction,
    "histogram": plan_reduction.reduction,
    "summary": plan_statistics.summary,
    "cumsum": plan_statistics.cumsum,
}
_LAUNCHERS: dict[str, Callable[[Run, Plan, Buffers], Any]] = {
    "scatter": _scatter,
    "histogram": _histogram,
    "summary": statistics.summarise,
    "cumsum": statistics.cumsum,
    "take": take.take,
    "spread": take.spread,
    "dots": dots.dots,
    "ravel": index.ravel,
    "extent": index.extent,
    "group": sort.group,
}
