"""The custom ops of a rewritten graph, which Inductor can only call."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import keyfold as kf
from keyfold.arrays import tensors
from keyfold.arrays.layout import replace_axis
from keyfold.backends import Unavailable
from keyfold.core.dispatch import execute
from keyfold.core.problem import Index, Scatter
from keyfold.torch import report, steps
from keyfold.torch.groupings import grouped, wrapped

aten = torch.ops.aten
_library = torch.library.Library("keyfold_inductor", "DEF")


def _define(name: str, schema: str, real: Any, fake: Any) -> Any:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"keyfold_inductor::{name}", fake, lib=_library)
    return getattr(torch.ops.keyfold_inductor, name).default


def _twin(op: Any) -> Any:
    """An op that calls PyTorch's through the dispatcher, where it is routed as in an eager program."""
    name, _, schema = str(op._schema).removeprefix("aten::").partition("(")

    def call(*arguments: Any, **options: Any) -> Tensor:
        return op(*arguments, **options)

    return _define(name.replace(".", "_").lstrip("_"), f"({schema}", call, call)


def _writing_twin(op: Any) -> Any:
    name, _, schema = str(op._schema).removeprefix("aten::").partition("(")
    schema = schema.replace(" self,", " target,", 1).rpartition("->")[0]

    def call(target: Tensor, *arguments: Any, **options: Any) -> None:
        def apart(each: Tensor) -> Tensor:  # Inductor drops the program's own copy, as if this wrote nothing
            return each.clone() if tensors.shares_storage(each, target) else each

        op(target, *tree_map_only(Tensor, apart, arguments), **options)

    return _define(name.replace(".", "_"), f"({schema}-> ()", call, lambda *_, **__: None)


PUTS = (aten.index_put.default, aten._unsafe_index_put.default, aten.put.default)  # that may accumulate
TWINS = {
    op: _twin(op)
    for op in (
        *PUTS,
        aten._unsafe_masked_index_put_accumulate.default,
        aten.scatter_add.default,
        aten.scatter_reduce.two,
        aten.scatter.reduce,
        aten.scatter.value_reduce,
        aten.index_add.default,
        aten.index_reduce.default,
        aten.embedding_dense_backward.default,
    )
}
WRITING_TWINS: dict[Any, Any] = {
    op: _writing_twin(getattr(getattr(aten, f"{op._opname}_"), op._overloadname))
    for op in TWINS
    if hasattr(aten, f"{op._opname}_")
}


def _aggregate(
    src: Tensor,
    index: Tensor,
    gather: Tensor | None,
    weights: Tensor | None,
    size: int,
    dim: int,
    reduce: str,
    wraps: list[bool],
    target: Tensor | None,
) -> Tensor:
    """`wraps` tells for `index` and `gather` whether negative values count from the end.

    A `target` comes only with a gathered sum, which is added to a copy of it.
    """
    rows = src.shape[dim]
    try:
        if gather is None:
            keys = wrapped(index, size) if wraps[0] else index
            out = kf.aggregate(src, keys, reduce, size=size, dim=dim, weights=weights, invalid="assert")
        else:
            groups, sources = grouped(index, size, wraps[0]), grouped(gather, rows, wraps[1])
            if target is None:
                out = kf.aggregate(
                    src, groups, reduce, dim=dim, gather=sources, weights=weights, dtype=src.dtype
                )
            else:
                ends = (
                    Index(groups, size, "index", index.shape, "skip"),
                    Index(sources, rows, "gather", index.shape, "skip"),
                )
                out = execute(
                    Scatter(target.contiguous(), dim, ends[0], src, reduce, True, False, ends[1], weights)
                )
    except Unavailable:  # which the routed operator reports
        terms = src if gather is None else src.index_select(dim, wrapped(gather, rows))
        terms = terms if weights is None else (terms * weights).to(src.dtype)
        places = steps.along(wrapped(index, size), dim, src.ndim).expand(terms.shape)
        if target is not None:
            return target.scatter_add(dim, places, terms)
        zeros = src.new_zeros(replace_axis(src.shape, dim, size))
        return zeros.scatter_reduce_(dim, places, terms, reduce, include_self=False)
    report.took("compiled scatter" if gather is None else "compiled messages, fused")
    return out


def _fake_aggregate(
    src: Tensor, index: Any, gather: Any, weights: Any, size: int, dim: int, *_: Any
) -> Tensor:
    return src.new_empty(replace_axis(src.shape, dim, size))


aggregate = _define(
    "aggregate", torch.library.infer_schema(_aggregate, mutates_args=()), _aggregate, _fake_aggregate
)
