"""The facts about a device that plans depend on."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from keyfold.core import settings


@dataclass(frozen=True, eq=False)
class Chip:
    """`piece`, `terms` and `free_workspace` fix the bits; all other sizes are only schedule."""

    name: str
    cores: int
    most_programs: int = 1 << 20  # in one launch
    has_float64: bool = True
    has_atomics: bool = True  # on 32- and 64-bit integers
    has_rough_exp: bool = True  # in float32 it rounds `x / ln 2`, so its error grows with `x`
    has_cuda: bool = False  # its kernels are launched by `nvidia.driver`
    table_bytes: int = 0  # for a table of one program's own
    has_shared: bool = False  # that table is on chip, through `nvidia.shared`, and not in the workspace
    threads: int = 32  # of a warp
    load_bytes: int = 16  # of one thread's widest load
    block: int = 1024  # elements in a tile of the kernels that only stream
    piece: int = 128  # terms in a piece of a long run, and pieces in a piece of the next level
    terms: int = 1  # of a run that a tile holds along an axis
    free_workspace: int = 64_000_000  # bytes that any call may take, however small its arrays are
    longest_sort: int = (1 << 31) - 1  # that `torch.sort` takes
    fits_tiles: bool = (
        False  # shrink tiles to the problem: where an idle fiber costs and a new variant is free
    )
    admit: Any = None  # is given the arrays of each call, and raises if kernels would misread one
    planners: Any = None  # a module that stands in for `plan`, with the same five `plan_*` functions


def room_for_tables(shared_bytes: int) -> int:
    """Triton's layout changes have been seen to take 16 KB, and tables are padded."""
    return (shared_bytes - 26 * 1024) // 4096 * 4096 - 256


H100 = Chip("H100", cores=132, has_cuda=True, table_bytes=room_for_tables(227 * 1024), has_shared=True)
MI300 = Chip("MI300", cores=304, threads=64, table_bytes=32 * 1024)
# Each operation is one NumPy call whatever its size, so tiles are large.
INTERPRETER = Chip(
    "interpreter",
    cores=2,
    most_programs=3,
    threads=1024,
    block=1 << 16,
    terms=128,
    table_bytes=1 << 18,
    fits_tiles=True,
)


def force_chip(chip: Chip) -> AbstractContextManager[None]:
    """For tests and `explain`: plan for `chip`, whatever the device is."""
    return settings.changed(chip=chip)
