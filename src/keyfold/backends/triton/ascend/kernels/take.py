# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Dot products of rows."""

import triton.language as tl

from keyfold.backends.triton.ascend.kernels.reducers import add, merge_entries, new_total, state_of, write
from keyfold.backends.triton.kernels.index import read_index, read_key, report
from keyfold.backends.triton.kernels.jit import kernel
from keyfold.backends.triton.kernels.reducers import as_term, lift, multiply
from keyfold.backends.triton.kernels.views import first_unit, load


@kernel
def dot_pairs(target, source, indices, shape, check, REDUCER: tl.constexpr, DEPTH: tl.constexpr):
    for pair in range(first_unit(), shape.pairs, tl.num_programs(0)):
        j, head = pair // shape.heads, pair % shape.heads
        left, kept, bad = read_key(indices, source.gather, head, j, j * 0, j >= 0)
        report(check, tl.full((1,), bad, tl.int1))
        right = j
        if source.gather is not None:
            right, inside, ignored = read_index(source.gather, head, j, j * 0, j >= 0)
            kept &= inside & ~ignored
        steps = tl.arange(0, DEPTH)[:, None]
        total = new_total(steps, REDUCER)
        for done in range(0, tl.where(kept, shape.depth, 0), DEPTH):
            d = done + steps
            x = as_term(load(source.src, head, left.to(tl.int64), d, d < shape.depth), REDUCER)
            y = as_term(load(source.weights, head, right.to(tl.int64), d, d < shape.depth), REDUCER)
            total = add(total, lift(multiply(x, y), d, d < shape.depth, REDUCER), REDUCER)
        state = merge_entries(state_of(total, REDUCER), DEPTH, REDUCER)
        place = j + tl.arange(0, 1)[:, None]
        write(target, head, place, j * 0, state, kept.to(tl.int64), place <= j, REDUCER)
