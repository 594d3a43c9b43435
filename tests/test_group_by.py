"""`group_by` numbers keys of any kind as pandas does."""

import datetime
import decimal
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import keyfold as kf
from comparison import host
from keyfold.arrays import pieces
from keyfold.backends.cpu.launch import numbering
from support import FLOATS, INTEGERS, array, draw


def numbers_of(groups):
    return host(kf.take(np.arange(groups.size) + 1, groups)) - 1


def check_against_numpy(groups, *columns):
    """Of columns with no missing value."""
    ranks = [np.unique(column, return_inverse=True)[1] for column in columns]
    order = np.lexsort(ranks[::-1])
    opens = np.ones(len(order), bool)
    opens[1:] = np.any([np.diff(each[order]) != 0 for each in ranks], axis=0)
    assert np.array_equal(numbers_of(groups)[order], opens.cumsum() - 1)
    for key, column in zip(groups.keys, columns, strict=True):
        assert host(key).dtype == column.dtype.newbyteorder("=")
        assert np.array_equal(host(key), column[order][opens])


def test_what_it_shows(backend):
    groups = backend.run(kf.group_by, np.array([30, 10, 30, 10, 10]), array([1, 2, 1, np.nan, -1]))
    assert isinstance(groups, kf.Groups)
    assert repr(groups) == "Groups(size=3, entries=5)"
    shown = *groups.keys, groups.pos, groups.offsets, groups.sorted_index
    assert [each.tolist() for each in shown] == [
        [10, 10, 30],
        [-1, 2, 1],
        [4, 1, 0, 2],
        [0, 1, 2, 4],
        [0, 1, 2, 2],
    ]
    assert all(backend.owns(each) for each in shown)
    assert pickle.loads(pickle.dumps(groups)).keys[0].tolist() == [10, 10, 30]
    assert backend.run(kf.group, np.array([2, 0])).keys[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_every_type(backend, rng, dtype):
    keys = draw(rng, 40, dtype)
    if dtype in INTEGERS:
        keys[:3] = np.iinfo(dtype).min, np.iinfo(dtype).max, 0
    elif dtype in FLOATS:
        keys[:3] = -np.inf, np.inf, 0
    keys = keys[rng.integers(0, 40, 300)]
    groups, wide = backend.run(kf.group_by, keys), keys.astype(float) if dtype in FLOATS else keys
    distinct, numbers = np.unique(wide, return_inverse=True)
    assert host(groups.keys[0]).dtype == keys.dtype
    assert np.array_equal(host(groups.keys[0]).astype(wide.dtype), distinct)
    assert np.array_equal(numbers_of(groups), numbers)


def test_zeros_are_one_key_and_nan_is_none(backend):
    groups = backend.run(kf.group_by, array([-0.0, np.nan, 0.0, -np.nan, -1e-45]))
    assert numbers_of(groups).tolist() == [1, -1, 1, -1, 0]
    assert not np.signbit(host(groups.keys[0])[1])


@pytest.mark.parametrize("keys", [np.zeros(0), np.zeros(0, int), np.full(3, np.nan)])
def test_no_groups(backend, keys):
    groups = backend.run(kf.group_by, keys, np.arange(len(keys)))
    assert (groups.size, [each.tolist() for each in groups.keys]) == (0, [[], []])
    assert backend.run(kf.aggregate, np.ones(len(keys)), groups).shape == (0,)


def test_any_layout(rng):
    for keys in (
        rng.integers(-9, 9, 99),
        rng.integers(-9, 9, 99) / 4,
        rng.integers(0, 9, 99).astype("M8[s]"),
    ):
        for view in (keys[::-3], keys.astype(keys.dtype.newbyteorder()), np.broadcast_to(keys[0], 9)):
            check_against_numpy(kf.group_by(view), view)
    truths = np.uint8([0, 1, 2, 255]).view(bool)
    assert numbers_of(kf.group_by(truths)).tolist() == [0, 1, 1, 1]


N = 150_000
PATTERNS = {
    "dense": lambda rng: [rng.integers(-50, 50, N)],
    "a power of two": lambda rng: [rng.permutation(N) % 2**15],
    "one more": lambda rng: [rng.permutation(N) % (2**15 + 1)],
    "with holes": lambda rng: [rng.integers(0, 20 * N, N)],
    "few and far apart": lambda rng: [rng.integers(0, 9, N) << 59],
    "all distinct": lambda rng: [rng.integers(-(2**63), 2**63, N)],
    "multiples": lambda rng: [np.arange(N) << 32],
    "skewed": lambda rng: [rng.zipf(1.1, N)],
    "a pair": lambda rng: [rng.integers(0, 999, N), rng.integers(0, 365, N).astype(np.int16)],
    "64 bits together": lambda rng: [rng.integers(0, 2**32, N), rng.integers(0, 2**32, N)],
    "wide ones": lambda rng: [rng.integers(-1, 2, N) << 62, rng.normal(size=N).round(), rng.random(N)],
    "many narrow ones": lambda rng: [rng.integers(0, 2, N) * 2**16 for _ in range(9)],
    "sparse ones": lambda rng: [
        rng.integers(0, 999, N) << 40,
        rng.integers(0, 99, N).astype("M8[D]").astype("M8[ns]"),
    ],
    "a sparse one between": lambda rng: [
        rng.integers(0, 5, N),
        rng.integers(0, 9999, N) / 7,
        rng.random(N) < 0.5,
    ],
    "constants": lambda rng: [np.full(N, 7), rng.integers(-(2**63), 2**63, N), np.full(N, -7)],
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_long_columns(rng, set_threads, pattern):
    columns = PATTERNS[pattern](rng)
    for threads in (1, 5):
        set_threads(threads)
        check_against_numpy(kf.group_by(*columns), *columns)


def test_a_table_that_was_guessed_too_small_grows(rng, monkeypatch):
    monkeypatch.setattr(numbering._Table, "_distinct_keys", lambda *_: (1, 1))
    keys = rng.integers(0, 2**62, N)
    check_against_numpy(kf.group_by(keys), keys)


def test_it_sorts_only_when_a_call_needs_that(rng):
    groups = kf.group_by(rng.integers(0, 5, 99))
    kf.take(kf.aggregate(np.ones(99), groups, "mean"), groups)
    assert not groups._derived
    assert groups.offsets[-1] == 99
    assert groups._derived


def _pool(values, dtype):
    return st.lists(st.none() | values, min_size=1, max_size=5).map(lambda pool: pa.array(pool, dtype))


POOLS = st.one_of(
    _pool(st.integers(-3, 3), pa.int8()),
    _pool(st.integers(-(2**63), 2**63 - 1), pa.int64()),
    _pool(st.integers(0, 2**64 - 1), pa.uint64()),
    _pool(st.booleans(), pa.bool_()),
    _pool(st.floats(), pa.float64()),
    _pool(st.integers(-(2**40), 2**40), pa.timestamp("ms")),
    _pool(st.integers(-(2**62), 2**62), pa.duration("ns")),
    _pool(st.text(st.characters(min_codepoint=1, codec="utf-8"), max_size=14), pa.string()),
)
NULLABLE = {pa.int8(): "Int8", pa.int64(): "Int64", pa.uint64(): "UInt64", pa.bool_(): "boolean"}


def in_pandas(column):
    kind = NULLABLE.get(column.type)
    return pd.Series(pd.array(column.to_pylist(), kind)) if kind else column.to_pandas()


HOLDERS = [
    lambda column: column,
    lambda column: pa.chunked_array([column[:2], column[2:]]),
    lambda column: pa.chunked_array([column[:2].dictionary_encode(), column[2:].dictionary_encode("encode")]),
    pl.from_arrow,
    in_pandas,
    lambda column: pd.Series(column, dtype=pd.ArrowDtype(column.type)),
    lambda column: in_pandas(column).astype("category"),
]


@st.composite
def tables(draw):
    """Arrow columns, and the same as a user might hold them."""
    entries, columns = draw(st.integers(0, 30)), []
    for pool in draw(st.lists(POOLS, min_size=1, max_size=4)):
        picks = draw(st.lists(st.integers(0, len(pool) - 1), min_size=entries, max_size=entries))
        columns.append(pool.take(pa.array(picks, pa.int8())))
    return columns, [draw(st.sampled_from(HOLDERS))(column) for column in columns]


@given(tables())
@pytest.mark.parametrize("lead", [np.zeros, torch.zeros])
def test_mixed_keys_as_in_pandas(lead, table):
    columns, held = table
    frame = pd.DataFrame(dict(enumerate(map(in_pandas, columns))))
    expected = frame.groupby(list(frame)).ngroup().fillna(-1).to_numpy(int)
    groups = kf.group_by(lead(len(frame)), *held)
    assert numbers_of(groups).tolist() == expected.tolist()
    for key, (_, column) in zip(groups.keys[1:], frame.items(), strict=True):
        assert pd.Series(key[expected[expected >= 0]]).tolist() == column[expected >= 0].tolist()


WORDS = ["b", None, "a", "b", "", "é"]
LABELS = {
    "list": WORDS,
    "objects": np.array(["b", np.nan, "a", "b", "", "é"], object),
    "masked": np.ma.masked_equal(["b", "?", "a", "b", "", "é"], "?"),
    "NumPy's nullable": np.array(WORDS, np.dtypes.StringDType(na_object=None)),
    "pandas objects": pd.Series(WORDS, dtype=object),
    "pandas in Python": pd.Series(WORDS, dtype=pd.StringDtype("python")),
    "pandas index": pd.Index(WORDS),
    "polars categorical": pl.Series(WORDS, dtype=pl.Categorical),
    "arrow views": pa.array(WORDS, pa.string_view()),
    "arrow runs": pa.RunEndEncodedArray.from_arrays(range(1, 7), WORDS),
    "xarray": xr.DataArray(np.array(WORDS, object)),
}


@pytest.mark.parametrize("kind", LABELS)
def test_strings(kind):
    groups = kf.group_by(LABELS[kind])
    assert groups.keys[0].tolist() == ["", "a", "b", "é"]
    assert numbers_of(groups).tolist() == [2, -1, 1, 2, 0, 3]


@pytest.mark.parametrize("prefix", ["", "one that is too long for a view "])
def test_many_strings_on_several_threads(rng, set_threads, monkeypatch, prefix):
    set_threads(3)
    monkeypatch.setattr(pieces, "BATCH_BYTES", 200_000)
    words = [prefix + str(each) for each in rng.integers(0, 50_000, 200_000)]
    words[40_000:40_003] = "too long for its view", "too long for its view", "too long for another"
    words[-5000], words[100_000], words[7::1001] = "too long for its last", "", [None] * 200
    numbers, distinct = pd.factorize(np.array(words, object), sort=True)
    chunks = pa.chunked_array([words[:99_999], [], words[99_999:]], pa.string())
    masked = np.ma.masked_equal(["?" if each is None else each for each in words], "?")
    views, binary = chunks.cast("string_view"), chunks.cast("large_binary")
    for column in (pl.Series(["", *words])[1:], chunks, views, binary, masked, masked.astype("S")):
        groups = kf.group_by(column)
        assert np.array_equal(groups.keys[0].astype(str), distinct)
        assert np.array_equal(numbers_of(groups), numbers)


@given(st.lists(st.text("\0aé", max_size=9), max_size=30), st.sampled_from(["<U9", ">U9", "U4", "U1"]))
def test_strings_of_a_fixed_width(words, dtype):
    for strings in (np.array(words, dtype)[::-1], np.strings.encode(np.array(words, dtype))):
        groups, (distinct, numbers) = kf.group_by(strings), np.unique(strings, return_inverse=True)
        assert (groups.keys[0].dtype, groups.keys[0].tolist()) == (strings.dtype, distinct.tolist())
        assert numbers_of(groups).tolist() == numbers.tolist()


def test_a_few_long_strings_take_little_memory():
    books = np.array(["b" * 500_000, "a", "c", "a"])
    kf.group_by(books)  # which may compile
    tracemalloc.start()
    try:
        groups, peak = kf.group_by(books), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert numbers_of(groups).tolist() == [1, 0, 2, 0]
    assert peak < 20 * books.nbytes


def test_strings_are_grouped_after_the_main_thread_has_ended():
    program = """
import atexit, numpy as np, keyfold as kf
kf.set_num_threads(2)
kf.group_by(np.array(["a"]))
atexit.register(lambda: print(kf.group_by(np.tile(["b", "a"], 99_999)).keys[0]))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['a' 'b']\n"


@pytest.mark.parametrize("kind", [pa.float32(), pa.decimal128(22, 2), pa.int64()])
def test_many_categories_are_ranked_on_several_threads(rng, set_threads, kind):
    set_threads(3)
    values, picks = rng.integers(-9000, 9000, 30_000), rng.integers(0, 30_000, 999)
    column = pa.DictionaryArray.from_arrays(picks, pa.array(values).cast(kind))
    assert np.array_equal(numbers_of(kf.group_by(column)), np.unique(values[picks], return_inverse=True)[1])


def test_strings_that_rise_twice():
    words = [f"{each:06}" for each in range(300)]
    assert (
        kf.group_by(words * 2).keys[0].tolist()
        == kf.group_by(np.array(words * 2, "T")).keys[0].tolist()
        == words
    )


def test_numpys_strings_need_no_arrow(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.compute", None)
    for words in (["b", "a", "b"], np.array(["b", "a", "b"]), np.array([b"b", b"a", b"b"])):
        assert kf.group_by(words).keys[0].tolist() == sorted(set(words))
    with pytest.raises(ImportError, match=r"keyfold\[arrow\]"):
        kf.group_by(pl.Series(["b"]))


def _ordered(*labels):
    return pa.DictionaryArray.from_arrays([0], labels, ordered=True)


SIZES = ["S", "M", "L", "XL"]


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(["L", "S", None, "L"], SIZES),
        pl.Series(["L", "S", None, "L"], dtype=pl.Enum(SIZES)),
        pa.DictionaryArray.from_arrays(pa.array([2, 0, None, 2], pa.uint8()), SIZES, ordered=True),
    ],
)
def test_categories_keep_their_order(column):
    groups = kf.group_by(column)
    assert (groups.keys[0].tolist(), numbers_of(groups).tolist()) == (["S", "L"], [1, 0, -1, 1])


@pytest.mark.parametrize(
    ("late", "early"),
    [
        (datetime.date(2024, 2, 29), datetime.date(1969, 1, 1)),
        (datetime.time(12), datetime.time(3)),
        (decimal.Decimal("10.5"), decimal.Decimal("9.5")),
        (2**53 + 1, 2**53),
        (b"b", b"a"),
    ],
)
@pytest.mark.parametrize("hold", [list, pa.array, pl.Series, lambda items: pd.Series(items, dtype=object)])
def test_other_values_with_an_order(hold, late, early):
    groups = kf.group_by(hold([late, None, early, late]))
    assert (groups.keys[0].tolist(), numbers_of(groups).tolist()) == ([early, late], [1, -1, 0, 1])


@pytest.mark.parametrize(
    "items",
    [
        [2**63 + 1, 2**63, 5],
        [2**70 + 1, 2**70],
        [2**53 + 1, 2**53, 0.5],
        ["a\0c", "a\0b"],
        np.array(["a\0c", "a\0b"], "T"),
        np.array(["a\0c", "a\0b"]),
        pd.MultiIndex.from_tuples([(1, 3), (1, 2)]),
        [np.datetime64("2020-01-02"), np.datetime64("2020-01-01"), None],
        [pd.Timestamp(2), pd.Timestamp(1), None],
        [pd.Timedelta(2), pd.Timedelta(1)],
    ],
)
def test_close_objects_stay_apart(items):
    first, second, *_ = numbers_of(kf.group_by(items))
    assert first == second + 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_within_a_compiled_function():
    means = torch.compile(lambda keys, src: kf.aggregate(src, kf.group_by(keys), "mean"), backend="eager")
    assert means(np.array([5, 9, 5]), torch.tensor([1.0, 2, 5])).tolist() == [3, 2]


def test_times_of_pandas():
    times = pd.to_datetime(["2024-03-01 00:30", None, "2024-01-01 12:00"])
    for hold in (pd.Series, pa.array, pl.Series):
        (key,) = kf.group_by(hold(times.tz_localize("Europe/Oslo"))).keys
        assert key.astype("M8[m]").astype(str).tolist() == ["2024-01-01T11:00", "2024-02-29T23:30"]
    months = kf.group_by(times.to_period("M"))
    assert (list(map(str, months.keys[0])), numbers_of(months).tolist()) == (
        ["2024-01", "2024-03"],
        [1, -1, 0],
    )


def test_a_tensor_beside_labels(backend):
    groups = kf.group_by(backend.put(np.array([2, 1, 2, 2])), ["b", "a", None, "a"])
    assert [each.tolist() for each in groups.keys] == [[1, 2, 2], ["a", "a", "b"]]
    assert backend.run(kf.aggregate, array([1, 2, 4, 8]), groups).tolist() == [2, 8, 1]


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ((), TypeError, "at least one key"),
        (([1, 2], [1]), ValueError, "key 1 has 1 entries, but key 0 has 2"),
        ((np.zeros((2, 2)),), ValueError, "must be 1-D"),
        ((np.array([["a"]]),), ValueError, "must be 1-D"),
        ((pd.DataFrame({"a": [1], "b": [2]}),), ValueError, "one by one"),
        ((pd.DataFrame({"a": ["x"], "b": [2]}),), ValueError, "one by one"),
        ((7,), ValueError, "must be 1-D"),
        (("city",), ValueError, "must be 1-D"),
        (([1j],), TypeError, "no order"),
        ((torch.ones(1) * 1j,), TypeError, "no order"),
        (([1, "a"],), TypeError, "one type that has an order"),
        ((["a", 1],), TypeError, "one type that has an order"),
        ((["a", b"a"],), TypeError, "one type that has an order"),
        (([datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)],), TypeError, "has an order"),
        (([datetime.timedelta(0, 0, 7), 7],), TypeError, "has an order"),
        (([frozenset("a"), frozenset("b")],), TypeError, "neither equal, less nor greater"),
        ((pa.array([1], pa.time64("ns")),), TypeError, "cast it first"),
        ((pa.chunked_array([_ordered("lo", "hi"), _ordered("lo", "mid", "hi")]),), ValueError, "differently"),
        (({1: 2},), ValueError, "must be 1-D"),
        (({1, 2},), ValueError, "must be 1-D"),
        ((pl.Series([object(), object()], dtype=pl.Object),), TypeError, "one type that has an order"),
        (([{"a": 1}],), TypeError, "has an order"),
        ((pl.Series([[1], [2]]),), TypeError, "no order"),
        ((kf.segments([0, 1]),), TypeError, "is a Groups"),
    ],
)
def test_bad_keys(keys, error, message):
    with pytest.raises(error, match=message):
        kf.group_by(*keys)


@pytest.mark.parametrize(
    "index",
    [
        [10**9, 5],
        [2**62, 5],
        [0.5, 1.5],
        pd.Categorical(["a", "b"]),
        ["a", "b"],
        pd.array([1, None]),
        np.zeros(2, "M8[D]"),
    ],
)
@pytest.mark.parametrize("call", [kf.aggregate, kf.softmax, lambda src, index: kf.group(index)])
def test_labels_as_an_index_name_group_by(backend, call, index):
    with pytest.raises((TypeError, ValueError), match="group_by"):
        call(backend.put(array([1, 2])), index)
