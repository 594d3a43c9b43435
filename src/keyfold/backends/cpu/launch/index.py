"""Describes indices to kernels, and launches those that read nothing else."""

import numpy as np

from keyfold.arrays import Array, library
from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels import index as kernels
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, DROPPED, Job, Reader, Reading, Strided
from keyfold.backends.cpu.launch.job import Run, Words, sliced, strided
from keyfold.backends.cpu.plan import Plan, slices_for, threads_for
from keyfold.core.errors import BadData
from keyfold.core.spec import Buffers, IndexSpec, Spec
from keyfold.prepared.symbols import ceil_div, greatest, least


def reading(index: IndexSpec, elementwise: bool = False, joins: bool = False) -> Reading:
    operand = index.operand
    dense = (operand.column if elementwise else operand.entry) == operand.dtype.itemsize
    return Reading(Access(operand.dtype, "unit" if dense else "any", operand.swapped), elementwise, joins)


def rules(index: IndexSpec, address: int) -> Reader:
    """For a kernel that reads the index itself."""
    wrap = index.size if index.wrap and index.operand.dtype.kind == "i" else 0
    ignoring = index.ignore is not None, index.ignore_bits
    return Reader(
        0, strided(index.operand, address), index.size, wrap, *ignoring, BAD if index.strict else DROPPED
    )


def reader(index: IndexSpec, address: int, elementwise: bool = False, role: str = "first") -> Reader:
    """After the "first" index, another is a further "digit" of the key, or a "guard" that may drop it."""
    made = rules(index, address)
    made.kernel = compiled(kernels.read_index, reading(index, elementwise, role != "first"))
    made.radix, made.weight = (1, 0) if role == "guard" else (index.size, 1)
    made.takes_values = not index.ignores_a_key
    return made


def readers_of(spec: Spec, buffers: Buffers, call: Run, with_kernels: bool = True) -> list[Reader]:
    call.owners.append(keys := buffers.keys(spec))  # another thread may replace those that segments have kept
    readers = [
        reader(index, buffers.lib.address(array), spec.is_elementwise, "digit" if place else "first")
        if with_kernels
        else rules(index, buffers.lib.address(array))
        for place, (index, array) in enumerate(zip(spec.indices, keys, strict=True))
    ]
    for each in readers if spec.measures else ():
        each.takes_values = 0
    if spec.gather:
        readers.append(reader(spec.gather, buffers.lib.address(buffers.gather), role="guard"))
    return readers


def check(call: Run, readers: list[Reader], batch: int, entries: int, width: int, out: int = 0) -> Words:
    """A job that only reads the indices; given `out`, it keeps the keys there."""
    tile = greatest(least(width, BLOCK), 1)
    independent, count = batch * ceil_div(width, tile), batch * entries * width
    threads = threads_for(count * 8, call.threads)
    slices = 1 if threads == 1 else ceil_div(slices_for(count, threads), greatest(independent, 1))
    split = sliced(entries, slices, tiles=ceil_div(width, tile), tile_width=tile)
    job = Job(entries=entries, width=width, out=Strided(out), split=split)
    return call.job(kernels.check_keys, None, independent * split.slices, threads, job, readers)


def check_order(spec: Spec, buffers: Buffers) -> None:
    """For a sorted index whose runs a scan has not found."""
    if buffers.lib.step(_falls, buffers.indices[0], spec.size, spec.indices[0].ignore):
        raise BadData


def _falls(index: Array, size: int, ignore: int | None) -> bool:
    values = library(index).to_host(index)
    kept = values[(values >= 0) & (values < size) & (values != ignore)]
    return bool(np.any(kept[1:] < kept[:-1]))


def ravel(call: Run, plan: Plan, buffers: Buffers) -> None:
    readers = readers_of(plan.spec, buffers, call)
    call.launch(check(call, readers, 1, plan.spec.entries, 1, buffers.lib.address(buffers.out)))


def extent(call: Run, plan: Plan, buffers: Buffers) -> int:
    spec, schedule, (index,) = plan.spec, plan.schedule, plan.spec.indices
    split = sliced(spec.entries, ceil_div(schedule.slices, greatest(spec.batch, 1)))
    job, readers = (
        Job(entries=spec.entries, split=split),
        [rules(index, buffers.lib.address(buffers.indices[0]))],
    )
    tasks = spec.batch * split.slices
    found = call.launch(call.job(kernels.find_highest, reading(index), tasks, schedule.threads, job, readers))
    return call.status(found, "highest") + 1
