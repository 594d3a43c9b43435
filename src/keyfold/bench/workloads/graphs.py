"""Prepared message passing on graphs like users' own: they fit the cache, and have short, uneven runs."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keyfold.bench.expected import Expected, close_to, scattered
from keyfold.bench.inputs import Inputs
from keyfold.bench.settings import Cases, Settings
from keyfold.bench.workload import Call, Operands, Workload, peer
from keyfold.bench.workloads.messages import Messages


@dataclass(frozen=True)
class CachedMessages(Messages):
    def moved_bytes(self, a: Operands) -> None:  # type: ignore[override]
        """No floor, and so one copy of the inputs, as in a training loop."""


@dataclass(frozen=True)
class Maxima(Workload):
    """The greatest of each node's neighbours, column by column."""

    graph: CachedMessages

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        return self.graph.draw(inputs)

    def expected(self, a: Operands) -> list[Expected]:
        results = [scattered(a.index, lambda edges: a.src[a.gather[edges]], a.src.shape, "float32", "amax")]
        if self.graph.gradients:
            column, nodes = a.src[a.gather, 0], self.graph.nodes
            np.maximum.at(peaks := np.full(nodes, -np.inf), a.index, column)
            ties = column == peaks[a.index]
            shares = ties * a.incoming[a.index, 0] / np.bincount(a.index, ties)[a.index]
            gradient = close_to(
                np.bincount(a.gather, shares, nodes), 1e-5, np.bincount(a.gather, abs(shares), nodes)
            )
            results.append(replace(gradient, shape=a.src.shape, where=(slice(None), 0)))
        return results

    def keyfold(self, a: Operands) -> Call | None:
        return self.graph.keyfold(a, "amax")


@peer(Maxima, "torch.sparse CSR, reduce=", "torch", devices=("cpu",))
def _sparse_maxima(w: Maxima, a: Operands) -> Call | None:
    torch, shape = a.xp, (w.graph.nodes,) * 2
    matrix = torch.sparse_csr_tensor(
        a.offsets.int(), a.gather[a.pos].int(), a.src.new_ones(len(a.pos)), shape
    )
    return w.graph.with_backward(a, lambda src, _: torch.sparse.mm(matrix, src, "amax"))


@peer(Maxima, "embedding_bag", "torch")
def _bag_maxima(w: Maxima, a: Operands) -> Call | None:
    bag, columns, offsets = a.xp.nn.functional.embedding_bag, a.gather[a.pos].int(), a.offsets.int()
    return w.graph.with_backward(
        a, lambda src, _: bag(columns, src, offsets, mode="max", include_last_offset=True)
    )


def on_graph(name: str, edges: int, nodes: int, pattern: str, s: Settings) -> Cases:
    for width, gradients in itertools.product((16, 64, 128), ((), ("src",))):
        graph = CachedMessages(edges, nodes, s.moved(width), pattern, "Groups", gradients)
        passes = "forward and backward" if gradients else "forward"
        yield f"{name} x{width} sum, {passes}", replace(graph, weighted=False)
        yield f"{name} x{width} weighted sum, {passes}", graph
        yield f"{name} x{width} amax, {passes}", Maxima(replace(graph, weighted=False))


def cases(s: Settings) -> Cases:
    yield from on_graph("5000 nodes", s.entries(400_000), s.scaled(5000), "degrees", s)
    yield from on_graph("20000 nodes", s.entries(300_000), s.scaled(20_000), "degrees", s)
