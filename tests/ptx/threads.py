"""Runs the steps of one thread, and those that the lanes of a warp take together."""

import numpy as np

from ptx.arithmetic import combine, extend, float_step, less, rare_step
from ptx.memory import NOW, WARPS, access, note
from ptx.steps import (
    ABS,
    ADD,
    AND,
    ATOM,
    BALLOT,
    BAR,
    BITS,
    BRA,
    BUTTERFLY,
    DOWN,
    EXTRA,
    GUARD,
    KIND,
    LOAD,
    MATCH,
    MAX,
    MIN,
    MODE,
    MOV,
    MUL,
    OP,
    OR,
    REDUX,
    SELP,
    SETP,
    SHFL,
    SHL,
    SHR,
    SIGNED,
    SUB,
    TRAP,
    TRAPPED,
    UP,
    WARPBAR,
    WORD,
    XOR,
    A,
    B,
    C,
    D,
    jit,
)


@jit
def advance(code, r, pc, turns, thread, regions, on_chip, clock, notes):
    """Run a thread. Gives its next step (-1 after a fault), the turns left, and whether it waits."""
    while turns:
        turns -= 1
        step = code[pc]
        op, bits, kind = step[OP], step[BITS], step[KIND]
        if not r[step[GUARD]] & 1:
            pc += 1
            continue
        a, b = extend(r[step[A]], bits, kind), extend(r[step[B]], bits, kind)
        if op == MOV:
            x = a
        elif op == ADD:
            x = a + b
        elif op == SUB:
            x = a - b
        elif op == MUL:
            x = a * b
        elif op in (AND, OR, XOR, MIN, MAX):
            x = combine(op, a, b, kind)
        elif op == ABS:
            x = abs(a)
        elif op in (SHL, SHR):
            by = r[step[B]] & WORD
            if op == SHR and kind == SIGNED:
                x = a >> min(by, 63)
            else:
                x = 0 if by >= bits else a << by if op == SHL else np.int64(np.uint64(a) >> np.uint64(by))
        elif op == SETP:
            x = np.int64(step[MODE] & (2 if a == b else 1 if less(a, b, kind) else 4) != 0)
        elif op == SELP:
            x = a if r[step[C]] & 1 else b
        elif op == BRA:
            pc = np.int64(step[MODE])
            continue
        elif op < BRA:
            x = rare_step(op, a, b, r[step[C]], bits, kind)
        elif op < LOAD:
            x = float_step(
                op,
                a,
                b,
                r[step[C]],
                np.int64(bits),
                np.int64(kind),
                np.int64(step[MODE]),
                np.int64(step[EXTRA]),
            )
        elif op <= ATOM:
            if not access(step, r, pc, thread, regions, on_chip, clock, notes):
                return -1, turns, False
            x = r[step[D]]
        elif op == TRAP:
            note(notes, pc, TRAPPED, pc, 0, clock, thread)
            return -1, turns, False
        else:
            return pc, turns, True
        r[step[D]] = x
        pc += 1
    return pc, turns, False


@jit
def _source_lane(lane, mode, b, c):
    b, clamp, segment = b & 31, c & 31, c >> 8 & 31
    limit = lane & segment | clamp & ~segment
    if mode == UP:
        return lane - b if lane - b >= limit else lane
    other = lane + b if mode == DOWN else lane ^ b if mode == BUTTERFLY else lane & segment | b & ~segment
    return other if other <= limit else lane


@jit
def meet(code, registers, pcs, waits, results, first, clock):
    """Do a step that the lanes of a warp share, if all 32 wait at it. Gives whether they did."""
    pc = pcs[first]
    step = code[pc]
    op, bits, kind, mode = step[OP], step[BITS], step[KIND], step[MODE]
    for thread in range(first, first + 32):
        if pcs[thread] != pc or op <= BAR or registers[thread, step[EXTRA]] & WORD != WORD:
            return False
    for lane in range(32):
        r = registers[first + lane]
        if op == SHFL:
            x = registers[first + _source_lane(lane, mode, r[step[B]], r[step[C]]), step[A]]
        elif op == MATCH or not lane:
            x = 0
            for other in range(32):
                value = extend(registers[first + other, step[A]], bits, kind)
                if op == REDUX:
                    x = combine(mode, x, value, kind) if other else value
                else:
                    x |= (
                        value if op == BALLOT else np.int64(value == extend(r[step[A]], bits, kind))
                    ) << other
        results[lane] = x
    for lane in range(32):
        registers[first + lane, step[D]], pcs[first + lane], waits[first + lane] = results[lane], pc + 1, 0
    if op == WARPBAR:  # a shuffle or a vote orders no memory
        clock[WARPS + (first >> 5)] = clock[NOW] = clock[NOW] + 1
    return True
