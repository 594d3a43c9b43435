"""Assemble and solve -u'' = 1 on an uneven mesh of [0, 1], with u = 0 at both ends."""

import numpy as np

import keyfold as kf

NODES = 200

x = np.linspace(0, 1, NODES) ** 2
elements = np.stack([np.arange(NODES - 1), np.arange(1, NODES)], 1)  # the two nodes of each
lengths = np.diff(x)

stiffness, load = np.zeros((NODES, NODES)), np.zeros(NODES)
local = np.array([[1, -1], [-1, 1]]) / lengths[:, None, None]
kf.at(stiffness, (elements[:, :, None], elements[:, None, :]), local)
kf.at(load, elements, lengths[:, None] / 2)

u = np.zeros(NODES)
u[1:-1] = np.linalg.solve(stiffness[1:-1, 1:-1], load[1:-1])

error = np.abs(u - x * (1 - x) / 2).max()  # linear elements are exact at the nodes
assert error < 1e-11
print(f"largest error at {NODES} nodes: {error:.1e}")
