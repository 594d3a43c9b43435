"""Stands in for CUDA's driver, as functions that machine code can call.

A launch must be one that its recipe describes, and may then touch only the arrays that its step names.
"""

import ctypes
import threading
from dataclasses import replace

import torch

from keyfold.backends.triton.nvidia import driver, flags
from keyfold.backends.triton.runtime import launcher
from keyfold.backends.triton.runtime.recipe import Buffer, Launch, Multiple, Slot
from ptx import placement
from ptx.memory import Array

_CONTEXT, _FAILED = 77, 719
_FUNCTIONS = {}


class _Call(threading.local):
    """What this thread's latest call has said and done."""

    steps, passes, workspaces, flag, error = (), (), (), 0, None
    depth = 0  # of pushed contexts
    log = None  # a list, for a test that wants the names of the functions that are called


call = _Call()


def describe(tensor, writable=True):
    strides = tuple(step * tensor.itemsize for step in tensor.stride())
    return Array(tensor.data_ptr(), tuple(tensor.shape), strides, tensor.itemsize, writable)


def _exported(count):
    def export(function):
        def guarded(*words):
            try:
                if call.log is not None:
                    call.log.append(function.__name__)
                assert call.depth or function is cuCtxPushCurrent_v2, "no context"
                function(*words)
            except BaseException as error:  # it cannot pass through machine code
                call.error = error
                return _FAILED
            return 0

        _FUNCTIONS[function.__name__] = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * count)(guarded)
        return function

    return export


@_exported(1)
def cuCtxPushCurrent_v2(context):
    assert context == _CONTEXT
    call.depth += 1


@_exported(1)
def cuCtxPopCurrent_v2(_):
    call.depth -= 1


@_exported(3)
def cuFuncSetAttribute(function, attribute, value):
    from ptx.device import MOST_SHARED, device

    assert attribute == 8 and value <= MOST_SHARED
    device.kernels[function].shared = value


@_exported(2)
def cuEventRecord(event, stream):
    assert event == call.flag


@_exported(1)
def cuEventSynchronize(event):
    placement.on_wait("flag")


@_exported(4)
def cuMemsetD8Async(address, value, length, stream):
    held = [*call.workspaces, *(each for arrays in call.passes for each in arrays if each is not None)]
    assert any(0 <= address - each.data_ptr() <= each.nbytes - length for each in held), "out of bounds"
    ctypes.memset(address, value, length)


@_exported(11)
def cuLaunchKernel(function, x, y, z, threads, rows, layers, shared, stream, pointers, extra):
    from ptx.device import device

    key, start, other_key, size, end = (ctypes.c_int64 * 5).from_address(extra)
    assert (key, other_key, end, pointers) == (1, 2, 0, 0)
    assert [each & 0xFFFFFFFF for each in (y, z, rows, layers)] == [1] * 4
    parameters = list((ctypes.c_int64 * (ctypes.c_int64.from_address(size).value // 8)).from_address(start))
    for step, arrays, addresses in _launches():
        if [step.programs, *_parameters(step, addresses), 0, 0] == [x, *parameters] and (
            device.kernels[function].name == step.kernel.__name__
        ):
            assert shared >= step.shared_bytes
            device.arrays, device.table_bytes = list(_allowed(step, addresses, arrays)), step.shared_bytes
            return device.launch(device.kernels[function], x, threads, shared, parameters)
    raise AssertionError("no step has these parameters")


def _launches():
    for number, arrays in enumerate(call.passes):
        workspace = call.workspaces[number].data_ptr() if call.workspaces else 0
        addresses = [workspace, call.flag, *(0 if each is None else each.data_ptr() for each in arrays)]
        yield from ((step, arrays, addresses) for step in call.steps)


def _parameters(step, addresses):
    for _, leaf in launcher.leaves(step.args):
        if type(leaf) is Buffer:
            yield addresses[leaf.slot] + leaf.offset
        elif type(leaf) in (int, Multiple):
            yield getattr(leaf, "value", leaf)


def _allowed(step, addresses, arrays):
    """What the arguments point to: the elements of an array, or one part of the workspace."""
    makes_groups = arrays[Slot.SRC - Slot.OUT] is None
    written = Slot.OUT, Slot.ARG, *(Slot.OFFSETS, Slot.ORDER) * makes_groups
    for buffer in {leaf for _, leaf in launcher.leaves(step.args) if type(leaf) is Buffer}:
        if buffer.slot >= Slot.OUT:
            yield describe(arrays[buffer.slot - Slot.OUT], buffer.slot in written)
        else:
            size, length = buffer.dtype.itemsize, 1 if buffer.slot == Slot.FLAG else buffer.length
            yield Array(addresses[buffer.slot] + buffer.offset, (length,), (size,), size, True)


def _announce(recipe, numbers, passes):
    placement.refuse_mixed(passes)
    steps = zip(recipe.steps, numbers, strict=True)
    call.steps = [launcher.bound(step, own) for step, own in steps if isinstance(step, Launch)]
    call.passes, call.workspaces = passes, []


def _check(code):
    if code:
        error, call.error = call.error, None
        raise error


def _new_flag(device):
    word = torch.zeros(1, dtype=torch.int32)
    return word, word.data_ptr(), word.data_ptr()


def replacements(allocate):
    """For `patch.object`. `allocate` makes a workspace."""
    run, take = driver.run, flags.take

    def announced_run(recipe, chip, spec, buffers):
        """The announcement is a step, so a prepared call makes it too."""
        numbers, passes = (
            tuple(map(launcher.numbers_of, recipe.steps)),
            tuple(map(launcher.arrays_of, buffers)),
        )
        plain = replace(recipe, steps=[launcher.fixed(step) for step in recipe.steps])
        buffers[0].lib.step(_announce, plain, numbers, passes)
        run(recipe, chip, spec, buffers)

    def noted_allocate(*args):
        call.workspaces.append(allocate(*args))
        return call.workspaces[-1]

    def noted_take(device):
        call.flag, event = take(device)
        return call.flag, event

    return (
        (driver, "run", announced_run),
        (driver, "serves", lambda chip, device: True),
        (driver, "_function", lambda name: ctypes.cast(_FUNCTIONS[name], ctypes.c_void_p).value),
        (driver, "_context", lambda device: _CONTEXT),
        (driver, "_check", _check),
        (launcher, "allocate", noted_allocate),
        (flags, "take", noted_take),
        (flags, "_new", _new_flag),
    )
