"""Chooses how to reduce, from a spec alone."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from keyfold.backends import Inapplicable
from keyfold.backends.cpu.codegen.machine import LAST_CACHE_BYTES, REGISTER_BYTES
from keyfold.backends.cpu.kernels.jobs import BLOCK
from keyfold.backends.cpu.tuning import (
    CACHED_TABLE_BYTES,
    DIRECT_RATIO,
    FAR_CACHE_BYTES,
    FEW_COLUMNS,
    MAX_PIECES,
    MAX_SLICES,
    NARROW_ROW_BYTES,
    NEAR_CACHE_BYTES,
    PIECE_LENGTH,
    READS_PER_ROW,
    SHORT_ROW,
    SPARSE_RATIO,
    TASK_TERMS,
    TERMS_PER_SLOT,
    THREAD_BYTES,
    TINY_TABLE_BYTES,
)
from keyfold.core.dtypes import DType
from keyfold.core.layout import Form, Operand
from keyfold.core.reductions import FLOAT32_TERMS, REDUCTIONS, accumulator_type, is_exact, needs_hits

STRATEGIES = ("direct", "table", "slices", "hash", "runs")
_FORCED = "it was forced"


class Request(NamedTuple):
    """What, beside its form, decides how a reduction runs."""

    reduce: str
    term: DType
    includes_self: bool
    in_place: bool = False
    omits_nan: bool = False
    with_position: bool = False
    prepared: str | None = None  # "segments", "groups" or "sorted", if the runs are known
    gathers: bool = False
    gather_is_sorted: bool = False  # it is known in the order of the runs
    is_histogram: bool = False


@dataclass(frozen=True)
class Order:
    """What fixes the bits. It never depends on the number of threads."""

    slices: int = 1  # of the entries; each has its own table, and the tables are merged in order
    piece_length: int = 0  # of a long run
    replicates: bool = False  # each key has several slots, which its terms take in turn


@dataclass(frozen=True)
class Schedule:
    """How the work is shared out, which changes no bit."""

    threads: int = 1
    slices: int = 1  # as in the order, or any number where the arithmetic is exact
    owners: int = 1  # ranges of keys, each with a task that picks out its entries
    tile_width: int = 1
    lanes: int = 1
    batches: int = 1  # that a task takes together
    transposed: bool = False  # the batch and column axes change places
    looks_ahead: bool = False  # slots are prefetched
    block_width: int = 0  # if gathered rows are reduced a block of columns at a time


@dataclass(frozen=True)
class Plan:
    strategy: str
    order: Order
    schedule: Schedule
    reasons: tuple[str, ...] = field(repr=False)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def threads_for(moved_bytes: int, threads: int) -> int:
    return max(1, min(threads, moved_bytes // THREAD_BYTES))


def slices_for(terms: int, threads: int) -> int:
    """For work in any order: several slices a thread, so that a slow core does not hold up the rest."""
    return 1 if threads == 1 else max(threads, min(8 * threads, terms // TASK_TERMS))


def is_sparse(form: Form) -> bool:
    return form.size > SPARSE_RATIO * form.entries


def is_elementwise(form: Form) -> bool:
    return form.index is not None and form.index.column != 0


def wants_transposing(form: Form) -> bool:
    if form.entries < SHORT_ROW:
        return form.width == 1 and form.batch > 1
    few_outputs = form.entries >= TERMS_PER_SLOT * form.size  # which threads would then write side by side
    return form.batch == 1 and form.width <= FEW_COLUMNS and is_elementwise(form) and few_outputs


def transposed(operand: Operand) -> Operand:
    return operand._replace(batch=operand.column, column=operand.batch)


def transpose(form: Form) -> Form:
    operands = {name: transposed(each) for name, each in vars(form).items() if isinstance(each, Operand)}
    return replace(form, batch=form.width, width=form.batch, **operands)  # type: ignore[arg-type]


def _lies_apart(*operands: Operand | None) -> bool:
    return any(each and each.column not in (0, each.dtype.itemsize) for each in operands)


def lanes_for(form: Form, width: int, most: int) -> int:
    """The most columns that are taken at a time."""
    if _lies_apart(form.src, form.out, form.base, form.weights):
        most = min(most, 8)  # the elements are loaded one by one anyway
    return min(power_of_two(width), most)


def copy_lanes(out: Operand, src: Operand, width: int) -> int:
    return 1 if _lies_apart(out, src) else min(power_of_two(width), max(64 // out.dtype.itemsize, 16))


def plan_reduction(form: Form, request: Request, threads: int, forced: str | None) -> Plan:
    valid = _valid_strategies(form, request)
    if forced and forced not in valid:
        raise Inapplicable(forced)
    strategy, reason = (forced, _FORCED) if forced else _choose(form, request, valid)
    if strategy == "runs":
        return _plan_runs(form, request, threads, reason)
    return _plan_stream(form, request, threads, strategy, reason)


def _valid_strategies(form: Form, request: Request) -> set[str]:
    if request.reduce == "replace" or 0 in (form.batch, form.entries, form.width, form.size, form.rows):
        return {"direct"}
    valid = {"table", "slices", "hash"} if not is_sparse(form) or form.size < 1 << 16 else {"hash"}
    keeps_nothing = not (needs_hits(request.reduce, request.includes_self) or request.omits_nan)
    short_sum = request.reduce == "sum" and form.entries < FLOAT32_TERMS
    loses_nothing = form.out.dtype is (
        request.term if short_sum else accumulator_type(request.reduce, request.term)
    )
    if form.entries == 1 or (keeps_nothing and loses_nothing and request.reduce != "logsumexp"):
        valid.add("direct")
    if not request.is_histogram and (form.index is None or form.index.batch == form.index.column == 0):
        valid.add("runs")
    return valid


def _choose(form: Form, request: Request, valid: set[str]) -> tuple[str, str]:
    if valid == {"direct"} or form.entries == 1:
        return "direct", "no output has terms to combine, so each is written as it comes"
    row_bytes, sparse = form.width * max(form.src.dtype.itemsize, 4), is_sparse(form)
    if "runs" in valid:
        if request.prepared in ("segments", "sorted") and not sparse:
            return "runs", "the entries are in order, so each run is reduced in registers and written once"
        # Out of order, a narrow row costs a whole cache line, unless the lines are in a cache already.
        is_cheap = row_bytes >= NARROW_ROW_BYTES or (
            row_bytes >= 16 and row_bytes * form.rows <= FAR_CACHE_BYTES
        )
        if request.prepared == "groups" and is_cheap and not sparse:
            return "runs", "the index is grouped, so each run is reduced in registers and written once"
        if row_bytes > NARROW_ROW_BYTES:
            return "runs", f"rows are over {NARROW_ROW_BYTES} bytes, so sorting them costs less than a table"
    # A table also keeps a tile's outputs side by side, and turns floats into ordered integers only once.
    is_cheap = form.width == 1 and not (REDUCTIONS[request.reduce].compares and request.term.inexact)
    if "direct" in valid and form.size > (
        form.entries / DIRECT_RATIO if is_cheap else form.entries * DIRECT_RATIO
    ):
        return "direct", "outputs have few terms, and the target's type can accumulate them"
    if sparse:
        return "hash", "few outputs are hit, so only those get a slot"
    return "table", "terms are added in their own order to a private table of wide accumulators"


def _moved_bytes(form: Form) -> int:
    lanes = form.batch * form.width
    # A miss on a page that is hit only once takes as long as streaming several lines.
    scattered = (
        form.batch * form.entries * 256 if is_sparse(form) else lanes * form.size * form.out.dtype.itemsize
    )
    return lanes * form.entries * form.src.dtype.itemsize + form.batch * form.entries * 16 + scattered


def _plan_stream(form: Form, request: Request, threads: int, strategy: str, reason: str) -> Plan:
    threads, reasons = threads_for(_moved_bytes(form), threads), [reason]
    transposed = wants_transposing(form)
    if transposed:
        form = transpose(form)
        reasons.append("rows are short, so many are taken side by side")
    slot_bytes = accumulator_type(request.reduce, request.term).itemsize
    tile = max(min(_tile_width(form, strategy, slot_bytes), form.width), 1)
    lanes = 1 if is_elementwise(form) else lanes_for(form, tile, 16)
    independent = max(form.batch * ceil_div(form.width, tile), 1)

    slices = fixed = 1
    if strategy in ("table", "slices"):
        exact = is_exact(request.reduce, request.term)
        if reason is _FORCED:
            slices = 3 if strategy == "slices" else 1
        else:
            slices = _table_slices(form, tile, independent, threads if exact else None)
        fixed = 1 if exact else slices
        strategy = "slices" if slices > 1 else "table"
        if slices > 1:
            reasons.append(f"the table is small beside the input, so {slices} slices each fill their own")
    tiny = strategy in ("table", "slices") and form.width == 1 and form.size * slot_bytes <= TINY_TABLE_BYTES
    replicates = tiny and form.entries >= 8 * TERMS_PER_SLOT * form.size * slices
    if is_elementwise(form):  # narrower tiles give more tasks, and leave each column's order as it is
        tile = min(tile, max(ceil_div(form.width, ceil_div(threads, max(form.batch, 1) * slices)), 16))
    owners = 1 if tiny else _owners(form, strategy, ceil_div(threads, independent * slices), slot_bytes)
    if owners > 1:
        reasons.append(f"{owners} tasks each own a range of keys, to give every thread work")
    keys = form.entries if strategy == "hash" else form.size // owners
    slots = keys * (form.width if strategy == "direct" else tile)
    looks_ahead = slots * slot_bytes > NEAR_CACHE_BYTES and not (strategy == "hash" and is_elementwise(form))
    schedule = Schedule(threads, slices, owners, tile, lanes, 1, transposed, looks_ahead)
    return Plan(strategy, Order(fixed, 0, replicates), schedule, tuple(reasons))


def _tile_width(form: Form, strategy: str, slot_bytes: int) -> int:
    """At least a cache line of columns; with keys of their own, at most one block of them."""
    if strategy == "direct":
        return BLOCK // 2 if is_elementwise(form) else form.width
    if strategy == "hash":  # a map of a few blocks stays in the first cache
        return min(max(4 * BLOCK // form.entries, 1), BLOCK // 2) if is_elementwise(form) else 64
    # Memory delivers short pieces of many rows so slowly that up to 128 columns are worth a farther cache.
    near, far = (budget // (form.size * slot_bytes) for budget in (CACHED_TABLE_BYTES, FAR_CACHE_BYTES // 4))
    return min(power_of_two(max(near, min(far, 128), 16) + 1) // 2, BLOCK)


def _owners(form: Form, strategy: str, wanted: int, slot_bytes: int) -> int:
    # Every owner reads every key, which for a scalar in a cache takes about as long as adding it.
    if is_elementwise(form) or (form.width == 1 and wanted < 4 and form.size * slot_bytes <= FAR_CACHE_BYTES):
        return 1
    most = 8 if strategy == "hash" else wanted  # each has a map with room for every entry
    return max(min(wanted, most, form.size), 1)


def _table_slices(form: Form, tile: int, independent: int, threads: int | None) -> int:
    """`threads` is given only if the arithmetic is exact, since otherwise the slices fix the bits."""
    worthwhile = form.entries * tile // TASK_TERMS
    cheap = max(form.entries // (TERMS_PER_SLOT * form.size), 2 if form.entries >= 2 * form.size else 1)
    if threads is None:
        wanted = MAX_SLICES if cheap >= 4 * MAX_SLICES else MAX_SLICES // 4
    else:
        wanted = slices_for(form.entries * tile, threads) if cheap >= 4 * MAX_SLICES else threads
    return power_of_two(max(min(worthwhile, cheap, wanted // independent), 1) + 1) // 2


def short_state_bytes(request: Request) -> int:
    is_sum = REDUCTIONS[request.reduce].merge == "sum"
    return (request.term if is_sum else accumulator_type(request.reduce, request.term)).itemsize


def _plan_runs(form: Form, request: Request, threads: int, reason: str) -> Plan:
    threads = threads_for(_moved_bytes(form), threads)
    several_planes = request.omits_nan or request.with_position or request.reduce == "logsumexp"
    several_planes |= request.reduce == ("prod" if request.term.inexact else "mean")
    lanes = lanes_for(
        form,
        form.width,
        16 if several_planes else min(REGISTER_BYTES // short_state_bytes(request), 128),
    )
    # Heads of one row are read together; batches that lie apart are not.
    batches = form.batch if abs(form.src.batch) <= abs(form.src.entry) else 1
    tile = min(form.width, lanes * ceil_div(2048, lanes))
    independent = ceil_div(form.batch, batches) * ceil_div(form.width, tile)
    slices = min(
        ceil_div(slices_for(form.entries * form.width * form.batch, threads), independent), form.entries
    )
    piece_length = max(PIECE_LENGTH, power_of_two(form.entries // MAX_PIECES))
    reasons: tuple[str, ...] = (
        reason,
        f"a run of over {piece_length} terms is cut into pieces, which are merged in order",
    )
    block = _block_width(form, request)
    if block:
        reasons += (f"rows are gathered often, so {block} columns at a time are copied to stay in the cache",)
    schedule = Schedule(threads, slices, 1, tile, lanes, batches, block_width=block)
    return Plan("runs", Order(1, piece_length), schedule, reasons)


def _block_width(form: Form, request: Request) -> int:
    per_entry = form.weights is None or form.weights.column == 0
    if not (request.gathers and per_entry and form.batch == 1) or request.with_position:
        return 0
    column_bytes = form.rows * form.src.dtype.itemsize
    if form.entries < READS_PER_ROW * form.rows or form.width * column_bytes <= LAST_CACHE_BYTES:
        return 0
    # Putting `gather` or the weights in order costs what blocking saves on 384 bytes of a row.
    unordered = (not request.gather_is_sorted) + (form.weights is not None)
    if (
        request.prepared not in ("segments", "sorted")
        and form.width * form.src.dtype.itemsize < 384 * unordered
    ):
        return 0
    block = power_of_two(LAST_CACHE_BYTES * 3 // 4 // column_bytes + 1) // 2
    return block if block * form.src.dtype.itemsize >= 64 else 0


def plan_sort(entries: int, keys: int, threads: int) -> Plan:
    # Every slice's counts are summed by one thread, so they must be few beside the entries.
    threads = min(threads_for(entries * 24, threads), max(entries // max(keys, 1), 1))
    # Threads that place entries in the same cache lines slow each other, until those no longer stay cached.
    if entries < 1 << 19 and entries < 64 * keys * threads:
        threads = 1
    return Plan(
        "sort", Order(), Schedule(threads, threads), ("a stable counting sort, one slice to a thread",)
    )


def plan_take(form: Form, threads: int) -> Plan:
    terms = form.batch * form.entries * form.width
    threads = threads_for(terms * 2 * form.src.dtype.itemsize + form.batch * form.entries * 16, threads)
    transposed = wants_transposing(form)
    if transposed:
        form = transpose(form)
    tile = max(min(form.width, 256 if is_elementwise(form) else 1 << 16), 1)
    lanes = (
        1 if is_elementwise(form) else lanes_for(form, tile // 2 + 1, min(256 // form.src.dtype.itemsize, 64))
    )
    slices = ceil_div(slices_for(terms, threads), max(form.batch * ceil_div(form.width, tile), 1))
    schedule = Schedule(threads, slices, 1, tile, lanes, 1, transposed)
    return Plan("take", Order(), schedule, ("rows are copied in the order of the index",))
