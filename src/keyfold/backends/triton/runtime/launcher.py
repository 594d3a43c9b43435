"""Runs a recipe. Every kernel is started by `launch`, from a compiled form that is kept with the step."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime import interpreter

from keyfold.arrays import Array, tensors
from keyfold.backends import writes
from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.jit import INTERPRETING, element_type
from keyfold.backends.triton.nvidia.binary import reserve_shared
from keyfold.backends.triton.runtime.flag import flag_for
from keyfold.backends.triton.runtime.recipe import (
    Buffer,
    Constant,
    Launch,
    LibraryCall,
    Multiple,
    Recipe,
    Slot,
)
from keyfold.core import forks

Addresses = Sequence[int]
Runner = Callable[[Addresses], None]


def run(recipe: Recipe, chip: Chip, device: torch.device, *arrays: Array) -> None:
    """Run the steps on the current stream of `device`. The arrays are those from `Slot.OUT` onwards."""
    if device.type != "cpu" and device.index != torch.accelerator.current_device_index():
        return _on(device, run, recipe, chip, device, *arrays)
    # The allocator hands a freed workspace only to later work on this stream, so nothing need keep it alive.
    workspace = torch.empty(recipe.workspace, dtype=torch.uint8, device=device) if recipe.workspace else None
    flag = flag_for(chip, device) if recipe.checked_after else None
    slots = (workspace, None if flag is None else flag.word, *arrays)
    addresses = [0 if array is None else array.data_ptr() for array in slots]
    variant = device.index, not any(address & 15 for address in addresses)

    def start(steps: Sequence[Launch | LibraryCall]) -> None:
        for step in steps:
            if isinstance(step, Launch):
                launch(step, addresses, variant)
            else:
                step.function(*(_tensor(arg, slots) if type(arg) is Buffer else arg for arg in step.args))

    early, is_postponed = recipe.writes_from, writes.postponed.get() is not None
    if early is None:
        early = 0 if is_postponed and flag is None else len(recipe.steps)
    if flag is None:
        start(recipe.steps[:early])
    else:
        # Whatever leaves the caller's arrays alone is queued behind the check, and runs during the wait.
        try:
            start(recipe.steps[: recipe.checked_after])
            flag.mark()
            start(recipe.steps[recipe.checked_after : early])
        except BaseException:
            flag.abandon()
            raise
        flag.wait()
    late = recipe.steps[early:]
    for step in late if is_postponed else late[1:]:  # none may fail to compile after another has written
        if isinstance(step, Launch):
            _runner(step, variant)
    if not is_postponed:
        return start(late)
    once = [late]
    writes.write([lambda: _on(device, start, once.pop() if once else ())])


def _on(device: torch.device, function: Callable[..., None], *args: Any) -> None:
    if device.type == "cpu":
        return function(*args)
    with torch.accelerator.device_index(device.index):
        function(*args)


def _tensor(buffer: Buffer, slots: Sequence[Any]) -> torch.Tensor:
    array = slots[buffer.slot]
    if buffer.slot != Slot.WORKSPACE:
        return array
    end = buffer.offset + buffer.length * buffer.dtype.itemsize
    return array[buffer.offset : end].view(tensors.NATIVE[buffer.dtype])


def launch(step: Launch, addresses: Addresses, variant: tuple[int | None, bool]) -> None:
    """Start one kernel. `variant` is the device's number, and whether all addresses are multiples of 16."""
    (step.runners.get(variant) or _runner(step, variant))(addresses)


def _runner(step: Launch, variant: tuple[int | None, bool]) -> Runner:
    if variant not in step.runners:
        step.runners[variant] = _interpreted(step) if INTERPRETING else _compiled(step, *variant)
    return step.runners[variant]


def _map(function: Callable[[Any], Any], arg: Any) -> Any:
    if not isinstance(arg, tuple):
        return function(arg)
    items = [_map(function, item) for item in arg]
    return arg._make(items) if hasattr(arg, "_make") else tuple(items)


def leaves(arg: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(arg, tuple):
        nests = path and any(isinstance(item, tuple) for item in arg)
        assert not nests or (not isinstance(arg[-1], tuple | Buffer | Multiple) and type(arg[-1]) is not int)
        for number, item in enumerate(arg):
            yield from leaves(item, (*path, number))
    else:
        yield path, arg


def _type_name(leaf: Any) -> str:
    if type(leaf) is Buffer:
        name = element_type(leaf.dtype).name
        return "*" + name.replace("uint", "u").replace("int", "i")
    return "i64" if type(leaf) in (int, Multiple) else "constexpr"


def _value(leaf: Any) -> Any:
    return leaf.value if type(leaf) in (Multiple, Constant) else leaf


def specialise(step: Launch, aligned: bool) -> tuple[Any, ...]:
    """All that the compiled code of a step depends on, as the arguments of `source`."""
    constants, divisors = [], []
    for path, leaf in leaves(step.args):
        if type(leaf) is Buffer:
            divisors.append((path, 16 if aligned or leaf.slot == Slot.WORKSPACE else 1))
        elif type(leaf) is Multiple:
            divisors.append((path, leaf.of))
        elif type(leaf) is not int:
            constants.append((path, _value(leaf)))
    return step.kernel, _map(_type_name, step.args), tuple(constants), tuple(divisors)


def source(kernel: Any, types: tuple[Any, ...], constants: Any, divisors: Any) -> ASTSource:
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors if divisor > 1}
    return ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), dict(constants), attributes)


def options(step: Launch) -> dict[str, Any]:
    # Whether a product and a sum fuse is the compiler's whim, and the bits must not follow it.
    return {
        "num_warps": step.warps,
        "enable_fp_fusion": False,
        "debug": step.asserts,
        "sanitize_overflow": False,
        # Given no limit, NVIDIA's assembler picks a low one of its own, and spills. Others ignore this.
        "maxnreg": step.registers or min(2048 // step.warps, 255),
    }


_binaries: dict[Any, Any] = {}


def _compiled(step: Launch, device: int | None, aligned: bool) -> Runner:
    specialised = specialise(step, aligned)
    key = device, specialised, step.warps, step.registers, step.shared_bytes
    binary = _binaries.get(key)
    if binary is None:
        binary = triton.compile(source(*specialised), options=options(step))
        if step.shared_bytes:
            reserve_shared(binary, step.shared_bytes)
        binary._init_handles()
        # Of two threads that get here, both must use the one that stays: a dropped binary unloads its code.
        binary = _binaries.setdefault(key, binary)
    start, function, metadata, programs = binary.run, binary.function, binary.packed_metadata, step.programs
    current_stream = triton.runtime.driver.active.get_current_stream
    bind = _binder(step.args)
    return lambda addresses: start(
        programs, 1, 1, current_stream(device), function, metadata, None, None, None, *bind(addresses)
    )


def _binder(args: tuple[Any, ...]) -> Callable[[Addresses], tuple[Any, ...]]:
    """A function from the arrays' addresses to `args` as the launcher takes them.

    It is one generated expression, because walking the tuples on each call would cost more than the launch.
    """

    def text(arg: Any) -> str:
        if isinstance(arg, tuple):
            return f"({''.join(text(item) + ', ' for item in arg)})"
        if type(arg) is Buffer:
            return f"addresses[{arg.slot:d}] + numbers[{next(counter)}]"
        return f"numbers[{next(counter)}]" if type(arg) in (int, Multiple) else "None"

    numbers = [
        leaf.offset if type(leaf) is Buffer else _value(leaf)
        for _, leaf in leaves(args)
        if type(leaf) in (Buffer, int, Multiple)
    ]
    counter = iter(range(len(numbers)))
    return functools.partial(_expression(text(args)), numbers)


@functools.cache
def _expression(text: str) -> Callable[..., tuple[Any, ...]]:
    return eval(f"lambda numbers, addresses: {text}")


_interpreter_lock = threading.Lock()  # the interpreter keeps its state in globals
forks.locks.append(_interpreter_lock)


def _interpreted(step: Launch) -> Runner:
    def scalar(value: int, native: type, dtype: tl.dtype) -> tl.tensor:
        return tl.tensor(interpreter.TensorHandle(np.array([value], native), dtype), dtype)

    def convert(addresses: Addresses, leaf: Any) -> Any:
        if type(leaf) is Buffer:
            pointer = tl.pointer_type(element_type(leaf.dtype))
            return scalar(addresses[leaf.slot] + leaf.offset, np.uint64, pointer)
        if type(leaf) in (int, Multiple, Constant):
            return scalar(_value(leaf), np.int64, tl.int64)
        return tl.constexpr(leaf) if type(leaf) is bool else leaf

    def interpret(addresses: Addresses) -> None:
        with _interpreter_lock, np.errstate(all="ignore"):
            step.kernel[(step.programs,)](*_map(functools.partial(convert, addresses), step.args))

    return interpret
