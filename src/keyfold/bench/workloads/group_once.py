"""A call that is given a `Groups`, beside the same call on the plain index."""

import importlib
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

import keyfold as kf
from keyfold.bench.expected import Expected, close_to
from keyfold.bench.inputs import Inputs
from keyfold.bench.settings import Cases, Settings
from keyfold.bench.workload import Call, Operands, Workload, peer


@dataclass(frozen=True)
class GroupedOnce(Workload):
    maker: str  # "group" or "group_by", which is not timed
    reduce: str
    entries: int
    size: int
    width: int  # of float32 rows
    pattern: str

    libraries = ("numpy",)
    needs = ("pandas",)

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        """Every group occurs, so that all three kinds of index give the same result."""
        _, index = np.unique(inputs.index(self.pattern, self.entries, self.size), return_inverse=True)
        shape = (self.entries, self.width) if self.width > 1 else (self.entries,)
        return {"src": inputs.values(shape, "float32"), "index": index}

    def expected(self, a: Operands) -> list[Expected]:
        groups = importlib.import_module("pandas").DataFrame(a.src.astype(float)).groupby(a.index)
        value = groups.std(ddof=0) if self.reduce == "std" else groups.agg(self.reduce)
        value = value.to_numpy().reshape(-1, *a.src.shape[1:])
        return [close_to(value, 1e-5, np.abs(a.src).max())]

    def keyfold(self, a: Operands) -> Call:
        groups = getattr(kf, self.maker)(a.index)
        return lambda: kf.aggregate(a.src, groups, self.reduce)


@peer(GroupedOnce, "plain index", "numpy", compiles=True)
def _plain(w: GroupedOnce, a: Operands) -> Call:
    size = int(a.index.max()) + 1
    return lambda: kf.aggregate(a.src, a.index, w.reduce, size=size)


def cases(s: Settings) -> Cases:
    if not s.on_host:
        return
    shapes = {
        "mean, 100 groups": ("mean", 100, 1, "uniform"),
        "std, 100000 groups": ("std", 100_000, 1, "uniform"),
        "median, 1000 groups": ("median", 1000, 1, "uniform"),
        "mean, 4 columns, 100 groups": ("mean", 100, 4, "uniform"),
        "max, 4 columns, 100000 groups zipf": ("max", 100_000, 4, "zipf"),
        "mean, 16 columns, 100 groups": ("mean", 100, 16, "uniform"),
        "mean, 64 columns, 10000 groups": ("mean", 10_000, 64, "uniform"),
    }
    for (name, (reduce, size, width, pattern)), maker in itertools.product(
        shapes.items(), ("group", "group_by")
    ):
        entries = s.entries(min(1_000_000, 16_000_000 // width))
        size = s.scaled(size) if size > 1000 else s.moved(size)
        yield f"{maker}, {name}", GroupedOnce(maker, reduce, entries, size, width, pattern)
