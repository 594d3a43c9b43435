"""Chooses the strategy of a scatter or a histogram, and its order and schedule."""

from dataclasses import replace

from keyfold.backends import Inapplicable
from keyfold.backends.cpu import tuning
from keyfold.backends.cpu.codegen.machine import HAS_MANY_REGISTERS, IS_X86, LAST_CACHE_BYTES, REGISTER_BYTES
from keyfold.backends.cpu.kernels.jobs import BLOCK
from keyfold.backends.cpu.kernels.reducers import reducer_for
from keyfold.backends.cpu.plan import (
    Order,
    Plan,
    Schedule,
    is_in_order,
    is_sparse,
    lanes_for,
    lies_apart,
    slices_for,
    threads_for,
    wants_transposing,
    with_axes_swapped,
    with_operands,
)
from keyfold.backends.cpu.runtime.threads import thread_count
from keyfold.core import settings
from keyfold.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT64, UINT32, DType
from keyfold.core.reductions import REDUCTIONS, accumulator_type, is_associative, needs_hits
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div, greatest, least, power_below, power_of_two

_FORCED = "it was forced"


def reduction(spec: Spec) -> Plan:
    forced = settings.current.get().strategy
    if spec.fill_is_identity and REDUCTIONS[spec.reduce].is_own_state and not spec.return_arg:
        spec = replace(spec, include_self=True)  # which saves the hit counts
    if (
        spec.src is None and spec.out.dtype.kind != "c"
    ):  # narrow counters halve a table; wide ones can be `out`
        narrow = tuning.DIRECT_RATIO * spec.size <= spec.entries < 1 << 32 and forced != "direct"
        spec = replace(spec, term=UINT32 if narrow else INT64)
    valid = _valid_strategies(spec)
    if forced and forced not in valid:
        raise Inapplicable(forced)
    threads = threads_for(_moved_bytes(spec), thread_count(spec.device))
    if "runs" in valid and forced in (None, "runs") and (joined := _with_heads_joined(spec)):
        return _plan_runs(joined, threads, "narrow heads are joined into wide rows", int(spec.width))
    strategy, reason = (forced, _FORCED) if forced else _choose(spec, valid)
    return (
        _plan_runs(spec, threads, reason)
        if strategy == "runs"
        else _plan_table(spec, threads, strategy, reason)
    )


def _with_heads_joined(spec: Spec) -> Spec | None:
    """As many as are a power of two, if each has a weight of its own, and together they make wide rows."""
    weights, width = spec.weights, spec.width
    if not weights or weights.column or weights.batch != weights.dtype.itemsize or width > tuning.JOINED_HEAD:
        return None
    for each in filter(None, (spec.src, spec.out, spec.base)):
        if each.column != each.dtype.itemsize or each.batch != width * each.column:
            return None
    heads = spec.batch & -spec.batch
    joined = replace(spec, batch=spec.batch // heads, width=width * heads)
    if heads == 1 or width & width - 1 or not spec.dim_leads or not sums_in_single(joined):
        return None
    joined = replace(joined, weights=weights._replace(column=weights.batch))
    return with_operands(
        joined, lambda each: each._replace(batch=each.batch * heads), "src", "out", "base", "weights"
    )


def _valid_strategies(spec: Spec) -> set[str]:
    facts = REDUCTIONS[spec.reduce]
    if facts.overwrites or 0 in (spec.batch, spec.entries, spec.width, spec.size, spec.rows):
        return {"direct"}
    if spec.formula:
        return {"runs"}
    valid = {"table", "slices", "hash"} if not is_sparse(spec) or spec.size < 1 << 16 else {"hash"}
    in_target = facts.is_own_state and not (needs_hits(spec.reduce, spec.include_self) or spec.omit_nan)
    loses_nothing = spec.out.dtype is accumulator_type(spec.reduce, spec.term) and not (
        spec.exact or (facts.has_exponent and spec.term.inexact)
    )
    if spec.entries == 1 or (in_target and loses_nothing):
        valid.add("direct")
    if spec.kind == "scatter" and spec.fibers == 1:
        valid.add("runs")
    return valid


def _source_bytes(spec: Spec) -> int:
    return (spec.src or spec.indices[0].operand).dtype.itemsize


def _row_bytes(spec: Spec) -> int:
    return spec.width * max(_source_bytes(spec), 4)


def sums_in_single(spec: Spec) -> bool:
    """Only for rows that always take the strategy "runs", so that no sum depends on the choice of one."""
    is_sum = REDUCTIONS[spec.reduce].is_linear or spec.reduce == "tally"
    is_single = is_sum and spec.term.real is FLOAT32 and not spec.exact
    return is_single and spec.fibers == 1 and _row_bytes(spec) > tuning.NARROW_ROW_BYTES


def _table_bytes(spec: Spec) -> int:
    planes = reducer_for(spec.reduce, accumulator_type(spec.reduce, spec.term), spec.return_arg).planes
    return spec.size * power_of_two(spec.width) * sum(plane.itemsize for plane in planes)


def _has_cheap_runs(spec: Spec) -> bool:
    """Whether reading rows in the order of their groups beats streaming them into a table."""
    row_bytes, far = _row_bytes(spec), tuning.FAR_CACHE_BYTES
    if row_bytes > tuning.NARROW_ROW_BYTES or (spec.width > 1 and _table_bytes(spec) > tuning.CROWDED_BYTES):
        return True
    # Out of order, a narrow row costs a whole cache line, unless the lines are in a cache already.
    if row_bytes < 16 or (row_bytes < tuning.NARROW_ROW_BYTES and row_bytes * spec.rows > far):
        return False
    if spec.gather or row_bytes * spec.rows <= tuning.NEAR_CACHE_BYTES:
        return True
    if 2 * row_bytes * spec.rows <= far:
        return _table_bytes(spec) > tuning.FIRST_CACHE_BYTES
    return REDUCTIONS[spec.reduce].deviates and _table_bytes(spec) > tuning.NEAR_CACHE_BYTES


def _choose(spec: Spec, valid: set[str]) -> tuple[str, str]:
    if valid == {"runs"}:
        return "runs", "each output is finished by a formula, which only this strategy applies"
    if valid == {"direct"} or (spec.entries == 1 and not sums_in_single(spec)):
        return "direct", "no output has terms to combine, so each is written as it comes"
    row_bytes, sparse, narrow = _row_bytes(spec), is_sparse(spec), tuning.NARROW_ROW_BYTES
    if "runs" in valid:
        if is_in_order(spec) and not sparse:
            return "runs", "the entries are in order, so each run is reduced in registers and written once"
        if spec.groups and _has_cheap_runs(spec) and not sparse:
            return "runs", "the index is grouped, so each run is reduced in registers and written once"
        if row_bytes > narrow:
            return "runs", f"rows are over {narrow} bytes, so sorting them costs less than a table"
    # A table also keeps a tile's outputs side by side, and turns floats into ordered integers only once.
    is_cheap = spec.width == 1 and not (REDUCTIONS[spec.reduce].compares and spec.term.inexact)
    ratio = tuning.DIRECT_RATIO
    if "direct" in valid and (
        spec.size * ratio > spec.entries if is_cheap else spec.size > spec.entries * ratio
    ):
        return "direct", "outputs have few terms, and the target's type can accumulate them"
    if sparse:
        return "hash", "few outputs are hit, so only those get a slot"
    if "runs" in valid and spec.width > 1 and _table_bytes(spec) > tuning.FAR_CACHE_BYTES:
        return "runs", "a table would not fit the last cache, so sorting the rows costs less"
    return "table", "terms are added in their own order to a private table of wide accumulators"


def _moved_bytes(spec: Spec) -> int:
    # A miss on a page that is hit only once takes as long as streaming several lines.
    scattered = spec.batch * spec.entries * 256 if is_sparse(spec) else spec.outputs * spec.out.dtype.itemsize
    return spec.terms * _source_bytes(spec) + spec.batch * spec.entries * 16 + scattered


def _plan_table(spec: Spec, threads: int, strategy: str, reason: str) -> Plan:
    reasons, transposed = [reason], wants_transposing(spec)
    if transposed:
        spec = with_axes_swapped(spec)
        reasons.append("rows are short, so many are taken side by side")
    slot_bytes, elementwise = accumulator_type(spec.reduce, spec.term).itemsize, spec.is_elementwise
    tile = least(_tile_width(spec, strategy, slot_bytes), spec.width) if spec.width > 1 else 1
    independent = greatest(spec.batch * ceil_div(spec.width, tile), 1)
    lanes = 1 if elementwise else lanes_for(spec, tile, 16)

    slices = fixed = 1
    if is_dense := strategy in ("table", "slices"):
        exact = spec.exact or is_associative(spec.reduce, spec.term)
        if reason is _FORCED:
            slices = 3 if strategy == "slices" else 1
        else:
            slices = _table_slices(spec, tile, independent, threads if exact else None)
        fixed, strategy = 1 if exact else slices, "slices" if slices > 1 else "table"
        if slices > 1:
            reasons.append(f"the table is small beside the input, so {slices} slices each fill their own")
    tiny = is_dense and spec.width == 1 and spec.size * slot_bytes <= tuning.TINY_TABLE_BYTES
    replicates = tiny and spec.entries >= 8 * tuning.TERMS_PER_SLOT * spec.size * slices
    if elementwise:  # narrower tiles give more tasks, and leave each column's order as it is
        tile = least(
            tile, greatest(ceil_div(spec.width, ceil_div(threads, greatest(spec.batch, 1) * slices)), 16)
        )
    owners = 1
    if threads > 1 and not (tiny or elementwise):
        owners = _owners(spec, strategy, ceil_div(threads, independent * slices), slot_bytes)
    if owners > 1:
        reasons.append(f"{owners} tasks each own a range of keys, to give every thread work")
    keys = spec.entries if strategy == "hash" else spec.size // owners
    slots = keys * (spec.width if strategy == "direct" else tile)
    looks_ahead = slots * slot_bytes > tuning.NEAR_CACHE_BYTES and not (strategy == "hash" and elementwise)
    # Only the shortest loop, a plain sum's, overlaps its misses in the last cache by itself.
    is_plain_sum = spec.reduce == "sum" and spec.include_self and not (spec.exact or spec.omit_nan)
    in_use = slots * slot_bytes * least(threads, independent * slices)
    is_far = looks_ahead and (not is_plain_sum or in_use > tuning.CROWDED_BYTES)
    schedule = Schedule(threads, slices, owners, tile, lanes, 1, transposed, looks_ahead, is_far)
    return Plan(spec, strategy, Order(fixed, 0, replicates), schedule, tuple(reasons))


def _tile_width(spec: Spec, strategy: str, slot_bytes: int) -> int:
    """At least a cache line of columns; with keys of their own, at most one block of them."""
    if strategy == "direct":
        return BLOCK // 2 if spec.is_elementwise else spec.width
    if strategy == "hash":  # a map of a few blocks stays in the first cache
        return least(greatest(4 * BLOCK // spec.entries, 1), BLOCK // 2) if spec.is_elementwise else 64
    # Memory delivers short pieces of many rows so slowly that up to 128 columns are worth a farther cache.
    near, far = (
        room // (spec.size * slot_bytes) for room in (tuning.CACHED_TABLE_BYTES, tuning.FAR_CACHE_BYTES // 4)
    )
    return least(power_below(greatest(near, least(far, 128), 16)), BLOCK)


def _owners(spec: Spec, strategy: str, wanted: int, slot_bytes: int) -> int:
    # Dealing a scalar takes longer than adding it, unless its slot is far beyond the last cache.
    misses_more = is_sparse(spec) or REDUCTIONS[spec.reduce].divides
    repays_dealing = spec.size * slot_bytes > (1 if misses_more else 4) * tuning.FAR_CACHE_BYTES
    if spec.width == 1 and wanted < 4 and not repays_dealing:
        return 1
    most = 8 if strategy == "hash" else wanted  # each has a map with room for every entry
    return greatest(least(wanted, most, spec.size), 1)


def _table_slices(spec: Spec, tile: int, independent: int, threads: int | None) -> int:
    """`threads` is given only if the arithmetic is exact, since otherwise the slices fix the bits."""
    worthwhile, most = spec.entries * tile // tuning.TASK_TERMS, tuning.MAX_SLICES
    if worthwhile < 2:
        return 1
    cheap = greatest(
        spec.entries // (tuning.TERMS_PER_SLOT * spec.size), 2 if spec.entries >= 2 * spec.size else 1
    )
    if threads is None:
        wanted = most if cheap >= 4 * most else most // 4
    else:
        wanted = slices_for(spec.entries * tile, threads) if cheap >= 4 * most else threads
        if not spec.exact:  # a table a thread beats sharing one, until each has fewer terms than slots
            cheap = greatest(cheap, spec.entries // spec.size)
    return power_below(least(worthwhile, cheap, wanted // independent))


def flagged_type(spec: Spec) -> DType | None:
    """One with so many digits to spare that a plain sum of a few terms is seldom rounded, as a flag tells."""
    if not (spec.exact and IS_X86 and spec.src and spec.term is FLOAT32 and spec.weights is None):
        return None
    return FLOAT32 if spec.src.dtype is BFLOAT16 else FLOAT64


def short_state_bytes(spec: Spec) -> int:
    wide = accumulator_type(spec.reduce, spec.term)
    return (spec.term if sums_in_single(spec) else flagged_type(spec) or wide).itemsize


def _most_lanes(spec: Spec) -> int:
    """Of a run's state that fit the registers."""
    planes = reducer_for(spec.reduce, spec.term, spec.return_arg).planes
    carries_error = spec.exact and not flagged_type(spec)
    if spec.omit_nan or carries_error or len(planes) > 1 + (spec.term.kind == "c"):
        return REGISTER_BYTES // 16 if spec.exact else 16
    return min(REGISTER_BYTES // short_state_bytes(spec), 128)


def _plan_runs(spec: Spec, threads: int, reason: str, head_width: int = 1) -> Plan:
    assert spec.src
    lanes, is_plain = lanes_for(spec, spec.width, _most_lanes(spec)), not (spec.omit_nan or spec.return_arg)
    is_light = sums_in_single(spec) or (
        REDUCTIONS[spec.reduce].compares and spec.term is FLOAT32 and HAS_MANY_REGISTERS
    )
    if (
        is_plain
        and is_light
        and head_width == 1
        and not lies_apart(spec.src, spec.out, spec.base, spec.weights)
    ):
        # These need few registers for their terms, so they may take half as many again to save a pass.
        lanes += lanes // 2 * (ceil_div(spec.width, lanes + lanes // 2) < ceil_div(spec.width, lanes))
    # Heads of one row are read together; batches that lie apart are not.
    batches = spec.batch if abs(spec.src.batch) <= abs(spec.src.entry) else 1
    tile = least(spec.width, lanes * ceil_div(2048, lanes))
    independent = ceil_div(spec.batch, batches) * ceil_div(spec.width, tile)
    slices = (
        1 if threads == 1 else least(ceil_div(slices_for(spec.terms, threads), independent), spec.entries)
    )
    piece_length = greatest(tuning.PIECE_LENGTH, power_of_two(spec.entries // tuning.MAX_PIECES))
    reasons = [reason, f"a run of over {piece_length} terms is cut into pieces, which are merged in order"]
    if block := _block_width(spec, spec.src.dtype.itemsize):
        reasons.append(
            f"rows are gathered often, so {block} columns at a time are copied to stay in the cache"
        )
    schedule = Schedule(
        threads, slices, 1, tile, lanes, batches, sorts_weights=_sorts_weights(spec), block_width=block
    )
    order = Order(1, piece_length, head_width=head_width, single=sums_in_single(spec))
    return Plan(spec, "runs", order, schedule, tuple(reasons))


def _is_by_entry(spec: Spec) -> bool:
    """Whether it gathers, and all that it needs of an entry is its row and at most a weight a head."""
    return bool(spec.gather) and not (spec.return_arg or (spec.weights and spec.weights.column))


def _sorts_weights(spec: Spec) -> bool:
    """Beside narrow rows that would take as long as the sum, which can read a few from a cache in passing."""
    if not (spec.weights and _is_by_entry(spec)):
        return False
    are_many = 4 * spec.entries * spec.weights.dtype.itemsize > tuning.FAR_CACHE_BYTES
    return spec.batch > 1 or _row_bytes(spec) > tuning.NARROW_ROW_BYTES or are_many


def _block_width(spec: Spec, itemsize: int) -> int:
    if not _is_by_entry(spec) or spec.batch != 1:
        return 0
    column_bytes = spec.rows * itemsize
    if spec.width * column_bytes <= LAST_CACHE_BYTES or spec.entries < tuning.READS_PER_ROW * spec.rows:
        return 0
    block = power_below(LAST_CACHE_BYTES * 3 // 4 // column_bytes)
    return int(block) if block * itemsize >= 64 else 0
