# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Running totals of any length in float32, and the writing of their outputs.

With no float64 to widen into, a floating sum carries its rounding error along (Kahan's summation), so its
error does not grow with its length. A total is a state of `combine` followed by those carries.
"""

from dataclasses import dataclass

import triton.language as tl

from keyfold.backends.triton.ascend.kernels.doubles import double_bits
from keyfold.backends.triton.kernels.jit import bits_type, device_function
from keyfold.backends.triton.kernels.reducers import Reducer, Target, finish, merge, neutral, only_where
from keyfold.backends.triton.kernels.views import address


@dataclass(frozen=True)
class Summation(Reducer):
    carries: int
    widens: bool  # the output is the bits of a float64

    @property
    def state_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.dtypes)

    @property
    def total_bytes(self) -> int:
        return self.state_bytes + 4 * self.carries


@device_function
def new_total(like, REDUCER: tl.constexpr):
    total = neutral(like, REDUCER)
    for _ in tl.static_range(tl.constexpr(REDUCER.carries)):
        total += (tl.full(like.shape, 0, tl.float32),)
    return total


@device_function
def state_of(total, REDUCER: tl.constexpr):
    state = ()
    for part in tl.static_range(len(REDUCER.types)):
        state += (total[part],)
    return state


@device_function
def _compensated(x, carry, y):
    y -= carry
    result = x + y
    carry = (result - x) - y
    return result, tl.where(carry - carry == 0, carry, 0.0)  # an infinity must not turn into NaN


@device_function
def add(total, state, REDUCER: tl.constexpr):
    PARTS: tl.constexpr = len(REDUCER.types)
    if REDUCER.carries == 0:
        values, carries = merge(total, state, REDUCER), ()
    else:
        if REDUCER.kind == "logsumexp":
            # Each change of scale rounds the sum so far. Changing it only for a leap keeps them few.
            leaps = state[0] > total[0] + 1
            scale = tl.where(leaps, state[0], total[0])
            old = tl.exp(tl.where(total[0] == scale, 0, total[0] - scale))
            new = tl.exp(tl.where(state[0] == scale, 0, state[0] - scale))
            # The term that gives the scale stays out of the sum.
            earlier = tl.where(leaps, (total[1] + 1) * old, total[1])
            later = tl.where(leaps, state[1], (state[1] + 1) * new)
            value, carry = _compensated(earlier, total[PARTS] * old, later)
            values, carries = (scale, value), (carry,)
        else:
            values, carries = (), ()
            for part in tl.static_range(tl.constexpr(REDUCER.carries)):
                value, carry = _compensated(total[part], total[PARTS + part], state[part])
                values += (value,)
                carries += (carry,)
        if REDUCER.counts:
            values += (total[PARTS - 1] + state[PARTS - 1],)
        values += carries
    return values


@device_function
def merge_entries(state, ENTRIES: tl.constexpr, REDUCER: tl.constexpr):
    """Merge the halves of the first of two axes until its length is 1."""
    for halving in tl.static_range(1, tl.constexpr(ENTRIES.bit_length())):
        firsts, seconds = (), ()
        for part in tl.static_range(len(state)):
            firsts += (_rows_of(state[part], 0, ENTRIES >> halving),)
            seconds += (_rows_of(state[part], ENTRIES >> halving, ENTRIES >> halving),)
        state = merge(firsts, seconds, REDUCER)
    return state


@device_function
def _rows_of(x, START: tl.constexpr, ROWS: tl.constexpr):
    return tl.extra.cann.extension.extract_slice(x, (START, 0), (ROWS, x.shape[1]), (1, 1))


@device_function
def store_partial(partials, at, state, mask):
    for part in tl.static_range(len(state)):
        tl.store(partials[part] + at, state[part], mask)


@device_function
def add_partials(total, partials, at, stride, count, mask, REDUCER: tl.constexpr):
    """Add `count` stored states, in order."""
    for number in range(count):
        state = ()
        for part in tl.static_range(len(partials)):
            state += (tl.load(partials[part] + (at + number * stride), mask),)
        total = add(total, only_where(mask, state, REDUCER), REDUCER)
    return total


@device_function
def has_terms(state, REDUCER: tl.constexpr):
    """1 where a state is not the neutral one. Where it is, its terms, if any, change nothing."""
    differs = state[0].to(bits_type(REDUCER.types[0]), bitcast=True) != REDUCER.neutral[0]
    if REDUCER.paired and REDUCER.kind != "last":
        differs |= state[1].to(tl.int32, bitcast=True) != REDUCER.neutral[1]
    return differs.to(tl.int32)


@device_function
def write(target, b, row, c, state, terms, mask, REDUCER: tl.constexpr):
    """`combine.finish`, with no store under a mask of data."""
    if REDUCER.widens:
        tl.store(address(target.out, b, row, c), double_bits(state), mask)
    else:
        finish(
            Target(target.out, target.base, None, target.fill, True), b, row, c, state, terms, mask, REDUCER
        )
    if target.arg is not None:
        at = b * target.out.batch + row * target.out.entry + c * target.out.column
        tl.store(target.arg + at, tl.where(state[1] == REDUCER.neutral[1], -1, state[1]), mask)
