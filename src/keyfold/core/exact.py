"""Exact sums on any back end: outputs of an ordinary pass are made again from sums of integers.

A back end that `has_shortcuts` leaves NaN wherever it is unsure, and sets the flag `unsure`. Then only
those outputs are made again.
"""

import math
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from keyfold.arrays import Array, library, moved
from keyfold.core import states
from keyfold.core.dtypes import BFLOAT16, BOOL, INT16, INT64
from keyfold.core.errors import diagnose
from keyfold.core.problem import (
    Dots,
    Fresh,
    Histogram,
    Index,
    Ravel,
    Scatter,
    Solver,
    Take,
    keys_of,
    own_index,
)

_BLOCK_TERMS = 1 << 20  # that are taken apart at a time, each into some ten int64; or one column, if more
_COPY_RATIO = 4  # outputs for each element of an index, up to which copying all costs less than sorting


def _along(array: Array, dim: int) -> Array:
    return library(array).xp.moveaxis(array, dim, 0)


def _flat_keys(solve: Solver, index: Index, dim: int) -> Array:
    """The output of each entry, or -1. For an index of elements both are counted flat, with `dim` first."""
    if not index.is_elementwise:
        return solve(Ravel((replace(index, ascends=False),)))
    values, lib = _along(index.values, dim), library(index.values)
    fibers = math.prod(values.shape[1:])
    keys = solve(Ravel((replace(index, values=values.reshape(-1)),)))
    return lib.xp.where(keys < 0, -1, keys * fibers + lib.arange(keys, len(keys)) % max(fibers, 1))


@np.errstate(all="ignore")
def mended(solve: Solver, problem: Scatter, out: Array, unsure: Array) -> Array:
    """`out`, the result of an ordinary pass that has checked the problem, with exact values.

    All are made again if `unsure` is None; and otherwise, if it is true, those that are not finite.
    """
    lib, dim, elementwise = library(out), problem.dim, problem.index.is_elementwise
    xp, view = lib.xp, _along(out, dim)
    if 0 in out.shape or (unsure is not None and not unsure):
        return out
    keys = _flat_keys(solve, replace(problem.index, invalid="skip"), dim)
    rows: Any = problem.gather and _flat_keys(solve, replace(problem.gather, invalid="skip"), 0)
    wanted = keys >= 0 if rows is None else (keys >= 0) & (rows >= 0)
    if unsure is not None:
        marked = ~xp.isfinite(view)
        marked = marked.reshape(-1) if elementwise else marked.reshape(len(view), -1).any(1)
        wanted &= solve(Take(marked, 0, own_index(keys, len(marked))))
    (entries,) = xp.where(wanted)
    outputs, keys = xp.unique(keys[entries], return_inverse=True)
    if not len(entries):
        return out

    def picked(array: Array, places: Array, columns: slice) -> Array:
        """Rows of an array, with `dim` first and one axis of fibers."""
        array = _along(array, dim)
        array = lib.broadcast(array, (array.shape[0], *view.shape[1:]))
        if elementwise:
            where = xp.unravel_index(places % math.prod(array.shape), array.shape)
        else:
            where = places[:, None] % len(array), *_fibers(view, columns)
        return moved(itemgetter(where), array).reshape(len(places), -1)

    step = max(_BLOCK_TERMS // len(entries), 1)
    for start in range(0, 1 if elementwise else math.prod(view.shape[1:]), step):
        columns = slice(start, start + step)
        first, dtype = picked(out, outputs, columns), lib.dtype_of(out)
        terms = Scatter(
            Fresh(first.shape, dtype, 0),
            0,
            own_index(keys, len(outputs), exact=True),
            picked(problem.src, entries if rows is None else rows[entries], columns),
            problem.reduce,
            weights=None if problem.weights is None else picked(problem.weights, entries, columns),
            omit_nan=problem.omit_nan,
        )
        batches, counts = [terms], states.counts_of(solve, terms)
        if problem.include_self:
            each = own_index(lib.arange(keys, len(outputs)), len(outputs))
            batches.append(
                replace(terms, index=each, src=picked(problem.target, outputs, columns), weights=None)
            )
        made = states.exactly_rounded(*states.exact_sums(solve, batches), counts + len(batches) - 1, terms)
        made = xp.where((counts > 0) if unsure is None else (counts > 0) & ~xp.isfinite(first), made, first)
        if elementwise:
            view[xp.unravel_index(outputs, view.shape)] = made[:, 0]
        else:
            view[(outputs[:, None], *_fibers(view, columns))] = made
    return out


def _fibers(view: Array, columns: slice) -> tuple[Array, ...]:
    """Where some of the fibers lie, along each axis but the first."""
    lib = library(view)
    numbers = lib.arange(view, math.prod(view.shape[1:]))[columns]
    return tuple(lib.xp.unravel_index(numbers, view.shape[1:])) if view.ndim > 1 else ()


def hits_few(problem: Scatter) -> bool:
    """Whether the terms miss so many outputs that these are not worth copying."""
    index = problem.index
    most = index.entries(problem.dim) * (_COPY_RATIO if index.is_elementwise else 1)
    return index.size > most and 0 not in problem.src.shape


def in_place(solve: Solver, problem: Scatter) -> None:
    """Nothing is written until all is known, since the old values may be needed twice."""
    target: Array = problem.target
    dim, index = problem.dim, problem.index
    lib = library(target)
    if not hits_few(problem):
        made = solve(replace(problem, in_place=False))
        if lib.dtype_of(made) is BFLOAT16:  # which NumPy would copy number by number
            target, made = lib.reinterpret(target, INT16), lib.reinterpret(made, INT16)
        target[...] = made
        return
    try:
        outputs, keys = distinct(_flat_keys(solve, index, dim))
        own = replace(own_index(keys, len(outputs), exact=True), ascends=index.ascends)
        if index.is_elementwise:
            view, src = _along(target, dim), _along(problem.src, dim).reshape(-1)
            where = lib.xp.unravel_index(outputs, view.shape)
            view[where] = solve(
                replace(problem, target=view[where], dim=0, index=own, src=src, in_place=False)
            )
            return
        rows = own_index(outputs, index.size)
        made = solve(replace(problem, target=solve(Take(target, dim, rows)), index=own, in_place=False))
    except (IndexError, ValueError):  # which would tell of another index than the caller's
        raise diagnose(problem) from None
    solve(Scatter(target, dim, rows, made, "replace", False, True))


def distinct(keys: Array) -> tuple[Array, Array]:
    """The keys that occur, and the place of each entry's among them. -1 stays as it is."""
    found, places = library(keys).xp.unique(keys, return_inverse=True)
    return (found[1:], places - 1) if len(found) and found[0] < 0 else (found, places)


def as_scatter(solve: Solver, problem: Histogram, bins: int) -> Scatter:
    """Of a histogram whose arrays are `([batch,] entries)`, into its flattened table."""
    shape, lib = problem.weights.shape, library(problem.weights)
    inputs = [replace(index, values=_integers(keys_of(index)).reshape(-1)) for index in problem.inputs]
    keys = solve(Ravel(tuple([replace(inputs[0], size=bins)] if problem.grows else inputs))).reshape(shape)
    batch = math.prod(shape[:-1])
    keys = lib.xp.where(keys < 0, -1, keys + bins * lib.arange(keys, batch).reshape(*shape[:-1], 1)).reshape(
        -1
    )
    target = Fresh((batch * bins,), problem.dtype, 0)
    return Scatter(
        target, 0, own_index(keys, batch * bins, exact=True), problem.weights.reshape(-1), "sum", False
    )


def _integers(keys: Array) -> Array:
    lib = library(keys)
    return lib.cast(keys, INT64) if lib.dtype_of(keys) is BOOL else keys


def mended_table(solve: Solver, problem: Histogram, table: Array, unsure: Array) -> Array:
    if 0 in table.shape or (unsure is not None and not unsure):
        return table
    checked = replace(problem, inputs=tuple(replace(index, invalid="skip") for index in problem.inputs))
    return mended(solve, as_scatter(solve, checked, table.shape[-1]), table.reshape(-1), unsure).reshape(
        table.shape
    )


def dots(solve: Solver, problem: Dots) -> Array:
    """Each is a sum along a row, with the other row as its weights. The indices are checked already."""
    lib, (_, heads, width) = library(problem.left), problem.left.shape
    keys = _flat_keys(solve, problem.index, 0)
    rows = _flat_keys(solve, problem.gather, 0) if problem.gather else lib.arange(keys, len(keys))
    keys, rows = lib.xp.where(rows < 0, -1, keys), lib.xp.where(keys < 0, -1, rows)
    out, step = (
        lib.empty(keys, (len(keys), heads), problem.dtype),
        max(_BLOCK_TERMS // max(heads * width, 1), 1),
    )
    every = own_index(lib.full(keys, (width,), 0, INT64), 1, exact=True)
    for start in range(0, len(keys), step):
        pairs = (problem.left, keys), (problem.right, rows)
        left, right = (
            solve(Take(array, 0, own_index(index[start : start + step], len(array))))
            for array, index in pairs
        )
        target = Fresh((len(left), heads, 1), problem.dtype, 0)
        out[start : start + step] = solve(Scatter(target, 2, every, left, "sum", False, weights=right))[
            ..., 0
        ]
    return out
