"""The recorded paths of one signature, as a tree that machine code walks."""

import ctypes
import functools
from array import array
from collections.abc import Callable
from typing import Any

from keyfold.prepared.recording import ARENA, ARENA_BYTES, DIRECT, REGISTERS, RESUME, SELF, Block, Instruction
from keyfold.prepared.symbols import Op

MISS = object()
_RESULT = (
    5  # the place in an instruction of its result, of a guard's alternative and of the block after a pause
)


class Frame(array):
    """The memory of one replay at a time."""

    def __new__(cls) -> "Frame":
        frame: Any = super().__new__(cls, "q", bytes(8 * REGISTERS))
        frame.arena, frame[ARENA] = DIRECT.memory(ARENA_BYTES)
        frame[SELF] = frame.buffer_info()[0]
        return frame


_idle: list[Frame] = []
_BLOCK = """
def make(tape, blocks, run, idle, Frame):
 def block({parameters}):{body}
 return block"""
_START = f"""try: r = idle.pop()
except IndexError: r = Frame()
r[{RESUME}] = tape.start"""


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
        if not is_first and (place == len(branch.instructions) or branch.instructions[place][0] < Op.LESS):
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
        parameters, lines = block
        if "r" not in parameters:
            lines = [*_START.splitlines(), *lines]
        if following:
            lines = [*lines, f"return blocks[run(r[{SELF}])]({', '.join(following[0])})"]
        body = "".join(f"\n  {line}" for line in lines)
        source = _BLOCK.format(parameters=", ".join(parameters), body=body)
        exec(source, self._scope, made := {})  # type: ignore[var-annotated]
        return made["make"](self, self._blocks, _interpreter(), _idle, Frame)


def _missed(frame: Frame, *variables: Any) -> Any:
    _idle.append(frame)
    return MISS


@functools.cache
def _interpreter() -> Callable[[int], int]:
    from keyfold.backends.cpu.codegen.jit import compiled
    from keyfold.backends.cpu.kernels.tape import run_tape

    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(compiled(run_tape))
