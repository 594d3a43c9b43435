"""The same call gives the same bits on every run and at every thread count."""

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from support import NUMPY, draw, draw_index


def _calls(rng, dtype, count):
    """Calls of `count` terms each, whose sums depend on the order of addition."""
    flat = draw(rng, count, dtype) * draw(rng, count, dtype) ** 3
    wide, narrow = flat.reshape(-1, 64), flat.reshape(-1, 4)
    few, many = draw_index(rng, count, 50), draw_index(rng, count, count // 4)
    rows, old = draw_index(rng, len(wide), 40), draw(rng, (50, 64), dtype)
    return [
        (kf.index_add, (old[0], 0, few, flat), {}),
        (kf.index_add_, (flat[: count // 4], 0, many, flat), {}),
        (kf.index_add, (old, 0, rows, wide), {}),
        (kf.index_add, (narrow, 0, many[: len(narrow)], narrow), {}),
        (kf.scatter_add, (old, 0, few.reshape(wide.shape), wide), {}),
        (kf.scatter_add, (old[:2], 1, few.reshape(2, -1), flat.reshape(2, -1)), {}),
        (kf.scatter_add_with_sorted, (old, wide, np.sort(rows)), {}),
        (kf.aggregate, (old, rows), {"gather": few[: len(rows)], "weights": flat[: len(rows)]}),
        (kf.bincount, (few, flat), {"dtype": flat.dtype}),
        (kf.bincount, (many, flat), {"dtype": flat.dtype}),
    ]


def _right_and_the_same(place, rng, set_threads, dtype):
    for function, args, kwargs in _calls(rng, dtype, 2**10 if place.interpreted else 2**19):
        set_threads(3)
        first = place.check(function, *args, **kwargs)
        # Triton's kernels have no thread count, so for them this is a second run.
        for count in (1, 2, 7) if place.kernels == "cpu" else (1,):
            set_threads(count)
            reference.check(place.run(function, *args, **kwargs), first)


def test_float64_at_every_thread_count(forced, rng, set_threads):
    """No final rounding hides a change of order in float64, so it is the one to meet every strategy."""
    _right_and_the_same(forced, rng, set_threads, "float64")


def test_float32_at_every_thread_count(backend, rng, set_threads):
    _right_and_the_same(backend, rng, set_threads, "float32")


def test_those_inputs_are_large_enough_to_be_split(rng, set_threads):
    set_threads(7)
    for function, args, kwargs in _calls(rng, "float32", 2**19):
        assert kf.explain(function, *args, **kwargs).plan.schedule.threads > 3


@pytest.mark.parametrize("reduce", ["prod", "mean", "amax", "logsumexp"])
def test_the_other_reductions(rng, set_threads, reduce):
    src, index = draw(rng, 2**20, "float64", reduce), draw_index(rng, 2**20, 50)
    src = src.round(1) if reduce == "amax" else src  # ties, of which the first must win
    set_threads(1)
    first = NUMPY.check(kf.aggregate, src, index, reduce, return_arg=reduce == "amax")
    for count in (2, 3, 7):
        set_threads(count)
        reference.check(kf.aggregate(src, index, reduce, return_arg=reduce == "amax"), first)


def test_order_among_equal_keys_survives_threads(rng, set_threads):
    src, index = draw(rng, 2**20), draw_index(rng, 2**20, 5000)
    last, order = reference.scatter(src[:5000], 0, index, src), reference.group(index)[1]
    for count in (1, 2, 3, 7):
        set_threads(count)
        reference.check(kf.scatter(src[:5000], 0, index, src), last)
        reference.check(kf.group(index).pos, order)


def test_softmax_does_not_depend_on_pytorchs_threads(rng, set_threads):
    src, index = torch.from_numpy(draw(rng, (100_003, 3))), draw_index(rng, 100_003, 500)
    before, results = torch.get_num_threads(), []
    for count in (1, 2, 3, 7):
        set_threads(count)
        torch.set_num_threads(count)
        results.append((kf.softmax(src, index), kf.softmax(src, index, log=True)))
    torch.set_num_threads(before)
    for result in results[1:]:
        reference.check(result, results[0])


def test_the_address_of_an_array_changes_no_bit(rng):
    values, index = draw(rng, (3000, 16), "float64"), draw_index(rng, 3000, 9)
    first = kf.aggregate(values, index)
    for shift in range(1, 8):
        shifted = np.empty(values.size + 8)[shift:][: values.size].reshape(values.shape)
        shifted[...] = values
        reference.check(kf.aggregate(shifted, index), first)
