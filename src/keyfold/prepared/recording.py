"""The effects of a call: done at once, or done and written down.

Code that may be recorded has all its effects through `effects.get()`, or through the `Library` of its arrays.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np

from keyfold.arrays import is_array
from keyfold.prepared.symbols import LIMIT, Op, Symbol, Unrecordable, known, present

# A replay works in a frame: registers, of which these come first, and an arena for jobs and tables.
ZERO, RESUME, ARENA = range(3)
# The arena is kept, because faulting in new pages can take longer than the call.
REGISTERS, ARENA_BYTES = 4096, 64 << 20
_MOST_STEPS = 64

Instruction = tuple[int, ...]  # the op, a register and a constant for each operand, and the result's register
_CFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class Block(NamedTuple):
    """A Python function."""

    parameters: list[str]
    lines: list[str]
    inputs: list[str]  # for the tape that follows: the first of consecutive registers, and then their values


class Effects:
    def memory(self, size: int) -> tuple[Any, int]:
        """Uninitialised bytes: the object that owns them, and their address, which starts a cache line."""
        owner = np.empty(size + 64, np.uint8)
        return owner, owner.ctypes.data + 63 & -64

    def words(self, values: Sequence[int]) -> tuple[Any, int]:
        owner = array("q", values)
        return owner, owner.buffer_info()[0]

    def load(self, address: int) -> int:
        return ctypes.c_int64.from_address(address).value

    def call(self, function: int, argument: int, writes: bool = False) -> int:
        """Call machine code. If it `writes` to the caller's array, it gives 0 or has written nothing."""
        return _CFunction(function)(argument)

    def step(self, function: Callable[..., Any], *args: Any, writes: bool = False) -> Any:
        """Call Python. The types and ranks of the result must follow from those of the arguments."""
        return function(*args)


DIRECT = Effects()
effects = ContextVar("effects", default=DIRECT)


class Recording(Effects):
    """One path through a call: blocks of Python, each followed by instructions up to a PAUSE.

    A write to the caller's array is noted but not made, so the ordinary code can always run again.
    """

    def __init__(self, name_of: Callable[[Any], str], scope: dict[str, Any], stand_in: Any) -> None:
        self.instructions: list[Instruction] = []
        self.blocks = [Block([], [], [])]
        self.variables: dict[str, Any] = {}
        self.sources: dict[int, tuple[str, Any]] = {}  # the variable behind each stand-in
        self.libraries: dict[Any, Any] = {}  # the stand-in for each
        self.has_written = False
        self._name_of, self._scope, self._stand_in = name_of, scope, stand_in
        self._known: dict[tuple[Any, ...], Any] = {}
        self._inputs: dict[int, str] = {}  # the sources of inputs
        self._arena, start = DIRECT.memory(ARENA_BYTES)
        self._registers, self._paused = [*[0] * ARENA, start], 0
        self._free: Any = Symbol(self, start, None, ARENA)
        self._room: Any = ARENA_BYTES

    def close(self) -> None:
        """Let go of the call's arrays and the arena, which symbols would keep alive."""
        vars(self).clear()

    def input(self, value: int, source: str) -> Any:
        """The symbol for what the Python expression `source` gives: an int, or else its address."""
        if abs(value) >= LIMIT:
            raise Unrecordable
        symbol = Symbol(self, value, None, self._register(value))
        inputs = self.blocks[-1].inputs
        inputs += [source] if inputs else [str(symbol.register), source]
        self._inputs[symbol.register] = source
        return symbol

    def symbol(self, op: Op, a: Any, b: Any, value: int) -> Any:
        """It is computed only once something needs it."""
        key = op, _identity(a), _identity(b)
        return known(self._known.setdefault(key, Symbol(self, value, (op, a, b))))

    def guard(self, relation: Op, a: Any, b: Any, outcome: bool) -> None:
        if (key := (relation, _identity(a), _identity(b))) not in self._known:
            if self.has_written:
                raise Unrecordable
            self._known[key] = a, b  # so that no other symbol takes their identity
            self._operand(a), self._operand(b)  # in one order, so that paths part only at the guard
            if outcome or relation is Op.EQUAL:
                self._emit(relation if outcome else Op.DIFFERENT, a, b)
            else:
                self._emit(Op.LESS, b, a, nudge=1)

    def memory(self, size: int) -> tuple[Any, int]:
        size = size + 63 & -64
        if size > self._room:
            return self.step(DIRECT.memory, size)
        start, self._free, self._room = self._free, self._free + size, self._room - size
        return None, start

    def words(self, values: Sequence[int]) -> tuple[Any, int]:
        owner, start = self.memory(8 * len(values))
        values = list(map(known, values))
        ctypes.memmove(present(start), array("q", map(present, values)).tobytes(), 8 * len(values))
        self._emit(Op.COPY, start, len(values), tail=[0 if type(each) is Symbol else each for each in values])
        for place, value in enumerate(values):
            if type(value) is Symbol:
                self._emit(Op.STORE, value, start, nudge=8 * place)
        return owner, start

    def load(self, address: int) -> int:
        return self._emitted(Op.LOAD, address, -1, DIRECT.load(present(address)))

    def call(self, function: int, argument: int, writes: bool = False) -> int:
        if not self._may_run(writes):
            self._emit(Op.EQUAL, self._emitted(Op.CALL, function, argument, 0), 0)
            return 0
        return self._emitted(Op.CALL, function, argument, DIRECT.call(function, present(argument)))

    def step(self, function: Callable[..., Any], *args: Any, writes: bool = False) -> Any:
        if self.has_written and not writes:
            raise Unrecordable
        source = f"{self._name_of(function)}({', '.join(map(self.source, args))})"
        self.pause()
        name = f"v{len(self.variables)}"
        self.blocks[-1].lines.append(f"{name} = {source}")
        self.variables[name] = None
        if writes:
            self.has_written = True
            return None
        self.variables[name] = self.evaluate(source)
        return self._stand_in(self, self.variables[name], name)

    def pause(self) -> None:
        """Let Python follow the instructions so far."""
        if len(self.variables) > _MOST_STEPS:
            raise Unrecordable
        if len(self.instructions) > self._paused:
            self._emit(Op.PAUSE, 0, 0)
            self._paused = len(self.instructions)
            self.blocks.append(Block(["frame", *self.variables], [], []))

    def evaluate(self, source: str) -> Any:
        token = effects.set(DIRECT)
        try:
            return eval(source, self._scope, {"r": self._registers, **self.variables})
        finally:
            effects.reset(token)

    def source(self, value: Any) -> str:
        """The Python expression for a value."""
        value = known(value)
        if type(value) is Symbol:
            register = self._operand(value)[0]
            return self._inputs.get(register) or f"r[{register}]"
        if id(value) in self.sources:
            return self.sources[id(value)][0]
        if isinstance(value, tuple) and not hasattr(value, "_make"):
            return f"({''.join(self.source(each) + ', ' for each in value)})"
        if is_record(value):
            make, fields = getattr(value, "trusted", type(value)), fields_of(value)
            return f"{self._name_of(make)}({', '.join(self.source(getattr(value, each)) for each in fields)})"
        if is_array(value):  # it came from elsewhere
            raise Unrecordable
        return repr(value) if type(value) is int else self._name_of(value)

    def _may_run(self, writes: bool) -> bool:
        if self.has_written:
            raise Unrecordable
        self.has_written = writes
        return not writes

    def _register(self, value: int) -> int:
        if len(self._registers) == REGISTERS:
            raise Unrecordable
        self._registers.append(value)
        return len(self._registers) - 1

    def _emitted(self, op: Op, a: Any, b: Any, value: int) -> Any:
        if abs(value) >= LIMIT:
            raise Unrecordable
        self._operand(symbol := Symbol(self, value, (op, a, b)))
        return symbol

    def _operand(self, value: Any) -> tuple[int, int]:
        value = known(value)
        if type(value) is not Symbol:
            return ZERO, int(value)
        if not value.register:
            assert value.origin
            value.register = self._register(value.value)
            self._emit(*value.origin, value.register)
        return value.register, 0

    def _emit(
        self, op: Op, a: Any, b: Any, result: int = 0, nudge: int = 0, tail: Sequence[int] = ()
    ) -> None:
        first, (register, constant) = self._operand(a), self._operand(b)
        self.instructions.append((int(op), *first, register, constant + nudge, result, *tail))


def _identity(value: Any) -> Any:
    return (id(value),) if type(value) is Symbol else value


def is_record(value: Any) -> bool:
    """Whether the value is only a holder of arrays and lengths: a problem, a part of one, or a `Groups`."""
    return (is_dataclass(value) and hasattr(value, "__slots__")) or hasattr(type(value), "trusted")


def fields_of(record: Any) -> tuple[str, ...]:
    return getattr(record, "_fields", record.__slots__)
