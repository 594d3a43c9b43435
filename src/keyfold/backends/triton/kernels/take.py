# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The problems that read by an index: rows, and dot products of rows."""

from typing import NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.index import read_index, read_key, read_row, report
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.reducers import as_term, finish, lift, merge, multiply, neutral
from keyfold.backends.triton.kernels.views import (
    count_units,
    first_unit,
    from_bits,
    load,
    locate,
    store,
    tiles,
)


class Products(NamedTuple):
    pairs: int
    heads: int
    depth: object


@kernel
def take_rows(out, src, indices, check, extents, BY_ELEMENT: tl.constexpr, BLOCK: tl.constexpr):
    unit = first_unit()
    while unit < count_units(extents, BLOCK):
        b, j, c, rows, columns = locate(unit, extents, BLOCK)
        row, kept, bad = read_row(indices, b, j, c, rows, columns, BY_ELEMENT)
        report(check, bad)
        found, value = load(src, b, row, c, kept & columns), ()
        for part in tl.static_range(len(found)):
            value += (tl.where(kept, found[part], from_bits(unit * 0, found[part].dtype)),)
        store(out, b, j, c, value, rows & columns)
        unit += tl.num_programs(0)


@kernel
def dot_rows(target, source, indices, shape, check, REDUCER: tl.constexpr, TILE: tl.constexpr):
    depths = tl.arange(0, TILE.terms)[None, None, :]
    unit = first_unit()
    while unit < tiles(shape.pairs, TILE.lanes):
        pair = unit * TILE.lanes + tl.arange(0, TILE.lanes)[:, None, None]
        j, head, mask = pair // shape.heads, pair % shape.heads, pair < shape.pairs
        left, kept, bad = read_key(indices, source.gather, head, j, j * 0, mask)
        report(check, bad)
        right = j
        if source.gather is not None:
            right, inside, ignored = read_index(source.gather, head, j, j * 0, mask)
            kept &= inside & ~ignored
        total = neutral(mask, REDUCER)
        step = unit * 0
        while step < tiles(shape.depth, TILE.terms):
            # Each stretch of steps is summed on its own, so that float32 stays accurate for long rows.
            stop = tl.minimum(step + 64, tiles(shape.depth, TILE.terms))
            state = neutral(mask & (depths >= 0), REDUCER)
            while step < stop:
                d = step * TILE.terms + depths
                live = kept & (d < shape.depth)
                x = as_term(load(source.src, head, left.to(tl.int64), d, live), REDUCER)
                y = as_term(load(source.weights, head, right.to(tl.int64), d, live), REDUCER)
                state = merge(state, lift(multiply(x, y), d, live, REDUCER), REDUCER)
                step += 1
            total = merge(total, _sum_last_axis(state, TILE.halvings), REDUCER)
        finish(target, head, j, j * 0, total, kept.to(tl.int64), mask, REDUCER)
        unit += tl.num_programs(0)


@device_function
def _sum_last_axis(state, HALVINGS: tl.constexpr):
    """By neighbours: `tl.sum` of more than two would follow the layout, and so the arrays' alignment."""
    sums = ()
    for part in tl.static_range(len(state)):
        x = state[part]
        for _ in tl.static_range(HALVINGS):
            x = tl.sum(tl.reshape(x, (x.shape[0], 1, x.shape[2] // 2, 2)), 3)
        sums += (x,)
    return sums
