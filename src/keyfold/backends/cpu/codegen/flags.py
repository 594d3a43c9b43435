"""The thread's floating-point mode, and the flags that its operations raise. Only on x86, in MXCSR."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from keyfold.backends.cpu.codegen.jit import primitive
from keyfold.backends.cpu.codegen.machine import IS_X86
from keyfold.backends.cpu.codegen.records import WORD
from keyfold.backends.cpu.codegen.vector import Vector, call_llvm
from keyfold.core.dtypes import BOOL

IEEE_MODE, OVERFLOW, _INEXACT = 0x1F80, 8, 32
_WITNESS = 4  # a flag that is set by hand: an emulator that keeps no flags then seems always to have rounded
_INT = ir.IntType(32)


def _barrier(builder: Any, *values: Any) -> None:
    """LLVM sees no effect in arithmetic, but moves neither these values nor a load or store past this."""
    signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.asm(signature, "", "x," * len(values) + "~{memory}", values, side_effect=True)


def _transfer(builder: Any, instruction: str, place: Any) -> Any:
    call_llvm(builder, f"x86.sse.{instruction}", ir.VoidType(), builder.bitcast(place, cgutils.voidptr_t))
    return place


def _mode(builder: Any) -> Any:
    return builder.load(_transfer(builder, "stmxcsr", cgutils.alloca_once(builder, _INT)))


def _set_mode(builder: Any, mode: Any) -> None:
    _transfer(builder, "ldmxcsr", cgutils.alloca_once_value(builder, mode))


@primitive(types.int64)
def swap_float_mode(builder: Any, given: Any, mode: Any) -> Any:
    """Set the rounding, the flushing of subnormal numbers and the flags, and return what they were."""
    if not IS_X86:
        return mode
    old = _mode(builder)
    _set_mode(builder, builder.trunc(mode, _INT))
    return builder.zext(old, WORD)


@primitive(types.none)
def clear_flags(builder: Any, given: Any) -> None:
    """Before any operation on what is loaded afterwards."""
    _set_mode(builder, _INT(IEEE_MODE | _WITNESS))
    _barrier(builder)


def has_rounded(builder: Any, results: Sequence[Vector]) -> Vector:
    """Whether any operation since `clear_flags` was inexact, up to `results`, which each fit a register."""
    joined = functools.reduce(operator.or_, [each.bits() for each in results]).view(results[0].dtype)
    # LLVM has no register for a vector of 8 bytes, and would end the process.
    is_half = joined.lanes * joined.dtype.itemsize == 8
    _barrier(builder, builder.bitcast(joined.value, ir.DoubleType()) if is_half else joined.value)
    flags = builder.and_(_mode(builder), _INT(_INEXACT | _WITNESS))
    return Vector(builder, builder.icmp_unsigned("!=", flags, _INT(_WITNESS)), BOOL)
