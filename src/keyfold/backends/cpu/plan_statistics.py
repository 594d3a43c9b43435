"""The plans of summaries, quantiles and running sums."""

from keyfold.backends.cpu import tuning
from keyfold.backends.cpu.plan import Order, Plan, Schedule, slices_for, threads_for
from keyfold.backends.cpu.runtime.threads import thread_count
from keyfold.core.spec import Spec
from keyfold.prepared.symbols import ceil_div, greatest, least, power_below, power_of_two

_SLOT_BYTES = 40  # of a usual summary
_FEW_KEYS = 256  # among which four terms often have one twice
_LONG_RUN = 16  # of one key, which is worth taking four terms at a time
_SECOND_TABLE_RATIO = 8  # entries a key, from which a second table costs less than picking out entries
_MOST_SLICES = 16  # of a table that is not tiny


def summary(spec: Spec) -> Plan:
    threads, table_bytes = threads_for(spec.entries * 32, thread_count(spec.device)), spec.size * _SLOT_BYTES
    worthwhile = spec.entries // tuning.TASK_TERMS
    cheap = spec.entries // (tuning.TERMS_PER_SLOT * spec.size)
    if spec.entries >= _SECOND_TABLE_RATIO * spec.size and table_bytes <= tuning.FAR_CACHE_BYTES:
        cheap = greatest(cheap, 2)
    slices = power_below(least(worthwhile, cheap, greatest(cheap // 16, _MOST_SLICES), tuning.MAX_SLICES))
    replicates = spec.size <= _FEW_KEYS and cheap >= 4 * slices
    is_far = table_bytes > tuning.NEAR_CACHE_BYTES
    # Owners take a run's terms one by one, so runs are only split where there never are any.
    order = Order(slices, 0 if is_far else _LONG_RUN, replicates)
    owners, looks_ahead = ceil_div(threads, slices) if is_far else 1, table_bytes > tuning.CACHED_TABLE_BYTES
    reasons = (f"one pass fills the states of {len(spec.statistics)} statistics, in {slices} slices",)
    schedule = Schedule(threads, slices, owners, looks_ahead=looks_ahead)
    return Plan(spec, "summary", order, schedule, reasons)


def selection(spec: Spec) -> Plan:
    assert spec.src
    threads = threads_for(spec.terms * 32 + spec.outputs * 8, thread_count(spec.device))
    tile = greatest(least(spec.width, 64 // spec.src.dtype.itemsize), 1)  # a cache line of each row
    slices = ceil_div(slices_for(spec.terms, threads), greatest(spec.batch * ceil_div(spec.width, tile), 1))
    reasons = ("each run is copied, and partitioned until the terms of the wanted rank are found",)
    return Plan(spec, "selection", Order(), Schedule(threads, slices, 1, tile), reasons)


def cumsum(spec: Spec) -> Plan:
    threads = threads_for(spec.terms * 16, thread_count(spec.device))
    share = ceil_div(spec.width, ceil_div(threads, greatest(spec.batch, 1)))
    tile = greatest(least(spec.width, ceil_div(share, 16) * 16, 256), 1)
    lanes = 1 if spec.width == 1 else 4 if spec.width <= 4 else 8 if spec.width < 16 else 16
    looks_ahead = spec.size * power_of_two(tile) * 8 > tuning.NEAR_CACHE_BYTES
    reasons = ("each group's total is kept in a table, while the terms pass in their own order",)
    return Plan(
        spec, "cumsum", Order(), Schedule(threads, 1, 1, tile, lanes, looks_ahead=looks_ahead), reasons
    )
