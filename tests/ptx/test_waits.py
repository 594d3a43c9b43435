"""How often a call waits for the device, and that the stand-in holds tests to a device's rules."""

import numpy as np
import pytest
import torch

import compiled
import keyfold as kf
from compiled import HERE, QUIET, on
from keyfold.backends.triton.nvidia import flags
from ptx import cuda, placement
from ptx.device import device
from support import draw, draw_index

pytestmark = compiled.only


@pytest.fixture
def waits(monkeypatch):
    found = []
    monkeypatch.setattr(placement, "on_wait", found.append)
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


def test_the_wait_is_for_the_check_alone_and_no_write_precedes_it(rng, monkeypatch):
    old, index, src = HERE.put((draw(rng, 99), draw_index(rng, 300, 99), draw(rng, 300)))
    with on("atomic"):
        for _ in range(3):
            kf.index_add_(old, 0, index, src)
        monkeypatch.setattr(cuda.call, "log", [])
        kf.index_add_(old, 0, index, src)
    called = [name.removeprefix("cu") for name in cuda.call.log if "Ctx" not in name]
    launch = "LaunchKernel"
    assert called == ["MemsetD8Async", launch, "EventRecord", launch, "EventSynchronize", launch]


def test_a_raised_flag_is_clear_for_the_next_call():
    old, good, bad = HERE.put((np.zeros(3), np.array([0, 1]), np.array([0, 3])))
    with on():
        kf.index_add_(old, 0, good, 1)
        made = len(flags._made)
        for _ in range(4):
            with pytest.raises(IndexError):
                kf.index_add_(old, 0, bad, 1)
            kf.index_add_(old, 0, good, 1)
    assert (old.tolist(), len(flags._made)) == ([5, 5, 0], made)


def test_a_failed_launch_raises_and_is_not_repeated(monkeypatch):
    old, index = HERE.put((np.zeros(3), np.array([0, 1])))
    with on():
        for _ in range(3):
            kf.index_add_(old, 0, index, 1, invalid="skip")
        tries = []
        monkeypatch.setattr(device, "launch", lambda *_: (tries.append(1), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            kf.index_add_(old, 0, index, 1, invalid="skip")
    assert (len(tries), cuda.call.depth) == (1, 0)


def test_the_hosts_tensors_and_the_devices_stay_apart():
    here = HERE.put(np.arange(3)) + 1
    with pytest.raises(TypeError, match="to numpy"):
        np.asarray(here)
    with pytest.raises(RuntimeError, match="same device"):
        here.equal(torch.tensor([1, 2, 3]))
    with on(), pytest.raises(RuntimeError, match="same device"):
        kf.take(here, torch.tensor([0, 1]))
    assert here.cpu().equal(torch.tensor([1, 2, 3]))
