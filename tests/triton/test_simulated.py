"""The kernels under `simulator`, with a GPU's tiles and tables, and at the edges of their arithmetic."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from simulator import simulated

import keyfold as kf
import reference
from keyfold import backends
from keyfold.arrays import tensors
from keyfold.backends.triton.chip import H100, INTERPRETER, force_chip
from keyfold.backends.triton.kernels.jit import INTERPRETING
from keyfold.backends.triton.launch import table
from keyfold.backends.triton.runtime.recipe import Recipe
from keyfold.core.dispatch import execute
from keyfold.core.problem import Dots, Index
from support import Backend, array, draw, draw_index

pytestmark = pytest.mark.skipif(
    not INTERPRETING, reason="a real device runs these kernels in the other tests"
)

HERE = Backend("triton", "triton", "cpu")
GPU = replace(H100, cores=2, most_programs=2, piece=8)  # so that small inputs take several rounds and levels
BARE = replace(INTERPRETER, has_atomics=False, has_float64=False, piece=4, terms=2, longest_sort=64)
TABLES = "owned", "private", "atomic"


@contextmanager
def on(chip, strategy=None):
    with backends.force("triton", strategy), force_chip(chip), simulated() as machine:
        yield machine


def test_the_simulator_sees_a_stray_access(monkeypatch):
    scratch = Recipe.scratch
    monkeypatch.setattr(Recipe, "scratch", lambda *args: replace(scratch(*args), length=1))
    with on(replace(GPU), "rank"), pytest.raises(Exception, match="outside the arrays"):
        HERE.run(kf.aggregate, array([1, 2, 3]), np.array([0, 1, 0]), size=2)


@pytest.mark.parametrize(
    ("strategy", "reduce", "dtype", "width"),
    [
        ("sort", "sum", "bfloat16", 40),
        ("rank", "mean", "int64", 3),
        ("pairwise", "prod", "complex64", 2),
        ("owned", "mean", "float32", 3),
        ("owned", "amin", "float64", 1),
        ("private", "sum", "float64", 1),
        ("private", "mean", "int64", 2),
        ("private", "amax", "int32", 1),
        ("atomic", "mean", "float16", 3),
    ],
)
def test_a_gpus_tiles(rng, strategy, reduce, dtype, width):
    entries = {"pairwise": 9, "private": 2100}.get(strategy, 100)
    old, src = draw(rng, (5, width), dtype, reduce), draw(rng, (entries, width), dtype, reduce)
    index = np.where(rng.random(entries) < 0.7, 2, draw_index(rng, entries, 6) - 1)
    with on(GPU, strategy):
        assert HERE.run(kf.explain, kf.index_reduce, old, 0, index, src, reduce).plan.strategy == strategy
        HERE.check(kf.index_reduce_, old, 0, index, src, reduce, include_self=False, invalid="skip")


def test_columns_that_share_a_program(rng):
    old, src = draw(rng, (2, 7, 6)), draw(rng, (2, 30, 6))
    with on(GPU, "owned"):
        HERE.check(kf.scatter_add, old, 1, draw_index(rng, src.shape, 7), src)
        HERE.check(kf.scatter, old, 1, draw_index(rng, src.shape, 7), src)


def test_messages_whose_gather_drops_some(rng):
    src, weights, index = draw(rng, (9, 40)), draw(rng, 80), np.minimum(draw_index(rng, 80, 9), 1)
    with on(GPU, "sort"):
        HERE.check(
            kf.aggregate, src, index, "mean", gather=rng.integers(-2, 11, 80), weights=weights, invalid="skip"
        )


@pytest.mark.parametrize(
    ("dtype", "greatest", "launches"),
    [("uint8", 255, 1), ("int64", 40, 1), ("int32", 5000, 2), ("uint64", 4249, 1)],
)
def test_counting_finds_the_length_on_the_way(rng, dtype, greatest, launches):
    keys = draw_index(rng, 17000, 30, dtype)
    keys[16999] = greatest
    with on(GPU if dtype == "uint8" else INTERPRETER) as machine:
        HERE.check(kf.bincount, keys, minlength=50, ignore_index=2)
    assert "find_bounds" not in machine.ran
    assert machine.runs == launches


@pytest.mark.parametrize(
    ("bad", "message"), [(-1, "is negative"), (2**32, "more than 2"), (-(2**63), "is negative")]
)
def test_counting_on_the_way_finds_bad_values(bad, message):
    keys = np.zeros(17000, int)
    keys[123] = bad
    with on(INTERPRETER), pytest.raises(ValueError, match=rf"input\[123\] .*{message}"):
        HERE.run(kf.bincount, keys)


def test_counting_on_the_way_with_nothing_to_count():
    with on(INTERPRETER):
        assert HERE.run(kf.bincount, np.zeros(17000, int), ignore_index=0).shape == (0,)


def _extremes(rng, dtype, entries):
    """Outputs of all magnitudes, subnormal and non-finite ones too, and some whose terms span them all."""
    info = np.finfo(dtype)
    index = rng.integers(0, 60, entries)
    centres = np.linspace(info.minexp - info.nmant, info.maxexp - 14, 60).astype(int)
    exponents = np.where(
        index % 7, centres[index] + rng.integers(-3, 4, entries), rng.choice(centres, entries)
    )
    terms = np.ldexp(rng.normal(size=entries), exponents).astype(dtype)
    low_nan = (np.array(np.inf, dtype).view(f"u{terms.itemsize}") + 1).view(dtype)
    index[:8] = 1, 2, 3, 3, 4, 5, -1, 60
    terms[:8] = np.inf, -np.inf, np.inf, -np.inf, np.nan, low_nan, np.nan, info.max
    return terms, index


@pytest.mark.parametrize(("dtype", "entries"), [("float32", 300), ("float32", 3000), ("float64", 3000)])
def test_all_tables_give_the_same_right_bits(rng, dtype, entries):
    terms, index = _extremes(rng, dtype, entries)
    results = []
    for chip, strategy in (*((INTERPRETER, each) for each in TABLES), (GPU, "owned")):
        with on(chip, strategy):
            results.append(HERE.check(kf.aggregate, terms, index, size=62, invalid="skip"))
        assert np.array_equal(reference.bits(results[0]), reference.bits(results[-1]))
    shuffled = rng.permutation(entries)
    with on(INTERPRETER, "atomic"):
        again = HERE.run(kf.aggregate, terms[shuffled], index[shuffled], size=62, invalid="skip")
    assert np.array_equal(reference.bits(again), reference.bits(results[0]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fixed_point_with_as_few_bits_as_the_longest_index_leaves(rng, monkeypatch, dtype):
    monkeypatch.setattr(table, "ONE_WORD_ENTRIES", 0)
    monkeypatch.setattr(table, "term_bits", lambda entries: 32)
    terms, index = _extremes(rng, dtype, 300)
    with on(replace(INTERPRETER), "atomic"):
        HERE.check(kf.aggregate, terms, index, size=62, invalid="skip")
        alone = terms[8:].copy()
        result = HERE.run(kf.aggregate, alone, np.arange(292))
    assert np.array_equal(result, alone)


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "logsumexp"])
def test_a_chip_with_no_atomics_and_no_float64(rng, reduce):
    src, index = draw(rng, (150, 2), "float32", reduce), draw_index(rng, 150, 5)
    with on(BARE, "sort") as machine:
        HERE.check(kf.aggregate, src, index, reduce)
    assert machine.ran == {"find_bounds", "read_keys", "find_offsets", "reduce_pieces", "reduce_runs"}


def test_that_chip_counts_and_refuses_float64(rng):
    index = draw_index(rng, 100, 5)
    with on(BARE):
        HERE.check(kf.bincount, index)
        with pytest.raises(TypeError, match="no arithmetic for float64"):
            HERE.run(kf.aggregate, draw(rng, 100, "float64"), index)


def test_both_sorts_and_groups_give_the_same_bits_whatever_the_neighbours(rng):
    src, index = draw(rng, (200, 3)), draw_index(rng, 200, 4)
    chip, results = replace(INTERPRETER, piece=4, terms=2), []
    for strategy in "sort", "rank":
        with on(chip, strategy):
            results.append(HERE.check(kf.aggregate, src, index)[2])
    with on(chip):
        alone = kf.segments(torch.tensor([0, sum(index == 2)]))
        results.append(HERE.run(kf.aggregate, src[index == 2], alone)[0])
    assert all(torch.equal(results[0], each) for each in results)


@pytest.mark.parametrize("size", [255, 256, 257, 65535, 65536, 65537])
def test_keys_at_the_edge_of_each_type(size):
    old, src = np.zeros(size, "int8"), array([1, 2, 4, 8, 16], "int8")
    with on(INTERPRETER, "sort"):
        for last, invalid in (0, "raise"), (-1, "skip"):
            HERE.check(
                kf.index_add_,
                old,
                0,
                np.array([size - 1, 0, size // 2, size - 1, last]),
                src,
                invalid=invalid,
            )


def test_few_groups_of_many_are_found_by_search(rng):
    old, src, index = draw(rng, (900, 3)), draw(rng, (40, 3)), draw_index(rng, 40, 900)
    with on(replace(INTERPRETER, piece=4, terms=2)):
        result = HERE.run(kf.index_add_, old, 0, HERE.run(kf.group, index), src)
    reference.check(result, reference.index_add(old, 0, index, src))


@pytest.mark.parametrize("size", [6, 900])
def test_an_unsorted_or_wild_index_stays_inside_the_arrays(rng, size):
    old, src = draw(rng, (size, 3)), draw(rng, (100, 3))
    chip = replace(INTERPRETER, piece=4, terms=2)
    with on(chip), pytest.raises(ValueError, match="not sorted"):
        HERE.run(kf.scatter_add_with_sorted, old, src, rng.integers(0, size, 100))
    wild = rng.choice([-(2**63), -1, 0, 3, size, 2**32, 2**63 - 1], 100)
    with on(chip), pytest.raises(IndexError):
        HERE.run(kf.scatter_add_with_sorted, old, src, wild, wild)
    for strategy in "rank", "sort", *TABLES:
        with on(chip, strategy), pytest.raises(IndexError):
            HERE.run(kf.aggregate, src, wild, size=size, gather=wild)


def test_offsets_and_an_order_that_are_junk_stay_inside_the_arrays(rng):
    junk = HERE.put(rng.choice([-(2**63), -1, 0, 30, 100, 101, 2**63 - 1], 100))
    with on(replace(INTERPRETER, piece=4, terms=2)):
        assert HERE.run(
            kf.aggregate, draw(rng, (100, 3)), kf.Groups.trusted(junk[:20], junk, junk)
        ).shape == (19, 3)


@pytest.mark.parametrize(("chip", "depth", "dtype"), [(GPU, 130, "float32"), (INTERPRETER, 5, "complex64")])
def test_dots(rng, chip, depth, dtype):
    left, right = HERE.put((draw(rng, (4, 2, depth), dtype), draw(rng, (6, 2, depth), "float16")))
    rows, sources = torch.tensor([3, -1, 0, 3, 1]), torch.tensor([5, 0, 6, 2, 2])
    index, gather = Index(rows, 4, "index", (5,), "skip"), Index(sources, 6, "gather", (5,), "skip")
    with on(chip):
        result = execute(Dots(left, index, right, gather, tensors.dtype_of(left)))
    expected = (left[rows] * right[sources % 6]).sum(2) * torch.tensor([1, 0, 0, 1, 1])[:, None]
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
