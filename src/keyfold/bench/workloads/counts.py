"""Counts and weighted counts, into a new table of known length."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

import keyfold as kf
from keyfold.bench.expected import Expected, scattered
from keyfold.bench.inputs import Inputs
from keyfold.bench.workload import Call, Operands, Workload, peer


@dataclass(frozen=True)
class Counts(Workload):
    entries: int
    bins: int
    pattern: str = "uniform"
    index_type: str = "int64"
    dtype: str | None = None  # of the weights
    fixed: bool = True  # keyfold gets `length`; otherwise `minlength`, as np.bincount does

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        index = inputs.index(self.pattern, self.entries, self.bins, self.index_type)
        return {"index": index} | ({"weights": inputs.values(index.shape, self.dtype)} if self.dtype else {})

    def expected(self, a: Operands) -> list[Expected]:
        terms = a.weights.take if self.dtype else np.ones_like
        return [scattered(a.index, terms, (self.bins,), self.dtype or "int64")]

    def moved_bytes(self, a: Operands) -> int:
        if not self.dtype:
            return a.index.nbytes + 8 * self.bins
        return a.index.nbytes + a.weights.nbytes + a.weights.itemsize * self.bins

    def keyfold(self, a: Operands) -> Call:
        index, weights, bins, invalid, exact = a.index, _weights(a), self.bins, a.invalid, self.exact
        if not self.fixed:
            return lambda: kf.bincount(index, weights, bins, invalid=invalid)
        return lambda: kf.bincount(index, weights, length=bins, exact=exact, invalid=invalid)


class SmallCounts(Counts):
    reports_host_time = True


def _weights(a: Operands) -> Any:
    return getattr(a, "weights", None)


def wide_index(index: Any) -> Any:
    """A tensor index in a type that PyTorch's scatters take. Widening is part of a peer's work."""
    return index if index.is_signed() and index.element_size() >= 4 else index.long()


@peer(Counts, "np.bincount", "numpy")
@peer(Counts, "torch.bincount", "torch", modes=True)
@peer(Counts, "cupy.bincount", "cupy", devices=("cuda",), compiles=True)
def _bincount(w: Counts, a: Operands) -> Call:
    bincount, index, weights, bins = a.xp.bincount, a.index, _weights(a), w.bins
    return lambda: bincount(index, weights, minlength=bins)


@peer(Counts, "np.add.at", "numpy")
def _add_at(w: Counts, a: Operands) -> Call:
    index, terms, bins, dtype = a.index, a.weights if w.dtype else 1, w.bins, w.dtype or "int64"

    def call() -> np.ndarray:
        table = np.zeros(bins, dtype)
        np.add.at(table, index, terms)
        return table

    return call


@peer(Counts, "numpy-groupies", "numpy", needs="numpy_groupies", compiles=True)
def _groupies(w: Counts, a: Operands) -> Call:
    from numpy_groupies import aggregate_nb

    index, bins = a.index, w.bins
    terms: Any = a.weights if w.dtype else 1
    function: Any = "sum" if w.dtype else "len"
    assert aggregate_nb is not None
    return lambda: aggregate_nb(index, terms, function, bins)


@peer(Counts, "ihist", "numpy", needs="ihist")
def _ihist(w: Counts, a: Operands) -> Call | None:
    if w.dtype or a.index.itemsize > 2:
        return None
    count, image = ihist_counter(w.bins), a.index.view(f"u{a.index.itemsize}")
    return lambda: count(image)


def ihist_counter(bins: int) -> Any:
    from ihist import histogram  # type: ignore[import-untyped]

    bits, parallel = (bins - 1).bit_length(), kf.get_num_threads() > 1
    return lambda image: histogram(image, bits=bits, parallel=parallel)[:bins]


def _tensor_terms(w: Counts, a: Operands) -> Any:
    return a.weights if w.dtype else a.index.new_ones((), dtype=a.xp.int64).expand(w.entries)


@peer(Counts, "index_add_", "torch", modes=True)
def _index_add(w: Counts, a: Operands) -> Call:
    index, terms, bins = a.index, _tensor_terms(w, a), w.bins
    return lambda: terms.new_zeros(bins).index_add_(0, wide_index(index), terms)


@peer(Counts, "scatter_add_", "torch", modes=True)
def _scatter_add(w: Counts, a: Operands) -> Call:
    index, terms, bins = a.index, _tensor_terms(w, a), w.bins
    return lambda: terms.new_zeros(bins).scatter_add_(0, wide_index(index), terms)


@peer(Counts, "jax segment_sum", "jax", devices=("cuda",), compiles=True)
def _segment_sum(w: Counts, a: Operands) -> Call:
    index, weights, bins = a.index, _weights(a), w.bins
    count = a.xp.jit(_count_in_jax, static_argnums=2)
    return lambda: count(index, weights, bins).block_until_ready()


def _count_in_jax(index: Any, weights: Any, bins: int) -> Any:
    jax = importlib.import_module("jax")
    terms = jax.numpy.ones(index.shape, "int32") if weights is None else weights
    return jax.ops.segment_sum(terms, index if index.itemsize >= 4 else index.astype("int32"), bins)
