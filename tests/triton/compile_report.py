"""Compiles the kernels of `gpu_cases` for the target named in the argument, and prints their facts as JSON.

It is a program of its own because a process that interprets Triton cannot also compile it. Recipes go through
the real launcher, down to a driver that runs nothing.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import triton
from gpu_cases import CASES, Maker
from triton.backends.compiler import GPUTarget

from keyfold import backends
from keyfold.arrays import tensors
from keyfold.backends.triton import chip
from keyfold.backends.triton.runtime import launcher
from keyfold.backends.triton.runtime.recipe import Launch, Slot

TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), chip.H100, 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), chip.MI300, 64 * 1024),
}
STREAM = 7


class Driver:
    def __init__(self, target, shared_bytes):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: STREAM
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared_bytes},
            load_binary=lambda name, code, shared, device: (1, code, 0, 0, 1024),
            unload_module=lambda module: None,
        )
        self.launches = []

    def launcher_cls(self, source, metadata):
        def start(x, y, z, stream, code, packed, launch_metadata, enter, leave, *args):
            assert (stream, len(args)) == (STREAM, len(source.signature))
            self.launches.append((code, packed, args))

        return start


def numbers_in(args):
    return sum(numbers_in(arg) if isinstance(arg, tuple) else arg is not None for arg in args)


def nvidia_facts(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = binary.asm["ptx"]
    return {
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "accesses": sorted(set(re.findall(r"\b(?:ld|atom|red)\.(?:global|shared)\S*", ptx))),
        # Triton adds two parameters of its own.
        "parameters": ptx.split(".entry")[1].split(")")[0].count(".param") - 2,
    }


def amd_facts(binary):
    code = binary.asm["amdgcn"]
    return {
        "spilled": int(re.search(r"\.vgpr_spill_count:\s*(\d+)", code)[1]),
        "accesses": sorted(set(re.findall(r"\b(?:global|buffer|flat)_(?:load|atomic)\w*", code))),
    }


def main(name):
    target, facts, shared_bytes = TARGETS[name]
    driver = Driver(target, shared_bytes)
    triton.runtime.driver.set_active(driver)
    recipes, report = [], []

    def record(recipe, chip, device, workspace, numbers, sets, *rest):
        sets[0][0].view(-1)[:4096].zero_()  # what the host reads back, such as bounds
        recipes.append(recipe)

    launcher._start = record
    # CPU tensors always wait, which would leave the kernels that assert uncompiled.
    tensors.may_wait = lambda array, invalid: invalid == "raise"
    for case, call in CASES.items():
        recipes.clear()
        with backends.force("triton"), chip.force_chip(facts):
            call(Maker())
        for step in [step for recipe in recipes for step in recipe.steps if isinstance(step, Launch)]:
            launcher.launch(step, launcher.numbers_of(step), [4096] * (Slot.INDEX + 2), (0, True))
            code, packed, args = driver.launches[-1]
            binary = next(each for each in launcher._binaries.values() if each.function is code)
            entry = {"case": case, "kernel": binary.name, "passed": numbers_in(args), "asserts": step.asserts}
            entry |= {"shared": packed[2], "tables": step.shared_bytes, "limited": step.registers > 0}
            report.append(entry | (nvidia_facts(binary) if name == "sm_90" else amd_facts(binary)))
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
