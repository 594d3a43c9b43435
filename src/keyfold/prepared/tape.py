"""The recorded paths of one signature, as a tree that machine code walks."""

import ctypes
import functools
from array import array
from collections.abc import Callable
from typing import Any

from keyfold.core import settings
from keyfold.prepared.recording import ARENA, ARENA_BYTES, DIRECT, REGISTERS, Block, Instruction
from keyfold.prepared.symbols import Op

MISS = object()
_FAST_CALL = 0x80  # METH_FASTCALL
_RESULT = (
    5  # the place in an instruction of its result, of a guard's alternative and of the block after a pause
)


def _new_frame() -> tuple[Any, int, Any]:
    """The memory of one replay at a time: the registers, their address, and the arena."""
    registers = array("q", bytes(8 * REGISTERS))
    arena, registers[ARENA] = DIRECT.memory(ARENA_BYTES)
    return registers, registers.buffer_info()[0], arena


_idle: list[tuple[Any, int, Any]] = []
_BLOCK = """
def make(tape, blocks, run, idle, new_frame):
 def block({parameters}):{body}
 return block"""
_START = ["try: frame = idle.pop()", "except IndexError: frame = new_frame()"]


class _Branch:
    def __init__(self, instructions: list[Instruction]) -> None:
        self.instructions, self.words = instructions, array("q")
        self.places: list[int] = []  # of each instruction's result
        self.forks: dict[int, _Branch] = {}
        for instruction in instructions:
            self.places.append(len(self.words) + _RESULT)
            self.words.extend(instruction)


class Tape:
    """Branches never move or end, so that a thread may walk the tree while another adds to it."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.replay: Callable[..., Any] = lambda *leaves: MISS
        self._scope, self._root, self.start = scope, _Branch([]), 0
        self._blocks: list[Callable[..., Any]] = [_missed]

    def add(self, instructions: list[Instruction], blocks: list[Block]) -> None:
        """Add a path. Its last block returns."""
        branch, place, shared = self._root, 0, 0
        while place < len(branch.instructions):
            if branch.instructions[place] == instructions[shared]:
                place, shared = place + 1, shared + 1
            elif place in branch.forks:
                branch, place = branch.forks[place], 0
            else:
                break
        is_first = not self._root.instructions
        if not is_first and place == len(branch.instructions):
            return
        if not is_first and branch.instructions[place][0] < Op.LESS:
            assert not settings.current.get().insists, "two paths part where there is no guard"
            return
        added = _Branch(instructions[shared:])
        made = [self._block(*each) for each in zip(blocks, [*blocks[1:], None], strict=True)]
        pauses = [number for number, each in enumerate(instructions) if each[0] == Op.PAUSE]
        for number, block in zip(pauses, made[1:], strict=True):
            if number >= shared:
                added.words[added.places[number - shared]] = len(self._blocks)
                self._blocks.append(block)
        if is_first:
            self._root, self.start, self.replay = added, added.words.buffer_info()[0], made[0]
        else:
            branch.forks[place], branch.words[branch.places[place]] = added, added.words.buffer_info()[0]

    def _block(self, block: Block, following: Block | None) -> Any:
        parameters, lines, inputs = block
        is_first = "frame" not in parameters
        lines = [*_START * is_first, *["r = frame[0]"] * any("r[" in line for line in lines), *lines]
        if following:
            given = ", ".join(["tape.start" if is_first else "0", *(inputs or ["0"])])
            lines.append(f"return blocks[run(frame[1], {given})]({', '.join(following.parameters)})")
        body = "".join(f"\n  {line}" for line in lines)
        source = _BLOCK.format(parameters=", ".join(parameters), body=body)
        exec(source, self._scope, made := {})  # type: ignore[var-annotated]
        return made["make"](self, self._blocks, _interpreter(), _idle, _new_frame)


def _missed(frame: Any, *variables: Any) -> Any:
    _idle.append(frame)
    return MISS


@functools.cache
def _interpreter() -> Callable[..., int]:
    """As a built-in function, whose call takes a sixth of the time of one through ctypes."""
    from keyfold.backends.cpu.codegen.jit import compiled
    from keyfold.backends.cpu.kernels.tape import run_tape

    api = ctypes.pythonapi
    parts = api.PyLong_AsLongLong, api.PyLong_FromLongLong, api.PyEval_SaveThread, api.PyEval_RestoreThread
    python = array("q", [id(int), *(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in parts)])
    definition = _MethodDefinition(b"run_tape", compiled(run_tape), _FAST_CALL)
    api.Py_IncRef(ctypes.py_object(definition))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return make(("PyCFunction_NewEx", api))(ctypes.addressof(definition), python.tobytes(), None)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )
