"""The places where a test can run, and the data that tests draw."""

import contextlib
import math
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from mmap import mmap

import numpy as np
import pytest
import torch
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

import keyfold as kf
import reference
from comparison import BFLOAT16, host
from keyfold.arrays import library
from keyfold.backends import Inapplicable, force
from keyfold.core import settings

REDUCTIONS = ("sum", "prod", "mean", "amin", "amax")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
TYPES = ("bool", *INTEGERS, *FLOATS, *COMPLEX)


@dataclass(frozen=True)
class Backend:
    """A library, a device and the kernels that serve them. Tests write their data in NumPy and `put` it."""

    name: str
    kernels: str  # what `kf.explain` calls the back end
    device: str | None  # None for NumPy
    strategy: str | None = None
    asserts: bool = False  # as a device does, where a call may not wait
    outcomes: Counter = field(default_factory=Counter, compare=False)

    def __str__(self):
        return self.name if self.strategy is None else f"{self.name}-{self.strategy}"

    @property
    def interpreted(self):
        """Whether only small sizes are affordable."""
        return self.kernels == "triton" and self.device == "cpu"

    def put(self, value):
        """A copy here of each array in `value`, with its strides wherever the library can have them.

        What has been put, or is a view of that, is not copied again.
        """
        if isinstance(value, tuple):
            return tuple(self.put(item) for item in value)
        if isinstance(value, np.dtype) and self.device:
            return getattr(torch, value.name)
        if not isinstance(value, np.ndarray) or (self.device is None and _is_put(value)):
            return value
        if self.device is None:
            memory, start = _copy_memory(value)
            return np.ndarray(value.shape, value.dtype, bytearray(memory), start, value.strides)
        value = host(value)
        if not value.size:
            return torch.empty(value.shape, dtype=self.put(value.dtype), device=self.device)
        if any(stride < 0 or stride % value.itemsize for stride in value.strides):
            value = value.copy()
        memory = torch.from_numpy(_copy_memory(value)[0]).to(self.device).view(self.put(value.dtype))
        return memory.as_strided(value.shape, [stride // value.itemsize for stride in value.strides])

    def run(self, function, *args, **kwargs):
        return function(*self.put(args), **{name: self.put(value) for name, value in kwargs.items()})

    def check(self, function, *args, **kwargs):
        """Run an operator here and hold it to the reference. Only an in-place target may change."""
        args, kwargs = self.put(args), {name: self.put(value) for name, value in kwargs.items()}
        in_place = function.__name__.endswith("_") or function is kf.at
        inputs = _arrays((*args[in_place:], *kwargs.values()))
        before = [reference.bits(array) for array in inputs]
        expected = getattr(reference, function.__name__.rstrip("_"))(*args, **kwargs)
        try:
            result = self._first_and_prepared(function, args, kwargs, in_place)
        except Inapplicable:
            if self.strategy is None:
                raise
            self.outcomes["left out"] += 1
            return None
        self.outcomes["checked"] += 1
        if in_place:
            assert result is (None if function is kf.at else args[0])
            result = args[0]
        reference.check(result, expected)
        for array in _arrays((result,)):
            assert self.owns(array)
        for array, old in zip(inputs, before, strict=True):
            assert np.array_equal(reference.bits(array), old), "an input was written to"
        return result

    def _first_and_prepared(self, function, args, kwargs, in_place):
        """Small calls are made three times: as usual, recorded and replayed."""
        if (self.interpreted and not self.asserts) or any(
            math.prod(array.shape) > 2**16 for array in _arrays(args)
        ):
            return function(*args, **kwargs)
        old, outcomes = in_place and library(args[0]).copy(args[0]), []
        for turn in range(3):
            if in_place and turn:
                args[0][...] = old
            result = function(*args, **kwargs)
            outcomes.append(
                [reference.bits(each).tobytes() for each in _arrays((args[0] if in_place else result,))]
            )
        assert outcomes[0] == outcomes[1] == outcomes[2], "a prepared call gives other bits"
        return result

    def refuses(self, error, match, function, *args, **kwargs):
        """Make a call that may not wait, on bad data. The host raises `error`; a device asserts."""
        if self.asserts:
            assert self.failure_on_device(function, args, kwargs), "no assertion failed"
        else:
            with pytest.raises(error, match=match):
                self.run(function, *args, **kwargs)

    def failure_on_device(self, function, args, kwargs):
        """A failed assertion leaves a device unusable, so the call gets a process of its own."""
        strategy = settings.current.get().strategy
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "triton", "numba", "keyfold"])
        with ProcessPoolExecutor(1, context) as pool:
            outcome = pool.submit(_fail_on_device, self, strategy, function, args, kwargs)
            if torch.version.hip and isinstance(outcome.exception(), BrokenProcessPool):
                return "ROCm ended the process"
            return outcome.result()

    def owns(self, array):
        if self.device is None:
            return type(array) is np.ndarray
        return type(array) is torch.Tensor and array.device.type == self.device


def _fail_on_device(place, strategy, function, args, kwargs):
    with contextlib.ExitStack() as stack:
        if place.device == "cpu":
            from ptx.device import installed

            stack.enter_context(installed())
        with force(place.kernels):  # whatever fails here is no assertion
            assert place.run(kf.take, np.arange(2), np.arange(2), invalid="assert").tolist() == [0, 1]
        stack.enter_context(force(place.kernels, strategy))
        try:
            place.run(function, *args, **kwargs)
            torch.get_device_module(place.device).synchronize()
        except RuntimeError as error:
            if "assert" not in str(error).lower() and place.device != "npu":  # which has words of its own
                raise
            return str(error)
    return None


def _is_put(array):
    """Whether the memory is a Python buffer, where NumPy's own arrays have none."""
    return (
        _is_put(array.base)
        if isinstance(array, np.ndarray)
        else isinstance(array, bytearray | memoryview | mmap)
    )


def _arrays(values):
    nested = [array for value in values if isinstance(value, tuple) for array in _arrays(value)]
    return nested + [value for value in values if isinstance(value, np.ndarray | torch.Tensor)]


def _copy_memory(array):
    """A copy of the bytes that an array spans, and where in them its first element lies."""
    if not array.size:
        return np.zeros(sum(map(abs, array.strides)) * max(array.shape), np.uint8), 0
    low, high = byte_bounds(array)
    lowest = array[(*(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides), None)]
    return as_strided(lowest.view(np.uint8), (high - low,), (1,)).copy(), array.ctypes.data - low


def accelerators():
    return [name for name in ("cuda", "npu") if hasattr(torch, name) and getattr(torch, name).is_available()]


NUMPY = Backend("numpy", "cpu", None)
TORCH_CPU = Backend("cpu", "cpu", "cpu")
INTERPRETER = Backend("triton", "triton", "cpu")
PTX = Backend("triton-ptx", "triton", "cpu", asserts=True)
# One process cannot both interpret and compile Triton. So with no device, compiled code runs on `ptx.device`
# if the interpreter is turned off.
TRITON = [Backend(f"triton-{name}", "triton", name, asserts=True) for name in accelerators()] or [
    PTX if os.environ.get("TRITON_INTERPRET") == "0" else INTERPRETER
]


def array(values, dtype="float32"):
    return np.array(values, BFLOAT16 if dtype == "bfloat16" else dtype)


def draw(rng, shape, dtype="float32", reduce="sum"):
    """Values from all of an integer type, or of mixed signs and sizes. A product of them stays in range."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < (0.9 if reduce in ("prod", "mean", "amin") else 0.1))
    if dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        return np.asarray(values | dtype.type(reduce == "prod"))  # even factors would soon wrap to 0
    size = np.exp(rng.normal(0, 0.05 if reduce == "prod" else 1, shape))
    sign = np.exp(2j * np.pi * rng.random(shape)) if dtype.kind == "c" else rng.choice([-1, 1], shape)
    return np.asarray(size * sign).astype(dtype)


def draw_index(rng, shape, size, dtype="int64"):
    """A skewed index: a third of the entries go to one place, and every fourth place gets none."""
    index = np.where(rng.random(shape) < 1 / 3, size // 2, rng.integers(0, size, shape))
    return np.asarray(index - (index % 4 == 3)).astype(dtype)
