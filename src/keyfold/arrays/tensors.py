"""The `Library` of PyTorch tensors."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyfold.arrays import foreign, ndarrays, tensor_states
from keyfold.arrays.layout import Fields, Layout, without_repeats
from keyfold.arrays.tensor_states import (  # noqa: F401
    check_recordable,
    check_storage,
    check_writable,
    conditions,
    hide_from_dynamo,
    is_symbolic,
    is_traced,
    mark_written,
    may_wait,
    plain,
    shares_storage,
    state_conditions,
    to_host,
)
from keyfold.core.dtypes import BFLOAT16, BY_NAME, FLOAT32, FLOAT64, INT64, UINT64, DType

xp = torch
HANDLE = "{}._cdata"
step = ndarrays.step

NATIVE = {dtype: getattr(torch, name) for name, dtype in BY_NAME.items()}
_FROM_NATIVE = {native: dtype for dtype, native in NATIVE.items()}


def adopt(value: Any, name: str, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        if torch.compiler.is_dynamo_compiling():
            return _from_traced(foreign.unwrap(value, name), like)
        return _from_host(ndarrays.adopt(value, name)).to(like.device)
    value = plain(value, name)
    if value is not like and not (value.is_cpu and like.is_cpu) and value.device != like.device:
        if value.ndim or not value.is_cpu:
            raise ValueError(f"{name} is on {value.device}, but the result is on {like.device}")
        return value.to(like.device)
    return value


def _from_traced(value: Any, like: Tensor) -> Tensor:
    """Dynamo cannot follow `_from_host`. Python's floats keep their precision here too."""
    tensor = torch.as_tensor(value, device=like.device)
    if isinstance(value, np.ndarray) or not dtype_of(tensor).inexact:
        return tensor
    return torch.as_tensor(value, dtype=torch.promote_types(tensor.dtype, torch.float64), device=like.device)


def _from_host(array: np.ndarray) -> Tensor:
    dtype = ndarrays.dtype_of(array)
    # The copy settles what a tensor cannot have: negative strides, foreign byte order, read-only memory.
    dense = np.array(without_repeats(array, array.strides), ndarrays.native(dtype))
    tensor = torch.from_numpy(dense.view(np.int16 if dtype is BFLOAT16 else dtype.name))
    return tensor.view(NATIVE[dtype]).expand(array.shape)


def dtype_of(array: Tensor) -> DType:
    dtype = _FROM_NATIVE.get(array.dtype)
    if dtype is None:
        raise TypeError(f"tensors of type {array.dtype} are not supported")
    return dtype


def parse_dtype(dtype: Any) -> DType:
    if not isinstance(dtype, torch.dtype):
        return ndarrays.parse_dtype(dtype)
    if dtype not in _FROM_NATIVE:
        raise TypeError(f"dtype {dtype} is not supported")
    return _FROM_NATIVE[dtype]


def default_float() -> DType:
    return _FROM_NATIVE[torch.get_default_dtype()]


def bincount_type(weights: DType) -> DType:
    return weights if weights is FLOAT32 or weights.kind == "c" else FLOAT64


def sum_type(integers: DType) -> DType:
    return UINT64 if integers is UINT64 else INT64  # PyTorch would turn a large uint64 negative


def device_type(array: Tensor) -> str:
    return "cpu" if array.is_cpu else array.device.type


def device_of(array: Tensor) -> torch.device:
    return array.device


def layout(array: Tensor) -> Layout:
    dtype = dtype_of(array)
    return Layout(dtype, array.shape, tuple([stride * dtype.itemsize for stride in array.stride()]))


def address(array: Tensor) -> int:
    start = array.data_ptr()
    if not start:  # a tensor that a graph or a backward pass brings was not adopted just now
        check_storage(array, "a tensor")
    return start


def empty(like: Tensor, shape: tuple[int, ...], dtype: DType) -> Tensor:
    made = torch.empty(size=shape, dtype=NATIVE[dtype], device=like.device)  # by keyword it parses faster
    return _on_huge_pages(made)


def empty_like(array: Tensor) -> Tensor:
    return _on_huge_pages(torch.empty_like(array))


def _on_huge_pages(fresh: Tensor) -> Tensor:
    """Faults on small pages can take longer than a kernel. NumPy asks for huge ones; PyTorch does not."""
    if type(fresh) is Tensor and fresh.nbytes >= 4 << 20 and fresh.is_cpu and sys.platform == "linux":
        start = fresh.data_ptr() & -mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(fresh.nbytes), mmap.MADV_HUGEPAGE)
    return fresh


def full(like: Tensor, shape: tuple[int, ...], value: complex, dtype: DType) -> Tensor:
    native = NATIVE[dtype]
    if dtype.kind == "f" and torch.finfo(native).max < abs(value) < float("inf"):
        # `torch.full` refuses a value that it would have to round to the largest number or to infinity.
        return torch.full(shape, value, dtype=torch.float64, device="cpu").to(native).to(like.device)
    return torch.full(shape, value, dtype=native, device=like.device)


def scalar(like: Tensor, value: complex, dtype: DType) -> Tensor:
    return full(like, (), value, dtype)


def bits(value: complex, dtype: DType) -> tuple[int, int]:
    with torch._C._DisableTorchDispatch():
        made = full(torch.empty(0, device="cpu"), (1,), value, dtype)
        parts = made.view(getattr(torch, f"int{8 * dtype.real.itemsize}")).tolist()
    return parts[0], parts[-1]


def broadcast(array: Tensor, shape: tuple[int, ...]) -> Tensor:
    return array.expand(shape)


def arange(like: Tensor, stop: int) -> Tensor:
    return torch.arange(stop, device=like.device)


def repeat_positions(counts: Tensor, total: int) -> Tensor:
    return torch.repeat_interleave(counts, output_size=total)


def assert_async(condition: Tensor, message: str) -> None:
    if device_type(condition) != "npu" or is_traced([condition]):
        return tensor_states.assert_async(condition, message)
    from keyfold.torch.assertions import assert_by_kernel

    assert_by_kernel(condition)


def cast(array: Tensor, dtype: DType) -> Tensor:
    if dtype.real is FLOAT64 and device_type(array) == "npu":  # torch_npu would silently give float32
        raise TypeError(f"Ascend has no arithmetic for {dtype}, which this call needs")
    return array.to(NATIVE[dtype])


def reinterpret(array: Tensor, dtype: DType) -> Tensor:
    return array.view(NATIVE[dtype])


def copy(array: Tensor) -> Tensor:
    return array.clone(memory_format=torch.contiguous_format)


def permute(array: Tensor, axes: Sequence[int]) -> Tensor:
    return array.permute(tuple(axes))


def detach(array: Tensor) -> Tensor:
    return array.detach()


def protect(array: Tensor) -> Tensor:
    return array.clone()


def fields(array: Tensor, handle: int, read: Callable[..., Any]) -> Fields:
    """Through the functions of PyTorch's stable C interface."""

    def asked(value: int, name: str) -> Any:
        function = getattr(_c_interface(), f"aoti_torch_get_{name}")
        return read(value, handle, ctypes.cast(function, ctypes.c_void_p).value)

    def vector(values: Sequence[int], name: str, scale: int) -> tuple[int, ...]:
        return tuple(read(value, asked(0, name) + 8 * axis) * scale for axis, value in enumerate(values))

    dtype, held = dtype_of(array), asked(array.untyped_storage().nbytes(), "storage_size")
    known = Layout(dtype, vector(array.shape, "sizes", 1), vector(array.stride(), "strides", dtype.itemsize))
    room = held - asked(int(array.storage_offset()), "storage_offset") * dtype.itemsize
    return Fields(known, asked(array.data_ptr(), "data_ptr"), room)


@functools.cache
def _c_interface() -> Any:
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
