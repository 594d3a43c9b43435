"""Derivatives of the reductions that must look at each term: all but sums and means that omit no NaN.

The terms are built again, a block of columns at a time, so that a gathered call never holds them all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from keyfold.arrays import tensors
from keyfold.arrays.layout import replace_axis
from keyfold.core import statistics
from keyfold.core.problem import Index, Scatter, keys_of, own_index
from keyfold.core.reductions import REDUCTIONS, term_type
from keyfold.torch import linear, scans, steps, ties
from keyfold.torch.steps import fit, reduce, take, total, widen

# A block has as many terms as the source and the result have elements, or this many if that is more.
BLOCK_TERMS = 1 << 19
_SAFE = 2.0**60  # float32 neither overflows nor underflows on quotients and differences within this


class Slopes(NamedTuple):
    """An output's derivative by a `live` term is `factor / divisor`, and by its old value `own / divisor`."""

    live: Tensor
    factor: Tensor | None = None
    divisor: Tensor | None = None
    own: Tensor | None = None  # a mask or a factor; only with `include_self`


def pull(problem: Scatter, arg: Any, grad: Tensor, needs: Sequence[bool]) -> tuple[Any, ...]:
    """The gradients of the target (as if included), the source and the weights."""
    if arg is None and ties.can_pull(problem, grad):
        return None, ties.pull(problem, grad), None

    def join(parts: list[Any], axis: int) -> tuple[Any, ...]:
        _, src, weights = zip(*parts, strict=True)  # only a `Fresh` target is split
        shared = needs[2] and problem.weights.shape[axis] == 1
        return None, _cat(src, axis), total(*weights) if shared else _cat(weights, axis)

    target, src, weights = _by_blocks(partial(_pull, needs=needs), join, problem, arg, grad)
    return target, src, None if weights is None else fit(weights, problem.weights.dtype)


def push(problem: Scatter, arg: Any, target: Any, src: Any, weights: Any) -> Tensor:
    return _by_blocks(_push, _cat, problem, arg, target, src, weights)


def _cat(parts: Sequence[Any], axis: int) -> Any:
    return None if parts[0] is None else steps.cat(parts, axis)


def _by_blocks(function: Callable[..., Any], join: Callable[..., Any], problem: Scatter, *arrays: Any) -> Any:
    """`function(problem, *arrays)`, on as few blocks of the fibers as keep the terms within bounds."""
    if problem.gather is None:  # the terms are no more than the source
        return function(problem, *arrays)
    dim, count = problem.dim, problem.index.entries()
    room = max(problem.src.numel() + math.prod(problem.target.shape), BLOCK_TERMS)
    problem = replace(problem, index=steps.grouped(problem.index), gather=steps.grouped(problem.gather))

    def split(problem: Scatter, arrays: Sequence[Any]) -> Any:
        fibers = replace_axis(problem.src.shape, dim, 1)
        width = math.prod(fibers)
        if width <= 1 or width * count <= room:
            return function(problem, *arrays)
        axis = next(axis for axis, length in enumerate(fibers) if length > 1)
        step = max(room // count * fibers[axis] // width, 1)
        parts = []
        for start in range(0, fibers[axis], step):
            where = (slice(None),) * axis + (slice(start, start + step),)
            src, weights, *rest = (
                array if array is None or array.shape[axis] == 1 else array[where].contiguous()
                for array in (problem.src, problem.weights, *arrays)
            )
            parts.append(split(replace(problem, src=src, weights=weights), rest))
        return join(parts, axis)

    return split(problem, arrays)


def _pull(problem: Scatter, arg: Any, grad: Tensor, needs: Sequence[bool]) -> tuple[Any, ...]:
    if _has_plain_deviations(problem, grad) and (found := _pull_plain_deviations(problem, grad)) is not None:
        return None, found, None
    dim, dtype = problem.dim, problem.src.dtype
    problem = _in_term_type(problem)
    rows, weights = take(problem.src, dim, problem.gather), problem.weights
    live, factor, divisor, own = _slopes(problem, arg, rows)
    grad = widen(grad) if divisor is None else widen(grad) / divisor
    grad_target = _times(grad, None if own is None else own.conj()) if needs[0] else None
    if not (needs[1] or needs[2]):
        return grad_target, None, None
    if factor is None and weights is None and problem.gather is None:
        grad = fit(grad, dtype)  # nothing more is rounded, so the large arrays can be narrow
    spread = _times(take(grad, dim, problem.index), None if factor is None else factor.conj())
    grad_src = grad_weights = None
    if needs[1]:
        grad_src = _masked(live, spread, None if weights is None else weights.conj())
        if problem.gather is not None:
            grad_src = reduce(grad_src, dim, problem.gather, "sum", steps.holding(grad_src, dtype))
        grad_src = fit(grad_src, dtype)
    if needs[2]:
        grad_weights = _masked(live, spread, rows.conj())
        for axis, length in enumerate(weights.shape):
            if length != grad_weights.shape[axis]:
                grad_weights = linear.sum_over(grad_weights, axis, problem.index.exact)
    return grad_target, grad_src, grad_weights


def _push(problem: Scatter, arg: Any, target: Any, src: Any, weights: Any) -> Tensor:
    problem = _in_term_type(problem)
    rows = take(problem.src, problem.dim, problem.gather)
    live, factor, divisor, own = _slopes(problem, arg, rows)
    terms = total(
        None
        if src is None
        else _masked(live, take(widen(src), problem.dim, problem.gather), problem.weights),
        None if weights is None else _masked(live, weights, widen(rows)),
    )
    tangent = total(
        None if terms is None else reduce(_times(terms, factor), problem.dim, problem.index),
        None if target is None else _times(widen(target), own),
    )
    return tangent if divisor is None else tangent / divisor


def _times(array: Tensor, by: Tensor | None) -> Tensor:
    if by is None:
        return array
    return torch.where(by, array, 0) if by.dtype is torch.bool else array * by


def _masked(live: Tensor, array: Tensor, by: Tensor | None) -> Tensor:
    """`array * by` where `live`. Masking both keeps a dead term's NaN out of higher derivatives too."""
    return _times(_times(array, live), None if by is None else _times(by, live))


def _in_term_type(problem: Scatter) -> Scatter:
    """The problem with its source and weights in the type in which a kernel multiplies them."""
    src, weights = problem.src, problem.weights
    given = [tensors.parse_dtype(each.dtype) for each in (problem.target, src, weights) if each is not None]
    dtype = tensors.NATIVE[term_type(problem.reduce, *given)]
    return replace(problem, src=src.to(dtype), weights=None if weights is None else weights.to(dtype))


def _slopes(problem: Scatter, arg: Any, rows: Tensor) -> Slopes:
    dim, index, weights = problem.dim, problem.index, problem.weights
    if arg is not None:
        return Slopes(take(arg + 1, dim, index) == _ordinals(rows, dim))
    live = steps.is_kept(index, dim, rows.ndim)
    if problem.gather is not None:
        live = live & steps.is_kept(problem.gather, dim, rows.ndim)
    if problem.omit_nan:
        live = live & ~_times(rows, weights).detach().isnan()
    return _SLOPES[problem.reduce](problem, rows, live)


def _terms(problem: Scatter, rows: Tensor, live: Tensor, dead: float) -> Tensor:
    return torch.where(live, rows if problem.weights is None else _masked(live, rows, problem.weights), dead)


def _of_mean(problem: Scatter, rows: Tensor, live: Tensor) -> Slopes:
    return Slopes(live, None, _count(live, problem.dim, problem.index).clamp(min=1))


def _of_product(problem: Scatter, rows: Tensor, live: Tensor) -> Slopes:
    wide = tensors.NATIVE[statistics.widest_float(rows)]
    terms = _terms(problem, rows, live, 1).to(torch.promote_types(rows.dtype, wide))
    return _quotients(problem, terms, live) or _cofactors(problem, terms, live)


def _ordinals(array: Tensor, dim: int) -> Tensor:
    """The positions along `dim`, from 1, which tells them from the 0 that a dropped entry takes."""
    return steps.along(torch.arange(1, array.shape[dim] + 1, device=array.device), dim, array.ndim)


def _count(mask: Tensor, dim: int, index: Index) -> Tensor:
    return reduce(mask, dim, index, "sum", torch.int64)


def _ties(problem: Scatter, rows: Tensor, live: Tensor) -> Slopes:
    dim, index, how = problem.dim, problem.index, problem.reduce
    terms, worst = _times(rows, problem.weights).detach(), REDUCTIONS[how].identity
    # Found again, not saved: the result may have been rounded to a narrower type, or written to since.
    weights = None if problem.weights is None else problem.weights.detach()
    options: dict[str, Any] = {"gather": problem.gather, "weights": weights, "omit_nan": problem.omit_nan}
    best = reduce(problem.src.detach(), dim, index, how, fill=worst, **options)
    own = None
    if problem.include_self:
        old = problem.target.detach().to(best.dtype)  # type: ignore[union-attr]
        best = torch.minimum(best, old) if worst > 0 else torch.maximum(best, old)
        own = _attains(old, best)
    live = _attains(terms, take(best, dim, index)) & live
    return Slopes(live, None, total(_count(live, dim, index), own).clamp(min=1), own)


def _attains(values: Tensor, best: Tensor) -> Tensor:
    return (values == best) | values.isnan()  # a NaN makes the result NaN, and so ties with it


def _shares(problem: Scatter, rows: Tensor, live: Tensor) -> Slopes:
    dim, index = problem.dim, problem.index
    live = live & (_times(rows, problem.weights).detach() != -math.inf)
    terms = _terms(problem, rows, live, -math.inf)
    top = reduce(terms.detach(), dim, index, "amax").clamp(min=torch.finfo(terms.dtype).min)
    powers = torch.where(terms == math.inf, 0, terms - take(top, dim, index)).exp()  # infinite terms tie
    totals = reduce(powers, dim, index)
    return Slopes(live, powers, torch.where(totals == 0, 1, totals))


def _again(problem: Scatter, how: str) -> Tensor:
    """Another reduction of the same terms, with 0 for an empty group."""
    options: dict[str, Any] = {
        "gather": problem.gather,
        "weights": problem.weights,
        "omit_nan": problem.omit_nan,
    }
    return reduce(problem.src, problem.dim, problem.index, how, parameter=problem.parameter, **options)


def _deviations(problem: Scatter, rows: Tensor, live: Tensor) -> Slopes:
    """In the widest type. A group with too few terms, or for the root with equal ones, gives no slope."""
    dim, index, wide = problem.dim, problem.index, tensors.NATIVE[statistics.widest_float(rows)]
    weights = None if problem.weights is None else problem.weights.to(wide)
    problem, count = replace(problem, src=problem.src.to(wide), weights=weights), _count(live, dim, index)
    divisor, has_slope = _deviations_divisor(problem, count)
    live = live & take(has_slope, dim, index)
    terms = _terms(problem, rows.to(wide), live, 0)
    for _ in range(2):  # the second time for what the rounding of the mean left
        terms = _times(terms - take(reduce(terms, dim, index) / count.clamp(min=1), dim, index), live)
    return Slopes(live, terms, torch.where(has_slope, divisor, 1))


def _deviations_divisor(problem: Scatter, count: Tensor) -> tuple[Tensor, Tensor]:
    freedom = (count - int(problem.parameter or 0)).to(problem.src.dtype)
    takes_root = REDUCTIONS[problem.reduce].takes_root
    divisor = freedom * _again(problem, problem.reduce) if takes_root else freedom / 2
    return divisor, (freedom > 0) & (divisor != 0)


def _has_plain_deviations(problem: Scatter, grad: Tensor) -> bool:
    if not (REDUCTIONS[problem.reduce].deviates and grad.is_cpu) or torch.is_grad_enabled():
        return False
    if problem.weights is not None or problem.omit_nan or problem.index.is_elementwise:
        return False
    if tensors.is_traced([problem.src, grad], gradients=False):
        return False
    return not (problem.gather and (keys_of(problem.gather) < 0).any())  # it is grouped, so -1 is dropped


def _pull_plain_deviations(problem: Scatter, grad: Tensor) -> Tensor | None:
    """In the terms' own type and mostly in place, if all is well in range. It cannot be differentiated."""
    dtype, problem = problem.src.dtype, _in_term_type(problem)
    if gather := problem.gather:
        stored = replace(problem, src=take(problem.src, problem.dim, gather), gather=None)
        slopes = _pull_plain_deviations(stored, grad)
        return None if slopes is None else fit(reduce(slopes, problem.dim, gather), dtype)
    dim, index, means = problem.dim, problem.index, _again(problem, "mean")
    divisor, has_slope = _deviations_divisor(problem, steps.count_terms(problem))
    divisor = torch.where(has_slope, divisor, 1)
    if steps.possibly(~((means.abs() < _SAFE) & (divisor < _SAFE) & (divisor > 1 / _SAFE))):
        return None
    scales = widen(grad) / divisor
    if REDUCTIONS[problem.reduce].takes_root:  # the deviations may bring a scale back into range
        sizes = scales.abs()
        if steps.possibly(((sizes < torch.finfo(sizes.dtype).tiny) & (grad != 0)) | (sizes == math.inf)):
            return None
    deviations = take(means, dim, index)
    torch.sub(problem.src, deviations, out=deviations)
    deviations -= take(reduce(deviations, dim, index, "mean"), dim, index)
    return linear.transposed(_times(scales, has_slope), dim, index, None, deviations, dtype)


def _neighbours(problem: Scatter, rows: Tensor, live: Tensor) -> Slopes:
    """The two terms beside a quantile have their shares, and each divides its own among its ties."""
    dim, index, terms = problem.dim, problem.index, _times(rows, problem.weights).detach()
    weights = None if problem.weights is None else problem.weights.detach()
    runs = index if index.is_elementwise else steps.grouped(index)
    problem = replace(problem, src=problem.src.detach(), weights=weights, index=runs)
    _, fraction = statistics.place_of_quantile(_count(live, dim, index), problem.parameter)
    factor = torch.zeros((), dtype=terms.dtype, device=terms.device)
    for how, share in (("lower", 1 - fraction), ("higher", fraction)):
        ties = _attains(terms, take(_again(problem, how), dim, index)) & live
        shares = share.to(terms.dtype) / _count(ties, dim, index).clamp(min=1)
        factor = torch.where(ties, factor + take(shares, dim, index), factor)
    return Slopes(factor != 0, factor)


def _quotients(problem: Scatter, terms: Tensor, live: Tensor) -> Slopes | None:
    """The whole product over each term, if a look at the products shows that this loses nothing."""
    if tensors.is_traced([terms], gradients=False) or not terms.is_cpu:
        return None
    own = reduce(terms, problem.dim, problem.index, "prod", fill=1)
    whole = own * problem.target if problem.include_self else own
    sizes = torch.stack([own, whole]).abs()
    if not ((sizes >= torch.finfo(sizes.dtype).tiny) & sizes.isfinite()).all():
        return None
    return Slopes(live, take(whole, problem.dim, problem.index) / terms, None, own)


def _cofactors(problem: Scatter, rest: Tensor, live: Tensor) -> Slopes:
    """For each term, the product of the others.

    Dividing the whole product by the term fails at a zero, an infinity, or a product out of range. So the
    two least terms and the greatest are set aside, and only ever multiplied. If a zero is still among the
    rest, there are three, and the first and second derivatives are zero whatever it is divided by. Higher
    ones are not, so a result that may be differentiated again does without the division there.
    """
    dim, index, count = problem.dim, problem.index, rest.shape[problem.dim]
    sizes = torch.where(live, rest.detach().abs().nan_to_num(math.inf), math.nan)
    places, aside = [], []
    for how in ("amin", "amin", "amax"):
        _, arg = reduce(sizes, dim, index, how, omit_nan=True, return_arg=True)
        places.append(own_index(arg, count))
        aside.append(torch.where(arg < 0, 1, take(rest, dim, places[-1])))
        rest, sizes = _put(rest, dim, places[-1], 1), _put(sizes, dim, places[-1], math.nan)
    least, second, greatest = aside
    middle = reduce(rest, dim, index, "prod", fill=1)
    own = least * greatest * second * middle if problem.include_self else None
    vanishes = middle == 0
    if problem.include_self:
        middle = middle * problem.target
    divisors = torch.where((rest != 0) & rest.isfinite(), rest, torch.where(rest.real < 0, -1, 1))
    factor = take(middle, dim, index) / divisors
    if _may_be_differentiated(rest) and steps.possibly(vanishes):
        keys = take(torch.where(vanishes, _ordinals(middle, dim), 0), dim, index)
        exact = scans.others(rest, dim, keys)
        if problem.include_self:
            exact = exact * take(problem.target, dim, index)  # type: ignore[arg-type]
        factor = torch.where((keys != 0) & exact.isfinite(), exact, factor)
    factor = factor * take(least * greatest * second, dim, index)
    for place, others in zip(places, (second * greatest, least * greatest, least * second), strict=True):
        factor = _put(factor, dim, place, others * middle)
    return Slopes(live, factor, None, own)


def _may_be_differentiated(array: Tensor) -> bool:
    return (
        array.requires_grad or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    )


def _put(array: Tensor, dim: int, place: Index, values: Tensor | float) -> Tensor:
    src = values if isinstance(values, Tensor) else array.new_full((), values)
    return steps.run(Scatter(array, dim, place, src.expand(place.shape), "replace", False), array, src)


# For each reduction: from the problem, its gathered rows and which of them are terms.
_SLOPES: dict[str, Callable[[Scatter, Tensor, Tensor], Slopes]] = {
    "sum": lambda problem, rows, live: Slopes(live),
    "prod": _of_product,
    "mean": _of_mean,
    "amin": _ties,
    "amax": _ties,
    "logsumexp": _shares,
    "var": _deviations,
    "std": _deviations,
    "median": _neighbours,
    "quantile": _neighbours,
}
