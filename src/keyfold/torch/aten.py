"""PyTorch's own operators, as calls of keyfold's.

Each function has the signature of its ATen operator. It raises `Uncovered` for what PyTorch treats
differently from keyfold, and chiefly for what PyTorch refuses, so that PyTorch can raise its own error.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import keyfold as kf
from keyfold.arrays import tensors
from keyfold.arrays.layout import byte_range

_INDEX_TYPES = (torch.int64, torch.int32)
_INTEGERS = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
_FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_REALS = _INTEGERS | _FLOATS
_TYPES = _REALS | {torch.bool, torch.complex64, torch.complex128}
_OTHER_NAMES = {"min": "amin", "max": "amax"}  # that `scatter_reduce` accepts


class Uncovered(Exception):
    """Says why a call is PyTorch's to handle."""


def _check(target: Tensor, src: Tensor, *indices: Tensor, types: frozenset[torch.dtype] = _TYPES) -> None:
    if target.dtype not in types:
        raise Uncovered(f"data of type {target.dtype}")
    if src.dtype is not target.dtype:
        raise Uncovered("a source of another type than the target")
    for index in indices:
        if index.dtype not in _INDEX_TYPES:
            raise Uncovered(f"an index of type {index.dtype}")


def _check_apart(target: Tensor, *inputs: Tensor) -> None:
    def span(array: Tensor) -> range:
        return range(array.data_ptr(), array.data_ptr() + byte_range(tensors.layout(array))[1])

    for array in inputs:
        if tensors.shares_storage(array, target):
            written, read = span(target), span(array)
            if written.start < read.stop and read.start < written.stop:
                raise Uncovered("an input that overlaps the target")


def _target(target: Tensor, in_place: bool, index: Tensor, src: Tensor) -> Tensor:
    if not (target.is_cpu or target.device == index.device == src.device):
        raise Uncovered("tensors on several devices")
    if not src.ndim and index.numel() > 1:
        raise Uncovered("a 0-d source for several entries")
    if not in_place:
        return target.contiguous()  # as PyTorch's results are
    _check_apart(target, index, src)
    return target


def scatter_reduce(
    in_place: bool,
    target: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Tensor:
    _check(target, src, index, types=_REALS if reduce == "mean" else _TYPES)
    if not src.ndim and target.ndim > 1:
        raise Uncovered("a source of another rank than the target")
    function = kf.scatter_reduce_ if in_place else kf.scatter_reduce
    target, reduce = _target(target, in_place, index, src), _OTHER_NAMES.get(reduce, reduce)
    return function(target, dim, index, src, reduce, include_self=include_self, invalid="assert")


def index_add(
    in_place: bool, target: Tensor, dim: int, index: Tensor, src: Tensor, *, alpha: Any = 1
) -> Tensor:
    _check_rows(target, index, src, _TYPES)
    function = kf.index_add_ if in_place else kf.index_add
    return function(_target(target, in_place, index, src), dim, index, src, alpha=alpha, invalid="assert")


def index_reduce(
    in_place: bool,
    target: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    _check_rows(target, index, src, _REALS)
    if reduce == "sum":
        raise Uncovered("reduce='sum'")
    function = kf.index_reduce_ if in_place else kf.index_reduce
    target = _target(target, in_place, index, src)
    return function(target, dim, index, src, reduce, include_self=include_self, invalid="assert")


def _check_rows(target: Tensor, index: Tensor, src: Tensor, types: frozenset[torch.dtype]) -> None:
    _check(target, src, index, types=types)
    if src.ndim != target.ndim:
        raise Uncovered("a source of another rank than the target")


def index_put(
    target: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    if not accumulate:
        raise Uncovered("it does not accumulate")
    items: list[Any] = []
    for index in indices:
        if index is None:
            items.append(slice(None))
        elif index.dtype is not torch.bool:
            items.append(index)
        elif index.ndim and index.shape == target.shape[len(items) : len(items) + index.ndim]:
            items += index.nonzero().unbind(1)
        else:
            raise Uncovered("a mask that is 0-d or does not fit")
    arrays = [item for item in items if isinstance(item, Tensor)]
    if not arrays:
        raise Uncovered("no index")
    _check(target, values, *arrays)
    _check_apart(target, values, *arrays)
    if not target.is_cpu:  # PyTorch lets an index stay on the CPU
        items = [
            each.to(target.device) if isinstance(each, Tensor) and each.is_cpu else each for each in items
        ]
    kf.at(target, tuple(items), values, invalid="assert")
    return target


def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, scale_by_frequency: bool
) -> Tensor:
    _check(grad, grad, indices, types=_FLOATS)
    if grad.shape[:-1] != indices.shape or not grad.ndim:
        raise Uncovered("a gradient that is not shaped as the indices")
    if indices.ndim != 1:
        grad, indices = grad.reshape(indices.numel(), grad.shape[-1]), indices.reshape(-1)
    reduce, ignored = "mean" if scale_by_frequency else "sum", padding if padding >= 0 else None
    return kf.aggregate(grad, indices, reduce, size=rows, ignore_index=ignored, invalid="assert")


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if input.dtype not in _INTEGERS or input.ndim != 1 or not input.numel():
        raise Uncovered("input that is not a 1-D tensor of integers, or is empty")
    if weights is not None and (weights.dtype not in _REALS or weights.ndim != 1):
        raise Uncovered("weights that are not a 1-D tensor of real numbers")
    return kf.bincount(input, weights, minlength)  # its length must be waited for in any case


def _into(
    function: Callable[..., Tensor], target: Tensor, *arguments: Any, out: Tensor, **options: Any
) -> Tensor:
    """The `out=` form of an operator."""
    if (
        out.dtype is not target.dtype
        or out.device != target.device
        or (out.numel() and out.shape != target.shape)
    ):
        raise Uncovered("an out tensor of another type or shape")
    _check_apart(out, *(each for each in arguments if isinstance(each, Tensor)))
    result = function(False, target, *arguments, **options)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


# For each overload: the function, and whether it writes to its first argument.
ROUTES: dict[str, tuple[Callable[..., Tensor], bool]] = {
    "bincount": (bincount, False),
    "embedding_dense_backward": (embedding_backward, False),
    "_index_put_impl_": (index_put, True),
}
for _name, _overload, _function in (
    ("scatter_add", "", scatter_reduce),
    ("scatter_reduce", ".two", scatter_reduce),
    ("index_add", "", index_add),
    ("index_reduce", "", index_reduce),
):
    ROUTES[f"{_name}{_overload}"] = partial(_function, False), False
    ROUTES[f"{_name}_{_overload}"] = partial(_function, True), True
    ROUTES[f"{_name}.two_out" if _overload else f"{_name}.out"] = partial(_into, _function), False
