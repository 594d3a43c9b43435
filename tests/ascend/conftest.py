"""`--chip` is a chip of the table, run through its compiler and the CPU, or `npu` for a real one."""

import zlib

import numpy as np
import pytest
import torch

import support
from keyfold import backends
from keyfold.backends.triton.ascend.chips import CHIPS
from keyfold.backends.triton.chip import force_chip
from keyfold.backends.triton.runtime.device import chip_for


def pytest_addoption(parser):
    parser.addoption("--chip", choices=[*CHIPS, "npu"], default="Ascend910B1")
    parser.addoption("--all-cases", action="store_true", help="also take the outside cases")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "test_outside_cases.py" and not config.getoption("--all-cases")) or None


@pytest.fixture
def chip(request):
    name = request.config.getoption("--chip")
    return chip_for(torch.device("npu", torch.npu.current_device())) if name == "npu" else CHIPS[name]


@pytest.fixture
def npu(request, chip, monkeypatch):
    """A `support.Backend` whose calls run on the chip or its stand-in."""
    if request.config.getoption("--chip") == "npu":
        yield support.Backend("npu", "triton", "npu", asserts=True)
        return
    import stand_in

    stand_in.install(monkeypatch)
    with backends.force("triton"), force_chip(chip):
        yield stand_in.StandIn(chip.name, "triton", "cpu", asserts=True)
    failures, stand_in.failures[:] = stand_in.failures[:], []
    assert not failures, "a real chip would now be lost to all later tests; see `Backend.refuses`"


@pytest.fixture
def stand_in(request, npu):
    """For tests that a real device cannot take."""
    if request.config.getoption("--chip") == "npu":
        pytest.skip("only for the stand-in")
    import stand_in

    return stand_in


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.originalname.encode()))


def pytest_terminal_summary(terminalreporter, config):
    name = config.getoption("--chip")
    if name != "npu":
        import stand_in

        terminalreporter.write_line(f"{name}: {stand_in.summary()}")
