# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Scalar terms, added one by one to a table in the on-chip buffer: the three paths of CANN's Bincount.

- single: a core takes a whole fiber and writes its outputs, with no workspace and no merge.
- private: a fiber is cut into slices, each with a table of its own; a second launch adds them in order.
- windows: the outputs exceed the buffer, so each core owns a window of them, reads the whole fiber, and
  writes straight to the output.

An output gets its terms in their own order, so neither the tile nor the window changes its bits.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from keyfold.backends.triton.ascend.kernels.index import join_key, load_indices
from keyfold.backends.triton.ascend.kernels.reducers import (
    add,
    add_partials,
    has_terms,
    new_total,
    state_of,
    store_partial,
    write,
)
from keyfold.backends.triton.ascend.kernels.vectors import elements_at, with_element
from keyfold.backends.triton.kernels.index import report
from keyfold.backends.triton.kernels.jit import device_function, kernel
from keyfold.backends.triton.kernels.reducers import as_term, lift, multiply, only_where
from keyfold.backends.triton.kernels.views import first_unit, load, tiles


@dataclass(frozen=True)
class Window:
    entries: int  # read at once; also the bins that are written at once
    bins: int


class Slices(NamedTuple):
    """Here each batch and column is a fiber, whether or not they share an index."""

    fibers: int
    width: int
    entries: int
    size: int
    count: int
    length: int


@device_function
def _load_terms(source, b, j, c, mask, REDUCER: tl.constexpr):
    terms = ()
    if source.src is not None:
        terms = as_term(load(source.src, b, j, c, mask), REDUCER)
    if source.weights is not None:
        terms = multiply(terms, as_term(load(source.weights, b, j, c, mask), REDUCER))
    return terms


@device_function
def _add_to_cell(table, cell, state, REDUCER: tl.constexpr):
    total, updated = add(elements_at(table, cell), state, REDUCER), ()
    for part in tl.static_range(len(table)):
        updated += (with_element(table[part], cell, total[part]),)
    return updated


@kernel
def fill_tables(
    target, partials, source, indices, slices, check, REDUCER: tl.constexpr, WINDOW: tl.constexpr
):
    """The loop that adds the terms also checks their keys."""
    STEP: tl.constexpr = WINDOW.entries
    windows = tiles(slices.size, WINDOW.bins)
    for unit in range(first_unit(), slices.fibers * slices.count * windows, tl.num_programs(0)):
        low, number = unit % windows * WINDOW.bins, unit // windows
        fiber, first = number // slices.count, number % slices.count * slices.length
        b, c = fiber // slices.width, fiber % slices.width
        last = tl.minimum(first + slices.length, slices.entries)
        table, faults = new_total(tl.arange(0, WINDOW.bins), REDUCER), 0
        for start in range(first, last, STEP):
            j = start + tl.arange(0, STEP)
            values, terms = (
                load_indices(indices, b, j, c, j < last),
                _load_terms(source, b, j, c, j < last, REDUCER),
            )
            for entry in range(tl.minimum(last - start, STEP).to(tl.int32)):
                key, kept, bad, _ = join_key(indices, elements_at(values, entry))
                faults |= bad.to(tl.int32)
                if kept & (key >= low) & (key < low + WINDOW.bins):
                    term = (
                        as_term((kept.to(tl.int32),), REDUCER)
                        if source.src is None
                        else elements_at(terms, entry)
                    )
                    table = _add_to_cell(table, key - low, lift(term, start + entry, kept, REDUCER), REDUCER)
        report(check, tl.full((1,), faults, tl.int32) != 0)
        for cell in range(0, tl.minimum(slices.size - low, WINDOW.bins).to(tl.int32), STEP):
            row, state = low + cell + tl.arange(0, STEP), ()
            for part in tl.static_range(len(REDUCER.types)):
                state += (tl.extra.cann.extension.extract_slice(table[part], (cell,), (STEP,), (1,)),)
            if partials is None:
                state = only_where(
                    row < slices.size, state, REDUCER
                )  # a copy, whose layout is not the table's
                write(target, b, row, c, state, has_terms(state, REDUCER), row < slices.size, REDUCER)
            else:
                store_partial(partials, number * slices.size + row, state, row < slices.size)


@kernel
def merge_tables(target, partials, slices, REDUCER: tl.constexpr, BINS: tl.constexpr):
    across = tiles(slices.size, BINS)
    for unit in range(first_unit(), slices.fibers * across, tl.num_programs(0)):
        fiber, row = unit // across, unit % across * BINS + tl.arange(0, BINS)
        at, mask = fiber * slices.count * slices.size + row, row < slices.size
        total = add_partials(new_total(row, REDUCER), partials, at, slices.size, slices.count, mask, REDUCER)
        state = state_of(total, REDUCER)
        write(
            target,
            fiber // slices.width,
            row,
            fiber % slices.width,
            state,
            has_terms(state, REDUCER),
            mask,
            REDUCER,
        )
