"""Launches plain copies, on all threads, so that they also share the page faults of a new array."""

from keyfold.backends.cpu.kernels import take
from keyfold.backends.cpu.kernels.jobs import Variant
from keyfold.backends.cpu.launch.job import OUT, SRC, Launch, access, job_template, sliced, strided
from keyfold.backends.cpu.plan import ceil_div, copy_lanes, slices_for, threads_for
from keyfold.core.layout import Operand

_TILE = 1 << 16


class Copy:
    """Copies `(batch, rows, width)` elements of one type."""

    def __init__(self, out: Operand, src: Operand, batch: int, rows: int, width: int, threads: int) -> None:
        if width == 1:
            out, src = (each._replace(column=each.entry) for each in (out, src))
        if width == 1 or all(each.entry == width * each.column for each in (out, src)):
            rows, width = 1, rows * width
        if rows == 1:  # which frees that axis for the batch
            out, src = (each._replace(entry=each.batch) for each in (out, src))
            batch, rows = 1, batch
        tiles, count = ceil_div(width, _TILE), batch * rows * width
        threads = threads_for(2 * count * out.dtype.itemsize, threads)
        slices = ceil_div(slices_for(count, threads), max(batch * tiles, 1))
        split = sliced(rows, slices, tiles=tiles, tile_width=_TILE)
        self._template = job_template(
            entries=rows, width=width, out=strided(out), src=strided(src), split=split
        )
        lanes = copy_lanes(out, src, width)
        variant = Variant(
            "replace", out.dtype, lanes, lanes > 1, src=access(src), out=access(out, written=True)
        )
        self._launch = Launch(take.copy_rows, variant, batch * tiles * split.slices if count else 0, threads)

    def __call__(self, out: int, src: int) -> None:
        job = self._template[:]
        job[OUT], job[SRC] = out, src
        self._launch.write(job)
