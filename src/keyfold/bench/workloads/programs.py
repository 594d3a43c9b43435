"""A training step of an unchanged PyTorch program, with and without `accelerate()`."""

import itertools
import os
import statistics
import warnings
from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

import keyfold as kf
from keyfold.bench.expected import Expected, close_to
from keyfold.bench.inputs import Inputs
from keyfold.bench.results import Figure
from keyfold.bench.settings import Cases, Settings
from keyfold.bench.workload import Call, Operands, Workload, peer

_CLASSES = 16
_HEADS = 4
_PROFILED_STEPS = 3
_ROUTED = {
    "aten::bincount",
    "aten::embedding_dense_backward",
    "aten::_index_put_impl_",
    *(
        f"aten::{name}{twin}"
        for name in ("scatter_add", "scatter_reduce", "index_add", "index_reduce")
        for twin in ("", "_")
    ),
}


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
        """A step, which returns the gradient that has passed through the most scatters."""
        with a.xp.random.fork_rng(devices=[]):
            a.xp.default_generator.manual_seed(0)
            model, loss = self.build(a)
        parameters = list(model.to(a.index.device).parameters())
        optimizer = a.xp.optim.SGD(parameters, lr=1e-3)
        deepest = next(each for each in parameters if each.ndim == 2)

        def step() -> Any:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            return deepest.grad

        return step

    def keyfold_context(self) -> AbstractContextManager:
        return kf.accelerate()

    def expected(self, a: Operands) -> list[Expected]:
        import torch

        tensors = {name: torch.from_numpy(x) for name, x in vars(a).items() if isinstance(x, np.ndarray)}
        gradient = self.keyfold(Operands(xp=torch, **tensors))().numpy()
        return [close_to(gradient, 5e-3, np.abs(gradient).max())]  # a rounding may tip a ReLU

    def figures(self, call: Call, device: str) -> list[Figure]:
        seconds = statistics.median(_routed_seconds(call, device) for _ in range(_PROFILED_STEPS))
        return [Figure("routed operators", seconds, "s")] if seconds else []


def _routed_seconds(step: Call, device: str) -> float:
    """The profiler's total for the outermost calls of the operators that `accelerate()` routes."""
    from torch.profiler import profile

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop

    def is_nested(event: Any) -> bool:
        parent = event.cpu_parent
        return parent is not None and (parent.name in _ROUTED or is_nested(parent))

    with warnings.catch_warnings(action="ignore"), profile() as profiler:
        step()
    events = [event for event in profiler.events() or () if event.name in _ROUTED and not is_nested(event)]
    return 1e-6 * sum(
        event.cpu_time_total if device == "cpu" else event.device_time_total for event in events
    )


peer(Program, "PyTorch", "torch")(Program.keyfold)


@dataclass(frozen=True)
class GraphNetwork(Program):
    layer: str  # "GCN", "GAT" or "SAGE"

    needs = ("torch", "torch_geometric")

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        ends = [inputs.index("uniform", self.entries, self.size, row=row) for row in (0, 1)]
        features = inputs.values((self.size, self.width), "float32") - 1
        return {"index": np.stack(ends), "x": features, "y": inputs.index("uniform", self.size, _CLASSES)}

    def build(self, a: Operands) -> tuple[Any, Call]:
        import torch_geometric.nn  # type: ignore[import-untyped]

        nn, convolution = a.xp.nn, getattr(torch_geometric.nn, f"{self.layer}Conv")
        heads = {"heads": _HEADS} if self.layer == "GAT" else {}
        each_head = -(-self.width // heads.get("heads", 1))
        first = convolution(self.width, each_head, **heads)
        second = convolution(each_head * heads.get("heads", 1), _CLASSES)
        return nn.ModuleList([first, second]), lambda: nn.functional.cross_entropy(
            second(first(a.x, a.index).relu(), a.index), a.y
        )


class EmbeddingTable(Program):
    needs = ("torch",)

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        index = inputs.index("zipf", self.entries, self.size)
        return {"index": index, "y": inputs.index("uniform", self.entries, _CLASSES)}

    def build(self, a: Operands) -> tuple[Any, Call]:
        nn = a.xp.nn
        model = nn.Sequential(nn.Embedding(self.size, self.width), nn.Linear(self.width, _CLASSES))
        return model, lambda: nn.functional.cross_entropy(model(a.index), a.y)


def cases(s: Settings) -> Cases:
    graphs = {"large": (s.entries(2**19), s.scaled(2**15)), "small": (s.moved(10556), s.moved(2708))}
    for (kind, (edges, nodes)), layer in itertools.product(graphs.items(), ("GCN", "GAT", "SAGE")):
        yield f"{layer}, {kind} graph", GraphNetwork(edges, nodes, s.moved(64), layer)
    yield "embedding table, large", EmbeddingTable(s.entries(2**17), s.scaled(50257), s.moved(256))
    yield "embedding table, small", EmbeddingTable(s.moved(1024), s.moved(1000), s.moved(64))
