"""A hash map that numbers names by their first appearance, for targets far larger than their updates.

It is `2**bits` words, each a number or -1, followed by the names in order. It is never over half full.
"""

from keyfold.backends.cpu.codegen.jit import inline
from keyfold.backends.cpu.codegen.primitives import words_at
from keyfold.prepared.symbols import greatest


def map_bits(names: int) -> int:
    return (3 * greatest(names, 1)).bit_length()


def map_words(names: int) -> int:
    return (1 << map_bits(names)) + names


@inline
def clear_map(address: int, bits: int) -> None:
    numbers = words_at(address)
    for place in range(1 << bits):
        numbers[place] = -1


@inline
def number_of(address: int, bits: int, name: int, used: int) -> int:
    """The number of `name`, which is `used` if it is new."""
    numbers, names = words_at(address), words_at(address + (8 << bits))
    # Two rounds, so that no regular pattern of names piles up in one place.
    mixed = name * -0x61C8864680B583EB
    mixed = (mixed ^ (mixed >> 32 & 0xFFFFFFFF)) * 0x2545F4914F6CDD1D
    place = mixed >> 64 - bits
    while True:
        place &= (1 << bits) - 1
        number = numbers[place]
        if number < 0:
            numbers[place], names[used] = used, name
            return used
        if names[number] == name:
            return number
        place += 1
