"""The gradient of amin and amax of gathered rows, in two passes and with no array of terms.

Both are a "tally". The first counts each output's ties. A row is at most the greatest term of every output
that it reaches, so it can tie only in those whose greatest term is least; the second adds up their shares.
"""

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
    return backend is not None and backend.TALLIES and not src.isnan().any()


def pull(problem: Scatter, grad: Tensor) -> Tensor:
    assert problem.gather
    dtype = torch.promote_types(torch.promote_types(problem.src.dtype, grad.dtype), torch.float32)
    rows = problem.src.to(dtype) if REDUCTIONS[problem.reduce].identity < 0 else -problem.src.to(dtype)
    dim, index, gather = problem.dim, problem.index, problem.gather
    peaks = reduce(torch.complex(rows, rows.new_ones(())), dim, index, "tally", gather=gather)
    shares = reduce(torch.complex(-peaks.real, grad / peaks.imag), dim, gather, "tally", gather=index)
    return torch.where(shares.real == -rows, shares.imag, 0).to(problem.src.dtype)
