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
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from keyfold.arrays import foreign, ndarrays
from keyfold.arrays.layout import Fields, Layout
from keyfold.core.dtypes import BFLOAT16, BY_NAME, FLOAT32, FLOAT64, INT64, UINT64, DType

xp = torch
HANDLE = "{}._cdata"
step = ndarrays.step
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]

NATIVE = {dtype: getattr(torch, name) for name, dtype in BY_NAME.items()}
_FROM_NATIVE = {native: dtype for dtype, native in NATIVE.items()}
# The tensor subclasses of these packages override `__torch_function__` only to pass labels on.
_LABELLING_PACKAGES = ("torch", "torchvision", "monai", "fastai")


def adopt(value: Any, name: str, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        if torch.compiler.is_dynamo_compiling():
            return _from_traced(foreign.unwrap(value, name), like)
        return _from_host(ndarrays.adopt(value, name)).to(like.device)
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if type(value) is not Tensor and not is_symbolic(value):
        if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            if not value.is_floating_point() and hasattr(value, "as_tensor"):  # PyG's `Index` and `EdgeIndex`
                return adopt(value.as_tensor(), name, like)
            raise TypeError(f"{name} is a {type(value).__name__}; pass the plain tensor that it holds")
        if type(value).__torch_function__.__module__.partition(".")[0] not in _LABELLING_PACKAGES:
            raise foreign.own_arithmetic(value, name, "its as_subclass(torch.Tensor)")
    check_storage(value, name)
    if value is not like and not (value.is_cpu and like.is_cpu) and value.device != like.device:
        if value.ndim or not value.is_cpu:
            raise ValueError(f"{name} is on {value.device}, but the result is on {like.device}")
        return value.to(like.device)
    return value


def check_storage(tensor: Tensor, name: str) -> None:
    """A storage can be shrunk under its tensors, as FSDP does to free a parameter."""
    if torch.compiler.is_dynamo_compiling() or (type(tensor) is not Tensor and is_symbolic(tensor)):
        return
    try:
        held = tensor.untyped_storage().nbytes()
    except RuntimeError:  # a transform's wrapper has none
        return
    start = tensor.storage_offset()
    if not start and tensor.nbytes <= held and tensor.is_contiguous():
        return
    end = start + 1
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        end += (length - 1) * stride
    if end * tensor.itemsize > held and tensor.numel() and not tensor._is_zerotensor():
        raise ValueError(f"the storage of {name} was freed or shrunk: it has only {held} bytes")


def _from_traced(value: Any, like: Tensor) -> Tensor:
    """Dynamo cannot follow `_from_host`. Python's floats keep their precision here too."""
    tensor = torch.as_tensor(value, device=like.device)
    if isinstance(value, np.ndarray) or not dtype_of(tensor).inexact:
        return tensor
    return torch.as_tensor(value, dtype=torch.promote_types(tensor.dtype, torch.float64), device=like.device)


def _from_host(array: np.ndarray) -> Tensor:
    from keyfold.arrays import unbroadcast

    dtype = ndarrays.dtype_of(array)
    # The copy settles what a tensor cannot have: negative strides, foreign byte order, read-only memory.
    dense = np.array(unbroadcast(array), ndarrays.native(dtype))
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
    return _on_huge_pages(torch.empty(size=shape, dtype=NATIVE[dtype], device=like.device))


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


def cast(array: Tensor, dtype: DType) -> Tensor:
    return array.to(NATIVE[dtype])


def copy(array: Tensor) -> Tensor:
    return array.clone(memory_format=torch.contiguous_format)


def permute(array: Tensor, axes: Sequence[int]) -> Tensor:
    return array.permute(tuple(axes))


def detach(array: Tensor) -> Tensor:
    return array.detach()


def protect(array: Tensor) -> Tensor:
    return array.clone()


def to_host(array: Tensor) -> np.ndarray:
    if array.dtype is torch.bfloat16:
        return array.detach().view(torch.int16).numpy(force=True).view(ndarrays.native(BFLOAT16))
    return array.numpy(force=True)


def is_traced(arrays: Sequence[Any], gradients: bool = True) -> bool:
    """Without `gradients`: whether only PyTorch's dispatcher can make sense of a call on these arrays."""
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return True
    for array in arrays:
        if array is None:
            continue
        if array.requires_grad and gradients and torch.is_grad_enabled():
            return True
        # These have no memory, or memory that does not hold their values; the dispatcher resolves them.
        if array.is_conj() or array.is_neg() or type(array) is FakeTensor:
            return True
        try:
            if not array.data_ptr() and (array.is_meta or array._is_zerotensor()):
                return True
        except RuntimeError:  # a wrapper, such as a batch of gradients
            return True
    return False


def is_symbolic(array: Tensor) -> bool:
    """Whether the array stands for any values, and perhaps any lengths, while a program is traced."""
    return isinstance(array, FakeTensor | FunctionalTensor)


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """Stop Dynamo from compiling these, and what they call, when PyTorch calls them after a graph break.

    Unlike `torch.compiler.disable`, this neither imports Dynamo nor adds to the cost of a call.
    """
    eval_frame = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def may_wait(array: Tensor, invalid: str) -> bool:
    if torch.compiler.is_compiling() or array.is_meta or is_symbolic(array):
        return False
    if array.device.type not in ("cuda", "npu"):
        return True
    return invalid == "raise" and not torch.get_device_module(array.device).is_current_stream_capturing()


def assert_async(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def check_writable(array: Tensor, name: str) -> None:
    if (
        not torch.compiler.is_dynamo_compiling()
        and array.is_inference()
        and not torch.is_inference_mode_enabled()
    ):
        raise RuntimeError(
            f"{name} is an inference tensor, which only inference mode may write; clone it first"
        )


def check_recordable(target: Tensor) -> None:
    """Autograd refuses these writes too, but only after they have been made."""
    base = target._base
    if any(each is not None and each.is_leaf and each.requires_grad for each in (target, base)):
        raise RuntimeError("a leaf tensor that requires grad, or a view of one, cannot be written in place")
    autograd: Any = torch._C._autograd
    if base is not None and autograd._get_creation_meta(target) != autograd.CreationMeta.DEFAULT:
        raise RuntimeError("autograd cannot record a write to this view; clone it first")


def mark_written(array: Tensor) -> None:
    torch._C._increment_version((array,))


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


_guards: dict[Any, Any] = {}


def conditions(array: Tensor, name: str, name_of: Callable[[Any], str]) -> list[str]:
    """Dynamo's own guard, which also covers every transform and mode that the dispatcher knows of."""
    if array.layout is not torch.strided or array.is_nested or is_traced([array], gradients=False):
        return []
    if type(array).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return []
    sets = (
        torch._C._dispatch_keys(array),
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )
    key = (
        type(array),
        array.dtype,
        array.device,
        array.ndim,
        array.requires_grad,
        *(each.raw_repr() for each in sets),
    )
    if key not in _guards:
        guards: Any = torch._C._dynamo.guards
        free = [[None] * array.ndim]
        guard = guards.TensorGuards(array, dynamic_dims_sizes=free, dynamic_dims_strides=free)
        _guards.setdefault(key, guard.check)
    modes = [f"{name_of(torch.is_grad_enabled)}() is {torch.is_grad_enabled()}"] * array.requires_grad
    return [f"{name_of(_guards[key])}({name})", *modes]


def state_conditions(name_of: Callable[[Any], str]) -> list[str]:
    threads = f"{name_of(torch.get_num_threads)}() == {torch.get_num_threads()}"
    return [f"{name_of(forward_ad)}._current_level < 0", threads]
