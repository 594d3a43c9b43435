"""Every floating statistic under autograd, the transforms and the compiler."""

import pytest
import torch
from calls import INDEX, PADDED, Call, some, with_gradients

import keyfold as kf
from keyfold import backends
from support import TRITON

NAN = torch.nan


def _by_key(how):
    options = {"size": 5, "fill": 1, "invalid": "skip"} | ({"q": 0.3} if how == "quantile" else {})
    yield Call(how, lambda s: kf.aggregate(s, PADDED, how, **options), ((6, 2),))
    yield Call(
        f"messages-{how}",
        lambda s, w: kf.aggregate(s, INDEX, how, gather=PADDED, weights=w, **options),
        ((4, 2), (6,)),
    )
    yield Call(
        f"omit-{how}",
        lambda s: kf.aggregate(s.masked_fill(torch.eye(6, 2) > 0, NAN), INDEX, how, nan="omit", **options),
        ((6, 2),),
    )


def _several(s):
    names = ("count", "mean", "std", "median", "quantile")
    return torch.stack(kf.aggregate(s, INDEX, names, size=5, ddof=1, q=0.8)).nan_to_num()


CALLS = [
    *(call for how in ("var", "std", "first", "last", "median", "quantile") for call in _by_key(how)),
    Call("several", _several, ((6,),)),
    Call("cumsum", lambda s: kf.cumsum(s, PADDED, size=5, dim=1, invalid="skip"), ((2, 6),)),
    Call("label image", lambda s: kf.aggregate(s, INDEX.view(2, 3), "var", size=4, fill=0), ((2, 3, 2),)),
]
USUAL = "several", "cumsum", "messages-std"


@pytest.mark.parametrize("call", some(CALLS, *USUAL))
def test_against_finite_differences(call):
    assert torch.autograd.gradcheck(call.function, call.inputs(), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call.function, call.inputs(), check_fwd_over_rev=True)


@pytest.mark.parametrize("call", some(CALLS, *USUAL))
def test_as_one_graph(call):
    compiled = torch.compile(call.function, fullgraph=True, backend="aot_eager", dynamic=True)
    torch.testing.assert_close(*(with_gradients(each, call.inputs()) for each in (compiled, call.function)))


@pytest.mark.skipif(not TRITON[0].interpreted, reason="CPU tensors reach Triton only without a device")
@pytest.mark.parametrize("call", some(CALLS, "several", "cumsum"))
def test_on_the_triton_kernels(call):
    expected = with_gradients(call.function, call.inputs())
    with backends.force("triton"):
        torch.testing.assert_close(with_gradients(call.function, call.inputs()), expected)


@pytest.mark.parametrize("how", ["count", "std", "last", "median", "cumsum"])
def test_under_vmap(how):
    def call(src, index):
        return kf.cumsum(src, index, size=4) if how == "cumsum" else kf.aggregate(src, index, how, size=4)

    src, indices = torch.arange(12.0).view(2, 6).sin(), torch.stack([INDEX, INDEX.flip(0)])
    for index, axis in ((INDEX, None), (indices, 0)):
        expected = torch.stack(list(map(call, src, index.expand(2, 6))))
        torch.testing.assert_close(torch.vmap(call, (0, axis))(src, index), expected, equal_nan=True)


def test_one_graph_serves_keyed_groups_and_other_options():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def call(src, groups, q, ddof):
        return *kf.aggregate(src, groups, ("quantile", "var"), q=q, ddof=ddof), kf.cumsum(src, groups)

    for entries, q, ddof in ((6, 0.25, 0), (9, 0.5, 1), (12, 0.75, 2)):
        arguments = torch.arange(entries) ** 2.0, kf.group_by(torch.arange(entries) // 3 << 40), q, ddof
        torch.testing.assert_close(call(*arguments), call.__wrapped__(*arguments))


def _gradient(values, how, **options):
    src = torch.tensor(values, requires_grad=True)
    kf.aggregate(src, torch.zeros(len(values), dtype=torch.int64), how, **options).nan_to_num().backward()
    return src.grad.tolist()


def test_where_there_is_no_slope():
    assert _gradient([1e9, 1e9, 1e9], "std") == [0, 0, 0]
    assert _gradient([5.0], "std", ddof=1) == _gradient([NAN], "var", ddof=1) == [0]
    assert _gradient([1.0, 2, 2, 7], "median") == [0, 0.5, 0.5, 0]
    assert _gradient([1.0, 1, 2, 7], "median") == [0.25, 0.25, 0.5, 0]


@pytest.mark.parametrize("nan", ["propagate", "omit"])
def test_the_slope_of_a_deviation_is_accurate_at_any_scale(nan):
    for scale in (3e38, 1e20, 1e-25, 1e-39):
        assert _gradient([-scale, 0, scale], "std", ddof=1, nan=nan) == pytest.approx(
            [-0.5, 0, 0.5], abs=1e-6
        )
    assert _gradient([1e7, 1e7 + 1, 1e7 + 1], "var", nan=nan) == pytest.approx([-4 / 9, 2 / 9, 2 / 9], 1e-5)
