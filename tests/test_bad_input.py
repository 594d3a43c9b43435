"""Bad input raises the promised exception, names its cause and writes nothing."""

import re

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import keyfold as kf
import reference
from support import NUMPY, array, draw, draw_index

# The call on a float32 target `x` of shape (3, 2), and a part of the message.
INDEX_ERRORS = [
    (lambda x: kf.scatter_(x, 0, [[0, 1], [2, 3]], 1), "index[1, 1] = 3 is out of range for size 3"),
    (lambda x: kf.scatter_add_(x, 1, [[0], [-1]], 1), "index[1, 0] = -1 is out of range for size 2"),
    (lambda x: kf.scatter_add(x, 0, [[7, 8]], 1), "index[0, 0] = 7 is out of range"),
    (lambda x: kf.scatter_reduce_(x, 0, [[0, 3]], 1, "mean", include_self=False), "index[0, 1] = 3 "),
    (lambda x: kf.index_add_(x, 0, [0, 2**32], 1), "index[1] = 4294967296 is out of range"),
    (lambda x: kf.index_add_(x, 0, [0, -(2**63)], 1), "index[1] = -9223372036854775808 is out of range"),
    (lambda x: kf.index_add_(x, 0, [2**64 - 1], 1), "index[0] = 18446744073709551615 is out of range"),
    (lambda x: kf.index_add_(x, 0, 3, 1), "index[()] = 3 is out of range"),
    (lambda x: kf.index_add_(x[:0], 0, [0], 1), "index[0] = 0 is out of range for size 0"),
    (lambda x: kf.index_add_(x[:, :0], 0, [3], 1), "index[0] = 3 is out of range for size 3"),
    (lambda x: kf.index_reduce_(x, 1, [0, 2], 1, "amax"), "index[1] = 2 is out of range for size 2"),
    (lambda x: kf.index_add_(x, 2, [0], 1), "dim 2 is out of range for an array of rank 2"),
    (lambda x: kf.scatter_(x, -3, [[0]], 1), "dim -3 is out of range"),
    (lambda x: kf.scatter_add_with_sorted_(x, 1, [[0, 1], [2, 3]]), "sorted_index[1, 1] = 3 is out of range"),
    (lambda x: kf.scatter_add_with_sorted_(x, 1, [-1, 0]), "sorted_index[0] = -1 is out of range"),
    (
        lambda x: kf.scatter_add_with_sorted_(x, [[1, 1]], [0, 1], [0, 1]),
        "pos[1] = 1 is out of range for size 1",
    ),
    (lambda x: kf.aggregate(x, [0, 1, 2], size=2), "index[2] = 2 is out of range for size 2"),
    (lambda x: kf.aggregate(x, [0, -1, 2]), "index[1] = -1 is out of range"),
    (lambda x: kf.aggregate(x, [-1, -2, 2], ignore_index=-1), "index[1] = -2 is out of range"),
    (lambda x: kf.aggregate(x, [9, 8, 0], size=2, ignore_index=9), "index[1] = 8 is out of range"),
    (lambda x: kf.aggregate(x, [0, 0], gather=[0, 3]), "gather[1] = 3 is out of range for size 3"),
    (lambda x: kf.aggregate(x, [0, 0], gather=[0, -1], ignore_index=-1), "gather[1] = -1 is out of range"),
    (lambda x: kf.aggregate(x, kf.group([1, 0]), gather=[0, 3]), "gather[1] = 3 is out of range"),
    (lambda x: kf.aggregate(x, kf.segments([1, 2]), gather=[-1, 3]), "gather[1] = 3 is out of range"),
    (lambda x: kf.take(x, [[0], [3]]), "index[1, 0] = 3 is out of range for size 3"),
    (lambda x: kf.take(x, [-1, -2], ignore_index=-1), "index[1] = -2 is out of range"),
    (lambda x: kf.take(x[:0], [0]), "index[0] = 0 is out of range for size 0"),
    (lambda x: kf.softmax(x, [0, 1, 2], size=2), "index[2] = 2 is out of range for size 2"),
    (lambda x: kf.softmax(x, [0, -1, 2]), "index[1] = -1 is out of range"),
    (lambda x: kf.at(x, [0, -4], 1), "indices[1] = -4 is out of range for size 3"),
    (lambda x: kf.at(x, ([0, 0], [1, 2]), 1), "indices[1][1] = 2 is out of range for size 2"),
    (lambda x: kf.at(x, ([[0], [1]], [1, 2]), 1), "indices[1][1] = 2 is out of range for size 2"),
    (lambda x: kf.at(x, (0, 0, 0), 1), "too many indices for an array of rank 2"),
    (lambda x: kf.bincount([0, 2], out=x[0]), "input[1] = 2 is out of range for length 2"),
    (
        lambda x: kf.bincount(([0, 0], [1, 2]), out=x, length=(3, 2)),
        "input[1][1] = 2 is out of range for length 2",
    ),
]
VALUE_ERRORS = [
    (
        lambda x: kf.scatter_add_with_sorted_(x, 1, [0, 2, 1]),
        "not sorted: sorted_index[2] = 1 follows a larger",
    ),
    (lambda x: kf.scatter_add_with_sorted_(x, 1, [[0, 2], [1, 2]]), "not sorted: sorted_index[1, 0] = 1"),
    (lambda x: kf.scatter_add_with_sorted_(x, [[1, 1]], [0, 1]), "value must have shape (2, 2), got (1, 2)"),
    (
        lambda x: kf.scatter_add_with_sorted_(x, x, [0, 1], [0]),
        "pos has shape (1,), but sorted_index has (2,)",
    ),
    (lambda x: kf.scatter_add_with_sorted(x[0, 0, ...], 1, [0]), "input must have at least one axis"),
    (lambda x: kf.scatter_(x, 0, [0], 1), "index of shape (1,) must have the rank of input, 2"),
    (
        lambda x: kf.scatter_(x, 0, [[0, 0, 0]], 1),
        "index of shape (1, 3) does not fit in input of shape (3, 2)",
    ),
    (
        lambda x: kf.scatter_(x, 0, [[0, 0]], [[1]]),
        "index of shape (1, 2) does not fit in src of shape (1, 1)",
    ),
    (lambda x: kf.scatter_(x, 0, [[0, 0], [0]], 1), "index is ragged"),
    (
        lambda x: kf.scatter_(x, 0, [[0]], 1, invalid="clip"),
        "invalid must be one of 'raise', 'skip', 'assert'",
    ),
    (lambda x: kf.scatter_reduce_(x, 0, [[0]], 1, "max"), "'amin', 'amax'; got 'max'"),
    (lambda x: kf.index_reduce_(x, 0, [0], 1, "logsumexp"), "reduce must be one of"),
    (lambda x: kf.index_add_(x, 0, [[0]], 1), "index must be 1-D, got shape (1, 1)"),
    (lambda x: kf.index_add_(x, 0, [0], [[1, 2, 3]]), "source must have shape (1, 2), got (1, 3)"),
    (
        lambda x: kf.index_add_(x, 0, kf.group([0], 4), 1),
        "index was grouped for size 4, but there is room for only 3",
    ),
    (lambda x: kf.aggregate(x, kf.group([0, 0, 0], 4), size=3), "index was grouped for size 4"),
    (lambda x: kf.aggregate(x, kf.segments([0, 4])), "end at 4, but there are only 3 entries"),
    (lambda x: kf.aggregate(x, [0, 0]), "index has 2 entries, but there are 3 terms"),
    (lambda x: kf.aggregate(x, [0, 0], gather=[0]), "index has 2 entries, but there are 1 terms"),
    (lambda x: kf.aggregate(x, [0, 0, 0], weights=[1, 1]), "weights of shape (2,) do not match"),
    (lambda x: kf.aggregate(x, [0, 0, 0], size=-1), "size must not be negative, got -1"),
    (lambda x: kf.aggregate(x, [0, 0, 2**63 - 1]), "index[2] = 9223372036854775807"),
    (lambda x: kf.aggregate(x, [0, 0, 0], nan="skip"), "nan must be one of 'propagate', 'omit'"),
    (lambda x: kf.aggregate(x, [0, 0, 0], return_arg=True), "return_arg needs reduce='amin' or 'amax'"),
    (lambda x: kf.softmax(x, [0, 0]), "index has 2 entries, but there are 3 terms"),
    (lambda x: kf.at(x, ([0, 1], [0, 1, 1]), 1), "indices of shapes [(2,), (3,)] do not broadcast"),
    (lambda x: kf.at(x, [0, 1], [1, 2, 3]), "values of shape (3,) do not broadcast to (2, 2)"),
    (lambda x: kf.bincount([0, -1], out=x[0]), "input[1] = -1 is negative"),
    (lambda x: kf.bincount([[0, 0]], dim=1, out=x), "out must have shape (1, 2), got (3, 2)"),
    (lambda x: kf.bincount([0], [1, 2], out=x[0]), "weights has shape (2,), but input has (1,)"),
    (lambda x: kf.bincount([0], minlength=3, out=x[0]), "minlength is 3, but the length is fixed at 2"),
]
TYPE_ERRORS = [
    (lambda x: kf.index_add_(x, 0, [0.0], 1), "index must hold integers, got float64"),
    (lambda x: kf.index_add_(x, 0, x[0, :0], 1), "index must hold integers, got float32"),
    (lambda x: kf.index_add_(x, 0, [True], 1), "index must hold integers, got bool"),
    (lambda x: kf.index_add_(x, 0, None, 1), "index must hold numbers"),
    (lambda x: kf.index_add_(x, 0, [0], "1"), "source must hold numbers"),
    (lambda x: kf.index_add_(x, 0, [0], np.ones((1, 2))), "source of type float64 does not cast to float32"),
    (lambda x: kf.index_add_(x, 0, [0], 1, alpha=1j), "alpha = 1j is not a value of float32"),
    (lambda x: kf.index_add_(x, 0.0, [0], 1), "dim must be an integer, got 0.0"),
    (lambda x: kf.index_add_([1.0], 0, [0], x[0, :1]), "input must be an array or a tensor"),
    (lambda x: kf.index_reduce(x * 1j, 0, [0], 1, "amax"), "reduce='amax' is not defined for complex64"),
    (
        lambda x: kf.aggregate(x * 1j, [0, 0, 0], "logsumexp"),
        "reduce='logsumexp' is not defined for complex64",
    ),
    (lambda x: kf.aggregate(x > 0, [0, 0, 0], weights=x, dtype="bool"), "weights of type float32"),
    (lambda x: kf.aggregate(x, [0, 0, 0], dtype="int64"), "src of type float32"),
    (lambda x: kf.aggregate(x > 0, [0, 0, 0], "amax", fill=0.5), "fill = 0.5 is not a value of bool"),
    (lambda x: kf.aggregate(x, [0, 0, 0], ignore_index=0.5), "ignore_index must be an integer"),
    (lambda x: kf.aggregate(x, [0, 0, 0], size=2.0), "size must be an integer, got 2.0"),
    (lambda x: kf.aggregate(x, [0, 0, 0], fill=x[0]), "fill must be a number"),
    (lambda x: kf.aggregate(x, [0, 0, 0], fill=torch.ones((), requires_grad=True)), "fill gets no gradient"),
    (
        lambda x: kf.aggregate(np.array([200, 0]), [0, 0], "mean", dtype="int8"),
        "src of type int64 would be cut",
    ),
    (
        lambda x: kf.aggregate(np.array([-1, 2]), [0, 0], "amax", dtype="uint64"),
        "src of type int64 would be cut",
    ),
    (lambda x: kf.index_add_(x, 0, [0], np.timedelta64(3, "ns")), "source must be a number"),
    (lambda x: kf.index_add_(x[0], 0, [0, 0], [1, None]), "source[1] must be a number, got None"),
    (lambda x: kf.segments(kf.group([0, 1])), "offsets must be an array of integers, got a Groups"),
    (lambda x: kf.softmax(x > 0, [0, 0, 0]), "src must be real and floating, got bool"),
    (lambda x: kf.at(x, [0], np.array([1j])), "values of type complex128 do not cast to float32"),
    (lambda x: kf.at(x, [True, False, True], 1), "indices must hold integers, got bool"),
    (lambda x: kf.bincount(x), "input must hold integers, got float32"),
    (
        lambda x: kf.bincount([0, 0], x[0], dtype="int64"),
        "weights of type float32 cannot be summed into int64",
    ),
    (lambda x: kf.bincount([0], dtype="int64", out=x[0]), "dtype is int64, but out has type float32"),
]
CASES = [
    pytest.param(error, call, message, id=f"{error.__name__}{number}")
    for error, cases in ((IndexError, INDEX_ERRORS), (ValueError, VALUE_ERRORS), (TypeError, TYPE_ERRORS))
    for number, (call, message) in enumerate(cases)
]


@pytest.mark.parametrize(("error", "call", "message"), CASES)
def test_errors(backend, error, call, message):
    old = array([[1, 2], [3, 4], [5, 6]])
    target = backend.put(old)
    with pytest.raises(error, match=re.escape(message)) as caught:
        call(target)
    assert caught.type is error
    reference.check(target, old)


@pytest.mark.parametrize(
    ("error", "function", "args", "kwargs", "message"),
    [
        (ValueError, kf.bincount, [[[0, 1], [-2, 3]]], {}, "input[1, 0] = -2 is negative"),
        (ValueError, kf.bincount, [[0, -2]], {"length": 3, "ignore_index": -1}, "input[1] = -2 is negative"),
        (ValueError, kf.bincount, [[0, 2**32]], {}, "input[1] = 4294967296 would need more than 2**32 bins"),
        (ValueError, kf.bincount, [[2**64 - 1]], {}, "input[0] = 18446744073709551615 would need more"),
        (ValueError, kf.bincount, [[0]], {"minlength": 2**32 + 1}, "more than 2**32 bins"),
        (ValueError, kf.bincount, [[0]], {"minlength": -1}, "minlength must not be negative, got -1"),
        (ValueError, kf.bincount, [[[0]]], {"dim": (0, -2)}, "names an axis twice"),
        (IndexError, kf.bincount, [[0]], {"dim": 1}, "dim 1 is out of range"),
        (IndexError, kf.bincount, [[0]], {"length": 0}, "input[0] = 0 is out of range for length 0"),
        (TypeError, kf.bincount, [[0]], {"length": (2, 2)}, "a tuple length needs a tuple of inputs"),
        (IndexError, kf.group, [[0, 3]], {"size": 3}, "index[1] = 3 is out of range for size 3"),
        (IndexError, kf.group, [[0, -1]], {}, "index[1] = -1 is out of range"),
        (ValueError, kf.group, [[[0]]], {}, "index must be 1-D"),
        (ValueError, kf.segments, [[0, 3, 2]], {}, "ascend, but offsets[2] = 2"),
        (ValueError, kf.segments, [[-1, 3]], {}, "offsets[0] = -1"),
        (ValueError, kf.segments, [0], {}, "offsets must be 1-D and not empty"),
        (TypeError, kf.segments, [[0.0, 1.0]], {}, "offsets must hold integers"),
    ],
)
def test_errors_without_a_target(backend, error, function, args, kwargs, message):
    with pytest.raises(error, match=re.escape(message)):
        backend.run(function, *map(np.array, args), **kwargs)


def test_errors_of_joint_tables(backend):
    keys = backend.put(np.array([0, 1]))
    with pytest.raises(ValueError, match="needs a tuple length"):
        kf.bincount((keys, keys))
    with pytest.raises(ValueError, match=r"input\[1\] has shape \(1,\), but input\[0\] has \(2,\)"):
        kf.bincount((keys, keys[:1]), length=(2, 2))
    with pytest.raises(ValueError, match=r"65536 x 65537 has more than 2\*\*32 bins"):
        kf.bincount((keys, keys), length=(2**16, 2**16 + 1))


def test_an_unsorted_index_is_found_among_dropped_entries(backend):
    args = kf.scatter_add_with_sorted_, array([[1, 2], [3, 4], [5, 6]]), 1, [2, -1, 1]
    backend.refuses(ValueError, r"not sorted: sorted_index\[2\] = 1", *args, invalid="skip")


def test_assert_raises_on_the_host():
    for target in (np.zeros(2, np.float32), torch.zeros(2)):
        with pytest.raises(IndexError, match=r"index\[1\] = 2 "):
            kf.index_add_(target, 0, [0, 2], 1, invalid="assert")
        assert not target.any()


def test_a_bad_value_in_the_last_lane_stops_the_first(backend, rng):
    old, index = draw(rng, (3, 3, 4, 3, 3)), draw_index(rng, (2, 2, 5, 2, 2), 4)
    index[1, 1, 4, 1, 1] = 4
    target = backend.put(old)
    with pytest.raises(IndexError, match=r"index\[1, 1, 4, 1, 1\] = 4 "):
        backend.run(kf.scatter_add_, target, 2, index, draw(rng, (4, 4, 6, 4, 4)))
    reference.check(target, old)


@pytest.mark.parametrize("place", [1, 2**16, -1])
def test_a_fault_anywhere_in_a_long_index_is_found(forced, rng, set_threads, place):
    set_threads(3)
    count = 2**12 if forced.interpreted else 2**20
    place = place % count or 1024
    index, target = np.sort(rng.integers(1, 100, count)), forced.put(np.zeros(100, np.float32))
    src = forced.put(np.ones(count, np.float32))
    index[place] = 0
    with pytest.raises(ValueError, match=rf"sorted_index\[{place}\] = 0 "):
        forced.run(kf.scatter_add_with_sorted_, target, src, index)
    index[place] = 100
    with pytest.raises(IndexError, match=rf"index\[{place}\] = 100 "):
        forced.run(kf.index_add_, target, 0, index, src)
    with pytest.raises(IndexError, match=rf"input\[{place}\] = 100 "):
        forced.run(kf.bincount, index, src, out=target)
    assert not target.any()


WRITES = [
    lambda x: kf.scatter_add_(x, 0, [[0, 0]], 1),
    lambda x: kf.scatter_add_(x, 0, [[0]], 1),
    lambda x: kf.index_add_(x, 0, [0], 1),
    lambda x: kf.scatter_add_with_sorted_(x, 1, [0]),
    lambda x: kf.at(x, ([0], [0]), 1),
    lambda x: kf.at(x, ([0], slice(1)), 1),
    lambda x: kf.bincount([[0]] * 3, dim=1, out=x),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("strides", [(0, 4), (4, 0), (4, 4)])
def test_a_target_that_overlaps_itself(backend, write, strides):
    target = backend.put(as_strided(np.zeros(6, np.float32), (3, 2), strides))
    with pytest.raises(ValueError, match="overlaps itself"):
        write(target)
    assert not target.any()


@pytest.mark.parametrize("write", WRITES)
def test_a_read_only_target(write):
    target = np.zeros((3, 2), np.float32)
    target.flags.writeable = False
    with pytest.raises(ValueError, match="is read-only"):
        write(target)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ma.array([0, 1], mask=[True, False]),
        lambda: torch.tensor([0, 1]).to_sparse(),
        lambda: pytest.importorskip("scipy.sparse").coo_array([0, 1]),
        lambda: pytest.importorskip("dask.array").zeros(2, dtype=int),
        lambda: np.array([0, 1], "datetime64[s]"),
        lambda: np.array([0, 1], object),
        lambda: torch.zeros(2, dtype=torch.float8_e5m2),
    ],
    ids=["masked", "sparse tensor", "sparse array", "lazy", "datetime", "object", "float8"],
)
@pytest.mark.parametrize("position", [0, 2, 3])
def test_what_would_be_misread_is_refused(make, position):
    for put in (NUMPY.put, torch.tensor):
        args = [put(np.array([0, 1])), 0, put(np.array([0, 1])), put(np.array([0, 1]))]
        args[position] = make()
        with pytest.raises(TypeError):
            kf.scatter_add_(*args)


def test_a_tensor_that_needs_a_gradient_is_never_detached():
    with pytest.raises(TypeError, match="source is a tensor that needs gradients"):
        kf.index_add(np.zeros(2, np.float32), 0, [0], torch.ones(1, requires_grad=True))
