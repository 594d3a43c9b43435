"""The words in which kernels report a bad index. They are pinned, so the host reads one with no copy."""

import ctypes
from collections import defaultdict

import torch

from keyfold.core.errors import BadData

_made: list[object] = []  # for good: if a call is cut short, a kernel may still set its flag
_idle: defaultdict[torch.device, list[tuple[int, int]]] = defaultdict(list)


def take(device: torch.device) -> tuple[int, int]:
    """The address of a clear flag that no other call holds, and an event to wait for it."""
    try:
        return _idle[device].pop()
    except IndexError:
        owner, address, event = _new(device)
        _made.append(owner)
        return address, event


def _new(device: torch.device) -> tuple[object, int, int]:
    word, event = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True), torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))  # which makes it
    return (word, event), word.data_ptr(), event.cuda_event


def read(device: torch.device, address: int, event: int) -> None:
    """After the wait. It gives the flag back."""
    word = ctypes.c_int32.from_address(address)
    bad, word.value = word.value, 0
    _idle[device].append((address, event))
    if bad:
        raise BadData
