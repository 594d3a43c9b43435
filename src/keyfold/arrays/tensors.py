"""The `Library` of PyTorch tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from keyfold.arrays import foreign, ndarrays
from keyfold.core.dtypes import BFLOAT16, BY_NAME, FLOAT32, FLOAT64, INT64, UINT64, DType

xp = torch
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


def layout(array: Tensor) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
    return array.dtype, array.shape, array.stride()


def decode(layout: tuple[Any, tuple[int, ...], tuple[int, ...]]) -> tuple[DType, tuple[int, ...], bool]:
    dtype = _FROM_NATIVE[layout[0]]
    return dtype, tuple(stride * dtype.itemsize for stride in layout[2]), False


def address(array: Tensor) -> int:
    start = array.data_ptr()
    if not start:  # a tensor that a graph or a backward pass brings was not adopted just now
        check_storage(array, "a tensor")
    return start


def empty(like: Tensor, shape: tuple[int, ...], dtype: DType) -> Tensor:
    return torch.empty(size=shape, dtype=NATIVE[dtype], device=like.device)  # by keyword it parses faster


def empty_like(array: Tensor) -> Tensor:
    return torch.empty_like(array)


def full(like: Tensor, shape: tuple[int, ...], value: complex, dtype: DType) -> Tensor:
    native = NATIVE[dtype]
    if dtype.kind == "f" and torch.finfo(native).max < abs(value) < float("inf"):
        # `torch.full` refuses a value that it would have to round to the largest number or to infinity.
        return torch.full(shape, value, dtype=torch.float64, device="cpu").to(native).to(like.device)
    return torch.full(shape, value, dtype=native, device=like.device)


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
