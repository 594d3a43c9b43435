"""`ignore_index` drops one value, in range or not, in every operator, and leaves the others checked."""

import inspect

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from support import array, draw, draw_index

IGNORED = pytest.mark.parametrize("ignore", [-1, 2], ids=["padding", "a key"])


def _padded(rng, index, ignore):
    return np.where(rng.random(index.shape) < 0.3, ignore, index)


def test_every_operator_with_an_index_takes_it():
    functions = [getattr(kf, name) for name in kf.__all__ if inspect.isfunction(getattr(kf, name))]
    checking = {each for each in functions if "invalid" in inspect.signature(each).parameters}
    ignoring = {each for each in functions if "ignore_index" in inspect.signature(each).parameters}
    assert checking - ignoring == {kf.segments}


def test_padding_does_not_reach_the_last_output(backend):
    target = backend.put(np.zeros(3))
    backend.run(kf.at, target, np.array([0, -1, -2]), np.array([1.0, 5, 7]), ignore_index=-1)
    assert target.tolist() == [1, 7, 0]


@IGNORED
def test_rows_and_elements(forced, rng, ignore):
    old, src = draw(rng, (5, 37)), draw(rng, (60, 37))
    index = _padded(rng, draw_index(rng, src.shape, 5), ignore)
    forced.check(kf.index_add_, old, 0, index[:, 0].copy(), src, ignore_index=ignore)
    forced.check(kf.scatter_add, old, 0, index, src, ignore_index=ignore)


@IGNORED
def test_the_other_modes(backend, rng, ignore):
    old, src = draw(rng, (5, 5)), draw(rng, (60, 5))
    index, options = _padded(rng, draw_index(rng, src.shape, 5), ignore), {"ignore_index": ignore}
    rows = index[:, 0].copy()
    backend.check(kf.scatter_, old, 0, index, src, **options)
    backend.check(kf.scatter_reduce_, old, 0, index, src, "amax", include_self=False, **options)
    backend.check(kf.index_reduce, old, 0, rows, src, "mean", **options)
    backend.check(kf.at, old, (index, index[:, :1]), src, **options)
    backend.check(kf.at, old, (slice(None), rows), src.T, **options)
    backend.check(kf.softmax, src, rows, **options)
    backend.check(kf.softmax, src, rows, size=5, log=True, **options)


@IGNORED
def test_an_ignored_entry_of_a_sorted_index_lies_anywhere(forced, rng, ignore):
    old, value = draw(rng, (5, 37)), draw(rng, (200, 37))
    ascending = np.sort(draw_index(rng, 200, 5))
    for index in (ascending, _padded(rng, ascending, ignore)):
        pos = np.where(index == ignore, -7, rng.permutation(200))  # which is not checked either
        forced.check(kf.scatter_add_with_sorted, old, value, index, ignore_index=ignore)
        forced.check(kf.scatter_add_with_sorted_, old, value, index, pos, ignore_index=ignore)


def test_a_group_can_be_ignored(backend):
    groups, src = backend.run(kf.group, np.array([1, 0, 1, 2])), array([1, 2, 3, 4])
    result = backend.run(kf.scatter_add_with_sorted, array([0, 0, 0]), src, groups, ignore_index=2)
    assert result.tolist() == [2, 4, 0]


def test_other_values_are_still_checked(backend):
    target, index = backend.put(np.zeros(3)), np.array([-1, 0, -5])
    for call in (
        (kf.at, target, index, 1),
        (kf.index_add_, target, 0, index, 1),
        (kf.scatter_, target, 0, index, 1),
        (kf.scatter_add_with_sorted_, target, 1, index),
        (kf.softmax, target, index),
    ):
        with pytest.raises(IndexError, match=r"\[2\] = -5 is out of range"):
            backend.run(*call, ignore_index=-1)
    with pytest.raises(ValueError, match=r"sorted_index\[2\] = 0 follows a larger value"):
        backend.run(kf.scatter_add_with_sorted_, target, 1, np.array([1, 2, 0]), ignore_index=2)
    assert not target.any()


@pytest.mark.parametrize("width", [1, 37])
@pytest.mark.parametrize(("index", "ignore"), [([0, -1, 1], -1), ([0, 2, 1], 2)])
def test_an_ignored_term_gets_no_gradient(backend, width, index, ignore):
    if not backend.device:
        pytest.skip("NumPy has no gradients")
    src = torch.ones(3, width, device=backend.device, requires_grad=True)
    out = kf.aggregate(src, index, size=3, weights=[3, 5, 7], ignore_index=ignore)
    out.backward(src.new_tensor([[1], [10], [100]]).expand(3, width))
    reference.check(src.grad, np.repeat(array([[3], [0], [70]]), width, 1))
