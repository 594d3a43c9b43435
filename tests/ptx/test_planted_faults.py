"""Faults that are planted in keyfold's own kernels fail the tests."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import pytest

import keyfold as kf
from compiled import FEW_CORES, TABLES, check, on
from keyfold.backends.triton.kernels import table
from keyfold.backends.triton.runtime import launcher
from keyfold.backends.triton.runtime.recipe import Recipe
from ptx.device import Fault, device
from support import draw, draw_index

_LINES = Path(table.__file__).read_text().splitlines()
BARRIERS = [
    number for number, line in enumerate(_LINES, 1) if "debug_barrier" in line and "in case" not in line
]


@pytest.fixture
def plant(monkeypatch):
    monkeypatch.setattr(launcher, "_binaries", {})
    return lambda edit: monkeypatch.setattr(device, "edit", edit)


def _sum(rng, strategy, **facts):
    src = draw(rng, (8, 1500 if strategy != "atomic" else 9000), "int64")  # enough to empty a cache
    with on(strategy, **FEW_CORES, **facts):
        check(
            kf.scatter_reduce,
            src[:, :50],
            1,
            draw_index(rng, src.shape, 50),
            src,
            "sum",
            include_self=False,
            invalid="skip",
        )


@pytest.mark.parametrize("line", BARRIERS)
def test_each_missing_barrier(rng, plant, line):
    """A barrier of the compiler's may happen to do its work, but not wherever the table is kept."""
    barrier = rf"(// table\.py:{line}:\d+[^\n]*\n)\s*bar\.sync\s+0;"
    plant(lambda text: re.sub(barrier, r"\1", text))
    with pytest.raises(Fault, match=r"race.* at (shared|table_memory)\.py"):
        for has_shared, strategy in itertools.product((True, False), TABLES):
            _sum(rng, strategy, has_shared=has_shared)


@pytest.mark.parametrize("strategy", ["owned", "private"])
@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("addc.u32", "add.u32", AssertionError, "outputs are wrong"),
        ("red.shared.add.u32", "st.shared.u32", Fault, r"race.* at shared\.py"),
        ("@on st.shared", "@!on st.shared", AssertionError, "wrong|bounds|other bits"),
    ],
    ids=["no carry", "no atomic", "no clearing"],
)
def test_faults_in_the_inline_ptx(rng, plant, strategy, old, new, error, message):
    plant(lambda text: text.replace(old, new))
    with pytest.raises(error, match=message):
        _sum(rng, strategy)


def test_a_part_of_the_workspace_that_is_too_short(rng, monkeypatch):
    scratch = Recipe.scratch
    monkeypatch.setattr(Recipe, "scratch", lambda *args: replace(scratch(*args), length=args[-1] - 1))
    with pytest.raises(Fault, match="out of bounds"):
        _sum(rng, "atomic")
