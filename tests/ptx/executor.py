"""Runs a launch in a seeded random order. Registers and shared memory start as junk."""

import hashlib
from collections import namedtuple
from pathlib import Path

import numba
import numpy as np

from ptx import arithmetic, memory, steps, threads
from ptx.memory import BLOCK, BLOCK_BEGAN, DATA, LAST_BARRIER, LENGTH, NOW, RANDOM, WARPS, note, poke
from ptx.steps import BAR, DEADLOCK, ENDLESS, EXIT, KINDS, OP, WORD, jit
from ptx.threads import advance, meet

Finding = namedtuple("Finding", "kind count place other address block thread")


def execute(program, blocks, parameters, shared_bytes, arrays, seed, fence=None, most_steps=1 << 32):
    """Gives the findings. `arrays` are all of global memory, each a `memory.Array`."""
    if len(parameters) != len(program.parameters):
        raise TypeError(f"{program.name} takes {len(program.parameters)} parameters, not {len(parameters)}")
    rng = np.random.default_rng(seed)
    start = rng.integers(-(1 << 63), 1 << 63, len(program.slots))
    start[list(program.constants)] = list(program.constants.values())
    given = {"%nctaid.x": blocks, "%ntid.x": program.threads, "%dynamic_smem_size": shared_bytes}
    for name, value in (*given.items(), *zip(program.parameters, parameters, strict=True)):
        start[program.slots[name]] = (value + (1 << 63)) % (1 << 64) - (1 << 63)
    shared, records = (np.zeros(shared_bytes * each // 8 + 1, np.int64) for each in (1, memory.RECORDS_BYTES))
    fence = shared_bytes if fence is None else fence
    on_chip = np.array([shared.ctypes.data, records.ctypes.data, shared_bytes, fence])
    regions, _pages = memory.map_regions(arrays)
    notes = np.zeros((len(program.code), len(KINDS), 5), np.int64)
    clock = np.zeros(WARPS + 32, np.int64)
    clock[RANDOM] = rng.integers(1, 1 << 62)
    registers, state = (
        np.empty(shape, np.int64) for shape in ((program.threads, len(start)), (4, program.threads))
    )
    machine = regions, on_chip, clock, notes
    _run(program.code, start, registers, state, rng.permutation(blocks), machine, most_steps)
    return [
        Finding(kind, count, program.places[pc], program.places[other], *rest)
        for pc, kind in np.argwhere(notes[..., 0]).tolist()
        for count, other, *rest in [notes[pc, kind].tolist()]
    ]


@jit
def _random(clock):
    x = clock[RANDOM]
    x ^= x << 13
    x ^= x >> 7 & (1 << 57) - 1
    clock[RANDOM] = x = x ^ x << 17
    return x


@jit
def _to_next_barrier(code, registers, state, machine, allowed):
    """Gives the steps that are still allowed, or -1 after a fault."""
    pcs, waits, results, ready = state[0], state[1], state[2], state[3]
    regions, on_chip, clock, notes = machine
    # Warps either run to the barrier or take short turns.
    warps, longest = len(pcs) >> 5, 1 << (3, 6, 16, 16)[_random(clock) & 3]
    for thread in range(len(pcs)):
        waits[thread], ready[thread >> 5] = 0, thread >> 5
    while warps:
        which = (_random(clock) >> 8 & WORD) % warps
        first, busy = ready[which] << 5, True
        while busy:
            shuffle, busy = _random(clock), False
            for lane in range(32):
                thread = first + (lane * (shuffle >> 8 | 1) + shuffle & 31)
                if waits[thread]:
                    continue
                turns = 1 + (_random(clock) & longest - 1)
                pcs[thread], left, waits[thread] = advance(
                    code, registers[thread], pcs[thread], turns, thread, regions, on_chip, clock, notes
                )
                allowed -= turns - left
                if allowed < 0:
                    note(notes, max(pcs[thread], 0), ENDLESS, 0, 0, clock, thread)
                if pcs[thread] < 0 or allowed < 0:
                    return -1
                busy |= not waits[thread]
            busy = busy or meet(code, registers, pcs, waits, results, first, clock)
            if not busy:
                warps -= 1
                ready[which] = ready[warps]
            busy &= longest > 64
    return allowed


@jit
def _run_block(code, registers, state, machine, allowed):
    pcs, (_, _, clock, notes) = state[0], machine
    while True:
        allowed = _to_next_barrier(code, registers, state, machine, allowed)
        if allowed < 0:
            return -1
        op = code[pcs[0], OP]
        for thread in range(len(pcs)):
            if op > BAR or (code[pcs[thread], OP] != EXIT if op == EXIT else pcs[thread] != pcs[0]):
                note(notes, pcs[thread], DEADLOCK, pcs[0], 0, clock, thread)
                return -1
        if op == EXIT:
            return allowed
        clock[LAST_BARRIER] = clock[NOW] = clock[NOW] + 1
        for thread in range(len(pcs)):
            pcs[thread] += 1


def _compile(sources):
    """Numba's cache does not notice edits to other files, but it does look at a closure."""

    @numba.njit(cache=True, error_model="numpy", _nrt=False, nogil=True)
    def run(code, start, registers, state, blocks, machine, allowed):
        _, on_chip, clock, _ = machine
        for block in blocks:
            clock[BLOCK_BEGAN] = clock[NOW] = clock[NOW] + 1
            clock[BLOCK] = block
            for at in range(0, on_chip[LENGTH], 8):
                poke(on_chip[DATA] + at, 64, _random(clock))
            for thread in range(len(registers)):
                for slot in range(len(start)):
                    registers[thread, slot] = start[slot]
                registers[thread, 0], registers[thread, 1], registers[thread, 2] = thread, thread & 31, block
                state[0, thread] = 0
            allowed = _run_block(code, registers, state, machine, allowed)
            if allowed < 0:
                break
        return sources

    return run


_TEXT = b"".join(Path(module.__file__).read_bytes() for module in (arithmetic, memory, steps, threads))
_run = _compile(int(hashlib.sha256(_TEXT).hexdigest()[:15], 16))
