"""Launches the strategies that take entries in their own order: direct, table, slices and hash."""

from collections.abc import Sequence
from dataclasses import replace

from keyfold.arrays import Array, Library
from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.kernels import finish, hashing, stream
from keyfold.backends.cpu.kernels.jobs import SPARE_ROWS, Folding, Reader, Tables
from keyfold.backends.cpu.launch import (
    ARG,
    GATHER,
    HIGHEST,
    OUT,
    SRC,
    TABLES,
    WEIGHTS,
    Check,
    Launch,
    reader,
    scratch,
    set_indices,
    sliced,
)
from keyfold.backends.cpu.plan import Plan, ceil_div, is_elementwise, transpose
from keyfold.backends.cpu.reduction import Output, Spec, readers_of, tables_of, terms_folding
from keyfold.dtypes import position_type
from keyfold.faults import BadData
from keyfold.reductions import needs_hits


class Stream:
    def __init__(self, spec: Spec, plan: Plan) -> None:
        schedule, request = plan.schedule, spec.request
        if schedule.transposed:
            indices = tuple(
                (each._replace(batch=0, column=each.batch), rules) for each, rules in spec.indices
            )
            spec = spec._replace(form=transpose(spec.form), indices=indices)
        form = spec.form
        direct, hashes, elementwise = plan.strategy == "direct", plan.strategy == "hash", is_elementwise(form)
        readers = readers_of(spec, elementwise)
        owned = max(ceil_div(form.size, schedule.owners), 1)
        split = sliced(
            form.entries,
            schedule.slices,
            owners=ceil_div(form.size, owned),
            owned_keys=owned,
            tiles=ceil_div(form.width, schedule.tile_width),
            tile_width=schedule.tile_width,
        )
        groups = form.batch * split.tiles * split.owners if form.entries and form.rows else 0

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
        )
        self._output = output = Output(spec, visits_all=not (direct or hashes))
        tables, finisher = Tables(), 0
        if direct:
            folding = output.writing(folding)
        else:
            tables = _hashed_tables(folding, form.entries, split.tile_width) if hashes else None
            if tables is None:
                pitch = ceil_div(split.tile_width, folding.lanes) * folding.lanes
                tables = tables_of(folding, (owned + 1 + SPARE_ROWS) * pitch, pitch)
            if form.width == 1 and not hashes:
                output.along_keys()
            finisher = output.finisher(folding, split.tile_width if form.width > 1 else None, hashes)

        staging = stream.Staging(elementwise, folding.filters, hashes, direct)
        self._template = output.template(
            readers,
            split=split,
            tables=tables,
            stage=compiled(stream.stage, staging).address,
            finish=finisher,
            gather=reader(*spec.gather) if spec.gather else Reader(),
        )
        self._reduce = Launch(stream.reduce_stream, folding, groups * split.slices, schedule.threads)
        self._merge = None
        self._scratch_bytes = tables.bytes * (
            groups * split.slices if split.slices > 1 else self._reduce.threads
        )
        if split.slices > 1:
            shares = ceil_div(owned, finish.keys_per_finish(tables.pitch))
            self._merge = Launch(finish.finish_slices, None, groups * shares, schedule.threads)

        # A task that has read every key before it writes is a check of its own.
        batch = form.batch if any(index.batch for index, _ in spec.indices) else 1
        width = form.width if elementwise else 1
        writes_early = direct or (split.slices == 1 and (batch > 1 or width > split.tile_width))
        strict = not all(rules.skips for _, rules in (*spec.indices, *filter(None, [spec.gather])))
        self._check = None
        if strict and form.entries and (not groups or (request.in_place and writes_early)):
            self._check = Check(readers, batch, form.entries, width, schedule.threads)

    def __call__(
        self, lib: Library, indices: Sequence[int], src: int, weights: int, out: Array, base: Array, arg: int
    ) -> int:
        """`indices` are addresses, with that of `gather` last. Returns the highest key."""
        if self._check and not self._check(indices):
            raise BadData
        job = self._template[:]
        set_indices(job, indices)
        job[GATHER], job[SRC], job[WEIGHTS], job[ARG] = indices[-1], src, weights, arg
        job[OUT] = address = lib.address(out)
        self._output.start(job, lib, out, address, base)
        if self._scratch_bytes:
            _owner, job[TABLES] = scratch(self._scratch_bytes)
        if not self._reduce(job):
            raise BadData
        if self._merge:
            self._merge(job)
        return job[HIGHEST]


def _hashed_tables(folding: Folding, entries: int, tile_width: int) -> Tables:
    names = entries * tile_width if folding.elementwise else entries
    pitch = 1 if folding.elementwise else ceil_div(tile_width, folding.lanes) * folding.lanes
    states = tables_of(folding, (names + 1) * pitch, pitch)
    size = ceil_div(states.bytes + 8 * hashing.map_words(names), 64) * 64
    return replace(states, bytes=size, hash_bits=hashing.map_bits(names), hash_offset=states.bytes)
