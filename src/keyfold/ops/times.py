"""Statistics of dates and durations, from those of their counts of a unit. NaT is their NaN."""

import datetime
from typing import Any

import numpy as np
from numpy import ndarray

from keyfold.core import statistics
from keyfold.core.dispatch import execute
from keyfold.core.dtypes import FLOAT64, INT64, DType
from keyfold.core.problem import Scatter, Take
from keyfold.core.reductions import REDUCTIONS
from keyfold.ops.arguments import read_scalar

NAT = -(1 << 63)
_OF_DATES = ("count", "mean", "amin", "amax", "first", "last", "median", "quantile", "std")


def is_time(array: Any) -> bool:
    return type(array) is ndarray and array.dtype.kind in "mM"


def ticks(times: ndarray) -> ndarray:
    return times.view(np.dtype(np.int64).newbyteorder(times.dtype.byteorder))


def check(dtype: np.dtype, names: list[str], weights: Any, result: Any) -> None:
    for name in names:
        if name not in _OF_DATES and (name, dtype.kind) != ("sum", "m"):
            raise TypeError(f"reduce={name!r} is not defined for {dtype}")
    if weights is not None or result is not None:
        raise TypeError(f"src of type {dtype} takes no weights and no dtype; convert it to numbers first")


def with_nat(times: ndarray, gaps: ndarray | None) -> ndarray | None:
    """The gaps, for a call that leaves NaT out."""
    if ticks(times).min(initial=0) != NAT:
        return gaps
    return ticks(times) == NAT if gaps is None else gaps | (ticks(times) == NAT)


def reduced(problem: Scatter, dtype: np.dtype, fill: Any) -> Any:
    """Of a problem on the `ticks` of times of the type `dtype`, whose own target means nothing."""
    problem, facts = statistics.with_terms(execute, problem), REDUCTIONS[problem.reduce]

    def of(name: str, fill: complex = 0, result: DType = INT64, **changes: Any) -> Any:
        return statistics.reduced(execute, problem, name, result, fill, **changes)

    if facts.counts:
        return of("count", 0 if fill is None else read_scalar(fill, "fill", INT64))
    dtype = np.dtype(("m" if facts.deviates else dtype.kind) + dtype.str[2:])
    fill, arg = _read_fill(fill, dtype, 0 if problem.reduce == "sum" else NAT), None
    if facts.ranks:  # floored, as a mean is; only the gap between the two terms passes through float64
        lower, higher = (of(name, fill).view(np.uint64) for name in ("lower", "higher"))
        _, fraction = statistics.place_of_quantile(of("count"), problem.parameter)
        out = (lower + ((higher - lower) * fraction).astype(np.uint64)).view(np.int64)
    elif facts.deviates:  # of the distances from each group's least, which float64 holds far better
        least = execute(Take(of("amin"), problem.dim, problem.index))
        spread = of("std", 0, FLOAT64, src=(problem.src - least).view(np.uint64)).round()
        out = np.where(of("count") == 0, fill, np.where(spread < 2.0**63, spread, NAT).astype(np.int64))
    elif problem.return_arg:
        out, arg = of(problem.reduce, fill, return_arg=True)
    else:
        out = of(problem.reduce, fill)
    if not facts.by_position and problem.src.min(initial=0) == NAT:
        least, first = of("amin", return_arg=True)
        out, arg = (
            np.where(least == NAT, NAT, out),
            None if arg is None else np.where(least == NAT, first, arg),
        )
    return out.view(dtype) if arg is None else (out.view(dtype), arg)


def _read_fill(fill: Any, dtype: np.dtype, default: int) -> int:
    if fill is None:
        return default
    given = fill.to_numpy() if hasattr(fill, "to_numpy") else fill  # of pandas
    if isinstance(given, datetime.timedelta | datetime.date) and not getattr(given, "tzinfo", None):
        given = np.timedelta64(given) if isinstance(given, datetime.timedelta) else np.datetime64(given)
    given = np.asarray(given)
    if is_time(given) and not given.ndim and np.isnat(given):
        return NAT
    if given.ndim or given.dtype.kind != dtype.kind or given.astype(dtype) != given:
        raise TypeError(f"fill = {fill!r} is not a value of {dtype}")
    return int(given.astype(dtype).view(np.int64))
