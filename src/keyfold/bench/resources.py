"""Measurements that have no peer: start-up, growth and extra memory."""

import dataclasses
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from keyfold.bench.inputs import Inputs
from keyfold.bench.machine import Machine
from keyfold.bench.measure import QUICK, Setup, bound_keyfold, compare
from keyfold.bench.results import Figure, Result
from keyfold.bench.settings import Settings
from keyfold.prepared.calls import forget

_WARM_STARTS = 3
_GROWTH = 10

# Arguments: the device, the number of entries, and the call. NumPy and PyTorch load before the clock starts.
_START_UP = """
import json, sys, time
import numpy as np

device, entries, call = sys.argv[1], int(sys.argv[2]), sys.argv[3]
arrays = dict(index=np.arange(entries) % 999, src=np.ones((entries, 64), "f4"), out=np.ones((999, 64), "f4"))
wait = lambda: None
if device != "cpu":
    import torch
    arrays = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    wait = getattr(torch, device).synchronize
wait()
start = time.perf_counter()
import keyfold as kf
imported = time.perf_counter()
eval(call, {"kf": kf, **arrays})
wait()
print(json.dumps([imported - start, time.perf_counter() - imported]))
"""

_FIRST_CALLS = """
import time, numpy as np
rng = np.random.default_rng(0)
i, many, x = rng.integers(0, 100, 1000), rng.integers(0, 1000, 10**6), rng.random(1000)
rows, points, table = rng.random((1000, 32), "f4"), rng.random((1000, 3), "f4"), np.zeros((100, 32), "f4")
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
_TRIVIAL = "import numba; numba.njit(lambda x: x + 1)(1)"
_TWENTY = """import keyfold as kf
kf.bincount(i), kf.bincount(i, x), kf.bincount(many), kf.bincount(i.astype("u1"), length=256)
kf.aggregate(x, i), kf.aggregate(x[:100], i[:100]), kf.aggregate(many / 2, many)
kf.aggregate(x, i, "mean"), kf.aggregate(x, i, "amax"), kf.aggregate(points, i)
kf.aggregate(rows, i), kf.aggregate(rows, i, "mean"), kf.aggregate(rows, kf.group(i), "amax")
kf.aggregate(rows, i, gather=i, weights=x.astype("f4")), kf.index_add_(table, 0, i, rows), kf.take(rows, i)
kf.at(np.zeros(100), i, x), kf.at(np.zeros((100, 100)), (i, i), 1.0), kf.softmax(x, i)
kf.scatter_add(np.zeros((10, 100)), 1, i.reshape(10, 100), x.reshape(10, 100))"""


def first_calls(_: None, setup: Setup) -> Result:
    """Twenty different calls with an empty cache, beside what Numba takes for any function at all."""

    def seconds(program: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {
                "NUMBA_CACHE_DIR": cache,
                "OMP_NUM_THREADS": str(setup.machine.threads),
            }
            command = [sys.executable, "-c", _FIRST_CALLS.format(program)]
            return float(subprocess.check_output(command, env=environment))

    ours, trivial = seconds(_TWENTY), min(seconds(_TRIVIAL) for _ in range(_WARM_STARTS))
    return Result(
        figures=[
            Figure("with the import", ours, "s"),
            Figure("over one trivial function", ours / trivial, "x"),
        ]
    )


def start_up(call: str, setup: Setup) -> Result:
    """Times `call`, on `index`, `src` and `out`, in new processes that share a new compile cache."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        environment["OMP_NUM_THREADS"] = str(setup.machine.threads)

        def start(entries: int) -> list[float]:
            command = [sys.executable, "-c", _START_UP, setup.machine.device, str(entries), call]
            return json.loads(
                subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
            )

        def compiled() -> int:
            return sum(path.suffix in (".o", ".ttir") for path in Path(cache).rglob("*"))

        cold, kernels = start(100_000)[1], compiled()
        warm = float(np.median([sum(start(100_000)) for _ in range(_WARM_STARTS)]))
        start(100_003)
        figures = [
            Figure("first call, empty cache", cold, "s"),
            Figure("import and first call, warm", warm, "s"),
            Figure("kernels compiled", kernels, ""),
            Figure("more for another length", compiled() - kernels, ""),
        ]
    return Result(workload=call, figures=figures)


def growth(workload: Any, setup: Setup) -> Result:
    """keyfold on ten times the workload's entries, beside its time on the workload itself."""
    before = compare(workload, setup, with_peers=False)
    after = compare(
        dataclasses.replace(workload, entries=_GROWTH * workload.entries), setup, with_peers=False
    )
    small, large = before.seconds(), after.seconds()
    if small and large:
        after.figures.append(Figure(f"time for {_GROWTH}x the entries", large / small, "x"))
    return before if before.faults else after


def extra_memory(workload: Any, setup: Setup) -> Result:
    """The peak beyond inputs and result, in a new process, where no workspace is left from earlier calls."""
    settings, machine = setup.inputs.settings, setup.machine
    bound_keyfold(workload, setup, _library(settings))()  # so that the new process need not compile
    setup.inputs.clear()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        extra = pool.submit(_peak_bytes, workload, settings, machine.threads).result()
    figures = [Figure("extra memory", extra, "B")]
    if hasattr(workload, "entries"):
        figures.append(Figure("for each entry", extra / workload.entries, "B"))
    return Result(workload=repr(workload), figures=figures)


def _library(settings: Settings) -> str:
    return "numpy" if settings.on_host else "torch"  # tracemalloc sees NumPy's and Numba's arrays


def _peak_bytes(workload: Any, settings: Settings, threads: int) -> int:
    machine = Machine(settings.device, threads)
    call = bound_keyfold(workload, Setup(machine, Inputs(settings), QUICK), _library(settings))
    if not settings.on_host:
        memory = getattr(machine.module("torch"), settings.device)
        before = memory.memory_allocated()
        memory.reset_peak_memory_stats()
        result = call()
        peak = memory.max_memory_allocated() - before
    else:
        call()  # loads the compiler, whose memory is not the call's
        forget()  # a prepared call would hide its tables in memory that is kept
        tracemalloc.start()
        result = call()
        peak = tracemalloc.get_traced_memory()[1]
    in_place = getattr(workload, "in_place", False) or getattr(workload, "result", "") == "in place"
    return max(0, peak - (0 if in_place else result.nbytes))
