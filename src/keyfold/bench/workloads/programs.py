"""A training step of an unchanged PyTorch program, with and without `accelerate()`."""

import itertools
import os
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

import keyfold as kf
from keyfold.bench.expected import Expected, close_to
from keyfold.bench.inputs import Inputs
from keyfold.bench.results import Figure
from keyfold.bench.settings import Cases, Settings
from keyfold.bench.workload import Call, Operands, Workload, peer

_CLASSES = 16
_HEADS = 4
_FEW_EDGES = 1000  # beside which only eager PyTorch is a peer
_steps: WeakValueDictionary["Program", Call] = WeakValueDictionary()


@dataclass(frozen=True)
class Program(Workload):
    entries: int  # edges or tokens
    size: int  # nodes or words
    width: int

    libraries = ("torch",)

    @abstractmethod
    def build(self, a: Operands) -> tuple[Any, Call]:
        """The model, and a function that gives its loss."""

    def keyfold(self, a: Operands) -> Call:
        _steps[self] = step = self.step(a)
        return step

    def step(self, a: Operands, prepare: Callable[[Call], Call] = lambda loss: loss) -> Call:
        """A step, which returns the gradient that has passed through the most scatters."""
        with a.xp.random.fork_rng(devices=[]):
            a.xp.default_generator.manual_seed(0)
            model, loss = self.build(a)
        parameters, loss = list(model.to(a.y.device).parameters()), prepare(loss)
        optimizer = a.xp.optim.SGD(parameters, lr=1e-3)
        deepest = next(each for each in parameters if each.ndim == 2)

        def step() -> Any:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            return deepest.grad

        return step

    def compiled_step(self, a: Operands) -> Call:
        a.xp.compiler.reset()  # past its limit of recompilations it would run eagerly
        return self.step(a, lambda loss: a.xp.compile(loss, dynamic=False))

    @contextmanager
    def keyfold_context(self) -> Iterator[None]:
        """Each turn starts keyfold afresh, as no program does, so an untimed step sorts the graph."""
        with kf.accelerate():
            if step := _steps.get(self):
                step()
            yield

    def expected(self, a: Operands) -> list[Expected]:
        import torch

        tensors = {name: torch.from_numpy(x) for name, x in vars(a).items() if isinstance(x, np.ndarray)}
        gradient = self.step(Operands(xp=torch, **tensors))().numpy()
        return [close_to(gradient, 5e-3, np.abs(gradient).max())]  # a rounding may tip a ReLU

    def figures(self, call: Call, device: str) -> list[Figure]:
        return [Figure("peak memory", _peak_bytes(call, device), "B")]


def _peak_bytes(step: Call, device: str) -> int:
    """Of the tensors that a step makes, as PyTorch's profiler sees them; so not of a kept grouping."""
    from torch.profiler import profile

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with warnings.catch_warnings(action="ignore"), profile(profile_memory=True) as profiler:
        step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    on_device = (event for event in events if (event.device_type().name == "CPU") is (device == "cpu"))
    return max(itertools.accumulate((event.nbytes() for event in on_device), initial=0))


class OnGraph(Program):
    def draw(self, inputs: Inputs) -> dict[str, Any]:
        """With no loop and no edge twice, so that a sparse matrix is the same graph."""
        ends = np.stack([inputs.index("uniform", self.entries, self.size, row=row) for row in (0, 1)])
        firsts = np.sort(np.unique(ends[0].astype(np.int64) * self.size + ends[1], return_index=True)[1])
        index = np.ascontiguousarray(ends[:, firsts[ends[0, firsts] != ends[1, firsts]]])
        features = inputs.values((self.size, self.width), "float32") - 1
        return {"index": index, "x": features, "y": inputs.index("uniform", self.size, _CLASSES)}


@dataclass(frozen=True)
class GraphNetwork(OnGraph):
    layer: str  # "GCN", "SAGE", "GIN" or "GAT"

    needs = ("torch", "torch_geometric")

    def build(self, a: Operands) -> tuple[Any, Call]:
        import torch_geometric.nn  # type: ignore[import-untyped]

        nn, kind = a.xp.nn, getattr(torch_geometric.nn, f"{self.layer}Conv")

        def convolution(before: int, after: int, **options: int) -> Any:
            return kind(nn.Linear(before, after)) if self.layer == "GIN" else kind(before, after, **options)

        heads = {"heads": _HEADS} if self.layer == "GAT" else {}
        each_head = -(-self.width // heads.get("heads", 1))
        first = convolution(self.width, each_head, **heads)
        second = convolution(each_head * heads.get("heads", 1), _CLASSES)
        return nn.ModuleList([first, second]), lambda: nn.functional.cross_entropy(
            second(first(a.x, a.index).relu(), a.index), a.y
        )


class HandWritten(OnGraph):
    """Two layers of weighted messages in PyTorch's own operators. keyfold runs them compiled."""

    needs = ("torch",)

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        drawn = super().draw(inputs)
        weights = inputs.values(drawn["index"].shape[1:], "float32", "weights")
        return drawn | {"weights": weights * np.float32(self.size / self.entries)}

    def keyfold(self, a: Operands) -> Call:
        _steps[self] = step = self.compiled_step(a)
        return step

    def build(self, a: Operands) -> tuple[Any, Call]:
        nn, (senders, receivers), matrix = a.xp.nn, a.index, getattr(a, "matrix", None)
        first, second = layers = nn.ModuleList(nn.Linear(self.width, each) for each in (self.width, _CLASSES))

        def passed(rows: Any) -> Any:
            if matrix is not None:
                return matrix @ rows
            return a.xp.zeros_like(rows).index_add(0, receivers, rows[senders] * a.weights[:, None])

        return layers, lambda: nn.functional.cross_entropy(passed(second(passed(first(a.x)).relu())), a.y)


class EmbeddingTable(Program):
    needs = ("torch",)

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        index = inputs.index("zipf", self.entries, self.size)
        return {"index": index, "y": inputs.index("uniform", self.entries, _CLASSES)}

    def build(self, a: Operands) -> tuple[Any, Call]:
        nn = a.xp.nn
        model = nn.Sequential(nn.Embedding(self.size, self.width), nn.Linear(self.width, _CLASSES))
        return model, lambda: nn.functional.cross_entropy(model(a.index), a.y)


peer(EmbeddingTable, "PyTorch", "torch")(Program.step)
peer(OnGraph, "PyTorch", "torch", group="eager")(Program.step)


@peer(GraphNetwork, "PyTorch, CSR", "torch", compiles=True)
def _by_csr(w: GraphNetwork, a: Operands) -> Call | None:
    from torch_geometric.utils import to_torch_csr_tensor  # type: ignore[import-untyped]

    if w.entries < _FEW_EDGES:
        return None
    return w.step(Operands(**{**vars(a), "index": to_torch_csr_tensor(a.index.flip(0), size=w.size)}))


@peer(HandWritten, "PyTorch, CSR", "torch", compiles=True)
def _by_matrix(w: HandWritten, a: Operands) -> Call:
    matrix = a.xp.sparse_coo_tensor(a.index.flip(0), a.weights, (w.size, w.size)).to_sparse_csr()
    return w.step(Operands(**vars(a), matrix=matrix))


@peer(OnGraph, "torch.compile", "torch", devices=("cpu", "cuda"), compiles=True)
def _compiled(w: OnGraph, a: Operands) -> Call | None:
    return w.compiled_step(a) if w.entries >= _FEW_EDGES else None


def cases(s: Settings) -> Cases:
    graphs = {
        "large": (s.entries(400_000), s.scaled(25_000)),
        "small": (s.moved(10556), s.moved(2708)),
        "tiny": (s.moved(120), s.moved(30)),
    }
    for (kind, (edges, nodes)), layer in itertools.product(graphs.items(), ("GCN", "SAGE", "GIN", "GAT")):
        yield f"{layer}, {kind} graph", GraphNetwork(edges, nodes, s.moved(64), layer)
    for kind in ("large", "small") if s.device != "npu" else ():
        yield f"hand-written and compiled, {kind} graph", HandWritten(*graphs[kind], s.moved(64))
    yield "embedding table, large", EmbeddingTable(s.entries(2**17), s.scaled(50257), s.moved(256))
    yield "embedding table, small", EmbeddingTable(s.moved(1024), s.moved(1000), s.moved(64))
