"""The custom ops, `torch.compile` and `torch.export`."""

import io
import subprocess
import sys

import pytest
import torch
from calls import CALLS, GATHER, INDEX, exhaustive, named, some, with_gradients
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import keyfold as kf
from keyfold.torch import schemas


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True, "dynamic": True, **options})


SPREAD = (
    "index_reduce_-amax-True",
    "at-sum",
    "messages-amax",
    "scatter_add-part",
    "segments",
    "log_softmax",
    "bincount-joint",
)


@pytest.mark.parametrize("call", some(CALLS, *SPREAD))
def test_whole_graph(call):
    inputs = call.inputs()
    assert_close(with_gradients(compiled(call.function), inputs), with_gradients(call.function, inputs))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "keyfold":
            self.calls.setdefault(op._opname, (op, args))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", schemas.SCHEMAS)
def test_opcheck(name):
    with Recorder() as recorder:
        for call in named("groups", "arg", "index_reduce_-amax-True", "log_softmax", "bincount-joint"):
            with_gradients(call.function, call.inputs())
        kf.cumsum(torch.ones(3).double(), torch.tensor([0, 1, 0]))
    if name == "scatter_backward":  # only a compiler calls it
        op, args = recorder.calls["scatter"]
        args = (torch.ones(5, 2).double(), None, [False, True, True], *args[1:-5], "amax", *args[-4:])
        op = torch.ops.keyfold.scatter_backward.default
    else:
        op, args = recorder.calls[name]
    differentiable = name not in ("scatter_", "scatter_backward")  # opcheck would write to a leaf

    def prepared(each):
        is_data = isinstance(each, torch.Tensor) and each.is_floating_point()
        return each.detach().clone().requires_grad_(differentiable) if is_data else each

    assert set(torch.library.opcheck(op, tuple(map(prepared, args))).values()) == {"SUCCESS"}


def layer(x, weights, index, gather):
    attention = kf.softmax(weights, index, size=x.shape[0])
    pooled = kf.aggregate(x, index, "amax", size=x.shape[0], gather=gather, weights=attention)
    kf.index_reduce_(pooled, 0, index, kf.take(x, gather), "mean", include_self=False)
    return pooled + kf.aggregate(x, index, size=x.shape[0], gather=gather, weights=attention)


def graph(nodes, edges, width):
    torch.manual_seed(edges)
    data = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((nodes, width), (edges,))
    ]
    return data, [torch.randint(nodes, (edges,)) for _ in range(2)]


def on_graph(function, *sizes):
    data, indices = graph(*sizes)
    return with_gradients(lambda *data: function(*data, *indices), data)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=exhaustive)])
def test_other_lengths_need_no_recompilation(backend):
    function = compiled(layer, backend)
    assert_close(on_graph(function, 5, 12, 3), on_graph(layer, 5, 12, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(on_graph(function, 9, 40, 6), on_graph(layer, 9, 40, 6))


def test_groups_as_an_argument_and_as_a_result():
    def function(src, index, groups):
        return kf.aggregate(src, groups, "mean"), kf.group(index, 5)

    src = torch.arange(6.0)
    for groups in (kf.group(INDEX), kf.segments(torch.tensor([0, 2, 6]))):
        out, made = compiled(function)(src, INDEX, groups)
        assert_close(out, kf.aggregate(src, groups, "mean"))
        assert made.pos.tolist() == [1, 5, 0, 2, 4, 3]


def test_inductor_with_bad_indices_expanded_inputs_and_writes():
    @torch.compile(fullgraph=True)
    def function(row, target, index, src):
        kf.index_add_(target, 0, index, src)
        return kf.index_add(row.expand(3, 2), 0, index, src), kf.aggregate(src, index), kf.bincount(index)

    row, target, src = torch.zeros(2), torch.zeros(3, 2), torch.ones(1, 2)
    found = function(row, target, torch.tensor([1]), src)
    assert [each.tolist() for each in found] == [[[0, 0], [1, 1], [0, 0]], [[0, 0], [1, 1]], [0, 1]]
    with pytest.raises((IndexError, ValueError), match=r"\[0\] = -1"):
        function(row, target, torch.tensor([-1]), src)
    assert target.tolist() == [[0, 0], [1, 1], [0, 0]]
    assert target._version > 0


def test_a_graph_may_break_around_a_call():
    def function(src, size):
        return kf.aggregate(src * 2, INDEX, size=size) + 1

    src = torch.ones(6)
    assert_close(compiled(function, fullgraph=False)(src, None), function(src, None))
    with pytest.raises(ValueError, match="size must not be negative"):
        compiled(function, fullgraph=False)(src, -1)
    assert_close(compiled(function, fullgraph=False)(src, 5), function(src, 5))


def test_transforms_inside_a_compiled_function():
    def function(x):
        return torch.func.vmap(torch.func.grad(lambda x: kf.aggregate(x, INDEX, "amax", size=5).sin().sum()))(
            x
        )

    x = torch.linspace(0, 1, 12, dtype=torch.float64).view(2, 6)
    assert_close(compiled(function, dynamic=False)(x), function(x))


def test_compiling_as_the_first_call_of_a_process():
    program = """
import keyfold as kf, torch
src = torch.ones(3, requires_grad=True)
pool = lambda src, index: kf.aggregate(src, index, "mean", size=2)
function = torch.compile(pool, backend="aot_eager", fullgraph=True, dynamic=True)
function(src, torch.tensor([0, 1, 1])).sum().backward()
with torch.compiler.set_stance("fail_on_recompile"):
    kf.aggregate(src, [0, 1, 1])
    function(src, torch.tensor([1, 1, 1]))
print(src.grad.tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[1.0, 0.5, 0.5]"


class Layer(torch.nn.Module):
    def forward(self, x, weights, index, gather):
        return layer(x, weights, index, gather)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    data, indices = graph(5, 12, 3)
    nodes, edges = {0: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        Layer(), (*data, *indices), dynamic_shapes=(nodes, edges, edges, edges), strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    for each in (torch.export.load(file), program.run_decompositions()):
        data, indices = graph(9, 40, 3)
        with torch.no_grad():
            assert_close(each.module()(*data, *indices), layer(*data, *indices))
    assert_close(on_graph(program.module(), 9, 40, 3), on_graph(layer, 9, 40, 3))


def test_export_of_a_size_that_depends_on_the_data():
    class Pool(torch.nn.Module):
        def forward(self, src, index):
            return kf.aggregate(src, index, "amax"), kf.bincount(index)

    src = torch.arange(6.0)
    assert_close(
        torch.export.export(Pool(), (src, INDEX)).module()(src, GATHER // 2), Pool()(src, GATHER // 2)
    )
