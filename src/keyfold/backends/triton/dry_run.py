"""Lets `explain` plan for a chip that is absent, on arrays that take no memory."""

import math
import mmap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from keyfold import backends
from keyfold.backends.triton.ascend import chips
from keyfold.backends.triton.chip import H100, MI300, Chip, force_chip

CHIPS: dict[str, Chip] = {**chips.CHIPS, H100.name: H100, MI300.name: MI300}

_ADDRESS_SPACE = 1 << 44  # bytes of one array; no device holds as much


class _Unbacked(TorchFunctionMode):
    """Uninitialised tensors get addresses, which a plan looks at, but only read-only pages of zeros."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.full and math.prod(args[0]) > 1:  # a single value is read
            func, args = torch.empty, args[:1]
        if func not in (torch.empty, torch.empty_like):
            return func(*args, **kwargs or {})
        try:
            like = func(*args, **(kwargs or {}) | {"device": "meta"})
        except RuntimeError as overflow:
            raise ValueError("an array is too large for any device") from overflow
        if like.nbytes > _ADDRESS_SPACE:
            raise ValueError(f"an array of shape {tuple(like.shape)} is too large for any device")
        pages = mmap.mmap(-1, like.nbytes + like.itemsize, mmap.MAP_PRIVATE, mmap.PROT_READ)
        with warnings.catch_warnings(action="ignore"):  # that it cannot be written
            return torch.frombuffer(pages, dtype=like.dtype).as_strided(like.shape, like.stride())


@contextmanager
def planning_for(chip: Chip) -> Iterator[None]:
    """Inside, CPU tensors are planned for `chip`, and those from `torch.empty` serve only for `explain`."""
    with backends.force("triton"), force_chip(chip), _Unbacked():
        yield
