"""Refuses what only works because the stand-in's tensors are really the host's.

Each storage is the device's, the host's, or unknown. A result lies where its operands do.
"""

import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_FROM_THE_HOST = torch.tensor, torch.as_tensor, torch.arange, torch.zeros, torch.ones, torch.full, torch.randn
_ACROSS = torch.Tensor.copy_, torch.Tensor.__getitem__, torch.Tensor.__setitem__  # may take the host's too
_WAITS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "nonzero",
    "unique",
    "__bool__",
    "__int__",
    "__index__",
    "__float__",
}

_on_device = weakref.WeakKeyDictionary()


def on_wait(name):
    """For tests to replace."""


def _storage(value):
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided
    return value.untyped_storage() if is_plain and torch._C._has_storage(value) else None


def place(value, on_device):
    for each in tree_leaves(value):
        if (storage := _storage(each)) is not None:
            _on_device.setdefault(storage, on_device)
    return value


def places_of(values):
    """A single number may be anywhere."""
    tensors = [each for each in tree_leaves(values) if _storage(each) is not None]
    found = {(_on_device.get(_storage(each)), each.ndim) for each in tensors}
    return {on_device for on_device, rank in found if on_device or (rank and on_device is not None)}


def refuse_mixed(values):
    if len(places := places_of(values)) > 1:
        raise RuntimeError("Expected all tensors to be on the same device")
    return places


class Placement(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func.__name__ == "__get__":
            return func(*args, **kwargs)
        places = places_of(args[:1]) if func in _ACROSS else refuse_mixed((args, kwargs))
        if (
            func in (torch.Tensor.numpy, torch.Tensor.__array__)
            and True in places
            and not kwargs.get("force")
        ):
            raise TypeError("can't convert a device's tensor to numpy")
        if True in places and func.__name__ in _WAITS:
            on_wait(func.__name__)
        result = func(*args, **kwargs)
        if func is torch.Tensor.cpu:
            return place(result.clone(), False) if True in places else result
        moves = func is torch.Tensor.to and any(isinstance(each, str | torch.device) for each in args)
        if moves or kwargs.get("device") is not None:
            return result.clone() if False in places else result
        return (
            place(result, places.pop())
            if places
            else place(result, False)
            if func in _FROM_THE_HOST
            else result
        )
