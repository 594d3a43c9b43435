"""The compiler's surroundings: its cache on disk, and its switches."""

import os
import subprocess
import sys

import numba
import pytest

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.kernels import team

_compile_afresh = compiled.__wrapped__


def _zero_the_middle(content):
    middle = len(content) // 2
    return content[:middle] + bytes(100) + content[middle + 100 :]


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-40],
    "zeroed": _zero_the_middle,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_compiled_again_and_repaired(suffix, damage, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    _compile_afresh(team.serve)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [_compile_afresh(team.serve).cache_hits for _ in range(2)] == [0, 1]


def test_a_disabled_compiler_is_named():
    command = [sys.executable, "-c", "import keyfold; keyfold.bincount([1])"]
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    error = subprocess.run(command, env=environment, capture_output=True, text=True).stderr.splitlines()[-1]
    assert error.startswith("RuntimeError") and "NUMBA_DISABLE_JIT" in error
