"""Makes Triton's interpreter stricter, and closer to a GPU.

It checks every address, starts each workspace dirty, runs programs last to first, and executes inline PTX.
"""

import re
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime import interpreter

from keyfold.backends.triton.runtime import launcher
from keyfold.backends.triton.runtime.recipe import Buffer, Slot
from keyfold.prepared.calls import forget

BUILDER = interpreter.interpreter_builder
TRITONS_OWN = 1024 + 48  # where tables start: after reserved memory and the compiler's share
WORD = 0xFFFFFFFF


class Machine:
    def __init__(self):
        self.arrays, self.spans, self.shared, self.ran = (), [], bytearray(), set()
        self.runs = self.shared_bytes = 0

    def start(self, step, addresses):
        """Allow what the arguments point to: a whole array of the caller's, or one part of the workspace."""
        self.spans = []
        for buffer in (leaf for _, leaf in launcher.leaves(step.args) if type(leaf) is Buffer):
            start, size = addresses[buffer.slot] + buffer.offset, buffer.length * buffer.dtype.itemsize
            if buffer.slot == Slot.FLAG:
                size = 4
            elif buffer.slot != Slot.WORKSPACE:
                array = self.arrays[buffer.slot - Slot.OUT]
                last = sum(
                    (length - 1) * step for length, step in zip(array.shape, array.stride(), strict=True)
                )
                size = (last + 1) * array.itemsize if array.numel() else 0
            self.spans.append((start, start + size))
        self.shared_bytes = step.shared_bytes
        self.ran.add(step.kernel.__name__)

    def check(self, pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        size = pointers.get_element_ty().primitive_bitwidth // 8
        inside = np.zeros(used.shape, bool)
        for low, high in self.spans:
            inside |= (used >= low) & (used + np.uint64(size) <= high)
        assert inside.all(), "an access outside the arrays"

    def inline_asm(self, text, constraints, operands, types, is_pure, pack):
        shape = operands[0].data.shape if operands else (1,)
        registers = {f"${n + 1}": each.data.ravel().astype(np.uint64) for n, each in enumerate(operands)}
        registers |= {"$0": 0, "%laneid": np.arange(np.prod(shape), dtype=np.uint64) % 32}
        registers |= {"global_smem": 1024, "%dynamic_smem_size": len(self.shared) - 1024}
        for line in text.strip("{ }").split(";"):
            if line.strip() and not line.strip().startswith(".reg"):
                self._execute(registers, line.strip())
        dtype = types[0].scalar
        result = np.broadcast_to(np.asarray(registers["$0"], np.uint64), np.prod(shape)).reshape(shape)
        handle = interpreter.TensorHandle(result.astype(interpreter._get_np_dtype(dtype)), dtype)
        return SimpleNamespace(get_result=lambda number: handle)

    def _execute(self, registers, line):
        guard, opcode, rest = re.fullmatch(r"(?:@(\w+) )?(\S+) (.*)", line).groups()
        names = re.findall(r"[^\s,{}]+", rest)
        ones = (1 << int(opcode[-2:])) - 1

        def read(name):
            parts = [
                registers[part] if part in registers else int(part) & WORD
                for part in name.strip("[]").split("+")
            ]
            return np.asarray(sum(parts), np.uint64) & np.uint64(ones)

        if ".shared" in opcode:
            return self._access(registers, opcode, names, read, registers[guard] if guard else True)
        if opcode == "mov.b64" and len(names) == 3:
            registers[names[0]], registers[names[1]] = read(names[2]) & WORD, read(names[2]) >> 32
            return
        result = {
            "mov": lambda x: x,
            "add": lambda x, y: x + y,
            "addc": lambda x, y: x + y + registers["carry"],
            "mad": lambda x, y, z: x * y + z,
            "setp": lambda x, y: x != y,
            "selp": lambda x, y, on: np.where(on, x, y),
        }[opcode.split(".")[0]](*map(read, names[1:]))
        if ".cc" in opcode:
            registers["carry"] = result >> 32
        registers[names[0]] = result & np.uint64(ones)

    def _access(self, registers, opcode, names, read, on):
        size, gives = int(opcode[-2:]) // 8, opcode.startswith(("ld", "atom"))
        old = read(names[0]) if gives else np.uint64(0)
        at, value, on, old = map(np.array, np.broadcast_arrays(read(names[gives]), read(names[-1]), on, old))
        words = np.frombuffer(self.shared, f"u{size}")
        for thread in np.flatnonzero(on):
            address, given = int(at[thread]), int(value[thread])
            assert address >= TRITONS_OWN and address % size == 0, "an access outside the tables"
            old[thread] = word = int(words[address // size])
            if not opcode.startswith("ld"):
                new = word + given if ".add" in opcode else max(word, given) if ".max" in opcode else given
                words[address // size] = new % (1 << 8 * size)
        if gives:
            registers[names[0]] = old


@contextmanager
def simulated():
    machine, run, start, empty = Machine(), launcher._start, launcher.launch, torch.empty
    load, store, update = BUILDER.create_masked_load, BUILDER.create_masked_store, BUILDER.create_atomic_rmw

    def checked_run(*args):
        (machine.arrays,), machine.runs = args[-1], machine.runs + 1
        with patch.object(torch, "empty", lambda *args, **options: empty(*args, **options).fill_(0xA5)):
            run(*args)

    def checked_start(step, numbers, addresses, variant):
        machine.start(launcher.bound(step, numbers), addresses)
        start(step, numbers, addresses, variant)

    def next_program(x, y, z):
        BUILDER.grid_idx = BUILDER.grid_dim[0] - 1 - x, y, z
        machine.shared = bytearray(b"\xa5" * (TRITONS_OWN + machine.shared_bytes))

    def checked_load(pointers, mask, other, *rest):
        machine.check(pointers, mask)
        if other is None:  # a GPU promises nothing for what is masked
            dtype = pointers.get_element_ty()
            junk = np.full(pointers.data.shape, 91, interpreter._get_np_dtype(dtype))
            other = interpreter.TensorHandle(junk, dtype)
        return load(pointers, mask, other, *rest)

    def checked_store(pointers, value, mask, *rest):
        machine.check(pointers, mask)
        return store(pointers, value, mask, *rest)

    def checked_update(operation, pointers, value, mask, *rest):
        machine.check(pointers, mask)
        return update(operation, pointers, value, mask, *rest)

    with ExitStack() as stack:
        forget()
        stack.callback(forget)
        for owner, name, replacement in (
            (launcher, "_start", checked_run),
            (launcher, "launch", checked_start),
            (BUILDER, "set_grid_idx", next_program),
            (BUILDER, "create_masked_load", checked_load),
            (BUILDER, "create_masked_store", checked_store),
            (BUILDER, "create_atomic_rmw", checked_update),
            (BUILDER, "create_inline_asm", machine.inline_asm),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        yield machine
