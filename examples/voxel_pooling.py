"""Max-pool a point cloud into voxels, and learn which point gave each maximum."""

import numpy as np

import keyfold as kf

POINTS, CHANNELS, GRID = 5000, 8, (12, 12, 4)

rng = np.random.default_rng(0)
positions = rng.normal(0.5, 0.2, (POINTS, 3))
features = rng.standard_normal((POINTS, CHANNELS), np.float32)

cells = np.floor(positions * GRID).astype(int)
inside = ((cells >= 0) & (cells < GRID)).all(1)
voxel = np.where(inside, np.ravel_multi_index(cells.T, GRID, mode="clip"), -1)

pooled, winner = kf.aggregate(features, voxel, "amax", size=np.prod(GRID), ignore_index=-1, return_arg=True)

for number in range(len(pooled)):
    members = np.flatnonzero(voxel == number)
    if members.size:
        assert (pooled[number] == features[members].max(0)).all()
        assert (winner[number] == members[features[members].argmax(0)]).all()
    else:
        assert (pooled[number] == 0).all() and (winner[number] == -1).all()
print(f"{inside.sum()} points fill {(winner[:, 0] >= 0).sum()} of {len(pooled)} voxels")
