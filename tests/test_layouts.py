"""Strides, byte order, alignment and overlap change no result."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import keyfold as kf
import reference
from support import NUMPY, array, draw, draw_index


def _with_gaps(values):
    return np.repeat(np.repeat(values, 2, 0), 3, -1)[::2][..., ::3]


def _reversed(values):
    return np.flip(np.flip(values).copy())


def _swapped(values):
    return values.astype(values.dtype.newbyteorder())


def _field(values):
    """Unaligned, and with a stride that is no multiple of the element's size."""
    records = np.zeros(values.shape, [("tag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


def _calls(rng, lay):
    old, src, weights = lay(draw(rng, (6, 20))), lay(draw(rng, (30, 20))), lay(draw(rng, 30))
    index, elements = lay(draw_index(rng, 30, 6)), lay(draw_index(rng, (30, 20), 6))
    return [
        (kf.scatter_add, (old, 0, elements, src), {}),
        (kf.scatter_add_, (old, 0, elements, src), {}),
        (kf.index_add, (old, 0, index, src), {}),
        (kf.index_add_, (old, 0, index, src), {}),
        (kf.aggregate, (old, index), {"gather": index, "weights": weights}),
        (kf.take, (old, index), {}),
        (kf.softmax, (src, index), {}),
        (kf.bincount, (elements, src), {}),
        (kf.at, (old, (index, index), weights), {}),
    ]


@pytest.mark.parametrize("lay", [np.asfortranarray, _with_gaps])
def test_strides(backend, rng, lay):
    for function, args, kwargs in _calls(rng, lay):
        backend.check(function, *args, **kwargs)


@pytest.mark.parametrize("lay", [_reversed, _swapped, _field])
def test_layouts_that_tensors_cannot_have(rng, lay):
    for function, args, kwargs in _calls(rng, lay):
        NUMPY.check(function, *args, **kwargs)


def test_each_argument_has_its_own_byte_order(rng):
    old, index, src = draw(rng, 6, "complex64"), draw_index(rng, 30, 6), draw(rng, 30, "complex64")
    NUMPY.check(kf.index_add_, _swapped(old), 0, index, src)
    NUMPY.check(kf.index_add_, old, 0, index, _swapped(src))
    reference.check(kf.group(_swapped(index)).pos, reference.group(index)[1])
    assert kf.segments(_swapped(np.array([0, 2, 5]))).offsets.tolist() == [0, 2, 5]


def test_read_only_inputs():
    old, src, index = array([1, 2]), array([3, 4]), np.array([1, 1])
    for each in (old, src, index):
        each.flags.writeable = False
    result = kf.scatter_add(old, 0, index, src)
    assert result.tolist() == [1, 9] and result.flags.writeable
    assert kf.bincount(index, src).tolist() == [0, 7]


def test_a_view_is_written_and_its_gaps_are_not(forced, rng):
    whole, index, src = draw(rng, (12, 41)), draw_index(rng, 30, 6), draw(rng, (30, 19))
    target = forced.put(whole)
    forced.run(kf.index_add_, target[::2, 3:22], 0, index, src)
    reference.check(target[::2, 3:22], reference.index_add(whole[::2, 3:22], 0, index, src))
    whole[::2, 3:22] = reference.host(target[::2, 3:22])
    reference.check(target, whole)


@pytest.mark.parametrize("shape", [(4, 9, 1), (1, 9, 1), (1, 9, 5), (4, 1, 5), (1, 1, 1)])
def test_broadcast_arguments(backend, rng, shape):
    old, index, src = draw(rng, (4, 6, 5)), draw_index(rng, (4, 9, 5), 6), draw(rng, (4, 9, 5))
    backend.check(kf.scatter_add, old, 1, np.broadcast_to(draw_index(rng, shape, 6), src.shape), src)
    backend.check(kf.scatter_add, old, 1, index, np.broadcast_to(draw(rng, shape), src.shape))


def test_an_expanded_input_gives_separate_rows(backend):
    old = np.broadcast_to(array([1, 2]), (3, 2))
    assert backend.run(kf.index_add, old, 0, [1], 1).tolist() == [[1, 2], [2, 3], [1, 2]]


def test_interleaved_axes_that_do_not_overlap(backend, rng):
    old = as_strided(draw(rng, 8), (3, 2), (8, 12))
    backend.check(kf.index_add_, old, 0, np.array([0, 2, 2]), draw(rng, (3, 2)))


OVERLAPS = {
    "src is the target": (kf.index_add_, lambda x: (x, 0, [1, 2, 3, 4, 5, 0], x)),
    "src is shifted": (kf.scatter_, lambda x: (x[1:], 0, [0, 1, 2, 3, 4], x[:-1])),
    "src shares one element": (kf.scatter_add_, lambda x: (x[2:], 0, [0, 0, 1], x[:3])),
    "src is one element": (kf.index_add_, lambda x: (x, 0, [1, 2, 3], x[1])),
    "index is the target": (kf.scatter_add_, lambda x: (x, 0, x, 100)),
    "pos is the target": (
        kf.scatter_add_with_sorted_,
        lambda x: (x, [9, 8, 7, 6, 5, 4], [1, 2, 3, 4, 5, 5], x),
    ),
    "at": (kf.at, lambda x: (x, x, x)),
    "at with two axes": (kf.at, lambda x: (x.reshape(2, 3)[:, :2], ([0, 1, 1], [1, 0, 1]), x[:3])),
}


@pytest.mark.parametrize("case", OVERLAPS)
def test_overlap_acts_as_if_copied_first(backend, case):
    function, arguments = OVERLAPS[case]
    args = arguments(backend.put(np.array([1, 2, 3, 4, 5, 0])))
    expected = getattr(reference, function.__name__.rstrip("_"))(*args)
    function(*args)
    reference.check(args[0], expected)


def test_out_may_be_the_input_or_the_weights(backend):
    keys = backend.put(np.array([2, 2, 0]))
    assert kf.bincount(keys, out=keys).tolist() == [1, 0, 2]
    assert kf.bincount([1, 1, 1], keys, out=keys).tolist() == [0, 3, 0]
