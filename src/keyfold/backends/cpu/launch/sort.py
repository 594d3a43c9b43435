"""Launches the kernels that find the runs of an index."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels import hashing, scan, sort
from keyfold.backends.cpu.kernels.jobs import Reader, Runs, Tables
from keyfold.backends.cpu.launch.job import (
    HIGHEST,
    OUT,
    TABLES,
    Launch,
    Rules,
    field,
    job_template,
    reading,
    scratch,
    set_indices,
    sliced,
    strided,
)
from keyfold.backends.cpu.plan import plan_sort, slices_for, threads_for
from keyfold.core.dtypes import position_type
from keyfold.core.errors import BadData
from keyfold.core.layout import Operand

STARTS, COUNT, OUTPUTS, ORDER = (field(f"runs.{name}") for name in ("starts", "count", "outputs", "order"))


# The `starts`, `count`, `outputs` and `order` of `Runs`, and what keeps their memory alive.
Found: TypeAlias = tuple[int, int, int, int, Any]


class Sort:
    """A stable sort by key. If `sparse`, it costs nothing for keys that do not occur."""

    def __init__(
        self, readers: Sequence[Reader], entries: int, size: int, sparse: bool, threads: int
    ) -> None:
        self._keys, self._sparse = entries if sparse else size, sparse
        self.position = position_type(max(entries, self._keys))
        self.plan = plan_sort(entries, self._keys, 1 if sparse else threads)
        threads = self.plan.schedule.threads
        split = sliced(entries, self.plan.schedule.slices)
        tables = Tables(bytes=self._padded(self._keys + 1), hash_bits=hashing.map_bits(entries))
        self._table_bytes = tables.bytes * split.slices
        dense = sort.Sorting(Access(self.position))
        self._count = Launch(sort.count_keys, dense._replace(sparse=sparse), split.slices, threads)
        later = Launch(sort.sum_counts, dense, 1, 1), Launch(sort.place_entries, dense, split.slices, threads)
        self._later = later if split.slices > 1 else ()
        fields = {"stage": later[0].kernel, "finish": later[1].kernel, "runs": Runs(count=self._keys)}
        self._template = job_template(readers, entries=entries, split=split, tables=tables, **fields)
        # In scratch memory, the keys are followed by the order, the tables, the starts and any hash map.
        self._order = self._padded(entries)
        self._tables = 2 * self._order
        self._starts = self._tables + self._table_bytes
        self._bytes = self._starts + 8 * (self._keys + 1 + (hashing.map_words(entries) if sparse else 0))
        self._outputs = self._bytes - 8 * entries

    def _padded(self, positions: int) -> int:
        return positions * self.position.itemsize + 63 & -64

    def __call__(self, indices: Sequence[int]) -> Found:
        owner, keys = scratch(self._bytes)
        order, starts, outputs = (
            keys + self._order,
            keys + self._starts,
            self._sparse and keys + self._outputs,
        )
        return (
            starts,
            self.into(indices, keys, order, starts, keys + self._tables, outputs),
            outputs,
            order,
            owner,
        )

    def into(
        self, indices: Sequence[int], keys: int, order: int, starts: int, tables: int = 0, outputs: int = 0
    ) -> int:
        """Sort into the given memory, and return the number of runs."""
        job = self._template[:]
        if not tables:
            _owner, tables = scratch(self._table_bytes)
        set_indices(job, indices)
        job[OUT], job[ORDER], job[STARTS], job[TABLES], job[OUTPUTS] = keys, order, starts, tables, outputs
        if not self._count(job):
            raise BadData
        for launch in self._later:
            launch(job)
        return job[HIGHEST] + 1 if self._sparse else self._keys


class Scan:
    """Finds the runs of an index that should ascend."""

    def __init__(self, index: Operand, entries: int, size: int, sparse: bool, threads: int) -> None:
        self._keys, self._sparse = entries if sparse else size, sparse
        threads = 1 if sparse else threads_for(entries * 8, threads)
        split = sliced(entries, slices_for(entries, threads))
        self._template = job_template(
            [Reader(values=strided(index), size=size)],
            entries=entries,
            split=split,
            runs=Runs(count=self._keys),
        )
        self._scan = Launch(scan.scan_sorted, reading(index, Rules(size, False)), split.slices, threads)

    def __call__(self, index: int) -> Found | None:
        """None if the index falls, or has a value out of range."""
        job = self._template[:]
        set_indices(job, [index])
        owner, starts = scratch(8 * (self._keys + 1) * (1 + self._sparse))
        job[STARTS], job[OUTPUTS] = starts, starts + 8 * (self._keys + 1) if self._sparse else 0
        if not self._scan(job):
            return None
        return starts, job[HIGHEST] + 1 if self._sparse else self._keys, job[OUTPUTS], 0, owner
