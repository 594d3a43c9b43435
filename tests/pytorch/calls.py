"""One call of every differentiable form, for the tests of gradients, transforms and compilers to share."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import keyfold as kf
from support import REDUCTIONS

INDEX = torch.tensor([2, 0, 2, 3, 2, 0])  # into 5 places, of which two stay empty
PADDED = torch.tensor([2, -1, 2, 3, 9, 0])
GATHER = torch.tensor([1, 3, 0, 0, 2, 1])  # from 4 rows
SORTED = torch.tensor([0, 0, 2, 2, 2, 3])
GRID = torch.stack([INDEX, SORTED], 1)
OFFSETS = torch.tensor([1, 3, 3, 5])


@dataclass(frozen=True)
class Call:
    name: str
    function: Callable
    shapes: tuple

    def __str__(self):
        return self.name

    def inputs(self, dtype=torch.float64, batch=(), requires_grad=True):
        generator = torch.Generator().manual_seed(len(self.name))
        return tuple(
            torch.randn((*batch, *shape), dtype=dtype, generator=generator).requires_grad_(requires_grad)
            for shape in self.shapes
        )


def _in_place(function):
    def call(target, *others):
        target = target.clone()
        function(target, *others)
        return target

    return call


def _by_reduction(how):
    for own in (True, False):
        yield Call(
            f"scatter_reduce-{how}-{own}",
            lambda t, s, own=own: kf.scatter_reduce(t, 0, GRID, s, how, include_self=own),
            ((5, 2), (6, 2)),
        )
        yield Call(
            f"index_reduce_-{how}-{own}",
            _in_place(
                lambda t, s, own=own: kf.index_reduce_(t, 1, PADDED, s, how, include_self=own, invalid="skip")
            ),
            ((2, 5), (2, 6)),
        )
    yield Call(f"at-{how}", _in_place(lambda t, s: kf.at(t, (INDEX - 5, GATHER % 2), s, how)), ((5, 2), (6,)))


def _by_key(how):
    yield Call(f"aggregate-{how}", lambda s: kf.aggregate(s, INDEX, how, fill=1, ignore_index=3), ((6, 2),))
    yield Call(
        f"messages-{how}",
        lambda s, w: kf.aggregate(s, INDEX, how, size=5, fill=1, gather=PADDED, weights=w, invalid="skip"),
        ((4, 2, 2), (6, 2)),
    )


def _grouped(s, w):
    return kf.aggregate(s, kf.group(INDEX, 5), gather=kf.group(GATHER, 4), weights=w)


CALLS = [
    *(call for how in REDUCTIONS for call in _by_reduction(how)),
    *(call for how in (*REDUCTIONS, "logsumexp") for call in _by_key(how)),
    Call("scatter", lambda t, s: kf.scatter(t, 0, GRID, s), ((5, 2), (6, 2))),
    Call(
        "scatter_-rows",
        _in_place(lambda t, s: kf.scatter_(t, 0, INDEX[:, None].expand(6, 2), s)),
        ((5, 2), (6, 2)),
    ),
    Call("scatter_add-part", lambda t, s: kf.scatter_add(t, 0, GRID[:4], s), ((5, 3), (6, 3))),
    Call(
        "scatter_add_-view", _in_place(lambda t, s: kf.scatter_add_(t[1:, ::2], 0, GRID, s)), ((6, 3), (6, 2))
    ),
    Call("scatter_add-scalar", lambda t, s: kf.scatter_add(t, 0, GRID, s), ((5, 2), ())),
    Call("index_add-alpha", lambda t, s: kf.index_add(t, 0, INDEX, s, alpha=-1.5), ((5, 2), (6, 2))),
    Call("with_sorted", lambda t, s: kf.scatter_add_with_sorted(t, s, SORTED), ((5, 2), (6, 2))),
    Call(
        "with_sorted_-pos",
        _in_place(lambda t, s: kf.scatter_add_with_sorted_(t, s, SORTED, GATHER)),
        ((5, 2), (4, 2)),
    ),
    Call("weighted-dim", lambda s, w: kf.aggregate(s, INDEX, "mean", dim=1, weights=w), ((2, 6, 2), (6,))),
    Call("weighted-scalar", lambda s, w: kf.aggregate(s, INDEX, size=5, weights=w), ((6, 2), ())),
    Call("weighted-full", lambda s, w: kf.aggregate(s, INDEX, "amax", size=5, weights=w), ((6, 2), (6, 2))),
    Call("groups", _grouped, ((4, 2), (6,))),
    Call("segments", lambda s: kf.aggregate(s, kf.segments(OFFSETS), "amin"), ((6, 2),)),
    Call(
        "omit",
        lambda s: kf.aggregate(s.masked_fill(GRID == 0, torch.nan), INDEX, "mean", nan="omit", fill=0),
        ((6, 2),),
    ),
    Call(
        "arg", lambda s: kf.aggregate(s, INDEX, "amax", size=5, gather=GATHER, return_arg=True)[0], ((4, 2),)
    ),
    Call(
        "arg-weighted",
        lambda s, w: kf.aggregate(s, INDEX, "amin", size=5, gather=GATHER, weights=w, return_arg=True)[0],
        ((4, 2), (6,)),
    ),
    Call("take", lambda s: kf.take(s, GRID, dim=1, ignore_index=3), ((2, 5),)),
    Call("softmax", lambda s: kf.softmax(s, PADDED, size=5, invalid="skip"), ((6, 2),)),
    Call("log_softmax", lambda s: kf.softmax(s, INDEX, log=True), ((6, 2),)),
    Call("bincount", lambda w: kf.bincount(INDEX, w), ((6,),)),
    Call("bincount-dim", lambda w: kf.bincount(GRID, w, length=5, dim=0, ignore_index=3), ((6, 2),)),
    Call("bincount-joint", lambda w: kf.bincount((INDEX, GATHER > 1), w, length=(5, 2)), ((6,),)),
]


def named(*names):
    by_name = {call.name: call for call in CALLS}
    return [by_name[name] for name in names]


# Each form compiles kernels, and each graph takes seconds, so the default run has only a spread of them.
exhaustive = pytest.mark.skipif("not config.getoption('--all-cases')", reason="run with --all-cases")


def some(cases, *usual):
    """The cases as parameters. Those whose names are not among `usual` are exhaustive."""
    assert set(usual) <= set(map(str, cases))
    return [
        pytest.param(each, id=str(each), marks=() if str(each) in usual else exhaustive) for each in cases
    ]


def with_gradients(function, inputs):
    """The result, and its gradients for a fixed incoming one."""
    out = function(*inputs)
    incoming = torch.linspace(-1, 2, out.numel(), dtype=out.dtype, device=out.device).view(out.shape)
    return out, torch.autograd.grad(out, inputs, incoming)
