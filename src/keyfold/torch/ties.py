"""The gradient of amin and amax of gathered rows, in two passes and with no array of terms.

Both are a "tally". The first counts each output's ties. A row is at most the greatest term of every output
that it reaches, so it can tie only in those whose greatest term is least; the second adds up their shares.
"""

import math

import torch
from torch import Tensor

from keyfold import backends
from keyfold.arrays import tensors
from keyfold.core import settings
from keyfold.core.dispatch import execute
from keyfold.core.problem import Fresh, Scatter
from keyfold.core.reductions import REDUCTIONS
from keyfold.groups import Groups
from keyfold.torch.steps import reduce

_SORTED_WIDTH = 16  # of a row, from which sorting a plain index costs less than a table


def can_pull(problem: Scatter, grad: Tensor) -> bool:
    src = problem.src
    is_plain = problem.weights is None and not (
        problem.include_self or problem.index.exact or settings.all_exact
    )
    if not (problem.gather and REDUCTIONS[problem.reduce].picks and is_plain):
        return False
    if torch.is_grad_enabled() or tensors.is_traced(
        [src, grad], gradients=False
    ):  # a tally has no derivative
        return False
    backend = backends.select(src.device.type)
    if backend is None or not backend.has_shortcuts(src.device):
        return False
    return backend.NAME != "cpu" or not (src.numel() and src.max().isnan())  # a device would have to wait


def pull(problem: Scatter, grad: Tensor) -> Tensor:
    dtype = torch.promote_types(torch.promote_types(problem.src.dtype, grad.dtype), torch.float32)
    rows = problem.src if REDUCTIONS[problem.reduce].identity < 0 else -problem.src
    backend = backends.select(rows.device.type)
    assert problem.gather
    is_grouped = all(isinstance(each.values, Groups) for each in (problem.index, problem.gather))
    has_runs = is_grouped or rows.numel() >= _SORTED_WIDTH * rows.shape[problem.dim]
    if backend and backend.NAME == "cpu" and has_runs:
        return _in_kernels(problem, rows, grad, dtype)
    return _with_operators(problem, rows.to(dtype), grad)


def _in_kernels(problem: Scatter, rows: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """As `_with_operators`, but for NaN. Each tally is finished with the array that is `beside` it."""
    assert problem.gather
    dim, index, gather = problem.dim, problem.index, problem.gather
    pairs = Fresh(tuple(grad.shape), tensors.parse_dtype(dtype.to_complex()), 0)
    own = Fresh(tuple(rows.shape), tensors.dtype_of(rows), 0)
    with settings.changed(strategy=None):
        shares = execute(Scatter(pairs, dim, index, rows, "tally", False, gather=gather, beside=grad))
        return execute(Scatter(own, dim, gather, shares, "tally", False, gather=index, beside=rows))


def _with_operators(problem: Scatter, rows: Tensor, grad: Tensor) -> Tensor:
    assert problem.gather
    dim, index, gather = problem.dim, problem.index, problem.gather

    def terms(ranked: Tensor, nan: float, summed: Tensor) -> Tensor:
        """The sign of `nan` makes it the greatest or the least."""
        return torch.complex(ranked.masked_fill(ranked.isnan(), nan), summed)

    ones = terms(rows, math.nan, rows.new_ones(()))
    peaks = reduce(ones, dim, index, "tally", gather=gather, omit_nan=problem.omit_nan)
    shares = reduce(terms(-peaks.real, -math.nan, grad / peaks.imag), dim, gather, "tally", gather=index)
    ties = shares.real == -rows
    if not problem.omit_nan:
        ties |= rows.isnan()
    return torch.where(ties, shares.imag, 0).to(problem.src.dtype)
