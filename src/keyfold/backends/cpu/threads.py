"""The threads that run a kernel's tasks. No result depends on how many there are."""

import ctypes
import functools
import operator
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

MAX_THREADS = 1024


def _default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), MAX_THREADS)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_count = _default_count()
_forked = False


def get_num_threads() -> int:
    """The number of threads that a call on the CPU may use."""
    return _count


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
    helpers = [_pool().submit(worker, argument) for _ in range(threads - 1)]
    try:
        worker(argument)
    finally:
        _join([helper for helper in helpers if not helper.cancel()])


def _join(helpers: list[Any]) -> None:
    """Wait even through an interrupt, which would otherwise free arrays that the helpers still use."""
    try:
        wait(helpers)
    except BaseException:
        _join(helpers)
        raise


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


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "keyfold")  # it starts a thread only when none is idle


def _after_fork() -> None:
    global _forked
    _forked = True  # the OpenMP runtime would wait for threads that the child does not have
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
