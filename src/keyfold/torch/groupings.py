"""The `Groups` of a program's indices, each sorted only once."""

import torch
from torch import Tensor

import keyfold as kf
from keyfold.torch import recall, report

# Both ends of a graph, with and without self-loops.
cache = recall.Cache(least=4, measure=lambda groups: groups.size)


def grouped(index: Tensor, size: int, wraps: bool = False) -> kf.Groups:
    """The `Groups` of a plain 1-D index as it is now. With `wraps`, negative values count from the end."""
    if not (index.is_cpu and report.is_on):  # on a device a comparison would have to wait
        return _group(index, size, wraps)
    return cache.recall(_group, index, size, wraps)


def wrapped(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index)


def _group(index: Tensor, size: int, wraps: bool) -> kf.Groups:
    return kf.group(wrapped(index, size) if wraps else index, size, invalid="assert")
