"""The `Backend` of Triton: describes a problem as a spec, finds its plan and runs it on the arrays."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from keyfold.arrays import Array, Layout, Library, Shape, tensors
from keyfold.backends import announce, explaining, forced_strategy
from keyfold.backends.triton import plan as plans
from keyfold.backends.triton.chip import Chip, chip_for
from keyfold.backends.triton.launch.index import record_bounds
from keyfold.backends.triton.plan import Plan
from keyfold.backends.triton.runtime.launcher import run
from keyfold.backends.triton.runtime.recipe import Recipe
from keyfold.backends.triton.spec import GroupsSpec, IndexRules, IndexSpec, Spec, dense
from keyfold.core.dtypes import BY_NAME, INT32, INT64, UINT64, DType, position_type
from keyfold.core.errors import BadData
from keyfold.core.layout import Form, Operand
from keyfold.core.problem import MAX_BINS, Dots, Fresh, Histogram, Index, Ravel, Scatter, Take
from keyfold.groups import Groups

_cached = functools.lru_cache(maxsize=1024)
_UNUSED = (None,) * 7  # the slots between `Slot.OUT` and `Slot.INDEX`


def scatter(lib: Library, problem: Scatter, form: Form, out: Array, arg: Array) -> None:
    index, gather, target, device = problem.index, problem.gather, problem.target, out.device
    values, chip = index.values, chip_for(device)
    rows = gather and gather.array
    fresh = type(target) is Fresh
    if isinstance(values, Groups):
        # `gather` is not checked where the entry is in no group, which takes the keys to tell.
        members = index.array if gather and gather.invalid != "skip" else None
        arrays = values._offsets, values._order, members
        keys: Any = GroupsSpec(values.size, None if values._order is None else lib.dtype_of(values._order))
    else:
        arrays, keys, members = (None, None, values), _rules(index), None
    plan = _plan_scatter(
        form,
        keys,
        None if members is None else _spec(lib.layout(members), _rules(index)),
        gather and _spec(lib.layout(rows), _rules(gather)),
        _waits(lib, out, index, gather),
        problem.reduce,
        problem.include_self,
        problem.in_place,
        _fill_bits(target.fill, repr(target.fill), target.dtype) if fresh else (0, 0),
        problem.omit_nan,
        problem.return_arg,
        chip,
        forced_strategy.get(),
    )
    announce("triton", plan)
    base = None if fresh else target
    run(plan.recipe, chip, device, out, problem.src, base, problem.weights, arg, rows, *arrays)


@_cached
def _plan_scatter(
    form: Form,
    keys: IndexRules | GroupsSpec,
    members: IndexSpec | None,
    gather: IndexSpec | None,
    waits: bool,
    reduce: str,
    include_self: bool,
    in_place: bool,
    fill: tuple[int, int],
    omit_nan: bool,
    return_arg: bool,
    chip: Chip,
    forced: str | None,
) -> Plan:
    index = IndexSpec(form.index, keys) if form.index and isinstance(keys, IndexRules) else members
    spec = Spec(
        form.batch,
        form.entries,
        form.width,
        form.size,
        form.out,
        form.src,
        (index,) if index else (),
        waits,
        reduce,
        include_self,
        in_place,
        form.base,
        fill,
        keys if isinstance(keys, GroupsSpec) else None,
        gather,
        form.weights,
        omit_nan,
        return_arg,
    )
    return (chip.planners or plans).plan_scatter(spec, chip, forced)


def take(lib: Library, problem: Take, form: Form, out: Array) -> None:
    index, values = problem.index, problem.index.array
    keys = IndexSpec(form.index, _rules(index)) if form.index else _spec(lib.layout(values), _rules(index))
    spec = Spec(
        form.batch, form.entries, form.width, form.rows, form.out, form.src, (keys,), _waits(lib, out, index)
    )
    _solve(plans.plan_take, spec, out, problem.src, *_UNUSED[1:], values)


def dots(lib: Library, problem: Dots, out: Array) -> None:
    index, gather = problem.index, problem.gather
    values, rows = index.array, gather and gather.array
    left, right = (_operand(lib.layout(array), 1, 0, 2) for array in (problem.left, problem.right))
    spec = Spec(
        out.shape[1],
        out.shape[0],
        problem.left.shape[2],
        index.size,
        _operand(lib.layout(out), 1, 0),
        left,
        (_spec(lib.layout(values), _rules(index)),),
        _waits(lib, out, index, gather),
        gather=_spec(lib.layout(rows), _rules(gather)) if gather else None,
        weights=right,
    )
    _solve(plans.plan_dots, spec, out, problem.left, None, problem.right, None, rows, None, None, values)


def histogram(lib: Library, problem: Histogram) -> Array:
    inputs, rules = problem.inputs, [_rules(index) for index in problem.inputs]
    if problem.grows:
        table, length = _count_and_measure(lib, problem)
        if table is not None:
            return table
        if length is None:
            low, high = bounds(lib, inputs[0])
            if high >= MAX_BINS or (low < 0 and rules[0].strict):
                raise BadData
            length = high + 1
        rules[0] = rules[0]._replace(size=max(length, rules[0].size), strict=False)
    return _count(lib, problem, rules, forced_strategy.get())


def _count(
    lib: Library, problem: Histogram, rules: list[IndexRules], forced: str | None, extent: Array = None
) -> Array:
    arrays, weights = [index.array for index in problem.inputs], problem.weights
    like, device = arrays[0], arrays[0].device
    chip = chip_for(device)
    plan, shape = _plan_histogram(
        tuple(map(lib.layout, arrays)),
        tuple(rules),
        None if weights is None else lib.layout(weights),
        problem.dtype,
        _waits(lib, like, *problem.inputs),
        extent is not None,
        chip,
        forced,
    )
    announce("triton", plan)
    out = lib.empty(like, shape, problem.dtype)
    run(plan.recipe, chip, device, out, weights, None, None, extent, None, None, None, *arrays)
    return out


@_cached
def _plan_histogram(
    layouts: tuple[Layout, ...],
    rules: tuple[IndexRules, ...],
    weights: Layout | None,
    dtype: DType,
    waits: bool,
    measures: bool,
    chip: Chip,
    forced: str | None,
) -> tuple[Plan, Shape]:
    shape = layouts[0][1]
    (batch, entries), bins = _batched(shape), math.prod([each.size for each in rules])
    src = _batched_operand(weights) if weights else None
    indices = tuple(map(_spec, layouts, rules))
    spec = Spec(
        batch, entries, 1, bins, dense(dtype, bins), src, indices, waits, histogram=True, measures=measures
    )
    return (chip.planners or plans).plan_scatter(spec, chip, forced), (*shape[:-1], bins)


def _count_and_measure(lib: Library, problem: Histogram) -> tuple[Array, int | None]:
    """Instead of only finding the length, count into a guessed one in the same pass, which costs no more.

    Gives the table if the guess was enough, and the length unless a value is negative or huge.
    """
    index, values = problem.inputs[0], problem.inputs[0].array
    chip = chip_for(values.device)
    guess = plans.guess_bins(chip, lib.dtype_of(values), *_batched(values.shape))
    plain = problem.weights is None and problem.dtype is INT64 and index.invalid != "skip"
    if not plain or index.size >= guess or explaining.get() or forced_strategy.get() not in (None, "private"):
        return None, None
    extent = lib.full(values, (), 0, INT32)
    table = _count(lib, problem, [IndexRules(guess, False, index.ignore)], "private", extent)
    length = int(extent)
    if length < 0:  # `TOO_FAR`
        return None, None
    return table[..., : max(length, index.size)].clone() if length <= guess else None, length


def ravel(lib: Library, problem: Ravel) -> Array:
    arrays = [index.array for index in problem.indices]
    out = lib.empty(arrays[0], arrays[0].shape, INT64)
    _solve(plans.plan_ravel, _flat_spec(lib, out, *problem.indices), out, *_UNUSED, *arrays)
    return out


def group(lib: Library, index: Index) -> Groups:
    values = index.array
    dtype = position_type(max(values.shape[0], index.size))
    keys, order = (lib.empty(values, values.shape, dtype) for _ in range(2))
    offsets = lib.empty(values, (index.size + 1,), INT64)
    _solve(plans.plan_group, _flat_spec(lib, keys, index), keys, *_UNUSED[2:], offsets, order, values)
    return Groups.trusted(offsets, order, keys)


def bounds(lib: Library, index: Index) -> tuple[int, int]:
    values = index.array
    chip = chip_for(values.device)
    spec = _spec(lib.layout(values), IndexRules(0, False, index.ignore))
    recipe, programs = _plan_bounds(spec, _batched(values.shape), chip)
    if not programs:
        return 0, -1
    found = lib.empty(values, (programs, 2), INT64)
    run(recipe, chip, values.device, found, *_UNUSED, values)
    lows, highs = lib.to_host(found).T
    low, high = int(lows.min()), int(highs.max())
    bias = 1 << 63 if spec.operand.dtype is UINT64 else 0
    return (low + bias, high + bias) if low <= high else (0, -1)


@_cached
def _plan_bounds(index: IndexSpec, shape: tuple[int, int], chip: Chip) -> tuple[Recipe, int]:
    recipe = Recipe(chip.most_programs)
    return recipe, record_bounds(recipe, chip, index, *shape)


def _solve(planner: Callable[[Spec, Chip], Plan], spec: Spec, out: Array, *arrays: Array) -> None:
    chip = chip_for(out.device)
    plan = _plan(planner, spec, chip)
    if planner is not plans.plan_ravel:  # it only prepares a scatter, whose plan is the one to explain
        announce("triton", plan)
    run(plan.recipe, chip, out.device, out, *arrays)


@_cached
def _plan(planner: Callable[[Spec, Chip], Plan], spec: Spec, chip: Chip) -> Plan:
    return getattr(chip.planners or plans, planner.__name__)(spec, chip)


def _flat_spec(lib: Library, out: Array, *indices: Index) -> Spec:
    specs = tuple([_spec(lib.layout(index.array), _rules(index)) for index in indices])
    size = math.prod([index.size for index in indices])
    return Spec(
        1, out.shape[0], 1, size, dense(lib.dtype_of(out), 0), None, specs, _waits(lib, out, *indices)
    )


def _rules(index: Index) -> IndexRules:
    if isinstance(index.values, Groups):  # its keys mark an entry that is in no group
        return IndexRules(index.size, False, -1)
    return IndexRules(index.size, index.invalid != "skip", index.ignore, index.wrap, index.ascends)


def _waits(lib: Library, like: Array, *indices: Index | None) -> bool:
    return any(index is not None and lib.may_wait(like, index.invalid) for index in indices)


@_cached
def _spec(layout: Layout, rules: IndexRules) -> IndexSpec:
    return IndexSpec(_batched_operand(layout), rules)


def _batched_operand(layout: Layout) -> Operand:
    """Of a 1-D array, or a 2-D one with a batch in each row."""
    return _operand(layout, None, 0) if len(layout[1]) == 1 else _operand(layout, 0, 1)


def _batched(shape: Shape) -> tuple[int, int]:
    return shape[0] if len(shape) == 2 else 1, shape[-1]


@_cached
def _operand(layout: Layout, batch: int | None, entry: int, column: int | None = None) -> Operand:
    """Of an array with the given axes."""
    dtype, strides, _ = tensors.decode(layout)
    steps = [0 if axis is None or layout[1][axis] == 1 else strides[axis] for axis in (batch, entry, column)]
    return Operand(dtype, steps[0], steps[1], steps[2], False, 0, 0)


@_cached
def _fill_bits(fill: complex, text: str, dtype: DType) -> tuple[int, int]:
    """`text` is the fill's `repr`, by which the cache tells -0.0 from 0.0."""
    value = tensors.full(torch.empty(0, device="cpu"), (1,), fill, dtype)
    bits = value.view(tensors.NATIVE[BY_NAME[f"int{8 * dtype.real.itemsize}"]]).tolist()
    return bits[0], bits[-1]
