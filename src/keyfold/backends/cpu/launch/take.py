"""Solves the problems that read rows by index."""

import functools
from dataclasses import replace
from typing import Any

from keyfold.arrays import Array, Library
from keyfold.backends import announce
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels import take as kernels
from keyfold.backends.cpu.kernels.jobs import Reader, Strided, Variant
from keyfold.backends.cpu.launch.job import (
    GATHER,
    INDEX,
    OUT,
    SRC,
    WEIGHTS,
    Check,
    Launch,
    Rules,
    access,
    flat,
    job_template,
    operand_of,
    prefer_huge_pages,
    reader,
    rules_of,
    set_indices,
    sliced,
    strided,
)
from keyfold.backends.cpu.plan import (
    ceil_div,
    is_elementwise,
    plan_take,
    power_of_two,
    slices_for,
    threads_for,
    transpose,
)
from keyfold.backends.cpu.runtime.threads import choose_threads
from keyfold.core.dtypes import DType
from keyfold.core.errors import BadData
from keyfold.core.layout import Form, Operand
from keyfold.core.problem import Dots, Take, indices_of
from keyfold.core.reductions import term_type


def take(lib: Library, problem: Take, form: Form, out: Array) -> None:
    keys = problem.index.array
    layout = None if form.index else lib.layout(keys)
    taker = _taker(lib, form, layout, rules_of(problem.index), choose_threads(lib))
    announce("cpu", taker.plan)
    prefer_huge_pages(lib, out, form.out.high)
    if not taker(lib.address(keys), lib.address(problem.src), lib.address(out)):
        raise BadData


@functools.lru_cache(maxsize=1024)
def _taker(lib: Library, form: Form, keys_layout: Any, rules: Any, threads: int) -> "Taker":
    return Taker(
        form if form.index else replace(form, index=operand_of(lib, keys_layout)), Rules(*rules), threads
    )


class Taker:
    def __init__(self, form: Form, rules: Rules, threads: int) -> None:
        self.plan = plan_take(form, threads)
        schedule = self.plan.schedule
        form = transpose(form) if schedule.transposed else form
        lanes, elementwise, tiles = (
            schedule.lanes,
            is_elementwise(form),
            ceil_div(form.width, schedule.tile_width),
        )
        assert form.index
        readers = [reader(form.index, rules, elementwise)]
        split = sliced(form.entries, schedule.slices, tiles=tiles, tile_width=schedule.tile_width)
        self._template = job_template(
            readers,
            entries=form.entries,
            width=form.width,
            out=strided(form.out),
            src=strided(form.src),
            split=split,
        )
        variant = Variant(
            "replace", form.src.dtype, lanes, src=access(form.src), out=access(form.out, written=True)
        )
        variant = variant._replace(elementwise=elementwise, wide=elementwise or schedule.tile_width > lanes)
        tasks = form.batch * tiles * split.slices
        self._launch = Launch(kernels.take_rows, variant, tasks, schedule.threads)
        # Rows of no columns are not copied, but their index is still checked.
        self._check = Check(readers, 1, form.entries, 1, 1) if not tasks and form.index.high else None

    def __call__(self, keys: int, src: int, out: int) -> bool:
        if self._check:
            return self._check([keys])
        job = self._template[:]
        job[INDEX], job[SRC], job[OUT] = keys, src, out
        return self._launch(job)


@functools.lru_cache(maxsize=1024)
def reordering(values: Operand, order: DType, count: int, threads: int) -> Taker:
    """What puts `count` values, one for each entry, in the order of the runs."""
    form = Form(
        1, count, 1, count, count, flat(values.dtype), values, flat(order), None, None, None, None, False
    )
    return Taker(form, Rules(count, skips=True), threads)


def dots(lib: Library, problem: Dots, out: Array) -> None:
    indices = indices_of(problem)
    arrays = [index.array for index in indices]
    described = tuple(
        (lib.layout(values), rules_of(index)) for values, index in zip(arrays, indices, strict=True)
    )
    layouts = lib.layout(problem.left), lib.layout(problem.right)
    template, launch = _dots_job(lib, *layouts, described, problem.dtype, choose_threads(lib))
    job = template[:]
    set_indices(job, [lib.address(values) for values in arrays])
    job[WEIGHTS], job[SRC] = lib.address(problem.left), lib.address(problem.right)
    job[GATHER], job[OUT] = lib.address(arrays[-1]), lib.address(out)
    if not launch(job):
        raise BadData


@functools.lru_cache(maxsize=1024)
def _dots_job(
    lib: Library, left_layout: Any, right_layout: Any, indices: Any, dtype: DType, threads: int
) -> Any:
    left, right = operand_of(lib, left_layout), operand_of(lib, right_layout)
    (_, heads, width), entries = left_layout[1], indices[0][0][1][0]
    index, *gather = ((operand_of(lib, layout), Rules(*rules)) for layout, rules in indices)
    lanes = min(power_of_two(width), 16)

    def zero_padded(operand: Operand) -> Access:
        """Lanes past the end of a row must read as 0, which a repeated value would not."""
        given = access(operand)
        return given._replace(step="any") if given.step == "repeat" else given

    term = term_type("sum", dtype, right.dtype, left.dtype)
    variant = Variant(
        "sum", term, lanes, width % lanes != 0, src=zero_padded(right), weights=zero_padded(left)
    )
    variant = variant._replace(out=Access(dtype), gather=Access(gather[0][0].dtype) if gather else None)
    threads = threads_for(entries * (16 + 2 * heads * width * right.dtype.itemsize), threads)
    split = sliced(entries, slices_for(entries * heads * width, threads))
    template = job_template(
        [reader(*index), *(reader(*each, role="guard") for each in gather)],
        batch=heads,
        entries=entries,
        width=width,
        out=Strided(0, dtype.itemsize, heads * dtype.itemsize),
        src=strided(right),
        weights=strided(left),
        split=split,
        gather=reader(*gather[0]) if gather else Reader(),
    )
    return template, Launch(kernels.dot_rows, variant, split.slices, threads)
