"""Replaces the accumulating scatters of a graph, with the gather and the product before them if it can."""

import operator
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.operator_schemas import normalize_function

from keyfold.arrays.layout import replace_axis
from keyfold.core.reductions import REDUCTIONS
from keyfold.torch.inductor import ops

aten = torch.ops.aten
_SCATTERS = (aten.scatter_add.default, aten.scatter_reduce.two)
_INDEXED = (aten.index.Tensor, aten._unsafe_index.Tensor)
_REDUCTIONS = ("sum", "mean", "amin", "amax")
_MOST_FACTORS = 6  # whose product float64 holds, whatever float32s they are
_RESHAPES = (aten.expand.default, aten.view.default, aten.alias.default)
_TAGS: tuple[str, ...] = ("partitioner_tag", "recompute", "ac_graph_id")  # which tell where a node is to run


class Rows(NamedTuple):
    """A 1-D index of the rows along `dim`."""

    keys: Node  # perhaps repeated along the other axes
    dim: int
    wraps: bool  # negative values count from the end


class Factor(NamedTuple):
    """A number for each entry, or for each of its heads."""

    node: Node
    divides: bool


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
    """Make one `aggregate` of a reduction of whole rows into a new array. The node keeps its annotations."""
    found, out = _scattered(node), _value(node)
    if found is None or not (out.is_floating_point() and out.is_contiguous()):
        return False
    rows, terms, reduce, target = found
    shape = replace_axis(out.shape, rows.dim, _entries(rows))
    if not (_same(_value(terms).shape, shape) and _value(terms).dtype is out.dtype):
        return False
    src, gather, factors = _factors(terms, rows.dim, _most_factors(out, reduce)) or (terms, None, [])
    if target is not None and gather is None:
        return False
    size = _call(node, aten.sym_size.int, node.args[0], rows.dim)
    sources, wraps = gather and _flat(node, gather), [rows.wraps, bool(gather and gather.wraps)]
    node.args = (
        src,
        _flat(node, rows),
        sources,
        _weights(node, factors),
        size,
        rows.dim,
        reduce,
        wraps,
        target,
    )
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


def _scattered(node: Node) -> tuple[Rows, Node, str, Node | None] | None:
    """The index, the terms, the reduction, and the target unless it is zeros."""
    given = _arguments(node)
    reduce, target = given.get("reduce", "sum"), node.args[0]
    assert isinstance(target, Node)
    is_zeros, adds = target.target is aten.full.default and target.args[1] == 0, reduce == "sum"
    if reduce not in _REDUCTIONS or not (adds if given.get("include_self", True) else is_zeros):
        return None
    if not is_zeros and any(user.target is aten.copy_.default for user in target.users):  # an input, in place
        return None
    if node.target in _SCATTERS:
        rows, terms = _repeated(given["index"], given["dim"], _value(node)), given["src"]
    elif node.target in (aten.index_add.default, aten.index_reduce.default) and given.get("alpha", 1) == 1:
        rows, terms = _one_axis(given["index"], given["dim"], _value(node)), given["source"]
    elif node.target in (aten.index_put.default, aten._unsafe_index_put.default):
        rows, terms = _sole(given["indices"], _value(node)), given["values"]
    else:
        return None
    return rows and (rows, terms, reduce, None if is_zeros else target)


def _factors(terms: Node, dim: int, most: int) -> tuple[Node, Rows, list[Factor]] | None:
    """The terms as a source, the index that gathers from it, and up to `most` factors."""
    whole, terms = _value(terms), _bare(terms)
    if gathered := _gathered(terms):
        return (*gathered, []) if gathered[1].dim == dim else None
    if not most or terms.target not in (aten.mul.Tensor, aten.div.Tensor):
        return None
    divides = terms.target is aten.div.Tensor
    pairs: list[Any] = [terms.args] if divides else [terms.args, terms.args[::-1]]
    for rows, by in pairs:
        if not (isinstance(rows, Node) and isinstance(by, Node) and _weighs(_value(by), whole, dim)):
            continue
        fits = _same(_value(rows).shape, whole.shape) and _value(rows).dtype is whole.dtype
        if fits and (found := _factors(rows, dim, most - 1)) and (most > 1 or not divides):
            return found[0], found[1], [*found[2], Factor(by, divides)]
    return None


def _most_factors(out: torch.Tensor, reduce: str) -> int:
    if not REDUCTIONS[reduce].is_linear:  # its gradient looks for equal products
        return 0
    has_wider_type = out.dtype is not torch.float64 and out.device.type in ("cpu", "cuda")
    return _MOST_FACTORS if out.ndim > 1 and has_wider_type else 1


def _weights(before: Node, factors: list[Factor]) -> Node | None:
    """Several are joined in float64, since their product may leave a range that the terms keep to."""
    if not factors:
        return None
    (weights, divides), *rest = factors
    if divides or rest:
        weights = _call(before, torch.ops.prims.convert_element_type.default, weights, torch.float64)
    if divides:
        weights = _call(before, aten.reciprocal.default, weights)
    for by, divides in rest:
        weights = _call(before, aten.div.Tensor if divides else aten.mul.Tensor, weights, by)
    for _ in range(_value(before).ndim - _value(weights).ndim):
        weights = _call(before, aten.unsqueeze.default, weights, 0)
    return weights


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
        value = op(*map_arg((first, *rest), _value))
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
