"""What PyG makes of a graph's edges is remembered, and no program can tell."""

import pytest
import torch
from pyg_layers import EDGES, NODES, Model
from torch.testing import assert_close
from torch_geometric import nn, utils
from torch_geometric.nn.conv import gcn_conv

import keyfold as kf
from keyfold.torch import recall
from keyfold.torch.pyg import edges as remembered

CALLS = {
    "loops": lambda edges: utils.remove_self_loops(edges),
    "loops with values": lambda edges: utils.remove_self_loops(edges, edges[0] * 1.0),
    "norm": lambda edges: gcn_conv.gcn_norm(edges),
    "more nodes": lambda edges: gcn_conv.gcn_norm(edges, None, NODES + 5),
    "other flow": lambda edges: gcn_conv.gcn_norm(edges, flow="target_to_source"),
    "no loops": lambda edges: gcn_conv.gcn_norm(edges, add_self_loops=False, dtype=torch.float64),
    "by name": lambda edges: gcn_conv.gcn_norm(edge_index=edges),
}


@pytest.fixture
def edges():
    torch.manual_seed(0)
    return torch.randint(NODES, (2, EDGES))


def test_results_follow_the_arguments_and_any_write(edges):
    changed = edges.clone()
    changed[:, 1] = 3
    expected = [{name: call(each) for name, call in CALLS.items()} for each in (edges, changed)]
    with kf.accelerate() as report:
        for contents, results in zip((edges.clone(), changed), expected, strict=True):
            edges.numpy()[:] = contents
            for name in [*CALLS] * 2:
                found = CALLS[name](edges)
                assert_close(found, results[name], check_stride=True)
                if found[0] is not edges:
                    found[0].numpy()[:] = 0
    assert (report.taken["PyG's gcn_norm"], report.taken["PyG's remove_self_loops"]) == (16, 4)
    assert report.taken["scatter_add_"] == 12  # only "by name" is made twice
    assert not remembered.cache.kept


def test_weights_follow_the_default_type_and_the_mode(edges):
    with kf.accelerate():
        with torch.inference_mode():
            assert gcn_conv.gcn_norm(edges)[1].is_inference()
        assert not gcn_conv.gcn_norm(edges)[1].is_inference()
        torch.set_default_dtype(torch.float64)
        try:
            assert gcn_conv.gcn_norm(edges)[1].dtype is torch.float64
        finally:
            torch.set_default_dtype(torch.float32)


def test_little_is_kept(edges, monkeypatch):
    monkeypatch.setattr(recall, "MOST_ENTRIES", 7 * EDGES)
    with kf.accelerate():
        for shift in range(5):
            gcn_conv.gcn_norm(edges + shift)
        assert len(remembered.cache.kept) == 2
        edges += 4
        edges[0, 1] = 3 * EDGES  # it takes the place of the last, with a far larger result
        gcn_conv.gcn_norm(edges)
        assert len(remembered.cache.kept) == 1


def test_edges_can_still_be_resized(edges):
    with kf.accelerate():
        for layer in (nn.GCNConv(2, 2), nn.SAGEConv(2, 2)):
            layer(torch.ones(NODES, 2), edges)
    assert edges.resize_(2, 2 * EDGES).shape == (2, 2 * EDGES)


@pytest.mark.parametrize("kind", [nn.GCNConv, nn.AGNNConv])
@pytest.mark.parametrize("how", ["script", "trace", "compile"])
def test_a_traced_layer_follows_its_edges(edges, kind, how):
    layer, x = kind(2, 2) if kind is nn.GCNConv else kind(), torch.randn(NODES, 2)
    other = edges.flip(0).contiguous()
    expected = layer(x, other)
    with kf.accelerate():
        layer(x, edges)
        made = {
            "script": lambda: torch.jit.script(Model(layer)),
            "trace": lambda: torch.jit.trace(layer, (x, edges), check_trace=False),
            "compile": lambda: torch.compile(layer, backend="eager"),
        }[how]()
        made(x, edges)
        assert_close(made(x, other), expected)
