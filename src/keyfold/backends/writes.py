"""Keeps an in-place call whole: nothing is written until all is compiled and allocated, then all is."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context

Step = Callable[[], None]  # it keeps alive the memory that it uses, and does nothing when called again
postponed: ContextVar[list[Step] | None] = ContextVar("postponed", default=None)


def write(steps: Sequence[Step]) -> None:
    """Take all the steps, even if Ctrl-C comes between two; within `together`, when that ends."""
    if (queue := postponed.get()) is not None:
        return queue.extend(steps)
    try:
        for step in steps:
            step()
    except KeyboardInterrupt:
        write(steps)
        raise


def together(prepare: Callable[[], None]) -> None:
    """Make the writes that `prepare` asks for only once it has returned. It must not read their results."""

    def collect_and_write() -> None:
        steps: list[Step] = []
        token = postponed.set(steps)
        prepare()
        postponed.reset(token)
        write(steps)

    copy_context().run(collect_and_write)  # so that no exception can leave later calls postponed
