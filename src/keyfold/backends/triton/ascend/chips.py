"""The table of chip facts."""

import sys
from dataclasses import replace

import torch
import triton

from keyfold.backends import Unavailable
from keyfold.backends.triton.ascend import plan
from keyfold.backends.triton.ascend.launch.tiling import Ascend


def _chip(name: str, cores: int, buffer_kib: int, has_wide_unsigned: bool) -> Ascend:
    return Ascend(
        name,
        cores,
        most_programs=cores,
        has_float64=False,
        has_atomics=False,  # it has some, but they take a lock or stop the grid from folding onto the cores
        has_rough_exp=False,
        block=256,
        planners=plan,
        buffer_bytes=buffer_kib * 1024,
        has_wide_unsigned=has_wide_unsigned,
    )


# The names are the compiler's targets.
CHIPS = {
    chip.name: chip
    for chip in (
        _chip("Ascend910B1", 48, 192, False),
        _chip("Ascend910B2", 48, 192, False),
        _chip("Ascend910B3", 40, 192, False),
        _chip("Ascend910B4", 40, 192, False),
        _chip("Ascend950PR_9599", 72, 248, True),
    )
}
_FAMILIES = {
    ("Ascend910B", "Ascend910_93"): CHIPS["Ascend910B1"],
    ("Ascend950", "Ascend910_95"): CHIPS["Ascend950PR_9599"],
}
_PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW, whose elements lie where the strides say


def detect(device: torch.device) -> Ascend:
    """The facts of the device's family, with the vector cores that the driver grants."""
    driver = triton.runtime.driver.active
    name = driver.get_current_target().arch
    for prefixes, family in _FAMILIES.items():
        if name.startswith(prefixes):
            cores = driver.utils.get_device_properties(device.index)["num_vectorcore"]
            return replace(family, name=name, cores=cores, most_programs=cores, admit=_refuse_private_formats)
    raise Unavailable(f"keyfold runs on the Ascend 910B and 950 families, but {device} is {name!r}")


def _refuse_private_formats(arrays: list[torch.Tensor]) -> None:
    for array in arrays:
        if (found := sys.modules["torch_npu"].get_npu_format(array)) not in _PLAIN_FORMATS:
            raise TypeError(
                f"a tensor of shape {tuple(array.shape)} has the private format {found}; "
                "convert it with torch_npu.npu_format_cast(tensor, 2)"
            )
