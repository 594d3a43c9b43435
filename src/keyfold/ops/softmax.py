"""Softmax within groups, as reductions and their inverse."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np

from keyfold.arrays import Array, Library, ndarrays
from keyfold.core.dispatch import solve
from keyfold.core.dtypes import BOOL, FLOAT32
from keyfold.core.problem import Fresh, Index, Scatter, Take
from keyfold.groups import Groups
from keyfold.ops.arguments import pick_library, read_dim, read_keys, replace_axis, with_default_size


def softmax(
    src: Any,
    index: Any,
    *,
    size: int | None = None,
    dim: int = 0,
    log: bool = False,
    ignore_index: int | None = None,
    invalid: str = "raise",
) -> Array:
    """The softmax of `src`, or its logarithm, within each group along `dim`.

    A dropped entry, and a group of only -inf, give 0, and -inf with `log`.
    """
    lib, like = pick_library(src, index)
    src = lib.adopt(src, "src", like)
    if lib.dtype_of(src).kind != "f":
        raise TypeError(f"src must be real and floating, got {lib.dtype_of(src)}")
    if not src.ndim:
        raise ValueError("src must have at least one axis")
    dim = read_dim(dim, src.ndim)
    keys = read_keys(lib, index, src, size, invalid, ignore_index, src.shape[dim])
    if size is None:
        keys = with_default_size(lib, keys, index)
    dtype = lib.dtype_of(src)
    wide = lib.cast(src, FLOAT32 if dtype.itemsize < 4 else dtype)
    with np.errstate(all="ignore") if lib is ndarrays else nullcontext():
        return lib.cast(_normalize(lib, wide, keys, dim, log), dtype)


def _normalize(lib: Library, src: Array, keys: Index, dim: int, log: bool) -> Array:
    xp, dtype, traced = lib.xp, lib.dtype_of(src), lib.is_traced([src])
    target = Fresh(replace_axis(src.shape, dim, keys.size), dtype, 0)
    checked = Index(keys.values, keys.size, keys.name, keys.shape, "skip", keys.ignore)

    def reduced(terms: Array, index: Index, reduce: str) -> Array:
        return solve(lib, Scatter(target, dim, index, terms, reduce, False), terms)

    def spread(values: Array, dim: int = dim) -> Array:
        return solve(lib, Take(values, dim, checked), values)

    def over(spent: Array) -> dict[str, Array]:
        """Has a step write over an array that is no longer needed, which saves a new one's page faults."""
        return {} if traced else {"out": spent}

    peaks = reduced(lib.detach(src), keys, "amax")
    alive = peaks != -math.inf
    shifts = spread(xp.where(alive, peaks, 0))
    shifted = xp.subtract(src, shifts, **over(shifts))
    drops = keys.invalid == "skip" or keys.ignore is not None or isinstance(keys.values, Groups)
    if (log and traced) or (drops and keys.is_elementwise):  # a group of only -inf gets no gradient either
        shifted = xp.where(spread(alive), shifted, -math.inf)
    elif drops:
        kept = spread(lib.full(src, (keys.size,), True, BOOL), 0)
        shifted = xp.where(
            kept.reshape(replace_axis((1,) * src.ndim, dim, keys.shape[0])), shifted, -math.inf
        )
    if log:
        totals = xp.where(alive, reduced(shifted, checked, "logsumexp"), 0)
        return xp.subtract(shifted, spread(totals), **over(shifted))
    powers = xp.exp(shifted, **over(shifted))
    totals = reduced(powers, checked, "sum")
    totals = xp.where(totals == 0, 1, totals)  # an empty group must not put NaN into a gradient
    return xp.multiply(powers, spread(1 / totals), **over(powers))
