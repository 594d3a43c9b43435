"""The strategies that need no sort: terms go into a table of integers, as `encoding` encodes them.

- atomic: one table in device memory. If the workspace cannot hold it, it takes a range of keys at a time.
- private: each program of a persistent grid fills its own table, and merges it into that one at the end.
- owned: a program takes whole fibers, and clears, fills and reads back their table in a single launch.

A program's own table is in shared memory where `nvidia.shared` serves, and otherwise in the workspace.
"""

from dataclasses import replace

import triton.language as tl

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.index import Check
from keyfold.backends.triton.kernels.jit import element_type
from keyfold.backends.triton.kernels.reducers import Reducer
from keyfold.backends.triton.kernels.table import fill_own_tables, fill_table, finish_cells
from keyfold.backends.triton.kernels.table_encoding import (
    BANDS,
    Encoding,
    Table,
)
from keyfold.backends.triton.kernels.table_memory import LINES, Words
from keyfold.backends.triton.kernels.table_sweep import Entries, Sweep
from keyfold.backends.triton.kernels.views import Block, Extents
from keyfold.backends.triton.launch.index import UNCHECKED, check_for, indices_for, record_keys, source_for
from keyfold.backends.triton.launch.reducers import reducer_for, target_for
from keyfold.backends.triton.launch.views import cover
from keyfold.backends.triton.launch.workspace import nominal_limit, stretches, workspace_limit
from keyfold.backends.triton.nvidia.shared import SPARE_BYTES
from keyfold.backends.triton.runtime.recipe import Buffer, Constant, Recipe, Slot, count, extent
from keyfold.backends.triton.tuning import (
    BANDED_RATIO,
    BUSY_REGISTERS,
    BUSY_THREADS,
    COMMON_TERMS,
    COMMON_THREADS,
    COPIES_BYTES,
    LONG_INDEX,
    NOMINAL_BYTES,
    ONE_WORD_ENTRIES,
    STRIP,
    TABLE_TERMS,
    TABLE_THREADS,
)
from keyfold.core.dtypes import FLOAT32, INT32, INT64, UINT8, UINT32, UINT64, DType
from keyfold.core.spec import Spec, dense
from keyfold.prepared.symbols import ceil_div, greatest, least, power_below

_ONES = Encoding("ones", None, INT32, 1, False)


def record_atomic(recipe: Recipe, chip: Chip, spec: Spec, reducer: Reducer, encoding: Encoding) -> None:
    _record_common(recipe, chip, spec, reducer, encoding, private=False)


def record_private(recipe: Recipe, chip: Chip, spec: Spec, reducer: Reducer, encoding: Encoding) -> None:
    _record_common(recipe, chip, spec, reducer, encoding, private=True)


def fits_on_chip(chip: Chip, spec: Spec, encoding: Encoding) -> bool:
    return spec.outputs * encoding.cell_bytes <= chip.table_bytes


def record_counts(recipe: Recipe, chip: Chip, spec: Spec, counts: Buffer) -> None:
    """Count the kept entries of each key, fiber by fiber. The index is not checked."""
    spec = Spec(
        "histogram",
        spec.device,
        spec.own_batch,
        spec.entries,
        spec.own_width,
        spec.indices,
        spec.size,
        dense(INT64),
        INT64,
    )
    recipe.clear(counts)
    if not spec.outputs:
        return
    common = _table(spec, spec.outputs, None, _common_words(counts, spec.outputs), _ONES)
    private = chip.has_shared and fits_on_chip(chip, spec, _ONES)  # and so takes no workspace
    sweep = _first_sweep(chip, spec, reducer_for(spec, chip, counts=True), _ONES, private)
    _record_fill(recipe, chip, spec, common, replace(sweep, strip=1), UNCHECKED)


def _record_common(
    recipe: Recipe, chip: Chip, spec: Spec, reducer: Reducer, encoding: Encoding, private: bool
) -> None:
    sweep, check = _first_sweep(chip, spec, reducer, encoding, private), check_for(spec)
    if encoding is _ONES and spec.out == dense(INT64, spec.size):
        recipe.clear(out := Buffer(Slot.OUT, INT64, 0, spec.outputs))
        common = _table(spec, spec.outputs, None, _common_words(out, spec.outputs), _ONES)
        return _record_fill(recipe, chip, spec, common, sweep, check)
    wide = replace(encoding, word=INT64) if spec.entries >= LONG_INDEX else encoding
    most = greatest(workspace_limit(chip, spec) // (spec.batch * spec.width * wide.cell_bytes), 1)
    is_whole = private or spec.size <= most
    common, memory = _common_table(recipe, spec if is_whole else replace(spec, size=most), wide)
    for first, size in [(None, spec.size)] if is_whole else stretches(spec.size, most):
        recipe.clear(memory)
        _record_fill(recipe, chip, replace(spec, size=size), common, sweep, check, first)
        check = UNCHECKED
        if spec.in_place:
            recipe.await_check()
        extents, block, units = cover(chip, spec.batch, size, spec.width, chip.block // 4)
        args = (
            target_for(spec, not spec.in_place),
            common,
            source_for(spec),
            Constant(0) if is_whole else first,
        )
        recipe.launch(
            finish_cells, units, *args, extents, reducer, encoding, tl.constexpr(sweep.strip), block
        )


def _first_sweep(chip: Chip, spec: Spec, reducer: Reducer, encoding: Encoding, private: bool) -> Sweep:
    block = _block(chip, spec, TABLE_TERMS * TABLE_THREADS if private else COMMON_TERMS * COMMON_THREADS)
    sweep = Sweep(reducer, encoding, encoding.peaks, encoding.planes > 0, block, 0, measures=spec.measures)
    if not private:
        if block.columns == 4 and block.batches == 1 and spec.width == 3:  # points and colours
            block = Block(1, block.elements // 3, 3)
        strip = STRIP if spec.is_elementwise and spec.width > STRIP else 0
        return replace(sweep, block=block, vector=block.columns, strip=strip)
    return _with_wide_loads(chip, spec, replace(sweep, words=_elements(chip, 2 * TABLE_THREADS)))


def _record_fill(
    recipe: Recipe,
    chip: Chip,
    spec: Spec,
    common: Table,
    first: Sweep,
    check: Check,
    first_key: int | None = None,
) -> None:
    """Fill the common table, by way of each program's own if the sweep has `words`."""
    block, measured = first.block, Buffer(Slot.ARG, UINT32) if spec.measures else None
    units = ceil_div(spec.batch, block.batches) * ceil_div(spec.width, block.columns)
    units *= ceil_div(spec.entries, block.entries)
    threads = TABLE_THREADS if first.words else COMMON_THREADS
    if first.words:
        size = spec.outputs * first.encoding.cell_bytes
        copies = min(power_below(min(COPIES_BYTES, chip.table_bytes) // size), 32)
        resident = 2 if 2 * size * copies < chip.table_bytes else 1
        # A program should have about as many terms as it has words to clear and flush, or more.
        units = least(units, resident * chip.cores, ceil_div(spec.terms, size // 8 + 1))
        units = greatest(units, ceil_div(2 * spec.terms, LONG_INDEX))  # but its own words may have 32 bits
        own = _own_table(recipe, chip, spec, first.encoding, spec.outputs, copies, units)
    else:
        resident = BUSY_THREADS // threads
        units = least(units, resident * chip.cores)
        first = replace(first, is_cached=chip.has_shared and common.narrow)
    resources = {"warps": ceil_div(threads, chip.threads), "registers": BUSY_REGISTERS * (resident > 1)}
    for sweep in _split(first):
        table, shared = own if first.words else _with_cache(common, sweep)
        args = table, common, _entries(spec, first_key), check, measured, sweep
        recipe.launch(fill_table, units, *args, check=check, shared_bytes=shared, **resources)
        check = UNCHECKED


def _with_cache(common: Table, sweep: Sweep) -> tuple[Table, int]:
    """The common table as a sweep writes it, and the shared memory that this takes."""
    if not (name := sweep.cached):
        return common, 0
    words = getattr(common, name)
    used = SPARE_BYTES + LINES.value * (words.data.dtype.itemsize + 4)
    return common._replace(**{name: words._replace(cache=used)}), used


def owned_block(chip: Chip, spec: Spec, encoding: Encoding) -> Block | None:
    """The fibers that one program takes, if the table of even one fits."""
    fibers = chip.table_bytes // (spec.size * encoding.cell_bytes)
    if not fibers or spec.entries >= LONG_INDEX:
        return None
    if not chip.fits_tiles:  # rather more programs than idle cores
        fibers = min(fibers, spec.batch * spec.width // chip.cores)
    fibers = power_below(fibers)
    room = _elements(chip, TABLE_TERMS * TABLE_THREADS)
    _, block, _ = cover(chip, spec.batch, max(spec.entries, spec.size), min(spec.width, fibers, 32), room)
    batches = min(block.batches, fibers // block.columns)
    return Block(batches, block.entries * (1 if chip.fits_tiles else block.batches // batches), block.columns)


def record_owned(recipe: Recipe, chip: Chip, spec: Spec, reducer: Reducer, encoding: Encoding) -> None:
    check, block = check_for(spec), owned_block(chip, spec, encoding)
    assert block is not None
    if spec.in_place and spec.waits:
        record_keys(recipe, chip, spec, check)
        check = UNCHECKED
    if spec.in_place:
        recipe.await_check()
    units = ceil_div(spec.batch, block.batches) * ceil_div(spec.width, block.columns)
    units = units if chip.has_shared else min(units, 2 * chip.cores)  # each has a table in the workspace
    table, shared = _own_table(
        recipe, chip, spec, encoding, block.batches * spec.size * block.columns, 1, units
    )
    sweeps = _split(
        Sweep(
            reducer, encoding, encoding.peaks, encoding.planes > 0, block, _elements(chip, 2 * TABLE_THREADS)
        )
    )
    args = target_for(spec, not spec.in_place), table, _entries(spec), check, *[*sweeps, None][:2]
    is_lean = spec.width == block.batches == 1 and reducer.dtypes[0].itemsize == 4 and not encoding.bands
    is_busy = is_lean and units > chip.cores and 2 * shared < chip.table_bytes  # any other would spill
    recipe.launch(
        fill_own_tables,
        units,
        *args,
        warps=ceil_div(TABLE_THREADS, chip.threads),
        registers=BUSY_REGISTERS * is_busy,
        check=check,
        shared_bytes=shared,
    )


def _elements(chip: Chip, on_gpu: int) -> int:
    return chip.block if chip.fits_tiles else on_gpu


def _block(chip: Chip, spec: Spec, on_gpu: int) -> Block:
    """A warp's worth of columns is as quick to read as more, and has fewer cells to keep in the cache."""
    return cover(chip, spec.batch, spec.entries, least(spec.width, chip.threads), _elements(chip, on_gpu))[1]


def _entries(spec: Spec, first_key: int | None = None) -> Entries:
    extents = Extents(count(spec.batch), spec.entries, extent(spec.width))
    return Entries(source_for(spec), indices_for(spec), extents, spec.size, first_key, spec.own_width > 1)


def _with_wide_loads(chip: Chip, spec: Spec, sweep: Sweep) -> Sweep:
    """Plain counts have registers to spare, which they fill with loads in flight."""
    operands = [index.operand for index in spec.indices]
    itemsize = operands[0].dtype.itemsize
    # Any other tile might change its layout on the way, through as much shared memory as it is large.
    alike = all(each.entry == each.dtype.itemsize == itemsize for each in operands)
    if not alike or spec.width > 1 or sweep.block.batches > 1 or not (chip.has_shared or chip.fits_tiles):
        return sweep
    each = TABLE_TERMS if spec.src else max(power_below(min(64 // itemsize, 32) // len(operands)), 4)
    bulk = _block(chip, spec, TABLE_THREADS * each)
    return replace(
        sweep, vector=min(chip.load_bytes // itemsize, each), bulk=bulk if bulk.batches == 1 else None
    )


def _split(sweep: Sweep) -> list[Sweep]:
    """Fixed point needs all peaks before any sum."""
    if not sweep.encoding.is_fixed:
        return [sweep]
    return [replace(sweep, sums=sweep.encoding.bands > 0), replace(sweep, peaks=False)]


def _table(spec: Spec, cells: int, peaks: Words | None, sums: Words | None, encoding: Encoding) -> Table:
    narrow = cells * max(encoding.planes, 1) < 1 << 31
    return Table(peaks, sums, None, cells, term_bits(spec.entries), narrow)


def _lengths(encoding: Encoding, cells: int) -> list[tuple[DType | None, int]]:
    return [(encoding.peak, cells), (encoding.word if encoding.planes else None, cells * encoding.planes)]


def _common_words(buffer: Buffer, length: int) -> Words:
    return Words(buffer, Constant(0), length, tl.constexpr(1), None, element_type(buffer.dtype), True, False)


def _common_table(recipe: Recipe, spec: Spec, encoding: Encoding) -> tuple[Table, Buffer]:
    """The table that all programs share, and all of its bytes."""
    start = recipe.workspace
    peaks, sums = (
        _common_words(recipe.scratch(dtype, n), n) if dtype else None
        for dtype, n in _lengths(encoding, spec.outputs)
    )
    placing = recipe.scratch(INT32, 2) if encoding.bands else None
    memory = Buffer(Slot.WORKSPACE, UINT8, start, recipe.workspace - start)
    return _table(spec, spec.outputs, peaks, sums, encoding)._replace(placing=placing), memory


def _own_table(
    recipe: Recipe, chip: Chip, spec: Spec, encoding: Encoding, cells: int, copies: int, programs: int
) -> tuple[Table, int]:
    """The table of one program, and the shared memory that it takes."""
    parts: list[Words | None] = []
    used = SPARE_BYTES
    for dtype, length in _lengths(encoding, cells):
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
                None,
                element_type(dtype),
                False,
                chip.has_shared,
            )
        )
    return _table(spec, cells, parts[0], parts[1], encoding), used if chip.has_shared else 0


def term_bits(entries: int) -> int:
    """The bits of a word that a term in fixed point may fill, so that no sum overflows."""
    return 63 - entries.bit_length()


def encoding_for(chip: Chip, spec: Spec, reducer: Reducer) -> Encoding | None:
    """None where the reduction is no sum or maximum of integers."""
    if reducer.paired or reducer.ranks or reducer.kind not in ("sum", "halves", "greatest", "last"):
        return None
    # A position has 32 bits, and so has the number of a sum's infinities.
    if spec.src and spec.entries >= 1 << 32 and (reducer.kind == "last" or reducer.dtypes[0].inexact):
        return None
    first = reducer.dtypes[0]
    # Where a sum of 0 and no term at all give the same output, nothing need tell them apart.
    zero_is_empty = reducer.include_self or (spec.base is None and spec.fill == (0, 0))
    hits = reducer.divides or not zero_is_empty
    if spec.src is None:
        return _ONES
    if reducer.kind == "last":
        return Encoding("last", UINT32, INT32, 0, False)
    if reducer.kind == "greatest":  # only an integer can have the key 0
        hits = not reducer.term.is_floating() and not reducer.include_self
        return Encoding("greatest", UINT32 if first is INT32 else UINT64, INT32, int(hits), hits)
    if not first.inexact:
        return Encoding("whole", None, first, (2 if reducer.kind == "halves" else 1) + hits, hits)
    words = 1 if first is FLOAT32 and spec.entries < ONE_WORD_ENTRIES else 2
    scaled = Encoding("scaled", UINT32, INT64, words + reducer.divides, reducer.divides)
    bands, each = BANDS[first.itemsize]
    banded = Encoding("banded", UINT32, INT64, words + bands * each + hits, hits, bands, each)
    if spec.entries < BANDED_RATIO * spec.size:
        return scaled
    cells = spec.outputs if spec.batch * spec.width <= 16 else spec.size
    only_scaled_fits = cells * scaled.cell_bytes <= NOMINAL_BYTES < cells * banded.cell_bytes
    if only_scaled_fits:
        return scaled
    fits = cells * banded.cell_bytes <= NOMINAL_BYTES
    return banded if fits or spec.outputs * banded.cell_bytes <= nominal_limit(chip, spec) else scaled
