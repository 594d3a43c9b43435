"""Finds the chip of a device, or says why Triton cannot run on it."""

import functools
from dataclasses import replace

import torch
import triton

from keyfold.backends import Unavailable
from keyfold.backends.triton.ascend import chips
from keyfold.backends.triton.chip import H100, INTERPRETER, MI300, Chip, room_for_tables
from keyfold.backends.triton.kernels.jit import INTERPRETING
from keyfold.backends.triton.nvidia import binary
from keyfold.core import settings


def chip_for(device: torch.device) -> Chip:
    chip = settings.current.get().chip or _detect(device)
    return chip if binary.is_trusted or not chip.has_shared else without_shared(chip)


@functools.cache
def without_shared(chip: Chip) -> Chip:
    return replace(chip, has_shared=False, table_bytes=MI300.table_bytes)


@functools.cache
def _detect(device: torch.device) -> Chip:
    if device.type == "cpu":
        if not INTERPRETING:
            raise Unavailable("Triton takes CPU tensors only if TRITON_INTERPRET=1 when it is imported")
        return INTERPRETER
    if INTERPRETING:
        raise Unavailable(f"with TRITON_INTERPRET=1 kernels run on the host, which cannot read {device}")
    if cause := _driver_failure():
        raise Unavailable(
            f"Triton cannot build its driver, for which it needs a C compiler and a cache: {cause}"
        )
    if device.type == "npu":
        return chips.detect(device)
    facts = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return replace(MI300, name=facts.name, cores=facts.multi_processor_count, threads=facts.warp_size)
    if facts.major < 7:
        raise Unavailable(
            f"Triton needs compute capability 7.0, and {facts.name} has {facts.major}.{facts.minor}"
        )
    limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    table_bytes = room_for_tables(limits["max_shared_mem"])
    return replace(H100, name=facts.name, cores=facts.multi_processor_count, table_bytes=table_bytes)


@functools.cache
def _driver_failure() -> str | None:
    """It is kept, since each attempt may run a compiler."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton's own: anything from a failed `assert` to a failed command
        return f"{type(error).__name__}: {error}"
    return None
