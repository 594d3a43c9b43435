"""The two ways to make a `Groups` of positions."""

from typing import Any

from keyfold.arrays import Library, library
from keyfold.core.dispatch import solve
from keyfold.core.problem import Group, keys_of
from keyfold.groups import Groups, checked_offsets
from keyfold.ops.arguments import check_invalid, pick_library, read_keys, with_default_size
from keyfold.prepared.calls import prepared


@prepared
def group(
    index: Any, size: int | None = None, *, ignore_index: int | None = None, invalid: str = "raise"
) -> Groups:
    """Check and sort a 1-D index once, to use it many times. `size` defaults to its maximum plus one."""
    lib, like = pick_library(index)
    keys = read_keys(lib, index, like, size, invalid, ignore_index, None)
    if size is None:
        keys = with_default_size(lib, keys, index)
    if isinstance(keys.values, Groups):
        if keys.size == keys.values.size:
            return keys.values
        keys.values = keys_of(keys)
    return _measured(lib, solve(lib, Group(keys), keys.values), invalid)


def segments(offsets: Any, *, invalid: str = "raise") -> Groups:
    """The `Groups` in which group `k` is the entries from `offsets[k]` up to `offsets[k + 1]`, as in CSR.

    Entries outside the offsets are left out.
    """
    check_invalid(invalid)
    owned, stop = checked_offsets(offsets, invalid)
    return _measured(library(owned), Groups.trusted(owned, stop=stop), invalid)


def _measured(lib: Library, groups: Groups, invalid: str) -> Groups:
    """A GPU that knows the longest run launches nothing for longer ones. Learning it takes a wait."""
    offsets = groups._offsets
    if lib.device_type(offsets) != "cuda" or lib.is_traced([offsets]) or not lib.may_wait(offsets, invalid):
        return groups
    return lib.step(_with_longest_run, groups)


def _with_longest_run(groups: Groups) -> Groups:
    groups._derived["longest run"] = int(groups._offsets.diff().max()) if groups.size else 0
    return groups
