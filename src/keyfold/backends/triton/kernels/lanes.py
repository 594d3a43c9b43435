# mypy: allow-untyped-defs, disable-error-code="assignment, var-annotated"
"""Shares the columns of runs among the lanes of a tile."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from keyfold.backends.triton.kernels.jit import device_function
from keyfold.backends.triton.kernels.views import tiles
from keyfold.backends.triton.runtime.recipe import Constant


class Fibers(NamedTuple):
    """The batches and columns that share one index, and the number of columns that have their own."""

    copies: Any
    width: Any
    own_width: Any
    first_copy: Any = Constant(0)  # of those that this launch takes
    first_column: Any = Constant(0)


@dataclass(frozen=True)
class Tile:
    """Lanes that each take some columns of one run. A row has as many as it needs, so hardly any is idle.

    On a GPU a lane is a thread, which reads its run's positions itself and keeps its states in registers.
    Only `terms` and `piece_bits` fix the bits.
    """

    lanes: int
    columns: int = 1  # that one load takes
    terms: int = 1  # at once; merging along their axis would send a GPU's terms through shared memory
    unroll: int = 1  # terms in flight
    piece_bits: int = 0
    repeats: int = 1  # loads of a term. In each, the lanes of a run have neighbouring columns.

    @property
    def piece_unroll(self) -> int:
        """Pieces are few, and must not cost the terms any registers."""
        return self.unroll if self.repeats == 1 else max(self.unroll // 2, 1)

    @property
    def halvings(self) -> int:
        return self.terms.bit_length() - 1


@device_function
def count_tiles(runs, fibers, TILE: tl.constexpr):
    return tiles(runs * fibers.copies * tiles(fibers.width, TILE.repeats * TILE.columns), TILE.lanes)


@device_function
def locate_tile(unit, fibers, TILE: tl.constexpr):
    """The run and the copy of each lane along the first axis, and each repeat's columns along the second."""
    across = tiles(fibers.width, TILE.repeats * TILE.columns)
    lane, columns = unit * TILE.lanes + tl.arange(0, TILE.lanes)[:, None, None], ()
    # As a fourth axis, repeats would be given to other threads.
    for repeat in tl.static_range(tl.constexpr(TILE.repeats)):
        first = (lane % across + repeat * across) * TILE.columns
        columns += (first + tl.arange(0, TILE.columns)[None, :, None],)
    return lane // across // fibers.copies, lane // across % fibers.copies, columns


@device_function
def place_fiber(fibers, fiber, copy, column):
    """The batches and columns in the caller's arrays."""
    b, c = fiber // fibers.own_width + fibers.first_copy, fiber % fibers.own_width + fibers.first_column
    return b + copy, c + column
