"""Tables at the edges of their arithmetic, wherever they are kept."""

import numpy as np
import pytest
import torch

import compiled
import keyfold as kf
from compiled import FEW_CORES, HERE, TABLES, check, on, small
from keyfold.backends.triton.launch import table
from keyfold.backends.triton.nvidia import binary
from keyfold.backends.triton.runtime import launcher
from support import draw, draw_index

pytestmark = compiled.only

IN_DEVICE_MEMORY = {"has_shared": False, "table_bytes": 32 * 1024}  # as on AMD


def _extremes(rng, dtype, entries):
    """Outputs of all magnitudes, subnormal and non-finite ones too, and some whose terms span them all."""
    info = np.finfo(dtype)
    index = rng.integers(0, 60, entries)
    centres = np.linspace(info.minexp - info.nmant, info.maxexp - 14, 60).astype(int)
    exponents = np.where(
        index % 7, centres[index] + rng.integers(-3, 4, entries), rng.choice(centres, entries)
    )
    terms = np.ldexp(rng.normal(size=entries), exponents).astype(dtype)
    low_nan = (np.array(np.inf, dtype).view(f"u{terms.itemsize}") + 1).view(dtype)
    index[:8] = 1, 2, 3, 3, 4, 5, -1, 60
    terms[:8] = np.inf, -np.inf, np.inf, -np.inf, np.nan, low_nan, np.nan, info.max
    return terms, index


@pytest.mark.parametrize(("dtype", "entries"), [("float32", 300), ("float32", 5000), ("float64", 5000)])
def test_all_tables_give_the_same_right_bits(rng, dtype, entries):
    terms, index = _extremes(rng, dtype, entries)
    results = set()
    for strategy in TABLES:
        for facts in {}, FEW_CORES, IN_DEVICE_MEMORY:
            with on(strategy, **facts):
                results.add(check(kf.aggregate, terms, index, size=62, invalid="skip"))
    assert len(results) == 1


@pytest.mark.parametrize("strategy", TABLES)
def test_dropped_terms_change_no_bit(strategy):
    terms, index = np.ones(4096, "float32"), np.full(4096, -1)
    index[1:4], terms[1:4] = 0, [1, 1.2345678 * 2**-40, -1]
    with on(strategy):
        found = {
            check(kf.aggregate, np.where(index < 0, padding, terms), index, size=1, ignore_index=-1)
            for padding in np.float32([1, 1e30, np.nan])
        }
    assert len(found) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_lone_term_comes_back_from_every_exponent(rng, dtype):
    """So from each band, from both sides of their edges, and as an outlier."""
    terms = np.ldexp(rng.uniform(1, 2, 200) * rng.choice([-1, 1], 200), np.arange(-100, 100)).astype(dtype)
    padded, index = np.ones(4096, dtype), np.full(4096, 200)
    places = 1 + 16 * np.arange(200)  # which the sample passes over
    padded[places], index[places] = terms, np.arange(200)
    with on("atomic"):
        assert "banded" in HERE.run(kf.explain, kf.aggregate, padded, index, size=201).plan.reasons[1]
        assert np.array_equal(HERE.run(kf.aggregate, padded, index, size=201).cpu()[:200], terms)


@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_a_cache_that_fills_and_is_emptied(rng, reduce):
    index = np.where(rng.random(40_000) < 0.5, np.arange(40_000) // 9000, rng.integers(0, 5000, 40_000))
    with on("atomic", cores=1, most_programs=2):
        check(kf.aggregate, small(rng, 40_000), index, reduce, size=5000, fill=0, exactly=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fixed_point_with_as_few_bits_as_the_longest_index_leaves(rng, monkeypatch, dtype):
    monkeypatch.setattr(table, "ONE_WORD_ENTRIES", 0)
    bits = table.term_bits(2**32 - 1)
    monkeypatch.setattr(table, "term_bits", lambda entries: bits)
    terms, index = _extremes(rng, dtype, 300)
    with on("atomic"):
        check(kf.aggregate, terms, index, size=62, invalid="skip")
        result = HERE.run(kf.aggregate, terms[8:], np.arange(292), size=292, invalid="skip")
    assert np.array_equal(result.cpu(), terms[8:])


@pytest.mark.parametrize("strategy", ["private", "atomic"])
def test_an_index_too_long_for_words_of_32_bits(rng, monkeypatch, strategy):
    monkeypatch.setattr(table, "LONG_INDEX", 4096)
    index, old, src = draw_index(rng, 9000, 50), draw(rng, 50, "int16"), draw(rng, 9000, "int16")
    with on(strategy, **FEW_CORES):
        check(kf.bincount, index, length=50, dtype=np.dtype("float64"))
        for reduce in "sum", "amin":
            check(kf.index_reduce_, old, 0, index, src, reduce, include_self=False)


@pytest.mark.parametrize("call", ["in place", "no length"])
def test_tables_leave_shared_memory_if_the_ir_cannot_be_read(rng, monkeypatch, call):
    if HERE.device == "cuda" and not torch.version.cuda:
        pytest.skip("only NVIDIA's tables are in shared memory")
    monkeypatch.setattr(binary, "is_trusted", True)
    monkeypatch.setattr(binary, "adds_once", lambda ir: False)
    monkeypatch.setattr(launcher, "_binaries", {})
    index = draw_index(rng, 40_000, 50)
    with on(), pytest.warns(RuntimeWarning, match="tables in device memory") as warned:
        if call == "in place":
            check(kf.index_add_, small(rng, 50), 0, index, small(rng, 40_000), exactly=True)
        else:
            check(kf.bincount, index)
    assert len(warned) == 1
