"""One call of each of PyG's convolution layers."""

import inspect
import itertools

import torch
from torch.nn import Linear
from torch_geometric.nn import conv

NODES, EDGES, WIDTH = 40, 1200, 4
TYPES = ["a", "b"], [("a", "to", "b"), ("b", "to", "a")]

# These need a GPU, or compiled packages besides PyG.
ELSEWHERE = {
    *("CuGraphSAGEConv", "CuGraphGATConv", "CuGraphRGCNConv", "FusedGATConv"),
    *("GravNetConv", "DynamicEdgeConv", "XConv", "SplineConv", "PANConv"),
}
LAYERS = [name for name in conv.__all__ if name not in {"MessagePassing", *ELSEWHERE}]
FUSED = {
    *("SimpleConv", "GCNConv", "ChebConv", "SAGEConv", "GraphConv", "GatedGraphConv", "GATConv", "GATv2Conv"),
    *(
        "TransformerConv",
        "AGNNConv",
        "TAGConv",
        "GINConv",
        "ARMAConv",
        "SGConv",
        "SSGConv",
        "APPNP",
        "MFConv",
    ),
    *("RGCNConv", "SignedConv", "HypergraphConv", "ClusterGCNConv", "GCN2Conv", "WLConvContinuous", "FAConv"),
    *("PDNConv", "HGTConv", "HeteroConv", "HANConv", "LGConv", "GPSConv", "AntiSymmetricConv", "DirGNNConv"),
    "MixHopConv",
}


def _settings(name):
    inner = {"NNConv": (WIDTH, WIDTH**2), "EdgeConv": (2 * WIDTH, WIDTH)}.get(name, (WIDTH, WIDTH))
    return {
        **dict.fromkeys(("in_channels", "out_channels", "channels", "hidden_channels", "dim"), WIDTH),
        **dict.fromkeys(("K", "num_layers", "kernel_size", "num_heads", "edge_type_emb_dim"), 2),
        **dict.fromkeys(("num_relations", "num_node_types", "num_edge_types", "edge_attr_emb_dim"), 1),
        "edge_dim": WIDTH,
        "alpha": 0.3,
        "first_aggr": True,
        "metadata": TYPES,
        "nn": Linear(*inner),
        "conv": conv.SAGEConv(WIDTH, WIDTH),
        "convs": {each: conv.SAGEConv(WIDTH, WIDTH, aggr="max") for each in TYPES[1]},
        "aggregators": ["mean", "min", "max", "std"],
        "scalers": ["identity", "amplification"],
        "deg": torch.tensor([0, 3, 2]),
        "mlp_h": Linear(WIDTH, 3),
        "mlp_f": Linear(3 + WIDTH, WIDTH),
        "mlp_g": Linear(WIDTH, WIDTH),
    }


def _inputs(name):
    def data(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    edges = torch.randint(NODES - 2, (2, EDGES))
    x = data(NODES, 2, WIDTH) if name == "DNAConv" else data(NODES, WIDTH)
    if name == "MeshCNNConv":  # four neighbours each
        x, edges = (
            data(EDGES, WIDTH),
            torch.stack([torch.arange(4 * EDGES) // 4, torch.randint(EDGES, (4 * EDGES,))]),
        )
    given = {
        "x": torch.randint(3, (NODES,)) if name == "WLConv" else x,
        "x_0": data(NODES, WIDTH),
        "pos": data(NODES, 3),
        "normal": data(NODES, 3),
        **dict.fromkeys(("edge_index", "pos_edge_index", "hyperedge_index"), edges),
        "neg_edge_index": edges.flip(0),
        "edge_type": torch.zeros(EDGES, dtype=torch.int64),
        "node_type": torch.zeros(NODES, dtype=torch.int64),
        "x_dict": {"a": x, "b": data(NODES, WIDTH)},
        "edge_index_dict": dict(zip(TYPES[1], (edges, edges.flip(0)), strict=True)),
    }
    if name in ("GINEConv", "GMMConv", "NNConv", "PDNConv", "HEATConv", "GENConv"):
        given["edge_attr"] = data(EDGES, WIDTH)
    if name != "FAConv":  # which takes weights only without its normalization
        given["edge_weight"] = (data(EDGES).detach().abs() + 0.1).requires_grad_()
    return given


def call(name):
    """The layer, a function that applies it, and everything that has a gradient."""
    torch.manual_seed(0)
    kind, settings, inputs = getattr(conv, name), _settings(name), _inputs(name)
    wanted = inspect.signature(kind.__init__).parameters.values()
    settings["heads"] = 1 if name == "HypergraphConv" else 2
    layer = kind(
        **{each.name: settings[each.name] for each in wanted if each.name in settings and _is_set(each)}
    ).double()
    names = (
        ["x_dict", "edge_index_dict"] if name == "HeteroConv" else inspect.signature(layer.forward).parameters
    )
    given = {each: inputs[each] for each in names if each in inputs}
    tensors = itertools.chain(given.values(), given.get("x_dict", {}).values(), layer.parameters())

    def apply():
        torch.manual_seed(1)
        out = layer(**given)
        return torch.cat(list(out.values())) if isinstance(out, dict) else out

    return layer, apply, [each for each in tensors if getattr(each, "requires_grad", False)]


def _is_set(parameter):
    return parameter.default is parameter.empty or parameter.name in ("heads", "num_heads")


class Model(torch.nn.Module):
    """TorchScript needs the types of a layer's arguments."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor, edges: torch.Tensor):
        return self.layer(x, edges)
