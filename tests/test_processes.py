"""Threads that call keyfold, processes that fork, and the thread count."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from support import draw, draw_index


def _work(seed):
    """Large enough to be split among threads."""
    rng = np.random.default_rng(seed)
    src, index = draw(rng, (2**14, 64)), draw_index(rng, 2**20, 100)
    return kf.aggregate(src, index[: len(src)]), kf.bincount(index), kf.bincount(index, src.ravel())


def test_many_calling_threads(set_threads):
    set_threads(3)
    expected = [_work(seed) for seed in range(3)]

    def call(number):
        with pytest.raises(IndexError, match=f"= {number + 1} "):
            kf.index_add(np.zeros(1, np.float32), 0, [number + 1], 1)
        reference.check(_work(number % 3), expected[number % 3])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(24)))


def test_threads_share_one_groups(rng):
    src, offsets = draw(rng, (2000, 16)), np.arange(0, 1001, 10)
    groups = kf.segments(offsets)

    def call(length):
        expected = reference.softmax(src[:length], reference.index_of_segments(offsets, length))
        reference.check(kf.softmax(src[:length], groups), expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(1000, 2000, 50)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_fork(set_threads):
    set_threads(2)
    torch.ones(2**20).sum()  # starts PyTorch's OpenMP threads, which a child does not inherit
    expected = _work(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        reference.check(pool.apply_async(_work, (0,)).get(timeout=300), expected)
    reference.check(_work(0), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_in_data_loader_workers(set_threads):
    set_threads(2)
    expected = [_work(seed) for seed in range(2)]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 300}
    loader = torch.utils.data.DataLoader(range(2), batch_size=None, collate_fn=_work, **options)
    reference.check(tuple(loader), tuple(expected))


def test_the_thread_count_can_be_set(set_threads):
    set_threads(5)
    for bad, error in ((0, ValueError), (-1, ValueError), (2.0, TypeError)):
        with pytest.raises(error):
            kf.set_num_threads(bad)
    assert kf.get_num_threads() == 5


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no control of CPU affinity")
@pytest.mark.parametrize(("variable", "expected"), [("", 1), ("3", 3), ("5,2", 5)])
def test_the_default_thread_count(variable, expected):
    program = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "import keyfold; print(keyfold.get_num_threads())"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"OMP_NUM_THREADS": variable}
    )
    assert int(output) == expected


def test_tensors_keep_to_pytorchs_count_until_keyfolds_is_set():
    program = """
import numpy as np, torch, keyfold as kf
def threads(xp):
    return kf.explain(kf.bincount, xp.zeros(2**22, dtype=xp.int64), length=4).plan.schedule.threads
torch.set_num_threads(1)
print(threads(torch), threads(np))
kf.set_num_threads(2)
print(threads(torch), threads(np))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"OMP_NUM_THREADS": "3"}
    )
    assert output.split() == [b"1", b"3", b"2", b"2"]


def test_a_numpy_call_where_no_thread_can_start():
    program = """
import threading, numpy as np, torch, keyfold as kf
threading.stack_size(2**60)
kf.set_num_threads(2)
assert kf.bincount(np.arange(2**20) % 4).tolist() == [2**18] * 4
"""
    environment = os.environ | {"OMP_STACKSIZE": f"{2**30}G"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
