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
}


@pytest.mark.parametrize("moment", _PARENTS)
def test_the_child_finishes(moment):
    script = "import os, signal, sys, threading, time\nimport numpy as np\n" + _PARENTS[moment] + _CHILD
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
