"""Where the elements of an array lie, in terms that every library shares."""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keyfold.core.dtypes import DType
from keyfold.prepared.symbols import greatest, least

Shape: TypeAlias = tuple[int, ...]


class Layout(NamedTuple):
    dtype: DType
    shape: Shape
    strides: Shape  # in bytes
    swapped: bool = False  # the byte order is not the machine's


class Fields(NamedTuple):
    """What a tape reads from the object behind an array."""

    layout: Layout
    address: int
    room: int | None = None  # the bytes of storage from the address on, if that can shrink
    is_writable: int = True


def without_repeats(array: Any, strides: Shape) -> Any:
    return array[(*(slice(None) if stride else slice(1) for stride in strides), ...)]


def byte_range(layout: Layout) -> tuple[int, int]:
    """The array's bytes lie in `[address + low, address + high)`."""
    if 0 in layout.shape:
        return 0, 0
    reaches = [(length - 1) * stride for length, stride in zip(layout.shape, layout.strides, strict=True)]
    low = sum(least(reach, 0) for reach in reaches)
    return low, sum(greatest(reach, 0) for reach in reaches) + layout.dtype.itemsize


def overlaps_itself(layout: Layout) -> bool:
    if 0 in layout.shape:
        return False
    pairs, itemsize = zip(layout.strides, layout.shape, strict=True), layout.dtype.itemsize
    axes = sorted((abs(stride), length) for stride, length in pairs if length > 1)
    reach, nested = itemsize, True
    for stride, length in axes:
        nested &= stride >= reach
        reach += stride * (length - 1)
    if nested:
        return False
    if axes[0][0] < itemsize or reach < math.prod(layout.shape) * itemsize:
        return True
    # Axes that interleave, which only `as_strided` makes, can be settled only by listing the addresses.
    steps = (np.arange(int(length)) * int(stride) for stride, length in axes)
    return bool((np.diff(np.sort(functools.reduce(np.add.outer, steps), axis=None)) < itemsize).any())


def is_dense(layout: Layout) -> bool:
    """Whether the array is row-major, with no gaps."""
    step = layout.dtype.itemsize
    for length, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        if stride != step and length != 1:
            return False
        step *= length
    return True


def replace_axis(shape: tuple[int, ...], dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])
