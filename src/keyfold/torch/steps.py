"""The differentiable steps that derivatives are written in. Those that a sum's needs can be prepared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from keyfold.arrays import Shape, library, tensors
from keyfold.arrays.layout import replace_axis
from keyfold.core import statistics
from keyfold.core.dispatch import solve
from keyfold.core.problem import Fresh, Index, Problem, Scatter, Take, held_array, indices_of, keys_of
from keyfold.core.statistics import along
from keyfold.groups import Groups


@dataclass(slots=True)
class Unsaved:
    """Stands for a tensor whose values no derivative needs."""

    shape: Shape
    dtype: torch.dtype


def unsaved(array: Tensor) -> Unsaved:
    return Unsaved(array.shape, type_of(array))


def type_of(array: Tensor | Unsaved) -> torch.dtype:
    """Also while a call is recorded."""
    return array.dtype if type(array) is Unsaved else tensors.NATIVE[library(array).dtype_of(array)]


def checked(index: Index, values: Any) -> Index:
    """The index as a derivative reads it: the forward pass has checked it."""
    return Index(
        values, index.size, index.name, index.shape, "skip", index.ignore, index.wrap, False, index.exact
    )


def savable(keys: Tensor | None) -> Tensor | None:
    """A `Groups` may have derived them during an earlier inference."""
    return keys.clone() if keys is not None and keys.is_inference() else keys


def run(problem: Problem, *data: Tensor | None) -> Any:
    # The indices count as data here: one saved under a transform stays wrapped after the transform ends.
    held = [held_array(index) for index in indices_of(problem)]
    return solve(library(held[0]), problem, *data, *held)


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
    result = library(src).dtype_of(src) if dtype is None else tensors.parse_dtype(dtype)
    target = Fresh(replace_axis(src.shape, dim, index.size), result, fill)
    options = gather, weights, omit_nan, return_arg, parameter
    return run(Scatter(target, dim, index, src, how, False, False, *options), src, weights)


def grouped(index: Index) -> Index:
    return statistics.grouped(run, index)


def each_entry(index: Index) -> Index:
    """The index that sends entry j of the 1-D `index` to row j."""
    count, like = index.entries(), held_array(index)
    offsets = library(like).step(tensors.arange, like, count + 1)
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
    lib = library(like := held_array(index))
    one = lib.scalar(like, 1, tensors.parse_dtype(dtype))
    if index.is_elementwise:
        return lib.broadcast(one, replace_axis(keys_of(index).shape, dim, length)), dim
    return lib.broadcast(one, (length,)), 0


def count_terms(problem: Scatter, least: Literal[0, 1] = 0) -> Tensor:
    """The number of entries that reach each output, shaped to broadcast against the outputs."""
    index, gather, dim, shape = problem.index, problem.gather, problem.dim, problem.src.shape
    if all(map(_drops_nothing, indices_of(problem))):
        counts = library(held_array(index)).step(_group_sizes, index.values, least)
    else:
        counts = reduce(*ones_beside(index, dim, shape[dim], torch.int64), index, fill=least, gather=gather)
    return along(counts, dim, len(shape))


def _drops_nothing(index: Index) -> bool:
    """Whether it is a `Groups` of that many groups, known without a wait to hold every entry."""
    groups, lib = index.values, library(held := held_array(index))
    if type(groups) is not Groups or lib.device_type(held) != "cpu" or lib.is_traced([held]):
        return False
    return groups.size == index.size and lib.step(_entries_held, groups) == index.entries()


def _entries_held(groups: Groups) -> int:
    if "entries held" not in groups._derived:
        groups._derived["entries held"] = int(groups._offsets[-1] - groups._offsets[0])
    return groups._derived["entries held"]


def _group_sizes(groups: Groups, least: int) -> Tensor:
    if (name := f"sizes from {least}") not in groups._derived:
        with torch.inference_mode(False):  # a later pass may have to save them
            groups._derived[name] = groups._offsets.diff().clamp(min=least)
    return groups._derived[name]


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
    return cast(array, torch.promote_types(type_of(array), torch.float32))


def cast(array: Tensor, dtype: torch.dtype) -> Tensor:
    return array if type_of(array) is dtype else library(array).step(Tensor.to, array, dtype)


def conj(array: Tensor) -> Tensor:
    return array.conj() if type_of(array).is_complex else array


def fit(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """A gradient in the type of its input. A real input takes the real part."""
    return cast(gradient.real if type_of(gradient).is_complex and not dtype.is_complex else gradient, dtype)


def holding(gradient: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The type into which to reduce `gradient` before it is `fit` to `dtype`."""
    own = type_of(gradient)
    return own if own.is_complex and not dtype.is_complex else dtype


def cat(parts: Sequence[Tensor], axis: int) -> Tensor:
    with torch._C._DisableAutocast():  # which would change or refuse the other kind of half precision
        return torch.cat(list(parts), axis)


def total(*parts: Tensor | None) -> Any:
    """The sum of the parts that exist, or None."""
    present = [part for part in parts if part is not None]
    return sum(present[1:], present[0]) if present else None
