# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Reading and checking indices, and the terms that they select."""

from typing import NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.reducers import as_term, lift, multiply
from keyfold.backends.triton.kernels.views import View, address, count_units, first_unit, load, locate
from keyfold.backends.triton.runtime.recipe import Buffer, Constant


class IndexView(NamedTuple):
    array: View
    size: int
    ignore: int
    ignores: bool
    wrap: bool
    strict: bool
    narrow: bool  # its values and its size fit in 32 bits, which halves the arithmetic


class Check(NamedTuple):
    """What a kernel does about a bad index: set the flag, assert, or (with neither) nothing."""

    flag: Buffer | None
    asserts: bool


class Source(NamedTuple):
    """The terms `weights[j] * src[gather[j]]`."""

    src: View | None
    weights: View | None
    gather: IndexView | None
    row_weights: bool  # a weight serves all columns, and is loaded once


class KeyStore(NamedTuple):
    """Where keys are written: `key - bias`, and `dropped - bias` for an entry with no key."""

    keys: View
    dropped: int
    bias: Constant = Constant(0)


@device_function
def decode_index(index, value):
    """The places that loaded values name, whether they are in range, and whether they are ignored."""
    place = value.to(tl.int32) if index.narrow else value.to(tl.int64)
    size = index.size.to(place.dtype)
    ignored = place == index.ignore.to(place.dtype) if index.ignores else place != place
    if index.wrap:
        place = tl.where(place < 0, place + size, place)
    return place, (place >= 0) & (place < size), ignored


@device_function
def read_index(index, b, j, c, mask):
    pointer, mask = tl.broadcast(address(index.array, b, j, c), mask)
    return decode_index(index, tl.load(pointer, mask, other=0))


@device_function
def read_key(indices, gather, b, j, c, mask):
    """The row-major position that the indices name together, whether the entry is kept, whether it is bad.

    `gather`, if any, is only checked: an entry that it drops keeps its key, and has no term.
    """
    key, kept, checked, bad = j * 0, mask, mask, mask & False
    for axis in tl.static_range(indices[-1]):
        place, inside, ignored = read_index(indices[axis], b, j, c, mask)
        key = place if axis == 0 else key.to(tl.int64) * indices[axis].size + place
        kept &= inside & ~ignored
        checked &= ~ignored
        if indices[axis].strict:
            bad |= ~inside
    if gather is not None:
        _, inside, ignored = read_index(gather, b, j, c, mask)
        checked &= ~ignored
        if gather.strict:
            bad |= ~inside
    return key, kept, bad & checked


@device_function
def read_row(indices, b, j, c, rows, columns, BY_ELEMENT: tl.constexpr):
    """As `read_key`, for a tile of a kernel that reads by the index. A row that is not kept is 0."""
    if BY_ELEMENT:
        row, kept, bad = read_key(indices, None, b, j, c, rows & columns)
    else:
        row, kept, bad = read_key(indices, None, b, j, j * 0, rows)
    return tl.where(kept, row, 0).to(tl.int64), kept, bad


@device_function
def report(check, bad):
    if check.flag is not None:
        tl.store(check.flag, 1, tl.max(bad.to(tl.int32)) > 0)
    if check.asserts:
        tl.device_assert(~bad, "keyfold: an index is out of range, or a sorted index does not ascend")


@device_function
def locate_terms(source, b, j, live):
    """The rows of `src` that the entries `j` name, their row weights, and which of them are still `live`."""
    row, weight = j, (j,)
    if source.row_weights:
        weight = load(source.weights, b, j, j * 0, live)
    if source.gather is not None:
        row, inside, ignored = read_index(source.gather, j * 0, j, j * 0, live)
        row = tl.where(inside, row, 0)  # Ascend's compiler loads whatever a mask of data says
        live &= inside & ~ignored
    return row, weight, live


@device_function
def read_located(source, b, j, c, row, weight, live, wanted, REDUCER: tl.constexpr):
    if source.weights is not None and not source.row_weights:
        weight = load(source.weights, b, j, c, live & wanted)
    if source.src is None:
        term = as_term((live.to(tl.int32),), REDUCER)
    else:
        term = as_term(load(source.src, b, row, c, live & wanted), REDUCER)
    if source.weights is not None:
        term = multiply(term, as_term(weight, REDUCER))
    return lift(term, j, live, REDUCER)


@device_function
def read_states(source, b, j, c, live, wanted, REDUCER: tl.constexpr):
    """The states of the entries `j` that are `live`. Those of columns not `wanted` are unspecified."""
    row, weight, live = locate_terms(source, b, j, live)
    return read_located(source, b, j, c, row.to(tl.int64), weight, live, wanted, REDUCER)


@kernel
def read_keys(indices, gather, out, check, first, extents, ASCENDS: tl.constexpr, BLOCK: tl.constexpr):
    """Of the entries from `first` on."""
    unit = first_unit()
    while unit < count_units(extents, BLOCK):
        b, j, c, rows, columns = locate(unit, extents, BLOCK)
        mask = rows & columns
        key, kept, bad = read_key(indices, gather, b, first + j, c, mask)
        if ASCENDS:
            follows = mask & (first + j > 0)
            before, _, _ = read_key(indices, None, b, first + j - 1, c, follows)
            bad |= follows & (key < before)
        report(check, bad)
        if out is not None:
            stored = tl.where(kept, key.to(tl.int64), out.dropped) - out.bias
            tl.store(address(out.keys, b, j, c), stored.to(out.keys.data.dtype.element_ty), mask)
        unit += tl.num_programs(0)


@kernel
def find_bounds(index, out, extents, BLOCK: tl.constexpr):
    """uint64 values are given less 2**63, so that they compare as int64."""
    MOST: tl.constexpr = (1 << 63) - 1
    low = tl.full((BLOCK.batches, BLOCK.entries, 1), MOST, tl.int64)
    high = ~low
    unit = first_unit()
    while unit < count_units(extents, BLOCK):
        b, j, c, mask, _ = locate(unit, extents, BLOCK)
        value = tl.load(address(index.array, b, j, c), mask, other=0).to(tl.int64)
        if index.ignores:
            mask &= value != index.ignore
        if index.array.data.dtype.element_ty == tl.uint64:
            value ^= ~MOST
        low = tl.where(mask, tl.minimum(low, value), low)
        high = tl.where(mask, tl.maximum(high, value), high)
        unit += tl.num_programs(0)
    tl.store(out + 2 * tl.program_id(0), tl.min(low))
    tl.store(out + 2 * tl.program_id(0) + 1, tl.max(high))
