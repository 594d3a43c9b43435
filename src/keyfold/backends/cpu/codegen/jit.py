"""Compiles a kernel for one variant, through Numba's disk cache."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.extending import register_jitable

from keyfold.backends.cpu.codegen.records import RecordType

# Kernels allocate nothing and raise nothing, so they need neither reference counts nor checks.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

inline: Callable[[Callable[..., Any]], Callable[..., Any]] = register_jitable(forceinline=True, **_OPTIONS)


@functools.cache
def compiled(kernel: Callable[..., int], variant: Any = None) -> Any:
    """`kernel` as a C function. Its first parameter is a record, which gets the variant."""
    first, *others = (parameter.annotation for parameter in inspect.signature(kernel).parameters.values())
    parameters = (numba.int64 if kind is int else RecordType(kind) for kind in others)
    signature = numba.int64(RecordType(first, variant), *parameters)
    # A name of its own gives each variant its own cache file, for which processes do not race. It also
    # stands for the other source files, whose changes Numba would not notice.
    twin = FunctionType(kernel.__code__, kernel.__globals__)
    twin.__qualname__ += "_" + hashlib.sha256(_sources() + repr(variant).encode()).hexdigest()[:24]
    try:
        return numba.cfunc(signature, cache=True, **_OPTIONS)(twin)
    except (RuntimeError, OSError):  # there is nowhere to write the cache
        return numba.cfunc(signature, **_OPTIONS)(twin)


@functools.cache
def _sources() -> bytes:
    here, package = Path(__file__).parent, Path(__file__).parents[3]
    files = [*here.glob("*.py"), *here.with_name("kernels").glob("*.py")]
    files += [package / "reductions.py", package / "dtypes.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()
