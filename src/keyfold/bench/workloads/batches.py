"""Rows that arrive in batches, and are reduced as they come."""

from dataclasses import dataclass
from typing import Any

import keyfold as kf
from keyfold.bench.expected import Expected, scattered
from keyfold.bench.inputs import Inputs
from keyfold.bench.workload import Call, Operands, Workload, peer


@dataclass(frozen=True)
class Batches(Workload):
    entries: int
    row: tuple[int, ...]
    size: int
    batches: int
    is_exact: bool = False

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        index = inputs.index("zipf", self.entries, self.size)
        return {"index": index, "src": inputs.values((self.entries, *self.row), "float32")}

    def expected(self, a: Operands) -> list[Expected]:
        return [scattered(a.index, a.src.__getitem__, (self.size, *self.row), "float32")]

    def moved_bytes(self, a: Operands) -> int:
        return a.index.nbytes + a.src.nbytes + self.size * a.src[0].nbytes

    def split(self, a: Operands) -> list[tuple[Any, Any]]:
        step = -(-self.entries // self.batches)
        return [(a.src[at : at + step], a.index[at : at + step]) for at in range(0, self.entries, step)]

    def keyfold(self, a: Operands) -> Call:
        batches = self.split(a)

        def call() -> Any:
            total = kf.Accumulator(self.size, exact=self.is_exact)
            for src, index in batches:
                total.add(src, index)
            return total.result()

        return call


@peer(Batches, "index_add_", "torch")
def _index_add(w: Batches, a: Operands) -> Call:
    batches = w.split(a)

    def call() -> Any:
        total = a.src.new_zeros(w.size, *w.row)
        for src, index in batches:
            total.index_add_(0, index, src)
        return total

    return call
