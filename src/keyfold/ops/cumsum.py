"""Running sums within groups."""

from typing import Any

from keyfold.arrays import Array, Library
from keyfold.core.dispatch import solve
from keyfold.core.dtypes import BOOL, INT64
from keyfold.core.problem import Cumsum, Index
from keyfold.ops import terms, times
from keyfold.ops.arguments import check_choice, pick_library, read_dim, read_keys, with_default_size
from keyfold.prepared.calls import prepared


@prepared
def cumsum(
    src: Any,
    index: Any,
    *,
    size: int | None = None,
    dim: int = 0,
    nan: str = "propagate",
    dtype: Any = None,
    ignore_index: int | None = None,
    invalid: str = "raise",
) -> Array:
    """For each entry along `dim`, the sum of its group's terms up to and including its own.

    A null or masked value adds nothing, nor does NaN with `nan="omit"`. A dropped entry gives 0.
    """
    check_choice(nan, "nan", ("propagate", "omit"))
    lib, like = pick_library(src, index)
    result = None if dtype is None else lib.parse_dtype(dtype)
    values, gaps = terms.read_values(lib, src, "src", like, result)
    if not values.ndim:
        raise ValueError("src must have at least one axis")
    dim = read_dim(dim, values.ndim)
    keys = read_keys(lib, index, values, size, invalid, ignore_index, values.shape[dim])
    if times.is_time(values):
        if values.dtype.kind == "M" or result:
            raise TypeError(f"cumsum is not defined for {values.dtype}{' with a dtype' if result else ''}")
    else:
        result = result or terms.default_type(lib, "sum", lib.dtype_of(values), None, values)
        terms.check_types(lib, "sum", result, values, None)
        if result is BOOL:
            raise TypeError("cumsum needs a dtype of numbers, got bool")
    if size is None:
        keys = with_default_size(lib, keys, index)
    if nan == "omit" and (result is None or lib.dtype_of(values).inexact):
        gaps = values != values if gaps is None else gaps | (values != values)
    if gaps is not None:
        values = lib.xp.where(gaps, lib.xp.zeros((), dtype=values.dtype, device=values.device), values)
    if result is None:
        return _of_durations(lib, values, dim, keys)
    return solve(lib, Cumsum(values, dim, keys, result), values)


def _of_durations(lib: Library, durations: Array, dim: int, keys: Index) -> Array:
    ticks = times.ticks(durations)
    sums = solve(lib, Cumsum(ticks, dim, keys, INT64))
    if ticks.min(initial=0) == times.NAT:
        sums[solve(lib, Cumsum(ticks == times.NAT, dim, keys, INT64)) > 0] = times.NAT
    return sums.view(durations.dtype.newbyteorder("="))
