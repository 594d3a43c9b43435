from torch import Tensor

from keyfold.compat.torch_scatter import _script


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """`log(sum(exp(src)))` of each group, and 0 for an empty one. No logarithm here needs `eps`."""
    return _script.logsumexp(src, index, dim, out, dim_size)
