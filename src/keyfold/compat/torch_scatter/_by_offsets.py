"""torch_scatter's functions of CSR offsets, as keyfold's segments."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import keyfold as kf
from keyfold.arrays import tensors
from keyfold.compat.torch_scatter import _shared
from keyfold.compat.torch_scatter._shared import check_out, fresh, read_src
from keyfold.core.problem import Index
from keyfold.ops.arguments import read_index
from keyfold.ops.grouping import segments


class Segments(NamedTuple):
    """The segments of one `indptr`, along `dim`.

    Where the offsets differ across the leading axes, those axes and `dim` are joined into one. The entries
    between one batch's last offset and the next one's first then make a spare segment for each batch.
    """

    keys: Index
    dim: int
    batch: tuple[int, ...]  # the leading axes, if they were joined

    def join(self, array: Tensor) -> Tensor:
        return array.flatten(0, len(self.batch)) if self.batch else array

    def part(self, array: Tensor, length: int) -> Tensor:
        return array.view(*self.batch, length, *array.shape[1:]) if self.batch else array


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str, with_arg: bool
) -> tuple[Tensor, Tensor]:
    src = read_src(src)
    how = _shared.read_reduce(reduce, _shared.SEGMENT_REDUCTIONS, src)
    offsets, dim = _read_offsets(indptr, src)
    entries, size = src.shape[dim], offsets.shape[dim] - 1
    check_out(out, src, dim, size)
    found = _segments(offsets, src, entries)
    terms = found.join(src)
    values, arg = fresh(terms, found.dim, found.keys, how, with_arg)
    if how == "mean":
        values = _shared.truncated(values, terms, found.dim, found.keys)
    if found.batch:
        values = (
            found.part(values, size + 1).narrow(dim, 0, size).clone(memory_format=torch.contiguous_format)
        )
        if with_arg:
            arg = found.part(arg, size + 1).narrow(dim, 0, size)
            arg = torch.where(arg < 0, arg, arg % max(entries, 1))
    return _shared.with_positions(values if out is None else out.copy_(values), arg, entries, with_arg)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    src = read_src(src)
    offsets, dim = _read_offsets(indptr, src)
    if offsets.shape[dim] - 1 != src.shape[dim]:
        raise ValueError(f"indptr has {offsets.shape[dim] - 1} segments, but src has {src.shape[dim]} rows")
    check_out(out, src, dim)
    entries = _last_offset(offsets) if out is None else out.shape[dim]
    found = _segments(offsets, src, entries)

    def spread(rows: Tensor) -> Tensor:
        if found.batch:
            rows = torch.nn.functional.pad(rows, (0, 0) * (rows.ndim - dim - 1) + (0, 1))  # the spare segment
        rows = found.join(rows)
        return found.part(kf.take(rows, found.keys, dim=found.dim), entries)

    if out is None:
        return spread(src)
    covered = spread(src.new_ones((*src.shape[: dim + 1], *(1,) * (src.ndim - dim - 1)), dtype=torch.bool))
    return out.copy_(torch.where(covered, spread(src), out))


def _read_offsets(indptr: Tensor, src: Tensor) -> tuple[Tensor, int]:
    offsets = read_index(tensors, indptr, "indptr", src, None, "raise").values
    dim = _shared.last_axis(offsets, "indptr", src)
    if not offsets.shape[dim]:  # no segments
        offsets = offsets.new_zeros((*offsets.shape[:dim], 1))
    return offsets, dim


def _last_offset(offsets: Tensor) -> int:
    # With no batch there is no offset. A negative one is refused with the rest, later.
    entries = torch.cat([offsets[..., -1].reshape(-1), offsets.new_zeros(1)]).max().item()
    torch._check(entries >= 0)
    return entries  # type: ignore[return-value]


def _segments(offsets: Tensor, src: Tensor, entries: int) -> Segments:
    dim, count = offsets.ndim - 1, offsets.shape[-1]
    batch: tuple[int, ...] = ()
    if any(length != 1 for length in offsets.shape[:dim]):
        batch = tuple(src.shape[:dim])
        offsets = _shared.expand(offsets, "indptr", (*batch, count)).to(torch.int64)
        _shared.require((offsets >= 0) & (offsets <= entries), "indptr must lie within the entries")
        _shared.require(offsets[..., 1:] >= offsets[..., :-1], "indptr must ascend along its last axis")
        starts = torch.arange(math.prod(batch) + 1, device=src.device) * entries
        offsets = torch.cat([(offsets + starts[:-1].view(*batch, 1)).reshape(-1), starts[-1:]])
        entries, dim = math.prod(batch) * entries, 0
    groups = segments(offsets.reshape(-1))
    return Segments(read_index(tensors, groups, "indptr", src, None, "raise", None, entries), dim, batch)
