# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Running totals of any length in float32, and the writing of their outputs.

With no float64 to widen into, a floating sum carries its rounding error along (Kahan's summation), so its
error does not grow with its length. A total is a state of `combine` followed by those carries.
"""

from dataclasses import dataclass, replace

import triton.language as tl

from keyfold.backends.triton.ascend.doubles import double_bits
from keyfold.backends.triton.ascend.schedule import Ascend, Footprint
from keyfold.backends.triton.combine import (
    Rule,
    Target,
    finish,
    merge,
    neutral,
    only_where,
    rule_for,
    target_for,
)
from keyfold.backends.triton.jit import bits_type, device_function
from keyfold.backends.triton.job import Job, dense
from keyfold.backends.triton.views import address
from keyfold.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType

_MOST_HALVES = (1 << 31) - 1  # whose low halves an int64 can sum


@dataclass(frozen=True)
class Summation(Rule):
    carries: int
    widens: bool  # the output is the bits of a float64

    @property
    def state_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.dtypes)

    @property
    def total_bytes(self) -> int:
        return self.state_bytes + 4 * self.carries


def summation_for(job: Job, chip: Ascend, counts: bool = False) -> Summation:
    """With `counts`, states hold their number of terms."""
    widens = job.histogram and job.out.dtype is FLOAT64
    if job.src is None and job.out.dtype.kind != "c":
        word = dense(INT32 if job.entries < 1 << 31 else INT64, 0)
        job = replace(job, src=word, out=word)
    elif widens and job.src:
        job = _summed_exactly(job, job.src.dtype, chip)
    rule = rule_for(job, chip, counts)
    if widens and rule.kind == "halves":
        rule = replace(rule, divides=False)
    rounds = rule.kind in ("sum", "logsumexp") and rule.dtypes[0] is FLOAT32
    return Summation(**vars(rule), carries=(1 + rule.paired) * rounds, widens=widens)


def _summed_exactly(job: Job, weights: DType, chip: Ascend) -> Job:
    """The job whose state a float64 result is made from."""
    if weights.inexact:
        return replace(job, out=dense(FLOAT32, 0))
    if weights.digits + job.entries.bit_length() <= 63:
        return replace(job, out=dense(INT64, 0))
    if job.entries > _MOST_HALVES:
        raise TypeError(f"{chip.name} cannot sum 2**31 weights of type {weights} into float64; pass dtype=")
    return replace(job, out=dense(weights if weights.itemsize == 8 else INT64, 0), reduce="mean")


def whole_target(job: Job, rule: Summation) -> Target:
    """Of outputs that are all stored, the untouched ones with the bits that they had."""
    return target_for(replace(job, out=job.out._replace(dtype=INT64)) if rule.widens else job, True)


def output_footprint(job: Job, rule: Summation) -> Footprint:
    """Of finishing and writing outputs."""
    moved = job.out.dtype.itemsize * (2 if job.base else 1) + 8 * job.return_arg
    long_arithmetic = rule.widens or rule.kind == "halves"
    return Footprint(moved, 24 + 4 * rule.state_bytes + 64 * long_arithmetic)


@device_function
def new_total(like, RULE: tl.constexpr):
    total = neutral(like, RULE)
    for _ in tl.static_range(tl.constexpr(RULE.carries)):
        total += (tl.full(like.shape, 0, tl.float32),)
    return total


@device_function
def state_of(total, RULE: tl.constexpr):
    state = ()
    for part in tl.static_range(len(RULE.types)):
        state += (total[part],)
    return state


@device_function
def _compensated(x, carry, y):
    y -= carry
    result = x + y
    carry = (result - x) - y
    return result, tl.where(carry - carry == 0, carry, 0.0)  # an infinity must not turn into NaN


@device_function
def add(total, state, RULE: tl.constexpr):
    PARTS: tl.constexpr = len(RULE.types)
    if RULE.carries == 0:
        values, carries = merge(total, state, RULE), ()
    else:
        if RULE.kind == "logsumexp":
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
            for part in tl.static_range(tl.constexpr(RULE.carries)):
                value, carry = _compensated(total[part], total[PARTS + part], state[part])
                values += (value,)
                carries += (carry,)
        if RULE.counts:
            values += (total[PARTS - 1] + state[PARTS - 1],)
        values += carries
    return values


@device_function
def merge_entries(state, ENTRIES: tl.constexpr, RULE: tl.constexpr):
    """Merge the halves of the first of two axes until its length is 1."""
    for halving in tl.static_range(1, tl.constexpr(ENTRIES.bit_length())):
        firsts, seconds = (), ()
        for part in tl.static_range(len(state)):
            firsts += (_rows_of(state[part], 0, ENTRIES >> halving),)
            seconds += (_rows_of(state[part], ENTRIES >> halving, ENTRIES >> halving),)
        state = merge(firsts, seconds, RULE)
    return state


@device_function
def _rows_of(x, START: tl.constexpr, ROWS: tl.constexpr):
    return tl.extra.cann.extension.extract_slice(x, (START, 0), (ROWS, x.shape[1]), (1, 1))


@device_function
def store_partial(partials, at, state, mask):
    for part in tl.static_range(len(state)):
        tl.store(partials[part] + at, state[part], mask)


@device_function
def add_partials(total, partials, at, stride, count, mask, RULE: tl.constexpr):
    """Add `count` stored states, in order."""
    for number in range(count):
        state = ()
        for part in tl.static_range(len(partials)):
            state += (tl.load(partials[part] + (at + number * stride), mask),)
        total = add(total, only_where(mask, state, RULE), RULE)
    return total


@device_function
def has_terms(state, RULE: tl.constexpr):
    """1 where a state is not the neutral one. Where it is, its terms, if any, change nothing."""
    differs = state[0].to(bits_type(RULE.types[0]), bitcast=True) != RULE.neutral[0]
    if RULE.paired and RULE.kind != "last":
        differs |= state[1].to(tl.int32, bitcast=True) != RULE.neutral[1]
    return differs.to(tl.int32)


@device_function
def write(target, b, row, c, state, terms, mask, RULE: tl.constexpr):
    """`combine.finish`, with no store under a mask of data."""
    if RULE.widens:
        tl.store(address(target.out, b, row, c), double_bits(state), mask)
    else:
        finish(Target(target.out, target.base, None, target.fill, True), b, row, c, state, terms, mask, RULE)
    if target.arg is not None:
        at = b * target.out.batch + row * target.out.entry + c * target.out.column
        tl.store(target.arg + at, tl.where(state[1] == RULE.neutral[1], -1, state[1]), mask)
