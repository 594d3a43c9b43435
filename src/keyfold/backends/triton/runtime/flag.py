"""The word in which kernels report a bad index to the host. Reading it is a call's one wait."""

import torch

from keyfold.backends.triton.chip import Chip
from keyfold.core.errors import BadData


class DeviceFlag:
    """A word in the device's memory. Reading it waits for all that is queued."""

    def __init__(self, device: torch.device) -> None:
        self.word = torch.zeros(1, dtype=torch.int32, device=device)

    def mark(self) -> None:
        """Note that every kernel that may set the flag has been queued."""

    def abandon(self) -> None:
        """Give up the flag, although a kernel may still set it."""

    def wait(self) -> None:
        if self.word.item():
            raise BadData


class HostFlag:
    """A word in pinned memory, which the host clears and reads with no launch and no copy.

    The wait ends with the check, while the kernels behind it keep the device busy.
    """

    def __init__(self, device: torch.device) -> None:
        self.word = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self._value = self.word.numpy()
        self._checked = torch.cuda.Event()
        self._device = device

    def mark(self) -> None:
        self._checked.record()

    def abandon(self) -> None:
        _abandoned.append(self)  # its memory must never be handed to anything else

    def wait(self) -> None:
        self._checked.synchronize()
        bad, self._value[0] = self._value[0], 0
        _idle[self._device].append(self)
        if bad:
            raise BadData


_idle: dict[torch.device, list[HostFlag]] = {}
_abandoned: list[HostFlag] = []


def flag_for(chip: Chip, device: torch.device) -> DeviceFlag | HostFlag:
    """A cleared flag that no other call holds."""
    if device.type != "cuda" or not chip.maps_host_memory:
        return DeviceFlag(device)
    try:
        return _idle.setdefault(device, []).pop()
    except IndexError:
        return HostFlag(device)
