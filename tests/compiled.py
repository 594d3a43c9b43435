"""For tests of compiled Triton kernels, which need a GPU or `ptx.device`."""

import ctypes
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from keyfold import backends
from keyfold.backends.triton.chip import force_chip
from keyfold.backends.triton.nvidia import driver
from keyfold.backends.triton.runtime.device import chip_for
from support import INTERPRETER, TRITON

HERE = TRITON[0]
only = pytest.mark.skipif(HERE is INTERPRETER, reason="needs a GPU, or `make test-ptx`")

TABLES = "owned", "private", "atomic"
WILD = [-(2**63), -(2**32), -1, 2**31, 2**32, 2**32 + 1, 2**63 - 1]
FEW_CORES = {"cores": 2, "most_programs": 3}  # programs then go round their loops, and own many fibers

# Calls that never wait.
QUIET = {
    "counts": lambda index, src, groups: kf.bincount(index, length=99, invalid="assert"),
    "weights": lambda index, src, groups: kf.bincount(index, src[:, 0], length=99, invalid="skip"),
    "rows": lambda index, src, groups: kf.aggregate(src, index, size=99, invalid="assert"),
    "groups": lambda index, src, groups: kf.aggregate(src, groups, "mean", gather=groups),
    "softmax": lambda index, src, groups: kf.softmax(src, groups),
    "in place": lambda index, src, groups: kf.index_add_(src[:99].clone(), 0, index, src, invalid="skip"),
    "group": lambda index, src, groups: kf.aggregate(src, kf.group(index, 99, invalid="assert")),
}


@contextmanager
def on(strategy=None, **facts):
    """Plan for this device, with some of its facts changed."""
    chip = replace(chip_for(torch.empty(0, device=HERE.device).device), **facts)
    with backends.force("triton", strategy), force_chip(chip):
        yield


def watch(monkeypatch, name, count, note):
    """Gives `note` the `count` arguments of each call of a function of CUDA's driver, even a prepared one."""
    find, kind = driver._function, ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * count)
    spy = kind(lambda *words: (note(*words), kind(find(name))(*words))[1])
    monkeypatch.setattr(
        driver,
        "_function",
        lambda each: ctypes.cast(spy, ctypes.c_void_p).value if each == name else find(each),
    )


def steps_of(function, *args, **options):
    return [
        str(step).split()[0] for step in HERE.run(kf.explain, function, *args, **options).plan.recipe.steps
    ]


def check(function, *args, exactly=False, **options):
    """Hold a call to the reference, and give its bits. With `exactly`, there is no tolerance."""
    result = HERE.check(function, *args, **options)
    if exactly:
        twin = getattr(reference, function.__name__.rstrip("_"))
        assert np.array_equal(reference.host(result), twin(*args, **options).value)
    return reference.bits(result[0] if isinstance(result, tuple) else result).tobytes()


def small(rng, shape, dtype="float32", reduce="sum"):
    """Terms whose sums and products are exact, so that no tolerance can hide a lost one."""
    return rng.choice([-1, 1] if reduce == "prod" else [-3, -2, -1, 1, 2, 3], shape).astype(dtype)
