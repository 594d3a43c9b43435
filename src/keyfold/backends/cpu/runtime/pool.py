"""The threads that run a job beside the caller's."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from array import array
from pathlib import Path
from typing import Any

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.records import words, words_of
from keyfold.backends.cpu.runtime import team
from keyfold.backends.cpu.runtime.threads import FIRST_PROCESS
from keyfold.core.settings import MAX_THREADS

_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process


def team_for(device: Any, threads: int) -> tuple[int, int]:
    """A C function `(work, job, threads, team)` that runs `work(job)` on up to `threads`, and its `team`.

    PyTorch's threads spin after each of its operators and would starve ours, so tensors use them. NumPy
    arrays never do: once those threads exist, PyTorch hangs in a forked child.
    """
    if (
        device is not None
        and sys.modules["torch"].get_num_threads() > 1
        and (parallel := _openmp(os.getpid()))
    ):
        return parallel, 0
    return compiled(team.lead), _helpers(os.getpid()).with_at_least(threads - 1)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _openmp(process: int) -> int:
    """PyTorch's OpenMP runtime, if it can be used."""
    with contextlib.suppress(OSError, AttributeError):
        # After a fork it would wait for threads that are gone, even if keyfold was imported only then.
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        if process == FIRST_PROCESS and not flags & _FORKED_WITHOUT_EXEC:
            return address_of(ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).GOMP_parallel)
    return 0


class _Helpers:
    """The threads of one process. They stay in machine code, so that waking one needs no interpreter."""

    def __init__(self, process: int) -> None:
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        locking = ctypes.pythonapi.PyThread_acquire_lock, ctypes.pythonapi.PyThread_release_lock
        shared = words_of(team.Team(*map(address_of, (give_way, *locking))))
        self._team = array("q", [*shared, *[0] * (words(team.Bed) * MAX_THREADS)])
        self._serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(compiled(team.serve))
        self._lock, self._started = threading.Lock(), 0
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # the helpers outlive the interpreter

    def with_at_least(self, count: int) -> int:
        address, new_lock = self._team.buffer_info()[0], ctypes.pythonapi["PyThread_allocate_lock"]
        new_lock.restype = ctypes.c_void_p
        # If no thread can be started, the caller does every task.
        with self._lock, contextlib.suppress(RuntimeError, MemoryError):
            for number in range(self._started, count):
                self._team[words(team.Team) + number * words(team.Bed)] = new_lock()
                threading.Thread(
                    None, self._serve, f"keyfold-{number}", (address, number), daemon=True
                ).start()
                self._started += 1
        return address


_helpers = functools.cache(_Helpers)
