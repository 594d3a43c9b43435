"""Solves the problems that read indices and nothing else."""

import functools
from array import array
from dataclasses import replace
from typing import Any

from keyfold.arrays import Array, Library
from keyfold.backends import announce
from keyfold.backends.cpu.kernels import index
from keyfold.backends.cpu.kernels.jobs import Reader
from keyfold.backends.cpu.launch.job import (
    INDEX,
    OUT,
    Check,
    Launch,
    Rules,
    as_word,
    job_template,
    operand_of,
    prefer_huge_pages,
    reader,
    reading,
    rules_of,
    sliced,
    strided,
)
from keyfold.backends.cpu.launch.sort import Sort
from keyfold.backends.cpu.plan import ceil_div, slices_for, threads_for
from keyfold.backends.cpu.runtime.threads import choose_threads
from keyfold.core.dtypes import INT64
from keyfold.core.errors import BadData
from keyfold.core.problem import Index, Ravel
from keyfold.groups import Groups

_NO_BOUNDS = array("q", [(1 << 63) - 1, -(1 << 63)])


def bounds(lib: Library, index: Index, every: int = 1) -> tuple[int, int]:
    values = index.array
    template, launch, bias = _bounds_job(lib, lib.layout(values), index.ignore, every, choose_threads(lib))
    job, pairs = template[:], _NO_BOUNDS * launch.threads
    job[INDEX], job[OUT] = lib.address(values), pairs.buffer_info()[0]
    launch(job)
    low, high = pairs if launch.threads == 1 else (min(pairs[::2]), max(pairs[1::2]))
    return (low - bias, high - bias) if low <= high else (0, -1)


@functools.lru_cache(maxsize=1024)
def _bounds_job(
    lib: Library, layout: Any, ignore: int | None, every: int, threads: int
) -> tuple[Any, Launch, int]:
    operand = operand_of(lib, layout)
    operand = operand._replace(entry=operand.entry * every)
    batch, entries = (1, *layout[1])[-2], ceil_div(layout[1][-1], every)
    threads = threads_for(batch * entries * 8, threads)
    split = sliced(entries, ceil_div(slices_for(batch * entries, threads), max(batch, 1)))
    variant = reading(operand, Rules(0, False, ignore))
    values = replace(Reader(), values=strided(operand), ignore=as_word(ignore or 0))
    launch = Launch(index.find_bounds, variant, batch * split.slices, threads)
    return job_template([values], entries=entries, split=split), launch, variant.bias


def ravel(lib: Library, problem: Ravel) -> Array:
    arrays = [index.array for index in problem.indices]
    described = tuple(
        (lib.layout(values), rules_of(index)) for values, index in zip(arrays, problem.indices, strict=True)
    )
    out = lib.empty(arrays[0], arrays[0].shape, INT64)
    prefer_huge_pages(lib, out, 8 * len(out))
    if not _ravel_job(lib, described, choose_threads(lib))(
        [lib.address(each) for each in arrays], lib.address(out)
    ):
        raise BadData
    return out


@functools.lru_cache(maxsize=1024)
def _ravel_job(lib: Library, indices: Any, threads: int) -> Check:
    readers = [
        reader(operand_of(lib, layout), Rules(*rules), role="digit" if number else "first")
        for number, (layout, rules) in enumerate(indices)
    ]
    return Check(readers, 1, indices[0][0][1][0], 1, threads)


def group(lib: Library, index: Index) -> Groups:
    values = index.array
    sort = _group_job(lib, lib.layout(values), rules_of(index), choose_threads(lib))
    announce("cpu", sort.plan)
    entry_keys, order = (lib.empty(values, values.shape, sort.position) for _ in range(2))
    offsets = lib.empty(values, (index.size + 1,), INT64)
    for each in (entry_keys, order):
        prefer_huge_pages(lib, each, len(each) * sort.position.itemsize)
    sort.into([lib.address(values)], lib.address(entry_keys), lib.address(order), lib.address(offsets))
    return Groups.trusted(offsets, order, entry_keys)


@functools.lru_cache(maxsize=1024)
def _group_job(lib: Library, layout: Any, rules: Any, threads: int) -> Sort:
    return Sort([reader(operand_of(lib, layout), Rules(*rules))], layout[1][0], rules[0], False, threads)
