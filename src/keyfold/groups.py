"""An index that has been checked and sorted once."""

from typing import Any

from keyfold.arrays import Array, Library, is_array, library
from keyfold.core.dtypes import INT64, position_type


class Groups:
    """An index, checked and sorted once, and accepted wherever a 1-D index is.

    Make one with `group_by`, `group` or `segments`. It is immutable and owns its arrays.
    """

    _fields = ("_offsets", "_order", "_index", "_stop")  # the arguments of `trusted`
    __slots__ = ("__weakref__", "_derived", "_index", "_offsets", "_order", "_stop")

    def __init__(
        self, offsets: Array, order: Array = None, index: Array = None, stop: int | None = None
    ) -> None:
        """Checks and copies what it is given. Stored pickles call it, so its arguments are fixed."""
        offsets, end = checked_offsets(offsets, "raise")
        if stop is not None and end is not None and stop != end:
            raise ValueError(f"the offsets end at {end}, not at {stop}")
        if order is not None or index is not None:
            order, index = _checked_sort(offsets, order, index)
        self._hold(offsets, order, index, end if index is None else None)

    @staticmethod
    def trusted(
        offsets: Array, order: Array = None, index: Array = None, stop: int | None = None
    ) -> "Groups":
        """From arrays that keyfold has made itself, and that nothing else will write to."""
        groups = object.__new__(Groups)
        groups._hold(offsets, order, index, stop)
        return groups

    def _hold(self, offsets: Array, order: Array, index: Array, stop: int | None) -> None:
        # Group k is the entries `order[offsets[k]:offsets[k + 1]]`. Segments have no `order` or `index`.
        self._offsets = offsets  # int64
        self._order = order  # as long as the index, so that no wait is needed; the tail is unspecified
        self._index = index  # with -1 for a dropped entry
        self._stop = stop  # of segments: `offsets[-1]`, unless reading it would have meant a wait
        self._derived: dict[str, Any] = {}  # what follows from the above, kept for the next call

    def _parts(self) -> tuple[Any, ...]:
        return self._offsets, self._order, self._index, self._stop

    @property
    def size(self) -> int:
        """The number of groups, empty ones included."""
        return self._offsets.shape[0] - 1

    @property
    def keys(self) -> tuple[Array, ...]:
        """For each key, its value in each group."""
        return (library(self._offsets).arange(self._offsets, self.size),)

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
        return library(self._offsets).protect(_sorted_keys(self._offsets))

    def __repr__(self) -> str:
        return f"Groups(size={self.size}, entries={entry_count(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        offsets, order, index, stop = self._parts()
        if order is not None:  # its tail is whatever the memory held
            lib = library(order)
            order = lib.xp.where(lib.arange(order, len(order)) < offsets[-1], order, 0)
        return Groups, (offsets, order, index, stop)


def checked_offsets(offsets: Any, invalid: str) -> tuple[Array, int | None]:
    """A copy of `offsets` as int64, and its last value unless reading that would mean a wait."""
    if isinstance(offsets, Groups):
        raise TypeError("offsets must be an array of integers, got a Groups")
    lib = library(offsets)
    given = _integers(lib, offsets, "offsets", offsets)
    if given.shape[0] == 0:
        raise ValueError("offsets must be 1-D and not empty, got shape (0,)")
    owned = lib.copy(lib.cast(given, INT64))
    falls = lib.xp.concatenate([owned[:1] < 0, owned[1:] < owned[:-1]])
    if not lib.may_wait(owned, invalid):
        lib.assert_async(~falls.any(), "offsets must be non-negative and ascend")
        return owned, None
    if falls.any():
        position = int(lib.to_host(falls).argmax())
        value = given[position].item()
        raise ValueError(f"offsets must be non-negative and ascend, but offsets[{position}] = {value}")
    return owned, int(owned[-1])


def _checked_sort(offsets: Array, order: Any, index: Any) -> tuple[Array, Array]:
    """Copies of `order` and `index`, provided that the one is the stable sort of the other."""
    if order is None or index is None:
        raise TypeError("a Groups needs an order and an index, or neither; make one with group or segments")
    lib, kept = library(offsets), int(offsets[-1])
    order = lib.cast(_integers(lib, order, "order", offsets), INT64)
    index = lib.cast(_integers(lib, index, "index", offsets), INT64)
    entries, places = len(index), order[:kept]
    agree = (
        offsets[0] == 0
        and len(order) == entries == kept + (index == -1).sum()
        and ((places >= 0) & (places < entries)).all()
        and (index[places] == (ascending := _sorted_keys(offsets))).all()
        and ((places[1:] > places[:-1]) | (ascending[1:] > ascending[:-1])).all()
    )
    if not agree:
        raise ValueError("the offsets, order and index of a Groups do not agree; make one with group")
    dtype = position_type(entries, len(offsets) - 1)
    return lib.copy(lib.cast(order, dtype)), lib.copy(lib.cast(index, dtype))


def _integers(lib: Library, value: Any, name: str, like: Array) -> Array:
    array = lib.adopt(value, name, like)
    if lib.dtype_of(array).kind not in "iu" and (is_array(value) or 0 not in array.shape):
        raise TypeError(f"{name} must hold integers, got {lib.dtype_of(array)}")
    if array.ndim != 1:
        raise ValueError(f"{name} must be 1-D and not empty, got shape {tuple(array.shape)}")
    return array


def _sorted_keys(offsets: Array) -> Array:
    return library(offsets).repeat_positions(offsets[1:] - offsets[:-1], int(offsets[-1] - offsets[0]))


def entry_count(groups: Groups) -> int:
    """The length of the index that `groups` stands for. Segments also stand for any longer one."""
    if groups._index is not None:
        return groups._index.shape[0]
    return int(groups._offsets[-1]) if groups._stop is None else groups._stop


def entry_keys(groups: Groups, entries: int) -> Array:
    """The index that `groups` stands for, with -1 for an entry in no group."""
    if groups._index is not None:
        return groups._index
    lib = library(groups._offsets)
    if lib.is_traced([groups._offsets]):
        return _keys_of_segments(groups._offsets, entries)
    return lib.step(_kept_keys, groups, entries)


def _kept_keys(groups: Groups, entries: int) -> Array:
    keys = groups._derived.get("keys")
    if keys is None or keys.shape[0] != entries:
        keys = groups._derived["keys"] = _keys_of_segments(groups._offsets, entries)
    return keys


def _keys_of_segments(offsets: Array, entries: int) -> Array:
    """The segment of each entry, or -1: one less than the number of offsets at or before it."""
    lib = library(offsets)
    first, last = (lib.full(offsets, (1,), end, INT64) for end in (0, entries))
    edges = lib.xp.concatenate([first, lib.xp.minimum(offsets, last), last])
    passed = lib.repeat_positions(edges[1:] - edges[:-1], entries)
    return lib.xp.where(passed < offsets.shape[0], passed - 1, -1)


def adopt_groups(groups: Groups, lib: Library, name: str, like: Array) -> Groups:
    """`groups` with its arrays in the library of `like`."""
    offsets = lib.adopt(groups._offsets, name, like)
    if offsets is groups._offsets:
        return groups
    if groups._index is None:
        return Groups.trusted(offsets, stop=groups._stop)
    return Groups.trusted(offsets, lib.adopt(groups._order, name, like), lib.adopt(groups._index, name, like))
