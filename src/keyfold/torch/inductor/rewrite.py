"""Replaces the accumulating scatters of a graph, with the gather and the product before them if it can."""

import operator
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.operator_schemas import normalize_function

from keyfold.arrays.layout import replace_axis
from keyfold.core.reductions import REDUCTIONS
from keyfold.torch.inductor import ops

aten = torch.ops.aten
_SCATTERS = (aten.scatter_add.default, aten.scatter_reduce.two)
_INDEXED = (aten.index.Tensor, aten._unsafe_index.Tensor)
_REDUCTIONS = ("sum", "mean", "amin", "amax")
_RESHAPES = (aten.expand.default, aten.view.default, aten.alias.default)
_TAGS: tuple[str, ...] = ("partitioner_tag", "recompute", "ac_graph_id")  # which tell where a node is to run


class Rows(NamedTuple):
    """A 1-D index of the rows along `dim`."""

    keys: Node  # perhaps repeated along the other axes
    dim: int
    wraps: bool  # negative values count from the end


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.op != "call_function" or node.target not in ops.TWINS:
            continue
        if node.target in ops.PUTS and not _arguments(node)["accumulate"]:
            continue
        if not (_fuse(node) or _write_in_place(node)):
            node.target = ops.TWINS[node.target]
    graph.eliminate_dead_code()


def _fuse(node: Node) -> bool:
    """Make one `aggregate` of a reduction of whole rows into zeros. The node keeps its annotations."""
    found, out = _scattered(node), _value(node)
    if found is None or not (out.is_floating_point() and out.is_contiguous()):
        return False
    rows, terms, reduce = found
    shape = replace_axis(out.shape, rows.dim, _entries(rows))
    if not (_same(_value(terms).shape, shape) and _value(terms).dtype is out.dtype):
        return False
    src, gather, weights = _factors(terms, rows.dim)
    if weights is not None and not REDUCTIONS[reduce].is_linear:  # its gradient looks for equal products
        src, gather, weights = terms, None, None
    size = _call(node, aten.sym_size.int, node.args[0], rows.dim)
    if weights is not None:
        for _ in range(out.ndim - _value(weights).ndim):
            weights = _call(node, aten.unsqueeze.default, weights, 0)
    sources, wraps = gather and _flat(node, gather), [rows.wraps, bool(gather and gather.wraps)]
    node.args = src, _flat(node, rows), sources, weights, size, rows.dim, reduce, wraps
    node.target, node.kwargs = ops.aggregate, {}
    node.meta.pop("eager_input_vals", None)
    return True


def _write_in_place(node: Node) -> bool:
    """Let Inductor update an input where it is, as it would have, if the program asked for that."""
    target, *rest = _arguments(node).items()
    op, array, out = ops.WRITING_TWINS.get(node.target), target[1], _value(node)
    if op is None or array.op != "placeholder" or not (_value(array).is_contiguous() and out.is_contiguous()):
        return False
    with node.graph.inserting_before(node):
        call = node.graph.call_function(auto_functionalized, (op,), {"target": array, **dict(rest)})
    call.meta = _tags(node) | {"val": (None, out)}
    node.target, node.args, node.kwargs = operator.getitem, (call, 1), {}
    node.meta.pop("eager_input_vals", None)
    return True


def _scattered(node: Node) -> tuple[Rows, Node, str] | None:
    """The index, the terms and the reduction."""
    given = _arguments(node)
    reduce, target = given.get("reduce", "sum"), node.args[0]
    is_zeros = isinstance(target, Node) and target.target is aten.full.default and target.args[1] == 0
    if not is_zeros or reduce not in _REDUCTIONS or (reduce != "sum" and given["include_self"]):
        return None
    if node.target in _SCATTERS:
        rows, terms = _repeated(given["index"], given["dim"], _value(node)), given["src"]
    elif node.target in (aten.index_add.default, aten.index_reduce.default) and given.get("alpha", 1) == 1:
        rows, terms = _one_axis(given["index"], given["dim"], _value(node)), given["source"]
    elif node.target in (aten.index_put.default, aten._unsafe_index_put.default):
        rows, terms = _sole(given["indices"], _value(node)), given["values"]
    else:
        return None
    return rows and (rows, terms, reduce)


def _factors(terms: Node, dim: int) -> tuple[Node, Rows | None, Node | None]:
    """The terms as a source, the index that gathers from it, and weights."""
    whole, terms = _value(terms), _bare(terms)
    pairs: list[Any] = [(terms, None)]
    if terms.target is aten.mul.Tensor and all(isinstance(each, Node) for each in terms.args):
        pairs += [terms.args, terms.args[::-1]]
    for rows, weights in pairs:
        gathered = _gathered(_bare(rows))
        if (
            gathered is None
            or gathered[1].dim != dim
            or (weights and not _weighs(_value(weights), whole, dim))
        ):
            continue
        if _same(_value(rows).shape, whole.shape) and _value(rows).dtype is whole.dtype:
            return *gathered, weights
    return terms, None, None


def _bare(node: Any) -> Node:
    """Without the steps that change nothing."""
    while node.target in _RESHAPES and _same(_value(node).shape, _value(node.args[0]).shape):
        node = node.args[0]
    return node


def _weighs(weights: Any, terms: torch.Tensor, dim: int) -> bool:
    """Whether there is a weight for each entry, or for each of its heads."""
    if not (isinstance(weights, torch.Tensor) and weights.ndim and weights.dtype is terms.dtype):
        return False
    shape = (1,) * (terms.ndim - weights.ndim) + tuple(weights.shape)
    return _same(shape[dim], terms.shape[dim]) and (terms.ndim == 1 or _same(shape[-1], 1))


def _gathered(node: Node) -> tuple[Node, Rows] | None:
    if node.target not in (*_INDEXED, aten.gather.default, aten.embedding.default):
        return None
    given, source = _arguments(node), node.args[0]
    assert isinstance(source, Node)
    if node.target in _INDEXED:
        rows = _sole(given["indices"], _value(source))
    elif node.target is aten.gather.default:
        rows = _repeated(given["index"], given["dim"], _value(source))
    else:
        rows = _one_axis(given["indices"], 0, _value(source))
    return rows and (source, rows)


def _one_axis(index: Node, dim: int, array: torch.Tensor, wraps: bool = False) -> Rows | None:
    value = _value(index)
    fits = value.ndim == 1 and value.dtype in (torch.int64, torch.int32) and value.device == array.device
    return Rows(index, dim % array.ndim, wraps) if fits and array.ndim else None


def _sole(indices: list[Node | None], array: torch.Tensor) -> Rows | None:
    given = [(index, dim) for dim, index in enumerate(indices) if index is not None]
    return _one_axis(*given[0], array, True) if len(given) == 1 else None


def _repeated(index: Node, dim: int, array: torch.Tensor) -> Rows | None:
    """An index of the array's rank that is the same in every fiber."""
    value = _value(index)
    if not array.ndim or value.ndim != array.ndim:
        return None
    dim %= array.ndim
    for axis, (length, stride) in enumerate(zip(value.shape, value.stride(), strict=True)):
        repeats = _same(stride, 0) or _same(length, 1)
        if axis != dim and not (
            repeats and _same(length, array.shape[axis]) and statically_known_true(length > 0)
        ):
            return None
    return Rows(index, dim, False)


def _entries(rows: Rows) -> Any:
    shape = _value(rows.keys).shape
    return shape[rows.dim if len(shape) > 1 else 0]


def _flat(before: Node, rows: Rows) -> Node:
    index, rank = rows.keys, _value(rows.keys).ndim
    for axis in reversed(range(rank if rank > 1 else 0)):
        if axis != rows.dim:
            index = _call(before, aten.select.int, index, axis, 0)
    return index


def _call(before: Node, op: Any, first: Any, *rest: Any) -> Any:
    with _value(first).fake_mode:
        value = op(_value(first), *rest)
    if type(value) is int:
        return value
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, (first, *rest))
    node.meta = _tags(before) | {"val": value}
    return node


def _tags(node: Node) -> dict[str, Any]:
    return {name: node.meta[name] for name in _TAGS if name in node.meta}


def _arguments(node: Node) -> dict[str, Any]:
    named = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
    assert named
    return named.kwargs


def _value(node: Node) -> Any:
    return node.meta["val"]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and len(first) != len(second):
        return False
    return statically_known_true(sym_eq(first, second))
