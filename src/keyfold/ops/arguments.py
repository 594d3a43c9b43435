"""Checks and conversions that the public functions share."""

import math
import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from keyfold.arrays import Array, Library, is_array, library, ndarrays
from keyfold.arrays.layout import overlaps_itself
from keyfold.core.dispatch import solve
from keyfold.core.dtypes import INT64, DType, is_lossless
from keyfold.core.problem import Extent, Index, Take, keys_of, own_index
from keyfold.core.reductions import AGGREGATIONS, ALIASES, REDUCTIONS
from keyfold.groups import Groups, adopt_groups, entry_count, entry_keys
from keyfold.ops.keyed import KeyedGroups

_SCALARS = (int, float, complex, np.generic)
_LITERALS = (*_SCALARS, list, tuple, range)
_PLAUSIBLE_SIZE = 1 << 28  # a default size beyond this, and far beyond the entries, comes of ids


def pick_library(*values: Any) -> tuple[Library, Array]:
    """The library of the first array among `values`, and that array, which gives the device."""
    for value in values:
        array = (
            value._index if type(value) is KeyedGroups else value._offsets if type(value) is Groups else value
        )
        lib = library(array)
        if lib is not ndarrays or isinstance(array, np.ndarray):
            return lib, array
    return ndarrays, None


def read_target(value: Any, name: str, in_place: bool, *others: Any) -> tuple[Library, Array]:
    lib, like = pick_library(value, *others)
    if in_place and like is not value:
        raise TypeError(f"{name} must be an array or a tensor to be written to, got {type(value).__name__}")
    target = lib.adopt(value, name, like)
    if in_place:
        lib.check_writable(target, name)
    return lib, target


def check_apart(lib: Library, target: Array, name: str) -> None:
    """For a target that no back end sees whole; any other is checked when its form is found."""
    if not lib.is_traced([target], gradients=False) and overlaps_itself(lib.layout(target)):
        raise ValueError(f"{name} overlaps itself, as an expanded array does; copy it first")


def check_choice(value: Any, name: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def read_reduction(value: Any) -> str:
    """As `aggregate` takes it."""
    check_choice(value, "reduce", (*AGGREGATIONS, *ALIASES))
    return ALIASES.get(value, value)


def check_invalid(invalid: Any) -> None:
    check_choice(invalid, "invalid", ("raise", "skip", "assert"))


def check_exact(exact: Any, reduce: str) -> None:
    if exact and not REDUCTIONS[reduce].can_be_exact:
        raise ValueError(f"reduce={reduce!r} cannot be exact; only sums and means are correctly rounded")


def check_defined(reduce: str, dtype: DType) -> None:
    if dtype.kind == "c" and REDUCTIONS[reduce].compares:
        raise TypeError(f"reduce={reduce!r} is not defined for {dtype}")


def read_int(value: Any, name: str) -> int:
    if type(value).__name__ in ("int", "Symbol", "SymInt"):  # a recorded or traced length must stay symbolic
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return operator.index(value)


def read_length(value: Any, name: str) -> int:
    length = read_int(value, name)
    if length < 0:
        raise ValueError(f"{name} must not be negative, got {length}")
    return length


def read_dim(dim: Any, rank: int) -> int:
    """The axis counted from the front. A 0-d array has the axes 0 and -1, as in PyTorch."""
    axis, axes = operator.index(read_int(dim, "dim")), rank or 1
    if not -axes <= axis < axes:
        raise IndexError(f"dim {axis} is out of range for an array of rank {rank}")
    return axis % axes


def is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS)


def is_literal(value: Any) -> bool:
    """Whether `value` is written in Python numbers, and so has no machine type of its own."""
    return isinstance(value, _LITERALS)


def read_scalar(value: Any, name: str, dtype: DType) -> complex:
    """A Python number that rounds to a floating `dtype`, or is exact in any other."""
    number = int(value) if isinstance(value, int) else value
    if isinstance(value, np.generic):
        number = None if value.dtype.kind in "mM" else value.item()  # a time's item may be a bare count
    elif not is_scalar(value) and is_array(value) and not value.ndim:
        if getattr(value, "requires_grad", False):
            raise TypeError(f"{name} gets no gradient; detach it, or apply it outside this call")
        number = library(value).adopt(value, name, value).item()
    if not isinstance(number, int | float | complex):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if dtype.kind == "c":
        return complex(number)
    if not isinstance(number, complex):
        if dtype.inexact:
            return float(number)
        if (isinstance(number, int) or number.is_integer()) and dtype.holds(int(number)):
            return int(number)
    raise TypeError(f"{name} = {value!r} is not a value of {dtype}")


def read_data(lib: Library, value: Any, name: str, like: Array, dtype: DType) -> Array:
    """`value` as an array. Python numbers take `dtype`; arrays keep their own type."""
    if is_scalar(value):
        return lib.scalar(like, read_scalar(value, name, dtype), dtype)
    if not is_literal(value):
        return lib.adopt(value, name, like)
    try:
        array = ndarrays.adopt(value, name)
    except TypeError:  # an integer of more than 64 bits, or an item that is no number
        array = _read_items(value, name, dtype)
    given = ndarrays.dtype_of(array)
    if dtype.inexact and (given.kind != "c" or dtype.kind == "c"):
        return lib.adopt(array.astype(np.float32 if dtype.name == "bfloat16" else dtype.name), name, like)
    if given.inexact or not (
        dtype.holds(int(array.min(initial=0))) and dtype.holds(int(array.max(initial=0)))
    ):
        array = _read_items(value, name, dtype)  # NumPy has rounded large integers that stood beside floats
    return lib.adopt(array.astype(dtype.name), name, like)


def _read_items(value: Any, name: str, dtype: DType) -> np.ndarray:
    items = np.asarray(value, dtype=object)
    numbers = [read_scalar(item, f"{name}{list(place)}", dtype) for place, item in np.ndenumerate(items)]
    return np.array(numbers, None if dtype.inexact else dtype.name).reshape(items.shape)


def read_source(lib: Library, value: Any, name: str, target: Array) -> Array:
    """`value` as an array whose type casts to the target's without loss."""
    dtype = lib.dtype_of(target)
    if is_literal(value):
        return lib.cast(read_data(lib, value, name, target, dtype), dtype)
    src = lib.adopt(value, name, target)
    given = lib.dtype_of(src)
    if given is not dtype and not is_lossless(given, dtype):
        raise TypeError(f"{name} of type {given} does not cast to {dtype} without loss; convert it first")
    return src


def read_index(
    lib: Library,
    value: Any,
    name: str,
    like: Array,
    size: int | None,
    invalid: str,
    ignore: Any = None,
    entries: int | None = None,
    kinds: str = "iu",
) -> Index:
    """An index into `size` places; without a size, pass the result to `with_default_size`.

    `entries` is the length that the call expects, which segments take as theirs.
    """
    if type(value) is Index:  # the stand-in for torch_scatter has read it by rules of its own
        return value
    if invalid != "raise":
        check_invalid(invalid)
    if ignore is not None:
        ignore = read_int(ignore, "ignore_index")
    if type(value) is KeyedGroups:
        numbers, size = lib.adopt(value._index, name, like), _size_for(value, name, size)
        ignore = ignore if ignore is not None and 0 <= ignore < value.size else None
        return Index(numbers, size, name, numbers.shape, "skip", ignore)
    if isinstance(value, Groups):
        return _read_groups(adopt_groups(value, lib, name, like), name, size, ignore, entries)
    array = lib.adopt(value, name, like)
    dtype = lib.dtype_of(array)
    if dtype.kind not in kinds:
        if is_array(value) or 0 not in array.shape:
            raise TypeError(f"{name} must hold integers, got {dtype}; if these are labels, use group_by")
        array = lib.cast(array, INT64)  # an empty list
    if ignore is not None and not dtype.holds(ignore):
        ignore = None
    return Index(array, 0 if size is None else size, name, array.shape, invalid, ignore)


def read_keys(
    lib: Library, index: Any, like: Array, size: Any, invalid: str, ignore: Any, entries: int | None
) -> Index:
    """The 1-D `index` of a new result. Without a size, pass it on to `with_default_size`."""
    if type(index) is Index:
        return index
    size = None if size is None else read_length(size, "size")
    keys = read_index(lib, index, "index", like, size, invalid, ignore, entries)
    check_flat(keys)
    if entries is not None and keys.shape[0] != entries:
        raise ValueError(f"index has {keys.shape[0]} entries, but there are {entries} terms")
    return keys


def _size_for(groups: Groups, name: str, size: int | None) -> int:
    if size is not None and groups.size > size:
        raise ValueError(f"{name} was grouped for size {groups.size}, but there is room for only {size}")
    return groups.size if size is None else size


def _read_groups(
    groups: Groups, name: str, size: int | None, ignore: int | None, entries: int | None
) -> Index:
    size = _size_for(groups, name, size)
    if entries is None or groups._index is not None:
        entries = entry_count(groups)
    elif groups._stop is None:
        library(groups._offsets).assert_async(groups._offsets[-1] <= entries, "offsets pass the last entry")
    elif groups._stop > entries:
        raise ValueError(f"the offsets of {name} end at {groups._stop}, but there are only {entries} entries")
    if ignore is not None and 0 <= ignore < groups.size:
        return Index(entry_keys(groups, entries), size, name, (entries,), "skip", ignore)
    return Index(groups, size, name, (entries,), "skip")


def with_default_size(lib: Library, index: Index, given: Any) -> Index:
    """`index`, read from `given`, sized to its largest value unless `given` has a size."""
    if isinstance(given, Groups | Index):
        return index
    size = solve(lib, Extent(index), index.values)  # which checks it
    if not lib.is_traced([], gradients=False) and size > _PLAUSIBLE_SIZE and size > 64 * index.entries():
        raise ValueError(
            f"{index.name} has the value {size - 1}, which would need a row for each lesser one; "
            "if these are ids, use group_by, and if they are positions, pass size="
        )
    return Index(index.values, size, index.name, index.shape, "skip", index.ignore, exact=index.exact)


def repeated(lib: Library, array: Array, shape: tuple[int, ...], exact: Any) -> Array:
    """`array` broadcast. If it has a gradient that must be exact, keyfold sums that, and not PyTorch."""
    if not (exact and getattr(array, "requires_grad", False) and lib.is_traced([array])):
        return lib.broadcast(array, shape)
    count = math.prod(array.shape)
    places = lib.broadcast(lib.arange(array, count).reshape(array.shape), shape).reshape(-1)
    index = own_index(places, count, exact=True)
    return solve(lib, Take(array.reshape(-1), 0, index), array).reshape(shape)


def check_flat(index: Index) -> None:
    if len(index.shape) != 1:
        raise ValueError(f"{index.name} must be 1-D, got shape {tuple(index.shape)}")


def flattened(index: Index) -> Index:
    if len(index.shape) == 1:
        return index
    values = keys_of(index).reshape(-1)
    return Index(
        values,
        index.size,
        index.name,
        index.shape,
        index.invalid,
        index.ignore,
        index.wrap,
        exact=index.exact,
    )
