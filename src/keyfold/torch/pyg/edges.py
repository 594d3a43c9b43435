"""Remembers what PyG's layers make of a graph's edges alone, which they would make anew on every call."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keyfold.arrays import tensors
from keyfold.prepared.calls import under_dynamo
from keyfold.torch import recall, report

cache = recall.Cache(least=0, measure=lambda made: made[0].shape[-1])
_MOST_EDGES = recall.MOST_ENTRIES // 4  # which leaves room for the result, with as many loops
_CONSTANTS = frozenset((type(None), bool, int, str, torch.dtype))


def remembering(original: Any, least_edges: int) -> Callable[..., Any]:
    """For a function of an edge list, which gives a tuple of tensors and Nones and has no effects."""
    name = f"PyG's {original.__name__}"

    def make(edges: Tensor, rest: tuple[Any, ...], options: tuple[Any, ...], _: torch.dtype) -> Any:
        return original(edges, *rest, **dict(options))

    def call(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        edges = arguments[0] if arguments and not is_dynamo_compiling() else None
        size = edges.numel() if type(edges) is Tensor else None  # a tracer makes it no int
        pays = type(size) is int and least_edges <= size // 2 <= _MOST_EDGES
        if not (pays and report.is_on and _may_keep(*arguments, *options.values())):
            return original(*arguments, **options)
        made = cache.recall(make, arguments[0], arguments[1:], (*options.items(),), torch.get_default_dtype())
        report.took(name)
        return tuple([each if each is None else tensors.empty_like(each).copy_(each) for each in made])

    def remembered(*arguments: Any, **options: Any) -> Any:
        return call(arguments, options)

    # For a function with overloads, TorchScript reads the original's source but looks up names in this one's.
    twin = FunctionType(remembered.__code__, original.__globals__, closure=remembered.__closure__)
    return functools.wraps(original)(twin)


def _may_keep(edges: Tensor, *options: Any) -> bool:
    return (
        _CONSTANTS.issuperset(map(type, options))
        and edges.is_cpu
        and edges.dtype in (torch.int64, torch.int32)
        and edges.layout is torch.strided
        and not tensors.is_traced([edges])
        and edges.is_contiguous()
        and not under_dynamo()
    )
