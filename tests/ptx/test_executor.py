"""The executor itself: small kernels with known answers, and planted faults that it must see."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from ptx.cuda import describe
from ptx.device import Fault, Trap, device
from ptx.executor import execute
from ptx.program import Program
from ptx.steps import ENDLESS


def start(kernel, blocks, *args, readonly=(), **options):
    held = [arg for arg in args if isinstance(arg, torch.Tensor)]
    device.arrays = [describe(each, n not in readonly) for n, each in enumerate(held)]
    device.table_bytes = 0
    kernel[(blocks,)](*args, enable_fp_fusion=False, **options)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def integers(x, y, out, N: tl.constexpr):
    i = tl.arange(0, N)
    a, b = tl.load(x + i), tl.load(y + i)
    by = b & (a.dtype.primitive_bitwidth - 1)
    results = a + b, a - b, a * b, a // b, a % b, a // 12, a << by, a >> by, tl.minimum(a, b), ~a ^ (a > b)
    for n in tl.static_range(len(results)):
        tl.store(out + n * N + i, results[n])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers(dtype):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    a, b = rng.integers(info.min, info.max, (2, 1024), dtype) >> rng.integers(0, info.bits, (2, 1024), dtype)
    b[(b == 0) | (b == -1)] = 3
    out = torch.from_numpy(np.zeros((10, 1024), dtype))
    start(integers, 1, torch.from_numpy(a), torch.from_numpy(b), out, 1024)
    by, rest = b & (info.bits - 1), np.fmod(a, b)
    twelfth = (a - np.fmod(a, 12)) // 12
    expected = (
        a + b,
        a - b,
        a * b,
        (a - rest) // b,
        rest,
        twelfth,
        a << by,
        a >> by,
        np.minimum(a, b),
        ~a ^ (a > b),
    )
    assert np.array_equal(out.numpy(), expected)


@triton.jit
def floats(x, y, out, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    a, b = tl.load(x + i), tl.load(y + i)
    results = a + b, a - b, a * b, tl.where(a < b, a, tl.abs(b)), tl.where(a != a, b, a)
    for n in tl.static_range(len(results)):
        tl.store(out + n * N * tl.num_programs(0) + i, results[n])


def _any_bits(dtype, length, seed=0):
    return torch.frombuffer(
        bytearray(np.random.default_rng(seed).bytes(length * dtype.itemsize)), dtype=dtype
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_floats(dtype):
    a, b, out = _any_bits(dtype, 1 << 15), _any_bits(dtype, 1 << 15, 1), torch.zeros(5, 1 << 15, dtype=dtype)
    start(floats, 64, a, b, out, 512)
    same(out, torch.stack([a + b, a - b, a * b, torch.where(a < b, a, b.abs()), torch.where(a != a, b, a)]))


@triton.jit
def convert(x, out, n, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i, tl.load(x + i, i < n).to(out.dtype.element_ty), i < n)


@pytest.mark.parametrize(
    ("source", "to"),
    [
        *((torch.float32, half) for half in (torch.float16, torch.bfloat16)),
        *((each, torch.float32) for each in (torch.float16, torch.bfloat16, torch.float64, torch.int64)),
        (torch.uint64, torch.float64),
        (torch.int32, torch.float16),
        (torch.int8, torch.int64),
        (torch.int64, torch.int16),
    ],
)
def test_conversions(source, to):
    x, out = _any_bits(source, 50001), torch.zeros(50001, dtype=to)
    start(convert, 98, x, out, len(x), 512)
    assert torch.equal(out.double().nan_to_num(7), x.to(to).double().nan_to_num(7))


@triton.jit
def functions(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, tl.exp(tl.load(x + i)))
    tl.store(out + N + i, tl.log(tl.abs(tl.load(x + i))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions(dtype):
    x, out = torch.linspace(-9, 9, 256, dtype=dtype), torch.zeros(2, 256, dtype=dtype)
    start(functions, 1, x, out, 256)
    torch.testing.assert_close(
        out, torch.stack([x.exp(), x.abs().log()]), rtol=8 * torch.finfo(dtype).eps, atol=0
    )


@triton.jit
def layouts(x, turned, sums, scans, M: tl.constexpr, N: tl.constexpr):
    i, j = tl.arange(0, M), tl.arange(0, N)
    tile = tl.load(x + i[:, None] * N + j[None, :])
    tl.store(turned + j[:, None] * M + i[None, :], tl.trans(tile))
    tl.store(sums + j, tl.sum(tile, 0))
    tl.store(scans + i[:, None] * N + j[None, :], tl.cumsum(tile, 1))


def _check_layouts(kernel, dtype, m, n, warps):
    x = torch.randint(-50, 50, (m, n), dtype=dtype, generator=torch.Generator().manual_seed(0))
    turned, sums, scans = torch.zeros(n, m, dtype=dtype), torch.zeros(n, dtype=dtype), torch.zeros_like(x)
    start(kernel, 1, x, turned, sums, scans, m, n, num_warps=warps)
    same((turned, sums, scans), (x.T, x.sum(0, dtype=dtype), x.cumsum(1, dtype=dtype)))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize(("m", "n", "warps"), [(32, 64, 4), (16, 16, 1), (4, 512, 8)])
def test_shuffles_and_shared_memory(dtype, m, n, warps):
    _check_layouts(layouts, dtype, m, n, warps)


@triton.jit
def diverge(x, out, bins, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    value = tl.load(x + i)
    # Each lane goes round a loop its own number of times, and then all meet again.
    total = tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 n; mov.b32 n, $1; mov.b32 $0, 0;\nAGAIN:\n"
        "add.s32 $0, $0, n; sub.s32 n, n, 1; setp.le.s32 p, n, 0; @!p bra AGAIN; }",
        "=&r,r", [value], tl.int32, True, 1,
    )  # fmt: skip
    peers = tl.inline_asm_elementwise("match.any.sync.b32 $0, $1, -1;", "=r,r", [value], tl.int32, False, 1)
    odd = tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }",
        "=r,r", [value & 1], tl.int32, False, 1,
    )  # fmt: skip
    tl.store(out + 4 * i, total)
    tl.store(out + 4 * i + 1, peers)
    tl.store(out + 4 * i + 2, odd)
    tl.store(out + 4 * i + 3, tl.atomic_add(bins + value, 1, sem="relaxed"))


def test_divergence_votes_atomics_and_schedules():
    x, tickets = torch.randint(1, 9, (256,), dtype=torch.int32), set()
    for seed in 0, 1, 2, 0:
        device.reseed(seed)
        out, bins = torch.zeros(256, 4, dtype=torch.int32), torch.zeros(9, dtype=torch.int32)
        start(diverge, 2, x, out, bins, 128)
        warps = x.view(8, 1, 32)
        same(out[:, 0], x * (x + 1) // 2)
        same(out[:, 1], ((warps == x.view(8, 32, 1)).long() << torch.arange(32)).sum(2).flatten().int())
        same(out[:, 2], ((warps & 1).long() << torch.arange(32)).sum(2).expand(8, 32).flatten().int())
        same(bins, x.bincount().int())
        assert sorted(out[x == 3, 3].tolist()) == list(range(bins[3]))
        tickets.add(tuple(out[:, 3].tolist()))
    assert len(tickets) == 3


@triton.jit
def reverse(x, scratch, BARRIER: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(scratch + i, tl.load(x + i))
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + i, tl.load(scratch + N - 1 - i))


def test_a_missing_barrier_in_global_memory():
    x = torch.arange(128)
    start(reverse, 1, x, torch.zeros_like(x), True, 128)
    same(x, torch.arange(128).flip(0))
    with pytest.raises(Fault, match="race at"):
        start(reverse, 1, x, torch.zeros_like(x), False, 128)
    with pytest.raises(Fault, match="race within a warp"):
        start(reverse, 1, x, torch.zeros_like(x), False, 32, num_warps=1)
    with pytest.raises(Fault, match="race at"):  # a barrier does not order two blocks
        start(reverse, 2, x, torch.zeros_like(x), True, 128)


def test_a_missing_barrier_in_shared_memory(monkeypatch):
    monkeypatch.setattr(device, "edit", lambda text: re.sub(r"bar\.sync\s+0;", "", text, count=1))
    with pytest.raises(Fault, match=r"race at .*shared"):
        _check_layouts(triton.jit(layouts.fn), torch.int32, 32, 64, 4)


def test_stray_accesses():
    x = torch.zeros(101)
    with pytest.raises(Fault, match=r"out of bounds .*ld.global"):
        start(convert, 1, x[:100], torch.zeros(101), 101, 128)
    with pytest.raises(Fault, match=r"out of bounds .*st.global"):  # between the elements of a view
        start(convert, 1, x, torch.zeros(202)[::2], 101, 128)
    with pytest.raises(Fault, match=r"out of bounds .*st.global"):
        start(convert, 1, x, torch.zeros(101), 101, 128, readonly=[1])


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        (r"(ld\.global\.v4.*)\+ 0", r"\1+ 4", Fault, "misaligned"),
        (r"(mov\.b32\s+%r\d+), global_smem", r"\1, 9000", Fault, "out of bounds .*shared"),
        (r"bar\.sync\s+0;", ".reg .pred p; setp.lt.u32 p, %tid.x, 40; @p bar.sync 0;", Fault, "divergent"),
        (r"ret;", "trap;", Trap, "assertion"),
        (r"ret;", "pmevent 1;", NotImplementedError, "pmevent"),
        (r"add\.s32", "add.sat.s32", NotImplementedError, "add.sat"),
        (r"%tid\.x", "%smid", NotImplementedError, "smid"),
    ],
)
def test_planted_faults(monkeypatch, old, new, error, message):
    monkeypatch.setattr(device, "edit", lambda text: re.sub(old, new, text, count=1))
    with pytest.raises(error, match=message):
        _check_layouts(triton.jit(layouts.fn), torch.int32, 32, 64, 4)
    device.traps.clear()


def test_an_endless_loop():
    program = Program(".entry spin()\n.reqntid 32\n{\nAGAIN:\nbra AGAIN;\n}\n")
    assert execute(program, 1, [], 0, [], 0, most_steps=10000)[0].kind == ENDLESS
