"""Finds the runs of an index: in a `Groups`, by a scan of a sorted index, or by sorting."""

import weakref
from dataclasses import replace
from typing import NamedTuple

from keyfold.arrays import Array, library
from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels import hashing, scan, sort
from keyfold.backends.cpu.kernels.jobs import Job, Runs, Strided, Tables
from keyfold.backends.cpu.launch.index import check, reader, readers_of, reading, rules
from keyfold.backends.cpu.launch.job import Run, sliced
from keyfold.backends.cpu.launch.take import reordered
from keyfold.backends.cpu.plan import Plan, is_in_order, is_sparse, plan_sort, slices_for, threads_for
from keyfold.core.dtypes import DType, position_type
from keyfold.core.spec import Buffers, Spec, flat
from keyfold.groups import Groups
from keyfold.prepared.symbols import ceil_div, least


class Found(NamedTuple):
    runs: Runs
    order: DType | None  # None if the entries are in order
    are_all: bool  # every output has a run
    sorted_rows: int = 0  # the address of `gather` in the order of the runs, if that is known


def known_runs(call: Run, plan: Plan, buffers: Buffers) -> Found | None:
    spec, lib, gather = plan.spec, buffers.lib, plan.spec.gather
    # The offsets of a `Groups` are as many as its outputs, so a sparse update must not walk them.
    if plan.strategy != "runs" or not (not is_sparse(spec) if spec.groups else is_in_order(spec)):
        return None
    # If it drops an entry, the runs of the index are not those of the terms.
    if gather and not (spec.gather_is_groups and _keeps_all(call, spec, buffers)):
        strict = reader(gather._replace(strict=True, ignore=None), lib.address(buffers.gather))
        if gather.ignores_a_key or call.attempt(check(call, [strict], 1, spec.entries, 1)) is None:
            return None
    if not spec.groups:
        return _scanned(call, spec, lib.address(buffers.indices[0]))
    order, rows = spec.groups.order, 0
    if order and spec.gather_is_groups:
        rows = lib.address(lib.step(_sorted_rows, buffers.groups, buffers.gather_groups, buffers.gather))
    return Found(runs_of_groups(spec, buffers), order, spec.groups.count == spec.size, rows)


def runs_of_groups(spec: Spec, buffers: Buffers) -> Runs:
    assert spec.groups
    address, count = buffers.lib.address, least(spec.groups.count, spec.size)  # a custom op may get any size
    return Runs(address(buffers.offsets), count, 0, address(buffers.order) if spec.groups.order else 0)


def _keeps_all(call: Run, spec: Spec, buffers: Buffers) -> bool:
    """Whether every entry is in a group of `gather`, which was checked when it was made."""
    offsets = buffers.gather_groups._offsets
    first = buffers.lib.address(offsets)
    return call.word(first + 8 * (offsets.shape[0] - 1)) - call.word(first) == spec.entries


def _sorted_rows(groups: Groups, gather: Groups, rows: Array) -> Array:
    """The keys `rows` of `gather` in the order of `groups`. It is kept for as long as both live."""
    known = groups._derived.setdefault("sorted rows", weakref.WeakKeyDictionary())
    if gather not in known:
        lib = library(rows)
        dtype, call = lib.dtype_of(rows), Run(lib.device_of(rows))
        ordered = lib.empty(rows, rows.shape, dtype)
        order = lib.dtype_of(groups._order), lib.address(groups._order)
        reordered(call, flat(dtype), lib.address(rows), *order, len(rows), to=lib.address(ordered))
        known.setdefault(gather, ordered)
    return known[gather]


def _scanned(call: Run, spec: Spec, address: int) -> Found | None:
    """None if the index falls, or has a value out of range."""
    index, sparse = spec.indices[0], is_sparse(spec)
    keys, threads = (spec.entries, 1) if sparse else (spec.size, threads_for(spec.entries * 8, call.threads))
    starts = call.scratch(8 * (keys + 1) * (1 + sparse))
    runs = Runs(starts, keys, starts + 8 * (keys + 1) if sparse else 0)
    job = Job(entries=spec.entries, split=sliced(spec.entries, slices_for(spec.entries, threads)), runs=runs)
    done = call.attempt(
        call.job(scan.scan_sorted, reading(index), job.split.slices, threads, job, [rules(index, address)])
    )
    if done is None:
        return None
    runs.count = call.status(done, "highest") + 1 if sparse else keys
    return Found(runs, None, not sparse)


def sorted_runs(call: Run, plan: Plan, buffers: Buffers) -> Found:
    """If the outputs are sparse, it costs nothing for those that do not occur."""
    spec, sparse = plan.spec, is_sparse(plan.spec)
    count = spec.entries if sparse else spec.size
    position = position_type(spec.entries, count)
    keys, order = (call.scratch(spec.entries * position.itemsize) for _ in range(2))
    runs = Runs(call.scratch(8 * (count + 1)), count, 0, order)
    if sparse:  # the outputs are the names at the end of a hash map
        words = hashing.map_words(spec.entries)
        runs.outputs = call.scratch(8 * words) + 8 * (words - spec.entries)
    _sort(call, spec, buffers, position, keys, runs, sparse)
    return Found(runs, position, not sparse)


def group(call: Run, plan: Plan, buffers: Buffers) -> None:
    keys, starts, order = map(buffers.lib.address, (buffers.out, buffers.offsets, buffers.order))
    _sort(call, plan.spec, buffers, plan.spec.out.dtype, keys, Runs(starts, plan.spec.size, 0, order), False)


def _sort(
    call: Run, spec: Spec, buffers: Buffers, position: DType, keys: int, runs: Runs, sparse: bool
) -> None:
    threads, buckets = (1, 0) if sparse else plan_sort(spec.entries, runs.count, call.threads)
    variant = sort.Sorting(Access(position), sparse, bool(buckets))
    if not buckets:
        return _counting_sort(call, spec, buffers, variant, keys, runs, runs.count + 1, threads)
    shift = (ceil_div(runs.count + 1, buckets) - 1).bit_length()
    buckets, pairs = ceil_div(runs.count + 1, 1 << shift), call.scratch(2 * spec.entries * position.itemsize)
    dealt = Runs(call.scratch(8 * buckets), runs.count, 0, pairs, shift=shift)
    _counting_sort(call, spec, buffers, variant, keys, dealt, buckets, threads)
    job = Job(entries=spec.entries, src=Strided(pairs), arg=dealt.starts, runs=replace(runs, shift=shift))
    job.tables = _counters(call, variant, 1 << shift, threads)
    call.launch(call.job(sort.sort_bucket, variant, buckets, threads, job))


def _counting_sort(
    call: Run,
    spec: Spec,
    buffers: Buffers,
    variant: sort.Sorting,
    keys: int,
    runs: Runs,
    digits: int,
    threads: int,
) -> None:
    """Into `runs`, which may be buckets. With one slice, one job takes all three steps."""
    split, dense = sliced(spec.entries, threads), variant._replace(sparse=False)
    job = Job(entries=spec.entries, out=Strided(keys), split=split, runs=runs)
    job.tables = _counters(call, variant, digits, split.slices)
    job.tables.hash_bits = hashing.map_bits(spec.entries) if variant.sparse else 0
    job.stage, job.finish = compiled(sort.sum_counts, dense), compiled(sort.place_entries, dense)
    readers = readers_of(spec, buffers, call)
    done = call.launch(call.job(sort.count_keys, variant, split.slices, threads, job, readers))
    if split.slices > 1:
        call.launch(call.job(sort.sum_counts, dense, 1, 1, job))
        call.launch(call.job(sort.place_entries, dense, split.slices, threads, job))
    if variant.sparse:
        runs.count = call.status(done, "highest") + 1


def _counters(call: Run, variant: sort.Sorting, length: int, tables: int) -> Tables:
    size = length * variant.step + 63 & -64
    return Tables(call.scratch(size * tables), size)
