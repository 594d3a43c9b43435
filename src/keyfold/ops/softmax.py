"""Softmax within groups."""

from typing import Any

from keyfold.arrays import Array
from keyfold.core.dispatch import solve
from keyfold.core.dtypes import FLOAT32
from keyfold.core.problem import Softmax
from keyfold.ops.arguments import pick_library, read_dim, read_keys, with_default_size
from keyfold.prepared.calls import prepared


@prepared
def softmax(
    src: Any,
    index: Any,
    *,
    size: int | None = None,
    dim: int = 0,
    log: bool = False,
    ignore_index: int | None = None,
    invalid: str = "raise",
) -> Array:
    """The softmax of `src`, or its logarithm, within each group along `dim`.

    A dropped entry, and a group of only -inf, give 0, and -inf with `log`.
    """
    lib, like = pick_library(src, index)
    src = lib.adopt(src, "src", like)
    if lib.dtype_of(src).kind != "f":
        raise TypeError(f"src must be real and floating, got {lib.dtype_of(src)}")
    if not src.ndim:
        raise ValueError("src must have at least one axis")
    dim = read_dim(dim, src.ndim)
    keys = read_keys(lib, index, src, size, invalid, ignore_index, src.shape[dim])
    if size is None:
        keys = with_default_size(lib, keys, index)
    dtype = lib.dtype_of(src)
    wide = lib.cast(src, FLOAT32) if dtype.itemsize < 4 else src
    result = solve(lib, Softmax(wide, dim, keys, bool(log)), wide)
    if wide is not src:
        return lib.cast(result, dtype)
    # Autograd keeps the result, and callers write to theirs.
    is_kept = src.requires_grad if lib.is_traced([src], gradients=False) else lib.is_traced([src])
    return lib.copy(result) if is_kept else result
