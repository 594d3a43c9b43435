# mypy: allow-untyped-defs
"""Lets kernels call the formulas of `core`, which they share with the CPU."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.jit import device_function
from keyfold.backends.triton.kernels.views import from_bits


@functools.cache
def as_device_function(formula: Callable[..., Any]) -> Any:
    """With the functions that it calls."""
    scope = formula.__globals__ | {"Any": tl.tensor}  # the compiler reads annotations
    for name in formula.__code__.co_names:
        if isinstance(scope.get(name), FunctionType):
            scope[name] = as_device_function(scope[name])
    return device_function(FunctionType(formula.__code__, scope))


@device_function
def exponential(x, SPLITS: tl.constexpr):
    """Of an `x` that is not positive. `SPLITS` takes a power of two out of float32, with ln 2 in parts."""
    if SPLITS:
        power = (tl.where(x > -160, x, -160) * 1.442695).to(tl.int32)
        value = tl.exp(x - power * 0.693359375 + power * 2.1219444e-4)
        half = power >> 1  # the whole power may be out of range
        value = (
            value * from_bits(half + 127 << 23, tl.float32) * from_bits(power - half + 127 << 23, tl.float32)
        )
    else:
        value = tl.exp(x)
    return value


@device_function
def _where(condition, x, y):
    return tl.where(condition, x, y)


@device_function
def _equal(x, y):
    return x == y


@device_function
def _exp(x):
    return exponential(x, x.dtype == tl.float32)


@device_function
def _abs(x):
    return tl.abs(x)


@device_function
def _fma(x, y, z):
    return tl.fma(x, y, z)  # which the interpreter of Triton 3.6 rounds twice


class _Operations(NamedTuple):
    where: Any
    eq: Any
    exp: Any
    abs: Any
    fma: Any


@device_function
def evaluate(FORMULA: tl.constexpr, values):
    return FORMULA(_Operations(_where, _equal, _exp, _abs, _fma), *values)
