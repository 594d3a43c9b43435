"""The three kinds of compiled function: kernels, the helpers inlined into them, and primitives in LLVM IR."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import numba
from llvmlite.binding import ffi
from numba import types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global

from keyfold import forks
from keyfold.backends.cpu.codegen.cache import CheckedCache
from keyfold.backends.cpu.codegen.pipeline import KernelCompiler
from keyfold.backends.cpu.codegen.records import RecordType

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing and raise nothing, so they need neither reference counts nor checks.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

forks.locks += global_compiler_lock, ffi.lib._lock  # LLVM's is also taken alone, by the garbage collector


def _register(function: Any, signature_for: Callable[..., Any], lower: Callable[..., Any]) -> None:
    class Typing(AbstractTemplate):
        key = function

        def generic(self, given: Any, keywords: Any) -> Any:
            plain = (
                types.int64 if isinstance(each, types.Integer) else types.unliteral(each) for each in given
            )
            return signature_for(*plain)

    infer_global(function, types.Function(Typing))
    lower_builtin(function, types.VarArg(types.Any))(lower)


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

        _register(emit, signature_for, lower)
        return emit

    return register


def inline(helper: Function) -> Function:
    """Makes `helper` callable from kernels, and from Python as before."""
    return _inline(helper, lambda kind: kind)


def shared(helper: Function) -> Function:
    """As `inline`, for a helper that does not depend on the variant, and so is compiled only once."""
    return _inline(helper, lambda kind: RecordType(kind.record) if isinstance(kind, RecordType) else kind)


def _inline(helper: Function, parameter_for: Callable[[Any], Any]) -> Function:
    @functools.cache
    def compiled_for(parameters: tuple[Any, ...]) -> Any:
        options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        dispatcher = numba.njit(pipeline_class=KernelCompiler, **options, **_OPTIONS)(helper)
        dispatcher.compile(parameters)
        return dispatcher.overloads[parameters]

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = compiled_for(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal_no_propagate(builder, result.fndesc, signature, arguments)[1]

    _register(helper, lambda *given: compiled_for(tuple(map(parameter_for, given))).signature, lower)
    return helper


@functools.cache
@global_compiler_lock
def compiled(kernel: Callable[..., int], variant: Any = None) -> Any:
    """`kernel` as a C function. Its first parameter is a record, which gets the variant."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "keyfold's CPU kernels cannot run without Numba's compiler; unset NUMBA_DISABLE_JIT"
        )
    first, *others = (parameter.annotation for parameter in inspect.signature(kernel).parameters.values())
    parameters = (numba.int64 if kind is int else RecordType(kind) for kind in others)
    signature = (RecordType(first, variant), *parameters), numba.int64
    # A name of its own gives each variant its own cache file, for which processes do not race. It also
    # stands for the other source files, whose changes Numba would not notice.
    twin = FunctionType(kernel.__code__, kernel.__globals__)
    twin.__qualname__ += "_" + hashlib.sha256(_sources() + repr(variant).encode()).hexdigest()[:24]
    function: Any = CFunc(twin, signature, {}, dict(_OPTIONS), KernelCompiler)
    with contextlib.suppress(RuntimeError, OSError):  # there is nowhere to write the cache
        function._cache = CheckedCache(twin)
    function.compile()
    return function


@functools.cache
def _sources() -> bytes:
    here, package = Path(__file__).parent, Path(__file__).parents[3]
    files = [*here.glob("*.py"), *here.with_name("kernels").glob("*.py")]
    files += [package / "reductions.py", package / "dtypes.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()
