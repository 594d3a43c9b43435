"""The fast pass of exact sums: a sum that carries its own error, and proves how it rounds.

An output that cannot be proved becomes NaN, which sends it to the general method.
"""

import math
from typing import Any

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.memory import Number
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.reducers import Reducer, State
from keyfold.core.dtypes import FLOAT64, DType


def _two_sum(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """The rounded sum, and exactly what it lacks."""
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


class ProvenSum(Reducer):
    """A float64 sum; for float64 terms, also the sum of its errors; and the sum of the magnitudes lost."""

    rounds = True

    def __init__(self, term: DType, result: Any, divides: bool) -> None:
        self.dtype, self.result, self.divides = FLOAT64, result, divides
        self.planes = [FLOAT64] * (3 if term is FLOAT64 else 2)
        self.identity = [-0.0] * len(self.planes)

    def lift(self, term: Number, position: Vector) -> State:
        value = convert(term[0], FLOAT64) + 0.0  # so that no term looks like the identity
        return [value, *[value.alike(-0.0)] * (len(self.planes) - 1)]

    def merge(self, a: State, b: State) -> State:
        high, error = _two_sum(a[0], b[0])
        if len(a) == 2:
            return [high, a[1] + (error.apply("fabs") + b[1])]
        low, error = _two_sum(a[1], error)
        lost = error.apply("fabs")
        if b[1] is not b[2]:  # it is more than one term
            low, error = _two_sum(low, b[1])
            lost = lost + error.apply("fabs") + b[2]
        return [high, low, a[2] + lost]

    def finish(self, state: State, count: Vector) -> Number:
        # The sum is within `doubt` of `value + rest`. The factor covers the rounding of `doubt` itself.
        value, rest = _two_sum(*state[:2]) if len(state) == 3 else (state[0], state[0].alike(0))
        doubt = state[-1] * 2
        if self.divides:
            value, rest, doubt = _quotient(value, rest, doubt, convert(count, FLOAT64))
        if self.result is FLOAT64:
            doubt = doubt.equals(0).choose(doubt, doubt + rest.apply("fabs") * 2.0**-51)
            low, high = value + (rest - doubt), value + (rest + doubt)
        else:
            doubt = doubt + rest.apply("fabs")
            doubt = doubt.equals(0).choose(doubt, doubt * 2 + value.apply("fabs") * 2.0**-51)
            low, high = (
                convert(convert(each, self.result), FLOAT64) for each in (value - doubt, value + doubt)
            )
        proven = low.equals(high).choose(low + 0.0, math.nan)
        # Narrow terms cannot overflow, so an infinity is one of theirs.
        return [proven if len(state) == 3 else state[0].is_finite().choose(proven, state[0])]


def _quotient(value: Vector, rest: Vector, doubt: Vector, count: Vector) -> tuple[Vector, Vector, Vector]:
    """As `value + rest` and its doubt, which stays 0 if nothing more is rounded, so ties can be told."""
    quotient = value / count
    remainder, lost = _two_sum((quotient * -1).apply("fma", count, value), rest)
    rest = remainder / count
    doubt = doubt + (lost.apply("fabs") + (rest * -1).apply("fma", count, remainder).apply("fabs")) * 2
    is_tiny = (value.apply("fabs") < 2.0**-800) & value.differs(0)  # remainders may then underflow
    has_tiny_doubt = (doubt < 2.0**-900) & doubt.differs(0)
    return quotient, rest, is_tiny.choose(math.inf, has_tiny_doubt.choose(doubt, doubt / count))
