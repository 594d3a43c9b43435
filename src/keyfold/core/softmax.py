"""Softmax within groups: two reductions, each spread back over the entries by a formula.

A formula takes what has `where`, `eq` and `exp`, then the value of an entry's group, then the entry's own.
The CPU and GPUs compile it into the kernel that spreads; Ascend runs it on PyTorch's operators.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from keyfold.arrays import Array, Library, library
from keyfold.arrays.layout import is_dense, replace_axis
from keyfold.core.axes import around
from keyfold.core.dtypes import BOOL
from keyfold.core.problem import Fresh, Index, Scatter, Softmax, Solver, Take, keys_of


def _shifted(xp: Any, level: Any, x: Any) -> Any:
    return x - xp.where(xp.eq(level, -math.inf), 0, level)


def _power(xp: Any, peak: Any, x: Any) -> Any:
    return xp.exp(_shifted(xp, peak, x))


def _share(xp: Any, total: Any, power: Any) -> Any:
    return power / xp.where(xp.eq(total, 0), 1, total)


def _slope(xp: Any, mean: Any, share: Any, grad: Any) -> Any:
    return xp.where(xp.eq(share, 0), 0, share * (grad - mean))


class Formula(NamedTuple):
    compute: Callable[..., Any]
    dropped: float  # what an entry in no group gets


FORMULAS = {
    "shifted": Formula(_shifted, -math.inf),
    "power": Formula(_power, 0),
    "share": Formula(_share, 0),
    "slope": Formula(_slope, 0),
}

# Takes the groups' values, the formula's name, the entries' arrays, and whether the first may be overwritten.
Spread = Callable[[Take, str, tuple[Array, ...], bool], Array]


def total_of(lib: Library, problem: Softmax) -> Scatter:
    """The sum of each group. Softmax's reductions differ from it only in their terms and how they merge."""
    src, dim, index = problem.src, problem.dim, problem.index
    target = Fresh(replace_axis(src.shape, dim, index.size), lib.dtype_of(src), 0)
    return Scatter(target, dim, index, src, "sum", False)


def normalize(lib: Library, solve: Solver, spread: Spread, problem: Softmax) -> Array:
    src, dim, index = _dense(lib, problem.src), problem.dim, problem.index
    if index.is_elementwise and not around(dim, src.shape).suit(lib.layout(index.values)):
        index = replace(index, values=lib.copy(index.values))
    checked, total = replace(index, invalid="skip"), total_of(lib, replace(problem, src=src))

    def reduced(terms: Array, index: Index, reduce: str, weights: Array = None) -> Take:
        return Take(
            solve(replace(total, src=terms, index=index, reduce=reduce, weights=weights)), dim, checked
        )

    if problem.grad is not None:
        grad = _dense(lib, problem.grad)
        return spread(reduced(grad, index, "sum", src), "slope", (src, grad), False)
    first, reduce, last = ("shifted", "logsumexp", "shifted") if problem.log else ("power", "sum", "share")
    terms = spread(reduced(src, index, "amax"), first, (src,), False)
    return spread(reduced(terms, checked, reduce), last, (terms,), True)


def spread_by_operators(solve: Solver, take: Take, formula: str, operands: tuple[Array, ...]) -> Array:
    lib, index, (compute, dropped) = library(take.src), take.index, FORMULAS[formula]
    result = compute(lib.xp, solve(take), *operands)
    shape = replace_axis(keys_of(index).shape if index.is_elementwise else (1,) * result.ndim, take.dim, 1)
    ones = lib.broadcast(lib.full(result, shape, True, BOOL), replace_axis(shape, take.dim, index.size))
    return lib.xp.where(solve(Take(ones, take.dim, index)), result, dropped)


def _dense(lib: Library, array: Array) -> Array:
    layout = lib.layout(array)
    if layout.swapped:
        array = lib.cast(array, layout.dtype)
    return array if is_dense(layout) else lib.copy(array)
