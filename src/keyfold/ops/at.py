"""NumPy's `ufunc.at`, for integer indices."""

import itertools
import math
from functools import partial
from operator import itemgetter
from typing import Any

from keyfold.arrays import Array, Library, moved
from keyfold.core.dispatch import solve
from keyfold.core.dtypes import INT64, UINT64, keeps_kind
from keyfold.core.errors import diagnose
from keyfold.core.problem import Index, Ravel, Scatter, keys_of
from keyfold.core.reductions import REDUCTIONS, SCATTER_REDUCTIONS
from keyfold.groups import Groups
from keyfold.ops.arguments import (
    check_apart,
    check_choice,
    check_defined,
    check_exact,
    flattened,
    read_data,
    read_index,
    read_target,
    repeated,
)
from keyfold.prepared.calls import prepared

# Up to this many outputs an update, copying a whole view costs less than sorting the updates.
_COPY_RATIO = 16


@prepared
def at(
    array: Array,
    indices: Any,
    values: Any,
    reduce: str = "sum",
    *,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> None:
    """Reduce `values` into `array[indices]` in place, once for each time that an index occurs.

    It stands for `np.add.at`, `np.multiply.at`, `np.minimum.at` and `np.maximum.at`. `indices` is an
    integer array, or a tuple of integer arrays that broadcast, slices, `None` and an ellipsis. Negative
    indices count from the end, unless they are `ignore_index`.
    """
    check_choice(reduce, "reduce", SCATTER_REDUCTIONS)
    check_exact(exact, reduce)
    lib, target = read_target(array, "array", True)
    dtype = lib.dtype_of(target)
    check_defined(reduce, dtype)
    src = read_data(lib, values, "values", target, dtype)
    if not keeps_kind(lib.dtype_of(src), dtype):
        raise TypeError(f"values of type {lib.dtype_of(src)} do not cast to {dtype} by the same_kind rule")
    if lib.dtype_of(src) is UINT64 and dtype.kind == "i" and not REDUCTIONS[reduce].wraps:
        src = _as_signed(lib, src, reduce)
    if isinstance(indices, tuple | slice):
        check_apart(lib, target, "array")
    view, given, place = _apply_slices(lib, target, indices, src, ignore_index, invalid)
    keys = given if all(key.shape == given[0].shape for key in given) else _broadcast_indices(lib, given)
    shape = tuple(keys[0].shape)
    row = tuple(view.shape[len(keys) :])
    src = _line_up(lib, src, shape, row, place, exact)
    keys = [flattened(key) for key in keys]
    if len(keys) == 1:
        keys[0].exact = bool(exact)
        solve(lib, Scatter(view, 0, keys[0], src, reduce, True, True), view, src)
        return
    try:
        _at_joint(lib, view, keys, src, reduce, bool(exact))
    except IndexError:  # its position is one in the broadcast indices
        raise diagnose(Ravel(tuple(given))) from None


def _as_signed(lib: Library, src: Array, reduce: str) -> Array:
    """No type holds both uint64 values and signed ones, but the greatest int64 compares as they would."""
    if not REDUCTIONS[reduce].compares:
        raise TypeError("values of type uint64 cannot be averaged with signed ones; convert them first")
    signed = lib.cast(src, INT64)
    return lib.xp.where(signed < 0, (1 << INT64.digits) - 1, signed)


def _apply_slices(
    lib: Library, target: Array, indices: Any, src: Array, ignore: Any, invalid: str
) -> tuple[Array, list[Index], int]:
    """The sliced view with its indexed axes first, their indices, and where NumPy puts the indices' shape."""
    items = list(indices) if isinstance(indices, tuple) else [indices]
    written = [number for number, item in enumerate(items) if _is_key(item)]
    ellipses = [number for number, item in enumerate(items) if item is ...]
    missing = target.ndim - len([item for item in items if item is not None and item is not ...])
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array of rank {target.ndim}")
    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [slice(None)] * missing
    axes = [axis for axis, item in enumerate(items) if _is_key(item)]
    cuts = [slice(None) if _is_key(item) else item for item in items]
    view = target if all(each == slice(None) for each in cuts) else target[(*cuts, ...)]
    if not axes:
        return view[None], [read_index(lib, 0, "indices", target, 1, invalid)], 0
    keys = []
    for number, axis in zip(written, axes, strict=True):
        name = f"indices[{number}]" if isinstance(indices, tuple) else "indices"
        rows = src.shape[axis] if len(axes) == 1 and src.ndim == view.ndim and src.shape[axis] != 1 else None
        key = read_index(lib, items[axis], name, target, view.shape[axis], invalid, ignore, rows)
        key.wrap = not isinstance(items[axis], Groups)
        keys.append(key)
    adjacent = written[-1] - written[0] == len(written) - 1
    others = [axis for axis in range(view.ndim) if axis not in axes]
    return _permuted(lib, view, axes + others), keys, axes[0] if adjacent else 0


def _is_key(item: Any) -> bool:
    return not (isinstance(item, slice) or item is ... or item is None)


def _broadcast_indices(lib: Library, keys: list[Index]) -> list[Index]:
    shapes = [tuple(key.shape) for key in keys]
    try:
        shape = tuple(lib.xp.broadcast_shapes(*shapes))
    except (ValueError, RuntimeError):
        raise ValueError(f"indices of shapes {shapes} do not broadcast") from None
    return [
        key
        if key.shape == shape
        else Index(
            lib.broadcast(keys_of(key), shape),
            key.size,
            key.name,
            shape,
            key.invalid,
            key.ignore,
            key.wrap,
        )
        for key in keys
    ]


def _line_up(
    lib: Library, src: Array, shape: tuple[int, ...], row: tuple[int, ...], place: int, exact: bool
) -> Array:
    """The values as one row for each entry. They come shaped as `array[indices]`, or broadcast to that."""
    terms = (*row[:place], *shape, *row[place:])
    if src.ndim > len(terms) or any(
        a not in (1, b) for a, b in zip(src.shape[::-1], terms[::-1], strict=False)
    ):
        raise ValueError(f"values of shape {tuple(src.shape)} do not broadcast to {terms}")
    end = place + len(shape)
    axes = [*range(place, end), *range(place), *range(end, len(terms))]
    src = _permuted(lib, src if src.shape == terms else repeated(lib, src, terms, exact), axes)
    return src if len(shape) == 1 else src.reshape(math.prod(shape), *row)


def _permuted(lib: Library, array: Array, axes: list[int]) -> Array:
    return array if axes == sorted(axes) else lib.permute(array, tuple(axes))


def _at_joint(lib: Library, view: Array, keys: list[Index], src: Array, reduce: str, exact: bool) -> None:
    count, strides = len(keys), lib.layout(view).strides
    # Outermost first. A compiler can compare symbolic strides, but cannot sort by them.
    outside = [[each for each in strides[:count] if abs(each) > abs(stride)] for stride in strides]
    order = sorted(range(count), key=lambda axis: len(outside[axis]))
    view, keys = _permuted(lib, view, [*order, *range(count, view.ndim)]), [keys[axis] for axis in order]
    sizes, row = view.shape[:count], view.shape[count:]
    size = math.prod(sizes)
    flat_keys = solve(lib, Ravel(tuple(keys)), src)

    def reduce_into(rows: Array, slots: Array) -> Array:
        index = Index(slots, rows.shape[0], "indices", slots.shape, "skip", exact=exact)
        solve(lib, Scatter(rows, 0, index, src, reduce, True, True), rows, src)
        return rows

    steps = [(strides[axis], length) for axis, length in zip(order, sizes, strict=True) if length > 1]
    if all(outer[0] == inner[0] * inner[1] for outer, inner in itertools.pairwise(steps)):
        reduce_into(view.reshape(size, *row), flat_keys)  # the axes merge, so this is a view
        return
    traced = lib.is_traced([view, src], gradients=False)
    if traced or size <= _COPY_RATIO * src.shape[0] or not lib.may_wait(view, keys[0].invalid):
        view[...] = reduce_into(lib.copy(view).reshape(size, *row), flat_keys).reshape(view.shape)
        return
    touched = lib.xp.unique(flat_keys[flat_keys >= 0])
    where = lib.xp.unravel_index(touched, sizes)
    slots = lib.xp.where(flat_keys < 0, -1, lib.xp.searchsorted(touched, flat_keys))
    rows = reduce_into(moved(itemgetter(where), view), slots)
    moved(partial(_put, where), view, rows)


def _put(where: tuple[Array, ...], target: Array, rows: Array) -> Array:
    target[where] = rows
    return target
