"""Corners of the CPU's kernels that only particular data or machines reach."""

import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import keyfold as kf
import keyfold.groups
import reference
from comparison import BFLOAT16
from keyfold import backends
from keyfold.backends.cpu import plan_reduction
from keyfold.backends.cpu.codegen.machine import IS_X86
from keyfold.prepared.calls import forget
from keyfold.prepared.recording import Effects
from support import NUMPY, draw, draw_index

HALVES = [np.dtype("float16"), BFLOAT16]


def _each_alone(values, dtype):
    rows = values.reshape(1, -1)
    return kf.aggregate(rows, [0], "amax", dtype=dtype)[0]


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_half_precision_converts_exactly(half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(_each_alone(every, np.float64), every.astype(np.float64))

    # Between each pair of neighbours: the tie, and the doubles on either side, which float32 would lose.
    infinity = int(np.array(np.inf, half).view(np.uint16))
    below = np.arange(infinity, dtype=np.uint16)
    values = every[:infinity].astype(np.float64)
    ties = values + np.append(np.diff(values), values[-1] - values[-2]) / 2
    given = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    expected = np.concatenate([below, below + below % 2, below + 1])
    result = _each_alone(np.concatenate([given, -given]), half).view(np.uint16)
    np.testing.assert_array_equal(result, np.concatenate([expected, expected | 0x8000]))


def test_a_processor_without_vector_extensions():
    tests = (
        f"{__file__}::test_half_precision_converts_exactly",
        f"{__file__}::test_rows_of_every_width[bfloat16]",
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "3 passed" in finished.stdout, finished.stdout


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_of_every_width(rng, dtype):
    index = draw_index(rng, 200, 9)
    for width in (3, 13, 33, 100, 129, 300):
        # Whatever lies between the rows must stay as it is.
        target, src = draw(rng, (10, width + 5), dtype), draw(rng, (200, width), dtype)
        expected, beside = reference.index_add(target[:, :width], 0, index, src), target[:, width:].copy()
        reference.check(kf.index_add_(target[:, :width], 0, index, src), expected)
        reference.check(target[:, width:], beside)


@pytest.mark.parametrize("width", [1, 4])
def test_hot_keys_that_come_and_go(rng, set_threads, width):
    """Spare rows must reach their key whichever kernel, and whichever owner of keys, took the entries."""
    size = 2**21 // width + 1
    hot = np.repeat(np.append(draw_index(rng, 99, size), -1), 3000)
    index = np.where(rng.random(len(hot)) < 0.9, hot, draw_index(rng, len(hot), size))
    src = draw(rng, (len(index), width), "float64") ** 5
    results = []
    for count in (1, 7):
        set_threads(count)
        with backends.force("cpu", "table"):
            results.append(kf.aggregate(src, index, size=size, invalid="skip"))
            assert (kf.explain(kf.aggregate, src, index, size=size).plan.schedule.owners > 1) == (count > 1)
    reference.check(results[1], results[0])
    expected = np.zeros((size + 1, width))
    np.add.at(expected, index, src)
    np.testing.assert_allclose(results[0], expected[:-1], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("outlier", [None, 70_000, -1])
def test_a_length_that_the_sample_misses(rng, outlier):
    values = draw_index(rng, 2**18, 300)
    values[1] = 400 if outlier is None else outlier
    weights = np.full(len(values), -0.0)  # which leaves no trace in a bin
    for given in (None, weights):
        NUMPY.check(kf.bincount, values, given, invalid="skip")
    if outlier == -1:
        with pytest.raises(ValueError, match=r"input\[1\] = -1"):
            kf.bincount(values)


def test_blocks_of_columns_change_no_bit(rng, monkeypatch):
    index, gather = draw_index(rng, 4000, 300), draw_index(rng, 4000, 300)
    index[:1500] = 5
    src, weights, groups = draw(rng, (300, 224)), draw(rng, 4000), kf.group(index, 300)
    graphs = [
        (index, gather),
        (groups, gather),
        (groups, kf.group(gather)),
        (kf.segments(groups.offsets), gather),
    ]

    def messages(cache_bytes):
        monkeypatch.setattr(plan_reduction, "LAST_CACHE_BYTES", cache_bytes)
        forget()
        calls = [((src, to), {"gather": source, "weights": weights, "size": 300}) for to, source in graphs]
        widths = {
            kf.explain(kf.aggregate, *args, **kwargs).plan.schedule.block_width for args, kwargs in calls
        }
        results = [kf.aggregate(*args, **kwargs) for args, kwargs in calls]
        return widths, results

    (no_widths, whole), (widths, blocked) = messages(2**30), messages(150_000)
    assert (no_widths, widths) == ({0}, {64})
    for pair in zip(blocked, whole, strict=True):
        reference.check(*pair)
    for result in whole[:3]:
        reference.check(result, reference.aggregate(src, index, gather=gather, weights=weights, size=300))


@pytest.mark.parametrize("width", [33, 38])
def test_a_narrow_block_is_summed_as_its_wide_row_is(rng, monkeypatch, width):
    src, gather = draw(rng, (300, width)), draw_index(rng, 3000, 300)
    runs = kf.segments([0, 100, 200, 3000])
    whole = kf.aggregate(src, runs, gather=gather)
    monkeypatch.setattr(plan_reduction, "LAST_CACHE_BYTES", 30_000)
    assert kf.explain(kf.aggregate, src, runs, gather=gather).plan.schedule.block_width == 16
    reference.check(kf.aggregate(src, runs, gather=gather), whole)


def test_one_grouping_with_several_gathers(rng):
    src, index = draw(rng, (50, 32)), draw_index(rng, 500, 20)
    groups = kf.group(index)
    for _ in range(3):  # each `Groups` dies, and the next may take its place in memory
        gather = draw_index(rng, 500, 50)
        reference.check(
            kf.aggregate(src, groups, gather=kf.group(gather)), reference.aggregate(src, index, gather=gather)
        )


def test_a_tampered_grouping_stays_within_the_arrays(rng):
    memory = np.zeros((3000, 32), np.float32)
    for _ in range(20):
        groups = kf.group(draw_index(rng, 2000, 1000), 1000)
        for held in (groups._offsets, groups._order):
            held[draw_index(rng, 50, len(held))] = rng.integers(-(2**31), 2**31, 50)
        kf.index_add_(memory[1000:2000], 0, groups, np.ones((2000, 32), np.float32))
    assert memory[1000:2000].any()
    assert not memory[:1000].any() and not memory[2000:].any()


@pytest.mark.skipif(not IS_X86, reason="the mode is set only on x86")
def test_subnormal_numbers_survive_a_thread_that_flushes_them():
    tiny = np.full(4, 1e-42, np.float32)
    expected = (tiny[:1] * 4).view(np.uint32)
    torch.set_flush_denormal(True)
    try:
        result, flushed = kf.aggregate(tiny, [0, 0, 0, 0]), tiny * np.float32(2)
    finally:
        torch.set_flush_denormal(False)
    assert result.view(np.uint32) == expected
    assert not flushed.any()  # the caller's mode was put back


@pytest.mark.parametrize(("size", "width"), [(1, 1), (1000, 1), (1, 32)])
def test_partial_products_do_not_overflow(size, width):
    def product(terms, old=1):
        src = np.repeat(np.float32(terms)[:, None], width, 1)
        return kf.index_reduce(np.full((size, width), old, "f4"), 0, np.zeros(len(src), int), src, "prod")[
            0, 0
        ]

    assert product(np.tile([2, 0.5], 40_000)) == 1  # every eighth term alone leaves float64's range
    assert product([0] + [10] * 79_999) == 0
    assert product([10] * 80_000, old=0) == 0
    assert product([10] * 80_000) == np.inf


def test_products_at_the_ends_of_float64():
    terms = np.array([[2.0**-1074, 2.0**1023, 2.0**-600, -0.0], [2.0**1023, 1.5, 2.0**-474, 3]])
    with backends.force("cpu", "table"):
        reference.check(kf.aggregate(terms, [0, 0], "prod")[0], terms[0] * terms[1])


def test_keys_made_on_demand_outlive_the_kernel(monkeypatch):
    """Another thread may replace the keys that segments have cached at any moment."""
    made, run = [], Effects.call

    def uncached(groups, entries):
        keys = np.arange(entries) // 2
        made.append(weakref.ref(keys))
        return keys

    def checked(*args):
        assert made and all(keys() is not None for keys in made)
        return run(*args)

    monkeypatch.setattr(keyfold.groups, "_kept_keys", uncached)
    monkeypatch.setattr(Effects, "call", checked)
    pairs = kf.segments([0, 2, 4])
    with backends.force("cpu", "table"):
        assert kf.aggregate(np.array([1.0, 10.0]), pairs, gather=pairs).tolist() == [2, 20]


@pytest.mark.parametrize("width", [0, 3, 16, 40, 2000])
def test_the_gradient_of_weights_does_not_overflow_on_the_way(width):
    src, weights = torch.zeros(2, 2, width), torch.ones(3, 2, 1, requires_grad=True)
    src[..., :3] = torch.tensor([3e38, -1e38, 1e38])[:width]
    out = kf.aggregate(src, [0, -1, 1], gather=[1, 0, 0], weights=weights, ignore_index=-1)
    out.backward(torch.ones_like(out))
    total = src[0, 0].double().sum().float().item()
    assert weights.grad.flatten().tolist() == pytest.approx([total, total, 0, 0, total, total], rel=1e-6)


@pytest.mark.parametrize(("reduce", "exact"), [("sum", False), ("mean", True), ("amax", False)])
def test_runs_of_one_key_in_a_table_have_the_bits_of_any_other_path(rng, reduce, exact):
    src, index = draw(rng, 20_000, "float64"), np.sort(draw_index(rng, 20_000, 900))
    index[5000::777] = -1
    options = {"size": 900, "exact": exact, "ignore_index": -1}
    staged = kf.aggregate(src, index, reduce, gather=np.arange(20_000), **options)
    reference.check(kf.aggregate(src, index, reduce, **options), staged)


def test_a_sparse_sum_that_overflows_on_the_way_adds_each_row_once():
    src = np.float32([1, 3e38, 3e38, -3e38]).repeat(24).reshape(4, 24)
    found = kf.aggregate(src, [5, 9, 9, 9], size=20_000)  # into zeros that nothing writes first
    np.testing.assert_array_equal(found[[5, 9]], src[:2])


@pytest.mark.parametrize(
    ("heads", "width", "dtype", "options"),
    [
        (8, 4, "float32", {}),
        (12, 8, "bfloat16", {"reduce": "mean"}),
        (32, 16, "float32", {}),
        (2, 32, "float32", {"nan": "omit"}),
    ],
)
def test_heads_that_are_joined_into_one_row(rng, heads, width, dtype, options):
    src, weights = draw(rng, (50, heads, width), dtype), draw(rng, (1500, heads), dtype)
    index, gather = np.minimum(draw_index(rng, 1500, 90), 9), draw_index(rng, 1500, 50)
    src[0, 1], weights[0, 0] = np.nan, np.inf
    options = options | {"gather": gather, "weights": weights}
    assert kf.explain(kf.aggregate, src, index, **options).plan.order.head_width == width
    plain = NUMPY.check(kf.aggregate, src, index, **options)
    for other in (kf.group(index), kf.group(index, 40_000)):
        assert np.array_equal(reference.bits(kf.aggregate(src, other, **options)[:10]), reference.bits(plain))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_heads_give_the_same_bits_whatever_the_size(rng, dim):
    shapes = (300, 4, 8), (300, 4, 1)
    src, weights = (np.moveaxis(draw(rng, shape, "float32"), 0, dim) for shape in shapes)
    index = np.zeros(300, int)
    one, two = (NUMPY.check(kf.aggregate, src, index, size=size, dim=dim, weights=weights) for size in (1, 2))
    assert np.array_equal(reference.bits(one), reference.bits(two.take([0], dim)))
