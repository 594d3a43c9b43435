"""Reduction by key into a new array, and its inverse."""

import math
from typing import Any

from keyfold.arrays import Array, Library
from keyfold.arrays.layout import replace_axis
from keyfold.arrays.lazy import any_lazy, lazy_library
from keyfold.core.dispatch import solve
from keyfold.core.dtypes import (
    BOOL,
    COMPLEX64,
    FLOAT32,
    INT64,
    UINT64,
    DType,
    common_type,
    is_lossless,
    keeps_kind,
)
from keyfold.core.problem import Fresh, Scatter, Take
from keyfold.core.reductions import AGGREGATIONS, REDUCTIONS
from keyfold.ops.arguments import (
    check_choice,
    check_defined,
    check_exact,
    check_flat,
    flattened,
    is_literal,
    pick_library,
    read_data,
    read_dim,
    read_index,
    read_keys,
    read_scalar,
    repeated,
    with_default_size,
)
from keyfold.prepared.calls import prepared


@prepared
def aggregate(
    src: Any,
    index: Any,
    reduce: str = "sum",
    *,
    size: int | None = None,
    dim: int = 0,
    fill: Any = None,
    gather: Any = None,
    weights: Any = None,
    ignore_index: int | None = None,
    nan: str = "propagate",
    dtype: Any = None,
    return_arg: bool = False,
    exact: bool = False,
    invalid: str = "raise",
) -> Any:
    """`out[k] = reduce(weights[j] * src[gather[j]] for j where index[j] == k)`, along `dim`.

    `reduce` is "sum", "prod", "mean", "amin", "amax" or "logsumexp". `size` defaults to the largest index
    plus one, and an empty group gives `fill`. `nan="omit"` leaves NaN terms out. `return_arg` (amin, amax)
    also returns the position of the first winning term, -1 for an empty group. With `exact`, a sum or mean
    is correctly rounded, and so has the same bits in any order and on any device.
    """
    options = fill, gather, weights, ignore_index, nan, dtype, return_arg, exact, invalid
    lib, lazy, problem = describe(src, index, reduce, size, dim, *options)
    return lib.solve(problem) if lazy else solve(lib, problem, problem.src, problem.weights)


def describe(
    src: Any,
    index: Any,
    reduce: str,
    size: int | None,
    dim: int = 0,
    fill: Any = None,
    gather: Any = None,
    weights: Any = None,
    ignore_index: int | None = None,
    nan: str = "propagate",
    dtype: Any = None,
    return_arg: bool = False,
    exact: bool = False,
    invalid: str = "raise",
) -> tuple[Any, bool, Scatter]:
    """For a call of `aggregate`: its library, whether that is lazy, and the problem."""
    check_choice(reduce, "reduce", AGGREGATIONS)
    check_choice(nan, "nan", ("propagate", "omit"))
    check_exact(exact, reduce)
    if return_arg and not REDUCTIONS[reduce].picks:
        raise ValueError(f"return_arg needs reduce='amin' or 'amax', got {reduce!r}")
    lib, like = pick_library(src, index, weights, gather)
    lazy = any_lazy(src, index, weights) and lazy_library("size", size, gather=gather, return_arg=return_arg)
    lib = lazy or lib
    result = None if dtype is None else lib.parse_dtype(dtype)
    src = _read_src(lib, src, like, result)
    dim = read_dim(dim, src.ndim)
    rows = src.shape[dim] if src.ndim else None
    sources = None
    if gather is not None:
        if rows is None:
            raise ValueError("gather needs a src with at least one axis")
        sources = read_index(lib, gather, "gather", src, rows, invalid)
        check_flat(sources)
        sources.exact = bool(exact)
    entries = rows if sources is None else sources.shape[0]
    keys = read_keys(lib, index, src, size, invalid, ignore_index, entries)
    keys.exact = bool(exact)
    if rows is None:
        src = repeated(lib, src, keys.shape, exact)
    if weights is not None and not is_literal(weights):
        weights = lib.adopt(weights, "weights", src)
    result = result or _default_type(lib, reduce, lib.dtype_of(src), weights, src)
    if weights is not None:
        weights = _read_weights(lib, weights, src, dim, keys.shape[0], result)
    _check_types(lib, reduce, result, src, weights)
    fill = read_scalar(_default_fill(reduce, result, nan) if fill is None else fill, "fill", result)
    if size is None:
        keys = with_default_size(lib, keys, index)
    target = Fresh(replace_axis(src.shape, dim, keys.size), result, fill)
    return (
        lib,
        bool(lazy),
        Scatter(target, dim, keys, src, reduce, False, False, sources, weights, nan == "omit", return_arg),
    )


@prepared
def take(
    input: Any,
    index: Any,
    *,
    dim: int = 0,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """The rows of `input` that `index` names along `dim`, and zeros for a dropped entry.

    The axes of `index` take the place of `dim`. `exact` is for the sums in the gradient.
    """
    lib, like = pick_library(input, index)
    src = lib.adopt(input, "input", like)
    lib.dtype_of(src)
    if not src.ndim:
        raise ValueError("input must have at least one axis")
    dim = read_dim(dim, src.ndim)
    keys = read_index(lib, index, "index", src, src.shape[dim], invalid, ignore_index)
    keys.exact = bool(exact)
    if keys is index or len(keys.shape) == 1:
        return solve(lib, Take(src, dim, keys), src)
    out = solve(lib, Take(src, dim, flattened(keys)), src)
    return out.reshape((*src.shape[:dim], *keys.shape, *src.shape[dim + 1 :]))


def _read_src(lib: Library, value: Any, like: Array, result: DType | None) -> Array:
    if result is not None and is_literal(value):
        return read_data(lib, value, "src", like, result)
    if type(value) is float:
        return lib.scalar(like, value, lib.default_float())
    return lib.adopt(value, "src", like)


def _default_type(lib: Library, reduce: str, src: DType, weights: Any, like: Array) -> DType:
    facts = REDUCTIONS[reduce]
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


def _default_fill(reduce: str, result: DType, nan: str) -> float:
    facts = REDUCTIONS[reduce]
    has_no_value = facts.selects or facts.divides  # of no terms, so that 0 would pass for one of the data
    return math.nan if nan == "omit" and result.inexact and has_no_value else facts.fill


def _read_weights(lib: Library, value: Any, src: Array, dim: int, entries: int, result: DType) -> Array:
    """Weights with the rank of `src`. 1-D ones lie along `dim`; others gain trailing axes."""
    if is_literal(value) and result.inexact:
        value = read_data(lib, value, "weights", src, FLOAT32 if result.itemsize < 4 else result)
    elif is_literal(value) and (result is UINT64 or not entries):  # they would be read as another kind
        value = read_data(lib, value, "weights", src, result)
    weights = lib.adopt(value, "weights", src)
    given = tuple(weights.shape)
    shape = (1,) * dim + given if len(given) == 1 else given
    shape += (1,) * (src.ndim - len(shape))
    terms = replace_axis(src.shape, dim, entries)
    fits = len(shape) == len(terms) and all(
        have in (1, need) for have, need in zip(shape, terms, strict=True)
    )
    if not fits or (given and shape[dim] != entries):
        raise ValueError(f"weights of shape {given} do not match terms of shape {terms} along dim {dim}")
    if len(given) == len(shape):
        return weights
    before = (None,) * (dim if len(given) == 1 else 0)  # one of Dask's modes has no `reshape`
    return weights[(*before, *[slice(None)] * len(given), *[None] * (len(shape) - len(given) - len(before)))]


def _check_types(lib: Library, reduce: str, result: DType, src: Array, weights: Array) -> None:
    check_defined(reduce, result)
    facts = REDUCTIONS[reduce]
    if facts.needs_floats and not result.inexact:
        raise TypeError(f"reduce={reduce!r} needs a floating dtype, got {result}")
    for name, array in (("src", src), ("weights", weights)):
        given = result if array is None else lib.dtype_of(array)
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
