"""Gradients at ties, zeros and NaNs; what a call saves and writes; and what a backward pass costs."""

import itertools
import math

import pytest
import torch
from calls import GATHER, INDEX, with_gradients
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import gradgradcheck
from torch.func import jacfwd, jacrev
from torch.profiler import profile
from torch.testing import assert_close

import keyfold as kf
from keyfold.core import dispatch
from keyfold.core.problem import Group, Scatter
from keyfold.groups import Groups
from keyfold.torch import termwise
from support import REDUCTIONS

NAN, INF = math.nan, math.inf


def leaf(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def one_group(src):
    return torch.zeros(len(src), dtype=torch.int64)


@pytest.mark.parametrize(
    ("how", "values", "options", "expected"),
    [
        ("amax", [3, 3, 1], {}, [0.5, 0.5, 0]),
        ("amax", [3, 3, 1], {"return_arg": True}, [1, 0, 0]),
        ("amin", [NAN, 1, NAN], {}, [0.5, 0, 0.5]),
        ("amin", [NAN, 1, 2], {"nan": "omit"}, [0, 1, 0]),
        ("amax", [-INF, -INF], {}, [0.5, 0.5]),
        ("mean", [NAN, 1, 2], {"nan": "omit"}, [0, 0.5, 0.5]),
        ("prod", [2, 0, 3], {}, [0, 6, 0]),
        ("prod", [2, 0, 3, 0, 5, 0, 0], {}, [0] * 7),
        ("prod", [1e-30, 1e-30], {}, [1e-30, 1e-30]),
        ("prod", [INF, 2, -3, 1, 1], {}, [-6, -INF, INF, -INF, -INF]),
        ("prod", [NAN, 2, 3], {}, [6, NAN, NAN]),
        ("prod", [NAN, 2, 3], {"nan": "omit"}, [0, 3, 2]),
        ("logsumexp", [1e30, 1e30, -INF], {}, [0.5, 0.5, 0]),
        ("logsumexp", [-INF, -INF], {}, [0, 0]),
        ("logsumexp", [INF, 1], {}, [1, 0]),
    ],
)
def test_special_terms(how, values, options, expected):
    def function(src):
        out = kf.aggregate(src, one_group(src), how, **options)
        return out[0] if "return_arg" in options else out

    src, expected = leaf(values), torch.tensor(expected, dtype=torch.float32)
    assert_close(
        torch.autograd.grad(function(src), src, -torch.ones(1))[0],
        -expected,
        atol=0,
        rtol=1e-6,
        equal_nan=True,
    )
    if expected.isfinite().all():
        assert_close(jacfwd(function)(src)[0], expected, atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "expected"), [([1e-200, 1e-200], [1e-200, 1e-200]), ([1e200, 1e200, 1], [1e200, 1e200, INF])]
)
def test_a_product_out_of_range_has_its_gradient(values, expected):
    src = leaf(values, torch.float64)
    kf.aggregate(src, one_group(src), "prod").backward()
    assert src.grad.tolist() == expected


@pytest.mark.parametrize("zeros", range(5))
def test_second_derivatives_of_a_product_at_zeros(zeros):
    src = leaf([2.0, -3.0, *[0.0] * zeros, 0.5, 4.0], torch.float64)
    assert gradgradcheck(
        lambda t, s: kf.index_reduce(t, 0, one_group(s), s, "prod"), (leaf([1.5], torch.float64), src)
    )


def by_backward(function):
    return lambda x: torch.autograd.functional.jacobian(function, x, create_graph=True)


def product_derivatives(values, order):
    """The product of the terms that are left, where no term is differentiated twice."""
    found = torch.zeros((len(values),) * order, dtype=torch.float64)
    for chosen in itertools.permutations(range(len(values)), order):
        found[chosen] = math.prod(each for place, each in enumerate(values) if place not in chosen)
    return found


@pytest.mark.parametrize(
    ("values", "modes"),
    [
        ([0, 0, 0, 5], [by_backward] * 3),
        ([0, 0, 0, 5], [jacfwd] * 3),
        ([0, 0, 0, 5], [jacrev] * 3),
        ([0, 0, 0, 5], [jacfwd, jacrev, by_backward]),
        ([0, 3, 0, 0, 5, 0, -2], [jacrev, jacfwd, jacrev, jacfwd]),
        ([1e-200, 1e-200, 1e-200, 1e-200, 5], [jacrev, jacfwd, jacfwd]),
    ],
    ids=lambda items: "-".join(getattr(each, "__name__", str(each)) for each in items),
)
def test_higher_derivatives_of_a_product_at_zeros(values, modes):
    def function(src):
        return kf.aggregate(src, one_group(src), "prod", size=1)[0]

    for mode in modes:
        function = mode(function)
    assert_close(
        function(leaf(values, torch.float64)), product_derivatives(values, len(modes)), atol=0, rtol=1e-12
    )


@pytest.mark.parametrize("index", [[[0, 0], [1, 1]] * 5, [[0, 1], [1, 1]] * 4 + [[9, 0], [0, 9]]])
def test_third_derivatives_of_several_products_with_old_values(index):
    index, target = torch.tensor(index), torch.tensor([[2.0, 3.0], [-1.0, 0.5]], dtype=torch.float64)
    src = leaf([[0, 0]] * 5 + [[0, 2], [3, 0], [4, 5], [6, 7], [-2, 8]], torch.float64)

    def third(function):
        torch.manual_seed(0)
        found = function(src)
        for _ in range(3):
            (found,) = torch.autograd.grad(found, src, torch.rand_like(found), create_graph=True)
        return found

    def multiplied(src):
        return math.prod(torch.where(index[:, None] == torch.arange(2)[:, None], src[:, None], 1)) * target

    expected = third(multiplied)
    assert expected.any()
    assert_close(
        third(lambda src: kf.scatter_reduce(target, 0, index, src, "prod", invalid="skip")), expected
    )


def test_an_excluded_old_value_is_no_tie():
    target, src = leaf([0.0, 7.0]), leaf([0.0, -1.0])
    kf.scatter_reduce(target, 0, one_group(src), src, "amax", include_self=False).sum().backward()
    assert (target.grad.tolist(), src.grad.tolist()) == ([0, 1], [1, 0])


def test_an_included_old_value_ties():
    target, src = leaf([0.0, NAN]), leaf([0.0, -1.0])
    kf.scatter_reduce(target, 0, one_group(src), src, "amax").backward(torch.ones(2))
    assert (target.grad.tolist(), src.grad.tolist()) == ([0.5, 1], [0.5, 0])


@pytest.mark.parametrize("how", REDUCTIONS)
def test_a_source_beyond_the_index_gets_none(how):
    src = leaf([3.0, 3.0])
    kf.scatter_reduce(torch.zeros(1), 0, [0], src, how, include_self=False).backward()
    assert src.grad.tolist() == [1, 0]


def test_ties_are_counted_beyond_half_precision():
    src = torch.ones(70_000, dtype=torch.float16, requires_grad=True)
    kf.aggregate(src, one_group(src), "amax").backward()
    assert src.grad.unique().tolist() == [torch.tensor(1 / 70_000).half().item()]


@pytest.mark.parametrize("how", [*REDUCTIONS, "logsumexp"])
def test_a_dropped_term_gets_none_even_if_it_is_nan(how):
    src, weights = leaf([2.0, NAN]), leaf([3.0, NAN])
    kf.aggregate(src, [0, -1], how, weights=weights, invalid="skip").backward()
    assert (src.grad.tolist(), weights.grad.tolist()) == ([3, 0], [2, 0])


def test_offsets_changed_after_the_forward_pass():
    src, offsets = leaf([3.0, 3.0, 1.0]), torch.tensor([0, 2, 3])
    out = kf.aggregate(src, kf.segments(offsets), "amax")
    offsets.numpy()[1] = 1
    out.backward(torch.tensor([-1.0, 2.0]))
    assert src.grad.tolist() == [-0.5, -0.5, 2]


def test_groups_that_were_first_used_for_inference():
    src, groups = leaf([1.0, 2.0, 3.0]), kf.segments(torch.tensor([0, 2, 3]))
    with torch.inference_mode():
        kf.aggregate(src, groups, ignore_index=1)
    kf.aggregate(src, groups, ignore_index=1).sum().backward()
    assert src.grad.tolist() == [1, 1, 0]


def test_an_index_changed_after_the_forward_pass():
    index = INDEX.clone()
    out = kf.aggregate(leaf([1.0] * 6), index)
    index[0] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    "write",
    [
        lambda t: kf.index_add_(t, 0, [0], 1.0),
        lambda t: kf.at(t, [0], 1.0),
        lambda t: kf.bincount([0], out=t),
    ],
)
def test_a_write_without_gradients_is_noticed(write):
    factor = torch.ones(2)
    out = leaf([1.0, 2.0]) * factor
    write(factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[:2], lambda t: (t * 1).split(2)[0]])
def test_a_write_that_autograd_refuses_is_not_made(view):
    target = view(leaf([1.0, 2.0, 3.0, 4.0]))
    with pytest.raises(RuntimeError, match=r"leaf|view"):
        kf.index_add_(target, 0, [0], 1.0)
    assert target[0] == 1


@pytest.mark.parametrize("how", ["sum", "amax"])
def test_a_bad_index_leaves_the_target_and_its_history(how):
    target = leaf([1.0, 2.0]) * 1
    node = target.grad_fn
    with pytest.raises(IndexError, match=r"index\[1\] = 9"):
        kf.index_reduce_(target, 0, [0, 9], leaf([5.0, 5.0]), how)
    assert (target.tolist(), target.grad_fn) == ([1, 2], node)


@pytest.mark.parametrize("how", REDUCTIONS)
def test_a_source_inside_the_target_acts_as_a_copy(how):
    def reduce(copy):
        def function(x):
            x = x.clone()
            return kf.index_reduce_(x, 0, [1, 0, 1], copy(x[:3]), how)

        return with_gradients(function, [leaf([2.0, 3.0, 5.0, 7.0])])

    assert_close(reduce(lambda x: x), reduce(torch.clone))


@pytest.mark.parametrize(
    "function", [lambda s: kf.aggregate(s, INDEX, "amax"), lambda s: kf.bincount(INDEX, s)]
)
def test_a_result_may_be_written_to(function):
    src = leaf([1.0, -2.0, 3.0, -4.0, 2.0, 6.0])
    assert_close(*(with_gradients(lambda s, f=f: f(function(s)), [src]) for f in (torch.relu_, torch.relu)))


def test_lazily_conjugated_and_negated_tensors():
    values = torch.tensor([1 + 2j, 3 - 1j])
    assert kf.aggregate(values.conj(), [0, 0]).tolist() == [4 - 1j]
    assert kf.aggregate(values.conj().imag, [0, 0]).tolist() == [-1]
    assert kf.index_add_(values.clone().conj(), 0, [0], [1j]).tolist() == [1 - 1j, 3 + 1j]
    assert kf.index_add_(values.clone(), 0, [0, 0], values.conj()).tolist() == [5 + 1j, 3 - 1j]


def test_meta_and_fake_tensors_give_shapes():
    def call(device):
        src, index = torch.empty(6, 3, device=device), torch.empty(6, dtype=torch.int64, device=device)
        kf.index_reduce_(src, 0, index, src.clone(), "amax")
        return kf.aggregate(src, kf.group(index, 5)).shape, kf.aggregate(src, kf.segments(index)).shape

    assert call("meta") == ((5, 3), (5, 3))
    with FakeTensorMode():
        assert call("cpu") == ((5, 3), (5, 3))
    with pytest.raises(ValueError, match="pass size="):
        kf.bincount(torch.empty(6, dtype=torch.int64, device="meta"))


def test_explain_sees_the_forward_plan():
    plans = [
        kf.explain(kf.index_reduce_, torch.ones(5, requires_grad=needed) * 1, 0, INDEX, torch.ones(6), "amax")
        for needed in (True, False)
    ]
    assert plans[0] == plans[1]


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        function()
    return [each.numel() for each in saved if each.is_floating_point()]


def test_a_sum_saves_only_what_the_other_factor_needs():
    src, weights = torch.ones(4, 3), torch.ones(6)
    assert saved_by(lambda: kf.aggregate(src.requires_grad_(), INDEX, "mean", gather=GATHER)) == []
    assert saved_by(lambda: kf.aggregate(src, INDEX, gather=GATHER, weights=weights)) == [6]


def largest_allocation(function):
    with profile(profile_memory=True, acc_events=True) as profiler:
        function()
    return max(event.self_cpu_memory_usage for event in profiler.events())


@pytest.mark.parametrize(("how", "own"), [("sum", False), ("mean", True), ("prod", True), ("amax", False)])
def test_an_in_place_call_costs_by_its_updates(how, own):
    target, src = torch.ones(1 << 20, requires_grad=True) * 1, leaf([1.0] * 6)
    assert (
        largest_allocation(lambda: kf.scatter_reduce_(target, 0, INDEX, src, how, include_self=own)) < 1 << 16
    )


def graph(edges=1024, nodes=32, width=64):
    torch.manual_seed(0)
    ends = torch.randint(nodes, (2, edges))
    return *ends, torch.rand(nodes, width, requires_grad=True), torch.rand(edges, requires_grad=True)


OPTIONS = [
    *({"reduce": how} for how in (*REDUCTIONS, "logsumexp")),
    {"nan": "omit"},
    {"reduce": "amax", "return_arg": True},
]


def step(index, gather, src, weights, options):
    out = kf.aggregate(src, index, gather=gather, weights=weights, **options)
    return torch.autograd.grad((out[0] if "return_arg" in options else out).sum(), (src, weights))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_no_array_holds_every_term(monkeypatch, options):
    monkeypatch.setattr(termwise, "BLOCK_TERMS", 1 << 11)
    assert largest_allocation(lambda: step(*graph(), options)) <= 1024 * 64 * 4 // 8


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_fixed_graph_is_not_sorted_again(monkeypatch, options):
    index, gather, src, weights = graph()
    index, gather, scatter = kf.group(index), kf.group(gather), dispatch._SOLVERS[Scatter]

    def watched(lib, backend, problem):
        values = problem.index.values
        # A broadcast index has nothing to sort, and one of the result's shape picks each output's winner.
        assert isinstance(values, Groups) or lib.layout(values).strides == (0,) or values.shape[0] == 32
        return scatter(lib, backend, problem)

    monkeypatch.setitem(dispatch._SOLVERS, Scatter, watched)
    monkeypatch.delitem(dispatch._SOLVERS, Group)
    step(index, gather, src, weights, options)


@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[5]], ids=str)
def test_gradients_have_the_same_bits_on_any_number_of_threads(set_threads, options):
    inputs, before, found = graph(1 << 15), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            set_threads(threads)
            torch.set_num_threads(threads)
            found.append(step(*inputs, options))
    finally:
        torch.set_num_threads(before)
    assert_close(*found, rtol=0, atol=0)
