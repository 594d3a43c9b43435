"""`exact=True` gives the sum or mean of rational arithmetic, rounded once."""

import dask.array as da
import numpy as np
import pytest
import rationals
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rationals import assert_same, hard

import keyfold as kf
from comparison import host
from keyfold.core import exact
from keyfold.core import settings as call_settings
from keyfold.prepared.calls import forget
from keyfold.prepared.recording import Effects
from support import FLOATS, array, draw, draw_index

REDUCTIONS = st.sampled_from(["sum", "mean"])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [None, 19])
def test_on_the_cpu(dtype, width):
    @settings(max_examples=150 if width is None else 40)
    @given(rationals.sums(dtype, width), REDUCTIONS, st.booleans(), st.booleans())
    def check(case, reduce, weighted, grouped):
        src, index, size = case
        weights = src.reshape(-1)[::-1][: len(src)].copy() if weighted else None
        keys = kf.group(index, size) if grouped else index
        found = kf.aggregate(src, keys, reduce, size=size, weights=weights, exact=True)
        assert_same(found, rationals.aggregate(src, index, reduce, size, weights))

    check()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_on_every_back_end(backend, rng, dtype, reduce):
    kinds = rationals.KINDS[: 4 if backend.interpreted and dtype == "float64" else None]
    for kind in kinds:
        src, index = hard(rng, (24, 2), dtype, kind), rng.integers(0, 4, 12).repeat(2)
        found = backend.run(kf.aggregate, src, index, reduce, size=5, exact=True)
        assert_same(found, rationals.aggregate(src, index, reduce, 5))


@pytest.mark.parametrize("kind", ["plain", "huge"])
def test_products_are_taken_in_float64_on_every_back_end(backend, rng, kind):
    src, weights, index = (
        hard(rng, (12, 2), "float32", kind),
        hard(rng, 12, "float32", kind),
        np.arange(12) // 4,
    )
    src[1::4], weights[1::4], weights[2::4], weights[3::4] = src[::4], -weights[::4], 1e-9, 3e-9
    found = backend.run(kf.aggregate, src, index, weights=weights, exact=True)
    assert_same(found, rationals.aggregate(src, index, "sum", 3, weights))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mean_that_rounds_to_zero_is_positive(backend, dtype):
    src, index = array([-np.finfo(dtype).smallest_subnormal, 0, 0], dtype), np.zeros(3, int)
    assert_same(backend.run(kf.aggregate, src, index, "mean", exact=True), np.zeros(1, dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_strategy_and_order(forced, rng, dtype):
    entries = 60 if forced.interpreted else 5000
    src, index = draw(rng, entries, dtype), draw_index(rng, entries, 9)
    order = rng.permutation(entries)
    found = forced.run(kf.aggregate, src[order], index[order], "mean", size=9, exact=True)
    assert_same(found, rationals.aggregate(src, index, "mean", 9))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_ordinary_data_needs_no_second_pass(rng, monkeypatch, dtype, reduce):
    monkeypatch.setattr(exact, "_flat_keys", None)
    src, index = draw(rng, 20_000, dtype), rng.integers(0, 5000, 20_000)
    found = kf.aggregate(src, index, reduce, size=5000, exact=True)
    assert_same(found, rationals.aggregate(src, index, reduce, 5000))


def test_hard_data_goes_a_block_at_a_time(rng, monkeypatch):
    monkeypatch.setattr(exact, "_BLOCK_TERMS", 50)
    src, index = hard(rng, (20, 3, 5), "float64", "cancelling"), rng.integers(0, 3, 10).repeat(2)
    assert_same(kf.aggregate(src, index, size=3, exact=True), rationals.aggregate(src, index, "sum", 3))


def _at(target, index, src, **options):
    kf.at(target, index, src, **options)
    return target


def _elements(index, src):
    return (index[:, None] + 0 * (src > 0)).reshape(src.shape)


UPDATES = {
    "at": ("sum", _at),
    "at, mean": ("mean", lambda t, i, s, **o: _at(t, i, s, reduce="mean", **o)),
    "index_add": ("sum", lambda t, i, s, **o: kf.index_add(t, 0, i, s, **o)),
    "index_add_": ("sum", lambda t, i, s, **o: kf.index_add_(t.T, 1, i, s.T, **o).T),
    "index_reduce": ("mean", lambda t, i, s, **o: kf.index_reduce(t, 0, i, s, "mean", **o)),
    "index_reduce_": ("mean", lambda t, i, s, **o: kf.index_reduce_(t, 0, i, s, "mean", **o)),
    "scatter_add": ("sum", lambda t, i, s, **o: kf.scatter_add(t, 0, _elements(i, s), s, **o)),
    "scatter_add_": ("sum", lambda t, i, s, **o: kf.scatter_add_(t.T, 1, _elements(i, s).T, s.T, **o).T),
    "scatter_reduce": ("mean", lambda t, i, s, **o: kf.scatter_reduce(t, 0, _elements(i, s), s, "mean", **o)),
    "scatter_reduce_": ("sum", lambda t, i, s, **o: kf.scatter_reduce_(t, 0, _elements(i, s), s, "sum", **o)),
    "sorted": (
        "sum",
        lambda t, i, s, **o: kf.scatter_add_with_sorted(t, s, i[i.argsort()], i.argsort(), **o),
    ),
    "sorted_": (
        "sum",
        lambda t, i, s, **o: kf.scatter_add_with_sorted_(t, s, i[i.argsort()], i.argsort(), **o),
    ),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("size", [4, 200])
def test_an_old_value_is_a_term(backend, rng, name, size):
    reduce, update = UPDATES[name]
    for kind in ("ties", "special")[: 1 if backend.interpreted else 2]:
        old, src = hard(rng, (size, 2), "float32", kind), hard(rng, (16, 2), "float32", kind)
        index = rng.integers(0, 3, 16) * (size // 4)
        found = backend.run(update, old, index, src, exact=True)
        assert_same(found, rationals.aggregate(src, index, reduce, size, old=old))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_wide_rows_in_place_whether_or_not_a_plain_sum_rounds(rng, dtype, reduce):
    for kind in rationals.KINDS:
        old, src = hard(rng, (400, 18), dtype, kind), hard(rng, (300, 18), dtype, kind)
        index = np.append(np.zeros(200, int), rng.integers(1, 40, 100))
        found = _at(old.copy(), index, src, reduce=reduce, exact=True)
        assert_same(found, rationals.aggregate(src, index, reduce, 400, old=old))


@pytest.mark.parametrize(("dtype", "digits"), [("bfloat16", 8), ("float32", 24)])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_old_value_far_below_a_tie_decides_it(dtype, digits, sign):
    src = np.tile(array([[1], [2.0**-digits]], dtype), 18)
    found = _at(np.tile(array([[sign * 2.0**-100]], dtype), (3, 18)), np.zeros(2, int), src, exact=True)
    assert (found[0].astype(float) == 1 + (sign > 0) * 2.0 ** (1 - digits)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [5, 300])
def test_single_numbers_that_meet_in_a_slot(rng, dtype, size):
    index = np.concatenate([rng.integers(0, size, 1024), np.where(rng.random(1024) < 0.9, 3, 4)])
    for kind in rationals.KINDS:
        src = hard(rng, len(index), dtype, kind)
        assert_same(
            kf.aggregate(src, index, size=size, exact=True), rationals.aggregate(src, index, "sum", size)
        )


@pytest.mark.parametrize("width", [2, 3])
def test_runs_of_rows_that_fill_half_a_register(rng, width):
    src, offsets = hard(rng, (40, width), "bfloat16", "ties"), np.arange(0, 41, 4)
    found = kf.aggregate(src, kf.segments(offsets), exact=True)
    assert_same(found, rationals.aggregate(src, np.arange(40) // 4, "sum", 10))


HARD = [1e30, 1, -1e30]


def test_the_other_options(backend):
    def run(function, *args, **options):
        return host(backend.run(function, *args, exact=True, **options)).tolist()

    src, index = array([*HARD, np.nan]), np.zeros(4, int)
    assert run(kf.aggregate, src, index, "mean", size=2, nan="omit", fill=7) == [np.float32(1 / 3), 7]
    assert run(kf.aggregate, src, np.array([1, 1, 1, -1]), ignore_index=-1) == [0, 1]
    assert run(kf.aggregate, src, index, gather=np.array([0, 1, 1, 2])) == [2]
    assert run(kf.aggregate, src[:3] * array(1 - 2j, "complex64"), index[:3]) == [1 - 2j]
    assert run(kf.aggregate, src[:3], index[:3], weights=array([2j] * 3, "complex64")) == [2j]
    assert run(kf.aggregate, src[:3], index[:3], "amax") == [src[0]]
    assert run(kf.aggregate, array([1e308, 1e308, -1e308], "float64"), index[:3]) == [1e308]
    assert run(kf.index_reduce_, src[3:], 0, index[:3], src[:3] * 3, "mean", include_self=False) == [1]
    assert run(kf.index_add, array([1]), 0, index[:3], src[:3], alpha=3) == [4]
    assert run(kf.bincount, index[:3] + 1, src[:3]) == [0, 1]
    assert run(kf.bincount, np.array([[0] * 3, [1] * 3]), array([HARD] * 2), dim=1) == [[1, 0], [0, 1]]
    assert run(kf.bincount, (index[:3], index[:3] + 1), src[:3], length=(1, 2)) == [[0, 1]]
    assert run(_at, array([[1, 1], [1, 1]]), (index[:3] - 1, index[:3]), src[:3]) == [[1, 1], [2, 1]]


@pytest.mark.parametrize("size", [2, 200])
def test_bad_input_writes_nothing(size):
    target = np.zeros(size)
    with pytest.raises(IndexError, match=r"index\[1\]"):
        kf.index_add_(target, 0, np.array([0, size]), np.ones(2), exact=True)
    with pytest.raises(ValueError, match="sorted_index"):
        kf.scatter_add_with_sorted_(target, np.ones(2), np.array([1, 0]), exact=True)
    with pytest.raises(ValueError, match="'prod' cannot be exact"):
        kf.at(target, [0], 2.0, "prod", exact=True)
    with pytest.raises(ValueError, match="'logsumexp' cannot be exact"):
        kf.aggregate([1.0], [0], "logsumexp", exact=True)
    assert not target.any()


@pytest.mark.parametrize("dtype", FLOATS)
@settings(max_examples=15)
@given(st.data(), REDUCTIONS, st.integers(3, 40))
def test_any_chunking(dtype, data, reduce, length):
    src, index, size = data.draw(rationals.sums(dtype, 3))
    found = kf.aggregate(da.from_array(src, (length, 2)), index, reduce, size=size, exact=True)
    assert_same(found.compute(scheduler="sync"), rationals.aggregate(src, index, reduce, size))
    weights, keys = da.from_array(src, (length, 2)), index[:, None].repeat(3, 1)
    found = kf.bincount(keys, weights, length=size, dim=0, dtype=dtype, exact=True)
    assert_same(found.compute(scheduler="sync").T, rationals.aggregate(src, index, "sum", size))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_summed_exactly(compiled):
    hard, zeros, each = torch.tensor(HARD), torch.zeros(3, dtype=int), torch.arange(3)

    def program(table, rows, weights):
        return (
            kf.take(table, zeros, exact=True),
            kf.aggregate(rows, each, gather=zeros, size=3, exact=True),
            kf.aggregate(torch.ones(1, 3), zeros[:1], weights=weights, size=1, exact=True)[0],
        )

    leaves = [torch.ones(1, requires_grad=True) for _ in range(3)]
    results = (torch.compile(program, fullgraph=True, backend="aot_eager") if compiled else program)(*leaves)
    assert [each.item() for each in torch.autograd.grad(results, leaves, [hard] * 3)] == [1, 1, 1]


def test_accelerate():
    src, index = torch.tensor(HARD), torch.zeros(3, dtype=int)

    def sums():
        table = torch.zeros(1, 1, requires_grad=True)
        torch.nn.functional.embedding(index, table).backward(src[:, None])
        return torch.zeros(1).index_add_(0, index, src).item(), table.grad.item()

    with kf.accelerate():
        assert {sums() for _ in range(3)} == {(0, 0)}
        with kf.accelerate(exact=True):
            assert {sums() for _ in range(3)} == {(1, 1)}
            assert torch.ones(1).index_reduce(0, index, torch.full((3,), 2.0), "prod") == 8
        assert sums() == (0, 0)
    assert not call_settings.all_exact


@pytest.mark.parametrize(
    "call",
    [
        lambda one, index: kf.aggregate(one, index, exact=True),
        lambda one, index: kf.bincount(index, one, exact=True),
        lambda one, index: kf.index_add(torch.zeros(3), 0, index, one, exact=True),
        lambda one, index: kf.scatter_add(torch.zeros(3), 0, index, one, exact=True),
        lambda one, index: _at(torch.zeros(3, 1), index, one[None], exact=True)[:, 0],
    ],
)
def test_the_gradient_of_a_broadcast_source(call):
    for _ in range(3):
        one = torch.ones((), requires_grad=True)
        call(one, torch.arange(3)).backward(torch.tensor(HARD))
        assert one.grad == 1


def test_a_real_weight_makes_no_nan_of_a_complex_infinity():
    src = np.array([np.inf, 3j, 1])
    found = kf.aggregate(src, [0, 0, 0], "mean", weights=np.full(3, 2.0), nan="omit", exact=True)
    assert found[0] == complex(np.inf, 2)


def test_accelerate_covers_what_is_made_under_it():
    with kf.accelerate(exact=True):
        total, lazy = kf.Accumulator(1), kf.aggregate(da.from_array(array(HARD), 1), [0, 0, 0], size=1)
    for term in HARD:
        total.add([float(term)], [0])
    assert total.result() == lazy.compute(scheduler="sync") == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_what_lies_past_a_row_in_scratch_memory_raises_no_doubt(rng, monkeypatch, dtype):
    def dirty(self, size):
        owner = np.full(size + 64, 0x7F, np.uint8)
        return owner, owner.ctypes.data + 63 & -64

    monkeypatch.setattr(Effects, "memory", dirty)
    monkeypatch.setattr(exact, "_flat_keys", None)
    forget()
    src, index = draw(rng, (300, 19), dtype), np.zeros(300, int)
    assert_same(kf.aggregate(src, index, exact=True), rationals.aggregate(src, index, "sum", 1))
