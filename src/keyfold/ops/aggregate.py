"""Reduction by key into a new array, and its inverse."""

import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

from keyfold.arrays import Array, Library
from keyfold.arrays.layout import replace_axis
from keyfold.arrays.lazy import any_lazy, lazy_library
from keyfold.core import statistics
from keyfold.core.dispatch import execute, solve
from keyfold.core.dtypes import FLOAT64
from keyfold.core.problem import Fresh, Index, Scatter, Summary, Take
from keyfold.core.reductions import REDUCTIONS
from keyfold.groups import Groups
from keyfold.ops import terms, times
from keyfold.ops.arguments import (
    check_choice,
    check_exact,
    check_flat,
    flattened,
    is_literal,
    pick_library,
    read_dim,
    read_index,
    read_length,
    read_reduction,
    read_scalar,
    repeated,
    with_default_size,
)
from keyfold.ops.keyed import KeyedGroups, sorted_groups
from keyfold.prepared.calls import prepared

_NARROW_ROW_BYTES = 64  # back ends reduce wider rows by runs


class Options(NamedTuple):
    """As `aggregate` takes them."""

    size: int | None = None
    dim: int = 0
    fill: Any = None
    gather: Any = None
    weights: Any = None
    ignore_index: int | None = None
    nan: str = "propagate"
    dtype: Any = None
    return_arg: bool = False
    exact: bool = False
    invalid: str = "raise"
    ddof: int = 0
    q: float | None = None


class Source(NamedTuple):
    lib: Any
    is_lazy: bool
    values: Array
    gaps: Array  # which are null or masked, or None


@prepared
def aggregate(
    src: Any,
    index: Any,
    reduce: str | tuple[str, ...] = "sum",
    *,
    size: int | None = None,
    dim: int = 0,
    fill: Any = None,
    gather: Any = None,
    weights: Any = None,
    ignore_index: int | None = None,
    nan: str = "propagate",
    dtype: Any = None,
    return_arg: bool = False,
    exact: bool = False,
    invalid: str = "raise",
    ddof: int = 0,
    q: float | None = None,
) -> Any:
    """`out[k] = reduce(weights[j] * src[gather[j]] for j where index[j] == k)`, along `dim`.

    `reduce` is "sum", "prod", "mean", "min", "max", "logsumexp", "count", "var" or "std" (with `ddof`),
    "first", "last", "median" or "quantile" (with `q`); a tuple of them gives a tuple. `size` defaults to the
    largest index plus one, and an empty group gives `fill`. Null and masked values are left out, and with
    `nan="omit"` so is NaN. `return_arg` also returns the position of the winning term, -1 for an empty group.
    With `exact`, a sum or mean is correctly rounded, and so has the same bits in any order and on any device.
    """
    options = Options(
        size, dim, fill, gather, weights, ignore_index, nan, dtype, return_arg, exact, invalid, ddof, q
    )
    is_several = isinstance(reduce, tuple | list)
    names = [read_reduction(each) for each in reduce] if is_several else [read_reduction(reduce)]
    _check_options(names, is_several, options)
    source = read_source(src, index, options)
    if times.is_time(source.values):
        results = _of_times(source, index, names, options, is_several)
    else:
        results = _solved(source, describe(source, index, names, options, is_several))
    return tuple(results) if is_several else results[0]


def _of_times(source: Source, index: Any, names: list[str], options: Options, is_several: bool) -> list[Any]:
    dtype, gaps = source.values.dtype, source.gaps
    times.check(dtype, names, options.weights, options.dtype)
    if source.is_lazy:
        raise TypeError(f"src of type {dtype} is not supported with Dask arrays")
    gaps = times.with_nat(source.values, gaps) if options.nan == "omit" else gaps
    ticks, parameters = times.ticks(source.values), [_read_parameter(name, options) for name in names]
    (problem,) = describe(
        source._replace(values=ticks, gaps=gaps), index, ["amin"], options._replace(fill=None)
    )
    return [
        times.reduced(
            replace(problem, reduce=name, parameter=parameter),
            dtype,
            None if is_several and REDUCTIONS[name].counts else options.fill,
        )
        for name, parameter in zip(names, parameters, strict=True)
    ]


def _check_options(names: list[str], is_several: bool, options: Options) -> None:
    if not names:
        raise ValueError("reduce must name at least one reduction")
    check_choice(options.nan, "nan", ("propagate", "omit"))
    for name in names:
        check_exact(options.exact, name)
    facts = REDUCTIONS[names[0]]
    if options.return_arg and (is_several or not facts.selects):
        given = tuple(names) if is_several else names[0]
        raise ValueError(f"return_arg needs reduce='amin' or 'amax', or 'first' or 'last', got {given!r}")
    if ("quantile" in names) != (options.q is not None):
        raise ValueError("reduce='quantile' and q= go together")


def _solved(source: Source, problems: list[Scatter]) -> Any:
    lib, first = source.lib, problems[0]
    if source.is_lazy:
        return [lib.solve(each) for each in problems]
    if not lib.is_traced([first.src, first.weights]):
        return execute(Summary(tuple(problems))) if len(problems) > 1 else [execute(first)]
    return [_traced(lib, each) for each in problems]


def _traced(lib: Library, problem: Scatter) -> Any:
    facts = REDUCTIONS[problem.reduce]
    if facts.counts:
        weights = None if problem.weights is None else lib.detach(problem.weights)
        problem = replace(problem, src=lib.detach(problem.src), weights=weights)
    if facts.by_position and not problem.return_arg:  # the derivative follows the positions
        return solve(lib, replace(problem, return_arg=True), problem.src, problem.weights)[0]
    return solve(lib, problem, problem.src, problem.weights)


def read_source(src: Any, index: Any, options: Options) -> Source:
    lib, like = pick_library(src, index, options.weights, options.gather)
    if is_lazy := any_lazy(src, index, options.weights):
        size = index.size if isinstance(index, Groups) else options.size
        lib = lazy_library("size", size, gather=options.gather, return_arg=options.return_arg)
    result = None if options.dtype is None else lib.parse_dtype(options.dtype)
    return Source(lib, is_lazy, *terms.read_values(lib, src, "src", like, result))


def describe(
    source: Source, index: Any, names: list[str], options: Options, is_several: bool = False
) -> list[Scatter]:
    """A problem for each reduction. They share their arrays, so that each is read only once."""
    lib, src, src_gaps, weights, weight_gaps = source.lib, source.values, source.gaps, options.weights, None
    dim = read_dim(options.dim, src.ndim)
    keys, gather = _read_indices(source, index, names, dim, options)
    entries = (
        (keys.entries(dim),) if keys is index else tuple(keys.shape)
    )  # the stand-in's may be of elements
    if not src.ndim:
        src = repeated(lib, src, entries, options.exact)
        src_gaps = None if src_gaps is None else lib.broadcast(src_gaps, entries)
    if weights is not None and not is_literal(weights):
        weights, weight_gaps = terms.read_values(lib, weights, "weights", src, None)
    given = None if options.dtype is None else lib.parse_dtype(options.dtype)
    takes_options = [not (is_several and REDUCTIONS[name].counts) for name in names]
    results = [
        (takes and given) or terms.default_type(lib, name, lib.dtype_of(src), weights, src)
        for name, takes in zip(names, takes_options, strict=True)
    ]
    if weights is not None:
        product = results[0]
        if is_several or REDUCTIONS[names[0]].counts:
            product = terms.default_type(lib, "sum", lib.dtype_of(src), weights, src)
        weights = terms.lined_up(terms.read_weights(lib, weights, src, entries, product), src, dim, entries)
        weight_gaps = None if weight_gaps is None else terms.lined_up(weight_gaps, src, dim, entries)
    has_gaps, omits = src_gaps is not None or weight_gaps is not None, options.nan == "omit"
    if has_gaps and source.is_lazy:
        raise TypeError("null or masked entries are not supported beside Dask arrays; fill them first")
    fills = []
    for name, result, takes in zip(names, results, takes_options, strict=True):
        terms.check_types(lib, name, result, src, weights)
        is_given = takes and options.fill is not None
        fill = options.fill if is_given else terms.default_fill(name, result, omits or has_gaps)
        fills.append(read_scalar(fill, "fill", result))
    parameters = [_read_parameter(name, options) for name in names]
    if len(entries) > 1 and not source.is_lazy:
        src, weights, src_gaps, weight_gaps = (
            terms.with_one_axis(lib, each, dim, entries) for each in (src, weights, src_gaps, weight_gaps)
        )
        keys = flattened(keys)
    if options.size is None:
        keys = with_default_size(lib, keys, index)
    if sum([REDUCTIONS[name].ranks for name in names]) > 1 and not (has_gaps or source.is_lazy):
        keys = statistics.grouped(lambda problem: solve(lib, problem, src), keys)
    shape, problems = replace_axis(src.shape, dim, keys.size), []
    for name, result, fill, parameter in zip(names, results, fills, parameters, strict=True):
        mode = False, False, gather, weights, omits, options.return_arg, parameter
        problems.append(Scatter(Fresh(shape, result, fill), dim, keys, src, name, *mode))
    return terms.without_gaps(lib, problems, src_gaps, weight_gaps) if has_gaps else problems


def _read_indices(
    source: Source, index: Any, names: list[str], dim: int, options: Options
) -> tuple[Index, Index | None]:
    lib, src, gather = source.lib, source.values, None
    entries = src.shape[dim] if src.ndim else None
    if options.gather is not None:
        if entries is None:
            raise ValueError("gather needs a src with at least one axis")
        gather = read_index(lib, options.gather, "gather", src, entries, options.invalid)
        check_flat(gather)
        gather.exact, entries = bool(options.exact), gather.shape[0]
    if type(index) is KeyedGroups and _needs_runs(source, names, dim):
        index = lib.step(sorted_groups, index)
    size = None if options.size is None else read_length(options.size, "size")
    keys = read_index(lib, index, "index", src, size, options.invalid, options.ignore_index, entries)
    keys.exact, shape = bool(options.exact), tuple(keys.shape)
    if type(index) is Index:
        return keys, gather
    if gather or not shape:
        check_flat(keys)
    if len(shape) == 1 and entries is not None and shape[0] != entries:
        raise ValueError(f"index has {shape[0]} entries, but there are {entries} terms")
    if len(shape) > 1 and src.ndim and shape != tuple(src.shape[dim : dim + len(shape)]):
        raise ValueError(
            f"index must be 1-D, or have the shape of src from dim on, which is {tuple(src.shape[dim:])}; "
            f"got shape {shape}"
        )
    return keys, gather


def _needs_runs(source: Source, names: list[str], dim: int) -> bool:
    lib, src = source.lib, source.values
    if source.is_lazy or source.gaps is not None or not src.ndim or lib.is_traced([], gradients=False):
        return False
    row_bytes = math.prod(replace_axis(src.shape, dim, 1)) * lib.dtype_of(src).itemsize
    return row_bytes > _NARROW_ROW_BYTES or any(REDUCTIONS[name].ranks for name in names)


def _read_parameter(name: str, options: Options) -> float | None:
    facts = REDUCTIONS[name]
    if facts.deviates:
        return float(operator.index(read_length(options.ddof, "ddof")))
    if not facts.ranks:
        return None
    if name == "median" or options.q is None:
        return 0.5
    q: Any = read_scalar(options.q, "q", FLOAT64)
    if not 0 <= q <= 1:
        raise ValueError(f"q must be between 0 and 1, got {q}")
    return float.fromhex(q.hex())  # which makes a traced one constant


@prepared
def take(
    input: Any,
    index: Any,
    *,
    dim: int = 0,
    ignore_index: int | None = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """The rows of `input` that `index` names along `dim`, and zeros for a dropped entry.

    The axes of `index` take the place of `dim`. `exact` is for the sums in the gradient.
    """
    lib, like = pick_library(input, index)
    src = lib.adopt(input, "input", like)
    lib.dtype_of(src)
    if not src.ndim:
        raise ValueError("input must have at least one axis")
    dim = read_dim(dim, src.ndim)
    keys = read_index(lib, index, "index", src, src.shape[dim], invalid, ignore_index)
    keys.exact = bool(exact)
    if keys is index or len(keys.shape) == 1:
        return solve(lib, Take(src, dim, keys), src)
    out = solve(lib, Take(src, dim, flattened(keys)), src)
    return out.reshape((*src.shape[:dim], *keys.shape, *src.shape[dim + 1 :]))
