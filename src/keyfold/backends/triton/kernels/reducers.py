# mypy: allow-untyped-defs, disable-error-code="assignment, misc"
"""The reductions. Kernels know none of them: they `lift` terms into states, `merge` those and `finish` one.

A state is a tuple of tensors. It ends with the number of its terms if `Reducer.counts` is set.

| `Reducer.kind` | state |
|---|---|
| sum, prod | the value |
| halves | the sums of the low and of the high 32 bits, so that an integer mean never overflows |
| greatest | an integer that ascends with the term (descends, for amin), and with `ranks` its position |
| last | the position and the value |
| logsumexp | the greatest term, and the sum of the others' exponentials divided by its own |
| proof | see `proofs` |
| tally | the greatest real part as an integer, and the sum of the imaginary parts that come with it |
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.formulas import exponential
from keyfold.backends.triton.kernels.jit import bits_type, device_function
from keyfold.backends.triton.kernels.proofs import merge_proofs, proven
from keyfold.backends.triton.kernels.views import View, convert, from_bits, load, store
from keyfold.backends.triton.runtime.recipe import Buffer
from keyfold.core.dtypes import DType


@dataclass(frozen=True)
class Reducer:
    kind: str
    term: tl.dtype  # of one part
    paired: bool
    descends: bool
    divides: bool
    ranks: bool
    counts: bool  # terms may be left out on the way, so the length of a run is not their number
    omit_nan: bool
    include_self: bool
    splits_exp: bool
    dtypes: tuple[DType, ...]  # of the parts of a state
    types: tuple[tl.dtype, ...]  # the same, for kernels
    neutral: tuple[int, ...]  # the bits of the state of no terms

    @property
    def parts(self) -> int:
        """Of a state, without its count."""
        return len(self.types) - self.counts


class Target(NamedTuple):
    out: View
    base: View | None  # the old values, if anything reads them
    arg: Buffer | None  # the positions that win, or the flag of a proof that fails
    fill: tuple[int, int] | None  # for outputs with no term, unless they keep or copy the old value
    writes_all: bool


@device_function
def as_term(value, REDUCER: tl.constexpr):
    term = (convert(value[0], REDUCER.term),)
    if len(value) == 2:
        term = (term[0], convert(value[1], REDUCER.term))
    elif REDUCER.paired:
        term = (term[0], tl.full(term[0].shape, 0, REDUCER.term))
    return term


@device_function
def multiply(x, y):
    if len(x) == 2:  # noqa: SIM108
        product = (x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0])
    else:
        product = (x[0] * y[0],)
    return product


@device_function
def neutral_part(like, PART: tl.constexpr, REDUCER: tl.constexpr):
    return from_bits(
        tl.full(like.shape, REDUCER.neutral[PART], bits_type(REDUCER.types[PART])), REDUCER.types[PART]
    )


@device_function
def neutral(like, REDUCER: tl.constexpr):
    state = ()
    for part in tl.static_range(len(REDUCER.types)):
        state += (neutral_part(like, part, REDUCER),)
    return state


@device_function
def only_where(live, state, REDUCER: tl.constexpr):
    """`state` where `live`, and the neutral one elsewhere."""
    kept = ()
    for part in tl.static_range(len(REDUCER.types)):
        kept += (tl.where(live, state[part], neutral_part(live, part, REDUCER)),)
    return kept


@device_function
def lift(term, position, live, REDUCER: tl.constexpr):
    """The states of single terms."""
    x = term[0]
    if REDUCER.omit_nan:
        live &= (x == x) & (term[-1] == term[-1])
    if REDUCER.kind == "greatest":
        state = (_to_ordered(x, REDUCER),)
        if REDUCER.ranks:
            state += (position,)
    elif REDUCER.kind == "last":
        state = (position,) + term  # noqa: RUF005
    elif REDUCER.kind == "halves":
        state = (x.to(tl.int64) & 0xFFFFFFFF, x.to(tl.int64) >> 32)
        if REDUCER.term == tl.uint64:
            state = (state[0], state[1] & 0xFFFFFFFF)
    elif REDUCER.kind == "logsumexp":
        state = (x, tl.full(x.shape, 0, x.dtype))
    elif REDUCER.kind == "proof":
        state = (x.to(tl.float64) + 0.0,) + neutral(x, REDUCER)[1 : REDUCER.parts]  # noqa: RUF005
    elif REDUCER.kind == "tally":
        state = (_by_sign(tl.where(x == 0, 0, x).to(REDUCER.types[0], bitcast=True), REDUCER), term[1])
    else:
        state = (x.to(REDUCER.types[0]),)
        if REDUCER.paired:
            state += (term[1].to(REDUCER.types[0]),)
    if REDUCER.counts:
        state += (live.to(tl.int64),)
    return only_where(live, state, REDUCER)


@device_function
def merge(x, y, REDUCER: tl.constexpr):
    if REDUCER.kind == "greatest":
        state = (tl.maximum(x[0], y[0]),)
        if REDUCER.ranks:
            state += (tl.where((x[0] > y[0]) | ((x[0] == y[0]) & (x[1] < y[1])), x[1], y[1]),)
    elif REDUCER.kind == "last":
        state = ()
        for part in tl.static_range(2 + REDUCER.paired):
            state += (tl.where(x[0] > y[0], x[part], y[part]),)
    elif REDUCER.kind == "logsumexp":
        leads = x[0] > y[0]
        peak = tl.where(leads, x[0], y[0])
        lesser = (tl.where(leads, y[1], x[1]) + 1) * _share(tl.where(leads, y[0], x[0]), peak, REDUCER)
        state = (peak, tl.where(leads, x[1], y[1]) + lesser)
    elif REDUCER.kind == "proof":
        state = merge_proofs(x, y, REDUCER.parts)
    elif REDUCER.kind == "tally":
        state = (tl.maximum(x[0], y[0]), tl.where(x[0] < y[0], 0, x[1]) + tl.where(y[0] < x[0], 0, y[1]))
    elif REDUCER.kind == "prod":
        state = multiply((x[0], x[1]), (y[0], y[1])) if REDUCER.paired else (x[0] * y[0],)
    else:
        tl.static_assert(REDUCER.kind == "sum" or REDUCER.kind == "halves")
        state = (x[0] + y[0],)
        if REDUCER.paired or REDUCER.kind == "halves":
            state += (x[1] + y[1],)
    if REDUCER.counts:
        state += (x[-1] + y[-1],)
    return state


@device_function
def _share(x, peak, REDUCER: tl.constexpr):
    # Infinities must not meet in a difference.
    return exponential(tl.where(x == peak, 0, x - peak), REDUCER.splits_exp)


@device_function
def merge_last_axis(state, HALVINGS: tl.constexpr, REDUCER: tl.constexpr):
    """Merge neighbours until the last of three axes has length 1.

    `tl.sum` would add in an order that follows the compiler's layout, and so the arrays' alignment.
    """
    for _ in tl.static_range(HALVINGS):
        evens, odds = (), ()
        for part in tl.static_range(len(REDUCER.types)):
            x = state[part]
            even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
            evens += (even,)
            odds += (odd,)
        state = merge(evens, odds, REDUCER)
    return state


@device_function
def _by_sign(bits, REDUCER: tl.constexpr):
    """From a float's bits to an integer in its order, or back. A NaN lies at the end that its sign names."""
    return tl.where(bits < 0, bits ^ ~REDUCER.neutral[0], bits)


@device_function
def _to_ordered(x, REDUCER: tl.constexpr):
    """A signed integer in the order of the reduction, in which -0 is below +0 and NaN beats everything."""
    LEAST: tl.constexpr = REDUCER.neutral[0]
    if REDUCER.term.is_floating():
        key = _by_sign(x.to(REDUCER.types[0], bitcast=True), REDUCER)
    else:
        key = x.to(REDUCER.types[0])
        if REDUCER.term.is_int_unsigned():
            key ^= LEAST
    if REDUCER.descends:
        key = ~key
    if REDUCER.term.is_floating():
        key = tl.where(x == x, key, ~LEAST)
    return key


@device_function
def _from_ordered(key, REDUCER: tl.constexpr):
    LEAST: tl.constexpr = REDUCER.neutral[0]
    if REDUCER.descends:
        key = ~key
    if REDUCER.term.is_floating():
        x = _by_sign(key, REDUCER).to(REDUCER.term, bitcast=True)
    elif REDUCER.term.is_int_unsigned():
        x = key ^ LEAST
    else:
        x = key
    return x


@device_function
def _floored_mean(low, high, terms):
    """Long division of `high * 2**32 + low`. The sum of the low halves is unsigned."""
    high += (low >> 32) & 0xFFFFFFFF
    quotient = tl.where(high < 0, high - (terms - 1), high) // terms
    rest = high - quotient * terms
    for shift in tl.static_range(16, -1, -16):
        rest = (rest << 16) | ((low >> shift) & 0xFFFF)
        quotient = (quotient << 16) + rest // terms
        rest %= terms
    return quotient


@device_function
def _finished_part(x, terms, REDUCER: tl.constexpr):
    if REDUCER.divides:
        x = x / terms.to(tl.float64) if x.dtype == tl.float64 else tl.div_rn(x, terms.to(tl.float32))
    if REDUCER.kind == "sum" and x.dtype.is_floating() and not REDUCER.include_self:
        x += 0.0  # a sum starts from +0, as in PyTorch
    return x


@device_function
def _result(state, terms, REDUCER: tl.constexpr):
    if REDUCER.kind == "greatest":
        value = (_from_ordered(state[0], REDUCER),)
    elif REDUCER.kind == "last":
        value = (state[1], state[2]) if REDUCER.paired else (state[1],)
    elif REDUCER.kind == "tally":
        value = (_from_ordered(state[0], REDUCER), state[1])
    elif REDUCER.kind == "halves":
        value = (_floored_mean(state[0], state[1], terms),)
    elif REDUCER.kind == "logsumexp":
        whole = state[1] + 1  # log1p: the quotient undoes its rounding
        kept = tl.where(whole == 1, 1, whole - 1)
        value = (state[0] + tl.where(whole == 1, state[1], tl.log(whole) * (state[1] / kept)),)
    else:
        value = (_finished_part(state[0], terms, REDUCER),)
        if REDUCER.paired:
            value += (_finished_part(state[1], terms, REDUCER),)
    return value


@device_function
def _touched(state, terms, mask, REDUCER: tl.constexpr):
    return mask & ((state[-1] if REDUCER.counts else terms) > 0)


@device_function
def read_old(target, b, row, c, state, terms, mask, REDUCER: tl.constexpr):
    """The old values that `write_outputs` needs."""
    old = (c,)
    if target.base is not None:
        touched = _touched(state, terms, mask, REDUCER)
        written = mask if target.writes_all else touched
        old = load(target.base, b, row, c, written if REDUCER.include_self else written & ~touched)
    return old


@device_function
def finish(target, b, row, c, state, terms, mask, REDUCER: tl.constexpr):
    """Write outputs from their states. `terms` is their number of terms, unless the states hold it."""
    old = read_old(target, b, row, c, state, terms, mask, REDUCER)
    write_outputs(target, b, row, c, state, terms, old, mask, REDUCER)


@device_function
def write_outputs(target, b, row, c, state, terms, old, mask, REDUCER: tl.constexpr):
    TYPE: tl.constexpr = target.out.data.dtype.element_ty
    touched = _touched(state, terms, mask, REDUCER)
    if REDUCER.counts:
        terms = state[-1]
    if not target.writes_all:
        mask = touched
    if REDUCER.include_self:
        state = merge(lift(as_term(old, REDUCER), row, touched, REDUCER), state, REDUCER)
        terms += 1
    if REDUCER.kind == "proof":
        total, unsure = proven(state, tl.maximum(terms, 1), TYPE, REDUCER.divides, REDUCER.parts)
        tl.store(target.arg, 1, tl.max((unsure & touched).to(tl.int32)) > 0)
        result = (total,)
    else:
        result = _result(state, tl.maximum(terms, 1), REDUCER)
    value = ()
    for part in tl.static_range(len(result)):
        x = convert(result[part], TYPE)
        if target.fill is not None:
            x = tl.where(touched, x, from_bits(target.fill[part], TYPE))
        elif target.writes_all:
            x = tl.where(touched, x, old[part])
        value += (x,)
    store(target.out, b, row, c, value, mask)
    if REDUCER.ranks and target.arg is not None:
        at = b * target.out.batch + row * target.out.entry + c * target.out.column
        tl.store(target.arg + at, state[1], touched)
