"""Conversions between element types. Each rounds once, to nearest even; integers wrap."""

from llvmlite import ir

from keyfold.backends.cpu.codegen.machine import CONVERTS_FLOAT16
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT16, UINT32, DType

_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's
_INFINITY = 0xFF << 23
_LEAST_NORMAL_HALF = _REBIAS + (1 << 23)


def convert(x: Vector, dtype: DType) -> Vector:
    source = x.dtype
    if source is dtype:
        return x
    if source in (FLOAT16, BFLOAT16):
        return convert(_from_half(x), dtype)
    if dtype in (FLOAT16, BFLOAT16):
        single = x if source is FLOAT32 else _round_to_odd(convert(x, FLOAT64))
        return _to_bfloat16(single) if dtype is BFLOAT16 else _to_float16(single)
    if source.kind == "f":
        return x.cast("fptosi" if not dtype.inexact else "fpext" if dtype is FLOAT64 else "fptrunc", dtype)
    if dtype.kind == "f":
        return x.cast("sitofp" if source.kind == "i" else "uitofp", dtype)
    if dtype.itemsize < source.itemsize:
        return x.cast("trunc", dtype)
    return x.cast("sext" if source.kind == "i" else "zext", dtype)


def _round_to_odd(x: Vector) -> Vector:
    """To float32, keeping in the last bit whether anything was lost, so that rounding again is exact."""
    nearest = x.cast("fptrunc", FLOAT32)
    back = nearest.cast("fpext", FLOAT64)
    truncated = nearest.view(UINT32) - convert(back.apply("fabs") > x.apply("fabs"), UINT32)
    return (truncated | convert(back.differs(x), UINT32)).view(FLOAT32)


def _to_bfloat16(x: Vector) -> Vector:
    bits = x.view(UINT32)
    rounded = x.is_nan().choose(0x7FC0 << 16, bits + 0x7FFF + (bits >> 16 & 1))
    return (rounded >> 16).cast("trunc", BFLOAT16)


def _half_type(x: Vector) -> ir.Type:
    return ir.HalfType() if x.lanes == 1 else ir.VectorType(ir.HalfType(), x.lanes)


def _from_half(x: Vector) -> Vector:
    if x.dtype is FLOAT16 and CONVERTS_FLOAT16:
        if x.lanes == 1:
            # Alone, x86 would load it into a lane of the last result, and wait for that; the fence keeps two.
            return _from_half(x.repeated(2)).apply("arithmetic.fence").halves()[0]
        return x.holding(x.builder.bitcast(x.value, _half_type(x))).cast("fpext", FLOAT32)
    bits = x.view(UINT16).cast("zext", UINT32)
    if x.dtype is BFLOAT16:
        return (bits << 16).view(FLOAT32)
    magnitude = bits & 0x7FFF
    subnormal = (convert(magnitude, FLOAT32) * 2.0**-24).view(UINT32)
    normal = (magnitude > 0x7BFF).choose(magnitude << 13 | _INFINITY, (magnitude << 13) + _REBIAS)
    return ((magnitude < 0x400).choose(subnormal, normal) | (bits & 0x8000) << 16).view(FLOAT32)


def _to_float16(x: Vector) -> Vector:
    if CONVERTS_FLOAT16:
        return x.holding(x.builder.fptrunc(x.value, _half_type(x))).view(FLOAT16)
    bits = x.view(UINT32)
    magnitude = bits & 0x7FFFFFFF
    # The last place of 0.5 is worth 2**-24, float16's least step, so the addition does the rounding.
    subnormal = (magnitude.view(FLOAT32) + 0.5).view(UINT32) & 0x7FF
    normal = ((magnitude - _REBIAS + 0xFFF + (magnitude >> 13 & 1)) >> 13).apply("umin", 0x7C00)
    half = x.is_nan().choose(0x7E00, (magnitude < _LEAST_NORMAL_HALF).choose(subnormal, normal))
    return (half | bits >> 16 & 0x8000).cast("trunc", FLOAT16)
