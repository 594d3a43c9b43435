"""Files that the first release saved, with PyTorch 2.13. Every later one must load them."""

import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import keyfold as kf

STORED = Path(__file__).with_name("stored")
X, INDEX = torch.arange(10.0).reshape(5, 2), torch.tensor([2, 0, 2, 3, 0])


def test_an_exported_program():
    importlib.import_module("keyfold.torch")
    program = torch.export.load(STORED / "exported.pt2")
    found = program.module()(X, INDEX, torch.tensor([1.0, 2, 3, 4, 5]))
    means = torch.tensor([[22, 25.5], [0, 0], [6, 8], [24, 28]])
    sums = torch.tensor([[10.0, 12], [0, 0], [4, 6], [6, 7]])
    maxima = torch.tensor([[8.0, 9], [0, 0], [4, 5], [6, 7]])
    arg, counts = torch.tensor([[4, 4], [-1, -1], [2, 2], [3, 3]]), torch.tensor([2, 0, 2, 1])
    assert_close(found, (means, maxima, arg, means[INDEX], counts, means + sums, sums))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_script_that_calls_the_stand_in():
    importlib.import_module("keyfold.compat.torch_scatter")
    means, arg = torch.jit.load(STORED / "scripted.pt")(X, INDEX)
    assert means.tolist() == [[5, 6], [0, 0], [2, 3], [6, 7]]
    assert arg.tolist() == [[4, 4], [5, 5], [2, 2], [3, 3]]


def test_pickled_groups():
    groups, segments = pickle.loads((STORED / "groups.pickle").read_bytes())
    src = np.array([1.0, 2, 4, 8])
    assert (groups.offsets.tolist(), groups.pos.tolist()) == ([0, 1, 1, 3, 3], [1, 0, 2])
    assert kf.aggregate(src, groups).tolist() == [2, 0, 5, 0]
    assert kf.aggregate(src, segments).tolist() == [2, 0, 12]
