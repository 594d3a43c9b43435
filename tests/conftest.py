"""Fixtures that run a test in several places. `-k numpy`, `-k cpu` and `-k triton` choose among them."""

import importlib
import os
import zlib
from collections import Counter
from dataclasses import replace

import hypothesis
import numpy as np
import pytest

import keyfold as kf
import support
from keyfold import backends
from keyfold.core import settings
from keyfold.prepared.calls import forget

# Triton reads this when it is first imported.
if not support.accelerators():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Ascend needs an environment of its own.
collect_ignore = ["ascend"] if support.PTX in support.TRITON else ["ascend", "ptx"]

hypothesis.settings.register_profile(
    "keyfold",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("keyfold")


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run every case, not a quick subset")


def pytest_configure(config):
    if support.PTX in support.TRITON:
        config.pluginmanager.import_plugin("ptx.plugin")


def pytest_generate_tests(metafunc):
    if "forced" in metafunc.fixturenames:
        places = [
            replace(place, strategy=strategy)
            for place in (support.NUMPY, *support.TRITON)
            for strategy in (None, *_strategies(place.kernels))
        ]
        metafunc.parametrize("forced", places, indirect=True, ids=str)


def _strategies(kernels):
    return importlib.import_module(f"keyfold.backends.{kernels}.plan").STRATEGIES


def _enter(place):
    with backends.force(place.kernels if place.device == "cpu" else "cpu", place.strategy):
        yield place


@pytest.fixture(params=[support.NUMPY, support.TORCH_CPU, *support.TRITON], ids=str)
def backend(request):
    """Each library with each back end that serves it, as a `support.Backend`."""
    yield from _enter(request.param)


@pytest.fixture
def forced(request):
    """Each back end with its own choice of strategy, then with each one forced.

    A `check` that the strategy cannot do is left out. At any other such call the test is skipped.
    """
    yield from _enter(replace(request.param, outcomes=Counter()))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    place = item.funcargs.get("forced")
    try:
        result = yield
    except backends.Inapplicable:
        if place is None:
            raise
        pytest.skip("the forced strategy does not apply")
    if place and place.outcomes["left out"] and not place.outcomes["checked"]:
        pytest.skip("the forced strategy does not apply")
    return result


@pytest.fixture(autouse=True)
def patches_reach_prepared_calls(request):
    """A prepared call keeps the functions and constants that it was recorded with."""
    patches = "monkeypatch" in request.fixturenames
    if patches:
        forget()
    yield
    if patches:
        forget()


@pytest.fixture
def rng(request):
    """Seeded by the name of the test's function, so a failure recurs with the same data in every place."""
    return np.random.default_rng(zlib.crc32(request.node.originalname.encode()))


@pytest.fixture
def set_threads():
    """`kf.set_num_threads`, undone after the test."""
    before = settings.threads
    yield kf.set_num_threads
    settings.threads = before
