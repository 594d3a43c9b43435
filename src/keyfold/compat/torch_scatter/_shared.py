"""What reductions by an index and by offsets have in common."""

from typing import Any

import torch
from torch import Tensor

import keyfold as kf
from keyfold.arrays import Shape, tensors
from keyfold.arrays.layout import replace_axis
from keyfold.core.problem import Index
from keyfold.core.reductions import REDUCTIONS
from keyfold.ops.arguments import check_choice, check_defined, read_source
from keyfold.torch import steps

SEGMENT_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean", "min": "amin", "max": "amax"}
SCATTER_REDUCTIONS = {**SEGMENT_REDUCTIONS, "mul": "prod"}


def read_reduce(reduce: str, names: dict[str, str], src: Tensor) -> str:
    check_choice(reduce, "reduce", names)
    check_defined(names[reduce], tensors.dtype_of(src))
    return names[reduce]


def read_src(src: Any) -> Tensor:
    if not isinstance(src, Tensor):
        raise TypeError(f"src must be a tensor, got {type(src).__name__}")
    if not src.ndim:
        raise ValueError("src must have at least one axis")
    return tensors.adopt(src, "src", src)


def last_axis(index: Tensor, name: str, src: Tensor) -> int:
    if not 1 <= index.ndim <= src.ndim:
        raise ValueError(f"{name} must have between 1 and {src.ndim} axes, got shape {tuple(index.shape)}")
    return index.ndim - 1


def expand(index: Tensor, name: str, shape: Shape) -> Tensor:
    """The index with trailing axes added, broadcast to `shape`."""
    given = (*index.shape, *(1,) * (len(shape) - index.ndim))
    if len(given) != len(shape) or any(a != b and a != 1 for a, b in zip(given, shape, strict=True)):
        raise ValueError(f"{name} of shape {tuple(index.shape)} does not broadcast to {tuple(shape)}")
    return index.view(given).expand(shape)


def check_out(out: Tensor | None, src: Tensor, dim: int, length: int | None = None) -> None:
    """`out` must be like `src`, but for its length along `dim`."""
    if out is None:
        return
    read_source(tensors, src, "src", tensors.adopt(out, "out", src))
    if length is None:
        length = out.shape[dim] if out.ndim == src.ndim else 0
    shape = replace_axis(src.shape, dim, length)
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {tuple(out.shape)}")


def require(holds: Tensor, message: str) -> None:
    """Check the data: with an error where that can be waited for, and otherwise by an assertion."""
    if not tensors.may_wait(holds, "raise"):
        tensors.assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(f"{message}; first at position {(~holds).nonzero()[0].tolist()}")


def fresh(src: Tensor, dim: int, keys: Index, how: str, with_arg: bool = False) -> tuple[Tensor, Any]:
    """The reduction into a new tensor. For amin and amax, if needed, also the winners' positions, or -1."""
    selects = REDUCTIONS[how].selects
    # The first of tied elements alone gets the gradient, so a call that may be differentiated finds it.
    with_arg = selects and (with_arg or tensors.is_traced([src]))
    options: dict[str, Any] = {"nan": "omit" if selects else "propagate", "fill": int(how == "prod")}
    result = kf.aggregate(src, keys, how, dim=dim, dtype=src.dtype, return_arg=with_arg, **options)
    return result if with_arg else (result, None)


def count(src: Tensor, dim: int, keys: Index) -> Tensor:
    ones, axis = steps.ones_beside(keys, dim, src.shape[dim], torch.int64)
    return steps.along(kf.aggregate(ones, keys, dim=axis), dim, src.ndim)


def truncated(means: Tensor, src: Tensor, dim: int, keys: Index) -> Tensor:
    """Integer means, floored by keyfold, rounded towards zero as the segment functions have them."""
    if tensors.dtype_of(src).kind != "i":
        return means
    # A sum may wrap, but whether its division was exact survives that.
    inexact = kf.aggregate(src, keys, dim=dim) != means * count(src, dim, keys)
    return means + ((means < 0) & inexact)


def with_positions(values: Tensor, arg: Any, entries: int, with_arg: bool) -> tuple[Tensor, Tensor]:
    """The pair that every reduction gives. Without `with_arg`, the second is only a placeholder."""
    return values, torch.where(arg < 0, entries, arg) if with_arg else values
