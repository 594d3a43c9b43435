"""What a plan is, what all plans share, and those of specs that reduce nothing by key."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from keyfold.backends.cpu import tuning
from keyfold.backends.cpu.runtime.threads import thread_count
from keyfold.core.spec import Operand, Spec
from keyfold.prepared.symbols import ceil_div, greatest, least, power_of_two

STRATEGIES = ("direct", "table", "slices", "hash", "runs")


@dataclass(frozen=True)
class Order:
    """What fixes the bits. It never depends on the number of threads."""

    slices: int = 1  # of the entries; each has its own table, and the tables are merged in order
    piece_length: int = 0  # of a long run
    replicates: bool = False  # each key has several slots, which its terms take in turn
    head_width: int = 1  # heads are taken as one row, in which so many columns share a weight
    single: bool = False  # short runs are summed in single precision


@dataclass(frozen=True)
class Schedule:
    """How the work is shared out, which changes no bit."""

    threads: int = 1
    slices: int = 1  # as in the order, or any number where the arithmetic is exact
    owners: int = 1  # ranges of keys, each with a task to which its entries are dealt
    tile_width: int = 1
    lanes: int = 1
    batches: int = 1  # that a task takes together
    transposed: bool = False  # the batch and column axes change places
    looks_ahead: bool = False  # slots are prefetched
    is_far: bool = False  # the tables that are in use at one time may not stay in the last cache
    sorts_weights: bool = False  # they are first copied into the order of the runs, as `gather` always is
    block_width: int = 0  # if gathered rows are reduced a block of columns at a time


@dataclass(frozen=True)
class Plan:
    spec: Spec = field(repr=False, compare=False)
    strategy: str
    order: Order
    schedule: Schedule
    reasons: tuple[str, ...] = field(repr=False)


def plan(spec: Spec) -> Plan:
    threads = thread_count(spec.device)
    if spec.kind == "take":
        return plan_take(spec, threads)
    if spec.kind == "spread":
        return _plan_spread(spec, threads)
    if spec.kind == "group":
        threads, _ = plan_sort(spec.entries, spec.size, threads)
        schedule = Schedule(threads, threads)
        return Plan(spec, "sort", Order(), schedule, ("a stable counting sort, one slice to a thread",))
    row_bytes = 2 * spec.batch * spec.width * spec.src.dtype.itemsize + 16 if spec.src else 8 * spec.batch
    threads = threads_for(spec.entries * row_bytes, threads)
    schedule = Schedule(threads, slices_for(spec.terms, threads))
    return Plan(spec, spec.kind, Order(), schedule, ("one pass, in any order",))


def guess_length(spec: Spec, counts: bool, sampled: Callable[[int], int]) -> int:
    if spec.entries < tuning.GUESS_FROM:
        return 0
    extent = sampled(spec.entries // tuning.SAMPLE | 1)
    # While the table stays in a near cache, room for a long tail costs nothing.
    guess = greatest(extent + extent // 32, least(4 * extent, 1 << 17), 256)
    guess = least(guess, 1 << min(spec.indices[0].operand.dtype.digits, 32))
    return guess if guess <= spec.entries else 0


def threads_for(moved_bytes: int, threads: int) -> int:
    if threads == 1 or moved_bytes < 2 * tuning.THREAD_BYTES:
        return 1
    return least(threads, moved_bytes // tuning.THREAD_BYTES)


def slices_for(terms: int, threads: int) -> int:
    """For work in any order: several slices a thread, so that a slow core does not hold up the rest."""
    return 1 if threads == 1 else greatest(threads, least(8 * threads, terms // tuning.TASK_TERMS))


def plan_sort(entries: int, keys: int, threads: int) -> tuple[int, int]:
    """The threads, and about how many buckets the entries go through first, if any."""
    threads = threads_for(entries * 24, threads)
    # Threads that place entries in the same cache lines slow each other.
    shares_lines = entries < 64 * keys * threads
    misses = 4 * keys > tuning.CACHED_TABLE_BYTES or (
        keys > tuning.FEW_STREAMS and 8 * entries > tuning.FAR_CACHE_BYTES
    )
    if shares_lines and entries < tuning.SHARED_SORT_FROM and not misses:
        return 1, 0
    if misses or (shares_lines and threads >= tuning.BUCKET_THREADS):
        return threads, greatest(tuning.BUCKETS, 4 * threads)
    return threads, 0


def is_sparse(spec: Spec) -> bool:
    return spec.size > tuning.SPARSE_RATIO * spec.entries


def is_in_order(spec: Spec) -> bool:
    """Whether the entries of each output are known, or claimed, to lie side by side."""
    if spec.groups:
        return spec.groups.order is None
    return spec.ascends and not spec.indices[0].ignores_a_key


def wants_transposing(spec: Spec) -> bool:
    if spec.entries < tuning.SHORT_ROW:
        return spec.width == 1 and spec.batch > 1
    if spec.batch != 1 or not spec.is_elementwise or spec.width > tuning.FEW_COLUMNS:
        return False
    return not is_sparse(spec)


def with_operands(spec: Spec, change: Callable[[Operand], Operand], *names: str) -> Spec:
    """The spec with its indices and the named operands changed."""
    indices = tuple(index._replace(operand=change(index.operand)) for index in spec.indices)
    operands = {name: change(getattr(spec, name)) for name in names if getattr(spec, name)}
    return replace(spec, indices=indices, **operands)  # type: ignore[arg-type]


def with_axes_swapped(spec: Spec) -> Spec:
    def turned(operand: Operand) -> Operand:
        return operand._replace(batch=operand.column, column=operand.batch)

    spec = replace(spec, batch=spec.width, width=spec.batch)
    return with_operands(spec, turned, "out", "src", "base", "weights")


def lies_apart(*operands: Operand | None) -> bool:
    return any(each and each.column not in (0, each.dtype.itemsize) for each in operands)


def lanes_for(spec: Spec, width: int, most: int) -> int:
    """The most columns that are taken at a time."""
    if lies_apart(spec.src, spec.out, spec.base, spec.weights):
        most = min(most, 8)  # the elements are loaded one by one anyway
    return int(least(power_of_two(width), most))


def copy_lanes(out: Operand, src: Operand, width: int) -> int:
    return 1 if lies_apart(out, src) else int(least(power_of_two(width), max(64 // out.dtype.itemsize, 16)))


def _plan_spread(spec: Spec, threads: int) -> Plan:
    plan = plan_take(spec, threads, tile=256)
    lanes = 1 if spec.is_elementwise else lanes_for(spec, spec.width, 16)
    schedule = replace(plan.schedule, lanes=lanes)
    return Plan(spec, "spread", Order(), schedule, ("each group's row is joined to those of its entries",))


def plan_take(spec: Spec, threads: int, tile: int = 1 << 16) -> Plan:
    itemsize, transposed = spec.out.dtype.itemsize, spec.kind == "take" and wants_transposing(spec)
    threads = threads_for(spec.terms * 2 * itemsize + spec.batch * spec.entries * 16, threads)
    spec = with_axes_swapped(spec) if transposed else spec
    tile = greatest(least(spec.width, 256 if spec.is_elementwise else tile), 1)
    lanes = 1 if spec.is_elementwise else lanes_for(spec, tile // 2 + 1, min(256 // itemsize, 64))
    independent = greatest(spec.batch * ceil_div(spec.width, tile), 1)
    slices = 1 if threads == 1 else ceil_div(slices_for(spec.terms, threads), independent)
    looks_ahead = spec.size * tile * itemsize > tuning.FAR_CACHE_BYTES  # the processor overlaps nearer misses
    schedule = Schedule(threads, slices, 1, tile, lanes, transposed=transposed, looks_ahead=looks_ahead)
    return Plan(spec, "take", Order(), schedule, ("rows are copied in the order of the index",))
