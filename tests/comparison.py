"""Compares a result with what the contract allows: a bound for each computed output, exact bits elsewhere."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@dataclass
class Expected:
    """`value` is the correctly rounded result.

    An output keeps the bits of `value` where `slack` is NaN. Elsewhere it may be the rounding of any
    number within `slack` of `wide`.
    """

    value: np.ndarray
    wide: np.ndarray = None
    slack: np.ndarray = None


def host(value):
    """`value` as a NumPy array in the machine's byte order."""
    if isinstance(value, torch.Tensor):
        if value.dtype is torch.bfloat16:
            return value.detach().resolve_neg().view(torch.int16).numpy(force=True).view(BFLOAT16)
        return value.numpy(force=True)
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def bits(value):
    """The bytes of each element, along a new last axis."""
    array = host(value)
    return np.array(array, order="C")[..., None].view(np.uint8)


def check(actual, expected):
    """Assert the type and shape, the accuracy promise for each computed output, and the bits of the rest."""
    if isinstance(expected, tuple):
        assert type(actual) is tuple
        for part, expected_part in zip(actual, expected, strict=True):
            check(part, expected_part)
        return
    assert isinstance(actual, np.ndarray | torch.Tensor), f"got a {type(actual).__name__}"
    expected = expected if isinstance(expected, Expected) else Expected(host(expected))
    actual, value = host(actual), expected.value
    assert actual.dtype == value.dtype, f"the type is {actual.dtype}, not {value.dtype}"
    assert actual.shape == value.shape, f"the shape is {actual.shape}, not {value.shape}"
    wrong = np.asarray((bits(actual) != bits(value)).any(-1))
    if expected.slack is not None:
        loose = wrong & ~np.isnan(expected.slack)
        wrong[loose] = ~_within(actual[loose], expected.wide[loose], expected.slack[loose])
    if wrong.any():
        places = [tuple(place.tolist()) for place in np.argwhere(wrong)[:8]]
        lines = [f"  at {place}: got {actual[place]!r}, expected {value[place]!r}" for place in places]
        raise AssertionError("\n".join([f"{wrong.sum()} of {wrong.size} outputs are wrong", *lines]))


@np.errstate(all="ignore")
def _within(actual, wide, slack):
    if actual.dtype.kind == "c":
        return _within(actual.real, wide.real, slack) & _within(actual.imag, wide.imag, slack)
    low, high = (widen(rounded(end, actual.dtype)) for end in (wide - slack, wide + slack))
    got = widen(actual)
    same_zero = (slack > 0) | (np.signbit(got) == np.signbit(wide))
    inside = (low <= got) & (got <= high) & same_zero
    return inside | (np.isnan(got) & np.isnan(wide)) | np.isinf(slack)


def is_inexact(dtype):
    return np.dtype(dtype).kind in "fc" or dtype == BFLOAT16


@np.errstate(all="ignore")
def widen(array):
    array = array.astype(np.float32) if array.dtype == BFLOAT16 else array
    return array.astype(np.clongdouble if array.dtype.kind == "c" else np.longdouble)


@np.errstate(all="ignore")
def rounded(wide, dtype):
    """Rounded once, to nearest even. A plain cast to half precision would go through float32."""
    if dtype.itemsize > 2:
        return wide.astype(dtype)
    info = ml_dtypes.finfo(dtype)
    last_digit = np.maximum(np.frexp(wide)[1] - 1, info.minexp) - info.nmant
    return np.ldexp(np.rint(np.ldexp(wide, -last_digit)), last_digit).astype(np.float32).astype(dtype)
