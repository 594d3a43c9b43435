"""The arithmetic of each reduction, on vectors. Every kernel reduces through these, whatever the type.

A running result is a state: one vector for each of its planes. A reducer lifts a term to a state,
merges two states (the earlier terms on the left) and finishes a state to a number.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.exponential import exp_of_minus
from keyfold.backends.cpu.codegen.memory import Number, converted, held_type
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.core import moments
from keyfold.core.dtypes import FLOAT64, INT64, UINT64, DType, integer_like

State = list[Vector]


def multiply(a: Number, b: Number) -> Number:
    if len(a) == 1 or len(b) == 1:
        return [x * y for x in a for y in b]
    return [a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]]


class Reducer:
    """By itself, the reduction in which the last term wins."""

    rounds = False

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.planes = [held_type(dtype)] * (2 if dtype.kind == "c" else 1)
        self.identity: list[Any] = [0] * len(self.planes)

    def lift(self, term: Number, position: Vector) -> State:
        return converted(term, self.dtype)

    def merge(self, a: State, b: State) -> State:
        return b

    def finish(self, state: State, count: Vector) -> Number:
        return state


class Sum(Reducer):
    rounds = True

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        if dtype.inexact:  # only -0 leaves every number as it is
            self.identity = [-0.0] * len(self.planes)

    def merge(self, a: State, b: State) -> State:
        return [x + y for x, y in zip(a, b, strict=True)]


class Mean(Sum):
    def finish(self, state: State, count: Vector) -> Number:
        return [part / convert(count, part.dtype) for part in state]


class FlooredMean(Reducer):
    """The mean of integers, from a 128-bit sum that cannot overflow."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.planes, self.identity = dtype, [UINT64, INT64], [0, 0]

    def lift(self, term: Number, position: Vector) -> State:
        low = convert(term[0], INT64)
        return [low.view(UINT64), low >> 63 if self.dtype.kind == "i" else low.alike(0)]

    def merge(self, a: State, b: State) -> State:
        low = a[0] + b[0]
        return [low, a[1] + b[1] + convert(low < a[0], INT64)]

    def finish(self, state: State, count: Vector) -> Number:
        # A floating estimate leaves a remainder small enough for the low word alone to settle.
        low, count = state[0].view(INT64), count.apply("smax", 1)
        total = convert(state[1] - (low >> 63), FLOAT64) * 2.0**64 + convert(low, FLOAT64)
        estimate = (total / convert(count, FLOAT64) * 0.25).cast("fptosi", INT64) << 2
        remainder = low - estimate * count
        return [estimate + (remainder < 0).choose(remainder - count + 1, remainder) / count]


class Product(Reducer):
    rounds = True

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        self.identity[0] = 1

    def merge(self, a: State, b: State) -> State:
        return multiply(a, b)


class ScaledProduct(Product):
    """A floating product with its exponent in a plane of its own.

    Partial products are taken in another order than the terms', where they could overflow or meet a zero as
    an infinity although the plain product would not.
    """

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        self.planes, self.identity = [*self.planes, INT64], [*self.identity, 0]

    def lift(self, term: Number, position: Vector) -> State:
        number, exponent = converted(term, self.dtype), position.alike(0)
        return self._scaled(number, exponent) if term[0].dtype is FLOAT64 else [*number, exponent]

    def merge(self, a: State, b: State) -> State:
        product = multiply(a[:-1], b[:-1])
        if len(product) == 2:  # 1 + 0j times an infinity would make a NaN
            for one, other in ((a, b), (b, a)):
                is_one = one[0].equals(1) & one[1].bits().equals(0)
                product = [is_one.choose(*pair) for pair in zip(other[:-1], product, strict=True)]
        return self._scaled(product, a[-1] + b[-1])

    def finish(self, state: State, count: Vector) -> Number:
        exponent = state[-1].apply("smax", -3000).apply("smin", 3000)
        third = exponent * 21845 >> 16  # each of three factors is then finite and not zero
        return [part * _two_to(third) * _two_to(third) * _two_to(exponent - third * 2) for part in state[:-1]]

    @staticmethod
    def _scaled(number: Number, exponent: Vector) -> State:
        first, last = ((part.bits() >> 52 & 0x7FF) - 1023 for part in (number[0], number[-1]))
        shift = first.apply("smax", last).apply("smax", -1022).apply("smin", 1022)
        return [*(part * _two_to(shift * -1) for part in number), exponent + shift]


class SplitProduct(ScaledProduct):
    """Gives the mantissa, and leaves the exponent in the last plane."""

    def finish(self, state: State, count: Vector) -> Number:
        return state[:-1]


def _two_to(exponent: Vector) -> Vector:
    return (exponent + 1023 << 52).view(FLOAT64)


class Extreme(Reducer):
    """amin or amax. Floats are compared as integers that order -0 below +0 and put every NaN first."""

    def __init__(self, dtype: DType, greatest: bool) -> None:
        key = integer_like(dtype) if dtype.inexact else held_type(dtype)
        self.dtype, self.greatest, self.planes = dtype, greatest, [key]
        least, most = (-(1 << key.digits) if key.kind == "i" else 0), (1 << key.digits) - 1
        self.identity = [least if greatest else most]
        # The NaNs lie at both ends of the order. This shift wraps those at the losing end around.
        payloads = (1 << dtype.digits - 1) - 1
        self.shift = -payloads if greatest else payloads

    def lift(self, term: Number, position: Vector) -> State:
        return [self._flip(term[0].bits()) + self.shift] if self.dtype.inexact else term

    def merge(self, a: State, b: State) -> State:
        return [
            a[0].apply(("s" if a[0].dtype.kind == "i" else "u") + ("max" if self.greatest else "min"), b[0])
        ]

    def finish(self, state: State, count: Vector) -> Number:
        return [self._flip(state[0] - self.shift).view(self.dtype)] if self.dtype.inexact else state[:1]

    @staticmethod
    def _flip(bits: Vector) -> Vector:
        return bits ^ (bits >> bits.dtype.digits & (1 << bits.dtype.digits) - 1)


class FirstExtreme(Extreme):
    """Also keeps, in a second plane, the position of the first term that wins."""

    def __init__(self, dtype: DType, greatest: bool) -> None:
        super().__init__(dtype, greatest)
        self.planes, self.identity = [*self.planes, UINT64], [*self.identity, -1]

    def lift(self, term: Number, position: Vector) -> State:
        (key,) = super().lift(term, position)
        if self.dtype.inexact:  # all NaNs tie
            nan = (1 << key.dtype.digits) - 2 * abs(self.shift)
            key = key.apply("smin", nan) if self.greatest else key.apply("smax", -nan - 1)
        return [key, position.view(UINT64)]

    def merge(self, a: State, b: State) -> State:
        wins = (b[0] > a[0] if self.greatest else b[0] < a[0]) | (b[0].equals(a[0]) & (b[1] < a[1]))
        return [wins.choose(y, x) for x, y in zip(a, b, strict=True)]


class Tally(Reducer):
    rounds = True

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        self.identity = [-math.inf, 0]

    def merge(self, a: State, b: State) -> State:
        rises, falls = b[0] > a[0], b[0] < a[0]
        return [rises.choose(b[0], a[0]), rises.choose(0, a[1]) + falls.choose(0, b[1])]

    @staticmethod
    def shares(state: State, grad: Vector) -> Number:
        """Of real terms, which each count 1."""
        return [state[0] * -1, grad / state[1]]

    @staticmethod
    def claims(state: State, row: Vector) -> Number:
        return [state[0].equals(row * -1).choose(state[1], 0)]


class Variance(Reducer):
    """Its planes are the `moments`."""

    rounds = True

    def __init__(self, dtype: DType, ddof: int) -> None:
        self.dtype, self.ddof, self.planes, self.identity = dtype, ddof, [FLOAT64] * 4, [0] * 4

    def lift(self, term: Number, position: Vector) -> State:
        value = convert(term[0], FLOAT64)
        return [value.alike(1), value, value.alike(-0.0), value - value]  # NaN, unless it is finite

    def merge(self, a: State, b: State) -> State:
        return moments.merged(Vector.choose, a, b)

    def finish(self, state: State, count: Vector) -> Number:
        return [moments.variance(Vector.choose, state, self.ddof)]


class Deviation(Variance):
    def finish(self, state: State, count: Vector) -> Number:
        return [super().finish(state, count)[0].apply("sqrt")]


class LogSumExp(Reducer):
    """The greatest term, and the sum of the others' exp(term - greatest), which a 1 would swamp."""

    rounds = True

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.planes, self.identity = dtype, [FLOAT64, FLOAT64], [-math.inf, 0]

    def lift(self, term: Number, position: Vector) -> State:
        value = convert(term[0], FLOAT64)
        return [value, value.is_nan().choose(value, 0)]

    def merge(self, a: State, b: State) -> State:
        rises = b[0] > a[0]
        scale = exp_of_minus((a[0] - b[0]).apply("fabs"))
        lesser = (rises.choose(a[1], b[1]) + 1) * scale
        return [rises.choose(b[0], a[0]), rises.choose(b[1], a[1]) + lesser]

    def finish(self, state: State, count: Vector) -> Number:
        others, whole = state[1], state[1] + 1  # log1p: the quotient undoes the rounding of `whole`
        return [state[0] + whole.equals(1).choose(others, whole.apply("log") * (others / (whole - 1)))]


def reducer_for(reduce: str, dtype: DType, with_position: bool, ddof: int = 0) -> Reducer:
    """The reducer for states of the precision of `dtype`."""
    extreme = FirstExtreme if with_position else Extreme
    makers: dict[str, Callable[[DType], Reducer]] = {
        "sum": Sum,
        "prod": (SplitProduct if with_position else ScaledProduct) if dtype.inexact else Product,
        "mean": Mean if dtype.inexact else FlooredMean,
        "amin": functools.partial(extreme, greatest=False),
        "amax": functools.partial(extreme, greatest=True),
        "logsumexp": LogSumExp,
        "var": functools.partial(Variance, ddof=ddof),
        "std": functools.partial(Deviation, ddof=ddof),
        "replace": Reducer,
        "tally": Tally,
    }
    return makers[reduce](dtype)
