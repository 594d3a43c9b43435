"""The primitives by which kernels handle states: make one, add a term, keep it in a table, write it out.

Each takes the job first, whose `Variant` says what to emit. `active` is how many columns are left in the row.
"""

from numba.core import cgutils

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.flags import has_rounded
from keyfold.backends.cpu.codegen.machine import LINE, NATIVE_BYTES
from keyfold.backends.cpu.codegen.memory import Access, Span, load, store
from keyfold.backends.cpu.codegen.primitives import prefetch
from keyfold.backends.cpu.codegen.records import WORD
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.emitter import Emitter, state_primitive
from keyfold.backends.cpu.kernels.proofs import ProvenSum
from keyfold.backends.cpu.kernels.reducers import State
from keyfold.core.dtypes import BOOL, COMPLEX128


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
    state = emit.joined(state, emit.term(batch, entry, row, column, active))
    # LLVM would keep computing the lanes that no vector fills, since each turn of a loop uses the last one's.
    return [plane.padded(emit.variant.defined_lanes) for plane in state]


@state_primitive("long")
def merge(emit: Emitter, earlier: State, later: State) -> State:
    return emit.merge(earlier, later)


@state_primitive("truth")
def needs_redo(emit: Emitter, state: State) -> Vector:
    """Whether a short state has overflowed single precision, or if it must be exact, has been rounded."""
    variant = emit.variant
    if not (variant.single or variant.flagged):
        return Vector.constant(emit.builder, False, BOOL, 1)
    lanes = variant.defined_lanes
    piece = min(variant.cover.lanes if variant.cover else 8, lanes)
    piece = min(piece, NATIVE_BYTES // variant.flagged.itemsize) if variant.flagged else piece
    parts = [plane.section(at, piece) for plane in state[: emit.values] for at in range(0, lanes, piece)]
    if variant.flagged:
        return has_rounded(emit.builder, parts)
    # The sum of the registers is finite only if each is, and takes less than testing them all.
    while len(parts) > 1:
        parts = [*parts[2:], parts[0] + parts[1]]
    return (~parts[0].is_finite()).anywhere(piece)


@state_primitive("long")
def widened(emit: Emitter, short: State) -> State:
    return Emitter(emit.builder, emit.variant, emit.job, short=True).widened(short)[1]


@state_primitive("long")
def finite_or(emit: Emitter, short: State, long: State) -> State:
    """Each lane of a short sum, or if that is not finite, of the long sum of the same terms."""
    pairs = zip(short[: emit.values], long, strict=False)
    return [a.is_finite().choose(convert(a, b.dtype), b) for a, b in pairs] + long[emit.values :]


@state_primitive("long")
def load_state(emit: Emitter, table: Vector, slot: Vector) -> State:
    places = emit.slots(table, slot)
    if emit.variant.paired:  # as whole vectors, since a gather takes ten times as long
        places[:2] = [(Access(COMPLEX128), places[0][1])]
    return [plane for place in places for plane in load(emit.builder, *place)]


@state_primitive()
def store_state(emit: Emitter, table: Vector, slot: Vector, state: State) -> None:
    for place, plane in zip(emit.slots(table, slot), state, strict=True):
        store(emit.builder, *place, [plane])


def _apart(emit: Emitter, address: Vector) -> list[tuple[Access, Span]]:
    """Where one state lies outside any table, with a word for each lane of each plane."""
    lanes = emit.variant.lanes
    return [
        (Access(each), Span(address.value, WORD(8 * lanes * at), lanes))
        for at, each in enumerate(emit.planes)
    ]


@state_primitive("long")
def load_apart(emit: Emitter, address: Vector) -> State:
    return [load(emit.builder, *place)[0] for place in _apart(emit, address)]


@state_primitive()
def store_apart(emit: Emitter, address: Vector, state: State) -> None:
    for place, plane in zip(_apart(emit, address), state, strict=True):
        store(emit.builder, *place, [plane])


@state_primitive()
def add_to_slot(
    emit: Emitter,
    table: Vector,
    slot: Vector,
    batch: Vector,
    entry: Vector,
    row: Vector,
    column: Vector,
    active: Vector,
) -> None:
    _add(emit, [emit.slots(table, slot)], emit.term(batch, entry, row, column, active))


@state_primitive()
def add_to_slots(
    emit: Emitter, table: Vector, batch: Vector, entry: Vector, column: Vector, *slots: Vector
) -> None:
    """Add the single numbers from `column` on to as many different slots, as one vector."""
    together = Emitter(emit.builder, emit.variant._replace(lanes=len(slots)), emit.job, short=False)
    term = together.term(batch, entry, entry, column, column.alike(len(slots)))
    _add(together, [emit.slots(table, slot) for slot in slots], term)


def _add(emit: Emitter, slots: list[list[tuple[Access, Span]]], term: State) -> None:
    def held(plane: int) -> Vector:
        return Vector.of([load(emit.builder, *slot[plane])[0] for slot in slots])

    def keep(plane: int, value: Vector) -> None:
        for slot, part in zip(slots, value.parts(len(slots)), strict=True):
            store(emit.builder, *slot[plane], [part])

    planes = list(range(len(emit.planes)))
    earlier = list(map(held, planes))
    merged = emit.joined(earlier, term)
    if isinstance(emit.reducer, ProvenSum):  # each plane that is left alone saves a miss
        busy = emit.reducer.busy
        idle = slice(busy, emit.values)
        merged[:busy], is_exact = emit.reducer.add(earlier[:busy], term[0])
        with emit.builder.if_then((~is_exact).anywhere(is_exact.lanes).value, likely=False):
            earlier[idle] = map(held, planes[idle])
            for plane in planes[idle]:
                keep(plane, emit.merge(earlier, term)[plane])
        del planes[idle]
    for plane in planes:
        keep(plane, merged[plane])


@state_primitive()
def merge_into(
    emit: Emitter, table: Vector, slot: Vector, active: Vector, opens: Vector, state: State
) -> None:
    """Merge a short state into a table's long one, or if it `opens` the slots, into the identity."""
    emit, state = emit.widened(state)
    partial = {"active": active.value, "cover": emit.variant.cover} if emit.variant.cover else {}
    places = [(access, span._replace(**partial)) for access, span in emit.slots(table, slot)]
    held = [load(emit.builder, *place)[0] for place in places]
    earlier = [opens.differs(0).choose(*pair) for pair in zip(emit.identity(), held, strict=True)]
    for place, plane in zip(places, emit.merge(earlier, state), strict=True):
        store(emit.builder, *place, [plane])


@state_primitive()
def prefetch_slot(emit: Emitter, table: Vector, slot: Vector) -> None:
    places = emit.slots(table, slot)
    if isinstance(emit.reducer, ProvenSum):
        del places[1 if emit.variant.paired else emit.reducer.busy : emit.values]
    for access, span in places:
        for offset in range(0, span.lanes * access.dtype.itemsize, LINE):
            prefetch(
                emit.builder, (), emit.builder.add(emit.builder.add(span.address, span.offset), WORD(offset))
            )


@state_primitive()
def clear(emit: Emitter, table: Vector, slots: Vector) -> None:
    """Set the first `slots` slots of a table, rounded up to whole cache lines, to the identity."""
    for (access, span), number in zip(
        emit.slots(table, slots.alike(0), planar=True), [*emit.reducer.identity, 0], strict=False
    ):
        lanes = LINE // access.dtype.itemsize
        line = Vector.constant(emit.builder, number, access.dtype, lanes)
        stop = (slots * access.dtype.itemsize).value
        with cgutils.for_range_slice(emit.builder, WORD(0), stop, WORD(LINE)) as (offset, _):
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
