"""The operators whose index has one entry for each whole row of the source."""

import math
from typing import Any

import numpy as np

from keyfold.arrays import Array, Library
from keyfold.arrays.layout import replace_axis
from keyfold.core.dispatch import solve
from keyfold.core.dtypes import COMPLEX64, FLOAT32, DType
from keyfold.core.problem import Index, Scatter
from keyfold.core.reductions import SCATTER_REDUCTIONS
from keyfold.groups import Groups
from keyfold.ops.arguments import (
    check_choice,
    check_defined,
    check_exact,
    check_flat,
    flattened,
    read_dim,
    read_index,
    read_scalar,
    read_source,
    read_target,
    repeated,
)
from keyfold.prepared.calls import prepared


def index_add(
    input: Any,
    dim: int,
    index: Any,
    source: Any,
    *,
    alpha: Any = 1,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """A copy of `input` with `out[index[j]] += alpha * source[j]`, along `dim`."""
    return _index_reduce(input, dim, index, source, "sum", True, alpha, ignore_index, exact, invalid, False)


def index_add_(
    input: Array,
    dim: int,
    index: Any,
    source: Any,
    *,
    alpha: Any = 1,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """`index_add` in place. Returns `input`."""
    return _index_reduce(input, dim, index, source, "sum", True, alpha, ignore_index, exact, invalid, True)


def index_reduce(
    input: Any,
    dim: int,
    index: Any,
    source: Any,
    reduce: str,
    *,
    include_self: bool = True,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """A copy of `input` with `source[j]` reduced into `out[index[j]]`, along `dim`. See `scatter_reduce`."""
    check_choice(reduce, "reduce", SCATTER_REDUCTIONS)
    return _index_reduce(
        input, dim, index, source, reduce, include_self, 1, ignore_index, exact, invalid, False
    )


def index_reduce_(
    input: Array,
    dim: int,
    index: Any,
    source: Any,
    reduce: str,
    *,
    include_self: bool = True,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """`index_reduce` in place. Returns `input`."""
    check_choice(reduce, "reduce", SCATTER_REDUCTIONS)
    return _index_reduce(
        input, dim, index, source, reduce, include_self, 1, ignore_index, exact, invalid, True
    )


def scatter_add_with_sorted(
    input: Any,
    value: Any,
    sorted_index: Any,
    pos: Any = None,
    *,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """A copy of `input` with `out[sorted_index[j]] += value[pos[j]]`; without `pos`, `value[j]`.

    `sorted_index` has any rank and ascends once flattened, and `pos` has its shape. `value` is
    `(rows,) + input.shape[1:]` or `sorted_index.shape + input.shape[1:]`.
    """
    return _add_sorted(input, value, sorted_index, pos, ignore_index, exact, invalid, False)


def scatter_add_with_sorted_(
    input: Array,
    value: Any,
    sorted_index: Any,
    pos: Any = None,
    *,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """`scatter_add_with_sorted` in place. Returns `input`."""
    return _add_sorted(input, value, sorted_index, pos, ignore_index, exact, invalid, True)


@prepared
def _index_reduce(
    input: Any,
    dim: int,
    index: Any,
    source: Any,
    reduce: str,
    include_self: bool,
    alpha: Any,
    ignore: Any,
    exact: bool,
    invalid: str,
    in_place: bool,
) -> Array:
    check_exact(exact, reduce)
    lib, whole = read_target(input, "input", in_place, source, index)
    dim = read_dim(dim, whole.ndim)
    dtype = lib.dtype_of(whole)
    check_defined(reduce, dtype)
    src = read_source(lib, source, "source", whole)
    target = whole if whole.ndim else whole[None]
    rows = src.shape[dim] if src.ndim == target.ndim else None
    keys = read_index(lib, index, "index", target, target.shape[dim], invalid, ignore, rows)
    keys.exact = bool(exact)
    if keys.shape:
        check_flat(keys)
    shape = replace_axis(target.shape, dim, _length(keys))
    src = _fit(lib, src, "source", shape, exact)
    weights = (
        None if isinstance(alpha, int | np.integer) and alpha == 1 else _read_alpha(lib, alpha, target, dtype)
    )
    problem = Scatter(target, dim, flattened(keys), src, reduce, bool(include_self), in_place, None, weights)
    out = solve(lib, problem, target, src, weights)
    return input if in_place else out if whole.ndim else out.reshape(())


def _read_alpha(lib: Library, alpha: Any, target: Array, dtype: DType) -> Array:
    if dtype.inexact and dtype.digits <= FLOAT32.digits:  # not rounded to half precision first
        dtype = COMPLEX64 if dtype.kind == "c" else FLOAT32
    return lib.full(target, (1,) * target.ndim, read_scalar(alpha, "alpha", dtype), dtype)


@prepared
def _add_sorted(
    input: Any,
    value: Any,
    sorted_index: Any,
    pos: Any,
    ignore: Any,
    exact: bool,
    invalid: str,
    in_place: bool,
) -> Array:
    lib, target = read_target(input, "input", in_place, value, sorted_index)
    if not target.ndim:
        raise ValueError("input must have at least one axis")
    src = read_source(lib, value, "value", target)
    row = tuple(target.shape[1:])
    entries = src.shape[0] if src.ndim and pos is None else None
    keys = read_index(lib, sorted_index, "sorted_index", target, target.shape[0], invalid, ignore, entries)
    keys.exact = bool(exact)
    if len(keys.shape) != 1 and src.shape == (*keys.shape, *row):
        src = src.reshape(_length(keys), *row)
    gather = None
    if pos is not None:
        rows = src.shape[0] if src.ndim else _length(keys)
        gather = read_index(lib, pos, "pos", target, rows, invalid)
        gather.exact = keys.exact
        if gather.shape != keys.shape:
            raise ValueError(f"pos has shape {tuple(gather.shape)}, but sorted_index has {tuple(keys.shape)}")
        gather = flattened(gather)
    src = _fit(lib, src, "value", (_length(keys) if gather is None else gather.size, *row), exact)
    keys = flattened(keys)
    keys.ascends = not isinstance(sorted_index, Groups)
    out = solve(lib, Scatter(target, 0, keys, src, "sum", True, in_place, gather), target, src)
    return input if in_place else out


def _length(index: Index) -> int:
    return math.prod(index.shape)


def _fit(lib: Library, src: Array, name: str, shape: tuple[int, ...], exact: bool) -> Array:
    if src.shape == shape:
        return src
    if not src.ndim:
        return repeated(lib, src, shape, exact)
    if src.shape == (0,) and 0 in shape:  # an empty list
        return src.reshape(shape)
    raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(src.shape)}")
