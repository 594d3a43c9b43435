"""Spreads each group's row over its entries, and joins it to theirs by a formula of `core/softmax.py`.

The rows of a block are first laid side by side, so that the formula runs on whole vectors however narrow they
are. The entries' arrays are dense: `out`, and as operands `weights` and `base`.
"""

import math
from types import SimpleNamespace

from keyfold.backends.cpu.codegen.exponential import exp_of_minus
from keyfold.backends.cpu.codegen.jit import inline, rolled
from keyfold.backends.cpu.codegen.memory import Access, Span, load, store
from keyfold.backends.cpu.codegen.primitives import prefetch, rarely, stack_words, words_at
from keyfold.backends.cpu.codegen.vector import Vector
from keyfold.backends.cpu.kernels.emitter import Emitter, state_primitive
from keyfold.backends.cpu.kernels.index import read_keys, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, Job
from keyfold.backends.cpu.kernels.tasks import new_block, new_cursor, place_cursor
from keyfold.core.softmax import FORMULAS

HELD = 2048  # values side by side: they stay in the first cache
LANES = 16
_new_values = stack_words(HELD + LANES)


@rolled
def spread_rows(job: Job, task: int, worker: int) -> int:
    variant = job.variant
    cursor = new_cursor()
    start, stop = slice_bounds(job, place_cursor(job, cursor, task))
    cursor.keys, held = new_block(), _new_values()
    keys, batch, left, columns = words_at(cursor.keys), cursor.batch, cursor.column, cursor.columns
    corner = job.src.address + batch * job.src.batch + left * job.src.column
    step = BLOCK // columns if variant.elementwise else min(HELD // columns, BLOCK)
    for first in range(start, stop, step):
        rows = min(step, stop - first)
        cursor.first, cursor.rows = first, rows
        if read_keys(job, cursor) == BAD:
            return 0
        if job.split.looks_ahead and not variant.wide:
            for i in range(rows):
                prefetch(corner + keys[i] * job.src.entry)
        drops = 0
        for i in range(rows):
            for c in range(0, columns if variant.wide else 1, variant.lanes):
                key = keys[i * columns + c] if variant.elementwise else keys[i]
                if rarely(key < 0):
                    drops = 1
                else:
                    _hold(job, held, i * columns + c, batch, key, left + c, columns - c)
        place = (batch * job.entries + first) * job.width + left
        lines, length = (1, rows * columns) if columns == job.width else (rows, columns)
        for line in range(lines):
            _join_line(job, held, line * columns, place + line * job.width, length)
        for i in range(rows * drops):
            for c in range(columns):
                if keys[i * columns + c if variant.elementwise else i] < 0:
                    _drop(job, place + i * job.width + c)
    return 0


@inline
def _join_line(job: Job, held: int, slot: int, place: int, length: int) -> None:
    whole = length & -LANES
    for at in range(0, whole, LANES):
        _join(job, held, slot + at, place + at, LANES)
    if whole < length:
        _join(job, held, slot + whole, place + whole, length - whole)


def _span(emit: Emitter, address: Vector, place: Vector, lanes: int, active: Vector | None = None) -> Span:
    offset = place * emit.variant.term.itemsize
    return Span(address.value, offset.value, lanes, active=active and active.value)


@state_primitive()
def _hold(
    emit: Emitter, held: Vector, slot: Vector, batch: Vector, key: Vector, column: Vector, active: Vector
) -> None:
    span = _span(emit, held, slot, emit.variant.lanes)
    store(emit.builder, Access(emit.variant.term), span, emit.read("src", batch, key, column, active))


_ON_VECTORS = SimpleNamespace(
    where=Vector.choose, eq=Vector.equals, exp=lambda x: x.is_nan().choose(x, exp_of_minus(x.apply("fabs")))
)


@state_primitive()
def _join(emit: Emitter, held: Vector, slot: Vector, place: Vector, active: Vector) -> None:
    builder, variant, dense = emit.builder, emit.variant, Access(emit.variant.term)
    out, *operands = (
        _span(emit, emit.field(f"{name}.address"), place, LANES, active)
        for name in ("out", "weights", "base")
        if getattr(variant, name)
    )
    values = (load(builder, dense, span)[0] for span in (_span(emit, held, slot, LANES), *operands))
    result = FORMULAS[variant.formula].compute(_ON_VECTORS, *values)
    store(builder, dense, out, [result.is_nan().choose(math.nan, result)])


@state_primitive()
def _drop(emit: Emitter, place: Vector) -> None:
    dtype = emit.variant.term
    value = Vector.constant(emit.builder, FORMULAS[emit.variant.formula].dropped, dtype, 1)
    store(emit.builder, Access(dtype), _span(emit, emit.field("out.address"), place, 1), [value])
