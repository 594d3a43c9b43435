"""Puts keyfold's functions in PyTorch's dispatcher, and hands back the calls that they refuse."""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._pytree import tree_any

from keyfold.arrays import tensors
from keyfold.backends import Unavailable
from keyfold.torch import report
from keyfold.torch.aten import ROUTES, UNROUTED, Route, Uncovered, Unrelated

_DEVICES = ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",)
_told: set[str] = set()


def install(undo: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)

    def override(overload: str, layout: str, make: Callable[..., Any]) -> None:
        name = f"aten::{overload}"
        for key in (layout + device for device in _DEVICES):
            if torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, key):
                keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
                original = functools.partial(torch.library.get_kernel(name, key).call_boxed, keys)
                kernel = make(overload.partition(".")[0], original)
                tensors.hide_from_dynamo(kernel)
                library.impl(overload, kernel, key)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload, route in ROUTES.items():
            override(overload, route.layout, functools.partial(_routed, route))
        for layout, overloads in UNROUTED.items():
            for overload in overloads:
                override(overload, layout, _counted)


def without_triton(error: Unavailable) -> str:
    """The reason to hand a call back, which the program is told once."""
    reason = f"Triton cannot run: {error}"
    with report.lock:
        is_new = reason not in _told
        _told.add(reason)
    if is_new:
        warnings.warn(f"keyfold leaves this device's operators to PyTorch. {reason}", RuntimeWarning, 1)
    return reason


def _counted(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*arguments: Any, **options: Any) -> Any:
        report.handed_back(name, "keyfold has no kernel for it")
        return original(*arguments, **options)

    return kernel


def _routed(route: Route, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    function = route.function

    def kernel(*arguments: Any, **options: Any) -> Any:
        gradients, error = torch.is_grad_enabled(), None
        torch._C._set_grad_enabled(False)  # autograd has recorded the operator already
        try:
            result = function(*arguments, **options)
        except Unrelated:
            reason = ""
        except Uncovered as refusal:
            reason = str(refusal)
        except Unavailable as absence:
            reason = without_triton(absence)
        except (IndexError, TypeError, ValueError) as raised:  # nothing has been written
            reason, error = f"keyfold raised {type(raised).__name__}", raised
            if isinstance(raised, TypeError) and tree_any(_is_subclass, (arguments, options)):
                reason, error = "a tensor subclass with arithmetic of its own", None
        else:
            report.took(name)
            return result
        finally:
            torch._C._set_grad_enabled(gradients)
        if reason:
            report.handed_back(name, reason)
        if error is not None:
            # PyTorch words the error of a bad call. If it finds none, the fault is keyfold's.
            original(_scratch(arguments[0]), *arguments[1:], **_spare_out(options))
            if not hasattr(error, "fault"):  # PyTorch overlooks a bad index that it has no use for
                raise error
        return original(*arguments, **options)

    return kernel


def _is_subclass(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter)


def _spare_out(options: dict[str, Any]) -> dict[str, Any]:
    return {**options, "out": _scratch(options["out"])} if "out" in options else options


def _scratch(target: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, since PyTorch may write a part before it raises."""
    if target.layout is not torch.strided:
        return target
    copy = target.new_empty(0)
    return copy.set_(target.untyped_storage().clone(), target.storage_offset(), target.shape, target.stride())
