"""Reductions between offsets, along the last axis of `indptr`. `out`, if given, is overwritten."""

from torch import Tensor

from keyfold.compat.torch_scatter import _script


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduce each group by "sum", "add", "mean", "min" or "max". Gives the values alone."""
    return _script.segment_csr(src, indptr, out, reduce, False)[0]


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of each group."""
    return _script.segment_csr(src, indptr, out, "sum", False)[0]


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The mean of each group. An integer mean truncates."""
    return _script.segment_csr(src, indptr, out, "mean", False)[0]


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The least of each group, NaN aside, and its first position."""
    return _script.segment_csr(src, indptr, out, "min", True)


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The greatest of each group, NaN aside, and its first position."""
    return _script.segment_csr(src, indptr, out, "max", True)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each row of `src`, repeated over its segment."""
    return _script.gather_csr(src, indptr, out)


segment_add_csr = segment_sum_csr
