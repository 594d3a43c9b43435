"""A Python function to LLVM's IR, by only those stages of Numba's compiler that kernels need.

Kernels compute on integers and vectors, allocate nothing and raise nothing. So they need no SSA form, no
lifetimes and no wrappers, and a helper needs no machine code of its own.
"""

import copy
import functools
import importlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding
from llvmlite import ir as llvm
from numba import types
from numba.core import callconv, funcdesc, ir, typed_passes
from numba.core.analysis import dead_branch_prune
from numba.core.compiler import Flags, run_frontend
from numba.core.cpu import CPUContext
from numba.core.imputils import builtin_registry, lower_builtin
from numba.core.ir_utils import build_definitions, get_definition, guard
from numba.core.lowering import Lower
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typing import templates
from numba.core.typing.context import BaseContext
from numba.core.typing.templates import AbstractTemplate, infer_global

from keyfold.backends.cpu.codegen import control
from keyfold.backends.cpu.codegen.records import RecordFields


class Lowered(NamedTuple):
    descriptor: Any
    modules: dict[Any, None]  # its own IR and that of all that it calls, as an ordered set


_registered: list[Any] = []


def register(function: Any, signature_for: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Let kernels call `function`. Every integer is an int64."""

    class Typing(AbstractTemplate):
        key = function

        def generic(self, given: Any, keywords: Any) -> Any:
            plain = (
                types.int64 if isinstance(each, types.Integer) else types.unliteral(each) for each in given
            )
            return signature_for(*plain)

    _registered.append(function)
    infer_global(function, types.Function(Typing))
    lower_builtin(function, types.VarArg(types.Any))(emit)


@functools.cache
def lower(function: Callable[..., Any], parameters: tuple[Any, ...], result: Any = None) -> Lowered:
    typing, target = _contexts(len(_registered))
    code = _specialised(function, parameters)
    names, result, calls, _ = typed_passes.type_inference_stage(typing, target, code, parameters, result)
    descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        code, names, result, calls, target.mangler, inline=True, noalias=False, abi_tags=()
    )
    library = _Library()
    with ConfigStack().enter(Flags()), target.push_code_library(library):
        _Lower(target, library, descriptor, code).lower()
    return Lowered(descriptor, library.modules)


def call(context: Any, builder: Any, callee: Lowered, arguments: Any) -> Any:
    context.active_code_library.modules.update(callee.modules)
    return builder.call(context.declare_function(builder.module, callee.descriptor), arguments)


def as_c_function(kernel: Lowered, name: str) -> Any:
    """One module, which exports only `name`."""
    descriptor, (_, target) = kernel.descriptor, _contexts(len(_registered))
    entry = target.create_module(name)
    body = target.declare_function(entry, descriptor)
    function = llvm.Function(entry, body.ftype, name)
    for parameter, kind in zip(function.args, descriptor.argtypes, strict=True):
        # Unless LLVM knows that all of a record may be read, it leaves in a loop each field that only some
        # iterations use.
        if size := getattr(kind, "size", 0):
            parameter.attributes.dereferenceable, parameter.attributes.align = size, 8
    builder = llvm.IRBuilder(function.append_basic_block())
    builder.ret(builder.call(body, function.args))
    module = binding.parse_assembly(str(entry))
    for each in kernel.modules:
        module.link_in(each, preserve=True)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != name:
            value.linkage = "internal"
    return module


class _Lower(Lower):
    def lower_block(self, block: Any) -> None:
        """Without noting, for each statement, where an error would have come from."""
        for statement in block.body:
            self.loc = statement.loc
            self.lower_inst(statement)


class _Library:
    """As much of Numba's `CodeLibrary` as lowering uses."""

    def __init__(self) -> None:
        self.modules: dict[Any, None] = {}

    def create_ir_module(self, name: str) -> Any:
        return cpu_target.target_context.create_module(name)

    def add_ir_module(self, module: Any) -> None:
        self.modules[binding.parse_assembly(str(module))] = None

    def add_linking_library(self, library: Any) -> None:
        raise NotImplementedError(f"a kernel calls Numba's {library.name}")


class _Target(CPUContext):
    call_conv = property(control.PlainCalls)

    def post_lowering(self, module: Any, library: Any) -> None:
        """Numba's would link the allocator."""

    def get_abi_sizeof(self, kind: Any) -> int:
        return _size_of(kind)


_size_of = functools.cache(cpu_target.target_context.get_abi_sizeof)  # each answer parses a module


@functools.cache
def _contexts(registered: int) -> tuple[Any, Any]:
    """Anew once more functions have been registered."""
    for name in ("builtins", "numbers", "tupleobj"):  # of Numba's many registries
        importlib.import_module(f"numba.cpython.{name}")
    importlib.import_module("numba.core.typing.builtins")
    typing = BaseContext()
    known = copy.copy(templates.builtin_registry)
    known.attributes = [RecordFields]  # any of Numba's own would import all the rest, and SciPy
    typing.install_registry(known)
    resolve = functools.cache(functools.partial(typing.resolve_function_type, kws={}))
    typing.resolve_function_type = lambda function, given, keywords: resolve(function, tuple(given))
    cpu_target.target_context.install_registry(builtin_registry)
    options = {"enable_nrt": False, "error_model": callconv.NumpyErrorModel(cpu_target.target_context)}
    target = cpu_target.target_context.subtarget(typing_context=typing, **options)
    target.__class__ = _Target
    return typing, target


def _selection(relation: str) -> Callable[..., Any]:
    def select(context: Any, builder: Any, signature: Any, pair: Any) -> Any:
        return builder.select(builder.icmp_signed(relation, *pair), *pair)

    register(select, types.int64, select)
    return select


register(control.new_range, control.RANGE, control.new_range)
# Numba's `min` and `max` are functions, which it would compile whole in every process.
_BUILTINS = {"min": _selection("<"), "max": _selection(">"), "range": control.new_range}
_translated = functools.cache(run_frontend)


def _specialised(function: Callable[..., Any], parameters: tuple[Any, ...]) -> Any:
    """The code with constants for the attributes of `argument.variant`, and only the branches taken."""
    general = _translated(function)

    def variant_of(value: Any) -> Any:
        if isinstance(value, ir.Expr) and value.op == "getattr" and value.attr == "variant":
            return parameters[get_definition(general, value.value).index].variant
        return None

    def applied(value: Any) -> Any:
        if isinstance(value, ir.Global) and value.name in _BUILTINS:
            return ir.Global(f"own_{value.name}", _BUILTINS[value.name], value.loc)
        if isinstance(value, ir.Global | ir.Const) and isinstance(value.value, int):
            return ir.Const(value.value, value.loc, use_literal_type=False)
        if variant_of(value) is not None:
            return ir.Const(None, value.loc)
        owner = isinstance(value, ir.Expr) and value.op == "getattr" and value.value
        if owner and (variant := variant_of(guard(get_definition, general, owner))) is not None:
            return ir.Const(getattr(variant, value.attr), value.loc, use_literal_type=False)
        return value

    code = general.copy()
    for block in code.blocks.values():
        block.body = list(map(copy.copy, block.body))
        for assignment in block.find_insts(ir.Assign):
            assignment.value = applied(assignment.value)
    code._definitions = build_definitions(code.blocks)
    dead_branch_prune(code, parameters)
    for block in code.blocks.values():
        _drop_truths(block)
    return code


def _drop_truths(block: Any) -> None:
    """Numba calls `bool` on each test, even of a branch that is gone. A branch converts its own."""
    for place, statement in enumerate(block.body):
        if isinstance(statement, ir.Assign) and re.fullmatch(r"\$?bool\d+", statement.target.name):
            if isinstance(block.terminator, ir.Branch):
                (block.terminator.cond,) = block.body[place + 1].value.args
            del block.body[place : place + 2]
            return
