"""`at` is `np.ufunc.at`."""

import numpy as np
import pytest

import keyfold as kf
import reference
from support import NUMPY, array, draw

UFUNCS = {"sum": np.add, "prod": np.multiply, "amin": np.minimum, "amax": np.maximum}
ROWS, COLUMNS = np.array([0, -1, 3, 0, -4]), np.array([2, -2, 0, 2, 2])
INDICES = {
    "rows": ROWS,
    "a list": [1, 1, -1],
    "an int": -1,
    "a matrix": ROWS[:4].reshape(2, 2),
    "nothing": [],
    "two axes": (ROWS, COLUMNS),
    "all axes": (ROWS, COLUMNS, ROWS),
    "all ints": (1, 2, 3),
    "outer": (ROWS[:, None], COLUMNS),
    "an int and an array": (2, COLUMNS),
    "a slice first": (slice(1, None, 2), COLUMNS),
    "a slice between": (ROWS, slice(None), ROWS),
    "an int beyond a slice": (1, slice(1, 3), ROWS),
    "a slice before two": (slice(None), COLUMNS, ROWS),
    "an ellipsis": (..., ROWS),
    "an empty ellipsis": (slice(None), COLUMNS, ..., ROWS),
    "a new axis": (None, ROWS, None, COLUMNS),
    "slices only": (slice(2), slice(1, 3)),
    "an empty tuple": (),
}


def _agrees(place, target, indices, values, reduce="sum"):
    """Small integers keep NumPy's own arithmetic exact."""
    expected = target.copy()
    UFUNCS[reduce].at(expected, indices, values)
    if (result := place.check(kf.at, target, indices, values, reduce)) is not None:
        reference.check(result, expected)


def _small(rng, shape):
    return np.asarray(rng.integers(1, 9, shape), np.float32)


@pytest.mark.parametrize("case", INDICES)
def test_indices(backend, rng, case):
    target, indices = _small(rng, (4, 3, 5)), INDICES[case]
    shape = target[indices].shape
    for values in (_small(rng, shape), _small(rng, shape[-1:]), 2):
        _agrees(backend, target, indices, values)


@pytest.mark.parametrize("reduce", UFUNCS)
def test_reductions(backend, rng, reduce):
    _agrees(backend, _small(rng, (4, 3)), (ROWS, COLUMNS), _small(rng, 5), reduce)


def test_a_backward_slice_of_an_ndarray(rng):
    _agrees(NUMPY, _small(rng, (4, 3)), (ROWS, slice(None, 0, -1)), _small(rng, (5, 2)))


def test_negative_indices(forced, rng):
    _agrees(forced, _small(rng, (9, 20)), rng.integers(-9, 9, 200), _small(rng, (200, 20)))
    _agrees(forced, _small(rng, 300), rng.integers(-128, 128, 200, np.int8), _small(rng, 200))


def test_mean_includes_the_old_value(backend):
    assert backend.check(kf.at, array([1, 2]), [0, 0], array([2, 6]), "mean").tolist() == [3, 2]


@pytest.mark.parametrize("length", [6, 60], ids=["small", "large"])
@pytest.mark.parametrize(
    "view",
    [np.asfortranarray, lambda x: x[::-1, ::-1], lambda x: x[1:, 1:], lambda x: x.T[::2, 1:]],
    ids=["fortran", "reversed", "corner", "transposed"],
)
def test_any_memory_order(backend, rng, view, length):
    _agrees(backend, view(_small(rng, (2 * length, 2 * length))), (ROWS, COLUMNS), _small(rng, 5))


@pytest.mark.parametrize(
    ("target", "values"),
    [("float32", "float64"), ("float32", "int64"), ("int8", "int64"), ("uint16", "uint16")],
)
def test_same_kind_casts(backend, rng, target, values):
    corner = _small(rng, (40, 40)).astype(target)[1:, 1:]
    _agrees(backend, corner, (ROWS, COLUMNS), (_small(rng, 5) * 100).astype(values))


def test_other_casts_are_refused(backend):
    for target, values in (("int32", "float32"), ("uint8", "int8"), ("bool", "uint8")):
        with pytest.raises(TypeError, match="same_kind"):
            backend.run(kf.at, np.zeros(2, target), [0], np.ones(1, values))


def test_skip(backend, rng):
    for target in (draw(rng, (4, 3)), draw(rng, (50, 9))[:, :3]):
        rows, columns = np.array([0, 50, -1, 1, -51]), np.array([3, 0, -3, 1, 0])
        result = backend.put(target)
        backend.run(kf.at, result, (rows, columns), 1, invalid="skip")
        reference.check(result, reference.at(target, (rows[2:4], columns[2:4]), 1))


def test_a_zero_dimensional_array(backend):
    _agrees(backend, array(1), (), 2)
