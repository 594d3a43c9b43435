"""`bincount` and `aggregate` on Dask arrays.

The operators check their arguments as usual, through `LazyArrays`, and describe a problem. Each chunk of it
goes through the ordinary kernels and gives a state, as in an `Accumulator`. States merge in a tree that
follows from the chunking alone, and are finished once.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten
from numpy import ndarray

from keyfold.arrays import Array, Shape, ndarrays
from keyfold.core import exact, settings, states
from keyfold.core.dispatch import execute, in_batches
from keyfold.core.dtypes import INT64
from keyfold.core.problem import Fresh, Histogram, Index, Problem, Scatter, indices_of, keys_of
from keyfold.core.reductions import REDUCTIONS, accumulator_type, term_type
from keyfold.core.states import State
from keyfold.ops.arguments import flattened
from keyfold.ops.terms import with_one_axis

_FAN_IN = 8  # given to Dask, whose default can be configured; the tree's shape fixes the bits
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
        indices_of(problem)[0].exact |= settings.all_exact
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
    inputs = tuple(replace(index, values=None) for index in problem.inputs)
    inputs[0].exact &= problem.weights is not None and problem.dtype.inexact
    count = functools.partial(_count_chunk, Histogram(inputs, dims, None, problem.dtype, False))
    like, axes = Scatter(Fresh((), problem.dtype, 0), 0, inputs[0], None, "sum"), tuple(range(arrays[0].ndim))
    return _reduce(count, [(array, axes) for array in arrays], dims, like, [each.size for each in inputs])


def _count_chunk(problem: Histogram, *arrays: ndarray) -> State:
    inputs = tuple(
        replace(index, values=array, shape=array.shape[: len(index.shape)])
        for index, array in zip(problem.inputs, arrays, strict=False)
    )
    weights = np.broadcast_to(arrays[-1], arrays[0].shape) if len(arrays) > len(inputs) else None
    problem = replace(problem, inputs=inputs, weights=weights)
    if not inputs[0].exact:
        term = term_type("sum", problem.dtype, INT64 if weights is None else ndarrays.dtype_of(weights))
        return {"total": _execute(replace(problem, dtype=accumulator_type("sum", term)))}
    shape = _execute(replace(problem, weights=None, dtype=INT64)).shape  # which checks the inputs too
    bins = math.prod(index.size for index in inputs)
    state = states.state_of(_execute, exact.as_scatter(_execute, in_batches(ndarrays, problem)[0], bins))
    return {name: each.reshape(*shape, *each.shape[1:]) for name, each in state.items()}


def _scatter(problem: Scatter) -> da.Array:
    dim, data = problem.dim, [problem.src] + [problem.weights] * (problem.weights is not None)
    facts, dims = REDUCTIONS[problem.reduce], tuple(range(dim, dim + len(problem.index.shape)))
    if facts.ranks:
        raise TypeError(f"reduce={problem.reduce!r} needs all terms at once, so it takes no Dask arrays")
    operands = [(keys_of(problem.index), dims), *((array, tuple(range(array.ndim))) for array in data)]
    if facts.by_position:  # the chunks must come in the order of the entries
        chunks = _common_chunks(operands)
        if any(len(chunks[axis]) > 1 for axis in dims[1:]):
            raise TypeError(f"reduce={problem.reduce!r} needs one chunk along each later axis of the index")
    like = replace(problem, index=replace(problem.index, values=None), src=None, weights=None)
    return _reduce(functools.partial(_reduce_chunk, like), operands, dims, like, [like.index.size], dim)


def _reduce_chunk(like: Scatter, keys: ndarray, src: ndarray, weights: ndarray | None = None) -> State:
    src = np.broadcast_to(src, (*src.shape[: like.dim], *keys.shape, *src.shape[like.dim + keys.ndim :]))
    src, weights = (with_one_axis(ndarrays, each, like.dim, keys.shape) for each in (src, weights))
    index: Index = flattened(replace(like.index, values=keys, shape=keys.shape))
    return states.state_of(_execute, replace(like, index=index, src=src, weights=weights))


def _reduce(
    chunk: Callable[..., State],
    operands: list[tuple[Array, Shape]],
    dims: Shape,
    like: Scatter,
    sizes: list[int],
    place: int | None = None,
) -> da.Array:
    """The result, over `dims`, of the states that `chunk` makes of the arrays, which lie along given axes.

    It has the axes that are kept, with those of `sizes` among them at `place`, or else last.
    """
    chunks = _common_chunks(operands)
    pairs = [item for array, axes in operands for item in (_cut(array, [chunks[i] for i in axes]), axes)]
    indexed, axes = operands[0][1], tuple(range(len(chunks)))
    for axis in indexed:
        pairs += [_one_each(np.cumsum((0, *chunks[axis][:-1]))), (axis,)]
    meta = np.empty((0,) * len(axes), ndarrays.native(like.target.dtype))
    partials = da.blockwise(
        functools.partial(_located, chunk, len(indexed)),
        axes,
        *pairs,
        adjust_chunks={axis: 1 if axis in dims else chunks[axis] for axis in axes},
        align_arrays=False,
        meta=meta,
        token="keyfold-partial",
    )
    merge = functools.partial(_merged, like)
    tree = {"split_every": _FAN_IN, "concatenate": False, "name": "keyfold-merge"}
    merged = da.reduction(partials, merge, merge, dims, dtype=meta.dtype, meta=meta, **tree)
    kept, new = [axis for axis in axes if axis not in dims], dict(enumerate(sizes, start=len(axes)))
    order = [*kept, *new] if place is None else [*kept[:place], *new, *kept[place:]]
    finish, meta = functools.partial(states.finished, _execute, like), np.empty((0,) * len(order), meta.dtype)
    return da.blockwise(
        finish, order, merged, kept, new_axes=new, align_arrays=False, meta=meta, token="keyfold-finish"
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


def _located(chunk: Callable[..., State], rank: int, *blocks: ndarray) -> State:
    """Runs `chunk`. The last `rank` blocks say where it starts, so errors name positions in the whole."""
    try:
        return chunk(*blocks[:-rank])
    except (IndexError, ValueError) as error:
        if not (fault := getattr(error, "fault", None)):
            raise
        places = zip(fault.position, blocks[-rank:], strict=False)
        raise fault._replace(
            position=tuple(place + start.item() for place, start in places)
        ).error() from None


def _merged(like: Scatter, partials: Any, axis: Shape, keepdims: bool) -> State:
    """Dask gives one state, or nested lists of them."""
    return states.merged(_execute, like, list(flatten(partials))) if type(partials) is list else partials


def _execute(problem: Problem) -> ndarray:
    """On this thread alone: Dask already runs as many tasks at once as a worker has threads."""
    with settings.changed(most_threads=1):
        return execute(problem)
