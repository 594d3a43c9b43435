"""The benchmark's inputs, checks and rounds, and that every peer computes what keyfold does."""

import re
import time
from dataclasses import dataclass, replace

import numpy as np
import pytest

import reference
from keyfold.bench import measure, registry, resources, workload
from keyfold.bench.expected import scattered
from keyfold.bench.inputs import OLD_VALUE, Inputs
from keyfold.bench.machine import Machine
from keyfold.bench.settings import Settings
from keyfold.bench.workloads.counts import Counts
from keyfold.bench.workloads.rows import Rows
from support import REDUCTIONS, draw, draw_index

TINY = Settings(scale=0.0005)


@pytest.fixture
def setup():
    machine = Machine("cpu")
    machine.cache_bytes = 1  # one copy of the inputs
    return measure.Setup(machine, Inputs(TINY), measure.Pace(1e-9, 1, 1, 0))


def test_index_patterns():
    def shares(pattern):
        return np.sort(np.bincount(Inputs(TINY).index(pattern, 10**5, 50), minlength=50))[::-1] / 10**5

    ranks = 1 / np.arange(1, 51)
    assert shares("uniform") == pytest.approx(1 / 50, abs=0.005)
    assert shares("zipf") == pytest.approx(ranks / ranks.sum(), abs=0.005)
    assert shares("hot")[0] == pytest.approx(0.9, abs=0.01)
    assert (np.diff(Inputs(TINY).index("sorted", 100, 50)) >= 0).all()


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_the_check_accepts_the_reference_and_nothing_far_from_it(reduce, rng):
    src, index = np.abs(draw(rng, (300, 3), "float32", reduce)), draw_index(rng, 300, 12)
    right = reference.index_reduce(np.full((12, 3), OLD_VALUE, "float32"), 0, index, src, reduce).value
    expected = scattered(index, src.__getitem__, (12, 3), "float32", reduce, start="with self")
    assert expected.verdict(right) == "ok"
    assert expected.verdict(right[:-1]) == "wrong"
    for factor, verdict in [
        (1.001, "wrong" if reduce[0] == "a" else "inaccurate"),
        (2, "wrong"),
        (np.nan, "wrong"),
    ]:
        spoiled = right.copy()
        spoiled[6, 2] *= factor
        assert expected.verdict(spoiled) == verdict


def test_a_sampled_check_includes_the_most_crowded_output(rng):
    index = draw_index(rng, 1000, 2**22 + 4)
    right = np.bincount(index, minlength=2**22 + 4)
    expected = scattered(index, np.ones_like, right.shape, "int64")
    assert expected.verdict(right) == "ok"
    right[right.argmax()] -= 1
    assert expected.verdict(right) == "wrong"


@pytest.mark.parametrize(
    "title",
    [
        "Counts: 256 bins uint8",
        "^Rows: .*x128.*uniform float32 (mean|amax)",
        "Sorted rows: .*x128.*uniform float32",
        "Elements: .*dim 1",
        "Sparse update: float32 sum without self",
        "Fused: .*(gradient|joint|grid)",
        "Programs: embedding table, small",
        "Dask: 2.26 into 1000 mean",
        "Sweep: (dim 1, rows x8x8|out of place, rows x64)",
    ],
)
def test_all_contenders_compute_the_same(title, setup, monkeypatch):
    """Without the peers that compile, which would take minutes."""
    everyone = measure.contenders
    monkeypatch.setattr(
        measure,
        "contenders",
        lambda *args: [c for c in everyone(*args) if c.group == "keyfold" or not c.compiles],
    )
    cases = registry.select(TINY, re.compile(title))
    assert cases
    for case in cases:
        result = measure.compare(case.workload, setup)
        assert [each for each in result.timings if each.verdict not in ("ok", "other work")] == [], case.title
        assert result.ratio() > 0


def test_prepared_peers_add_to_few_touched_rows(setup):
    result = measure.compare(Rows(20, (128,), 500, route="pos"), setup)
    assert {each.verdict for each in result.timings} == {"ok"}


def test_devices_have_their_own_peers():
    def names(device):
        return {each.name for each in workload.contenders(Counts(1, 1), device)}

    modes = {"torch.bincount", "torch.bincount, deterministic", "torch.bincount, compiled"}
    assert names("cuda") >= {*modes, "cupy.bincount", "jax segment_sum"}
    assert {each.library for each in workload.contenders(Counts(1, 1), "npu")} == {"torch"}
    assert names("cpu") & modes == {"torch.bincount"}


def test_rounds(setup, monkeypatch):
    """Slow peers are dropped, wrong ones are timed, failures are reported, and inputs rotate."""
    clock, seen = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(seconds, error=0):
        def bind(w, a):
            def call():
                clock[0] += seconds
                seen.append(a.index.ctypes.data)
                return np.bincount(a.index, minlength=w.bins) + error

            return call

        return bind

    @dataclass(frozen=True)
    class Scripted(Counts):
        libraries = ("numpy",)
        keyfold = taking(0.001)

    peers = {
        "near": taking(0.004),
        "wrong": taking(0.002, 1),
        "slow": taking(0.05),
        "raises": taking(0, "text"),
    }
    entered = [workload.Contender(name, "numpy", bind) for name, bind in peers.items()]
    monkeypatch.setitem(workload._PEERS, Counts, entered)
    setup.machine.cache_bytes = 2000 / TINY.scale
    result = measure.compare(Scripted(100, 25), replace(setup, pace=measure.Pace(0.01, 4, 4, 0)))

    assert {each.name: (each.verdict, each.rounds) for each in result.timings} == {
        "numpy": ("ok", 4),
        "near": ("ok", 4),
        "wrong": ("wrong", 4),
        "slow": ("ok", 1),
        "raises": ("failed", 0),
    }
    assert result.ratio() == pytest.approx(2)
    assert result.moved_bytes == 8 * (100 + 25)
    assert len(set(seen)) == 4


def test_extra_memory_is_far_below_an_array_of_messages(setup):
    rows = Rows(2**16, (128,), 2**10)
    extra = resources.extra_memory(rows, setup).figures[0]
    assert extra.value < rows.entries * 128


def test_start_up_counts_what_is_compiled(setup, monkeypatch):
    monkeypatch.setattr(resources, "_WARM_STARTS", 1)
    figures = {each.label: each.value for each in resources.start_up("kf.bincount(index)", setup).figures}
    assert figures["kernels compiled"] > 0
    assert figures["more for another length"] == 0
