"""Calls that between them reach every kernel, every encoding and each class of type, at a GPU's sizes.

Each takes a `Maker`, which gives it arrays, and returns the result.
"""

import pytest
import torch

import keyfold as kf
from keyfold import backends
from keyfold.arrays import tensors
from keyfold.backends.triton.plan import STRATEGIES
from keyfold.core.dispatch import execute
from keyfold.core.problem import Dots, Index

N = 1 << 20


class Maker:
    """Seeded arrays on a device. With no device they are left uninitialised, for calls that run nothing."""

    def __init__(self, device=None, scale=1):
        self.device, self.n = device, int(N * scale)
        self.generator = device and torch.Generator(device).manual_seed(0)

    def data(self, *shape, dtype=torch.float32):
        if not self.device:
            return torch.empty(shape, dtype=dtype)
        values = torch.randn(shape, generator=self.generator, device=self.device)
        return (values if dtype.is_floating_point or dtype.is_complex else 100 * values).to(dtype)

    def index(self, size, *shape, dtype=torch.int64):
        """Skewed towards 0, so that some runs are long and some words are hot."""
        if not self.device:
            return torch.empty(shape, dtype=dtype)
        shares = torch.rand(shape, generator=self.generator, device=self.device) ** 4
        return (shares * size).clamp(max=size - 1).to(dtype)

    def ascending(self, size, entries):
        return self.index(size, entries).sort().values if self.device else self.index(size, entries)

    def groups(self, size, entries):
        return kf.group(self.index(size, entries), size)


def _counts(m, bins, dtype=torch.int64, weights=None, **options):
    weights = weights and m.data(16 * m.n + 5, dtype=weights)
    return kf.bincount(m.index(bins, 16 * m.n + 5, dtype=dtype), weights, **({"length": bins} | options))


def _rows(m, width, dtype, reduce, **options):
    return kf.aggregate(m.data(m.n // 8, width, dtype=dtype), m.groups(999, m.n // 8), reduce, **options)


def _elements(m, dim, reduce, dtype=torch.float32, **options):
    old, index, src = m.data(512, 512, dtype=dtype), m.index(512, 512, 512), m.data(512, 512, dtype=dtype)
    if reduce == "replace":
        return kf.scatter(old, dim, index, src)
    return kf.scatter_reduce_(old, dim, index, src, reduce, **options)


def _messages(m):
    index, gather = m.groups(999, m.n), m.groups(999, m.n)
    return kf.aggregate(m.data(999, 128), index, "mean", gather=gather, weights=m.data(m.n))


def _dots(m):
    index, gather = (Index(m.index(999, m.n // 8), 999, "index", (m.n // 8,)) for _ in range(2))
    left, right = m.data(999, 2, 64), m.data(999, 2, 64)
    return execute(Dots(left, index, right, gather, tensors.dtype_of(left)))


def _joint(m):
    masks = tuple(m.index(19, 16 * m.n, dtype=torch.uint8) for _ in range(2))
    return kf.bincount(masks, length=(19, 19), ignore_index=255)


def _sparse(m, entries, width, reduce):
    old, src = m.data(1 << 16, width, dtype=torch.float16), m.data(entries, width, dtype=torch.float16)
    return kf.index_reduce_(old, 0, m.index(1 << 16, entries), src, reduce, invalid="assert")


def _sorted(m, width, **options):
    index, src = m.ascending(999, m.n // 8), m.data(m.n // 8, width)
    return kf.scatter_add_with_sorted(m.data(999, width), src, index, **options)


# The bulk of these must be read 16 bytes at a time.
STREAMING = {
    "counts of bytes": lambda m: _counts(m, 256, torch.uint8),
    "counts of unknown length": lambda m: _counts(m, 2048, torch.int32, length=None),
    "counts that fill the chip": lambda m: _counts(m, 50257, invalid="skip"),
    "joint table": _joint,
    "float32 weights": lambda m: _counts(m, 1000, weights=torch.float32),
    "float64 weights": lambda m: _counts(m, 1000, weights=torch.float64),
    "sorted rows": lambda m: _sorted(m, 128),
    "narrow rows": lambda m: _rows(m, 16, torch.float32, "sum"),
    "messages": _messages,
    "take": lambda m: kf.take(m.data(999, 128), m.index(999, m.n // 8)),
    "dots": _dots,
}

CASES = STREAMING | {
    "bfloat16 rows": lambda m: _rows(m, 128, torch.bfloat16, "amax"),
    "counts beyond the chip": lambda m: _counts(m, 1 << 20),
    "weights beyond the chip": lambda m: _counts(m, 1 << 16, weights=torch.float32),
    "few counts": lambda m: kf.bincount(m.index(256, 4096), length=256, invalid="assert"),
    "few rows": lambda m: kf.index_add(m.data(2708, 64), 0, m.index(2708, 10556), m.data(10556, 64)),
    "points": lambda m: kf.aggregate(m.data(m.n, 3, dtype=torch.int16), m.index(9999, m.n), "amin"),
    "columns": lambda m: _elements(m, 0, "sum", torch.bfloat16),
    "replace": lambda m: _elements(m, 1, "replace"),
    "integer mean": lambda m: _elements(m, 1, "mean", torch.int64, include_self=False),
    "float64 maximum": lambda m: _elements(m, 1, "amax", torch.float64, invalid="assert"),
    "complex product": lambda m: _elements(m, 0, "prod", torch.complex64),
    "argmin": lambda m: _rows(m, 3, torch.float64, "amin", return_arg=True, nan="omit"),
    "logsumexp": lambda m: _rows(m, 1, torch.float16, "logsumexp"),
    "one update a row": lambda m: kf.scatter_reduce_(
        m.data(4096, 640), 1, m.index(640, 4096, 1), m.data(4096, 1), "mean", invalid="assert"
    ),
    "few updates": lambda m: _sparse(m, 5000, 8, "amax"),
    "sums into a million": lambda m: kf.aggregate(m.data(8 * m.n), m.index(m.n, 8 * m.n), size=m.n),
    "groups": lambda m: m.groups(m.n, 5 * m.n).pos,
    "product by slices": lambda m: kf.aggregate(
        m.data(8 * m.n).sign(), m.index(m.n, 8 * m.n), "prod", size=m.n
    ),
    "rows of an odd width": lambda m: _rows(m, 141, torch.bfloat16, "sum"),
    "exact mean": lambda m: _rows(m, 6, torch.float64, "mean", exact=True),
    "softmax": lambda m: kf.softmax(m.data(m.n, 6), m.index(999, m.n), size=999),
    "sorted with padding": lambda m: _sorted(m, 1, invalid="skip"),
}


def run_small_and_invalid(device="cuda"):
    """For a memory checker: the cases at a small size, and each strategy on an index that is out of range."""
    for call in CASES.values():
        call(Maker(device, 1 / 64))
    maker = Maker(device)
    wild = torch.tensor([-(2**63), -1, 0, 3, 9, 2**32, 2**63 - 1] * 9, device=device)
    old, src = maker.data(9, 4), maker.data(63, 4)
    for strategy in STRATEGIES:
        with backends.force("triton", strategy):
            kf.index_add_(old, 0, wild, src, invalid="skip")
            with pytest.raises(IndexError):
                kf.aggregate(src, wild, size=9, gather=wild)
    with pytest.raises(IndexError):
        kf.scatter_add_with_sorted(old, src, wild, wild)
    with pytest.raises(IndexError):
        kf.take(old, wild)
