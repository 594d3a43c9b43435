# mypy: allow-untyped-defs
"""Tables in a block's shared memory, which Triton's language does not reach. `words` has the portable twin.

The launch asks for more dynamic shared memory than Triton's own use takes, and tables lie at its end.

Unlike `tl.atomic_add`, inline PTX runs in every thread that holds a copy of an element. So a tile given to
`add` must have at least as many elements as the block has threads; `binary` makes sure that none is copied.
"""

import triton.language as tl

from keyfold.backends.triton.kernels.jit import device_function

SPARE_BYTES = 128  # the very end holds a word for each lane of a warp, which nothing reads

_FIND_END = (
    ".reg .b32 size, end; mov.u32 size, %dynamic_smem_size; mov.u32 end, global_smem; add.u32 end, end, size;"
)
_END = tl.constexpr(f"{{ {_FIND_END} mov.u32 $0, end; }}")
# A predicated atomic becomes a branch, which would double the cost of counting bytes. So what is masked
# goes to a spare word instead.
_ADD32 = tl.constexpr(
    f"{{ {_FIND_END} .reg .pred on; .reg .b32 at; mov.u32 at, %laneid; mad.lo.s32 at, at, 4, -{SPARE_BYTES}; "
    "add.u32 at, at, end; setp.ne.b32 on, $3, 0; selp.b32 at, $1, at, on; red.shared.add.u32 [at], $2; }"
)
# The 64-bit instruction is a compare-and-swap loop, which a hot bin would spin on. Two halves add natively,
# and whichever thread makes the low half wrap adds the carry.
_ADD64 = tl.constexpr(
    "{ .reg .pred on; .reg .b32 low, high, old; setp.ne.b32 on, $3, 0; mov.b64 {low, high}, $2; "
    "mov.u32 old, 0; @on atom.shared.add.u32 old, [$1], low; add.cc.u32 old, old, low; "
    "addc.u32 high, high, 0; @on red.shared.add.u32 [$1+4], high; }"
)
_MAX32 = tl.constexpr("{ .reg .pred on; setp.ne.b32 on, $3, 0; @on red.shared.max.u32 [$1], $2; }")
_MAX64 = tl.constexpr("{ .reg .pred on; setp.ne.b32 on, $3, 0; @on red.shared.max.u64 [$1], $2; }")
_CLAIM = tl.constexpr(
    "{ .reg .pred on; setp.ne.b32 on, $3, 0; mov.b32 $0, 0; @on atom.shared.cas.b32 $0, [$1], 0, $2; }"
)
_PUT32 = tl.constexpr("{ .reg .pred on; setp.ne.b32 on, $3, 0; @on st.shared.b32 [$1], $2; }")
_PUT64 = tl.constexpr("{ .reg .pred on; setp.ne.b32 on, $3, 0; @on st.shared.b64 [$1], $2; }")
_GET32 = tl.constexpr("{ .reg .pred on; setp.ne.b32 on, $3, 0; mov.b32 $0, $2; @on ld.shared.b32 $0, [$1]; }")
_GET64 = tl.constexpr("{ .reg .pred on; setp.ne.b32 on, $3, 0; mov.b64 $0, $2; @on ld.shared.b64 $0, [$1]; }")


@device_function
def _access(NARROW: tl.constexpr, WIDE: tl.constexpr, from_end, slot, value, mask):
    """One instruction on words of `value`'s type, in the table at `from_end` bytes before the end."""
    start = tl.inline_asm_elementwise(_END, "=r", [], tl.int32, is_pure=True, pack=1) - from_end
    at = start.to(tl.int32) + slot.to(tl.int32) * (value.dtype.primitive_bitwidth // 8)
    # `=&`: the result is written before the address is read, so they must not share a register.
    if value.dtype.primitive_bitwidth == 32:
        result = tl.inline_asm_elementwise(
            NARROW, "=&r,r,r,r", [at, value, mask.to(tl.int32)], value.dtype, False, 1
        )
    else:
        result = tl.inline_asm_elementwise(
            WIDE, "=&l,r,l,r", [at, value, mask.to(tl.int32)], value.dtype, False, 1
        )
    return result


@device_function
def declare(BLOCK: tl.constexpr):
    """Triton drops the name `global_smem` unless it uses that memory itself, as it does to reduce a block."""
    tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.max(tl.arange(0, BLOCK))], tl.int32, False, 1)


@device_function
def add(from_end, slot, value, mask):
    _access(_ADD32, _ADD64, from_end, slot, value, mask)


@device_function
def maximum(from_end, slot, value, mask):
    _access(_MAX32, _MAX64, from_end, slot, value, mask)


@device_function
def claim(from_end, slot, value, mask):
    """Set the words of 32 bits that are still 0, and tell which now hold `value`."""
    held = _access(_CLAIM, None, from_end, slot, value, mask)
    return mask & ((held == 0) | (held == value))


@device_function
def put(from_end, slot, value, mask):
    _access(_PUT32, _PUT64, from_end, slot, value, mask)


@device_function
def get(from_end, slot, other, mask):
    return _access(_GET32, _GET64, from_end, slot, other, mask)
