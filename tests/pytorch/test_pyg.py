"""PyG's layers under `accelerate()`: what is fused, and that all else stays as PyTorch has it."""

import copy
import functools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch_geometric
from pyg_layers import EDGES, FUSED, LAYERS, NODES, WIDTH, Model, call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex, nn
from torch_geometric.utils import softmax

import keyfold as kf
from keyfold.torch import groupings, recall

FUSION = "PyG's messages, fused"


def outcome(function, leaves):
    out = function()
    if not out.requires_grad:
        return out, ()
    incoming = torch.linspace(-1, 2, out.numel(), dtype=out.dtype).view(out.shape)
    gradients = torch.autograd.grad(out, leaves, incoming, allow_unused=True, materialize_grads=True)
    return out, gradients


def fuses(function, leaves, **tolerance):
    """Whether it does, having checked the result and the gradients against eager's."""
    expected = outcome(function, leaves)
    with kf.accelerate() as report:
        assert_close(outcome(function, leaves), expected, **tolerance)
    return FUSION in report.taken


def graph(dtype=torch.float64, edges=EDGES):
    torch.manual_seed(0)
    x, weights = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((NODES, WIDTH), (edges,)))
    return x, weights, torch.randint(NODES - 2, (2, edges))


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_with_and_without_fusion(name):
    layer, apply, leaves = call(name)
    tolerance = {"atol": 1e-4, "rtol": 1e-4} if name == "MeshCNNConv" else {}  # it computes in float32
    assert fuses(apply, leaves, **tolerance) is (name in FUSED)
    seen = []
    for module in layer.modules():
        if isinstance(module, nn.MessagePassing):
            module.register_message_forward_hook(lambda module, inputs, out: seen.append(type(out)))
    assert not fuses(apply, leaves, **tolerance)
    assert set(seen) <= {torch.Tensor}


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, rows: rows * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


class Base(nn.MessagePassing):
    def forward(self, x, edges, w):
        self.x, self.w = x * 1, w[:, None] * 1
        out = self.propagate(edges, x=self.x, w=self.w)
        self.x.mul_(3)  # eager has saved no part of it
        return out


class Weighted(Base):
    def message(self, x_j, w):
        return w * x_j


class Factors(Base):
    def message(self, x_i, x_j, w):
        gate = torch.cat([x_i, -x_i], 1).sum(1, keepdim=True).sigmoid()
        return torch.mul(0.5 * x_j * gate, w.view(x_j.size(0), 1))


class Heads(Base):
    def message(self, x_j, w):
        heads = x_j.view(-1, 2, WIDTH // 2) * torch.stack([w, w.cos()], 1)
        return heads.reshape(-1, WIDTH)


class CallsAnOp(Base):
    def message(self, x_j, w):
        return pyg_lib.ops.segment_matmul(x_j, w) if w is not None else x_j


pyg_lib = SimpleNamespace(ops=SimpleNamespace(segment_matmul=torch.ops.aten.add))


class WritesToTheFactors(Base):
    def message(self, x_j, w):
        self.x.add_(1)
        out = x_j * w
        if not torch.is_grad_enabled():  # or PyTorch would have saved them
            w.zero_()
        return out


class WritesAfterTheProduct(Base):
    def message(self, x_j, w):
        out = x_j * w.detach()
        x_j.add_(1)
        return out


class WritesUnderAView(Base):
    def message(self, x_j, w):
        out = x_j.view(-1, WIDTH)
        x_j.add_(w)
        return out


class WritesThroughAView(Base):
    def message(self, x_j, w):
        view = x_j.view(-1, 2, 2)
        view *= 2
        return x_j * w


class WeighsEachColumn(Base):
    def message(self, x_j, w):
        return x_j * w.expand(-1, WIDTH).cumsum(1) * x_j


class UsesOperators(Base):
    def message(self, x_j, w):
        return (x_j * (x_j > 0) if w is not None else x_j) * (1 - x_j[:, :1] ** 2 + w / x_j @ x_j.T[:, :1])


class ScalesByNumPy(Base):
    def message(self, x_j, w):
        return np.float64(3) * x_j


class HooksTheRows(Base):
    def message(self, x_j, w):
        out = x_j * w
        if x_j.requires_grad:
            x_j.register_hook(torch.zeros_like)
        return out


class Doubler:
    def __mul__(self, other):
        return other * 2 if isinstance(other, torch.Tensor) else other


class MultipliesByAnObject(Base):
    doubler = Doubler()

    def message(self, x_j, w):
        factor = self.doubler
        return factor * x_j


class WeighsTwice(Base):
    def message(self, x_j, w):
        return x_j * w * w


class CallsAFunction(Base):
    def message(self, x_j, w):
        return Twice.apply(x_j) if w is not None else x_j


class Checkpoints(Base):
    def message(self, x_j, w):
        return x_j * checkpoint(torch.sin, x_j, use_reentrant=False).mean(1, keepdim=True)


class KeepsIt(Base):
    def message(self, x_j, w):
        self.kept = out = x_j * w
        assert isinstance(self.kept, torch.Tensor)
        return out


class LooksWithoutGradients(Base):
    def message(self, x_j, w):
        with torch.no_grad():
            scale = x_j.abs().sum(1, keepdim=True)
        return x_j * scale


class Updates(Weighted):
    def update(self, out, x_j):
        return out + Twice.apply(x_j).mean()


class Aggregates(Weighted):
    def aggregate(self, inputs, index):
        return super().aggregate(Twice.apply(inputs), index, dim_size=NODES)


class Propagates(Weighted):
    def propagate(self, edges, **given):
        rows = self._collect({"x_j"}, edges, [None, None], given)["x_j"]
        return self.aggregate(Twice.apply(rows), edges[1], dim_size=NODES)


DEFERRED = (Weighted, Factors, Heads, WritesToTheFactors)
BUILT = (WritesUnderAView, WritesThroughAView, WeighsEachColumn, UsesOperators, CallsAFunction, Checkpoints)
BUILT += (WritesAfterTheProduct, HooksTheRows, MultipliesByAnObject)
BUILT += (CallsAnOp, ScalesByNumPy, KeepsIt, LooksWithoutGradients, Updates, Aggregates, Propagates)


@pytest.mark.parametrize("kind", DEFERRED + BUILT, ids=lambda kind: kind.__name__)
def test_whatever_a_layer_does_with_its_messages(kind):
    x, weights, edges = graph()
    layer = kind()
    assert fuses(lambda: layer(x, edges, weights), [x, weights]) is (kind in DEFERRED)
    assert fuses(torch.no_grad()(lambda: layer(x, edges, weights)), []) is (kind in DEFERRED)


@pytest.mark.parametrize("how", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_each_reduction_with_repeated_edges_and_two_sets_of_nodes(how, flow):
    x, weights, edges = graph()
    weighted, plain = Weighted(how, flow=flow), nn.SimpleConv(how, flow=flow)
    assert fuses(lambda: weighted(x, edges, weights), [x, weights])
    assert fuses(lambda: plain((x, x[1:] * 2), edges), [x])


@pytest.mark.parametrize("how", ["min", "max"])
def test_ties_at_zero_share_the_gradient_as_in_pytorch(how):
    x, weights, edges = graph()
    x, weights = (each.detach().abs().round().requires_grad_() for each in (x, weights))
    sign, weighted, plain = 1 if how == "min" else -1, Weighted(how), nn.SimpleConv(how)
    assert fuses(lambda: plain(x * sign, edges), [x])
    assert fuses(lambda: weighted(x * sign, edges, weights), [x, weights])


@pytest.mark.parametrize(("value", "weight"), [(1e-3, 300), (1e3, 1e-4)])
def test_two_weights_may_have_a_product_out_of_range(value, weight):
    x, weights = torch.full((NODES, WIDTH), value).half(), torch.full((EDGES,), weight).half()
    layer, edges = WeighsTwice("mean"), graph()[2]
    assert fuses(lambda: layer(x, edges, weights), [], rtol=0.03, atol=0)


def test_attention_over_sorted_edges():
    x, _, edges = graph()
    layer = nn.AGNNConv(add_self_loops=False).double()
    edges = EdgeIndex(edges, sparse_size=(NODES, NODES)).sort_by("col").values
    assert fuses(lambda: layer(x, edges), [x])
    with kf.accelerate() as report:
        layer(x, edges)
    assert report.taken["PyG's softmax"] == 1


def test_the_report_says_why_messages_were_built():
    x, weights, edges = graph()
    with kf.accelerate() as report:
        nn.GATConv(WIDTH, 2).double()(x, edges)
        assert not report.handed_back
        for kind in (KeepsIt, Aggregates, Propagates, WritesUnderAView):
            kind()(x, edges, weights)
    assert [name for name, _ in report.handed_back] == ["PyG's messages"] * 4


def test_other_forms_of_features_and_edges():
    x, weights, edges = graph()
    layer = nn.GCNConv(WIDTH, 3, normalize=False).double()
    assert fuses(lambda: layer(torch.stack([x, x.sin()]), edges, weights), [x, weights])
    assert fuses(lambda: layer(x, EdgeIndex(edges), weights), [x, weights])
    assert fuses(lambda: layer(x, edges.T.contiguous().T.int(), weights), [x, weights])
    layer.decomposed_layers = 2
    assert fuses(lambda: layer(x, edges, weights), [x, weights])


@pytest.mark.parametrize("count", [9, EDGES])
def test_a_softmax_may_be_written_to(count):
    _, weights, edges = graph(edges=count)
    assert not fuses(lambda: softmax(weights, edges[1], num_nodes=NODES).mul_(2), [weights])


@pytest.mark.parametrize("how", ["sum", "mean", "max"])
def test_built_messages_are_summed_in_one_call(how):
    x, _, edges = graph(edges=NODES)
    reduction = nn.resolver.aggregation_resolver(how)
    assert not fuses(lambda: reduction(x.T, edges[1], dim_size=NODES, dim=-1), [x])
    with kf.accelerate() as report:
        reduction(x, edges[1], dim_size=NODES)
        assert ("PyG's aggregation" in report.taken) is (how != "max")
        with pytest.raises(ValueError, match="invalid 'dim_size'"):
            reduction(x, edges[1], dim_size=1)
        reduction.register_forward_hook(lambda module, inputs, out: out[:1])
        assert len(reduction(x, edges[1], dim_size=NODES)) == 1


def test_autocast_gives_pytorchs_types():
    x, weights, edges = graph(torch.float32)
    for layer, more in ((nn.GCNConv(WIDTH, 3), [weights.abs()]), (nn.GATConv(WIDTH, 3), [])):
        with torch.autocast("cpu"):
            assert fuses(
                functools.partial(layer, x, edges, *[each.detach() for each in more]), [x], atol=0.1, rtol=0.1
            )


def test_second_derivatives():
    x, _, edges = graph()
    layer = nn.GATConv(WIDTH, 2, heads=2).double()
    assert fuses(lambda: torch.autograd.grad(layer(x, edges).square().sum(), x, create_graph=True)[0], [x])


def test_a_write_through_numpy_is_seen():
    x, _, edges = graph()
    layer = nn.SimpleConv()
    with kf.accelerate():
        before = layer(x, edges)
        edges.numpy()[:, 1] = NODES - 1
        found = outcome(lambda: layer(x, edges), [x])
        (earlier,) = torch.autograd.grad(before.sum(), x)
    assert_close(found, outcome(lambda: layer(x, edges), [x]))
    assert not earlier[-1].any()


def test_groupings_are_reused_and_bounded(monkeypatch):
    monkeypatch.setattr(recall, "MOST_ENTRIES", 5 * EDGES)
    with kf.accelerate():
        with torch.inference_mode():
            indices = [torch.randint(NODES, (EDGES,)) for _ in range(9)]
            made = [groupings.grouped(index, NODES) for index in indices]
        assert groupings.grouped(indices[-1].clone(), NODES) is made[-1]
        assert groupings.grouped(indices[0], NODES) is not made[0]
        assert len(groupings.cache.kept) == groupings.cache.least
    assert not groupings.cache.kept


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("value", [-1, NODES])
def test_errors_are_pygs(row, value):
    x, _, edges = graph()
    edges[row, 7] = value
    with pytest.raises(Exception) as plain:
        nn.SimpleConv()(x, edges)
    with kf.accelerate(), pytest.raises(plain.type) as routed:
        nn.SimpleConv()(x, edges)
    assert str(routed.value) == str(plain.value)


def explained(layer, x, edges):
    mask = torch.linspace(0, 1, EDGES, dtype=x.dtype)
    torch_geometric.explain.algorithm.utils.set_masks(layer, mask, edges)
    return layer(x, edges)


def hooked(layer, x, edges):
    layer.aggr_module.register_forward_pre_hook(lambda module, inputs: (Twice.apply(inputs[0]),))
    return layer(x, edges)


ASIDE = {
    "script": lambda layer, *inputs: torch.jit.script(Model(layer))(*inputs),
    "trace": lambda layer, *inputs: torch.jit.trace(layer, inputs, check_trace=False)(*inputs),
    "compile": lambda layer, *inputs: torch.compile(layer, backend="eager", fullgraph=True)(*inputs),
    "export": lambda layer, *inputs: torch.export.export(layer, inputs).module()(*inputs),
    "vmap": lambda layer, x, edges: torch.vmap(lambda x: layer(x, edges))(torch.stack([x, -x])),
    "explainer": explained,
    "hook": hooked,
    "small graph": lambda layer, x, edges: layer(x, edges[:, :100]),
}


@pytest.mark.parametrize("name", ASIDE)
def test_it_steps_aside(name):
    x, _, edges = graph()
    layer = nn.AGNNConv(add_self_loops=False).double()
    with kf.accelerate() as report:
        found = outcome(lambda: ASIDE[name](copy.deepcopy(layer), x, edges), [x])
    assert FUSION not in report.taken
    assert_close(found, outcome(lambda: ASIDE[name](layer, x, edges), [x]))


def test_a_pyg_that_differs_is_left_alone_and_the_report_says_so(monkeypatch):
    original = nn.MessagePassing._index_select_safe
    monkeypatch.setattr(nn.MessagePassing, "_index_select_safe", lambda self, x, at: original(self, x, at))
    x, _, edges = graph()
    with kf.accelerate() as report:
        nn.SimpleConv()(x, edges)
    assert report.taken == {"scatter_add_": 1}
    assert "PyG's messages" in str(report)


def test_pyg_is_restored_and_layers_still_pickle():
    def parts():
        return dict(vars(nn.MessagePassing)), nn.SumAggregation.__call__, nn.conv.gat_conv.softmax, softmax

    before = parts()
    with kf.accelerate():
        assert all(now != then for now, then in zip(parts(), before, strict=True))
        assert pickle.loads(pickle.dumps(nn.GATConv(2, 2))).heads == 1
    assert parts() == before


def test_half_precision_is_rounded_once():
    ones, edges = torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True), torch.zeros(2, 5000).long()
    with kf.accelerate():
        out = nn.SimpleConv()(ones, edges)
        out.sum().backward()
    assert out.tolist() == ones.grad.tolist() == [[4992, 4992]]


def test_exact_bits_depend_on_neither_the_order_of_edges_nor_the_batch():
    x, weights, edges = graph(torch.float32)
    attention = nn.GATConv(WIDTH, 2, heads=2)
    layer, order, few = Weighted("mean"), torch.randperm(EDGES), edges[1] == 0
    with kf.accelerate(exact=True):
        whole = outcome(lambda: layer(x, edges, weights), [x, weights])
        assert_close(
            outcome(lambda: layer(x, edges[:, order], weights[order]), [x, weights]), whole, rtol=0, atol=0
        )
        assert torch.equal(layer(x, edges[:, few], weights[few])[0], whole[0][0])
        assert torch.equal(attention(x, edges[:, order]), attention(x, edges))
