"""What decides a plan beside the call itself. All of it is part of a prepared call's signature."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

MAX_THREADS = 1024


class Settings(NamedTuple):
    backend: str = os.environ.get("KEYFOLD_BACKEND") or "cpu"  # for CPU tensors
    strategy: str | None = None  # that every reduction must use, or raise
    chip: Any = None  # to plan for, whatever the device is
    explains: bool = False  # a call stops at its first plan
    insists: bool = False  # a call that cannot be recorded raises
    team: Any = None  # runs the CPU's jobs in place of threads, for a model of more cores
    most_threads: int = MAX_THREADS  # for callers that already run one call on each core


current = ContextVar("settings", default=Settings())  # noqa: B039
threads: int | None = None  # once `set_num_threads` has been called
all_exact = False  # under `accelerate(exact=True)`


@contextmanager
def changed(**changes: Any) -> Iterator[None]:
    token = current.set(current.get()._replace(**changes))
    try:
        yield
    finally:
        current.reset(token)
