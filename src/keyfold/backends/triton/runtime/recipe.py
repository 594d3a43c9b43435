"""A recipe: the launches of one call, written down once with placeholders for the arrays' addresses.

Writing one needs no device and no data. A kernel's arguments are given as follows, also inside tuples:

- a `Buffer` is a pointer;
- an `int` is an int64 that the compiler knows nothing about, so a new length compiles nothing;
- a `Multiple` is an int64 of known divisibility, which is what lets the compiler load 16 bytes at once;
- a `Constant` is a number that the kernel would also take at run time, but that the compiler may fold;
- anything else, such as a `tl.constexpr`, a bool or a frozen record, is fixed at compile time.

A tuple that holds tuples must end with a compile-time value. Otherwise Triton 3.6 silently forgets the inner
tuples' constants when a loop begins.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch

from keyfold.core.dtypes import DType
from keyfold.prepared.symbols import greatest, least

_ALIGNMENT = 256


class Slot(IntEnum):
    """The arrays of a launch: two of its own, and those of `Buffers` with these names."""

    WORKSPACE = 0
    FLAG = 1
    OUT = 2
    SRC = 3
    BASE = 4
    WEIGHTS = 5
    ARG = 6
    GATHER = 7
    OFFSETS = 8
    ORDER = 9
    INDEX = 10  # and onwards, one for each index


@dataclass(frozen=True)
class Buffer:
    slot: int
    dtype: DType
    offset: int = 0  # in bytes
    length: int = 0  # in elements; known only for a part of the workspace, and for what is cleared

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


@dataclass(frozen=True)
class Multiple:
    value: int
    of: int


@dataclass(frozen=True)
class Constant:
    value: int


def extent(value: int) -> Constant | Multiple:
    """A width or a stride, with what the compiler can use: that it is 0 or 1, or else its divisibility."""
    return Constant(value) if value in (0, 1) else Multiple(value, divisor_of(value))


def divisor_of(value: int) -> int:
    """The greatest power of two, up to 16, that divides it."""
    return next(n for n in (16, 8, 4, 2, 1) if value % n == 0)


def count(value: int) -> Constant | int:
    """A number of batches or fibers. Where it is 1, the divisions by it vanish."""
    return Constant(1) if value == 1 else value


@dataclass(eq=False)
class Launch:
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    asserts: bool  # it has a device-side assertion
    warps: int = 4
    shared_bytes: int = 0  # on-chip memory beyond what Triton allots
    registers: int = 0  # the most for a thread, if there is a limit
    least_run: int = 0  # it has no work unless a run has this many entries
    runners: dict[Any, Callable[..., None]] = field(default_factory=dict)  # kept by `launch`

    def __str__(self) -> str:
        return f"{self.kernel.__name__} x {self.programs}"


@dataclass(eq=False)
class LibraryCall:
    """A step done by PyTorch, on parts of the workspace or on whole arrays."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __str__(self) -> str:
        return self.function.__name__


class Clear(LibraryCall):
    """Zeroes a buffer of known length, which a driver can also do."""


@dataclass(eq=False)
class Recipe:
    most_programs: int  # kernels stride over their units of work, so any number of programs does them all
    steps: list[Launch | LibraryCall] = field(default_factory=list)
    workspace: int = 0  # in bytes; it arrives dirty
    borrowed: int = 0  # the most bytes that a call of PyTorch allocates for itself
    checked_after: int = 0  # the number of steps after which the flag is final; 0 if nothing sets it
    writes_from: int | None = None  # the first step that writes to an array of the caller's

    def scratch(self, dtype: DType, length: int) -> Buffer:
        buffer = Buffer(Slot.WORKSPACE, dtype, self.workspace, length)
        self.workspace += greatest(length * dtype.itemsize, 1) + (_ALIGNMENT - 1) & -_ALIGNMENT
        return buffer

    def launch(self, kernel: Any, units: int, *args: Any, check: Any = None, **resources: Any) -> None:
        """Add a launch, unless it has no work. `check` is the `Check` among `args`, if there is one."""
        if not units:
            return
        asserts = check is not None and check.asserts
        self.steps.append(Launch(kernel, least(units, self.most_programs), args, asserts, **resources))
        if check is not None and check.flag is not None:
            self.checked_after = len(self.steps)

    def call(self, function: Callable[..., Any], *args: Any, borrows: int = 0) -> None:
        self.steps.append(LibraryCall(function, args))
        self.borrowed = greatest(self.borrowed, borrows)

    def clear(self, buffer: Buffer) -> None:
        self.steps.append(Clear(torch.Tensor.zero_, (buffer,)))

    def await_check(self) -> None:
        """The steps from here on write to the caller's array, so they must not start before the verdict."""
        if self.writes_from is None:
            self.writes_from = len(self.steps)

    def stages(self, in_place: bool) -> tuple[list[Launch | LibraryCall], ...]:
        """The steps up to the verdict, those that may run while it is awaited, and those that may not."""
        otherwise = self.checked_after if in_place else len(self.steps)
        writes = max(otherwise if self.writes_from is None else self.writes_from, self.checked_after)
        return self.steps[: self.checked_after], self.steps[self.checked_after : writes], self.steps[writes:]
