"""The three kinds of compiled function: kernels, the helpers inlined into them, and primitives in LLVM IR."""

import ctypes
import functools
import gc
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from llvmlite import binding
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from keyfold.backends.cpu.codegen import cache, frontend
from keyfold.backends.cpu.codegen.machine import FEATURES, PROCESSOR, TRIPLE
from keyfold.backends.cpu.codegen.records import RecordType
from keyfold.core import forks

Function = TypeVar("Function", bound=Callable[..., Any])

# LLVM's lock is also taken alone, by the garbage collector.
forks.locks += global_compiler_lock, binding.ffi.lib._lock


def primitive(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(builder, argument_types, *arguments)`, which writes IR, callable as `emit(*arguments)`.

    `result` is the Numba type that it returns, or a function from the argument types to that.
    """

    def signature_for(*given: Any) -> Any:
        return (result if isinstance(result, types.Type) else result(*given))(*given)

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(builder, signature.args, *arguments)
            return context.get_dummy_value() if value is None else value

        frontend.register(emit, signature_for, lower)
        return emit

    return register


def inline(helper: Function) -> Function:
    """Makes `helper` callable from kernels, and from Python as before."""
    return _inline(helper, lambda kind: kind)


def shared(helper: Function) -> Function:
    """As `inline`, for a helper that does not depend on the variant, and so is lowered only once."""
    return _inline(helper, lambda kind: RecordType(kind.record) if isinstance(kind, RecordType) else kind)


def rolled(kernel: Function) -> Function:
    """Leaves a kernel's loops as they are written: where they are short, a loop for the rest is a cost."""
    kernel.unrolls = False  # type: ignore[attr-defined]
    return kernel


def _inline(helper: Function, parameter_for: Callable[[Any], Any]) -> Function:
    def signature_for(*given: Any) -> Any:
        parameters = tuple(map(parameter_for, given))
        return types.unliteral(frontend.lower(helper, parameters).descriptor.restype)(*parameters)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return frontend.call(context, builder, frontend.lower(helper, signature.args), arguments)

    frontend.register(helper, signature_for, lower)
    return helper


@functools.cache
@global_compiler_lock
@functools.cache  # again, for a thread that has waited for the lock
def compiled(kernel: Callable[..., int], variant: Any = None) -> int:
    """The address of `kernel` as a C function. Its first parameter, if a record, gets the variant."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "keyfold's CPU kernels cannot run without Numba's compiler; unset NUMBA_DISABLE_JIT"
        )
    name = f"{kernel.__name__}_{hashlib.sha256(f'{_origin()} {variant}'.encode()).hexdigest()[:24]}"
    code = cache.cached(name, lambda: _machine_code(kernel, variant, name))
    _engine().add_object_file(binding.ObjectFileRef.from_data(code))
    return _engine().get_function_address(name)


def _machine_code(kernel: Callable[..., int], variant: Any, name: str) -> bytes:
    kinds = [parameter.annotation for parameter in inspect.signature(kernel).parameters.values()]
    variants = [variant, *[None] * (len(kinds) - 1)]
    parameters = tuple(
        types.int64 if x is int else RecordType(x, y) for x, y in zip(kinds, variants, strict=True)
    )
    collects = gc.isenabled()
    gc.disable()  # beside PyTorch's objects, collections take a third of the time
    try:
        module = frontend.as_c_function(frontend.lower(kernel, parameters, types.int64), name)
    finally:
        if collects:
            gc.enable()
    machine = _emitter()
    passes = binding.create_pass_builder(machine, _tuning(getattr(kernel, "unrolls", True)))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


@functools.cache
def _tuning(unrolls: bool) -> Any:
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_unrolling = unrolls
    return options


def _machine() -> Any:
    target = binding.Target.from_triple(TRIPLE)
    return target.create_target_machine(PROCESSOR, FEATURES, opt=3, codemodel="jitdefault", jit=True)


_emitter = functools.cache(_machine)  # the engine owns another


@functools.cache
def _engine() -> Any:
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # helper threads run its code until the process ends
    return engine


@functools.cache
def _origin() -> str:
    """All that machine code depends on, beside its kernel and variant."""
    here, package = Path(__file__).parent, Path(__file__).parents[3]
    files = [file for name in ("codegen", "kernels", "runtime") for file in here.with_name(name).glob("*.py")]
    files += [
        *(
            package / f"core/{name}.py"
            for name in ("dtypes", "moments", "proofs", "quantiles", "reductions", "softmax")
        ),
        *package.glob("prepared/*.py"),
    ]
    sources = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
    return f"{sources} {numba.__version__} {binding.llvm_version_info} {TRIPLE} {PROCESSOR} {FEATURES}"
