"""Each strategy with a GPU's tiles, on enough entries to fill several, and on indices that are wild."""

import itertools

import numpy as np
import pytest
import torch
from rationals import assert_same

import compiled
import keyfold as kf
import reference
from compiled import FEW_CORES, HERE, TABLES, WILD, check, on, small, steps_of
from keyfold.arrays import tensors
from keyfold.backends.triton import plan
from keyfold.backends.triton.nvidia import driver
from keyfold.backends.triton.plan import STRATEGIES
from keyfold.backends.triton.runtime import launcher
from keyfold.core import exact
from keyfold.core.dispatch import execute
from keyfold.core.problem import Dots, Index
from keyfold.torch import ties
from support import array, draw, draw_index

pytestmark = compiled.only

TYPES = "float32", "bfloat16", "float64", "int64"
SHORT_PIECES = {"piece": 8}  # so that small inputs have several levels


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that the test has started."""
    names, launch = [], launcher.launch

    def name_of(function, *_):
        return next(
            key[1][0].__name__ for key, each in launcher._binaries.items() if each.function == function
        )

    monkeypatch.setattr(
        launcher, "launch", lambda step, *rest: (names.append(step.kernel.__name__), launch(step, *rest))
    )
    compiled.watch(monkeypatch, "cuLaunchKernel", 11, lambda *words: names.append(name_of(*words)))
    return names


def _combinations():
    widths, dtypes = itertools.cycle([1, 3, 8, 1, 33, 2, 130]), itertools.cycle(TYPES)
    for strategy, reduce in itertools.product(STRATEGIES, ("sum", "mean", "amax", "prod", "replace")):
        if strategy not in TABLES or reduce != "prod":
            for _, width, dtype in zip(range(3 if strategy in TABLES else 2), widths, dtypes, strict=False):
                yield strategy, reduce, dtype, min(width, 33) if strategy in TABLES else width


@pytest.mark.parametrize(("strategy", "reduce", "dtype", "width"), list(_combinations()))
def test_each_strategy(rng, strategy, reduce, dtype, width):
    entries = {"pairwise": 61, "private": 9000 // width, "atomic": 9000 // width}.get(strategy, 700)
    index = np.where(rng.random(entries) < 0.6, 5, rng.integers(-1, 12, entries))  # a hot key, and bad ones
    index[rng.integers(0, entries, len(WILD))] = WILD
    for make in draw, small:
        old, src = make(rng, (11, width), dtype, reduce), make(rng, (entries, width), dtype, reduce)
        options = {"exactly": make is small and reduce != "mean", "invalid": "skip"}
        with on(strategy):
            if reduce == "replace":
                check(kf.scatter_, old, 0, np.broadcast_to(index[:, None], src.shape), src, **options)
            else:
                check(kf.index_reduce_, old, 0, index, src, reduce, include_self=width % 2 == 0, **options)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sizes_of_one(rng, strategy):
    for size, entries in (1, 1), (1, 64), (300, 1):
        with on(strategy):
            check(kf.aggregate, small(rng, entries), rng.integers(0, size, entries), size=size, exactly=True)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_bad_index_raises_before_any_write(rng, strategy):
    entries = 64 if strategy == "pairwise" else 2100
    old, src = HERE.put((np.zeros((9, 4), "float32"), small(rng, (entries, 4))))
    for bad, place in zip([*WILD, 9], [0, entries - 1, *rng.integers(0, entries, 6)], strict=True):
        index = rng.integers(0, 9, entries)
        index[place] = bad
        with on(strategy), pytest.raises(IndexError, match=rf"index\[{place}\]"):
            HERE.run(kf.index_add_, old, 0, index, src)
        assert not old.any()


@pytest.mark.parametrize("strategy", [*STRATEGIES, "sorted", "take"])
def test_a_bad_index_fails_an_assertion(rng, strategy):
    entries = 64 if strategy == "pairwise" else 2100
    old, src, index = small(rng, (9, 4)), small(rng, (entries, 4)), np.sort(rng.integers(0, 9, entries))
    call = {"sorted": (kf.scatter_add_with_sorted_, old, src, index), "take": (kf.take, old, index)}
    call = call.get(strategy, (kf.index_add_, old, 0, index, src))
    with on(strategy):
        check(*call, invalid="assert")
        index[-1] = 9
        HERE.refuses(IndexError, "out of range", *call, invalid="assert")


def test_bad_offsets_fail_an_assertion():
    HERE.refuses(ValueError, "ascend", kf.segments, np.array([0, 3, 2]), invalid="assert")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("shape", "dim"), [((37, 60), 1), ((60, 37), 0), ((5, 40, 6), 1)])
def test_an_index_for_each_element(rng, strategy, shape, dim):
    old, src = small(rng, (*shape[:dim], 13, *shape[dim + 1 :])), small(rng, shape)
    with on(strategy, **FEW_CORES):
        check(kf.scatter_add_, old, dim, draw_index(rng, shape, 13), src, exactly=True)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_addresses_that_are_not_multiples_of_16(rng, strategy):
    entries = 64 if strategy == "pairwise" else 2100
    src, index = draw(rng, (entries, 4)), draw_index(rng, entries, 9)
    shifted = [HERE.put(np.append(each.flat[0], each))[1:].view(each.shape) for each in (src, index)]
    with on(strategy):
        assert check(kf.aggregate, *shifted, size=9) == check(kf.aggregate, src, index, size=9)


@pytest.mark.parametrize(("dtype", "width"), list(zip(TYPES, [128, 8, 3, 1], strict=True)))
def test_sorted(rng, dtype, width):
    index, pos = np.sort(draw_index(rng, 900, 7)), rng.integers(0, 50, 900)
    with on():
        for make in draw, small:
            old, src = make(rng, (7, width), dtype), make(rng, (50, width), dtype)
            check(kf.scatter_add_with_sorted_, old, src, index, pos, exactly=make is small)
        index[700] = 0
        with pytest.raises(ValueError, match="not sorted"):
            HERE.run(kf.scatter_add_with_sorted_, old, src, index, pos)


@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_a_run_of_two_levels_of_pieces(rng, reduce):
    index = np.where(rng.random(36_000) < 0.95, 1, rng.integers(0, 4, 36_000))
    with on("sort"):
        check(kf.aggregate, small(rng, (36_000, 2)), index, reduce, size=4, exactly=True)


@pytest.mark.parametrize("form", ["group", "segments"])
def test_nothing_is_launched_for_levels_that_no_run_of_a_groups_reaches(rng, launched, form):
    src = small(rng, (900, 3))
    with on(**SHORT_PIECES):
        # One after another, since prepared calls must keep up.
        for longest, levels in (7, 0), (8, 1), (63, 1), (64, 2), (512, 3), (7, 0):
            index = np.arange(900) // longest
            given = index if form == "group" else np.searchsorted(index, np.arange(index[-1] + 2))
            groups = HERE.run(getattr(kf, form), given)
            launched.clear()
            reference.check(HERE.run(kf.aggregate, src, groups), reference.aggregate(src, index))
            assert launched == ["reduce_pieces"] * levels + ["reduce_runs"]


def test_a_table_of_a_new_size_is_no_new_path(rng, monkeypatch):
    """Recording one takes milliseconds."""
    runs, run = [], driver.run
    monkeypatch.setattr(driver, "run", lambda *args: (runs.append(None), run(*args)))
    with on("private"):
        for bins in range(13_000, 24_000, 1100):
            check(kf.bincount, draw_index(rng, 300, bins), length=bins)
    assert len(runs) <= 2


@pytest.mark.parametrize(("width", "log"), [(1, False), (9, False), (6, True)])
def test_softmax(rng, width, log):
    with on():
        check(
            kf.softmax,
            30 * draw(rng, (300, width)),
            rng.integers(-1, 7, 300),
            size=7,
            log=log,
            invalid="skip",
        )


def test_softmax_of_an_empty_batch():
    with on():
        assert HERE.run(kf.softmax, np.zeros((0, 5, 3), "float32"), np.arange(5), dim=1).shape == (0, 5, 3)


def test_softmax_sorts_once(rng, launched, monkeypatch):
    monkeypatch.setattr(plan, "_table_wins", lambda spec, encoding: False)
    with on():
        check(kf.softmax, draw(rng, (300, 9)), draw_index(rng, 300, 7), size=7)
    assert launched.count("move_entries") * 2 == launched.count("spread_rows") > 0


@pytest.mark.parametrize(
    ("dtype", "reduce", "nan"),
    [("float32", "amax", "propagate"), ("float64", "amin", "propagate"), ("float32", "amin", "omit")],
)
def test_ties_of_gathered_rows_are_tallied_as_on_the_cpu(rng, monkeypatch, dtype, reduce, nan):
    src = rng.choice([0, -0.0, 1, 2, -1, np.inf, -np.inf, np.nan, -np.nan], (30, 6)).astype(dtype)
    arrays = src, *rng.integers(0, 30, (2, 70)), small(rng, (30, 6), dtype)

    def gradient(src, index, gather, incoming):
        out = kf.aggregate(src.requires_grad_(), index, reduce, size=30, gather=gather, nan=nan)
        return torch.autograd.grad(out, src, incoming)[0].cpu()

    expected = gradient(*map(torch.tensor, arrays))
    pulls, pull = [], ties.pull
    monkeypatch.setattr(ties, "pull", lambda *args: (pulls.append(None), pull(*args))[1])
    with on():
        torch.testing.assert_close(gradient(*HERE.put(arrays)), expected)
    assert pulls


@pytest.mark.parametrize(("dtype", "reduce"), [("float32", "sum"), ("bfloat16", "mean"), ("float64", "mean")])
def test_exact_sums_of_ordinary_data_need_no_second_pass(rng, monkeypatch, dtype, reduce):
    src, index = draw(rng, (900, 6), dtype), np.minimum(draw_index(rng, 900, 200), 150)
    expected = kf.aggregate(src, index, reduce, exact=True)
    monkeypatch.setattr(exact, "_flat_keys", None)
    with on(**SHORT_PIECES):
        assert_same(HERE.run(kf.aggregate, src, index, reduce, exact=True), expected)


def test_logsumexp_is_as_accurate_far_below_the_peak():
    gaps = np.append(np.linspace(0, 110, 500), [1e30, np.inf, np.nan]).astype("float32")
    src, index = np.stack([np.zeros_like(gaps), -gaps], 1).ravel(), np.arange(2 * len(gaps)) // 2
    with on():
        result = HERE.run(kf.aggregate, src, index, "logsumexp").cpu()
    np.testing.assert_allclose(result, np.log1p(np.exp(-gaps.astype(float))), rtol=1e-6, atol=3e-45)


def test_a_runs_bits_do_not_depend_on_its_neighbours(rng):
    src, index = draw(rng, (900, 3)), draw_index(rng, 900, 4)
    with on("sort", **SHORT_PIECES):
        among = HERE.check(kf.aggregate, src, index)[2]
    with on(**SHORT_PIECES):
        alone = HERE.run(kf.segments, np.array([0, sum(index == 2)]))
        assert torch.equal(among, HERE.run(kf.aggregate, src[index == 2], alone)[0])


def test_messages_whose_gather_drops_some(rng):
    src, weights, index = draw(rng, (9, 40)), draw(rng, 300), np.minimum(draw_index(rng, 300, 9), 1)
    with on("sort"):
        check(
            kf.aggregate,
            src,
            index,
            "mean",
            gather=rng.integers(-2, 11, 300),
            weights=weights,
            invalid="skip",
        )


@pytest.mark.parametrize("has_shared", [True, False])
@pytest.mark.parametrize("size", [255, 256, 257, 511, 512, 513, 65535, 65536, 65537, 2**18])
def test_keys_at_the_edge_of_each_type_and_number_of_passes(size, has_shared):
    old, src = np.zeros(size, "int8"), array([1, 2, 4, 8, 16], "int8")
    for last, invalid in (0, "raise"), (-1, "skip"):
        with on("sort", **{} if has_shared else {"has_shared": False}):
            check(
                kf.index_add_,
                old,
                0,
                np.array([size - 1, 0, size // 2, size - 1, last]),
                src,
                invalid=invalid,
            )


@pytest.mark.parametrize(("entries", "size"), [(8191, 3), (8192, 500), (8193, 3000), (20_000, 300_000)])
def test_a_sort_of_several_tiles_is_stable(rng, entries, size):
    index = np.where(rng.random(entries) < 0.3, size - 1, rng.integers(-1, size + 1, entries))
    with on():
        groups = HERE.run(kf.group, index, size, invalid="skip")
    reference.check(
        (groups.sorted_index, groups.pos, groups.offsets), reference.group(index, size, invalid="skip")
    )


@pytest.mark.parametrize(
    ("dtype", "width"), [("bfloat16", 142), ("float16", 45), ("float32", 18), ("float64", 7)]
)
def test_a_thread_takes_several_vectors_of_a_row(rng, dtype, width):
    """Among runs of every length up to two levels, and whole tiles of empty ones."""
    index = rng.permutation(np.repeat(np.arange(9) * 13, [1, 2, 3, 4, 5, 8, 9, 23, 70]))
    src, weights, gather = small(rng, (9, width), dtype), small(rng, 125, dtype), rng.integers(-1, 9, 125)
    old = small(rng, (120, width), dtype)
    with on("sort", **SHORT_PIECES):
        check(kf.aggregate, src, index, size=120, gather=gather, weights=weights, invalid="skip")
        check(kf.index_add_, old, 0, index, src[gather], exactly=True)
        check(kf.index_reduce, old, 0, index, src[gather], "amax", include_self=False, exactly=True)


def test_few_groups_of_many_are_found_by_search(rng):
    old, src, index = draw(rng, (900, 3)), draw(rng, (40, 3)), draw_index(rng, 40, 900)
    with on(**SHORT_PIECES):
        result = HERE.run(kf.index_add_, old, 0, HERE.run(kf.group, index), src)
    reference.check(result, reference.index_add(old, 0, index, src))


# Sparse runs of an unsorted index may race for an output of a new array, which the error then discards.
@pytest.mark.parametrize(
    ("size", "function"), [(6, kf.scatter_add_with_sorted), (900, kf.scatter_add_with_sorted_)]
)
def test_an_unsorted_or_wild_index_stays_inside_the_arrays(rng, size, function):
    old, src, wild = draw(rng, (size, 3)), draw(rng, (100, 3)), rng.choice([*WILD, 0, 3, size], 100)
    with on(**SHORT_PIECES), pytest.raises(ValueError, match="not sorted"):
        HERE.run(function, old, src, rng.integers(0, size, 100))
    with on(**SHORT_PIECES), pytest.raises(IndexError):
        HERE.run(function, old, src, wild, wild)
    for strategy in "sort", *TABLES:
        with on(strategy, **SHORT_PIECES), pytest.raises(IndexError):
            HERE.run(kf.aggregate, src[:, 0], wild, "amax", size=size, gather=wild)


def test_offsets_and_an_order_that_are_junk_stay_inside_the_arrays(rng):
    junk = HERE.put(rng.choice([*WILD, 0, 30, 100, 101], 100))
    with on(**SHORT_PIECES):
        groups = kf.Groups.trusted(junk[:20], junk, junk)
        assert HERE.run(kf.aggregate, draw(rng, (100, 3)), groups).shape == (19, 3)


@pytest.mark.parametrize(
    ("dtype", "width"), list(zip(TYPES * 2, [1100, 8, 3, 1, 4100, 70, 6, 33], strict=True))
)
def test_take(rng, dtype, width):
    with on():
        check(kf.take, draw(rng, (7, width), dtype), np.append(rng.integers(0, 7, 300), WILD), invalid="skip")


@pytest.mark.parametrize(
    ("dtype", "depth"),
    [("float32", 1), ("float32", 9000), ("bfloat16", 64), ("float64", 130), ("complex64", 5)],
)
def test_dots(rng, dtype, depth):
    rows, sources = rng.integers(-1, 5, 21), rng.integers(0, 7, 21)
    index, gather = (
        Index(HERE.put(keys), size, "index", (21,), "skip") for keys, size in ((rows, 4), (sources, 6))
    )
    left, right = small(rng, (4, 2, depth), dtype), small(rng, (6, 2, depth), dtype)
    with on():
        result = execute(
            Dots(HERE.put(left), index, HERE.put(right), gather, tensors.dtype_of(HERE.put(left)))
        )
    kept = (rows >= 0) & (rows < 4) & (sources < 6)
    sums = (left.astype(complex)[rows % 4] * right.astype(complex)[sources % 6]).sum(2) * kept[:, None]
    assert np.array_equal(reference.host(result).astype(complex), sums)


@pytest.mark.parametrize(
    ("dtype", "bins", "entries"), [("uint8", 256, 40_000), ("int16", 1, 40_000), ("int64", 51136, 210_000)]
)
def test_counts_up_to_a_full_chip(rng, dtype, bins, entries):
    with on():
        check(
            kf.bincount, np.append(draw_index(rng, entries, bins), [0, bins - 1]).astype(dtype), length=bins
        )


@pytest.mark.parametrize(("dtype", "greatest"), [("uint8", 255), ("int32", 5000), ("uint64", 4249)])
def test_counting_finds_the_length_on_the_way(rng, launched, dtype, greatest):
    keys = draw_index(rng, 17000, 30, dtype)
    keys[16999] = greatest
    with on():
        result = HERE.run(kf.bincount, keys, minlength=50, ignore_index=2)
    reference.check(result, reference.bincount(keys, minlength=50, ignore_index=2))
    assert "find_bounds" not in launched
    assert len(launched) == 1 + (greatest == 5000)  # which is beyond the guess


@pytest.mark.parametrize(
    ("bad", "message"), [(-1, "is negative"), (2**32, "more than 2"), (-(2**63), "is negative")]
)
def test_counting_on_the_way_finds_bad_values(bad, message):
    keys = np.zeros(17000, int)
    keys[123] = bad
    with on(), pytest.raises(ValueError, match=rf"input\[123\] .*{message}"):
        HERE.run(kf.bincount, keys)


def test_counting_on_the_way_with_nothing_to_count():
    with on():
        assert HERE.run(kf.bincount, np.zeros(17000, int), ignore_index=0).shape == (0,)


def test_a_chip_with_no_atomics_and_no_float64(rng):
    src, index = draw(rng, (150, 2), "float32", "prod"), draw_index(rng, 150, 5)
    with on(has_atomics=False, has_float64=False):
        assert "reduce_runs" in steps_of(kf.bincount, index)
        check(kf.bincount, index)
        check(kf.aggregate, src, index, "prod")
        with pytest.raises(TypeError, match="no arithmetic for float64"):
            HERE.run(kf.aggregate, draw(rng, 150, "float64"), index)
