"""A graph attention layer, forward and backward, that never builds a message for each edge."""

import torch
from torch.nn.functional import leaky_relu

import keyfold as kf

NODES, HEADS, WIDTH = 200, 4, 16

torch.manual_seed(0)
adjacent = (torch.rand(NODES, NODES) < 0.05).fill_diagonal_(True)
# A fixed graph is sorted once in each direction, for all layers and steps.
receivers, senders = (kf.group(index, NODES) for index in adjacent.nonzero(as_tuple=True))

features = torch.randn(NODES, HEADS, WIDTH, requires_grad=True)
asks, offers = torch.einsum("nhw,khw->knh", features, torch.randn(2, HEADS, WIDTH) / WIDTH**0.5)

scores = leaky_relu(kf.take(asks, receivers) + kf.take(offers, senders), 0.2)  # (edges, heads)
attention = kf.softmax(scores, receivers)
out = kf.aggregate(features, receivers, gather=senders, weights=attention)

dense_scores = leaky_relu(asks[:, None] + offers[None], 0.2).masked_fill(~adjacent[..., None], -torch.inf)
dense = torch.einsum("rsh,shw->rhw", dense_scores.softmax(1), features)
gradients = [torch.autograd.grad(each.square().sum(), features, retain_graph=True) for each in (out, dense)]
torch.testing.assert_close(out, dense)
torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
print(f"{len(scores)} edges: the output {tuple(out.shape)} and its gradient match dense attention")
