"""The `Library` of NumPy arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from keyfold.arrays import foreign
from keyfold.arrays.layout import Fields, Layout
from keyfold.core.dtypes import BFLOAT16, BY_NAME, COMPLEX128, FLOAT64, INT64, UINT64, DType

xp = np
HANDLE = "{}"

# Fields of `PyArrayObject`, which NumPy's ABI fixes.
_DATA, _SHAPE, _STRIDES, _FLAGS = (object.__basicsize__ + 8 * place for place in (0, 2, 3, 6))
_FLAG_WRITEABLE = 0x400


def adopt(value: Any, name: str, like: Any = None) -> ndarray:
    return value if type(value) is ndarray else foreign.read(value, name)


def dtype_of(array: ndarray) -> DType:
    return _from_native(array.dtype)


def parse_dtype(dtype: Any) -> DType:
    return BFLOAT16 if dtype == "bfloat16" else _from_native(np.dtype(dtype))


@functools.cache
def _from_native(dtype: np.dtype) -> DType:
    if dtype.kind in "mM":
        raise TypeError(
            f"{dtype} is supported only for keys of group_by, and in memory by aggregate and cumsum"
        )
    if dtype.name not in BY_NAME:
        raise TypeError(f"arrays of type {dtype} are not supported")
    return BY_NAME[dtype.name]


@functools.cache
def native(dtype: DType) -> np.dtype:
    if dtype is BFLOAT16:
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(dtype.name)


def default_float() -> DType:
    return FLOAT64


def bincount_type(weights: DType) -> DType:
    return COMPLEX128 if weights.kind == "c" else FLOAT64


def sum_type(integers: DType) -> DType:
    return UINT64 if integers.kind == "u" else INT64


def device_type(array: ndarray) -> str:
    return "numpy"


def device_of(array: ndarray) -> None:
    return None


def layout(array: ndarray) -> Layout:
    return Layout(dtype_of(array), array.shape, array.strides, not array.dtype.isnative)


def address(array: ndarray) -> int:
    return array.ctypes.data


def empty(like: Any, shape: tuple[int, ...], dtype: DType) -> ndarray:
    return np.empty(shape, native(dtype))


def zeros(shape: tuple[int, ...], dtype: DType) -> ndarray:
    return np.zeros(shape, native(dtype))


def empty_like(array: ndarray) -> ndarray:
    return np.empty_like(array, native(dtype_of(array)), order="C" if 0 in array.strides else "K")


def full(like: Any, shape: tuple[int, ...], value: complex, dtype: DType) -> ndarray:
    return np.full(shape, value, native(dtype))


@np.errstate(over="ignore")
def scalar(like: Any, value: complex, dtype: DType) -> ndarray:
    return full(like, (), value, dtype)


def bits(value: complex, dtype: DType) -> tuple[int, int]:
    parts = full(None, (1,), value, dtype).view(f"i{dtype.real.itemsize}").tolist()
    return parts[0], parts[-1]


def broadcast(array: ndarray, shape: tuple[int, ...]) -> ndarray:
    if array.ndim:
        return np.broadcast_to(array, shape)
    return ndarray(shape, array.dtype, array, 0, (0,) * len(shape))  # in a tenth of the time


def arange(like: Any, stop: int) -> ndarray:
    return np.arange(stop, dtype=np.int64)


def repeat_positions(counts: ndarray, total: int) -> ndarray:
    return np.repeat(arange(counts, len(counts)), counts)


@np.errstate(under="ignore", over="ignore")
def cast(array: ndarray, dtype: DType) -> ndarray:
    return array.astype(native(dtype), copy=False)


def reinterpret(array: ndarray, dtype: DType) -> ndarray:
    return array.view(native(dtype))


def copy(array: ndarray) -> ndarray:
    return array.copy()


def permute(array: ndarray, axes: Sequence[int]) -> ndarray:
    return array.transpose(axes)


def detach(array: ndarray) -> ndarray:
    return array


def protect(array: ndarray) -> ndarray:
    # Unlike a plain view, this one cannot be made writeable again.
    return np.asarray(memoryview(array.data).toreadonly())


def to_host(array: ndarray) -> ndarray:
    return array


def is_traced(arrays: Sequence[Any], gradients: bool = True) -> bool:
    return False


def may_wait(array: ndarray, invalid: str) -> bool:
    return True


def assert_async(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_writable(array: ndarray, name: str) -> None:
    if type(array) is not ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would not follow a write; pass its data")
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only")


def mark_written(array: ndarray) -> None:
    """NumPy keeps no version counter."""


def step(function: Callable[..., Any], *args: Any, writes: bool = False) -> Any:
    return function(*args)


def fields(array: ndarray, handle: int, read: Callable[..., Any]) -> Fields:
    def vector(values: tuple[int, ...], field: int) -> tuple[int, ...]:
        start = read(0, handle + field)
        return tuple(read(value, start + 8 * axis) for axis, value in enumerate(values))

    known = layout(array)._replace(shape=vector(array.shape, _SHAPE), strides=vector(array.strides, _STRIDES))
    flags = read(array.flags.num, handle + _FLAGS, narrow=True)
    return Fields(known, read(address(array), handle + _DATA), None, flags & _FLAG_WRITEABLE)


def conditions(array: ndarray, name: str, name_of: Callable[[Any], str]) -> list[str]:
    return [f"{name}.dtype == {name_of(array.dtype)}", f"{name}.ndim == {array.ndim}"] * (
        type(array) is ndarray
    )


def state_conditions(name_of: Callable[[Any], str]) -> list[str]:
    return []
