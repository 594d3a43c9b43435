"""A quantile from the two terms beside it, on a kernel's vectors and on arrays alike.

It lies at `q * (count - 1)` among the sorted terms, a `fraction` of the way from one to the next.
"""

import math
from collections.abc import Callable
from typing import Any


def _between(where: Callable[..., Any], lower: Any, upper: Any, fraction: Any) -> Any:
    """NumPy's linear rule, but for ends that are infinite or too far apart to subtract."""
    gap, rest = upper - lower, fraction * -1 + 1
    near = where(fraction < 0.5, lower + gap * fraction, upper - gap * rest)
    inside = where(gap < math.inf, near, lower * rest + upper * fraction)
    return where((fraction > 0) & (upper > lower), inside, lower)


RULES: dict[str, Callable[..., Any]] = {
    "median": _between,
    "quantile": _between,
    "lower": lambda where, lower, upper, fraction: lower,
    "higher": lambda where, lower, upper, fraction: where(fraction > 0, upper, lower),
}
