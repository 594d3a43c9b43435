"""NaN, infinities, signed zeros, subnormal numbers and the ends of integer types."""

import itertools

import numpy as np
import pytest

import keyfold as kf
import reference
from support import array

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -2.0]


def _triples(values, dtype):
    """One output for each choice of an old value and two terms."""
    old, *terms = array(list(itertools.product(values, repeat=3)), dtype).T.copy()
    return old, 0, np.tile(np.arange(len(old)), 2), np.concatenate(terms)


@pytest.mark.parametrize(
    ("reduce", "include_self"),
    [("sum", True), ("prod", True), ("mean", False), ("amin", True), ("amax", False)],
)
def test_every_triple(forced, reduce, include_self):
    forced.check(kf.scatter_reduce, *_triples(SPECIAL, "float32"), reduce, include_self=include_self)


@pytest.mark.parametrize(
    ("reduce", "include_self"),
    [("sum", False), ("prod", False), ("mean", True), ("amin", False), ("amax", True)],
)
def test_every_triple_in_the_other_modes(backend, reduce, include_self):
    backend.check(kf.scatter_reduce, *_triples(SPECIAL, "float32"), reduce, include_self=include_self)


@pytest.mark.parametrize(
    ("dtype", "reduce"),
    [("float32", "amin"), ("bfloat16", "amax"), ("float16", "sum")],
)
def test_every_triple_in_wide_rows(backend, dtype, reduce):
    old, _, _, terms = _triples(SPECIAL, dtype)
    backend.check(kf.index_reduce, old.reshape(1, -1), 0, [0, 0], terms.reshape(2, -1), reduce)


def test_a_zero_keeps_its_sign_in_amin_and_amax(backend):
    for zeros in (array([0.0, -0.0]), array([-0.0, 0.0])):
        reference.check(backend.run(kf.aggregate, zeros, [0, 0], "amin"), array([-0.0]))
        reference.check(backend.run(kf.aggregate, zeros, [0, 0], "amax"), array([0.0]))


@pytest.mark.parametrize(("dtype", "reduce"), [("float32", "sum"), ("bfloat16", "mean"), ("float32", "amax")])
def test_an_untouched_output_keeps_its_bits(forced, dtype, reduce):
    # Signalling NaNs, NaNs with payloads, -0 and a subnormal number: arithmetic would change them.
    patterns = np.array([0x7F810000, 0xFFA50001, 0x7FC3FFFF, 0x80000000, 0x00010000, 0x3F800000], np.uint32)
    old = patterns.view(dtype) if dtype == "float32" else (patterns >> 16).astype(np.uint16).view(dtype)
    for function, include_self in ((kf.scatter_reduce, True), (kf.scatter_reduce_, False)):
        forced.check(function, old, 0, [5, 5], array([1, 2], dtype), reduce, include_self=include_self)


def test_copies_keep_their_bits(backend):
    values = np.array([0x7F810000, 0xFFA50001, 0x80000000, 1], np.uint32).view(np.float32)
    backend.check(kf.scatter, np.ones(4, np.float32), 0, [3, 2, 1, 0], values)
    backend.check(kf.take, values, [3, 2, 1, 0])


def test_a_term_equal_to_the_identity_still_touches(forced):
    old = array([5, 5])
    forced.check(kf.scatter_reduce, old, 0, [0, 0], array([-np.inf, -np.inf]), "amax", include_self=False)
    forced.check(kf.scatter_reduce, old, 0, [0, 0], array([0, 0]), "mean", include_self=False)
    forced.check(kf.aggregate, array([np.inf, np.inf]), [1, 1], "amin", fill=5, return_arg=True)


@pytest.mark.parametrize(
    ("dtype", "least"), [("float16", 2.0**-24), ("bfloat16", 2.0**-133), ("float32", 2.0**-149)]
)
def test_subnormal_numbers_are_summed(backend, dtype, least):
    result = backend.run(
        kf.scatter_add, array([least, 0], dtype), 0, [0, 0, 1], array([least, least, -least], dtype)
    )
    reference.check(result, array([3 * least, -least], dtype))


def test_logsumexp_of_every_pair(forced):
    terms = array(list(itertools.product([*SPECIAL, 1e30, -1e30], repeat=2)))
    forced.check(kf.aggregate, terms.T.ravel(), np.tile(np.arange(len(terms)), 2), "logsumexp")


def test_a_zero_weight_does_not_hide_nan_or_infinity(backend):
    result = backend.run(kf.aggregate, array([np.nan, np.inf, 1]), [0, 1, 2], weights=array([0, 0, 0]))
    assert np.isnan(result.tolist()).tolist() == [True, True, False]


def test_a_dropped_nan_leaves_no_trace(forced):
    src, index = array([np.nan, 1, np.inf, 2]), np.array([-1, 0, 9, 1])
    forced.check(kf.index_add, array([0, 0]), 0, index, src, invalid="skip")
    forced.check(kf.bincount, index, src, length=2, invalid="skip")


def test_special_weights_stay_in_their_bins(forced):
    _, _, index, weights = _triples(SPECIAL, "float32")
    forced.check(kf.bincount, index, weights)


@pytest.mark.parametrize(("dtype", "reduce"), [("int64", "sum"), ("int64", "mean"), ("uint64", "mean")])
def test_the_ends_of_integer_types(backend, dtype, reduce):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    backend.check(
        kf.scatter_reduce, *_triples([low, low + 1, 0, 1, 2**32 - 1, high - 1, high], dtype), reduce
    )


@pytest.mark.parametrize("log", [False, True])
def test_softmax_of_a_masked_group(backend, log):
    src, index = backend.put(array([-np.inf, -np.inf, 3, -np.inf])), [0, 0, 1, 1]
    right = [-np.inf, -np.inf, 0, -np.inf] if log else [0, 0, 1, 0]
    assert kf.softmax(src, index, log=log).tolist() == right
    if backend.device:
        out = kf.softmax(src.requires_grad_(), index, log=log)
        out.backward(out.new_tensor([1, 2, 3, 0]))
        assert (out.tolist(), src.grad.tolist()) == (right, [0, 0, 0, 0])


@pytest.mark.parametrize(
    ("dtype", "gap"), [("float64", 50), ("float64", 20), ("float64", 720), ("float32", 50)]
)
def test_a_term_far_below_the_greatest_is_not_lost(forced, dtype, gap):
    src, right = array([0, -gap], dtype), pytest.approx(np.log1p(np.exp(-gap)), rel=1e-6, abs=0)
    assert forced.run(kf.aggregate, src, [0, 0], "logsumexp").item() == right
    assert -forced.run(kf.softmax, src[::-1], [0, 0], log=True)[1].item() == right
