"""Scatter operators for NumPy and PyTorch: the same bits every run, accurate, and fast."""

from typing import TYPE_CHECKING

from keyfold.backends.cpu.runtime.threads import get_num_threads, set_num_threads
from keyfold.groups import Groups
from keyfold.ops.accumulator import Accumulator
from keyfold.ops.aggregate import aggregate, take
from keyfold.ops.at import at
from keyfold.ops.bincount import bincount
from keyfold.ops.cumsum import cumsum
from keyfold.ops.elements import (
    scatter,
    scatter_,
    scatter_add,
    scatter_add_,
    scatter_reduce,
    scatter_reduce_,
)
from keyfold.ops.explain import Explanation, explain
from keyfold.ops.group_by import group_by
from keyfold.ops.grouping import group, segments
from keyfold.ops.rows import (
    index_add,
    index_add_,
    index_reduce,
    index_reduce_,
    scatter_add_with_sorted,
    scatter_add_with_sorted_,
)
from keyfold.ops.softmax import softmax

if TYPE_CHECKING:
    from keyfold.torch.acceleration import Acceleration

__version__ = "0.2.0"

__all__ = [
    "Accumulator",
    "Explanation",
    "Groups",
    "accelerate",
    "aggregate",
    "at",
    "bincount",
    "cumsum",
    "explain",
    "get_num_threads",
    "group",
    "group_by",
    "index_add",
    "index_add_",
    "index_reduce",
    "index_reduce_",
    "scatter",
    "scatter_",
    "scatter_add",
    "scatter_add_",
    "scatter_add_with_sorted",
    "scatter_add_with_sorted_",
    "scatter_reduce",
    "scatter_reduce_",
    "segments",
    "set_num_threads",
    "softmax",
    "take",
]


def accelerate(*, exact: bool = False) -> "Acceleration":
    """Route PyTorch's own scatter operators to keyfold, from now on and in every thread.

    Used as a context manager, it restores them on exit. The result says which calls were taken, and which
    were handed back to PyTorch and why. With `exact`, every sum and mean that keyfold computes meanwhile is
    correctly rounded.
    """
    from keyfold.torch.acceleration import Acceleration

    return Acceleration(bool(exact))
