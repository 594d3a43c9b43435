"""Gradients, unchanged programs and the stand-in on a GPU, where PyTorch's operators are other code."""

from functools import partial

import calls
import pyg_layers
import pytest
import torch
from calls import CALLS, with_gradients
from test_inductor import FORMS, graph
from torch.testing import assert_close

import keyfold as kf
from keyfold.compat import torch_scatter
from support import TYPES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def moved(tensors):
    return [each.detach().cuda().requires_grad_(each.is_floating_point()) for each in tensors]


def assert_equal(first, second):
    assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_each_gradient_is_the_cpus(call, monkeypatch):
    expected = with_gradients(call.function, call.inputs())
    for name, index in vars(calls).items():
        if isinstance(index, torch.Tensor):
            monkeypatch.setattr(calls, name, index.cuda())
    for _ in range(3):  # as usual, recorded and replayed
        assert_close(with_gradients(call.function, moved(call.inputs())), expected, check_device=False)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GINConv", "GATConv", "HeteroConv", "PNAConv"])
def test_a_pyg_layer_repeats_its_bits(name):
    with torch.device("cuda"):
        _, apply, leaves = pyg_layers.call(name)

    def step():
        out = apply()
        return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)

    expected = step()
    with kf.accelerate() as report:
        assert_close(first := step(), expected)
        for _ in range(10):
            assert_equal(step(), first)
    assert report.taken


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("form", ["index_add", "two indices"])
def test_a_compiled_step_repeats_its_bits(form, mode):
    torch.compiler.reset()
    function, inputs = FORMS[form][1], moved(graph(99, 50_000, 16))

    def step(forward):
        out = forward(*inputs)
        gradients = torch.autograd.grad(out.sum(), inputs[:2], materialize_grads=True)
        return [each.clone() for each in (out.detach(), *gradients)]  # a CUDA graph reuses its memory

    expected = step(function)
    with kf.accelerate() as report:
        compiled = torch.compile(function, mode=mode)
        assert_close(first := step(compiled), expected, rtol=1e-4, atol=1e-3)
        for _ in range(10):
            assert_equal(step(compiled), first)
    assert report.taken


def in_batches(how, src, index):
    total = kf.Accumulator(9, how)
    for _ in range(2):
        total.add(src, index)
    return total.result()


COMPOSED = {
    **{
        how: lambda src, index, how=how: kf.aggregate(src, index, how, fill=0)
        for how in ("count", "first", "last", "var", "median", "logsumexp")
    },
    "exact": lambda src, index: kf.aggregate(src, index, "mean", fill=0, exact=True),
    "exact with weights": lambda src, index: kf.aggregate(src, index, weights=index / 4, exact=True),
    "exact counts": lambda src, index: kf.bincount(index, src[:, 0], exact=True),
    "gathered": lambda src, index: kf.aggregate(src, index, "last", gather=index.flip(0), fill=0),
    "cumsum": lambda src, index: kf.cumsum(src, index),
    "keys": lambda src, index: kf.aggregate(index, kf.group_by(src[:, 0])),
    "an index": lambda src, index: kf.aggregate(index, src[:, 0], size=99),
    "groups": lambda src, index: kf.group(src[:, 0]).pos,
    "at": lambda src, index: (kf.at(out := src.repeat(9, 9), (index[:3], index[3:6]), src[:3, 0]), out)[1],
    "at a view": lambda src, index: (kf.at(out := src.repeat(9, 9)[:, 1:], (index[:3], index[3:6]), 1), out)[
        1
    ],
    "batches": partial(in_batches, "amax"),
    "batches of sums": partial(in_batches, "sum"),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_what_is_made_of_pytorchs_operators_takes_every_type(name):
    """CUDA lacks some of them for some types."""
    index, numbers = torch.randint(9, (300,)), torch.randint(99, (300, 2))
    for dtype in TYPES:
        src = numbers.to(getattr(torch, dtype))
        try:
            expected = COMPOSED[name](src, index)
        except TypeError:
            continue
        assert_close(COMPOSED[name](src.cuda(), index.cuda()).cpu(), expected, msg=f"{dtype}: {{}}".format)


@pytest.mark.parametrize("how", ["sum", "mean", "max", "std", "softmax", "logsumexp"])
def test_the_stand_in_is_the_cpus(how):
    def function(src, index):
        result = getattr(torch_scatter, f"scatter_{how}")(src, index, 0)
        return result[0] if how == "max" else result

    src, index = torch.randn(5000, 6, dtype=torch.float64, requires_grad=True), torch.randint(99, (5000,))
    expected = with_gradients(lambda each: function(each, index), [src])
    found = with_gradients(lambda each: function(each, index.cuda()), moved([src]))
    assert_close(found, expected, check_device=False)
