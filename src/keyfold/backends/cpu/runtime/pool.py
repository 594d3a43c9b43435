"""Runs a job on one thread or several."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.records import pack
from keyfold.backends.cpu.kernels import tasks
from keyfold.backends.cpu.runtime import team, threads

_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process


def runner(count: int) -> Callable[[int], None]:
    """What runs the job at an address on up to `count` threads."""
    return _callable(tasks.work, 1) if count == 1 else functools.partial(_run_together, count)


@functools.cache
def _callable(kernel: Any, parameters: int) -> Any:
    """A kernel as a Python function, which releases the interpreter's lock while it runs."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * parameters)(compiled(kernel))


def _run_together(count: int, job: int) -> None:
    process = os.getpid()
    if threads.on_pytorchs_threads.get() and (parallel := _openmp(process)):
        parallel(compiled(tasks.work), job, count, 0)
    else:
        _helpers(process).run(job, count - 1)


@functools.cache
def _openmp(process: int) -> Any:
    """PyTorch's OpenMP runtime, if it can be used."""
    try:
        # After a fork it would wait for threads that are gone, even if keyfold was imported only then.
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        if process != threads.FIRST_PROCESS or flags & _FORKED_WITHOUT_EXEC:
            return None
        parallel = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


class _Helpers:
    """The threads of one process. Each serves jobs while they keep coming, and then sleeps."""

    def __init__(self, process: int) -> None:
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._team = pack(team.Team(compiled(tasks.work), ctypes.cast(give_way, ctypes.c_void_p).value or 0))
        self._lead, self._serve = _callable(team.lead, 3), _callable(team.serve, 1)
        self._lock = threading.Lock()
        self._alarms: SimpleQueue[None] = SimpleQueue()
        self._started = self._awake = 0

    def run(self, job: int, wanted: int) -> None:
        if self._awake < wanted:
            self._wake(wanted)
        self._lead(self._team.buffer_info()[0], job, wanted)

    def _wake(self, wanted: int) -> None:
        with self._lock:
            # If no thread can be started, the caller does every task.
            with contextlib.suppress(RuntimeError, MemoryError):
                while self._started < wanted:
                    threading.Thread(target=self._help, name=f"keyfold-{self._started}", daemon=True).start()
                    self._started += 1
            while self._awake < min(wanted, self._started):
                self._alarms.put(None)
                self._awake += 1

    def _help(self) -> None:
        while True:
            self._alarms.get()
            self._serve(self._team.buffer_info()[0])
            with self._lock:
                self._awake -= 1


_helpers = functools.lru_cache(maxsize=1)(_Helpers)
