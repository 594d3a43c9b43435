"""torch_scatter's functions of an index, as keyfold's problems."""

import math
from dataclasses import replace

import torch
from torch import Tensor

import keyfold as kf
from keyfold.arrays import tensors
from keyfold.arrays.layout import replace_axis
from keyfold.compat.torch_scatter import _shared, _touched
from keyfold.compat.torch_scatter._shared import check_out, expand, fresh, read_src
from keyfold.core.problem import Extent, Index, keys_of
from keyfold.ops.arguments import (
    flattened,
    read_dim,
    read_index,
    read_length,
)
from keyfold.torch import steps

_DIVISOR_OFFSET = 1e-6


def scatter(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, reduce: str, with_arg: bool
) -> tuple[Tensor, Tensor]:
    src, dim, keys = _read(src, index, dim, out, size)
    how = _shared.read_reduce(reduce, _shared.SCATTER_REDUCTIONS, src)
    return _reduce(src, dim, keys, out, how, with_arg, "floor")


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None, size: int | None, reduce: str, with_arg: bool
) -> tuple[Tensor, Tensor]:
    src, dim, keys = _read(src, index, _shared.last_axis(index, "index", read_src(src)), out, size)
    how = _shared.read_reduce(reduce, _shared.SEGMENT_REDUCTIONS, src)
    if keys.is_elementwise:
        _shared.require(index[..., 1:] >= index[..., :-1], "index must be sorted along its last axis")
    else:
        keys.ascends = True
    return _reduce(src, dim, keys, out, how, with_arg, "trunc")


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None) -> Tensor:
    src = read_src(src)
    dim = _shared.last_axis(index, "index", src)
    check_out(out, src, dim, index.shape[dim])
    keys = read_index(tensors, index, "index", src, src.shape[dim], "raise")
    keys = _line_up(keys, dim, replace_axis(src.shape, dim, index.shape[dim]))
    rows = kf.take(src, keys, dim=dim)
    return rows if out is None else out.copy_(rows)


def softmax(src: Tensor, index: Tensor, dim: int, size: int | None, log: bool) -> Tensor:
    src, dim, keys = _read(_floating(src), index, dim, None, size)
    return kf.softmax(src, keys, dim=dim, log=log)


def logsumexp(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None) -> Tensor:
    src, dim, keys = _read(_floating(src), index, dim, out, size)
    if out is None:
        return fresh(src, dim, keys, "logsumexp")[0]

    def update(out: Tensor, keys: Index) -> None:
        """`out` is one more term of each group, which an empty group then keeps."""
        logs = kf.aggregate(steps.widen(src), keys, "logsumexp", dim=dim)
        pairs = torch.stack([logs, out.to(logs.dtype)])
        out.copy_(kf.aggregate(pairs, pairs.new_zeros(2, dtype=torch.int64), "logsumexp", size=1)[0])

    return _touched.updated(out, dim, keys, update, src.shape[dim], False)


def std(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, unbiased: bool) -> Tensor:
    src = read_src(src)
    src = src if tensors.dtype_of(src).inexact else src.to(torch.get_default_dtype())
    src, dim, keys = _read(src, index, dim, out, size)
    wide = steps.widen(src)
    sizes = kf.aggregate(wide.detach().abs(), keys, "amax", dim=dim)
    scale = _scale(sizes if out is None else sizes.maximum(out.detach().abs().sqrt().to(sizes.dtype)))
    if steps.possibly(scale != 1):
        wide = wide / kf.take(scale, keys, dim=dim)
    count = _shared.count(src, dim, keys)
    squares = kf.aggregate(wide, keys, "var", dim=dim, fill=0) * count
    if out is not None:
        scale = torch.where(squares == 0, 1, scale)  # `out` alone needs none, and could underflow by it
        squares = squares + out / scale / scale
    variance = squares / ((count - int(unbiased)).clamp(min=1).to(squares.dtype) + _DIVISOR_OFFSET)
    flat = variance == 0  # where the root has no derivative
    result = torch.where(flat, 0, torch.where(flat, 1, variance).sqrt()) * scale
    return result.to(src.dtype) if out is None else out.copy_(result)


def _scale(sizes: Tensor) -> Tensor:
    """The power of two, 1 for ordinary sizes, by which to divide terms so that their squares are in range."""
    limit = math.log2(torch.finfo(sizes.dtype).max) // 4
    exponents = sizes.log2().floor()
    return (exponents - exponents.clamp(-limit, limit)).nan_to_num(0, 0, 0).exp2()


def _floating(src: Tensor) -> Tensor:
    if not read_src(src).is_floating_point():
        raise ValueError(f"src must be floating, got {src.dtype}")  # the type of error that callers expect
    return src


def _read(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None
) -> tuple[Tensor, int, Index]:
    src = read_src(src)
    dim = read_dim(dim, src.ndim)
    check_out(out, src, dim)
    if out is not None:
        size = out.shape[dim]
    elif size is not None:
        size = read_length(size, "dim_size")
    given = read_index(tensors, index, "index", src, size, "raise")
    keys = _line_up(given, dim, src.shape)
    if size is None:
        keys.size = steps.run(Extent(flattened(given if keys.is_elementwise else keys)))
    return src, dim, keys


def _line_up(keys: Index, dim: int, shape: tuple[int, ...]) -> Index:
    """The index for terms of `shape`: 1-D if it only repeats across the fibers, else of that shape."""
    values = keys_of(keys)
    if values.ndim == 1:
        if values.shape[0] == shape[dim]:
            return keys
        values = expand(values, "index", (shape[dim],))
    else:
        values = expand(values, "index", shape)
    return steps.by_rows(replace(keys, values=values, shape=values.shape), dim)


def _reduce(
    src: Tensor, dim: int, keys: Index, out: Tensor | None, how: str, with_arg: bool, rounding: str
) -> tuple[Tensor, Tensor]:
    """`rounding` is that of an integer mean."""
    if out is None:
        out, arg = fresh(src, dim, keys, how, with_arg)
        if how == "mean" and rounding == "trunc":
            out = _shared.truncated(out, src, dim, keys)
        return _shared.with_positions(out, arg, src.shape[dim], with_arg)
    if how in ("sum", "prod"):
        (kf.scatter_reduce_ if keys.is_elementwise else kf.index_reduce_)(out, dim, keys, src, how)
        return out, out

    def average(out: Tensor, keys: Index) -> None:
        """`out` joins the sum, but not the count."""
        inexact = tensors.dtype_of(out).inexact
        widest = torch.float64 if out.is_cpu or out.is_cuda else torch.float32  # so that no sum overflows
        wide = out.to(torch.promote_types(out.dtype, widest) if inexact else torch.int64)
        sums = (kf.scatter_add if keys.is_elementwise else kf.index_add)(wide, dim, keys, src)
        count = _shared.count(src, dim, keys).clamp(min=1)
        out.copy_(sums.div(count, rounding_mode=None if inexact else rounding))

    def pick(out: Tensor, keys: Index) -> Tensor:
        best, arg = fresh(src, dim, keys, how, True)
        wins = (arg >= 0) & (best < out if how == "amin" else best > out)
        out.copy_(torch.where(wins, best, out))
        return torch.where(wins, arg, -1)

    return out, _touched.updated(out, dim, keys, average if how == "mean" else pick, src.shape[dim], with_arg)
