"""A slow, plain twin of every forward operator, in extended precision and written from the contract.

Each function takes the arguments of its namesake (arrays, tensors or lists, but no `Groups`), drops the
entries that are out of range, and gives an `Expected`:

    reference.check(kf.index_add(x, 0, i, s), reference.index_add(x, 0, i, s))
"""

import math

import numpy as np
import torch

from comparison import BFLOAT16, Expected, host, is_inexact, rounded, widen
from comparison import bits as bits
from comparison import check as check

TOLERANCE = 1e-5
ROUNDING64 = 2.0**-53


def _is_double(dtype):
    return dtype in (np.float64, np.complex128)


def _fold(ufunc, start, size, slots, terms):
    out = np.full(size, start, terms.dtype)
    ufunc.at(out, slots, terms)
    return out


def _first_winners(reduce, size, slots, terms):
    """For each output, which term is the first greatest (or least). NaN beats all, and -0 < +0."""
    if terms.dtype.kind == "f":
        terms = -terms if reduce == "amax" else terms
        number = ~np.isnan(terms)
        ranks = number & ~np.signbit(terms), np.where(number, terms, 0), number
    else:
        order = np.unique(terms, return_inverse=True)[1]
        ranks = (-order if reduce == "amax" else order,)
    order = np.lexsort((*ranks, slots))
    return order[np.searchsorted(slots[order], np.arange(size))]


def _reduce_integers(reduce, size, slots, terms, counts):
    if reduce == "mean":
        return _fold(np.add, 0, size, slots, terms.astype(object)) // counts.astype(object)
    return (
        _fold(np.add, 0, size, slots, terms) if reduce == "sum" else _fold(np.multiply, 1, size, slots, terms)
    )


def _reduce_floats(reduce, size, slots, terms, counts, dtype):
    """The results and their slack."""
    # Plain summation's bound has n - 1 roundings; the others here are a weight's and a mean's.
    share = (counts + 3) * ROUNDING64 if _is_double(dtype) else TOLERANCE
    if reduce == "prod":
        product = _fold(np.multiply, 1, size, slots, terms)
        share = 4 * counts * (ROUNDING64 if _is_double(dtype) else 2.0**-24)
        return product, share * np.abs(product)
    if reduce == "logsumexp":
        peak = _fold(np.maximum, -np.inf, size, slots, terms)
        shift = np.where(np.isfinite(peak), peak, 0)
        result = shift + np.log(_fold(np.add, 0, size, slots, np.exp(terms - shift[slots])))
        return result, 4 * share * (1 + np.abs(shift))
    total = _fold(np.add, 0, size, slots, terms)
    magnitude = _fold(np.add, 0, size, slots, np.where(np.isfinite(terms), np.abs(terms), 0))
    promised = magnitude <= np.finfo(np.float64 if _is_double(dtype) else np.float32).max
    slack = np.where(promised, share * magnitude, np.inf)
    if reduce == "sum":
        return total, slack
    parts = total[:, None].view(np.longdouble) / counts[:, None]  # an infinite part leaves the other alone
    return parts.view(total.dtype)[:, 0], slack / counts


def _statistic(reduce, terms, parameter, dtype):
    """Of one output's terms: the result and its slack."""
    count = len(terms)
    if reduce == "count":
        return count, 0
    if reduce in ("var", "std"):
        shifted = terms - terms[0]
        result = (
            ((shifted - shifted.mean()) ** 2).sum() / (count - parameter) if count > parameter else np.nan
        )
        result = np.sqrt(result) if reduce == "std" else result
        return result, result * (4 * (count + 3) * ROUNDING64 if _is_double(dtype) else TOLERANCE)
    if np.isnan(terms).any():
        return np.nan, 0
    ascending, position = np.sort(terms), (count - 1) * np.float64(parameter)
    lower, upper, fraction = ascending[math.floor(position)], ascending[math.ceil(position)], position % 1
    result = lower if lower == upper else lower * (1 - fraction) + upper * fraction
    return result, (abs(lower) + abs(upper)) * (4 * ROUNDING64 if _is_double(dtype) else 2.0**-22)


def _statistics(reduce, size, slots, terms, parameter, dtype):
    pairs = [_statistic(reduce, terms[slots == slot], parameter, dtype) for slot in range(size)]
    result, slack = np.array(pairs, np.longdouble).reshape(size, 2).T
    return result, np.maximum(slack, np.finfo(np.longdouble).tiny)


@np.errstate(all="ignore")
def combine(old, slots, terms, reduce, include_self, weights=None, omit_nan=False, places=None, parameter=0):
    """Reduce `weights[j] * terms[j]` into `old.flat[slots[j]]`, leaving out negative slots.

    With `places`, also give `places[j]` of each output's first winning term.
    """
    dtype, inexact = old.dtype, is_inexact(old.dtype)
    value, copies = old.flatten(), terms
    # Python's integers are compared and averaged whole. A sum or a product may as well wrap at once.
    whole = dtype.kind != "b" and reduce in ("amin", "amax", "mean", "first", "last")
    convert = (
        widen if inexact or reduce == "count" else lambda array: array.astype(object if whole else dtype)
    )
    terms = convert(terms) if weights is None else convert(terms) * convert(weights)
    terms = terms.astype(np.clongdouble) if dtype.kind == "c" else terms
    kept = (slots >= 0) & ~(omit_nan & (terms != terms))
    touched, slots = np.unique(slots[kept], return_inverse=True)
    terms, size = terms[kept], len(touched)
    if reduce == "replace":
        value[touched] = copies[kept][_fold(np.maximum, 0, size, slots, np.arange(len(slots)))]
        return Expected(value.reshape(old.shape))
    if include_self:
        slots, terms = np.append(np.arange(size), slots), np.append(convert(value[touched]), terms)
    counts = np.bincount(slots, minlength=size)
    if reduce in ("count", "var", "std", "median", "quantile"):
        result, slack = _statistics(reduce, size, slots, terms, parameter, dtype)
    elif reduce in ("amin", "amax", "first", "last"):
        if reduce in ("first", "last"):
            winners = _first_winners(
                "amin" if reduce == "first" else "amax", size, slots, np.arange(len(slots))
            )
        else:
            winners = _first_winners(reduce, size, slots, terms)
        result = terms[winners]
        slack = (
            np.zeros(size)
            if weights is None or not inexact
            else np.abs(result) * (2.0**-23, 2 * ROUNDING64)[_is_double(dtype)]
        )
    elif inexact:
        result, slack = _reduce_floats(reduce, size, slots, terms, counts, dtype)
        slack = np.maximum(slack, np.finfo(np.longdouble).tiny)  # the sign of a computed zero is free
    else:
        result = _reduce_integers(reduce, size, slots, terms, counts)
    if whole and not inexact:
        result = (result % 2**64).astype(np.uint64).astype(dtype)
    value[touched] = rounded(result, dtype) if inexact else result
    expected = Expected(value.reshape(old.shape))
    if inexact:
        expected.wide, expected.slack = (
            np.zeros(old.shape, result.dtype),
            np.full(old.shape, np.nan, np.longdouble),
        )
        expected.wide.flat[touched] = result
        expected.slack.flat[touched] = np.where(np.isfinite(result) | (reduce in ("sum", "mean")), slack, 0)
    if places is None:
        return expected
    arg = np.full(old.shape, -1, np.int64)
    arg.flat[touched] = places[kept][winners]
    return expected, Expected(arg)


def _keys(index, size, ignore=None):
    """The index as int64, with -1 for an entry that is dropped."""
    index = host(index)
    index = index.astype(np.uint8) if index.dtype == bool or not index.size else index
    return np.where((index >= 0) & (index < size) & (index != ignore), index.astype(np.int64), -1)


def _extent(index, ignore=None):
    index = host(index).astype(np.uint8) if host(index).dtype == bool else host(index)
    return max(int(index[index != ignore].max()) + 1, 0) if (index != ignore).any() else 0


def _data(value, dtype):
    """Python numbers take the type; arrays keep theirs."""
    return host(value) if isinstance(value, np.ndarray | torch.Tensor) else np.array(value, dtype)


def _along(vector, dim, rank):
    return vector.reshape([-1 if axis == dim % rank else 1 for axis in range(rank)])


def _slots(shape, dim, keys):
    """The flat position in an array of `shape` for each element of `keys`, which stands in for axis `dim`."""
    coordinates = list(np.indices(keys.shape, sparse=True))
    coordinates[dim] = keys
    flat = sum(each * math.prod(shape[axis + 1 :]) for axis, each in enumerate(coordinates))
    return np.where(keys < 0, -1, flat).ravel()


def _with_length(shape, dim, length):
    return tuple(length if axis == dim % len(shape) else each for axis, each in enumerate(shape))


def _rows(
    old, dim, keys, src, reduce, include_self, weights=None, omit_nan=False, return_arg=False, parameter=0
):
    shape = old.shape or (1,)
    terms = _with_length(shape, dim, keys.size)

    def each(array):
        return np.broadcast_to(array, terms).ravel()

    slots = _slots(shape, dim, np.broadcast_to(_along(keys, dim, len(shape)), terms))
    places = each(_along(np.arange(keys.size), dim, len(shape))) if return_arg else None
    weights = None if weights is None else each(weights)
    return combine(old, slots, each(src), reduce, include_self, weights, omit_nan, places, parameter)


def _gathered(src, dim, keys, gather):
    """The keys, less those whose row does not exist, and the rows."""
    rows = _keys(gather, src.shape[dim]).ravel()
    return np.where(rows < 0, -1, keys), take(src, rows, dim=dim).value


def _result_type(dtype):
    return (
        BFLOAT16
        if "bfloat16" in str(dtype)
        else np.dtype(dtype if not isinstance(dtype, torch.dtype) else str(dtype)[6:])
    )


def _has_tensor(*values):
    return any(isinstance(value, torch.Tensor) for value in values)


def scatter_reduce(input, dim, index, src, reduce, *, include_self=True, ignore_index=None, invalid=None):
    old = host(input)
    shape = old.shape or (1,)
    keys, src = np.atleast_1d(_keys(index, shape[dim], ignore_index)), _data(src, old.dtype)
    if not keys.size:
        return Expected(old.copy())
    src = src[tuple(map(slice, keys.shape))] if src.ndim else np.broadcast_to(src, keys.shape)
    return combine(old, _slots(shape, dim, keys), src.ravel(), reduce, include_self)


def scatter(input, dim, index, src, **options):
    return scatter_reduce(input, dim, index, src, "replace", **options)


def scatter_add(input, dim, index, src, **options):
    return scatter_reduce(input, dim, index, src, "sum", **options)


def index_reduce(
    input, dim, index, source, reduce, *, include_self=True, ignore_index=None, invalid=None, alpha=1
):
    old = host(input)
    keys = _keys(index, (old.shape or (1,))[dim], ignore_index).ravel()
    weights = None if alpha == 1 else np.array(alpha, None if is_inexact(old.dtype) else old.dtype)
    return _rows(old, dim, keys, _data(source, old.dtype), reduce, include_self, weights)


def index_add(input, dim, index, source, **options):
    return index_reduce(input, dim, index, source, "sum", **options)


def scatter_add_with_sorted(input, value, sorted_index, pos=None, *, ignore_index=None, invalid=None):
    old = host(input)
    keys, value = _keys(sorted_index, len(old), ignore_index), _data(value, old.dtype)
    if value.shape == keys.shape + old.shape[1:]:
        value = value.reshape(keys.size, *old.shape[1:])
    keys = keys.ravel()
    if pos is not None and value.ndim:
        keys, value = _gathered(value, 0, keys, pos)
    return _rows(old, 0, keys, value, "sum", True)


def _default_type(reduce, src, weights, tensors):
    real = np.dtype(np.float32 if tensors else np.float64)
    term = src
    if reduce == "count":
        return np.int64
    if isinstance(weights, np.ndarray | torch.Tensor):
        pair = [src, host(weights).dtype]
        if is_inexact(pair[0]) != is_inexact(pair[1]):
            pair = [each if is_inexact(each) or np.can_cast(each, real) else real for each in pair]
        if BFLOAT16 in pair and not all(each == BFLOAT16 or each.itemsize == 1 for each in pair):
            pair = [np.float32 if each == BFLOAT16 else each for each in pair]
        term = np.result_type(*pair)
    elif weights is not None and not is_inexact(src) and np.size(weights):
        kind = np.asarray(weights).dtype.kind
        term = real if kind == "f" else src if kind == "b" or src == np.uint64 else np.dtype(np.int64)
    if is_inexact(term) or (
        reduce in ("amin", "amax", "first", "last") and (weights is None or term.kind == "b")
    ):
        return term
    if reduce in ("mean", "logsumexp", "var", "std", "median", "quantile"):
        return real
    return np.int64 if tensors and term != np.uint64 else np.zeros(1, term).sum().dtype


def aggregate(
    src,
    index,
    reduce="sum",
    *,
    size=None,
    dim=0,
    fill=None,
    gather=None,
    weights=None,
    ignore_index=None,
    nan="propagate",
    dtype=None,
    return_arg=False,
    invalid=None,
    ddof=0,
    q=0.5,
):
    if isinstance(reduce, tuple):
        options = {name: value for name, value in locals().items() if name != "reduce"}
        plain = {"fill": None, "dtype": None}
        return tuple(
            aggregate(reduce=each, **options | (plain if each == "count" else {})) for each in reduce
        )
    reduce = {"min": "amin", "max": "amax"}.get(reduce, reduce)
    parameter = {"var": ddof, "std": ddof, "median": 0.5}.get(reduce, q)
    tensors = _has_tensor(src, index)
    size = _extent(index, ignore_index) if size is None else size
    keys, src = _keys(index, size, ignore_index), host(src)
    src = src if src.ndim else np.broadcast_to(src, keys.shape)
    if dtype is None:
        dtype = _default_type(reduce, src.dtype, weights, tensors)
    if fill is None:
        no_value = np.nan if nan == "omit" and is_inexact(_result_type(dtype)) else 0
        fill = {"sum": 0, "count": 0, "prod": 1, "logsumexp": -np.inf}.get(reduce, no_value)
        fill = np.nan if reduce in ("var", "std", "median", "quantile") else fill
    old = np.full(_with_length(src.shape, dim, size), fill, _result_type(dtype))
    if gather is not None:
        keys, src = _gathered(src, dim, keys, gather)
    if weights is not None:
        weights = host(weights)
        missing = (1,) * (src.ndim - weights.ndim)
        weights = (
            _along(weights, dim, src.ndim) if weights.ndim == 1 else weights.reshape(weights.shape + missing)
        )
    return _rows(old, dim, keys, src, reduce, False, weights, nan == "omit", return_arg, parameter)


@np.errstate(all="ignore")
def cumsum(src, index, *, size=None, dim=0, nan="propagate", dtype=None, ignore_index=None, invalid=None):
    dtype = np.dtype(
        _result_type(dtype or _default_type("sum", host(src).dtype, None, _has_tensor(src, index)))
    )
    keys = _keys(index, _extent(index, ignore_index) if size is None else size, ignore_index)
    terms = np.moveaxis(widen(host(src)) if is_inexact(dtype) else host(src).astype(dtype), dim, 0)
    terms = np.where(terms != terms, 0, terms) if nan == "omit" and is_inexact(dtype) else terms
    sums, sizes = np.zeros_like(terms), np.zeros(terms.shape, np.longdouble)
    for key in np.unique(keys[keys >= 0]):
        own = terms[keys == key]
        sums[keys == key] = own.cumsum(0, terms.dtype)
        sizes[keys == key] = np.abs(own).cumsum(0) * (
            len(own) * ROUNDING64 if _is_double(dtype) else TOLERANCE
        )
    sums, sizes = np.moveaxis(sums, 0, dim), np.moveaxis(sizes, 0, dim)
    if not is_inexact(dtype):
        return Expected(sums)
    expected = Expected(rounded(sums, dtype))
    expected.wide, expected.slack = sums, np.where(np.isfinite(sums), sizes + np.finfo(np.longdouble).tiny, 0)
    return expected


def take(input, index, *, dim=0, ignore_index=None, invalid=None):
    src = host(input)
    padded = np.concatenate([src, np.zeros(_with_length(src.shape, dim, 1), src.dtype)], dim)
    return Expected(np.asarray(np.take(padded, _keys(index, src.shape[dim], ignore_index), dim)))


@np.errstate(all="ignore")
def softmax(src, index, *, size=None, dim=0, log=False, ignore_index=None, invalid=None):
    dtype, src = host(src).dtype, np.moveaxis(widen(host(src)), dim, 0)
    keys = _keys(index, _extent(index, ignore_index) if size is None else size, ignore_index)
    logs, slack = np.full_like(src, -np.inf), np.zeros_like(src)
    for key in np.unique(keys[keys >= 0]):
        shifted = src[keys == key] - src[keys == key].max(0)
        masked = np.isneginf(src[keys == key]).all(0)
        logs[keys == key] = np.where(masked, -np.inf, shifted - np.log(np.exp(shifted).sum(0)))
        double = (len(shifted) + 16 + 4 * np.abs(logs[keys == key])) * ROUNDING64
        slack[keys == key] = double if _is_double(dtype) else 2 * TOLERANCE + np.abs(shifted) * 2.0**-22
    slack[~np.isfinite(logs)] = 0
    wide = logs if log else np.exp(logs)
    if not log:  # a result below the normal range may be flushed
        slack = (
            slack * np.nan_to_num(wide)
            + (slack > 0) * np.finfo(np.float64 if _is_double(dtype) else np.float32).tiny
        )
    wide, slack = np.moveaxis(wide, 0, dim), np.moveaxis(slack, 0, dim)
    return Expected(rounded(wide, dtype), wide, slack)


def at(array, indices, values, reduce="sum", *, ignore_index=None, invalid=None):
    """The array after the call. NumPy's own indexing finds the slots, so no index may be out of range."""
    old = host(array)
    items = indices if isinstance(indices, tuple) else (indices,)
    items = tuple(host(item) if isinstance(item, torch.Tensor) else item for item in items)
    places = np.arange(old.size).reshape(old.shape)
    if ignore_index is not None:  # an ignored value names one more place at the end of its axis
        places = np.pad(places, (0, 1), constant_values=-1)
        items = (*items, *[slice(None)] * (old.ndim - len(items)))
        items = tuple(
            np.s_[: old.shape[axis]]
            if isinstance(item, slice)
            else np.where(np.equal(item, ignore_index), -1, np.mod(item, old.shape[axis]).astype(np.int64))
            for axis, item in enumerate(items)
        )
    slots = np.asarray(places[items])
    return combine(
        old, slots.ravel(), np.broadcast_to(_data(values, old.dtype), slots.shape).ravel(), reduce, True
    )


def bincount(
    input, weights=None, minlength=0, *, length=None, dim=None, ignore_index=None, dtype=None, invalid=None
):
    inputs = input if isinstance(length, tuple) else (input,)
    if dtype is None and weights is not None:
        given = host(weights).dtype
        kept_by_torch = _has_tensor(*inputs, weights) and given in (np.float32, np.complex64)
        dtype = given if kept_by_torch else np.complex128 if given.kind == "c" else np.float64
    if length is None:
        length = max(_extent(input, ignore_index), minlength)
    lengths = length if isinstance(length, tuple) else (length,)
    keys = [_keys(each, size, ignore_index) for each, size in zip(inputs, lengths, strict=True)]
    shape = keys[0].shape
    counted = range(len(shape)) if dim is None else np.atleast_1d(dim) % max(len(shape), 1)
    batch = [axis for axis in range(len(shape)) if axis not in counted]
    old = np.zeros([shape[axis] for axis in batch] + list(lengths), _result_type(dtype or np.int64))
    slots = np.zeros(shape, np.int64)
    for coordinate, size in zip(
        [np.indices(shape, sparse=True)[axis] for axis in batch] + keys, old.shape, strict=True
    ):
        slots = slots * size + coordinate
    slots = np.where(np.min(keys, 0) < 0, -1, slots).ravel()
    return combine(
        old, slots, np.broadcast_to(host(1 if weights is None else weights), shape).ravel(), "sum", False
    )


def group(index, size=None, *, ignore_index=None, invalid=None):
    """`sorted_index`, `pos` and `offsets`."""
    size = _extent(index, ignore_index) if size is None else size
    keys = _keys(index, size, ignore_index)
    pos = np.argsort(keys, kind="stable")[np.count_nonzero(keys < 0) :]
    return keys[pos], pos, np.searchsorted(keys[pos], np.arange(size + 1))


def index_of_segments(offsets, entries):
    """The index that offsets stand for, with -1 for an entry outside them."""
    index, offsets = np.full(entries, -1), host(offsets).tolist()
    for key in range(len(offsets) - 1):
        index[offsets[key] : offsets[key + 1]] = key
    return index
