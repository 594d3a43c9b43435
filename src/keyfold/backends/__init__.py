"""What a back end provides, and the choice of one."""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from keyfold.arrays import Array, Library
from keyfold.core.layout import Form
from keyfold.core.problem import Dots, Histogram, Index, Ravel, Scatter, Take
from keyfold.groups import Groups


class Backend(Protocol):
    """A module that plans and runs problems.

    Outputs arrive uninitialised, and none overlaps an input. On a bad index a back end raises
    `faults.BadData` with the caller's arrays unwritten, or, where `Library.may_wait` says no, asserts on
    the device. Any length may be 0. It calls `announce` with its plan before it launches anything.
    """

    def scatter(self, lib: Library, problem: Scatter, form: Form, out: Array, arg: Array) -> None:
        """Write every output, or in place the touched ones. `arg`, if any, is laid out as `out`, all -1."""

    def take(self, lib: Library, problem: Take, form: Form, out: Array) -> None: ...

    def dots(self, lib: Library, problem: Dots, out: Array) -> None: ...

    def histogram(self, lib: Library, problem: Histogram) -> Array:
        """The inputs and weights are plain `([batch,] entries)` arrays; the result is `([batch,] bins)`."""

    def ravel(self, lib: Library, problem: Ravel) -> Array: ...

    def bounds(self, lib: Library, index: Index) -> tuple[int, int]:
        """The least and the greatest value not ignored of a 1-D or 2-D array; `(0, -1)` if there is none."""

    def group(self, lib: Library, index: Index) -> Groups: ...


_BY_DEVICE = {"numpy": "cpu", "cpu": "cpu", "cuda": "triton", "npu": "triton"}

# What CPU tensors use. It is read once, as Triton reads TRITON_INTERPRET; tests use `force`.
_for_cpu_tensors = ContextVar("backend", default=os.environ.get("KEYFOLD_BACKEND") or "cpu")
forced_strategy: ContextVar[str | None] = ContextVar("strategy", default=None)
explaining = ContextVar("explaining", default=False)


def select(device_type: str) -> Backend | None:
    """The back end for a kind of device, or None if its arrays must go through the CPU."""
    name = _for_cpu_tensors.get() if device_type == "cpu" else _BY_DEVICE.get(device_type)
    return None if name is None else _load(name)


@functools.cache
def _load(name: str) -> Any:
    if name not in _BY_DEVICE.values():
        raise ValueError(f"KEYFOLD_BACKEND must be 'cpu' or 'triton', got {name!r}")
    return importlib.import_module(f"keyfold.backends.{name}.backend")


@contextmanager
def force(backend: str = "cpu", strategy: str | None = None) -> Iterator[None]:
    """For tests: send CPU tensors to `backend`, and have every reduction use `strategy` or raise."""
    backend_token, strategy_token = _for_cpu_tensors.set(backend), forced_strategy.set(strategy)
    try:
        yield
    finally:
        _for_cpu_tensors.reset(backend_token)
        forced_strategy.reset(strategy_token)


class Inapplicable(Exception):
    """A strategy was forced on a problem that it cannot solve."""

    def __init__(self, strategy: str) -> None:
        super().__init__(f"the strategy {strategy!r} was forced, but does not apply to this problem")


class Plan(Protocol):
    @property
    def strategy(self) -> str: ...
    @property
    def reasons(self) -> tuple[str, ...]: ...


class Planned(BaseException):
    """Carries a plan up to `explain`, and so stops the call before it runs."""

    def __init__(self, backend: str, plan: Plan) -> None:
        self.backend, self.plan = backend, plan


def announce(backend: str, plan: Plan) -> None:
    if explaining.get():
        raise Planned(backend, plan)
