"""Launches the job that checks the keys and deals the entries to their owners."""

from dataclasses import replace

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels import owners as kernels
from keyfold.backends.cpu.kernels.emitter import planes_of
from keyfold.backends.cpu.kernels.jobs import SPARE_ROWS, STINT, STINT_BITS, Deal, Job, Reader, Split, Variant
from keyfold.backends.cpu.kernels.table import clear_table
from keyfold.backends.cpu.launch.job import Run, access, strided
from keyfold.backends.cpu.launch.output import Addresses, Output, tables_of
from keyfold.backends.cpu.plan import threads_for
from keyfold.backends.cpu.tuning import DEALT_ROW_BYTES
from keyfold.core.dtypes import UINT32, UINT64
from keyfold.core.spec import Operand, Spec
from keyfold.prepared.symbols import ceil_div


def range_bits(spec: Spec) -> int:
    """Keys that differ only in so many low bits must have one owner."""
    return (spec.size // kernels.MOST_RANGES).bit_length()


def dealt(
    call: Run, spec: Spec, at: Addresses, variant: Variant, owning: Job, readers: list[Reader]
) -> tuple[Spec, Addresses, Deal, int]:
    """The problem as the tasks of `owning` see it, where their entries lie, and the address of the job."""
    split = owning.split
    dealing = kernels.Dealing(Access(UINT32 if split.owned_keys <= 1 << 32 - STINT_BITS else UINT64))
    deal = _records(call, spec, variant, split, dealing)
    job = Output(call, spec, at, visits_all=True).job(split=split, gather=owning.gather, deal=deal)
    threads = threads_for(deal.batches * spec.entries * 12, call.threads)
    if variant.has_spares:
        job.stage = compiled(kernels.reduce_hot_key, variant)
        job.tables = tables_of(variant, (1 + SPARE_ROWS) * variant.lanes, variant.lanes)
        job.tables.address = call.scratch(threads * job.tables.bytes)
        job.tables.clear = compiled(clear_table, variant.of_states)
    is_crowded = split.owners > kernels.FEW_OWNERS and deal.batches == spec.batch
    if is_crowded and (copy := _copy_of_terms(spec, variant)):
        copying = Variant("replace", copy.dtype, variant.lanes, variant.ragged, src=variant.src)
        deal.copy = compiled(kernels.copy_terms, copying._replace(out=access(copy), keys=dealing.cards))
        job.out = strided(copy, call.scratch(spec.batch * copy.batch))
        spec, at = replace(spec, src=copy), at._replace(src=job.out.address)
    tasks = deal.batches * split.slices * ceil_div(deal.stints, kernels.STINTS_PER_TASK)
    return spec, at, deal, call.launch(call.job(kernels.deal_entries, dealing, tasks, threads, job, readers))


def _records(call: Run, spec: Spec, variant: Variant, split: Split, dealing: kernels.Dealing) -> Deal:
    deal = Deal(
        state=8 * (split.owners + kernels.HEAD_WORDS),
        stints=ceil_div(split.slice_length, STINT),
        batches=spec.batch if variant.has_spares else spec.own_batch,
        shift=(shift := range_bits(spec)),
        factor=ceil_div(1 << kernels.FACTOR_BITS, split.owned_keys // (1 << shift)),
        pick=compiled(kernels.pick_owned, dealing),
    )
    deal.cards = deal.state + 8 * variant.lanes * len(planes_of(variant)) + 63 & -64
    deal.bytes = deal.cards + STINT * dealing.step + 64  # a card may be written behind the last
    deal.address = call.scratch(deal.batches * split.slices * deal.stints * deal.bytes)
    return deal


def _copy_of_terms(spec: Spec, variant: Variant) -> Operand | None:
    """Its layout, if the terms are narrow and an owner needs nothing else of an entry."""
    if not spec.src or spec.gather or spec.weights or spec.return_arg or variant.wide:
        return None
    size = spec.src.dtype.itemsize
    row = variant.lanes * size
    return Operand(spec.src.dtype, spec.entries * row, row, size) if row <= DEALT_ROW_BYTES else None
