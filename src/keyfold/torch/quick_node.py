"""The autograd node of the commonest calls on plain real tensors: `take`, `softmax`, and new sums and means.

A call that is prepared solves its problem first, and then only hangs the node on the result. The backward
pass is the general node's, prepared as a whole.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from keyfold.arrays import Library
from keyfold.core.dispatch import execute
from keyfold.core.problem import Fresh, Index, Problem, Scatter, Softmax, Take
from keyfold.core.reductions import REDUCTIONS
from keyfold.groups import Groups
from keyfold.prepared.calls import prepared
from keyfold.torch import linear, softmax, steps


def suits(lib: Library, problem: Problem) -> bool:
    if type(problem) is Take:
        return lib.dtype_of(problem.src).kind == "f"
    if type(problem) is Softmax:
        return not (problem.log or problem.index.is_elementwise)
    return (
        type(problem) is Scatter
        and type(problem.target) is Fresh
        and problem.target.dtype.kind == "f"
        and REDUCTIONS[problem.reduce].is_linear
        and not (problem.omit_nan or problem.index.is_elementwise)
    )


def solve(lib: Library, problem: Any) -> Tensor:
    src, (index, keys) = problem.src, _parted(problem.index)
    bare = replace(problem, src=_detached(lib, src))
    if type(problem) is not Scatter:
        out, outline = execute(bare), replace(problem, src=None, index=index)
        return lib.step(
            _apply, src, None, (out, outline, out if type(problem) is Softmax else None, None, keys)
        )
    weights, (gather, rows) = problem.weights, _parted(problem.gather)
    out = execute(replace(bare, weights=_detached(lib, weights)))
    outline = Scatter(None, problem.dim, index, steps.unsaved(src), problem.reduce, False, False, gather)
    # Each factor is needed for the gradient of the other.
    saved = src if _learns(lib, weights) else None, weights if _learns(lib, src) else None
    if _learns(lib, weights):
        outline.weights = steps.unsaved(weights)
    return lib.step(_apply, src, weights, (out, outline, *saved, keys, rows))


def _learns(lib: Library, operand: Tensor | None) -> bool:
    return operand is not None and lib.is_traced([operand])


def _detached(lib: Library, operand: Any) -> Any:
    return lib.step(Tensor.detach, operand) if _learns(lib, operand) else operand


def _parted(index: Index | None) -> tuple[Any, Tensor | None]:
    """The index as a derivative reads it, and apart from it the tensor that autograd must hold."""
    if index is None:
        return None, None
    if isinstance(index.values, Groups):
        return steps.checked(index, index.values), None
    return steps.checked(index, None), index.values


class KeyfoldQuick(torch.autograd.Function):
    """`solved` is the result, the problem without its tensors, and those that its derivative reads."""

    @staticmethod
    def forward(ctx: Any, src: Tensor, weights: Tensor | None, solved: tuple[Any, ...]) -> Tensor:
        out, ctx.outline, src, weights, *indices = solved
        ctx.save_for_backward(src, weights, *map(steps.savable, indices))
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is None:
            return None, None, None
        return _pull(grad, ctx.outline, ctx.needs_input_grad[0], *ctx.saved_tensors)


_apply = super(torch.autograd.Function, KeyfoldQuick).apply  # no transform is active


@prepared
def _pull(
    grad: Tensor, outline: Any, src_learns: bool, src: Any, weights: Any, keys: Any, rows: Any = None
) -> tuple[Any, ...]:
    index = outline.index if keys is None else replace(outline.index, values=keys)
    if type(outline) is Take:
        return steps.reduce(grad, outline.dim, index), None, None
    if type(outline) is Softmax:
        return *softmax.pull(src, outline.dim, index, False, grad, (True,)), None, None
    problem = replace(
        outline,
        index=index,
        gather=outline.gather if rows is None else replace(outline.gather, values=rows),
        src=outline.src if src is None else src,
        weights=outline.weights if weights is None else weights,
    )
    return *linear.pull_sum(problem, grad, (False, src_learns, outline.weights is not None))[1:], None
