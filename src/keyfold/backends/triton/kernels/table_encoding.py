# mypy: allow-untyped-defs, disable-error-code="assignment, annotation-unchecked"
"""Reductions as integer atomics: how terms are written into a table, and read back as states.

A table has a cell for each output, with up to one `peak` word (an unsigned maximum) and several planes of
`sums`. All start at 0. If the number of terms is needed, it is the last plane.

| encoding | peak | sums |
|---|---|---|
| ones | | the count |
| whole | | the parts of an integer state |
| greatest | the ordered key | |
| last | the position, plus one | |
| windows | | float32 mantissas, in the plane of their exponent: one pass, and exact |
| scaled | the greatest magnitude | the terms in fixed point below their output's peak: two passes |

In `scaled` a word has `63 - log2(entries)` bits for a term. What one word drops stays under 2**-17 of the
peak for up to 2**22 entries. Longer indices and float64 get a second word, which is more than they need.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import read_states
from keyfold.backends.triton.kernels.jit import bits_type, device_function
from keyfold.backends.triton.kernels.table_memory import Words, own_copy, read, update
from keyfold.core.dtypes import DType

_WINDOW = tl.constexpr(12)  # exponents in a plane; a shifted mantissa then leaves room for 2**28 terms
_WINDOW_RATIO = tl.constexpr(1 << _WINDOW.value)
WINDOWS = tl.constexpr(22)  # and one more plane counts infinities


@dataclass(frozen=True)
class Encoding:
    name: str
    peak: DType | None
    word: DType
    planes: int
    hits: bool

    @property
    def peaks(self) -> bool:
        return self.peak is not None

    @property
    def cell_bytes(self) -> int:
        return (self.peak.itemsize if self.peak else 0) + self.planes * self.word.itemsize


class Table(NamedTuple):
    peaks: Words | None
    sums: Words | None
    cells: int
    bits: int  # of a term in fixed point
    narrow: bool  # every slot fits in 32 bits


@device_function
def _split_float(x):
    """The exponent's field (1 for a subnormal), the mantissa, and the code that counts a non-finite term."""
    DIGITS: tl.constexpr = x.dtype.fp_mantissa_width
    bits = x.to(bits_type(x.dtype), bitcast=True)
    field = ((bits >> DIGITS) & (2 * x.dtype.exponent_bias + 1)).to(tl.int32)
    mantissa = (bits & ((1 << DIGITS) - 1)) | ((field > 0).to(bits.dtype) << DIGITS)
    # +inf counts in the low half, -inf in the high half, and NaN in both.
    code = (~(x < 0)).to(tl.int64) | ((~(x > 0)).to(tl.int64) << 32)
    return tl.maximum(field, 1), mantissa.to(tl.int64), tl.where(_is_special(field, x.dtype), code, 0)


@device_function
def _is_special(field, TYPE: tl.constexpr):
    return field == 2 * TYPE.exponent_bias + 1


@device_function
def _special_sum(code):
    both = ((code & 0xFFFFFFFF) != 0) & ((code >> 32) != 0)
    return tl.where(both, float("nan"), tl.where((code >> 32) != 0, float("-inf"), float("inf")))


@device_function
def _power_of_two(exponent):
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@device_function
def write_peaks(table, cell, copy, state, live, REDUCER: tl.constexpr, ENCODING: tl.constexpr):
    if ENCODING.name == "scaled":
        peak, _, _ = _split_float(state[0])
    elif ENCODING.name == "last":
        peak = state[0] + 1
    else:
        peak = state[0] ^ REDUCER.neutral[0]
    update(table.peaks, cell, copy, peak, live, False)


@device_function
def write_sums(table, cell, copy, state, live, ENCODING: tl.constexpr):
    plane = table.cells.to(cell.dtype)
    x = state[0]
    if ENCODING.name == "windows":
        field, mantissa, code = _split_float(x)
        mantissa <<= (field - 1) % _WINDOW
        window = tl.where(code != 0, WINDOWS, (field - 1) // _WINDOW)
        value = tl.where(code != 0, code, tl.where(x < 0, -mantissa, mantissa))
        update(table.sums, window * plane + cell, copy, value, live & (x != 0), True)
    elif ENCODING.name == "scaled":
        field, mantissa, code = _split_float(x)
        peak = read(table.peaks, own_copy(table.peaks, cell, copy), live).to(tl.int32)
        bits = table.bits.to(tl.int32)
        # With its leading bit at 2**61, the term is this many places above the first word's unit.
        mantissa = tl.where(_is_special(peak, x.dtype), 0, mantissa) << (61 - x.dtype.fp_mantissa_width)
        shift = 62 - bits + tl.maximum(peak - field, 0)
        high = mantissa >> tl.minimum(shift, 63)
        update(table.sums, cell, copy, tl.where(x < 0, -high, high) + code, live, True)
        if ENCODING.planes - ENCODING.hits == 2:
            rest = mantissa - (high << tl.minimum(shift, 63))
            low = (rest << tl.maximum(bits - shift, 0)) >> tl.minimum(tl.maximum(shift - bits, 0), 63)
            is_left = live & (low != 0)
            # Seldom, in float32. But asking all warps of a program with its own table would take a barrier.
            if not table.sums.common or tl.max(is_left.to(tl.int32)) > 0:
                update(table.sums, plane + cell, copy, tl.where(x < 0, -low, low), is_left, True)
    elif ENCODING.name == "ones":
        update(table.sums, cell, copy, tl.full(live.shape, 1, tl.int32), live, True)
    elif ENCODING.name == "whole":
        for part in tl.static_range(len(state) - 1):
            update(table.sums, part * plane + cell, copy, state[part], live, True)
    if ENCODING.hits:
        update(table.sums, (ENCODING.planes - 1) * plane + cell, copy, state[-1], live, True)


@device_function
def _read_windows(table, cell, mask):
    total = tl.full(mask.shape, 0, tl.float64)
    for below in tl.static_range(WINDOWS):
        word = read(table.sums, table.cells * (WINDOWS - 1 - below) + cell, mask)
        total = total * _WINDOW_RATIO + word.to(tl.float64)
    code = read(table.sums, table.cells * WINDOWS + cell, mask)
    total = (total * _power_of_two(code * 0 - 149)).to(tl.float32)
    return tl.where(code != 0, _special_sum(code), total)


@device_function
def _read_scaled(table, cell, peak, mask, TYPE: tl.constexpr, ENCODING: tl.constexpr):
    high = read(table.sums, cell, mask)
    rest = (high & 0x7FF).to(tl.float64)  # set apart, so that the other bits convert exactly
    if ENCODING.planes - ENCODING.hits == 2:
        rest += read(table.sums, table.cells + cell, mask).to(tl.float64) * _power_of_two(-table.bits)
    exponent = peak.to(tl.int64) + (1 - TYPE.exponent_bias) - table.bits
    half = exponent >> 1  # the whole power may be out of range
    total = ((high & ~0x7FF).to(tl.float64) + rest) * _power_of_two(half) * _power_of_two(exponent - half)
    return tl.where(_is_special(peak, TYPE), _special_sum(high).to(TYPE), total.to(TYPE))


@device_function
def read_state(table, cell, source, b, c, mask, REDUCER: tl.constexpr, ENCODING: tl.constexpr):
    """The state of cells. Its count is only 0 or 1 where the reduction needs no more."""
    if ENCODING.peaks:
        peak = read(table.peaks, cell, mask)
        touched = peak != 0
    if ENCODING.name == "last":
        state = read_states(source, b, peak.to(tl.int64) - 1, c, touched, mask, REDUCER)
    else:
        if ENCODING.name == "greatest":
            state = (peak.to(REDUCER.types[0]) ^ REDUCER.neutral[0],)
        elif ENCODING.name == "scaled":
            state = (_read_scaled(table, cell, peak, mask, REDUCER.types[0], ENCODING),)
        elif ENCODING.name == "windows":
            state = (_read_windows(table, cell, mask),)
        else:
            state = ()
            for part in tl.static_range(len(REDUCER.types) - 1):
                state += (read(table.sums, part * table.cells + cell, mask).to(REDUCER.types[part]),)
        if ENCODING.hits:
            terms = read(table.sums, table.cells * (ENCODING.planes - 1) + cell, mask)
        elif ENCODING.peaks:
            terms = touched
        else:
            terms = ~(state[0] == 0)
        state += (terms.to(tl.int64),)
    return state
