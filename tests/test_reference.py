"""The reference agrees with NumPy and PyTorch where they are right, and its comparison can fail."""

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from support import REDUCTIONS, array, draw, draw_index


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_scatter_reduce_is_pytorchs(rng, dtype, reduce, include_self):
    old, src = (
        torch.from_numpy(9 * draw(rng, shape)).to(getattr(torch, dtype)) for shape in [(4, 9), (4, 12)]
    )
    args = old, -1, torch.from_numpy(draw_index(rng, (3, 10), 9)), src, reduce
    actual = torch.scatter_reduce(*args, include_self=include_self)
    reference.check(actual, reference.scatter_reduce(*args, include_self=include_self))


def test_the_other_twins_are_their_libraries(rng):
    old, src, index = (
        torch.from_numpy(x) for x in (draw(rng, (3, 5)), draw(rng, (3, 9)), draw_index(rng, 9, 5))
    )
    reference.check(
        old.index_add(1, index, src, alpha=0.3), reference.index_add(old, 1, index, src, alpha=0.3)
    )
    reference.check(old.index_select(1, index), reference.take(old, index, dim=1))
    reference.check(index.bincount(src[0], 7), reference.bincount(index, src[0], 7))
    zeros = np.zeros(9, int)
    reference.check(src.softmax(1), reference.softmax(src, zeros, dim=1))
    reference.check(src.log_softmax(1), reference.softmax(src, zeros, dim=1, log=True))
    reference.check(src.logsumexp(1, True), reference.aggregate(src, zeros, "logsumexp", dim=1))
    reference.check(tuple(src.max(1, True)), reference.aggregate(src, zeros, "amax", dim=1, return_arg=True))
    x, y = draw_index(rng, 50, 3), draw_index(rng, 50, 5)
    table = np.histogram2d(x, y, (range(4), range(6)))[0].astype(np.int64)
    reference.check(table, reference.bincount((x, y), length=(3, 5)))


@pytest.mark.parametrize(
    ("dtype", "terms", "reduce", "right", "wrong"),
    [
        ("float32", [1, 1], "sum", 2.00001, 2.00003),
        ("float32", [1e-30, 1e-30], "sum", 2e-30, 0),
        ("float64", [1, 1], "sum", 2, 2 + 1e-14),
        ("bfloat16", [256, 1.5], "sum", 258, 256),
        ("float16", [6e4, 6e4], "mean", 6e4, np.inf),
        ("float32", [np.inf, 1], "sum", np.inf, np.nan),
        ("float32", [np.nan, 1], "amax", -np.nan, 1),
        ("float32", [-0.0, 0.0], "amax", 0.0, -0.0),
        ("float32", [0.0, -0.0], "amin", -0.0, 0.0),
        ("float32", [1, 0], "amax", 1, 1.0000001),
        ("complex64", [1j, 1], "mean", 0.5 + 0.5j, 0.5 + 0.6j),
        ("int8", [-3, 0], "mean", -2, -1),
        ("int8", [100, 100], "sum", -56, 127),
        ("bool", [True, True], "sum", True, False),
    ],
)
def test_the_comparison_tells_right_from_wrong(dtype, terms, reduce, right, wrong):
    expected = reference.aggregate(array(terms, dtype), [0, 0], reduce, dtype=dtype)
    reference.check(array([right], dtype), expected)
    with pytest.raises(AssertionError, match="1 of 1 outputs are wrong"):
        reference.check(array([wrong], dtype), expected)


def test_the_comparison_minds_type_shape_and_untouched_bits():
    expected = reference.scatter_add(array([-0.0, 1]), 0, [1], 1)
    reference.check(array([-0.0, 2]), expected)
    for wrong in (array([0.0, 2]), array([-0.0, 2], "float64"), array([[-0.0, 2]])):
        with pytest.raises(AssertionError):
            reference.check(wrong, expected)


def test_a_target_that_was_put_is_the_one_written(backend):
    # Otherwise every test that a failed call leaves its target alone would pass.
    given = array([0, 0, 0])
    target = backend.put(given)
    backend.run(kf.index_add_, target[1:], 0, [0], 1)
    assert (given.tolist(), target.tolist()) == ([0, 0, 0], [0, 1, 0])
