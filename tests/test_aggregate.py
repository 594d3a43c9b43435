"""`aggregate`, `take` and `softmax`."""

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from support import array, draw, draw_index


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [
        ("sum", [4, 0, 2]),
        ("prod", [3, 1, 2]),
        ("mean", [2, 0, 2]),
        ("amin", [1, 0, 2]),
        ("amax", [3, 0, 2]),
        ("logsumexp", [np.logaddexp(1, 3), -np.inf, 2]),
    ],
)
def test_worked_example(backend, reduce, expected):
    args = array([1, 2, 3]), np.array([0, 2, 0]), reduce
    assert backend.run(kf.aggregate, *args).tolist() == pytest.approx(expected)
    filled = [expected[0], -7, expected[2], -7]
    assert backend.run(kf.aggregate, *args, size=4, fill=-7).tolist() == pytest.approx(filled)


@pytest.mark.parametrize("fill", [np.nan, np.inf, -np.inf, -0.0, 1])
def test_fill_is_never_a_term(backend, fill):
    for reduce in ("sum", "amax"):
        backend.check(kf.aggregate, array([-1, -2]), [1, 1], reduce, fill=fill)


def test_fill_may_be_a_zero_dimensional_array(backend):
    src = backend.put(array([3, 2]))
    assert kf.aggregate(src, [1, 1], fill=src.min()).tolist() == [2, 5]


def test_an_empty_list_of_weights_suits_integers():
    reference.check(kf.aggregate(array([1], "int64"), [], size=1, gather=[], weights=[]), array([0], "int64"))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_every_axis(backend, rng, dim):
    src = draw(rng, (4, 5, 6))
    index, gather = draw_index(rng, 9, 3), rng.integers(0, src.shape[dim], 9)
    backend.check(kf.aggregate, src, index[: src.shape[dim]], dim=dim)
    backend.check(kf.aggregate, src, index, dim=dim, gather=gather, weights=draw(rng, 9))
    backend.check(kf.aggregate, src, index[: src.shape[dim]], "amax", dim=dim, return_arg=True)
    backend.check(kf.take, src, gather, dim=dim)
    backend.check(kf.softmax, src, index[: src.shape[dim]], dim=dim)


def test_the_default_size_ignores_what_is_dropped(backend):
    src = array([1, 2, 3])
    assert backend.run(kf.aggregate, src, [1, 255, 0], ignore_index=255).tolist() == [3, 1]
    assert backend.run(kf.aggregate, src, [1, -1, -5], invalid="skip").tolist() == [0, 1]
    assert backend.run(kf.aggregate, src, [-1, -1, -1], ignore_index=-1).shape == (0,)


def test_ignore_index(backend):
    src = array([1, 2, 3])
    assert backend.run(kf.aggregate, src, [0, 1, 2], "amax", ignore_index=1, fill=9).tolist() == [1, 9, 3]
    # No uint8 is -1, although 255 has its bits.
    assert backend.run(kf.aggregate, src, array([255, 0, 0], "uint8"), ignore_index=-1)[255] == 1
    # The padding of an edge list is in both of its indices.
    assert backend.run(kf.aggregate, src, [0, -1], gather=[2, -1], ignore_index=-1).tolist() == [3]


@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
def test_empty_input(backend, reduce):
    backend.check(kf.aggregate, np.zeros((0, 2), np.float32), [], reduce)
    backend.check(kf.aggregate, np.zeros((0, 2), np.float32), [], reduce, size=3)
    backend.check(kf.aggregate, np.zeros((2, 0), np.float32), [0, 2], reduce)
    backend.check(kf.aggregate, np.ones((2, 2), np.float32), [], reduce, size=3, gather=[], weights=[])


def test_a_scalar_src(backend):
    index = backend.put(np.array([0, 2, 2]))
    reference.check(kf.aggregate(1, index), np.array([1, 0, 2]))
    reference.check(kf.aggregate(0.5, index), array([0.5, 0, 1], "float32" if backend.device else "float64"))
    reference.check(kf.aggregate(1, index, dtype="float32"), array([1, 0, 2]))


@pytest.mark.parametrize("reduce", ["sum", "prod", "amin"])
def test_gather_and_weights(backend, rng, reduce):
    src, weights = draw(rng, (8, 20), reduce=reduce), draw(rng, 40, reduce=reduce)
    index, gather = draw_index(rng, 40, 6), rng.integers(0, 8, 40)
    backend.check(kf.aggregate, src, index, reduce, gather=gather, weights=weights)


@pytest.mark.parametrize("shape", [(), (30, 3), (30, 3, 1), (30, 1, 4), (30, 3, 4)])
def test_weights_broadcast_against_a_row(backend, rng, shape):
    src, index, gather = draw(rng, (8, 3, 4)), draw_index(rng, 30, 6), rng.integers(0, 8, 30)
    backend.check(kf.aggregate, src, index, gather=gather, weights=draw(rng, shape))


@pytest.mark.parametrize(
    ("src", "weights", "reduce", "dtype"),
    [
        ("uint8", None, "sum", "int64"),
        ("int64", None, "mean", None),
        ("bfloat16", None, "sum", "float32"),
        ("float64", None, "amax", "float16"),
        ("int32", "int8", "sum", None),
        ("float32", "complex64", "sum", "complex64"),
    ],
)
def test_types(backend, rng, src, weights, reduce, dtype):
    options = {"weights": weights and draw(rng, 40, weights), "dtype": dtype and np.dtype(dtype)}
    backend.check(kf.aggregate, draw(rng, (40, 3), src), draw_index(rng, 40, 6), reduce, **options)


def test_an_integer_mean_is_as_in_true_division():
    for src in (np.array([[1, 1, 1], [2, 2, 2]]), torch.tensor([[1, 1, 1], [2, 2, 2]])):
        reference.check(kf.aggregate(src, [0, 0], "mean"), src.sum(0)[None] / 2)


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amin"])
def test_nan_is_omitted_for_each_column(backend, reduce):
    src = array([[1, np.nan], [np.nan, np.nan], [4, 2], [np.nan, np.inf]])
    backend.check(kf.aggregate, src, [0, 0, 0, 1], reduce, nan="omit", fill=9)


def test_a_term_that_its_weight_makes_nan_is_omitted(backend):
    src, weights = array([2, np.inf, 3, 4]), array([1, 0, np.nan, 2])
    assert backend.run(kf.aggregate, src, [0] * 4, "mean", weights=weights, nan="omit").tolist() == [5]


def test_return_arg_names_the_first_winner(forced, rng):
    src = rng.choice(array([-1, -0.0, 0.0, 1]), (400, 3))
    src[:, 1] *= 0
    src[[150, 300, 310], 2] = np.nan
    forced.check(kf.aggregate, src, draw_index(rng, 400, 9), "amin", return_arg=True)


def test_return_arg_counts_terms_and_not_rows(backend):
    options = {"gather": [2, 0, 1, 1], "size": 3, "return_arg": True}
    values, args = backend.run(kf.aggregate, array([5, 9, 7], "int64"), [0, 0, 2, 2], "amax", **options)
    assert (values.tolist(), args.tolist()) == ([7, 0, 9], [0, -1, 2])


def test_logsumexp_neither_overflows_nor_underflows(forced, rng):
    index = draw_index(rng, 600, 5)
    forced.check(kf.aggregate, draw(rng, 600) + array([1e4, -1e4, 0, 0, 100])[index], index, "logsumexp")


@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 3)])
def test_take_puts_the_axes_of_the_index_in_place_of_dim(backend, rng, shape):
    backend.check(kf.take, draw(rng, (2, 5, 3)), rng.integers(0, 5, shape), dim=1)
    backend.check(kf.take, draw(rng, 5), rng.integers(0, 5, shape))


def test_take_gives_zero_for_a_dropped_entry(backend):
    src = array([np.nan, 2, 3])
    assert backend.run(kf.take, src, [0, 2, 1], ignore_index=0).tolist() == [0, 3, 2]
    assert backend.run(kf.take, src, [-1, 2, 3], invalid="skip").tolist() == [0, 3, 0]
    assert backend.run(kf.take, src[:0], [0], invalid="skip").tolist() == [0]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_softmax(backend, rng, dtype, log):
    index = draw_index(rng, 200, 6)
    src = draw(rng, (200, 4)) + array([1e3, -1e3, 0, 0, 50, 0])[index, None]
    backend.check(kf.softmax, src.astype(dtype), index, log=log)


@pytest.mark.parametrize("log", [False, True])
def test_softmax_of_special_and_dropped_entries(backend, log):
    src = array([-np.inf, 1, np.nan, 1, np.inf, 1, -np.inf, np.nan, np.inf, 3e38, -3e38])
    index = np.array([0, 0, 1, 1, 2, 2, 3, -1, 9, 4, 4])
    backend.check(kf.softmax, src, index, size=6, log=log, invalid="skip")
    backend.check(kf.softmax, src[:0], index[:0], log=log)
    backend.check(kf.softmax, src[:2], [-1, -1], log=log, invalid="skip")


def test_softmax_trips_no_floating_point_trap():
    with np.errstate(all="raise"):
        assert kf.softmax(array([0, -20, -np.inf], "float16"), [0, 0, 0]).tolist() == [1, 0, 0]
