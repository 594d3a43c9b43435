"""Puts the stand-in for an H100 under every test."""

from unittest.mock import patch

import numpy as np
import pytest

import compiled
import support
from ptx import placement
from ptx.device import SEED, device, installed

_totals = {"launches": 0, "variants": set()}


@pytest.fixture(autouse=True, scope="session")
def _installed():
    with installed():
        yield


@pytest.fixture(autouse=True)
def _usable_device():
    device.reseed(SEED)  # so that a test has the same schedules when it runs alone
    yield
    traps, device.traps[:] = device.traps[:], []
    assert not traps, "a real device would now be lost to all later tests; see `Backend.refuses`"


@pytest.fixture(autouse=True)
def _tensors_have_a_place(request):
    """In the tests that a GPU would run."""
    given = getattr(request.node, "callspec", None) and request.node.callspec.params.values()
    is_here = any(isinstance(each, support.Backend) and each.asserts for each in given or ())
    if not is_here and getattr(request.module, "pytestmark", None) is not compiled.only:
        yield
        return
    put = support.Backend.put

    def placed(backend, value):
        made = put(backend, value)
        return placement.place(made, True) if backend.asserts and isinstance(value, np.ndarray) else made

    with patch.object(support.Backend, "put", placed), placement.Placement():
        yield


def pytest_sessionfinish(session):
    own = {"launches": device.launches.total(), "variants": device.variants}
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["ptx"] = own
    else:
        _count(own)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if "ptx" in getattr(node, "workeroutput", ()):
        _count(node.workeroutput["ptx"])


def _count(own):
    _totals["launches"] += own["launches"]
    _totals["variants"] |= own["variants"]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"PTX: {_totals['launches']} launches of {len(_totals['variants'])} variants")
