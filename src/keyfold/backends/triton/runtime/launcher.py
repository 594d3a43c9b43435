"""Compiles the kernels of a recipe, and runs it through Triton's launcher or its interpreter."""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from subprocess import CalledProcessError
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime import interpreter

from keyfold.arrays import tensors
from keyfold.backends import Unavailable
from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.jit import INTERPRETING, element_type
from keyfold.backends.triton.nvidia.binary import check_tables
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
from keyfold.core.dtypes import DType
from keyfold.core.errors import BadData
from keyfold.core.spec import Buffers, Spec
from keyfold.groups import Groups
from keyfold.prepared.symbols import Symbol, present

Integers = Sequence[int]
Runner = Callable[[Integers, Integers], None]  # takes a step's numbers, and the address of each slot
_NAMED = [slot.name.lower() for slot in Slot if Slot.FLAG < slot < Slot.INDEX]
_UNKNOWN = 1 << 60


def run(recipe: Recipe, chip: Chip, spec: Spec, buffers: Sequence[Buffers]) -> None:
    """Run the steps on each set of buffers. Its numbers are data, so that it serves other lengths."""
    numbers = tuple(map(numbers_of, recipe.steps))
    plain = replace(recipe, steps=[fixed(step) for step in recipe.steps])
    arrays = tuple(map(arrays_of, buffers))
    args = plain, chip, spec.device, recipe.workspace, numbers, arrays, buffers[0].groups, spec.in_place
    buffers[0].lib.step(_start, *args, writes=spec.in_place)


def arrays_of(buffers: Buffers) -> tuple[Any, ...]:
    """From `Slot.OUT` on."""
    return *(getattr(buffers, name) for name in _NAMED), *buffers.indices


def longest_run(groups: Groups | None) -> int:
    """At most."""
    return _UNKNOWN if groups is None else groups._derived.get("longest run", _UNKNOWN)


def _start(
    recipe: Recipe,
    chip: Chip,
    device: torch.device,
    workspace: int,
    numbers: Sequence[Integers],
    sets: Any,
    groups: Groups | None,
    in_place: bool,
) -> None:
    """On the current stream of `device`."""
    if device.type != "cpu" and device.index != torch.accelerator.current_device_index():
        with torch.accelerator.device_index(device.index):
            return _start(recipe, chip, device, workspace, numbers, sets, groups, in_place)
    if chip.admit:
        chip.admit([array for arrays in sets for array in arrays if array is not None])
    flag = torch.zeros(1, dtype=torch.int32, device=device) if recipe.checked_after else None
    passes, own, longest = [], dict(zip(recipe.steps, numbers, strict=True)), longest_run(groups)
    for arrays in sets:
        slots = allocate(workspace, device) if workspace else None, flag, *arrays
        addresses = [0 if array is None else array.data_ptr() for array in slots]
        passes.append((slots, addresses, (device.index, not functools.reduce(operator.or_, addresses) & 15)))

    def take(steps: Sequence[Launch | LibraryCall]) -> None:
        for (slots, addresses, variant), step in itertools.product(passes, steps):
            if isinstance(step, LibraryCall):
                call(step, own[step], slots)
            elif step.least_run <= longest:
                launch(step, own[step], addresses, variant)

    checking, preparing, writing = recipe.stages(in_place)
    take(checking + preparing)
    if flag is not None:
        _wait(flag)
    for step, (_, _, variant) in itertools.product(writing, passes):
        if isinstance(step, Launch) and variant not in step.runners:  # before any has written
            _runner(step, variant)
    take(writing)


def _wait(flag: torch.Tensor) -> None:
    if flag.item():
        raise BadData


def allocate(workspace: int, device: torch.device) -> torch.Tensor:
    """The allocator hands a freed workspace only to later work on this stream, so nothing need keep it."""
    return torch.empty(size=(workspace,), dtype=torch.uint8, device=device)


def numbers_of(step: Launch | LibraryCall) -> tuple[int, ...]:
    """Its programs and shared bytes, and then all in its arguments that the compiler does not see."""
    numbers = [step.programs, step.shared_bytes] if isinstance(step, Launch) else []
    for _, leaf in leaves(step.args):
        if type(leaf) is Buffer:
            numbers += leaf.offset, leaf.length
        elif type(leaf) in (int, Symbol, Multiple):
            numbers.append(_value(leaf))
    return tuple(numbers)


def bound(step: Any, numbers: Integers) -> Any:
    """The step with other `numbers_of`."""
    following = iter(numbers).__next__
    if isinstance(step, Launch):
        step = replace(step, programs=following(), shared_bytes=following())

    def filled(leaf: Any) -> Any:
        if type(leaf) is Buffer:
            return Buffer(leaf.slot, leaf.dtype, following(), following())
        if type(leaf) is Multiple:
            return Multiple(following(), leaf.of)
        return following() if type(leaf) in (int, Symbol) else leaf

    return replace(step, args=_map(filled, step.args))


def fixed(step: Any) -> Any:
    """The step in plain integers. Those that the compiler sees are pinned."""

    def pinned(leaf: Any) -> Any:
        if type(leaf) is tl.constexpr:
            return tl.constexpr(pinned(leaf.value))
        if is_dataclass(leaf) and type(leaf) is not DType:
            return type(leaf)(*(pinned(getattr(leaf, each.name)) for each in fields(leaf)))  # type: ignore[misc]
        return int(leaf) if type(leaf) is Symbol else leaf

    step = bound(step, [present(each) for each in numbers_of(step)])
    step.args = _map(pinned, step.args)
    return step


def call(step: LibraryCall, numbers: Integers, slots: Sequence[Any]) -> None:
    """Each of its arguments is a `Buffer` or an integer."""
    following, args = iter(numbers).__next__, []
    for arg in step.args:
        if type(arg) is not Buffer:
            args.append(following())
            continue
        array, offset, length = slots[arg.slot], following(), following()
        if arg.slot == Slot.WORKSPACE:
            start = offset // arg.dtype.itemsize
            array = array.view(tensors.NATIVE[arg.dtype]).as_strided((length,), (1,), start)
        args.append(array)
    step.function(*args)


def launch(step: Launch, numbers: Integers, addresses: Integers, variant: tuple[int | None, bool]) -> None:
    """Start one kernel. `variant` is the device's number, and whether all addresses are multiples of 16."""
    (step.runners.get(variant) or _runner(step, variant))(numbers, addresses)


def _runner(step: Launch, variant: tuple[int | None, bool]) -> Runner:
    return step.runners.setdefault(variant, _interpreted(step) if INTERPRETING else _compiled(step, *variant))


def _map(function: Callable[[Any], Any], arg: Any) -> Any:
    if not isinstance(arg, tuple):
        return function(arg)
    items = [_map(function, item) for item in arg]
    return arg._make(items) if hasattr(arg, "_make") else tuple(items)


def leaves(arg: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(arg, tuple):
        nests = path and any(isinstance(item, tuple) for item in arg)
        assert not nests or (
            not isinstance(arg[-1], tuple | Buffer | Multiple) and type(arg[-1]) not in (int, Symbol)
        )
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
        "disable_fma": True,  # Triton-Ascend reads this instead, but only for pure SIMT code
        "debug": step.asserts,
        "sanitize_overflow": False,
        # Given no limit, NVIDIA's assembler picks a low one of its own, and spills. Others ignore this.
        "maxnreg": step.registers or min(2048 // step.warps, 255),
    }


_binaries: dict[Any, Any] = {}


def loaded(step: Launch, device: int | None, aligned: bool, load: Callable[[Any], Any]) -> Any:
    """What `load` makes of the step's compiled kernel, once for each device."""
    specialised = specialise(step, aligned)
    key = device, specialised, step.warps, step.registers, step.shared_bytes > 0
    if key not in _binaries:
        try:
            binary = triton.compile(source(*specialised), options=options(step))
            if step.shared_bytes:
                check_tables(binary)
            # Two threads that get here must both use the one that stays: a dropped binary unloads its code.
            _binaries.setdefault(key, load(binary))
        except (OSError, CalledProcessError, RuntimeError) as error:  # as where its cache cannot be written
            if isinstance(error, RuntimeError) and "C compiler" not in str(error):
                raise
            raise Unavailable(f"Triton cannot compile here: {error}") from error
    return _binaries[key]


def _with_handles(binary: Any) -> Any:
    binary._init_handles()  # Triton 3.6 builds a launcher in C here
    return binary


def _compiled(step: Launch, device: int | None, aligned: bool) -> Runner:
    binary = loaded(step, device, aligned, _with_handles)
    start, function, metadata = binary.run, binary.function, binary.packed_metadata
    current_stream = triton.runtime.driver.active.get_current_stream
    bind = _binder(step.args)
    return lambda numbers, addresses: start(
        numbers[0],
        1,
        1,
        current_stream(device),
        function,
        metadata,
        None,
        None,
        None,
        *bind(numbers, addresses),
    )


def _binder(args: tuple[Any, ...]) -> Callable[[Integers, Integers], tuple[Any, ...]]:
    """A function from numbers and addresses to `args` as the launcher takes them.

    It is one generated expression, because walking the tuples on each call would cost more than the launch.
    """

    def text(arg: Any) -> str:
        if isinstance(arg, tuple):
            return f"({''.join(text(item) + ', ' for item in arg)})"
        if type(arg) is Buffer:
            offset, _ = next(counter), next(counter)
            return f"addresses[{arg.slot:d}]" + f" + numbers[{offset}]" * (arg.slot == Slot.WORKSPACE)
        return f"numbers[{next(counter)}]" if type(arg) in (int, Multiple) else "None"

    counter = itertools.count(2)
    return _expression(text(args))


@functools.cache
def _expression(text: str) -> Callable[..., tuple[Any, ...]]:
    return eval(f"lambda numbers, addresses: {text}")


_interpreter_lock = threading.Lock()  # the interpreter keeps its state in globals
forks.locks.append(_interpreter_lock)


def _interpreted(step: Launch) -> Runner:
    def scalar(value: int, native: type, dtype: tl.dtype) -> tl.tensor:
        return tl.tensor(interpreter.TensorHandle(np.array([value], native), dtype), dtype)

    def convert(addresses: Integers, leaf: Any) -> Any:
        if type(leaf) is Buffer:
            pointer = tl.pointer_type(element_type(leaf.dtype))
            return scalar(addresses[leaf.slot] + leaf.offset, np.uint64, pointer)
        if type(leaf) in (int, Multiple, Constant):
            return scalar(_value(leaf), np.int64, tl.int64)
        return tl.constexpr(leaf) if type(leaf) is bool else leaf

    def interpret(numbers: Integers, addresses: Integers) -> None:
        args = _map(functools.partial(convert, addresses), bound(step, numbers).args)
        with _interpreter_lock, np.errstate(all="ignore"):
            step.kernel[(numbers[0],)](*args)

    return interpret
