"""PyTorch's scatter family, whose index has one entry for each element of the source."""

from typing import Any

from keyfold.arrays import Array
from keyfold.arrays.layout import replace_axis
from keyfold.core.dispatch import solve
from keyfold.core.problem import Scatter
from keyfold.core.reductions import SCATTER_REDUCTIONS
from keyfold.ops.arguments import (
    check_apart,
    check_choice,
    check_defined,
    check_exact,
    flattened,
    read_dim,
    read_index,
    read_source,
    read_target,
    repeated,
)
from keyfold.prepared.calls import prepared


def scatter(
    input: Any, dim: int, index: Any, src: Any, *, ignore_index: int | None = None, invalid: str = "raise"
) -> Array:
    """A copy of `input` with `out[index[i, j], j] = src[i, j]` (for `dim=0`). The last write wins."""
    return _scatter(input, dim, index, src, "replace", False, ignore_index, False, invalid, False)


def scatter_(
    input: Array, dim: int, index: Any, src: Any, *, ignore_index: int | None = None, invalid: str = "raise"
) -> Array:
    """`scatter` in place. Returns `input`."""
    return _scatter(input, dim, index, src, "replace", False, ignore_index, False, invalid, True)


def scatter_add(
    input: Any,
    dim: int,
    index: Any,
    src: Any,
    *,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """A copy of `input` with `out[index[i, j], j] += src[i, j]` (for `dim=0`)."""
    return _scatter(input, dim, index, src, "sum", True, ignore_index, exact, invalid, False)


def scatter_add_(
    input: Array,
    dim: int,
    index: Any,
    src: Any,
    *,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """`scatter_add` in place. Returns `input`."""
    return _scatter(input, dim, index, src, "sum", True, ignore_index, exact, invalid, True)


def scatter_reduce(
    input: Any,
    dim: int,
    index: Any,
    src: Any,
    reduce: str,
    *,
    include_self: bool = True,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """A copy of `input` with `src[i, j]` reduced into `out[index[i, j], j]` (for `dim=0`).

    `reduce` is "sum", "prod", "mean", "amin" or "amax". With `include_self=False`, an output that
    receives a term ignores its old value.
    """
    check_choice(reduce, "reduce", SCATTER_REDUCTIONS)
    return _scatter(input, dim, index, src, reduce, include_self, ignore_index, exact, invalid, False)


def scatter_reduce_(
    input: Array,
    dim: int,
    index: Any,
    src: Any,
    reduce: str,
    *,
    include_self: bool = True,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """`scatter_reduce` in place. Returns `input`."""
    check_choice(reduce, "reduce", SCATTER_REDUCTIONS)
    return _scatter(input, dim, index, src, reduce, include_self, ignore_index, exact, invalid, True)


@prepared
def _scatter(
    input: Any,
    dim: int,
    index: Any,
    src: Any,
    reduce: str,
    include_self: bool,
    ignore: Any,
    exact: bool,
    invalid: str,
    in_place: bool,
) -> Array:
    check_exact(exact, reduce)
    lib, whole = read_target(input, "input", in_place, src, index)
    dim = read_dim(dim, whole.ndim)
    check_defined(reduce, lib.dtype_of(whole))
    src = read_source(lib, src, "src", whole)
    target = whole if whole.ndim else whole[None]
    keys = read_index(lib, index, "index", target, target.shape[dim], invalid, ignore)
    keys.exact = bool(exact)
    if not keys.shape:
        keys = flattened(keys)
    shape = keys.shape or (1,)
    if 0 in shape:  # PyTorch checks no shapes beside an empty index
        shape = replace_axis(target.shape, dim, 0)
        keys = flattened(keys)
        src = src.reshape(-1)[:0].reshape(shape)
    elif len(shape) != target.ndim:
        raise ValueError(f"index of shape {tuple(keys.shape)} must have the rank of input, {whole.ndim}")
    elif not src.ndim:
        src = repeated(lib, src, shape, exact)
    elif src.shape != shape:
        if src.ndim != len(shape) or any(have < need for have, need in zip(src.shape, shape, strict=True)):
            raise ValueError(f"index of shape {tuple(shape)} does not fit in src of shape {tuple(src.shape)}")
        src = src[tuple(slice(length) for length in shape)]

    used = replace_axis(shape, dim, target.shape[dim])
    if used == target.shape:
        out = solve(lib, Scatter(target, dim, keys, src, reduce, bool(include_self), in_place), target, src)
    else:
        if any(have < need for have, need in zip(target.shape, used, strict=True)):
            raise ValueError(
                f"index of shape {tuple(shape)} does not fit in input of shape {tuple(target.shape)} "
                f"apart from dim {dim}"
            )
        if in_place:
            check_apart(lib, target, "input")
        out = target if in_place else lib.copy(target)
        part = out[tuple(slice(length) for length in used)]
        solve(lib, Scatter(part, dim, keys, src, reduce, bool(include_self), True), part, src)
    return input if in_place else out if whole.ndim else out.reshape(())
