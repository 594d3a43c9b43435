"""How many threads a call may use. No result depends on it."""

import contextlib
import operator
import os
import sys
from pathlib import Path
from typing import Any

from keyfold.core import settings
from keyfold.core.settings import MAX_THREADS

FIRST_PROCESS = os.getpid()  # any other is a fork of it


def quota(root: Path = Path("/")) -> int:
    """The cores' worth of time that a container gives this process. More threads than that get throttled."""
    limits, groups = [MAX_THREADS], root / "sys/fs/cgroup"
    places = [[groups / "cpu/cpu.cfs_quota_us", groups / "cpu/cpu.cfs_period_us"]]  # in version 1
    with contextlib.suppress(OSError):
        own = Path((root / "proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        places += [[groups / each / "cpu.max"] for each in (own, *own.parents)]
    for files in places:
        with contextlib.suppress(OSError, ValueError):
            allowed, period = map(int, " ".join(file.read_text() for file in files).split())
            limits += [-(-allowed // period)] * (allowed > 0)
    return min(limits)


def _default_counts() -> tuple[int, int]:
    """For NumPy's arrays, and the most that tensors take of PyTorch's count."""
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), MAX_THREADS), MAX_THREADS
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, limit := quota()), limit


_DEFAULT, _LIMIT = _default_counts()


def thread_count(device: Any) -> int:
    """For a call on NumPy's arrays, whose device is None, or on tensors."""
    count = settings.threads or (
        _DEFAULT if device is None else min(sys.modules["torch"].get_num_threads(), _LIMIT)
    )
    return min(count, settings.current.get().most_threads)


def get_num_threads() -> int:
    """The number of threads that a call on the CPU may use. Until it is set, tensors follow PyTorch's."""
    return thread_count(None)


def set_num_threads(n: int) -> None:
    """Let calls on the CPU use `n` threads, in the whole process. No result changes by a bit."""
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be between 1 and {MAX_THREADS}, got {n}")
    settings.threads = operator.index(n)
