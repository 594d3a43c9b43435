"""Writes the IR that makes a term, merges states and finishes one, as a job's `Variant` says."""

import functools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.jit import primitive
from keyfold.backends.cpu.codegen.memory import Access, Number, Span, converted, load, store
from keyfold.backends.cpu.codegen.records import WORD, read_field
from keyfold.backends.cpu.codegen.vector import Vector, llvm_type
from keyfold.backends.cpu.kernels.jobs import Job, Variant
from keyfold.backends.cpu.kernels.proofs import ProvenSum, sum_to_odd
from keyfold.backends.cpu.kernels.reducers import Reducer, State, Sum, multiply, reducer_for
from keyfold.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT64, DType
from keyfold.core.reductions import REDUCTIONS, accumulator_type, needs_hits


def _reducer(variant: Variant, short: bool) -> Reducer:
    """A short state takes at most FLOAT32_TERMS terms, so that single precision may do for a sum."""
    if variant.exact:
        return (
            reducer_for(variant.reduce, variant.flagged, False)
            if short and variant.flagged
            else ProvenSum(variant)
        )
    dtype = variant.term if short and variant.single else accumulator_type(variant.reduce, variant.term)
    return reducer_for(variant.reduce, dtype, variant.with_position, variant.ddof)


@functools.cache
def planes_of(variant: Variant, short: bool = False) -> list[DType]:
    return _reducer(variant, short).planes + ([variant.counter] if variant.counter else [])


class StateType(types.Type):
    def __init__(self, variant: Variant, short: bool) -> None:
        self.short, self.planes, self.lanes = short, planes_of(variant, short), variant.lanes
        super().__init__(f"State[{short}, {self.planes}, {self.lanes}]")

    def llvm(self) -> Any:
        return ir.LiteralStructType([llvm_type(plane, self.lanes) for plane in self.planes])


@register_model(StateType)
class _StateModel(models.PrimitiveModel):
    def __init__(self, manager: Any, state: StateType) -> None:
        super().__init__(manager, state, state.llvm())


class Emitter:
    """Writes the IR of one primitive, for states that are short or not."""

    def __init__(self, builder: Any, variant: Variant, job: Any, short: bool) -> None:
        self.builder, self.variant, self.job, self.short = builder, variant, job, short
        self.reducer, self.planes = _reducer(variant, short), planes_of(variant, short)
        self.values = len(self.reducer.planes)  # the planes before the counter

    def field(self, path: str) -> Vector:
        return Vector(self.builder, read_field(self.builder, Job, self.job, path), INT64)

    def span(self, name: str, offset: Vector, active: Vector) -> Span:
        address, stride = self.field(f"{name}.address").value, self.field(f"{name}.column").value
        variant = self.variant
        partial = active.value if variant.ragged or variant.cover else None
        return Span(address, offset.value, variant.lanes, stride, partial, variant.cover)

    def offset(self, name: str, batch: Vector, entry: Vector, column: Vector) -> Vector:
        access = getattr(self.variant, name)
        step = {"unit": access.dtype.itemsize, "repeat": 0}.get(access.step, self.field(f"{name}.column"))
        column = column >> access.period.bit_length() - 1
        return batch * self.field(f"{name}.batch") + entry * self.field(f"{name}.entry") + column * step

    def read(self, name: str, batch: Vector, entry: Vector, column: Vector, active: Vector) -> Number:
        span = self.span(name, self.offset(name, batch, entry, column), active)
        return load(self.builder, getattr(self.variant, name), span)

    def put(self, batch: Vector, entry: Vector, column: Vector, active: Vector, number: Number) -> None:
        assert self.variant.out
        store(
            self.builder,
            self.variant.out,
            self.span("out", self.offset("out", batch, entry, column), active),
            number,
        )

    def constant(self, number: Any, dtype: DType) -> Vector:
        return Vector.constant(self.builder, number, dtype, self.variant.lanes)

    def identity(self) -> State:
        return [self.constant(*pair) for pair in zip([*self.reducer.identity, 0], self.planes, strict=False)]

    def widened(self, state: State) -> tuple["Emitter", State]:
        """The same for long states, and this one's state as a long one."""
        long = Emitter(self.builder, self.variant, self.job, short=False)
        if self.short and self.variant.flagged:
            return long, long.reducer.lift(state[: self.values], state[0]) + state[self.values :]
        return long, [convert(*pair) for pair in zip(state, long.planes, strict=True)]

    def merge(self, a: State, b: State) -> State:
        counts = [a[-1] + b[-1]] if self.variant.counter else []
        return self.reducer.merge(a[: self.values], b[: self.values]) + counts

    def joined(self, state: State, term: State) -> State:
        """As `merge`. A product of two float32 is exact in float64, so fusing its addition changes no bit."""
        merged, variant = self.merge(state, term), self.variant
        is_widened = (
            isinstance(self.reducer, Sum) and variant.term is FLOAT32 and self.reducer.dtype is FLOAT64
        )
        if is_widened and variant.weights and not variant.omits_nan:
            for each in (term[0], merged[0]):
                each.value.flags.append("contract")
        return merged

    def term(self, batch: Vector, entry: Vector, row: Vector, column: Vector, active: Vector) -> State:
        variant = self.variant
        if variant.src is None:
            term = converted([self.constant(1, variant.term.real)], variant.term)
        else:
            term = converted(self.read("src", batch, row, column, active), variant.term)
        if variant.formula == "shares":
            term[1] = term[1].alike(1)
        if variant.weights is not None:
            weight = self.read("weights", batch, entry, column, active)
            term = converted(term, self.reducer.dtype) if self.reducer.rounds else term
            term = multiply(term, [convert(part, term[0].dtype) for part in weight])
        state = self.reducer.lift(term, entry.repeated(variant.lanes))
        if variant.counter:
            state = [*state, self.constant(1, variant.counter)]
        if variant.omits_nan:
            nan = _is_nan(term[0]) | _is_nan(term[-1])
            state = [nan.choose(*pair) for pair in zip(self.identity(), state, strict=True)]
        return state

    def slots(self, table: Vector, slot: Vector, planar: bool = False) -> list[tuple[Access, Span]]:
        places, capacity = [], self.field("tables.capacity")
        for plane in self.planes:
            places.append(
                (Access(plane), Span(table.value, (slot * plane.itemsize).value, self.variant.lanes))
            )
            table = table + capacity * plane.itemsize
        if self.variant.paired and not planar:
            first = places[0][1]._replace(stride=WORD(16))
            places[:2] = [
                (Access(FLOAT64, "any"), first._replace(offset=(slot * 16 + at).value)) for at in (0, 8)
            ]
        return places

    def write(self, state: State, hits: Vector, out: Vector, base: Vector, active: Vector) -> None:
        variant, reducer = self.variant, self.reducer
        assert variant.out and variant.base
        if variant.formula:
            spans = self.span("out", out, active), self.span("base", base, active)
            return self._write_by_formula(state, *spans)
        # With the old value a short total could overflow, or be rounded, before it is divided.
        divides, is_flagged = REDUCTIONS[variant.reduce].divides, self.short and variant.is_flagged
        rounds_once = is_flagged and variant.out.dtype.digits >= reducer.dtype.digits
        if self.short and variant.includes_self and (divides or rounds_once):
            long, state = self.widened(state)
            return long.write(state, hits, out, base, active)
        count = convert(state[-1], INT64) if variant.counter else hits.repeated(variant.lanes)
        state = state[: self.values]
        if variant.counter or variant.knows_hits or needs_hits(variant.reduce, variant.includes_self):
            untouched = count.equals(0)
        else:  # no term, or none that changes anything
            same = [x.bits().equals(y.bits()) for x, y in zip(state, self.identity(), strict=True)]
            untouched = same[0] if variant.exact else functools.reduce(Vector.__and__, same)
        old = converted(load(self.builder, variant.base, self.span("base", base, active)), variant.out.dtype)
        if variant.includes_self:
            own = reducer.lift(converted(old, variant.term), self.constant(-1, INT64))
            state = [sum_to_odd(own[0], state[0])] if is_flagged else reducer.merge(own, state)
            count = count + 1
        elif is_flagged and divides:  # a quotient of float64 can safely be rounded again
            state = converted(state, FLOAT64)
        elif REDUCTIONS[variant.reduce].is_linear and variant.term.inexact:
            state = [plane + 0.0 for plane in state]  # a sum starts from +0
        result = reducer.finish(state, count)
        if isinstance(reducer, ProvenSum):
            unsure = reducer.is_unsure(state, result[0]) & ~untouched
            if variant.ragged:  # the other lanes hold whatever lay in scratch memory
                lanes = Vector.of([active.alike(lane) for lane in range(variant.lanes)])
                unsure = unsure & (lanes < active.repeated(variant.lanes))
            unsure = unsure.anywhere(variant.defined_lanes)
            with self.builder.if_then(unsure.value, likely=False):
                store(self.builder, Access(INT64), Span(self.field("arg").value, WORD(0)), [hits.alike(1)])
        if variant.rehearses:
            return None
        if variant.single:  # so that redoing a vector changes only the lanes that overflowed
            result = converted(result, variant.term)
        elif variant.out.dtype.real is FLOAT32:
            result = converted(result, variant.out.dtype)
        # Which of two NaNs survives an addition is up to the compiler. Rounding to bfloat16 settles that,
        # and a short sum in single precision that gets here is finite.
        is_settled = variant.out.dtype is BFLOAT16 or (self.short and variant.single)
        if reducer.rounds and variant.term.inexact and not is_settled:
            result = [part.is_nan().choose(math.nan, part) for part in result]
        new = converted(result, variant.out.dtype)
        if variant.exact:  # a zero is +0, even by underflow
            new = [(part.bits() << 1).equals(0).choose(0, part.bits()).view(part.dtype) for part in new]
        span = self.span("out", out, active)
        store(
            self.builder, variant.out, span, [untouched.choose(*pair) for pair in zip(old, new, strict=True)]
        )
        if variant.with_position:
            shift = variant.out.dtype.itemsize.bit_length() - 1
            offset, stride = ((each << 3 >> shift).value for each in (out, self.field("out.column")))
            span = span._replace(address=self.field("arg").value, offset=offset, stride=stride)
            store(self.builder, Access(INT64, variant.out.step), span, [state[-1].view(INT64)])

    def _write_by_formula(self, state: State, out: Span, base: Span) -> None:
        variant = self.variant
        assert variant.out and variant.base
        (beside,) = converted(load(self.builder, variant.base, base), variant.term.real)
        result = getattr(self.reducer, variant.formula)(converted(state, variant.term), beside)
        store(self.builder, variant.out, out, converted(result, variant.out.dtype))


def _is_nan(x: Vector) -> Vector:
    return (convert(x, FLOAT32) if x.dtype.itemsize < 4 else x).is_nan()


def state_primitive(returns: str | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A primitive written on an `Emitter`, `Vector`s and states.

    It returns a "short" state, a "long" one, one "alike" its last argument, a "truth", or nothing.
    """

    def is_short(given: Any) -> bool:
        return returns == "short" or (
            isinstance(given[-1], StateType) and returns != "long" and given[-1].short
        )

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        def unpacked(builder: Any, given: Any, job: Any, *arguments: Any) -> Any:
            values = [
                [
                    Vector(builder, builder.extract_value(value, i), plane)
                    for i, plane in enumerate(kind.planes)
                ]
                if isinstance(kind, StateType)
                else Vector(builder, value, INT64)
                for kind, value in zip(given[1:], arguments, strict=True)
            ]
            state = emit(Emitter(builder, given[0].variant, job, is_short(given)), *values)
            if state is None or returns == "truth":
                return state and state.value
            packed = result(*given).llvm()(None)
            for number, plane in enumerate(state):
                packed = builder.insert_value(packed, plane.value, number)
            return packed

        def result(*given: Any) -> Any:
            if returns in (None, "truth"):
                return types.boolean if returns else types.none
            return StateType(given[0].variant, is_short(given))

        return primitive(result)(unpacked)

    return register
