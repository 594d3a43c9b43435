"""How many threads a call may use. No result depends on it."""

import operator
import os
from contextvars import ContextVar

MAX_THREADS = 1024
FIRST_PROCESS = os.getpid()  # any other is a fork of it


def _default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), MAX_THREADS)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_count = _default_count()
# For callers that already run one call on each core, as Dask's workers do.
thread_limit = ContextVar("thread_limit", default=MAX_THREADS)


def get_num_threads() -> int:
    """The number of threads that a call on the CPU may use."""
    limit = thread_limit.get()
    return _count if _count < limit else limit


def set_num_threads(n: int) -> None:
    """Let calls on the CPU use `n` threads, in the whole process. No result changes by a bit."""
    global _count
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be between 1 and {MAX_THREADS}, got {n}")
    _count = operator.index(n)
