from torch import Tensor

from keyfold.compat.torch_scatter import _script


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each group. `out` is added to the sum of squares."""
    return _script.std(src, index, dim, out, dim_size, unbiased)
