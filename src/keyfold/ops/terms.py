"""The values and weights of a call that makes a new array: their types, shapes and gaps."""

import functools
import math
from dataclasses import replace
from typing import Any

from keyfold.arrays import Array, Library, Shape, foreign, is_array, missing
from keyfold.core import statistics
from keyfold.core.dispatch import solve
from keyfold.core.dtypes import (
    BOOL,
    COMPLEX64,
    FLOAT32,
    INT64,
    UINT8,
    UINT64,
    DType,
    common_type,
    is_lossless,
    keeps_kind,
)
from keyfold.core.problem import Index, Problem, Ravel, Scatter, Take, indices_of, own_index
from keyfold.core.reductions import REDUCTIONS
from keyfold.ops.arguments import check_defined, is_literal, read_data


def read_values(
    lib: Library, value: Any, name: str, like: Array, result: DType | None
) -> tuple[Array, Array]:
    """An array, and which of its entries are null or masked, or None."""
    if result is not None and is_literal(value):
        return read_data(lib, value, name, like, result), None
    if type(value) is float:
        return lib.scalar(like, value, lib.default_float()), None
    try:
        return lib.adopt(value, name, like), None
    except foreign.HasGaps:
        values, gaps = missing.read(value, name)
    return lib.adopt(values, name, like), lib.adopt(gaps, name, like)


def without_gaps(lib: Library, problems: list[Scatter], src_gaps: Array, weight_gaps: Array) -> list[Scatter]:
    """The problems with an index that drops each term whose value or weight is missing."""

    def solved(step: Problem) -> Any:
        return solve(lib, step, getattr(step, "src", None))

    dim, index, gather = problems[0].dim, problems[0].index, problems[0].gather
    if src_gaps is not None and gather:
        src_gaps = solved(Take(src_gaps, dim, replace(gather, invalid="skip")))
    gaps = functools.reduce(lib.xp.logical_or, [each for each in (src_gaps, weight_gaps) if each is not None])
    if math.prod(gaps.shape) == gaps.shape[dim] == index.entries():
        if any(each.invalid != "skip" for each in indices_of(problems[0])):  # a gap would hide a bad value
            solved(Ravel(indices_of(problems[0])))
        keys = solved(Ravel((index, own_index(lib.reinterpret(gaps.reshape(-1), UINT8), 1))))
    else:  # each fiber drops its own
        problems = [statistics.with_terms(solved, each) for each in problems]
        keys = statistics.along(solved(Ravel((problems[0].index,))), dim, gaps.ndim)
        keys = lib.broadcast(lib.xp.where(gaps, -1, keys), problems[0].src.shape)
    index = Index(keys, index.size, index.name, keys.shape, "skip", -1, exact=index.exact)
    return [replace(each, index=index) for each in problems]


def with_one_axis(lib: Library, array: Array, dim: int, entries: Shape) -> Array:
    """The axes that an index of the shape `entries` covers, as one."""
    if array is None or len(entries) == 1:
        return array
    before, own, after = (
        array.shape[:dim],
        array.shape[dim : dim + len(entries)],
        array.shape[dim + len(entries) :],
    )
    if math.prod(own) == 1:
        return array.reshape((*before, 1, *after))
    return lib.broadcast(array, (*before, *entries, *after)).reshape((*before, math.prod(entries), *after))


def default_type(lib: Library, reduce: str, src: DType, weights: Any, like: Array) -> DType:
    facts = REDUCTIONS[reduce]
    if facts.counts:
        return INT64
    term = src if weights is None else _product_type(lib, src, _weights_type(lib, weights, src, like))
    if term.inexact or (facts.selects and (weights is None or term is BOOL)):
        return term
    return lib.default_float() if facts.divides or facts.needs_floats else lib.sum_type(term)


def _weights_type(lib: Library, weights: Any, src: DType, like: Array) -> DType:
    """Python's numbers have a kind, but take their precision from `src`."""
    if not is_literal(weights):
        return lib.dtype_of(weights)
    try:
        given = lib.adopt(weights, "weights", like)
    except TypeError:  # too long for a machine type, or no number, which reading them will report
        return src
    kind = lib.dtype_of(given).kind if 0 not in given.shape else "b"
    if kind == "c":
        return COMPLEX64 if src.inexact else _product_type(lib, lib.default_float(), COMPLEX64)
    if src.inexact or kind == "b" or (src is UINT64 and kind != "f"):
        return src
    return lib.default_float() if kind == "f" else INT64


def _product_type(lib: Library, src: DType, weights: DType) -> DType:
    if src.inexact != weights.inexact:  # as in the library, no integer asks for more than its default float
        real = lib.default_float()
        src, weights = (each if each.inexact or is_lossless(each, real) else real for each in (src, weights))
    dtype = common_type(src, weights)
    if dtype is None:
        raise TypeError(f"no type holds both src of type {src} and weights of type {weights}; pass dtype=")
    return dtype


def default_fill(reduce: str, result: DType, omits: bool) -> float:
    facts = REDUCTIONS[reduce]
    has_no_value = facts.selects or facts.divides  # of no terms, so that 0 would pass for one of the data
    return math.nan if omits and result.inexact and has_no_value else facts.fill


def read_weights(lib: Library, value: Any, src: Array, entries: Shape, result: DType) -> Array:
    if is_literal(value) and result.inexact:
        value = read_data(lib, value, "weights", src, FLOAT32 if result.itemsize < 4 else result)
    elif is_literal(value) and (result is UINT64 or 0 in entries):  # they would be read as another kind
        value = read_data(lib, value, "weights", src, result)
    return lib.adopt(value, "weights", src)


def lined_up(weights: Array, src: Array, dim: int, entries: Shape) -> Array:
    """With the rank of `src`. Weights of the index's rank lie where it does; others gain trailing axes."""
    given, stop = tuple(weights.shape), dim + len(entries)
    before = dim if len(given) == len(entries) else 0
    shape = (1,) * before + given
    shape += (1,) * (src.ndim - len(shape))
    terms = (*src.shape[:dim], *entries, *src.shape[stop:])
    fits = len(shape) == len(terms) and all(
        have in (1, need) for have, need in zip(shape, terms, strict=True)
    )
    if not fits or (given and len(entries) == 1 and shape[dim] != entries[0]):
        raise ValueError(f"weights of shape {given} do not match terms of shape {terms} along dim {dim}")
    if len(given) == len(shape):
        return weights
    if is_array(weights):
        return weights.reshape(shape)
    # One of Dask's modes has no `reshape`.
    return weights[
        (*[None] * before, *[slice(None)] * len(given), *[None] * (len(shape) - len(given) - before))
    ]


def check_types(lib: Library, reduce: str, result: DType, src: Array, weights: Array) -> None:
    check_defined(reduce, result)
    facts = REDUCTIONS[reduce]
    if facts.needs_floats and not result.inexact:
        raise TypeError(f"reduce={reduce!r} needs a floating dtype, got {result}")
    if facts.counts and result is BOOL:
        raise TypeError("reduce='count' needs a dtype of numbers, got bool")
    for name, array in (("src", src), ("weights", weights)):
        given = result if array is None or facts.counts else lib.dtype_of(array)
        # An integer sum or product wraps alike whether its terms wrap first or not. No other result does.
        if result.kind in "iu" and facts.wraps:
            fits = not given.inexact
        else:
            fits = (
                keeps_kind(given, result)
                if result.inexact or name == "weights"
                else is_lossless(given, result)
            )
        if not fits:
            raise TypeError(
                f"{name} of type {given} would be cut to fit a result of {result}; pass a wider dtype="
            )
