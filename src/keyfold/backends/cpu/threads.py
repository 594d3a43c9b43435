"""The threads that run a kernel's tasks. No result depends on how many there are."""

import contextlib
import ctypes
import functools
import operator
import os
import sys
import threading
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any

MAX_THREADS = 1024


def _default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), MAX_THREADS)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_count = _default_count()
_forked = False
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


def run_on(threads: int, worker: Any, address: int, argument: Any) -> None:
    """Call a C function, `worker` at `address`, on up to `threads` threads. The calls share out the work."""
    if "torch" in sys.modules and not _forked and (parallel := _openmp()):
        parallel(address, argument, threads, 0)
        return
    # Whoever holds a ticket's lock has it: a helper while it works, and in the end the caller.
    tickets = [threading.RLock() for _ in range(threads - 1)]
    try:
        for number, ticket in enumerate(tickets):
            _start_helper(number)
            _requests().put((ticket, worker, argument))
        worker(argument)
    finally:
        _collect(tickets)


def _collect(tickets: list[Any]) -> None:
    """Wait even through an interrupt, which would otherwise free arrays that the helpers still use."""
    try:
        for ticket in tickets:
            ticket.acquire()
    except BaseException:
        _collect(tickets)
        raise


def _help(requests: "SimpleQueue[Any]") -> None:
    while True:
        ticket, worker, argument = requests.get()
        if ticket.acquire(blocking=False):
            worker(argument)
            ticket.release()


@functools.cache
def _requests() -> "SimpleQueue[Any]":
    return SimpleQueue()


@functools.cache
def _start_helper(number: int) -> None:
    # Not an executor, which refuses work once the main thread ends.
    with contextlib.suppress(RuntimeError):  # if no thread can be started, the caller does all the tasks
        threading.Thread(target=_help, args=[_requests()], name=f"keyfold-{number}", daemon=True).start()


@functools.cache
def _openmp() -> Any:
    """PyTorch's OpenMP runtime. Its threads spin after each operator, and would starve a pool of ours."""
    try:
        parallel = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def _after_fork() -> None:
    global _forked
    _forked = True  # the OpenMP runtime would wait for threads that the child does not have
    _requests.cache_clear()
    _start_helper.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
