"""Turns each problem into a spec and its buffers, allocating the results."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from keyfold.arrays import Array, Library, ndarrays
from keyfold.core.axes import Axes, around, merge_axes
from keyfold.core.dtypes import FLOAT64, INT64, position_type
from keyfold.core.problem import Cumsum, Dots, Fresh, Histogram, Index, Scatter, Take, held_array, keys_of
from keyfold.core.reductions import REDUCTIONS, fill_is_identity, on_type, term_type
from keyfold.core.spec import Buffers, GroupsSpec, IndexSpec, Operand, Spec, Statistic, dense, flat
from keyfold.groups import Groups

Lowered: TypeAlias = tuple[Spec, list[Buffers]]  # several if an axis is looped over
_BLANK_RATIO = 1024  # outputs a term, from which most pages are never written


def new_output(lib: Library, like: Array, target: Fresh, terms: int) -> tuple[Array, bool]:
    """A new output, and whether it is zeroed: NumPy's zeros take no memory until a page is written."""
    is_sparse = lib.device_type(like) == "numpy" and math.prod(target.shape) > _BLANK_RATIO * (terms + 1)
    if is_sparse and lib.bits(_constant(target.fill), target.dtype) == (0, 0):
        return lib.step(ndarrays.zeros, target.shape, target.dtype), True
    return lib.empty(like, target.shape, target.dtype), False


def _constant(fill: complex) -> complex:
    return int(fill) if isinstance(fill, int) else fill  # a recording must not take it for a length


def scatter(lib: Library, problem: Scatter, out: Array, arg: Array, zeroed: bool = False) -> Lowered:
    index, gather, target, weights = problem.index, problem.gather, problem.target, problem.weights
    groups = index.values if isinstance(index.values, Groups) else None
    fresh, indices = type(target) is Fresh, () if groups else (index.values,)
    base, fill = (problem.beside, _constant(target.fill)) if fresh else (target, 0)
    arrays = out, problem.src, held_array(index), base, weights
    axes = merge_axes(problem.dim, *(lib.layout(each) for each in arrays if each is not None))
    order = None if groups is None or groups._order is None else lib.dtype_of(groups._order)
    rows = gather and keys_of(gather)
    reduce = on_type(problem.reduce, lib.dtype_of(out))

    def operand(array: Array) -> Any:
        return None if array is None else axes.operand(lib.layout(array))

    spec = _spec(
        "scatter",
        lib,
        axes,
        [(index, flat(order or INT64) if groups else operand(index.values))],
        gather and (gather, operand(rows)),
        out=operand(out),
        src=operand(problem.src),
        weights=operand(weights),
        base=operand(base),
        groups=groups and GroupsSpec(groups.size, order),
        gather_is_groups=isinstance(gather and gather.values, Groups),
        reduce=reduce,
        include_self=problem.include_self,
        in_place=problem.in_place,
        fill=lib.bits(fill, target.dtype) if fresh else (0, 0),
        fill_is_identity=fresh and fill_is_identity(reduce, fill),
        omit_nan=problem.omit_nan and lib.dtype_of(out).inexact,
        return_arg=problem.return_arg,
        exact=arg is not None and not problem.return_arg,
        dim_leads=all(axis > problem.dim for axis in axes.batch + axes.column),
        zeroed=zeroed,
        ddof=_ddof(problem),
        q=problem.parameter if problem.parameter and REDUCTIONS[reduce].ranks else 0,
    )
    if problem.beside is not None:
        is_first = spec.out.dtype.kind == "c"
        pair = spec.out.dtype if is_first else lib.dtype_of(problem.src)
        spec = replace(spec, term=pair, formula="shares" if is_first else "claims")
    if problem.unrounded:
        spec = replace(spec, term=FLOAT64)
    buffers = Buffers(lib, indices, out, problem.src, base, weights, arg, rows)
    if groups:
        buffers = buffers._replace(groups=groups, offsets=groups._offsets, order=groups._order)
    return spec, _slices(axes, buffers._replace(gather_groups=gather and gather.values))


def _ddof(problem: Scatter) -> int:
    return int(problem.parameter) if problem.parameter and REDUCTIONS[problem.reduce].deviates else 0


def summary(lib: Library, scatters: Sequence[Scatter]) -> Lowered:
    first, targets = scatters[0], [each.target for each in scatters]
    keys, src = keys_of(first.index), lib.dtype_of(first.src)
    outs = tuple(lib.empty(keys, target.shape, target.dtype) for target in targets)
    statistics = (
        Statistic(each.reduce, term_type(each.reduce, target.dtype, src), target.dtype)
        for each, target in zip(scatters, targets, strict=True)
    )
    spec = _of_keys(
        "summary",
        lib,
        [first.index],
        [keys],
        out=dense(targets[0].dtype),
        src=_rows(keys).operand(lib.layout(first.src)),
        statistics=tuple(statistics),
        fills=tuple(lib.bits(_constant(target.fill), target.dtype)[0] for target in targets),
        omit_nan=first.omit_nan and src.inexact,
        ddof=max(map(_ddof, scatters)),
    )
    return spec, [Buffers(lib, (keys,), src=first.src, outs=outs)]


def cumsum(lib: Library, problem: Cumsum, out: Array) -> Lowered:
    return _along_entries("cumsum", lib, problem, out, reverse=problem.reverse)


def take(lib: Library, problem: Take, out: Array) -> Lowered:
    return _along_entries("take", lib, problem, out)


def _along_entries(kind: str, lib: Library, problem: Take | Cumsum, out: Array, **fields: Any) -> Lowered:
    keys = keys_of(problem.index)
    layouts = [lib.layout(array) for array in (out, problem.src, keys)]
    axes = merge_axes(problem.dim, *layouts)
    to, src, values = map(axes.operand, layouts)
    spec = _spec(kind, lib, axes, [(problem.index, values)], out=to, src=src, **fields)
    return spec, _slices(axes, Buffers(lib, (keys,), out, problem.src))


def spread(lib: Library, problem: Take, formula: str, operands: Sequence[Array], out: Array) -> Lowered:
    """Every array but the index is dense."""
    keys, dim, axes = keys_of(problem.index), problem.dim, around(problem.dim, out.shape)
    width = axes.length(axes.column)

    def rows(array: Array) -> Operand:
        step = lib.dtype_of(array).itemsize
        return Operand(lib.dtype_of(array), array.shape[dim] * width * step, width * step, step)

    values = axes.operand(lib.layout(keys))
    arrays = dict(zip(("weights", "base"), operands, strict=False), out=out, src=problem.src)
    fields = {name: rows(array) for name, array in arrays.items()}
    spec = _spec("spread", lib, axes, [(problem.index, values)], formula=formula, **fields)
    return spec, [Buffers(lib, (keys,), **arrays)]


def dots(lib: Library, problem: Dots) -> Lowered:
    index, gather = problem.index, problem.gather
    keys, rows, heads = keys_of(index), gather and keys_of(gather), problem.left.shape[1]
    out = lib.empty(keys, (index.entries(), heads), problem.dtype)
    axes = Axes(problem.left.shape, [1], 0, [2])
    spec = _spec(
        "dots",
        lib,
        axes,
        [(index, axes.operand(lib.layout(keys)))],
        gather and (gather, axes.operand(lib.layout(rows))),
        out=Operand(problem.dtype, problem.dtype.itemsize, heads * problem.dtype.itemsize),
        src=axes.operand(lib.layout(problem.left)),
        weights=axes.operand(lib.layout(problem.right)),
    )
    return spec, [Buffers(lib, (keys,), out, problem.left, weights=problem.right, gather=rows)]


def histogram(lib: Library, problem: Histogram, measures: bool = False, unsure: Array = None) -> Lowered:
    """Its arrays are `([batch,] entries)`, and its result is `([batch,] bins)`."""
    bins, weights = math.prod([index.size for index in problem.inputs]), problem.weights
    keys = tuple(map(keys_of, problem.inputs))
    shape = keys[0].shape
    out, zeroed = new_output(lib, keys[0], Fresh((*shape[:-1], bins), problem.dtype, 0), math.prod(shape))
    src = None if weights is None else _rows(weights).operand(lib.layout(weights))
    options = {
        "out": dense(problem.dtype, bins),
        "src": src,
        "measures": measures,
        "zeroed": zeroed,
        "exact": unsure is not None,
    }
    return _of_keys("histogram", lib, problem.inputs, keys, fill_is_identity=True, **options), [
        Buffers(lib, keys, out, weights, arg=unsure)
    ]


def ravel(lib: Library, indices: Sequence[Index]) -> Lowered:
    keys = tuple(map(keys_of, indices))
    out = lib.empty(keys[0], keys[0].shape, INT64)
    return _of_keys("ravel", lib, indices, keys, out=dense(INT64)), [Buffers(lib, keys, out)]


def group(lib: Library, index: Index) -> Lowered:
    keys = keys_of(index)
    dtype = position_type(keys.shape[0], index.size)
    out, order = (lib.empty(keys, keys.shape, dtype) for _ in range(2))
    buffers = Buffers(lib, (keys,), out, offsets=lib.empty(keys, (index.size + 1,), INT64), order=order)
    return _of_keys("group", lib, [index], (keys,), out=dense(dtype)), [buffers]


def extent(lib: Library, index: Index) -> Lowered:
    keys = (keys_of(index),)
    return _of_keys("extent", lib, [index], keys, out=dense(INT64)), [Buffers(lib, keys)]


def _rows(array: Array) -> Axes:
    return Axes(array.shape, [0] * (array.ndim - 1), array.ndim - 1, [])


def _of_keys(kind: str, lib: Library, indices: Sequence[Index], keys: Sequence[Array], **fields: Any) -> Spec:
    axes = _rows(keys[0])
    operands = [axes.operand(lib.layout(array)) for array in keys]
    return _spec(kind, lib, axes, list(zip(indices, operands, strict=True)), **fields)


def _spec(
    kind: str,
    lib: Library,
    axes: Axes,
    indices: list[tuple[Index, Operand]],
    gather: Any = None,
    **fields: Any,
) -> Spec:
    first = indices[0][0]
    like = held_array(first)
    entries = first.entries(axes.entry) if like is not first.values or 0 not in like.shape else 0
    given = [each.dtype for each in (fields.get("src") or fields["out"], fields.get("weights")) if each]
    return Spec(
        kind,
        lib.device_of(like),
        axes.length(axes.batch),
        entries,
        axes.length(axes.column),
        tuple(_index(*each) for each in indices),
        math.prod([index.size for index, _ in indices]),
        term=term_type(fields.get("reduce", "sum"), fields["out"].dtype, *given),
        waits=any(lib.may_wait(like, each[0].invalid) for each in (*indices, gather) if each),
        gather=gather and _index(*gather),
        **fields,
    )


def _index(index: Index, operand: Operand) -> IndexSpec:
    if isinstance(index.values, Groups):  # its keys mark an entry that is in no group
        return IndexSpec(operand, index.size, False, -1)
    return IndexSpec(operand, index.size, index.invalid != "skip", index.ignore, index.wrap, index.ascends)


def _slices(axes: Axes, whole: Buffers) -> list[Buffers]:
    def cut(array: Array, place: tuple[int, ...]) -> Array:
        if array is None or array.ndim == 1:
            return array
        where = [slice(None)] * array.ndim
        for axis, position in zip(axes.spare, place, strict=True):
            if array.shape[axis] > 1:
                where[axis] = slice(position, position + 1)
        return array[tuple(where)]

    def sliced(place: tuple[int, ...]) -> Buffers:
        arrays = {name: cut(getattr(whole, name), place) for name in ("out", "src", "base", "weights", "arg")}
        return whole._replace(indices=tuple(cut(each, place) for each in whole.indices), **arrays)

    places = itertools.product(*(range(axes.shape[axis]) for axis in axes.spare))
    return list(map(sliced, places)) if axes.spare else [whole]
