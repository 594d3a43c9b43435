"""Groups by keys of any kind."""

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from keyfold import backends
from keyfold.arrays import Array, Library, is_tensor, labels, library, ndarrays
from keyfold.arrays.labels import Keys
from keyfold.arrays.pieces import Means
from keyfold.backends.cpu.runtime.threads import thread_count
from keyfold.core.dtypes import INT64, UINT8, UINT64, DType, integer_like, position_type
from keyfold.core.forks import between_forks
from keyfold.groups import Groups
from keyfold.ops.arguments import pick_library
from keyfold.ops.keyed import KeyedGroups
from keyfold.ops.times import NAT, is_time, ticks

_SIGN = -(1 << 63)


def group_by(*keys: Any) -> Groups:
    """The `Groups` of the entries whose keys are all equal, ascending by key, first key first.

    A key is a 1-D array, tensor or column of integers, bools, floats, dates, strings or categories. An entry
    with a missing key is in no group. The result's `keys` has an array for each key, with a value a group.
    """
    if "torch._dynamo" in sys.modules:  # it must not trace kernels, which hold the addresses of arrays
        return sys.modules["torch"].compiler.disable(_group_by)(keys)
    return _group_by(keys)


@between_forks
def _group_by(keys: Sequence[Any]) -> Groups:
    if not keys:
        raise TypeError("group_by needs at least one key")
    lib, like = pick_library(*keys)
    names = [f"key {place}" for place in range(len(keys))] if len(keys) > 1 else ["the key"]
    columns = [_read(lib, like, *pair) for pair in zip(keys, names, strict=True)]
    for column, name in zip(columns, names, strict=True):
        if len(column.values) != len(columns[0].values):
            raise ValueError(
                f"{name} has {len(column.values)} entries, but key 0 has {len(columns[0].values)}"
            )
    if lib is ndarrays and len(columns) == 1 and (only := columns[0]).is_numbered:
        return KeyedGroups(only.values, len(only.labels), (only.labels,))
    if lib is ndarrays or (not lib.is_traced([]) and _has_kernels(lib, like)):
        numbers, found = _by_kernels(lib, like, columns)
    else:
        numbers, found = _by_sorting(lib, like, columns)
    distinct = tuple(_as_given(*pair) for pair in zip(columns, found, strict=True))
    return KeyedGroups(numbers, len(distinct[0]), distinct)


def _has_kernels(lib: Library, like: Array) -> bool:
    return getattr(backends.select(lib.device_type(like)), "HAS_STATISTICS", False)


def _read(lib: Library, like: Array, value: Any, name: str) -> Keys:
    if isinstance(value, Groups):
        raise TypeError(f"{name} is a Groups; pass the keys that it was made from")
    if is_tensor(value):
        column = Keys(library(value).adopt(value, name, value if lib is ndarrays else like).detach())
    else:
        column = labels.read(value, name, _means())
    values = column.values
    if values.ndim != 1:
        raise ValueError(f"{name} must be 1-D, got shape {tuple(values.shape)}; pass several keys one by one")
    if (dtype := library(values).dtype_of(_numbers(values))).kind == "c":
        raise TypeError(f"{name} has type {dtype}, which has no order; pass its parts as keys of their own")
    return column


def _means() -> Means:
    from keyfold.backends.cpu.launch import dictionary, numbering

    return Means(thread_count(None), dictionary.Dictionary, numbering.look_up)


def _numbers(values: Array) -> Array:
    return ticks(values) if is_time(values) else values


def _gaps(column: Keys) -> list[Array]:
    """Masks of the entries that are missing; none if it is cheap to see that there is no such entry."""
    values, found = _numbers(column.values), [] if column.gaps is None else [column.gaps]
    if column.labels is not None or is_time(column.values):
        mark = -1 if column.labels is not None else NAT
        return [*found, values == mark] if values.min(initial=0) == mark else found
    return [*found, values != values] if library(values).dtype_of(values).inexact else found


def _by_kernels(lib: Library, like: Array, columns: Sequence[Keys]) -> tuple[Array, list[Array]]:
    from keyfold.backends.cpu.launch import numbering

    def on_host(column: Keys) -> numbering.Column:
        values = _numbers(column.values)
        own, dtype = library(values), library(values).dtype_of(values)
        bits = UINT8 if dtype.kind == "b" else integer_like(dtype) if dtype.inexact else dtype
        if dtype.kind == "b":  # a byte that is neither 0 nor 1 is true as well
            values = own.reinterpret(values, UINT8) != 0
        if own is ndarrays:
            return numbering.Column(
                values.view(np.dtype(bits.name).newbyteorder(values.dtype.byteorder)), dtype
            )
        return numbering.Column(own.to_host(own.reinterpret(values.resolve_neg(), bits)), dtype)

    gaps = [library(each).to_host(each) for column in columns for each in _gaps(column)]
    gaps = [each for each in gaps if each.any()]
    missing = np.ascontiguousarray(functools.reduce(operator.or_, gaps)) if gaps else None
    numbers, found = numbering.number(list(map(on_host, columns)), missing, lib.device_of(like))
    for place, column in enumerate(columns):
        values = _numbers(column.values)
        if is_tensor(values):
            found[place] = library(values).xp.from_numpy(found[place]).view(values.dtype).to(values.device)
        else:
            found[place] = found[place].view(values.dtype.newbyteorder("="))
    return numbers if lib is ndarrays else lib.xp.from_numpy(numbers), found


def _by_sorting(lib: Library, like: Array, columns: Sequence[Keys]) -> tuple[Array, list[Array]]:
    """A key at a time, so that no joint key exceeds the square of the entries."""
    xp, entries = lib.xp, len(columns[0].values)
    kept = xp.ones(entries, dtype=xp.bool, device=like.device)
    for gaps in (each for column in columns for each in _gaps(column)):
        kept = kept & ~lib.adopt(gaps, "a key", like)
    (places,) = xp.where(kept)
    numbers = xp.zeros_like(places)
    found: list[tuple[Array, DType]] = []
    for column in columns:
        values = lib.adopt(_numbers(column.values), "a key", like)
        dtype = lib.dtype_of(values)
        if dtype is UINT64:
            values = lib.reinterpret(values, INT64) ^ _SIGN
        values = (values + 0.0 if dtype.inexact else lib.cast(values, INT64))[places]  # there is one zero
        levels, ranks = xp.unique(values, return_inverse=True)
        joint, numbers = xp.unique(numbers * len(levels) + ranks, return_inverse=True)
        found = [(each[joint // len(levels)], kind) for each, kind in found]
        found.append((levels[joint % len(levels)], dtype))
    every = lib.full(like, (entries,), -1, position_type(entries))
    every[places] = numbers.to(every.dtype)
    distinct = [
        lib.reinterpret(each ^ _SIGN, dtype) if dtype is UINT64 else lib.cast(each, dtype)
        for each, dtype in found
    ]
    pairs = zip(columns, distinct, strict=True)
    return every, [each if is_tensor(column.values) else lib.to_host(each) for column, each in pairs]


def _as_given(column: Keys, found: Array) -> Array:
    if column.labels is not None:
        return column.labels[found]
    return found.view(column.values.dtype.newbyteorder("=")) if is_time(column.values) else found
