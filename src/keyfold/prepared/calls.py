"""The one cache: for each function, its signatures and their tapes."""

import contextlib
import functools
import inspect
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np

from keyfold.arrays import library
from keyfold.core import settings
from keyfold.core.errors import BadData
from keyfold.prepared.recording import DIRECT, Recording, effects
from keyfold.prepared.signature import Signature
from keyfold.prepared.stand_ins import stand_in
from keyfold.prepared.symbols import Unrecordable
from keyfold.prepared.tape import MISS, Tape

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_SIGNATURES = 128  # of one function; each lengthens the search for the others
MOST_PATHS = 256  # of one signature
_MOST_NAMES = 1 << 14
# What bad input or a stand-in can raise. Any other error, as of a signal's handler, is the caller's.
_REFUSALS = (
    Unrecordable,
    BadData,
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)

_WRAPPER = """
def {name}{parameters}:
    if "torch._dynamo" in modules and under_dynamo():
        return function({arguments})
    return calls.search({names})
"""
_SEARCH = """
def search({names}):
    otherwise = miss
    try:{tree}
    except (IndexError, BadData):  # nothing is written, and the ordinary code words the error
        otherwise = ordinary
    except KeyboardInterrupt:  # which waits for a kernel to end
        interrupted({names})
        raise
    return otherwise({names})
"""


class Calls:
    def __init__(self, function: Callable[..., Any], ordinary: Callable[..., Any], count: int) -> None:
        self._function, self._ordinary = function, ordinary
        self._names = ", ".join(f"a{place}" for place in range(count))
        self._patience = 1  # the calls with a signature that run before it is recorded
        self.forget()

    def forget(self) -> None:
        self.search: Callable[..., Any] = self._miss
        self.memory, self._lock = _Memory(), threading.Lock()

    def _miss(self, *args: Any) -> Any:
        # A fork or another thread may replace these.
        memory, lock = self.memory, self._lock
        if effects.get() is not DIRECT:
            return self._ordinary(*args)
        try:
            signature = Signature(memory.name_of, args)
        except Unrecordable:
            signature = None
        if signature is None or not lock.acquire(blocking=False):
            return self._ordinary(*args)
        try:
            result, key = MISS, tuple(signature.conditions)
            memory.misses[key] = misses = memory.misses.get(key, 0) + 1
            if len(memory.tapes) > MOST_SIGNATURES or len(memory.misses) + len(memory.scope) > _MOST_NAMES:
                self._patience *= 2 if len(memory.tapes) > MOST_SIGNATURES else 1
                self.forget()
            elif self._patience < misses <= self._patience + MOST_PATHS:
                with contextlib.closing(Recording(memory.name_of, memory.scope, stand_in)) as recording:
                    result = self._record(recording, memory, signature, key)
        finally:
            lock.release()
        if result is not MISS and result is not _HOPELESS:
            return result
        ordinary = self._ordinary(*args)
        memory.misses[key] += MOST_PATHS // 8 * (result is _HOPELESS)  # only now: it was no bad input
        if memory.misses[key] >= self._patience + MOST_PATHS:
            memory.settled.add(key)
            self._index(memory)
        return ordinary

    def _record(
        self, recording: Recording, memory: "_Memory", signature: Signature, key: tuple[str, ...]
    ) -> Any:
        """The call's result; or `MISS` if it has yet to be made, or `_HOPELESS`."""
        token = effects.set(recording)
        try:
            source = recording.source(self._ordinary(*signature.stand_ins(recording)))
            recording.pause()
        except _REFUSALS:
            if settings.current.get().insists:
                raise
            return _HOPELESS
        finally:
            effects.reset(token)
        recording.blocks[-1].lines.extend([f"result = {source}", "idle.append(frame)", "return result"])
        is_new = key not in memory.tapes
        tape, _ = memory.tapes.setdefault(key, (Tape(memory.scope), list(signature.leaves)))
        tape.add(recording.instructions, recording.blocks)
        if is_new:
            self._index(memory)
        if recording.has_written:
            memory.writers.add(key)
        return MISS if recording.has_written else recording.evaluate(source)

    def _index(self, memory: "_Memory") -> None:
        """Write `search` anew. The conditions are nested, so that what signatures share is tested once."""
        leaves = []
        for key in {*memory.tapes, *memory.settled}:
            tape, names = memory.tapes.get(key, (None, []))
            replay = tape and f"{memory.name_of(tape.replay)}({', '.join(names)})"
            lines = [f"if (result := {replay}) is not MISS: return result"] * bool(tape)
            leaves.append((key, lines + ["otherwise = ordinary"] * (key in memory.settled)))
        tree = "".join(f"\n        {line}" for line in _nested(sorted(leaves)))
        memory.scope.update(miss=self._miss, ordinary=self._ordinary, interrupted=self._interrupted)
        exec(_SEARCH.format(names=self._names, tree=tree), memory.scope)
        if memory is self.memory:
            self.search = memory.scope["search"]

    def _interrupted(self, *args: Any) -> None:
        with contextlib.suppress(Unrecordable):
            signature = Signature(self.memory.name_of, args)
            if tuple(signature.conditions) in self.memory.writers:
                library(signature.arrays[0]).mark_written(signature.arrays[0])


_HOPELESS = object()


class _Memory:
    def __init__(self) -> None:
        self.scope: dict[str, Any] = {"MISS": MISS, "BadData": BadData, "current": settings.current.get}
        self.tapes: dict[tuple[str, ...], tuple[Tape, list[str]]] = {}
        self.misses: dict[tuple[str, ...], int] = {}
        self.settled: set[tuple[str, ...]] = set()  # signatures that are recorded no more
        self.writers: set[tuple[str, ...]] = set()
        self._names: dict[Any, str] = {}
        self._numbers = itertools.count()

    def name_of(self, constant: Any) -> str:
        """The name of a constant in generated code."""
        by_text, by_value = (
            isinstance(constant, float | complex | np.generic),
            isinstance(constant, str | int | tuple | np.dtype),
        )
        key = type(constant), repr(constant) if by_text else constant if by_value else id(constant)
        if key not in self._names:
            self.scope[name := f"c{next(self._numbers)}"] = constant
            self._names.setdefault(key, name)
        return self._names[key]


def _nested(leaves: list[tuple[tuple[str, ...], list[str]]]) -> Iterable[str]:
    for _, group in itertools.groupby(leaves, lambda leaf: leaf[0][0]):
        alike = list(group)
        shared = [
            a
            for a, _ in itertools.takewhile(
                lambda pair: pair[0] == pair[1], zip(alike[0][0], alike[-1][0], strict=False)
            )
        ]
        rest = [(conditions[len(shared) :], lines) for conditions, lines in alike]
        yield f"if {' and '.join(shared)}:"
        yield from (f" {line}" for line in (rest[0][1] if len(rest) == 1 else _nested(rest)))


everything: list[Calls] = []


def prepared(function: Function) -> Function:
    """Replay the repeated calls of a function. If it writes to an array, that is its first one."""
    parameters = inspect.signature(function).parameters.values()
    names = ", ".join(each.name for each in parameters)
    arguments = ", ".join(
        f"{each.name}=" * (each.kind is each.KEYWORD_ONLY) + each.name for each in parameters
    )
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    scope = {"function": function, "modules": sys.modules, "under_dynamo": under_dynamo}
    scope["calls"] = calls = Calls(
        function, eval(f"lambda {names}: function({arguments})", scope), len(parameters)
    )
    everything.append(calls)
    exec(_WRAPPER.format(name=function.__name__, parameters=bare, names=names, arguments=arguments), scope)
    return cast(Function, functools.wraps(function)(scope[function.__name__]))  # type: ignore[arg-type]


def under_dynamo() -> bool:
    torch = sys.modules["torch"]
    return torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback()


def forget() -> None:
    for calls in everything:
        calls.forget()


if hasattr(os, "register_at_fork"):  # tapes name threads that a child does not have
    os.register_at_fork(after_in_child=forget)
