"""Sums in rational arithmetic, rounded once, and floats that are hard to sum."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import reference
from comparison import host


def nearest(value, dtype):
    """The number of that type which is closest to a fraction, or of two the even one."""
    info, size = ml_dtypes.finfo(dtype), abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = round(value / step) * step
    return float(result) if abs(result) < 2**info.maxexp else math.inf if value > 0 else -math.inf


def reduced(terms, reduce, dtype):
    if special := [term for term in terms if not math.isfinite(term)]:
        return sum(special)
    return nearest(sum(map(Fraction, terms)) / (len(terms) if reduce == "mean" else 1), dtype)


@np.errstate(all="ignore")
def aggregate(src, index, reduce, size, weights=None, old=None):
    """Along the first axis. An empty group is 0, or with `old` values keeps its own."""
    terms = src.astype(float).reshape(len(src), math.prod(src.shape[1:]))
    terms = terms if weights is None else terms * weights.astype(float)[:, None]
    out = np.zeros((size, terms.shape[1])) if old is None else old.astype(float).reshape(size, -1)
    for key in np.unique(index):
        for column in range(terms.shape[1]):
            own = [] if old is None else [out[key, column].item()]
            out[key, column] = reduced(own + terms[index == key, column].tolist(), reduce, src.dtype)
    return out.reshape(size, *src.shape[1:]).astype(src.dtype)


def assert_same(found, right):
    """To the bit, but for the payloads of NaNs."""
    found, right = host(found), host(right)
    assert (found.dtype, found.shape) == (right.dtype, right.shape)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(right))
    np.testing.assert_array_equal(*(reference.bits(each[~np.isnan(right)]) for each in (found, right)))


@np.errstate(all="ignore")
def hard(rng, shape, dtype, kind):
    info = ml_dtypes.finfo(dtype)
    low, high = info.minexp - info.nmant, info.maxexp
    signs, mantissas = rng.choice([-1, 1], shape), 1 + rng.random(shape)
    if kind == "ties":  # few bits, about a significand apart
        exponents = rng.choice([0, 1, -info.nmant, -info.nmant - 1, -info.nmant - 2, low // 2], shape)
        mantissas = 1
    else:
        ranges = {"plain": (-3, 3), "subnormal": (low, info.minexp + 2), "huge": (high - 2, high)}
        exponents = rng.integers(*ranges.get(kind, (low, high)), shape)
    values = np.ldexp(signs * mantissas * 1.0, exponents).clip(-float(info.max), float(info.max))
    if kind == "cancelling":
        values[1::2] = -values[::2][: len(values) // 2]
    if kind == "special":
        values = np.where(rng.random(shape) < 0.1, rng.choice([np.inf, -np.inf, np.nan, -0.0], shape), values)
    return values.astype(dtype)


KINDS = ("plain", "ties", "subnormal", "huge", "every exponent", "cancelling", "special")


@st.composite
def sums(draw, dtype, width=None):
    """Terms, their index, and the number of groups."""
    rng, entries = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(0, 40))
    size, row = draw(st.integers(1, 8)), () if width is None else (width,)
    index = rng.integers(0, size, entries // 2 + 1).repeat(2)[:entries]
    return hard(rng, (entries, *row), dtype, draw(st.sampled_from(KINDS))), index, size
