"""Calls that stand for several steps elsewhere: softmax in groups, `group`, a joint table and `at`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import keyfold as kf
from keyfold.bench.expected import Expected, close_to, scattered
from keyfold.bench.inputs import Inputs
from keyfold.bench.workload import Call, Operands, Workload, peer
from keyfold.bench.workloads.counts import ihist_counter


@dataclass(frozen=True)
class Softmax(Workload):
    edges: int
    heads: int
    nodes: int
    backward: bool = False

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        names = ("src", "incoming")[: 1 + self.backward]
        arrays = {name: inputs.values((self.edges, self.heads), "float32", name) for name in names}
        return arrays | {"index": inputs.index("uniform", self.edges, self.nodes)}

    def expected(self, a: Operands) -> list[Expected]:
        edges = np.flatnonzero(a.index % 16 == a.index[0] % 16)  # whole groups
        keys, powers = a.index[edges], np.exp(a.src[edges].astype(np.float64))

        def totals(terms: np.ndarray) -> np.ndarray:
            return np.stack([np.bincount(keys, head)[keys] for head in terms.T], axis=1)

        shares = powers / totals(powers)
        results = [Expected(a.src.shape, edges, shares, 2e-5 * shares, shares)]
        if self.backward:
            incoming, magnitude = a.incoming[edges], 2 * np.abs(a.incoming).max() * shares
            slopes = shares * (incoming - totals(shares * incoming))
            results.append(Expected(a.src.shape, edges, slopes, 4e-5 * magnitude, magnitude))
        return results

    def moved_bytes(self, a: Operands) -> int:
        return (1 + self.backward) * a.index.nbytes + (2 + 3 * self.backward) * a.src.nbytes

    def keyfold(self, a: Operands) -> Call | None:
        return self.bound(a, lambda src: kf.softmax(src, a.index, size=self.nodes))

    def bound(self, a: Operands, forward: Callable[[Any], Any]) -> Call | None:
        if not self.backward:
            return lambda: forward(a.src)
        if a.xp is np:
            return None
        src = a.src.detach().requires_grad_()

        def call() -> tuple[Any, ...]:
            out = forward(src)
            return out.detach(), *a.xp.autograd.grad(out, src, a.incoming)

        return call


@peer(Softmax, "PyG softmax", "torch", needs="torch_geometric", modes=True)
def _pyg_softmax(w: Softmax, a: Operands) -> Call | None:
    from torch_geometric.utils import softmax  # type: ignore[import-untyped]

    index, nodes = a.index, w.nodes
    return w.bound(a, lambda src: softmax(src, index, num_nodes=nodes))


@dataclass(frozen=True)
class Grouping(Workload):
    entries: int
    size: int

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        description = "uniform", self.entries, self.size
        return {"index": inputs.index(*description), "pos": inputs.order(*description)}

    def expected(self, a: Operands) -> list[Expected]:
        return [close_to(a.pos, 0, 0)]

    def moved_bytes(self, a: Operands) -> int:
        return a.index.nbytes + 4 * (self.entries + self.size)

    def keyfold(self, a: Operands) -> Call:
        return lambda: kf.group(a.index, self.size)._order


@peer(Grouping, "np.argsort", "numpy")
@peer(Grouping, "torch.argsort", "torch")
def _argsort(w: Grouping, a: Operands) -> Call:
    return lambda: a.xp.argsort(a.index, stable=True)


@dataclass(frozen=True)
class JointTable(Workload):
    pixels: int
    classes: int

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        masks = [inputs.index("hot", self.pixels, self.classes, "uint8", row) for row in (0, 1)]
        return {"truth": masks[0], "guess": masks[1]}

    def expected(self, a: Operands) -> list[Expected]:
        keys = a.truth.astype(np.int64) * self.classes + a.guess
        return [scattered(keys, np.ones_like, (self.classes,) * 2, "int64", dim=None)]

    def moved_bytes(self, a: Operands) -> int:
        return 2 * self.pixels + 8 * self.classes**2

    def keyfold(self, a: Operands) -> Call:
        return lambda: kf.bincount((a.truth, a.guess), length=(self.classes,) * 2)


def _joint_keys(w: JointTable, a: Operands) -> np.ndarray:
    keys = np.multiply(a.truth, w.classes, dtype=np.uint16)
    return np.add(keys, a.guess, out=keys)


@peer(JointTable, "np.bincount", "numpy", group="NumPy")
def _numpy_table(w: JointTable, a: Operands) -> Call:
    return lambda: np.bincount(_joint_keys(w, a), minlength=w.classes**2).reshape(w.classes, -1)


@peer(JointTable, "ihist", "numpy", needs="ihist")
def _ihist_table(w: JointTable, a: Operands) -> Call:
    count = ihist_counter(w.classes**2)
    return lambda: count(_joint_keys(w, a)).reshape(w.classes, -1)


@peer(JointTable, "torch.bincount", "torch", modes=True)
def _torch_table(w: JointTable, a: Operands) -> Call:
    truth, guess, classes = a.truth, a.guess, w.classes
    return lambda: truth.short().mul_(classes).add_(guess).bincount(minlength=classes**2).view(classes, -1)


@dataclass(frozen=True)
class GridAt(Workload):
    points: int
    side: int

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        y, x = (inputs.index("uniform", self.points, self.side, row=row) for row in (0, 1))
        values = inputs.values((self.points,), "float32")
        return {"y": y, "x": x, "values": values, "target": inputs.target((self.side,) * 2, "float32")}

    def expected(self, a: Operands) -> list[Expected]:
        keys = a.y * self.side + a.x
        return [scattered(keys, a.values.take, a.target.shape, "float32", dim=None, start="with self")]

    def moved_bytes(self, a: Operands) -> int:
        return a.y.nbytes + a.x.nbytes + a.values.nbytes + 2 * min(a.target.nbytes, a.values.nbytes)

    def keyfold(self, a: Operands) -> Call:
        def call() -> Any:
            kf.at(a.target, (a.y, a.x), a.values)
            return a.target

        return call


@peer(GridAt, "np.add.at", "numpy", group="NumPy")
def _add_at(w: GridAt, a: Operands) -> Call:
    return lambda: np.add.at(a.target, (a.y, a.x), a.values) or a.target  # type: ignore[func-returns-value]


@peer(GridAt, "np.add.at, flat keys", "numpy", group="NumPy")
def _add_at_flat(w: GridAt, a: Operands) -> Call:
    def call() -> np.ndarray:
        keys = a.y * w.side
        keys += a.x
        np.add.at(a.target.reshape(-1), keys, a.values)
        return a.target

    return call


@peer(GridAt, "index_put_", "torch", modes=True)
def _index_put(w: GridAt, a: Operands) -> Call:
    target, where, values = a.target, (a.y, a.x), a.values
    return lambda: target.index_put_(where, values, accumulate=True)


@peer(GridAt, "scatter_add_, flat keys", "torch", modes=True)
def _scatter_add_flat(w: GridAt, a: Operands) -> Call:
    target, y, x, values, side = a.target, a.y, a.x, a.values, w.side
    return lambda: target.view(-1).scatter_add_(0, x.add(y, alpha=side), values).view(side, side)
