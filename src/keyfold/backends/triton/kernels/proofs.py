# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The fast pass of exact sums, by the formulas of `core.proofs`.

A state is a float64 sum; if the terms or the result are float64, the sum of its errors; and the sum of the
magnitudes that are lost.
"""

import triton.language as tl

from keyfold.backends.triton.kernels.formulas import as_device_function, evaluate
from keyfold.backends.triton.kernels.jit import device_function
from keyfold.backends.triton.kernels.views import convert
from keyfold.core import proofs

_two_sum, _divided, _rounded_ends, _outer_ends = map(
    as_device_function, (proofs.two_sum, proofs.divided, proofs.rounded_ends, proofs.outer_ends)
)
_SAFE_COUNT = tl.constexpr(proofs.SAFE_COUNT)


@device_function
def merge_proofs(x, y, PARTS: tl.constexpr):
    high, error = _two_sum(x[0], y[0])
    if PARTS == 2:
        state = (high, x[1] + (tl.abs(error) + y[1]))
    else:
        low, error = _two_sum(x[1], error)
        low, other = _two_sum(low, y[1])
        state = (high, low, x[2] + (tl.abs(error) + tl.abs(other) + y[2]))
    return state


@device_function
def proven(state, terms, TYPE: tl.constexpr, DIVIDES: tl.constexpr, PARTS: tl.constexpr):
    """What rounds to `TYPE` as the exact sum or mean does, or else NaN; and where the proof fails."""
    value, doubt = state[0], state[PARTS - 1] * 2  # the factor covers the rounding of the doubt itself
    rest = tl.full(value.shape, 0, tl.float64)
    if PARTS == 3:
        value, rest = _two_sum(value, state[1])
    if DIVIDES:
        value, rest, doubt = evaluate(_divided, (value, rest, doubt, terms.to(tl.float64)))
    if TYPE == tl.float64:  # noqa: SIM300
        low, high = evaluate(_rounded_ends, (value, rest, doubt))
        is_proven = low == high
    else:
        low, high = evaluate(_outer_ends, (value, rest, doubt))
        is_proven = convert(convert(low, TYPE), tl.float32) == convert(convert(high, TYPE), tl.float32)
    if PARTS == 2:  # its terms cannot overflow, so a sum that is not finite is right
        is_plain = ((state[1] == 0) & (terms <= _SAFE_COUNT)) | (state[0] - state[0] != 0)
        low, is_proven = tl.where(is_plain, value, low), is_proven | is_plain
    low = convert(convert(low, TYPE), tl.float64) + 0.0  # a mean that rounds to zero is +0
    return tl.where(is_proven, low, float("nan")), ~is_proven
