"""The stand-in for torch_scatter, against the package itself."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from keyfold.bench.expected import Expected, scattered
from keyfold.bench.inputs import Inputs
from keyfold.bench.workload import Call, Operands, Workload, peer


@dataclass(frozen=True)
class StandIn(Workload):
    function: str  # such as "scatter_max" or "segment_sum_csr"
    entries: int
    row: tuple[int, ...]
    size: int

    libraries = ("torch",)
    needs = ("torch", "torch_scatter")

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        pattern = "sorted" if self.function.startswith("segment") else "uniform"
        index = inputs.index(pattern, self.entries, self.size)
        offsets = np.append(0, np.bincount(index, minlength=self.size).cumsum())
        return {
            "index": index,
            "offsets": offsets,
            "src": inputs.values((self.entries, *self.row), "float32"),
        }

    def expected(self, a: Operands) -> list[Expected]:
        reduce = self.function.split("_")[1].replace("max", "amax")
        return [scattered(a.index, a.src.__getitem__, (self.size, *self.row), "float32", reduce)]

    def moved_bytes(self, a: Operands) -> int:
        index = a.offsets if self.function.endswith("csr") else a.index
        outputs = a.src[0].size * self.size * (12 if "max" in self.function else 4)  # with int64 positions
        return index.nbytes + a.src.nbytes + outputs

    def keyfold(self, a: Operands) -> Call:
        return self.through("keyfold.compat.torch_scatter", a)

    def through(self, module: str, a: Operands) -> Call:
        function = getattr(importlib.import_module(module), self.function)
        if self.function.endswith("csr"):
            arguments: tuple = (a.src, a.offsets)
        elif self.function.endswith("coo"):
            arguments = (a.src, a.index, None, self.size)
        else:
            arguments = (a.src, a.index, 0, None, self.size)
        return (lambda: function(*arguments)[0]) if "max" in self.function else lambda: function(*arguments)


@peer(StandIn, "torch_scatter", "torch")
def _package(w: StandIn, a: Operands) -> Call:
    return w.through("torch_scatter", a)
