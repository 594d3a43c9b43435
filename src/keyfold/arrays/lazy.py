"""Recognises Dask arrays, and imports Dask only when one arrives."""

import sys
from typing import Any


def any_lazy(*values: Any) -> bool:
    lazy = getattr(sys.modules.get("dask.array"), "Array", None)
    if lazy is not None:
        for value in values:
            if isinstance(value, lazy):
                return True
    return False


def lazy_library(argument: str, size: Any, **unsupported: Any) -> Any:
    """The library of a call with a Dask array. `size` is the value of `argument`, which is required."""
    from keyfold.dask import LazyArrays

    return LazyArrays(argument, size, **unsupported)
