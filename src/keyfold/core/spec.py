"""A problem as back ends see it: a spec, from which they plan, and buffers, on which they run."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from keyfold.arrays import Array, Library
from keyfold.core.dtypes import DType
from keyfold.groups import Groups, entry_keys


class Operand(NamedTuple):
    """How to walk one array. Strides are in bytes, and 0 along an axis where it repeats or has length 1."""

    dtype: DType
    batch: int = 0
    entry: int = 0
    column: int = 0
    swapped: bool = False  # the byte order is not the machine's


def dense(dtype: DType, entries: int = 0) -> Operand:
    """Of a row-major `(batch, entries)` array."""
    return Operand(dtype, entries * dtype.itemsize, dtype.itemsize)


def flat(dtype: DType) -> Operand:
    """Of a contiguous 1-D array."""
    return Operand(dtype, 0, dtype.itemsize)


class IndexSpec(NamedTuple):
    """An index and its rules; see `problem.Index`. It is one of rows if `operand.column` is 0."""

    operand: Operand
    size: int
    strict: bool  # a value out of range is bad, not dropped
    ignore: int | None = None
    wrap: bool = False
    ascends: bool = False

    @property
    def drops(self) -> bool:
        return not self.strict or self.ignore is not None

    @property
    def ignores_a_key(self) -> bool:
        return self.ignore is not None and 0 <= self.ignore < self.size

    @property
    def ignore_bits(self) -> int:
        """The ignored value as an int64."""
        return self.ignore - (1 << 64) if self.ignore and self.ignore >= 1 << 63 else self.ignore or 0


class GroupsSpec(NamedTuple):
    count: int  # type: ignore[assignment]
    order: DType | None  # None for segments


class Statistic(NamedTuple):
    reduce: str
    term: DType
    out: DType


@dataclass(frozen=True)
class Spec:
    """A problem over three axes: `batch` and `width` are its fibers, and `entries` lie along `dim`.

    | kind | writes |
    |---|---|
    | scatter | Every output, or in place the touched ones; and `arg`, which is laid out as `out` and all -1 |
    | histogram | The same, for a sum of ones or of `src`, which need be only as accurate as its terms |
    | summary | Each of `outs`, with one of the `statistics` of the 1-D `src` |
    | cumsum | Each row of `out`, with its group's sum so far |
    | take | Each row of `out`, from the row of `src` that the index names |
    | spread | Each row of `out`, by the `formula` from that row of `src`, `weights` and `base` |
    | dots | For each entry and batch, the row of `src` by the index times that of `weights` by `gather` |
    | ravel | The joint key of the indices |
    | group | The keys to `out`; and `offsets` and `order` |
    | extent | Nothing |
    """

    kind: str
    device: Any  # None for NumPy
    batch: int
    entries: int
    width: int
    indices: tuple[IndexSpec, ...]  # the digits of the key
    size: int  # the places that they name together
    out: Operand
    term: DType  # in which a weight and a value are multiplied
    src: Operand | None = None  # None where every term is 1
    waits: bool = True  # a bad index is reported; otherwise it fails an assertion on the device
    groups: GroupsSpec | None = None  # if the index is a `Groups`
    gather: IndexSpec | None = None
    gather_is_groups: bool = False
    weights: Operand | None = None
    reduce: str = "sum"  # as the type of `out` computes it
    include_self: bool = False
    in_place: bool = False
    base: Operand | None = None  # the old values: `out` itself in place, None for a `Fresh` target
    fill: tuple[int, int] = (0, 0)  # the bits of the real and the imaginary part, as signed integers
    fill_is_identity: bool = False
    omit_nan: bool = False
    return_arg: bool = False
    exact: bool = False  # give the correctly rounded sum; or else NaN, and set the one word of `arg`
    ddof: int = 0
    q: float = 0
    statistics: tuple[Statistic, ...] = ()
    fills: tuple[int, ...] = ()  # the bits of each statistic's
    reverse: bool = False  # a running sum starts at the last entry
    formula: str = ""  # a key of `softmax.FORMULAS`; or what finishes a tally, by `base`, which is not old
    dim_leads: bool = False  # the batch and the columns lie behind it; no stride tells that if `size` is 1
    zeroed: bool = False  # `out` arrives full of zeros, which is the fill
    measures: bool = False  # `size` is a guess: find the extent of the index too

    @property
    def rows(self) -> int:
        """The length of `src` along `dim`."""
        return self.gather.size if self.gather else self.entries

    @property
    def own_batch(self) -> int:
        """The number of batches that have an index of their own; 1 if all share one."""
        return self.batch if any(index.operand.batch for index in self.indices) else 1

    @property
    def own_width(self) -> int:
        return self.width if self.is_elementwise else 1

    @property
    def is_elementwise(self) -> bool:
        return any(index.operand.column for index in self.indices)

    @property
    def fibers(self) -> int:
        """The number of different 1-D indices."""
        return self.own_batch * self.own_width

    @property
    def terms(self) -> int:
        return self.batch * self.entries * self.width

    @property
    def outputs(self) -> int:
        return self.batch * self.size * self.width

    @property
    def ascends(self) -> bool:
        return any(index.ascends for index in self.indices)

    @property
    def drops(self) -> bool:
        """Whether an entry may have no key."""
        return any(index.drops for index in self.indices)


class Buffers(NamedTuple):
    lib: Library
    indices: tuple[Array, ...]  # empty beside `groups`
    out: Array = None
    src: Array = None
    base: Array = None
    weights: Array = None
    arg: Array = None
    gather: Array = None
    offsets: Array = None
    order: Array = None
    groups: Groups | None = None
    gather_groups: Any = None  # if the spec says that `gather` is a `Groups`
    outs: tuple[Array, ...] = ()

    def keys(self, spec: Spec) -> tuple[Array, ...]:
        """The indices as plain arrays, which segments have to make."""
        return (entry_keys(self.groups, spec.entries),) if self.groups else self.indices
