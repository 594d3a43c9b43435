"""The bits of sums, means and products, which follow from the order of their terms.

These are pins, not truths: the reference says what is right. One changes only by a decision, which the
changelog then records.
"""

import hashlib
import math

import numpy as np
import pytest

import keyfold as kf
import reference
from comparison import BFLOAT16
from keyfold import backends
from support import INTERPRETER, NUMPY, TRITON


def _noise(shape, salt):
    """Uniform in [0, 1), from integer arithmetic alone, which no release of NumPy can change."""
    state = (np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(salt << 40)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    state = (state ^ state >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return (state >> np.uint64(11)).reshape(shape) / 2.0**53


def _values(shape, dtype, reduce="sum", salt=1):
    """Huge terms that cancel, so that even a result of few digits shows the order."""
    values = 1 + (_noise(shape, salt) - 0.5) / 64 if reduce == "prod" else _noise(shape, salt) - 0.5
    if reduce != "prod":
        values[::8], values[1::8] = 2.0**40, -(2.0**40)
    if dtype.startswith("complex"):
        values = values + 1j * (_noise(shape, salt + 1) - 0.5) / 64
    return values.astype(BFLOAT16 if dtype == "bfloat16" else dtype)


def _keys(shape, size, hot=0.0):
    """The entries that cancel share a key."""
    keys = np.where(_noise(shape, 3) < hot, size // 2, _noise(shape, 4) * size).astype(np.int64)
    keys[1::8] = keys[::8]
    return keys


def _rows(entries, width, size, dtype, reduce="sum", hot=0.0, form="plain", weighted=False):
    def call(place):
        index, src = _keys((entries,), size, hot), _values((entries, *width), dtype, reduce)
        if form == "segments":
            index = place.run(kf.segments, np.searchsorted(np.sort(index), np.arange(size + 1)))
        elif form == "group":
            index = place.run(kf.group, index, size)
        options = {"weights": _values((entries,), dtype, "prod", 5)} if weighted else {}
        return kf.aggregate, (src, index, reduce), {"size": size, **options}

    return call


def _elements(shape, dim, size, dtype, reduce="sum"):
    target = np.ones([size if axis == dim else length for axis, length in enumerate(shape)], dtype)
    return lambda place: (
        kf.scatter_reduce,
        (target, dim, _keys(shape, size), _values(shape, dtype), reduce),
        {},
    )


def _counts(entries, bins):
    return lambda place: (kf.bincount, (_keys((entries,), bins), _values((entries,), "float64")), {})


# The strategy that must be chosen, the call, and the start of its result's SHA-256.
ON_CPU = {
    "scalars": ("table", _rows(4000, (), 500, "float64"), "0901c50982d1"),
    "float32 scalars": ("table", _rows(4000, (), 500, "float32"), "f5c20cdea301"),
    "a tiny table": ("table", _rows(40_000, (), 200, "float64"), "0a05a6ceafac"),
    "a hot key": ("table", _rows(40_000, (), 5000, "float64", hot=0.9), "4a4974020dfb"),
    "narrow rows": ("table", _rows(4000, (3,), 500, "bfloat16", "mean"), "75eb9a6e2558"),
    "a complex product": ("table", _rows(4000, (), 500, "complex128", "prod"), "1a0fbda5373f"),
    "columns": ("table", _elements((800, 24), 0, 30, "float64"), "f89531ecaabd"),
    "the last axis": ("table", _elements((24, 800), 1, 30, "float64", "mean"), "13326ee38cdb"),
    "many scalars": ("slices", _rows(1 << 20, (), 1000, "float64"), "6a5275502d59"),
    "many scalars into few": ("slices", _rows(1 << 21, (), 10, "float64", "mean"), "fd17f5e5bf5a"),
    "many narrow rows": ("slices", _rows(1 << 18, (4,), 1000, "float32", hot=0.5), "e49e1bba55fe"),
    "few columns": ("slices", _elements((1 << 18, 4), 0, 100, "float64"), "8e49dd84ddb2"),
    "weighted counts": ("slices", _counts(1 << 20, 3000), "7c08276c4a9b"),
    "few scalars an output": ("direct", _rows(4000, (), 3000, "float64"), "aff468563290"),
    "a short float32 sum": ("table", _rows(96, (), 50, "float32"), "596eb1e78c68"),
    "sparse scalars": ("hash", _rows(4000, (), 100_000, "float32", hot=0.3), "7cd3aa8a77db"),
    "sparse rows": ("hash", _rows(4000, (4,), 100_000, "float64", "mean", hot=0.3), "5579c2aa221e"),
    "wide rows": ("runs", _rows(4000, (40,), 100, "float32"), "15f530e33366"),
    "wide bfloat16 rows": ("runs", _rows(4000, (40,), 100, "bfloat16", "mean"), "84f7645e6788"),
    "long runs": ("runs", _rows(8000, (20,), 10, "float64", hot=0.5), "8dab8014cdea"),
    "very long runs": ("runs", _rows(1 << 20, (), 3, "float64", form="segments"), "561eaa29b440"),
    "weighted groups": (
        "runs",
        _rows(4000, (16,), 100, "float32", form="group", weighted=True),
        "240b1b2e6382",
    ),
    "narrow groups": ("runs", _rows(400_000, (4,), 9000, "float32", form="group"), "33b7682d37de"),
    "segments": ("runs", _rows(4000, (2,), 50, "complex64", form="segments"), "988c877a8172"),
    "a product of runs": ("runs", _rows(4000, (12,), 10, "float64", "prod"), "4cd1eb8693e8"),
}
IN_INTERPRETER = {
    "windows": ("owned", _rows(800, (), 20, "float32"), "f2d4ec843460"),
    "fixed point": ("owned", _rows(800, (2,), 200, "float64", "mean"), "2259074eb84c"),
    "few entries": ("pairwise", _rows(8, (3,), 2, "float32"), "6b7f3f55bb73"),
    "a product": ("sort", _rows(800, (2,), 3, "float64", "prod"), "05aab89a8c46"),
    "groups": ("grouped", _rows(800, (4,), 3, "float64", form="group"), "f1757da2fa48"),
}


def _check(place, strategy, call, pinned):
    function, args, options = call(place)
    assert place.run(kf.explain, function, *args, **options).plan.strategy == strategy
    bits = reference.bits(place.run(function, *args, **options))
    assert hashlib.sha256(bits.tobytes()).hexdigest()[:12] == pinned


@pytest.mark.parametrize("name", ON_CPU)
def test_on_the_cpu(name):
    _check(NUMPY, *ON_CPU[name])


@pytest.mark.skipif(TRITON[0] is not INTERPRETER, reason="a device has tiles of its own")
@pytest.mark.parametrize("name", IN_INTERPRETER)
def test_in_tritons_interpreter(name):
    with backends.force("triton"):
        _check(TRITON[0], *IN_INTERPRETER[name])
