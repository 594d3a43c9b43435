"""The custom ops' signatures: a problem as flat arguments, and back."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from keyfold.arrays import tensors
from keyfold.arrays.layout import replace_axis
from keyfold.core.problem import (
    Cumsum,
    Dots,
    Extent,
    Fresh,
    Group,
    Histogram,
    Index,
    Problem,
    Ravel,
    Scatter,
    Softmax,
    Take,
    keys_of,
)
from keyfold.groups import Groups

_INDEX = (
    "Tensor? {0}, Tensor? {0}_offsets, Tensor? {0}_order, SymInt {0}_size, SymInt[] {0}_shape, str {0}_rules"
)
_INDEX_ARGUMENTS = 6
_PAIR = f"{_INDEX.format('index')}, {_INDEX.format('gather')}"
_INDICES = "Tensor[] indices, SymInt[] sizes, SymInt[] shape, str rules"
_SCATTER = (
    f"Tensor src, Tensor? weights, {_PAIR}, int dim, str reduce, bool include_self, bool omit_nan, "
    "ScalarType dtype, Scalar fill"
)
SCHEMAS = {
    "scatter": f"(Tensor? target, {_SCATTER}) -> Tensor",
    "scatter_arg": f"(Tensor? target, {_SCATTER}) -> (Tensor, Tensor)",
    "scatter_": f"(Tensor(a!) target, {_SCATTER}) -> ()",
    "scatter_backward": f"(Tensor grad, Tensor? arg, bool[] needs, {_SCATTER}) -> (Tensor, Tensor)",
    "take": f"(Tensor src, {_INDEX.format('index')}, int dim) -> Tensor",
    "cumsum": f"(Tensor src, {_INDEX.format('index')}, int dim, ScalarType dtype, bool reverse) -> Tensor",
    "softmax": f"(Tensor src, {_INDEX.format('index')}, int dim, bool log) -> Tensor",
    "dots": f"(Tensor left, Tensor right, {_PAIR}, ScalarType dtype) -> Tensor",
    "histogram": f"(Tensor? weights, {_INDICES}, int[] dims, ScalarType dtype, bool grows) -> Tensor",
    "ravel": f"({_INDICES}) -> Tensor",
    # The extent is the length of an empty tensor, because every tracer keeps a length symbolic.
    "extent": f"({_INDEX.format('index')}) -> Tensor",
    "group": f"({_INDEX.format('index')}) -> (Tensor, Tensor, Tensor)",
}


def call_op(problem: Problem) -> Any:
    """Solve a problem through its custom op."""
    ops = torch.ops.keyfold
    if isinstance(problem, Scatter):
        if problem.in_place:
            ops.scatter_.default(*pack_scatter(problem))
            return problem.target
        return (ops.scatter_arg if problem.return_arg else ops.scatter).default(*pack_scatter(problem))
    if isinstance(problem, Take):
        return ops.take.default(problem.src, *_pack(problem.index), problem.dim)
    if isinstance(problem, Cumsum):
        mode = problem.dim, tensors.NATIVE[problem.dtype], problem.reverse
        return ops.cumsum.default(problem.src, *_pack(problem.index), *mode)
    if isinstance(problem, Softmax):
        return ops.softmax.default(problem.src, *_pack(problem.index), problem.dim, problem.log)
    if isinstance(problem, Dots):
        indices = *_pack(problem.index), *_pack(problem.gather)
        return ops.dots.default(problem.left, problem.right, *indices, tensors.NATIVE[problem.dtype])
    if isinstance(problem, Histogram):
        options = list(problem.dims), tensors.NATIVE[problem.dtype], problem.grows
        return ops.histogram.default(problem.weights, *_pack_all(problem.inputs), *options)
    if isinstance(problem, Ravel):
        return ops.ravel.default(*_pack_all(problem.indices))
    if isinstance(problem, Extent):
        return ops.extent.default(*_pack(problem.index)).shape[0]
    assert isinstance(problem, Group)  # a `Summary` is of plain arrays only
    return Groups.trusted(*ops.group.default(*_pack(problem.index)))


def pack_scatter(problem: Scatter) -> tuple[Any, ...]:
    target: Any = problem.target
    if isinstance(target, Fresh):
        target, dtype, fill = None, tensors.NATIVE[target.dtype], target.fill
    else:
        dtype, fill = target.dtype, 0
    indices = *_pack(problem.index), *_pack(problem.gather)
    reduce = problem.reduce if problem.parameter is None else f"{problem.reduce} {problem.parameter}"
    options = problem.dim, reduce, problem.include_self, problem.omit_nan
    return target, problem.src, problem.weights, *indices, *options, dtype, fill


def _pack(index: Index | None) -> tuple[Any, ...]:
    if index is None:
        return None, None, None, 0, [], ""
    values = index.values
    arrays = (
        (values._index, values._offsets, values._order)
        if isinstance(values, Groups)
        else (values, None, None)
    )
    return *arrays, index.size, list(index.shape), _write_rules(index)


def _pack_all(indices: Sequence[Index]) -> tuple[Any, ...]:
    rules = ";".join([_write_rules(index) for index in indices])
    return (
        [keys_of(index) for index in indices],
        [index.size for index in indices],
        list(indices[0].shape),
        rules,
    )


def _write_rules(index: Index) -> str:
    # A compiled graph must not wait for its device. On the CPU the two modes are the same.
    invalid = "assert" if index.invalid == "raise" and torch.compiler.is_compiling() else index.invalid
    ignore = "" if index.ignore is None else str(operator.index(index.ignore))  # makes a traced int constant
    flags = ["wrap" if index.wrap else "", "ascends" if index.ascends else ""] + ["exact"] * index.exact
    return ",".join([index.name, invalid, ignore, *flags])


@functools.lru_cache(maxsize=256)
def _read_rules(rules: str) -> tuple[str, str, int | None, bool, bool, bool]:
    name, invalid, ignore, wrap, ascends, *exact = rules.split(",")
    return name, invalid, int(ignore) if ignore else None, bool(wrap), bool(ascends), bool(exact)


def _index(values: Any, offsets: Any, order: Any, size: int, shape: Sequence[int], rules: str) -> Index:
    name, *options = _read_rules(rules)
    held = values if offsets is None else Groups.trusted(offsets, order, values)
    return Index(held, size, name, tuple(shape), *options)  # type: ignore[arg-type]


def _pair(arguments: Sequence[Any]) -> tuple[Index, Index | None]:
    index, gather = arguments[:_INDEX_ARGUMENTS], arguments[_INDEX_ARGUMENTS : 2 * _INDEX_ARGUMENTS]
    return _index(*index), _index(*gather) if gather[-1] else None


def _indices(arrays: list[Tensor], sizes: list[int], shape: list[int], rules: str) -> tuple[Index, ...]:
    parts = zip(arrays, sizes, rules.split(";"), strict=True)
    return tuple(_index(values, None, None, size, shape, each) for values, size, each in parts)


def unpack_scatter(
    target: Any, src: Tensor, weights: Any, *rest: Any, in_place: bool = False, return_arg: bool = False
) -> Scatter:
    index, gather = _pair(rest)
    dim, reduce, include_self, omit_nan, dtype, fill = rest[2 * _INDEX_ARGUMENTS :]
    if target is None:
        target = Fresh(replace_axis(src.shape, dim, index.size), tensors.parse_dtype(dtype), fill)
    reduce, _, parameter = reduce.partition(" ")
    options = gather, weights, omit_nan, return_arg, float(parameter) if parameter else None
    return Scatter(target, dim, index, src, reduce, include_self, in_place, *options)


UNPACK: dict[str, Callable[..., Any]] = {
    "scatter": unpack_scatter,
    "scatter_arg": functools.partial(unpack_scatter, return_arg=True),
    "scatter_": functools.partial(unpack_scatter, in_place=True),
    "take": lambda src, *rest: Take(src, rest[-1], _index(*rest[:-1])),
    "cumsum": lambda src, *rest: Cumsum(
        src, rest[-3], _index(*rest[:-3]), tensors.parse_dtype(rest[-2]), rest[-1]
    ),
    "softmax": lambda src, *rest: Softmax(src, rest[-2], _index(*rest[:-2]), rest[-1]),
    "dots": lambda left, right, *rest: _dots(left, right, *_pair(rest), rest[-1]),
    "histogram": lambda weights, *rest: _histogram(weights, _indices(*rest[:-3]), *rest[-3:]),
    "ravel": lambda *arguments: Ravel(_indices(*arguments)),
    "extent": lambda *arguments: Extent(_index(*arguments)),
    "group": lambda *arguments: Group(_index(*arguments)),
}


def _dots(left: Tensor, right: Tensor, index: Index, gather: Index | None, dtype: torch.dtype) -> Dots:
    return Dots(left, index, right, gather, tensors.parse_dtype(dtype))


def _histogram(
    weights: Any, inputs: tuple[Index, ...], dims: list[int], dtype: Any, grows: bool
) -> Histogram:
    return Histogram(inputs, tuple(dims), weights, tensors.parse_dtype(dtype), grows)
