"""Launches the strategy that reduces run by run."""

from keyfold.backends import writes
from keyfold.backends.cpu.codegen.memory import Access, Cover
from keyfold.backends.cpu.kernels import segmented
from keyfold.backends.cpu.kernels.jobs import Reader, Runs
from keyfold.backends.cpu.launch.job import (
    GATHER,
    TABLES,
    Launch,
    field,
    on_first_use,
    scratch,
    sliced,
    strided,
)
from keyfold.backends.cpu.launch.output import Arrays, Output, Spec, tables_of, terms_variant
from keyfold.backends.cpu.launch.sort import COUNT, ORDER, OUTPUTS, STARTS, Found
from keyfold.backends.cpu.plan import Plan, Request, ceil_div, power_of_two, short_state_bytes, threads_for
from keyfold.backends.cpu.tuning import LOOKAHEAD_BYTES
from keyfold.core.dtypes import DType, position_type
from keyfold.core.reductions import FLOAT32_TERMS

_LONG_RUNS, _FINISH = field("status.long_runs"), field("finish")


def _vectors_for(narrowest: int, widest: int, request: Request) -> tuple[int, Cover | None]:
    """The lanes for strips of these widths: a power of two, since LLVM takes any other vector apart."""
    lanes = power_of_two(widest)
    if narrowest == lanes:
        return lanes, None
    piece = min(power_of_two(narrowest + 1) // 2, 64 // short_state_bytes(request))
    return lanes, Cover(ceil_div(widest, piece), piece)


class RunReduction:
    def __init__(self, spec: Spec, plan: Plan, order: DType | None, visits_all: bool) -> None:
        form, schedule, piece_length = spec.form, plan.schedule, plan.order.piece_length
        counter = position_type(form.entries + 1) if spec.request.omits_nan else None
        self._output = output = Output(spec, visits_all, schedule.threads)
        strips = ceil_div(form.width, schedule.lanes)
        strip, wider_strips = divmod(form.width, strips)
        lanes, cover = _vectors_for(strip, strip + bool(wider_strips), spec.request)
        # The processor's own prefetcher keeps up with short rows in order, at no cost for each.
        looks_ahead = bool(order or spec.gather) or abs(form.src.entry) > 32
        self._terms = terms_variant(spec, lanes, lanes, counter)._replace(
            order=Access(order) if order else None, cover=cover, looks_ahead=looks_ahead
        )
        tables = tables_of(self._terms, form.batch * form.width, form.width)
        tile_strips = ceil_div(schedule.tile_width, schedule.lanes)
        tiles = ceil_div(strips, tile_strips)
        # One position more than there are, for the empty runs at the end.
        split = sliced(
            form.entries + 1,
            schedule.slices,
            tiles=tiles,
            tile_width=tile_strips,
            batches=schedule.batches,
        )
        lookahead = min(max(LOOKAHEAD_BYTES // (form.width * form.src.dtype.itemsize), 8), 64)
        self._template = output.template(
            (),
            split=split,
            tables=tables,
            runs=Runs(
                positions=form.entries,
                piece_length=piece_length,
                lookahead=lookahead,
                strip=strip,
                wider_strips=wider_strips,
            ),
            gather=Reader(values=strided(spec.gather and spec.gather[0])),
        )
        self._template[field("width")] = strips
        self._tasks, self._width = ceil_div(form.batch, schedule.batches) * tiles * split.slices, form.width
        short = self._terms._replace(wide=strips > 1 or schedule.batches > 1, knows_hits=True)
        self._short = Launch(
            segmented.reduce_short_runs, output.writing(short), self._tasks, schedule.threads
        )
        self._scratch_bytes = tables.bytes * (2 * (form.entries // piece_length + 1) + self._short.threads)
        # In place, what long runs need must be compiled and allocated before the short ones are written.
        self._survey = None
        if spec.request.in_place and form.entries > FLOAT32_TERMS:
            threads = threads_for(8 * min(form.size, form.entries), schedule.threads)
            self._survey = Launch(segmented.find_long_runs, None, threads, threads)

    @on_first_use
    def _long(self) -> tuple[Launch, Launch, int]:
        """Compiled only if a long run turns up."""
        threads = self._short.threads
        reduce = Launch(segmented.reduce_long_runs, self._terms, self._tasks, threads)
        return (
            reduce,
            Launch(segmented.merge_pieces, None, self._tasks, threads),
            self._output.finisher(self._terms, self._width),
        )

    def __call__(self, found: Found, gather: int, arrays: Arrays) -> None:
        job = self._template[:]
        job[STARTS], job[COUNT], job[OUTPUTS], job[ORDER], _ = found
        job[GATHER] = gather
        self._output.start(job, arrays)
        if self._survey:
            self._survey(job)
        if not job[_LONG_RUNS]:
            self._short.write(job, found)
            if self._survey or not job[_LONG_RUNS]:
                return
        reduce, merge, job[_FINISH] = self._long
        owner, job[TABLES] = scratch(self._scratch_bytes)
        if self._survey:
            return writes.write([each.step(job, (found, owner)) for each in (self._short, reduce, merge)])
        job[_LONG_RUNS] = 0
        reduce(job)
        if job[_LONG_RUNS]:
            merge(job)
