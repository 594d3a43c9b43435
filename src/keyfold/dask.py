"""`bincount` and `aggregate` on Dask arrays.

The operators check their arguments as usual, through `LazyArrays`, and describe a problem. Each chunk of it
goes through the ordinary kernels and gives a wide partial result. Partials merge in a tree that follows from
the chunking alone, and are finished once.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
from numpy import ndarray

from keyfold.arrays import Array, Shape, ndarrays
from keyfold.core import settings
from keyfold.core.dispatch import execute
from keyfold.core.dtypes import BFLOAT16, FLOAT64, INT64, DType
from keyfold.core.problem import Fresh, Histogram, Index, Problem, Scatter, keys_of
from keyfold.core.reductions import REDUCTIONS, accumulator_type, fill_is_identity, on_type, term_type
from keyfold.ops.arguments import replace_axis

_FAN_IN = 8  # given to Dask, whose default can be configured; the tree's shape fixes the bits
_LIMB_BITS = 22  # an integer mean sums its terms in three parts, which cannot overflow below 2**41 terms
_CHECKED = "keyfold-check"


class LazyArrays:
    """As much of a `Library` as the two operators need. Arrays that are not lazy are NumPy's."""

    def __init__(self, argument: str, size: Any, **unsupported: Any) -> None:
        for name, value in unsupported.items():
            if value is not None and value is not False:
                raise TypeError(f"{name}= is not supported with Dask arrays")
        if size is None:
            raise ValueError(
                f"Dask arrays need {argument}=: the result's shape must be known while the graph is built, "
                "and finding the largest index would compute the whole input"
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(ndarrays, name)

    def adopt(self, value: Any, name: str, like: Array = None) -> Array:
        if not isinstance(value, da.Array):
            return ndarrays.adopt(value, name)
        if type(value._meta) is not ndarray:
            raise TypeError(
                f"{name} must have plain NumPy chunks, got {type(value._meta).__name__}; convert or fill them"
            )
        if math.isnan(value.size):
            raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")
        return value if value.name.startswith(_CHECKED) else _with_checks(value, name)

    def broadcast(self, scalar: Array, shape: Shape) -> Array:
        """Only gives the rank. Each chunk broadcasts for itself, so that nothing large is sent to it."""
        return scalar[(None,) * len(shape)] if shape else scalar

    def solve(self, problem: Histogram | Scatter) -> da.Array:
        return _histogram(problem) if isinstance(problem, Histogram) else _scatter(problem)


def _with_checks(array: da.Array, name: str) -> da.Array:
    """Dask takes the declared type and shape of a chunk on trust, and cuts and joins chunks by them."""
    axes = tuple(range(array.ndim))
    lengths = [item for axis in axes for item in (_one_each(array.chunks[axis]), (axis,))]
    check = functools.partial(_checked, name, array.dtype)
    return da.blockwise(
        check, axes, array, axes, *lengths, align_arrays=False, meta=array._meta, token=_CHECKED
    )


def _checked(name: str, dtype: np.dtype, block: Any, *lengths: ndarray) -> ndarray:
    chunk, shape = ndarrays.adopt(block, f"a chunk of {name}"), tuple(each.item() for each in lengths)
    if chunk.dtype.name != dtype.name:
        raise TypeError(f"a chunk of {name} has type {chunk.dtype}, but {dtype} was declared")
    if chunk.shape != shape:
        raise ValueError(f"a chunk of {name} has shape {chunk.shape}, but {shape} was declared")
    return chunk


def _one_each(numbers: Any) -> da.Array:
    """Gives each chunk along an axis its own number."""
    return da.from_array(np.array(numbers, np.int64), chunks=1)


def _histogram(problem: Histogram) -> da.Array:
    arrays = [keys_of(index) for index in problem.inputs] + [problem.weights] * (problem.weights is not None)
    dims = problem.dims
    if not dims:  # nothing is reduced, which is the same as reducing an axis of length one
        arrays, dims = [array[..., None] for array in arrays], (arrays[0].ndim,)
    given = INT64 if problem.weights is None else ndarrays.dtype_of(problem.weights)
    wide = accumulator_type("sum", term_type("sum", problem.dtype, given))
    inputs = tuple(replace(index, values=None) for index in problem.inputs)
    count = functools.partial(_count_chunk, Histogram(inputs, dims, None, wide, False))
    axes = tuple(range(arrays[0].ndim))
    table = _reduce(count, [(array, axes) for array in arrays], dims, [i.size for i in inputs], "sum", wide)
    return table if wide is problem.dtype else _finish(_rounded, problem.dtype, table)


def _count_chunk(problem: Histogram, *arrays: ndarray) -> ndarray:
    inputs = tuple(
        replace(index, values=array, shape=array.shape[: len(index.shape)])
        for index, array in zip(problem.inputs, arrays, strict=False)
    )
    weights = np.broadcast_to(arrays[-1], arrays[0].shape) if len(arrays) > len(inputs) else None
    return _execute(replace(problem, inputs=inputs, weights=weights))


def _scatter(problem: Scatter) -> da.Array:
    dim, result, fill = problem.dim, problem.target.dtype, problem.target.fill
    reduce = on_type(problem.reduce, result)
    facts = REDUCTIONS[reduce]
    data = [problem.src] + [problem.weights] * (problem.weights is not None)
    wide = accumulator_type(reduce, term_type(reduce, result, *map(ndarrays.dtype_of, data)))
    operands = [(keys_of(problem.index), (dim,)), *((array, tuple(range(array.ndim))) for array in data)]
    index = replace(problem.index, values=None)
    step = Scatter(Fresh((), wide, 0), dim, index, None, facts.merge, False, omit_nan=problem.omit_nan)

    def reduced(chunk: Callable[..., ndarray], merge: str, dtype: DType) -> da.Array:
        return _reduce(functools.partial(chunk, step), operands, (dim,), [index.size], merge, dtype)

    if facts.divides and not result.inexact:
        shifts = range(0, 64, _LIMB_BITS)
        parts = [reduced(functools.partial(_limb_chunk, shift), "sum", INT64) for shift in shifts]
    else:
        parts = [reduced(_reduce_chunk, facts.merge, wide)]
    if fill_is_identity(reduce, fill):
        out = parts[0] if wide is result else _finish(_rounded, result, *parts)
    else:
        if problem.omit_nan and wide.inexact:
            hits = reduced(_count_numbers_chunk, "sum", INT64)
        else:
            keys = replace(
                index, values=keys_of(problem.index), invalid="skip"
            )  # the terms' pass checks them
            hits = _histogram(Histogram((keys,), (0,), None, INT64, False))
        out = _finish(functools.partial(_finished, facts.divides, fill), result, *parts, hits)
    last = out.ndim - 1
    return out if dim == last else out.transpose((*range(dim), last, *range(dim, last)))


def _reduce_chunk(step: Scatter, keys: ndarray, src: ndarray, weights: ndarray | None = None) -> ndarray:
    """The groups lie along the last axis. An empty one holds the identity, which no merge can notice."""
    dim, dtype = step.dim, step.target.dtype
    src = np.broadcast_to(src, replace_axis(src.shape, dim, len(keys)))
    target = Fresh(replace_axis(src.shape, dim, step.index.size), dtype, _identity(step.reduce, dtype))
    index = replace(step.index, values=keys, shape=keys.shape)
    return np.moveaxis(_execute(replace(step, target=target, index=index, src=src, weights=weights)), dim, -1)


def _limb_chunk(shift: int, step: Scatter, keys: ndarray, *data: ndarray) -> ndarray:
    terms = _terms(step, data)
    limbs = (terms.astype(np.uint64 if terms.dtype.kind == "u" else np.int64) >> shift).view(np.int64)
    if shift + _LIMB_BITS < 64:  # the top limb keeps the sign
        limbs &= (1 << _LIMB_BITS) - 1
    return _sum_integers(step, keys, limbs)


def _count_numbers_chunk(step: Scatter, keys: ndarray, *data: ndarray) -> ndarray:
    return _sum_integers(step, keys, ~np.isnan(data[0] if len(data) == 1 else _terms(step, data)))


@np.errstate(all="ignore")
def _terms(step: Scatter, data: tuple[ndarray, ...]) -> ndarray:
    return functools.reduce(np.multiply, [ndarrays.cast(array, step.target.dtype) for array in data])


def _sum_integers(step: Scatter, keys: ndarray, terms: ndarray) -> ndarray:
    return _reduce_chunk(replace(step, target=Fresh((), INT64, 0), reduce="sum", omit_nan=False), keys, terms)


def _identity(reduce: str, dtype: DType) -> complex:
    identity = REDUCTIONS[reduce].identity
    if dtype.inexact:
        return complex(identity) if dtype.kind == "c" else float(identity)
    least = -(1 << dtype.digits) if dtype.kind == "i" else 0
    return int(max(least, min(identity, (1 << dtype.digits) - 1)))


def _reduce(
    chunk: Callable[..., ndarray],
    operands: list[tuple[Array, Shape]],
    dims: Shape,
    sizes: list[int],
    merge: str,
    dtype: DType,
) -> da.Array:
    """The merge, over `dims`, of what `chunk` makes of each chunk of the arrays, which lie along given axes.

    The shape of a partial and of the result is that of the axes that are kept, then `sizes`.
    """
    chunks = _common_chunks(operands)
    pairs = [item for array, axes in operands for item in (_cut(array, [chunks[i] for i in axes]), axes)]
    indexed = operands[0][1]
    for axis in indexed:
        pairs += [_one_each(np.cumsum((0, *chunks[axis][:-1]))), (axis,)]
    rank, native = len(chunks), ndarrays.native(dtype)
    table_axes = dict(enumerate(sizes, start=rank))
    meta = np.empty((0,) * (rank + len(sizes)), native)
    partials = da.blockwise(
        functools.partial(_located, chunk, len(indexed), dims),
        (*range(rank), *table_axes),
        *pairs,
        new_axes=table_axes,
        adjust_chunks={axis: 1 if axis in dims else chunks[axis] for axis in range(rank)},
        align_arrays=False,
        meta=meta,
        token="keyfold-partial",
    )
    merged = functools.partial(_merged, merge)
    return da.reduction(
        partials, merged, merged, dims, dtype=native, split_every=_FAN_IN, name="keyfold-merge", meta=meta
    )


def _common_chunks(operands: list[tuple[Array, Shape]]) -> list[Shape]:
    """Each axis, cut wherever an array is. `da.unify_chunks` is absent when Dask plans queries."""
    found: dict[int, set[Shape]] = {}
    for array, axes in operands:
        own = array.chunks if isinstance(array, da.Array) else [(length,) for length in array.shape]
        for axis, lengths in zip(axes, own, strict=True):
            found.setdefault(axis, set()).add(lengths)
    common = []
    for _, options in sorted(found.items()):
        full = [each for each in options if sum(each) != 1] or list(options)  # the others broadcast
        cuts = sorted({0}.union(*map(itertools.accumulate, full)))
        merged = tuple(stop - start for start, stop in itertools.pairwise(cuts)) or (0,)
        divided = [each for each in full if len(each) > 1]
        common.append(divided[0] if len(divided) == 1 else merged)  # one chunking keeps its empty chunks
    return common


def _cut(array: Array, common: list[Shape]) -> da.Array:
    chunks = tuple(
        each if sum(each) == length else (1,) for each, length in zip(common, array.shape, strict=True)
    )
    if not isinstance(array, da.Array):
        return da.from_array(array, chunks)
    if array.chunks == chunks:
        return array
    # Dask leaves the chunks of an empty array as they are.
    return array.rechunk(chunks) if array.size else da.from_array(np.empty(array.shape, array.dtype), chunks)


def _located(chunk: Callable[..., ndarray], rank: int, dims: Shape, *blocks: ndarray) -> ndarray:
    """Runs `chunk`. The last `rank` blocks say where it starts, so errors name positions in the whole."""
    try:
        return np.expand_dims(chunk(*blocks[:-rank]), dims)
    except (IndexError, ValueError) as error:
        if not (fault := getattr(error, "fault", None)):
            raise
        places = zip(fault.position, blocks[-rank:], strict=False)
        raise fault._replace(
            position=tuple(place + start.item() for place, start in places)
        ).error() from None


def _merged(merge: str, partials: ndarray, axis: Shape, keepdims: bool) -> ndarray:
    """The kernels merge partials too, so that signed zeros, NaN and infinities follow the same rules."""
    count = math.prod(partials.shape[each] for each in axis)
    shape = [1 if each in axis else length for each, length in enumerate(partials.shape)]
    if count > 1 and partials.size:
        rows = np.moveaxis(partials, axis, range(len(axis))).reshape(count, -1)
        partials = _in_groups(rows, np.zeros(count, np.int64), 1, merge, ndarrays.dtype_of(rows)).reshape(
            shape
        )
    return partials if keepdims else partials.reshape(shape).squeeze(axis)


def _finish(function: Callable[..., ndarray], result: DType, *parts: da.Array) -> da.Array:
    axes = tuple(range(parts[0].ndim))
    pairs = [item for part in parts for item in (part, axes[len(axes) - part.ndim :])]
    finish, meta = functools.partial(function, result), np.empty((0,) * len(axes), ndarrays.native(result))
    return da.blockwise(finish, axes, *pairs, align_arrays=False, meta=meta, token="keyfold-finish")


def _finished(divides: bool, fill: complex, result: DType, *parts: ndarray) -> ndarray:
    *totals, hits = parts
    total, counts = totals[0], np.maximum(hits, 1)
    if divides and not result.inexact:
        limbs = (limb.astype(object) << _LIMB_BITS * number for number, limb in enumerate(totals))
        total = (sum(limbs) // counts.astype(object) % 2**64).astype(np.uint64)  # the result's cast wraps it
    elif divides:  # part by part: a complex division would turn an infinity into NaN
        total = (total[..., None].view(np.float64) / counts[..., None]).view(total.dtype)[..., 0]
    return np.where(hits > 0, _rounded(result, total), _rounded(result, np.array(fill)))


@np.errstate(all="ignore")
def _rounded(result: DType, wide: ndarray) -> ndarray:
    if result is not BFLOAT16 or wide.dtype != FLOAT64.name:
        return ndarrays.cast(wide, result)
    # A cast would round twice, by way of float32. The maximum of one term is that term, rounded once.
    return _in_groups(wide.reshape(-1), np.arange(wide.size), wide.size, "amax", result).reshape(wide.shape)


def _in_groups(src: ndarray, keys: ndarray, size: int, reduce: str, dtype: DType) -> ndarray:
    target = Fresh((size, *src.shape[1:]), dtype, _identity(reduce, dtype))
    return _execute(Scatter(target, 0, Index(keys, size, "keys", keys.shape), src, reduce, False))


def _execute(problem: Problem) -> ndarray:
    """On this thread alone: Dask already runs as many tasks at once as a worker has threads."""
    with settings.changed(most_threads=1):
        return execute(problem)
