"""Launches the strategies that take entries in their own order: direct, table, slices and hash."""

from collections.abc import Sequence
from dataclasses import replace

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.kernels import finish, hashing, scalars, stream
from keyfold.backends.cpu.kernels.jobs import SPARE_ROWS, Folding, Reader, Split, Tables
from keyfold.backends.cpu.launch import (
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
from keyfold.backends.cpu.plan import Plan, ceil_div, is_elementwise, transpose, transposed
from keyfold.backends.cpu.reduction import Arrays, Output, Spec, readers_of, tables_of, terms_folding
from keyfold.dtypes import position_type
from keyfold.faults import BadData
from keyfold.form import Operand
from keyfold.reductions import needs_hits


class Stream:
    def __init__(self, spec: Spec, plan: Plan) -> None:
        schedule, request = plan.schedule, spec.request
        direct, hashes = plan.strategy == "direct", plan.strategy == "hash"
        if schedule.transposed:
            indices = tuple((transposed(each), rules) for each, rules in spec.indices)
            spec = spec._replace(form=transpose(spec.form), indices=indices)
        form, elementwise = spec.form, is_elementwise(spec.form)
        owned = max(ceil_div(form.size, schedule.owners), 1)
        split = sliced(
            form.entries,
            schedule.slices,
            owners=ceil_div(form.size, owned),
            owned_keys=owned,
            tiles=ceil_div(form.width, schedule.tile_width),
            tile_width=schedule.tile_width,
            rows_ahead=scalars.STREAM_AHEAD // schedule.tile_width + 1,
        )
        groups = form.batch * split.tiles * split.owners if form.entries and form.rows else 0
        fused = (
            (elementwise or form.width == 1) and split.owners == 1 and not hashes and _has_plain_keys(spec)
        )
        if fused and not elementwise:
            spec = _along_entries(spec)

        counts = request.omits_nan or (needs_hits(request.reduce, request.includes_self) and not direct)
        folding = terms_folding(
            spec, schedule.lanes, form.width, position_type(form.entries + 1) if counts else None
        )
        folding = folding._replace(
            elementwise=elementwise,
            wide=schedule.tile_width > schedule.lanes or elementwise,
            filters=split.owners > 1,
            hashes=hashes,
            direct=direct,
            looks_ahead=schedule.looks_ahead,
        )
        if fused:
            revisits = form.batch > 1 and not elementwise and form.size <= form.entries
            folding = folding._replace(revisits=revisits, replicates=plan.order.replicates)
        self._output = output = Output(spec, not (direct or hashes), schedule.threads)
        tables, finisher, stage = Tables(), 0, 0
        if direct:
            folding = output.writing(folding._replace(knows_hits=True))
        else:
            tables = _tables(folding, form.entries, split)
            if form.width == 1 and not hashes:
                output.along_keys()
            finisher = output.finisher(folding, split.tile_width if form.width > 1 else None, hashes)
        if fused:
            index = reading(*spec.indices[0], elementwise)
            folding = folding._replace(index=index.values, wraps=index.wraps, ignores=index.ignores)
        elif groups:
            stage = compiled(
                stream.stage, stream.Staging(elementwise, folding.filters, hashes, direct)
            ).address

        readers = readers_of(spec, elementwise)
        gather = reader(*spec.gather) if spec.gather else Reader()
        self._template = output.template(
            readers, split=split, tables=tables, stage=stage, finish=finisher, gather=gather
        )
        self._template[HIGHEST] = form.size - 1
        kernel = scalars.reduce_scalars if fused else stream.reduce_stream
        self._reduce = Launch(kernel, folding, groups * split.slices, schedule.threads)
        self._merge = None
        self._scratch_bytes = tables.bytes * self._reduce.threads
        if split.slices > 1:
            self._scratch_bytes = tables.bytes * groups * split.slices
            shares = ceil_div(owned, finish.keys_per_finish(tables.pitch))
            self._merge = Launch(finish.finish_slices, None, groups * shares, schedule.threads)

        # A task that has read every key before it writes is a check of its own.
        batch = form.batch if any(index.batch or not index.high for index, _ in spec.indices) else 1
        width = form.width if elementwise else 1
        writes_early = direct or (split.slices == 1 and (batch > 1 or width > split.tile_width))
        strict = not all(rules.skips for _, rules in (*spec.indices, *filter(None, [spec.gather])))
        self._check = None
        if strict and form.entries and (not groups or (request.in_place and writes_early)):
            self._check = Check(readers, batch, form.entries, width, schedule.threads)

    def __call__(self, indices: Sequence[int], arrays: Arrays, seen: int | None = None) -> int:
        """`indices` are addresses, with that of `gather` last. Given a key `seen`, returns the highest of all."""
        if self._check and not self._check(indices):
            raise BadData
        job = self._template[:]
        if seen is not None:
            job[HIGHEST] = seen
        set_indices(job, indices)
        job[GATHER] = indices[-1]
        self._output.start(job, arrays)
        if self._scratch_bytes:
            _owner, job[TABLES] = scratch(self._scratch_bytes)
        if not self._reduce(job):
            raise BadData
        if self._merge:
            self._merge(job)
        return job[HIGHEST]


def _has_plain_keys(spec: Spec) -> bool:
    """Whether there is one index, whose every value in range is a key, and no term needs its position."""
    (_, rules), *others = spec.indices
    ignores_a_key = rules.ignore is not None and 0 <= rules.ignore < rules.size
    return not (others or spec.gather or ignores_a_key or spec.request.with_position)


def _along_entries(spec: Spec) -> Spec:
    """With one column, let the inputs' columns stand for their entries."""

    def turned(operand: Operand) -> Operand:
        return operand._replace(column=operand.entry)

    form, (index, rules) = spec.form, spec.indices[0]
    form = replace(form, src=turned(form.src), weights=form.weights and turned(form.weights))
    return spec._replace(form=form, indices=((turned(index), rules),))


def _tables(folding: Folding, entries: int, split: Split) -> Tables:
    pitch = ceil_div(split.tile_width, folding.lanes) * folding.lanes
    if folding.replicates:
        return tables_of(folding, split.owned_keys * SPARE_ROWS, 1)
    if not folding.hashes:
        return tables_of(folding, (split.owned_keys + 1 + SPARE_ROWS) * pitch, pitch)
    names, pitch = (entries * split.tile_width, 1) if folding.elementwise else (entries, pitch)
    states = tables_of(folding, (names + 1) * pitch, pitch)
    size = ceil_div(states.bytes + 8 * hashing.map_words(names), 64) * 64
    return replace(states, bytes=size, hash_bits=hashing.map_bits(names), hash_offset=states.bytes)
