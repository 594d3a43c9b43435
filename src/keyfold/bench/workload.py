"""What a workload provides, and how peers are entered against it."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, ClassVar, TypeAlias

from keyfold.bench.expected import Expected
from keyfold.bench.inputs import OLD_VALUE, Inputs
from keyfold.bench.results import KEYFOLD, KEYFOLD_NO_WAIT, Figure

DEVICES = ("cpu", "cuda", "npu")

# A workload's arrays in one library, with that library as `xp`, and the `invalid` to give keyfold.
Operands: TypeAlias = SimpleNamespace
Call: TypeAlias = Callable[[], Any]
# Does what needs no timing, and returns the call to time; None if the contender cannot do the workload.
Bind: TypeAlias = Callable[[Any, Operands], Call | None]


class Workload(ABC):
    """A description, in numbers alone, of one thing to time."""

    libraries: ClassVar[tuple[str, ...]] = ("numpy", "torch")  # through which keyfold is called
    needs: ClassVar[tuple[str, ...]] = ()
    reports_host_time: ClassVar[bool] = False
    copies: ClassVar[int] = 1  # of the inputs, at least
    exact: ClassVar[bool] = False

    @abstractmethod
    def draw(self, inputs: Inputs) -> dict[str, Any]:
        """The operands, as NumPy arrays."""

    @abstractmethod
    def expected(self, a: Operands) -> list[Expected]:
        """What each array that a call returns must hold."""

    @abstractmethod
    def keyfold(self, a: Operands) -> Call | None: ...

    def moved_bytes(self, a: Operands) -> int | None:
        """What any method must read and write: the inputs once, and the outputs that change."""
        return None

    def reset(self, a: Operands) -> None:
        """Undo earlier calls, before a checked one."""
        if hasattr(a, "target"):
            a.target[...] = OLD_VALUE

    def before_call(self, a: Operands) -> None:
        """Runs, untimed, before each timed call."""
        return None

    def keyfold_context(self) -> AbstractContextManager:
        return nullcontext()

    def figures(self, call: Call, device: str) -> list[Figure]:
        """Further measurements of one contender's call."""
        return []


@dataclass(frozen=True)
class Contender:
    name: str
    library: str  # of its operands
    bind: Bind
    group: str = "peers"  # keyfold is compared with the fastest of each group
    devices: tuple[str, ...] = DEVICES
    needs: str = ""  # a module, besides the library
    compiles: bool = False  # its first call says nothing about its speed
    modes: bool = False  # on a device it also runs in deterministic mode and under torch.compile
    context: Callable[[], AbstractContextManager] = nullcontext
    invalid: str = "raise"

    @property
    def missing(self) -> str | None:
        return next((name for name in (self.library, self.needs) if name and not is_installed(name)), None)


_PEERS: dict[type, list[Contender]] = defaultdict(list)


def peer(kind: type, name: str, library: str, **traits: Any) -> Callable[[Bind], Bind]:
    """Enter the decorated function against every workload of a kind. `traits` are fields of `Contender`."""

    def enter(bind: Bind) -> Bind:
        if library in ("numpy", "dask"):
            traits["devices"] = ("cpu",)
        _PEERS[kind].append(Contender(name, library, bind, **traits))
        return bind

    return enter


def contenders(workload: Workload, device: str) -> Iterator[Contender]:
    """keyfold, then its peers, whether installed or not."""
    for library in workload.libraries:
        if device == "cpu" or library == "torch":
            bind, context = type(workload).keyfold, workload.keyfold_context
            ours = Contender(library, library, bind, KEYFOLD, compiles=True, context=context)
            yield ours
            if device != "cpu" and workload.reports_host_time:
                yield replace(ours, name='invalid="assert"', group=KEYFOLD_NO_WAIT, invalid="assert")
    for each in (each for kind in type(workload).__mro__ for each in _PEERS[kind] if device in each.devices):
        yield each
        if each.modes and device != "cpu":
            yield replace(each, name=f"{each.name}, deterministic", group="deterministic", context=_in_order)
        if each.modes and device == "cuda":
            yield replace(each, name=f"{each.name}, compiled", bind=_compiled(each.bind), compiles=True)


@functools.cache
def is_installed(module: str) -> bool:
    return find_spec(module) is not None


@contextmanager
def _in_order() -> Iterator[None]:
    import torch
    from torch.utils import deterministic

    fills = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # a debugging aid, and slow
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


def _compiled(bind: Bind) -> Bind:
    def bind_compiled(workload: Workload, a: Operands) -> Call | None:
        call = bind(workload, a)
        return call and a.xp.compile(call, dynamic=False)

    return bind_compiled
