"""Reduction by key into a new array, its inverse, and softmax, which is made of the two."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np

from keyfold.arrays import Array, Library, ndarrays
from keyfold.dtypes import FLOAT32, DType, is_lossless, keeps_kind
from keyfold.groups import Groups
from keyfold.lazy import any_lazy, lazy_library
from keyfold.ops.arguments import (
    SCATTER_REDUCTIONS,
    check_choice,
    check_defined,
    check_flat,
    flattened,
    is_literal,
    pick_library,
    read_data,
    read_dim,
    read_index,
    read_length,
    read_scalar,
    replace_axis,
    with_default_size,
)
from keyfold.problem import Fresh, Index, Scatter, Take
from keyfold.reductions import REDUCTIONS
from keyfold.route import solve

_REDUCTIONS = (*SCATTER_REDUCTIONS, "logsumexp")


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
    invalid: str = "raise",
) -> Any:
    """`out[k] = reduce(weights[j] * src[gather[j]] for j where index[j] == k)`, along `dim`.

    `reduce` is "sum", "prod", "mean", "amin", "amax" or "logsumexp". `size` defaults to the largest index
    plus one, and an empty group gives `fill`. `nan="omit"` leaves NaN terms out. `return_arg` (amin, amax)
    also returns the position of the first winning term, -1 for an empty group.
    """
    check_choice(reduce, "reduce", _REDUCTIONS)
    check_choice(nan, "nan", ("propagate", "omit"))
    if return_arg and reduce not in ("amin", "amax"):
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
    entries = rows if sources is None else sources.shape[0]
    keys = _read_keys(lib, index, src, size, invalid, ignore_index, entries)
    if rows is None:
        src = lib.xp.broadcast_to(src, keys.shape)
    result = result or _default_type(lib, lib.dtype_of(src), reduce)
    if weights is not None:
        weights = _read_weights(lib, weights, src, dim, keys.shape[0], result)
    _check_types(lib, reduce, result, src, weights)
    fill = read_scalar(REDUCTIONS[reduce].fill if fill is None else fill, "fill", result)
    if size is None:
        keys = with_default_size(lib, keys, index)
    target = Fresh(replace_axis(src.shape, dim, keys.size), result, fill)
    problem = Scatter(
        target, dim, keys, src, reduce, False, False, sources, weights, nan == "omit", return_arg
    )
    return lazy.solve(problem) if lazy else solve(lib, problem, src, weights)


def take(
    input: Any, index: Any, *, dim: int = 0, ignore_index: int | None = None, invalid: str = "raise"
) -> Array:
    """The rows of `input` that `index` names along `dim`, and zeros for a dropped entry.

    The axes of `index` take the place of `dim`.
    """
    lib, like = pick_library(input, index)
    src = lib.adopt(input, "input", like)
    lib.dtype_of(src)
    if not src.ndim:
        raise ValueError("input must have at least one axis")
    dim = read_dim(dim, src.ndim)
    keys = read_index(lib, index, "index", src, src.shape[dim], invalid, ignore_index)
    out = solve(lib, Take(src, dim, flattened(keys)), src)
    return (
        out if len(keys.shape) == 1 else out.reshape((*src.shape[:dim], *keys.shape, *src.shape[dim + 1 :]))
    )


def softmax(
    src: Any, index: Any, *, size: int | None = None, dim: int = 0, log: bool = False, invalid: str = "raise"
) -> Array:
    """The softmax of `src`, or its logarithm, within each group along `dim`.

    A dropped entry gives 0, and -inf with `log`.
    """
    lib, like = pick_library(src, index)
    src = lib.adopt(src, "src", like)
    dtype = lib.dtype_of(src)
    if dtype.kind != "f":
        raise TypeError(f"src must be real and floating, got {dtype}")
    if not src.ndim:
        raise ValueError("src must have at least one axis")
    dim = read_dim(dim, src.ndim)
    keys = _read_keys(lib, index, src, size, invalid, None, src.shape[dim])
    if size is None:
        keys = with_default_size(lib, keys, index)
    wide = FLOAT32 if dtype.itemsize < 4 else dtype
    with np.errstate(all="ignore") if lib is ndarrays else nullcontext():
        return lib.cast(_softmax(lib, lib.cast(src, wide), keys, dim, log), dtype)


def _softmax(lib: Library, src: Array, keys: Index, dim: int, log: bool) -> Array:
    xp, dtype = lib.xp, lib.dtype_of(src)
    target = Fresh(replace_axis(src.shape, dim, keys.size), dtype, 0)
    checked = Index(keys.values, keys.size, keys.name, keys.shape, "skip")

    def reduced(terms: Array, index: Index, reduce: str) -> Array:
        return solve(lib, Scatter(target, dim, index, terms, reduce, False), terms)

    def spread(values: Array, dim: int = dim) -> Array:
        return solve(lib, Take(values, dim, checked), values)

    def over(spent: Array) -> dict[str, Array]:
        """Has a step write over an array that is no longer needed, which saves a new one's page faults."""
        return {} if traced else {"out": spent}

    traced = lib.is_traced([src])
    peaks = spread(reduced(lib.detach(src), keys, "amax"))
    shifted = xp.subtract(src, peaks, **over(peaks))
    kept = None
    if keys.invalid == "skip" or isinstance(keys.values, Groups):
        ones = lib.full(src, (keys.size,), 1, dtype)
        kept = (spread(ones, 0) > 0).reshape(replace_axis((1,) * src.ndim, dim, keys.shape[0]))
        shifted = xp.where(kept, shifted, -math.inf)
    powers = xp.exp(shifted) if log else xp.exp(shifted, **over(shifted))
    totals = reduced(powers, checked, "sum")
    totals = xp.where(totals == 0, 1, totals)  # an empty group must not put NaN into a gradient
    if log:
        return xp.subtract(shifted, spread(xp.log(totals)), **over(shifted))
    return xp.multiply(powers, spread(1 / totals), **over(powers))


def _read_src(lib: Library, value: Any, like: Array, result: DType | None) -> Array:
    if result is not None and is_literal(value):
        return read_data(lib, value, "src", like, result)
    if type(value) is float:
        return lib.full(like, (), value, lib.default_float())
    return lib.adopt(value, "src", like)


def _read_keys(
    lib: Library, index: Any, like: Array, size: Any, invalid: str, ignore: Any, entries: int | None
) -> Index:
    size = None if size is None else read_length(size, "size")
    keys = read_index(lib, index, "index", like, size, invalid, ignore, entries)
    check_flat(keys)
    if entries is not None and keys.shape[0] != entries:
        raise ValueError(f"index has {keys.shape[0]} entries, but there are {entries} terms")
    return keys


def _default_type(lib: Library, src: DType, reduce: str) -> DType:
    return lib.default_float() if reduce in ("mean", "logsumexp") and not src.inexact else src


def _read_weights(lib: Library, value: Any, src: Array, dim: int, entries: int, result: DType) -> Array:
    """Weights with the rank of `src`. 1-D ones lie along `dim`; others gain trailing axes."""
    if is_literal(value) and result.inexact:
        value = read_data(lib, value, "weights", src, FLOAT32 if result.itemsize < 4 else result)
    elif is_literal(value) and not entries:  # an empty list is not floating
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
    return weights.reshape(shape)


def _check_types(lib: Library, reduce: str, result: DType, src: Array, weights: Array) -> None:
    check_defined(reduce, result)
    if reduce == "logsumexp" and not result.inexact:
        raise TypeError(f"reduce='logsumexp' needs a floating dtype, got {result}")
    for name, array in (("src", src), ("weights", weights)):
        given = result if array is None else lib.dtype_of(array)
        # An integer sum or product wraps alike whether its terms wrap first or not. No other result does.
        if result.kind in "iu" and reduce in ("sum", "prod"):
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
