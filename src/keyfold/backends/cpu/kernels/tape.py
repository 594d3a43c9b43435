"""Runs the tape of a prepared call."""

from dataclasses import dataclass

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.primitives import bit_length, call, rarely, record_at, within, words_at
from keyfold.prepared.recording import RESUME
from keyfold.prepared.symbols import LIMIT, Op

ADD, SUBTRACT, MULTIPLY, DIVIDE, LEAST, GREATEST, AND, OR, POWER, BITS = map(int, list(Op)[: Op.LOAD])
LOAD, ASK, CALL, STORE, COPY, PAUSE, LESS, EQUAL, DIFFERENT = map(int, list(Op)[Op.LOAD :])
_LENGTH = 48  # of an instruction, in bytes


@dataclass
class Python:
    """Parts of the interpreter's C interface."""

    int_type: int
    to_word: int
    from_word: int
    release: int  # the interpreter's lock
    acquire: int


_python_at = record_at(Python)
_TYPE, _BYTES = object.__basicsize__ - 8, bytes.__basicsize__ - 1  # offsets in an object


def run_tape(packed: int, arguments: int, count: int) -> int:
    """A function of Python's, `(frame, start, register, *inputs)`, which is bound to a `Python` as bytes.

    The inputs go to the registers from `register` on: an int as its value, anything else as its address. The
    tape runs from `start`, or if that is 0 from where it paused.
    """
    python, given = _python_at(packed + _BYTES), words_at(arguments)
    frame, start, first = (
        call(python.to_word, given[0]),
        call(python.to_word, given[1]),
        call(python.to_word, given[2]),
    )
    for place in range(3, count):
        is_int = words_at(given[place] + _TYPE)[0] == python.int_type
        words_at(frame)[first + place - 3] = call(python.to_word, given[place]) if is_int else given[place]
    return call(python.from_word, _interpret(python, frame, start if start else words_at(frame)[RESUME]))


@inline
def _interpret(python: Python, frame: int, position: int) -> int:
    """Gives the number of the block of Python that is to follow; 0 if no recorded path fits."""
    registers = words_at(frame)
    while position:
        words = words_at(position)
        op, a, b, result = words[0], registers[words[1]] + words[2], registers[words[3]] + words[4], words[5]
        position += _LENGTH
        if op == LESS:
            position = position if a < b else result
            continue
        if op == EQUAL:
            position = position if a == b else result
            continue
        if op == DIFFERENT:
            position = position if a != b else result
            continue
        if op == STORE:
            words_at(b)[0] = a
            continue
        if op == COPY:
            for place in range(b):
                words_at(a)[place] = words_at(position)[place]
            position += 8 * b
            continue
        if op == PAUSE:
            registers[RESUME] = position
            return result
        if op == ADD:
            value = a + b
        elif op == SUBTRACT:
            value = a - b
        elif op == MULTIPLY:
            value = a * b if -2.0 * LIMIT < 1.0 * a * b < 2.0 * LIMIT else LIMIT
        elif op == DIVIDE:
            value = a // b if b else LIMIT
        elif op == LEAST:
            value = min(a, b)
        elif op == GREATEST:
            value = max(a, b)
        elif op == AND:
            value = a & b
        elif op == OR:
            value = a | b
        elif op == POWER:
            value = 1 << a if within(a, 61) else LIMIT
        elif op == BITS:
            value = bit_length(a)
        elif op == LOAD:
            value = words_at(a)[0] & b
        elif op == CALL:
            thread = call(python.release)
            value = call(a, b)
            call(python.acquire, thread)
        else:  # ASK: `int32 function(object *, int64 *)`, which gives 0 if it can answer
            registers[result] = b
            value = LIMIT if call(a, frame + 8 * result, frame + 8 * RESUME) & 0xFF else registers[RESUME]
        if rarely(not within(value + (LIMIT - 1), 2 * LIMIT - 1)):
            return 0
        registers[result] = value
    return 0
