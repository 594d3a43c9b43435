"""Calls of any size with new lengths each time, beside the call of the same library that they replace."""

import importlib
import random
from dataclasses import dataclass
from typing import Any

import numpy as np

import keyfold as kf
from keyfold.bench.expected import Expected, close_to
from keyfold.bench.inputs import Inputs
from keyfold.bench.workload import Call, Operands, Workload, peer

# The width of a row, keyfold's call, and the library's. There are eight entries for each of `n` outputs.
CALLS = {
    "numpy": {
        "bincount": ((), "kf.bincount(index)", "xp.bincount(index)"),
        "aggregate": ((), "kf.aggregate(src, index, size=n)", "xp.bincount(index, src, n)"),
        "add.at": ((), "kf.at(target, index, src) or target", "xp.add.at(target, index, src) or target"),
        "maximum.at": (
            (),
            "kf.at(target, index, src, 'amax') or target",
            "xp.maximum.at(target, index, src) or target",
        ),
        "take of rows": ((16,), "kf.take(table, index)", "table.take(index, 0)"),
    },
    "torch": {
        "bincount": ((), "kf.bincount(index)", "xp.bincount(index)"),
        "scatter_add_": ((), "kf.scatter_add_(target, 0, index, src)", "target.scatter_add_(0, index, src)"),
        "index_add_": ((16,), "kf.index_add_(target, 0, index, src)", "target.index_add_(0, index, src)"),
        "aggregate": (
            (64,),
            "kf.aggregate(src, index, size=n)",
            "xp.zeros_like(table).index_add_(0, index, src)",
        ),
        "take of rows": ((16,), "kf.take(table, index)", "table.index_select(0, index)"),
        "aggregate and backward": (
            (16,),
            "xp.autograd.grad(kf.aggregate(leaf, index, size=n), leaf, table)",
            "xp.autograd.grad(xp.zeros_like(table).index_add_(0, index, leaf), leaf, table)",
        ),
    },
}


@dataclass(frozen=True)
class Everyday(Workload):
    library: str
    name: str
    entries: int

    @property
    def libraries(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.library,)

    @property
    def copies(self) -> int:  # type: ignore[override]
        return max(min(2**20 // self.entries, 64), 2)

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        entries = round(self.entries * random.Random(inputs.copy).uniform(0.75, 1.25))
        row, size = CALLS[self.library][self.name][0], entries // 8 + 1
        dtype = "float32" if row or self.library == "torch" else "float64"
        shapes = {"src": (entries, *row), "table": (size, *row), "target": (size, *row)}
        arrays = {name: inputs.values(shape, dtype, name) for name, shape in shapes.items()}
        return arrays | {"index": inputs.index("uniform", entries, size)}

    def expected(self, a: Operands) -> list[Expected]:
        xp = importlib.import_module(self.library)
        wide = {name: xp.asarray(getattr(a, name).astype(float)) for name in ("src", "table", "target")}
        self.reset(own := Operands(xp=xp, index=xp.asarray(a.index), **wide))
        result = self.bound(own, 2)()
        return [close_to(np.asarray(result[0] if type(result) is tuple else result), 1e-5, 100)]

    def keyfold(self, a: Operands) -> Call:
        return self.bound(a, 1)

    def bound(self, a: Operands, column: int) -> Call:
        leaf = a.src.detach().requires_grad_() if self.library == "torch" else None
        names = vars(a) | {"kf": kf, "n": len(a.table), "leaf": leaf}
        return eval(f"lambda: {CALLS[self.library][self.name][column]}", names)


@peer(Everyday, "NumPy", "numpy")
@peer(Everyday, "PyTorch", "torch")
def _own_call(w: Everyday, a: Operands) -> Call | None:
    return w.bound(a, 2) if a.xp.__name__ == w.library else None
