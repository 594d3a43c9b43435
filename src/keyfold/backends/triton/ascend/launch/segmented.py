"""Launches the reduction of runs, and that of a few entries."""

from keyfold.backends.triton.ascend.kernels.reducers import Summation
from keyfold.backends.triton.ascend.kernels.segmented import (
    Chunks,
    Tile,
    fold_chunks,
    fold_entries,
    fold_heads,
)
from keyfold.backends.triton.ascend.launch.reducers import output_footprint, summation_for, whole_target
from keyfold.backends.triton.ascend.launch.tiling import (
    Ascend,
    Footprint,
    Schedule,
    is_strided,
    room,
    together,
)
from keyfold.backends.triton.ascend.tuning import ENTRIES_ACROSS, GRAIN, LEAST_STEPS, PARTS
from keyfold.backends.triton.job import Job
from keyfold.backends.triton.kernels.sort import SortedKeys
from keyfold.backends.triton.launch.index import indices_for, source_for
from keyfold.backends.triton.launch.segmented import lanes_for, record_start
from keyfold.backends.triton.launch.views import ceil_div
from keyfold.backends.triton.runtime.recipe import Buffer


def row_bytes(job: Job) -> int:
    return job.width // job.own_width * (job.src or job.out).dtype.itemsize


def _footprint(job: Job, rule: Summation, across: bool) -> Footprint:
    loaded = [each.dtype.itemsize for each in (job.src, job.weights) if each]
    terms = Footprint(sum(loaded), 16 * len(loaded) + 3 * rule.state_bytes + 24 * across)
    totals = Footprint(rule.state_bytes, 2 * rule.total_bytes)
    strided = is_strided("column", job.out, job.base, job.src, job.weights) and job.width > job.own_width
    return together(terms, output_footprint(job, rule), totals).spread(strided)


def _tile_for(job: Job, chip: Ascend, rule: Summation, across: bool) -> Tile:
    """There are a few widths of tile, so that a new width of row seldom compiles anything."""
    width, entries = job.width // job.own_width, ENTRIES_ACROSS if across else 1
    most = _footprint(job, rule, across).most(room(chip)) // entries
    widths = (1, 8, 32) if across else (1, min(4 * GRAIN, most), most)
    fitting = [columns for columns in widths if columns <= max(most, 8)]
    return Tile(entries, next((columns for columns in fitting if columns >= width), fitting[-1]))


def _start(
    recipe: Schedule,
    launched: object,
    job: Job,
    parts: int,
    args: tuple[object, ...],
    rule: Summation,
    tile: Tile,
) -> None:
    """Launch over `parts` of each lane, and the tiles of the rows that share them."""
    copies = job.batch // job.own_batch * ceil_div(job.width // job.own_width, tile.columns)
    along = ("entry",) * (tile.entries > 1) + ("column",) * (tile.columns > 1)
    elements = tile.entries * max(tile.columns, 8)  # a tile's rows are padded to 32 bytes
    size = _footprint(job, rule, tile.entries > 1).of(elements)
    args = (source_for(job), lanes_for(job), *args, rule, tile)
    recipe.start(launched, job.lanes * parts * copies, args, along, str(tile), size)


def record_fold(
    recipe: Schedule, chip: Ascend, job: Job, keys: SortedKeys, order: Buffer | None, across: bool
) -> None:
    """`keys` are sorted keys, or the offsets of a `Groups`. With `across`, vectors span several entries."""
    rule = summation_for(job, chip)
    only_last = rule.kind == "last" and not rule.counts
    tile = _tile_for(job, chip, rule, across and not only_last)
    parts = max(PARTS // (job.batch * job.own_width), 1)
    length = max(ceil_div(job.entries, parts), LEAST_STEPS * tile.entries)
    count = ceil_div(job.entries, length)
    chunks = Chunks(job.lanes, job.entries, job.size, count, length, job.groups and job.groups.count)
    heads = None
    if count > 1 and not only_last:
        heads = tuple(recipe.scratch(dtype, (count - 1) * job.batch * job.width) for dtype in rule.dtypes)
        _start(recipe, fold_heads, job, count - 1, (keys, order, chunks, heads), rule, tile)
    record_start(recipe, job)
    _start(recipe, fold_chunks, job, count, (keys, order, chunks, heads, whole_target(job, rule)), rule, tile)


def record_direct(recipe: Schedule, chip: Ascend, job: Job) -> None:
    """The index must have been checked."""
    rule = summation_for(job, chip)
    record_start(recipe, job)
    args = indices_for(job), job.lanes, job.entries, whole_target(job, rule)
    _start(recipe, fold_entries, job, job.entries, args, rule, _tile_for(job, chip, rule, False))
