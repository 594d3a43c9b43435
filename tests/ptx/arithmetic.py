"""The steps that only compute. Values are bits in an int64."""

import math

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from ptx.steps import (
    ADD,
    AND,
    BFE,
    BFI,
    BFLOAT,
    CEILING,
    DIV,
    EX2,
    F2F,
    F2I,
    FADD,
    FLOAT,
    FLOOR,
    FMA,
    FMAX,
    FMIN,
    FMUL,
    FSETP,
    FSUB,
    I2F,
    LG2,
    MAX,
    MIN,
    MOV,
    MULHI,
    NEAREST,
    OR,
    POPC,
    PRMT,
    REM,
    ROUND,
    SIGNED,
    UNSIGNED,
    jit,
)


@intrinsic
def _fma(typing, a, b, c):
    return a(a, a, a), lambda context, builder, signature, args: builder.fma(*args)


@intrinsic
def _high_product(typing, a, b, signed):
    def build(context, builder, signature, args):
        wide = ir.IntType(128)
        x, y = (builder.select(args[2], builder.sext(v, wide), builder.zext(v, wide)) for v in args[:2])
        return builder.trunc(builder.lshr(builder.mul(x, y), wide(64)), ir.IntType(64))

    return numba.int64(numba.int64, numba.int64, numba.boolean), build


@jit
def extend(x, bits, kind):
    x = x << 64 - bits
    return x >> 64 - bits if kind == SIGNED else np.int64(np.uint64(x) >> np.uint64(64 - bits))


@jit
def less(a, b, kind):
    return a < b if kind == SIGNED else np.uint64(a) < np.uint64(b)


@jit
def combine(op, a, b, kind):
    if op == MOV:
        return a or b
    if op in (MIN, MAX):
        return a if less(a, b, kind) == (op == MIN) else b
    return a + b if op == ADD else a & b if op == AND else a | b if op == OR else a ^ b


@jit
def _decode(x, bits, kind):
    if bits == 64:
        return np.int64(x).view(np.float64)
    if bits == 32 or kind == BFLOAT:
        return np.float64(np.int32(x << 32 - bits).view(np.float32))
    field, rest = x >> 10 & 31, x & 1023
    size = (rest + 1024 * (field > 0)) * 2.0 ** (max(field, 1) - 25)
    if field == 31:
        size = math.nan if rest else math.inf
    return -size if x & 0x8000 else size


@jit
def _encode(x, bits, kind):
    """To nearest even. Below 64 bits a NaN loses its sign and its payload, as on the device."""
    if bits == 64:
        return np.float64(x).view(np.int64)
    if x != x:
        return (1 << bits - 1) - 1
    if bits == 32:
        return np.int64(np.float32(x).view(np.uint32))
    digits, bias = (7, 127) if kind == BFLOAT else (10, 15)
    raw, infinity = np.float64(x).view(np.int64), (2 * bias + 1) << digits
    exponent = max((raw >> 52 & 2047) - 1023, 1 - bias)
    if exponent > bias:
        return infinity | (raw < 0) << 15
    mantissa = np.int64(np.rint(abs(x) * 2.0 ** (digits - exponent)))
    return ((exponent + bias - 1) << digits) + mantissa | (raw < 0) << 15


@jit
def _flush(x, bits):
    return x * 0.0 if abs(x) < (2.0**-1022 if bits == 64 else 2.0**-126) else x


@jit
def _whole(x, mode):
    if mode in (FLOOR, CEILING):
        return np.floor(x) if mode == FLOOR else np.ceil(x)
    return np.rint(x) if mode == NEAREST else np.trunc(x)


@jit
def float_step(op, a, b, c, bits, kind, mode, extra):
    """float64 is wide enough to round the narrower types' `+ - * /` only once."""
    if op == I2F:
        if mode == 32:
            return _encode(
                np.float64(np.float32(a) if kind == SIGNED else np.float32(np.uint64(a))), 32, FLOAT
            )
        return _encode(np.float64(a) if kind == SIGNED else np.float64(np.uint64(a)), mode, extra)
    x, y, z = _decode(a, bits, kind), _decode(b, bits, kind), _decode(c, bits, kind)
    if op == F2F:
        return _encode(x, mode, extra)
    if op == F2I:
        most = np.int64(np.uint64(-1) >> np.uint64(64 - mode + (extra == SIGNED)))
        if x != x:
            return 1 << mode - 1 if bits == 64 or mode == 64 else 0
        if x >= 2.0 ** (mode - (extra == SIGNED)):
            return most
        return np.int64(max(x, -(2.0 ** (mode - 1)))) if extra == SIGNED else np.int64(np.uint64(max(x, 0.0)))
    if op == FSETP:
        return np.int64(mode & (1 if x < y else 2 if x == y else 4 if x > y else 8) != 0)
    if extra:
        x, y, z = _flush(x, bits), _flush(y, bits), _flush(z, bits)
    if op in (FMIN, FMAX):
        if x != x or y != y:
            result = math.nan if mode else y if x != x else x
        else:
            result = x if (x < y or (x == y and math.copysign(1.0, x) < 0)) == (op == FMIN) else y
    elif op == FMA:
        result = (
            np.float64(_fma(np.float32(x), np.float32(y), np.float32(z))) if bits == 32 else _fma(x, y, z)
        )
    elif op == ROUND:
        result = _whole(x, mode)
    elif op >= EX2:
        result = np.exp2(x) if op == EX2 else np.log2(x) if op == LG2 else np.sqrt(x)
    else:
        result = x + y if op == FADD else x - y if op == FSUB else x * y if op == FMUL else x / y
    return _encode(_flush(result, bits) if extra else result, bits, kind)


@jit
def rare_step(op, a, b, c, bits, kind):
    if op == MULHI:
        return _high_product(a, b, kind == SIGNED) if bits == 64 else a * b >> bits
    if op in (DIV, REM):
        if b == 0:
            return 0x5A5A5A5A5A5A5A5A  # unspecified
        x, y = (abs(a), abs(b)) if kind == SIGNED else (a, b)
        quotient = np.int64(np.uint64(x) // np.uint64(y)) * (-1 if kind == SIGNED and a ^ b < 0 else 1)
        return quotient if op == DIV else a - quotient * b
    result = 0
    if op == BFE:
        at, length = b & 255, c & 255
        return (
            extend(
                a >> min(at, 63) if at < bits or kind == SIGNED else 0, min(length, max(bits - at, 1)), kind
            )
            if length
            else 0
        )
    if op == BFI:
        at, length = c & 255, c >> 8 & 255
        mask = extend(-1, min(length, 64), UNSIGNED) << at if length and at < 64 else 0
        return b & ~mask | a << (at & 63) & mask
    if op == PRMT:
        for n in range(4):
            byte = (a | b << 32) >> 8 * (c >> 4 * n & 7) & 255
            result |= (255 * (byte >> 7) if c >> 4 * n & 8 else byte) << 8 * n
        return result
    for n in range(bits):
        result = result + (a >> n & 1) if op == POPC else 0 if a >> n & 1 else result + 1
    return result
