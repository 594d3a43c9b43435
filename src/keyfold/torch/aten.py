"""PyTorch's own operators, as calls of keyfold's.

Each function has the signature of its ATen operator. It raises `Uncovered` for what PyTorch treats
differently from keyfold, and chiefly for what PyTorch refuses, so that PyTorch can raise its own error.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import keyfold as kf
from keyfold.arrays import tensors
from keyfold.arrays.layout import byte_range, overlaps_itself, replace_axis
from keyfold.torch.steps import widen

_INDEX_TYPES = (torch.int64, torch.int32)
_INTEGERS = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
_FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_REALS = _INTEGERS | _FLOATS
_TYPES = _REALS | {torch.bool, torch.complex64, torch.complex128}
_OTHER_NAMES = {"min": "amin", "max": "amax"}  # that `scatter_reduce` and `segment_reduce` accept
_SCATTER_NAMES = {"add": "sum", "multiply": "prod"}
_OF_NO_TERMS = {"sum": 0, "prod": 1, "mean": math.nan, "amin": math.inf, "amax": -math.inf}  # in a segment
_BAG_MEAN, _BAG_MAX = 1, 2


class Uncovered(Exception):
    """Says why a call is PyTorch's to handle."""


class Unrelated(Exception):
    """The call accumulates nothing, so it is PyTorch's and of no interest to the report."""


def _check(target: Tensor, src: Tensor, *indices: Tensor, types: frozenset[torch.dtype] = _TYPES) -> None:
    if target.dtype not in types:
        raise Uncovered(f"data of type {target.dtype}")
    if src.dtype is not target.dtype:
        raise Uncovered("a source of another type than the target")
    for index in indices:
        if index.dtype not in _INDEX_TYPES:
            raise Uncovered(f"an index of type {index.dtype}")


def _check_alpha(target: Tensor, alpha: Any) -> None:
    """PyTorch cuts it to the target's type, where keyfold would refuse."""
    if target.is_floating_point() or target.is_complex():
        fits = target.is_complex() or not isinstance(alpha, complex)
    else:
        limits = torch.iinfo(target.dtype) if target.dtype in _INTEGERS else None
        fits = type(alpha) is int and (limits.min <= alpha <= limits.max if limits else alpha == 1)
    if not fits:
        raise Uncovered("an alpha that the target's type may not hold")


def _check_apart(target: Tensor, *inputs: Tensor) -> None:
    if not target.is_contiguous() and overlaps_itself(tensors.layout(target)):
        raise Uncovered("a target that overlaps itself")
    for array in inputs:
        if tensors.shares_storage(array, target):
            written, read = _span(target), _span(array)
            if written.start < read.stop and read.start < written.stop:
                raise Uncovered("an input that overlaps the target")


def _span(array: Tensor) -> range:
    return range(array.data_ptr(), array.data_ptr() + byte_range(tensors.layout(array))[1])


def _target(target: Tensor, in_place: bool, index: Tensor, src: Tensor) -> Tensor:
    if not (target.is_cpu or target.device == index.device == src.device):
        raise Uncovered("tensors on several devices")
    if not src.ndim and index.numel() > 1:
        raise Uncovered("a 0-d source for several entries")
    if not in_place:
        return target.contiguous()  # as PyTorch's results are
    _check_apart(target, index, src)
    return target


def scatter_reduce(
    in_place: bool,
    target: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Tensor:
    _check(target, src, index, types=_REALS if reduce == "mean" else _TYPES)
    if not src.ndim and target.ndim > 1:
        raise Uncovered("a source of another rank than the target")
    function = kf.scatter_reduce_ if in_place else kf.scatter_reduce
    target, reduce = _target(target, in_place, index, src), _OTHER_NAMES.get(reduce, reduce)
    return function(target, dim, index, src, reduce, include_self=include_self, invalid="assert")


def scatter(in_place: bool, target: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str) -> Tensor:
    if reduce not in _SCATTER_NAMES:
        raise Uncovered(f"reduce={reduce!r}")
    if not isinstance(src, Tensor):
        src = target.new_full((), src).expand(index.shape)
    return scatter_reduce(in_place, target, dim, index, src, _SCATTER_NAMES[reduce])


def index_add(
    in_place: bool, target: Tensor, dim: int, index: Tensor, src: Tensor, *, alpha: Any = 1
) -> Tensor:
    _check_rows(target, index, src, _TYPES)
    if alpha != 1 or type(alpha) is not int:
        _check_alpha(target, alpha)
    function = kf.index_add_ if in_place else kf.index_add
    return function(_target(target, in_place, index, src), dim, index, src, alpha=alpha, invalid="assert")


def index_reduce(
    in_place: bool,
    target: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    _check_rows(target, index, src, _REALS)
    if reduce == "sum":
        raise Uncovered("reduce='sum'")
    function = kf.index_reduce_ if in_place else kf.index_reduce
    target = _target(target, in_place, index, src)
    return function(target, dim, index, src, reduce, include_self=include_self, invalid="assert")


def _check_rows(target: Tensor, index: Tensor, src: Tensor, types: frozenset[torch.dtype]) -> None:
    _check(target, src, index, types=types)
    if src.ndim != target.ndim or not (src.ndim or index.numel()):
        raise Uncovered("a source of another rank than the target")


def index_put(
    target: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    if not accumulate:
        raise Unrelated
    items: list[Any] = []
    for index in indices:
        if index is None:
            items.append(slice(None))
        elif index.dtype is not torch.bool:
            items.append(index)
        elif index.ndim and index.shape == target.shape[len(items) : len(items) + index.ndim]:
            items += index.nonzero().unbind(1)
        else:
            raise Uncovered("a mask that is 0-d or does not fit")
    arrays = [item for item in items if isinstance(item, Tensor)]
    if not arrays:
        raise Uncovered("no index")
    _check(target, values, *arrays)
    _check_apart(target, values, *arrays)
    if not target.is_cpu:  # PyTorch lets an index stay on the CPU
        items = [
            each.to(target.device) if isinstance(each, Tensor) and each.is_cpu else each for each in items
        ]
    kf.at(target, tuple(items), values, invalid="assert")
    return target


def put(target: Tensor, index: Tensor, src: Tensor, accumulate: bool = False) -> Tensor:
    if not accumulate:
        raise Unrelated
    _check(target, src, index)
    if index.dtype is not torch.int64 or index.numel() != src.numel():
        raise Uncovered("an index that is not int64, or not as long as the source")
    flat = _target(target, True, index, src).reshape(-1)
    kf.at(flat, index.reshape(-1), src.reshape(-1), invalid="assert")
    return target if tensors.shares_storage(flat, target) else target.copy_(flat.view(target.shape))


def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, scale_by_frequency: bool
) -> Tensor:
    _check(grad, grad, indices, types=_FLOATS)
    if grad.shape[:-1] != indices.shape or not grad.ndim:
        raise Uncovered("a gradient that is not shaped as the indices")
    if indices.ndim != 1:
        grad, indices = grad.reshape(indices.numel(), grad.shape[-1]), indices.reshape(-1)
    reduce, ignored = "mean" if scale_by_frequency else "sum", padding if padding >= 0 else None
    return kf.aggregate(grad, indices, reduce, size=rows, ignore_index=ignored, invalid="assert")


def bag_backward(
    grad: Tensor,
    indices: Tensor,
    bags: Tensor,
    bag_sizes: Tensor,
    winners: Tensor,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    _check(grad, grad if weights is None else weights, indices, bags, types=_FLOATS)
    if grad.ndim != 2 or indices.ndim != 1 or (mode != _BAG_MAX and bags.shape != indices.shape):
        raise Uncovered("a gradient or bags that are not shaped as the indices")
    sizes = bag_sizes[: len(grad), None]
    if mode == _BAG_MAX:
        keys, zeros = torch.where(sizes > 0, winners[: len(grad)], -1), grad.new_zeros(rows, grad.shape[1])
        return kf.scatter_add_(zeros, 0, keys, grad, ignore_index=-1, invalid="assert")
    return kf.aggregate(
        widen(grad) / sizes.clamp(min=1) if mode == _BAG_MEAN else grad,
        indices,
        "mean" if scale_by_frequency else "sum",
        size=rows,
        gather=bags,
        weights=weights,
        ignore_index=padding if padding >= 0 else None,
        dtype=grad.dtype,
        invalid="assert",
    )


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    reduce, given = _OTHER_NAMES.get(reduce, reduce), lengths if offsets is None else offsets
    if given is None or indices is not None or reduce not in _OF_NO_TERMS:
        raise Uncovered("no lengths or offsets, or an unknown reduction")
    _check(data, data, given, types=_FLOATS)
    dim = given.ndim - 1
    fits = 0 <= dim < data.ndim and axis in (dim, dim - data.ndim) and given.shape[:dim] == data.shape[:dim]
    if not (fits and given.numel() and data.numel() and given.device == data.device):
        raise Uncovered("segments that are empty, or do not fit the data")
    if reduce == "mean" and initial:
        raise Uncovered("a mean with an initial value")
    entries, size = data.shape[dim], given.shape[dim] - (offsets is not None)
    ends = torch.nn.functional.pad(given.cumsum(dim), (1, 0)) if offsets is None else given
    is_checked = offsets is None and not unsafe
    if data.is_cpu or is_checked:  # where PyTorch would wait for a device too
        covers = ends[..., -1] == entries if is_checked else (ends >= 0) & (ends <= entries)
        if not (covers.all() and (ends.diff() >= 0).all()):
            raise Uncovered("segments that do not ascend, or do not fit the data")
    keys = _batched_keys(ends, entries) if dim else kf.segments(ends, invalid="assert")
    terms, outputs = data.flatten(0, dim), math.prod(data.shape[:dim]) * size
    if initial is None or reduce == "mean":
        fill = _OF_NO_TERMS[reduce] if initial is None else 0
        out = kf.aggregate(terms, keys, reduce, size=outputs, fill=fill, invalid="skip")
    else:
        out = terms.new_full((outputs, *terms.shape[1:]), initial)
        kf.index_reduce_(out, 0, keys, terms, reduce, invalid="skip")
    return out.view(replace_axis(data.shape, dim, size))


def _batched_keys(offsets: Tensor, entries: int) -> Tensor:
    """The segment of each entry, counted through all rows of `offsets`, or -1."""
    offsets = offsets.flatten(0, -2).contiguous()
    batch, size = offsets.shape[0], offsets.shape[1] - 1
    places = torch.arange(entries, device=offsets.device).repeat(batch, 1)
    keys = torch.searchsorted(offsets, places, right=True) - 1
    firsts = torch.arange(batch, device=offsets.device)[:, None] * size
    return torch.where((keys >= 0) & (keys < size), keys + firsts, -1).view(-1)


def coalesce(sparse: Tensor) -> Tensor:
    places, values = sparse._indices(), sparse._values()
    _check(values, values)
    if len(values) < 2:
        raise Unrelated
    keys = places.new_zeros(len(values))
    for digits, length in zip(places, sparse.shape, strict=False):
        keys = keys * length + digits
    keys, order = keys.sort(stable=True)
    edge = keys.new_ones(1, dtype=torch.bool)
    offsets = torch.cat([edge, keys[1:] != keys[:-1], edge]).nonzero().view(-1)
    runs = kf.segments(offsets, invalid="assert")
    sums = kf.aggregate(values, runs, gather=order, dtype=values.dtype, invalid="assert")
    places = places.index_select(1, order[offsets[:-1]])
    return torch.sparse_coo_tensor(
        places, sums, sparse.shape, device=sums.device, is_coalesced=True, check_invariants=False
    )


def add_sparse(dense: Tensor, sparse: Tensor, *, alpha: Any = 1, out: Tensor) -> Tensor:
    """As in `to_dense`, and in an optimizer's step on a sparse gradient."""
    if dense.is_sparse or out.is_sparse or not sparse.is_sparse or sparse.is_coalesced():
        raise Unrelated
    places, values = sparse._indices(), sparse._values()
    _check(dense, values)
    _check_alpha(dense, alpha)
    if dense.shape != sparse.shape or not (len(places) and dense.device == sparse.device == out.device):
        raise Uncovered("tensors of several shapes or devices")
    if out.dtype is not dense.dtype or (out.numel() and out.shape != dense.shape):
        raise Uncovered("an out tensor of another type or shape")
    total = out if out.is_set_to(dense) else dense.clone()
    _check_apart(total, values)
    if len(places) == 1:
        kf.index_add_(total, 0, places[0], values, alpha=alpha, invalid="assert")
    else:
        kf.at(total, tuple(places), values if alpha == 1 else values * alpha, invalid="assert")
    return out if total is out else _write(total, out)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if input.dtype not in _INTEGERS or input.ndim != 1 or not input.numel():
        raise Uncovered("input that is not a 1-D tensor of integers, or is empty")
    if weights is not None and (weights.dtype not in _REALS or weights.ndim != 1):
        raise Uncovered("weights that are not a 1-D tensor of real numbers")
    return kf.bincount(input, weights, minlength)  # its length must be waited for in any case


def _into(
    function: Callable[..., Tensor], target: Tensor, *arguments: Any, out: Tensor, **options: Any
) -> Tensor:
    """The `out=` form of an operator."""
    if (
        out.dtype is not target.dtype
        or out.device != target.device
        or (out.numel() and out.shape != target.shape)
    ):
        raise Uncovered("an out tensor of another type or shape")
    _check_apart(out, *(each for each in arguments if isinstance(each, Tensor)))
    return _write(function(False, target, *arguments, **options), out)


def _write(result: Tensor, out: Tensor) -> Tensor:
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


class Route(NamedTuple):
    function: Callable[..., Tensor]
    layout: str = ""  # as in the name of a dispatch key


ROUTES = {
    "bincount": Route(bincount),
    "embedding_dense_backward": Route(embedding_backward),
    "_embedding_bag_dense_backward": Route(bag_backward),
    "_index_put_impl_": Route(index_put),
    "put_": Route(put),
    "segment_reduce": Route(segment_reduce),
    "_coalesce": Route(coalesce, "Sparse"),
    "add.out": Route(add_sparse, "Sparse"),
}
for _name, _overload, _function in (
    ("scatter_add", "", scatter_reduce),
    ("scatter_reduce", ".two", scatter_reduce),
    ("scatter", ".reduce", scatter),
    ("scatter", ".value_reduce", scatter),
    ("index_add", "", index_add),
    ("index_reduce", "", index_reduce),
):
    ROUTES[f"{_name}{_overload}"] = Route(partial(_function, False))
    ROUTES[f"{_name}_{_overload}"] = Route(partial(_function, True))
    ROUTES[f"{_name}{_overload}_out" if _overload else f"{_name}.out"] = Route(partial(_into, _function))


def _gradients(*kinds: str, ranks: str = "123") -> list[str]:
    return [f"{kind}{rank}d_backward" for kind in kinds for rank in ranks]


# The operators that add many terms into one place and stay PyTorch's, by layout. The report names them.
UNROUTED = {
    "": [
        *("_embedding_bag", "_embedding_bag_forward_only", "_ctc_loss_backward", "_ctc_loss_backward.Tensor"),
        *("histc", "histogram.bin_ct", "histogram.bins_tensor", "_histogramdd_from_bin_tensors"),
        *("_histogramdd_from_bin_cts", "col2im", "unfold_backward", "nll_loss2d_forward"),
        *_gradients("reflection_pad", "replication_pad", "upsample_nearest", "_upsample_nearest_exact"),
        *_gradients("grid_sampler_", "avg_pool", "_adaptive_avg_pool", ranks="23"),
        *_gradients("adaptive_max_pool", "fractional_max_pool", ranks="23"),
        *(f"max_pool{rank}d_with_indices_backward" for rank in "23"),
        *(f"upsample_{kind}d_backward" for kind in ("linear1", "bilinear2", "bicubic2", "trilinear3")),
        *(f"_upsample_{kind}2d_aa_backward" for kind in ("bilinear", "bicubic")),
    ],
    "Sparse": ["addmm", "addmm_", "mm", "bmm", "mv", "hspmm", "sspaddmm.out", "_sparse_softmax"],
    "SparseCsr": ["addmm", "mm", "addmv.out", "_sparse_mm_reduce_impl", "_sparse_csr_sum.dim_dtype"],
}
