"""How many threads a call may use. No result depends on it."""

import operator
import os
from contextvars import ContextVar

from keyfold.arrays import Library, ndarrays

MAX_THREADS = 1024
FIRST_PROCESS = os.getpid()  # any other is a fork of it


def _default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), MAX_THREADS)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_count, _is_chosen = _default_count(), False
on_pytorchs_threads = ContextVar("on_pytorchs_threads", default=False)  # of the call in progress
# For callers that already run one call on each core, as Dask's workers do.
thread_limit = ContextVar("thread_limit", default=MAX_THREADS)


def get_num_threads() -> int:
    """The number of threads that a call on the CPU may use. Until it is set, tensors follow PyTorch's."""
    limit = thread_limit.get()
    return _count if _count < limit else limit


def choose_threads(lib: Library) -> int:
    """Settle whose threads run a call on arrays of `lib`, and return how many.

    PyTorch's spin after each of its operators and would starve ours, so tensors use them. NumPy arrays never
    do: once those threads exist, PyTorch hangs in a forked child.
    """
    theirs = 0 if lib is ndarrays else lib.xp.get_num_threads()
    if on_pytorchs_threads.get() != (theirs > 1):
        on_pytorchs_threads.set(theirs > 1)
    count, limit = _count if _is_chosen or not theirs else theirs, thread_limit.get()
    return count if count < limit else limit


def set_num_threads(n: int) -> None:
    """Let calls on the CPU use `n` threads, in the whole process. No result changes by a bit."""
    global _count, _is_chosen
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be between 1 and {MAX_THREADS}, got {n}")
    _count, _is_chosen = operator.index(n), True
