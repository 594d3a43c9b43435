"""Unchanged PyG models, trained to the same bits on every run, on a GPU too where there is one."""

import hashlib

import torch
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GAT, GCN, GraphSAGE

import keyfold as kf

NODES, EDGES, FEATURES, CLASSES = 500, 20_000, 16, 4


def train(architecture, device):
    """A digest of the trained weights. Nothing in here knows of keyfold."""
    torch.manual_seed(0)
    edges = (torch.rand(2, EDGES) ** 3 * NODES).long().to(device)  # a few nodes have most of the edges
    features = torch.randn(NODES, FEATURES).to(device)
    labels = features[:, :CLASSES].argmax(1)
    model = architecture(FEATURES, 16, num_layers=2, out_channels=CLASSES).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(5):
        optimizer.zero_grad()
        cross_entropy(model(features, edges), labels).backward()
        optimizer.step()
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    return hashlib.sha256(weights.numpy(force=True).tobytes()).hexdigest()[:16]


with kf.accelerate() as report:
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        for architecture in (GCN, GAT, GraphSAGE):
            digests = {train(architecture, device) for _ in range(3)}
            assert len(digests) == 1, digests
            print(f"{architecture.__name__} on {device}: three runs gave the weights {digests.pop()}")
assert report.taken
print(report)
