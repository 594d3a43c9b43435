"""The quick node: prepared in both directions, with the general node's bits."""

import weakref

import pytest
import torch
from torch.testing import assert_close

import keyfold as kf
from keyfold.core import settings
from keyfold.torch import quick_node

# Each takes a source of the shape (entries, 2, 3), weights of the shape (entries, 2), and two indices.
CALLS = {
    "sum": lambda src, weights, index, gather: kf.aggregate(src, index, size=7),
    "padded mean": lambda src, weights, index, gather: kf.aggregate(src, index - 1, "mean", ignore_index=-1),
    "heads": lambda src, weights, index, gather: kf.aggregate(src, index, gather=gather, weights=weights),
    "fixed weights": lambda src, weights, index, gather: kf.aggregate(src, index, weights=weights.detach()),
    "one weight": lambda src, weights, index, gather: kf.aggregate(
        src.detach(), index, weights=weights[0, 0]
    ),
    "groups": lambda src, weights, index, gather: kf.aggregate(
        src.movedim(0, 1), kf.group(index), "mean", dim=1, gather=kf.group(gather), weights=weights[:, 0]
    ),
    "padded groups": lambda src, weights, index, gather: kf.aggregate(
        src, kf.group(index), "mean", gather=kf.group(gather - 1, ignore_index=-1)
    ),
    "softmax": lambda src, weights, index, gather: kf.softmax(weights, index),
    "take": lambda src, weights, index, gather: kf.take(src, gather),
}


def gradients(call, leaves, *indices):
    """The result, its gradients, and those of a function of its gradients."""
    out = call(*leaves, *indices)
    incoming = torch.linspace(-1, 2, out.numel()).view(out.shape).requires_grad_()
    first = torch.autograd.grad(out, leaves, incoming, retain_graph=True, materialize_grads=True)
    again = torch.autograd.grad(out, leaves, incoming, create_graph=True, allow_unused=True)
    penalty = sum(each.square().sum() for each in again if each is not None)
    return out, first, torch.autograd.grad(penalty, (incoming, *leaves), materialize_grads=True)


@pytest.mark.parametrize("name", CALLS)
def test_new_lengths_give_the_general_nodes_bits(name, monkeypatch):
    torch.manual_seed(0)
    cases = [
        (
            (torch.randn(entries, 2, 3, requires_grad=True), torch.randn(entries, 2, requires_grad=True)),
            *torch.randint(7, (2, entries)),
        )
        for entries in (20, 31, 25, 40, 33)
    ]
    with settings.changed(insists=True):
        found = [gradients(CALLS[name], *case) for case in cases]
    monkeypatch.setattr(quick_node, "suits", lambda lib, problem: False)
    expected = [gradients(CALLS[name], *case) for case in cases]
    assert name == "softmax" or found[-1][0].grad_fn.name() != expected[-1][0].grad_fn.name()  # it copies
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("written", range(4))
def test_a_prepared_call_notices_a_write_to_what_it_saved(written):
    for _ in range(3):
        inputs = [torch.ones(9, 2, 3, requires_grad=True), torch.ones(9, 2, requires_grad=True)]
        inputs += [torch.zeros(9, dtype=torch.int64) for _ in range(2)]
        out = CALLS["heads"](*inputs)
        inputs[written].detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            out.sum().backward()


def test_a_prepared_call_holds_no_source_that_it_does_not_need():
    for _ in range(3):
        src = torch.ones(9, 2, 3, requires_grad=True) * 2
        out, memory = (
            kf.aggregate(src, torch.arange(9), weights=torch.ones(9)),
            weakref.ref(src.untyped_storage()),
        )
        del src
        assert memory() is None and out.requires_grad


@pytest.mark.parametrize("padded", ["neither", "index", "gather"])
def test_a_mean_by_groups_divides_by_the_terms_that_are_left(padded):
    src, whole, part = (
        torch.ones(2, requires_grad=True),
        torch.tensor([0, 0, 1, 1]),
        torch.tensor([0, -1, 1, 1]),
    )
    for _ in range(3):
        for keys in (whole, part):  # so that a prepared call meets the other
            index = kf.group(keys if padded == "index" else whole, 3, ignore_index=-1)
            gather = kf.group(keys if padded == "gather" else whole, 2, ignore_index=-1)
            out = kf.aggregate(src, index, "mean", gather=gather)
            assert torch.autograd.grad(out.sum(), src)[0].tolist() == [1, 1]
