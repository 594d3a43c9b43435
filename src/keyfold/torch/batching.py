"""The custom ops under `vmap`. The batch becomes one more fiber wherever a problem allows that."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from keyfold.arrays.layout import replace_axis
from keyfold.core.problem import (
    Cumsum,
    Dots,
    Extent,
    Fresh,
    Histogram,
    Index,
    Scatter,
    Softmax,
    Take,
    held_array,
    indices_of,
)
from keyfold.groups import Groups
from keyfold.torch import schemas, steps


class Batch:
    """The batched tensors of one call, each with the batch as its first axis."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._members: set[int] = set()

    def admit(self, value: Any, axis: Any) -> Any:
        if isinstance(value, list) and isinstance(axis, list):
            return list(map(self.admit, value, axis))
        if axis is not None:
            value = value.movedim(axis, 0)
            self._members.add(id(value))
        return value

    def __contains__(self, value: Any) -> bool:
        return id(held_array(value) if isinstance(value, Index) else value) in self._members

    def spread(self, array: Any) -> Any:
        """The array with a batch axis, repeated along it if it had none."""
        return array if array is None or array in self else array.expand(self.size, *array.shape)


def rule(name: str, info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, Any]:
    batch = Batch(info.batch_size)
    arguments = tuple(map(batch.admit, arguments, in_dims))
    problem = schemas.UNPACK[name](*arguments)
    grows = isinstance(problem, Extent) or (isinstance(problem, Histogram) and problem.grows)
    if grows and indices_of(problem)[0] in batch:
        raise ValueError("under vmap the result's shape must not depend on the index; pass size= or length=")
    widen = _AS_FIBERS.get(type(problem))
    result = widen(batch, problem) if widen else None
    if result is None:
        result = _one_by_one(getattr(torch.ops.keyfold, name).default, batch, arguments)
    return result, tree_map(lambda _: 0, result)


def _one_by_one(op: Callable[..., Any], batch: Batch, arguments: tuple[Any, ...]) -> Any:
    def solve(item: int) -> Any:
        return op(*tree_map(lambda each: each[item] if each in batch else each, arguments))

    return tree_map(
        lambda *parts: steps.cat([part[None] for part in parts], 0), *map(solve, range(batch.size))
    )


def _index(batch: Batch, index: Index, dim: int, src: Tensor) -> Index | None:
    """The index for the fibers of the batched `src`, or None if no single index can serve them all."""
    if index not in batch and not index.is_elementwise:
        return index
    if isinstance(index.values, Groups) or index.ascends:
        return None
    values = batch.spread(index.values)
    if values.ndim < src.ndim:
        values = values.view(batch.size, *replace_axis((1,) * (src.ndim - 1), dim, values.shape[1]))
        values = values.expand(replace_axis(src.shape, dim + 1, values.shape[dim + 1]))
    return replace(index, values=values, shape=values.shape)


def _scatter(batch: Batch, problem: Scatter) -> Any:
    src, target = batch.spread(problem.src), problem.target
    only_rows = problem.gather is not None or problem.weights is not None
    if problem.gather in batch or (only_rows and problem.index in batch):
        return None
    index = _index(batch, problem.index, problem.dim, src)
    if index is None:
        return None
    if isinstance(target, Fresh):
        target = replace(target, shape=replace_axis(src.shape, problem.dim + 1, index.size))
    else:
        target = batch.spread(target)
    weights = problem.weights
    weights = weights if weights is None or weights in batch else weights[None]
    return schemas.call_op(
        replace(problem, target=target, dim=problem.dim + 1, index=index, src=src, weights=weights)
    )


def _along_entries(batch: Batch, problem: Take | Softmax | Cumsum) -> Any:
    src = batch.spread(problem.src)
    index = _index(batch, problem.index, problem.dim, src)
    return index and schemas.call_op(replace(problem, src=src, dim=problem.dim + 1, index=index))


def _dots(batch: Batch, problem: Dots) -> Any:
    if problem.index in batch or problem.gather in batch:
        return None
    left, right = (batch.spread(each).transpose(0, 1).flatten(1, 2) for each in (problem.left, problem.right))
    dots = schemas.call_op(replace(problem, left=left, right=right))
    return dots.view(dots.shape[0], batch.size, problem.left.shape[-2]).transpose(0, 1)


def _histogram(batch: Batch, problem: Histogram) -> Any:
    spread = [batch.spread(index.values) for index in problem.inputs]
    inputs = tuple(
        replace(i, values=each, shape=each.shape) for i, each in zip(problem.inputs, spread, strict=True)
    )
    dims = tuple(dim + 1 for dim in problem.dims)
    return schemas.call_op(replace(problem, inputs=inputs, dims=dims, weights=batch.spread(problem.weights)))


_AS_FIBERS: dict[type, Callable[[Batch, Any], Any]] = {
    Scatter: _scatter,
    Take: _along_entries,
    Softmax: _along_entries,
    Cumsum: lambda batch, problem: None if problem.index in batch else _along_entries(batch, problem),
    Dots: _dots,
    Histogram: _histogram,
}
