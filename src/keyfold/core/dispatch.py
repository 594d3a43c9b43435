"""Takes a problem to a back end, through PyTorch if that must see the call."""

import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from keyfold import backends
from keyfold.arrays import Array, Layout, Library, is_array, unbroadcast
from keyfold.backends import Backend, writes
from keyfold.core.dtypes import INT64
from keyfold.core.errors import MAX_SIZE, BadData, diagnose
from keyfold.core.forks import between_forks
from keyfold.core.layout import Form, Operand, fold
from keyfold.core.problem import (
    Dots,
    Extent,
    Fresh,
    Group,
    Histogram,
    Index,
    Problem,
    Ravel,
    Scatter,
    Take,
    held_array,
    indices_of,
)
from keyfold.groups import Groups


@between_forks
def execute(lib: Library, problem: Problem, like: Array) -> Any:
    """Solve a problem on plain arrays, which are on the device of `like`."""
    backend = backends.select(lib.device_type(like))
    if backend is None:
        return _through_cpu(lib, problem, like)
    try:
        return _STEPS[type(problem)](lib, backend, problem)
    except BadData:
        raise diagnose(problem) from None


def _scatter(lib: Library, backend: Backend, problem: Scatter) -> Any:
    target = problem.target
    if isinstance(target, Fresh):
        out = lib.empty(problem.src, target.shape, target.dtype)
    else:
        out = target if problem.in_place else lib.empty_like(target)
    arg = lib.full(out, out.shape, -1, INT64) if problem.return_arg else None
    try:
        _scatter_into(lib, backend, problem, out, arg)
    except KeyboardInterrupt:  # which waits for a kernel to end
        lib.mark_written(out)
        raise
    if problem.in_place:
        lib.mark_written(out)
    return out if arg is None else (out, arg)


def _scatter_into(lib: Library, backend: Backend, problem: Scatter, out: Array, arg: Array) -> None:
    index, gather, weights, layout = problem.index, problem.gather, problem.weights, lib.layout(out)
    form = fold(
        lib,
        problem.dim,
        index.entries(problem.dim),
        layout,
        lib.layout(problem.src),
        _index_layout(lib, index),
        layout if problem.in_place else None if type(problem.target) is Fresh else lib.layout(problem.target),
        gather and _index_layout(lib, gather),
        None if weights is None else lib.layout(weights),
    )
    if problem.in_place:
        if form.out_overlaps_itself:
            raise ValueError("the target overlaps itself, as an expanded array does; copy it first")
        if _reads_target(lib, problem, form):
            if gather and form.entries < form.rows:
                problem = _with_rows_taken(lib, backend, problem, gather)
            inputs = _map_arrays(replace(problem, target=None), lambda array: _snapshot(lib, array))
            return _scatter_into(lib, backend, replace(inputs, target=out), out, arg)
    if form.spare_axis is None:
        return backend.scatter(lib, problem, form, out, arg)
    if (
        problem.in_place
        and index.invalid != "skip"
        and index.is_elementwise
        and writes.postponed.get() is None  # else the whole has been checked
        and lib.may_wait(out, index.invalid)
    ):
        # A later slice must not find a bad index after an earlier one has written.
        low, high = backend.bounds(lib, replace(index, values=unbroadcast(index.values).reshape(-1)))
        if low < 0 or high >= index.size:
            raise BadData
    if problem.in_place:
        problem = replace(problem, index=_with_keys(index), gather=gather and _with_keys(gather))
    cuts = _slices(form.spare_axis, out)

    def each_slice() -> None:
        for cut in cuts:
            _scatter_into(
                lib, backend, _map_arrays(problem, cut), cut(out), None if arg is None else cut(arg)
            )

    return writes.together(each_slice) if problem.in_place else each_slice()


def _with_keys(index: Index) -> Index:
    """Segments make their keys on demand, which neither happens nor lasts while writes are postponed."""
    is_segments = isinstance(index.values, Groups) and index.values._order is None
    return replace(index, values=index.array, ignore=-1) if is_segments else index


def _reads_target(lib: Library, problem: Scatter, form: Form) -> bool:
    start = lib.address(problem.target)
    low, high = start + form.out.low, start + form.out.high
    inputs: tuple[tuple[Array, Operand | None], ...] = (
        (problem.src, form.src),
        (problem.index.values, form.index),
        (problem.gather and problem.gather.values, form.gather),
        (problem.weights, form.weights),
    )
    for array, operand in inputs:
        if operand and low - operand.high < lib.address(array) < high - operand.low:
            return True
    return False


def _with_rows_taken(lib: Library, backend: Backend, problem: Scatter, gather: Index) -> Scatter:
    """The problem on only the rows that it gathers, since the whole source may be as large as the target."""
    digits = [gather]
    if problem.index.ignore is not None:  # a leading digit that is 0, or ignored where the index drops
        kept = backend.ravel(lib, Ravel((replace(problem.index, invalid="skip", ascends=False),)))
        digits.insert(0, Index(kept.clip(None, 0), 1, gather.name, gather.shape, "skip", -1))
    keys = backend.ravel(lib, Ravel(tuple(digits)))
    rows = _take(
        lib,
        backend,
        Take(problem.src, problem.dim, replace(gather, values=keys, invalid="skip", ignore=None)),
    )
    places = lib.xp.where(keys < 0, -1, lib.arange(keys, len(keys)))
    return replace(problem, src=rows, gather=Index(places, len(keys), gather.name, gather.shape, "skip"))


def _snapshot(lib: Library, array: Array) -> Array:
    return lib.xp.broadcast_to(lib.copy(unbroadcast(array)), array.shape)


def _take(lib: Library, backend: Backend, problem: Take) -> Array:
    src, dim = problem.src, problem.dim
    shape = (*src.shape[:dim], problem.index.entries(dim), *src.shape[dim + 1 :])
    out = lib.empty(src, shape, lib.dtype_of(src))
    _take_into(lib, backend, problem, out)
    return out


def _take_into(lib: Library, backend: Backend, problem: Take, out: Array) -> None:
    layouts = lib.layout(out), lib.layout(problem.src), _index_layout(lib, problem.index)
    form = fold(lib, problem.dim, out.shape[problem.dim], *layouts)
    if form.spare_axis is None:
        return backend.take(lib, problem, form, out)
    for cut in _slices(form.spare_axis, out):
        _take_into(lib, backend, _map_arrays(problem, cut), cut(out))


def _dots(lib: Library, backend: Backend, problem: Dots) -> Array:
    out = lib.empty(problem.left, (problem.index.entries(), problem.left.shape[1]), problem.dtype)
    backend.dots(lib, problem, out)
    return out


def _histogram(lib: Library, backend: Backend, problem: Histogram) -> Array:
    first, dims = problem.inputs[0], problem.dims
    if len(first.shape) == len(dims) == len(problem.inputs) == 1 and not isinstance(first.values, Groups):
        return backend.histogram(lib, problem)
    shape = first.array.shape
    kept = [axis for axis in range(len(shape)) if axis not in dims]
    batch_shape = [shape[axis] for axis in kept]
    flat_shape = math.prod(batch_shape), math.prod([shape[axis] for axis in dims])

    def flatten(array: Array) -> Array:
        return (lib.permute(array, (*kept, *dims)) if kept else array).reshape(flat_shape)

    inputs = tuple(
        [Index(flatten(i.array), i.size, i.name, i.shape, i.invalid, i.ignore) for i in problem.inputs]
    )
    weights = None if problem.weights is None else flatten(problem.weights)
    table = backend.histogram(lib, Histogram(inputs, (1,), weights, problem.dtype, problem.grows))
    bins = table.shape[1:] if problem.grows else [index.size for index in inputs]
    return table.reshape(*batch_shape, *bins)


def _extent(lib: Library, backend: Backend, problem: Extent) -> int:
    low, high = backend.bounds(lib, problem.index)
    if high >= MAX_SIZE or (low < 0 and problem.index.invalid != "skip"):
        raise BadData
    return max(high + 1, 0)


_STEPS: dict[type, Callable[[Library, Backend, Any], Any]] = {
    Scatter: _scatter,
    Take: _take,
    Dots: _dots,
    Histogram: _histogram,
    Extent: _extent,
    Ravel: lambda lib, backend, problem: backend.ravel(lib, problem),
    Group: lambda lib, backend, problem: backend.group(lib, problem.index),
}


def _index_layout(lib: Library, index: Index) -> Layout | None:
    return None if isinstance(index.values, Groups) else lib.layout(index.values)


def _slices(axis: int, out: Array) -> list[Callable[[Array], Array]]:
    """For each position along `axis`, a function that cuts it from any array that has the axis."""

    def at(position: int) -> Callable[[Array], Array]:
        where = (slice(None),) * axis + (slice(position, position + 1),)
        return lambda array: array[where] if array.ndim > 1 and array.shape[axis] > 1 else array

    return [at(position) for position in range(out.shape[axis])]


def _map_arrays(value: Any, function: Callable[[Array], Array], groups: bool = False) -> Any:
    """A problem or a result with `function` applied to its arrays; with `groups`, to a `Groups`' too."""
    if is_array(value):
        return function(value)
    if type(value) is tuple:
        return tuple(_map_arrays(item, function, groups) for item in value)
    if isinstance(value, Groups) and groups:
        return Groups.trusted(*_map_arrays(value._parts(), function))
    if isinstance(value, Problem | Index) and is_dataclass(value):
        return type(value)(
            *(_map_arrays(getattr(value, each.name), function, groups) for each in fields(value))
        )
    return value


def _through_cpu(lib: Library, problem: Problem, like: Array) -> Any:
    hosted = _map_arrays(problem, lambda array: array.cpu(), groups=True)
    result = execute(lib, hosted, held_array(indices_of(hosted)[0]))
    if isinstance(problem, Scatter) and problem.in_place:
        return problem.target.copy_(result)  # type: ignore[union-attr]
    return _map_arrays(result, lambda array: array.to(like.device), groups=True)


def solve(lib: Library, problem: Problem, *data: Array) -> Any:
    """Solve a problem. `data` are its arrays that may be traced, or None; the first gives the device."""
    if lib.is_traced(data):
        import keyfold.torch  # registers the custom ops; Dynamo runs an import for real while it traces

        return keyfold.torch.solve(problem, data)
    return execute(lib, problem, data[0])
