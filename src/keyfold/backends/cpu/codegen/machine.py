"""Facts about the processor that Numba compiles for. No result depends on them."""

import platform

from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")

CONVERTS_FLOAT16 = "+f16c" in _FEATURES or platform.machine() in ("aarch64", "arm64")
MASKS_EVERY_TYPE = "+avx512bw" in _FEATURES
# How much of a row's running result fits in registers, with as much again left for the terms.
REGISTER_BYTES = 512 if "+avx512f" in _FEATURES else 256
