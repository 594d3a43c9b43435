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
def test_all_tables_give_the_same_right_bits_in_any_order(rng, dtype, entries):
    terms, index = _extremes(rng, dtype, entries)
    results = set()
    for strategy in TABLES:
        for facts in {}, FEW_CORES, IN_DEVICE_MEMORY:
            order = rng.permutation(entries)
            with on(strategy, **facts):
                results.add(check(kf.aggregate, terms[order], index[order], size=62, invalid="skip"))
    assert len(results) == 1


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
