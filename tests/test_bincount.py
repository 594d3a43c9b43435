"""Counts, weighted counts and joint tables."""

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from support import INTEGERS, array, draw, draw_index


def test_the_length(backend):
    keys = backend.put(np.array([1, 3, 1]))
    assert kf.bincount(keys).tolist() == kf.bincount(keys, minlength=2).tolist() == [0, 2, 0, 1]
    assert kf.bincount(keys, None, 5).tolist() == kf.bincount(keys, length=5).tolist() == [0, 2, 0, 1, 0]
    assert kf.bincount(keys, ignore_index=3).tolist() == [0, 2]
    assert kf.bincount(keys, length=2, invalid="skip").tolist() == [0, 2]
    assert kf.bincount(keys - 2, invalid="skip").tolist() == [0, 1]


def test_a_late_large_value_lengthens_the_result(forced, rng):
    keys = np.append(draw_index(rng, 3000 if forced.interpreted else 300_000, 5), 70_000)
    forced.check(kf.bincount, keys)
    forced.check(kf.bincount, keys, draw(rng, len(keys)))


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS])
def test_input_types(backend, rng, dtype):
    largest = 1 if dtype == "bool" else min(np.iinfo(dtype).max, 70_000)
    backend.check(kf.bincount, np.append(draw_index(rng, 300, largest + 1), largest).astype(dtype))


def test_any_nonzero_byte_is_true():
    assert kf.bincount(np.array([0, 1, 2, 255], np.uint8).view(bool)).tolist() == [1, 3]


@pytest.mark.parametrize("dtype", ["int32", "float16", "float32"])
def test_the_result_has_the_type_that_the_library_gives(backend, rng, dtype):
    keys, weights = draw_index(rng, 50, 5), draw(rng, 50, dtype)
    theirs = (
        torch.bincount(torch.tensor(keys), torch.tensor(weights))
        if backend.device
        else np.bincount(keys, weights)
    )
    assert backend.check(kf.bincount, keys, weights).dtype == theirs.dtype
    assert backend.check(kf.bincount, keys[:0], weights[:0], 3).dtype == theirs.dtype


@pytest.mark.parametrize(
    ("weights", "dtype"),
    [
        (None, "uint8"),
        (None, "float32"),
        ("int64", "int64"),
        ("bfloat16", "bfloat16"),
        ("complex64", None),
    ],
)
def test_other_types(backend, rng, weights, dtype):
    keys = draw_index(rng, 1000, 5)
    backend.check(kf.bincount, keys, weights and draw(rng, 1000, weights), dtype=dtype and np.dtype(dtype))


def test_lists_scalars_and_empty_input(backend):
    assert kf.bincount([]).shape == (0,)
    assert kf.bincount((1, 1, 0), [0.5, 2, 1]).tolist() == [1, 2.5]
    assert kf.bincount([0, 0], [2**62, 1], dtype=np.int64).tolist() == [2**62 + 1]
    assert kf.bincount(([0, 1], [1, 1]), length=(2, 2)).tolist() == [[0, 1], [0, 1]]
    assert kf.bincount(([0], [1]), length=torch.Size([1, 2])).tolist() == [[0, 1]]
    assert kf.bincount(kf.segments([0, 2]), [1, 2, 4]).tolist() == [3]
    backend.check(kf.bincount, np.array(2))
    backend.check(kf.bincount, np.array([2, 2]), 0.25)
    for shape in [(0,), (0, 3), (3, 0)]:
        backend.check(kf.bincount, np.zeros(shape, int), dim=-1)
        backend.check(kf.bincount, np.zeros(shape, int), dim=-1, length=2)
    backend.check(kf.bincount, np.array([4, 4]), ignore_index=4)


def test_out_is_overwritten_and_returned(backend):
    table = backend.put(np.full((4, 2), 9, np.float32))
    out = table[:, 0]
    assert backend.run(kf.bincount, np.array([2, 0, 2]), out=out) is out
    assert table.tolist() == [[1, 9], [0, 9], [2, 9], [0, 9]]
    assert backend.run(kf.bincount, (np.array([3]), np.array([1])), out=table) is table
    assert table.tolist() == [[0, 0], [0, 0], [0, 0], [0, 1]]


@pytest.mark.parametrize("dim", [None, 0, 1, -1, (0, 2), (2, 1), (0, 1, 2), ()])
def test_axes(backend, rng, dim):
    keys = draw_index(rng, (2, 3, 4), 5)
    backend.check(kf.bincount, keys, dim=dim)
    backend.check(kf.bincount, keys, draw(rng, keys.shape), dim=dim, length=6)


def test_a_joint_key_does_not_overflow_the_inputs_type(forced, rng):
    truth, guess = rng.integers(0, 256, (2, 2000), np.uint8)
    forced.check(kf.bincount, (truth, guess), length=(256, 256))


def test_a_joint_table_of_three_inputs_with_weights(backend, rng):
    inputs = draw_index(rng, 200, 3), draw_index(rng, 200, 5, "int16"), rng.random(200) < 0.5
    backend.check(kf.bincount, inputs, draw(rng, 200), length=(3, 5, 2))


def test_an_entry_is_dropped_if_any_input_drops_it(backend):
    truth, guess = array([255, 0, 1, 255], "uint8"), array([0, 255, 1, 77], "uint8")
    assert backend.run(kf.bincount, (truth, guess), length=(2, 2), ignore_index=255).tolist() == [
        [0, 0],
        [0, 1],
    ]
    # (0, 2) must not spill into the bin of (1, 0).
    truth, guess = array([0, 1], "uint8"), array([2, 1], "uint8")
    reference.check(backend.run(kf.bincount, (truth, guess), length=(2, 2), invalid="skip"), [[0, 0], [0, 1]])
