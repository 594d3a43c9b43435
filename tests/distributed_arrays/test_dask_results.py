"""Dask arrays give what the reference gives for the whole array."""

import os
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest

import keyfold as kf
import keyfold.dask
import reference
from support import REDUCTIONS, array, draw, draw_index

ENTRIES, SIZE = 200, 12
CHUNKS = (7, 0, 1, *[16] * 12)  # uneven, one empty, and too many for one level of the tree


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def lazy(value, chunks=None):
    if isinstance(value, tuple):
        return tuple(lazy(each) for each in value)
    if not isinstance(value, np.ndarray):
        return value
    return da.from_array(value, chunks or tuple(CHUNKS if length == ENTRIES else 2 for length in value.shape))


def check(function, *args, **kwargs):
    result = function(*map(lazy, args), **{name: lazy(value) for name, value in kwargs.items()})
    assert isinstance(result, da.Array)
    computed = result.compute()
    assert (result.shape, result.dtype) == (computed.shape, computed.dtype)
    reference.check(computed, getattr(reference, function.__name__)(*args, **kwargs))


@pytest.mark.parametrize(
    ("reduce", "dtype"),
    [
        *((reduce, "float32") for reduce in (*REDUCTIONS, "logsumexp", "count", "std", "first", "last")),
        ("amax", "int8"),
        ("mean", "complex64"),
        ("sum", "bool"),
    ],
)
def test_reductions(reduce, dtype, rng):
    check(kf.aggregate, draw(rng, ENTRIES, dtype, reduce), draw_index(rng, ENTRIES, SIZE), reduce, size=SIZE)


def test_statistics_over_a_label_image(rng):
    src, labels, area = 1e9 + draw(rng, (3, 5, 4), "float64"), draw_index(rng, (5, 4), 3), np.ones((5, 4))
    for names, chunks in ((("count", "mean", "var"), 2), (("first", "last"), (2, 2, 4))):
        options = {"size": 3, "dim": 1, "ddof": 1, "weights": area}
        results = da.compute(*kf.aggregate(lazy(src, chunks), labels, names, **options))
        np.testing.assert_allclose(results, kf.aggregate(src, labels, names, **options), 1e-12)
    with pytest.raises(TypeError, match="one chunk along each later axis"):
        kf.aggregate(lazy(src), labels, "first", size=3, dim=1)
    labels[3, 2] = 7
    with pytest.raises(IndexError, match=r"index\[3, 2\] = 7"):
        kf.aggregate(lazy(src), labels, size=3, dim=1).compute()


def test_keyed_groups_beside_a_lazy_source(rng):
    src, groups = draw(rng, ENTRIES), kf.group_by(rng.integers(0, 5, ENTRIES) << 40)
    assert np.array_equal(kf.aggregate(lazy(src), groups, "max").compute(), kf.aggregate(src, groups, "max"))


def test_weighted_rows_along_an_inner_axis(rng):
    src, index, weights = draw(rng, (3, ENTRIES, 4)), draw_index(rng, ENTRIES, SIZE), draw(rng, ENTRIES)
    check(kf.aggregate, src, index, "mean", size=SIZE, dim=1, weights=weights, fill=-1)


@pytest.mark.parametrize("weights", [None, np.arange(ENTRIES, dtype="float32")], ids=["plain", "weighted"])
def test_omitted_nan_is_not_counted(weights, rng):
    src, index = draw(rng, ENTRIES), draw_index(rng, ENTRIES, SIZE)
    src[(index == 1) | (rng.random(ENTRIES) < 0.2)] = np.nan
    src[0] = np.nan if weights is None else np.inf  # its weight is 0
    check(kf.aggregate, src, index, "mean", size=SIZE, nan="omit", fill=7, weights=weights)


def test_dropped_entries_are_not_counted(rng):
    src, index = draw(rng, ENTRIES), rng.integers(-2, SIZE + 2, ENTRIES)
    check(kf.aggregate, src, index, "mean", size=SIZE, invalid="skip", ignore_index=3)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_an_integer_mean_floors_and_does_not_overflow(dtype, rng):
    src, index = draw(rng, ENTRIES, dtype), draw_index(rng, ENTRIES, SIZE)
    check(kf.aggregate, src, index, "mean", size=SIZE, dtype=np.dtype(dtype))


@pytest.mark.parametrize(
    ("values", "dtype", "reduce", "right"),
    [
        ([6e4, 6e4, -6e4, -32768], "float16", "sum", 27232),  # the first chunk's sum is beyond float16
        ([1, 2**-8, 2**-30], "bfloat16", "sum", 1 + 2**-7),  # rounding by way of float32 gives 1
        ([-3, -2, -5], "float32", "amax", -2),
        ([-np.inf, -np.inf, -np.inf], "float32", "amax", -np.inf),
        ([-0.0, 0.0, -0.0], "float32", "amax", 0.0),
        ([1, 2, np.nan], "float32", "amax", np.nan),
    ],
)
def test_partials_are_finished_once(values, dtype, reduce, right):
    """The last two chunks, which go to another group, have nothing for the first."""
    index = np.array([0] * len(values) + [1] * 4)
    src = lazy(array([*values, 0, 0, 0, 0], dtype), 2)
    reference.check(kf.aggregate(src, index, reduce, size=3).compute(), array([right, 0, 0], dtype))


def test_operands_may_be_in_memory_or_chunked_otherwise(rng):
    src, index = draw(rng, ENTRIES), draw_index(rng, ENTRIES, SIZE)
    expected = reference.aggregate(src, index, size=SIZE)
    for operands in [(lazy(src), lazy(index, 60)), (src, lazy(index)), (lazy(src), kf.group(index, SIZE))]:
        reference.check(kf.aggregate(*operands, size=SIZE).compute(), expected)
    check(kf.aggregate, 2.5, index, size=SIZE)
    assert kf.bincount(kf.segments([0, 1, 3]), lazy(np.arange(4.0)), length=2).compute().tolist() == [0, 3]


def test_counts(rng):
    index = draw_index(rng, ENTRIES, SIZE)
    check(kf.bincount, index, length=SIZE)
    check(kf.bincount, index, length=SIZE - 4, invalid="skip", ignore_index=0)
    check(kf.bincount, index, draw(rng, ENTRIES), length=SIZE, dtype=np.dtype("float16"))
    check(kf.bincount, index, 0.5, length=SIZE)
    check(kf.bincount, index[:0], length=SIZE)
    check(kf.bincount, np.array(3), length=SIZE)


@pytest.mark.parametrize("dim", [None, 0, 1, ()])
def test_joint_tables_over_any_axes(dim, rng):
    masks = draw_index(rng, (3, ENTRIES), 5), draw_index(rng, (3, ENTRIES), 4)
    result = kf.bincount(lazy(masks), length=(5, 4), dim=dim, ignore_index=1).compute()
    reference.check(result, reference.bincount(masks, length=(5, 4), dim=dim, ignore_index=1))


def test_the_tree_ignores_dasks_configuration(rng):
    src, index = lazy(draw(rng, ENTRIES, "float64")), lazy(draw_index(rng, ENTRIES, SIZE))
    usual = kf.aggregate(src, index, size=SIZE).compute()
    with dask.config.set(split_every=2):
        reference.check(kf.aggregate(src, index, size=SIZE).compute(scheduler="threads"), usual)


def test_a_chunk_takes_one_thread(monkeypatch, set_threads):
    set_threads(4)
    seen, execute = [], keyfold.dask.execute
    monkeypatch.setattr(
        keyfold.dask, "execute", lambda *args: seen.append(kf.get_num_threads()) or execute(*args)
    )
    kf.bincount(lazy(np.arange(ENTRIES)), length=ENTRIES).compute()
    assert set(seen) == {1}
    assert kf.get_num_threads() == 4


@pytest.mark.parametrize(
    ("rows", "columns", "keys"),
    [
        ((0, 1), (2,), (1,)),
        ((1,), (0, 1), (0, 1)),
        ((1, 0), (1, 0), (0, 1)),
        ((2, 0, 1), (0, 1), (0, 1, 2)),
        ((0, 0), (1, 1), (0,)),
        ((0,), (0, 0), (0, 0, 0)),
    ],
    ids=str,
)
def test_empty_chunks_on_short_axes(rows, columns, keys):
    src, index = np.ones((sum(rows), sum(columns)), "float32"), np.zeros(sum(rows), "int64")
    for given in (index, lazy(index, (keys,))):
        result = kf.aggregate(
            lazy(src, (rows, columns)), given, "mean", size=2, weights=np.full(len(index), 2, "float32")
        )
        reference.check(result.compute(), reference.aggregate(2 * src, index, "mean", size=2))
    counts = kf.bincount(lazy(index, (keys,)), lazy(index + 1.0, (rows,)), length=2)
    assert counts.compute().tolist() == [len(index), 0]


def test_chunks_with_nothing_masked_are_read():
    src = lazy(np.arange(4.0), 2).map_blocks(np.ma.array, meta=np.empty(0))
    assert kf.aggregate(src, [0, 0, 1, 1], size=2).compute().tolist() == [1, 5]


@pytest.mark.parametrize(
    ("values", "dtype", "reduce", "options", "right"),
    [
        ([60000] * 3, "uint16", "sum", {}, 180000),
        ([True] * 3, "bool", "sum", {}, 3),
        ([1, 1], "int8", "amax", {"weights": np.array([200, 100])}, 200),
        ([100, 100], "int8", "amin", {"weights": np.int8([2, 1]), "dtype": "int8"}, 100),
        ([100, -100], "int8", "mean", {"weights": np.int8([3, 2]), "dtype": "int8"}, 50),
        ([-100, -100], "int8", "mean", {"weights": np.int8([3, 2]), "dtype": "int8"}, 6),  # -250, wrapped
        ([np.nan, np.nan], "float32", "mean", {"nan": "omit"}, np.nan),
        ([np.nan, np.nan], "float32", "amax", {"nan": "omit"}, np.nan),
        ([0, -50], "float64", "logsumexp", {}, np.exp(-50)),
    ],
)
def test_chunks_of_one_term_give_what_numpy_does(values, dtype, reduce, options, right):
    src, index = np.array(values, dtype), np.zeros(len(values), "int64")
    result = kf.aggregate(lazy(src, 1), index, reduce, size=2, **options).compute()
    np.testing.assert_array_equal(result, kf.aggregate(src, index, reduce, size=2, **options), strict=True)
    np.testing.assert_allclose(result[0], right, rtol=1e-12)


def test_a_part_of_the_result(rng):
    src, index = draw(rng, (ENTRIES, 4)), draw_index(rng, ENTRIES, SIZE)
    whole = kf.aggregate(lazy(src), index, "mean", size=SIZE)
    np.testing.assert_array_equal(whole[1:3, 1:].compute(), whole.compute()[1:3, 1:])


def test_all_of_this_with_query_planning():
    """Dask reads the mode when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not query_planning"]
    subprocess.run(command, check=True, env=os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"})
