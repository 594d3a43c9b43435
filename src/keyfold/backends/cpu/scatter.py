"""Solves a `Scatter`: finds the plan, and takes the route that the index allows."""

import functools
import pickle
import weakref
from typing import Any

import numpy as np

from keyfold.arrays import Array, Library
from keyfold.backends import announce, forced_strategy
from keyfold.backends.cpu.launch.blocked import BlockedReduction
from keyfold.backends.cpu.launch.job import (
    Check,
    Rules,
    flat,
    on_first_use,
    prefer_huge_pages,
    reader,
    rules_of,
)
from keyfold.backends.cpu.launch.output import Spec, readers_of
from keyfold.backends.cpu.launch.segmented import RunReduction
from keyfold.backends.cpu.launch.sort import Found, Scan, Sort
from keyfold.backends.cpu.launch.table import Stream
from keyfold.backends.cpu.launch.take import reordering
from keyfold.backends.cpu.plan import Request, is_sparse, plan_reduction
from keyfold.backends.cpu.runtime.threads import choose_threads
from keyfold.core.dtypes import INT64, DType
from keyfold.core.errors import BadData
from keyfold.core.layout import Form
from keyfold.core.problem import Fresh, Index, Scatter
from keyfold.core.reductions import fill_is_identity, on_type, term_type
from keyfold.groups import Groups


def scatter(lib: Library, problem: Scatter, form: Form, out: Array, arg: Array) -> None:
    index, gather, target = problem.index, problem.gather, problem.target
    fill = target.fill if type(target) is Fresh else None
    routes = _routes(
        lib,
        form,
        (problem.reduce, problem.include_self, problem.in_place, problem.omit_nan, problem.return_arg),
        fill is not None and pickle.dumps(fill),  # as a number, -0.0 would equal 0, and NaN nothing
        rules_of(index),
        index.ascends and not index.ignores_a_key if form.index else _describe(lib, index.values),
        gather and rules_of(gather),
        gather and not form.gather and _describe(lib, gather.values),
        choose_threads(lib),
        forced_strategy.get(),
    )
    announce("cpu", routes.plan)
    if not problem.in_place:
        prefer_huge_pages(lib, out, form.out.high)
    arrays = (
        lib.address(problem.src),
        0 if problem.weights is None else lib.address(problem.weights),
        lib.address(out),
        lib.address(target) if fill is None else routes.fill_address,
        0 if arg is None else lib.address(arg),
    )
    # The keys of segments are made on demand, and only a name here is sure to keep them alive.
    sources = gather.array if gather else None
    rows = lib.address(sources) if gather else 0

    if routes.knows_runs and (not gather or (not gather.ignores_a_key and routes.gather_is_whole([rows]))):
        found = routes.scan(lib.address(index.values)) if index.ascends else _runs_of(lib, index.values)
        if found and gather and routes.is_fixed_graph:
            return routes.by_known_runs(found, lib.address(_sorted_rows(lib, index.values, gather)), arrays)
        if found:
            return routes.by_known_runs(found, rows, arrays)
    if index.ascends:
        _check_ascends(lib, index)
    keys = index.array
    indices = [lib.address(keys), rows] if gather else [lib.address(keys)]
    if routes.plan.strategy == "runs":
        routes.by_sorting(routes.sort(indices), rows, arrays)
    else:
        routes.by_streaming(indices, arrays)


def _describe(lib: Library, groups: Groups) -> tuple[DType | None, int]:
    return None if groups._order is None else lib.dtype_of(groups._order), groups.size


def _runs_of(lib: Library, groups: Groups) -> Found:
    order = 0 if groups._order is None else lib.address(groups._order)
    return lib.address(groups._offsets), groups.size, 0, order, groups


def _sorted_rows(lib: Library, groups: Groups, gather: Index) -> Array:
    """`gather` in the order of `groups`. Both are immutable, so it is kept for as long as both live."""
    known = groups._derived.setdefault("sorted rows", weakref.WeakKeyDictionary())
    if gather.values not in known:
        rows, dtype = gather.array, lib.dtype_of(gather.array)
        ordered = lib.empty(rows, rows.shape, dtype)
        reorder = reordering(flat(dtype), lib.dtype_of(groups._order), len(rows), choose_threads(lib))
        reorder(lib.address(groups._order), lib.address(rows), lib.address(ordered))
        known.setdefault(gather.values, ordered)
    return known[gather.values]


def _check_ascends(lib: Library, index: Index) -> None:
    values = lib.to_host(index.values)
    kept = values[index.keeps(values)]
    if np.any(kept[1:] < kept[:-1]):
        raise BadData


class _Routes:
    """A plan, and the launches that it may need, each compiled when it is first taken.

    The arguments are the key under which it is cached. `known` is whether a plain index ascends, or else
    what `_describe` says of a `Groups`.
    """

    def __init__(
        self,
        lib: Library,
        form: Form,
        options: tuple[str, bool, bool, bool, bool],
        pickled_fill: Any,
        rules: Any,
        known: Any,
        gather_rules: Any,
        gather_known: Any,
        threads: int,
        forced: str | None,
    ) -> None:
        reduce, includes_self, in_place, omits_nan, with_position = options
        reduce = on_type(reduce, form.out.dtype)
        term = term_type(reduce, form.out.dtype, form.src.dtype, form.weights and form.weights.dtype)
        if pickled_fill:
            fill = pickle.loads(pickled_fill)
            self._fill = lib.full(lib.xp.empty(0, device="cpu"), (), fill, form.out.dtype)
            self.fill_address = lib.address(self._fill)
            includes_self = fill_is_identity(reduce, fill) and not with_position and reduce != "logsumexp"
        self._order: DType | None = None if form.index else known[0]
        self._groups: int = form.size if form.index else known[1]
        prepared = ("sorted" if known else None) if form.index else "groups" if self._order else "segments"
        self.is_fixed_graph = prepared == "groups" and bool(gather_known)
        request = Request(
            reduce,
            term,
            includes_self,
            in_place,
            omits_nan and term.inexact,
            with_position,
            prepared,
            bool(gather_rules),
            self.is_fixed_graph,
        )
        # The keys of a `Groups` are of the type of its order; those of segments are int64.
        index = form.index or flat(self._order or INT64), Rules(*rules)
        gather = gather_rules and (form.gather or flat(gather_known[0] or INT64), Rules(*gather_rules))
        self._spec, self._threads = Spec(form, request, (index,), gather), threads
        self._sparse = is_sparse(form)
        self.plan = plan_reduction(form, request, threads, forced)
        self._run_reduction = BlockedReduction if self.plan.schedule.block_width else RunReduction
        # The offsets of a `Groups` are as many as its outputs, so a sparse update must not walk them.
        self.knows_runs = (
            self.plan.strategy == "runs" and bool(prepared) and (bool(form.index) or not self._sparse)
        )

    @on_first_use
    def gather_is_whole(self) -> Check:
        """Whether `gather` drops nothing. If it does, the runs of the index are not those of the terms."""
        assert self._spec.gather
        operand, rules = self._spec.gather
        strict = reader(operand, Rules(rules.size, skips=False))
        return Check([strict], 1, self._spec.form.entries, 1, self._threads)

    @on_first_use
    def scan(self) -> Scan:
        form = self._spec.form
        return Scan(self._spec.indices[0][0], form.entries, form.size, self._sparse, self._threads)

    @on_first_use
    def by_known_runs(self) -> RunReduction | BlockedReduction:
        spec = self._spec._replace(gather_is_sorted=self.is_fixed_graph)
        visits_all = not self._sparse and self._groups == self._spec.form.size
        return self._run_reduction(spec, self.plan, self._order, visits_all)

    @on_first_use
    def sort(self) -> Sort:
        form = self._spec.form
        return Sort(readers_of(self._spec), form.entries, form.size, self._sparse, self._threads)

    @on_first_use
    def by_sorting(self) -> RunReduction | BlockedReduction:
        return self._run_reduction(self._spec, self.plan, self.sort.position, not self._sparse)

    @on_first_use
    def by_streaming(self) -> Stream:
        return Stream(self._spec, self.plan)


_routes = functools.lru_cache(maxsize=1024)(_Routes)
