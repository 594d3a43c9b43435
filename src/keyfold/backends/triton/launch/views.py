"""Describes arrays to kernels, and covers them with tiles."""

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.views import Block, Extents, View
from keyfold.backends.triton.runtime.recipe import Buffer, Constant, count, divisor_of, extent
from keyfold.core.spec import Operand, Spec
from keyfold.prepared.symbols import ceil_div, power_of_two


def view(slot: int | Buffer, operand: Operand, batch: int = 0, width: int = 0) -> View:
    """`batch` and `width`, where 1, spare the compiler a stride that changes with the length."""
    step = operand.dtype.real.itemsize
    return View(
        slot if isinstance(slot, Buffer) else Buffer(slot, operand.dtype),
        Constant(0) if batch == 1 else extent(operand.batch // step),
        extent(operand.entry // step),
        Constant(0) if width == 1 else extent(operand.column // step),
        operand.dtype.kind == "c",
    )


def cover(chip: Chip, batch: int, entries: int, width: int, elements: int = 0) -> tuple[Extents, Block, int]:
    """Tiles of `elements` over the three axes, and their number."""
    room = elements or chip.block
    columns = min(power_of_two(width), room)
    rows = room // columns
    if chip.fits_tiles:
        rows = min(rows, power_of_two(entries))
    elif batch > 1:  # a few classes of length, so that a new one seldom compiles anything
        rows = min(rows, next(each for each in (1, 16, 256, room) if entries < 4 * each or each == room))
    batches = room // (columns * rows)
    block = Block(min(batches, power_of_two(batch)) if chip.fits_tiles else batches, rows, columns)
    units = ceil_div(batch, block.batches) * ceil_div(entries, rows) * ceil_div(width, columns)
    return Extents(count(batch), entries, extent(width)), block, units


def cover_rows(chip: Chip, spec: Spec) -> tuple[Extents, Block, int]:
    """As `cover`, of the terms. Rows that would leave much of a tile idle are laid end to end."""
    width = spec.width
    if chip.fits_tiles or spec.batch != 1 or width >= 4 * chip.block or width == power_of_two(width):
        return cover(chip, spec.batch, spec.entries, width)
    vector = min(divisor_of(width), max(chip.load_bytes // spec.out.dtype.itemsize, 1))
    block = Block(1, chip.block // vector, vector, wraps=True)
    return Extents(count(1), spec.entries, extent(width)), block, ceil_div(spec.entries * width, chip.block)
