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
| scaled | the greatest magnitude | the terms in fixed point below their output's peak: two passes |
| banded | as `scaled`, of outliers | as `scaled`, and exact sums of the rest: one pass with no outlier |

In `scaled` a word has `63 - log2(entries)` bits for a term. What one word drops stays under 2**-17 of the
peak for up to 2**22 entries. Longer indices and float64 get a second word, which is more than they need.

In `banded` a sample of the terms places a few bands of exponents, some 40 in all, the same for every output.
A term within them is added to its band's words, where it fits whole. Any other but 0 is an outlier.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import read_states
from keyfold.backends.triton.kernels.jit import bits_type, device_function
from keyfold.backends.triton.kernels.table_memory import Words, own_copy, read, update
from keyfold.backends.triton.runtime.recipe import Buffer
from keyfold.core.dtypes import DType

BANDS = {4: (3, 1), 8: (2, 2)}  # by the bytes of a term: their number, and the words of each
_BAND_BITS = tl.constexpr(40)  # of a word that a term may fill, so that small sums convert to float64 exactly
_HEADROOM = tl.constexpr(4)  # exponents above the sample's greatest


@dataclass(frozen=True)
class Encoding:
    name: str
    peak: DType | None
    word: DType
    planes: int
    hits: bool
    bands: int = 0
    band_words: int = 0

    @property
    def is_fixed(self) -> bool:
        return self.name in ("scaled", "banded")

    @property
    def scaled_words(self) -> int:
        """The planes before those of the bands."""
        return self.planes - self.hits - self.bands * self.band_words

    @property
    def peaks(self) -> bool:
        return self.peak is not None

    @property
    def cell_bytes(self) -> int:
        return (self.peak.itemsize if self.peak else 0) + self.planes * self.word.itemsize


class Table(NamedTuple):
    peaks: Words | None
    sums: Words | None
    placing: Buffer | None  # of common bands: their lowest exponent, and whether there is an outlier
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
def _scaled_up(total, exponent):
    half = exponent >> 1  # the whole power may be out of range
    return total * _power_of_two(half) * _power_of_two(exponent - half)


@device_function
def _band(table, TYPE: tl.constexpr, ENCODING: tl.constexpr):
    """The bits that a term may fill in a band's word, and the exponents that a band then spans."""
    bits = tl.minimum(table.bits, _BAND_BITS).to(tl.int32)
    return bits, ENCODING.band_words * bits - TYPE.fp_mantissa_width


@device_function
def place_bands(table, sample, ENCODING: tl.constexpr):
    """The field of their lowest exponent. Neither a subnormal nor an infinite term lies within them."""
    TYPE: tl.constexpr = sample.dtype
    field, _, _ = _split_float(sample)
    greatest = tl.max(tl.where((sample == 0) | _is_special(field, TYPE), 0, field))
    above = (
        tl.minimum(tl.where(greatest > 0, greatest, TYPE.exponent_bias) + _HEADROOM, 2 * TYPE.exponent_bias)
        + 1
    )
    return tl.maximum(above - ENCODING.bands * _band(table, TYPE, ENCODING)[1], 1)


@device_function
def write_bands(table, cell, copy, x, live, lowest, WRITES: tl.constexpr, ENCODING: tl.constexpr):
    """Gives the terms that are outliers."""
    DIGITS: tl.constexpr = x.dtype.fp_mantissa_width
    bits, span = _band(table, x.dtype, ENCODING)
    raw = x.to(bits_type(x.dtype), bitcast=True)
    rise = ((raw >> DIGITS) & (2 * x.dtype.exponent_bias + 1)).to(tl.int32) - lowest
    inside = rise.to(tl.uint32) < (ENCODING.bands * span).to(tl.uint32)
    if WRITES:
        plane = table.cells.to(cell.dtype)
        slot = cell + ENCODING.scaled_words * plane
        for _ in tl.static_range(tl.constexpr(ENCODING.bands - 1)):
            slot = tl.where(rise >= span, slot + ENCODING.band_words * plane, slot)
            rise = tl.where(rise >= span, rise - span, rise)
        rise = tl.where(inside, rise, 0)
        mantissa = (raw & ((1 << DIGITS) - 1)) | (1 << DIGITS)
        mantissa = tl.where(raw < 0, -mantissa, mantissa).to(tl.int64)
        low = mantissa << rise
        if ENCODING.band_words == 2:
            update(table.sums, slot + plane, copy, mantissa >> (bits - rise), live & inside, True)
            low &= (tl.full((), 1, tl.int64) << bits) - 1
        update(table.sums, slot, copy, low, live & inside, True)
    return live & ~inside & (x != 0)


@device_function
def _read_bands(table, cell, lowest, mask, TYPE: tl.constexpr, ENCODING: tl.constexpr):
    bits, span = _band(table, TYPE, ENCODING)
    total = tl.full(mask.shape, 0, tl.float64)
    for band in tl.static_range(tl.constexpr(ENCODING.bands)):
        slot = (ENCODING.scaled_words + band * ENCODING.band_words) * table.cells + cell
        low = read(table.sums, slot, mask)
        if ENCODING.band_words == 2:
            high = read(table.sums, slot + table.cells, mask) + (low >> bits)
            part = high.to(tl.float64) * _power_of_two(bits) + (low - (low >> bits << bits)).to(tl.float64)
        else:
            part = low.to(tl.float64)
        total += _scaled_up(part, lowest + band * span - (TYPE.exponent_bias + TYPE.fp_mantissa_width))
    return total


@device_function
def write_peaks(table, cell, copy, state, live, REDUCER: tl.constexpr, ENCODING: tl.constexpr):
    if ENCODING.is_fixed:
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
    if ENCODING.is_fixed:
        field, mantissa, code = _split_float(x)
        peak = read(table.peaks, own_copy(table.peaks, cell, copy), live).to(tl.int32)
        bits = table.bits.to(tl.int32)
        # With its leading bit at 2**61, the term is this many places above the first word's unit.
        mantissa = tl.where(_is_special(peak, x.dtype), 0, mantissa) << (61 - x.dtype.fp_mantissa_width)
        shift = 62 - bits + tl.maximum(peak - field, 0)
        high = mantissa >> tl.minimum(shift, 63)
        update(table.sums, cell, copy, tl.where(x < 0, -high, high) + code, live, True)
        if ENCODING.scaled_words == 2:
            rest = mantissa - (high << tl.minimum(shift, 63))
            low = (rest << tl.maximum(bits - shift, 0)) >> tl.minimum(tl.maximum(shift - bits, 0), 63)
            update(table.sums, plane + cell, copy, tl.where(x < 0, -low, low), live & (low != 0), True)
    elif ENCODING.name == "ones":
        update(table.sums, cell, copy, tl.full(live.shape, 1, tl.int32), live, True)
    elif ENCODING.name == "whole":
        for part in tl.static_range(len(state) - 1):
            update(table.sums, part * plane + cell, copy, state[part], live, True)


@device_function
def write_hits(table, cell, copy, state, live, ENCODING: tl.constexpr):
    if ENCODING.hits:
        update(
            table.sums, (ENCODING.planes - 1) * table.cells.to(cell.dtype) + cell, copy, state[-1], live, True
        )


@device_function
def _read_fixed(table, cell, peak, lowest, mask, TYPE: tl.constexpr, ENCODING: tl.constexpr):
    high = read(table.sums, cell, mask & (peak != 0) if ENCODING.bands else mask)
    rest = (high & 0x7FF).to(tl.float64)  # set apart, so that the other bits convert exactly
    if ENCODING.scaled_words == 2:
        low = read(table.sums, table.cells + cell, mask & (peak != 0) if ENCODING.bands else mask)
        rest += low.to(tl.float64) * _power_of_two(-table.bits)
    exponent = peak.to(tl.int64) + (1 - TYPE.exponent_bias) - table.bits
    total = _scaled_up((high & ~0x7FF).to(tl.float64) + rest, exponent)
    if ENCODING.bands:
        total += _read_bands(table, cell, lowest, mask, TYPE, ENCODING)
    return tl.where(_is_special(peak, TYPE), _special_sum(high).to(TYPE), total.to(TYPE))


@device_function
def read_state(table, cell, lowest, source, b, c, mask, REDUCER: tl.constexpr, ENCODING: tl.constexpr):
    """The state of cells. Its count is only 0 or 1 where the reduction needs no more."""
    if ENCODING.peaks:
        peak = read(table.peaks, cell, mask)
        touched = peak != 0
    if ENCODING.name == "last":
        state = read_states(source, b, peak.to(tl.int64) - 1, c, touched, mask, REDUCER)
    else:
        if ENCODING.name == "greatest":
            state = (peak.to(REDUCER.types[0]) ^ REDUCER.neutral[0],)
        elif ENCODING.is_fixed:
            state = (_read_fixed(table, cell, peak, lowest, mask, REDUCER.types[0], ENCODING),)
        else:
            state = ()
            for part in tl.static_range(len(REDUCER.types) - 1):
                state += (read(table.sums, part * table.cells + cell, mask).to(REDUCER.types[part]),)
        if ENCODING.hits:
            terms = read(table.sums, table.cells * (ENCODING.planes - 1) + cell, mask)
        elif ENCODING.peaks and not ENCODING.bands:
            terms = touched
        else:
            terms = ~(state[0] == 0)
        state += (terms.to(tl.int64),)
    return state
