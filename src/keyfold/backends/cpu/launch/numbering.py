"""Launches the numbering of keys. What it does follows from their values, so it has no plan."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from keyfold.arrays import ndarrays
from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.codegen.records import words_of
from keyfold.backends.cpu.kernels import numbering as kernels
from keyfold.backends.cpu.kernels.jobs import LOWEST, Strided, Tables
from keyfold.backends.cpu.kernels.numbering import Field, Numbering, Ordering, Places
from keyfold.backends.cpu.launch.job import Run, Words, sliced
from keyfold.backends.cpu.plan import slices_for, threads_for
from keyfold.core.dtypes import INT16, UINT64, DType, integer_like, number_type

# Up to this many possible keys an entry, a bitmap of them is smaller than a hash table of those that occur.
_KEYS_PER_ENTRY = 64
# With this many entries a key, a test of its mark is seldom mispredicted.
_CROWD = 64
# So few slots stay in the second cache, and then a sparse table costs nothing and spares the collisions.
_NEAR_SLOTS = 1 << 15
# From this many entries on, a sample costs less than a table with room for all.
_SAMPLE_FROM = 1 << 16

SEED = secrets.randbits(60)  # no result depends on it


class Column(NamedTuple):
    bits: ndarray  # 1-D; for floats, an integer view
    dtype: DType
    low: int = 0  # of the values as the kernels order them
    span: int = 1 << 64  # of the values from `low` on
    is_numbered: bool = False  # so every value of its span occurs

    @property
    def width(self) -> int:
        return (self.span - 1).bit_length()

    @property
    def ordering(self) -> Ordering:
        layout = ndarrays.layout(self.bits)
        step = "unit" if layout.strides[0] == layout.dtype.itemsize else "any"
        magnitude = (1 << integer_like(self.dtype).digits) - 1 if self.dtype.inexact else 0
        return Ordering(
            Access(layout.dtype, step, layout.swapped), magnitude, LOWEST * (self.dtype is UINT64)
        )


def number(columns: Sequence[Column], missing: ndarray | None, device: Any) -> tuple[ndarray, list[ndarray]]:
    """Each entry's group, or -1 where it is `missing`; and for each column, the bits of each group's key."""
    table = _Table(len(columns[0].bits), missing, device)
    if len(columns) == 1 and table.is_wide(columns[0]):
        numbers, keys = table.number([columns[0]._replace(low=LOWEST)])
    else:
        numbers, keys = table.number([table.measured(column) for column in columns])
    return numbers, [key.bits for key in keys]


def look_up(places: ndarray, ranks: ndarray, numbers: ndarray) -> None:
    """Write `ranks[places]`, and the last rank for a place outside them. All are dense integers."""
    _Table(len(places), None, None).look_up(places, ranks, numbers)


def _fields(columns: Sequence[Column]) -> list[Field]:
    fields: list[Field] = []
    shift = sum(column.width for column in columns)
    for column in columns:
        shift -= column.width
        mask = -1 if column.width == 64 else (1 << column.width) - 1
        where = ndarrays.address(column.bits), column.bits.strides[0]
        kernel = compiled(kernels.read_field, column.ordering)
        fields.append(Field(kernel, *where, column.low, shift % 64, mask, -bool(fields)))
    return fields


def _types_of(places: ndarray, numbers: ndarray) -> Places:
    return Places(Access(ndarrays.dtype_of(places)), Access(ndarrays.dtype_of(numbers)))


class _Table:
    def __init__(self, entries: int, missing: ndarray | None, device: Any) -> None:
        self.entries, self.missing, self.device, self.call = entries, missing, device, Run(device)

    def measured(self, column: Column) -> Column:
        ends = np.empty((self._split(self.entries).slices, 2), np.int64)
        job = self._reading([column], out=Strided(ndarrays.address(ends)))
        self._launch(kernels.find_range, self._places(INT16, INT16), self.entries, job)
        low, high = int(ends[:, 0].min()), int(ends[:, 1].max())
        return column._replace(low=low, span=max(high - low, 0) + 1)

    def is_wide(self, column: Column) -> bool:
        """Whether a few of its values show that it will be hashed, which needs no range."""
        if self.entries < _SAMPLE_FROM:
            return False
        sample, (few,) = self._sample([column], np.arange(0, self.entries, self.entries // 16))
        return sample.measured(few).span > _KEYS_PER_ENTRY * self.entries

    def _sample(self, columns: list[Column], picks: ndarray) -> tuple["_Table", list[Column]]:
        table = _Table(len(picks), None if self.missing is None else self.missing[picks], self.device)
        return table, [each._replace(bits=each.bits[picks]) for each in columns]

    def number(self, columns: list[Column]) -> tuple[ndarray, list[Column]]:
        widths = [column.width for column in columns]
        is_dense = self._is_dense(sum(widths))
        if not is_dense and (sparse := self._sparse_column(columns)) is not None:
            return self._by_way_of(columns, sparse, sparse + 1)
        if sum(widths) > 64:
            return self._in_steps(columns)
        numbers, names = (self._by_marks if is_dense else self._by_hashing)(columns)
        self.call.owners.clear()
        return numbers, [self._key(*pair, names) for pair in zip(columns, _fields(columns), strict=True)]

    def _is_dense(self, bits: int) -> bool:
        return 1 << bits <= _KEYS_PER_ENTRY * max(self.entries, 64)

    def _sparse_column(self, columns: list[Column]) -> int | None:
        """The one to number first, if numbering some columns alone would make the joint key dense.

        Each has a far smaller hash table than the joint key would, and far fewer names to sort.
        """
        if len(columns) == 1 or self.entries < _SAMPLE_FROM:
            return None
        counts = [
            each.span if each.is_numbered or each.span <= _NEAR_SLOTS else self._distinct_keys([each])[0]
            for each in columns
        ]
        if math.prod(counts) <= _NEAR_SLOTS and sum(column.width for column in columns) <= 64:
            return None
        widths = [
            min(max(count - 1, 0).bit_length(), each.width)
            for count, each in zip(counts, columns, strict=True)
        ]
        savings = [column.width - width for column, width in zip(columns, widths, strict=True)]
        return savings.index(max(savings)) if self._is_dense(sum(widths)) else None

    def _in_steps(self, columns: list[Column]) -> tuple[ndarray, list[Column]]:
        """Too many bits for one joint key."""
        entry_bits, widths = max(self.entries - 1, 1).bit_length(), [column.width for column in columns]
        if max(widths) > entry_bits:
            start = widths.index(max(widths))
            stop = start + 1
        elif entry_bits <= 32:
            start, stop = 0, int(np.searchsorted(np.cumsum(widths), 64, "right"))
        else:
            raise ValueError("these keys need over 64 bits together, which allows at most 2**32 entries")
        return self._by_way_of(columns, start, stop)

    def _by_way_of(self, columns: list[Column], start: int, stop: int) -> tuple[ndarray, list[Column]]:
        """The numbers of some columns take their place."""
        inner, inner_keys = self.number(columns[start:stop])
        ranks = Column(inner, ndarrays.dtype_of(inner), 0, max(len(inner_keys[0].bits), 1), is_numbered=True)
        numbers, keys = self.number([*columns[:start], ranks, *columns[stop:]])
        keys[start : start + 1] = [self._taken(key, keys[start].bits) for key in inner_keys]
        return numbers, keys

    def _taken(self, key: Column, places: ndarray) -> Column:
        taken = key._replace(bits=np.empty(len(places), key.bits.dtype))
        self.look_up(places, key.bits, taken.bits)
        return taken

    def _by_marks(self, columns: list[Column]) -> tuple[ndarray, ndarray]:
        call, span = self.call, 1 << sum(column.width for column in columns)
        words = max(span // 64, 8)
        copies = min(self._threads(self.entries), max(2 * self.entries // words, 1))
        tables = Tables(
            call.scratch(8 * (words + 8) * copies), 8 * (words + 8), words
        )  # and a count of marks
        job, places = self._reading(columns, tables=tables, batch=copies), self._empty(number_type(span))
        job.size = math.prod(column.span for column in columns)
        job.places, job.ranks = ndarrays.address(places), call.scratch(16 * (words + 1)) + 16
        variant = self._places(number_type(span), number_type(span), self.entries >= _CROWD * span)
        self._launch(kernels.clear_words, None, (words + 8) * copies, job)
        self._launch(kernels.mark_keys, variant, self.entries, job, copies)
        names = np.empty(
            call.status(self._launch(kernels.count_marks, None, 1, job), "highest") + 1, np.int64
        )
        self._launch(kernels.list_marks, None, words, replace(job, names=ndarrays.address(names)))
        if not len(names) or names[-1] == len(names) - 1:  # no key is left out, so each is its own number
            return places, names
        numbers = self._room_for(places, len(names))
        if span <= _NEAR_SLOTS:  # a list is quicker than counting marks
            listed = np.full(span + 1, -1, numbers.dtype)
            listed[names] = np.arange(len(names))
            self.look_up(places, listed, numbers)
        else:
            job.numbers = ndarrays.address(numbers)
            self._launch(kernels.number_marks, _types_of(places, numbers), self.entries, job)
        return numbers, names

    def _by_hashing(self, columns: list[Column]) -> tuple[ndarray, ndarray]:
        call, (bits, generous) = self.call, map(self._bits_for, self._distinct_keys(columns))
        while True:
            slots = 1 << bits
            places = self._empty(number_type(slots + 1))
            tables = Tables(call.scratch(8 * (slots + 1)), capacity=slots, hash_bits=bits)
            job = self._reading(columns, tables=tables, places=ndarrays.address(places), seed=SEED)
            variant = self._places(number_type(slots + 1), INT16, slots <= _NEAR_SLOTS)
            self._launch(kernels.clear_words, None, slots + 1, job)
            if call.attempt(self._job(kernels.hash_keys, variant, self.entries, job)) is not None:
                break
            call.owners.clear()
            bits = max(bits + 2, generous)
        names = np.empty(min(slots + 1, self.entries), np.int64)
        job.names = ndarrays.address(names)
        names = names[: call.status(self._launch(kernels.list_names, None, slots + 1, job), "highest") + 1]
        names.view(np.uint64).sort()
        numbers = self._room_for(places, len(names))
        ranks = np.empty(slots + 2, numbers.dtype)
        job.ranks, ranks[-1] = ndarrays.address(ranks), -1
        self._launch(kernels.rank_names, _types_of(ranks, ranks), len(names), job)
        self.look_up(places, ranks, numbers)
        return numbers, names

    def _bits_for(self, keys: int) -> int:
        return max(9 * keys // 5, min(64 * keys, 4 * self.entries, _NEAR_SLOTS // 2 - 1), 256).bit_length()

    def _distinct_keys(self, columns: list[Column]) -> tuple[int, int]:
        """From the keys that a sample has once and twice: by Chao's rule, and for a long tail by Heaps'."""
        if self.entries < _SAMPLE_FROM:
            return self.entries, self.entries
        picks = np.random.default_rng(0).choice(self.entries, 8 * math.isqrt(self.entries), replace=False)
        sample, few = self._sample(columns, picks)
        numbers, names = sample._by_hashing(few)
        _, once, twice, *_ = np.bincount(np.bincount(numbers[numbers >= 0]), minlength=3).tolist()
        growth = (self.entries / len(picks)) ** (once / max(len(names), 1))
        return min(len(names) + once * once // (2 * twice + 2), self.entries), int(len(names) * growth)

    def _room_for(self, places: ndarray, count: int) -> ndarray:
        """Of the numbers, which replace the places if they can."""
        return places if number_type(count) is ndarrays.dtype_of(places) else self._empty(number_type(count))

    def look_up(self, places: ndarray, ranks: ndarray, numbers: ndarray) -> None:
        job = Numbering(size=len(ranks) - 1)
        job.places, job.ranks, job.numbers = map(ndarrays.address, (places, ranks, numbers))
        self._launch(kernels.look_up, _types_of(places, numbers), len(places), job)

    def _key(self, column: Column, field: Field, names: ndarray) -> Column:
        key = column._replace(bits=np.empty(len(names), column.bits.dtype.newbyteorder("=")))
        field = replace(field, address=ndarrays.address(key.bits))
        job = Numbering(fields=self.call.constants(words_of(field)), names=ndarrays.address(names))
        self._launch(kernels.write_field, key.ordering, len(names), job)
        return key

    def _empty(self, dtype: DType) -> ndarray:
        return ndarrays.empty(None, (self.entries,), dtype)

    def _places(self, place: DType, number: DType, is_crowded: bool = False) -> Places:
        return Places(Access(place), Access(number), self.missing is not None, is_crowded)

    def _reading(self, columns: list[Column], **others: Any) -> Numbering:
        fields = self.call.constants([word for field in _fields(columns) for word in words_of(field)])
        missing = 0 if self.missing is None else ndarrays.address(self.missing)
        return Numbering(fields=fields, field_count=len(columns), missing=missing, **others)

    def _threads(self, items: int) -> int:
        return threads_for(8 * items, self.call.threads)

    def _split(self, items: int) -> Any:
        return sliced(items, slices_for(items, self._threads(items)))

    def _job(self, kernel: Any, variant: Any, items: int, job: Numbering, threads: int = 0) -> Words:
        job = replace(job, entries=items, split=self._split(items))
        return self.call.job(kernel, variant, job.split.slices, threads or self._threads(items), job)

    def _launch(self, kernel: Any, variant: Any, items: int, job: Numbering, threads: int = 0) -> int:
        return self.call.launch(self._job(kernel, variant, items, job, threads))
