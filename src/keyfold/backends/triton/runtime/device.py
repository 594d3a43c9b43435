"""Finds the chip of a device."""

import functools
from dataclasses import replace

import torch
import triton

from keyfold.backends.triton.ascend import chips
from keyfold.backends.triton.chip import H100, INTERPRETER, MI300, Chip, room_for_tables
from keyfold.core import settings


def chip_for(device: torch.device) -> Chip:
    return settings.current.get().chip or _detect(device)


@functools.cache
def _detect(device: torch.device) -> Chip:
    if device.type == "cpu":
        return INTERPRETER
    if device.type == "npu":
        return chips.detect(device)
    facts = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return replace(MI300, name=facts.name, cores=facts.multi_processor_count, threads=facts.warp_size)
    limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    table_bytes = room_for_tables(limits["max_shared_mem"])
    return replace(H100, name=facts.name, cores=facts.multi_processor_count, table_bytes=table_bytes)
