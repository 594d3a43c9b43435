"""Reductions along the last axis of a sorted index. `out`, if given, takes part and is returned."""

from torch import Tensor

from keyfold.compat.torch_scatter import _script


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce each group by "sum", "add", "mean", "min" or "max". Gives the values alone."""
    return _script.segment_coo(src, index, out, dim_size, reduce, False)[0]


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The sum of each group."""
    return _script.segment_coo(src, index, out, dim_size, "sum", False)[0]


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The mean of each group. An integer mean truncates."""
    return _script.segment_coo(src, index, out, dim_size, "mean", False)[0]


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The least of each group, NaN aside, and its first position."""
    return _script.segment_coo(src, index, out, dim_size, "min", True)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The greatest of each group, NaN aside, and its first position."""
    return _script.segment_coo(src, index, out, dim_size, "max", True)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """The rows of `src` that `index` names, along its last axis."""
    return _script.gather_coo(src, index, out)


segment_add_coo = segment_sum_coo
