"""Runs a recipe through CUDA's driver. A prepared call then launches its kernels from machine code."""

import ctypes
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.records import words_of
from keyfold.backends.cpu.kernels.cuda_queue import Queue, submit
from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.nvidia import flags
from keyfold.backends.triton.runtime import launcher
from keyfold.backends.triton.runtime.recipe import Buffer, Clear, Launch, LibraryCall, Multiple, Recipe, Slot
from keyfold.core.spec import Buffers, Spec
from keyfold.prepared.recording import DIRECT, effects
from keyfold.prepared.symbols import Symbol, Unrecordable, ceil_div

Command = tuple[int, ...]
_Unary = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_Ternary = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3)
_MOST_DYNAMIC_SHARED = 8  # the attribute's number
_MOST_RECORDED = 40  # steps; a tape would run out of room half-way through many more
_SCRATCH = 0, 0  # Triton gives each kernel two more pointers, which none of keyfold's uses


class _Arrays(NamedTuple):
    """Those of one pass through the steps, by `Slot`."""

    slots: tuple[Any, ...]
    addresses: list[int]


class _Call(NamedTuple):
    """The arguments of `launcher.call`, for a step that only PyTorch can take."""

    step: LibraryCall
    numbers: Sequence[int]
    slots: tuple[Any, ...]


def serves(chip: Chip, device: torch.device) -> bool:
    return chip.has_cuda and device.type == "cuda"


def run(recipe: Recipe, chip: Chip, spec: Spec, buffers: Sequence[Buffers]) -> None:
    """As `launcher.run`. All is compiled, allocated and compared before a flag is taken."""
    lib, device, groups = buffers[0].lib, spec.device, buffers[0].groups
    if effects.get() is not DIRECT and len(recipe.steps) * len(buffers) > _MOST_RECORDED:
        raise Unrecordable
    skips = groups is not None and any(isinstance(each, Launch) and each.least_run for each in recipe.steps)
    longest_run = lib.step(launcher.longest_run, groups) if skips else None
    passes = []
    for each in buffers:
        memory = lib.step(launcher.allocate, recipe.workspace, device) if recipe.workspace else None
        slots = memory, None, *launcher.arrays_of(each)
        arrays = _Arrays(slots, [0 if array is None else lib.address(array) for array in slots])
        aligned = not functools.reduce(operator.or_, arrays.addresses) & 15
        kernels = {
            step: _loaded(launcher.fixed(step), device.index, aligned)
            for step in recipe.steps
            if isinstance(step, Launch) and (longest_run is None or step.least_run <= longest_run)
        }
        passes.append((arrays, kernels))
    stream, flag, event = lib.step(_begin, device, bool(recipe.checked_after))

    def commands(steps: Sequence[Launch | LibraryCall]) -> list[Command | _Call]:
        found: list[Command | _Call] = []
        for (arrays, kernels), step in itertools.product(passes, steps):
            arrays.addresses[Slot.FLAG] = flag
            if step in kernels:
                found.append(_launch(step, kernels[step], arrays.addresses))
            elif isinstance(step, Clear):
                start, length = _address(step.args[0], arrays.addresses), step.args[0].nbytes
                found.append(_command("cuMemsetD8Async", start, 0, length, stream))
            elif isinstance(step, LibraryCall):
                found.append(_Call(launcher.fixed(step), launcher.numbers_of(step), arrays.slots))
        return found

    checking, preparing, writing = map(commands, recipe.stages(spec.in_place))
    if recipe.checked_after:  # the wait ends with the check, while the kernels behind it keep the device busy
        checking.append(_command("cuEventRecord", event, stream, 0, 0))
        preparing.append(_command("cuEventSynchronize", event, 0, 0, 0))
    _issue(lib, device, stream, checking + preparing, False)
    if recipe.checked_after:
        lib.step(flags.read, device, flag, event)
    _issue(lib, device, stream, writing, spec.in_place)


def _begin(device: torch.device, waits: bool) -> tuple[int, int, int]:
    return _current_stream()(device.index), *(flags.take(device) if waits else (0, 0))


def _issue(lib: Any, device: torch.device, stream: int, commands: list[Any], writes: bool) -> None:
    for kind, alike in itertools.groupby(commands, type):
        if kind is _Call:
            for arguments in alike:
                lib.step(launcher.call, *arguments, writes=writes)
            continue
        batch = list(alike)
        functions = map(_function, ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernel"))
        queue = Queue(0, *functions, _context(device.index), stream, len(batch))  # type: ignore[call-arg]
        _owner, address = effects.get().words([*words_of(queue), *itertools.chain(*batch)])
        effects.get().call(compiled(submit), address, writes)
        lib.step(_raise_failure, address, writes=writes)


def _raise_failure(queue: int) -> None:
    _check(ctypes.c_int64.from_address(queue).value)


def _command(name: str, *words: int) -> Command:
    return _function(name), len(words), *words


def _launch(step: Launch, kernel: "_Kernel", addresses: Sequence[int]) -> Command:
    parameters = [
        _address(leaf, addresses) if type(leaf) is Buffer else leaf.value if type(leaf) is Multiple else leaf
        for _, leaf in launcher.leaves(step.args)
        if type(leaf) in (Buffer, Multiple, int, Symbol)
    ]
    function, threads, shared_bytes = kernel
    shared_bytes += step.shared_bytes
    return _command("cuLaunchKernel", function, step.programs, threads, shared_bytes, *parameters, *_SCRATCH)


def _address(buffer: Buffer, addresses: Sequence[int]) -> int:
    return addresses[buffer.slot] + buffer.offset


class _Kernel(NamedTuple):
    function: int
    threads: int
    shared_bytes: int  # of the compiler's own


def _loaded(step: Launch, device: int, aligned: bool) -> _Kernel:
    def load(binary: Any) -> _Kernel:
        facts, utils = binary.metadata, triton.runtime.driver.active.utils
        assert not facts.global_scratch_size and not facts.profile_scratch_size
        function = utils.load_binary(binary.name, binary.kernel, facts.shared, device)[1]
        if step.shared_bytes:  # so that each launch may ask for what its table takes
            most = utils.get_device_properties(device)["max_shared_mem"]
            _check(_Ternary(_function("cuFuncSetAttribute"))(function, _MOST_DYNAMIC_SHARED, most))
        return _Kernel(function, 32 * facts.num_warps, ceil_div(facts.shared, 16) * 16)

    # Triton compiles for PyTorch's current device, and loads into the current context.
    with torch.accelerator.device_index(device):
        _check(_Unary(_function("cuCtxPushCurrent_v2"))(_context(device)))
        try:
            return launcher.loaded(step, device, aligned, load)
        finally:
            _Unary(_function("cuCtxPopCurrent_v2"))(ctypes.byref(ctypes.c_void_p()))


@functools.cache
def _cuda() -> Any:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _function(name: str) -> int:
    return ctypes.cast(getattr(_cuda(), name), ctypes.c_void_p).value or 0


@functools.cache
def _current_stream() -> Any:
    return triton.runtime.driver.active.get_current_stream


@functools.cache
def _context(device: int) -> int:
    """The one that PyTorch uses. A thread may have none, or that of another device."""
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_cuda().cuDeviceGet(ctypes.byref(handle), device))
    _check(_cuda().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
    return context.value or 0


def _check(code: int) -> None:
    if code:
        text = ctypes.c_char_p()
        _cuda().cuGetErrorString(code, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {code}: {(text.value or b'unknown').decode()}")
