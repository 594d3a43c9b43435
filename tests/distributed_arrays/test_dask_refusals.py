"""Nothing is computed while a graph is built, and what cannot be lazy is refused."""

import dask.array as da
import numpy as np
import pytest

import keyfold as kf


def _explode(dtype):
    raise AssertionError("a chunk was computed")


def never(dtype):
    return da.map_blocks(_explode, dtype, chunks=((5, 5),), meta=np.empty(0, dtype))


INDEX, SRC = never("int64"), never("float32")
KEYS, VALUES = np.arange(10), np.ones(10, "float32")


def test_a_graph_is_built_without_computing():
    assert kf.bincount(INDEX, SRC, length=2**31).shape == (2**31,)
    assert kf.aggregate(SRC, INDEX, "mean", size=4).dtype == np.float32


REFUSED = {
    "need length=: the result's shape must be known": (ValueError, lambda: kf.bincount(INDEX, minlength=4)),
    "need length=": (ValueError, lambda: kf.bincount((INDEX, INDEX))),
    "need size=": (ValueError, lambda: kf.aggregate(SRC, KEYS)),
    "out= is not supported": (TypeError, lambda: kf.bincount(INDEX, out=np.zeros(4, "int64"))),
    "gather= is not supported": (TypeError, lambda: kf.aggregate(SRC, KEYS, size=10, gather=KEYS)),
    "gather is a lazy array": (TypeError, lambda: kf.aggregate(VALUES, KEYS, gather=INDEX)),
    "return_arg= is not": (TypeError, lambda: kf.aggregate(SRC, INDEX, "amax", size=4, return_arg=True)),
    "unknown size": (
        ValueError,
        lambda: kf.bincount(INDEX.map_blocks(np.unique, chunks=((np.nan,) * 2,), meta=KEYS), length=4),
    ),
    "MaskedArray": (
        TypeError,
        lambda: kf.bincount(INDEX.map_blocks(np.ma.array, meta=np.ma.array(KEYS)), length=4),
    ),
    "'median' needs all terms at once": (TypeError, lambda: kf.aggregate(SRC, INDEX, "median", size=4)),
    "src is a lazy array": (TypeError, lambda: kf.cumsum(SRC, KEYS)),
    "the key is a lazy array": (TypeError, lambda: kf.group_by(INDEX)),
    "masked entries are not supported": (
        TypeError,
        lambda: kf.aggregate(np.ma.masked_equal(KEYS, 1), INDEX, size=4),
    ),
    "must hold integers": (TypeError, lambda: kf.bincount(SRC, length=4)),
    "9 entries, but there are 10": (ValueError, lambda: kf.aggregate(SRC, INDEX[1:], size=4)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_options(message):
    error, call = REFUSED[message]
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: kf.scatter_add(VALUES, 0, INDEX, VALUES),
        lambda: kf.index_add(SRC, 0, KEYS, VALUES),
        lambda: kf.scatter_add_with_sorted(VALUES, SRC, KEYS),
        lambda: kf.take(SRC, KEYS),
        lambda: kf.softmax(SRC, KEYS),
        lambda: kf.at(VALUES, INDEX, 1),
        lambda: kf.group(INDEX),
        lambda: kf.segments(INDEX),
    ],
)
def test_other_operators_refuse(call):
    with pytest.raises(TypeError, match="lazy array"):
        call()


def test_a_bad_index_is_named_by_its_position_in_the_whole():
    keys = np.zeros((4, 30), "int64")
    keys[3, 23] = 9
    grid = da.from_array(keys, (2, 10))
    for result, error, message in [
        (
            kf.aggregate(da.ones((2, 30), chunks=1), grid[3], "mean", size=5, dim=1),
            IndexError,
            r"index\[23\] = 9",
        ),
        (kf.bincount(-grid[3], length=5), ValueError, r"input\[23\] = -9 is negative"),
        (kf.bincount((grid * 0, grid), length=(5, 5)), IndexError, r"input\[1\]\[3, 23\] = 9"),
    ]:
        with pytest.raises(error, match=message):
            result.compute(scheduler="sync")


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda chunk: np.ma.masked_equal(chunk, 1), TypeError, "has masked entries"),
        (lambda chunk: chunk + 0.5, TypeError, "has type float64, but int64 was declared"),
        (lambda chunk: chunk[:1], ValueError, r"has shape \(1,\), but \(5,\) was declared"),
        (lambda chunk: np.tile(chunk, 2), ValueError, r"has shape \(10,\), but \(5,\) was declared"),
    ],
)
def test_chunks_that_are_not_as_declared(spoil, error, message):
    spoilt = da.from_array(KEYS, 5).map_blocks(spoil, meta=KEYS[:0])
    for name, result in [
        ("src", kf.aggregate(spoilt, KEYS, size=10)),
        ("src", kf.aggregate(spoilt, da.from_array(KEYS, 3), size=10)),  # cut again before it is reduced
        ("weights", kf.bincount(KEYS, spoilt, length=10)),
        ("input", kf.bincount(spoilt, length=10)),
    ]:
        with pytest.raises(error, match=f"a chunk of {name} {message}"):
            result.compute(scheduler="sync")
