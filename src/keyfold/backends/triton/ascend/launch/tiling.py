"""Tile sizes from the capacity of the on-chip buffer, and a recipe that remembers them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keyfold.backends.triton.ascend.tuning import BLOCK_BYTES, GRAIN
from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.index import Check, KeyStore
from keyfold.backends.triton.kernels.views import View
from keyfold.backends.triton.runtime.recipe import Constant, Multiple, Recipe, Slot
from keyfold.core.spec import Operand, Spec

_RESERVE = 12 * 1024  # for scalars, which take 32 bytes each, and the scratch of the compiler's own routines
_MARGIN = 1.125  # footprints are estimates, fitted to what the compiler was seen to allot
_LEAST_MARGIN = 8 * 1024  # narrowing to 8 bits has a large scratch, however small the tile is
_WARPS = 32  # Triton-Ascend's default


@dataclass(frozen=True, eq=False)
class Ascend(Chip):
    """`cores` are vector cores."""

    buffer_bytes: int = 0  # the unified buffer (UB) of each
    has_wide_unsigned: bool = False  # uint16, uint32 and uint64


class Footprint(NamedTuple):
    """The bytes of buffer that each element of a tile takes."""

    moved: int  # to or from device memory; held twice, so that one tile moves while another is worked on
    working: int

    def of(self, elements: int) -> int:
        return elements * (2 * self.moved + self.working)

    def most(self, room: int) -> int:
        """The longest tile that fits."""
        return max(room // self.of(GRAIN), 1) * GRAIN

    def spread(self, strided: bool) -> "Footprint":
        """Elements that lie apart in memory lie 32 bytes apart on chip, as does much that is made of them."""
        return Footprint(4 * BLOCK_BYTES, 4 * self.working + 12 * BLOCK_BYTES) if strided else self


def together(*parts: Footprint) -> Footprint:
    return Footprint(sum(part.moved for part in parts), sum(part.working for part in parts))


def room(chip: Ascend) -> int:
    """The bytes that the tiles of one kernel may be solved for."""
    return int((chip.buffer_bytes - _RESERVE) / _MARGIN)


def is_strided(axis: str, *operands: Operand | None) -> bool:
    """Whether a vector along `axis` of any array has gaps, as those of complex numbers' parts have."""
    return any(
        each.dtype.kind == "c" or getattr(each, axis) not in (0, each.dtype.itemsize)
        for each in operands
        if each
    )


def index_operands(spec: Spec) -> list[Operand]:
    return [index.operand for index in (*spec.indices, spec.gather) if index]


class Tiling(NamedTuple):
    kernel: str
    programs: int
    tile: str
    buffer_bytes: int  # at most


@dataclass(eq=False)
class TiledRecipe(Recipe):
    buffer_bytes: int = 0
    tilings: list[Tiling] = field(default_factory=list)  # one for each launch

    def start(
        self,
        kernel: Any,
        units: int,
        args: tuple[Any, ...],
        along: tuple[str, ...],
        tile: str,
        tile_bytes: int,
        check: Check | None = None,
    ) -> None:
        """Add a launch whose vectors lie `along` these axes of its views."""
        if units:
            self.launch(kernel, units, *_loosened(args, along), warps=_WARPS, check=check)
            programs = min(units, self.most_programs)
            padded = max(int(tile_bytes * _MARGIN), tile_bytes + _LEAST_MARGIN)
            share = min(padded + _RESERVE, self.buffer_bytes)
            self.tilings.append(Tiling(kernel.__name__, programs, tile, share))


def _loosened(arg: Any, along: tuple[str, ...]) -> Any:
    """`arg` with only the constants that make a load a block copy: each variant costs a compilation."""
    if type(arg) is View:
        if arg.data.slot == Slot.OUT and arg.entry == Constant(0):
            arg = arg._replace(entry=Constant(1))  # there is one entry; a store to one address would lock
        batch, entry, column = (
            stride if axis in along and type(stride) is Constant else stride.value
            for axis, stride in (("batch", arg.batch), ("entry", arg.entry), ("column", arg.column))
        )
        return arg._replace(batch=batch, entry=entry, column=column)
    if type(arg) is KeyStore:
        return arg._replace(keys=_loosened(arg.keys, along))
    if isinstance(arg, tuple):
        items = [_loosened(item, along) for item in arg]
        return arg._make(items) if hasattr(arg, "_make") else tuple(items)
    return arg.value if type(arg) in (Constant, Multiple) else arg
