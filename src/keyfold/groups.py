"""An index that has been checked and sorted once."""

from typing import Any

from keyfold.arrays import Array, Library, library
from keyfold.dtypes import INT64


class Groups:
    """An index, checked and sorted once, and accepted wherever a 1-D index is.

    Make one with `group` or `segments`. It is immutable and owns its arrays.
    """

    __slots__ = ("__weakref__", "_derived", "_keys", "_offsets", "_order", "_stop")

    def __init__(
        self, offsets: Array, order: Array = None, keys: Array = None, stop: int | None = None
    ) -> None:
        # Group k is the entries `order[offsets[k]:offsets[k + 1]]`. Segments have no `order` or `keys`.
        self._offsets = offsets  # int64
        self._order = order  # as long as the index, so that no wait is needed; the tail is unspecified
        self._keys = keys  # the index itself, with -1 for a dropped entry
        self._stop = stop  # of segments: `offsets[-1]`, unless reading it would have meant a wait
        self._derived: dict[str, Any] = {}  # what follows from the above, kept for the next call

    @property
    def size(self) -> int:
        """The number of groups, empty ones included."""
        return self._offsets.shape[0] - 1

    @property
    def offsets(self) -> Array:
        """Group `k` is `pos[offsets[k]:offsets[k + 1]]`."""
        return library(self._offsets).protect(self._offsets - self._offsets[0])

    @property
    def pos(self) -> Array:
        """The stable argsort of the index, without the dropped entries."""
        lib = library(self._offsets)
        start, stop = int(self._offsets[0]), int(self._offsets[-1])
        if self._order is None:
            return lib.protect(lib.arange(self._offsets, stop - start) + start)
        return lib.protect(lib.cast(self._order[start:stop], INT64))

    @property
    def sorted_index(self) -> Array:
        """The index in ascending order, without the dropped entries."""
        lib = library(self._offsets)
        runs = Groups(self._offsets - self._offsets[0])
        return lib.protect(entry_keys(runs, entry_count(runs)))

    def __repr__(self) -> str:
        return f"Groups(size={self.size}, entries={entry_count(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Groups, (self._offsets, self._order, self._keys, self._stop)


def entry_count(groups: Groups) -> int:
    """The length of the index that `groups` stands for. Segments also stand for any longer one."""
    if groups._keys is not None:
        return groups._keys.shape[0]
    return int(groups._offsets[-1]) if groups._stop is None else groups._stop


def entry_keys(groups: Groups, entries: int) -> Array:
    """The index that `groups` stands for, with -1 for an entry in no group."""
    if groups._keys is not None:
        return groups._keys
    from keyfold.ops.grouping import keys_of_segments

    if library(groups._offsets).is_traced([groups._offsets]):
        return keys_of_segments(groups._offsets, entries)
    keys = groups._derived.get("keys")
    if keys is None or keys.shape[0] != entries:
        keys = groups._derived["keys"] = keys_of_segments(groups._offsets, entries)
    return keys


def adopt_groups(groups: Groups, lib: Library, name: str, like: Array) -> Groups:
    """`groups` with its arrays in the library of `like`."""
    offsets = lib.adopt(groups._offsets, name, like)
    if offsets is groups._offsets:
        return groups
    if groups._keys is None:
        return Groups(offsets, stop=groups._stop)
    return Groups(offsets, lib.adopt(groups._order, name, like), lib.adopt(groups._keys, name, like))
