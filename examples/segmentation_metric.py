"""Mean intersection over union, from one confusion matrix for each image, counted in one pass."""

import numpy as np

import keyfold as kf

CLASSES, UNLABELLED = 19, 255

rng = np.random.default_rng(0)
truth = rng.integers(0, CLASSES, (4, 256, 512), np.uint8)
guess = np.where(rng.random(truth.shape) < 0.8, truth, rng.integers(0, CLASSES, truth.shape, np.uint8))
truth[:, :16] = UNLABELLED

# No key `truth * CLASSES + guess` is built; in uint8 it would overflow.
tables = kf.bincount((truth, guess), length=(CLASSES, CLASSES), dim=(1, 2), ignore_index=UNLABELLED)
confusion = tables.sum(0)
hits = confusion.diagonal()
iou = hits / (confusion.sum(0) + confusion.sum(1) - hits)

for label in range(CLASSES):
    actual, predicted = truth == label, (guess == label) & (truth != UNLABELLED)
    assert iou[label] == (actual & predicted).sum() / (actual | predicted).sum()
print(f"mean IoU over {confusion.sum()} labelled pixels: {iou.mean():.4f}")
