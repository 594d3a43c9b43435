"""Launches keyfold's own sort, which takes one fiber where there is shared memory."""

from typing import NamedTuple

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.launch.index import UNCHECKED, check_for, indices_for, source_for
from keyfold.backends.triton.nvidia.radix import (
    BY_DIGIT,
    BY_WARP,
    DIGIT_BITS,
    DIGITS,
    SUMMED,
    TILE,
    Pass,
    count_digits,
    move_entries,
    sum_counts,
)
from keyfold.backends.triton.runtime.recipe import Buffer, Constant, Recipe
from keyfold.backends.triton.tuning import BUSY_REGISTERS
from keyfold.core.dtypes import INT32
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div, greatest

PAIR_BYTES = 2 * INT32.itemsize  # of an entry's key and position
ENTRY_BYTES = 2 * PAIR_BYTES + 1  # in all of `Memory`, with its share of the counts


def serves(chip: Chip, spec: Spec) -> bool:
    fits = chip.has_shared and BY_WARP.value <= chip.table_bytes
    most = min(chip.most_programs * TILE.value, (1 << 31) - TILE.value)
    return fits and spec.fibers == 1 and spec.entries <= most and spec.size < 1 << 31


class Memory(NamedTuple):
    """Keys and positions: where they end up, and where every other pass leaves them."""

    sorted: tuple[Buffer, Buffer]
    spare: tuple[Buffer, Buffer]
    counts: Buffer


def memory_for(recipe: Recipe, entries: int, into: tuple[Buffer, Buffer] | None) -> Memory:
    def pair() -> tuple[Buffer, Buffer]:
        return recipe.scratch(INT32, entries), recipe.scratch(INT32, entries)

    return Memory(
        into or pair(), pair(), recipe.scratch(INT32, (ceil_div(entries, TILE.value) + 1) * DIGITS.value)
    )


def record_passes(recipe: Recipe, spec: Spec, memory: Memory, dropped: int, first: int | Constant) -> None:
    """Check and sort the entries from `first` on. `dropped` is the greatest key."""
    bits = greatest(dropped, 1).bit_length()
    passes = int(ceil_div(bits, DIGIT_BITS.value))
    width = ceil_div(bits, passes)  # the fewer digits, the longer the stretches that are written
    tiles = ceil_div(spec.entries, TILE.value)
    resources = {"warps": DIGITS.value // 32, "registers": BUSY_REGISTERS}
    *pairs, counts = memory
    reading = indices_for(spec), source_for(spec).gather, first, dropped, check_for(spec)
    for number in range(passes if tiles else 0):
        (keys, positions), to = pairs[(passes - number) % 2], pairs[(passes - number - 1) % 2]
        step = Pass(keys, counts, spec.entries, number * width, (1 << width) - 1)
        args = (None, None, None, None, UNCHECKED) if number else reading
        recipe.launch(
            count_digits, tiles, step, *args, check=args[-1], shared_bytes=BY_DIGIT.value, **resources
        )
        recipe.launch(sum_counts, DIGITS.value // SUMMED.value, counts, tiles, warps=8)
        moved = step, positions if number else None, *to
        recipe.launch(move_entries, tiles, *moved, shared_bytes=BY_WARP.value, **resources)
