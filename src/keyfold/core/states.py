"""Unfinished results, which can be merged: of a batch, a chunk or a process.

A state is a few named arrays. The kernels reduce them, so that zeros, NaN and infinities follow one rule.

| Name | For each output |
|---|---|
| "count" | Its terms; absent where a plain "total" needs no more to be the result |
| "total" | Their wide result, unless digits or moments stand for it |
| "pair" | In an exact sum: the total of some or all of them; see `pairs` |
| a place, as an int | For the others, and in an integer mean: the sum of their digits; see `digits` |
| "rises", "falls" | In an exact sum: the terms that are +inf and -inf. NaN counts as both. |
| "origin", "offset", "squares" | In a variance: see `moments` |
| "exponent" | In a floating product: the power of two that "total" lacks |

The arrays of an exact complex sum have a last axis for the two parts.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from keyfold import backends
from keyfold.arrays import Array, library, moved
from keyfold.core import digits, moments, pairs, statistics
from keyfold.core.dtypes import COMPLEX128, FLOAT32, FLOAT64, INT64, UINT64, DType
from keyfold.core.problem import Fresh, Scatter, Solver, Take, held_array, own_index
from keyfold.core.reductions import REDUCTIONS, accumulator_type, fill_is_identity, on_type
from keyfold.core.statistics import result_of, term_of

State: TypeAlias = dict[Any, Array]


def is_exact_sum(problem: Scatter) -> bool:
    return problem.index.exact and REDUCTIONS[problem.reduce].is_linear and result_of(problem).inexact


def _identity(reduce: str, dtype: DType) -> float:
    identity = REDUCTIONS[reduce].identity
    if dtype.inexact:
        return float(identity)
    return int(max(-(dtype.kind == "i") << dtype.digits, min(identity, (1 << dtype.digits) - 1)))


def _merge_of(problem: Scatter) -> str:
    return REDUCTIONS[on_type(problem.reduce, result_of(problem))].merge


def blank(like: Scatter, name: Any, rows: Array) -> Array:
    """The array `name` of a state with no terms, of which `rows` are some along the first axis."""
    dtype, merge = _type_of(rows), _merge_of(like)
    value = _identity(merge, dtype) if name == "total" and not REDUCTIONS[merge].by_position else 0
    return library(rows).full(rows, (like.index.size, *rows.shape[1:]), value, dtype)


def _reduced(solve: Solver, problem: Scatter, reduce: str, dtype: DType, **changes: Any) -> Any:
    """The problem with another reduction, in which an empty output is the identity."""
    return statistics.reduced(solve, problem, reduce, dtype, _identity(reduce, dtype), **changes)


def _summed(solve: Solver, problem: Scatter, integers: Array) -> Array:
    return _reduced(solve, problem, "sum", INT64, src=integers, weights=None, omit_nan=False)


@np.errstate(all="ignore")
def state_of(solve: Solver, problem: Scatter) -> State:
    """Of a problem with no `gather` and no old values."""
    lib, result, term = library(problem.src), result_of(problem), term_of(problem)
    reduce = on_type(problem.reduce, result)
    facts = REDUCTIONS[reduce]
    wide = term if lib.device_type(problem.src) == "npu" else accumulator_type(reduce, term)
    if facts.is_statistic:
        return _statistic_state(solve, problem, wide)
    is_plain = not (is_exact_sum(problem) or (facts.has_exponent and result.inexact))
    if is_plain and fill_is_identity(reduce, problem.target.fill):
        return {"total": _reduced(solve, problem, facts.merge, wide)}
    state: State = {"count": counts_of(solve, problem)}
    checked = replace(problem, index=replace(problem.index, invalid="skip"))
    if is_exact_sum(problem):
        if result.kind != "c" and (pair := pairs.summed(solve, checked)) is not None:
            return state | {"pair": pair}
        specials, sums = exact_sums(solve, [checked])
        return state | specials | dict(sums)
    if facts.divides and not result.inexact:
        places = digits.split_integers(_products(problem, UINT64 if term.kind == "u" else INT64))
        return state | {place: _summed(solve, checked, each) for place, each in places}
    if facts.has_exponent and result.inexact:
        return state | _with_exponent(solve, checked, wide, state["count"] > 0)
    return state | {"total": _reduced(solve, checked, facts.merge, wide)}


def _can_add(state: State, problem: Scatter) -> bool:
    """Whether the state has a pair or only a plain total, and one count a row, and will stay so."""
    if not state or problem.omit_nan or problem.index.is_elementwise:
        return False
    facts = REDUCTIONS[_merge_of(problem)]
    is_copied = (
        facts.by_position == "amax"
        and problem.weights is None
        and _type_of(problem.src) is result_of(problem)
    )
    is_plain = state.keys() <= {"count", "total"} and (facts.is_own_state or is_copied)
    counts_rows = "count" not in state or math.prod(state["count"].shape[1:]) == 1
    return counts_rows and (is_plain or "pair" in state)


def add(solve: Solver, state: State, problem: Scatter) -> bool:
    """If possible, reduce the terms into the state itself, at no cost for the outputs that they miss."""
    if not _can_add(state, problem):
        return False
    index, merge = replace(problem.index, exact=False), _merge_of(problem)
    if "pair" in state:
        if (pair := pairs.summed(solve, problem, state["pair"])) is None:
            return False
        state["pair"], index = pair, replace(index, invalid="skip")
    if "total" in state:
        how = ("replace", False) if REDUCTIONS[merge].by_position else (merge, True)
        solve(Scatter(state["total"], 0, index, problem.src, *how, True, weights=problem.weights))
        index = replace(index, invalid="skip")
    if "count" in state:
        solve(Scatter(state["count"], 0, index, statistics.ones(problem), "sum", True, True))
    return True


def _statistic_state(solve: Solver, problem: Scatter, wide: DType) -> State:
    lib, facts = library(problem.src), REDUCTIONS[problem.reduce]
    if facts.counts:
        return {"count": statistics.reduced(solve, problem, problem.reduce, INT64, 0)}
    problem = statistics.with_terms(solve, problem)
    count, checked = statistics.counts(solve, problem), replace(problem.index, invalid="skip")

    def of(reduce: str, dtype: DType, **changes: Any) -> Array:
        return statistics.reduced(solve, problem, reduce, dtype, 0, index=checked, parameter=None, **changes)

    if facts.by_position:
        return {"count": count, "total": of(problem.reduce, result_of(problem))}
    origin = of("amax", wide)
    offset = of("mean", wide, src=lib.cast(problem.src, wide) - solve(Take(origin, problem.dim, checked)))
    return dict(
        zip(moments.NAMES, (count, origin, offset, of("var", wide) * lib.cast(count, wide)), strict=True)
    )


def _moments(state: State) -> list[Array]:
    count, *others = (state[name] for name in moments.NAMES)
    return [library(count).cast(count, _type_of(others[0])), *others]


def _merged_statistics(reduce: str, earlier: State, later: State) -> State:
    facts, count, where = (
        REDUCTIONS[reduce],
        earlier["count"] + later["count"],
        library(later["count"]).xp.where,
    )
    if facts.deviates:
        merged = moments.merged(where, _moments(earlier), _moments(later))
        return dict(zip(moments.NAMES, merged, strict=True)) | {"count": count}
    winner, other = (earlier, later) if facts.by_position == "amin" else (later, earlier)
    return {"count": count, "total": where(winner["count"] > 0, winner["total"], other["total"])}


def _products(problem: Scatter, dtype: DType) -> Array:
    cast = library(problem.src).cast
    return (
        cast(problem.src, dtype)
        if problem.weights is None
        else cast(problem.src, dtype) * cast(problem.weights, dtype)
    )


def counts_of(solve: Solver, problem: Scatter) -> Array:
    """It is also the pass that checks the index."""
    lib = library(problem.src)
    if problem.omit_nan and result_of(problem).inexact:
        term, isnan = term_of(problem), lib.xp.isnan
        nan = isnan(_parts(problem)).any(-1) if term.kind == "c" else isnan(_products(problem, term))
        return _summed(solve, problem, ~nan)
    return statistics.counts(solve, replace(problem, omit_nan=False))


def _with_exponent(solve: Solver, problem: Scatter, wide: DType, touched: Any) -> State:
    lib = library(problem.src)
    if backends.select(lib.device_type(held_array(problem.index))).KEEPS_EXPONENTS:  # type: ignore[union-attr]
        total, exponent = _reduced(solve, problem, problem.reduce, wide, return_arg=True)
        return {"total": total, "exponent": exponent * touched}
    total = _reduced(solve, problem, problem.reduce, wide)
    return {"total": total, "exponent": lib.full(total, total.shape, 0, INT64)}


def exact_sums(solve: Solver, problems: Sequence[Scatter]) -> tuple[State, Iterator[tuple[int, Array]]]:
    """For the terms of all the problems: what is not finite, and the sums of digits, a place at a time."""
    batches = [(problem, _exact_terms(problem)) for problem in problems]
    specials: State = {}
    for problem, terms in batches:
        if terms.special is not None:
            for name, other in (("rises", terms.special <= 0), ("falls", terms.special >= 0)):
                specials[name] = specials.get(name, 0) + _summed(solve, problem, ~other)
    ranges = [terms.places() for _, terms in batches]
    every = [place for each in ranges for place in each] or [0]

    def sums(place: int) -> Array:
        return sum(_summed(solve, problem, terms.digits(place)) for problem, terms in batches)

    return specials, ((place, sums(place)) for place in range(min(every), max(every) + 1))


def _parts(problem: Scatter) -> Array:
    """Of complex terms, along a last axis. A real weight makes no `inf * 0`."""
    lib, weights = library(problem.src), problem.weights
    x = lib.cast(problem.src, term_of(problem) if weights is None else COMPLEX128)
    parts = [x.real, x.imag]
    if weights is not None and lib.dtype_of(weights).kind == "c":
        w = lib.cast(weights, COMPLEX128)
        parts = [x.real * w.real - x.imag * w.imag, x.real * w.imag + x.imag * w.real]
    elif weights is not None:
        parts = [part * lib.cast(weights, FLOAT64) for part in parts]
    return lib.xp.stack(parts, -1)


def _exact_terms(problem: Scatter) -> digits.Terms | digits.NearTerms:
    lib, term = library(problem.src), term_of(problem)
    xp, weights = lib.xp, problem.weights
    if term.kind != "c":
        values, weights = lib.cast(problem.src, term), None if weights is None else lib.cast(weights, term)
        dropped = problem.omit_nan and xp.isnan(values if weights is None else values * weights)
    else:
        values, weights = _parts(problem), None
        dropped = problem.omit_nan and xp.isnan(values).any(-1)[..., None]
    if dropped is not False:
        values, weights = (None if each is None else xp.where(dropped, 0, each) for each in (values, weights))
    return (weights is None and digits.near(values)) or digits.split(values, weights)


@np.errstate(all="ignore")
def exactly_rounded(
    specials: State, sums: Iterable[tuple[int, Array]], counts: Array, like: Scatter
) -> Array:
    """`counts` has the outputs' rank; `like` gives their shape, type and reduction."""
    lib, result = library(counts), result_of(like)
    zero = lib.full(counts, (*like.target.shape, *[2] * (result.kind == "c")), 0, INT64)
    counts = counts[..., None] if result.kind == "c" else counts
    out = digits.rounded(
        sums, zero, counts.clip(1, None) if REDUCTIONS[like.reduce].divides else None, result.real
    )
    if specials:
        rises, falls = specials["rises"] > 0, specials["falls"] > 0
        for where, value in ((rises, math.inf), (falls, -math.inf), (rises & falls, math.nan)):
            out = lib.xp.where(where, lib.scalar(out, value, result.real), out)
    return lib.reinterpret(out, result)[..., 0] if result.kind == "c" else out


@np.errstate(all="ignore")
def merged(solve: Solver, like: Scatter, states: Sequence[State]) -> State:
    """In their order. The result may share arrays with them."""
    facts, merged = REDUCTIONS[on_type(like.reduce, result_of(like))], {}
    if facts.deviates or facts.by_position:
        return functools.reduce(functools.partial(_merged_statistics, like.reduce), filter(None, states))
    for name in {name: None for state in states for name in state}:
        parts = [state[name] for state in states if name in state]
        merged[name] = parts if name in ("total", "pair") else sum(parts[1:], parts[0])
    if "pair" in merged:
        return _with_pairs(solve, merged, merged.pop("pair"))
    if "exponent" in merged:
        product = _with_exponent(
            solve, _stacked(merged["total"], facts.merge), _type_of(merged["total"][0]), True
        )
        merged |= {"total": product["total"][0], "exponent": merged["exponent"] + product["exponent"][0]}
    elif "total" in merged:
        merged["total"] = _across(solve, merged["total"], facts.merge, _type_of(merged["total"][0]))
    return merged


def _with_pairs(solve: Solver, state: State, held: list[Array]) -> State:
    if len(held) == 1:
        return state | {"pair": held[0]}
    if (total := pairs.summed(solve, _stacked(pairs.parts_of(held), "sum"))) is not None:
        return state | {"pair": total[0]}
    empty = library(held[0]).full(held[0], held[0].shape, 0, COMPLEX128)
    return _with_digits(state, held) | {"pair": empty}


def _with_digits(state: State, held: list[Array]) -> State:
    return state | {place: state.get(place, 0) + each for place, each in pairs.as_digits(held).items()}


def without_pair(state: State) -> State:
    """The same, so that an exact sum is only integers."""
    others = {name: each for name, each in state.items() if name != "pair"}
    return _with_digits(others, [state["pair"]]) if "pair" in state else state


def _type_of(array: Array) -> DType:
    return library(array).dtype_of(array)


def _stacked(parts: Sequence[Array], reduce: str) -> Scatter:
    lib = library(parts[0])
    index = own_index(lib.full(parts[0], (len(parts),), 0, INT64), 1)
    return Scatter(None, 0, index, lib.xp.stack(list(parts)) if len(parts) > 1 else parts[0][None], reduce)


def _across(solve: Solver, parts: Sequence[Array], reduce: str, dtype: DType) -> Array:
    """The reduction of equally shaped arrays, rounded once to `dtype`."""
    return _reduced(solve, _stacked(parts, reduce), reduce, dtype)[0]


@np.errstate(all="ignore")
def finished(solve: Solver, like: Scatter, state: State) -> Array:
    """The result of `like`, of which only the reduction, the type, the fill and `exact` matter."""
    assert type(like.target) is Fresh
    result, fill, counts = like.target.dtype, like.target.fill, state.get("count")
    facts = REDUCTIONS[on_type(like.reduce, result)]
    if facts.divides or state.keys() != {"count", "pair"}:
        state = without_pair(state)
    places = [name for name in state if type(name) is int]
    if counts is None:
        return _across(solve, [state["total"]], facts.merge, result)
    lib = library(counts)
    if "pair" in state:
        out = _proved(solve, pairs.parts_of([state["pair"]]), result)
    elif is_exact_sum(like):
        like = replace(like, target=replace(like.target, shape=state[places[0]].shape[: counts.ndim]))
        sums = ((place, state.get(place, 0)) for place in range(min(places), max(places) + 1))
        specials = {name: state[name] for name in {"rises", "falls"} & {*state}}
        if specials or facts.divides or not _are_floats(state, places, result):
            out = exactly_rounded(specials, sums, counts, like)
        else:
            out = _proved(
                solve, [lib.cast(state[p], FLOAT64) * 2.0 ** (digits.DIGIT * p) for p in places], result
            )
    elif facts.counts or facts.by_position:
        out = lib.cast(state.get("total", counts), result)
    elif facts.deviates:
        variance = moments.variance(lib.xp.where, _moments(state), int(like.parameter or 0))
        out = _across(solve, [lib.xp.sqrt(variance) if facts.takes_root else variance], "sum", result)
    elif places:
        out = lib.cast(
            digits.floored_mean([state[place] for place in range(3)], counts.clip(1, None)), result
        )
    else:
        out = _across(solve, _factors(state, facts.divides), facts.merge, result)
    return moved(partial(lib.xp.where, counts > 0), out, lib.scalar(out, fill, result))


def _are_floats(state: State, places: list[int], result: DType) -> bool:
    """Whether each sum of digits, at its place, is a normal float64 on a device that proves sums of them."""
    lib, counts = library(state["count"]), state["count"]
    backend = backends.select(lib.device_type(counts))
    if (
        result.kind == "c"
        or 0 in counts.shape
        or not (backend and backend.has_shortcuts(lib.device_of(counts)))
    ):
        return False
    return int(counts.max()) < 1 << FLOAT64.digits - digits.DIGIT and all(abs(place) < 36 for place in places)


def _proved(solve: Solver, parts: list[Array], result: DType) -> Array:
    """Their exact sum by the fast pass, which rounds far sooner than integer arithmetic."""
    terms, target = _stacked(parts, "sum"), Fresh((1, *parts[0].shape), result, 0)
    return solve(replace(terms, target=target, index=replace(terms.index, exact=True), include_self=False))[0]


def _factors(state: State, divides: bool) -> list[Array]:
    """What gives the result when it is merged once more."""
    total, lib = state["total"], library(state["total"])
    dtype = lib.dtype_of(total)
    if divides:  # part by part: a complex division would turn an infinity into NaN
        parts = lib.reinterpret(lib.copy(total[..., None]), dtype.real)
        return [
            lib.reinterpret(parts / lib.cast(state["count"].clip(1, None)[..., None], dtype.real), dtype)[
                ..., 0
            ]
        ]
    if "exponent" not in state or dtype.real is FLOAT32:
        return [total]
    exponent = state["exponent"].clip(-3000, 3000)
    thirds = exponent // 3, exponent // 3, exponent - exponent // 3 * 2
    return [total, *(lib.cast(lib.reinterpret(each + 1023 << 52, FLOAT64), dtype) for each in thirds)]
