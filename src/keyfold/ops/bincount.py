"""Counts and joint tables."""

import math
from typing import Any

from keyfold.arrays import Array, Library, is_tensor
from keyfold.arrays.lazy import any_lazy, lazy_library
from keyfold.core.dispatch import solve
from keyfold.core.dtypes import INT64, DType
from keyfold.core.problem import MAX_BINS, Histogram, held_array
from keyfold.groups import Groups
from keyfold.ops.arguments import (
    check_apart,
    is_literal,
    pick_library,
    read_data,
    read_dim,
    read_index,
    read_length,
    read_target,
    repeated,
)
from keyfold.prepared.calls import prepared
from keyfold.prepared.symbols import greatest


@prepared
def bincount(
    input: Any,
    weights: Any = None,
    minlength: int = 0,
    *,
    length: int | tuple[int, ...] | None = None,
    dim: int | tuple[int, ...] | None = None,
    ignore_index: int | None = None,
    dtype: Any = None,
    out: Array = None,
    exact: bool = False,
    invalid: str = "raise",
) -> Array:
    """How often each non-negative integer occurs in `input`, or the sum of its `weights`.

    The length is `max(max(input) + 1, minlength)`, unless `length` or `out` fixes it. A tuple of inputs
    with a tuple `length` gives their joint table. Input of any rank is counted whole, or over the axes
    `dim`, with the others kept in front. `out` is overwritten and returned.
    """
    joint = isinstance(length, tuple) or (
        isinstance(input, tuple) and not all(is_literal(each) for each in input)
    )
    if joint and (not isinstance(input, tuple) or not input):
        raise TypeError("a tuple length needs a tuple of inputs, one for each axis of the table")
    values = input if joint else (input,)
    lazy = any_lazy(*values, weights) and lazy_library("length", length, out=out)
    if lazy:
        lib, like = lazy, None
    elif out is None:
        lib, like = pick_library(weights if is_tensor(weights) else None, *values, weights)
    else:
        lib, like = read_target(out, "out", True)
    least = read_length(minlength, "minlength")
    sizes = _fixed_sizes(len(values), joint, length, like if out is not None else None, least)

    entries = len(weights) if isinstance(weights, list | tuple | range) else None
    if weights is not None and not is_literal(weights):
        weights = lib.adopt(weights, "weights", like)
        entries = weights.shape[0] if weights.ndim == 1 else None
    inputs = []
    for number, value in enumerate(values):
        name, size = f"input[{number}]" if joint else "input", sizes[number] if sizes else None
        inputs.append(read_index(lib, value, name, like, size, invalid, ignore_index, entries, "biu"))
    first = inputs[0]
    first.exact = bool(exact)
    for other in inputs[1:]:
        if other.shape != first.shape:
            raise ValueError(
                f"{other.name} has shape {tuple(other.shape)}, but input[0] has {tuple(first.shape)}"
            )
    if sizes is None:
        first.size = greatest(first.size, least)
    if math.prod([index.size for index in inputs]) > MAX_BINS:
        raise ValueError(
            f"a table of {' x '.join(str(index.size) for index in inputs)} has more than 2**32 bins"
        )

    like = held_array(first)
    result = None if dtype is None else lib.parse_dtype(dtype)
    if out is not None:
        if result not in (None, lib.dtype_of(out)):
            raise TypeError(f"dtype is {result}, but out has type {lib.dtype_of(out)}")
        result = lib.dtype_of(out)
    if weights is not None:
        weights = _read_weights(lib, weights, like, first.shape, result, exact)
    result = _result_type(lib, weights, result)
    dims = _read_dims(dim, len(first.shape))
    grows = sizes is None and not isinstance(input, Groups)
    problem = Histogram(tuple(inputs), dims, weights, result, grows)
    if out is None:
        return lazy.solve(problem) if lazy else solve(lib, problem, like, weights)
    shape = (*(each for axis, each in enumerate(first.shape) if axis not in dims), *(i.size for i in inputs))
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {tuple(out.shape)}")
    check_apart(lib, out, "out")
    out[...] = solve(lib, problem, like, weights)
    return out


def _fixed_sizes(count: int, joint: bool, length: Any, out: Array, least: int) -> tuple[int, ...] | None:
    if length is not None:
        sizes = tuple(
            [read_length(each, "length") for each in (length if isinstance(length, tuple) else [length])]
        )
    elif out is not None:
        sizes = tuple(out.shape[-count:])
    elif joint:
        raise ValueError("a tuple of inputs needs a tuple length, one for each axis of the table")
    else:
        return None
    if len(sizes) != count:
        raise ValueError(f"{count} inputs need as many lengths, got {sizes}")
    if least > min(sizes):
        raise ValueError(f"minlength is {least}, but the length is fixed at {min(sizes)}")
    return sizes


def _read_weights(
    lib: Library, value: Any, like: Array, shape: tuple[int, ...], result: DType | None, exact: bool
) -> Array:
    if result is not None and is_literal(value):
        weights = read_data(lib, value, "weights", like, result)
    else:
        weights = lib.adopt(value, "weights", like)
    if weights.shape == shape:
        return weights
    if weights.ndim:
        raise ValueError(f"weights has shape {tuple(weights.shape)}, but input has {tuple(shape)}")
    return repeated(lib, weights, shape, exact)


def _result_type(lib: Library, weights: Array, result: DType | None) -> DType:
    given = INT64 if weights is None else lib.dtype_of(weights)
    if result is None:
        return INT64 if weights is None else lib.bincount_type(given)
    if result.kind == "b" or (given.inexact and result.kind not in (given.kind, "c")):
        what = "counts" if weights is None else f"weights of type {given}"
        raise TypeError(f"{what} cannot be summed into {result}; choose another dtype=")
    return result


def _read_dims(dim: Any, rank: int) -> tuple[int, ...]:
    if dim is None:
        return tuple(range(rank))
    dims = sorted(read_dim(each, rank) for each in (dim if isinstance(dim, tuple | list) else [dim]))
    if len(set(dims)) != len(dims):
        raise ValueError(f"dim {dim} names an axis twice")
    return tuple(dims) if rank else ()
