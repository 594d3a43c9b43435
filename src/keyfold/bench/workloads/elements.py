"""Scatters with one index for each element: dense ones, and sparse updates of a huge target."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import keyfold as kf
from keyfold.bench.expected import Expected, scattered
from keyfold.bench.inputs import OLD_VALUE, Inputs
from keyfold.bench.results import YARDSTICK
from keyfold.bench.workload import Call, Operands, Workload, peer
from keyfold.bench.workloads.row_peers import UFUNCS
from keyfold.bench.workloads.rows import laid_out
from keyfold.core.reductions import REDUCTIONS

_CACHE_LINE = 64


@dataclass(frozen=True)
class Scatters(Workload):
    shape: tuple[int, ...]  # of the target
    dim: int
    reduce: str = "sum"
    include_self: bool = True
    dtype: str = "float32"
    in_place: bool = True
    index_type: str = "int64"
    layout: str = "dense"

    def operands(self, inputs: Inputs, updates: tuple[int, ...]) -> dict[str, Any]:
        role = "factors" if self.reduce == "prod" else "src"

        def index(shape: tuple[int, ...]) -> np.ndarray:
            entries = int(np.prod(shape))
            return inputs.index("uniform", entries, self.shape[self.dim], self.index_type).reshape(shape)

        return {
            "index": laid_out(index, updates, self.layout),
            "src": laid_out(lambda shape: inputs.values(shape, self.dtype, role), updates, self.layout),
            "target": laid_out(lambda shape: inputs.target(shape, self.dtype), self.shape, self.layout),
        }

    def places(self, a: Operands) -> tuple[np.ndarray, ...]:
        """Where each update goes, as arrays that broadcast."""
        grid = np.indices(a.index.shape, sparse=True)
        return (*grid[: self.dim], a.index, *grid[self.dim + 1 :])

    def reduced(self, a: Operands, keys: np.ndarray, shape: tuple[int, ...]) -> Expected:
        start = "with self" if self.include_self else "without self"
        return scattered(keys, a.src.ravel().take, shape, self.dtype, self.reduce, dim=None, start=start)

    def keyfold(self, a: Operands) -> Call:
        target, dim, index, src, invalid = a.target, self.dim, a.index, a.src, a.invalid
        if self.reduce == "replace":
            write = kf.scatter_ if self.in_place else kf.scatter
            return lambda: write(target, dim, index, src, invalid=invalid)
        scatter = kf.scatter_reduce_ if self.in_place else kf.scatter_reduce
        reduce, with_self = self.reduce, self.include_self
        return lambda: scatter(target, dim, index, src, reduce, include_self=with_self, invalid=invalid)


class Elements(Scatters):
    """As many updates as the target has elements."""

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        return self.operands(inputs, self.shape)

    def flat_keys(self, a: Operands) -> np.ndarray:
        return np.ravel_multi_index(self.places(a), self.shape).ravel()

    def expected(self, a: Operands) -> list[Expected]:
        return [self.reduced(a, self.flat_keys(a), self.shape)]

    def moved_bytes(self, a: Operands) -> int:
        return a.index.nbytes + a.src.nbytes + 2 * a.target.nbytes  # hardly a cache line is left untouched

    def before_call(self, a: Operands) -> None:
        if self.in_place and REDUCTIONS[self.reduce].compares:  # or no later call would change a value
            self.reset(a)


class SparseUpdate(Scatters):
    """One update in each row of a matrix."""

    reports_host_time = True

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        return self.operands(inputs, (self.shape[0], 1))

    def expected(self, a: Operands) -> list[Expected]:
        rows = np.arange(self.shape[0])
        return [replace(self.reduced(a, rows, rows.shape), shape=self.shape, where=(rows, a.index[:, 0]))]

    def moved_bytes(self, a: Operands) -> int:
        return a.index.nbytes + a.src.nbytes + 2 * _CACHE_LINE * self.shape[0]

    def reset(self, a: Operands) -> None:
        if a.xp is np:
            np.put_along_axis(a.target, a.index, OLD_VALUE, 1)
        else:
            a.target.scatter_(1, a.index, OLD_VALUE)


@peer(Scatters, "scatter_", "torch", modes=True)
def _scatter(w: Scatters, a: Operands) -> Call | None:
    if w.reduce != "replace":
        return None
    write, dim, index, src = a.xp.Tensor.scatter_ if w.in_place else a.xp.scatter, w.dim, a.index, a.src
    target = a.target
    return lambda: write(target, dim, index, src)


def _bind_sum(w: Scatters, a: Operands) -> Call:
    add, dim, index, src = a.xp.Tensor.scatter_add_ if w.in_place else a.xp.scatter_add, w.dim, a.index, a.src
    target = a.target
    return lambda: add(target, dim, index, src)


@peer(Scatters, "scatter_add_", "torch", modes=True)
def _scatter_add(w: Scatters, a: Operands) -> Call | None:
    return _bind_sum(w, a) if w.reduce == "sum" and w.include_self else None


peer(SparseUpdate, "scatter_add_ (sum)", "torch", group=YARDSTICK)(_bind_sum)


@peer(Scatters, "scatter_reduce_", "torch", modes=True)
def _scatter_reduce(w: Scatters, a: Operands) -> Call | None:
    if w.reduce == "replace":
        return None
    scatter = a.xp.Tensor.scatter_reduce_ if w.in_place else a.xp.scatter_reduce
    target, dim, index, src, reduce, with_self = a.target, w.dim, a.index, a.src, w.reduce, w.include_self
    return lambda: scatter(target, dim, index, src, reduce, include_self=with_self)


@peer(Scatters, "np.ufunc.at", "numpy")
def _ufunc_at(w: Scatters, a: Operands) -> Call | None:
    """Flat keys, which take NumPy's fast loop. Making them is part of the work."""
    if w.reduce == "mean" or not w.include_self or w.layout != "dense" or w.dtype == "bfloat16":
        return None
    target, index, terms = a.target, a.index, a.src.reshape(-1)
    strides = [stride // target.itemsize for stride in target.strides]
    lanes = sum(place * strides[axis] for axis, place in enumerate(w.places(a)) if axis != w.dim)
    apply: Any = np.ndarray.__setitem__ if w.reduce == "replace" else UFUNCS[w.reduce].at

    def call() -> np.ndarray:
        out = target if w.in_place else target.copy()
        apply(out.reshape(-1), (index * strides[w.dim] + lanes).reshape(-1), terms)
        return out

    return call
