"""An `Accumulator` gives what one call on all of its batches would."""

import copy
import importlib
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rationals
import torch
from hypothesis import given
from hypothesis import strategies as st
from rationals import assert_same

import keyfold as kf
import reference
from support import FLOATS, REDUCTIONS, draw, draw_index

EXAMPLE = Path(__file__).parents[1] / "examples" / "distributed" / "embedding_gradient.py"


def _filled(run, batches, *args, **options):
    """The later batches go by way of a second accumulator, and a pickle."""
    totals = [kf.Accumulator(*args, **options) for _ in range(2)]
    for number, batch in enumerate(batches):
        run(totals[2 * number >= len(batches)].add, *batch)
    totals[0].merge(pickle.loads(pickle.dumps(totals[1])))
    return totals[0]


def _cut(*arrays, at):
    return list(zip(*(np.split(each, at) for each in arrays), strict=True))


@pytest.mark.parametrize(
    ("reduce", "dtype", "options"),
    [
        *((reduce, "float32", {}) for reduce in (*REDUCTIONS, "logsumexp", "count", "first")),
        ("std", "float32", {"ddof": 1, "nan": "omit"}),
        ("last", "int8", {"fill": 3}),
        ("mean", "float16", {"nan": "omit"}),
        ("mean", "complex64", {"fill": 3}),
        ("mean", "int64", {"dtype": "int64"}),
        ("amin", "int8", {}),
        ("sum", "bool", {}),
    ],
)
def test_reductions(backend, rng, reduce, dtype, options):
    src, index = draw(rng, (40, 2), dtype, reduce), draw_index(rng, 40, 30)
    if "nan" in options:
        src[::3] = np.nan
    options = {
        name: backend.put(np.dtype(each)) if name == "dtype" else each for name, each in options.items()
    }
    total = _filled(backend.run, _cut(src, index, at=[2, 5, 30, 30, 37]), 30, reduce, **options)
    reference.check(
        total.result(), reference.aggregate(*backend.put((src, index)), reduce, size=30, **options)
    )


@pytest.mark.parametrize("dtype", FLOATS)
@given(st.data(), st.sampled_from(["sum", "mean"]), st.lists(st.integers(0, 40), max_size=4), st.booleans())
def test_exact_in_any_batches(dtype, data, reduce, cuts, weighted):
    src, index, size = data.draw(rationals.sums(dtype, 2))
    arrays = src, index, *[src[::-1, 0]] * weighted
    total = _filled(
        lambda add, *batch: add(*batch), _cut(*arrays, at=sorted(cuts)), 3 * size, reduce, exact=True
    )
    assert_same(total.result(), rationals.aggregate(src, index, reduce, 3 * size, *arrays[2:]))


@pytest.mark.parametrize("size", [2, 400], ids=["dense", "sparse"])
@pytest.mark.parametrize("row", [(), (19,)])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_an_exact_total_outgrows_two_numbers_and_goes_on(rng, size, row, reduce):
    scales = [1, 2.0**200, 2.0**-200, 1, 2.0**400, np.inf, -(2.0**400), -(2.0**200), 2.0**-1040, 1]
    values, index = draw(rng, (6, *row), "float64"), np.arange(6) % 2
    total, batches = kf.Accumulator(size, reduce, exact=True), []
    for scale in scales:
        batches.append((values.T * np.where(index | np.isfinite(scale), scale, 1)).T)
        total.add(batches[-1], index)
        keys = np.tile(index, len(batches))
        assert_same(total.result(), rationals.aggregate(np.concatenate(batches), keys, reduce, size))


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "count", "last"])
@pytest.mark.parametrize("row", [(), (3,)])
def test_later_batches_with_weights_padding_and_gaps(rng, reduce, row):
    src, weights, index = draw(rng, (60, *row)), draw(rng, 60), rng.integers(-1, 8, 60)
    gaps = np.zeros(src.shape, bool)
    gaps[20:40] = rng.random((20, *row)) < 0.3
    total, masked = kf.Accumulator(9, reduce), np.ma.masked_array(src, gaps)
    for part, values in (slice(0, 20), src), (slice(20, 40), masked), (slice(40, 60), src):
        total.add(values[part], index[part], weights[part], ignore_index=-1)
    expected = kf.aggregate(masked, index, reduce, size=9, weights=weights, ignore_index=-1)
    np.testing.assert_allclose(total.result(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("reduce", ["count", "first", "last"])
@pytest.mark.parametrize("row", [(), (3,)])
def test_counts_and_ends_in_many_batches(backend, rng, reduce, row):
    src, index, total = draw(rng, (60, *row)), rng.integers(-1, 20, 60), kf.Accumulator(21, reduce, fill=7)
    for batch in _cut(src, index, at=[9, 10, 40]):
        backend.run(total.add, *batch, ignore_index=-1)
    with pytest.raises(IndexError, match=r"index\[1\]"):
        backend.run(total.add, src[:2], np.array([20, 21]))
    reference.check(total.result(), reference.aggregate(src, index, reduce, size=21, fill=7, ignore_index=-1))


def test_a_variance_is_stable_between_batches(rng):
    src, index = 1e15 + rng.normal(size=900), draw_index(rng, 900, 3)
    total = _filled(lambda add, *batch: add(*batch), _cut(src, index, at=[1, 2, 500]), 3, "var", ddof=1)
    reference.check(total.result(), reference.aggregate(src, index, "var", ddof=1))
    with pytest.raises(ValueError, match="ddof is 1, but the other is 0"):
        total.merge(kf.Accumulator(3, "var"))
    with pytest.raises(ValueError, match="needs all terms at once"):
        kf.Accumulator(3, "median")


def test_a_product_does_not_overflow_between_batches():
    total = kf.Accumulator(6, "prod")
    for batch in ([1e200, 1e200], [1e-200]):
        total.add(np.array(batch), [0] * len(batch))
    np.testing.assert_allclose(total.result(), [1e200, 1, 1, 1, 1, 1], rtol=1e-15)


def test_a_conjugated_tensor():
    total = kf.Accumulator(1)
    total.add(torch.tensor([1j]).conj(), [0])
    assert total.result() == -1j


def test_results_and_merged_states_are_not_shared():
    first, second = kf.Accumulator(50), kf.Accumulator(50)
    first.add([1.0], [0])
    second.merge(first)
    before = second.result()
    second.add([1.0], [0])
    copy.copy(second).add([1.0], [0])
    assert (first.result()[0], before[0], second.result()[0]) == (1, 1, 2)


@pytest.mark.parametrize("size", [2, 50])
def test_a_bad_batch_changes_nothing(size):
    total = kf.Accumulator(size)
    with pytest.raises(ValueError, match="nothing has been added"):
        total.result()
    total.add(np.ones((2, 3)), [0, -1], ignore_index=-1)
    for error, words, src, index in [
        (IndexError, r"index\[1\]", np.ones((2, 3)), [0, size]),
        (ValueError, "row", np.ones((1, 4)), [0]),
        (ValueError, "type", np.ones((1, 3), "float32"), [0]),
        (ValueError, "device", torch.ones(1, 3, dtype=float), [0]),
        (TypeError, "detach", torch.ones(1, 3, requires_grad=True), [0]),
    ]:
        with pytest.raises(error, match=words):
            total.add(src, index)
    for name, value in {"reduce": "mean", "fill": 7, "dtype": "float32", "exact": True}.items():
        with pytest.raises(ValueError, match=name):
            total.merge(kf.Accumulator(size, **{name: value}))
    assert total.result().sum() == 3


def _shares(rank, count):
    """The last of three processes has no terms at all."""
    rng, found = np.random.default_rng(0), []
    src, index = rationals.hard(rng, (30, 2), "float32", "every exponent"), rng.integers(0, 5, 30)
    for reduce, exact, place in (
        ("mean", True, torch.tensor),
        ("sum", True, np.array),
        ("amax", False, np.array),
    ):
        total = kf.Accumulator(5, reduce, exact=exact)
        if rank < 2:
            total.add(*(place(each[rank :: min(count, 2)]) for each in (src, index)))
        total.all_reduce()
        found.append((total.result(), kf.aggregate(src, index, reduce, size=5, exact=exact)))
    for pair in found:
        assert_same(*pair)
    src = np.where(np.arange(30) % 4, 1e9 + rng.normal(size=30), np.nan)
    options, share = {"size": 6, "nan": "omit", "ddof": 1}, slice(15 * rank, 15 * rank + 15)
    for reduce, exact, place in (
        ("count", False, np.array),
        ("count", True, torch.tensor),
        ("var", False, np.array),
        ("std", False, torch.tensor),
        ("first", True, torch.tensor),
        ("last", False, np.array),
    ):
        total = kf.Accumulator(reduce=reduce, exact=exact, **options)
        if rank < 2:  # a later process has later terms
            total.add(place(src[share]), place(index[share]))
        total.all_reduce()
        found.append(total.result())
        expected = reference.aggregate(place(src), place(index), reduce, **options)
        reference.check(found[-1], expected)
    return len(found)


def test_processes(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    assert importlib.import_module(EXAMPLE.stem).in_processes(_shares, 3) == [9] * 3


def test_one_two_and_three_processes_give_one_gradient():
    lines = subprocess.run([sys.executable, EXAMPLE], check=True, capture_output=True, text=True).stdout
    digests = re.findall(r"\b[0-9a-f]{16}\b", lines)
    assert len(digests) == 6 and len(set(digests)) == 1
