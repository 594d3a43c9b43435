"""Derivatives of every operator, against finite differences and against one another."""

import numpy as np
import pytest
import torch
from calls import CALLS, GATHER, GRID, INDEX, PADDED, named, some, with_gradients
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

import keyfold as kf
import support
from keyfold import backends
from keyfold.torch import termwise, ties

each_call = pytest.mark.parametrize("call", CALLS, ids=str)


@each_call
def test_first_and_second_derivatives(call):
    assert gradcheck(call.function, call.inputs(), check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(call.function, call.inputs(), check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(
    "call", named("index_reduce_-prod-True", "messages-mean", "messages-prod", "bincount"), ids=str
)
def test_complex_derivatives(call):
    inputs = call.inputs(torch.complex128)
    assert gradcheck(call.function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(call.function, inputs, fast_mode=True)


@pytest.mark.parametrize("real", [0, 1])
@pytest.mark.parametrize("how", ["sum", "prod"])
def test_a_real_operand_of_a_complex_result(how, real):
    def function(src, weights):
        return kf.aggregate(src, INDEX, how, gather=GATHER, weights=weights, dtype=torch.complex128)

    inputs = list(named("groups")[0].inputs(torch.complex128, requires_grad=False))
    inputs[real] = inputs[real].real.clone()
    inputs = [each.requires_grad_() for each in inputs]
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@each_call
def test_transforms_agree_with_autograd(call):
    inputs = call.inputs(requires_grad=False)
    every = tuple(range(len(inputs)))
    expected = torch.autograd.functional.jacobian(call.function, inputs)
    assert_close(jacrev(call.function, every)(*inputs), expected)
    assert_close(jacfwd(call.function, every)(*inputs), expected)

    def loss(*inputs):
        return call.function(*inputs).sin().sum()

    expected = torch.autograd.functional.hessian(loss, inputs)
    assert_close(hessian(loss, every)(*inputs), expected)
    assert_close(jacfwd(jacfwd(loss, every), every)(*inputs), expected)


@each_call
def test_vmap_over_the_data(call):
    inputs = call.inputs(batch=(3,))

    def looped(*inputs):
        return torch.stack([call.function(*each) for each in zip(*inputs, strict=True)])

    assert_close(with_gradients(vmap(call.function), inputs), with_gradients(looped, inputs))


BY_INDEX = {
    "take": lambda x, i: kf.take(x, i),
    "amax": lambda x, i: kf.aggregate(x, i, "amax", size=5),
    "arg": lambda x, i: kf.aggregate(x, i, "amax", size=5, return_arg=True)[0],
    "messages": lambda x, i: kf.aggregate(x, i, size=5, gather=i.flip(0), weights=x[:, 0]),
    "groups": lambda x, i: kf.aggregate(x, kf.group(i, 5), "mean"),
    "softmax": lambda x, i: kf.softmax(x, i, size=5),
    "scatter": lambda x, i: kf.scatter(x[:5], 0, torch.stack([i, i.flip(0)], 1), x),
    "bincount": lambda x, i: kf.bincount((i, i % 2), x[:, 0], length=(5, 2)),
}


@pytest.mark.parametrize("name", BY_INDEX)
def test_per_sample_gradients_over_a_batch_of_indices(name):
    def loss(x, index):
        return BY_INDEX[name](x, index).sin().sum()

    (x,) = named("softmax")[0].inputs(requires_grad=False)
    expected = torch.stack([grad(loss)(x, index) for index in GRID.T])
    assert_close(vmap(grad(loss), (None, 1))(x, GRID), expected)


@pytest.mark.parametrize("function", [lambda i: kf.aggregate(torch.ones(6), i), kf.bincount])
def test_vmap_refuses_a_shape_that_depends_on_the_batch(function):
    with pytest.raises(ValueError, match="pass size= or length="):
        vmap(function, 1)(GRID)


@pytest.mark.parametrize("how", ["prod", "amax", "logsumexp", "mean"])
@pytest.mark.parametrize("weights", [(6,), (6, 3), (6, 3, 4), ()])
def test_blocks_of_columns_give_the_whole(monkeypatch, how, weights):
    def function(src, weights):
        index = torch.tensor([0, 1, 0, 0, 1, 0])
        return kf.aggregate(
            src, index, how, gather=PADDED.clamp(max=0), weights=weights, nan="omit", invalid="skip"
        )

    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((1, 3, 4), weights)]
    whole = with_gradients(function, inputs), torch.func.jvp(function, tuple(inputs), tuple(inputs))
    monkeypatch.setattr(termwise, "BLOCK_TERMS", 1)
    assert_close(
        (with_gradients(function, inputs), torch.func.jvp(function, tuple(inputs), tuple(inputs))), whole
    )


SPREAD = (
    "index_reduce_-amax-True",
    "messages-mean",
    "messages-logsumexp",
    "aggregate-prod",
    "scatter",
    "groups",
    "arg",
)


@pytest.mark.parametrize("call", some(CALLS, *SPREAD))
def test_triton_gives_the_same_gradients(call):
    if support.accelerators():
        pytest.skip("Triton is compiled here, not interpreted; see test_gradients_on_a_device")
    expected = with_gradients(call.function, call.inputs())
    with backends.force("triton"):
        assert_close(with_gradients(call.function, call.inputs()), expected)


@pytest.mark.parametrize("how", [*support.REDUCTIONS, "logsumexp"])
@pytest.mark.parametrize("device", support.accelerators())
def test_gradients_on_a_device(device, how):
    def on(device):
        index, gather = INDEX.to(device), GATHER.to(device)
        return lambda s, w: kf.aggregate(
            s.to(device), index, how, fill=0, gather=gather, weights=w.to(device)
        ).cpu()

    inputs = named("groups")[0].inputs()
    assert_close(with_gradients(on(device), inputs), with_gradients(on("cpu"), inputs))


@pytest.mark.parametrize("call", named("messages-sum", "aggregate-amax", "softmax", "bincount"), ids=str)
def test_autocast_changes_nothing(call):
    expected = with_gradients(call.function, call.inputs(torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(with_gradients(call.function, call.inputs(torch.float32)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["mean", "amax"])
def test_float32_weights_on_bfloat16_round_once(how):
    src, weights = named("groups")[0].inputs(torch.float32)
    src = src.detach().bfloat16().requires_grad_()
    incoming = torch.linspace(-1, 2, 8).bfloat16().view(4, 2)

    def gradients(src):
        out = kf.aggregate(src, INDEX, how, gather=GATHER, weights=weights)
        return torch.autograd.grad(out, (src, weights), incoming.to(out.dtype))

    narrow, wide = gradients(src), gradients(src.float())
    assert_close(narrow[0], wide[0].bfloat16(), rtol=0, atol=0)
    assert_close(narrow[1], wide[1])


@pytest.mark.parametrize("how", [*support.REDUCTIONS, "logsumexp"])
def test_weights_on_an_integer_source(how):
    src, weights = torch.arange(8).view(4, 2), named("groups")[0].inputs()[1]

    def function(weights):
        return kf.aggregate(src, INDEX, how, fill=1, gather=GATHER, weights=weights, dtype=weights.dtype)

    assert gradcheck(function, weights, check_forward_ad=True)
    assert gradgradcheck(function, weights, fast_mode=True)


def test_an_integer_source_is_not_rounded_to_half_precision_weights():
    weights = torch.ones(1, dtype=torch.float16, requires_grad=True)
    out = kf.aggregate(torch.tensor([[70_001, -70_000]]), [0], weights=weights, dtype=torch.float16)
    assert torch.autograd.grad(out, weights, torch.ones_like(out))[0].tolist() == [1]


@pytest.mark.parametrize("how", ["amin", "amax"])
@pytest.mark.parametrize(("dtype", "width"), [(torch.float64, 3), (torch.float32, 40), (torch.bfloat16, 1)])
@pytest.mark.parametrize("form", ["plain", "grouped", "segments", "NaN"])
def test_the_fused_gradient_shares_ties_as_the_termwise_one(monkeypatch, how, dtype, width, form):
    generator, calls, pull = torch.Generator().manual_seed(0), [], ties.pull
    monkeypatch.setattr(ties, "pull", lambda *args: calls.append(1) or pull(*args))
    values = torch.tensor(
        [-torch.inf, -1, -0.0, 0, 2, torch.nan if form == "NaN" else torch.inf], dtype=dtype
    )
    src = values[torch.randint(6, (2, 50, width), generator=generator)].requires_grad_()
    index, gather = ((torch.rand(600, generator=generator) ** 6 * n).long() - 1 for n in (300, 50))
    if form == "grouped":
        index, gather = kf.group(index, 300, invalid="skip"), kf.group(gather, 50, invalid="skip")
    elif form == "segments":
        index, gather = kf.segments(torch.arange(3, 590, 2)), gather + 1
    out = kf.aggregate(src, index, how, gather=gather, dim=1, size=300, invalid="skip")
    incoming = torch.randn(out.shape, generator=generator).to(dtype)
    (plain,) = torch.autograd.grad(out, src, incoming, create_graph=True)
    assert not calls
    assert_close(torch.autograd.grad(out, src, incoming)[0], plain.detach())
    assert len(calls) == (form != "NaN")


@pytest.mark.parametrize(
    ("edges", "nodes", "row", "dtype", "reduce"),
    [
        (3000, 40, (37,), torch.float32, "amax"),
        (3000, 40, (16,), torch.bfloat16, "amin"),
        (3000, 300, (), torch.float64, "amax"),
        (9, 900, (4, 4), torch.float32, "amin"),
        (1, 1, (16,), torch.float32, "amax"),
        (0, 5, (16,), torch.float32, "amax"),
    ],
)
def test_ties_among_gathered_rows_share_as_stored_terms_do(rng, dtype, edges, nodes, row, reduce):
    index, gather = (torch.from_numpy(rng.integers(nodes, size=edges) ** 2 // nodes) for _ in range(2))
    values = rng.choice([-np.inf, -1, 0, 2, 3, np.inf], (nodes, *row))
    src = torch.from_numpy(values).to(dtype).requires_grad_()
    incoming = torch.from_numpy(rng.normal(size=(nodes + 2, *row))).to(dtype)
    wide = src.detach().double().requires_grad_()
    for seed in (incoming, incoming[:1].expand_as(incoming)):
        stored = kf.aggregate(wide[gather], index, reduce, size=nodes + 2)
        (expected,) = torch.autograd.grad(stored, wide, seed.double())
        for keys in ((index, gather), (kf.group(index, nodes), kf.group(gather))) * 2:
            out = kf.aggregate(src, keys[0], reduce, size=nodes + 2, gather=keys[1])
            (found,) = torch.autograd.grad(out, src, seed)
            torch.testing.assert_close(found, expected.to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("reduce", "dtype"), [("var", torch.float32), ("std", torch.bfloat16)])
def test_deviations_of_gathered_rows_have_the_gradient_of_stored_terms(rng, reduce, dtype, padded):
    index, gather = (torch.from_numpy(rng.integers(-padded, 30, 200)) for _ in range(2))
    src = torch.from_numpy(rng.normal(100, 4, (30, 5))).to(dtype).requires_grad_()
    incoming, wide = (
        torch.from_numpy(rng.normal(size=(32, 5))).to(dtype),
        src.detach().double().requires_grad_(),
    )
    options, kept = {"size": 32, "ddof": 1, "ignore_index": -1, "fill": 0}, gather >= 0
    stored = kf.aggregate(wide[gather[kept]], index[kept], reduce, **options)
    (expected,) = torch.autograd.grad(stored, wide, incoming.double())
    out = kf.aggregate(src, index, reduce, gather=gather, invalid="skip", **options)
    (found,) = torch.autograd.grad(out, src, incoming)
    torch.testing.assert_close(found, expected.to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize("gather", [None, torch.arange(2)])
@pytest.mark.parametrize(("scale", "incoming"), [(1e-15, 1e25), (1e15, 1e-30)])
def test_the_gradient_of_std_does_not_depend_on_the_scale_of_its_terms(gather, scale, incoming):
    src = torch.tensor([scale, 5 * scale], requires_grad=True)
    out = kf.aggregate(src, torch.tensor([0, 0]), "std", gather=gather)
    (found,) = torch.autograd.grad(out, src, torch.tensor([incoming]))
    torch.testing.assert_close(found, torch.tensor([-0.5, 0.5]) * incoming, rtol=1e-6, atol=0)
