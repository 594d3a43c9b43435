"""PyTorch's own operators under `accelerate()`."""

import re
import threading
import warnings

import pytest
import torch
from calls import GRID, INDEX, exhaustive
from torch.nn import functional
from torch.testing import assert_close

import keyfold as kf
import support
from keyfold.backends import Unavailable
from keyfold.torch import aten, routing

OPERATORS = (
    "bincount",
    "scatter_add",
    "scatter_reduce",
    "index_add",
    "index_reduce",
    "index_put",
    "nn.functional.embedding",
    "put",
    pytest.param("_segment_reduce", marks=exhaustive),
)


def stalling_sum():
    """4992 from keyfold; PyTorch's bfloat16 sum of rows stalls at 256."""
    zeros, ones = torch.zeros(1, 2, dtype=torch.bfloat16), torch.ones(5000, 2, dtype=torch.bfloat16)
    return zeros.index_add(0, torch.zeros(5000, dtype=torch.int32), ones)[0, 0].item()


def test_it_starts_at_once_and_ends_with_its_last_user():
    plain = stalling_sum()
    assert plain != 4992
    outer = kf.accelerate()
    try:
        with kf.accelerate() as inner:
            assert stalling_sum() == 4992
        inner.close()
        assert stalling_sum() == 4992
    finally:
        outer.close()
    assert stalling_sum() == plain
    assert (outer.taken, inner.taken) == ({"index_add": 2}, {"index_add": 1})


def test_a_cell_that_is_run_twice_can_be_turned_off():
    plain = stalling_sum()
    for exact in (True, False):
        use = kf.accelerate(exact=exact)
    assert stalling_sum() == 4992
    assert not kf.core.settings.all_exact
    use.close()
    assert stalling_sum() == plain


def test_a_use_that_was_never_held_outlasts_later_ones():
    kf.accelerate()
    try:
        kf.accelerate().close()
        assert stalling_sum() == 4992
    finally:
        kf.torch.acceleration._set_uses()


def test_it_reaches_other_threads_and_inference_mode():
    with kf.accelerate() as report:
        thread = threading.Thread(target=torch.inference_mode()(stalling_sum))
        thread.start()
        thread.join()
    assert report.taken == {"index_add": 1}


def test_it_reaches_backward_passes():
    x = torch.ones(5, 2, requires_grad=True)
    rows = x[INDEX] + x.index_select(0, INDEX) + x.gather(0, GRID) + torch.nn.functional.embedding(INDEX, x)
    expected = torch.autograd.grad(rows.sum(), x, retain_graph=True)
    with kf.accelerate() as report:
        assert_close(torch.autograd.grad(rows.sum(), x), expected)
    names = {name.rstrip("_") for name in report.taken}
    assert names == {"_index_put_impl", "index_add", "scatter_add", "embedding_dense_backward"}


def test_the_report():
    x = torch.zeros(5)
    with kf.accelerate() as report:
        x.scatter_add_(0, INDEX, torch.ones(6))
        x[INDEX] = 1.0
        torch.bincount(INDEX[:0])
    assert str(report).splitlines() == [
        "keyfold took 1 calls and handed back 1",
        "  took 1 x scatter_add_",
        "  handed back 1 x bincount: input that is not a 1-D tensor of integers, or is empty",
    ]


def gradient(function, *shape):
    weight = torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)
    out = function(weight)
    return torch.autograd.grad(out, weight, torch.ones_like(out))[0]


def bags(mode, **options):
    return lambda i, x: gradient(
        lambda w: functional.embedding_bag(i[:, None], w, mode=mode, **options), 1, 2
    )


def sparse(index, ones, rank=1):
    return torch.sparse_coo_tensor(index.expand(rank, -1), ones, (1,) * rank, check_invariants=True)


DOORS = {
    "sum of bags": bags("sum"),
    "mean of bags": bags("mean"),
    "max of bags": bags("max"),
    "sparse gradient of bags": lambda i, x: bags("sum", sparse=True)(i, x).coalesce().values(),
    "take": lambda i, x: gradient(lambda w: w.take(i), 1),
    "segment_reduce": lambda i, x: torch.segment_reduce(x, "sum", lengths=torch.tensor([len(x)])),
    "put_": lambda i, x: x.new_zeros(1).put_(i, x, accumulate=True),
    "scatter_": lambda i, x: x.new_zeros(1).scatter_(0, i, x, reduce="add"),
    "scatter_ of a number": lambda i, x: x.new_zeros(1).scatter_(0, i, 1, reduce="add"),
    "coalesce": lambda i, x: sparse(i, x, 2).coalesce().values(),
    "to_dense": lambda i, x: sparse(i, x, 2).to_dense(),
    "step by a sparse gradient": lambda i, x: x.new_zeros(1).add_(sparse(i, -x), alpha=-1),
}


@pytest.mark.parametrize("name", DOORS)
def test_no_sum_stalls(name):
    with kf.accelerate():
        total = DOORS[name](torch.zeros(5000, dtype=torch.int64), torch.ones(5000, dtype=torch.bfloat16))
    assert set(total.flatten().tolist()) == {4992}


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_that_are_empty_padded_or_weighted(mode):
    def pulled(**options):
        weight = torch.arange(10.0).view(5, 2).sin().requires_grad_()
        out = functional.embedding_bag(INDEX, weight, torch.tensor([0, 0, 1, 2, 6]), mode=mode, **options)
        return torch.autograd.grad(out.square().sum(), weight)

    cases = [{"padding_idx": 0}, {"include_last_offset": True}]
    cases += [{"per_sample_weights": torch.arange(6.0)}] * (mode == "sum")
    expected = [pulled(**options) for options in cases]
    with kf.accelerate() as report:
        assert_close([pulled(**options) for options in cases], expected)
    assert report.taken["_embedding_bag_dense_backward"] == len(cases)


def test_bags_are_scaled_by_each_words_own_frequency():
    weight = torch.ones(5, 2, requires_grad=True)
    with kf.accelerate():
        functional.embedding_bag(INDEX[None], weight, mode="sum", scale_grad_by_freq=True).sum().backward()
    assert weight.grad[:, 0].tolist() == [1, 0, 1, 1, 0]


def test_the_report_names_what_stays_with_pytorch():
    image = torch.ones(1, 1, 4, 4, requires_grad=True)
    with kf.accelerate() as report:
        functional.interpolate(image, scale_factor=2, mode="bilinear").sum().backward()
        torch.eye(2).to_sparse() @ torch.ones(2, 2)
    assert {"upsample_bilinear2d_backward", "mm"} <= {name for name, _ in report.handed_back}
    assert image.grad.sum() == 64


def test_each_listed_operator_exists():
    for layout, overloads in aten.UNROUTED.items():
        for overload in overloads:
            assert torch.library.get_kernel(f"aten::{overload}", f"{layout}CPU")


def raising(error):
    def function(*arguments, **options):
        raise error

    return function


@pytest.mark.parametrize("kind", [TypeError, ValueError, IndexError, RuntimeError])
def test_a_bug_raises_and_nothing_is_written(monkeypatch, kind):
    monkeypatch.setattr(kf, "index_add_", raising(kind("a bug")))
    target = torch.zeros(5)
    with kf.accelerate(), pytest.raises(kind, match="a bug"):
        target.index_add_(0, INDEX, torch.ones(6))
    assert not target.any()


def test_without_triton_it_hands_back_and_says_so_once(monkeypatch):
    monkeypatch.setattr(kf, "index_add", raising(Unavailable("no C compiler")))
    monkeypatch.setattr(routing, "_told", set())
    plain = stalling_sum()
    with kf.accelerate() as report, warnings.catch_warnings(record=True, action="always") as told:
        assert stalling_sum() == stalling_sum() == plain
    assert ["no C compiler" in str(each.message) for each in told] == [True]
    assert report.handed_back == {("index_add", "Triton cannot run: no C compiler"): 2}


class Units(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        return super().__torch_function__(function, types, arguments, options)


LENIENT = {
    "alpha cut to an integer": lambda: torch.zeros(5).long().index_add(0, INDEX, INDEX, alpha=2.5),
    "alpha that wraps": lambda: torch.zeros(5).byte().index_add(0, INDEX, INDEX.byte(), alpha=-1),
    "expanded target": lambda: torch.zeros(1).expand(5).index_put_((INDEX,), torch.ones(6), accumulate=True),
    "subclass": lambda: torch.zeros(5).index_add(0, INDEX, torch.ones(6).as_subclass(Units)).tolist(),
}


@pytest.mark.parametrize("name", LENIENT)
def test_what_only_pytorch_accepts_is_handed_back(name):
    expected = LENIENT[name]()
    with kf.accelerate() as report:
        assert_close(LENIENT[name](), expected)
    assert report.handed_back.total() == 1


def test_after_a_graph_break():
    @torch.compile(backend="eager")
    def function(index):
        return torch.bincount(index + 1) * 2

    with kf.accelerate() as report:
        assert function(INDEX).tolist() == [0, 4, 0, 6, 2]
    assert report.taken == {"bincount": 1}


ONES = torch.ones(3)
BAD = torch.tensor([0, 9, 1])
GOOD = torch.tensor([0, 2, 2])
REFUSED = {
    "scatter out of range": lambda x: x.scatter_add_(0, BAD, ONES),
    "row out of range": lambda x: x.index_add_(0, BAD, ONES),
    "negative row": lambda x: x.index_reduce_(0, -GOOD, ONES, "amax"),
    "put out of range": lambda x: x.index_put_((BAD,), ONES, accumulate=True),
    "other type": lambda x: x.index_add_(0, GOOD, ONES.half()),
    "narrow index": lambda x: x.scatter_add_(0, GOOD.short(), ONES),
    "0-d source": lambda x: x.scatter_add_(0, GOOD, ONES[0]),
    "0-d rows": lambda x: x.index_add_(0, GOOD, ONES[0]),
    "overlap": lambda x: x.index_add_(0, GOOD, x),
    "expanded target": lambda x: x[:1].expand(3).scatter_add_(0, GOOD, ONES),
    "bad dim": lambda x: x.scatter_add_(1, GOOD, ONES),
    "sum of rows": lambda x: x.index_reduce_(0, GOOD, ONES, "sum"),
    "unknown reduction": lambda x: x.scatter_reduce_(0, GOOD, ONES, "logsumexp"),
    "negative count": lambda x: torch.bincount(-GOOD),
    "count of rank 2": lambda x: torch.bincount(GRID),
    "count of bool": lambda x: torch.bincount(GOOD > 0),
    "flat position out of range": lambda x: x.put_(BAD, ONES, accumulate=True),
    "unknown reduction of scatter": lambda x: x.scatter_(0, GOOD, ONES, reduce="mean"),
    "lengths that fall short": lambda x: torch.segment_reduce(x, "sum", lengths=GOOD[:2]),
    "negative length": lambda x: torch.segment_reduce(x, "sum", lengths=torch.tensor([4, -1])),
    "out of another type": lambda x: torch.index_add(x, 0, GOOD, ONES, out=torch.empty(3, dtype=torch.int64)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_errors_are_pytorchs_and_nothing_is_written(name):
    with pytest.raises(Exception) as plain:
        REFUSED[name](torch.zeros(3))
    target = torch.zeros(3)
    with kf.accelerate(), pytest.raises(plain.type) as routed:
        REFUSED[name](target)
    assert str(routed.value).splitlines()[0] == str(plain.value).splitlines()[0]
    assert not target.any()


TAKEN = {
    "transposed": lambda x: x.T.index_add(1, INDEX, torch.ones(2, 6), alpha=2),
    "out": lambda x: torch.scatter_reduce(x, 0, GRID, torch.ones(6, 2), "mean", out=torch.empty(0)),
    "max": lambda x: x.scatter_reduce(0, GRID, torch.full((6, 2), 5.0), "max"),
    "negative": lambda x: x.index_put((-INDEX,), torch.ones(2), accumulate=True),
    "mask": lambda x: x.index_put((x[:, 0] > 5, torch.tensor([1])), torch.ones(2), accumulate=True),
    "columns": lambda x: torch.func.grad(lambda x: x[:, INDEX % 2].square().sum())(x),
    "beside its source": lambda x: x[:2].index_add_(0, torch.tensor([1, 1]), x[2:4]),
    "tangent": lambda x: torch.func.jvp(lambda x: x.clone().index_add_(0, INDEX[:5], x), (x,), (x,))[1],
    "put into a view": lambda x: x.T.put_(-INDEX, torch.arange(6.0), accumulate=True),
    "offsets in a batch": lambda x: torch.segment_reduce(x.T, "max", offsets=GRID[[1, 0, 3]].T, axis=1),
    "scatter a product": lambda x: x.scatter(0, GRID, 2, reduce="multiply"),
    "take": lambda x: torch.func.grad(lambda x: x.take(-GRID).square().sum())(x),
    "integer weights": lambda x: torch.bincount(INDEX, INDEX.int(), 7),
}


@pytest.mark.parametrize("name", TAKEN)
def test_results_are_pytorchs(name):
    expected = TAKEN[name](torch.arange(10.0).view(5, 2))
    with kf.accelerate() as report:
        assert_close(TAKEN[name](torch.arange(10.0).view(5, 2)), expected, check_stride=True)
    assert report.taken
    assert not report.handed_back


@pytest.fixture(scope="module")
def op_db():
    # Importing it freezes PyTorch's global flags, which other tests must be able to set.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def outcome(op, sample):
    """What a sample gives: by the function, in place, and in the backward pass."""
    sample = sample.transform(
        lambda each: (
            each.detach().clone().requires_grad_(each.requires_grad)
            if isinstance(each, torch.Tensor)
            else each
        )
    )
    found = [op(sample.input, *sample.args, **sample.kwargs)]
    if op.inplace_variant:
        found.append(op.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs))
    leaves = [each for each in (sample.input, *sample.args) if getattr(each, "requires_grad", False)]
    if found[0].requires_grad:
        found += torch.autograd.grad(found[0], leaves, torch.ones_like(found[0]), allow_unused=True)
    return [each.to_dense() for each in found if each is not None]


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("device", ["cpu", *support.accelerators()])
@pytest.mark.parametrize("name", OPERATORS)
def test_pytorchs_own_samples(op_db, name, device, dtype):
    ops = [op for op in op_db if op.name == name and dtype in op.supported_dtypes(device)]
    if not ops:
        pytest.skip("PyTorch has no such operator for this type")
    for op in ops:
        samples = list(op.sample_inputs(device, dtype, dtype.is_floating_point and op.supports_autograd))
        expected = [outcome(op, sample) for sample in samples]
        with kf.accelerate() as report:
            assert_close([outcome(op, sample) for sample in samples], expected, equal_nan=True)
        assert report.taken
        assert [why for _, why in report.handed_back if not re.search("empty|initial", why)] == []
