"""Launches the kernels that reduce nothing by key: copies, and rows by index."""

from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels import take as kernels
from keyfold.backends.cpu.kernels.jobs import Job, Reader, Variant
from keyfold.backends.cpu.kernels.spread import spread_rows
from keyfold.backends.cpu.launch.index import check, reader, readers_of
from keyfold.backends.cpu.launch.job import Run, access, sliced, strided
from keyfold.backends.cpu.plan import Plan, copy_lanes, plan_take, slices_for, threads_for
from keyfold.core.dtypes import DType
from keyfold.core.spec import Buffers, IndexSpec, Operand, Spec, flat
from keyfold.prepared.symbols import ceil_div, greatest

_COPY_TILE = 1 << 16


def copy(call: Run, out: Operand, to: int, src: Operand, start: int, shape: tuple[int, int, int]) -> None:
    """On all threads, so that they also share the page faults of a new array."""
    batch, rows, width = shape
    if width == 1:
        out, src = (each._replace(column=each.entry) for each in (out, src))
    if width == 1 or all(each.entry == width * each.column for each in (out, src)):
        out, src = (each._replace(entry=each.batch) for each in (out, src))  # the batch takes the free axis
        batch, rows, width = 1, batch, rows * width
    tiles, count = ceil_div(width, _COPY_TILE), batch * rows * width
    threads = threads_for(2 * count * out.dtype.itemsize, call.threads)
    slices = 1 if threads == 1 else ceil_div(slices_for(count, threads), greatest(batch * tiles, 1))
    split = sliced(rows, slices, tiles=tiles, tile_width=_COPY_TILE)
    job = Job(entries=rows, width=width, out=strided(out, to), src=strided(src, start), split=split)
    lanes = copy_lanes(out, src, width if rows > 1 else 64)  # one variant for any length
    variant = Variant("replace", out.dtype, lanes, lanes > 1, src=access(src), out=access(out, written=True))
    call.write(
        call.job(kernels.copy_rows, variant, batch * tiles * split.slices if count else 0, threads, job)
    )


def take(call: Run, plan: Plan, buffers: Buffers) -> None:
    _take(
        call,
        plan,
        readers_of(plan.spec, buffers, call),
        *map(buffers.lib.address, (buffers.src, buffers.out)),
    )


def reordered(
    call: Run, values: Operand, start: int, order: DType, places: int, count: int, heads: int = 1, to: int = 0
) -> tuple[Operand, int]:
    """`count` values for each of the `heads`, in the order of the runs: their layout, and where they lie."""
    size, index = values.dtype.itemsize, IndexSpec(flat(order), count, strict=False)
    out, src = (
        Operand(values.dtype, 0, heads * size, size),
        values._replace(batch=0, column=values.batch or size),
    )
    spec = Spec("take", None, 1, count, heads, (index,), count, out, values.dtype, src)
    to = to or call.scratch(count * out.entry)
    _take(call, plan_take(spec, call.threads), [reader(index, places)], start, to)
    return out._replace(batch=size if values.batch else 0, column=0), to


def _take(call: Run, plan: Plan, readers: list[Reader], start: int, to: int) -> None:
    spec, schedule = plan.spec, plan.schedule
    assert spec.src
    if not spec.terms:  # rows of no columns are not copied, but their index is still checked
        call.launch(check(call, readers, 1, spec.entries, 1))
        return
    (job, tasks), elementwise = _tiled(plan, start, to), spec.is_elementwise
    variant = Variant(
        "replace", spec.src.dtype, schedule.lanes, src=access(spec.src), out=access(spec.out, written=True)
    )
    variant = variant._replace(
        elementwise=elementwise, wide=elementwise or schedule.tile_width > schedule.lanes
    )
    call.launch(call.job(kernels.take_rows, variant, tasks, schedule.threads, job, readers))


def _tiled(plan: Plan, start: int, to: int) -> tuple[Job, int]:
    """The job that fills rows of `out` from those of `src`, and the number of its tasks."""
    spec, schedule = plan.spec, plan.schedule
    tiles = ceil_div(spec.width, schedule.tile_width)
    split = sliced(spec.entries, schedule.slices, tiles=tiles, tile_width=schedule.tile_width)
    split.looks_ahead = schedule.looks_ahead
    out, src = strided(spec.out, to), strided(spec.src, start)
    return Job(
        entries=spec.entries, width=spec.width, out=out, src=src, split=split
    ), spec.batch * tiles * split.slices


def spread(call: Run, plan: Plan, buffers: Buffers) -> None:
    spec, schedule, address = plan.spec, plan.schedule, buffers.lib.address
    dense, lanes = Access(spec.term), schedule.lanes
    job, tasks = _tiled(plan, address(buffers.src), address(buffers.out))
    job.weights.address, job.base.address = (
        address(buffers.weights),
        address(buffers.base) if spec.base else 0,
    )
    variant = Variant(
        "replace",
        spec.term,
        lanes,
        spec.width % lanes != 0,
        src=dense,
        weights=dense,
        out=dense,
        base=spec.base and dense,
        elementwise=spec.is_elementwise,
        wide=spec.is_elementwise or spec.width > lanes,
        formula=spec.formula,
    )
    call.launch(call.job(spread_rows, variant, tasks, schedule.threads, job, readers_of(spec, buffers, call)))
