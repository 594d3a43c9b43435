"""On a device, the benchmark runs even after a failed test, and one file tells of both."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Stands in for Python on a machine that has the device.
PYTHON = """#!/bin/sh
case "$*" in
    tests/report.py*) exec {python} "$@" ;;
    *"-m pytest"*) echo "the tests ran" >&2; exit {status} ;;
    *"keyfold bench"*) echo "the benchmark ran" ;;
esac
"""


@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize(("target", "variable"), [("test-gpu", "GPU_REPORT"), ("check-npu", "NPU_REPORT")])
def test_the_report(tmp_path, target, variable, status):
    python, report = tmp_path / "python", tmp_path / "report.txt"
    python.write_text(PYTHON.format(python=sys.executable, status=status))
    python.chmod(0o755)
    command = "make", target, f"PYTHON={python}", f"{variable}={report}"
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    text = report.read_text()
    assert text.index("the tests ran") < text.index("the benchmark ran")
    assert (bool(done.returncode), text.count("FAILED")) == (bool(status), status)
    assert text in done.stdout
