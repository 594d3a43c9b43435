"""The canonical problems. Every public function checks its arguments and describes one of these.

All arrays of a problem are of one library and on one device, with any strides. Types and shapes have
been checked; the values of the indices have not. Nothing changes a problem once it is made.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from keyfold.arrays import Array, Shape
from keyfold.core.dtypes import DType
from keyfold.groups import Groups, entry_keys

MAX_BINS = 1 << 32


@dataclass(slots=True)
class Index:
    """An index and the rules for reading it.

    A value equal to `ignore` is dropped. With `wrap`, `size` is added to a negative one. One that is then
    outside `[0, size)` is dropped if `invalid` is "skip", and is bad otherwise. Where an entry has
    several indices, it is dropped if any drops it, and one that is ignored is not checked further.
    """

    values: Array  # or a `Groups` of at most `size` groups, with "skip" and no `ignore`
    size: int
    name: str  # the argument, for error messages
    shape: Shape  # as the caller gave it, for error messages; `(entries,)` for a `Groups`
    invalid: str = "raise"
    ignore: int | None = None  # the type of `values` holds it
    wrap: bool = False
    ascends: bool = False  # it is bad data, whatever `invalid` is, if the entries in range do not ascend
    exact: bool = False  # floating sums by it, in derivatives too, are correctly rounded

    @property
    def is_elementwise(self) -> bool:
        return not isinstance(self.values, Groups) and self.values.ndim > 1

    def entries(self, dim: int = 0) -> int:
        """The length of the index along `dim` of its problem."""
        if isinstance(self.values, Groups):
            return self.shape[0]
        shape = self.values.shape
        return shape[dim] if len(shape) > 1 else shape[0]


@dataclass(slots=True)
class Fresh:
    """A target that does not exist yet. Outputs with no term get `fill`, which is never a term itself."""

    shape: Shape
    dtype: DType
    fill: complex


@dataclass(slots=True)
class Scatter:
    """`target[.., index[j], ..] = reduce(weights[j] * src[.., gather[j], ..])`, along `dim`.

    `target` and `src` have one rank, at least 1, and one length along every other axis, the fibers.
    `index` is either 1-D and shared by all fibers (rows), or has the shape of `src` (elements).
    Gives the updated target, and with `return_arg` the pair of it and the int64 positions.
    """

    target: Array | Fresh
    dim: int
    index: Index
    src: Array
    reduce: str  # a key of `REDUCTIONS`
    include_self: bool = True  # False for a `Fresh` target
    in_place: bool = False
    gather: Index | None = None  # 1-D, and only beside a 1-D index
    weights: Array = None  # of the rank of `src`; each axis has the terms' length or 1
    omit_nan: bool = False  # only for a `Fresh` target; an output left with no term is empty
    return_arg: bool = False  # only for a `Fresh` target, where one term wins; see also `KEEPS_EXPONENTS`
    parameter: float | None = None  # the `ddof` of a variance, or the `q` of a quantile
    beside: Array = None  # only for a tally on the CPU, of the target's shape; see `torch/ties.py`
    unrounded: bool = False  # see `KEEPS_PAIRS`


@dataclass(slots=True)
class Summary:
    """The tuple of the results of `scatters`, which differ only in the reduction and its `Fresh` target."""

    scatters: tuple[Scatter, ...]


@dataclass(slots=True)
class Cumsum:
    """For each entry along `dim`, the sum of its group's terms up to its own; 0 for a dropped entry."""

    src: Array
    dim: int
    index: Index  # 1-D
    dtype: DType
    reverse: bool = False  # from its own term on


@dataclass(slots=True)
class Take:
    """`out[.., j, ..] = src[.., index[j], ..]` along `dim`, and 0 for a dropped entry.

    `index` is either 1-D or has the shape of the result.
    """

    src: Array
    dim: int
    index: Index


@dataclass(slots=True)
class Softmax:
    """`exp(src)` over its sum within each group along `dim`, or the logarithm of that.

    `src` is float32 or float64. `index` is either 1-D or has its shape.
    """

    src: Array
    dim: int
    index: Index
    log: bool = False
    grad: Array = None  # with it, `src` is a result without `log`, and this gives the gradient of its input


@dataclass(slots=True)
class Dots:
    """`out[j, h] = sum(left[index[j], h, :] * right[gather[j], h, :])`, and 0 for a dropped entry.

    It is the gradient of a `Scatter`'s weights. Both arrays are 3-D and floating; the indices are 1-D.
    """

    left: Array
    index: Index
    right: Array
    gather: Index | None  # without it, row j
    dtype: DType


@dataclass(slots=True)
class Histogram:
    """The joint table of `inputs` over the axes `dims`. The result's shape is the other axes, then the sizes.

    With `grows` there is one input, its `size` is only the least length, and no value is too large.
    """

    inputs: tuple[Index, ...]  # of one shape
    dims: Shape  # ascending
    weights: Array  # of the inputs' shape, or None
    dtype: DType
    grows: bool


@dataclass(slots=True)
class Ravel:
    """The row-major int64 position that 1-D `indices` name together, and -1 for a dropped entry."""

    indices: tuple[Index, ...]


@dataclass(slots=True)
class Extent:
    """The largest value of a 1-D index that is not dropped, plus one, as an int. Its `size` is unused."""

    index: Index


@dataclass(slots=True)
class Group:
    """The `Groups` of a 1-D index. Its order and keys are of `position_type(max(entries, size))`."""

    index: Index


Problem: TypeAlias = Scatter | Summary | Cumsum | Take | Softmax | Dots | Histogram | Ravel | Extent | Group
Solver: TypeAlias = Callable[[Problem], Any]


def own_index(keys: Array, size: int, exact: bool = False) -> Index:
    """An index that keyfold made itself, in which -1 drops an entry."""
    return Index(keys, size, "index", keys.shape, "skip", exact=exact)


def indices_of(problem: Problem) -> tuple[Index, ...]:
    if isinstance(problem, Scatter | Dots):
        return (problem.index,) if problem.gather is None else (problem.index, problem.gather)
    if isinstance(problem, Histogram):
        return problem.inputs
    if isinstance(problem, Summary):
        return indices_of(problem.scatters[0])
    return problem.indices if isinstance(problem, Ravel) else (problem.index,)


def keys_of(index: Index) -> Array:
    """The values as a plain array, which segments have to make."""
    return entry_keys(index.values, index.shape[0]) if isinstance(index.values, Groups) else index.values


def held_array(index: Index) -> Array:
    """An array that tells the library and device of an index, at no cost."""
    return index.values._offsets if isinstance(index.values, Groups) else index.values
