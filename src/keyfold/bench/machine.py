"""The hardware and software of a run: threads, cache, memory bandwidth, and moving arrays to the device."""

import importlib
import os
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numba
import numpy as np

import keyfold
from keyfold.arrays import is_tensor, library
from keyfold.bench.workload import is_installed

_PACKAGES = (
    *("keyfold", "numpy", "numba", "torch", "triton", "torch_npu", "scipy", "numpy_groupies", "ihist"),
    *("jax", "cupy-cuda12x", "cupy-cuda13x", "torch_geometric", "torch_scatter", "dask", "flox"),
)
_ASSUMED_CACHE = 64 << 20
_DASK_CHUNKS = 8


class Machine:
    def __init__(self, device: str, threads: int | None = None) -> None:
        self.device = device
        self.threads = keyfold.get_num_threads() if threads is None else threads
        self.synchronize: Callable[[], None] = lambda: None
        keyfold.set_num_threads(self.threads)
        if is_installed("torch"):  # before Numba starts its threads, so that both use one OpenMP runtime
            importlib.import_module("torch").set_num_threads(self.threads)
        numba.set_num_threads(min(self.threads, numba.config.NUMBA_NUM_THREADS))
        if device == "cpu":
            self.name, self.cache_bytes = _processor(), _last_level_cache()
            return
        if device == "npu" and is_installed("torch_npu"):
            importlib.import_module("torch_npu")
        module = getattr(importlib.import_module("torch"), device, None) if is_installed("torch") else None
        if module is None or not module.is_available():
            raise ValueError(f"PyTorch finds no {device} device")
        properties = module.get_device_properties(module.current_device())
        self.name, self.synchronize = properties.name, module.synchronize
        self.cache_bytes = getattr(properties, "L2_cache_size", _ASSUMED_CACHE)

    def describe(self) -> dict[str, Any]:
        found = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
        return {
            "device": self.device,
            "name": self.name,
            "threads": self.threads,
            "cache_bytes": self.cache_bytes,
            "system": f"{platform.system()} {platform.machine()}",
            "versions": {"python": platform.python_version(), **found},
        }

    def module(self, name: str) -> Any:
        if name == "jax":
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # it would take most of the card
            importlib.import_module("jax").config.update("jax_enable_x64", True)  # to read the same inputs
        return importlib.import_module("dask.array" if name == "dask" else name)

    def convert(self, array: Any, name: str) -> Any:
        """A NumPy array as a tensor or a Dask array, or a tensor as CuPy's or JAX's. Memory is shared."""
        module = self.module(name)
        if name == "dask":
            return module.from_array(array, (-(-len(array) // _DASK_CHUNKS), *array.shape[1:]), name=False)
        if name != "torch":
            return (module.numpy if name == "jax" else module).from_dlpack(array)
        is_brain = array.dtype.name == "bfloat16"
        tensor = module.from_numpy(array.view(np.int16) if is_brain else array)
        tensor = tensor.view(module.bfloat16) if is_brain else tensor
        if self.device == "cpu":
            return tensor
        moved = module.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.device)
        return moved.copy_(tensor)

    def bandwidth(self, scale: float = 1) -> float:
        """Bytes a second: the best that any of several kernels reads from memory, on all threads."""
        count = int(max(8 * self.cache_bytes, 1 << (29 if self.device == "cpu" else 31)) * scale) // 4
        words = np.ones(count, np.float32)
        with ThreadPoolExecutor(self.threads) as pool:
            reads: list[Callable[[], Any]] = []
            if self.device == "cpu":
                parts = np.array_split(words.view(np.uint32), self.threads)
                reads += [partial(_on_threads, pool, read, parts) for read in _READS]
            if is_installed("torch"):
                tensor = self.convert(words, "torch")
                reads += [tensor.sum, tensor.amax, lambda: tensor[: count // 2].dot(tensor[-(count // 2) :])]
            return words.nbytes / min(self.time(read) for read in reads for _ in range(6))

    def time(self, call: Callable[[], Any]) -> float:
        self.synchronize()
        start = time.perf_counter()
        call()
        self.synchronize()
        return time.perf_counter() - start


def to_host(result: Any) -> np.ndarray:
    if is_tensor(result):
        return library(result).to_host(result)
    return result.get() if type(result).__module__.startswith("cupy") else np.asarray(result)


@numba.njit(nogil=True, cache=True)
def _read_one_stream(words: np.ndarray) -> int:
    seen = np.uint32(0)
    for position in range(words.size):
        seen = np.uint32(seen | words[position])
    return int(seen)


@numba.njit(nogil=True, cache=True)
def _read_four_streams(words: np.ndarray) -> int:
    """Several streams keep more misses in flight than one."""
    length = words.size // 4
    first, second, third, fourth = words[:length], words[length:], words[2 * length :], words[3 * length :]
    seen = np.uint32(0)
    for position in range(length):
        seen = np.uint32(seen | first[position] | second[position] | third[position] | fourth[position])
    return int(seen)


_READS = (_read_one_stream, _read_four_streams)


def _on_threads(pool: ThreadPoolExecutor, read: Callable, parts: list[np.ndarray]) -> None:
    list(pool.map(read, parts))


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())} ({numba.core.codegen.ll.get_host_cpu_name()})"


def _last_level_cache() -> int:
    """The total over all its instances, since the threads may be spread over them."""
    sizes = {
        (int((path / "level").read_text()), (path / "shared_cpu_list").read_text()): size.read_text()
        for size in Path("/sys/devices/system/cpu").glob("cpu*/cache/index*/size")
        for path in [size.parent]
    }
    last = max(sizes, default=(0,))[0]
    total = sum(int(size.strip().rstrip("K")) << 10 for (level, _), size in sizes.items() if level == last)
    return total or _ASSUMED_CACHE
