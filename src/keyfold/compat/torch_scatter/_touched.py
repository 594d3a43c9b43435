"""Lets a few updates of a large `out` cost what they touch."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import keyfold as kf
from keyfold.arrays import tensors
from keyfold.core.dtypes import INT64
from keyfold.core.problem import Index, keys_of, own_index
from keyfold.torch import steps

_OUTPUTS_AN_ENTRY = 16  # from which numbering the touched outputs costs less than visiting all

# Updates an `out` by an index. It may give the position of each output's winning term, or -1.
Update = Callable[[Tensor, Index], Tensor | None]


def updated(out: Tensor, dim: int, keys: Index, update: Update, entries: int, with_arg: bool) -> Tensor:
    """The positions as torch_scatter has them; without `with_arg`, `out` as a placeholder."""
    numbered = _number(out, dim, keys)
    if numbered is None:
        arg = update(out, keys)
        return torch.where(arg < 0, entries, arg) if with_arg and arg is not None else out
    numbers, places = numbered
    part = steps.take(out, dim, own_index(places, keys.size))
    arg = update(part, replace(keys, values=numbers, size=entries))
    places = steps.along(places, dim, out.ndim).expand(part.shape)
    kf.scatter_(out, dim, places, part, ignore_index=-1)
    if not with_arg or arg is None:
        return out
    positions = tensors.empty(out, out.shape, INT64).fill_(entries)
    return kf.scatter_(positions, dim, places, torch.where(arg < 0, entries, arg), ignore_index=-1)


def _number(out: Tensor, dim: int, keys: Index) -> tuple[Tensor, Tensor] | None:
    """For each entry the number of its output among those touched, and for each number the output or -1."""
    values = keys_of(keys)
    if tensors.is_traced([out, values], gradients=False) or not (out.is_cpu and values.numel()):
        return None
    if keys.size <= _OUTPUTS_AN_ENTRY * keys.entries(dim):
        return None
    axis = dim if keys.is_elementwise else 0
    ascending, order = values.long().sort(axis)
    if ascending.min() < 0 or ascending.max() >= keys.size or (keys.ascends and (values != ascending).any()):
        return None  # for the ordinary way to word the error
    ranks = (ascending.diff(dim=axis, prepend=ascending.narrow(axis, 0, 1)) != 0).cumsum(axis)
    numbers = torch.empty_like(ranks).scatter_(axis, order, ranks)
    return numbers, torch.full_like(ranks, -1).scatter_(axis, ranks, ascending)
