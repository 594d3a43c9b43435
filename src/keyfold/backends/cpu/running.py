"""Launches the strategy that reduces run by run."""

from keyfold.arrays import Array, Library
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels import runs
from keyfold.backends.cpu.kernels.jobs import Reader, Runs
from keyfold.backends.cpu.launch import (
    ARG,
    GATHER,
    OUT,
    SRC,
    TABLES,
    WEIGHTS,
    Launch,
    field,
    scratch,
    sliced,
    strided,
)
from keyfold.backends.cpu.plan import Plan, ceil_div
from keyfold.backends.cpu.reduction import Output, Spec, tables_of, terms_folding
from keyfold.backends.cpu.sorting import COUNT, ORDER, OUTPUTS, STARTS, Found
from keyfold.dtypes import DType, position_type
from keyfold.reductions import FLOAT32_TERMS

_LONG_RUNS = field("status.long_runs")
# Rows are asked for this far ahead: what memory delivers to a core in the time of one miss, and a margin.
_LOOKAHEAD_BYTES = 4096


class RunReduction:
    def __init__(self, spec: Spec, plan: Plan, order: DType | None, visits_all: bool) -> None:
        form, schedule, piece_length = spec.form, plan.schedule, plan.order.piece_length
        counter = position_type(form.entries + 1) if spec.request.omits_nan else None
        self._output = output = Output(spec, visits_all)
        folding = terms_folding(spec, schedule.lanes, form.width, counter)
        folding = output.writing(
            folding._replace(order=order and Access(order), wide=form.width > schedule.lanes)
        )
        pitch = ceil_div(form.width, schedule.lanes) * schedule.lanes
        tables = tables_of(folding, form.batch * pitch, pitch)
        tiles = ceil_div(form.width, schedule.tile_width)
        # One position more than there are, for the empty runs at the end.
        split = sliced(
            form.entries + 1,
            schedule.slices,
            tiles=tiles,
            tile_width=schedule.tile_width,
            batches=schedule.batches,
        )
        lookahead = min(max(_LOOKAHEAD_BYTES // (schedule.lanes * form.src.dtype.itemsize), 8), 32)
        has_tables = form.entries > FLOAT32_TERMS
        self._template = output.template(
            (),
            split=split,
            tables=tables,
            runs=Runs(positions=form.entries, piece_length=piece_length, lookahead=lookahead),
            finish=output.finisher(folding, form.width) if has_tables else 0,
            gather=Reader(values=strided(spec.gather and spec.gather[0])),
        )
        self._tasks = ceil_div(form.batch, schedule.batches) * tiles * split.slices
        self._reduce = Launch(runs.reduce_runs, folding, self._tasks, schedule.threads)
        pieces = 2 * (form.entries // piece_length + 1)
        self._scratch_bytes = tables.bytes * (pieces + self._reduce.threads) if has_tables else 0

    def __call__(
        self,
        lib: Library,
        found: Found,
        gather: int,
        src: int,
        weights: int,
        out: Array,
        base: Array,
        arg: int,
    ) -> None:
        job = self._template[:]
        job[STARTS], job[COUNT], job[OUTPUTS], job[ORDER], _ = found
        job[GATHER], job[SRC], job[WEIGHTS], job[ARG] = gather, src, weights, arg
        job[OUT] = address = lib.address(out)
        self._output.start(job, lib, out, address, base)
        _owner, job[TABLES] = scratch(self._scratch_bytes)
        self._reduce(job)
        if job[_LONG_RUNS]:
            Launch(runs.finish_long_runs, None, self._tasks, self._reduce.threads)(job)
