# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Arrays as kernels see them, the conversions between their types, and the tiles that cover them.

A value is a tuple of tensors: the real part, and for complex numbers the imaginary part.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.jit import bits_type, device_function


class View(NamedTuple):
    """Strides are in elements of the pointer's type."""

    data: Any
    batch: Any
    entry: Any
    column: Any
    paired: bool  # each element is a real part and an imaginary one


class Extents(NamedTuple):
    batch: Any
    entries: Any
    width: Any


@dataclass(frozen=True)
class Block:
    """The shape of a tile over `Extents`."""

    batches: int
    entries: int
    columns: int
    wraps: bool = False  # rows lie end to end instead, and it has `entries` vectors of `columns` from them

    @property
    def elements(self) -> int:
        """With the idle ones that make it a power of two."""
        return 1 << (self.batches * self.entries * self.columns - 1).bit_length()


@device_function
def first_unit():
    return tl.program_id(0).to(tl.int64)


@device_function
def tiles(length, STEP: tl.constexpr):
    return (length + (STEP - 1)) // STEP


@device_function
def units_across(extents, BLOCK: tl.constexpr):
    """The number of tiles that share a range of entries. They have consecutive numbers."""
    return tiles(extents.width, BLOCK.columns) * tiles(extents.batch, BLOCK.batches)


@device_function
def count_units(extents, BLOCK: tl.constexpr):
    if BLOCK.wraps:
        units = tiles(extents.entries * (extents.width // BLOCK.columns), BLOCK.entries)
    else:
        units = tiles(extents.entries, BLOCK.entries) * units_across(extents, BLOCK)
    return units


@device_function
def locate(unit, extents, BLOCK: tl.constexpr):
    """The batches, entries and columns of a tile, and which of them exist."""
    if BLOCK.wraps:
        b, j, c = _locate_vectors(unit, extents, BLOCK)
    else:
        b, j, c = _locate_box(unit, extents, BLOCK)
    return b, j, c, (b < extents.batch) & (j < extents.entries), c < extents.width


@device_function
def _locate_box(unit, extents, BLOCK: tl.constexpr):
    column = unit % tiles(extents.width, BLOCK.columns) * BLOCK.columns
    rest = unit // tiles(extents.width, BLOCK.columns)
    batch = rest % tiles(extents.batch, BLOCK.batches) * BLOCK.batches
    entry = rest // tiles(extents.batch, BLOCK.batches) * BLOCK.entries
    b = batch + tl.arange(0, BLOCK.batches)[:, None, None]
    j = entry + tl.arange(0, BLOCK.entries)[None, :, None]
    return b, j, column + tl.arange(0, BLOCK.columns)[None, None, :]


@device_function
def _locate_vectors(unit, extents, BLOCK: tl.constexpr):
    """Of one batch of narrow rows. Only the tile's start takes a division in 64 bits."""
    across, first = extents.width // BLOCK.columns, unit * BLOCK.entries
    vector = (first % across + tl.arange(0, BLOCK.entries)[None, :, None]).to(tl.uint32)
    row = vector // across.to(tl.uint32)
    column = (vector - row * across.to(tl.uint32)).to(tl.int64) * BLOCK.columns
    return (
        tl.full((1, 1, 1), 0, tl.int64),
        first // across + row,
        column + tl.arange(0, BLOCK.columns)[None, None, :],
    )


@device_function
def address(array, b, j, c):
    return array.data + (b * array.batch + j * array.entry + c * array.column)


@device_function
def load(array, b, j, c, mask):
    pointer, mask = tl.broadcast(address(array, b, j, c), mask)
    value = (tl.load(pointer, mask),)
    if array.paired:
        value = (value[0], tl.load(pointer + 1, mask))
    return value


@device_function
def store(array, b, j, c, value, mask):
    pointer, mask = tl.broadcast(address(array, b, j, c), mask)
    tl.store(pointer, value[0], mask)
    if array.paired:
        tl.store(pointer + 1, value[1], mask)


@device_function
def from_bits(bits, TYPE: tl.constexpr):
    return bits.to(bits_type(TYPE)).to(TYPE, bitcast=True)


@device_function
def convert(x, TYPE: tl.constexpr):
    """`x` in another type, rounded once and to nearest even.

    bfloat16 goes by its bits, which is right in the interpreter too and costs a device next to nothing.
    """
    if x.dtype != TYPE:
        if x.dtype == tl.bfloat16:
            x = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
        if x.dtype == tl.float64 and TYPE.primitive_bitwidth == 16:
            x = _round_to_odd(x)
        if TYPE == tl.bfloat16:  # noqa: SIM300
            x = x.to(tl.float32)
            bits = x.to(tl.int32, bitcast=True)
            x = from_bits(tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0), TYPE)
        else:
            x = x.to(TYPE)
    return x


@device_function
def _round_to_odd(x):
    """float64 as float32, with a last bit that tells a second rounding whether anything was lost."""
    near = x.to(tl.float32)
    back = near.to(tl.float64)
    toward_zero = near.to(tl.int32, bitcast=True) - (tl.abs(back) > tl.abs(x)).to(tl.int32)
    return (toward_zero | (back != x).to(tl.int32)).to(tl.float32, bitcast=True)
