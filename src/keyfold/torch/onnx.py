"""Each problem in those of PyTorch's operators that `torch.onnx.export` translates faithfully.

A dropped entry goes to a spare output, which is cut off. A bad one goes beyond it, for the runtime to refuse.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from keyfold.arrays import tensors
from keyfold.arrays.layout import replace_axis
from keyfold.core.problem import Cumsum, Extent, Fresh, Group, Histogram, Index, Ravel, Scatter, Softmax, Take
from keyfold.core.reductions import REDUCTIONS, on_type
from keyfold.groups import Groups
from keyfold.torch import dispatch, schemas  # noqa: F401  The ops must exist first.
from keyfold.torch.steps import along

_DOUBLINGS = 31  # of a running sum's reach


def _wide(*types: torch.dtype) -> torch.dtype:
    """Runtimes have scatters for few types."""
    if any(dtype.is_complex or dtype is torch.uint64 for dtype in types):
        raise NotImplementedError("keyfold cannot export complex numbers or uint64 to ONNX")
    if torch.float64 in types:
        return torch.float64
    return torch.float32 if any(dtype.is_floating_point for dtype in types) else torch.int64


def _values(index: Index) -> Tensor:
    values = index.values
    if not isinstance(values, Groups):
        return values.long()
    if values._index is not None:
        return values._index.long()
    offsets, entries = values._offsets, index.shape[0]
    starts = offsets.new_zeros(entries + 1).scatter_add(
        0, offsets.clamp(max=entries), torch.ones_like(offsets)
    )
    keys = starts.cumsum(0)[:entries] - 1
    return torch.where(keys < offsets.shape[0] - 1, keys, -1)


def _keys(index: Index, size: Any = None) -> Tensor:
    given, size = _values(index), index.size if size is None else size
    keys = torch.where(given < 0, given + size, given) if index.wrap else given
    spare = torch.full_like(keys, size)
    keys = torch.where((keys >= 0) & (keys < size), keys, spare + int(index.invalid != "skip"))
    return keys if index.ignore is None else torch.where(given == index.ignore, spare, keys)


def _read(src: Tensor, dim: int, keys: Tensor) -> Tensor:
    """Zeros for the spare key."""
    padded = torch.cat([src, src.new_zeros(replace_axis(src.shape, dim, 1))], dim)
    return padded.index_select(dim, keys) if keys.ndim == 1 else padded.gather(dim, keys)


def _identity(reduce: str, dtype: torch.dtype) -> float:
    identity = REDUCTIONS[reduce].identity
    if dtype.is_floating_point or math.isfinite(identity):
        return identity
    return torch.iinfo(dtype).max if identity > 0 else torch.iinfo(dtype).min


def _combined(terms: Tensor, dim: int, keys: Tensor, size: Any, reduce: str = "sum") -> Tensor:
    start = terms.new_full(replace_axis(terms.shape, dim, size + 1), _identity(reduce, terms.dtype))
    keys = along(keys, dim, terms.ndim).expand(terms.shape)
    return start.scatter_reduce(dim, keys, terms, reduce).narrow(dim, 0, size)


def _positions(terms: Tensor, dim: int) -> Tensor:
    return along(torch.arange(terms.shape[dim], device=terms.device), dim, terms.ndim).expand(terms.shape)


def _with_nans(out: Tensor, terms: Tensor, dim: int, keys: Tensor) -> Tensor:
    """A runtime's comparisons may pass over NaN."""
    if not terms.is_floating_point():
        return out
    return torch.where(_combined(terms.isnan().long(), dim, keys, out.shape[dim]) > 0, math.nan, out)


def _stable_order(keys: Tensor, dim: int) -> Tensor:
    return (keys * keys.shape[dim] + _positions(keys, dim)).argsort(dim)


def _variance(terms: Tensor, dim: int, keys: Tensor, counts: Tensor, ddof: float) -> Tensor:
    terms, size = terms.double(), counts.shape[dim]
    deviations = terms - _read(_combined(terms, dim, keys, size) / counts.clamp(min=1), dim, keys)
    squares = _combined(deviations * deviations, dim, keys, size)
    return torch.where(counts > ddof, squares / (counts.double() - ddof), math.nan)


def _quantile(terms: Tensor, dim: int, keys: Tensor, counts: Tensor, q: float) -> Tensor:
    ascending, order = torch.where(terms.isnan(), math.inf, terms).sort(dim)
    their_keys = along(keys, dim, terms.ndim).expand(terms.shape).gather(dim, order)
    runs = ascending.gather(dim, _stable_order(their_keys, dim))
    ranks, starts = (counts - 1).clamp(min=0).double() * q, counts.cumsum(dim) - counts
    shape = replace_axis(terms.shape, dim, counts.shape[dim])
    low, high = (
        _read(runs, dim, (starts + each.long()).expand(shape)) for each in (ranks.floor(), ranks.ceil())
    )
    share = (ranks - ranks.floor()).to(terms.dtype)
    return _with_nans(torch.where(low == high, low, low * (1 - share) + high * share), terms, dim, keys)


def _reduced(terms: Tensor, dim: int, keys: Tensor, size: Any, reduce: str) -> Tensor:
    """A mean is left undivided."""
    facts = REDUCTIONS[reduce]
    if facts.is_linear or reduce == "prod":
        return _combined(terms, dim, keys, size, facts.merge)
    if facts.picks:
        return _with_nans(_combined(terms, dim, keys, size, reduce), terms, dim, keys)
    if facts.overwrites or facts.by_position:
        chosen = _combined(_positions(terms, dim), dim, keys, size, facts.by_position or "amax")
        return _read(terms, dim, chosen.clamp(0, terms.shape[dim]))
    if reduce == "logsumexp":
        peaks = _combined(terms, dim, keys, size, "amax")
        peaks = torch.where(peaks.abs() < math.inf, peaks, 0)
        return _combined((terms - _read(peaks, dim, keys)).exp(), dim, keys, size).log() + peaks
    raise NotImplementedError(f"keyfold cannot export reduce={reduce!r} to ONNX")


def _terms(problem: Scatter, result: torch.dtype) -> tuple[Tensor, Tensor]:
    """With their keys."""
    dim, size, weights = problem.dim, problem.index.size, problem.weights
    wide = _wide(result, problem.src.dtype, *([] if weights is None else [weights.dtype]))
    terms, keys = problem.src.to(wide), _keys(problem.index)
    if problem.gather is not None:
        rows = _keys(problem.gather)
        rows = torch.where(keys == size, torch.full_like(rows, problem.gather.size), rows)
        keys = torch.where(rows == problem.gather.size, torch.full_like(keys, size), keys)
        terms = _read(terms, dim, rows)
    if weights is not None:
        terms = terms * weights.to(wide)
    if problem.omit_nan and terms.is_floating_point():
        keys = along(keys, dim, terms.ndim).expand(terms.shape)
        keys = torch.where(terms.isnan(), keys.clamp(min=size), keys)
    return terms, keys


def _scatter(problem: Scatter) -> Any:
    target, dim, size = problem.target, problem.dim, problem.index.size
    result = tensors.NATIVE[target.dtype] if isinstance(target, Fresh) else target.dtype
    reduce = on_type(problem.reduce, tensors.parse_dtype(result))
    facts, (terms, keys) = REDUCTIONS[reduce], _terms(problem, result)
    counts = _combined(torch.ones_like(keys), dim if keys.ndim > 1 else 0, keys, size)
    counts = along(counts, dim, terms.ndim)
    if facts.counts:
        out = counts.expand(replace_axis(terms.shape, dim, size))
    elif facts.deviates:
        out = _variance(terms, dim, keys, counts, problem.parameter or 0)
        out = out.sqrt() if facts.takes_root else out
    elif facts.ranks and not facts.is_internal:
        out = _quantile(terms, dim, keys, counts, 0.5 if problem.parameter is None else problem.parameter)
    else:
        out = _reduced(terms, dim, keys, size, reduce)
    old = torch.full_like(out, target.fill) if isinstance(target, Fresh) else target.to(out.dtype)
    if problem.include_self and not facts.overwrites:
        out = _MERGES[facts.merge](out, old)
    if facts.divides:
        divisor = (counts + int(problem.include_self)).clamp(min=1)
        out = out / divisor.to(out.dtype) if out.is_floating_point() else (out - out % divisor) // divisor
    out = torch.where(counts > 0, out, old)
    if problem.in_place:
        target.copy_(out)  # type: ignore[union-attr]
        return None
    if not problem.return_arg:
        return out.to(result)
    places = _positions(terms, dim)
    if facts.picks:
        places = torch.where((terms == _read(out, dim, keys)) | (terms != terms), places, terms.shape[dim])
    winners = _combined(places, dim, keys, size, facts.by_position or "amin")
    return out.to(result), torch.where(counts > 0, winners, -1)


_MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "amin": torch.minimum,
    "amax": torch.maximum,
}


def _take(problem: Take) -> Tensor:
    src = problem.src
    return _read(src.to(_wide(src.dtype)), problem.dim, _keys(problem.index)).to(src.dtype)


def _cumsum(problem: Cumsum) -> Tensor:
    """By doubling. The differences of one long running sum would lose a small group after a large one."""
    src, dim, result = problem.src, problem.dim, tensors.NATIVE[problem.dtype]
    keys, size = _keys(problem.index), problem.index.size
    order = _stable_order(keys, 0).flip(0) if problem.reverse else _stable_order(keys, 0)
    places, ascending = _positions(keys, 0), keys.index_select(0, order)
    starts = _read(_combined(places, 0, ascending, size, "amin"), 0, ascending)
    sums = src.to(_wide(result, src.dtype)).index_select(dim, order)
    for step in range(_DOUBLINGS):
        earlier = places - (1 << step)
        reaches = along(earlier >= starts, dim, src.ndim)
        sums = sums + torch.where(reaches, sums.index_select(dim, earlier.clamp(min=0)), 0)
    sums = sums.index_select(dim, order.argsort())
    return torch.where(along(keys < size, dim, src.ndim), sums, 0).to(result)


def _softmax(problem: Softmax) -> Tensor:
    src, dim, size, keys = problem.src, problem.dim, problem.index.size, _keys(problem.index)
    peaks = _reduced(src, dim, keys, size, "amax")
    is_alive = _read((peaks != -math.inf).long(), dim, keys) > 0
    shifted = torch.where(is_alive, src - _read(peaks, dim, keys), -math.inf)
    totals = _read(_combined(shifted.exp(), dim, keys, size), dim, keys)
    totals = torch.where(is_alive, totals, 1)
    return shifted - totals.log() if problem.log else shifted.exp() / totals


def _joint_keys(indices: tuple[Index, ...], sizes: list[Any]) -> tuple[Tensor, Any]:
    """With the number of outputs."""
    digits, count = [_keys(index, size) for index, size in zip(indices, sizes, strict=True)], math.prod(sizes)
    joint = torch.zeros_like(digits[0])
    for digit, size in zip(digits, sizes, strict=True):
        joint = joint * size + digit
    for beyond in (1, 0):  # an entry that is dropped is not checked
        for digit, size in zip(digits, sizes, strict=True):
            joint = torch.where(digit == size + beyond, torch.full_like(joint, count + beyond), joint)
    return joint, count


def _ravel(problem: Ravel) -> Tensor:
    joint, count = _joint_keys(problem.indices, [index.size for index in problem.indices])
    return torch.where(joint == count, -1, torch.where(joint > count, count + 1, joint))


def _length(index: Index, least: Any = 0) -> Any:
    values = _values(index).reshape(-1)
    values = values if index.ignore is None else torch.where(values == index.ignore, -1, values)
    length = torch.cat([values + 1, values.new_full((1,), least)]).max().item()
    torch._check(length >= 0)
    return length


def _histogram(problem: Histogram) -> Tensor:
    first, result = problem.inputs[0], tensors.NATIVE[problem.dtype]
    sizes = [_length(first, first.size)] if problem.grows else [index.size for index in problem.inputs]
    keys, count = _joint_keys(problem.inputs, sizes)
    terms = torch.ones_like(keys) if problem.weights is None else problem.weights
    kept = [axis for axis in range(keys.ndim) if axis not in problem.dims]
    batch, entries = (
        [keys.shape[axis] for axis in kept],
        math.prod([keys.shape[axis] for axis in problem.dims]),
    )
    keys, terms = (
        each.permute(*kept, *problem.dims).reshape(math.prod(batch), entries)
        for each in (keys, terms.to(_wide(result, terms.dtype)))
    )
    return _combined(terms, 1, keys, count).reshape(*batch, *sizes).to(result)


def _extent(problem: Extent) -> Tensor:
    return _values(problem.index).new_zeros((_length(problem.index), 0))


def _group(problem: Group) -> tuple[Tensor, ...]:
    size, keys = problem.index.size, _keys(problem.index)
    counts = _combined(torch.ones_like(keys), 0, keys, size)
    order = _stable_order(keys, 0)
    offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    return offsets, order.int(), torch.where(keys == size, -1, keys).int()


_EXPORTS: dict[type, Callable[[Any], Any]] = {
    Scatter: _scatter,
    Take: _take,
    Cumsum: _cumsum,
    Softmax: _softmax,
    Histogram: _histogram,
    Ravel: _ravel,
    Extent: _extent,
    Group: _group,
}


def _functionalize(mode: Any, op: Any, types: Any, arguments: Any, options: Any) -> Any:
    """The exporter retraces every program in this mode, one that was exported earlier too."""
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(op, types, arguments, options)
    problem = schemas.UNPACK[op._opname](*arguments)
    if type(problem) not in _EXPORTS:
        raise NotImplementedError(f"keyfold cannot export {op} to ONNX")
    with mode:
        return _EXPORTS[type(problem)](problem)


_library = torch.library.Library("keyfold", "FRAGMENT")
for _name in schemas.UNPACK:
    torch.library.register_torch_dispatch(
        f"keyfold::{_name}", FunctionalTensorMode, _functionalize, lib=_library
    )
