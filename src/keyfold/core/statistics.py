"""Statistics made of other problems: all on devices, and `count`, `first` and `last` of rows on the CPU."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from keyfold.arrays import Array, library, moved
from keyfold.arrays.layout import replace_axis
from keyfold.core import quantiles
from keyfold.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType, integer_like, position_type
from keyfold.core.problem import (
    Cumsum,
    Fresh,
    Group,
    Index,
    Ravel,
    Scatter,
    Solver,
    Take,
    keys_of,
    own_index,
)
from keyfold.core.reductions import REDUCTIONS, accumulator_type, on_type, term_type
from keyfold.groups import Groups


def result_of(problem: Scatter) -> DType:
    target = problem.target
    return target.dtype if type(target) is Fresh else library(target).dtype_of(target)


def term_of(problem: Scatter) -> DType:
    lib, result = library(problem.src), result_of(problem)
    given = (lib.dtype_of(each) for each in (problem.src, problem.weights) if each is not None)
    return term_type(on_type(problem.reduce, result), result, *given)


def along(array: Array, dim: int, rank: int) -> Array:
    """A 1-D array laid along `dim` of `rank` axes; any other has them all already."""
    return array if array.ndim == rank else array.reshape(replace_axis((1,) * rank, dim, array.shape[0]))


def reduced(solve: Solver, problem: Scatter, reduce: str, dtype: DType, fill: complex, **changes: Any) -> Any:
    """Another reduction by the problem's index, which is not exact."""
    problem = replace(replace(problem, reduce=reduce, include_self=False, return_arg=False), **changes)
    target = Fresh(replace_axis(problem.src.shape, problem.dim, problem.index.size), dtype, fill)
    return solve(replace(problem, target=target, index=replace(problem.index, exact=False)))


@np.errstate(all="ignore")
def with_terms(solve: Solver, problem: Scatter) -> Scatter:
    """The problem with its terms stored, and so without `gather` and weights."""
    lib, src, index, weights = library(problem.src), problem.src, problem.index, problem.weights
    if gather := problem.gather:
        index = own_index(solve(Ravel((index, gather))) // max(gather.size, 1), index.size, index.exact)
        src = solve(Take(src, problem.dim, replace(gather, invalid="skip")))
    if weights is not None:
        term = term_of(problem)
        src = lib.cast(src, term) * lib.cast(weights, term)
    return replace(problem, src=src, index=index, gather=None, weights=None)


def _filled(problem: Scatter, values: Array, is_hit: Array) -> Array:
    lib, target = library(values), problem.target
    values = lib.cast(values, target.dtype)
    return moved(partial(lib.xp.where, is_hit), values, lib.scalar(values, target.fill, target.dtype))


def ones(problem: Scatter) -> Array:
    """A mark for each entry of the index, of the rank of the terms."""
    lib, shape, dim = library(problem.src), problem.src.shape, problem.dim
    shape = shape if problem.index.is_elementwise else replace_axis((1,) * len(shape), dim, shape[dim])
    return lib.broadcast(lib.scalar(problem.src, True, BOOL), shape)


def counts(solve: Solver, problem: Scatter) -> Array:
    """The terms of each output, as int64, shaped to broadcast against the outputs."""
    if problem.omit_nan and term_of(problem).inexact:
        problem = with_terms(solve, problem)
        marks = problem.src == problem.src
    else:
        marks = ones(problem)
    return reduced(solve, problem, "sum", INT64, 0, src=marks, weights=None, omit_nan=False)


def count(solve: Solver, problem: Scatter) -> Array:
    lib, found, target = library(problem.src), counts(solve, problem), problem.target
    found = _filled(problem, found, found > 0) if target.fill else lib.cast(found, target.dtype)
    return found if found.shape == target.shape else lib.copy(lib.broadcast(found, target.shape))


def end(solve: Solver, problem: Scatter) -> Any:
    """`first` or `last`. Unless NaN is left out, it reads only the terms that it gives."""
    problem, how = with_terms(solve, problem), REDUCTIONS[problem.reduce].by_position
    lib, src, dim = library(problem.src), problem.src, problem.dim
    entries = src.shape[dim]
    nowhere, position = entries if how == "amin" else -1, position_type(entries)
    places, axis = lib.xp.arange(entries, dtype=getattr(lib.xp, position.name), device=src.device), 0
    if problem.omit_nan and lib.dtype_of(src).inexact:
        places, axis = lib.xp.where(src == src, along(places, dim, src.ndim), nowhere), dim
    elif problem.index.is_elementwise:
        places, axis = lib.broadcast(along(places, dim, src.ndim), src.shape), dim
    arg = reduced(solve, problem, how, position, nowhere, src=places, dim=axis, omit_nan=False)
    values, arg = solve(Take(src, dim, own_index(arg, entries))), along(arg, dim, src.ndim)
    out = _filled(problem, values, arg != nowhere)
    if not problem.return_arg:
        return out
    return out, lib.copy(lib.broadcast(lib.cast(lib.xp.where(arg == nowhere, -1, arg), INT64), out.shape))


def deviation(solve: Solver, problem: Scatter) -> Array:
    """`var` or `std`. Each group is first moved and scaled into [-1, 0], so single precision does."""
    problem, term = with_terms(solve, problem), term_of(problem)
    lib, checked = library(problem.src), replace(problem.index, invalid="skip")
    xp, src = lib.xp, lib.cast(problem.src, term)

    def of(terms: Array, reduce: str) -> Array:
        return reduced(solve, problem, reduce, term, math.nan, src=terms, index=checked)

    def spread(values: Array) -> Array:
        return solve(Take(values, problem.dim, checked))

    terms, top = counts(solve, problem), of(src, "amax")
    scale = xp.where((half := top / 2 - of(src, "amin") / 2) == 0, 1, half)
    shares = (src / 2 - spread(top / 2)) / spread(scale)
    shares -= spread(of(shares, "mean"))
    mean_square = (of(shares * shares, "mean") - of(shares, "mean") ** 2).clip(0, None)
    freedom = terms - int(problem.parameter or 0)
    root = (mean_square * (lib.cast(terms, term) / lib.cast(freedom, term))).sqrt() * 2 * half
    result = xp.where(freedom > 0, root if REDUCTIONS[problem.reduce].takes_root else root * root, math.nan)
    return _filled(problem, result, terms > 0)


def grouped(solve: Solver, index: Index) -> Index:
    """A 1-D index sorted once, for the several passes that will use it."""
    if isinstance(index.values, Groups):
        return index
    return Index(solve(Group(index)), index.size, index.name, (index.entries(),), "skip", exact=index.exact)


def in_runs(solve: Solver, problem: Scatter) -> Array:
    """The problem, by way of one whose terms are stored and whose index is a `Groups`."""
    problem = with_terms(solve, problem)
    lib, index, dim, target = library(problem.src), problem.index, problem.dim, problem.target
    if not index.is_elementwise:
        return solve(replace(problem, index=grouped(solve, index)))
    values, src = (lib.xp.moveaxis(each, dim, -1) for each in (index.values, problem.src))
    fibers, entries = math.prod(src.shape[:-1]), src.shape[-1]
    keys = solve(Ravel((replace(index, values=values.reshape(-1)),))).reshape(fibers, entries)
    keys = lib.xp.where(keys < 0, -1, keys + index.size * lib.arange(keys, fibers)[:, None]).reshape(-1)
    target = Fresh((fibers * index.size,), target.dtype, target.fill)
    flat = replace(problem, target=target, dim=0, index=own_index(keys, target.shape[0]), src=src.reshape(-1))
    return lib.copy(lib.xp.moveaxis(solve(flat).reshape(*src.shape[:-1], index.size), -1, dim))


def place_of_quantile(terms: Array, q: Any) -> tuple[Array, Array]:
    """Among so many sorted terms: the last at or before it, and the fraction of the way to the next."""
    lib = library(terms)
    position = lib.cast((terms - 1).clip(0, None), widest_float(terms)) * q
    return lib.cast(position, INT64), position - lib.xp.floor(position)


def widest_float(like: Array) -> DType:
    return FLOAT32 if library(like).device_type(like) == "npu" else FLOAT64


def quantile_by_sorting(solve: Solver, problem: Scatter) -> Array:
    """Sorts the terms, which puts NaN last, and then stably their keys."""
    lib, dim, groups = library(problem.src), problem.dim, problem.index.values
    xp, src, size = lib.xp, lib.cast(problem.src, term_of(problem)), problem.index.size
    keys = keys_of(problem.index)
    terms, everyone = (counts(solve, replace(problem, omit_nan=omits)) for omits in (True, False))
    # As integers, because a sort of floats tells neither the zeros apart nor, on every device, NaN's sign.
    bits = lib.reinterpret(xp.where(src == src, src, math.nan), integer_like(lib.dtype_of(src)))
    order = xp.where(bits < 0, bits ^ xp.iinfo(bits.dtype).max, bits).argsort(dim=dim)
    order = order.gather(dim, keys[order].argsort(dim=dim, stable=True))
    ascending = lib.cast(src.gather(dim, order), widest_float(src))
    starts = groups._offsets[lib.arange(keys, size).clip(None, groups.size)] - groups._offsets[0]
    lower, fraction = place_of_quantile(terms, problem.parameter)
    lower = lower + along(starts + (keys < 0).sum(), dim, src.ndim)
    pair = (solve(Take(ascending, dim, own_index(each, len(keys)))) for each in (lower, lower + 1))
    result = quantiles.RULES[problem.reduce](xp.where, *pair, fraction)
    if problem.omit_nan:
        return _filled(problem, result, terms > 0)
    return _filled(problem, xp.where(terms < everyone, math.nan, result), everyone > 0)


def cumsum_by_doubling(solve: Solver, problem: Cumsum) -> Array:
    """Sorts the entries, and adds to each the sum before it over a span that doubles."""
    lib, dim, result = library(problem.src), problem.dim, problem.dtype
    xp, term = lib.xp, term_type("sum", result, lib.dtype_of(problem.src))
    wide = (
        INT64
        if not term.inexact
        else term
        if lib.device_type(problem.src) == "npu"
        else accumulator_type("sum", term)
    )
    keys, order = solve(Ravel((problem.index,))).sort(stable=True)
    keys, order = (keys.flip(0), order.flip(0)) if problem.reverse else (keys, order)
    totals = lib.cast(problem.src, wide).movedim(dim, 0)[order]
    keys, span = along(keys, 0, totals.ndim), 1
    while span < len(keys):
        totals[span:] += xp.where(keys[span:] == keys[:-span], totals[:-span], 0)
        span *= 2
    out = lib.empty(totals, problem.src.shape, wide)
    out.movedim(dim, 0)[order] = xp.where(keys < 0, 0, totals)
    return lib.reinterpret(out, UINT64) if result is UINT64 else lib.cast(out, result)


def compact_cumsum(solve: Solver, problem: Cumsum) -> Array:
    """With only the keys that occur."""
    keys = solve(Ravel((problem.index,)))
    found, places = library(keys).xp.unique(keys, return_inverse=True)
    return solve(replace(problem, index=own_index(library(keys).xp.where(keys < 0, -1, places), len(found))))
