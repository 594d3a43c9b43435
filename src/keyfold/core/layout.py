"""Folds arrays of any rank and strides into the three axes that kernels see: batch, entry and column.

The axes beside `dim`, the fibers, are independent, so they may be reordered and merged. A form follows
from types, shapes and strides alone. Forms are cached and hash by identity, so that a back end finds
its plan with one cheap look-up.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keyfold.arrays import Layout, Library, Shape
from keyfold.core.dtypes import DType


class Operand(NamedTuple):
    """How to walk one array. Strides are in bytes, and 0 along an axis where it repeats or has length 1."""

    dtype: DType
    batch: int
    entry: int
    column: int
    swapped: bool  # the byte order is not the machine's
    low: int  # the array's bytes lie in `[address + low, address + high)`
    high: int


@dataclass(frozen=True, eq=False)
class Form:
    """The geometry of a `Scatter` or a `Take`.

    The index is one of rows if `index.column` is 0, and is shared by all fibers if `index.batch` is 0 too.
    """

    batch: int
    entries: int
    width: int
    size: int  # the length of `out` along `dim`
    rows: int  # the length of `src` along `dim`
    out: Operand
    src: Operand
    index: Operand | None  # None for a `Groups`
    base: Operand | None  # the old values: `out` itself in place, None for a `Fresh` target
    gather: Operand | None  # None for a `Groups` too
    weights: Operand | None
    spare_axis: int | None  # if the fibers do not fit in two axes: the axis to loop over instead
    out_overlaps_itself: bool


@functools.lru_cache(maxsize=4096)
def fold(
    lib: Library,
    dim: int,
    entries: int,
    out: Layout,
    src: Layout,
    index: Layout | None,
    base: Layout | None = None,
    gather: Layout | None = None,
    weights: Layout | None = None,
) -> Form:
    shape = out[1]
    layouts = (out, src, index, base, gather, weights)
    strides = [_aligned_strides(lib, layout, dim, len(shape)) for layout in layouts]
    fibers = _merge_axes(shape, dim, strides)
    spare_axis = None
    if len(fibers) > 2:
        spare_axis = min((axis for fiber in fibers for axis in fiber), key=shape.__getitem__)
    # Columns are the fiber that is closest in memory, provided that it is closer than the entries are.
    leader = next(
        (each for each in (strides[1], strides[2]) if all(each[fiber[0]] for fiber in fibers)), strides[0]
    )
    fibers.sort(key=lambda fiber: abs(leader[fiber[0]]))
    if len(fibers) == 1 and 0 < abs(leader[dim]) < abs(leader[fibers[0][0]]):
        fibers.insert(0, [])
    columns, batches = [*fibers, [], []][:2]

    def operand(layout: Layout, steps: Shape) -> Operand:
        dtype, _, swapped = lib.decode(layout)
        batch, column = (steps[fiber[0]] if fiber else 0 for fiber in (batches, columns))
        return Operand(dtype, batch, steps[dim], column, swapped, *byte_range(lib, layout))

    optional = [
        layout and operand(layout, steps) for layout, steps in zip(layouts[2:], strides[2:], strict=True)
    ]
    return Form(
        math.prod(shape[axis] for axis in batches),
        entries,
        math.prod(shape[axis] for axis in columns),
        shape[dim],
        src[1][dim],
        operand(out, strides[0]),
        operand(src, strides[1]),
        optional[0],
        optional[1],
        optional[2],
        optional[3],
        spare_axis,
        overlaps_itself(lib, out),
    )


def _aligned_strides(lib: Library, layout: Layout | None, dim: int, rank: int) -> Shape:
    """Byte strides for each of `rank` axes. A 1-D array lies along `dim`."""
    if layout is None:
        return (0,) * rank
    strides = tuple(
        s if length > 1 else 0 for length, s in zip(layout[1], lib.decode(layout)[1], strict=True)
    )
    return strides if len(strides) == rank else (0,) * dim + strides + (0,) * (rank - dim - 1)


def _merge_axes(shape: Shape, dim: int, strides: list[Shape]) -> list[list[int]]:
    """Lists of axes, innermost first, that every array can walk as one."""
    fibers: list[list[int]] = []
    axes = [axis for axis, length in enumerate(shape) if axis != dim and length != 1]
    if any(shape[axis] == 0 for axis in axes):  # there is nothing to walk
        return [axes]
    for axis in sorted(axes, key=lambda axis: abs(strides[0][axis])):
        if fibers and all(each[axis] == each[fibers[-1][-1]] * shape[fibers[-1][-1]] for each in strides):
            fibers[-1].append(axis)
        else:
            fibers.append([axis])
    return fibers


def byte_range(lib: Library, layout: Layout) -> tuple[int, int]:
    if 0 in layout[1]:
        return 0, 0
    dtype, strides, _ = lib.decode(layout)
    reaches = [(length - 1) * stride for length, stride in zip(layout[1], strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + dtype.itemsize


def overlaps_itself(lib: Library, layout: Layout) -> bool:
    if 0 in layout[1]:
        return False
    dtype, strides, _ = lib.decode(layout)
    axes = sorted(
        (abs(stride), length) for stride, length in zip(strides, layout[1], strict=True) if length > 1
    )
    reach, nested = dtype.itemsize, True
    for stride, length in axes:
        nested &= stride >= reach
        reach += stride * (length - 1)
    if nested:
        return False
    if axes[0][0] < dtype.itemsize or reach < math.prod(layout[1]) * dtype.itemsize:
        return True
    # Axes that interleave, which only `as_strided` makes, can be settled only by listing the addresses.
    addresses = functools.reduce(np.add.outer, (np.arange(length) * stride for stride, length in axes))
    return bool((np.diff(np.sort(addresses, axis=None)) < dtype.itemsize).any())
