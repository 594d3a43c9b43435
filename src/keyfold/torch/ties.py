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
from keyfold.core.problem import Scatter
from keyfold.core.reductions import REDUCTIONS
from keyfold.torch.steps import reduce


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
    return _ranks_nan(src) or not src.isnan().any()


def _ranks_nan(like: Tensor) -> bool:
    """Whether the tally takes NaN. A device's must, since ruling it out would cost a wait."""
    backend = backends.select(like.device.type)
    return backend is not None and backend.NAME != "cpu"


def pull(problem: Scatter, grad: Tensor) -> Tensor:
    assert problem.gather
    dtype = torch.promote_types(torch.promote_types(problem.src.dtype, grad.dtype), torch.float32)
    rows = problem.src.to(dtype) if REDUCTIONS[problem.reduce].identity < 0 else -problem.src.to(dtype)
    dim, index, gather, ranks_nan = problem.dim, problem.index, problem.gather, _ranks_nan(rows)

    def terms(ranked: Tensor, nan: float, summed: Tensor) -> Tensor:
        """The sign of `nan` makes it the greatest or the least."""
        return torch.complex(ranked.masked_fill(ranked.isnan(), nan) if ranks_nan else ranked, summed)

    ones, omits = terms(rows, math.nan, rows.new_ones(())), ranks_nan and problem.omit_nan
    peaks = reduce(ones, dim, index, "tally", gather=gather, omit_nan=omits)
    shares = reduce(terms(-peaks.real, -math.nan, grad / peaks.imag), dim, gather, "tally", gather=index)
    ties = shares.real == -rows
    if ranks_nan and not omits:
        ties |= rows.isnan()
    return torch.where(ties, shares.imag, 0).to(problem.src.dtype)
