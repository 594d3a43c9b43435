"""The decorators of kernels and of the functions that they call.

Kernels loop with `while`: the interpreter of Triton 3.6 cannot take a run-time bound in `range`.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from keyfold.core.dtypes import BOOL, DType

INTERPRETING = triton.knobs.runtime.interpret

kernel = triton.jit


def device_function(function: Callable[..., Any]) -> Any:
    jitted = triton.jit(function)
    # Called through its wrapper, an interpreted function patches all of `tl` again, which is slow.
    return jitted.rewrite() if INTERPRETING else jitted


def element_type(dtype: DType) -> tl.dtype:
    """The type through which kernels address an array: bytes for bool, one part for complex."""
    return tl.uint8 if dtype is BOOL else getattr(tl, dtype.real.name)


@triton.constexpr_function
def bits_type(dtype: tl.dtype) -> tl.dtype:
    """The signed integer type of the same width."""
    return tl.dtype(f"int{dtype.primitive_bitwidth}")
