"""Derivatives of the problems that are linear in each operand. Each is another such problem.

A `pull` function takes the gradient of a result and gives those of the operands that `needs` asks for. A
`push` function takes the operands' tangents, None for a zero one, and gives the result's.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from keyfold.arrays import library, tensors
from keyfold.core.dtypes import INT32
from keyfold.core.problem import Cumsum, Dots, Histogram, Index, Ravel, Scatter, keys_of, own_index
from keyfold.core.reductions import REDUCTIONS
from keyfold.torch import steps
from keyfold.torch.steps import cast, conj, fit, holding, reduce, run, take, total, type_of, widen


def pull_sum(problem: Scatter, grad: Tensor, needs: Sequence[bool]) -> tuple[Any, ...]:
    """For sum and mean, which is a sum divided afterwards."""
    if REDUCTIONS[problem.reduce].divides:
        grad = library(grad).step(torch.div, widen(grad), _divisor(problem))
    return (
        grad if needs[0] else None,
        _pull_src(problem, grad) if needs[1] else None,
        _pull_weights(problem, grad) if needs[2] else None,
    )


def push_sum(problem: Scatter, target: Any, src: Any, weights: Any) -> Tensor:
    dtype = torch.promote_types(problem.target.dtype, torch.float32)  # type: ignore[arg-type]

    def summed(src: Tensor, weights: Any) -> Tensor:
        return reduce(src, problem.dim, problem.index, "sum", dtype, gather=problem.gather, weights=weights)

    tangent = total(
        target,
        None if src is None else summed(src, problem.weights),
        None if weights is None else summed(problem.src, weights),
    )
    return widen(tangent) / _divisor(problem) if REDUCTIONS[problem.reduce].divides else tangent


def _divisor(problem: Scatter) -> Tensor:
    return steps.count_terms(problem) + 1 if problem.include_self else steps.count_terms(problem, least=1)


def _pull_src(problem: Scatter, grad: Tensor) -> Tensor:
    dtype = type_of(problem.src)
    if problem.gather is None and problem.weights is None:
        return take(fit(grad, dtype), problem.dim, problem.index)
    return transposed(grad, problem.dim, problem.index, problem.gather, problem.weights, dtype)


def transposed(
    values: Tensor, dim: int, read: Index, write: Index | None, weights: Any, dtype: torch.dtype
) -> Tensor:
    """`out[write[j]] += conj(weights[j]) * values[read[j]]`, in one pass, with no array of terms."""
    write = write or steps.each_entry(read)
    weights = None if weights is None else conj(weights)
    return fit(reduce(values, dim, write, "sum", holding(values, dtype), gather=read, weights=weights), dtype)


def _pull_weights(problem: Scatter, grad: Tensor) -> Tensor:
    src, dim, shape = problem.src, problem.dim, problem.weights.shape
    fibers = [axis for axis in range(src.ndim) if axis != dim]
    heads = [axis for axis in fibers if shape[axis] != 1]
    shared = [axis for axis in fibers if axis not in heads]
    widths = [math.prod([src.shape[axis] for axis in axes]) for axes in (heads, shared)]
    if not (type_of(src).is_floating_point or type_of(src).is_complex):
        src = cast(src, torch.promote_types(type_of(grad), torch.float32))

    def by_head(array: Tensor) -> Tensor:
        return _reshaped(_permuted(array, (dim, *heads, *shared)), (array.shape[dim], *widths))

    dtype = torch.promote_types(torch.promote_types(type_of(grad), type_of(src)), type_of(problem.weights))
    dots = _dots(by_head(grad), problem.index, by_head(conj(src)), problem.gather, dtype)
    dots = _reshaped(dots, (dots.shape[0], *[shape[axis] for axis in fibers]))
    dots = _permuted(dots, (*range(1, dim + 1), 0, *range(dim + 1, src.ndim)))
    if shape[dim] != dots.shape[dim]:  # one weight serves every entry
        dots = sum_over(dots, dim, problem.index.exact)
    return fit(dots, type_of(problem.weights))


def _permuted(array: Tensor, axes: tuple[int, ...]) -> Tensor:
    return array if axes == tuple(range(len(axes))) else library(array).permute(array, axes)


def _reshaped(array: Tensor, shape: tuple[int, ...]) -> Tensor:
    return array if array.ndim == len(shape) and array.shape == shape else array.reshape(shape)


def sum_over(array: Tensor, dim: int, exact: bool) -> Tensor:
    """The sum along `dim`, kept as an axis. Unlike PyTorch's, its bits do not depend on the thread count."""
    lib = library(array)
    zeros = lib.broadcast(lib.scalar(array, 0, INT32), (array.shape[dim],))
    return reduce(array, dim, own_index(zeros, 1, exact))


def _dots(left: Tensor, index: Index, right: Tensor, gather: Index | None, dtype: torch.dtype) -> Tensor:
    return run(Dots(left, index, right, gather, tensors.parse_dtype(dtype)), left, right)


def pull_dots(problem: Dots, grad: Tensor, needs: Sequence[bool]) -> tuple[Any, ...]:
    left, right, index = problem.left, problem.right, problem.index
    gather, weights = problem.gather or steps.each_entry(index), grad.conj().unsqueeze(2)

    def pulled(other: Tensor, read: Index, write: Index, dtype: torch.dtype) -> Tensor:
        other = other.to(grad.dtype) if grad.is_complex() else other
        return transposed(other.conj(), 0, read, write, weights, dtype)

    return (
        pulled(right, gather, index, left.dtype) if needs[0] else None,
        pulled(left, index, gather, right.dtype) if needs[1] else None,
    )


def push_dots(problem: Dots, left: Any, right: Any) -> Tensor:
    return total(
        None if left is None else run(replace(problem, left=left), left, problem.right),
        None if right is None else run(replace(problem, right=right), problem.left, right),
    )


def pull_histogram(problem: Histogram, grad: Tensor, needs: Sequence[bool]) -> tuple[Any, ...]:
    shape = problem.weights.shape
    kept = [axis for axis in range(len(shape)) if axis not in problem.dims]
    order, sizes = [*kept, *problem.dims], grad.shape[len(kept) :]

    def flat(index: Index) -> Index:
        values = keys_of(index).permute(order).reshape(-1)
        values = values.to(torch.uint8) if values.dtype is torch.bool else values
        return replace(index, values=values, shape=values.shape)

    inputs = tuple(map(flat, problem.inputs))
    bins = inputs[0] if len(inputs) == 1 else own_index(run(Ravel(inputs)), math.prod(sizes))
    batch, count = (math.prod([shape[axis] for axis in axes]) for axes in (kept, problem.dims))
    table = fit(grad, problem.weights.dtype).reshape(batch, bins.size)
    spread = take(table, 1, replace(bins, values=keys_of(bins).view(batch, count), shape=(batch, count)))
    spread = spread.view([shape[axis] for axis in order])
    return (spread.permute([order.index(axis) for axis in range(len(order))]),)


def push_histogram(problem: Histogram, weights: Tensor) -> Tensor:
    return run(replace(problem, weights=weights), weights)


def pull_cumsum(problem: Cumsum, grad: Tensor, needs: Sequence[bool]) -> tuple[Tensor]:
    dtype = tensors.parse_dtype(holding(grad, problem.src.dtype))
    later = run(replace(problem, src=grad, dtype=dtype, reverse=not problem.reverse), grad)
    return (fit(later, problem.src.dtype),)


def push_cumsum(problem: Cumsum, src: Tensor) -> Tensor:
    return run(replace(problem, src=src), src)


def pull_chosen(problem: Scatter, arg: Any, grad: Tensor) -> Tensor:
    """The gradient of `src`, where each output is one unweighted term: that at `arg`, or else the last."""
    return reduce(fit(grad, problem.src.dtype), problem.dim, _chosen_rows(problem, arg))


def push_chosen(problem: Scatter, arg: Any, src: Tensor) -> Tensor:
    return take(src, problem.dim, _chosen_rows(problem, arg))


def _chosen_rows(problem: Scatter, arg: Any) -> Index:
    dim, gather = problem.dim, problem.gather
    if arg is None:
        arg = _last_writers(problem)
    if gather is not None:
        rows = take(torch.arange(1, gather.size + 1, device=arg.device), 0, gather)
        arg = take(rows, 0, own_index(arg.reshape(-1), rows.shape[0])).view(arg.shape) - 1
    return own_index(arg, problem.src.shape[dim], problem.index.exact)


def _last_writers(problem: Scatter) -> Tensor:
    index, dim = problem.index, problem.dim
    ones, axis = steps.ones_beside(index, dim, problem.src.shape[dim], torch.bool)
    positions = steps.along(torch.arange(ones.shape[axis], device=ones.device), axis, ones.ndim)
    return reduce(positions.expand(ones.shape), axis, index, "amax", fill=-1)
