"""Launches the dot products of rows. The kernel takes the rows that the index names as its weights."""

from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels.dots import dot_rows
from keyfold.backends.cpu.kernels.jobs import Job, Reader, Variant
from keyfold.backends.cpu.launch.index import reader, readers_of
from keyfold.backends.cpu.launch.job import Run, access, sliced, strided
from keyfold.backends.cpu.plan import Plan
from keyfold.backends.cpu.tuning import LOOKAHEAD_BYTES
from keyfold.core.dtypes import FLOAT32
from keyfold.core.reductions import FLOAT32_TERMS
from keyfold.core.spec import Buffers, Spec
from keyfold.prepared.symbols import greatest, least, power_of_two


def dots(call: Run, plan: Plan, buffers: Buffers) -> None:
    spec, address, variant = plan.spec, buffers.lib.address, _variant(plan.spec)
    assert spec.src
    row_bytes = 2 * spec.batch * spec.width * spec.src.dtype.itemsize
    ahead = least(greatest(LOOKAHEAD_BYTES // greatest(row_bytes, 1), 2), 16)
    job = Job(
        batch=spec.batch,
        entries=spec.entries,
        width=spec.width,
        out=strided(spec.out, address(buffers.out)),
        src=strided(spec.weights, address(buffers.weights)),
        weights=strided(spec.src, address(buffers.src)),
        split=sliced(spec.entries, plan.schedule.slices, rows_ahead=ahead),
        gather=reader(spec.gather, address(buffers.gather)) if spec.gather else Reader(),
    )
    readers = readers_of(spec, buffers, call)
    call.launch(call.job(dot_rows, variant, job.split.slices, plan.schedule.threads, job, readers))


def _variant(spec: Spec) -> Variant:
    assert spec.src and spec.weights
    lanes = int(least(power_of_two(spec.width), 16)) if spec.width else 16
    return Variant(
        "sum",
        spec.term,
        lanes,
        spec.width % lanes != 0 or spec.width == 0,
        # As for an output, since lanes past the end of a row must read as 0 and not as a repeated value.
        src=access(spec.weights, written=True),
        weights=access(spec.src, written=True),
        out=Access(spec.out.dtype),
        gather=spec.gather and Access(spec.gather.operand.dtype),
        wide=spec.width > lanes,
        batched=spec.batch != 1,
        # Each lane's terms are a short sum, and joining the lanes takes four more additions.
        single=spec.term is FLOAT32 and spec.width <= lanes * (FLOAT32_TERMS - 4),
    )
