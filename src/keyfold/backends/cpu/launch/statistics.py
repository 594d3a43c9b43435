"""Launches summaries, quantiles and running sums."""

import struct
from dataclasses import replace
from typing import Any

from keyfold.arrays import Array
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels import cumsum as running
from keyfold.backends.cpu.kernels import selection, summary
from keyfold.backends.cpu.kernels.jobs import Runs, Split, Tables, Variant
from keyfold.backends.cpu.launch.index import check, readers_of, reading, rules
from keyfold.backends.cpu.launch.job import Run, sliced, strided
from keyfold.backends.cpu.launch.numbering import SEED
from keyfold.backends.cpu.launch.output import Output, addresses_of, tables_of, terms_variant
from keyfold.backends.cpu.launch.sort import runs_of_groups
from keyfold.backends.cpu.plan import Plan
from keyfold.core.spec import Buffers
from keyfold.prepared.symbols import ceil_div, greatest, least

_KEYS_PER_TASK = 1 << 10  # that are merged and written at a time, within the second cache


def summarise(call: Run, plan: Plan, buffers: Buffers) -> bool:
    """Gives whether a sum may have overflowed on the way."""
    spec, schedule, address = plan.spec, plan.schedule, buffers.lib.address
    assert spec.src
    (index,), (keys,) = spec.indices, buffers.indices
    src = _along(Access(spec.src.dtype, swapped=spec.src.swapped), spec.src.entry)
    variant = summary.Summarising(src, spec.statistics, spec.ddof, spec.omit_nan, picks=schedule.owners > 1)
    owned, pitch = ceil_div(spec.size, schedule.owners), summary.QUAD if plan.order.replicates else 1
    adding = variant._replace(keys=reading(index).values, replicas=pitch, looks_ahead=schedule.looks_ahead)
    split = sliced(spec.entries, schedule.slices, owners=ceil_div(spec.size, owned), owned_keys=owned)
    tasks = split.slices * split.owners
    table_bytes = (owned * pitch + summary.SPARE_SLOTS) * variant.slot_bytes + 127 & -64
    outputs = [
        word for array, fill in zip(buffers.outs, spec.fills, strict=True) for word in (address(array), fill)
    ]
    job = summary.Summary(
        entries=spec.entries,
        size=spec.size,
        rows=_KEYS_PER_TASK,
        src=strided(spec.src, address(buffers.src)),
        split=split,
        runs=Runs(piece_length=plan.order.piece_length),
        tables=Tables(call.scratch(tasks * table_bytes), table_bytes, pitch=pitch),
        outputs=call.constants(outputs),
    )
    call.launch(
        call.job(summary.add_terms, adding, tasks, schedule.threads, job, [rules(index, address(keys))])
    )
    shares = split.owners * ceil_div(owned, _KEYS_PER_TASK)
    call.launch(call.job(summary.write_results, variant, shares, schedule.threads, job))
    return any(call.status(each, "overflowed") for each in call.launched)


def _longest_run(offsets: Array) -> int:
    return int((offsets[1:] - offsets[:-1]).max()) if len(offsets) > 1 else 0


def select(call: Run, plan: Plan, buffers: Buffers) -> None:
    spec, schedule, lib = plan.spec, plan.schedule, buffers.lib
    assert spec.src and spec.groups
    at, order = addresses_of(call, spec, buffers), spec.groups.order
    longest = greatest(least(lib.step(_longest_run, buffers.offsets), spec.entries), 0)
    threads = greatest(least(schedule.threads, spec.terms // (longest + 1) + 1), 1)
    room = 8 * longest + 127 & -64
    split = sliced(spec.entries, schedule.slices, tiles=ceil_div(spec.width, schedule.tile_width))
    split.tile_width = schedule.tile_width
    job = selection.Selection(
        entries=spec.entries,
        width=spec.width,
        size=spec.size,
        out=strided(spec.out, at.out),
        base=strided(spec.out, at.base),
        src=strided(spec.src, at.src),
        split=split,
        tables=Tables(call.scratch(threads * room), room, longest),
        runs=runs_of_groups(spec, buffers),
        q=call.constants(struct.unpack("q", struct.pack("d", spec.q))),
        seed=SEED,
    )
    variant = Variant(
        spec.reduce,
        spec.term,
        omits_nan=spec.omit_nan,
        src=Access(spec.src.dtype, "any", spec.src.swapped),
        out=Access(spec.out.dtype),
        order=Access(order) if order else None,
    )
    call.launch(
        call.job(selection.select_in_runs, variant, spec.batch * split.tiles * split.slices, threads, job)
    )


def cumsum(call: Run, plan: Plan, buffers: Buffers) -> None:
    spec, schedule = plan.spec, plan.schedule
    if not spec.terms:  # the index is still checked
        call.launch(check(call, readers_of(spec, buffers, call), 1, spec.entries, 1))
        return
    (index,), (keys,), lanes, tile = spec.indices, buffers.indices, schedule.lanes, schedule.tile_width
    reader, values = rules(index, buffers.lib.address(keys)), reading(index).values
    output = Output(call, spec, addresses_of(call, spec, buffers), visits_all=True)
    variant = output.writing(terms_variant(spec, lanes, spec.width % lanes != 0, None))._replace(
        wide=tile > lanes, looks_ahead=schedule.looks_ahead, keys=values._replace(step="any")
    )
    pitch = ceil_div(tile, lanes) * lanes
    tables = tables_of(variant, spec.size * pitch, pitch)
    split = Split(tiles=ceil_div(spec.width, tile), tile_width=tile)
    threads = least(schedule.threads, spec.batch * split.tiles)
    job = output.job(split=split, tables=replace(tables, address=call.scratch(threads * tables.bytes)))
    for array in (job.src, job.out, reader.values) if spec.reverse else ():
        array.address, array.entry = array.address + (spec.entries - 1) * array.entry, -array.entry
    kernel = running.sum_numbers if spec.width == 1 else running.sum_along
    if spec.width == 1:
        arrays = {"src": job.src, "out": job.out, "keys": reader.values}
        steps: dict[str, Any] = {
            name: _along(getattr(variant, name), each.entry) for name, each in arrays.items()
        }
        variant = variant._replace(**steps)
    call.launch(call.job(kernel, variant, spec.batch * split.tiles, threads, job, [reader]))


def _along(access: Access, stride: int) -> Access:
    return access._replace(step="unit" if stride == access.dtype.itemsize else "any")
