"""Reduces single numbers by one index, in a single loop. It gives the bits of `reduce_rows`.

So little is done for each entry that staging would take as long again, and would keep memory idle meanwhile.
The loop runs along a line: a row of a tile, or with one column a block of entries. The plan sets the column
strides to suit.
"""

from keyfold.backends.cpu.codegen.jit import inline, rolled, shared
from keyfold.backends.cpu.codegen.primitives import call, integer_reader, pick, prefetch, rarely, within
from keyfold.backends.cpu.kernels.index import key_of, read_value, slice_bounds
from keyfold.backends.cpu.kernels.jobs import BAD, BLOCK, SPARE_ROWS, STINT, Cursor, Job
from keyfold.backends.cpu.kernels.states import (
    add_term,
    add_to_slot,
    add_to_slots,
    load_state,
    prefetch_slot,
    short_identity,
    store_state,
    write,
)
from keyfold.backends.cpu.kernels.table import (
    NO_KEY,
    VOTERS_APART,
    close_table,
    elected,
    end_stint,
    open_table,
)
from keyfold.backends.cpu.kernels.tasks import new_cursor, place_cursor

_value = integer_reader("keys")
STREAM_AHEAD = 512  # entries
OUTPUTS_AHEAD, SLOTS_AHEAD = 32, 192
HELD_RUN = 12  # terms of one key, from which they make up for a mispredicted end
PLAIN, HOT, REPLICATED = range(3)  # how a key finds its slot


@rolled
def reduce_scalars(job: Job, task: int, worker: int) -> int:
    """The variant is a `Reading`, so that one kernel serves every reduction."""
    elementwise, index, cursor = job.variant.elementwise, job.reader.values, new_cursor()
    start, stop = slice_bounds(job, place_cursor(job, cursor, task))
    open_table(job, cursor, task, worker)
    corner = index.address + cursor.batch * index.batch
    cursor.limit = job.status.highest + 1  # it rises with the highest key, which so costs nothing to find
    for first in range(start, stop, 1 if elementwise else BLOCK):
        if elementwise:
            cursor.first, left, right = first, cursor.column, cursor.column + cursor.columns
        else:
            cursor.first, left, right = 0, first, min(first + BLOCK, stop)
        line, column = corner + cursor.first * index.entry, left
        if job.tables.merge_rows and not (job.split.replicates or first - start & STINT - 1):
            end_stint(job, cursor)
            if right - left == BLOCK:
                a, b = _voter(job, line, left), _voter(job, line, left + VOTERS_APART)
                c, d = _voter(job, line, left + 2 * VOTERS_APART), _voter(job, line, left + 3 * VOTERS_APART)
                cursor.hot = elected(a, b, c, d)
        while column < right:
            column = call(job.stage, job, cursor, line, left, column, right)
        if job.status.bad:
            return 0
    for key in range(job.size * job.split.replicates):
        call(job.tables.merge_rows, job, cursor.table, key, key * SPARE_ROWS)
    close_table(job, cursor, cursor.limit - 1)
    return 0


@inline
def _voter(job: Job, line: int, column: int) -> int:
    return key_of(job.reader, read_value(job, line, column * job.reader.values.column))


@inline
def _read(job: Job, line: int, column: int) -> int:
    return _value(job, line, column * (job.variant.index_bytes or job.reader.values.column))


def add_groups(job: Job, cursor: Cursor, line: int, left: int, column: int, right: int) -> int:
    """Add a line up to the end of the first group that needs the index's rules, and return that column.

    It is a kernel of its own so that its loop has the registers to itself.
    """
    # Once for each mode, so that the usual loop is compiled without the others' tests.
    if job.variant.has_spares and job.split.replicates:
        column = _add_groups(job, cursor, line, column, right, REPLICATED)
    elif job.variant.holds_runs and _seems_sorted(job, line, column, right, cursor.hot):
        column = _add_runs(job, cursor, line, column, right)
    elif job.variant.has_spares and (cursor.hot != NO_KEY or job.split.is_far):  # which prefetches
        column = _add_groups(job, cursor, line, column, right, HOT)
    else:
        column = _add_groups(job, cursor, line, column, right, PLAIN)
    mode = (REPLICATED if job.split.replicates else HOT) if job.variant.has_spares else PLAIN
    stop = min(left + (column - left | SPARE_ROWS - 1) + 1, right)
    while column < stop:
        key = key_of(job.reader, _read(job, line, column))
        if key >= 0:
            cursor.limit = max(cursor.limit, key + 1)
            _add(job, _place(cursor), key, column, column - left & SPARE_ROWS - 1, mode)
        elif key == BAD:
            job.status.bad = 1
        column += 1
    return column


@shared
def _place(cursor: Cursor) -> tuple[int, ...]:
    return cursor.table, cursor.batch, cursor.first, cursor.column, cursor.hot, cursor.owned + 1


@inline
def _seems_sorted(job: Job, line: int, column: int, right: int, hot: int) -> bool:
    first, second = _read(job, line, column), _read(job, line, min(column + 1, right - 1))
    rises_slowly = within(_read(job, line, right - 1) - first, (right - column) // HELD_RUN)
    return (first == second) & (first > hot) & rises_slowly


@inline
def _add_runs(job: Job, cursor: Cursor, line: int, column: int, right: int) -> int:
    """A slot stays in a register while its key lasts, which changes no bit."""
    limit, hot = cursor.limit, cursor.hot
    table, batch, src = cursor.table, cursor.batch, job.src.address + cursor.batch * job.src.batch
    while column < right:
        key = _read(job, line, column)
        if rarely(not within(key, limit) or key == hot):
            break
        state = load_state(job, table, key)
        while True:
            prefetch(line + (column + STREAM_AHEAD) * job.variant.index_bytes)
            prefetch(src + (column + STREAM_AHEAD) * job.variant.src_bytes)
            state = add_term(job, batch, 0, 0, column, 1, state)
            column += 1
            if column == right or _read(job, line, column) != key:
                break
        store_state(job, table, key, state)
    return column


@inline
def _add_groups(job: Job, cursor: Cursor, line: int, group: int, right: int, mode: int) -> int:
    variant = job.variant
    entry, rows = cursor.first, job.split.rows_ahead
    src = job.src.address + cursor.batch * job.src.batch + entry * job.src.entry
    src_ahead = src + (rows * job.src.entry if variant.elementwise else STREAM_AHEAD * variant.src_bytes)
    index_ahead = line + (
        rows * job.reader.values.entry if variant.elementwise else STREAM_AHEAD * variant.index_bytes
    )
    base_ahead = job.base.address + (cursor.batch + variant.direct) * job.base.batch
    place, limit = _place(cursor), cursor.limit
    while group <= right - SPARE_ROWS:
        # A late index makes the processor guess, often wrongly, that an addition needs no earlier one.
        prefetch(index_ahead + group * variant.index_bytes)
        if variant.src_bytes:
            prefetch(src_ahead + group * variant.src_bytes)
        if not variant.elementwise and job.split.revisits:
            prefetch(base_ahead + min(group, job.size) * job.base.entry)
        # The processor overlaps the plain loop's misses by itself, if they are many and end in a cache.
        if job.split.looks_ahead and (variant.direct or variant.exact or mode == HOT):
            _prefetch_slots(job, cursor, line, group, right if variant.elementwise else job.entries)
        if variant.adds_in_fours:
            if rarely(not _add_four(job, place, line, group, limit, 0, mode)):
                return group
            if rarely(not _add_four(job, place, line, group + 4, limit, 4, mode)):
                return group + 4
        else:
            for turn in range(SPARE_ROWS):
                key = _read(job, line, group + turn)
                if rarely(not within(key, limit)):
                    return group + turn
                _add(job, place, key, group + turn, turn, mode)
        group += SPARE_ROWS
    return group


@inline
def _prefetch_slots(job: Job, cursor: Cursor, line: int, group: int, stop: int) -> None:
    variant = job.variant
    first = group + (OUTPUTS_AHEAD if variant.elementwise else SLOTS_AHEAD)
    if first + SPARE_ROWS <= stop:
        for turn in range(SPARE_ROWS):
            key, column = _read(job, line, first + turn), first + turn if variant.elementwise else 0
            if variant.direct:
                prefetch(
                    job.out.address
                    + cursor.batch * job.out.batch
                    + key * job.out.entry
                    + column * job.out.column
                )
            else:
                prefetch_slot(job, cursor.table, key)


@inline
def _add_four(
    job: Job, place: tuple[int, ...], line: int, column: int, limit: int, turn: int, mode: int
) -> bool:
    """Unless one needs the index's rules. An exact addition takes so long that it pays to fill a vector."""
    table, batch, entry, _, _, _ = place
    a, b = _read(job, line, column), _read(job, line, column + 1)
    c, d = _read(job, line, column + 2), _read(job, line, column + 3)
    if rarely(not (within(a, limit) and within(b, limit) and within(c, limit) and within(d, limit))):
        return False
    a, b = _slot(job, place, a, column, turn, mode), _slot(job, place, b, column + 1, turn + 1, mode)
    c, d = _slot(job, place, c, column + 2, turn + 2, mode), _slot(job, place, d, column + 3, turn + 3, mode)
    if mode != REPLICATED and rarely((a == b) | (a == c) | (a == d) | (b == c) | (b == d) | (c == d)):
        for step in range(4):
            _add(job, place, _read(job, line, column + step), column + step, turn + step, mode)
    else:
        add_to_slots(job, table, batch, entry, column, a, b, c, d)
    return True


@inline
def _add(job: Job, place: tuple[int, ...], key: int, column: int, turn: int, mode: int) -> None:
    variant = job.variant
    table, batch, entry, _, _, _ = place
    if variant.direct:
        state = add_term(job, batch, entry, entry, column, 1, short_identity(job))
        write(job, batch, key, column if variant.elementwise else 0, 1, 1, state)
    else:
        add_to_slot(job, table, _slot(job, place, key, column, turn, mode), batch, entry, entry, column, 1)


@inline
def _slot(job: Job, place: tuple[int, ...], key: int, column: int, turn: int, mode: int) -> int:
    _, _, _, left, hot, spares = place
    if job.variant.elementwise:
        return key * job.tables.pitch + column - left
    if mode == REPLICATED:
        return key * SPARE_ROWS + turn
    return pick(key == hot, spares + turn, key) if mode == HOT else key
