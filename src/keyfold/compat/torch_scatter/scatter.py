"""Reductions by an index in any order. `out`, if given, takes part and is returned."""

from torch import Tensor

from keyfold.compat.torch_scatter import _script


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce each group by "sum", "add", "mul", "mean", "min" or "max". Gives the values alone."""
    return _script.scatter(src, index, dim, out, dim_size, reduce, False)[0]


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The sum of each group."""
    return _script.scatter(src, index, dim, out, dim_size, "sum", False)[0]


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The product of each group, and 1 for an empty one."""
    return _script.scatter(src, index, dim, out, dim_size, "mul", False)[0]


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The mean of each group. An integer mean floors."""
    return _script.scatter(src, index, dim, out, dim_size, "mean", False)[0]


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The least of each group, NaN aside, and its first position."""
    return _script.scatter(src, index, dim, out, dim_size, "min", True)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The greatest of each group, NaN aside, and its first position."""
    return _script.scatter(src, index, dim, out, dim_size, "max", True)


scatter_add = scatter_sum
