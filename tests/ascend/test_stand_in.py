"""The checks of the stand-in can fail, and calls that never wait assert on the device."""

import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import keyfold as kf
import reference
from keyfold.backends.triton.chip import force_chip
from support import draw, draw_index


@pytest.mark.parametrize("path", ["counts", "rows"])
def test_assertions(npu, rng, path):
    index = np.sort(draw_index(rng, 100, 11))
    call, options = (kf.scatter_add_with_sorted_, draw(rng, (11, 32)), draw(rng, (100, 32)), index), {}
    if path == "counts":
        call, options = (kf.bincount, index), {"length": 11}
    npu.check(*call, **options, invalid="assert")
    index[-1] = 2**40
    npu.refuses(IndexError, "out of range", *call, **options, invalid="assert")


def test_the_bits_do_not_depend_on_the_cores(npu, stand_in, chip, rng):
    keys, weights = draw_index(rng, 30_000, 100, "int32"), draw(rng, 30_000)
    old, value, index = draw(rng, (41, 32)), draw(rng, (3000, 32)), np.sort(draw_index(rng, 3000, 41))
    results = []
    for cores in (chip.cores, 7):
        with force_chip(replace(chip, cores=cores, most_programs=cores)):
            counts = npu.run(kf.bincount, keys, weights, length=100)
            results.append((counts, npu.run(kf.scatter_add_with_sorted_, old, value, index)))
    reference.check(*results)


def test_a_tile_beyond_the_buffer_is_refused(npu, stand_in, chip):
    with (
        force_chip(replace(chip, buffer_bytes=4 * chip.buffer_bytes)),
        pytest.raises(AssertionError, match="ub overflow"),
    ):
        npu.run(kf.bincount, np.zeros(5, np.int32), length=3000)


def test_a_load_beyond_an_array_ends_the_process(stand_in):
    code = (
        "import ctypes, fences; data = ctypes.create_string_buffer(8);"
        "copy = fences.Fenced(ctypes.addressof(data), 8, True); print(len(copy.read()), flush=True);"
        "ctypes.string_at(copy.address + 8, 2)"
    )
    done = subprocess.run([sys.executable, "-B", "-c", code], cwd=Path(__file__).parent, capture_output=True)
    assert (done.stdout, done.returncode) == (b"8\n", -signal.SIGSEGV)
