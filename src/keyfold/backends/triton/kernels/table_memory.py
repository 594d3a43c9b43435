# mypy: allow-untyped-defs
"""Arrays of integers that many threads update at once, wherever they are kept.

Integer sums and maxima do not depend on their order, so these are the only atomics in keyfold.
"""

from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.jit import device_function
from keyfold.backends.triton.nvidia import shared


class Words(NamedTuple):
    data: Any  # a pointer; on chip, the number of bytes from the start to the end of shared memory
    stride: Any  # from one program's words to the next's; 0 where all share them
    length: int
    copies: Any  # side by side for each word, so that neighbouring threads do not meet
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
def _update(words, slot, value, mask, ADDS: tl.constexpr):
    slot, mask = tl.broadcast(slot, mask)
    if words.on_chip and ADDS:
        shared.add(words.data, slot, value, mask)
    elif words.on_chip:
        shared.maximum(words.data, slot, value, mask)
    elif ADDS:
        tl.atomic_add(_pointer(words, slot), value, mask, sem="relaxed")
    else:
        tl.atomic_max(_pointer(words, slot), value, mask, sem="relaxed")


@device_function
def _reduce(value, ADDS: tl.constexpr):
    return tl.sum(value, 1, keep_dims=True) if ADDS else tl.max(value, 1, keep_dims=True)


@device_function
def update(words, slot, copy, value, mask, ADDS: tl.constexpr):
    """Add `value` to words, or raise them to it. Entries lie along the second of three axes."""
    value = value.to(words.dtype)
    if words.common:
        # Updates of one word in device memory queue up, so a tile first merges those of a few likely words.
        turn = tl.arange(0, mask.shape[1])[None, :, None]
        for _ in tl.static_range(3):
            picked = tl.max(tl.where(mask, turn, -1), 1, keep_dims=True)
            hot = tl.max(tl.where(turn == picked, slot, 0), 1, keep_dims=True)
            same = mask & (slot == hot)
            _update(words, hot, _reduce(tl.where(same, value, 0), ADDS), picked >= 0, ADDS)
            mask &= ~same
    _update(words, own_copy(words, slot, copy), value, mask, ADDS)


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
        slot = done + tl.arange(0, BLOCK // words.copies)[:, None]
        copies = slot * words.copies + tl.arange(0, words.copies)[None, :]
        value = _reduce(read(words, copies, slot < words.length), ADDS)
        _update(into, slot, value.to(into.dtype), value != 0, ADDS)
        done += BLOCK // words.copies
