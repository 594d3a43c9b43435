"""What a back end provides, and the choice of one."""

import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from keyfold.core import settings
from keyfold.core.spec import Buffers, Spec


class Plan(Protocol):
    @property
    def strategy(self) -> str: ...
    @property
    def reasons(self) -> tuple[str, ...]: ...


class Backend(Protocol):
    NAME: str
    HAS_STATISTICS: bool  # variances, quantiles of runs, numbering, and the kinds "summary" and "cumsum"
    KEEPS_EXPONENTS: bool  # a floating product with `return_arg` gives a mantissa and a power of two
    # An `unrounded` sum of real terms into complex128 holds each total, exactly, in its two parts. It gives
    # the target, and a flag that is set if they cannot hold one; then nothing is written in place.
    KEEPS_PAIRS: bool
    REHEARSES: bool  # an exact sum in place gives True, and writes nothing, unless every output is proved

    def has_shortcuts(self, device: Any) -> bool:
        """Whether it has there the kind "spread", the reduction "tally", and `Spec.exact`."""

    def plan(self, spec: Spec) -> Any:
        """A `Plan`. It reads no array and compiles nothing. Any length may be 0."""

    def run(self, plan: Any, buffers: Sequence[Buffers]) -> Any:
        """Run the plan on each set of buffers. Outputs arrive uninitialised, and none overlaps an input.

        In place, all is checked, compiled and allocated before anything is written. A bad index raises
        `BadData` or, where the spec does not wait, asserts on the device. Gives the largest value that is not
        dropped, plus one, for an "extent"; and for a spec that `measures`, the same or else None. Any other
        sum may give True, if outputs that are not finite may have overflowed on the way.
        """

    def guess_length(self, spec: Spec, counts: bool, sampled: Callable[[int], int]) -> int:
        """The bins that are worth filling while the "extent" `spec` is found, or 0.

        `counts` tells that there are no weights. `sampled(n)` is the extent of every nth value.
        """


_BY_DEVICE = {"numpy": "cpu", "cpu": "cpu", "cuda": "triton", "npu": "triton"}


def select(device_type: str) -> Backend | None:
    """The back end for a kind of device, or None if its arrays must go through the CPU."""
    name = settings.current.get().backend if device_type == "cpu" else _BY_DEVICE.get(device_type)
    return None if name is None else _load(name)


@functools.cache
def _load(name: str) -> Any:
    if name not in _BY_DEVICE.values():
        raise ValueError(f"KEYFOLD_BACKEND must be 'cpu' or 'triton', got {name!r}")
    return importlib.import_module(f"keyfold.backends.{name}.backend")


def force(backend: str = "cpu", strategy: str | None = None) -> AbstractContextManager[None]:
    """For tests: send CPU tensors to `backend`, and have every reduction use `strategy` or raise."""
    return settings.changed(backend=backend, strategy=strategy)


class Inapplicable(Exception):
    """A strategy was forced on a problem that it cannot solve."""

    def __init__(self, strategy: str) -> None:
        super().__init__(f"the strategy {strategy!r} was forced, but does not apply to this problem")


class Unavailable(RuntimeError):
    """The back end for a device cannot run on this machine."""


class Planned(BaseException):
    """Carries a plan up to `explain`, and so stops the call before it runs."""

    def __init__(self, backend: str, plan: Plan) -> None:
        self.backend, self.plan = backend, plan
