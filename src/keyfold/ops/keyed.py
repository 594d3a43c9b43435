"""The `Groups` that `group_by` makes."""

from typing import Any

from keyfold.arrays import Array, is_tensor, library
from keyfold.core.dispatch import solve
from keyfold.core.problem import Group, own_index
from keyfold.groups import Groups


class KeyedGroups(Groups):
    """It holds the number of each entry's group, which is all that most calls need, and sorts on demand."""

    _fields = ("_index", "_size")  # type: ignore[assignment]
    __slots__ = ("_group_keys", "_size")

    def __init__(self, numbers: Array, size: int, keys: tuple[Array, ...]) -> None:
        """Kernels check the numbers as they read them, so nothing needs checking here."""
        self._index, self._size, self._group_keys, self._stop, self._derived = numbers, size, keys, None, {}

    @staticmethod
    def trusted(numbers: Array, size: int) -> "KeyedGroups":  # type: ignore[override]
        return KeyedGroups(numbers, size, ())

    @property
    def size(self) -> int:
        return self._size

    @property
    def keys(self) -> tuple[Array, ...]:
        return tuple(each.clone() if is_tensor(each) else _read_only(each) for each in self._group_keys)

    @property
    def _offsets(self) -> Array:
        return sorted_groups(self)._offsets

    @property
    def _order(self) -> Array:
        return sorted_groups(self)._order

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyedGroups, (self._index, self._size, self._group_keys)


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array.view()


def sorted_groups(groups: KeyedGroups) -> Groups:
    lib, numbers = library(groups._index), groups._index
    if lib.is_traced([numbers]):  # a tracer's arrays must not be kept
        return solve(lib, Group(own_index(numbers, groups.size)), numbers)
    if "sorted" not in groups._derived:
        groups._derived["sorted"] = solve(lib, Group(own_index(numbers, groups.size)), numbers)
    return groups._derived["sorted"]
