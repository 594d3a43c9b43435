"""Launches the strategies that take entries in their own order: direct, table, slices and hash."""

from collections.abc import Sequence
from dataclasses import replace

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.kernels import finish, hashing, table_rows, table_scalars
from keyfold.backends.cpu.kernels.jobs import BAD, SPARE_ROWS, Reader, Split, Tables, Variant
from keyfold.backends.cpu.launch.job import (
    GATHER,
    HIGHEST,
    TABLES,
    Check,
    Launch,
    reader,
    reading,
    scratch,
    set_indices,
    sliced,
)
from keyfold.backends.cpu.launch.output import Arrays, Output, Spec, readers_of, tables_of, terms_variant
from keyfold.backends.cpu.plan import Plan, Schedule, ceil_div, is_elementwise, transpose, transposed
from keyfold.core.dtypes import position_type
from keyfold.core.errors import BadData
from keyfold.core.layout import Form, Operand
from keyfold.core.reductions import needs_hits


class Stream:
    def __init__(self, spec: Spec, plan: Plan) -> None:
        schedule = plan.schedule
        if schedule.transposed:
            indices = tuple((transposed(each), rules) for each, rules in spec.indices)
            spec = spec._replace(form=transpose(spec.form), indices=indices)
        form, split = spec.form, _split(spec.form, schedule)
        groups = form.batch * split.tiles * split.owners if form.entries and form.rows else 0
        fused = split.owners == 1 and plan.strategy != "hash" and _is_plain(spec)
        if fused and form.width == 1:
            spec = _along_entries(spec)
        variant = _variant(spec, plan, split, fused)
        self._output = output = Output(spec, not (variant.direct or variant.hashes), schedule.threads)

        tables, finisher, stage = Tables(), 0, 0
        if variant.direct:
            variant = output.writing(variant._replace(knows_hits=True))
        else:
            tables = _tables(variant, form.entries, split)
            if form.width == 1 and not variant.hashes:
                output.along_keys()
            finisher = output.finisher(variant, split.tile_width if form.width > 1 else None, variant.hashes)
        if groups and fused:
            stage = compiled(table_scalars.add_groups, variant)
        elif groups:
            staging = table_rows.Staging(variant.elementwise, variant.filters, variant.hashes, variant.direct)
            stage = compiled(table_rows.stage, staging)
        readers = readers_of(spec, variant.elementwise)
        gather = reader(*spec.gather) if spec.gather else Reader()
        self._template = output.template(
            readers, split=split, tables=tables, stage=stage, finish=finisher, gather=gather
        )
        self._template[HIGHEST] = form.size - 1

        kernel = table_scalars.reduce_scalars if fused else table_rows.reduce_stream
        self._reduce = Launch(kernel, variant, groups * split.slices, schedule.threads)
        self._merge, self._scratch_bytes = None, tables.bytes * self._reduce.threads
        if split.slices > 1:
            shares = ceil_div(split.owned_keys, finish.keys_per_finish(tables.pitch))
            self._merge = Launch(finish.finish_slices, None, groups * shares, schedule.threads)
            self._scratch_bytes = tables.bytes * groups * split.slices

        # A task that reads every key before it writes is a check of its own.
        batch = form.batch if any(index.batch or not index.high for index, _ in spec.indices) else 1
        width = form.width if variant.elementwise else 1
        writes_early = variant.direct or (split.slices == 1 and (batch > 1 or width > split.tile_width))
        strict = any(each.outside == BAD for each in readers)
        self._check = None
        if strict and form.entries and (not groups or (spec.request.in_place and writes_early)):
            self._check = Check(readers, batch, form.entries, width, schedule.threads)

    def __call__(self, indices: Sequence[int], arrays: Arrays, seen: int | None = None) -> int:
        """`indices` are addresses, with that of `gather` last. Given a key `seen`, returns the highest."""
        if self._check and not self._check(indices):
            raise BadData
        job = self._template[:]
        if seen is not None:
            job[HIGHEST] = seen
        set_indices(job, indices)
        job[GATHER] = indices[-1]
        self._output.start(job, arrays)
        owner, job[TABLES] = scratch(self._scratch_bytes) if self._scratch_bytes else (None, 0)
        if self._merge and not self._reduce(job):
            raise BadData
        (self._merge or self._reduce).write(job, owner)
        return job[HIGHEST]


def _split(form: Form, schedule: Schedule) -> Split:
    owned = max(ceil_div(form.size, schedule.owners), 1)
    return sliced(
        form.entries,
        schedule.slices,
        owners=ceil_div(form.size, owned),
        owned_keys=owned,
        tiles=ceil_div(form.width, schedule.tile_width),
        tile_width=schedule.tile_width,
        rows_ahead=table_scalars.STREAM_AHEAD // schedule.tile_width + 1,
    )


def _is_plain(spec: Spec) -> bool:
    """Whether `reduce_scalars` can do it: single numbers, by one index whose values in range are all keys."""
    (_, rules), *others = spec.indices
    ignores_a_key = rules.ignore is not None and 0 <= rules.ignore < rules.size
    is_scalar = spec.form.width == 1 or (is_elementwise(spec.form) and spec.form.width >= SPARE_ROWS)
    return is_scalar and not (others or spec.gather or ignores_a_key or spec.request.with_position)


def _variant(spec: Spec, plan: Plan, split: Split, fused: bool) -> Variant:
    form, request, lanes = spec.form, spec.request, plan.schedule.lanes
    direct, elementwise = plan.strategy == "direct", is_elementwise(form)
    counts = request.omits_nan or (needs_hits(request.reduce, request.includes_self) and not direct)
    variant = terms_variant(
        spec, lanes, form.width, position_type(form.entries + 1) if counts else None
    )._replace(
        elementwise=elementwise,
        wide=split.tile_width > lanes or elementwise,
        filters=split.owners > 1,
        hashes=plan.strategy == "hash",
        direct=direct,
        looks_ahead=plan.schedule.looks_ahead,
    )
    if not fused:
        return variant
    index = reading(*spec.indices[0], elementwise)
    return variant._replace(
        keys=index.values,
        wraps=index.wraps,
        ignores=index.ignores,
        revisits=form.batch > 1 and not elementwise and form.size <= form.entries,
        replicates=plan.order.replicates,
    )


def _along_entries(spec: Spec) -> Spec:
    """With one column, let the inputs' columns stand for their entries."""

    def turned(operand: Operand) -> Operand:
        return operand._replace(column=operand.entry)

    form, (index, rules) = spec.form, spec.indices[0]
    form = replace(form, src=turned(form.src), weights=form.weights and turned(form.weights))
    return spec._replace(form=form, indices=((turned(index), rules),))


def _tables(variant: Variant, entries: int, split: Split) -> Tables:
    pitch = ceil_div(split.tile_width, variant.lanes) * variant.lanes
    if variant.replicates:
        return tables_of(variant, split.owned_keys * SPARE_ROWS, 1)
    if not variant.hashes:
        return tables_of(variant, (split.owned_keys + 1 + SPARE_ROWS) * pitch, pitch)
    names, pitch = (entries * split.tile_width, 1) if variant.elementwise else (entries, pitch)
    states = tables_of(variant, (names + 1) * pitch, pitch)
    size = ceil_div(states.bytes + 8 * hashing.map_words(names), 64) * 64
    return replace(states, bytes=size, hash_bits=hashing.map_bits(names), hash_offset=states.bytes)
