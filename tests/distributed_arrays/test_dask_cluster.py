"""On worker processes, which the tests start on the loopback address and stop."""

import os
import runpy
import signal
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import keyfold as kf
import reference
from support import draw, draw_index

ENTRIES, SIZE, CHUNK = 4000, 12, 100
EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed" / "count_tokens.py"


@pytest.fixture(scope="module")
def client():
    local = runpy.run_path(str(EXAMPLE))["LOOPBACK_ONLY"]
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **local) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def data(rng):
    """In float64 no final rounding hides another order of additions."""
    return da.from_array(draw(rng, ENTRIES, "float64"), CHUNK), draw_index(rng, ENTRIES, SIZE)


def test_every_scheduler_gives_the_same_bits(client, data):
    result = kf.aggregate(*data, "mean", size=SIZE)
    alone = result.compute(scheduler="sync")
    reference.check(alone, reference.aggregate(data[0].compute(), data[1], "mean", size=SIZE))
    reference.check(result.compute(scheduler="threads", num_workers=3), alone)
    reference.check(result.compute(scheduler=client), alone)


def test_a_bad_index_reaches_the_client(client, data):
    src, index = data
    index[2345] = SIZE
    result = kf.aggregate(src, index, size=SIZE)
    with pytest.raises(IndexError, match=rf"index\[2345\] = {SIZE} is out of range"):
        result.compute(scheduler=client)


def test_a_worker_killed_midway_changes_no_bit(client, data, tmp_path):
    src, index = data
    victim, test_process = tmp_path / "victim", os.getpid()

    def die_once(block):
        """The worker that has merged its share of the first chunks dies, and its partials with it."""
        from distributed import get_worker

        if any("keyfold" in str(key) for key in get_worker().data) and os.getpid() != test_process:
            try:
                with victim.open("x") as file:
                    file.write(str(os.getpid()))
            except FileExistsError:
                return block
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    fatal = src.map_blocks(die_once, meta=np.empty(0))
    survived = kf.aggregate(fatal, index, "mean", size=SIZE).compute(scheduler=client)
    assert int(victim.read_text()) not in client.run(os.getpid).values()
    reference.check(survived, kf.aggregate(src, index, "mean", size=SIZE).compute(scheduler="sync"))


def test_the_example_at_a_small_size(capsys):
    runpy.run_path(str(EXAMPLE))["main"](2**16)
    assert "counted 65,536 tokens" in capsys.readouterr().out
