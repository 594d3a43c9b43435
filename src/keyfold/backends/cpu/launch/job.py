"""What every launch shares: describing arrays and indices to kernels, scratch memory, and threads."""

import contextlib
import ctypes
import functools
import mmap
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from keyfold.arrays import Array, Library, ndarrays
from keyfold.backends import writes
from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.codegen.records import offset_of, pack, words
from keyfold.backends.cpu.kernels import index
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, DROPPED, Job, Reader, Reading, Split, Strided
from keyfold.backends.cpu.plan import ceil_div, slices_for, threads_for
from keyfold.backends.cpu.runtime import pool
from keyfold.core.dtypes import DType
from keyfold.core.errors import BadData
from keyfold.core.layout import Operand, byte_range
from keyfold.core.problem import Index

field = functools.partial(offset_of, Job)
OUT, BASE, SRC, WEIGHTS, TABLES, GATHER, INDEX = (
    field(f"{name}.address")
    for name in ("out", "base", "src", "weights", "tables", "gather.values", "reader.values")
)
ARG, FOUND_BAD, HIGHEST = field("arg"), field("status.bad"), field("status.highest")
_READER_WORDS = words(Reader)
_HUGE_PAGE = 2 << 20
Value = TypeVar("Value")


class Rules(NamedTuple):
    """The part of an `Index` that is neither its values nor their layout."""

    size: int
    skips: bool
    ignore: int | None = None
    wraps: bool = False


def rules_of(index: Index) -> tuple[int, bool, int | None, bool]:
    """The fields of `Rules`, as a plain tuple, which is quicker to make."""
    return index.size, index.invalid == "skip", index.ignore, index.wrap


class Launch:
    """A kernel, and how its tasks are shared out."""

    def __init__(self, kernel: Any, variant: Any, task_count: int, threads: int) -> None:
        self.threads = max(min(threads, task_count), 1)
        grain = max(task_count // (64 * self.threads), 1)
        self.kernel = compiled(kernel, variant) if task_count else 0
        self._head = array("q", [self.kernel, task_count, grain, 0, 0])
        self._run = pool.runner(self.threads)

    def __call__(self, job: "array[int]") -> bool:
        """Run all tasks. Returns whether the data was good."""
        job[:5] = self._head
        self._run(job.buffer_info()[0])
        return not job[FOUND_BAD]

    def write(self, job: "array[int]", owners: Any = None) -> None:
        """Run all tasks of a kernel that writes the output, unless writes are postponed."""
        if writes.postponed.get() is not None:
            return writes.write([self.step(job, owners)])
        job[:5] = self._head
        self._finish(job, owners)

    def step(self, job: "array[int]", owners: Any) -> writes.Step:
        """`owners` keep the job's memory alive. Its tasks stay claimed, so a second run finds none."""
        return functools.partial(self._finish, self._head + job[5:], owners)

    def _finish(self, job: "array[int]", owners: Any) -> None:
        self._run(job.buffer_info()[0])
        if job[FOUND_BAD]:
            raise BadData


class on_first_use(Generic[Value]):
    """As `functools.cached_property`, without the lock of Python 3.11, which a fork could leave held."""

    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make = make

    def __get__(self, owner: Any, kind: Any = None) -> Value:
        return vars(owner).setdefault(self._make.__name__, self._make(owner))


def operand_of(lib: Library, layout: Any) -> Operand:
    """Of an array whose axes are (entry), (batch, entry) or (entry, batch, column)."""
    dtype, strides, swapped = lib.decode(layout)
    strides = tuple(stride if length > 1 else 0 for length, stride in zip(layout[1], strides, strict=True))
    entry, batch, column = strides if len(strides) == 3 else (*strides[::-1], 0, 0)[:3]
    return Operand(dtype, batch, entry, column, swapped, *byte_range(lib, layout))


def flat(dtype: DType) -> Operand:
    """Of a contiguous 1-D array."""
    return Operand(dtype, 0, dtype.itemsize, 0, False, 0, dtype.itemsize)


def strided(operand: Operand | None) -> Strided:
    return Strided(0, operand.batch, operand.entry, operand.column) if operand else Strided()


def access(operand: Operand, written: bool = False) -> Access:
    steps = {operand.dtype.itemsize: "unit", 0: "any" if written else "repeat"}
    return Access(operand.dtype, steps.get(operand.column, "any"), operand.swapped)


def reading(operand: Operand, rules: Rules, elementwise: bool = False, joins: bool = False) -> Reading:
    dense = (operand.column if elementwise else operand.entry) == operand.dtype.itemsize
    values = Access(operand.dtype, "unit" if dense else "any", operand.swapped)
    return Reading(
        values, elementwise, rules.wraps and operand.dtype.kind == "i", rules.ignore is not None, joins
    )


def as_word(value: int) -> int:
    return value - (1 << 64) if value >= 1 << 63 else value


def reader(operand: Operand, rules: Rules, elementwise: bool = False, role: str = "first") -> Reader:
    """After the "first" index, another is a further "digit" of the key, or a "guard" that may drop it."""
    kernel = compiled(index.read_index, reading(operand, rules, elementwise, role != "first"))
    radix, weight = (1, 0) if role == "guard" else (rules.size, 1)
    outside = DROPPED if rules.skips else BAD
    return Reader(kernel, strided(operand), rules.size, as_word(rules.ignore or 0), outside, radix, weight)


def job_template(readers: Sequence[Reader] = (), **fields: Any) -> "array[int]":
    """A packed job, to be copied for each call and given its addresses."""
    return pack(Job(readers=len(readers), reader=readers[0] if readers else Reader(), **fields), *readers[1:])


def set_indices(job: "array[int]", addresses: Sequence[int]) -> None:
    place = INDEX
    for address in addresses:
        job[place] = address
        place += _READER_WORDS


def sliced(entries: int, slices: int, **fields: int) -> Split:
    length = max(ceil_div(entries, slices), 1)
    return Split(max(ceil_div(entries, length), 1), length, **fields)


class Check:
    """A pass that only reads the indices; given `out`, it keeps the keys there."""

    def __init__(self, readers: Sequence[Reader], batch: int, entries: int, width: int, threads: int) -> None:
        tile = max(min(width, BLOCK), 1)
        independent, count = batch * ceil_div(width, tile), batch * entries * width
        threads = threads_for(count * 8, threads)
        slices = ceil_div(slices_for(count, threads), max(independent, 1))
        split = sliced(entries, slices, tiles=ceil_div(width, tile), tile_width=tile)
        self._template = job_template(readers, entries=entries, width=width, split=split)
        self._launch = Launch(index.check_keys, None, independent * split.slices, threads)

    def __call__(self, indices: Sequence[int], out: int = 0) -> bool:
        job = self._template[:]
        job[OUT] = out
        set_indices(job, indices)
        return self._launch(job)


def scratch(size: int) -> tuple[Any, int]:
    """Uninitialised bytes: the object that owns them, and their address, which starts a cache line."""
    owner = np.empty(size + 64, np.uint8)
    return owner, ndarrays.address(owner) + 63 & -64


def prefer_huge_pages(lib: Library, fresh: Array, size: int) -> None:
    """Faults on small pages can take longer than the kernel. NumPy asks for huge ones; PyTorch does not."""
    if size >= 2 * _HUGE_PAGE and lib is not ndarrays:
        start = lib.address(fresh)
        first = start + mmap.PAGESIZE - 1 & -mmap.PAGESIZE
        with contextlib.suppress(AttributeError):  # only Linux has the advice
            advice = mmap.MADV_HUGEPAGE
            _libc().madvise(ctypes.c_void_p(first), ctypes.c_size_t(start + size - first), advice)


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)
