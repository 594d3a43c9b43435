"""Launches the strategy that reduces run by run."""

from dataclasses import replace

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.machine import LINE, REGISTER_BYTES
from keyfold.backends.cpu.codegen.memory import Access, Cover
from keyfold.backends.cpu.kernels import segmented as kernels
from keyfold.backends.cpu.kernels.jobs import Job, Reader
from keyfold.backends.cpu.launch.index import reading
from keyfold.backends.cpu.launch.job import Run, sliced, strided
from keyfold.backends.cpu.launch.output import Addresses, Output, tables_of, terms_variant
from keyfold.backends.cpu.launch.sort import Found
from keyfold.backends.cpu.launch.take import reordered
from keyfold.backends.cpu.plan import Plan, threads_for
from keyfold.backends.cpu.plan_reduction import flagged_type, short_state_bytes
from keyfold.backends.cpu.tuning import FAR_CACHE_BYTES, LOOKAHEAD_BYTES, UNALIGNED_BYTES, UNASKED_BYTES
from keyfold.core.dtypes import FLOAT64, position_type
from keyfold.core.reductions import FLOAT32_TERMS
from keyfold.core.spec import Operand, Spec, flat
from keyfold.prepared.symbols import ceil_div, greatest, least, power_below, power_of_two


def in_order(call: Run, plan: Plan, at: Addresses, found: Found) -> tuple[Plan, Addresses, Found]:
    """The same gather, with its rows, and perhaps its weights, copied into the order of the runs."""
    spec, order = plan.spec, found.order
    assert spec.gather and order

    def ordered(values: Operand, address: int, heads: int = 1) -> tuple[Operand, int]:
        return reordered(call, values, address, order, found.runs.order, spec.entries, heads)

    rows, weights = flat(spec.gather.operand.dtype), spec.weights
    at = at._replace(gather=found.sorted_rows or ordered(spec.gather.operand._replace(batch=0), at.gather)[1])
    reads_entries = bool(weights and weights.entry)
    if weights and reads_entries and plan.schedule.sorts_weights:
        weights, address = ordered(weights, at.weights, spec.batch if weights.batch else 1)
        at, reads_entries = at._replace(weights=address), False
    spec = replace(spec, gather=spec.gather._replace(operand=rows), weights=weights)
    found = Found(found.runs, order if reads_entries or spec.return_arg else None, found.are_all)
    return replace(plan, spec=spec), at, found


def reduce_at(call: Run, plan: Plan, at: Addresses, found: Found) -> None:
    # The kernel that redoes overflows is compiled only for data that need it, unless there is no way back.
    is_final = plan.spec.in_place or plan.spec.zeroed or flagged_type(plan.spec)
    if is_final or not _attempt(call, plan, at, found, redoes=False):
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
        gather=spec.gather and reading(spec.gather).values,
    )
    if terms.weights:
        terms = terms._replace(weights=terms.weights._replace(period=plan.order.head_width))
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
        "asks_for_all": not _is_cached(spec),
        "strip": strip,
        "wider_strips": wider_strips,
    }
    rows = Reader(values=strided(spec.gather and spec.gather.operand, at.gather))
    job = output.job(split=split, runs=replace(found.runs, positions=spec.entries, **shape), gather=rows)
    job.width, tasks = strips, ceil_div(spec.batch, schedule.batches) * tiles * split.slices

    short = output.writing(
        terms._replace(
            wide=strips > 1 or spec.batch > 1, knows_hits=True, lists_keys=bool(found.runs.outputs)
        )
    )
    wide = terms.flagged and FLOAT64  # a whole chunk of half precision is nearly always rounded in float32
    if (terms.single or terms.flagged) and redoes:
        job.stage = compiled(kernels.redo_chunk, short._replace(flagged=wide))
    longest, pieces = _longest_run(call, spec, job), spec.entries // piece_length
    if longest > FLOAT32_TERMS:  # else its kernels are not compiled
        job.runs.long = compiled(kernels.reduce_long_run, terms._replace(flagged=wide))
        job.finish = output.finisher(terms, spec.width)
        job.tables = tables_of(terms, spec.batch * spec.width, spec.width)
        job.tables.address = call.scratch(job.tables.bytes * (2 * (pieces + 1) + threads))
    done = call.write(call.job(kernels.reduce_runs, short, tasks, threads, job))
    if terms.single and not redoes and call.status(done, "needs_redo"):
        return False
    if longest > piece_length:
        count = threads_for(job.tables.bytes * pieces + 8 * job.runs.count, threads)
        call.write(call.job(kernels.merge_pieces, None, tasks, count, job))
    return True


def _longest_run(call: Run, spec: Spec, job: Job) -> int:
    """Its length, or among few entries a bound on it."""
    if spec.entries <= FLOAT32_TERMS:
        return spec.entries
    count = threads_for(8 * job.runs.count, call.threads)
    return call.status(call.launch(call.job(kernels.find_longest_run, None, count, count, job)), "highest")


def _source_bytes(spec: Spec) -> int:
    assert spec.src
    return spec.batch * spec.rows * spec.width * spec.src.dtype.itemsize


def _is_cached(spec: Spec) -> bool:
    """Rows that are gathered are read many times. Any others may well come from memory."""
    return bool(spec.gather) and _source_bytes(spec) <= FAR_CACHE_BYTES


def _lookahead(spec: Spec) -> int:
    """How many rows ahead to prefetch."""
    if (source_bytes := _source_bytes(spec)) <= UNASKED_BYTES:
        return 0
    rows = LOOKAHEAD_BYTES // (source_bytes // (spec.batch * spec.rows))
    return least(greatest(rows, 8), 16 if _is_cached(spec) else 64)


def _vectors_for(spec: Spec, narrowest: int, widest: int) -> tuple[int, Cover | None]:
    """The lanes for strips of these widths: a power of two, since LLVM takes any other vector apart."""
    lanes = int(power_of_two(widest))
    if narrowest == lanes:
        return lanes, None
    assert spec.src
    most = REGISTER_BYTES // 8 // short_state_bytes(spec)
    if spec.src.entry % LINE:
        most = min(most, UNALIGNED_BYTES // spec.src.dtype.itemsize)
    piece = int(least(power_below(narrowest), most))
    return lanes, Cover(int(ceil_div(widest, piece)), piece)
