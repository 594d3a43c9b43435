"""Integers that remember how they were computed, and the arithmetic that plans do on either kind."""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

LIMIT = 1 << 61  # of a symbol's magnitude, so that no sum of two overflows


class Op(enum.IntEnum):
    """The instructions of a tape. Each takes two integers; `kernels/tape.py` runs them."""

    ADD, SUBTRACT, MULTIPLY, DIVIDE, LEAST, GREATEST, AND, OR, POWER, BITS = range(10)
    LOAD, ASK, CALL, STORE, COPY, PAUSE = range(10, 16)
    LESS, EQUAL, DIFFERENT = range(16, 19)  # the guards


_MEANINGS: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.floordiv,
    Op.LEAST: min,
    Op.GREATEST: max,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.POWER: lambda exponent, _: 1 << exponent,
    Op.BITS: lambda value, _: value.bit_length(),
}
_NEUTRAL = {Op.ADD: 0, Op.SUBTRACT: 0, Op.MULTIPLY: 1, Op.DIVIDE: 1}


class Unrecordable(BaseException):
    """The call does something that a tape cannot repeat."""


def _binary(op: Op) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda a, b: compute(op, a, b) if isinstance(b, int) else NotImplemented,
        lambda a, b: compute(op, b, a) if isinstance(b, int) else NotImplemented,
    )


class Symbol:
    """An integer of a call that is being recorded. Whatever learns its value leaves a guard behind."""

    __slots__ = ("is_pinned", "origin", "register", "tape", "value")
    __class__ = int  # type: ignore[assignment]

    def __init__(self, tape: Any, value: int, origin: tuple[Op, Any, Any] | None, register: int = 0) -> None:
        self.tape, self.value, self.origin, self.register = tape, value, origin, register
        self.is_pinned = False

    __add__, __radd__ = _binary(Op.ADD)
    __sub__, __rsub__ = _binary(Op.SUBTRACT)
    __mul__, __rmul__ = _binary(Op.MULTIPLY)
    __floordiv__, __rfloordiv__ = _binary(Op.DIVIDE)
    __and__, __rand__ = _binary(Op.AND)
    __or__, __ror__ = _binary(Op.OR)

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Any) -> Any:
        return dividend - dividend // self * self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return compute(Op.GREATEST, self, -self)

    def __rlshift__(self, value: Any) -> Any:
        return value * compute(Op.POWER, self, 0)

    def bit_length(self) -> Any:
        return compute(Op.BITS, abs(self), 0)

    def __lt__(self, other: Any) -> bool:
        return _holds(Op.LESS, self, other)

    def __gt__(self, other: Any) -> bool:
        return _holds(Op.LESS, other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: Any) -> bool:
        return _holds(Op.EQUAL, self, other) if isinstance(other, int) else int(self) == other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Pins the value: another one is another path."""
        _holds(Op.EQUAL, self, self.value)
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


def known(value: Any) -> Any:
    return value.value if type(value) is Symbol and value.is_pinned else value


def present(value: Any) -> Any:
    """The value in the call that is being recorded. Nothing that is replayed may depend on it."""
    return value.value if type(value) is Symbol else value


def compute(op: Op, a: Any, b: Any) -> Any:
    a, b = known(a), known(b)
    value = _MEANINGS[op](present(a), present(b))
    if type(a) is not Symbol:
        if type(b) is not Symbol:
            return value
        if op not in (Op.SUBTRACT, Op.DIVIDE):
            a, b = b, a
    if type(b) is not Symbol and (b == _NEUTRAL.get(op) or (op is Op.MULTIPLY and not b)):
        return a if b or op is not Op.MULTIPLY else 0
    if max(abs(value), abs(present(a)), abs(present(b))) >= LIMIT:
        raise Unrecordable
    return (a if type(a) is Symbol else b).tape.symbol(op, a, b, value)


def _holds(relation: Op, a: Any, b: Any) -> bool:
    a, b = known(a), known(b)
    outcome = (operator.lt if relation is Op.LESS else operator.eq)(present(a), present(b))
    symbols = [each for each in (a, b) if type(each) is Symbol]
    if symbols and a is not b and abs(present(a)) < LIMIT > abs(present(b)):
        symbols[0].tape.guard(relation, a, b, outcome)
        if outcome and relation is Op.EQUAL and len(symbols) == 1:
            symbols[0].is_pinned = True
    return outcome


def least(*values: int) -> int:
    """`min`, which would split the path."""
    return functools.reduce(functools.partial(compute, Op.LEAST), values) if _any(values) else min(values)


def greatest(*values: int) -> int:
    return functools.reduce(functools.partial(compute, Op.GREATEST), values) if _any(values) else max(values)


def _any(values: tuple[int, ...]) -> bool:
    return Symbol in map(type, values)


def ceil_div(length: int, step: int) -> int:
    return (length + (step - 1)) // step


def power_of_two(length: int) -> int:
    """The least one that is at least `length`."""
    return 1 << greatest(length - 1, 0).bit_length()


def power_below(limit: int) -> int:
    """The greatest power of two that is at most `limit`, or else 1."""
    return power_of_two(greatest(limit, 1) + 1) // 2
