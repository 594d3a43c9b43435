"""Scaling to many cores. A machine with fewer uses a model: an upper bound, since nothing contends."""

import ctypes
import heapq
import statistics
import time
from contextlib import nullcontext
from typing import Any

import keyfold as kf
from keyfold.backends.cpu.codegen.records import offset_of
from keyfold.backends.cpu.kernels.jobs import Status
from keyfold.backends.cpu.runtime.pool import address_of
from keyfold.bench.measure import Setup, bound_keyfold
from keyfold.bench.results import Figure, Result
from keyfold.core import settings

CORES = 16
_UNTIMED = 2  # calls, after which the rest are prepared
_Work, _Kernel, _Parallel = (ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * n) for n in (1, 3, 4))


class Model:
    """Stands for a team of threads. It runs every task itself, and notes the time that they would save."""

    def __init__(self) -> None:
        self.saved = 0.0
        self._function = _Parallel(self._run)
        self.team = address_of(self._function), 0

    def _run(self, work: int, job: int, threads: int, _: int) -> int:
        field, busy = ctypes.c_int64.from_address(job + 8 * offset_of(Status, "kernel")), [0.0] * threads
        kernel = _Kernel(field.value)

        @_Kernel
        def timed(job: int, task: int, worker: int) -> int:
            before = time.perf_counter()
            kernel(job, task, worker)
            heapq.heapreplace(busy, busy[0] + time.perf_counter() - before)  # the first thread to be free
            return 0

        field.value, start = address_of(timed), time.perf_counter()
        _Work(work)(job)
        self.saved += time.perf_counter() - start - max(busy)
        return 0


_model = Model()  # prepared calls keep its address


def scaling(workload: Any, setup: Setup) -> Result:
    """The plan for one thread, beside the plan for many. The model deals each launch's tasks out to them."""
    call, is_real = bound_keyfold(workload, setup, "numpy"), setup.machine.threads >= CORES

    def seconds() -> float:
        _model.saved = 0
        return setup.machine.time(call) - _model.saved

    def median(threads: int) -> float:
        kf.set_num_threads(threads)
        return statistics.median([seconds() for _ in range(_UNTIMED + setup.pace.least_rounds)][_UNTIMED:])

    try:
        with nullcontext() if is_real else settings.changed(team=_model.team):
            one, many = median(1), median(CORES)
    finally:
        kf.set_num_threads(setup.machine.threads)
    label = "measured" if is_real else "modelled"
    figures = [Figure("one core", one, "s"), Figure(label, many, "s"), Figure("gain", one / many, "x")]
    return Result(workload=repr(workload), figures=figures)
