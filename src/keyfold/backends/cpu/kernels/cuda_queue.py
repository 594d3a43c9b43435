"""Hands a list of commands to CUDA's driver. From Python, each would take twice as long."""

from dataclasses import dataclass
from typing import ClassVar

from keyfold.backends.cpu.codegen import records
from keyfold.backends.cpu.codegen.primitives import address_of, call, stack_words, words_at


@dataclass
class Queue:
    """The commands follow it: each is a function of the driver, a number of words, and those words.

    A launch has the kernel, its blocks, threads and shared bytes, and then its parameters. Any other
    function has up to four arguments.
    """

    changes: ClassVar = True

    failure: int  # the driver's code, from the first command that failed
    push_context: int
    pop_context: int
    launch: int
    context: int
    stream: int
    commands: int


_QUEUE_BYTES = 8 * records.words(Queue)
_CODE = 0xFFFFFFFF  # the driver returns 32 bits
_END, _PARAMETERS, _THEIR_SIZE = range(3)  # the keys of a launch's `extra`
_scratch = stack_words(6)


def submit(queue: Queue) -> int:
    position, extra = address_of(queue) + _QUEUE_BYTES, _scratch()
    failure = call(queue.push_context, queue.context) & _CODE
    if not failure:
        left, options = queue.commands, words_at(extra)
        options[0], options[2], options[3], options[4] = _PARAMETERS, _THEIR_SIZE, extra + 40, _END
        while left and not failure:
            words = words_at(position)
            if words[0] == queue.launch:
                options[1], options[5] = position + 48, 8 * (words[1] - 4)
                kernel, blocks, threads, shared = words[2], words[3], words[4], words[5]
                failure = call(words[0], kernel, blocks, 1, 1, threads, 1, 1, shared, queue.stream, 0, extra)
            else:
                failure = call(words[0], words[2], words[3], words[4], words[5])
            failure &= _CODE
            position, left = position + 8 * (words[1] + 2), left - 1
        call(queue.pop_context, extra)
    queue.failure = failure
    return 0
