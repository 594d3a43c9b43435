"""Takes a problem to a back end, through PyTorch if that must see the call."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keyfold import backends
from keyfold.arrays import Array, Library, is_array, library, unbroadcast
from keyfold.arrays.layout import byte_range, overlaps_itself, replace_axis
from keyfold.backends import Backend
from keyfold.core import exact, lowering, settings, softmax, statistics
from keyfold.core.dtypes import BOOL, COMPLEX128, INT64, DType
from keyfold.core.errors import MAX_SIZE, BadData, diagnose
from keyfold.core.forks import between_forks
from keyfold.core.problem import (
    MAX_BINS,
    Cumsum,
    Dots,
    Extent,
    Fresh,
    Group,
    Histogram,
    Index,
    Problem,
    Ravel,
    Scatter,
    Softmax,
    Summary,
    Take,
    held_array,
    indices_of,
    keys_of,
)
from keyfold.core.reductions import REDUCTIONS
from keyfold.core.spec import Buffers
from keyfold.groups import Groups
from keyfold.prepared.calls import prepared
from keyfold.prepared.symbols import greatest

_SPARSE_RATIO = 16  # groups an entry, beyond which a table of them all costs more than sorting the keys


def solve(lib: Library, problem: Problem, *data: Array) -> Any:
    """Solve a problem. `data` are its arrays that may be traced, or None."""
    if not lib.is_traced(data):
        return execute(problem)
    import keyfold.torch  # registers the custom ops; Dynamo runs an import for real while it traces

    if lib.is_traced(data, gradients=False):
        return lib.step(keyfold.torch.by_op, problem, writes=getattr(problem, "in_place", False))
    return keyfold.torch.by_node(lib, problem)


@prepared
@between_forks
def execute(problem: Problem) -> Any:
    """Solve a problem on plain arrays."""
    like = held_array(indices_of(problem)[0])
    lib = library(like)
    backend = backends.select(lib.device_type(like))
    if backend is None:
        return _through_cpu(problem, like)
    try:
        return _SOLVERS[type(problem)](lib, backend, problem)
    except BadData:
        raise diagnose(problem) from None


def _run(backend: Backend, lowered: lowering.Lowered) -> Any:
    spec, buffers = lowered
    plan = backend.plan(spec)
    if settings.current.get().explains and spec.kind not in ("extent", "ravel") and not spec.measures:
        raise backends.Planned(backend.NAME, plan)  # the others only prepare the plan that is asked for
    return backend.run(plan, buffers)


def _filled(backend: Backend, lowered: lowering.Lowered) -> Buffers:
    _run(backend, lowered)
    return lowered[1][0]


def _wants_exact(index: Index, result: DType) -> bool:
    return (index.exact or settings.all_exact) and result.inexact


def _unsure_flag(lib: Library, backend: Backend, like: Array, result: DType) -> Array:
    """For an exact sum; None if the back end cannot prove it."""
    proves = result.kind == "f" and backend.has_shortcuts(lib.device_of(like))
    return lib.full(like, (1,), 0, INT64) if proves else None


def _unforced(problem: Problem) -> Any:
    """For the steps of an exact sum, of which a forced strategy would not suit all."""
    with settings.changed(strategy=None):
        return execute(problem)


def _composition(backend: Backend, problem: Scatter) -> Callable[..., Any] | None:
    """What makes a statistic of other problems, if the back end has no kernel for it as it stands."""
    facts = REDUCTIONS[problem.reduce]
    if facts.counts or facts.by_position:
        return statistics.count if facts.counts else statistics.end
    if facts.deviates and not backend.HAS_STATISTICS:
        return statistics.deviation
    if not facts.ranks:
        return None
    if problem.gather or problem.weights is not None or not isinstance(problem.index.values, Groups):
        return statistics.in_runs
    return None if backend.HAS_STATISTICS else statistics.quantile_by_sorting


def _may_share_a_pass(backend: Backend, problem: Scatter) -> bool:
    """Whether it is a plain statistic of single numbers, with enough terms to pay for a table."""
    facts, index, src = REDUCTIONS[problem.reduce], problem.index, problem.src
    if not backend.HAS_STATISTICS or settings.current.get().strategy or facts.ranks or problem.return_arg:
        return False
    if src.ndim > 1 or problem.gather or problem.weights is not None:
        return False
    result, is_in_order = (
        problem.target.dtype,
        isinstance(index.values, Groups) and index.values._order is None,
    )
    if {result.kind, library(src).dtype_of(src).kind} & {"c"} or result is BOOL or is_in_order:
        return False
    return not (facts.is_linear and _wants_exact(index, result)) and 0 < index.size <= 2 * index.entries()


def _summary(lib: Library, backend: Backend, problem: Summary) -> tuple[Array, ...]:
    shares = [_may_share_a_pass(backend, each) for each in problem.scatters]
    shared = [each for each, may in zip(problem.scatters, shares, strict=True) if may]
    found = iter(_in_one_pass(lib, backend, shared) if len(shared) > 1 else ())
    pairs = zip(problem.scatters, shares, strict=True)
    return tuple(
        next(found) if may and len(shared) > 1 else _scatter(lib, backend, each) for each, may in pairs
    )


def _in_one_pass(lib: Library, backend: Backend, scatters: list[Scatter]) -> list[Array]:
    lowered = lowering.summary(lib, scatters)
    overflowed, pairs = _run(backend, lowered), zip(scatters, lowered[1][0].outs, strict=True)
    return [
        _scatter(lib, backend, each) if overflowed and REDUCTIONS[each.reduce].is_linear else out
        for each, out in pairs
    ]


def _cumsum(lib: Library, backend: Backend, problem: Cumsum) -> Array:
    if not backend.HAS_STATISTICS:
        return lib.step(statistics.cumsum_by_doubling, _unforced, problem)
    if problem.index.size > _SPARSE_RATIO * problem.index.entries() + 1:
        return lib.step(statistics.compact_cumsum, _unforced, problem)
    out = lib.empty(problem.src, problem.src.shape, problem.dtype)
    _run(backend, lowering.cumsum(lib, problem, out))
    return out


def _unrounded(lib: Library, backend: Backend, problem: Scatter) -> tuple[Array, Array]:
    target, unsure = problem.target, lib.full(problem.src, (1,), 0, INT64)
    out = target if problem.in_place else lib.empty(problem.src, target.shape, COMPLEX128)
    _run(backend, lowering.scatter(lib, problem, out, unsure))
    return out, unsure


def _scatter(lib: Library, backend: Backend, problem: Scatter) -> Any:
    if problem.unrounded:
        return _unrounded(lib, backend, problem)
    if REDUCTIONS[problem.reduce].is_statistic:
        if _may_share_a_pass(backend, problem):
            return _in_one_pass(lib, backend, [problem])[0]
        if compose := _composition(backend, problem):
            return lib.step(compose, _unforced, problem)
    target, result = problem.target, statistics.result_of(problem)
    is_exact = REDUCTIONS[problem.reduce].is_linear and _wants_exact(problem.index, result)
    if problem.in_place and overlaps_itself(lib.layout(target)):
        raise ValueError("the target overlaps itself, as an expanded array does; copy it first")
    if problem.in_place:
        return _update(lib, backend, problem, is_exact and not settings.current.get().explains)
    if type(target) is Fresh:
        terms = problem.index.entries(problem.dim) * math.prod(replace_axis(target.shape, problem.dim, 1))
        out, zeroed = lowering.new_output(lib, problem.src, target, terms)
    else:
        out, zeroed = lib.empty_like(target), False
    if is_exact:
        unsure = _unsure_flag(lib, backend, out, result)
        _run(backend, lowering.scatter(lib, problem, out, unsure, zeroed))
        return lib.step(exact.mended, _unforced, problem, out, unsure)
    arg = lib.full(out, out.shape, -1, INT64) if problem.return_arg else None
    if _run(backend, lowering.scatter(lib, problem, out, arg, zeroed)):
        return lib.step(exact.mended, _unforced, problem, out, True)
    return out if arg is None else (out, arg)


def _update(lib: Library, backend: Backend, problem: Scatter, is_exact: bool) -> Array:
    target, unsure = problem.target, None
    if is_exact and backend.REHEARSES and exact.hits_few(problem):
        unsure = _unsure_flag(lib, backend, target, lib.dtype_of(target))
    if not is_exact or unsure is not None:
        lowered = lowering.scatter(lib, _apart_from_target(lib, backend, problem), target, unsure)
        try:
            is_unsure = _run(backend, lowered) and is_exact
        except KeyboardInterrupt:  # which waits for a kernel to end
            lib.mark_written(target)
            raise
        if not is_unsure:
            lib.mark_written(target)
            return target
    lib.step(exact.in_place, _unforced, problem, writes=True)
    return target


def _apart_from_target(lib: Library, backend: Backend, problem: Scatter) -> Scatter:
    """The problem on copies of its inputs, if any overlaps the target."""

    def span(array: Array) -> tuple[int, int]:
        low, high = byte_range(lib.layout(array))
        return lib.address(array) + low, lib.address(array) + high

    gather, (low, high) = problem.gather, span(problem.target)
    inputs = problem.src, problem.weights, problem.index.values, gather and gather.values
    # One comparison each, so that the path does not depend on which array lies lower.
    gaps = (greatest(low - b, a - high) for a, b in (span(each) for each in inputs if is_array(each)))
    if all(gap >= 0 for gap in gaps):
        return problem
    if gather and problem.index.entries() < gather.size:
        problem = _with_rows_taken(lib, backend, problem, gather)
    copies = _map_arrays(replace(problem, target=None), lambda each: _snapshot(lib, each))
    return replace(copies, target=problem.target)


def _with_rows_taken(lib: Library, backend: Backend, problem: Scatter, gather: Index) -> Scatter:
    """The problem on only the rows that it gathers, since the whole source may be as large as the target."""
    digits = [gather]
    if problem.index.ignore is not None:  # a leading digit that is 0, or ignored where the index drops
        kept = _ravel(lib, backend, Ravel((replace(problem.index, invalid="skip", ascends=False),)))
        digits.insert(0, Index(kept.clip(None, 0), 1, gather.name, gather.shape, "skip", -1))
    keys = _ravel(lib, backend, Ravel(tuple(digits)))
    checked = Index(keys, gather.size, gather.name, gather.shape, "skip")
    rows = _take(lib, backend, Take(problem.src, problem.dim, checked))
    places = lib.xp.where(keys < 0, -1, lib.arange(keys, len(keys)))
    return replace(problem, src=rows, gather=replace(checked, values=places, size=len(keys)))


def _snapshot(lib: Library, array: Array) -> Array:
    return lib.broadcast(lib.copy(unbroadcast(array)), array.shape)


def _take(lib: Library, backend: Backend, problem: Take) -> Array:
    src, dim = problem.src, problem.dim
    out = lib.empty(src, replace_axis(src.shape, dim, problem.index.entries(dim)), lib.dtype_of(src))
    _run(backend, lowering.take(lib, problem, out))
    return out


def _softmax(lib: Library, backend: Backend, problem: Softmax) -> Array:
    def solved(step: Problem) -> Any:
        return _SOLVERS[type(step)](lib, backend, step)

    def spread(take: Take, formula: str, operands: tuple[Array, ...], overwrites: bool) -> Array:
        first = operands[0]
        if not backend.has_shortcuts(lib.device_of(first)):
            return lib.step(softmax.spread_by_operators, execute, take, formula, operands)
        out = first if overwrites else lib.empty(first, first.shape, lib.dtype_of(first))
        _run(backend, lowering.spread(lib, take, formula, operands, out))
        return out

    if problem.grad is None and _would_sort(lib, backend, problem):
        problem = replace(problem, index=statistics.grouped(solved, problem.index))
    return softmax.normalize(lib, solved, spread, problem)


def _would_sort(lib: Library, backend: Backend, problem: Softmax) -> bool:
    """Whether each of its two reductions would sort the index on a device."""
    if backend.NAME == "cpu" or problem.index.is_elementwise or settings.current.get().strategy:
        return False
    total = softmax.total_of(lib, problem)
    out = lib.empty(total.src, total.target.shape, total.target.dtype)
    return backend.plan(lowering.scatter(lib, total, out, None)[0]).strategy == "sort"


def _dots(lib: Library, backend: Backend, problem: Dots) -> Array:
    if _wants_exact(problem.index, problem.dtype):
        return lib.step(exact.dots, _unforced, problem)
    return _filled(backend, lowering.dots(lib, problem)).out


def in_batches(lib: Library, problem: Histogram) -> tuple[Histogram, list[int]]:
    """The problem on arrays of the shape `([batch,] entries)`, and the lengths that make up the batch."""
    shape, dims = keys_of(problem.inputs[0]).shape, problem.dims
    kept = [axis for axis in range(len(shape)) if axis not in dims]
    batch = [shape[axis] for axis in kept]
    if kept or len(dims) != 1:
        flat = math.prod(batch), math.prod([shape[axis] for axis in dims])
        inputs = tuple(replace(index, values=keys_of(index)) for index in problem.inputs)
        problem = _map_arrays(
            replace(problem, inputs=inputs),
            lambda array: (lib.permute(array, (*kept, *dims)) if kept else array).reshape(flat[not kept :]),
        )
    return problem, batch


def _histogram(lib: Library, backend: Backend, problem: Histogram) -> Array:
    problem, batch = in_batches(lib, problem)
    is_exact = problem.weights is not None and _wants_exact(problem.inputs[0], problem.dtype)
    unsure = _unsure_flag(lib, backend, problem.weights, problem.dtype) if is_exact else None
    if problem.grows:
        table, overflowed = _count_to_extent(lib, backend, problem, unsure)
    else:
        lowered = lowering.histogram(lib, problem, unsure=unsure)
        table, overflowed = lowered[1][0].out, _run(backend, lowered)
    if is_exact or overflowed:
        table = lib.step(exact.mended_table, _unforced, problem, table, unsure if is_exact else True)
    bins = table.shape[-1:] if problem.grows else [index.size for index in problem.inputs]
    return table if table.ndim == len(batch) + len(bins) else table.reshape(*batch, *bins)


def _count_to_extent(lib: Library, backend: Backend, problem: Histogram, unsure: Array) -> tuple[Array, Any]:
    """Where the back end can guess the length, one pass both counts and finds the largest value."""
    (index,), length = problem.inputs, None

    def counted(size: int, invalid: str, measures: bool) -> tuple[Array, Any]:
        sized = replace(index, size=greatest(size, index.size), invalid=invalid)
        lowered = lowering.histogram(lib, replace(problem, inputs=(sized,)), measures, unsure)
        return lowered[1][0].out, _run(backend, lowered)

    def sampled(step: int) -> int:
        return _extent(lib, backend, Extent(replace(index, values=index.values[..., ::step], invalid="skip")))

    spec, _ = lowering.extent(lib, index)
    counts = problem.weights is None and problem.dtype is INT64
    if not settings.current.get().explains and (guess := backend.guess_length(spec, counts, sampled)):
        table, length = counted(guess, "raise", True)
        if length is not None and length <= table.shape[-1]:
            used = table[..., : greatest(length, index.size)]
            return used if table.ndim == 1 and 8 * length > 7 * guess else lib.copy(used), False
    length = _extent(lib, backend, Extent(index)) if length is None else length
    if length > MAX_BINS:
        raise BadData
    return counted(length, "skip", False)


def _extent(lib: Library, backend: Backend, problem: Extent) -> int:
    extent = _run(backend, lowering.extent(lib, problem.index))
    if extent > MAX_SIZE:
        raise BadData
    return extent


def _ravel(lib: Library, backend: Backend, problem: Ravel) -> Array:
    return _filled(backend, lowering.ravel(lib, problem.indices)).out


def _group(lib: Library, backend: Backend, problem: Group) -> Groups:
    made = _filled(backend, lowering.group(lib, problem.index))
    return Groups.trusted(made.offsets, made.order, made.out)


_SOLVERS: dict[type, Callable[[Library, Backend, Any], Any]] = {
    Scatter: _scatter,
    Summary: _summary,
    Cumsum: _cumsum,
    Take: _take,
    Softmax: _softmax,
    Dots: _dots,
    Histogram: _histogram,
    Extent: _extent,
    Ravel: _ravel,
    Group: _group,
}


def _map_arrays(value: Any, function: Callable[[Array], Array], groups: bool = False) -> Any:
    """A problem or a result with `function` applied to its arrays; with `groups`, to a `Groups`' too."""
    if is_array(value):
        return function(value)
    if type(value) is tuple:
        return tuple(_map_arrays(item, function, groups) for item in value)
    if isinstance(value, Groups) and groups:
        return Groups.trusted(*_map_arrays(value._parts(), function))
    if isinstance(value, Problem | Index):
        return type(value)(*(_map_arrays(getattr(value, name), function, groups) for name in value.__slots__))
    return value


def _through_cpu(problem: Problem, like: Array) -> Any:
    result = execute(_map_arrays(problem, lambda array: array.cpu(), groups=True))
    if isinstance(problem, Scatter) and problem.in_place:
        return problem.target.copy_(result)  # type: ignore[union-attr]
    return _map_arrays(result, lambda array: array.to(like.device), groups=True)
