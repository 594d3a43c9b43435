"""`torch.onnx.export` of keyfold's operators and of the stand-in, run in onnxruntime on other lengths."""

import math

import pytest
import torch
from calls import CALLS, exhaustive
from torch.testing import assert_close

import keyfold as kf
from keyfold.compat import torch_scatter

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

DYNAMIC = {0: torch.export.Dim.DYNAMIC}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, inputs, dynamic=True, first=lambda model, *_: model):
    shapes = (tuple(DYNAMIC for _ in inputs),) if dynamic else None
    model = first(Model(function).eval(), inputs, shapes)
    proto = torch.onnx.export(model, inputs, dynamic_shapes=shapes, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: [
        torch.from_numpy(each)
        for each in session.run(None, dict(zip(names, [x.numpy() for x in inputs], strict=True)))
    ]


def graph(nodes, edges):
    """With empty groups, ties, NaN, infinities and padding."""
    torch.manual_seed(edges)
    x, weights = torch.randint(-2, 3, (nodes, 3)).float(), torch.randn(edges)
    x[0, 0], x[1, 1], x[:, 2] = math.nan, math.inf, -math.inf
    index, gather = torch.randint(nodes - 2, (edges,)), torch.randint(nodes, (edges,))
    index[:2], gather[:2] = 0, torch.tensor([0, 2])
    x[2, 0], weights[:2] = -math.inf, -1  # beside NaN
    index[2:] = index[2:].clamp(min=1)
    return x, weights, index, gather, torch.where(weights > 1, -1, index)


def rows(x, weights, index, gather, padded):
    options = {"size": x.shape[0], "gather": gather, "ignore_index": -1}
    return [
        kf.aggregate(x, padded, weights=weights, **options),
        kf.aggregate(x, padded, "mean", nan="omit", **options),
        *kf.aggregate(x, padded, "amax", fill=7, return_arg=True, **options),
        kf.softmax(kf.take(x, gather), padded, size=x.shape[0], invalid="skip"),
        kf.aggregate(weights, index),
    ]


def stand_in(x, weights, index, gather, padded):
    terms = x[gather]
    return [
        torch_scatter.scatter_add(terms, index, 0, dim_size=x.size(0)),
        torch_scatter.scatter_mean(weights, padded + 1),
        *torch_scatter.scatter_max(terms, index, 0, dim_size=x.size(0)),
    ]


def other_reductions(x, weights, index, gather, padded):
    options = {"size": x.shape[0], "gather": gather}
    return [
        *(kf.aggregate(x, index, how, **options) for how in ("prod", "amin", "logsumexp")),
        kf.aggregate(padded.int() - 3, index, "mean", size=x.shape[0], dtype=torch.int32),
        kf.aggregate(padded < 0, index, size=x.shape[0], dtype=torch.bool),
        kf.aggregate(weights.half(), index, "amin", size=x.shape[0]),
        kf.softmax(x[gather].T, padded, dim=1, log=True, ignore_index=-1),
    ]


def statistics(x, weights, index, gather, padded):
    options = {"size": x.shape[0], "gather": gather, "ignore_index": -1}
    return [
        *kf.aggregate(x, padded, ("count", "first", "last", "var"), **options),
        *kf.aggregate(x[:, :1], padded, ("count", "last", "median"), nan="omit", **options),
        kf.aggregate(weights, index, "std", size=x.shape[0], ddof=1),
        kf.aggregate(x[:, :1], padded, "quantile", q=0.3, **options),
        kf.aggregate(weights, padded, "quantile", q=0, size=x.shape[0], invalid="skip"),
        kf.cumsum(x[gather], padded, size=x.shape[0], ignore_index=-1),
    ]


def targets(x, weights, index, gather, padded):
    terms, grid, written = x[gather], torch.stack([index, gather, index], 1), x.clone()
    kf.at(written, (padded, index % 3), weights)
    return [
        written,
        kf.scatter(x, 0, grid, terms),
        kf.scatter_reduce(x, 0, grid, terms, "mean"),
        kf.index_reduce(x, 0, padded, terms, "amax", include_self=False, invalid="skip"),
        kf.index_add_(x * 2, 0, index, terms, alpha=3),
    ]


def counts_and_groups(x, weights, index, gather, padded):
    size = x.shape[0]
    groups = kf.group(padded, size, ignore_index=-1)
    return [
        kf.bincount(index),
        kf.bincount(padded, weights, 9, ignore_index=-1),
        kf.bincount((padded, gather), length=(size, size), ignore_index=-1),
        kf.bincount(torch.stack([index, gather]), length=size, dim=1),
        kf.aggregate(weights, groups, "mean"),
        kf.aggregate(weights, kf.segments(groups.offsets[1:])),
    ]


def more_of_the_stand_in(x, weights, index, gather, padded):
    size, ascending = x.size(0), index.sort().values
    offsets = kf.group(index, size).offsets
    return [
        *(getattr(torch_scatter, f"scatter_{name}")(weights, index, dim_size=size) for name in COMPOSITES),
        torch_scatter.scatter_mean(x[gather], index, 0, out=x.clone()),
        torch_scatter.segment_coo(weights, ascending, dim_size=size, reduce="mean"),
        *torch_scatter.segment_min_csr(weights, offsets),
        torch_scatter.gather_coo(x, ascending),
        torch_scatter.gather_csr(x, offsets),
        torch_scatter.scatter_add(weights, padded + 1),
    ]


COMPOSITES = ("mul", "std", "softmax", "log_softmax", "logsumexp")
MORE = (other_reductions, statistics, targets, counts_and_groups, more_of_the_stand_in)


@pytest.mark.parametrize(
    "function", [rows, stand_in, *(pytest.param(each, marks=exhaustive) for each in MORE)]
)
def test_other_lengths_and_special_values(function):
    run = exported(function, graph(6, 20))
    for sizes in ((6, 20), (11, 70), (30, 4)):
        assert_close(run(*graph(*sizes)), function(*graph(*sizes)), equal_nan=True)


def test_a_program_that_was_exported_before_and_its_bad_indices():
    def function(x, index):
        return kf.index_add_(x.clone(), 0, index, 1.0)

    def first(model, inputs, shapes):
        program = torch.export.export(model, inputs, dynamic_shapes=shapes)
        assert "keyfold.scatter_" in str(program.graph)
        return program

    run = exported(function, (torch.zeros(4), torch.tensor([0, 1, 1])), first=first)
    assert run(torch.zeros(3), torch.tensor([2, 2]))[0].tolist() == [0, 0, 2]
    for bad in (-1, 3):
        with pytest.raises(Exception, match="out of data bounds"):
            run(torch.zeros(3), torch.tensor([2, bad]))


@exhaustive
@pytest.mark.parametrize("call", CALLS, ids=str)
def test_every_form(call):
    inputs = call.inputs(torch.float32, requires_grad=False)
    assert_close(exported(call.function, inputs, dynamic=False)(*inputs)[0], call.function(*inputs))
