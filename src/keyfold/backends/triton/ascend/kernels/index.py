# mypy: allow-untyped-defs
"""Checks, joins and sorts indices.

910B has no vector comparison of integers, and its compiler makes a scalar loop of each. So a tile of an index
is copied to the buffer, and one scalar loop does all that there is to do with it.
"""

import triton.language as tl

from keyfold.backends.triton.ascend.kernels.vectors import elements_at, with_element
from keyfold.backends.triton.kernels.index import decode_index, read_key, report
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.views import address, first_unit, load, tiles


@device_function
def load_indices(indices, b, j, c, mask):
    values = ()
    for axis in tl.static_range(indices[-1]):
        values += load(indices[axis].array, b, j, c, mask)
    return values


@device_function
def join_key(indices, values):
    """Of one entry: its joint key, whether it is kept, whether it is bad, and whether it is ignored."""
    key, kept, ignored = decode_index(indices[0], values[0])
    bad = ~kept & indices[0].strict
    for axis in tl.static_range(1, indices[-1]):
        place, inside, ignores = decode_index(indices[axis], values[axis])
        key = key.to(tl.int64) * indices[axis].size + place
        kept &= inside
        ignored |= ignores
        bad |= ~inside & indices[axis].strict
    return key.to(tl.int64), kept & ~ignored, bad & ~ignored, ignored


@kernel
def scan_keys(indices, gather, out, check, extents, ASCENDS: tl.constexpr, STEP: tl.constexpr):
    """What the portable `read_keys` does."""
    across = tiles(extents.entries, STEP)
    for unit in range(first_unit(), extents.batch * extents.width * across, tl.num_programs(0)):
        b, c, start = unit // across // extents.width, unit // across % extents.width, unit % across * STEP
        j, faults, before = start + tl.arange(0, STEP), 0, start * 0
        mask = j < extents.entries
        values = load_indices(indices, b, j, c, mask)
        if gather is not None:
            rows = load(gather.array, b * 0, j, c * 0, mask)
        if ASCENDS:
            before = read_key(indices, None, b, tl.maximum(start - 1, 0), c, start >= 0)[0].to(tl.int64)
        if out is not None:
            keys = tl.full((STEP,), 0, out.keys.data.dtype.element_ty)
        for entry in range(tl.minimum(extents.entries - start, STEP).to(tl.int32)):
            key, kept, bad, ignored = before, start >= 0, start < 0, start < 0  # beside a `Groups`
            if indices[-1] > 0:
                key, kept, bad, ignored = join_key(indices, elements_at(values, entry))
            if gather is not None:
                _, inside, ignores = decode_index(gather, elements_at(rows, entry)[0])
                bad = (bad | (~inside & ~ignored & gather.strict)) & ~ignores
            if ASCENDS:
                bad |= key < before
                before = key
            faults |= bad.to(tl.int32)
            if out is not None:
                keys = with_element(keys, entry, tl.where(kept, key, out.dropped).to(keys.dtype))
        report(check, tl.full((1,), faults, tl.int32) != 0)
        if out is not None:
            tl.store(address(out.keys, b, j, c), keys, mask)
