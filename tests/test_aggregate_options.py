"""Any combination of `aggregate`'s options gives the reference's values and gradients, on real kernels."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import keyfold as kf
import reference
import support
from comparison import host, is_inexact
from keyfold import backends

# Each new combination compiles kernels, so there are few types, and rows are one narrow and one wide shape.
TYPES = [
    ("float64", "float64", None),
    ("float64", "float64", None),
    ("float32", "float64", None),
    ("float32", "float32", "float64"),
    ("int16", "int16", None),
]
ROWS, SIZE = 6, 5


@st.composite
def calls(draw):
    """The arguments of a call, with a plain index, and the form in which to hand that index over."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))

    def one_of(*choices):  # Hypothesis would change one option at a time, and so cover few pairs of them
        return choices[rng.integers(len(choices))]

    reduce = one_of("sum", "sum", "mean", "prod", "amin", "amax", "logsumexp")
    src_type, weights_type, dtype = one_of(*TYPES)
    entries, lanes, dim = one_of(3, 12, 12), one_of((), (2, 8), (2, 8)), 0
    form = one_of("plain", "plain", "group", "segments")
    options = {"size": one_of(None, SIZE), "dtype": dtype, "fill": one_of(None, 7)}
    options |= {"nan": one_of("propagate", "omit"), "invalid": one_of("raise", "skip", "assert")}
    options |= {"ignore_index": one_of(None, -1, 1), "return_arg": reduce[0] == "a" and one_of(False, True)}
    skips, ignore = options["invalid"] == "skip", options["ignore_index"]

    index = rng.integers(0, SIZE, entries)
    if form == "segments":
        index = np.append(np.sort(index[1:]), -1)
    else:
        index[0] = index[0] if ignore is None else ignore
        index[1] = -3 if skips else index[1]
    if one_of(False, True):
        options["gather"] = rng.integers(0, ROWS, entries)
        options["gather"][2] = ROWS if skips else 0
    if lanes and one_of(False, False, True):
        dim = options["dim"] = 1

    def values(length, lanes, dtype):  # few and exact, so that terms tie
        return rng.choice([-2, -1, 1, 2, 3], (*lanes[:dim], length, *lanes[dim:])).astype(dtype)

    src = values(ROWS if "gather" in options else entries, lanes, src_type)
    if one_of(False, True):
        options["weights"] = values(entries, lanes[: one_of(0, 1)], weights_type)
    if options["nan"] == "omit" and is_inexact(src.dtype):
        src[rng.random(src.shape) < 0.2] = np.nan
    return src, index, reduce, options, form


def _gradients(grad, src, index, reduce, options):
    """Of `src` and the weights, by the chain rule on each output's own terms."""
    dim, ignore = options.get("dim", 0), options["ignore_index"]
    rows = options.get("gather", np.arange(len(index)))
    given = options.get("weights", np.ones(len(index)))
    shape = (1,) * dim * (given.ndim == 1) + given.shape
    weights = np.moveaxis(given.reshape(shape + (1,) * (src.ndim - len(shape))), dim, 0).astype(float)
    src, grad = np.moveaxis(src, dim, 0).astype(float), np.moveaxis(grad, dim, 0)
    by_src, by_weights = np.zeros_like(src), np.zeros_like(weights)
    for key, *lane in np.ndindex(grad.shape):
        shared = [place % length for place, length in zip(lane, weights.shape[1:], strict=True)]
        entries = [j for j in np.flatnonzero((index == key) & (index != ignore)) if rows[j] < len(src)]
        factors = [((rows[j], *lane), (j, *shared)) for j in entries if not np.isnan(src[rows[j], *lane])]
        terms = np.array([src[x] * weights[w] for x, w in factors])
        for (x, w), slope in zip(factors, _slopes(terms, reduce, options["return_arg"]), strict=True):
            by_src[x] += grad[key, *lane] * slope * weights[w]
            by_weights[w] += grad[key, *lane] * slope * src[x]
    return np.moveaxis(by_src, 0, dim), np.moveaxis(by_weights, 0, dim).reshape(given.shape)


def _slopes(terms, reduce, first_takes_all):
    if not len(terms) or reduce in ("sum", "mean"):
        return np.ones(len(terms)) / (max(len(terms), 1) if reduce == "mean" else 1)
    if reduce == "prod":
        return terms.prod() / terms
    if reduce == "logsumexp":
        return np.exp(terms) / np.exp(terms).sum()
    ties = terms == (terms.max() if reduce == "amax" else terms.min())
    return np.arange(len(terms)) == ties.argmax() if first_takes_all else ties / ties.sum()


def _check(place, src, index, reduce, options, form):
    keys, plain = place.put(index), dict(options)
    if form != "plain":
        plain["size"] = SIZE
        offsets = np.searchsorted(index[:-1], np.arange(SIZE + 1))
        keys = kf.group(keys, SIZE, invalid="skip") if form == "group" else place.run(kf.segments, offsets)
    data, given = place.put(src), {name: place.put(value) for name, value in options.items()}
    expected = reference.aggregate(data, index, reduce, **plain)
    inputs = [each.requires_grad_() for each in (data, given.get("weights")) if _differentiable(each)]
    result = kf.aggregate(data, keys, reduce, **given)
    reference.check(result, expected)
    out = result[0] if options["return_arg"] else result
    if inputs:
        grad = np.arange(1.0, out.numel() + 1).reshape(out.shape)
        found = torch.autograd.grad(out, inputs, place.put(grad).to(out.dtype))
        for actual, right in zip(found, _gradients(grad, src, index, reduce, options), strict=False):
            np.testing.assert_allclose(host(actual), right, rtol=1e-5, atol=1e-5 * np.abs(right).max())


def _differentiable(array):
    return isinstance(array, torch.Tensor) and array.is_floating_point()


@pytest.mark.parametrize("place", [support.TORCH_CPU, *support.TRITON], ids=str)
def test_values_and_gradients(place, request):
    @settings(max_examples=2000 if request.config.getoption("--all-cases") else 35)
    @given(calls())
    def check(call):
        _check(place, *call)

    with backends.force(place.kernels):
        check()
