"""Exact arithmetic on arrays, with no floating type but that of the terms, so that any device can do it.

A number is a sum of digits, each worth `2**(DIGIT * place)`. Digits of one place add up exactly in int64, and
so in any order. Only their total is rounded.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keyfold.arrays import Array, library
from keyfold.core.dtypes import BOOL, FLOAT64, INT32, INT64, DType, integer_like

DIGIT = 26  # bits; that leaves room to add, and to divide by, 2**36 terms
_MASK = (1 << DIGIT) - 1
_KEPT = 5  # digits from the leading one on, of which a quotient still has `_PRECISION` bits
_PRECISION = 61


class Terms(NamedTuple):
    """Each is `sign * magnitude * 2**exponent`. One that is not finite has the magnitude 0."""

    sign: Array
    magnitude: Array
    exponent: Array
    bits: int  # of the greatest magnitude
    special: Array  # the terms that are not finite, and 0 for the others; None if all are finite

    def places(self) -> range:
        exponents = self.exponent[self.magnitude != 0]
        if not exponents.shape[0]:
            return range(0)
        return range(int(exponents.min()) // DIGIT, (int(exponents.max()) + self.bits - 1) // DIGIT + 1)

    def digits(self, place: int) -> Array:
        shift = self.exponent - DIGIT * place
        return (self.magnitude >> (-shift).clip(0, 63) << shift.clip(0, DIGIT) & _MASK) * self.sign


class NearTerms(NamedTuple):
    """Finite terms of so narrow a range that scaling overflows none. That takes far fewer operations."""

    values: Array
    span: range
    special: None = None

    def places(self) -> range:
        return self.span

    def digits(self, place: int) -> Array:
        lib = library(self.values)
        if place not in self.span:
            return lib.full(self.values, self.values.shape, 0, INT32)
        scaled = self.values * 2.0 ** (-DIGIT * place - DIGIT)
        if place + 1 in self.span:
            scaled -= lib.xp.trunc(scaled)
        scaled *= 2.0**DIGIT
        return lib.cast(scaled, INT32)  # which truncates


def near(values: Array) -> NearTerms | None:
    """The range is read from the bits, since a thread may be set to take subnormal numbers for 0."""
    lib = library(values)
    dtype = lib.dtype_of(values)
    bias, fraction, mask = _bias(dtype), dtype.digits - 1, (1 << 8 * dtype.itemsize - 1) - 1
    if 0 in values.shape:
        return None
    magnitudes = lib.reinterpret(values, integer_like(dtype)) & mask
    highest = (int(magnitudes.max()) >> fraction) - bias
    lowest = (int((magnitudes - 1 & mask).min()) + 1 >> fraction) - bias - fraction
    if not -bias + DIGIT < lowest < highest < min(bias, lowest + bias) - DIGIT:
        return None
    return NearTerms(values, range(lowest // DIGIT, highest // DIGIT + 1))


def _bias(dtype: DType) -> int:
    return (1 << 8 * dtype.itemsize - dtype.digits - 1) - 1


def split(values: Array, weights: Array = None) -> Terms:
    """The terms `values * weights`, of one floating type. Only a product of float64 is rounded."""
    lib = library(values)
    xp, dtype = lib.xp, lib.dtype_of(values)
    if weights is None or dtype is FLOAT64:
        values = values if weights is None else values * weights
        bits, fraction = lib.cast(lib.reinterpret(values, integer_like(dtype)), INT64), dtype.digits - 1
        field, finite = bits >> fraction & 2 * _bias(dtype) + 1, xp.isfinite(values)
        magnitude = (bits & (1 << fraction) - 1 | field.clip(0, 1) << fraction) * finite
        special = None if finite.all() else xp.where(finite, 0, values)
        return Terms(
            bits >> 63 | 1, magnitude, field.clip(1, None) - _bias(dtype) - fraction, dtype.digits, special
        )
    a, b = split(values), split(weights)
    special = None
    if a.special is not None or b.special is not None:
        special = xp.where(xp.isfinite(values) & xp.isfinite(weights), 0, values * weights)
    return Terms(a.sign * b.sign, a.magnitude * b.magnitude, a.exponent + b.exponent, 2 * a.bits, special)


def split_integers(values: Array) -> Iterator[tuple[int, Array]]:
    """The places and digits of 64-bit integers."""
    lib = library(values)
    bits, signed = lib.reinterpret(values, INT64), lib.dtype_of(values).kind == "i"
    yield from ((place, bits >> DIGIT * place & _MASK) for place in range(2))
    yield 2, bits >> 2 * DIGIT if signed else bits >> 2 * DIGIT & (1 << 64 - 2 * DIGIT) - 1


def floored_mean(sums: list[Array], counts: Array) -> Array:
    """As int64, from the sums of what `split_integers` gives."""
    quotient = 0
    for digit in _divided(_carried(sums[::-1]), counts)[0]:
        quotient = (quotient << DIGIT) + digit
    return quotient


def _carried(digits: list[Array]) -> list[Array]:
    """The same number, leading digit first, with all but that one in `[0, 2**DIGIT)`."""
    carry, lower = 0, []
    for digit in digits[:0:-1]:
        lower.append(digit + carry & _MASK)
        carry = digit + carry >> DIGIT
    return [digits[0] + carry, *lower[::-1]]


def _divided(digits: list[Array], counts: Array) -> tuple[list[Array], Array]:
    quotient, remainder = [], 0
    for digit in digits:
        dividend = (remainder << DIGIT) + digit
        quotient.append(dividend // counts)
        remainder = dividend % counts
    return quotient, remainder


def rounded(sums: Iterable[tuple[int, Array]], zero: Array, counts: Array, dtype: DType) -> Array:
    """The total of the sums of digits, over `counts` unless that is None, rounded once to nearest even.

    The places ascend with no gap, and none is kept, so the memory is that of a few places. `zero` has their
    shape.
    """
    lib = library(zero)
    xp, (*digits, tail, place) = lib.xp, _leading(sums, zero)
    sign = digits[0] >> 63 | 1
    digits, inexact = [digit * sign for digit in digits], tail != 0
    digits = _carried([*digits[:-1], digits[-1] - lib.cast(tail * sign < 0, INT64)])
    if counts is not None:
        digits, remainder = _divided(digits, counts)
        inexact = inexact | (remainder != 0)

    powers = 1 << lib.arange(zero, 63)
    mantissa, exponent = zero, DIGIT * (place - (_KEPT - 1)) + (_PRECISION - 1)  # that of the leading bit
    for digit in digits:
        room = (_PRECISION - xp.searchsorted(powers, mantissa, side="right")).clip(0, DIGIT)
        kept = digit >> DIGIT - room
        inexact = inexact | (kept << DIGIT - room != digit)
        mantissa, exponent = mantissa << room | kept, exponent + (DIGIT - room)

    bias, fraction = _bias(dtype), dtype.digits - 1
    dropped = (_PRECISION - dtype.digits + (1 - bias - exponent).clip(0, None)).clip(0, 62)
    odd = (mantissa >> dropped & 1) | lib.cast(inexact, INT64)
    # The leading bit, and a carry out of it, add to the exponent's field.
    bits = ((exponent + (bias - 1)).clip(0, 2 * bias - 1) << fraction) + (
        mantissa + (1 << dropped - 1) - 1 + odd >> dropped
    )
    bits = xp.where(mantissa == 0, 0, xp.where(exponent > bias, 2 * bias + 1 << fraction, bits))
    bits = xp.where(lib.cast(bits, BOOL) & (sign < 0), bits + -(1 << 8 * dtype.itemsize - 1), bits)
    return lib.reinterpret(lib.cast(bits, integer_like(dtype)), dtype)


def _leading(sums: Iterable[tuple[int, Array]], zero: Array) -> list[Array]:
    """The `_KEPT` leading digits, a number with the sign of all that is below them, and the leading place.

    These digits lie on both sides of 0, so the highest that is not 0 has the sign of the whole.
    """
    xp, carry, recent = library(zero).xp, zero, [zero] * _KEPT
    leading = [zero] * (_KEPT + 2)

    def with_room_to_carry() -> Iterator[tuple[int, Array]]:
        place = 0
        for place, each in sums:
            yield place, each
        yield from ((place + 1, zero), (place + 2, zero))

    for place, each in with_room_to_carry():
        total = carry + each
        carry = total + (1 << DIGIT - 1) >> DIGIT
        digit = total - (carry << DIGIT)
        leading = [
            xp.where(digit != 0, new, old) for new, old in zip([digit, *recent, place], leading, strict=True)
        ]
        recent = [digit, *recent[:-2], xp.where(recent[-2] != 0, recent[-2], recent[-1])]
    return leading
