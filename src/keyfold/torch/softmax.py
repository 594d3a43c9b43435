"""The derivatives of softmax within groups, from its result."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from keyfold.arrays import library
from keyfold.core.dispatch import execute
from keyfold.core.problem import Index, Softmax, held_array
from keyfold.core.softmax import FORMULAS
from keyfold.torch.steps import reduce, take


def pull(
    out: Tensor, dim: int, index: Index, log: bool, grad: Tensor, needs: Sequence[bool]
) -> tuple[Tensor]:
    if not log:
        return (_by_shares(out, dim, index, grad),)
    slopes = grad - out.exp() * _total(grad, dim, index)
    return (torch.where(_is_alive(out, dim, index), slopes, 0),)


def push(out: Tensor, dim: int, index: Index, log: bool, tangent: Tensor) -> Tensor:
    if not log:  # the Jacobian is symmetric
        return _by_shares(out, dim, index, tangent)
    return torch.where(_is_alive(out, dim, index), tangent - _total(tangent, dim, index, out.exp()), 0)


def _by_shares(shares: Tensor, dim: int, index: Index, values: Tensor) -> Tensor:
    lib = library(values)
    if not (index.is_elementwise or lib.is_traced([shares, values, held_array(index)])):
        return execute(Softmax(shares, dim, index, grad=values))
    return lib.step(FORMULAS["slope"].compute, torch, _total(values, dim, index, shares), shares, values)


def _total(values: Tensor, dim: int, index: Index, weights: Tensor | None = None) -> Tensor:
    """Each entry's group's sum."""
    if weights is not None and index.is_elementwise:  # which takes no weights
        values, weights = values * weights, None
    return take(reduce(values, dim, index, weights=weights), dim, index)


def _is_alive(logs: Tensor, dim: int, index: Index) -> Tensor:
    """Which entries are in a group that has more than -inf."""
    return take(reduce(logs != -math.inf, dim, index, "amax"), dim, index)
