"""Dask arrays, held in memory and reduced by Dask's threads. Building the graph is part of the call."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import keyfold as kf
from keyfold.bench.expected import Expected, scattered
from keyfold.bench.inputs import Inputs
from keyfold.bench.workload import Call, Operands, Workload, peer


@dataclass(frozen=True)
class Chunked(Workload):
    entries: int
    size: int
    pattern: str
    reduce: str  # or "count"
    row: tuple[int, ...] = ()

    libraries = ("dask",)
    needs = ("dask",)

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        drawn = {"index": inputs.index(self.pattern, self.entries, self.size)}
        if self.reduce != "count":
            drawn["src"] = inputs.values((self.entries, *self.row), "float32")
        return drawn

    def expected(self, a: Operands) -> list[Expected]:
        if self.reduce == "count":
            return [scattered(a.index, np.ones_like, (self.size,), "int64")]
        return [scattered(a.index, a.src.__getitem__, (self.size, *self.row), "float32", self.reduce)]

    def moved_bytes(self, a: Operands) -> int:
        return a.index.nbytes + (0 if self.reduce == "count" else a.src.nbytes)

    def keyfold(self, a: Operands) -> Call:
        if self.reduce == "count":
            return _computing(lambda: kf.bincount(a.index, length=self.size))
        return _computing(lambda: kf.aggregate(a.src, a.index, self.reduce, size=self.size))


def _computing(build: Call) -> Call:
    return lambda: build().compute(scheduler="threads", num_workers=kf.get_num_threads())


@peer(Chunked, "dask.array.bincount", "dask")
def _dask_bincount(w: Chunked, a: Operands) -> Call | None:
    def table(weights: Any = None) -> Any:
        return a.xp.bincount(a.index, weights, minlength=w.size)

    if w.row or w.reduce == "amax":
        return None
    if w.reduce == "mean":
        return _computing(lambda: table(a.src) / a.xp.maximum(table(), 1))
    return _computing(lambda: table(getattr(a, "src", None)))


def _flox(engine: str, w: Chunked, a: Operands) -> Call:
    import pandas  # type: ignore[import-untyped]
    from flox import groupby_reduce

    # A RangeIndex tells flox that the keys need no factorising. It reduces along the last axis.
    options: dict[str, Any] = {
        "expected_groups": pandas.RangeIndex(w.size),
        "fill_value": 0,
        "engine": engine,
    }
    options |= {"func": w.reduce.removeprefix("a"), "method": "map-reduce"}
    return _computing(lambda: groupby_reduce(getattr(a, "src", a.index).T, a.index, **options)[0].T)


@peer(Chunked, "flox (numpy)", "dask", needs="flox")
def _flox_numpy(w: Chunked, a: Operands) -> Call:
    return _flox("numpy", w, a)


@peer(Chunked, "flox (numba)", "dask", needs="flox", compiles=True)
def _flox_numba(w: Chunked, a: Operands) -> Call:
    return _flox("numba", w, a)
