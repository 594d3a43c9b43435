"""The memory that a plan may take: as much as the call's inputs and result, or else `free_workspace`."""

from collections.abc import Iterator

from keyfold.backends.triton.chip import Chip
from keyfold.core.spec import Operand, Spec
from keyfold.prepared.symbols import ceil_div, greatest, least

_PADDING = 1 << 12  # more than aligning all parts of a workspace takes


def workspace_limit(chip: Chip, spec: Spec) -> int:
    """In bytes. It includes what PyTorch allocates for a step."""

    def held(operand: Operand | None, length: int) -> int:
        if operand is None:
            return 0
        batch, width = spec.batch if operand.batch else 1, spec.width if operand.column else 1
        return batch * (length if operand.entry else 1) * width * operand.dtype.itemsize

    indices = *(() if spec.groups else spec.indices), spec.gather
    total = sum(held(index.operand, spec.entries) for index in indices if index)
    total += held(spec.src, spec.rows) + held(spec.weights, spec.entries)
    if spec.kind == "group":
        total += 2 * spec.entries * spec.out.dtype.itemsize + 8 * spec.size
    else:
        total += spec.outputs * (spec.out.dtype.itemsize + 8 * spec.return_arg)
        total += held(None if spec.in_place else spec.base, spec.size)
    if spec.groups:
        total += 8 * spec.groups.count + (
            spec.groups.order.itemsize * spec.entries if spec.groups.order else 0
        )
    return greatest(total, chip.free_workspace) - _PADDING


def nominal_limit(chip: Chip, spec: Spec) -> int:
    """For choices that fix the bits: the limit if the index were int32 and the terms as the result."""
    total = 4 * spec.fibers * spec.entries + (spec.terms + spec.outputs) * spec.out.dtype.itemsize
    return greatest(total, chip.free_workspace)


def stretches(length: int, most: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each part of an axis, when at most `most` of it can be taken at once."""
    for number in range(ceil_div(length, most)):
        yield number * most, least(most, length - number * most)
