# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Scalar terms, added one by one to a table in the on-chip buffer: the three paths of CANN's Bincount.

- single: a core takes a whole lane and writes its outputs, with no workspace and no merge.
- private: a lane is cut into slices, each with a table of its own; a second launch adds them in order.
- windows: the outputs exceed the buffer, so each core owns a window of them, reads the whole lane, and
  writes straight to the output.

An output gets its terms in their own order, so neither the tile nor the window changes its bits.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from keyfold.backends.triton.ascend.indexing import join_key, load_indices, record_check
from keyfold.backends.triton.ascend.schedule import (
    BLOCK_BYTES,
    GRAIN,
    PARTS,
    Ascend,
    Footprint,
    Schedule,
    elements_at,
    index_operands,
    is_strided,
    room,
    together,
    with_element,
)
from keyfold.backends.triton.ascend.totals import (
    Summation,
    add,
    add_partials,
    has_terms,
    new_total,
    output_footprint,
    state_of,
    store_partial,
    summation_for,
    whole_target,
    write,
)
from keyfold.backends.triton.combine import as_term, lift, multiply, only_where
from keyfold.backends.triton.jit import device_function, kernel
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.keys import (
    UNCHECKED,
    check_for,
    indices_for,
    report,
    source_for,
)
from keyfold.backends.triton.views import ceil_div, first_unit, load, tiles

# CANN's limits: up to these entries, or beyond these bins, a merge costs more than the other cores save.
FEW_ENTRIES = 4096
FEW_BINS = 2048

_SHORT_LANE = 256  # entries and outputs, up to which a lane gets the least tile and table


@dataclass(frozen=True)
class Window:
    entries: int  # read at once; also the bins that are written at once
    bins: int


class Slices(NamedTuple):
    """Here each batch and column is a lane, whether or not they share an index."""

    lanes: int
    width: int
    entries: int
    size: int
    count: int
    length: int


def table_rule(job: Job, chip: Ascend) -> Summation:
    """A table counts its hits only if the outputs cannot be finished without them."""
    rule = summation_for(job, chip)
    from_zero = job.base is None and job.fill == (0, 0) and job.reduce == "sum"
    neutral_is_harmless = from_zero or (rule.include_self and not (rule.paired and rule.kind == "prod"))
    counts = rule.divides or not (neutral_is_harmless or rule.kind == "last")
    return summation_for(job, chip, counts)


def _footprints(job: Job, rule: Summation, private: bool) -> tuple[Footprint, int]:
    """Of an element of the tile, and the bytes of a cell of the table."""
    indices = index_operands(job)
    loaded = sum(each.dtype.itemsize for each in (*indices, job.src, job.weights) if each)
    strided = is_strided("entry", job.out, job.base, job.src, job.weights, *indices)
    tile = together(Footprint(loaded, 16), output_footprint(job, rule)).spread(strided)
    # The compiler keeps a cleared table beside the one that it fills, which it may spread too.
    filled = BLOCK_BYTES * (len(rule.dtypes) + rule.carries) if strided else rule.total_bytes
    return tile, rule.total_bytes + filled * (1 + private)  # a private one is stored, so it is doubled


def window_for(job: Job, chip: Ascend, rule: Summation, private: bool) -> Window:
    """The tile takes a third of the buffer, and the table the rest."""
    if max(job.entries, job.size) <= _SHORT_LANE:
        return Window(GRAIN, _SHORT_LANE)
    tile, cell = _footprints(job, rule, private)
    entries = tile.most(room(chip) // 3)
    steps = max((room(chip) - tile.of(entries)) // cell // entries, 1)
    return Window(entries, entries * (min(steps, ceil_div(FEW_BINS, entries)) if private else steps))


def slices_for(job: Job, private: bool) -> Slices:
    lanes = job.batch * job.width
    length = max(ceil_div(job.entries, max(PARTS // lanes, 1)), FEW_ENTRIES // 2) if private else job.entries
    return Slices(lanes, job.width, job.entries, job.size, ceil_div(job.entries, length), length)


def record_tables(recipe: Schedule, chip: Ascend, job: Job, private: bool) -> None:
    rule, check = table_rule(job, chip), check_for(job)
    target = whole_target(job, rule)
    window, slices = window_for(job, chip, rule, private), slices_for(job, private)
    tile, cell = _footprints(job, rule, private)
    cells = slices.lanes * slices.count * job.size
    partials = tuple(recipe.scratch(dtype, cells) for dtype in rule.dtypes) if private else None
    if job.in_place and job.waits and not private:
        record_check(recipe, chip, job)
        recipe.await_check()
        check = UNCHECKED
    args = None if private else target, partials, source_for(job), indices_for(job), slices, check
    recipe.start(
        fill_tables,
        slices.lanes * slices.count * ceil_div(job.size, window.bins),
        (*args, rule, window),
        ("entry",),
        f"{window.entries} entries, a table of {window.bins} x {rule.total_bytes} B",
        tile.of(window.entries) + window.bins * cell,
        check,
    )
    if private:
        if job.in_place:
            recipe.await_check()
        recipe.start(
            merge_tables,
            slices.lanes * ceil_div(job.size, GRAIN),
            (target, partials, slices, rule, tl.constexpr(GRAIN)),
            ("entry",),
            f"{GRAIN} bins of {slices.count} tables",
            tile.of(2 * GRAIN),
        )


@device_function
def _load_terms(source, b, j, c, mask, RULE: tl.constexpr):
    terms = ()
    if source.src is not None:
        terms = as_term(load(source.src, b, j, c, mask), RULE)
    if source.weights is not None:
        terms = multiply(terms, as_term(load(source.weights, b, j, c, mask), RULE))
    return terms


@device_function
def _add_to_cell(table, cell, state, RULE: tl.constexpr):
    total, updated = add(elements_at(table, cell), state, RULE), ()
    for part in tl.static_range(len(table)):
        updated += (with_element(table[part], cell, total[part]),)
    return updated


@kernel
def fill_tables(target, partials, source, indices, slices, check, RULE: tl.constexpr, WINDOW: tl.constexpr):
    """The loop that adds the terms also checks their keys."""
    STEP: tl.constexpr = WINDOW.entries
    windows = tiles(slices.size, WINDOW.bins)
    for unit in range(first_unit(), slices.lanes * slices.count * windows, tl.num_programs(0)):
        low, number = unit % windows * WINDOW.bins, unit // windows
        lane, first = number // slices.count, number % slices.count * slices.length
        b, c = lane // slices.width, lane % slices.width
        last = tl.minimum(first + slices.length, slices.entries)
        table, faults = new_total(tl.arange(0, WINDOW.bins), RULE), 0
        for start in range(first, last, STEP):
            j = start + tl.arange(0, STEP)
            values, terms = (
                load_indices(indices, b, j, c, j < last),
                _load_terms(source, b, j, c, j < last, RULE),
            )
            for entry in range(tl.minimum(last - start, STEP).to(tl.int32)):
                key, kept, bad, _ = join_key(indices, elements_at(values, entry))
                faults |= bad.to(tl.int32)
                if kept & (key >= low) & (key < low + WINDOW.bins):
                    term = (
                        as_term((kept.to(tl.int32),), RULE)
                        if source.src is None
                        else elements_at(terms, entry)
                    )
                    table = _add_to_cell(table, key - low, lift(term, start + entry, kept, RULE), RULE)
        report(check, tl.full((1,), faults, tl.int32) != 0)
        for cell in range(0, tl.minimum(slices.size - low, WINDOW.bins).to(tl.int32), STEP):
            row, state = low + cell + tl.arange(0, STEP), ()
            for part in tl.static_range(len(RULE.types)):
                state += (tl.extra.cann.extension.extract_slice(table[part], (cell,), (STEP,), (1,)),)
            if partials is None:
                state = only_where(row < slices.size, state, RULE)  # a copy, whose layout is not the table's
                write(target, b, row, c, state, has_terms(state, RULE), row < slices.size, RULE)
            else:
                store_partial(partials, number * slices.size + row, state, row < slices.size)


@kernel
def merge_tables(target, partials, slices, RULE: tl.constexpr, BINS: tl.constexpr):
    across = tiles(slices.size, BINS)
    for unit in range(first_unit(), slices.lanes * across, tl.num_programs(0)):
        lane, row = unit // across, unit % across * BINS + tl.arange(0, BINS)
        at, mask = lane * slices.count * slices.size + row, row < slices.size
        total = add_partials(new_total(row, RULE), partials, at, slices.size, slices.count, mask, RULE)
        state = state_of(total, RULE)
        write(
            target, lane // slices.width, row, lane % slices.width, state, has_terms(state, RULE), mask, RULE
        )
