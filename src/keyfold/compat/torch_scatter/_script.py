"""The calls that TorchScript can compile, trace and save. It sees each as one op, made of keyfold's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keyfold.compat.torch_scatter import _by_index, _by_offsets

_library = torch.library.Library("keyfold_scatter", "DEF")
for _function in (
    _by_index.scatter,
    _by_index.segment_coo,
    _by_index.gather_coo,
    _by_index.softmax,
    _by_index.logsumexp,
    _by_index.std,
    _by_offsets.segment_csr,
    _by_offsets.gather_csr,
):
    # A schema cannot say that a result is `out` only if that is given, so TorchScript must assume the worst.
    _schema = torch.library.infer_schema(_function, mutates_args=(), op_name=_function.__name__)
    _library.impl(_library.define(_schema, "CONSERVATIVE"), _function, "CompositeImplicitAutograd")
    if "SymInt? size" in _schema:  # a trace holds `x.size(0)` as a tensor, and any integer as a constant
        _schema = _schema.replace("(", "_sized(", 1).replace("SymInt? size", "Tensor size")
        _library.impl(_library.define(_schema, "CONSERVATIVE"), _function, "CompositeImplicitAutograd")


def _call(function: Callable[..., Any], *arguments: Any, size: Any = None) -> Any:
    if not torch.jit.is_tracing():
        return function(*arguments)
    name = function.__name__ + ("_sized" if isinstance(size, Tensor) else "")
    return getattr(torch.ops.keyfold_scatter, name)(*arguments)


def scatter(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, reduce: str, with_arg: bool
) -> tuple[Tensor, Tensor]:
    if torch.jit.is_scripting():
        return torch.ops.keyfold_scatter.scatter(src, index, dim, out, size, reduce, with_arg)
    return _call(_by_index.scatter, src, index, dim, out, size, reduce, with_arg, size=size)


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None, size: int | None, reduce: str, with_arg: bool
) -> tuple[Tensor, Tensor]:
    if torch.jit.is_scripting():
        return torch.ops.keyfold_scatter.segment_coo(src, index, out, size, reduce, with_arg)
    return _call(_by_index.segment_coo, src, index, out, size, reduce, with_arg, size=size)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None) -> Tensor:
    if torch.jit.is_scripting():
        return torch.ops.keyfold_scatter.gather_coo(src, index, out)
    return _call(_by_index.gather_coo, src, index, out)


def softmax(src: Tensor, index: Tensor, dim: int, size: int | None, log: bool) -> Tensor:
    if torch.jit.is_scripting():
        return torch.ops.keyfold_scatter.softmax(src, index, dim, size, log)
    return _call(_by_index.softmax, src, index, dim, size, log, size=size)


def logsumexp(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None) -> Tensor:
    if torch.jit.is_scripting():
        return torch.ops.keyfold_scatter.logsumexp(src, index, dim, out, size)
    return _call(_by_index.logsumexp, src, index, dim, out, size, size=size)


def std(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, unbiased: bool) -> Tensor:
    if torch.jit.is_scripting():
        return torch.ops.keyfold_scatter.std(src, index, dim, out, size, unbiased)
    return _call(_by_index.std, src, index, dim, out, size, unbiased, size=size)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str, with_arg: bool
) -> tuple[Tensor, Tensor]:
    if torch.jit.is_scripting():
        return torch.ops.keyfold_scatter.segment_csr(src, indptr, out, reduce, with_arg)
    return _call(_by_offsets.segment_csr, src, indptr, out, reduce, with_arg)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    if torch.jit.is_scripting():
        return torch.ops.keyfold_scatter.gather_csr(src, indptr, out)
    return _call(_by_offsets.gather_csr, src, indptr, out)
