"""The autograd node: what each problem saves, and which formulas differentiate it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from keyfold.arrays import tensors
from keyfold.core.problem import Cumsum, Dots, Fresh, Histogram, Scatter, Softmax, Take
from keyfold.core.reductions import REDUCTIONS
from keyfold.groups import Groups
from keyfold.torch import linear, schemas, softmax, steps, termwise

Getter = Callable[
    [Sequence[Tensor]], Any
]  # makes a value again from the saved tensors, and holds none itself


def _nothing(saved: Sequence[Tensor]) -> None:
    return None


class Saved(list[Tensor]):
    """Takes the tensors out of a problem. Autograd must hold them, to check, offload and free them."""

    def tensor(self, array: Any, needed: bool = True) -> Getter:
        if array is None:
            return _nothing
        if needed:
            self.append(array)
            return itemgetter(len(self) - 1)
        unsaved = steps.Unsaved(array.shape, array.dtype)
        return lambda saved: unsaved

    def checked(self, index: Any) -> Getter:
        if index is None:
            return _nothing
        if type(index.values) is Groups:
            return lambda saved: steps.checked(index, index.values)
        array, index = self.tensor(steps.savable(index.values)), steps.checked(index, None)
        return lambda saved: steps.checked(index, array(saved))


class Keyfold(torch.autograd.Function):
    """Takes a problem's operands, then the problem, then the function that solves it."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *operands, problem, solver = arguments
        result = solver(problem)
        out, arg = result if type(result) is tuple else (result, None)
        with_tangents = forward_ad._current_level >= 0
        needs = (True,) * len(operands) if with_tangents else ctx.needs_input_grad
        saved = Saved()
        ctx.derivative = DERIVATIVES[type(problem)]
        ctx.restore = ctx.derivative.keep(saved, problem, needs, operands, out, arg)
        ctx.save_for_backward(*saved)
        if with_tangents:
            ctx.save_for_forward(*saved)
        if out is operands[0]:
            ctx.mark_dirty(out)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Any, *_: Any) -> Any:
        needs = ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs)
        return *ctx.derivative.pull(*ctx.restore(ctx.saved_tensors), grad, needs), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        # PyTorch turns forward gradients off here, which would make a jvp of this one a silent zero.
        # With them on, the saved tensors must lose this level's tangents.
        with forward_ad._set_fwd_grad_enabled(True):
            saved = [forward_ad.unpack_dual(each).primal for each in ctx.saved_tensors]
            return ctx.derivative.push(*ctx.restore(saved), *tangents[:-2])


def _looks_at_terms(problem: Scatter) -> bool:
    if problem.return_arg:
        return problem.weights is not None
    facts = REDUCTIONS[problem.reduce]
    return problem.omit_nan or not (facts.is_linear or facts.overwrites)


def _scatter_operands(problem: Scatter) -> tuple[Any, ...]:
    """The target, the source, the weights, and what must be kept of a target that is about to be written."""
    target: Any = None if type(problem.target) is Fresh else problem.target
    if not (problem.in_place and _looks_at_terms(problem)):
        return target, problem.src, problem.weights, None
    src = problem.src.clone() if tensors.shares_storage(problem.src, target) else problem.src
    old = steps.take(target, problem.dim, problem.index) if problem.include_self else None
    return target, src, problem.weights, old


def _keep_scatter(
    saved: Saved, problem: Scatter, needs: Sequence[bool], operands: Any, out: Tensor, arg: Any
) -> Getter:
    target, src, weights, old = operands
    terms, dim, mode = _looks_at_terms(problem), problem.dim, (problem.reduce, problem.include_self, False)
    options, keeps_target = (
        (problem.omit_nan, problem.return_arg, problem.parameter),
        terms and problem.include_self and old is None,
    )
    target, index = saved.tensor(target if keeps_target else out, keeps_target), saved.checked(problem.index)
    src, weights = saved.tensor(src, terms or needs[2]), saved.tensor(weights, terms or needs[1])
    gather, arg, old = saved.checked(problem.gather), saved.tensor(arg), saved.tensor(old)
    return lambda s: (
        Scatter(target(s), dim, index(s), src(s), *mode, gather(s), weights(s), *options),
        arg(s),
        old(s),
    )


def _pull_scatter(problem: Scatter, arg: Any, old: Any, grad: Tensor, needs: Sequence[bool]) -> Any:
    if problem.reduce != "sum" or (needs[0] and not problem.include_self):
        problem.index = steps.by_rows(problem.index, problem.dim)
    if old is not None:  # only the touched outputs' old values matter
        problem.target = steps.reduce(old, problem.dim, problem.index, "replace")
    wanted = needs[0] and problem.include_self, needs[1], needs[2]
    if _looks_at_terms(problem):
        target, src, weights = _pull_terms(problem, arg, grad, wanted)
    elif REDUCTIONS[problem.reduce].is_linear:
        target, src, weights = linear.pull_sum(problem, grad, wanted)
    else:
        target, src, weights = None, linear.pull_chosen(problem, arg, grad) if needs[1] else None, None
    if needs[0] and not problem.include_self:
        target = torch.where(steps.count_terms(problem) > 0, 0, grad)
    return None if target is None else steps.fit(target, grad.dtype), src, weights, None


def _pull_terms(problem: Scatter, arg: Any, grad: Tensor, needs: Sequence[bool]) -> tuple[Any, ...]:
    if problem.gather is None or torch.is_grad_enabled() or not tensors.is_symbolic(grad):
        return termwise.pull(problem, arg, grad, needs)
    # A compiler gets one op, because the number of blocks depends on lengths that it keeps symbolic.
    fresh = replace(problem, target=Fresh(grad.shape, tensors.dtype_of(grad), 0))
    found = torch.ops.keyfold.scatter_backward(grad, arg, list(needs), *schemas.pack_scatter(fresh)[1:])
    return None, *(each if need else None for each, need in zip(found, needs[1:], strict=True))


def _push_scatter(problem: Scatter, arg: Any, _: Any, target: Any, src: Any, weights: Any, __: Any) -> Any:
    problem.index = steps.by_rows(problem.index, problem.dim)
    own = target if problem.include_self else None
    tangent: Any
    if own is None and src is None and weights is None:
        tangent = 0
    elif _looks_at_terms(problem):
        tangent = termwise.push(problem, arg, own, src, weights)
    elif REDUCTIONS[problem.reduce].is_linear:
        tangent = linear.push_sum(problem, own, src, weights)
    else:
        tangent = linear.push_chosen(problem, arg, src)
    if target is not own:
        tangent = torch.where(steps.count_terms(problem) > 0, tangent, target)
    # Autograd may write to the tangent of a result, so that must not be the target's own.
    tangent = tangent.to(problem.target.dtype, copy=tangent is target)
    return (tangent, None) if problem.return_arg else tangent


def _keep_take(saved: Saved, problem: Take, *_: Any) -> Getter:
    dim, index = problem.dim, saved.checked(problem.index)
    return lambda s: (dim, index(s))


def _keep_cumsum(saved: Saved, problem: Cumsum, *_: Any) -> Getter:
    src, index = saved.tensor(problem.src, False), saved.checked(problem.index)
    dim, mode = problem.dim, (problem.dtype, problem.reverse)
    return lambda s: (Cumsum(src(s), dim, index(s), *mode),)


def _keep_softmax(saved: Saved, problem: Softmax, needs: Any, operands: Any, out: Tensor, _: Any) -> Getter:
    result, dim, index, log = saved.tensor(out), problem.dim, saved.checked(problem.index), problem.log
    return lambda s: (result(s), dim, index(s), log)


def _keep_dots(saved: Saved, problem: Dots, needs: Sequence[bool], *_: Any) -> Getter:
    left, right = saved.tensor(problem.left, needs[1]), saved.tensor(problem.right, needs[0])
    index, gather, dtype = saved.checked(problem.index), saved.checked(problem.gather), problem.dtype
    return lambda s: (Dots(left(s), index(s), right(s), gather(s), dtype),)


def _keep_histogram(
    saved: Saved, problem: Histogram, needs: Any, operands: Any, out: Tensor, _: Any
) -> Getter:
    sizes = out.shape[-len(problem.inputs) :]
    inputs = [
        saved.checked(replace(each, size=size)) for each, size in zip(problem.inputs, sizes, strict=True)
    ]
    weights, dims, dtype = saved.tensor(problem.weights, False), problem.dims, problem.dtype
    return lambda s: (Histogram(tuple(each(s) for each in inputs), dims, weights(s), dtype, False),)


class Derivative(NamedTuple):
    operands: Callable[[Any], tuple[Any, ...]]  # the tensors by which a problem can be differentiated
    keep: Callable[..., Getter]  # of the first arguments of the other two
    pull: Callable[..., tuple[Any, ...]]  # then takes the result's gradient, and which gradients are needed
    push: Callable[..., Any]  # then takes the operands' tangents


DERIVATIVES: dict[type, Derivative] = {
    Scatter: Derivative(_scatter_operands, _keep_scatter, _pull_scatter, _push_scatter),
    Take: Derivative(
        lambda problem: (problem.src,),
        _keep_take,
        lambda dim, index, grad, needs: (steps.reduce(grad, dim, index),),
        lambda dim, index, src: steps.take(src, dim, index),
    ),
    Cumsum: Derivative(lambda problem: (problem.src,), _keep_cumsum, linear.pull_cumsum, linear.push_cumsum),
    Softmax: Derivative(lambda problem: (problem.src,), _keep_softmax, softmax.pull, softmax.push),
    Dots: Derivative(
        lambda problem: (problem.left, problem.right), _keep_dots, linear.pull_dots, linear.push_dots
    ),
    Histogram: Derivative(
        lambda problem: (problem.weights,), _keep_histogram, linear.pull_histogram, linear.push_histogram
    ),
}
