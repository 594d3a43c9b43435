"""Puts keyfold behind PyTorch's own operators, for the whole process, and counts the calls."""

import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import torch

from keyfold.arrays import tensors
from keyfold.core import settings
from keyfold.torch.aten import ROUTES, Uncovered

_DEVICES = ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",)

_lock = threading.Lock()
_users: tuple["Acceleration", ...] = ()
_library: Any = None

if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Acceleration:
    """One use of `accelerate()`. It lasts until `close()`, or to the end of its `with` block.

    `taken` counts the calls that keyfold ran, by operator. `handed_back` counts those that it left to
    PyTorch, by operator and reason. `str()` gives both as a report.
    """

    def __init__(self, exact: bool) -> None:
        global _users, _library
        self.exact = exact
        self.taken: Counter[str] = Counter()
        self.handed_back: Counter[tuple[str, str]] = Counter()
        with _lock:
            if not _users:
                _library = _install()
            _users += (self,)
            settings.all_exact |= exact

    def close(self) -> None:
        """End this use. PyTorch's own kernels return when no other use remains."""
        global _users
        with _lock:
            if self in _users:
                _users = tuple(user for user in _users if user is not self)
                settings.all_exact = any(user.exact for user in _users)
                if not _users:
                    _library._destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        return "\n".join(
            [
                f"keyfold took {self.taken.total()} calls and handed back {self.handed_back.total()}",
                *(f"  took {count} x {name}" for name, count in self.taken.most_common()),
                *(f"  handed back {n} x {name}: {why}" for (name, why), n in self.handed_back.most_common()),
                "Operators for which torch.compile generates its own code are not routed, and not counted.",
            ]
        )


def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload, (function, in_place) in ROUTES.items():
            for device in _DEVICES:
                original = torch.library.get_kernel(f"aten::{overload}", device)
                kernel = _kernel(overload.partition(".")[0], function, in_place, original)
                library.impl(overload, kernel, device, with_keyset=True)
    return library


def _kernel(name: str, function: Callable[..., Any], in_place: bool, original: Any) -> Callable[..., Any]:
    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        gradients = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # autograd has recorded the operator already
        try:
            result = function(*arguments, **options)
        except (Uncovered, IndexError, TypeError, ValueError) as refusal:  # nothing has been written
            covered = not isinstance(refusal, Uncovered)
            reason = f"keyfold raised {type(refusal).__name__}" if covered else str(refusal)
            bad_index = isinstance(refusal, IndexError)
        else:
            with _lock:
                for user in _users:
                    user.taken[name] += 1
            return result
        finally:
            torch._C._set_grad_enabled(gradients)
        with _lock:
            for user in _users:
                user.handed_back[name, reason] += 1
        if in_place and bad_index:  # PyTorch would raise its error only after writing a part
            original.call_boxed(keys, arguments[0].clone(), *arguments[1:], **options)
        return original.call_boxed(keys, *arguments, **options)

    tensors.hide_from_dynamo(kernel)
    return kernel
