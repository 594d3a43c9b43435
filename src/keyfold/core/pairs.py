"""Exact sums that are held as two float64 each, the parts of a complex128.

That is enough for most data, and takes one pass of a kernel. Any other sum is held as `digits`.
"""

from collections.abc import Sequence
from dataclasses import replace

from keyfold import backends
from keyfold.arrays import Array, library
from keyfold.arrays.layout import replace_axis
from keyfold.core import digits
from keyfold.core.dtypes import COMPLEX128, INT64
from keyfold.core.problem import Fresh, Scatter, Solver

# Entries an output, under which a pass that only rehearses costs less than making every output anew.
_IN_PLACE_RATIO = 2


def summed(solve: Solver, problem: Scatter, earlier: Array = None) -> Array:
    """The pairs of real terms, added to `earlier` ones, perhaps in place; or None, and nothing is changed."""
    lib, index = library(problem.src), problem.index
    backend = backends.select(lib.device_type(problem.src))
    if not (backend and backend.KEEPS_PAIRS):
        return None
    fresh = Fresh(replace_axis(problem.src.shape, problem.dim, index.size), COMPLEX128, 0)
    adds = earlier is not None
    out, unsure = solve(
        replace(
            problem,
            target=earlier if adds else fresh,
            reduce="sum",
            include_self=adds,
            in_place=adds and index.entries(problem.dim) < _IN_PLACE_RATIO * index.size,
            unrounded=True,
        )
    )
    return None if unsure else out


def parts_of(pairs: Sequence[Array]) -> list[Array]:
    return [part for pair in pairs for part in (pair.real, pair.imag)]


def as_digits(pairs: Sequence[Array]) -> dict[int, Array]:
    """The sums of their digits, by place. There is at least one."""
    lib = library(pairs[0])
    sums: dict[int, Array] = {}
    for part in map(lib.copy, parts_of(pairs)):
        terms = digits.near(part) or digits.split(part)
        for place in terms.places():
            sums[place] = sums.get(place, 0) + lib.cast(terms.digits(place), INT64)
    return sums or {0: lib.full(pairs[0], pairs[0].shape, 0, INT64)}
