"""Every kernel compiles for an H100 and for an MI300, into code with the properties that speed rests on."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from gpu_cases import STREAMING

import keyfold.backends.triton
from keyfold.backends.triton.nvidia.binary import adds_once


def _report(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = sys.executable, Path(__file__).with_name("compile_report.py"), target
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    report = json.loads(done.stdout)
    folders = ["kernels"] + ["nvidia"] * (target == "sm_90")
    sources = [
        path
        for name in folders
        for path in Path(keyfold.backends.triton.__file__).with_name(name).glob("*.py")
    ]
    kernels = {name for path in sources for name in re.findall(r"@kernel\ndef (\w+)", path.read_text())}
    assert {entry["kernel"] for entry in report} == kernels
    assert any(entry["asserts"] for entry in report)
    return report


def _with(report, pattern):
    return {entry["case"] for entry in report if any(re.search(pattern, each) for each in entry["accesses"])}


def test_nvidia():
    report = _report("sm_90")
    assert not _with(report, r"^(atom|red)\..*\.(b?f\d+|f16x2|bf16x2)$"), "a floating-point atomic"
    assert _with(report, r"^(atom|red)\.global.*\.u64$")
    bulk = [entry for entry in report if re.match("fill|reduce|take|dot", entry["kernel"])]
    assert _with(bulk, r"^ld\.global.*\.(v4\.b32|v2\.b64)$") >= set(STREAMING)
    assert "bfloat16 rows" in _with(bulk, r"^ld\.global.*\.v2\.b32$")  # as many as a vector of states
    assert _with(report, r"^red\.shared\.add") >= {"counts of bytes", "counts that fill the chip", "columns"}
    for entry in report:
        assert entry["spilled"] <= 48 * entry["limited"], entry
        assert entry["registers"] <= (100 if entry["case"] == "sums into a million" else 255), entry
        assert entry["passed"] == entry["parameters"], entry
        assert entry["shared"] <= 26 * 1024, entry  # what `room_for_tables` leaves


def test_amd():
    report = _report("gfx942")
    assert not _with(report, r"atomic.*(_b?f\d+|_f(add|min|max))"), "a floating-point atomic"
    # A compare-and-swap could emulate one. AMD's runtime uses it to send an assertion's message to the host.
    assert not _with([entry for entry in report if not entry["asserts"]], "cmpswap")
    assert _with(report, "atomic_add")
    assert _with(report, "load_dwordx4") >= {"sorted rows", "messages"}
    assert not [entry for entry in report if entry["spilled"] or entry["tables"]]


def _addition(layout):
    operation = (
        '%1 = tt.elementwise_inline_asm "red.shared.add.u32 [$1], $2;" %0 : tensor<1x512x1xi32, #tile>'
    )
    return f"#tile = {layout}\n{operation} -> tensor<1x512x1xi32, #tile> loc(#loc1)\n"


def _blocked(each, warps):
    return f"#ttg.blocked<{{sizePerThread = {each}, threadsPerWarp = [1, 32, 1], warpsPerCTA = {warps}}}>"


def _linear(last_warp):
    return f"#ttg.linear<{{register = [], lane = [[0, 1, 0], [0, 2, 0]], warp = [{last_warp}], block = []}}>"


def test_a_layout_that_might_add_twice_is_not_trusted():
    assert adds_once(_addition(_blocked([1, 1, 1], [1, 16, 1])))
    assert adds_once(_addition(_linear([0, 4, 0])))
    copies = _blocked([1, 2, 1], [1, 16, 1]), _blocked([1, 1, 1], [2, 8, 1]), _linear([0, 0, 0])
    for layout in *copies, "#new", "#ttg.blocked<{sizePerThread = [1, 1, 1]}>":
        assert not adds_once(_addition(layout))
    assert not adds_once(_addition(_linear([0, 4, 0])).replace("elementwise_inline_asm", "renamed"))
    assert not adds_once(None)
