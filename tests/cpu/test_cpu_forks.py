"""Forks at the moments that would leave a child waiting for threads that it does not have."""

import subprocess
import sys

import pytest

_CHILD = """
if not os.fork():
    signal.alarm(60)
    import keyfold as kf
    kf.set_num_threads(2)
    os._exit(kf.bincount(np.arange(2**20) % 4).tolist() != [2**18] * 4)
sys.exit(os.wait()[1] != 0)
"""

_PARENTS = {
    "keyfold is first imported in the child": """
import torch
torch.set_num_threads(2)
torch.ones(2**22).sum()
""",
    "another thread is compiling": """
import keyfold.backends.cpu.backend
from numba.core.compiler_lock import global_compiler_lock
held = threading.Event()
def compile_slowly():
    with global_compiler_lock:
        held.set()
        time.sleep(0.2)
threading.Thread(target=compile_slowly).start()
held.wait()
""",
    "another thread is in LLVM": """
import keyfold.backends.cpu.backend
from llvmlite.binding import ffi
held = threading.Event()
def dispose_slowly():
    with ffi.lib._lock:
        held.set()
        time.sleep(0.2)
threading.Thread(target=dispose_slowly).start()
held.wait()
""",
    "another thread's first call is importing": """
import keyfold as kf
threading.Thread(target=kf.bincount, args=([1],)).start()
while "numba" not in sys.modules:
    time.sleep(0.001)
""",
}


def _run(script):
    script = "import os, signal, sys, threading, time\nimport numpy as np\n" + script
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("moment", _PARENTS)
def test_the_child_finishes(moment):
    _run(_PARENTS[moment] + _CHILD)


def test_numpy_calls_leave_pytorch_usable_in_a_child():
    _run("""
import keyfold as kf, torch
kf.set_num_threads(2)
torch.set_num_threads(2)
kf.bincount(np.arange(2**20) % 4)
if not os.fork():
    signal.alarm(60)
    os._exit(torch.ones(2**22).sum().item() != 2**22)
sys.exit(os.wait()[1] != 0)
""")


@pytest.mark.skipif("t" not in getattr(sys, "abiflags", ""), reason="needs a free-threaded Python")
def test_a_fork_waits_for_calls_without_the_gil():
    _run("""
import keyfold as kf
from keyfold.backends.cpu import backend
begun, ended = threading.Event(), threading.Event()
backend.run = lambda *args: (begun.set(), time.sleep(0.2), ended.set(), 2)[-1]
threading.Thread(target=kf.bincount, args=([0, 1],)).start()
begun.wait()
if not os.fork():
    os._exit(not ended.is_set())
sys.exit(os.wait()[1] != 0)
""")
