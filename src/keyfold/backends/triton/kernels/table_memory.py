# mypy: allow-untyped-defs
"""Arrays of integers that many threads update at once, wherever they are kept.

Integer sums and maxima do not depend on their order, so these are the only atomics in keyfold.
"""

from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.jit import device_function
from keyfold.backends.triton.nvidia import shared

# Updates of one word in device memory queue up. So a line of the cache takes all that a program has for the
# first word that claims it, which a hot word is likely to be.
LINES = tl.constexpr(2048)
_GROUP = tl.constexpr(8)  # neighbouring words, which stay together and are so written back at once


class Words(NamedTuple):
    data: Any  # a pointer; on chip, the number of bytes from the start to the end of shared memory
    stride: Any  # from one program's words to the next's; 0 where all share them
    length: int
    copies: Any  # side by side for each word, so that neighbouring threads do not meet
    cache: Any  # of common words: where a program's cache of them lies on chip, as `data` would say, or None
    dtype: tl.dtype
    common: bool  # all programs share them
    on_chip: bool


@device_function
def _pointer(words, slot):
    return words.data + (tl.program_id(0).to(tl.int64) * words.stride + slot)


@device_function
def own_copy(words, slot, copy):
    return slot * words.copies + copy % words.copies


@device_function
def _update_on_chip(from_end, slot, value, mask, ADDS: tl.constexpr):
    if ADDS:
        shared.add(from_end, slot, value, mask)
    else:
        shared.maximum(from_end, slot, value, mask)


@device_function
def _update(words, slot, value, mask, ADDS: tl.constexpr):
    if words.on_chip:
        _update_on_chip(words.data, slot, value, mask, ADDS)
    elif ADDS:
        tl.atomic_add(_pointer(words, slot), value, mask, sem="relaxed")
    else:
        tl.atomic_max(_pointer(words, slot), value, mask, sem="relaxed")


@device_function
def _tags(words):
    """Each line's slot plus one, after the lines' values."""
    return words.cache - LINES * (words.dtype.primitive_bitwidth // 8)


@device_function
def update(words, slot, copy, value, mask, ADDS: tl.constexpr):
    """Add `value` to words, or raise them to it."""
    value = value.to(words.dtype)
    slot, mask = tl.broadcast(slot, mask)
    if words.cache is not None:
        tag, turn = slot.to(tl.uint32), (copy % 4).to(tl.uint32)
        group = (tag // _GROUP * 4 + turn) * 0x9E3779B1 // ((1 << 32) // LINES * _GROUP)
        line = group * _GROUP + (tag + turn) % _GROUP
        held = shared.claim(_tags(words), line, tag + 1, mask)
        _update_on_chip(words.cache, line, value, held, ADDS)
        mask &= ~held
    _update(words, own_copy(words, slot, copy), value, mask, ADDS)


@device_function
def clear_cache(words):
    shared.declare(LINES)
    line = tl.arange(0, LINES)
    shared.put(words.cache, line, tl.full((LINES,), 0, words.dtype), line >= 0)
    shared.put(_tags(words), line, tl.full((LINES,), 0, tl.uint32), line >= 0)


@device_function
def flush_cache(words, ADDS: tl.constexpr):
    line = tl.arange(0, LINES)
    tag = shared.get(_tags(words), line, tl.full((LINES,), 0, tl.uint32), line >= 0)
    value = shared.get(words.cache, line, tl.full((LINES,), 0, words.dtype), line >= 0)
    _update(words, tag.to(tl.int32) - 1, value, value != 0, ADDS)


@device_function
def read(words, slot, mask):
    """0 outside `mask`. `slot` counts copies too."""
    slot, mask = tl.broadcast(slot, mask)
    if words.on_chip:
        value = shared.get(words.data, slot, tl.full(slot.shape, 0, words.dtype), mask)
    else:  # a program's own words change while it runs, past its cache
        value = tl.load(_pointer(words, slot), mask, other=0, volatile=not words.common)
    return value


@device_function
def start(words, common, COPIES_COMMON: tl.constexpr, BLOCK: tl.constexpr):
    """Set a program's own words to the common ones, or else to 0."""
    if words.on_chip:
        shared.declare(BLOCK)
    done = 0
    while done < words.length * words.copies:
        slot = done + tl.arange(0, BLOCK)
        mask = slot < words.length * words.copies
        value = (
            read(common, slot // words.copies, mask) if COPIES_COMMON else tl.full((BLOCK,), 0, words.dtype)
        )
        if words.on_chip:
            shared.put(words.data, slot, value, mask)
        else:
            tl.store(_pointer(words, slot), value, mask)
        done += BLOCK


@device_function
def flush(words, into, BLOCK: tl.constexpr, ADDS: tl.constexpr):
    """Merge a program's own words into the common ones."""
    done = 0
    while done < words.length:
        slot = done + tl.arange(0, BLOCK)
        value, turn = tl.full((BLOCK,), 0, words.dtype), 0
        while turn < words.copies:  # neighbours begin at different copies, which lie in different banks
            found = read(words, own_copy(words, slot, slot + turn), slot < words.length)
            value = value + found if ADDS else tl.maximum(value, found)
            turn += 1
        _update(into, slot, value.to(into.dtype), value != 0, ADDS)
        done += BLOCK
