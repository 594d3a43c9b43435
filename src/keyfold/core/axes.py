"""Merges the axes of arrays of any rank and strides into the three that kernels see.

The axes beside `dim` are independent, so they may be reordered and merged, into a batch and columns.
"""

import itertools
import math
from typing import NamedTuple

from keyfold.arrays.layout import Layout, Shape
from keyfold.core.spec import Operand


class Axes(NamedTuple):
    """Each list is of axes that every array can walk as one, innermost first."""

    shape: Shape
    batch: list[int]
    entry: int
    column: list[int]
    spare: tuple[int, ...] = ()  # what is left must be looped over

    def length(self, axes: list[int]) -> int:
        return math.prod([self.shape[axis] for axis in axes])

    def suit(self, layout: Layout) -> bool:
        """Whether an array of their shape can walk each list as one."""
        steps = layout.strides
        pairs = (pair for axes in (self.batch, self.column) for pair in itertools.pairwise(axes))
        return all(steps[outer] == steps[inner] * self.shape[inner] for inner, outer in pairs)

    def operand(self, layout: Layout) -> Operand:
        steps = _strides(layout, self.entry, len(self.shape))
        batch, column = (steps[axes[0]] if axes else 0 for axes in (self.batch, self.column))
        return Operand(layout.dtype, batch, steps[self.entry], column, layout.swapped)


def merge_axes(dim: int, out: Layout, *inputs: Layout) -> Axes:
    """The `inputs` begin with the source and the index."""
    shape, spare = out.shape, []
    strides = [_strides(layout, dim, len(shape)) for layout in (out, *inputs)]
    if shape[dim] == 1:  # merging across it would make the rows, and so the bits, depend on that length
        strides.append(tuple(each * (axis < dim) for axis, each in enumerate(strides[0])))
    free = [axis for axis, length in enumerate(shape) if axis != dim and length != 1]
    while len(merged := _merged(shape, free, strides)) > 2:
        spare.append(min((axis for axes in merged for axis in axes), key=shape.__getitem__))
        free.remove(spare[-1])
    # Columns are the axis that is closest in memory, provided that it is closer than the entries are.
    leader = next((each for each in strides[1:3] if all(each[axes[0]] for axes in merged)), strides[0])
    merged.sort(key=lambda axes: abs(leader[axes[0]]))
    if len(merged) == 1 and 0 < abs(leader[dim]) < abs(leader[merged[0][0]]):
        merged.insert(0, [])
    column, batch = [*merged, [], []][:2]
    return Axes(shape, batch, dim, column, tuple(spare))


def around(dim: int, shape: Shape) -> Axes:
    """Of a row-major array: the axes before `dim` are the batch, and those behind it the columns."""
    long = [axis for axis in reversed(range(len(shape))) if shape[axis] != 1]
    return Axes(shape, [axis for axis in long if axis < dim], dim, [axis for axis in long if axis > dim])


def _strides(layout: Layout, dim: int, rank: int) -> Shape:
    """For each of `rank` axes. A 1-D array lies along `dim`."""
    strides = tuple(each if n > 1 else 0 for n, each in zip(layout.shape, layout.strides, strict=True))
    return strides if len(strides) == rank else (0,) * dim + strides + (0,) * (rank - dim - 1)


def _merged(shape: Shape, free: list[int], strides: list[Shape]) -> list[list[int]]:
    if any(shape[axis] == 0 for axis in free):  # there is nothing to walk
        return [free]
    merged: list[list[int]] = []
    for axis in sorted(free, key=lambda axis: abs(strides[0][axis])):
        if merged and all(each[axis] == each[merged[-1][-1]] * shape[merged[-1][-1]] for each in strides):
            merged[-1].append(axis)
        else:
            merged.append([axis])
    return merged
