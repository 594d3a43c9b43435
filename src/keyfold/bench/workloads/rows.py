"""Whole rows sent by a 1-D index, which may come sorted or grouped."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import keyfold as kf
from keyfold.bench.expected import Expected, scattered
from keyfold.bench.inputs import Inputs
from keyfold.bench.workload import Call, Operands, Workload


@dataclass(frozen=True)
class Rows(Workload):
    """A sum is added to a target, in place or in a copy, or is new; any other reduction is new."""

    entries: int
    row: tuple[int, ...]
    size: int
    pattern: str = "uniform"
    dtype: str = "float32"
    reduce: str = "sum"
    result: str = "in place"  # or "copy" or "new"
    route: str = "index"  # or "sorted", "pos" (sorted, with pos) or "Groups"
    index_type: str = "int64"
    dim: int = 0
    layout: str = "dense"  # or "transposed", "every other row" or "every other column"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_with(self.size)

    def shape_with(self, length: int) -> tuple[int, ...]:
        return (*self.row[: self.dim], length, *self.row[self.dim :])

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        role = "factors" if self.reduce == "prod" else "src"
        index = inputs.index(self.pattern, self.entries, self.size, self.index_type)
        src = laid_out(
            lambda shape: inputs.values(shape, self.dtype, role), self.shape_with(self.entries), self.layout
        )
        drawn = {"index": index, "src": src}
        if self.result != "new":
            drawn["target"] = laid_out(
                lambda shape: inputs.target(shape, self.dtype), self.shape, self.layout
            )
        if self.route != "index":
            pos = inputs.order(self.pattern, self.entries, self.size)
            counts = np.bincount(index, minlength=self.size)
            drawn |= {"pos": pos, "sorted_index": index[pos], "offsets": np.append(0, counts.cumsum())}
            if self.route == "sorted":
                drawn |= {"index": drawn["sorted_index"], "pos": np.arange(self.entries)}
        return drawn

    def expected(self, a: Operands) -> list[Expected]:
        rows = np.moveaxis(a.src, self.dim, 0)
        start = "fresh" if self.result == "new" else "with self"
        return [
            scattered(
                a.index, rows.__getitem__, self.shape, self.dtype, self.reduce, dim=self.dim, start=start
            )
        ]

    def moved_bytes(self, a: Operands) -> int:
        if self.result == "in place":
            outputs = 2 * distinct(a.index, self.size)
        else:
            outputs = self.size * (2 if self.result == "copy" else 1)
        if self.route == "Groups":  # 32-bit positions and offsets are the least that describes the groups
            indices = 4 * (self.entries + self.size)
        else:
            indices = a.index.nbytes + (a.pos.nbytes if self.route == "pos" else 0)
        return a.src.nbytes + indices + outputs * math.prod(self.row) * a.src.itemsize

    def keyfold(self, a: Operands) -> Call:
        src, index, dim, invalid, exact = a.src, a.index, self.dim, a.invalid, self.exact
        if self.route == "Groups":
            index = kf.group(index, self.size)
        if self.result == "new":
            reduce, size = self.reduce, self.size
            return lambda: kf.aggregate(src, index, reduce, size=size, dim=dim, exact=exact, invalid=invalid)
        target, in_place = a.target, self.result == "in place"
        if self.route in ("sorted", "pos"):
            keys, pos = a.sorted_index, a.pos if self.route == "pos" else None
            add_sorted = kf.scatter_add_with_sorted_ if in_place else kf.scatter_add_with_sorted
            return lambda: add_sorted(target, src, keys, pos, exact=exact, invalid=invalid)
        add = kf.index_add_ if in_place else kf.index_add
        return lambda: add(target, dim, index, src, exact=exact, invalid=invalid)


class SmallRows(Rows):
    reports_host_time = True


class AlternatingRows(Rows):
    """Each call follows a parallel PyTorch operator, whose threads are still spinning."""

    needs = ("torch",)

    def before_call(self, a: Operands) -> None:
        import torch

        torch.ones(1 << 18).sum()


def laid_out(make: Any, shape: tuple[int, ...], layout: str) -> np.ndarray:
    """A view with the shape, of a dense array from `make`."""
    if layout == "transposed":
        return make(shape[::-1]).T
    if layout == "every other row":
        return make((2 * shape[0], *shape[1:]))[::2]
    if layout == "every other column":
        return make((*shape[:-1], 2 * shape[-1]))[..., ::2]
    return make(shape)


def distinct(keys: np.ndarray, size: int) -> int:
    seen = np.zeros(size, bool)
    seen[keys] = True
    return int(np.count_nonzero(seen))
