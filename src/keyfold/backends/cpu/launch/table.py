"""Launches the strategies that take entries in their own order: direct, table, slices and hash."""

from dataclasses import replace

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.kernels import finish, hashing, table, table_rows, table_scalars
from keyfold.backends.cpu.kernels.jobs import (
    SPARE_ROWS,
    Deal,
    Job,
    Reader,
    Split,
    Tables,
    Variant,
)
from keyfold.backends.cpu.launch import owners
from keyfold.backends.cpu.launch.index import check, reader, readers_of, reading
from keyfold.backends.cpu.launch.job import Run, access, sliced
from keyfold.backends.cpu.launch.output import Output, addresses_of, tables_of, terms_variant
from keyfold.backends.cpu.plan import Plan, with_operands
from keyfold.core.dtypes import FLOAT64, position_type
from keyfold.core.reductions import needs_hits
from keyfold.core.spec import Buffers, Spec
from keyfold.prepared.symbols import ceil_div, greatest


def reduce(call: Run, plan: Plan, buffers: Buffers) -> int | None:
    """If the spec `measures`, gives the extent of the index."""
    spec, schedule, split = plan.spec, plan.schedule, _split(plan)
    groups = spec.batch * split.tiles * split.owners if spec.entries and spec.rows else 0
    # A task that reads every key before it writes is a check of its own.
    is_one_pass = call.is_whole and spec.own_batch == 1 and spec.own_width <= split.tile_width
    writes_early = plan.strategy == "direct" or not (is_one_pass or (call.is_whole and split.slices > 1))
    is_strict = any(index and index.strict for index in (*spec.indices, spec.gather))
    checks = is_strict and spec.entries and (not groups or (spec.in_place and writes_early))
    fused = split.owners == 1 and plan.strategy != "hash" and _is_plain(spec)
    readers = readers_of(spec, buffers, call, with_kernels=bool(checks or not fused))
    at, variant, deal, dealt = addresses_of(call, spec, buffers), _variant(plan, split), Deal(), None
    gather = reader(spec.gather, at.gather) if spec.gather else Reader()
    if groups and split.owners > 1:
        owning = Job(split=split, gather=gather)
        spec, at, deal, dealt = owners.dealt(call, spec, at, variant, owning, readers)
        variant = variant._replace(src=spec.src and access(spec.src))
    elif checks:
        call.launch(check(call, readers, spec.own_batch, spec.entries, spec.own_width))

    if fused:
        if spec.width == 1:  # the inputs' columns then stand for their entries
            turned = with_operands(spec, lambda each: each._replace(column=each.entry), "src", "weights")
            variant, spec = _variant(plan, split, turned), replace(turned, indices=spec.indices)
            readers[0].values.column = readers[0].values.entry
        values = reading(spec.indices[0], variant.elementwise)
        variant = variant._replace(keys=values.values)
        split.replicates, split.looks_ahead = plan.order.replicates, schedule.looks_ahead
        split.is_far = schedule.is_far
        split.revisits = not variant.elementwise and spec.batch > 1 and spec.size <= spec.entries
    else:
        variant = variant._replace(looks_ahead=schedule.looks_ahead)
    output = Output(call, spec, at, visits_all=not (variant.direct or variant.hashes))

    tables, finisher = Tables(), 0
    if variant.direct:
        variant = output.writing(variant._replace(knows_hits=True))
    else:
        tables = _tables(variant, spec.entries, split)
        if spec.width == 1 and not variant.hashes:
            output.along_keys()
        finisher = output.finisher(variant, split.tile_width if spec.width > 1 else None, variant.hashes)
        tables.clear = compiled(table.clear_table, variant.of_states)
        tables.merge_rows = compiled(table.merge_rows, variant.of_states) if variant.has_spares else 0
        tables.address = call.scratch(
            tables.bytes * (groups * split.slices if split.slices > 1 else schedule.threads)
        )
    job = output.job(split=split, tables=tables, finish=finisher, deal=deal, gather=gather)
    if groups and fused:
        job.stage = compiled(table_scalars.add_groups, variant)
    elif groups:
        staging = table_rows.Staging(variant.elementwise, variant.dealt, variant.hashes, variant.direct)
        job.stage = compiled(table_rows.stage, staging)
    job.status.highest = -1 if spec.measures else spec.size - 1
    kernel, facts = (table_scalars.reduce_scalars, values) if fused else (table_rows.reduce_rows, variant)
    words = call.job(kernel, facts, groups * split.slices, schedule.threads, job, readers)
    done = call.launch(words) if split.slices > 1 else call.write(words)
    if split.slices > 1:
        shares = ceil_div(split.owned_keys, greatest(finish.SLOTS_PER_TASK // tables.pitch, 1))
        call.write(call.job(finish.finish_slices, None, groups * shares, schedule.threads, job))
    return call.status(done if dealt is None else dealt, "highest") + 1 if spec.measures else None


def _split(plan: Plan) -> Split:
    spec, schedule = plan.spec, plan.schedule
    owned = greatest(ceil_div(spec.size, schedule.owners), 1)
    if schedule.owners > 1:
        owned += -owned % (1 << owners.range_bits(spec))
    return sliced(
        spec.entries,
        schedule.slices,
        owners=1 if schedule.owners == 1 and spec.size else ceil_div(spec.size, owned),
        owned_keys=owned,
        tiles=ceil_div(spec.width, schedule.tile_width),
        tile_width=schedule.tile_width,
        rows_ahead=table_scalars.STREAM_AHEAD // schedule.tile_width + 1,
    )


def _is_plain(spec: Spec) -> bool:
    """Whether `reduce_scalars` can do it: single numbers, by one index whose values in range are all keys."""
    index, *others = spec.indices
    is_scalar = spec.width == 1 or (spec.is_elementwise and spec.width >= SPARE_ROWS)
    return is_scalar and not (others or spec.gather or index.ignores_a_key or spec.return_arg)


def _variant(plan: Plan, split: Split, operands: Spec | None = None) -> Variant:
    spec, lanes, direct = plan.spec, plan.schedule.lanes, plan.strategy == "direct"
    counts = spec.omit_nan or (needs_hits(spec.reduce, spec.include_self) and not direct)
    counter = position_type(spec.entries + 1) if counts else None
    return terms_variant(operands or spec, lanes, lanes > 1 and spec.width % lanes != 0, counter)._replace(
        elementwise=spec.is_elementwise,
        wide=spec.is_elementwise or spec.width > lanes,
        dealt=split.owners > 1,
        hashes=plan.strategy == "hash",
        direct=direct,
        paired=spec.exact and lanes == 1 and bool(spec.src and spec.src.dtype is FLOAT64),
    )


def _tables(variant: Variant, entries: int, split: Split) -> Tables:
    pitch = ceil_div(split.tile_width, variant.lanes) * variant.lanes
    if split.replicates:
        return tables_of(variant, split.owned_keys * SPARE_ROWS, 1)
    if not variant.hashes:
        return tables_of(variant, (split.owned_keys + 1 + SPARE_ROWS) * pitch, pitch)
    names, pitch = (entries * split.tile_width, 1) if variant.elementwise else (entries, pitch)
    states = tables_of(variant, (names + 1) * pitch, pitch)
    size = states.bytes + 8 * hashing.map_words(names) + 63 & -64
    return replace(states, bytes=size, hash_bits=hashing.map_bits(names), hash_offset=states.bytes)
