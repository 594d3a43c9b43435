# mypy: allow-untyped-defs
"""A few entries in each fiber: no sort, no workspace, and nothing touched but what is hit.

The first entry with a key gathers all that have it, and writes their output.
"""

import triton.language as tl

from keyfold.backends.triton.kernels.index import read_key, read_states, report
from keyfold.backends.triton.kernels.jit import kernel
from keyfold.backends.triton.kernels.lanes import count_tiles, locate_tile, place_fiber
from keyfold.backends.triton.kernels.reducers import finish, merge, merge_last_axis, neutral
from keyfold.backends.triton.kernels.views import first_unit


@kernel
def reduce_pairwise(
    target, source, indices, fibers, entries, visits, check, REDUCER: tl.constexpr, TILE: tl.constexpr
):
    unit = first_unit()
    while unit < count_tiles(visits, fibers, TILE):
        visit, copy, columns = locate_tile(unit, fibers, TILE)
        (column,) = columns
        fiber, mine = visit // entries, visit % entries
        own_b, own_c = place_fiber(fibers, fiber, 0, 0)
        b, c = place_fiber(fibers, fiber, copy, column)
        wanted = column < fibers.width
        key, leads, bad = read_key(indices, source.gather, own_b, mine, own_c, visit < visits)
        report(check, bad)
        state, terms = neutral(leads & wanted, REDUCER), mine * 0
        done = entries * 0
        while done < entries:
            j = done + tl.arange(0, TILE.terms)[None, None, :]
            other, same, _ = read_key(indices, None, own_b, j, own_c, leads & (j < entries))
            same &= other == key
            leads &= tl.sum((same & (j < mine)).to(tl.int32), 2, keep_dims=True) == 0
            terms += tl.sum(same.to(tl.int32), 2, keep_dims=True)
            states = read_states(source, b, j, c, same & leads, wanted, REDUCER)
            state = merge(state, merge_last_axis(states, TILE.halvings, REDUCER), REDUCER)
            done += TILE.terms
        finish(target, b, key.to(tl.int64), c, state, terms, leads & wanted, REDUCER)
        unit += tl.num_programs(0)
