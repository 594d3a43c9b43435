"""Reads a layer's `message` function, to tell whether it may be given unbuilt messages.

No stand-in for a tensor could deceive all code: an autograd function, a script or an extension would see
through it. So a function gets one only if its text shows that the stand-in meets nothing but operators,
its own methods and PyTorch's functions, and leaves only as the result.
"""

import ast
import functools
import inspect
import textwrap
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from keyfold.torch.pyg.message import PRODUCTS, VIEWS

_NOT_ROWS = frozenset(("edge_index_i", "edge_index_j", "size_i", "size_j"))
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp, ast.Global, ast.Nonlocal, ast.With)
# Through these a function could reach its variables, or change the mode that a message is built in.
_BACK_DOORS = frozenset(("locals", "vars", "eval", "exec", "set_grad_enabled"))
_READERS = frozenset((*VIEWS, "unsqueeze", "squeeze", "size", "dim"))  # methods that write to nothing
_RESIZERS = frozenset(("squeeze_", "unsqueeze_", "t_", "transpose_", "resize_", "as_strided_", "set_"))
_HIDES_NAMES = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_WRAPPED_OPS = ("pyg_lib.ops.segment_matmul",)  # a call of `torch.ops`, in a branch of RGCN's


class Reading(NamedTuple):
    defers: bool
    may_write: bool = True  # to a source or to weights, before the messages are reduced


def gathered_names(function: FunctionType) -> set[str]:
    """The parameters that PyG fills with a row for each edge."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {name for name in names if name.endswith(("_i", "_j"))} - _NOT_ROWS


@functools.lru_cache(maxsize=1024)
def read(function: FunctionType) -> Reading:
    tree = _tree(function.__code__)
    if tree is None or (_BACK_DOORS | _RESIZERS) & set(function.__code__.co_names):
        return Reading(False)
    nodes = [node for statement in tree.body for node in ast.walk(statement)]
    if any(isinstance(node, _SCOPES) for node in nodes):
        return Reading(False)
    flow = _Flow(function, nodes)
    returns = any(isinstance(node, ast.Return) and flow.holds(node.value) for node in nodes)
    return Reading(returns and not any(map(flow.leaks, nodes)), any(map(_may_write, nodes)))


def _tree(code: CodeType) -> ast.FunctionDef | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef) or tree.name != code.co_name or code.co_flags & _HIDES_NAMES:
        return None
    words = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree)}
    return tree if words.issuperset(code.co_names) else None  # or the file has changed since its import


def _may_write(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return not (isinstance(node.func, ast.Attribute) and node.func.attr in _READERS)
    is_stored = isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_stored or isinstance(node, ast.AugAssign)


class _Flow:
    """Which expressions may give an unbuilt message, on any path through the function."""

    def __init__(self, function: FunctionType, nodes: list[ast.AST]) -> None:
        self._function, self._names = function, gathered_names(function)
        self._called = {node.func for node in nodes if isinstance(node, ast.Call)}
        self._foreign: set[str] = set()
        known = -1
        while known != len(self._names) + len(self._foreign):
            known = len(self._names) + len(self._foreign)
            for node in nodes:
                if isinstance(node, ast.Assign) and self._is_foreign(node.value):
                    self._foreign |= {each.id for each in node.targets if isinstance(each, ast.Name)}
                if isinstance(node, ast.Assign | ast.AugAssign) and self.holds(node.value):
                    self._names |= {each.id for each in _targets(node) if isinstance(each, ast.Name)}

    def holds(self, node: ast.AST | None) -> bool:
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                return name in self._names
            case ast.BinOp(left=first, op=ast.Mult(), right=second) | ast.IfExp(body=first, orelse=second):
                return self.holds(first) or self.holds(second)
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in VIEWS and self.holds(owner):
                return True
            case ast.Call(func=callee, args=arguments):
                return any(self._global(callee) is each for each in PRODUCTS) and any(
                    map(self.holds, arguments)
                )
        return False

    def leaks(self, node: ast.AST) -> bool:
        """Whether the node passes such a message to anything that could tell it from a tensor."""
        match node:
            case ast.BinOp(left=first, right=second) | ast.Compare(left=first, comparators=[second]) if (
                self.holds(second) and self._is_foreign(first)
            ):
                return True
            case ast.Call(func=callee, args=arguments) if self._honours_overrides(callee):
                self._called.update(each for each in arguments if isinstance(each, ast.List | ast.Tuple))
                return False
            case ast.List() | ast.Tuple() if node in self._called:
                return False
            case ast.Assign() | ast.AugAssign() if all(isinstance(each, ast.Name) for each in _targets(node)):
                return False
            case ast.Attribute(ctx=ast.Load(), attr=name) if name not in VIEWS or node in self._called:
                return name.startswith("_") and self.holds(node.value)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant()]):
                return False
            case ast.Compare(ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() | ast.Eq() | ast.NotEq()]):
                return False
            case ast.IfExp(test=other) | ast.Subscript(ctx=ast.Load(), slice=other):
                return self.holds(other)
            case ast.BinOp() | ast.UnaryOp(op=ast.USub() | ast.UAdd()) | ast.Return():
                return False
        return any(map(self.holds, ast.iter_child_nodes(node)))

    def _is_foreign(self, node: ast.expr) -> bool:
        """Whether it names an object of the layer or the module, whose operators may be anyone's."""
        if isinstance(node, ast.Subscript):
            return self._is_foreign(node.value)
        if isinstance(node, ast.Name):
            return node.id in self._foreign or node.id not in self._function.__code__.co_varnames
        return isinstance(node, ast.Attribute)

    def _honours_overrides(self, callee: ast.expr) -> bool:
        return id(self._global(callee)) in _overridable() or ast.unparse(callee) in _WRAPPED_OPS

    def _global(self, node: ast.expr) -> Any:
        """What a name such as `torch.cat` means, or None if that is not known before the call."""
        code = self._function.__code__
        match node:
            case ast.Name(id=name) if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                return self._function.__globals__.get(name)
            case ast.Attribute(value=owner, attr=name) if isinstance(
                module := self._global(owner), ModuleType
            ):
                return vars(module).get(name)
        return None


def _targets(node: ast.Assign | ast.AugAssign) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


@functools.cache
def _overridable() -> frozenset[int]:
    listed = torch.overrides.get_overridable_functions()
    modules = torch, torch.functional, torch.nn.functional, torch.linalg
    return frozenset(id(function) for module in modules for function in listed[module])
