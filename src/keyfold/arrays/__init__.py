"""The one place that tells NumPy from PyTorch."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from keyfold.arrays import ndarrays
from keyfold.arrays.layout import Fields, Layout, Shape, without_repeats
from keyfold.core.dtypes import BY_NAME, DType

Array: TypeAlias = Any  # a NumPy array or a tensor; PyTorch is optional, so its type cannot be named


class Library(Hashable, Protocol):
    """What `ndarrays` and `tensors` both provide. `like` is an array that gives the device."""

    @property
    def xp(self) -> Any:
        """The library itself, for what NumPy and PyTorch spell alike."""

    def adopt(self, value: Any, name: str, like: Array) -> Array:
        """`value` as an array of this library, shared if possible. Refuses what would be misread."""

    def dtype_of(self, array: Array) -> DType: ...
    def parse_dtype(self, dtype: Any) -> DType: ...
    def default_float(self) -> DType: ...
    def bincount_type(self, weights: DType) -> DType: ...
    def sum_type(self, integers: DType) -> DType:
        """The type of the library's own sum of integers or bools."""

    def device_type(self, array: Array) -> str: ...
    def layout(self, array: Array) -> Layout: ...
    def device_of(self, array: Array) -> Any:
        """None for NumPy."""

    def address(self, array: Array) -> int: ...
    def empty(self, like: Array, shape: Shape, dtype: DType) -> Array: ...
    def empty_like(self, array: Array) -> Array:
        """A dense array whose axes lie in memory in the same order."""

    def full(self, like: Array, shape: Shape, value: complex, dtype: DType) -> Array: ...
    def scalar(self, like: Array, value: complex, dtype: DType) -> Array:
        """A 0-d array that nothing will write to."""

    def bits(self, value: complex, dtype: DType) -> tuple[int, int]:
        """Of the real and the imaginary part, as signed integers."""

    def broadcast(self, array: Array, shape: Shape) -> Array: ...
    def arange(self, like: Array, stop: int) -> Array: ...
    def repeat_positions(self, counts: Array, total: int) -> Array:
        """Each position of `counts`, as int64, repeated that often. `total` is their sum."""

    def cast(self, array: Array, dtype: DType) -> Array: ...
    def reinterpret(self, array: Array, dtype: DType) -> Array:
        """The same bits. If the sizes of the types differ, so does the length of the last axis."""

    def copy(self, array: Array) -> Array: ...
    def permute(self, array: Array, axes: Sequence[int]) -> Array: ...
    def detach(self, array: Array) -> Array: ...
    def protect(self, array: Array) -> Array:
        """The same values, in an array through which the original cannot be changed."""

    def to_host(self, array: Array) -> Any:
        """The values as a NumPy array."""

    def is_traced(self, arrays: Sequence[Array], gradients: bool = True) -> bool:
        """Whether gradients, a transform or a compiler must see a call on these arrays."""

    def may_wait(self, array: Array, invalid: str) -> bool:
        """Whether a check of the array may be read back, rather than asserted on its device."""

    def assert_async(self, condition: Array, message: str) -> None: ...
    def check_writable(self, array: Array, name: str) -> None:
        """`array` is the caller's own, not what `adopt` made of it."""

    def mark_written(self, array: Array) -> None: ...
    def step(self, function: Callable[..., Any], *args: Any, writes: bool = False) -> Any:
        """`function(*args)`, which a prepared call repeats without looking inside."""

    # For prepared calls. `name_of` names a constant in generated code.
    HANDLE: str  # the expression for the C object behind the array `{}`: itself, or its address

    def fields(self, array: Array, handle: int, read: Callable[..., Any]) -> Fields:
        """Each as `read(value, its address)`, or as `read(value, handle, a C function that tells it)`."""

    def conditions(self, array: Array, name: str, name_of: Callable[[Any], str]) -> list[str]:
        """That another array of its type differs at most in its `fields`; none if that cannot be told."""

    def state_conditions(self, name_of: Callable[[Any], str]) -> list[str]:
        """That the library is in the same modes as now."""


class StandIn:
    """An array of a call that is being recorded."""

    library: Any


def library(value: Any) -> Library:
    """The library of an array. Lists and scalars belong to NumPy."""
    # Nothing is remembered here: Dynamo would guard on it, and compile each function twice.
    if issubclass(type(value), StandIn):
        return value.library
    if not is_tensor(value):
        return ndarrays
    import keyfold.arrays.tensors

    return keyfold.arrays.tensors


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def unbroadcast(array: Array) -> Array:
    """The view of `array` in which every axis that only repeats has length one."""
    return without_repeats(array, library(array).layout(array).strides)


def moved(move: Callable[..., Array], *arrays: Array) -> Array:
    """`move(*arrays)`, which only copies their elements. PyTorch lacks some such for wide unsigned types."""
    lib = library(arrays[0])
    dtype = lib.dtype_of(arrays[0])
    if dtype.kind != "u" or not is_tensor(arrays[0]):
        return move(*arrays)
    return lib.reinterpret(move(*(lib.reinterpret(each, BY_NAME[dtype.name[1:]]) for each in arrays)), dtype)
