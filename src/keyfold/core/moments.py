"""The arithmetic of a variance, on a kernel's vectors and on arrays alike. `where` chooses by a mask.

The moments of some terms are their count, an origin, their mean less the origin, and the sum of their squared
deviations. They merge by the rule of Chan, Golub and LeVeque. The origin is one of the terms, so the error
follows from the terms' spread and not from their size, and equal terms give exactly 0.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

NAMES = ("count", "origin", "offset", "squares")


def merged(where: Callable[..., Any], earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
    (count, origin, offset, squares), (more, other_origin, other_offset, other_squares) = earlier, later
    origin, total = where(count > 0, origin, other_origin), count + more
    gap = other_origin - origin + other_offset - offset
    step = gap * (more / where(total > 1, total, 1))
    return [total, origin, offset + step, squares + other_squares + step * count * gap]


def variance(where: Callable[..., Any], moments: Sequence[Any], ddof: int) -> Any:
    count, *_, squares = moments
    return where(count > ddof, squares / (count - ddof), math.nan)
