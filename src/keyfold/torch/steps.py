"""The differentiable steps that derivatives are written in."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from keyfold.arrays import tensors
from keyfold.arrays.layout import replace_axis
from keyfold.core import statistics
from keyfold.core.dispatch import solve
from keyfold.core.problem import Fresh, Index, Problem, Scatter, Take, held_array, indices_of, keys_of
from keyfold.core.statistics import along
from keyfold.groups import Groups


def run(problem: Problem, *data: Tensor | None) -> Any:
    # The indices count as data here: one saved under a transform stays wrapped after the transform ends.
    return solve(tensors, problem, *data, *map(held_array, indices_of(problem)))


def take(src: Tensor, dim: int, index: Index | None) -> Tensor:
    return src if index is None else run(Take(src, dim, index), src)


def reduce(
    src: Tensor,
    dim: int,
    index: Index,
    how: str = "sum",
    dtype: torch.dtype | None = None,
    *,
    fill: complex = 0,
    gather: Index | None = None,
    weights: Tensor | None = None,
    omit_nan: bool = False,
    return_arg: bool = False,
    parameter: float | None = None,
) -> Any:
    """Reduce into a new tensor, as `aggregate` does, but by an index of any rank."""
    target = Fresh(replace_axis(src.shape, dim, index.size), tensors.parse_dtype(dtype or src.dtype), fill)
    options = gather, weights, omit_nan, return_arg, parameter
    return run(Scatter(target, dim, index, src, how, False, False, *options), src, weights)


def grouped(index: Index) -> Index:
    return statistics.grouped(run, index)


def each_entry(index: Index) -> Index:
    """The index that sends entry j of the 1-D `index` to row j."""
    count = index.entries()
    offsets = torch.arange(count + 1, device=held_array(index).device)
    return Index(Groups.trusted(offsets), count, "entries", (count,), "skip", exact=index.exact)


def by_rows(index: Index, dim: int) -> Index:
    """An index that only repeats across the fibers, as the 1-D index that it is."""
    if not index.is_elementwise:
        return index
    values = keys_of(index)
    fibers = [axis for axis in range(values.ndim) if axis != dim]
    if tensors.is_symbolic(values) or any(values.stride(axis) or not values.shape[axis] for axis in fibers):
        return index
    values = values[replace_axis((0,) * values.ndim, dim, slice(None))]  # type: ignore[arg-type]
    return replace(index, values=values, shape=values.shape)


def ones_beside(index: Index, dim: int, length: int, dtype: torch.dtype) -> tuple[Tensor, int]:
    """`length` ones for each fiber that `index` tells apart, and the axis along which they lie."""
    one = torch.ones((), dtype=dtype, device=held_array(index).device)
    if index.is_elementwise:
        return one.expand(replace_axis(keys_of(index).shape, dim, length)), dim
    return one.expand(length), 0


def count_terms(problem: Scatter) -> Tensor:
    """The number of entries that reach each output, shaped to broadcast against the outputs."""
    ones, axis = ones_beside(problem.index, problem.dim, problem.src.shape[problem.dim], torch.int64)
    return along(
        reduce(ones, axis, problem.index, gather=problem.gather), problem.dim, len(problem.src.shape)
    )


def is_kept(index: Index, dim: int, rank: int) -> Tensor:
    """Which entries are not dropped, shaped to broadcast against the terms."""
    ones, axis = ones_beside(index, dim, index.size, torch.bool)
    return along(take(ones, axis, index), dim, rank)


def possibly(mask: Tensor) -> bool:
    """Whether any element is set, in any item of a batch. True where the values cannot be looked at."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    mask = torch.func.debug_unwrap(mask)
    return not tensors.may_wait(mask, "raise") or bool(mask.any())


def widen(array: Tensor) -> Tensor:
    """Half precision as float32, so that a derivative of several steps is rounded once."""
    return array.to(torch.promote_types(array.dtype, torch.float32))


def fit(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """A gradient in the type of its input. A real input takes the real part."""
    if gradient.dtype is dtype:
        return gradient
    return (gradient.real if gradient.is_complex() and not dtype.is_complex else gradient).to(dtype)


def holding(gradient: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The type into which to reduce `gradient` before it is `fit` to `dtype`."""
    return gradient.dtype if gradient.is_complex() and not dtype.is_complex else dtype


def cat(parts: Sequence[Tensor], axis: int) -> Tensor:
    with torch._C._DisableAutocast():  # which would change or refuse the other kind of half precision
        return torch.cat(list(parts), axis)


def total(*parts: Tensor | None) -> Any:
    """The sum of the parts that exist, or None."""
    present = [part for part in parts if part is not None]
    return sum(present[1:], present[0]) if present else None
