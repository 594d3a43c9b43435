"""The fast pass of exact sums: a sum that carries its own error, and proves how it rounds.

An output that cannot be proved becomes NaN, which sends it to the general method.
"""

import math
from types import SimpleNamespace

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.memory import Number
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.jobs import Variant
from keyfold.backends.cpu.kernels.reducers import Reducer, State
from keyfold.core.dtypes import FLOAT32, FLOAT64
from keyfold.core.proofs import SAFE_COUNT, divided, outer_ends, rounded_ends, two_sum
from keyfold.core.reductions import REDUCTIONS

_ON_VECTORS = SimpleNamespace(
    where=Vector.choose,
    eq=Vector.equals,
    abs=lambda x: x.apply("fabs"),
    fma=lambda x, *rest: x.apply("fma", *rest),
)


class ProvenSum(Reducer):
    """A float64 sum; for float64 terms, also the sum of its errors; and the sum of the magnitudes lost."""

    rounds = True

    def __init__(self, variant: Variant) -> None:
        self.dtype, self.variant = FLOAT64, variant
        self.planes = [FLOAT64] * (3 if variant.term is FLOAT64 else 2)
        self.identity = [-0.0] * len(self.planes)
        # The planes that most additions change. Those of float32 values seldom have an error.
        has_errors = variant.weights or (variant.src and variant.src.dtype.digits > FLOAT32.digits)
        self.busy = len(self.planes) - 1 if has_errors else 1

    def lift(self, term: Number, position: Vector) -> State:
        value = convert(term[0], FLOAT64) + 0.0  # so that no term looks like the identity
        return [value, *term[1:], *[value.alike(-0.0)] * (len(self.planes) - len(term))]

    def merge(self, a: State, b: State) -> State:
        high, error = two_sum(a[0], b[0])
        if len(a) == 2:
            return [high, a[1] + (error.apply("fabs") + b[1])]
        low, error = two_sum(a[1], error)
        lost = error.apply("fabs")
        if b[1] is not b[2]:  # it is more than one term
            low, error = two_sum(low, b[1])
            lost = lost + error.apply("fabs") + b[2]
        return [high, low, a[2] + lost]

    def add(self, sums: State, value: Vector) -> tuple[State, Vector]:
        """The busy planes with one more term, and in which lanes that lost nothing."""
        *high, low = sums
        if high:
            high[0], value = two_sum(high[0], value)
        total = low + value
        return [*high, total], (total - low).equals(value) & (total - value).equals(low)

    def finish(self, state: State, count: Vector) -> Number:
        if self.variant.out and self.variant.out.dtype.kind == "c":  # an unrounded pair
            high, low = two_sum(*state[:2])
            return [(state[2].equals(0) & low.is_finite()).choose(high, math.nan), low]
        if len(state) == 3:
            return [self._proven(state, count)]
        divides, doubts = REDUCTIONS[self.variant.reduce].divides, state[1].differs(0)
        doubts = doubts | (count > SAFE_COUNT) if divides else doubts
        return [
            doubts.anywhere(self.variant.defined_lanes).branch(
                lambda: state[0].is_finite().choose(self._proven(state, count), state[0]),
                lambda: state[0] / convert(count, FLOAT64) if divides else state[0],
            )
        ]

    def is_unsure(self, state: State, result: Vector) -> Vector:
        """Narrower terms cannot overflow, so a sum of theirs that is NaN is right."""
        return result.is_nan() if len(state) == 3 else result.is_nan() & ~state[0].is_nan()

    def _proven(self, state: State, count: Vector) -> Vector:
        assert self.variant.out
        result = self.variant.out.dtype
        value, rest = two_sum(*state[:2]) if len(state) == 3 else (state[0], state[0].alike(0))
        doubt = state[-1] * 2  # the factor covers the rounding of the doubt itself
        if REDUCTIONS[self.variant.reduce].divides:
            value, rest, doubt = divided(_ON_VECTORS, value, rest, doubt, convert(count, FLOAT64))
        if result is FLOAT64:
            low, high = rounded_ends(_ON_VECTORS, value, rest, doubt)
        else:
            ends = outer_ends(_ON_VECTORS, value, rest, doubt)
            low, high = (convert(convert(each, result), FLOAT64) for each in ends)
        return low.equals(high).choose(low, math.nan)


def sum_to_odd(a: Vector, b: Vector) -> Vector:
    """With whether anything was lost in its last bit, so that rounding it to a narrower type is exact."""
    total, error = two_sum(a, b)
    bits = total.bits()
    truncated = bits + ((bits ^ error.bits()) >> bits.dtype.digits)
    return error.differs(0).choose(truncated | 1, bits).view(total.dtype)
