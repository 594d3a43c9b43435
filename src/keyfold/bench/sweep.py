"""The Sweep family: one property varied at a time, to find cliffs between the listed workloads."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from keyfold.bench.settings import Settings
from keyfold.bench.workload import Workload
from keyfold.bench.workloads.counts import Counts
from keyfold.bench.workloads.elements import Elements
from keyfold.bench.workloads.rows import AlternatingRows, Rows
from keyfold.core.reductions import SCATTER_REDUCTIONS

_ELEMENTS = 2**24  # of a source, unless its length is what varies
_WIDTHS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 31, 32, 33, 64, 100, 127, 128, 129, 256, 300, 1023, 1024, 4096)
_INDEX_TYPES = ("uint8", "int16", "int32", "int64")
_DATA_TYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")
_LAYOUTS = ("transposed", "every other row", "every other column")

Cases = Iterator[tuple[str, Workload]]


def power(number: int) -> str:
    is_large_power = number >= 2**12 and number.bit_count() == 1
    return f"2^{number.bit_length() - 1}" if is_large_power else str(number)


def sweep(s: Settings) -> Cases:
    return itertools.chain(_sizes(s), _geometry(s), _types(s), _modes(s))


def _rows(s: Settings, width: int) -> Rows:
    entries = _ELEMENTS // width
    return Rows(s.entries(entries), (width,), s.scaled(entries // 16))


def _elements(s: Settings, dim: int) -> Elements:
    return Elements((s.entries(2048), s.moved(2048)), dim)


def _sizes(s: Settings) -> Cases:
    for width in _WIDTHS:
        yield f"width {width}", _rows(s, width)
        yield f"width {width}, Groups", replace(_rows(s, width), route="Groups", result="new")
    for size in (2**exponent for exponent in range(0, 25, 4)):
        yield f"outputs {power(size)}, counts", Counts(s.entries(2**23), s.moved(size))
        yield f"outputs {power(size)}, weighted", Counts(s.entries(2**23), s.moved(size), dtype="float32")
        yield f"outputs {power(size)}, rows x4", replace(_rows(s, 4), size=s.moved(size))
        if size <= 2**20:
            yield f"outputs {power(size)}, rows x64", replace(_rows(s, 64), size=s.moved(size))
    for exponent in range(1, 9):
        entries = s.scaled(10**exponent)
        yield f"entries 10^{exponent}, counts", Counts(entries, s.moved(1000))
        yield f"entries 10^{exponent}, weighted", Counts(entries, s.moved(1000), dtype="float32")
        if exponent < 8:
            yield f"entries 10^{exponent}, rows x16", Rows(entries, (16,), entries // 16 + 1)


def _geometry(s: Settings) -> Cases:
    for dim, row in [(1, (4,)), (1, (64,)), (0, (8, 8)), (1, (8, 8)), (2, (8, 8))]:
        width = row[0] ** len(row)
        yield f"dim {dim}, rows x{'x'.join(map(str, row))}", replace(_rows(s, width), row=row, dim=dim)
    for dim in range(3):
        yield f"dim {dim}, elements of rank 3", Elements((s.entries(160), s.moved(160), s.moved(160)), dim)
    for dim, (length, lanes) in itertools.product((0, 1), [(2**20, 4), (4, 2**20)]):
        sizes = (s.entries(length), lanes) if length > lanes else (length, s.entries(lanes))
        name = f"dim {dim}, elements, {power(lanes)} lanes of {power(length)}"
        yield name, Elements(sizes[::-1] if dim else sizes, dim)
    for layout in _LAYOUTS:
        for width in (4, 64):
            yield f"layout {layout}, rows x{width}", replace(_rows(s, width), layout=layout)
        for dim in (0, 1):
            yield f"layout {layout}, elements dim {dim}", replace(_elements(s, dim), layout=layout)


def _types(s: Settings) -> Cases:
    for index_type in _INDEX_TYPES:
        yield f"index {index_type}, counts", Counts(s.entries(2**23), 200, index_type=index_type)
        yield f"index {index_type}, weighted", Counts(s.entries(2**23), 200, "uniform", index_type, "float32")
    for width in (4, 64):
        yield f"index int32, rows x{width}", replace(_rows(s, width), index_type="int32")
    for dim in (0, 1):
        yield f"index int32, elements dim {dim}", replace(_elements(s, dim), index_type="int32")
    for dtype in _DATA_TYPES:
        for width in (1, 4, 64):
            yield f"type {dtype}, rows x{width}", replace(_rows(s, width), dtype=dtype)
        for dim in (0, 1):
            yield f"type {dtype}, elements dim {dim}", replace(_elements(s, dim), dtype=dtype)


def _modes(s: Settings) -> Cases:
    for reduce in SCATTER_REDUCTIONS:
        for width in (1, 4, 64):
            yield f"reduce {reduce}, rows x{width}", replace(_rows(s, width), reduce=reduce, result="new")
        for dim, with_self in itertools.product((0, 1), (True, False)):
            name = f"reduce {reduce} {'with' if with_self else 'without'} self, elements dim {dim}"
            yield name, replace(_elements(s, dim), reduce=reduce, include_self=with_self)
    for width in (1, 4, 64):
        rows = _rows(s, width)
        yield f"hot, rows x{width}", replace(rows, pattern="hot")
        yield f"out of place, rows x{width}", replace(rows, result="copy")
    for entries, bins in itertools.product((2**20, 2**23), (256, 50257)):
        counts = Counts(s.entries(entries), s.moved(bins), "zipf", fixed=False)
        yield f"no length, {power(entries)} counts into {bins}", counts
    few = Rows(s.entries(2**12), (64,), s.scaled(2**19), result="copy")
    yield "out of place, 2^12 rows x64 into 2^19", few
    for dim in (0, 1):
        yield f"out of place, elements dim {dim}", replace(_elements(s, dim), in_place=False)
    for entries in (2**12, 2**15, 2**18):
        sizes = s.entries(entries), (64,), s.scaled(entries // 16)
        yield f"alternating with PyTorch, {power(entries)} rows x64", AlternatingRows(*sizes)
        yield f"not alternating, {power(entries)} rows x64", Rows(*sizes)
