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
    return not (backend.NAME == "cpu" and src.isnan().any())


def pull(problem: Scatter, grad: Tensor) -> Tensor:
    assert problem.gather
    dtype = torch.promote_types(torch.promote_types(problem.src.dtype, grad.dtype), torch.float32)
    rows = problem.src.to(dtype) if REDUCTIONS[problem.reduce].identity < 0 else -problem.src.to(dtype)
    dim, index, gather = problem.dim, problem.index, problem.gather
    # A device would have to wait to rule out NaN.
    nan = None if backends.select(rows.device.type).NAME == "cpu" else rows.isnan()  # type: ignore[union-attr]
    omits = nan is not None and problem.omit_nan
    ranked = rows if nan is None else rows.masked_fill(nan, math.nan)
    peaks = reduce(
        torch.complex(ranked, rows.new_ones(())), dim, index, "tally", gather=gather, omit_nan=omits
    )
    lows = -peaks.real if nan is None else peaks.real.neg().masked_fill_(peaks.real.isnan(), -math.nan)
    shares = reduce(torch.complex(lows, grad / peaks.imag), dim, gather, "tally", gather=index)
    ties = shares.real == -rows
    return torch.where(ties if nan is None or omits else ties | nan, shares.imag, 0).to(problem.src.dtype)
