"""How a sum in float64 proves its own rounding. The kernels of each back end compile these formulas.

`xp` has `where`, `eq`, `abs` and `fma`. The true sum is within `doubt` of `value + rest`.
"""

import math
from typing import Any

SAFE_COUNT = 1 << 27  # up to which rounding a quotient to float64 first cannot move it onto a narrower tie


def two_sum(a: Any, b: Any) -> Any:
    """The rounded sum, and exactly what it lacks."""
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def divided(xp: Any, value: Any, rest: Any, doubt: Any, count: Any) -> Any:
    """The same three, of the mean. Its doubt stays 0 if nothing more is rounded, so ties can be told."""
    quotient = value / count
    remainder, lost = two_sum(xp.fma(quotient * -1, count, value), rest)
    rest = remainder / count
    doubt = doubt + (xp.abs(lost) + xp.abs(xp.fma(rest * -1, count, remainder))) * 2
    is_tiny = (xp.abs(value) < 2.0**-800) & ~xp.eq(value, 0)  # remainders may then underflow
    has_tiny_doubt = (doubt < 2.0**-900) & ~xp.eq(doubt, 0)
    return quotient, rest, xp.where(is_tiny, math.inf, xp.where(has_tiny_doubt, doubt, doubt / count))


def rounded_ends(xp: Any, value: Any, rest: Any, doubt: Any) -> Any:
    """If these two are equal, they are the sum in float64."""
    doubt = xp.where(xp.eq(doubt, 0), doubt, doubt + xp.abs(rest) * 2.0**-51)
    return value + (rest - doubt), value + (rest + doubt)


def outer_ends(xp: Any, value: Any, rest: Any, doubt: Any) -> Any:
    """If these two round alike to a narrower type, so does the sum."""
    doubt = doubt + xp.abs(rest)
    doubt = xp.where(xp.eq(doubt, 0), doubt, doubt * 2 + xp.abs(value) * 2.0**-51)
    return value - doubt, value + doubt
