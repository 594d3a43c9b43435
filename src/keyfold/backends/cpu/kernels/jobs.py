"""What kernels are given: a job, which is data, and a variant, which is compiled in."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from keyfold.backends.cpu.codegen.memory import Access, Cover
from keyfold.core.dtypes import UINT64, DType

BLOCK = 512  # keys read at a time: 4 KB, which stays in the first cache beside a table
STINT_BITS = 11
STINT = 1 << STINT_BITS  # entries for which a hot key is elected, and that are dealt to their owners together
LOWEST, HIGHEST = -(1 << 63), (1 << 63) - 1  # of a word
DROPPED, BAD = -1, -2  # what stands for an entry that has no key
SPARE_ROWS = 8  # a hot key is spread over this many rows, to hide the delay from a store to its reload


@dataclass(slots=True)
class Status:
    """What the threads of a job share. It is the head of every job."""

    changes: ClassVar = True
    work: int = 0  # what each thread runs
    kernel: int = 0
    threads: int = 1
    parallel: int = 0  # what starts them, and its argument
    team: int = 0
    following: int = 0  # the job to run next
    tasks: int = 0
    grain: int = 1  # tasks claimed at a time
    claimed: int = 0
    workers: int = 0
    bad: int = 0
    highest: int = -1  # key seen
    overflowed: int = 0  # the processor says so of some operation
    needs_redo: int = 0  # a sum in single precision is not finite, and there is no kernel to redo it


@dataclass(slots=True)
class Strided:
    address: int = 0
    batch: int = 0  # strides, in bytes
    entry: int = 0
    column: int = 0


class Reading(NamedTuple):
    values: Access
    elementwise: bool = False
    joins: bool = False  # it refines the keys that an earlier reader left

    @property
    def itemsize(self) -> int:
        return self.values.dtype.itemsize

    @property
    def dense(self) -> bool:
        return self.values.step == "unit"

    @property
    def is_huge(self) -> bool:
        """Whether a value that reads as negative is a great one."""
        return self.values.dtype is UINT64


@dataclass(slots=True)
class Reader:
    """One index, and the kernel that turns its values into keys."""

    variant: ClassVar[Reading]
    kernel: int = 0
    values: Strided = field(default_factory=Strided)
    size: int = 0
    wrap: int = 0  # is added to a negative value
    ignores: int = 0
    ignore: int = 0
    outside: int = BAD  # what a value out of range becomes
    radix: int = 0  # joining gives `key * radix + value * weight`
    weight: int = 1
    takes_values: int = 0  # every value in range is a key, and nobody needs the highest


class Variant(NamedTuple):
    """A reduction as a kernel computes it. What a kernel does not use is left out, to share its code."""

    reduce: str
    term: DType
    lanes: int = 1
    ragged: bool = False  # the last vector of a row may be partial, and is masked
    cover: Cover | None = None  # or else every vector may be, and is covered
    counter: DType | None = None  # the type of a plane of counts, if states have one
    omits_nan: bool = False
    with_position: bool = False  # or for a product, with its exponent
    exact: bool = False
    ddof: int = 0
    paired: bool = False  # the first two planes lie side by side, in one cache line
    single: bool = False  # a short state keeps the terms' single precision
    flagged: DType | None = (
        None  # in an exact sum: a short state is a plain sum of this type, unless it rounds
    )
    src: Access | None = None  # without it every term is 1
    weights: Access | None = None
    out: Access | None = None
    base: Access | None = None
    includes_self: bool = False
    rehearses: bool = False  # nothing is written but that an output is not proved
    knows_hits: bool = False  # the kernel tells `write` how many terms there were
    order: Access | None = None  # the entry at each sorted position
    gather: Access | None = None
    lists_keys: bool = False  # only some outputs have a run, and `runs.outputs` says which
    elementwise: bool = False  # each column has keys of its own
    wide: bool = False  # a row is more than one vector
    batched: bool = False
    dealt: bool = False  # threads own ranges of keys
    hashes: bool = False
    direct: bool = False
    looks_ahead: bool = False  # slots, or the rows of runs, are prefetched
    formula: str = ""
    keys: Access | None = None  # of the index, for a kernel that reads it itself

    @property
    def of_states(self) -> "Variant":
        """For a kernel that reads no terms."""
        kept = "reduce", "term", "lanes", "counter", "with_position", "exact", "paired"
        return Variant(**{name: getattr(self, name) for name in kept})

    @property
    def is_flagged(self) -> bool:
        return self.flagged is not None

    @property
    def has_spares(self) -> bool:
        """Whether a hot key may get spare rows."""
        return not (self.wide or self.hashes or self.direct)

    @property
    def holds_runs(self) -> bool:
        """Whether a slot takes so long to store and load again that a run of one key should keep it."""
        return self.has_spares and self.term.inexact

    @property
    def adds_in_fours(self) -> bool:
        return self.exact and not self.direct

    @property
    def index_bytes(self) -> int:
        return self._vector_bytes(self.keys)

    @property
    def key_bytes(self) -> int:
        return self.keys.dtype.itemsize if self.keys and self.keys.step == "unit" else 0

    @property
    def ordered(self) -> bool:
        return self.order is not None

    @property
    def gathers(self) -> bool:
        return self.gather is not None

    @property
    def weighted(self) -> bool:
        return self.weights is not None

    @property
    def src_bytes(self) -> int:
        return self._vector_bytes(self.src)

    @property
    def weights_bytes(self) -> int:
        return self._vector_bytes(self.weights)

    @property
    def out_bytes(self) -> int:
        return self._vector_bytes(self.base)

    @property
    def order_bytes(self) -> int:
        return self.order.dtype.itemsize if self.order else 0

    @property
    def gather_bytes(self) -> int:
        return self.gather.dtype.itemsize if self.gather and self.gather.step == "unit" else 0

    @property
    def defined_lanes(self) -> int:
        return self.cover.vectors * self.cover.lanes if self.cover else self.lanes

    def _vector_bytes(self, access: Access | None) -> int:
        return self.defined_lanes * access.dtype.itemsize if access and access.step == "unit" else 0


@dataclass(slots=True)
class Tables:
    """Scratch memory of states: plane after plane, each of `capacity` slots, `pitch` slots to a key."""

    address: int = 0
    bytes: int = 0  # from one table to the next
    capacity: int = 0
    pitch: int = 0
    hash_bits: int = 0
    hash_offset: int = 0  # where in a table its hash map lies
    clear: int = 0  # kernels; the second only if keys may get spare rows
    merge_rows: int = 0


@dataclass(slots=True)
class Split:
    """The tasks: every combination of a slice of entries, a range of keys, a tile of columns and a batch."""

    slices: int = 1
    slice_length: int = 0
    owners: int = 1
    owned_keys: int = 0
    tiles: int = 1
    tile_width: int = 1
    batches: int = 1  # that one task takes
    rows_ahead: int = 0  # of a tile, to prefetch
    # These follow from lengths, so as variants they would compile as an input grows.
    replicates: int = 0  # every key has SPARE_ROWS slots, which its terms take in turn
    looks_ahead: int = 0  # slots are prefetched
    is_far: int = 0  # even if no key is hot
    revisits: int = 0  # the outputs of one row after another are prefetched, all of them


@dataclass(slots=True)
class Deal:
    """Entries that were dealt to the owners of their keys. Each stint has a record; see `owners`."""

    address: int = 0
    bytes: int = 0  # from one record to the next
    state: int = 0  # where in a record its hot key's state lies
    cards: int = 0  # and its entries
    stints: int = 0  # of a slice
    batches: int = 1  # 1 if all share their records
    shift: int = 0  # a key's owner is `(key >> shift) * factor >> FACTOR_BITS`
    factor: int = 0
    copy: int = 0  # the kernel that copies the terms too, if any
    pick: int = 0  # the kernel by which an owner takes up its entries


@dataclass(slots=True)
class Runs:
    """Run r is the sorted positions from `starts[r]` up to `starts[r + 1]`."""

    starts: int = 0
    count: int = 0
    outputs: int = 0  # the key of each run; 0 if it is the run's number
    order: int = 0
    positions: int = 0  # how many there are
    shift: int = 0  # while sorting, the bits of a key below its bucket's number
    piece_length: int = 0
    lookahead: int = 0
    asks_until: int = 0  # the position from which no later row is asked for
    asks_for_all: int = 0  # its lines, where from a cache every other one brings its neighbour in time
    long: int = 0  # the kernel for long runs, if there are any
    strip: int = 0  # the columns that are reduced at a time; the job's width counts such strips
    wider_strips: int = 0  # how many, at the front, have one more


@dataclass(slots=True)
class Job:
    variant: ClassVar[Any]  # a `Variant`, unless the kernel says otherwise
    status: Status = field(default_factory=Status)
    batch: int = 1
    entries: int = 0
    width: int = 1
    size: int = 0
    rows: int = 0
    out: Strided = field(default_factory=Strided)
    base: Strided = field(default_factory=Strided)
    src: Strided = field(default_factory=Strided)
    weights: Strided = field(default_factory=Strided)
    arg: int = 0  # laid out as `out`; in an exact sum, one word that is set if an output is not proved
    split: Split = field(default_factory=Split)
    tables: Tables = field(default_factory=Tables)
    runs: Runs = field(default_factory=Runs)
    deal: Deal = field(default_factory=Deal)
    stage: int = 0  # kernels that the main one calls
    finish: int = 0
    gather: Reader = field(default_factory=Reader)
    readers: int = 0
    reader: Reader = field(default_factory=Reader)  # the other readers follow the job


@dataclass(slots=True)
class Cursor:
    """A task's place in the problem, and the block of entries that it has in hand."""

    changes: ClassVar = True
    batch: int
    column: int
    columns: int
    first: int  # entry of the block
    rows: int  # entries in the block
    low: int  # the first key that the task owns
    owned: int
    table: int
    copies: int  # tables to merge when finishing
    hits: int  # terms of each output, for states that do not count their own
    hot: int
    owner: int  # the number of the task's range of keys
    limit: int  # values of the index below this are keys as they stand
    used: int  # keys in the hash map
    keys: int  # addresses of as many words as the block may have entries
    picked: int
