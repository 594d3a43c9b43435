"""Registers the custom ops, and picks the shortest way to a result that PyTorch can still see.

Plain tensors that need gradients go straight to an autograd node. Everything else goes through a custom
op, whose Autograd kernel makes the general node. That kernel acts as a built-in operator's does, on one level
of `torch.func` at a time, so that transforms, compiled graphs and exported programs all differentiate it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from keyfold.arrays import Library, tensors
from keyfold.core import settings
from keyfold.core.dispatch import execute
from keyfold.core.problem import Histogram, Problem
from keyfold.torch import batching, kernels, quick_node, schemas
from keyfold.torch.derivatives import DERIVATIVES, Keyfold
from keyfold.torch.schemas import call_op

# `Function.apply` only adds a detour for transforms, which the dispatcher has dealt with by then.
_apply = super(torch.autograd.Function, Keyfold).apply


def by_op(problem: Problem) -> Any:
    """Solve a problem on tensors that only PyTorch's dispatcher can make sense of."""
    if torch.jit.is_tracing():
        raise NotImplementedError("torch.jit.trace cannot record keyfold's operators; use torch.export")
    return call_op(problem)


def by_node(lib: Library, problem: Problem) -> Any:
    """Solve a problem on plain tensors that need gradients."""
    if quick_node.suits(lib, problem):
        return quick_node.solve(lib, problem)
    return lib.step(_by_general_node, problem, writes=getattr(problem, "in_place", False))


def _by_general_node(problem: Problem) -> Any:
    if type(problem) not in DERIVATIVES or settings.current.get().explains:
        return _execute(problem)
    return _differentiate(problem, _execute)


def _execute(problem: Problem) -> Any:
    result = execute(problem)
    # Autograd would forbid writing to a view that was made inside a node.
    return result.detach() if type(problem) is Histogram else result


def _differentiate(problem: Any, solver: Callable[[Any], Any]) -> Any:
    if getattr(problem, "in_place", False):
        tensors.check_recordable(problem.target)
    return _apply(*DERIVATIVES[type(problem)].operands(problem), problem, solver)


def _autograd(name: str, *arguments: Any) -> Any:
    problem = schemas.UNPACK[name](*arguments)
    gradients, tangents = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
    given = [each for each in arguments[:3] if isinstance(each, Tensor)]  # operands come first
    is_dual = forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(each).tangent is not None for each in given
    )
    if name == "scatter_" and (is_dual or torch._C._are_functorch_transforms_active()):
        return _by_copy(*arguments)
    if not is_dual and not (gradients and any(each.requires_grad for each in given)):
        with torch._C._AutoDispatchBelowAutograd():
            return getattr(torch.ops.keyfold, name).default(*arguments)

    def redispatch(problem: Problem) -> Any:
        # A node turns both modes off, but the transforms below this level need them.
        with (
            torch.set_grad_enabled(gradients),
            forward_ad._set_fwd_grad_enabled(tangents),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return call_op(problem)

    with enable_single_level_autograd_function():
        result = _differentiate(problem, redispatch)
    return None if name == "scatter_" else result


def _by_copy(target: Tensor, src: Tensor, *rest: Any) -> None:
    """`scatter_` where the target's memory cannot be written directly, or has a tangent to keep in step."""
    target.copy_(torch.ops.keyfold.scatter.default(target.clone(), src.clone(), *rest))


_library = torch.library.Library("keyfold", "FRAGMENT")
for _name, _schema in schemas.SCHEMAS.items():
    _library.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(_name, partial(kernels.real, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"keyfold::{_name}", partial(kernels.fake, _name), lib=_library)
for _name in ("scatter", "scatter_arg", "scatter_", "take", "cumsum", "softmax", "dots", "histogram"):
    _library.impl(_name, partial(_autograd, _name), "Autograd")
for _name in schemas.UNPACK.keys() - {"scatter_"}:
    torch.library.register_vmap(f"keyfold::{_name}", partial(batching.rule, _name), lib=_library)
for _key in ("Conjugate", "Negative", "FuncTorchBatched"):
    _library.impl("scatter_", _by_copy, _key)

tensors.hide_from_dynamo(execute, by_node, _differentiate, kernels.real, _autograd, _by_copy, batching.rule)
tensors.hide_from_dynamo(Keyfold.backward, quick_node.KeyfoldQuick.backward)
