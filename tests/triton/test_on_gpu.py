"""What only a real device can show. Each test is skipped without one."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from gpu_cases import CASES, Maker

import keyfold as kf
from compiled import QUIET, watch
from keyfold.backends.triton.runtime import launcher
from reference import bits

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def _parts(result):
    return result if isinstance(result, tuple) else (result,)


def _same_bits(first, second):
    pairs = zip(_parts(first), _parts(second), strict=True)
    return all(
        torch.equal(x.contiguous().view(torch.uint8), y.contiguous().view(torch.uint8)) for x, y in pairs
    )


def _inputs(entries=50_000, device="cuda"):
    maker = Maker(device)
    index = maker.index(99, entries)
    return index, maker.data(entries, 64), kf.group(index, 99)


def _run(*command, code):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # so that each array is an allocation of its own
    return subprocess.run(
        [*command, sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


class FromHost(Maker):
    """The arrays that `Maker` draws on the CPU, moved to the GPU."""

    def data(self, *shape, **options):
        return super().data(*shape, **options).cuda()

    def index(self, *shape, **options):
        return super().index(*shape, **options).cuda()


@pytest.mark.parametrize("name", CASES)
def test_each_case_agrees_with_the_cpu(name):
    results, expected = CASES[name](FromHost("cpu", 1 / 8)), CASES[name](Maker("cpu", 1 / 8))
    for result, other in zip(_parts(results), _parts(expected), strict=True):
        slack = (
            0
            if not (other.is_floating_point() or other.is_complex())
            else 2e-2
            if other.itemsize == 2
            else 1e-3
        )
        torch.testing.assert_close(result.cpu(), other, rtol=slack, atol=10 * slack, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_a_hundred_runs_give_the_same_bits(name):
    first = CASES[name](Maker("cuda"))
    assert all(_same_bits(first, CASES[name](Maker("cuda"))) for _ in range(100))


def test_alignment_changes_no_bit():
    index, src, _ = _inputs()
    shifted = torch.empty(src.numel() + 1, device="cuda")[1:].view(src.shape).copy_(src)
    assert (bits(kf.aggregate(src, index)) == bits(kf.aggregate(shifted, index))).all()


@pytest.mark.parametrize("name", QUIET)
def test_no_wait_and_capture_in_a_graph(name):
    index, src, groups = _inputs()
    QUIET[name](index, src, groups)
    torch.cuda.set_sync_debug_mode("error")
    try:
        QUIET[name](index, src, groups)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = QUIET[name](index, src, groups)
    for _ in range(2):
        src.mul_(-1.5)
        index.copy_(index.flip(0))
        graph.replay()
        assert _same_bits(result, QUIET[name](index, src, groups))


def test_a_call_that_is_captured_after_one_other_launches_no_more(monkeypatch):
    (index, src, _), launches = _inputs(), []
    watch(monkeypatch, "cuLaunchKernel", 11, lambda *words: launches.append(words))
    target = src[:99].clone()
    kf.index_add_(target, 0, index, src, invalid="skip")
    once = len(launches)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        kf.index_add_(target, 0, index, src, invalid="skip")
    assert len(launches) == 2 * once


def test_a_checked_call_waits_only_for_its_own_event(monkeypatch):
    (index, src, _), waits = _inputs(), []
    watch(monkeypatch, "cuEventSynchronize", 1, waits.append)
    kf.aggregate(src, index, size=99)
    waits.clear()
    torch.cuda.set_sync_debug_mode("error")  # it sees copies and streams, but not events
    try:
        kf.aggregate(src, index, size=99)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == (torch.version.hip is None)


@pytest.mark.parametrize("name", QUIET)
def test_work_follows_the_current_stream(name):
    index, src, groups = _inputs()
    expected, late_index, late_src = QUIET[name](index, src, groups), index * 0, src * 0
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would see the zeros
        result = QUIET[name](late_index.copy_(index), late_src.copy_(src), groups)
    torch.cuda.synchronize()
    assert _same_bits(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_the_current_one():
    index, src, _ = _inputs()
    assert _same_bits(kf.aggregate(src.to(1), index.to(1)).to(0), kf.aggregate(src, index))
    assert torch.cuda.current_device() == 0


def test_threads_that_have_no_context_yet():
    index, src, _ = _inputs()
    expected = kf.aggregate(src, index, size=99)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: kf.aggregate(src, index, size=99), range(64)))
    assert all(_same_bits(each, expected) for each in results)


def test_a_new_length_loads_no_kernel():
    loaded = set()
    for entries in 300_000, 300_001, 412_345:
        for call in QUIET.values():
            call(*_inputs(entries))
        loaded.add(len(launcher._binaries))
    assert len(loaded) == 1


def test_more_than_two_to_the_31_entries():
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GB")
    src = torch.ones(2**21 + 3, 1024, dtype=torch.float16, device="cuda")
    index = torch.arange(len(src), device="cuda") % 2
    assert kf.aggregate(src, index, dtype=torch.float32)[:, -1].tolist() == [2**20 + 2, 2**20 + 1]
    keys = src.view(torch.uint8).view(-1)[: 2**31 + 2]
    assert kf.bincount(keys, length=256, invalid="skip")[[0, 0x3C]].tolist() == [2**30 + 1] * 2


@pytest.mark.parametrize(("reduce", "size"), [("sum", 2**24), ("prod", 2**10), ("logsumexp", 2**22)])
def test_the_memory_that_a_call_takes(reduce, size):
    """With what `torch.sort` allocates for itself, which plans can only estimate."""
    maker = Maker("cuda")
    src, index = maker.data(2**24), maker.index(size, 2**24)
    torch.cuda.reset_peak_memory_stats()
    out = kf.aggregate(src, index, reduce, size=size)
    taken = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert taken <= src.nbytes + index.nbytes + out.nbytes + (2 << 20)  # the allocator rounds up


def test_assert_fails_on_the_device():
    code = (
        "import torch, keyfold as kf\n"
        "kf.bincount(torch.tensor([1, 9], device='cuda'), length=3, invalid='assert')\n"
        "print('queued', flush=True)\n"
        "torch.cuda.synchronize()"
    )
    done = _run(code=code)
    assert done.returncode
    assert "out of range" in done.stdout + done.stderr


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_finds_nothing():
    code = "import gpu_cases; gpu_cases.run_small_and_invalid()"
    done = _run("compute-sanitizer", "--tool=memcheck", "--error-exitcode=9", code=code)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
