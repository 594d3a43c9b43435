"""The primitives by which kernels handle states: make one, add a term, keep it in a table, write it out.

Each takes the job first, whose `Folding` says what to emit. `active` is how many columns are left in the row.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.jit import primitive
from keyfold.backends.cpu.codegen.memory import Access, Number, Span, converted, load, store
from keyfold.backends.cpu.codegen.primitives import prefetch
from keyfold.backends.cpu.codegen.records import WORD, read_field
from keyfold.backends.cpu.codegen.vector import Vector, llvm_type
from keyfold.backends.cpu.kernels.jobs import Folding, Job
from keyfold.backends.cpu.kernels.reducers import Combiner, State, combiner_for, multiply
from keyfold.core.dtypes import BFLOAT16, FLOAT32, INT64, DType
from keyfold.core.reductions import REDUCTIONS, accumulator_type, needs_hits


def _combiner(folding: Folding, short: bool) -> Combiner:
    """A short state takes at most FLOAT32_TERMS terms, so a sum can stay in the terms' own type."""
    stays = short and REDUCTIONS[folding.reduce].merge == "sum"
    dtype = folding.term if stays else accumulator_type(folding.reduce, folding.term)
    return combiner_for(folding.reduce, dtype, folding.with_position, folding.direct)


@functools.cache
def planes_of(folding: Folding, short: bool = False) -> list[DType]:
    return _combiner(folding, short).planes + ([folding.counter] if folding.counter else [])


class StateType(types.Type):
    def __init__(self, folding: Folding, short: bool) -> None:
        self.short, self.planes, self.lanes = short, planes_of(folding, short), folding.lanes
        super().__init__(f"State[{short}, {self.planes}, {self.lanes}]")

    def llvm(self) -> Any:
        return ir.LiteralStructType([llvm_type(plane, self.lanes) for plane in self.planes])


@register_model(StateType)
class _StateModel(models.PrimitiveModel):
    def __init__(self, manager: Any, state: StateType) -> None:
        super().__init__(manager, state, state.llvm())


class Emitter:
    """Writes the IR of one primitive, for states that are short or not."""

    def __init__(self, builder: Any, folding: Folding, job: Any, short: bool) -> None:
        self.builder, self.folding, self.job = builder, folding, job
        self.combiner, self.planes = _combiner(folding, short), planes_of(folding, short)
        self.values = len(self.combiner.planes)  # the planes before the counter

    def field(self, path: str) -> Vector:
        return Vector(self.builder, read_field(self.builder, Job, self.job, path), INT64)

    def span(self, name: str, offset: Vector, active: Vector) -> Span:
        address, stride = self.field(f"{name}.address").value, self.field(f"{name}.column").value
        folding = self.folding
        partial = active.value if folding.ragged or folding.cover else None
        return Span(address, offset.value, folding.lanes, stride, partial, folding.cover)

    def offset(self, name: str, batch: Vector, entry: Vector, column: Vector) -> Vector:
        access = getattr(self.folding, name)
        step = {"unit": access.dtype.itemsize, "repeat": 0}.get(access.step, self.field(f"{name}.column"))
        return batch * self.field(f"{name}.batch") + entry * self.field(f"{name}.entry") + column * step

    def read(self, name: str, batch: Vector, entry: Vector, column: Vector, active: Vector) -> Number:
        span = self.span(name, self.offset(name, batch, entry, column), active)
        return load(self.builder, getattr(self.folding, name), span)

    def put(self, batch: Vector, entry: Vector, column: Vector, active: Vector, number: Number) -> None:
        assert self.folding.out
        store(
            self.builder,
            self.folding.out,
            self.span("out", self.offset("out", batch, entry, column), active),
            number,
        )

    def constant(self, number: Any, dtype: DType) -> Vector:
        return Vector.constant(self.builder, number, dtype, self.folding.lanes)

    def identity(self) -> State:
        return [self.constant(*pair) for pair in zip([*self.combiner.identity, 0], self.planes, strict=False)]

    def merge(self, a: State, b: State) -> State:
        b = [convert(plane, dtype) for plane, dtype in zip(b, self.planes, strict=True)]
        counts = [a[-1] + b[-1]] if self.folding.counter else []
        return self.combiner.merge(a[: self.values], b[: self.values]) + counts

    def term(self, batch: Vector, entry: Vector, row: Vector, column: Vector, active: Vector) -> State:
        folding = self.folding
        if folding.src is None:
            term = converted([self.constant(1, folding.term.real)], folding.term)
        else:
            term = converted(self.read("src", batch, row, column, active), folding.term)
        if folding.weights is not None:
            weight = self.read("weights", batch, entry, column, active)
            term = multiply(term, [convert(part, term[0].dtype) for part in weight])
        state = self.combiner.lift(term, entry.repeated(folding.lanes))
        if folding.counter:
            state = [*state, self.constant(1, folding.counter)]
        if folding.omits_nan:
            nan = _is_nan(term[0]) | _is_nan(term[-1])
            state = [nan.choose(*pair) for pair in zip(self.identity(), state, strict=True)]
        return state

    def slots(self, table: Vector, slot: Vector) -> list[tuple[Access, Span]]:
        places, capacity = [], self.field("tables.capacity")
        for plane in self.planes:
            places.append(
                (Access(plane), Span(table.value, (slot * plane.itemsize).value, self.folding.lanes))
            )
            table = table + capacity * plane.itemsize
        return places

    def write(self, state: State, hits: Vector, out: Vector, base: Vector, active: Vector) -> None:
        folding, combiner = self.folding, self.combiner
        assert folding.out and folding.base
        count = convert(state[-1], INT64) if folding.counter else hits.repeated(folding.lanes)
        state = state[: self.values]
        if folding.counter or folding.knows_hits or needs_hits(folding.reduce, folding.includes_self):
            untouched = count.equals(0)
        else:  # no term, or none that changes anything
            same = [x.bits().equals(y.bits()) for x, y in zip(state, self.identity(), strict=True)]
            untouched = functools.reduce(Vector.__and__, same)
        old = converted(load(self.builder, folding.base, self.span("base", base, active)), folding.out.dtype)
        if folding.includes_self:
            own = combiner.lift(converted(old, folding.term), self.constant(-1, INT64))
            state, count = combiner.merge(own, state), count + 1
        elif REDUCTIONS[folding.reduce].merge == "sum" and folding.term.inexact:
            state = [plane + 0.0 for plane in state]  # a sum starts from +0
        result = combiner.finish(state, count)
        if combiner.rounds and folding.term.inexact and folding.out.dtype is not BFLOAT16:
            # Which of two NaNs survives an addition is up to the compiler. Rounding to bfloat16 does this.
            result = [part.is_nan().choose(math.nan, part) for part in result]
        new = converted(result, folding.out.dtype)
        span = self.span("out", out, active)
        store(
            self.builder, folding.out, span, [untouched.choose(*pair) for pair in zip(old, new, strict=True)]
        )
        if folding.with_position:
            scale = 8 // folding.out.dtype.itemsize
            stride = (self.field("out.column") * scale).value
            span = span._replace(address=self.field("arg").value, offset=(out * scale).value, stride=stride)
            store(self.builder, Access(INT64, folding.out.step), span, [state[1].view(INT64)])


def _is_nan(x: Vector) -> Vector:
    return (convert(x, FLOAT32) if x.dtype.itemsize < 4 else x).is_nan()


def state_primitive(returns: str | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A primitive written on an `Emitter`, `Vector`s and states.

    It returns a "short" state, a "long" one, one "alike" its last argument, or nothing.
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
            if state is None:
                return None
            packed = result(*given).llvm()(None)
            for number, plane in enumerate(state):
                packed = builder.insert_value(packed, plane.value, number)
            return packed

        def result(*given: Any) -> Any:
            return StateType(given[0].variant, is_short(given)) if returns else types.none

        return primitive(result)(unpacked)

    return register


@state_primitive("long")
def identity(emit: Emitter) -> State:
    return emit.identity()


@state_primitive("short")
def short_identity(emit: Emitter) -> State:
    return emit.identity()


@state_primitive("alike")
def add_term(
    emit: Emitter, batch: Vector, entry: Vector, row: Vector, column: Vector, active: Vector, state: State
) -> State:
    return emit.merge(state, emit.term(batch, entry, row, column, active))


@state_primitive("long")
def merge(emit: Emitter, earlier: State, later: State) -> State:
    return emit.merge(earlier, later)


@state_primitive("long")
def load_state(emit: Emitter, table: Vector, slot: Vector) -> State:
    return [load(emit.builder, *place)[0] for place in emit.slots(table, slot)]


@state_primitive()
def store_state(emit: Emitter, table: Vector, slot: Vector, state: State) -> None:
    for place, plane in zip(emit.slots(table, slot), state, strict=True):
        store(emit.builder, *place, [plane])


@state_primitive()
def merge_into(
    emit: Emitter, table: Vector, slot: Vector, active: Vector, opens: Vector, state: State
) -> None:
    """Merge a short state into a table's long one, or if it `opens` the slots, into the identity."""
    emit = Emitter(emit.builder, emit.folding, emit.job, short=False)
    partial = {"active": active.value, "cover": emit.folding.cover} if emit.folding.cover else {}
    places = [(access, span._replace(**partial)) for access, span in emit.slots(table, slot)]
    held = [load(emit.builder, *place)[0] for place in places]
    earlier = [opens.differs(0).choose(*pair) for pair in zip(emit.identity(), held, strict=True)]
    for place, plane in zip(places, emit.merge(earlier, state), strict=True):
        store(emit.builder, *place, [plane])


@state_primitive()
def prefetch_slot(emit: Emitter, table: Vector, slot: Vector) -> None:
    for access, span in emit.slots(table, slot):
        for offset in range(0, span.lanes * access.dtype.itemsize, 64):
            prefetch(
                emit.builder, (), emit.builder.add(emit.builder.add(span.address, span.offset), WORD(offset))
            )


@state_primitive()
def clear(emit: Emitter, table: Vector, slots: Vector) -> None:
    """Set the first `slots` slots of a table, rounded up to whole cache lines, to the identity."""
    for (access, span), number in zip(
        emit.slots(table, slots.alike(0)), [*emit.combiner.identity, 0], strict=False
    ):
        lanes = 64 // access.dtype.itemsize
        line = Vector.constant(emit.builder, number, access.dtype, lanes)
        stop = (slots * access.dtype.itemsize).value
        with cgutils.for_range_slice(emit.builder, WORD(0), stop, WORD(64)) as (offset, _):
            store(emit.builder, access, Span(span.address, offset, lanes), [line])


@state_primitive()
def write(
    emit: Emitter, batch: Vector, key: Vector, column: Vector, active: Vector, hits: Vector, state: State
) -> None:
    """Finish a state and store it as the outputs from `(batch, key, column)` on."""
    out, base = (emit.offset(name, batch, key, column) for name in ("out", "base"))
    emit.write(state, hits, out, base, active)


@state_primitive()
def write_at(emit: Emitter, offset: Vector, active: Vector, hits: Vector, state: State) -> None:
    """As `write`, in place, at an offset in bytes."""
    emit.write(state, hits, offset, offset, active)
