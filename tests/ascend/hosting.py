"""Runs the compiler's linalg on the CPU, one program after another.

This checks what the lowering made of masks, addresses and types. It is no simulator of the chip: there is no
on-chip buffer and no concurrency, and the arithmetic is the host's.
"""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import llvmlite.binding as llvmlite
from triton._C.libtriton import ir, llvm
from triton.backends.ascend.utils import _get_npucompiler_path

_TO_BUFFERS = (
    "--inline",
    "--remove-annotation-mark",
    "--execution-engine-convert-hfusion-to-upstream",
    "--convert-elementwise-to-linalg",
    "--empty-tensor-to-alloc-tensor",
    "--one-shot-bufferize=allow-return-allocs-from-loops",
    "--canonicalize",
    "--buffer-deallocation-pipeline",
    "--convert-bufferization-to-memref",
)
_TO_LLVM = (
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--arith-expand=include-bf16",
    "--convert-math-to-llvm",
    "--finalize-memref-to-llvm",
    "--convert-arith-to-llvm",
    "--convert-func-to-llvm",
    "--convert-cf-to-llvm",
    "--convert-index-to-llvm",
    "--reconcile-unrealized-casts",
)

failed_assertions = []
_on_failure = ctypes.CFUNCTYPE(None)(lambda: failed_assertions.append(True))

llvmlite.initialize_native_target()
llvmlite.initialize_native_asmprinter()
llvmlite.add_symbol("assertion_failed", ctypes.cast(_on_failure, ctypes.c_void_p).value)


def _each_element(shape, body, start=None):
    """Loops over `shape`; `{at}` in `body` is the place. With `start`, `body` makes `%next` of `%last`."""
    lengths = [int(length) for length in re.findall(r"(\d+)x", shape)]
    text = body.format(at=", ".join(f"%i{axis}" for axis in range(len(lengths))))
    for axis in reversed(range(len(lengths))):
        loop = f"scf.for %i{axis} = %zero to %n{axis} step %one"
        if start:
            inner = f"%t{axis + 1}" if axis + 1 < len(lengths) else "%next"
            carried = f"%c{axis}" if axis + 1 < len(lengths) else "%last"
            first = f"%c{axis - 1}" if axis else start
            loop = f"%t{axis} = {loop} iter_args({carried} = {first}) -> ({shape})"
            text += f"\nscf.yield {inner} : {shape}"
        text = f"{loop} {{\n{text}\n}}"
    bounds = {"zero": 0, "one": 1} | {f"n{axis}": length for axis, length in enumerate(lengths)}
    return "".join(f"%{name} = arith.constant {value} : index\n" for name, value in bounds.items()) + text


def _define_routine(declaration):
    """A body for a routine of the chip's library."""
    name, types = declaration["name"], declaration["types"].split(", ")
    head = f"func.func private @{name}({', '.join(f'%a{n}: {each}' for n, each in enumerate(types))})"
    if name.startswith("triton_assert"):
        body = f"""%holds = tensor.extract %a0[{{at}}] : {types[0]}
            scf.if %holds {{{{}}}} else {{{{ func.call @assertion_failed() : () -> () }}}}"""
        return f"{head} {{\n{_each_element(types[0], body)}\nreturn }}"
    assert name.startswith("triton_indirect_load"), f"{name} has no body here"
    memory, offsets, mask, other = types
    body = f"""%wanted = tensor.extract %a2[{{at}}] : {mask}
        %next = scf.if %wanted -> ({other}) {{{{
          %offset = tensor.extract %a1[{{at}}] : {offsets}
          %place = arith.index_cast %offset : i64 to index
          %value = memref.load %a0[%place] : {memory}
          %with = tensor.insert %value into %last[{{at}}] : {other}
          scf.yield %with : {other}
        }}}} else {{{{ scf.yield %last : {other} }}}}"""
    return f"{head} -> {other} {{\n{_each_element(other, body, '%a3')}\nreturn %t0 : {other} }}"


def _optimise(text, passes):
    program = Path(_get_npucompiler_path()[0]).with_name("bishengir-opt")
    done = subprocess.run([program, *passes], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


def _to_llvm(linalg):
    text = re.sub(
        r"^module attributes .*\{$", "module {\nfunc.func private @assertion_failed()", linalg, flags=re.M
    )
    text = re.sub(r"func\.func private @(?P<name>triton_\w+)\((?P<types>[^)]*)\).*", _define_routine, text)
    text = _optimise(text, _TO_BUFFERS)
    # A strided copy would call MLIR's runtime; as linalg it becomes loops.
    text = re.sub(
        r"memref\.copy (\S+), (\S+) .*?: (.*) to (.*)", r"linalg.copy ins(\1 : \3) outs(\2 : \4)", text
    )
    with tempfile.NamedTemporaryFile("w", suffix=".mlir") as file:
        file.write(_optimise(text, _TO_LLVM))
        file.flush()
        context, llvm_context = ir.context(), llvm.context()
        ir.load_dialects(context)
        code = str(llvm.to_module(ir.parse_mlir_module(file.name, context), llvm_context))
    # Kernels only move bfloat16. LLVM would do even that through float32, but moves float16 by its bits.
    assert not re.search(r"= f[a-z]+ [^%\n]*bfloat|to bfloat.*fptrunc", code)
    return re.sub(r"\bbfloat\b", "half", code).replace("0xR", "0xH")


class HostKernel:
    def __init__(self, linalg, name):
        machine = llvmlite.Target.from_default_triple().create_target_machine(
            llvmlite.get_host_cpu_name(), llvmlite.get_host_cpu_features().flatten(), opt=0
        )
        self._engine = llvmlite.create_mcjit_compiler(llvmlite.parse_assembly(_to_llvm(linalg)), machine)
        self._engine.finalize_object()
        self._function = ctypes.CFUNCTYPE(None)(self._engine.get_function_address(name))

    def run(self, programs, args):
        """Run the programs in the given order. An argument is an int, or an address as `ctypes.c_void_p`."""
        flat, nothing = [], ctypes.c_void_p()
        for arg in (nothing, nothing, *args):  # first come the compiler's lock and its workspace
            is_address = isinstance(arg, ctypes.c_void_p)
            flat += [arg, arg, *map(ctypes.c_int64, (0, 0, 1))] if is_address else [ctypes.c_int64(arg)]
        for program in programs:
            self._function(*flat, len(programs), 1, 1, program, 0, 0)
