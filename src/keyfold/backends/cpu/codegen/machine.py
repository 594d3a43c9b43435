"""Facts about the processor that Numba compiles for. No result depends on them."""

import platform
from pathlib import Path

from numba.core.registry import cpu_target

TRIPLE, PROCESSOR, FEATURES = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = FEATURES.split(",")

LINE = 64  # bytes of a cache line
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or platform.machine() in ("aarch64", "arm64")
MASKS_EVERY_TYPE = "+avx512bw" in _FEATURES
NATIVE_BYTES = 32 if "+avx" in _FEATURES else 16  # that one register surely holds
HAS_MANY_REGISTERS = "+avx512f" in _FEATURES
# How much of a row's running result fits in registers, with as much again left for the terms.
REGISTER_BYTES = 512 if HAS_MANY_REGISTERS else 256
# Linux lists each cache of a core in kilobytes, as in "32768K". Elsewhere none is assumed.
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
LAST_CACHE_BYTES = max((int(file.read_text().strip("K\n") or 0) << 10 for file in _CACHES), default=0)
