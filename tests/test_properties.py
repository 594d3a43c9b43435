"""Random shapes, layouts and options agree with the reference."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import keyfold as kf
import reference
from support import draw

SHAPES = array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=4)


def _laid_out(data, values):
    """The same values, with the axes in any order in memory, and perhaps with gaps."""
    order, step = data.draw(st.permutations(range(values.ndim))), data.draw(st.sampled_from([1, 1, 2]))
    return np.repeat(values.transpose(order), step, -1).copy()[..., ::step].transpose(np.argsort(order))


def _axis_and_terms(data, shape):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    terms = list(shape)
    terms[dim] = data.draw(st.integers(0, 12))
    return dim, terms


@given(st.data(), SHAPES, st.sampled_from([kf.scatter_add, kf.scatter_add_]))
def test_elements(backend, rng, data, shape, function):
    dim, terms = _axis_and_terms(data, shape)
    used = [data.draw(st.sampled_from([length, length, max(length - 1, 0)])) for length in terms]
    varying = [data.draw(st.sampled_from([length, 1])) for length in used]
    index = np.broadcast_to(rng.integers(-1, shape[dim] + 1, varying), used)
    old, src = _laid_out(data, draw(rng, shape)), _laid_out(data, draw(rng, terms))
    backend.check(function, old, dim, index, src, invalid="skip")


@given(st.data(), SHAPES, st.sampled_from([kf.index_add, kf.index_add_]))
def test_rows(backend, rng, data, shape, function):
    dim, terms = _axis_and_terms(data, shape)
    index = rng.integers(-1, shape[dim] + 1, terms[dim])
    old, src = _laid_out(data, draw(rng, shape)), _laid_out(data, draw(rng, terms))
    backend.check(function, old, dim, index, src, invalid="skip")


@settings(max_examples=15)
@given(st.data(), SHAPES)
def test_messages(backend, rng, data, shape):
    dim, terms = _axis_and_terms(data, shape)
    index, gather = rng.integers(-1, 4, terms[dim]), rng.integers(-1, shape[dim] + 1, terms[dim])
    varying = [data.draw(st.sampled_from([length, 1])) for length in terms]
    varying[dim] = terms[dim]
    src, weights = _laid_out(data, draw(rng, shape)), draw(rng, varying)
    backend.check(kf.aggregate, src, index, dim=dim, size=3, gather=gather, weights=weights, invalid="skip")
    backend.check(kf.take, src, gather, dim=dim, invalid="skip")


@given(st.data(), SHAPES)
def test_counts(backend, rng, data, shape):
    keys = _laid_out(data, rng.integers(0, 6, shape))
    dim = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1))))
    backend.check(kf.bincount, keys, dim=dim, ignore_index=data.draw(st.sampled_from([None, 0, 5])))


@settings(max_examples=15)
@given(arrays(np.float32, st.integers(1, 40)), st.sampled_from(["sum", "amin"]))
def test_any_floats(forced, rng, src, reduce):
    forced.check(kf.scatter_reduce, src[:3], 0, rng.integers(0, len(src[:3]), len(src)), src, reduce)


@settings(max_examples=10)
@given(st.lists(st.sampled_from([0, 1, 2, 31, 32, 33, 127, 128, 129, 255, 256, 257]), min_size=1, max_size=6))
def test_runs_that_end_near_a_boundary(forced, rng, lengths):
    index = np.repeat(np.arange(len(lengths)), lengths)
    old, src = draw(rng, (len(lengths), 16)), draw(rng, (len(index), 16))
    forced.check(kf.scatter_add_with_sorted, old, src, index)
    groups = forced.run(kf.segments, np.cumsum([0, *lengths]))
    reference.check(forced.run(kf.index_add, old, 0, groups, src), reference.index_add(old, 0, index, src))
