# mypy: allow-untyped-defs
"""The bits of a float64, built with integers, for chips that have no such type."""

import triton.language as tl

from keyfold.backends.triton.kernels.jit import device_function


@device_function
def double_bits(state):
    """Of a float32 sum, an integer sum, or the sums of low and high halves. Ties round to even."""
    x = state[0]
    if x.dtype.is_floating():
        bits = _of_single(x + 0.0)  # a sum starts from +0
    elif len(state) == 2:
        bits = _of_halves(x & 0xFFFFFFFF, state[1] + (x >> 32))
    else:
        bits = _of_halves(x.to(tl.int64) & 0xFFFFFFFF, x.to(tl.int64) >> 32)
    return bits


@device_function
def _of_single(x):
    bits = x.to(tl.int32, bitcast=True)
    field, fraction = (bits >> 23) & 0xFF, bits & 0x7FFFFF
    # A subnormal is its fraction, a whole number that float32 holds exactly, times 2**-149.
    normal = tl.where(field == 0, fraction.to(tl.float32).to(tl.int32, bitcast=True), bits & 0x7FFFFFFF)
    bias = tl.where(field == 0, 1023 - 127 - 149, tl.where(field == 0xFF, 2047 - 0xFF, 1023 - 127))
    size = (normal.to(tl.int64) << 29) + (tl.where(normal == 0, 0, bias).to(tl.int64) << 52)
    return size | ((bits >> 31).to(tl.int64) << 63)


@device_function
def _length(x):
    """The number of bits of a non-negative integer, or one more where float32 rounds it up."""
    return tl.maximum((x.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126, 0).to(tl.int64)


@device_function
def _of_halves(low, high):
    """Of `high * 2**32 + low`, where `low` has 32 bits and no sign."""
    sign = high >> 63
    low = (low ^ sign) - sign
    high = (high ^ sign) - sign + (low >> 32)
    low &= 0xFFFFFFFF
    # Keep at most 63 bits, and in the last of them whether any that were dropped were set.
    dropped = tl.minimum(tl.maximum(_length(high) - 31, 0), 32)
    kept = low >> dropped
    size = (high << (32 - dropped)) | kept | ((kept << dropped) != low).to(tl.int64)
    raised = tl.maximum(63 - _length(size), 0)
    raised += 1 - ((size << raised) >> 62)
    top = size << tl.minimum(raised, 62)
    mantissa = (top >> 10) + (((top & 0x3FF) + 0x1FF + ((top >> 10) & 1)) >> 10)
    # The mantissa's leading one, and a carry out of it, add to the exponent.
    bits = ((1022 + 62 + dropped - raised) << 52) + mantissa
    return tl.where(size == 0, 0, bits) | (sign << 63)
