"""What the custom ops do on real tensors, and the shapes that they give on fake ones."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from keyfold.arrays import tensors
from keyfold.arrays.layout import replace_axis
from keyfold.core.dispatch import execute
from keyfold.core.dtypes import INT32, INT64
from keyfold.core.problem import (
    Cumsum,
    Dots,
    Extent,
    Fresh,
    Group,
    Histogram,
    Ravel,
    Scatter,
    Softmax,
    Take,
    held_array,
    indices_of,
)
from keyfold.core.reductions import REDUCTIONS
from keyfold.torch import schemas, termwise


def real(name: str, *arguments: Any) -> Any:
    if name == "scatter_backward":
        return _scatter_backward(*arguments)
    problem = schemas.UNPACK[name](*arguments)
    result = execute(problem)
    if isinstance(problem, Extent):
        return held_array(problem.index).new_empty((result, 0))
    if isinstance(problem, Group):
        return _own(result._offsets), _own(result._order), _own(result._index)
    if isinstance(problem, Histogram | Ravel):
        return _own(result)
    if isinstance(problem, Scatter) and REDUCTIONS[problem.reduce].is_statistic:
        return tuple(map(_own, result)) if problem.return_arg else _own(result)
    return None if name == "scatter_" else result


def _own(array: Tensor) -> Tensor:
    """A compiler takes each result to be dense, and alone in its memory."""
    whole = array.is_contiguous() and array.untyped_storage().nbytes() == array.nbytes
    return array.detach() if whole else tensors.copy(array)


def _scatter_backward(grad: Tensor, arg: Any, needs: list[bool], *rest: Any) -> tuple[Tensor, ...]:
    problem = schemas.unpack_scatter(None, *rest)
    problem.target = grad  # for its shape and type
    with torch.no_grad():
        found = termwise.pull(problem, arg, grad, needs)[1:]
    return tuple(grad.new_empty(0) if each is None else _own(each) for each in found)


def fake(name: str, *arguments: Any) -> Any:
    if name == "scatter_backward":
        grad, _, needs, src, weights, *_ = arguments
        pairs = zip((src, weights), needs[1:], strict=True)
        return tuple(each.new_empty(each.shape) if need else grad.new_empty(0) for each, need in pairs)
    problem = schemas.UNPACK[name](*arguments)
    index = indices_of(problem)[0]
    like = held_array(index)
    if isinstance(problem, Scatter):
        return None if problem.in_place else _fake_scatter(problem)
    if isinstance(problem, Take):
        src, dim = problem.src, problem.dim
        return src.new_empty(replace_axis(src.shape, dim, index.entries(dim)))
    if isinstance(problem, Cumsum):
        return tensors.empty(problem.src, problem.src.shape, problem.dtype)
    if isinstance(problem, Softmax):
        return problem.src.new_empty(problem.src.shape)
    if isinstance(problem, Histogram):
        batch = [length for axis, length in enumerate(like.shape) if axis not in problem.dims]
        bins = [_unknown_length(like)] if problem.grows else [each.size for each in problem.inputs]
        return tensors.empty(like, (*batch, *bins), problem.dtype)
    if isinstance(problem, Extent):
        return like.new_empty((_unknown_length(like), 0))
    count = index.entries()
    if isinstance(problem, Dots):
        return tensors.empty(like, (count, problem.left.shape[1]), problem.dtype)
    if isinstance(problem, Ravel):
        return like.new_empty(count, dtype=torch.int64)
    return _fake_groups(like, count, index.size)


def _fake_groups(like: Tensor, count: int, size: int) -> tuple[Tensor, ...]:
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # slow to import; a tracer has done so

    narrow = guard_or_true(count < 1 << 31) and guard_or_true(size < 1 << 31)
    order, keys = (tensors.empty(like, (count,), INT32 if narrow else INT64) for _ in range(2))
    return tensors.empty(like, (size + 1,), INT64), order, keys


def _fake_scatter(problem: Scatter) -> Any:
    target = problem.target
    if not isinstance(target, Fresh):
        return tensors.empty_like(target)
    out = tensors.empty(problem.src, target.shape, target.dtype)
    return (out, torch.empty_like(out, dtype=torch.int64)) if problem.return_arg else out


def _unknown_length(like: Tensor) -> Any:
    if not is_fake(like):
        raise ValueError("a meta tensor has no values to tell the result's shape; pass size= or length=")
    return torch.library.get_ctx().new_dynamic_size()
