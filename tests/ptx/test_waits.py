"""How often a call waits for the device, and that the stand-in holds tests to a device's rules."""

import numpy as np
import pytest
import torch

import compiled
import keyfold as kf
from compiled import HERE, QUIET, on
from keyfold.backends.triton.runtime.flag import DeviceFlag
from ptx import placement
from support import draw, draw_index

pytestmark = compiled.only


@pytest.fixture
def waits(monkeypatch):
    found, wait = [], DeviceFlag.wait
    monkeypatch.setattr(placement, "on_wait", found.append)
    monkeypatch.setattr(DeviceFlag, "wait", lambda flag: (found.append("flag"), wait(flag)))
    return found


@pytest.mark.parametrize("name", QUIET)
def test_never(rng, waits, name):
    index, src = HERE.put((draw_index(rng, 300, 99), draw(rng, (300, 64))))
    with on():
        groups = kf.group(index, 99)
        waits.clear()
        for _ in range(3):  # as usual, recorded and replayed
            QUIET[name](index, src, groups)
    assert not waits


@pytest.mark.parametrize(("size", "expected"), [(99, ["flag"]), (None, ["numpy"])])
def test_once(rng, waits, size, expected):
    with on():
        HERE.run(kf.aggregate, draw(rng, (300, 64)), draw_index(rng, 300, 99), size=size)
    assert waits == expected


def test_the_hosts_tensors_and_the_devices_stay_apart():
    here = HERE.put(np.arange(3)) + 1
    with pytest.raises(TypeError, match="to numpy"):
        np.asarray(here)
    with pytest.raises(RuntimeError, match="same device"):
        here.equal(torch.tensor([1, 2, 3]))
    with on(), pytest.raises(RuntimeError, match="same device"):
        kf.take(here, torch.tensor([0, 1]))
    assert here.cpu().equal(torch.tensor([1, 2, 3]))
