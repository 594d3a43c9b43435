"""The two ways to make a `Groups`."""

from typing import Any

from keyfold.arrays import Array, library
from keyfold.dtypes import INT64
from keyfold.groups import Groups
from keyfold.ops.arguments import check_flat, pick_library, read_index, read_length, with_default_size
from keyfold.problem import Group, Histogram, Index
from keyfold.route import solve


def group(
    index: Any, size: int | None = None, *, ignore_index: int | None = None, invalid: str = "raise"
) -> Groups:
    """Check and sort a 1-D index once, to use it many times. `size` defaults to its maximum plus one."""
    lib, like = pick_library(index)
    size = None if size is None else read_length(size, "size")
    keys = read_index(lib, index, "index", like, size, invalid, ignore_index)
    check_flat(keys)
    if size is None:
        keys = with_default_size(lib, keys, index)
    if isinstance(keys.values, Groups):
        if keys.size == keys.values.size:
            return keys.values
        keys.values = keys.array
    return solve(lib, Group(keys), keys.values)


def segments(offsets: Any, *, invalid: str = "raise") -> Groups:
    """The `Groups` in which group `k` is the entries from `offsets[k]` up to `offsets[k + 1]`, as in CSR.

    Entries outside the offsets are left out.
    """
    if isinstance(offsets, Groups):
        raise TypeError("offsets must be an array of integers, got a Groups")
    lib, like = pick_library(offsets)
    given = read_index(lib, offsets, "offsets", like, None, invalid)
    if len(given.shape) != 1 or given.shape[0] == 0:
        raise ValueError(f"offsets must be 1-D and not empty, got shape {tuple(given.shape)}")
    owned = lib.copy(lib.cast(given.array, INT64))
    falls = lib.xp.concatenate([owned[:1] < 0, owned[1:] < owned[:-1]])
    if not lib.may_wait(owned, invalid):
        lib.assert_async(~falls.any(), "offsets must be non-negative and ascend")
        return Groups(owned)
    if falls.any():
        position = int(lib.to_host(falls).argmax())
        value = given.array[position].item()
        raise ValueError(f"offsets must be non-negative and ascend, but offsets[{position}] = {value}")
    return Groups(owned, stop=int(owned[-1]))


def keys_of_segments(offsets: Array, entries: int) -> Array:
    """The segment of each entry, or -1: one less than the number of offsets at or before it."""
    lib = library(offsets)
    starts = Index(offsets, entries, "offsets", offsets.shape, "skip")
    passed = solve(lib, Histogram((starts,), (0,), None, INT64, False), offsets).cumsum(0)
    return lib.xp.where(passed < offsets.shape[0], passed - 1, -1)
