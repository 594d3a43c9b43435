"""Stands in for an H100: calls on CPU tensors are planned for one, compiled for sm_90, and executed here.

It replaces Triton's driver, and `ptx.cuda` replaces CUDA's, so keyfold's launcher runs as on a device.
"""

import os
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from keyfold.arrays import tensors
from keyfold.backends.triton.chip import H100
from keyfold.backends.triton.runtime import device as detection
from keyfold.backends.triton.runtime import launcher
from keyfold.core import settings
from ptx import cuda, placement
from ptx.executor import execute
from ptx.program import Program
from ptx.steps import DEADLOCK, KINDS, RACE, SAME_WRITE, TRAPPED

SEED = int(os.environ.get("PTX_SEED", 0))  # of the schedules and the junk
MOST_SHARED = 227 * 1024
_MOST_JUNK = 1 << 24  # bytes of one array


class Fault(AssertionError):
    """A kernel did what it must not."""


class Trap(RuntimeError):
    """A device-side assertion failed."""


class Device(threading.local):
    """A driver for Triton. `arrays` and `table_bytes` describe the next launch of this thread."""

    launches, variants, traps, kernels = Counter(), set(), [], {}  # of all threads

    def __init__(self):
        self.arrays, self.table_bytes, self.texts = [], 0, {}
        self.reseed(SEED)
        self.get_current_target = lambda: GPUTarget("cuda", 90, 32)
        self.get_current_device = self.get_current_stream = lambda device=None: 0
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": MOST_SHARED},
            load_binary=self._load,
            unload_module=lambda module: None,
        )

    def reseed(self, seed):
        self.rng = np.random.default_rng(seed)

    def edit(self, text):
        """For planting faults."""
        return text

    def note(self, compiled):
        """`_load` is given only the machine code."""
        assert not compiled.metadata.global_scratch_size and not compiled.metadata.profile_scratch_size
        self.texts[compiled.kernel] = compiled.asm["ptx"]
        self.variants.add(compiled.hash)
        return compiled

    def _load(self, name, code, shared, device):
        assert shared <= MOST_SHARED, "more shared memory than the card has"
        kernel = SimpleNamespace(
            name=name, text=self.edit(self.texts.get(code, "")), shared=shared, program=None
        )
        self.kernels[id(kernel)] = kernel
        return 1, id(kernel), 0, 0, 1024

    def launch(self, kernel, blocks, threads, shared, parameters):
        program = kernel.program = kernel.program or Program(kernel.text, fenced="shared.py")
        assert threads == program.threads
        assert shared <= max(kernel.shared, 48 * 1024), "more shared memory than it was loaded for"
        self.launches[program.name] += 1
        seed, fence = self.rng.integers(1 << 62), shared - self.table_bytes
        self._judge(program.name, execute(program, blocks, parameters, shared, self.arrays, seed, fence))

    def launcher_cls(self, source, metadata):
        """For kernels that a test launches through Triton."""
        text = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")).read_text()

        def start(x, y, z, stream, function, packed, launch_metadata, enter, leave, *args):
            self.kernels[function].text = self.edit(text)
            parameters = [*_flatten(tuple(source.signature.values()), args), 0, 0]  # two scratch pointers
            self.launch(self.kernels[function], x, 32 * packed[0], packed[2], parameters)

        return start

    def _judge(self, name, findings):
        """Unordered writes of one value are allowed, as when several blocks raise the flag."""
        faults = [
            f"{name}: {KINDS[each.kind]} at {each.place}"
            + f" and {each.other}" * (each.kind == DEADLOCK or each.kind >= RACE)
            + f"; address {each.address:#x}, block {each.block}, thread {each.thread}"
            for each in findings
            if each.kind not in (TRAPPED, SAME_WRITE)
        ]
        if faults:
            raise Fault("\n".join(faults))
        for each in findings:
            if each.kind == TRAPPED:
                self.trap(f"{name} at {each.place}")

    def trap(self, cause):
        self.traps.append(cause)
        raise Trap(f"device-side assertion: {cause}")

    def dirty(self, tensor):
        if type(tensor) is torch.Tensor and tensor.is_cpu and 0 < tensor.nbytes <= _MOST_JUNK:
            storage = tensor.untyped_storage()
            junk = torch.frombuffer(bytearray(self.rng.bytes(storage.nbytes())), dtype=torch.uint8)
            storage.copy_(junk.untyped_storage())
        return tensor


def _flatten(signature, args):
    """As Triton's CUDA launcher does."""
    for kind, arg in zip(signature, args, strict=True):
        if isinstance(kind, tuple):
            yield from _flatten(kind, arg)
        elif kind != "constexpr":
            value = arg.data_ptr() if isinstance(arg, torch.Tensor) else arg
            assert kind[0] in "*iu" and type(value) is int, (kind, value)
            assert kind != "i64" or -(1 << 63) <= value < 1 << 63, value
            yield value


device = Device()


def _is_here():
    return settings.current.get().backend == "triton"


@contextmanager
def installed():
    """Inside, CPU tensors that go to the Triton back end run here, and wait and assert as on a device."""
    compile = triton.compile
    may_wait, assert_async, device_type = tensors.may_wait, tensors.assert_async, tensors.device_type

    def may_wait_here(array, invalid):
        return may_wait(array, invalid) and (invalid == "raise" or not _is_here())

    def assert_here(condition, message):
        if _is_here() and may_wait(condition, "raise") and not condition:
            device.trap(message)
        assert_async(condition, message)

    def dirtied(make):
        def made(*args, **options):
            tensor = make(*args, **options)
            if _is_here() and not settings.current.get().explains:
                placement.place(device.dirty(tensor), True)
            return tensor

        return made

    triton.runtime.driver.set_active(device)  # for good: kernels unload themselves through it
    with ExitStack() as stack:
        for owner, name, replacement in (
            (detection, "_detect", lambda where: H100),
            (triton, "compile", lambda *args, **options: device.note(compile(*args, **options))),
            *cuda.replacements(dirtied(launcher.allocate)),
            (tensors, "empty", dirtied(tensors.empty)),
            (tensors, "empty_like", dirtied(tensors.empty_like)),
            (
                tensors,
                "device_type",
                lambda array: "cuda" if _is_here() and array.is_cpu else device_type(array),
            ),
            (tensors, "may_wait", may_wait_here),
            (tensors, "assert_async", assert_here),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        yield device
