"""Launches the strategy that reduces run by run."""

from dataclasses import replace

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.memory import Access, Cover
from keyfold.backends.cpu.kernels import segmented as kernels
from keyfold.backends.cpu.kernels.jobs import Reader
from keyfold.backends.cpu.launch.index import reading
from keyfold.backends.cpu.launch.job import Run, sliced, strided
from keyfold.backends.cpu.launch.output import Addresses, Output, addresses_of, tables_of, terms_variant
from keyfold.backends.cpu.launch.sort import Found
from keyfold.backends.cpu.plan import Plan, flagged_type, short_state_bytes, threads_for
from keyfold.backends.cpu.tuning import FAR_CACHE_BYTES, LOOKAHEAD_BYTES, UNASKED_BYTES
from keyfold.core.dtypes import FLOAT64, position_type
from keyfold.core.reductions import FLOAT32_TERMS
from keyfold.core.spec import Buffers, Spec
from keyfold.prepared.symbols import ceil_div, greatest, least, power_below, power_of_two


def reduce(call: Run, plan: Plan, buffers: Buffers, found: Found) -> None:
    reduce_at(call, plan, addresses_of(call, plan.spec, buffers), found)


def reduce_at(call: Run, plan: Plan, at: Addresses, found: Found) -> None:
    # The kernel that redoes overflows is compiled only for data that need it, unless there is no way back.
    if plan.spec.in_place or flagged_type(plan.spec) or not _attempt(call, plan, at, found, redoes=False):
        _attempt(call, plan, at, found, redoes=True)


def _attempt(call: Run, plan: Plan, at: Addresses, found: Found, redoes: bool) -> bool:
    spec, schedule, piece_length = plan.spec, plan.schedule, plan.order.piece_length
    assert spec.src
    output, threads = Output(call, spec, at, found.are_all), schedule.threads
    strips = ceil_div(spec.width, schedule.lanes)
    strip, wider_strips = spec.width // strips, spec.width % strips
    lanes, cover = _vectors_for(spec, strip, strip + bool(wider_strips))
    terms = terms_variant(
        spec, lanes, False, position_type(spec.entries + 1) if spec.omit_nan else None
    )._replace(
        order=Access(found.order) if found.order else None,
        cover=cover,
        single=plan.order.single,
        flagged=flagged_type(spec),
        # The processor's own prefetcher keeps up with short rows in order, at no cost for each.
        looks_ahead=bool(found.order or spec.gather) or abs(spec.src.entry) > 32,
        gather_is_sorted=bool(found.sorted_rows),
        gather=spec.gather and reading(spec.gather).values,
    )
    tile_strips = ceil_div(schedule.tile_width, schedule.lanes)
    tiles = ceil_div(strips, tile_strips)
    # One position more than there are, for the empty runs at the end.
    split = sliced(
        spec.entries + 1, schedule.slices, tiles=tiles, tile_width=tile_strips, batches=schedule.batches
    )
    shape = {
        "piece_length": piece_length,
        "lookahead": (lookahead := _lookahead(spec)),
        "asks_until": lookahead and spec.entries - 2 * lookahead,
        "strip": strip,
        "wider_strips": wider_strips,
    }
    rows = Reader(values=strided(spec.gather and spec.gather.operand, found.sorted_rows or at.gather))
    job = output.job(split=split, runs=replace(found.runs, positions=spec.entries, **shape), gather=rows)
    job.width, tasks = strips, ceil_div(spec.batch, schedule.batches) * tiles * split.slices

    short = output.writing(
        terms._replace(
            wide=strips > 1 or spec.batch > 1, knows_hits=True, lists_keys=bool(found.runs.outputs)
        )
    )
    if (terms.single or terms.flagged) and redoes:
        job.stage = compiled(kernels.redo_chunk, short._replace(flagged=terms.flagged and FLOAT64))

    def needs_redo(done: int) -> bool:
        return terms.single and not redoes and bool(call.status(done, "needs_redo"))

    done = call.write(call.job(kernels.reduce_short_runs, short, tasks, threads, job))
    if needs_redo(done) or spec.entries <= FLOAT32_TERMS:
        return not needs_redo(done)
    if spec.in_place:  # nothing has run yet
        count = threads_for(8 * least(spec.size, spec.entries), threads)
        done = call.launch(call.job(kernels.find_long_runs, None, count, count, job))
    if not call.status(done, "long_runs"):
        return True
    job.tables, job.finish = (
        tables_of(terms, spec.batch * spec.width, spec.width),
        output.finisher(terms, spec.width),
    )
    job.tables.address = call.scratch(job.tables.bytes * (2 * (spec.entries // piece_length + 1) + threads))
    done = call.write(call.job(kernels.reduce_long_runs, terms, tasks, threads, job))
    if spec.in_place or call.status(done, "long_runs"):
        call.write(call.job(kernels.merge_pieces, None, tasks, threads, job))
    return not needs_redo(done)


def _lookahead(spec: Spec) -> int:
    """How many rows ahead to prefetch."""
    assert spec.src
    row_bytes = spec.width * spec.src.dtype.itemsize
    if (source_bytes := spec.batch * spec.rows * row_bytes) <= UNASKED_BYTES:
        return 0
    return least(greatest(LOOKAHEAD_BYTES // row_bytes, 8), 16 if source_bytes <= FAR_CACHE_BYTES else 64)


def _vectors_for(spec: Spec, narrowest: int, widest: int) -> tuple[int, Cover | None]:
    """The lanes for strips of these widths: a power of two, since LLVM takes any other vector apart."""
    lanes = int(power_of_two(widest))
    if narrowest == lanes:
        return lanes, None
    piece = int(least(power_below(narrowest), 64 // short_state_bytes(spec)))
    return lanes, Cover(int(ceil_div(widest, piece)), piece)
