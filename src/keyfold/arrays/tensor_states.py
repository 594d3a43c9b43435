"""What a tensor is beside its values: traced, wrapped, freed or written. PyTorch says so only in private."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
_is_included, _PRE_DISPATCH = (
    torch._C._dispatch_tls_is_dispatch_key_included,
    torch._C.DispatchKey.PreDispatch,
)
# The tensor subclasses of these packages override `__torch_function__` only to pass labels on.
_LABELLING_PACKAGES = ("torch", "torchvision", "monai", "fastai")


def plain(value: Any, name: str) -> Tensor:
    """The tensor, provided that its memory holds all that it means."""
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if (kind := type(value)) is not Tensor and not is_symbolic(value):
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            if not value.is_floating_point() and hasattr(value, "as_tensor"):  # PyG's `Index` and `EdgeIndex`
                return plain(value.as_tensor(), name)
            raise TypeError(f"{name} is a {kind.__name__}; pass the plain tensor that it holds")
        if kind.__torch_function__.__module__.partition(".")[0] not in _LABELLING_PACKAGES:
            raise TypeError(
                f"{name} is a {kind.__name__}, whose own arithmetic would be ignored; "
                "pass its as_subclass(torch.Tensor)"
            )
    check_storage(value, name)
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


def to_host(array: Tensor) -> np.ndarray:
    if array.dtype is torch.bfloat16:
        import ml_dtypes

        return array.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return array.numpy(force=True)


def is_traced(arrays: Sequence[Any], gradients: bool = True) -> bool:
    """Without `gradients`: whether only PyTorch's dispatcher can make sense of a call on these arrays."""
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or _is_included(_PRE_DISPATCH)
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


_guards: dict[Any, Any] = {}


def conditions(array: Tensor, name: str, name_of: Callable[[Any], str]) -> list[str]:
    """Dynamo's own guard, which also covers the transforms of `torch.func`."""
    if array.layout is not torch.strided or array.is_nested or is_traced([array], gradients=False):
        return []
    if type(array).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return []
    if array.is_cuda and torch.cuda.is_current_stream_capturing():  # a recording may repeat some launches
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
    if array.requires_grad and torch.is_grad_enabled():
        # A recording or a replay may be given up after the node is made, which a checkpoint would count.
        hooks = torch._C._autograd._top_saved_tensors_default_hooks
        if hooks(True) is not None:
            return []
        modes.append(f"{name_of(hooks)}(True) is None")
    return [f"{name_of(_guards[key])}({name})", *modes]


def state_conditions(name_of: Callable[[Any], str]) -> list[str]:
    threads = f"{name_of(torch.get_num_threads)}() == {torch.get_num_threads()}"
    has_no_mode = f"not {name_of(torch._C._len_torch_dispatch_stack)}()"
    has_no_mode += f" and not {name_of(_is_included)}({name_of(_PRE_DISPATCH)})"
    return [f"{name_of(forward_ad)}._current_level < 0", has_no_mode, threads]
