"""The `Backend` of Triton."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from keyfold.arrays import tensors
from keyfold.backends.triton import plan as portable
from keyfold.backends.triton.nvidia import driver
from keyfold.backends.triton.nvidia.binary import Replan
from keyfold.backends.triton.plan import Plan
from keyfold.backends.triton.runtime import launcher
from keyfold.backends.triton.runtime.device import chip_for
from keyfold.backends.triton.tuning import SHORT_FIBER
from keyfold.core import settings
from keyfold.core.dtypes import INT32, INT64, UINT64
from keyfold.core.errors import MAX_SIZE, BadData
from keyfold.core.spec import Buffers, Spec

NAME = "triton"
HAS_STATISTICS = KEEPS_EXPONENTS = KEEPS_PAIRS = REHEARSES = False


def has_shortcuts(device: torch.device) -> bool:
    chip = chip_for(device)
    return chip.planners is None and chip.has_float64


def plan(spec: Spec) -> Plan:
    chip, forced = chip_for(spec.device), settings.current.get().strategy
    if spec.kind == "extent":
        return portable.plan_extent(spec, chip)
    planners = chip.planners or portable
    if spec.kind not in ("scatter", "histogram"):
        return getattr(planners, f"plan_{spec.kind}")(spec, chip)
    # Beside a `Groups`, keys only tell where `gather` need not be checked.
    if spec.groups and not (spec.gather and spec.gather.strict):
        spec = replace(spec, indices=())
    if spec.measures:
        spec, forced = replace(spec, indices=(spec.indices[0]._replace(strict=False),)), "private"
    return planners.plan_scatter(spec, chip, forced)


def run(chosen: Plan, buffers: Sequence[Buffers]) -> Any:
    try:
        return _run(chosen, buffers)
    except Replan:
        if buffers[0].lib is not tensors:  # a recording is given up instead
            raise
    return None if chosen.spec.measures else _run(plan(chosen.spec), buffers)  # the guess may no longer fit


def _run(plan: Plan, buffers: Sequence[Buffers]) -> Any:
    spec, lib, like = plan.spec, buffers[0].lib, buffers[0].indices[:1]
    buffers = [each._replace(indices=each.keys(spec) if spec.indices else ()) for each in buffers]
    if spec.kind == "extent":
        if not plan.recipe.steps:
            return 0
        buffers = [buffers[0]._replace(out=lib.empty(like[0], (plan.recipe.steps[0].programs, 2), INT64))]  # type: ignore[union-attr]
    if spec.measures:
        buffers = [buffers[0]._replace(arg=lib.full(like[0], (), 0, INT32))]
    runner = driver if driver.serves(plan.chip, spec.device) else launcher
    for together in [buffers] if spec.in_place else [[each] for each in buffers]:
        runner.run(plan.recipe, plan.chip, spec, together)
    if spec.kind == "extent":
        index = spec.indices[0]
        return lib.step(_extent_of, buffers[0].out, index.operand.dtype is UINT64, index.strict)
    return (
        extent if spec.measures and (extent := lib.step(int, buffers[0].arg)) >= 0 else None
    )  # not `TOO_FAR`


def _extent_of(bounds: torch.Tensor, is_biased: bool, strict: bool) -> int:
    lows, highs = bounds.numpy(force=True).T
    low, high = int(lows.min()) + (is_biased << 63), int(highs.max()) + (is_biased << 63)
    if strict and low < 0:
        raise BadData
    return min(max(high + 1, 0), MAX_SIZE + 1) if low <= high else 0


def guess_length(spec: Spec, counts: bool, sampled: Callable[[int], int]) -> int:
    """The most bins that a program's own table holds, which costs no more than finding the length."""
    chip, index = chip_for(spec.device), spec.indices[0]
    is_plain = counts and index.strict and settings.current.get().strategy in (None, "private")
    if not (is_plain and chip.has_atomics and chip.has_float64 and spec.batch == 1):
        return 0
    guess = min(1 << index.operand.dtype.digits, chip.table_bytes // 4, spec.entries // 4)
    return guess if spec.entries > SHORT_FIBER and index.size < guess else 0
