"""A problem without its arrays: types, shapes, strides and options. Plans are functions of it."""

from dataclasses import dataclass
from typing import NamedTuple

from keyfold.core.dtypes import DType
from keyfold.core.layout import Operand


class IndexRules(NamedTuple):
    """How to read an index; see `problem.Index`."""

    size: int
    strict: bool  # a value out of range is bad, not dropped
    ignore: int | None = None
    wrap: bool = False
    ascends: bool = False

    @property
    def drops(self) -> bool:
        return not self.strict or self.ignore is not None


class IndexSpec(NamedTuple):
    operand: Operand
    rules: IndexRules


class GroupsSpec(NamedTuple):
    count: int  # type: ignore[assignment]
    order: DType | None  # None for segments


@dataclass(frozen=True)
class Spec:
    """A `Scatter`, a `Take` or a `Histogram` over `(batch, entries, width)`, as in `form.Form`."""

    batch: int
    entries: int
    width: int
    size: int  # the places that the indices name together
    out: Operand
    src: Operand | None  # None where every term is 1
    indices: tuple[IndexSpec, ...]  # the axes of a joint key; beside `groups`, only for checking `gather`
    waits: bool  # a bad index sets the flag; otherwise it fails an assertion on the device
    reduce: str = "sum"
    include_self: bool = False
    in_place: bool = False
    base: Operand | None = None
    fill: tuple[int, int] = (0, 0)  # the bits of the real and the imaginary part, as signed integers
    groups: GroupsSpec | None = None
    gather: IndexSpec | None = None
    weights: Operand | None = None
    omit_nan: bool = False
    return_arg: bool = False
    histogram: bool = False  # a `Histogram`, whose float64 result need be only as accurate as its weights
    measures: bool = False  # counts only: also raise the uint32 in `Slot.ARG` to the extent of the index

    @property
    def own_batch(self) -> int:
        """The number of batches that have an index of their own; 1 if all share one."""
        return self.batch if any(index.operand.batch for index in self.indices) else 1

    @property
    def own_width(self) -> int:
        return self.width if any(index.operand.column for index in self.indices) else 1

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
        return any(index.rules.ascends for index in self.indices)

    @property
    def drops(self) -> bool:
        """Whether an entry may have no key."""
        return any(index.rules.drops for index in self.indices)


def dense(dtype: DType, entries: int, width: int = 1) -> Operand:
    """The operand of a row-major `(batch, entries, width)` array."""
    step = dtype.itemsize
    return Operand(dtype, entries * width * step, width * step, step, False, 0, 0)
