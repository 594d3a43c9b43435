"""Takes a launch through Huawei's compiler, with no device and no CANN.

Triton IR becomes linalg, and `bishengir-compile` then vectorises it, lays out the on-chip buffer and
synchronises the pipes. Only the last step is left out: code generation, which needs CANN's `bisheng`. These
are private interfaces of triton-ascend, which is why ascend.mk pins it.
"""

import contextlib
import os
import re
import subprocess
import tempfile

# An empty folder reads as a CANN of unknown version.
_CANN = tempfile.TemporaryDirectory()
os.environ.setdefault("ASCEND_HOME_PATH", _CANN.name)

import triton  # noqa: E402
from triton._C.libtriton import ir  # noqa: E402
from triton.backends.ascend import launcher  # noqa: E402
from triton.backends.ascend.compiler import AscendBackend  # noqa: E402
from triton.backends.compiler import GPUTarget, Language  # noqa: E402

from keyfold.backends.triton.runtime.launcher import _binder, options, source, specialise  # noqa: E402

_NO_CODE_GENERATOR = ("Failed to compile BiShengLIR", "External hivmc run fails")


class Refused(AssertionError):
    """The compiler cannot build a kernel."""


class Lowering:
    def __init__(self, step, chip, aligned=True):
        target = GPUTarget("npu", chip.name, 0)
        backend = AscendBackend(target)
        cubes = chip.cores // 2
        # Without this, the back end would ask a device for its cores.
        device = {"block_compile_context": (chip.name, cubes, (False, cubes, chip.cores), None)}
        chosen = backend.parse_options(options(step) | device)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        kernel = source(*specialise(step, aligned))
        codegen = backend.get_codegen_implementation(chosen)
        module = kernel.make_ir(target, chosen, codegen, backend.get_module_map(), context)
        self._stages, self._facts = {}, {"hash": kernel.hash(), "target": target, **vars(chosen)}
        backend.add_stages(self._stages, chosen, Language.TRITON)
        self.linalg = str(self._stages["ttadapter"](self._stages["ttir"](module, self._facts), self._facts))
        # The launcher would then start other programs than the plan's, which `hosting` does not model.
        assert not self._facts["program_grid_mapping_applied"] and self._facts["coalesce_factor"] == 1
        self._check_launcher(step, kernel)

    def _check_launcher(self, step, kernel):
        """The real launcher, which needs CANN to start, must find each argument where keyfold puts it."""
        signature = dict(enumerate(kernel.signature.values()))
        kinds = [kind for kind, _ in launcher.argument_types(signature, kernel.constants)]
        flatten = launcher.wrap_handle_tensordesc(lambda *args: args[9:], signature)
        values = flatten(*[None] * 9, *_binder(step.args)([0] * 999, [0] * 16))
        assert [kind == launcher.CONSTEXPR for kind in kinds] == [value is None for value in values]

    def buffer_bytes(self):
        """Run the back end's own last stage, with the flags of a real build, and give the buffer's use."""
        triton.knobs.ascend.print_ub_bits = True
        try:
            with contextlib.chdir(_CANN.name):  # it may leave a report where it runs
                self._stages["npubin"](self.linalg, self._facts)
        except subprocess.CalledProcessError as stopped:
            log = (stopped.stdout + stopped.stderr).decode()
        else:
            return self._facts.get("required_ub_bits", 0) // 8
        errors = [line for line in re.findall(r"error: (.*)", log) if not line.startswith(_NO_CODE_GENERATOR)]
        if errors or "Cannot find bisheng" not in log:
            raise Refused("\n".join(errors) or log[:3000])
        return max(map(int, re.findall(r"UB size = (\d+) bits", log)), default=0) // 8
