"""The exponential on vectors. LLVM's own would call the C library lane by lane, whose bits vary."""

import math
from typing import NamedTuple

from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.core.dtypes import FLOAT32, FLOAT64


class _Series(NamedTuple):
    limit: int  # beyond which the result is 0
    degree: int
    log_2: tuple[float, float]  # in two parts, of which the first multiplies exactly


_SERIES = {
    FLOAT32: _Series(104, 7, (0.693359375, -2.1219444005469057e-04)),
    FLOAT64: _Series(746, 13, (0.693145751953125, 1.4286068203094173e-06)),
}


def exp_of_minus(x: Vector) -> Vector:
    """exp(-x) for x >= 0, and 0 for NaN."""
    (limit, degree, log_2), fraction_bits = _SERIES[x.dtype], x.dtype.digits - 1
    in_range = x < limit
    x = in_range.choose(x, 0)
    rounded = x * (1 / math.log(2)) + 2.0**fraction_bits  # the number of halvings, in the low bits
    halvings = rounded - 2.0**fraction_bits
    rest = halvings * log_2[0] - x + halvings * log_2[1]
    series = x.alike(1 / math.factorial(degree))
    for power in range(degree - 1, -1, -1):
        series = series * rest + 1 / math.factorial(power)
    lifted = series.bits() - (rounded.bits() - 64 << fraction_bits)  # so that it is not subnormal yet
    return in_range.choose(lifted.view(x.dtype) * 2.0**-64, 0)
