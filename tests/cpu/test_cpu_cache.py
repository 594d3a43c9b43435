"""The compiler's surroundings: its cache on disk, and its switches."""

import os
import subprocess
import sys

import pytest

from keyfold.backends.cpu.codegen import cache


def _zero_the_middle(content):
    middle = len(content) // 2
    return content[:middle] + bytes(100) + content[middle + 100 :]


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-40],
    "zeroed": _zero_the_middle,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_and_repaired(damage, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_folder", lambda: tmp_path)
    versions = iter([b"first" * 100, b"second" * 100])
    cache.cached("kernel", versions.__next__)
    (file,) = tmp_path.iterdir()
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [cache.cached("kernel", versions.__next__) for _ in range(2)] == [b"second" * 100] * 2


def test_a_process_survives_a_cache_of_zeros(tmp_path):
    command = [sys.executable, "-c", "import keyfold; assert keyfold.bincount([1], length=2)[1] == 1"]
    for _ in range(2):
        subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True)
        files = [file for file in tmp_path.rglob("*") if file.is_file()]
        assert files and all(file.write_bytes(_zero_the_middle(file.read_bytes())) for file in files)


def test_a_disabled_compiler_is_named():
    command = [sys.executable, "-c", "import keyfold; keyfold.bincount([1])"]
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    error = subprocess.run(command, env=environment, capture_output=True, text=True).stderr.splitlines()[-1]
    assert error.startswith("RuntimeError") and "NUMBA_DISABLE_JIT" in error
