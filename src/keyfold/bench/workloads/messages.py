"""Message passing: each edge's source row, weighted, summed at its destination."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import keyfold as kf
from keyfold.bench.expected import Expected, scattered
from keyfold.bench.inputs import Inputs
from keyfold.bench.workload import Call, Operands, Workload, peer

_SAMPLED_EDGES = 4096


@dataclass(frozen=True)
class Messages(Workload):
    edges: int
    nodes: int
    width: int
    pattern: str = "uniform"  # of the destinations; with "segments" the edges come in their order
    route: str = "index"  # or "Groups" or "segments"
    gradients: tuple[str, ...] = ()  # of "src", and perhaps "weights"
    weighted: bool = True

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        drawn = {
            "index": inputs.index(self.pattern, self.edges, self.nodes),
            "gather": inputs.index(self.pattern, self.edges, self.nodes, row=0),
            "src": inputs.values((self.nodes, self.width), "float32"),
            "weights": inputs.values((self.edges,), "float32", "weights"),
        }
        if not self.weighted:
            drawn["weights"] = np.ones(self.edges, np.float32)
        if self.gradients:
            drawn["incoming"] = inputs.values((self.nodes, self.width), "float32", "incoming")
        if self.route != "index":
            pos = inputs.order(self.pattern, self.edges, self.nodes)
            if self.route == "segments":
                drawn |= {"index": drawn["index"][pos], "gather": drawn["gather"][pos]}
                pos = np.arange(self.edges)
            drawn |= {"pos": pos, "offsets": self._offsets(drawn["index"])}
            if self.gradients:
                back = np.argsort(drawn["gather"], stable=True)
                drawn |= {"back_pos": back, "back_offsets": self._offsets(drawn["gather"])}
        return drawn

    def _offsets(self, keys: np.ndarray) -> np.ndarray:
        return np.append(0, np.bincount(keys, minlength=self.nodes).cumsum())

    def expected(self, a: Operands) -> list[Expected]:
        def summed(rows: np.ndarray, to: np.ndarray, sources: np.ndarray) -> Expected:
            def terms(edges: np.ndarray) -> np.ndarray:
                return rows[sources[edges]] * a.weights[edges, None].astype(np.float64)

            return scattered(to, terms, rows.shape, "float32")

        results = [summed(a.src, a.index, a.gather)]
        if self.gradients:
            results.append(summed(a.incoming, a.gather, a.index))
        if "weights" in self.gradients:
            edges = np.arange(0, self.edges, self.edges // _SAMPLED_EDGES + 1)
            products = a.incoming[a.index[edges]].astype(np.float64) * a.src[a.gather[edges]]
            magnitude = np.abs(products).sum(1)
            results.append(Expected((self.edges,), edges, products.sum(1), 1e-5 * magnitude, magnitude))
        return results

    def moved_bytes(self, a: Operands) -> int:
        indices = a.index.nbytes + a.gather.nbytes if self.route == "index" else 4 * (self.edges + self.nodes)
        one_way = 2 * a.src.nbytes + a.weights.nbytes + indices
        return one_way * (1 + bool(self.gradients)) + ("weights" in self.gradients) * a.weights.nbytes

    def keyfold(self, a: Operands, reduce: str = "sum") -> Call | None:
        index, gather, nodes = a.index, a.gather, self.nodes
        if self.route != "index":
            index = kf.segments(a.offsets) if self.route == "segments" else kf.group(index, nodes)
            gather = kf.group(gather, nodes)
        return self.with_backward(
            a,
            lambda src, weights: kf.aggregate(
                src, index, reduce, size=nodes, gather=gather, weights=weights if self.weighted else None
            ),
        )

    def with_backward(self, a: Operands, forward: Callable[[Any, Any], Any]) -> Call | None:
        src, weights = a.src, a.weights
        if not self.gradients:
            return lambda: forward(src, weights)
        if a.xp is np:
            return None
        src = src.detach().requires_grad_()
        weights = weights.detach().requires_grad_("weights" in self.gradients)
        leaves, grad, incoming = (src, weights)[: len(self.gradients)], a.xp.autograd.grad, a.incoming

        def call() -> tuple[Any, ...]:
            out = forward(src, weights)
            return out.detach(), *grad(out, leaves, incoming)

        return call


def _eager(w: Messages, a: Operands, reduce: Callable[[Any, Any], Any]) -> Call | None:
    """Groups are of no use to it, so it runs beside them only in the case that has no plain twin."""
    if w.route != "index" and "weights" not in w.gradients:
        return None
    gather, zeros_like = a.gather, a.xp.zeros_like
    return w.with_backward(a, lambda src, weights: reduce(zeros_like(src), _messages(src, gather, weights)))


def _messages(src: Any, gather: Any, weights: Any) -> Any:
    rows = src.index_select(0, gather)
    return rows * weights[:, None] if weights.requires_grad else rows.mul_(weights[:, None])


@peer(Messages, "gather, index_add_", "torch", group="eager", modes=True)
def _eager_index_add(w: Messages, a: Operands) -> Call | None:
    index = a.index
    return _eager(w, a, lambda out, messages: out.index_add_(0, index, messages))


@peer(Messages, "gather, scatter_add_", "torch", group="eager", modes=True, devices=("cuda", "npu"))
def _eager_scatter_add(w: Messages, a: Operands) -> Call | None:
    """On the CPU, `index_add_` runs this same kernel."""
    index = a.index[:, None].expand(-1, w.width)
    return _eager(w, a, lambda out, messages: out.scatter_add_(0, index, messages))


Product = Callable[[Any, Any], Any]  # of a matrix's values and dense rows


def _by_matrix(w: Messages, a: Operands, prepare: Callable[[Any, Any], Product]) -> Call | None:
    """A product with the adjacency matrix and, for the gradient, with its transpose, prepared as well.

    Autograd would sort the edges on every call. Constant weights are put in order beforehand too.
    """
    if w.route == "index" or (a.xp is np and "weights" in w.gradients):
        return None
    learned, weights = "weights" in w.gradients, a.weights

    def multiplier(offsets: Any, pos: Any, columns: Any, rows: Any) -> Call:
        product = prepare(*(a.xp.asarray(each, dtype=a.xp.int32) for each in (offsets, columns[pos])))
        if learned:
            return lambda: product(weights.index_select(0, pos), rows)
        values = weights[pos]
        return lambda: product(values, rows)

    forward = multiplier(a.offsets, a.pos, a.gather, a.src)
    if not w.gradients:
        return forward
    backward = multiplier(a.back_offsets, a.back_pos, a.index, a.incoming)
    if not learned:
        return lambda: (forward(), backward())
    torch, incoming, columns, rank = a.xp, a.incoming, a.src.T, a.pos.argsort()
    pattern = torch.sparse_csr_tensor(a.offsets, a.gather[a.pos], torch.zeros_like(weights), (w.nodes,) * 2)
    dots = torch.sparse.sampled_addmm
    return lambda: (forward(), backward(), dots(pattern, incoming, columns).values().index_select(0, rank))


@peer(Messages, "embedding_bag", "torch", group="prepared")
def _embedding_bag(w: Messages, a: Operands) -> Call | None:
    bag = a.xp.nn.functional.embedding_bag

    def prepare(offsets: Any, columns: Any) -> Product:
        return lambda values, rows: bag(
            columns,
            rows,
            offsets,
            mode="sum",
            per_sample_weights=values if w.weighted else None,
            include_last_offset=True,
        )

    return _by_matrix(w, a, prepare)


@peer(Messages, "torch.sparse CSR", "torch", group="prepared", devices=("cpu", "cuda"))
def _torch_csr(w: Messages, a: Operands) -> Call | None:
    def prepare(offsets: Any, columns: Any) -> Product:
        return lambda values, rows: a.xp.sparse_csr_tensor(offsets, columns, values, (w.nodes,) * 2) @ rows

    return _by_matrix(w, a, prepare)


@peer(Messages, "SciPy CSR", "numpy", group="prepared", needs="scipy")
def _scipy_csr(w: Messages, a: Operands) -> Call | None:
    from scipy.sparse import csr_array  # type: ignore[import-untyped]

    def prepare(offsets: Any, columns: Any) -> Product:
        return lambda values, rows: csr_array((values, columns, offsets), (w.nodes,) * 2) @ rows

    return _by_matrix(w, a, prepare)


@dataclass(frozen=True)
class HeadMessages(Workload):
    """Each edge has a weight for each head, as in attention."""

    edges: int
    nodes: int
    heads: int
    width: int

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        return {
            "index": inputs.index("degrees", self.edges, self.nodes),
            "gather": inputs.index("degrees", self.edges, self.nodes, row=0),
            "src": inputs.values((self.nodes, self.heads, self.width), "float32"),
            "weights": inputs.values((self.edges, self.heads), "float32", "weights"),
        }

    def expected(self, a: Operands) -> list[Expected]:
        def terms(edges: np.ndarray) -> np.ndarray:
            return a.src[a.gather[edges]] * a.weights[edges, :, None].astype(np.float64)

        return [scattered(a.index, terms, a.src.shape, "float32")]

    def moved_bytes(self, a: Operands) -> int:
        return 2 * a.src.nbytes + a.weights.nbytes + a.index.nbytes + a.gather.nbytes

    def keyfold(self, a: Operands) -> Call:
        return lambda: kf.aggregate(a.src, a.index, size=self.nodes, gather=a.gather, weights=a.weights)


@peer(HeadMessages, "gather, index_add_", "torch", group="eager", modes=True)
def _eager_heads(w: HeadMessages, a: Operands) -> Call:
    def call() -> Any:
        messages = a.src.index_select(0, a.gather).mul_(a.weights[..., None]).flatten(1)
        return a.xp.zeros_like(a.src).flatten(1).index_add_(0, a.index, messages).view_as(a.src)

    return call
