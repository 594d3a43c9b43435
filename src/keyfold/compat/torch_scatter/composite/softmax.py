from torch import Tensor

from keyfold.compat.torch_scatter import _script


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """The softmax within each group."""
    return _script.softmax(src, index, dim, dim_size, False)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of the softmax within each group. No logarithm here needs `eps`."""
    return _script.softmax(src, index, dim, dim_size, True)
