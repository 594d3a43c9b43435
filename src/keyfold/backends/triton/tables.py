"""The strategies that need no sort: terms go into a table of integers, as `tally` encodes them.

- atomic: one table in device memory.
- private: each program of a persistent grid fills its own table, and merges it into that one at the end.
- owned: a program takes whole lanes, and clears, fills and reads back their table in a single launch.

A program's own table is in shared memory where `nvidia.shared` serves, and otherwise in the workspace.
"""

from dataclasses import replace

import torch
import triton.language as tl

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.combine import Rule, target_for
from keyfold.backends.triton.jit import element_type
from keyfold.backends.triton.job import Job, dense
from keyfold.backends.triton.keys import (
    UNCHECKED,
    check_for,
    indices_for,
    record_keys,
    source_for,
)
from keyfold.backends.triton.recipe import Buffer, Constant, Recipe, Slot
from keyfold.backends.triton.sweeps import Sweep, finish_cells, tally_entries, tally_lanes
from keyfold.backends.triton.tally import Table, Tally
from keyfold.backends.triton.views import (
    Block,
    ceil_div,
    cover,
    power_of_two,
)
from keyfold.backends.triton.words import Words
from keyfold.dtypes import INT64, UINT8, DType

_WARPS = 16  # of a program with a table of its own
_COPIES_BYTES = 64 * 1024  # up to which a private table is replicated


def record_atomic(recipe: Recipe, chip: Chip, job: Job, rule: Rule, tally: Tally) -> None:
    _record_common(recipe, chip, job, rule, tally, private=False)


def record_private(recipe: Recipe, chip: Chip, job: Job, rule: Rule, tally: Tally) -> None:
    _record_common(recipe, chip, job, rule, tally, private=True)


def _record_common(recipe: Recipe, chip: Chip, job: Job, rule: Rule, tally: Tally, private: bool) -> None:
    counts_into_out = tally.encoding == "ones" and job.out == dense(INT64, job.size)
    common = _record_cleared(recipe, job, tally, counts_into_out)
    warps = _WARPS if private else 1
    extents, block, units = cover(
        chip, job.batch, job.entries, job.width, _elements(chip, warps, 4 if private else 8)
    )
    own, shared_bytes = common, 0
    if private:
        size = job.outputs * tally.cell_bytes
        copies = min(chip.threads, power_of_two(_COPIES_BYTES // size + 1) // 2, 32) or 1
        # A program should count several times as many terms as it clears and flushes words.
        resident = chip.cores * (2 if 2 * size * copies < chip.table_bytes else 1)
        units = min(units, resident, ceil_div(job.terms, size // 8 + 1))
        own, shared_bytes = _own_table(recipe, chip, job, tally, job.outputs, copies, units)
    check, bulk = check_for(job), _bulk(chip, job) if private else None
    for sweep in _sweeps(chip, job, tally, warps * private):
        args = own, common, source_for(job), indices_for(job), extents, job.size, check, rule, tally
        recipe.launch(
            tally_entries,
            units,
            *args,
            sweep,
            bulk,
            block,
            warps=warps,
            check=check,
            shared_bytes=shared_bytes,
        )
        check = UNCHECKED
    if counts_into_out:
        return
    if job.in_place:
        recipe.await_check()
    extents, block, units = cover(chip, job.batch, job.size, job.width, chip.block // 4)
    args = target_for(job, not job.in_place), common, source_for(job), extents, rule, tally, block
    recipe.launch(finish_cells, units, *args)


def owned_block(chip: Chip, job: Job, tally: Tally) -> Block | None:
    """The lanes that one program takes, if the table of even one fits."""
    most_lanes = chip.table_bytes // (job.size * tally.cell_bytes)
    if not most_lanes:
        return None
    most_lanes = power_of_two(most_lanes + 1) // 2
    if not chip.fits_tiles:  # rather more programs than idle cores
        most_lanes = min(most_lanes, power_of_two(job.batch * job.width // chip.cores + 1) // 2 or 1)
    room = _elements(chip, _WARPS)
    _, block, _ = cover(chip, job.batch, job.entries, min(job.width, most_lanes, 32), room)
    batches = min(block.batches, most_lanes // block.columns)
    return Block(batches, block.entries * (1 if chip.fits_tiles else block.batches // batches), block.columns)


def record_owned(recipe: Recipe, chip: Chip, job: Job, rule: Rule, tally: Tally) -> None:
    check, block = check_for(job), owned_block(chip, job, tally)
    assert block is not None
    if job.in_place and job.waits:
        record_keys(recipe, chip, job, check)
        recipe.await_check()
        check = UNCHECKED
    units = ceil_div(job.batch, block.batches) * ceil_div(job.width, block.columns)
    units = units if chip.has_shared else min(units, 2 * chip.cores)  # each has a table in the workspace
    table, shared_bytes = _own_table(
        recipe, chip, job, tally, block.batches * job.size * block.columns, 1, units
    )
    first, *second = _sweeps(chip, job, tally, _WARPS)
    extents = cover(chip, job.batch, job.entries, job.width)[0]
    args = (
        target_for(job, not job.in_place),
        table,
        source_for(job),
        indices_for(job),
        extents,
        job.size,
        check,
    )
    sweeps = first, second[0] if second else None
    recipe.launch(
        tally_lanes,
        units,
        *args,
        rule,
        tally,
        *sweeps,
        block,
        warps=_WARPS,
        check=check,
        shared_bytes=shared_bytes,
    )


def _elements(chip: Chip, warps: int, each: int = 4) -> int:
    """Of a tile in which a thread has `each`."""
    return chip.block if chip.fits_tiles else each * warps * chip.threads


def _bulk(chip: Chip, job: Job) -> Block:
    """Plain counts have registers to spare, which they fill with loads in flight."""
    index_bytes = power_of_two(sum(index.operand.dtype.itemsize for index in job.indices))
    each = 4 if job.src else max(32 // index_bytes, 8)
    return cover(chip, job.batch, job.entries, job.width, _elements(chip, _WARPS, each))[1]


def _sweeps(chip: Chip, job: Job, tally: Tally, warps: int) -> list[Sweep]:
    vector = min(chip.load_bytes // job.indices[0].operand.dtype.itemsize, 4 if job.src else 16)
    whole = Sweep(tally.peaks, tally.planes > 0, job.own_width > 1, vector, 2 * warps * chip.threads)
    return (
        [replace(whole, sums=False), replace(whole, peaks=False)] if tally.encoding == "scaled" else [whole]
    )


def _table(job: Job, cells: int, peaks: Words | None, sums: Words | None, narrow: bool) -> Table:
    return Table(peaks, sums, cells, 63 - job.entries.bit_length(), narrow)


def _lengths(tally: Tally, cells: int) -> list[tuple[DType | None, int]]:
    return [(tally.peak, cells), (tally.word if tally.planes else None, cells * tally.planes)]


def _record_cleared(recipe: Recipe, job: Job, tally: Tally, into_out: bool) -> Table:
    """The table that all programs share."""

    def common(buffer: Buffer, length: int) -> Words:
        return Words(buffer, Constant(0), length, tl.constexpr(1), element_type(buffer.dtype), True, False)

    start = recipe.workspace
    if into_out:
        whole = Buffer(Slot.OUT, INT64)
        peaks, sums = None, common(whole, job.outputs)
    else:
        peaks, sums = (
            dtype and common(recipe.scratch(dtype, n), n) for dtype, n in _lengths(tally, job.outputs)
        )
        whole = Buffer(Slot.WORKSPACE, UINT8, start, recipe.workspace - start)
    recipe.call(torch.Tensor.zero_, whole)
    return _table(job, job.outputs, peaks, sums, False)


def _own_table(
    recipe: Recipe, chip: Chip, job: Job, tally: Tally, cells: int, copies: int, programs: int
) -> tuple[Table, int]:
    """The table of one program, and the shared memory that it takes."""
    parts, used = [], 0
    for dtype, length in _lengths(tally, cells):
        if dtype is None:
            parts.append(None)
            continue
        used += ceil_div(length * copies * dtype.itemsize, 16) * 16
        data = used if chip.has_shared else recipe.scratch(dtype, length * copies * programs)
        parts.append(
            Words(
                data,
                length * copies,
                length,
                tl.constexpr(copies),
                element_type(dtype),
                False,
                chip.has_shared,
            )
        )
    # Each size is a module of its own on the device, so there are few.
    shared_bytes = ceil_div(used, 4096) * 4096 if chip.has_shared else 0
    return _table(job, cells, parts[0], parts[1], True), shared_bytes
