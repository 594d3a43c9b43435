"""The steps that PTX is lowered to, and what can go wrong in them.

A register holds 64 bits, of which a step reads as many as its type has.
"""

from collections import namedtuple

import numba

# fmt: off
(MOV, ADD, SUB, MUL, MULHI, DIV, REM, MIN, MAX, ABS, AND, OR, XOR, SHL, SHR, BFE, BFI, PRMT, POPC, CLZ, SETP,
 SELP, BRA, FADD, FSUB, FMUL, FDIV, FMA, FMIN, FMAX, FSETP, EX2, LG2, SQRT, ROUND, F2F, F2I, I2F, LOAD, STORE,
 ATOM, TRAP, EXIT, BAR, WARPBAR, SHFL, REDUX, BALLOT, MATCH) = range(49)  # from `EXIT` on, a thread waits
# fmt: on
UNSIGNED, SIGNED, FLOAT, BFLOAT = range(4)
GLOBAL, SHARED, FENCED = range(3)
READABLE, WRITABLE = 1, 2
# A launch ends at the first five. The others are counted.
BOUNDS, ALIGNMENT, DEADLOCK, TRAPPED, ENDLESS, RACE, LANE_RACE, SAME_WRITE = range(8)
KINDS = (
    *("out of bounds", "misaligned", "divergent barrier", "trap", "endless loop"),
    *("race", "race within a warp", "unordered writes of one value"),
)
SHARED_START = 1024  # sm_90 reserves what lies below
WORD = 0xFFFFFFFF

# `d` is the slot of the result, and `a` to `c` are those of the operands. Compiled code sees a row of these.
Step = namedtuple("Step", "op guard d a b c bits kind mode extra")
OP, GUARD, D, A, B, C, BITS, KIND, MODE, EXTRA = range(len(Step._fields))
UP, DOWN, BUTTERFLY, INDEXED = range(4)  # the modes of a shuffle
NEAREST, TOWARD_ZERO, FLOOR, CEILING = range(4)  # the modes of `ROUND`

jit = numba.njit(error_model="numpy", _nrt=False)
